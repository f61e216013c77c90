"""Why a call's prompt does not continue an earlier call, so that it starts a new sample."""

from typing import Any

import msgspec
import xxhash

from datastream.engine.openai_api import Json, reasoning_of

CAUSES = {
    "branch": "the agent went on twice from the same point",
    "tools": "the tools or the template's settings changed",
    "system_prompt": "the system prompt changed",
    "history": "the agent changed or dropped an earlier message, or began another conversation",
    "answer": "the agent sent an answer back changed, or not at all",
    "reasoning": "the agent sent an answer back without its reasoning",
    "stop_string": "the engine cut a stop string from an answer's text",
    "rendering": "the chat template or the tokenizer gave other tokens for the same messages",
}


class RequestHashes(msgspec.Struct, frozen=True, array_like=True):
    """Hashes of the parts of a request, which are all that is kept of its text."""

    tools: int
    system_prompt: int
    messages: int
    message_count: int

    @classmethod
    def of(cls, request: Json) -> "RequestHashes":
        messages = request["messages"]
        system = [message for message in messages[:1] if message["role"] in ("system", "developer")]
        tools = [request.get(key) for key in ("tools", "documents", "chat_template_kwargs", "reasoning_effort")]
        return cls(digest(tools), digest(system), digest(messages), len(messages))


class Reply(msgspec.Struct, frozen=True, array_like=True):
    """What is kept of the message that an agent was given."""

    content: int
    has_reasoning: bool
    has_stop_string: bool

    @classmethod
    def of(cls, choice: Json) -> "Reply":
        message = choice["message"]
        return cls(_content_digest(message), bool(reasoning_of(message)), choice["stop_reason"] is not None)


def cause_in_prompt(earlier: RequestHashes, request: Json) -> str:
    """Return the cause of a first difference that lies in the earlier call's prompt."""
    now = RequestHashes.of(request | {"messages": request["messages"][: earlier.message_count]})
    if now.tools != earlier.tools:
        return "tools"
    if now.system_prompt != earlier.system_prompt:
        return "system_prompt"
    return "rendering" if now == earlier else "history"


def cause_in_answer(earlier: RequestHashes, reply: Reply, request: Json) -> str:
    """Return the cause of a first difference that lies in the earlier call's answer."""
    sent_back = request["messages"][earlier.message_count : earlier.message_count + 1]
    if not sent_back or _content_digest(sent_back[0]) != reply.content:
        return "answer"
    if reply.has_reasoning and not reasoning_of(sent_back[0]):
        return "reasoning"
    return "stop_string" if reply.has_stop_string else "rendering"


def _content_digest(message: Json) -> int:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(str(part.get("text", "")) for part in content)
    calls = [_name_and_arguments(call.get("function") or {}) for call in message.get("tool_calls") or ()]
    return digest([content, calls])


def _name_and_arguments(function: Json) -> list[Any]:
    """Engines parse the arguments before they render them, so their spacing makes no difference."""
    try:
        return [function.get("name"), msgspec.json.decode(function["arguments"])]
    except (msgspec.DecodeError, KeyError, TypeError):
        return [function.get("name"), function.get("arguments")]


def digest(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(msgspec.json.encode(value))
