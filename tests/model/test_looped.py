import dataclasses
import functools
import json
import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from datastream import DataStream, Sample, Samples, wire, write_dataset
from datastream.attribution import attribute
from datastream.errors import ConfigError, SampleError
from datastream.model.looped.latents import latent_noise
from datastream.rollout import group_advantages
from datastream.train import (
    LoraConfig,
    LossConfig,
    OptimizerConfig,
    PrecisionConfig,
    Role,
    TrainConfig,
    Trainer,
    latest_weights,
)
from datastream.train.looped import LATENT_SEED, LoopedConfig, LoopedLM, sample_responses
from tests.oracle import gradient, token_weights
from tests.ranks import run_on_ranks
from tests.train.plain import measured, trainer_of, weights_of

KINDS = {"ouro": {}, "huginn": {"prelude_layers": 1, "core_layers": 1, "coda_layers": 1, "latent_std": 0.6}}
BACKENDS = ("serial", "sdpa-reference")
LOOP_WEIGHTS = {"uniform": [1 / 3] * 3, "progressive": [1 / 6, 2 / 6, 3 / 6], (0.0, 2.0, 0.5): [0, 2, 0.5]}


def looped(kind="huginn"):
    torch.manual_seed(0)
    sizes = {"vocab_size": 13, "hidden_size": 16, "num_attention_heads": 2, "loops": 3, "initializer_range": 0.2}
    return LoopedLM(LoopedConfig(**sizes | KINDS[kind]))


def _rollouts():
    rng = np.random.default_rng(0)
    return Samples(
        (
            Sample(
                rng.integers(0, 13, length),
                response,
                loss_mask=rng.random(response) < 0.8,
                advantages=rng.normal(size=response),
                ref_log_probs=rng.normal(-2.5, 0.3, response),
                channels={"latent_seed": np.full(length, rng.integers(2**31))},
            )
            for length, response in [(12, 7), (5, 0), (3, 3), (9, 4), (1, 0), (14, 9)]
        ),
        [LATENT_SEED],
    )


ROLLOUTS = _rollouts()


def plain_layer(layer, x):
    """One sample's `[t, width]` states through a layer, with rotation and attention written out."""
    length, size = len(x), x.shape[1] // layer.heads
    query, key, value = layer.qkv(layer.attention_norm(x)).view(length, 3, layer.heads, size).permute(1, 2, 0, 3)
    turns = torch.exp(1j * torch.arange(length)[:, None] * 10_000 ** (-torch.arange(0, size, 2) / size))
    query, key = (torch.complex(*part.chunk(2, -1)) * turns for part in (query, key))
    scores = (query @ key.conj().mT).real / math.sqrt(size) + torch.full((length, length), -math.inf).triu(1)
    x = x + layer.out((scores.softmax(-1) @ value).transpose(0, 1).flatten(1))
    return x + layer.mlp(layer.mlp_norm(x))


def plain_log_probs(model, sample):
    """`[loops, tokens]`, with 0 for the first token."""
    tokens = torch.tensor(sample.tokens).long()

    def through(layers, x):
        return functools.reduce(lambda x, layer: plain_layer(layer, x), layers, x)

    state = inputs = through(model.prelude, model.embed_tokens(tokens))
    if model.latent_size:
        state = 0.6 * latent_noise(torch.tensor(sample.channels["latent_seed"]), torch.arange(len(tokens)), 16)
    rows = []
    for _ in range(model.loops):
        state = model.inject(torch.cat([state, inputs], -1)) if model.latent_size else state
        state = model.loop_norm(through(model.core, state))
        logits = model.lm_head(model.coda_norm(through(model.coda, state)))
        rows.append(logits[:-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0])
    return functional.pad(torch.stack(rows), (1, 0))


@functools.cache
def expected(kind, loop_weights):
    model, total = looped(kind), 0
    log_probs = [plain_log_probs(model, sample) for sample in ROLLOUTS]
    for (i, t), weight in token_weights(list(ROLLOUTS), range(len(ROLLOUTS)), "token_mean").items():
        place = t - len(ROLLOUTS[i].tokens)
        spread = sum(share * log_probs[i][k, t] for k, share in enumerate(LOOP_WEIGHTS[loop_weights]))
        gap = float(ROLLOUTS[i].ref_log_probs[place]) - log_probs[i][-1, t]
        total = total + weight * (-float(ROLLOUTS[i].advantages[place]) * spread + 0.3 * (gap.exp() - gap - 1))
    return total.item(), gradient(total, model.parameters())


