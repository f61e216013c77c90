"""What every family of record shapes is read into, and the fields that several families share."""

from contextlib import suppress
from typing import Any, NamedTuple

from datastream.convert.read.fields import as_json, as_list, as_text, take
from datastream.convert.read.messages import Message, joined, said
from datastream.convert.read.shapes.conversations import is_message, read_messages
from datastream.errors import ConvertError

CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question", "query", "problem")
COMPLETIONS = ("completion", "response", "output", "solution", "answer")


class Answer(NamedTuple):
    """A whole conversation. A record holds several if it compares answers to one prompt."""

    messages: list[Message]
    name: str = ""
    reward: Any = None
    is_preferred: bool | None = None
    is_cut: bool = False
    """The last message ran into a limit on its length."""


class SkippedRecord(Exception):  # noqa: N818
    """The record is left out, for a reason that is no error."""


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
        if (
            isinstance(value, str)
            and value.startswith("[")
            and any(f'"{key}"' in value for key in ("role", "from", "call_id"))
        ):
            with suppress(ConvertError):  # text like any other, unless it is a table's cell with messages in it
                parsed = as_json(value, name)
                value = parsed if parsed and all(map(is_message, parsed)) else value
        if isinstance(value, list | dict):
            return read_messages([value] if isinstance(value, dict) else value, name, self.unused)
        return [said(role, as_text(value, name))]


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
