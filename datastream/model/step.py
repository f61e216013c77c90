"""The one place where a step is run: its guards, the reference's pass, and the forward and backward passes."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from datastream.errors import ConfigError, TrainingError, check_temperature, on_all_ranks
from datastream.losses import preference
from datastream.losses.objective import LossFunction, Objective
from datastream.losses.tokens import REFERENCE, Scores
from datastream.model import guards
from datastream.model.fit import AS_SAMPLED
from datastream.model.traits import context_of, embedding_table
from datastream.settings import LossConfig, Reduction
from datastream.stream.batch import Batch, join_batches
from datastream.stream.collectives import gather_over_step, sum_over_step
from datastream.stream.coupling import is_split
from datastream.stream.step import Step, as_step
from datastream.stream.stream import DataStream

Backward = Callable[[Tensor], Any] | None
_SAMPLES_NAMED = 64


def step_backward(
    scorer: Any,
    batches: Batch | Iterable[Batch],
    loss: LossFunction | LossConfig | None = None,
    *,
    reduction: Reduction | None = None,
    temperature: float = 1.0,
    reference: Any = None,
    backward: Backward = Tensor.backward,
) -> dict[str, float]:
    """Add a step's gradient to the parameters. Return its loss and the loss's measures, over all ranks.

    Every rank calls it. If the loss couples samples that lie in several micro-batches or on several ranks, those
    take one more forward pass, without gradients. A step that has no target adds no gradient, and has the loss 0.

    Args:
        scorer: A `LogProbModel`. Among several ranks, it is wrapped for DDP or FSDP.
        batches: A `Step`, or a `Batch` that is a whole step.
        loss: A function from log-probs and a batch to a loss for each token, or a `LossConfig`. By default SFT.
        reduction: As in `Batch.token_weights`. By default the loss's own.
        reference: Another `LogProbModel`, whose log-probs the loss then finds as `ref_log_probs`.
        backward: What to call with each scalar, such as `accelerator.backward`. With None, the step is only measured.
    """
    runner = StepRunner(scorer, model_of(scorer), objective_for(loss, reduction), temperature, frozen(reference))
    return runner.run(as_step(batches), backward).metrics


def evaluate(
    scorer: Any,
    steps: Iterable[Batch | Iterable[Batch]],
    loss: LossFunction | LossConfig | None = None,
    *,
    reduction: Reduction | None = None,
    temperature: float = 1.0,
    reference: Any = None,
) -> dict[str, float]:
    """Return the loss and the measures of a stream's steps as if they were one, without gradients or dropout.

    Every rank calls it. The other arguments are those of `step_backward`. Without a loss it measures cross-entropy.
    """
    loss = LossConfig(name="cross_entropy") if loss is None else loss
    runner = StepRunner(scorer, model_of(scorer), objective_for(loss, reduction), temperature, frozen(reference))
    return runner.measure(map(as_step, steps))


def objective_for(loss: LossFunction | LossConfig | None, reduction: Reduction | None) -> Objective:
    objective = Objective.of(loss)
    if reduction is None:
        return objective
    config = msgspec.structs.replace(objective.config, reduction=reduction)
    return Objective.of(config) if loss is None or isinstance(loss, LossConfig) else Objective.of(objective, config)


def model_of(scorer: Any) -> Any:
    """Return the model inside a `LogProbModel`, whatever has wrapped that."""
    for module in scorer.modules() if isinstance(scorer, nn.Module) else ():
        if "runner" in vars(module):
            return module.runner.parts.model  # type: ignore[union-attr]
    raise ConfigError(f"a {type(scorer).__name__} does not score batches. Pass datastream.LogProbModel(model).")


def frozen(reference: Any) -> Callable[[Batch, float], Tensor] | None:
    """Return a `LogProbModel` as a reference: a function without dropout, on whichever device it is."""
    if reference is None:
        return None
    model = model_of(reference)

    def log_probs(batch: Batch, temperature: float) -> Tensor:
        with without_dropout(model):
            scores: Tensor = reference(_on_device_of(model, batch), temperature)
        return scores

    return log_probs


class Terms(NamedTuple):
    """A batch's `[n, T]` terms of the step's loss and measures, without their graph."""

    batch: Batch
    values: dict[str, Tensor]


class StepResult(NamedTuple):
    metrics: dict[str, float]
    terms: list[Terms]


@dataclass(frozen=True)
class StepRunner:
    """Runs steps for `step_backward`, the trainers, evaluation, scoring and attribution. All ranks call it alike.

    Args:
        scorer: Is called as a `LogProbModel` is.
        model: The model inside it.
        reference: Maps a batch and the temperature to the reference's log-probs.
        dropout: By default the model's mode decides, unless the objective compares log-probs, which turns it off.
        as_sampled: Whether the model uses `sampling_ids` and `routed_experts`, as only the policy does.
    """

    scorer: Any
    model: Any
    objective: Objective
    temperature: float = 1.0
    reference: Callable[[Batch, float], Tensor] | None = None
    dropout: bool | None = None
    trainee: guards.Trainee | None = None
    as_sampled: bool = True

    def prepare(self, step: Step) -> Step:
        """Check a step, and return it on the model's device, with what the reference says of it."""
        check_temperature(self.temperature)
        objective = self.objective if self.reference is None else self.objective.supplying(REFERENCE)
        unused = [name for name in AS_SAMPLED if name in objective.config.ignore or not self.as_sampled]
        step = Step([_without(batch, unused) for batch in step])
        guards.check_step(step, objective, self.model, self.temperature, self.trainee)
        batches = [_on_device_of(self.model, batch) for batch in step]
        if self.reference is not None and not step.skip:
            batches = [batch.with_channels(ref_log_probs=self._reference_scores(batch)) for batch in batches]
            if objective.needs_mismatched:
                point = self._reference_point(step)
                for batch in batches:
                    batch[preference.REFERENCE_POINT] = point.to(batch.device).expand_as(batch["loss_mask"])
        return Step(batches)

    def run(self, step: Step, backward: Backward = Tensor.backward) -> StepResult:
        """Call `backward` on scalars whose gradients add up to the step's. With None, only measure the step."""
        step = self.prepare(step)
        if step.skip:
            return StepResult({"loss": 0.0}, [])
        if backward is not None:
            guards.warn_of_unread(step[0], self.objective, self.model)
        with self.dropout_rule(trains=backward is not None):
            terms = self._passes(step, backward)
        names = list(terms[0].values)
        sums = torch.stack([torch.stack([part.values[name].sum().double() for name in names]) for part in terms])
        metrics = dict(zip(names, sum_over_step(sums.sum(0), step.parallel).tolist(), strict=True))
        if backward is not None:
            if not math.isfinite(metrics["loss"]):
                raise not_finite(terms, f"loss {metrics['loss']}")
            if not any(isinstance(module, DistributedDataParallel) for module in self.scorer.modules()):
                guards.check_gradients_are_shared(self.model, step.parallel)
        return StepResult(metrics, terms)

    def measure(self, steps: Iterable[Step]) -> dict[str, float]:
        """Return the loss and the measures of some steps, as if they were one."""
        objective, sums, counts = self.objective, Counter[str](), Counter[str]()
        for step in steps:
            metrics, totals = self.run(step, None).metrics, step.totals
            for name, value in metrics.items():
                by_rollout = objective.is_by_rollout if name == "loss" else objective.kind == "preference"
                size = totals.rollouts if by_rollout else totals.targets
                sums.update({name: value if (name, objective.reduction) == ("loss", "sum") else value * size})
                counts.update({name: size})
        if not counts["loss"]:
            raise ConfigError("the data has no trained token to evaluate on.")
        if objective.reduction == "sum":
            counts["loss"] = 1
        return {name: total / counts[name] for name, total in sums.items()}

    def score(self, step: Step) -> Iterator[tuple[Batch, Scores]]:
        """Yield each of a step's micro-batches with its scores, without gradients or dropout."""
        for batch in self.prepare(step):
            with torch.no_grad(), without_dropout(self.model):
                scores = self._scores(batch)
            yield batch, scores

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        """Return the terms of a prepared batch that holds the loss's units whole."""
        return self.objective.terms(self._scores(batch), batch)

    def dropout_rule(self, *, trains: bool) -> AbstractContextManager[Any]:
        compares = self.objective.compares_log_probs or self.reference is not None
        drops = not compares if self.dropout is None else self.dropout
        return nullcontext() if trains and drops else without_dropout(self.model)

    def _scores(self, batch: Batch, ids: Tensor | None = None) -> Scores:
        objective = self.objective
        options: dict[str, Any] = {"per_loop": objective.per_loop}
        if any(name in batch for name in AS_SAMPLED):
            options["as_scores"] = True
        if objective.wants_entropy:
            options["entropy"] = True
        if objective.ids is not None:
            asked = batch.require(objective.ids) if isinstance(objective.ids, str) else objective.ids
            options["ids"] = asked if ids is None else ids
        scores = self.scorer(batch, self.temperature, **options)
        return scores if isinstance(scores, Scores) else Scores(scores)

    def _reference_scores(self, batch: Batch) -> Tensor:
        assert self.reference is not None
        with torch.no_grad():
            return self.reference(_without(batch, AS_SAMPLED), self.temperature).to(batch.device)

    def _reference_point(self, step: Step) -> Tensor:
        """Return the mean log-ratio of the step's mismatched answers, or 0. No split of the step changes them."""
        samples = preference.mismatched(step.samples, step.plan.rollouts, context_of(self.model))
        total = torch.zeros((), dtype=torch.float64, device=_on_device_of(self.model, step[0]).device)
        if not samples:
            return total.float()
        stream = DataStream(samples, len(samples), layout="packed", shuffle=False, parallel=step.parallel)
        limit = step[0].live_builder().splitter.max_tokens
        answers = stream.steps(limit and max(limit, stream.max_length + 2))[0]
        with torch.no_grad(), without_dropout(self.model):
            for batch in (_on_device_of(self.model, each) for each in answers):
                total += (self._scores(batch).log_probs - self._reference_scores(batch)).sum()
        return (sum_over_step(total, step.parallel) / answers.totals.rollouts).clamp(min=0).float()

    def _passes(self, batches: Sequence[Batch], backward: Backward) -> list[Terms]:
        """Any function of log-probs has the gradient of their weighted sum, whose weights are its own derivatives."""
        split = self._split_batches(batches)
        states, scores = {}, {}
        for number in split:
            states[number] = _random_state(batches[number].device)
            with torch.no_grad():
                scores[number] = self._scores(batches[number])
        terms, weights = self._join(batches, scores, backward) if split else ([], {})
        for number, batch in enumerate(batches):
            if backward is None and number in split:
                continue
            with torch.set_grad_enabled(backward is not None), self._syncing(number == len(batches) - 1):
                if number in split:
                    with _replaying(states[number]):  # dropout must drop the same units again
                        again = self._scores(batch, None if self.objective.per_loop else scores[number].ids)
                    pairs: Iterable[tuple[Any, Any]] = zip(again, weights[number], strict=True)
                    total = torch.stack([(part * weight).sum() for part, weight in pairs if weight is not None]).sum()
                else:
                    values = self.terms(batch)
                    terms.append(Terms(batch, {name: each.detach() for name, each in values.items()}))
                    total = values["loss"].sum()
                if backward is not None:
                    backward(total * batch.loss_scale)
        return terms

    def _syncing(self, is_last: bool) -> AbstractContextManager[Any]:
        """Hold the exchange of gradients back until the last micro-batch. The first FSDP would keep them unsharded."""
        if is_last or not hasattr(self.scorer, "no_sync") or isinstance(self.scorer, FullyShardedDataParallel):
            return nullcontext()
        held_back: AbstractContextManager[Any] = self.scorer.no_sync()
        return held_back

    def _split_batches(self, batches: Sequence[Batch]) -> list[int]:
        """Return the micro-batches that need the first pass. All ranks take the same, as FSDP and DDP need."""
        over = self.objective.couples
        if over in ("token", "sample"):
            return []
        own = {number for number, batch in enumerate(batches) if is_split(batch.plan, over)}
        return sorted(set().union(*gather_over_step(own, batches[0].parallel)))

    def _join(
        self, batches: Sequence[Batch], scores: dict[int, Scores], backward: Backward
    ) -> tuple[list[Terms], dict[int, list[Tensor | None]]]:
        """Take the loss of the micro-batches as one batch. Return its terms, and its derivatives by their scores."""
        over = self.objective.couples
        assert over != "token"
        numbers = [number for number in scores if len(batches[number].indices)] or [min(scores)]
        joined = join_batches([_without(batches[number], AS_SAMPLED) for number in numbers], over)
        leaves = {
            number: [None if part is None else part.requires_grad_(part.is_floating_point()) for part in own]
            for number, own in scores.items()
        }
        with torch.enable_grad():
            fields = zip(*(leaves[number] for number in numbers), strict=True)
            whole = Scores._make(_end_to_end(parts, self.objective.per_loop) for parts in fields)
            values = self.objective.terms(whole, joined)
        terms = [Terms(joined, {name: each.detach() for name, each in values.items()})]
        if backward is None:
            return terms, {}
        with torch.enable_grad():
            total = values["loss"].sum()
            live = [part for own in leaves.values() for part in own if part is not None and part.requires_grad]
            found = dict(zip(live, torch.autograd.grad(total, live, retain_graph=True, allow_unused=True), strict=True))
            backward(total * joined.loss_scale)  # for whatever else has a gradient in it, such as stream.weights
        weights = {
            number: [None if part is None else found.get(part) for part in own] for number, own in leaves.items()
        }
        for number, own in weights.items():
            own[0] = torch.zeros_like(scores[number].log_probs) if own[0] is None else own[0]
        return terms, weights


