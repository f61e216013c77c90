"""A tree takes no more memory than a packed batch that computes as many tokens, whatever its shape."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from datastream import DataStream, LogProbModel, Sample
from datastream.model import runner
from tests.model.plain import gradient_of, own_loop
from tests.model.stand_ins import stand_in_for_cuda
from tests.models import new_model
from tests.oracle import assert_close, plain_loss
from tests.strategies import VOCABULARY

SIZES = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 192, "max_position_embeddings": 512}


class PeakBytes(TorchDispatchMode):
    """The most bytes that the tensors which are made inside it hold at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.live, self.peak = {}, 0, 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        given = {id(leaf.untyped_storage()) for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)}
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in given and id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.live += storage.nbytes()
                weakref.finalize(storage, self.forget, id(storage))
        self.peak = max(self.peak, self.live)
        return result

    def forget(self, key):
        self.live -= self.sizes.pop(key)


def random_tree(rng, shape):
    """Wide trees fork at the prompt's end, deep ones from the newest sample, and mixed ones anywhere."""
    paths = [rng.integers(0, VOCABULARY, rng.integers(100, 200)).tolist()]
    samples, prompt = [], paths[0]
    for _ in range(rng.integers(15, 35)):
        earlier = paths[rng.integers(len(paths))]
        base = {"wide": prompt, "deep": paths[-1][:-1], "mixed": earlier[: rng.integers(60, len(earlier) + 1)]}[shape]
        added = rng.integers(0, VOCABULARY, rng.choice([2, 2, 3, 12])).tolist()
        paths.append(base + added)
        samples.append(Sample(paths[-1], len(added)))
    return samples


def peak_and_gradient(scorer, batch):
    with PeakBytes() as memory:
        (-scorer(batch) * batch.token_weights()).sum().backward()
    return memory.peak, gradient_of(scorer)


CASES = [
    ("llama", {}, "sdpa-reference"),
    ("llama", {}, "varlen"),
    ("llama", {}, "serial"),
    ("gemma2", {"sliding_window": 40}, "sdpa-reference"),
    ("gpt_oss", {"sliding_window": 40}, "varlen"),
    ("lfm2", {}, "sdpa-reference"),
]


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["wide", "deep", "mixed"])
@pytest.mark.parametrize(("kind", "settings", "backend"), CASES)
def test_a_random_tree_has_the_plain_gradient_within_the_memory_of_a_packed_batch(
    kind, settings, backend, shape, monkeypatch
):
    if backend == "varlen":
        stand_in_for_cuda(monkeypatch)
        monkeypatch.setattr(runner, "varlen_problem", lambda *_: None)
        monkeypatch.setattr(runner, "kernel_problem", lambda *_: None)
    rng = np.random.default_rng([*map(ord, kind + backend + shape)])
    samples = random_tree(rng, shape)
    scorer = LogProbModel(new_model(kind, "eager", **SIZES | settings, initializer_range=0.05), backend)
    tree = DataStream(samples, len(samples), layout="tree")[0]
    nodes = tree.tree.input_ids[0]
    assert tree.totals.tokens > 3 * len(nodes)
    packed = DataStream([Sample(part, len(part) // 2) for part in nodes.split(100)], 100, layout="packed")[0]

    peak, actual = peak_and_gradient(scorer, tree)
    assert peak <= 1.5 * peak_and_gradient(scorer, packed)[0]
    plain_loss(scorer.model, samples, range(len(samples))).backward()
    assert_close(actual, gradient_of(scorer))


@pytest.mark.parametrize("kind", ["lfm2", "bloom"])
def test_under_autocast_the_gradients_of_many_paths_add_up_in_float32(kind):
    """A mixer runs once for each path, and a model that cannot be packed once for each sample."""
    prompt = np.random.default_rng(0).integers(0, VOCABULARY, 120).tolist()
    # Only the prompt is trained, so the terms of all paths would be equal.
    samples = [Sample([*prompt, first, second], 121) for first in range(10) for second in range(10)]
    scorer, batches = LogProbModel(new_model(kind, initializer_range=0.05)), DataStream(samples, 100, layout="tree")
    expected = own_loop(scorer, batches)
    batch = batches[0]
    with torch.autocast("cpu", torch.bfloat16):
        loss = -(scorer(batch) * batch.token_weights()).sum()
    loss.backward()
    assert_close(gradient_of(scorer), expected, 0.015)
