"""A compiled scorer has the plain loop's gradient, and few graphs. Only two tests wait for Inductor's C++."""

import copy
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import fully_shard

from datastream import DataStream, LogProbModel, Parallel
from datastream.model import head
from datastream.model.attention.attend import packed_ancestry
from datastream.model.compiling import Compiler
from datastream.model.looped import LoopedConfig, LoopedLM
from datastream.train.modules.layers import recompute_activations
from tests.model import test_as_sampled
from tests.model.plain import gradient_of, own_loop
from tests.model.test_attention import Forest, random_inputs
from tests.model.test_log_prob_model import by_transformers
from tests.models import new_model
from tests.oracle import assert_close, plain_loss
from tests.ranks import run_on_ranks
from tests.strategies import VOCABULARY
from tests.trees import groups_behind_a_prompt


@pytest.fixture(autouse=True)
def _without_earlier_graphs():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def graphs_after_each_step(scorer, counter, layouts=("packed", "tree", "padded", "tree")):
    counts = []
    for seed, layout in enumerate(layouts):
        samples = groups_behind_a_prompt(2 + seed % 2, prompt=9 + seed, seed=seed)
        plain_loss(scorer.model, samples, range(len(samples))).backward()
        expected = gradient_of(scorer)
        assert_close(own_loop(scorer, DataStream(samples, len(samples), layout=layout)), expected)
        counts.append(counter.frame_count)
    return counts


@pytest.mark.slow
def test_inductor_compiles_a_hybrids_layers_and_head_once_for_packed_rows_and_trees():
    scorer, counter = LogProbModel(new_model("lfm2")), CompileCounterWithBackend("inductor")
    scorer.compile(backend=counter)
    # The convolutional layer before and after its mixer, the attention layer, and the head.
    assert graphs_after_each_step(scorer, counter) == [4] * 4


def test_a_norm_is_not_compiled_again_when_its_weights_gradient_first_has_over_4096_terms():
    norm, counter = torch.nn.RMSNorm(8), CompileCounterWithBackend("inductor")
    compiler, generator = Compiler({"backend": counter}), torch.Generator().manual_seed(0)
    for tokens in (100, 3000, 5000):
        states, direction = torch.randn(2, 1, tokens, 2, 8, generator=generator)
        outputs = compiler(norm, states.clone()), norm(states)
        assert_close(*(torch.autograd.grad(output, norm.weight, direction)[0] for output in outputs))
    assert counter.frame_count == 1


@pytest.mark.parametrize("switch_on", ["the trainer's", "transformers'"])
def test_layers_share_a_graph_under_activation_checkpointing(switch_on, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 8 * VOCABULARY)
    model, counter = new_model("gpt2", num_hidden_layers=3).train(), CompileCounterWithBackend("eager")
    scorer = LogProbModel(model)
    if switch_on == "the trainer's":
        recompute_activations(scorer.runner.parts.body, "all")
    else:
        by_transformers(model, reentrant=False)
    scorer.compile(backend=counter)
    assert graphs_after_each_step(copy.deepcopy(scorer), counter) == [2] * 4


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_torch_compile_takes_a_whole_scorer(kind):
    counter = CompileCounterWithBackend("eager")
    scorer = LogProbModel(new_model(kind, num_hidden_layers=1 if kind == "llama" else 2))
    counts = graphs_after_each_step(torch.compile(scorer, backend=counter, dynamic=True), counter)
    assert 0 < counts[1] == counts[-1]
    # transformers' functions share one wrapper, so torch may trace the mask's a step late, to an empty graph.
    assert [node.op for graph in counter.graphs[counts[0] :] for node in graph.graph.nodes if node.op != "output"] == []
    assert any("datastream.attend" in graph.code for graph in counter.graphs)


def test_attentions_operators_describe_their_results_and_gradients_rightly():
    forest = Forest([(-1, 70), (39, 3), (9, 1)])
    inputs = [part[0].transpose(0, 1).contiguous().detach().requires_grad_() for part in random_inputs(forest.count)]
    sinks = torch.randn(4, dtype=torch.float64, requires_grad=True)
    arguments = (*inputs, sinks, packed_ancestry(forest.ancestry()), None, "sdpa", 0.3, 20, None, 0.0)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.datastream.attend.default, arguments, test_utils=checks)
    assert torch.autograd.gradcheck(
        lambda *leaves: torch.ops.datastream.attend(*leaves, *arguments[4:])[0], arguments[:4], fast_mode=True
    )


def test_a_looped_models_layers_are_compiled():
    scorer = LogProbModel(LoopedLM(LoopedConfig(VOCABULARY, 16, num_attention_heads=2)))
    batches, counter = DataStream(groups_behind_a_prompt(), layout="tree"), CompileCounterWithBackend("eager")
    expected = own_loop(scorer, batches)
    scorer.compile(backend=counter)
    assert_close(own_loop(scorer, batches), expected)
    assert counter.frame_count == 2


def on_ranks():
    scorer, counter = LogProbModel(test_as_sampled.model_of("mixtral")), CompileCounterWithBackend("eager")
    scorer.compile(backend=counter)
    recompute_activations(scorer.runner.parts.body, [0])
    for module in (*scorer.model.model.layers, scorer):
        fully_shard(module)
    return own_loop(scorer, test_as_sampled.step(parallel=Parallel.from_world(2))), counter.frame_count


@pytest.mark.slow
def test_compiled_layers_replay_a_routing_under_fsdp_and_context_ranks():
    for actual, graphs in run_on_ranks(on_ranks, 2):
        assert_close(actual, test_as_sampled.expected("mixtral"))
        assert graphs > 1


def test_generation_compiles_nothing():
    scorer, counter, prompt = LogProbModel(new_model()), CompileCounterWithBackend("eager"), torch.tensor([[1, 2, 3]])
    before = scorer.model.generate(prompt, max_new_tokens=3)
    scorer.compile(backend=counter)
    assert scorer.model.generate(prompt, max_new_tokens=3).equal(before)
    assert counter.frame_count == 0


def test_a_scorer_whose_modules_are_wrapped_can_be_pickled():
    scorer, batches = LogProbModel(new_model("lfm2")), DataStream(groups_behind_a_prompt(), layout="tree")
    assert own_loop(pickle.loads(pickle.dumps(scorer)), batches).equal(own_loop(scorer, batches))
