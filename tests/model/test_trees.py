import functools

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from datastream import DataStream, LogProbModel, Parallel
from datastream.errors import ConfigError
from tests.model.plain import own_loop
from tests.model.test_log_prob_model import CHECKPOINTING, by_transformers
from tests.models import FAMILIES, new_model
from tests.oracle import assert_close, gradient, plain_loss, target_positions
from tests.ranks import run_on_ranks
from tests.trees import FOREST, distinct_prefixes


@functools.cache
def expected(kind):
    model = new_model(kind, "eager")
    return gradient(plain_loss(model, FOREST, range(len(FOREST))), model.parameters())


def step(max_tokens=None, **options):
    return DataStream(FOREST, len(FOREST), layout="tree", **options).steps(max_tokens)[0]


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_tree_has_the_gradient_of_each_sample_alone(kind):
    assert_close(own_loop(LogProbModel(new_model(kind)), step(48, pad_multiple=4)), expected(kind))


def test_the_body_runs_once_for_a_node_and_the_head_once_for_a_node_that_predicts():
    model, sizes = new_model(), []
    scorer = LogProbModel(model)
    for module in (model.model.norm, model.lm_head):
        module.register_forward_hook(lambda _, __, output: sizes.append(output.shape[-2]))
    with torch.no_grad():
        scorer(*step())
    predicting = {tuple(sample.tokens[:t]) for sample in FOREST for t in target_positions(sample)}
    assert sizes == [distinct_prefixes(FOREST), len(predicting)]


@pytest.mark.parametrize("switch_on", CHECKPOINTING)
def test_activation_checkpointing_replays_the_tree(switch_on):
    scorer = LogProbModel(model := new_model("gemma3_text").train())
    switch_on(model)
    assert_close(own_loop(scorer, step(48)), expected("gemma3_text"))


def test_a_model_that_ignores_position_ids_packs_but_runs_a_tree_one_sample_at_a_time():
    model = new_model()
    model.model.register_forward_pre_hook(
        lambda _, given, named: (given, named | {"position_ids": None}), with_kwargs=True
    )
    scorer = LogProbModel(model)
    assert scorer.backend == "sdpa-reference"
    assert_close(own_loop(scorer, step()), expected("llama"))
    with pytest.raises(ConfigError, match="not from position_ids"):
        scorer(*step(parallel=Parallel(cp_size=2)))


def on_ranks():
    results = []
    for parallel in (Parallel.from_world(), Parallel.from_world(2), Parallel.from_world(2, "contiguous")):
        for kind in ("gemma2", "mixtral"):
            model = new_model(kind).train()
            if kind == "gemma2":
                by_transformers(model, reentrant=False)
            results.append((kind, own_loop(DistributedDataParallel(LogProbModel(model)), step(20, parallel=parallel))))
        scorer = LogProbModel(new_model())
        for module in (*scorer.model.model.layers, scorer):
            fully_shard(module)
        results.append(("llama", own_loop(scorer, step(20, parallel=parallel))))
    return results


def test_trees_are_exact_under_ddp_fsdp_and_context_ranks():
    for results in run_on_ranks(on_ranks, 2):
        for kind, actual in results:
            assert_close(actual, expected(kind))
