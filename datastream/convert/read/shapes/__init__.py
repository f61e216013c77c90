"""Recognising what a record holds. Each family of shapes has a module here, and a place in `_FAMILIES`."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from datastream.convert.read.fields import (
    Fields,
    as_number,
    as_object,
    as_text,
    field_name,
    normalised,
    refuse_media,
    take,
    take_weight,
    without_nulls,
)
from datastream.convert.read.forms import read_tools, rewrite_record
from datastream.convert.read.images import (
    MARKER,
    looks_like_image,
    refuse_unread_media,
    take_images,
    take_listed,
    with_listed,
)
from datastream.convert.read.messages import Call, Message, ending_of, joined, status_of
from datastream.convert.read.records import SkippedRecord
from datastream.convert.read.shapes.answers import (
    COMPLETIONS,
    CONVERSATIONS,
    PROMPTS,
    Answer,
    RecordReader,
    messages_in_cell,
    wording,
)
from datastream.convert.read.shapes.completions import (
    read_group,
    read_logged,
    read_pair,
    read_rejected_response,
    read_single,
)
from datastream.convert.read.shapes.conversations import FINISH_REASONS, holds_messages, is_plain_chat, read_messages
from datastream.convert.read.shapes.nearest import advice
from datastream.convert.read.shapes.trees import read_tree
from datastream.errors import ConvertError
from datastream.sample.records import STATUSES

# The first that returns answers has read the record. One that returns None has left it as it was.
_FAMILIES: tuple[Callable[[RecordReader], list[Answer] | None], ...] = (
    read_pair,
    read_rejected_response,
    read_logged,
    read_group,
    read_single,
    read_tree,
)

COLUMNS = (
    *("messages", "tools", "system", "prompt", "completion", "completions", "instruction", "input", "output"),
    *("history", "text", "chosen", "rejected", "label", "reward", "rewards", "group_id", "rollout_id", "status"),
    *("weight", "input_ids", "labels", "loss_mask", "loss_weights", "image", "images", "caption"),
)
KNOWN_FIELDS = frozenset(
    (*COLUMNS, *CONVERSATIONS, *PROMPTS, *COMPLETIONS, "message_id", "answers", "rejected_response")
)
_ANSWER_NAME = re.compile(
    r"(\w+_)?(completion|response|output|solution|answer|target|generation|rejected|reply)s?(_\w|_text)?|generated_text"
)
_TYPES_WITHOUT_NULL = ("string", "number", "integer", "boolean", "array", "object")
_PARTS_OF_A_QUESTION = ("context", "passage", "choices", "options")


class Chat(NamedTuple):
    answers: list[Answer]
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]


def renamed(record: dict[str, Any], columns: Mapping[str, str], unused: set[str]) -> dict[str, Any]:
    """Return the record's fields under lower-case names, with those in `columns` under the names they stand for."""
    fields = normalised(record)
    if not columns:
        return fields
    moved = {name: lookup(fields, column) for name, column in columns.items()}
    for column in columns.values():
        fields.pop(field_name(column), None)
    for name in moved.keys() & fields:  # another column stands for it
        if not any(column.strip().lower().startswith(f"{name}.") for column in columns.values()):
            unused.add(name)
        del fields[name]
    return fields | {name: value for name, value in moved.items() if value is not None}


def lookup(fields: dict[str, Any], column: str) -> Any:
    """Return a column's value, or None. `a.b` is the field b of the object in column a."""
    column = field_name(column)
    first, _, rest = column.partition(".")
    if column in fields or not isinstance(fields.get(first), dict):
        return fields.get(column)
    return lookup(normalised(fields[first]), rest)


def left_over(fields: dict[str, Any], columns: Collection[str], owner: str = "") -> Iterator[str]:
    """Name the fields. Of an object from which a column such as `a.b` was taken, name only the rest."""
    for name, value in fields.items():
        if isinstance(value, dict) and any(field_name(column).startswith(f"{owner}{name}.") for column in columns):
            yield from left_over(normalised(value), columns, f"{owner}{name}.")
        elif not owner or owner + name not in map(field_name, columns):
            yield owner + name


