"""Converting datasets and exports: their groups stay apart, their tokenizers must agree, and columns are copied."""

import json
import tracemalloc
from dataclasses import replace

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from datastream import Channel, DatastreamError, DatastreamWarning, Mixture, Sample, open_dataset, write_dataset
from datastream.convert import convert_dataset, export_dataset
from tests.convert.helpers import IGNORE_COUNTS, write_lines

pytestmark = IGNORE_COUNTS

PAIRS = [{"prompt": f"Q{n}", "chosen": "A", "rejected": "B"} for n in range(2)]
KINDS = ["", ".jsonl", ".parquet", "-hub"]


def convert(inputs, out, **options):
    convert_dataset(inputs, out, workers=1, **options)
    return open_dataset(out)


def exported(dataset, kind):
    if kind:
        export_dataset(dataset, dataset.location + kind)
    return dataset.location + kind


def groups(dataset):
    return dataset.sample_index.group.tolist()


@pytest.fixture
def pairs(qwen, tmp_path):
    return lambda name, tokenizer=qwen: convert(PAIRS, tmp_path / name, tokenizer=tokenizer, preference="both")


@pytest.mark.parametrize("kind", KINDS)
def test_pairs_that_were_converted_apart_stay_apart_and_keep_their_tokenizer(pairs, tmp_path, kind):
    first, second = pairs("a"), pairs("b")
    joined = convert([exported(first, kind), exported(second, kind)], tmp_path / "out")
    assert groups(joined) == groups(write_dataset(tmp_path / "mixed", Mixture([first, second])))
    assert groups(joined) == [0, 0, 2, 2, 4, 4, 6, 6]
    assert joined.origin == first.origin is not None
    joined.verify()


def test_raw_files_share_a_scope_that_no_dataset_between_them_enters(pairs, qwen, tmp_path):
    record = {"prompt": "Q", "completion": "A", "group_id": "record-0"}
    before, after = (write_lines(tmp_path / f"{name}.jsonl", [record]) for name in ("before", "after"))
    joined = convert([before, pairs("a").location, after], tmp_path / "out", tokenizer=qwen)
    assert groups(joined) == [0, 1, 1, 3, 3, 0]


def test_exported_lines_keep_their_scope_when_their_files_are_cut_and_joined(pairs, tmp_path):
    for name in "ab":
        export_dataset(pairs(name), tmp_path / f"{name}.jsonl")
    a, b = ((tmp_path / f"{name}.jsonl").read_text().splitlines(keepends=True) for name in "ab")
    (tmp_path / "1.jsonl").write_text(a[0] + b[0])
    (tmp_path / "2.jsonl").write_text(b[1] + a[1])
    assert groups(convert([tmp_path / "1.jsonl", tmp_path / "2.jsonl"], tmp_path / "out")) == [0, 1, 1, 0]


