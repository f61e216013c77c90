import dataclasses
import json
import pickle
import shutil
import struct
import zlib

import msgspec
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from datastream import Channel, Mixture, Sample, Samples, open_dataset, wire, write_dataset
from datastream.errors import ConfigError, FormatError, SampleError, WireError
from datastream.interop.miles import to_miles
from datastream.interop.slime import to_slime
from datastream.interop.trl import to_trl
from datastream.interop.verl import to_verl
from datastream.rollout import RolloutBuilder, group_advantages, merge_turns
from datastream.sample.images.column import SPAN_FIELDS
from datastream.sample.images.encoded import MAX_IMAGE_BYTES
from datastream.sample.prefixes import common_prefixes
from datastream.select import select_dataset, split_dataset
from tests.images import FAMILIES, PLACEHOLDER, SETTINGS, about, drawn, processed, tiny_processor
from tests.store.test_remote import far, reads
from tools.export_schemas import FOLDER

IMAGES = [drawn(n) for n in range(4)]
A, B, C, _ = IMAGES
OTHER = msgspec.structs.replace(SETTINGS, pixels=SETTINGS.pixels | {"patch_size": 8})
GOLDEN = FOLDER / "golden" / "v2"
rows = st.lists(st.lists(st.sampled_from(IMAGES), max_size=3), min_size=1, max_size=8)


def held(*samples):
    return Samples(samples, image_processor=SETTINGS)


def stored_bytes(dataset):
    return [(dataset.folder.path / entry.name).read_bytes() for entry in dataset.manifest.shards]


def spans(samples):
    return np.stack(samples.image_spans(), axis=1).tolist()


@settings(max_examples=12)
@given(rows, rows, st.integers(500, 5000), st.randoms())
def test_every_route_keeps_each_samples_images_and_spans(tmp_path_factory, first, second, shard_bytes, random):
    folder = tmp_path_factory.mktemp("routes")
    parts = [[about(*images, reward=1.0, group_id=str(n)) for images in part] for n, part in enumerate((first, second))]
    for part in parts:
        dataset = write_dataset(folder / "a", part, image_processor=SETTINGS, mode="append", shard_bytes=shard_bytes)
    dataset.verify()
    samples = parts[0] + parts[1]
    expected = [[n, 1 + 4 * k, 4 + 4 * k] for n, sample in enumerate(samples) for k in range(len(sample.images))]
    select_dataset(dataset, folder / "b", weight="1")
    mixture = Mixture([held(*parts[0]), held(*parts[1])])
    for route in (
        open_dataset(folder / "a"),
        open_dataset(folder / "b"),
        mixture,
        write_dataset(folder / "c", mixture),
        pickle.loads(pickle.dumps(dataset[:])),
        wire.decode(wire.encode(dataset)),
        wire.decode(wire.encode(mixture, compression="zstd")),
    ):
        assert (list(route), spans(route)) == (samples, expected)
        assert route.image_processor == (SETTINGS if expected else None)
    chosen = random.choices(range(len(samples)), k=5)
    assert dataset.take(chosen) == mixture.take(chosen) == [samples[n] for n in chosen]
    assert [s.images for s in group_advantages(dataset)] == [s.images for s in samples]
    for shard, chunk in zip(stored_bytes(dataset), dataset.chunks(), strict=True):
        used = {image for sample in chunk.samples(0, len(chunk)) for image in sample.images}
        assert [shard.count(image) for image in IMAGES] == [image in used for image in IMAGES]


