"""`Step`: what one optimizer step trains on."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from datastream.errors import ConfigError, check_choice, check_count
from datastream.plan.planner import PlannedStep
from datastream.sample.channel import Channel
from datastream.sample.lazy import cached_property
from datastream.sample.samples import Samples
from datastream.stream.batch import Batch
from datastream.stream.counts import StepCounts, Totals
from datastream.stream.parallel import Parallel

if TYPE_CHECKING:
    from datastream.stream.building.builder import Builder


class Step(Sequence[Batch]):
    """One optimizer step, as a sequence of this rank's micro-batches. `stream.steps()` yields them.

    Everything but the micro-batches describes the whole step, and is the same on every rank.
    """

    number: int
    parallel: Parallel
    builder: "Builder | None"
    """What makes its batches, and can read its samples. None in a process that the stream is not in."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._batches: list[Batch] | None = list(batches)
        if not self._batches:
            raise ConfigError("the step is empty. Pass one item of stream.steps().")
        first = self._batches[0]
        if not isinstance(first, Batch):
            raise ConfigError(f"a step consists of batches, not of {type(first).__name__}. Pass one item of a stream.")
        self.number, self.parallel, self.builder = first.step, first.parallel, first.builder

    @classmethod
    def unbuilt(cls, builder: "Builder", number: int) -> "Step":
        """Return a step whose batches are made on their first use, and so never if only its samples are wanted."""
        step = cls.__new__(cls)
        step._batches, step.number, step.parallel, step.builder = None, number, builder.parallel, builder
        return step

    def _built(self) -> list[Batch]:
        if self._batches is None:
            builder = self._live_builder()
            self._batches = builder.finish(builder.build_planned(self.number, self.plan))
        return self._batches

    def _live_builder(self) -> "Builder":
        return self.builder or self[0].live_builder()

    def __len__(self) -> int:
        return len(self._built())

    @overload
    def __getitem__(self, index: int) -> Batch: ...
    @overload
    def __getitem__(self, index: slice) -> list[Batch]: ...
    def __getitem__(self, index: int | slice) -> Batch | list[Batch]:
        return self._built()[index]

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._built())

    def __reduce__(self) -> tuple[Any, ...]:
        return Step, (self._built(),)

    def __repr__(self) -> str:
        return f"<Step {self.number}: {self.totals}>"

    @cached_property
    def plan(self) -> PlannedStep:
        return self._live_builder().planned(self.number)

    @cached_property
    def counts(self) -> StepCounts:
        if self._batches is None:
            return self._live_builder().counts_of(self.plan).counts
        return self._batches[0].plan.counts

    @property
    def epoch(self) -> int:
        return self.plan.epoch if self._batches is None else self._batches[0].epoch

    @property
    def totals(self) -> Totals:
        """The counts of its targets, rollouts, samples and tokens."""
        return self.counts.totals

    @property
    def skip(self) -> bool:
        """True if it has no target left, and so no gradient."""
        return self.counts.kept_targets == 0

    @property
    def indices(self) -> NDArray[np.int64]:
        """The number in the stream's data of each of its samples."""
        return self._live_builder().indices_of(self.plan.samples)

    @cached_property
    def samples(self) -> Samples:
        """Its samples on all ranks, whole and unfiltered, in the order of `indices`. They are copied on first use."""
        return self._live_builder().source.samples.take(self.plan.samples)

    def with_samples(self, samples: Samples) -> "Step":
        """Return the step with other values in the same samples, such as `group_advantages(step.samples)` gives."""
        if not np.array_equal(samples.sample_index.length, self.samples.sample_index.length):
            raise ConfigError("these are not the step's samples. Start from step.samples, and keep their order.")
        return self._made_from(self.plan, samples)

    def with_channel(self, channel: Channel | str, values: Iterable[ArrayLike | None]) -> "Step":
        """Return the step with a channel that has `values`: one array for each of `samples`, the same on every rank."""
        return self._made_from(self.plan, self.samples.with_channel(channel, values))

    def split(
        self, count: int, seed: int | np.random.Generator = 0, *, by: Literal["rollout", "group"] = "rollout"
    ) -> list["Step"]:
        """Deal its rollouts, or its groups, at random into `count` steps, or as many as there are.

        Each has its own totals, as PPO's mini-batches do. The seed has to be the same on every rank.
        """
        check_count("count", count)
        check_choice("by", by, ("rollout", "group"))
        if by == "group" and self.totals.groups is None:
            raise ConfigError("the step may hold only part of a group. Make the stream with keep_groups='step'.")
        if count == 1:
            return [self]
        owners = self.plan.units if by == "group" else self.plan.rollouts
        dealt = np.random.default_rng(seed).permutation(np.unique(owners))
        parts = [np.isin(owners, part) for part in np.array_split(dealt, min(count, len(dealt)))]
        return [self._made_from(self.plan.take(part), self.samples.take(np.flatnonzero(part))) for part in parts]

    def _made_from(self, plan: PlannedStep, samples: Samples) -> "Step":
        step = Step.unbuilt(self._live_builder().for_one_step(plan, samples), self.number)
        vars(step)["samples"] = samples
        return step

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Step":
        """Return the step with its batches on a device."""
        return Step(batch.to(device, non_blocking) for batch in self)

    def pin_memory(self) -> "Step":
        return Step(batch.pin_memory() for batch in self)


def as_step(step: Batch | Iterable[Batch]) -> Step:
    """Take a `Batch` for a step that has only one."""
    if isinstance(step, Step):
        return step
    return Step([step] if isinstance(step, Batch) else step)
