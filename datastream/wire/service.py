"""The queue as an Arrow Flight service."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
from pyarrow import flight

from datastream.errors import DatastreamError, FormatError, QueueError, SampleError, WireError
from datastream.wire.access import ServerAccess
from datastream.wire.actions import ACTIONS, Actions, ReplyPart
from datastream.wire.protocol import ERRORS, split_body
from datastream.wire.queue.files import LOG

_PIECE_BYTES = 4 << 20
_MAX_MESSAGE = 1500  # gRPC carries an error in a header of at most 8 KiB


class TokenCheck(flight.ServerMiddlewareFactory):  # type: ignore[misc]
    """Refuses every call, of any Flight method, that does not have the header."""

    def __init__(self, access: ServerAccess) -> None:
        self._access = access

    def start_call(self, info: Any, headers: dict[str, list[str]]) -> None:
        if not self._access.admits(headers.get("authorization", ())):
            raise flight.FlightUnauthenticatedError("the token is wrong or missing")


class QueueService(flight.FlightServerBase):  # type: ignore[misc]
    """It answers from the moment that it is made, each call in a thread of gRPC's."""

    def __init__(self, url: str, actions: Actions, stopping: threading.Event, **options: Any) -> None:
        self._actions, self._stopping = actions, stopping
        super().__init__(url, **options)

    def list_actions(self, context: Any) -> list[tuple[str, str]]:
        return list(ACTIONS.items())

    def do_action(self, context: Any, action: flight.Action) -> Iterator[pa.Buffer]:
        with _reporting_failure(action.type):
            line, content = split_body(memoryview(action.body).cast("B"))
            parts = list(map(pa.py_buffer, self._answer(context, action.type, line, content)))
        return (part[start : start + _PIECE_BYTES] for part in parts for start in range(0, len(part), _PIECE_BYTES))

    def do_exchange(self, context: Any, descriptor: flight.FlightDescriptor, reader: Any, writer: Any) -> None:
        name, line = [*(descriptor.path or []), b"", b""][:2]
        action = name.decode(errors="replace")
        with _reporting_failure(action):
            if len(reader.schema):
                raise WireError("an exchange must have a schema without columns, and its bytes as metadata.")
            try:
                content = memoryview(reader.read_chunk().app_metadata or b"").cast("B")
            except StopIteration:
                content = memoryview(b"")
            for part in self._answer(context, action, line, content):
                writer.write_metadata(pa.py_buffer(part))

    def _answer(self, context: Any, action: str, line: bytes, content: memoryview) -> Iterable[ReplyPart]:
        started = time.monotonic()

        def seconds_waited() -> float:
            if self._stopping.is_set() or context.is_cancelled():
                raise flight.FlightUnavailableError("the server is stopping")
            return time.monotonic() - started

        if self._stopping.is_set():
            raise flight.FlightUnavailableError("the server is stopping")
        return self._actions.answer(action, line, content, seconds_waited)


@contextmanager
def _reporting_failure(action: str) -> Iterator[None]:
    try:
        yield
    except (DatastreamError, OSError) as error:
        if isinstance(error, FormatError | OSError) and not isinstance(error, QueueError):
            LOG.warning("a request to %.80r failed: %s", action, error)  # a fault of the server's own files
        kind = WireError if isinstance(error, SampleError) else type(error)
        name = (kind if kind in ERRORS.values() else QueueError).__name__
        message = str(error).encode("unicode_escape")[:_MAX_MESSAGE].decode()
        raise flight.FlightServerError(message, name.encode()) from None
