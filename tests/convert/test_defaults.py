"""With no option, a file is read rightly or refused: the wrong text is never trained."""

import io
import json
import re
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from datastream import DatastreamError, DatastreamWarning, Sample, open_dataset, write_dataset
from datastream.convert import Converter, check_template, convert_dataset
from datastream.convert.chat.tokenizer import Tokenizer, TrainedRange
from datastream.convert.read.records import Record
from datastream.convert.read.sources import InputFiles
from datastream.errors import ConfigError, ConvertError
from datastream.sample.images.encoded import decode_image
from tests.convert.helpers import byte_tokenizer, chat, convert, real_template, trained_text, write_lines
from tests.convert.test_sources import RECORDS, read
from tests.oracle import target_positions

Q, A = chat(("user", "Q"), ("assistant", "A"))
PLAIN = {"messages": [Q, A]}


@pytest.mark.parametrize(("train", "test"), [("train.jsonl", "test.jsonl"), ("train/a.jsonl", "validation/a.jsonl")])
def test_a_test_split_beside_the_training_data_is_refused(tmp_path, train, test):
    for name, records in ((train, RECORDS), (test, RECORDS[:1])):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_lines(tmp_path / name, records)
    for inputs in (tmp_path, tmp_path / "**" / "*.jsonl"):
        with pytest.raises(ConfigError, match=f"has {test} among its files.*--split"):
            read(inputs)
    assert read(tmp_path, split="train") == RECORDS
    assert len(read(tmp_path, split="all")) == len(read(tmp_path / train, tmp_path / test)) == 4


def test_the_folder_that_split_writes_has_splits_too(tmp_path):
    train, _ = (write_dataset(tmp_path / "data" / name, [Sample([len(name), 2], 1)]) for name in ("train", "test"))
    with pytest.raises(ConfigError, match="--split train"):
        convert_dataset(tmp_path / "data", tmp_path / "out")
    convert_dataset(tmp_path / "data", tmp_path / "out", split="train")
    assert open_dataset(tmp_path / "out") == train


def test_a_file_that_several_inputs_name_is_read_once(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", RECORDS)
    (tmp_path / "link.jsonl").symlink_to(path)
    assert read(tmp_path / "a*", tmp_path / "*.jsonl", tmp_path, tmp_path / ".." / tmp_path.name / "a.jsonl") == RECORDS


def test_bad_records_replace_no_other_file(tmp_path):
    other = write_lines(tmp_path / "other.jsonl", RECORDS)
    with pytest.raises(DatastreamError, match="holds other data"):
        convert_dataset([{"input_ids": [1, 2]}], tmp_path / "out", bad_records=other)
    assert read(other) == RECORDS


def ink(mode):
    """A transparent pixel, and then a black one."""
    if mode == "P":
        image = Image.frombytes("P", (2, 1), b"\0\1")
        image.putpalette([0] * 6)
        image.info["transparency"] = 0
        return image
    return Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8)).convert(mode)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        *((ink(mode), [255, 0]) for mode in ("RGBA", "LA", "P")),
        (Image.fromarray(np.array([[0, 0x4040, 0xFFFF]], np.uint16)), [0, 0x40, 255]),
    ],
)
def test_an_image_is_decoded_as_a_viewer_shows_it(image, expected):
    image.save(file := io.BytesIO(), "PNG")
    for data in (file.getvalue(), Record.of("", {"image": image}).fields()["image"]):
        assert np.asarray(decode_image("it", data)).tolist() == [[[grey] * 3 for grey in expected]]


def test_lists_that_pandas_wrote_into_a_csv_are_messages(qwen, tmp_path):
    said = [{"role": "assistant", "content": 'It\'s "so".\n', "weight": 0.5}]
    rows = [{"prompt": [Q], "completion": said}, {"messages": [Q, *said]}, {"prompt": "Q", "chosen": said[0]}]
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    assert convert(qwen, *read(tmp_path / "a.csv")) == convert(qwen, *rows)


@pytest.mark.parametrize("cell", [str(np.array([Q, A])), json.dumps([Q, A])[:-9], str([Q, A])[:-9]])
def test_a_cell_of_messages_that_cannot_be_parsed_is_not_trained_as_text(qwen, cell):
    with pytest.raises(ConvertError, match="which is not JSON"):
        convert(qwen, {"prompt": cell, "completion": "A"})


