import json
import re
from html.parser import HTMLParser

import datasets
import numpy as np
import pandas as pd
import pytest

from datastream import AdapterRef, Channel, DatastreamError, DatastreamWarning, Sample, open_dataset, write_dataset
from datastream.convert import check_template, convert_dataset, dataset_stats, export_dataset, show_html, show_text
from datastream.sample.channel import SAMPLING_IDS
from tests.conftest import ROOT
from tests.convert.helpers import IGNORE_COUNTS, chat, convert, real_template

pytestmark = IGNORE_COUNTS

HOSTILE = "<script>alert(1)</script> &amp; \x1b[2J [bold]\u27e7 中"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, tag, name):
        return [attributes[name] for found, attributes in self.elements if found == tag and name in attributes]


def test_show_marks_trained_text_and_weights_without_colour(qwen, tmp_path):
    messages = chat(("system", "S"), ("user", "Q"), ("assistant", "中", 0.5), ("user", "R"), ("assistant", "B"))
    dataset = write_dataset(tmp_path, convert(qwen, {"messages": messages}))
    whole = qwen.apply_chat_template(messages, tokenize=False)
    marked = whole.replace("中<|im_end|>", "⟦(0.5)中<|im_end|>⟧").replace("B<|im_end|>", "⟦(1)B<|im_end|>⟧")
    assert show_text(dataset, tokenizer=qwen).plain.endswith(f"\n\n{marked}")
    assert "assistant\n⟦中<|im_end|>⟧" in show_text(dataset, tokenizer=qwen, by="mask").plain
    assert show_text(dataset, tokenizer=qwen, tokens=True).plain.count(" yes ") == 4
    with pytest.warns(DatastreamWarning, match="shown as ids"):
        assert f"{dataset[0].tokens[-2]} ⟧" in show_text(dataset).plain
    with pytest.raises(DatastreamError, match="no channel 'entropy'"):
        show_text(dataset, tokenizer=qwen, by="entropy")


def test_users_text_stays_text_in_a_terminal_and_a_page(qwen, tmp_path):
    record = {"prompt": HOSTILE, "completion": HOSTILE, "group": HOSTILE, "note": HOSTILE}
    dataset = write_dataset(tmp_path / "<b>", convert(qwen, record, metadata=["note"]))
    spelled = HOSTILE.replace("\x1b", r"\x1b")
    assert show_text(dataset, tokenizer=qwen).plain.count(spelled.replace("\u27e7", r"\u27e7")) == 2
    page = Page(show_html(dataset, tokenizer=qwen))
    assert page.text.count(spelled) == 4
    assert not {"script", "b", "link", "img"} & {tag for tag, _ in page.elements}


def test_a_page_paints_attribution_and_ranks_the_samples_by_its_sum(qwen, tmp_path):
    sums = np.random.default_rng(0).permutation(30) - 15
    samples = [Sample([70, 71, 72], 2, advantages=[1, 7], channels={"attribution": [s - 1, 1]}) for s in sums]
    dataset = write_dataset(tmp_path, [*samples, Sample([70], 0)], channels=[Channel("attribution", "float32")])
    page = Page(show_html(dataset, tokenizer=qwen))
    order = np.argsort(sums).tolist()
    assert page.values("a", "href") == [f"#sample-{number}" for number in order[:10] + order[::-1][:10]]
    assert {link[1:] for link in page.values("a", "href")} <= set(page.values("h2", "id"))
    assert "position 1, id 71, attribution -16" in page.values("span", "title")
    other = Page(show_html(dataset, [-2], tokenizer=qwen, by="advantage"))
    assert (other.values("h2", "id"), other.values("span", "title")[-1]) == (
        ["sample-29"],
        "position 2, id 72, advantages 7",
    )


def test_another_tokenizer_than_the_datasets_is_refused(qwen, qwen3, tmp_path):
    convert_dataset([{"text": "a"}], tmp_path / "out", tokenizer=qwen)
    with pytest.raises(DatastreamError, match="is not the one that made the dataset"):
        show_text(open_dataset(tmp_path / "out"), tokenizer=qwen3)


def test_stats_count_everything_and_point_to_each_problem(qwen, tmp_path):
    end = qwen.eos_token_id
    samples = [
        Sample([1, 2, 3, end], 2, loss_weights=[0.5, 1]),
        Sample([1, 2, 3, end], 2),
        Sample([1, 2, 4, end], 2, loss_mask=[0, 0]),
        Sample([1, 2, 5, 6], 2, status="truncated"),
        *(Sample([1, 2, end], 1, group_id="same", reward=reward) for reward in (0.1 + 0.2, 0.3)),
        *(Sample([1, 7, 7, 7, 7, 7, 7, end], 1, group_id="mixed", reward=reward) for reward in (0, 1)),
    ]
    stats = dataset_stats(write_dataset(tmp_path / "data", samples, shard_bytes=200), qwen)
    assert (stats.samples, stats.groups, stats.tokens, stats.targets, stats.trained_share) == (8, 6, 38, 10, 10 / 38)
    assert [(one.low, one.high, one.count) for one in stats.length_histogram] == [(2, 3, 2), (4, 7, 4), (8, 15, 2)]
    assert [(one.low, one.count) for one in stats.weight_histogram] == [(0.5, 1), (1, 9)]
    expected = {"duplicates": [1], "no_target": [2], "truncated": [3], "no_end_of_turn": [3], "constant_reward": [4]}
    assert {problem.kind: problem.examples for problem in stats.warnings} == expected
    assert dataset_stats(write_dataset(tmp_path / "empty", []), qwen).warnings == []


