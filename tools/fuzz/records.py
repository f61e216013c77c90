"""Targets: the files that `datastream convert` reads, and the shapes of their records."""

import csv
import gzip
import io
import json
import lzma
import shutil
import tempfile
import warnings
import zipfile
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from datastream import Sample, Samples, open_dataset, write_dataset
from datastream.convert import Converter, export_dataset
from datastream.errors import ConvertError, DatastreamError, DatastreamWarning
from tools.command import command
from tools.fuzz.forms import (
    CALLS,
    CONTENTS,
    CUSTOM,
    FORMS,
    LOGS,
    NAMED,
    NOVA_PAIR,
    TREE,
    A,
    Q,
    chatgpt,
    event,
    exported,
    gemini,
    inspect_sample,
    rows,
)
from tools.fuzz.mutations import mutate_bytes, mutate_json
from tools.tiny_model import save_model

_ASK, _ANSWER = {"role": "user", "content": "Add 2 and 3."}, {"role": "assistant", "content": "It is 5."}
_CALL = {"type": "function", "id": "1", "function": {"name": "add", "arguments": {"a": 2, "b": [3]}}}
_USE = {"type": "tool_use", "id": "1", "name": "add", "input": {}}
_TOOL_USE = [_ASK, {"role": "assistant", "tool_calls": [_CALL]}, {"role": "tool", "content": "5"}, _ANSWER]
CHATS = [{"messages": [_ASK, _ANSWER]}] * 3
PAIRS = [{"prompt": 'Say "a, b".', "completion": "a,\nb"}] * 3
RECORDS = [
    {"messages": [_ASK, _ANSWER | {"weight": 0.5, "reasoning_content": "Easy."}, _ASK, _ANSWER], "reward": 1.0},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi."}]}, _ANSWER], "metadata": {"a": [1]}},
    {"messages": _TOOL_USE, "tools": [{"type": "function", "function": {"name": "add"}}]},
    {"conversations": [{"from": "human", "value": "Hi."}, {"from": "gpt", "value": "Hello."}]},
    {"instruction": "Add.", "input": "2 and 3", "output": "5"},
    {"prompt": [_ASK], "chosen": [_ANSWER], "rejected": [_ANSWER | {"content": "6"}]},
    {"text": "A plain document."},
    {"input_ids": [1, 2, 3], "labels": [-100, 2, 3]},
    {"tokens": [1, 2, 3], "response_length": 2, "loss_mask": [0, 1], "advantages": [0.5, 1], "weight_versions": [1]},
    PAIRS[0],
    *FORMS.values(),
    *CUSTOM.values(),
    NOVA_PAIR,
    *(log(False) for log in LOGS.values()),
    *rows(TREE),
    {"message_tree_id": "t", "prompt": TREE},
    {"query": "Q", "tools": [NAMED | {"parameters": {"peak": {"type": "List[str], optional"}}}], "answers": CALLS},
    {"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": " A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
    {"conversation": [{"human": "Q", "assistant": "A"}], "rejected_response": "B", "enable_thinking": False},
    CONTENTS | {"completions": [{"score": score, "completion": gemini("model", "A")} for score in (0, 1)]},
    {"messages": [Q, A | {"train_detail": [{"begin_offset": 0, "end_offset": 0, "train": True}]}, A | {"loss": False}]},
    {"input_ids": [1, 2, 3], "position_ids": [0, 1, 0], "weight": 2, "group": 1, "provenance": {"scope": "a"}},
    {"messages": [Q, A | {"finish_reason": "length", "transcript_markers": [" ", ""]}], "provenance": '{"scope":"a"}'},
    chatgpt(exported("user", "Q"), exported("assistant", "A", metadata={"finish_details": {"type": "stop"}})),
    {"claude_code_events": [event("1", None, "user", "Q"), event("2", "1", "assistant", [_USE], "m")]},
    inspect_sample(1, "C") | {"events": []},
    {"input": [Q], "target": ["A"], "file_name": "a.txt"},
    {"responses_create_params": {"input": [Q]}, "response": {"output": [A | {"type": "message"}]}, "reward": 1},
]
# It prints all that a record can hold.
_TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}<|end|>{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
)


