"""A loader's state: the number of its next step, and everything that decides which samples that step has."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec

from datastream.errors import ConfigError, FormatError, SampleError
from datastream.plan.planner import Planner
from datastream.sample.versions import LOADER_STATE
from datastream.stream.building.builder import Builder
from datastream.stream.loading.prefetch import Prefetcher


class LoaderState(msgspec.Struct, frozen=True):
    """Flat, and with the same keys for every stream, as torch.distributed.checkpoint loads key by key."""

    format_version: int
    step: int
    stride: int
    data: str
    mixture: str | None
    batch_size: int | None
    step_tokens: int | None
    max_length: int | None
    overlong: str | None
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
            overlong=options.overlong if limit_acts else None,
            shuffle=bool(options.shuffle),
            seed=int(options.seed) if options.shuffle else None,
            shuffle_window=int(options.shuffle_window) if options.shuffle else None,
            drop_last=bool(options.drop_last),
            keep_groups=bool(options.keep_groups),
            filter_zero_advantages=bool(options.filter_zero_advantages),
        )

    @classmethod
    def decode(cls, state: Mapping[str, Any]) -> "LoaderState":
        try:
            encoded = msgspec.json.encode(state)
        except (TypeError, ValueError, RecursionError) as error:
            raise FormatError(f"the loader's state is not what state_dict() returns: {error}.") from None
        return LOADER_STATE.decode(encoded, cls, "the loader's state")

    def check_same_plan(self, saved: "LoaderState") -> None:
        changes = [
            _CHANGES.get(name, "{name} was {then!r} and is now {now!r}").format(name=name, then=then, now=now)
            for name, now in msgspec.structs.asdict(self).items()
            if name != "step" and (then := getattr(saved, name)) != now
        ]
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


def as_released(builder: Builder, numbers: range, fingerprint: str) -> tuple[Builder, range] | None:
    """Return the stream as the first release planned it, if the fingerprint is the one that it gave this data.

    There, equal ids of samples in memory matched across writes and adapters, and so formed other steps. The run keeps
    those steps, so that it repeats and skips nothing. Its losses still count each rollout by itself.
    """
    samples = builder.source.samples
    try:
        unscoped = samples.with_unscoped_ids()
        if samples.image_processor or unscoped.fingerprint != fingerprint:
            return None
    except SampleError:  # that release refused these ids, so the state is not from it
        return None
    old, now = unscoped.sample_index, builder.planner
    planner = Planner(
        now.index, builder.source.sources, now.options, leader=old.group if now.options.keep_groups else old.rollout
    )
    if builder.epochs is not None:
        length, old_length = (each.schedule.steps_before(builder.epochs) for each in (now, planner))
        numbers = range(
            numbers.start, old_length if numbers.stop == length else min(numbers.stop, old_length), numbers.step
        )
    prefetcher = Prefetcher(samples, planner) if samples.is_remote else None
    return dataclasses.replace(builder, planner=planner, prefetcher=prefetcher), numbers
