"""Zero-copy views of one Arrow record batch of samples."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from datastream.sample.channel import BUILT_IN, TOKENS, Channel, as_values
from datastream.sample.images.column import IMAGES, ImageColumn, has_image_column
from datastream.sample.lazy import cached_property
from datastream.sample.ragged import Ragged
from datastream.sample.records import AdapterRef, decode_metadata
from datastream.sample.sample import Sample
from datastream.sample.schema import RECORD_FIELDS, channel_type
from datastream.sample.source_records import tokens_hash


class Column(NamedTuple):
    """A channel's values for many samples, end to end. Row i has `values[offsets[i] : offsets[i + 1]]`.

    The values of a ragged channel are a `Ragged`.
    """

    offsets: NDArray[np.int32]
    values: NDArray[Any]
    is_set: NDArray[np.bool_]

    @classmethod
    def from_arrow(cls, array: pa.ListArray, channel: Channel) -> "Column":
        values = array.values
        if channel.is_ragged:
            lists = Ragged(_offsets_of(values), _numbers_of(values.values, channel))
            return cls(_offsets_of(array), as_values(lists), is_valid(array))
        for size in channel.shape:
            values = values.values.slice(values.offset * size, len(values) * size)
        return cls(_offsets_of(array), _numbers_of(values, channel).reshape(-1, *channel.shape), is_valid(array))

    @classmethod
    def from_rows(cls, rows: list[NDArray[Any] | None], channel: Channel) -> "Column":
        offsets = np.cumsum([0, *(0 if row is None else len(row) for row in rows)]).astype(np.int32)
        values = np.concatenate([channel.filled(0), *(row for row in rows if row is not None)])
        return cls(offsets, values, np.array([row is not None for row in rows], bool))

    def to_arrow(self, channel: Channel) -> pa.ListArray:
        kind = number_type = channel_type(channel)
        for _ in range(len(channel.shape) + 1):
            number_type = number_type.value_type
        lists: Any = self.values
        numbers = lists.flat if channel.is_ragged else self.values
        values = pa.Array.from_buffers(number_type, numbers.size, [None, pa.py_buffer(numbers)])
        if channel.is_ragged:
            values = pa.ListArray.from_arrays(pa.array(lists.offsets - lists.offsets[0], pa.int32()), values)
        else:
            for size in reversed(channel.shape):
                values = pa.FixedSizeListArray.from_arrays(values, size)
        validity = None if self.is_set.all() else pa.py_buffer(np.packbits(self.is_set, bitorder="little"))
        buffers = [validity, pa.py_buffer(self.offsets)]
        return pa.Array.from_buffers(kind, len(self.is_set), buffers, children=[values])

    def take(self, rows: NDArray[np.int64]) -> "Column":
        """Copy some rows of a channel that is not ragged. As strings of bytes, Arrow copies each row in one move."""
        size = self.values.itemsize * math.prod(self.values.shape[1:])
        buffers = [None, pa.py_buffer(self.offsets.astype(np.int64) * size), pa.py_buffer(self.values)]
        _, bounds, data = pa.Array.from_buffers(pa.large_binary(), len(self.is_set), buffers).take(rows).buffers()
        offsets = (buffer_view(bounds, np.int64, 0, len(rows) + 1) // size).astype(np.int32)
        values = buffer_view(data, self.values.dtype, 0, int(offsets[-1]) * size // self.values.itemsize)
        return Column(offsets, values.reshape(-1, *self.values.shape[1:]), self.is_set[rows])

    def row(self, row: int) -> NDArray[Any] | None:
        return self.values[self.offsets[row] : self.offsets[row + 1]] if self.is_set[row] else None


def _offsets_of(lists: pa.ListArray) -> NDArray[np.int32]:
    return buffer_view(lists.buffers()[1], np.int32, lists.offset, len(lists) + 1)


def _numbers_of(numbers: pa.Array, channel: Channel) -> NDArray[Any]:
    return buffer_view(numbers.buffers()[1], channel.dtype, numbers.offset, len(numbers))


def buffer_view(buffer: pa.Buffer | None, dtype: Any, offset: int, length: int) -> NDArray[Any]:
    # Arrow may leave out the buffers of an empty array.
    if buffer is None or buffer.size == 0:
        return np.zeros(length, dtype)
    return np.frombuffer(buffer, dtype, length, offset * np.dtype(dtype).itemsize)


def is_valid(array: pa.Array) -> NDArray[np.bool_]:
    if array.null_count == 0:
        return np.ndarray(len(array), bool, b"\1", strides=(0,))  # as broadcast_to, but quicker
    bits = np.unpackbits(
        np.frombuffer(array.buffers()[0], np.uint8), count=array.offset + len(array), bitorder="little"
    )
    return bits[array.offset :].view(bool)


class Chunk:
    """One record batch, with NumPy views of its channels. It trusts the batch: `validate` checks it."""

    def __init__(self, batch: pa.RecordBatch, channels: Iterable[Channel]) -> None:
        self.batch = batch
        stored = set(batch.schema.names)
        self.channels = [channel for channel in (TOKENS, *channels) if channel.name in stored]
        lengths = batch["response_length"]
        self.response_lengths: NDArray[np.int32] = buffer_view(
            lengths.buffers()[1], np.int32, lengths.offset, len(batch)
        )

    def __len__(self) -> int:
        return len(self.response_lengths)

    @cached_property
    def columns(self) -> dict[str, Column]:
        return {channel.name: Column.from_arrow(self.batch[channel.name], channel) for channel in self.channels}

    @property
    def lengths(self) -> NDArray[np.int32]:
        return np.diff(self.columns[TOKENS.name].offsets)

    @cached_property
    def images(self) -> ImageColumn | None:
        return ImageColumn(self.batch[IMAGES]) if has_image_column(self.batch.schema) else None

    def take(self, rows: NDArray[np.int64]) -> pa.RecordBatch:
        """As `batch.take`, which would first list the place of every token."""
        copied = {c.name: self.columns[c.name].take(rows).to_arrow(c) for c in self.channels if not c.is_ragged}
        names = self.batch.schema.names
        columns = [copied[name] if name in copied else self.batch[name].take(rows) for name in names]
        return pa.RecordBatch.from_arrays(columns, schema=self.batch.schema)

    def token_hashes(self) -> NDArray[np.uint64]:
        """Return the record id that each sample has if it was made from tokens."""
        offsets, tokens, _ = self.columns[TOKENS.name]
        # As `record_hash` of each row, but without a call into Python for each.
        bounds = offsets.tolist()
        rows = map(tokens.data.__getitem__, map(slice, bounds, bounds[1:]))
        hashes = np.fromiter(map(xxh3_64_intdigest, rows), np.uint64, len(self))
        hashes[hashes == 0] = 1
        if self.images:
            for row in np.flatnonzero(np.diff(self.images.offsets)).tolist():
                digests = [image.digest for image in self.images.row(row)]
                hashes[row] = tokens_hash(tokens[offsets[row] : offsets[row + 1]], digests)
        return hashes

    def samples(self, start: int, stop: int) -> list[Sample]:
        records = self.batch.select([field.name for field in RECORD_FIELDS])[start:stop].to_pylist()
        for record, images in zip(records, self.images.copies(start, stop) if self.images else (), strict=False):
            record[IMAGES] = images
        return [self._sample(row, record) for row, record in enumerate(records, start)]

    def _sample(self, row: int, record: dict[str, Any]) -> Sample:
        values: dict[str, Any] = {name: column.row(row) for name, column in self.columns.items()}
        built_in = {name: values.pop(name) for name in (TOKENS.name, *BUILT_IN) if name in values}
        parts = record.pop("reward_parts")
        if parts is not None:
            record["reward"] = {part["name"]: part["value"] for part in parts}
        if record["adapter"] is not None:
            record["adapter"] = AdapterRef(**record["adapter"])
        if record["metadata"] is not None:
            record["metadata"] = decode_metadata(record["metadata"])
        return Sample(response_length=int(self.response_lengths[row]), channels=values, **built_in, **record)
