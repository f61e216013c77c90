"""Selecting by the text of records."""

import json
import random

import pytest

from datastream import Sample, open_dataset, wire, write_dataset
from datastream.errors import ConfigError, SampleError
from datastream.select import select_dataset, texts
from tests.recorded import chat, lines, recorded

CALL = {"name": "look_up", "arguments": {"city": "Oslo"}, "id": "1"}
RECORDS = [
    chat("Who are you?", "As an AI, I cannot say.", system="Be brief."),
    chat("As an AI, what is 2+2?", "4'); DROP TABLE samples; --"),
    {"text": "A document about an AI. " * 9},
    ({"messages": [{"role": "assistant", "content": "x", "reasoning_content": "Hmm.", "tool_calls": [CALL]}]}, {}),
    ({"messages": [{"role": "assistant", "content": "Wrong.", "weight": 0}, *chat("No.")["messages"]]}, {}),
    (chat("Hello."), {"metadata": {"line": 99, "sample": {"other": 1}}}),
]


@pytest.fixture
def kept(tmp_path):
    outputs = (tmp_path / f"out{number}" for number in range(99))

    def kept(data, **options):
        select_dataset(data, out := next(outputs), **options)
        return sorted(set(lines(open_dataset(out))))

    return kept


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("answer LIKE '%As an AI%'", [1]),
        ("prompt LIKE '%As an AI%'", [2]),
        ("text LIKE '%an AI%'", [1, 2, 3]),
        ("prompt = 'Be brief.' || chr(10) || 'Who are you?'", [1]),
        ("answer LIKE '%DROP TABLE%'", [2]),
        ("prompt = '' AND answer = text AND answer LIKE 'A doc%'", [3]),
        ("answer LIKE 'Hmm.%look_up%Oslo%'", [4]),
        ("prompt LIKE 'Wrong.%' AND answer = 'Yes.'", [5]),
        ("sample.line = 2 AND file = 'raw.jsonl'", [2]),
        ("line = 99 AND sample.line = 6 AND sample.other = 1", [6]),
        ("length(text) = (SELECT max(length(s.sample.text)) FROM samples s)", [3]),
        ("count(*) OVER (PARTITION BY answer) = 2 AND length(record_id) = 16", [5, 6]),
    ],
)
def test_a_condition_sees_the_text_the_file_and_the_line(tmp_path, monkeypatch, kept, where, expected):
    monkeypatch.setattr(texts, "_TOKENS_AT_ONCE", 150)
    assert kept(recorded(tmp_path / "data", RECORDS, piece_length=60, shard_bytes=900), where=where) == expected


def test_samples_without_records_are_refused_by_what_needs_their_text(tmp_path):
    recorded(tmp_path / "data", RECORDS)
    write_dataset(tmp_path / "data", [Sample([1, 2], 1)], mode="append")
    for options in ({"where": "text != ''"}, {"near_dedup": True}):
        with pytest.raises(ConfigError, match=r"sample 6 has no record.* raw files"):
            select_dataset(tmp_path / "data", tmp_path / "out", **options)
    with pytest.raises(ConfigError, match="only a queue's folder"):
        select_dataset(tmp_path / "data", tmp_path / "out", where="fate = 'trained'")
    assert not (tmp_path / "out").exists()


def test_a_queues_folder_has_each_samples_step_fate_and_source(tmp_path):
    with wire.Server(tmp_path / "queue") as server, wire.Client(server.url) as client:
        for n in range(3):
            client.put([Sample([n, k], 1, group_id="q", reward=k, weight_versions=[0]) for k in range(2)])
        client.step(0, batch_size=2, policy_version=0)
        client.step(1, batch_size=2, policy_version=0)
    other = [Sample([9, 9], 1, metadata={"source": "web"})]
    where = "(step = 1 AND fate = 'trained' AND sample.source = 'default') OR source = 'web'"
    select_dataset([tmp_path / "queue", other], tmp_path / "out", where=where)
    assert [sample.tokens[0] for sample in open_dataset(tmp_path / "out")] == [1, 1, 9]


def test_the_pieces_of_a_record_are_kept_or_dropped_together(tmp_path, kept):
    documents = [{"text": text} for text in ("a" * 25, "a" * 20, "a" * 25, "a" * 10 + "b" * 10)]
    data = recorded(tmp_path / "data", documents, piece_length=10)
    assert kept(data, where="length = 10") == [2, 4]
    assert kept(data, dedup=True) == [1, 2, 4]
    assert kept(data, where="line != 1") == [2, 3, 4]
    report = select_dataset([data, data], tmp_path / "drawn", sample=3)
    assert report.written.groups == 3
    assert lines(open_dataset(tmp_path / "drawn")).count(4) in (0, 2, 4)


def test_an_output_holds_only_the_records_that_it_keeps_with_their_weights(tmp_path):
    data = recorded(tmp_path / "data", RECORDS)
    select_dataset(data, tmp_path / "a", where="sample.line < 3", weight="sample.line")
    select_dataset(tmp_path / "a", tmp_path / "b", weight="3")
    out = open_dataset(tmp_path / "b")
    assert [(json.loads(s.record.content), s.record.weight, s.loss_weights[0]) for s in out] == [
        (RECORDS[0], 3, 3),
        (RECORDS[1], 6, 6),
    ]
    assert sum(entry.records.samples for entry in out.manifest.shards) == 2
    with pytest.raises(ConfigError, match=r"NULL for sample 0 \(raw.jsonl, line 1\)"):
        select_dataset(data, tmp_path / "c", weight="line")


