"""Reading a list of messages, in the OpenAI form or one that `forms` rewrites in it."""

import json
from itertools import groupby
from typing import Any

import msgspec

from datastream.convert.read.fields import (
    NO_AUDIO_OR_VIDEO,
    as_json,
    as_list,
    as_object,
    as_text,
    is_switched_off,
    normalised,
    note_unused,
    refuse_media,
    take,
    take_turn_weight,
)
from datastream.convert.read.forms import rewritten_message
from datastream.convert.read.forms.responses import ITEMS
from datastream.convert.read.images import take_source
from datastream.convert.read.messages import IMAGE, Call, Message, Part, ending_of, joined, said
from datastream.errors import ConvertError

MAX_MESSAGES = 2048
FINISH_REASONS = ("finish_reason", "finishreason", "stop_reason", "stopreason", "done_reason")

_CONVERSATION_IDS = ("conversation_id", "conversationid", "chat_id", "session_id", "thread_id", "dialogue_id")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_IMAGE_PARTS = ("image", "image_url", "input_image")


def is_message(value: Any) -> bool:
    """Tell a message from other JSON that has a `role` or a `from`, such as a list of people or of flights."""
    if not isinstance(value, dict):
        return False
    fields = {str(name).strip().lower(): item for name, item in value.items() if item is not None}
    if "role" not in fields and fields.get("type") in ITEMS:
        return "call_id" in fields or "summary" in fields
    has_content = not fields.keys().isdisjoint(("content", "value", "parts", "tool_calls", "function_call", *REASONING))
    role = str(take(fields, "role", "from")).strip().lower()
    return has_content and (role in _ROLES or role in ("function_call", "tool_call", "tool_response"))


def holds_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def _is_plain(item: Any) -> bool:
    """Nearly all messages are only a role and a text, and need none of the slow checks."""
    is_text = type(item) is dict and len(item) == 2 and type(item.get("content")) is str
    return is_text and item.get("role") in ("user", "assistant", "system") and "</img>" not in item["content"]


def is_plain_chat(value: Any) -> bool:
    return type(value) is list and all(map(_is_plain, value)) and bool(value) and value[-1]["role"] == "assistant"


def read_messages(value: Any, name: str, unused: set[str]) -> list[Message]:
    """Read a list of messages, and add to `unused` the names of their fields that play no part."""
    values = as_list(value, name)
    if len(values) > MAX_MESSAGES:
        raise ConvertError(f"{name} has {len(values)} messages, but the limit is {MAX_MESSAGES}. Split it.")
    messages: list[Message] = []
    conversation_ids: dict[str, Any] = {}
    was_rewritten = was_piece = any_rewritten = False
    for place, item in enumerate(values):
        if _is_plain(item) and not (was_rewritten or was_piece):
            messages.append(said(item["role"], item["content"]))
            continue
        where = f"{name}[{place}]"
        given = normalised(as_object(item, where))
        for key in given.keys() & _CONVERSATION_IDS:
            if conversation_ids.setdefault(key, given[key]) != given[key]:
                raise ConvertError(
                    f"{where} has another {key} than those before it. Give each conversation its own list."
                )
        is_piece = "loss" in given or "loss_scale" in given  # ms-swift weights the pieces of one answer as messages
        rewritten = rewritten_message(given, where, unused)
        is_rewritten = rewritten is not None
        for fields in [given] if rewritten is None else map(normalised, rewritten):
            message = _message(fields, where, unused)
            note_unused(fields, where, unused)
            if messages and _continues(messages[-1], message, is_piece or was_piece, is_rewritten or was_rewritten):
                if messages[-1].calls and was_piece and not is_piece and message.weight == 1:
                    message = message.scaled(messages[-1].weight)  # in ms-swift, a turn's first call speaks for all
                    is_piece = True
                message = merged(messages.pop(), message, where)
            messages.append(message)
        was_piece, was_rewritten, any_rewritten = is_piece, is_rewritten, any_rewritten or is_rewritten
    if len(messages) > MAX_MESSAGES:
        raise ConvertError(f"{name} has {len(messages)} messages and results, but the limit is {MAX_MESSAGES}.")
    return with_results_paired(messages) if any_rewritten else messages


def _continues(earlier: Message, later: Message, is_piece: bool, is_rewritten: bool) -> bool:
    """Tell whether two messages are one turn. Other forms than OpenAI's list its reasoning, text and calls apart."""
    if not earlier.role == later.role == "assistant":
        return False
    if earlier.calls:  # a model that stops after a call is given a result before it goes on
        return bool(later.calls) and (is_rewritten or not (joined(later.parts) or later.reasoning))
    if later.reasoning and joined(earlier.parts):
        return False
    return is_piece or (is_rewritten and (bool(later.calls) or (bool(earlier.reasoning) and not earlier.parts)))


