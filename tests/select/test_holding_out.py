import json
import shutil
from pathlib import Path

import pytest

from datastream import Sample, open_dataset, write_dataset
from datastream.select.splitting import split
from tests.train.plain import fresh
from tools.export_schemas import FOLDER


@pytest.fixture
def train(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fresh().save_pretrained("model")
    for name, count in (("a", 12), ("b", 6)):
        samples = [Sample([1, count, n + 2, n % 5], 2, rollout_id=str(n // 2)) for n in range(count)]
        write_dataset(name, samples, shard_bytes=300)
        run("split", name, "--out", f"{name}s", "--test", 0.3, "--seed", 4)

    def train(out, line):
        status, _, error = run("train", *line.split(), "--model", "model", "--out", out, "--batch-size", 2)
        if status:
            return error
        lines = Path(out, "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) | {"seconds": 0} for line in lines]

    return train


def test_eval_share_trains_and_measures_as_split_and_eval_data_do(train):
    ours = train("one", "a --eval-share 0.3 --seed 4 --eval-every 1")
    assert ours == train("two", "as/train --eval-data as/test --seed 4 --eval-every 1")
    assert [line["eval_loss"] > 0 for line in ours] == [True, True]


def test_a_mixture_holds_out_of_each_source_and_resumes_only_with_the_same_share(train, run):
    run("select", "as/test", "bs/test", "--out", "tests")
    options = "--mix 1 --mix 2 --seed 4 --steps 3 --save-every 2"
    ours = train("one", f"a b --eval-share 0.3 {options}")
    theirs = train("two", f"as/train bs/train --eval-data tests {options}")
    names = {"loss/as/train": "loss/a", "loss/bs/train": "loss/b"}  # each source's loss is logged under its name
    theirs = [{names.get(key, key): value for key, value in line.items()} for line in theirs]
    assert ours == [*theirs[:2], theirs[2] | {"eval_loss": pytest.approx(theirs[2]["eval_loss"], rel=1e-6)}]
    shutil.rmtree(max(Path("one/checkpoints").iterdir()))
    assert "the data is not the same" in train("one", f"a b --eval-share 0.5 {options} --resume")
    assert train("one", f"a b --eval-share 0.3 {options} --resume") == ours


def test_a_share_that_cannot_be_held_out_is_refused(train):
    assert "between 0 and 1" in train("one", "a --eval-share 5")
    assert "for b, eval_share is 0.9, which takes all 3 groups" in train("one", "b --eval-share 0.9")
    assert "is a queue" in train("one", "grpc://127.0.0.1:1 --eval-share 0.1")


def test_a_released_run_resumes_on_its_own_split_again_and_again(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("data", "model"):
        shutil.copytree(FOLDER / "golden" / "v1" / "training" / name, name)
    shutil.copytree(FOLDER / "golden" / "v2" / "held-out-run", "run")

    def losses():
        lines = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
        return [line[name] for line in lines for name in ("loss", "eval_loss")]

    released, data = losses(), open_dataset("data")
    assert split(data, 0.5, 4)[1] != split(data, 0.5, 4, released=True)[1]
    line = "data --model model --out run --eval-share 0.5 --seed 4 --batch-size 1 --steps 4"
    line += " --save-every 2 --eval-every 1"
    for _ in range(2):
        status, _, error = run("train", *line.split(), "--resume")
        assert status == 0, error
        assert losses() == pytest.approx(released, rel=1e-5)
        shutil.rmtree("run/checkpoints/000004")
