import json
import re

import pytest

from datastream import DatastreamError
from datastream.convert.read.sources import InputFiles
from datastream.errors import ConvertError

RECORDS = [{"text": "42"}, {"text": "2024-01-01 é\u2028"}, {"text": "42"}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def read(tmp_path, content):
    path = tmp_path / "chats.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    records = []
    for record in InputFiles([str(path)]):
        try:
            records.append((record.where, record.fields()))
        except ConvertError as error:
            raise ConvertError(f"{record.where}: {error}") from None
    return records


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ("\n".join(LINES), [1, 2, 3]),
        ("\ufeff" + "\r\n\r\n".join(LINES) + "\r\n \r\n", [1, 3, 5]),
        ("".join(f"\ufeff{line}\n" for line in LINES), [1, 2, 3]),
        (json.dumps(RECORDS), [1, 1, 1]),
        ("\ufeff\r\n" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n"), [3, 6, 9]),
    ],
)
def test_a_file_gives_the_same_records_however_it_was_saved(tmp_path, content, lines):
    records = read(tmp_path, content)
    assert [fields for _, fields in records] == RECORDS
    assert [where for where, _ in records] == [f"{tmp_path}/chats.json:{line}" for line in lines]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n\n{"text": "b",}\n', ":3: JSON is malformed"),
        ('{"text": "a"}\n{"text": "b', ":2: Input data was truncated"),
        ('{"text": "a"}\n"b"\n', ":2: Expected `object`, got `str`"),
        ('[\n{"text": "a"}\n{"text": "b"}\n]', ":3: JSON is malformed"),
        ('[\n{"text": "a"},\n7\n]', ":3: Expected `object`, got `int`"),
        ('{"text": "a"}\n{"text": "café"}'.encode("cp1252"), ":2: byte 0xe9 is not UTF-8"),
        ('{"text": "a"}'.encode("utf-16"), ":1: byte 0xff is not UTF-8"),
        ('{"text": ' + "[" * 100_000, ":1: the record is nested too deeply"),
        ("[" * 100_000, ":1: the record is nested too deeply"),
        ("\n", " holds no record"),
        ("[]", " holds no record"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_file_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(DatastreamError, match=re.escape(f"chats.json{message}")):
        read(tmp_path, content)


def test_a_nan_spoils_only_its_own_record_of_an_array_and_a_last_comma_nothing(tmp_path):
    (tmp_path / "a.json").write_text('[\n{"text": NaN},\n{"text": "b"},\n]')
    bad, good = InputFiles([str(tmp_path / "a.json")])
    assert (bad.where[-2:], good.where[-2:], good.fields()) == (":2", ":3", {"text": "b"})
    with pytest.raises(ConvertError, match="NaN"):
        bad.fields()


def test_the_size_limit_is_on_a_record_and_not_on_an_array(tmp_path, monkeypatch):
    monkeypatch.setattr("datastream.convert.read.records.MAX_RECORD_BYTES", 40)
    assert len(read(tmp_path, json.dumps(RECORDS * 9))) == 27
    with pytest.raises(DatastreamError, match=":2: the record is over the limit of 40 bytes"):
        read(tmp_path, LINES[0] + "\n" + json.dumps({"text": "a" * 40}))
