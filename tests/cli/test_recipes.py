"""Preferences, RL from rewards, and `datastream score`, on the command line."""

import dataclasses
import json

import numpy as np
import pytest
import torch

from datastream import DataStream, Mixture, Sample, Samples, open_dataset, write_dataset
from datastream.attribution import attribute
from datastream.errors import ConfigError
from datastream.rollout import group_advantages
from datastream.train import LossConfig, OptimizerConfig, Role, TrainConfig, Trainer
from tests.cli.test_train import (  # noqa: F401  (fixtures)
    _in_a_folder_with_a_model_and_data,
    assert_ok,
    metrics_of,
    train,
    trained_weights,
)
from tests.losses.plain import PAIRS, TOP, UNUSED, plain_loss
from tests.oracle import assert_close, gradient
from tests.oracle import plain_loss as plain_cross_entropy
from tests.train.plain import ROLLOUTS, fresh, log_probs_of, other_model, trainer_of, weights_of, without

SGD = "--optimizer", "sgd", "--lr", "0.1", "--schedule", "constant", "--max-grad-norm", "0"
GSPO = LossConfig(name="gspo", clip=(0.9997, 1.0004), reduction="rollout_mean")  # as its authors have it
BARE = [
    dataclasses.replace(
        without(sample, "advantages", "old_log_probs", "rollout_log_probs", "ref_log_probs"), channels={}
    )
    for sample in PAIRS
]


def scored_by(model, samples, channel):
    with torch.no_grad():
        return Samples(samples).with_channel(channel, [log_probs_of(model, s)[-s.response_length :] for s in samples])


def plain_sgd(samples, loss, steps):
    model, logged = fresh(), []
    for number in range(steps):
        value, measures = plain_loss(model, samples(number) if callable(samples) else samples, loss, fresh())
        logged.append(measures | {"loss": value.item()})
        step = 0.1 * gradient(value, model.parameters())
        torch.nn.utils.vector_to_parameters(weights_of(model).detach() - step, model.parameters())
    return model, logged


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_preferences_follow_a_plain_loop_with_a_reference_model_or_its_stored_scores(train, run, name):  # noqa: F811
    write_dataset("pairs", BARE)
    options = "--loss", name, "--beta", "0.5", "--batch-size", "5" if name == "dpo" else "10", "--epochs", "2", *SGD
    assert_ok(train(*options, "--max-tokens", "24", "--eval-data", "pairs", data="pairs"))
    scored = scored_by(fresh(), BARE, "ref_log_probs")
    in_turn = [step.samples for step in DataStream(scored, 10, epochs=2).steps()]  # KTO pairs neighbours
    model, logged = plain_sgd(in_turn.__getitem__, LossConfig(name=name, beta=0.5), 2)
    assert_close(trained_weights(), weights_of(model))
    assert {key: metrics_of()[1][key] for key in logged[1]} == pytest.approx(logged[1], rel=1e-3)
    assert metrics_of()[1]["eval_margin"] > metrics_of()[1]["margin"] > 0
    assert_ok(run("score", "pairs", "--model", "model", "--out", "scored", "--channel", "ref_log_probs"))
    assert_ok(train(*options, data="scored", out="stored"))
    assert_close(trained_weights("stored"), weights_of(model))


def test_under_lora_the_reference_is_the_base_model(train):  # noqa: F811
    write_dataset("pairs", BARE)
    assert_ok(train("--loss", "dpo", "--lora-rank", "2", "--epochs", "2", "--lr", "0.01", data="pairs"))
    first, second = metrics_of()
    assert (first["margin"], first["rollouts"]) == (0, 10)
    assert second["margin"] > 0


def test_what_is_no_pair_is_refused_before_the_first_step_by_its_group(train):  # noqa: F811
    missing = [without(sample, "ref_log_probs") if sample.group_id == "q3" else sample for sample in PAIRS]
    for number, (samples, options, cause) in enumerate(
        [
            (BARE[:-1], (), "the group 'q4' (sample 10) is not a preference pair"),
            (ROLLOUTS, (), "sample 0, which has no group_id, is not a preference pair"),
            (BARE, ("--max-length", "13", "--overlong", "truncate"), "has an answer that max_length cuts"),
            (Samples(missing, TOP), (), "the group 'q3' (sample 8) has no ref_log_probs"),
            (BARE, ("--correction", "token_mask"), "applies only to RL losses"),
        ]
    ):
        write_dataset(f"data{number}", samples)
        status, _, message = train("--loss", "dpo", *options, data=f"data{number}")
        assert (status, cause in message) == (1, True), message


def test_rewards_alone_give_advantages_old_log_probs_and_several_passes(train):  # noqa: F811
    write_dataset("rewards", [dataclasses.replace(s, status="truncated") if i == 0 else s for i, s in enumerate(BARE)])
    options = "--loss", "gspo", "--batch-size", "5", "--old-log-probs", "--passes", "3", *SGD
    assert "5 groups, whose advantages are computed from their rewards" in train(*options, data="rewards")[2]
    prepared = scored_by(fresh(), list(group_advantages(BARE)), "old_log_probs")
    samples = [
        dataclasses.replace(s, rollout_log_probs=s.old_log_probs, ref_log_probs=s.old_log_probs) for s in prepared
    ]
    model, logged = plain_sgd(samples, GSPO, 3)
    assert_close(trained_weights(), weights_of(model))
    (step,) = metrics_of()
    assert (step["reward"], step["truncated_fraction"], step["samples"]) == (0.5, 0.1, len(BARE))
    assert step["entropy"] == pytest.approx(np.mean([each["entropy"] for each in logged]))