@pytest.mark.parametrize(
    "second", ["prompt,completion\nc,d\n", '\ufeff"prompt","completion"\r\nc,d\r\n', "sep=,\ncompletion,prompt\nd,c\n"]
)
def test_the_header_of_a_second_table_is_no_record(tmp_path, second):
    (tmp_path / "a.csv").write_bytes(f"prompt,completion\na,b\n{second}".encode())
    assert read(tmp_path / "a.csv") == [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d"}]


@pytest.mark.parametrize("answer", [" a", "a"])
def test_without_a_template_a_transcript_stays_as_it_is(qwen, answer):
    prompt = "\n\nHuman: p\n\nAssistant: b\n\nHuman: q\n\nAssistant:"
    for record in ({"prompt": prompt, "chosen": answer, "rejected": " c"}, {"prompt": prompt, "output": answer}):
        (sample,) = convert(qwen, record, chat_template="none")
        assert (qwen.decode(sample.tokens), trained_text(qwen, sample)) == (f"{prompt}{answer}</s>", [f"{answer}</s>"])
    (sample,) = convert(qwen, {"chosen": prompt + answer, "rejected": f"{prompt} c"}, chat_template="none")
    assert (qwen.decode(sample.tokens), trained_text(qwen, sample)) == (f"{prompt}{answer}</s>", [f"{answer}</s>"])


def endings(reason):
    return [
        {"messages": [Q], "choices": [{"message": A, "finish_reason": reason}]},
        {"messages": [Q], "role": "assistant", "content": "A", "stop_reason": reason},
        {"input": "Q", "output": [A | {"type": "message"}], "status": reason},
        {"messages": [Q, A | {"finish_reason": reason}]},
        {"prompt": "Q", "completion": "A", "finish_reason": reason},
    ]


@pytest.mark.parametrize(
    "reason", ["MALFORMED_FUNCTION_CALL", "malformed_tool_use", "cancelled", "repetition", "error", "a new reason"]
)
def test_only_an_answer_that_is_known_to_have_ended_well_is_complete(qwen, reason):
    assert [(s.status, target_positions(s)) for s in convert(qwen, *endings(reason))] == [("failed", [])] * 5
    assert [trained_text(qwen, s) for s in convert(qwen, *endings("length"))] == [["A"]] * 5
    assert convert(qwen, *endings("completed")) == convert(qwen, PLAIN) * 5


def test_an_earlier_answer_that_was_cut_off_or_failed_teaches_no_stop(qwen):
    turns = [Q, A | {"finish_reason": "length"}, Q, A | {"finish_reason": "error"}, Q, A]
    assert trained_text(qwen, *convert(qwen, {"messages": turns})) == ["A", "A<|im_end|>"]


SERVER_CALL = {"toolUse": {"toolUseId": "1", "name": "search", "input": {}, "type": "server_tool_use"}}
CALL_AND_RESULT = [{"toolUse": {"toolUseId": "1", "name": "f"}}, {"toolResult": {"toolUseId": "1", "content": []}}]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [Q, A | {"content": [SERVER_CALL]}]}, "of type 'server_tool_use'"),
        ({"messages": [Q, A | {"content": CALL_AND_RESULT}]}, "the provider ran the tool"),
        ({"prompt": {"id": "pmpt_1"}, "input": "Q", "output": [A | {"type": "message"}]}, "a stored prompt"),
        ({"text": str([Q, A])}, "--column messages=text"),
        ({"prompt": "See <img>https://example.com/a</img>", "completion": "A"}, "the record has images"),
        ({"prompt": "Q", "completion": "A", "image_path": "a.png"}, "the record has images"),
        ({"prompt": "Find it", "completion": "<bbox>", "objects": {"bbox": [[1, 2, 3, 4]]}}, "has objects for <bbox>"),
        ({"input": "Q", "target": ["A", "B"]}, "target has 2 right answers"),
        ({"messages": [Q | {"chat_id": 1}, A | {"chat_id": 2}]}, "another chat_id"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_would_be_trained_wrongly_is_refused(qwen, record, message):
    with pytest.raises(ConvertError, match=re.escape(message)):
        convert(qwen, record)


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"text": "Q"}, {"outputs": ["A"]}),
        ({"text": "Q"}, {"turns": [Q, A]}),
        ({"text": "Q"}, {"label": False}),
        ({"text": "Q"}, {"file_name": "a.png"}),
        ({"input_ids": [5, 6]}, {"label": [-100, 6]}),
        ({"input_ids": [5, 6]}, {"response_mask": "[0, 1]"}),
        ({"question": "Q", "answer": "B"}, {"choices": ["yes", "no"]}),
        ({"question": "Q", "answer": "A"}, {"context": "C"}),
        (PLAIN, {"image_2": {"bytes": b"\x89PNG"}}),
        (PLAIN, {"photo": "a.JPG"}),
        (PLAIN, {"audio_path": "a.wav"}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_field_that_may_change_what_is_trained_is_refused_until_it_is_named(qwen, record, field):
    for metadata in ([], ["*"]):
        with pytest.raises(ConvertError, match=r"--metadata \w+ if it plays no part|the record has images"):
            convert(qwen, record | field, metadata=metadata)
    if "image_2" not in field:  # which is no JSON
        (kept,), (plain,) = convert(qwen, record | field, metadata=list(field)), convert(qwen, record)
        assert (kept.tokens.tolist(), kept.metadata) == (plain.tokens.tolist(), field)


def test_the_nulls_that_a_table_adds_to_tools_and_calls_are_not_trained(qwen):
    def record(name, argument):
        # In the order of the alphabet, into which older releases of pyarrow put the keys.
        tool = {"name": name, "parameters": {"properties": {argument: {"type": "string"}}, "type": "object"}}
        call = {"role": "assistant", "tool_calls": [{"name": name, "arguments": {argument: "x"}}]}
        return {"messages": [Q, call], "tools": [tool]}

    records = [record("f", "a"), record("g", "b")]
    filled = pa.array(records).to_pylist()
    assert filled[0]["messages"][1]["tool_calls"][0]["arguments"] == {"a": "x", "b": None}
    assert convert(qwen, *filled) == convert(qwen, *records)


@pytest.mark.parametrize(
    ("schema", "is_kept"),
    [({"type": "string"}, False), ({"type": ["string", "null"]}, True), ({"type": "string", "nullable": True}, True)],
)
def test_a_null_for_an_optional_parameter_is_trained_only_if_the_tool_allows_it(qwen, schema, is_kept):
    tool = {"name": "f", "parameters": {"properties": {"city": {"type": "string"}, "unit": schema}, "type": "object"}}
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"city": "Oslo", "unit": None}}]}
    (sample,) = convert(qwen, {"messages": [Q, call], "tools": [tool]})
    assert ('"unit": null' in qwen.decode(sample.tokens[-sample.response_length :])) == is_kept


