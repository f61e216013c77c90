"""Tokenizing a text word by word, so that a word that comes again costs one lookup.

Most tokenizers never join a letter with the space, punctuation or line break after it. A word here is all that lies
between two such places, and the tokens of a text are those of its words:

    "It is 2+2.\\nOr x_y"  ->  "It"  " is"  " 2"  "+"  "2"  ".\\nOr"  " x"  "_y"
"""

import re
import string
from array import array
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError

Characters = Callable[[int], tuple[int, int]]
"""Gives the start and the stop, in the text, of the token at a place."""

SWITCH = "DATASTREAM_WORD_CACHE"
_MAX_KEPT = 1 << 17
_MAX_KEPT_LENGTH = 64
_CHECK_EVERY, _CHECKED = 32_000, 500  # characters: a block of records has about 200,000
_PUNCTUATION = string.punctuation.replace("'", "")
_KINDS = ("a", "A", "1", ".", "'s", "/", "\u00e9", "\u4e2d", "\u0301", "\U0001f642")
_AFTER_WORD = f"[ \n{re.escape(_PUNCTUATION)}]"
_CUTS = r"(?<=\S)(?= )|(?<=[A-Za-z0-9])(?=[{0}\n])|(?<=[{0}])(?=[0-9])".format(re.escape(_PUNCTUATION))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def tokenizes_by_word(backend: Any) -> bool:
    """Tell whether no step of a tokenizer reaches across the places where a text would be cut."""
    added = backend.get_added_tokens_decoder().values()
    if (
        type(backend.normalizer).__name__ not in ("NoneType", "NFC")
        or type(backend.model).__name__ != "BPE"
        or backend.model.dropout
        or backend.pre_tokenizer is None
        or any(token.rstrip or token.single_word or re.search(r"\S ", token.content) for token in added)
        or any(re.match(f"[A-Za-z].*(?:{_CUTS})", token.content, re.DOTALL) for token in added)
        or not all(backend.encode(character).ids for character in " a1\n" + _PUNCTUATION)
    ):
        return False
    at_spaces = product((*_KINDS, *(kind * 2 for kind in _KINDS)), (f" {k}" for k in (*_KINDS, "", " ", " a", "\na")))
    in_words = product("aA1", map("".join, product(_PUNCTUATION + "\n", ("", "a", "1", "\n"))))
    at_digits = product(map("".join, product(("", " ", "."), _PUNCTUATION)), "1")
    return _cuts_between(backend, (*at_spaces, *in_words, *at_digits))


def _cuts_of(backend: Any) -> re.Pattern[str]:
    """Return where a text is cut into words. Some tokenizers allow more places, which makes new words rare in code."""
    added = [token.content for token in backend.get_added_tokens_decoder().values()]
    if any(re.match(r"[\sA-Za-z]", token) for token in added):
        return re.compile(_CUTS)
    indents = product(("", "a", ":", "1"), ("", "\n", " \n", "\r\n", "\n\n", "\t"), ("\n", " ", "   "))
    signs = ["".join(pair) for pair in product(("", " ", ".", "a"), _PUNCTUATION)]
    # An added token ends the white space before it, as the end of the text does.
    free = [f" {sign}" for sign in string.punctuation if not any(token[0] == sign for token in added)]
    more = {
        "(?<=[ \n])(?= [A-Za-z])": product(map("".join, indents), (" a", " Ab")),
        f"(?<=[ \n])(?={any_of(free).pattern})": product(("\n", "\n\n", " ", "a\n   ", ":\n "), (*free, " 's")),
        f"(?<=[{re.escape(_PUNCTUATION)}])(?=[A-Za-z])": product(signs, ("a", "Ab")),
        f"(?<=[{re.escape(_PUNCTUATION)}])(?=\n)": product(signs, ("\n", "\n\n", "\n a", "\na")),
    }
    return re.compile("|".join([_CUTS, *(cut for cut, probes in more.items() if _cuts_between(backend, probes))]))


