"""To and from `datasets.Dataset`."""

import hashlib
import re
import sys
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any

import msgspec
import pyarrow as pa

from datastream.errors import ConfigError, DatastreamWarning, SampleError
from datastream.sample.channel import BUILT_IN, Channel, merge_channels
from datastream.sample.encode import default_records
from datastream.sample.ids import ID_COLUMNS, keep_apart
from datastream.sample.origin import NO_FACTS, Facts, Origin, Scorers, common_facts
from datastream.sample.samples import SampleBatches, SampleSequence
from datastream.sample.schema import ChannelSpec, sample_schema
from datastream.sample.scopes import batches_apart
from datastream.sample.source_records import SourceRecord
from datastream.sample.validate import checked_chunk
from datastream.store.importing.importer import BadRow, import_rows
from datastream.store.importing.tokenized import IGNORE_INDEX as IGNORE_INDEX

if TYPE_CHECKING:
    import datasets

_ROWS_AT_ONCE = 1024
# `datasets` keeps a description through `filter`, `map`, `concatenate_datasets` and saving, and drops Arrow's metadata.
_FACTS_MARK = "Made by datastream: "
PROVENANCE, RECORD_ID = "provenance", "record_id"
HARMLESS_LISTS = ("token_type_ids", "mm_token_type_ids", "special_tokens_mask", "length", "weight_versions")


class _RowOrigin(msgspec.Struct):
    """The JSON in the column `provenance`, as exports and `to_hf` write it."""

    scope: str
    origin: Origin | None = None
    scorers: Scorers = {}
    channels: list[ChannelSpec] = []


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
    if any(table[name].null_count < len(table) for name in ID_COLUMNS) and PROVENANCE not in table.column_names:
        # So that the ids stay apart from those of other rows, if the two are concatenated.
        scope = hashlib.sha256(" ".join(samples.scope_names).encode()).hexdigest()[:16]
        stated = msgspec.json.encode({"scope": scope}).decode()
        parts = [pa.repeat(stated, len(batch)) for batch in table.to_batches()]
        table = table.append_column(PROVENANCE, pa.chunked_array(parts))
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


def hf_samples(
    dataset: "datasets.Dataset",
    channels: Iterable[Channel] = (),
    *,
    whole_response: bool = True,
    mixed_templates: bool = False,
) -> SampleBatches:
    """Return the samples of a tokenized dataset, or of one that has the shards' columns.

    Args:
        whole_response: Keeps the channels of tokenized rows lined up with `input_ids`, so that no sample has a prompt.
    """
    if isinstance(dataset, dict):
        raise ConfigError(f"the data has the splits {list(dataset)}. Choose one, as in data[{next(iter(dataset))!r}].")
    reader = _HubReader(dataset, merge_channels(channels), whole_response, mixed_templates)
    return SampleBatches(keep_apart(reader.scoped_batches()), lambda: reader.facts, reader.records)


class _HubReader:
    def __init__(
        self, dataset: "datasets.Dataset", channels: tuple[Channel, ...], whole_response: bool, mixed_templates: bool
    ) -> None:
        names = set(dataset.column_names)
        self._is_tokenized = "input_ids" in {name.strip().lower() for name in names}
        if not self._is_tokenized and not names >= {"tokens", "response_length"}:
            raise ConfigError(
                f"the dataset has the columns {sorted(names)}, but no input_ids. Tokenize it, or use "
                "`datastream convert`."
            )
        self._dataset, self._channels = dataset, channels
        self._whole_response, self._mixed_templates = whole_response, mixed_templates
        self._stated: dict[Any, _RowOrigin | None] = {None: None}
        self._ignored: set[str] = set()
        self.facts = hf_facts(dataset, mixed_templates)
        self.records: deque[SourceRecord | None] | None = deque() if RECORD_ID in names else None

    def scoped_batches(self) -> Iterator[tuple[pa.RecordBatch, str | None]]:
        first = 0
        for table in self._dataset.with_format("arrow").iter(_ROWS_AT_ONCE):
            texts = table[PROVENANCE].to_pylist() if _is_text(table, PROVENANCE) else [None] * len(table)
            start = 0
            for stated, run in groupby(map(self._row_origin, texts)):
                rows = table.slice(start, len(list(run)))
                rows = rows.drop_columns(PROVENANCE) if stated else rows
                for batch in self._batches(rows, first + start):
                    yield batch, stated.scope if stated else None
                start += len(rows)
            first += len(table)
        if self._ignored:
            message = f"the columns {sorted(self._ignored)} are ignored. Remove them with remove_columns."
            warnings.warn(message, DatastreamWarning, stacklevel=2)

    def _row_origin(self, text: str | None) -> _RowOrigin | None:
        if text is None or not text.startswith('{"scope":'):  # another dataset's column may have the same name
            return None
        if text not in self._stated:
            try:
                stated = self._stated[text] = msgspec.json.decode(text, type=_RowOrigin)
            except msgspec.DecodeError as error:
                raise ConfigError(f"{PROVENANCE} is not as datastream writes it: {error}.") from None
            parts = [("an earlier row", self.facts), ("a later row", Facts(stated.origin, stated.scorers))]
            self.facts = common_facts(parts, self._mixed_templates)
            self._channels = merge_channels(self._channels, (spec.channel() for spec in stated.channels))
        return self._stated[text]

    def _batches(self, table: pa.Table, first: int) -> Iterator[pa.RecordBatch]:
        ids: list[str | None] = [None] * len(table)
        if _is_text(table, RECORD_ID):
            ids, table = table[RECORD_ID].to_pylist(), table.drop_columns(RECORD_ID)
        if PROVENANCE in table.column_names and table[PROVENANCE].null_count == len(table):
            table = table.drop_columns(PROVENANCE)
        if not self._is_tokenized:
            self._note_records(ids)
            yield _from_own_columns(table, self._channels, first)
            return
        for part in import_rows(table, self._channels, whole_response=self._whole_response):
            if isinstance(part, BadRow):
                raise SampleError(f"sample {first + part.row}: {part.reason}")
            for name in part.unused:
                _check_can_ignore(table.field(name))
            self._ignored.update(part.unused)
            self._note_records([ids[row] for row in part.rows.tolist()])
            yield part.batch

    def _note_records(self, ids: list[str | None]) -> None:
        if self.records is not None:
            known = (int(text, 16) if text and re.fullmatch("[0-9a-f]{16}", text) else None for text in ids)
            self.records.extend(SourceRecord(record_id, None, None, None) for record_id in known)


def _is_text(table: pa.Table, name: str) -> bool:
    return name in table.column_names and table[name].type in (pa.string(), pa.large_string(), pa.string_view())


def _check_can_ignore(column: pa.Field) -> None:
    """A list of numbers is most likely labels, a mask or weights, and a label says whether an answer is good."""
    item = getattr(column.type, "value_type", pa.null())
    is_numbers = pa.types.is_integer(item) or pa.types.is_floating(item) or pa.types.is_boolean(item)
    if (is_numbers and column.name not in HARMLESS_LISTS) or column.name.lower() == "label":
        raise ConfigError(
            f"the column {column.name} may say what to train, but would be ignored. Rename it to labels, loss_mask, "
            "loss_weights or reward, declare it in write_dataset(channels=...), or remove it."
        )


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
