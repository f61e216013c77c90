"""`datastream train` on a queue: shares, bad rollouts, other runs and new queues."""

import os
import signal
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from datastream import AdapterRef, Sample, Samples, wire
from datastream.cli import main
from datastream.train import LossConfig, Trainer
from tests.cli.test_recipes import GSPO, plain_sgd
from tests.cli.test_train import assert_ok, assert_refused, metrics_of, trained_weights
from tests.images import drawn, save_processor
from tests.model.plain import gradient_of
from tests.oracle import assert_close
from tests.ranks import run_on_ranks
from tests.train.plain import fresh, other_model, plain_step_loss, weights_of
from tests.vision import conversations, plain_log_probs, vision_model
from tests.wire.test_server import certificate

pytestmark = pytest.mark.filterwarnings("always::datastream.DatastreamWarning")
SGD = ["--optimizer=sgd", "--lr=0.1", "--schedule=constant", "--max-grad-norm=0", "--loss=importance_sampling"]


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DATASTREAM_TOKEN", raising=False)
    fresh().save_pretrained("model")


@pytest.fixture
def queue():
    """Start a server on a folder, in place of the one before it, put some groups, and return a client."""
    with ExitStack() as stack:

        def queue(groups, folder="queue", port=0):
            stack.close()
            queue.url = stack.enter_context(wire.Server(folder, port=port)).url
            client = stack.enter_context(wire.Client(queue.url))
            for number, group in enumerate(groups):
                client.put(group, key=f"put-{number}")
            return client

        yield queue


@pytest.fixture
def train(run, queue):
    def train(*options, model="model", out="run"):
        return run("train", queue.url, "--model", model, "--out", out, *SGD, *options)

    return train


def groups_of(count, size=2):
    """Every put uses the same group id. The third group of every four has only zero advantages."""
    rng, groups = np.random.default_rng(0), []
    for number in range(count):
        prompt, lengths = rng.integers(0, 50, 6).tolist(), rng.integers(1, 6, size).tolist()
        records = {"group_id": "g", "weight_versions": [1]}
        groups.append(
            [
                Sample(
                    [*prompt, *rng.integers(0, 50, length)],
                    length,
                    advantages=rng.normal(size=length) * (number % 4 != 2),
                    rollout_log_probs=rng.normal(-4, 0.2, length),
                    reward=member,
                    **records,
                )
                for member, length in enumerate(lengths)
            ]
        )
    return groups


def plain_weights(groups, groups_in_a_step):
    model = fresh()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for start in range(0, len(groups), groups_in_a_step):
        samples = [sample for group in groups[start : start + groups_in_a_step] for sample in group]
        plain_step_loss(model, samples, LossConfig(name="importance_sampling")).backward()
        optimizer.step(), optimizer.zero_grad()
    return weights_of(model)


def train_until_killed(folder, arguments, last_version):
    """Note the samples that this rank fetches, and die after publishing a version."""
    os.chdir(folder)
    fetch, publish = wire.QueueStep._fetch, Trainer.publish

    def noting_fetch(step, indices):
        with Path(f"fetched-{os.environ['RANK']}").open("a") as file:
            print(*(f"{step.status['step']}/{index}" for index in indices), file=file)
        return fetch(step, indices)

    def fatal_publish(*arguments, **options):
        if (version := publish(*arguments, **options)) == last_version:
            os.kill(os.getpid(), signal.SIGKILL)
        return version

    wire.QueueStep._fetch, Trainer.publish = noting_fetch, fatal_publish
    main(arguments)


