"""What every rank knows of a whole step, from the index alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datastream.plan.planner import PlannedStep, Planner
from datastream.sample.lazy import cached_property


@dataclass(frozen=True)
class Totals:
    """Counts over a whole step on all ranks, after truncation and, by default, before the zero-advantage filter."""

    targets: int
    rollouts: int
    """Only those that have a target."""
    samples: int
    tokens: int
    groups: int | None = None
    """The groups that have a target. Like `pairs`, it is None unless the stream keeps groups."""
    pairs: int | None = None
    """The groups in which exactly two rollouts have a target."""


class StepCounts(NamedTuple):
    totals: Totals
    kept_targets: int
    rollout_targets: NDArray[np.int64]
    """The count of targets in each rollout of the step."""
    rollout_sizes: NDArray[np.int64]
    """The count of samples in each."""
    kept_sizes: NDArray[np.int64]
    """The same after the filter."""
    rollout_groups: NDArray[np.int64] | None
    """The group of each, if the stream keeps groups."""
    truncated: NDArray[np.int64]
    """The samples that the step has only a part of."""


class LazyCounts:
    """A step's counts, which all of its micro-batches share. They are taken when one of them first asks.

    Args:
        kept: The part of the step that passes the filter.
        targets_of_cut: Reads some truncated samples, and returns how many targets each keeps.
    """

    def __init__(
        self,
        step: PlannedStep,
        kept: PlannedStep,
        planner: Planner,
        count_filtered: bool,
        targets_of_cut: Callable[[NDArray[np.int64]], list[int]],
    ) -> None:
        self._step, self._kept, self._planner = step, kept, planner
        self._count_filtered, self._targets_of_cut = count_filtered, targets_of_cut

    @cached_property
    def counts(self) -> StepCounts:
        whole, kept = self._step, self._kept
        step = whole if self._count_filtered else kept
        targets, truncated = self._targets(step)
        sizes = np.bincount(whole.rollouts)
        by_rollout = np.bincount(step.rollouts, targets, len(sizes)).astype(np.int64)
        groups = trained_groups = pairs = None
        if self._planner.options.keep_groups:
            groups = whole.units[sizes.cumsum() - 1]
            trained = np.bincount(groups[by_rollout > 0])
            trained_groups, pairs = int(np.count_nonzero(trained)), int((trained == 2).sum())
        rollouts, tokens = int(np.count_nonzero(by_rollout)), int(step.lengths.sum())
        totals = Totals(int(targets.sum()), rollouts, len(targets), tokens, trained_groups, pairs)
        left = totals.targets if kept is step else int(self._targets(kept)[0].sum())
        kept_sizes = sizes if kept is whole else np.bincount(kept.rollouts, minlength=len(sizes))
        return StepCounts(totals, left, by_rollout, sizes, kept_sizes, groups, truncated)

    def _targets(self, step: PlannedStep) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """Return the count of targets in each sample, and those that are cut. Only some of those have to be read."""
        index = self._planner.index
        targets = index.targets[step.samples]
        if not self._planner.overlong.truncated and step.starts is None:
            return targets, step.samples[:0]
        whole, first = index.length[step.samples], index.first_target[step.samples]
        is_cut, has_gaps = whole > step.lengths, targets != whole - first
        targets[~has_gaps] = np.maximum(step.lengths - first, 0)[~has_gaps]  # a document's pieces too: there first is 1
        if (is_cut & has_gaps).any():
            targets[is_cut & has_gaps] = self._targets_of_cut(step.samples[is_cut & has_gaps])
        return targets, step.samples[is_cut]

    def __getstate__(self) -> dict[str, Any]:
        return {"counts": self.counts}
