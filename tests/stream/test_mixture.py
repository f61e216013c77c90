from collections import Counter

import numpy as np
import pytest

from datastream import Channel, DataStream, Mixture, Sample, Samples, write_dataset
from datastream.errors import ConfigError, SampleError
from datastream.sample.origin import Origin
from tests.stream.helpers import assert_same, numbered, order


def flat_order(data, **options):
    return np.concatenate(order(DataStream(data, **options)))


def test_without_weights_an_epoch_has_every_sample_once(tmp_path):
    mixture = Mixture([write_dataset(tmp_path, numbered(30), shard_bytes=500), numbered(7, first=30)])
    assert mixture == numbered(37)
    first, second = flat_order(mixture, batch_size=4, epochs=2).reshape(2, -1).tolist()
    assert first != second
    assert sorted(first) == sorted(second) == list(range(37))


def test_every_stretch_holds_the_proportions_in_samples():
    mixture = Mixture([numbered(100), numbered(100), numbered(7)], [5, 3, 2])
    sources = flat_order(mixture, batch_size=16, epochs=3) // 100
    for source, share in enumerate([0.5, 0.3, 0.2]):
        counts = np.convolve(sources == source, np.ones(20), "valid")
        assert np.abs(counts - 20 * share).max() <= 2


def test_every_stretch_holds_the_proportions_in_tokens():
    rng = np.random.default_rng(0)
    lengths = np.concatenate([rng.integers(2, 10, 300), rng.integers(20, 40, 300)])
    samples = [Sample([1] * length, 1) for length in lengths]
    indices = flat_order(Mixture([samples[:300], samples[300:]], [1, 3], by="tokens"), step_tokens=400, epochs=2)
    surplus = np.cumsum(lengths[indices] * ((indices < 300) - 1 / 4))
    assert np.abs(surplus).max() <= lengths.max()


def test_a_source_repeats_no_sample_until_it_has_used_them_all():
    indices = flat_order(Mixture([numbered(7), numbered(50)], [0.7, 0.3]), batch_size=5, epochs=6)
    for own, size in ((indices[indices < 7], 7), (indices[indices >= 7], 50)):
        laps = own[: len(own) // size * size].reshape(-1, size)
        assert len(laps) >= 2
        assert all(len(set(lap)) == size for lap in laps)


@pytest.mark.parametrize("by", ["samples", "tokens"])
def test_a_late_step_is_the_same_without_the_steps_before_it(by):
    def stream():
        return DataStream(Mixture([numbered(9), numbered(20, length=5)], [2, 1], by=by), batch_size=4, num_steps=40)

    assert_same([stream()[33]], list(stream())[33:34])


def test_equal_ids_in_two_sources_are_two_rollouts():
    source = [Sample([1, 2], 1, rollout_id="r", group_id="g")] * 2
    assert order(DataStream(Mixture([source, source]), batch_size=1, keep_groups=True)) == [[0, 1], [2, 3]]


def test_a_rollout_that_comes_twice_in_a_step_counts_twice():
    (batch,) = DataStream(Mixture([numbered(1), numbered(3)], [3, 1]), batch_size=4)
    assert Counter(batch.indices.tolist())[0] == 3
    assert batch.sample_sums(batch.token_weights("rollout_mean")).tolist() == [1 / 4] * 4


def test_sources_with_different_channels_mix():
    entropy = Channel("entropy", "float32", fill=-1)
    rollouts = Samples([Sample([1, 2], 1, advantages=[3], loss_weights=[2], channels={"entropy": [4]})], [entropy])
    mixture = Mixture([numbered(1), rollouts])
    (batch,) = DataStream(mixture)
    assert batch.samples == [*numbered(1), *rollouts]
    assert [batch[key][:, 1].tolist() for key in ("advantages", "loss_weights", "entropy")] == [[0, 3], [1, 2], [-1, 4]]
    with pytest.raises(SampleError, match="sample 0: advantages is unset"):
        batch.require("advantages")
    with pytest.raises(SampleError, match="entropy is declared as"):
        Mixture([rollouts, Samples(numbered(1), [Channel("entropy", "int32")])])


def test_sources_of_different_tokenizers_are_refused(tmp_path):
    first, second = (write_dataset(tmp_path / n, numbered(1), origin=Origin(f"model-{n}", n * 64)) for n in "ab")
    assert Mixture([numbered(1), first, first]).origin == first.origin
    with pytest.raises(ConfigError, match=r"b holds tokens of model-b, but .*a holds tokens of model-a"):
        Mixture([numbered(1), first, second])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "one or more sources"),
        (("folder",), "sources is a str"),
        (({"folder": 1},), "sources is a dict"),
        (([Mixture([numbered(1)])],), "none of them can be a mixture"),
        (([numbered(1)] * 2, [1]), "2 sources, but 1 weights"),
        (([numbered(1)] * 2, [1, 0]), r"weights\[1\] is 0"),
        (([numbered(1)] * 2, [float("nan"), 1]), r"weights\[0\] is nan"),
        (([numbered(1), []],), "source 1 of the mixture is empty"),
    ],
)
def test_a_bad_mixture_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        DataStream(Mixture(*arguments))
