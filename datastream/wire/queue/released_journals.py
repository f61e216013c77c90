"""Reading the journal in which versions 1 and 2 of a queue kept their state, into the database."""

import sqlite3
import uuid
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import xxhash

from datastream.errors import FormatError, SampleError, WireError
from datastream.sample.channel import merge_channels
from datastream.sample.images.settings import ImageSettings
from datastream.sample.samples import Samples
from datastream.sample.schema import ChannelSpec
from datastream.sample.versions import QUEUE_JOURNAL
from datastream.store.dataset import open_dataset
from datastream.wire.codec import decode
from datastream.wire.protocol import DEFAULT_SOURCE, MAX_PUT_BYTES, Count, PutOptions
from datastream.wire.queue.arrivals import arrivals_of
from datastream.wire.queue.files import QUEUE_FOLDER, damaged, writing_to
from datastream.wire.queue.put_files import PutFiles
from datastream.wire.queue.records import (
    NAME_LENGTH,
    UNNAMED_RUN,
    DatasetCopy,
    Declarations,
    Fate,
    FormedStep,
    Group,
    HexName,
    Lane,
    PutFile,
    Staleness,
)
from datastream.wire.queue.tables import QueueTables

JOURNAL, KEYS = "journal.log", "keys.sqlite"


class _JournalHeader(msgspec.Struct):
    format_version: int


class _JournalGroup(msgspec.Struct):
    tenant: str | None
    rows: list[Count]
    oldest_version: Count | None


class _JournalEvent(msgspec.Struct, tag_field="event"):
    pass


class _PutEvent(_JournalEvent, tag="put"):
    key: HexName
    file: HexName
    bytes: Count
    xxh3: str
    groups: list[_JournalGroup]
    channels: list[ChannelSpec] = []
    label: str = ""
    image_processor: ImageSettings | None = None


class _DropEvent(_JournalEvent, tag="drop"):
    tenant: str | None
    groups: list[Count]


class _StepEvent(_JournalEvent, tag="step"):
    tenant: str | None
    step: Count
    batch_size: Count
    policy_version: Count
    groups: Annotated[list[Count], msgspec.Meta(min_length=1)]


class _SetAsideEvent(_JournalEvent, tag="set_aside"):
    tenant: str | None
    groups: list[Count]
    reason: str
    step: Count | None = None


class _ClaimEvent(_JournalEvent, tag="claim"):
    tenant: str | None
    run: str
    old_rollouts: Literal["drop", "train"] | None = None


class _RemoveEvent(_JournalEvent, tag="remove"):
    tenant: str | None


class _ReleaseEvent(_JournalEvent, tag="release"):
    tenant: str | None
    step: Count


class _CopyingEvent(_JournalEvent, tag="copying"):
    puts: Count
    samples: Count


class _CopiedEvent(_JournalEvent, tag="copied"):
    puts: Count
    samples: Count | None = None


class _SavedPut(msgspec.Struct):
    number: Count
    first_group: Count
    put: _PutEvent


class _SavedLane(msgspec.Struct):
    tenant: str | None
    run: str | None = None
    waiting: list[Count] = []
    steps: list[_StepEvent] = []
    released: Count | None = None
    counters: dict[str, Count] = {}
    last_step: Staleness | None = None
    last_set_aside: str | None = None


class _Snapshot(_JournalEvent, tag="snapshot"):
    put_count: Count = 0
    group_count: Count = 0
    copied: _CopiedEvent = msgspec.field(default_factory=lambda: _CopiedEvent(0, 0))
    copying: _CopyingEvent | None = None
    channels: list[ChannelSpec] = []
    puts: list[_SavedPut] = []
    lanes: list[_SavedLane] = []
    unneeded_files: list[HexName] = []
    image_processor: ImageSettings | None = None


_LaneEvent = _DropEvent | _StepEvent | _SetAsideEvent | _ClaimEvent | _RemoveEvent | _ReleaseEvent
_AnyEvent = _PutEvent | _CopyingEvent | _CopiedEvent | _Snapshot | _LaneEvent


class _ReplayedLane:
    """What the events have made of one tenant's queue."""

    def __init__(self, saved: _SavedLane) -> None:
        self.saved, self.counters = saved, Counter(saved.counters)
        self.waiting, self.steps = set(saved.waiting), {step.step: step for step in saved.steps}
        self.last_formed: _StepEvent | None = None
        self.first_own_group = 0


