"""The calls of one episode as a tree of tokens, in memory that is linear in its distinct tokens."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from datastream.engine import forks
from datastream.engine.forks import Reply, RequestHashes
from datastream.engine.openai_api import Json
from datastream.engine.responses import Sampled
from datastream.sample.channel import SAMPLING_IDS, Channel
from datastream.sample.ragged import Ragged
from datastream.sample.sample import Sample

_ID_TYPE, _LOG_PROB_TYPE = np.dtype("<i4"), np.dtype("<f4")
_SHOWN_TOKENS = 12


class SampledTurn(msgspec.Struct, frozen=True, array_like=True):
    """One answer with its prompt. Its tokens are the first `shared` of the turn `parent`, and then its own."""

    parent: int | None
    shared: int
    own_tokens: bytes
    log_probs: bytes
    continues: int | None
    """The turn that lies wholly in its prompt, and whose sample it joins."""
    fork: str | None
    """Why it starts a new sample, unless it is the first."""
    weight_versions: list[int]
    is_cut: bool
    reply: Reply
    mask_lengths: bytes = b""
    mask_ids: bytes = b""
    own_routing: bytes = b""
    """The routing of its tokens from `routing_start` on. That of the earlier ones is the parent's."""
    routing_start: int = 0

    @property
    def length(self) -> int:
        return self.shared + len(self.own_tokens) // _ID_TYPE.itemsize

    @property
    def prompt_length(self) -> int:
        return self.length - len(self.log_probs) // _LOG_PROB_TYPE.itemsize


class RecordedCall(msgspec.Struct, array_like=True):
    """A request that the engine has answered, with a turn for each of its choices."""

    request: int
    """A hash, which a retry has too."""
    conversation: RequestHashes
    images: list[int]
    is_forced: bool
    is_received: bool
    """An answer that did not reach the agent had no part in its reward, and is not trained."""
    turns: list[SampledTurn] = []


class Fork(NamedTuple):
    """The tokens around the first difference between a prompt and the earlier turn that is most like it."""

    cause: str
    position: int
    before: list[int]
    after: list[int]


