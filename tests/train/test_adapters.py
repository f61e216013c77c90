import copy
import dataclasses
import itertools

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from datastream import AdapterRef, Sample
from datastream.errors import ConfigError, DatastreamError, DatastreamWarning, SampleError
from datastream.train import (
    CheckpointingConfig,
    LoraConfig,
    LossConfig,
    OptimizerConfig,
    PrecisionConfig,
    Role,
    TrainConfig,
    Trainer,
    latest_weights,
)
from datastream.train.modules.lora import key_of
from tests.models import new_model
from tests.oracle import assert_close, gradient
from tests.ranks import run_on_ranks
from tests.train.plain import ROLLOUTS, fresh, log_probs_of, plain_step_loss, trainer_of, weights_of

MATH, CODE = AdapterRef("math", slot=0, registration_id="r1"), AdapterRef("code.v2", slot=1, registration_id="r2")
SETTINGS = {
    MATH: {"lora": LoraConfig(rank=2), "loss": LossConfig(name="ppo"), "optimizer": OptimizerConfig(lr=0.01)},
    CODE: {"lora": LoraConfig(rank=4, apply_to="50%"), "optimizer": OptimizerConfig(name="sgd", lr=0.3)},
}
SAMPLES = {
    ref: [dataclasses.replace(sample, adapter=ref) for sample in part]
    for ref, part in ((MATH, ROLLOUTS[:4]), (CODE, ROLLOUTS[4:]))
}


def adapter_weights(trainer, ref):
    trainer.describe_adapter(ref)  # only the adapter in use is inside the model
    model = trainer._models[Role.ACTOR]
    return torch.cat([p.detach().flatten() for name, p in model.named_parameters() if key_of(ref.name) in name])


def trained(refs, kind="llama", steps=3):
    model = fresh(kind)
    trainer = trainer_of(model)
    for ref in refs:
        trainer.register_adapter(ref, **SETTINGS[ref])
    for ref in refs * steps:
        trainer.update(Role.ACTOR, SAMPLES[ref], ref)
    return trainer, model


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_two_adapters_trained_together_equal_each_trained_alone(kind):
    together, model = trained([MATH, CODE], kind)
    for ref in (MATH, CODE):
        assert adapter_weights(together, ref).equal(adapter_weights(trained([ref], kind)[0], ref))
        assert not adapter_weights(together, ref).equal(adapter_weights(trained([ref], kind, 0)[0], ref))
    base = {name.replace(".base_layer", ""): p for name, p in model.named_parameters() if "lora_" not in name}
    torch.testing.assert_close(base, dict(fresh(kind).named_parameters()), rtol=0, atol=0)


def test_another_adapters_samples_and_an_unclear_adapter_are_refused():
    trainer, _ = trained([MATH, CODE], steps=0)
    with pytest.raises(SampleError, match=r"sample 4 is from .*'code.v2'.* trains .*'math'"):
        trainer.update(Role.ACTOR, SAMPLES[MATH] + SAMPLES[CODE][:1], "math")
    for adapter in (None, "prose", AdapterRef("math", registration_id="r0")):
        with pytest.raises(ConfigError, match="the actor's adapters are"):
            trainer.update(Role.ACTOR, ROLLOUTS, adapter)
    with pytest.raises(SampleError, match="trains the whole model"):
        trainer_of(fresh()).update(Role.ACTOR, SAMPLES[MATH])


@pytest.mark.parametrize("name", ["math", "prose"])
def test_a_slot_that_is_registered_again_starts_fresh(name):
    (used, _), (new, _) = trained([MATH, CODE]), trained([])
    again, neighbour = AdapterRef(name, slot=0, registration_id="r3"), adapter_weights(used, CODE)
    for trainer in (used, new):
        trainer.register_adapter(again, **SETTINGS[MATH])
        assert [trainer.update(Role.ACTOR, ROLLOUTS, again)["step"] for _ in range(2)] == [0, 1]
    assert adapter_weights(used, again).equal(adapter_weights(new, again))
    assert adapter_weights(used, CODE).equal(neighbour)
    with pytest.raises(SampleError, match="r1"):
        used.update(Role.ACTOR, SAMPLES[MATH], again)


