"""A loader's state: the number of its next step, and everything that decides which samples that step has."""

from collections.abc import Mapping
from typing import Any

import msgspec

from datastream.errors import ConfigError, FormatError, SampleError
from datastream.plan.planner import Planner
from datastream.sample.versions import LOADER_STATE
from datastream.stream.building.builder import Builder, plan_source

_PASS = ", pass "
_DROP_ROLLOUTS = "drop rollouts"


class LoaderState(msgspec.Struct, frozen=True):
    """Flat, and with the same keys for every stream and version, as torch.distributed.checkpoint loads key by key."""

    format_version: int
    step: int
    stride: int
    data: str
    """The data's fingerprint. From version 2, the number of the pass follows it, unless that is 0."""
    mixture: str | None
    batch_size: int | None
    step_tokens: int | None
    max_length: int | None
    overlong: str | None
    """Version 2 has "drop rollouts" where that leaves out more than the overlong samples, which "drop" does."""
    shuffle: bool
    seed: int | None
    shuffle_window: int | None
    drop_last: bool
    keep_groups: bool
    filter_zero_advantages: bool

    @classmethod
    def of(cls, builder: Builder, step: int, stride: int, fingerprint: str | None = None) -> "LoaderState":
        options, limit_acts = builder.planner.options, any(builder.planner.overlong)
        # An option that has no effect on the plan is left out, so that changing it stops nobody from resuming.
        return cls(
            format_version=LOADER_STATE.newest,
            step=step,
            stride=stride,
            data=fingerprint or builder.source.fingerprint,
            mixture=builder.source.mixing_fingerprint,
            batch_size=options.batch_size and int(options.batch_size),
            step_tokens=options.step_tokens and int(options.step_tokens),
            max_length=int(builder.planner.max_length) if limit_acts else None,
            overlong=_overlong_rule(builder.planner) if limit_acts else None,
            shuffle=bool(options.shuffle),
            seed=int(options.seed) if options.shuffle else None,
            shuffle_window=int(options.shuffle_window) if options.shuffle else None,
            drop_last=bool(options.drop_last),
            keep_groups=bool(options.keep_groups),
            filter_zero_advantages=bool(options.filter_zero_advantages),
        )

    def in_pass(self, number: int) -> "LoaderState":
        return msgspec.structs.replace(self, data=f"{self.data}{_PASS}{number}") if number else self

    @classmethod
    def decode(cls, state: Mapping[str, Any]) -> tuple["LoaderState", int]:
        """Return the state as one of the first pass, and the number of its own."""
        try:
            encoded = msgspec.json.encode(state)
        except (TypeError, ValueError, RecursionError) as error:
            raise FormatError(f"the loader's state is not what state_dict() returns: {error}.") from None
        saved = LOADER_STATE.decode(encoded, cls, "the loader's state")
        fingerprint, _, number = saved.data.partition(_PASS)
        if not number.isdecimal() or len(number) > 18:
            return saved, 0
        return msgspec.structs.replace(saved, data=fingerprint), int(number)

    def check_same_plan(self, saved: "LoaderState") -> None:
        changes = []
        for name, now in msgspec.structs.asdict(self).items():
            then = getattr(saved, name)
            if then != now and name not in ("format_version", "step"):
                change = _CHANGES.get(name, "{name} was {then!r} and is now {now!r}")
                changes.append(change.format(name=name, then=then, now=now))
        if changes:
            raise ConfigError(
                f"the state is from another stream, so resuming would repeat or skip samples: {'; '.join(changes)}. "
                "Undo the change, or start without the state."
            )


_CHANGES = {
    "data": "the data is not the same",
    "mixture": "the mixture's weights, or what they count, are not the same",
    "stride": "its slice of the steps had the stride {then}, and this one has {now}",
}


def _overlong_rule(planner: Planner) -> str:
    options = planner.options
    if options.overlong != "drop" or options.keep_groups:
        return options.overlong
    return _DROP_ROLLOUTS if planner.overlong.dropped > planner.overlong_samples else "drop"


def as_saved(builder: Builder, numbers: range, saved: LoaderState, fingerprint: str | None) -> tuple[Builder, range]:
    """Return a stream that has the steps of a saved one, or refuse. A state of version 1 keeps the plan that it had."""
    own = LoaderState.of(builder, saved.step, numbers.step, fingerprint)
    earlier: dict[str, Any] = {}
    if own.data != saved.data:
        earlier = _unscoped_plan(builder, saved.data)
        fingerprint = saved.data if earlier else fingerprint
    if (saved.overlong, own.overlong) == ("drop", _DROP_ROLLOUTS):
        earlier["drops_rollouts"] = False
    if earlier:
        now, then = builder.planner, plan_source(builder.source, builder.planner.options, **earlier)
        if builder.epochs is not None:
            length, saved_length = (planner.schedule.steps_before(builder.epochs) for planner in (now, then))
            stop = saved_length if numbers.stop == length else min(numbers.stop, saved_length)
            numbers = range(numbers.start, stop, numbers.step)
        builder = builder.with_planner(then)
    LoaderState.of(builder, saved.step, numbers.step, fingerprint).check_same_plan(saved)
    return builder, numbers


def _unscoped_plan(builder: Builder, fingerprint: str) -> dict[str, Any]:
    """Return how the first release planned the data, if the fingerprint is the one that it gave.

    There, equal ids of samples in memory matched across writes and adapters, and so formed other steps. The run keeps
    those steps, so that it repeats and skips nothing. Its losses still count each rollout by itself.
    """
    samples = builder.source.samples
    try:
        unscoped = samples.with_unscoped_ids()
        if samples.image_processor or unscoped.fingerprint != fingerprint:
            return {}
    except SampleError:  # that release refused these ids, so the state is not from it
        return {}
    index = unscoped.sample_index
    return {"leader": index.group if builder.planner.options.keep_groups else index.rollout, "drops_rollouts": False}
