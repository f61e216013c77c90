"""Peak memory of the trainer at real sizes under --bf16. A GPU's is counted with fake tensors, and not measured."""

import copy
import ctypes
import functools
import json
import math
import struct
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import Qwen3Config, Qwen3ForCausalLM

from datastream import DataStream, Sample
from datastream.model.head import CHUNK_LOGITS
from datastream.train import CheckpointingConfig, LoraConfig, LossConfig, PrecisionConfig, Role, TrainConfig, Trainer
from datastream.train.modules.models import empty_model, map_model
from datastream.train.modules.sharding import local_part
from datastream.train.modules.sizing import tokens_that_fit
from datastream.train.ranks import Ranks
from tests.ranks import run_on_ranks
from tools.bench.counting import Counter
from tools.bench.processes import in_new_process, peak_growth, private_bytes

# Width, MLP width, layers, heads, and whether the head is tied to the embeddings.
MODELS = {
    "Qwen3-1.7B": (2048, 6144, 28, 16, True),
    "Qwen3-8B": (4096, 12288, 36, 32, False),
    "Qwen3-32B": (5120, 25600, 64, 64, False),
}


class CountedRun(NamedTuple):
    model: str
    gpus: int
    tokens: int | None
    """In a micro-batch. None is the trainer's default for a GPU with `CARD_BYTES`."""
    recomputes: bool = False
    lora: bool = False
    work: str = "SFT"
    target_gb: int | None = None

    def describe(self, tokens):
        parts = [self.work]
        if self.lora:
            parts.append("LoRA")
        parts.append(f"FSDP on {self.gpus} GPUs" if self.gpus > 1 else "one GPU")
        parts.append(f"{tokens:,} tokens" if self.tokens else f"the default of {tokens:,} tokens")
        if self.recomputes:
            parts.append("activation checkpointing")
        return ", ".join(parts)


WIDE_TREE = "a wide tree"
CARD_BYTES = 80 * 10**9
RUNS = [
    CountedRun("Qwen3-8B", 8, 4096, target_gb=60),
    CountedRun("Qwen3-32B", 64, 2048, recomputes=True, target_gb=25),
    CountedRun("Qwen3-8B", 1, 2048, recomputes=True, lora=True, target_gb=24),
    CountedRun("Qwen3-1.7B", 1, 2048, recomputes=True),
    CountedRun("Qwen3-8B", 8, 4096, recomputes=True),
    CountedRun("Qwen3-32B", 1, 2048, recomputes=True, lora=True),
    CountedRun("Qwen3-1.7B", 1, 2048),
    CountedRun("Qwen3-1.7B", 1, 2048, work=WIDE_TREE),
    CountedRun("Qwen3-8B", 8, 4096, recomputes=True, work="DPO"),
    CountedRun("Qwen3-8B", 8, 4096, recomputes=True, lora=True, work="DPO"),
    CountedRun("Qwen3-1.7B", 1, None, target_gb=72),
    CountedRun("Qwen3-8B", 1, None, recomputes=True, lora=True, target_gb=72),
    CountedRun("Qwen3-8B", 8, None, recomputes=True, target_gb=72),
]
# Small enough to save for real: its checkpoint has 0.6 GB.
SAVED_MODEL = {"vocab_size": 32_000, "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8}
SAVING_TARGET = 1.25
NODE_RANKS = 8


def config_of(name):
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
    shared = {"vocab_size": 151_936, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40_960}
    return Qwen3Config(**dict(zip(keys, MODELS[name], strict=True)), **shared, dtype="bfloat16")


def fake_model(config):
    with torch.device("meta"):
        model = Qwen3ForCausalLM(config)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(torch.empty(2**17, dtype=torch.bfloat16).new_empty(weight.shape)))
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    model.tie_weights()
    return model


