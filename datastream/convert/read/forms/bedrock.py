"""Amazon Bedrock's Converse API. It has Anthropic's blocks, each under a key that names its kind."""

import json
from typing import Any

from datastream.convert.read.fields import Fields, as_json, as_list, as_object, normalised, note_unused, take
from datastream.convert.read.forms.anthropic import from_blocks
from datastream.errors import ConvertError

_MEDIA = ("image", "document", "video", "audio", "searchresult")
_KINDS = {"tooluse", "toolresult", "reasoningcontent", "guardcontent", "citationscontent", "cachepoint", *_MEDIA}
_SIDES = {"preferred": "chosen", "non-preferred": "rejected"}


def rewrite_record(fields: Fields, unused: set[str]) -> None:
    if "messages" not in fields:
        return
    if "toolconfig" in fields and "tools" not in fields:
        config = normalised(as_object(fields.pop("toolconfig"), "toolConfig"))
        fields["tools"] = config.pop("tools", [])
        note_unused(config, "toolconfig", unused)
    output = fields.get("output")
    if isinstance(output, dict) and output.keys() == {"message"}:
        fields["choices"] = [fields.pop("output") | {"finish_reason": take(fields, "stopreason")}]


def rewrite_pair(fields: Fields, unused: set[str]) -> None:
    """In preference data for Amazon Nova, the last message has two labelled `candidates` in place of its content."""
    given = fields.get("messages")
    if isinstance(given, str) and '"preferenceLabel"' in given:
        given = as_json(given, "messages")
    if not (isinstance(given, list) and given and isinstance(given[-1], dict) and given[-1].get("candidates")):
        return
    last = normalised(given[-1])
    candidates = [normalised(as_object(one, "candidates[]")) for one in as_list(last.pop("candidates"), "candidates")]
    labels = [str(one.pop("preferencelabel", None)).strip().lower() for one in candidates]
    if sorted(labels) != sorted(_SIDES):
        raise ConvertError(f"candidates has the labels {labels!r:.80}, but it needs {' and '.join(_SIDES)}.")
    unused.update(fields.keys() & _SIDES.values())
    fields |= {_SIDES[label]: [last | one] for label, one in zip(labels, candidates, strict=True)}
    fields["messages"] = given[:-1]


def messages(fields: Fields, name: str, unused: set[str]) -> list[Fields] | None:
    content = fields.get("content")
    if not isinstance(content, list) or not any(map(_kind, content)):
        return None
    return from_blocks(fields, _blocks(content, f"{name}.content", unused), name, unused)


def _kind(block: Any) -> str | None:
    if not isinstance(block, dict) or block.get("type") is not None:
        return None
    return next((key for key in normalised(block) if key in _KINDS), None)


def _blocks(content: Any, name: str, unused: set[str]) -> list[Any]:
    blocks = []
    for place, value in enumerate(as_list(content, name)):
        kind = _kind(value)
        if kind is None:
            blocks.append(value)
            continue
        beside = normalised(value)
        if kind == "image":
            blocks.append(beside | {"type": kind})
            continue
        own = normalised(as_object(beside.pop(kind), where := f"{name}[{place}].{kind}"))
        if kind == "tooluse" and own.get("type", "tool_use") != "tool_use":  # Bedrock ran it
            blocks.append({"type": own["type"]})
        elif kind == "tooluse":
            call_id = take(own, "tooluseid")
            blocks.append(beside | own | {"type": "tool_use", "id": call_id})
        elif kind == "toolresult":
            result = [_result_part(part, where) for part in as_list(own.pop("content", []), f"{where}.content")]
            call_id, is_error = take(own, "tooluseid"), take(own, "status") == "error"
            own |= {"type": "tool_result", "tool_use_id": call_id, "content": result or "", "is_error": is_error}
            blocks.append(beside | own)
        elif kind == "reasoningcontent" and "reasoningtext" in own:
            blocks.append(beside | as_object(own["reasoningtext"], f"{where}.reasoningText") | {"type": "thinking"})
        elif kind == "guardcontent" and "text" in own:
            blocks.append(beside | as_object(own["text"], f"{where}.text"))
        elif kind == "citationscontent":
            blocks += [beside | as_object(text, where) for text in as_list(own.pop("content", []), where)]
            note_unused(own, where, unused)
        elif kind in ("reasoningcontent", "cachepoint"):  # encrypted, or no content
            note_unused({kind: True}, f"{name}[{place}]", unused)
        else:
            blocks.append({"type": kind})
    return blocks


def _result_part(value: Any, name: str) -> Fields:
    part = normalised(as_object(value, f"{name}.content[]"))
    if "json" in part:
        part["text"] = json.dumps(part.pop("json"), ensure_ascii=False, default=str)
    return {"type": _kind(part) or "text"} | part


def functions(tool: Fields, name: str, unused: set[str]) -> list[Fields] | None:
    spec = normalised(tool).get("toolspec")
    if spec is None:
        return None
    spec = normalised(as_object(spec, f"{name}.toolSpec"))
    schema = as_json(as_object(spec.pop("inputschema", {}), f"{name}.inputSchema").get("json"), f"{name}.inputSchema")
    function = {key: spec.pop(key) for key in ("name", "description") if key in spec}
    return [function | ({} if schema is None else {"parameters": schema}) | spec]
