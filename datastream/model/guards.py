"""What must hold before a step is run. Each check gives the same error on every rank, so that none is left waiting."""

import functools
import math
import warnings
import zlib
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from datastream.errors import ConfigError, DatastreamError, DatastreamWarning, on_all_ranks
from datastream.losses.objective import Objective
from datastream.losses.suitability import check_imitation, check_preferences, check_signal_is_used, check_temperatures
from datastream.losses.tokens import FILTERED
from datastream.model import fit
from datastream.sample.records import AdapterRef
from datastream.stream.batch import CALL_KEYS, Batch
from datastream.stream.collectives import gather_over_step
from datastream.stream.parallel import Parallel
from datastream.stream.source import Source
from datastream.stream.step import Step

_CHECKED_STREAMS: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
_UNCHECKED_BATCHES: WeakKeyDictionary[nn.Module, tuple[Parallel, dict[str, Any]]] = WeakKeyDictionary()
_SHARING_GRADIENTS: WeakSet[nn.Module] = WeakSet()
_UNKNOWN_MODEL = nn.Module()  # stands for that of a loop which has not shown its own
_NAMED_AS_UNREAD: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
_FIT_TO_IMITATE: WeakSet[Any] = WeakSet()
_REFUSALS_TO_TRAIN: WeakKeyDictionary[Source, str | None] = WeakKeyDictionary()
_REFUSED_GRADIENTS: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
_MAY_BE_FILTERED = (
    "the stream has dropped samples whose advantages are zero, and under your loss they may have a gradient. Leave "
    "filter_zero_advantages off in the stream. If they have none, mark it with @declare(scales_with_advantages=True)."
)


@dataclass(frozen=True)
class Trainee:
    """What a `Trainer` knows of the model that it updates, beyond the model itself."""

    parallel: Parallel
    checks_adapters: bool = False
    adapter: AdapterRef | None = None


class _Share(NamedTuple):
    failure: Exception | None
    facts: int = 0
    targets: int = 0


def check_step(step: Step, objective: Objective, model: nn.Module, temperature: float, trainee: Trainee | None) -> None:
    """Refuse a step whose gradient would not be that of a plain loop over its samples. The ranks meet once."""
    try:
        _check_own_batches(step, objective, model, trainee)
        if step.builder is not None:
            check_temperatures(step.builder.source.samples, objective, temperature)
        targets = sum(int(batch.cpu_targets().sum()) for batch in step)
        share = _Share(None, zlib.crc32(repr(_facts(step[0])).encode()), targets)
    except (DatastreamError, OSError) as error:
        share = _Share(error if step.builder is None else fit.with_source(error, step.builder.of_stream.source.samples))
    shares = gather_over_step(share, step.parallel)
    failures = [each.failure for each in shares if each.failure is not None]
    if failures:
        raise on_all_ranks(failures[0])
    if any(each.facts != share.facts for each in shares):
        _check_ranks_agree(_facts(step[0]), step.parallel)
    _take_over(model, step[0])
    held, kept = sum(each.targets for each in shares), step.counts.kept_targets
    if held != kept:
        raise ConfigError(
            f"the batches hold {held} trained tokens, but their step has {kept}. "
            "To leave tokens out, set their loss_weights to 0, and leave loss_mask as it is."
        )
    if kept < step.totals.targets and not objective.ignores_zero_advantages:
        raise ConfigError(_MAY_BE_FILTERED if objective.kind == "own" else FILTERED)


def _check_own_batches(step: Step, objective: Objective, model: nn.Module, trainee: Trainee | None) -> None:
    first = step[0]
    if any((batch.step, batch.totals) != (first.step, first.totals) for batch in step):
        raise ConfigError("the batches are from different steps. Pass one item of stream.steps() at a time.")
    count = first.plan.micro_batch[1]
    if sorted(batch.plan.micro_batch for batch in step) != [(number, count) for number in range(count)]:
        raise ConfigError(
            f"step {step.number} has {count} micro-batches on this rank, but these {len(step)} are not those. "
            "Pass all of its micro-batches, once each."
        )
    if trainee is not None and _place(step.parallel) != _place(trainee.parallel):
        raise ConfigError(
            f"the batch was made for {step.parallel}, but this rank is {trainee.parallel}. "
            "Make the stream with parallel=trainer.parallel."
        )
    fit.check_objective_fits(objective, model)
    for batch in step:
        fit.check_lengths(np.array(batch.lengths), batch.plan.indices, model)
        fit.check_as_sampled(batch, model)
        if trainee is not None and trainee.checks_adapters:
            for theirs, place in batch.plan.records.adapters.items():
                fit.check_adapter(int(batch.plan.indices[place]), theirs, trainee.adapter)
    _check_tokens(step, model)
    if not step.skip:
        _check_signal(step, objective, model)


