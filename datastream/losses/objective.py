"""`Objective`: a loss function, what it needs and couples, its defaults, and what a `LossConfig` adds to it."""

import dataclasses
import functools
import inspect
import pkgutil
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, get_args

import msgspec
from torch import Tensor

from datastream.errors import ConfigError, check_choice
from datastream.losses import tokens
from datastream.losses.tokens import PROXIMAL, REFERENCE, TEACHER, Scores
from datastream.settings import Correction, LossConfig, Reduction
from datastream.stream.batch import Batch
from datastream.stream.coupling import Coupling, widest
from datastream.stream.upload import upload

Measured = tuple[Tensor, Mapping[str, Tensor]]
LossFunction = Callable[[Any, Batch], Tensor | Measured]
ADVANTAGES = ("advantages",)
BUILT_IN: dict[str, "Objective"] = {}
"""The losses that a `LossConfig` can name. `built_in` enters them."""
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True)
class Objective:
    """What a step minimises. Called like a loss function, it returns each token's loss and its measures."""

    function: Callable[..., Any]
    kind: Literal["own", "supervised", "policy", "preference"] = "own"
    """A policy loss takes the model's own samples. A preference loss scales its values to a mean over rollouts."""
    unit: Coupling = "token"
    """The widest unit that the function sums over."""
    entropy: bool = False
    ids: str | int | None = None
    per_loop: bool = False
    scales_with_advantages: bool = False
    needs: tuple[tuple[str, ...], ...] = ()
    """For each channel that the function reads, the names that will do. It reads the first that the data has."""
    needs_mismatched: bool = False
    """Whether it needs the log-ratios of answers behind other samples' prompts."""
    measures: Callable[..., dict[str, Tensor]] | None = None
    """Takes the function's arguments."""
    default_reduction: Reduction = "token_mean"
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The function's further arguments."""
    config: LossConfig = field(default_factory=LossConfig)
    supplied: frozenset[str] = frozenset()
    """The channels that are added to each step, and that the data so need not have."""

    @classmethod
    def of(cls, loss: "LossConfig | LossFunction | None", additions: LossConfig | None = None) -> "Objective":
        """Return the objective of a config, or that of a function with the `additions` of one."""
        if loss is None:
            loss = additions or LossConfig()
        if isinstance(loss, LossConfig):
            declared = _named(loss.name)
            given = {name: getattr(loss, name) for name in declared.settings if getattr(loss, name) is not None}
            return declared._configured(loss, given)
        declared = _declared(loss)
        name = f"{getattr(declared.function, '__module__', '')}:{getattr(declared.function, '__qualname__', '')}"
        if declared.kind != "own":
            name = declared.function.__name__
        config = declared.config if additions is None else additions
        if declared.config.correction != "none":
            own = {key: getattr(declared.config, key) for key in ("correction", "correction_bounds")}
            config = msgspec.structs.replace(config, **own)
        return declared._configured(msgspec.structs.replace(config, name=name), {})

    def _configured(self, config: LossConfig, given: Mapping[str, Any]) -> "Objective":
        settings, name = {**self.settings, **given}, config.name or "cross_entropy"
        config = msgspec.structs.replace(config, reduction=config.reduction or self.default_reduction, **settings)
        if config.correction != "none" and self.kind not in ("policy", "own"):
            raise ConfigError(
                f"correction is set, but it applies only to RL losses, and the loss is {name}. Leave it out."
            )
        if config.reduction != "token_mean" and self.kind == "preference":
            raise ConfigError(f"reduction is {config.reduction!r}, but {name} is already a mean. Leave it out.")
        configured = dataclasses.replace(self, settings=settings, config=config)
        if config.distill_coef and not configured.reads("advantages"):
            raise ConfigError(f"distill_coef adds to the advantages, which the loss {name} does not read. Try ppo.")
        return configured

    def supplying(self, *channels: str) -> "Objective":
        return dataclasses.replace(self, supplied=self.supplied.union(channels))

    @property
    def name(self) -> str:
        return self.config.name or "cross_entropy"

    @property
    def reduction(self) -> Reduction:
        return self.config.reduction or self.default_reduction

    @property
    def couples(self) -> Coupling:
        """The widest unit that it sums over."""
        return widest(self.unit, "rollout" if self.config.correction.startswith("rollout") else "token")

    @property
    def is_by_rollout(self) -> bool:
        """Whether a step's loss is a mean over its rollouts."""
        return self.kind == "preference" or self.reduction == "rollout_mean"

    @property
    def wants_entropy(self) -> bool:
        return self.entropy or self.kind == "policy" or bool(self.config.entropy_coef)

    def _all_needs(self) -> list[tuple[str, ...]]:
        config = self.config
        needs = [*self.needs, *((name,) for name in config.channels)]
        if isinstance(self.ids, str):
            needs.append((self.ids,))
        if self.scales_with_advantages:
            needs.append(ADVANTAGES)
        if config.kl_coef:
            needs.append((REFERENCE,))
        if config.distill_coef:
            needs.append((TEACHER,))
        if config.correction != "none":
            needs += [("rollout_log_probs",), PROXIMAL]
        return needs

    def reads(self, channel: str) -> bool:
        """Tell whether it reads the channel, if the data has it."""
        return any(channel in names for names in self._all_needs())

    def channels(self, present: Container[str]) -> list[str]:
        """Return the channels that every sample has to set, in data that has the channels `present`."""
        needs = self._all_needs()
        available = {name for names in needs for name in names if name in present or name in self.supplied}
        read = dict.fromkeys(tokens.first_present(names, available) for names in needs)
        return [name for name in read if name not in self.supplied]

    @property
    def compares_log_probs(self) -> bool:
        """Whether it sets the model's log-probs or values against others, which dropout would move apart."""
        others = (name for names in self._all_needs() for name in names)
        return self.kind == "preference" or any(name.endswith(("_log_probs", "old_values")) for name in others)

    @property
    def ignores_zero_advantages(self) -> bool:
        """Whether a rollout whose advantages are all zero can be left out without changing the gradient."""
        config = self.config
        scales = self.scales_with_advantages or ADVANTAGES in self.needs
        return scales and not (config.kl_coef or config.entropy_coef or config.distill_coef)

    @property
    def filters(self) -> bool:
        return self.config.filter_zero_advantages and self.ignores_zero_advantages

    def __call__(self, given: Scores | Tensor, batch: Batch) -> Measured:
        config = self.config
        scores = given if isinstance(given, Scores) else Scores(given)
        log_probs = self._last(scores.log_probs)
        if scores.whole_log_probs is not None:
            batch = batch.with_channels(whole_log_probs=self._last(scores.whole_log_probs))
        own_batch, measures = batch, {}
        if config.distill_coef:
            lead = -tokens.log_ratio(log_probs.detach(), batch, (TEACHER,))
            own_batch = batch.with_channels(advantages=batch.require("advantages") + config.distill_coef * lead)
            measures["teacher_kl"] = -lead
        if config.correction == "none":
            losses, own = self._call_function(scores, own_batch)
        else:
            losses, own = self._corrected(scores, own_batch)
        if config.kl_coef:
            measures["kl"] = tokens.kl_penalty(log_probs, batch)
            losses = losses + config.kl_coef * measures["kl"]
        # These are unknown for the samples that the filter took, so their means are over the rest.
        of_kept = batch.totals.targets / max(batch.kept_targets, 1)
        if scores.entropy is not None:
            measures["entropy"] = self._last(scores.entropy) * of_kept
            if config.entropy_coef:
                losses = losses - config.entropy_coef * self._last(scores.entropy)
        if scores.rerouted is not None:
            measures["rerouted_fraction"] = scores.rerouted * of_kept
        if self.kind == "policy" and "rollout_log_probs" in batch:
            measures["sampler_gap"] = _sampler_gaps(log_probs, batch) * of_kept
        return losses, {**measures, **own}

    def _last(self, values: Tensor) -> Tensor:
        return values[-1] if self.per_loop else values

    def _call_function(self, scores: Scores, batch: Batch) -> Measured:
        takes_scores = self.entropy or self.ids is not None
        result = self.function(scores if takes_scores else scores.log_probs, batch, **self.settings)
        losses, measures = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        _check_per_token("the loss", losses, batch)
        for name, values in measures.items():
            _check_per_token(f"the measure {name}", values, batch)
        if self.measures is not None:
            measures = self.measures(scores.log_probs.detach(), batch, **self.settings)
        return losses, measures

    def _corrected(self, scores: Scores, batch: Batch) -> Measured:
        """Weight each token by the trainer's probability over the sampler's. Ratios are then against the trainer's."""
        level, action = self.config.correction.split("_")
        low, high = self.config.correction_bounds
        old = batch.require("old_log_probs") if "old_log_probs" in batch else self._last(scores.log_probs).detach()
        gaps = tokens.log_ratio(old, batch, ("rollout_log_probs",))
        if level == "rollout":
            gaps = batch.to_tokens(batch.sample_sums(gaps, over="rollout"))
        ratios = tokens.capped_exp(gaps)
        is_outside = (ratios < low) | (ratios > high)
        weights = ratios.clamp(low, high) if action == "truncate" else ratios.masked_fill(is_outside, 0)
        losses, measures = self._call_function(scores, batch.with_channels(old_log_probs=old, rollout_log_probs=old))
        return losses * weights, {**measures, "corrected_fraction": is_outside}

    def terms(self, scores: Scores, batch: Batch) -> dict[str, Tensor]:
        """Return `[n, T]` terms that add up to the step's: "loss", which is differentiable, and each measure's mean."""
        batch = batch.without_tree()  # a user's loss may call model_inputs, whichever layout was chosen for it
        losses, measures = self(scores, batch)
        is_target, targets = batch["loss_mask"] != 0, max(batch.totals.targets, 1)
        means = {name: values.detach().where(is_target, 0) / targets for name, values in sorted(measures.items())}
        return means | {"loss": losses.where(is_target, 0) * batch.token_weights(self.reduction)}


