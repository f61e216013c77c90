"""Short seeded runs of the soak and fuzz drivers."""

import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tools.fuzz.__main__ import TARGETS
from tools.soak import jobs, requests, storage


def drive(*arguments):
    done = subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_kills_full_disks_and_rival_writers_lose_and_double_nothing():
    names = "appends two_writers queue queue_actions conversion image_conversion checkpoints select split score"
    output = drive("tools.soak", *names.split(), "--scale", "0.01")
    assert output.endswith("Clean after 12 kills, 9 full disks, 1 races\n")


@pytest.mark.slow
def test_a_stopped_recorder_stores_each_episode_once():
    output = drive("tools.soak", "recorder_to_queue", "recorder_to_dataset", "--scale", "0.03")
    assert output.endswith("Clean after 6 kills, 1 full disks\n")


@pytest.mark.parametrize(("scenario", "kind"), [(storage.downloads, "kills"), (storage.outages, "outages")])
@pytest.mark.slow
def test_a_killed_download_or_storage_server_leaves_nothing_partial(s3, tmp_path, scenario, kind):
    scenario(jobs.Faults(tmp_path, kind, count=1, seed=0), s3)  # the checks are its own


def test_failed_requests_to_a_real_server_lose_and_double_nothing(s3, tmp_path):
    requests.failed_requests(jobs.Faults(tmp_path, "runs of failed requests", count=4, seed=0), s3)


@pytest.mark.slow
def test_threads_and_forks_read_the_steps_of_a_plain_loop():
    assert drive("tools.soak", "threads", "--scale", "0.1").endswith("Clean after 8 forks\n")


@pytest.mark.slow
def test_each_parser_accepts_or_refuses_mutated_input_within_the_caps():
    output = drive("tools.fuzz", "--scale", "0.015")
    assert re.findall(r"^(\w+): \d+ accepted, \d+ refused", output, re.MULTILINE) == list(TARGETS)
