"""What `torch.compile` sees of a pass: the model's layers and the head, but none of the planning around them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._dynamo import config as dynamo_config
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import is_concrete_int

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


class _SumsOfAnyLength(CustomGraphPass):
    """On a CPU, adds up over tokens in float64, as for the gradient of a norm's weight.

    Inductor has one float32 sum for up to 4,096 terms and another for more. It would compile a layer again when the
    tokens, or the tokens times the heads, first cross that line.
    """

    def __call__(self, graph: torch.fx.Graph) -> None:
        summing = torch.ops.aten.sum.dim_IntList
        for node in graph.find_nodes(op="call_function", target=summing):
            terms, total = node.args[0].meta["val"], node.meta["val"]
            dims = node.args[1] or range(terms.ndim)
            is_fixed = all(is_concrete_int(terms.shape[dim]) for dim in dims)
            if is_fixed or not terms.is_cpu or not total.is_floating_point():
                continue
            with graph.inserting_before(node):
                exact = graph.call_function(summing, node.args, {**node.kwargs, "dtype": torch.float64})
            exact.meta["val"] = total.double()
            node.target = torch.ops.prims.convert_element_type.default
            node.args, node.kwargs = (exact, total.dtype), {}

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def _inductor_settings() -> dict[str, Any]:
    """Return the settings under which no choice of a kernel holds only for some counts of tokens."""
    return {
        "post_grad_custom_post_pass": inductor_config.post_grad_custom_post_pass or _SumsOfAnyLength(),
        # On a GPU, this would fuse a norm's two sums only from about 4,096 rows on.
        "triton.mix_order_reduction": False,
    }


class Compiler:
    """Calls functions compiled. Sizes are symbolic from the start, so a new count of tokens needs no new graph."""

    def __init__(self, options: dict[str, Any]) -> None:
        options = {"dynamic": True, **options}
        self._call = torch.compile(_call, **options)

    @compiles_only_callees
    def __call__(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        # With duck shapes, two sizes that are equal by chance would be taken for one.
        own_symbols = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
        with dynamo_config.patch(_DYNAMO_SETTINGS), inductor_config.patch(_inductor_settings()), own_symbols:
            return self._call(function, *arguments, **options)


def _call(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    return function(*arguments, **options)
