import json
import os
import pickle
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from datastream import DataStream, open_dataset
from datastream.errors import AlreadyExistsError, ConfigError, DatastreamWarning, FormatError, NotFoundError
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
from datastream.train.modules.models import load_model
from tests.conftest import ROOT
from tests.models import new_model
from tests.train.plain import ROLLOUTS, SFT, fresh, other_model, trainer_of, weights_of
from tests.train.test_adapters import CODE, MATH, SAMPLES, trained

ADAMW = OptimizerConfig(lr=0.01)


@pytest.fixture
def saved(tmp_path):
    trainer = trainer_of(fresh(), optimizer=ADAMW)
    trainer.update(Role.ACTOR, ROLLOUTS)
    trainer.save_checkpoint(tmp_path / "saved", {"step": 1})
    return tmp_path / "saved"


def test_adapters_resume_bit_for_bit_each_with_its_own_optimizer(tmp_path):
    trained([MATH, CODE], steps=2)[0].save_checkpoint(tmp_path / "saved", {"seen": [1, 2]})
    trainer, model = trained([MATH, CODE], steps=0)
    assert trainer.load_checkpoint(tmp_path / "saved") == {"seen": [1, 2]}
    assert [trainer.update(Role.ACTOR, SAMPLES[ref], ref)["step"] for ref in (MATH, CODE)] == [2, 2]
    assert weights_of(model).equal(weights_of(trained([MATH, CODE], steps=3)[1]))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_checkpoint_has_no_pickle_and_one_put_beside_it_is_not_read(saved, tmp_path):
    assert {path.suffix for path in saved.iterdir()} == {".json", ".safetensors"}
    (saved / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "unpickled")))
    assert trainer_of(fresh(), optimizer=ADAMW).load_checkpoint(saved) == {"step": 1}
    assert not (tmp_path / "unpickled").exists()


def flip_a_bit(shard):
    content = bytearray(shard.read_bytes())
    content[-1] ^= 1
    shard.write_bytes(content)


