"""Compressed shards. Each is unpacked once into the cache, and then mapped as any other shard is."""

import struct
from typing import BinaryIO

import pyarrow as pa
from xxhash import xxh3_64, xxh3_64_intdigest

from datastream.store.ipc import read_batch, serialize
from datastream.store.manifest import FileEntry, damaged

# Arrow's releases may lay one batch out differently, so a copy in the cache has its own length and checksum.
_HEADER = struct.Struct("<QQ48x")


def write_unpacked(compressed: pa.Buffer, entry: FileEntry, where: str, file: BinaryIO) -> None:
    """Fill a file of the cache, which has `entry.cached_bytes` bytes."""
    room = entry.cached_bytes - _HEADER.size
    parts, digest = serialize(read_batch(compressed, where, unpacks_to=room)), xxh3_64()
    size = sum(map(len, parts))
    if size > room:
        raise damaged(where, "it unpacks to more bytes than the manifest says")
    for part in parts:
        digest.update(part)
    file.seek(0)
    file.write(_HEADER.pack(size, digest.intdigest()))
    file.writelines(parts)


def unpacked_content(cached: pa.Buffer, check: bool) -> pa.Buffer | None:
    """Return the shard in a file of the cache, or None if it has been damaged there."""
    size, digest = _HEADER.unpack_from(cached)
    content = cached[_HEADER.size : _HEADER.size + min(size, cached.size)]
    return None if check and xxh3_64_intdigest(content) != digest else content
