import copy
import dataclasses
import functools

import msgspec
import numpy as np
import pytest
import torch

from datastream import DataStream, Sample, wire
from datastream.attribution import attribute
from datastream.errors import ConfigError, StorageError, TrainingError
from datastream.train import CheckpointingConfig, LoraConfig, LossConfig, Role, Trainer
from datastream.train.modules.lora import Adapters, configured_ref
from tests.attribution import plain
from tests.attribution.plain import ADAMW, DATA, QUERY, SGD
from tests.models import new_model
from tests.ranks import run_on_ranks


def attributed(settings=None, model=None, data=DATA, query=QUERY, **options):
    options = {"per_token": True, "eps_root": plain.EPS_ROOT} | options
    return attribute(model or plain.model(), data, query, settings or plain.config(), **options)


usual = functools.cache(attributed)


def flat(result):
    return np.concatenate(result.token_scores)


def random_direction():
    rng = np.random.default_rng(0)
    return [rng.normal(size=len(sample.tokens)) for sample in DATA]


@pytest.mark.parametrize("optimizer", [ADAMW, SGD], ids=["adamw", "sgd"])
def test_scores_equal_finite_differences_of_a_plain_loop(optimizer):
    settings = plain.config(optimizer)
    result = attributed(settings, per_token=False)
    assert result.query_loss == pytest.approx(plain.query_loss_after_training(plain.model(), settings, plain.ones()))
    for number, score in enumerate(result.scores):
        direction = [own * (place == number) for place, own in enumerate(plain.ones())]
        assert score == pytest.approx(plain.finite_difference(plain.model(), settings, direction), rel=1e-5)


def test_token_scores_equal_finite_differences_and_add_up_to_their_samples():
    result, direction = usual(), random_direction()
    expected = plain.finite_difference(plain.model(), plain.config(), direction)
    assert flat(result) @ np.concatenate(direction) == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose([own.sum() for own in result.token_scores], attributed(per_token=False).scores)


def test_scores_are_the_gradient_of_stream_weights_in_a_run_that_keeps_its_whole_graph():
    model, stream = plain.model(), DataStream(DATA, 3, epochs=2, per_token=True)
    stream.weights = stream.weights.double().requires_grad_()
    parameters = dict(model.named_parameters())

    def trained(tokens):
        return torch.func.functional_call(model, parameters, (tokens,))

    for batch in stream:
        loss = plain.loss_of(trained, batch.samples, batch["example_weight"])
        gradients = torch.autograd.grad(loss, list(parameters.values()), create_graph=True)
        parameters = {name: p - 0.1 * g for (name, p), g in zip(parameters.items(), gradients, strict=True)}
    (expected,) = torch.autograd.grad(plain.loss_of(trained, QUERY, plain.ones(QUERY)), stream.weights)

    result = attributed(plain.config(msgspec.structs.replace(SGD, weight_decay=0.0, schedule="constant")))
    for scores, row in zip(result.token_scores, expected, strict=True):
        np.testing.assert_allclose(scores, row[: len(scores)], atol=1e-12)


def test_under_lora_scores_equal_finite_differences_and_the_model_is_left_as_it_is():
    lora, model = LoraConfig(rank=2), copy.deepcopy(plain.model())
    result = attributed(plain.config(lora=lora), model)
    assert str(model) == str(plain.model())
    assert all(
        p.requires_grad and p.equal(q) for p, q in zip(model.parameters(), plain.model().parameters(), strict=True)
    )
    Adapters(model).add(configured_ref(lora), lora, seed=0)
    expected = plain.finite_difference(model, plain.config(), random_direction())
    assert flat(result) @ np.concatenate(random_direction()) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"max_tokens": 12}, {}),
        ({"backend": "serial"}, {}),
        ({"activation_checkpointing": CheckpointingConfig(apply_to="all")}, {}),
        ({}, {"checkpoints": 1}),
        ({}, {"checkpoints": 3}),
    ],
    ids=str,
)
def test_how_the_work_is_split_or_replayed_changes_no_score(settings, options):
    np.testing.assert_allclose(flat(attributed(plain.config(**settings), **options)), flat(usual()), atol=1e-10)


def scores_on_a_rank():
    return flat(attributed(plain.config(max_tokens=12)))


def test_two_ranks_give_the_scores_of_one():
    for scores in run_on_ranks(scores_on_a_rank, 2):
        np.testing.assert_allclose(scores, flat(usual()), atol=1e-10)


def rollouts(scale=None):
    """One step is skipped, as a sample with no advantage is all that it has."""
    return [
        dataclasses.replace(
            sample,
            advantages=np.full(sample.response_length, (number - 2) * (scale or {}).get(number, 1)),
            rollout_log_probs=np.full(sample.response_length, -4.0),
        )
        for number, sample in enumerate(DATA[:5])
    ]


@pytest.mark.parametrize("loss", [LossConfig(name="importance_sampling"), LossConfig(name="ppo", kl_coef=0.5)], ids=str)
def test_the_run_is_the_trainers_but_for_eps_root(loss):
    settings = plain.config(loss=loss, batch_size=1, epochs=None, steps=5)
    trainer = Trainer({Role.ACTOR: copy.deepcopy(plain.model()), Role.REFERENCE: plain.model()}, settings)
    for batch in DataStream(rollouts(), 1, filter_zero_advantages=not loss.kl_coef):
        trainer.update(Role.ACTOR, batch)
    result = attributed(settings, data=rollouts(), eps_root=1e-40)
    assert result.query_loss == pytest.approx(trainer.evaluate([QUERY]), rel=1e-6)


