"""What a queue keeps in its database. Each is stored as JSON behind a checksum."""

import statistics
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
import xxhash

from datastream.sample.images.settings import ImageSettings
from datastream.sample.origin import Origin
from datastream.sample.records import Status
from datastream.sample.schema import ChannelSpec
from datastream.wire.protocol import AdvantageRule, Count, Reward

Fate = Literal[
    "assembling",
    "waiting",
    "held",
    "trained",
    "stale",
    "set_aside",
    "passed_over",
    "timed_out",
    "evaluation",
    "unknown",
]
"""Where a group is. It is held from when a step takes it until that step is released. A journal forgot some."""

UNNAMED_RUN = ""
NAME_LENGTH = 80
_Number = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_NOT_EMPTY = msgspec.Meta(min_length=1)
HexName = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class Member(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """One rollout: where its samples are, and all that the queue needs to know without reading them."""

    file: _Number
    put: _Number
    rows: Annotated[list[_Number], _NOT_EMPTY]
    has_signal: bool | None = None
    """Whether it came with an advantage other than zero. None if it has samples that came without advantages."""
    reward: Reward | None = None
    versions: tuple[Count, Count] | None = None
    """Its oldest and its newest weight version."""
    status: Status = "completed"
    is_scored_late: bool = False
    """Then `reward` and `status` stand for those in the file."""


class Group(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """Rollouts that are trained together. Groups are numbered in the order in which they become complete."""

    number: _Number
    source: str
    members: Annotated[list[Member], _NOT_EMPTY]
    name: str | None = None
    """The start of its `group_id`."""
    was_assembled: bool = False

    @property
    def oldest_version(self) -> int | None:
        versions = [member.versions[0] for member in self.members if member.versions]
        return min(versions) if versions else None


class OpenGroup(msgspec.Struct, array_like=True):
    """A group that lacks rollouts or scores."""

    number: _Number
    tenant: str | None
    source: str
    is_evaluation: bool
    name: str | None
    size: _Number
    opened_at: float
    address: str | None
    """A hash by which the next rollout finds it, until it has `size`."""
    members: Annotated[list[Member], _NOT_EMPTY] = []
    rollout_ids: list[str | None] = []
    """A hash of each member's."""

    def __post_init__(self) -> None:
        if len(self.members) != len(self.rollout_ids) or len(self.members) > self.size:
            raise ValueError("an open group's members are not possible")


class LateScore(msgspec.Struct, array_like=True):
    """Is kept for each rollout that was ever pending."""

    open_group: _Number
    status: Status = "pending"
    reward: Reward | None = None
    was_in_time: bool = False


class PutFile(msgspec.Struct, frozen=True):
    """Wire bytes in puts/NAME.arrows, with the samples of one or more puts."""

    number: _Number
    name: HexName
    bytes: _Number
    xxh3: str
    samples: _Number
    unpacked_bytes: _Number
    labels: dict[int, str]
    """The start of each put's key, by the put's number."""
    has_facts: bool = False


class MixCredit(msgspec.Struct, frozen=True):
    """Groups are whole, so a step can miss the shares. The next steps make up for the rollouts that are owed."""

    shares: dict[str, float] = {}
    owed: dict[str, float] = {}


class Staleness(msgspec.Struct, frozen=True):
    """How many weight versions the oldest token of each group of a step lies behind its policy version."""

    step: Count
    policy_version: Count
    mean_staleness: float | None
    max_staleness: int | None

    @classmethod
    def of(cls, step: int, policy_version: int, oldest_versions: Iterable[int | None]) -> "Staleness":
        lags = [policy_version - version for version in oldest_versions if version is not None]
        return cls(step, policy_version, statistics.fmean(lags) if lags else None, max(lags, default=None))


class FormedStep(msgspec.Struct):
    serial: _Number
    """Counts the steps of all queues and runs in the folder."""
    id: str
    """Differs from that of any step with other samples, in any folder."""
    tenant: str | None
    batch_size: Count
    staleness: Staleness
    groups: Annotated[list[_Number], _NOT_EMPTY]
    logged_groups: list[_Number] = []
    """Evaluation groups and groups that were passed over, whose rewards are reported with this step."""
    refill: bool = False
    advantages: AdvantageRule | None = None
    shares_routing: bool = False
    credit_before: MixCredit = MixCredit()


class FateCount(msgspec.Struct, array_like=True):
    groups: _Number = 0
    rollouts: _Number = 0
    samples: _Number = 0


class Lane(msgspec.Struct):
    """One tenant's queue."""

    tenant: str | None
    run: str | None = None
    puts: _Number = 0
    steps: _Number = 0
    held_steps: _Number = 0
    released: Annotated[int, msgspec.Meta(ge=-1, le=2**63 - 1)] = -1
    ending: _Number = 0
    """If its run has ended, how many runs of the folder had ended by then, with this one."""
    revision: _Number = 0
    """Goes up whenever groups stop waiting, or wait again."""
    first_own_group: _Number = 0
    """Earlier groups have the weight versions of an earlier run."""
    counts: dict[str, dict[Fate, FateCount]] = {}
    credit: MixCredit = MixCredit()
    last_step: Staleness | None = None
    last_set_aside: str | None = None

    def count(self, source: str, fate: Fate) -> FateCount:
        return self.counts.get(source, {}).get(fate) or FateCount()

    def add(self, source: str, fate: Fate, groups: int, rollouts: int, samples: int) -> None:
        count = self.counts.setdefault(source, {}).setdefault(fate, FateCount())
        count.groups += groups
        count.rollouts += rollouts
        count.samples += samples


class DatasetCopy(msgspec.Struct, frozen=True):
    """Some groups went into the dataset together, and their samples start at `place`."""

    first_group: _Number
    stop_group: _Number
    place: _Number
    samples: _Number


class FolderCounts(msgspec.Struct):
    """How many of each there have been, which is also the number of the next."""

    files: _Number = 0
    puts: _Number = 0
    groups: _Number = 0
    open_groups: _Number = 0
    steps: _Number = 0
    endings: _Number = 0
    copied_groups: _Number = 0
    dataset_samples: _Number = 0


class Declarations(msgspec.Struct, frozen=True):
    """What all puts must agree on."""

    channels: list[ChannelSpec] = []
    image_processor: ImageSettings | None = None
    origin: Origin | None = None


_DIGITS = 16


def sealed(record: msgspec.Struct) -> str:
    text = msgspec.json.encode(record)
    return xxhash.xxh3_64_hexdigest(text) + text.decode()


def unsealed(lines: bytes) -> bytes:
    """Return some sealed records, of which each has a line, as a JSON list."""
    texts = []
    for line in lines.split(b"\n"):
        texts.append(line[_DIGITS:])
        if xxhash.xxh3_64_hexdigest(texts[-1]).encode() != line[:_DIGITS]:
            raise ValueError("a record does not match its checksum")
    return b"[%s]" % b",".join(texts)
