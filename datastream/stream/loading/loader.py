"""Iterating over a stream with worker processes, from a position that can be saved."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import msgspec
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from datastream.errors import ConfigError, DatastreamError, check_count
from datastream.stream.batch import Batch
from datastream.stream.building.builder import Builder
from datastream.stream.loading.shared_memory import Shared
from datastream.stream.loading.state import LoaderState, as_released

Item = TypeVar("Item")

# Steps share a message only within this total for all workers, since a container may have only 64 MB of shared memory.
_BYTES_UNDER_WAY, _MOST_STEPS_IN_A_MESSAGE = 12 << 20, 16
_ID_BYTES = 24  # of input_ids, labels and position_ids


class Loader(Generic[Item]):
    """The steps of a stream, made ahead by workers. `stream.loader()` returns one.

    A loop goes on from the last step that was handed out, or from a loaded state. Once a loop has run to the end, the
    next starts again from the first step.
    """

    def __init__(
        self,
        builder: Builder,
        numbers: range,
        finish: Callable[[list[Batch]], Item],
        num_workers: int,
        prefetch_factor: int,
        multiprocessing_context: Any,
    ) -> None:
        check_count("num_workers", num_workers, minimum=0)
        check_count("prefetch_factor", prefetch_factor)
        self._builder, self._numbers, self._finish = builder, numbers, finish
        self._num_workers, self._prefetch_factor, self._context = num_workers, prefetch_factor, multiprocessing_context
        self._consumed, self._ran_out = 0, False
        self._fingerprint: str | None = None
        """That of a loaded state, which an earlier release may have computed in another way."""
        self._current_loop = object()

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Item]:
        if self._ran_out:
            self._consumed, self._ran_out = 0, False
        self._current_loop = object()
        return self._loop(self._current_loop, self._numbers[self._consumed :])

    def _loop(self, loop: object, numbers: range) -> Iterator[Item]:
        for batches in self._build(numbers):
            if loop is not self._current_loop:
                raise ConfigError(
                    "this loop is out of date: its loader has since loaded a state, or started another loop."
                )
            item = self._finish(batches)
            self._consumed += 1
            yield item
        if loop is self._current_loop:
            self._ran_out = True

    def _build(self, numbers: range) -> Iterator[list[Batch]]:
        if self._num_workers == 0 or not numbers:
            yield from self._builder.build_each(numbers)
            return
        messages = DataLoader(
            _WorkerSteps(self._builder, numbers, self._num_workers * self._prefetch_factor),
            batch_size=None,
            collate_fn=_as_it_is,
            num_workers=self._num_workers,
            prefetch_factor=self._prefetch_factor,
            multiprocessing_context=self._context,
            generator=torch.Generator(),  # or each start would draw from the generator that dropout uses
        )
        for steps, error in messages:
            for step in steps:
                yield [Batch(tensors, plan, self._builder.source) for tensors, plan in step]
            if error is not None:
                raise error

    def _state(self) -> LoaderState:
        step = self._numbers.start + self._consumed * self._numbers.step
        return LoaderState.of(self._builder, step, self._numbers.step, self._fingerprint)

    def state_dict(self) -> dict[str, Any]:
        """Return a small JSON object, the same on every rank. It counts the steps handed out, not those made ahead."""
        return msgspec.structs.asdict(self._state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state. Ranks, workers, layout, `max_tokens` and the length of the run may all have changed."""
        saved, builder, numbers, own = LoaderState.decode(state), self._builder, self._numbers, self._state()
        if own.data != saved.data and (released := as_released(builder, numbers, saved.data)):
            builder, numbers = released
            own = LoaderState.of(builder, own.step, own.stride, saved.data)
        own.check_same_plan(saved)
        consumed, remainder = divmod(saved.step - numbers.start, numbers.step)
        if remainder or not 0 <= consumed <= len(numbers):
            raise ConfigError(
                f"the state is at step {saved.step}, but the stream has the steps {numbers}. "
                "Give it at least as many epochs or steps as the saved run had taken."
            )
        self._builder, self._numbers, self._fingerprint = builder, numbers, saved.data
        self._consumed, self._ran_out, self._current_loop = consumed, False, object()


class _WorkerSteps(Dataset[Shared]):
    """What a worker runs. It has no weights: the consumer adds them, so they are current and keep their graph.

    An item is a run of steps, since sending a message costs more than making a small step.
    """

    def __init__(self, builder: Builder, numbers: range, messages_under_way: int) -> None:
        self._builder, self._numbers = builder, numbers
        # With remote data, a later step must not hold an earlier one up for a download.
        steps = 1 if builder.prefetcher else min(_BYTES_UNDER_WAY // _step_bytes(builder, numbers[0]), len(numbers))
        self._run = min(max(steps // messages_under_way, 1), _MOST_STEPS_IN_A_MESSAGE)

    def __len__(self) -> int:
        return -(-len(self._numbers) // self._run)

    def __getitem__(self, place: int) -> Shared:
        builder, upcoming, steps = self._builder, self._numbers[place * self._run :], []
        try:
            # A lone step is told of those that follow it, so that their shards can be downloaded ahead.
            for step in builder.build_each(upcoming[: self._run]) if self._run > 1 else [build_step(builder, upcoming)]:
                steps.append([(dict(batch), batch.plan) for batch in step])
        except DatastreamError as error:
            return Shared((steps, error))  # a DataLoader would bury the message in a traceback
        return Shared((steps, None))


def _step_bytes(builder: Builder, number: int) -> int:
    """Estimate the size of a rank's share of any step from one of them."""
    placement = builder.splitter.geometry.place(builder.planner.step(number).lengths)
    tokens = max(placement.rows * placement.width // builder.parallel.dp_size, builder.planner.longest)
    return tokens * (_ID_BYTES + sum(c.dtype.itemsize * math.prod(c.shape) for c in builder.source.channels))


def _as_it_is(shared: Any) -> Any:
    return shared


class _Expected(threading.local):
    """The step that a DataLoader's worker will ask for next if it goes on in turn, and a run that starts with it."""

    builder: Builder | None = None
    upcoming: range = range(0)
    run: Iterator[list[Batch]] | None = None


_EXPECTED = _Expected()


def build_step(builder: Builder, upcoming: range) -> list[Batch]:
    """Return what `builder.build` does. A worker that takes every nth step plans several at a time, which is faster."""
    if (worker := get_worker_info()) is None or builder.prefetcher:
        return builder.build(upcoming)
    expected, own = _EXPECTED, upcoming[:: worker.num_workers]
    is_in_turn, run = expected.builder is builder and expected.upcoming == own, expected.run
    expected.builder = expected.run = None  # in case of an error
    if is_in_turn:
        expected.run = run or builder.build_each(own)
    batches = next(expected.run) if expected.run else builder.build(upcoming)
    expected.builder, expected.upcoming = builder, own[1:]
    return batches
