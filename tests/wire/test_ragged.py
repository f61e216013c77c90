import asyncio
from dataclasses import replace

import numpy as np
import pytest

from datastream import Channel, Sample, Samples, open_dataset, wire
from datastream.errors import ConfigError
from tests.wire.helpers import open_step, step

CHANNELS = [Channel("sampling_ids", "int32", (None,))]


def masked(number):
    rng = np.random.default_rng(number)
    tokens = rng.integers(9, size=6).tolist()
    lists = [
        [token, *range(10, 10 + size)][:size] for token, size in zip(tokens[2:], rng.integers(4, size=4), strict=True)
    ]
    return Sample(tokens, 4, group_id=str(number % 3), channels={"sampling_ids": None if number == 4 else lists})


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_ragged_values_come_back_from_bytes_from_assembled_groups_and_from_the_dataset(serve, tmp_path, compression):
    client, samples = serve(), Samples(map(masked, range(9)), CHANNELS)
    assert wire.decode(wire.encode(samples, compression=compression)) == samples

    async def put_together():
        async with wire.AsyncClient(serve.server.url) as queue:
            options = {"group_size": 3, "compression": compression}
            await asyncio.gather(*(queue.put(samples[n : n + 1], key=str(n), **options) for n in range(9)))

    asyncio.run(put_together())
    client.put(samples[5:6], key="5", group_size=3)
    expected = samples.take([0, 3, 6, 1, 4, 7, 2, 5, 8])
    assert (step(client, 0, 9), open_step(client, 0, 9).take([1, 4, 8])) == (expected, expected.take([1, 4, 8]))
    client.flush()
    assert open_dataset(tmp_path) == expected


def test_a_key_tells_apart_lists_that_have_the_same_numbers(serve):
    client, channel = serve(), Channel("lists", "int32", (None,))
    sample = Sample([1, 2, 3], 2, channels={"lists": [[7, 8], [9]]})
    client.put(Samples([sample], [channel]), key="k")
    with pytest.raises(ConfigError, match="already used"):
        client.put(Samples([replace(sample, channels={"lists": [[7], [8, 9]]})], [channel]), key="k")