def test_dedup_keeps_an_answer_for_each_of_its_rewards_and_advantages(tmp_path):
    signals = [{"reward": 0}, {"reward": 1}, {"advantages": [1]}, {"advantages": [-1]}]
    samples = [Sample([1, 2], 1, **signal) for signal in signals]
    select_dataset(samples + samples, tmp_path / "out", dedup=True)
    assert open_dataset(tmp_path / "out") == samples


def words(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefgh", k=4)) for _ in range(count)]


def similarity(one, other):
    one, other = ({tuple(text[n : n + 3]) for n in range(len(text))} for text in (one, other))
    return len(one & other) / len(one | other)


@pytest.mark.parametrize("threshold", [0.6, 0.8])
def test_near_dedup_drops_what_a_comparison_of_all_pairs_finds(tmp_path, monkeypatch, kept, threshold):
    monkeypatch.setattr(texts, "_TOKENS_AT_ONCE", 3000)
    rng, contents = random.Random(0), [words(seed, 100) for seed in range(40)]
    for original in contents[:40]:
        edits = rng.sample(range(100), rng.choice([0, 1, 2, 4, 12, 30]))
        contents.append([f"new{rng.random()}"[-6:] if n in edits else word for n, word in enumerate(original)])
    system = " ".join(words("system", 900))
    records = [chat(" ".join(text[:30]), " ".join(text[30:]).upper(), system) for text in contents]
    left = kept(recorded(tmp_path / "data", records, piece_length=2000), near_dedup=threshold)
    closest = [max((similarity(text, other) for other in contents[:n]), default=0) for n, text in enumerate(contents)]
    assert {n + 1 for n, value in enumerate(closest) if value < threshold - 0.07} <= set(left)
    copies = {n + 1 for n, value in enumerate(closest) if value > threshold + 0.07}
    assert len(copies) > 10
    assert copies.isdisjoint(left)


def test_near_dedup_compares_whole_groups_with_their_rewards(tmp_path, kept):
    question, good, bad = (" ".join(words(seed, 60)) for seed in range(3))

    def pair(name, chosen, rejected):
        return [(chat(question, text), {"group_id": name, "reward": n}) for n, text in enumerate([rejected, chosen])]

    records = [*pair("a", good, bad), *pair("b", bad, good), *pair("c", good + " more", bad)]
    records += [{"text": "?!"}, {"text": "..."}, {"text": "?!"}, {"text": "one"}, {"text": "two"}]
    assert kept(recorded(tmp_path / "data", records), near_dedup=True) == [1, 2, 3, 4, 7, 8, 10, 11]


def test_the_command_takes_near_dedup_with_and_without_a_similarity(tmp_path, run):
    text = words(0, 40)
    recorded(tmp_path / "data", [{"text": " ".join(own)} for own in (text, [*text, "more"], [*text, *words(1, 14)])])
    for name, value, left in (("a", [], [1, 3]), ("b", ["0.55"], [1]), ("c", ["1"], [1, 2, 3])):
        assert run("select", "--near-dedup", *value, tmp_path / "data", "--out", tmp_path / name)[0] == 0
        assert lines(open_dataset(tmp_path / name)) == left
    assert "from 0.5 to 1" in run("select", tmp_path / "data", "--out", tmp_path / "d", "--near-dedup", "80")[2]


def test_a_short_test_prompt_is_matched_whole(tmp_path, kept):
    test = recorded(tmp_path / "test", [chat("What is the capital of France?"), chat("Hi there"), chat("?", "No.")])
    train = [
        chat("what is the capital of france"),
        chat("Quick: What is the capital of France? Thanks."),
        chat("What is the capital of Spain?", "The capital of France is another."),
        chat("Hi there!"),
        chat("Hi there, how are you?"),
    ]
    data = recorded(tmp_path / "data", train)
    write_dataset(url := f"memory://{tmp_path.name}/test.v2", test)
    assert kept(data, decontaminate=test) == kept(data, decontaminate=url) == [3, 5]
    assert select_dataset(data, tmp_path / "counted", decontaminate=test).short_prompts == 1


def test_records_that_are_copied_in_parts_stay_with_their_samples(tmp_path, monkeypatch):
    monkeypatch.setattr("datastream.sample.source_records._RECORDS_AT_ONCE", 2)
    data = recorded(tmp_path / "data", RECORDS)
    select_dataset(data, tmp_path / "out", where="sample.line != 2")
    expected = [record for record in data.records(range(len(data))) if record.line != 2]
    copy = open_dataset(tmp_path / "out")
    assert copy.records(range(len(copy))) == expected


def test_a_failure_to_pack_the_records_stops_the_write(tmp_path, monkeypatch):
    monkeypatch.setattr("datastream.store.record_files.MAX_BLOCK_BYTES", 10)
    with pytest.raises(SampleError, match="a record takes"):
        recorded(tmp_path / "data", RECORDS)
    assert not (tmp_path / "data").exists()
