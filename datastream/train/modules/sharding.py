"""Gradients and weights among the ranks. Context ranks hold a network as data ranks do, and both average gradients."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from datastream.train.ranks import Ranks

if TYPE_CHECKING:
    from datastream.train.modules.network import Network

_SMALL_GRADIENT_BYTES = 1 << 30
_USABLE_SHARE = 0.8  # of a GPU's memory. The rest is for fragments, and for a longer micro-batch


def is_replicated(network: nn.Module, ranks: Ranks) -> bool:
    return ranks.size > 1 and not isinstance(network, FSDPModule)


def replicated(network: "Network", ranks: Ranks) -> DistributedDataParallel | None:
    """Return the DDP wrapper of the parameters that require a gradient now, if the network needs one."""
    if not is_replicated(network, ranks):
        return None
    # Looking for unused parameters lets an expert go without tokens. It also stops DDP from regrouping its buckets
    # after the first step, which would make a resumed run add gradients in another order than an unbroken one.
    return DistributedDataParallel(_Replica(network), find_unused_parameters=True, gradient_as_bucket_view=True)


class _Replica(nn.Module):
    def __init__(self, network: "Network") -> None:
        super().__init__()
        self.network = network
        self.unused = nn.Parameter(torch.zeros(1, device=network.device))  # or DDP warns that it found none

    def forward(self, *arguments: object, **options: object) -> object:
        return self.network(*arguments, **options)


class DeferredReduction:
    """Lets FSDP add up the ranks' gradients once in a step, and not after each micro-batch, where memory allows.

    Until then each rank holds whole float32 gradients. If those are large, the first micro-batch shows the room.
    """

    def __init__(self, modules: list[Any], device: torch.device, ranks: Ranks) -> None:
        self._modules, self._device, self._ranks = modules, device, ranks
        self._bytes = sum(4 * weight.numel() for weight in nn.ModuleList(modules).parameters() if weight.requires_grad)
        self._fits = self._bytes <= _SMALL_GRADIENT_BYTES
        self._is_decided = self._fits or device.type != "cuda"
        self._is_deferring = False
        for module in modules:
            module.register_forward_pre_hook(self._before_forward)

    def _before_forward(self, module: Any, _: Any) -> None:
        # Only now, because FSDP fails on a module that is told to wait and has never run.
        if self._is_deferring:
            module.set_requires_gradient_sync(False, recurse=False)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Keep the block's gradients on this rank, until a backward pass outside of such a block."""
        self._is_deferring = self._fits
        try:
            yield
        finally:
            self._is_deferring = False
            for module in self._modules:
                module.set_requires_gradient_sync(True, recurse=False)
        if not self._is_decided:
            self._fits, self._is_decided = all(self._ranks.gather(self._has_room())), True

    def _has_room(self) -> bool:
        moments = 2 * self._bytes / self._ranks.size  # AdamW's, which the first step does not have yet
        needed = torch.cuda.max_memory_allocated(self._device) + moments + self._bytes
        return needed <= _USABLE_SHARE * available_bytes(self._device)

    def discard(self) -> None:
        """Drop what a step that failed has left, or it would join the next one. FSDP has no public way to do so."""
        for module in self._modules:
            group = fully_shard.state(module)._fsdp_param_group  # type: ignore[attr-defined]
            for parameter in group.fsdp_params if group else ():
                parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None
            module.reshard()


class Gradients:
    """The gradients of a step's parameters, which are None between steps.

    Under DDP they are views of its buckets, and come back for each step. New ones would be a second copy.
    """

    def __init__(
        self, parameters: Iterable[Tensor], ranks: Ranks, in_buckets: bool, reduction: DeferredReduction | None = None
    ) -> None:
        self._reduction = reduction
        self._parameters, self._ranks, self._in_buckets = list(parameters), ranks, in_buckets
        self._views: dict[Tensor, Tensor] = {}

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Start from zero. Afterwards a parameter that no rank has used has no gradient, so the optimizer skips it."""
        for parameter in self._parameters:
            parameter.grad = self._views[parameter].zero_() if parameter in self._views else None
        if not self._in_buckets:
            try:
                yield
            except BaseException:
                if self._reduction is not None:
                    self._reduction.discard()
                raise
            return
        used: set[Tensor] = set()
        with ExitStack() as hooks:
            for parameter in self._parameters:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(used.add))
            yield
        self._views = {parameter: parameter.grad for parameter in self._parameters if parameter.grad is not None}
        uses = self._ranks.sum(torch.tensor([int(parameter in used) for parameter in self._parameters]))
        for parameter, count in zip(self._parameters, uses.tolist(), strict=True):
            if not count:
                parameter.grad = None


def available_bytes(gpu: torch.device) -> int:
    """Return the memory of a GPU that this process has or can get."""
    free, _ = torch.cuda.mem_get_info(gpu)
    return free + torch.cuda.memory_reserved(gpu)


def local_part(tensor: Tensor) -> Tensor:
    """Return what this rank holds of a tensor, which shares its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def held_like(weight: Tensor, values: Tensor) -> Tensor:
    """Return values, which every rank has, on a weight's device and sharded as it is."""
    values = values.to(weight.device, weight.dtype)
    if isinstance(weight, DTensor) and not isinstance(values, DTensor):
        return distribute_tensor(values, weight.device_mesh, weight.placements, src_data_rank=None)
    return values


def whole(tensor: Tensor) -> Tensor:
    """Return a tensor that may be sharded in one piece. All ranks must ask."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    if not tensor.is_cpu or tensor.placements != (Shard(0),):
        return tensor.detach().full_tensor()  # type: ignore[attr-defined, no-any-return]
    # gloo's own gathering takes twice the tensor's size.
    mesh, gathered = tensor.device_mesh, torch.empty(tensor.shape, dtype=tensor.dtype)
    for rank, rows in enumerate(gathered.chunk(mesh.size())):
        if rank == mesh.get_local_rank():
            rows.copy_(local_part(tensor))
        dist.broadcast(rows, group=mesh.get_group(), group_src=rank)
    return gathered
