"""Attention over a row, a block at a time. Forward and backward, its memory follows the row's tokens.

Each block's output joins the others' in proportion to its softmax's sum, and its gradients are added up in float32.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from datastream.errors import ConfigError
from datastream.model.attention.ancestry import Ancestry
from datastream.model.attention.blocks import BlockLimits, Covering, disjoint_groups, length_of
from datastream.model.attention.kernels import (
    CpuFlashCall,
    EfficientCall,
    Joined,
    KernelCall,
    Masks,
    Softmax,
    VarlenCall,
    WrittenOutCall,
)

KernelName = Literal["varlen", "sdpa", "written-out"]
# Within this many tokens, one masked call costs less than a call for each sample or branch.
SMALL_TOKENS = {"cpu": 64, "cuda": 512}
_LEAST_PAIRS = 1 << 14


class Scoring(NamedTuple):
    """How a layer turns queries and keys into weights."""

    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    sinks: Tensor | None = None
    """For each head, a score that joins each softmax and has no value."""


def packed_ancestry(ancestry: Ancestry) -> Tensor:
    """Return it as one tensor on the CPU. A compiled layer then takes any row without being compiled again."""
    return torch.from_numpy(np.stack(ancestry).astype(np.int32))


def attend(query: Tensor, key: Tensor, value: Tensor, ancestry: Tensor, scoring: Scoring, kernel: KernelName) -> Tensor:
    """Map `[1, heads, tokens, size]` to `[1, tokens, heads, size]`. The keys are those of all context ranks.

    Args:
        ancestry: From `packed_ancestry`.
    """
    if kernel == "varlen":
        problem = varlen_layer_problem(query, value, scoring)
        if problem:
            raise ConfigError(f"the varlen backend {problem}. Use sdpa-reference.")
    elif not _sdpa_takes(query, value, scoring):
        kernel = "written-out"
    dtype = _compute_dtype(value)
    query, key, value = (part[0].transpose(0, 1).to(dtype).contiguous() for part in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scoring.scale is None else scoring.scale
    seed = torch.randint(2**62, (), device="cpu") if scoring.dropout else None
    settings = kernel, float(scale), scoring.window, scoring.softcap, float(scoring.dropout)
    run: Any = _forward_operator if torch.compiler.is_compiling() else _Attention.apply
    output: Tensor = run(query, key, value, scoring.sinks, ancestry, seed, *settings)[0]
    return output[None]


def varlen_layer_problem(query: Tensor, value: Tensor, scoring: Scoring) -> str | None:
    """Return why FlashAttention cannot run such a layer."""
    if scoring.softcap is not None:
        return "cannot soft-cap attention scores, as this model does"
    if scoring.dropout:
        return "has no attention dropout, which this model uses"
    if query.shape[-1] != value.shape[-1] or query.shape[-1] > 256 or query.shape[-1] % 8:
        return f"cannot run heads of size {query.shape[-1]} with values of size {value.shape[-1]}"
    return None


def _sdpa_takes(query: Tensor, value: Tensor, scoring: Scoring) -> bool:
    if scoring.softcap is not None or scoring.dropout:
        return False
    if query.is_cpu:
        return query.shape[-1] == value.shape[-1]
    return query.is_cuda and value.dtype != torch.float64 and query.shape[-1] % 8 == 0 and value.shape[-1] % 8 == 0


def _compute_dtype(value: Tensor) -> torch.dtype:
    """Under autocast, rotary embeddings leave queries and keys in float32."""
    if torch.is_autocast_enabled(value.device.type) and value.dtype != torch.float64:
        return torch.get_autocast_dtype(value.device.type)
    return value.dtype


def _calls(ancestry: Tensor, query: Tensor, kernel: str, window: int | None) -> list[KernelCall]:
    small = SMALL_TOKENS.get(query.device.type, SMALL_TOKENS["cuda"])
    return _planned_calls(ancestry.numpy().tobytes(), query.shape, query.device, kernel, window, small)


@functools.lru_cache(maxsize=16)  # a row is planned once, for all its layers and their backward passes
def _planned_calls(
    packed: bytes, shape: torch.Size, device: torch.device, kernel: str, window: int | None, small: int
) -> list[KernelCall]:
    ancestry = Ancestry._make(np.frombuffer(packed, np.int32).reshape(len(Ancestry._fields), -1).astype(np.int64))
    if window is not None and window > ancestry.depths.max():
        window = None
    queries, heads, size = shape
    # A block's scores, or its mask, have no more entries than the row's queries have.
    if kernel == "written-out":
        limits = BlockLimits(small, max(queries * size, _LEAST_PAIRS), stores_scores=True)
    else:
        is_varlen = kernel == "varlen"
        pairs = max(queries * heads * size, _LEAST_PAIRS)
        limits = BlockLimits(0 if is_varlen else small, pairs, takes_window=is_varlen)
    blocks = list(Covering(ancestry, window, limits))
    calls: list[KernelCall] = []
    if kernel == "varlen":
        plain = [block for block in blocks if block.pattern != "masked"]
        blocks = [block for block in blocks if block.pattern == "masked"]
        most = max(queries // 16, 128)  # FlashAttention's backward pass reserves 128 tokens for each block
        calls += [VarlenCall(group, window, device) for group in disjoint_groups(plain, len(ancestry.stops), most)]
    if blocks:
        masks = Masks(ancestry, window, device)
        fused = CpuFlashCall if device.type == "cpu" else EfficientCall
        calls += [(WrittenOutCall if kernel == "written-out" else fused)(block, masks) for block in blocks]
    # No query is in two causal blocks. So if those come first, they have nothing to be joined with.
    return sorted(calls, key=lambda call: not call.is_causal)


def _is_whole(calls: list[KernelCall], key: Tensor) -> bool:
    """Tell whether one call takes all tokens as they lie, so that there is nothing to join."""
    queries, keys = calls[0].queries, calls[0].keys
    return len(calls) == 1 and isinstance(queries, slice) and isinstance(keys, slice) and length_of(keys) == len(key)


def _softmax(query: Tensor, seed: Tensor | None, scale: float, softcap: float | None, dropout: float) -> Softmax:
    generator = None if seed is None else torch.Generator(query.device).manual_seed(int(seed))
    return Softmax(scale, softcap, dropout, generator)


def _exact_dtype(values: Tensor) -> torch.dtype:
    return torch.promote_types(values.dtype, torch.float32)


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    ancestry: Tensor,
    seed: Tensor | None,
    kernel: str,
    scale: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the `[heads, tokens]` log of each softmax's sum."""
    calls = _calls(ancestry, query, kernel, window)
    softmax = _softmax(query, seed, scale, softcap, dropout)
    with torch.autocast(query.device.type, enabled=False):
        if _is_whole(calls, key) and sinks is None:
            output, log_sums = calls[0].forward((query, key, value), softmax)
            return output.contiguous(), log_sums.T.contiguous()
        dtype = _exact_dtype(query)
        output = query.new_zeros((*query.shape[:2], value.shape[-1]), dtype=dtype)
        log_sums = query.new_full(query.shape[:2], torch.finfo(dtype).min, dtype=dtype)
        if sinks is not None:  # a sink is a block whose output is zero
            log_sums[:] = sinks
        for call in calls:
            part, part_sums = call.forward((query[call.queries], key[call.keys], value[call.keys]), softmax)
            if call.is_causal and sinks is None:
                output[call.queries], log_sums[call.queries] = part.to(dtype), part_sums
                continue
            before = log_sums[call.queries]
            share = (part_sums - before).sigmoid_()
            output[call.queries] = output[call.queries].lerp_(part.to(dtype), share[..., None])
            log_sums[call.queries] = torch.logaddexp(before, part_sums)
        return output.to(query.dtype), log_sums.T.contiguous()


