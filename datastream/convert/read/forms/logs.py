"""The envelopes in which logs and batch jobs keep a request beside its response."""

from contextlib import suppress
from typing import Any

import msgspec
from xxhash import xxh3_64_hexdigest

from datastream.convert.read.fields import Fields, as_json, normalised, note_unused
from datastream.errors import ConvertError

_REQUEST = {"messages", "contents", "input"}
_RESPONSE = {"choices", "candidates", "stop_reason", "stopreason", "output"}
# Each field that may be an envelope, what a body in it has, and where in it the body may be. "" is the field itself.
_ENVELOPES = {
    "input": (_REQUEST, ("inputbodyjson",)),
    "output": (_RESPONSE, ("outputbodyjson",)),
    **dict.fromkeys(("request", "params", "body", "modelinput", "responses_create_params"), (_REQUEST, ("", "body"))),
    **dict.fromkeys(("response", "result", "modeloutput"), (_RESPONSE, ("", "body", "message"))),
}


def group_nemo_gym(fields: Fields, unused: set[str]) -> None:
    """NeMo Gym's rollouts of one task are a group. Each run numbers its tasks from 0, so the prompt counts too."""
    if "responses_create_params" not in fields:
        return
    if "response" not in fields:
        raise ConvertError("the record is a task of NeMo Gym without its response. Convert the collected rollouts.")
    asked = _as_fields(fields["responses_create_params"], "responses_create_params").get("input")
    prompt = xxh3_64_hexdigest(msgspec.json.encode(asked))
    fields.setdefault("group_id", f"task-{fields.pop('_ng_task_index', '')}-{prompt}")
    fields.pop("_ng_rollout_index", None)
    if fields.pop("_ng_failure_class", None):
        fields["status"] = "failed"


def unwrap(fields: Fields, unused: set[str]) -> None:
    """Move the fields of a request and of a response to the top of the record."""
    has_request = "messages" in fields or "contents" in fields
    for name in [name for name in _ENVELOPES if name in fields]:
        marks, places = _ENVELOPES[name]
        # Beside plain messages, a text is an answer even if it is JSON.
        envelope = {} if has_request and isinstance(fields[name], str) else _as_fields(fields[name], name)
        for place in places:
            body = _as_fields(envelope.get(place), place) if place else envelope
            if marks.isdisjoint(body) or (marks is _RESPONSE and _REQUEST.isdisjoint(fields)):
                continue
            if isinstance(fields[name], str) and not any(
                isinstance(body.get(mark), list) for mark in (*marks, "content")
            ):
                continue
            del fields[name]
            note_unused({key: envelope[key] for key in envelope.keys() - {place}} if place else {}, name, unused)
            unused.update(f"{name}.{key}" for key, value in body.items() if fields.setdefault(key, value) != value)
            break


def _as_fields(value: Any, name: str) -> Fields:
    with suppress(ConvertError):
        value = as_json(value, name) if isinstance(value, str) and value.startswith("{") else value
        return normalised(value) if isinstance(value, dict) else {}
    return {}
