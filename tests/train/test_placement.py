"""How weights are loaded, cast, sent and held."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig

from datastream.errors import ConfigError, NotFoundError, TrainingError
from datastream.train import CheckpointingConfig, LoraConfig, OptimizerConfig, PrecisionConfig, Role, TrainConfig
from datastream.train.modules.models import (
    checked_device,
    empty_model,
    load_model,
    map_model,
    tokenizer_of,
    uses_bfloat16,
)
from datastream.train.run.loop import process_group
from tests.models import new_model
from tests.oracle import assert_close, gradient, plain_loss
from tests.ranks import run_on_ranks
from tests.train.plain import ROLLOUTS, fresh, measured, trainer_of, weights_of

CAST, BF16 = PrecisionConfig(autocast=False), PrecisionConfig(autocast=True, cast_weights=True)
KINDS = ("gemma3_text", "mixtral")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Checkpoints in bfloat16, with one weight in float32. Gemma's embedding scale is not a bfloat16 number."""
    folder = tmp_path_factory.mktemp("stored")
    for kind in KINDS:
        new_model(kind, hidden_size=24).bfloat16().save_pretrained(folder / kind)
        weights = load_file(path := folder / kind / "model.safetensors")
        save_file(weights | {"model.norm.weight": torch.linspace(0.9, 1.1, 24)}, path, {"format": "pt"})
    return folder


def plain_gradient(model):
    return gradient(plain_loss(model, ROLLOUTS, range(len(ROLLOUTS))), model.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_a_mapped_model_trains_as_one_loaded_in_float32(stored, kind):
    mapped, loaded = map_model(str(stored / kind)), load_model(str(stored / kind))
    assert mapped.dtype == torch.bfloat16
    trainer = trainer_of(mapped, precision=CAST)
    assert weights_of(mapped).equal(weights_of(loaded))
    assert trainer.backend()[0] == "sdpa-reference"
    assert_close(measured(trainer, mapped, ROLLOUTS)[1], plain_gradient(loaded))


@pytest.mark.parametrize("kind", KINDS)
def test_lora_holds_frozen_matrices_in_bfloat16_which_changes_no_result(stored, kind):
    held, whole = map_model(str(stored / kind)), load_model(str(stored / kind))
    for model, precision in ((held, BF16), (whole, PrecisionConfig(autocast=True, cast_weights=False))):
        trainer = trainer_of(model, precision=precision, lora=LoraConfig(rank=2), optimizer=OptimizerConfig(lr=0.01))
        for _ in range(2):
            trainer.update(Role.ACTOR, ROLLOUTS)
    assert weights_of(held).equal(weights_of(whole))
    for name, weight in held.model.layers.named_parameters():
        is_matrix = weight.ndim > 1 and not weight.requires_grad and ".gate." not in name
        assert weight.dtype == (torch.bfloat16 if is_matrix else torch.float32), name


def test_a_model_in_bfloat16_is_trained_in_float32_by_default():
    halved, widened = fresh().bfloat16(), fresh().bfloat16().float()
    for model in (halved, widened):
        trainer_of(model, optimizer=OptimizerConfig(lr=1e-6)).update(Role.ACTOR, ROLLOUTS)
    assert weights_of(halved).equal(weights_of(widened))
    assert (weights_of(halved) != weights_of(fresh().bfloat16())).float().mean() > 0.9


def test_the_float32_base_of_an_adapter_is_saved_without_rounding(tmp_path):
    trainer_of(fresh(), precision=BF16, lora=LoraConfig(rank=2)).save_model(tmp_path / "model")
    assert weights_of(load_model(str(tmp_path / "model"))).equal(weights_of(fresh()))


@pytest.mark.parametrize(
    ("settings", "device", "major", "expected"),
    [
        ({}, "cuda", 8, True),
        ({}, "cuda", 7, False),
        ({}, "cpu", 8, False),
        ({"autocast": False}, "cuda", 9, False),
        ({"autocast": True}, "cpu", 8, True),
        ({"apply_to": "50%"}, "cuda", 9, False),
    ],
)
def test_bfloat16_is_the_default_on_a_card_that_has_it(settings, device, major, expected):
    card = {"is_available": lambda: True, "current_device": lambda: 0, "device": contextlib.nullcontext}
    with mock.patch.multiple(torch.cuda, get_device_properties=lambda _: mock.Mock(major=major), **card):
        assert uses_bfloat16(PrecisionConfig(**settings), torch.device(device)) == expected


def test_a_checkpoint_that_lacks_weights_is_refused_unless_it_is_only_a_critics_head(tmp_path):
    fresh().model.save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=r"lacks 1 of a LlamaForCausalLM's weights, such as lm_head\.weight"):
        map_model(str(tmp_path))
    assert weights_of(map_model(str(tmp_path), needs_head=False).model).equal(weights_of(fresh().model))


