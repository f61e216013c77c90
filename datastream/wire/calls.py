"""From the arguments of a put, a score or a step to a checked request. Both clients use these."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, groupby
from numbers import Real
from typing import Any, NamedTuple, get_args

import msgspec

from datastream.errors import ConfigError, QueueError, WireError, check_choice
from datastream.sample.records import AdapterRef, checked_reward, checked_text
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples, SampleSequence, with_records
from datastream.sample.scopes import all_scopes, own_chunks
from datastream.wire import protocol
from datastream.wire.codec import Compression, encode_as_one_scope, has_lineage
from datastream.wire.connection import Connection
from datastream.wire.joining import concatenated
from datastream.wire.protocol import FinalStatus, PutOptions, PutsReply, PutsRequest, Score, ScoresRequest

_MAX_SHARE = 1e15


class PutCall(NamedTuple):
    samples: Samples | list[Sample]
    options: PutOptions


def put_call(
    samples: Iterable[Sample], key: str | None, group_size: int | None, source: str | None, evaluation: bool
) -> PutCall:
    if key is not None and not (isinstance(key, str) and 0 < len(key) <= protocol.MAX_KEY_LENGTH):
        raise ConfigError(f"key is {key!r:.80}, but it must be 1 to {protocol.MAX_KEY_LENGTH} characters of text.")
    protocol.check_put_options(group_size, source, evaluation)
    held: Samples | list[Sample]
    if isinstance(samples, Sample):
        held = [samples]
    elif isinstance(samples, SampleSequence):
        held = samples if isinstance(samples, Samples) else Samples(samples)
    else:
        held = list(samples)
    key = uuid.uuid4().hex if key is None else checked_text("key", key)
    size = None if group_size is None else int(group_size)
    return PutCall(held, PutOptions(key, len(held), size, source or protocol.DEFAULT_SOURCE, evaluation))


def score_call(rollout_id: str, reward: Any, status: FinalStatus, adapter: AdapterRef | None) -> Score:
    check_choice("status", status, get_args(FinalStatus))
    checked = None if reward is None else checked_reward("reward", reward)
    return Score(checked_text("rollout_id", rollout_id), checked, status, tenant_of(adapter))


def tenant_of(adapter: AdapterRef | None) -> str | None:
    if adapter is not None and not isinstance(adapter, AdapterRef):
        raise ConfigError(
            f"adapter is {adapter!r:.80}, but it must be an AdapterRef with the same registration_id as the samples."
        )
    return None if adapter is None else adapter.tenant


def checked_mix(mix: Mapping[str, float] | None) -> dict[str, float]:
    if mix is not None and not isinstance(mix, Mapping):
        raise ConfigError(f"mix is {mix!r:.80}, but it must be a dict from each source to its share.")
    for source, share in (mix or {}).items():
        protocol.check_source(source)
        if not isinstance(share, Real) or not 0 <= float(share) <= _MAX_SHARE:
            raise ConfigError(f"the mix gives {source} the share {share!r:.80}, but it must be a number from 0.")
    if mix and not any(mix.values()):
        raise ConfigError("the mix gives no source a share above 0.")
    return {source: float(share) for source, share in (mix or {}).items()}


def unanswered(key: str | None) -> str:
    """Return what to tell a worker whose put may have reached the server."""
    how = "key=error.key" if key is None else f"key={key!r}"
    return f"the put got no answer, so it may or may not be stored. Send it again with {how}, and it is stored once."


class WorkerConnection:
    """Sends puts and scores, several at a time."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._endings: int | None = None

    def put(
        self, puts: Sequence[PutCall], compression: Compression | None, timeout: float | None, *, waits_for_room: bool
    ) -> dict[int, str]:
        """Return the reason for each put that found no room. An error is about all of them."""
        content = encode_as_one_scope(_joined(puts), compression)
        if len(content) > protocol.MAX_PUT_BYTES:
            raise WireError(f"the put has {len(content)} bytes, but the limit is {protocol.MAX_PUT_BYTES}. Split it.")
        request = PutsRequest(puts=[put.options for put in puts], waits_for_room=waits_for_room, endings=self._endings)
        losses: list[None] = []
        try:
            (answer,) = self._connection.call("put_many", request, timeout, content, lambda: losses.append(None))
        except QueueError as error:
            error.key = puts[0].options.key if len(puts) == 1 else None
            if losses:
                error.args = (f"{unanswered(error.key)} The last try ended with: {error}",)
            raise
        reply = msgspec.json.decode(answer, type=PutsReply)
        if self._endings is None:
            self._endings = reply.endings
        return reply.no_room

    def score(self, scores: Sequence[Score]) -> list[bool]:
        (answer,) = self._connection.call("score", ScoresRequest(scores=list(scores)))
        return msgspec.json.decode(answer, type=list[bool])


def _joined(puts: Sequence[PutCall]) -> Samples:
    """Return the samples of all puts with their ids as they are. Lists are checked together, which costs far less."""
    parts: list[Samples] = []
    for is_by_hand, run in groupby(puts, lambda put: isinstance(put.samples, list) and not has_lineage(put.samples)):
        if is_by_hand:
            parts.append(Samples(chain.from_iterable(put.samples for put in run)))
        else:
            parts += map(_as_one_scope, run)
    if any(part.facts != parts[0].facts for part in parts):
        raise ConfigError("puts of different origins cannot share a request.")  # so each is sent by itself
    return parts[0] if len(parts) == 1 else concatenated([part.table for part in parts], parts[0].facts)


def _as_one_scope(put: PutCall) -> Samples:
    samples = put.samples if isinstance(put.samples, Samples) else Samples(put.samples)
    if put.options.group_size is None or all_scopes(samples) is None:
        return samples
    # With group_size, equal group ids are meant to meet.
    group_ids = [name for chunk in own_chunks(samples) for name in chunk.batch["group_id"].to_pylist()]
    return with_records(concatenated([samples.table], samples.facts), group_id=group_ids)