def _backward(
    output_gradient: Tensor,
    log_sums_gradient: Tensor | None,
    output: Tensor,
    log_sums: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ancestry: Tensor,
    seed: Tensor | None,
    kernel: str,
    scale: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the queries, keys and values. The sums and their gradient are `[tokens, heads]`."""
    calls = _calls(ancestry, query, kernel, window)
    softmax = _softmax(query, seed, scale, softcap, dropout)
    joined = Joined(output, log_sums, output_gradient.contiguous(), log_sums_gradient)
    with torch.autocast(query.device.type, enabled=False):
        if _is_whole(calls, key):
            gradients = calls[0].backward((query, key, value), softmax, joined)
        else:
            gradients = [torch.zeros_like(part, dtype=_exact_dtype(part)) for part in (query, key, value)]
            for call in calls:
                inputs = query[call.queries], key[call.keys], value[call.keys]
                terms = call.backward(inputs, softmax, joined.of(call.queries))
                for total, tokens, term in zip(gradients, (call.queries, call.keys, call.keys), terms, strict=True):
                    total[tokens] += term
    by_query, by_key, by_value = (gradient.to(query.dtype).contiguous() for gradient in gradients)
    return by_query, by_key, by_value


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.settings = inputs[6:]
    ctx.set_materialize_grads(False)


def _gradients(
    backward: Callable[..., Any], context: Any, by_output: Tensor | None, by_log_sums: Tensor | None
) -> tuple[Tensor | None, ...]:
    output, log_sums, query, key, value, sinks, ancestry, seed = context.saved_tensors
    kernel, *settings = context.settings
    if torch.is_grad_enabled() or by_log_sums is not None:  # a second derivative, which no fused kernel has
        kernel = "written-out"
    by_output = torch.zeros_like(output) if by_output is None else by_output
    by_log_sums = None if by_log_sums is None else by_log_sums.T
    gradients = backward(
        by_output, by_log_sums, output, log_sums.T, query, key, value, ancestry, seed, kernel, *settings
    )
    by_sinks = None
    if context.needs_input_grad[3]:
        mean = Joined(output, log_sums.T, by_output, by_log_sums).mean_gradient()
        by_sinks = -((sinks - log_sums.T).exp() * mean).sum(0).to(sinks.dtype)
    return *gradients, by_sinks, *[None] * 7


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*inputs)
        _remember(context, inputs, output)
        return output

    @staticmethod
    def backward(context: Any, by_output: Tensor | None, by_log_sums: Tensor | None) -> tuple[Tensor | None, ...]:
        return _gradients(_backward, context, by_output, by_log_sums)


# To torch.compile, attention is one operator each way. It never sees the blocks, which differ from row to row.
_forward_operator = torch.library.custom_op("datastream::attend", _forward, mutates_args=())
_backward_operator = torch.library.custom_op("datastream::attend_backward", _backward, mutates_args=())
_forward_operator.register_autograd(functools.partial(_gradients, _backward_operator), setup_context=_remember)


@_forward_operator.register_fake
def _forward_shapes(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = query.shape
    return query.new_empty(tokens, heads, value.shape[-1]), query.new_empty(heads, tokens, dtype=_exact_dtype(query))


@_backward_operator.register_fake
def _backward_shapes(*inputs: Any) -> tuple[Tensor, ...]:
    return tuple(part.new_empty(part.shape) for part in inputs[4:7])
