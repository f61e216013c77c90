"""Writing a dataset as Parquet or JSON Lines, with its own columns, with `labels` for other trainers, or as text."""

import fcntl
import hashlib
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from datastream.convert.read.copies import PROVENANCE_KEY, plain_schema, with_plain_images
from datastream.convert.read.inputs import suffix_of, without_credentials
from datastream.convert.read.records import Provenance, StoredRecord
from datastream.convert.read.rows import sample_as_row
from datastream.convert.read.stored import as_plain_record, conversations_of, lost_channels, stored_records
from datastream.errors import AlreadyExistsError, ConfigError, ConvertError, DatastreamWarning, StorageError
from datastream.sample.channel import ADVANTAGES, BUILT_IN, LOSS_MASK, LOSS_WEIGHTS, TOKENS, Channel
from datastream.sample.chunk import Chunk, Column
from datastream.sample.images.column import IMAGES, IMAGES_FIELD
from datastream.sample.imitation import imitation_problem
from datastream.sample.may_lose import check_may_lose
from datastream.sample.samples import Samples
from datastream.sample.schema import RECORD_FIELDS, ChannelSpec, channel_type
from datastream.sample.scopes import batches_apart
from datastream.sample.targets import chunk_targets, response_positions, target_positions
from datastream.store.dataset import Dataset
from datastream.store.durable import replacing
from datastream.store.importing.hf import PROVENANCE, RECORD_ID
from datastream.store.importing.tokenized import IGNORE_INDEX

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_ENDINGS = {".jsonl": (".jsonl", *_COMPRESSIONS), ".parquet": (".parquet",)}
_FILE_BYTES = 500 << 20
_PYTHON_BYTES = 1 << 20
_ROWS_AT_ONCE = 1 << 14
_ADDED_FIELDS = [pa.field(name, pa.string()) for name in (PROVENANCE, RECORD_ID)]
CARD_MARK = "<!-- Written by datastream export, which replaces this file for as long as it has this line. -->"
_TOKEN_FIELDS = [pa.field(name, channel_type(TOKENS)) for name in ("input_ids", "attention_mask", "labels")]