def micro_batch(work, tokens, number):
    """Return samples for which a micro-batch computes about so many tokens. Those of two numbers share none."""
    if work == "DPO":
        halves = [np.arange(tokens // 2) + 2 * number + reward for reward in (0, 1)]
        return [Sample(half, len(half), reward=reward, group_id=str(number)) for reward, half in enumerate(halves)]
    if work == WIDE_TREE:  # about 500 answers of two tokens, behind a prompt of 1,000, in a micro-batch of 2,048
        prompt = np.arange(tokens // 2 - 24) + number
        return [Sample([*prompt, answer, 0], 2, group_id=str(number)) for answer in range(len(prompt) // 2)]
    return [Sample(np.arange(tokens) + number, tokens)]


def default_tokens(trainer, room):
    network = trainer._networks[Role.ACTOR]
    with mock.patch.object(network, "backend", network.backend._replace(name="varlen")):  # as on a GPU
        return tokens_that_fit([network], trainer.config, room)


def alone(value, parallel):
    return [value] * parallel.dp_size


def counted_peak(config, gpus, tokens, recomputes, lora, work="SFT"):
    """Return the first rank's peak in its second step, when AdamW has its state, and a micro-batch's size."""
    if gpus > 1:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=gpus)
    settings = TrainConfig(
        loss=LossConfig(name="dpo" if work == "DPO" else "cross_entropy"),
        strategy="fsdp",
        precision=PrecisionConfig(autocast=True, cast_weights=True),
        activation_checkpointing=CheckpointingConfig(apply_to="all" if recomputes else ()),
        lora=LoraConfig() if lora else None,
    )
    unit = {"batch_size": 2 * gpus, "keep_groups": True, "layout": "tree" if work == WIDE_TREE else "packed"}
    with (
        mock.patch("datastream.train.ranks._cpu_group", return_value=None),
        mock.patch.object(Ranks, "gather", lambda ranks, value: [value] * ranks.size),  # the other ranks do not exist
        mock.patch("datastream.model.step.gather_over_step", alone),
        mock.patch("datastream.model.guards.gather_over_step", alone),
        mock.patch.dict(CHUNK_LOGITS, cpu=CHUNK_LOGITS["cuda"]),
        Counter().counting() as counter,
    ):
        models = {Role.ACTOR: fake_model(config)}
        if work == "DPO":
            models[Role.REFERENCE] = models[Role.ACTOR] if lora else fake_model(config)
        trainer = Trainer(models, settings)
        tokens = tokens or default_tokens(trainer, CARD_BYTES - counter.bytes)
        samples = [sample for number in range(2 * gpus) for sample in micro_batch(work, tokens, number)]
        step = DataStream(samples, parallel=trainer.parallel, **unit).steps(tokens)[0]
        trainer.update(Role.ACTOR, step)
        counter.peak = 0
        trainer.update(Role.ACTOR, step)
    return counter.peak, tokens


def write_checkpoint(folder, config):
    """Write a bfloat16 checkpoint of zeros as a sparse file, which takes no room on disk. Return its size."""
    config.save_pretrained(folder)
    header, size = {}, 0
    for name, weight in empty_model(str(folder)).named_parameters():
        offsets = [size, size := size + 2 * math.prod(weight.shape)]
        header[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + size)
    return size


def host_bytes(load, folder):
    """Return the most memory that a rank has of its own while it loads a model, Python and PyTorch included."""
    before = private_bytes()
    with peak_growth() as growth:
        load(str(folder))
    return before + growth.bytes


def saving_bytes(folder):
    """Return how much a rank's memory grows in each way of saving and loading, and the size of the largest weight."""
    config = Qwen3Config(**SAVED_MODEL, num_attention_heads=4, num_key_value_heads=4, tie_word_embeddings=True)
    model = Qwen3ForCausalLM(config).bfloat16()
    settings = TrainConfig(strategy="fsdp", device="cpu")
    trainer, resumed = (Trainer({Role.ACTOR: each}, settings) for each in (model, copy.deepcopy(model)))
    trainer.update(Role.ACTOR, [Sample(range(8), 4)] * 2)
    actions = {
        "save_checkpoint": functools.partial(trainer.save_checkpoint, folder / "checkpoint"),
        "load_checkpoint": functools.partial(resumed.load_checkpoint, folder / "checkpoint"),
        "save_model": functools.partial(trainer.save_model, folder / "model"),
        "publish": functools.partial(trainer.publish, folder / "weights"),
    }
    grown = {}
    for name, action in actions.items():
        ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would hide the growth
        with peak_growth() as growth:
            action()
        grown[name] = growth.bytes
    grown["load_checkpoint"] -= 2 * sum(local_part(weight).nbytes for weight in model.parameters())  # AdamW's moments
    return grown, max(weight.numel() * weight.itemsize for weight in model.parameters())


def saving_rows(scratch):
    alone = [in_new_process(saving_bytes, scratch / "alone")]
    for where, ranks in (("one rank", alone), ("FSDP on 2 CPU ranks", run_on_ranks(saving_bytes, 2, scratch / "two"))):
        names, largest = ranks[0]
        for name in names:
            most = max(grown[name] for grown, _ in ranks)
            how = f"host memory of {name}, {where}: {most / largest:.2f} times the largest tensor"
            yield {
                "model": "small",
                "run": how,
                "GB": f"{most / 1e9:.3f}",
                "target": f"{SAVING_TARGET * largest / 1e9:.3f}",
            }


def counted_row(case):
    peak, tokens = in_new_process(counted_peak, config_of(case.model), *case[1:-1])
    return {
        "model": case.model,
        "run": case.describe(tokens),
        "GB": f"{peak / 1e9:.1f}",
        "target": case.target_gb or "",
    }


def run(scratch, scale, rounds):
    yield from map(counted_row, RUNS)
    yield from saving_rows(scratch)
    size = write_checkpoint(scratch, config_of("Qwen3-8B"))
    first, other = (in_new_process(host_bytes, load, scratch) for load in (map_model, empty_model))
    total = size + first + (NODE_RANKS - 1) * other  # the mapped file counts in full
    how = f"host memory of {NODE_RANKS} ranks while loading, {total / size:.2f} times the checkpoint"
    yield {"model": "Qwen3-8B", "run": how, "GB": f"{total / 1e9:.1f}", "target": f"{1.5 * size / 1e9:.1f}"}