class _Replay:
    """Applies events to a snapshot, and keeps every put that it has heard of."""

    def __init__(self, snapshot: _Snapshot) -> None:
        self.state = snapshot
        self.lanes = {saved.tenant: _ReplayedLane(saved) for saved in snapshot.lanes}
        self.groups = {
            n: group for saved in snapshot.puts for n, group in enumerate(saved.put.groups, saved.first_group)
        }
        self.dropped: dict[int, Fate] = {}
        self.keys: dict[str, str] = {}

    def _lane(self, tenant: str | None) -> _ReplayedLane:
        return self.lanes.setdefault(tenant, _ReplayedLane(_SavedLane(tenant)))

    def apply(self, event: _AnyEvent) -> None:
        state = self.state
        match event:
            case _Snapshot():
                raise ValueError("a snapshot follows other events")
            case _PutEvent():
                self._add(event)
            case _CopyingEvent():
                state.copying = event
            case _CopiedEvent():
                if event.samples is None:  # as version 1 recorded it
                    event.samples = state.copied.samples
                    if state.copying is not None and state.copying.puts == event.puts:
                        event.samples = state.copying.samples
                state.copied, state.copying = event, None
            case _:
                self._apply_to_lane(self._lane(event.tenant), event)

    def _add(self, put: _PutEvent) -> None:
        state = self.state
        state.puts.append(_SavedPut(state.put_count, state.group_count, put))
        state.channels += put.channels
        state.image_processor = state.image_processor or put.image_processor
        self.keys[put.key] = put.xxh3
        for number, group in enumerate(put.groups, state.group_count):
            self.groups[number] = group
            self._lane(group.tenant).waiting.add(number)
        for tenant in {group.tenant for group in put.groups}:
            self._lane(tenant).counters["puts"] += 1
        state.put_count += 1
        state.group_count += len(put.groups)

    def _apply_to_lane(self, lane: _ReplayedLane, event: _LaneEvent) -> None:
        match event:
            case _DropEvent():
                self._drop(lane, event.groups, "stale")
            case _StepEvent():
                for number in event.groups:
                    lane.waiting.remove(number)
                lane.steps[event.step] = lane.last_formed = event
                lane.counters.update(steps=1, served_samples=self._samples(event.groups))
                lane.saved.run = lane.saved.run or UNNAMED_RUN
            case _SetAsideEvent():
                if event.step is not None:
                    self._undo(lane, event.step)
                self._drop(lane, event.groups, "set_aside")
                lane.saved.last_set_aside = event.reason
            case _ClaimEvent():
                lane.saved.run = event.run
                if event.old_rollouts is not None:
                    self._take_over(lane, keeps_rollouts=event.old_rollouts == "train")
            case _RemoveEvent():
                self._take_over(lane, keeps_rollouts=False)
                del self.lanes[event.tenant]
            case _ReleaseEvent():
                lane.saved.released = event.step
                for number in [number for number in lane.steps if number <= event.step]:
                    self.dropped |= dict.fromkeys(lane.steps.pop(number).groups, "trained")

    def _samples(self, groups: list[int]) -> int:
        return sum(len(self.groups[number].rows) for number in groups)

    def _drop(self, lane: _ReplayedLane, groups: list[int], fate: Fate) -> None:
        for number in groups:
            lane.waiting.remove(number)
            self.dropped[number] = fate
        lane.counters.update({f"{fate}_groups": len(groups), f"{fate}_samples": self._samples(groups)})

    def _undo(self, lane: _ReplayedLane, number: int) -> None:
        groups = lane.steps.pop(number).groups
        lane.waiting.update(groups)
        lane.counters.subtract({"steps": 1, "served_samples": self._samples(groups)})

    def _take_over(self, lane: _ReplayedLane, *, keeps_rollouts: bool) -> None:
        for number in list(lane.steps):
            self._undo(lane, number)
        lane.saved.released = lane.saved.last_step = lane.last_formed = None
        lane.first_own_group = self.state.group_count
        if lane.waiting and not keeps_rollouts:
            self._drop(lane, list(lane.waiting), "set_aside")
            lane.saved.last_set_aside = "they were sampled for an earlier run"


