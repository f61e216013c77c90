"""Which keys each query of a row may see. It is worked out on the CPU, once for all layers."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from datastream.sample.lazy import cached_property
from datastream.stream.upload import upload as upload

# Below this many keys, one masked call for several segments costs less than a call for each.
_CALL_KEYS = 64


class AttentionCall(NamedTuple):
    """Neighbouring segments that one attention call serves. Without a mask, it is one plainly causal segment."""

    queries: int
    keys: int
    mask: Tensor | None
    """To add to the scores."""


class Segments:
    """Runs of neighbouring positions of one chain. A run's keys are its chain's ancestors, and the chain up to its end.

    A chain is a sample, which has no ancestors, or the nodes that a sample adds to a tree.

    Args:
        held: For each context rank, the ascending positions that it holds of the whole rows laid end to end.
        bounds: Where each chain starts among those positions.
        ancestors: For each chain of a tree, the nodes that lead to it.
        block_stops: For each position of a block whose tokens all see each other, where that block stops. Else 0.
    """

    def __init__(
        self,
        held: Sequence[NDArray[np.int64]],
        cp_rank: int,
        bounds: NDArray[np.int64],
        device: torch.device,
        ancestors: Sequence[NDArray[np.int64]] | None = None,
        block_stops: NDArray[np.int64] | None = None,
    ) -> None:
        # bounds 0 4 12, own 0 3 4 5 10 11  ->  queries [0] [3] [4 5] [10 11],  keys [0] [0..3] [4 5] [4..11]
        own = held[cp_rank]
        chains = bounds.searchsorted(own, "right") - 1
        blocks = np.zeros_like(own) if block_stops is None else block_stops[own]
        ends = (np.diff(own) != 1) | (np.diff(chains) != 0) | (np.diff(blocks) != 0)
        lasts = np.append(np.flatnonzero(ends), len(own) - 1)
        starts, stops = bounds[chains[lasts]], np.maximum(own[lasts] + 1, blocks[lasts])
        self._ahead: list[int] = np.where(blocks[lasts] > 0, stops - own[lasts] - 1, -1).tolist()
        """For a segment in a block, how many keys follow its last query. A causal one has -1."""
        before = [own[:0] if ancestors is None else ancestors[chain] for chain in chains[lasts].tolist()]
        self.query_lengths: list[int] = np.diff(lasts, prepend=-1).tolist()
        self.key_lengths: list[int] = (stops - starts + list(map(len, before))).tolist()
        self._device = device
        self._calls: dict[tuple[int | None, torch.dtype], list[AttentionCall]] = {}
        self._tokens, self._has_sinks = sum(map(len, held)), False
        self.key_places = np.arange(len(own))
        self.key_index: Tensor | None = None
        """Where the segments' keys are among those of all context ranks. None if each has just its own."""
        if len(held) > 1 or self.key_lengths != self.query_lengths:
            gathered = np.concatenate(held)
            paths = zip(before, map(np.arange, starts, stops), strict=True)
            wanted, order = np.concatenate([part for path in paths for part in path]), gathered.argsort()
            self.key_places = order[gathered.searchsorted(wanted, sorter=order)]
            self.key_index = upload(self.key_places, device)

    @cached_property
    def with_sinks(self) -> "Segments":
        """The same segments with one more key each, which comes after all tokens and is seen through any window."""
        sunk = copy.copy(self)
        vars(sunk).pop("cumulative", None)
        sunk._has_sinks, sunk._calls, sunk.key_lengths = True, {}, [keys + 1 for keys in self.key_lengths]
        sunk.key_places = np.insert(self.key_places, np.cumsum([0, *self.key_lengths[:-1]]), self._tokens)
        sunk.key_index = upload(sunk.key_places, self._device)
        return sunk

    @cached_property
    def cumulative(self) -> tuple[Tensor, Tensor]:
        """The boundaries of the queries and of the keys, as variable-length kernels take them."""
        queries, keys = (np.cumsum([0, *sizes], dtype=np.int32) for sizes in (self.query_lengths, self.key_lengths))
        return upload(queries, self._device), upload(keys, self._device)

    def calls(self, window: int | None, dtype: torch.dtype) -> list[AttentionCall]:
        if (window, dtype) not in self._calls:
            groups: list[list[tuple[int, int, int]]] = []
            room = 0
            for queries, keys, ahead in zip(self.query_lengths, self.key_lengths, self._ahead, strict=True):
                if keys > room:
                    groups.append([])
                    room = _CALL_KEYS
                groups[-1].append((queries, keys, ahead))
                room -= keys
            self._calls[window, dtype] = [self._call(group, window, dtype) for group in groups]
        return self._calls[window, dtype]

    def _call(self, segments: list[tuple[int, int, int]], window: int | None, dtype: torch.dtype) -> AttentionCall:
        queries, keys, ahead = map(sum, zip(*segments, strict=True))
        # Only CUDA's kernels can align a causal mask to the last key. Others need idle queries for that, or a mask.
        is_plain = self._device.type == "cuda" or keys < 2 * queries
        if len(segments) == 1 and ahead < 0 and (window is None or keys <= window) and is_plain:
            return AttentionCall(queries, keys, None)
        masks = [causal_mask(own, seen, window, self._device, ahead) for own, seen, ahead in segments]
        for mask in masks if self._has_sinks else ():
            mask[:, 0] = True
        sees = torch.block_diag(*masks)
        # In this form all layers share it. SDPA would convert a boolean mask in each, and keep every copy.
        return AttentionCall(queries, keys, torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, -torch.inf))


def causal_mask(queries: int, keys: int, window: int | None, device: torch.device, ahead: int = -1) -> Tensor:
    """Return what each query sees, where the last query is at the last key. A window counts the query itself.

    With `ahead` of 0 or more, that many keys follow the last query, and each query also sees all keys after it.
    """
    mask, first = torch.ones(queries, keys, dtype=torch.bool, device=device), keys - queries - max(ahead, 0)
    mask = mask.tril(first) if ahead < 0 else mask
    return mask if window is None else mask.triu(first - window + 1)
