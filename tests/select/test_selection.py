import dataclasses
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datastream import AdapterRef, DataStream, Mixture, Sample, Samples, open_dataset, write_dataset
from datastream.errors import AlreadyExistsError, ConfigError, DatastreamWarning, FormatError, StorageError
from datastream.sample.origin import Origin
from datastream.select import select_dataset, split_dataset, splitting
from tests.oracle import target_positions
from tests.store.test_remote import far
from tests.strategies import USER_CHANNELS, any_sample, bits, random_samples

ORIGIN = Origin("one", "a" * 64, "b" * 64)
writes = st.lists(st.tuples(st.integers(0, 2**32), st.integers(2, 12)), min_size=1, max_size=3)


def stored(folder, parts):
    """A dataset of several writes that use the same ids, and for each sample a name of its group."""
    groups = []
    for write, (seed, count) in enumerate(parts):
        samples = random_samples(seed, count, rollouts=True)
        numbered = enumerate(samples, len(groups))  # no two are copies, which a split would keep together
        samples = [dataclasses.replace(s, tokens=[n, *s.tokens[1:]], metadata={"n": n}) for n, s in numbered]
        groups += [(write, s.group_id or s.metadata["n"]) for s in samples]
        options = {"channels": USER_CHANNELS, "mode": "append", "origin": ORIGIN, "shard_bytes": 2000}
        dataset = write_dataset(folder / "data", samples, **options)
    return dataset, groups


def numbers(dataset):
    return [sample.metadata["n"] for sample in dataset]


def assert_are_whole_groups(part, dataset, groups):
    part.verify()
    assert list(map(bits, part)) == [bits(dataset[n]) for n in sorted(numbers(part))]
    own = [groups[n] for n in numbers(part)]
    assert part.sample_index.group.tolist() == list(map(own.index, own))
    assert numbers(part) == [n for n, group in enumerate(groups) if group in own]
    assert (part.origin, part.channels) == (ORIGIN, dataset.channels)
    return len(set(own))


