"""From groups to their samples: in which order they come, with their late scores and their advantages."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from datastream.errors import FormatError, SampleError
from datastream.rollout.advantages import rollout_advantages, with_advantages
from datastream.rollout.routing import share_prompt_routing
from datastream.sample.ids import Numbers
from datastream.sample.origin import NO_FACTS, Facts, common_facts
from datastream.sample.records import UNTRAINED_STATUSES
from datastream.sample.samples import Samples, with_records
from datastream.wire.codec import open_stream, stored_facts
from datastream.wire.joining import concatenated, with_ids_apart, without_unset
from datastream.wire.protocol import AdvantageRule
from datastream.wire.queue.copying import RowCopier
from datastream.wire.queue.put_files import PutFiles
from datastream.wire.queue.records import FormedStep, Group, Member, PutFile


class HeldStep(NamedTuple):
    formed: FormedStep
    groups: list[Group]
    files: dict[int, PutFile]


class GroupRows:
    """The samples of some groups in the order in which they are served and stored. Each array has one entry for each.

    The groups of one put keep the put's order. An assembled group comes in one piece.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups
        self.members = [member for group in groups for member in group.members]
        sizes = [len(member.rows) for member in self.members]
        member = np.repeat(np.arange(len(sizes)), sizes)
        group = np.repeat(np.arange(len(groups)), [len(group.members) for group in groups])[member]
        file = np.array([member.file for member in self.members], np.int64)[member]
        row = np.array([row for member in self.members for row in member.rows], np.int64)
        # puts 4 4 - - 7 (- is assembled)  ->  scopes 1 1 2 3 4
        puts = np.array([-1 if group.was_assembled else group.members[0].put for group in groups], np.int64)
        scope = np.cumsum((np.diff(puts, prepend=-1) != 0) | (puts < 0))[group]
        order = np.lexsort((row, file, scope))
        self.member: Numbers = member[order]
        self.group: Numbers = group[order]
        self.file: Numbers = file[order]
        self.row: Numbers = row[order]
        self.scope: Numbers = scope[order]

    def __len__(self) -> int:
        return len(self.row)

    def member_at(self, place: int) -> Member:
        return self.members[int(self.member[place])]


class StoredRows(NamedTuple):
    table: pa.Table
    facts: Facts


def stored_rows(files: PutFiles, file: PutFile) -> StoredRows:
    """Read wire bytes that were validated when they arrived, and have matched their checksum since."""
    content = files.read(file)
    return StoredRows(open_stream(content).read_all(), stored_facts(content) if file.has_facts else NO_FACTS)


def read_samples(rows: GroupRows, read_file: Callable[[int], StoredRows]) -> Samples:
    """Return the samples as one scope, with their late scores. `read_file` takes a file's number."""
    by_file = np.lexsort((rows.row, rows.file))
    starts = np.flatnonzero(np.diff(rows.file[by_file], prepend=-1))
    parts, facts = [], []
    for number, own in zip(rows.file[by_file[starts]].tolist(), np.split(rows.row[by_file], starts[1:]), strict=True):
        stored = read_file(number)
        if own[-1] >= len(stored.table):
            raise FormatError(f"the queue's database is damaged: it names a sample that put file {number} lacks.")
        facts.append(("a put", stored.facts))
        table, is_run = stored.table, own[-1] - own[0] == len(own) - 1
        parts.append(without_unset(table.slice(own[0], len(own)) if is_run else table.take(own)))
    samples = concatenated(parts, common_facts(facts, mixed_templates=True))  # each put was checked when it came
    if (np.diff(by_file) != 1).any():
        batches = RowCopier(samples).batches(np.argsort(by_file))
        samples = Samples.from_checked(batches, samples.channels, facts=samples.facts)
    if any(member.is_scored_late for member in rows.members):
        samples = _with_late_scores(samples, rows)
    return with_ids_apart(samples, rows.scope)


def _with_late_scores(samples: Samples, rows: GroupRows) -> Samples:
    columns: dict[str, list[Any]] = {
        name: samples.table[name].to_pylist() for name in ("status", "reward", "reward_parts")
    }
    for place in range(len(rows)):
        member = rows.member_at(place)
        if member.is_scored_late:
            reward = member.reward
            if columns["status"][place] == "pending" or member.status in UNTRAINED_STATUSES:
                columns["status"][place] = member.status  # a call that was aborted on the way stays untrained
            columns["reward"][place] = None if isinstance(reward, dict) else reward
            columns["reward_parts"][place] = list(reward.items()) if isinstance(reward, dict) else None
    return with_records(samples, **columns)


def as_trained(samples: Samples, rows: GroupRows, step: FormedStep) -> Samples:
    """Return a step's samples with what its trainer has asked the server to make of them."""
    if step.advantages is not None:
        samples = _with_group_advantages(samples, rows, step.advantages)
    return share_prompt_routing(samples) if step.shares_routing else samples


def _with_group_advantages(samples: Samples, rows: GroupRows, rule: AdvantageRule) -> Samples:
    """Return what `group_advantages` does. A group that it would refuse is left as it is, for the trainer to name."""
    values: list[float | None] = []
    for group in rows.groups:
        own: Sequence[float | None] = [None] * len(group.members)
        if any(member.has_signal is not False for member in group.members):
            with suppress(SampleError):
                own = rollout_advantages(group.members, rule.normalize, rule.reward_key)
        values += own
    if any(member.status in UNTRAINED_STATUSES and len(member.rows) > 1 for member in rows.members):
        statuses = samples.table["status"].to_pylist()
        for place in range(len(rows)):
            if rows.member_at(place).status in UNTRAINED_STATUSES:
                statuses[place] = rows.member_at(place).status
        samples = with_records(samples, status=statuses)
    if all(value is None for value in values):
        return samples
    return with_advantages(samples, [values[member] for member in rows.member.tolist()])


def describe_group(group: Group, files: Mapping[int, PutFile], member: Member | None = None) -> str:
    """Name a group and the put of one of its rollouts, as their workers know them."""
    member = member or group.members[0]
    label = files[member.file].labels.get(member.put)
    put = f"put {member.put} (key {label!r})" if label else f"put {member.put}"
    return f"sample {member.rows[0]} of {put}" if group.name is None else f"group {group.name!r:.80} of {put}"
