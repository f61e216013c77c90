"""Every file, column and option is used or named, and a record means the same whatever holds it."""

import bz2
import json
import lzma
import struct
import warnings

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from datastream import DatastreamError, DatastreamWarning, open_dataset
from datastream.convert import convert_dataset
from tests.convert.helpers import IGNORE_COUNTS, byte_tokenizer, chat, convert, real_template, trained_text, write_lines
from tests.convert.test_sources import LINES, RECORDS, read


def test_each_file_of_a_folder_is_read_or_named(qwen, tmp_path):
    folder, elsewhere = tmp_path / "data", tmp_path / "elsewhere"
    for path in (folder, elsewhere, folder / ".cache"):
        path.mkdir()
        (path / "a.jsonl").write_bytes(LINES)
    for name, content in {"b.jsonl.xz": lzma.compress, "c.jsonl.bz2": bz2.compress, "part-00000": bytes}.items():
        (folder / name).write_bytes(content(LINES))
    for name, target in {"linked": elsewhere, "gone.jsonl": tmp_path / "none", "loop": folder}.items():
        (folder / name).symlink_to(target)
    with warnings.catch_warnings(record=True, action="always") as caught:
        report = convert_dataset(folder, tmp_path / "out", tokenizer=qwen)
    assert report.read == 4 * len(RECORDS)
    assert sorted(report.unread_files) == [str(folder / n) for n in (".cache", "gone.jsonl", "loop", "part-00000")]
    assert all(name in str([str(warning.message) for warning in caught]) for name in report.unread_files)
    assert read(folder / "part-00000") == RECORDS


def test_a_path_that_exists_is_no_pattern(tmp_path):
    for name, records in {"chats[2]": RECORDS, "chats2": RECORDS[:1]}.items():
        (tmp_path / name).mkdir()
        write_lines(tmp_path / name / "train.jsonl", records)
    assert read(tmp_path / "chats[2]", split="train") == read(tmp_path / "chats[2]") == RECORDS


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_text_over_the_limit_is_refused_whatever_ends_its_lines(tmp_path, monkeypatch, ending):
    monkeypatch.setattr("datastream.convert.read.text_files.MAX_RECORD_BYTES", 100)
    (tmp_path / "a.txt").write_bytes(f"word{ending}".encode() * 30)
    with pytest.raises(DatastreamError, match="over the limit"):
        read(tmp_path / "a.txt")


def calling(name, arguments):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    return {"messages": [*chat(("user", "Q")), call]}


ROWS = {
    "calls": [calling("f", {"x": 1}), calling("g", {"y": "b"})],
    "nested calls": [calling("f", {"x": [{"a": "1"}]}), calling("g", {"x": [{"b": "2"}]})],
    "gaps": [{"prompt": "Q", "completion": "A", "group_id": 7, "system": "S"}, {"prompt": "Q", "completion": "A"}],
    "tokens": [{"input_ids": [1, 2], "labels": [-100, 2], "weight": 2.0}, {"input_ids": [3, 4], "weight": 1.0}],
}
HOLDERS = {
    "parquet": lambda table, path: pq.write_table(table, path) or path,
    "arrow": lambda table, path: table,
    "datasets": lambda table, path: datasets.Dataset(table),
    "datasets as numpy": lambda table, path: datasets.Dataset(table).with_format("numpy"),
    "streamed": lambda table, path: datasets.Dataset(table).to_iterable_dataset(),
    "pandas": lambda table, path: table.to_pandas(),
    "pandas records": lambda table, path: table.to_pandas().to_dict("records"),
}


