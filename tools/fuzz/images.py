"""Targets: image files, records with images, and the image column in datasets, exports and wire bytes."""

import base64
import io
import json
import shutil
import tempfile
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
import pyarrow as pa
from PIL import Image

from datastream import DataStream, DatastreamError, DatastreamWarning, Samples, open_dataset, wire, write_dataset
from datastream.convert import Converter, convert_dataset, dataset_stats, export_dataset, show_html
from datastream.errors import ConvertError, WireError
from tests.images import FAMILIES, drawn, tiny_processor
from tools.fuzz.mutations import mutate_bytes, mutate_json
from tools.fuzz.stored import change_file, fresh_copy

_BASE64 = base64.b64encode(drawn(0, (4, 3))).decode()
_URL, _TEXT = f"data:image/png;base64,{_BASE64}", {"type": "text", "text": "What?"}
_ANSWER = {"role": "assistant", "content": "Noise."}
_CALLING = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": {}}}]}
_GEMINI = {"inlineData": {"mimeType": "image/png", "data": _BASE64}}
_PARTS = [
    {"type": "image_url", "image_url": {"url": _URL, "detail": "low"}},
    {"type": "input_image", "image_url": _URL},
    {"type": "image", "path": "x", "weight": 1},
    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": _BASE64}},
    {"image": {"format": "png", "source": {"bytes": _BASE64}}},
]


def _asking(part, *rest):
    return {"messages": [{"role": "user", "content": [part, _TEXT]}, *rest, _ANSWER]}


RECORDS = [
    *map(_asking, _PARTS),
    *(_asking(_TEXT, _CALLING, {"role": "tool", "content": [_TEXT, part]}) for part in _PARTS),
    _asking({"type": "image", "index": 0}) | {"images": [{"bytes": None, "path": "x"}]},
    {
        "conversations": [{"from": "human", "value": "<image>"}, {"from": "gpt", "value": "A<image>"}],
        "image": ["x"] * 2,
    },
    {"prompt": "<image>Q", "chosen": "A", "rejected": "B", "images": ["x"], "rejected_images": [_URL]},
    {"contents": [{"parts": [_GEMINI]}, {"role": "model", "parts": [{"text": "A"}]}]},
    _asking(_TEXT, _CALLING, {"parts": [{"functionResponse": {"name": "look", "response": {}, "parts": [_GEMINI]}}]}),
]


@cache
def _converter(family, folder=None, max_length=None):
    options = {"preference": "both", "on_dropped": "keep", "overlong": "truncate", "max_length": max_length}
    return Converter(tiny_processor(family), image_folder=folder, **options)


def _stream(samples, rng):
    options = rng.choice([{}, {"layout": "tree"}, {"layout": "packed", "max_length": 40, "overlong": "truncate"}])
    for batch in DataStream(samples, batch_size=2, **options):
        dict(batch)


def _converts_or_is_bad(converter, record, rng):
    try:
        with warnings.catch_warnings(action="ignore", category=DatastreamWarning):
            samples = converter.samples(record)
    except DatastreamError as error:
        assert isinstance(error, ConvertError), f"it would stop the whole run: {error}"  # noqa: PT017
        raise
    try:
        checked = Samples(samples, image_processor=converter.image_processor)
        assert checked == samples
        if len(checked.image_spans().sample):
            for batch in DataStream(checked, batch_size=1, layout=rng.choice(["padded", "tree"])):
                dict(batch)
    except DatastreamError as error:
        raise AssertionError("convert accepted what cannot be loaded") from error


def image_files(folder, rng):
    """A case is an image with changed bytes. If it converts, the loader must get pixels of it."""
    exif = Image.Exif()
    exif[0x0112] = 6
    kind = rng.choice(["PNG", "JPEG", "WEBP", "GIF", "BMP"])
    options = {"exif": exif} if kind in ("PNG", "JPEG", "WEBP") else {}
    (folder / "case").write_bytes(data := mutate_bytes(drawn(0, (9, 5), kind, **options), rng))
    record = {"prompt": "<image>", "completion": "A", "image": data}
    with warnings.catch_warnings(action="ignore"):  # Pillow's, of damaged metadata
        _converts_or_is_bad(_converter(rng.choice(FAMILIES)), record, rng)


