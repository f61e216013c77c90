"""The files that keep a dataset's records: the keys of each write, and the compressed records of each shard."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datastream.errors import SampleError
from datastream.sample.ids import Numbers
from datastream.sample.source_records import KEY, RecordRefs, RecordStore, SourceRecord, bare_records, by_value
from datastream.store.checksums import CheckedFiles
from datastream.store.ipc import deserialize
from datastream.store.manifest import FileEntry, damaged, starts_of

KEYS_SCHEMA = pa.schema([pa.field("record_id", pa.uint64(), False), pa.field("piece", pa.int32(), False)])
RECORDS_SCHEMA = pa.schema(
    [
        pa.field("samples", pa.int32(), False),
        pa.field("bytes", pa.int32(), False),
        pa.field("data", pa.large_binary(), False),
    ]
)
MAX_BLOCK_BYTES = 1 << 29
_BLOCK_BYTES = 512 << 10
_ROW_BYTES = 32
_AS_BEFORE = b""
_ZSTD = pa.Codec("zstd", 1)

_Block = list[SourceRecord | None]
_decode_block = msgspec.msgpack.Decoder(_Block).decode


def keys_batch(keys: NDArray[Any]) -> pa.RecordBatch:
    return pa.record_batch([np.ascontiguousarray(keys[name]) for name in KEYS_SCHEMA.names], KEYS_SCHEMA)


def records_batch(refs: RecordRefs) -> pa.RecordBatch | None:
    """Return the records of one shard as compressed blocks, or None if their keys say all that is known."""
    if not any(record and (record.content or record.place) for record in refs.each()):
        return None
    counts, sizes, blocks = [], [], []
    for block in _cut_blocks(refs.each()):
        packed = msgspec.msgpack.encode(block)
        if len(packed) > MAX_BLOCK_BYTES:
            raise SampleError(f"a record takes {len(packed)} bytes, but the limit is {MAX_BLOCK_BYTES}. Split it.")
        counts.append(len(block))
        sizes.append(len(packed))
        blocks.append(_ZSTD.compress(packed, asbytes=True))
    return pa.record_batch([counts, sizes, blocks], RECORDS_SCHEMA)


def _cut_blocks(records: Iterable[SourceRecord | None]) -> Iterator[_Block]:
    """Consecutive samples with the same content are in one block, which has that content once."""
    block: _Block = []
    size, before = 0, None
    for record in records:
        content = record.content if record else None
        if record and content and content == before:
            block.append(msgspec.structs.replace(record, content=_AS_BEFORE))
            continue
        if size >= _BLOCK_BYTES:
            yield block
            block, size = [], 0
        block.append(record)
        size += _ROW_BYTES + len(content or b"")
        before = content
    yield block


class StoredRecords(RecordStore):
    """The records of a dataset's samples. Reading one takes a block of about half a megabyte apart."""

    def __init__(self, files: CheckedFiles) -> None:
        self._files, self._shards, self._writes = files, files.manifest.shards, files.manifest.index
        self._shard_starts, self._write_starts = starts_of(self._shards), starts_of(self._writes)
        stored = [shard.records for shard in self._shards if shard.records]
        self.has_details = bool(stored)
        self.is_at_hand = all(entry.name in files.held for entry in stored)
        self._last_block: tuple[tuple[str, int], _Block] = ("", 0), []

    def keys(self, numbers: Numbers) -> NDArray[Any]:
        keys = np.zeros(len(numbers), KEY)
        for write, places in by_value(self._write_starts.searchsorted(numbers, "right") - 1):
            entry = self._writes[write].keys
            if entry:
                batch, rows = (
                    self._batch(entry, KEYS_SCHEMA, entry.samples),
                    numbers[places] - self._write_starts[write],
                )
                for name in KEYS_SCHEMA.names:
                    keys[name][places] = batch[name].to_numpy()[rows]
        return keys

    def read(self, numbers: Numbers) -> _Block:
        records: _Block = [None] * len(numbers)
        for shard, places in by_value(self._shard_starts.searchsorted(numbers, "right") - 1):
            entry = self._shards[shard].records
            if entry:
                found = self._read_rows(entry, numbers[places] - self._shard_starts[shard])
            else:
                found = bare_records(self.keys(numbers[places]))
            for place, record in zip(places.tolist(), found, strict=True):
                records[place] = record
        return records

    def _batch(self, entry: FileEntry, schema: pa.Schema, rows: int | None) -> pa.RecordBatch:
        where = self._files.folder.where(entry.name)
        batch = deserialize(self._files.checked(entry), rows, schema, where)
        if any(column.null_count for column in batch.columns):
            raise damaged(where, "it holds a null")
        return batch

    def _read_rows(self, entry: FileEntry, rows: Numbers) -> _Block:
        batch = self._batch(entry, RECORDS_SCHEMA, None)
        starts = np.append(0, batch["samples"].to_numpy().cumsum())
        if starts[-1] != entry.samples or (np.diff(starts) < 1).any():
            raise damaged(self._files.folder.where(entry.name), "its counts of samples are not those of its shard")
        records: _Block = [None] * len(rows)
        for number, places in by_value(starts.searchsorted(rows, "right") - 1):
            key, block = self._last_block
            if key != (entry.name, number):
                block = self._unpacked(batch.slice(number, 1), self._files.folder.where(entry.name))
                self._last_block = (entry.name, number), block
            for place, row in zip(places.tolist(), (rows[places] - starts[number]).tolist(), strict=True):
                records[place] = block[row]
        return records

    @staticmethod
    def _unpacked(row: pa.RecordBatch, where: str) -> _Block:
        try:
            row.validate(full=True)
            size = row["bytes"][0].as_py()
            if not 0 < size <= MAX_BLOCK_BYTES:
                raise ValueError(f"it claims {size} bytes")
            block = _decode_block(_ZSTD.decompress(row["data"][0].as_buffer(), size))
            if len(block) != row["samples"][0].as_py():
                raise ValueError("it has another count of samples")
        except (pa.ArrowException, OSError, ValueError, msgspec.DecodeError) as error:
            raise damaged(where, f"a block of records is not valid ({error})") from None
        before = None
        for place, record in enumerate(block):
            if record and record.content == _AS_BEFORE:
                block[place] = msgspec.structs.replace(record, content=before)
            elif record:
                before = record.content
        return block
