"""Pieces of documents, schedules of shares and lanes, alone and together."""

import json
import warnings
from collections import Counter
from itertools import islice
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datastream import DataStream, DatastreamWarning, Mixture, Parallel, Sample, write_dataset
from datastream.errors import ConfigError, FormatError
from datastream.plan import order as source_order
from datastream.plan import schedule, shuffle
from datastream.plan.mixing import MixedOrder
from tests.conftest import ROOT
from tests.stream.helpers import documents, numbered, order


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Two datasets of many shards and a list. No token is in two places."""
    folder = tmp_path_factory.mktemp("corpora")
    web = write_dataset(folder / "web", documents(40, first=0), shard_bytes=500)
    code = write_dataset(folder / "code", documents(25, first=1000), shard_bytes=500)
    assert min(len(data.manifest.shards) for data in (web, code)) >= 6
    return web, code, documents(5, first=2000)


def pieces(step):
    """Return the tokens of each piece in a step's micro-batches, and check that all but the first are trained."""
    found = []
    for batch in step:
        tokens, labels = batch["input_ids"].flatten().tolist(), batch["labels"].flatten().tolist()
        for start, length in zip(batch.bounds, batch.lengths, strict=False):
            assert labels[start : start + length] == [-100, *tokens[start + 1 : start + length]][:length]
            found += [tuple(tokens[start : start + length])] if length else []
    return found


def steps_of(data, options, ranks=1, state=None):
    """Return the pieces of each step over all ranks, in a loader that may resume from a state."""
    loaders = []
    for rank in range(ranks):
        with warnings.catch_warnings(action="ignore", category=DatastreamWarning):
            stream = DataStream(data, layout="packed", parallel=Parallel(rank, ranks), **options)
        loaders.append(stream.steps(24).loader())
        if state:
            loaders[-1].load_state_dict(state)
    steps = []
    for shares in zip(*loaders, strict=True):
        steps.append(sorted(piece for share in shares for piece in pieces(share)))
        tokens = sum(map(len, steps[-1]))
        assert (shares[0].totals.tokens, shares[0].totals.targets) == (tokens, tokens - len(steps[-1]))
        assert len({len(share) for share in shares}) == 1
    return steps


def state_at(data, options, step):
    with warnings.catch_warnings(action="ignore", category=DatastreamWarning):
        return json.loads(json.dumps(DataStream(data, **options)[step:].loader().state_dict()))


def targets(steps):
    return [token for step in steps for piece in step for token in piece[1:]]


def all_targets(*sources):
    return sorted(token for source in sources for sample in source for token in sample.tokens[1:].tolist())


def short_stretches(units):
    return mock.patch.multiple(schedule, _STRETCH_UNITS=units, _STRETCH_STEPS=1)


sizes = st.one_of(
    st.fixed_dictionaries({"batch_size": st.integers(6, 20)}),
    st.fixed_dictionaries({"step_tokens": st.integers(40, 120), "fill": st.booleans()}),
)
plans = st.builds(
    lambda size, rest: size | rest | {"overlong": "split"},
    sizes,
    st.fixed_dictionaries(
        {
            "max_length": st.integers(4, 12),
            "lanes": st.sampled_from([None, 2, 4, 6]),
            "seed": st.integers(0, 9),
            "shuffle": st.booleans(),
            "shuffle_window": st.sampled_from([2, 64]),
        }
    ),
)
shares = st.lists(st.integers(0, 4), min_size=3, max_size=3).filter(any)
schedules = st.builds(
    lambda first, later: later | {0: first}, shares, st.dictionaries(st.integers(1, 19), shares, max_size=3)
)
measures = st.sampled_from(["samples", "tokens"])


@settings(max_examples=25)
@given(options=plans, by=measures, ranks=st.integers(1, 8), is_mixed=st.booleans())
def test_each_token_is_a_target_once_in_an_epoch(corpora, options, by, ranks, is_mixed):
    sources = corpora if is_mixed else corpora[:1]
    steps = steps_of(Mixture(sources, by=by), options, ranks)
    assert sorted(targets(steps)) == all_targets(*sources)
    assert all(piece == tuple(range(piece[0], piece[0] + len(piece))) for step in steps for piece in step)
    assert max(len(piece) for step in steps for piece in step) <= options["max_length"]
    if options.get("fill"):
        assert {sum(map(len, step)) for step in steps[:-1]} == {options["step_tokens"]}


