"""Converting blocks on this machine's cores or on a Ray cluster, with results in the blocks' order."""

import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import msgspec

from datastream.convert.converter import Converter
from datastream.convert.job.blocks import BlockResult, RecordBlock, convert_block
from datastream.errors import ConfigError, ConvertError, DatastreamError

Mapper = Callable[[Iterable[RecordBlock]], Iterator[BlockResult]]

_converter: Converter
# The driver holds one wave of blocks at a time, of at most about 512 MB.
_BLOCKS_PER_TASK = 8
_TASKS_PER_CORE = 8
_MAX_WAVE = 2048


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def local_workers(converter: Converter, count: int) -> Iterator[Mapper]:
    if count <= 1:
        yield partial(map, partial(convert_block, converter))
        return
    # A fork starts at once, and does not run the user's script again.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    pool = ProcessPoolExecutor(count, context, _start_worker, (converter,))
    try:
        pool.submit(int).result()  # forks now, before there are locks that the workers would inherit
        yield partial(_in_order, pool, 3 * count)
    except BrokenProcessPool:
        raise ConvertError("a worker was killed, perhaps for lack of memory. Run again with fewer --workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _in_order(pool: ProcessPoolExecutor, ahead: int, blocks: Iterable[RecordBlock]) -> Iterator[BlockResult]:
    pending: deque[Future[BlockResult]] = deque()
    for block in blocks:
        pending.append(pool.submit(_convert, block))
        while pending and (len(pending) >= ahead or pending[0].done()):
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _start_worker(converter: Converter) -> None:
    global _converter
    _converter = converter
    gc.freeze()  # or each collection walks, and so copies, all that the parent had imported
    gc.set_threshold(50_000)  # a block's objects live until it is done, so earlier collections find nothing
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _convert(block: RecordBlock) -> BlockResult:
    return convert_block(_converter, block)


@contextmanager
def ray_workers(converter: Converter, address: str) -> Iterator[Mapper]:
    """Use the cluster that this process is connected to, or the one at `address`. `"local"` starts one.

    The driver reads and writes, so the nodes need no shared storage.
    """
    if address == "local":  # Ray reads these as it is imported: loopback only, and no reports to its makers
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray.data
    except ImportError:
        raise ConfigError("--ray needs Ray. Install it with: pip install 'datastream-llm[ray]'") from None
    connects = not ray.is_initialized()
    if connects:
        local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if address == "local" else {}
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local)
        except (ConnectionError, ValueError) as error:
            raise ConfigError(f"cannot connect to Ray at {address}: {error}") from None
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        ray.data.DataContext.get_current().enable_progress_bars = False
    try:
        yield partial(_in_waves, ray.put(converter))
    finally:
        if connects:
            ray.shutdown()


def _in_waves(converter: Any, blocks: Iterable[RecordBlock]) -> Iterator[BlockResult]:
    import ray

    remaining = iter(blocks)
    size = min(max(int(ray.cluster_resources().get("CPU", 0)), 1) * _TASKS_PER_CORE * _BLOCKS_PER_TASK, _MAX_WAVE)
    while wave := [{"block": msgspec.msgpack.encode(block)} for block in islice(remaining, size)]:
        data = ray.data.from_items(wave, override_num_blocks=-(-len(wave) // _BLOCKS_PER_TASK))
        data.context.execution_options.preserve_order = True
        for row in data.map(partial(_convert_on_ray, converter)).iter_rows():
            if row["refusal"]:
                raise ConfigError(row["refusal"])
            yield msgspec.msgpack.decode(row["result"], type=BlockResult)


@lru_cache(1)
def _fetched(converter: Any) -> Any:
    import ray

    return ray.get(converter)


def _convert_on_ray(converter: Any, row: dict[str, bytes]) -> dict[str, Any]:
    try:
        result = convert_block(_fetched(converter), msgspec.msgpack.decode(row["block"], type=RecordBlock))
    except DatastreamError as error:  # Ray would bury the message in tracebacks
        return {"result": b"", "refusal": str(error)}
    return {"result": msgspec.msgpack.encode(result), "refusal": ""}
