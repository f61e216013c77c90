"""What a client and a server say to each other: a line of JSON, some bytes with it, and parts of bytes in reply.

They travel as a Flight action or, with far fewer copies, as the metadata messages of a Flight exchange. Samples never
travel as Flight's own record batches, which Arrow would decompress before any limit is checked.
"""

from typing import Annotated, Literal, TypeVar

import msgspec
import pyarrow as pa

from datastream import errors
from datastream.sample.versions import QUEUE_REQUEST
from datastream.wire.queue.events import Count

OldRollouts = Literal["error", "drop", "train"]

NO_COLUMNS = pa.schema([])
"""The schema of an exchange. A record batch without columns has no buffer to decompress."""
MAX_KEY_LENGTH = 1024
MAX_RUN_LENGTH = 200
MAX_REASON_LENGTH = 1000
MAX_PUT_BYTES = 2**31 - 2**20  # a gRPC message holds less than 2 GiB
_MAX_LINE_BYTES = 1 << 16


class StepChangedError(errors.QueueError):
    """The step that a client has opened is not what the queue now has under its number."""


ERRORS = {
    kind.__name__.encode(): kind
    for kind in (errors.WireError, errors.ConfigError, errors.QueueError, errors.QueueTimeoutError, StepChangedError)
}
"""What a server can raise in its client, by the name in a Flight error's `extra_info`."""


class Request(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The request of an action that needs only a queue, and the base of the others."""

    format_version: int = QUEUE_REQUEST.newest
    tenant: str | None = None
    run: Annotated[str, msgspec.Meta(max_length=MAX_RUN_LENGTH)] | None = None
    wait: Annotated[float, msgspec.Meta(ge=0, le=3600)] = 0


class PutRequest(Request, frozen=True, kw_only=True):
    key: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_KEY_LENGTH)]


class ReleaseRequest(Request, frozen=True, kw_only=True):
    step: Count


class StepRequest(Request, frozen=True, kw_only=True):
    step: Count
    batch_size: Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
    policy_version: Count
    skip_oversized: bool = False


class ClaimRequest(Request, frozen=True, kw_only=True):
    old_rollouts: OldRollouts = "error"


class RowsRequest(Request, frozen=True, kw_only=True):
    """Is about some rows of an opened step. Their numbers follow it, as little-endian int32."""

    step: Count
    step_id: Annotated[str, msgspec.Meta(max_length=32)]


class SetAsideRequest(RowsRequest, frozen=True, kw_only=True):
    reason: Annotated[str, msgspec.Meta(max_length=MAX_REASON_LENGTH)]


_Request = TypeVar("_Request", bound=Request)


def split_body(body: memoryview) -> tuple[bytes, memoryview]:
    """Return the request in the body of a Flight action, and the bytes that follow it."""
    line, newline, _ = bytes(body[:_MAX_LINE_BYTES]).partition(b"\n")
    return line, body[len(line + newline) :]


def parse(line: bytes, kind: type[_Request]) -> _Request:
    try:
        return QUEUE_REQUEST.decode(line[:_MAX_LINE_BYTES], kind, "the request")
    except errors.FormatError as error:
        raise errors.WireError(str(error)) from None
