import base64
import copy
import io
import json
import os
import re
import struct
import zlib
from pathlib import Path

import datasets
import msgspec
import pandas as pd
import pytest
import transformers
from PIL import Image

from datastream import DataStream, Samples, open_dataset
from datastream.convert import Converter, check_template, convert_dataset
from datastream.convert.chat.vision import files_with_sizes_of, with_sizes_of
from datastream.convert.job import blocks
from datastream.convert.read.records import Record
from datastream.errors import ConfigError, ConvertError
from datastream.sample.images.encoded import MAX_IMAGE_BYTES
from datastream.sample.images.settings import as_settings
from tests.convert.helpers import IGNORE_COUNTS, chat, convert, real_template, trained_text, write_lines
from tests.images import FAMILIES, drawn, processed, save_processor, tiny_processor
from tests.oracle import target_positions

pytestmark = IGNORE_COUNTS

ONE, TWO = drawn(1), drawn(2, (9, 40), "JPEG")
BASE64 = base64.b64encode(ONE).decode()
URL = f"data:image/png;base64,{BASE64}"
ASKED = chat(("user", "<image>What?"), ("assistant", "Noise."))


def said(role, *parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": role, "content": content}


def turned(seed):
    """A photo that a camera stored on its side."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return drawn(seed, (40, 9), "JPEG", exif=exif)


CONVERSATIONS = [
    [said("user", ONE, "What?"), said("assistant", "Noise.")],
    [said("system", "Look."), said("user", "Is ", ONE, " like\n", TWO, ONE), said("assistant", "No.")],
    [said("user", TWO), said("assistant", "A."), said("user", "And", turned(3)), said("assistant", "B.")],
    [said("user", "No image."), said("assistant", "Right.")],
]


@pytest.fixture(scope="module")
def qwen():
    return tiny_processor("qwen3_vl")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data" / "img").mkdir(parents=True)
    (tmp_path / "data" / "img" / "one.png").write_bytes(ONE)
    (tmp_path / "data" / "img" / "two.jpg").write_bytes(TWO)
    return tmp_path / "data"


def converted(processor, folder, *records, **options):
    file = write_lines(folder / "records.jsonl", records)
    convert_dataset(file, folder.parent / "out", tokenizer=processor, **{"workers": 1, "mode": "overwrite"} | options)
    return open_dataset(folder.parent / "out")


def assert_as_processed(processor, sample, messages):
    assert sample.tokens.tolist() == processed(processor, messages)["input_ids"][0].tolist()
    parts = [part for message in messages for part in message["content"]]
    assert sample.images == [part["image"] for part in parts if part["type"] == "image"]


def trained_words(processor, sample):
    return [re.sub("<[^>]+>", "", text).strip() for text in trained_text(processor.tokenizer, sample)]


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_equal_the_processors_and_only_answers_are_trained(family, tmp_path):
    processor, records = tiny_processor(family), [{"messages": messages} for messages in CONVERSATIONS]
    report = convert_dataset(records, tmp_path / "out", tokenizer=save_processor(family, tmp_path / "model"))
    dataset = open_dataset(tmp_path / "out")
    assert report.images == 6
    assert dataset.image_processor == as_settings(processor)
    assert dataset == convert(processor, *records)
    for sample, messages in zip(dataset, CONVERSATIONS, strict=True):
        assert_as_processed(processor, sample, messages)
        answers = [m["content"][0]["text"] for m in messages if m["role"] == "assistant"]
        assert trained_words(processor, sample) == answers


def test_tokens_equal_those_of_smolvlm():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor, converter = transformers.AutoProcessor.from_pretrained(name), Converter(name)
    for messages in CONVERSATIONS[2:]:
        (sample,) = converter.samples({"messages": messages})
        assert_as_processed(processor, sample, messages)
    assert trained_text(processor.tokenizer, sample) == [" Right.<end_of_utterance>"]


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_tokens_equal_the_processors_at_any_size(family):
    processor = tiny_processor(family)
    converter = Converter(processor)
    for size in [(1, 1), (1, 30), (7, 8), (15, 16), (16, 16), (17, 33), (31, 64), (33, 16), (65, 32), (200, 3)]:
        messages = [said("user", drawn(0, size)), said("assistant", "A")]
        assert_as_processed(processor, converter.samples({"messages": messages})[0], messages)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 40}}),
        ("idefics3", {"do_resize": False}),
        ("qwen2_5_vl", {"size": {"shortest_edge": 2000, "longest_edge": 3000}}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 4}),
    ],
)
def test_tokens_and_pixels_follow_the_processors_settings(family, settings):
    processor = copy.copy(tiny_processor(family))
    processor.image_processor = type(processor.image_processor).from_dict(
        processor.image_processor.to_dict() | settings
    )
    for messages in ([said("user", image), said("assistant", "A")] for image in (ONE, TWO)):
        samples = Samples(convert(processor, {"messages": messages}), image_processor=processor)
        assert_as_processed(processor, samples[0], messages)
        (batch,) = DataStream(samples, batch_size=1)
        assert batch.model_inputs()["pixel_values"].equal(processed(processor, messages)["pixel_values"])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"patch_size": 0}, "patch_size is 0, but a size must be from 1"),
        ({"size": {"shortest_edge": 2**29, "longest_edge": 2**30}}, "size is .* but a size must be from 1"),
        ({"rescale_factor": {}}, "settings are not valid: TypeError"),
    ],
)
def test_settings_that_came_with_the_data_are_not_trusted(qwen, settings, cause):
    given = msgspec.to_builtins(as_settings(qwen))
    samples = Samples(convert(qwen, FORMS["openai"]), image_processor=given | {"pixels": given["pixels"] | settings})
    with pytest.raises(ConfigError, match=cause):
        list(DataStream(samples, batch_size=1))


def test_pixels_of_two_shapes_are_refused():
    given = msgspec.to_builtins(as_settings(gemma := tiny_processor("gemma3")))
    given["pixels"] = given["pixels"] | {"do_resize": False}
    samples = Samples(convert(gemma, {"messages": CONVERSATIONS[1]}), image_processor=given)
    with pytest.raises(ConfigError, match=r"image 1 the shape .* Let it resize"):
        list(DataStream(samples, batch_size=1))


def test_check_template_tries_the_template_that_convert_uses(tmp_path):
    model = save_processor("llava", tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(model).chat_template is None
    for given in (model, tiny_processor("llava")):
        assert check_template(given).findings[0].verdict == "exact"


def asking(part):
    return {"messages": chat(("user", [part, {"type": "text", "text": "What?"}]), ("assistant", "Noise."))}


def gemini(part):
    return {"contents": [{"parts": [part, {"text": "What?"}]}, {"role": "model", "parts": [{"text": "Noise."}]}]}


SHAREGPT = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "Noise."}]
ANTHROPIC = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}
BEDROCK = {"image": {"format": "png", "source": {"bytes": BASE64}}}
GEMINI = {"inlineData": {"mimeType": "image/png", "data": BASE64}}
RESPONSES = {"type": "input_image", "image_url": URL}
FORMS = {
    "markers": {"messages": ASKED, "images": ["img/one.png"]},
    "llava": {"conversations": SHAREGPT, "image": "img/one.png"},
    "alpaca": {"instruction": "<image>What?", "output": "Noise.", "images": '["./img/one.png"]'},
    "windows": {"prompt": "<image>What?", "completion": "Noise.", "Image": " img\\one.png "},
    "bare base64": {"messages": ASKED, "image": BASE64},
    "hub": {"messages": ASKED, "images": [{"bytes": None, "path": "img/one.png"}], "image": {"bytes": None}},
    "trl": asking({"type": "image", "text": None, "index": 0}) | {"images": [URL]},
    "openai": asking({"type": "image_url", "image_url": {"url": URL, "detail": "high"}}),
    "transformers": asking({"type": "image", "path": "img/one.png"}),
    "qwen": asking({"image": "img/one.png"}),
    "llama-factory": asking({"type": "image_url", "value": "img/one.png"}),
    "mcp": asking({"type": "image", "data": BASE64, "mimeType": "image/png"}),
    "anthropic": asking(ANTHROPIC),
    "bedrock": asking(BEDROCK),
    "gemini": gemini(GEMINI),
    "gemini file": gemini({"file_data": {"mime_type": "image/png", "file_uri": "img/one.png"}}),
    "responses": {"input": asking(RESPONSES)["messages"][:1], "output": [{"type": "message", **ASKED[1]}]},
}


def test_every_form_gives_the_same_sample(qwen, folder):
    write_lines(folder / "records.jsonl", FORMS.values())
    report = convert_dataset(folder, folder.parent / "out", tokenizer=qwen, workers=1)
    assert (report.unused_fields, report.unread_files) == ({}, [])
    (expected,) = convert(qwen, {"messages": CONVERSATIONS[0]})
    assert dict(zip(FORMS, open_dataset(folder.parent / "out"), strict=True)) == dict.fromkeys(FORMS, expected)


def test_images_in_tool_results(qwen):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {}}}
    asked, answer, text = said("user", "Look."), said("assistant", "Noise."), {"type": "text", "text": "Here"}
    calling = {"role": "assistant", "content": [], "tool_calls": [call]}
    results = [
        {"role": "tool", "content": [text, {"type": "image_url", "image_url": {"url": URL}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [text, ANTHROPIC]}]},
        {"role": "user", "content": [{"toolResult": {"toolUseId": "1", "content": [{"text": "Here"}, BEDROCK]}}]},
        {"parts": [{"functionResponse": {"name": "look", "response": {"output": "Here"}, "parts": [GEMINI]}}]},
        {"type": "function_call_output", "call_id": "1", "output": [text, RESPONSES]},
    ]
    records = [{"messages": [asked, calling, result, answer]} for result in results]
    records.append({"messages": [asked, calling, {"role": "tool", "content": "Here<image>"}, answer], "image": ONE})
    for _, sample in zip(records, convert(qwen, *records), strict=True):
        assert_as_processed(qwen, sample, [asked, calling, said("tool", "Here", ONE), answer])


def test_both_sides_of_a_pair_have_the_images(qwen):
    good, bad, prompt = [said("assistant", "Noise.")], [said("assistant", "A cat.")], [said("user", ONE, "What?")]
    records = [
        {"prompt": "<image>What?", "chosen": "Noise.", "rejected": "A cat.", "images": [ONE]},
        {"chosen": ASKED[:1] + good, "rejected": ASKED[:1] + bad, "image": ONE},
        {"prompt": prompt, "chosen": prompt + good, "rejected": prompt + bad},
        {"messages": ASKED, "rejected_response": "A cat.", "images": [ONE]},
    ]
    for record in records:
        chosen, rejected = convert(qwen, record, preference="both")
        assert_as_processed(qwen, chosen, prompt + good)
        assert_as_processed(qwen, rejected, prompt + bad)
    samples = convert(qwen, records[-1] | {"rejected_images": [TWO]}, preference="both")
    assert [sample.images for sample in samples] == [[ONE], [TWO]]


def test_the_hubs_image_columns_and_images_in_memory(qwen, folder):
    rows = {"messages": [ASKED] * 2, "image": [{"bytes": ONE, "path": "gone.png"}, {"bytes": TWO, "path": None}]}
    table = datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())
    table.to_parquet(folder / "train.parquet")
    expected = convert(qwen, *({"messages": ASKED, "image": image} for image in (ONE, TWO)))
    for number, source in enumerate([table, folder / "train.parquet", pd.read_parquet(folder / "train.parquet")]):
        convert_dataset(source, folder.parent / str(number), tokenizer=qwen)
        assert open_dataset(folder.parent / str(number)) == expected
    (decoded,) = convert(qwen, table[1])
    assert Image.open(io.BytesIO(decoded.images[0])).tobytes() == table[1]["image"].tobytes()
    assert convert(qwen, {"messages": ASKED, "image": folder / "img/one.png"}, image_folder=folder) == expected[:1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_marker_stays_text_in_a_record_without_images(family):
    processor = tiny_processor(family)
    text = "<image><|image_pad|><start_of_image><image_soft_token>\ufdd1"
    (sample,) = convert(processor, {"prompt": text, "completion": "Tags.", "images": []})
    assert as_settings(processor).placeholder not in sample.tokens
    assert text in processor.tokenizer.decode(sample.tokens)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_an_image_in_an_answer_is_not_trained(family):
    processor, messages = tiny_processor(family), [said("user", "Draw."), said("assistant", "So", ONE, "it is.")]
    (sample,) = convert(processor, {"messages": messages})
    assert_as_processed(processor, sample, messages)
    assert trained_words(processor, sample) == ["So", "it is."]


def test_a_template_for_text_takes_images_and_each_split_sample_has_its_own(qwen):
    thought = {"reasoning": "Hm."}
    turns = [said("user", ONE), said("assistant", "A") | thought, said("user", TWO), said("assistant", "B") | thought]
    template = real_template("qwen3").chat_template.replace("message.content is string", "true")
    first, second = convert(qwen, {"messages": turns}, chat_template=template)
    assert (first.images, second.images) == ([ONE], [ONE, TWO])
    assert re.search(r"user\n<.vision_start.>(<.image_pad.>)+<.vision_end.><", qwen.tokenizer.decode(first.tokens))


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_truncation_never_splits_an_image(family, folder):
    record = {"prompt": "<image><image>", "completion": "A", "images": ["img/one.png", "img/two.jpg"]}
    whole = converted(tiny_processor(family), folder, record)
    _, starts, stops = whole.image_spans()
    for limit in {*starts, *(starts + 1), *(stops - 1), *stops}:
        convert_dataset(whole, folder / "cut", mode="overwrite", max_length=int(limit), overlong="truncate")
        (sample,) = open_dataset(folder / "cut")
        length = min([limit, *starts[stops > limit]])
        assert sample.tokens.tolist() == whole[0].tokens[:length].tolist()
        assert not target_positions(sample)
        assert sample.images == [ONE, TWO][: sum(stops <= limit)]


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + ONE[24:29]
    return ONE[:12] + header + struct.pack(">I", zlib.crc32(header)) + ONE[33:]


BAD = [
    ({"messages": ASKED, "image": "img/none.png"}, "image 0 is 'img/none.png', but .* has no such file"),
    ({"messages": ASKED, "image": "img"}, "has no such file"),
    ({"messages": ASKED, "image": "a\0b"}, "cannot be read"),
    ({"messages": ASKED, "image": "records.jsonl"}, r"image 0 \('records.jsonl'\) is not a PNG"),
    ({"messages": ASKED, "image": "img/cut.png"}, "cut.png'. cannot be decoded"),
    ({"messages": ASKED, "image": "img/vast.png"}, "pixels, which is the limit"),
    ({"messages": ASKED, "image": "img/heavy.png"}, "bytes, but the limit is"),
    ({"messages": ASKED, "image": "img/thin.png"}, "the image processor refuses image 0"),
    ({"messages": ASKED, "image": "../outside.png"}, "leads out of .* --allow-outside-images"),
    ({"messages": ASKED, "image": "img/link.png"}, "leads out of"),
    ({"messages": ASKED, "image": "https://example.invalid/a.png"}, "nothing is fetched"),
    ({"messages": ASKED, "image": "data:image/png;base64,?"}, "not valid base64"),
    ({"messages": ASKED, "images": [None]}, "image 0 is None"),
    ({"messages": ASKED, "images": [URL, URL]}, "lists 2 images, but its messages have 1 places"),
    ({"prompt": "<image><image>", "completion": "A", "image": URL}, "lists 1 images, but its messages have 2 places"),
    (asking({"type": "image"}), "lists 0 images"),
    (asking({"type": "image", "index": 1}) | {"image": URL}, "has the index 1"),
    (asking({"type": "input_image", "file_id": "file-1"}), "on a server"),
    ({"system": "<image>", "prompt": "Q", "completion": "A", "image": URL}, "prints .* 0 times for 1 images"),
    ({"text": "<image>", "image": URL}, "only in a conversation"),
    ({"text": "<image> and <image>", "file_name": "img/one.png"}, "lists 1 images, but its messages have 3"),
    ({"messages": [ASKED[0] | {"images": [URL]}, ASKED[1]]}, "has images, but images are not read"),
    ({"messages": ASKED, "videos": ["a.mp4"]}, "has videos. Only text and images"),
    (gemini({"inlineData": {"mimeType": "audio/wav", "data": ""}}), "'audio/wav'. Only text and images"),
    ({"input_ids": [1, 2], "images": [URL]}, "it has 1 images, but its placeholders"),
    ({"input_ids": [1, 2], "pixel_values": [[0.5]]}, "has pixel_values"),
]


def test_bad_images_are_named_by_their_record(qwen, folder):
    files = {"cut": ONE[:-200], "vast": png_that_claims(9000, 9000), "heavy": ONE, "thin": drawn(0, (300, 1))}
    for name, data in files.items():
        (folder / "img" / f"{name}.png").write_bytes(data)
    os.truncate(folder / "img/heavy.png", MAX_IMAGE_BYTES + 1)
    (outside := folder.parent / "outside.png").write_bytes(ONE)
    (folder / "img/link.png").symlink_to(outside)
    aside = folder.parent / "bad.jsonl"
    assert len(converted(qwen, folder, *(record for record, _ in BAD), FORMS["llava"], bad_records=aside)) == 1
    for line, (text, (_, cause)) in enumerate(zip(aside.read_text().splitlines(), BAD, strict=True), 1):
        bad = json.loads(text)
        assert bad["where"].endswith(f"records.jsonl:{line}")
        assert re.search(cause, bad["reason"]), bad["reason"]

    records = [{"messages": ASKED, "image": name} for name in ("../outside.png", outside.as_uri())]
    assert converted(qwen, folder, *records, allow_outside_images=True)[1].images == [ONE]
    with pytest.raises(ConvertError, match=r"jsonl:1: the record has images, but the tokenizer .* is not that of"):
        converted(real_template("qwen3"), folder, FORMS["llava"])


def test_another_processor_is_refused_by_its_record(folder, tmp_path):
    model = save_processor("qwen3_vl", tmp_path / "model")
    dataset = converted(model, folder, FORMS["llava"])
    config = json.loads((file := model / "preprocessor_config.json").read_text())
    file.write_text(json.dumps(config | {"image_mean": [0, 0, 0]}))
    with pytest.raises(ConfigError, match=r"records.jsonl:2 is not that of .*out: image_mean"):
        converted(model, folder, {"prompt": "Q", "completion": "A"}, FORMS["llava"], mode="append")
    with pytest.raises(ConvertError, match="sample 0: the image processor of the record is not that of --tokenizer"):
        convert_dataset(dataset[:].table, tmp_path / "copy", tokenizer=model)
    convert_dataset(dataset, tmp_path / "again", tokenizer=model)
    assert open_dataset(tmp_path / "again").image_processor.pixels["image_mean"] == [0, 0, 0]


def test_resuming_reads_a_changed_image_again(qwen, folder, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_RECORDS", 1)
    records = [{"messages": ASKED, "image": f"img/{name}"} for name in ("one.png", "two.jpg", "late.png")]
    with pytest.raises(ConvertError, match="no such file"):
        converted(qwen, folder, *records)
    (folder / "img/late.png").write_bytes(ONE)
    (folder / "img/two.jpg").write_bytes(drawn(5))
    reports = []
    dataset = converted(qwen, folder, *records, workers=2, on_progress=lambda report, _: reports.append(report))
    assert [sample.images for sample in dataset] == [[ONE], [drawn(5)], [ONE]]
    assert reports[-1].resumed == 1


def test_a_block_holds_few_records_that_name_images():
    records = [Record.of("", FORMS["llava"])] * 100
    sizes = [[len(block.records) for block in blocks.cut_blocks(records, b"", reads)] for reads in (False, True)]
    assert sizes[0] == [100]
    assert max(sizes[1]) <= 32


@pytest.mark.parametrize(
    "record",
    [
        {"image": "img/one.png", "question": "What?", "answer": "Noise."},
        {"file_name": "img/one.png", "question": "What?", "answer": "Noise."},
        {"image_path": "img/one.png", "messages": chat(("user", "What?"), ("assistant", "Noise."))},
        {"prompt": "<img>img/one.png</img>What?", "completion": "Noise."},
    ],
)
def test_an_image_without_a_marker_goes_before_the_question(qwen, folder, record):
    (sample,) = converted(qwen, folder, record)
    assert_as_processed(qwen, sample, CONVERSATIONS[0])


def test_an_image_folder_gives_the_captions_that_datasets_reads(qwen, tmp_path):
    for split, name, image in (("train", "a.png", ONE), ("test", "b.jpg", TWO)):
        (tmp_path / "data" / split).mkdir(parents=True)
        (tmp_path / "data" / split / name).write_bytes(image)
        (tmp_path / "data" / split / "metadata.csv").write_text(f"file_name,text\n{name},For {split}.\n")
    convert_dataset(tmp_path / "data", tmp_path / "out", tokenizer=qwen, split="train")
    (sample,) = open_dataset(tmp_path / "out")
    (row,) = datasets.load_dataset(
        "imagefolder", data_dir=tmp_path / "data", split="train", cache_dir=tmp_path / "cache"
    )
    assert_as_processed(qwen, sample, [said("user", ONE), said("assistant", row["text"])])


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_limit_on_the_size_gives_the_tokens_of_a_processor_with_those_settings(family, tmp_path):
    messages = [said("user", drawn(4, (90, 70))), said("assistant", "Noise.")]
    convert_dataset([{"messages": messages}], tmp_path / "whole", tokenizer=tiny_processor(family))
    convert_dataset(tmp_path / "whole", tmp_path / "small", tokenizer=tiny_processor(family), max_image_size=12)
    whole, small = open_dataset(tmp_path / "whole"), open_dataset(tmp_path / "small")
    assert len(small[0].tokens) < len(whole[0].tokens)
    model = Path(save_processor(family, tmp_path / "model"))
    own = Converter(model).image_processor
    files = {path.name: path.read_bytes() for path in model.glob("*processor_config.json")}
    for name, content in files_with_sizes_of(small.image_processor, files).items():
        (model / name).write_bytes(content)
    assert Converter(model).image_processor == with_sizes_of(small.image_processor, own) == small.image_processor != own
    processor = copy.deepcopy(tiny_processor(family))
    processor.image_processor = type(processor.image_processor).from_pretrained(model)
    assert_as_processed(processor, small[0], messages)
    assert all(batch.images is not None for batch in next(iter(DataStream(small, batch_size=1).steps())))
