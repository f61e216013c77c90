"""The count behind the manual's table of what fits where."""

import pytest
import torch.distributed as dist
from transformers import Qwen3Config

from tools.bench import footprint
from tools.bench.footprint import counted_peak, fake_model


def test_the_count_finds_sixteen_bytes_for_each_parameter_and_less_under_fsdp():
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen3Config(vocab_size=64, num_hidden_layers=2, **sizes)
    parameters, alone = fake_model(config).num_parameters(), counted_peak(config, 1, 8, False, False)[0]
    try:
        sharded = counted_peak(config, 8, 8, False, False)[0]
    finally:
        dist.destroy_process_group()
    assert 16 <= alone / parameters < 20  # weights, gradients and two moments, then bfloat16 copies
    assert 2 < sharded / parameters < 12  # an eighth of those, and the layers that are gathered


@pytest.mark.parametrize("lora", [False, True])
def test_the_default_micro_batch_uses_much_of_a_gpu_and_fits(monkeypatch, lora):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 8}
    monkeypatch.setattr(footprint, "CARD_BYTES", card := 14 * 10**9)
    peak, tokens = counted_peak(Qwen3Config(vocab_size=32_000, num_hidden_layers=2, **sizes), 1, None, False, lora)
    assert 2048 < tokens < 16_384
    assert 0.25 * card < peak < 0.9 * card
