"""The table that an expression sees. It has a row for each sample, and only the columns that the expression names."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datastream.select.files import columns_of
from datastream.store.subset import Subset

_STORED = ("reward", "status", "group_id", "rollout_id", "weight_versions", "adapter", "metadata")
_COLUMNS = ("length", "targets", "images", *_STORED, "sample_number", "group_number", "input_number")
_KEY_QUERIES = {
    "reward": ("list_transform(reward_parts, lambda part: part.name)", "reward_parts"),
    "metadata": ("json_keys(metadata)", "metadata"),
}
_LISTED_KEYS = 40
_ROWS_AT_ONCE = 1 << 17


class Facts:
    """Collects columns as an expression's names are resolved. A key of the metadata gets the type of its values."""

    def __init__(self, engine: Any, samples: Subset) -> None:
        self._engine, self._samples = engine, samples
        self._columns: dict[str, Any] = {"place": np.arange(len(samples))}
        self._keys: dict[tuple[str, str], str | None] = {}
        self._listed: dict[str, pa.Array] = {}

    def __len__(self) -> int:
        return len(self._samples)

    def table(self) -> pa.Table:
        return pa.table(self._columns)

    def resolve(self, names: list[str]) -> list[str]:
        """Return the parts of a dotted name as the table spells them. An unknown name is left for DuckDB to refuse."""
        # metadata.a.b  ->  "metadata.a #1".b      a  ->  "metadata.a #1"      s.length  ->  s.length
        for skipped in range(min(len(names), 2)):  # the first part may name a table
            table, (first, *rest) = names[:skipped], names[skipped:]
            name = first.lower()
            if name in ("metadata", "reward") and rest:
                column = self._key(name, rest[0])
                return names if column is None else [*table, column, *rest[1:]]
            if name in _COLUMNS:
                if name not in self._columns:
                    self._columns[name] = self._column(name)
                return names
            if column := self._key("metadata", first):
                return [*table, column, *rest]
        return names

    def _column(self, name: str) -> Any:
        samples = self._samples
        if name in _STORED:
            return pa.chunked_array([batch[name] for batch in columns_of(samples, name)])
        if name == "images":
            return np.bincount(samples.image_spans().sample, minlength=len(samples))
        if name == "sample_number":
            return samples.numbers
        if name == "input_number":
            return np.cumsum(list(map(len, samples.whole.sources))).searchsorted(samples.numbers, "right")
        # 64 bits, so that a product of lengths does not overflow.
        column = getattr(samples.whole.sample_index, name.removesuffix("_number"))
        return column[samples.numbers].astype(np.int64)

    def _key(self, holder: str, key: str) -> str | None:
        """Add a key of the metadata or a part of the reward, and return its column, or None if no sample has it."""
        if (holder, key) not in self._keys:
            read = self._metadata_values if holder == "metadata" else self._reward_values
            if (values := read(key)) is None:  # as in SQL, the case of a name counts only where it has to
                alike = pc.filter(keys := self._keys_of(holder), pc.equal(pc.utf8_lower(keys), key.lower()))
                values = read(alike[0].as_py()) if len(alike) == 1 else None
            # Numbered, because SQL ignores the case of a name and JSON does not.
            column = self._keys[holder, key] = None if values is None else f"{holder}.{key} #{len(self._keys)}"
            if column:
                self._columns[column] = values
        return self._keys[holder, key]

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
        names = list(_COLUMNS)
        for holder in _KEY_QUERIES:
            found = self._keys_of(holder)
            for key in found[:_LISTED_KEYS].to_pylist():
                names.append(f"{holder}.{key:.60}" if key.isidentifier() else f'{holder}."{key:.60}"')
            names += [f"{len(found) - _LISTED_KEYS:,} more of {holder}"] * (len(found) > _LISTED_KEYS)
        return names


def _widened(shape: Any) -> Any:
    """Whole numbers become signed, so that they can be subtracted. Values of several types become text."""
    if isinstance(shape, dict):
        return {key: _widened(part) for key, part in shape.items()} or "VARCHAR"
    if isinstance(shape, list):
        return list(map(_widened, shape))
    return {"UBIGINT": "DECIMAL(38,0)", "HUGEINT": "DECIMAL(38,0)", "JSON": "VARCHAR", "NULL": "INTEGER"}.get(
        shape, shape
    )


def _blocks(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    block, rows = [], 0
    for batch in batches:
        block.append(batch.replace_schema_metadata())
        if (rows := rows + len(batch)) >= _ROWS_AT_ONCE:
            yield pa.Table.from_batches(block)
            block, rows = [], 0
    if block:
        yield pa.Table.from_batches(block)


def _first_column(relation: Any) -> pa.ChunkedArray:
    return pa.table(relation).column(0)
