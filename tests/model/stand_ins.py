"""CUDA's attention kernels as their source describes them, in plain PyTorch. They insist on the same layouts."""

import functools
import math

import torch
import torch.nn.attention.varlen  # which looks at the real operators when it is imported

from datastream.model import runner
from datastream.model.attention import attend, kernel_trial, kernels


def _weights(query, key, scale, bias, log_sums=None):
    scores = query @ key.mT * scale + bias
    log_sums = scores.logsumexp(-1) if log_sums is None else log_sums
    return (scores - log_sums[..., None]).exp(), log_sums


def _gradients(by_output, query, key, value, output, log_sums, scale, bias):
    weights, _ = _weights(query, key, scale, bias, log_sums)
    by_scores = weights * (by_output @ value.mT - (by_output * output).sum(-1, keepdim=True)) * scale
    return by_scores @ key, by_scores.mT @ query, weights.mT @ by_output


def _flash_segments(query, key, value, cu_q, cu_k, max_q, max_k, is_causal, left, right):
    """FlashAttention lines up a segment's last query with its last key, and sees `left` keys before that."""
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert (cu_q[-1], cu_k[-1]) == (len(query), len(key))
    assert max_q >= cu_q.diff().max()
    assert max_k >= cu_k.diff().max()
    assert all(part.stride(-1) == 1 for part in (query, key, value))
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    for own, seen in zip(map(slice, cu_q[:-1], cu_q[1:]), map(slice, cu_k[:-1], cu_k[1:]), strict=True):
        q, k, v = (part.transpose(0, 1) for part in (query[own], key[seen], value[seen]))
        behind = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
        sees = ((behind >= 0) | (right < 0 and not is_causal)) & ((behind <= left) | (left < 0))
        yield own, (q, k, v), torch.zeros(sees.shape, dtype=q.dtype).masked_fill(~sees, -math.inf)


def _flash_forward(*inputs, scale, window_size_left, window_size_right, **unused):
    outputs, sums = [], []
    for _, (q, k, v), bias in _flash_segments(*inputs[:7], inputs[8], window_size_left, window_size_right):
        weights, log_sums = _weights(q, k, scale, bias)
        outputs.append((weights @ v).transpose(0, 1))
        sums.append(log_sums)
    return torch.cat(outputs), torch.cat(sums, 1), None, None, None


def _flash_backward(by_output, query, key, value, output, log_sums, *others, scale, **window):
    assert log_sums.is_contiguous()
    assert log_sums.shape == (query.shape[1], len(query))
    found = []
    for own, inputs, bias in _flash_segments(query, key, value, *others[:4], others[5], *window.values()):
        given = by_output[own].transpose(0, 1), *inputs, output[own].transpose(0, 1), log_sums[:, own]
        found.append(_gradients(*given, scale, bias))
    by_query, *shared = (torch.cat(parts, 1).transpose(0, 1) for parts in zip(*found, strict=True))
    return by_query, *(part.unflatten(1, (key.shape[1], -1)).sum(2) for part in shared)


def _efficient_bias(query, key, bias, is_causal):
    assert query.shape[1] == key.shape[1]
    shape = (*query.shape[:3], key.shape[2])
    if bias is None:
        return query.new_full(shape, -math.inf).triu(1) if is_causal else 0
    assert (bias.shape, bias.dtype, bias.stride(3), is_causal) == (shape, query.dtype, 1, False)
    assert all(stride % 8 == 0 for stride, size in zip(bias.stride()[:3], shape, strict=False) if size > 1)
    return bias


def _efficient_forward(query, key, value, bias, with_log_sums, *, is_causal, scale):
    assert with_log_sums
    weights, log_sums = _weights(query, key, scale, _efficient_bias(query, key, bias, is_causal))
    return weights @ value, torch.nn.functional.pad(log_sums, (0, -query.shape[2] % 32), value=math.inf), None, None


def _efficient_backward(by_output, query, key, value, bias, output, log_sums, *others, scale):
    assert output.transpose(1, 2).is_contiguous()
    assert log_sums.is_contiguous()
    assert log_sums.shape[2] % 32 == 0
    bias = _efficient_bias(query, key, bias, is_causal=others[-1])
    return *_gradients(by_output, query, key, value, output, log_sums[..., : query.shape[2]], scale, bias), None


def stand_in_for_cuda(monkeypatch):
    """Let the calls that a GPU gets run on the CPU. Only the kernels beneath PyTorch's operators are replaced."""
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", _flash_forward)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_backward", _flash_backward)
    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_efficient_attention", _efficient_forward)
    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_efficient_attention_backward", _efficient_backward)
    monkeypatch.setattr(attend, "CpuFlashCall", kernels.EfficientCall)
    monkeypatch.setattr(attend, "_planned_calls", functools.cache(attend._planned_calls.__wrapped__))
    monkeypatch.setattr(runner, "kernel_problem", functools.cache(kernel_trial.kernel_problem.__wrapped__))
