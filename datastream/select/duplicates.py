"""Finding groups that repeat an earlier one."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from datastream.sample.channel import TOKENS
from datastream.sample.chunk import Chunk
from datastream.sample.records import AdapterRef
from datastream.sample.scopes import own_chunks
from datastream.sample.targets import target_positions
from datastream.store.subset import Subset

_DIGEST = np.dtype("V16")


def repeats(samples: Subset) -> NDArray[np.bool_]:
    """Tell for each sample whether its group equals an earlier one. It keeps a hash of each sample, and no token.

    Samples are equal if they have the same tokens, targets, images and adapter. Groups are equal if their rollouts
    are, in any order. Among several rollouts the rewards count too, as they say which answer is the better.
    """
    index = samples.sample_index
    hashed = [(_digests(chunk), _reward_digests(chunk)) for chunk in own_chunks(samples)]
    digests, rewards = (np.concatenate(parts) for parts in zip(*hashed, strict=True))
    del hashed
    shared = np.flatnonzero(np.bincount(index.group)[index.group] > 1)
    shared = shared[np.argsort(index.group[shared], kind="stable")]
    for start, stop in pairwise(np.flatnonzero(np.diff(index.group[shared], prepend=-1, append=-1))):
        members, rollouts = shared[start:stop], defaultdict(list)
        for member, rollout in zip(members.tolist(), index.rollout[members].tolist(), strict=True):
            rollouts[rollout].append(member)
        parts = (digests[own].tobytes() + rewards[own].tobytes() * (len(rollouts) > 1) for own in rollouts.values())
        digests[members[0]] = xxh3_128_digest(b"".join(sorted(map(xxh3_128_digest, parts))), seed=1)
    leaders = np.flatnonzero(index.group == np.arange(len(samples)))
    keys = pa.Array.from_buffers(pa.binary(16), len(leaders), [None, pa.py_buffer(digests[leaders].view(np.uint8))])
    is_repeat = np.zeros(len(samples), bool)
    is_repeat[leaders] = pc.index_in(keys, keys).to_numpy() != np.arange(len(leaders))
    return is_repeat[index.group]


def _digests(chunk: Chunk) -> NDArray[np.void]:
    offsets, tokens, _ = chunk.columns[TOKENS.name]
    tokens = tokens[offsets[0] : offsets[-1]].copy()
    np.invert(tokens, out=tokens, where=target_positions(chunk))  # no token is negative, so the sign can mark a target
    digests = [xxh3_128_digest(tokens[start:stop].data) for start, stop in pairwise((offsets - offsets[0]).tolist())]
    if (adapters := chunk.batch["adapter"]).null_count < len(chunk):
        for row, adapter in enumerate(adapters.to_pylist()):
            if adapter:
                digests[row] = xxh3_128_digest(digests[row] + AdapterRef(**adapter).tenant.encode(), seed=2)
    if images := chunk.images:
        for row in np.flatnonzero(np.diff(images.offsets)).tolist():
            digests[row] = xxh3_128_digest(b"".join([digests[row], *(i.digest for i in images.row(row))]), seed=3)
    return np.frombuffer(b"".join(digests), _DIGEST)


def _reward_digests(chunk: Chunk) -> NDArray[np.uint64]:
    rewards: NDArray[np.float64] = chunk.batch["reward"].fill_null(np.inf).to_numpy()
    digests = (rewards + 0.0).view(np.uint64)  # adding turns -0.0 into 0.0
    if (column := chunk.batch["reward_parts"]).null_count < len(chunk):
        for row, parts in enumerate(column.to_pylist()):
            if parts is not None:
                digests[row] = xxh3_64_intdigest(repr(sorted((p["name"], p["value"] + 0.0) for p in parts)).encode())
    return digests