def rewrite(**changes):
    def change(shard):
        record = shard.with_name("checkpoint.json")
        record.write_text(json.dumps(json.loads(record.read_text()) | changes))

    return change


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (flip_a_bit, FormatError, "safetensors is missing, damaged"),
        (Path.unlink, FormatError, "safetensors is missing, damaged"),
        (lambda shard: shutil.copy(shard, shard.with_name("more.safetensors")), FormatError, "more.safetensors"),
        (lambda shard: shard.with_name("checkpoint.json").unlink(), NotFoundError, "no checkpoint"),
        (lambda shard: shard.with_name("checkpoint.json").write_text("{"), FormatError, "json is damaged"),
        (rewrite(format_version=3), FormatError, "format version 3"),
        (rewrite(sha256={"../other.safetensors": ""}), FormatError, "json is damaged"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_named_and_changes_nothing(saved, damage, error, message):
    damage(next(saved.glob("*.safetensors")))
    trainer = trainer_of(model := fresh(), optimizer=ADAMW)
    with pytest.raises(error, match=message):
        trainer.load_checkpoint(saved)
    assert weights_of(model).equal(weights_of(fresh()))


def test_a_checkpoint_of_other_settings_is_refused_and_none_is_overwritten(saved):
    with pytest.raises(ConfigError, match=r"optimizer.name was 'adamw' and is now 'sgd'"):
        trainer_of(fresh()).load_checkpoint(saved)
    with pytest.raises(ConfigError, match="this trainer has actor/default"):
        trainer_of(fresh(), optimizer=ADAMW, lora=LoraConfig()).load_checkpoint(saved)
    with pytest.raises(ConfigError, match=r"lm_head.weight is \[50, 16\] there, and \[60, 16\] here"):
        trainer_of(new_model(vocabulary=60), optimizer=ADAMW).load_checkpoint(saved)
    with pytest.raises(AlreadyExistsError, match="already exists"):
        trainer_of(fresh()).save_checkpoint(saved)


def adapted(model=None, reference=None, **settings):
    config = TrainConfig(**{"loss": SFT, "optimizer": ADAMW, "lora": LoraConfig(rank=2, tokens=(3,))} | settings)
    models = {Role.ACTOR: model or fresh(), Role.REFERENCE: reference or fresh()}
    return Trainer(models, config), models[Role.ACTOR]


@pytest.fixture(scope="module")
def saved_adapter(tmp_path_factory):
    trainer, model = adapted()
    trainer.update(Role.ACTOR, ROLLOUTS)
    trainer.save_checkpoint(folder := tmp_path_factory.mktemp("adapter") / "saved")
    return folder, trained_weights(model)


def trained_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.requires_grad])


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda: adapted(other_model()), "base_model.frozen_weights was"),
        (lambda: adapted(new_model(rms_norm_eps=0.1)), "base_model.config.rms_norm_eps was"),
        (lambda: adapted(reference=other_model()), "reference_model.frozen_weights was"),
        (lambda: adapted(lora=LoraConfig(rank=2, tokens=(3,), alpha=4)), "lora.alpha was 32.0 and is now 4"),
        (lambda: adapted(lora=LoraConfig(rank=2, tokens=(4,))), "lora.trainable_token_indices"),
        (lambda: adapted(lora=LoraConfig(rank=2, tokens=(3,), registration_id="r")), "its registration was None"),
        (lambda: adapted(loss=LossConfig(name="ppo")), "loss.name was"),
        (lambda: adapted(optimizer=OptimizerConfig(name="sgd")), "optimizer.name was"),
        (lambda: adapted(optimizer=OptimizerConfig(weight_decay=0.1)), "optimizer.weight_decay was"),
        (lambda: adapted(temperature=0.5), "temperature was"),
        (lambda: adapted(reward_key="style"), "reward_key was"),
        (lambda: adapted(passes=2), "passes was"),
        (lambda: adapted(normalize_advantages=False), "normalize_advantages was"),
    ],
)
def test_a_change_is_refused_and_changes_nothing_unless_it_is_allowed(saved_adapter, changed, message):
    (folder, expected), (trainer, model) = saved_adapter, changed()
    before, random_state = weights_of(model), torch.get_rng_state()
    with pytest.raises(ConfigError, match=f"{message}.*allow_changes=True"):
        trainer.load_checkpoint(folder)
    assert weights_of(model).equal(before)
    assert torch.get_rng_state().equal(random_state)
    with pytest.warns(DatastreamWarning, match=message):
        trainer.load_checkpoint(folder, allow_changes=True)
    assert trained_weights(model).equal(expected)
    assert trainer.update(Role.ACTOR, ROLLOUTS)["step"] == 1


def test_the_rate_the_length_and_the_way_of_computing_may_change(saved_adapter):
    rate = OptimizerConfig(lr=0.5, schedule="linear", warmup_steps=2)
    harmless = {"steps": 9, "max_tokens": 30, "precision": PrecisionConfig(autocast=True), "keep": 5}
    trainer, model = adapted(fresh().bfloat16(), optimizer=rate, **harmless)
    trainer.load_checkpoint(saved_adapter[0])
    assert trained_weights(model).equal(saved_adapter[1])


def test_a_model_that_was_trained_before_it_got_an_adapter_is_in_the_checkpoint(tmp_path):
    first, second = (trainer_of(model, optimizer=ADAMW) for model in (fresh(), fresh()))
    first.update(Role.ACTOR, ROLLOUTS)
    for trainer in (first, second):
        trainer.register_adapter("later")
    first.save_checkpoint(tmp_path / "saved")
    second.load_checkpoint(tmp_path / "saved")
    assert second.evaluate([ROLLOUTS]) == first.evaluate([ROLLOUTS])