@pytest.mark.parametrize("kind", ["llama", "ctrl", "biogpt", "blenderbot-small"])
def test_a_folder_without_a_tokenizer_has_none_and_a_damaged_one_is_named(tmp_path, kind):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    assert tokenizer_of(str(tmp_path)) is None
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(NotFoundError, match="has a tokenizer that cannot be loaded"):
        tokenizer_of(str(tmp_path))


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if "grouped_mm" in str(function):
            self.dtypes.add(arguments[1].dtype)
        return function(*arguments, **options or {})


@pytest.mark.parametrize("lora", [None, LoraConfig(experts=True)])
def test_experts_compute_in_bfloat16_under_autocast_and_only_there(lora):
    model = new_model("mixtral")
    model.set_experts_implementation("grouped_mm")
    trainer = trainer_of(model, precision=PrecisionConfig(autocast=True), lora=lora)
    with Products() as training:
        trainer.update(Role.ACTOR, ROLLOUTS)
    with Products() as afterwards:
        model(torch.tensor([[1, 2]]))
    assert (training.dtypes, afterwards.dtypes) == ({torch.bfloat16}, {torch.float32})


def from_the_first_rank(folder):
    results = {}
    for kind, strategy in ((kind, strategy) for kind in KINDS for strategy in ("ddp", "fsdp")):
        model = (empty_model if dist.get_rank() else map_model)(str(folder / kind))
        if dist.get_rank() and strategy == "ddp":  # as the manual shows, with its buffers empty too
            with torch.device("meta"):
                model = type(model)(model.config)
        results[kind, strategy] = measured(trainer_of(model, precision=CAST, strategy=strategy), model, ROLLOUTS)[1]
    return results


def sharded_in_bfloat16(folder):
    model, seen = (empty_model if dist.get_rank() else map_model)(str(folder / "gemma3_text")), set()
    trainer = trainer_of(
        model, precision=BF16, strategy="fsdp", activation_checkpointing=CheckpointingConfig(apply_to=[0])
    )
    model.model.layers[1].mlp.register_forward_hook(lambda mlp, *_: seen.add(mlp.up_proj.weight.dtype))
    return measured(trainer, model, ROLLOUTS)[1], seen


def adapted(folder, kind, precision=CAST, **settings):
    model = (empty_model if dist.is_initialized() and dist.get_rank() else map_model)(str(folder / kind))
    lora = LoraConfig(rank=2, tokens=(3, 7), experts=kind == "mixtral")
    trainer = trainer_of(
        model, precision=precision, lora=lora, optimizer=OptimizerConfig(name="sgd", lr=0.3), **settings
    )
    for _ in range(2):
        trainer.update(Role.ACTOR, ROLLOUTS)
    trainer.save_model(out := folder / f"{kind}-{precision.autocast}-{settings.get('strategy')}")
    return weights_of(load_model(str(out)))


def with_an_idle_weight():
    """Return the weights after steps of which only the first uses one of them, and where the gradients were."""
    model, places = fresh(), []
    model.model.norm.extra = torch.nn.Parameter(torch.ones(16))
    hook = model.model.norm.register_forward_hook(lambda norm, _, states: states * norm.extra)
    trainer = trainer_of(model, optimizer=OptimizerConfig(lr=0.01, eps=1e-4), max_tokens=20)
    model.lm_head.weight.register_post_accumulate_grad_hook(lambda w: places.append(w.grad.untyped_storage()))
    trainer.update(Role.ACTOR, ROLLOUTS)
    hook.remove()
    places.clear()
    with register_optimizer_step_pre_hook(lambda *_: places.append(model.model.norm.weight.grad.untyped_storage())):
        for _ in range(2):
            trainer.update(Role.ACTOR, ROLLOUTS)
    return weights_of(model), len({place.data_ptr() for place in places})


