"""Attention in blocks, against one softmax over a mask that is made by walking up the tree."""

import math

import numpy as np
import pytest
import torch

from datastream.model.attention import attend as attending
from datastream.model.attention.ancestry import Ancestry, depth_first
from datastream.model.attention.attend import Scoring, attend, packed_ancestry
from datastream.model.attention.blocks import BlockLimits, Covering, disjoint_groups
from datastream.model.attention.kernel_trial import kernel_problem
from tests.model import stand_ins
from tests.oracle import assert_close

CPU = torch.device("cpu")


class Forest:
    """Branches in depth-first order, given as each one's parent and length."""

    def __init__(self, branches, images=()):
        parents = []
        for parent, length in branches:
            parents += [parent, *range(len(parents), len(parents) + length - 1)]
        places, stops = depth_first(np.array(parents))
        order = places.argsort()
        self.stops, self.count = stops[order], len(parents)
        self.sees = np.eye(self.count, dtype=bool)
        for node, parent in enumerate(parents):
            if parent >= 0:
                self.sees[places[node]] |= self.sees[places[parent]]
        self.depths = self.sees.sum(1) - 1
        self.image_stops = np.zeros(self.count, np.int64)
        for start in images:
            image = slice(start, start + 5)
            if image.stop <= self.count and len(set(self.stops[image])) == 1 and not self.image_stops[image].any():
                is_path = self.sees[image.stop - 1, image].all()
                self.image_stops[image] = image.stop if is_path else 0
                self.sees[image, image] |= is_path

    def ancestry(self, own=slice(None)):
        is_own = np.zeros(self.count, np.int64)
        is_own[own] = 1
        return Ancestry(self.stops, self.depths, self.image_stops, is_own)

    def mask(self, window):
        return self.sees & (self.depths[:, None] - self.depths < (window or math.inf))


def random_forest(rng):
    branches, count = [], 0
    for _ in range(rng.integers(1, 25)):
        earlier = branches[rng.integers(len(branches))][0] if branches else -1
        parent = rng.choice([-1, earlier, earlier, rng.integers(-1, count), rng.integers(-1, count)])
        branches.append((int(parent), int(rng.choice([1, 1, 2, 7, 30]))))
        count += branches[-1][1]
    return Forest(branches, rng.integers(count, size=rng.choice([0, 6])))


def plain_attention(query, key, value, mask, scoring):
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    scores = query @ key.mT * (scoring.scale or query.shape[-1] ** -0.5)
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    scores = scores.masked_fill(~torch.from_numpy(mask), -math.inf)
    if scoring.sinks is None:
        return (scores.softmax(-1) @ value).transpose(1, 2)
    weights = torch.cat([scores, scoring.sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1).softmax(-1)
    return (weights[..., :-1] @ value).transpose(1, 2)


def random_inputs(count, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(1, heads, count, 8).to(dtype).requires_grad_() for heads in (4, 2, 2)]


def derivatives(output, inputs, twice=False):
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    found = torch.autograd.grad((output * direction).sum(), inputs, create_graph=twice)
    if twice:
        found = torch.autograd.grad(sum(part.sin().sum() for part in found), inputs)
    return torch.cat([part.flatten() for part in (output.detach(), *found)])


@pytest.mark.parametrize("kernel", ["sdpa", "written-out", "varlen", "efficient", "second derivative"])
def test_any_forest_window_and_context_slice_has_the_output_and_gradients_of_one_softmax(kernel, monkeypatch):
    if kernel in ("varlen", "efficient"):
        stand_ins.stand_in_for_cuda(monkeypatch)
    name, twice = kernel if kernel in ("written-out", "varlen") else "sdpa", kernel == "second derivative"
    for seed in range(40):
        rng = np.random.default_rng(seed)
        monkeypatch.setitem(attending.SMALL_TOKENS, "cpu", int(rng.choice([0, 8, 64])))
        monkeypatch.setattr(attending, "_LEAST_PAIRS", int(rng.choice([1, 1 << 14])))
        forest = random_forest(rng)
        inputs = query, key, value = random_inputs(forest.count)
        sinks = torch.randn(4, dtype=torch.float64, requires_grad=True) if rng.random() < 0.3 else None
        softcap = 1.5 if name != "varlen" and rng.random() < 0.2 else None
        scoring = Scoring(rng.choice([None, 0.7]), rng.choice([None, None, 1, 4, 20]), softcap, sinks=sinks)
        own = np.arange(forest.count)
        if rng.random() < 0.5:
            own = own[np.repeat(rng.random(len(own)) < 0.5, 6)[: len(own)] | (own == len(own) - 1)]
        actual = attend(query[:, :, own], key, value, packed_ancestry(forest.ancestry(own)), scoring, name)
        expected = plain_attention(query[:, :, own], key, value, forest.mask(scoring.window)[own], scoring)
        leaves = inputs if sinks is None else [*inputs, sinks]
        assert_close(derivatives(actual, leaves, twice), derivatives(expected, leaves, twice), 1e-10)


@pytest.mark.parametrize(
    "limits",
    [
        BlockLimits(8, 200),
        BlockLimits(0, 200),
        BlockLimits(0, 200, takes_window=True),
        BlockLimits(8, 200, stores_scores=True),
    ],
)
@pytest.mark.parametrize("window", [None, 1, 4, 20])
def test_no_query_is_in_two_causal_blocks(limits, window):
    """Their outputs are written without a join."""
    for seed in range(40):
        rng = np.random.default_rng(seed)
        forest = random_forest(rng)
        own = np.repeat(rng.random(forest.count) < rng.choice([0.5, 1]), 6)[: forest.count]
        counts = np.zeros(own.sum())
        for block in Covering(forest.ancestry(own), window, limits):
            counts[block.queries] += block.pattern == "causal"
        assert (counts <= 1).all()


def test_dropout_keeps_the_mean_and_drops_the_same_weights_on_the_way_back():
    forest = Forest([(-1, 70), (39, 3), (39, 2), (9, 1)])
    ancestry, scoring = packed_ancestry(forest.ancestry()), Scoring(dropout=0.25)

    def run(*inputs):
        torch.manual_seed(3)
        return attend(*inputs, ancestry, scoring, "sdpa")

    query, key, _ = inputs = random_inputs(forest.count)
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)
    # With these values, the output is the weights themselves.
    identity = torch.eye(forest.count, dtype=torch.float64).expand(1, 2, -1, -1)
    whole = plain_attention(query, key, identity, forest.sees, Scoring())
    factors = (run(query, key, identity) / whole)[whole > 0]
    assert set(factors.round(decimals=6).tolist()) == {0, 1.333333}
    assert factors.mean().item() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("forks", ["at one token", "at every token"])
