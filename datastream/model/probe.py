"""The short samples on which a model is tried before it is trusted."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from datastream.convert.chat.pixels import Pixels
from datastream.model.precision import AsFloat32, without_tf32
from datastream.model.traits import context_of, embedding_table, is_sharded, text_config
from datastream.plan.geometry import Layout
from datastream.sample.images.settings import ImageSettings
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples
from datastream.stream.batch import Batch
from datastream.stream.parallel import Parallel
from datastream.stream.stream import DataStream

# What a model raises when it is run in a way that its authors did not foresee.
MODEL_ERRORS = (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)
_TOKENS = 12
_TAKES_FLOAT32: WeakKeyDictionary[nn.Module, dict[str, bool]] = WeakKeyDictionary()


def probe(model: Any, layout: Layout = "packed", seed: int = 0) -> Batch:
    """Return a batch of two samples of different lengths. The seed changes only the first."""
    length = min(_TOKENS, context_of(model) or _TOKENS)
    first = _random_tokens(model, (length - 1) // 2, seed + 1)
    second = _random_tokens(model, length - len(first), 0)
    return _batch(model, [first, second], layout)


def _random_tokens(model: Any, count: int, seed: int) -> Tensor:
    vocabulary = len(embedding_table(model))
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(vocabulary, (max(count, 1),), generator=generator, device="cpu")


def forked_probe(model: Any) -> Batch:
    """Return a tree of two samples that share a third of their tokens."""
    tokens = probe(model)["input_ids"][0].cpu()
    shared = len(tokens) // 3 or 1
    return _batch(model, [tokens, torch.cat([tokens[:shared], tokens[shared:].flip(0)])], "tree")


def image_probe(model: Any, settings: ImageSettings) -> Batch:
    """Return a batch of a sample of text, and one with a small image amid its text."""
    if settings.family == "idefics3":  # or it would scale the image up to many tiles
        settings = msgspec.structs.replace(settings, pixels=settings.pixels | {"do_image_splitting": False})
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8))
    file = io.BytesIO()
    image.save(file, "BMP")
    text = [token for token in probe(model)["input_ids"][0].tolist() if token != settings.placeholder]
    placeholders = [settings.placeholder] * (settings.block or Pixels(settings).patches("an image", image))
    tokens = [*text[:3], *settings.before_last_block, *placeholders, *text[3:]]
    samples = [Sample(text, 1), Sample(tokens, 1, images=[file.getvalue()])]
    return _first_batch(model, Samples(samples, image_processor=settings), "padded")


def _batch(model: Any, tokens: list[Tensor], layout: Layout) -> Batch:
    return _first_batch(model, Samples(Sample(part, 1) for part in tokens), layout)


def _first_batch(model: Any, samples: Samples, layout: Layout) -> Batch:
    device = embedding_table(model).device
    return DataStream(samples, layout=layout, shuffle=False, parallel=Parallel(), device=device)[0]


def agree(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Tell whether the error's norm is within that share of the expected norm."""
    actual, expected = actual.float(), expected.float()
    return actual.shape == expected.shape and bool((actual - expected).norm() <= tolerance * expected.norm())


def rounding(model: Any) -> float:
    """Return how far two ways to compute the same hidden states may lie apart in a trial."""
    return 1e-3 if not _has_half_weights(model) or _takes_float32(model) else 5e-2


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Turn dropout on or off for a while, and then give each module its own mode back."""
    before = [(module, module.training) for module in model.modules()]
    # At `eval()`, transformers would pick kernels for inference. They outlast the block, and may have no backward pass.
    if training or torch.is_grad_enabled():
        model.train()
    for module, _ in before:
        module.training &= training
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training


@contextmanager
def on_trial(model: Any) -> Iterator[None]:
    """Run a model without dropout or gradients, and in float32, so that its precision does not change the verdict."""
    is_cast = _has_half_weights(model) and _takes_float32(model)
    with _plainly(model), AsFloat32(model) if is_cast else nullcontext():
        yield


@contextmanager
def _plainly(model: Any) -> Iterator[None]:
    no_autocast = torch.autocast(embedding_table(model).device.type, enabled=False)
    no_compiling = torch.compiler.set_stance("force_eager")
    with no_compiling, torch.no_grad(), in_mode(model, training=False), no_autocast, without_tf32():
        yield


def _has_half_weights(model: Any) -> bool:
    # Inside a trial, `dtype` says float32.
    return any(weight.element_size() == 2 and weight.is_floating_point() for weight in model.parameters())


def _takes_float32(model: Any) -> bool:
    """FSDP gathers the weights in their own dtype, and some kernels, such as FlashAttention's, take no other."""
    if is_sharded(model):
        return False
    verdicts = _TAKES_FLOAT32.setdefault(model, {})
    attention = text_config(model)._attn_implementation
    if attention not in verdicts:
        try:
            with _plainly(model), AsFloat32(model):
                model(input_ids=probe(model)["input_ids"], use_cache=False)
        except torch.OutOfMemoryError:
            raise
        except MODEL_ERRORS:
            verdicts[attention] = False
        else:
            verdicts[attention] = True
    return verdicts[attention]
