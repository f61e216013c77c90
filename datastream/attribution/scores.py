"""Attribution's result, as numbers and as a dataset, and turning it into weights for the next run."""

import os
from collections.abc import Callable
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from datastream.convert.inspect.painting import ATTRIBUTION as CHANNEL_NAME
from datastream.errors import ConfigError, check_choice
from datastream.sample.channel import LOSS_WEIGHTS, Channel
from datastream.sample.chunk import Chunk
from datastream.sample.lazy import cached_property
from datastream.sample.sample import Sample
from datastream.sample.samples import SameRows, Samples, SampleSequence
from datastream.sample.targets import sample_targets
from datastream.store.dataset import Dataset
from datastream.store.mixture import as_samples
from datastream.store.writer import write_dataset

ATTRIBUTION = Channel(CHANNEL_NAME, "float32")
Direction = Literal["raises", "lowers"]
_Values = Callable[[int, Sample], NDArray[Any] | None]


class Attribution:
    """Derivatives of the query's loss with respect to weights of 1. A positive score raises that loss.

    Attributes:
        query_loss: That loss, after training.
        scores: One for each sample, in float64. Dropping some samples changes the loss by about minus their sum.
    """

    query_loss: float
    scores: NDArray[np.float64]

    def __init__(
        self, data: SampleSequence, query_loss: float, scores: NDArray[np.float64], by_token: NDArray[np.float64] | None
    ) -> None:
        self.query_loss, self.scores = query_loss, scores
        self._data, self._by_token = data, by_token

    @cached_property
    def token_scores(self) -> list[NDArray[np.float64]]:
        """For each sample, scores that are lined up with its `tokens` and add up to its own."""
        if self._by_token is None:
            raise ConfigError("only the samples' scores were kept. Pass per_token=True to attribute.")
        return np.split(self._by_token, self._data.sample_index.length.cumsum(dtype=np.int64)[:-1])

    def save(self, path: str | os.PathLike[str]) -> Dataset:
        """Write the data with the channel `attribution`. Without token scores, a sample's targets share its score."""
        return write_dataset(path, _WithChannel(self._data, ATTRIBUTION, self._response_scores))

    def _response_scores(self, number: int, sample: Sample) -> NDArray[np.float64]:
        if self._by_token is not None:
            return self.token_scores[number][len(sample.tokens) - sample.response_length :]
        is_target = sample_targets(sample)
        return np.asarray(is_target * self.scores[number] / max(is_target.sum(), 1))


def down_weight(
    data: Any,
    path: str | os.PathLike[str],
    share: float,
    *,
    factor: float = 0.0,
    per_token: bool = False,
    direction: Direction = "raises",
) -> Dataset:
    """Write a copy of scored data, with `loss_weights` multiplied by `factor` on the part that matters most.

    Args:
        data: A dataset that has the channel `attribution`, or its path.
        share: Of the samples, or with `per_token` of the tokens that have a score.
        direction: Whether to pick what `"raises"` the query's loss or what `"lowers"` it. Nothing else is changed.
            If the query shows a behaviour that you do not want, the data that teaches it lowers the loss.
    """
    check_choice("direction", direction, get_args(Direction))
    sign = 1 if direction == "raises" else -1
    data = as_samples(data)
    if not 0 <= share <= 1:
        raise ConfigError(f"share is {share}, but it must be from 0 to 1.")
    if ATTRIBUTION.name not in data.schema.names:
        raise ConfigError("the data has no attribution channel. Give the folder that `datastream attribute` wrote.")

    def effect(sample: Sample) -> NDArray[Any]:
        scores: NDArray[Any] = sign * sample.channels.get(ATTRIBUTION.name, np.zeros(sample.response_length))
        return scores if per_token else scores.sum(dtype=np.float64, keepdims=True)

    rows = list(map(effect, data))
    effects = np.concatenate(rows)
    count = round(share * (np.count_nonzero(effects) if per_token else len(effects)))
    is_chosen = np.zeros(len(effects), bool)
    is_chosen[np.argsort(-effects, kind="stable")[:count]] = True
    chosen = np.split(is_chosen & (effects > 0), np.cumsum([len(row) for row in rows])[:-1])

    def weights(number: int, sample: Sample) -> NDArray[Any]:
        before = np.ones(sample.response_length) if sample.loss_weights is None else sample.loss_weights
        return np.asarray(before * np.where(chosen[number], factor, 1))

    return write_dataset(path, _WithChannel(data, LOSS_WEIGHTS, weights))


class _WithChannel(SameRows):
    """`data`, with a channel that is computed when a chunk is read, so that a copy holds one chunk at a time."""

    def __init__(self, data: SampleSequence, channel: Channel, values: _Values) -> None:
        super().__init__(data, [channel])
        self._channel, self._values = channel, values

    def chunk(self, number: int) -> Chunk:
        samples = Samples.from_checked([self.base.verified_chunk(number).batch], self.base.channels)
        rows = enumerate(samples, int(self.chunk_starts[number]))
        return samples.with_channel(self._channel, (self._values(*pair) for pair in rows)).chunk(0)
