"""Cutting a stream of record batches into shards."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from datastream.sample.channel import Channel, merge_channels
from datastream.sample.chunk import Chunk
from datastream.sample.images.column import has_image_column
from datastream.sample.ragged import Ragged
from datastream.sample.samples import Samples
from datastream.sample.schema import declared_channels, trimmed

_RECORD_BYTES = 64


def cut_shards(batches: Iterable[pa.RecordBatch], channels: Iterable[Channel], size: int) -> Iterator[pa.RecordBatch]:
    """Yield batches of at most about `size` bytes, or of one larger sample.

    The cuts depend on the samples alone, and not on the batches in which they arrive. An image counts once in each.
    """
    pieces: list[pa.RecordBatch] = []
    room, copied, images = size, 0, set[bytes]()
    for batch in batches:
        chunk = Chunk(batch, declared_channels(batch.schema))
        ends, start = np.cumsum(np.append(0, _row_bytes(chunk))), 0
        while start < len(batch):
            stop, taken = _fitting(chunk, ends, start, room, images, at_least=0 if pieces else 1)
            if stop > start:
                pieces.append(trimmed(batch[start:stop]))
                start, room = stop, room - taken
                if has_image_column(pieces[-1].schema):
                    copied += pieces[-1].nbytes
                if copied > size:
                    pieces, copied = [_join(pieces, channels)], 0  # each piece has its own copy of an image
            if stop < len(batch):
                yield _join(pieces, channels)
                room, copied, images = size, 0, set()
    if pieces:
        yield _join(pieces, channels)


def _fitting(
    chunk: Chunk, ends: NDArray[np.int64], start: int, room: int, images: set[bytes], at_least: int
) -> tuple[int, int]:
    """Return the stop of the rows from `start` that fit in `room`, and their bytes. Their images join `images`."""
    if chunk.images is None:
        stop = max(int(ends.searchsorted(ends[start] + room, "right")) - 1, start + at_least)
        return stop, int(ends[stop] - ends[start])
    taken = 0
    for row in range(start, len(chunk)):
        new = {image.digest: len(image.data) for image in chunk.images.row(row) if image.digest not in images}
        needed = int(ends[row + 1] - ends[row]) + sum(new.values())
        if taken + needed > room and row >= start + at_least:
            return row, taken
        taken += needed
        images.update(new)
    return len(chunk), taken


def _join(pieces: list[pa.RecordBatch], channels: Iterable[Channel]) -> pa.RecordBatch:
    """Return the pieces as one batch, and empty the list so that their memory is free while it is written."""
    samples = Samples.from_checked(pieces, merge_channels(channels, *(declared_channels(p.schema) for p in pieces)))
    pieces.clear()
    return pa.concat_batches([chunk.batch for chunk in samples.chunks()])


def _row_bytes(chunk: Chunk) -> NDArray[np.int64]:
    sizes = np.full(len(chunk), _RECORD_BYTES)
    for channel in chunk.channels:
        offsets, values, _ = chunk.columns[channel.name]
        tokens = np.diff(offsets).astype(np.int64)
        if channel.is_ragged:
            numbers = np.diff(Ragged.of(values).offsets[offsets]).astype(np.int64)
            sizes += 4 * tokens + numbers * channel.dtype.itemsize
        else:
            sizes += tokens * channel.token_bytes
    for name in ("group_id", "rollout_id", "metadata"):
        sizes += pc.binary_length(chunk.batch[name]).fill_null(0).to_numpy()
    return sizes
