import base64
import dataclasses
import io
import json
import re

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from datastream import Samples, open_dataset, write_dataset
from datastream.convert import Converter, convert_dataset, dataset_stats, export_dataset, show_html, show_text
from datastream.convert.read import copies
from datastream.errors import ConvertError
from datastream.select import select_dataset, split_dataset
from tests.convert.helpers import byte_tokenizer, write_lines
from tests.images import PLACEHOLDER, SETTINGS, about, drawn, tiny_processor
from tests.oracle import target_positions
from tools.command import command

ONE, TWO, LARGE = drawn(1), drawn(2, format="JPEG"), drawn(3, (1300, 130))
SAMPLES = [about(ONE, reward=1.0), about(), about(TWO, ONE), about(TWO), about(ONE, reward=1.0), about(LARGE)]


@pytest.fixture
def dataset(tmp_path):
    return write_dataset(tmp_path / "data", SAMPLES, image_processor=SETTINGS, shard_bytes=2000)


def test_a_page_shows_each_image_in_its_place_and_a_terminal_names_it(dataset):
    tokenizer = byte_tokenizer()
    page = show_html(dataset, [2, 5], tokenizer=tokenizer)
    shown = [Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(r'base64,([^"]+)', page)]
    assert [image.tobytes() for image in shown[:2]] == [Image.open(io.BytesIO(d)).tobytes() for d in (TWO, ONE)]
    assert shown[2].size == (640, 64)
    assert re.findall(r'title="position (\d+)', page)[:7] == ["0", "1", "4", "5", "8", "9", "10"]
    assert "img-src data:" in page
    names = "[image 0: 20x14 JPEG, 3 tokens]", "[image 1: 20x14 PNG, 3 tokens]"
    expected = f"{tokenizer.decode([1])}{names[0]}{tokenizer.decode([2])}{names[1]}{tokenizer.decode([2])}"
    assert expected in show_text(dataset, 2, tokenizer=tokenizer).plain
    assert (
        len(re.findall(rf"\n +\d+ +{PLACEHOLDER} ", show_text(dataset, 2, tokenizer=tokenizer, tokens=True).plain)) == 6
    )


def test_stats_count_images_and_tell_samples_apart_by_them(dataset, tmp_path, capsys):
    stats = dataset_stats(dataset)
    assert [(problem.kind, problem.examples) for problem in stats.warnings] == [("duplicates", [4])]
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    assert command("stats", dataset.location, "--tokenizer", tmp_path / "tokenizer") == 0
    assert "6 images (3 distinct) in 5 samples, which take 18 of the tokens" in capsys.readouterr().out


def test_select_and_split_carry_images(dataset, tmp_path):
    select_dataset(dataset, tmp_path / "kept", where="images > 0", dedup=True, weight="images + 1")
    kept = [dataclasses.replace(s, loss_weights=[len(s.images) + 1] * 2) for s in (SAMPLES[n] for n in (0, 2, 3, 5))]
    assert open_dataset(tmp_path / "kept") == kept
    sides = split_dataset(dataset, tmp_path / "split", test=2)
    assert sorted(s.images for side in sides for s in side) == sorted(s.images for s in SAMPLES)


def test_the_words_between_an_images_tiles_are_no_overlap(tmp_path):
    processor = tiny_processor("idefics3")
    converter, tokenizer = Converter(processor), processor.tokenizer
    question = "how many of the small red squares lie to the left of the blue one"
    records = [{"prompt": f"<image>{text}", "completion": "A", "image": ONE} for text in ("Why?", question)]
    words = tokenizer.encode("row 1 col 1 row 1 col 2 row 2 col 1 row 2 col 2")
    samples = []
    for (sample,) in map(converter.samples, records):
        place = sample.tokens.tolist().index(converter.image_processor.placeholder) + 4
        samples.append(dataclasses.replace(sample, tokens=[*sample.tokens[:place], *words, *sample.tokens[place:]]))
    data = Samples(samples, image_processor=processor)
    select_dataset(data, tmp_path / "out", decontaminate=data[1:], tokenizer=tokenizer)
    assert open_dataset(tmp_path / "out") == samples[:1]


@pytest.mark.parametrize("labels", [False, True])
@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet", "out"])
def test_an_export_reads_back(dataset, tmp_path, monkeypatch, name, labels):
    monkeypatch.setattr(copies, "_BYTES_AT_ONCE", 1000)
    export_dataset(dataset, tmp_path / name, labels=labels)
    report = convert_dataset(tmp_path / name, tmp_path / "back", workers=1)
    back = open_dataset(tmp_path / "back")
    assert (report.images, report.unused_fields, back.image_processor) == (6, {}, SETTINGS)
    assert labels or back == SAMPLES
    for ours, theirs in zip(back, SAMPLES, strict=True):
        assert (ours.tokens.tolist(), ours.images) == (theirs.tokens.tolist(), theirs.images)
        assert target_positions(ours) == target_positions(theirs)


@pytest.mark.parametrize("labels", [False, True])
def test_datasets_takes_an_exports_images_for_images(dataset, tmp_path, labels):
    (file,) = export_dataset(dataset, tmp_path / "out.parquet", labels=labels)
    rows = datasets.Dataset.from_parquet(str(file), cache_dir=tmp_path / "cache")
    assert [image.tobytes() for image in rows[2]["images"]] == [Image.open(io.BytesIO(d)).tobytes() for d in (TWO, ONE)]


def test_an_export_that_lost_its_processor_or_has_two_is_refused(dataset, tmp_path):
    frame = pd.read_parquet(export_dataset(dataset, tmp_path / "out.parquet")[0])
    frame.drop(columns=["provenance", "record_id"]).to_parquet(tmp_path / "bare.parquet")
    with pytest.raises(ConvertError, match="row 1: the record has images, but no tokenizer is given"):
        convert_dataset(tmp_path / "bare.parquet", tmp_path / "back")
    rows = list(map(json.loads, export_dataset(dataset, tmp_path / "out.jsonl")[0].read_text().splitlines()))
    rows[2]["image_processor"]["pixels"]["patch_size"] = 8
    with pytest.raises(ConvertError, match=r"two.jsonl:3: the image processor of the record is not that of .*jsonl:1"):
        convert_dataset(write_lines(tmp_path / "two.jsonl", rows), tmp_path / "back", workers=1)


def test_damaged_parquet_metadata_is_an_error_and_no_abort(tmp_path):
    pq.write_table(pa.table({"input_ids": [[1, 2]]}), file := tmp_path / "rows.parquet")
    # The schema's list becomes required, so the column has fewer levels than its statistics count.
    optional, required = (b"\x35%c\x18\x09input_ids" % repetition for repetition in (2, 0))
    assert optional in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(optional, required))
    with pytest.raises(ConvertError, match=r"cannot read .*histogram size mismatch"):
        convert_dataset(file, tmp_path / "out")
