"""Finding layers and weights, and changing how layers compute. No module is added or renamed."""

import functools
import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from datastream.errors import ConfigError, DatastreamWarning
from datastream.model.traits import layers_of
from datastream.model.wrapping import wrap_forward
from datastream.train.modules.selector import ApplyTo, select_layers

_FEED_FORWARD = re.compile("(MLP|Mlp|Experts|FeedForward|FFN)$")
_WEIGHT_IN_USE = re.compile(r"self\.(\w+)\.weight\b(?!\.(?:dtype|device|shape)|\[)")


def chosen_layers(body: nn.Module, apply_to: ApplyTo) -> list[nn.Module]:
    layers = layers_of(body)
    chosen = select_layers(apply_to, len(layers))
    if isinstance(apply_to, str) and not chosen and apply_to.strip("0.%"):
        message = f"apply_to is {apply_to!r}, which rounds down to none of the model's {len(layers)} layers."
        warnings.warn(message, DatastreamWarning, stacklevel=2)
    return [layers[index] for index in chosen]


def expert_weights(module: nn.Module) -> list[str]:
    """Return the names of the module's own stacks of matrices, `[experts, rows, columns]`."""
    if not type(module).__name__.endswith("Experts"):
        return []
    return [name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3]


@functools.cache
def read_directly(kind: Any) -> frozenset[str]:
    """Return the children whose weight a class's forward pass may use without calling them.

    This reads the source, since a trial cannot show the path that only a GPU's fused kernel takes.
    """
    names = set()
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if name.endswith("forward"):
            with suppress(OSError):  # a class that was typed at the prompt has no source
                names.update(_WEIGHT_IN_USE.findall(inspect.getsource(method)))
    return frozenset(names)


def matrix_weights(model: Any) -> list[Tensor]:
    """Return the weights that are used only in matrix products. A head that is tied to the embeddings is not one."""
    weights = [module.weight for module in model.modules() if isinstance(module, nn.Linear | Conv1D)]
    weights += [getattr(module, name) for module in model.modules() for name in expert_weights(module)]
    named = dict(model.named_parameters())
    others = set(model.get_input_embeddings().parameters())
    others.update(named[name] for name in kept_in_float32(model, named))
    return [weight for weight in weights if weight not in others]


def kept_in_float32(model: Any, names: Iterable[str]) -> set[str]:
    """Return those of the weights that the model's class never holds in half precision, such as some routers."""
    patterns = getattr(model, "_keep_in_fp32_modules_strict", None) or ()  # transformers has no public name for it
    return {name for name in names if any(re.search(pattern, name) for pattern in patterns)}


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """Return zeros that take no memory."""
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


@contextmanager
def holding(pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Let each parameter or buffer hold other values for a while."""
    before = []
    try:
        for tensor, values in pairs:
            before.append((tensor, tensor.data))
            tensor.data = values
        yield
    finally:
        for tensor, values in reversed(before):
            tensor.data = values


def autocast_experts(body: nn.Module) -> None:
    """Let experts follow autocast, which by itself leaves their grouped matrix products in float32."""
    for block in body.modules():
        if expert_weights(block):
            wrap_forward(block, _under_autocast)


def _under_autocast(block: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    if torch.is_autocast_enabled(next(block.parameters()).device.type):
        return _in_bfloat16(block, forward, *arguments, **options)
    return forward(*arguments, **options)


def compute_in_bfloat16(body: nn.Module, apply_to: ApplyTo) -> None:
    """Run MLPs and experts on bfloat16 copies of their weights. The weights, and routers, keep their own dtype."""
    layers = chosen_layers(body, apply_to)
    blocks = [block for layer in layers for block in _feed_forward_blocks(layer)]
    if layers and not blocks:
        raise ConfigError(f"precision.apply_to is {apply_to!r}, but none of those layers has an MLP or experts.")
    for block in blocks:
        wrap_forward(block, _in_bfloat16)


def _feed_forward_blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if _FEED_FORWARD.search(type(child).__name__) and not hasattr(child, "experts"):
            yield child
        else:
            yield from _feed_forward_blocks(child)


def _in_bfloat16(block: nn.Module, _: Any, /, *arguments: Any, already_cast: bool = False, **options: Any) -> Any:
    # Not autocast, which leaves the grouped matrix products of experts in float32.
    if already_cast:
        return type(block).forward(block, *arguments, **options)
    weights = {name: w.bfloat16() for name, w in block.named_parameters() if not name.startswith("parametrizations.")}
    inputs = tuple(x.bfloat16() if isinstance(x, Tensor) and x.is_floating_point() else x for x in arguments)
    states = next(iter((*arguments, *options.values())))
    with ExitStack() as hooks:
        for computed in getattr(block, "parametrizations", {}).values():  # an expert's weight plus its adapter
            hooks.enter_context(computed.register_forward_hook(lambda _, __, weight: weight.bfloat16()))
        return torch.func.functional_call(block, weights, inputs, options | {"already_cast": True}).to(states.dtype)


def recompute_activations(body: nn.Module, apply_to: ApplyTo) -> None:
    """Let the chosen layers keep only their inputs, and run again in the backward pass."""
    for layer in chosen_layers(body, apply_to):
        wrap_forward(layer, _recomputed)


def _recomputed(_: nn.Module, own_forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    forward = functools.partial(own_forward, **options)
    if not torch.is_grad_enabled():
        return forward(*arguments)
    return checkpoint(forward, *arguments, use_reentrant=False)