class Transcript:
    def __init__(self) -> None:
        self.calls: list[RecordedCall] = []
        self._turns: list[tuple[RecordedCall, SampledTurn]] = []

    def restore(self, call: RecordedCall) -> None:
        self.calls.append(call)
        self._turns += [(call, turn) for turn in call.turns]

    def add(self, call: RecordedCall, request: Json, answers: list[tuple[Sampled, Reply]]) -> list[Fork]:
        """Give a call its turns, and return the forks that they make."""
        self.calls.append(call)
        found = []
        for sampled, reply in answers:
            prompt = sampled.prompt.astype(_ID_TYPE, copy=False)
            matches = self._matches(prompt)
            received = [number for number, (other, _) in enumerate(self._turns) if other.is_received]
            parent = max(reversed(received), key=matches.__getitem__, default=None)
            continues = self._continued_turn(call, received, matches)
            shared, cause = 0 if parent is None else matches[parent], None
            if parent is not None and continues is None and call.is_received:
                found.append(self._fork(parent, shared, call, request, prompt))
                cause = found[-1].cause
            turn = SampledTurn(
                parent=parent,
                shared=shared,
                own_tokens=np.concatenate([prompt[shared:], sampled.tokens], dtype=_ID_TYPE).tobytes(),
                log_probs=sampled.log_probs.astype(_LOG_PROB_TYPE).tobytes(),
                continues=continues,
                fork=cause,
                weight_versions=sampled.weight_versions,
                is_cut=sampled.is_cut,
                reply=reply,
                **_stored_masks(sampled),
                **self._stored_routing(sampled, call, parent, shared),
            )
            call.turns.append(turn)
            self._turns.append((call, turn))
        return found

    def _stored_routing(self, sampled: Sampled, call: RecordedCall, parent: int | None, shared: int) -> dict[str, Any]:
        """An engine sends the whole prompt's routing with each call. Keeping the first lets forks share a prefix."""
        if sampled.routes is None:
            return {}
        start = 0
        if parent is not None:
            other, turn = self._turns[parent]
            if turn.own_routing and _has_images_of(call, other):
                start = min(shared, turn.length - 1)  # a turn's last token was not routed
        return {"own_routing": sampled.routes[start:].tobytes(), "routing_start": start}

    def _matches(self, prompt: NDArray[np.int32]) -> list[int]:
        """Return how many tokens the prompt has in common with the start of each turn."""
        content, matches = prompt.tobytes(), list[int]()
        for _, turn in self._turns:
            inherited = 0 if turn.parent is None else matches[turn.parent]
            if inherited < turn.shared:
                matches.append(inherited)
            elif content.startswith(turn.own_tokens, turn.shared * _ID_TYPE.itemsize):
                matches.append(turn.length)
            else:
                rest = prompt[turn.shared : turn.length]
                differs = rest != np.frombuffer(turn.own_tokens, _ID_TYPE)[: len(rest)]
                matches.append(turn.shared + (int(differs.argmax()) if differs.any() else len(rest)))
        return matches

    def _continued_turn(self, call: RecordedCall, received: list[int], matches: list[int]) -> int | None:
        """Return the longest turn that ends a sample and lies wholly in the prompt. Of equals, that is the latest."""
        taken = {self._turns[number][1].continues for number in received}
        fitting = []
        for number in reversed(received):
            other, turn = self._turns[number]
            # Two images of one size have the same tokens.
            if number not in taken and matches[number] == turn.length and _has_images_of(call, other):
                fitting.append(number)
        return max(fitting, key=matches.__getitem__, default=None)

    def _fork(self, parent: int, position: int, call: RecordedCall, request: Json, prompt: NDArray[np.int32]) -> Fork:
        other, turn = self._turns[parent]
        if other.conversation == call.conversation or (position == turn.length and _has_images_of(call, other)):
            cause = "branch"
        elif position < turn.prompt_length or not _has_images_of(call, other):
            cause = forks.cause_in_prompt(other.conversation, request)
        else:
            cause = forks.cause_in_answer(other.conversation, turn.reply, request)
        around = slice(max(position - _SHOWN_TOKENS, 0), position + _SHOWN_TOKENS)
        return Fork(cause, position, self._tokens(turn)[around].tolist(), prompt[around].tolist())

    def _tokens(self, turn: SampledTurn) -> NDArray[np.int32]:
        tokens, missing = np.empty(turn.length, np.int32), turn.length
        while True:
            if turn.shared < missing:
                tokens[turn.shared : missing] = np.frombuffer(turn.own_tokens, _ID_TYPE)[: missing - turn.shared]
                missing = turn.shared
            if turn.parent is None:
                return tokens
            turn = self._turns[turn.parent][1]

    def _routing(self, turn: SampledTurn, channel: Channel) -> NDArray[Any]:
        routing, missing = channel.filled(turn.length), turn.length
        while missing:
            if turn.routing_start < missing:
                own = np.frombuffer(turn.own_routing, channel.dtype).reshape(-1, *channel.shape)
                routing[turn.routing_start : missing] = own[: missing - turn.routing_start]
                missing = turn.routing_start
            if turn.parent is not None:
                turn = self._turns[turn.parent][1]
        return routing

    @property
    def has_routing(self) -> bool:
        return any(turn.own_routing for _, turn in self._turns)

    @property
    def received_calls(self) -> list[RecordedCall]:
        return [call for call in self.calls if call.is_received]

    def fork_counts(self) -> dict[str, int]:
        return dict(Counter(turn.fork for call in self.received_calls for turn in call.turns if turn.fork))

    def samples(
        self, images: Mapping[int, bytes], trains_forced: bool, routing: Channel | None = None
    ) -> Iterator[Sample]:
        """Yield a sample for each run of turns that continue one another, unless it has nothing to train."""
        runs: dict[int | None, list[tuple[RecordedCall, SampledTurn]]] = {}
        for number, (call, turn) in enumerate(self._turns):
            if call.is_received:
                runs[number] = [*runs.pop(turn.continues, ()), (call, turn)]
        for run in runs.values():
            trained = [(call, turn) for call, turn in run if trains_forced or not call.is_forced]
            if trained:
                yield self._sample(*run[-1], trained, images, routing)

    def _sample(
        self,
        call: RecordedCall,
        last: SampledTurn,
        trained: list[tuple[RecordedCall, SampledTurn]],
        images: Mapping[int, bytes],
        routing: Channel | None,
    ) -> Sample:
        mask, log_probs = np.zeros(last.length, np.int32), np.zeros(last.length, np.float32)
        for _, turn in trained:
            mask[turn.prompt_length : turn.length] = 1
            log_probs[turn.prompt_length : turn.length] = np.frombuffer(turn.log_probs, _LOG_PROB_TYPE)
        start = trained[0][1].prompt_length
        # Log-probs under a grammar are not the model's, so a later RL run must not find them.
        is_forced = any(own.is_forced for own, _ in trained)
        channels: dict[str, Any] = {}
        if any(turn.mask_ids for _, turn in trained):
            channels[SAMPLING_IDS.name] = _masks([turn for _, turn in trained], last.length)[start:]
        if routing is not None and last.own_routing:
            channels[routing.name] = self._routing(last, routing)
        return Sample(
            self._tokens(last),
            last.length - start,
            loss_mask=mask[start:],
            rollout_log_probs=None if is_forced else log_probs[start:],
            weight_versions=sorted({version for _, turn in trained for version in turn.weight_versions}),
            images=[images[key] for key in call.images],
            channels=channels,
        )


def _stored_masks(sampled: Sampled) -> dict[str, Any]:
    if sampled.masks is None:
        return {}
    lengths, ids = (part.astype(_ID_TYPE).tobytes() for part in (sampled.masks.lengths, sampled.masks.flat))
    return {"mask_lengths": lengths, "mask_ids": ids}


def _masks(turns: list[SampledTurn], length: int) -> Ragged:
    """Return a list for each token of a sample. It is empty, which means the whole vocabulary, outside these turns."""
    lengths = np.zeros(length, np.int64)
    for turn in turns:
        if turn.mask_ids:
            lengths[turn.prompt_length : turn.length] = np.frombuffer(turn.mask_lengths, _ID_TYPE)
    return Ragged.from_lengths(lengths, np.frombuffer(b"".join(turn.mask_ids for turn in turns), _ID_TYPE))


def _has_images_of(call: RecordedCall, earlier: RecordedCall) -> bool:
    return call.images[: len(earlier.images)] == earlier.images