def migrate_journal(folder: Path, files: PutFiles, tables: QueueTables) -> int:
    """Fill empty tables with the state in a folder's journal, and return that journal's version. It changes no file."""
    path = folder / QUEUE_FOLDER / JOURNAL
    version, replay = _replayed(path)
    try:
        _add_keys(path, replay, tables)
        _JournalImport(folder, files, tables, replay).run()
    except (LookupError, SampleError, OverflowError) as error:
        raise damaged(path, f"its events do not fit together ({error!r:.200})") from None
    return version


def _replayed(path: Path) -> tuple[int, _Replay]:
    with writing_to(path.parent):
        lines = path.read_bytes().splitlines(keepends=True)
    # An append that was cut off has no line end, and was never acknowledged.
    if len(lines) > 1 and not lines[-1].endswith(b"\n"):
        is_snapshot = b'{"event":"snapshot"' in lines[-1][:40]
        if not is_snapshot and not _is_whole(lines[-1][:-1] + b"\n"):
            lines.pop()
    for number, line in enumerate(lines, 1):
        if not _is_whole(line):
            raise damaged(path, f"line {number} does not match its checksum")
    texts = [line.partition(b" ")[2] for line in lines]
    version = QUEUE_JOURNAL.decode(texts[0], _JournalHeader, str(path)).format_version if texts else None
    if version is None or (version > 1 and len(texts) == 1):
        raise damaged(path, "it is empty")
    replay = _Replay(_Snapshot())
    for number, text in enumerate(texts[1:], 2):
        try:
            event = msgspec.json.decode(text, type=_AnyEvent)
            if number == 2 and isinstance(event, _Snapshot):
                replay = _Replay(event)
            else:
                replay.apply(event)
        except (ValueError, LookupError, RecursionError) as error:
            raise damaged(path, f"line {number} is not a possible event ({error})") from None
    return version, replay


def _is_whole(line: bytes) -> bool:
    digits, _, text = line.partition(b" ")
    return text.endswith(b"\n") and digits == xxhash.xxh3_64_hexdigest(text[:-1]).encode()


def _add_keys(journal: Path, replay: _Replay, tables: QueueTables) -> None:
    """The keys of the puts before the snapshot are in a file of their own."""
    path, covered = journal.with_name(KEYS), 0
    try:
        if path.exists():
            with closing(sqlite3.connect(path)) as old:
                if old.execute("SELECT 1 FROM sqlite_master").fetchone():
                    (covered,) = old.execute("SELECT total(puts) FROM covered").fetchone()
                    keys = old.execute("SELECT key, xxh3 FROM keys")
                    while some := keys.fetchmany(10_000):
                        tables.add_keys(dict(some))
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise damaged(path, str(error)) from None
    if covered > replay.state.put_count:
        raise damaged(journal, "it lacks puts that the other files have")
    if covered < replay.state.put_count - len(replay.keys):
        raise damaged(path, "it lacks the keys of puts that the journal has")
    tables.add_keys(replay.keys)


