"""The form in which a template wants its messages, found by trying each form on it."""

import json
import re
from typing import Any

from datastream.convert.chat.template import Template
from datastream.convert.read.fields import as_object
from datastream.convert.read.messages import IMAGE, Call, Message, joined
from datastream.errors import ConvertError
from datastream.sample.lazy import cached_property

_ARGUMENTS = {"city": "Avalue"}


def probe_tools(name: str) -> list[dict[str, Any]]:
    properties = {"city": {"type": "string", "description": "A city."}}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    return [{"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": parameters}}]


class Dialect:
    """Writes messages as the dicts that one template reads."""

    def __init__(self, template: Template) -> None:
        self._template = template
        question = "Qone"
        as_parts = [{"type": "text", "text": question}]
        self._wants_parts = question not in self._try([{"role": "user", "content": question}]) and (
            question in self._try([{"role": "user", "content": as_parts}])
        )

    def write(self, message: Message) -> dict[str, Any]:
        written: dict[str, Any] = {"role": message.role}
        if message.images and self._takes_image_parts:
            pieces = filter(None, re.split(f"({IMAGE})", joined(message.parts)))
            written["content"] = [{"type": "image"} if p == IMAGE else {"type": "text", "text": p} for p in pieces]
        elif message.parts or not message.calls or self._wants_empty_content:
            written["content"] = self._content(joined(message.parts))
        if message.reasoning:
            written["reasoning_content"] = written["thinking"] = joined(message.reasoning)
        if message.calls:
            written["tool_calls"] = [call.as_written(self._arguments(call)) for call in message.calls]
        if message.name is not None:
            written["name"] = message.name
        if message.call_id is not None:
            written["tool_call_id"] = message.call_id
        return written

    def _content(self, text: str) -> Any:
        return [{"type": "text", "text": text}] if self._wants_parts else text

    @cached_property
    def _takes_image_parts(self) -> bool:
        """A template for text alone is given the text with `IMAGE` in it."""
        parts = [{"type": "image"}, {"type": "text", "text": "Qone"}]
        text = self._try([{"role": "user", "content": parts}])
        is_repr = any(printed in text for printed in (str(parts[0]), json.dumps(parts[0])))
        return "Qone" in text and not is_repr and text != self._try([{"role": "user", "content": parts[1:]}])

    def _arguments(self, call: Call) -> Any:
        if isinstance(call.arguments, str):
            if str in self._argument_types:
                return call.arguments
            return as_object(call.arguments.strip() or "{}", f"the arguments field of the call to {call.name!r:.80}")
        return call.arguments if dict in self._argument_types else json.dumps(call.arguments, ensure_ascii=False)

    @cached_property
    def _argument_types(self) -> tuple[type, ...]:
        """A template that expects the other type raises, quotes a string twice, or prints an object as Python does."""
        of_object, of_string = (
            self._try_call(a, content=self._content("")) for a in (_ARGUMENTS, json.dumps(_ARGUMENTS))
        )
        if of_object == of_string:
            return dict, str
        return (dict,) if "Avalue" in of_object and str(_ARGUMENTS) not in of_object else (str,)

    @cached_property
    def _wants_empty_content(self) -> bool:
        return "Avalue" not in self._try_call(_ARGUMENTS if dict in self._argument_types else json.dumps(_ARGUMENTS))

    def _try_call(self, arguments: Any, **content: Any) -> str:
        calls = [Call("look_up", {}, "call00001").as_written(arguments)]
        question = {"role": "user", "content": self._content("Qone")}
        return self._try([question, {"role": "assistant", "tool_calls": calls, **content}])

    def _try(self, messages: list[dict[str, Any]]) -> str:
        try:
            return self._template.render(messages)
        except ConvertError:
            return ""
