"""A dataset's folder in object storage, or on any other pyarrow or fsspec file system."""

import hashlib
import io
import os
import pickle
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO, TypeVar

import pyarrow as pa
from pyarrow import fs

from datastream.errors import AlreadyExistsError, FormatError, StorageError
from datastream.store.compression import write_unpacked
from datastream.store.folder import Folder, removal_order
from datastream.store.manifest import MANIFEST, MAX_MANIFEST_BYTES, PENDING, FileEntry, Manifest, damaged
from datastream.store.objects.background import holding_off_forks
from datastream.store.objects.cache import Cache

# Seconds between attempts. A run that is under way outlasts a short outage. A wrong URL is reported at once.
PATIENT, BRIEF = (0.2, 1.0, 4.0, 15.0, 40.0), (0.2, 1.0)
_READ_BYTES = 8 << 20
_PROPOSAL = re.compile(rf"{re.escape(MANIFEST)}\.[0-9a-f]{{32}}{re.escape(PENDING)}")
# A server takes far less than this to copy a manifest, once it has begun to.
_COPY_SECONDS = 2.0

_Result = TypeVar("_Result")


@dataclass
class _RemoteWrite:
    base: bytes | None
    """The manifest as the write found it."""
    uploaded: set[str] = field(default_factory=set)
    listed: set[str] = field(default_factory=set)
    """The folder's files just before the commit."""
    sent: Manifest | None = None
    """The new manifest, for as long as it may have been put in place."""