def test_with_dropout_and_a_policy_loss_a_score_is_the_slope_of_the_run():
    model = new_model("gpt2", num_hidden_layers=1, resid_pdrop=0.2, attn_pdrop=0.2).double()
    settings = plain.config(loss=LossConfig(name="importance_sampling"), batch_size=2, max_tokens=12)
    middle, above, below = (
        attributed(settings, model, rollouts({3: scale}), checkpoints=2) for scale in (1, 1 + 2**-16, 1 - 2**-16)
    )
    assert middle.scores[3] == pytest.approx((above.query_loss - below.query_loss) / 2**-15, rel=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "mixtral", "lfm2"])
def test_other_architectures_give_the_same_scores_packed_and_alone(kind):
    packed, alone = (
        attributed(plain.config(SGD, epochs=1, backend=backend), new_model(kind)).scores
        for backend in ("auto", "serial")
    )
    assert np.linalg.norm(packed - alone) < 1e-3 * np.linalg.norm(alone)


def test_progress_rises_to_one_and_no_more_states_than_asked_are_ever_on_disk(tmp_path):
    seen = []
    attributed(
        plain.config(epochs=4),
        checkpoints=3,
        scratch=tmp_path,
        progress=lambda share: seen.append((share, len(list(tmp_path.glob("*/*"))))),
    )
    shares, files = zip(*seen, strict=True)
    assert (np.diff(shares) > 0).all()
    assert (shares[-1], max(files), list(tmp_path.iterdir())) == (1, 3, [])


class _FusedKernel(torch.autograd.Function):
    """Like a kernel in CUDA or Triton, its backward pass leaves no graph."""

    @staticmethod
    def forward(context, values):
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.detach()


def _flash(values):
    heads = values[:, None].float()
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(heads, heads, heads, is_causal=True)[0][
        :, 0
    ].double()


@pytest.mark.parametrize(("kernel", "cause"), [(_FusedKernel.apply, "has no graph"), (_flash, "flash_attention")])
def test_a_kernel_without_a_second_derivative_is_refused_before_any_step(kernel, cause):
    model = copy.deepcopy(plain.model())
    model.transformer.h[0].attn.c_proj.register_forward_pre_hook(lambda _, inputs: kernel(*inputs))
    with pytest.raises(ConfigError, match=f"cannot be differentiated twice: .*{cause}"):
        attributed(model=model, progress=pytest.fail)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"query": [Sample([1, 2, 3], 2, loss_mask=[0, 0])]}, "the query has no trained token"),
        ({"query": []}, "the query has no trained token"),
        (
            {"query": [Sample(range(14), 2)], "settings": plain.config(max_length=12, overlong="truncate")},
            "the query has no",
        ),
        ({"query": [Sample([1, 10**6], 1)]}, "vocabulary"),
        ({"settings": plain.config(backend="varlen")}, "varlen kernel cannot be differentiated twice"),
        ({"settings": plain.config(loss=LossConfig(name="cispo"))}, "no true derivative"),
        ({"settings": plain.config(loss=LossConfig(name="rltt")), "data": rollouts()}, "needs a looped model"),
        ({"eps_root": 0.0}, "eps_root is 0.0"),
        ({"checkpoints": 0}, "checkpoints is 0"),
    ],
)
def test_what_cannot_be_attributed_is_refused_before_any_step(options, cause):
    with pytest.raises(ConfigError, match=cause):
        attributed(progress=pytest.fail, **options)


def squared(log_probs, batch):
    return log_probs.float().square(), {"largest": log_probs.detach().abs()}


def half_detached(log_probs, batch):
    return log_probs * log_probs.detach()


def surrogate(log_probs, batch):
    return -(log_probs - log_probs.detach()).exp()


def test_an_own_loss_is_refused_only_if_it_detaches_what_shapes_its_gradient():
    def settings(loss):
        return plain.config(loss=LossConfig(name=f"{__name__}:{loss.__name__}"))

    assert np.abs(attributed(settings(squared)).scores).max() > 0
    for loss in (half_detached, surrogate):
        with pytest.raises(ConfigError, match="not the slope of its value"):
            attributed(settings(loss), progress=pytest.fail)


def test_half_precision_weights_are_refused():
    with pytest.raises(ConfigError, match="Load it in float32"):
        attributed(model=new_model().bfloat16())


def test_too_little_disk_is_refused_before_any_step(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    with pytest.raises(StorageError, match="has 1,000 free"):
        attributed(progress=pytest.fail)


def test_a_run_that_diverges_names_its_step():
    with pytest.raises(TrainingError, match="step 1 has a gradient that is not finite"):
        attributed(plain.config(msgspec.structs.replace(SGD, lr=1e300)))


def test_a_queues_folder_is_refused_as_its_run_took_another_order(tmp_path):
    samples = [Sample([1, 2, 3], 2)]
    with wire.Server(tmp_path) as server, wire.Client(server.url) as client:
        client.put(samples)
    with pytest.raises(ConfigError, match="is a queue's folder"):
        attribute(new_model(), tmp_path, samples)
