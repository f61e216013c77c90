"""The records that samples were made from. They lie beside the samples, and are read only when they are asked for."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from datastream.sample.ids import Numbers

KEY = np.dtype([("record_id", np.uint64), ("piece", np.int32)])
"""What splits and selections need of a record. The id 0 stands for one that is not known."""
_RECORDS_AT_ONCE = 4096


class SourceRecord(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What one sample was made from."""

    record_id: Annotated[int, msgspec.Meta(ge=0)] | None
    """The `record_hash` of the record's text. Without it, a sample's id is the hash of its tokens."""
    content: bytes | None
    """The conversation or the document, as JSON."""
    file: str | None
    line: int | None
    piece: int = 0
    """Numbers the consecutive samples that one conversation or document became."""
    weight: float = 1.0
    """The factor by which selections have multiplied the sample's loss weights."""

    @property
    def place(self) -> str | None:
        """The file and the line, as a message names them."""
        if self.line is None:
            return self.file
        return f"record {self.line}" if self.file is None else f"{self.file}, line {self.line}"


def record_hash(content: bytes | memoryview) -> int:
    return xxh3_64_intdigest(content) or 1


def tokens_hash(tokens: NDArray[np.int32], image_digests: Iterable[bytes]) -> int:
    """Return the record id of a sample that was made from tokens."""
    return record_hash(b"".join([tokens.data, *image_digests]))


def by_value(numbers: Numbers) -> Iterator[tuple[int, Numbers]]:
    """Yield each distinct number, with the places that have it."""
    # [7 3 7]  ->  3, [1]   7, [0 2]
    if len(numbers) and numbers.min() == numbers.max():
        yield int(numbers[0]), np.arange(len(numbers))
        return
    order = np.argsort(numbers, kind="stable")
    starts = [0, *(np.flatnonzero(np.diff(numbers[order])) + 1).tolist()] if len(order) else []
    for start, stop in pairwise([*starts, len(order)]):
        yield int(numbers[order[start]]), order[start:stop]


class RecordStore(ABC):
    """Holds a record for each of some numbered samples."""

    has_details = True
    """Whether `read` can give more than `keys`."""
    is_at_hand = True
    """Whether `read` needs no download."""

    @abstractmethod
    def keys(self, numbers: Numbers) -> NDArray[Any]: ...

    @abstractmethod
    def read(self, numbers: Numbers) -> list[SourceRecord | None]: ...


def bare_records(keys: NDArray[Any]) -> list[SourceRecord | None]:
    """Return the records of which only the keys are known."""
    return [SourceRecord(hashed, None, None, None, piece) if hashed else None for hashed, piece in keys.tolist()]


class _HeldKeys(RecordStore):
    has_details = False

    def __init__(self, keys: NDArray[Any]) -> None:
        self._keys = keys

    def keys(self, numbers: Numbers) -> NDArray[Any]:
        return self._keys[numbers]

    def read(self, numbers: Numbers) -> list[SourceRecord | None]:
        return bare_records(self._keys[numbers])


class _HeldRecords(RecordStore):
    def __init__(self, records: Sequence[SourceRecord | None]) -> None:
        self._records = records

    def keys(self, numbers: Numbers) -> NDArray[Any]:
        records = self.read(numbers)
        return np.array([(record.record_id or 0, record.piece) if record else (0, 0) for record in records], KEY)

    def read(self, numbers: Numbers) -> list[SourceRecord | None]:
        return [self._records[number] for number in numbers.tolist()]


class WithoutContent(RecordStore):
    """The records of samples whose masks or weights were changed, which converting the text again would undo."""

    def __init__(self, store: RecordStore) -> None:
        self._store: RecordStore = store._store if isinstance(store, WithoutContent) else store
        self.has_details, self.is_at_hand = store.has_details, store.is_at_hand

    def keys(self, numbers: Numbers) -> NDArray[Any]:
        return self._store.keys(numbers)

    def read(self, numbers: Numbers) -> list[SourceRecord | None]:
        return [record and msgspec.structs.replace(record, content=None) for record in self._store.read(numbers)]


class RecordRefs(NamedTuple):
    """Where the records of some samples are: each one's place in `stores`, or -1 for none, and its number there."""

    stores: tuple[RecordStore, ...]
    store: Numbers
    number: Numbers

    @classmethod
    def none(cls, count: int) -> "RecordRefs":
        nowhere = np.broadcast_to(np.int64(-1), count)
        return cls((), nowhere, nowhere)

    @classmethod
    def within(cls, store: RecordStore, numbers: Numbers) -> "RecordRefs":
        return cls((store,), np.broadcast_to(np.int64(0), len(numbers)), numbers)

    @classmethod
    def holding(cls, records: Sequence[SourceRecord | None]) -> "RecordRefs":
        return cls.within(_HeldRecords(records), np.arange(len(records))) if any(records) else cls.none(len(records))

    @classmethod
    def joined(cls, count: int, parts: Iterable[tuple[Numbers, "RecordRefs"]]) -> "RecordRefs":
        """Join parts, each of which comes with the places of its samples."""
        stores: list[RecordStore] = []
        store, number = np.full(count, -1), np.zeros(count, np.int64)
        for places, part in parts:
            store[places] = np.where(part.store < 0, -1, part.store + len(stores))
            number[places] = part.number
            stores += part.stores
        return cls(tuple(stores), store, number)

    @property
    def has_details(self) -> bool:
        return any(store.has_details for store in self.stores)

    def take(self, indices: Numbers) -> "RecordRefs":
        return RecordRefs(self.stores, self.store[indices], self.number[indices])

    def without_content(self) -> "RecordRefs":
        return self._replace(stores=tuple(map(WithoutContent, self.stores)))

    def keys(self) -> NDArray[Any]:
        keys = np.zeros(len(self.store), KEY)
        for store, places in self._by_store():
            if len(places) == len(keys):
                return store.keys(self.number)
            keys[places] = store.keys(self.number[places])
        return keys

    def read(self) -> list[SourceRecord | None]:
        records: list[SourceRecord | None] = [None] * len(self.store)
        for store, places in self._by_store():
            for place, record in zip(places.tolist(), store.read(self.number[places]), strict=True):
                records[place] = record
        return records

    def each(self) -> Iterator[SourceRecord | None]:
        """Yield what `read` returns, and hold only a part of it in memory."""
        for start in range(0, len(self.store), _RECORDS_AT_ONCE):
            yield from self.take(np.arange(start, min(start + _RECORDS_AT_ONCE, len(self.store)))).read()

    def _by_store(self) -> Iterator[tuple[RecordStore, Numbers]]:
        if self.stores:
            yield from ((self.stores[store], places) for store, places in by_value(self.store) if store >= 0)

    def detached(self) -> "RecordRefs":
        """Return a copy that needs no dataset, to pickle. Of records that are not at hand, it has only the keys."""
        if not self.stores:
            return self
        if self.has_details and all(store.is_at_hand for store in self.stores):
            return self.holding(self.read())
        return self.within(_HeldKeys(self.keys()), np.arange(len(self.store)))
