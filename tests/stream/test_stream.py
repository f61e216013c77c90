import pickle
import re

import datasets
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from datastream import (
    Batch,
    DataStream,
    DatastreamError,
    DatastreamWarning,
    Parallel,
    Sample,
    Samples,
    open_dataset,
    write_dataset,
)
from datastream.stream.counts import Totals
from tests.models import new_model
from tests.strategies import USER_CHANNELS, random_samples
from tests.stream.helpers import assert_same, numbered, order

SAMPLES = random_samples(0, 21)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("data")
    write_dataset(path, SAMPLES, channels=USER_CHANNELS, shard_bytes=2000)
    return path


def test_a_batch_has_the_documented_keys_shapes_and_dtypes():
    samples = [Sample([1, 7, 9, 4], 2, loss_weights=[0.5, 2], advantages=[3, 4]), Sample([5, 2], 2, loss_mask=[1, 1])]
    (batch,) = DataStream(samples, shuffle=False)
    assert {key: (value.dtype, value.tolist()) for key, value in batch.items()} == {
        "input_ids": (torch.int64, [[1, 7, 9, 4], [5, 2, 0, 0]]),
        "position_ids": (torch.int64, [[0, 1, 2, 3], [0, 1, 0, 0]]),
        "labels": (torch.int64, [[-100, -100, 9, 4], [-100, 2, -100, -100]]),
        "attention_mask": (torch.int64, [[1, 1, 1, 1], [1, 1, 0, 0]]),
        "loss_mask": (torch.int32, [[0, 0, 1, 1], [0, 1, 0, 0]]),
        "loss_weights": (torch.float32, [[0, 0, 0.5, 2], [1, 1, 0, 0]]),
        "advantages": (torch.float32, [[0, 0, 3, 4], [0, 0, 0, 0]]),
        "example_weight": (torch.float32, [1, 1]),
        "step_targets": (torch.int64, 3),
    }
    assert batch.sample_index.tolist() == [[0, 0, 0, 0], [1, 1, -1, -1]]
    assert (batch.totals, batch.samples) == (Totals(3, 2, 2, 6), samples)
    assert batch.to("meta").token_weights("rollout_mean").device.type == "meta"


def test_every_kind_of_data_gives_the_same_batches(path):
    expected = DataStream(Samples(SAMPLES, USER_CHANNELS), batch_size=4)
    for data in (path, str(path), open_dataset(path)):
        assert_same(DataStream(data, batch_size=4), expected)
    tokenized = datasets.Dataset.from_dict({"input_ids": [[5, 6, 7], [8, 9]], "labels": [[-100, -100, 7], [-100, 9]]})
    assert_same(DataStream(tokenized), DataStream([Sample([5, 6, 7], 3, loss_mask=[0, 0, 1]), Sample([8, 9], 2)]))


