"""Checking a dataset's files for damage as they are read, a block at a time, and each block only once."""

import errno
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datastream.errors import FormatError, StorageError
from datastream.sample.chunk import Chunk
from datastream.sample.ids import Numbers
from datastream.sample.ragged import Ragged
from datastream.store.compression import unpacked_content
from datastream.store.folder import Folder
from datastream.store.manifest import FileEntry, Manifest, block_checksum, checksum, damaged

# By then most of a shard's blocks have been checked, and finding the others costs more than checking them.
_PARTIAL_READS = 8


class CheckedFiles:
    """The content of a manifest's files. `held` has those that are mapped already, by name."""

    def __init__(self, folder: Folder, manifest: Manifest, held: dict[str, pa.Buffer]) -> None:
        self.folder, self.manifest, self.held = folder, manifest, held
        self._first_flag, count = {}, 0
        for entry in manifest.files:
            self._first_flag[entry.name] = count
            count += entry.block_count
        # Shared with forked workers, which would otherwise each check every block again in each epoch.
        self._flags = np.frombuffer(mmap.mmap(-1, count + 1), bool)

    def unchecked(self, entry: FileEntry) -> pa.Buffer:
        """Return a file's content. That of a compressed shard is unpacked, and has been checked whole."""
        with naming_map_limit(self.folder, self.manifest):
            return self._unpacked(entry) if entry.unpacked else self._stored(entry)

    def _stored(self, entry: FileEntry) -> pa.Buffer:
        content = self.held.get(entry.name)
        return self.folder.map(entry) if content is None else content

    def _unpacked(self, entry: FileEntry) -> pa.Buffer:
        is_checked = self.is_checked(entry)
        for _ in range(2):
            cached = self.folder.map_unpacked(entry, self.held.get(entry.name))
            content = unpacked_content(cached, check=not is_checked.all())
            if content is not None:
                is_checked[:] = True
                return content
            self.folder.cache.discard(entry)
        raise StorageError(f"the cache {self.folder.cache.path} does not keep what is written to it. Set cache_dir.")

    def verify(self, entry: FileEntry) -> None:
        """Check a file's SHA-256. That of a remote, compressed shard is checked when it is downloaded."""
        if not (entry.unpacked and self.folder.is_remote):
            self._check_sha256(entry, self._stored(entry))

    def checked(self, entry: FileEntry) -> pa.Buffer:
        content = self.unchecked(entry)
        self.check(entry, content)
        return content

    def is_checked(self, entry: FileEntry) -> NDArray[np.bool_]:
        """Tell for each block whether it has been found intact."""
        first = self._first_flag[entry.name]
        return self._flags[first : first + entry.block_count]

    def check(self, entry: FileEntry, content: pa.Buffer, wanted: NDArray[np.bool_] | bool = True) -> None:
        """Check the blocks that `wanted` marks. A file of version 1 or 2 is one block, with only its SHA-256."""
        is_checked, size, data = self.is_checked(entry), entry.block_bytes, memoryview(content)
        for block in np.flatnonzero(wanted & ~is_checked).tolist():
            if not entry.blocks:
                self._check_sha256(entry, content)
            elif block_checksum(data[block * size : (block + 1) * size]) != entry.blocks[4 * block : 4 * block + 4]:
                raise self._damaged(entry, f"the block at byte {block * size:,} does not have its checksum")
            is_checked[block] = True

    def _check_sha256(self, entry: FileEntry, content: pa.Buffer) -> None:
        if checksum(content) != entry.sha256:
            raise self._damaged(entry, "its SHA-256 is not the one in the manifest")

    def _damaged(self, entry: FileEntry, cause: str) -> FormatError:
        where = self.folder.where(entry.name)
        if not self.folder.is_remote:
            return damaged(where, cause)
        cache = self.folder.cache
        cache.discard(entry)
        return FormatError(
            f"the copy of {where} in {cache.path} was damaged: {cause}. It has been deleted, so try again."
        )


class PartlyCheckedShard:
    """A shard whose structure and small columns are checked. Its channels and images are checked as they are read."""

    def __init__(self, files: CheckedFiles, entry: FileEntry, content: pa.Buffer, chunk: Chunk) -> None:
        self._files, self._entry, self._content, self.chunk = files, entry, content, chunk
        self._reads = 0
        is_deferred = np.zeros(entry.block_count, bool)
        for starts, stops in self._extents(np.array([0]), np.array([len(chunk)])):
            if len(starts) == 1:
                is_deferred[-(-starts[0] // entry.block_bytes) : stops[0] // entry.block_bytes] = True
        files.check(entry, content, ~is_deferred)

    def check_all(self) -> None:
        self._files.check(self._entry, self._content)

    def check_rows(self, rows: Numbers) -> None:
        self._reads += 1
        if self._reads > _PARTIAL_READS or self._entry.block_count == 1:
            self.check_all()
            return
        # Counts the ranges that cover each block:  blocks 1-2 and 2-3  ->  [0 1 1 -1 -1]  ->  [0 1 2 1 0]
        size, edges = self._entry.block_bytes, np.zeros(self._entry.block_count + 1, np.int64)
        for starts, stops in self._extents(rows, rows + 1):
            np.add.at(edges, starts // size, 1)
            np.add.at(edges, -(-stops // size), -1)
        self._files.check(self._entry, self._content, edges.cumsum()[:-1] > 0)

    def _extents(self, firsts: Numbers, stops: Numbers) -> Iterator[tuple[Numbers, Numbers]]:
        """Yield the ranges of the file's bytes that each channel, and then the images, have for some runs of rows."""
        for channel in self.chunk.channels:
            offsets, values, _ = self.chunk.columns[channel.name]
            starts: NDArray[np.integer] = offsets[firsts]
            ends: NDArray[np.integer] = offsets[stops]
            if channel.is_ragged:
                lists = Ragged.of(values)
                values, starts, ends = lists.values, lists.offsets[starts], lists.offsets[ends]
            yield from self._in_file(values.ctypes.data, values.strides[0], starts, ends)
        images = self.chunk.images
        if images and len(images.numbers):
            _, offset_buffer, data = images.dictionary.buffers()
            bounds = np.frombuffer(offset_buffer, np.int64, len(images.dictionary) + 1)
            if stops[0] - firsts[0] == len(self.chunk):
                yield from self._in_file(data.address, 1, bounds[:1], bounds[-1:])
            else:
                used = np.concatenate([images.numbers[images.entries(row)] for row in firsts.tolist()])
                yield from self._in_file(data.address, 1, bounds[used], bounds[used + 1])

    def _in_file(
        self, address: int, stride: int, starts: NDArray[np.integer], stops: NDArray[np.integer]
    ) -> Iterator[tuple[Numbers, Numbers]]:
        first = address - self._content.address
        if 0 <= first < self._content.size:  # or Arrow has copied the values, to align them
            yield first + starts.astype(np.int64) * stride, first + stops.astype(np.int64) * stride


def hold_files(folder: Folder, manifest: Manifest, entries: Iterable[FileEntry]) -> dict[str, pa.Buffer]:
    """Check that some files are there, and map the local ones, so that no later write can take them away."""
    with naming_map_limit(folder, manifest):
        return folder.hold(list(entries))


@contextmanager
def naming_map_limit(folder: Folder, manifest: Manifest) -> Iterator[None]:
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
