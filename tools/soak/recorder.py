"""A recorder is stopped again and again under agents that repeat each call until it is answered."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

from aiohttp.test_utils import TestServer

from datastream import open_dataset, wire
from datastream.engine import Recorder
from datastream.engine.server import RecorderSettings, serve_recorder
from tools import letter_engine
from tools.command import command
from tools.ports import reserved_port
from tools.soak.jobs import LONGEST_JOB, Moment

AGENTS, GROUP, TURNS = 3, 2, 3


def ask(episode, messages):
    address, deadline, retries = urlsplit(episode.base_url), time.monotonic() + LONGEST_JOB, 0
    while time.monotonic() < deadline:
        headers = {"X-Stainless-Retry-Count": str(retries)}  # as OpenAI's and Anthropic's clients send it
        with suppress(OSError, HTTPException), closing(HTTPConnection(address.netloc)) as connection:
            connection.request("POST", f"{address.path}/chat/completions", json.dumps({"messages": messages}), headers)
            response = connection.getresponse()
            if response.status == 200:
                return json.load(response)["choices"][0]["message"]
            assert response.status == 503, response.read()
        retries += 1
        time.sleep(0.02)
    raise AssertionError("a call was never answered")


def play(url, agent, stop):
    """Return each finished episode's group, reward and conversation, by its id."""
    recorder, played = Recorder(url, reconnect=LONGEST_JOB), {}
    while not (played and stop.is_set()):
        group = f"{agent}/{len(played)}"
        for reward in range(GROUP):
            with recorder.episode(group_id=group, group_size=GROUP) as episode:
                messages = []
                for turn in range(TURNS):
                    messages.append({"role": "user", "content": f"Question {turn}"})
                    messages.append(ask(episode, messages))
                episode.reward = reward
            played[episode.id] = group, reward, messages
    return played


async def _run(faults, usual, port, **destination):
    options = destination | {"state": faults.folder / "state", "port": port}
    flags = [part for name, value in options.items() for part in (f"--{name}", value)]
    stop = threading.Event()
    async with TestServer(letter_engine.app()) as server:
        engine = str(server.make_url(""))
        with ThreadPoolExecutor(AGENTS) as pool:
            agents = [pool.submit(play, f"http://127.0.0.1:{port}", agent, stop) for agent in range(AGENTS)]
            try:
                while faults.left:
                    await asyncio.to_thread(
                        faults.strike, usual, command, "record", "--engine", engine, *flags, endless=True
                    )
            finally:
                stop.set()
            async with serve_recorder(RecorderSettings([engine], **options), asyncio.Event()):
                await asyncio.to_thread(wait, agents)
    return {name: episode for agent in agents for name, episode in agent.result().items()}


def _check(dataset, played):
    assert sorted(sample.rollout_id for sample in dataset) == sorted(played), "an episode is lost, doubled or forked"
    for sample in dataset:
        group, reward, messages = played[sample.rollout_id]
        answers = "".join(message["content"] for message in messages[1::2]).encode()
        is_trained = sample.loss_mask == 1
        assert (sample.group_id, sample.reward, sample.status) == (group, reward, "completed")
        assert sample.tokens.tolist() == list(letter_engine.rendered(messages)), "it is not what the agent got"
        assert sample.tokens[-sample.response_length :][is_trained].tolist() == list(answers), "the mask is wrong"
        assert sample.rollout_log_probs[is_trained].tolist() == list(map(letter_engine.log_prob_of, answers))
    assert len(set(dataset.sample_index.group)) * GROUP == len(played), "a group is split"
    return f"{len(played)} episodes, each stored once with the answers that its agent got"


def recorder_to_queue(faults):
    with wire.Server(faults.folder / "queue") as queue, reserved_port() as port:
        played = asyncio.run(_run(faults, Moment(1, 0), port, queue=queue.url))
    return _check(open_dataset(faults.folder / "queue"), played)


def recorder_to_dataset(faults):
    from tools.tiny_model import save_model

    model, out = faults.folder / "model", faults.folder / "data"
    save_model(model)
    with reserved_port() as port:
        played = asyncio.run(_run(faults, Moment(1, 300), port, out=out, tokenizer=str(model)))
    return _check(open_dataset(out), played)