@pytest.mark.parametrize("rows", ROWS)
def test_records_give_the_same_samples_whatever_holds_them(qwen, tmp_path, rows):
    table, expected = pa.Table.from_struct_array(pa.array(ROWS[rows])), convert(qwen, *ROWS[rows])
    holders = {name: hold(table, tmp_path / "a.parquet") for name, hold in HOLDERS.items()}
    for name, inputs in (holders | {"frame": pd.DataFrame(ROWS[rows])}).items():
        convert_dataset(inputs, tmp_path / name, tokenizer=qwen, workers=1)
        assert open_dataset(tmp_path / name) == expected, name


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1", "gptoss", "glm4moe"])
def test_a_truncated_answer_ends_with_its_own_text_and_no_stop_token(template):
    tokenizer, messages = real_template(template), chat(("user", "Q"), ("assistant", "A"), ("user", "R"))
    record = {"messages": [*messages, *chat(("assistant", "It is"))], "status": "truncated"}
    cut, whole = convert(tokenizer, record)[-1], convert(tokenizer, record | {"status": "completed"})[-1]
    assert trained_text(tokenizer, cut)[-1].endswith("It is")
    assert tokenizer.decode(cut.tokens).endswith("It is")
    assert cut.tokens.tolist() == whole.tokens[:-1].tolist()[: len(cut.tokens)]


def test_a_truncated_document_gets_no_end_token(qwen):
    assert qwen.decode(convert(qwen, {"text": "It is", "status": "truncated"})[0].tokens) == "It is"


@IGNORE_COUNTS
def test_counts_are_of_what_was_written(qwen, tmp_path):
    pairs = [{"prompt": "Q", "chosen": "A", "rejected": "B" * length} for length in (1, 500, 500)]
    options = {"preference": "both", "max_length": 400, "overlong": "drop"}
    report = convert_dataset(pairs, tmp_path / "out", tokenizer=qwen, **options)
    assert (report.written, report.skipped, report.samples, report.rejected_answers) == (1, 2, 2, 1)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.bin", struct.pack("<4H", 5, 300, 7, 65000), "as Megatron's files do"),
        ("a.idx", b"MMIDIDX\0\0\1", "as Megatron's files do"),
        ("a.xlsx", b"PK\3\4\x14\0", "is a zip archive"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.jsonl.xz", lzma.compress(LINES)[:-20], "cannot read"),
    ],
    ids=lambda value: str(value)[:10],
)
def test_a_file_of_another_kind_is_told_its_real_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DatastreamError, match=cause):
        read(tmp_path / name)


@pytest.mark.filterwarnings("default::datastream.DatastreamWarning")
def test_the_command_names_what_is_odd_or_unused_and_escapes_it(qwen, run, tmp_path):
    qwen.save_pretrained(tmp_path / "model")
    path = write_lines(tmp_path / "a.jsonl", [{"prompt": "Q", "completion": " ", "\x9b2j\u202e": 1}])
    options = ["--overlong", "drop", "--template-variable", "thinking=true", "--json"]
    status, printed, errors = run("convert", path, "--tokenizer", tmp_path / "model", "--out", tmp_path / "o", *options)
    assert status == 0
    assert (printed + errors).isascii()
    assert json.loads(printed)["unused_fields"] == {"\x9b2j\u202e": 1}
    for warning in ("an empty assistant message", "--overlong had nothing", "--template-variable thinking had nothing"):
        assert warning in errors


@IGNORE_COUNTS
def test_of_an_object_that_a_column_is_taken_from_only_the_rest_is_unused(qwen, tmp_path):
    record = {"prompt": "Q", "Best": {"text": "A", "score": 1}, "about": {"source": "web", "year": 2020}}
    options = {"columns": {"completion": "Best.text", "reward": "best.score"}, "metadata": ["about.source"]}
    assert convert_dataset([record], tmp_path / "out", tokenizer=qwen, **options).unused_fields == {"about.year": 1}


def test_an_empty_file_among_others_is_named(tmp_path):
    with pytest.warns(DatastreamWarning, match="b.jsonl holds no record"):
        assert read(write_lines(tmp_path / "a.jsonl", RECORDS), write_lines(tmp_path / "b.jsonl", [])) == RECORDS


@pytest.mark.parametrize(
    "expression",
    ["dict.fromkeys(['a', 'b', 'a']) | list", "dict(a=1) | tojson(indent=1, sort_keys=true)", "namespace(a=1).a"],
)
def test_a_template_can_do_what_it_can_under_transformers(expression):
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    tokenizer = byte_tokenizer("{{ " + expression + " }}" + turns + "{{ 'assistant: ' * add_generation_prompt }}")
    messages = chat(("user", "Q"), ("assistant", "A"))
    (sample,) = convert(tokenizer, {"messages": messages})
    assert sample.tokens.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