def test_indexing_slicing_and_reversing_agree_with_iteration(path):
    stream = DataStream(path, batch_size=4, epochs=2)
    batches = list(stream)
    assert [(batch.step, batch.epoch) for batch in batches] == [(step, step // 6) for step in range(12)]
    assert_same([stream[7], stream[-1], stream[0]], [batches[7], batches[-1], batches[0]])
    assert_same(reversed(stream), batches[::-1])
    assert_same(stream[3:11:2][1:], batches[5:11:2])
    with pytest.raises(IndexError, match="no step 12 in a stream of 12"):
        stream[12]


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("parallel", [Parallel(), Parallel(dp_rank=2, dp_size=3, cp_rank=1, cp_size=2)])
def test_iteration_which_plans_ahead_gives_the_steps_that_indexing_gives(layout, parallel):
    data = Samples(random_samples(1, 301, rollouts=True), USER_CHANNELS)
    stream = DataStream(data, 20, epochs=4, layout=layout, parallel=parallel, filter_zero_advantages=True)
    assert_same(stream, [stream[step] for step in range(len(stream))])
    steps = stream.steps(max_tokens=32)
    for number, step in enumerate(steps):
        assert_same(step, steps[number])


def test_each_epoch_has_every_sample_once_in_a_new_order_that_the_seed_decides():
    steps = order(DataStream(numbered(50), batch_size=50, epochs=3, seed=1))
    assert all(sorted(epoch) == list(range(50)) for epoch in steps)
    assert len({tuple(epoch) for epoch in steps}) == 3
    assert order(DataStream(numbered(50), batch_size=50, epochs=3, seed=1)) == steps
    assert order(DataStream(numbered(50), batch_size=50, seed=2))[0] not in steps


def test_a_short_last_step_is_kept_unless_it_is_dropped():
    assert order(DataStream(numbered(5), batch_size=2, shuffle=False, num_steps=4)) == [[0, 1], [2, 3], [4], [0, 1]]
    assert order(DataStream(numbered(5), batch_size=2, shuffle=False, epochs=2, drop_last=True)) == [[0, 1], [2, 3]] * 2
    assert list(DataStream([])) == []


def test_overlong_samples_are_refused_dropped_or_truncated_and_counted():
    samples = [Sample([1, 2], 1), Sample([1, 2, 3, 4, 5], 3), Sample([1, 2, 3, 4], 1)]
    with pytest.raises(DatastreamError, match=r"sample 1 has 5 tokens, but max_length is 3 \(2 of 3"):
        DataStream(samples, max_length=3)
    dropping = DataStream(samples, max_length=3, overlong="drop")
    assert (order(dropping), dropping.overlong_counts) == ([[0]], (2, 0, 0))
    with pytest.warns(DatastreamWarning, match="cuts every trained token from 1 of the 2"):
        cutting = DataStream(samples, batch_size=1, max_length=3, overlong="truncate", shuffle=False)
    assert cutting.overlong_counts == (0, 2, 1)
    assert [(batch.totals.targets, batch.skip) for batch in cutting] == [(1, False), (1, False), (0, True)]
    assert cutting[2].token_weights().tolist() == cutting[2].token_weights("rollout_mean").tolist() == [[0, 0, 0]]


@pytest.mark.parametrize(("per_token", "shape"), [(False, (21,)), (True, (21, 16))])
def test_a_batch_holds_its_part_of_the_weights(path, per_token, shape):
    stream = DataStream(path, batch_size=4, max_length=16, per_token=per_token)
    untouched = stream[1]
    assert isinstance(stream.weights, torch.nn.Parameter)
    assert stream.weights.equal(torch.ones(shape))
    assert_same([stream[1]], [untouched])
    stream.weights.copy_(torch.rand(shape))
    assert stream[1:][0]["example_weight"].equal(stream.weights[untouched.indices])
    assert not stream[1]["example_weight"].requires_grad
    stream.requires_grad = True
    stream[1]["example_weight"].sum().backward()
    assert stream.weights.grad.reshape(21, -1).any(1).nonzero().flatten().tolist() == sorted(untouched.indices.tolist())
    with pytest.raises(DatastreamError, match="weights must be a floating-point tensor of shape"):
        stream.weights = torch.ones(20)


def test_weights_are_not_allocated_until_they_are_touched():
    stream = DataStream(numbered(1000), batch_size=1, max_length=1_000_000, per_token=True)
    stream.requires_grad = False
    assert stream[0].token_weights().shape == (1, 1_000_000)
    assert len(pickle.dumps(stream)) < 1_000_000


def test_require_refuses_a_sample_with_targets_that_leaves_a_channel_unset():
    samples = [Sample([1, 2], 1, advantages=[2]), Sample([1, 2], 1, status="aborted"), Sample([1, 2], 1)]
    first, second = DataStream(samples, batch_size=2, shuffle=False)
    assert first.require("advantages").tolist() == [[0, 2], [0, 0]]
    assert second.require("loss_weights").tolist() == [[0, 1]]
    with pytest.raises(DatastreamError, match="sample 2: advantages is unset"):
        second.require("advantages")
    with pytest.raises(DatastreamError, match="needs the channel ref_log_probs, but no sample sets it"):
        first.require("ref_log_probs")


def test_sample_sums_leave_out_padding_and_are_differentiable():
    batch = DataStream([Sample([1, 2, 3], 1), Sample([4], 0)], shuffle=False)[0]
    values = torch.tensor([[1.0, 2, 3], [4, torch.nan, torch.inf]], requires_grad=True)
    sums = batch.sample_sums(values)
    assert sums.tolist() == [6, 4]
    assert torch.autograd.grad(sums @ torch.tensor([1.0, 2]), values)[0].tolist() == [[1, 1, 1], [2, 0, 0]]


@pytest.mark.parametrize(("workers", "context"), [(0, None), (2, "fork"), (2, "spawn")])
def test_batches_come_out_of_a_data_loader_whole(path, workers, context):
    stream = DataStream(path, batch_size=4, max_length=16, per_token=True, drop_last=True)
    stream.weights.uniform_()
    batches = list(DataLoader(stream, batch_size=None, num_workers=workers, multiprocessing_context=context))
    assert_same(batches, stream)
    for batch in batches:
        assert isinstance(batch, Batch)
        assert {value.shape[:2] for value in batch.values() if value.ndim} == {(4, 16)}
        assert batch.samples == [SAMPLES[i] for i in batch.indices]


def first_from_a_worker(stream):
    batches = iter(DataLoader(stream, batch_size=None, num_workers=1))
    try:
        return next(batches)
    finally:
        batches._shutdown_workers()  # left to the garbage collector, it stalls a later test for seconds


def test_a_data_loader_refuses_what_it_would_get_wrong(path):
    stream = DataStream(path, batch_size=4)
    with pytest.raises(DatastreamError, match="batch_size=None"):
        next(iter(DataLoader(stream)))
    stream.requires_grad = True
    assert next(iter(DataLoader(stream, batch_size=None)))["example_weight"].requires_grad
    with pytest.raises(DatastreamError, match=r"through a DataLoader's workers.*stream\.loader"):
        first_from_a_worker(stream)
    with pytest.raises(DatastreamError, match="cannot put batches on meta"):
        first_from_a_worker(DataStream(path, device="meta"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"batch_size": 2.5}, "batch_size is 2.5"),
        ({"batch_size": 2, "step_tokens": 9}, "Give one of them"),
        ({"epochs": 2, "num_steps": 9}, "Give one of them"),
        ({"epochs": 0}, "epochs is 0"),
        ({"overlong": "cut"}, "overlong is 'cut'"),
        ({"layout": "flat"}, "layout is 'flat'"),
        ({"drop_last": True}, "drop_last=True leaves no step, as an epoch has only 5 rollouts"),
        ({"max_length": 1, "overlong": "drop"}, "drops all 5 samples"),
        ({"max_length": 10, "per_token": True, "pad_multiple": 8}, "Use max_length=16"),
        ({"data": 7}, "data is a int"),
        ({"data": [], "num_steps": 3}, "the data has no sample"),
        ({"data": [{"input_ids": [1]}]}, "sample 0: it is a dict"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, message):
    with pytest.raises(DatastreamError, match=re.escape(message)):
        DataStream(**{"data": numbered(5), **options})


@pytest.mark.parametrize("options", [{}, {"shift": True}, {"layout": "packed", "pad_multiple": 8}])
def test_pad_token_id_changes_only_the_ids_on_padding(options):
    samples = [Sample([0, 1, 2, 3], 2), Sample([4, 0], 1)]
    plain, padded = (DataStream(samples, shuffle=False, pad_token_id=pad, **options)[0] for pad in (0, 9))
    assert padded["input_ids"].equal(plain["input_ids"].where(plain.sample_index >= 0, 9))
    assert all(padded[key].equal(plain[key]) for key in plain if key != "input_ids")


def test_a_sequence_classifier_pools_each_padded_row_at_its_own_end():
    config = new_model(pad_token_id=9).config
    classifier = transformers.AutoModelForSequenceClassification.from_config(config)
    samples = [Sample([0, 1, 2, 3], 2), Sample([4, 0], 1)]
    batch = DataStream(samples, shuffle=False, pad_token_id=9)[0]
    alone = torch.cat([classifier(torch.tensor(sample.tokens).long()[None]).logits for sample in samples])
    assert classifier(**batch.model_inputs()).logits.allclose(alone, atol=1e-6)
