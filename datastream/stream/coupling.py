"""Sums over a sample, a rollout, a group or a step, wherever its tokens are."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from datastream.errors import ConfigError
from datastream.plan.geometry import Placement
from datastream.stream.batch_plan import BatchPlan, Unit
from datastream.stream.collectives import sum_over_context, sum_over_step
from datastream.stream.parallel import Parallel
from datastream.stream.records import BatchRecords
from datastream.stream.upload import upload

Coupling = Literal["token", Unit]


def widest(*couplings: Coupling) -> Coupling:
    return max(couplings, key=get_args(Coupling).index)


def unit_sums(parts: Tensor, plan: BatchPlan, over: Unit) -> Tensor:
    """Map this rank's part of each sample's sum, `[samples, ...]`, to the sum of the unit that the sample is in."""
    if over == "sample":
        return sum_over_context(parts, plan.parallel)
    own, sizes = _units(plan, over)
    reaches_all = plan.joined_for is not None and widest(plan.joined_for, over) == plan.joined_for
    if not reaches_all and is_split(plan, over):
        raise ConfigError(
            f"the loss sums over a {over}, but part of it is in another micro-batch or on another rank. Mark the loss "
            f'with @declare(couples="{over}"), and run the step with step_backward or the Trainer.'
        )
    places = upload(own, parts.device)
    sums = parts.new_zeros(len(sizes), *parts.shape[1:]).index_add(0, places, parts)
    return (sum_over_step if reaches_all else sum_over_context)(sums, plan.parallel)[places]


def unit_facts(facts: NDArray[Any], plan: BatchPlan, over: Unit, device: torch.device) -> NDArray[np.float32]:
    """Return `unit_sums` of values that every context rank knows. Only a joined batch waits for the device."""
    parts = torch.from_numpy(facts.astype(np.float32))
    if plan.joined_for is None:
        return unit_sums(parts, plan._replace(parallel=Parallel()), over).numpy()
    return unit_sums(upload(parts * (plan.parallel.cp_rank == 0), device), plan, over).cpu().numpy()


def is_split(plan: BatchPlan, over: Unit) -> bool:
    """Tell whether the batch holds only part of some unit."""
    if over == "sample":
        return False
    own, sizes = _units(plan, over)
    return bool((np.bincount(own, minlength=len(sizes))[own] != sizes[own]).any())


def _units(plan: BatchPlan, over: Unit) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the unit of each of the batch's samples, and the count of samples in each unit of the step."""
    counts = plan.counts
    if over == "rollout":
        unit_of = np.arange(len(counts.rollout_sizes))
    elif over == "step":
        unit_of = np.zeros_like(counts.rollout_sizes)
    elif counts.rollout_groups is not None:
        unit_of = counts.rollout_groups
    else:
        raise ConfigError("the loss needs whole groups in each step. Make the stream with keep_groups='step'.")
    sizes, kept = (np.bincount(unit_of, each).astype(np.int64) for each in (counts.rollout_sizes, counts.kept_sizes))
    if ((kept > 0) & (kept < sizes)).any():
        raise ConfigError(
            f"the loss sums over a {over}, but the stream has dropped some of its samples because their advantages are "
            "zero. Leave filter_zero_advantages off in the stream."
        )
    return unit_of[plan.rollouts], sizes


def join_plans(plans: Sequence[BatchPlan], over: Unit) -> BatchPlan:
    """Return the plan of one packed row that has these micro-batches end to end. No filler may be among several."""
    starts = np.cumsum([0, *(plan.placement.bounds[-1] for plan in plans)])
    bounds = [plan.placement.bounds[:-1] + start for plan, start in zip(plans, starts, strict=False)]
    lengths = np.concatenate([plan.placement.lengths for plan in plans])
    unset = {
        name: np.concatenate([plan.records.unset.get(name, np.zeros(len(plan.indices), bool)) for plan in plans])
        for name in {name for plan in plans for name in plan.records.unset}
    }
    records = BatchRecords(unset, {}, np.concatenate([plan.rewards() for plan in plans]))
    pieces = [plan.starts for plan in plans if plan.starts is not None]
    return plans[0]._replace(
        starts=np.concatenate(pieces) if pieces else None,
        indices=np.concatenate([plan.indices for plan in plans]),
        places=np.concatenate([plan.places for plan in plans]),
        rollouts=np.concatenate([plan.rollouts for plan in plans]),
        placement=Placement(1, int(starts[-1]), np.concatenate([*bounds, starts[-1:]]), lengths),
        geometry=dataclasses.replace(plans[0].geometry, layout="packed"),
        records=records,
        nodes=None,
        images=None,
        parts=tuple(plans),
        joined_for=over,
    )
