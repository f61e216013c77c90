"""Attention over one block, or over several in one call. Tensors are `[tokens, heads, size]`.

Beside its output, a call gives the log of each softmax's sum, by which the outputs of a query's blocks are joined. On
the way back it is given the joined output and sum, and so finds its exact part of the gradient. PyTorch has no public
call for that, so its operators are used directly. tests/model/test_private_names.py pins them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from datastream.model.attention.ancestry import Ancestry
from datastream.model.attention.blocks import Block, length_of
from datastream.stream.upload import upload

QueryKeyValue = tuple[Tensor, Tensor, Tensor]


class Softmax(NamedTuple):
    """How a layer turns the products of queries and keys into weights."""

    scale: float
    softcap: float | None
    dropout: float
    generator: torch.Generator | None
    """For dropout. It starts from the same state on the way back."""


class Joined(NamedTuple):
    """What attention over all blocks gave for some queries, and the loss's gradient by it."""

    output: Tensor
    log_sums: Tensor
    output_gradient: Tensor
    log_sums_gradient: Tensor | None
    """Only a second derivative has one."""

    def of(self, queries: slice | Tensor) -> "Joined":
        return Joined._make(None if part is None else part[queries] for part in self)

    def mean_gradient(self) -> Tensor:
        """Return `[tokens, heads]`: what a softmax subtracts from the gradient by each of its weights."""
        dtype = self.log_sums.dtype
        mean = (self.output_gradient.to(dtype) * self.output.to(dtype)).sum(-1)
        return mean if self.log_sums_gradient is None else mean - self.log_sums_gradient


class Masks:
    """Makes a block's mask on the device each time that it is used. All of them together could be quadratic."""

    def __init__(self, ancestry: Ancestry, window: int | None, device: torch.device) -> None:
        self.window = window
        positions = np.arange(len(ancestry.stops))
        self._keys = upload(np.stack([positions, ancestry.stops, ancestry.depths]), device)
        reaches = np.maximum(positions + 1, ancestry.image_stops)
        lowest_depths = ancestry.depths + 1 - (window or 0)
        self._queries = upload(np.stack([positions, reaches, lowest_depths])[:, ancestry.is_own > 0], device)

    def sees(self, block: Block) -> Tensor:
        """Return `[queries, keys]` booleans."""
        key_positions, stops, depths = self._keys[:, block.keys]
        positions, reaches, lowest_depths = self._queries[:, block.queries, None]
        sees: Tensor = (key_positions < reaches) & (positions < stops)
        if self.window is not None:
            sees &= depths >= lowest_depths
        return sees


class KernelCall(ABC):
    """`queries` and `keys` select the tokens that the call is given. Neither has a token twice."""

    queries: slice | Tensor
    keys: slice | Tensor
    is_causal: bool

    @abstractmethod
    def forward(self, inputs: QueryKeyValue, softmax: Softmax) -> tuple[Tensor, Tensor]:
        """Return the output, and the `[tokens, heads]` logs of the sums. A query that sees no key here has -inf."""

    @abstractmethod
    def backward(self, inputs: QueryKeyValue, softmax: Softmax, joined: Joined) -> Sequence[Tensor]:
        """Return this call's terms of the gradients of the queries, keys and values."""


class _BlockCall(KernelCall):
    def __init__(self, block: Block, masks: Masks) -> None:
        self.queries, self.keys = block.queries, block.keys
        self._block, self._masks = block, masks
        self.is_causal = block.pattern == "causal"

    def _sees(self) -> Tensor | None:
        return self._masks.sees(self._block) if self._block.pattern == "masked" else None

    def forward(self, inputs: QueryKeyValue, softmax: Softmax) -> tuple[Tensor, Tensor]:
        sees = self._sees()
        if sees is None or self._masks.window is None:
            return self._forward(inputs, softmax, sees)
        # A window may leave a query without a key here. Kernels differ in what they make of that.
        is_blind = ~sees.any(-1, keepdim=True)
        output, log_sums = self._forward(inputs, softmax, sees | is_blind)
        return output, log_sums.masked_fill(is_blind, -math.inf)

    @abstractmethod
    def _forward(self, inputs: QueryKeyValue, softmax: Softmax, sees: Tensor | None) -> tuple[Tensor, Tensor]: ...


