"""Training on images: the command, `Trainer` on several ranks, `score` and attribution."""

import copy
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText

from datastream import DataStream, open_dataset, wire, write_dataset
from datastream.attribution import attribute
from datastream.cli import main
from datastream.convert import Converter
from datastream.model.vision import tower_parameters
from datastream.train import CriticConfig, LossConfig, OptimizerConfig, Role, TrainConfig, Trainer
from tests.cli.test_train import assert_ok, assert_refused, metrics_of, train  # noqa: F401  (a fixture)
from tests.convert.helpers import write_lines
from tests.images import drawn, save_processor
from tests.model.plain import gradient_of
from tests.models import new_model
from tests.oracle import assert_close
from tests.ranks import run_on_ranks
from tests.train.plain import MEASURING, measured, trainer_of, weights_of
from tests.vision import conversations, plain_log_probs, plain_step, vision_model

SFT = "--loss", "cross_entropy"  # named, since the answers have rewards that differ
SGD = *SFT, "--optimizer", "sgd", "--lr", "0.1", "--schedule", "constant", "--max-grad-norm", "0"


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def saved(kind):
        (model := vision_model(kind)).save_pretrained("model")
        save_processor(kind, Path("model"))
        write_dataset("seen", conversations(kind)[0])
        return model

    return saved


def trained(out="run"):
    return AutoModelForImageTextToText.from_pretrained(Path(out, "model"))


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl"])
def test_the_command_takes_the_plain_step_and_resumes(kind, saved, train):  # noqa: F811
    model, options = saved(kind), ("--batch-size", "7", "--save-every", "1", *SGD)
    for steps in ("1", "2"):
        assert_ok(train(*options, "--steps", steps, *["--resume"] * (steps == "2"), data="seen"))
        (-torch.cat(list(plain_log_probs(model, kind))).mean()).backward()
        torch.nn.utils.vector_to_parameters(weights_of(model).detach() - 0.1 * gradient_of(model), model.parameters())
        assert_close(weights_of(trained()), weights_of(model))
    assert metrics_of()[0]["tokens_computed"] < metrics_of()[0]["tokens"]


@pytest.mark.parametrize("kind", ["idefics3", "llava", "qwen2_5_vl", "gemma3"])
def test_a_frozen_tower_stays_as_it_is_while_its_projection_learns(kind):
    model = vision_model(kind)
    _, actual = measured(trainer_of(model, freeze_vision=True), model, conversations(kind)[0])
    frozen = set(tower_parameters(model))
    is_frozen = torch.cat([torch.full([weight.numel()], weight in frozen) for weight in model.parameters()])
    assert_close(actual, plain_step(kind)[1] * ~is_frozen)
    names = [name for name, weight in model.named_parameters() if weight in frozen]
    assert names
    assert all("vis" in name for name in names)
    assert len(names) < sum(len(list(m.parameters())) for m in model.model.children() if m is not model.get_decoder())


def on_ranks():
    results = []
    for kind, settings in (("gemma3", {"strategy": "fsdp"}), ("qwen3_vl", {}), ("qwen3_vl", {"cp": 2})):
        model, data = vision_model(kind), conversations(kind)[0]
        trainer = trainer_of(model, **settings)
        steps = DataStream(data, 7, parallel=trainer.parallel).steps(max(len(sample.tokens) for sample in data) + 3)
        results.append((kind, measured(trainer, model, steps[0])[1], [bool(batch.images) for batch in steps[0]]))
    return results


@pytest.mark.slow
def test_the_trainer_keeps_ranks_in_step_whose_micro_batches_lack_an_image():
    for (kind, first, sees), (_, second, other_sees) in zip(*run_on_ranks(on_ranks, 2), strict=True):
        assert_close(first, plain_step(kind)[1])
        assert_close(second, plain_step(kind)[1])
        assert not all([*sees, *other_sees])


def train_on(url):
    with pytest.raises(SystemExit) as stopped:
        main(["train", url, "--model", "model", "--out", "run", "--steps", "1", "--batch-size", "7", *SGD])
    return stopped.value.code


