"""`datastream train` on a queue: shares, bad rollouts, other runs and new queues."""

import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from datastream import AdapterRef, Sample, Samples, open_dataset, wire
from datastream.cli import main
from datastream.train import LossConfig, Trainer
from datastream.wire.history import trained_step
from tests.cli.test_recipes import GSPO, plain_sgd
from tests.cli.test_train import assert_ok, assert_refused, metrics_of, trained_weights
from tests.conftest import ROOT
from tests.images import drawn, save_processor
from tests.model.plain import gradient_of
from tests.oracle import assert_close
from tests.ranks import run_on_ranks
from tests.train.plain import fresh, other_model, plain_step_loss, weights_of
from tests.vision import conversations, plain_log_probs, vision_model
from tests.wire.test_server import certificate

pytestmark = pytest.mark.filterwarnings("always::datastream.DatastreamWarning")
SGD = ["--optimizer=sgd", "--lr=0.1", "--schedule=constant", "--max-grad-norm=0", "--loss=importance_sampling"]
SGD += ["--max-sampler-gap=100"]  # most rollouts here have random log-probs


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DATASTREAM_TOKEN", raising=False)
    fresh().save_pretrained("model")


@pytest.fixture
def queue():
    """Start a server on a folder, in place of the one before it, put some groups, and return a client."""
    with ExitStack() as stack:

        def queue(groups, folder="queue", port=0, **options):
            stack.close()
            queue.url = stack.enter_context(wire.Server(folder, port=port, **options)).url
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
    wire.QueueStep.sampled_by = lambda *_: []  # the first rank would also fetch a few to measure the sampler's gap
    main(arguments)


@pytest.mark.slow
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
    assert "Set aside" in result[2]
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


def rewards_only(groups):
    return [[replace(sample, advantages=None) for sample in group] for group in groups]


def with_plain_advantages(group):
    rewards = np.array([sample.reward for sample in group])
    values = (rewards - rewards.mean()) / (rewards.std() or 1)
    return [replace(s, advantages=[value] * s.response_length) for s, value in zip(group, values, strict=True)]


def test_a_group_keeps_its_own_advantages_among_groups_with_only_rewards(train, queue):
    own, *groups = groups_of(3)
    queue([own, *rewards_only(groups)])
    assert_ok(train("--batch-size", 6, "--steps", 1))
    assert_close(trained_weights(), plain_weights([own, *map(with_plain_advantages, groups)], 3))


