"""Recurrent, convolutional and state-space layers in a packed row or a tree. Each runs over one path at a time."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from datastream.errors import ConfigError
from datastream.model.attention.transformers_hook import PASS_KEYWORD, RowPass
from datastream.model.compiling import compiles_only_callees, uncompiled
from datastream.model.wrapping import wrap_forward

_LAYERS_PASS: ContextVar[RowPass | None] = ContextVar("pass", default=None)
_IS_ON_PATHS = ContextVar("is on paths", default=False)


def separate_mixers(body: nn.Module) -> bool:
    """Make the body's mixers follow a `RowPass`, and tell whether it has any. Without a pass they run as before."""
    found = list(_mixers(body))
    for layer, mixer in found:
        wrap_forward(mixer, _mix)
        wrap_forward(layer, _hand_on)
    return bool(found)


def _mixers(parent: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield each module that owns a convolution over time, as all of these layers do, with the module around it."""
    for module in parent.children():
        if any(isinstance(getattr(child, "base_layer", child), nn.Conv1d) for child in module.children()):
            yield parent, module
        else:
            yield from _mixers(module)


@compiles_only_callees
def _hand_on(layer: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Bring the pass to the mixer even if the layer passes no keyword arguments on to it."""
    before = _LAYERS_PASS.set(options.get(PASS_KEYWORD))
    try:
        return forward(*arguments, **options)
    finally:
        _LAYERS_PASS.reset(before)


@uncompiled
def _mix(mixer: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    if _IS_ON_PATHS.get():
        return forward(*arguments, **options)
    # Activation checkpointing calls a layer again with the same arguments, so the pass comes along then too.
    is_told = PASS_KEYWORD in options
    current = options.pop(PASS_KEYWORD) if is_told else _LAYERS_PASS.get()
    if not ModuleTracker().is_bw:
        vars(mixer)["_was_handed_a_row"] = current is not None and not is_told
    elif current is None and vars(mixer).get("_was_handed_a_row"):
        raise ConfigError(
            f"activation checkpointing runs a {type(mixer).__name__} again without the samples' boundaries. "
            "Checkpoint whole layers with torch's checkpoint_wrapper, or use the backend 'serial'."
        )
    if current is None:
        return forward(*arguments, **options)
    states, *others = arguments or [options.pop("hidden_states")]
    for name in options.keys() & {"attention_mask", "cache_position", "position_ids"}:
        options[name] = None  # they describe the row. A path has no gaps, and starts at 0
    if any(isinstance(value, Tensor | tuple) for value in (*others, *options.values())):
        raise ConfigError(f"its {type(mixer).__name__} layers take per-token inputs other than the hidden states")

    def of_paths(paths: Tensor) -> Tensor:
        before = _IS_ON_PATHS.set(True)
        try:
            output = forward(paths, *others, **options)
        finally:
            _IS_ON_PATHS.reset(before)
        if not isinstance(output, Tensor) or output.shape[:2] != paths.shape[:2]:
            raise ConfigError(f"its {type(mixer).__name__} layers do not give one state for each token")
        return output

    return current.row.along_paths(of_paths, states)