def _lines(records):
    return "\n".join(map(json.dumps, records)).encode()


def _csv(records):
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]))
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode()


def _table(write, records):
    write(pa.Table.from_pylist(records), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def _arrow(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def _export():
    with tempfile.TemporaryDirectory() as folder:
        dataset = write_dataset(Path(folder, "data"), [Sample([1, 2], 1, advantages=[0.5], group_id="g")] * 3)
        return export_dataset(dataset, Path(folder, "a.parquet"))[0].read_bytes()


def _archive():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, value in (("header.json", {"eval": {}}), ("samples/7_epoch_1.json", inspect_sample(1, "C"))):
            archive.writestr(zipfile.ZipInfo(name), json.dumps(value), zipfile.ZIP_DEFLATED)
    return file.getvalue()


FILES = {
    "export.parquet": cache(_export),
    "tree.jsonl": lambda: _lines(rows(TREE)),
    "session.jsonl": lambda: _lines([event("1", None, "user", "Q"), event("2", "1", "assistant", [_USE], "m")]),
    "log.json": lambda: _lines([{"eval": {"task_id": "t"}, "samples": [inspect_sample(1, "C")]}]),
    "eval": _archive,
    "jsonl.xz": lambda: lzma.compress(_lines(PAIRS)),
    "jsonl": lambda: _lines(RECORDS),
    "json": lambda: json.dumps(RECORDS, indent=1).encode(),
    "jsonl.gz": lambda: gzip.compress(_lines(RECORDS), mtime=0),
    "csv": lambda: _csv(PAIRS),
    "parquet": lambda: _table(pq.write_table, CHATS),
    "arrow": lambda: _table(_arrow, CHATS),
}


def records(folder, rng):
    """A case is a file with changed bytes, or 40 changed records, of which the bad ones must be set aside."""
    model, out, suffix = folder / "model", folder / "out", rng.choice([*FILES, None, None])
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
        if not model.exists():
            save_model(model)
        path = folder / f"case.{suffix or 'jsonl'}"
        changed = [*CHATS, *(mutate_json(rng.choice(RECORDS), rng) for _ in range(40))]
        path.write_bytes(mutate_bytes(FILES[suffix](), rng) if suffix else _lines(changed))
        shutil.rmtree(out, ignore_errors=True)
        options = [
            "--bad-records",
            folder / "bad",
            "--workers",
            1,
            "--json",
            "--preference",
            "both",
            "--on-dropped",
            "keep",
        ]
        status = command("convert", path, "--tokenizer", model, "--out", out, *options)
    if status:
        assert suffix, f"one record stopped all: {errors.getvalue()}"
        assert "error: " in errors.getvalue(), "there is no message"
        assert not (out / "manifest.json").exists()
        raise ConvertError(errors.getvalue())
    report = json.loads(output.getvalue())
    open_dataset(out).verify()
    assert report["read"] == report["written"] + report["skipped"] + report["bad"]
    assert suffix or 0 <= len(changed) - report["read"] <= sum("parent_id" in str(record) for record in changed)
    assert (report["samples"], report["bad"]) == (len(open_dataset(out)), (folder / "bad").read_bytes().count(b"\n"))


@cache
def _converter(model):
    with redirect_stderr(io.StringIO()):
        save_model(model)
    return Converter(model, chat_template=_TEMPLATE, preference="both", metadata=["*"])


def shapes(folder, rng):
    """A case is one changed record, which may have a field of another. It gives valid samples, or is a bad record."""
    record = rng.choice(RECORDS)
    if rng.random() < 0.3:
        record = record | dict([rng.choice(list(rng.choice(RECORDS).items()))])
    if not isinstance(record := mutate_json(record, rng), dict):
        return
    try:
        with warnings.catch_warnings(action="ignore", category=DatastreamWarning):
            samples = _converter(folder / "shapes").samples(record)
    except DatastreamError as error:
        assert isinstance(error, ConvertError), f"it would stop the whole run: {error}"  # noqa: PT017
        raise
    assert list(Samples(samples)) == samples