def test_pairs_that_are_converted_one_by_one_are_groups_of_their_own(qwen):
    converter, pair = Converter(qwen, preference="both"), {"prompt": "Q", "chosen": "A", "rejected": "B"}
    first, second = ({sample.group_id for sample in converter.samples(pair)} for _ in range(2))
    assert (len(first), len(second), len(first | second)) == (1, 1, 2)


def test_python_callers_get_the_commands_warnings(qwen, tmp_path):
    with pytest.warns(DatastreamWarning, match="whose field 'wieght' was not used: 1"):
        convert_dataset([PLAIN | {"wieght": 2}], tmp_path / "out", tokenizer=qwen)
    with pytest.warns(DatastreamWarning, match="whose field 'wieght' was not used: 1"):
        Converter(qwen).samples(PLAIN | {"wieght": 2})


@pytest.mark.parametrize(
    ("record", "advice"),
    [
        ({"role": "tool", "content": "$ ls"}, "It is one message."),
        ({"question": "Q", "response_j": "A", "response_k": "B"}, "Each of response_j and response_k could hold"),
        ({"total_messages": 3, "status": "success"}, "It needs messages, prompt and completion"),
        ({"content": "Q", "outputs": ["A"]}, "It needs messages, prompt and completion"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_advice_is_tried_first_and_never_guesses_between_answers(qwen, record, advice):
    with pytest.raises(ConvertError, match=re.escape(advice)):
        convert(qwen, record)


@pytest.mark.parametrize("unit", ["中文没有空格。", "So it is, 12345 times.\n", "1", " "])
def test_a_long_text_is_tokenized_in_windows_to_the_same_tokens(smollm, monkeypatch, unit):
    text = "".join(unit * (n % 50) + f"word{n}" for n in range(400))[:30_000]
    spans, tokenizer = [TrainedRange(5000, 9000, 0.5)], Tokenizer(smollm)
    whole = tokenizer.encode(text, spans)
    monkeypatch.setattr("datastream.convert.chat.tokenizer._WINDOW", 2000)
    monkeypatch.setattr("datastream.convert.chat.tokenizer._OVERLAP", 600)
    assert np.array_equal(tokenizer.encode(text, spans), whole)


def test_a_row_of_many_lines_is_refused_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("datastream.convert.read.text_files.MAX_RECORD_BYTES", 100)
    (tmp_path / "a.csv").write_text("prompt,completion\n" + "a,b\n" * 50 + '"a\nb",' * 50)
    with pytest.raises(ConvertError, match=r"a\.csv:52: the record is over the limit"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize("nested", [False, True])
def test_a_text_that_parquet_stores_once_is_not_copied_for_all_rows_at_once(tmp_path, nested):
    texts = pa.DictionaryArray.from_arrays(np.zeros(40, np.int32), ["a" * (6 << 20)])
    column = pa.ListArray.from_arrays(np.arange(41, dtype=np.int32), texts) if nested else texts
    pq.write_table(pa.table({"text": column}), tmp_path / "a.parquet", compression="zstd", store_schema=False)
    tracemalloc.start()
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in InputFiles([str(tmp_path / "a.parquet")])]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(held) == 40
    assert max(*held, peak) < 80 << 20


def test_one_row_that_repeats_a_text_past_the_limit_is_refused(tmp_path):
    texts = pa.DictionaryArray.from_arrays(np.zeros(5000, np.int32), ["a" * (1 << 20)])
    table = pa.table({"messages": pa.ListArray.from_arrays([0, 5000], texts)})
    pq.write_table(table, tmp_path / "a.parquet", store_schema=False, dictionary_pagesize_limit=2 << 20)
    with pytest.raises(ConvertError, match="over the limit"):
        read(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    "loop",
    [
        "{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for n in [60] recursive %}{% if n %}{{ loop([n - 1, n - 1]) }}{% endif %}{% endfor %}",
    ],
)
def test_a_template_that_loops_without_end_is_stopped(monkeypatch, loop):
    monkeypatch.setattr("datastream.convert.chat.template._MAX_PASSES", 1000)
    with pytest.raises(ConfigError, match=r"loops more than 1,0\d0 times"):
        convert(byte_tokenizer(loop), PLAIN)


@pytest.mark.parametrize(
    ("template", "variables"),
    [("deepseekv3", {}), ("glm4_7", {}), ("olmo3_think", {}), ("qwen3_5_think", {}), ("qwen3", {"enable_thinking": 0})],
)
def test_every_answer_is_trained_after_the_prompt_that_inference_gives(template, variables):
    tokenizer, variables = real_template(template), {name: bool(value) for name, value in variables.items()}
    parts = [{"type": "text", "text": "B", "weight": 2}, {"type": "text", "text": "C"}]
    samples = convert(tokenizer, {"messages": [Q, A, Q, A | {"content": parts}]}, template_variables=variables)
    for sample, messages, answer in zip(samples, ([Q], [Q, A, Q]), ("A", "BC"), strict=True):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)["input_ids"]
        assert sample.tokens[: target_positions(sample)[0]].tolist() == prompt
        closing = "" if variables else r"\s*</think>\s*"
        assert re.match(closing + answer, *trained_text(tokenizer, sample))
    assert check_template(tokenizer, template_variables=variables).findings[2].verdict == "split"


def test_reasoning_is_refused_after_a_prompt_that_has_closed_it(qwen3):
    with pytest.raises(ConvertError, match="enable_thinking=true"):
        convert(qwen3, {"messages": [Q, A | {"reasoning": "Hm."}], "enable_thinking": False})


@pytest.mark.parametrize(
    ("options", "own", "recorded"),
    [
        ({"enable_thinking": False}, [None, None], {"enable_thinking": False}),
        ({}, [False, False], {"enable_thinking": False}),
        ({"enable_thinking": False}, [None, True], {}),
        ({}, [None, False], {}),
    ],
)
def test_a_dataset_records_the_variables_that_all_its_records_had(qwen3, tmp_path, options, own, recorded):
    records = [PLAIN | {"enable_thinking": value} for value in own]
    convert_dataset(records, tmp_path, tokenizer=qwen3, template_variables=options)
    assert open_dataset(tmp_path).origin.template_variables == recorded
