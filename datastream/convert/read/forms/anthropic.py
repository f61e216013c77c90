"""Anthropic's Messages API, where calls and their results are blocks of a message's content."""

from contextlib import suppress
from typing import Any

from datastream.convert.read.fields import Fields, as_list, as_object, normalised, note_unused, take
from datastream.errors import ConvertError

_OWN_BLOCKS = ("tool_use", "tool_result", "redacted_thinking")
_TOOL_FIELDS = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}


def rewrite_record(fields: Fields, unused: set[str]) -> None:
    """The system prompt may be blocks, which a table holds as JSON. A response has its message at the top level."""
    system = fields.get("system")
    if isinstance(system, str) and system.startswith("[") and '"text"' in system:
        with suppress(ConvertError):
            blocks = as_list(system, "system")
            if all(
                isinstance(block, dict) and block.keys() & {"text", "cachePoint", "guardContent"} for block in blocks
            ):
                fields["system"] = blocks
    if "messages" in fields and "content" in fields and fields.get("role") == "assistant":
        message = {name: fields.pop(name) for name in ("role", "content")}
        fields.pop("type", None)
        fields["choices"] = [{"message": message, "finish_reason": take(fields, "stop_reason")}]


def messages(fields: Fields, name: str, unused: set[str]) -> list[Fields] | None:
    content = fields.get("content")
    if not isinstance(content, list) or not any(isinstance(b, dict) and b.get("type") in _OWN_BLOCKS for b in content):
        return None
    return from_blocks(fields, content, name, unused)


def from_blocks(fields: Fields, blocks: list[Any], name: str, unused: set[str]) -> list[Fields]:
    """Return a message for each result among the blocks, and then one with the rest."""
    fields = {key: value for key, value in fields.items() if (key, value) != ("type", "message")}
    results, parts = list[Fields](), list[Fields]()
    for place, value in enumerate(blocks):
        where = f"{name}.content[{place}]"
        block = {"text": value} if isinstance(value, str) else normalised(as_object(value, where))
        kind = block.get("type")
        if kind == "tool_use":
            arguments = block.pop("input", None)
            parts.append(block | {"type": "tool_call", "arguments": arguments})
        elif kind == "tool_result":
            if any(part.get("type") == "tool_call" for part in parts):
                raise ConvertError(
                    f"{name} holds a call and then a result, so the provider ran the tool, which a chat template "
                    "cannot print. Give the result a message of its own."
                )
            own = {"role": "tool", "tool_call_id": take(block, "tool_use_id"), "content": block.pop("content", "")}
            results.append(
                fields | {k: v for k, v in block.items() if k != "type" and (k, v) != ("is_error", False)} | own
            )
        elif kind == "redacted_thinking":  # encrypted
            note_unused({kind: True}, where, unused)
        else:
            parts.append(block)
    return results + ([fields | {"content": parts}] if parts or not results else [])


def functions(tool: Fields, name: str, unused: set[str]) -> list[Fields] | None:
    if "input_schema" not in tool:
        return None
    note_unused(normalised({key: tool[key] for key in tool.keys() - {*_TOOL_FIELDS, "type"}}), name, unused)
    return [{ours: tool[theirs] for theirs, ours in _TOOL_FIELDS.items() if tool.get(theirs) is not None}]
