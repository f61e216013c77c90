"""What a loss does when nobody has set anything."""

import dataclasses

import pytest
import torch

from datastream import DataStream, LogProbModel, Sample, Samples, step_backward, write_dataset
from datastream.convert import convert_dataset
from datastream.errors import ConfigError
from datastream.losses import dpo, gspo, simpo
from datastream.train import LossConfig, Role, TrainConfig, Trainer
from tests.convert.helpers import real_template
from tests.losses.plain import PAIRS
from tests.losses.plain import plain_loss as plain_coupled_loss
from tests.model.plain import gradient_of
from tests.models import new_model
from tests.oracle import assert_close, gradient
from tests.train.plain import MEASURING, TAUGHT, fresh, log_probs_of, measured, plain_step_loss, trainer_of

ANSWERS = [Sample([1, 2, 3 + n, 9, 4], 3, reward=n, group_id="q") for n in range(2)]


def noisy(kind="gpt2"):
    rates = {"gpt2": {"resid_pdrop": 0.3, "attn_pdrop": 0.3}, "opt": {"dropout": 0.3}}
    return new_model(kind, **rates[kind]).train()


@pytest.mark.parametrize("kind", ["gpt2", "opt"])
@pytest.mark.parametrize("recomputes", [False, True])
def test_dropout_is_off_for_a_loss_that_compares_log_probs_and_checkpointing_stays_on(kind, recomputes):
    model, passes = noisy(kind), []
    if recomputes:
        model.gradient_checkpointing_enable()
    scorer, reference = LogProbModel(model), LogProbModel(noisy(kind))
    first_norm = next(module for name, module in model.named_modules() if ".0." in name and "Norm" in repr(module))
    first_norm.register_forward_pre_hook(lambda *_: passes.append(None))
    metrics = step_backward(scorer, DataStream(ANSWERS, keep_groups=True)[0], dpo, reference=reference)
    assert (metrics["margin"], len(passes)) == (0, 1 + recomputes)
    losses = {step_backward(scorer, DataStream(ANSWERS[:1])[0])["loss"] for _ in range(2)}
    assert len(losses) == 2  # SFT keeps it


@pytest.mark.parametrize(("dropout", "is_clipped"), [(None, False), (True, True)])
def test_ppo_clips_nothing_before_its_first_update_unless_dropout_is_asked_for(dropout, is_clipped):
    trainer = trainer_of(noisy(), loss=LossConfig(name="ppo", clip=(0.99, 1.01)), dropout=dropout)
    step = Samples(ANSWERS).with_channel("advantages", [[1, -1, 1]] * 2)
    step = step.with_channel("old_log_probs", trainer.per_token_logps(Role.ACTOR, step))
    assert (trainer.update(Role.ACTOR, step)["clip_fraction"] > 0) == is_clipped


@pytest.mark.parametrize(
    ("function", "unused", "authors"),
    [
        (gspo, [], {"clip": (0.9997, 1.0004), "reduction": "rollout_mean"}),
        (simpo, ["advantages"], {"beta": 2.0}),
    ],
)
def test_a_loss_has_the_defaults_of_its_authors(function, unused, authors):
    model = fresh()
    samples = Samples(dataclasses.replace(sample, channels={}, **dict.fromkeys(unused)) for sample in PAIRS)
    value, _ = plain_coupled_loss(model, samples, LossConfig(name=function.__name__, **authors))
    expected = gradient(value, model.parameters())
    for loss in (function, LossConfig(name=function.__name__)):
        step_backward(LogProbModel(model), DataStream(samples, keep_groups="step")[0], loss)
        assert_close(gradient_of(model), expected)


def test_a_teacher_is_added_to_the_advantages_also_where_those_are_zero():
    model, loss = fresh(), LossConfig(name="importance_sampling", distill_coef=0.5)
    with torch.no_grad():
        own = [log_probs_of(model, s)[len(s.tokens) - s.response_length :].numpy() for s in TAUGHT]
    summed = [
        dataclasses.replace(s, advantages=s.advantages + 0.5 * (s.teacher_log_probs - log_probs))
        for s, log_probs in zip(TAUGHT, own, strict=True)
    ]
    expected = gradient(plain_step_loss(model, summed, loss), model.parameters())
    assert_close(measured(trainer_of(model, loss=loss, max_tokens=20), model, TAUGHT)[1], expected)
    with pytest.raises(ConfigError, match=r"advantages, which distillation would ignore.*--distill-coef"):
        trainer_of(model, loss=LossConfig(name="distillation")).update(Role.ACTOR, TAUGHT)


def test_stored_scores_are_refused_at_another_temperature(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fresh().save_pretrained("model")
    write_dataset("pairs", ANSWERS)
    assert run("score", "pairs", "--model", "model", "--out", "scored", "--channel", "ref_log_probs")[0] == 0
    printed = run("train", "scored", "--model", "model", "--loss", "dpo", "--temperature", 0.6, "--out", "run")[2]
    assert "computed at temperature 1, but the model runs at 0.6" in printed
    step = DataStream("scored", keep_groups=True)[0]
    with pytest.raises(ConfigError, match="computed at temperature 1"):
        step_backward(LogProbModel(fresh()), step, dpo, temperature=0.6)
    assert step_backward(LogProbModel(fresh()), step, dpo)["margin"] == pytest.approx(0, abs=1e-6)


def test_an_error_names_the_file_and_the_line_of_its_sample(tmp_path):
    tokenizer, chats = real_template("llama3"), tmp_path / "chats.jsonl"
    chats.write_text("".join(f'{{"prompt": "q", "completion": "{"a " * size}"}}\n' for size in (1, 300)))
    convert_dataset(chats, tmp_path / "data", tokenizer=tokenizer)
    model = new_model(vocabulary=len(tokenizer), max_position_embeddings=256)
    with pytest.raises(ConfigError, match=r"sample 1 has .* is from chats.jsonl, line 2"):
        Trainer({Role.ACTOR: model}, TrainConfig(optimizer=MEASURING)).update(
            Role.ACTOR, DataStream(tmp_path / "data")[0]
        )
