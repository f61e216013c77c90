import json
import subprocess
import sys

import pytest

from datastream import open_dataset
from tests.conftest import ROOT

STEPS = 30


@pytest.mark.slow
def test_an_agents_reward_rises_though_the_recorder_the_queue_and_the_trainer_are_each_killed(tmp_path):
    out = tmp_path / "out"
    command = [sys.executable, ROOT / "examples" / "online_rl" / "with_faults.py", out, "--steps", str(STEPS)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    assert "has the token 99" in result.stderr
    assert "resuming at step" in result.stderr
    metrics = [json.loads(line) for line in (out / "run" / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in metrics] == list(range(STEPS))
    assert {line["failed_fraction"] for line in metrics} == {0}  # the recorder's open episodes went on
    assert metrics[0]["sampler_gap"] < 1e-5
    assert len(open_dataset(out / "new-queue")) >= 10 * 32
    rewards = [line["reward"] for line in metrics]
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.15
    assert (out / "reward.png").read_bytes().startswith(b"\x89PNG")
