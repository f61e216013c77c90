import functools
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from datastream import DataStream, Sample, Samples, wire, write_dataset
from datastream.cli import main
from datastream.errors import QueueError, TrainingError
from datastream.rollout.groups import Outcomes
from datastream.train import TrainConfig, latest_weights
from datastream.train.run import data as train_data
from datastream.train.run.loop import process_group
from tests.conftest import ROOT
from tests.convert.helpers import byte_tokenizer, real_template
from tests.models import new_model
from tests.oracle import assert_close, plain_loss
from tests.ranks import run_on_ranks
from tests.store.test_remote import far, reads
from tests.train.plain import ROLLOUTS, TAUGHT, fresh, weights_of, without
from tests.trees import distinct_prefixes, groups_behind_a_prompt

CHATS = ROOT / "examples" / "chats.jsonl"
GOLDEN = ROOT / "schemas" / "golden" / "v1" / "training"


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model_and_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DATASTREAM_TOKEN", raising=False)
    fresh().save_pretrained("model")
    write_dataset("rollouts", [without(sample, "advantages") for sample in ROLLOUTS])
    write_dataset("advantages", ROLLOUTS)


@pytest.fixture
def train(run):
    def train(*options, data="rollouts", model="model", out="run"):
        return run("train", *data.split(), "--model", model, "--out", out, *options)

    return train


