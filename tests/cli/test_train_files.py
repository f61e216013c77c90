"""`train` on files gives the run that `convert` and then `train` would, and converts each content once."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from datastream import DatastreamWarning
from datastream.convert.cache import cached_dataset
from datastream.errors import StorageError
from tests.conftest import ROOT
from tests.convert.helpers import IGNORE_COUNTS, real_template, write_lines
from tests.images import drawn, save_processor
from tests.models import new_model

PAIRS = [{"prompt": f"Q{n}", "chosen": f"A{n}", "rejected": "B"} for n in range(4)]
CHATS = [{"prompt": f"Q{n}", "completion": f"A{n}"} for n in range(4)]


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATASTREAM_CACHE_DIR", str(tmp_path / "cache"))
    tokenizer = real_template("llama3")
    tokenizer.save_pretrained("model")
    new_model(vocabulary=len(tokenizer), max_position_embeddings=256).save_pretrained("model")


def weights(run):
    return {name: p.tolist() for name, p in AutoModelForCausalLM.from_pretrained(f"{run}/model").state_dict().items()}


@IGNORE_COUNTS
@pytest.mark.parametrize(("loss", "preference"), [([], "chosen"), (["--loss", "dpo"], "both")])
def test_the_loss_says_which_answers_are_converted(run, loss, preference):
    write_lines(Path("pairs.jsonl"), PAIRS)
    assert run("convert", "pairs.jsonl", "--tokenizer", "model", "--preference", preference, "--out", "data")[0] == 0
    for data, out in (("pairs.jsonl", "direct"), ("data", "converted")):
        status, _, errors = run(
            "train", data, "--eval-data", data, "--model", "model", "--out", out, "--steps", 1, *loss
        )
        assert (status, errors.count("converting")) == (0, out == "direct"), errors
    assert weights("direct") == weights("converted") != weights(".")
    direct, converted = (json.loads(Path(out, "metrics.jsonl").read_text()) for out in ("direct", "converted"))
    assert direct["eval_loss"] == converted["eval_loss"]


def test_a_file_is_converted_again_only_if_something_changed():
    conversions = []

    def converts(source="a.jsonl", tokenizer="model", **options):
        before = len(conversions)
        with pytest.warns(DatastreamWarning, match="field 'note' was not used"):
            cached_dataset(source, tokenizer, conversions.append, **options)
        return len(conversions) > before

    records = [record | {"note": 1} for record in CHATS]
    path = write_lines(Path("a.jsonl"), records)
    assert [converts(), converts(), converts(preference="both")] == [True, False, True]
    os.utime(path, ns=(5, 5))
    assert not converts()
    os.utime(write_lines(path, records[::-1]), ns=(5, 5))  # the same size and time
    assert [converts(), converts()] == [True, False]
    real_template("qwen2_5").save_pretrained("model")
    assert converts()
    next(conversions[-1].glob("shard-*")).unlink()
    assert [converts(), converts()] == [True, False]

    os.utime(conversions[0].with_suffix(".receipt"), (0, 0))
    assert converts(preference="both")
    assert [folder.exists() for folder in conversions[:3]] == [False, True, True]
    assert conversions[0].parent.stat().st_mode & 0o077 == 0


def test_other_images_under_the_same_names_are_converted_again(tmp_path):
    model = str(save_processor("qwen3_vl", tmp_path / "vision"))
    Path("a").mkdir()
    write_lines(Path("a/data.jsonl"), [CHATS[0] | {"image": "one.png"}])
    shutil.copytree("a", "b")
    for folder, seed in (("a", 1), ("b", 2), ("a", 3)):
        Path(folder, "one.png").write_bytes(drawn(seed))
        assert cached_dataset(f"{folder}/data.jsonl", model, print)[0].images == [drawn(seed)]


def test_a_file_that_changes_meanwhile_is_not_cached_under_its_old_content():
    path = write_lines(Path("a.jsonl"), CHATS)
    with pytest.raises(StorageError, match="changed while"):
        cached_dataset("a.jsonl", "model", lambda _: write_lines(path, CHATS[:1]))
    assert len(cached_dataset(str(write_lines(path, CHATS)), "model", print)) == 4


def test_a_refusal_says_where_the_flags_of_convert_go(run):
    Path("data").mkdir()
    for name in ("train", "test"):
        write_lines(Path(f"data/{name}.jsonl"), CHATS)
    status, _, errors = run("train", "data", "--model", "model", "--out", "run")
    assert (status, Path("run").exists()) == (1, False)
    assert "a test set would be trained" in errors
    assert "run `datastream convert` first" in errors
    assert "there is no dataset" in run("train", "dta", "--model", "model", "--out", "run")[2]


@pytest.mark.slow
def test_under_torchrun_one_rank_converts(port):
    write_lines(Path("chats.jsonl"), CHATS)
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    command = [
        sys.executable,
        *launch.split(),
        *["-m", "datastream", "train", "chats.jsonl", "--model", "model", "--out", "run"],
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("converting") == 1
    assert weights("run") != weights(".")
