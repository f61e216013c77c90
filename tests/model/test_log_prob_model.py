import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from datastream import DataStream, LogProbModel, Parallel, Sample
from datastream.errors import ConfigError
from datastream.model import head
from tests.model.plain import gradient_of, own_loop, plain_gradient
from tests.models import FAMILIES, new_model
from tests.oracle import assert_close, gradient, plain_loss, target_positions
from tests.ranks import run_on_ranks
from tests.train.plain import ROLLOUTS

LAYOUTS = ("padded", "packed")


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_plain_loop_has_the_gradient_of_each_sample_alone(kind):
    scorer = LogProbModel(new_model(kind))
    for layout in LAYOUTS:
        assert_close(own_loop(scorer, DataStream(ROLLOUTS, layout=layout).steps(48)[0]), plain_gradient(kind))


def by_transformers(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})


def by_torchs_wrapper(model):
    for number, layer in enumerate(model.model.layers):
        model.model.layers[number] = checkpoint_wrapper(layer)


def by_hand(model):
    for layer in model.model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)


CHECKPOINTING = [
    functools.partial(by_transformers, reentrant=False),
    functools.partial(by_transformers, reentrant=True),
    by_torchs_wrapper,
    by_hand,
]


@pytest.mark.parametrize("backend", ["serial", "sdpa-reference"])
@pytest.mark.parametrize("switch_on", CHECKPOINTING)
def test_layers_that_run_again_inside_the_users_backward_still_keep_samples_apart(switch_on, backend):
    model, calls = new_model("gemma2").train(), []
    own_attention, scorer = model.config._attn_implementation, LogProbModel(model, backend)
    switch_on(model)
    model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: calls.append(None))
    # Two forward passes before one backward pass, which has to replay each with its own boundaries.
    batches = DataStream(ROLLOUTS, layout="packed").steps(48)[0]
    loss = -sum((scorer(batch) * batch.token_weights()).sum() for batch in batches)
    forward_calls = len(calls)
    loss.backward()
    assert len(calls) == 2 * forward_calls
    assert_close(gradient_of(model), plain_gradient("gemma2"))
    assert model.config._attn_implementation == own_attention


def on_ranks():
    results, mesh = [], init_device_mesh("cpu", (2, 1), mesh_dim_names=("cp", "dp"))
    for parallel in (Parallel.from_world(), Parallel.from_world(2), Parallel.from_mesh(mesh, cp_layout="contiguous")):
        for layout in LAYOUTS:
            model = new_model("gemma2").train()
            by_transformers(model, reentrant=False)
            steps = DataStream(ROLLOUTS, layout=layout, parallel=parallel).steps(24)
            batches = pickle.loads(pickle.dumps(steps[0]))  # as from a DataLoader's worker
            results.append(("gemma2", own_loop(DistributedDataParallel(LogProbModel(model)), batches)))
    for backend in ("serial", "auto"):
        scorer = LogProbModel(new_model(), backend)
        for module in (*scorer.model.model.layers, scorer):
            fully_shard(module)
        results.append(("llama", own_loop(scorer, DataStream(ROLLOUTS, parallel=Parallel.from_world()).steps(40)[0])))
    with pytest.raises(ConfigError, match="Wrap the LogProbModel instead"):
        LogProbModel(DistributedDataParallel(new_model()))
    return results


def test_ddp_fsdp_and_context_ranks_with_activation_checkpointing_have_the_plain_gradient():
    for results in run_on_ranks(on_ranks, 2):
        for kind, actual in results:
            assert_close(actual, plain_gradient(kind))


@pytest.mark.parametrize("shift", [False, True])
def test_entropy_and_the_log_probs_of_other_ids_equal_a_plain_loop(shift, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 200)
    model, batch = new_model(), DataStream(ROLLOUTS, layout="packed", shift=shift, shuffle=False)[0]
    ids = torch.randint(model.config.vocab_size, (*batch["input_ids"].shape, 3))
    given, top = (LogProbModel(model)(batch, 0.7, entropy=True, ids=asked) for asked in (ids, 2))
    actual, expected = [], []
    for sample, start in zip(ROLLOUTS, batch.bounds, strict=False):
        rows = (model(torch.tensor(sample.tokens).long()[None]).logits[0] / 0.7).log_softmax(-1)
        for t in target_positions(sample):
            row, at = rows[t - 1], (0, start + t - shift)
            actual += [given.log_probs[at], given.entropy[at], *given.id_log_probs[at], *top.id_log_probs[at]]
            expected += [row[sample.tokens[t]], -(row.exp() * row).sum(), *row[ids[at]], *row.topk(2).values]
            assert top.ids[at].equal(row.topk(2).indices)
    actual, expected, mix = torch.stack(actual), torch.stack(expected), torch.randn(len(actual))
    assert_close(actual, expected)
    assert_close(gradient(actual @ mix, model.parameters()), gradient(expected @ mix, model.parameters()))
    *parts, whole_log_probs, rerouted = given
    assert not any(part[~batch.cpu_targets()].any() for part in parts)
    assert (whole_log_probs, rerouted) == (None, None)


def test_a_peft_model_a_copy_and_a_model_with_new_tokens_are_exact():
    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = LogProbModel(peft.get_peft_model(new_model(), settings))
    resized = copy.deepcopy(LogProbModel(new_model()))
    resized.model.resize_token_embeddings(70, mean_resizing=False)
    for scorer in (adapted, resized):
        plain_loss(scorer.model, ROLLOUTS, range(len(ROLLOUTS))).backward()
        expected = gradient_of(scorer)
        assert_close(own_loop(scorer, DataStream(ROLLOUTS, layout="packed")), expected)


def test_threads_may_share_a_scorer():
    scorer, batches = LogProbModel(new_model()), list(DataStream(ROLLOUTS, 3, layout="packed", epochs=10))
    with ThreadPoolExecutor(4) as pool:
        for actual, batch in zip(list(pool.map(scorer, batches)), batches, strict=True):
            assert_close(actual, scorer(batch))


@pytest.mark.parametrize(("kind", "cause"), [("bloom", "ALiBi"), ("mamba", "recurrent"), ("phi3", "LongRoPE")])
def test_a_model_that_cannot_be_packed_says_why_and_refuses_context_slices(kind, cause):
    scorer = LogProbModel(new_model(kind))
    assert scorer.backend == "serial"
    assert cause in scorer.reason
    with pytest.raises(ConfigError, match=f"{cause}.*without context parallelism"):
        scorer(DataStream(ROLLOUTS, parallel=Parallel(cp_size=2))[0])


def test_a_context_slice_without_its_other_ranks_is_refused():
    with pytest.raises(ConfigError, match="no process group to reach"):
        LogProbModel(new_model())(DataStream(ROLLOUTS, parallel=Parallel(cp_size=2))[0])


def test_a_leak_that_is_far_below_rounding_of_the_hidden_states_is_noticed():
    model = new_model()
    model.model.norm.register_forward_hook(lambda _, __, states: states + 1e-4 * states.cumsum(1))
    assert "another is packed before it" in LogProbModel(model).reason


def test_a_sample_that_would_stretch_dynamic_rope_for_the_others_is_refused():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    scorer = LogProbModel(new_model(max_position_embeddings=12, rope_parameters=rope))
    assert scorer(DataStream([Sample(range(12), 3)])[0]).any()
    with pytest.raises(ConfigError, match="dynamic RoPE"):
        scorer(DataStream([Sample(range(13), 3)])[0])
