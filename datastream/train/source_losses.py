"""A step's loss, for each source of a mixture."""

from collections.abc import Sequence

import numpy as np
import torch

from datastream.model.step import Terms
from datastream.stream.batch import Reduction
from datastream.train.ranks import Ranks


def source_losses(terms: Sequence[Terms], reduction: Reduction, ranks: Ranks) -> dict[str, float]:
    """Return `loss/N` for each source N that has a target in the step: the step's loss if it had only that source."""
    source = terms[0].batch._source
    if source is None or len(starts := [own[0] for own in source.sources.shard_starts]) == 1:
        return {}
    sums = torch.zeros(len(starts), 2, dtype=torch.float64)
    for batch, values in terms:
        counts, losses = batch.plan.step_counts.counts, batch._own_sums(values["loss"]).cpu().double()
        shares = batch._own_sums(batch.cpu_targets().double())
        if reduction == "rollout_mean":
            shares /= torch.from_numpy(np.maximum(counts.rollout_targets[batch.plan.rollouts], 1))
        numbers = torch.from_numpy(np.searchsorted(starts, batch.plan.indices, "right") - 1)
        sums.index_add_(0, numbers, torch.stack([losses, shares], 1))
    rows = ranks.sum(sums).tolist()
    whole = sum(share for _, share in rows)
    return {
        f"loss/{number}": loss if reduction == "sum" else loss * whole / share
        for number, (loss, share) in enumerate(rows)
        if share
    }
