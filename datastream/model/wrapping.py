"""Wrapping a module's `forward` in a way that lasts when another library replaces it.

transformers does so when it picks kernels from the Hub, which it does anew at `train()` and `eval()`.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from datastream.model.compiling import uncompiled


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], body: nn.Module, *, innermost: bool = False) -> None:
    """Make `module(...)` run `wrapper(module, forward, ...)`. Giving the same wrapper again changes nothing.

    The wrapper is restored whenever `body`, which calls the module, runs. A hook on the module itself would come too
    late, since torch looks `forward` up first. If the other library calls what it has replaced, a wrapper runs twice.
    A wrapper runs around those that were given before it, unless it is `innermost`.
    """
    wrappers = vars(module).setdefault("_wrappers", [])
    if not wrappers:
        body.register_forward_pre_hook(functools.partial(restore_wrappers, module))
    if wrapper not in wrappers:
        wrappers.insert(0 if innermost else len(wrappers), wrapper)
    restore_wrappers(module)


@uncompiled
def restore_wrappers(module: nn.Module, *unused: Any) -> None:
    found = vars(module).get("forward")
    if getattr(found, "func", None) is not _wrapped:
        module.forward = functools.partial(_wrapped, module, found)


def _wrapped(module: nn.Module, own: Callable[..., Any] | None, /, *arguments: Any, **options: Any) -> Any:
    forward = own or functools.partial(type(module).forward, module)  # looked up late, as FSDP changes the class
    for wrapper in vars(module)["_wrappers"]:
        forward = functools.partial(wrapper, module, forward)
    return forward(*arguments, **options)
