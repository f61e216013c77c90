"""What ids mean. Two rows are of one rollout, or of one group, if they have the same id, scope and tenant.

A scope is a write, a put, a list of samples or a source of a mixture. Rows carry theirs as a number. Where they go
into something that has no place for it, such as wire bytes or a table, `keep_apart` changes the ids that would meet.
"""

from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from datastream.errors import SampleError

ID_COLUMNS = ("rollout_id", "group_id")

Numbers = NDArray[np.int64]


class Grouping(NamedTuple):
    """Each row's rollout and group. Either is named by the number of its first row."""

    rollout: Numbers
    group: Numbers


class Ids:
    """Collects the ids and the tenants of some record batches, and keeps nothing else of them in memory."""

    def __init__(self, batches: Iterable[pa.RecordBatch] = ()) -> None:
        self._ids: dict[str, list[pa.Array]] = {name: [] for name in ID_COLUMNS}
        self._tenants: list[Numbers] = []
        self._tenant_numbers: dict[tuple[str | None, ...], int] = {(None, None): 0}
        for batch in batches:
            self.add(batch)

    def add(self, batch: pa.RecordBatch) -> None:
        for name, arrays in self._ids.items():
            arrays.append(batch[name].cast(pa.large_string()))
        adapters, numbers = batch["adapter"], self._tenant_numbers
        if adapters.null_count == len(adapters):
            self._tenants.append(np.broadcast_to(np.int64(0), len(adapters)))
        else:
            names, _, registrations, _ = adapters.flatten()
            pairs = zip(names.to_pylist(), registrations.to_pylist(), strict=True)
            self._tenants.append(np.array([numbers.setdefault(pair, len(numbers)) for pair in pairs], np.int64))

    def column(self, name: str) -> pa.ChunkedArray:
        return pa.chunked_array(self._ids[name], pa.large_string())

    def spaces(self, scopes: Numbers | None) -> Numbers | None:
        """Return a number for each row's scope and tenant together, or None if all rows have the same."""
        if len(self._tenant_numbers) == 1:
            return scopes
        return np.concatenate(self._tenants) + (0 if scopes is None else scopes * len(self._tenant_numbers))

    def grouping(self, scopes: Numbers | None = None) -> Grouping:
        spaces = self.spaces(scopes)
        return self.grouping_within(spaces, spaces)

    def grouping_within(self, rollout_spaces: Numbers | None, group_spaces: Numbers | None) -> Grouping:
        rollout_ids, group_ids = map(self.column, ID_COLUMNS)
        rollout = _first_with_same_id(rollout_ids, rollout_spaces, np.arange(len(rollout_ids)))
        group = _first_with_same_id(group_ids, group_spaces, rollout)
        grouped = group_ids.is_valid().to_numpy()
        strays = (group != group[rollout]) | (grouped != grouped[rollout])
        if strays.any():
            row = int(strays.argmax())
            earlier = int(rollout[row])
            raise SampleError(
                f"sample {row}: rollout_id {rollout_ids[row].as_py()!r} is in group {group_ids[row].as_py()!r} here, "
                f"but in group {group_ids[earlier].as_py()!r} in sample {earlier}. Give each episode its own id."
            )
        return Grouping(rollout, group)


def _first_with_same_id(ids: pa.ChunkedArray, spaces: Numbers | None, without_id: Numbers) -> Numbers:
    # ids [b None a b b], spaces [0 0 0 0 1], without_id [0 1 2 3 4]  ->  [0 1 2 0 4]
    if ids.null_count == len(ids):
        return without_id
    first = pc.index_in(ids, ids, skip_nulls=True).fill_null(-1).to_numpy()
    has_id = first >= 0
    if spaces is not None:
        pairs = pa.array(spaces * (len(ids) + 1) + first)
        first = pc.index_in(pairs, pairs).to_numpy()
    return np.where(has_id, first, without_id)


def keep_apart(scoped: Iterable[tuple[pa.RecordBatch, Any]], ahead: Ids | None = None) -> Iterator[pa.RecordBatch]:
    """Yield the batches as one scope: an id that an earlier scope has used gets a suffix. It remembers every id.

    Until a second scope has an id, none becomes a Python object.

    Args:
        scoped: Each batch with the scope of all its rows, which is anything hashable, or with an array of their scopes.
        ahead: The ids of all the batches, if they are known. No suffix then makes one of those.
    """
    # ids [a a b a], scopes [0 0 1 1]  ->  [a a b a#2]
    remaining, seen = iter(scoped), set[Hashable]()
    earlier: list[tuple[pa.RecordBatch, Any]] = []
    for batch, scope in remaining:
        if any(batch[name].null_count < len(batch) for name in ID_COLUMNS):
            own = np.unique(scope).tolist() if isinstance(scope, np.ndarray) else [scope]
            seen.update(own)
            if len(seen) > 1:
                yield from islice(_renamed(chain(earlier, [(batch, scope)], remaining), ahead), len(earlier), None)
                return
            ids = batch.select(ID_COLUMNS).take(np.arange(len(batch)))  # a copy, as a view could keep the tokens
            earlier.append((ids, own[0]))
        yield batch


def _renamed(scoped: Iterable[tuple[pa.RecordBatch, Any]], ahead: Ids | None) -> Iterator[pa.RecordBatch]:
    namers = {name: _Namer(pc.unique(ahead.column(name)).to_pylist() if ahead else ()) for name in ID_COLUMNS}
    for batch, scope in scoped:
        scopes = scope.tolist() if isinstance(scope, np.ndarray) else [scope] * len(batch)
        for column, namer in namers.items():
            if batch[column].null_count == len(batch):
                continue
            old = batch[column].to_pylist()
            new = list(map(namer.name, old, scopes))
            if new != old:
                place = batch.schema.get_field_index(column)
                batch = batch.set_column(place, batch.schema.field(place), pa.array(new, pa.string()))
        yield batch


class _Namer:
    def __init__(self, reserved: Iterable[str]) -> None:
        self._reserved = set(reserved)
        self._names: dict[tuple[str, Hashable], str] = {}
        self._last_suffix: dict[str, int] = {}  # of every name that is given out

    def name(self, given: str | None, scope: Hashable) -> str | None:
        if given is None:
            return None
        name = self._names.get((given, scope))
        if name is None:
            name = given
            while name in self._last_suffix or (name != given and name in self._reserved):
                self._last_suffix[given] += 1
                name = f"{given}#{self._last_suffix[given]}"
            self._names[given, scope], self._last_suffix[name] = name, 1
        return name
