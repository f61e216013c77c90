"""Targets: what agents, workers and engines send to a recorder, and its state folder."""

import asyncio
import functools
import json
import secrets
import shutil

import aiohttp
from aiohttp.test_utils import TestServer

from datastream import wire
from datastream.engine.server import RecorderSettings, serve_recorder
from datastream.engine.state import RecorderState
from datastream.engine.sync import LOG
from datastream.errors import EngineError
from datastream.wire.access import bearer
from tools import letter_engine
from tools.export_schemas import FOLDER
from tools.fuzz.mutations import mutate_json, mutate_used_bytes
from tools.fuzz.stored import fresh_copy, mutated_text

TOKEN = secrets.token_hex()
FUNCTION = {"name": "add", "arguments": '{"a": 1}'}
CALL = {"id": "1", "type": "function", "function": FUNCTION}
OPENING = {"group_size": 1, "source": "code", "evaluation": False, "metadata": {"task": 1}}
OUTCOME = {"reward": {"right": 1}, "status": "completed"}
FIRST_CALL = {"messages": [{"role": "user", "content": "Hi"}]}
CALLS = {
    "chat/completions": {
        "model": "gpt",
        "messages": [
            *FIRST_CALL["messages"],
            {"role": "assistant", "content": [{"type": "text", "text": "So"}], "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "2"},
        ],
        "tools": [{"type": "function", "function": {"name": "add", "parameters": {}, "strict": True}}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "response_format": {"type": "text"},
        "stream_options": {"include_usage": True},
        "logprobs": True,
        "top_p": 0.5,
    },
    "messages": {
        "model": "claude",
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            *FIRST_CALL["messages"],
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Well"},
                    {"type": "tool_use", "id": "1", "name": "add", "input": {"a": 1}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "2"}]},
        ],
        "tools": [{"name": "add", "input_schema": {}}],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled"},
        "stop_sequences": ["x"],
    },
}


@functools.cache
def _queue(folder):
    shutil.rmtree(folder / "queue", ignore_errors=True)
    return wire.Server(folder / "queue", token=TOKEN, dataset=False)


async def _episode(folder, rng):
    """Return the refusals of an episode in which one message is changed."""
    changed, route, refusals = rng.choice(["opening", "call", "answer", "outcome"]), rng.choice(list(CALLS)), []

    def answer(request):
        completion = letter_engine.completion(request) | {"usage": {"prompt_tokens": 1, "completion_tokens": 1}}
        if request["messages"] == FIRST_CALL["messages"]:
            return completion
        completion["choices"][0]["message"] |= {"reasoning": "Hm", "tool_calls": [CALL]}
        completion["choices"][0] |= {"stop_reason": "x", "weight_versions": [1]}
        return mutate_json(completion, rng) if changed == "answer" else completion

    async def post(url, body, is_changed=False):
        text = json.dumps(body).encode()
        async with session.post(url, data=mutated_text(text, rng) if is_changed else text) as response:
            content = await response.text()
        assert response.status != 500, f"{url} gave no clear error"
        if not response.ok:
            refusals.append(json.loads(content)["error"]["message"])
        return content if response.ok else None

    async with (
        TestServer(letter_engine.app(answer)) as engine,
        aiohttp.ClientSession(headers={"Authorization": bearer(TOKEN)}) as session,
    ):
        options = {"queue": _queue(folder).url, "state": folder / "state", "port": 0, "token": TOKEN}
        async with serve_recorder(RecorderSettings([str(engine.make_url(""))], **options), asyncio.Event()) as url:
            opening = OPENING | {"group_id": str(rng.random())}  # the cases share a queue
            opened = await post(f"{url}/episodes", opening, changed == "opening")
            if opened is None:
                return refusals
            episode = json.loads(opened)
            finish = f"{url}/episodes/{episode['id']}/finish"
            await post(f"{episode['base_url']}/chat/completions", FIRST_CALL)
            call = CALLS[route] | {"stream": rng.random() < 0.5}
            is_answered = await post(f"{episode['base_url']}/{route}", call, changed == "call") is not None
            summary = await post(finish, OUTCOME, changed == "outcome") or await post(finish, {"status": "failed"})
            if summary is not None:
                assert json.loads(summary)["calls"] == 1 + is_answered, "an answer that the agent never got is trained"
            async with session.get(f"{url}/status") as response:
                assert (await response.json())["open_episodes"] == 0, "the episode cannot be ended"
    return refusals


def recorder_requests(folder, rng):
    LOG.setLevel("ERROR")  # it would log each refusal
    shutil.rmtree(folder / "state", ignore_errors=True)
    refusals = asyncio.run(_episode(folder, rng))
    if refusals:
        raise EngineError(refusals[0])


async def _contents(path):
    state = RecorderState(path, "grpc://127.0.0.1:8815")
    try:
        episodes, endings = await state.saved_episodes(), await state.undelivered()
        images = [await state.images(episode.id) for episode in episodes]
        answers = [await state.answer_again(e.id, *call) for e in episodes for call in enumerate(e.calls)]
        return episodes, endings, images, answers, [await state.samples(ending.id) for ending in endings]
    finally:
        await state.close()


@functools.cache
def _lived_in(folder):
    path = shutil.copytree(FOLDER / "golden" / "recorder-v1", folder / "lived-in", dirs_exist_ok=True)
    return path, asyncio.run(_contents(path))


def recorder_state(folder, rng):
    source, contents = _lived_in(folder)
    file = fresh_copy(source, folder) / "episodes.sqlite"
    file.write_bytes(mutate_used_bytes(file.read_bytes(), rng))
    assert asyncio.run(_contents(file.parent)) == contents, "a damaged episode was accepted"
