"""Writing a dataset: streaming, in bounded memory, and visible all at once or not at all."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import msgspec
import numpy as np
import pyarrow as pa

from datastream.errors import AlreadyExistsError, ConfigError, FormatError, StorageError, check_choice, check_count
from datastream.sample.channel import Channel, merge_channels
from datastream.sample.chunk import Chunk
from datastream.sample.images.settings import ImageSettings, as_settings, common_settings
from datastream.sample.index import IndexBuilder, with_spans
from datastream.sample.origin import Facts, Origin, common_facts
from datastream.sample.sample import Sample
from datastream.sample.samples import EncodedSamples, SampleBatches, Samples, SampleSequence
from datastream.sample.schema import ChannelSpec, declared_channels, image_processor_of, sample_schema, widen
from datastream.sample.source_records import RecordRefs
from datastream.sample.versions import DATASET
from datastream.store.beside import beside
from datastream.store.checksums import CheckedFiles, hold_files
from datastream.store.dataset import Dataset
from datastream.store.folder import Folder
from datastream.store.importing.hf import hf_samples, is_hf_dataset
from datastream.store.ipc import deserialize, serialize
from datastream.store.locate import folder_at
from datastream.store.manifest import (
    MANIFEST,
    MAX_MANIFEST_BYTES,
    PENDING,
    FileEntry,
    Manifest,
    UnpackedShard,
    checksum,
    is_own_name,
)
from datastream.store.record_files import keys_batch, records_batch
from datastream.store.shards import cut_shards

Mode = Literal["create", "append", "overwrite"]

MAX_SHARD_BYTES = 1 << 30
_ENCODE_BYTES = 4 << 20
_EMPTY = Manifest(DATASET.newest, 0, 0, 0, [], [], [], [])


def write_dataset(
    path: str | os.PathLike[str],
    samples: Iterable[Sample],
    *,
    channels: Iterable[Channel] = (),
    mode: Mode = "create",
    shard_bytes: int = 64 << 20,
    origin: Origin | None = None,
    filesystem: Any = None,
    image_processor: Any = None,
    mixed_templates: bool = False,
    compress: bool | None = None,
) -> Dataset:
    """Write samples to a folder and return the dataset. If it fails or is killed, the previous dataset stays whole.

    After an error it is safe to try again, unless the message says that the write may have been committed.
    It holds about two shards in memory, and the index of the samples that it writes.

    Args:
        path: The dataset's folder, or a URL such as `s3://bucket/name`.
        samples: Any iterable of `Sample`, a `Samples`, a `Dataset`, or a tokenized `datasets.Dataset`.
        channels: The declaration of every name that the samples use in `Sample.channels`.
        mode: `"create"` needs a new or empty folder. `"append"` and `"overwrite"` also take one with a dataset.
        shard_bytes: The size at which a new shard starts.
        origin: The tokenizer and template that made the tokens, so that a mismatch can be refused later.
        filesystem: The pyarrow or fsspec file system of `path`, if the URL does not say enough.
        image_processor: As in `Samples`. An append goes by the dataset's own.
        mixed_templates: Allows samples that were converted with another chat template than the rest.
        compress: Whether the shards are compressed. By default they are on object storage, and an append does as
            the dataset's last write did.
    """
    check_choice("mode", mode, get_args(Mode))
    check_count("shard_bytes", shard_bytes)
    if shard_bytes > MAX_SHARD_BYTES:
        raise ConfigError(f"shard_bytes is {shard_bytes}, but the limit is {MAX_SHARD_BYTES}.")
    channels, images = merge_channels(channels), as_settings(image_processor)
    if isinstance(samples, SampleSequence):
        if samples.weights is not None:
            raise ConfigError("a dataset cannot store a mixture's weights. To join the sources, leave the weights out.")
        channels = merge_channels(channels, samples.channels)
        images = common_settings([("the samples", samples.image_processor), ("the argument", images)])
    folder = folder_at(path, filesystem)
    with folder.writing():
        base = _base_manifest(folder, mode)
        if compress is None:
            compress = base.shards[-1].unpacked is not None if base.shards else folder.is_remote
        return DatasetWrite(folder, base, channels, shard_bytes, mixed_templates, compress).commit(
            samples, origin, images
        )


def check_can_create(path: str | os.PathLike[str]) -> None:
    """Refuse, before long work, a path at which `write_dataset` would refuse to create its result."""
    folder = folder_at(path)
    with folder.writing():
        if MANIFEST in folder.names():  # its callers have no other mode to offer
            raise AlreadyExistsError(f"{folder.location} already holds a dataset. Delete it, or choose another folder.")
        _base_manifest(folder, "create")


def _base_manifest(folder: Folder, mode: Mode) -> Manifest:
    """Return what the new samples are added to, or refuse a folder whose content the mode does not cover."""
    found, stored = folder.found()
    foreign = sorted(name for name in found if not is_own_name(name))
    if MANIFEST in found and mode == "create":
        raise AlreadyExistsError(
            f"{folder.location} already holds a dataset. Choose another folder, or the mode append or overwrite."
        )
    try:
        manifest = None if stored is None else Manifest.decode(stored, folder.where(MANIFEST))
    except FormatError:
        if mode != "overwrite" or foreign or found == {MANIFEST}:
            raise
        manifest = None
    if manifest is not None:
        return manifest if mode == "append" else _EMPTY
    if foreign:
        raise AlreadyExistsError(
            f"{folder.location} is not a dataset and is not empty: it holds {foreign[0]}. Choose another folder."
        )
    if found and mode != "overwrite" and MANIFEST + PENDING not in found:
        raise AlreadyExistsError(
            f"{folder.location} holds shards but no {MANIFEST}. Restore that file, or use the mode overwrite."
        )
    return _EMPTY


class _Arriving(NamedTuple):
    """Any kind of samples, as a write takes them."""

    scopes: Iterable[Iterable[pa.RecordBatch]]
    """The batches of each index file, which is one scope of ids."""
    facts: Callable[[], Facts]
    next_records: Callable[[int], RecordRefs]


def _arriving_sequence(samples: SampleSequence) -> _Arriving:
    first = 0

    def next_records(count: int) -> RecordRefs:
        nonlocal first
        first += count
        return samples.record_refs(np.arange(first - count, first))

    return _Arriving(samples.batches_by_scope(), lambda: samples.facts, next_records)


class _StagedShard(NamedTuple):
    entry: FileEntry
    schema: pa.Schema


class DatasetWrite:
    """Makes a folder's dataset `base` followed by some samples. The caller must be the folder's writer."""

    def __init__(
        self,
        folder: Folder,
        base: Manifest,
        channels: Iterable[Channel],
        shard_bytes: int,
        mixed_templates: bool,
        compress: bool = False,
    ) -> None:
        self._folder, self._base, self._shard_bytes, self._mixed_templates = folder, base, shard_bytes, mixed_templates
        self._compress = compress
        self._channels = merge_channels(base.declared, channels)
        self._stored, self._images = set(base.stored_channels), base.image_processor or None
        self._shards = [_StagedShard(entry, base.schema) for entry in base.shards]
        self._index_files = list(base.index)
        self._samples, self._tokens, self._targets = base.samples, base.tokens, base.targets
        self._staged_as: dict[str, str] = {}
        self._held = hold_files(folder, base, base.files) if base.files else {}  # finds damage before a sample is taken

    def commit(
        self, samples: Iterable[Sample], origin: Origin | None = None, image_processor: ImageSettings | None = None
    ) -> Dataset:
        """Write the samples, and return the dataset. `origin` replaces the samples' own."""
        arriving = self._arriving(samples, self._common_images(image_processor))
        self._joined_facts(arriving.facts(), origin)  # refuses what is known already, before anything is written
        self._folder.begin()
        try:
            for batches in arriving.scopes:
                self._add_scope(batches, arriving.next_records)
            # It is made before the commit, after which nothing may fail.
            dataset = self._dataset(self._manifest(self._joined_facts(arriving.facts(), origin)))
        except BaseException:
            with suppress(StorageError):  # the first error is the one to report, and the next write tidies up
                self._folder.abandon()
            raise
        self._folder.commit(dataset.manifest)
        with suppress(Exception):  # the write stands, and an error would invite an append to be repeated
            self._folder.tidy(dataset.manifest)
        return dataset

    def _arriving(self, samples: Iterable[Sample], image_processor: ImageSettings | None) -> _Arriving:
        if isinstance(samples, list | tuple) and len({getattr(sample, "scope", None) for sample in samples}) > 1:
            # Seen all at once, the scopes can be stored as they are, and no id has to change.
            samples = Samples(
                samples, self._channels, image_processor=image_processor, mixed_templates=self._mixed_templates
            )
        if isinstance(samples, SampleSequence):
            return _arriving_sequence(samples)
        if is_hf_dataset(samples):
            samples = hf_samples(samples, self._channels, whole_response=False, mixed_templates=self._mixed_templates)
        if not isinstance(samples, SampleBatches):
            samples = EncodedSamples(samples, self._channels, _ENCODE_BYTES, image_processor, self._mixed_templates)
        return _Arriving([samples.batches], samples.facts, samples.next_records)

    def _joined_facts(self, new: Facts, origin: Origin | None) -> Facts:
        parts = [(self._folder.location, self._base.facts), ("the new data", Facts(origin or new.origin, new.scorers))]
        return common_facts(parts, self._mixed_templates)

    def _common_images(self, settings: ImageSettings | None) -> ImageSettings | None:
        return common_settings([(self._folder.location, self._images), ("the new samples", settings)])

    def _add_scope(self, batches: Iterable[pa.RecordBatch], next_records: Callable[[int], RecordRefs]) -> None:
        builder, keys = IndexBuilder(), []
        for shard in cut_shards(batches, self._channels, self._shard_bytes):
            self._channels = merge_channels(self._channels, declared_channels(shard.schema))
            self._stored |= {channel.name for channel in self._channels} & set(shard.schema.names)
            self._images = self._common_images(image_processor_of(shard.schema))
            chunk, refs = Chunk(shard, self._channels), next_records(len(shard))
            keys.append(_complete_keys(refs, chunk))
            # Compressing, hashing and writing all release the GIL. Only this thread writes to the folder.
            with beside(partial(records_batch, refs)) if refs.has_details else nullcontext() as packing:
                builder.add(chunk)
                staged = self._stage_shard(len(self._shards), shard)
            self._shards.append(self._with_records(staged, packing and packing.result()))
            del shard, chunk, refs, packing  # or they stay in memory while the next shard fills
        if not keys:
            return
        index, number = builder.to_store(first=self._samples), len(self._index_files)
        entry = self._stage("index-{}.ipc", number, with_spans(index.to_arrow(), builder.spans()))
        keys_entry = self._stage("keys-{}.ipc", number, keys_batch(np.concatenate(keys)))
        self._index_files.append(msgspec.structs.replace(entry, keys=keys_entry))
        self._samples += len(index.length)
        self._tokens += int(index.length.sum())
        self._targets += int(index.targets.sum())

    def _with_records(self, shard: _StagedShard, records: pa.RecordBatch | None) -> _StagedShard:
        if records is None:
            return shard
        entry = self._stage("records-{}.ipc", len(self._shards), records)
        entry = msgspec.structs.replace(entry, samples=shard.entry.samples)
        return shard._replace(entry=msgspec.structs.replace(shard.entry, records=entry))

    def _stage_shard(self, number: int, shard: pa.RecordBatch) -> _StagedShard:
        shard = widen(shard, sample_schema(self._channels, self._stored, self._images))
        entry = self._stage("shard-{}.arrow", number, shard, self._compress)
        if self._compress:
            plain = serialize(shard)
            unpacked = UnpackedShard(sum(map(len, plain)), checksum(*plain))
            entry = msgspec.structs.replace(entry, blocks=b"", unpacked=unpacked)
        return _StagedShard(entry, shard.schema)

    def _stage(self, pattern: str, number: int, batch: pa.RecordBatch, compress: bool = False) -> FileEntry:
        parts = serialize(batch, compress)
        entry = FileEntry.describe(pattern, number, len(batch), *parts, salt=self._folder.salt)
        self._staged_as[entry.name] = self._folder.stage(entry.name, *parts)
        return entry

    def _as_stored(self, entry: FileEntry) -> FileEntry:
        """Return the entry with the name that its file has until the commit."""
        return msgspec.structs.replace(entry, name=self._staged_as.get(entry.name, entry.name))

    def _manifest(self, facts: Facts) -> Manifest:
        manifest = Manifest(
            format_version=DATASET.newest,
            samples=self._samples,
            tokens=self._tokens,
            targets=self._targets,
            channels=[ChannelSpec.of(channel) for channel in self._channels],
            stored_channels=[channel.name for channel in self._channels if channel.name in self._stored],
            shards=list(self._uniform_shards()),
            index=self._index_files,
            origin=facts.origin,
            image_processor=self._images or msgspec.UNSET,
            scorers=facts.scorers,
        )
        if len(manifest.encode()) > MAX_MANIFEST_BYTES:
            raise ConfigError(
                f"the manifest of {len(manifest.files):,} files would be over the limit of {MAX_MANIFEST_BYTES} bytes. "
                "Raise shard_bytes, or write several datasets."
            )
        return manifest

    def _uniform_shards(self) -> Iterator[FileEntry]:
        """Rewrite the shards from before a channel first appeared: other readers expect one schema in all of them."""
        final = sample_schema(self._channels, self._stored, self._images)
        for number, (entry, schema) in enumerate(self._shards):
            if not schema.equals(final):
                stored = self._as_stored(entry)
                files = CheckedFiles(self._folder, msgspec.structs.replace(_EMPTY, shards=[stored]), {})
                shard = deserialize(files.checked(stored), entry.samples, schema, self._folder.where(stored.name))
                entry = msgspec.structs.replace(self._stage_shard(number, shard).entry, records=entry.records)
            yield entry

    def _dataset(self, manifest: Manifest) -> Dataset:
        if self._folder.is_remote:  # remote files are mapped when they are read
            return Dataset(self._folder, manifest, {})
        new = [self._as_stored(entry) for entry in manifest.files if entry.name in self._staged_as]
        held = self._held | hold_files(self._folder, manifest, new)
        return Dataset(self._folder, manifest, {e.name: held[self._as_stored(e).name] for e in manifest.files})


def _complete_keys(refs: RecordRefs, chunk: Chunk) -> np.ndarray[Any, Any]:
    keys = refs.keys()
    unknown = keys["record_id"] == 0
    if unknown.any():
        keys["record_id"][unknown] = chunk.token_hashes()[unknown]
    return keys
