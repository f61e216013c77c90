"""Gemini and Vertex AI: `contents` made of `parts`. A field's name is in camel case or has underscores."""

import json
import re
from typing import Any

from datastream.convert.read.fields import Fields, as_list, as_object, normalised, note_unused, take
from datastream.convert.read.forms.anthropic import from_blocks
from datastream.errors import ConvertError

_MEDIA = ("inlinedata", "inline_data", "filedata", "file_data")
_NOT_TEXT = ("executablecode", "codeexecutionresult", "toolcall", "toolresponse")
_IN_CONFIG = ("systeminstruction", "tools", "cachedcontent")


def rewrite_record(fields: Fields, unused: set[str]) -> None:
    if "messages" in fields or "contents" not in fields:
        return
    contents = fields["contents"]
    if _is_contents(contents):
        contents = [contents] if isinstance(contents, dict) else as_list(contents, "contents")
    elif "candidates" not in fields:
        return
    del fields["contents"]
    if isinstance(contents, str) or all(isinstance(item, str) for item in contents):  # the SDK's short forms
        contents = [{"parts": [contents] if isinstance(contents, str) else contents}]
    _lift_config(fields, unused)
    if take(fields, "cachedcontent", "cached_content"):
        raise ConvertError(
            "the record has cachedContent, so the start of its prompt is on Google's server. "
            "Put that at the start of contents, and remove the field."
        )
    system = take(fields, "systeminstruction", "system_instruction")
    if system is not None:
        if isinstance(system, str) and not (system.startswith("{") and '"parts"' in system):
            system = {"parts": [system]}
        system = {"parts": system} if isinstance(system, list) else as_object(system, "systemInstruction")
        contents = [normalised(system) | {"role": "system"}, *contents]
    fields["messages"] = contents
    if "candidates" in fields:
        fields["choices"] = [_choice(value) for value in as_list(fields.pop("candidates"), "candidates")]
    elif "completions" in fields:
        _rewrite_pair(fields, unused)


def _lift_config(fields: Fields, unused: set[str]) -> None:
    """The SDK takes the system prompt and the tools in `config`, among the settings for sampling."""
    config = fields.get("config")
    if isinstance(config, dict) or (isinstance(config, str) and config.startswith("{")):
        config = normalised(as_object(fields.pop("config"), "config"))
        for key in [key for key in config if key.replace("_", "") in _IN_CONFIG and key not in fields]:
            fields[key] = config.pop(key)
        note_unused(config, "config", unused)


def _is_contents(value: Any) -> bool:
    """Corpora of plain documents have a column of this name too."""
    return isinstance(value, list | dict) or (isinstance(value, str) and value[:1] == "[" and '"parts"' in value)


def _choice(value: Any) -> Fields:
    candidate = normalised(as_object(value, "candidates[]"))
    message, reason = take(candidate, "content"), take(candidate, "finishreason", "finish_reason")
    if not isinstance(message, dict) or not message.get("parts"):
        raise ConvertError(f"a candidate has no content. Its finish reason is {reason!r:.80}.")
    return candidate | {"message": normalised(message) | {"role": "model"}, "finish_reason": reason}


def _rewrite_pair(fields: Fields, unused: set[str]) -> None:
    """Vertex AI's preference tuning gives the better of two completions a score of 1, and the other 0."""
    scored = [normalised(as_object(one, "completions[]")) for one in as_list(fields.pop("completions"), "completions")]
    scores = [one.pop("score", None) for one in scored]
    if scores not in ([1, 0], [0, 1]):
        raise ConvertError(f"completions has the scores {scores!r:.80}, but it needs one of 1 and one of 0.")
    for one, score in zip(scored, scores, strict=True):
        fields["chosen" if score else "rejected"] = take(one, "completion")
        note_unused(one, "completions[]", unused)


def messages(fields: Fields, name: str, unused: set[str]) -> list[Fields] | None:
    if "parts" not in fields or "content" in fields:
        return None
    parts = fields.pop("parts")
    parts = [parts] if isinstance(parts, dict) else as_list(parts, f"{name}.parts")
    blocks = [_block(part, f"{name}.parts[{place}]") for place, part in enumerate(parts)]
    return from_blocks({"role": "user"} | fields, blocks, name, unused)


def _block(value: Any, name: str) -> Fields:
    part = {"text": value} if isinstance(value, str) else normalised(as_object(value, name))
    is_thought = part.pop("thought", False)
    call = take(part, "functioncall", "function_call")
    if call is not None:
        return part | normalised(as_object(call, f"{name}.functionCall")) | {"type": "tool_call"}
    result = take(part, "functionresponse", "function_response")
    if result is not None:
        result = normalised(as_object(result, f"{name}.functionResponse"))
        where = f"{name}.functionResponse.parts"
        media = [_block(one, where) for one in as_list(result.pop("parts", []), where)]
        call_id, response = take(result, "id"), result.pop("response", "")
        # The response must be an object, so any other value is put under this key.
        if isinstance(response, dict) and response.keys() == {"output"}:
            response = response["output"]
        text = response if isinstance(response, str) else json.dumps(response, ensure_ascii=False, default=str)
        content = [{"type": "text", "text": text}, *media] if media else text
        return part | result | {"type": "tool_result", "tool_use_id": call_id, "content": content}
    given = take(part, *_MEDIA)
    if given is not None:
        source = normalised(as_object(given, name))
        media_type = str(take(source, "mimetype", "mime_type") or "image").lower()
        return part | {"type": "image", "source": source} if media_type.startswith("image") else {"type": media_type}
    if kind := next((key for key in part if key.replace("_", "") in _NOT_TEXT), None):
        return {"type": kind}
    is_only_signed = part.keys() in ({"thoughtsignature"}, {"thought_signature"})
    return ({"text": ""} if is_only_signed else {}) | part | {"type": "thinking" if is_thought else "text"}


def functions(tool: Fields, name: str, unused: set[str]) -> list[Fields] | None:
    tool = normalised(tool)
    declared = take(tool, "functiondeclarations", "function_declarations")
    if declared is None:
        return None
    unused.update(f"tools[].{key}" for key in tool)
    found = []
    for value in as_list(declared, where := f"{name}.functionDeclarations"):
        given = normalised(as_object(value, f"{where}[]"))
        function: Fields = {key: given.pop(key) for key in ("name", "description") if key in given}
        if "parameters" in given:
            function["parameters"] = _as_json_schema(given.pop("parameters"))
        elif (schema := take(given, "parametersjsonschema", "parameters_json_schema")) is not None:
            function["parameters"] = schema
        note_unused(given, "tools[].functiondeclarations[]", unused)
        found.append(function)
    return found


def _as_json_schema(schema: Any) -> Any:
    """Gemini spells a type in capitals. Its SDK writes `max_items` for `maxItems`, and null for all that is unset."""
    if not isinstance(schema, dict):
        return [_as_json_schema(item) for item in schema] if isinstance(schema, list) else schema
    result: Fields = {}
    for spelled, value in schema.items():
        key = f"${spelled}" if spelled in ("ref", "defs") else re.sub("_([a-z])", lambda m: m[1].upper(), spelled)
        if key == "type" and isinstance(value, str):
            result[key] = value.lower()
        elif key in ("properties", "$defs") and isinstance(value, dict):
            result[key] = {name: _as_json_schema(item) for name, item in value.items()}
        elif value is not None:
            result[key] = _as_json_schema(value) if key in ("items", "anyOf") else value
    return result
