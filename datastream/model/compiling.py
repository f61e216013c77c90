"""What `torch.compile` sees of a pass: the model's layers and the head, but none of the planning around them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._dynamo import config as dynamo_config
from torch.fx.experimental import _config as shape_config

_Function = TypeVar("_Function", bound=Callable[..., Any])
_DYNAMO_SETTINGS = {
    # Each kind of layer has a graph with gradients and one without, for each model. PyTorch would stop at 8.
    "recompile_limit": 64,
    # A layer's scale and epsilon never change. Finding that out would take two more tracings.
    "specialize_float": True,
    # The Hub's kernels note which layer is running, which would leave a layer that checkpoints itself uncompiled.
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
}


def uncompiled(function: _Function) -> _Function:
    """Keep the compiler out of a function and all that it calls."""
    return cast(_Function, torch.compiler.disable(function))


def compiles_only_callees(function: _Function) -> _Function:
    """Run a function as plain Python, but let the compiler into what it calls, unless that is `uncompiled`."""
    return cast(_Function, torch.compiler.disable(function, recursive=False))


class Compiler:
    """Calls functions compiled. Sizes are symbolic from the start, so a new count of tokens needs no new graph."""

    def __init__(self, options: dict[str, Any]) -> None:
        options = {"dynamic": True, **options}
        self._call = torch.compile(_call, **options)

    @compiles_only_callees
    def __call__(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        # With duck shapes, two sizes that are equal by chance would be taken for one.
        own_symbols = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
        with dynamo_config.patch(_DYNAMO_SETTINGS), own_symbols:
            return self._call(function, *arguments, **options)


def _call(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    return function(*arguments, **options)