@settings(max_examples=40)
@given(plans, schedules, measures, st.booleans(), st.integers(1, 8), st.integers(0, 20), st.integers(1, 40))
def test_steps_are_the_same_on_any_ranks_and_after_a_resume(corpora, options, weights, by, drops, ranks, stop, stretch):
    data, options = (
        Mixture(corpora, weights, by=by),
        options | {"num_steps": 20, "drop_last": drops and weights[0][0] > 0},
    )
    expected = steps_of(data, options)
    with short_stretches(stretch):
        assert steps_of(data, options, ranks, state_at(data, options, stop)) == expected[stop:]


@settings(max_examples=40)
@given(options=plans, weights=schedules, by=measures)
def test_under_a_schedule_each_source_goes_on_where_it_was(corpora, options, weights, by):
    steps = steps_of(Mixture(corpora, weights, by=by), options | {"num_steps": 20})
    for number, source in enumerate(corpora):
        seen = Counter(token for token in targets(steps) if token // 1000 == number)
        counts = [seen[token] for token in all_targets(source)]
        assert max(counts) - min(counts) <= 1


@settings(max_examples=40)
@given(plans, measures, st.integers(1, 2), st.integers(1, 12), st.integers(0, 3), st.booleans(), st.integers(1, 40))
def test_a_run_resumes_with_a_new_source_and_other_shares_ahead(
    corpora, options, by, count, stop, wait, drops, stretch
):
    options = options | {"epochs": 8, "drop_last": drops}
    first = [3, 1, 0] if count == 2 else [1, 0, 0]
    before = Mixture(corpora[:2], {0: first[:2], stop + 1: [1, 9]}, by=by) if count == 2 else corpora[0]
    after = Mixture(corpora, {0: first, stop + wait: [1, 1, 1]}, by=by)

    def planned(data, state=None):
        with warnings.catch_warnings(action="ignore", category=DatastreamWarning):
            loader = DataStream(data, layout="packed", **options).steps().loader()
        if state:
            loader.load_state_dict(state)
        return len(loader), [pieces(step) for step in islice(loader, 18 - (stop if state else 0))]

    length, whole = planned(after)
    assert whole[:stop] == planned(before)[1][:stop]
    with short_stretches(stretch):
        assert planned(after, state_at(before, options, stop)) == (length, whole[stop:])


@pytest.mark.parametrize(("size", "most"), [(5, None), (20, 2)])
def test_fill_is_a_plain_loop_over_the_tokens(size, most):
    data, expected = documents(30), [[]]
    for sample in data:
        rest = sample.tokens.tolist()
        while rest:
            if sum(map(len, expected[-1])) == size or len(expected[-1]) == most:
                expected.append([])
            room = size - sum(map(len, expected[-1]))
            expected[-1].append(tuple(rest[:room]))
            rest = rest[room - 1 :] if len(rest) > room else []
    stream = DataStream(data, step_tokens=size, max_rollouts=most, fill=True, shuffle=False, layout="packed")
    assert [pieces(step) for step in stream.steps()] == expected


@pytest.mark.parametrize("by", ["samples", "tokens"])
def test_shares_change_at_their_steps_and_the_epoch_goes_on(by):
    mixture = Mixture([numbered(100), numbered(100)], {0: [9, 1], 5: [1, 1], 8: [0, 1]}, by=by)
    steps = order(DataStream(mixture, 10))
    assert [sum(index < 100 for index in step) for step in steps] == [9] * 5 + [5] * 3 + [0] * 12


@pytest.mark.parametrize(
    ("weights", "count"),
    [
        ({0: [3, 1], 3: [1, 1]}, 2),
        ({0: [3, 1]}, 2),
        ({0: [3, 1], 2: [1, 2]}, 2),
        ([1, 1, 1], 3),
        ({0: [3, 1, 0], 2: [1, 1, 1]}, 3),
    ],
)
def test_a_schedule_that_changes_the_past_is_refused(weights, count):
    sources = [numbered(30), numbered(20, first=30), numbered(9, first=50)]
    state = state_at(Mixture(sources[:2], {0: [3, 1], 2: [1, 1]}), {"batch_size": 4}, 5)
    with pytest.raises(ConfigError, match=r"not the same before step 5.*may change from step 5 on"):
        DataStream(Mixture(sources[:count], weights), 4).loader().load_state_dict(state)


def test_a_run_that_mixed_by_size_is_told_the_sizes_and_resumes_with_them():
    sources = [numbered(30), numbered(20, first=30), numbered(9, first=50)]
    state = state_at(Mixture(sources[:2]), {"batch_size": 4}, 5)
    with pytest.raises(ConfigError, match=r"sizes \[30, 20, 9\]"):
        DataStream(Mixture(sources), 4).loader().load_state_dict(state)
    loader = DataStream(Mixture(sources, {0: [3, 2, 0], 7: [0, 0, 1]}), 4).loader()
    loader.load_state_dict(state)
    assert order(loader)[:2] == order(DataStream(Mixture(sources[:2]), 4))[5:7]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({5: [1, 1]}, "no weights for step 0"),
        ({0: [1, 1], -1: [1, 2]}, "a step of the mixture's schedule"),
        ({"web": 1, "code": 2}, "a step of the mixture's schedule"),
        ({0: 1, 1: 2}, "must be a list"),
        ({0: [1, 1], 5: [0, 0]}, "all weights at step 5 are 0"),
        ({0: [1, 1], 5: [1]}, "2 sources, but 1 weights at step 5"),
        ({0: [1, -1]}, r"weights at step 0\[1\] is -1"),
    ],
)
def test_a_bad_schedule_is_refused(weights, message):
    with pytest.raises(ConfigError, match=message):
        Mixture([numbered(1)] * 2, weights)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([Sample(range(6), 2)], {"step_tokens": 9, "fill": True}, "fill cuts documents.*sample 0 trains 2 of its 6"),
        ([Sample(range(6), 2)], {"max_length": 4, "overlong": "split"}, "sample 0 trains 2 of its 6"),
        ([Sample(range(6), 6, rollout_id="r")] * 2, {"step_tokens": 9, "fill": True}, "rest of its rollout"),
        (documents(3), {"batch_size": 2, "fill": True}, "Give step_tokens"),
        (documents(3), {"overlong": "split"}, "Give max_length"),
        (documents(3), {"max_length": 1, "overlong": "split"}, "of 2 or more"),
        (documents(3), {"lanes": 0}, "lanes"),
    ],
)
def test_what_must_not_be_cut_is_refused(data, options, message):
    with pytest.raises(ConfigError, match=message):
        DataStream(data, **options)


