"""Wrapping a module's `forward` in a way that lasts when another library replaces it.

transformers does so when it picks kernels from the Hub, which it does anew at `train()` and `eval()`.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from datastream.model.compiling import uncompiled


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], *, innermost: bool = False) -> None:
    """Make `module(...)` run `wrapper(module, forward, ...)`. Giving the same wrapper again changes nothing.

    A wrapper runs around those that were given before it, unless it is `innermost`. Hooks would not do: each has its
    own id, for which `torch.compile` makes a new graph.
    """
    wrappers = vars(module).setdefault("forward_wrappers", [])
    if wrapper not in wrappers:
        wrappers.insert(0 if innermost else len(wrappers), wrapper)
    _restore(module)


def has_wrappers(module: nn.Module) -> bool:
    return "forward_wrappers" in vars(module)


def is_wrapped_by(module: nn.Module, wrapper: Callable[..., Any]) -> bool:
    return wrapper in vars(module).get("forward_wrappers", ())


@uncompiled
def restore_wrappers(model: nn.Module, *unused: Any) -> None:
    """Put back all wrappers in a model. If the other library calls what it has replaced, a wrapper then runs twice."""
    for module in model.modules():
        if has_wrappers(module):
            _restore(module)


def _restore(module: nn.Module) -> None:
    found = vars(module).get("forward")
    replaced = vars(module).setdefault("replaced_forwards", [])
    if any(found == MethodType(_wrapping(number), module) for number in range(len(replaced))):
        return
    if found not in replaced:
        replaced.append(found)
    # As a method, it is the same in all layers to torch.compile, and it follows a copy of the module.
    module.forward = MethodType(_wrapping(replaced.index(found)), module)


@functools.cache
def _wrapping(number: int) -> Callable[..., Any]:
    """Return a `forward` that runs a module's wrappers around one of those that were replaced."""

    def forward(module: Any, /, *arguments: Any, **options: Any) -> Any:
        inner = module.replaced_forwards[number]
        if inner is None:
            inner = functools.partial(type(module).forward, module)  # looked up late, as FSDP changes the class
        for wrapper in module.forward_wrappers:
            inner = functools.partial(wrapper, module, inner)
        return inner(*arguments, **options)

    return forward