def test_a_removed_adapter_is_gone_and_leaves_the_others_and_the_base_model_as_they_are():
    (trainer, model), (alone, _) = trained([MATH, CODE]), trained([CODE], steps=4)
    trainer.remove_adapter(MATH)
    with pytest.raises(ConfigError, match="the actor's adapters are"):
        trainer.update(Role.ACTOR, SAMPLES[MATH], MATH)
    trainer.update(Role.ACTOR, SAMPLES[CODE])
    assert adapter_weights(trainer, CODE).equal(adapter_weights(alone, CODE))
    trainer.remove_adapter("code.v2")
    assert weights_of(model).equal(weights_of(fresh()))
    assert_close(trainer.per_token_logps(Role.ACTOR, ROLLOUTS[:1])[0], log_probs_of(fresh(), ROLLOUTS[0])[4:])
    trainer.register_adapter(MATH, **SETTINGS[MATH])
    trainer.update(Role.ACTOR, SAMPLES[MATH])
    assert adapter_weights(trainer, MATH).equal(adapter_weights(trained([MATH], steps=1)[0], MATH))


def test_the_model_holds_only_the_adapter_in_use():
    (_, one), (trainer, many) = trained([MATH], steps=1), trained([MATH], steps=0)
    for number in range(5):
        trainer.register_adapter(str(number), LoraConfig(rank=2))
    trainer.update(Role.ACTOR, SAMPLES[MATH], MATH)
    assert [name for name, _ in many.named_modules()] == [name for name, _ in one.named_modules()]
    assert weights_of(many).equal(weights_of(one))


def weights_after_taking_turns():
    trainer, _ = trained([MATH, CODE])
    return [adapter_weights(trainer, ref) for ref in (MATH, CODE)]


