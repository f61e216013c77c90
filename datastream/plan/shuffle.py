"""Shuffling that gives the same order on every platform and NumPy version, which `np.random` does not promise."""

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

_BLOCK = 1 << 18  # keeps temporaries in the processor's cache
_SCAN_BLOCK = 1 << 15
_ITEM_BITS = np.uint64((1 << 31) - 1)
_ROW = 256  # NumPy sorts so many keys with a network, at 2 ns each. Its quicksort takes 10 to 80, by processor.
_THREADS = 2
_MARGIN = 4  # times the root of the count: a hash tells its place to within that, but for 1 time in 10**14


def shuffled(items: NDArray[np.int32], seed: str) -> NDArray[np.int32]:
    """Return distinct, non-negative integers sorted by a seeded hash of each."""
    items = items.astype(np.int32)
    _shuffle(items, seed)
    return items


def dealt_to_windows(shards: list[range], window: int, seed: str) -> list[list[range]]:
    """Return shards in a random order, in about equal windows of at most `window`."""
    # 5 shards, window 3:  [3 0 4] [1 2]
    order = shuffled(np.arange(len(shards), dtype=np.int32), f"{seed}/shards")
    return [[shards[shard] for shard in part.tolist()] for part in np.array_split(order, -(-len(shards) // window))]


def shuffled_ranges(ranges: list[range], seed: str) -> NDArray[np.int32]:
    """Return `shuffled` of the items of all ranges."""
    items, stop = np.empty(sum(map(len, ranges)), np.int32), 0
    for part in ranges:
        start, stop = stop, stop + len(part)
        items[start:stop] = np.arange(part.start, part.stop, dtype=np.int32)
    _shuffle(items, seed)
    return items


def shuffled_part(ranges: list[range], seed: str, start: int, stop: int) -> NDArray[np.int32]:
    """Return `shuffled_ranges(...)[start:stop]`. It hashes every item, but sorts only those of about that part."""
    count, salt = sum(map(len, ranges)), _salt(seed)
    margin = _MARGIN * math.isqrt(count)
    low = np.uint64(max((start - margin) * 2**64 // count, 0))
    high = np.uint64(min((stop + margin) * 2**64 // count, 2**64 - 1))
    before, found = 0, []
    for part in ranges:
        for first in range(part.start, part.stop, _SCAN_BLOCK):
            keys = _keys(np.arange(first, min(first + _SCAN_BLOCK, part.stop), dtype=np.int32), salt)
            before += int(np.count_nonzero(keys < low))
            found.append(keys[keys - low <= high - low])  # a lower key wraps around
    keys = np.sort(np.concatenate(found))
    if not before <= start <= stop <= before + len(keys):
        return shuffled_ranges(ranges, seed)[start:stop]
    return (keys[start - before : stop - before] & _ITEM_BITS).astype(np.int32)


def _salt(seed: str) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8], "little"))


def _shuffle(items: NDArray[np.int32], seed: str) -> None:
    """Sort in place. Hashes are spread evenly, so their first bits divide many items into buckets of about a block."""
    salt = _salt(seed)
    if len(items) <= _BLOCK:
        items[:] = np.sort(_keys(items, salt)) & _ITEM_BITS
        return
    bits, keys = min((len(items) // _BLOCK).bit_length(), 8), np.empty(len(items), np.uint64)

    def divide(start: int) -> NDArray[np.int64]:
        """Order a block's keys by bucket, and return where each bucket starts."""
        block = _keys(items[start : start + _BLOCK], salt)
        order = (block >> np.uint64(64 - bits)).astype(np.uint8).argsort(kind="stable")
        block = block.take(order, out=keys[start : start + _BLOCK], mode="wrap")  # this mode needs no second buffer
        return np.append(start + block.searchsorted(lowest_keys), start + len(block))

    def finish(bucket: int) -> None:
        pieces = [keys[start:stop] for start, stop in bounds[:, bucket : bucket + 2].tolist()]
        items[slice(*places[bucket])] = _sorted_bucket(np.concatenate(pieces), bits) & _ITEM_BITS

    lowest_keys = np.arange(1 << bits, dtype=np.uint64) << np.uint64(64 - bits)
    with ThreadPoolExecutor(_THREADS) as pool:
        bounds = np.array(list(pool.map(divide, range(0, len(items), _BLOCK))))
        places = list(pairwise((bounds - bounds[:, :1]).sum(axis=0).tolist()))
        list(pool.map(finish, range(1 << bits)))


def _keys(items: NDArray[np.int32], salt: np.uint64) -> NDArray[np.uint64]:
    """Put each item's SplitMix64 hash above it, so that no keys tie, and sorting the keys carries the items along."""
    counters = items.astype(np.uint64)
    mixed = counters * np.uint64(0x9E3779B97F4A7C15)
    mixed += salt
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    mixed &= ~_ITEM_BITS
    mixed |= counters
    return mixed


def _sorted_bucket(keys: NDArray[np.uint64], equal_bits: int) -> NDArray[np.uint64]:
    """Sort keys whose first bits are equal: by their next 16 bits, and then the short runs that share those too."""
    keys = keys.take((keys >> np.uint64(48 - equal_bits)).astype(np.uint16).argsort(kind="stable"))
    for first in (0, _ROW // 2):  # a run that the first rows cut in two lies within one of the second
        stop = len(keys) - len(keys[first:]) % _ROW
        keys[first:stop].reshape(-1, _ROW).sort()
        keys[stop:].sort()
    return keys if (keys[:-1] <= keys[1:]).all() else np.sort(keys)
