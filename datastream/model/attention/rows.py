"""The tokens of a batch as rows for a model's body: one sample in each, all in one, or the nodes of a tree."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from datastream.errors import ConfigError
from datastream.model.attention.kernels import Kernel, Scoring
from datastream.model.attention.paths import Paths
from datastream.model.attention.segments import Segments, upload
from datastream.plan.tree import Nodes
from datastream.sample.lazy import cached_property
from datastream.stream.batch import Batch
from datastream.stream.collectives import gather_context


@dataclass(frozen=True)
class PackedRow:
    """The tokens that go through the body in one pass, as a single row of t."""

    batch: Batch
    columns: Tensor
    segments: Segments
    kernel: Kernel
    places: NDArray[np.int64]
    """Where each token is in the batch's whole rows laid end to end. A tree's padding has -1."""
    is_tree: bool = False

    def values(self, name: str) -> Tensor:
        """Return this row's `[1, t, ...]` part of the ids, the positions or an input channel."""
        tree = self.batch.tree if self.is_tree else None
        values = self.batch if tree is None else tree._asdict() | tree.channels
        return values[name].flatten(0, 1).index_select(0, self.columns)[None]

    @property
    def input_ids(self) -> Tensor:
        return self.values("input_ids")

    @property
    def position_ids(self) -> Tensor:
        return self.values("position_ids")

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring | None = None) -> Tensor:
        """Attend causally within samples, over all context ranks: `[1, heads, t, size]` to `[1, t, heads, size]`."""
        if self.batch.parallel.cp_size > 1:
            both = gather_context(torch.cat([key, value], -1)[0].transpose(0, 1), self.batch.parallel)
            key, value = both.transpose(0, 1)[None].split([key.shape[-1], value.shape[-1]], -1)
        return self.kernel(query, key, value, self.segments, scoring or Scoring())

    def along_paths(self, function: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        """Apply a causal function of `[n, length, width]` to `[1, t, width]`, as if each sample were alone."""
        return self._paths.map(function, gather_context(states[0], self.batch.parallel))[None]

    @cached_property
    def _paths(self) -> Paths:
        return Paths(self.segments, self.columns.device)


Body = Callable[[PackedRow], Tensor]
"""Maps a row to its hidden states, `[..., 1, t, width]`. It mixes positions only through the row's methods."""


class States(NamedTuple):
    """A batch's hidden states, `[..., tokens, width]`."""

    values: Tensor
    places: NDArray[np.int64]
    """For each position of the flattened batch, its token among them. Padding may have none."""


def hidden_states(body: Body, batch: Batch, kernel: Kernel, *, serial: bool, passes: int = 0) -> States:
    """Run the body on a batch of any layout, with idle passes until there have been `passes`."""
    if batch.plan.nodes is not None and not serial:
        return _tree_states(body, batch, batch.plan.nodes, kernel)
    bounds, parallel, device = np.array(batch.bounds), batch.parallel, batch["input_ids"].device
    held = _held_positions(batch, bounds)
    local = held[parallel.cp_rank] if parallel.cp_size > 1 else np.arange(bounds[-1])
    each_pass = _each_sample(held, bounds) if serial else [held]
    columns = [local.searchsorted(shares[parallel.cp_rank]) for shares in each_pass]
    rows, stops = [], batch.plan.images and batch.plan.images.block_stops()
    for own, shares in zip(columns, each_pass, strict=True):
        segments = Segments(shares, parallel.cp_rank, bounds, device, block_stops=stops)
        rows.append(PackedRow(batch, upload(own, device), segments, kernel, shares[parallel.cp_rank]))
    parts = [body(row) for row in rows] + [body(rows[0])[..., :0, :] for _ in range(passes - len(rows))]
    states = (parts[0] if len(parts) == 1 else torch.cat(parts, dim=-2)).squeeze(-3)
    return States(states, np.concatenate(columns).searchsorted(np.arange(len(local))))


def _tree_states(body: Body, batch: Batch, nodes: Nodes, kernel: Kernel) -> States:
    parallel, device, (bounds, ancestors) = batch.parallel, batch["input_ids"].device, nodes.chains()
    held = [batch.plan.geometry.node_columns(nodes.width, rank) for rank in range(parallel.cp_size)]
    if parallel.cp_size == 1:
        held = [held[0][: max(len(nodes.sources), 1)]]
    places = np.append(nodes.sources, np.full(nodes.width - len(nodes.sources), -1))
    if (stops := batch.plan.images and batch.plan.images.block_stops()) is not None:
        # Samples share all of an image or none of it, so its nodes are neighbours.
        stops = np.where((places >= 0) & (stops[places] > 0), stops[places] - places + np.arange(nodes.width), 0)
    segments = Segments(held, parallel.cp_rank, bounds, device, ancestors, stops)
    columns = torch.arange(len(held[0]), device=device)
    states = body(PackedRow(batch, columns, segments, kernel, places[held[parallel.cp_rank]], is_tree=True)).squeeze(-3)
    # A position's node may be on another context rank.
    states = gather_context(states.movedim(-2, 0), parallel).movedim(0, -2)
    return States(states, np.concatenate(held).argsort()[batch.plan.sliced(nodes.of_positions[None])[0]])


def _held_positions(batch: Batch, bounds: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """Return the positions that each context rank computes, in the whole rows laid end to end."""
    if batch.parallel.cp_size > 1:
        origins = np.arange(0, bounds[-1], bounds[-1] // len(batch["input_ids"]))[:, None]
        return [(origins + batch.cp_columns(rank).numpy()).ravel() for rank in range(batch.parallel.cp_size)]
    # Padding is left out. A filler keeps one position, so that its zero loss reaches every parameter.
    ends = bounds[:-1] + np.maximum(batch.lengths, 1)
    return [np.flatnonzero(np.arange(bounds[-1]) < np.repeat(ends, np.diff(bounds)))]


def _each_sample(held: list[NDArray[np.int64]], bounds: NDArray[np.int64]) -> list[list[NDArray[np.int64]]]:
    passes = [[own[slice(*own.searchsorted(slot))] for own in held] for slot in pairwise(bounds)]
    if any(len(own) != len(shares[0]) for shares in passes for own in shares):
        raise ConfigError("the serial backend needs an equal part of each sample on each rank. Use cp_layout='zigzag'.")
    return passes