def declare(
    *,
    couples: Coupling = "token",
    entropy: bool = False,
    ids: str | int | None = None,
    per_loop: bool = False,
    scales_with_advantages: bool = False,
) -> Callable[[_Function], _Function]:
    """Mark a loss function with what it needs. With `entropy` or `ids`, it gets `Scores` in place of log-probs.

    Args:
        couples: The widest unit that it sums over with `batch.sample_sums`.
        ids: The name of a `[k]` channel of tokens whose log-probs it needs, or a count k for the k likeliest.
        per_loop: Asks for a looped model's results after each loop.
        scales_with_advantages: Says that a rollout whose advantages are all zero has no effect, and may be left out.
    """
    check_choice("couples", couples, get_args(Coupling))

    def mark(function: _Function) -> _Function:
        vars(function)["objective"] = Objective(
            function=function,
            unit=couples,
            entropy=entropy,
            ids=ids,
            per_loop=per_loop,
            scales_with_advantages=scales_with_advantages,
        )
        return function

    return mark


def built_in(**declaration: Any) -> Callable[[_Function], _Function]:
    """Declare one of the library's losses. The defaults of its further arguments are its own."""

    def mark(function: _Function) -> _Function:
        further = list(inspect.signature(function).parameters.values())[2:]
        settings = {parameter.name: parameter.default for parameter in further}
        objective = Objective(function=function, settings=settings, **declaration)
        BUILT_IN[function.__name__] = vars(function)["objective"] = objective
        return function

    return mark


