"""Targets: wire bytes, a queue's database or older journal, the requests to a queue, and the index of a step."""

import functools
import json
import shutil
import sqlite3
import tempfile
import warnings
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import xxhash

from datastream import AdapterRef, DataStream, Parallel, Sample, Samples, open_dataset, wire, write_dataset
from datastream.errors import ConfigError, DatastreamError, QueueError, WireError
from datastream.wire.actions import ACTIONS, Actions
from datastream.wire.framing import PROVENANCE_KEY, read_outline
from datastream.wire.history import history_columns, trained_step
from datastream.wire.joining import concatenated, with_ids_apart
from datastream.wire.protocol import PutOptions, StepRequest
from datastream.wire.queue.arrivals import arrivals_of
from datastream.wire.queue.files import LOG
from datastream.wire.queue.state import QueueLimits, QueueState
from datastream.wire.recorded_advantages import encode_advantages
from datastream.wire.step_index import decode_index, encode_index
from tools.fuzz.mutations import mutate_bytes, mutate_json, mutate_used_bytes
from tools.fuzz.stored import GOLDEN, STREAMS, fresh_copy, mutated_text

_TENANT = AdapterRef("math", registration_id="r-81").tenant


@functools.cache
def _samples():
    return Samples(open_dataset(GOLDEN / "dataset"))


@functools.cache
def _ragged():
    return wire.decode((GOLDEN.with_name("v3") / "wire" / "ragged.arrows").read_bytes())


