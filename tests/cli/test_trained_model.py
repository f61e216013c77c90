"""What `datastream train` leaves is ready to use."""

import json
import math
import time
from pathlib import Path

import msgspec
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from datastream import DataStream, Sample, Samples, open_dataset, write_dataset
from datastream.convert import convert_dataset
from datastream.errors import ConfigError, DatastreamWarning
from datastream.sample.origin import Origin
from datastream.train import LoraConfig, LossConfig, OptimizerConfig, Role, Trainer, latest_weights
from datastream.train.modules.models import load_model
from datastream.train.saving.chat import stop_tokens, with_template_of
from tests import vision
from tests.cli.test_train import assert_ok, assert_refused, metrics_of
from tests.convert.helpers import byte_tokenizer, real_template
from tests.model.test_as_sampled import MASKS, ROUTING, as_sampled, model_of
from tests.models import new_model
from tests.oracle import assert_close, plain_loss
from tests.train.plain import ROLLOUTS, fresh, log_probs_of, other_model, trainer_of, weights_of, without

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role[0] }}{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>a{% endif %}"
)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dataset("rollouts", [without(sample, "advantages") for sample in ROLLOUTS])


@pytest.fixture
def base(run):
    """A model that has no chat template, and chats that were converted with one."""
    (tokenizer := byte_tokenizer(TEMPLATE)).chat_template = None
    tokenizer.save_pretrained("base")
    new_model(vocabulary=len(tokenizer), hidden_size=32, eos_token_id=0).save_pretrained("base")
    Path("chat.jinja").write_text(TEMPLATE)
    Path("chats.jsonl").write_text(json.dumps({"messages": CHAT}))
    assert_ok(run("convert", "chats.jsonl", "--tokenizer", "base", "--chat-template", "chat.jinja", "--out", "chats"))
    return tokenizer


@pytest.mark.parametrize("options", [[], ["--lora-rank", 8, "--lora-token", "<|end|>"]], ids=["whole", "lora"])
def test_a_base_model_that_is_trained_on_chats_answers_and_stops(run, base, options):
    assert_ok(run("train", "chats", "--model", "base", "--out", "run", "--steps", 30, "--lr", 0.02, *options))
    tokenizer, model = AutoTokenizer.from_pretrained("run/model"), AutoModelForCausalLM.from_pretrained("run/model")
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt)[0]) == "<|start|>uHi<|end|><|start|>aYo<|end|>"
    assert model.generation_config.eos_token_id == [base.convert_tokens_to_ids("<|end|>"), 0]


def test_the_saved_tokenizer_prints_the_end_token_that_the_data_has(run, base):
    chatty = byte_tokenizer(TEMPLATE)
    chatty.chat_template, chatty.eos_token = TEMPLATE.replace("<|end|>", "{{ eos_token }}"), "<|end|>"
    chatty.save_pretrained("chatty")
    assert_ok(run("convert", "chats.jsonl", "--tokenizer", "chatty", "--out", "other"))
    saved = with_template_of(data := open_dataset("other"), base)
    assert saved.apply_chat_template(CHAT)["input_ids"] == data[0].tokens.tolist()
    assert (base.chat_template, base.eos_token) == (None, "</s>")


@pytest.mark.parametrize("start", ["", "\n", "  {% if true %}{% endif %}"])
def test_the_saved_template_has_the_variables_that_the_data_was_converted_with(run, base, start):
    variables = {"enable_thinking": False, "style": {"note": 'It\'s "%}" }}\n\\é', "level": None}}
    printed = "{{ style.note if style }}{% if enable_thinking is not false %}Think.{% endif %}"
    options = {"tokenizer": "base", "chat_template": start + printed + TEMPLATE, "template_variables": variables}
    convert_dataset([{"messages": CHAT}], "other", workers=1, **options)
    data = open_dataset("other")
    trainer_of(load_model("base")).save_model("model", tokenizer=base, data=data)
    saved = AutoTokenizer.from_pretrained("model")
    assert saved.apply_chat_template(CHAT)["input_ids"] == data[0].tokens.tolist()
    assert "Think." in saved.apply_chat_template(CHAT, tokenize=False, enable_thinking=True)


