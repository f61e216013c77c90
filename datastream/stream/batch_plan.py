"""What a batch knows besides its tensors: its step, its samples, and where they lie."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datastream.plan.geometry import Geometry, Placement
from datastream.plan.tree import Nodes
from datastream.stream.counts import LazyCounts, StepCounts
from datastream.stream.parallel import Parallel
from datastream.stream.pixels import BatchImages
from datastream.stream.records import BatchRecords

Unit = Literal["sample", "rollout", "group", "step"]


class BatchPlan(NamedTuple):
    """One micro-batch's share of a step. It is small and on the CPU, so reading it never waits for a device."""

    step: int
    epoch: int
    lazy_counts: LazyCounts
    micro_batch: tuple[int, int]
    """Its number among this rank's micro-batches of the step, and their count."""
    indices: NDArray[np.int64]
    places: NDArray[np.int64]
    """Where its builder has those samples. That differs only in a step that was made from another."""
    rollouts: NDArray[np.int64]
    placement: Placement
    geometry: Geometry
    parallel: Parallel
    shift: bool
    builder_key: str
    records: BatchRecords
    nodes: Nodes | None = None
    parts: "tuple[BatchPlan, ...]" = ()
    """The micro-batches that this one was joined from, if it was."""
    joined_for: Unit | None = None
    """All ranks then hold such a batch at the same time, and together those have each of these units whole."""
    images: BatchImages | None = None
    """If the data has images, every batch has this, even one without an image."""
    starts: NDArray[np.int64] | None = None
    """If the stream cuts documents into pieces: the token of its sample at which each piece starts."""

    @property
    def counts(self) -> StepCounts:
        return self.lazy_counts.counts

    def cp_columns(self, cp_rank: int) -> NDArray[np.int64]:
        if not self.parts:
            return self.geometry.cp_columns(self.placement, cp_rank)
        start, held = 0, []
        for part in self.parts:
            rows, width, *_ = part.placement
            held.append((np.arange(start, start + rows * width, width)[:, None] + part.cp_columns(cp_rank)).ravel())
            start += rows * width
        return np.concatenate(held)

    def rewards(self) -> NDArray[np.float64]:
        return np.full(len(self.indices), np.nan) if self.records.rewards is None else self.records.rewards

    def sliced(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return this rank's columns of an array that covers whole rows."""
        if self.parallel.cp_size == 1:
            return array
        return array.take(self.cp_columns(self.parallel.cp_rank), axis=1)

    def sample_places(self) -> NDArray[np.int64]:
        """Return, for each position, its sample's place in `indices`, or `len(indices)` on padding."""
        slots = self.placement.slots()
        return self.sliced(np.where(self.placement.offsets() < self.placement.lengths[slots], slots, len(self.indices)))

    def position_ids(self) -> NDArray[np.int64]:
        offsets = self.placement.offsets()
        return self.sliced(np.where(offsets < self.placement.lengths[self.placement.slots()], offsets, 0))

    def token_offsets(self) -> NDArray[np.int64]:
        """Return each position's offset in its whole sample. It differs from `position_ids` in a later piece."""
        offsets = self.placement.offsets()
        if self.starts is not None and len(self.starts):
            offsets += self.starts[self.placement.slots()]
        return self.sliced(offsets)

    def attention_mask(self) -> NDArray[np.int64]:
        return self.sliced(np.arange(self.placement.width) < self.placement.lengths[:, None]).astype(np.int64)

    def cu_seqlens(self) -> NDArray[np.int32]:
        return np.append(0, self.placement.lengths.cumsum()).astype(np.int32)

    def cu_seqlens_padded(self) -> NDArray[np.int32]:
        return self.placement.bounds.astype(np.int32)
