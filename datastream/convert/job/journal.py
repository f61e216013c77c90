"""The file from which an interrupted conversion continues.

It is a header line and then frames: a little-endian 64-bit length, a CRC-32 and a MessagePack object. A block's
result is used again only for a block with the same key, so a changed file or option can never bring in stale samples.
"""

import fcntl
import hashlib
import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec

from datastream.convert.job.blocks import BlockResult
from datastream.convert.read.images import stamp_of
from datastream.convert.read.inputs import without_credentials
from datastream.errors import AlreadyExistsError, FormatError, StorageError
from datastream.store.objects.cache import Cache

_MAGIC = b"datastream conversion journal "
_HEADER = _MAGIC + b"2\n"
_FRAME = struct.Struct("<QI")


class PlannedCommit(msgspec.Struct, tag=True):
    """Written just before the dataset is committed: the size that the dataset then has."""

    samples: int
    tokens: int


def journal_path(out: str) -> Path:
    if "://" not in out:
        folder = Path(out).expanduser().resolve()
        return folder.parent / f"{folder.name}.converting"
    name = hashlib.sha256(without_credentials(out).rstrip("/").encode()).hexdigest()[:16]
    return Cache.at(None, None).path / "journals" / f"{name}.converting"


class ConversionJournal:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b")
        except OSError as error:
            raise StorageError(f"cannot write {path}: {error.strerror}. Choose a place with --journal FILE.") from None
        try:
            self._begin()
        except BaseException:
            self._file.close()
            raise
        self._place = len(_HEADER)

    def _begin(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StorageError(f"another process is converting with {self.path}. Wait until it ends.") from None
        self._file.seek(0)
        header = self._file.readline(100)
        if _HEADER.startswith(header):
            self._file.write(_HEADER[len(header) :])
            self._file.flush()
        elif header.startswith(_MAGIC):
            raise FormatError(f"another release of datastream left {self.path}. Delete it to start over.")
        else:
            raise AlreadyExistsError(f"{self.path} is not a conversion's journal. Move it, or pass --journal FILE.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or self._size() <= len(_HEADER):
            self.path.unlink(missing_ok=True)
        with suppress(OSError):  # of a write that failed, and has been reported
            self._file.close()

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _read(self, place: int) -> tuple[BlockResult | PlannedCommit | None, int]:
        """Return the frame at a place and the place after it, or None for one that is missing, cut or damaged."""
        self._file.seek(place)
        head = self._file.read(_FRAME.size)
        if len(head) == _FRAME.size:
            length, crc = _FRAME.unpack(head)
            if 0 < length <= self._size() - place and zlib.crc32(content := self._file.read(length)) == crc:
                return msgspec.msgpack.decode(content, type=BlockResult | PlannedCommit), place + _FRAME.size + length
        return None, place

    def ending(self) -> PlannedCommit | None:
        """Return the last frame, if the interrupted run had come as far as its commit."""
        frame, place = self._read(len(_HEADER))
        while isinstance(frame, BlockResult):
            frame, place = self._read(place)
        return frame

    def replay(self, key: bytes) -> BlockResult | None:
        """Return the next result, if it is that of the block with this key, and its image files are unchanged."""
        frame, after = self._read(self._place)
        if not isinstance(frame, BlockResult) or frame.key != key:
            return None
        if any(stamp_of(path) != stamp for path, stamp in frame.stamps.items()):
            return None
        self._place = after
        return frame

    def is_at_ending(self) -> bool:
        return isinstance(self._read(self._place)[0], PlannedCommit)

    def write(self, frame: BlockResult | PlannedCommit) -> None:
        """Add a frame after the last one that was replayed or written, in place of all that followed."""
        content = msgspec.msgpack.encode(frame)
        try:
            self._file.truncate(self._place)
            self._file.write(_FRAME.pack(len(content), zlib.crc32(content)) + content)
            self._file.flush()
            if isinstance(frame, PlannedCommit):
                os.fsync(self._file.fileno())
        except OSError as error:
            raise StorageError(f"cannot write to {self.path}: {error.strerror}.") from None
        self._place += _FRAME.size + len(content)
