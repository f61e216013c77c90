"""Whatever holds the records, they are read as they were written."""

import csv
import gzip
import io
import json
import re
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datastream import DatastreamError, DatastreamWarning, open_dataset
from datastream.convert import convert_dataset
from datastream.convert.read.inputs import find_files
from datastream.convert.read.sources import InputFiles
from datastream.errors import ConvertError
from tests.convert.helpers import convert, write_lines

RECORDS = [
    {"prompt": "42", "completion": "2024-01-01"},
    {"prompt": "007", "completion": "2024-01-02"},
    {"prompt": 'a, "b"; c\nd\te', "completion": "é 中 NaN"},
]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
CARD = """---
configs:
- config_name: first
  data_files: other.jsonl
- config_name: second
  data_files: [{split: train, path: other.jsonl}, {split: test, path: wanted.jsonl}]
---
"""
REPOSITORY = {"README.md": CARD.encode(), "other.jsonl": b'{"prompt": "Q", "completion": "A"}', "wanted.jsonl": LINES}


def read(*inputs, config=None, split=None):
    return [record.fields() for record in InputFiles(find_files(map(str, inputs), config, split).files)]


def table(**dialect):
    writer = csv.DictWriter(text := io.StringIO(), RECORDS[0], **dialect)
    writer.writeheader()
    writer.writerows(RECORDS)
    return text.getvalue().encode()


def columnar(open_writer, records=RECORDS):
    content, sink = pa.Table.from_pylist(records), io.BytesIO()
    with open_writer(sink, content.schema) as writer:
        writer.write_table(content)
    return sink.getvalue()


FILES = {
    "a.jsonl.gz": gzip.compress(LINES),
    "a.jsonl.zst": pa.compress(LINES, "zstd", asbytes=True),
    "a.json.gz": gzip.compress(json.dumps(RECORDS, indent=1).encode()),
    "printed.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "a.csv": table(),
    "excel.CSV": b"\xef\xbb\xbfsep=;\r\n" + table(delimiter=";") + b";\r\n\r\n",
    "a.tsv": table(delimiter="\t", lineterminator="\n"),
    "a.parquet": columnar(pq.ParquetWriter),
    "a.parquet.gz": gzip.compress(columnar(pq.ParquetWriter)),
    "file.arrow": columnar(pa.ipc.new_file),
    "stream.arrow": columnar(pa.ipc.new_stream),
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_is_read_by_name_and_from_standard_input(tmp_path, monkeypatch, name):
    (tmp_path / name).write_bytes(FILES[name])
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BufferedReader(io.BytesIO(FILES[name]))))
    assert read(tmp_path / name) == read("-") == RECORDS


def test_a_typed_table_with_a_title_spaces_and_decimal_commas(tmp_path, qwen):
    (tmp_path / "a.csv").write_text('My chats\n\nPrompt; Completion; Reward\nQ; "A; B"; 0,5\nQ; A; 1,250\n')
    with pytest.warns(DatastreamWarning, match="taken to be line 3"):
        first, second = read(tmp_path / "a.csv")
    assert convert(qwen, first) == convert(qwen, {"prompt": "Q", "completion": "A; B", "reward": 0.5})
    with pytest.raises(DatastreamError, match="reward is '1,250'"):
        convert(qwen, second)


def test_rows_above_one_that_looks_like_a_header_are_not_taken_for_titles(tmp_path):
    (tmp_path / "a.csv").write_text("german,english\nHund,dog\nprompt,response\n")
    rows = [{"german": "Hund", "english": "dog"}, {"german": "prompt", "english": "response"}]
    assert read(tmp_path / "a.csv") == rows


def test_tool_arguments_keep_their_own_keys_through_a_schema(tmp_path):
    calls = [{"tool_calls": [{"name": "f", "arguments": arguments}]} for arguments in ({"a": "42"}, {"b": [1]})]
    (tmp_path / "a.parquet").write_bytes(columnar(pq.ParquetWriter, calls))
    assert read(tmp_path / "a.parquet") == read(write_lines(tmp_path / "a.jsonl", calls)) == calls


def test_folders_and_globs_are_read_in_order_of_name(tmp_path):
    (tmp_path / "b").mkdir()
    write_lines(tmp_path / "b" / "1.jsonl", RECORDS[1:])
    write_lines(tmp_path / "a.jsonl", RECORDS[:1])
    for other in ("._a.jsonl", "LICENSE.txt", "README.md"):
        (tmp_path / other).write_text("no data")
    assert read(tmp_path) == read(tmp_path / "**" / "*.jsonl") == read(tmp_path / "a.jsonl", tmp_path / "b") == RECORDS
    write_lines(tmp_path / "test.jsonl", RECORDS)
    assert read(tmp_path, split="all") == RECORDS * 2


