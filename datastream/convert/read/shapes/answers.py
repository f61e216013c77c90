"""What every family of record shapes is read into, and the fields that several families share."""

import re
from typing import Any, NamedTuple

from datastream.convert.read.fields import as_json, as_list, as_text, take
from datastream.convert.read.messages import Message, joined, said
from datastream.convert.read.shapes.conversations import is_message, read_messages
from datastream.errors import ConvertError

CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question", "query", "problem")
COMPLETIONS = ("completion", "response", "output", "solution", "answer")
_STARTS_OBJECT = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_MESSAGE_KEY = re.compile(r"""["'](role|from|call_id)["']""", re.IGNORECASE)
_STARTS_MESSAGE = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)


class Answer(NamedTuple):
    """A whole conversation. A record holds several if it compares answers to one prompt."""

    messages: list[Message]
    name: str = ""
    reward: Any = None
    is_preferred: bool | None = None


class RecordReader:
    """A record that is being read.

    A family removes from `fields` what it uses, and what is left there is reported. So is each name in `unused`, which
    is for what lies inside a field, and for a field that was removed and then played no part.
    """

    def __init__(self, fields: dict[str, Any], unused: set[str]) -> None:
        self.fields, self.unused = fields, unused

    def first(self, *names: str) -> str | None:
        return next((name for name in names if name in self.fields), None)

    def prompt_field(self) -> str | None:
        return self.first("instruction", *CONVERSATIONS, *PROMPTS, "input")

    def take_prompt(self) -> list[Message]:
        fields = self.fields
        name = self.prompt_field()
        if name is None:
            return []
        if name == "instruction":
            texts = (as_text(fields.pop(name), name), take(fields, "input", "context") or "")
            asked = [said("user", "\n".join(as_text(text, "input") for text in texts if text))]
        else:
            asked = untrained(self.take_turns(name, "user"))
        history = []
        for pair in as_list(take(fields, "history") or [], "history"):
            if not isinstance(pair, list) or len(pair) != 2:
                raise ConvertError(f"history holds {pair!r:.80}, but each entry must be a question and its answer.")
            history += [said("user", as_text(pair[0], "history")), said("assistant", as_text(pair[1], "history"))]
        return history + asked

    def take_turns(self, name: str, role: str) -> list[Message]:
        return self.turns(self.fields.pop(name), name, role)

    def turns(self, value: Any, name: str, role: str) -> list[Message]:
        """Read messages, or a text that `role` says."""
        if isinstance(value, str):
            value = messages_in_cell(value, name) or value
        if isinstance(value, list | dict):
            return read_messages([value] if isinstance(value, dict) else value, name, self.unused)
        return [said(role, as_text(value, name))]


def messages_in_cell(text: str, name: str) -> list[Any] | None:
    """Return the messages that a table's cell holds as JSON or as Python prints them, or None for other text."""
    if not (_STARTS_OBJECT.match(text) and _MESSAGE_KEY.search(text)):
        return None
    try:
        parsed = as_json(text.strip(), name)
    except ConvertError:
        if _STARTS_MESSAGE.match(text):
            raise
        return None
    values = parsed if isinstance(parsed, list) else [parsed]
    return values if all(map(is_message, values)) else None


def untrained(messages: list[Message]) -> list[Message]:
    return [message.scaled(0) if any(message.weights) else message for message in messages]


def only_last_turn(messages: list[Message]) -> list[Message]:
    last = max((place for place, message in enumerate(messages) if message.role == "assistant"), default=0)
    return [message if place == last else message.scaled(0) for place, message in enumerate(messages)]


def wording(messages: list[Message]) -> list[Any]:
    """Return what decides whether one message repeats another: neither weights, nor ids, nor surrounding spaces."""
    return [(m.role, joined(m.parts).strip(), [call[:2] for call in m.calls], m.images) for m in messages]


def overlap(prompt: list[Message], messages: list[Message]) -> int:
    """Count the messages at the start of an answer that repeat the end of its prompt, with a question among them."""
    if len(messages) < 2:
        return 0
    asked, given = wording(prompt), wording(messages)
    for count in range(min(len(asked), len(given) - 1), 0, -1):
        if asked[-count] == given[0] and asked[-count:] == given[:count]:
            return count if any(message.role != "assistant" for message in messages[:count]) else 0
    return 0


def continued(prompt: list[Message], messages: list[Message]) -> list[Message]:
    """Return the prompt and then its answer, which may start by repeating it."""
    return prompt + messages[overlap(prompt, messages) :]
