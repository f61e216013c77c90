"""Iterating over a stream with worker processes, from a position that can be saved."""

import dataclasses
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from datastream.errors import ConfigError, DatastreamError, check_count
from datastream.stream.batch import Batch
from datastream.stream.building.builder import Builder
from datastream.stream.loading.shared_memory import Shared
from datastream.stream.loading.state import SavedPlace, state_of
from datastream.stream.step import Step
from datastream.stream.weights import ExampleWeights

Item = TypeVar("Item")

# Steps share a message only within this total for all workers, since a container may have only 64 MB of shared memory.
_BYTES_UNDER_WAY, _MOST_STEPS_IN_A_MESSAGE = 12 << 20, 16
_ID_BYTES = 24  # of input_ids, labels and position_ids


class Loader(Generic[Item]):
    """The steps of a stream, made ahead by workers. `stream.loader()` returns one.

    Each loop over it is a whole pass, and only a loaded state starts one in the middle. With `shuffle`, the pass after
    one that has handed out its last step has a new order.
    """

    batch_sampler = None
    """Lightning reads it of anything that has a `sampler`."""

    def __init__(
        self,
        builder: Builder,
        numbers: range | None,
        item: Callable[[Step], Item],
        reshuffles: bool,
        num_workers: int,
        prefetch_factor: int,
        multiprocessing_context: Any,
    ) -> None:
        check_count("num_workers", num_workers, minimum=0)
        check_count("prefetch_factor", prefetch_factor)
        self._builder, self._given, self._item, self._reshuffles = builder, numbers, item, reshuffles
        self._num_workers, self._prefetch_factor, self._context = num_workers, prefetch_factor, multiprocessing_context
        self._fingerprint: str | None = None
        """That of a loaded state, if an earlier release computed it in another way."""
        self._current_loop = object()
        self._go_to(0)

    @property
    def _numbers(self) -> range:
        return self._builder.numbers(self._given)

    def _go_to(self, pass_number: int, start: int = 0) -> None:
        self._pass_number, self._start, self._handed_out = pass_number, start, start
        self._is_over = False

    def __len__(self) -> int:
        return len(self._numbers)

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop the pass of this number. One that a state has resumed in the middle goes on first."""
        check_count("epoch", epoch, minimum=0)
        is_resuming = 0 < self._start == self._handed_out < len(self)
        is_loaded = self._start > 0 and not self._is_over and epoch == self._pass_number
        if not is_resuming and not is_loaded:
            self._go_to(int(epoch))

    @property
    def sampler(self) -> "Loader[Item]":
        """Itself, as Lightning and most loops call `loader.sampler.set_epoch`."""
        return self

    def __iter__(self) -> Iterator[Item]:
        self._current_loop = object()
        return self._loop(self._current_loop)

    def _loop(self, loop: object) -> Iterator[Item]:
        """It starts with the first step that is asked for, since Lightning sets the epoch after it has called iter."""
        self._check_is_current(loop)
        if self._is_over:
            self._go_to(self._pass_number + 1)
        self._handed_out, self._is_over = self._start, self._start == len(self)
        for step in self._steps(self._numbers[self._start :]):
            self._check_is_current(loop)
            self._handed_out += 1
            self._is_over = self._handed_out == len(self)
            yield self._item(step)

    def _check_is_current(self, loop: object) -> None:
        if loop is not self._current_loop:
            raise ConfigError("this loop is out of date: its loader has since loaded a state, or started another loop.")

    def _steps(self, numbers: range) -> Iterator[Step]:
        builder = self._builder
        if self._pass_number and self._reshuffles and builder.planner.options.shuffle:
            builder = builder.with_planner(builder.planner.in_pass(self._pass_number), self._pass_number)
        if self._num_workers == 0 or builder.builds_on_use or not numbers:
            yield from builder.steps(numbers)
            return
        messages = DataLoader(
            _WorkerSteps(builder, numbers, self._num_workers * self._prefetch_factor),
            batch_size=None,
            collate_fn=_as_it_is,
            num_workers=self._num_workers,
            prefetch_factor=self._prefetch_factor,
            multiprocessing_context=self._context,
            worker_init_fn=_end_quietly_on_sigterm,
            generator=torch.Generator(),  # or each start would draw from the generator that dropout uses
        )
        for steps, error in messages:
            for step in steps:
                yield Step(builder.finish([Batch(tensors, plan, builder) for tensors, plan in step]))
            if error is not None:
                raise error

    def state_dict(self) -> dict[str, Any]:
        """Return a small JSON object, the same on every rank. It counts the steps handed out, not those made ahead."""
        numbers = self._numbers
        step = numbers.start + self._handed_out * numbers.step
        return state_of(self._builder, step, numbers.step, self._pass_number, self._fingerprint)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state. Ranks, workers, layout, `max_tokens` and the length of the run may all have changed."""
        saved = SavedPlace(state)
        builder, given, fingerprint = saved.stream_for(self._builder, self._given, self._fingerprint)
        numbers = builder.numbers(given)
        start, remainder = divmod(saved.step - numbers.start, numbers.step)
        if remainder or not 0 <= start <= len(numbers):
            raise ConfigError(
                f"the state is at step {saved.step}, but the stream has the steps {numbers}. "
                "Give it at least as many epochs or steps as the saved run had taken."
            )
        self._builder, self._given, self._fingerprint = builder, given, fingerprint
        self._current_loop = object()
        self._go_to(saved.pass_number, start)


class _WorkerSteps(Dataset[Shared]):
    """What a worker runs. It has no weights: the consumer adds them, so they are current and keep their graph.

    An item is a run of steps, since sending a message costs more than making a small step.
    """

    def __init__(self, builder: Builder, numbers: range, messages_under_way: int) -> None:
        self._builder = dataclasses.replace(builder, weights=ExampleWeights(builder.weights.shape))
        vars(self._builder)["key"] = builder.key  # so that a batch which is pickled again finds the consumer's
        self._numbers = numbers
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
                steps.append([(batch.own_tensors(), batch.plan) for batch in step])
        except DatastreamError as error:
            return Shared((steps, error))  # a DataLoader would bury the message in a traceback
        return Shared((steps, None))


def _step_bytes(builder: Builder, number: int) -> int:
    """Estimate the size of a rank's share of any step from one of them."""
    placement = builder.splitter.geometry.place(builder.planner.step(number).lengths)
    tokens = max(placement.rows * placement.width // builder.parallel.dp_size, builder.planner.longest)
    return tokens * (_ID_BYTES + sum(c.token_bytes for c in builder.source.channels))


def _end_quietly_on_sigterm(worker: int) -> None:
    """torch answers a killed worker with an error at any line of its parent, which may be ending its step to save."""
    signal.signal(signal.SIGTERM, lambda *unused: os._exit(0))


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
    worker = get_worker_info()
    if worker is None or builder.prefetcher:
        return builder.build(upcoming)
    expected, own = _EXPECTED, upcoming[:: worker.num_workers]
    is_in_turn, run = expected.builder is builder and expected.upcoming == own, expected.run
    expected.builder = expected.run = None  # in case of an error
    if is_in_turn:
        expected.run = run or builder.build_each(own)
    batches = next(expected.run) if expected.run else builder.build(upcoming)
    expected.builder, expected.upcoming = builder, own[1:]
    return batches
