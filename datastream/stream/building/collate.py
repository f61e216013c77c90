"""Copying samples from Arrow buffers into a batch's arrays, all channels in one gather."""

import copy
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datastream.errors import ConfigError
from datastream.plan.geometry import Placement
from datastream.sample.channel import LOSS_MASK, TOKENS, Channel
from datastream.sample.chunk import Chunk
from datastream.sample.ragged import Ragged
from datastream.sample.targets import first_possible_target
from datastream.store.importing.hf import IGNORE_INDEX
from datastream.stream.building.gather import BUFFER, MAX_BYTES, SIZE, START, gather
from datastream.stream.source import Rows

_MAX_ROW_BYTES = 1 << 30

# A channel that no sample sets, and whose default counts. Its name is reserved, so it cannot be declared.
_POSITIONS = copy.copy(TOKENS)
vars(_POSITIONS).update(name="position_ids", dtype=np.dtype(np.int64))


class _Holdings(NamedTuple):
    """Where a chunk has each channel's values."""

    buffers: list[pa.Buffer]
    strides: list[int]
    """The bytes of one token's value, or 0 where the buffer is a run of the default that all samples read alike."""
    sparse: set[int]
    """The channels that only some samples set."""


class Collator:
    """Makes each channel of a batch from three ranges for each sample: its fill, the sample's values, its fill.

    Args:
        widest: The most positions that a sample takes, with its padding.
    """

    def __init__(self, channels: Sequence[Channel], widest: int, shift: bool, pad_token_id: int = 0) -> None:
        self.shift, self.pad_token_id = shift, pad_token_id
        self._arguments = channels, widest, shift, pad_token_id
        tokens = copy.copy(TOKENS)
        vars(tokens).update(fill=pad_token_id)
        # glibc keeps freed memory only up to twice the largest block that it has seen freed. Freeing a large, untouched
        # block stops it from returning each batch's pages to the kernel and faulting them in again.
        np.empty(16 << 20, np.uint8)
        # The channels lie end to end in one block, where this order keeps each aligned.
        self._channels = ordered = sorted([_POSITIONS, tokens, *channels], key=lambda c: -c.dtype.itemsize)
        self._mask = ordered.index(LOSS_MASK)
        self._response_only = np.array([[int(c.span == "response")] for c in ordered])
        self._shifted = np.array([[int(shift and c.describes == "target")] for c in ordered])
        self._ragged = {number for number, channel in enumerate(ordered) if channel.is_ragged}
        self._token_bytes = np.array([[0 if c.is_ragged else c.token_bytes] for c in ordered])

        if (size := widest * int(self._token_bytes.max())) > _MAX_ROW_BYTES:
            raise ConfigError(
                f"{ordered[self._token_bytes.argmax()].name} takes {size} bytes in a row of {widest} tokens, "
                "but the limit is 1 GiB. Lower max_length."
            )
        zeros = pa.py_buffer(np.zeros(size, np.uint8))

        def run(channel: Channel, value: float) -> pa.Buffer:
            if not value or channel.is_ragged:
                return zeros
            return pa.py_buffer(np.full((widest, *channel.shape), value, channel.dtype))

        self._fills = [zeros, *(run(c, c.fill) for c in ordered)]
        self._fill_numbers = np.array([[number if c.fill else 0] for number, c in enumerate(ordered, 1)])
        self._value_numbers = np.arange(len(ordered))[:, None] + len(self._fills)
        self._defaults = [run(c, c.fill if c.default is None else c.default) for c in ordered]
        self._defaults[ordered.index(_POSITIONS)] = pa.py_buffer(np.arange(widest, dtype=np.int64))
        # Weak, since a remote shard must be let go when it leaves the cache.
        self._holdings: weakref.WeakKeyDictionary[Chunk, _Holdings] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Collator, self._arguments

    def collate(self, rows: Rows, placements: Sequence[Placement]) -> Iterator[dict[str, NDArray[Any]]]:
        """Yield the per-token arrays of some batches, each `[rows, width, ...]`. `rows` has their samples in turn.

        The ranges of all are worked out at once, which costs hardly more than for one. Each is copied when it is due.
        """
        filled = [placement for placement in placements if not placement.is_filler]
        copies = self._copy(rows, filled)
        for placement in placements:
            yield self._with_labels(self._blank(placement) if placement.is_filler else next(copies))

    def _blank(self, placement: Placement) -> dict[str, NDArray[Any]]:
        size = placement.rows, placement.width
        return {c.name: np.full((*size, *((1,) if c.is_ragged else c.shape)), c.fill, c.dtype) for c in self._channels}

    def _with_labels(self, arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        tokens = arrays.pop(TOKENS.name)
        input_ids = tokens.astype(np.int64)
        if self.shift:
            tokens = np.roll(tokens, -1)  # a sample's last position has mask 0, so no label comes from its neighbour
        # where(mask, tokens, -100), in place and without a branch
        tokens ^= IGNORE_INDEX
        tokens *= arrays[LOSS_MASK.name]
        tokens ^= IGNORE_INDEX
        return {"input_ids": input_ids, "shift_labels" if self.shift else "labels": tokens.astype(np.int64), **arrays}

    def _lay_out(self, rows: Rows, placements: Sequence[Placement]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return, for each channel and sample, the first position to copy and the lengths of the three ranges.

        This is the one place where channels are truncated and shifted.
        """
        # tokens [a b c d], response [c d], shifted:  first 2, ranges [1 2 1]; c and d go where they are predicted
        lengths = np.concatenate([placement.lengths for placement in placements])
        slots = np.concatenate([placement.bounds[1:] - placement.bounds[:-1] for placement in placements])
        first = np.minimum(np.maximum(rows.prompts * self._response_only, self._shifted), lengths)
        # A sample without targets, such as an aborted one, has mask 0 whatever is stored.
        first[self._mask] = np.where(rows.targets, np.minimum(first_possible_target(rows.prompts), lengths), lengths)
        return first, np.array([first - self._shifted, lengths - first, slots - lengths + self._shifted])

    def _copy(self, rows: Rows, placements: Sequence[Placement]) -> Iterator[dict[str, NDArray[Any]]]:
        first, sizes = self._lay_out(rows, placements)
        buffers, strides, sparse = self._fills.copy(), [0] * len(self._fills), set(self._ragged)
        for chunk in rows.chunks:
            holdings = self._holdings.get(chunk) or self._find_holdings(chunk)
            buffers += holdings.buffers
            strides += holdings.strides
            sparse |= holdings.sparse
        numbers = rows.places * len(first) + self._value_numbers
        origins = rows.origins.take(self._response_only[:, 0], axis=0)
        ranges = np.zeros((*first.shape, 3, 4), np.int32)
        ranges[..., SIZE].transpose(2, 0, 1)[...] = sizes * self._token_bytes
        ranges[..., 0, BUFFER] = ranges[..., 2, BUFFER] = self._fill_numbers
        ranges[..., 1, BUFFER] = numbers
        ranges[..., 1, START] = (origins + first) * np.array(strides).take(numbers)

        spans = list(pairwise(accumulate((len(placement.lengths) for placement in placements), initial=0)))
        blocks = gather(buffers, [ranges[:, start:stop].reshape(-1, 4) for start, stop in spans])
        for placement, span, block in zip(placements, spans, blocks, strict=True):
            arrays, offset = {}, 0
            for channel in self._channels:
                if channel.is_ragged:
                    continue
                array = np.ndarray((placement.rows, placement.width, *channel.shape), channel.dtype, block, offset)
                arrays[channel.name], offset = array, offset + array.nbytes
            for number in sparse:  # these have only their default so far
                channel, own = self._channels[number], slice(*span)
                skipped = first[number, own] - rows.prompts[own] * self._response_only[number]
                starts = placement.bounds[:-1] + sizes[0, number, own]
                copies = zip(range(*span), skipped, starts, sizes[1, number, own], strict=True)
                if channel.is_ragged:
                    arrays[channel.name] = _padded_lists(rows, channel, copies, placement)
                else:
                    _copy_one_by_one(rows, channel, copies, arrays[channel.name])
            yield arrays

    def _find_holdings(self, chunk: Chunk) -> _Holdings:
        holdings = _Holdings(self._defaults.copy(), [0] * len(self._channels), set())
        for number, channel in enumerate(self._channels):
            if channel.name in chunk.columns and not channel.is_ragged:
                offsets, values, is_set = chunk.columns[channel.name]
                if is_set.all() and values.nbytes <= MAX_BYTES:
                    holdings.buffers[number] = pa.py_buffer(values[offsets[0] : offsets[-1]])
                    holdings.strides[number] = int(self._token_bytes[number, 0])
                elif is_set.any():
                    holdings.sparse.add(number)
        self._holdings[chunk] = holdings
        return holdings


def _padded_lists(
    rows: Rows, channel: Channel, copies: Iterable[tuple[int, int, int, int]], placement: Placement
) -> NDArray[Any]:
    """Return a ragged channel as `[rows, width, K]`, where K is the length of the batch's longest list."""
    parts = []
    for place, skip, start, size in copies:
        values = rows.values(place, channel)
        if size and values is not None:
            parts.append((start, Ragged.of(values[skip : skip + size])))
    longest = max([1, *(int(lists.lengths.max()) for _, lists in parts)])
    size = placement.width * longest * channel.dtype.itemsize
    if size > _MAX_ROW_BYTES:
        raise ConfigError(
            f"{channel.name} has a list of {longest:,} values, so it takes {size} bytes in a row of {placement.width} "
            "tokens, but the limit is 1 GiB. Lower max_tokens, or sample with a top_k."
        )
    output = np.full((placement.rows * placement.width, longest), channel.fill, channel.dtype)
    for start, lists in parts:
        output[start : start + len(lists)][np.arange(longest) < lists.lengths[:, None]] = lists.flat
    return output.reshape(placement.rows, placement.width, longest)


def _copy_one_by_one(
    rows: Rows, channel: Channel, copies: Iterable[tuple[int, int, int, int]], output: NDArray[Any]
) -> None:
    flat = output.reshape(-1, *channel.shape)
    for place, skip, start, size in copies:
        if size and (values := rows.values(place, channel)) is not None:
            flat[start : start + size] = values[skip : skip + size]
