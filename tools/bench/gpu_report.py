"""The record that `make test-gpu` leaves: python -m tools.bench.gpu_report FILE.

A random Qwen3 takes SFT steps and GRPO steps beside TRL's trainers, on the same tokens and in turns. The losses are
compared, and the steps are timed. It needs no network, and on a CPU the model is tiny.
"""

import copy
import datetime
import importlib.metadata
import importlib.util
import os
import platform
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import datasets
import numpy as np
import tokenizers
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from datastream import Sample, Samples
from datastream.interop.trl import to_trl
from datastream.train import LossConfig, OptimizerConfig, Role, TrainConfig, Trainer
from datastream.train.modules.models import checked_device, uses_bfloat16

SFT_STEPS, GRPO_STEPS, WARM_UP_STEPS, BATCH_SIZE = 30, 8, 3, 8
TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}
SIZE_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim")


class Workload(NamedTuple):
    name: str
    sizes: tuple[int, ...]
    lr: float
    chat_tokens: int
    prompt_tokens: int
    answer_tokens: int


# A prompt with four worked examples has about 700 tokens.
WORKLOADS = {
    "cuda": Workload("shaped like Qwen3-0.6B", (151_936, 1024, 3072, 28, 16, 128), 2e-5, 400, 700, 120),
    "cpu": Workload("a tiny Qwen3", (512, 32, 64, 2, 8, 8), 3e-3, 20, 35, 8),
}


class StepResult(NamedTuple):
    loss: float
    grad_norm: float
    seconds: float


class Comparison(NamedTuple):
    name: str
    tokens: float
    ours: list[StepResult]
    theirs: list[StepResult]

    def gap(self, measure):
        """Return the largest difference of a measure, as a share of its size if that is over 1."""
        pairs = ((getattr(a, measure), getattr(b, measure)) for a, b in zip(self.ours, self.theirs, strict=True))
        return np.max([abs(own - other) / max(abs(other), 1) for own, other in pairs])

    def row(self):
        seconds = statistics.median(step.seconds for step in self.ours[WARM_UP_STEPS:])
        cells = [self.name, f"{self.ours[0].loss:.4f} to {self.ours[-1].loss:.4f}", f"{self.tokens / seconds:,.0f}"]
        if not self.theirs:
            return [*cells, "", "", ""]
        ratios = [other.seconds / own.seconds for own, other in zip(self.ours, self.theirs, strict=True)]
        speed = statistics.median(ratios[WARM_UP_STEPS:])
        return [*cells, f"{speed:.2f}", f"{self.gap('loss'):.1e}", f"{self.gap('grad_norm'):.1e}"]


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def own_step(trainer, samples):
    start = now()
    metrics = trainer.update(Role.ACTOR, samples)
    return StepResult(metrics["loss"], metrics["grad_norm"], now() - start)


class TakingTurns(transformers.TrainerCallback):
    """Notes each of TRL's steps, and takes datastream's step on the same samples after it."""

    def __init__(self, trainer, steps):
        self._trainer, self._steps = trainer, steps
        self.ours, self.theirs = [], []

    def on_step_begin(self, *unused, **others):
        self._start = now()

    def on_step_end(self, *unused, **others):
        self._seconds = now() - self._start
        self.ours.append(own_step(self._trainer, self._steps[len(self.ours)]))

    def on_log(self, *unused, logs, **others):
        if "loss" in logs:
            self.theirs.append(StepResult(logs["loss"], logs["grad_norm"], self._seconds))


