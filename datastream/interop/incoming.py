"""What every import shares: reading another system's objects, or their JSON, without importing that system."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from datastream.errors import SampleError
from datastream.sample.channel import BUILT_IN, ROUTED_EXPERTS, Channel, merge_channels
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples
from datastream.sample.values import as_numbers

# Only the first three say that an answer is complete. A reason that is not here is refused.
_STATUSES = {
    **dict.fromkeys(["stop", "tool_calls", "function_call"], "completed"),
    **dict.fromkeys(["length", "repetition"], "truncated"),
    **dict.fromkeys(["abort", "server_interrupted", "content_filter"], "aborted"),
    "error": "failed",
}
_VERSION_DIGITS = 18  # which always fit in 64 bits

_Item = TypeVar("_Item")


def field(holder: Any, *names: str) -> Any:
    """Return the first of some keys or attributes that is not None."""
    for name in names:
        value = holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
        if value is not None:
            return value
    return None


def required(holder: Any, *names: str, fix: str) -> Any:
    value = field(holder, *names)
    if value is None:
        raise SampleError(f"the {type(holder).__name__} has no {names[0]}. {fix}")
    return value


def status_of(finish_reason: Any) -> str:
    """Return the status of an answer that an engine ended for this reason. A status may stand for a reason."""
    if finish_reason in _STATUSES.values():
        return str(finish_reason)
    if finish_reason is None:
        raise SampleError("the answer has no finish reason, so it may not have ended. Set the status yourself.")
    if not isinstance(finish_reason, str) or finish_reason not in _STATUSES:
        raise SampleError(f"the finish reason {finish_reason!r:.80} is not a known one. Set the status yourself.")
    return _STATUSES[finish_reason]


def as_id(value: Any) -> str | None:
    return None if value is None else str(value.item() if hasattr(value, "item") else value)


def version_numbers(labels: Iterable[Any]) -> list[int]:
    """Engines label weights with text, and with "default" until they are given a label."""
    texts = [as_id(field(label, "version") or label) or "" for label in labels]
    for text in texts:
        if not (text.isdecimal() and len(text) <= _VERSION_DIGITS) and text != "default":
            raise SampleError(
                f"the weight version is {text!r:.80}. Label weights with whole numbers below 10**{_VERSION_DIGITS}."
            )
    return [int(text) for text in texts if text != "default"]


def with_routing(channels: Iterable[Channel], routes: Iterable[Any]) -> tuple[Channel, ...]:
    """Return the built-in channels and `channels`, and one for the experts' routes if there are any."""
    channels = merge_channels(BUILT_IN.values(), channels)
    first = next((route for route in routes if route is not None), None)
    if first is None or any(channel.name == ROUTED_EXPERTS for channel in channels):
        return channels
    shape = as_numbers(ROUTED_EXPERTS, first).shape[1:]
    return (*channels, Channel(ROUTED_EXPERTS, "int32", shape, fill=-1, span="tokens", describes="input"))


def sample_of(tokens: Any, response_length: Any, values: dict[str, Any], **records: Any) -> Sample:
    built_in = {name: row for name, row in values.items() if name in BUILT_IN}
    others = {name: row for name, row in values.items() if name not in BUILT_IN}
    return Sample(tokens, response_length, channels=others, **built_in, **records)


def collect(convert: Callable[[_Item], Sample], items: Iterable[_Item], channels: Iterable[Channel] = ()) -> Samples:
    return Samples(map(convert, items), (channel for channel in channels if channel.name not in BUILT_IN))
