"""Exchanges between the ranks that share a step. Those of tensors are differentiable."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from datastream.stream.parallel import Parallel, context_group, step_groups

_Value = TypeVar("_Value")


def gather_over_step(value: _Value, parallel: Parallel) -> list[_Value]:
    """Return the small value of each rank that shares the step, in the same order on all."""
    values = [value]
    for group in step_groups(parallel):
        parts: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(parts, values, group)
        values = [each for part in parts for each in part]
    return values


def gather_context(values: Tensor, parallel: Parallel) -> Tensor:
    """Join the context ranks' values along the first dimension, in rank order."""
    if parallel.cp_size == 1:
        return values
    joined: Tensor = _Gather.apply(values, context_group(parallel))  # type: ignore[no-untyped-call]
    return joined


def sum_over_context(values: Tensor, parallel: Parallel) -> Tensor:
    return values if parallel.cp_size == 1 else _sum(values, context_group(parallel))


def sum_over_step(values: Tensor, parallel: Parallel) -> Tensor:
    """Add up values over all ranks that share the step."""
    for group in step_groups(parallel):
        values = _sum(values, group)
    return values


def _sum(values: Tensor, group: Any) -> Tensor:
    total: Tensor = _Sum.apply(values, group)  # type: ignore[no-untyped-call]
    return total


class _Sum(torch.autograd.Function):
    """Each rank's loss is a term of the step's, so the gradient is a sum over the ranks too."""

    @staticmethod
    def forward(context: Any, values: Tensor, group: Any) -> Tensor:
        context.group, total = group, values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum(gradient, context.group), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, group: Any) -> Tensor:
        context.group = group
        parts = values.new_empty(dist.get_world_size(group), *values.shape)
        dist.all_gather(list(parts), values.contiguous(), group)
        return parts.flatten(0, 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        exact = gradient.to(torch.promote_types(gradient.dtype, torch.float32))  # a sum in bfloat16 would round
        parts = exact.contiguous().chunk(dist.get_world_size(context.group))
        own = torch.empty_like(parts[0])
        dist.reduce_scatter(own, list(parts), group=context.group)
        return own.to(gradient.dtype), None