def metrics_of(out="run"):
    return [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def trained_weights(out="run"):
    return weights_of(AutoModelForCausalLM.from_pretrained(Path(out, "model")))


def assert_ok(result):
    assert result[0] == 0, result[2]


def assert_refused(result, *fragments):
    status, out, err = result
    (line,) = [line for line in err.splitlines() if line.startswith("error: ")]
    assert (status, out) == (1, "")
    assert all(str(fragment) in line for fragment in fragments), line


@pytest.fixture
def chats(run):
    (tokenizer := real_template("llama3")).save_pretrained("chatty")
    new_model(vocabulary=len(tokenizer), max_position_embeddings=256).bfloat16().save_pretrained("chatty")
    assert_ok(run("convert", CHATS, "--tokenizer", "chatty", "--out", "chats"))


@pytest.mark.usefixtures("chats")
def test_converted_chats_train_a_model_that_loads_with_its_tokenizer(train):
    status, out, err = train("--steps", 8, "--batch-size", 12, "--lr", 1e-2, data="chats", model="chatty")
    metrics = metrics_of()
    assert (status, out) == (0, "Trained for 8 steps. The model is in run/model.\n")
    assert [line["step"] for line in metrics] == list(range(8))
    assert metrics[-1]["loss"] < 0.9 * metrics[0]["loss"]
    assert f"loss {metrics[-1]['loss']:.4f}" in err
    assert "backend: sdpa-reference (varlen needs CUDA" in err
    assert AutoModelForCausalLM.from_pretrained("run/model").dtype == torch.float32
    assert AutoTokenizer.from_pretrained("run/model").chat_template == real_template("llama3").chat_template


def test_a_config_file_with_evaluation_tensorboard_and_lora_follows_a_plain_loop(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    Path("run.toml").write_text('steps = 9\neval_data = "rollouts"\neval_every = 2\n[optimizer]\nlr = 0.01\n[lora]\n')
    assert_ok(train("--config", "run.toml", "--steps", 3, "--tensorboard", "--max-tokens", 20))
    metrics, every = metrics_of(), range(len(ROLLOUTS))
    assert metrics[0]["loss"] == pytest.approx(plain_loss(fresh(), ROLLOUTS, every).item(), rel=1e-5)
    assert ["eval_loss" in line for line in metrics] == [False, True, True]
    merged = AutoModelForCausalLM.from_pretrained("run/model")
    assert metrics[-1]["eval_loss"] == pytest.approx(plain_loss(merged, ROLLOUTS, every).item(), rel=1e-5)
    logged = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx([line["loss"] for line in metrics])


def test_a_mixture_takes_its_shares(train):
    for name, length in (("short", 2), ("long", 10)):
        write_dataset(name, [Sample([1] * length, 1)] * 12)
    assert_ok(train("--mix", 3, "--mix", 1, "--steps", 2, data="short long"))
    assert sum(line["tokens"] for line in metrics_of()) == 12 * 2 + 4 * 10


def test_ppo_with_a_critic_and_a_reference_needs_only_rewards_and_log_probs(train):
    write_dataset("scored", [Sample([1, 2, 3 + n], 2, reward=n, rollout_log_probs=[-4, -4]) for n in range(4)])
    Path("ppo.toml").write_text('[loss]\nname = "ppo"\nkl_coef = 0.1\n[critic]\n')
    assert_ok(train("--config", "ppo.toml", "--steps", 4, "--lr", 0.01, data="scored"))
    first, *_, last = metrics_of()
    assert (first["reward"], first["kl"]) == (1.5, 0)
    assert last["kl"] > 0
    assert last["value_loss"] < first["value_loss"]


@pytest.mark.usefixtures("chats")
def test_train_refuses_before_the_first_step(train):
    def written(name, sample):
        write_dataset(name, [Sample([1, 2], 0), sample])
        return name

    byte_tokenizer().save_pretrained("other")
    new_model(vocabulary=300).save_pretrained("other")
    assert_refused(train(data="chats", model="other"), "whose vocabulary is not that of")
    assert_refused(train(data="chats"), "the model has no tokenizer")
    assert_refused(train("--kl-coef", 1, "--reference", "other", data="chats", model="chatty"), "context is 128")
    assert_refused(train(model="./none"), "cannot load the model")
    assert_refused(train(out="rollouts"), "already exists")
    assert_refused(train("--max-tokens", 10), "max_tokens is 10")
    assert_refused(train("--device", "abacus"), "'abacus' cannot be used")
    assert_refused(train("--lr", "nan"), "lr is nan")
    assert_refused(train("--cp", 2), "torchrun")
    assert_refused(train("--backend", "varlen"), "needs CUDA")
    assert_refused(train("--loss", "orpo"), "'orpo'", "cispo")
    assert_refused(train("--config", "none.toml"), "none.toml")
    assert_refused(train(data=""), "Give DATA")
    assert_refused(train(data=written("ids", Sample([1, 5000], 1))), "sample 1 has the token 5000")
    assert_refused(train("--eval-data", "ids"), "sample 1 has the token 5000")
    assert_refused(train(data=written("long", Sample([1] * 300, 1))), "sample 1 has 300 tokens", "context is 128")
    assert_refused(train(data=written("idle", Sample([1], 0))), "no trained token")
    assert_refused(train("--loss", "ppo", data="ids"), "needs the channel advantages")
    write_dataset("partly", [*TAUGHT, ROLLOUTS[0]])
    assert_refused(
        train("--loss", "distillation", "--ignore-channel", "advantages", data="partly"),
        "sample 9: teacher_log_probs is unset",
    )
    (shard,) = Path("rollouts").glob("*.arrow")
    shard.write_bytes(shard.read_bytes().replace(b"split", b"spilt"))
    assert_refused(train(), shard.name)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"reward": 0, "metadata": {"rejected": True}}, "1 of 2 samples are rejected answers"),
        ({"reward": 0}, "differ"),
        ({"advantages": [-1]}, "the channel advantages"),
        ({"teacher_log_probs": [-1]}, "--loss distillation"),
    ],
)
def test_signal_for_another_loss_is_imitated_only_if_the_loss_is_named(train, fields, cause):
    write_dataset("bad", [Sample([1, 2], 1, reward=1, group_id="q"), Sample([1, 3], 1, group_id="q", **fields)])
    assert_refused(train(data="bad"), cause, "--loss cross_entropy")
    assert not Path("run").exists()
    assert_ok(train("--loss", "cross_entropy", data="bad"))


def test_a_remote_dataset_is_fetched_only_as_far_as_it_is_trained_on(train, monkeypatch):
    samples = [Sample([1] * 100, 1, reward=0, metadata={"rejected": True})] * 400
    local = write_dataset(Path("data").absolute(), samples, shard_bytes=1000)
    monkeypatch.setattr(train_data, "open_dataset", lambda _: far(local))
    assert_refused(train("--steps", 1, "--batch-size", 2, data="s3://bucket/data"), "rejected answers")
    assert 0 < len(reads(local)) < len(local.manifest.shards) / 2


def test_a_loss_that_overflows_names_its_sample_and_leaves_the_last_checkpoint_whole(train):
    bad = DataStream([Sample([1, 2], 1)] * 6, 1)[3].indices.item()
    samples = [Sample([1, 2], 1, advantages=[3e38 if n == bad else 1], rollout_log_probs=[-9]) for n in range(6)]
    write_dataset("overflows", samples)
    options = ["--loss", "importance_sampling", "--batch-size", 1, "--save-every", 1]
    assert_refused(train(*options, data="overflows"), "step 3 has loss", f"on the samples [{bad}]")
    result = train(*options, "--resume", data="overflows")
    assert_refused(result, "step 3 has loss")
    assert "resuming at step 3" in result[2]


