"""Optimizer steps of SmolLM2-135M on 8 GSM8K chats each, in float32, against transformers loops and TRL."""

import copy
import math
import time
from unittest import mock

import torch
import trl

from datastream import DataStream, open_dataset
from datastream.convert import convert_dataset
from datastream.interop.trl import to_trl
from datastream.train import OptimizerConfig, Role, TrainConfig, Trainer
from datastream.train.modules.models import checked_device, load_model
from tools.bench import gsm8k

BATCH_SIZE, LR = 8, 1e-5


def ours(model, data, batch_size, **settings):
    trainer = Trainer({Role.ACTOR: model}, TrainConfig(optimizer=OptimizerConfig(lr=LR), **settings))
    steps = DataStream(data, batch_size, layout="packed").steps(4096)

    def step(number):
        metrics = trainer.update(Role.ACTOR, steps[number])
        return metrics["loss"], metrics["grad_norm"]

    return step


def rows(batch):
    for row, length in enumerate(batch.lengths):
        yield {key: batch[key][row, :length] for key in ("input_ids", "labels")}


def padded(model, batch):
    """Rows are padded only to the batch's longest."""
    yield model(**batch.model_inputs(model), labels=batch["labels"], num_items_in_batch=batch.totals.targets).loss


def one_at_a_time(model, batch):
    for row in rows(batch):
        inputs = {key: values[None] for key, values in row.items()}
        yield model(**inputs, use_cache=False, num_items_in_batch=batch.totals.targets).loss


def trl_padding_free(model, data, folder):
    """The collator and the loss of an `SFTTrainer`."""
    options = {"bf16": False, "activation_checkpointing": False, "use_cpu": model.device.type == "cpu"}
    config = trl.SFTConfig(str(folder), padding_free=True, max_length=None, **options)
    with mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True):
        trainer = trl.SFTTrainer(model, config, train_dataset=to_trl(data))

    def losses(model, batch):
        inputs = trainer.data_collator([{key: values.tolist() for key, values in row.items()} for row in rows(batch)])
        yield trainer.compute_loss(model, trainer._prepare_inputs(inputs), num_items_in_batch=batch.totals.targets)

    return losses


def peer(model, data, batch_size, losses, device=None):
    """The model's own forward pass, under SDPA."""
    optimizer = torch.optim.AdamW(model.train().parameters(), LR, weight_decay=0, fused=True)
    stream = DataStream(data, batch_size, device=device or model.device)

    def step(number):
        total = 0
        for loss in losses(model, stream[number]):
            loss.backward()
            total += loss.detach()
        return total.item(), update(model, optimizer)

    return step


def update(model, optimizer):
    """Clip the gradient, take the step, and return the gradient's norm."""
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


def timed(step, number):
    start = time.perf_counter()
    result = step(number)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def run(scratch, scale, rounds):
    convert_dataset([{"messages": chat} for chat in gsm8k.chats()], scratch / "data", tokenizer=gsm8k.MODEL, workers=1)
    data, model = open_dataset(scratch / "data"), load_model(gsm8k.MODEL).to(checked_device(None))
    batch_size = max(round(BATCH_SIZE * scale), 1)
    contenders = {
        "datastream": ours(copy.deepcopy(model), data, batch_size),
        "padded": peer(copy.deepcopy(model), data, batch_size, padded),
        "one at a time": peer(copy.deepcopy(model), data, batch_size, one_at_a_time),
        "TRL, padding-free": peer(model, data, batch_size, trl_padding_free(model, data, scratch / "trl")),
    }
    yield from compared(contenders, data, batch_size, rounds)


def compared(contenders, data, batch_size, rounds):
    """Time the steps in turn, and check that all have the loss and the gradient norm of datastream's."""
    times = {name: [] for name in contenders}
    for number in range(rounds + 1):  # each round has other chats, and the first only warms up
        results = {name: timed(step, number) for name, step in contenders.items()}
        for name, (seconds, result) in results.items():
            pairs = zip(result, results["datastream"][1], strict=True)
            assert all(math.isclose(*pair, rel_tol=1e-3) for pair in pairs), results
            times[name] += [seconds] * (number > 0)
    tokens = sum(batch.totals.tokens for batch in DataStream(data, batch_size)[1 : rounds + 1])
    own = times.pop("datastream")
    for name, theirs in times.items():
        ratios = [other / mine for mine, other in zip(own, theirs, strict=True)]
        yield {
            "peer": name,
            "datastream tok/s": f"{tokens / sum(own):.0f}",
            "peer tok/s": f"{tokens / sum(theirs):.0f}",
            "ratio": f"{sum(theirs) / sum(own):.2f}",
            "range": f"{min(ratios):.2f}-{max(ratios):.2f}",
        }