def test_samples_about_a_few_large_images_fill_one_shard_however_they_arrive(tmp_path):
    images = [drawn(n, (1000, 1000), "BMP") for n in range(3)]
    samples = [about(images[n % 3]) for n in range(30)]
    dataset = write_dataset(tmp_path / "a", iter(samples), image_processor=SETTINGS, shard_bytes=10 << 20)
    assert [shard.bytes // 10**6 for shard in dataset.manifest.shards] == [9]
    assert write_dataset(tmp_path / "b", held(*samples), shard_bytes=10 << 20).manifest == dataset.manifest
    assert len(pickle.dumps(dataset.take([0, 3]))) < 1.01 * len(images[0])


def test_a_group_of_eight_about_one_image_is_sent_as_one_image_and_its_tokens():
    image, rng = drawn(0, (256, 256), "JPEG"), np.random.default_rng(0)
    group = [
        about(bytes(bytearray(image)), answer=rng.integers(10, 999, 200), group_id="q", reward=n) for n in range(8)
    ]
    tokens = sum(sample.tokens.nbytes for sample in group)
    for samples in (held(*group), Mixture([held(*group[:4]), held(*group[4:])])):
        assert len(wire.encode(samples)) < 1.1 * (len(image) + tokens)


def test_the_shards_of_data_without_images_are_version_1_byte_for_byte(tmp_path):
    text = [about(), about(answer=[7])]
    plain = write_dataset(tmp_path / "plain", text)
    mixed = write_dataset(tmp_path / "mixed", [*text, about(A)], image_processor=SETTINGS)
    assert (plain.manifest.format_version, mixed.manifest.format_version) == (3, 3)
    select_dataset(mixed, tmp_path / "selected", where="images = 0")
    write_dataset(tmp_path / "given", text, image_processor=SETTINGS)
    for name in ("selected", "given"):
        assert (tmp_path / name / "manifest.json").read_bytes() == (tmp_path / "plain" / "manifest.json").read_bytes()
    for samples in (mixed[:2], held(*text)):
        sent, expected = (pa.ipc.open_stream(wire.encode(own)).read_all() for own in (samples, text))
        assert sent.equals(expected, check_metadata=True)
    released = FOLDER / "golden" / "v1"
    copy = write_dataset(tmp_path / "copy", open_dataset(released / "training" / "data"))
    assert copy.fingerprint == open_dataset(released / "training" / "data").fingerprint
    sent = (released / "wire" / "plain.arrows").read_bytes()
    assert wire.decode(sent).schema.equals(pa.ipc.open_stream(sent).schema, check_metadata=True)


def test_a_channel_may_be_named_images_only_in_data_without_any(tmp_path):
    channel, sample = Channel("images", "int32"), Sample([1, 2], 1, channels={"images": [3]})
    dataset = write_dataset(tmp_path, [sample], channels=[channel])
    assert wire.decode(wire.encode(dataset)) == [sample]
    with pytest.raises(SampleError, match="cannot be named 'images'"):
        write_dataset(tmp_path, held(about(A)), mode="append")
    assert open_dataset(tmp_path) == [sample]


def test_the_golden_files_of_version_2_open_and_take_more(tmp_path):
    one, two = ((GOLDEN / name).read_bytes() for name in ("one.png", "two.jpg"))
    expected = [about(), about(one, group_id="q"), about(two, one, group_id="q")]
    dataset = open_dataset(GOLDEN / "dataset")
    dataset.verify()
    assert (dataset, dataset.image_processor, spans(dataset)) == (expected, SETTINGS, [[1, 1, 4], [2, 1, 4], [2, 5, 8]])
    for name in ("plain", "zstd"):
        assert wire.decode((GOLDEN / "wire" / f"{name}.arrows").read_bytes()) == expected
    copy = shutil.copytree(GOLDEN / "dataset", tmp_path / "copy")
    assert write_dataset(copy, [about(A)], mode="append") == [*expected, about(A)]
    # As another program reads it.
    manifest = json.loads((copy / "manifest.json").read_text())
    shard, index = (pa.ipc.open_file(copy / manifest[kind][1]["name"]).read_all() for kind in ("shards", "index"))
    assert shard["images"][0].as_py() == [{"start": 1, "stop": 4, "data": one}]
    assert index["image_spans"][0].as_py() == [{"start": 1, "stop": 4}]


def test_the_index_alone_says_where_to_cut(tmp_path):
    local = write_dataset(tmp_path / "data", held(about(A, B), about(), about(C)))
    (tmp_path / "reads").touch()
    dataset = far(local)
    cuts = [dataset.image_spans().cut(dataset.sample_index.length, limit).tolist() for limit in (1, 3, 4, 6, 8)]
    assert cuts == [[1, 1, 1], [1, 3, 1], [4, 3, 4], [5, 3, 6], [8, 3, 7]]
    assert not any("shard" in name for name in reads(local))


@pytest.mark.parametrize("family", FAMILIES)
def test_spans_are_found_in_the_tokens_of_each_familys_processor(family):
    processor, images = tiny_processor(family), [drawn(0, (30, 30)), drawn(1, (40, 12)), drawn(2, (9, 9))]
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": "Hi"}]
    (tokens,) = processed(processor, [{"role": "user", "content": content}])["input_ids"]
    samples = Samples([Sample(tokens, 2, images=images)], image_processor=processor)
    placeholder = samples.image_processor.placeholder
    for part, (_, start, stop) in zip(content[:3], spans(samples), strict=True):
        (alone,) = processed(processor, [{"role": "user", "content": [part]}])["input_ids"]
        first, last = np.flatnonzero(alone == placeholder)[[0, -1]]
        assert tokens[start:stop].tolist() == alone[first : last + 1].tolist()
    again = Samples(list(samples), image_processor=json.loads(msgspec.json.encode(samples.image_processor)))
    assert wire.encode(again) == wire.encode(samples)
    with pytest.raises(ConfigError, match="whole processor"):
        Samples(list(samples), image_processor=processor.image_processor)
    if family in ("idefics3", "llava", "gemma3"):
        with pytest.raises(SampleError, match="do not truncate inside an image"):
            Samples([Sample(tokens[: stop - 1], 0, images=images)], image_processor=processor)


def claiming(width, height):
    """A PNG's first chunks, with no pixel behind them."""
    header = b"IHDR" + struct.pack(">II", width, height) + A[24:29]
    return A[:12] + header + struct.pack(">I", zlib.crc32(header)) + A[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Sample([1], 0, images=A), "must be a list"),
        (lambda: about("cat.png"), "must be the bytes"),
        (lambda: about(Image.new("RGB", (2, 2))), "must be the bytes"),
        (lambda: about(A, b"<html>"), r"images\[1\] is not a PNG"),
        (lambda: about(A + bytes(MAX_IMAGE_BYTES)), "bytes, but the limit"),
        *[(lambda side=side: about(claiming(side, side)), "pixels, which is") for side in (8193, 10_000, 10**6)],
        (lambda: Samples([about(), about(A)]), "sample 1: it has images, which need the model's processor"),
        (lambda: held(dataclasses.replace(about(A, B), images=[A])), "has 1 images, but .* stand for 2"),
        (lambda: held(dataclasses.replace(about(A), images=[])), "has 0 images, but .* stand for 1"),
        (lambda: held(dataclasses.replace(about(A), response_length=4)), "is marked for training"),
        (
            lambda: held(Sample([1, PLACEHOLDER], 1, loss_mask=[0], images=[A])).with_channel("loss_mask", [[1]]),
            "is marked for training",
        ),
    ],
)
def test_bad_images_are_refused_by_name(make, cause):
    with pytest.raises(SampleError, match=cause):
        make()