@pytest.mark.slow
def test_adapters_take_turns_on_two_ranks_as_on_one():
    for weights in run_on_ranks(weights_after_taking_turns, 2):
        torch.testing.assert_close(weights, weights_after_taking_turns(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("saved", "loading", "message"),
    [([MATH, CODE], [MATH], "has actor/code.v2, which this trainer lacks"), ([MATH], [MATH, CODE], "lacks actor/code")],
)
def test_a_checkpoint_loads_with_one_adapter_more_and_if_allowed_with_one_fewer(tmp_path, saved, loading, message):
    trained(saved, steps=2)[0].save_checkpoint(tmp_path / "saved")
    trainer, _ = trained(loading, steps=0)
    loses_one = len(loading) < len(saved)
    if loses_one:
        with pytest.raises(ConfigError, match=message):
            trainer.load_checkpoint(tmp_path / "saved")
    with pytest.warns(DatastreamWarning, match=message):
        trainer.load_checkpoint(tmp_path / "saved", allow_changes=loses_one)
    for ref in loading:
        trainer.update(Role.ACTOR, SAMPLES[ref], ref)
        assert adapter_weights(trainer, ref).equal(
            adapter_weights(trained([ref], steps=1 + 2 * (ref in saved))[0], ref)
        )
    with pytest.raises(ConfigError, match="but this trainer has actor/default"):
        trainer_of(fresh(), lora=LoraConfig()).load_checkpoint(tmp_path / "saved")


def test_each_adapter_counts_its_own_versions_also_after_a_restore(tmp_path):
    trainer, _ = trained([MATH, CODE], steps=0)
    versions = [trainer.publish(tmp_path / ref.name, ref) for ref in (CODE, MATH, MATH, MATH, CODE)]
    trainer.save_checkpoint(tmp_path / "saved")
    trainer, _ = trained([MATH, CODE], steps=0)
    trainer.load_checkpoint(tmp_path / "saved")
    versions += [trainer.publish(tmp_path / "new" / ref.name, ref) for ref in (CODE, MATH)]
    assert versions == [1, 1, 2, 3, 2, 3, 4]
    with pytest.raises(ConfigError, match=r"has the weights of actor/math.*Give each its own folder"):
        trainer.publish(tmp_path / "new" / MATH.name, CODE)
    trainer.register_adapter(dataclasses.replace(MATH, registration_id="r9"))
    with pytest.raises(ConfigError, match="has the weights of the registration 'r1'"):
        trainer.publish(tmp_path / "new" / MATH.name, "math")
    assert latest_weights(tmp_path / "new" / MATH.name)[0] == 4


def test_the_base_model_is_the_reference_of_its_adapter():
    model, base, loss = fresh(), fresh(), LossConfig(name="ppo", kl_coef=2.0)
    sgd = OptimizerConfig(name="sgd", lr=0.1, max_grad_norm=0)
    config = TrainConfig(loss=loss, lora=LoraConfig(rank=2), optimizer=sgd)
    trainer = Trainer({Role.ACTOR: model, Role.REFERENCE: model}, config)
    assert trainer.update(Role.ACTOR, ROLLOUTS)["kl"] == 0
    scored = [
        dataclasses.replace(s, ref_log_probs=log_probs_of(base, s).detach()[len(s.tokens) - s.response_length :])
        for s in ROLLOUTS
    ]
    plain = gradient(plain_step_loss(model, scored, loss), [p for p in model.parameters() if p.requires_grad])
    before = adapter_weights(trainer, AdapterRef("default"))
    assert trainer.update(Role.ACTOR, ROLLOUTS)["kl"] > 0
    assert_close(adapter_weights(trainer, AdapterRef("default")), before - 0.1 * plain)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_peft_and_transformers_load_what_is_saved_and_published(tmp_path, kind):
    trainer, _ = trained([MATH, CODE], kind)
    trainer.save_model(tmp_path / "model", CODE)
    trainer.publish(tmp_path / "weights", CODE)
    (own,) = trainer.per_token_logps(Role.ACTOR, ROLLOUTS[:1], CODE)
    assert not own.allclose(log_probs_of(fresh(kind), ROLLOUTS[0])[4:], atol=1e-2)
    for loaded in (
        AutoModelForCausalLM.from_pretrained(tmp_path / "model"),
        peft.PeftModel.from_pretrained(fresh(kind), tmp_path / "model" / "adapter"),
        peft.PeftModel.from_pretrained(fresh(kind), latest_weights(tmp_path / "weights")[1]),
    ):
        assert_close(log_probs_of(loaded, ROLLOUTS[0])[4:], own)


def _trained_with(lora, model, **settings):
    trainer = trainer_of(model, lora=lora, optimizer=OptimizerConfig(lr=0.02), **settings)
    for _ in range(3):
        trainer.update(Role.ACTOR, ROLLOUTS)
    return trainer


@pytest.mark.parametrize(("kind", "experts"), [("llama", False), ("gpt2", False), ("mixtral", True), ("gpt_oss", True)])
def test_experts_and_new_tokens_are_trained_exactly_and_saved(tmp_path, kind, experts):
    recomputed, tokens = CheckpointingConfig(apply_to=[0]), tuple(map(int, ROLLOUTS[0].tokens[-3:]))
    model, base = fresh(kind), fresh(kind)
    trainer = _trained_with(
        LoraConfig(rank=2, experts=experts, tokens=tokens), model, activation_checkpointing=recomputed
    )
    before = weights_of(model)
    trainer.save_model(tmp_path / "model")
    assert weights_of(model).equal(before)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    for loaded in (merged, peft.PeftModel.from_pretrained(fresh(kind), tmp_path / "model" / "adapter")):
        assert_close(log_probs_of(loaded, ROLLOUTS[0]), log_probs_of(model, ROLLOUTS[0]))
    for end in ("get_input_embeddings", "get_output_embeddings"):
        changed = (getattr(merged, end)().weight != getattr(base, end)().weight).any(1)
        assert changed.nonzero().flatten().tolist() == sorted(set(tokens))
    stacks = [name for name, weight in base.named_parameters() if weight.ndim == 3]
    assert [name for name in stacks if not merged.get_parameter(name).equal(base.get_parameter(name))] == stacks

    trained = [weight for weight in model.parameters() if weight.requires_grad]
    plain = gradient(plain_step_loss(model, ROLLOUTS, LossConfig()), trained)
    assert trainer.update(Role.ACTOR, ROLLOUTS)["grad_norm"] == pytest.approx(plain.norm().item(), rel=1e-5)


def test_an_adapter_on_experts_runs_where_only_they_compute_in_bfloat16():
    def loss(**settings):
        return _trained_with(LoraConfig(rank=2, experts=True), fresh("mixtral"), **settings).evaluate([ROLLOUTS])

    assert 0 < abs(loss(precision=PrecisionConfig(apply_to="all")) / loss() - 1) < 0.02


def test_an_adapter_says_what_it_adapts_and_what_it_leaves():
    trainer = trainer_of(
        model := fresh("mixtral"), lora=LoraConfig(rank=2, modules=("q_proj",), apply_to=[1], tokens=(5,))
    )
    assert trainer.describe_adapter() == (
        "rank 2 on q_proj in 1 of 2 layers, and 1 of the rows of the embeddings and the head; "
        f"trains 96 of {model.num_parameters():,} parameters; not adapted: experts, k_proj, o_proj, v_proj"
    )


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_training_goes_on_from_a_saved_adapter(tmp_path, kind):
    first, second = fresh(kind), fresh(kind)
    _trained_with(LoraConfig(rank=2, alpha=3, tokens=(5,), experts=kind == "mixtral"), first).save_model(
        tmp_path / "model"
    )
    trainer = trainer_of(second, lora=LoraConfig(start_from=str(tmp_path)))
    assert weights_of(second).equal(weights_of(first))
    plain = gradient(plain_step_loss(first, ROLLOUTS, LossConfig()), [p for p in first.parameters() if p.requires_grad])
    assert trainer.update(Role.ACTOR, ROLLOUTS)["grad_norm"] == pytest.approx(plain.norm().item(), rel=1e-5)


@pytest.mark.parametrize("refs", [[], [MATH, CODE]])
def test_an_adapter_that_is_refused_leaves_what_it_would_replace(tmp_path, refs):
    trainer_of(new_model(hidden_size=32), lora=LoraConfig(rank=2)).save_model(tmp_path / "model")
    trainers = [trainer_of(fresh(), optimizer=OptimizerConfig(lr=0.01)) for _ in range(2)]
    for trainer, ref in itertools.product(trainers, refs):
        trainer.register_adapter(ref, **SETTINGS[ref])
        trainer.update(Role.ACTOR, SAMPLES[ref], ref)
    with pytest.raises(ConfigError, match="made for another model"):
        trainers[0].register_adapter(MATH, LoraConfig(start_from=str(tmp_path)))
    for ref in 2 * (refs or [None]):
        assert len({trainer.update(Role.ACTOR, ROLLOUTS, ref)["loss"] for trainer in trainers}) == 1


def test_an_adapter_is_not_put_on_the_model_that_it_is_merged_into(tmp_path):
    trainer_of(fresh(), lora=LoraConfig(rank=2)).save_model(tmp_path / "model")
    with pytest.raises(ConfigError, match=r"already has the adapter in .* merged in"):
        trainer_of(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), lora=LoraConfig(start_from=str(tmp_path)))


