"""Reading a dataset."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datastream.errors import FormatError, NotFoundError, SampleError
from datastream.sample.chunk import Chunk
from datastream.sample.ids import Numbers
from datastream.sample.images.spans import ImageSpans
from datastream.sample.index import IMAGE_INDEX_SCHEMA, INDEX_SCHEMA, IndexBuilder, SampleIndex, stored_spans
from datastream.sample.lazy import cached_property
from datastream.sample.samples import SampleSequence
from datastream.sample.source_records import RecordRefs
from datastream.sample.validate import checked_chunk
from datastream.store.checksums import CheckedFiles, PartlyCheckedShard, hold_files
from datastream.store.folder import Folder
from datastream.store.importing.hf import to_hf
from datastream.store.ipc import deserialize
from datastream.store.locate import folder_at
from datastream.store.manifest import MANIFEST, FileEntry, Manifest, checksum, damaged, starts_of
from datastream.store.record_files import StoredRecords

if TYPE_CHECKING:
    from datasets import Dataset as HubDataset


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
        cache_dir: Where remote and unpacked shards are kept: `$DATASTREAM_CACHE_DIR`, or `~/.cache/datastream`.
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

    def __init__(self, folder: Folder, manifest: Manifest, held: dict[str, pa.Buffer] | None = None) -> None:
        self.folder, self.manifest = folder, manifest
        self.location: str = folder.location
        self.channels, self.schema = manifest.declared, manifest.schema
        self.origin, self.scorers = manifest.origin, manifest.scorers
        self.chunk_starts, self._write_starts = starts_of(manifest.shards), starts_of(manifest.index)
        self._files = CheckedFiles(folder, manifest, _held_files(folder, manifest) if held is None else held)
        self._uses_cache = folder.is_remote or any(entry.unpacked for entry in manifest.shards)
        # Threads share no lock, which a fork could leave held. At worst, two of them read one shard.
        self._shards: dict[int, PartlyCheckedShard] = {}
        self._checked: dict[int, Chunk] = {}

    @property
    def has_records(self) -> bool:
        """Whether it keeps any record, with its file and line."""
        return self._records.has_details

    @cached_property
    def _records(self) -> StoredRecords:
        return StoredRecords(self._files)

    def record_refs(self, indices: Numbers) -> RecordRefs:
        return RecordRefs.within(self._records, indices)

    @cached_property
    def scope_names(self) -> Sequence[str]:
        """They are the same each time that the dataset is opened."""
        names = []
        for number, first in enumerate(self.chunk_starts.searchsorted(self._write_starts[:-1], "right") - 1):
            described = self.location, number, self.manifest.shards[first].sha256
            names.append(hashlib.sha256(ascii(described).encode()).hexdigest()[:16])
        return names

    @property
    def datasets(self) -> tuple["Dataset", ...]:
        return (self,)

    @property
    def shard_starts(self) -> Numbers:
        return self.chunk_starts

    def _fingerprinted(self) -> Iterator[bytes]:
        return (entry.content_sha256.encode() for entry in self.manifest.sample_files)

    @property
    def is_remote(self) -> bool:
        return self.folder.is_remote

    @cached_property
    def sample_index(self) -> SampleIndex:
        return SampleIndex.concat([SampleIndex.from_arrow(self._read_index(entry)) for entry in self.manifest.index])

    def image_spans(self) -> ImageSpans:
        parts = map(self._read_spans, self.manifest.index if self.image_processor else ())
        return ImageSpans.concat(zip(self._write_starts.tolist(), parts, strict=False))

    def _read_index(self, entry: FileEntry) -> pa.RecordBatch:
        others = [IMAGE_INDEX_SCHEMA] if self.image_processor else []
        return deserialize(
            self._files.checked(entry), entry.samples, INDEX_SCHEMA, self.folder.where(entry.name), *others
        )

    def _read_spans(self, entry: FileEntry) -> ImageSpans:
        try:
            return stored_spans(self._read_index(entry))
        except pa.ArrowException as error:
            raise damaged(self.folder.where(entry.name), f"its image spans are not valid ({error})") from None

    def chunk(self, number: int) -> Chunk:
        chunk = self._checked.get(number)
        if chunk is None:
            shard = self._shard(number)
            with self._forgetting_if_damaged(number):
                shard.check_all()
            chunk = self._checked[number] = shard.chunk
        return chunk

    def chunk_with(self, number: int, rows: Numbers) -> Chunk:
        if self.is_checked(number):
            return self.chunk(number)
        shard = self._shard(number)
        with self._forgetting_if_damaged(number):
            shard.check_rows(rows)
        return shard.chunk

    def is_checked(self, number: int) -> bool:
        return number in self._checked or bool(self._files.is_checked(self.manifest.shards[number]).all())

    def verified_chunk(self, number: int) -> Chunk:
        return self._parsed(number, self._files.checked(self.manifest.shards[number]), values=True)

    def _shard(self, number: int) -> PartlyCheckedShard:
        shard = self._shards.get(number)
        if shard is None:
            self._forget_evicted()
            entry = self.manifest.shards[number]
            content = self._files.unchecked(entry)
            try:
                chunk = self._parsed(number, content, values=False)
            except FormatError:
                self._files.check(entry, content)  # which names the cause, and clears the cache of it
                raise
            shard = self._shards[number] = PartlyCheckedShard(self._files, entry, content, chunk)
        return shard

    def _forget_evicted(self) -> None:
        """A file that has left the cache takes up disk for as long as it is mapped."""
        if not self._uses_cache:
            return
        for number in self._shards.copy():
            entry = self.manifest.shards[number]
            if (self.is_remote or entry.unpacked) and not self.folder.cache.holds(entry):
                self._shards.pop(number, None)
                self._checked.pop(number, None)

    @contextmanager
    def _forgetting_if_damaged(self, number: int) -> Iterator[None]:
        try:
            yield
        except FormatError:
            self._shards.pop(number, None)  # so that a remote shard is downloaded again
            raise

    def _parsed(self, number: int, content: pa.Buffer, *, values: bool) -> Chunk:
        entry = self.manifest.shards[number]
        where = self.folder.where(entry.name)
        batch = deserialize(content, entry.samples, self.schema, where)
        try:
            return checked_chunk(batch, self.channels, int(self.chunk_starts[number]), values=values)
        except SampleError as error:
            raise damaged(where, str(error).rstrip(".")) from None

    def scopes(self, indices: Numbers) -> Numbers:
        return self._write_starts.searchsorted(indices, "right") - 1

    def _fully_verified(self, number: int) -> Chunk:
        entry = self.manifest.shards[number]
        self._files.verify(entry)
        return self.verified_chunk(number)

    def _verified_writes(self) -> Iterator[Iterator[Chunk]]:
        starts = self.chunk_starts.searchsorted(self._write_starts)
        for first, stop in pairwise(starts.tolist()):
            yield map(self._fully_verified, range(first, stop))

    def verify(self) -> None:
        """Read every byte, and raise a `FormatError` that names the first damaged file.

        It checks each file's checksum, validates each sample, and compares the index and the totals with the shards.
        """
        for entry in (*self.manifest.index, *self.manifest.record_files):
            self._files.verify(entry)
        for start, stop in pairwise(self.chunk_starts.tolist()):
            self._records.keys(np.arange(start, stop))
            if self.has_records:
                self._records.read(np.arange(start, stop))
        stored, first = self.sample_index, 0
        for entry, shards in zip(self.manifest.index, self._verified_writes(), strict=True):
            actual = IndexBuilder(shards if entry.keys else map(_pending_as_completed, shards))
            has_spans = np.array_equal(actual.spans(), self._read_spans(entry))
            if len(actual) != entry.samples or not actual.describes(stored, first) or not has_spans:
                raise damaged(self.folder.where(entry.name), "it does not describe the shards")
            first += entry.samples
        if (stored.length.sum(), stored.targets.sum()) != (self.manifest.tokens, self.manifest.targets):
            raise damaged(self.folder.where(MANIFEST), "its counts of tokens and targets are not those of the shards")

    def to_hf(self) -> "HubDataset":
        """Return a `datasets.Dataset` with the shards' columns. It shares their memory.

        Where two writes use one id, the later gets a suffix. Data with ids also gets the column `provenance`.
        """
        return to_hf(self, fingerprint=checksum(os.fsencode(self.location), self.manifest.encode())[:16])

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.folder, self.manifest.encode())


def _pending_as_completed(chunk: Chunk) -> Chunk:
    """An index of version 1 or 2 counts the targets of a pending sample."""
    batch, place = chunk.batch, chunk.batch.schema.get_field_index("status")
    statuses = pc.replace_substring(batch["status"], "pending", "completed")
    return Chunk(batch.set_column(place, batch.schema.field(place), statuses), chunk.channels[1:])


def _held_files(folder: Folder, manifest: Manifest) -> dict[str, pa.Buffer]:
    held = hold_files(folder, manifest, manifest.sample_files)
    if not folder.is_remote:
        for entry in manifest.record_files:
            with suppress(FormatError):  # a stream needs none of them, and reading one names what is wrong
                held |= hold_files(folder, manifest, [entry])
    return held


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
