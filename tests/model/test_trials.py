"""Models and adapters that a short trial could misjudge. Each is exact, or refused."""

import copy

import peft
import pytest
import torch

from datastream import DataStream, LogProbModel, Sample
from datastream.errors import ConfigError
from tests.model.plain import gradient_of, own_loop
from tests.models import new_model
from tests.oracle import assert_close, plain_loss
from tests.trees import FOREST

HEADS = {"num_attention_heads": 2, "intermediate_size": 32}
FAINT = {
    "recurrent_gemma": HEADS | {"num_hidden_layers": 3, "lru_width": 16, "initializer_range": 0.02},
    "blenderbot-small": {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 32, "dropout": 0.0},
}
LLAMA_4 = HEADS | {
    "num_key_value_heads": 1,
    "head_dim": 8,
    "intermediate_size_mlp": 32,
    "num_local_experts": 2,
    "no_rope_layers": [0, 0],
    "layer_types": ["full_attention"] * 2,
}


def assert_exact(scorer, samples=FOREST, layouts=("packed", "tree")):
    plain_loss(scorer.model, samples, range(len(samples))).backward()
    expected = gradient_of(scorer)
    assert expected.any()
    for layout in layouts:
        assert_close(own_loop(scorer, DataStream(samples, len(samples), layout=layout)), expected)


def verdict(scorer):
    return scorer.runner.parts.packing_problem, scorer.runner.can_share, scorer.runner.parts.head.projection is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [*FAINT, "llama", "lfm2", "mamba", "mixtral", "qwen3_5_text", "gpt_oss"])
def test_the_verdict_is_the_same_in_any_precision(kind, dtype):
    model = new_model(kind, **FAINT.get(kind, {})).to(dtype)
    in_float32 = LogProbModel(copy.deepcopy(model).float())
    scorer = LogProbModel(model)
    assert verdict(scorer) == verdict(in_float32)
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    if kind in FAINT:
        assert_exact(scorer.float())


def test_a_faint_leak_is_noticed_in_half_precision():
    model = new_model().bfloat16()
    model.model.norm.register_forward_hook(lambda _, __, states: states + 1e-4 * states.cumsum(1))
    assert "another is packed before it" in LogProbModel(model).reason


def test_a_model_whose_kernels_take_only_half_precision_is_tried_in_that():
    def only_half(module, inputs):
        assert inputs[0].dtype == torch.bfloat16

    model = new_model().bfloat16()
    model.model.layers[0].mlp.register_forward_pre_hook(only_half)
    assert LogProbModel(model).runner.can_share


def test_float32_products_do_not_round_during_a_trial():
    model, seen = new_model(), set()
    settings = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul
    model.model.norm.register_forward_hook(lambda *_: seen.update(each.fp32_precision for each in settings))
    torch.set_float32_matmul_precision("high")
    try:
        LogProbModel(model)
        assert seen == {"ieee"}
        assert [each.fp32_precision for each in settings] == ["tf32"] * 3
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_llama_4_is_exact_in_a_row_that_is_longer_than_its_first_temperature_lasts():
    scorer = LogProbModel(new_model("llama4_text", **LLAMA_4, max_position_embeddings=1024))
    assert "place in the row" in scorer.reason
    tokens = torch.randint(50, (17, 512), generator=torch.Generator().manual_seed(0))
    assert_exact(scorer, [Sample(row, 8) for row in tokens], ["packed"])


def test_the_trial_tries_a_sample_far_into_a_row():
    model = new_model("llama4_text", **LLAMA_4)
    model.config.attn_temperature_tuning = False  # the layers have read it, and now only a trial can tell
    assert "far into a row" in LogProbModel(model).reason
    assert LogProbModel(new_model("llama4_text", **LLAMA_4, attn_temperature_tuning=False)).runner.can_share


def test_an_activated_lora_is_refused_whenever_it_is_added():
    activated = peft.LoraConfig(r=2, target_modules=["q_proj"], alora_invocation_tokens=[3], task_type="CAUSAL_LM")
    with pytest.raises(ConfigError, match="activated LoRA"):
        LogProbModel(peft.get_peft_model(new_model(), activated))
    scorer = LogProbModel(peft.get_peft_model(new_model(), peft.LoraConfig(r=2, target_modules=["q_proj"])))
    scorer.model.add_adapter("later", activated)
    with pytest.raises(ConfigError, match="'later' is an activated LoRA"):
        scorer(DataStream(FOREST)[0])


def test_the_trial_compares_with_the_model_as_it_was_passed():
    adapted = peft.get_peft_model(new_model(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    adapted.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits * 1.01))
    with pytest.raises(ConfigError, match="PeftModel gives other logits than the LlamaForCausalLM inside it"):
        LogProbModel(adapted)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj"], "trainable_token_indices": [1, 2, 3]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    ],
)
def test_an_adapter_on_the_embeddings_or_the_head_is_exact(settings, is_tied):
    config = peft.LoraConfig(r=2, init_lora_weights=False, **settings)
    scorer = LogProbModel(peft.get_peft_model(new_model(tie_word_embeddings=is_tied), config))
    assert verdict(scorer) == (None, True, False)
    assert_exact(scorer)


def test_mamba_runs_in_bfloat16():
    model = new_model("mamba").bfloat16()
    batch = DataStream(FOREST, len(FOREST), layout="packed")[0]
    loss = -(LogProbModel(model)(batch) * batch.token_weights()).sum()
    assert_close(loss, plain_loss(model, FOREST, range(len(FOREST))), 1e-4)


def test_a_model_that_calls_its_output_layer_the_decoder_is_exact():
    ids = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    scorer = LogProbModel(new_model("modernbert-decoder", local_attention=8, **HEADS, **ids))
    assert scorer.runner.can_share
    assert_exact(scorer)