class WrittenOutCall(_BlockCall):
    """Plain matrix products. They run anywhere, take a soft cap and dropout, and have a second derivative."""

    # In the sums' names, h is a head of keys, and g one of the heads of queries that share it.

    def _forward(self, inputs: QueryKeyValue, softmax: Softmax, sees: Tensor | None) -> tuple[Tensor, Tensor]:
        query, key, value = inputs
        scores = _hidden(self._scores(query, key, softmax), sees)
        log_sums = scores.logsumexp(-1)
        weights = scores.sub_(log_sums[..., None]).exp_()
        if softmax.dropout:
            weights *= _kept(weights, softmax)
        output = torch.einsum("hgqk,khd->qhgd", weights.to(value.dtype), value)
        return output.flatten(1, 2), log_sums.flatten(0, 1).T

    def backward(self, inputs: QueryKeyValue, softmax: Softmax, joined: Joined) -> Sequence[Tensor]:
        query, key, value = inputs
        heads = (key.shape[1], -1)
        log_sums, mean = (part.T.unflatten(0, heads)[..., None] for part in (joined.log_sums, joined.mean_gradient()))
        by_output = joined.output_gradient.unflatten(1, heads)
        scores = self._scores(query, key, softmax)
        weights = used_weights = _hidden(scores - log_sums, self._sees()).exp_()
        by_weights = torch.einsum("qhgd,khd->hgqk", by_output, value)
        if softmax.dropout:
            kept = _kept(weights, softmax)
            used_weights, by_weights = weights * kept, by_weights * kept
        by_value = torch.einsum("hgqk,qhgd->khd", used_weights.to(value.dtype), by_output)
        by_scores = weights * (by_weights - mean)
        del weights, used_weights, by_weights
        if softmax.softcap is not None:
            by_scores = by_scores * (1 - (scores / softmax.softcap).square())
        by_scores = by_scores.to(query.dtype)
        by_query = torch.einsum("hgqk,khd->qhgd", by_scores, key).flatten(1, 2)
        by_key = torch.einsum("hgqk,qhgd->khd", by_scores, query.unflatten(1, heads))
        return by_query * softmax.scale, by_key * softmax.scale, by_value

    @staticmethod
    def _scores(query: Tensor, key: Tensor, softmax: Softmax) -> Tensor:
        products = torch.einsum("qhgd,khd->hgqk", query.unflatten(1, (key.shape[1], -1)), key)
        scores = products.to(torch.promote_types(products.dtype, torch.float32)) * softmax.scale
        return scores if softmax.softcap is None else scores.div_(softmax.softcap).tanh_() * softmax.softcap


def _hidden(scores: Tensor, sees: Tensor | None) -> Tensor:
    return scores if sees is None else scores.masked_fill_(~sees, -math.inf)


def _kept(weights: Tensor, softmax: Softmax) -> Tensor:
    """Return dropout's factor for each weight."""
    share = 1 - softmax.dropout
    kept = torch.empty(weights.shape, dtype=weights.dtype, device=weights.device)
    return kept.bernoulli_(share, generator=softmax.generator).div_(share or 1)


class CpuFlashCall(_BlockCall):
    """The kernel that SDPA has on a CPU."""

    def _forward(self, inputs: QueryKeyValue, softmax: Softmax, sees: Tensor | None) -> tuple[Tensor, Tensor]:
        output, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *map(_heads_first, inputs),
            is_causal=self.is_causal,
            attn_mask=self._bias(sees, inputs[0]),
            scale=softmax.scale,
        )
        return _tokens_first(output), _tokens_first(log_sums)

    def backward(self, inputs: QueryKeyValue, softmax: Softmax, joined: Joined) -> Sequence[Tensor]:
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *map(_heads_first, (joined.output_gradient, *inputs, joined.output, joined.log_sums)),
            dropout_p=0.0,
            is_causal=self.is_causal,
            attn_mask=self._bias(self._sees(), inputs[0]),
            scale=softmax.scale,
        )
        return [_tokens_first(gradient) for gradient in gradients]

    @staticmethod
    def _bias(sees: Tensor | None, query: Tensor) -> Tensor | None:
        return None if sees is None else query.new_full(sees.shape, -math.inf).masked_fill_(sees, 0)


