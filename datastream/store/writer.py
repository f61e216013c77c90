"""Writing a dataset: streaming, in bounded memory, and visible all at once or not at all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal, get_args

import msgspec
import pyarrow as pa

from datastream.errors import AlreadyExistsError, ConfigError, FormatError, StorageError, check_choice, check_count
from datastream.sample.channel import Channel, merge_channels
from datastream.sample.chunk import Chunk
from datastream.sample.images.settings import ImageSettings, as_settings, common_settings
from datastream.sample.index import IndexBuilder, with_spans
from datastream.sample.origin import Origin
from datastream.sample.sample import Sample
from datastream.sample.samples import SampleBatches, Samples, SampleSequence, checked_batches
from datastream.sample.schema import ChannelSpec, declared_channels, image_processor_of, sample_schema, widen
from datastream.sample.scopes import batches_by_scope, own_chunks
from datastream.sample.versions import rows_version
from datastream.store.dataset import Dataset, hold_files
from datastream.store.folder import Folder
from datastream.store.importing.hf import hf_batches, is_hf_dataset
from datastream.store.ipc import deserialize, serialize
from datastream.store.locate import folder_at
from datastream.store.manifest import MANIFEST, PENDING, FileEntry, Manifest, is_own_name
from datastream.store.shards import cut_shards

Mode = Literal["create", "append", "overwrite"]

MAX_SHARD_BYTES = 1 << 30
_ENCODE_BYTES = 4 << 20
_EMPTY = Manifest(rows_version(False), 0, 0, 0, [], [], [], [])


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
    """
    check_choice("mode", mode, get_args(Mode))
    check_count("shard_bytes", shard_bytes)
    if shard_bytes > MAX_SHARD_BYTES:
        raise ConfigError(f"shard_bytes is {shard_bytes}, but the limit is {MAX_SHARD_BYTES}.")
    if isinstance(samples, SampleSequence) and samples.weights is not None:
        raise ConfigError("a dataset cannot store a mixture's weights. To join the sources, leave the weights out.")
    if isinstance(samples, SampleSequence):
        origin = origin or samples.origin
    elif isinstance(samples, SampleBatches):
        origin = origin or samples.origin()
    channels = merge_channels(channels, samples.channels if isinstance(samples, SampleSequence) else ())
    images = as_settings(image_processor)
    if isinstance(samples, SampleSequence):
        images = common_settings([("the samples", samples.image_processor), ("the argument", images)])
    folder = folder_at(path, filesystem)
    with folder.writing():
        found = folder.names()
        base = _base_manifest(folder, found, mode)
        return commit_onto(folder, found, base, samples, channels, origin, shard_bytes, images)


def commit_onto(
    folder: Folder,
    found: set[str],
    base: Manifest,
    samples: Iterable[Sample],
    channels: Iterable[Channel],
    origin: Origin | None,
    shard_bytes: int,
    image_processor: ImageSettings | None = None,
) -> Dataset:
    """As the writer of a folder that has the files `found`, make its dataset `base` followed by the samples."""
    try:
        write = _Write(folder, base, channels, origin)
        for batches in _batches_by_scope(samples, write.channels, write.common_images(image_processor)):
            write.add_scope(cut_shards(batches, write.channels, shard_bytes))
        if isinstance(samples, SampleBatches):
            write.take_origin(samples.origin() or origin)
        dataset = write.finish()
    except BaseException:
        with suppress(StorageError):  # the first error is the one to report, and the next write tidies up
            folder.remove(filter(is_own_name, folder.names() - found))
        raise
    folder.commit(dataset.manifest)
    with suppress(Exception):  # the write stands, and an error would invite an append to be repeated
        needed = {MANIFEST, *(entry.name for entry in dataset.manifest.files)}
        folder.remove(filter(is_own_name, folder.names() - needed))
    return dataset


def check_can_create(path: str | os.PathLike[str]) -> None:
    """Refuse, before long work, a path at which `write_dataset` would refuse to create its result."""
    folder = folder_at(path)
    with folder.writing():
        if MANIFEST in (found := folder.names()):  # its callers have no other mode to offer
            raise AlreadyExistsError(f"{folder.location} already holds a dataset. Delete it, or choose another folder.")
        _base_manifest(folder, found, "create")


def _batches_by_scope(
    samples: Iterable[Sample], channels: tuple[Channel, ...], image_processor: ImageSettings | None
) -> Iterable[Iterable[pa.RecordBatch]]:
    """Return the batches of each index file, which is one scope of ids."""
    if is_hf_dataset(samples):
        return [hf_batches(samples, channels, whole_response=False)]
    if not isinstance(samples, SampleSequence):
        return [checked_batches(samples, channels, _ENCODE_BYTES, image_processor)]
    # Rows in memory are cheap to look at twice, which can save the two files that each scope takes.
    if isinstance(samples, Samples) and all(
        a.batch is b.batch for a, b in zip(samples.chunks(), own_chunks(samples), strict=True)
    ):
        return [(chunk.batch for chunk in samples.chunks())]
    return batches_by_scope(samples)