class Contest:
    """One model and its settings, for both trainers. Without TRL only datastream trains."""

    def __init__(self, scratch, has_trl):
        self.device, self.has_trl, self._scratch = checked_device(None), has_trl, scratch
        self.workload = WORKLOADS[self.device.type]
        self.in_bfloat16 = uses_bfloat16(TrainConfig().precision, self.device)
        self.attention = "sdpa"
        if self.in_bfloat16 and transformers.utils.is_flash_attn_2_available():
            self.attention = "flash_attention_2"
        self.backend = None
        self._rng = np.random.default_rng(0)
        sizes = dict(zip(SIZE_KEYS, self.workload.sizes, strict=True))
        torch.manual_seed(0)
        config = transformers.Qwen3Config(**sizes, num_key_value_heads=8, tie_word_embeddings=True)
        self._model = transformers.AutoModelForCausalLM.from_config(config)

    def _text(self, mean_length):
        """Some tokens are far more common than others, so that there is something to learn."""
        length = self._rng.integers(mean_length // 2, mean_length * 3 // 2)
        return (1 + self._rng.zipf(1.3, length) % (self._model.config.vocab_size - 1)).tolist()

    def _trainer(self, loss):
        optimizer = OptimizerConfig(lr=self.workload.lr, schedule="constant")
        config = TrainConfig(loss=LossConfig(name=loss), optimizer=optimizer, device=str(self.device))
        trainer = Trainer({Role.ACTOR: copy.deepcopy(self._model)}, config)
        self.backend = trainer.backend()[0]
        return trainer

    def sft(self):
        chats = [self._text(self.workload.chat_tokens) for _ in range(SFT_STEPS * BATCH_SIZE)]
        samples = [Sample(tokens, len(tokens) * 2 // 3) for tokens in chats]

        def peer(trl, model, settings):
            config = trl.SFTConfig(padding_free=True, max_length=None, train_sampling_strategy="sequential", **settings)
            return trl.SFTTrainer(model, config, train_dataset=to_trl(samples), processing_class=stand_in_tokenizer())

        steps = [Samples(samples[start : start + BATCH_SIZE]) for start in range(0, len(samples), BATCH_SIZE)]
        return self._compared("SFT, padding-free", self._trainer("cross_entropy"), steps, peer)

    def grpo(self):
        """The answers are given, so only the update is timed, and not the generating."""
        trainer = self._trainer("ppo")
        steps = [self._group(trainer) for _ in range(GRPO_STEPS)]

        def peer(trl, model, settings):
            groups = iter([grpo_inputs(step, self.device) for step in steps])
            config = trl.GRPOConfig(num_generations=BATCH_SIZE, loss_type="dapo", beta=0, **settings)
            prompts = datasets.Dataset.from_dict({"prompt": ["unused"] * len(steps)})
            grpo = trl.GRPOTrainer(model, no_reward, config, prompts, processing_class=stand_in_tokenizer())
            grpo._generate_and_score_completions = lambda _: next(groups)
            return grpo

        return self._compared(f"GRPO, {BATCH_SIZE} answers to a 4-shot prompt", trainer, steps, peer)

    def _group(self, trainer):
        prompt, samples = self._text(self.workload.prompt_tokens), []
        for advantage in self._rng.normal(size=BATCH_SIZE):
            answer = self._text(self.workload.answer_tokens)
            samples.append(Sample(prompt + answer, len(answer), advantages=[advantage] * len(answer), group_id="q"))
        return Samples(samples).with_channel("old_log_probs", trainer.per_token_logps(Role.ACTOR, samples))

    def _compared(self, name, trainer, steps, peer):
        tokens = statistics.fmean(sum(len(sample.tokens) for sample in step) for step in steps)
        if not self.has_trl:
            return Comparison(name, tokens, [own_step(trainer, step) for step in steps], [])
        import trl

        model = copy.deepcopy(self._model)
        model.set_attn_implementation(self.attention)
        settings = {
            "output_dir": str(self._scratch),
            "use_cpu": self.device.type == "cpu",
            "bf16": self.in_bfloat16,
            "gradient_checkpointing": False,  # the name that every supported transformers knows
            "per_device_train_batch_size": BATCH_SIZE,
            "max_steps": len(steps),
            "learning_rate": self.workload.lr,
            "lr_scheduler_type": "constant",
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        with mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True):
            theirs = peer(trl, model, settings)
            theirs.remove_callback(transformers.PrinterCallback)
            theirs.add_callback(turns := TakingTurns(trainer, steps))
            theirs.train()
        return Comparison(name, tokens, turns.ours, turns.theirs)


def no_reward(**unused):
    raise AssertionError("the advantages are given")


def stand_in_tokenizer():
    """TRL wants one, but reads only the id for padding."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, "<end>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")


def grpo_inputs(group, device):
    """Return a group as `GRPOTrainer` has it after generating and scoring."""
    prompts = torch.tensor([sample.tokens[: -sample.response_length].tolist() for sample in group])
    answers = [torch.tensor(sample.tokens[-sample.response_length :].tolist()) for sample in group]
    inputs = {
        "prompt_ids": prompts,
        "prompt_mask": torch.ones_like(prompts),
        "completion_ids": pad_sequence(answers, batch_first=True),
        "completion_mask": pad_sequence(list(map(torch.ones_like, answers)), batch_first=True),
        "old_per_token_logps": pad_sequence([torch.tensor(sample.old_log_probs) for sample in group], batch_first=True),
        "advantages": torch.tensor([float(sample.advantages[0]) for sample in group]),
        "num_items_in_batch": torch.tensor(float(sum(map(len, answers)))),
    }
    return {key: values.to(device) for key, values in inputs.items()}


def report(contest, comparisons):
    """Return the report's text, and whether the two trainers agree."""
    precision = "bfloat16" if contest.in_bfloat16 else "float32"
    machine = "a CPU only, as PyTorch finds no GPU"
    if contest.device.type == "cuda":
        machine = f"{torch.cuda.get_device_name(contest.device)}, CUDA {torch.version.cuda}"
    packages = ["datastream-llm", "torch", "transformers"]
    agrees, verdict = True, "The comparison with TRL was left out, because the package trl is not installed."
    if contest.has_trl:
        packages.append("trl")
        tolerance = TOLERANCES[precision]
        agrees = all(each.gap("loss") <= tolerance for each in comparisons)
        outcome = "Passed: all losses are" if agrees else "FAILED: not all losses are"
        verdict = f"{outcome} within {tolerance:g} of TRL's, whose attention is {contest.attention}."
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    header = ["Steps", "Loss", "Tokens a second", "Times TRL's speed", "Largest gap: loss", "Gradient norm"]
    rows = [header, ["---"] * len(header)]
    for each in comparisons:
        name, *cells = each.row()
        rows.append([f"{len(each.ours)} of {name}", *cells])
    lines = [
        f"# Training on {machine}",
        "",
        f"{datetime.date.today()}. Python {platform.python_version()}, {versions}.",
        f"The model is {contest.workload.name}, with random weights, in {precision}. The backend is {contest.backend}.",
        "",
        *(f"| {' | '.join(row)} |" for row in rows),
        "",
        verdict,
    ]
    return "\n".join(lines) + "\n", agrees


def main(path):
    # With several GPUs in sight, TRL's trainers would split each batch over them.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(Path(scratch), has_trl=importlib.util.find_spec("trl") is not None)
        text, agrees = report(contest, [contest.sft(), contest.grpo()])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    print(f"{text}\nThis report is in {path}.")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
