"""Puts, scores, timeouts, steps, releases and restarts in any order, beside a queue that is a few Python lists."""

import shutil
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from datastream import Sample, open_dataset, wire
from datastream.errors import ConfigError, QueueTimeoutError
from datastream.wire.history import history_columns

TIMEOUT, MAX_STALENESS, BATCH_SIZE = 10, 1, 4
SIZES = {"a": 2, "b": 3}
FATES = ("assembling", "waiting", "served", "stale", "set_aside", "passed_over", "timed_out", "evaluation")
REACHED = set()
sources, rewards = st.sampled_from(["code", "math"]), st.sampled_from([0.0, 1.0, 2.0])


@dataclass
class Episode:
    number: int
    status: str
    reward: float | None
    version: int
    turns: int
    source: str
    fate: str = "assembling"
    step: int | None = None
    score: tuple | None = None

    def samples(self, group_id):
        records = {"status": self.status, "reward": self.reward, "weight_versions": [self.version]}
        ids = {"group_id": group_id, "rollout_id": f"r{self.number}"}
        return [Sample([self.number, turn], 1, **records, **ids) for turn in range(self.turns)]


@dataclass
class Unfinished:
    name: tuple | None
    size: int
    is_evaluation: bool
    since: float
    episodes: list = field(default_factory=list)


def give(fate, episodes, step=None):
    for episode in episodes:
        episode.fate, episode.step = fate, step


class PlainQueue:
    def __init__(self):
        self.unfinished, self.complete, self.steps = [], [], {}

    def put(self, episodes, name, size, is_evaluation, now):
        for episode in episodes:
            found = [group for group in self.unfinished if group.name == name and len(group.episodes) < group.size]
            if not found:
                self.unfinished.append(Unfinished(name, size, is_evaluation, now))
            (found or self.unfinished)[-1].episodes.append(episode)
        self.close_groups()

    def close_groups(self, opened_by=-1):
        for group in list(self.unfinished):
            finished = [episode for episode in group.episodes if episode.status != "pending"]
            if len(finished) == group.size or group.since <= opened_by:
                self.unfinished.remove(group)
                give("timed_out", group.episodes)
                if group.is_evaluation:
                    give("evaluation", finished)
                elif len(finished) >= 2:
                    give("waiting", finished)
                    self.complete.append(finished)

    def step(self, i, version, refill):
        """Return the step's groups, or None if it has to wait."""
        chosen, dropped, room = [], [], BATCH_SIZE
        for group in self.complete:
            if i in self.steps or room <= 0 or group[0].fate != "waiting":
                continue
            if min(episode.version for episode in group) < version - MAX_STALENESS:
                dropped.append(("stale", group))
            elif refill and len({episode.reward for episode in group if episode.status != "failed"}) < 2:
                dropped.append(("passed_over", group))
            else:
                room -= len(group)
                chosen += [group] if room >= 0 else []
        if room <= 0:
            self.steps[i] = chosen
            for fate, group in dropped:
                give(fate, group)
            for group in chosen:
                give("served", group, i)
        return self.steps.get(i)


class QueueBesideItsModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.model = Path(tempfile.mkdtemp()), PlainQueue()
        self.episodes, self.puts, self.late = [], [], []
        self.now, self.version, self.next_step, self.released = 0, 2, 0, 0
        clock = SimpleNamespace(time=lambda: self.now)
        self.patches = [mock.patch(f"datastream.wire.queue.{name}.time", clock) for name in ("intake", "assembly")]
        for patch in self.patches:
            patch.start()
        self.start()

    def start(self):
        self.started = self.now
        self.server = wire.Server(self.folder, max_staleness=MAX_STALENESS, group_timeout=TIMEOUT)
        self.client = wire.Client(self.server.url, run="run")

    @rule()
    def restart(self):
        self.client.close()
        self.server.close()
        self.start()

    @rule(
        group_id=st.sampled_from(list(SIZES)),
        source=sources,
        endings=st.lists(
            st.tuples(
                st.sampled_from(["completed"] * 4 + ["pending", "pending", "failed"]), rewards, st.integers(1, 2)
            ),
            min_size=1,
            max_size=4,
        ),
        is_whole=st.booleans(),
        is_evaluation=st.sampled_from([False] * 5 + [True]),
        lag=st.sampled_from([0, 0, 0, 1, 2]),
    )
    def put(self, group_id, source, endings, is_whole, is_evaluation, lag):
        version, first = max(self.version - lag, 0), len(self.episodes)
        new = [
            Episode(n, status, reward, version, turns, source)
            for n, (status, reward, turns) in enumerate(endings, first)
        ]
        size = None if is_whole and len(new) > 1 else SIZES[group_id]
        samples = [sample for episode in new for sample in episode.samples(group_id)]
        options = {"group_size": size, "source": source, "evaluation": is_evaluation, "key": str(first)}
        self.client.put(samples, **options)
        self.episodes += new
        self.puts.append((samples, options))
        self.late += [episode for episode in new if episode.status == "pending"]
        name = (group_id, source, is_evaluation) if size else (first,)
        self.model.put(new, name, size or len(new), is_evaluation, self.now)

    @precondition(lambda self: self.puts)
    @rule(data=st.data())
    def put_again(self, data):
        samples, options = data.draw(st.sampled_from(self.puts))
        self.client.put(samples, **options)
        with pytest.raises(ConfigError, match="different samples"):
            self.client.put([*samples, samples[0]], **options)

    @precondition(lambda self: self.late)
    @rule(data=st.data(), reward=rewards, status=st.sampled_from(["completed", "completed", "failed"]))
    def score(self, data, reward, status):
        episode = data.draw(st.sampled_from(self.late))
        if episode.score is None:
            episode.score = (reward, status, episode.fate == "assembling")
            if episode.fate == "assembling":
                episode.reward, episode.status = reward, status
                self.model.close_groups()
        if episode.score[:2] == (reward, status):
            assert self.client.score(f"r{episode.number}", reward, status=status) == episode.score[2]
        else:
            with pytest.raises(ConfigError, match="scored once"):
                self.client.score(f"r{episode.number}", reward, status=status)

    @rule(seconds=st.sampled_from([4, 11]))
    def wait(self, seconds):
        self.now += seconds
        self.client.flush()
        if self.now - self.started >= TIMEOUT:
            self.model.close_groups(opened_by=self.now - TIMEOUT)

    def ask(self, i, refill):
        expected = self.model.step(i, self.version, refill)
        options = {"batch_size": BATCH_SIZE, "policy_version": self.version, "refill": refill, "timeout": 0}
        if expected is None:
            with pytest.raises(QueueTimeoutError):
                self.client.open_step(i, **options)
            return None
        step, groups = self.client.open_step(i, **options), {}
        for first, sample in zip(step.sample_index.group.tolist(), step, strict=True):
            groups.setdefault(first, []).append((sample.tokens.tolist(), sample.status, sample.reward))
        assert list(groups.values()) == [
            [([one.number, turn], one.status, one.reward) for one in group for turn in range(one.turns)]
            for group in expected
        ]
        assert self.client.step(i, **options) == step[:]
        return step

    @rule(refill=st.booleans(), has_bad_group=st.sampled_from([False, False, False, True]))
    def step(self, refill, has_bad_group):
        step = self.ask(self.next_step, refill)
        if step is not None and has_bad_group:
            step.set_aside([0], "bad")
            for place, group in enumerate(self.model.steps.pop(self.next_step)):
                give("waiting" if place else "set_aside", group)
        elif step is not None:
            self.next_step += 1
            self.version += 1

    @precondition(lambda self: self.released < self.next_step)
    @rule()
    def read_again_and_release(self):
        self.ask(self.released, False)
        self.client.release(self.released)
        self.released += 1

    @invariant()
    def each_rollout_is_counted_once(self):
        counters, fates = self.client.counters(), Counter(episode.fate for episode in self.episodes)
        assert {fate: counters[f"{fate}_rollouts"] for fate in FATES} == {fate: fates[fate] for fate in FATES}
        assert counters["received_samples"] == sum(episode.turns for episode in self.episodes)
        REACHED.update(fates)

    def teardown(self):
        self.client.close()
        self.server.close()
        for patch in self.patches:
            patch.stop()
        dataset = open_dataset(self.folder)
        columns = [column.to_pylist() for column in history_columns(dataset).values()]
        stored = [
            (sample.tokens.tolist(), sample.reward, *facts) for sample, *facts in zip(dataset, *columns, strict=True)
        ]
        shutil.rmtree(self.folder)
        assert sorted(stored) == [
            ([one.number, turn], one.reward, one.step, one.fate.replace("served", "trained"), one.source)
            for one in self.episodes
            for turn in range(one.turns)
            if one.fate != "assembling"
        ]


def test_each_rollout_is_trained_once_or_counted_as_dropped():
    run_state_machine_as_test(QueueBesideItsModel, settings=settings(max_examples=12, stateful_step_count=50))
    assert set(FATES) == REACHED
