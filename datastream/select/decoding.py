"""Decoding samples that have no records: all the text of training data, and the prompts of a test set."""

import datetime
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from datastream.convert.chat.tokenizer import as_tokenizer, load_tokenizer, vocabulary_sha256
from datastream.convert.chat.words import any_of
from datastream.convert.converter import Converter
from datastream.errors import ConfigError, ConvertError, NotFoundError
from datastream.sample.channel import TOKENS
from datastream.sample.chunk import Chunk
from datastream.sample.origin import Origin
from datastream.sample.targets import target_positions

_PROBE = "zqxprobe"
_TOOLS = [{"type": "function", "function": {"name": _PROBE, "description": _PROBE, "parameters": {"type": "object"}}}]


class TokenDecoders:
    """Finds the tokenizer of each dataset. `tokenizer` is one or its name, for those that name none or the same."""

    def __init__(self, tokenizer: Any) -> None:
        self._given = None
        self._known: dict[str, TokenDecoder] = {}
        if tokenizer is not None:
            self._given = TokenDecoder(as_tokenizer(tokenizer))
            self._known[vocabulary_sha256(self._given.tokenizer)] = self._given

    def of(self, name: str, origin: Origin | None) -> "TokenDecoder":
        if origin is None:
            if self._given is None:
                raise ConfigError(
                    f"{name} does not record its tokenizer, which is needed to compare its text. Pass --tokenizer NAME."
                )
            return self._given
        if origin.tokenizer_sha256 not in self._known:
            try:
                tokenizer = load_tokenizer(origin.tokenizer)
            except NotFoundError as error:
                raise NotFoundError(f"{error} Pass the tokenizer that made {name} with --tokenizer NAME.") from None
            if vocabulary_sha256(tokenizer) != origin.tokenizer_sha256:
                raise ConfigError(
                    f"the vocabulary of {origin.tokenizer} is no longer the one that made {name}. "
                    "Pass the right one with --tokenizer NAME."
                )
            self._known[origin.tokenizer_sha256] = TokenDecoder(tokenizer)
        return self._known[origin.tokenizer_sha256]


class TokenDecoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self._backend = tokenizer, tokenizer.backend_tokenizer
        added = self._backend.get_added_tokens_decoder()
        self._controls = {number: token.content for number, token in added.items() if token.special}
        self._added = [token.content for token in added.values() if not token.special]
        self._line_end = self._backend.encode("\n", add_special_tokens=False).ids[-1:]

    def texts(self, chunk: Chunk) -> list[str]:
        """Return the samples' texts. A control token becomes a line's end.

        So does an image, between whose tiles some models have words.
        """
        offsets, tokens, _ = chunk.columns[TOKENS.name]
        if chunk.images and self._line_end:
            tokens = tokens.copy()
            for row, start, stop in zip(*chunk.images.spans(), strict=True):
                tokens[offsets[row] + start : offsets[row] + stop] = self._line_end[0]
        if self._line_end:
            tokens = np.where(np.isin(tokens, list(self._controls)), self._line_end[0], tokens)
        return list(self._backend.decode_batch([tokens[start:stop].tolist() for start, stop in pairwise(offsets)]))

    def prompts(self, chunks: Iterator[Chunk], origin: Origin | None) -> Iterator[tuple[list[str], bool]]:
        """Yield each sample's untrained messages, and whether the first is a system prompt. Plain text is one message.

        A message is what lies between the template's own texts.
        """
        template = self._template_texts(origin)
        for chunk in chunks:
            offsets, tokens, _ = chunk.columns[TOKENS.name]
            is_target = target_positions(chunk)
            for start, stop in pairwise(offsets.tolist()):
                own, trained = tokens[start:stop], is_target[start - offsets[0] : stop - offsets[0]]
                pieces = [own] if trained[1:].all() else np.split(own, np.flatnonzero(np.diff(trained)) + 1)[::2]
                texts = self._backend.decode_batch([piece.tolist() for piece in pieces], skip_special_tokens=False)
                turns = [[part for part in template.split(text) if any(map(str.isalnum, part))] for text in texts]
                yield [message for turn in turns for message in turn], len(turns[0]) > 1

    def _template_texts(self, origin: Origin | None) -> re.Pattern[str]:
        """Match what the tokenizer's template writes around messages, or a control token with the role that follows."""
        date = {"date": datetime.date.fromisoformat(origin.template_date)} if origin and origin.template_date else {}
        converter, texts = Converter(self.tokenizer, on_dropped="keep", **date), set[str]()
        turns = [{"role": role, "content": _PROBE} for role in ("system", "user", "assistant", "user", "assistant")]
        for record in ({"messages": turns[first:], "tools": tools} for first in (0, 1) for tools in (None, _TOOLS)):
            with suppress(ConfigError, ConvertError):  # there is no template, or it takes no system prompt or tools
                for sample in converter.convert(record, 0).samples:
                    texts.update(self._backend.decode(sample.tokens.tolist(), skip_special_tokens=False).split(_PROBE))
        # A prompt ends where the answer's text starts, and resumes after the answer's last token.
        controls = any_of(self._controls.values()).pattern
        texts |= set(self._added)  # such as <think>, at which a prompt may end too
        texts |= {re.sub(f"^\\s*(?:{controls})", "", text) for text in texts}
        own = any_of({text.strip() for text in texts if re.search(r"\w", text) and not text.strip().isalnum()}).pattern
        return re.compile(rf"{own}|(?:{controls})(?:\w+\n)?")
