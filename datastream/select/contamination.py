"""Finding samples that share a run of words with the prompts of a test set."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from datastream.errors import ConfigError
from datastream.sample.ids import Numbers
from datastream.sample.lazy import cached_property
from datastream.sample.samples import SampleSequence
from datastream.sample.scopes import own_chunks
from datastream.select.files import JoinedInputs, Location
from datastream.select.texts import SYSTEM_ROLES, blocks_of, messages_of
from datastream.select.words import RUN, TextWords, runs
from datastream.store.manifest import MANIFEST
from datastream.store.subset import Subset

if TYPE_CHECKING:
    from datastream.select.decoding import TokenDecoders

_MANY_WITH_SYSTEM_PROMPT = 5
_NO_SYSTEM_PROMPT = -1
_FEWEST_WORDS_INSIDE = 5
"""A prompt of fewer words, such as a greeting, is in too many texts by chance. It matches only as a whole line."""
_RAW_FILE = re.compile(r"(?i)\.(jsonl?|csv|tsv|txt|parquet|arrow)(\.\w+)?$")

TestSet = JoinedInputs | str
"""Samples, or the name of raw records."""


class _Prompt(NamedTuple):
    messages: tuple[str, ...]
    has_system: bool
    """Whether the first message is a system prompt."""


def open_test_set(given: Any, out: Location) -> TestSet:
    if isinstance(given, str | os.PathLike) and _names_raw_records(os.fspath(given)):
        return os.fspath(given)
    samples = JoinedInputs(given, mixed_templates=True)
    samples.check_are_not(out)
    return samples


def _names_raw_records(name: str) -> bool:
    if "://" in name:
        return _RAW_FILE.search(name.partition("?")[0]) is not None
    return not Path(name, MANIFEST).expanduser().exists()


def overlapping(
    samples: Subset, group: Numbers, name: str, tests: list[TestSet], tokenizer: Any
) -> tuple[NDArray[np.bool_], int]:
    """Tell for each sample whether it overlaps with a test set, and count the prompts with which nothing can."""
    reader = _TextReader(tokenizer)
    tested = [_PromptIndex(list(dict.fromkeys(reader.prompts(test)))) for test in tests]
    overlaps = np.zeros(len(samples), bool)
    with_system = [[np.empty((0, 2), np.int64)] for _ in tested]
    for first, texts in reader.texts(samples, name):
        words = TextWords.of(texts)
        for prompts, found in zip(tested, with_system, strict=True):
            rows, kinds = prompts.matches(words)
            is_own = kinds == _NO_SYSTEM_PROMPT
            overlaps[first + rows[is_own]] = True
            overlaps[first + prompts.short_matches(words, texts)] = True
            found.append(_distinct_pairs(first + rows[~is_own], kinds[~is_own]))
    for prompts, found in zip(tested, with_system, strict=True):
        numbers, kinds = np.concatenate(found).T
        in_data = np.bincount(_distinct_pairs(group[numbers], kinds)[:, 1], minlength=len(prompts.system_counts))
        overlaps[numbers[(prompts.system_counts + in_data)[kinds] < _MANY_WITH_SYSTEM_PROMPT]] = True
    return overlaps, sum(prompts.without_words for prompts in tested)


class _TextReader:
    """Reads text from records, and decodes the tokens of samples that have none."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _decoders(self) -> "TokenDecoders":
        from datastream.select.decoding import TokenDecoders  # tokenizers take a while to import

        return TokenDecoders(self._tokenizer)

    def texts(self, samples: Subset, name: str) -> Iterator[tuple[int, list[str]]]:
        """Yield the samples' texts in blocks, each with its first sample. A later piece of a record has none."""
        for block in blocks_of(samples):
            numbers = np.arange(block.start, block.stop)
            texts, missing, before = [], [], None
            for place, record in enumerate(samples.records(numbers)):
                if record is None or record.content is None:
                    missing.append(place)
                is_repeated = record is not None and record.piece > 0 and record.content == before
                messages = None if is_repeated else messages_of(record)
                texts.append("\n".join([message.text for message in messages or ()]))
                before = record.content if record else None
            if missing:
                decoder = self._decoders.of(name, samples.origin)
                decoded = (
                    text for chunk in own_chunks(samples.take(numbers[missing])) for text in decoder.texts(chunk)
                )
                for place, text in zip(missing, decoded, strict=True):
                    texts[place] = text
            yield block.start, texts

    def prompts(self, test: TestSet) -> Iterator[_Prompt]:
        if isinstance(test, str):
            from datastream.convert.prompts import read_prompts

            prompts = list(map(_as_prompt, read_prompts(test)))
            if not prompts:
                raise ConfigError(f"{test} has no prompt to compare with.")
            yield from prompts
            return
        for block in blocks_of(test):
            yield from self._sample_prompts(test, test.names[0], np.arange(block.start, block.stop))

    def _sample_prompts(self, test: SampleSequence, name: str, numbers: Numbers) -> Iterator[_Prompt]:
        missing = []
        for number, record in zip(numbers.tolist(), test.records(numbers), strict=True):
            messages = messages_of(record)
            if messages is None:
                missing.append(number)
            else:
                asked = [message for message in messages if not message.is_trained] or messages
                yield _as_prompt([(message.role, message.text) for message in asked])
        if missing:
            decoded = self._decoders.of(name, test.origin).prompts(own_chunks(test.take(missing)), test.origin)
            yield from (_Prompt(tuple(texts), has_system) for texts, has_system in decoded)


