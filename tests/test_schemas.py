import base64
import hashlib
import json
import shutil
import struct

import jsonschema
import msgspec
import pyarrow as pa
import pytest
import xxhash

from datastream import AdapterRef, Channel, DataStream, Sample, open_dataset, write_dataset
from datastream.convert import convert_dataset
from datastream.errors import FormatError
from datastream.sample.origin import Scorer
from datastream.select import select_dataset
from datastream.select.splitting import split
from tests.convert.helpers import real_template
from tests.recorded import chat, recorded
from tests.strategies import bits
from tools.export_schemas import FOLDER, arrow_schemas, text_files

GOLDEN = FOLDER / "golden" / "v1" / "dataset"
GOLDEN_CHANNELS = (
    Channel("entropy", "float16", fill=-1, default=0.5),
    Channel("is_tool_output", "bool"),
    Channel("never_set", "float64"),
    Channel("routed_experts", "int32", shape=(2, 1), fill=-1, span="tokens", describes="input"),
)
# Two writes: the last sample was appended, so its ids are not those of the first.
GOLDEN_SAMPLES = [
    Sample(
        [1, 7, 9, 4, 5, 2],
        4,
        loss_mask=[1, 0, 1, 1],
        loss_weights=[1, 0, 0.1, 1e-30],
        advantages=[0.3, 0, -0.0, 0.3],
        rollout_log_probs=[-1, -2, -3, -4],
        old_log_probs=[-1.5, -2, -3, -4],
        ref_log_probs=[-1, -2.5, -3, -4],
        teacher_log_probs=[-1, -2, -3.5, -4],
        reward=1.0,
        group_id="q17",
        rollout_id="q17/2",
        weight_versions=[11, 12],
        adapter=AdapterRef("math", slot=0, registration_id="r-81", serving_version=3),
        metadata={"source": "数学", "tries": [1, 2.5, None, True]},
    ),
    Sample([2**31 - 1], 0),
    Sample([3, 4], 2, advantages=[0, 0], reward={"accuracy": 0.0, "format": 0.5}, group_id="q17", status="truncated"),
    Sample([5, 6], 1, group_id="q17", rollout_id="q17/2", status="aborted", adapter=AdapterRef("math")),
    Sample([8, 9], 1, group_id="q17", rollout_id="q17/2"),
]
GOLDEN_USER_VALUES = {"entropy": [0.25], "is_tool_output": [True], "routed_experts": [[[0], [1]], [[2], [3]]]}


def test_the_published_schemas_are_those_of_the_code():
    for name, content in text_files().items():
        assert (FOLDER / name).read_bytes() == content, "run make schemas"
    for name, schema in arrow_schemas().items():
        assert pa.ipc.open_stream(FOLDER / f"{name}.arrows").schema.equals(schema, check_metadata=True)


def test_the_golden_dataset_of_version_1_opens_whole():
    dataset = open_dataset(GOLDEN)
    dataset.verify()
    assert list(map(bits, dataset[:4])) == list(map(bits, GOLDEN_SAMPLES[:4]))
    assert {name: values.tolist() for name, values in dataset[4].channels.items()} == GOLDEN_USER_VALUES
    assert (len(dataset), dataset.channels[7:], dataset.origin.tokenizer) == (5, GOLDEN_CHANNELS, "golden")
    assert [batch.indices.tolist() for batch in DataStream(dataset, batch_size=1, shuffle=False)] == [
        [0, 3],
        [1],
        [2],
        [4],
    ]


def test_the_golden_dataset_can_be_appended_to(tmp_path):
    copy = shutil.copytree(GOLDEN, tmp_path / "copy")
    assert write_dataset(copy, GOLDEN_SAMPLES, mode="append") == [*open_dataset(GOLDEN), *GOLDEN_SAMPLES]


@pytest.mark.parametrize("fresh", [False, True])
def test_a_reader_that_follows_the_format_page_needs_no_datastream(tmp_path, fresh):
    folder = write_dataset(tmp_path, open_dataset(GOLDEN)[:3]).folder.path if fresh else GOLDEN
    manifest = json.loads((folder / "manifest.json").read_text())
    jsonschema.validate(manifest, json.loads((FOLDER / "manifest.schema.json").read_text()))
    rows = {}
    for kind in ("shards", "index"):
        for entry in manifest[kind]:
            content = (folder / entry["name"]).read_bytes()
            assert (len(content), hashlib.sha256(content).hexdigest()) == (entry["bytes"], entry["sha256"])
            rows.setdefault(kind, []).extend(pa.ipc.open_file(content).get_batch(0).to_pylist())
    assert [row["tokens"] for row in rows["shards"]] == [
        s.tokens.tolist() for s in GOLDEN_SAMPLES[: manifest["samples"]]
    ]
    assert [tuple(row.values()) for row in rows["index"][:3]] == [
        (6, 3, 2, 0, 0, 0),
        (1, 0, 1, 0, 1, 1),
        (2, 1, 1, 1, 2, 0),
    ]


