"""`DataStream`: the options of a stream, and how its parts are put together."""

import dataclasses
import warnings
from typing import Any, Literal

import torch
from torch import Tensor

from datastream.errors import ConfigError, DatastreamWarning, check_count
from datastream.plan.geometry import Geometry, Layout
from datastream.plan.lanes import LanedOrder, teams
from datastream.plan.options import KeepGroups, Overlong, PlanOptions
from datastream.plan.planner import OverlongCounts, Planner
from datastream.plan.split import Splitter
from datastream.store.mixture import as_samples
from datastream.stream.batch import Batch
from datastream.stream.building.builder import Builder, plan_source
from datastream.stream.building.collate import Collator
from datastream.stream.loading.prefetch import Prefetcher
from datastream.stream.parallel import Parallel, resolve_parallel
from datastream.stream.pixels import pixels_for
from datastream.stream.records import FieldReader
from datastream.stream.sequence import Steps, StepSequence
from datastream.stream.source import Source
from datastream.stream.step import Step
from datastream.stream.weights import ExampleWeights

DEFAULT_BATCH_SIZE = 32
_UNEVEN_LANES = 1.25  # the slowest rank over the mean


class DataStream(StepSequence[Batch]):
    """Optimizer steps over some data. `stream[i]` is this rank's share of step i, as one `Batch`.

    Which samples form a step never depends on `parallel`, `layout`, `shift`, `per_token` or `pad_multiple`.

    Args:
        data: A `Dataset` or its path, `Samples`, a list of `Sample`, a tokenized `datasets.Dataset`, or a `Mixture`.
        batch_size: Conversations or episodes in one optimizer step, over all GPUs; 32 by default. Samples with the
            same `rollout_id` count as one.
        step_tokens: Instead of `batch_size`: a step takes rollouts as long as it stays within this many tokens.
        max_rollouts: With `step_tokens`: a step also ends when it has this many rollouts.
        max_length: The most tokens in a sample. By default, the length of the longest.
        overlong: What happens to a longer sample: `"error"`, `"truncate"`, or `"drop"` with all of its rollout.
            `"split"` cuts a document into pieces, each of which then counts as a sample.
        fill: Also cuts documents where a step ends, so that each step but an epoch's last has exactly `step_tokens`.
        lanes: Deals the shards to this many lanes, so that a rank reads only those of its own.
        per_token: Makes `weights` `[len(data), max_length]`, and every padded row `max_length` wide.
        layout: `"padded"` has a row for each sample. `"packed"` has one row with all of them. `"tree"` is packed,
            and `LogProbModel` computes each prefix that samples share only once.
        shift: Gives `shift_labels`, with channels lined up to them. It is always on under context parallelism.
        pad_multiple: The width of each tensor on a rank is a multiple of this.
        pad_token_id: What `input_ids` holds on padding. A sequence classifier finds a row's end by it.
        shuffle: Gives each epoch a new order, which `seed` decides.
        shuffle_window: How many shards are mixed at a time. A dataset with no more is shuffled whole.
        epochs: Passes over the data; 1 by default.
        num_steps: Instead of `epochs`: the count of steps, over as many epochs as it takes.
        drop_last: Leaves out each epoch's last step if it is short.
        keep_groups: Makes `batch_size` count groups, and keeps each group in one micro-batch. With `"step"`, a group
            is in one step, but may spread over its micro-batches and ranks.
        filter_zero_advantages: Leaves out samples whose advantages are all zero. The step is not refilled.
        count_filtered: Keeps those samples in the step's denominators, so that the filter changes no gradient.
        parallel: This process's share of each step. It is required among several ranks.
        attention_cost: Ranks are balanced on `n + attention_cost * n * n` for each sample of n tokens.
        device: Where batches are put.
    """

    max_length: int

    def __init__(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        step_tokens: int | None = None,
        max_rollouts: int | None = None,
        max_length: int | None = None,
        overlong: Overlong = "error",
        fill: bool = False,
        lanes: int | None = None,
        per_token: bool = False,
        layout: Layout = "padded",
        shift: bool = False,
        pad_multiple: int = 1,
        pad_token_id: int = 0,
        shuffle: bool = True,
        seed: int = 0,
        shuffle_window: int = 64,
        epochs: int | None = None,
        num_steps: int | None = None,
        drop_last: bool = False,
        keep_groups: KeepGroups = False,
        filter_zero_advantages: bool = False,
        count_filtered: bool = True,
        parallel: Parallel | None = None,
        attention_cost: float = 0.0,
        device: torch.device | str | int | None = None,
    ) -> None:
        options = PlanOptions(
            batch_size=DEFAULT_BATCH_SIZE if batch_size is None and step_tokens is None else batch_size,
            step_tokens=step_tokens,
            max_rollouts=max_rollouts,
            max_length=max_length,
            overlong=overlong,
            fill=fill,
            lanes=lanes,
            shuffle=shuffle,
            seed=seed,
            shuffle_window=shuffle_window,
            drop_last=drop_last,
            keep_groups=keep_groups,
            filter_zero_advantages=filter_zero_advantages,
        )
        if not 0 <= attention_cost <= 1:
            raise ConfigError(
                f"attention_cost is {attention_cost}, but it must be from 0 to 1. Try 1 / (6 * hidden size)."
            )
        check_count("pad_token_id", pad_token_id, minimum=0)
        if pad_token_id >= 2**31:
            raise ConfigError(f"pad_token_id is {pad_token_id}, but a token must be below 2**31.")
        parallel = resolve_parallel(parallel)
        geometry = Geometry(
            layout=layout, pad_multiple=pad_multiple, cp_size=parallel.cp_size, cp_layout=parallel.cp_layout
        )
        source = Source(as_samples(data))
        planner = plan_source(source, options)
        if per_token and layout == "padded":
            geometry = dataclasses.replace(geometry, fixed_width=max_length or geometry.round_width(planner.max_length))
        self.max_length = geometry.fixed_width or planner.max_length
        splitter = Splitter(
            geometry=geometry,
            dp_size=parallel.dp_size,
            attention_cost=attention_cost,
            keep_groups=bool(keep_groups) and keep_groups != "step",
            lanes=lanes or 1,
        )
        is_shifted = shift or parallel.cp_size > 1
        widest = int(source.index.length.max()) if planner.units.offsets is not None else self.max_length
        weights_shape = (len(source.samples), widest) if per_token else (len(source.samples),)
        builder = Builder(
            source=source,
            planner=planner,
            splitter=splitter,
            parallel=parallel,
            collator=Collator(source.channels, geometry.widest_slot(planner.longest), is_shifted, pad_token_id),
            records=FieldReader(source.channels),
            pixels=pixels_for(source.samples.image_processor),
            count_filtered=count_filtered,
            prefetcher=Prefetcher(source.samples, planner, parallel) if source.samples.is_remote else None,
            epochs=(epochs or 1) if num_steps is None else None,
            weights=ExampleWeights(weights_shape),
            device=None if device is None else torch.device(device),
        )
        super().__init__(builder, _checked_steps(planner, epochs, num_steps))
        _warn_of_lanes(planner, parallel.dp_size)
        _warn_of_missing_targets(planner)

    def _item(self, step: Step) -> Batch:
        (batch,) = step
        return batch

    def steps(
        self,
        max_tokens: int | None = None,
        *,
        as_trees: bool = False,
        prefer_whole: Literal["rollout", "group"] | None = None,
        on_use: bool = False,
        fixed_shape: bool = False,
    ) -> Steps:
        """Return the same steps, each as a `Step` of micro-batches.

        Args:
            max_tokens: The most in a micro-batch on this rank, padding included. In a tree, shared tokens count once.
            as_trees: Gives the steps of a packed stream as trees.
            prefer_whole: Keeps each such unit in one micro-batch if it fits, which spares a loss that sums over it a
                second pass.
            on_use: Makes a step's batches only when they are used, for a loop that first adds channels to it.
            fixed_shape: Pads every packed micro-batch to `max_tokens`, so that a compiled model sees one shape.
        """
        if max_tokens is not None:
            check_count("max_tokens", max_tokens)
        if as_trees and self.layout == "padded":
            raise ConfigError('as_trees needs a stream with layout="packed".')
        builder = self._builder
        geometry = dataclasses.replace(builder.splitter.geometry, layout="tree" if as_trees else self.layout)
        if fixed_shape:
            if max_tokens is None or geometry.layout != "packed":
                raise ConfigError('fixed_shape pads one packed row to max_tokens. Give that, and use layout="packed".')
            geometry = dataclasses.replace(geometry, packed_width=geometry.capacity(max_tokens))
        splitter = dataclasses.replace(
            builder.splitter, geometry=geometry, max_tokens=max_tokens, prefer_whole=prefer_whole
        )
        splitter.check_fits(builder.planner, builder.source.prefixes)
        builder = dataclasses.replace(builder, splitter=splitter, builds_on_use=on_use)
        if geometry.packed_width:
            shift, pad_token_id = builder.collator.shift, builder.collator.pad_token_id
            collator = Collator(builder.source.channels, geometry.packed_width, shift, pad_token_id)
            builder = dataclasses.replace(builder, collator=collator)
        return Steps(builder, self._given, self._is_slice)

    @property
    def overlong_counts(self) -> OverlongCounts:
        """How many samples `max_length` dropped or truncated, and how many of those lost every target."""
        return self._builder.planner.overlong

    @property
    def weights(self) -> Tensor:
        """A weight for each sample, or with `per_token` for each token. It starts as ones, and is made on first use."""
        return self._builder.weights.values

    @weights.setter
    def weights(self, weights: Tensor) -> None:
        self._builder.weights.values = weights

    @property
    def requires_grad(self) -> bool:
        """Whether a loss's gradient reaches `weights`."""
        return self._builder.weights.requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        if requires_grad != self.requires_grad:
            self.weights.requires_grad_(requires_grad)


