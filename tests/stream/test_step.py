"""A `Step`: its facts, its samples, and the steps that are made from it."""

import dataclasses

import numpy as np
import pytest
from torch.utils.data import DataLoader

from datastream import DataStream, LogProbModel, Parallel, Samples, Step, step_backward
from datastream.errors import ConfigError
from datastream.stream.building.builder import Builder
from tests.model.plain import gradient_of
from tests.oracle import assert_close, gradient, plain_loss
from tests.train.plain import ROLLOUTS, SFT, fresh


def test_a_step_knows_all_of_its_samples_on_each_rank_and_after_a_worker():
    whole = DataStream(ROLLOUTS, 4)[1]
    for rank in range(2):
        steps = DataStream(ROLLOUTS, 4, parallel=Parallel(rank, 2)).steps(20)
        for step in (steps[1], list(DataLoader(steps, batch_size=None, num_workers=rank))[1]):
            assert isinstance(step, Step)
            assert (step.number, step.totals, step.skip) == (1, whole.totals, False)
            assert (step.indices.tolist(), step.samples) == (whole.indices.tolist(), whole.samples)


def test_a_channel_that_is_added_gives_the_gradient_of_data_that_had_it_and_keeps_the_streams_weights():
    model, stream = fresh(), DataStream(ROLLOUTS, 5, layout="tree")
    stream.weights.uniform_()
    step = stream.steps(20)[0]
    weighted = [dataclasses.replace(s, loss_weights=np.arange(s.response_length)) for s in ROLLOUTS]
    made = step.with_channel("loss_weights", [weighted[index].loss_weights for index in step.indices])
    step_backward(LogProbModel(model), made, SFT)
    expected = plain_loss(model, weighted, step.indices, weights=stream.weights)
    assert_close(gradient_of(model), gradient(expected, model.parameters()))
    assert all(batch.samples == [weighted[index] for index in batch.indices] for batch in made)
    with pytest.raises(ConfigError, match="not the step's samples"):
        step.with_samples(Samples(ROLLOUTS))


def test_the_parts_of_a_step_are_steps_of_whole_rollouts_with_their_own_denominators():
    model, step = fresh(), DataStream(ROLLOUTS).steps(20)[0]
    parts = step.split(3, seed=1)
    assert sorted(index for part in parts for index in part.indices) == list(range(len(ROLLOUTS)))
    assert any({4, 5} <= set(part.indices) for part in parts)
    for part in parts:
        step_backward(LogProbModel(model), part, SFT)
        assert_close(gradient_of(model), gradient(plain_loss(model, ROLLOUTS, part.indices), model.parameters()))
    with pytest.raises(ConfigError, match="keep_groups"):
        step.split(2, by="group")


def test_a_step_on_use_makes_no_batch_for_its_facts_and_samples(monkeypatch):
    expected = DataStream(ROLLOUTS, 4)[0]
    monkeypatch.setattr(Builder, "_fill", None)
    step = next(iter(DataStream(ROLLOUTS, 4).steps(20, on_use=True).loader()))
    assert (step.totals, step.samples, step.epoch) == (expected.totals, expected.samples, 0)
