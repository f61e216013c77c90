"""Finding samples that share a run of words with the prompts of a test set."""

from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from datastream.sample.ids import Numbers
from datastream.sample.scopes import own_chunks
from datastream.select.files import Inputs
from datastream.select.prompts import Decoders
from datastream.select.words import RUN, Words, runs
from datastream.store.subset import Subset

_MANY_WITH_SYSTEM_PROMPT = 5
_NO_SYSTEM_PROMPT = -1


def overlapping(samples: Subset, inputs: Inputs, tests: list[Inputs], tokenizer: Any) -> tuple[NDArray[np.bool_], int]:
    """Tell for each sample whether it overlaps with a test set, and count the prompts that are too short for that."""
    decoders = Decoders(tokenizer)
    decoder, tested = decoders.of(inputs.names[0], inputs.origin), [_Prompts(test, decoders) for test in tests]
    overlaps = np.zeros(len(samples), bool)
    with_system = [[np.empty((0, 2), np.int64)] for _ in tested]
    for start, chunk in zip(samples.chunk_starts, own_chunks(samples), strict=False):
        for first, texts in decoder.texts(chunk):
            words = Words.of(texts)
            for prompts, found in zip(tested, with_system, strict=True):
                rows, kinds = prompts.matches(words)
                numbers, is_own = start + first + rows, kinds == _NO_SYSTEM_PROMPT
                overlaps[numbers[is_own]] = True
                found.append(_distinct_pairs(numbers[~is_own], kinds[~is_own]))
    group = samples.sample_index.group
    for prompts, found in zip(tested, with_system, strict=True):
        numbers, kinds = np.concatenate(found).T
        in_data = np.bincount(_distinct_pairs(group[numbers], kinds)[:, 1], minlength=len(prompts.system_counts))
        overlaps[numbers[(prompts.system_counts + in_data)[kinds] < _MANY_WITH_SYSTEM_PROMPT]] = True
    return overlaps, sum(prompts.too_short for prompts in tested)


def _distinct_pairs(left: Numbers, right: Numbers) -> Numbers:
    return np.stack(np.divmod(np.unique(left << 31 | right), 1 << 31), axis=1)


class _Prompts:
    """The hashed runs of words in a test set's prompts. Its memory grows with the test set alone.

    Attributes:
        too_short: How many distinct prompts have no run of their own, so that nothing can overlap with them.
        system_counts: How many distinct prompts have each system prompt.
    """

    def __init__(self, test: Inputs, decoders: Decoders) -> None:
        read = decoders.of(test.names[0], test.origin).prompts(own_chunks(test), test.origin)
        prompts = {tuple(messages): has_system for messages, has_system in read}
        # For each message: its prompt, and its number among the distinct system prompts.
        owners, kinds, systems = [], [], dict[str, int]()
        for number, (messages, has_system) in enumerate(prompts.items()):
            owners += [number] * len(messages)
            kinds += [systems.setdefault(messages[0], len(systems))] if has_system else []
            kinds += [_NO_SYSTEM_PROMPT] * (len(messages) - has_system)
        owner, kind = np.array(owners, np.int64), np.array(kinds, np.int64)
        words = Words.of([message for messages in prompts for message in messages])
        self._vocabulary = pc.unique(words.words)
        numbers = words.numbered(self._vocabulary)
        numbers = np.where(_is_boilerplate(numbers, words.texts, owner, len(prompts)), -1, numbers)
        starts, hashes = runs(numbers, words.texts)
        message = words.texts[starts]
        self.too_short = len(prompts) - len(np.unique(owner[message[kind[message] == _NO_SYSTEM_PROMPT]]))
        # A run that is also outside a system prompt sorts first, and that is the entry which a search finds.
        order = np.lexsort((kind[message], hashes))
        self._hashes, self._kinds = hashes[order], kind[message][order]
        self.system_counts = np.bincount(kind[kind >= 0], minlength=len(systems))

    def matches(self, words: Words) -> tuple[Numbers, Numbers]:
        """Return the text of each run that a prompt has too, and the system prompt that it is in there."""
        starts, hashes = runs(words.numbered(self._vocabulary), words.texts)
        places = self._hashes.searchsorted(hashes)
        found = np.flatnonzero(places < len(self._hashes))
        found = found[self._hashes[places[found]] == hashes[found]]
        return words.texts[starts[found]], self._kinds[places[found]]


def _is_boilerplate(numbers: NDArray[np.int32], messages: Numbers, owner: Numbers, prompts: int) -> NDArray[np.bool_]:
    """Mark the words of runs that many prompts share, such as an instruction or worked examples before each question.

    The words, and not just the runs: the end of an instruction and the "How many" after it are no overlap either.
    """
    many = min(max(10, prompts // 20), max(prompts, 3))
    starts, hashes = runs(numbers, messages)
    _, kinds = np.unique(hashes, return_inverse=True)
    counts = np.bincount(_distinct_pairs(kinds, owner[messages[starts]])[:, 0])
    is_boilerplate = np.zeros(len(numbers), bool)
    shared = starts[counts[kinds] >= many]
    for place in range(RUN):
        is_boilerplate[shared + place] = True
    return is_boilerplate