def corrected(loss: LossFunction, correction: Correction, bounds: tuple[float, float] = (0.0, 2.0)) -> Objective:
    """Return a loss that weights each token by the trainer's probability over the sampler's, as a constant.

    The trainer's probabilities are `old_log_probs`, or else those of this pass. The loss itself then takes its ratios
    against them, so that the gap is corrected once.

    Args:
        correction: Whether the weight is each token's ratio or the product of a rollout's, and whether a weight
            outside `bounds` is truncated to them or masked to 0.
    """
    return Objective.of(loss, LossConfig(correction=correction, correction_bounds=bounds))


def _declared(loss: Callable[..., Any]) -> Objective:
    if isinstance(loss, Objective):
        return loss
    if not callable(loss):
        raise ConfigError(f"the loss is a {type(loss).__name__}, but it must be a function or a LossConfig.")
    if isinstance(loss, functools.partial) and not hasattr(loss, "objective"):
        inner = _declared(loss.func)
        if inner.kind == "own":
            return dataclasses.replace(inner, function=loss)
        return dataclasses.replace(inner, settings={**inner.settings, **loss.keywords})
    marked: Objective = getattr(loss, "objective", None) or Objective(function=loss)
    if marked.function is loss:
        return marked
    # A wrapper has taken the mark over, and is what has to be called.
    return dataclasses.replace(marked, function=loss, kind="own", needs=(), measures=None, settings={})


def _named(name: str | None) -> Objective:
    if name is None or name in BUILT_IN:
        return BUILT_IN[name or "cross_entropy"]
    if ":" not in name:
        raise ConfigError(f"the loss is {name!r}, but it must be one of {', '.join(BUILT_IN)}, or 'module:function'.")
    try:
        return _declared(pkgutil.resolve_name(name))
    except ConfigError:
        raise
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"cannot import the loss {name!r}: {error}. Put its folder on PYTHONPATH.") from None


def _check_per_token(name: str, values: Any, batch: Batch) -> None:
    shape = batch["loss_mask"].shape
    if not isinstance(values, Tensor) or values.shape != shape:
        found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise ConfigError(f"{name} returned {found}, but it must return {list(shape)}, one for each token.")


def _sampler_gaps(log_probs: Tensor, batch: Batch) -> Tensor:
    gaps = (batch.get("old_log_probs", log_probs) - batch["rollout_log_probs"]).abs()
    is_unset = batch.plan.records.unset.get("rollout_log_probs")
    if is_unset is None:
        return gaps
    return gaps.masked_fill(batch.to_tokens(upload(is_unset, gaps.device)), 0)
