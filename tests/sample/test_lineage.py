"""Facts travel with the samples."""

import dataclasses
import hashlib
import json
import pickle

import datasets
import pytest

from datastream import Channel, DataStream, Mixture, Sample, Samples, open_dataset, write_dataset
from datastream.errors import ConfigError, FormatError
from datastream.sample.origin import NO_TEMPLATE, Facts, Origin, Scorer, common_origin
from datastream.select import select_dataset
from tests.recorded import chat, lines, recorded
from tests.store.test_remote import far

QWEN = Origin("qwen", "a" * 64, "b" * 64, template="{{ eos_token }}", eos_token="</s>", template_variables={"x": 1})
FACTS = Facts(QWEN, {"ref_log_probs": (Scorer("base", "c" * 64, 0.6),)})


@pytest.fixture
def data(tmp_path):
    """Two writes that use the same id, with records, an origin and a stored score."""
    for write in range(2):
        records = [(chat(f"Question {write}?", f"Answer {n}."), {"group_id": "q"}) for n in range(2)]
        plain = recorded(tmp_path / "plain", records, mode="append")
    scored = plain[:].with_channel("ref_log_probs", [[-1.0]] * 4)
    scored.origin, scored.scorers = FACTS.origin, FACTS.scorers
    return write_dataset(tmp_path / "data", scored)


def replaced(samples):
    return [dataclasses.replace(sample, reward=1.0) for sample in samples]


HAND_OFFS = {
    "list": lambda data, out: Samples(list(data)),
    "generator": lambda data, out: Samples(sample for sample in data),
    "opened twice": lambda data, out: Samples(open_dataset(data.location)[n] for n in range(4)),
    "slices": lambda data, out: Samples([*data[:1], *data[1:3], data[3]]),
    "pickled samples": lambda data, out: Samples(pickle.loads(pickle.dumps(sample)) for sample in data),
    "pickled Samples": lambda data, out: pickle.loads(pickle.dumps(data[:])),
    "replace": lambda data, out: Samples(replaced(data)),
    "another channel": lambda data, out: data[:].with_channel(Channel("mark", "int8"), [[1]] * 4),
    "mixture": lambda data, out: Samples(list(Mixture([data]))),
    "batch": lambda data, out: DataStream(list(data), 4, shuffle=False)[0].samples,
    "written list": lambda data, out: write_dataset(out, list(data)),
    "written generator": lambda data, out: write_dataset(out, iter(data)),
    "appended": lambda data, out: [write_dataset(out, data[n : n + 2], mode="append") for n in (0, 2)][-1],
    "selected": lambda data, out: select_dataset(data, out, where="true") and open_dataset(out),
}


@pytest.mark.parametrize("name", HAND_OFFS)
def test_scopes_facts_and_records_survive_a_hand_off(data, tmp_path, name):
    result = HAND_OFFS[name](data, tmp_path / "out")
    assert result.sample_index.group.tolist() == [0, 0, 2, 2]
    assert result.facts == FACTS
    assert [(s.origin, s.record_id, s.record) for s in result] == [(QWEN, s.record_id, s.record) for s in data]
    assert json.loads(result[3].record.content) == chat("Question 1?", "Answer 1.")
    assert result.place_of(3) == "raw.jsonl, line 2"


def test_samples_made_by_hand_are_one_scope_and_regroup_makes_one(data):
    by_hand = [Sample([1, 2], 1, group_id="q") for _ in range(2)]
    assert by_hand[0].scope is by_hand[0].origin is by_hand[0].record is None
    joined = Samples([by_hand[0], *data, by_hand[1], *Samples(by_hand)])
    assert joined.sample_index.group.tolist() == [0, 1, 1, 3, 3, 0, 6, 6]
    assert Samples(list(joined.regroup())).sample_index.group.tolist() == [0] * 8
    assert (data.regroup().facts, lines(data.regroup())) == (FACTS, [1, 2, 1, 2])


def test_equality_ignores_what_a_sample_carries(data):
    assert data[0] == dataclasses.replace(data[0], lineage=None)


def test_a_changed_sample_keeps_only_what_still_holds(data):
    sample = data[0]
    other_tokens = dataclasses.replace(sample, tokens=[1, 2])
    assert (other_tokens.record, other_tokens.record_id) == (None, Sample([1, 2], 2).record_id)
    for masked in (dataclasses.replace(sample, loss_mask=[0]), data[:1].with_channel("loss_weights", [[2]])[0]):
        assert (masked.record_id, masked.record.line, masked.record.content) == (sample.record_id, 1, None)
    assert Samples([dataclasses.replace(sample, ref_log_probs=[-2.0])]).facts == Facts(QWEN)
    assert data[:1].with_channel("ref_log_probs", [[-2.0]]).facts == Facts(QWEN)


