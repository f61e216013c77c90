"""The saved model, against what transformers itself writes and reads."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import Chunk, WeightConverter

from datastream.train import LoraConfig, latest_weights
from datastream.train.modules.models import load_model, map_model
from datastream.train.saving import model_files, tensor_files
from tests.models import FAMILIES, new_model
from tests.train.plain import fresh, trainer_of, weights_of


def assert_same_files(ours, theirs):
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (ours, theirs)), rtol=0, atol=0)
    for name in ("config.json", "generation_config.json"):
        assert json.loads((ours / name).read_text()) == json.loads((theirs / name).read_text())


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_files_are_those_that_transformers_writes(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tensor_files, "_BLOCK_ELEMENTS", 100)
    trainer_of(model := fresh(kind)).save_model(tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")


def test_weights_that_are_stored_as_one_tensor_are_joined_again(tmp_path):
    model = new_model(mlp_bias=True)
    model._weight_conversions = [
        WeightConverter(f"mlp.fused.{part}", [f"mlp.gate_proj.{part}", f"mlp.up_proj.{part}"], [Chunk(dim=0)])
        for part in ("weight", "bias")
    ]
    trainer_of(model).save_model(tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert "model.layers.1.mlp.fused.bias" in load_file(tmp_path / "ours/model.safetensors")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")


def test_a_large_model_is_split_into_files_that_transformers_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(model_files, "FILE_BYTES", 10_000)
    trainer_of(fresh("mixtral")).save_model(tmp_path / "model")
    assert len(list(tmp_path.glob("model/model-*-of-*.safetensors"))) > 3
    assert weights_of(load_model(str(tmp_path / "model"))).equal(weights_of(fresh("mixtral")))


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    save_file(stored := load_file(path) | tensors, path, {"format": "pt"})
    return stored


@pytest.mark.parametrize(
    ("kind", "lora"), [("qwen3_5_text", None), ("qwen3_next", LoraConfig(rank=2)), ("mixtral", None)]
)
def test_tensors_that_transformers_does_not_load_are_copied_also_once_their_folder_is_gone(tmp_path, kind, lora):
    fresh(kind).bfloat16().save_pretrained(tmp_path / "base")
    names = ("mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight", "model.layers.2.eh_proj.weight")
    stored = add_tensors(tmp_path / "base", {name: torch.randn(3, 5).bfloat16() for name in names})
    trainer = trainer_of(map_model(str(tmp_path / "base")), lora=lora, save_dtype="bfloat16")
    shutil.rmtree(tmp_path / "base")
    trainer.save_model(tmp_path / "model")
    torch.testing.assert_close(load_file(tmp_path / "model/model.safetensors"), stored, rtol=0, atol=0)


@pytest.mark.parametrize("how", ["renamed", "tied"])
def test_an_old_copy_of_a_trained_weight_is_not_saved(tmp_path, how):
    base = fresh("gpt2")
    (base.transformer if how == "renamed" else base).save_pretrained(tmp_path / "base")
    if how == "tied":
        add_tensors(tmp_path / "base", {"lm_head.weight": base.lm_head.weight.detach().clone()})
    trainer_of(load_model(str(tmp_path / "base"))).save_model(tmp_path / "model")
    assert load_file(tmp_path / "model/model.safetensors").keys() == base.state_dict().keys() - {"lm_head.weight"}


@pytest.mark.parametrize("load", [map_model, load_model])
def test_published_weights_have_the_dtype_of_the_base_models_files(tmp_path, load):
    fresh().bfloat16().save_pretrained(tmp_path / "base")
    trainer = trainer_of(load(str(tmp_path / "base")), temperature=0.7)
    trainer.publish(tmp_path / "weights")
    trainer.save_model(tmp_path / "model")
    _, published = latest_weights(tmp_path / "weights")
    assert_same_files(published, tmp_path / "base")
    assert json.loads((published / "sampling.json").read_text()) == {"temperature": 0.7}
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").dtype == torch.float32


def test_a_model_whose_last_adapter_was_removed_is_saved_under_its_own_names(tmp_path):
    trainer = trainer_of(fresh(), lora=LoraConfig(rank=2, tokens=(3,)))
    trainer.remove_adapter("default")
    trainer.save_model(tmp_path / "ours")
    fresh().save_pretrained(tmp_path / "theirs")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")


def test_generation_settings_that_transformers_will_not_save_do_not_cost_the_trained_model(tmp_path):
    (model := fresh()).generation_config.top_p = 0.9  # without do_sample
    trainer_of(model).save_model(tmp_path / "model")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").generation_config.top_p == 0.9
