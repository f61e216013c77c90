"""A run that stops keeps what it has learnt, and a resume that cannot go on changes nothing."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from datastream import Sample, wire, write_dataset
from datastream.errors import TrainingError
from datastream.train import Trainer, latest_weights
from tests.cli.test_train import (  # noqa: F401  (fixtures)
    _in_a_folder_with_a_model_and_data,
    assert_ok,
    assert_refused,
    command_line,
    metrics_of,
    train,
    trained_weights,
)
from tests.oracle import assert_close
from tests.ranks import run_on_ranks
from tests.train.plain import fresh, other_model, weights_of

pytestmark = pytest.mark.filterwarnings("always::datastream.DatastreamWarning")
OPTIONS = "--steps", 4, "--batch-size", 3, "--lr", 0.01


def contents():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def at_update(count, act):
    """Return `Trainer.update`, with something that happens at the start of one call."""
    update, calls = Trainer.update, []

    def counting(*arguments):
        calls.append(None)
        if len(calls) == count:
            act()
        return update(*arguments)

    return counting


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_step_and_saves_it(train, monkeypatch, number):  # noqa: F811
    assert_ok(train(*OPTIONS, out="unbroken"))
    handler = signal.getsignal(number)
    monkeypatch.setattr(Trainer, "update", at_update(2, lambda: os.kill(os.getpid(), number)))
    status, _, printed = train(*OPTIONS)
    assert (status, signal.getsignal(number)) == (128 + number, handler)
    assert "saved a checkpoint in run/checkpoints/000002" in printed
    assert "resuming at step 2" in train("--resume")[2]  # with the settings that it was saved with
    assert trained_weights().equal(trained_weights("unbroken"))


def test_a_run_that_was_stopped_once_cannot_be_taken_back_to_the_stop(train, monkeypatch):  # noqa: F811
    monkeypatch.setattr(Trainer, "update", at_update(2, lambda: os.kill(os.getpid(), signal.SIGTERM)))
    train(*OPTIONS)
    assert_ok(train("--resume"))
    finished = contents()
    assert_refused(train("--resume", "--steps", 3), "step 4")
    assert contents() == finished


def test_a_signal_that_reaches_the_workers_too_saves_the_run(train, monkeypatch):  # noqa: F811
    def stop_all():
        (worker,) = set(multiprocessing.active_children()) - others
        os.kill(os.getpid(), signal.SIGTERM)
        subprocess.run(["sh", "-c", f"kill {worker.pid}"], check=True)  # torch lets a parent's own signal pass
        while worker.is_alive():
            time.sleep(0.01)

    others = set(multiprocessing.active_children())
    Path("workers.toml").write_text("num_workers = 1")
    monkeypatch.setattr(Trainer, "update", at_update(2, stop_all))
    assert train(*OPTIONS, "--config", "workers.toml")[0] == 128 + signal.SIGTERM
    assert Path("run/checkpoints/000002").is_dir()


def test_a_resume_under_another_loss_takes_that_losss_defaults(train):  # noqa: F811
    assert_ok(train("--steps", 1, "--loss", "ppo", "--save-every", 1, data="advantages"))
    assert_ok(train("--resume", "--steps", 2, "--loss", "gspo", "--allow-changes", data="advantages"))
    assert_ok(train("--steps", 1, "--loss", "gspo", data="advantages", out="new"))
    resumed, new = (json.loads(Path(out, "run.json").read_text())["settings"]["loss"] for out in ("run", "new"))
    assert resumed == new


def test_naming_the_default_loss_is_no_change(train):  # noqa: F811
    write_dataset("chats", [Sample([1, 2, 3], 2)] * 4)
    options = "--batch-size", 2, "--save-every", 1
    assert_ok(train(*options, "--steps", 1, data="chats"))
    assert_ok(train("--resume", "--steps", 2, "--loss", "cross_entropy", data="chats"))


def stopped_on_one_rank(folder, arguments):
    if os.environ["RANK"] == "1":
        Trainer.update = at_update(2, lambda: os.kill(os.getpid(), signal.SIGTERM))
    return command_line(folder, arguments)


def test_a_signal_to_one_rank_stops_and_saves_all(train, tmp_path):  # noqa: F811
    options = *OPTIONS, "--optimizer", "sgd"
    arguments = ["train", "rollouts", "--model", "model", "--out", "run", *options]
    assert run_on_ranks(stopped_on_one_rank, 2, tmp_path, arguments) == [128 + signal.SIGTERM] * 2
    assert "resuming at step 2" in train("--resume")[2]
    assert_ok(train(*options, out="unbroken"))
    assert_close(trained_weights(), trained_weights("unbroken"))


def test_a_step_that_fails_after_its_first_update_is_kept_and_not_taken_again(train, monkeypatch):  # noqa: F811
    def fail():
        raise TrainingError("its loss is not finite.")

    monkeypatch.setattr(Trainer, "update", at_update(4, fail))
    assert_refused(train(*OPTIONS, "--passes", 2), "not finite")
    assert "resuming at step 2" in train("--resume")[2]
    assert [line.get("stopped_part_way") for line in metrics_of()] == [None, True, None, None]


def group(token=3):
    return [Sample([1, 2, token + n], 2, advantages=[1 - 2 * n] * 2, group_id="g") for n in range(2)]


def test_a_queues_run_without_checkpoints_survives_a_bad_rollout_and_the_resumes_that_fail(train):  # noqa: F811
    options = "--loss", "ppo", "--old-log-probs", "--batch-size", 2, "--steps", 3, "--lr", 0.01
    with wire.Server("queue", port=0) as server, wire.Client(server.url) as client:
        for token in (3, 5, 5000, 7):
            client.put(group(token))
        assert_refused(train(*options, data=server.url), "has the token", "--bad-rollouts skip")
        stopped = contents()
        for _ in range(2):
            assert_refused(train(*options, "--resume", data=server.url), "has the token")
            assert contents() == stopped
        shutil.move("run/checkpoints", "kept")  # as after a kill
        killed = contents()
        assert_refused(train(*options, "--resume", data=server.url), "no checkpoint", "run/weights/000003")
        assert contents() == killed
        shutil.move("kept", "run/checkpoints")
        assert_ok(train(*options, "--resume", "--bad-rollouts", "skip", data=server.url))
    assert [line["weight_version"] for line in metrics_of()] == [2, 3, 4]
    assert not weights_of(type(fresh()).from_pretrained(latest_weights("run/weights")[1])).equal(weights_of(fresh()))


def test_a_skipped_step_publishes_nothing_and_leaves_the_schedule_alone(train):  # noqa: F811
    level = [Sample([1, 2, 3], 2, advantages=[0, 0], group_id="g")] * 2
    with wire.Server("queue", port=0) as server, wire.Client(server.url) as client:
        for samples in (group(), level, group()):
            client.put(samples)
        assert_ok(train("--loss", "ppo", "--old-log-probs", "--batch-size", 2, "--steps", 3, data=server.url))
    first, skipped, last = metrics_of()
    assert [line["weight_version"] for line in (first, skipped, last)] == [2, 2, 3]
    assert (skipped["skipped"], skipped["lr"]) == (True, last["lr"])


def test_a_resume_with_other_settings_is_refused_unless_they_are_harmless_or_allowed(train):  # noqa: F811
    other_model().save_pretrained("other")
    write_dataset("scored", [Sample([1, 2, 3 + n], 2, reward=n % 2, group_id=str(n // 2)) for n in range(8)])
    Path("plain.toml").write_text("normalize_advantages = false")
    assert_ok(train("--loss", "ppo", "--old-log-probs", "--steps", 2, "--save-every", 2, data="scored"))
    saved = contents()
    for options, cause in (
        (("--loss", "cispo"), "loss.name was 'ppo' and is now 'cispo'"),
        (("--passes", 2), "passes was 1 and is now 2"),
        (("--reward-key", "right"), "reward_key was None"),
        (("--config", "plain.toml"), "normalize_advantages was True"),
        (("--model", "other"), "model was 'model' and is now 'other'"),
    ):
        assert_refused(train("--resume", "--steps", 3, *options, data="scored"), cause, "--allow-changes")
        assert contents() == saved
    assert_ok(train("--resume", "--steps", 3, "--lr", 0.5, "--max-tokens", 8, data="scored"))
    assert_ok(allowed := train("--resume", "--steps", 4, "--temperature", 0.5, "--allow-changes", data="scored"))
    assert "temperature was 1.0 and is now 0.5" in allowed[2]
