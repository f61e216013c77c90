"""Targets: datasets and loader states. Most changed files get a fresh checksum, as from a faulty writer."""

import base64
import hashlib
import json
import shutil
import warnings
from contextlib import suppress

import numpy as np
import pyarrow as pa

from datastream import DataStream, DatastreamError, Parallel, Samples, open_dataset, write_dataset
from datastream.store.manifest import FileEntry
from tools.export_schemas import FOLDER
from tools.fuzz.mutations import mutate_bytes, mutate_json

GOLDEN = FOLDER / "golden" / "v1"
NEWEST = FOLDER / "golden" / "v3" / "dataset"
"""It has records, a ragged channel and a compressed shard."""
STREAMS = [
    {"batch_size": 2},
    {"batch_size": 1, "keep_groups": True, "filter_zero_advantages": True, "layout": "packed"},
    {"step_tokens": 9, "max_length": 3, "overlong": "truncate", "parallel": Parallel(cp_rank=1, cp_size=2)},
    {"batch_size": 3, "max_length": 3, "overlong": "drop", "keep_groups": True, "per_token": True},
]


def fresh_copy(source, folder):
    shutil.rmtree(folder / "case", ignore_errors=True)
    return shutil.copytree(source, folder / "case")


def mutated_text(text, rng):
    return mutate_bytes(text, rng) if rng.random() < 0.2 else json.dumps(mutate_json(json.loads(text), rng)).encode()


def _use(path, rng):
    """Each way of reading must work or refuse by itself. What `verify` accepts, all of them must accept."""
    dataset = open_dataset(path, cache_dir=path / "cache")

    def stream():
        for batches in DataStream(dataset, **rng.choice(STREAMS)).steps(max_tokens=1 << 12):
            for batch in batches:
                dict(batch), batch.samples
                assert batch.token_weights(rng.choice(["token_mean", "rollout_mean"])).shape == batch["input_ids"].shape

    def copy():
        assert write_dataset(path.with_name("copy"), dataset, mode="overwrite") == dataset

    with warnings.catch_warnings(action="ignore"):
        for use in (stream, lambda: [(sample.record_id, sample.record) for sample in dataset]):
            with suppress(DatastreamError):
                use()
        dataset.verify()
        try:
            assert Samples(list(dataset), dataset.channels) == dataset
            stream(), copy()
        except DatastreamError as error:
            raise AssertionError("verify accepted a dataset that cannot be read") from error


def manifest(folder, rng):
    path = fresh_copy(rng.choice([GOLDEN / "dataset", NEWEST]), folder)
    (path / "manifest.json").write_bytes(mutated_text((path / "manifest.json").read_bytes(), rng))
    _use(path, rng)


def change_file(path, kind, change, rng):
    """Change a file of a dataset, and return whether the manifest agrees with it."""
    listing = json.loads((path / "manifest.json").read_bytes())
    entries = [*listing["shards"], *listing["index"]]
    entry = rng.choice(listing.get(kind) or [own[kind] for own in entries if kind in own])
    content = change((path / entry["name"]).read_bytes(), rng)
    (path / entry["name"]).write_bytes(content)
    if is_signed := rng.random() < 0.9:
        entry.update(bytes=len(content), sha256=hashlib.sha256(content).hexdigest())
        if "blocks" in entry:
            entry["blocks"] = base64.b64encode(FileEntry.describe("{}", 0, 1, content).blocks).decode()
        (path / "manifest.json").write_text(json.dumps(listing))
    return is_signed or hashlib.sha256(content).hexdigest() == entry["sha256"]


def _with_changed_file(kind, change, folder, rng, sources=(GOLDEN / "dataset", NEWEST)):
    path = fresh_copy(rng.choice(sources), folder)
    agrees = change_file(path, kind, change, rng)
    _use(path, rng)
    assert agrees, "verify accepted a changed file"


def _written(batch, compression=None):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def _changed_index(content, rng):
    if rng.random() < 0.3:
        return mutate_bytes(content, rng)
    batch = pa.ipc.open_file(content).get_batch(0)
    columns = [column.to_numpy().copy() for column in batch.columns]
    for column in rng.choices(columns, k=rng.choice([1, 1, 2])):
        limits = np.iinfo(column.dtype)
        column[rng.randrange(len(column))] = rng.choice([limits.min, limits.max, limits.max // 4, *range(7)])
    return _written(pa.record_batch(columns, schema=batch.schema))


def _changed_shard(content, rng):
    if rng.random() < 0.1:
        content = _written(pa.ipc.open_file(content).get_batch(0), rng.choice(["zstd", "lz4"]))
    return mutate_bytes(content, rng)


def index(folder, rng):
    _with_changed_file("index", _changed_index, folder, rng)


def shards(folder, rng):
    kind = rng.random()
    if kind < 0.2:
        _with_changed_file(rng.choice(["records", "keys"]), mutate_bytes, folder, rng, [NEWEST])
    elif kind < 0.5:  # the ragged values, without their compression
        write_dataset(
            folder / "ragged", open_dataset(NEWEST, cache_dir=folder / "cache").take([3, 0, 3]), mode="overwrite"
        )
        _with_changed_file("shards", mutate_bytes, folder, rng, [folder / "ragged"])
    else:
        _with_changed_file("shards", _changed_shard, folder, rng)


def states(folder, rng):
    stream = DataStream(GOLDEN / "dataset", batch_size=1, epochs=2)
    loader = stream.loader()
    state = mutate_json(loader.state_dict() | {"step": 3}, rng)
    loader.load_state_dict(state)
    assert [batch.step for batch in loader] == list(range(state["step"], len(stream)))