def merged(earlier: Message, later: Message, name: str) -> Message:
    if earlier.calls and earlier.weight != later.weight:
        raise ConvertError(f"{name} is a call in the same turn as the one before it. Give both the same weight.")
    parts = earlier.parts + tuple(part for part in later.parts if part.text)
    reasoning, calls = earlier.reasoning + later.reasoning, earlier.calls + later.calls
    images = earlier.images + later.images
    earlier = earlier._replace(weight=later.weight, ending=later.ending or earlier.ending)
    return earlier._replace(parts=parts, reasoning=reasoning, calls=calls, images=images)


def _message(fields: dict[str, Any], name: str, unused: set[str]) -> Message:
    spelled = as_text(take(fields, "role", "from"), f"{name}.role").strip().lower()
    role = _ROLES.get(spelled)
    if role is None:
        raise ConvertError(f"{name} has the unknown role {spelled!r:.80}. Use one of {', '.join(_ROLES)}.")
    refuse_media(fields, name)
    ranges = take(fields, "train_detail", "training_detail")
    is_off = is_switched_off(fields, f"{name}.")
    weight = take_turn_weight(fields, f"{name}.", float(role == "assistant" or bool(ranges)))
    content = take(fields, "content", "value")
    if content is None and role == "assistant":
        content = take(fields, "refusal")
    calls = take(fields, "tool_calls") or take(fields, "function_call")
    message = Message(role, weight, (), calls=read_calls(calls, f"{name}.tool_calls", unused) if calls else ())
    # Ranges name all that is trained, so they leave the reasoning out.
    message = _with_reasoning(message.scaled(0) if ranges else message, fields, name, unused)._replace(weight=weight)
    if role == "tool" and not isinstance(content, str | None) and not is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        for place, part in enumerate(content):
            message = with_part(message, part, f"{name}.content[{place}]", unused)
    elif content is not None or not (message.calls or message.reasoning):
        message = message._replace(parts=(Part(as_text(content, f"{name}.content"), weight),))
    if ranges:
        message = with_ranges(message, ranges, f"{name}.train_detail", unused)
    if role != "assistant" and (message.calls or message.reasoning):
        raise ConvertError(f"{name} is a {role} message, but only the assistant has reasoning and tool calls.")
    if fields:
        author, call_id = take(fields, "name"), take(fields, "tool_call_id")
        message = message._replace(
            name=as_text(author, f"{name}.name") if author else None,
            call_id=None if call_id is None else as_text(call_id, f"{name}.tool_call_id"),
            ending=ending_of(take(fields, *FINISH_REASONS)) if role == "assistant" else None,
            markers=_markers(take(fields, "transcript_markers"), name),
        )
    return message.scaled(0) if is_off else message


def _markers(value: Any, name: str) -> tuple[str, str] | None:
    try:
        return None if value is None else msgspec.convert(value, tuple[str, str])
    except msgspec.ValidationError:
        raise ConvertError(f"{name}.transcript_markers is {value!r:.80}, but it must be two texts.") from None


def _with_reasoning(message: Message, fields: dict[str, Any], name: str, unused: set[str]) -> Message:
    """Servers give the reasoning under several names at once. One that says something else stays, to be reported."""
    reasoning = next((fields[key] for key in REASONING if fields.get(key)), None)
    if not reasoning:
        return message
    for key in REASONING:
        if fields.get(key) == reasoning:
            del fields[key]
    if not isinstance(reasoning, list):
        return message._replace(reasoning=(Part(as_text(reasoning, f"{name}.reasoning"), message.weight),))
    for place, part in enumerate(reasoning):
        message = with_part(message, part, f"{name}.reasoning[{place}]", unused, is_reasoning=True)
    return message


def is_parts(content: Any) -> bool:
    """Tell a tool's result in parts from one that is a JSON list."""
    kinds = (*_TEXT_PARTS, *_IMAGE_PARTS, "audio", "input_audio", "video", "document", "input_file")
    return isinstance(content, list) and any(isinstance(part, dict) and part.get("type") in kinds for part in content)


