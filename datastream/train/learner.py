"""One set of parameters with its objective and optimizer, and the step that trains it."""

import dataclasses
import math
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from datastream.errors import DatastreamWarning
from datastream.losses.objective import Objective
from datastream.model import fit
from datastream.model.step import StepResult, StepRunner, not_finite
from datastream.sample.records import AdapterRef
from datastream.stream.step import Step
from datastream.train.config import OptimizerConfig
from datastream.train.modules.network import Network
from datastream.train.modules.sharding import Gradients, is_replicated, replicated
from datastream.train.ranks import Ranks


def is_decayed(parameter: Tensor) -> bool:
    """Biases and the gains of norms take no weight decay."""
    return parameter.ndim > 1


def new_optimizer(parameters: Iterable[Tensor], config: OptimizerConfig) -> torch.optim.Optimizer:
    parameters = list(parameters)
    groups = [
        {"params": [p for p in parameters if is_decayed(p)], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if not is_decayed(p)], "weight_decay": 0.0},
    ]
    if config.name == "sgd":
        return torch.optim.SGD(groups)
    return torch.optim.AdamW(groups, betas=config.betas, eps=config.eps, fused=True)


def _before_its_group(ddp: DistributedDataParallel | None) -> DistributedDataParallel | None:
    """See that DDP is freed before its process group.

    It lets go of the group with the GIL held. As the last to do so, it would join gloo's threads, which need the GIL.
    """
    if ddp is not None:
        for owner in (ddp.reducer, ddp.logger):
            weakref.finalize(owner, id, dist.group.WORLD).atexit = False
    return ddp


class Learner:
    """Trains the parameters of `network` that require a gradient now."""

    def __init__(
        self, network: Network, objective: Objective, config: OptimizerConfig, ranks: Ranks, adapter: AdapterRef | None
    ) -> None:
        fit.check_objective_fits(objective, network.parts.model)
        self.network, self.objective, self.config = network, objective, config
        self.adapter, self._ranks = adapter, ranks
        self.parameters = {name: weight for name, weight in network.weights_by_name().items() if weight.requires_grad}
        coarse = {weight.dtype for weight in self.parameters.values() if weight.dtype.itemsize < 4}
        if coarse:
            message = (
                f"without cast_weights, trained weights stay {coarse.pop()}, in which most updates round to nothing."
            )
            warnings.warn(message, DatastreamWarning, stacklevel=4)
        self.optimizer = new_optimizer(self.parameters.values(), config)
        self.step = 0
        """The count of updates so far."""
        self._ddp: DistributedDataParallel | None = None
        self._gradients = Gradients(self.parameters.values(), ranks, is_replicated(network, ranks), network.reduction)

    @property
    def loss_settings(self) -> dict[str, Any]:
        """The loss's settings, with its own defaults filled in."""
        settings: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self.objective.config))
        return settings | {"name": self.objective.name}

    def update(self, runner: StepRunner, step: Step, steps: int | None) -> dict[str, Any]:
        """Take one optimizer step, or none at all if it fails. A step with no target leaves the schedule alone too."""
        lr = self.config.lr_at(self.step, steps)
        metrics = {"step": self.step, "loss": None, "grad_norm": None, "lr": lr, "skipped": step.skip}
        if step.skip:  # momentum and weight decay would move the model even without a gradient
            runner.prepare(step)
        else:
            try:
                metrics |= self._accumulate(runner, step)
                for group in self.optimizer.param_groups:
                    group["lr"] = lr
                self.optimizer.step()
            finally:
                self.optimizer.zero_grad()
            self.step += 1
        return metrics | {name: getattr(step.totals, name) for name in ("targets", "rollouts", "samples", "tokens")}

    def _accumulate(self, runner: StepRunner, step: Step) -> dict[str, float]:
        """Leave the step's clipped gradient in the parameters."""
        if self._ddp is None:
            self._ddp = _before_its_group(replicated(self.network, self._ranks))
        with self._gradients.accumulating():
            result = dataclasses.replace(runner, scorer=self._ddp or self.network).run(step)
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.parameters.values() if p.grad is not None])
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        size = norm.item()
        if not math.isfinite(size):  # it is the same on every rank
            raise not_finite(result.terms, f"loss {result.metrics['loss']} and gradient norm {size}")
        if 0 < self.config.max_grad_norm < size:
            torch.nn.utils.clip_grads_with_norm_(self.parameters.values(), self.config.max_grad_norm, norm)
        return result.metrics | self._source_losses(step, result) | {"grad_norm": size}

    def _source_losses(self, step: Step, result: StepResult) -> dict[str, float]:
        """Return `loss/N` for each source N of a mixture that has a target: the step's loss if it had no other."""
        if step.builder is None:
            return {}
        starts = [own[0] for own in step.builder.of_stream.source.sources.shard_starts]
        if len(starts) == 1:
            return {}
        sums = torch.zeros(len(starts), 2, dtype=torch.float64)
        for batch, values in result.terms:
            losses = batch.partial_sums(values["loss"]).cpu().double()
            shares = batch.partial_sums(batch.cpu_targets().double())
            if self.objective.is_by_rollout:
                shares /= torch.from_numpy(np.maximum(step.counts.rollout_targets[batch.plan.rollouts], 1))
            sources = torch.from_numpy(np.searchsorted(starts, batch.plan.indices, "right") - 1)
            sums.index_add_(0, sources, torch.stack([losses, shares], 1))
        losses, shares = self._ranks.sum(sums).T
        if self.objective.reduction != "sum":
            losses = losses * shares.sum() / shares
        return {f"loss/{number}": losses[number].item() for number in shares.nonzero()[:, 0].tolist()}