def until_killed(arguments, folder, changes):
    """Run the command line, and die by SIGKILL just before its given change to the run's folder."""
    countdown, openings = itertools.count(changes, -1), Counter()

    def watch(event, details):
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR) and "run" in Path(str(details[0])).parts
        if writes and not details[2] & os.O_CREAT:  # once for each tensor, and a file is half written at any of them
            openings[str(details[0])] += 1
            writes = openings[str(details[0])] <= 2
        if (writes or event in ("os.rename", "os.remove", "os.rmdir")) and next(countdown) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    os.chdir(folder)
    torch.set_num_threads(1)
    sys.addaudithook(watch)
    main(arguments)


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(train, tmp_path):
    new_model("gpt2", resid_pdrop=0.2).save_pretrained("noisy")
    options = ["--steps", "6", "--batch-size", "3", "--lr", "0.01", "--save-every", "2", "--publish-every", "3"]
    shown = []
    for out, patience in (("unbroken", [-1]), ("run", itertools.count(1, 2))):
        for changes in patience:
            arguments = ["train", "rollouts", "--model", "noisy", "--out", out, *options, "--resume"]
            child = multiprocessing.get_context("forkserver").Process(
                target=until_killed, args=(arguments, tmp_path, changes)
            )
            child.start()
            child.join(120)
            if newest := latest_weights("run/weights"):
                AutoModelForCausalLM.from_pretrained(newest[1])
                shown.append(newest[0])
            if child.exitcode != -signal.SIGKILL:
                break
        assert child.exitcode == 0
    assert changes > 10
    assert shown == sorted(shown)
    assert trained_weights().equal(trained_weights("unbroken"))
    assert [line["loss"] for line in metrics_of()] == [line["loss"] for line in metrics_of("unbroken")]
    assert not [*Path("run").rglob("*.pending"), *Path("run").rglob("*.discarded")]


def command_line(folder, arguments):
    os.chdir(folder)
    with pytest.raises(SystemExit) as stopped:
        main(list(map(str, arguments)))
    return stopped.value.code


def test_a_run_on_two_sharded_context_ranks_resumes_on_one(train, tmp_path):
    options = ["--steps", 4, "--batch-size", 3, "--optimizer", "sgd", "--lr", 0.1, "--loss", "ppo", "--save-every", 2]
    train = functools.partial(train, data="advantages")
    arguments = ["train", "advantages", "--model", "model", "--out", "run", *options, "--cp", 2, "--strategy", "fsdp"]
    assert run_on_ranks(command_line, 2, tmp_path, arguments) == [0, 0]
    on_two = trained_weights()
    shutil.rmtree("run/checkpoints/000004")
    assert_refused(train(*options), "Pass --resume")
    assert_refused(train(*options, "--resume", "--seed", 1), "seed was 0 and is now 1")
    assert "resuming at step 2" in train(*options, "--resume")[2]
    assert_close(trained_weights(), on_two)
    assert [line["step"] for line in metrics_of()] == [0, 1, 2, 3]


def test_the_golden_run_of_version_1_resumes(train):
    """Two sharded ranks saved it after step 1, and logged the losses of the two steps after that."""
    shutil.copytree(GOLDEN, "golden")
    os.chdir("golden")
    logged = metrics_of()
    status, _, err = train("--config", "run.toml", "--resume", data="data")
    assert (status, "resuming at step 2" in err) == (0, True), err
    np.testing.assert_allclose([line["loss"] for line in metrics_of()], [line["loss"] for line in logged], rtol=1e-5)
    assert len(logged) == 4

    Path("run/run.json").write_text('{"format_version": 3}')
    assert_refused(train("--resume", data="data"), "run.json has format version 3")


def test_a_queue_is_trained_on_again_after_a_restore_and_released_behind_the_checkpoints(train):
    rng = np.random.default_rng(0)
    groups = [
        [
            Sample(rng.integers(0, 50, 4), 2, reward=r, advantages=[r] * 2, rollout_log_probs=[-4] * 2, group_id="g")
            for r in (1.0, -0.5)
        ]
        for _ in range(4)
    ]
    options = ["--loss", "cispo", "--steps", 4, "--batch-size", 2, "--lr", 0.01, "--save-every", 2]
    options += ["--max-sampler-gap", 10]  # the log-probs are made up
    with wire.Server("queue", port=0) as server, wire.Client(server.url) as client:
        for group in groups:
            client.put(group)
        assert_refused(train(data=server.url), "--steps")
        assert_ok(train(*options, data=server.url))
        unbroken = trained_weights()
        assert [(line["reward"], line["weight_version"]) for line in metrics_of()] == [(0.25, v) for v in (2, 3, 4, 5)]
        shutil.rmtree("run/checkpoints/000004")
        assert_ok(train(*options, "--resume", data=server.url))
        assert trained_weights().equal(unbroken)
        assert [line["weight_version"] for line in metrics_of()] == [2, 3, 7, 8]
        assert weights_of(AutoModelForCausalLM.from_pretrained(latest_weights("run/weights")[1])).equal(unbroken)
        with pytest.raises(QueueError, match="released"):
            client.step(1, batch_size=2, policy_version=2)


