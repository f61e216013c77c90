"""Models with recurrent, convolutional or state-space layers, or with attention sinks."""

import copy
import functools

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from datastream import DataStream, LogProbModel, Parallel, Sample
from datastream.errors import ConfigError
from datastream.model.attention import attend
from datastream.train import CheckpointingConfig
from tests.model.plain import gradient_of, own_loop
from tests.model.test_log_prob_model import CHECKPOINTING, by_transformers
from tests.model.test_trees import expected, step
from tests.models import new_model
from tests.oracle import assert_close, gradient, plain_loss
from tests.ranks import run_on_ranks
from tests.train.plain import measured, trainer_of
from tests.trees import FOREST, distinct_prefixes

NAMED = ("qwen3_5_text", "qwen3_next", "lfm2", "gpt_oss")


@pytest.mark.parametrize("kind", [*NAMED, "falcon_h1", "granitemoehybrid"])
def test_all_but_the_mixers_run_once_over_a_trees_nodes(kind):
    model, sizes = new_model(kind), []
    scorer = LogProbModel(model)
    model.model.embed_tokens.register_forward_hook(lambda _, __, states: sizes.append(states.shape[:2]))
    assert_close(own_loop(scorer, step()), expected(kind))
    assert sizes == [(1, distinct_prefixes(FOREST))]


@pytest.mark.parametrize("kind", NAMED)
def test_long_samples_and_branches_are_exact(kind, monkeypatch):
    """They span several of the delta rule's chunks, and each has an attention call of its own."""
    monkeypatch.setitem(attend.SMALL_TOKENS, "cpu", 0)
    tokens = torch.randint(50, (4, 120), generator=torch.Generator().manual_seed(0))
    tokens[1:3, :100], tokens[3, :3] = tokens[0, :100], tokens[0, :3]
    samples = [Sample(row[:length], length - 2) for row, length in zip(tokens, (120, 113, 104, 70), strict=True)]
    model = new_model(kind)
    plain = gradient(plain_loss(model, samples, range(4)), model.parameters())
    for layout in ("packed", "tree"):
        assert_close(own_loop(LogProbModel(model), DataStream(samples, layout=layout)), plain, 1e-4)


@pytest.mark.parametrize("switch_on", CHECKPOINTING)
@pytest.mark.parametrize("kind", ["lfm2", "gpt_oss"])
def test_activation_checkpointing_replays_each_pass_with_its_own_paths(kind, switch_on):
    scorer = copy.deepcopy(LogProbModel(new_model(kind).train()))
    switch_on(scorer.model)
    sum(-(scorer(batch) * batch.token_weights()).sum() for batch in step(48)).backward()
    assert_close(gradient_of(scorer), expected(kind))


@pytest.mark.parametrize("kind", NAMED)
def test_a_loaded_model_stays_exact_when_its_mode_changes(kind, tmp_path):
    """`from_pretrained` turns on the Hub's kernels, which set `forward` anew at each change."""
    (model := new_model(kind)).save_pretrained(tmp_path)
    scorer = LogProbModel(type(model).from_pretrained(tmp_path))
    by_transformers(scorer.model, reentrant=True)
    scorer.train()
    loss = sum(-(scorer(batch) * batch.token_weights()).sum() for batch in step(48))
    scorer.eval().train()
    loss.backward()
    assert_close(gradient_of(scorer), expected(kind))


@pytest.mark.parametrize("calls_the_one_before", [False, True])
def test_a_forward_that_another_library_sets_later_follows_the_rows_too(calls_the_one_before):
    scorer, calls = LogProbModel(model := new_model("lfm2")), []

    def patch(module):
        inner = module.forward if calls_the_one_before else functools.partial(type(module).forward, module)
        module.forward = lambda *arguments, **options: calls.append(module) or inner(*arguments, **options)

    patch(layer := model.model.layers[0])
    patch(layer.conv)
    assert_close(own_loop(scorer, step()), expected("lfm2"))
    assert set(calls) == {layer, layer.conv}


def test_a_mixer_keeps_no_activations_for_the_prefixes_that_paths_repeat():
    model, kept = new_model("lfm2"), {}
    tokens = torch.randint(50, (8, 100), generator=torch.Generator().manual_seed(0))
    for name, rows in (("tree", torch.cat([tokens[:1, :96].expand(8, -1), tokens[:, 96:]], 1)), ("one", tokens[:1])):
        sizes = kept[name] = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.numel()), lambda _: None):
            LogProbModel(model)(DataStream([Sample(row, 1) for row in rows], layout="tree")[0])
    assert sum(kept["tree"]) < 2 * sum(kept["one"])


class WithoutKeywords(torch.nn.Module):
    """Stands for a layer of a model that passes no keyword arguments on to its mixer."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv1d(16, 16, 3, padding=2)

    def forward(self, hidden_states):
        return self.conv(hidden_states.mT)[..., :-2].mT


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mixer, self.recomputes_its_mixer = WithoutKeywords(), False

    def forward(self, hidden_states, **unused):
        if self.recomputes_its_mixer:
            return hidden_states + checkpoint(self.mixer, hidden_states, use_reentrant=True)
        return hidden_states + self.mixer(hidden_states)


def with_own_layer():
    model = new_model()
    model.model.layers[0] = Layer()
    return model


def test_a_mixer_that_takes_no_keywords_is_followed_or_gives_a_clear_error():
    model = with_own_layer()
    plain = gradient(plain_loss(model, FOREST, range(len(FOREST))), model.parameters())
    trainer = trainer_of(model, activation_checkpointing=CheckpointingConfig(apply_to="all"))
    assert trainer.backend()[0] == "sdpa-reference"
    assert_close(measured(trainer, model, step(48))[1], plain)

    scorer = LogProbModel(model := with_own_layer())
    model.model.layers[0].recomputes_its_mixer = True
    with pytest.raises(ConfigError, match="runs a WithoutKeywords again without the samples' boundaries"):
        own_loop(scorer, step())


def test_a_mixer_that_looks_ahead_fails_the_trial_and_runs_serially():
    model = with_own_layer()
    model.model.layers[0].mixer.conv.register_forward_hook(lambda _, __, output: output.roll(-1, -1))
    scorer = LogProbModel(model)
    assert scorer.backend == "serial"
    assert_close(own_loop(scorer, step()), gradient(plain_loss(model, FOREST, range(len(FOREST))), model.parameters()))


def on_ranks():
    results = []
    for kind, cp in (("qwen3_5_text", 2), ("gpt_oss", 2), ("lfm2", 2), ("lfm2", 1)):
        scorer = LogProbModel(model := new_model(kind).train())
        by_transformers(model, reentrant=False)
        for module in (*model.model.layers, scorer):
            fully_shard(module)
        stream = functools.partial(DataStream, FOREST, len(FOREST), parallel=Parallel.from_world(cp))
        results += [(kind, own_loop(scorer, stream(layout=layout).steps(96)[0])) for layout in ("packed", "tree")]
    return results


def test_context_ranks_and_fsdp_have_the_plain_gradient():
    for results in run_on_ranks(on_ranks, 2):
        for kind, actual in results:
            assert_close(actual, expected(kind))
