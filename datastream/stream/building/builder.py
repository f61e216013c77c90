"""Building a rank's batches for a step: plan, split, copy, slice. It is all that a worker process runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from datastream.plan.geometry import Placement
from datastream.plan.planner import PlannedStep, Planner
from datastream.plan.split import Splitter
from datastream.plan.tree import Nodes
from datastream.sample.images.column import PlacedImage
from datastream.stream.batch import Batch, Entry
from datastream.stream.batch_plan import BatchPlan
from datastream.stream.building.collate import Collator
from datastream.stream.counts import StepCounts
from datastream.stream.loading.prefetch import Prefetcher
from datastream.stream.parallel import Parallel
from datastream.stream.pixels import place_images
from datastream.stream.records import BatchRecords, RecordReader
from datastream.stream.source import Source
from datastream.stream.tree import tree_arrays

if TYPE_CHECKING:
    from datastream.convert.chat.pixels import Pixels

_SAMPLES_AT_A_TIME, _STEPS_AT_A_TIME = 2048, 64


class _SplitStep(NamedTuple):
    number: int
    step_counts: StepCounts
    parts: list[PlannedStep]
    """This rank's micro-batches."""


@dataclass(frozen=True, kw_only=True)
class Builder:
    """Maps a step's number to this rank's batches, on the CPU and still without `example_weight`."""

    source: Source
    planner: Planner
    splitter: Splitter
    parallel: Parallel
    collator: Collator
    records: RecordReader
    pixels: "Pixels | None"
    count_filtered: bool
    prefetcher: Prefetcher | None
    epochs: int | None
    """The length of the stream, unless that was given in steps."""

    def build(self, upcoming: range) -> list[Batch]:
        """Return the batches of the first of the steps that are still to come."""
        step = self.planner.step(upcoming[0])
        if self.prefetcher:
            self.prefetcher.prepare(step, upcoming)
        return next(self._fill([self._split(upcoming[0], step)]))

    def build_each(self, numbers: range) -> Iterator[list[Batch]]:
        """Yield what `build` gives for each step, but faster, by planning several small steps at a time."""
        if self.prefetcher:  # a later step must not hold this one up for a download
            yield from (self.build(numbers[place:]) for place in range(len(numbers)))
            return
        planned, samples = [], 0
        for number in numbers:
            step = self.planner.step(number)
            planned.append(self._split(number, step))
            samples += len(step.samples)
            if samples >= _SAMPLES_AT_A_TIME or len(planned) == _STEPS_AT_A_TIME or number == numbers[-1]:
                yield from self._fill(planned)
                planned, samples = [], 0

    def _split(self, number: int, step: PlannedStep) -> _SplitStep:
        kept = self.planner.filtered(step)
        step_counts = StepCounts(step, kept, self.planner, self.count_filtered, self._targets_of_cut)
        if self.splitter.geometry.layout == "tree":
            kept = kept._replace(prefixes=self.source.prefixes(kept.samples, kept.lengths))
        return _SplitStep(number, step_counts, self.splitter.split(kept, self.parallel.dp_rank))

    def _fill(self, steps: list[_SplitStep]) -> Iterator[list[Batch]]:
        parts, geometry = [part for step in steps for part in step.parts], self.splitter.geometry
        rows = self.source.rows(np.concatenate([part.samples for part in parts]))
        placements = [geometry.place(part.lengths) for part in parts]
        records = self.records.read(rows, [len(part.samples) for part in parts])
        filled = zip(placements, records, self.collator.collate(rows, placements), strict=True)
        images = map(rows.images, range(len(rows.rows)))
        for step in steps:
            yield [self._batch(step, part, *next(filled), images) for part in step.parts]

    def _targets_of_cut(self, samples: NDArray[np.int64]) -> list[int]:
        return self.source.rows(samples).count_targets(self.planner.max_length)

    def _batch(
        self,
        step: _SplitStep,
        part: PlannedStep,
        placement: Placement,
        records: BatchRecords,
        arrays: dict[str, NDArray[Any]],
        images: Iterator[list[PlacedImage]],
    ) -> Batch:
        """`images` yields those of each sample, from this batch's first on."""
        geometry, placed = self.splitter.geometry, None
        pixels: dict[str, NDArray[Any]] = {}
        if self.pixels:
            own, is_padded = list(islice(images, len(part.samples))), geometry.layout == "padded"
            placed, pixels = place_images(
                self.pixels, own, part.samples, placement, arrays["input_ids"], repeats=is_padded
            )
        plan = BatchPlan(
            step=step.number,
            epoch=part.epoch,
            step_counts=step.step_counts,
            indices=part.samples,
            rollouts=part.rollouts,
            placement=placement,
            geometry=geometry,
            parallel=self.parallel,
            shift=self.collator.shift,
            source_key=self.source.key,
            records=records,
            nodes=part.prefixes and Nodes.of(part.prefixes, placement, geometry),
            images=placed,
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
        return Batch(entries, plan, self.source)
