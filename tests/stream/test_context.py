"""Packed rows and context slices, against the outside systems that consume them."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.tensor.experimental._context_parallel._load_balancer import _HeadTailLoadBalancer

from datastream import DataStream, Parallel, Sample, Samples, per_token_ce
from datastream.errors import ConfigError
from tests import oracle
from tests.models import new_model, shared_model
from tests.strategies import USER_CHANNELS, VOCABULARY, random_samples

DATA = Samples(random_samples(4, 7, longest=30), USER_CHANNELS)
CP_LAYOUTS = ("zigzag", "head_tail", "contiguous")


def slices(data, cp_size, cp_layout, **options):
    ranks = [Parallel(0, 1, rank, cp_size, cp_layout) for rank in range(cp_size)]
    return [DataStream(data, shuffle=False, parallel=rank, **options)[0] for rank in ranks]


def per_token(batch):
    return {key: value for key, value in batch.items() if value.ndim >= 2 and key != "attention_mask"}


def whole_rows(data, multiple, **options):
    return per_token(DataStream(data, shuffle=False, shift=True, pad_multiple=multiple, **options)[0])


@pytest.fixture
def megatron_slice(monkeypatch):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the GPU libraries that it lacks
        from megatron.core import utils

    def megatron_slice(tensors, rank, size):
        place = SimpleNamespace(get_context_parallel_world_size=lambda: size, get_context_parallel_rank=lambda: rank)
        monkeypatch.setattr(utils, "parallel_state", place)
        return utils.get_batch_on_this_cp_rank(dict(tensors))

    return megatron_slice


@pytest.mark.parametrize("size", [2, 3, 4])
def test_padded_zigzag_slices_are_megatrons(megatron_slice, size):
    for rank, batch in enumerate(slices(DATA, size, "zigzag")):
        expected = megatron_slice(whole_rows(DATA, 2 * size), rank, size)
        assert len(expected) >= 10
        assert all(batch[key].equal(value) for key, value in expected.items())


@pytest.mark.parametrize("size", [2, 3, 4])
def test_packed_zigzag_slices_are_megatrons_slices_of_each_sample(megatron_slice, size):
    for rank, batch in enumerate(slices(DATA, size, "zigzag", layout="packed")):
        parts = [megatron_slice(whole_rows(DATA.take([i]), 2 * size), rank, size) for i in range(len(DATA))]
        for key in ("input_ids", "position_ids", "shift_labels", "loss_mask", "loss_weights", "routed_experts"):
            assert batch[key].equal(torch.cat([part[key] for part in parts], dim=1))
        assert batch["cu_seqlens"].diff().tolist() == [len(sample.tokens) for sample in DATA]
        assert batch["cu_seqlens_padded"].diff().tolist() == [size * part["input_ids"].numel() for part in parts]


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_head_tail_slices_are_pytorchs(size, layout):
    whole = whole_rows(DATA, 2 * size, layout=layout)
    (columns,) = _HeadTailLoadBalancer(whole["input_ids"].shape[1], size, "cpu")._generate_indices()
    for batch, held in zip(slices(DATA, size, "head_tail", layout=layout), columns.chunk(size), strict=True):
        assert all(batch[key].equal(value[:, held]) for key, value in whole.items())


def test_the_documented_zigzag_example():
    first, _ = slices([Sample(range(4), 2), Sample(range(4, 12), 2)], 2, "zigzag", layout="packed")
    assert first["input_ids"].tolist() == [[0, 3, 4, 5, 10, 11]]


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("cp_layout", CP_LAYOUTS)
def test_unslice_restores_the_samples_and_sends_each_gradient_to_its_rank(layout, cp_layout):
    batches = slices(DATA, 3, cp_layout, layout=layout)
    parts = [batch["input_ids"].double().requires_grad_() for batch in batches]
    whole = batches[0].unslice(parts)
    for sample, start, length in zip(DATA, batches[0].bounds, batches[0].lengths, strict=False):
        assert whole.flatten()[start : start + length].tolist() == sample.tokens.tolist()
    whole.square().sum().backward()
    assert all(part.grad.equal(2 * part) for part in parts)
    with pytest.raises(ConfigError, match="unslice needs parts"):
        batches[0].unslice(parts[:2])


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("cp_layout", CP_LAYOUTS)
def test_three_tokens_on_four_ranks_give_zeros_that_are_attached_to_the_graph(layout, cp_layout):
    table = torch.randn(VOCABULARY, VOCABULARY, generator=torch.Generator().manual_seed(0), requires_grad=True)
    batches = slices([Sample([5, 6, 7], 1)], 4, cp_layout, layout=layout)
    losses = [(per_token_ce(table[b["input_ids"]], **b) * b.token_weights()).sum() for b in batches]
    gradients = [oracle.gradient(loss, [table]) for loss in losses]
    assert [bool(gradient.any()) for gradient in gradients] == [False, True, False, False]
    oracle.assert_close(sum(losses), -table[6].log_softmax(-1)[7])


def test_a_slice_is_not_handed_to_stock_attention():
    batch, _ = slices(DATA, 2, "zigzag")
    with pytest.raises(ConfigError, match="cp_attention=True"):
        batch.model_inputs()
    assert batch.model_inputs(cp_attention=True)["input_ids"] is batch["input_ids"]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "gemma3_text"])
def test_changing_one_sample_of_a_packed_row_leaves_its_neighbours_logits_alone(kind, attention):
    model = shared_model(kind, attention)

    def logits(middle, **overrides):
        batch = DataStream([Sample([1, 2, 3], 1), Sample(middle, 1), Sample([7, 8], 1)], layout="packed", shuffle=False)
        return model(**batch[0].model_inputs(model) | overrides).logits[0]

    first, second = logits([4, 5]), logits([9, 9])
    assert (first != second).any(dim=1).tolist() == [False] * 3 + [True] * 2 + [False] * 2
    leaky = {"attention_mask": torch.ones(1, 7)}  # the probe does see a leak
    assert not logits([4, 5], **leaky)[5:].equal(logits([9, 9], **leaky)[5:])


def test_pad_multiple_gives_one_shape_that_compiles_once():
    graphs = []
    model = new_model()
    compiled = torch.compile(model.model.layers[0].mlp, backend=lambda graph, _: graphs.append(graph) or graph)
    steps = DataStream(DATA, batch_size=3, layout="packed", pad_multiple=32).steps(max_tokens=32)
    batches = [batch for step in steps for batch in step]
    for batch in batches:
        compiled(model.get_input_embeddings()(batch["input_ids"]))
    assert len({sum(batch.lengths) for batch in batches}) > 2
    assert len(graphs) == 1
