"""Noticing what a template leaves out of a conversation."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from datastream.convert.chat.dialect import Dialect, probe_tools
from datastream.convert.chat.template import Template
from datastream.convert.chat.words import any_of
from datastream.convert.read.messages import IMAGE, Call, Message, Part, joined

_Outline = tuple[tuple[str, bool, bool, int], ...]
_CONTENTS = {
    "system": "a system prompt",
    "developer": "a developer message",
    "user": "a user message",
    "assistant": "an answer",
    "tool": "a tool result",
}


class Dropped(NamedTuple):
    what: str
    message: int | None

    def __str__(self) -> str:
        return self.what if self.message is None else f"{self.what} (message {self.message})"


class DropFinder:
    def __init__(self, template: Template, dialect: Dialect) -> None:
        self._template, self._dialect = template, dialect
        self._tags = any_of([*template.tags, IMAGE])
        self._in_outline = lru_cache(1024)(self._render_outline)

    def in_context(self, messages: Sequence[Message], has_tools: bool, text: str) -> Iterator[Dropped]:
        """Yield what the rendering lacks. Reasoning, and remarks beside a call, may go once a turn is history."""
        outline = tuple((m.role, bool(joined(m.parts).strip()), bool(m.reasoning), len(m.calls)) for m in messages)
        yield from self._in_outline(outline, has_tools)
        for number, message in enumerate(messages):
            content = joined(message.parts)
            if message.role == "assistant":
                content = "" if message.calls else self._tags.split(content)[-1]
            if self._end_of(content, text, 0) is None:
                yield Dropped(_CONTENTS[message.role], number)

    def in_turn(self, message: Message, number: int, turn: str) -> Iterator[Dropped]:
        """Yield what the trained text of an assistant's message lacks."""
        place = self._end_of(joined(message.reasoning), turn, 0)
        if place is None:
            yield Dropped("reasoning", number)
        content = joined(message.parts)
        if self._end_of(content, turn, place or 0) is None:
            is_inline = self._end_of(self._tags.split(content)[-1], turn, 0) is not None and self._tags.search(content)
            yield Dropped("reasoning" if is_inline else "an answer", number)
        if any(call.name not in turn for call in message.calls):
            yield Dropped("a tool call", number)

    def _end_of(self, content: str, text: str, place: int) -> int | None:
        """Find content from `place` on. A template may trim it, quote it as JSON, or lay out the tags in it anew."""
        whole = content.strip()
        found = text.find(whole, place)
        if found >= 0:
            return found + len(whole)
        for piece in map(str.strip, self._tags.split(content)):
            for form in (piece, json.dumps(piece, ensure_ascii=False)[1:-1], json.dumps(piece)[1:-1]):
                found = text.find(form, place)
                if found >= 0:
                    place = found + len(form)
                    break
            else:
                return None
        return place

    def _render_outline(self, outline: _Outline, has_tools: bool) -> list[Dropped]:
        """Render stand-ins for the texts: a real "42" that the template drops may well stand elsewhere too."""
        expected: dict[str, Dropped] = {"Ktools": Dropped("the tool definitions", None)} if has_tools else {}
        messages: list[Message] = []
        unanswered: list[Call] = []
        for number, (role, has_content, has_reasoning, count) in enumerate(outline):
            content = f"K{number}text" if has_content else ""
            calls = [
                Call(f"K{number}c{n}name", {"city": f"K{number}c{n}value"}, f"c{number:04}{n:04}") for n in range(count)
            ]
            reasoning = (Part("Hm", 1),) if has_reasoning else ()
            message = Message(role, 1, (Part(content, 1),) if content else (), reasoning, tuple(calls))
            if role == "tool":
                call = unanswered.pop(0) if unanswered else Call("look_up", {}, "call00001")
                message = message._replace(name="look_up", call_id=call.id)
            if content and not calls:
                expected[content] = Dropped(_CONTENTS[role], number)
            for n in range(count):
                expected |= dict.fromkeys((f"K{number}c{n}name", f"K{number}c{n}value"), Dropped("a tool call", number))
            unanswered = calls or unanswered
            messages.append(message)
        tools = probe_tools("Ktools") if has_tools else None
        text = self._template.render([self._dialect.write(message) for message in messages], tools)
        return [dropped for stand_in, dropped in expected.items() if stand_in not in text]
