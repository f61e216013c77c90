"""Attention by segment for transformers models, through their attention and mask interfaces."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from datastream.errors import ConfigError
from datastream.model.attention.attend import Scoring
from datastream.model.attention.rows import PackedRow
from datastream.model.compiling import uncompiled
from datastream.model.wrapping import is_wrapped_by, wrap_forward

BY_SEGMENT, PASS_KEYWORD = "datastream_segments", "datastream_pass"
_EXTRA_INPUTS = {"position_bias": "a bias by position", "alibi": "ALiBi"}
# A model's attention is chosen in its config, which threads and even models may share.
_SWITCH = threading.RLock()


class AttentionSwitch:
    """Switches a model's attention inside `with`, and then back so that it can still generate. None keeps it."""

    def __init__(self, config: Any, name: str | None) -> None:
        self.config, self._name = config, name
        self.is_active = False
        self._earlier: list[str | None] = []

    @uncompiled
    def __enter__(self) -> None:
        _SWITCH.acquire()
        self._earlier.append(self.config._attn_implementation)
        self._set(self._name or self._earlier[-1])
        self.is_active = True

    @uncompiled
    def __exit__(self, *unused: object) -> None:
        self._set(self._earlier.pop())
        self.is_active = bool(self._earlier)
        _SWITCH.release()

    def _set(self, name: str | None) -> None:
        if name != self.config._attn_implementation:  # setting it also overwrites that of nested configs
            self.config._attn_implementation = name


class RowPass(AttentionSwitch):
    """A row's way through a model. It travels to each attention module and mixer as a keyword argument."""

    def __init__(self, row: PackedRow, config: Any) -> None:
        super().__init__(config, BY_SEGMENT)
        self.row = row

    def model_inputs(self, has_mixers: bool) -> dict[str, Any]:
        input_ids = self.row.input_ids
        # Without a mask, transformers would look for the samples' boundaries itself, and wait for the device to do it.
        mask = input_ids.new_ones(input_ids.shape)
        if has_mixers:  # for those, it would wait to see whether a mask of two dimensions has any padding
            mask = mask[None]
        inputs = {"input_ids": input_ids, "position_ids": self.row.position_ids, "attention_mask": mask}
        return inputs | {PASS_KEYWORD: self}


def attention_modules(body: nn.Module) -> list[nn.Module]:
    """Return the modules that have attended over a packed row so far."""
    return [module for module in body.modules() if is_wrapped_by(module, _switch_on_replay)]


def _switch_on_replay(module: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Activation checkpointing calls a module again inside `backward()`, with the same arguments. Switch then too."""
    current = options.get(PASS_KEYWORD)
    if current is None or current.is_active:
        return forward(*arguments, **options)
    with current:
        return forward(*arguments, **options)


class _Pattern(NamedTuple):
    """Stands in for a mask. Some models state their window only through the mask that they ask for."""

    window: int | None
    is_known: bool


def _describe_mask(
    *, mask_function: Any, config: Any, local_size: int | None = None, use_vmap: bool = False, **unused: Any
) -> _Pattern | None:
    if mask_function is causal_mask_function:
        return None
    is_window = local_size is not None and local_size == getattr(config, "sliding_window", None)
    return _Pattern(local_size, is_window and not use_vmap)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *,
    datastream_pass: RowPass | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if datastream_pass is None:
        raise ConfigError("its attention cannot be told where each sample ends")
    if not getattr(module, "is_causal", True) or not (attention_mask is None or _is_window(attention_mask)):
        raise ConfigError("its attention is neither causal nor a causal sliding window")
    for name in others.keys() - {"position_ids", "cache_position"}:
        if isinstance(others[name], Tensor):
            raise ConfigError(f"its attention uses {_EXTRA_INPUTS.get(name, name.replace('_', ' '))}")
    if not torch.compiler.is_compiling():  # the trial has done it by then
        wrap_forward(module, _switch_on_replay)
    window = None if attention_mask is None else attention_mask.window
    return datastream_pass.row.attend(query, key, value, Scoring(scaling, window, softcap, dropout, s_aux)), None


def _is_window(mask: Any) -> bool:
    return isinstance(mask, _Pattern) and mask.is_known


AttentionInterface.register(BY_SEGMENT, _attend)
AttentionMaskInterface.register(BY_SEGMENT, _describe_mask)