def save_with_peft(folder, model, **settings):
    """Save an adapter that already changes the model's results, and return the model with it."""
    torch.manual_seed(1)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **settings))
    for name, weight in adapted.named_parameters():
        if "modules_to_save" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def test_the_reference_is_the_model_with_the_adapter_that_the_run_started_from_also_after_a_resume(tmp_path):
    pair = [Sample([1, 2, 3 + reward, 5], 2, reward=reward, group_id="q") for reward in (1, 0)]
    found = log_probs_of(save_with_peft(tmp_path / "sft", fresh(), target_modules="all-linear"), pair[0])[2:]

    def new_trainer(reference=None):
        lora, model = LoraConfig(start_from=str(tmp_path / "sft")), fresh()
        config = TrainConfig(loss=LossConfig(name="dpo"), lora=lora, optimizer=OptimizerConfig(lr=0.01))
        return Trainer({Role.ACTOR: model, Role.REFERENCE: reference or model}, config)

    trainer = new_trainer()
    assert trainer.update(Role.ACTOR, pair)["loss"] == pytest.approx(0.693147, abs=1e-6)
    trainer.save_checkpoint(tmp_path / "saved")
    changed = load_file(path := tmp_path / "sft/adapter_model.safetensors")
    save_file({name: weight * 2 for name, weight in changed.items()}, path)
    (resumed := new_trainer()).load_checkpoint(tmp_path / "saved")
    assert resumed.update(Role.ACTOR, pair)["loss"] == trainer.update(Role.ACTOR, pair)["loss"] < 0.69
    assert_close(resumed.per_token_logps(Role.REFERENCE, pair)[0], found)
    with pytest.raises(ConfigError, match="the reference was the model with the adapter that the run started from"):
        new_trainer(fresh()).load_checkpoint(tmp_path / "saved")