@settings(max_examples=25)
@given(writes, st.integers(1, 99), st.integers(0, 5))
def test_a_split_is_a_partition_of_whole_groups(tmp_path_factory, parts, percent, seed):
    folder = tmp_path_factory.mktemp("split")
    dataset, groups = stored(folder, parts)
    count = -(-percent * len(set(groups)) // 100)
    if count == len(set(groups)):
        with pytest.raises(ConfigError, match="leaves none to train on"):
            split_dataset(dataset, folder / "out", test=percent / 100, seed=seed)
        return
    train, test = split_dataset(dataset, folder / "out", test=percent / 100, seed=seed)
    assert sorted(numbers(train) + numbers(test)) == list(range(len(dataset)))
    assert assert_are_whole_groups(test, dataset, groups) == count
    assert_are_whole_groups(train, dataset, groups)


@settings(max_examples=25)
@given(writes, st.integers(4, 12))
def test_where_keeps_the_groups_that_a_loop_keeps_and_changes_no_sample(tmp_path_factory, parts, limit):
    folder = tmp_path_factory.mktemp("where")
    dataset, groups = stored(folder, parts)
    gone = {g for g, s in zip(groups, dataset, strict=True) if len(s.tokens) > limit or len(target_positions(s)) == 3}
    where = f"length <= {limit} AND targets != 3"
    if gone == set(groups):
        with pytest.raises(ConfigError, match=f"where removed {len(dataset)}"):
            select_dataset(dataset, folder / "out", where=where)
        assert not (folder / "out").exists()
        return
    report, out = select_dataset(dataset, folder / "out", where=where), open_dataset(folder / "out")
    assert numbers(out) == [n for n, group in enumerate(groups) if group not in gone]
    assert assert_are_whole_groups(out, dataset, groups) == report.written.groups
    assert (report.removed["where"].groups, report.removed["where"].samples) == (len(gone), len(dataset) - len(out))
    assert (report.read.tokens, report.written.tokens) == (dataset.manifest.tokens, out.manifest.tokens)


@settings(max_examples=20)
@given(st.lists(any_sample(), min_size=1, max_size=5))
def test_any_value_of_any_field_is_kept_bit_for_bit(tmp_path_factory, samples):
    out = tmp_path_factory.mktemp("out")
    select_dataset(Samples(samples, USER_CHANNELS), out, where="length > 0", sample=1.0, weight="1")
    assert list(map(bits, open_dataset(out))) == list(map(bits, Samples(samples, USER_CHANNELS)))


@settings(max_examples=15)
@given(writes)
def test_weight_scales_the_loss_weights_and_nothing_else(tmp_path_factory, parts):
    folder = tmp_path_factory.mktemp("weight")
    dataset, _ = stored(folder, parts)
    select_dataset(dataset, folder / "out", weight="(n % 4) / 2")
    open_dataset(folder / "out").verify()
    for n, (before, after) in enumerate(zip(dataset, open_dataset(folder / "out"), strict=True)):
        weights = np.ones(before.response_length) if before.loss_weights is None else before.loss_weights
        assert after == (before if n % 4 == 2 else dataclasses.replace(before, loss_weights=weights * (n % 4) / 2))


FACTS = [
    Sample([1, 2], 1, reward=1.0, metadata={"source": "web", "score": 3, "tags": ["a"], "who": {"age": 7}, "x": 1}),
    Sample([1, 2, 3], 2, reward=0.0, status="truncated", metadata={"source": "book", "score": -0.5, "x": "one"}),
    Sample([1, 2, 3, 4], 4, reward={"right": 1.0, "style": 0.25}, metadata={"Source": "web", 'a "b".c': 2**64 - 1}),
    Sample([5], 0, adapter=AdapterRef("math"), weight_versions=[3, 4], metadata=["no", "keys"]),
    Sample([6], 0, metadata={"length": 9, "ok": True, "never": None}),
]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("metadata.source = 'web'", [0]),
        ("source LIKE '%o%'", [1]),
        ("metadata.Source = 'web' OR metadata.source = 'book'", [1, 2]),
        ("metadata->>'source' = 'book' OR score > 2", [0, 1]),
        ("score < 0", [1]),
        ("who.age - 8 < 0 AND metadata.who.age = 7", [0]),
        ("list_contains(tags, 'a')", [0]),
        ("x = 'one'", [1]),
        ('metadata."a ""b"".c" = 18446744073709551615', [2]),
        ("metadata.length = 9 AND LENGTH = 1 AND ok AND never IS NULL", [4]),
        ("reward > 0.5", [0]),
        ("reward.style = 0.25", [2]),
        ("status == 'truncated'", [1]),
        ("targets = 3", [2]),
        ("adapter.name = 'math' AND list_min(weight_versions) = 3", [3]),
        ("length > (SELECT avg(length) FROM samples)", [1, 2]),
        ("row_number() OVER (ORDER BY length DESC) = 1", [2]),
        ("sample_number = 3 OR group_number = 4 -- a comment", [3, 4]),
    ],
)
def test_a_condition_sees_the_facts_and_typed_metadata(tmp_path, where, kept):
    select_dataset(FACTS, tmp_path / "out", where=where)
    assert open_dataset(tmp_path / "out") == [FACTS[n] for n in kept]


