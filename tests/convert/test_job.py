import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from datastream import DatastreamError, open_dataset
from datastream.convert import convert_dataset
from datastream.convert.job.journal import ConversionJournal
from tests.conftest import ROOT
from tests.convert.helpers import IGNORE_COUNTS, TEMPLATES, convert, write_lines
from tests.oracle import target_positions

pytestmark = IGNORE_COUNTS

RECORDS = [{"prompt": f"Q{n}", "chosen": f"A{n}", "rejected": "B" * (n % 7)} for n in range(40)]
GOLDEN = ROOT / "schemas" / "golden" / "v1" / "journal.converting"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("datastream.convert.job.blocks.BLOCK_RECORDS", 4)


@pytest.fixture
def job(qwen, tmp_path):
    write_lines(tmp_path / "chats.jsonl", RECORDS)

    def job(out="out", **options):
        defaults = {"tokenizer": qwen, "workers": 1, "preference": "both", "shard_bytes": 20_000}
        return convert_dataset(tmp_path / "chats.jsonl", tmp_path / out, **defaults | options)

    return job


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def stop_after(count):
    def on_progress(report, share):
        if report.read >= count:
            raise KeyboardInterrupt

    return on_progress


def test_the_files_do_not_depend_on_the_workers(job, qwen, tmp_path):
    shares = []
    assert job("one", on_progress=lambda _, share: shares.append(share)) == job("three", workers=3)
    assert files(tmp_path / "one") == files(tmp_path / "three")
    assert list(open_dataset(tmp_path / "one")) == convert(qwen, *RECORDS, preference="both")
    assert shares[-1] == 1


@pytest.mark.slow
def test_ray_writes_the_same_files(job, qwen, tmp_path):
    pytest.importorskip("ray.data")
    qwen.save_pretrained(tmp_path / "model")
    write_lines(tmp_path / "chats.jsonl", RECORDS * 20)
    command = ["convert", "chats.jsonl", "--tokenizer", tmp_path / "model", "--ray", "--out", "ray", "--json"]
    local = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "PYTHONPATH": str(ROOT)}
    options = {"cwd": tmp_path, "env": os.environ | local, "capture_output": True, "text": True, "timeout": 240}
    result = subprocess.run([sys.executable, "-m", "datastream", *command], **options)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["written"] == 800
    job("local", tokenizer=tmp_path / "model", preference="chosen", shard_bytes=64 << 20)
    assert files(tmp_path / "ray") == files(tmp_path / "local")


def test_bad_records_stop_the_run_or_are_set_aside_and_counted(job, tmp_path):
    good, skipped, long = json.dumps(RECORDS[0]), '{"text": " "}', json.dumps({"prompt": "Q" * 300, "completion": "A"})
    (tmp_path / "chats.jsonl").write_text("\n".join([good, "", '{"prompt": "Q"}', skipped, "{oops", long]))
    with pytest.raises(DatastreamError, match=r"chats\.jsonl:3: the record has the fields \['prompt'\]"):
        job()
    assert not (tmp_path / "out").exists()
    report = job(bad_records=tmp_path / "bad.jsonl", max_length=200, overlong="truncate")
    assert (report.read, report.written, report.skipped, report.bad) == (5, 2, 1, 2)
    assert (report.samples, report.truncated, report.without_targets) == (3, 1, 1)
    bad = [json.loads(line) for line in (tmp_path / "bad.jsonl").read_text().splitlines()]
    assert [(line["where"][-2:], line["record"]) for line in bad] == [(":3", '{"prompt": "Q"}'), (":5", "{oops")]
    assert "malformed" in bad[1]["reason"]
    with pytest.raises(DatastreamError, match="is one of the inputs"):
        job("other", bad_records=tmp_path / "chats.jsonl")


