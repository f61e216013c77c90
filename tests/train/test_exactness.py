"""The promise, on one rank and on several. Each group of ranks starts once, and runs every scenario for its size."""

import dataclasses
import functools
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from datastream import DataStream, Sample
from datastream.errors import DatastreamError
from datastream.losses import gae
from datastream.model import runner
from datastream.train import (
    CheckpointingConfig,
    LoraConfig,
    LossConfig,
    OptimizerConfig,
    Role,
    TrainConfig,
    Trainer,
)
from tests.models import new_model
from tests.oracle import assert_close, gradient, plain_loss
from tests.ranks import run_on_ranks
from tests.train.plain import (
    LOSSES,
    MODELS,
    ROLLOUTS,
    TEMPERATURE,
    assert_exact,
    fresh,
    measured,
    one_step,
    other_model,
    trainer_of,
    weights_of,
)
from tests.train.test_adapters import CODE, MATH, adapter_weights, trained

BACKENDS = ("serial", "sdpa-reference")
PPO = LossConfig(name="ppo")
# The filter is tried both ways wherever it could act, which is with the policy gradients.
CASES = [
    (kind, loss, backend, filters)
    for kind, loss, backend, filters in itertools.product(MODELS, LOSSES, BACKENDS, (True, False))
    if filters or loss in [LossConfig(name=name) for name in ("importance_sampling", "ppo", "cispo")]
    if kind == "llama" or (":" not in loss.name and loss.reduction == "token_mean")
]