class EfficientCall(_BlockCall):
    """SDPA's memory-efficient kernel on a GPU, which takes float32 and masks. cuDNN's would plan for each length."""

    def _forward(self, inputs: QueryKeyValue, softmax: Softmax, sees: Tensor | None) -> tuple[Tensor, Tensor]:
        query = inputs[0]
        output, log_sums, _, _ = torch.ops.aten._scaled_dot_product_efficient_attention(
            *self._for_each_head(inputs), self._bias(sees, query), True, is_causal=self.is_causal, scale=softmax.scale
        )
        return _tokens_first(output), _tokens_first(log_sums)[: len(query)]

    def backward(self, inputs: QueryKeyValue, softmax: Softmax, joined: Joined) -> Sequence[Tensor]:
        query, key, _ = inputs
        padding = 0 if torch.version.hip else -len(query) % 32  # as the forward kernel pads them
        log_sums = functional.pad(_heads_first(joined.log_sums), (0, padding), value=math.inf).contiguous()
        no_seed = torch.zeros((), dtype=torch.long, device="cpu")
        by_query, *by_each_head, _ = torch.ops.aten._scaled_dot_product_efficient_attention_backward(
            _heads_first(joined.output_gradient),
            *self._for_each_head(inputs),
            self._bias(self._sees(), query),
            _heads_first(joined.output),
            log_sums,
            no_seed,
            no_seed,
            0.0,
            [True, True, True, False],
            self.is_causal,
            scale=softmax.scale,
        )
        return _tokens_first(by_query), *(_by_shared_head(_tokens_first(part), key.shape[1]) for part in by_each_head)

    @staticmethod
    def _for_each_head(inputs: QueryKeyValue) -> list[Tensor]:
        return [_heads_first(_with_heads(part, inputs[0].shape[1])) for part in inputs]

    @staticmethod
    def _bias(sees: Tensor | None, query: Tensor) -> Tensor | None:
        if sees is None:
            return None
        queries, keys = sees.shape
        aligned = query.new_full((queries, keys + -keys % 16), -math.inf)  # each row must start at a multiple of 16
        return aligned[:, :keys].masked_fill_(sees, 0).expand(1, query.shape[1], -1, -1)


class VarlenCall(KernelCall):
    """FlashAttention over several blocks at once, which are all full or all causal."""

    def __init__(self, blocks: Sequence[Block], window: int | None, device: torch.device) -> None:
        queries, keys = [block.queries for block in blocks], [block.keys for block in blocks]
        self.queries, self.keys = _selection(queries, device), _selection(keys, device)
        lengths = np.array([[0, *map(length_of, spans)] for spans in (queries, keys)])
        self._bounds = [upload(each.cumsum(dtype=np.int32), device) for each in lengths]
        # For a single query, the kernel would switch to a path for decoding that lays out the sums in another way.
        self._longest = lengths.max(1).clip(min=2).tolist()
        self.is_causal = blocks[0].pattern == "causal"
        self._window = (-1, -1)
        if self.is_causal:
            self._window = (-1 if window is None else window - 1, 0)

    def forward(self, inputs: QueryKeyValue, softmax: Softmax) -> tuple[Tensor, Tensor]:
        from torch.nn.attention.varlen import AuxRequest, varlen_attn

        options: dict[str, Any] = {"scale": softmax.scale, "window_size": self._window}
        if _varlen_shares_keys():
            options["enable_gqa"] = True
        arguments: list[Any] = [*self._as_taken(inputs), *self._bounds, *self._longest]
        output, log_sums = varlen_attn(*arguments, return_aux=AuxRequest(lse=True), **options)
        return output, log_sums.T

    def backward(self, inputs: QueryKeyValue, softmax: Softmax, joined: Joined) -> Sequence[Tensor]:
        by_query, *by_each_head = torch.ops.torch_attn._varlen_attn_backward(
            joined.output_gradient,
            *self._as_taken(inputs),
            joined.output,
            joined.log_sums.T.contiguous(),
            *self._bounds,
            *self._longest,
            self._window == (-1, 0),
            torch.empty(2, dtype=torch.uint64, device=joined.output.device),  # the state of dropout, which is off
            softmax.scale,
            list(self._window),
        )
        return by_query, *(_by_shared_head(part, inputs[1].shape[1]) for part in by_each_head)

    @staticmethod
    def _as_taken(inputs: QueryKeyValue) -> Sequence[Tensor]:
        return inputs if _varlen_shares_keys() else [_with_heads(part, inputs[0].shape[1]) for part in inputs]


def _varlen_shares_keys() -> bool:
    """Tell whether several heads of queries may share one of keys, which PyTorch 2.11 does not offer."""
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in (varlen_attn.__kwdefaults__ or ())


def _selection(spans: Sequence[slice], device: torch.device) -> slice | Tensor:
    tokens = np.concatenate([np.arange(span.start, span.stop) for span in spans])
    if (np.diff(tokens) == 1).all():
        return slice(spans[0].start, spans[-1].stop)
    return upload(tokens, device)


def _with_heads(values: Tensor, heads: int) -> Tensor:
    """Repeat each head of keys or values for the heads of queries that share it."""
    if values.shape[1] == heads:
        return values
    return values[:, :, None].expand(-1, -1, heads // values.shape[1], -1).flatten(1, 2).contiguous()


def _by_shared_head(gradient: Tensor, heads: int) -> Tensor:
    if gradient.shape[1] == heads:
        return gradient
    return torch.unflatten(gradient, 1, (heads, -1)).sum(2, dtype=torch.promote_types(gradient.dtype, torch.float32))


def _heads_first(values: Tensor) -> Tensor:
    return values[None].transpose(1, 2)


def _tokens_first(values: Tensor) -> Tensor:
    return values[0].transpose(0, 1)