def _word_pattern(backend: Any) -> re.Pattern[str]:
    """Match up to the next cut. Trying for one at every character would take longer than all the rest."""
    cuts = _cuts_of(backend)
    added = [token.content for token in backend.get_added_tokens_decoder().values() if cuts.search(token.content)]
    signs = re.escape("".join(sign for sign in _PUNCTUATION if not any(token[0] == sign for token in added)))
    uncut = [any_of(added).pattern, "[A-Za-z]++", "(?s:.)"]
    shortcuts = []  # for most words
    if not any(token.startswith(" ") for token in added):
        uncut.insert(1, " +(?= )")
        shortcuts = [f" ?+[A-Za-z]++(?={_AFTER_WORD})"]
        if signs:
            shortcuts.append(f" ?+[{signs}]++(?:{cuts.pattern})")
    return re.compile("|".join([*shortcuts, rf"(?>{'|'.join(uncut)})+?(?:{cuts.pattern}|\Z)"]))


def _cuts_between(backend: Any, pairs: Iterable[tuple[str, str]]) -> bool:
    """The model sees one piece of the pre-tokenizer's at a time, and that cuts by the kinds of characters."""

    def cut(text: str) -> list[str]:
        return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)]

    return all(cut(end + start) == cut(end) + cut(start) for end, start in pairs)


class _Memo(dict[str, bytes]):
    def __init__(self, compute: Callable[[str], bytes]) -> None:
        self._compute = compute

    def __missing__(self, text: str) -> bytes:
        rows = self._compute(text)
        if len(text) <= _MAX_KEPT_LENGTH:
            if len(self) >= _MAX_KEPT:
                self.clear()
            self[text] = rows
        return rows


class WordCache:
    """Wraps a tokenizer that `tokenizes_by_word`. No cut is made inside one of its added tokens."""

    def __init__(self, backend: Any) -> None:
        self._backend, self._unchecked = backend, _CHECK_EVERY
        self._words_of, self._words = _word_pattern(backend).findall, _Memo(self._word)

    def tokenize(self, text: str) -> tuple[NDArray[np.int32], Characters]:
        self._unchecked += len(text)
        if self._unchecked >= _CHECK_EVERY:
            self._check(text[-_CHECKED:])
            self._unchecked = 0
        return self._tokenize(text)

    def _check(self, text: str) -> None:
        """Probes cannot try every text, so some of the real ones are also given to the tokenizer whole."""
        expected, (ids, characters) = self._backend.encode(text, add_special_tokens=False), self._tokenize(text)
        if ids.tolist() != expected.ids or list(map(characters, range(len(ids)))) != expected.offsets:
            raise ConfigError(
                f"this tokenizer merges across words in {text!r}, so its tokens cannot be cached word by word. "
                f"Run again with {SWITCH}=0 in the environment, which is slower."
            )

    def _tokenize(self, text: str) -> tuple[NDArray[np.int32], Characters]:
        rows = np.frombuffer(b"".join(map(self._words.__getitem__, self._words_of(text))), np.int32).reshape(-1, 4)
        word_ends = np.add.accumulate(rows[:, 3], dtype=np.int32)
        skipped = len(text) - word_ends.item(-1) if len(rows) else 0  # only the first word can be without a token

        def characters(place: int) -> tuple[int, int]:
            end = word_ends.item(place) + skipped
            return end + rows.item(place, 1), end + rows.item(place, 2)

        return rows[:, 0].copy(), characters

    def _word(self, text: str) -> bytes:
        """Return for each token its id, its start and stop from the text's end, and in the first row that length."""
        encoding, rows, length = self._backend.encode(text, add_special_tokens=False), array("i"), len(text)
        for number, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            rows.extend((number, start - length, stop - length, 0 if rows else length))
        return rows.tobytes()