def _checked_steps(planner: Planner, epochs: int | None, num_steps: int | None) -> range | None:
    options = planner.options
    if options.drop_last and len(planner.units) < (options.batch_size or options.step_tokens or 0):
        planner.schedule.steps_before(1)  # refuses an epoch that is too short for a step
    if num_steps is None:
        check_count("epochs", 1 if epochs is None else epochs)
        return None
    if epochs is not None:
        raise ConfigError("epochs and num_steps each set the length of a stream. Give one of them.")
    check_count("num_steps", num_steps)
    if len(planner.units) == 0:
        raise ConfigError(f"num_steps is {num_steps}, but the data has no sample.")
    return range(num_steps)


def _warn_of_lanes(planner: Planner, ranks: int) -> None:
    """Say what is lost where lanes do not fit the shards or the ranks. The steps are right all the same."""
    lanes = planner.options.lanes or 1
    count, losses = teams(lanes, ranks), []
    if count < min(lanes, ranks):
        share = "every shard" if count == 1 else f"1/{count} of the shards"
        losses.append(
            f"{ranks} data-parallel ranks do not divide lanes={lanes}, so each reads {share} in place of "
            f"1/{min(lanes, ranks)} of them. Use a multiple of {ranks} lanes."
        )
    for number, order in enumerate(planner.orders if lanes > 1 else ()):
        name = "the data" if len(planner.orders) == 1 else f"source {number}"
        advice = "Use fewer lanes, or write it with a smaller shard_bytes."
        if not isinstance(order, LanedOrder):
            shards = sum(map(bool, order.shards))
            losses.append(
                f"{name} has fewer shards ({shards}) than lanes={lanes}, so every rank reads all of it. {advice}"
            )
            continue
        sizes = order.lane_sizes.reshape(count, -1).sum(axis=1)
        if sizes.max() > _UNEVEN_LANES * sizes.mean():
            losses.append(
                f"the {len(order.shards)} shards of {name} fill lanes={lanes} unevenly, so the slowest rank trains "
                f"{sizes.max() / sizes.mean():.1f} times its share of it. {advice}"
            )
    for loss in losses:
        warnings.warn(loss, DatastreamWarning, stacklevel=3)


def _warn_of_missing_targets(planner: Planner) -> None:
    _, truncated, emptied = planner.overlong
    if emptied:
        message = (
            f"max_length={planner.max_length} cuts every trained token from {emptied} of the {truncated} truncated "
            "samples, so they train nothing. Raise it, or use overlong='drop'."
        )
        warnings.warn(message, DatastreamWarning, stacklevel=3)
