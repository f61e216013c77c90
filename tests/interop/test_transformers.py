"""Other people's loops, on real ranks, against a plain loop over the samples."""

import copy
import dataclasses
import functools
import json

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector
from transformers import Trainer, TrainingArguments

from datastream import DataStream, LogProbModel, Parallel, Sample, write_dataset
from datastream.errors import ConfigError
from datastream.interop.transformers import StreamTrainer
from datastream.losses import cross_entropy
from examples import ddp_loop
from tests import oracle
from tests.conftest import ROOT
from tests.models import new_model
from tests.ranks import run_on_ranks
from tests.strategies import random_samples
from tests.stream.helpers import order
from tests.vision import conversations, plain_log_probs, vision_model

SAMPLES = [
    dataclasses.replace(sample, advantages=None, teacher_log_probs=None, reward=None, channels={})
    for sample in random_samples(2, 25, rollouts=True)
]
RATE = 0.1


@pytest.fixture
def path(tmp_path):
    return write_dataset(tmp_path / "data", SAMPLES).location


def change(model):
    return (parameters_to_vector(model.parameters()) - parameters_to_vector(new_model().parameters())).detach()


def plain_run(steps, reduction="token_mean"):
    model, losses = new_model(attention="eager"), []
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for indices in steps:
        losses.append(oracle.plain_loss(model, SAMPLES, indices, reduction))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, torch.tensor([loss.item() for loss in losses])


