"""The one form of a message, into which every shape is read."""

from typing import Any, NamedTuple

IMAGE = "\ufdd1"
"""A noncharacter, which stands in a message's text where it has an image."""
_FINISHED = (
    *("stop", "stop_sequence", "end_turn", "eos", "eos_token", "complete", "completed"),
    *("tool_calls", "tool_call", "tool_use", "function_call"),
)
# What the model wrote until a limit or a filter stopped it is sound. After any other ending, it may not be.
_CUT_OFF = (
    *("length", "max_tokens", "model_length", "model_context_window_exceeded", "incomplete", "interrupted"),
    *("pause_turn", "continuation", "abort", "content_filter", "content_filtered", "guardrail_intervened", "refusal"),
    *("safety", "recitation", "language", "blocklist", "prohibited_content", "spii", "model_armor", "other"),
)


class Part(NamedTuple):
    text: str
    weight: float


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any] | str
    id: str | None

    def as_written(self, arguments: Any) -> dict[str, Any]:
        """Return the call in OpenAI's form."""
        identity = {} if self.id is None else {"id": self.id}
        return {**identity, "type": "function", "function": {"name": self.name, "arguments": arguments}}


class Message(NamedTuple):
    """`weight` is that of the tool calls and the end of the turn, and of each part that did not state its own."""

    role: str
    weight: float
    parts: tuple[Part, ...]
    reasoning: tuple[Part, ...] = ()
    calls: tuple[Call, ...] = ()
    name: str | None = None
    call_id: str | None = None
    images: tuple[Any, ...] = ()
    """What the record says of each image, such as its path."""
    ending: str | None = None
    """The reason that an API gave for the end of an answer, unless it says that the model ended it itself."""
    markers: tuple[str, str] | None = None
    """What a transcript had before and after the text, such as "Human: ". A chat template prints its own."""

    @property
    def weights(self) -> set[float]:
        return {self.weight, *[part.weight for part in self.reasoning + self.parts]}

    def scaled(self, factor: float) -> "Message":
        parts, reasoning = (tuple(Part(t, w * factor) for t, w in some) for some in (self.parts, self.reasoning))
        return self._replace(weight=self.weight * factor, parts=parts, reasoning=reasoning)


def joined(parts: tuple[Part, ...]) -> str:
    return parts[0].text if len(parts) == 1 else "".join([part.text for part in parts])


def said(role: str, text: str) -> Message:
    weight = float(role == "assistant")
    return Message(role, weight, (Part(text, weight),))


def ending_of(reason: Any) -> str | None:
    """Return `Message.ending` for a finish reason."""
    spelled = "" if reason is None else str(reason).strip().lower()[:80]
    return spelled if spelled and spelled not in _FINISHED else None


def status_of(ending: str) -> str:
    return "truncated" if ending in _CUT_OFF else "failed"


def with_markers(messages: list[Message]) -> list[Message]:
    """Return the messages of a transcript with the text that it had."""
    marked = []
    for message in messages:
        if message.markers:
            before, after = message.markers
            weight = message.parts[0].weight if message.parts else 0
            message = message._replace(parts=(Part(before + joined(message.parts) + after, weight),))
        marked.append(message)
    return marked