def not_finite(terms: Sequence[Terms], found: str) -> TrainingError:
    """Name the samples whose own loss is not finite or, if there is none, all of the step."""
    own = {
        (index, is_finite)
        for batch, values in terms
        for index, is_finite in zip(
            batch.indices.tolist(), batch.partial_sums(values["loss"]).isfinite().tolist(), strict=True
        )
    }
    verdicts = set().union(*gather_over_step(own, terms[0].batch.parallel))
    culprits = sorted({index for index, is_finite in verdicts if not is_finite})
    suspects = culprits or sorted({index for index, _ in verdicts})
    more = f" and {len(suspects) - _SAMPLES_NAMED} more" if len(suspects) > _SAMPLES_NAMED else ""
    error = TrainingError(
        f"step {terms[0].batch.step} has {found}, on the samples {suspects[:_SAMPLES_NAMED]}{more}. It was not "
        "applied. Lower the learning rate, or check those samples' weights and log-probs."
    )
    error.samples = tuple(culprits)
    return on_all_ranks(error)


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Unlike `eval()`, this leaves transformers' activation checkpointing on, and its kernels as they are."""
    training = [module for module in model.modules() if module.training]
    checkpointing = [module for module in training if vars(module).get("gradient_checkpointing")]
    holders = [holder for module in checkpointing for holder in (module, getattr(module, "config", module))]
    rates = [
        (holder, name, rate)
        for holder in holders
        for name, rate in vars(holder).items()
        if "drop" in name and isinstance(rate, float) and rate
    ]
    for module in set(training) - set(checkpointing):
        module.training = False
    for holder, name, _ in rates:
        setattr(holder, name, 0.0)
    try:
        yield
    finally:
        for module in training:
            module.training = True
        for holder, name, rate in rates:
            setattr(holder, name, rate)


def _without(batch: Batch, channels: Sequence[str]) -> Batch:
    for name in channels:
        if name in batch:
            batch = copy.copy(batch)
            del batch[name]
    return batch


def _on_device_of(model: Any, batch: Batch) -> Batch:
    device = embedding_table(model).device
    if device.type == "cpu" or batch.device == device:  # weights on the CPU may only be offloaded
        return batch
    return batch.uploaded(device)


def _end_to_end(parts: Sequence[Any], per_loop: bool) -> Tensor | None:
    """Join `[n, T, ...]` or `[loops, n, T, ...]` tensors into one row."""
    if parts[0] is None:
        return None
    first = int(per_loop)
    return torch.cat([part.flatten(first, first + 1) for part in parts], first).unsqueeze(first)


def _random_state(device: torch.device) -> dict[torch.Generator, Tensor]:
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    return {generator: generator.get_state() for generator in generators}


@contextmanager
def _replaying(states: dict[torch.Generator, Tensor]) -> Iterator[None]:
    later = {generator: generator.get_state() for generator in states}
    for generator, state in states.items():
        generator.set_state(state)
    try:
        yield
    finally:
        for generator, state in later.items():
            generator.set_state(state)
