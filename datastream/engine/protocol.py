"""What a recorder and its clients say to each other about episodes."""

from typing import Annotated, Any

import msgspec

from datastream.sample.records import Status

EpisodeId = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_-]+\Z", min_length=16, max_length=64)]


class RequestError(Exception):
    """A request that the recorder answers with an HTTP error. A status of 503 means that a retry may succeed."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Opening(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The body of `POST /episodes`."""

    id: EpisodeId | None = None
    """Chosen by the client, so that a request which is sent again opens one episode."""
    group_id: str | None = None
    group_size: Annotated[int, msgspec.Meta(ge=1)] | None = None
    source: str | None = None
    evaluation: bool = False
    metadata: Any = None


class Outcome(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The body of `POST /episodes/ID/finish`."""

    reward: float | dict[str, float] | None = None
    status: Status | None = None


class Summary(msgspec.Struct):
    """What became of an episode, which is the answer to `finish`."""

    status: Status
    calls: int
    forced_calls: int
    samples: int
    trained_tokens: int
    forks: dict[str, int]
    problem: str | None = None
    """Why the episode ended as failed, though it was finished otherwise."""
