"""Claude Code's transcripts: one event on each line, linked to the one before it by `parentUuid`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby
from typing import Any

import msgspec

from datastream.convert.read.fields import Fields
from datastream.convert.read.records import Record, SkippedRecord
from datastream.errors import ConvertError

_EVENTS = "claude_code_events"
_MARKS = ("parentUuid", "sessionId", "leafUuid", "isSnapshotUpdate")
_INTERRUPTED = "[Request interrupted by user"


class _ApiMessage(msgspec.Struct):
    content: str | list[Fields] = []
    id: str | None = None
    model: str | None = None
    stop_reason: str | None = None


class _Event(msgspec.Struct, rename="camel"):
    """Only what the model saw or wrote. Hooks, snapshots and the like just link the events around them."""

    type: str
    uuid: str | None = None
    parent_uuid: str | None = None
    message: _ApiMessage | None = None
    is_api_error_message: bool = False

    @property
    def is_said(self) -> bool:
        """The program itself writes some of the assistant's messages, such as errors."""
        if self.message is None or self.type not in ("user", "assistant"):
            return False
        return not self.is_api_error_message and self.message.model != "<synthetic>"

    @property
    def blocks(self) -> list[Fields]:
        content = self.message.content if self.message else []
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


def with_sessions_joined(records: Iterable[Record]) -> Iterator[Record]:
    """Make one record of each conversation in a transcript. A subagent and a compaction each start a new one."""
    for _, run in groupby(records, lambda record: record.file):
        first = next(run)
        yield from _conversations(chain([first], run)) if _is_event(first) else chain([first], run)  # noqa: B031


def _is_event(record: Record) -> bool:
    with suppress(ConvertError):  # a bad record is reported in its turn
        fields = record.fields() if record.is_row else {}
        return "type" in fields and "messages" not in fields and any(mark in fields for mark in _MARKS)
    return False


def _conversations(records: Iterable[Record]) -> Iterator[Record]:
    trees: list[tuple[Record, list[_Event]]] = []
    tree_of: dict[str | None, list[_Event]] = {}
    for record in records:
        try:
            fields = record.fields()
            if fields.get("type") not in ("user", "assistant"):
                fields.pop("message", None)
            event = msgspec.convert(fields, _Event)
        except (ConvertError, msgspec.ValidationError) as error:
            yield record._replace(problem=f"the line is not an event of a Claude Code transcript: {error}")
            continue
        if event.uuid is None or event.uuid in tree_of:
            continue
        if event.parent_uuid not in tree_of:
            trees.append((record, []))
        tree_of[event.uuid] = tree_of.get(event.parent_uuid, trees[-1][1])
        tree_of[event.uuid].append(event)
    for root, events in trees:
        yield root.holding({_EVENTS: events})


def rewrite_record(fields: Fields, unused: set[str]) -> None:
    """The conversation is the path to the last event. One answer is several events, one for each of its blocks."""
    if _EVENTS not in fields:
        return
    try:
        events = msgspec.convert(fields.pop(_EVENTS), list[_Event])
    except msgspec.ValidationError as error:
        raise ConvertError(f"{_EVENTS} is not a list of events: {error}.") from None
    said = [event for event in events if event.is_said]
    if not any(event.type == "assistant" for event in said):
        raise SkippedRecord("a transcript without an answer")
    if events[0].parent_uuid is not None:
        raise SkippedRecord("a transcript whose start is missing")
    # The events of parallel calls and of their results branch off, so they are found by their ids.
    pieces: dict[Any, list[_Event]] = defaultdict(list)
    results: dict[str, _Event] = {}
    for event in said:
        pieces[_answer_id(event)].append(event)
        results |= {str(block.get("tool_use_id")): event for block in event.blocks if "tool_use_id" in block}
    messages, used = list[Fields](), set[str | None]()
    for event in _path(events, said[-1]):
        if not event.is_said or event.uuid in used:
            continue
        own = pieces[_answer_id(event)]
        blocks = [_block(block) for piece in own for block in piece.blocks if block.get("thinking") != ""]
        reasons = [piece.message.stop_reason for piece in own if piece.message and piece.message.stop_reason]
        if messages and blocks and str(blocks[0].get("text")).startswith(_INTERRUPTED):
            _mark_interrupted(messages[-1])
        if blocks:
            messages.append({"role": event.type, "content": blocks, "stop_reason": reasons[-1] if reasons else None})
        used.update(piece.uuid for piece in own)
        for result in (results.get(str(block.get("id"))) for block in blocks if block.get("type") == "tool_use"):
            if result and result.uuid not in used:
                messages.append({"role": "user", "content": result.blocks})
                used.add(result.uuid)
    if any(event.uuid not in used for event in said):
        unused.add("events[] on a branch that was abandoned")
    fields["messages"] = messages


def _answer_id(event: _Event) -> tuple[str, str | None]:
    return event.type, (event.message and event.message.id) or event.uuid


def _path(events: list[_Event], last: _Event) -> list[_Event]:
    by_id, path = {event.uuid: event for event in events}, [last]
    while path[-1].parent_uuid in by_id:
        path.append(by_id.pop(path[-1].parent_uuid))
    return path[::-1]


def _block(block: Fields) -> Fields:
    return {name: value for name, value in block.items() if name not in ("signature", "caller")}


def _mark_interrupted(message: Fields) -> None:
    if message["role"] == "assistant" and not message["stop_reason"]:
        message["stop_reason"] = "interrupted"
