"""The manifest, which names every file of a dataset, and the naming of those files."""

import builtins
import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Annotated

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_digest

from datastream.errors import FormatError, SampleError
from datastream.sample.channel import Channel, merge_channels
from datastream.sample.images.settings import ImageSettings
from datastream.sample.lazy import cached_property
from datastream.sample.origin import Facts, Origin, Scorers, Sha256
from datastream.sample.schema import ChannelSpec, declared_channels, sample_schema
from datastream.sample.versions import DATASET, rows_version

MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 64 << 20
PENDING = ".pending"

# The pattern has no slash, so a manifest cannot point outside its folder.
_FILE_NAME = r"(shard-[0-9]{6,}-[0-9a-f]{16}\.arrow|(index|keys|records)-[0-9]{6,}-[0-9a-f]{16}\.ipc)"
_OWN_NAME = re.compile(rf"({_FILE_NAME}|{re.escape(MANIFEST)}(\.[0-9a-f]{{32}}(?=.))?)({re.escape(PENDING)})?")

Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


_MIN_BLOCK_BYTES, _MAX_BLOCKS = 64 << 10, 256


class UnpackedShard(msgspec.Struct, frozen=True):
    """What a compressed shard would be without its compression."""

    bytes: Annotated[int, msgspec.Meta(ge=0, le=2**32)]
    sha256: Sha256


class FileEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """A file of a dataset."""

    name: Annotated[str, msgspec.Meta(pattern=f"^{_FILE_NAME}$")]
    samples: Annotated[int, msgspec.Meta(ge=1, le=2**53)]
    bytes: Count
    sha256: Sha256
    blocks: builtins.bytes = b""
    """Four bytes of checksum for each block. Files of versions 1 and 2 have none."""
    records: "FileEntry | None" = None
    """Of a shard, the file with its samples' records."""
    keys: "FileEntry | None" = None
    """Of an index file, the file with its samples' record ids."""
    unpacked: UnpackedShard | None = None
    """Set if it is a compressed shard."""

    @classmethod
    def describe(cls, pattern: str, number: int, samples: int, *parts: pa.Buffer, salt: str = "") -> "FileEntry":
        """The name follows from the content, so a new file never replaces different bytes that a reader relies on."""
        digest, size = checksum(*parts), sum(map(len, parts))
        tag = hashlib.sha256((salt + digest).encode()).hexdigest() if salt else digest
        blocks = b"".join(_block_checksums(parts, _block_bytes(size)))
        return cls(pattern.format(f"{number:06d}-{tag[:16]}"), samples, size, digest, blocks)

    @property
    def cached_bytes(self) -> int:
        """What it takes in the cache, where a compressed shard lies unpacked, with some room to spare."""
        return self.unpacked.bytes * 65 // 64 + 8192 if self.unpacked else self.bytes

    @property
    def content_sha256(self) -> str:
        """A hash that compression does not change."""
        return self.unpacked.sha256 if self.unpacked else self.sha256

    @property
    def block_bytes(self) -> int:
        return _block_bytes(self.bytes) if self.blocks else max(self.bytes, 1)

    @property
    def block_count(self) -> int:
        return len(self.blocks) // 4 or 1


def _block_bytes(file_bytes: int) -> int:
    return max(_MIN_BLOCK_BYTES, -(-file_bytes // _MAX_BLOCKS))


def block_checksum(block: memoryview) -> bytes:
    return xxh3_64_digest(block)[:4]


def _block_checksums(parts: Iterable[pa.Buffer], size: int) -> Iterator[bytes]:
    digest, room = xxh3_64(), size
    for buffer in parts:
        part = memoryview(buffer)
        while len(part) >= room:
            digest.update(part[:room])
            yield digest.digest()[:4]
            part, digest, room = part[room:], xxh3_64(), size
        digest.update(part)
        room -= len(part)
    if room < size:
        yield digest.digest()[:4]


def starts_of(entries: Iterable[FileEntry]) -> NDArray[np.int64]:
    """Return the number of each file's first sample, and then the count of samples."""
    return np.cumsum([0, *(entry.samples for entry in entries)])


class Manifest(msgspec.Struct, frozen=True, dict=True):
    """The content of manifest.json."""

    format_version: int
    samples: Count
    tokens: Count
    targets: Count
    channels: list[ChannelSpec]
    stored_channels: list[str]
    shards: list[FileEntry]
    index: list[FileEntry]
    origin: Origin | None = None
    image_processor: ImageSettings | msgspec.UnsetType = msgspec.UNSET
    scorers: Scorers = {}

    @classmethod
    def decode(cls, data: bytes, where: str) -> "Manifest":
        if len(data) > MAX_MANIFEST_BYTES:
            raise FormatError(f"{where} is over the limit of {MAX_MANIFEST_BYTES} bytes, so it is not a manifest.")
        manifest = DATASET.decode(data, cls, where)
        try:
            declared = {channel.name for channel in declared_channels(manifest.schema)}
        except SampleError as error:
            raise damaged(where, str(error).rstrip(".")) from None
        if manifest.format_version < 3 and manifest.format_version != rows_version(bool(manifest.image_processor)):
            raise damaged(where, "its format version must be 2 if it has an image processor, and 1 if not")
        if not declared.issuperset(manifest.stored_channels):
            raise damaged(where, "it stores a channel that it does not declare")
        if any(sum(entry.samples for entry in part) != manifest.samples for part in (manifest.shards, manifest.index)):
            raise damaged(where, "its counts of samples disagree")
        for entry in manifest.files:
            if entry.blocks and len(entry.blocks) != 4 * -(-entry.bytes // entry.block_bytes):
                raise damaged(where, f"it does not have one checksum for each block of {entry.name}")
            if entry.unpacked and entry.blocks:
                raise damaged(where, f"it has checksums for blocks of {entry.name}, which is compressed")
            if any(beside and beside.samples != entry.samples for beside in (entry.records, entry.keys)):
                raise damaged(where, "its counts of samples disagree")
        return manifest

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"

    @cached_property
    def declared(self) -> tuple[Channel, ...]:
        return merge_channels(spec.channel() for spec in self.channels)

    @cached_property
    def schema(self) -> pa.Schema:
        return sample_schema(self.declared, self.stored_channels, self.image_processor or None)

    @property
    def facts(self) -> Facts:
        return Facts(self.origin, self.scorers)

    @property
    def sample_files(self) -> list[FileEntry]:
        """The files that a stream reads."""
        return [*self.shards, *self.index]

    @property
    def record_files(self) -> list[FileEntry]:
        return [beside for entry in self.sample_files for beside in (entry.records, entry.keys) if beside]

    @property
    def files(self) -> list[FileEntry]:
        return [*self.sample_files, *self.record_files]


def checksum(*parts: pa.Buffer) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def is_own_name(name: str) -> bool:
    """Tell whether a writer could have made a file of this name. No other file is ever deleted."""
    return _OWN_NAME.fullmatch(name) is not None


def damaged(where: str, cause: str) -> FormatError:
    return FormatError(f"{where} is damaged: {cause}. Restore it from a copy, or write the dataset again.")
