"""`datastream record` before an engine that answers at once. A turn adds 300 tokens of prompt and 200 of answer."""

import asyncio
import base64
import functools
import io
import multiprocessing
import os
import socket
import sqlite3
import statistics
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import aiohttp
import msgspec
import numpy as np
from aiohttp import web

from datastream import wire
from datastream.wire import access

SYSTEM, ASKED, ANSWERED = 1000, 300, 200
TEXT = "word"  # for each token
ROUTING = {"num_hidden_layers": 32, "num_experts_per_tok": 2, "num_experts": 8}  # as in Mixtral
PLAIN, FORKED, ROUTED = KINDS = ("no fork", "each a fork", "no fork, with routing")


@functools.cache
def response_of(turn, kind, has_ids):
    """A forked conversation has only the second half of each earlier answer, as if its reasoning was dropped."""
    rng = np.random.default_rng(0)
    prompt = rng.integers(150_000, size=SYSTEM).tolist()
    for _ in range(turn + 1):
        asked, answer = (rng.integers(150_000, size=size).tolist() for size in (ASKED, ANSWERED))
        last = prompt + asked
        prompt = last + (answer[ANSWERED // 2 :] if kind == FORKED else answer)
    choice = {"index": 0, "message": {"role": "assistant", "content": TEXT * ANSWERED}, "finish_reason": "stop"}
    response = {"id": "chat", "model": "instant", "choices": [choice]}
    if has_ids:
        entry = {"token": TEXT, "logprob": -0.123456789, "bytes": list(TEXT.encode()), "top_logprobs": []}
        choice |= {"token_ids": answer, "logprobs": {"content": [entry] * ANSWERED}}
        response["prompt_token_ids"] = last
        if kind == ROUTED:
            choice["routed_experts"] = routing_of(len(last) + ANSWERED - 1)
    return msgspec.json.encode(response)


def routing_of(tokens):
    layers, chosen, experts = ROUTING.values()
    file = io.BytesIO()
    np.save(file, np.random.default_rng(0).integers(experts, size=(tokens, layers, chosen), dtype=np.uint8))
    return base64.b64encode(file.getvalue()).decode()


def serve_instantly(listener):
    async def chat(request):
        body = msgspec.json.decode(await request.read())
        turn, kind = len(body["messages"]) // 2 - 1, KINDS[body["max_tokens"] - ANSWERED]
        return web.Response(body=response_of(turn, kind, "return_token_ids" in body))

    async def models(_):
        return web.json_response({"data": [{"id": "instant"}]})

    app = web.Application(client_max_size=64 << 20)
    app.add_routes([web.post("/v1/chat/completions", chat), web.get("/v1/models", models)])
    web.run_app(app, sock=listener, backlog=4096, print=None, access_log=None)


@functools.cache
def request_of(turn, kind):
    exchange = [{"role": "user", "content": TEXT * ASKED}, {"role": "assistant", "content": TEXT * ANSWERED}]
    messages = [{"role": "system", "content": TEXT * SYSTEM}, *exchange * turn, exchange[0]]
    return msgspec.json.encode({"model": "instant", "messages": messages, "max_tokens": ANSWERED + KINDS.index(kind)})


@contextmanager
def recorder(state, engine, queue):
    options = ["--engine", engine, "--queue", queue, "--state", str(state), "--port", "0"]
    options += ["--tokenizer", str(state.parent)]  # for its config.json
    command = [sys.executable, "-m", "datastream", "record", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield process.stdout.readline().strip(), process.pid
        finally:
            process.terminate()


async def post(session, url, body):
    async with session.post(url, data=body, raise_for_status=True) as response:
        return await response.read()


async def open_episode(session, url):
    return msgspec.json.decode(await post(session, f"{url}/episodes", b"{}"))["base_url"]


def new_session():
    headers = {"Authorization": access.bearer(access.client_token("127.0.0.1"))}
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers)


async def added_seconds(url, engine, episodes, turns):
    """Return the time of each call through the recorder, less that of the same call straight to the engine."""
    added = []
    async with new_session() as session:
        for _ in range(episodes + 1):
            base_url = await open_episode(session, url)
            for turn in range(turns):
                times = []
                for target in (base_url, f"{engine}/v1"):
                    started = time.perf_counter()
                    await post(session, f"{target}/chat/completions", request_of(turn, PLAIN))
                    times.append(time.perf_counter() - started)
                added.append(times[0] - times[1])
    return added[turns:]  # the engine makes each response during the first episode


async def leave_open(url, episodes, turns, kind):
    async def play(session):
        base_url = await open_episode(session, url)
        for turn in range(turns):
            await post(session, f"{base_url}/chat/completions", request_of(turn, kind))

    async with new_session() as session:
        await asyncio.gather(*(play(session) for _ in range(episodes)))


def resident_bytes(pid, peak=False):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:" if peak else "VmRSS:")[2].split()[0]) * 1024


def stored_bytes(state):
    with closing(sqlite3.connect(state / "episodes.sqlite")) as database:
        return database.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0]


def synced_write_seconds(scratch):
    times = []
    with (scratch / "probe").open("wb", buffering=0) as file:
        for _ in range(100):
            started = time.perf_counter()
            os.pwrite(file.fileno(), bytes(8192), 0)
            os.fsync(file.fileno())
            times.append(time.perf_counter() - started)
    return statistics.median(times)


def measure(scratch, engine, queue, scale, rounds):
    with recorder(scratch / "latency", engine, queue) as (url, _):
        added = asyncio.run(added_seconds(url, engine, 4 * rounds, 10))
    median, high = statistics.median(added), statistics.quantiles(added, n=20)[-1]
    yield "time added to a call of 1,500 to 6,000 tokens", f"{median * 1e3:.1f} ms, and {high * 1e3:.1f} ms at 95%"

    yield "of which a synced write of 8 KB takes", f"{synced_write_seconds(scratch) * 1e3:.1f} ms"

    episodes = max(round(1000 * scale), 1)
    with recorder(scratch / "open", engine, queue) as (url, pid):
        started = time.perf_counter()
        asyncio.run(leave_open(url, episodes, 10, PLAIN))
        rate = episodes * 10 / (time.perf_counter() - started)
        peak = resident_bytes(pid, peak=True)
    yield (
        f"{episodes:,} episodes of 6,000 tokens, all calling at once",
        f"{peak / 1e6:.0f} MB, {rate:.0f} calls a second",
    )

    for kind in KINDS:
        for turns in (25, 100):
            state, episodes = scratch / f"{turns}, {kind}", 1000 // turns
            with recorder(state, engine, queue) as (url, pid):
                asyncio.run(leave_open(url, 1, turns, kind))
                before = resident_bytes(pid), stored_bytes(state)
                for _ in range(episodes):
                    asyncio.run(leave_open(url, 1, turns, kind))
                memory, disk = resident_bytes(pid) - before[0], stored_bytes(state) - before[1]
            left_behind = (turns - 1) * ANSWERED // 2 if kind == FORKED else 0
            distinct = episodes * (SYSTEM + turns * (ASKED + ANSWERED) + left_behind)
            sizes = f"{memory / distinct:.1f} bytes of memory, {disk / distinct:.1f} of disk"
            yield f"a distinct token of {turns} turns, {kind}", sizes


def run(scratch, scale, rounds):
    (scratch / "config.json").write_bytes(msgspec.json.encode(ROUTING))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        engine = multiprocessing.get_context("spawn").Process(target=serve_instantly, args=(listener,))
        engine.start()
        try:
            with wire.Server(scratch / "queue") as queue:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                for what, result in measure(scratch, url, queue.url, scale, rounds):
                    yield {"what": what, "measured": result}
        finally:
            engine.terminate()
            engine.join()
