"""Finding, in a rendered conversation, the text that the assistant would have to generate.

A turn is what the template adds to the generation prompt when it is given the answer, up to the stop token.
"""

import os
import re
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from datastream.convert.chat.dialect import Dialect
from datastream.convert.chat.template import TAG, Template, Tools
from datastream.convert.chat.tokenizer import MARK, Tokenizer
from datastream.convert.read.messages import Call, Message, joined, said
from datastream.errors import ConfigError, ConvertError
from datastream.sample.lazy import cached_property

_QUESTION, _ANSWER = "Qone", "Aone"
_OPEN_REASONING = re.compile(r"([<\[](?!/)[^<>\[\]\s]*(?:think|thought|reason)[^<>\[\]\s]*[>\]])(\s*)\Z", re.IGNORECASE)


class Turn(NamedTuple):
    """`text[start:stop]` is an assistant's turn, and the text before it is its context."""

    text: str
    start: int
    stop: int


class TurnFinder:
    """Learns from a short probe how a template opens and closes a turn, as the last message and as an earlier one."""

    def __init__(self, template: Template, dialect: Dialect, tokenizer: Tokenizer) -> None:
        self._template, self._dialect, self._tokenizer = template, dialect, tokenizer
        texts = (_QUESTION, _ANSWER, "Qtwo", "Atwo")
        probe = [dialect.write(said(*pair)) for pair in zip(("user", "assistant") * 2, texts, strict=True)]
        try:
            prompt = template.render(probe[:1], generation_prompt=True)
            last, earlier = template.render(probe[:2]), template.render(probe)
            self._closing, self._trailer = self._after_answer(probe[:2], last)
            self._earlier_closing, self._following = self._after_answer(probe, earlier)
        except ConvertError as error:
            raise ConfigError(f"a plain chat of two turns cannot be converted: {error}") from None
        if not self._closing and self._trailer.strip() == tokenizer.eos_token:
            self._closing, self._trailer = self._trailer.strip(), ""
        # Only what follows the question is compared, since a default system prompt may move from turn to turn.
        prompt, last, earlier = (text.partition(_QUESTION)[2] for text in (prompt, last, earlier))
        last, earlier = last.partition(_ANSWER)[0], earlier.partition(_ANSWER)[0]
        start = self._shared(prompt, last)
        self._lead, self._opening = last[:start], last[start:]
        self._openings = [("", "")]
        if last.startswith(prompt) and earlier.startswith(prompt):
            self._openings.append((self._opening, earlier[start:]))
        self.prompted_tags = set(TAG.findall(prompt[start:]))
        """Tags such as `<think>`, with which the generation prompt starts the answer."""

    def _after_answer(self, probe: list[dict[str, Any]], text: str) -> tuple[str, str]:
        """Return what closes the probe's first answer, and what the template prints after that message."""
        if _QUESTION not in text or _ANSWER not in text:
            raise ConvertError("the chat template does not print the messages.")
        after, marked = text.partition(_ANSWER)[2], self._template.render_with_loops_marked(probe)
        closing = marked.partition(_ANSWER)[2].partition(MARK)[0]
        if not after.startswith(closing) or "Qtwo" in closing:  # no loop shows where the message ends
            closing = ""
        return closing.rstrip(), after[len(closing) :]

    def own_turn(self, messages: list[dict[str, Any]], tools: Tools, text: str) -> Turn:
        """Return the turn of the last message. `text` is the rendering of the messages."""
        prompt = None
        if len(messages) > 1:
            with suppress(ConvertError):  # some templates prompt only after a user's message
                prompt = self._template.render(messages[:-1], tools, generation_prompt=True)
        if prompt is not None and text.startswith(prompt):
            start = len(prompt)
        else:
            start = self._start_of_any_answer(messages, tools, text)
            if prompt and prompt.startswith(text[:start]):
                start = self._shared(prompt, text)
                if messages[-2]["role"] != "assistant":  # or the model goes on, and is given no prompt
                    text, start = prompt + _after_prompt(prompt, text, start, len(messages) - 1), len(prompt)
            elif prompt and len(prompt) > start and prompt.endswith(self._header):
                # The answer made the template strip reasoning that the model saw when it wrote that answer.
                text, start = prompt + text[start:], len(prompt)
        body = text.removesuffix(self._trailer)
        if self._closing:
            return Turn(text, start, len(body.rstrip()))
        stop_token = self._stop_after_call if "tool_calls" in messages[-1] else self._stop_token(self._following)
        return Turn(body + stop_token, start, len(body) + len(stop_token))

    def end_of_unfinished(self, turn: Turn, message: Message) -> int:
        """Return where a turn ends that was cut off: after the message's own text, before all that closes it."""
        body = turn.text[turn.start : turn.stop]
        if self._closing and body.endswith(self._closing):
            body = body.removesuffix(self._closing)
        else:
            body = body.removesuffix(self._tokenizer.added_token_ending(body))
        written = "" if message.calls else joined(message.parts) or joined(message.reasoning)
        for text in filter(None, (written, written.strip())):
            found = body.rfind(text)
            if found >= 0:
                return turn.start + found + len(text)
        return turn.start + (len(body) if written or message.calls else 0)

    def _start_of_any_answer(self, messages: list[dict[str, Any]], tools: Tools, text: str) -> int:
        """Find the start without the generation prompt, from where the template would print another answer."""
        other = self._template.render([*messages[:-1], self._dialect.write(said("assistant", MARK))], tools)
        before, found, _ = other.partition(MARK)
        before = before.removesuffix(self._opening)
        start = self._shared(before, text)
        if not found or len(before) - start > len(self._lead):
            raise ConvertError(
                f"message {len(messages) - 1} cannot be masked exactly: the chat template changes the earlier text "
                "depending on this message. Pass another --chat-template."
            )
        return start

    @cached_property
    def _header(self) -> str:
        return self._lead[max((tag.start() for tag in TAG.finditer(self._lead)), default=0) :]

    def _stop_token(self, following: str) -> str:
        """Where nothing closes a turn, a model ends it with the control token that opens the next, or with EOS."""
        if token := self._tokenizer.added_token_at(following, 0) or self._tokenizer.eos_token:
            return token
        raise ConfigError("the chat template has no end-of-turn token, and the tokenizer has no eos_token. Set one.")

    @cached_property
    def _stop_after_call(self) -> str:
        call = Message("assistant", 1, (), calls=(Call("look_up", {"city": "Oslo"}, "call00001"),))
        result = said("tool", "Tone")._replace(name="look_up", call_id="call00001")
        probe = [self._dialect.write(message) for message in (said("user", _QUESTION), call, result)]
        called = self._template.render(probe[:2]).removesuffix(self._trailer)
        return self._stop_token(self._template.render(probe).removeprefix(called))

    def find_in(self, turn: Turn, longer: str) -> tuple[int, int] | None:
        """Return where the turn is in a rendering of more messages, if it has the same context and content there.

        It may open and close as the probe's earlier turn does: without an empty `<think>`, or with another stop token.
        """
        text, start, stop = turn
        if longer.startswith(text[:stop]):
            return start, stop
        closings = [("", ""), (self._closing, self._earlier_closing)] if self._earlier_closing else [("", "")]
        body = text[start:stop]
        for (opening, new_opening), (closing, new_closing) in product(self._openings, closings):
            if body.startswith(opening) and body.endswith(closing):
                expected = text[:start] + new_opening + body.removeprefix(opening).removesuffix(closing) + new_closing
                if longer.startswith(expected):
                    return start, len(expected)
        return None

    @staticmethod
    def _shared(prompt: str, text: str) -> int:
        """Return the length of the start that two texts share, in whole tags: of `<think>` and `</think>`, 0."""
        if text.startswith(prompt):
            return len(prompt)
        length = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
        cut = (tag.start() for tag in TAG.finditer(prompt, max(length - 42, 0)) if tag.start() < length < tag.end())
        return next(cut, length)


def _after_prompt(prompt: str, text: str, shared: int, number: int) -> str:
    """Return an answer as the model would write it after a prompt whose end the template leaves out of `text`."""
    # prompt "assistant<think>",  text "assistantYes."  ->  "</think>Yes."
    answer, opened = text[shared:], _OPEN_REASONING.search(prompt[-100:])
    if opened is None:
        if any(tag in answer for tag in TAG.findall(prompt[shared:]) if re.search("think|channel", tag, re.IGNORECASE)):
            raise ConvertError(
                f"message {number} has reasoning, but the chat template's prompt ends with {prompt[-40:]!r}, so the "
                "model is never asked for any. Pass --template-variable enable_thinking=true, or remove the reasoning."
            )
        return answer
    opening, space = opened.groups()
    closing = f"{opening[0]}/{opening[1:]}"
    if answer.lstrip().startswith(opening):
        return answer.lstrip().removeprefix(opening).removeprefix(space)
    if shared >= len(prompt) - len(space) or closing in answer:
        return answer
    return f"{space}{closing}{space}{space}{answer}"
