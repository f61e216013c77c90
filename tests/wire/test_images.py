import msgspec
import numpy as np
import pytest

from datastream import Channel, Sample, Samples, open_dataset
from datastream.errors import DatastreamError
from tests.images import SETTINGS, about, drawn
from tests.wire.helpers import open_step, step

A, B = drawn(0), drawn(1)


def test_a_queue_serves_and_stores_images_beside_text(serve, tmp_path):
    puts = [[about(), about()], [about(A, group_id=str(n // 2)) for n in range(4)], [about(B, A), about()]]
    client = serve()
    for put in puts:
        client.put(Samples(put, image_processor=SETTINGS))
        client.flush()
    samples = [sample for put in puts for sample in put]
    client = serve()
    assert step(client, 0, 4) == samples[:4]
    whole, opened = step(client, 1, 4), open_step(client, 1, 4)
    assert (whole, opened.take([3, 2]), list(opened)) == (samples[4:], samples[:5:-1], samples[4:])
    assert whole.image_processor == opened.image_processor == SETTINGS
    assert all(map(np.array_equal, opened.image_spans(), whole.image_spans()))
    dataset = open_dataset(tmp_path)
    dataset.verify()
    assert dataset == samples
    assert sum(path.read_bytes().count(A) for path in tmp_path.glob("shard-*")) == 1


def test_a_put_that_could_not_join_the_others_is_refused_also_after_a_restart(serve):
    client = serve()
    client.put(Samples([about(A)], image_processor=SETTINGS))
    client.flush()
    client = serve()
    with pytest.raises(DatastreamError, match="family is 'qwen_vl' in one and 'llava' in the other"):
        client.put(Samples([about(A)], image_processor=msgspec.structs.replace(SETTINGS, family="llava")))
    with pytest.raises(DatastreamError, match="cannot be named 'images'"):
        client.put(Samples([Sample([1], 1, channels={"images": [1]})], [Channel("images", "int32")]))
    assert client.counters()["puts"] == 1


def test_groups_that_are_assembled_across_puts_keep_their_images_in_each_share(serve, tmp_path):
    images = [(A,), (), (B, A), (), (B,), (A,)]
    client, samples = serve(), [about(*own, group_id=str(n % 2)) for n, own in enumerate(images)]
    for sample in samples:
        client.put(Samples([sample], image_processor=SETTINGS), group_size=3)
    expected, opened = samples[::2] + samples[1::2], open_step(client, 0, 6)
    for rows in ([5, 0, 2], [3, 4], [4, 1]):
        assert opened.take(rows) == [expected[row] for row in rows]
    client.flush()
    assert step(client, 0, 6) == open_dataset(tmp_path) == expected