def _as_prompt(messages: list[tuple[str, str]]) -> _Prompt:
    return _Prompt(tuple(text for _, text in messages), len(messages) > 1 and messages[0][0] in SYSTEM_ROLES)


def _distinct_pairs(left: Numbers, right: Numbers) -> Numbers:
    return np.stack(np.divmod(np.unique(left << 31 | right), 1 << 31), axis=1)


class _PromptIndex:
    """The hashed runs of words in a test set's distinct prompts. Its memory grows with the test set alone.

    Attributes:
        without_words: How many prompts have no word of their own.
        system_counts: How many prompts have each system prompt.
    """

    def __init__(self, prompts: list[_Prompt]) -> None:
        # For each message: its prompt, and its number among the distinct system prompts.
        owners, kinds, systems = [], [], dict[str, int]()
        for number, (messages, has_system) in enumerate(prompts):
            for place, text in enumerate(messages):
                owners.append(number)
                kinds.append(systems.setdefault(text, len(systems)) if has_system and not place else _NO_SYSTEM_PROMPT)
        owner, kind = np.array(owners, np.int64), np.array(kinds, np.int64)
        texts = [text for prompt in prompts for text in prompt.messages]
        words = TextWords.of(texts)
        self._vocabulary = pc.unique(words.words)
        every_word = words.numbered(self._vocabulary)
        numbers = np.where(_is_boilerplate(every_word, words.texts, owner, len(prompts)), -1, every_word)
        starts, hashes = runs(numbers, words.texts)
        message = words.texts[starts]
        # A run that is also outside a system prompt sorts first, and that is the entry which a search finds.
        order = np.lexsort((kind[message], hashes))
        self._hashes, self._kinds = hashes[order], kind[message][order]
        self.system_counts = np.bincount(kind[kind >= 0], minlength=len(systems))

        has_run = np.zeros(len(prompts), bool)
        has_run[owner[message[kind[message] == _NO_SYSTEM_PROMPT]]] = True
        is_short = (numbers >= 0) & (kind[words.texts] == _NO_SYSTEM_PROMPT) & ~has_run[owner[words.texts]]
        self._short: dict[int, list[int]] = {}  # the hashes of whole short prompts, by their count of words
        self._lines: set[str] = set()
        self._openings: list[int] = []
        longest = _longest_stretches(is_short, words.texts, owner)
        for start, stop in longest:
            self._add_short(every_word, words, start, stop, texts[words.texts[start]])
        self.without_words = int((~has_run).sum()) - len(longest)

    def _add_short(self, numbers: NDArray[np.int32], words: TextWords, start: int, stop: int, text: str) -> None:
        """Add a prompt whose own words are those from `start` to `stop`. If they are few, those around them count."""
        first, end = words.texts.searchsorted([words.texts[start], words.texts[start] + 1]).tolist()
        if end - first < _FEWEST_WORDS_INSIDE:
            self._lines.add(max(TextWords.of(text.splitlines()).joined(len(text.splitlines())), key=len))
            return
        if stop - start < _FEWEST_WORDS_INSIDE:
            start, stop = max(first, stop - RUN), min(end, start + RUN)
        own, same_text = numbers[start:stop], np.zeros(stop - start, np.int64)
        self._short.setdefault(len(own), []).append(int(runs(own, same_text, len(own))[1][0]))
        self._openings.append(int(runs(own, same_text, _FEWEST_WORDS_INSIDE)[1][0]))

    def short_matches(self, words: TextWords, texts: list[str]) -> Numbers:
        """Return the texts that have all of a prompt which is too short for a run."""
        found = [np.empty(0, np.int64)]
        if self._short:
            numbers = words.numbered(self._vocabulary)
            starts, hashes = runs(numbers, words.texts, _FEWEST_WORDS_INSIDE)
            openings = starts[np.isin(hashes, np.array(self._openings, np.uint64))]
            for length, known in self._short.items() if len(openings) else ():
                starts, hashes = runs(numbers, words.texts, length, openings)
                found.append(words.texts[starts[np.isin(hashes, np.array(known, np.uint64))]])
        if self._lines:
            lines = [(row, line) for row, text in enumerate(texts) for line in text.splitlines() if len(line) < 200]
            joined = TextWords.of([line for _, line in lines]).joined(len(lines))
            rows = [row for (row, _), line in zip(lines, joined, strict=True) if line in self._lines]
            found.append(np.array(rows, np.int64))
        return np.concatenate(found)

    def matches(self, words: TextWords) -> tuple[Numbers, Numbers]:
        """Return the text of each run that a prompt has too, and the system prompt that it is in there."""
        starts, hashes = runs(words.numbered(self._vocabulary), words.texts)
        places = self._hashes.searchsorted(hashes)
        found = np.flatnonzero(places < len(self._hashes))
        found = found[self._hashes[places[found]] == hashes[found]]
        return words.texts[starts[found]], self._kinds[places[found]]


def _longest_stretches(is_own: NDArray[np.bool_], messages: Numbers, owner: Numbers) -> list[tuple[int, int]]:
    """Return the start and the stop of each prompt's longest stretch of marked words within one message."""
    continues = np.append(False, is_own[:-1] & is_own[1:] & (messages[:-1] == messages[1:]))[: len(is_own)]
    starts = np.flatnonzero(is_own & ~continues)
    stops = np.flatnonzero(is_own & ~np.append(continues[1:], False)) + 1
    longest: dict[int, tuple[int, int]] = {}
    for place in np.argsort(stops - starts, kind="stable").tolist():
        longest[owner[messages[starts[place]]]] = int(starts[place]), int(stops[place])
    return list(longest.values())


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
