"""The table that an expression sees. It has a row for each sample, and only the columns that the expression names."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datastream.errors import ConfigError
from datastream.sample.ids import Numbers
from datastream.sample.source_records import SourceRecord
from datastream.select.files import columns_of
from datastream.select.texts import blocks_of, messages_of, no_records
from datastream.store.subset import Subset

_STORED = ("reward", "status", "group_id", "rollout_id", "weight_versions", "adapter", "metadata")
_COLUMNS = ("length", "targets", "images", *_STORED, "sample_number", "group_number", "input_number")
_TEXTS = ("text", "prompt", "answer")
_OF_RECORDS = (*_TEXTS, "file", "line")
_OF_QUEUES = {"step": pa.int64(), "fate": pa.string(), "source": pa.string()}
_HIDEABLE = (*_OF_RECORDS, "record_id", *_OF_QUEUES)
"""The columns whose bare name a key of the metadata takes. Each is always there as sample.NAME."""
_KEY_QUERIES = {
    "reward": ("list_transform(reward_parts, lambda part: part.name)", "reward_parts"),
    "metadata": ("json_keys(metadata)", "metadata"),
}
_WIDER_TYPES = {"UBIGINT": "DECIMAL(38,0)", "HUGEINT": "DECIMAL(38,0)", "JSON": "VARCHAR", "NULL": "INTEGER"}
_LISTED_KEYS = 40
_ROWS_AT_ONCE = 1 << 17


class SampleTable:
    """Collects columns as an expression's names are resolved. A key of the metadata gets the type of its values."""

    def __init__(self, engine: Any, samples: Subset, group: Numbers) -> None:
        self._engine, self._samples, self._group = engine, samples, group
        self._columns: dict[str, Any] = {"place": np.arange(len(samples))}
        self._of_records: set[str] = set()
        self._keys: dict[tuple[str, str], str | None] = {}
        self._listed: dict[str, pa.Array] = {}

    def __len__(self) -> int:
        return len(self._samples)

    def parts(self) -> Iterator[pa.Table]:
        """Yield the table in parts, each of which reads its own records."""
        table = pa.table(self._columns)
        if not self._of_records:
            yield table
            return
        for block in blocks_of(self._samples):
            part = table[block.start : block.stop]
            records = self._samples.records(np.arange(block.start, block.stop))
            for name, column in self._record_columns(records, block).items():
                part = part.append_column(name, column)
            yield part

    def _record_columns(self, records: list[SourceRecord | None], block: range) -> dict[str, pa.Array]:
        columns = {}
        for name, kind in (("file", pa.string()), ("line", pa.int64())):
            if name in self._of_records:
                columns[name] = pa.array([record and getattr(record, name) for record in records], kind)
        wanted = [name for name in _TEXTS if name in self._of_records]
        for name in wanted:
            # The pieces of a long document all have its whole text, which is therefore kept once.
            texts, numbers, before = list[str](), [], None
            for number, record in zip(block, records, strict=True):
                if record is None or record.content is None:
                    raise no_records(f"the column {name}", self._samples.numbers[number])
                if record.content is not before:
                    texts.append(_text(name, record))
                    before = record.content
                numbers.append(len(texts) - 1)
            values = pa.array(texts, pa.large_string())
            columns[name] = values if len(texts) == len(block) else pa.DictionaryArray.from_arrays(numbers, values)
        return columns

    def resolve(self, names: list[str]) -> list[str]:
        """Return the parts of a dotted name as the table spells them. An unknown name is left for DuckDB to refuse."""
        # metadata.a.b  ->  "metadata.a #1".b      a  ->  "metadata.a #1"      s.sample.text  ->  s.text
        for skipped in range(min(len(names), 2)):  # the first part may name a table
            table, (first, *rest) = names[:skipped], names[skipped:]
            name = first.lower()
            if name == "sample" and rest and rest[0].lower() in (*_COLUMNS, *_HIDEABLE):
                self._add(rest[0].lower())
                return [*table, *rest]
            if name in ("metadata", "reward") and rest:
                column = self._key(name, rest[0])
                return names if column is None else [*table, column, *rest[1:]]
            column = None if name in _COLUMNS else self._key("metadata", first)
            if column:
                return [*table, column, *rest]
            if name in (*_COLUMNS, *_HIDEABLE):
                self._add(name)
                return names
        return names

    def _add(self, name: str) -> None:
        if name in _OF_RECORDS:
            self._of_records.add(name)
        elif name not in self._columns:
            self._columns[name] = self._column(name)

    def _column(self, name: str) -> Any:
        samples = self._samples
        if name in _STORED:
            return pa.chunked_array([batch[name] for batch in columns_of(samples, name)])
        if name in _OF_QUEUES:
            return self._queue_column(name)
        if name == "images":
            return np.bincount(samples.image_spans().sample, minlength=len(samples))
        if name == "record_id":
            return pa.array([f"{value:016x}" for value in samples.record_ids(np.arange(len(samples))).tolist()])
        if name == "sample_number":
            return samples.numbers
        if name == "group_number":
            return self._group
        if name == "input_number":
            return np.cumsum(list(map(len, samples.whole.sources))).searchsorted(samples.numbers, "right")
        # 64 bits, so that a product of lengths does not overflow.
        return getattr(samples.sample_index, name).astype(np.int64)

    def _queue_column(self, name: str) -> pa.Array:
        from datastream.wire.history import history_columns  # the queue takes a while to import

        parts, is_known = [], False
        for source in self._samples.whole.sources:
            history = history_columns(source.datasets[0]) if source.location else None
            is_known |= history is not None
            parts.append(history[name] if history else pa.nulls(len(source), _OF_QUEUES[name]))
        if not is_known:
            raise ConfigError(f"no sample has {name} in its metadata, and only a queue's folder has such a column.")
        return pa.concat_arrays(parts).take(self._samples.numbers)

    def _key(self, holder: str, key: str) -> str | None:
        """Add a key of the metadata or a part of the reward, and return its column, or None if no sample has it."""
        if (holder, key) in self._keys:
            return self._keys[holder, key]
        if not self._has_any(holder):
            return None
        read = self._metadata_values if holder == "metadata" else self._reward_values
        values = read(key)
        if values is None:  # as in SQL, the case of a name counts only where it has to
            keys = self._keys_of(holder)
            alike = keys.filter(pc.equal(pc.utf8_lower(keys), key.lower()))
            values = read(alike[0].as_py()) if len(alike) == 1 else None
        column = None
        if values is not None:
            column = f"{holder}.{key} #{len(self._keys)}"  # numbered, because SQL ignores case and JSON does not
            self._columns[column] = values
        self._keys[holder, key] = column
        return column

    def _has_any(self, holder: str) -> bool:
        name = _KEY_QUERIES[holder][1]
        return any(batch[name].null_count < len(batch) for batch in columns_of(self._samples, name))

    def _reward_values(self, key: str) -> pa.ChunkedArray | None:
        found = self._query("list_filter(reward_parts, lambda part: part.name = $1)[1].value", "reward_parts", key)
        return None if found.null_count == len(found) else found

    def _metadata_values(self, key: str) -> pa.ChunkedArray | None:
        path = '$."' + key.replace("\\", "\\\\").replace('"', '\\"') + '"'
        texts = self._query("CAST(json_extract(metadata, $1) AS VARCHAR)", "metadata", path)
        if texts.null_count == len(texts):
            return None
        self._engine.register("texts", pa.table({"text": texts}))
        # One value of each shape is enough to find the type that holds them all.
        [(shape,)] = self._engine.execute(
            "SELECT json_group_structure(CAST(one AS JSON)) "
            "FROM (SELECT first(text) AS one FROM texts GROUP BY json_structure(text))"
        ).fetchall()
        shape = msgspec.json.encode(_widened(msgspec.json.decode(shape))).decode()
        return _first_column(self._engine.sql("SELECT json_transform(text, $1) FROM texts", params=[shape]))

    def _query(self, expression: str, column: str, *parameters: str) -> pa.ChunkedArray:
        """Evaluate an expression of one stored column, a block at a time, so that only its results are kept."""
        results = []
        for block in _blocks(columns_of(self._samples, column)):
            self._engine.register("block", block)
            results.append(_first_column(self._engine.sql(f"SELECT {expression} FROM block", params=parameters)))
        return pa.chunked_array([chunk for result in results for chunk in result.chunks])

    def _keys_of(self, holder: str) -> pa.Array:
        if holder not in self._listed:
            self._listed[holder] = pc.unique(pc.list_flatten(self._query(*_KEY_QUERIES[holder])))
        return self._listed[holder]

    def names(self) -> list[str]:
        names = [*_COLUMNS, *_HIDEABLE]
        for holder in _KEY_QUERIES:
            found = self._keys_of(holder)
            for key in found[:_LISTED_KEYS].to_pylist():
                names.append(f"{holder}.{key:.60}" if key.isidentifier() else f'{holder}."{key:.60}"')
            if len(found) > _LISTED_KEYS:
                names.append(f"{len(found) - _LISTED_KEYS:,} more of {holder}")
        return names


def _text(column: str, record: SourceRecord) -> str:
    messages = messages_of(record) or []
    if column == "text":
        return "\n".join([message.text for message in messages])
    is_answer = column == "answer"
    return "\n".join([message.text for message in messages if message.is_trained == is_answer])


def _widened(shape: Any) -> Any:
    """Whole numbers become signed, so that they can be subtracted. Values of several types become text."""
    if isinstance(shape, dict):
        return {key: _widened(part) for key, part in shape.items()} or "VARCHAR"
    if isinstance(shape, list):
        return list(map(_widened, shape))
    return _WIDER_TYPES.get(shape, shape)


def _blocks(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    block, rows = [], 0
    for batch in batches:
        block.append(batch.replace_schema_metadata())
        rows += len(batch)
        if rows >= _ROWS_AT_ONCE:
            yield pa.Table.from_batches(block)
            block, rows = [], 0
    if block:
        yield pa.Table.from_batches(block)


def _first_column(relation: Any) -> pa.ChunkedArray:
    return pa.table(relation).column(0)
