"""The trainer's clipping, SGD and AdamW as functions, and their derivatives."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from datastream.train.config import OptimizerConfig
from datastream.train.learner import is_decayed

Slot = tuple[Tensor, ...]
"""A parameter, followed under AdamW by its two moments. Or a loss's derivative with respect to each of those."""


class RunState(NamedTuple):
    slots: list[Slot]
    updates: int


@dataclass(frozen=True)
class Optimizer:
    """Works on one parameter at a time, so that the graph of a whole update never exists."""

    config: OptimizerConfig
    eps_root: float

    def start(self, parameters: list[Tensor]) -> list[Slot]:
        moments = 2 if self.config.name == "adamw" else 0
        return [
            (parameter.detach(), *(torch.zeros_like(parameter) for _ in range(moments))) for parameter in parameters
        ]

    def step(self, state: RunState, gradients: list[Tensor], lr: float) -> RunState:
        scale, _ = self._clipping(gradients)
        pairs = zip(state.slots, gradients, strict=True)
        return RunState([self._update(slot, g * scale, lr, state.updates + 1) for slot, g in pairs], state.updates + 1)

    def step_back(self, state: RunState, gradients: list[Tensor], lr: float, adjoints: list[Slot]) -> list[Tensor]:
        """Carry `adjoints`, in place, from after a step to `state`, with the gradients held. Return the gradients'."""
        scale, slope = self._clipping(gradients)
        of_clipped = []
        for number, (slot, gradient) in enumerate(zip(state.slots, gradients, strict=True)):
            inputs = [tensor.detach().requires_grad_() for tensor in (*slot, gradient * scale)]
            outputs = self._update(tuple(inputs[:-1]), inputs[-1], lr, state.updates + 1)
            *of_slot, of_gradient = torch.autograd.grad(outputs, inputs, adjoints[number])
            adjoints[number] = tuple(of_slot)
            of_clipped.append(of_gradient)
        if scale == 1:
            return of_clipped
        through_norm = slope * inner(of_clipped, gradients)
        return [adjoint * scale + g * through_norm for adjoint, g in zip(of_clipped, gradients, strict=True)]

    def _clipping(self, gradients: list[Tensor]) -> tuple[float, float]:
        """Return the factor on the gradient, and its derivative with respect to the gradient, over the gradient."""
        limit, norm = self.config.max_grad_norm, torch.nn.utils.get_total_norm(gradients).item()
        if not 0 < limit < norm:
            return 1, 0
        scale = limit / (norm + 1e-6)  # as torch.nn.utils.clip_grad_norm_ has it
        return scale, -scale / (norm + 1e-6) / norm

    def _update(self, slot: Slot, gradient: Tensor, lr: float, count: int) -> Slot:
        config, (parameter, *moments) = self.config, slot
        if config.weight_decay and is_decayed(parameter):
            parameter = parameter * (1 - lr * config.weight_decay)
        if not moments:
            return (parameter.add(gradient, alpha=-lr),)
        beta1, beta2 = config.betas
        first = moments[0].lerp(gradient, 1 - beta1)
        second = (moments[1] * beta2).addcmul(gradient, gradient, value=1 - beta2)
        root = (second / (1 - beta2**count) + self.eps_root).sqrt() + config.eps
        return parameter.addcdiv(first, root, value=-lr / (1 - beta1**count)), first, second


def inner(first: list[Tensor], second: list[Tensor]) -> float:
    return torch.stack([one.flatten() @ other.flatten() for one, other in zip(first, second, strict=True)]).sum().item()
