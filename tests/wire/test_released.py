"""The folders of released queues carry on, whole."""

import json
import os
import shutil

import pytest
import xxhash

from datastream import AdapterRef, open_dataset, wire
from datastream.errors import ConfigError, QueueError
from datastream.rollout.groups import grouping_of
from datastream.wire.history import history_columns
from tests.images import drawn
from tests.strategies import bits
from tests.wire.helpers import assert_refused_untouched, group, numbers, step
from tools.export_schemas import FOLDER

V1, V2, V3 = (FOLDER / "golden" / f"v{number}" for number in (1, 2, 3))
MATH = AdapterRef("math", registration_id="r-81")


@pytest.fixture
def journal(tmp_path):
    shutil.copytree(V2 / "queue", tmp_path, dirs_exist_ok=True)
    return tmp_path / "queue" / "journal.log"


@pytest.mark.parametrize("name", ["plain", "zstd", "lz4"])
def test_the_golden_wire_bytes_of_version_1_decode(name):
    decoded, dataset = wire.decode((V1 / "wire" / f"{name}.arrows").read_bytes()), open_dataset(V1 / "dataset")
    assert (list(map(bits, decoded)), decoded.channels) == (list(map(bits, dataset)), dataset.channels)


def test_the_golden_queue_of_version_1_carries_on(serve, tmp_path, caplog):
    shutil.copytree(V1 / "queue", tmp_path, dirs_exist_ok=True)
    (tmp_path / "queue" / "puts" / f"{'0' * 32}.arrows").write_bytes(wire.encode(group(7)))
    client = serve()
    client.put(group(1), key="second")
    with pytest.raises(QueueError, match="released up to step 0"):
        step(client, 0, 2, policy_version=5)
    assert (step(client, 1, 2, policy_version=6), step(client, 2, 2)) == (group(2), group(3))
    assert step(client, 0, 2, adapter=MATH) == group(4, adapter=MATH)
    assert [client.counters()[name] for name in ("received_samples", "stale_samples")] == [8, 2]
    assert numbers(open_dataset(tmp_path)) == [0, 1, 2, 3, 4]
    (kept,) = tmp_path.glob("queue/puts/*.unknown")  # which version 1 may never have acknowledged
    assert (wire.decode(kept.read_bytes()), len(caplog.messages)) == (group(7), 1)


def test_the_golden_wire_bytes_and_queue_of_version_3_carry_on(serve, tmp_path):
    ragged = wire.decode((V3 / "wire" / "ragged.arrows").read_bytes())
    assert [sample.channels["sampling_ids"].tolist() for sample in ragged] == [[[2, 9], [], [4]], [[5, 6, 7]]] * 2
    assert (grouping_of(ragged).group.tolist(), ragged[3].group_id, ragged.origin.tokenizer) == (
        [0, 0, 2, 2],
        "q",
        "golden",
    )
    shutil.copytree(V3 / "queue", tmp_path, dirs_exist_ok=True)
    client = serve()
    client.put(ragged, source="code", key="ragged")
    assert client.score("late", 3)
    client.put(group(3)[1:], group_size=2)
    held = client.open_step(1, batch_size=2, policy_version=0)
    assert (held[1].advantages.tolist(), held.reward_measures()["eval/reward"]) == ([1], 0.5)
    assert [sample.reward for sample in step(client, 2, 6)] == [0, 1, 0, 3, 0, 1]
    client.flush()
    history = history_columns(open_dataset(tmp_path))
    assert history["step"].to_pylist() == [0, 0, None, None, None, None, 1, 1, *[2] * 6]
    assert history["fate"].to_pylist()[2:6:2] == ["passed_over", "evaluation"]


def assert_has_the_released_status(client):
    expected = json.loads((V2 / "queue-status.json").read_text())
    assert [{name: queue[name] for name in expected[0]} for queue in client.status()] == expected


def test_the_golden_queue_of_version_2_carries_on(serve, tmp_path, journal):
    serve()
    client = serve(max_staleness=2)
    assert_has_the_released_status(client)
    client.put(group(2, weight_versions=[5]), key="second")  # from before the snapshot
    for key in ("first", "uncopied"):
        with pytest.raises(ConfigError, match="already used"):
            client.put(group(99, weight_versions=[5]), key=key)
    with pytest.raises(QueueError, match="serves the run golden"):
        wire.Client(serve.server.url, run="other").claim()
    client = wire.Client(serve.server.url, run="golden")
    assert step(client, 1, 2) == group(2, weight_versions=[5])
    assert [sample.tokens[:2].tolist() for sample in step(client, 2, 4)] == [[6, 0], [7, 0], [6, 1], [7, 1]]
    third = step(client, 3, 6, policy_version=7)
    assert (numbers(third), third[1].channels["entropy"].tolist(), third[5].images) == (
        [9, 12, 1],
        [0.5, 1],
        [drawn(0)],
    )
    assert [numbers(step(client, i, 2, policy_version=5, adapter=MATH)) for i in range(2)] == [[3], [4]]
    assert numbers(step(client, 0, 2, adapter=AdapterRef("taken"))) == [10]
    dataset = open_dataset(tmp_path)
    dataset.verify()
    assert (len(dataset), numbers(dataset[:26])) == (28, list(range(13)))
    fates = history_columns(dataset)["fate"].to_pylist()
    assert fates[-10:] == ["trained"] * 4 + ["stale"] * 2 + ["trained"] * 4
    assert not journal.exists()


@pytest.mark.parametrize("failing_sync", range(5))
def test_a_migration_that_is_cut_off_is_finished_at_the_next_start(serve, journal, monkeypatch, failing_sync):
    syncs = iter(range(999))

    def fsync(_):
        if next(syncs) == failing_sync:
            raise KeyboardInterrupt

    wire.access.user_token()
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(KeyboardInterrupt):
        serve()
    assert_has_the_released_status(serve())


def test_an_event_that_was_cut_off_never_happened(serve, journal):
    journal.write_bytes(journal.read_bytes() + b'0123456789abcdef {"event":"release","ten')
    assert_has_the_released_status(serve())


def resealed(content):
    texts = [line[17:] for line in content.splitlines()]
    return b"".join(b"%s %s\n" % (xxhash.xxh3_64_hexdigest(text).encode(), text) for text in texts)


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("journal.log", lambda content: content.replace(b'"rollouts":2', b'"rollouts":3'), "line 2 does not match"),
        ("journal.log", lambda content: content[:-1] + b" ", "does not match its checksum"),
        ("journal.log", lambda content: content + content.splitlines(True)[2], "is not a possible event"),
        ("journal.log", lambda content: b"".join(content.splitlines(True)[:-1]), "lacks puts"),
        ("journal.log", lambda content: resealed(content.replace(b"[1,3]", b"[1,99]")), "has other groups"),
        ("journal.log", lambda content: resealed(content.replace(b'version":2}', b'version":3}', 1)), "Upgrade"),
        ("journal.log", lambda _: b"", "it is empty"),
        ("keys.sqlite", lambda _: b"", "lacks the keys"),
        ("puts/*", lambda content: content[:-1], "does not have the"),
    ],
)
def test_damage_is_named_and_nothing_is_changed(serve, tmp_path, journal, pattern, change, message):
    path = min(journal.parent.glob(pattern))
    path.write_bytes(change(path.read_bytes()))
    assert_refused_untouched(serve, tmp_path, f"{path.name} .*{message}")
