"""Inspect's evaluation logs, as `.eval` archives or as JSON, and its datasets of `input` and `target`."""

import json
import re
import struct
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import pyarrow as pa

from datastream.convert.read.fields import Fields, as_list, as_number, as_object, take
from datastream.convert.read.records import MAX_RECORD_BYTES, Record, SkippedRecord, too_large
from datastream.errors import ConvertError, FormatError

_HEADERS = ("header.json", "_journal/start.json")
_SAMPLE_FIELDS = ("id", "epoch", "messages", "scores", "error", "metadata")
_ZSTANDARD = 93
_GRADES = {"C": 1, "P": 0.5, "I": 0, "N": 0}
_ATTACHMENT = "attachment://"


def archive_records(file: BinaryIO, name: str) -> Iterator[Record]:
    """Yield the samples of a `.eval` log, which is a zip archive with a JSON file for each."""
    with zipfile.ZipFile(file) as archive:
        members = {info.filename: info for info in archive.infolist()}  # of a sample that was run again, the last
        header = next((_member(file, archive, members[own]) for own in _HEADERS if own in members), None)
        if header is None:
            raise FormatError("it has no header.json, so it is not a log of Inspect's.")
        samples = (info for own, info in members.items() if re.fullmatch(r"samples/.+_epoch_\d+\.json", own))
        for number, info in enumerate(samples, 1):
            yield Record.of(f"{name}, row {number}", _slim(_member(file, archive, info), header))


def _member(file: BinaryIO, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Any:
    limit = 8 * MAX_RECORD_BYTES  # most of a sample is its events, which are left out
    if max(info.file_size, info.compress_size) > limit:
        raise FormatError(f"{info.filename}: {too_large()}")
    if info.compress_type != _ZSTANDARD:
        return json.loads(archive.read(info))
    # zipfile reads Zstandard only from Python 3.14 on. A member's data follows its header, name and extra field.
    file.seek(info.header_offset + 26)
    file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
    with pa.CompressedInputStream(pa.BufferReader(file.read(info.compress_size)), "zstd") as stream:
        return json.loads(stream.read(info.file_size))


def with_logs_split(records: Iterable[Record]) -> Iterator[Record]:
    """Make a record of each sample of a log in JSON. Its line is the sample's number."""
    for record in records:
        samples = []
        if record.is_json and not record.problem and b'"eval"' in record.payload and b'"epoch"' in record.payload:
            with suppress(ValueError, RecursionError):  # a bad record is reported in its turn
                log = json.loads(record.payload)  # a metric may be NaN, which only this parser takes
                samples = [
                    _slim(sample, log) for sample in as_list(as_object(log, "the log").get("samples"), "samples")
                ]
        for number, sample in enumerate(samples, 1):
            yield record.holding(sample)._replace(where=f"{record.where}, sample {number}", line=number)
        if not samples:
            yield record


def _slim(value: Any, header: Any) -> Fields:
    """Return what conversion reads of a sample. The epochs of one sample in one run are a group."""
    sample, task = as_object(value, "a sample"), as_object(as_object(header, "the header").get("eval"), "eval")
    slim = {name: item for name, item in sample.items() if name in _SAMPLE_FIELDS}
    slim |= {"target": sample.get("target", ""), "group_id": f"{task.get('task_id')}/{sample.get('id')}"}
    calls = [event for event in _objects(sample.get("events")) if event.get("event") == "model"]
    answers = {str(message.get("id")) for message in _objects(slim.get("messages")) if message.get("id")}
    # A scorer's model has its own events and tools.
    own = [call for call in calls if str(_choice(call).get("message", {}).get("id")) in answers] or calls[:1]
    slim |= {"tools": own[-1].get("tools") if own else None, "stop_reason": _choice(sample).get("stop_reason")}
    resolved: Fields = _resolved(slim, as_object(sample.get("attachments") or {}, "attachments"))
    return resolved


def _objects(value: Any) -> list[Fields]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _choice(holder: Fields) -> Fields:
    output = holder.get("output")
    choices = _objects(output.get("choices")) if isinstance(output, dict) else []
    return choices[0] if choices and isinstance(choices[0].get("message"), dict) else {}


def _resolved(value: Any, attachments: Fields) -> Any:
    """A log stores images and long texts once, and refers to them."""
    if isinstance(value, str) and value.startswith(_ATTACHMENT):
        return attachments.get(value.removeprefix(_ATTACHMENT), value)
    if isinstance(value, list):
        return [_resolved(item, attachments) for item in value]
    if isinstance(value, dict):
        return {name: _resolved(item, attachments) for name, item in value.items()}
    return value


def rewrite_record(fields: Fields, unused: set[str]) -> None:
    if "target" not in fields:
        return
    if "epoch" in fields and "messages" in fields:
        _rewrite_sample(fields, unused)
    elif "input" in fields and fields.keys().isdisjoint(("messages", "completion", "response", "output", "answer")):
        target = fields.pop("target")
        if isinstance(target, list) and all(isinstance(one, str) for one in target):
            if len(target) != 1:
                raise ConvertError(
                    f"target has {len(target)} right answers. Keep one, or pass --column completions=target."
                )
            target = target[0]
        fields["completion"] = target


def _rewrite_sample(fields: Fields, unused: set[str]) -> None:
    messages = [_message(as_object(value, "messages[]")) for value in as_list(fields["messages"], "messages")]
    answers = [message for message in messages if message["role"] == "assistant" and "weight" not in message]
    if not answers:
        raise SkippedRecord("a sample of a log without an answer")
    answers[-1].setdefault("finish_reason", take(fields, "stop_reason"))
    fields["messages"] = messages
    if take(fields, "error"):
        fields["status"] = "failed"
    rewards = {}
    for scorer, score in as_object(take(fields, "scores") or {}, "scores").items():
        value = as_object(score, f"scores.{scorer}").get("value")
        parts = {f"{scorer}.{key}": one for key, one in value.items()} if isinstance(value, dict) else {scorer: value}
        for name, part in parts.items():
            try:
                rewards[name] = as_number(_GRADES.get(part, part) if isinstance(part, str) else part, name)
            except ConvertError:
                unused.add(f"scores.{name}")
    if rewards:
        fields.setdefault("reward", next(iter(rewards.values())) if len(rewards) == 1 else rewards)


def _message(given: Fields) -> Fields:
    role, content = given.get("role"), given.get("content")
    message = {
        "role": role,
        "content": [_part(part) for part in _objects(content)] if isinstance(content, list) else content,
    }
    if role == "tool":
        message |= {"name": given.get("function"), "tool_call_id": given.get("tool_call_id")}
        if error := given.get("error"):  # as Inspect gives it to a model
            message["content"] = f"Error: {as_object(error, 'error').get('message')}"
    if role == "assistant" and given.get("source") == "input":  # an example in the prompt
        message["weight"] = 0
    if calls := _objects(given.get("tool_calls")):
        message["tool_calls"] = [
            {"id": call.get("id"), "name": call.get("function"), "arguments": call.get("arguments")} for call in calls
        ]
        if any(call.get("parse_error") for call in calls):
            message["finish_reason"] = "malformed_tool_use"
    return message


def _part(part: Fields) -> Fields:
    kind = part.get("type")
    if kind == "reasoning":
        return {"type": kind, "text": part.get("summary" if part.get("redacted") else "reasoning") or ""}
    if kind in ("text", "image"):
        return {"type": kind, kind: part.get(kind)}
    return {"type": "server_tool_use" if kind == "tool_use" else kind}
