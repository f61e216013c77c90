"""A piece of a document is trained as if it had been stored as a sample, and a fixed shape changes only padding."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from datastream import Channel, DataStream, LogProbModel, Parallel, Sample, Samples, open_dataset, write_dataset
from datastream.errors import ConfigError
from tests import oracle
from tests.models import shared_model
from tests.strategies import USER_CHANNELS

CHANNELS = (Channel("loss_weights", "float32", default=1), *USER_CHANNELS)
PLAN = {"step_tokens": 23, "fill": True, "max_length": 8, "overlong": "split"}


def documents_with_channels(is_sparse):
    rng, samples = np.random.default_rng(0), []
    for number, length in enumerate(rng.integers(2, 22, 8).tolist()):
        response = length - number % 2
        channels = {"routed_experts": rng.integers(0, 9, (length, 2, 4)), "entropy": rng.integers(0, 9, response)}
        values = {} if is_sparse and number % 3 == 0 else {"loss_weights": rng.random(response), "channels": channels}
        samples.append(Sample([5, *rng.integers(1, 4, length - 1)], response, **values))
    return Samples(samples, USER_CHANNELS)


@settings(max_examples=30)
@given(
    st.booleans(), st.sampled_from(["padded", "packed", "fixed"]), st.booleans(), st.integers(1, 3), st.integers(1, 2)
)
def test_each_target_has_its_own_label_channels_and_example_weight(is_sparse, layout, shift, dp_size, cp_size):
    data, seen = documents_with_channels(is_sparse), []
    shape = {"layout": "padded" if layout == "padded" else "packed", "shift": shift, "per_token": True}
    for rank in (Parallel(dp, dp_size, cp, cp_size) for dp in range(dp_size) for cp in range(cp_size)):
        stream = DataStream(data, parallel=rank, **PLAN, **shape)
        stream.weights = torch.arange(stream.weights.numel()).float().view_as(stream.weights)
        for batch in (batch for step in stream.steps(12, fixed_shape=layout == "fixed") for batch in step):
            assert layout != "fixed" or batch["input_ids"].shape == (1, 12)
            offsets, is_shifted = batch.plan.token_offsets(), batch.plan.shift
            for place in map(tuple, batch["loss_mask"].nonzero().tolist()):
                number, position = int(batch.sample_index[place]), int(offsets[place])
                sample, target = data[number], position + is_shifted
                seen.append((number, target))
                assert batch["input_ids"][place] == sample.tokens[position]
                assert batch["shift_labels" if is_shifted else "labels"][place] == sample.tokens[target]
                assert batch["example_weight"][place] == stream.weights[number, target]
                for channel in (channel for channel in CHANNELS if channel.name in batch):
                    values = oracle.channel_values(sample, channel)
                    assert (
                        batch[channel.name][place].numpy()
                        == values[target if channel.describes == "target" else position]
                    ).all()
    assert sorted(seen) == [(i, t) for i, sample in enumerate(data) for t in range(1, len(sample.tokens))]


def stored_as_samples(data, batch):
    pieces = zip(batch.indices.tolist(), batch.starts, batch.lengths, strict=True)
    return [Sample(data[index].tokens[start : start + length], length) for index, start, length in pieces]


@pytest.mark.parametrize(
    ("layout", "lanes", "fixed_shape"),
    [("padded", None, False), ("packed", 2, True), ("tree", None, False), ("tree", 2, False)],
)
def test_the_gradient_is_that_of_a_plain_loop_over_the_pieces(tmp_path, layout, lanes, fixed_shape):
    samples = [Sample(sample.tokens, len(sample.tokens)) for sample in documents_with_channels(False)]
    data, model = write_dataset(tmp_path, samples, shard_bytes=1), shared_model("llama", "sdpa")
    scorer, options = LogProbModel(model), PLAN | {"lanes": lanes}
    ranks = [DataStream(data, layout=layout, parallel=Parallel(rank, 2), **options) for rank in range(2)]
    for number in (1, 2):
        batches = [batch for stream in ranks for batch in stream.steps(12, fixed_shape=fixed_shape)[number]]
        loss = sum(-(scorer(batch) * batch.token_weights()).sum() for batch in batches)
        pieces = stored_as_samples(data, DataStream(data, **options)[number])
        expected = oracle.plain_loss(model, pieces, range(len(pieces)))
        oracle.assert_close(*(oracle.gradient(value, model.parameters()) for value in (loss, expected)))


def test_a_step_of_pieces_takes_a_channel_and_can_be_split():
    steps = DataStream(documents_with_channels(False), layout="packed", **PLAN).steps()
    step = next(step for step in steps if any(step[0].starts))
    values = [sample.tokens[-sample.response_length :] for sample in step.samples]
    (batch,) = step.with_channel("advantages", values)
    assert batch["input_ids"].equal(step[0]["input_ids"])
    assert batch.totals == step.totals
    assert (batch["advantages"] == batch["labels"])[batch["loss_mask"] == 1].all()
    halves = step.split(2)
    assert sum(half.totals.targets for half in halves) == step.totals.targets
    assert sorted(torch.cat([half[0]["labels"][0] for half in halves]).tolist()) == sorted(batch["labels"][0].tolist())


def test_a_fixed_shape_needs_a_packed_row_and_its_width():
    data = documents_with_channels(False)
    for layout, max_tokens in (("padded", 64), ("tree", 64), ("packed", None)):
        with pytest.raises(ConfigError, match="fixed_shape pads one packed row"):
            DataStream(data, layout=layout).steps(max_tokens, fixed_shape=True)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["packed", "tree"])
def test_eight_nodes_download_little_more_than_the_shards_once(s3, tmp_path, layout):
    lengths = np.random.default_rng(0).integers(20, 60, 1000).tolist()
    url = s3.url(f"lanes-{layout}")
    shards = write_dataset(url, [Sample([1] * n, n - 5) for n in lengths], shard_bytes=3500).manifest.shards
    options = {"step_tokens": 4000, "lanes": 16, "layout": layout, "max_length": 50, "overlong": "truncate"}
    indices, downloads = [], 0
    for node in range(8):
        data = open_dataset(url, cache_dir=tmp_path / str(node))
        for step in DataStream(data, parallel=Parallel(node, 8), **options).steps(256):
            assert step.totals.targets > 0
            indices += [index for batch in step for index in batch.indices.tolist()]
        downloads += sum(
            any(entry.sha256 in file.name for file in (tmp_path / str(node)).iterdir()) for entry in shards
        )
    assert sorted(indices) == list(range(1000))
    assert downloads == len(shards) >= 48
