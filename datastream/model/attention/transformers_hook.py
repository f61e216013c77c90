"""Attention by segment for transformers models, through their attention and mask interfaces."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from datastream.errors import ConfigError
from datastream.model.attention.kernels import Scoring
from datastream.model.attention.rows import PackedRow

BY_SEGMENT, PASS_KEYWORD = "datastream_segments", "datastream_pass"
_EXTRA_INPUTS = {"position_bias": "a bias by position", "alibi": "ALiBi"}
# A model's attention is chosen in its config, which threads and even models may share.
_SWITCH = threading.RLock()


@contextmanager
def using_attention(config: Any, name: str | None) -> Iterator[None]:
    """Switch a model's attention, and then back so that it can still generate. None keeps it as it is."""
    with _SWITCH:
        before = config._attn_implementation
        if name in (None, before):
            yield
            return
        config._attn_implementation = name
        try:
            yield
        finally:
            config._attn_implementation = before


@dataclass
class RowPass:
    """A row's way through a model. It travels to each attention module and mixer as a keyword argument."""

    row: PackedRow
    config: Any
    replays: list[ExitStack] = field(default_factory=list)

    @contextmanager
    def active(self) -> Iterator[None]:
        with using_attention(self.config, BY_SEGMENT):
            yield

    def model_inputs(self) -> dict[str, Any]:
        input_ids = self.row.input_ids
        # Without a mask, transformers would look for the samples' boundaries itself, and wait for the device to do it.
        mask = input_ids.new_ones(input_ids.shape)
        inputs = {"input_ids": input_ids, "position_ids": self.row.position_ids, "attention_mask": mask}
        return inputs | {"use_cache": False, PASS_KEYWORD: self}


def attention_modules(body: nn.Module) -> list[nn.Module]:
    """Return the modules that have attended over a packed row so far."""
    return [module for module in body.modules() if "follows_replays" in vars(module)]


def _follow_replays(module: nn.Module) -> None:
    """Activation checkpointing calls a module again inside `backward()`, with the same arguments. Switch then too."""
    if "follows_replays" not in vars(module):
        vars(module)["follows_replays"] = True
        module.register_forward_pre_hook(_before_attention, with_kwargs=True)
        module.register_forward_hook(_after_attention, with_kwargs=True, always_call=True)


def _before_attention(module: nn.Module, arguments: Any, options: dict[str, Any]) -> None:
    current = options.get(PASS_KEYWORD)
    if current is not None:
        stack = ExitStack()
        stack.enter_context(current.active())
        current.replays.append(stack)


def _after_attention(module: nn.Module, arguments: Any, options: dict[str, Any], output: Any) -> None:
    current = options.get(PASS_KEYWORD)
    if current is not None and current.replays:
        current.replays.pop().close()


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
    _follow_replays(module)
    window = None if attention_mask is None else attention_mask.window
    return datastream_pass.row.attend(query, key, value, Scoring(scaling, window, softcap, dropout, s_aux)), None


def _is_window(mask: Any) -> bool:
    return isinstance(mask, _Pattern) and mask.is_known


AttentionInterface.register(BY_SEGMENT, _attend)
AttentionMaskInterface.register(BY_SEGMENT, _describe_mask)
