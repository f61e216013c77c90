"""Joining turns as they come, in time and memory linear in the samples that result."""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datastream.errors import SampleError
from datastream.sample.channel import BUILT_IN, LOSS_MASK, TOKENS, Channel
from datastream.sample.sample import Sample, covered_length, set_channels
from datastream.sample.targets import sample_targets
from datastream.sample.values import cast_values

Tokens = NDArray[np.int32]

_ENDING = 64


class _MergedTurn(NamedTuple):
    """What a merged sample needs of one turn. Each channel's values end at the turn's last token."""

    prompt_length: int
    length: int
    values: dict[str, NDArray[Any]]
    weight_versions: list[int]
    metadata: Any


class _Chain:
    """Turns of which each continues the one before."""

    tokens: Tokens
    last: Sample
    images: list[bytes]

    def __init__(self) -> None:
        self.turns: list[_MergedTurn] = []
        self.given: frozenset[str] = frozenset()
        """The channels without a default that some turn sets."""
        self.is_trained = False

    def can_take(self, given: frozenset[str], is_trained: bool) -> bool:
        """Tell whether a turn can join without making up a value, such as a log-prob, for a trained token."""
        return (given <= self.given or not self.is_trained) and (self.given <= given or not is_trained)


class TurnJoiner:
    def __init__(self, channels: Iterable[Channel]) -> None:
        self._channels = {channel.name: channel for channel in channels}
        self._chains: dict[_Chain, None] = {}  # in the order of their last turns
        # The chains that can go on, by their length and their last tokens.
        self._open: defaultdict[int, defaultdict[bytes, list[_Chain]]] = defaultdict(lambda: defaultdict(list))

    def add(self, tokens: Tokens, turn: Sample, images: list[bytes]) -> None:
        """Add a turn with these `tokens` and `images`, which are not copied. `turn` may lack the early ones."""
        turn = self._with_cast_channels(turn, len(tokens))
        values = {name: own for name, own in set_channels(turn).items() if name != TOKENS.name}
        given = frozenset(name for name in values if self._channels[name].default is None)
        prompt_length, is_trained = len(tokens) - turn.response_length, _may_be_trained(turn)
        continued = (c for c in self._continued_by(tokens[:prompt_length]) if c.images == images[: len(c.images)])
        fitting = (chain for chain in continued if chain.can_take(given, is_trained))
        chain = next(fitting, None)
        if chain is None:
            chain = _Chain()
        else:
            self._close(chain)
            new = len(tokens) - len(chain.tokens) + 1
            values = {name: own[-new:].copy() for name, own in values.items()}
        chain.turns.append(_MergedTurn(prompt_length, len(tokens), values, turn.weight_versions, turn.metadata))
        chain.tokens, chain.images, chain.last, self._chains[chain] = tokens, images, turn, None
        chain.given, chain.is_trained = chain.given | given, chain.is_trained or is_trained
        if turn.status in ("completed", "pending"):
            self._open[len(tokens)][tokens[-_ENDING:].tobytes()].append(chain)

    def _with_cast_channels(self, turn: Sample, length: int) -> Sample:
        cast = {}
        for name, values in turn.channels.items():
            channel = self._channels.get(name)
            if channel is None:
                raise SampleError(f"channel {name} is not declared. Pass channels=[Channel({name!r}, dtype)].")
            cast[name] = cast_values(channel, values, covered_length(channel, length, turn.response_length))
        return replace(turn, channels=cast) if cast else turn

    def _continued_by(self, prompt: Tokens) -> Iterator[_Chain]:
        """Yield the chains that the prompt starts with: the longest first, and of equals the latest."""
        for length in sorted((length for length in self._open if length <= len(prompt)), reverse=True):
            for chain in reversed(self._open[length].get(prompt[:length][-_ENDING:].tobytes(), ())):
                is_same_memory = chain.tokens.ctypes.data == prompt.ctypes.data
                if is_same_memory or np.array_equal(prompt[:length], chain.tokens):
                    yield chain

    def _close(self, chain: _Chain) -> None:
        by_ending, ending = self._open[len(chain.tokens)], chain.tokens[-_ENDING:].tobytes()
        by_ending[ending].remove(chain)
        if not by_ending[ending]:
            del by_ending[ending]
        if not by_ending:
            del self._open[len(chain.tokens)]
        del self._chains[chain]

    def __bool__(self) -> bool:
        return bool(self._chains)

    def samples(self, *, rollout_id: str | None, **records: Any) -> list[Sample]:
        """Return a sample for each chain, all of one rollout, with `records` in place of their own."""
        if rollout_id is None and len(self._chains) > 1:
            rollout_id = uuid.uuid4().hex
        return [
            replace(
                chain.last,
                tokens=chain.tokens,
                images=chain.images,
                rollout_id=rollout_id,
                **self._merged(chain.turns) | records,
            )
            for chain in self._chains
        ]

    def _merged(self, turns: list[_MergedTurn]) -> dict[str, Any]:
        if len(turns) == 1:
            return {}
        used = {LOSS_MASK.name}.union(*(turn.values for turn in turns))
        values = {name: _merged_values(turns, channel) for name, channel in self._channels.items() if name in used}
        notes = [turn.metadata for turn in turns if turn.metadata is not None]
        if notes and all(isinstance(note, dict) for note in notes):
            notes.append({key: value for note in notes for key, value in note.items()})
        return {
            "response_length": turns[-1].length - turns[0].prompt_length,
            "weight_versions": [version for turn in turns for version in turn.weight_versions],
            "metadata": notes[-1] if notes else None,
            "channels": {name: merged for name, merged in values.items() if name not in BUILT_IN},
            **{name: merged for name, merged in values.items() if name in BUILT_IN},
        }


def _may_be_trained(turn: Sample) -> bool:
    """A pending turn is trained once it has its score."""
    return bool(sample_targets(replace(turn, status="completed") if turn.status == "pending" else turn).any())


def _merged_values(turns: list[_MergedTurn], channel: Channel) -> NDArray[Any]:
    # turn 1  p p r r            weights      a b
    # turn 2  p p r r o o r      weights              c    ->    a b 0 0 c
    pieces = []
    done = turns[0].prompt_length if channel.span == "response" else 0
    for turn in turns:
        start = max(done, turn.prompt_length) if channel.span == "response" else done
        # A turn's last token is first an input in the next turn, which has its value if it covers that token.
        is_left_to_next = channel.describes == "input" and channel.span == "tokens" and turn is not turns[-1]
        stop = turn.length - 1 if is_left_to_next else turn.length
        values = turn.values.get(channel.name)
        if values is not None:
            own = values[len(values) - (turn.length - start) :][: stop - start]
        elif channel.default is not None:
            own = np.full((stop - start, *channel.shape), channel.default, channel.dtype)
        else:
            own = channel.filled(stop - start)
        pieces += [channel.filled(start - done), own]
        done = stop
    return np.concatenate(pieces)