class RemoteFolder(Folder):
    """Files are read through a local cache. `location` is for messages, and so has no credentials."""

    is_remote = True

    def __init__(self, filesystem: fs.FileSystem, root: str, location: str, cache: Cache) -> None:
        self._root, self.location, self.cache = root.rstrip("/"), location.rstrip("/"), cache
        self._filesystem, self._copies = filesystem, {os.getpid(): filesystem}
        self._existing: set[str] = set()
        self._write = _RemoteWrite(None)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFolder, (self._filesystem, self._root, self.location, self.cache)

    @property
    def _fs(self) -> fs.FileSystem:
        """This process's own client: a forked one would share its parent's connections."""
        if os.getpid() not in self._copies:
            self._copies.setdefault(os.getpid(), pickle.loads(pickle.dumps(self._filesystem)))
        return self._copies[os.getpid()]

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _retried(self, doing: str, name: str, delays: Sequence[float], action: Callable[[], _Result]) -> _Result:
        """Run a request. To a read, a missing file is an answer, and so is raised as it is."""
        for delay in (*delays, None):
            try:
                with holding_off_forks():
                    return action()
            except Exception as error:  # each fsspec file system has errors of its own
                if isinstance(error, _Final) or (isinstance(error, FileNotFoundError) and doing == "read"):
                    raise
                if delay is None:
                    message = f"cannot {doing} {self.where(name)} after {len(delays) + 1} attempts: {error}"
                    raise StorageError(message) from error
                time.sleep(delay)
        raise AssertionError

    def _read_small(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError), self._fs.open_input_file(self._path(name)) as file:
            size = min(file.size(), MAX_MANIFEST_BYTES + 1)
            content = bytes(file.read(size))
            if len(content) < size:
                raise OSError(f"only {len(content)} of its {size} bytes came")
            return content
        # Some file systems call any file missing that they cannot reach. Believing that would start a new dataset.
        if name == MANIFEST and name in self._existing:
            raise OSError("it is listed, but cannot be found")
        return None

    def _small_file(self, name: str) -> bytes | None:
        return self._retried("read", name, BRIEF, partial(self._read_small, name))

    def manifest_bytes(self) -> bytes | None:
        return self._small_file(MANIFEST)

    def _list(self) -> dict[str, int | None]:
        listing = self._fs.get_file_info(fs.FileSelector(self._root, allow_not_found=True))
        sizes = {info.base_name: info.size for info in listing}
        if MANIFEST in self._existing and MANIFEST not in sizes:
            raise OSError(f"its {MANIFEST} is no longer listed")
        return sizes

    def _find(self, path: str) -> fs.FileInfo:
        return self._fs.get_file_info(path)

    def names(self) -> set[str]:
        return set(self._retried("list", "", BRIEF, self._list))

    def hold(self, entries: list[FileEntry]) -> dict[str, pa.Buffer]:
        sizes = {}
        with suppress(StorageError):  # one request for all files, if this reader may list them
            sizes = self._retried("list", "", (), self._list)
        for entry in entries:
            if sizes.get(entry.name) != entry.bytes:
                info = self._retried("find", entry.name, BRIEF, partial(self._find, self._path(entry.name)))
                if info.type == fs.FileType.NotFound:
                    raise damaged(self.location, f"{entry.name} is missing")
                self.check_size(entry, info.size)
        return {}

    def map(self, entry: FileEntry, delays: Sequence[float] | None = None) -> pa.Buffer:
        download = self._download_unpacked if entry.unpacked else self._download
        return self.cache.map(entry, partial(download, entry, PATIENT if delays is None else delays))

    def map_unpacked(self, entry: FileEntry, held: pa.Buffer | None) -> pa.Buffer:
        return self.map(entry)

    def _download_unpacked(self, entry: FileEntry, delays: Sequence[float], file: BinaryIO) -> None:
        compressed = io.BytesIO()
        self._download(entry, delays, compressed)
        write_unpacked(pa.py_buffer(compressed.getbuffer()), entry, self.where(entry.name), file)

    def _download(self, entry: FileEntry, delays: Sequence[float], file: BinaryIO) -> None:
        try:
            for _ in range(2):  # the first damage may have happened on the way
                if self._retried("read", entry.name, delays, partial(self._copy, entry, file)) == entry.sha256:
                    return
        except FileNotFoundError:
            raise FormatError(
                f"{self.where(entry.name)} is gone: the dataset was overwritten or deleted after it was opened."
            ) from None
        except _Final as failure:
            raise failure.args[0] from None
        raise damaged(self.where(entry.name), "its SHA-256 is not the one in the manifest")

    def _copy(self, entry: FileEntry, file: BinaryIO) -> str:
        """Copy a file, up to the size that it should have, and return the checksum of what came."""
        digest, left = hashlib.sha256(), entry.bytes
        file.seek(0)
        with self._fs.open_input_stream(self._path(entry.name), compression=None) as source:
            while left and (block := source.read(min(left, _READ_BYTES))):
                digest.update(block)
                left -= len(block)
                try:
                    file.write(block)
                except OSError as error:
                    raise _Final(error) from None
        if left:
            raise OSError(f"only {entry.bytes - left} of its {entry.bytes} bytes came")
        return digest.hexdigest()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Object stores have no locks. Each write's files have names of their own, and `commit` settles who wins."""
        self.salt, self._write = uuid.uuid4().hex, _RemoteWrite(None)
        try:
            if self._retried("find", "", BRIEF, partial(self._find, self._root)).is_file:
                raise AlreadyExistsError(f"{self.location} is a file, but a dataset is a folder. Choose another path.")
            self._existing = self.names()
            self._write.base = self.manifest_bytes()
            if self._write.base is not None and MANIFEST not in self._existing:
                raise self._overtaken()
            yield
        except StorageError as error:
            if self._write.sent is not None:
                raise self.unconfirmed(self._write.sent, error) from error
            raise StorageError(
                f"{str(error).rstrip('.')}. Nothing was committed, so it is safe to try again."
            ) from error
        except FormatError:
            if self._is_overtaken():  # the rival's tidying up has taken a file that this write builds on
                raise StorageError(f"{self._overtaken()} Nothing was committed, so it is safe to try again.") from None
            raise

    def _is_overtaken(self) -> bool:
        with suppress(StorageError):
            return self.manifest_bytes() != self._write.base
        return False

    def found(self) -> tuple[set[str], bytes | None]:
        return self._existing, self._write.base

    def begin(self) -> None:
        if self._fs.type_name not in ("s3", "gcs"):  # where a folder is only a prefix
            self._retried("create", "", BRIEF, partial(self._fs.create_dir, self._root))
        if self._write.base is None:
            self._retried("write", MANIFEST + PENDING, BRIEF, partial(self._upload, MANIFEST + PENDING, b"\n"))

    def stage(self, name: str, *parts: pa.Buffer | bytes) -> str:
        self._write.uploaded.add(name)
        self._retried("write", name, PATIENT, partial(self._upload, name, b"".join(parts)))
        return name

    def _upload(self, name: str, content: bytes) -> None:
        with self._fs.open_output_stream(self._path(name), compression=None) as file:
            file.write(content)

    def commit(self, manifest: Manifest) -> None:
        try:
            self._retried("write", MANIFEST, PATIENT, partial(self._try_commit, manifest))
        except _Final as failure:
            with suppress(StorageError):
                self.abandon()
            raise failure.args[0] from None
        self._existing.add(MANIFEST)

    def _try_commit(self, manifest: Manifest) -> None:
        """Propose the manifest, delete all other proposals, check that none was committed, and move ours into place.

        Each writer proposes before it lists, so of two, at least one sees the other's proposal. Once that is deleted,
        its owner has either committed, which the check shows, or never can. An earlier attempt counts as a rival.
        """
        write, content = self._write, manifest.encode()
        proposal = f"{MANIFEST}.{uuid.uuid4().hex}{PENDING}"
        write.uploaded.add(proposal)
        self._upload(proposal, content)
        sizes = self._list()
        rivals = [name for name in sizes if _PROPOSAL.fullmatch(name) and name != proposal]
        for name in rivals:
            self._delete(name)
        if rivals:
            time.sleep(_COPY_SECONDS)
        current = self._read_small(MANIFEST)
        if current != write.base:
            if write.sent is not None and current is not None and self._includes(current, manifest):
                write.listed.add(proposal)
                return
            write.sent = None
            raise _Final(self._overtaken())
        for name, size in [(proposal, len(content)), *((entry.name, entry.bytes) for entry in manifest.files)]:
            if sizes.get(name) != size:
                raise OSError(f"{name} is missing or incomplete")
        # A manifest that stays as it is shuts out no rival, whose files must therefore stay.
        write.listed = set(sizes) if content != write.base else {proposal}
        write.sent = manifest
        self._move(proposal, MANIFEST)

    def _includes(self, current: bytes, manifest: Manifest) -> bool:
        """Tell whether a stored manifest is this write's, or has been appended to since."""
        own = [entry.name for entry in manifest.index if entry.name in self._write.uploaded]
        return own[-1].encode() in current if own else current == manifest.encode()

    def _move(self, old: str, new: str) -> None:
        try:
            self._fs.move(self._path(old), self._path(new))
        except NotImplementedError:
            # As on Azure without a hierarchical namespace, where an upload would first empty the file. The original
            # is deleted with the write's other leftovers.
            self._fs.copy_file(self._path(old), self._path(new))

    def _overtaken(self) -> StorageError:
        return StorageError(f"another process wrote to {self.location} meanwhile.")

    def abandon(self) -> None:
        self._remove(self._write.uploaded)
        if self._write.base is None:
            left = self.names()
            if MANIFEST in left or left == {MANIFEST + PENDING}:
                self._remove([MANIFEST + PENDING])

    def tidy(self, manifest: Manifest) -> None:
        """Whoever had uploaded a file before this commit builds on an older manifest, and so can no longer commit."""
        self._remove(self._write.listed - {MANIFEST, *(entry.name for entry in manifest.files)})

    def _remove(self, names: Iterable[str]) -> None:
        for name in removal_order(names):
            self._retried("delete", name, BRIEF, partial(self._delete, name))

    def _delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.delete_file(self._path(name))


class _Final(Exception):  # noqa: N818
    """Carries past the retries an error that they cannot mend, such as a full local disk."""
