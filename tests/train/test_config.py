import re

import msgspec
import pytest

from datastream.errors import ConfigError
from datastream.train import LoraConfig, OptimizerConfig, TrainConfig
from datastream.train.run.config_file import read_config
from tests.conftest import ROOT

TOML = 'epochs = 3\nmodel = "modèle"\n\n[optimizer]\nlr = 1\nwarmup_steps = 2\n\n[lora]\napply_to = [0, 2]\n'


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_flags_override_the_file_key_by_key(tmp_path, encoding, newline):
    (file := tmp_path / "run.toml").write_text(TOML, encoding, newline=newline)
    config = read_config(file, {"optimizer.lr": 0.5, "steps": 7, "model": None, "lora.rank": 4})
    optimizer, lora = OptimizerConfig(lr=0.5, warmup_steps=2), LoraConfig(rank=4, apply_to=(0, 2))
    assert config == TrainConfig(steps=7, model="modèle", optimizer=optimizer, lora=lora)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"step = 3", "unknown key `step`"),
        (b"[optimizer]\nlearning_rate = 1", "optimizer: unknown key `learning_rate`"),
        (b'[optimizer]\nlr = "1e-4"', "optimizer.lr: Expected `float`, got `str`"),
        (b"[optimizer]\nlr = nan", "lr is nan"),
        (b'[precision]\napply_to = "85"', "precision: apply_to is '85'"),
        (b"[loss]\nclip = [0.2, 0.28]", "must be bounds on a ratio"),
        (b'backend = "flash"', "backend: 'flash' is not one of auto, serial"),
        (b'[critic.optimizer]\nname = "adam"', "critic.optimizer.name: 'adam' is not one of adamw, sgd"),
        (b"steps = 2\nepochs = 1", "Give one of them"),
        (b"batch_size = 0", "batch_size is 0"),
        (b"temperature = 0", "temperature is 0"),
        (b"eval_every = 5", "Set eval_data"),
        (b"steps: 3", "is not TOML"),
        ("seed = 1\r\nsteps =\xa03".encode(), "xa03"),
        ("steps = 3".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, content, message):
    (file := tmp_path / "run.toml").write_bytes(content)
    with pytest.raises(ConfigError, match=f"run.toml.*{re.escape(message)}"):
        read_config(file, {})


def test_schedules():
    def rates(steps=4, **settings):
        return [OptimizerConfig(lr=1.0, **settings).lr_at(step, steps) for step in range(4)]

    assert rates() == pytest.approx([1, 0.853553, 0.5, 0.146447], abs=1e-6)
    assert rates(schedule="linear", warmup_steps=1) == pytest.approx([0.5, 1, 2 / 3, 1 / 3])
    assert rates(None) == rates(schedule="constant") == [1] * 4
    with pytest.raises(ConfigError, match="Set steps"):
        rates(None, schedule="cosine")


def test_the_manual_has_every_key():
    def keys(kind):
        for field in kind.fields:
            yield field.name
            for member in getattr(field.type, "types", [field.type]):
                yield from keys(member) if isinstance(member, msgspec.inspect.StructType) else ()

    manual = (ROOT / "docs" / "training.md").read_text()
    assert [key for key in keys(msgspec.inspect.type_info(TrainConfig)) if f"`{key}`" not in manual] == []
