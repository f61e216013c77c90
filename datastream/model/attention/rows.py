"""The tokens of a batch as rows for a model's body: one sample in each, all in one, or the nodes of a tree."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from datastream.errors import ConfigError
from datastream.model.attention.ancestry import Ancestry, Integers, depth_first
from datastream.model.attention.attend import KernelName, Scoring, attend, packed_ancestry
from datastream.model.attention.paths import Paths, recomputed
from datastream.model.compiling import uncompiled
from datastream.plan.tree import Nodes
from datastream.sample.lazy import cached_property
from datastream.stream.batch import Batch
from datastream.stream.collectives import gather_context
from datastream.stream.upload import upload


@dataclass
class PackedRow:
    """The tokens that go through the body in one pass, as a single row of t, in depth-first order."""

    batch: Batch
    kernel: KernelName
    columns: Integers
    """Where each token is in this rank's flattened tensors, or among its nodes."""
    places: Integers
    """Where each token is in the batch's whole rows laid end to end. A tree's padding has -1."""
    ancestry: Ancestry
    gathered_order: Tensor | None
    """Puts the tokens of all context ranks, one rank after another, in depth-first order. None for a single rank."""
    is_tree: bool = False
    observer: Callable[[Tensor, Tensor, Tensor, Scoring], None] | None = None
    """In a trial, it is shown the arguments of each call of `attend`."""
    routing: Tensor | None = None
    """`[t, blocks, k]`: the experts that each token is to use, or -1."""
    rerouted: dict[int, Tensor] = field(default_factory=dict)
    """For each block of experts that has run, the tokens for which its router would have chosen others."""

    def __post_init__(self) -> None:
        self._columns = upload(self.columns, self.batch["input_ids"].device)
        self._packed_ancestry = packed_ancestry(self.ancestry)
        self.input_ids = self.values("input_ids")
        self.position_ids = self.values("position_ids")

    def values(self, name: str) -> Tensor:
        """Return this row's `[1, t, ...]` part of the ids, the positions or an input channel."""
        tree = self.batch.tree if self.is_tree else None
        values = self.batch if tree is None else tree._asdict() | tree.channels
        return values[name].flatten(0, 1).index_select(0, self._columns)[None]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring | None = None) -> Tensor:
        """Attend causally within samples, over all context ranks: `[1, heads, t, size]` to `[1, t, heads, size]`."""
        scoring = scoring or Scoring()
        if self.observer is not None:
            self.observer(query, key, value, scoring)
        if self.gathered_order is not None:
            both = self._of_all_ranks(torch.cat([key, value], -1)[0].transpose(0, 1))
            key, value = both.transpose(0, 1)[None].split([key.shape[-1], value.shape[-1]], -1)
        return attend(query, key, value, self._packed_ancestry, scoring, self.kernel)

    def along_paths(self, function: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        """Apply a causal function of `[n, length, width]` to `[1, t, width]`, as if each sample were alone."""
        return self._paths.map(function, self._of_all_ranks(states[0]))[None]

    @uncompiled
    def _of_all_ranks(self, values: Tensor) -> Tensor:
        if self.gathered_order is None:
            return values
        return gather_context(values, self.batch.parallel).index_select(0, self.gathered_order)

    @cached_property
    def _paths(self) -> Paths:
        return Paths(self.ancestry, self._columns.device)


class States(NamedTuple):
    """A batch's hidden states, `[..., tokens, width]`."""

    values: Tensor
    places: Integers
    """For each position of the flattened batch, its token among them. One that predicts no target may have none."""
    rerouted: Tensor | None = None
    """`Scores.rerouted`, if a routing was replayed."""


class BatchRows(NamedTuple):
    """The rows of a batch, and the way back from their hidden states to its positions."""

    rows: list[PackedRow]
    places: Integers

    @uncompiled
    def join(self, states: Sequence[Tensor]) -> States:
        """Take each row's `[..., 1, t, width]`."""
        values = (states[0] if len(states) == 1 else torch.cat(list(states), dim=-2)).squeeze(-3)
        if self.rows[0].is_tree:  # a position's node may be on another context rank
            values = gather_context(values.movedim(-2, 0), self.rows[0].batch.parallel).movedim(0, -2)
        return States(values, self.places)

    @uncompiled
    def predicting_states(self, body: Callable[[PackedRow], Tensor], *, idle: int, recompute: bool) -> States:
        """Run the body on each row, and keep only the states that predict a target, as a tree's samples may be many."""
        is_kept = np.zeros(len(self.places), bool)
        is_kept[predicting_positions(self.rows[0].batch)[1]] = True

        def run(row: PackedRow, kept: Tensor) -> Tensor:
            return body(row).index_select(-2, kept)

        parts = []
        for row in self.rows:
            kept = upload(np.flatnonzero(is_kept[row.columns]), row.input_ids.device)
            parts.append(recomputed(functools.partial(run, row), kept) if recompute else run(row, kept))
        parts += [run(self.rows[0], kept[:0]) for _ in range(idle)]
        return self._replace(places=is_kept.cumsum() - 1).join(parts)


def predicting_positions(batch: Batch) -> tuple[Integers, Integers]:
    """Return where the targets are in the flattened batch, and the positions whose states predict them."""
    targets = np.flatnonzero(batch.cpu_targets().numpy())
    return targets, targets if "shift_labels" in batch else targets - 1


def rows_of(batch: Batch, kernel: KernelName, *, serial: bool) -> BatchRows:
    """Return one row for a batch of any layout, or with `serial` one for each sample."""
    if batch.plan.nodes is not None and not serial:
        return _tree_row(batch, batch.plan.nodes, kernel)
    bounds, rank = np.array(batch.bounds), batch.parallel.cp_rank
    held = _held_positions(batch, bounds)
    local = held[rank] if batch.parallel.cp_size > 1 else np.arange(bounds[-1])
    image_stops = _image_stops(batch)
    rows = []
    for shares in _each_sample(held, bounds) if serial else [held]:
        positions = np.sort(np.concatenate(shares))
        slots = bounds.searchsorted(positions, "right") - 1
        ancestry = Ancestry(
            stops=positions.searchsorted(bounds[slots + 1]),
            depths=positions - bounds[slots],
            image_stops=positions.searchsorted(image_stops[positions]),
            is_own=_marked(positions.searchsorted(shares[rank]), len(positions)),
        )
        own = shares[rank]
        rows.append(PackedRow(batch, kernel, local.searchsorted(own), own, ancestry, _gathered_order(shares, batch)))
    columns = np.concatenate([row.columns for row in rows])
    return BatchRows(rows, columns.searchsorted(np.arange(len(local))))


def _tree_row(batch: Batch, nodes: Nodes, kernel: KernelName) -> BatchRows:
    parallel, real = batch.parallel, len(nodes.sources)
    # Context ranks need equal shares, so they compute the padding too, as one more sample. A filler keeps one node.
    count = nodes.width if parallel.cp_size > 1 else max(real, 1)
    padding = np.arange(count - real)
    parents = np.append(nodes.parents(), np.where(padding > 0, real + padding - 1, -1))
    sources = np.append(nodes.sources, np.full_like(padding, -1))
    positions, stops = depth_first(parents)
    # Samples share all of an image or none of it, so its nodes are neighbours.
    image_stops = np.where(sources >= 0, _image_stops(batch)[sources], 0)
    image_stops = np.where(image_stops > 0, image_stops - sources + positions, 0)

    held = [batch.plan.geometry.node_columns(nodes.width, rank)[:count] for rank in range(parallel.cp_size)]
    columns = positions[held[parallel.cp_rank]].argsort()
    held = [own[positions[own].argsort()] for own in held]
    own, order = held[parallel.cp_rank], positions.argsort()
    depths = np.append(nodes.depths, padding)
    ancestry = Ancestry(stops[order], depths[order], image_stops[order], _marked(positions[own], count))
    gathered_order = _gathered_order([positions[share] for share in held], batch)
    row = PackedRow(batch, kernel, columns, sources[own], ancestry, gathered_order, is_tree=True)
    return BatchRows([row], np.concatenate(held).argsort()[batch.plan.sliced(nodes.of_positions[None])[0]])


def _marked(places: Integers, count: int) -> Integers:
    return np.bincount(places, minlength=count)


def _gathered_order(shares: Sequence[Integers], batch: Batch) -> Tensor | None:
    if len(shares) == 1:
        return None
    return upload(np.concatenate(shares).argsort(), batch["input_ids"].device)


def _image_stops(batch: Batch) -> Integers:
    stops = None if batch.plan.images is None else batch.plan.images.block_stops()
    return np.zeros(batch.bounds[-1], np.int64) if stops is None else stops


def _held_positions(batch: Batch, bounds: Integers) -> list[Integers]:
    """Return the positions that each context rank computes, in the whole rows laid end to end."""
    if batch.parallel.cp_size > 1:
        origins = np.arange(0, bounds[-1], bounds[-1] // len(batch["input_ids"]))[:, None]
        return [(origins + batch.plan.cp_columns(rank)).ravel() for rank in range(batch.parallel.cp_size)]
    # Padding is left out. A filler keeps one position, so that its zero loss reaches every parameter.
    ends = bounds[:-1] + np.maximum(batch.lengths, 1)
    return [np.flatnonzero(np.arange(bounds[-1]) < np.repeat(ends, np.diff(bounds)))]


def _each_sample(held: list[Integers], bounds: Integers) -> list[list[Integers]]:
    passes = [[own[slice(*own.searchsorted(slot))] for own in held] for slot in pairwise(bounds)]
    if any(len(own) != len(shares[0]) for shares in passes for own in shares):
        raise ConfigError("the serial backend needs an equal part of each sample on each rank. Use cp_layout='zigzag'.")
    return passes