def take_content(fields: Fields, unused: set[str], kept: Collection[str] = ()) -> Chat | str:
    """Remove the fields that make up the record's conversations or its text, and return those.

    `kept` names the fields that the user keeps as metadata, and so has said play no part.
    """
    if len(fields) == 1 and is_plain_chat(fields.get("messages")):  # as most records are
        return Chat([Answer(read_messages(fields.pop("messages"), "messages", unused))], None, {})
    given = dict(fields)
    content = _take_known(fields, unused, kept)
    if content is None:
        raise ConvertError(
            f"the record has the fields {sorted(given)!r:.200}, which match no known format. "
            f"{advice(given, partial(_fits, given))} A null or an empty cell counts as missing."
        )
    return content


def _fits(fields: Fields, columns: Mapping[str, str]) -> bool:
    try:
        return _take_known(renamed(fields, columns, set()), set(), ()) is not None
    except (ConvertError, SkippedRecord):
        return False


def _take_known(fields: Fields, unused: set[str], kept: Collection[str]) -> Chat | str | None:
    questions = fields.keys() & {"question", "target"}
    rewrite_record(fields, unused)
    is_image_folder = "file_name" in fields and "file_name" not in kept and looks_like_image(fields["file_name"])
    if is_image_folder and fields.keys() & KNOWN_FIELDS == {"text"}:
        fields["caption"] = fields.pop("text")
    images = take_images(fields, kept)
    rejected_images = take_listed(fields, "rejected_images") or images  # ms-swift's
    refuse_media(fields, "the record")
    record = RecordReader(fields, unused)
    if images and "caption" in fields and not record.prompt_field():
        fields["prompt"], fields["completion"] = MARKER * len(images), fields.pop("caption")
    for read in _FAMILIES:
        if answers := read(record):
            break
    else:
        return _take_text(fields, bool(images), kept) if "text" in fields else None
    if questions - fields.keys():
        _refuse_unread(fields, _PARTS_OF_A_QUESTION, kept, "--column instruction=NAME --column input=NAME")
    ending = ending_of(take(fields, *FINISH_REASONS))
    text = take(fields, "system", "system_prompt")
    system = read_messages([{"role": "system", "content": text}], "system", unused) if text else []
    weight = take_weight(fields, "", 1)
    for place, answer in enumerate(answers):
        messages = _with_endings(answer.messages, ending)
        if all(message.role != "assistant" for message in messages):
            raise ConvertError("the conversation has no assistant message, so there is nothing to train. Add one.")
        if system and wording(messages[:1]) != wording(system):
            if messages[0].role == "system":
                raise ConvertError("the record has a system field and a different system message. Remove one.")
            messages = system + messages
        messages = with_listed(messages, rejected_images if answer.is_preferred is False else images)
        if "objects" in fields and any(tag in joined(m.parts) for m in messages for tag in ("<bbox>", "<ref-object>")):
            raise ConvertError(
                "the record has objects for <bbox> or <ref-object>, which each model writes in its own way. "
                "Put the names and the coordinates into the text, and remove objects."
            )
        answers[place] = answer._replace(messages=messages if weight == 1 else [m.scaled(weight) for m in messages])
    if fields:
        refuse_unread_media(fields, kept, has_images=any(m.images for m in answers[0].messages))
    variables = as_object(take(fields, "chat_template_kwargs") or {}, "chat_template_kwargs")
    if "enable_thinking" in fields and "enable_thinking" not in variables:  # verl has a column for it
        variables = variables | {"enable_thinking": bool(as_number(fields.pop("enable_thinking"), "enable_thinking"))}
    tools = read_tools(take(fields, "tools", "functions"), unused)
    return _without_filler(Chat(answers, tools, variables)) if tools else Chat(answers, None, variables)