def test_two_ranks_that_read_their_shares_of_a_queue_take_the_plain_step(saved, monkeypatch):
    monkeypatch.delenv("DATASTREAM_TOKEN", raising=False)
    model, data = saved("qwen2_5_vl"), conversations("qwen2_5_vl")[0]
    with wire.Server("queue", port=0) as server, wire.Client(server.url) as client:
        for group in ([0, 1], [2, 3], [4, 5], [6]):
            client.put(data.take(group))
        assert run_on_ranks(train_on, 2, server.url) == [0, 0]
    assert_close(weights_of(model) - weights_of(trained()), 0.1 * plain_step("qwen2_5_vl")[1], 1e-4)


def test_lora_and_bfloat16_train_on_images(saved, train):  # noqa: F811
    saved("gemma3")
    assert_ok(
        train(*SFT, "--lora-rank", "2", "--bf16", "--lr", "1e-2", "--batch-size", "7", "--epochs", "2", data="seen")
    )
    first, second = (line["loss"] for line in metrics_of())
    assert first == pytest.approx(plain_step("gemma3")[0].item(), rel=0.02)
    assert second < first


def test_a_critic_sees_the_images():
    data, models = conversations("llava")[0], {role: vision_model("llava") for role in (Role.ACTOR, Role.CRITIC)}
    trainer = Trainer(models, TrainConfig(optimizer=MEASURING, critic=CriticConfig()))
    torch.nn.init.normal_(trainer._networks[Role.CRITIC].scorer.value_head.weight)
    values = trainer.per_token_values(data)
    assert_close(values[0][:3], values[1][:3])
    assert not torch.allclose(values[0], values[3], atol=1e-3)


def test_score_keeps_the_images_and_stores_their_log_probs(saved, run):
    model = saved("llava")
    assert_ok(run("score", "seen", "--model", "model", "--out", "scored", "--channel", "ref_log_probs"))
    scored = open_dataset("scored")
    assert [sample.images for sample in scored] == [sample.images for sample in conversations("llava")[0]]
    for sample, expected in zip(scored, plain_log_probs(model, "llava"), strict=True):
        assert_close(torch.tensor(sample.ref_log_probs), expected)


def test_attribution_of_one_sgd_step_is_the_product_of_plain_gradients():
    model, data = vision_model("llava", "eager"), conversations("llava")[0]
    config = TrainConfig(
        optimizer=OptimizerConfig(name="sgd", lr=0.1, max_grad_norm=0),
        batch_size=7,
        loss=LossConfig(name="cross_entropy"),
    )
    after = copy.deepcopy(model)
    torch.nn.utils.vector_to_parameters(weights_of(model).detach() - 0.1 * plain_step("llava")[1], after.parameters())
    (-next(plain_log_probs(after, "llava")).mean()).backward()
    query, expected = gradient_of(after), []
    for log_probs in plain_log_probs(model, "llava"):
        (-log_probs.sum() / sum(sample.response_length for sample in data)).backward()
        expected.append(-0.1 * gradient_of(model) @ query)
    assert_close(
        torch.as_tensor(attribute(model, data, data.take([0]), config).scores).float(), torch.stack(expected), 1e-4
    )


def test_another_processor_and_a_text_model_are_refused_before_the_first_step(saved, train):  # noqa: F811
    saved("llava")
    path = Path("model/preprocessor_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"image_mean": [0, 0, 0]}))
    assert_refused(train(*SFT, data="seen"), "image processor is not that of model", "image_mean")
    new_model(vocabulary=300).save_pretrained("text")
    assert_refused(train(*SFT, data="seen", model="text"), "reads only text")
    write_dataset("read", list(conversations("llava")[0][5:]))
    assert_refused(train(*SFT, "--freeze-vision", data="read", model="text"), "has no vision tower")


def test_a_model_that_is_trained_on_smaller_images_is_saved_with_their_size(saved, run, train):  # noqa: F811
    saved("qwen3_vl")
    Path("a.png").write_bytes(drawn(4, (90, 70)))
    write_lines(Path("a.jsonl"), [{"image": "a.png", "question": "What?", "answer": "Noise."}])
    assert_ok(run("convert", "a.jsonl", "--tokenizer", "model", "--max-image-size", 12, "--out", "small"))
    assert_ok(train("--batch-size", 1, data="small"))
    settings = open_dataset("small").image_processor
    assert Converter("run/model").image_processor == settings != Converter("model").image_processor
