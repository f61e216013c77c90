"""The whole sequences that a row's tokens lie on: its samples, or a tree's paths from the root to each leaf."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from datastream.model.attention.ancestry import Ancestry, Integers
from datastream.stream.upload import upload

# Paths share a call if that pads each by at most this many tokens, or by this share. A call costs more on a GPU.
_FREE_PADDING = 8
_PADDED_SHARE = {"cpu": 0.1, "cuda": 0.25}
# Beyond this many tokens of paths for each of the row's, their activations are made again and not kept.
_KEPT_SHARE = 1.4


class Paths:
    """Paths in buckets of similar length. They are padded on the right, which a causal layer cannot notice."""

    def __init__(self, ancestry: Ancestry, device: torch.device) -> None:
        # nodes a b c d e f,  paths [a b c d] [a b c e] [a f]  ->  buckets [[a b c d] [a b c e]] [[a f]]
        own = np.flatnonzero(ancestry.is_own)
        paths = _longest_first(ancestry)
        self._recomputes = sum(map(len, paths)) > _KEPT_SHARE * len(own)
        buckets = _buckets(paths, len(own), _PADDED_SHARE.get(device.type, _PADDED_SHARE["cuda"]))
        self._buckets = [upload(bucket.clip(min=0).astype(np.int32), device) for bucket in buckets]
        # Each of the row's tokens is taken from the first place where it is computed.
        is_missing = np.append(ancestry.is_own > 0, False)  # the last entry stands for padding, -1
        self._kept, found = [], []
        for bucket in buckets:
            tokens, firsts = np.unique(bucket, return_index=True)
            self._kept.append(upload(firsts[is_missing[tokens]], device))
            found.append(tokens[is_missing[tokens]])
            is_missing[tokens] = False
        self._order = upload(np.concatenate(found).argsort(), device)

    def map(self, function: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        """Apply a causal function of `[paths, length, width]` to all ranks' `[tokens, width]`. Return this row's."""
        dtype = states.dtype

        def of_bucket(states: Tensor, bucket: Tensor, kept: Tensor) -> Tensor:
            paths = states.index_select(0, bucket.flatten()).to(dtype).view(*bucket.shape, -1)
            return function(paths).flatten(0, 1).index_select(0, kept)

        is_recomputed = self._recomputes and torch.is_grad_enabled()
        if is_recomputed:  # a shared token's gradient has a term for each of its paths
            states = states.to(torch.promote_types(dtype, torch.float32))
        parts = []
        for bucket, kept in zip(self._buckets, self._kept, strict=True):
            parts.append(
                recomputed(of_bucket, states, bucket, kept) if is_recomputed else of_bucket(states, bucket, kept)
            )
        return torch.cat(parts).index_select(0, self._order)


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Run one of many passes over the same weights, and keep none of its activations for the backward pass."""
    # Passes that shared autocast's copy of a weight would add up its gradient in half precision.
    torch.clear_autocast_cache()
    output: Tensor = checkpoint(function, *inputs, use_reentrant=False)
    return output


def _longest_first(ancestry: Ancestry) -> list[Integers]:
    """Return the paths to the row's tokens. One that is the start of a longer one is left out."""
    paths = []
    is_covered = np.zeros(len(ancestry.stops), bool)
    for path in sorted(ancestry.lineages(), key=len, reverse=True):
        if not is_covered[path[-1]]:
            is_covered[path] = True
            paths.append(path)
    return paths


def _buckets(paths: list[Integers], most_tokens: int, padded_share: float) -> list[Integers]:
    """Return `[paths, length]` arrays, padded with -1."""
    groups = [[paths[0]]]
    tokens = len(paths[0])
    for path in paths[1:]:
        length = len(groups[-1][0])
        is_near = length - len(path) <= max(_FREE_PADDING, padded_share * length)
        if not is_near or tokens + len(path) > most_tokens:
            groups.append([])
            tokens = 0
        groups[-1].append(path)
        tokens += len(path)
    return [
        np.stack([np.pad(path, (0, len(group[0]) - len(path)), constant_values=-1) for path in group])
        for group in groups
    ]