@pytest.mark.parametrize("change", ["nothing", "a record", "an option", "a torn journal"])
def test_a_second_run_keeps_only_the_work_that_still_holds(job, tmp_path, change):
    with pytest.raises(KeyboardInterrupt):
        job(on_progress=stop_after(24))
    journal = tmp_path / "out.converting"
    if change == "a record":
        write_lines(tmp_path / "chats.jsonl", [*RECORDS[:9], RECORDS[0], *RECORDS[10:]])
    elif change == "a torn journal":
        journal.write_bytes(journal.read_bytes()[:-5])
    options = {"preference": "chosen"} if change == "an option" else {}
    assert job(**options).resumed == {"nothing": 20, "a record": 8, "an option": 0, "a torn journal": 16}[change]
    job("whole", **options)
    assert files(tmp_path / "out") == files(tmp_path / "whole")
    assert not journal.exists()


def test_what_a_run_writes_into_its_input_folder_is_not_read_by_the_next(qwen, tmp_path):
    write_lines(tmp_path / "chats.jsonl", [*RECORDS[:3], {}])
    options = {"tokenizer": qwen, "mode": "overwrite", "bad_records": tmp_path / "bad.jsonl"}
    first, second = (convert_dataset(tmp_path, tmp_path / "out", **options) for _ in range(2))
    assert (first.written, first.bad) == (second.written, second.bad) == (3, 1)


def is_killed(work, step):
    """Run `work` in a child that dies by SIGKILL just before its `step`-th change to a file."""
    if (pid := os.fork()) == 0:
        steps, child = iter(range(step)), os.getpid()

        def count(event, arguments):
            changes = event in ("os.rename", "os.remove", "os.mkdir") or (
                event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            )
            if (changes or event == "progress") and os.getpid() == child and next(steps, None) is None:
                os.kill(child, signal.SIGKILL)

        sys.addaudithook(count)
        try:
            work(on_progress=lambda *_: sys.audit("progress"))
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
@pytest.mark.slow
def test_a_run_that_is_killed_at_any_step_continues_to_the_same_dataset(job, tmp_path, mode):
    write_lines(tmp_path / "chats.jsonl", RECORDS[:12])

    def prepare(name):
        shutil.rmtree(tmp_path / name, ignore_errors=True)
        if mode != "create":
            job(name, preference="chosen")

    prepare("whole")
    job("whole", mode=mode, shard_bytes=10_000)
    resumed = []
    for step in range(100):
        prepare("out")
        if not is_killed(lambda **more: job(mode=mode, shard_bytes=10_000, **more), step):
            break
        resumed.append(job(mode=mode, shard_bytes=10_000).resumed)
        assert open_dataset(tmp_path / "out").manifest == open_dataset(tmp_path / "whole").manifest
        open_dataset(tmp_path / "out").verify()
        assert not (tmp_path / "out.converting").exists()
    assert set(resumed) == {0, 4, 8, 12}


def test_a_journal_left_after_the_commit_vouches_for_no_other_data(job, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ConversionJournal, "__exit__", lambda self, *_: self._file.close())
        job()
    write_lines(tmp_path / "chats.jsonl", RECORDS[::-1])
    for _ in range(2):
        with pytest.raises(DatastreamError, match="already holds a dataset"):
            job()


def test_a_second_conversion_into_one_folder_is_refused(job, tmp_path):
    with (
        ConversionJournal(tmp_path / "out.converting"),
        pytest.raises(DatastreamError, match="another process is converting"),
    ):
        job()


def test_the_journal_of_another_release_is_refused(job, tmp_path):
    shutil.copy(GOLDEN, tmp_path / "out.converting")
    with pytest.raises(DatastreamError, match=r"another release.*Delete it to start over"):
        job()


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_every_file_of_the_corpus_converts_with_no_flag(smollm, corpus, tmp_path, monkeypatch, template):
    monkeypatch.undo()
    source = (TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")
    report = convert_dataset(corpus / "chat", tmp_path / "out", tokenizer=smollm, chat_template=source, workers=1)
    assert (report.read, report.bad, report.skipped_for) == (1328, 0, {"a rejected answer": 60})
    assert report.without_targets == 0
    for sample in open_dataset(tmp_path / "out").take(np.arange(0, report.samples, 10)):
        trained = smollm.decode(sample.tokens[target_positions(sample)])
        assert trained.endswith("<|im_end|>")
        assert "<|im_start|>" not in trained
