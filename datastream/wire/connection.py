"""Making one request until it is answered, across lost connections and restarts of the server."""

import copy
import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
from pyarrow import flight

from datastream.errors import ConfigError, QueueError, QueueTimeoutError
from datastream.wire import access
from datastream.wire.protocol import ERRORS, NO_COLUMNS, Request

_URL = re.compile(
    r"(?:(?P<scheme>grpc|grpc\+tcp|grpc\+tls)://)?(?P<host>[\w.-]+|\[[0-9a-fA-F:]+\]):(?P<port>\d{1,5})/?"
)
_LOST = (flight.FlightUnavailableError, flight.FlightTimedOutError, flight.FlightCancelledError)
_CHANNEL_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),  # a cluster's proxy is for the internet
]
# Seconds. A long wait is many short calls, so that a server which vanished without a word is noticed.
_LONGEST_WAIT = 30.0
_LONGEST_CALL = 300.0
TIME_TO_ANSWER = 5.0
_RETRY_AFTER = 0.1

# A forked child has gRPC's state without its threads, so each call, and even closing a client, would hang.
_grpc_users: set[int] = set()
_inherited_clients: list[flight.FlightClient] = []


def start_using_grpc() -> None:
    if _grpc_users - {os.getpid()}:
        raise QueueError(
            "this process was forked from one that had already used a queue, and gRPC cannot work after a fork. Start "
            'it with multiprocessing.get_context("spawn"), or fork before the first call to a queue.'
        )
    _grpc_users.add(os.getpid())


class Connection:
    """Connects at its first call. A pickled one has only a token that it was given, and finds any other anew."""

    _client: flight.FlightClient | None = None
    _headers: list[tuple[bytes, bytes]] | None = None

    def __init__(self, url: str, token: str | None, tls_root: str | os.PathLike[str] | None, reconnect: float) -> None:
        parts = _URL.fullmatch(url.strip()) if isinstance(url, str) else None
        if parts is None:
            raise ConfigError(f"url is {url!r:.80}, but it must be like grpc://HOST:PORT or grpc+tls://HOST:PORT.")
        self._host = parts["host"]
        self._url = f"{parts['scheme'] or 'grpc'}://{self._host}:{parts['port']}"
        if tls_root is not None and parts["scheme"] != "grpc+tls":
            raise ConfigError(f"tls_root is given, but {self._url} does not use TLS. Start it with grpc+tls://.")
        self._roots = None if tls_root is None else Path(tls_root).read_bytes()
        self._token = None if token is None else access.given_token(token)
        self._reconnect = checked_seconds("reconnect", reconnect)

    def call(
        self,
        action: str,
        request: Request,
        timeout: float | None = None,
        content: bytes | memoryview = b"",
        on_loss: Callable[[], object] = lambda: None,
    ) -> list[pa.Buffer]:
        """Return the parts of the reply. `on_loss` hears of each try that the server may or may not have got."""
        start_using_grpc()
        deadline = time.monotonic() + (math.inf if timeout is None else checked_seconds("timeout", timeout))
        lost_at = None
        while True:
            left = max(deadline - time.monotonic(), 0)
            line = msgspec.json.encode(msgspec.structs.replace(request, wait=min(left, _LONGEST_WAIT)))
            try:
                return self._call_once(action, line, content, min(left + TIME_TO_ANSWER, _LONGEST_CALL))
            except QueueTimeoutError:
                if left <= _LONGEST_WAIT:
                    raise
                lost_at = None
            except _LOST as error:
                on_loss()
                now = time.monotonic()
                lost_at = lost_at or now
                if now >= min(deadline, lost_at + self._reconnect):
                    kind = QueueTimeoutError if now >= deadline else QueueError
                    raise kind(f"cannot reach {self._url}. Is `datastream serve` running? {_cause(error)}") from None
                time.sleep(_RETRY_AFTER)

    def _call_once(self, action: str, line: bytes, content: bytes | memoryview, seconds: float) -> list[pa.Buffer]:
        if self._headers is None:
            token = access.client_token(self._host, self._token)
            self._headers = [(b"authorization", access.bearer(token).encode())] if token else []
        options = flight.FlightCallOptions(timeout=seconds, headers=self._headers)
        try:
            client = self._client
            if client is None:
                client = flight.connect(self._url, tls_root_certs=self._roots, generic_options=_CHANNEL_OPTIONS)
                self._client = client
            writer, reader = client.do_exchange(flight.FlightDescriptor.for_path(action, line), options)
            with writer:  # closing it raises the server's error, also where that came before the last write
                writer.begin(NO_COLUMNS)
                if content:
                    writer.write_metadata(pa.py_buffer(content))
                writer.done_writing()
                parts = []
                with suppress(StopIteration):
                    while True:
                        parts.append(reader.read_chunk().app_metadata)
            return parts
        except _LOST:
            raise
        except flight.FlightUnauthenticatedError:
            raise QueueError(access.refusal(self._url)) from None
        except NotImplementedError:
            raise QueueError(f"{self._url} is not a datastream queue, or an older one. Upgrade the server.") from None
        except (flight.FlightError, pa.ArrowException, OSError) as error:
            if kind := ERRORS.get(getattr(error, "extra_info", b"")):
                raise kind(_cause(error)) from None
            raise QueueError(f"{self._url} did not answer as a datastream queue does: {_cause(error)}") from None

    def stop_reconnecting(self) -> None:
        """Make each call that has lost the server fail, also those in other threads."""
        self._reconnect = 0

    def without_token(self) -> "Connection":
        """Return a connection to the same server that holds no secret."""
        other = copy.copy(self)
        other._token = None
        return other

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None and os.getpid() in _grpc_users:
            client.close()
        elif client is not None:
            _inherited_clients.append(client)

    def __del__(self) -> None:
        if self._client is not None and os.getpid() not in _grpc_users:
            self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_client": None, "_headers": None}


def checked_seconds(name: str, value: float) -> float:
    if not isinstance(value, Real) or not value >= 0:
        raise ConfigError(f"{name} is {value!r}, but it must be a count of seconds, from 0.")
    return float(value)


def _cause(error: Exception) -> str:
    """Return the message without what Flight and gRPC put around it."""
    return re.split(r"\. (?:Detail|gRPC client debug context): ", str(error).split("with message: ", 1)[-1])[0]
