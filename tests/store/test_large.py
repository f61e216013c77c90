import msgspec
import numpy as np

from datastream import DataStream, Sample, open_dataset, write_dataset
from datastream.sample.index import SampleIndex
from datastream.store.ipc import serialize
from datastream.store.manifest import MANIFEST, FileEntry


def test_a_dataset_of_more_tokens_than_int32_counts(tmp_path):
    """The manifest names one shard again and again, so the 8 GiB of tokens take 16 MiB of disk."""
    length, copies = 1 << 16, 513
    samples = [Sample(np.arange(length) + number, length) for number in range(64)]
    small = write_dataset(tmp_path, samples)
    index = SampleIndex.concat([SampleIndex.of(small.chunks()).starting_at(64 * copy) for copy in range(copies)])
    content, count = b"".join(serialize(index.to_arrow())), 64 * copies
    entry = FileEntry.describe("index-{}.ipc", 0, count, content)
    (tmp_path / entry.name).write_bytes(content)
    totals = {"samples": count, "tokens": count * length, "targets": count * (length - 1)}
    manifest = msgspec.structs.replace(small.manifest, shards=small.manifest.shards * copies, index=[entry], **totals)
    (tmp_path / MANIFEST).write_bytes(manifest.encode())

    dataset = open_dataset(tmp_path)
    assert dataset.manifest.targets > 2**31
    assert dataset[count - 1] == samples[-1]
    stream = DataStream(dataset, step_tokens=2 * length, shuffle=False, layout="packed")
    assert len(stream) == count // 2
    assert stream[len(stream) - 1]["input_ids"][0].tolist() == [*samples[-2].tokens, *samples[-1].tokens]