@pytest.mark.parametrize(
    ("option", "text", "cause"),
    [
        ("where", "lenght > 3", "lenght"),
        ("where", "metadata.sorce = 'web'", "sorce"),
        ("where", 'status = "completed"', "single quotes"),
        ("where", "length >", "syntax error"),
        ("where", "", "fails"),
        ("where", "length", "not true or false"),
        ("where", "true FROM samples", "single expression"),
        ("where", "true; SELECT 1", "single expression"),
        ("where", "true, false", "single expression"),
        ("where", "unnest([true, false])", "one value for each sample"),
        ("where", "x > 0", "VARCHAR"),
        ("where", "(SELECT count(*) FROM read_text('FILE')) > 0", "disabled"),
        ("weight", "status", "not a number"),
    ],
)
def test_a_bad_expression_names_its_cause_and_the_columns(tmp_path, option, text, cause):
    (tmp_path / "file").write_text("text")
    with pytest.raises(ConfigError, match=cause) as error:
        select_dataset(FACTS, tmp_path / "out", **{option: text.replace("FILE", str(tmp_path / "file"))})
    assert all(name in str(error.value) for name in ("length, targets", "metadata.source", "reward.style"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("weight", "cause"), [("reward", "NULL for sample 2"), ("1e39", "too large for float32")])
def test_a_weight_must_be_a_number_for_every_sample(tmp_path, weight, cause):
    with pytest.raises(ConfigError, match=cause):
        select_dataset(FACTS, tmp_path / "out", weight=weight)
    assert not (tmp_path / "out").exists()


def test_dedup_keeps_the_first_of_equal_conversations_and_groups(tmp_path):
    def pair(name, *answers):
        return [Sample([1, token], 1, reward=reward, group_id=name) for token, reward in answers]

    def turns(name, *tokens):
        return [Sample([1, token], 1, rollout_id=name) for token in tokens]

    kept = [
        Sample([1, 2, 3], 2),
        Sample([1, 2, 3], 1),
        Sample([1, 2, 3], 2, adapter=AdapterRef("math")),
        *pair("a", (2, 1), (3, 0)),
        *pair("the other is better", (2, 0), (3, 1)),
        *pair("equal answers", (4, 1), (4, 1)),
        Sample([1, 4], 1),
        *turns("r", 5, 6),
        *turns("backwards", 6, 5),
    ]
    repeated = [
        Sample([1, 2, 3], 3, loss_mask=[0, 1, 1], loss_weights=[1, 2, 3], metadata="other"),
        *pair("a", (3, 0), (2, 1)),
        *turns("s", 5, 6),
    ]
    report = select_dataset([Samples(kept), Samples(repeated)], tmp_path / "out", dedup=True)
    assert open_dataset(tmp_path / "out") == kept
    assert (report.removed["dedup"].samples, report.removed["dedup"].groups) == (5, 3)


@pytest.mark.parametrize(("amount", "count"), [(7, 7), ("7", 7), (0.07, 7), ("7%", 7), (".071", 8), (1, 1), (1.0, 100)])
def test_a_sample_is_a_seeded_count_or_share_of_groups(tmp_path, amount, count):
    samples = [Sample([n], 0, group_id=str(n % 100)) for n in range(300)]
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        assert select_dataset(samples, tmp_path / name, sample=amount, seed=seed).written.samples == 3 * count
    a, b, c = (open_dataset(tmp_path / name) for name in "abc")
    assert a == b
    assert (a == c) == (count == 100)


@pytest.mark.parametrize("amount", [0, -1, 1.5, "0,5", "10k", "150%", math.nan, True, 6, "1,000"])
def test_an_amount_that_cannot_be_drawn_is_refused(tmp_path, amount):
    with pytest.raises(ConfigError, match=r"must be a count|but there are only 5"):
        select_dataset(FACTS, tmp_path / "out", sample=amount)


@pytest.mark.parametrize(("appends", "same_ids"), [(20, False), (1500, True)])
@pytest.mark.slow
def test_select_compacts_a_dataset_of_many_appends(tmp_path, appends, same_ids):
    # The files that so many appends leave, but written at once, which takes seconds instead of minutes.
    parts = [[Sample([n, k], 1, group_id="q" if same_ids else f"q{n}") for k in range(2)] for n in range(appends)]
    batches = Samples([sample for part in parts for sample in part]).table.to_batches()
    dataset = write_dataset(
        tmp_path / "data", Mixture([Samples.from_checked(batches, (), np.arange(2 * appends) // 2)])
    )
    assert len(dataset.manifest.files) == 3 * appends
    report, out = select_dataset(tmp_path / "data", tmp_path / "out"), open_dataset(tmp_path / "out")
    out.verify()
    assert len(out.manifest.files) == 3
    assert all(map(np.array_equal, out.sample_index, dataset.sample_index))
    assert report.renamed == 2 * (appends - 1) * same_ids
    assert [dataclasses.replace(s, group_id=s.group_id.partition("#")[0]) for s in out] == list(dataset)


def test_nothing_is_overwritten_or_mixed(tmp_path):
    one = write_dataset(tmp_path / "one", FACTS, origin=ORIGIN)
    write_dataset(tmp_path / "two", FACTS, origin=Origin("two", "c" * 64))
    write_dataset(tmp_path / "split" / "train", FACTS)
    (tmp_path / "link").symlink_to(tmp_path / "one")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(ConfigError, match=r"two holds tokens of two, but .*one holds tokens of one"):
        select_dataset([one, tmp_path / "two"], tmp_path / "out")
    for call in (
        lambda: select_dataset(one, tmp_path / "link"),
        lambda: select_dataset(one, tmp_path / "two", decontaminate=tmp_path / "two"),
        lambda: split_dataset(one, tmp_path / "one", test=1),
        lambda: split_dataset(tmp_path / "split" / "train", tmp_path / "split", test=1),
    ):
        with pytest.raises(ConfigError, match="both an input and the output"):
            call()
    with pytest.raises(AlreadyExistsError):
        select_dataset(one, tmp_path / "two")
    with pytest.raises(AlreadyExistsError):
        split_dataset(one, tmp_path / "split", test=1)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_joining_two_templates_is_refused_unless_asked_for(tmp_path, run):
    parts = [write_dataset(tmp_path / t, FACTS, origin=Origin("one", "a" * 64, t * 64)).location for t in "bc"]
    status, _, error = run("select", *parts, "--out", tmp_path / "out")
    assert (status, "--mixed-templates" in error, (tmp_path / "out").exists()) == (1, True, False)
    assert run("select", *parts, "--out", tmp_path / "out", "--mixed-templates")[0] == 0
    assert open_dataset(tmp_path / "out") == FACTS * 2


def test_damage_is_not_copied_and_a_failed_split_can_be_repeated(tmp_path, monkeypatch):
    dataset = write_dataset(tmp_path / "data", [Sample([77777, n], 1) for n in range(4)])
    write = splitting.write_compact

    def failing(path, *arguments):
        if path.endswith("train"):
            raise StorageError("the disk is full.")
        return write(path, *arguments)

    monkeypatch.setattr(splitting, "write_compact", failing)
    with pytest.raises(StorageError):
        split_dataset(dataset, tmp_path / "out", test=1)
    monkeypatch.setattr(splitting, "write_compact", write)
    assert list(map(len, split_dataset(dataset, tmp_path / "out", test=1))) == [3, 1]
    shard = tmp_path / "data" / dataset.manifest.shards[0].name
    shard.write_bytes(shard.read_bytes().replace(np.int32(77777).tobytes(), np.int32(77778).tobytes()))
    with pytest.raises(FormatError, match="checksum"):
        select_dataset(tmp_path / "data", tmp_path / "copy")


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_view_of_a_split_streams_as_its_copy_does(tmp_path, is_remote):
    dataset, _ = stored(tmp_path, [(1, 12), (2, 12)])
    copies = split_dataset(dataset, tmp_path / "out", test=0.3)
    views = splitting.split(far(dataset) if is_remote else dataset, 0.3, 0)
    for data in zip([*views, Mixture(views, [1, 2])], [*copies, Mixture(copies, [1, 2])], strict=True):
        for ours, theirs in zip(*(DataStream(one, 3, layout="packed") for one in data), strict=True):
            assert ours.samples == theirs.samples
            assert all(ours[key].equal(theirs[key]) for key in theirs)


def test_the_commands_report_what_they_did(tmp_path, run):
    write_dataset(tmp_path / "data", FACTS + FACTS)
    options = "--where", "reward >= 0 OR false", "--where", "length > 2", "--dedup"
    status, out, err = run("select", tmp_path / "data", "--out", tmp_path / "a", *options)
    assert (status, "--where removed 8 samples" in out, "--dedup removed 1 samples" in out) == (0, True, True)
    assert "2 samples were removed because --where is NULL" in err
    report = json.loads(run("select", tmp_path / "data", "--out", tmp_path / "b", "--sample", "50%", "--json")[1])
    assert report["written"]["samples"] == report["removed"]["sample"]["samples"] == 5
    assert run("split", tmp_path / "data", "--out", tmp_path / "c", "--test", "2")[0] == 0
    assert [len(open_dataset(tmp_path / "c" / name)) for name in ("train", "test")] == [6, 4]  # with their copies


def test_a_name_is_found_in_any_letter_case_unless_that_is_ambiguous(tmp_path):
    samples = [Sample([1, n], 1, reward={"Style": n}, metadata={"source": n, "ab": n, "AB": 1 - n}) for n in range(2)]
    for number, where in enumerate(["Source = 1", "metadata.SOURCE = 1", "reward.style = 1", "ab = 1 AND AB = 0"]):
        select_dataset(samples, tmp_path / str(number), where=where)
        assert open_dataset(tmp_path / str(number)) == samples[1:]
    with pytest.raises(ConfigError, match='"Ab" not found'):
        select_dataset(samples, tmp_path / "out", where="Ab = 1")


def test_a_negative_weight_gets_a_warning_and_an_existing_output_gets_advice_that_applies(tmp_path):
    samples = [Sample([1, n], 1) for n in range(3)]
    with pytest.warns(DatastreamWarning, match="negative for 1 samples, such as sample 2"):
        select_dataset(samples, tmp_path / "test", weight="1 - sample_number")
    with pytest.raises(AlreadyExistsError, match="Delete it, or choose another folder"):
        select_dataset(samples, tmp_path / "test")
    with pytest.raises(AlreadyExistsError, match="Delete it, or choose another folder"):
        split_dataset(samples, tmp_path, test=1)