def test_an_export_that_names_no_scope_is_a_scope_with_all_its_parts(pairs, tmp_path):
    table, inputs = pairs("data")[:2].table, []
    for name in "ab":
        (tmp_path / name).mkdir()
        for part in range(2):
            pq.write_table(table[part : part + 1], tmp_path / name / f"train-{part:05}-of-00002.parquet")
        row = {"format_version": 1, "tokens": [1, 2], "response_length": 1, "group_id": "record-0"}
        inputs += [tmp_path / name, write_lines(tmp_path / f"{name}.jsonl", [row, row])]
    assert groups(convert(inputs, tmp_path / "out")) == [0, 0, 2, 2, 4, 4, 6, 6]


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_of_two_tokenizers_are_never_joined(pairs, qwen, qwen3, tmp_path, kind):
    ours, other = exported(pairs("a"), kind), exported(pairs("b", qwen3), kind)
    other_tokenizer = [([ours], {"tokenizer": qwen3})] if kind else []  # a dataset is converted again
    for inputs, options in (([ours, other], {}), *other_tokenizer):
        with pytest.raises(DatastreamError, match="whose vocabulary differs"):
            convert(inputs, tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()
    with pytest.raises(DatastreamError, match="whose vocabulary differs"):
        convert(other, tmp_path / "a", mode="append")
    assert len(open_dataset(tmp_path / "a")) == 4


def test_samples_in_memory_convert_as_their_folder_does(pairs, tmp_path):
    joined = write_dataset(tmp_path / "two", Mixture([pairs("a"), pairs("b")]))
    expected = convert(joined.location, tmp_path / "out")
    for number, inputs in enumerate((joined, joined[:], joined[:].table, joined[:].table.to_pandas(), joined.to_hf())):
        assert convert(inputs, tmp_path / str(number)) == expected, number


def test_options_still_apply_to_copied_samples(qwen, tmp_path):
    samples = [Sample([1, 2, 3], 2, metadata={"score": 2}), Sample([1, 2], 1, metadata={"score": 3})]
    source = write_dataset(tmp_path / "data", samples).location
    assert convert(source, tmp_path / "drop", max_length=2, overlong="drop") == samples[1:]
    cut = convert(source, tmp_path / "cut", max_length=2, overlong="truncate")
    assert cut == [replace(samples[0], tokens=[1, 2], response_length=1, status="truncated"), samples[1]]
    assert [s.reward for s in convert(source, tmp_path / "scored", columns={"reward": "metadata.score"})] == [2, 3]
    write_dataset(source, [Sample([1, 6000], 1)], mode="append")
    with pytest.raises(DatastreamError, match="data, sample 2: the row has the token 6000"):
        convert(source, tmp_path / "checked", tokenizer=qwen)
    convert(source, tmp_path / "checked", tokenizer=qwen, bad_records=tmp_path / "bad")
    assert json.loads(json.loads((tmp_path / "bad").read_text())["record"])["tokens"] == [1, 6000]


@pytest.mark.parametrize("kind", ["", ".parquet"])
@pytest.mark.parametrize("options", [{}, {"max_length": 999, "overlong": "truncate"}])
def test_a_wide_channel_never_becomes_python_lists(tmp_path, monkeypatch, kind, options):
    experts = Channel("experts", "int32", shape=(48, 8), span="tokens", describes="input")
    values = np.random.default_rng(0).integers(1000, 2000, (2, 1000, 48, 8))
    samples = [Sample(np.arange(1000), 10, channels={"experts": own}) for own in values]
    source = exported(write_dataset(tmp_path / "data", samples, channels=[experts]), kind)
    tracemalloc.start()
    copy = convert(source, tmp_path / "out", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal([s.channels["experts"] for s in copy], values[:, : options.get("max_length")])
    assert peak < 32 * values.size  # a Python number takes 32 bytes, and its place in a list 8 more


@pytest.mark.parametrize(
    "packing", [{"position_ids": [0, 1, 2, 0, 1]}, {"attention_mask": [1, 1, 1, 2, 2]}, {"seq_lengths": [3, 2]}]
)
def test_rows_that_were_packed_are_split_into_their_samples(tmp_path, packing):
    row = {"input_ids": [5, 6, 7, 8, 9], "labels": [-100, -100, 7, -100, 9], "source": "web"} | packing
    report = convert_dataset([row], tmp_path / "out", metadata=["source"])
    assert (report.read, report.samples, report.unused_fields) == (1, 2, {})
    assert open_dataset(tmp_path / "out") == [
        Sample(tokens, 1, loss_mask=[1], metadata={"source": "web"}) for tokens in ([5, 6, 7], [8, 9])
    ]


def test_tokenized_rows_give_what_write_dataset_makes_of_them(tmp_path):
    more = [{"weight": 0}, {"weight": 3, "group": 7}, {"status": "aborted"}, {"reward": 0.5, "advantages": [0, 1, 2]}]
    rows = [{"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1]} | own for own in more]
    table = datasets.Dataset(pa.Table.from_struct_array(pa.array(rows)))
    expected = write_dataset(tmp_path / "written", table)
    assert [None if s.loss_weights is None else s.loss_weights[0] for s in expected] == [0, 3, None, None]
    assert convert(rows, tmp_path / "list") == convert(table, tmp_path / "table") == expected


def test_a_bad_row_costs_its_neighbours_nothing(tmp_path):
    rows = [{"input_ids": [n, 6], "labels": [-100, 7 if n == 3 else 6]} for n in range(6)]
    kept = convert(rows, tmp_path / "out", bad_records=tmp_path / "bad")
    assert [sample.tokens[0] for sample in kept] == [0, 1, 2, 4, 5]
    assert json.loads((tmp_path / "bad").read_text())["where"] == "record 3"


def test_an_input_that_is_given_twice_is_named(pairs, tmp_path):
    with pytest.warns(DatastreamWarning, match="among the inputs 2 times, and is read once"):
        assert groups(convert([pairs("a").location] * 2, tmp_path / "out")) == [0, 0, 2, 2]
