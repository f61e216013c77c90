"""Finding groups that repeat an earlier one."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from datastream.sample.channel import ADVANTAGES, TOKENS
from datastream.sample.chunk import Chunk, is_valid
from datastream.sample.ids import Numbers
from datastream.sample.records import AdapterRef
from datastream.sample.scopes import own_chunks
from datastream.sample.source_records import by_value
from datastream.sample.targets import target_positions
from datastream.store.subset import Subset

_DIGEST = np.dtype("V16")


def repeats(samples: Subset, group: Numbers) -> NDArray[np.bool_]:
    """Tell for each sample whether its group equals an earlier one. It keeps a hash of each sample, and no token.

    Samples are equal if they have the same tokens, targets and `context_hashes`. Groups are equal if their rollouts
    are, in any order.

    Args:
        group: The first sample of each sample's group.
    """
    digests = np.concatenate([_digests(chunk) for chunk in own_chunks(samples)])
    rollout = samples.sample_index.rollout
    shared = np.flatnonzero(np.bincount(group)[group] > 1)
    for first, places in by_value(group[shared]):
        rollouts = defaultdict(list)
        for member in shared[places].tolist():
            rollouts[rollout[member]].append(member)
        parts = sorted(xxh3_128_digest(digests[members].tobytes()) for members in rollouts.values())
        digests[first] = xxh3_128_digest(b"".join(parts), seed=1)
    firsts = np.flatnonzero(group == np.arange(len(samples)))
    keys = pa.Array.from_buffers(pa.binary(16), len(firsts), [None, pa.py_buffer(digests[firsts].view(np.uint8))])
    is_repeat = np.zeros(len(samples), bool)
    is_repeat[firsts] = pc.index_in(keys, keys).to_numpy() != np.arange(len(firsts))
    return is_repeat[group]


def _digests(chunk: Chunk) -> NDArray[np.void]:
    offsets, tokens, _ = chunk.columns[TOKENS.name]
    tokens = tokens[offsets[0] : offsets[-1]].copy()
    np.invert(tokens, out=tokens, where=target_positions(chunk))  # no token is negative, so the sign can mark a target
    rows = zip(pairwise((offsets - offsets[0]).tolist()), context_hashes(chunk).tolist(), strict=True)
    digests = [xxh3_128_digest(tokens[start:stop].data, context) for (start, stop), context in rows]
    return np.frombuffer(b"".join(digests), _DIGEST)


def context_hashes(chunk: Chunk) -> NDArray[np.uint64]:
    """Hash what makes samples of one text teach different things: their rewards, advantages, adapters and images."""
    rewards: NDArray[np.float64] = chunk.batch["reward"].fill_null(np.inf).to_numpy()
    hashes = (rewards + 0.0).view(np.uint64)  # adding turns -0.0 into 0.0

    def add(row: int, data: bytes) -> None:
        hashes[row] = xxh3_64_intdigest(data, int(hashes[row]))

    for row, parts in _set_values(chunk.batch["reward_parts"]):
        add(row, repr(sorted((part["name"], part["value"] + 0.0) for part in parts)).encode())
    for row, adapter in _set_values(chunk.batch["adapter"]):
        add(row, AdapterRef(**adapter).tenant.encode())
    if ADVANTAGES.name in chunk.columns:
        offsets, values, is_set = chunk.columns[ADVANTAGES.name]
        for row in np.flatnonzero(is_set).tolist():  # its distinct values, so that a near-copy may be longer
            add(row, np.unique(values[offsets[row] : offsets[row + 1]] + 0.0).tobytes())
    if chunk.images:
        for row in np.flatnonzero(np.diff(chunk.images.offsets)).tolist():
            add(row, b"".join(image.digest for image in chunk.images.row(row)))
    return hashes


def _set_values(column: pa.Array) -> Iterator[tuple[int, Any]]:
    return zip(np.flatnonzero(is_valid(column)).tolist(), column.drop_null().to_pylist(), strict=True)
