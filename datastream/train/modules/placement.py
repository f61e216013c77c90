"""Bringing a model to its device and dtypes a layer at a time, so that no whole copy of it is made on the way."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from datastream.errors import ConfigError
from datastream.model.traits import decoder_of, embedding_table, layers_of
from datastream.model.vision import vision_modules
from datastream.train.config import TrainConfig
from datastream.train.modules.layers import holding, matrix_weights, placeholder
from datastream.train.modules.models import checked_device
from datastream.train.modules.network import Network
from datastream.train.modules.sharding import DeferredReduction
from datastream.train.ranks import Ranks


class ModelPlacer:
    """Brings one model to its device. If a rank has it on the meta device, the first rank sends its weights."""

    def __init__(self, model: Any, config: TrainConfig, ranks: Ranks) -> None:
        self._model, self._config, self._ranks = model, config, ranks
        self._casts = config.precision.cast_weights is not False
        is_empty = ranks.gather(any(tensor.is_meta for tensor in _tensors(model)))
        if is_empty[0]:
            raise ConfigError(
                "the first rank's model is on the meta device. "
                "Load its weights: only the other ranks may use the meta device."
            )
        self._is_sent = any(is_empty)
        if self._is_sent:
            self._match_first_rank()
        self.device: torch.device = embedding_table(model).device
        if config.device or self._is_sent:
            self.device = checked_device(config.device)

    def _match_first_rank(self) -> None:
        """Give each empty tensor the first rank's dtype, and a place on the CPU that takes no memory."""
        named = [*self._model.named_parameters(), *self._model.named_buffers()]
        first = self._ranks.broadcast({name: (tensor.shape, tensor.dtype) for name, tensor in named})
        with self._ranks.together():
            if [(name, tensor.shape) for name, tensor in named] != [(name, kind[0]) for name, kind in first.items()]:
                raise ConfigError(
                    f"rank {self._ranks.rank}'s model has other parameter names or shapes than the first rank's. "
                    "Check that the model's config.json, and its tie_word_embeddings, describe the stored weights."
                )
        for name, tensor in named:
            if tensor.is_meta:
                empty = placeholder(*first[name])
                if isinstance(tensor, nn.Parameter):
                    empty = nn.Parameter(empty, tensor.requires_grad)
                torch.utils.swap_tensors(tensor, empty)
            elif tensor.dtype != first[name][1]:
                tensor.data = tensor.to(first[name][1])

    @contextmanager
    def on_loan(self) -> Iterator[None]:
        """Let the model run before it is placed, as its trial needs. A layer is on the device only while it runs."""
        with ExitStack() as stack:
            if self._casts or self._is_sent:
                layers = [
                    layer
                    for layer in layers_of(decoder_of(self._model))
                    if type(layer).forward is not nn.Module.forward
                ]
                in_layers = {id(tensor) for layer in layers for tensor in _tensors(layer)}
                stack.enter_context(self._lent(t for t in _tensors(self._model) if id(t) not in in_layers))
                loan = stack.enter_context(ExitStack())
                for layer in layers:
                    before = layer.register_forward_pre_hook(
                        lambda own, _: loan.enter_context(self._lent(_tensors(own)))
                    )
                    stack.enter_context(before)
                    stack.enter_context(layer.register_forward_hook(lambda *_: loan.close(), always_call=True))
            yield

    def _lent(self, tensors: Iterable[Tensor]) -> Any:
        return holding((tensor, self._widened(self._fetched(tensor))) for tensor in tensors)

    def place(self, network: Network, *, trains: bool) -> None:
        """Move the network for good. Under FSDP each layer is sharded before the next arrives."""
        if self._config.compile:
            network.scorer.runner.compile()
        is_sharded = self._config.strategy == "fsdp" and dist.is_initialized()
        if is_sharded and not trains:  # FSDP wants one dtype for all weights that require a gradient
            network.requires_grad_(False)
        # Autocast rounds these weights at each use, so holding them in half precision changes no result.
        matrices = matrix_weights(self._model) if network.autocast and self._casts else []
        frozen = {id(weight) for weight in matrices if not (trains and weight.requires_grad)}
        may_round = not trains and self._config.precision.cast_weights is True  # a reference is never saved
        moved_buffers: set[int] = set()

        def move(module: nn.Module) -> None:
            for tensor in _tensors(module):
                if not isinstance(tensor, DTensor) and id(tensor) not in moved_buffers:
                    values = self._fetched(tensor)
                    tensor.data = _halved(values, may_round) if id(tensor) in frozen else self._widened(values)
            moved_buffers.update(id(buffer) for buffer in module.buffers())

        if not is_sharded:
            move(network)
            return
        mesh = init_device_mesh(self.device.type, (self._ranks.size,))
        policy = MixedPrecisionPolicy()
        if network.autocast:  # gathered in bfloat16. The shards, the gradients' sum and the optimizer stay float32
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        layers = layers_of(network.parts.body)
        for module in (*layers, network):
            move(module)
            fully_shard(module, mesh=mesh, mp_policy=policy)
        network.register_forward_hook(_reshard_without_gradients)
        # Beside a vision tower the root cannot wait: FSDP fails if a weight is first used in the last micro-batch.
        waiting = layers if vision_modules(self._model) else [*layers, network]
        network.reduction = DeferredReduction(waiting, self.device, self._ranks)

    def _fetched(self, tensor: Tensor) -> Tensor:
        """Return the tensor on the device. A cast comes afterwards, as it would otherwise take host memory."""
        if self._is_sent and not self._ranks.is_first:
            values = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        else:
            values = tensor.detach().to(self.device)
        if self._is_sent:
            values = values.contiguous()
            dist.broadcast(values, 0)
        return values

    def _widened(self, values: Tensor) -> Tensor:
        """Return at least float32, since in half precision most updates round to nothing."""
        if self._casts and values.is_floating_point():
            return values.to(torch.promote_types(values.dtype, torch.float32))
        return values


def _halved(values: Tensor, may_round: bool) -> Tensor:
    """Return float32 values in bfloat16, unless that would lose digits which are still needed."""
    if values.dtype != torch.float32:
        return values
    rounded = values.bfloat16()
    return rounded if may_round or rounded.float().equal(values) else values


def _reshard_without_gradients(network: Any, *unused: Any) -> None:
    """Free what a forward pass has gathered for a backward pass that will not come."""
    if not torch.is_grad_enabled():
        network.reshard()


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]