def export_dataset(
    dataset: Dataset,
    out: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    labels: bool = False,
    records: bool = False,
    may_lose: str | Iterable[str] = (),
) -> list[Path]:
    """Write every sample to `out`, and return the files. `convert_dataset` reads them back as the same samples.

    Args:
        dataset: The dataset.
        out: A `.jsonl` file, perhaps with `.gz` or `.zst`; a `.parquet` file; or a folder for Parquet files in the
            layout of a dataset on the Hub.
        overwrite: Replaces `out` if it exists.
        labels: Writes the `input_ids` and `labels` that other trainers read, and in a folder also a dataset card.
        records: Writes the conversations as text, to a `.jsonl` file.
        may_lose: What `labels` or `records` may leave without effect: channels by their names, or `"rewards"`.
    """
    path = Path(out).expanduser()
    kind = suffix_of(path.name)
    if "://" in os.fspath(out) or (kind and path.suffix.lower() not in _ENDINGS.get(kind, ())):
        shown = without_credentials(os.fspath(out))
        raise ConfigError(f"cannot export to {shown}. Name a local .jsonl file, a .parquet file, or a folder.")
    _check_kind(dataset, kind, labels=labels, records=records)
    if labels:
        check_labels_suffice(dataset, may_lose)
    if records:
        check_may_lose("records hold only text, so the export would lose", lost_channels(dataset), may_lose)
    with _only_export(path if kind else path / "train"):
        existing = [path] if kind else sorted(path.glob("train-*.parquet"))
        if not overwrite and any(file.exists() for file in existing):
            raise AlreadyExistsError(f"{existing[0]} already exists. Choose another name, or pass --overwrite.")
        provenance, labelled = _provenance(dataset, path), LabelledRows(dataset) if labels else None
        if kind == ".jsonl":
            _write_lines(path, _record_rows(dataset, provenance) if records else _rows(dataset, labelled, provenance))
            return [path]
        count = 1 if kind else max(-(-sum(shard.cached_bytes for shard in dataset.manifest.shards) // _FILE_BYTES), 1)
        files = [path] if kind else [path / f"train-{number:05}-of-{count:05}.parquet" for number in range(count)]
        _write_parquet(files, dataset, labelled, provenance)
        for stale in set(existing) - set(files):
            stale.unlink()
        if not kind:
            _replace_card(path / "README.md", labelled.card() if labelled else None)
        return files


def _check_kind(dataset: Dataset, kind: str, *, labels: bool, records: bool) -> None:
    if not isinstance(dataset, Dataset):
        raise ConfigError(
            f"only a dataset can be exported, and not a {type(dataset).__name__}. Use write_dataset first."
        )
    if records and (labels or kind != ".jsonl"):
        raise ConfigError("--records writes text to a .jsonl file. Name one, and leave --labels out.")
    if records and not dataset.has_records:
        raise ConfigError(f"{dataset.location} has no records. Start from the raw files.")
    taken = {PROVENANCE, RECORD_ID}.intersection(dataset.schema.names)
    if taken:
        raise ConfigError(f"an export has its own column {min(taken)}, so no channel can have that name. Rename it.")


def check_labels_suffice(dataset: Dataset, may_lose: str | Iterable[str]) -> None:
    """A trainer that reads only labels imitates every sample, and gives each trained token the weight 1."""
    lost = [channel.name for channel in (LOSS_WEIGHTS, ADVANTAGES) if _has_signal(dataset, channel)]
    problem = imitation_problem(dataset)
    if problem:
        lost.append("rewards")
    cause = f"{problem}, and " if problem else ""
    check_may_lose(f"{cause}a trainer that reads only labels would ignore the", lost, may_lose)


def _has_signal(dataset: Dataset, channel: Channel) -> bool:
    """Tell whether a channel gives some target another value than 1."""
    for chunk in dataset.chunks() if channel.name in dataset.schema.names else ():
        offsets, values, is_set = chunk.columns[channel.name]
        is_target = chunk_targets(chunk)[np.repeat(is_set, chunk.response_lengths)]
        if (values[offsets[0] : offsets[-1]][is_target] != 1).any():
            return True
    return False


def _write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    compression = _COMPRESSIONS.get(path.suffix.lower())
    with replacing(path) as (pending,), pa.output_stream(pending, compression, 1 << 20) as file:
        for row in rows:
            file.write(msgspec.json.encode(row) + b"\n")


def _write_parquet(
    files: list[Path], dataset: Dataset, labelled: "LabelledRows | None", provenance: Provenance
) -> None:
    stated, shards = msgspec.json.encode(provenance), len(dataset.manifest.shards)
    schema = plain_schema(labelled.schema if labelled else dataset.schema)
    schema = pa.schema([*schema, *_ADDED_FIELDS], (schema.metadata or {}) | {PROVENANCE_KEY: stated})
    batches, ids = batches_apart(dataset, verify=True), _record_ids(dataset)
    with replacing(*files) as pendings:
        for number, pending in enumerate(pendings):
            with pq.ParquetWriter(pending, schema, compression="zstd", write_page_index=True) as writer:
                for batch in islice(batches, shards * (number + 1) // len(files) - shards * number // len(files)):
                    for part in with_plain_images(labelled.rows(batch) if labelled else batch):
                        for start in range(0, len(part), _ROWS_AT_ONCE):
                            some = part[start : start + _ROWS_AT_ONCE]
                            added = [pa.repeat(stated.decode(), len(some)), pa.array(list(islice(ids, len(some))))]
                            writer.write_batch(pa.RecordBatch.from_arrays([*some.columns, *added], schema=schema))


def _record_ids(dataset: Dataset) -> Iterator[str]:
    for start, stop in pairwise(dataset.chunk_starts.tolist()):
        yield from (f"{number:016x}" for number in dataset.record_ids(np.arange(start, stop)).tolist())


def _rows(dataset: Dataset, labelled: "LabelledRows | None", provenance: Provenance) -> Iterator[dict[str, Any]]:
    rows = _plain_rows(map(labelled.rows, batches_apart(dataset, verify=True))) if labelled else sample_rows(dataset)
    stated = msgspec.json.encode(provenance).decode()  # as text, which no tool retypes
    for row, record_id in zip(rows, _record_ids(dataset), strict=True):
        yield row | {PROVENANCE: stated, RECORD_ID: record_id}


def _record_rows(dataset: Dataset, provenance: Provenance) -> Iterator[dict[str, Any]]:
    scope = msgspec.json.encode(Provenance(provenance.scope)).decode()
    for record in stored_records(dataset, str(dataset.location), ""):
        try:
            stored = record.content()
            assert isinstance(stored, StoredRecord)
            conversations = conversations_of(stored, keep_ids=True)
        except ConvertError as error:
            raise ConvertError(f"{record.where}: {error}") from None
        yield from (as_plain_record(conversation) | {PROVENANCE: scope} for conversation in conversations)


def _replace_card(path: Path, card: str | None) -> None:
    """A card of an earlier export is out of date. One that a person wrote is never touched."""
    if path.exists() and CARD_MARK.encode() not in path.read_bytes():
        if card:
            warnings.warn(f"{path} is not from an export, so it is kept as it is.", DatastreamWarning, stacklevel=3)
    elif card:
        with replacing(path) as (pending,):
            pending.write_text(card, encoding="utf-8")
    else:
        path.unlink(missing_ok=True)


def _plain_rows(batches: Iterator[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    for batch in chain.from_iterable(map(with_plain_images, batches)):
        step = max(len(batch) * _PYTHON_BYTES // batch.nbytes, 1)
        for start in range(0, len(batch), step):
            yield from batch[start : start + step].to_pylist()


def sample_rows(dataset: Dataset) -> Iterator[dict[str, Any]]:
    for batch in batches_apart(dataset, verify=True):
        for sample in Samples.from_checked([batch], dataset.channels):
            yield sample_as_row(sample, dataset.channels, dataset.image_processor)


def _provenance(dataset: Dataset, path: Path) -> Provenance:
    """Each row or file carries this, so an export stays one scope of ids however it is cut, joined or renamed."""
    scope = hashlib.sha256(dataset.manifest.encode() + os.fsencode(path.resolve())).hexdigest()[:16]
    channels = [ChannelSpec.of(channel) for channel in dataset.channels if channel.name not in BUILT_IN]
    return Provenance(scope, dataset.origin, dataset.scorers, channels, dataset.image_processor)


@contextmanager
def _only_export(path: Path) -> Iterator[None]:
    """Refuse a second export to one place. The kernel releases the lock of a process that is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.with_name(f".{path.name}.lock")
    with lock.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_held = os.fstat(file.fileno()).st_nlink > 0  # or another export has just deleted it
        except BlockingIOError:
            is_held = False
        if not is_held:
            raise StorageError(f"another process is exporting to {path}. Wait until it ends.")
        try:
            yield
        finally:
            lock.unlink()


class LabelledRows:
    """Has the three usual columns, each other channel lined up with them, and the records that some sample sets."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self.channels = [c for c in dataset.channels if c.name in dataset.schema.names and c != LOSS_MASK]
        used = {name for chunk in dataset.chunks() for name in _records_set(chunk.batch)}
        self._records = [field for field in RECORD_FIELDS if field.name in used]
        channels = [pa.field(channel.name, channel_type(channel)) for channel in self.channels]
        images = [pa.field("image_processor", pa.string()), IMAGES_FIELD] if dataset.image_processor else []
        self.schema = pa.schema([*_TOKEN_FIELDS, *channels, *self._records, *images])

    def rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        chunk = Chunk(batch, self._dataset.channels)
        offsets, tokens, is_set = chunk.columns[TOKENS.name]
        tokens, offsets = tokens[offsets[0] : offsets[-1]], offsets - offsets[0]
        labels = np.where(target_positions(chunk), tokens, IGNORE_INDEX)
        usual = [Column(offsets, values, is_set).to_arrow(TOKENS) for values in (tokens, np.ones_like(tokens), labels)]
        channels = [_lined_up(chunk, channel) for channel in self.channels]
        records = [batch[field.name] for field in self._records]
        if settings := self._dataset.image_processor:
            records += [pa.repeat(msgspec.json.encode(settings).decode(), len(batch)), batch[IMAGES]]
        return pa.RecordBatch.from_arrays([*usual, *channels, *records], schema=self.schema)

    def card(self) -> str:
        manifest, origin = self._dataset.manifest, self._dataset.origin
        tokenizer = "The tokenizer that made the tokens was not recorded."
        if origin:
            # In a block of code, so that a name stays text whatever it holds.
            name = Path(origin.tokenizer).name if origin.tokenizer.startswith("/") else origin.tokenizer
            facts = {"tokenizer": name, "vocabulary SHA-256": origin.tokenizer_sha256}
            facts |= {"chat template SHA-256": origin.template_sha256} if origin.template_sha256 else {}
            lines = "\n".join(f"    {name}: {repr(value)[1:-1]}" for name, value in facts.items())
            tokenizer = f"Train only a model that has the vocabulary of this tokenizer:\n\n{lines}"
        columns = {
            "`input_ids`": "The tokens, with the chat template applied. Do not apply it again.",
            "`attention_mask`": "All ones: there is no padding.",
            "`labels`": f"The token where it is trained, and {IGNORE_INDEX} elsewhere. They are not shifted.",
            _listed(c.name for c in self.channels): "A value for each of `input_ids`, or null if a sample has none.",
            _listed(field.name for field in self._records): "Facts about the whole sample.",
            _listed([PROVENANCE, RECORD_ID]): "What `datastream convert` needs to read the rows back.",
        }
        if self._dataset.image_processor:
            columns["`images`"] = "The images, in order. Their placeholders are in `input_ids` already."
            columns["`image_processor`"] = (
                "JSON. Its `pixels` are the settings for which the placeholders were counted."
            )
        table = "\n".join(f"| {names} | {meaning} |" for names, meaning in columns.items() if names)
        return (
            "---\ntask_categories:\n- text-generation\ntags:\n- datastream\n- pretokenized\nconfigs:\n"
            "- config_name: default\n  data_files:\n  - split: train\n    path: train-*.parquet\n---\n\n"
            f"{CARD_MARK}\n\n# Tokenized samples\n\n{manifest.samples:,} samples of {manifest.tokens:,} tokens, "
            f"of which {manifest.targets:,} are trained.\n\n{tokenizer}\n\n| Column | Holds |\n|---|---|\n{table}\n"
        )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _records_set(batch: pa.RecordBatch) -> list[str]:
    names = [field.name for field in RECORD_FIELDS if field.nullable and batch[field.name].null_count < len(batch)]
    if batch["status"].unique().to_pylist() != ["completed"]:
        names.append("status")
    if len(batch["weight_versions"].flatten()):
        names.append("weight_versions")
    return names


def _lined_up(chunk: Chunk, channel: Channel) -> pa.ListArray:
    """Return a channel with its fill on the prompts."""
    offsets, values, is_set = chunk.columns[channel.name]
    if channel.span == "tokens":
        return chunk.batch[channel.name]
    sizes = chunk.lengths * is_set
    own, in_response = values[offsets[0] : offsets[-1]], response_positions(chunk)[np.repeat(is_set, chunk.lengths)]
    # Each token takes its own value, or the fill that is put after them all.
    places = np.where(in_response, in_response.cumsum() - 1, len(own))
    filled = np.concatenate([own, channel.filled(1)])[places]
    return Column(np.append(0, sizes.cumsum()).astype(np.int32), filled, is_set).to_arrow(channel)