def test_the_golden_checkpoint_of_a_saved_adapter_goes_on_against_the_reference_that_it_had(tmp_path):
    """Two sharded ranks saved it after step 1, and logged two more losses. Its reference was the bare base model."""
    golden = ROOT / "schemas/golden/v2/training"
    logged = [json.loads(line)["loss"] for line in (golden / "run/metrics.jsonl").read_text().splitlines()]
    steps = DataStream(open_dataset(golden / "data"), 2, keep_groups=True)
    lora = LoraConfig(start_from=str(golden / "adapter"))
    config = TrainConfig(loss=LossConfig(name="dpo"), lora=lora, optimizer=OptimizerConfig(lr=0.05), steps=4)
    folder, weights = golden / "run/checkpoints/000002", shutil.copytree(golden / "run/weights", tmp_path / "weights")
    for step in (2, 3):
        model = load_model(str(golden / "model"))
        trainer = Trainer({Role.ACTOR: model, Role.REFERENCE: model}, config)
        trainer.load_checkpoint(folder)
        assert trainer.update(Role.ACTOR, steps[step].samples)["loss"] == pytest.approx(logged[step], rel=1e-5)
        assert trainer.publish(weights) == step + 1
        trainer.save_checkpoint(folder := tmp_path / str(step))


def test_two_runs_do_not_publish_to_one_folder_unless_it_is_allowed(tmp_path):
    folder, (first, twin, other) = tmp_path / "weights", (trainer_of(fresh(), keep=1) for _ in range(3))
    first.publish(folder)
    (folder / "serving").mkdir()
    first.save_checkpoint(tmp_path / "saved")
    with pytest.raises(ConfigError, match=r"has the weights of another run.*allow_changes"):
        other.publish(folder)
    assert sorted(path.name for path in folder.iterdir()) == ["000001", "serving"]
    twin.load_checkpoint(tmp_path / "saved")
    assert twin.publish(folder) == 2
    with pytest.raises(ConfigError, match="has the weights of another run"):
        first.publish(folder)
    assert [other.publish(folder, allow_changes=True), other.publish(folder)] == [3, 4]
    assert sorted(path.name for path in folder.iterdir()) == ["000004", "serving"]


def test_a_worker_can_wait_for_the_first_version(tmp_path):
    trainer = trainer_of(fresh())
    with mock.patch("time.sleep", side_effect=lambda _: trainer.publish(tmp_path / "weights")):
        assert latest_weights(tmp_path / "weights", wait=True) == (1, tmp_path / "weights/000001")


def test_no_version_is_published_twice_after_a_restore(tmp_path):
    folder, trainer = tmp_path / "weights", trainer_of(model := fresh(), optimizer=ADAMW, keep=2)
    assert latest_weights(folder) is None
    assert trainer.publish(folder) == 1
    trainer.save_checkpoint(tmp_path / "saved")
    trainer.update(Role.ACTOR, ROLLOUTS)
    assert [trainer.publish(folder) for _ in range(2)] == [2, 3]
    version, path = latest_weights(folder)
    assert version == 3
    assert weights_of(type(model).from_pretrained(path)).equal(weights_of(model))

    restored = trainer_of(fresh(), optimizer=ADAMW, keep=2)
    restored.load_checkpoint(tmp_path / "saved")
    assert restored.publish(folder) == 4
    assert sorted(path.name for path in folder.iterdir()) == ["000003", "000004"]
    restored = trainer_of(fresh(), optimizer=ADAMW)
    restored.load_checkpoint(tmp_path / "saved")
    assert restored.publish(tmp_path / "elsewhere") == 2


def test_dropout_goes_on_from_the_saved_random_state(tmp_path):
    def run(resumes):
        trainer = trainer_of(model := new_model("gpt2", resid_pdrop=0.3), optimizer=ADAMW)
        if resumes:
            torch.manual_seed(99)
            trainer.load_checkpoint(tmp_path / "saved")
        else:
            trainer.update(Role.ACTOR, ROLLOUTS)
            trainer.save_checkpoint(tmp_path / "saved")
        trainer.update(Role.ACTOR, ROLLOUTS)
        return weights_of(model)

    assert run(resumes=False).equal(run(resumes=True))
