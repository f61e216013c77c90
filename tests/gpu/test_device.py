"""What `make test-gpu` checks against a plain loop in float32 on the CPU. Without a GPU, it runs on the CPU too."""

import copy
import functools

import numpy as np
import pytest
import torch
import torch.distributed as dist

from datastream import DataStream, LogProbModel, Sample
from datastream.model.attention.kernel_trial import kernel_problem
from datastream.train import CheckpointingConfig, LoraConfig, OptimizerConfig, PrecisionConfig, Role
from datastream.train.modules.models import empty_model, map_model
from tests import vision
from tests.model.plain import gradient_of
from tests.models import new_model
from tests.oracle import assert_close, gradient, plain_loss
from tests.ranks import run_on_ranks
from tests.strategies import VOCABULARY
from tests.train.plain import measured, trainer_of, weights_of
from tests.trees import FOREST, groups_behind_a_prompt
from tools.bench import launches

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
# On a GPU, heads of a usual size reach the fused kernels, and samples span several of their blocks.
SIZES = (
    {"hidden_size": 128, "head_dim": 64, "max_position_embeddings": 512, "initializer_range": 0.05} if HAS_GPU else {}
)
SAMPLES = [*FOREST, *groups_behind_a_prompt(prompt=300, seed=1)] if HAS_GPU else FOREST
MAX_TOKENS = 700 if HAS_GPU else 64
KINDS = ("llama", "gemma3_text", "gemma2", "mixtral", "qwen3_5_text", "lfm2", "gpt_oss")
ADAMW = OptimizerConfig(lr=1e-3, eps=1e-3, max_grad_norm=0)
RECOMPUTED = CheckpointingConfig(apply_to=[0])


def tolerance(autocast):
    return 0.1 if autocast else 1e-4


@pytest.fixture(autouse=True)
def _without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@functools.cache
def model_of(kind):
    # With all experts active, rounding cannot send a token to another.
    every_expert = {"num_local_experts": 2, "num_experts_per_tok": 2} if kind in ("mixtral", "gpt_oss") else {}
    return new_model(kind, **{"initializer_range": 0.1} | SIZES | every_expert)


@functools.cache
def plain(kind):
    return gradient(plain_loss(model_of(kind), SAMPLES, range(len(SAMPLES))), model_of(kind).parameters())


def prepared(model, autocast, **settings):
    precision = PrecisionConfig(autocast=autocast, cast_weights=True)
    return trainer_of(model, device=DEVICE, precision=precision, activation_checkpointing=RECOMPUTED, **settings)


def step_of(trainer, layout):
    return DataStream(SAMPLES, len(SAMPLES), layout=layout, parallel=trainer.parallel).steps(MAX_TOKENS)[0]


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("kind", KINDS if HAS_GPU else ("gemma3_text", "gpt_oss"))
def test_packed_rows_and_trees_have_the_plain_gradient(kind, autocast):
    trainer = prepared(model := copy.deepcopy(model_of(kind)), autocast)
    is_varlen = HAS_GPU and autocast and kind != "gemma2"
    assert trainer.backend()[0] == ("varlen" if is_varlen else "sdpa-reference"), trainer.backend()[1]
    assert "written out" not in trainer.backend()[1]
    for layout in ("packed", "tree"):
        assert_close(measured(trainer, model, step_of(trainer, layout))[1].cpu(), plain(kind), tolerance(autocast))


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("kind", vision.MODELS if HAS_GPU else ("qwen2_5_vl",))
def test_images_have_the_plain_gradient(kind, autocast):
    trainer = prepared(model := vision.vision_model(kind), autocast)
    actual = measured(trainer, model, vision.conversations(kind)[0])[1].cpu()
    assert_close(actual, vision.plain_step(kind)[1], tolerance(autocast))


@pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [("varlen", torch.bfloat16), ("varlen", torch.float16), ("sdpa", torch.bfloat16), ("sdpa", torch.float32)],
)
def test_each_attention_kernel_passes_its_trial(kernel, dtype, head_size):
    assert kernel_problem(kernel, torch.device("cuda", 0), dtype, head_size) is None


@pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "lfm2"])
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_micro_batch_has_the_plain_gradient_and_never_makes_the_host_wait(kind, is_compiled):
    scorer = LogProbModel(copy.deepcopy(model_of(kind)).cuda())
    if is_compiled:
        scorer.compile()
    for layout in ("packed", "tree"):
        batches = DataStream(SAMPLES, len(SAMPLES), layout=layout, device="cuda").steps(MAX_TOKENS)[0]
        for mode in ("default", "error"):  # the first round tries the kernels, and compiles
            torch.cuda.set_sync_debug_mode(mode)
            try:
                for batch in batches:
                    launches.micro_batch(scorer, batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert_close(gradient_of(scorer).cpu(), plain(kind), tolerance(autocast=True))


@pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
def test_a_wide_tree_takes_the_memory_of_a_packed_batch():
    scorer = LogProbModel(new_model(**SIZES | {"hidden_size": 1024, "num_attention_heads": 16}).cuda())
    rng = np.random.default_rng(0)
    prompt = rng.integers(VOCABULARY, size=500).tolist()
    tree = [Sample([*prompt, *rng.integers(VOCABULARY, size=4)], 4) for _ in range(500)]
    packed = [Sample(rng.integers(VOCABULARY, size=500), 250) for _ in range(4)]
    peaks = {}
    for layout, samples in (("packed", packed), ("tree", tree)) * 2:  # the first round makes the gradients
        batch = DataStream(samples, len(samples), layout=layout, device="cuda")[0]
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        launches.micro_batch(scorer, batch)
        peaks[layout] = torch.cuda.max_memory_allocated() - before
    assert peaks["tree"] <= 1.5 * peaks["packed"]


def loaded(folder):
    return (empty_model if dist.get_rank() else map_model)(str(folder / "model"))


def gradients_on_ranks(folder):
    results = []
    for strategy, autocast, cp in (("fsdp", False, 1), ("fsdp", True, dist.get_world_size()), ("ddp", True, 1)):
        trainer = prepared(model := loaded(folder), autocast, strategy=strategy, cp=cp)
        results.append((autocast, measured(trainer, model, step_of(trainer, "tree"))[1].cpu()))
    return results


def trained(folder, steps, start=None, autocast=False, **settings):
    trainer = prepared(model := loaded(folder), autocast, optimizer=ADAMW, strategy="fsdp", **settings)
    if start is not None:
        trainer.load_checkpoint(start)
    for _ in range(steps):
        trainer.update(Role.ACTOR, step_of(trainer, "packed"))
    return trainer, weights_of(model).cpu()


def on_ranks(folder):
    trained(folder, 1)[0].save_checkpoint(folder / "saved")
    trainer, resumed = trained(folder, 2, folder / "saved")
    trainer.save_model(folder / "result")
    adapted = trained(folder, 2, autocast=True, lora=LoraConfig(rank=8))[0]
    adapted.save_model(folder / "merged")
    return gradients_on_ranks(folder), resumed, adapted.evaluate([SAMPLES])


@pytest.fixture(
    scope="module", params=sorted({1, min(torch.cuda.device_count(), 2)}) if HAS_GPU else [2], ids="{} ranks".format
)
def results(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    model_of("llama").save_pretrained(folder / "model")
    return folder, run_on_ranks(on_ranks, request.param, folder, backend="nccl" if HAS_GPU else "gloo")


def test_fsdp_ddp_and_context_ranks_have_the_plain_gradient(results):
    for gradients, *_ in results[1]:
        for autocast, actual in gradients:
            assert_close(actual, plain("llama"), tolerance(autocast))


def test_a_sharded_run_that_is_resumed_and_saved_follows_a_plain_loop(results):
    model = copy.deepcopy(model_of("llama"))
    start, optimizer = weights_of(model), torch.optim.AdamW(model.parameters(), ADAMW.lr, eps=ADAMW.eps, weight_decay=0)
    for _ in range(3):
        optimizer.zero_grad()
        plain_loss(model, SAMPLES, range(len(SAMPLES))).backward()
        optimizer.step()
    folder, ranks = results
    for weights in (*(resumed for _, resumed, _ in ranks), weights_of(map_model(str(folder / "result")))):
        assert_close(weights - start, weights_of(model) - start, 1e-3)


def test_an_adapter_that_is_trained_in_bfloat16_merges_into_a_model_with_its_loss(results):
    folder, ((*_, loss), *_) = results
    before, after = (
        plain_loss(map_model(str(folder / name)), SAMPLES, range(len(SAMPLES))) for name in ("model", "merged")
    )
    assert abs(after - loss) < (before - after) / 2