def every_loss(cp):
    models, settings = {kind: fresh(kind) for kind in MODELS}, {"cp": cp, "max_tokens": 48 // cp}
    with mock.patch.object(runner, "take_apart", functools.cache(runner.take_apart)):  # one trial for each model
        return [one_step(kind, loss, on, models[kind], backend=way, **settings) for kind, loss, way, on in CASES]


def accumulated(cp):
    settings = {"cp": cp, "max_tokens": 24 // cp, "activation_checkpointing": CheckpointingConfig(apply_to=[1])}
    return [
        (kind, one_step(kind, PPO, backend=backend, strategy=strategy, **settings))
        for kind, backend, strategy in itertools.product(("gpt2", "mixtral"), BACKENDS, ("ddp", "fsdp"))
    ]


def every_context_layout(cp):
    model, results = fresh("gemma2"), []
    trainer = trainer_of(model, loss=PPO, cp=cp, temperature=TEMPERATURE)
    for layout, cp_layout in itertools.product(("padded", "packed"), ("zigzag", "head_tail", "contiguous")):
        stream = DataStream(
            ROLLOUTS, layout=layout, parallel=dataclasses.replace(trainer.parallel, cp_layout=cp_layout)
        )
        results.append(measured(trainer, model, stream.steps(40)[0]))
    return results


SHORT = [Sample([1, 2, 3], 1)]


def idle_ranks(cp):
    """One short sample leaves a data rank with a filler, and a context rank with nothing but prompt."""
    results = []
    for backend, strategy in itertools.product(BACKENDS, ("ddp", "fsdp")):
        model = fresh("mixtral")
        results.append(measured(trainer_of(model, backend=backend, strategy=strategy, cp=cp), model, SHORT)[1])
    return results


def failures(cp):
    model, good = fresh(), ROLLOUTS[0]
    trainer = trainer_of(model, loss=LossConfig(name="importance_sampling"), optimizer=OptimizerConfig(lr=0.1), cp=cp)
    messages = []
    for bad in (
        {"rollout_log_probs": [-200.0] * 9, "advantages": [1e35] * 9},
        {"tokens": [50] * 13},
        {"advantages": None},
    ):
        with pytest.raises(DatastreamError) as raised:
            trainer.update(Role.ACTOR, [good, good, dataclasses.replace(good, **bad)])
        messages.append(str(raised.value))
    return messages, weights_of(model), trainer.update(Role.ACTOR, ROLLOUTS)["grad_norm"]


class Ppo:
    """Actor, critic and reference together, with AdamW and a schedule."""

    def __init__(self, strategy="ddp", cp=1, lora=None):
        self.models = {Role.ACTOR: fresh(), Role.CRITIC: fresh(), Role.REFERENCE: other_model()}
        settings = {"loss": LossConfig(name="ppo", kl_coef=0.1), "optimizer": OptimizerConfig(lr=0.003, eps=1e-4)}
        self.trainer = Trainer(self.models, TrainConfig(**settings, steps=3, strategy=strategy, cp=cp, lora=lora))

    def train(self, steps):
        rewarded = [dataclasses.replace(sample, reward=number / 4) for number, sample in enumerate(ROLLOUTS)]
        for _ in range(steps):
            samples = gae(rewarded, self.trainer.per_token_values(rewarded))
            for role in (Role.CRITIC, Role.ACTOR):
                self.trainer.update(role, samples)
        return self

    def results(self):
        scores = self.trainer.per_token_logps(Role.ACTOR, ROLLOUTS), self.trainer.per_token_values(ROLLOUTS)
        loss = self.trainer.evaluate([ROLLOUTS[:4], ROLLOUTS[4:]])
        return weights_of(self.models[Role.CRITIC]), *map(torch.cat, scores), torch.tensor(loss)

    def restored(self, folder):
        self.trainer.load_checkpoint(folder)
        return self


LORA = LoraConfig(rank=2)
WAYS = {"ddp": ("ddp", None), "fsdp": ("fsdp", None), "fsdp-lora": ("fsdp", LORA)}


def checkpoints(cp, folder):
    """For each way: unbroken, resumed from these ranks' checkpoint, and resumed from that of one rank."""
    results = {}
    for way, (strategy, lora) in WAYS.items():
        unbroken, own = Ppo(strategy, cp, lora).train(1), folder / f"{way}-{dist.get_world_size()}-{cp}"
        unbroken.trainer.save_checkpoint(own)
        resumed = (Ppo(strategy, cp, lora).restored(saved) for saved in (own, folder / f"{way}-1-1"))
        results[way] = [run.train(2).results() for run in (unbroken, *resumed)]
        unbroken.trainer.save_model(own.with_suffix(".model"))
    return results


def two_adapters():
    trainer, _ = trained([MATH, CODE])
    return [adapter_weights(trainer, ref) for ref in (MATH, CODE)]


def scenarios(cps, folder):
    common = (every_loss, accumulated, idle_ranks, failures)
    results = {cp: {scenario.__name__: scenario(cp) for scenario in common} for cp in cps}
    results[2]["every_context_layout"] = every_context_layout(2)
    results[cps[0]]["checkpoints"] = checkpoints(cps[0], folder)
    results[cps[0]]["two_adapters"] = two_adapters()
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    for way, (_, lora) in WAYS.items():
        Ppo(lora=lora).train(1).trainer.save_checkpoint(folder / f"{way}-1-1")
    return folder


@pytest.fixture(scope="module")
def results(folder):
    """What each rank found, by (dp, cp)."""
    two, four = run_on_ranks(scenarios, 2, (1, 2), folder), run_on_ranks(scenarios, 4, (2,), folder)
    return {(2, 1): [rank[1] for rank in two], (1, 2): [rank[2] for rank in two], (2, 2): [rank[2] for rank in four]}


on_many_ranks = pytest.mark.parametrize("topology", [(2, 1), (1, 2), (2, 2)], ids="dp{0[0]}-cp{0[1]}".format)


def test_every_loss_has_the_gradient_of_a_plain_loop():
    for (kind, loss, *_), result in zip(CASES, every_loss(1), strict=True):
        assert_exact(kind, loss, result)


@on_many_ranks
@pytest.mark.slow
def test_every_loss_has_the_gradient_of_a_plain_loop_on_every_rank(results, topology):
    for rank in results[topology]:
        for (kind, loss, *_), result in zip(CASES, rank["every_loss"], strict=True):
            assert_exact(kind, loss, result)


@pytest.mark.slow
@on_many_ranks
def test_ddp_and_fsdp_accumulate_the_same_gradient_with_activation_checkpointing(results, topology):
    for rank in results[topology]:
        for kind, result in rank["accumulated"]:
            assert_exact(kind, PPO, result)


@pytest.mark.slow
def test_every_context_layout_has_the_same_gradient(results):
    for rank in results[1, 2] + results[2, 2]:
        for result in rank["every_context_layout"]:
            assert_exact("gemma2", PPO, result)


@pytest.mark.slow
@on_many_ranks
def test_a_rank_with_no_target_neither_hangs_nor_changes_the_gradient(results, topology):
    model = new_model("mixtral", "eager")
    plain = gradient(plain_loss(model, SHORT, [0]), model.parameters())
    for rank in results[topology]:
        for actual in rank["idle_ranks"]:
            assert_close(actual, plain)


@pytest.mark.slow
@on_many_ranks
def test_a_bad_sample_on_one_rank_stops_the_step_on_all_and_the_next_one_works(results, topology):
    norm_on_one_rank = failures(1)[2]
    for rank in results[topology]:
        (overflow, token, channel), weights, next_norm = rank["failures"]
        assert "on the samples [2]. It was not applied" in overflow
        assert "sample 2 has the token 50" in token
        assert "sample 2: advantages is unset" in channel
        assert weights.equal(weights_of(fresh()))
        assert math.isclose(next_norm, norm_on_one_rank, rel_tol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_checkpoint_resumes_bit_for_bit_on_its_ranks_and_closely_on_others(results, folder, way):
    lora = WAYS[way][1]
    alone = Ppo(lora=lora).train(3).results()
    for dp, cp in ((2, 1), (2, 2)):
        on_one_rank = Ppo(lora=lora).restored(folder / f"{way}-{dp * cp}-{cp}").train(2).results()
        for rank in results[dp, cp]:
            unbroken, resumed, from_one_rank = rank["checkpoints"][way]
            assert all(map(torch.equal, resumed, unbroken))
            for others in (unbroken, from_one_rank, on_one_rank):
                for actual, plain in zip(others, alone, strict=True):
                    assert_close(actual, plain)
        saved = type(fresh()).from_pretrained(folder / f"{way}-{dp * cp}-{cp}.model")
        assert_close(torch.cat(trainer_of(saved).per_token_logps(Role.ACTOR, ROLLOUTS)), alone[1])


@pytest.mark.slow
def test_two_adapters_on_many_ranks_equal_each_trained_alone(results):
    for number, ref in enumerate((MATH, CODE)):
        alone = adapter_weights(trained([ref])[0], ref)
        for rank in results[2, 1] + results[2, 2]:
            assert_close(rank["two_adapters"][number], alone, 1e-4)
