"""Running a function in real processes that form a group on loopback."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# Ranks are forked from one clean process that has made the slow imports, so each starts in a fraction of a second.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["datastream.train.run.loop", "peft", "transformers.models.llama.modeling_llama"])


def run_on_ranks(function, ranks, *arguments, backend="gloo"):
    """Return each rank's result of `function(*arguments)`. The function must be at the top level of a module."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(ranks, _CONTEXT) as pool:
        shared = (ranks, Path(folder), arguments, backend, dict(os.environ))
        futures = [pool.submit(_run_rank, function, rank, *shared) for rank in range(ranks)]
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            raise errors[0] if len(errors) == 1 else ExceptionGroup("several ranks failed", errors)
        return [torch.load(Path(folder) / f"{rank}.pt", weights_only=False) for rank in range(ranks)]


def _run_rank(function, rank, ranks, folder, arguments, backend, environment):
    os.environ.clear()  # it is that of the first test with any ranks
    os.environ.update(environment)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    os.environ.update({name: str(value) for name, value in (place | loopback).items()})
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=120), ranks, rank)
    try:
        torch.save(function(*arguments), folder / f"{rank}.pt")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
