"""One training sample."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from xxhash import xxh3_128_digest

from datastream.errors import SampleError
from datastream.sample import records
from datastream.sample.channel import BUILT_IN, TOKENS, Channel
from datastream.sample.images.encoded import checked_images
from datastream.sample.lineage import Lineage, record_refs_of
from datastream.sample.origin import Origin
from datastream.sample.records import AdapterRef, Status
from datastream.sample.source_records import SourceRecord, tokens_hash
from datastream.sample.values import as_channel_values, as_numbers, cast_values


@dataclass(frozen=True, init=False, eq=False)
class Sample:
    """A prompt followed by a response, with the signal to train on it.

    The built-in channels cover the last `response_length` tokens. Lists, arrays and tensors go in, are checked and
    copied, and come out as NumPy arrays. To change a field, use `dataclasses.replace`.

    `images` holds the bytes of image files, in the order of their placeholders among the tokens.

    A sample that comes from a dataset, a `Samples` or the wire keeps its `scope`, `origin` and `record` in `lineage`.
    Equality ignores those. Pickling keeps them, and so does `dataclasses.replace` where they still hold.
    """

    tokens: NDArray[np.int32]
    response_length: int
    loss_mask: NDArray[np.int32] | None
    loss_weights: NDArray[np.float32] | None
    advantages: NDArray[np.float32] | None
    rollout_log_probs: NDArray[np.float32] | None
    old_log_probs: NDArray[np.float32] | None
    ref_log_probs: NDArray[np.float32] | None
    teacher_log_probs: NDArray[np.float32] | None
    reward: float | dict[str, float] | None
    group_id: str | None
    rollout_id: str | None
    status: Status
    weight_versions: list[int]
    adapter: AdapterRef | None
    metadata: Any
    channels: dict[str, NDArray[Any]]
    images: list[bytes] = field(repr=False)
    lineage: Lineage | None = field(repr=False, compare=False)

    def __init__(
        self,
        tokens: ArrayLike,
        response_length: int,
        *,
        loss_mask: ArrayLike | None = None,
        loss_weights: ArrayLike | None = None,
        advantages: ArrayLike | None = None,
        rollout_log_probs: ArrayLike | None = None,
        old_log_probs: ArrayLike | None = None,
        ref_log_probs: ArrayLike | None = None,
        teacher_log_probs: ArrayLike | None = None,
        reward: float | Mapping[str, float] | None = None,
        group_id: str | None = None,
        rollout_id: str | None = None,
        status: Status = "completed",
        weight_versions: Iterable[int] | None = None,
        adapter: AdapterRef | None = None,
        metadata: Any = None,
        channels: Mapping[str, ArrayLike | None] | None = None,
        images: Sequence[bytes] | None = None,
        lineage: Lineage | None = None,
    ) -> None:
        given = locals()  # by name, so that the table of channels drives the checks
        ids = as_numbers(TOKENS.name, tokens)
        length = records.checked_int("response_length", response_length)
        checked: dict[str, Any] = {"tokens": cast_values(TOKENS, ids, len(ids)), "response_length": length}
        problem = length_problem(len(ids), length)
        if problem:
            raise SampleError(problem)
        for name, channel in BUILT_IN.items():
            checked[name] = None if given[name] is None else cast_values(channel, as_numbers(name, given[name]), length)
        for name, check in _OPTIONAL_RECORDS.items():
            checked[name] = None if given[name] is None else check(name, given[name])
        vars(self).update(
            checked,
            status=records.checked_status("status", status),
            weight_versions=records.checked_versions(
                "weight_versions", () if weight_versions is None else weight_versions
            ),
            channels=_user_channels({} if channels is None else channels),
            images=[] if images is None else checked_images("images", images),
        )
        vars(self)["lineage"] = lineage and lineage.for_values(self.channels | vars(self))

    @property
    def scope(self) -> str | None:
        """Names the samples among which the ids have their meaning. It is None for a sample that was made by hand."""
        return self.lineage.scope if self.lineage else None

    @property
    def origin(self) -> Origin | None:
        """The tokenizer and template that made the tokens, if they are known."""
        return self.lineage.facts.origin if self.lineage else None

    @property
    def record(self) -> SourceRecord | None:
        """What the sample was converted from, with its file and line. It is read from the dataset on each use."""
        return record_refs_of([self.lineage]).read()[0]

    @property
    def record_id(self) -> str:
        """A hash of the record's text, which is the same under every tokenizer. Without a record, of the tokens."""
        known = int(record_refs_of([self.lineage]).keys()["record_id"][0])
        return f"{known or tokens_hash(self.tokens, map(xxh3_128_digest, self.images)):016x}"

    def get_reward_value(self, args: object = None) -> float:
        """Return the reward as one number. Of a dictionary, that is the part which `args.reward_key` names."""
        key = args.get("reward_key") if isinstance(args, Mapping) else getattr(args, "reward_key", None)
        return records.reward_value(self.reward, key)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sample):
            return NotImplemented
        mine, theirs = set_channels(self), set_channels(other)
        others = [field.name for field in fields(self) if field.compare and field.name not in (*mine, "channels")]
        return (
            mine.keys() == theirs.keys()
            and all(np.array_equal(values, theirs[name]) for name, values in mine.items())
            and all(getattr(self, name) == getattr(other, name) for name in others)
        )


_OPTIONAL_RECORDS: dict[str, Any] = {
    "reward": records.checked_reward,
    "group_id": records.checked_text,
    "rollout_id": records.checked_text,
    "adapter": records.checked_adapter,
    "metadata": records.checked_json,
}


def _user_channels(channels: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    if not isinstance(channels, Mapping):
        raise SampleError(f"channels is {channels!r:.80}, but a sample takes a dict from each name to its values.")
    for name in channels:
        if name == TOKENS.name or name in BUILT_IN:
            raise SampleError(f"channels holds {name}, which is built in. Pass it as Sample({name}=...).")
    return {name: as_channel_values(name, values) for name, values in channels.items() if values is not None}


def length_problem(length: int, response_length: int) -> str | None:
    if length == 0:
        return "tokens is empty, but a sample needs at least one token."
    if not 0 <= response_length <= length:
        return f"response_length is {response_length}, but it must be from 0 to the count of tokens, {length}."
    return None


def unchecked_sample(tokens: NDArray[np.int32], loss_mask: NDArray[np.int32]) -> Sample:
    """Return a sample that owns arrays known to be valid, in a tenth of the time that checking them takes."""
    sample = Sample.__new__(Sample)
    vars(sample).update(
        _UNSET,
        tokens=tokens,
        response_length=len(loss_mask),
        loss_mask=loss_mask,
        weight_versions=[],
        channels={},
        images=[],
    )
    return sample


_UNSET = vars(Sample([0], 0))


def set_channels(sample: Sample) -> dict[str, NDArray[Any]]:
    """Return the tokens and the values of every channel that the sample sets, built in or not."""
    fields = vars(sample)
    built_in = {name: fields[name] for name in (TOKENS.name, *BUILT_IN) if fields[name] is not None}
    return built_in | sample.channels


def covered_length(channel: Channel, length: Any, response_length: Any) -> Any:
    """Return how many tokens the channel covers, for one sample or for arrays of lengths."""
    return response_length if channel.span == "response" else length