def replayed(kind, loop_weights, step=ROLLOUTS, **settings):
    model, loss = looped(kind), LossConfig(name="rltt", loop_weights=loop_weights, kl_coef=0.3)
    metrics, found = measured(trainer_of(model, loss=loss, **settings), model, step)
    return metrics["loss"], found


def assert_agree(found, wanted):
    assert found[0] == pytest.approx(wanted[0], rel=1e-5)
    assert (found[1] - wanted[1]).norm() < 1e-5 * wanted[1].norm()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("loop_weights", LOOP_WEIGHTS, ids=str)
def test_serial_and_packed_replay_equal_a_plain_loop_and_each_other(kind, loop_weights):
    serial, packed = (replayed(kind, loop_weights, backend=backend) for backend in BACKENDS)
    for found in (serial, packed, replayed(kind, loop_weights, max_tokens=16)):
        assert_agree(found, expected(kind, loop_weights))
    assert_agree(packed, serial)


def test_padded_batches_and_samples_from_the_wire_replay_the_same_latents():
    step = DataStream(wire.decode(wire.encode(ROLLOUTS)), len(ROLLOUTS), seed=5)[0]
    assert_agree(replayed("huginn", "uniform", step), expected("huginn", "uniform"))


def replay_on_a_rank():
    return [replayed("huginn", "progressive", **settings) for settings in ({}, {"cp": 2}, {"strategy": "fsdp"})]


