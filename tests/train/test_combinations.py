"""Every way to set a trainer up, on one pair of processes."""

import dataclasses
import functools
import itertools
from typing import NamedTuple
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.fsdp._fully_shard import _fsdp_param_group

from datastream.errors import ConfigError
from datastream.losses import gae
from datastream.train import (
    CheckpointingConfig,
    LoraConfig,
    LossConfig,
    OptimizerConfig,
    PrecisionConfig,
    Role,
    TrainConfig,
    Trainer,
)
from datastream.train.modules import sharding
from datastream.train.modules.models import load_model
from tests.oracle import assert_close, gradient
from tests.ranks import run_on_ranks
from tests.train.plain import (
    MEASURING,
    ROLLOUTS,
    fresh,
    log_probs_of,
    measured,
    other_model,
    plain_step_loss,
    trainer_of,
    weights_of,
    without,
)
from tests.train.test_adapters import save_with_peft

PRECISIONS = {
    "float32": PrecisionConfig(autocast=False),
    "bfloat16": PrecisionConfig(autocast=True, cast_weights=True),
    "bfloat16 MLPs": PrecisionConfig(apply_to=[1]),
}
SAMPLES = [without(sample, "ref_log_probs") for sample in ROLLOUTS[:7]]
MAX_TOKENS = 20  # two micro-batches on each rank


class Setup(NamedTuple):
    strategy: str
    precision: str
    lora: bool
    reference: str | None
    critic: bool
    recomputes: bool
    compiles: bool = False


SETUPS = [
    Setup(*choices)
    for choices in itertools.product(
        ("ddp", "fsdp"), PRECISIONS, (False, True), (None, "another", "its own"), (False, True), (False, True)
    )
]
SETUPS += [
    Setup("fsdp", "bfloat16", True, "its own", False, True, compiles=True),
    Setup("ddp", "bfloat16 MLPs", False, "another", True, True, compiles=True),
]


def loss_of(reference):
    return LossConfig(name="importance_sampling", kl_coef=0.3 if reference else 0)


def with_returns():
    rewarded = [dataclasses.replace(sample, reward=1.0, advantages=None, rollout_id=None) for sample in SAMPLES]
    return gae(rewarded, [torch.zeros(sample.response_length) for sample in rewarded])


def one_step(setup, adapter):
    """Return the gradients of the actor and the critic, or the refusal."""
    actor, critic = fresh(), fresh()
    others = {Role.REFERENCE: {"another": other_model(), "its own": actor}.get(setup.reference)}
    others[Role.CRITIC] = critic if setup.critic else None
    config = TrainConfig(
        strategy=setup.strategy,
        precision=PRECISIONS[setup.precision],
        lora=LoraConfig(start_from=str(adapter)) if setup.lora else None,
        activation_checkpointing=CheckpointingConfig(apply_to="all" if setup.recomputes else ()),
        compile=setup.compiles,
        loss=loss_of(setup.reference),
        optimizer=MEASURING,
        max_tokens=MAX_TOKENS,
    )
    try:
        trainer = Trainer({Role.ACTOR: actor} | {role: model for role, model in others.items() if model}, config)
        actual = measured(trainer, actor, SAMPLES)[1]
    except ConfigError as error:
        return str(error)
    is_trained = torch.cat([torch.full((weight.numel(),), weight.requires_grad) for weight in actor.parameters()])
    return actual[is_trained], trainer.update(Role.CRITIC, with_returns())["grad_norm"] if setup.critic else None


def reductions_in_a_step():
    """Return FSDP's count of reductions and the gradient, after a step that failed in its last micro-batch."""
    calls = []

    def failing_once(log_probs, batch):
        calls.append(None)
        if len(calls) == 2:
            raise InterruptedError
        return -log_probs

    model = fresh()
    config = TrainConfig(strategy="fsdp", optimizer=MEASURING, max_tokens=MAX_TOKENS, precision=PRECISIONS["bfloat16"])
    trainer = Trainer({Role.ACTOR: model}, config, loss=failing_once)
    with pytest.raises(InterruptedError):
        trainer.update(Role.ACTOR, SAMPLES)
    with mock.patch.object(_fsdp_param_group, "foreach_reduce", wraps=_fsdp_param_group.foreach_reduce) as reduce:
        actual = measured(trainer, model, SAMPLES)[1]
    return reduce.call_count, actual


def trained_against_itself(folder, strategy, start_from, steps, resume_from=None):
    """Return the losses of an adapter whose reference is its own model, and the merged weights."""
    model = fresh()
    lora = LoraConfig(start_from=start_from) if start_from else LoraConfig(rank=1, tokens=(3,))
    optimizer = OptimizerConfig(lr=0.01, eps=1e-3)
    config = TrainConfig(strategy=strategy, lora=lora, loss=loss_of(True), optimizer=optimizer, max_tokens=MAX_TOKENS)
    trainer = Trainer({Role.ACTOR: model, Role.REFERENCE: model}, config)
    if resume_from:
        trainer.load_checkpoint(resume_from)
    kls = [trainer.update(Role.ACTOR, SAMPLES)["kl"] for _ in range(steps)]
    trainer.save_checkpoint(folder / "checkpoint")
    trainer.save_model(folder / "model")
    return kls, weights_of(load_model(str(folder / "model")))


