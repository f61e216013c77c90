"""A job's processes end when their run has, whoever holds the last reference to the process group."""

import multiprocessing
import os
import time

import pytest
import torch

from datastream import write_dataset
from datastream.cli import main
from tests import ranks  # noqa: F401  (it has the fork server make the slow imports)
from tests.train.plain import ROLLOUTS, fresh

RUNS = int(os.environ.get("EXIT_RUNS", "2"))


def as_torchrun_starts_it(rank, port, arguments):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    main(arguments)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_context_ranks_exit(strategy, tmp_path, port):
    fresh().save_pretrained(tmp_path / "model")
    write_dataset(tmp_path / "data", ROLLOUTS)
    for number in range(RUNS):
        arguments = ["train", f"{tmp_path}/data", f"--model={tmp_path}/model", f"--out={tmp_path}/{number}"]
        arguments += ["--loss=cross_entropy", "--steps=4", "--cp=2", f"--strategy={strategy}"]
        context = multiprocessing.get_context("forkserver")
        processes = [context.Process(target=as_torchrun_starts_it, args=(rank, port, arguments)) for rank in range(2)]
        deadline = time.monotonic() + 120
        for process in processes:
            process.start()
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
        assert codes == [0, 0]
