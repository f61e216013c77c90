import pickle
import re

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datastream import Channel, DatastreamError, Sample, Samples
from datastream.sample.chunk import Chunk
from datastream.sample.validate import checked_chunk
from tests.strategies import USER_CHANNELS, any_sample, bits, random_samples

EXPERTS = Channel("routed_experts", "uint8", shape=(2,), span="tokens", describes="input")


@given(st.lists(any_sample(), max_size=4))
def test_samples_come_back_from_arrow_and_from_pickle_bit_for_bit(originals):
    samples = Samples(originals, USER_CHANNELS)
    samples.table.validate(full=True)
    for copy in (samples, pickle.loads(pickle.dumps(samples))):
        assert list(map(bits, copy)) == list(map(bits, originals))


@given(st.lists(any_sample(), min_size=2, max_size=5), st.data())
def test_rows_of_a_chunk_are_copied_as_arrow_copies_them(originals, data):
    samples = Samples(originals, USER_CHANNELS)
    batch = samples.chunk(0).batch[1:]
    rows = np.array(data.draw(st.lists(st.integers(0, len(batch) - 1), max_size=5)), np.int64)
    copied = Chunk(batch, samples.channels).take(rows)
    copied.validate(full=True)
    assert copied.equals(batch.take(rows), check_metadata=True)


def test_the_first_sample_with_bad_metadata_is_named_among_repeats():
    batch = Samples([Sample([1, 2], 1)] * 6).chunk(0).batch
    texts = pa.array(["{}", None, "{}", "{z", "{a", "{z"])
    with pytest.raises(DatastreamError, match="sample 13: metadata is not JSON"):
        checked_chunk(batch.set_column(batch.schema.get_field_index("metadata"), "metadata", texts), [], 10)


def test_the_table_holds_what_plain_arrow_would_show():
    sample = Sample([5, 6], 1, reward={"a": 1}, metadata={"k": "42"}, channels={"routed_experts": [[1, 2], [3, 4]]})
    (row,) = Samples([sample], [EXPERTS]).table.to_pylist()
    assert row["routed_experts"] == [[1, 2], [3, 4]]
    assert (row["tokens"], row["reward_parts"], row["metadata"]) == ([5, 6], [{"name": "a", "value": 1}], '{"k":"42"}')


def test_a_channel_that_nobody_set_costs_no_bytes():
    plain = [Sample([1, 2, 3], 2)] * 100
    assert "advantages" not in Samples(plain).table.column_names
    assert Samples(plain, USER_CHANNELS).table.nbytes == Samples(plain).table.nbytes


def test_indexing_slicing_and_take_agree_with_a_list(monkeypatch):
    monkeypatch.setattr("datastream.sample.samples._CHUNK_BYTES", 5000)
    originals = random_samples(0, 30)
    samples = Samples(originals, USER_CHANNELS)
    assert len(samples.table.to_batches()) > 3
    assert (samples[-1], samples[np.int64(7)]) == (originals[-1], originals[7])
    assert samples[25:3:-4] == originals[25:3:-4]
    assert samples.take([29, 0, 29, -2]) == [originals[i] for i in (29, 0, 29, -2)]
    assert samples.take([]) == []
    with pytest.raises(IndexError, match="no sample 30 among 30"):
        samples[30]
    with pytest.raises(DatastreamError, match="whole numbers"):
        samples.take([True, False])


def test_with_channel_attaches_values_to_a_copy():
    samples = Samples([Sample([1, 2, 3], 2, advantages=[1, 1]), Sample([4, 5], 1)])
    scored = samples.with_channel("ref_log_probs", [[-1, -2], None]).with_channel("advantages", [None, [3]])
    scored = scored.with_channel(EXPERTS, [None, [[1, 2], [3, 4]]])
    assert scored == [
        Sample([1, 2, 3], 2, ref_log_probs=[-1, -2]),
        Sample([4, 5], 1, advantages=[3], channels={"routed_experts": [[1, 2], [3, 4]]}),
    ]
    assert samples[0].ref_log_probs is None
    with pytest.raises(DatastreamError, match="sample 1: advantages has 2 values, but response_length is 1"):
        samples.with_channel("advantages", [[1, 2], [1, 2]])
    with pytest.raises(DatastreamError, match="values for 1 samples, but there are 2"):
        samples.with_channel("advantages", [[1, 2]])


@pytest.mark.parametrize(
    ("channels", "message"),
    [
        ({"entropy": [1.0]}, "sample 2: channel entropy is not declared"),
        ({"routed_experts": [[1, 2]]}, "sample 2: routed_experts has 1 values, but there are 2 tokens"),
        ({"routed_experts": [[1, 2], [3, 256]]}, "sample 2: routed_experts[1, 1] is 256, but uint8 cannot hold that"),
        ({"routed_experts": [1, 2]}, "sample 2: routed_experts has shape (2,), but it must have (2, 2)"),
    ],
)
def test_a_bad_user_channel_names_the_sample(channels, message):
    with pytest.raises(DatastreamError, match=re.escape(message)):
        Samples([Sample([1], 0), Sample([1], 0), Sample([1, 2], 1, channels=channels)], [EXPERTS])


def test_a_sample_that_a_generator_cannot_make_is_named():
    with pytest.raises(DatastreamError, match=re.escape("sample 412: loss_mask[0] is 0.5")):
        Samples(Sample([1, 2], 1, loss_mask=[0.5 if i == 412 else 1]) for i in range(500))


def test_an_array_that_was_written_to_after_its_check_is_caught():
    samples = [Sample([1, 2, 3], 2, advantages=[0, 0]) for _ in range(3)]
    samples[2].advantages[1] = np.inf
    with pytest.raises(DatastreamError, match=re.escape("sample 2: advantages[1] is inf")):
        Samples(samples)


def test_two_declarations_of_one_name_must_agree():
    with pytest.raises(DatastreamError, match="channel advantages is declared as"):
        Samples([], [Channel("advantages", "float64")])


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("tokens", None, "tokens is null"),
        ("tokens", [], "tokens is empty"),
        ("tokens", [1, None], "tokens[1] is null"),
        ("tokens", [-1, 2], "tokens[0] is -1"),
        ("response_length", 3, "response_length is 3"),
        ("loss_mask", [7], "loss_mask[0] is 7"),
        ("loss_mask", [], "loss_mask has 0 values"),
        ("routed_experts", [[1, 2], [None, 2]], "routed_experts[1, 0] is null"),
        ("status", "done", "status is 'done'"),
        ("reward", float("nan"), "reward is nan"),
        ("reward_parts", [{"name": "a", "value": 1.0}, {"name": "b", "value": None}], "reward_parts is"),
        ("weight_versions", [1, -1], "weight_versions is [1, -1]"),
        ("adapter", {"name": None}, "adapter is"),
        ("adapter", {"name": "a", "slot": -1}, "adapter is"),
        ("metadata", "{oops", "metadata is not JSON"),
    ],
)
def test_arrow_data_from_outside_is_held_to_the_same_rules(column, value, message):
    good = Sample([1, 2], 1, loss_mask=[1], weight_versions=[3], channels={"routed_experts": [[1, 2], [3, 4]]})
    samples = Samples([good] * 4, [EXPERTS])
    rows = samples.table.to_pylist()
    rows[2][column] = value
    sliced = pa.RecordBatch.from_pylist(rows, samples.schema)[1:]
    with pytest.raises(DatastreamError, match=re.escape(f"sample 11: {message}")):
        checked_chunk(sliced, samples.channels, 10)
