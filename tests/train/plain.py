"""The trainer's oracle: each loss written out for one token, in a loop over samples with eager attention."""

import copy
import dataclasses
import functools

import msgspec
import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from datastream import Sample, Samples
from datastream.train import LossConfig, OptimizerConfig, Role, TrainConfig, Trainer
from datastream.train.modules.sharding import whole
from tests.models import new_model, shared_model
from tests.oracle import assert_close, gradient, token_weights
from tests.strategies import VOCABULARY

MODELS = ("llama", "qwen3", "gpt2", "gemma2", "mixtral")
TEMPERATURE = 0.8
# Nothing moves, so that one model serves every case.
MEASURING = OptimizerConfig(name="sgd", lr=0.0, max_grad_norm=0.0)


def _rollouts():
    """Prompts of no and of all tokens, observations, zero advantages, an aborted sample and a split rollout."""
    rng = np.random.default_rng(0)
    shapes = [(13, 9), (6, 0), (3, 3), (1, 1), (17, 6), (9, 5), (11, 8), (5, 2), (8, 7)]
    return [
        Sample(
            rng.integers(0, VOCABULARY, length),
            response,
            loss_mask=rng.random(response) < 0.8,
            loss_weights=rng.choice([0.25, 1, 3], response) if number % 2 else None,
            advantages=rng.normal(size=response) * (number not in (2, 5)),
            rollout_id="split" if number in (4, 5) else None,
            status="aborted" if number == 7 else "completed",
            **{f"{name}_log_probs": rng.normal(-4.3, 0.3, response) for name in ("rollout", "old", "ref", "teacher")},
        )
        for number, (length, response) in enumerate(shapes)
    ]


TAUGHT = _rollouts()
"""They have a teacher's log-probs too."""
ROLLOUTS = [dataclasses.replace(sample, teacher_log_probs=None) for sample in TAUGHT]
_STEP = Samples(TAUGHT)
SFT = LossConfig(name="cross_entropy")


def squared(log_probs, batch):
    """A user's own loss. It has a gradient where the advantage is zero."""
    return (log_probs - batch["advantages"]).square()


def _ppo(log_prob, at):
    ratio, advantage = (log_prob - at("old_log_probs")).exp(), at("advantages")
    if (advantage > 0 and ratio > 1.2) or (advantage < 0 and ratio < 0.8):
        return -(1.2 if advantage > 0 else 0.8) * advantage
    return -ratio * advantage


def _cispo(log_prob, at):
    return -min(max((log_prob - at("rollout_log_probs")).exp().item(), 0.8), 1.2) * at("advantages") * log_prob


def _distillation(log_prob, at):
    gap = log_prob.item() - at("teacher_log_probs")
    return gap + gap * (log_prob - log_prob.item())


_TOKEN_LOSSES = {
    "cross_entropy": lambda log_prob, at: -log_prob,
    "importance_sampling": lambda log_prob, at: -(log_prob - at("rollout_log_probs")).exp() * at("advantages"),
    "ppo": _ppo,
    "cispo": _cispo,
    "distillation": _distillation,
    f"{__name__}:squared": lambda log_prob, at: (log_prob - at("advantages")) ** 2,
}
LOSSES = [
    *(LossConfig(name=name) for name in _TOKEN_LOSSES),
    LossConfig(name="ppo", kl_coef=0.3),
    LossConfig(name="cispo", reduction="rollout_mean"),
]


def log_probs_of(model, sample, temperature=1.0):
    """The log-prob of the token at each position, and 0 at the first."""
    tokens = torch.tensor(sample.tokens).long()
    logits = model(tokens[None], use_cache=False).logits[0, :-1] / temperature
    return torch.cat([torch.zeros(1), logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]])


def plain_step_loss(model, samples, loss, temperature=1.0):
    log_probs, total = [log_probs_of(model, sample, temperature) for sample in samples], 0
    for (i, t), weight in token_weights(samples, range(len(samples)), loss.reduction or "token_mean").items():
        at = functools.partial(_value_at, samples[i], t)
        total = total + weight * _TOKEN_LOSSES[loss.name or "cross_entropy"](log_probs[i][t], at)
        if loss.kl_coef:
            gap = at("ref_log_probs") - log_probs[i][t]
            total = total + weight * loss.kl_coef * (gap.exp() - gap - 1)
    return total


def _value_at(sample, position, channel):
    return float(getattr(sample, channel)[position - len(sample.tokens)])


@functools.cache
def expected(kind, loss):
    """The loss and the gradient of `ROLLOUTS`."""
    model = shared_model(kind, "eager")
    value = plain_step_loss(model, TAUGHT, loss, TEMPERATURE)
    return value.detach(), gradient(value, model.parameters())


def fresh(kind="llama"):
    return copy.deepcopy(shared_model(kind))


def other_model(kind="llama"):
    """A model of the same shape as `fresh`, with other weights."""
    return new_model(kind, initializer_range=0.25)


def trainer_of(model, **settings):
    return Trainer({Role.ACTOR: model}, TrainConfig(**{"optimizer": MEASURING, "loss": SFT} | settings))


def measured(trainer, model, step, role=Role.ACTOR, **options):
    """Return an update's metrics, and the gradient of the model that its optimizer is handed."""
    parts = []

    def note(*_):
        for weight in model.parameters():
            parts.append(whole(torch.zeros_like(weight) if weight.grad is None else weight.grad).flatten().clone())

    with register_optimizer_step_pre_hook(note):
        metrics = trainer.update(role, step, **options)
    return metrics, torch.cat(parts)


def weights_of(model):
    return torch.cat([whole(weight).flatten() for weight in model.parameters()])


def without(sample, *channels):
    return dataclasses.replace(sample, **dict.fromkeys(channels))


def one_step(kind, loss, filters=True, model=None, **settings):
    """Measure a step on `ROLLOUTS`, in several micro-batches."""
    unused = {"name": loss.name or "cross_entropy", "ignore": ("advantages", "teacher_log_probs")}
    model, loss = model or fresh(kind), msgspec.structs.replace(loss, filter_zero_advantages=filters, **unused)
    trainer = trainer_of(model, loss=loss, temperature=TEMPERATURE, **{"max_tokens": 40} | settings)
    return measured(trainer, model, _STEP)


def assert_exact(kind, loss, result):
    (metrics, actual), (plain_loss, plain_gradient) = result, expected(kind, loss)
    assert_close(actual, plain_gradient)
    assert metrics["loss"] == pytest.approx(plain_loss.item(), rel=1e-5, abs=1e-6)  # terms near 1 can cancel
    assert metrics["grad_norm"] == pytest.approx(plain_gradient.norm().item(), rel=1e-5)
