"""To and from `datasets.Dataset`."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import msgspec
import pyarrow as pa

from datastream.errors import ConfigError, DatastreamWarning, SampleError
from datastream.sample.channel import BUILT_IN, Channel, merge_channels
from datastream.sample.encode import default_records
from datastream.sample.origin import NO_FACTS, Facts, common_facts
from datastream.sample.samples import SampleSequence
from datastream.sample.schema import sample_schema
from datastream.sample.scopes import batches_apart
from datastream.sample.validate import checked_chunk
from datastream.store.importing.importer import BadRow, import_rows
from datastream.store.importing.tokenized import IGNORE_INDEX as IGNORE_INDEX

if TYPE_CHECKING:
    import datasets

_ROWS_AT_ONCE = 1024
# `datasets` keeps a description through `filter`, `map`, `concatenate_datasets` and saving, and drops Arrow's metadata.
_FACTS_MARK = "Made by datastream: "


def is_hf_dataset(data: object) -> bool:
    # Nobody can hold one without having imported the library, which is slow to import.
    library = sys.modules.get("datasets")
    return library is not None and isinstance(data, library.Dataset | library.DatasetDict)


def to_hf(samples: SampleSequence, fingerprint: str) -> "datasets.Dataset":
    import datasets

    if samples.image_processor:
        raise ConfigError(
            "to_hf cannot share images with datasets. Use `datastream export`, and load its Parquet files."
        )
    table = pa.Table.from_batches(batches_apart(samples), samples.schema)
    description = "" if samples.facts == NO_FACTS else _FACTS_MARK + msgspec.json.encode(samples.facts).decode()
    return datasets.Dataset(table, datasets.DatasetInfo(description=description), fingerprint=fingerprint)


def hf_facts(dataset: Any, mixed_templates: bool = False) -> Facts:
    """Return what `to_hf` has noted in a dataset, or in those that it was made from."""
    parts: list[tuple[str, Facts]] = []
    for line in (getattr(dataset, "description", None) or "").split("\n"):
        if line.startswith(_FACTS_MARK):
            try:
                facts = msgspec.json.decode(line.removeprefix(_FACTS_MARK), type=Facts)
            except msgspec.DecodeError as error:
                raise ConfigError(f"the dataset's description is not as to_hf wrote it: {error}.") from None
            parts.append((f"part {len(parts)} of the dataset", facts))
    return common_facts(parts, mixed_templates)


def hf_batches(
    dataset: "datasets.Dataset", channels: Iterable[Channel], *, whole_response: bool = True
) -> Iterator[pa.RecordBatch]:
    """Yield validated record batches of a tokenized dataset, or of one that has the shards' columns.

    Args:
        whole_response: Keeps the channels of tokenized rows lined up with `input_ids`, so that no sample has a prompt.
    """
    if isinstance(dataset, dict):
        raise ConfigError(f"the data has the splits {list(dataset)}. Choose one, as in data[{next(iter(dataset))!r}].")
    names, channels = set(dataset.column_names), merge_channels(channels)
    is_tokenized = "input_ids" in {name.strip().lower() for name in names}
    if not is_tokenized and not names >= {"tokens", "response_length"}:
        raise ConfigError(
            f"the dataset has the columns {sorted(names)}, but no input_ids. Tokenize it, or use `datastream convert`."
        )
    first, unused = 0, set[str]()
    for table in dataset.with_format("arrow").iter(_ROWS_AT_ONCE):
        if is_tokenized:
            for part in import_rows(table, channels, whole_response=whole_response):
                if isinstance(part, BadRow):
                    raise SampleError(f"sample {first + part.row}: {part.reason}")
                unused |= part.unused.keys()
                yield part.batch
        else:
            yield _from_own_columns(table, channels, first)
        first += len(table)
    if unused:
        message = (
            f"the columns {sorted(unused)} are ignored. To keep one that has a value for each token, "
            "declare it in write_dataset(channels=...). Remove the others with remove_columns."
        )
        warnings.warn(message, DatastreamWarning, stacklevel=2)


def _from_own_columns(table: pa.Table, channels: tuple[Channel, ...], first: int) -> pa.RecordBatch:
    channels = merge_channels(channels, (channel for name, channel in BUILT_IN.items() if name in table.column_names))
    schema = sample_schema(channels, table.column_names)
    columns = default_records(len(table))
    for name in table.column_names:
        if name not in schema.names:
            raise ConfigError(
                f"the column {name} is not a field of a sample. Remove it, or declare it in write_dataset."
            )
        try:
            columns[name] = table[name].combine_chunks().cast(schema.field(name).type)
        except pa.ArrowException as error:
            raise SampleError(f"samples {first} to {first + len(table) - 1}: {name}: {error}.") from None
    return checked_chunk(pa.RecordBatch.from_pydict(columns, schema=schema), channels, first).batch
