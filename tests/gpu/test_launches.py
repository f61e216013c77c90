"""The CUDA paths on a fake GPU: its operators check their arguments, and the host never waits within a micro-batch."""

import dataclasses
from unittest import mock

import pytest
import torch

from datastream import DataStream, LogProbModel, step_backward
from datastream.model.looped import LoopedConfig, LoopedLM
from datastream.train import LossConfig
from tests.models import new_model
from tests.strategies import VOCABULARY
from tests.trees import groups_behind_a_prompt
from tools.bench import launches
from tools.bench.fake_gpu import DEVICE, fake_gpu, move_to_gpu

SAMPLES = groups_behind_a_prompt(prompt=20)
VARLEN, EFFICIENT = "_varlen_attn_backward", "_scaled_dot_product_efficient_attention_backward"


def scorer_of(kind):
    if kind == "looped":
        return LogProbModel(LoopedLM(LoopedConfig(VOCABULARY, 16, num_attention_heads=2, core_layers=1, loops=2)))
    return LogProbModel(new_model(kind, num_hidden_layers=2 if kind in ("lfm2", "gemma3_text") else 1))


def on_gpu(gpu, scorer, layout, run):
    """Return the names of a micro-batch's kernels."""
    move_to_gpu(scorer)
    batch = DataStream(SAMPLES, len(SAMPLES), layout=layout)[0].to(DEVICE)
    gpu.clear()
    run(scorer, batch)
    return {kernel.name for kernel in gpu.kernels}


@pytest.mark.parametrize(
    ("kind", "layout", "kernels"),
    [
        ("qwen3", "packed", {VARLEN}),
        ("qwen3", "tree", {VARLEN}),
        ("gemma3_text", "tree", {VARLEN, EFFICIENT}),
        ("gemma2", "tree", set()),
        ("lfm2", "tree", {VARLEN}),
        ("looped", "packed", {VARLEN}),
    ],
)
def test_the_host_never_waits_within_a_micro_batch(kind, layout, kernels):
    scorer = scorer_of(kind)
    with fake_gpu() as gpu:
        launched = on_gpu(gpu, scorer, layout, launches.micro_batch)
    assert gpu.waits == []
    assert launched & {VARLEN, EFFICIENT} == kernels


def test_float32_takes_the_efficient_kernel_and_entropy_and_other_ids_need_no_wait():
    def run(scorer, batch):
        for ids in (3, batch["input_ids"][..., None]):
            scores = scorer(batch, 0.7, entropy=True, ids=ids)
            (scores.entropy.sum() + scores.id_log_probs.sum()).backward()

    scorer = scorer_of("qwen3")
    with fake_gpu() as gpu:
        launched = on_gpu(gpu, scorer, "tree", run)
    assert gpu.waits == []
    assert {name for name in launched if "attention" in name} == {EFFICIENT, EFFICIENT.removesuffix("_backward")}


@pytest.mark.parametrize("name", ["cross_entropy", "ppo", "gspo", "cispo", "dpo", "kto"])
def test_a_step_waits_no_more_often_for_more_micro_batches(name):
    """It checks the tokens before the first, and reads the loss after the last."""
    samples = [
        dataclasses.replace(sample, reward=float(n % 2), group_id=str(n // 2)) for n, sample in enumerate(SAMPLES)
    ]
    if name in ("cross_entropy", "dpo", "kto"):
        samples = [dataclasses.replace(sample, advantages=None, old_log_probs=None) for sample in samples]
    model, waits = new_model("gpt2", num_hidden_layers=1), []
    scorer, reference = LogProbModel(model), None
    if name in ("dpo", "kto"):
        reference = scorer
    with fake_gpu() as gpu, mock.patch("datastream.model.step._random_state", return_value={}):
        move_to_gpu(scorer)
        for max_tokens in (256, 64):
            step = DataStream(samples, 3, layout="packed", keep_groups=True, shuffle=False).steps(max_tokens)[0]
            gpu.clear()
            step_backward(scorer, step, LossConfig(name=name), reference=reference)
            waits.append(list(gpu.waits))
    assert waits[0] == waits[1]
    assert len(waits[0]) <= 2


@pytest.mark.parametrize(
    "wait",
    [
        lambda values: values.sum().item(),
        lambda values: values.tolist(),
        lambda values: values.cpu(),
        lambda values: values[torch.tensor([0])],
        lambda values: torch.tensor([1], device=values.device),
        lambda values: torch.ones(2).to(values.device, non_blocking=True),
    ],
)
def test_each_way_to_wait_is_noticed(wait):
    with fake_gpu() as gpu:
        wait(torch.ones(3, device=DEVICE))
    (found,) = gpu.waits
    assert "test_launches.py" in found


def test_a_model_that_runs_its_own_attention_does_not_get_cudnns():
    scorer = LogProbModel(new_model(num_hidden_layers=1, attention="eager"), "serial")
    assert torch.backends.cuda.cudnn_sdp_enabled()
    with fake_gpu() as gpu:
        on_gpu(gpu, scorer, "packed", launches.micro_batch)
        assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_the_head_of_a_real_model_launches_fewer_than_150_kernels():
    config = launches.config_of("Qwen3-1.7B")
    config.num_hidden_layers, config.layer_types = 1, config.layer_types[:1]
    _, kernels, waits, _ = next(launches.counted(config))
    assert 0 < sum(kernel.region in ("head", "chunk") for kernel in kernels) < 150
    assert waits == []
