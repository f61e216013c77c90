import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from datastream.errors import AlreadyExistsError, ConfigError, FormatError, NotFoundError
from datastream.train import LoraConfig, OptimizerConfig, Role, latest_weights
from tests.models import new_model
from tests.train.plain import ROLLOUTS, fresh, trainer_of, weights_of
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
    with pytest.raises(ConfigError, match="trains actor with adamw, but this trainer has actor with sgd"):
        trainer_of(fresh()).load_checkpoint(saved)
    with pytest.raises(ConfigError, match="this trainer has actor/default"):
        trainer_of(fresh(), optimizer=ADAMW, lora=LoraConfig()).load_checkpoint(saved)
    with pytest.raises(ConfigError, match=r"lm_head.weight is \[50, 16\] there, and \[60, 16\] here"):
        trainer_of(new_model(vocabulary=60), optimizer=ADAMW).load_checkpoint(saved)
    with pytest.raises(AlreadyExistsError, match="already exists"):
        trainer_of(fresh()).save_checkpoint(saved)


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
