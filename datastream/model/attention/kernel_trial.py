"""Comparing a GPU's attention kernels with plain matrix products, as what they support depends on card and release."""

import functools

import numpy as np
import torch
from torch import Tensor

from datastream.model.attention.ancestry import Ancestry, depth_first
from datastream.model.attention.attend import KernelName, Scoring, attend, packed_ancestry
from datastream.model.precision import HALF_DTYPES, without_tf32
from datastream.model.probe import agree

# Each branch's parent and length. PyTorch picks other kernels for over 128 queries, and for a single one.
_BRANCHES = ((-1, 700), (399, 300), (399, 45), (99, 1), (-1, 150))
_SCORINGS = (Scoring(), Scoring(scale=0.05, window=200))


def varlen_problem(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or dtype not in HALF_DTYPES:
        return f"needs CUDA with float16 or bfloat16, but the model computes in {dtype} on {device}"
    return None


@functools.cache
def kernel_problem(kernel: KernelName, device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Return why the kernel is not to be trusted, after a forward and backward pass over a tree of 1,196 tokens."""
    for scoring in _SCORINGS:
        try:
            actual = _results(kernel, scoring, device, dtype, head_size)
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, ImportError, RuntimeError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            return f"does not run with this GPU and PyTorch {torch.__version__} ({cause})"
        expected = _results("written-out", scoring, device, torch.float32, head_size)
        tolerance = 3e-2 if dtype in HALF_DTYPES else 1e-3
        if not all(agree(*pair, tolerance) for pair in zip(actual, expected, strict=True)):
            return f"disagrees with plain attention on this GPU and PyTorch {torch.__version__}"
    return None


def _results(kernel: KernelName, scoring: Scoring, device: torch.device, dtype: torch.dtype, size: int) -> list[Tensor]:
    """Return the output, and the gradients of the queries, keys and values."""
    no_autocast = torch.autocast(device.type, enabled=False)
    with torch.inference_mode(False), torch.enable_grad(), no_autocast, without_tf32():
        ancestry = _tree()
        generator = torch.Generator().manual_seed(0)
        direction, *inputs = (
            torch.randn(1, heads, ancestry.shape[1], size, generator=generator, device="cpu").to(device, dtype)
            for heads in (4, 4, 2, 2)
        )
        query, key, value = (part.requires_grad_() for part in inputs)
        output = attend(query, key, value, ancestry, scoring, kernel)
        return [output.detach(), *torch.autograd.grad(output, inputs, direction.transpose(1, 2))]


def _tree() -> Tensor:
    parents: list[int] = []
    depths: list[int] = []
    for parent, length in _BRANCHES:
        depth = 0 if parent < 0 else depths[parent] + 1
        parents += [parent, *range(len(parents), len(parents) + length - 1)]
        depths += range(depth, depth + length)
    places, stops = depth_first(np.array(parents))
    order = places.argsort()
    return packed_ancestry(Ancestry(stops[order], np.array(depths)[order], np.zeros_like(stops), np.ones_like(stops)))