def test_a_dataset_that_has_only_its_templates_hash_gets_the_template_or_is_refused(base):
    byte_tokenizer(TEMPLATE).save_pretrained("chatty")
    data = open_dataset("chats")
    hashes = msgspec.structs.astuple(data.origin)[1:3]
    assert (
        with_template_of(write_dataset("a", data[:], origin=Origin("chatty", *hashes)), base).chat_template == TEMPLATE
    )
    unknown = write_dataset("b", data[:], origin=Origin("base", *hashes))
    with pytest.raises(ConfigError, match=r"does not record it.*allow_changes"):
        with_template_of(unknown, base)
    with pytest.warns(DatastreamWarning, match="does not record it"):
        assert with_template_of(unknown, base, allow_changes=True) is base


def test_a_template_that_ends_an_answer_with_plain_text_is_refused(run, base):
    Path("chat.jinja").write_text(TEMPLATE.replace("<|end|>", " END"))
    assert_ok(run("convert", "chats.jsonl", "--tokenizer", "base", "--chat-template", "chat.jinja", "--out", "other"))
    status, _, error = run("train", "other", "--model", "base", "--out", "run")
    assert (status, "would not stop by itself" in " ".join(error.split())) == (1, True)
    assert not Path("run").exists()
    with pytest.warns(DatastreamWarning, match="would not stop by itself"):
        with_template_of(open_dataset("other"), base, allow_changes=True)


def test_a_real_template_stops_where_its_answers_end():
    tokenizer = real_template("llama3")
    assert tokenizer.convert_ids_to_tokens(stop_tokens(tokenizer)) == ["<|eot_id|>"]


@pytest.mark.parametrize("options", [[], ["--lora-rank", 2, "--bf16"]], ids=["whole", "lora"])
def test_save_dtype_applies_to_the_model_and_to_published_weights(run, options):
    fresh().save_pretrained("model")
    options = ["--model", "model", "--lr", 0.01, "--publish-every", 1, *options]
    assert_ok(run("train", "rollouts", "--out", "run", "--save-dtype", "bfloat16", *options))
    assert_ok(run("train", "rollouts", "--out", "full", *options))
    for out, dtype in (("run", torch.bfloat16), ("full", torch.float32)):
        files = [*Path(out, "model").rglob("*.safetensors"), *latest_weights(f"{out}/weights")[1].glob("*.safetensors")]
        assert {weight.dtype for path in files for weight in load_file(path).values()} == {dtype}
        assert AutoModelForCausalLM.from_pretrained(f"{out}/model").dtype == dtype
    assert_close(weights_of(load_model("run/model")), weights_of(load_model("full/model")), 1e-2)


@pytest.fixture
def pairs():
    """Two pairs, and the folders `a` and `b` with a model each."""
    fresh().save_pretrained("a")
    other_model().save_pretrained("b")
    samples = [Sample([1, 2, 3 + r, g], 2, reward=r, group_id=str(g)) for g in (5, 6) for r in (1, 0)]
    return write_dataset("pairs", samples)


def dpo_trainer(model, **settings):
    return trainer_of(model, loss=LossConfig(name="dpo"), optimizer=OptimizerConfig(lr=0.01), **settings)