def _place(parallel: Parallel) -> tuple[int, ...]:
    return parallel.dp_rank, parallel.dp_size, parallel.cp_rank, parallel.cp_size


def _check_tokens(batches: Sequence[Batch], model: nn.Module) -> None:
    highest = torch.stack([batch["input_ids"].max() for batch in batches]).tolist()  # one wait for the device
    if max(highest) >= fit.vocabulary_size(model):
        batch = batches[highest.index(max(highest))]
        sample = batch.sample_index.flatten()[batch["input_ids"].argmax()]
        raise fit.outside_vocabulary(int(sample), max(highest), model)


def _check_signal(step: Step, objective: Objective, model: nn.Module) -> None:
    if step.builder is not None and objective.kind == "preference":
        plan, cut = step.plan, step.samples.sample_index.length > step.plan.lengths
        groups = plan.units if step.totals.groups is not None else step.samples.sample_index.group
        check_preferences(step.samples, objective, step.indices, plan.rollouts, groups, cut)
    check_signal_is_used(objective, step[0])
    has_rewards = any(batch.plan.records.rewards is not None for batch in step)
    if step.builder is not None and has_rewards and objective.config.name is None:
        data = step.builder.source.samples
        if data.is_remote:
            check_imitation(step.samples)
        elif step.builder.source not in _FIT_TO_IMITATE:  # the answers to one prompt may be in different steps
            check_imitation(data)
            _FIT_TO_IMITATE.add(step.builder.source)
    needed = [*objective.channels(step[0]), *fit.input_channels(model, step[0])]
    for batch in step:
        for channel in needed:
            batch.require(channel)


def check_may_be_trained(batch: Batch) -> None:
    """Refuse a stream that has rollouts which are only for evaluation. It can still be measured."""
    refusal = _refusal_to_train(batch)
    if refusal is not None:
        raise on_all_ranks(ConfigError(refusal))


def _refusal_to_train(batch: Batch) -> str | None:
    """It depends on all of the stream's data, and so is the same on every rank and at the first step."""
    if batch.builder is None:
        return None
    source = batch.builder.of_stream.source
    if source not in _REFUSALS_TO_TRAIN:
        from datastream.wire.history import check_has_no_evaluation  # the queue takes a while to import

        try:
            check_has_no_evaluation(source.samples)
            _REFUSALS_TO_TRAIN[source] = None
        except ConfigError as error:
            _REFUSALS_TO_TRAIN[source] = str(error)
    return _REFUSALS_TO_TRAIN[source]


def warn_of_unread(batch: Batch, objective: Objective, model: nn.Module) -> None:
    """Name, once each, the user's channels that would shape training under another loss or model."""
    check_may_be_trained(batch)  # each step that is trained comes here, and none that is only measured
    named = _NAMED_AS_UNREAD.setdefault(model, set())
    known: Container[str] = {*named, *CALL_KEYS, *fit.NEEDS_NO_READER, *fit.read_by(model), *objective.config.ignore}
    unread = [name for name in batch if name.isidentifier() and name not in known and not objective.reads(name)]
    if unread and objective.kind != "own":
        named.update(unread)
        message = (
            f"the data has the channels {', '.join(unread)}, which neither the model nor the loss reads, so they have "
            "no effect. To train on them, choose a loss that reads them, or list them in loss.channels for your own."
        )
        warnings.warn(message, DatastreamWarning, stacklevel=4)


def _facts(batch: Batch) -> dict[str, Any]:
    """Return what the ranks of a step must have in common."""
    if batch.parallel.size == 1:
        return {}
    sizes: NDArray[np.int64] = batch.plan.counts.rollout_targets
    step = {"the step": batch.step, "the step's samples": (batch.totals, zlib.crc32(sizes.tobytes()))}
    return step if batch.builder is None else batch.builder.settings() | step


