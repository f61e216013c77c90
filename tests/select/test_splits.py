"""Splits go by content."""

import json
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from datastream import Sample, open_dataset, write_dataset
from datastream.convert import convert_dataset
from datastream.errors import ConfigError
from datastream.select import select_dataset, split_dataset
from datastream.select.splitting import split, split_each
from tests.convert.helpers import real_template
from tests.recorded import chat, lines, recorded
from tests.store.test_remote import far, reads
from tools.export_schemas import FOLDER

# A text, of which there are few so that they repeat, and perhaps a group.
rows = st.lists(st.tuples(st.integers(0, 14), st.none() | st.sampled_from("abcdef")), min_size=4, max_size=24)


def records_of(drawn):
    return [({"text": f"text {text}. " * (text + 1)}, {"group_id": group}) for text, group in drawn]


def held_out(data, test=0.2, seed=0):
    return set(lines(split(data, test, seed)[1]))


@settings(max_examples=40)
@given(rows, rows, st.sampled_from([None, 7, 30]), st.integers(0, 9))
def test_no_record_copy_document_or_group_is_on_both_sides(tmp_path_factory, first, second, piece_length, seed):
    folder = tmp_path_factory.mktemp("split")
    for drawn in (first, second):
        data = recorded(folder / "data", records_of(drawn), piece_length, mode="append", shard_bytes=2000)
    try:
        train, test = split(data, 0.3, seed)
    except ConfigError:  # groups and copies tie everything together
        assume(False)
    assert sorted([*train.numbers, *test.numbers]) == list(range(len(data)))
    for key in (lambda s: s.record.content, lambda s: s.group_id and (s.scope, s.group_id)):
        assert set(map(key, train)) & set(map(key, test)) <= {None}


def test_other_tokens_and_another_order_give_the_same_test_set_and_a_few_records_move_few(tmp_path):
    records = [chat(f"Question {n}?", "Because. " * (n % 7 + 1)) for n in range(200)]
    chosen = held_out(recorded(tmp_path / "whole", records))
    assert len(chosen) == 40
    assert held_out(recorded(tmp_path / "cut", records, piece_length=9)) == chosen
    assert {201 - line for line in held_out(recorded(tmp_path / "reversed", records[::-1]))} == chosen
    assert len(held_out(recorded(tmp_path / "fewer", records[:195])) ^ chosen) <= 5
    assert len(held_out(open_dataset(tmp_path / "whole"), seed=1) & chosen) < 20


def test_samples_that_were_made_from_tokens_go_by_those_in_memory_and_stored(tmp_path):
    samples = [Sample([1, n % 20], 1, reward=n) for n in range(60)]
    train, test = split_dataset(samples, tmp_path / "listed", test=5)
    assert (len(test), {s.tokens[1] for s in train} & {s.tokens[1] for s in test}) == (15, set())
    assert split_dataset(write_dataset(tmp_path / "data", samples), tmp_path / "stored", test=5) == (train, test)


def test_what_one_dataset_of_several_holds_out_none_trains(tmp_path):
    records = [chat(f"Question {n}?") for n in range(60)]
    datasets = {name: recorded(tmp_path / name, records[:count]) for name, count in (("a", 60), ("b", 8))}
    (train_a, test_a), (train_b, test_b) = split_each(datasets, 4, 0)
    assert {*lines(train_a), *lines(train_b)}.isdisjoint({*lines(test_a), *lines(test_b)})
    assert len(test_a) > 4


def test_splitting_a_remote_dataset_downloads_no_shard_and_no_record(tmp_path, cache):
    (tmp_path / "reads").touch()
    local = recorded(tmp_path / "data", [chat(f"Question {n}?") for n in range(50)], shard_bytes=1000)
    assert split(far(local), 0.2, 0)[1].numbers.tolist() == split(local, 0.2, 0)[1].numbers.tolist()
    (index,) = local.manifest.index
    assert (reads(local), {file.stem for file in cache.glob("*.cached")}) == ([], {index.sha256, index.keys.sha256})


@pytest.mark.parametrize("case", json.loads((FOLDER / "golden" / "v2" / "splits.json").read_text()))
def test_the_split_of_a_released_run_is_still_known(case):
    data = open_dataset(FOLDER / "golden" / "v1" / "training" / "data")
    train, test = split(data, case["share"], case["seed"], released=True)
    assert (test.numbers.tolist(), train.fingerprint) == (case["held_out"], case["train_fingerprint"])


def test_the_same_commands_hold_out_the_same_records_for_a_second_tokenizer(tmp_path, run, smollm, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = [chat(f"What is {n % 50} plus {n % 50}?", f"It is {n % 50 * 2}.") for n in range(60)]
    records += [{"text": f"Document {n} goes on and on. " * 20} for n in range(10)]
    Path("raw.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    Path("benchmark.jsonl").write_text('{"prompt": "what is 7 plus 7"}\n{"question": "What is 8 plus 8?"}\n')
    found = []
    for name, tokenizer in (("a", smollm), ("b", real_template("llama3_1"))):
        convert_dataset("raw.jsonl", name, tokenizer=tokenizer, max_length=400, workers=1)
        options = "--decontaminate", "benchmark.jsonl", "--where", "answer != 'It is 0.'"
        assert run("select", name, "--out", f"{name}2", *options)[::2] == (0, "")
        assert run("split", f"{name}2", "--out", f"{name}3", "--test", "30%")[0] == 0
        found.append([set(lines(open_dataset(f"{name}3/{part}"))) for part in ("train", "test")])
    (train, test), other = found
    assert len(open_dataset("a")) < len(open_dataset("b"))
    assert [train, test] == other
    assert set(range(1, 71)) - train - test == {1, 51, 8, 58, 9, 59}
    assert train.isdisjoint(test)


def test_a_local_tokenizer_is_found_from_another_folder(tmp_path, smollm, monkeypatch):
    monkeypatch.chdir(tmp_path)
    smollm.save_pretrained("tokenizer")
    questions = [chat(f"What is the sum of {n} and {n}?") for n in range(2)]
    convert_dataset(questions, "data", tokenizer="tokenizer", records=False, workers=1)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    report = select_dataset("../data", "out", decontaminate=open_dataset("../data")[:1])
    assert report.removed["decontaminate"].samples == 1
