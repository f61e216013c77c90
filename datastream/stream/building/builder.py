"""Building a rank's batches for a step: plan, split, copy, slice."""

import dataclasses
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from datastream.plan.geometry import Placement
from datastream.plan.options import PlanOptions
from datastream.plan.planner import PlannedStep, Planner
from datastream.plan.split import Splitter
from datastream.plan.tree import Nodes
from datastream.sample.images.column import PlacedImage
from datastream.sample.samples import Samples
from datastream.stream.batch import LIVE_BUILDERS, Batch, Entry
from datastream.stream.batch_plan import BatchPlan
from datastream.stream.building.collate import Collator
from datastream.stream.counts import LazyCounts
from datastream.stream.loading.prefetch import Prefetcher
from datastream.stream.parallel import Parallel
from datastream.stream.pixels import place_images
from datastream.stream.records import BatchRecords, FieldReader
from datastream.stream.source import Source
from datastream.stream.step import Step
from datastream.stream.tree import tree_arrays
from datastream.stream.weights import ExampleWeights

if TYPE_CHECKING:
    from datastream.convert.chat.pixels import Pixels

_SAMPLES_AT_A_TIME, _STEPS_AT_A_TIME = 2048, 64


class _SplitStep(NamedTuple):
    number: int
    counts: LazyCounts
    parts: list[PlannedStep]
    """This rank's micro-batches."""


class _OnlyStep(NamedTuple):
    """A step that was made from one of a stream's."""

    plan: PlannedStep
    indices: NDArray[np.int64]
    stream: "Builder"


def plan_source(source: Source, options: PlanOptions, **settings: Any) -> Planner:
    """Return the planner of a source, which never cuts through an image."""
    cut = source.samples.image_spans().cut if source.samples.image_processor else None
    return Planner(source.index, source.sources, options, cut, **settings)


