"""`datastream train` on documents, with schedules of the rate and of the mixture."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from datastream import DataStream, Mixture, Sample, open_dataset, write_dataset
from datastream.errors import ConfigError
from datastream.train import OptimizerConfig, TrainConfig
from tests.oracle import assert_close, plain_loss
from tests.train.plain import fresh, weights_of

SGD = ("--optimizer=sgd", "--lr=0.1", "--max-grad-norm=0")


@pytest.fixture
def train(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fresh().save_pretrained("model")
    for first, name in enumerate(("web", "code"), 1):
        texts = [[first + n * place % 7 for place in range(3 + n * 5 % 17)] for n in range(12)]
        write_dataset(name, [Sample(tokens, len(tokens)) for tokens in texts], shard_bytes=1)
    write_dataset("chats", [Sample([1, 2, 3, 4], 2)] * 3)
    return lambda *arguments: run("train", *arguments, "--model=model", "--out=run")


def test_a_run_on_pieces_that_resumes_with_a_new_source_ends_as_a_plain_loop_does(train):
    size = ("--step-tokens=30", "--fill", "--max-length=8", "--overlong=split", "--lanes=2")
    status, _, error = train("web", *size, *SGD, "--schedule=constant", "--steps=2", "--save-every=2")
    assert status == 0, error
    wider = ("web", "code", "--resume", "--steps=5", "--mix-by=tokens")
    status, _, error = train(*wider, "--mix=0=1,0", "--mix=1=1,3")
    assert (status, "not the same before step 2" in error) == (1, True), error
    decay = ("--schedule=wsd", "--decay-steps=2", "--min-lr=0.02")
    shape = ("--fixed-shape", "--max-tokens=16")
    status, _, error = train(*wider, "--mix=0=1,0", "--mix=3=1,3", *decay, *shape, "--eval-data=chats")
    assert status == 0, error

    rates = [0.1, 0.1, 0.1, 0.1, 0.06]
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [(line["tokens"], line["lr"]) for line in lines] == [(30, pytest.approx(rate)) for rate in rates]
    data = Mixture([open_dataset("web"), open_dataset("code")], {0: [1, 0], 3: [1, 3]}, by="tokens")
    stream = DataStream(data, step_tokens=30, fill=True, max_length=8, overlong="split", lanes=2, num_steps=5)
    model = fresh()
    start = weights_of(model)
    for batch, rate in zip(stream, rates, strict=True):
        cuts = zip(batch.indices.tolist(), batch.starts, batch.lengths, strict=True)
        pieces = [Sample(data[index].tokens[first : first + length], length) for index, first, length in cuts]
        model.zero_grad()
        plain_loss(model, pieces, range(len(pieces))).backward()
        torch.optim.SGD(model.parameters(), rate).step()
    trained = weights_of(AutoModelForCausalLM.from_pretrained("run/model"))
    assert_close(trained - start, weights_of(model) - start, 1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("chats --step-tokens=9 --fill", "as a chat does"),
        ("web --fill", "Give step_tokens"),
        ("web --step-tokens=99 --batch-size=8", "Give one of them"),
        ("web code --mix=5=1,1", "no weights for step 0"),
        ("web --step-tokens=99 --fill --passes=2", "needs whole episodes"),
        ("web --fixed-shape --layout=tree", "Choose one"),
        ("web --decay-steps=3", "only to the schedule 'wsd'"),
        ("web --min-lr=1", "falls to it from lr"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(train, arguments, message):
    status, _, error = train(*arguments.split())
    assert (status, message in error) == (1, True), error


@pytest.mark.parametrize("setting", [{"step_tokens": 9}, {"lanes": 2}, {"mix": {"0": (1.0, 2.0)}}, {"mix": (1.0,)}])
def test_a_queue_refuses_the_settings_of_datasets(setting):
    with pytest.raises(ConfigError, match=r"only to datasets|names its sources"):
        _ = TrainConfig(**setting).queue_shares


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "wsd", "warmup_steps": 1, "decay_steps": 4}, [4, 8, 8, 8, 8, 6, 4, 2]),
        ({"schedule": "wsd", "decay_ratio": 0.25, "min_lr": 2}, [8] * 7 + [5]),
        ({"schedule": "wsd"}, [8] * 19 + [4]),
        ({"schedule": "wsd", "warmup_steps": 1, "decay_steps": 99}, [4, 8, 4]),
        ({"schedule": "linear", "min_lr": 4}, [8, 7, 6, 5]),
        ({"min_lr": 2}, [8, 6.5, 3.5]),
    ],
)
def test_the_rate_follows_its_schedule_down_to_the_minimum(settings, rates):
    config = OptimizerConfig(lr=8, **settings)
    assert [config.lr_at(step, len(rates)) for step in range(len(rates))] == pytest.approx(rates)
