"""Every error that datastream raises. Each also derives from the built-in that a caller would try first."""

from collections.abc import Collection
from numbers import Integral
from typing import TypeVar

__all__ = [
    "AlreadyExistsError",
    "ConfigError",
    "ConvertError",
    "DatastreamError",
    "DatastreamWarning",
    "EngineError",
    "FormatError",
    "NotFoundError",
    "OutOfRangeError",
    "QueueError",
    "QueueTimeoutError",
    "SampleError",
    "StorageError",
    "TrainingError",
    "WireError",
]

_Error = TypeVar("_Error", bound=Exception)


class DatastreamError(Exception):
    """The base of all datastream errors. The message names the cause and, where there is one, the fix."""

    is_on_all_ranks = False
    """Whether every rank raises it, so that they can still act together."""


class SampleError(DatastreamError, ValueError):
    """A sample, or the declaration of a channel, is invalid."""


class ConfigError(DatastreamError, ValueError):
    """An argument is invalid, or does not fit the data or another argument."""


class ConvertError(DatastreamError, ValueError):
    """A record cannot be turned into a sample with an exact mask."""


class FormatError(DatastreamError, ValueError):
    """Stored data is damaged, or is in a format that this release does not read."""


class WireError(DatastreamError, ValueError):
    """Bytes from another process are truncated, corrupt, oversized or of the wrong type."""


class QueueError(DatastreamError, ConnectionError):
    """A rollout queue cannot be reached, or refuses a request."""

    key: str | None = None
    """If a put failed, the key under which it is safe to send it again."""


class QueueTimeoutError(QueueError, TimeoutError):
    """A rollout queue did not have the samples, or the room, in time."""


class EngineError(DatastreamError, ConnectionError):
    """An inference engine or a recorder cannot be reached, refuses a request, or gives an answer unfit to train on."""


class NotFoundError(DatastreamError, FileNotFoundError):
    """A file, dataset, tokenizer or model is not there."""


class AlreadyExistsError(DatastreamError, FileExistsError):
    """Writing would replace something that the caller did not ask to replace."""


class StorageError(DatastreamError, OSError):
    """Storage failed, or another writer holds it."""


class OutOfRangeError(DatastreamError, IndexError):
    """An index is past the end of the samples or the steps."""


class TrainingError(DatastreamError, RuntimeError):
    """Training cannot go on."""

    samples: tuple[int, ...] = ()
    """If a step's loss is not finite, the samples whose own loss is not."""


class DatastreamWarning(UserWarning):
    """The work goes on, but its result is probably not what was meant."""


def printable(text: object) -> str:
    """Spell out control characters, so that text from a user's file cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def on_all_ranks(error: _Error) -> _Error:
    vars(error)["is_on_all_ranks"] = True
    return error


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ConfigError(f"{name} is {value!r}, but it must be one of {', '.join(map(repr, choices))}.")


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ConfigError(f"{name} is {value!r}, but it must be a whole number of at least {minimum}.")


def check_temperature(temperature: float) -> None:
    if not 0 < temperature < float("inf"):
        raise ConfigError(f"temperature is {temperature}, but it must be a finite number above 0.")