def test_save_to_disk_folders_and_datasets_in_memory(tmp_path, qwen):
    splits = {"train": datasets.Dataset.from_list(RECORDS), "test": datasets.Dataset.from_list(RECORDS[:1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    assert read(tmp_path / "saved") == read(tmp_path / "saved" / "train") == RECORDS
    assert read(tmp_path / "saved", split="test") == RECORDS[:1]
    with pytest.raises(DatastreamError, match="has the splits test, train"):
        read(tmp_path / "saved", split="dev")
    convert_dataset(splits["train"], tmp_path / "out", tokenizer=qwen)
    assert list(open_dataset(tmp_path / "out")) == convert(qwen, *RECORDS)


class Hub(BaseHTTPRequestHandler):
    """The few routes of the Hub that serve one dataset, `owner/chats`."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        entries = [{"type": "file", "path": n, "size": len(c), "oid": "0" * 40} for n, c in REPOSITORY.items()]
        status, content = 200, json.dumps({"id": "owner/chats", "sha": "a" * 40}).encode()
        if "/resolve/" in path or "owner/chats" not in path:
            content = REPOSITORY.get(path.rpartition("/")[2], b"") if "owner/chats" in path else b""
            status = 200 if content else 404
        elif "/tree/" in path or "/paths-info/" in path:
            content = json.dumps(entries).encode()
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(status)
        self.send_header("X-Error-Code", "EntryNotFound" if "owner/chats" in path else "RepoNotFound")
        for name, value in (("Content-Length", len(content)), ("X-Repo-Commit", "a" * 40), ("ETag", hash(content))):
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_HEAD = do_POST = do_GET  # noqa: N815


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            datasets.config: {
                "HF_ENDPOINT": url,
                "HF_DATASETS_CACHE": tmp_path,
                "HF_UPDATE_DOWNLOAD_COUNTS": False,
                "USE_PARQUET_EXPORT": False,
            },
            huggingface_hub.constants: {
                "ENDPOINT": url,
                "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
                "HF_HUB_CACHE": str(tmp_path),
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
                "HF_HUB_DISABLE_TELEMETRY": True,
            },
        }
        for module, values in settings.items():
            for name, value in (values | {"HF_HUB_OFFLINE": False}).items():
                monkeypatch.setattr(module, name, value)
        resolve = socket.getaddrinfo

        def loopback_only(host, *arguments, **options):
            assert host == "127.0.0.1"
            return resolve(host, *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
        yield
        huggingface_hub.HfFileSystem.clear_instance_cache()
        server.shutdown()


def test_a_hub_dataset_is_streamed_by_config_and_split(hub):
    assert read("owner/chats", config="second", split="test") == RECORDS
    with pytest.raises(DatastreamError, match=r"(?s)first.*second"):
        read("owner/chats")
    with pytest.raises(DatastreamError, match="cannot find the files of owner/none"):
        read("owner/none")


@pytest.mark.slow
def test_object_storage_in_and_out_prints_no_secret(s3, qwen, run, tmp_path):
    filesystem, path = pa.fs.FileSystem.from_uri(s3.url("chats.jsonl"))
    with filesystem.open_output_stream(path) as file:
        file.write(LINES)
    qwen.save_pretrained(tmp_path)
    results = [
        run("convert", s3.url("chats.jsonl"), "--tokenizer", tmp_path, "--out", s3.url("converted")),
        run("verify", s3.url("converted")),
        run("convert", s3.url("none.jsonl"), "--tokenizer", tmp_path, "--out", tmp_path / "out"),
        run("export", s3.url("converted"), s3.url("a.jsonl")),
    ]
    assert [status for status, *_ in results] == [0, 0, 1, 1]
    assert urlsplit(s3.url("")).password not in str(results)
    assert list(open_dataset(s3.url("converted"))) == convert(qwen, *RECORDS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"prompt,completion\na,b,c\n", "the row has 3 cells"),
        ("a.csv", b'prompt,completion\na,b\n"c,d\ne,f\n', "a.csv:3: unexpected end of data"),
        ("a.csv", b"prompt,Prompt\na,b\n", "have the same name"),
        ("a.csv", "prompt,completion\ncafé,b\n".encode("cp1252"), "byte 0xe9 is not UTF-8"),
        ("a.jsonl", b'{"weight": NaN}', "at 'NaN}'"),
        ("a.jsonl.gz", gzip.compress(LINES, mtime=0)[:-12], "cannot read"),
        ("a.arrow", FILES["stream.arrow"].replace(b"prompt", b"pr\xbbmpt"), "cannot read"),
        ("a.parquet", FILES["a.parquet"][:-12], "cannot read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_damaged_file_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DatastreamError, match=re.escape(message)):
        read(tmp_path / name)


@pytest.mark.filterwarnings("ignore:the header of")
@settings(max_examples=300)
@given(st.sampled_from(sorted(FILES)), st.data())
def test_damage_anywhere_gives_records_or_a_reason(tmp_path, name, data):
    content = bytearray(FILES[name])
    place = data.draw(st.integers(0, len(content) - 1))
    content[place : place + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=2))
    (tmp_path / name).write_bytes(content)
    try:
        records = read(tmp_path / name)
    except ConvertError:
        return
    assert all(isinstance(record, dict) for record in records)