def test_a_model_that_comes_with_an_adapter_keeps_it_as_the_reference_and_is_refused_as_the_actor(tmp_path):
    given = save_with_peft(tmp_path, fresh(), target_modules=["q_proj"])
    trainer = Trainer({Role.ACTOR: fresh(), Role.REFERENCE: given})
    assert_close(trainer.per_token_logps(Role.REFERENCE, ROLLOUTS[:1])[0], log_probs_of(given, ROLLOUTS[0])[4:])
    with pytest.raises(ConfigError, match=r"already has peft adapters.*start_from"):
        Trainer({Role.ACTOR: given, Role.REFERENCE: given})


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]}, False),
        ({"target_modules": ["q_proj"], "trainable_token_indices": [3, 4]}, True),
        ({"target_modules": ["q_proj"], "use_dora": True, "use_rslora": True}, True),
    ],
)
def test_any_adapter_on_a_tied_model_is_merged_exactly(tmp_path, settings, stays_tied):
    base = new_model(tie_word_embeddings=True)
    save_with_peft(tmp_path / "start", copy.deepcopy(base), **settings)
    trainer = _trained_with(LoraConfig(start_from=str(tmp_path / "start")), model := copy.deepcopy(base))
    trainer.save_model(tmp_path / "model")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert merged.config.tie_word_embeddings == stays_tied
    for loaded in (merged, peft.PeftModel.from_pretrained(base, tmp_path / "model/adapter")):
        assert_close(log_probs_of(loaded, ROLLOUTS[0]), log_probs_of(model, ROLLOUTS[0]))


@pytest.mark.parametrize("settings", [{"bias": "all"}, {"layer_replication": [[0, 2], [1, 2]]}])
def test_a_saved_adapter_that_changes_the_base_model_is_refused(tmp_path, settings):
    save_with_peft(tmp_path, new_model(attention_bias=True), target_modules=["q_proj"], **settings)
    with pytest.raises(ConfigError, match="changes the base model itself"):
        trainer_of(new_model(attention_bias=True), lora=LoraConfig(start_from=str(tmp_path)))


_ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 32}
_NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1, "chunk_size": 8}
_HYBRIDS = {
    "falcon_h1": {},
    "granitemoehybrid": {},
    "mamba": {},
    "falcon_mamba": {"state_size": 4},
    "nemotron_h": _ATTENTION | _NEMOTRON | {"head_dim": 8, "layers_block_type": ["mamba", "attention"]},
    "jamba": _ATTENTION | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
}


@pytest.mark.parametrize("kind", _HYBRIDS)
def test_each_layer_that_is_adapted_by_default_in_a_state_space_model_is_trained(kind):
    trainer = trainer_of(
        model := new_model(kind, **_HYBRIDS[kind]), lora=LoraConfig(rank=2), optimizer=OptimizerConfig()
    )
    trainer.update(Role.ACTOR, ROLLOUTS[:1])
    moved = {name: bool(weight.any()) for name, weight in model.named_parameters() if ".lora_B." in name}
    assert any(".in_proj." in name for name in moved)
    assert [name for name in moved if not moved[name]] == []
    assert ("dt_proj" if kind == "jamba" else "out_proj") in trainer.describe_adapter().partition("not adapted")[2]


def test_an_adapter_that_the_model_goes_around_is_refused_and_a_checkpoint_that_has_one_loads(tmp_path):
    def jamba(*modules):
        return trainer_of(new_model("jamba", **_HYBRIDS["jamba"]), lora=LoraConfig(rank=2, modules=modules))

    with pytest.raises(ConfigError, match=r"reads the weight of model\.layers\.0\.mamba\.dt_proj directly"):
        jamba("in_proj", "dt_proj").update(Role.ACTOR, ROLLOUTS)
    jamba("in_proj", "dt_proj").save_checkpoint(tmp_path / "saved", {"step": 0})
    assert jamba("in_proj").load_checkpoint(tmp_path / "saved") == {"step": 0}


@pytest.mark.parametrize(
    ("settings", "model", "message"),
    [
        ({"experts": True}, {}, "no stacked experts"),
        ({"tokens": (50,)}, {}, "ids are 0 to 49"),
        ({"start_from": "."}, {}, "has no adapter_config.json"),
        ({"start_from": "saved", "rank": 4}, {}, "lora.rank is set"),
        ({"start_from": "saved"}, {"hidden_size": 32}, "made for another model"),
        ({"start_from": "saved"}, {"num_hidden_layers": 1}, "made for another model"),
    ],
)
def test_lora_settings_that_do_not_fit_are_refused(tmp_path, monkeypatch, settings, model, message):
    monkeypatch.chdir(tmp_path)
    trainer_of(fresh(), lora=LoraConfig(rank=2)).save_model("saved")
    with pytest.raises(DatastreamError, match=message):
        trainer_of(new_model(**model), lora=LoraConfig(**settings))
