"""What `torch.compile` sees of a pass: the model's layers and the head, but none of the planning around them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
# Each kind of layer has a graph with gradients and one without, for each model. PyTorch would stop at 8.
_MOST_GRAPHS = 64


def uncompiled(function: _Function) -> _Function:
    """Keep the compiler out of a function and all that it calls."""
    return cast(_Function, torch.compiler.disable(function))


def compiles_only_callees(function: _Function) -> _Function:
    """Run a function as plain Python, but let the compiler into what it calls, unless that is `uncompiled`."""
    return cast(_Function, torch.compiler.disable(function, recursive=False))


class Compiler:
    """Calls functions compiled. Sizes are symbolic from the start, so a new count of tokens needs no new graph."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._call = torch.compile(_call, **{"dynamic": True} | options)

    @compiles_only_callees
    def __call__(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        with torch.compiler.config.patch(recompile_limit=_MOST_GRAPHS):
            return self._call(function, *arguments, **options)


def _call(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    return function(*arguments, **options)
