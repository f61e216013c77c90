"""xLAM: a query, its tools, and `answers` that are calls. A tool's parameters have Python's types."""

import re
from typing import Any

from datastream.convert.read.fields import Fields, as_list, as_object
from datastream.errors import ConvertError

_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "dict": "object",
    **dict.fromkeys(("list", "tuple", "set"), "array"),
    **{name: name for name in ("string", "integer", "number", "boolean", "object", "array")},
}
_TYPE = re.compile(r"\s*(\w+)(?:\[(.*)\])?", re.DOTALL)


def rewrite_record(fields: Fields, unused: set[str]) -> None:
    if not fields.keys() >= {"query", "tools", "answers"} or "completion" in fields:
        return
    calls = as_list(fields.pop("answers"), "answers")
    if not calls:
        raise ConvertError("answers holds no call, so there is nothing to train. Give a completion that says why.")
    fields["completion"] = [{"role": "assistant", "tool_calls": calls}]
    fields["tools"] = [_with_schema(as_object(tool, "tools[]")) for tool in as_list(fields["tools"], "tools")]


def _with_schema(tool: Fields) -> Fields:
    """Turn {"n": {"type": "int, optional"}} into JSON Schema, without which many templates print no parameter."""
    given = tool.get("parameters")
    if not isinstance(given, dict) or not all(
        isinstance(p, dict) and type(p.get("type")) is str for p in given.values()
    ):
        return tool
    properties, required = {}, []
    for name, parameter in given.items():
        rest = dict(parameter)
        spelled = rest.pop("type")
        is_stated = isinstance(rest.get("required"), bool)
        if rest.pop("required") if is_stated else not re.search("optional|default", spelled, re.I):
            required.append(name)
        properties[name] = _schema(spelled) | rest
    return tool | {"parameters": {"type": "object", "properties": properties, "required": required}}


def _schema(spelled: str, depth: int = 0) -> dict[str, Any]:
    """A type that JSON Schema lacks, such as a union, stays as it is spelled."""
    found = _TYPE.match(spelled)
    if not found or (kind := _TYPES.get(found[1].lower())) is None or depth > 8:
        return {"type": spelled}
    has_items = found[2] and found[1].lower() in ("list", "set")
    return {"type": kind} | ({"items": _schema(found[2], depth + 1)} if has_items else {})
