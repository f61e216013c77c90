"""Loading a model's tokenizer, and turning text with weighted spans into tokens with weights."""

import hashlib
import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import tokenizers
from numpy.typing import NDArray

from datastream.convert.chat.words import SWITCH, Characters, WordCache, any_of, tokenizes_by_word
from datastream.errors import ConfigError, ConvertError, NotFoundError
from datastream.sample.lazy import cached_property

# Unicode sets its noncharacters aside for a program's own use.
MARK = "\ufdd0"
# Inside a control token's text this one prevents the match, and the normaliser then removes it.
ESCAPE = "\ufdd2"
SPELLED_ESCAPE = r"\ufdd2"  # as a template prints it through `repr` or ASCII-only JSON
_WINDOW, _OVERLAP = 1 << 17, 6000  # characters


class TrainedRange(NamedTuple):
    """Characters of a text that are trained with one weight."""

    start: int
    stop: int
    weight: float


def load_pretrained(kind: str, loader: Any, name: str, **options: Any) -> Any:
    """Call a transformers class's `from_pretrained`, which never runs the model's own code here."""
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except (ImportError, OSError, TypeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise NotFoundError(f"cannot load the {kind} {name!r}. Give a folder or a name on the Hub. ({cause})") from None


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    tokenizer = load_pretrained("tokenizer", AutoTokenizer, name)
    # For a folder that has only a model's configuration, transformers makes up an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise NotFoundError(f"{name!r} has no tokenizer files. Give a folder or a name on the Hub that has them.")
    return tokenizer


def as_tokenizer(given: Any) -> Any:
    """Return a transformers tokenizer, given one, a processor that has one, or a folder or name."""
    if hasattr(given, "image_processor"):
        return given.tokenizer
    return given if hasattr(given, "get_vocab") else load_tokenizer(str(given))


def vocabulary_sha256(tokenizer: Any) -> str:
    """Hash what the ids mean, so that saving a tokenizer again or changing its template keeps the hash."""
    pairs = sorted((number, token) for token, number in tokenizer.get_vocab().items())
    return hashlib.sha256(msgspec.json.encode(pairs)).hexdigest()


class Tokenizer:
    """What conversion needs of a transformers tokenizer. It can be sent to a worker that never imports transformers."""

    def __init__(self, pretrained: Any) -> None:
        if not hasattr(pretrained, "backend_tokenizer"):
            raise ConfigError(
                f"the tokenizer {pretrained.name_or_path!r} gives no offsets. Use one with a tokenizer.json."
            )
        self.eos_token: str | None = pretrained.eos_token
        self.eos_id: int | None = pretrained.eos_token_id
        self.size = len(pretrained)
        self.variables: dict[str, Any] = dict(pretrained.special_tokens_map)
        source = pretrained.backend_tokenizer.to_str()
        may_cache = os.environ.get(SWITCH) != "0"
        self.sha256 = hashlib.sha256(f"{source}{self.variables}{may_cache}".encode()).hexdigest()
        """Of all that decides how text is tokenized, which is more than the vocabulary."""
        self._backend = tokenizers.Tokenizer.from_str(source)
        self._backend.no_truncation()
        self._backend.no_padding()
        wrapped = self._backend.encode("a")
        self.document_prefix: list[int] = wrapped.ids[: wrapped.special_tokens_mask.index(0)]
        self._backend.post_processor = None  # it would trim white space from the offsets

        added = self._backend.get_added_tokens_decoder()
        self._added_ids = set(added)
        self._special_ids = {number for number, token in added.items() if token.special}
        self._added = any_of([token.content for token in added.values() if token.content.strip()])
        self.special_tokens = {added[number].content for number in self._special_ids}
        self._words = WordCache(self._backend) if may_cache and tokenizes_by_word(self._backend) else None

    @cached_property
    def _escaping_backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        steps = [tokenizers.normalizers.Replace(ESCAPE, ""), *filter(None, [backend.normalizer])]
        if backend.normalizer is None:
            # Match control tokens before the escape is removed. With no other normaliser, nothing else changes.
            added = backend.get_added_tokens_decoder().values()
            backend.add_special_tokens(
                [
                    tokenizers.AddedToken(
                        t.content, single_word=t.single_word, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False
                    )
                    for t in added
                    if t.special
                ]
            )
        backend.normalizer = tokenizers.normalizers.Sequence(steps)
        return backend

    def encode(self, text: str, spans: Sequence[TrainedRange] = ()) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
        """Return the tokens of a text and their weights. A token that overlaps two spans takes the later one's."""
        ids, characters = self._tokenize(text)
        weights, places = np.zeros(len(ids)), range(len(ids))
        for start, stop, weight in spans:
            first = bisect_right(places, start, key=lambda place: characters(place)[1])
            # A control token of the header may have swallowed the spaces that follow it.
            if first < len(ids) and ids[first] in self._added_ids:
                began, ended = characters(first)
                first += began < start and not text[start:ended].strip()
            weights[first : bisect_left(places, stop, first, key=lambda place: characters(place)[0])] = weight
        return ids, weights

    def _tokenize(self, text: str) -> tuple[NDArray[np.int32], Characters]:
        if len(text) > 2 * _WINDOW:
            return self._tokenize_in_windows(text)
        # Where spaces are rare, as in Chinese, what lies between them never comes again.
        if self._words is not None and ESCAPE not in text and 16 * text.count(" ") > len(text):
            return self._words.tokenize(text)
        encoding = self._encoding(text)
        return np.array(encoding.ids, np.int32), encoding.token_to_chars

    def _tokenize_in_windows(self, text: str) -> tuple[NDArray[np.int32], Characters]:
        """The tokenizer takes hundreds of bytes for each token, so a long text is given to it in windows that overlap.

        Only the tokens near a window's edges can be wrong. So two windows are joined where they agree at length.
        """
        done, rows = [], self._window(text, 0, _WINDOW)
        stop = _WINDOW
        while stop < len(text):
            start = int(rows[rows[:, 1].searchsorted(stop - _OVERLAP) - 1, 1])
            low, high = stop - 2 * _OVERLAP // 3, stop - _OVERLAP // 3
            stop += _WINDOW
            later = self._window(text, start, stop)
            (first, last), (own_first, own_last) = (some[:, 1].searchsorted([low, high]) for some in (rows, later))
            if first == last or not np.array_equal(rows[first:last], later[own_first:own_last]):
                raise ConvertError(
                    f"the text is over {2 * _WINDOW:,} characters, and has no end of a word near character {low:,}, so "
                    "it cannot be tokenized in parts. Split it."
                )
            done.append(rows[:first])
            rows = later[own_first:]
        rows = np.concatenate([*done, rows])
        return rows[:, 0].copy(), lambda place: (rows.item(place, 1), rows.item(place, 2))

    def _window(self, text: str, start: int, stop: int) -> NDArray[np.int32]:
        """Return the id, the start and the stop of each token of `text[start:stop]`."""
        encoding = self._encoding(text[start:stop])
        if not encoding.ids:
            raise ConvertError(f"the text has no token from character {start:,} to {stop:,}. Remove that part.")
        return np.column_stack([encoding.ids, np.array(encoding.offsets) + start]).astype(np.int32)

    def _encoding(self, text: str) -> Any:
        is_escaped = ESCAPE in text
        encoding: Any = (self._escaping_backend if is_escaped else self._backend).encode(text, add_special_tokens=False)
        for number, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True) if is_escaped else ():
            if number in self._special_ids and ESCAPE in text[start:stop]:
                raise ConvertError(
                    f"the text has {self._backend.id_to_token(number)!r}, which this tokenizer can read only as a "
                    "special token. Remove it, or pass --allow-special."
                )
        return encoding

    def added_token_at(self, text: str, place: int) -> str | None:
        match = self._added.match(text, place)
        return match[0] if match else None

    def added_token_ending(self, text: str) -> str:
        return next((match[0] for match in self._added.finditer(text) if match.end() == len(text)), "")
