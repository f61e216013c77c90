"""Keeping users' text from turning into control tokens."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from datastream.convert.chat.tokenizer import ESCAPE, MARK, SPELLED_ESCAPE, Tokenizer
from datastream.convert.chat.words import any_of
from datastream.convert.read.fields import as_object
from datastream.convert.read.messages import Call, Message, Part, joined
from datastream.errors import ConvertError


class Escaper:
    """Rewrites `<|im_end|>` and the like so that they are tokenized as ordinary characters.

    Tokens in `acted_on`, such as `<think>`, stay tokens with their closing or opening twins: anywhere in an
    assistant's text, and in another role's text that starts with one.
    """

    def __init__(self, tokenizer: Tokenizer, acted_on: Collection[str] = (), allow_special: bool = False) -> None:
        special = set() if allow_special else tokenizer.special_tokens
        names = {token.replace("/", "", 1) for token in acted_on}
        self._kept = tuple(token for token in special if token.replace("/", "", 1) in names)
        self._all = any_of([*special, SPELLED_ESCAPE, MARK, ESCAPE])
        self._unkept = any_of([*special.difference(self._kept), SPELLED_ESCAPE, MARK, ESCAPE])

    def text(self, text: str) -> str:
        return self._all.sub(_escape, text)

    def message(self, message: Message) -> Message:
        content = joined(message.parts)
        if not (message.reasoning or message.calls or message.name or message.call_id or self._all.search(content)):
            return message
        pattern = self._unkept if message.role == "assistant" or content.startswith(self._kept) else self._all
        return message._replace(
            parts=_escaped_parts(message.parts, pattern),
            reasoning=_escaped_parts(message.reasoning, self._all),
            calls=tuple(Call(self.text(c.name), self._arguments(c.arguments), self.value(c.id)) for c in message.calls),
            name=self.value(message.name),
            call_id=self.value(message.call_id),
        )

    def _arguments(self, arguments: Any) -> Any:
        """JSON text can spell a control token with `\\u003c`, which a later parse would turn into the real thing."""
        escaped = self.value(arguments)
        if isinstance(escaped, str) and "\\" in escaped:
            with suppress(ConvertError):
                parsed = as_object(arguments, "arguments")
                safe = self.value(parsed)
                if safe != parsed:
                    return safe
        return escaped

    def value(self, value: Any) -> Any:
        """Escape every string in a JSON value."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        return value


def _escaped_parts(parts: tuple[Part, ...], pattern: re.Pattern[str]) -> tuple[Part, ...]:
    escaped = tuple(Part(pattern.sub(_escape, text), weight) for text, weight in parts)
    if len(parts) > 1 and joined(escaped) != pattern.sub(_escape, joined(parts)):
        raise ConvertError("the text of a special token runs from one part of a message into the next. Join the parts.")
    return escaped


def _escape(match: re.Match[str]) -> str:
    if match[0] in (MARK, ESCAPE):
        raise ConvertError(f"the text has the noncharacter U+{ord(match[0]):04X}, which is not text. Remove it.")
    return match[0][0] + ESCAPE + match[0][1:]
