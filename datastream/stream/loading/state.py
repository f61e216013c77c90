"""A loader's state: the number of its next step, and everything that decides which samples that step has."""

import hashlib
import zlib
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import msgspec

from datastream.errors import ConfigError, FormatError, SampleError
from datastream.plan.planner import Planner, Sources
from datastream.plan.schedule import Landmark, WalkedSchedule
from datastream.sample.versions import LOADER_STATE
from datastream.stream.building.builder import Builder, plan_source

_DROP_ROLLOUTS = "drop rollouts"


class LoaderState(msgspec.Struct, frozen=True):
    """Flat, and with the same keys for every stream and version, as torch.distributed.checkpoint loads key by key."""

    format_version: int
    step: int
    stride: int
    data: str
    """The data's fingerprint. From version 2, a space and the `_Notes` may follow it."""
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


class _Shortcuts(msgspec.Struct, frozen=True, array_like=True):
    """What spares a resumed stream the ordering of earlier steps. Without them, it comes to the same steps."""

    landmark: Landmark
    cost: str
    """What the landmark's costs count."""
    plan: str
    """A hash of the whole data and schedule, which have so many `steps` in so many `epochs`."""
    epochs: int | None
    steps: int | None


class _Notes(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The facts for which version 1 has no key."""

    pass_number: int = 0
    lanes: int = 1
    fill: bool = False
    max_rollouts: int | None = None
    shortcuts: _Shortcuts | None = None
    checksum: int = zlib.crc32(b"null")


class _Past:
    """The part of a stream's data and schedule on which the steps before one depend. The rest is free to change."""

    def __init__(self, builder: Builder, step: int, stride: int, pass_number: int) -> None:
        self._builder, sources = builder, builder.source.sources
        self.by = sources.by
        self.count, weights, changes = len(sources.shard_starts), sources.weights, dict(sources.changes)
        if weights and stride > 0 and pass_number == 0:
            changes = {first: shares for first, shares in changes.items() if first < step}
            self.count = 1 + max(n for shares in (weights, *changes.values()) for n, one in enumerate(shares) if one)
        self._sources = Sources(
            sources.shard_starts[: self.count],
            weights and weights[: self.count],
            sources.by,
            {first: shares[: self.count] for first, shares in changes.items()},
        )

    def fingerprints(self) -> list[str]:
        """Return that of the data, and then those of the same data in another form."""
        samples = self._builder.source.samples
        parts = [source.fingerprint for source in samples.sources[: self.count]]
        as_mixture = hashlib.sha256("".join(parts).encode()).hexdigest()[:32]
        return [parts[0], as_mixture] if self.count == 1 else [as_mixture]

    def mixtures(self) -> list[str | None]:
        """Return the hash of the shares, and then that of the default shares, if they come to the same."""
        weights = self._sources.weights
        if self.count == 1:
            return [None]
        is_by_size = weights and len({Fraction(w) / size for w, size in zip(weights, self.sizes(), strict=False)}) == 1
        spellings = [weights, None] if is_by_size else [weights]
        return [_hash((spelling, self.by, *self._sources.changes.items())) for spelling in spellings]

    def sizes(self) -> list[int]:
        schedule = self._builder.planner.schedule
        return schedule.order.totals if isinstance(schedule, WalkedSchedule) else []

    def overlong_rule(self) -> str | None:
        """Return what happens to overlong samples, if there are any."""
        planner, stop = self._builder.planner, self._sources.shard_starts[-1][-1]
        if not (planner.overlong_samples[:1] < stop).any():
            return None
        drops_more = (planner.dropped_with_them[:1] < stop).any() and not planner.options.keep_groups
        return _DROP_ROLLOUTS if drops_more else planner.options.overlong

    def state(self, step: int, stride: int) -> LoaderState:
        planner, overlong = self._builder.planner, self.overlong_rule()
        options = planner.options
        # An option that has no effect on the plan is left out, so that changing it stops nobody from resuming.
        return LoaderState(
            format_version=LOADER_STATE.newest,
            step=step,
            stride=stride,
            data=self.fingerprints()[0],
            mixture=self.mixtures()[0],
            batch_size=options.batch_size and int(options.batch_size),
            step_tokens=options.step_tokens and int(options.step_tokens),
            max_length=int(planner.max_length) if overlong else None,
            overlong=overlong,
            shuffle=bool(options.shuffle),
            seed=int(options.seed) if options.shuffle else None,
            shuffle_window=int(options.shuffle_window) if options.shuffle else None,
            drop_last=bool(options.drop_last),
            keep_groups=bool(options.keep_groups),
            filter_zero_advantages=bool(options.filter_zero_advantages),
        )


def state_of(builder: Builder, step: int, stride: int, pass_number: int, fingerprint: str | None) -> dict[str, Any]:
    """Return the state before a step. `fingerprint` replaces that of the data."""
    past, schedule = _Past(builder, step, stride, pass_number), builder.planner.schedule
    shortcuts = None
    if isinstance(schedule, WalkedSchedule):
        landmark = _with_sources(schedule.landmark(step if pass_number == 0 else 0), past.count)
        steps = builder.epochs and schedule.steps_before(builder.epochs)
        epochs = builder.epochs and int(builder.epochs)
        shortcuts = _Shortcuts(landmark, _cost_name(builder, schedule), _plan_hash(builder), epochs, steps)
    notes = _Notes(
        pass_number, **_options_in_notes(builder.planner), shortcuts=shortcuts, checksum=_checksum(shortcuts)
    )
    state = past.state(step, stride)
    data = fingerprint or state.data
    if notes != _Notes():
        data += " " + msgspec.json.encode(notes).decode()
    return msgspec.structs.asdict(state) | {"data": data}


class SavedPlace:
    """A state that is being loaded."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        try:
            encoded = msgspec.json.encode(state)
        except (TypeError, ValueError, RecursionError) as error:
            raise FormatError(f"the loader's state is not what state_dict() returns: {error}.") from None
        saved = LOADER_STATE.decode(encoded, LoaderState, "the loader's state")
        fingerprint, _, notes = saved.data.partition(" ")
        self._state = msgspec.structs.replace(saved, data=fingerprint)
        try:
            self._notes = msgspec.json.decode(notes or "{}", type=_Notes)
        except msgspec.DecodeError as error:
            raise FormatError(f"the loader's state is damaged: {error}.") from None
        if self._notes.pass_number < 0 or self._notes.checksum != _checksum(self._notes.shortcuts):
            raise FormatError("the loader's state is damaged: its notes are not as they were written.")
        self.step, self.pass_number = saved.step, self._notes.pass_number

    def stream_for(
        self, builder: Builder, numbers: range | None, fingerprint: str | None
    ) -> tuple[Builder, range | None, str | None]:
        """Return a stream that has the saved one's past, or refuse. A state of version 1 keeps the plan that it had.

        `fingerprint` is that of such a state, if one was loaded before, and is returned anew.
        """
        saved, stride = self._state, 1 if numbers is None else numbers.step
        past = _Past(builder, saved.step, stride, self.pass_number)
        earlier: dict[str, Any] = {}
        if saved.data not in ([fingerprint] if fingerprint else past.fingerprints()):
            earlier = _unscoped_plan(builder, saved.data)
            fingerprint = saved.data if earlier else fingerprint
        if (saved.overlong, past.overlong_rule()) == ("drop", _DROP_ROLLOUTS):
            earlier["drops_rollouts"] = False
        if earlier:
            now, then = builder.planner, plan_source(builder.source, builder.planner.options, **earlier)
            if numbers is not None and builder.epochs is not None:
                length, saved_length = (planner.schedule.steps_before(builder.epochs) for planner in (now, then))
                stop = saved_length if numbers.stop == length else min(numbers.stop, saved_length)
                numbers = range(numbers.start, stop, numbers.step)
            builder = builder.with_planner(then)
            past = _Past(builder, saved.step, stride, self.pass_number)
        self._check_same_past(past, stride, builder.planner, fingerprint)
        self._take_shortcuts(builder)
        return builder, numbers, fingerprint

    def _check_same_past(self, past: _Past, stride: int, planner: Planner, fingerprint: str | None) -> None:
        saved, changes = self._state, []
        if saved.data not in ([fingerprint] if fingerprint else past.fingerprints()):
            changes.append("the data is not the same")
        if saved.mixture not in past.mixtures():
            changes.append(f"the mixture's weights, or what they count, are not the same before step {saved.step}")
        advice = "Undo the change, or start without the state."
        if changes and len(planner.orders) > 1:
            advice = (
                f"A mixture may change from step {saved.step} on, through a schedule such as "
                f"{{0: [9, 1, 0], {saved.step or 500}: [1, 1, 1]}}. "
                "A new source goes last, with the weight 0 until then."
            )
            if saved.mixture and saved.mixture == _hash((None, past.by)):
                advice += f" The run so far has mixed by size, and these sources have the sizes {past.sizes()}."
        if saved.stride != stride:
            changes.append(f"its slice of the steps had the stride {saved.stride}, and this one has {stride}")
        then = msgspec.structs.asdict(saved) | msgspec.structs.asdict(self._notes)
        now = msgspec.structs.asdict(past.state(saved.step, stride)) | _options_in_notes(planner)
        for name, value in now.items():
            if then[name] != value and name not in ("format_version", "stride", "data", "mixture"):
                changes.append(f"{name} was {then[name]!r} and is now {value!r}")
        if changes:
            raise ConfigError(
                f"the state is from another stream, so resuming would repeat or skip samples: {'; '.join(changes)}. "
                + advice
            )

    def _take_shortcuts(self, builder: Builder) -> None:
        shortcuts, schedule = self._notes.shortcuts, builder.planner.schedule
        if shortcuts is None or not isinstance(schedule, WalkedSchedule):
            return
        if shortcuts.cost == _cost_name(builder, schedule) and shortcuts.landmark.step <= self.step:
            schedule.learn_landmark(_with_sources(shortcuts.landmark, len(builder.planner.orders)))
        if shortcuts.plan == _plan_hash(builder) and shortcuts.epochs and shortcuts.steps is not None:
            schedule.learn_length(shortcuts.epochs, shortcuts.steps)


def _hash(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _checksum(shortcuts: _Shortcuts | None) -> int:
    return zlib.crc32(msgspec.json.encode(shortcuts))


def _options_in_notes(planner: Planner) -> dict[str, Any]:
    options = planner.options
    most = options.max_rollouts and int(options.max_rollouts)
    return {"lanes": int(options.lanes or 1), "fill": bool(options.fill), "max_rollouts": most}


def _cost_name(builder: Builder, schedule: WalkedSchedule) -> str:
    return "units" if schedule.order.counts_units else builder.source.sources.by


def _plan_hash(builder: Builder) -> str:
    sources, planner = builder.source.sources, builder.planner
    limit = (int(planner.max_length), planner.options.overlong) if len(planner.overlong_samples) else None
    return _hash((builder.source.fingerprint, sources.weights, sources.changes, sources.by, limit, len(planner.units)))


def _with_sources(landmark: Landmark, count: int) -> Landmark:
    """Leave out or add sources that have given nothing yet."""
    origins, costs, counts = ((*values, *[0] * count)[:count] for values in landmark.cursor[-3:])
    return landmark._replace(cursor=landmark.cursor._replace(origins=origins, costs=costs, counts=counts))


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