class _JournalImport:
    def __init__(self, folder: Path, files: PutFiles, tables: QueueTables, replay: _Replay) -> None:
        self._folder, self._files, self._tables, self._replay = folder, files, tables, replay
        self._groups: dict[int, Group] = {}
        """By their numbers in the journal."""

    def run(self) -> None:
        state, tables, replay = self._replay.state, self._tables, self._replay
        dataset = open_dataset(self._folder)
        if state.copying and state.copying.samples == len(dataset):  # a write ended, and was killed before it said so
            state.copied = _CopiedEvent(state.copying.puts, state.copying.samples)
        if not {saved.number for saved in state.puts}.issuperset(range(state.copied.puts, state.put_count)):
            raise LookupError("the dataset needs a put that it has forgotten")
        live = {number for lane in replay.lanes.values() for number in lane.waiting}
        live.update(number for lane in replay.lanes.values() for step in lane.steps.values() for number in step.groups)
        places = self._places()
        tables.unneeded_files += state.unneeded_files
        for saved in state.puts:
            numbers = range(saved.first_group, saved.first_group + len(saved.put.groups))
            if saved.number < state.copied.puts and live.isdisjoint(numbers):
                tables.unneeded_files.append(saved.put.file)
                continue
            first, samples = tables.counts.groups, self._add_put(saved, live)
            if saved.number < state.copied.puts:
                tables.counts.copied_groups = tables.counts.groups
                place = places.get(saved.number, len(dataset))
                stored = dataset[place : place + len(samples)] if place >= 0 else None
                if stored is not None and stored.table["tokens"].equals(samples.table["tokens"]):
                    tables.save_copy(DatasetCopy(first, tables.counts.groups, place, len(samples)))
        for tenant in {group.tenant for group in replay.groups.values()} - replay.lanes.keys():
            tables.remove_lane(tables.lane(tenant))
        for old in replay.lanes.values():
            self._add_lane(tables.lane(old.saved.tenant), old)
        tables.counts.puts = tables.counts.files = state.put_count
        tables.counts.dataset_samples = state.copied.samples or 0
        channels = merge_channels(spec.channel() for spec in state.channels)
        tables.declare(Declarations(list(map(ChannelSpec.of, channels)), state.image_processor))

    def _places(self) -> dict[int, int]:
        """Return where the last puts should be in the dataset, back to the first whose size the journal has lost."""
        state, places = self._replay.state, {}
        sizes = {saved.number: sum(len(group.rows) for group in saved.put.groups) for saved in state.puts}
        number, place = state.copied.puts - 1, state.copied.samples or 0
        while number in sizes:
            place -= sizes[number]
            places[number] = place
            number -= 1
        return places

    def _add_put(self, saved: _SavedPut, live: set[int]) -> Samples:
        put, tables = saved.put, self._tables
        file = PutFile(saved.number, put.file, put.bytes, put.xxh3, 0, 0, {saved.number: put.label})
        try:
            samples = decode(self._files.read(file), max_bytes=MAX_PUT_BYTES)
        except WireError as error:
            raise FormatError(f"{self._files.folder / put.file}: {error}") from None
        tables.add_file(msgspec.structs.replace(file, samples=len(samples), unpacked_bytes=samples.table.nbytes))
        (arrival,) = arrivals_of(samples, [PutOptions(put.key)])
        found = [
            (group.tenant, sorted(row for member in group.members for row in member.rows)) for group in arrival.groups
        ]
        if found != [(group.tenant, group.rows) for group in put.groups]:
            raise LookupError(f"the put {put.file} has other groups")
        for number, arrived in enumerate(arrival.groups, saved.first_group):
            for member in arrived.members:
                member.file = member.put = saved.number
            name = arrived.group_id and arrived.group_id[:NAME_LENGTH]
            group = self._groups[number] = Group(0, DEFAULT_SOURCE, arrived.members, name)
            fate = "waiting" if number in live else self._replay.dropped.get(number, "unknown")
            tables.add_groups(tables.lane(arrived.tenant), [group], fate)
        return samples

    def _add_lane(self, lane: Lane, old: _ReplayedLane) -> None:
        tables, saved, counters = self._tables, old.saved, old.counters
        lane.run, lane.puts, lane.steps, lane.held_steps = (
            saved.run,
            counters["puts"],
            counters["steps"],
            len(old.steps),
        )
        lane.released = -1 if saved.released is None else saved.released
        lane.last_step, lane.last_set_aside = saved.last_step, saved.last_set_aside
        lane.first_own_group = sum(number < old.first_own_group for number in self._groups)
        if old.last_formed is not None:
            lane.last_step = self._staleness(old.last_formed)
        for event in old.steps.values():
            groups = [self._groups[number] for number in sorted(event.groups)]
            numbers = [group.number for group in groups]
            step = FormedStep(
                tables.counts.steps, uuid.uuid4().hex, lane.tenant, event.batch_size, self._staleness(event), numbers
            )
            tables.counts.steps += 1
            tables.save_step(step)
            tables.move(lane, groups, "waiting", "held", step)
        # A journal did not count the rollouts that were gone, nor the groups that were trained.
        waiting, held = lane.count(DEFAULT_SOURCE, "waiting"), lane.count(DEFAULT_SOURCE, "held")
        lane.counts = {DEFAULT_SOURCE: {"waiting": waiting, "held": held}}
        lane.add(DEFAULT_SOURCE, "trained", 0, 0, counters["served_samples"] - held.samples)
        lane.add(DEFAULT_SOURCE, "stale", counters["stale_groups"], 0, counters["stale_samples"])
        lane.add(DEFAULT_SOURCE, "set_aside", counters["set_aside_groups"], 0, counters["set_aside_samples"])

    def _staleness(self, event: _StepEvent) -> Staleness:
        versions = [self._replay.groups[number].oldest_version for number in event.groups]
        return Staleness.of(event.step, event.policy_version, versions)
