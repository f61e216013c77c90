"""The files of one dataset: how they are read, and how a write becomes visible all at once."""

import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock
import pyarrow as pa

from datastream.errors import AlreadyExistsError, DatastreamError, StorageError
from datastream.sample.lazy import cached_property
from datastream.store.compression import write_unpacked
from datastream.store.durable import sync, write_synced
from datastream.store.manifest import (
    MANIFEST,
    MAX_MANIFEST_BYTES,
    PENDING,
    FileEntry,
    Manifest,
    checksum,
    damaged,
    is_own_name,
)
from datastream.store.objects.cache import Cache, map_file

_LOCK = ".lock"


class Folder(ABC):
    """A place that holds a dataset's files."""

    location: str
    is_remote = False
    cache: Cache
    """Has the files that are downloaded, and the shards that are unpacked."""
    salt = ""
    """Goes into the names of the files that the current write makes."""

    def where(self, name: str) -> str:
        return f"{self.location}/{name}"

    def manifest(self) -> Manifest | None:
        data = self.manifest_bytes()
        return None if data is None else Manifest.decode(data, self.where(MANIFEST))

    def found(self) -> tuple[set[str], bytes | None]:
        """Return the names and the manifest that a write, which has just begun, builds on."""
        return self.names(), self.manifest_bytes()

    def check_size(self, entry: FileEntry, size: int) -> None:
        if size != entry.bytes:
            raise damaged(self.where(entry.name), f"it has {size} bytes, but the manifest says {entry.bytes}")

    def unconfirmed(self, manifest: Manifest, error: Exception) -> StorageError:
        """The one error after which a write may be there, so that repeating an append could double it."""
        return StorageError(
            f"{str(error).rstrip('.')}. This write may or may not have been committed. Check before you repeat it: "
            f"with it, {self.location} has {manifest.samples} samples."
        )

    @abstractmethod
    def manifest_bytes(self) -> bytes | None:
        """Return the manifest's bytes, at most one more than the limit, or None if there is no manifest."""

    @abstractmethod
    def names(self) -> set[str]:
        """Return the names of everything in the folder."""

    @abstractmethod
    def hold(self, entries: list[FileEntry]) -> dict[str, pa.Buffer]:
        """Check that the files are there, and return the content of those that can be mapped at no cost."""

    @abstractmethod
    def map(self, entry: FileEntry) -> pa.Buffer:
        """Return a file's content without reading it into private memory."""

    @abstractmethod
    def map_unpacked(self, entry: FileEntry, held: pa.Buffer | None) -> pa.Buffer:
        """Return the cache's file for a compressed shard, which `held` has if it is mapped already."""

    @abstractmethod
    def writing(self) -> AbstractContextManager[None]:
        """Be a writer of the folder. Of writers that overlap, at most one commits."""

    @abstractmethod
    def begin(self) -> None:
        """Leave a pending manifest, which tells the files of a killed write from a dataset that lost its manifest."""

    @abstractmethod
    def stage(self, name: str, *parts: pa.Buffer | bytes) -> str:
        """Store a file for a later commit, and return the name that it has until then."""

    @abstractmethod
    def commit(self, manifest: Manifest) -> None:
        """Give the staged files their names, and replace the manifest last."""

    @abstractmethod
    def abandon(self) -> None:
        """Delete what a write has stored that will not be committed."""

    @abstractmethod
    def tidy(self, manifest: Manifest) -> None:
        """After a commit, delete the files that earlier datasets and killed writes have left."""


def removal_order(names: Iterable[str]) -> list[str]:
    """The pending manifest goes last: without it, the next write would not dare to delete what a failure leaves."""
    return sorted(filter(is_own_name, names), key=lambda name: name == MANIFEST + PENDING)