def image_records(folder, rng):
    (folder / "x").write_bytes(drawn(1))
    record = rng.choice(RECORDS)
    if rng.random() < 0.2:
        record = record | dict([rng.choice(list(rng.choice(RECORDS).items()))])
    if isinstance(record := mutate_json(record, rng), dict):
        _converts_or_is_bad(_converter(rng.choice(FAMILIES), folder, rng.choice([None, None, 40])), record, rng)


@cache
def _stored(family, folder):
    """Return a folder with a small dataset and its exports."""
    path, converter = Path(tempfile.mkdtemp(dir=folder)), _converter(family)
    shown = [[], [drawn(0, (4, 3))], [drawn(1, (3, 2)), drawn(0, (4, 3))]]
    records = [{"prompt": "<image>Q" * len(own) or "Q", "completion": "A", "images": own} for own in shown]
    samples = [sample for record in records for sample in converter.samples(record)]
    dataset = write_dataset(path / "data", samples, image_processor=converter.image_processor)
    for name in ("jsonl", "parquet"):
        export_dataset(dataset, path / f"samples.{name}")
        export_dataset(
            dataset, path / f"labels.{name}", labels=True, may_lose=["loss_weights", "advantages", "rewards"]
        )
    return path


def _sent(dataset, rng):
    table, sink = Samples(dataset).table, io.BytesIO()
    if changes_settings := rng.random() < 0.5:
        stated = json.loads(table.schema.metadata[b"datastream"])
        stated["image_processor"] = mutate_json(stated["image_processor"], rng)
        table = table.replace_schema_metadata({"datastream": json.dumps(stated)})
    options = pa.ipc.IpcWriteOptions(compression=rng.choice([None, None, "zstd"]))
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    try:
        return wire.decode(sink.getvalue() if changes_settings else mutate_bytes(sink.getvalue(), rng))
    except Exception as error:
        assert isinstance(error, WireError)  # noqa: PT017
        raise


def _exported(path, folder, rng):
    content = (file := path / f"{rng.choice(['samples', 'labels'])}.{rng.choice(['jsonl', 'parquet'])}").read_bytes()
    if file.suffix == ".jsonl":
        rows = (mutate_json(row, rng) for row in map(msgspec.json.decode, content.splitlines()))
        content = "\n".join(map(json.dumps, rows)).encode()
    (case := folder / file.name).write_bytes(content if file.suffix == ".jsonl" else mutate_bytes(content, rng))
    shutil.rmtree(folder / "case", ignore_errors=True)
    convert_dataset(case, folder / "case", workers=1, bad_records=folder / "bad")
    return open_dataset(folder / "case")


def image_column(folder, rng):
    """A case is wire bytes, an export or a file of a dataset. What passes the checks must be copied unchanged."""
    path, kind = _stored(rng.choice(FAMILIES), folder), rng.choice(["wire", "wire", "export", "shards", "index"])
    with warnings.catch_warnings(action="ignore"):
        if kind == "wire":
            samples = _sent(open_dataset(path / "data"), rng)
        elif kind == "export":
            samples = _exported(path, folder, rng)
        else:
            change_file(case := fresh_copy(path / "data", folder), kind, mutate_bytes, rng)
            samples = open_dataset(case)
        with suppress(DatastreamError):
            _stream(samples, rng)
        if kind != "wire":
            samples.verify()
        try:
            copy = write_dataset(folder / "copy", samples, mode="overwrite")
            assert copy == samples
            dataset_stats(copy), show_html(copy)
        except DatastreamError as error:
            raise AssertionError("what passed the checks cannot be copied or shown") from error
