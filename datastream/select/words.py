"""Text as words, and runs of words as hashes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

RUN = 13
_ODD = np.uint64(0x9E3779B97F4A7C15)


class TextWords(NamedTuple):
    """The words of some texts, end to end, and the number of the text that each is in."""

    words: pa.Array
    texts: NDArray[np.int64]

    @classmethod
    def of(cls, texts: Sequence[str]) -> "TextWords":
        """Case, spacing and punctuation do not count. Chinese and Japanese have no spaces, so a character is a word."""
        plain = pc.utf8_lower(pc.utf8_normalize(pa.array(texts, pa.large_string()), "NFKD"))
        plain = pc.replace_substring_regex(plain, r"[\pM'\x{2019}\p{Cf}]+", "")
        plain = pc.replace_substring_regex(plain, r"([0-9])[.,]([0-9])", r"\1\2")
        plain = pc.replace_substring_regex(plain, r"[\p{Han}\p{Hiragana}\p{Katakana}]", r" \0 ")
        # The plain space is left out of the pattern, since each match costs time.
        lists = pc.ascii_split_whitespace(pc.replace_substring_regex(plain, r"[^\pL\pN ]+", " "))
        words = lists.flatten()
        is_word = pc.binary_length(words).to_numpy() > 0
        return cls(words.filter(is_word), pc.list_parent_indices(lists).to_numpy()[is_word])

    def joined(self, count: int) -> list[str]:
        """Return each of the `count` texts as its words, with a space between them."""
        lists = pa.LargeListArray.from_arrays(self.texts.searchsorted(np.arange(count + 1)), self.words)
        return list(pc.binary_join(lists, pa.scalar(" ", self.words.type)).to_pylist())

    def numbered(self, vocabulary: pa.Array) -> NDArray[np.int32]:
        """Return each word's place in the vocabulary, or -1."""
        return np.asarray(pc.index_in(self.words, vocabulary).fill_null(-1))


def runs(
    numbers: NDArray[np.int32], texts: NDArray[np.int64], length: int = RUN, among: NDArray[np.int64] | None = None
) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    """Return the start and the hash of each run of `length` words that lies in one text and has no word numbered -1.

    Args:
        among: The only starts to look at.
    """
    count = max(len(numbers) - length + 1, 0)
    unknown = np.append(0, np.cumsum(numbers < 0))
    is_run = (unknown[length:] == unknown[:count]) & (texts[length - 1 :] == texts[:count])
    starts = np.flatnonzero(is_run) if among is None else among[among < count][is_run[among[among < count]]]
    hashes = np.full(len(starts), _ODD)
    for place in range(length):
        hashes += numbers[place:].take(starts).astype(np.uint64)
        hashes *= _ODD
        hashes ^= hashes >> np.uint64(29)
    return starts, hashes
