"""Reading tables as records: Parquet and Arrow files, and data in memory, which gives what its file would."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from datastream.convert.read.copies import export_records, holds_samples, provenance_of
from datastream.convert.read.records import MAX_RECORD_BYTES, Provenance, Record, too_large
from datastream.convert.read.shapes.conversations import holds_messages
from datastream.errors import ConvertError, FormatError
from datastream.sample.encode import MAX_SAMPLE_BYTES
from datastream.sample.origin import NO_FACTS
from datastream.sample.samples import SampleSequence
from datastream.store.importing.hf import hf_facts
from datastream.store.importing.importer import WEIGHT_COLUMNS

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARRO", b"\xff\xff\xff\xff"
ROWS_AT_ONCE = 256
_VALUES_AT_ONCE = 1 << 20
_BYTES_AT_ONCE = 16 << 20
# In these a NaN may be the result of a failed calculation, so it is refused and not taken for an empty cell.
_NUMBERS = (*WEIGHT_COLUMNS, "reward")
_IDS = ("group_id", "group", "rollout_id")


def table_records(file: BinaryIO, name: str, magic: bytes) -> Iterator[Record]:
    schema, batches = _open(file, magic)
    if holds_samples(schema):
        yield from export_records(schema, batches, name, provenance_of(schema, name))
        return
    provenance = provenance_of(schema, name)
    for number, row in enumerate(table_rows(batches), 1):
        yield Record.of(f"{name}, row {number}", row)._replace(provenance=provenance)


def _open(file: BinaryIO, magic: bytes) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    if magic == PARQUET:
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        return parquet.schema_arrow, _parquet_batches(file, parquet)
    if magic == ARROW_FILE:
        reader = pa.ipc.open_file(file)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    reader = pa.ipc.open_stream(file)
    return reader.schema, reader


def _parquet_batches(file: BinaryIO, parquet: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    """Read fewer rows at once where they are large, as those with a wide channel or an image are."""
    # Parquet stores a text that repeats only once. This reader leaves it so, which shows how large a row can get.
    leaves = map(parquet.schema.column, range(parquet.metadata.num_columns))
    texts = [leaf.path for leaf in leaves if leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type != "JSON"]
    options = {"buffer_size": 1 << 20, "pre_buffer": False}
    packed = pq.ParquetFile(file, metadata=parquet.metadata, read_dictionary=texts, **options)
    limit = MAX_SAMPLE_BYTES if holds_samples(parquet.schema_arrow) else 4 * MAX_RECORD_BYTES
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        row_bytes = group.total_byte_size // max(group.num_rows, 1)
        if row_bytes > limit:
            raise FormatError(too_large())
        # `column` aborts the process on damaged metadata, of which reading a row raises an error.
        first = next(packed.iter_batches(1, [number], use_threads=False), None)
        if first is None:
            continue
        columns = [group.column(column) for column in range(group.num_columns)]
        values = [-(-column.num_values // max(group.num_rows, 1)) for column in columns]
        entries = (_longest_entry(leaf) for column in first.columns for leaf in _leaves(column))
        row_bytes += sum(count * longest for count, longest in zip(values, entries, strict=False))
        rows = max(min(_VALUES_AT_ONCE // max(sum(values), 1), _BYTES_AT_ONCE // (row_bytes + 1), ROWS_AT_ONCE), 1)
        yield from (packed if row_bytes > limit else parquet).iter_batches(rows, [number], use_threads=False)


def _leaves(array: pa.Array) -> Iterator[pa.Array]:
    if isinstance(array, pa.ExtensionArray):
        yield from _leaves(array.storage)
    elif isinstance(array, pa.StructArray):
        for child in array.flatten():
            yield from _leaves(child)
    elif isinstance(array, pa.MapArray):
        yield from _leaves(array.values)
    elif array.type.num_fields and hasattr(array, "flatten"):
        yield from _leaves(array.flatten())
    else:
        yield array


def _entry_sizes(leaf: pa.Array) -> pa.Array | None:
    """Return the bytes of each text in a column's dictionary, or None if it has no such thing."""
    if not isinstance(leaf, pa.DictionaryArray) or pa.types.is_primitive(leaf.dictionary.type):
        return None
    return pc.binary_length(leaf.dictionary.cast(pa.large_binary()))


def _longest_entry(leaf: pa.Array) -> int:
    sizes = _entry_sizes(leaf)
    return 0 if sizes is None else pc.max(sizes).as_py() or 0


def _repeated_bytes(batch: pa.RecordBatch) -> int:
    """Return the bytes that the texts in dictionaries take once each row has its own copy."""
    leaves = [(leaf, _entry_sizes(leaf)) for column in batch.columns for leaf in _leaves(column)]
    return sum(pc.sum(sizes.take(leaf.indices)).as_py() or 0 for leaf, sizes in leaves if sizes is not None)