def test_rollouts_that_fit_stay_whole_beside_split_documents():
    chats = [Sample([1, 2, 3], 1, rollout_id="r")] * 2
    stream = DataStream([chats[0], Sample(range(8), 8), chats[1]], 1, max_length=4, overlong="split", shuffle=False)
    assert [(batch.indices.tolist(), batch.starts) for batch in stream] == [
        ([0, 2], [0, 0]),
        ([1], [0]),
        ([1], [3]),
        ([1], [6]),
    ]


@pytest.mark.parametrize("change", [{"fill": False}, {"lanes": 3}, {"max_rollouts": 4}])
def test_a_state_notices_fill_and_lanes_and_has_the_released_keys(corpora, change):
    options = {"step_tokens": 60, "fill": True, "lanes": 2}
    state = state_at(corpora[0], options, 3)
    assert state.keys() == DataStream(numbered(1)).loader().state_dict().keys()
    with pytest.raises(ConfigError, match=f"{next(iter(change))} was"):
        DataStream(corpora[0], **options | change).loader().load_state_dict(state)
    with pytest.raises(FormatError, match="damaged"):
        DataStream(corpora[0], **options).loader().load_state_dict(
            state | {"data": state["data"].replace("[[", "[[1", 1)}
        )


def test_resuming_orders_no_earlier_step_and_no_later_one():
    data, options = Mixture([documents(300), documents(200)], {0: [1, 1], 9: [3, 1]}, by="tokens"), {"epochs": 5}
    options |= {"step_tokens": 50, "fill": True}
    with short_stretches(20):
        state, expected = state_at(data, options, 300), order(DataStream(data, **options)[300:301])
        with mock.patch.object(MixedOrder, "ahead", autospec=True, side_effect=MixedOrder.ahead) as ahead:
            loader = DataStream(data, **options).loader(0)
            loader.load_state_dict(state)
            assert len(loader) > 400
            assert ahead.call_count == 0
            assert loader._builder.planned(300).samples.tolist() == expected[0]
            assert ahead.call_count == 1


@pytest.mark.parametrize("size", [{"batch_size": 9}, {"step_tokens": 70, "fill": True}])
def test_a_later_pass_after_a_resume_has_every_token_once(corpora, size):
    options = {"max_length": 9, "overlong": "split", "layout": "packed", **size}
    with short_stretches(7):
        state = state_at(Mixture(corpora), options, 4)
    with short_stretches(30):
        loader = DataStream(Mixture(corpora), **options).steps().loader()
        loader.load_state_dict(state)
        rest, second = ([pieces(step) for step in loader] for _ in range(2))
    assert len(second) == len(rest) + 4
    assert second[4:] != rest
    assert sorted(targets(second)) == all_targets(*corpora)