class LocalFolder(Folder):
    """A folder on a POSIX file system."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        self._cache_settings = cache_dir, cache_bytes
        self.path = Path(path).expanduser().absolute()
        self.location = str(self.path)
        self._staged: set[str] = set()
        self._found: set[str] = set()

    @cached_property
    def cache(self) -> Cache:
        return Cache.at(*self._cache_settings)

    def manifest_bytes(self) -> bytes | None:
        path = self.path / MANIFEST
        with self._reporting_failure("read"):
            try:
                path.lstat()  # `exists` and `is_file` would also say no to some errors, and to a broken link
            except (FileNotFoundError, NotADirectoryError):
                return None
            if not stat.S_ISREG(path.stat().st_mode):
                raise damaged(self.where(MANIFEST), "it is not a file")
            with path.open("rb") as file:
                return file.read(min(os.fstat(file.fileno()).st_size, MAX_MANIFEST_BYTES + 1))

    def names(self) -> set[str]:
        with self._reporting_failure("list"):
            return {path.name for path in self.path.iterdir()} - {_LOCK}

    def hold(self, entries: list[FileEntry]) -> dict[str, pa.Buffer]:
        return {entry.name: self.map(entry) for entry in entries}

    def map(self, entry: FileEntry) -> pa.Buffer:
        try:
            content = map_file(self.where(entry.name))
        except FileNotFoundError:
            raise damaged(self.location, f"{entry.name} is missing") from None
        self.check_size(entry, content.size)
        return content

    def map_unpacked(self, entry: FileEntry, held: pa.Buffer | None) -> pa.Buffer:
        def unpack(file: BinaryIO) -> None:
            compressed = self.map(entry) if held is None else held
            if checksum(compressed) != entry.sha256:
                raise damaged(self.where(entry.name), "its SHA-256 is not the one in the manifest")
            write_unpacked(compressed, entry, self.where(entry.name), file)

        return self.cache.map(entry, unpack)

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._reporting_failure():
            is_new = False
            with suppress(FileExistsError):
                self.path.mkdir(parents=True)
                is_new = True
            if not stat.S_ISDIR(self.path.stat().st_mode):
                raise AlreadyExistsError(f"{self.location} is a file, but a dataset is a folder. Choose another path.")
        # The kernel releases this lock when its holder dies, so a killed write blocks nobody.
        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        with self._reporting_failure():
            lock.acquire()
        try:
            yield
        finally:
            with suppress(OSError):  # tidying up must not turn the write's outcome into another
                if MANIFEST not in self.names():
                    (self.path / _LOCK).unlink(missing_ok=True)
                    if is_new:
                        self.path.rmdir()
            lock.release()

    def begin(self) -> None:
        self._staged, self._found = set(), self.names()
        self.stage(MANIFEST, b"")

    def stage(self, name: str, *parts: pa.Buffer | bytes) -> str:
        with self._reporting_failure():
            write_synced(self.path / (name + PENDING), *parts)
        self._staged.add(name)
        return name + PENDING

    def commit(self, manifest: Manifest) -> None:
        self.stage(MANIFEST, manifest.encode())
        with self._reporting_failure():
            # Only this write's own: a killed one may have left half a file that waits for the same name.
            for name in self._staged.intersection(entry.name for entry in manifest.files):
                (self.path / (name + PENDING)).replace(self.path / name)
            sync(self.path)
        try:
            with self._reporting_failure():
                (self.path / (MANIFEST + PENDING)).replace(self.path / MANIFEST)
                sync(self.path)
        except StorageError as error:
            raise self.unconfirmed(manifest, error) from error

    def abandon(self) -> None:
        self.remove(self.names() - self._found)

    def tidy(self, manifest: Manifest) -> None:
        self.remove(self.names() - {MANIFEST, *(entry.name for entry in manifest.files)})

    def remove(self, names: Iterable[str]) -> None:
        with self._reporting_failure():
            for name in removal_order(names):
                (self.path / name).unlink(missing_ok=True)

    @contextmanager
    def _reporting_failure(self, doing: str = "write to") -> Iterator[None]:
        try:
            yield
        except filelock.Timeout:
            raise StorageError(f"another process is writing to {self.location}. Wait until it ends.") from None
        except DatastreamError:
            raise
        except OSError as error:
            raise StorageError(f"cannot {doing} {self.location}: {error.strerror}.") from error