def test_in_bfloat16_a_keys_gradient_is_as_exact_under_1024_branches_as_under_one(forks):
    prompt = 64 if forks == "at one token" else 1024
    forest = Forest([(-1, prompt), *[(prompt - 1 if prompt == 64 else number, 1) for number in range(1024)]])
    query, key, value = random_inputs(forest.count, torch.bfloat16)
    query = query[:, :, :1].expand_as(query)  # so that the branches' terms add up, and do not cancel
    actual = attend(query, key, value, packed_ancestry(forest.ancestry()), Scoring(), "sdpa")
    expected = plain_attention(query.float(), key.float(), value.float(), forest.sees, Scoring())
    for found, plain in zip(
        *(torch.autograd.grad(each.sum(), (key, value)) for each in (actual, expected)), strict=True
    ):
        assert_close(found.float(), plain.float(), 0.01)


@pytest.mark.parametrize(
    ("branches", "calls"),
    [
        ([(-1, 100)] * 20, 1),
        ([(-1, 500), *[(499, 200)] * 8], 2),
        ([(-1, 1000), *[(999, 2)] * 500], 5),
        ([(-1, 50), *[(24 + 50 * turn, 50) for turn in range(100)]], 8),
    ],
    ids=["packed", "a group", "wide", "an agent of 100 turns"],
)
def test_varlen_needs_few_calls_for_any_shape(branches, calls):
    forest = Forest(branches)
    blocks = Covering(forest.ancestry(), None, BlockLimits(0, 0, takes_window=True))
    assert len(list(disjoint_groups(blocks, forest.count, 128))) == calls


@pytest.mark.parametrize("broken", ["_flash_attention_backward", "_scaled_dot_product_efficient_attention_backward"])
def test_the_kernels_trial_notices_a_wrong_gradient_that_only_long_blocks_have(broken, monkeypatch):
    stand_ins.stand_in_for_cuda(monkeypatch)
    trial, own = kernel_problem.__wrapped__, getattr(torch.ops.aten, broken)
    with torch.inference_mode():
        assert trial("varlen", CPU, torch.float32, 8) is None

    def wrong(by_output, *others, **options):
        return own(by_output * (0.9 if max(by_output.shape) > 128 else 1), *others, **options)

    monkeypatch.setattr(torch.ops.aten, broken, wrong)
    assert "disagrees with plain attention" in trial("varlen", CPU, torch.float32, 8)
    monkeypatch.setattr(torch.ops.aten, broken, None)
    assert "does not run with this GPU" in trial("varlen", CPU, torch.float32, 8)