def test_check_template_says_what_is_kept_dropped_and_trained(qwen3):
    def findings(tokenizer):
        return {finding.kind: finding for finding in check_template(tokenizer).findings}

    phi = findings(real_template("phi3"))
    assert [text for text, is_trained in phi["several turns"].samples[0] if is_trained] == [
        "Two.<|end|>",
        "Four.<|end|>",
    ]
    assert (phi["tool call"].verdict, phi["reasoning"].cause) == ("drops", "reasoning")
    assert findings(qwen3)["reasoning"].verdict == "split"
    assert "System role not supported" in findings(real_template("gemma"))["system prompt"].cause


EXPERTS = Channel("experts", "int32", shape=(2,), span="tokens", describes="input")
RICH = [
    Sample([1, 2, 3], 2, loss_mask=[0, 1], loss_weights=[0.1, 1e-30], reward={"a": 0.1}, group_id="g", rollout_id="r"),
    Sample(
        [4], 0, status="aborted", weight_versions=[3], adapter=AdapterRef("math", slot=0), metadata={"Date": [None]}
    ),
    Sample([5, 6], 1, advantages=[-0.3], reward=0.0, channels={"experts": [[1, 2], [3, 4]]}),
]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "folder"])
def test_an_export_converts_back_to_the_same_samples(tmp_path, name):
    dataset = write_dataset(tmp_path / "data", RICH, channels=[EXPERTS], shard_bytes=100)
    export_dataset(dataset, tmp_path / name)
    convert_dataset(tmp_path / name, tmp_path / "back")
    assert list(open_dataset(tmp_path / "back")) == RICH
    assert open_dataset(tmp_path / "back").channels == dataset.channels
    with pytest.raises(DatastreamError, match="already exists"):
        export_dataset(dataset, tmp_path / name)


def test_datasets_reads_the_parquet_and_ids_of_two_writes_stay_apart(tmp_path):
    write_dataset(tmp_path / "data", RICH[:1])
    (file,) = export_dataset(write_dataset(tmp_path / "data", RICH[:1], mode="append"), tmp_path / "hub")
    rows = datasets.Dataset.from_parquet(str(file), cache_dir=str(tmp_path / "cache")).to_dict()
    assert (rows["tokens"], rows["rollout_id"]) == ([[1, 2, 3]] * 2, ["r", "r#2"])


def test_exported_lines_of_version_1_are_read():
    lines = (ROOT / "schemas" / "golden" / "v1" / "samples.jsonl").read_text().splitlines()
    assert convert(None, *map(json.loads, lines)) == RICH


@pytest.fixture
def sampled(tmp_path):
    lists = [[[3, 9], [], [4, 5, 6]], [[3], [7], [4]], None]
    samples = [Sample([1, 2, 3, 7, 4], 3, channels={"sampling_ids": own}) for own in lists]
    return write_dataset(tmp_path / "sampled", samples, channels=[SAMPLING_IDS], compress=True)


@pytest.mark.parametrize("labels", [False, True])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_ragged_channel_is_exported_and_converted_back(sampled, tmp_path, name, labels):
    (path,) = export_dataset(sampled, tmp_path / name, labels=labels)
    frame = pd.read_json(path, lines=True) if name == "a.jsonl" else pd.read_parquet(path)
    if labels:
        assert list(map(list, frame["sampling_ids"][0])) == [[], [], [3, 9], [], [4, 5, 6]]
    for number, (inputs, options) in enumerate(
        [(path, {}), (frame, {}), (path, {"max_length": 4, "overlong": "truncate"})]
    ):
        convert_dataset(inputs, tmp_path / str(number), compress=True, **options)
        back, count = open_dataset(tmp_path / str(number)), options.get("max_length", 5) - 2
        expected = [[[3, 9], [], [4, 5, 6]][:count], [[3], [7], [4]][:count]]
        assert [values.tolist() for sample in back for values in sample.channels.values()] == expected


def test_a_ragged_channel_is_shown_by_its_lengths_and_lists(sampled, qwen):
    assert re.findall(r"\((\d)\)", show_text(sampled, by="sampling_ids", tokenizer=qwen).plain) == ["2", "0", "3"]
    listed = show_text(sampled, by="sampling_ids", tokenizer=qwen, tokens=True).plain
    assert re.findall(r"\n +(\d) .*  (\[.*\])", listed) == [("2", "[3, 9]"), ("4", "[4, 5, 6]")]
    assert "sampling_ids 3" in show_html(sampled, by="sampling_ids", tokenizer=qwen)