def test_stored_log_probs_are_the_reference_only_of_their_own_model(run, pairs):
    assert_ok(run("score", "pairs", "--model", "a", "--out", "scored", "--channel", "ref_log_probs"))
    scored, refused = open_dataset("scored"), r"are those of .*/a, which is not the model that this run starts from"
    for step in (scored, list(scored), DataStream(scored, 2, keep_groups=True)[0]):
        with pytest.raises(ConfigError, match=refused):
            dpo_trainer(model := other_model()).update(Role.ACTOR, step)
        assert weights_of(model).equal(weights_of(other_model()))
    with pytest.raises(ConfigError, match="which is not b"):
        dpo_trainer(fresh(), reference="b").measure([scored])
    assert dpo_trainer(other_model(), reference="a").update(Role.ACTOR, scored)["margin"] != 0
    for lora in (LoraConfig(rank=2), None):
        trainer = dpo_trainer(fresh(), lora=lora)
        assert trainer.update(Role.ACTOR, scored)["loss"] == pytest.approx(math.log(2))
    trainer.save_checkpoint("saved")
    (resumed := dpo_trainer(other_model())).load_checkpoint("saved")
    assert resumed.update(Role.ACTOR, scored)["loss"] == trainer.update(Role.ACTOR, scored)["loss"]


def test_a_run_from_a_saved_adapter_has_that_adapter_in_its_reference_whether_stored_or_live(run, pairs):
    assert_ok(run("train", "rollouts", "--model", "a", "--out", "sft", "--lora-rank", 2, "--lr", 0.1))
    for model, out in (("a", "by_base"), ("sft/model", "by_merged")):
        assert_ok(run("score", "pairs", "--model", model, "--out", out, "--channel", "ref_log_probs"))
    options = ["--model", "a", "--lora-from", "sft", "--loss", "dpo"]
    assert_refused(run("train", "by_base", *options, "--out", "refused"), "are those of")
    for data in ("pairs", "by_merged"):
        assert_ok(run("train", data, *options, "--out", f"{data}_run"))
        first = json.loads(Path(f"{data}_run/metrics.jsonl").read_text().splitlines()[0])
        assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_only_the_policy_uses_sampling_masks_and_routing(run):
    samples, model = as_sampled(), model_of("mixtral")
    plain = torch.cat([log_probs_of(model, sample)[-sample.response_length :] for sample in samples]).detach()
    trainer = Trainer({role: model_of("mixtral") for role in Role})
    of_actor, of_reference = (torch.cat(trainer.per_token_logps(r, samples)) for r in (Role.ACTOR, Role.REFERENCE))
    assert_close(of_reference, plain)
    assert not of_actor.allclose(plain, atol=0.1)
    assert len(trainer.per_token_values(samples)) == len(samples)
    model.save_pretrained("model")
    write_dataset("sampled", Samples([without(sample, "old_log_probs") for sample in samples], [MASKS, ROUTING]))
    for channel, expected in (("teacher_log_probs", plain), ("old_log_probs", of_actor)):
        assert_ok(run("score", "sampled", "--model", "model", "--out", channel, "--channel", channel))
        assert_close(torch.cat([torch.tensor(getattr(sample, channel)) for sample in open_dataset(channel)]), expected)


def test_a_weight_that_float16_cannot_hold_is_refused():
    trainer = trainer_of(model := fresh(), save_dtype="float16")
    model.lm_head.weight.data[0, 0] = 1e5
    with pytest.raises(ValueError, match=r"lm_head.weight has values beyond the range of float16"):
        trainer.save_model("model")
    assert not Path("model").exists()


_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
_PIXTRAL = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "head_dim": 4}
_MULTIMODAL = {
    "qwen3_5": ("qwen3_5_text", _QWEN_VISION),
    "qwen3_vl": ("qwen3", _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "mistral3": ("llama", _PIXTRAL),
}


def save_multimodal(kind):
    text, vision = new_model(_MULTIMODAL[kind][0]).config.to_dict(), dict(_MULTIMODAL[kind][1])
    if kind == "qwen3_vl":
        del text["model_type"]
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision, tie_word_embeddings=False)
    AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained("model")
    Path("model/preprocessor_config.json").write_text('{"patch_size": 16}')