def _without_filler(chat: Chat) -> Chat:
    """A table gives each tool the parameters of all the others, and each call their arguments, with null as the value.

    JSON Schema has no null parameter. A null argument is meant only where its tool has a parameter that may be null.
    """
    nullable, tools = {}, []
    for tool in chat.tools or ():
        function = tool["function"] if isinstance(tool["function"], dict) else {}
        properties = function["parameters"].get("properties") if isinstance(function.get("parameters"), dict) else None
        if isinstance(properties, dict):
            nullable[str(function.get("name"))] = {name for name, schema in properties.items() if _may_be_null(schema)}
        tools.append(without_nulls(tool) if isinstance(properties, dict) and None in properties.values() else tool)

    def cleaned(call: Call) -> Call:
        if call.name not in nullable or isinstance(call.arguments, str):
            return call
        own = {
            name: value for name, value in call.arguments.items() if value is not None or name in nullable[call.name]
        }
        return call._replace(arguments=own)

    answers = [
        answer._replace(messages=[m._replace(calls=tuple(map(cleaned, m.calls))) for m in answer.messages])
        for answer in chat.answers
    ]
    return Chat(answers, tools, chat.variables)


def _may_be_null(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return schema is not None
    return schema.get("type") not in _TYPES_WITHOUT_NULL or bool(schema.get("nullable"))


def _with_endings(messages: list[Message], last: str | None) -> list[Message]:
    """Keep the model from learning to stop where an earlier answer was cut off, or from learning one that failed."""
    ended = list(messages)
    for place, message in enumerate(messages[:-1]):
        if message.ending:
            is_cut = status_of(message.ending) == "truncated"
            ended[place] = (message._replace(weight=0) if is_cut else message.scaled(0))._replace(ending=None)
    if last and ended:
        ended[-1] = ended[-1]._replace(ending=ended[-1].ending or last)
    return ended


def _take_text(fields: Fields, has_images: bool, kept: Collection[str]) -> str:
    if has_images:
        raise ConvertError(
            "the record has images and plain text, but images are read only in a conversation. Say what the text is, "
            "with --column caption=text or --column prompt=text."
        )
    text = as_text(fields.pop("text"), "text")
    if messages_in_cell(text, "text"):
        raise ConvertError("text holds a list of messages. Pass --column messages=text.")
    if fields:
        answers = [name for name, value in fields.items() if _ANSWER_NAME.fullmatch(name) or holds_messages(value)]
        if isinstance(fields.get("label"), bool | list):
            answers.append("label")
        _refuse_unread(fields, answers, kept, "--column prompt=text --column completion=NAME")
        refuse_unread_media(fields, kept, has_images=False)
    return text


def _refuse_unread(fields: Fields, names: Iterable[str], kept: Collection[str], flags: str) -> None:
    for name in names:
        if name not in kept and fields.get(name, "") not in ("", []):
            raise ConvertError(
                f"the record has {name!r:.80}, which is not read, so the wrong text may be trained. Say what each "
                f"field is, as in {flags}, or pass --metadata {name:.80} if it plays no part."
            )


def take_shared(record: Fields, fields: Fields, metadata: Sequence[str]) -> dict[str, Any]:
    """Remove the fields that all the record's samples carry, and return them as arguments of `Sample`."""
    shared: dict[str, Any] = {}
    if fields:
        ids = {"group_id": take(fields, "group_id", "group"), "rollout_id": take(fields, "rollout_id")}
        shared = {name: as_text(value, name) for name, value in ids.items() if value is not None}
        if "reward" in fields:
            shared["reward"] = as_reward(fields.pop("reward"))
        if str(fields.get("status")).strip().lower() in STATUSES:
            shared["status"] = fields.pop("status").strip().lower()
    if metadata:
        kept = {name: lookup(normalised(record), name) for name in metadata if name != "*"}
        for name in kept:
            fields.pop(field_name(name), None)
        if "*" in metadata:
            kept |= {name: fields.pop(name) for name in list(fields)}
        if kept := {name: value for name, value in kept.items() if value is not None}:
            shared["metadata"] = kept
    return shared


def as_reward(value: Any) -> float | dict[str, float]:
    if isinstance(value, dict):
        return {name: as_number(part, f"reward.{name}") for name, part in value.items()}
    return as_number(value, "reward")
