"""Input that a faulty writer could make, with checksums that match."""

import hashlib
import json
import shutil

import pyarrow as pa
import pytest
import xxhash

from datastream import Channel, DataStream, open_dataset, wire, write_dataset
from datastream.errors import FormatError, QueueError
from tests.stream.helpers import numbered
from tests.test_schemas import GOLDEN


def change_entry(folder, kind, **fields):
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest[kind][0].update(fields)
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("kind", ["shards", "index"])
@pytest.mark.parametrize("name", ["../{name}", "{outside}", "file://{outside}", "{name}/../../{name}", "..\\{name}"])
def test_a_manifest_cannot_point_outside_its_folder(tmp_path, kind, name):
    folder = tmp_path / "data"
    own = getattr(write_dataset(folder, numbered(2)).manifest, kind)[0].name
    outside = (folder / own).rename(tmp_path / own)
    change_entry(folder, kind, name=name.format(name=own, outside=outside))
    with pytest.raises(FormatError, match=rf"manifest.json is damaged.*{kind}\[0\].name"):
        open_dataset(folder)
    write_dataset(folder, numbered(3), mode="overwrite")
    assert outside.exists()


@pytest.mark.parametrize("kind", ["shards", "index"])
@pytest.mark.parametrize("version", [pa.ipc.MetadataVersion.V4, pa.ipc.MetadataVersion.V5])
def test_a_compressed_file_is_refused_before_arrow_allocates_what_it_claims(tmp_path, kind, version):
    file = tmp_path / getattr(write_dataset(tmp_path, numbered(2)).manifest, kind)[0].name
    batch = pa.ipc.open_file(file.read_bytes()).get_batch(0)
    options = pa.ipc.IpcWriteOptions(compression="zstd", metadata_version=version)
    with pa.ipc.new_file(file, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    change_entry(tmp_path, kind, bytes=file.stat().st_size, sha256=digest, blocks="")
    with pytest.raises(FormatError, match=f"{file.name} is damaged: its record batch is compressed"):
        DataStream(tmp_path)[0]


def test_a_channel_with_more_dimensions_than_an_array_can_have_is_refused(tmp_path):
    write_dataset(tmp_path, numbered(2), channels=[Channel("deep", "int32", fill=-1, default=0)])
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["channels"][0]["shape"] = [1] * 70
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(FormatError, match="70 dimensions, but the limit is 8"):
        DataStream(tmp_path)


def test_a_state_that_is_not_json_is_a_format_error():
    loader = DataStream(numbered(2)).loader()
    endless = []
    endless.append(endless)
    for value in ("\ud800", endless):
        with pytest.raises(FormatError, match="not what state_dict"):
            loader.load_state_dict(loader.state_dict() | {"data": value})


@pytest.mark.parametrize("rows", [b"[2,99]", b"[2]", b"[]"])
def test_a_journal_whose_groups_are_not_their_puts_rows_is_named(tmp_path, rows):
    journal = shutil.copytree(GOLDEN.parent / "queue", tmp_path / "copy") / "queue" / "journal.log"
    texts = [line[17:].replace(b"[2,3]", rows) for line in journal.read_bytes().splitlines()]
    journal.write_bytes(b"".join(b"%s %s\n" % (xxhash.xxh3_64_hexdigest(text).encode(), text) for text in texts))
    with (
        pytest.raises((FormatError, QueueError), match=r"journal\.log is damaged"),
        wire.Server(tmp_path / "copy") as server,
        wire.Client(server.url) as client,
    ):
        client.step(2, batch_size=2, policy_version=0, timeout=0)