def test_each_pass_over_mini_batches_trains_every_rollout_once_and_whole(train, monkeypatch):  # noqa: F811
    seen, update = [], Trainer.update
    monkeypatch.setattr(
        Trainer, "update", lambda *given: seen.append([s.rollout_id for s in given[2].samples]) or update(*given)
    )
    write_dataset("rewards", BARE)
    options = "--loss", "ppo", "--batch-size", "5", "--old-log-probs", "--passes", "2", "--mini-batches", "3"
    assert_ok(train(*options, "--epochs", "2", data="rewards"))
    assert [step["step"] for step in metrics_of()] == [0, 1]
    assert len(seen) == 12
    for first in range(0, 12, 3):
        parts = seen[first : first + 3]
        assert sorted(name for part in parts for name in part) == sorted(sample.rollout_id for sample in BARE)
        assert sum(len(set(part)) for part in parts) == 10


def test_a_mixture_logs_the_loss_of_each_source():
    model, sources = fresh(), [ROLLOUTS[:4], ROLLOUTS[4:]]
    metrics = trainer_of(model, max_tokens=24).update(Role.ACTOR, Mixture([Samples(own) for own in sources]))
    for number, own in enumerate(sources):
        assert metrics[f"loss/{number}"] == pytest.approx(plain_cross_entropy(model, own, range(len(own))).item())


def test_score_prints_the_loss_and_stores_a_teachers_top_k_that_training_reads(train, run):  # noqa: F811
    (teacher := other_model()).save_pretrained("teacher")
    write_dataset("twice", BARE, shard_bytes=600)
    write_dataset("twice", BARE, mode="append")
    options = "--out", "scored", "--top-k", "4", "--channel", "teacher_log_probs", "--json"
    printed = json.loads(run("score", "twice", "--model", "teacher", *options)[1])
    assert printed["loss"] == pytest.approx(plain_cross_entropy(teacher, BARE, range(len(BARE))).item())
    assert json.loads(run("score", "twice", "--model", "teacher", "--json")[1]) == printed
    scored = open_dataset("scored")
    assert scored.sample_index.to_arrow().equals(open_dataset("twice").sample_index.to_arrow())
    for sample, original in zip(scored, BARE * 2, strict=True):
        assert dataclasses.replace(sample, teacher_log_probs=None, channels={}) == original
        rows = teacher(torch.tensor(sample.tokens).long()[None]).logits[0, -sample.response_length - 1 : -1]
        top = rows.log_softmax(-1).topk(4)
        assert sample.channels["teacher_top_ids"].tolist() == top.indices.tolist()
        assert_close(torch.tensor(sample.channels["teacher_top_log_probs"]), top.values)
        assert_close(torch.tensor(sample.teacher_log_probs), log_probs_of(teacher, sample)[-sample.response_length :])
    assert_ok(train("--loss", "topk_distillation", "--steps", "1", data="scored", model="teacher"))
    assert metrics_of()[0]["loss"] == pytest.approx(0, abs=1e-6)
    assert "already has the channel" in run("score", "scored", "--model", "teacher", "--out", "x", "--top-k", "2")[2]
    assert "give --out together with" in run("score", "scored", "--model", "teacher", "--out", "x")[2]


def test_the_attribution_of_a_pair_is_the_slope_of_its_run():
    config = TrainConfig(
        loss=LossConfig(name="dpo", beta=0.5, ignore=UNUSED),
        optimizer=OptimizerConfig(name="sgd", lr=0.1, max_grad_norm=0),
    )
    query = [Sample([1, 2, 3, 4], 3)]

    def query_loss(scale):
        weighted = [dataclasses.replace(s, loss_weights=s.loss_weights * scale ** (s.group_id == "q0")) for s in PAIRS]
        model, _ = plain_sgd(Samples(weighted, TOP), config.loss, 1)
        return plain_cross_entropy(model, query, [0]).item()

    scores = attribute(fresh(), PAIRS, query, config).scores
    assert scores[:2].sum() == pytest.approx((query_loss(1.1) - query_loss(0.9)) / 0.2, rel=2e-2)
    with pytest.raises(ConfigError, match="sums over a rollout"):
        attribute(fresh(), PAIRS, query, TrainConfig(loss=LossConfig(name="gspo", ignore=UNUSED)))


def test_log_probs_from_before_the_temperature_show_in_the_sampler_gap():
    model = fresh()
    trainer = trainer_of(model, loss=LossConfig(name="ppo"), temperature=0.7)
    gaps = []
    for temperature in (0.7, 1.0):
        sampled = [log_probs_of(model, s, temperature)[-s.response_length :].detach() for s in BARE]
        gaps.append(
            trainer.update(Role.ACTOR, group_advantages(BARE).with_channel("rollout_log_probs", sampled))["sampler_gap"]
        )
    assert gaps[0] < 1e-5 < 0.08 < gaps[1]
