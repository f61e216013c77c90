"""Finding the prefixes that samples share, from all that a model reads of them."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from datastream.sample.channel import TOKENS, Channel
from datastream.sample.chunk import Chunk


def common_prefixes(
    rows: Iterable[tuple[Chunk, int]], lengths: Sequence[int], channels: Iterable[Channel]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Sort samples so that those with a common prefix are neighbours. It takes a copy of their tokens.

    Returns their order, and for each place in it the count of tokens that the sample shares with the one before.

    Args:
        rows: Each sample's chunk, and its row there.
        lengths: Where each sample is cut.
        channels: Two samples share a position only if the input channels among these are equal up to it.
            Their images must be too.
    """
    # [a f] [a b c d] [a b c e]  ->  order 1 2 0, common 0 3 1
    inputs = [channel for channel in channels if channel.describes == "input"]
    images: dict[bytes, int] = {}
    keys = [_read(chunk, row, length, inputs, images) for (chunk, row), length in zip(rows, lengths, strict=True)]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    common = np.zeros(len(keys), np.int64)
    for place, (before, sample) in enumerate(pairwise(order), 1):
        common[place] = _common_bytes(keys[before], keys[sample]) * lengths[sample] // len(keys[sample])
    return np.array(order, np.int64), common


def _read(chunk: Chunk, row: int, length: int, inputs: Sequence[Channel], images: dict[bytes, int]) -> bytes:
    """Return what a model reads of a sample, position by position, with as many bytes for each.

    An image's first placeholder becomes a negative number of its own, which is added to `images` if it is new.
    """
    offsets, values, _ = chunk.columns[TOKENS.name]
    tokens = values[offsets[row] : offsets[row + 1]]
    if chunk.images:
        tokens = tokens.copy()
        for image in chunk.images.row(row):
            tokens[image.start] = images.setdefault(image.digest, -1 - len(images))
    if not inputs:
        return tokens[:length].tobytes()
    parts = [tokens]
    for channel in inputs:
        whole = np.full((len(tokens), *channel.shape), channel.fill, channel.dtype)
        own = chunk.columns[channel.name].row(row) if channel.name in chunk.columns else None
        first = len(tokens) - chunk.response_lengths[row] if channel.span == "response" else 0
        if own is not None:
            whole[first:] = own
        elif channel.default is not None:
            whole[first:] = channel.default
        parts.append(whole)
    return np.concatenate([part[:length].reshape(length, -1).view(np.uint8) for part in parts], axis=1).tobytes()


def _common_bytes(first: bytes, second: bytes) -> int:
    """`first` sorts before `second`, so `second` is no proper prefix of it."""
    if second.startswith(first):
        return len(first)
    size = min(len(first), len(second))
    return int((np.frombuffer(first, np.uint8, size) != np.frombuffer(second, np.uint8, size)).argmax())
