import io
import json
import re
import subprocess
import sys

import pytest

from datastream import Sample, open_dataset, wire
from tests.conftest import ROOT
from tests.convert.helpers import real_template
from tests.models import new_model

CHATS = ROOT / "examples" / "chats.jsonl"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), real_template("llama3")
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def data(run, model, tmp_path):
    assert run("convert", CHATS, "--tokenizer", model, "--out", tmp_path / "data")[0] == 0
    return tmp_path / "data"


def assert_refused(result, *fragments):
    status, out, err = result
    (line,) = [line for line in err.splitlines() if line.startswith("error: ")]
    assert (status, out) == (1, "")
    assert all(str(fragment) in line for fragment in fragments), line


def test_convert_and_verify(run, model, tmp_path):
    status, out, _ = run("convert", CHATS, "--tokenizer", model, "--out", tmp_path / "data", "--json")
    manifest = open_dataset(tmp_path / "data").manifest
    assert status == 0
    assert (
        json.loads(out).items()
        >= {"read": 12, "samples": 12, "tokens": manifest.tokens, "targets": manifest.targets}.items()
    )
    assert "is intact: 12 samples" in run("verify", tmp_path / "data")[1]


@pytest.mark.filterwarnings("default::datastream.DatastreamWarning")
def test_the_flags_of_convert_reach_the_samples_and_the_summary(run, model, tmp_path):
    (tmp_path / "a.csv").write_text("Ask,chosen,rejected,source,extra\nQ,A,B,web,1\nQ,,,web,1\n")
    (tmp_path / "t.jinja").write_text(
        "{{ mood }} {{ strftime_now('%Y') }}{% for m in messages %}|{{ m.content }}{{ eos_token }}{% endfor %}"
        "{{ '|' if add_generation_prompt }}"
    )
    flags = "--column prompt=ask --metadata source --preference both --template-variable mood=glad --date 1999-02-03"
    files = ["--chat-template", tmp_path / "t.jinja", "--bad-records", tmp_path / "bad", "--out", tmp_path / "data"]
    status, out, err = run("convert", tmp_path / "a.csv", "--tokenizer", model, *flags.split(), *files)
    assert status == 0
    assert "2 read = 1 written + 0 skipped + 1 bad" in out
    assert "field 'extra' was not used: 1" in err
    assert open_dataset(tmp_path / "data").origin.template_date == "1999-02-03"
    shown = run("show", tmp_path / "data", 1)[1]
    assert "metadata {'source': 'web', 'rejected': True}" in shown
    assert "from a.csv, line 2" in shown
    assert shown.endswith("glad 1999|Q</s>|⟦B</s>⟧\n")


def test_show_stats_export_and_check_template(run, model, data, tmp_path):
    assert run("show", data, "--html", tmp_path / "page.html", "--count", 3)[0] == 0
    assert (tmp_path / "page.html").read_text(encoding="utf-8").count("<pre>") == 3
    assert_refused(run("show", data, 12), "12")
    assert json.loads(run("stats", data, "--json")[1])["tokens"] == open_dataset(data).manifest.tokens
    assert run("stats", data)[1].startswith("12 samples")
    assert "Wrote 12 samples" in run("export", data, tmp_path / "samples.jsonl")[1]
    assert "⟦Two.<|eot_id|>⟧ ⟦Four.<|eot_id|>⟧" in run("check-template", model)[1]


def test_show_prints_to_a_terminal_that_knows_only_ascii(run, data, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run("show", data)[0] == 0
    assert rb"\u27e6trained\u27e7" in terminal.buffer.getvalue()


def test_convert_refuses_an_existing_dataset_unless_told_what_to_do(run, model, data):
    command = ["convert", CHATS, "--tokenizer", model, "--out", data]
    assert_refused(run(*command), data, "already holds a dataset", "overwrite")
    assert run(*command, "--mode", "append")[0] == 0
    assert len(open_dataset(data)) == 24


def test_a_bad_record_names_its_line_and_leaves_the_old_dataset_whole(run, model, data, tmp_path):
    bad = tmp_path / "bad.jsonl"
    bad.write_text(CHATS.read_text() + json.dumps({"messages": [{"role": "\x1b[2Jbot", "content": "A"}]}))
    result = run("convert", bad, "--tokenizer", model, "--out", data, "--mode", "overwrite")
    assert_refused(result, f"{bad}:13: messages[0] has the unknown role")
    assert "\x1b" not in result[2]
    assert "is intact: 12 samples" in run("verify", data)[1]


def test_convert_names_a_missing_file_tokenizer_or_template(run, model, tmp_path):
    out = ["--out", tmp_path / "data"]
    assert_refused(run("convert", "nowhere.jsonl", "--tokenizer", model, *out), "nowhere.jsonl does not exist")
    assert_refused(run("convert", CHATS, "--tokenizer", tmp_path / "none", *out), "cannot load the tokenizer")
    new_model("gpt2").save_pretrained(tmp_path / "weights")
    assert_refused(run("convert", CHATS, "--tokenizer", tmp_path / "weights", *out), "weights", "tokenizer")
    assert_refused(run("convert", CHATS, "--tokenizer", model, "--chat-template", "none.jinja", *out), "none.jinja")
    assert not (tmp_path / "data").exists()


def test_verify_names_a_damaged_shard(run, data):
    (shard,) = data.glob("*.arrow")
    content = bytearray(shard.read_bytes())
    content[len(content) // 4] ^= 1
    shard.write_bytes(content)
    assert_refused(run("verify", data), shard, "Restore it")


@pytest.mark.parametrize(
    ("program", "unloaded"),
    [
        (
            "from datastream import Sample, Samples, write_dataset; Samples([Sample([1], 0)])",
            "torch transformers datasets",
        ),
        ("import datastream.cli", "torch transformers datasets numpy pyarrow"),
    ],
)
def test_heavy_libraries_are_not_loaded_until_they_are_needed(program, unloaded):
    check = f"{program}; import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True).stdout.split()
    assert not set(unloaded.split()) & set(loaded)


def test_a_mistake_ends_a_real_process_with_one_line_and_no_traceback(tmp_path):
    result = subprocess.run([sys.executable, "-m", "datastream", "verify", tmp_path], capture_output=True, text=True)
    assert_refused((result.returncode, result.stdout, result.stderr), "there is no dataset")
    assert result.stderr.count("\n") == 1


@pytest.mark.filterwarnings("ignore:the dataset does not name its tokenizer")
def test_show_gives_a_step_of_a_queue_with_the_advantages_that_were_trained(run, tmp_path):
    with wire.Server(tmp_path / "queue") as server, wire.Client(server.url) as client:
        for step in range(2):
            client.put([Sample([1, 2 * step + reward], 1, reward=reward, group_id="q") for reward in (0, 1)])
            client.step(step, batch_size=2, policy_version=0, advantages=True)
    status, out, _ = run("show", tmp_path / "queue", "--step", 1)
    assert status == 0
    assert re.findall(r"Sample (\d) of 4|⟦\((.*?)\)(\d)", out) == [
        ("2", "", ""),
        ("", "-1", "2"),
        ("3", "", ""),
        ("", "1", "3"),
    ]
    assert run("show", tmp_path / "queue", 1, "--step", 1, "--html", tmp_path / "page.html")[0] == 0
    assert re.findall(r">Sample (\d)", (tmp_path / "page.html").read_text(encoding="utf-8")) == ["3"]