def new_trainer(folder, stream, eval_dataset=None, reduction="token_mean", kind="llama", of=StreamTrainer, **settings):
    plain = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    quiet = {"use_cpu": True, "logging_steps": 1, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    arguments = TrainingArguments(str(folder), **plain | quiet | {"num_train_epochs": 1} | settings)
    model = new_model(kind) if isinstance(kind, str) else kind
    return of(model, arguments, train_dataset=stream, eval_dataset=eval_dataset, reduction=reduction)


def run_example(path):
    model = new_model()
    ddp_loop.train(
        DistributedDataParallel(LogProbModel(model)), torch.optim.SGD(model.parameters(), RATE), path, max_tokens=16
    )
    return change(model)


def test_the_ddp_example_on_two_ranks_equals_a_plain_loop(path):
    expected, _ = plain_run(order(DataStream(path, batch_size=8)))
    for actual in run_on_ranks(run_example, 2, path):
        oracle.assert_close(actual, change(expected))


def run_trainer(path, folder):
    results = {}
    for layout, reduction, max_tokens in (("padded", "token_mean", None), ("tree", "rollout_mean", 14)):
        stream = DataStream(path, batch_size=6, layout=layout, parallel=Parallel.from_world())
        steps = stream.steps(max_tokens) if max_tokens else stream
        trainer = new_trainer(folder, steps, steps, reduction)
        trainer.train()
        losses = torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
        results[reduction] = change(trainer.model), losses, torch.tensor(trainer.evaluate()["eval_loss"])
    return results


@pytest.mark.slow
def test_stream_trainer_on_two_ranks_has_the_weights_and_the_losses_of_a_plain_loop(path, tmp_path):
    for results in run_on_ranks(run_trainer, 2, path, tmp_path):
        for reduction, (actual, losses, eval_loss) in results.items():
            model, expected_losses = plain_run(order(DataStream(path, batch_size=6)), reduction)
            oracle.assert_close(actual, change(model))
            oracle.assert_close(losses, expected_losses)
            oracle.assert_close(eval_loss, oracle.plain_loss(model, SAMPLES, range(len(SAMPLES)), reduction))


def test_stream_trainer_resumes_on_the_same_stream_and_no_other(path, tmp_path):
    whole = new_trainer(tmp_path, DataStream(path, 6, epochs=2), save_strategy="steps", save_steps=2)
    whole.train()
    resumed = new_trainer(tmp_path / "again", DataStream(path, 6, epochs=2), dataloader_num_workers=1)
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert change(resumed.model).equal(change(whole.model))
    assert resumed.state.num_input_tokens_seen == 2 * sum(len(sample.tokens) for sample in SAMPLES)
    with pytest.raises(ConfigError, match="seed was 0 and is now 1"):
        new_trainer(tmp_path / "other", DataStream(path, 6, epochs=2, seed=1)).train(str(tmp_path / "checkpoint-2"))


def test_stream_trainer_resumes_a_released_checkpoint_on_the_steps_that_it_had(tmp_path, monkeypatch):
    data = [Sample([n + 1] * (9 if n == 4 else 3), 1, rollout_id=str(n // 2)) for n in range(12)]
    golden = json.loads((ROOT / "schemas/golden/v2/loader-states.json").read_text())["a rollout dropped in part"]
    stream, taken = DataStream(data, **golden["options"]), golden["state"]["step"]
    new_trainer(tmp_path, stream, save_strategy="steps", save_steps=taken).train()
    file = tmp_path / f"checkpoint-{taken}/trainer_state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"stateful_callbacks": {"datastream": golden["state"]}}))
    resumed, seen = new_trainer(tmp_path / "again", stream), []
    monkeypatch.setattr(resumed, "training_step", lambda _, step, *__: seen.append(step[0]) or torch.zeros(()))
    resumed.train(str(file.parent))
    assert order(seen) == golden["remaining_steps"]


def test_a_step_without_targets_leaves_the_weights_alone(tmp_path):
    trainer = new_trainer(tmp_path, DataStream([Sample([1, 2], 0)]), optim="adamw_torch", weight_decay=0.5)
    trainer.train()
    assert trainer.state.global_step == 1
    assert not change(trainer.model).any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_train_epochs": 3}, "repeat them in the same order"),
        ({"max_steps": 99}, "repeat them in the same order"),
        ({"gradient_accumulation_steps": 2}, r"steps\(max_tokens\)"),
        ({"label_smoothing_factor": 0.1}, "override per_token_loss"),
    ],
)
def test_a_setting_that_the_stream_would_override_is_refused(path, tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        new_trainer(tmp_path, DataStream(path), **settings).train()


class WithLogits(StreamTrainer):
    def per_token_loss(self, logits, batch):
        return 2 * super().per_token_loss(logits, batch)


def gradient_taken(trainer, start):
    trainer.train()
    return (parameters_to_vector(start.parameters()) - parameters_to_vector(trainer.model.parameters())).detach() / RATE


@pytest.mark.parametrize("kind", ["bloom", "mamba", "lfm2"])
def test_stream_trainer_is_exact_on_trees_of_any_model_and_a_loss_of_the_logits_on_padded_rows(kind, tmp_path):
    samples, model = [Sample(range(1, 4 + n), 3) for n in range(4)], new_model(kind)
    expected = oracle.gradient(oracle.plain_loss(model, samples, range(4)), model.parameters())
    trainer = new_trainer(tmp_path, DataStream(samples, layout="tree"), kind=kind)
    oracle.assert_close(gradient_taken(trainer, model), expected)
    assert trainer.model(torch.tensor([[1, 2]])).logits.ndim == 3
    with pytest.raises(ConfigError, match='Use layout="padded"'):
        new_trainer(tmp_path, DataStream(samples, layout="packed"), kind=kind, of=WithLogits).train()
    trainer = new_trainer(tmp_path, DataStream(samples), kind=kind, of=WithLogits)
    oracle.assert_close(gradient_taken(trainer, model), 2 * expected)


def test_stream_trainer_takes_packed_images(tmp_path):
    model, samples = vision_model("llava"), conversations("llava")[0]
    named = functools.partial(StreamTrainer, loss=cross_entropy)  # they have advantages too
    expected = oracle.gradient(-torch.cat(list(plain_log_probs(model, "llava"))).mean(), model.parameters())
    trainer = new_trainer(tmp_path, DataStream(samples, layout="packed"), kind=copy.deepcopy(model), of=named)
    oracle.assert_close(gradient_taken(trainer, model), expected, 1e-4)  # the step is taken back from float32 weights


def test_the_stock_trainer_is_told_of_the_right_one(tmp_path):
    arguments = TrainingArguments(str(tmp_path), use_cpu=True, report_to=[])
    with pytest.raises(ConfigError, match="StreamTrainer in place of Trainer"):
        Trainer(new_model(), arguments, train_dataset=DataStream(SAMPLES)).train()
