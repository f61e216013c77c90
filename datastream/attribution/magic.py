"""The MAGIC method of Ilyas and Engstrom (2025): train, and then take the query's loss back through every step."""

import copy
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from datastream.attribution.optimizer import Slot
from datastream.attribution.replay import SavedStates, Visit, visits
from datastream.attribution.run import ReversibleRun
from datastream.attribution.scores import Attribution
from datastream.errors import ConfigError, check_count
from datastream.losses.objective import Objective
from datastream.losses.tokens import REFERENCE
from datastream.model.body import take_apart
from datastream.model.traits import embedding_table
from datastream.sample.samples import SampleSequence
from datastream.store.mixture import as_samples
from datastream.stream.batch import Batch
from datastream.stream.sequence import Steps
from datastream.train import validate
from datastream.train.config import TrainConfig
from datastream.train.modules.lora import Adapters, configured_ref
from datastream.train.modules.models import checked_device
from datastream.train.modules.network import Network
from datastream.train.ranks import Ranks
from datastream.train.steps import CROSS_ENTROPY, run_stream, steps_of
from datastream.wire.queue.files import QUEUE_FOLDER

_BACKWARD_COST = 3  # of a step back, in steps of training, for the progress


def attribute(
    model: Any,
    data: Any,
    query: Any,
    config: TrainConfig | None = None,
    *,
    per_token: bool = False,
    eps_root: float = 1e-8,
    reference: Any = None,
    checkpoints: int = 16,
    scratch: str | os.PathLike[str] | None = None,
    progress: Callable[[float], None] | None = None,
) -> Attribution:
    """Return the derivative of the query's loss, after training on `data`, with respect to each sample's weight.

    A sample with a positive score raises the query's loss, and one with a negative score lowers it.
    `model` is left as it is.

    Args:
        data: Anything that `DataStream` takes. So is `query`, whose loss is its weighted cross-entropy for each target.
        config: The run, as for `datastream train`.
        per_token: Also keeps a score for each token.
        eps_root: Goes under AdamW's square root, which has no derivative at 0: m / (sqrt(v + eps_root) + eps).
        reference: For a KL penalty. By default the data's `ref_log_probs`, or else `model` before training.
        checkpoints: How many states of the optimizer are kept on disk. With fewer, more steps are replayed.
        scratch: The folder for them. By default, the one for temporary files.
        progress: Is called after each step with the share of the work that is done.
    """
    config, data, query = config or TrainConfig(), as_samples(data), as_samples(query)
    precision = msgspec.structs.replace(config.precision, autocast=bool(config.precision.autocast))
    config = msgspec.structs.replace(config, precision=precision)  # scores in bfloat16 are coarse, so never unasked
    check_count("checkpoints", checkpoints)
    check_settings(config, eps_root)
    _check_is_no_queue(data)
    ranks, objective = Ranks(), Objective.of(config.loss)
    device = checked_device(config.device) if config.device else embedding_table(model).device
    is_own_reference = reference is None and objective.reads(REFERENCE) and REFERENCE not in data.schema.names
    reference = model if is_own_reference else reference
    validate.refuse_problems(data, objective if reference is None else objective.supplying(REFERENCE), model, config)
    validate.refuse_problems(query, None, model, config)
    network = _network(model, config, device, trained=True, adapted=True)
    shared: dict[str, Any] = {"parallel": ranks.parallel, "device": device}
    can_share = network.scorer.runner.can_share
    own = {"filter_zero_advantages": objective.filters, **_whole_units(objective, data, config)}
    steps = steps_of(run_stream(data, config, objective, **own, **shared), config, objective, can_share)
    once: dict[str, Any] = {"num_steps": None, "epochs": 1, "shuffle": False}
    query_stream = run_stream(query, config, CROSS_ENTROPY, "query", **once, **shared)
    query_steps = steps_of(query_stream, config, CROSS_ENTROPY, can_share)
    config = msgspec.structs.replace(config, steps=len(steps), epochs=None)
    frozen = None
    if reference is not None:  # the model as the run finds it has the adapter that the run starts from
        frozen = _network(reference, config, device, trained=False, adapted=is_own_reference)
    run = ReversibleRun(network, frozen, config, ranks, eps_root)
    with ranks.together():
        run.check_twice_differentiable(next(step[0] for step in query_steps if not step.skip))
    first = next((step for step in steps if not step.skip), None) if objective.kind == "own" else None
    if first is not None:
        with ranks.together():
            run.check_loss_has_its_derivative(first)

    totals = _ScoreSums(data, per_token)
    plan = list(visits(len(steps) + 1, checkpoints))
    work = sum(stop - start for start, stop, _ in plan) + _BACKWARD_COST * len(steps)
    with tempfile.TemporaryDirectory(prefix="datastream-replay-", dir=scratch) as folder:
        with ranks.together():
            saved = SavedStates(Path(folder), run.start(), min(checkpoints, len(steps)))
        done = 0
        for cost in _replay(run, plan, saved, steps, query_steps, totals):
            done += cost
            if progress is not None:
                progress(done / work)
    by_token = None if totals.by_token is None else ranks.sum(totals.by_token).numpy()
    return Attribution(data, totals.query_loss, ranks.sum(totals.by_sample).numpy(), by_token)