NEWEST = FOLDER / "golden" / "v3" / "dataset"
NEWEST_RECORDS = [
    {"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]},
    {"text": "A document that is cut in two, at 24 tokens.", "weight": 1, "pieces": 2},
]


def test_the_golden_dataset_of_version_3_opens_whole():
    dataset = open_dataset(NEWEST)
    dataset.verify()
    assert [json.loads(sample.record.content) for sample in dataset[:3]] == [*NEWEST_RECORDS, NEWEST_RECORDS[1]]
    assert [(r.file, r.line, r.piece, r.weight) for r in dataset.records([0, 1, 2])] == [
        ("chats.jsonl", 1, 0, 1),
        ("chats.jsonl", 2, 0, 2),
        ("chats.jsonl", 2, 1, 2),
    ]
    rollout = Sample([1, 7, 9], 2, ref_log_probs=[-1, -2], channels={"sampling_ids": [[7, 3, 4], []]})
    assert (dataset[3], dataset[3].record_id) == (rollout, rollout.record_id)
    assert dataset.origin.template_variables == {"enable_thinking": False}
    assert dataset.scorers == {"ref_log_probs": (Scorer("golden", "c" * 64, 0.6),)}
    assert [entry.unpacked is not None for entry in dataset.manifest.shards] == [False, True]
    assert split(dataset, 1, seed=0)[1].numbers.tolist() == [0]


def test_the_ids_of_the_golden_records_are_those_that_a_conversion_gives_today(tmp_path):
    records = [NEWEST_RECORDS[0], {"text": NEWEST_RECORDS[1]["text"]}]
    convert_dataset(records, tmp_path / "data", tokenizer=real_template("qwen2_5"), workers=1)
    assert (
        open_dataset(tmp_path / "data").record_ids([0, 1]).tolist() == open_dataset(NEWEST).record_ids([0, 1]).tolist()
    )


def test_a_reader_that_follows_the_format_page_checks_blocks_and_reads_records():
    manifest = json.loads((NEWEST / "manifest.json").read_text())
    jsonschema.validate(manifest, json.loads((FOLDER / "manifest.schema.json").read_text()))

    def rows_of(entry):
        content = (NEWEST / entry["name"]).read_bytes()
        assert base64.b64decode(entry["blocks"]) == xxhash.xxh3_64_digest(content)[:4]
        return pa.ipc.open_file(content).get_batch(0).to_pylist()

    (block,) = rows_of(manifest["shards"][0]["records"])
    records = msgspec.msgpack.decode(pa.decompress(block["data"], block["bytes"], "zstd"))
    assert [json.loads(content or "null") for _, content, *_ in records] == [*NEWEST_RECORDS, None]
    first, second = (rows_of(entry["keys"]) for entry in manifest["index"])
    assert [(row["record_id"], row["piece"]) for row in first] == [(record[0], record[4]) for record in records]
    assert second == [{"record_id": xxhash.xxh3_64_intdigest(struct.pack("<3i", 1, 7, 9)), "piece": 0}]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_older_datasets_take_appends_and_selections(tmp_path, version):
    path = shutil.copytree(FOLDER / "golden" / version / "dataset", tmp_path / "data")
    old = list(open_dataset(path))
    dataset = recorded(path, [chat("Why?")], mode="append")
    dataset.verify()
    assert (dataset[:-1], dataset[0].record, dataset.place_of(-1)) == (old, None, "raw.jsonl, line 1")
    select_dataset(path, tmp_path / "out", where="line IS NULL")
    assert [(s, s.record_id) for s in open_dataset(tmp_path / "out")] == [(s, s.record_id) for s in old]


def test_a_pending_sample_that_an_older_index_counts_is_never_trained(tmp_path):
    older = open_dataset(FOLDER / "golden" / "v2" / "pending")
    older.verify()
    with pytest.raises(FormatError, match="pending samples, which are not to be trained"):
        DataStream(older, 2)[0]
    select_dataset(older, tmp_path / "out")
    assert DataStream(tmp_path / "out", 2)[0].totals.targets == 1


def test_the_pieces_of_documents_that_an_older_release_cut_stay_on_one_side():
    older = open_dataset(FOLDER / "golden" / "v2" / "documents")
    for seed in range(8):
        train, test = ({int(sample.tokens[0]) for sample in part} for part in split(older, 2, seed))
        assert (len(test), train & test) == (2, set())