@dataclass(frozen=True, kw_only=True, eq=False)
class Builder:
    """Maps a step's number to this rank's batches. A worker process can `build` them, and the consumer `finish`es."""

    source: Source
    planner: Planner
    splitter: Splitter
    parallel: Parallel
    collator: Collator
    records: FieldReader
    pixels: "Pixels | None"
    count_filtered: bool
    prefetcher: Prefetcher | None
    epochs: int | None
    """The length of the stream, unless that was given in steps."""
    weights: ExampleWeights
    device: torch.device | None
    builds_on_use: bool = False
    pass_number: int = 0
    only_step: _OnlyStep | None = None
    key: str = field(init=False, default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        LIVE_BUILDERS[self.key] = self

    def with_planner(self, planner: Planner, pass_number: int = 0) -> "Builder":
        prefetcher = Prefetcher(self.source.samples, planner, self.parallel) if self.prefetcher else None
        return dataclasses.replace(self, planner=planner, prefetcher=prefetcher, pass_number=pass_number)

    def for_one_step(self, plan: PlannedStep, samples: Samples) -> "Builder":
        """Return a builder of one step, or a part of one, that takes the values of its samples from `samples`."""
        source = Source(samples)
        size: dict[str, Any] = {"batch_size": len(samples), "step_tokens": None, "fill": False, "drop_last": False}
        options = dataclasses.replace(self.planner.options, **size, max_rollouts=None, lanes=None)
        planner = plan_source(source, options)
        widest = self.splitter.geometry.widest_slot(planner.longest)
        return dataclasses.replace(
            self,
            source=source,
            planner=planner,
            collator=Collator(source.channels, widest, self.collator.shift, self.collator.pad_token_id),
            records=FieldReader(source.channels),
            prefetcher=None,
            only_step=_OnlyStep(plan.alone(), self.indices_of(plan.samples), self.of_stream),
        )

    @property
    def of_stream(self) -> "Builder":
        """The builder of the stream, in whose data `Batch.indices` counts."""
        return self if self.only_step is None else self.only_step.stream

    def indices_of(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        return places if self.only_step is None else self.only_step.indices[places]

    def settings(self) -> dict[str, Any]:
        """Return all that decides which rank gets which samples. The data is hashed once, if it is in memory."""
        stream, splitter = self.of_stream, self.splitter
        sources = stream.source.sources
        return vars(stream.planner.options) | {
            "the data": stream.source.fingerprint,
            "the mixture": (sources.weights, sources.changes, sources.by) if len(sources.shard_starts) > 1 else None,
            "the count of passes over the loader": self.pass_number,
            "count_filtered": self.count_filtered,
            "max_tokens": splitter.max_tokens,
            "attention_cost": splitter.attention_cost,
            **vars(splitter.geometry),
        }

    def numbers(self, given: range | None) -> range:
        """Return the steps of a stream that has `given`, or all of its `epochs`. Counting those may order them."""
        return range(self.planner.schedule.steps_before(self.epochs or 1)) if given is None else given

    def planned(self, number: int) -> PlannedStep:
        return self.planner.step(number) if self.only_step is None else self.only_step.plan

    def kept(self, step: PlannedStep) -> PlannedStep:
        """Return what passes the filter, which takes no part of a rollout that a loss sums over."""
        return self.planner.filtered(step, whole_rollouts=self.splitter.prefer_whole is not None)

    def counts_of(self, step: PlannedStep, kept: PlannedStep | None = None) -> LazyCounts:
        kept = self.kept(step) if kept is None else kept
        return LazyCounts(step, kept, self.planner, self.count_filtered, self._targets_of_cut)

    def steps(self, numbers: range) -> Iterator[Step]:
        """Yield finished steps, which are made in this process."""
        if not self.builds_on_use:
            for batches in self.build_each(numbers):
                yield Step(self.finish(batches))
            return
        for place, number in enumerate(numbers):
            if self.prefetcher:
                self.prefetcher.prepare(self.planned(number), numbers[place:])
            yield Step.unbuilt(self, number)

    def build(self, upcoming: range) -> list[Batch]:
        """Return the batches of the first of the steps that are still to come."""
        step = self.planned(upcoming[0])
        if self.prefetcher:
            self.prefetcher.prepare(step, upcoming)
        return self.build_planned(upcoming[0], step)

    def build_planned(self, number: int, step: PlannedStep) -> list[Batch]:
        return next(self._fill([self._split(number, step)]))

    def build_each(self, numbers: range) -> Iterator[list[Batch]]:
        """Yield what `build` gives for each step, but faster, by planning several small steps at a time."""
        if self.prefetcher:  # a later step must not hold this one up for a download
            yield from (self.build(numbers[place:]) for place in range(len(numbers)))
            return
        planned, samples = [], 0
        for number in numbers:
            step = self.planned(number)
            planned.append(self._split(number, step))
            samples += len(step.samples)
            is_at_an_end = number in (numbers[0], numbers[-1])  # the first must not wait while others' data is checked
            if samples >= _SAMPLES_AT_A_TIME or len(planned) == _STEPS_AT_A_TIME or is_at_an_end:
                yield from self._fill(planned)
                planned, samples = [], 0

    def finish(self, batches: list[Batch]) -> list[Batch]:
        """Add the example weights, which keep their graph only in the consumer's process, and move to the device."""
        for batch in batches:
            batch["example_weight"] = self.weights.part(batch.plan)
        if self.device is None:
            return batches
        return [batch.uploaded(self.device) for batch in batches]

    def _split(self, number: int, step: PlannedStep) -> _SplitStep:
        kept = self.kept(step)
        counts = self.counts_of(step, kept)
        rank = self.parallel.dp_rank
        if self.splitter.geometry.layout != "tree":
            return _SplitStep(number, counts, self.splitter.split(kept, rank))
        if kept.lanes is None:
            return _SplitStep(number, counts, self.splitter.split(self.with_prefixes(kept), rank))
        # What other lanes share is not known without their shards, so the step is split as if it were packed.
        return _SplitStep(number, counts, list(map(self.with_prefixes, self.splitter.split(kept, rank))))

    def with_prefixes(self, step: PlannedStep) -> PlannedStep:
        return step._replace(prefixes=self.source.prefixes(step.samples, step.lengths, step.starts))

    def _fill(self, steps: list[_SplitStep]) -> Iterator[list[Batch]]:
        parts, geometry = [part for step in steps for part in step.parts], self.splitter.geometry
        rows = self.source.rows(np.concatenate([part.samples for part in parts]))
        starts = [part.starts for part in parts if part.starts is not None]
        if starts:
            rows = rows.from_tokens(np.concatenate(starts))
        placements = [geometry.place(part.lengths) for part in parts]
        records = self.records.read(rows, [len(part.samples) for part in parts])
        filled = zip(placements, records, self.collator.collate(rows, placements), strict=True)
        images = map(rows.images, range(len(rows.rows)))
        for step in steps:
            yield [self._batch(step, number, *next(filled), images) for number in range(len(step.parts))]

    def _targets_of_cut(self, samples: NDArray[np.int64]) -> list[int]:
        return self.source.rows(samples).count_targets(self.planner.max_length)

    def _batch(
        self,
        step: _SplitStep,
        number: int,
        placement: Placement,
        records: BatchRecords,
        arrays: dict[str, NDArray[Any]],
        images: Iterator[list[PlacedImage]],
    ) -> Batch:
        """`images` yields those of each sample, from this batch's first on."""
        part, geometry, placed = step.parts[number], self.splitter.geometry, None
        indices = self.indices_of(part.samples)
        pixels: dict[str, NDArray[Any]] = {}
        if self.pixels:
            own, is_padded = list(islice(images, len(part.samples))), geometry.layout == "padded"
            placed, pixels = place_images(self.pixels, own, indices, placement, arrays["input_ids"], repeats=is_padded)
        plan = BatchPlan(
            step=step.number,
            epoch=part.epoch,
            lazy_counts=step.counts,
            micro_batch=(number, len(step.parts)),
            indices=indices,
            places=part.samples,
            rollouts=part.rollouts,
            placement=placement,
            geometry=geometry,
            parallel=self.parallel,
            shift=self.collator.shift,
            builder_key=self.key,
            records=records,
            nodes=part.prefixes and Nodes.of(part.prefixes, placement, geometry),
            images=placed,
            starts=part.starts,
        )
        tree = {} if plan.nodes is None else tree_arrays(plan, arrays, self.source.channels, self.collator.pad_token_id)
        if geometry.cp_size > 1:
            columns = geometry.cp_columns(plan.placement, self.parallel.cp_rank)
            arrays = {name: array.take(columns, axis=1) for name, array in arrays.items()}
        entries: dict[str, Entry] = {name: torch.from_numpy(array) for name, array in (arrays | tree | pixels).items()}
        if geometry.layout == "padded":
            entries["attention_mask"] = plan.attention_mask
        else:
            entries["cu_seqlens"], entries["cu_seqlens_padded"] = plan.cu_seqlens, plan.cu_seqlens_padded
        return Batch(entries, plan, self)
