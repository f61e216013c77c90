"""Recognising what a record holds. Each family of shapes has a module here, and a place in `_FAMILIES`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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
)
from datastream.convert.read.forms import read_tools, rewrite_record
from datastream.convert.read.images import take_listed, with_listed
from datastream.convert.read.shapes.answers import COMPLETIONS, CONVERSATIONS, PROMPTS, Answer, RecordReader, wording
from datastream.convert.read.shapes.completions import (
    read_group,
    read_logged,
    read_pair,
    read_rejected_response,
    read_single,
)
from datastream.convert.read.shapes.conversations import read_messages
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
    *("weight", "input_ids", "labels", "loss_mask", "loss_weights", "image", "images"),
)
KNOWN_FIELDS = frozenset(
    (*COLUMNS, *CONVERSATIONS, *PROMPTS, *COMPLETIONS, "message_id", "answers", "rejected_response")
)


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


def take_content(fields: dict[str, Any], unused: set[str]) -> Chat | str:
    """Remove the fields that make up the record's conversations or its text, and return those."""
    given = dict(fields)
    rewrite_record(fields, unused)
    images = take_listed(fields, "images", "image")
    rejected_images = take_listed(fields, "rejected_images") or images  # ms-swift's
    refuse_media(fields, "the record")
    record = RecordReader(fields, unused)
    for read in _FAMILIES:
        if answers := read(record):
            break
    else:
        if "text" in fields and images:
            raise ConvertError(
                "the record has images and plain text, but images are read only in a conversation. Write it as a "
                'prompt, such as "<image>Describe this.", and a completion.'
            )
        if "text" in fields:
            return as_text(fields.pop("text"), "text")
        raise ConvertError(
            f"the record has the fields {sorted(given)!r:.200}, which match no known format. {advice(given)} "
            "A null or an empty cell counts as missing."
        )
    text = take(fields, "system", "system_prompt")
    system = read_messages([{"role": "system", "content": text}], "system", unused) if text else []
    weight = take_weight(fields, "", 1)
    for place, answer in enumerate(answers):
        messages = answer.messages
        if all(message.role != "assistant" for message in messages):
            raise ConvertError("the conversation has no assistant message, so there is nothing to train. Add one.")
        if system and wording(messages[:1]) != wording(system):
            if messages[0].role == "system":
                raise ConvertError("the record has a system field and a different system message. Remove one.")
            messages = system + messages
        messages = with_listed(messages, rejected_images if answer.is_preferred is False else images)
        answers[place] = answer._replace(messages=messages if weight == 1 else [m.scaled(weight) for m in messages])
    variables = as_object(take(fields, "chat_template_kwargs") or {}, "chat_template_kwargs")
    if "enable_thinking" in fields and "enable_thinking" not in variables:  # verl has a column for it
        variables = variables | {"enable_thinking": bool(as_number(fields.pop("enable_thinking"), "enable_thinking"))}
    return Chat(answers, read_tools(take(fields, "tools", "functions"), unused), variables)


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
