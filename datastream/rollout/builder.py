"""Recording an agent loop as it runs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from datastream.errors import SampleError
from datastream.rollout.episode import TurnJoiner
from datastream.sample.channel import BUILT_IN, TOKENS, Channel, merge_channels
from datastream.sample.images.encoded import checked_images
from datastream.sample.records import AdapterRef, Status
from datastream.sample.sample import Sample
from datastream.sample.values import as_numbers, cast_values


class RolloutBuilder:
    """Builds the samples of one episode from its exact tokens. Nothing that was sampled is tokenized again.

    Args:
        channels: Declares the user channels that `add_response` is given.
    """

    def __init__(
        self,
        *,
        group_id: str | None = None,
        rollout_id: str | None = None,
        adapter: AdapterRef | None = None,
        channels: Iterable[Channel] = (),
    ) -> None:
        self._records: dict[str, Any] = {"group_id": group_id, "rollout_id": rollout_id, "adapter": adapter}
        self._episode = TurnJoiner(merge_channels(BUILT_IN.values(), channels))
        # The context is the start of a buffer that is only written to past its end, so turns can share it.
        self._buffer: NDArray[np.int32] = np.empty(0, np.int32)
        self._length = 0
        self._images: list[bytes] = []  # never changed in place, as turns share it

    @property
    def tokens(self) -> list[int]:
        """The context so far: what to give the model next."""
        return list(self._buffer[: self._length].tolist())

    @property
    def images(self) -> list[bytes]:
        """The images of the context so far."""
        return list(self._images)

    def add_prompt(self, tokens: ArrayLike, *, images: Sequence[bytes] = ()) -> None:
        """Set the whole context. Unless it starts with an earlier response and its context, a new sample starts."""
        self._buffer, self._images = _token_ids(tokens), checked_images("images", images)
        self._length = len(self._buffer)

    def add_observation(self, tokens: ArrayLike, *, images: Sequence[bytes] = ()) -> None:
        """Append tokens that the model did not sample, such as a tool's output. They are not trained."""
        added = checked_images("images", images)
        self._length = len(self._followed_by(_token_ids(tokens)))
        self._images = self._images + added if added else self._images

    def add_response(
        self,
        tokens: ArrayLike,
        log_probs: ArrayLike | None = None,
        *,
        weight_version: int | None = None,
        channels: Mapping[str, ArrayLike | None] | None = None,
    ) -> None:
        """Append tokens that the model sampled from the context, with their log-probs.

        Args:
            channels: The values of user channels for these tokens. One with `span="tokens"` covers the context too.
        """
        if self._length == 0:
            raise SampleError("the response has no prompt. Call add_prompt first.")
        whole = self._followed_by(_token_ids(tokens))
        turn = Sample(
            whole[self._length - 1 :],  # the rest of the context has been checked
            len(whole) - self._length,
            rollout_log_probs=log_probs,
            weight_versions=None if weight_version is None else [weight_version],
            channels=channels,
            **self._records,
        )
        self._episode.add(whole, turn, self._images)
        self._length = len(whole)

    def finish(
        self, reward: float | dict[str, float] | None = None, *, status: Status = "completed", metadata: Any = None
    ) -> list[Sample]:
        """Return the episode's samples, up to its last response. Each has the reward, status and metadata."""
        records: dict[str, Any] = self._records | {"reward": reward, "status": status, "metadata": metadata}
        if self._episode:
            return self._episode.samples(**records)
        if self._length == 0:
            raise SampleError("the rollout is empty. Call add_prompt first.")
        return [Sample(self._buffer[: self._length], 0, images=self._images, **records)]

    def _followed_by(self, tokens: NDArray[np.int32]) -> NDArray[np.int32]:
        """Return the context and then `tokens`, which do not count as part of it yet."""
        stop = self._length + len(tokens)
        if stop > len(self._buffer):
            self._buffer = np.concatenate([self._buffer[: self._length], np.empty(stop + len(tokens), np.int32)])
        self._buffer[self._length : stop] = tokens
        return self._buffer[:stop]


def _token_ids(tokens: ArrayLike) -> NDArray[np.int32]:
    ids = as_numbers(TOKENS.name, tokens)
    return cast_values(TOKENS, ids, len(ids))
