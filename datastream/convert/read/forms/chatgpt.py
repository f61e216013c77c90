"""The file conversations.json of a ChatGPT export, where a conversation is a tree of messages in `mapping`."""

from typing import Any

import msgspec

from datastream.convert.read.fields import Fields, as_json, as_list, as_object, as_text
from datastream.convert.read.records import SkippedRecord
from datastream.errors import ConvertError

_INSTRUCTIONS = ("user_profile", "user_instructions", "model_set_context")
_NOT_IN_THE_EXPORT = "a tool that ChatGPT ran, or an attached file"


class _Author(msgspec.Struct):
    role: str


class _ExportedMessage(msgspec.Struct):
    author: _Author
    content: Fields
    recipient: str | None = None
    status: str | None = None
    metadata: Fields | None = None


class _Node(msgspec.Struct):
    parent: str | None = None
    message: _ExportedMessage | None = None


def rewrite_record(fields: Fields, unused: set[str]) -> None:
    """Take the branch that the user last saw, up to the first question whose answer needs more than the file holds."""
    if "mapping" not in fields or "current_node" not in fields or "messages" in fields:
        return
    messages: list[Fields] = []
    for exported in _current_branch(fields.pop("mapping"), fields.pop("current_node")):
        message = _message(exported)
        if message is None:
            while messages and (messages[-1]["role"] != "user" and exported.author.role != "user"):
                messages.pop()  # what this turn said before it called the tool
            while messages and messages[-1]["role"] != "assistant":
                messages.pop()
            if not messages:
                raise SkippedRecord(f"a conversation that starts with {_NOT_IN_THE_EXPORT}")
            unused.add(f"mapping[] from {_NOT_IN_THE_EXPORT} on")
            break
        if message["content"] or message.get("reasoning_content"):
            _add(messages, message)
    if all(message["role"] != "assistant" for message in messages):
        raise SkippedRecord("a conversation without an answer")
    fields["messages"] = messages


def _current_branch(mapping: Any, current: Any) -> list[_ExportedMessage]:
    try:
        nodes = msgspec.convert(as_json(mapping, "mapping"), dict[str, _Node | None])
    except msgspec.ValidationError as error:
        raise ConvertError(f"mapping is not as ChatGPT exports it: {error}.") from None
    messages, name = [], as_text(current, "current_node")
    while name:
        node = nodes.pop(name, None)
        if node is None:
            raise ConvertError(f"mapping lacks the message {name!r:.80}, or comes back to it.")
        if node.message:
            messages.append(node.message)
        name = node.parent or ""
    return messages[::-1]


def _message(exported: _ExportedMessage) -> Fields | None:
    """Return None for a message that a chat template cannot print, or that lacks what the model saw."""
    role, content, metadata = exported.author.role, exported.content, exported.metadata or {}
    kind = content.get("content_type")
    if role == "tool" or exported.recipient not in (None, "all") or metadata.get("attachments"):
        return None
    if kind in ("user_editable_context", "model_editable_context"):
        texts = [as_text(content[name], name) for name in _INSTRUCTIONS if content.get(name)]
        return {"role": "system", "content": "\n\n".join(texts)}
    if kind == "reasoning_recap":  # "Thought for 5 seconds"
        return {"role": role, "content": ""}
    if kind == "thoughts":
        thoughts = (as_object(one, "thoughts[]").get("content") for one in as_list(content.get(kind) or [], kind))
        reasoning = "\n\n".join(as_text(text, "thoughts[].content") for text in thoughts if text)
        return {"role": role, "content": "", "reasoning_content": reasoning, "finish_reason": "incomplete"}
    parts = content.get("parts")
    if kind not in ("text", "multimodal_text") or not isinstance(parts, list):
        return None
    if not all(isinstance(part, str) for part in parts):
        return None
    message: Fields = {"role": role, "content": "".join(parts)}
    if role == "assistant":
        reason = as_object(metadata.get("finish_details") or {}, "finish_details").get("type")
        is_finished = exported.status in (None, "finished_successfully")
        message["finish_reason"] = reason or (None if is_finished else "incomplete")
    return message


def _add(messages: list[Fields], message: Fields) -> None:
    """Thoughts, an answer and what "Continue generating" added are one turn."""
    if not messages or messages[-1]["role"] != message["role"] or message["role"] == "user":
        messages.append(message)
        return
    earlier = messages[-1]
    is_continued = earlier.get("finish_reason") == "max_tokens"
    for name in ("reasoning_content", "content"):
        texts = filter(None, (earlier.get(name), message.get(name)))
        earlier[name] = ("" if is_continued else "\n\n").join(texts)
    earlier["finish_reason"] = message.get("finish_reason")