def scenarios(folder):
    lora = {(k, p.autocast): adapted(folder, k, p, strategy="fsdp") for k in KINDS for p in (CAST, BF16)}
    return from_the_first_rank(folder), sharded_in_bfloat16(folder), with_an_idle_weight(), lora


@pytest.fixture(scope="module")
def on_two_ranks(stored):
    return run_on_ranks(scenarios, 2, stored)


@pytest.mark.slow
def test_ranks_that_load_no_weights_have_the_gradient_of_a_plain_loop(stored, on_two_ranks):
    for results, *_ in on_two_ranks:
        for (kind, _), actual in results.items():
            assert_close(actual, plain_gradient(load_model(str(stored / kind))))


@pytest.mark.slow
def test_fsdp_gathers_in_bfloat16_and_keeps_float32_gradients(stored, on_two_ranks):
    actual, seen = on_two_ranks[1][1]
    assert (actual.dtype, seen) == (torch.float32, {torch.bfloat16})
    assert_close(actual, plain_gradient(load_model(str(stored / "gemma3_text"))), 0.1)


@pytest.mark.slow
def test_ddp_keeps_one_copy_of_the_gradients_and_leaves_an_idle_weight_alone(on_two_ranks):
    for _, _, (weights, storages), _ in on_two_ranks:
        assert_close(weights, with_an_idle_weight()[0])
        assert storages == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_sharded_adapter_on_experts_and_tokens_ends_as_on_one_rank(stored, on_two_ranks, kind):
    start = weights_of(load_model(str(stored / kind)))
    change = adapted(stored, kind) - start
    assert_close(on_two_ranks[0][3][kind, False] - start, change, 1e-3)
    assert_close(on_two_ranks[0][3][kind, True] - start, change, 0.3)


def test_a_checkpoint_in_mxfp4_is_dequantized(tmp_path):
    model = new_model("gpt_oss", hidden_size=32)
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path)
    weights = {}
    for name, weight in model.bfloat16().state_dict().items():
        if weight.ndim == 3:  # each half of the byte 0x22 stands for 1, and the scale 125 for 2 ** -2
            shape = (len(weight), weight.shape[2], 1)
            weights[f"{name}_blocks"] = torch.full((*shape, 16), 0x22, dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.full(shape, 125, dtype=torch.uint8)
        else:
            weights[name] = weight
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    trainer = trainer_of(mapped := map_model(str(tmp_path)), precision=CAST)
    assert mapped.model.layers[0].mlp.experts.down_proj.unique().tolist() == [0.25]
    assert_close(measured(trainer, mapped, ROLLOUTS)[1], plain_gradient(mapped), 1e-4)
    trainer.save_model(tmp_path / "saved")
    assert weights_of(load_model(str(tmp_path / "saved"))).equal(weights_of(mapped))


def test_an_empty_model_on_the_first_rank_is_refused(stored):
    with pytest.raises(ConfigError, match="the first rank's model is on the meta device"):
        trainer_of(empty_model(str(stored / "mixtral")))


def test_the_ranks_own_gpu_is_selected_before_anything_is_put_on_one(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    calls = mock.Mock()
    with mock.patch("torch.cuda.set_device", calls.select), mock.patch("torch.empty", calls.allocate):
        assert checked_device("cuda") == (own := torch.device("cuda", 3))
        with (
            mock.patch("datastream.train.trainer.Ranks", side_effect=InterruptedError),
            pytest.raises(InterruptedError),
        ):
            trainer_of(None, device="cuda")
    assert calls.mock_calls == [mock.call.select(own), mock.call.allocate(0, device=own)] * 2


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [(KeyError("mine"), KeyError, "mine"), (torch.OutOfMemoryError("2 GiB"), TrainingError, "out of memory.*2 GiB")],
)
def test_a_rank_that_fails_leaves_with_its_cause_and_waits_for_no_other(error, raised, message):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("datastream.train.run.loop.world", return_value=(1, 2)))
        group = stack.enter_context(
            mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT)
        )
        with pytest.raises(raised, match=message), process_group(TrainConfig(device="cpu")):
            raise error
    assert (group["init_process_group"].call_count, group["destroy_process_group"].call_count) == (1, 0)