def test_data_that_would_train_nothing_is_refused_before_the_first_step(train):
    write_dataset("late", [Sample([1, 2, 3, 4, 5], 1), Sample([1, 2], 0)])
    assert_refused(train("--max-length", 3, "--overlong", "drop", data="late"), "the data has no trained token")
    write_dataset("level", [Sample([1, 2], 1, advantages=[0], rollout_log_probs=[-1])])
    assert_refused(train("--loss", "ppo", data="level"), "all advantages in the data are zero")
    assert not Path("run").exists()


def test_each_evaluation_set_is_measured_and_the_chosen_layers_are_counted(train):
    write_dataset("few", ROLLOUTS[:3])
    Path("run.toml").write_text('[activation_checkpointing]\napply_to = "50%"')
    assert_ok(result := train("--eval-data", "rollouts", "--eval-data", "few", "--config", "run.toml"))
    assert "activation checkpointing: 1 of 2 layers" in result[2]
    trained = AutoModelForCausalLM.from_pretrained("run/model")
    for name, samples in (("rollouts", ROLLOUTS), ("few", ROLLOUTS[:3])):
        expected = plain_loss(trained, samples, range(len(samples))).item()
        assert metrics_of()[-1][f"eval_loss/{name}"] == pytest.approx(expected, rel=1e-5)


def test_each_part_of_a_dictionary_reward_is_logged_once_for_each_rollout():
    turns = [Sample([1, 2], 1, rollout_id="a", reward={"right": right, "short": 1.0}) for right in (0.0, 1.0)]
    step = Samples([*turns, Sample([1, 2], 1, reward={"right": 0.0})])
    fractions = {"truncated_fraction": 0, "failed_fraction": 0}
    assert Outcomes.of(step).measures(None) == {"reward/right": 0.5, "reward/short": 1.0} | fractions
    assert Outcomes.of(step).measures("right")["reward"] == 0.5


@pytest.mark.usefixtures("chats")
def test_a_full_disk_while_the_tokenizer_is_saved_gives_one_message(train, monkeypatch):
    def onto_full_disk(tokenizer, folder):
        tokenizer.backend_tokenizer.save("/dev/full")

    monkeypatch.setattr(type(AutoTokenizer.from_pretrained("chatty")), "save_pretrained", onto_full_disk)
    assert_refused(train("--steps", 1, data="chats", model="chatty"), "cannot write the tokenizer", "No space left")


def lose_a_rank():
    with process_group(TrainConfig()):
        if torch.distributed.get_rank() == 1:
            return torch.distributed.destroy_process_group()
        torch.distributed.all_reduce(torch.ones(1))
        return None


def test_a_rank_that_loses_another_says_so_in_one_message():
    with pytest.raises(TrainingError, match="rank 0 has lost another rank"):
        run_on_ranks(lose_a_rank, 2)


@pytest.mark.filterwarnings("ignore:the dataset does not name its tokenizer")
def test_the_command_shares_prefixes_where_that_pays_and_says_so(train, run):
    samples = groups_behind_a_prompt(groups=4)
    write_dataset("groups", samples)
    train = functools.partial(train, "--loss", "cross_entropy")
    options = "--keep-groups", "--batch-size", "4", "--optimizer", "sgd", "--lr", "0.1"
    gain = sum(len(sample.tokens) for sample in samples) / distinct_prefixes(samples)
    assert f"and {gain:.2f} times fewer in one of 8 groups" in run("stats", "groups")[1]
    assert f"layout: tree (the first steps have {gain:.2f} times as many" in train(*options, data="groups")[2]
    assert [step["tokens_computed"] for step in metrics_of()] == [distinct_prefixes(samples)]
    assert_ok(train(*options, "--layout", "packed", data="groups", out="packed"))
    assert_close(trained_weights(), trained_weights("packed"))
    assert "layout: packed (the first steps have 1.0" in train(out="unshared")[2]
    assert "layout: packed (the model cannot" in train("--backend", "serial", data="groups", out="serial")[2]
