"""A local folder of downloaded files, with a cap on its size, which any number of processes share."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import filelock
import pyarrow as pa

from datastream.errors import ConfigError, StorageError, check_count
from datastream.store.manifest import FileEntry

DEFAULT_BYTES = 32 << 30
_WHOLE, _PARTIAL = ".cached", ".partial"
_ANY_CHECKSUM = "[0-9a-f]" * 64


@dataclass(frozen=True)
class Cache:
    """Files are named by their checksums, so they are never out of date. The least recently wanted go first.

    The folder is the only shared state. The kernel releases its locks when their holder dies.
    """

    path: Path
    capacity: int

    @classmethod
    def at(cls, path: str | os.PathLike[str] | None, capacity: int | None) -> "Cache":
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        path = path or os.environ.get("DATASTREAM_CACHE_DIR") or home / "datastream"
        if capacity is None:
            setting = os.environ.get("DATASTREAM_CACHE_BYTES") or str(DEFAULT_BYTES)
            if not setting.isdecimal():
                raise ConfigError(f"DATASTREAM_CACHE_BYTES is {setting!r}, but it must be a whole number of bytes.")
            capacity = int(setting)
        check_count("cache_bytes", capacity)
        return cls(Path(path).expanduser().absolute(), capacity)

    def _file(self, entry: FileEntry) -> Path:
        return self.path / (entry.sha256 + _WHOLE)

    def holds(self, entry: FileEntry) -> bool:
        return self._file(entry).exists()

    def discard(self, entry: FileEntry) -> None:
        with suppress(OSError):
            self._file(entry).unlink()

    def want(self, entry: FileEntry) -> bool:
        """Put a file last in line for eviction, and tell whether it is there."""
        try:
            # The kernel's own time stamps are too coarse to order files that are wanted in one go.
            os.utime(self._file(entry), ns=(time.time_ns(),) * 2)
        except PermissionError:  # it is another user's
            return self.holds(entry)
        except OSError:  # if it is more than a missing file, the download says so
            return False
        return True

    def map(self, entry: FileEntry, download: Callable[[BinaryIO], None]) -> pa.Buffer:
        """Return a file's content. If no other process has it or is getting it, `download` writes it."""
        if entry.cached_bytes > self.capacity:
            raise ConfigError(
                f"{entry.name} has {entry.cached_bytes} bytes, but cache_bytes is {self.capacity}. Raise it."
            )
        content = self._map_if_whole(entry)
        if content is not None:
            return content
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self._download_lock(entry.sha256):
                content = self._map_if_whole(entry)
                return self._add(entry, download) if content is None else content
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(f"cannot write to the cache {self.path}: {error.strerror}. Set cache_dir.") from error

    def _download_lock(self, checksum: str) -> filelock.BaseFileLock:
        # Lock files cannot safely be deleted, so files share 256 of them.
        return filelock.FileLock(self.path / f".{checksum[:2]}.lock")

    def _map_if_whole(self, entry: FileEntry) -> pa.Buffer | None:
        if self.want(entry):
            with suppress(FileNotFoundError):
                content = map_file(self._file(entry))
                return content if content.size == entry.cached_bytes else None
        return None

    def _add(self, entry: FileEntry, download: Callable[[BinaryIO], None]) -> pa.Buffer:
        partial = self._file(entry).with_suffix(_PARTIAL)
        try:
            partial.unlink(missing_ok=True)
            while not self._reserve(partial, entry.cached_bytes):
                time.sleep(0.05)  # downloads in progress fill the cache, and they wait for nobody
            with partial.open("r+b") as file:
                download(file)
                file.flush()
                os.fsync(file.fileno())
            content = map_file(partial)  # before it can be evicted
            with filelock.FileLock(self.path / ".lock"):
                partial.replace(self._file(entry))
            return content
        finally:
            partial.unlink(missing_ok=True)

    def _reserve(self, partial: Path, size: int) -> bool:
        """Make room, and create the file at its full size so that other processes count it."""
        with filelock.FileLock(self.path / ".lock"):
            self._remove_abandoned(partial)
            files = {}
            for file in (file for kind in (_WHOLE, _PARTIAL) for file in self.path.glob(_ANY_CHECKSUM + kind)):
                with suppress(FileNotFoundError):
                    files[file] = file.stat()
            excess = size + sum(stat.st_size for stat in files.values()) - self.capacity
            for file in sorted(files, key=lambda file: files[file].st_mtime_ns):
                if excess > 0 and file.suffix == _WHOLE:
                    file.unlink(missing_ok=True)
                    excess -= files[file].st_size
            if excess <= 0:
                with partial.open("wb") as opened:
                    opened.truncate(size)
            return excess <= 0

    def _remove_abandoned(self, own: Path) -> None:
        """Delete the partial files of killed processes: those under a lock that is free, or that is ours."""
        for partial in self.path.glob(_ANY_CHECKSUM + _PARTIAL):
            if partial.name[:2] == own.name[:2]:
                partial.unlink(missing_ok=True)
                continue
            with suppress(filelock.Timeout), self._download_lock(partial.name).acquire(blocking=False):
                partial.unlink(missing_ok=True)


def map_file(path: str | os.PathLike[str]) -> pa.Buffer:
    # The mapping outlives the descriptor, and the file's name too.
    try:
        with pa.memory_map(os.fspath(path)) as file:
            return file.read_buffer()
    except FileNotFoundError:
        raise
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error}") from error
