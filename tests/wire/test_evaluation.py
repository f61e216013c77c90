"""Evaluation rollouts in a queue's folder can be measured on every route, and trained on none."""

import numpy as np
import pytest
import torch

from datastream import DataStream, LogProbModel, Mixture, Sample, Samples, evaluate, open_dataset, step_backward, wire
from datastream.errors import ConfigError
from datastream.store.subset import Subset
from datastream.train import Trainer
from tests.models import new_model


@pytest.fixture
def data(tmp_path):
    with wire.Server(tmp_path / "queue") as server, wire.Client(server.url) as client:
        client.put([Sample([1, 2, n], 2) for n in (3, 4)])
        client.put([Sample([1, 5, n], 2) for n in (6, 7)], evaluation=True)
    return open_dataset(tmp_path / "queue")


def first_step(data):
    return DataStream(data, 2, shuffle=False).steps()[0]


def test_no_step_is_trained_from_data_that_has_them(data):
    model, other = new_model(), Samples([Sample([1, 2, 3], 2)])
    part = Subset(data, np.array([0, 1, 3]))
    for view in (
        data,
        part,
        Mixture([other, data]),
        Mixture([other, part]),
        Subset(Mixture([other, data]), np.array([0, 3])),
    ):
        with pytest.raises(ConfigError, match="evaluation rollouts"):
            step_backward(LogProbModel(model), first_step(view))
    with pytest.raises(ConfigError, match="evaluation rollouts"):
        Trainer({"actor": model}).update("actor", first_step(data))
    assert all(weight.grad is None for weight in model.parameters())


def test_a_loop_of_ones_own_is_stopped_before_the_weights_change(data):
    model, (batch,) = new_model(), first_step(data)
    optimizer, before = torch.optim.SGD(model.parameters(), 1), [weight.clone() for weight in model.parameters()]
    for _ in range(2):
        LogProbModel(model)(batch).sum().backward()
        with pytest.raises(ConfigError, match="evaluation rollouts"):
            optimizer.step()
    assert all(map(torch.equal, model.parameters(), before))


def test_they_can_be_measured_and_the_others_trained(data):
    model = new_model()
    scorer, optimizer = LogProbModel(model), torch.optim.SGD(model.parameters(), 1)
    assert evaluate(scorer, DataStream(data, 2).steps()) == evaluate(scorer, DataStream(data[:], 2).steps())
    expected = step_backward(scorer, first_step(data), backward=None)
    assert step_backward(scorer, first_step(Subset(data, np.array([0, 1])))) == pytest.approx(expected)
    optimizer.step()