def with_part(message: Message, value: Any, name: str, unused: set[str], *, is_reasoning: bool = False) -> Message:
    fields = {"text": value} if isinstance(value, str) else normalised(as_object(value, name))
    implied = "text" if "text" in fields or fields.keys().isdisjoint(_IMAGE_PARTS) else "image"
    kind = as_text(fields.pop("type", implied), f"{name}.type").strip().lower()
    weight = take_turn_weight(fields, f"{name}.", message.weight)
    if kind in _IMAGE_PARTS and not is_reasoning:
        images = (*message.images, take_source(fields, name))
        note_unused(fields, name, unused)
        return message._replace(parts=(*message.parts, Part(IMAGE, weight)), images=images)
    text = take(fields, "text", "value", "content", "refusal", *REASONING)
    if kind in ("tool_call", "tool_calls"):
        if weight != message.weight:
            raise ConvertError(f"{name} has a weight, but a tool call takes that of its message. Put it there.")
        note_unused(fields if text else {}, name, unused)
        return message._replace(calls=message.calls + read_calls(text or fields, name, unused))
    if "audio" in kind or "video" in kind:
        raise ConvertError(f"{name} is a part of type {kind!r:.80}. {NO_AUDIO_OR_VIDEO}")
    if kind not in (*_TEXT_PARTS, *REASONING):
        raise ConvertError(
            f"{name} is a part of type {kind!r:.80}, but only text, images, reasoning, and the calls and results of "
            "your own tools are converted."
        )
    refuse_media(fields, name)
    note_unused(fields, name, unused)
    part = Part(as_text(text, f"{name}.text"), weight)
    if is_reasoning or kind in REASONING:
        return message._replace(reasoning=(*message.reasoning, part))
    return message._replace(parts=(*message.parts, part))


def with_ranges(message: Message, value: Any, name: str, unused: set[str]) -> Message:
    """Cut the content by Axolotl's ranges of characters, which include their ends. The rest is not trained."""
    if len(message.parts) != 1:
        raise ConvertError(f"{name} needs content that is one text. Put the weights on the parts instead.")
    text, ranges = message.parts[0].text, []
    for place, item in enumerate(as_list(value, name)):
        fields = normalised(as_object(item, where := f"{name}[{place}]"))
        first, last = take(fields, "begin_offset"), take(fields, "end_offset")
        if type(first) is not int or type(last) is not int or not 0 <= first <= last or first >= len(text):
            raise ConvertError(f"{where} needs a begin_offset and an end_offset within the {len(text)} characters.")
        ranges.append((first, last + 1, take_turn_weight(fields, f"{where}.", 1) * message.weight))
        note_unused(fields, where, unused)
    parts, done = [], 0
    for start, stop, weight in sorted(ranges):
        if start < done:
            raise ConvertError(f"two ranges of {name} hold character {start}. A range includes its end_offset.")
        parts += [Part(text[done:start], 0), Part(text[start:stop], weight)]
        done = stop
    return message._replace(parts=tuple(part for part in (*parts, Part(text[done:], 0)) if part.text))


def read_calls(value: Any, name: str, unused: set[str]) -> tuple[Call, ...]:
    value = as_json(value, name)
    calls = []
    for place, item in enumerate(value if isinstance(value, list) else [value]):
        call = normalised(as_object(item, where := f"{name}[{place}]"))
        function = normalised(as_object(call.pop("function"), f"{where}.function")) if "function" in call else call
        if "custom" in call:  # OpenAI's tools that take one text
            function = normalised(as_object(call.pop("custom"), f"{where}.custom"))
            function["arguments"] = {"input": take(function, "input")}
        arguments = take(function, "arguments", "parameters", "args")
        if not isinstance(arguments, str | dict | None):
            raise ConvertError(f"{where} has the arguments {arguments!r:.80}, but they must be an object.")
        call_id = as_text(call.pop("id"), f"{where}.id") if "id" in call else None
        called = as_text(take(function, "name"), f"{where}.name")
        calls.append(Call(called, {} if arguments is None else arguments, call_id))
        for redundant in ("type", "index"):
            call.pop(redundant, None)
        note_unused(call, where, unused)
        note_unused({} if function is call else function, f"{where}.function", unused)
    return tuple(calls)


def with_results_paired(messages: list[Message]) -> list[Message]:
    """Give each call an id, and each result the id, the name and the place of its call."""
    paired: list[Message] = []
    unanswered: list[Call] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            paired += _in_order(list(run), unanswered)
            continue
        for message in run:
            calls = [call._replace(id=call.id or f"c{len(paired):04}{n:04}") for n, call in enumerate(message.calls)]
            paired.append(message._replace(calls=tuple(calls)) if calls else message)
            unanswered = calls or unanswered
    return paired


def _in_order(results: list[Message], unanswered: list[Call]) -> list[Message]:
    """Return the results that have a call, in the order of the calls, and then any others. `unanswered` shrinks."""
    calls, placed = dict(enumerate(unanswered)), []
    for result in results:
        fitting = (place for place, call in calls.items() if _answers(result, call))
        place = next(fitting, None if result.call_id else next(iter(calls), None))
        if place is None:
            placed.append((len(unanswered), result))
        else:
            call = calls.pop(place)
            placed.append((place, result._replace(name=result.name or call.name, call_id=call.id)))
    unanswered[:] = calls.values()
    return [result for _, result in sorted(placed, key=lambda pair: pair[0])]


def _answers(result: Message, call: Call) -> bool:
    return result.call_id == call.id if result.call_id else result.name in (None, call.name)
