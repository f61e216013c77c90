"""Reading and changing a queue's state. All of the SQL is here, and the counts follow each change of a group."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from operator import attrgetter

import msgspec

from datastream.sample.lazy import cached_property
from datastream.wire.queue.database import Database
from datastream.wire.queue.files import damaged
from datastream.wire.queue.records import (
    DatasetCopy,
    Declarations,
    Fate,
    FolderCounts,
    FormedStep,
    Group,
    Lane,
    LateScore,
    OpenGroup,
    PutFile,
    sealed,
)

_AMONG = "IN (SELECT value FROM json_each(?))"
_UNLOGGED = "lane = ? AND step IS NULL AND (fate = 'evaluation' OR fate = 'passed_over')"
_UNNEEDED_FILES = """files WHERE last_group >= ? AND last_group < ?
    AND NOT EXISTS (SELECT 1 FROM open_groups WHERE open_groups.number BETWEEN first_open AND last_open)
    AND NOT EXISTS (
        SELECT 1 FROM groups WHERE groups.number BETWEEN first_group AND last_group AND fate IN ('waiting', 'held')
    )"""


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


class QueueTables:
    """The state within one transaction. Lanes and `counts` are changed in place, and `finish` stores them.

    It also stores the saved open groups, in one statement, since a request may change hundreds.
    """

    def __init__(self, database: Database) -> None:
        self._database, self._changes = database, database.changes
        self._lanes: dict[str | None, Lane] = {}
        self._as_read: dict[str | None, str] = {}
        self._unsaved: dict[int, OpenGroup] = {}
        self._by_address: dict[str, OpenGroup | None] = {}
        self.new_files: list[str] = []
        self.unneeded_files: list[str] = []

    def finish(self) -> bool:
        """Store what was changed in place, and tell whether anything has changed."""
        self._store_open_groups()
        for tenant, lane in self._lanes.items():
            record = sealed(lane)
            if record != self._as_read[tenant]:
                self._database.execute("REPLACE INTO lanes VALUES (?, ?)", _json(tenant), record)
        has_changed = self._database.changes != self._changes
        if "counts" in vars(self):
            record = sealed(self.counts)
            self._database.execute("UPDATE facts SET record = ? WHERE name = 'counts' AND record != ?", record, record)
        return has_changed

    def _replace_rows(self, table: str, rows: Sequence[Sequence[object]]) -> None:
        # As one value, because `executemany` gives up the interpreter's lock for each row.
        if rows:
            columns = ", ".join(f"json_extract(value, '$[{place}]')" for place in range(len(rows[0])))
            self._database.execute(f"REPLACE INTO {table} SELECT {columns} FROM json_each(?)", _json(rows))

    def start_folder(self) -> None:
        for name, record in (("counts", FolderCounts()), ("declarations", Declarations())):
            self._database.execute("INSERT INTO facts VALUES (?, ?)", name, sealed(record))

    @cached_property
    def counts(self) -> FolderCounts:
        counts = self._database.record(FolderCounts, "facts WHERE name = 'counts'")
        if counts is None:
            raise damaged(self._database.path, "it lacks its counts")
        return counts

    def declarations(self) -> Declarations:
        declarations = self._database.record(Declarations, "facts WHERE name = 'declarations'")
        if declarations is None:
            raise damaged(self._database.path, "it lacks its channels")
        return declarations

    def declare(self, declarations: Declarations) -> None:
        self._database.execute("REPLACE INTO facts VALUES ('declarations', ?)", sealed(declarations))

    # Lanes

    def lane(self, tenant: str | None) -> Lane:
        """Return a tenant's lane. A new one is stored only if it is changed."""
        if tenant not in self._lanes:
            lane = self._database.record(Lane, "lanes WHERE lane = ?", _json(tenant)) or Lane(tenant)
            self._lanes[tenant], self._as_read[tenant] = lane, sealed(lane)
        return self._lanes[tenant]

    def stored_lanes(self) -> list[Lane]:
        return sorted(self._database.records(Lane, "lanes"), key=lambda lane: lane.tenant or "")

    def remove_lane(self, lane: Lane) -> None:
        del self._lanes[lane.tenant]
        self._database.execute("DELETE FROM lanes WHERE lane = ?", _json(lane.tenant))

    def check_counts(self) -> None:
        for lane in self.stored_lanes():
            sql = "SELECT count(*) FROM groups WHERE lane = ? AND source = ? AND fate = 'waiting'"
            for source in lane.counts:
                if self._database.value(sql, _json(lane.tenant), source) != lane.count(source, "waiting").groups:
                    raise damaged(self._database.path, "its waiting groups are not those that it has counted")

    # Keys and scores

    def contents_of_keys(self, keys: Sequence[str]) -> dict[str, str]:
        """Return the content of each key that is known."""
        pairs = self._database.value(
            f"SELECT json_group_object(key, content) FROM keys WHERE key {_AMONG}", _json(keys)
        )
        try:
            return msgspec.json.decode(pairs, type=dict[str, str])
        except ValueError as error:
            raise damaged(self._database.path, str(error)) from None

    def add_keys(self, contents: dict[str, str]) -> None:
        self._replace_rows("keys", list(contents.items()))

    def score_of(self, rollout: str) -> LateScore | None:
        return self._database.record(LateScore, "scores WHERE rollout = ?", rollout)

    def save_score(self, rollout: str, score: LateScore) -> None:
        self._database.execute("REPLACE INTO scores VALUES (?, ?)", rollout, sealed(score))

    # Files

    def add_file(self, file: PutFile) -> None:
        self._database.execute("INSERT INTO files (number, record) VALUES (?, ?)", file.number, sealed(file))
        self.new_files.append(file.name)

    def finish_file(self, file: PutFile, open_groups: Collection[int]) -> None:
        """Store a file's labels, and which open groups need it. `add_groups` notes which complete groups do."""
        columns = (min(open_groups, default=None), max(open_groups, default=None), sealed(file), file.number)
        self._database.execute("UPDATE files SET first_open = ?, last_open = ?, record = ? WHERE number = ?", *columns)

    def all_files(self) -> list[PutFile]:
        return self._database.records(PutFile, "files")

    def files_of(self, groups: Iterable[Group]) -> dict[int, PutFile]:
        numbers = _file_numbers(groups)
        files = {
            file.number: file
            for file in self._database.records(PutFile, f"files WHERE number {_AMONG}", _json(numbers))
        }
        if sorted(files) != numbers:
            raise damaged(self._database.path, "it lacks a file that a group needs")
        return files

    def uncopied_files(self) -> list[tuple[int, int]]:
        """Return the first group and the unpacked bytes of each file that the dataset needs, by that group."""
        pairs = self._database.value(
            "SELECT json_group_array(json_array(first_group, json_extract(substr(record, 17), '$.unpacked_bytes'))) "
            "FROM files WHERE last_group >= ?",
            self.counts.copied_groups,
        )
        try:
            return sorted(msgspec.json.decode(pairs, type=list[tuple[int, int]]))
        except ValueError as error:
            raise damaged(self._database.path, str(error)) from None

    def forget_unneeded_files(self, first_group: int) -> None:
        """Forget the files that no open group, waiting group, held step or copy to the dataset needs.

        Only those of the groups from `first_group` on are looked at.
        """
        self._store_open_groups()
        files = self._database.records(PutFile, _UNNEEDED_FILES, first_group, self.counts.copied_groups)
        if files:
            self._database.execute(f"DELETE FROM files WHERE number {_AMONG}", _json([file.number for file in files]))
            self.unneeded_files += [file.name for file in files]

    # Open groups

    def open_group(self, number: int) -> OpenGroup | None:
        return self._unsaved.get(number) or self._database.record(OpenGroup, "open_groups WHERE number = ?", number)

    def open_group_at(self, address: str) -> OpenGroup | None:
        if address not in self._by_address:
            self.look_up_addresses([address])
        group = self._by_address[address]
        return group if group is not None and group.address == address else None

    def look_up_addresses(self, addresses: Sequence[str]) -> None:
        """Read at once what `open_group_at` will be asked for."""
        groups = self._open_groups(f"address {_AMONG}", _json(addresses))
        self._by_address |= dict.fromkeys(addresses) | {group.address: group for group in groups if group.address}

    def groups_opened_by(self, moment: float) -> list[OpenGroup]:
        return self._open_groups("opened_at <= ? ORDER BY number", moment)

    def open_groups_of(self, lane: Lane) -> list[OpenGroup]:
        return self._open_groups("lane = ? ORDER BY number", _json(lane.tenant))

    def _open_groups(self, condition: str, parameter: object) -> list[OpenGroup]:
        self._store_open_groups()
        return self._database.records(OpenGroup, f"open_groups WHERE {condition}", parameter)

    def save_open_group(self, group: OpenGroup) -> None:
        self._unsaved[group.number] = group
        if group.address is not None:
            self._by_address[group.address] = group

    def _store_open_groups(self) -> None:
        rows = [
            (group.number, _json(group.tenant), group.address, group.opened_at, sealed(group))
            for group in self._unsaved.values()
        ]
        self._replace_rows("open_groups", rows)
        self._unsaved.clear()

    def remove_open_group(self, group: OpenGroup) -> None:
        self._unsaved.pop(group.number, None)
        if group.address is not None:
            self._by_address[group.address] = None
        self._database.execute("DELETE FROM open_groups WHERE number = ?", group.number)
        samples = sum(len(member.rows) for member in group.members)
        self.lane(group.tenant).add(group.source, "assembling", -1, -len(group.members), -samples)

    # Groups

    def add_groups(self, lane: Lane, groups: Sequence[Group], fate: Fate) -> None:
        """Number and store some groups, whose files have been added."""
        first = self.counts.groups
        for number, group in enumerate(groups, first):
            group.number = number
        self.counts.groups += len(groups)
        for source, run in groupby(groups, attrgetter("source")):
            own = list(run)
            columns = (own[0].number, _json(lane.tenant), source, fate, _json(list(map(sealed, own))))
            self._database.execute(
                "INSERT INTO groups SELECT ? + key, ?, ?, ?, NULL, value FROM json_each(?)", *columns
            )
        self._database.execute(
            f"UPDATE files SET first_group = coalesce(first_group, ?), last_group = ? WHERE number {_AMONG}",
            first,
            self.counts.groups - 1,
            _json(_file_numbers(groups)),
        )
        _count(lane, groups, None, fate)

    def move(self, lane: Lane, groups: Sequence[Group], old: Fate, new: Fate, step: FormedStep | None = None) -> None:
        """Give some groups a new fate, in `step` or in none."""
        if groups:
            numbers = _json([group.number for group in groups])
            self._database.execute(
                f"UPDATE groups SET fate = ?, step = ? WHERE number {_AMONG}", new, step and step.serial, numbers
            )
            _count(lane, groups, old, new)
            if "waiting" in (old, new):
                lane.revision += 1

    def groups(self, numbers: Sequence[int]) -> list[Group]:
        """Return the groups with some ascending numbers."""
        groups = self._sorted_groups(f"groups WHERE number {_AMONG}", _json(numbers))
        if [group.number for group in groups] != list(numbers):
            raise damaged(self._database.path, "it lacks a group that it names")
        return groups

    def groups_between(self, first: int, stop: int) -> list[Group]:
        groups = self._sorted_groups("groups WHERE number >= ? AND number < ?", first, stop)
        if not groups or len(groups) != stop - first:
            raise damaged(self._database.path, "it lacks a group that it has counted")
        return groups

    def waiting_groups(self, lane: Lane, source: str, after: int = -1, limit: int = -1) -> list[Group]:
        selection = "groups WHERE lane = ? AND source = ? AND fate = 'waiting' AND number > ? ORDER BY number LIMIT ?"
        return self._sorted_groups(selection, _json(lane.tenant), source, after, limit)

    def _sorted_groups(self, selection: str, *parameters: object) -> list[Group]:
        return sorted(self._database.records(Group, selection, *parameters), key=attrgetter("number"))

    def fates(self, first: int, stop: int) -> list[tuple[str, int | None]]:
        """Return the fate of each group in a range, and the number of the step that took it."""
        rows = self._database.execute(
            "SELECT coalesce(CAST(fate AS TEXT), 'unknown'), CAST(steps.number AS INTEGER) FROM groups "
            "LEFT JOIN steps ON step = serial AND fate IN ('held', 'trained') "
            "WHERE groups.number >= ? AND groups.number < ? ORDER BY groups.number",
            first,
            stop,
        )
        return [(fate.decode(errors="replace"), step) for fate, step in rows]

    def has_evaluation_groups(self) -> bool:
        return bool(self._database.value("SELECT 1 FROM groups WHERE fate = 'evaluation' LIMIT 1"))

    def log_groups(self, lane: Lane, serial: int) -> list[int]:
        """Give a step the evaluation groups and the passed-over groups that none has reported yet, and return them."""
        numbers = self._database.value(
            f"SELECT json_group_array(number) FROM groups WHERE {_UNLOGGED}", _json(lane.tenant)
        )
        self._database.execute(f"UPDATE groups SET step = ? WHERE number {_AMONG}", serial, numbers.decode())
        return sorted(msgspec.json.decode(numbers))

    def logged_groups(self, step: FormedStep, fate: Fate) -> list[Group]:
        return self._sorted_groups(f"groups WHERE number {_AMONG} AND +fate = ?", _json(step.logged_groups), fate)

    # Steps

    def held_step(self, lane: Lane, number: int) -> FormedStep | None:
        selection = "steps WHERE lane = ? AND number = ? AND is_held = 1"
        return self._database.record(FormedStep, selection, _json(lane.tenant), number)

    def holds(self, lane: Lane, number: int, step_id: str) -> bool:
        sql = "SELECT 1 FROM steps WHERE lane = ? AND number = ? AND is_held = 1 AND id = ?"
        return bool(self._database.value(sql, _json(lane.tenant), number, step_id))

    def held_steps(self, lane: Lane, up_to: int = 2**63 - 1) -> list[FormedStep]:
        selection = "steps WHERE lane = ? AND number <= ? AND is_held = 1 ORDER BY number DESC"
        return self._database.records(FormedStep, selection, _json(lane.tenant), up_to)

    def newest_held_step(self, lane: Lane) -> int | None:
        sql = "SELECT CAST(max(number) AS INTEGER) FROM steps WHERE lane = ? AND is_held = 1"
        newest: int | None = self._database.value(sql, _json(lane.tenant))
        return newest

    def steps_numbered(self, number: int) -> list[FormedStep]:
        """Return the step with this number, held or released, of each lane's latest run that had one."""
        return self._database.records(
            FormedStep, "steps WHERE serial IN (SELECT max(serial) FROM steps WHERE number = ? GROUP BY lane)", number
        )

    def save_step(self, step: FormedStep) -> None:
        columns = (step.serial, _json(step.tenant), step.staleness.step, step.id, sealed(step))
        self._database.execute("REPLACE INTO steps VALUES (?, ?, ?, ?, 1, ?, NULL)", *columns)

    def release_step(self, lane: Lane, step: FormedStep) -> None:
        self.move(lane, self.groups(step.groups), "held", "trained", step)
        self._database.execute("UPDATE steps SET is_held = 0 WHERE serial = ?", step.serial)
        lane.held_steps -= 1

    def undo_step(self, lane: Lane, step: FormedStep) -> None:
        """Let its groups wait again, in their old places."""
        self.move(lane, self.groups(step.groups), "held", "waiting")
        self._database.execute(f"UPDATE groups SET step = NULL WHERE number {_AMONG}", _json(step.logged_groups))
        self._database.execute("DELETE FROM steps WHERE serial = ?", step.serial)
        lane.steps -= 1
        lane.held_steps -= 1
        lane.credit = step.credit_before

    def save_advantages(self, step: FormedStep, content: memoryview) -> None:
        self._database.execute("UPDATE steps SET advantages = ? WHERE serial = ?", content, step.serial)

    def advantages_of(self, step: FormedStep) -> bytes | None:
        content: bytes | None = self._database.value("SELECT advantages FROM steps WHERE serial = ?", step.serial)
        return content

    # The dataset

    def copies(self) -> list[DatasetCopy]:
        return self._database.records(DatasetCopy, "copies ORDER BY first_group")

    def unfinished_copy(self) -> DatasetCopy | None:
        return self._database.record(DatasetCopy, "copies WHERE first_group = ?", self.counts.copied_groups)

    def save_copy(self, copy: DatasetCopy) -> None:
        self._database.execute("REPLACE INTO copies VALUES (?, ?)", copy.first_group, sealed(copy))

    def remove_copy(self, copy: DatasetCopy) -> None:
        self._database.execute("DELETE FROM copies WHERE first_group = ?", copy.first_group)


def _file_numbers(groups: Iterable[Group]) -> list[int]:
    return sorted({member.file for group in groups for member in group.members})


def _count(lane: Lane, groups: Iterable[Group], old: Fate | None, new: Fate) -> None:
    by_source = defaultdict(list)
    for group in groups:
        by_source[group.source].append(group)
    for source, own in by_source.items():
        sizes = [len(member.rows) for group in own for member in group.members]
        lane.add(source, new, len(own), len(sizes), sum(sizes))
        if old is not None:
            lane.add(source, old, -len(own), -len(sizes), -sum(sizes))