def wire_bytes(folder, rng):
    """Most cases have no checksum, as from another Arrow library, so that every later check has to do its own work."""
    original = _ragged() if rng.random() < 0.3 else _samples()
    table, compression, kind = original.table, rng.choice([None, "zstd", "lz4"]), rng.random()
    if kind < 0.2:
        table = table.replace_schema_metadata({"datastream": mutated_text(table.schema.metadata[b"datastream"], rng)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        provenance = read_outline(wire.encode(original)).provenance
        metadata = {PROVENANCE_KEY: mutated_text(provenance, rng)} if 0.2 <= kind < 0.3 else None
        writer.write_batch(pa.concat_batches(table.to_batches()), custom_metadata=metadata)
    data = bytes(wire.encode(original, compression=compression) if kind > 0.9 else sink.getvalue())
    data = data if kind < 0.3 else mutate_bytes(data, rng)
    (folder / "case").write_bytes(data)
    try:
        samples = wire.decode(data, max_bytes=1 << 20)
    except Exception as error:
        assert isinstance(error, WireError)  # noqa: PT017
        raise
    # The table has the ids as they are sent, with a suffix where two writes use one.
    assert samples.table.equals(original.table) if kind > 0.9 else samples == Samples(list(samples), samples.channels)
    arrivals_of(samples, [PutOptions("key")])
    twice = with_ids_apart(concatenated([samples.table] * 2), np.repeat([0, 1], len(samples)))
    assert len(write_dataset(folder / "copy", twice, mode="overwrite")) == 2 * len(samples)


@contextmanager
def _served(path, group_timeout=None):
    """Yield a function that answers a request as a server on this folder does, and never waits."""

    def ask(action, request, content=b""):
        line = request if isinstance(request, bytes) else json.dumps({"format_version": 1} | request).encode()
        return list(actions.answer(action, line, memoryview(content), lambda: 3600))

    LOG.disabled = True
    with closing(QueueState(path, has_dataset=True)) as state:
        actions = Actions(state, QueueLimits(None, 99, 1 << 20, group_timeout))
        yield ask


def _single(name, status="completed", reward=1):
    return wire.encode([Sample([1, 2], 1, group_id="q", rollout_id=name, status=status, reward=reward)])


@functools.cache
def _lived_in(folder):
    """The golden queue as this release leaves it, with every kind of record."""
    path = shutil.copytree(GOLDEN / "queue", Path(tempfile.mkdtemp(dir=folder)) / "queue")
    with _served(path) as ask:
        ask(
            "put",
            {"key": "k", "source": "code"},
            wire.encode([Sample([1, 2], 1, group_id="g", reward=n) for n in (0, 1)]),
        )
        ask("put", {"key": "test", "evaluation": True}, _single("test"))
        for name in ("a", "b", "c"):
            ask("put", {"key": name, "group_size": 2}, _single(name, "pending"))
        ask("score", {"scores": [{"rollout_id": "a", "reward": 0}, {"rollout_id": "b", "reward": {"x": 1}}]})
        step = {"step": 2, "batch_size": 2, "policy_version": 6, "refill": True, "advantages": True}
        step_id = json.loads(ask("index", step)[0])["step_id"]
        ask("set_aside", {"step": 2, "step_id": step_id, "reason": "why"}, bytes(4))
        ask("index", step | {"mix": {"code": 2, "default": 1}})
        ask("claim", {"tenant": _TENANT, "run": "a"})
        ask("claim", {"tenant": _TENANT, "run": "b", "old_rollouts": "train"})
        ask("claim", {"tenant": "gone", "run": "a"})
        ask("remove", {"tenant": "gone"})
        ask("flush", {})
    return path


def queue_journal(folder, rng):
    path = fresh_copy(rng.choice([GOLDEN, GOLDEN.with_name("v2")]) / "queue", folder)
    file = path / "queue" / "journal.log"
    content, kind = file.read_bytes(), rng.random()
    if kind < 0.1:
        file.write_bytes(mutate_bytes(content, rng))
    elif kind < 0.2 and (keys := file.with_name("keys.sqlite")).exists():
        keys.write_bytes(mutate_bytes(keys.read_bytes(), rng))
    else:
        events = mutate_json([json.loads(line.partition(b" ")[2]) for line in content.splitlines()], rng)
        texts = [json.dumps(event).encode() for event in (events if isinstance(events, list) else [events])]
        file.write_bytes(b"".join(b"%s %s\n" % (xxhash.xxh3_64_hexdigest(text).encode(), text) for text in texts))
    _carry_on(path)


def queue_database(folder, rng):
    path = fresh_copy(_lived_in(folder), folder)
    file = path / "queue" / "state.sqlite"
    if rng.random() < 0.4:
        file.write_bytes(mutate_used_bytes(file.read_bytes(), rng))
    else:
        with closing(sqlite3.connect(file)) as database, database:
            table = rng.choice(["facts", "lanes", "files", "open_groups", "scores", "groups", "steps", "copies"])
            (old,) = rng.choice(database.execute(f"SELECT record FROM {table}").fetchall())
            text = json.dumps(mutate_json(json.loads(old[16:]), rng))
            database.execute(
                f"UPDATE {table} SET record = ? WHERE record = ?", (xxhash.xxh3_64_hexdigest(text.encode()) + text, old)
            )
    _carry_on(path)
    dataset = open_dataset(path)
    history_columns(dataset), trained_step(dataset, 2)


def _carry_on(path):
    with _served(path) as ask:
        ask("put", {"key": "again"}, wire.encode(_samples()[:1]))
        with suppress(ConfigError):  # a journal has no pending rollout
            ask("score", {"scores": [{"rollout_id": "c", "reward": 0}]})
        ask("put", {"key": "d", "group_size": 2}, _single("d"))
        ask("flush", {})
        for tenant, step in ((None, 1), (_TENANT, 0), (None, 2), (None, 3)):
            request = {"tenant": tenant, "step": step}
            wanted = request | {"batch_size": 2, "policy_version": 6, "skip_oversized": True}
            with suppress(QueueError):  # it was made with other values, or lacks rollouts
                assert len(wire.decode(b"".join(ask("step", wanted)))) > 0
                ask("index", wanted), ask("release", request)
        ask("status", {})


def queue_requests(folder, rng):
    """Some requests, half of them changed. Whatever is accepted, the counts add up and a restart agrees."""
    path = fresh_copy(_lived_in(folder), folder)
    with _served(path, rng.choice([None, 1e-9])) as ask:
        step = {"step": 1, "batch_size": 2, "policy_version": 6, "skip_oversized": True}
        rows = {"step": 1, "step_id": json.loads(ask("index", step)[0])["step_id"]}
        options = {"refill": rng.random() < 0.5, "advantages": rng.random() < 0.5, "normalize": True, "reward_key": "x"}
        options["mix"] = rng.choice([{}, {"code": 0.3, "default": 0.7}])
        contents = {
            "put": rng.choice([wire.encode(_samples()), wire.encode(_ragged()), _single("d")]),
            "put_many": _single("d", rng.choice(["pending", "failed"])),
            "advantages": encode_advantages(Samples([Sample([1, 2, 3], 2, advantages=[1, 2])] * 2)),
        }
        requests = {
            "put": {"key": "new", "group_size": rng.choice([None, 2]), "source": "code", "evaluation": False},
            "put_many": {"puts": [{"key": "new", "samples": 1, "group_size": 2}], "waits_for_room": True, "endings": 0},
            "score": {"scores": [{"rollout_id": "c", "reward": 0.5, "status": "completed", "tenant": None}]},
            **dict.fromkeys(["step", "index"], step | options | {"step": rng.randrange(5)}),
            **dict.fromkeys(["rows", "describe", "advantages"], rows),
            "set_aside": rows | {"reason": "why"},
            "release": {"step": 1},
            "claim": {"run": "c", "old_rollouts": rng.choice(["drop", "train"])},
        }
        for action in rng.choices(list(ACTIONS), k=6):
            request = {"format_version": 1, "tenant": rng.choice([None, None, _TENANT]), "run": None, "wait": 0}
            line = json.dumps(request | requests.get(action, {})).encode()
            content = bytes(contents.get(action, np.int32([1, 0])))
            line = mutated_text(line, rng) if rng.random() < 0.5 else line
            content = mutate_bytes(content, rng) if rng.random() < 0.3 else content
            with (path / "requests.txt").open("ab") as log:
                log.write(b"%r\n" % ((action, line, content[:64]),))
            try:
                refusal, reply = None, ask(action, line, content)
            except DatastreamError as error:
                refusal = error
            else:
                _check_reply(action, reply, len(content) // 4)
        ask("flush", {})
        before = _counts(ask)
    with _served(path) as ask:
        assert _counts(ask) == before
    dataset = open_dataset(path)
    history_columns(dataset), trained_step(dataset, 1)
    if refusal:
        raise refusal


@functools.cache
def _step(has_images):
    samples = Samples(open_dataset(GOLDEN.with_name("v2") / "dataset")) if has_images else _samples()
    return samples, pa.ipc.open_stream(encode_index(samples)).read_next_batch()


def step_index(folder, rng):
    """A rank plans from a changed index, and fetches the true samples."""
    (samples, batch), kind = _step(rng.random() < 0.3), rng.random()
    if kind < 0.5:
        columns = batch.to_pydict()
        for name in rng.choices(batch.schema.names[:8], k=rng.choice([1, 1, 2])):
            columns[name][rng.randrange(len(batch))] = rng.choice([*range(-1, 9), 2**31 - 1, -(2**31)])
        batch = pa.RecordBatch.from_pydict(columns, batch.schema)
    elif kind < 0.7:
        facts = mutated_text(batch.schema.metadata[b"datastream.step"], rng)
        batch = batch.replace_schema_metadata(batch.schema.metadata | {b"datastream.step": facts})
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression=rng.choice([None, "zstd"]))
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    data = bytes(sink.getvalue()) if kind < 0.7 else mutate_bytes(bytes(sink.getvalue()), rng)
    (folder / "case").write_bytes(data)

    def call(action, request, timeout, rows):
        if (rows := np.frombuffer(rows, "<i4")).max() >= len(samples):
            raise WireError("the step has no such row.")
        return [wire.encode(samples.take(rows))]

    request = StepRequest(step=0, batch_size=1, policy_version=0)
    step = wire.QueueStep(SimpleNamespace(call=call), request, [b'{"step_id": "0", "status": {}}', data])
    step.reward_measures("x"), list(step), step.image_spans()
    options = {"parallel": Parallel(dp_rank=1, dp_size=2), "layout": rng.choice(["packed", "tree"])}
    with warnings.catch_warnings(action="ignore"):
        # The planning is what reads the index. Pixels would take most of the time.
        for batches in () if step.image_processor else DataStream(step, **options | rng.choice(STREAMS)).steps(1 << 12):
            for batch in batches:
                dict(batch), batch.samples, batch.token_weights("rollout_mean")


def _check_reply(action, reply, row_count):
    try:
        if action == "rows":
            assert sum(len(wire.decode(part)) for part in reply) == row_count
        elif action == "step":
            assert len(wire.decode(b"".join(reply))) > 0
        elif action == "index":
            assert len(decode_index(reply[1]).order) > 0
    except WireError as error:
        raise AssertionError("the server sent what a client refuses") from error


def _counts(ask):
    queues = json.loads(ask("status", {})[0])
    for queue in queues:
        assert queue["received_samples"] == sum(source["received_samples"] for source in queue.pop("sources").values())
        assert min(count for name, count in queue.items() if name.endswith(("_samples", "_rollouts", "_groups"))) >= 0
    return [{name: value for name, value in queue.items() if not name.endswith("per_second")} for queue in queues]
