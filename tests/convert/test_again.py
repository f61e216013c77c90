"""A dataset keeps its records, so it can be converted again, and its exports keep what is known of it."""

import json
import random
from dataclasses import replace

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from datastream import Samples, open_dataset, write_dataset
from datastream.convert import convert_dataset, export_dataset, show_text
from datastream.convert.prompts import read_prompts
from datastream.errors import ConfigError, ConvertError
from datastream.sample.origin import Facts, Origin, Scorer
from datastream.select import select_dataset
from tests.convert.helpers import IGNORE_COUNTS, TEMPLATES, chat, quiet, real_template, write_lines
from tests.images import drawn, tiny_processor
from tests.strategies import USER_CHANNELS, random_samples

pytestmark = IGNORE_COUNTS

Q, A = chat(("user", "Q"), ("assistant", "A"))
TOOLS = [{"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}]


def convert(inputs, out, **options):
    quiet(convert_dataset, inputs, out, workers=1, **options)
    return open_dataset(out)


def random_record(rng, number, images):
    def text():
        return " ".join(rng.choices(["é", "中", "a", "<|im_end|>", '"so"', "1\n2"], k=rng.randint(1, 4)))

    def answer():
        parts = [{"type": "text", "text": text(), "weight": weight} for weight in (0, 0.1, 2)]
        more = rng.choice([{}, {"weight": 0.3}, {"reasoning_content": text()}, {"content": parts}])
        return {"role": "assistant", "content": text()} | more

    def question():
        shown = [{"type": "image", "image": drawn(rng.randrange(3))} for _ in range(rng.randrange(3) if images else 0)]
        return {"role": "user", "content": [*shown, {"type": "text", "text": text()}]}

    call = {"role": "assistant", "tool_calls": [{"id": "call00001", "name": "add", "arguments": {"a": [1.0, text()]}}]}
    turns = [message for _ in range(rng.randrange(3)) for message in (question(), answer())]
    turns += [question(), call, {"role": "tool", "content": text()}] if rng.random() < 0.3 else [question()]
    shapes = [
        {"messages": [*turns, answer()], "tools": TOOLS},
        {"messages": [*turns, answer()], "status": "truncated", "weight": 3},
        {"prompt": turns, "chosen": [answer()], "rejected": [answer()]},
        {"prompt": turns, "completion": [answer()], "label": False},
        {"prompt": turns, "completions": [[answer()], text()], "rewards": [0.5, {"a": 1}], "rollout_id": f"r{number}"},
        {"messages": [*turns, answer()], "group_id": f"g{number}", "reward": 0.25},
        {"prompt": f"\n\nHuman: {text()}\n\nAssistant:", "completion": f" {text()}"},
        {"text": text() * 300, "weight": 0.5},
    ]
    return rng.choice(shapes) | {"n": number}


@pytest.fixture(scope="module", params=["text", "images"])
def two(request):
    """Two ways to convert. Only one of each pair makes several samples of a conversation."""
    if request.param == "text":
        return [{"tokenizer": real_template(name)} for name in ("qwen3_5_think", "qwen3_training")]
    templates = [(TEMPLATES / f"{name}.jinja").read_text() for name in ("qwen3", "qwen3_training")]
    families = ("llava", "qwen3_vl")
    return [{"tokenizer": tiny_processor(f), "chat_template": t} for f, t in zip(families, templates, strict=True)]


@pytest.mark.parametrize("seed", range(4))
def test_converting_selecting_and_converting_again_equals_converting_the_kept_records(two, tmp_path, seed):
    rng = random.Random(seed)
    first, second = two if seed % 2 else two[::-1]
    has_images = hasattr(first["tokenizer"], "image_processor")
    records = [random_record(rng, number, has_images) for number in range(30)]
    reading, limit = {"preference": "both", "metadata": ["n"]}, {"max_length": 400, "overlong": "truncate"}
    convert(records, tmp_path / "a", **first, **reading, **({} if has_images else limit))
    kept, weight = rng.sample(range(30), 20), "n % 3 * 0.7"
    select_dataset([tmp_path / "a"], tmp_path / "chosen", where=f"n IN {tuple(kept)}", weight=weight)
    again = convert(tmp_path / "chosen", tmp_path / "b", **second)

    convert([record for record in records if record["n"] in kept], tmp_path / "direct", **second, **reading)
    select_dataset([tmp_path / "direct"], tmp_path / "weighted", weight=weight)
    expected = open_dataset(tmp_path / "weighted")
    assert list(again) == list(expected)
    assert (again.origin, again.image_processor) == (expected.origin, expected.image_processor)
    assert [sample.record_id for sample in again] == [sample.record_id for sample in expected]
    assert [sample.record.line for sample in again] == [sample.metadata["n"] for sample in again]

    export_dataset(again, tmp_path / "text.jsonl", records=True)
    assert list(convert(tmp_path / "text.jsonl", tmp_path / "back", **second)) == list(again)


def test_a_record_keeps_only_what_was_used_and_a_place_that_is_not_absolute(qwen, tmp_path):
    (tmp_path / "in" / "b").mkdir(parents=True)
    write_lines(tmp_path / "in" / "a.jsonl", [{"prompt": "Q", "chosen": "A", "rejected": "B", "secret": "s"}])
    (tmp_path / "in" / "b" / "c.csv").write_text('question,answer,weight\n"R\nS",A,1\nQ,A,2\n')
    data = convert(tmp_path / "in", tmp_path / "data", tokenizer=qwen)
    assert json.loads(data[0].record.content) == {"messages": [Q, A]}
    assert [data.place_of(n) for n in range(3)] == ["a.jsonl, line 1", "b/c.csv, line 2", "b/c.csv, line 4"]
    assert data[0].record_id == data[2].record_id != data[1].record_id
    assert "from b/c.csv, line 4" in show_text(data, 2, tokenizer=qwen).plain
    with pytest.raises(ConvertError, match=r"sample 0 \(a.jsonl, line 1\): the sample has \d+ tokens"):
        convert(data.location, tmp_path / "short", max_length=5)
    copy = convert(data.location, tmp_path / "copy")
    assert copy.records(range(3)) == data.records(range(3))

    for name, inputs in (("bare", tmp_path / "in"), ("stripped", data.location)):
        bare = convert(inputs, tmp_path / name, tokenizer=qwen, records=False)
        assert (bare == data, bare.has_records, bare[2].record_id) == (True, False, data[2].record_id)


def test_what_cannot_be_made_again_is_refused(qwen, qwen3, run, tmp_path):
    records = [{"messages": [Q, A | {"reasoning": "Hm."}] * 2}, {"messages": [Q, A]}]
    data, out = convert(records, tmp_path / "data", tokenizer=qwen3), tmp_path / "out"
    bare = convert(records, tmp_path / "bare", tokenizer=qwen3, records=False)
    with pytest.raises(ConfigError, match=r"has no records.*Start from the raw files"):
        convert(bare.location, out, tokenizer=qwen)
    with pytest.raises(ConvertError, match=r"data, sample 0 \(record 0\): the chat template drops reasoning"):
        convert(data.location, out, tokenizer=qwen)
    other = real_template("qwen3_training")
    with pytest.raises(ConvertError, match="not all there, or not in their order"):
        convert(data[1:], out, tokenizer=other)
    remasked = data[:].with_channel("loss_mask", [np.ones(sample.response_length) for sample in data])
    with pytest.raises(ConfigError, match="Start from the raw files"):
        convert(remasked, out, tokenizer=other)
    scored = data[:].with_channel("ref_log_probs", [np.zeros(sample.response_length) for sample in data])
    with pytest.raises(ConfigError, match="would lose ref_log_probs"):
        convert(scored, out, tokenizer=other)
    assert not out.exists()
    other.save_pretrained(tmp_path / "model")
    write_dataset(tmp_path / "scored", scored)
    flags = ["--tokenizer", tmp_path / "model", "--out", out, "--may-lose", "ref_log_probs"]
    assert run("convert", tmp_path / "scored", *flags)[0] == 0
    assert open_dataset(out) == convert(records, tmp_path / "direct", tokenizer=other)


def test_groups_stay_as_they_are_through_appends_and_shuffles(qwen, qwen3, tmp_path):
    records = [{"prompt": "Q", "chosen": "A", "rejected": "B"}, *[{"messages": [Q, A], "group_id": "q"}] * 2]
    for mode in ("create", "append"):
        data = convert(records, tmp_path / "data", tokenizer=qwen, preference="both", mode=mode)
    for name, samples in (("whole", data), ("shuffled", data.take([0, 4, 2, 1, 6, 5, 3, 7]))):
        again = convert(samples, tmp_path / name, tokenizer=qwen3)
        assert again.sample_index.group.tolist() == samples.sample_index.group.tolist()


def test_the_variables_of_a_template_carry_over_unless_they_are_given(qwen3, tmp_path):
    records, off = [{"messages": [Q, A]}], {"template_variables": {"enable_thinking": False}}
    data, other = convert(records, tmp_path / "data", tokenizer=qwen3, **off), real_template("qwen3_5_think")
    for name, options in (("kept", {}), ("given", {"template_variables": {"enable_thinking": True}})):
        direct = convert(records, tmp_path / f"direct-{name}", tokenizer=other, **(options or off))
        again = convert(data.location, tmp_path / name, tokenizer=other, **options)
        assert (again == direct, again.origin) == (True, direct.origin)


def test_an_append_with_another_template_is_refused_unless_it_is_asked_for(qwen, tmp_path):
    records, template = [{"messages": [Q, A]}], {"chat_template": "Hi " + qwen.chat_template}
    first = convert(records, tmp_path / "data", tokenizer=qwen, **template)
    with pytest.raises(ConfigError, match=r"another chat template.*--mixed-templates"):
        convert(records, first.location, tokenizer=qwen, mode="append")
    assert len(convert([{"text": "T"}], first.location, tokenizer=qwen, mode="append")) == 2
    mixed = convert(records, first.location, tokenizer=qwen, mode="append", mixed_templates=True)
    assert (len(mixed), mixed.origin) == (3, first.origin)


def test_a_local_tokenizer_is_found_from_any_folder(qwen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    qwen.save_pretrained("model")
    data = convert([{"messages": [Q, A]}], tmp_path / "data", tokenizer="model")
    monkeypatch.chdir(tmp_path / "data")
    assert "A<|im_end|>" in show_text(data).plain


def with_polars(source, target):
    pytest.importorskip("polars").read_parquet(source)[1:].write_parquet(target)


EDITS = {
    "pandas.parquet": lambda source, target: pd.read_parquet(source)[1:].to_parquet(target, index=False),
    "polars.parquet": with_polars,
    "duckdb.parquet": lambda source, target: duckdb.read_parquet(str(source)).limit(99, 1).write_parquet(str(target)),
    "pyarrow.parquet": lambda source, target: pq.write_table(pq.read_table(source)[1:], target),
    "lines.jsonl": lambda source, target: target.write_text(source.read_text().partition("\n")[2]),
}
FACTS = Facts(
    Origin("org/model", "a" * 64, "b" * 64, "2026-01-01", "{{ x }}", template_variables={"enable_thinking": False}),
    {"ref_log_probs": (Scorer("org/judge", "c", 0.6),)},
)


@pytest.mark.parametrize("name", EDITS)
def test_an_export_that_lost_a_row_in_another_tool_keeps_all_that_is_known_of_it(tmp_path, name):
    plain = Samples(random_samples(0, 30, rollouts=True), USER_CHANNELS)
    data = write_dataset(tmp_path / "data", Samples.from_checked(plain.table.to_batches(), plain.channels, facts=FACTS))
    for copy in "ab":
        export_dataset(data, tmp_path / f"{copy}-whole-{name}")
        EDITS[name](tmp_path / f"{copy}-whole-{name}", tmp_path / f"{copy}-{name}")
    back = convert(tmp_path / f"a-{name}", tmp_path / "back")
    assert (list(back), back.facts) == (list(data[1:]), FACTS)
    assert back.record_ids(range(29)).tolist() == data.record_ids(range(1, 30)).tolist()
    both = convert([tmp_path / f"{copy}-{name}" for copy in "ab"], tmp_path / "both")
    assert both.sample_index.group[29:].tolist() == (back.sample_index.group + 29).tolist()


def test_exports_that_another_tool_joined_keep_their_scopes_and_images(tmp_path):
    record = {"prompt": "<image>Q", "chosen": "A", "rejected": "B", "images": [drawn(1)]}
    data = convert([record], tmp_path / "data", tokenizer=tiny_processor("qwen3_vl"), preference="both")
    files = [export_dataset(data, tmp_path / f"{name}.parquet")[0] for name in "ab"]
    joined = {"arrow": pa.concat_tables(map(pq.read_table, files)), "pandas": pd.concat(map(pd.read_parquet, files))}
    for name, table in joined.items():
        back = convert(table, tmp_path / name)
        assert (back.sample_index.group.tolist(), back.facts) == ([0, 0, 2, 2], data.facts)
        assert [replace(sample, group_id=None, rollout_id=None) for sample in back[2:]] == [
            replace(sample, group_id=None, rollout_id=None) for sample in data
        ]


def test_the_facts_come_back_from_datasets(qwen, tmp_path):
    data = convert([{"messages": [Q, A], "group_id": "q"}] * 2, tmp_path / "data", tokenizer=qwen)
    assert convert(data.to_hf().select([1]), tmp_path / "back").origin == data.origin


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Q\n\nR\n"),
        ("a.json", '["Q", "R"]'),
        ("a.csv", "question,answer\nQ,A\nR,\n"),
        ("a.jsonl", '{"problem": "Q", "choices": ["a", "b"], "answer": 1}\n{"text": "R", "label": [1]}'),
        ("a.jsonl", json.dumps({"messages": [Q]}) + '\n{"input": "R", "target": ["A", "B"]}'),
        ("a.jsonl", '{"prompt": "Q", "chosen": "A", "rejected": "B"}\n{"turns": ["R"]}'),
    ],
)
def test_prompts_are_read_from_a_raw_file_with_or_without_answers(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert list(read_prompts(tmp_path / name)) == [[("user", "Q")], [("user", "R")]]