def _base_manifest(folder: Folder, found: set[str], mode: Mode) -> Manifest:
    """Return what the new samples are added to, or refuse a folder whose content the mode does not cover."""
    foreign = sorted(name for name in found if not is_own_name(name))
    if MANIFEST in found and mode == "create":
        raise AlreadyExistsError(
            f"{folder.location} already holds a dataset. Choose another folder, or the mode append or overwrite."
        )
    try:
        manifest = folder.manifest()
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


class _Write:
    """The files of one write, from the first staged shard to the manifest that names them."""

    def __init__(self, folder: Folder, base: Manifest, channels: Iterable[Channel], origin: Origin | None) -> None:
        self._folder, self._base_origin = folder, base.origin
        self.take_origin(origin)
        self.channels = merge_channels(base.declared, channels)
        self._stored, self._images = set(base.stored_channels), base.image_processor or None
        self._index_files = list(base.index)
        self._samples, self._tokens, self._targets = base.samples, base.tokens, base.targets
        # For each shard: its entry, its name until the commit, and its schema.
        self._shards = [(entry, entry.name, base.schema) for entry in base.shards]
        self._staged_as: dict[FileEntry, str] = {}
        self._held = hold_files(folder, base) if base.files else {}  # finds damage before any sample is taken
        folder.begin()

    def take_origin(self, origin: Origin | None) -> None:
        if origin and (base := self._base_origin) and origin.tokenizer_sha256 != base.tokenizer_sha256:
            raise ConfigError(
                f"{self._folder.location} holds tokens of {base.tokenizer}, whose vocabulary is not that of "
                f"{origin.tokenizer}. Use the same tokenizer, or write to another folder."
            )
        self._origin = self._base_origin or origin

    def common_images(self, settings: ImageSettings | None) -> ImageSettings | None:
        return common_settings([(self._folder.location, self._images), ("the new samples", settings)])

    def add_scope(self, shards: Iterable[pa.RecordBatch]) -> None:
        builder = IndexBuilder()
        for shard in shards:
            self.channels = merge_channels(self.channels, declared_channels(shard.schema))
            self._stored |= {channel.name for channel in self.channels} & set(shard.schema.names)
            self._images = self.common_images(image_processor_of(shard.schema))
            builder.add(Chunk(shard, self.channels))
            self._shards.append(self._stage_shard(len(self._shards), shard))
            del shard  # or it stays in memory while the next one fills
        index = builder.to_store(first=self._samples)
        if len(index.length):
            batch = with_spans(index.to_arrow(), builder.spans())
            self._index_files.append(self._stage("index-{}.ipc", len(self._index_files), batch)[0])
        self._samples += len(index.length)
        self._tokens += int(index.length.sum())
        self._targets += int(index.targets.sum())

    def _stage_shard(self, number: int, shard: pa.RecordBatch) -> tuple[FileEntry, str, pa.Schema]:
        shard = widen(shard, sample_schema(self.channels, self._stored, self._images))
        return *self._stage("shard-{}.arrow", number, shard), shard.schema

    def _stage(self, pattern: str, number: int, batch: pa.RecordBatch) -> tuple[FileEntry, str]:
        parts = serialize(batch)
        entry = FileEntry.describe(pattern, number, len(batch), *parts)
        name = self._staged_as[entry] = self._folder.stage(entry.name, *parts)
        return entry, name

    def finish(self) -> Dataset:
        """Return the dataset as it will be. It is made before the commit, after which nothing may fail."""
        manifest = self._manifest()
        if self._folder.cache is not None:  # remote files are mapped when they are read
            return Dataset(self._folder, manifest, {})
        new = [entry for entry in manifest.files if entry in self._staged_as]
        staged = [msgspec.structs.replace(entry, name=self._staged_as[entry]) for entry in new]
        mapped = hold_files(self._folder, msgspec.structs.replace(manifest, shards=staged, index=[]))
        held = self._held | {entry: mapped[pending] for entry, pending in zip(new, staged, strict=True)}
        return Dataset(self._folder, manifest, {entry: held[entry] for entry in manifest.files})

    def _manifest(self) -> Manifest:
        return Manifest(
            format_version=rows_version(self._images is not None),
            samples=self._samples,
            tokens=self._tokens,
            targets=self._targets,
            channels=[ChannelSpec.of(channel) for channel in self.channels],
            stored_channels=[channel.name for channel in self.channels if channel.name in self._stored],
            shards=list(self._uniform_shards()),
            index=self._index_files,
            origin=self._origin,
            image_processor=self._images or msgspec.UNSET,
        )

    def _uniform_shards(self) -> Iterator[FileEntry]:
        """Rewrite the shards from before a channel first appeared: other readers expect one schema in all of them."""
        final = sample_schema(self.channels, self._stored, self._images)
        for number, (entry, name, schema) in enumerate(self._shards):
            if not schema.equals(final):
                content = self._folder.map(msgspec.structs.replace(entry, name=name))
                self._folder.check_checksum(entry, content)
                entry, _, _ = self._stage_shard(number, deserialize(content, entry, schema, self._folder.where(name)))
            yield entry