def test_two_processors_are_never_joined(tmp_path):
    dataset, other = write_dataset(tmp_path / "a", held(about(A))), Samples([about(B)], image_processor=OTHER)
    for join in (
        lambda: Mixture([dataset, other]),
        lambda: write_dataset(tmp_path / "a", other, mode="append"),
        lambda: write_dataset(tmp_path / "a", [about(B)], image_processor=OTHER, mode="append"),
        lambda: Samples(dataset, image_processor=OTHER),
        lambda: select_dataset([dataset, other], tmp_path / "b"),
    ):
        with pytest.raises(ConfigError, match="patch_size is 4 in one and 8 in the other"):
            join()
    assert open_dataset(tmp_path / "a") == [about(A)]


def as_stream(*batches, **options):
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batches[0].schema, **options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"start": 2, "stop": 4, "data": A}, "placeholder tokens are elsewhere"),
        ({"start": 1, "stop": 99, "data": A}, "within the tokens"),
        ({"start": 1, "stop": 4, "data": b"text"}, "not a PNG"),
        (None, "holds a null"),
    ],
)
def test_the_wire_checks_the_images_of_another_writer(entry, cause):
    (batch,) = held(about(A)).table.to_batches()
    field = batch.schema.field("images")
    values = entry or {"start": 1, "stop": 4, "data": A}
    parts = [pa.array([values[part.name]], part.type) for part in SPAN_FIELDS]
    data = pa.array([values["data"]], pa.large_binary()).dictionary_encode()
    entries = pa.StructArray.from_arrays([*parts, data], fields=list(field.type.value_type), mask=pa.array([not entry]))
    column = pa.ListArray.from_arrays([0, 1], entries, field.type)
    with pytest.raises(WireError, match=cause):
        wire.decode(as_stream(batch.set_column(batch.num_columns - 1, field, column)))


