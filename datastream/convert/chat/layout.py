"""From a conversation to texts with weighted spans: one text, or several where the template rewrites its history."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from datastream.convert.chat.dialect import Dialect
from datastream.convert.chat.dropped import DropFinder, Dropped
from datastream.convert.chat.escaping import Escaper
from datastream.convert.chat.template import Template, Tools
from datastream.convert.chat.tokenizer import MARK, Tokenizer, TrainedRange
from datastream.convert.chat.turns import Turn, TurnFinder
from datastream.convert.read.messages import Message, Part
from datastream.errors import ConvertError

_NUMBERED_MARK = re.compile(f"{MARK}([0-9]+)_([0-9]+){MARK}")


class RenderedChat(NamedTuple):
    texts: list[tuple[str, list[TrainedRange]]]
    dropped: list[Dropped]
    counts: list[int]
    """How many of the messages each text holds."""


@dataclass
class _Rendering:
    """The text of the first `count` messages, and where in it the turns are that it trains."""

    count: int
    text: str
    turns: dict[int, tuple[int, int]] = field(default_factory=dict)


class ChatFormat:
    """A template, and all that has been learnt about it."""

    def __init__(self, template: Template, tokenizer: Tokenizer, *, allow_special: bool) -> None:
        self._template = template
        self._dialect = Dialect(template)
        self._turns = TurnFinder(template, self._dialect, tokenizer)
        self._drops = DropFinder(template, self._dialect)
        self.escaper = Escaper(tokenizer, template.sought_texts() | self._turns.prompted_tags, allow_special)

    def lay_out(self, messages: list[Message], tools: Tools, *, is_unfinished: bool = False) -> RenderedChat:
        """`is_unfinished` says that the last message was cut off before its stop token was sampled."""
        messages, tools = [self.escaper.message(message) for message in messages], self.escaper.value(tools)
        written = [self._dialect.write(message) for message in messages]
        whole = _Rendering(len(messages), self._template.render(written, tools))
        dropped = list(self._drops.in_context(messages, bool(tools), whole.text))
        trained = [number for number, message in enumerate(messages) if any(message.weights)]
        renderings = [whole]
        for number in reversed(trained):
            if messages[number].role == "assistant":
                dropped += self._place_turn(number, messages, written, tools, renderings)
        # Another role's text is trained in the whole conversation, since no model generates it in a context of its own.
        others = [number for number in trained if messages[number].role != "assistant"]
        if trained and not whole.turns and not others:
            del renderings[0]
        texts = [
            (rendering.text, self._spans(rendering, others if rendering is whole else [], messages, written, tools))
            for rendering in reversed(renderings)
        ]
        if is_unfinished and (last := whole.turns.get(len(messages) - 1)):
            end = self._turns.end_of_unfinished(Turn(whole.text, *last), messages[-1])
            spans = [span._replace(stop=min(span.stop, end)) for span in texts[-1][1] if span.start < end]
            texts[-1] = (whole.text[:end], spans)
        return RenderedChat(
            texts, list(dict.fromkeys(dropped)), [rendering.count for rendering in reversed(renderings)]
        )

    def _place_turn(
        self,
        number: int,
        messages: list[Message],
        written: list[dict[str, Any]],
        tools: Tools,
        renderings: list[_Rendering],
    ) -> list[Dropped]:
        """Put a turn in a longer rendering that holds it unchanged, or else in a new one that ends with it."""
        whole, count = renderings[0], number + 1
        text = whole.text if count == whole.count else self._template.render(written[:count], tools)
        turn = self._turns.own_turn(written[:count], tools, text)
        dropped = list(self._drops.in_turn(messages[number], number, turn.text[turn.start : turn.stop]))
        if count == whole.count:
            whole.text = turn.text
        for rendering in (renderings[-1], whole):
            if place := self._turns.find_in(turn, rendering.text):
                rendering.turns[number] = place
                return dropped
        renderings.append(_Rendering(count, turn.text, {number: (turn.start, turn.stop)}))
        return [*dropped, *self._drops.in_context(messages[:count], bool(tools), turn.text)]

    def _spans(
        self,
        rendering: _Rendering,
        others: list[int],
        messages: list[Message],
        written: list[dict[str, Any]],
        tools: Tools,
    ) -> list[TrainedRange]:
        by_part = others + [number for number in rendering.turns if len(messages[number].weights) > 1]
        spans = [TrainedRange(*place, messages[n].weight) for n, place in rendering.turns.items() if n not in by_part]
        if not by_part:
            return sorted(spans)
        marked = written[: rendering.count]
        for number in by_part:
            marked[number] = self._dialect.write(_with_marks(messages[number], number))
        text = self._template.render(marked, tools)
        if rendering.count - 1 in rendering.turns:
            text = self._turns.own_turn(marked, tools, text).text
        text, marks = _without_marks(text)
        for number in by_part:
            message = messages[number]
            parts = [part for part in message.reasoning + message.parts if part.text.strip()]
            weights, turn = [part.weight for part in parts], rendering.turns.get(number)
            bounds = [marks.get((number, place), -1) for place in range(len(parts) + 1 if parts else 0)]
            for place, part in enumerate(parts[1:], 1):  # a part's leading white space is its own
                blank = part.text[: -len(part.text.lstrip())]
                if text.endswith(blank, 0, bounds[place]):
                    bounds[place] -= len(blank)
            if turn:
                bounds, weights = [turn[0], *bounds[1:], turn[1]], [*weights, message.weight]
            if (
                -1 in bounds
                or bounds != sorted(bounds)
                or not rendering.text.startswith(text[: max(bounds, default=0)])
            ):
                raise ConvertError(
                    f"the parts of message {number} cannot be weighted exactly: the chat template drops or rewrites "
                    "them. Give the whole message one weight."
                )
            spans += [
                TrainedRange(*place, w)
                for place, w in zip(pairwise(bounds), weights, strict=True)
                if place[0] < place[1]
            ]
        return sorted(spans)


def _with_marks(message: Message, number: int) -> Message:
    """Mark the start of each part and the end of the last, inside any white space that the template may trim."""
    parts = list(message.reasoning + message.parts)
    filled = [place for place, part in enumerate(parts) if part.text.strip()]
    for count, place in enumerate(filled):
        text, core = parts[place].text, parts[place].text.strip()
        # A turn's first part needs no mark, and one before `<think>` would be stripped with the tag.
        start = "" if count == 0 and message.role == "assistant" else f"{MARK}{number}_{count}{MARK}"
        end = f"{MARK}{number}_{count + 1}{MARK}" if place == filled[-1] else ""
        parts[place] = Part(text.replace(core, start + core + end, 1), parts[place].weight)
    split = len(message.reasoning)
    return message._replace(reasoning=tuple(parts[:split]), parts=tuple(parts[split:]))


def _without_marks(marked: str) -> tuple[str, dict[tuple[int, int], int]]:
    marks, removed = {}, 0
    for match in _NUMBERED_MARK.finditer(marked):
        marks[int(match[1]), int(match[2])] = match.start() - removed
        removed += len(match[0])
    return _NUMBERED_MARK.sub("", marked), marks
