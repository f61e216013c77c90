"""Copying rows that lie scattered over many puts."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from datastream.sample.channel import Channel
from datastream.sample.chunk import Chunk, Column
from datastream.sample.ids import Numbers
from datastream.sample.samples import Samples
from datastream.sample.schema import RECORD_FIELDS
from datastream.wire.joining import BATCH_BYTES

_RECORD_NAMES = ["response_length", *(field.name for field in RECORD_FIELDS)]


class RowCopier:
    """Copies each row's values as one range. Arrow's `take` would go token by token, and a chunk at a time."""

    def __init__(self, samples: Samples) -> None:
        self._samples, chunks = samples, list(samples.chunks())
        self._records = pa.concat_batches([chunk.batch.select(_RECORD_NAMES) for chunk in chunks])
        self._channels = [_ScatteredChannel(channel, chunks) for channel in chunks[0].channels]
        self._row_bytes = np.concatenate([_estimated_bytes(chunk) for chunk in chunks])
        self._is_small = self._row_bytes.sum() < BATCH_BYTES

    def batches(self, rows: Numbers) -> Iterator[pa.RecordBatch]:
        """Yield some rows in their order, in batches that each fit a gRPC message."""
        parts = [rows]
        if not self._is_small:
            places = np.cumsum(self._row_bytes[rows]) // BATCH_BYTES
            parts = np.split(rows, np.flatnonzero(np.diff(places)) + 1)
        return map(self._copy, filter(len, parts))

    def _copy(self, rows: Numbers) -> pa.RecordBatch:
        if self._samples.image_processor:
            return pa.concat_batches([chunk.batch for chunk in self._samples.take(rows).chunks()])
        response_lengths, *records = self._records.take(rows).columns
        tokens, *channels = (channel.copy(rows) for channel in self._channels)
        return pa.RecordBatch.from_arrays([tokens, response_lengths, *channels, *records], schema=self._samples.schema)


class _ScatteredChannel:
    def __init__(self, channel: Channel, chunks: Sequence[Chunk]) -> None:
        columns = [chunk.columns[channel.name] for chunk in chunks]
        self._channel = channel
        self._values: list[Any] = [column.values if channel.is_ragged else column.values.data for column in columns]
        self._is_set = np.concatenate([column.is_set for column in columns])
        numbers = np.repeat(np.arange(len(chunks), dtype=np.int32), list(map(len, chunks)))
        starts = np.concatenate([column.offsets[:-1] for column in columns])
        stops = np.concatenate([column.offsets[1:] for column in columns])
        self._ranges = np.stack([numbers, starts, stops], axis=1)

    def copy(self, rows: Numbers) -> pa.ListArray:
        channel, values = self._channel, self._values
        pieces = [values[number][start:stop] for number, start, stop in self._ranges.take(rows, axis=0).tolist()]
        offsets = np.array([0, *accumulate(map(len, pieces))], np.int32)
        if channel.is_ragged:
            joined = np.concatenate(pieces)
        else:  # NumPy would give up the interpreter's lock for each piece
            joined = np.frombuffer(b"".join(pieces), channel.dtype).reshape(-1, *channel.shape)
        return Column(offsets, joined, self._is_set[rows]).to_arrow(channel)


def _estimated_bytes(chunk: Chunk) -> Numbers:
    """Share a chunk's bytes out among its rows by their lengths."""
    lengths = chunk.lengths
    shares: Numbers = (lengths / lengths.sum() * chunk.batch.nbytes).astype(np.int64)
    return shares