def test_the_id_of_tokens_is_the_same_by_hand_in_memory_and_stored(tmp_path):
    samples = [Sample([1, n], 1) for n in range(3)]
    expected = [int(sample.record_id, 16) for sample in samples]
    assert len(set(expected)) == 3
    for held in (Samples(samples), write_dataset(tmp_path, samples)):
        assert held.record_ids([0, 1, 2]).tolist() == [int(sample.record_id, 16) for sample in held] == expected


def test_joined_scores_remember_each_model(data, tmp_path):
    other = data[:]
    other.scorers = {"ref_log_probs": (Scorer("base", "c" * 64, 1.0),)}
    for joined in (
        Mixture([data, other]),
        Samples([*data, *other]),
        write_dataset(data.location, other, mode="append"),
    ):
        assert [scorer.temperature for scorer in joined.scorers["ref_log_probs"]] == [0.6, 1.0]


def test_the_facts_survive_work_in_datasets(data, tmp_path):
    edited = data.to_hf().filter(lambda row: len(row["tokens"]) > 1).map(lambda row: {"reward": 1.0}).select([0, 2, 3])
    datasets.concatenate_datasets([edited]).save_to_disk(tmp_path / "saved")
    loaded = datasets.load_from_disk(tmp_path / "saved")
    for result in (write_dataset(tmp_path / "out", loaded), DataStream(loaded, 3, shuffle=False)[0].samples):
        assert (result.facts, result.sample_index.group.tolist()) == (FACTS, [0, 1, 1])


@pytest.mark.parametrize("change", [{"template_sha256": "d" * 64}, {"eos_token": "<end>"}])
def test_another_template_is_refused_on_every_route_unless_asked_for(data, tmp_path, change):
    fields = {name: getattr(QWEN, name) for name in QWEN.__struct_fields__}
    other = write_dataset(tmp_path / "other", [Sample([1, 2], 1)], origin=Origin(**fields | change))
    for join in (
        lambda **options: Mixture([data, other], **options),
        lambda **options: Samples([*data, *other], **options),
        lambda **options: write_dataset(tmp_path / "out", (s for part in (data, other) for s in part), **options),
        lambda **options: write_dataset(data.location, other, mode="append", **options),
    ):
        with pytest.raises(ConfigError, match="--mixed-templates"):
            join()
        joined = join(mixed_templates=True)
        assert (len(joined), joined.origin) == (5, QWEN)


def test_plain_text_joins_any_template_and_only_common_variables_are_kept():
    plain = Origin("qwen", "a" * 64, hashlib.sha256(NO_TEMPLATE.encode()).hexdigest())
    assert common_origin([("a", plain), ("b", QWEN), ("c", Origin("qwen", "a" * 64))]) == QWEN
    joined = common_origin([("older", Origin("qwen", "a" * 64, "b" * 64)), ("newer", QWEN)])
    assert (joined.template, joined.template_variables) == (QWEN.template, {})


def test_training_never_reads_or_downloads_the_records(data, tmp_path, cache):
    (tmp_path / "reads").touch()
    for batch in DataStream(far(data), 2):
        assert all(sample.record_id for sample in pickle.loads(pickle.dumps(batch.samples)))
    assert {file.stem for file in cache.glob("*.cached")}.isdisjoint(s.records.sha256 for s in data.manifest.shards)
    assert lines(far(data)) == [1, 2, 1, 2]
    for file in (tmp_path / "data").glob("records-*"):
        file.unlink()
    assert [len(batch.samples) for batch in DataStream(data.location, 2)] == [2, 2]
    with pytest.raises(FormatError, match=r"records-.* is missing"):
        open_dataset(data.location).verify()


def test_a_long_document_is_stored_once_for_all_its_pieces(tmp_path):
    text = "".join(f"{hash((n, n)) % 10**9:x} " for n in range(100_000))
    data = recorded(tmp_path, [{"text": "First."}, {"text": text}, {"text": "Last."}], piece_length=2000)
    assert data.manifest.shards[0].records.bytes < len(text)
    assert [json.loads(data[n].record.content)["text"] for n in (0, 300, -1)] == ["First.", text, "Last."]
