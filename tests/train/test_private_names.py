"""The trainer leans on a few names that torch and transformers do not promise. Each test fails if one changes."""

import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from datastream.train.modules.layers import kept_in_float32
from tests.models import new_model


def test_transformers_keeps_in_float32_the_weights_that_we_do(tmp_path, monkeypatch):
    new_model().save_pretrained(tmp_path)
    monkeypatch.setattr(LlamaForCausalLM, "_keep_in_fp32_modules_strict", ["up_proj"])
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    weights = dict(model.named_parameters())
    kept = {name for name, weight in weights.items() if weight.dtype == torch.float32}
    assert len(kept) == 2
    assert kept_in_float32(model, weights) == kept