def _check_ranks_agree(facts: dict[str, Any], parallel: Parallel) -> None:
    first, *others = gather_over_step(facts, parallel)
    for name, value in first.items():
        differing = [other[name] for other in others if other.get(name, value) != value]
        if differing:
            raise ConfigError(
                f"the ranks have different steps, so some samples would never be trained: {name} is {value!r} on one "
                f"and {differing[0]!r} on another. Give every rank the same data and options, the seed included. "
                "Each takes its own share by itself."
            )


def check_gradients_are_shared(model: nn.Module, parallel: Parallel) -> None:
    """Refuse a model whose ranks end a step with different gradients. The first one that is not zero settles it."""
    if parallel.size == 1 or model in _SHARING_GRADIENTS:
        return
    gradients: list[Tensor] = [weight.grad for weight in model.parameters() if weight.grad is not None]
    whole = [gradient for gradient in gradients if gradient.ndim > 1 and not isinstance(gradient, DTensor)]
    is_sharded = bool(gradients) and not whole  # such a gradient has its own sum
    shares = gather_over_step((float(torch.nn.utils.get_total_norm(whole)), is_sharded), parallel)
    norms = [norm for norm, _ in shares]
    has_size = 0 < sum(norms) < math.inf
    if has_size and not math.isclose(min(norms), max(norms), rel_tol=1e-6):
        raise ConfigError(
            "the ranks have not added up their gradients, so each would train a model of its own. Wrap the "
            "LogProbModel and not the model, and call what that returns: DistributedDataParallel(scorer), or "
            "scorer, optimizer = accelerator.prepare(scorer, optimizer)."
        )
    if has_size or any(is_sharded for _, is_sharded in shares):
        _SHARING_GRADIENTS.add(model)


def watch_own_loop(model: nn.Module | None, batch: Batch) -> None:
    """Have the ranks of a loop without `step_backward` compared, once for each stream, and its data checked.

    That waits for the optimizer's step, where all ranks are sure to meet, and where nothing has changed yet.
    """
    parallel, watched = batch.parallel, _UNKNOWN_MODEL if model is None else model
    if not torch.is_grad_enabled():
        return
    refusal = _refusal_to_train(batch)
    if refusal is not None:
        _REFUSED_GRADIENTS[watched] = refusal
        _watch_optimizers()
    if parallel.size == 1 or not parallel.reaches_others:
        return
    if _CHECKED_STREAMS.get(watched) != batch.plan.builder_key:
        _take_over(watched, batch)
        _UNCHECKED_BATCHES[watched] = parallel, _facts(batch)
        _watch_optimizers()


def _take_over(model: nn.Module, batch: Batch) -> None:
    """Let this model's check be the stream's only one, as a lone rank may have looked at a batch before."""
    _CHECKED_STREAMS[model] = _CHECKED_STREAMS[_UNKNOWN_MODEL] = batch.plan.builder_key
    _UNCHECKED_BATCHES.pop(_UNKNOWN_MODEL, None)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_optimizer_step)


def _before_optimizer_step(optimizer: torch.optim.Optimizer, *unused: Any) -> None:
    for model in list(_REFUSED_GRADIENTS):
        if _may_update(optimizer, model):
            raise ConfigError(f"{_REFUSED_GRADIENTS.pop(model)} To only measure them, use torch.no_grad().")
    for model in list(_UNCHECKED_BATCHES):
        is_unknown = model is _UNKNOWN_MODEL
        if _may_update(optimizer, model):
            parallel, facts = _UNCHECKED_BATCHES.pop(model)
            stream = _CHECKED_STREAMS.pop(model)  # a loop that is refused is refused again
            _check_ranks_agree(facts, parallel)
            if not is_unknown:
                check_gradients_are_shared(model, parallel)
            if is_unknown or model in _SHARING_GRADIENTS:
                _CHECKED_STREAMS[model] = stream


def _may_update(optimizer: torch.optim.Optimizer, model: nn.Module) -> bool:
    trained = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    return model is _UNKNOWN_MODEL or any(id(weight) in trained for weight in model.parameters())
