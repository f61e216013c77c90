"""Following published weights. test_any_engine.py checks that each update is the one that is sampled from."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import openai
import pytest
from transformers import AutoModelForCausalLM

from datastream.engine import Recorder, sync
from datastream.errors import ConfigError, EngineError
from datastream.train import LoraConfig, Role, TrainConfig, Trainer
from tests.engine.helpers import ask, openai_client, sampled_terms, trained_terms, wait_until

LOAD = "/v1/load_lora_adapter"


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(sync, "_LOOK_AT_ENGINE_EVERY", 0.05)
    monkeypatch.setattr(sync, "_TIME_TO_ARRIVE", 0)


@pytest.fixture
def weights(tmp_path):
    return tmp_path / "run" / "weights"


@pytest.fixture
def publisher(chat_model, weights):
    def publisher(lora=None, **settings):
        model = AutoModelForCausalLM.from_pretrained(chat_model)
        trainer = Trainer({Role.ACTOR: model}, TrainConfig(lora=lora, keep=1, **settings))
        return lambda: trainer.publish(weights)

    return publisher


@asynccontextmanager
async def syncing(folder, *urls):
    stop = asyncio.Event()
    task = asyncio.create_task(sync.sync_engines(folder, urls, stop))
    yield urls[0]
    stop.set()
    await task


def versions_of_a_call(recorder, queue):
    with recorder.episode() as episode:
        ask(episode, "Hi", client=openai_client(episode, max_retries=5))
    return queue.samples()[-1].weight_versions


def test_an_adapters_folder_stays_until_it_is_unloaded_and_the_engine_is_idle(servers, engine, spy, weights, publisher):
    publish = publisher(LoraConfig(rank=2))
    servers.start(syncing(weights, spy.url))
    wait_until(lambda: spy.requests("/v1/models"))
    assert not weights.parent.exists()  # or the trainer would refuse its folder
    engine.running += 1
    for _ in range(4):
        version = publish()
        wait_until(lambda version=version: len(spy.requests(LOAD)) == version)
    folders = [Path(request["lora_path"]) for request in spy.requests(LOAD)]
    looks = len(spy.requests("/metrics"))
    wait_until(lambda: len(spy.requests("/metrics")) > looks + 2)
    assert list(engine.models)[1:] == [folder.name for folder in folders[2:]]
    assert not (weights / "000001").exists()
    assert all((folder / "adapter_model.safetensors").is_file() for folder in folders)
    engine.running -= 1
    wait_until(lambda: [folder.exists() for folder in folders] == [False, False, True, True])


@pytest.mark.parametrize("lora", [None, LoraConfig(rank=2)])
def test_a_recorder_finds_the_version_that_sync_has_loaded(servers, spy, queue, weights, publisher, lora):
    publish = publisher(lora)
    servers.start(syncing(weights, spy.url))
    recorder = Recorder(servers.recorder(spy.url, queue=queue.url).url)
    assert versions_of_a_call(recorder, queue) == []
    for _ in range(3):
        version = publish()
        wait_until(lambda version=version: recorder.status()["engines"] == {spy.url: version})
        assert versions_of_a_call(recorder, queue) == [version]
    assert lora or len(list(weights.glob("serving/*/datastream-*"))) == 1


@pytest.mark.parametrize("lora", [None, LoraConfig(rank=2)])
def test_an_engine_that_restarts_is_given_the_weights_again(servers, engine, spy, queue, weights, publisher, lora):
    publisher(lora)()
    recorder = Recorder(servers.recorder(spy.url, queue=queue.url, weights=weights).url)
    assert versions_of_a_call(recorder, queue) == [1]
    spy.stop()
    engine.__init__(engine.name)
    wait_until(lambda: "gave no answer" in refused_call(recorder))
    again = servers.spy(spy.target, spy.port)
    assert versions_of_a_call(recorder, queue) == [1]
    routes = [entry["route"] for entry in again.log]
    assert routes.index(LOAD if lora else "/resume") < routes.index("/v1/chat/completions")


def test_a_dataset_is_not_sampled_from_an_adapter_that_a_run_has_left(servers, engine, spy, tmp_path):
    left = "datastream-9-0123abcd"
    engine.models[left] = engine.models[engine.name]
    with Recorder(servers.recorder(spy.url, out=tmp_path / "data").url).episode() as episode:
        ask(episode, "Hi"), ask(episode, "Ho", model=left)
    assert [request["model"] for request in spy.requests()] == [engine.name, left]


def test_a_call_waits_for_an_engine_that_turns_calls_away_while_it_is_paused(servers, spy, queue):
    recorder, route = Recorder(servers.recorder(spy.url, queue=queue.url).url), "/v1/chat/completions"

    async def paused_twice(_, forward):
        return (503, {"error": {"message": "Generation is paused."}}) if len(spy.requests()) < 2 else await forward()

    spy.answers[route] = paused_twice
    with recorder.episode() as episode:
        ask(episode, "Hi")
    assert (len(spy.requests()), trained_terms(queue.samples())) == (3, sampled_terms(spy.chats))
    spy.refuse(route, 503, {"error": {"message": "overloaded"}})
    assert "overloaded" in refused_call(recorder)


def refused_call(recorder):
    with pytest.raises(openai.InternalServerError) as error, recorder.episode() as episode:
        ask(episode, "Hi")
    return str(error.value)


def test_a_call_whose_adapter_has_gone_gets_it_loaded_again(
    servers, engine, spy, queue, weights, publisher, monkeypatch
):
    monkeypatch.setattr(sync, "_LOOK_AT_ENGINE_EVERY", 60)
    publisher(LoraConfig(rank=2))()
    recorder = Recorder(servers.recorder(spy.url, queue=queue.url, weights=weights).url)
    versions_of_a_call(recorder, queue)
    engine.models.popitem()
    assert versions_of_a_call(recorder, queue) == [1]
    assert spy.chats[-1][0]["model"] == spy.requests(LOAD)[1]["lora_name"]


def test_the_recorder_samples_at_the_temperature_of_the_run(servers, spy, queue, weights, publisher):
    publisher(temperature=0.6)()
    running = servers.recorder(spy.url, queue=queue.url, weights=weights)
    versions_of_a_call(Recorder(running.url), queue)
    assert spy.chats[-1][0]["temperature"] == 0.6
    running.stop()
    running = servers.recorder(spy.url, queue=queue.url, weights=weights, temperature=1)
    wait_until(running.is_stopping)
    with pytest.raises(ConfigError, match=r"the run trains at 0\.6"):
        running.stop()


@pytest.mark.parametrize(
    ("lora", "route", "message"),
    [
        (LoraConfig(rank=2), LOAD, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        (None, "/pause", "VLLM_SERVER_DEV_MODE=1"),
        (None, "/collective_rpc", "stays paused"),
    ],
)
def test_weights_that_the_engine_refuses_end_the_command(run, spy, weights, publisher, lora, route, message):
    publisher(lora)()
    spy.refuse(route, 404, "its own words")
    status, _, printed = run("sync", weights, "--engine", spy.url)
    assert status == 1
    assert all(part in printed for part in ("version 1 of", "its own words", message))


def test_an_adapter_that_no_engine_loads_is_refused_before_any_call(run, spy, queue, weights, publisher):
    publisher(LoraConfig(rank=2))()
    path = weights / "000001" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"trainable_token_indices": [1]}))
    status, _, printed = run("record", "--engine", spy.url, "--queue", queue.url, "--weights", weights, "--port", 0)
    assert (status, "has trainable_token_indices" in printed, spy.requests(LOAD)) == (1, True, [])


def test_an_adapter_is_not_put_on_another_runs_weights(servers, engine, spy, weights, publisher):
    publisher(LoraConfig(rank=2))()
    engine.version = "7"
    with pytest.raises(EngineError, match="Restart the engine"):
        servers.run(sync.sync_engines(weights, [spy.url], asyncio.Event()))


def test_one_process_loads_into_an_engine_and_a_new_run_replaces_the_old(servers, engine, spy, weights, publisher):
    publisher(LoraConfig(rank=2))()
    first = servers.start(syncing(weights, spy.url))
    wait_until(lambda: spy.requests(LOAD))
    with pytest.raises(ConfigError, match="another process loads"):
        servers.run(sync.sync_engines(weights, [spy.url], asyncio.Event()))
    first.stop()
    shutil.rmtree(weights)
    publisher(LoraConfig(rank=4))()
    servers.start(syncing(weights, spy.url))
    wait_until(lambda: spy.requests("/v1/unload_lora_adapter"))
    old, new = (request["lora_name"] for request in spy.requests(LOAD))
    assert list(engine.models)[1:] == [new] != [old]


@pytest.mark.parametrize("lora", [None, LoraConfig(rank=2)])
def test_sglang_is_spoken_to_in_its_own_words(servers, engine, spy, queue, weights, publisher, lora):
    """The tiny engine answers in the form that SGLang's source gives."""

    def as_chat(response):
        (choice,) = response["choices"]
        choice |= {"prompt_token_ids": response.pop("prompt_token_ids"), "response_token_ids": choice.pop("token_ids")}
        response["metadata"] = {"weight_version": engine.version}

    def answering(method):
        async def answer(body, _):
            return 200, await method(body) or {"success": True}

        return answer

    async def score(body):
        (choice,) = (await engine.score({"model": engine.name, "prompt": body["input_ids"]}))["choices"]
        pairs = zip(body["input_ids"], choice["prompt_logprobs"], strict=True)
        return {"meta_info": {"input_token_logprobs": [[p and p[token]["logprob"], token, None] for token, p in pairs]}}

    spy.change("/v1/models", lambda models: [card.update(owned_by="sglang") for card in models["data"]])
    spy.change("/v1/chat/completions", as_chat)
    spy.answers |= {
        "/load_lora_adapter": answering(engine.load_adapter),
        "/update_weights_from_disk": answering(
            lambda body: engine.set_version({"new_version": body["weight_version"]})
        ),
        "/model_info": answering(engine.weight_info),
        "/generate": answering(score),
    }
    publisher(lora)()
    recorder = Recorder(servers.recorder(spy.url, queue=queue.url, weights=weights, teacher=spy.url).url)
    assert versions_of_a_call(recorder, queue) == [1]
    (sample,), ((request, _),) = queue.samples(), spy.chats
    assert trained_terms([sample]) == sampled_terms(spy.chats)
    assert sample.teacher_log_probs == pytest.approx(sample.rollout_log_probs, abs=1e-5)
    assert request.get("lora_path") == (lora and spy.requests("/load_lora_adapter")[0]["lora_name"])
