"""A stream as a sequence of steps: indexing, slicing, iteration, and its use as a PyTorch dataset."""

import copy
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Self, SupportsIndex, TypeVar, overload

from torch.utils.data import Dataset, DistributedSampler, get_worker_info

from datastream.errors import ConfigError, OutOfRangeError
from datastream.plan.geometry import Layout
from datastream.plan.planner import Planner
from datastream.stream.building.builder import Builder
from datastream.stream.loading.loader import Loader, build_step
from datastream.stream.loading.state import SavedPlace
from datastream.stream.step import Step

Item = TypeVar("Item")
_STEPS_TRIED = 8
_USE_THE_LOADER = (
    "Loop over stream.loader() in place of the DataLoader, and leave it out of accelerator.prepare(). "
    "For transformers, use datastream.interop.transformers.StreamTrainer in place of Trainer."
)


class StepSequence(Dataset[Item], ABC):
    """Item i is a pure function of i: there is no cursor, and so nothing to share between processes."""

    def __init__(self, builder: Builder, numbers: range | None, is_slice: bool = False) -> None:
        """Without `numbers`, the steps are counted at their first use, so a loaded state can spare that work."""
        self._builder, self._given, self._is_slice = builder, numbers, is_slice

    @property
    def _numbers(self) -> range:
        return self._builder.numbers(self._given)

    @abstractmethod
    def _item(self, step: Step) -> Item: ...

    @property
    def layout(self) -> Layout:
        return self._builder.splitter.geometry.layout

    @property
    def planner(self) -> Planner:
        return self._builder.planner

    def sharing_gain(self) -> float:
        """Return the tokens of the first steps, over the nodes of their trees.

        It reads those steps whole, or with `lanes` only the first lane.
        """
        builder, tokens, shared = self._builder, 0, 0
        for number in self._numbers[:_STEPS_TRIED]:
            step = builder.kept(builder.planned(number))
            if step.lanes is not None:
                step = step.take(step.lanes <= 0)
            tokens += int(step.lengths.sum())
            shared += int(builder.source.prefixes(step.samples, step.lengths, step.starts).common.sum())
        return tokens / (tokens - shared) if tokens else 1.0

    def __len__(self) -> int:
        caller = sys._getframe(1)
        if caller.f_code is DistributedSampler.__init__.__code__:
            self._check_not_sharded_again(caller.f_locals["num_replicas"])
        return len(self._numbers)

    def _check_not_sharded_again(self, replicas: int) -> None:
        """Lightning adds a DistributedSampler unasked. A dataset sees of one only that it asks for its length."""
        if replicas > 1 and self._builder.parallel.size > 1:
            raise ConfigError(
                "a DistributedSampler would give each rank only some of the stream's steps, but each step is already "
                "split over the ranks. Use stream.loader() in place of the DataLoader. In Lightning, "
                "Trainer(use_distributed_sampler=False) also works."
            )

    @overload
    def __getitem__(self, index: SupportsIndex) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Item | Self:
        if isinstance(index, slice):
            view = copy.copy(self)
            view._given = self._numbers[index]
            view._is_slice = self._is_slice or view._numbers != self._numbers
            return view
        if not -len(self._numbers) <= operator.index(index) < len(self._numbers):
            raise OutOfRangeError(f"there is no step {index} in a stream of {len(self)} steps.")
        self._check_can_leave_worker()
        builder, upcoming = self._builder, self._numbers[index:]
        if builder.builds_on_use:
            return self._item(next(builder.steps(upcoming)))
        return self._item(Step(builder.finish(build_step(builder, upcoming))))

    def __getitems__(self, indices: Any) -> NoReturn:
        # A DataLoader calls this only when it is about to stack several items.
        raise ConfigError(f"a stream makes its own batches, so a DataLoader needs batch_size=None. {_USE_THE_LOADER}")

    def set_epoch(self, epoch: int) -> NoReturn:
        # accelerate calls this before each loop over a DataLoader that it has prepared, and would share out the steps.
        raise ConfigError(f"a stream has fixed steps, each of which is already this rank's share. {_USE_THE_LOADER}")

    def __iter__(self) -> Iterator[Item]:
        self._check_can_leave_worker()
        return map(self._item, self._builder.steps(self._numbers))

    def __reversed__(self) -> Iterator[Item]:
        return iter(self[::-1])

    def loader(
        self, num_workers: int = 0, *, prefetch_factor: int = 2, multiprocessing_context: Any = None
    ) -> Loader[Item]:
        """Return an iterable over these steps whose position can be saved. The arguments are those of a DataLoader.

        Each pass over it after the first is shuffled anew, unless it is that of a slice, which names its steps.
        """
        workers = num_workers, prefetch_factor, multiprocessing_context
        return Loader(self._builder, self._given, self._item, not self._is_slice, *workers)

    def planned_as(self, state: Mapping[str, Any]) -> Self:
        """Return these steps as the run that saved a loader's state had them, or refuse the state."""
        view = copy.copy(self)
        view._builder, view._given, _ = SavedPlace(state).stream_for(self._builder, self._given, None)
        return view

    def _check_can_leave_worker(self) -> None:
        if get_worker_info() is None:
            return
        if self._builder.weights.requires_grad:
            raise ConfigError(
                "stream.requires_grad is on, but gradients cannot reach stream.weights through a DataLoader's workers. "
                "Use stream.loader(num_workers=...), which looks the weights up in the main process."
            )
        device = self._builder.device
        if device is not None and device.type != "cpu":
            raise ConfigError(
                f"a worker process cannot put batches on {device}. "
                "Use stream.loader(num_workers=...), which copies them in the main process."
            )


class Steps(StepSequence[Step]):
    """A stream's steps, each as a `Step` of micro-batches."""

    def _item(self, step: Step) -> Step:
        return step
