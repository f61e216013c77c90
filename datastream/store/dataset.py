"""Reading a dataset."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from datastream.errors import FormatError, NotFoundError, SampleError, StorageError
from datastream.sample.chunk import Chunk
from datastream.sample.ids import Numbers
from datastream.sample.images.spans import ImageSpans
from datastream.sample.index import IMAGE_INDEX_SCHEMA, INDEX_SCHEMA, IndexBuilder, SampleIndex, stored_spans
from datastream.sample.lazy import cached_property
from datastream.sample.samples import SampleSequence
from datastream.sample.validate import checked_chunk
from datastream.store.folder import Folder
from datastream.store.importing.hf import to_hf
from datastream.store.ipc import deserialize
from datastream.store.locate import folder_at
from datastream.store.manifest import MANIFEST, FileEntry, Manifest, checksum, damaged

if TYPE_CHECKING:
    import datasets


def open_dataset(
    path: str | os.PathLike[str],
    *,
    filesystem: Any = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int | None = None,
) -> "Dataset":
    """Open a dataset. No token is read, and no shard downloaded, until it is asked for.

    Args:
        path: A folder, or a URL such as `s3://bucket/name`.
        filesystem: The pyarrow or fsspec file system of `path`, if the URL does not say enough.
        cache_dir: Where remote shards are kept: by default `$DATASTREAM_CACHE_DIR`, or `~/.cache/datastream`.
        cache_bytes: The most that is kept there: by default `$DATASTREAM_CACHE_BYTES`, or 32 GiB.
    """
    folder = folder_at(path, filesystem, cache_dir, cache_bytes)
    manifest = folder.manifest()
    while manifest is not None:
        try:
            return Dataset(folder, manifest)
        except FormatError:
            # A writer may have replaced the dataset between our reading the manifest and mapping its files.
            tried, manifest = manifest, folder.manifest()
            if manifest == tried:
                raise
    raise NotFoundError(
        f"there is no dataset at {folder.location}: it has no {MANIFEST}. "
        "Give the folder that `datastream convert` or write_dataset made."
    )


class Dataset(SampleSequence):
    """A snapshot of a stored dataset: a sequence of `Sample` that later writes to its folder do not change."""

    def __init__(self, folder: Folder, manifest: Manifest, held: dict[FileEntry, pa.Buffer] | None = None) -> None:
        self.folder = folder
        self.location: str = folder.location
        self.manifest = manifest
        self.channels = manifest.declared
        self.schema = manifest.schema
        self.chunk_starts = np.cumsum([0, *(shard.samples for shard in manifest.shards)])
        self.origin = manifest.origin
        self._write_starts = np.cumsum([0, *(entry.samples for entry in manifest.index)])
        self._held = hold_files(folder, manifest) if held is None else held
        self._chunks: dict[int, Chunk] = {}

    @property
    def datasets(self) -> tuple["Dataset", ...]:
        return (self,)

    @property
    def shard_starts(self) -> Numbers:
        return self.chunk_starts

    def _fingerprinted(self) -> Iterator[bytes]:
        return (entry.sha256.encode() for entry in self.manifest.files)

    @property
    def is_remote(self) -> bool:
        return self.folder.cache is not None

    def _content(self, entry: FileEntry, *, checked: bool) -> pa.Buffer:
        if (content := self._held.get(entry)) is None:
            with _naming_map_limit(self.folder, self.manifest):
                content = self.folder.map(entry)
        if checked:
            self.folder.check_checksum(entry, content)
        return content

    @cached_property
    def sample_index(self) -> SampleIndex:
        return SampleIndex.concat([SampleIndex.from_arrow(self._read_index(entry)) for entry in self.manifest.index])

    def image_spans(self) -> ImageSpans:
        parts = map(self._read_spans, self.manifest.index if self.image_processor else ())
        return ImageSpans.concat(zip(self._write_starts.tolist(), parts, strict=False))

    def _read_index(self, entry: FileEntry) -> pa.RecordBatch:
        # Every step depends on all of the index, and it is small, so it is always checked.
        content, others = self._content(entry, checked=True), [IMAGE_INDEX_SCHEMA] * bool(self.image_processor)
        return deserialize(content, entry, INDEX_SCHEMA, self.folder.where(entry.name), *others)

    def _read_spans(self, entry: FileEntry) -> ImageSpans:
        try:
            return stored_spans(self._read_index(entry))
        except pa.ArrowException as error:
            raise damaged(self.folder.where(entry.name), f"its image spans are not valid ({error})") from None

    def chunk(self, number: int) -> Chunk:
        # Threads share no lock, which a fork could leave held. At worst, two of them read one shard.
        if (chunk := self._chunks.get(number)) is None:
            if cache := self.folder.cache:  # an evicted file takes up disk for as long as it is mapped
                for mapped in self._chunks.copy():
                    if not cache.holds(self.manifest.shards[mapped]):
                        self._chunks.pop(mapped, None)
            chunk = self._chunks[number] = self._read_shard(number, verify=False)
        return chunk

    def verified_chunk(self, number: int) -> Chunk:
        return self._read_shard(number, verify=True)

    def scopes(self, indices: Numbers) -> Numbers:
        return self._write_starts.searchsorted(indices, "right") - 1

    def _read_shard(self, number: int, *, verify: bool) -> Chunk:
        entry = self.manifest.shards[number]
        where = self.folder.where(entry.name)
        batch = deserialize(self._content(entry, checked=verify), entry, self.schema, where)
        try:
            return checked_chunk(batch, self.channels, int(self.chunk_starts[number]), values=verify)
        except SampleError as error:
            raise damaged(where, str(error).rstrip(".")) from None

    def verified_writes(self) -> Iterator[Iterator[Chunk]]:
        """Yield the checked shards of each write, which is the scope of their ids."""
        starts = self.chunk_starts.searchsorted(self._write_starts)
        for first, stop in pairwise(starts.tolist()):
            yield map(self.verified_chunk, range(first, stop))

    def verify(self) -> None:
        """Read every byte, and raise a `FormatError` that names the first damaged file.

        It checks each file's checksum, validates each sample, and compares the index and the totals with the shards.
        """
        stored, first = self.sample_index, 0
        for entry, shards in zip(self.manifest.index, self.verified_writes(), strict=True):
            actual = IndexBuilder(shards)
            has_spans = np.array_equal(actual.spans(), self._read_spans(entry))
            if len(actual) != entry.samples or not actual.describes(stored, first) or not has_spans:
                raise damaged(self.folder.where(entry.name), "it does not describe the shards")
            first += entry.samples
        if (stored.length.sum(), stored.targets.sum()) != (self.manifest.tokens, self.manifest.targets):
            raise damaged(self.folder.where(MANIFEST), "its counts of tokens and targets are not those of the shards")

    def to_hf(self) -> "datasets.Dataset":
        """Return a `datasets.Dataset` with the shards' columns. It shares their memory.

        Where two writes use one id, the later gets a suffix.
        """
        return to_hf(self, fingerprint=checksum(self.manifest.encode())[:16])

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.folder, self.manifest.encode())


def hold_files(folder: Folder, manifest: Manifest) -> dict[FileEntry, pa.Buffer]:
    """Check that the manifest's files are there, and map the local ones, so that no later write can take them away."""
    with _naming_map_limit(folder, manifest):
        return folder.hold(manifest)


@contextmanager
def _naming_map_limit(folder: Folder, manifest: Manifest) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if os.strerror(errno.ENOMEM) not in str(error):  # Arrow gives the text, and not the number
            raise
        raise StorageError(
            f"cannot map the {len(manifest.files)} files of {folder.location} into memory. Each file of a dataset "
            "takes one mapping, and a process may have at most vm.max_map_count of them (often 65530), within its "
            "`ulimit -v`. Raise that limit, open fewer datasets at once, or write them with a larger shard_bytes."
        ) from error


def _reopen(folder: Folder, encoded: bytes) -> Dataset:
    manifest = Manifest.decode(encoded, folder.where(MANIFEST))
    try:
        return Dataset(folder, manifest)
    except FormatError:
        if folder.manifest() == manifest:
            raise
        raise NotFoundError(
            f"{folder.location} was rewritten after it was opened, so another process cannot map it. Open it again."
        ) from None