@pytest.mark.parametrize(("start", "margin"), [(0, 4), (700, 4), (2900, 4), (1500, 0)])
def test_a_part_of_a_shuffle_is_that_part_of_the_whole(monkeypatch, start, margin):
    monkeypatch.setattr(shuffle, "_MARGIN", margin)
    ranges = [range(5000, 7000), range(7, 7), range(1000)]
    whole = shuffle.shuffled(np.array([item for part in ranges for item in part]), "seed")
    assert np.array_equal(shuffle.shuffled_part(ranges, "seed", start, start + 100), whole[start : start + 100])


def test_the_order_is_the_same_when_a_window_is_first_found_in_part(monkeypatch, corpora):
    expected = order(DataStream(corpora[0], 4, epochs=2)[3:])
    monkeypatch.setattr(source_order, "_FIRST_PART", 6)
    assert order(DataStream(corpora[0], 4, epochs=2)[3:]) == expected


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    lengths = np.random.default_rng(0).integers(2, 30, 6400).tolist()
    data = write_dataset(tmp_path_factory.mktemp("sharded"), [Sample([1] * n, n) for n in lengths], shard_bytes=6000)
    assert len(data.manifest.shards) > 64
    return data


def shards_by_rank(data, ranks, **options):
    streams = [DataStream(data, layout="packed", parallel=Parallel(rank, ranks), **options) for rank in range(ranks)]
    return [set(data.locate(np.concatenate(order(stream)).astype(int))[0].tolist()) for stream in streams]


@pytest.mark.parametrize(("lanes", "ranks", "readers"), [(16, 8, 1), (16, 2, 1), (2, 4, 2)])
def test_a_shard_is_read_only_by_the_ranks_of_its_lane(sharded, lanes, ranks, readers):
    read = Counter(shard for own in shards_by_rank(sharded, ranks, batch_size=640, lanes=lanes) for shard in own)
    assert read == dict.fromkeys(range(len(sharded.manifest.shards)), readers)


def test_ranks_that_do_not_divide_the_lanes_and_too_few_shards_say_what_is_lost(sharded):
    with pytest.warns(DatastreamWarning, match="6 data-parallel ranks do not divide lanes=8, so each reads 1/2 of"):
        read = shards_by_rank(sharded, 6, batch_size=640, lanes=8)
    assert read[0] == read[2]
    assert not read[2] & read[3]
    with pytest.warns(
        DatastreamWarning, match=r"source 1 has fewer shards \(1\) than lanes=8, so every rank reads all"
    ):
        DataStream(Mixture([sharded, numbered(9)]), lanes=8)
    lanes = len(sharded.manifest.shards) - 2
    with pytest.warns(DatastreamWarning, match="unevenly, so the slowest rank trains"):
        DataStream(sharded, lanes=lanes, parallel=Parallel(0, lanes))


def test_with_step_tokens_the_slowest_rank_is_within_five_percent_of_the_mean(sharded):
    options = {"step_tokens": 20_000, "lanes": 16, "layout": "packed", "drop_last": True}
    streams = [DataStream(sharded, parallel=Parallel(rank, 4), **options) for rank in range(4)]
    tokens = np.array([[sum(batch.lengths) for batch in stream] for stream in streams])
    assert (tokens.max(axis=0) <= 1.05 * tokens.mean(axis=0)).all()


def test_with_lanes_a_file_that_is_sorted_by_source_is_mixed_within_each_step(sharded):
    stream = DataStream(sharded, batch_size=64, lanes=64, epochs=2)
    steps = order(stream)
    assert all(len({index // 1600 for index in step}) == 4 for step in steps)
    assert steps[:100] != steps[100:]


@pytest.mark.parametrize("saved", json.loads((ROOT / "schemas/golden/v2/mixture-states.json").read_text()))
def test_a_released_state_of_a_mixture_resumes_as_it_is_and_under_a_schedule(saved):
    sources, by = [numbered(9), numbered(5, 9, 5), numbered(4, 14)], saved["by"]
    same = Mixture(sources[:2], saved["weights"], by=by)
    extended = Mixture(sources, {0: [*(saved["weights"] or [9, 5]), 0], 8: [0, 0, 1]}, by=by)
    loaders = [DataStream(mixture, **saved["options"]).loader() for mixture in (same, extended)]
    for loader in loaders:
        loader.load_state_dict(saved["state"])
    steps, extended_steps = map(order, loaders)
    assert steps == saved["remaining_steps"]
    assert extended_steps[:3] == steps[:3]
    assert min(index for step in extended_steps[3:] for index in step) == 14