def test_the_wire_and_shards_count_what_a_dictionary_unpacks_to(tmp_path):
    samples = held(about(A + bytes(1 << 20)))
    with pytest.raises(WireError, match="unpacks to"):
        wire.decode(wire.encode(samples, compression="zstd"), max_bytes=1 << 19)
    with pytest.raises(WireError, match="one record batch"):
        wire.decode(as_stream(*samples.table.to_batches() * 2))
    write_dataset(tmp_path, samples)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 3', '"format_version": 1'))
    with pytest.raises(FormatError, match="must be 2"):
        open_dataset(tmp_path)


@given(st.lists(st.lists(st.sampled_from(IMAGES[:2]), max_size=3), min_size=2, max_size=6))
def test_samples_share_a_prefix_up_to_their_first_different_image(images):
    samples = [about(*own) for own in images]
    mixture = Mixture([held(*samples[:1]), held(*samples[1:])])
    each = [(chunk, row) for chunk in mixture.chunks() for row in range(len(chunk))]
    order, common = common_prefixes(each, [len(sample.tokens) for sample in samples], ())

    def read(sample):
        return [(t, sample.images[n // 4] if t == PLACEHOLDER else None) for n, t in enumerate(sample.tokens.tolist())]

    for first in range(len(order)):
        for last in range(first + 1, len(order)):
            one, other = read(samples[order[first]]), read(samples[order[last]])
            shared = next((n for n, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), len(one))
            assert common[first + 1 : last + 1].min() == shared


def test_images_count_for_duplicates_splits_and_fingerprints(tmp_path):
    samples = held(about(A), about(B), about(A), about(B, A))
    select_dataset(samples, tmp_path / "out", dedup=True)
    assert open_dataset(tmp_path / "out") == samples.take([0, 1, 3])
    train, test = split_dataset(tmp_path / "out", tmp_path / "split", test=1)
    assert sorted(sample.images for sample in (*train, *test)) == sorted([[A], [B], [B, A]])
    assert samples[:1].fingerprint == samples[2:3].fingerprint != samples[1:2].fingerprint


def test_turns_join_only_if_their_images_do():
    first = about(A)
    later = [Sample([*first.tokens, PLACEHOLDER, 7], 1, images=[image, C]) for image in (A, B)]
    (merged,) = merge_turns([first, later[0]])
    assert (merged.images, merged.loss_mask.tolist()) == ([A, C], [1, 1, 0, 1])
    assert [sample.images for sample in merge_turns([first, later[1]])] == [[A], [B, C]]

    builder = RolloutBuilder()
    builder.add_prompt(first.tokens[:-2], images=[A])
    builder.add_response([5, 6])
    builder.add_observation([PLACEHOLDER], images=[C])
    builder.add_response([7])
    builder.add_observation([PLACEHOLDER], images=[B])
    assert (builder.images, builder.finish()) == ([A, C, B], [merged])
    builder.add_prompt([1])
    builder.add_response([2])
    assert [sample.images for sample in held(*builder.finish())] == [[A, C], []]


@pytest.mark.parametrize("export", [to_miles, to_slime, to_trl, to_verl, lambda data: data.to_hf()])
def test_what_cannot_carry_images_refuses_them(tmp_path, export):
    with pytest.raises((SampleError, ConfigError), match="images"):
        export(write_dataset(tmp_path, held(about(A, reward=1))))


def test_tokenized_rows_do_not_lose_their_images_on_the_way_in(tmp_path):
    import datasets

    rows = datasets.Dataset.from_dict({"input_ids": [[1, 2], [1, 9]], "pixel_values": [[], [0.5]]})
    with pytest.raises(SampleError, match="sample 1: it has pixel_values"):
        write_dataset(tmp_path, rows)
    write_dataset(tmp_path, rows.select([0]))
    assert [sample.tokens.tolist() for sample in open_dataset(tmp_path)] == [[1, 2]]
