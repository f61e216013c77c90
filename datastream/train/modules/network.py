"""The modules that the trainer runs, with its precision and activation checkpointing. DDP and FSDP wrap them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from datastream.errors import ConfigError
from datastream.model.head import Targets
from datastream.model.log_probs import LogProbModel
from datastream.model.runner import Runner
from datastream.model.traits import embedding_table, plain_layer
from datastream.model.vision import tower_parameters, vision_modules
from datastream.stream.batch import Batch
from datastream.stream.upload import upload
from datastream.train.config import TrainConfig
from datastream.train.modules.layers import autocast_experts, compute_in_bfloat16, recompute_activations
from datastream.train.modules.models import uses_bfloat16
from datastream.train.modules.sharding import DeferredReduction


class Network(nn.Module):
    """A `LogProbModel` under the settings of a run.

    Args:
        device: Where it will run, if it is not there yet.
    """

    def __init__(self, model: Any, config: TrainConfig, device: torch.device | None = None) -> None:
        super().__init__()
        self.scorer = self._scorer(model, config)
        runner: Runner = self.scorer.runner
        runner.check_sliceable(config.cp)
        self.parts, weight = runner.parts, embedding_table(model)
        self.device: torch.device = device or weight.device
        self.autocast = uses_bfloat16(config.precision, self.device)
        dtype = torch.bfloat16 if self.autocast else weight.dtype
        self.backend = runner.backend_for(self.device, dtype, config.dropout is not False)
        self.reduction: DeferredReduction | None = None
        for frozen in tower_parameters(model) if config.freeze_vision else ():
            frozen.requires_grad_(False)
        compute_in_bfloat16(self.parts.body, config.precision.apply_to)
        if self.autocast:
            autocast_experts(self.parts.body)
        recompute_activations(self.parts.body, config.activation_checkpointing.apply_to)

    def _scorer(self, model: Any, config: TrainConfig) -> Any:
        return LogProbModel(model, config.backend)

    def forward(self, batch: Batch, *arguments: Any, **options: Any) -> Any:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
            return self.scorer(batch, *arguments, **options)

    def no_sync(self) -> AbstractContextManager[None]:
        """Return the context for each micro-batch of a step but its last, as DDP's method of this name does."""
        return nullcontext() if self.reduction is None else self.reduction.deferred()

    def weights_by_name(self) -> dict[str, Tensor]:
        """Return the parameters in use, and the buffers that the model saves, under the model's own names."""
        saved = [module.state_dict(keep_vars=True) for module in self._in_use() if module is not None]
        used = {id(tensor) for state in saved for tensor in state.values()}
        named = [*self.parts.model.named_parameters(), *self.parts.model.named_buffers()]
        return {name: tensor for name, tensor in named if id(tensor) in used}

    def _in_use(self) -> list[nn.Module | None]:
        return [self.parts.body, self.parts.head.projection, *vision_modules(self.parts.model)]


class Critic(Network):
    """A causal model's body under a new value head, which starts at zero."""

    def _scorer(self, model: Any, config: TrainConfig) -> Any:
        return _ValueModel(Runner(model, config.backend))

    def _in_use(self) -> list[nn.Module | None]:
        return [self.parts.body, *vision_modules(self.parts.model)]

    def weights_by_name(self) -> dict[str, Tensor]:
        return super().weights_by_name() | dict(self.scorer.value_head.named_parameters("value_head"))


class _ValueModel(nn.Module):
    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.runner, self.body, projection = runner, runner.parts.body, runner.parts.head.projection
        self.vision = nn.ModuleList(vision_modules(runner.parts.model))
        if projection is None:
            name = type(runner.parts.model).__name__
            raise ConfigError(
                f"the critic cannot be a {name}, because its hidden states cannot be read apart from its logits."
            )
        projection = plain_layer(projection)
        self.value_head = nn.Linear(projection.in_features, 1, device="meta", dtype=projection.weight.dtype)
        for parameter in self.value_head.to_empty(device=projection.weight.device).parameters():
            nn.init.zeros_(parameter)

    def forward(self, batch: Batch, temperature: float = 1.0, per_loop: bool = False) -> Tensor:
        targets = Targets(self.runner.states(batch), batch)
        values = self.value_head(targets.states)[:, 0]
        values = values.to(torch.promote_types(values.dtype, torch.float32))  # first: a state may serve many targets
        return targets.spread(values[upload(targets.rows, values.device)])