class _ScoreSums:
    """A sample's score is the sum over the steps that train on it."""

    def __init__(self, data: SampleSequence, per_token: bool) -> None:
        self.query_loss = math.nan
        self.by_sample = torch.zeros(len(data), dtype=torch.float64)
        bounds = np.append(0, data.sample_index.length.cumsum(dtype=np.int64))
        self._starts = torch.from_numpy(bounds[:-1])
        self.by_token = torch.zeros(bounds[-1], dtype=torch.float64) if per_token else None

    def add(self, batch: Batch, scores: Tensor) -> None:
        is_target = batch.cpu_targets()
        samples, scores = batch.sample_index.cpu()[is_target], scores.detach().cpu().double()[is_target]
        self.by_sample.index_add_(0, samples, scores)
        if self.by_token is not None:
            offsets = torch.from_numpy(batch.plan.token_offsets())[is_target]
            self.by_token.index_add_(0, self._starts[samples] + offsets, scores)


def _replay(
    run: ReversibleRun, plan: list[Visit], saved: SavedStates, steps: Steps, query: Steps, totals: _ScoreSums
) -> Iterator[int]:
    """Fill in the totals, and yield the cost of each step on the way."""
    backwards = reversed(steps)
    adjoints: list[Slot] = []
    for start, stop, keep in plan:
        state = saved.get(start)
        for step in steps[start:stop]:
            state = run.step(state, step)
            yield 1
        if keep:
            saved.put(stop, state)
            continue
        if stop == len(steps):
            totals.query_loss, adjoints = run.query(state, query)
            continue
        step = next(backwards)
        if not step.skip:
            for batch, scores in zip(step, run.step_back(state, step, adjoints), strict=True):
                totals.add(batch, scores)
        saved.discard(stop)
        yield _BACKWARD_COST


def check_settings(config: TrainConfig, eps_root: float) -> None:
    if not 0 < eps_root < math.inf:
        raise ConfigError(f"eps_root is {eps_root}, but it must be above 0, where a square root has a derivative.")
    for is_set, problem in (
        (config.backend == "varlen", "the varlen kernel cannot be differentiated twice. Use sdpa-reference"),
        (
            config.cp > 1 or config.strategy == "fsdp",
            "attribution does not support context parallelism or FSDP. Use cp 1 and strategy 'ddp'",
        ),
        (
            config.critic,
            "attribution cannot differentiate through a critic's training. Store the advantages in the data",
        ),
        (config.loss.correction != "none", "a correction holds its weights constant, so it has no true derivative"),
        (config.loss.distill_coef, "distill_coef holds its advantages constant, so it has no true derivative"),
        (
            config.old_log_probs or config.passes * config.mini_batches > 1,
            "attribution supports only one update for each step. Leave out old_log_probs, passes and mini_batches",
        ),
        (
            config.loss.name in ("cispo", "distillation", "kto"),
            f"{config.loss.name} holds part of its gradient constant, so that has no true derivative. Try ppo",
        ),
    ):
        if is_set:
            raise ConfigError(f"{problem}.")


def _check_is_no_queue(data: SampleSequence) -> None:
    for source in data.datasets:
        if QUEUE_FOLDER in source.folder.names():
            raise ConfigError(
                f"{source.location} is a queue's folder. Training took its samples in the queue's order and dropped "
                "stale ones, so a replay of the dataset would score another run. To score a new run on these samples, "
                "copy them with write_dataset first."
            )


def _whole_units(objective: Objective, data: SampleSequence, config: TrainConfig) -> dict[str, Any]:
    """Return options under which each micro-batch holds what the loss couples, as its second derivative needs."""
    couples = objective.couples
    if couples == "group" or (couples == "rollout" and config.keep_groups):
        return {"keep_groups": True}
    if couples == "step" or (couples == "rollout" and (data.sample_index.rollout != np.arange(len(data))).any()):
        advice = " Set keep_groups, which keeps them in one." if couples == "rollout" else ""
        raise ConfigError(
            f"attribution cannot differentiate a loss that sums over a {couples} which is split over "
            f"micro-batches.{advice}"
        )
    return {}


def _network(model: Any, config: TrainConfig, device: torch.device, *, trained: bool, adapted: bool) -> Network:
    """Return a network over a copy of the model. The copy shares its weights, which a replay never writes to."""
    shared = {id(p): nn.Parameter(p.detach(), p.requires_grad and trained) for p in model.parameters()}
    model = copy.deepcopy(model, shared).eval()
    if trained and any(parameter.dtype.itemsize < 4 for parameter in model.parameters() if parameter.requires_grad):
        raise ConfigError(
            "the model's weights have half precision, in which scores would be noise. Load it in float32."
        )
    if config.backend == "auto" and config.precision.autocast:  # under which it may choose varlen
        can_pack = take_apart(model).packing_problem is None
        config = msgspec.structs.replace(config, backend="sdpa-reference" if can_pack else "serial")
    network = Network(model, config, device)
    if adapted and config.lora:
        Adapters(model).add(configured_ref(config.lora), config.lora, config.seed)
    return network.to(device)