@pytest.mark.parametrize(("kind", "options"), [*((kind, []) for kind in _MULTIMODAL), ("qwen3_5", ["--lora-rank", 2])])
def test_a_multimodal_model_that_is_trained_on_text_keeps_its_class_vision_and_processor(run, kind, options):
    save_multimodal(kind)
    assert_ok(run("train", "rollouts", "--model", "model", "--out", "run", "--batch-size", 9, "--lr", 0.01, *options))
    before, after = (
        AutoModelForImageTextToText.from_pretrained(p, dtype=torch.float32) for p in ("model", "run/model")
    )
    assert metrics_of()[0]["loss"] == pytest.approx(plain_loss(before, ROLLOUTS, range(9)).item(), rel=1e-5)
    assert after.config.architectures == before.config.architectures
    assert load_file("run/model/model.safetensors").keys() == load_file("model/model.safetensors").keys()
    changed = [name for name, weight in before.named_parameters() if not weight.equal(after.get_parameter(name))]
    assert changed
    assert all("language_model" in name or "lm_head" in name for name in changed)
    assert Path("run/model/preprocessor_config.json").read_text() == '{"patch_size": 16}'


@pytest.mark.parametrize("lora", [None, LoraConfig(rank=2)], ids=["whole", "lora"])
def test_what_was_saved_of_the_language_model_alone_loads_into_the_multimodal_one(lora):
    """Release 0.1 loaded such a checkpoint with AutoModelForCausalLM."""
    save_multimodal("qwen3_5")
    alone, whole = AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32), load_model("model")
    released, now = (trainer_of(model, lora=lora, optimizer=OptimizerConfig(lr=0.01)) for model in (alone, whole))
    released.update(Role.ACTOR, ROLLOUTS)
    released.save_checkpoint("saved")
    now.load_checkpoint("saved")
    for trainer in (released, now):
        trainer.update(Role.ACTOR, ROLLOUTS)
    assert_close(log_probs_of(whole, ROLLOUTS[0]), log_probs_of(alone, ROLLOUTS[0]))
    if lora:
        released.save_model("result")
        trainer_of(again := load_model("model"), lora=LoraConfig(start_from="result/adapter"))
        assert_close(log_probs_of(again, ROLLOUTS[0]), log_probs_of(alone, ROLLOUTS[0]))


def test_the_saved_processor_has_the_size_of_the_images_that_were_trained_on():
    (model := vision.vision_model("qwen2_5_vl")).save_pretrained("model")
    Path("model/preprocessor_config.json").write_text('{"size": {"shortest_edge": 1, "longest_edge": 2}}')
    model.name_or_path, (samples, _) = "model", vision.conversations("qwen2_5_vl")
    trainer = trainer_of(model)
    trainer.update(Role.ACTOR, samples)
    trainer.publish("weights")
    saved = json.loads(Path("weights/000001/preprocessor_config.json").read_text())
    assert saved["size"] == samples.image_processor.pixels["size"]


def test_a_run_evaluates_first_warms_up_by_share_and_logs_to_wandb(run, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(Path.cwd()))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    fresh().save_pretrained("model")
    command = ["train", "rollouts", "--model", "model", "--out", "run", "--lr", 0.03, "--eval-on-start"]
    assert_refused(run(*command), "eval_on_start is set")
    command += ["--eval-data", "rollouts", "--warmup-ratio", 0.4, "--steps", 5, "--save-every", 5]
    try:
        assert_ok(result := run(*command, "--activation-checkpointing", "--wandb", "trials"))
        time.sleep(1)  # wandb names a log by the second in which it starts
        assert_ok(run(*command, "--wandb", "trials", "--resume"))
    finally:
        wandb.teardown()
    assert "activation checkpointing: 2 of 2 layers" in result[2]
    first, second, third, *_ = metrics = metrics_of()
    assert first["initial_eval_loss"] == pytest.approx(plain_loss(fresh(), ROLLOUTS, range(9)).item(), rel=1e-5)
    assert "initial_eval_loss" not in second
    assert [line["lr"] for line in (first, second, third)] == pytest.approx([0.01, 0.02, 0.03])
    logs = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {path.name for path in logs} == {f"run-{json.loads(Path('run/run.json').read_text())['run_id']}.wandb"}
    written = b"".join(path.read_bytes() for path in logs)
    assert all(repr(line["loss"]).encode() in written for line in metrics)