def test_two_ranks_that_read_their_shares_train_as_a_plain_loop_also_when_one_rank_resumes(train, queue):
    queue(groups := groups_of(16, 3))
    options = ["--batch-size=12", "--steps=4", "--save-every=2", "--max-tokens=24", "--layout=tree"]
    arguments = ["train", queue.url, "--model", "model", "--out", "run", *SGD, *options]
    with pytest.raises((BrokenProcessPool, ExceptionGroup)):
        run_on_ranks(train_until_killed, 2, Path.cwd(), arguments, 4)
    shares = [Path(f"fetched-{rank}").read_text().split() for rank in range(2)]
    with_signal = [f"{step}/{row}" for step in range(3) for row in range(12) if row // 3 != 2]
    assert (sorted(shares[0] + shares[1]), min(map(len, shares)) >= 9) == (sorted(with_signal), True)
    after_three = type(fresh()).from_pretrained("run/weights/000004")
    assert_close(weights_of(after_three), plain_weights(groups[:12], 4))
    assert_ok(result := train(*options, "--resume"))
    assert "resuming at step 2" in result[2]
    assert_close(trained_weights(), plain_weights(groups, 4))
    last = metrics_of()[-1]
    assert (last["reward"], last["queue/waiting_rollouts"], last["queue/max_staleness"]) == (1, 0, 5)
    assert last["queue/wait_seconds"] > 0


FAULTS = {
    "rollout_log_probs is unset": lambda group: [group[0], replace(group[1], rollout_log_probs=None)],
    "has the token 5000": lambda group: [replace(group[0], tokens=[5000, *group[0].tokens[1:]]), group[1]],
    "the model's context is 128": lambda group: [replace(group[0], tokens=[1] * 200), group[1]],
    "max_tokens is 40": lambda group: [replace(group[0], tokens=[1] * 50), group[1]],
    "the next group has 6 rollouts": lambda group: group * 3,
    "its loss is not finite": lambda group: [
        replace(s, advantages=[3e38] * s.response_length, rollout_log_probs=[-20] * s.response_length) for s in group
    ],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_put_is_named_and_a_run_that_skips_it_trains_as_if_it_had_never_come(train, queue, fault):
    groups = groups_of(4)
    client = queue([*groups[:2], FAULTS[fault](groups[0]), *groups[2:]])
    options = ["--batch-size", "4", "--steps", "2", "--save-every", "1", "--max-tokens", "40", "--resume"]
    assert_refused(train(*options), fault, "group 'g' of put 2 (key 'put-2')", "--bad-rollouts skip")
    assert_ok(result := train(*options, "--bad-rollouts", "skip"))
    assert "Set aside" in result[2] or "next group" in fault  # the server sets that one aside, and logs it
    assert_close(trained_weights(), plain_weights(groups, 2))
    assert [line["queue/set_aside_groups"] for line in metrics_of()] == [0, 1]
    assert fault in client.status()[0]["last_set_aside"]


def train_here(folder, arguments):
    os.chdir(folder)
    with pytest.raises(SystemExit, match="0"):
        main(arguments)


def test_two_ranks_set_aside_a_group_that_only_one_of_them_reads(queue):
    groups = groups_of(4)
    client = queue([groups[0], FAULTS["has the token 5000"](groups[1]), *groups[1:]])
    options = ["--model", "model", "--out", "run", "--batch-size", "8", "--steps", "1", "--bad-rollouts", "skip"]
    run_on_ranks(train_here, 2, Path.cwd(), ["train", queue.url, *SGD, *options])
    assert_close(trained_weights(), plain_weights(groups, 4))
    assert client.counters()["set_aside_groups"] == 1


def test_a_run_that_computes_advantages_sets_aside_a_group_without_rewards(train, queue):
    groups = [[replace(sample, advantages=None) for sample in group] for group in groups_of(2)]
    client = queue([groups[0], [replace(sample, reward=None) for sample in groups[0]], groups[1]])
    assert_ok(train("--batch-size", 4, "--steps", 1, "--bad-rollouts", "skip"))
    centred = [[replace(s, advantages=[2 * s.reward - 1] * s.response_length) for s in group] for group in groups]
    assert_close(trained_weights(), plain_weights(centred, 2))
    assert client.counters()["set_aside_groups"] == 1


@pytest.mark.parametrize("in_one_put", [False, True])
def test_a_group_with_advantages_among_groups_with_only_rewards_is_the_one_set_aside(train, queue, in_one_put):
    odd, *groups = groups_of(4)
    odd = [replace(sample, group_id="odd") for sample in odd]
    groups = [[replace(sample, advantages=None) for sample in group] for group in groups]
    client = queue([odd + groups[0], *groups[1:]] if in_one_put else [odd, *groups])
    options = ["--batch-size", 6, "--steps", 1, "--resume"]
    assert_refused(train(*options), "group 'odd' of put 0", "gives the loss advantages and", "give it reward and")
    assert_ok(train(*options, "--bad-rollouts", "skip"))
    centred = [[replace(s, advantages=[2 * s.reward - 1] * s.response_length) for s in group] for group in groups]
    assert_close(trained_weights(), plain_weights(centred, 3))
    assert client.counters()["set_aside_groups"] == 1


def train_each_here(folder, commands):
    for arguments in commands:
        train_here(folder, arguments)


def test_two_ranks_train_coupled_losses_on_trees_and_images_as_a_plain_loop_and_past_a_bad_image():
    """One test, since starting the ranks is most of its time."""
    (model := vision_model("qwen3_vl")).save_pretrained("seeing")
    save_processor("qwen3_vl", Path("seeing"))
    seen = conversations("qwen3_vl")[0]
    bad = Samples([replace(seen[0], images=[drawn(0, (64, 64))])], image_processor=seen.image_processor)
    turns = [
        replace(s, group_id=str(number), rollout_id=f"{number}/{member // 2}", old_log_probs=s.rollout_log_probs)
        for number, group in enumerate(groups_of(4, 4))
        for member, s in enumerate(group)
    ]
    images = ["--model=seeing", "--loss=cross_entropy", "--batch-size=7", "--layout=tree"]
    runs = {
        "gspo": ([turns], ["--model=model", "--loss=gspo", "--batch-size=8", "--layout=tree", "--max-tokens=24"]),
        "shares": ([bad, seen], images),
        "whole": ([bad, seen], [*images, "--passes=2"]),
    }
    with ExitStack() as stack:
        commands = []
        for name, (puts, options) in runs.items():
            client = stack.enter_context(wire.Client(url := stack.enter_context(wire.Server(f"queue-{name}")).url))
            for put in puts:
                client.put(put)
            commands.append(["train", url, *SGD, *options, f"--out={name}", "--steps=1", "--bad-rollouts=skip"])
        run_on_ranks(train_each_here, 2, Path.cwd(), commands)
    spelt_out = [replace(s, loss_weights=[1] * s.response_length, ref_log_probs=s.old_log_probs) for s in turns]
    expected, _ = plain_sgd(spelt_out, GSPO, 1)
    assert_close(weights_of(type(expected).from_pretrained("gspo/model")), weights_of(expected))
    for name in ("shares", "whole"):  # one pass, and then a second
        (-torch.cat(list(plain_log_probs(model, "qwen3_vl"))).mean()).backward()
        torch.nn.utils.vector_to_parameters(weights_of(model).detach() - 0.1 * gradient_of(model), model.parameters())
        assert_close(weights_of(type(model).from_pretrained(f"{name}/model")), weights_of(model))


def test_a_run_stops_if_its_step_stays_bad(train, queue, monkeypatch):
    monkeypatch.setattr("datastream.train.run.queue_feed._MOST_TRIES", 3)
    queue([[replace(sample, rollout_log_probs=None) for sample in group] for group in groups_of(2)] * 2)
    assert_refused(train("--batch-size", 2, "--steps", 1, "--bad-rollouts", "skip"), "bad groups 3 times")


def test_a_checkpoint_goes_on_on_a_new_queue(train, queue):
    groups, options = groups_of(8), ["--batch-size", 4, "--save-every", 1]
    queue(groups[:4])
    assert_ok(train(*options, "--steps", 2))
    queue(groups[4:], "new")
    assert_ok(train(*options, "--steps", 4, "--resume"))
    assert_close(trained_weights(), plain_weights(groups, 2))


def test_a_step_is_opened_again_if_the_queue_is_replaced_before_its_samples_are_fetched(train, queue, monkeypatch):
    groups, fetch = groups_of(4), wire.QueueStep._fetch
    queue(groups[2:])

    def fetch_from_a_new_queue(*arguments):
        if not Path("new").exists():
            queue(groups[:2], "new", int(queue.url.rpartition(":")[2]))
        return fetch(*arguments)

    monkeypatch.setattr(wire.QueueStep, "_fetch", fetch_from_a_new_queue)
    assert_ok(train("--batch-size", 4, "--steps", 1))
    assert_close(trained_weights(), plain_weights(groups[:2], 2))


def test_another_run_is_refused_unless_it_asks_for_the_old_rollouts(train, queue):
    groups, options = groups_of(2), ["--batch-size", 4, "--save-every", 5, "--config", "short.toml"]
    queue(groups)
    Path("short.toml").write_text("queue_timeout = 0.5")
    other_model().save_pretrained("other")
    assert_refused(train(*options, "--steps", 2, model="other", out="first"), "step 1 needs 4 rollouts")
    assert_refused(train(*options, "--steps", 1), "serves the run first-", "--old-rollouts")
    assert_refused(train(*options, "--steps", 2, "--resume", out="first"), "model was 'other'")
    assert_ok(train(*options, "--steps", 1, "--old-rollouts", "train"))
    assert_close(trained_weights(), plain_weights(groups, 2))


def test_each_adapters_queue_serves_its_own_run(train, queue):
    queue([[replace(sample, adapter=AdapterRef(name)) for sample in groups_of(1)[0]] for name in "ab"])
    for name in "ab":
        Path("lora.toml").write_text(f'[lora]\nrank = 2\nname = "{name}"')
        assert_ok(train("--batch-size", 2, "--steps", 1, "--config", "lora.toml", out=name))


def test_a_queue_with_a_private_certificate_is_trained_on_and_shown(run, tmp_path):
    cert, key = certificate(tmp_path, "own")
    with wire.Server("queue", tls_cert=cert, tls_key=key) as server, wire.Client(server.url, tls_root=cert) as client:
        client.put(groups_of(1)[0])
        options = ["--model", "model", "--out", "run", "--batch-size", 2, "--steps", 1, *SGD]
        assert_ok(run("train", server.url, *options, "--tls-root", cert))
        assert "2 samples in 1 steps" in run("queue", server.url, "--tls-root", cert)[1]
