"""OpenAI's Responses API, where reasoning, text, calls and results are items of one list."""

from contextlib import suppress
from typing import Any

from datastream.convert.read.fields import Fields, as_json, as_list, as_object, as_text, note_unused, take
from datastream.errors import ConvertError
from datastream.sample.records import STATUSES

ITEMS = ("message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output")
_OTHER_ANSWERS = {"output", "completion", "completions", "response", "responses", "answer", "solution", "chosen"}


def rewrite_record(fields: Fields, unused: set[str]) -> None:
    if "messages" in fields or not ("input" in fields or "output" in fields):
        return
    asked, output = _objects(fields.get("input")), _objects(fields.get("output"))
    is_answered = any(item.get("type") in ITEMS for item in output)
    if not is_answered and not (any("role" in item for item in asked) and _OTHER_ANSWERS.isdisjoint(fields)):
        return
    if stored := fields.keys() & {"previous_response_id", "conversation"}:
        raise ConvertError(
            f"the record has {min(stored)}, so its earlier turns are on OpenAI's server. "
            "Put their items at the start of input, and remove that field."
        )
    if isinstance(fields.get("prompt"), dict) or str(fields.get("prompt")).startswith('{"id"'):
        raise ConvertError(
            "the record has a stored prompt, whose text is on OpenAI's server. "
            "Put that text in instructions or input, and remove the field prompt."
        )
    if "input" not in fields:
        raise ConvertError("the record is a response without its request. Add the request's input.")
    given, system = fields.pop("input"), fields.pop("instructions", [])
    system = _objects(system) or ([{"role": "system", "content": system}] if system else [])
    fields["messages"] = system + (asked or [{"role": "user", "content": given}])
    if is_answered:
        del fields["output"]
        reason = None if fields.get("status") in STATUSES else take(fields, "status")
        if take(fields, "incomplete_details"):
            reason = "incomplete"
        if take(fields, "error"):
            reason = "error"
        fields["choices"] = [{"message": output, "finish_reason": reason}]


def _objects(value: Any) -> list[Fields]:
    """Return a list of objects, which a table holds as JSON text, or else nothing."""
    if isinstance(value, str) and value.startswith("[") and ('"role"' in value or '"call_id"' in value):
        with suppress(ConvertError):
            value = as_json(value, "input")
            # Text that is about JSON may have a `type` or a `role` too.
            if not all(
                isinstance(i, dict) and not i.keys().isdisjoint(("content", "call_id", "summary")) for i in value
            ):
                return []
    return value if isinstance(value, list) and all(isinstance(item, dict) for item in value) else []


def messages(fields: Fields, name: str, unused: set[str]) -> list[Fields] | None:
    kind = fields.get("type")
    if kind is None or (kind != "message" and "role" in fields) or "from" in fields:
        return None
    del fields["type"]
    status = take(fields, "status")
    if status not in (None, "completed"):
        fields["finish_reason"] = status
    if kind == "message":
        return [fields]
    if kind == "reasoning":
        # A summary stands in only where the reasoning itself is withheld.
        parts = as_list(take(fields, "content") or take(fields, "summary") or [], f"{name}.summary")
        texts = [as_text(as_object(part, name).get("text"), f"{name}.text") for part in parts]
        if texts:
            return [fields | {"role": "assistant", "reasoning_content": "\n\n".join(texts)}]
        note_unused(fields, name, unused)
        return []
    if kind in ("function_call", "custom_tool_call"):
        arguments = take(fields, "arguments") if kind == "function_call" else {"input": take(fields, "input")}
        called = _qualified(take(fields, "namespace"), take(fields, "name"))
        call = {"id": take(fields, "call_id"), "name": called, "arguments": arguments}
        return [fields | {"role": "assistant", "tool_calls": [call]}]
    if kind in ("function_call_output", "custom_tool_call_output"):
        result = {"role": "tool", "tool_call_id": take(fields, "call_id"), "content": take(fields, "output")}
        return [fields | result]
    raise ConvertError(
        f"{name} has no role, and is of type {kind!r:.80}, which a chat template cannot print. "
        f"The types that are read are {', '.join(ITEMS)}."
    )


def functions(tool: Fields, name: str, unused: set[str]) -> list[Fields] | None:
    if tool.get("type") == "namespace":
        note_unused({key: tool[key] for key in tool.keys() - {"type", "name", "tools"}}, name, unused)
        inner = [as_object(one, f"{name}.tools[]") for one in as_list(tool.get("tools"), f"{name}.tools")]
        found = [function for one in inner for function in functions(one, name, unused) or [one]]
        return [function | {"name": _qualified(tool.get("name"), function.get("name"))} for function in found]
    if tool.get("type") not in ("function", "custom"):
        return None
    given = tool | as_object(tool.get("custom") or {}, f"{name}.custom")  # where the chat form has it
    function = {key: value for key, value in given.items() if key not in ("type", "custom") and value is not None}
    if tool["type"] == "custom":  # it takes one text
        function["parameters"] = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    return [function]


def _qualified(namespace: Any, name: Any) -> Any:
    return f"{namespace}.{name}" if namespace and name else name
