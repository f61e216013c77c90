"""The promise: however a step is split, it holds the same targets and has the gradient of a plain loop."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from datastream import Channel, DataStream, Parallel, Sample, Samples, per_token_ce, write_dataset
from tests import oracle
from tests.models import shared_model
from tests.strategies import USER_CHANNELS, random_samples, sample_lists

pytestmark = pytest.mark.filterwarnings("ignore:max_length=.* cuts every trained token")

CHANNELS = (Channel("loss_weights", "float32", default=1), Channel("advantages", "float32"), *USER_CHANNELS)
REDUCTIONS = ("token_mean", "rollout_mean", "sum")


def random_weights(stream):
    return torch.rand(stream.weights.shape, generator=torch.Generator().manual_seed(0)) + 0.5


def positions_of(batch):
    """Yield (row, column, sample, position) for each real token."""
    for (row, column), sample in np.ndenumerate(batch.sample_index.numpy()):
        if sample >= 0:
            yield row, column, sample, int(batch["position_ids"][row, column])


def check_tokens(batch, samples, max_length, shift):
    """Check every position of a batch against the sample that it claims to come from."""
    labels, padding = batch["shift_labels" if shift else "labels"], batch.sample_index < 0
    channels = [channel for channel in CHANNELS if channel.name in batch]
    assert (labels[padding] == -100).all()
    assert batch["loss_mask"].equal((labels != -100).int())
    assert "attention_mask" not in batch or batch["attention_mask"].equal((~padding).long())
    assert batch.cpu_position_ids().equal(batch["position_ids"])
    assert batch.to("meta").cpu_targets().equal(labels != -100)
    for channel in channels:
        assert (batch[channel.name][padding] == channel.fill).all()
    for row, column, number, position in positions_of(batch):
        sample, described = samples[number], position + shift
        assert batch["input_ids"][row, column] == sample.tokens[position]
        is_target = described in oracle.target_positions(sample, max_length)
        assert labels[row, column] == (sample.tokens[described] if is_target else -100)
        for channel in channels:
            values = oracle.channel_values(sample, channel)[:max_length]
            place = described if channel.describes == "target" else position
            expected = values[place] if place < len(values) else channel.fill
            assert (batch[channel.name][row, column].numpy() == expected).all()


@pytest.mark.slow
@settings(max_examples=300)
@given(
    samples=sample_lists,
    layout=st.sampled_from(["padded", "packed"]),
    shift=st.booleans(),
    dp_size=st.integers(1, 8),
    cp_size=st.integers(1, 4),
    cp_layout=st.sampled_from(["zigzag", "head_tail", "contiguous"]),
    max_tokens=st.none() | st.integers(24, 60),
    reduction=st.sampled_from(REDUCTIONS),
    per_token=st.booleans(),
    pad_multiple=st.sampled_from([1, 1, 2]),
    max_length=st.sampled_from([None, 5]),
    batch_size=st.integers(4, 14),
)
def test_over_all_ranks_every_target_appears_once_with_its_label_channels_and_weight(
    samples,
    layout,
    shift,
    dp_size,
    cp_size,
    cp_layout,
    max_tokens,
    reduction,
    per_token,
    pad_multiple,
    max_length,
    batch_size,
):
    if per_token and layout == "padded" and max_length:
        max_length = 2 * cp_size  # a fixed width has to be one that the ranks can share
    data = Samples(samples, USER_CHANNELS)
    plan = {"batch_size": batch_size, "max_length": max_length, "overlong": "truncate"}
    shape = {"layout": layout, "shift": shift, "per_token": per_token, "pad_multiple": pad_multiple}
    ranks = [Parallel(dp, dp_size, cp, cp_size, cp_layout) for dp in range(dp_size) for cp in range(cp_size)]
    streams = [DataStream(data, parallel=rank, **plan, **shape) for rank in ranks]
    weights = random_weights(streams[0])
    for stream in streams:
        stream.weights = weights
    shift = shift or cp_size > 1

    for whole, *shares in zip(DataStream(data, **plan), *(s.steps(max_tokens) for s in streams), strict=True):
        assert len({len(share) for share in shares}) == 1
        tokens, targets = [], []
        for batch in (batch for share in shares for batch in share):
            assert batch["input_ids"].numel() <= (max_tokens or np.inf)
            assert batch["input_ids"].shape[1] % pad_multiple == 0
            assert (batch.totals, batch.skip, batch.loss_scale) == (whole.totals, whole.skip, dp_size * cp_size)
            check_tokens(batch, samples, max_length, shift)
            token_weights = batch.token_weights(reduction)
            assert (token_weights[batch["loss_mask"] == 0] == 0).all()
            for row, column, number, position in positions_of(batch):
                tokens.append((number, position))
                if batch["loss_mask"][row, column]:
                    targets.append(((number, position + shift), token_weights[row, column].item()))
        indices = whole.indices.tolist()
        assert sorted(tokens) == sorted((i, t) for i in indices for t in range(len(samples[i].tokens[:max_length])))
        expected = oracle.token_weights(samples, indices, reduction, weights.numpy(), max_length)
        assert sorted(key for key, _ in targets) == sorted(expected)
        assert dict(targets) == pytest.approx(expected, rel=1e-6)
        assert (whole.totals.targets, whole.totals.tokens, whole.skip) == (len(expected), len(tokens), not expected)


@pytest.mark.slow
@settings(max_examples=80)
@given(
    samples=sample_lists,
    kind=st.sampled_from(["llama", "qwen3", "gpt2", "gemma3_text"]),
    attention=st.sampled_from(["sdpa", "eager"]),
    layout=st.sampled_from(["padded", "packed"]),
    shift=st.booleans(),
    dp_size=st.integers(1, 3),
    max_tokens=st.none() | st.integers(16, 40),
    reduction=st.sampled_from(REDUCTIONS),
    per_token=st.booleans(),
    pad_multiple=st.sampled_from([1, 8]),
    max_length=st.sampled_from([8, 16]),
)
def test_the_loss_and_the_gradients_of_a_model_and_of_the_weights_equal_a_plain_loop(
    samples, kind, attention, layout, shift, dp_size, max_tokens, reduction, per_token, pad_multiple, max_length
):
    model, loss, weights = shared_model(kind, attention), 0, None
    for rank in range(dp_size):
        stream = DataStream(
            Samples(samples, USER_CHANNELS),
            max_length=max_length,
            overlong="truncate",
            layout=layout,
            shift=shift,
            per_token=per_token,
            pad_multiple=pad_multiple,
            parallel=Parallel(rank, dp_size),
        )
        stream.weights = weights = random_weights(stream).requires_grad_() if weights is None else weights
        for batch in stream.steps(max_tokens)[0]:
            losses = per_token_ce(model(**batch.model_inputs(model)).logits, **batch)
            loss = loss + (losses * batch.token_weights(reduction)).sum()
    expected = (
        oracle.plain_loss(model, samples, range(len(samples)), reduction, weights, max_length) + 0 * weights.sum()
    )
    oracle.assert_close(loss, expected)
    actual, wanted = (oracle.gradient(value, [weights, *model.parameters()]) for value in (loss, expected))
    for part in (slice(weights.numel()), slice(weights.numel(), None)):
        oracle.assert_close(actual[part], wanted[part])


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("shift", [False, True])
def test_batches_from_many_shards_hold_their_samples(tmp_path, layout, shift):
    samples = random_samples(5, 60)
    dataset = write_dataset(tmp_path, samples, channels=USER_CHANNELS, shard_bytes=1200)
    batches = list(DataStream(dataset, batch_size=16, layout=layout, shift=shift, shuffle_window=8))
    assert sorted(i for batch in batches for i in batch.indices.tolist()) == list(range(60))
    for batch in batches:
        assert set(batch) >= {channel.name for channel in CHANNELS}
        check_tokens(batch, samples, None, shift)


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("shift", [False, True])
def test_one_token_of_weight_one_gives_exactly_that_tokens_loss(layout, shift):
    model = shared_model()
    samples = [Sample([3, 4, 5], 3, loss_weights=[0, 0, 0]), Sample([6, 7, 8, 9, 10], 3, loss_weights=[0, 1, 0])]
    batch = DataStream(samples, layout=layout, shift=shift)[0]
    loss = (per_token_ce(model(**batch.model_inputs(model)).logits, **batch) * batch.token_weights("sum")).sum()
    oracle.assert_close(loss, -model(torch.tensor([[6, 7, 8]])).logits[0, -1].log_softmax(-1)[9])


def test_micro_batches_of_1_and_100_targets_weigh_like_one_batch_of_101():
    first, second = DataStream([Sample([1, 2], 1), Sample([1] * 101, 100)]).steps(max_tokens=101)[0]
    weights = torch.cat([batch.token_weights()[batch["loss_mask"] == 1] for batch in (first, second)])
    assert weights.tolist() == pytest.approx([1 / 101] * 101)


def test_a_rollout_of_three_samples_counts_once():
    pieces = [Sample([1, 2, 3], 2, rollout_id="long") for _ in range(3)]
    (batch,) = DataStream([pieces[0], Sample([1, 2], 1), *pieces[1:]], batch_size=2, shuffle=False)
    assert batch.indices.tolist() == [0, 2, 3, 1]
    assert batch.sample_sums(batch.token_weights("rollout_mean")).tolist() == pytest.approx([1 / 6] * 3 + [1 / 2])


def test_a_token_with_the_id_of_padding_is_trained():
    batch = DataStream([Sample([5, 0], 1), Sample([5, 6, 7], 0)], shuffle=False)[0]
    assert batch["input_ids"][0].tolist() == [5, 0, 0]
    assert batch["labels"][0].tolist() == [-100, 0, -100]
    assert batch["attention_mask"][0].tolist() == [1, 1, 0]