def test_data_and_context_ranks_replay_the_same_latents():
    for results in run_on_ranks(replay_on_a_rank, 2):
        for found in results:
            assert_agree(found, expected("huginn", "progressive"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("kind", KINDS)
def test_varlen_replay_equals_a_plain_loop_to_bfloat16s_precision(kind):
    _, found = replayed(kind, "uniform", backend="varlen", device="cuda", precision=PrecisionConfig(autocast=True))
    assert (found.cpu() - expected(kind, "uniform")[1]).norm() < 0.1 * found.norm().cpu()


@pytest.mark.parametrize("backend", BACKENDS)
def test_empty_responses_give_a_differentiable_zero(backend):
    model, batch = looped(), DataStream(ROLLOUTS.take([1, 4]), 2, layout="packed")[0]
    scores = trainer_of(model, backend=backend)._network(Role.ACTOR)(batch, per_loop=True)
    assert scores.shape == (3, 1, 6)
    assert not scores.any()
    assert not gradient(scores.sum(), model.parameters()).any()


@pytest.mark.parametrize("kind", KINDS)
def test_replay_gives_the_log_probs_that_sampling_recorded_whatever_a_sample_is_packed_with(kind):
    model, prompts = looped(kind), [[1, 2, 3, 4, 5], [6, 7], [8, 9, 10]] * 2
    options = {"stop_tokens": [0], "temperature": 0.8, "generator": torch.Generator().manual_seed(0)}
    samples = sample_responses(model, prompts, 9, **options)
    assert {sample.status for sample in samples} == {"completed", "truncated"}
    for sample, prompt in zip(samples, prompts, strict=True):
        response = sample.tokens[len(prompt) :].tolist()
        assert (sample.tokens[: len(prompt)].tolist(), len(response)) == (prompt, sample.response_length)
        assert 0 not in response[:-1]
        assert response[-1] == 0 if sample.status == "completed" else len(response) == 9
    for backend, chosen in (("serial", samples), ("sdpa-reference", samples), ("sdpa-reference", samples.take([4, 0]))):
        found = trainer_of(model, backend=backend).per_token_logps(Role.ACTOR, chosen, temperature=0.8)
        for log_probs, sample in zip(found, chosen, strict=True):
            np.testing.assert_allclose(log_probs, sample.rollout_log_probs, atol=1e-5)


def test_latent_noise_is_standard_normal_independent_and_pinned():
    noise = latent_noise(torch.arange(64)[:, None], torch.arange(64)[None], 64)
    assert abs(noise.mean()) < 0.01
    assert abs(noise.std() - 1) < 0.01
    assert all(abs((noise * noise.roll(1, axis)).mean()) < 0.01 for axis in range(3))
    pinned = [0.026965, 0.096715, 0.550018]
    assert latent_noise(torch.tensor(2**31 - 1), torch.tensor(7), 3).tolist() == pytest.approx(pinned, abs=1e-5)


def online(folder, backend, first, last):
    """Steps of sampling from the published weights, rewarding the token 7, and updating. It may be a new process."""
    torch.set_num_threads(1)
    model = looped()
    config = TrainConfig(loss=LossConfig(name="rltt"), optimizer=OptimizerConfig(lr=0.02), backend=backend)
    trainer, rewards = Trainer({Role.ACTOR: model}, config), []
    if first:
        trainer.load_checkpoint(folder / f"step-{first}")
    for _ in range(first, last):
        version = trainer.publish(folder / "weights")
        assert latest_weights(folder / "weights")[0] == version
        with torch.random.fork_rng():
            served = LoopedLM.from_pretrained(latest_weights(folder / "weights")[1])
        samples = [
            dataclasses.replace(sample, reward=(sample.tokens[2:] == 7).mean(), group_id="g")
            for sample in sample_responses(served, [[1, 2]] * 8, 4)
        ]
        rewards.append(np.mean([sample.reward for sample in samples]))
        trainer.update(Role.ACTOR, group_advantages(Samples(samples, [LATENT_SEED])))
    trainer.save_checkpoint(folder / f"step-{last}")
    return rewards, weights_of(model)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_online_training_raises_the_reward_and_recovers_exactly_in_a_new_process(tmp_path, backend):
    threads = torch.get_num_threads()
    rewards, weights = online(tmp_path / "unbroken", backend, 0, 8)
    online(tmp_path / "broken", backend, 0, 3)
    torch.set_num_threads(threads)
    ((later_rewards, recovered),) = run_on_ranks(online, 1, tmp_path / "broken", backend, 3, 8)
    assert rewards[-1] > rewards[0] + 0.3
    assert later_rewards == rewards[3:]
    assert recovered.equal(weights)


def test_the_command_trains_a_looped_model_with_lora_and_a_reference(tmp_path, run):
    looped().save_pretrained(tmp_path / "model")
    write_dataset(tmp_path / "data", ROLLOUTS)
    flags = ["--loss", "rltt", "--loop-weights", "progressive", "--kl-coef", 0.3, "--lora-rank", 2, "--lr", 0.01]
    status, _, errors = run(
        "train", tmp_path / "data", "--model", tmp_path / "model", "--out", tmp_path / "run", *flags
    )
    assert status == 0, errors
    loss = json.loads((tmp_path / "run" / "metrics.jsonl").read_text())["loss"]
    assert loss == pytest.approx(expected("huginn", "progressive")[0], rel=1e-5)
    assert not weights_of(LoopedLM.from_pretrained(tmp_path / "run" / "model")).equal(weights_of(looped()))


def test_a_looped_model_can_be_attributed():
    sgd = OptimizerConfig(name="sgd", lr=0.01)
    config = TrainConfig(loss=LossConfig(name="rltt"), optimizer=sgd, batch_size=2, lora=LoraConfig(rank=2))

    def attributed(weight):
        weights = [np.full(sample.response_length, weight if n == 0 else 1) for n, sample in enumerate(ROLLOUTS)]
        return attribute(looped().double(), ROLLOUTS.with_channel("loss_weights", weights), ROLLOUTS, config)

    slope = (attributed(1 + 2**-10).query_loss - attributed(1 - 2**-10).query_loss) / 2**-9
    assert attributed(1).scores[0] == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize(
    ("loop_weights", "cause"),
    [((0.5, 0.5), "has 2 values, but the model has 3 loops"), ((1, -1, 1), "not negative"), ("last", "must be one of")],
)
def test_bad_loop_weights_are_refused_when_the_trainer_is_made(loop_weights, cause):
    with pytest.raises(ConfigError, match=cause):
        trainer_of(looped(), loss=LossConfig(name="rltt", loop_weights=loop_weights))


def test_a_missing_latent_seed_is_refused_before_the_model_runs():
    model = looped()
    model.embed_tokens.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    trainer = trainer_of(model)
    one_lacks = ROLLOUTS.with_channel(LATENT_SEED, [s.tokens if n != 3 else None for n, s in enumerate(ROLLOUTS)])
    for call in (trainer.update, trainer.per_token_logps):
        with pytest.raises(SampleError, match="sample 3: latent_seed is unset"):
            call(Role.ACTOR, one_lacks)
        with pytest.raises(SampleError, match="no sample sets the channel latent_seed"):
            call(Role.ACTOR, [Sample([1, 2, 3], 2)])