def a_failed_save(folder):
    model = fresh()
    model.model.embed_tokens.weight.data[0, 0] = 1e5
    trainer = trainer_of(model, strategy="fsdp", save_dtype="float16")
    with pytest.raises(ConfigError, match="beyond the range of float16"):
        trainer.save_model(folder / "too large")
    dist.barrier()
    return [path.name for path in folder.glob("too large*")]


def scenarios(folder):
    graphs = []
    counting = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or make_boxed_func(graph))
    with torch.compiler.set_stance(force_backend=counting):  # traced as for Inductor, whose own compiling takes long
        results = {setup: one_step(setup, folder / "adapter") for setup in SETUPS}
    assert graphs
    results["deferred"] = reductions_in_a_step()
    with mock.patch.object(sharding, "_SMALL_GRADIENT_BYTES", 0):
        results["not deferred"] = reductions_in_a_step()
    for name, start_from in (("new", None), ("saved", str(folder / "adapter"))):
        trained_against_itself(folder / name / "first", "fsdp", start_from, 1)
        first = folder / name / "first/checkpoint"
        results[name] = trained_against_itself(folder / name / "second", "fsdp", start_from, 2, first)
    return results | {"failed save": a_failed_save(folder)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("combinations")
    save_with_peft(folder / "adapter", fresh(), target_modules=["q_proj", "up_proj"], lora_alpha=1)
    return folder


@pytest.fixture(scope="module")
def on_two_ranks(folder):
    return run_on_ranks(scenarios, 2, folder)


@functools.cache
def plain_gradient(adapter, reference):
    model = fresh() if adapter is None else peft.PeftModel.from_pretrained(fresh(), adapter, is_trainable=True)
    frozen = other_model() if reference == "another" else model
    scored = [
        dataclasses.replace(s, ref_log_probs=log_probs_of(frozen, s).detach()[len(s.tokens) - s.response_length :])
        for s in SAMPLES
    ]
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return gradient(plain_step_loss(model, scored, loss_of(reference)), trained)


@pytest.mark.slow
def test_each_combination_has_the_plain_gradient_or_is_refused_before_its_first_step(folder, on_two_ranks):
    critic_alone = one_step(Setup("ddp", "float32", False, None, True, False), None)[1]
    for results, setup in itertools.product(on_two_ranks, SETUPS):
        if setup.reference == "its own" and not setup.lora:
            assert "Give it a copy" in results[setup], setup
            continue
        assert not isinstance(results[setup], str), (setup, results[setup])
        (actual, of_critic), tolerance = results[setup], 1e-5 if setup.precision == "float32" else 0.1
        plain = plain_gradient(folder / "adapter" if setup.lora else None, setup.reference)
        assert (actual - plain).norm() <= tolerance * plain.norm(), setup
        assert of_critic == (pytest.approx(critic_alone, rel=tolerance) if setup.critic else None), setup


@pytest.mark.slow
def test_fsdp_reduces_once_in_a_step_where_the_gradient_fits_and_keeps_nothing_of_a_failed_step(on_two_ranks):
    """This is also the test of the private names in `DeferredReduction.discard`."""
    model = fresh()
    plain = gradient(plain_step_loss(model, SAMPLES, LossConfig()), model.parameters())
    for name, reductions in (("deferred", 3), ("not deferred", 6)):  # of two layers and the root
        assert on_two_ranks[0][name][0] == reductions
        assert_close(on_two_ranks[0][name][1], plain, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["new", "saved"])
def test_a_sharded_adapter_is_its_own_reference_and_resumes_on_any_ranks(folder, on_two_ranks, name):
    start_from = str(folder / "adapter") if name == "saved" else None
    kls, weights = trained_against_itself(folder / name / "unbroken", "ddp", start_from, 3)
    alone = trained_against_itself(folder / name / "alone", "ddp", start_from, 2, folder / name / "first/checkpoint")
    assert kls[0] == 0 < kls[1]
    for resumed_kls, resumed in (alone, on_two_ranks[0][name]):
        assert resumed_kls == pytest.approx(kls[1:], rel=1e-3)
        assert_close(resumed, weights)


@pytest.mark.slow
def test_a_save_that_fails_on_the_first_rank_fails_on_all_and_leaves_nothing(on_two_ranks):
    assert [results["failed save"] for results in on_two_ranks] == [[], []]


@pytest.mark.parametrize(("peak_gb", "fits"), [(20, True), (30, False)])
def test_a_large_gradient_waits_only_if_the_first_micro_batch_leaves_room_on_the_gpu(peak_gb, fits):
    layer = torch.nn.Linear(80_000, 100_000, device="meta")  # 32 GB of gradients, and 8 of moments on each of 8 ranks
    layer.forward, layer.set_requires_gradient_sync = mock.Mock(), mock.Mock()
    ranks = mock.Mock(size=8, gather=lambda value: [value])
    reduction = sharding.DeferredReduction([layer], torch.device("cuda", 0), ranks)
    card = {
        "mem_get_info": lambda _: (45e9, 85e9),
        "memory_reserved": lambda _: 35e9,
        "max_memory_allocated": lambda _: peak_gb * 1e9,
    }
    waits = []
    for _ in range(2):
        with mock.patch.multiple(torch.cuda, **card), reduction.deferred():
            layer(None)
            waits.append(layer.set_requires_gradient_sync.call_args == mock.call(False, recurse=False))
    assert waits == [False, fits]
