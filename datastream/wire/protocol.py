"""What a client and a server say to each other: a line of JSON, some bytes with it, and parts of bytes in reply.

They travel as a Flight action or, with far fewer copies, as the metadata messages of a Flight exchange. Samples never
travel as Flight's own record batches, which Arrow would decompress before any limit is checked.
"""

import re
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec
import pyarrow as pa

from datastream import errors
from datastream.rollout.groups import Outcomes
from datastream.sample.versions import QUEUE_REQUEST

NO_COLUMNS = pa.schema([])
"""The schema of an exchange. A record batch without columns has no buffer to decompress."""
DEFAULT_SOURCE = "default"
MAX_KEY_LENGTH = 1024
MAX_RUN_LENGTH = 200
MAX_REASON_LENGTH = 1000
MAX_GROUP_SIZE = 4096
MAX_CALLS_A_REQUEST = 512
MAX_PUT_BYTES = 2**31 - 2**20  # a gRPC message holds less than 2 GiB
_MAX_LINE_BYTES = 4 << 20
_SOURCE = r"\A[^\s=\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,100}\Z"

OldRollouts = Literal["error", "drop", "train"]
FinalStatus = Literal["completed", "truncated", "aborted", "failed"]
Reward: TypeAlias = float | dict[str, float]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Key = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_KEY_LENGTH)]
_Source = Annotated[str, msgspec.Meta(pattern=_SOURCE)]
_GroupSize = Annotated[int, msgspec.Meta(ge=1, le=MAX_GROUP_SIZE)]


class StepChangedError(errors.QueueError):
    """The step that a client has opened is not what the queue now has under its number."""


class RunEndedError(errors.QueueError):
    """The run that a queue serves has taken its last step, so its workers can stop."""


ERRORS = {
    kind.__name__.encode(): kind
    for kind in (
        errors.WireError,
        errors.ConfigError,
        errors.QueueError,
        errors.QueueTimeoutError,
        StepChangedError,
        RunEndedError,
    )
}
"""What a server can raise in its client, by the name in a Flight error's `extra_info`."""


class Request(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The request of an action that needs only a queue, and the base of the others."""

    format_version: int = QUEUE_REQUEST.newest
    tenant: str | None = None
    run: Annotated[str, msgspec.Meta(max_length=MAX_RUN_LENGTH)] | None = None
    wait: Annotated[float, msgspec.Meta(ge=0, le=3600)] = 0


class PutRequest(Request, frozen=True, kw_only=True):
    key: _Key
    group_size: _GroupSize | None = None
    source: _Source = DEFAULT_SOURCE
    evaluation: bool = False


class PutOptions(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    key: _Key
    samples: Count | None = None
    """How many of the request's samples are this put's, if not all."""
    group_size: _GroupSize | None = None
    source: _Source = DEFAULT_SOURCE
    evaluation: bool = False


class PutsRequest(Request, frozen=True, kw_only=True):
    puts: Annotated[list[PutOptions], msgspec.Meta(min_length=1, max_length=MAX_CALLS_A_REQUEST)]
    waits_for_room: bool = True
    endings: Count | None = None
    """What the first reply to this client said."""


class PutsReply(msgspec.Struct, frozen=True):
    endings: int
    """How many times a run has ended in the server's folder."""
    no_room: dict[int, str]
    """The puts that were not stored, by their place in the request, each with the reason."""


class Score(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    rollout_id: str
    reward: Reward | None = None
    status: FinalStatus = "completed"
    tenant: str | None = None

    def __post_init__(self) -> None:
        if self.reward is None and self.status in ("completed", "truncated"):
            raise errors.SampleError("reward is None. If the rollout could not be scored, pass status='failed'.")


class ScoresRequest(Request, frozen=True, kw_only=True):
    scores: Annotated[list[Score], msgspec.Meta(max_length=MAX_CALLS_A_REQUEST)]


class ReleaseRequest(Request, frozen=True, kw_only=True):
    step: Count


class AdvantageRule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The arguments of `group_advantages`."""

    normalize: bool = True
    reward_key: str | None = None


class StepRequest(Request, frozen=True, kw_only=True):
    step: Count
    batch_size: Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
    policy_version: Count
    skip_oversized: bool = False
    refill: bool = False
    mix: dict[_Source, Annotated[float, msgspec.Meta(ge=0, le=1e15)]] = {}
    share_routing: bool = False
    advantages: bool = False
    normalize: bool = True
    reward_key: str | None = None

    def __post_init__(self) -> None:
        if self.mix and not any(self.mix.values()):
            raise errors.ConfigError("the mix gives no source a share above 0.")

    @property
    def advantage_rule(self) -> AdvantageRule | None:
        return AdvantageRule(self.normalize, self.reward_key) if self.advantages else None


class StepReport(msgspec.Struct, frozen=True):
    """Comes before a step's index."""

    step_id: str
    status: dict[str, Any]
    outcomes: dict[str, Outcomes] = {}
    """By the prefix of their metrics' names."""
    numbers: dict[str, float] = {}
    rows_by_version: dict[int, list[Count]] = {}
    """Some rows that each weight version has sampled alone. -1 stands for rollouts without a version."""


class ClaimRequest(Request, frozen=True, kw_only=True):
    old_rollouts: OldRollouts = "error"


class RowsRequest(Request, frozen=True, kw_only=True):
    """Is about an opened step. The numbers of some of its rows follow it, as little-endian int32."""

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


def check_put_options(group_size: int | None, source: str | None, evaluation: bool) -> None:
    """Raise a `ConfigError` for the arguments of a put that no queue would take."""
    if group_size is not None:
        errors.check_count("group_size", group_size)
        if group_size > MAX_GROUP_SIZE:
            raise errors.ConfigError(f"group_size is {group_size}, but the limit is {MAX_GROUP_SIZE}.")
    if source is not None:
        check_source(source)
    if not isinstance(evaluation, bool):
        raise errors.ConfigError(f"evaluation is {evaluation!r:.80}, but it must be True or False.")


def check_source(source: str) -> None:
    if not isinstance(source, str) or not re.match(_SOURCE, source):
        raise errors.ConfigError(
            f"a source is named {source!r:.120}, but a name has 1 to 100 characters, with no space or '='."
        )