def test_rollouts_that_come_singly_in_any_order_train_on_two_ranks_as_whole_groups_do_in_a_plain_loop(queue):
    rng, client = np.random.default_rng(1), queue([])
    groups = [
        [
            replace(s, group_id=str(n), rollout_id=f"{n}/{m}", reward=rng.normal() * (n != 2))
            for m, s in enumerate(group)
        ]
        for n, group in enumerate(rewards_only(groups_of(7, 3)))
    ]
    shuffled = [groups[place // 3][place % 3] for place in rng.permutation(21)]
    late = shuffled[1::2]
    for sample in shuffled:
        client.put([replace(sample, status="pending", reward=9) if sample in late else sample], group_size=3)
    for sample in late:
        client.score(sample.rollout_id, sample.reward)
    client.flush()
    # A group is complete with the last of its puts and scores.
    order = [int(name) for name in dict.fromkeys(sample.group_id for sample in [*shuffled, *late][::-1])][::-1]
    order.remove(2)  # its rewards are equal
    options = ["--model=model", "--out=run", "--batch-size=9", "--steps=2", "--refill", "--max-tokens=24"]
    run_on_ranks(train_here, 2, Path.cwd(), ["train", queue.url, *SGD, *options])
    expected = [with_plain_advantages(groups[number]) for number in order]
    assert_close(trained_weights(), plain_weights(expected, 3))
    shown = {sample.rollout_id: sample.advantages[0] for sample in trained_step(open_dataset("queue"), 1)[1]}
    assert shown == pytest.approx({s.rollout_id: s.advantages[0] for group in expected[3:] for s in group})
    with pytest.raises(wire.RunEndedError):
        client.put(groups[0])


@pytest.mark.parametrize("prepare", [list, with_plain_advantages])
def test_one_rollout_in_each_put_is_an_error_that_names_group_size(train, queue, prepare):
    queue([prepare([sample]) for group in rewards_only(groups_of(2)) for sample in group])
    assert_refused(train("--batch-size", 2, "--steps", 1), "has one rollout", "group_size")


def test_a_run_mixes_sources_refills_and_logs_evaluations(train, queue):
    client, groups = queue([]), rewards_only(groups_of(6))
    parts = [[replace(s, reward={"a": s.reward * (n != 0), "b": 7}) for s in group] for n, group in enumerate(groups)]
    for number, group in enumerate(parts):
        client.put(group, source="fast" if number < 5 else "slow")
    client.put(parts[1], evaluation=True)
    options = ["--batch-size=6", "--steps=1", "--refill", "--reward-key=a", "--queue-timeout=1"]
    for mix, message in (["2"], "names its sources"), (["fast=2", "1"], "each source"), (["fast=x"], "NAME=SHARE"):
        assert_refused(train(*options, *(f"--mix={entry}" for entry in mix)), message)
    assert_ok(train(*options, "--mix", "fast=2", "--mix", "slow=1"))
    assert_close(trained_weights(), plain_weights([with_plain_advantages(groups[n]) for n in (1, 2, 5)], 3))
    expected = {"reward": 3 / 8, "passed_over_fraction": 1 / 4, "source/slow/share": 1 / 3, "source/fast/reward": 1 / 3}
    expected |= {"eval/reward": 0.5, "eval/weight_version": 1, "queue/source/fast/waiting_rollouts": 4, "rollouts": 6}
    assert {name: metrics_of()[0][name] for name in expected} == pytest.approx(expected)


def test_a_queues_folder_is_trained_on_only_without_its_evaluation_rollouts(run, queue):
    client, (trained, held_out) = queue([]), groups_of(2)
    client.put(trained), client.put(held_out, evaluation=True), client.flush()
    options = ["--model=model", "--out=run", "--batch-size=2", *SGD]
    assert_refused(result := run("train", "queue", *options), "evaluation rollouts")
    assert_ok(run("select", "queue", "--where", result[2].split('"')[1], "--out", "copy"))
    assert_ok(run("train", "copy", *options))
    assert_close(trained_weights(), plain_weights([trained], 1))


def test_a_critics_advantages_are_recorded(train, queue, monkeypatch):
    client, seen, update = queue(rewards_only(groups_of(2))), [], Trainer.update
    monkeypatch.setattr(
        Trainer, "update", lambda self, role, step: seen.append(step.samples) or update(self, role, step)
    )
    Path("critic.toml").write_text("[critic]")
    assert_ok(train("--batch-size=4", "--steps=1", "--config=critic.toml"))
    client.flush()
    shown = trained_step(open_dataset("queue"), 0)[1]
    assert [sample.advantages.tolist() for sample in shown] == [sample.advantages.tolist() for sample in seen[-1]]


def own_log_probs(model, tokens, count):
    with torch.no_grad():
        log_probs = model(torch.tensor([tokens])).logits[0, -count - 1 : -1].log_softmax(-1)
    return log_probs[range(count), tokens[-count:]].numpy()


def sampled(version, gap, advantage=1.0):
    """A group whose log-probs are off by `gap` from those of the first weights, which a rate of 0 keeps."""
    signal = {"advantages": [advantage] * 2, "group_id": "g", "weight_versions": version and [version]}
    answers = [[3, 4, 5, 6], [3, 4, 7, 8]]
    return [
        Sample(tokens, 2, rollout_log_probs=own_log_probs(fresh(), tokens, 2) - gap, **signal) for tokens in answers
    ]


STRICT = ["--batch-size=2", "--lr=0", "--max-sampler-gap=0.08"]


@pytest.mark.parametrize("version", [1, None])
def test_a_run_stops_before_its_first_step_if_the_engines_log_probs_are_not_its_own(train, queue, version):
    groups = [[replace(sample, rollout_log_probs=[0, 0]) for sample in sampled(version, 0, advantage=0)]]
    queue(groups)
    gap = -np.mean([sample.rollout_log_probs for sample in sampled(1, 0)])
    assert_refused(train(*STRICT, "--steps=1"), f"by {gap:.2f} on average", "--max-sampler-gap")
    shutil.rmtree("run")
    queue(groups, "new")
    assert_ok(train(*STRICT, "--steps=1", "--correction=token_truncate"))
    assert metrics_of()[0]["sampler_gap"] == pytest.approx(gap, abs=1e-5)


def test_a_later_gap_stops_a_run_on_the_third_step_in_a_row_and_older_weights_do_not_count(train, queue):
    steps = [(1, 0), (2, 0.5), (3, 0.5), (4, 0), (5, 0.5), (6, 0.5), (1, 0.5), (8, 0.5)]
    queue([sampled(*step) for step in steps])
    assert_refused(train(*STRICT, "--steps=8"), "at step 7")
    assert [line["sampler_gap"] for line in metrics_of()] == pytest.approx([gap for _, gap in steps[:7]], abs=1e-5)


def test_skipped_steps_make_nothing_stale_and_the_weights_that_workers_may_use_are_kept(train, queue):
    flat = [sampled(1, 0, advantage=0)] * 6
    client = queue([*flat, *(sampled(version, 0) for version in range(1, 8))], max_staleness=3)
    assert_ok(train(*STRICT, "--steps=13"))
    assert client.counters()["stale_groups"] == 0
    assert sorted(int(path.name) for path in Path("run/weights").glob("0*")) == [4, 5, 6, 7, 8]


def test_the_manuals_worker_can_start_before_the_trainer_and_stops_with_it(train, queue):
    def generate(weights, prompt, n):
        seen.append(weights.name)
        return [([answer], own_log_probs(model, [*prompt, answer], 1)) for answer in range(n)]

    queue([], max_staleness=2, max_waiting=8)
    model, seen, page = fresh(), [], (ROOT / "docs" / "online-rl.md").read_text()
    recipe = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace("grpc://127.0.0.1:8815", queue.url)
    with ThreadPoolExecutor() as pool:
        worker = pool.submit(exec, recipe, {"prompts": [[1, 2]] * 1000, "generate": generate, "score": sum})
        assert_ok(train(*STRICT, "--batch-size=8", "--steps=2", "--queue-timeout=60", out="runs/rl"))
        worker.result(60)
    assert (seen[0], len(seen) < 10) == ("000001", True)


def train_each_here(folder, commands):
    for arguments in commands:
        train_here(folder, arguments)


@pytest.mark.slow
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