def table_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        if len(set(batch.schema.names)) < batch.num_columns:
            raise ConvertError(f"two of the columns {batch.schema.names!r:.200} have the same name. Rename one.")
        for start in range(0, len(batch), ROWS_AT_ONCE):
            some = batch[start : start + ROWS_AT_ONCE]
            some.validate(full=True)
            yield from _rows(some)


def _rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    size = _repeated_bytes(batch)
    if size > _BYTES_AT_ONCE and len(batch) > 1:
        yield from _rows(batch[: len(batch) // 2])
        yield from _rows(batch[len(batch) // 2 :])
    elif size > MAX_RECORD_BYTES:
        raise FormatError(too_large())
    else:
        kind = pa.struct(batch.schema)
        yield from (_as_written(row, kind) for row in batch.to_pylist(maps_as_pydicts="strict"))


def _as_written(value: Any, kind: pa.DataType) -> Any:
    """Undo what a schema did to JSON: a struct has the keys of all rows, with null for those that this row lacked."""
    if isinstance(kind, pa.JsonType):
        return msgspec.json.decode(value or "null")
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {
            name: _as_written(item, kind.field(name).type) if not isinstance(item, int | float) else item
            for name, item in value.items()
            if item is not None
        }
    if isinstance(value, dict) and pa.types.is_map(kind):
        return {name: _as_written(item, kind.item_type) for name, item in value.items()}
    if isinstance(value, list) and not pa.types.is_primitive(item_kind := kind.field(0).type):
        return [_as_written(item, item_kind) for item in value]
    return value


def is_table(data: Any) -> bool:
    is_arrow = isinstance(data, SampleSequence) or hasattr(data, "__arrow_c_stream__")
    return is_arrow or _is_instance(data, "datasets", "Dataset", "IterableDataset")


def memory_records(data: Iterable[Any]) -> Iterator[Record]:
    facts = hf_facts(data) if _is_instance(data, "datasets", "Dataset", "IterableDataset") else NO_FACTS
    provenance = None if facts == NO_FACTS else Provenance("", facts.origin, facts.scorers)
    if _is_instance(data, "pandas", "DataFrame"):
        rows = _frame_rows(data)
    elif (batches := _batches(data)) is None:
        rows = map(as_written, data)
    else:
        first = list(islice(batches, 1))
        if first and holds_samples(first[0].schema):
            schema = first[0].schema
            yield from export_records(
                schema, chain(first, batches), "the input", provenance or provenance_of(schema, "")
            )
            return
        rows = table_rows(chain(first, batches))
    for number, row in enumerate(rows):
        yield Record.of(f"record {number}", row)._replace(provenance=provenance, line=number)


def _is_instance(data: Any, library: str, *classes: str) -> bool:
    # Nobody can hold one without having imported the library, which is slow to import.
    return library in sys.modules and isinstance(data, tuple(getattr(sys.modules[library], name) for name in classes))


def _batches(data: Any) -> Iterator[pa.RecordBatch] | None:
    """Return the rows with their schema, if they have one."""
    if _is_instance(data, "datasets", "Dataset") and data.format["type"] != "custom":
        columns = None if data.format["output_all_columns"] else data.format["columns"]
        tables = data.with_format("arrow", columns).iter(ROWS_AT_ONCE)
    elif _is_instance(data, "datasets", "IterableDataset") and data.features:
        tables = data.with_format("arrow").iter(ROWS_AT_ONCE)
    else:
        return iter(pa.RecordBatchReader.from_stream(data)) if hasattr(data, "__arrow_c_stream__") else None
    return (batch for table in tables for batch in table.to_batches())


def _frame_rows(frame: Any) -> Iterator[dict[str, Any]]:
    if not frame.columns.is_unique:
        raise ConvertError(f"two of the columns {list(frame.columns)!r:.200} have the same name. Rename one.")
    # A column of whole numbers turns into floats where a cell is empty.
    columns = [column.convert_dtypes() if column.hasnans else column for _, column in frame.items()]
    cells = [zip(column.astype(object), column.isna(), strict=True) for column in columns]
    for row in zip(*cells, strict=True):
        yield as_written({name: cell for name, (cell, is_empty) in zip(frame, row, strict=True) if not is_empty})


def as_written(record: Any) -> Any:
    """Undo what pandas does to a record.

    An empty cell is NaN, a list that was read from Arrow is an array, and whole numbers beside a gap are floats.
    """
    if holds_messages(record):
        return {"messages": record}
    if not isinstance(record, Mapping):
        return record
    is_from_arrow = any(isinstance(value, np.ndarray) and value.dtype == object for value in record.values())
    return {
        name: _without_gaps(value) if is_from_arrow or name in _IDS else value
        for name, value in record.items()
        if not (isinstance(value, float) and math.isnan(value)) or str(name).strip().lower() in _NUMBERS
    }


def _without_gaps(value: Any) -> Any:
    """An Arrow struct has the keys of all rows, with null for those that this row lacked."""
    if isinstance(value, dict):
        return {name: _without_gaps(item) for name, item in value.items() if item is not None}
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return list(map(_without_gaps, value)) if isinstance(value, np.ndarray) and value.dtype == object else value
