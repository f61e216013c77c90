"""Sampling masks and routing, from an engine's response to the queue."""

import base64
import io
import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import openai
import pytest

from datastream import open_dataset
from datastream.engine import Recorder
from tests.engine.helpers import ask

CHAT = "/v1/chat/completions"
LAYERS = 24


def routing_of(tokens):
    """Each input's experts depend on all the tokens up to it."""
    first = (np.cumsum(tokens[:-1])[:, None] + np.arange(LAYERS)) % 63
    return np.stack([first, first + 1], -1)


def as_sglang(spy):
    spy.change("/v1/models", lambda models: models["data"][0].update(owned_by="sglang"))


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_routing_is_each_tokens_own_and_is_stored_once_however_often_it_is_sent(
    servers, spy, chat_model, tmp_path, kind
):
    async def with_routing(body, forward):
        status, response = await forward()
        (choice,), file = response["choices"], io.BytesIO()
        routing = routing_of(response["prompt_token_ids"] + choice["token_ids"])
        np.save(file, routing.astype(np.uint8))
        if kind == "vllm":
            choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        elif body["return_routed_experts"]:
            choice["meta_info"] = {"routed_experts": base64.b64encode(routing.astype("<i4").tobytes()).decode()}
        return status, response

    if kind == "sglang":
        as_sglang(spy)
        spy.refuse("/server_info", 200, {"enable_return_routed_experts": True})
    spy.answers[CHAT] = with_routing
    name = shutil.copytree(chat_model, tmp_path / "model")
    sizes = {"num_hidden_layers": LAYERS, "num_experts_per_tok": 2, "num_local_experts": 64}
    (name / "config.json").write_text(json.dumps({"model_type": "mixtral", **sizes}))
    server = servers.recorder(spy.url, out=tmp_path / "data", tokenizer=str(name), state=tmp_path / "state")
    with Recorder(server.url).episode() as episode:
        messages = ["Hi"]
        for turn in range(12):
            answer = ask(episode, *messages)
            messages += [answer | {"content": "changed"} if turn % 4 == 3 else answer, "And?"]
        with closing(sqlite3.connect(tmp_path / "state" / "episodes.sqlite")) as database:
            (stored,) = database.execute("SELECT sum(length(call)) FROM calls").fetchone()
    samples = open_dataset(tmp_path / "data")
    assert len(samples) == 3
    for sample in samples:
        routing = sample.channels["routed_experts"]
        assert (routing.dtype, routing[-1].max()) == (np.int8, -1)
        assert np.array_equal(routing[:-1], routing_of(sample.tokens))
    assert stored < 1.5 * len(samples[-1].tokens) * LAYERS * 2


def add_masks(spy):
    async def with_masks(body, forward):
        status, response = await forward()
        (choice,) = response["choices"]
        if body.get("return_sampling_mask"):
            masks = [[0, token] for token in choice["token_ids"]]
            choice["meta_info"] = {
                "output_token_sampling_mask": masks,
                "output_token_sampling_logprobs": [-0.5] * len(masks),
            }
        return status, response

    spy.answers[CHAT] = with_masks


def test_an_engine_that_returns_masks_gets_the_agents_filters(servers, spy, queue):
    as_sglang(spy), add_masks(spy)
    with Recorder(servers.recorder(spy.url, queue=queue.url).url).episode() as episode:
        first = ask(episode, "Hi", top_p=0.9, extra_body={"top_k": 20})
        ask(episode, "Hi", first, "And?", extra_body={"top_k": 1})
        spy.answers.pop(CHAT)
        with pytest.raises(openai.InternalServerError, match="returned no sampling masks"):
            ask(episode, "Ho", top_p=0.9, extra_body={"top_k": 20})
    assert [(request["top_p"], request["top_k"]) for request in spy.requests()[1:3]] == [(0.9, 20), (1, -1)]
    (sample,) = queue.samples()
    masks = sample.channels["sampling_ids"].tolist()
    assert masks[:4] == [[0, token] for token in sample.tokens[-sample.response_length :][:4]]
    assert (any(masks[4:]), sample.rollout_log_probs[:4].tolist()) == (False, [-0.5] * 4)


def test_a_release_without_masks_gets_no_filter(servers, spy, queue):
    as_sglang(spy)
    recorder = Recorder(servers.recorder(spy.url, queue=queue.url).url)
    with recorder.episode() as episode:
        ask(episode, "Hi", top_p=0.9)
    assert (spy.requests()[-1]["top_p"], queue.samples()[0].channels) == (1, {})
    assert recorder.status()["ignored_settings"] == {"top_p": 1}


@pytest.mark.parametrize("has_watermark", [False, True])
def test_sglang_is_asked_to_sample_without_its_watermark(servers, spy, queue, has_watermark):
    as_sglang(spy)
    spy.refuse("/server_info", 200, {"enable_watermark": has_watermark})
    with Recorder(servers.recorder(spy.url, queue=queue.url).url).episode() as episode:
        ask(episode, "Hi")
    assert spy.requests()[-1].get("watermark") == ({"enabled": False} if has_watermark else None)
