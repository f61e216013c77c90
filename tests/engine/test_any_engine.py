"""What must hold with any engine: a tiny one, and a real vLLM whose responses are replayed from `vllm_responses/`.

`make test-engine URL=…` runs this against your own. With ENGINE_CAPTURE=1 that writes its responses there anew.
"""

import json
import os
import re
import statistics
from dataclasses import replace
from pathlib import Path

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from datastream.engine import Recorder
from datastream.engine.engines import connect, new_session
from datastream.train import LoraConfig, LossConfig, OptimizerConfig, Role, TrainConfig, Trainer
from tests.engine import helpers
from tests.engine.helpers import ask, sampled_terms, trained_terms
from tests.oracle import target_positions

URL, MODEL, WEIGHTS = (os.environ.get(f"ENGINE_{name}") for name in ("URL", "MODEL", "WEIGHTS"))
TEMPERATURE = 0.7


@pytest.fixture
def live_spy(request, servers):
    url = URL or servers.start(helpers.listening(request.getfixturevalue("engine").app())).url
    return servers.spy(url.rstrip("/").removesuffix("/v1"))


@pytest.fixture(params=["live"] if URL else ["live", "replayed"])
def spy(request, servers):
    name = re.sub(r"\W+", "-", request.node.name.removeprefix("test_").replace(request.param, "")).strip("-")
    path = Path(__file__).parent / "vllm_responses" / f"{name}.json"
    if request.param == "replayed":
        spy = servers.spy(None)
        spy.replay(json.loads(path.read_text()))
    else:
        spy = request.getfixturevalue("live_spy")
    yield spy
    if os.environ.get("ENGINE_CAPTURE"):
        path.write_text(json.dumps(spy.captured(), separators=(",", ":")) + "\n")


@pytest.fixture
def model(request):
    if URL and not MODEL:
        pytest.skip("give MODEL, the served model's folder or name, to compare log-probs")
    return AutoModelForCausalLM.from_pretrained(MODEL or request.getfixturevalue("chat_model"), dtype=torch.float32)


@torch.no_grad()
def mean_gap(model, samples):
    gaps = []
    for sample in samples:
        tokens = torch.tensor(sample.tokens, device=model.device).long()
        log_probs = (model(tokens[None]).logits[0].float() / TEMPERATURE).log_softmax(-1)
        values = sample.rollout_log_probs
        gaps += [abs(log_probs[t - 1, tokens[t]].item() - values[t - len(tokens)]) for t in target_positions(sample)]
    print(f"sampler gap: {statistics.mean(gaps):.1e} over {len(gaps)} tokens")
    return statistics.mean(gaps)


# An engine in bfloat16 is a few hundredths from float32, which the trainer allows too.
LIMIT = 0.08 if URL else 1e-5


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("loop", [helpers.openai_tool_loop, helpers.anthropic_tool_loop])
def test_each_freely_sampled_token_of_a_tool_loop_is_trained_once(recorder, spy, queue, loop, stream):
    with recorder.episode() as episode:
        calls, _ = loop(episode, stream, must_call=True, max_tokens=4)
        episode.reward = 1
    assert calls[0] in ({"a": 1}, {"a": 2})
    assert trained_terms(queue.samples()) == sampled_terms(spy.chats[1:]) != []
    assert (episode.summary.calls, episode.summary.forced_calls) == (len(spy.chats), 1)


def test_log_probs_are_the_models_at_the_runs_temperature_whatever_the_agent_asks(servers, live_spy, queue, model):
    spy = live_spy
    recorder = Recorder(servers.recorder(spy.url, queue=queue.url, temperature=TEMPERATURE).url)
    filters = {"temperature": 0.1, "top_p": 0.3, "frequency_penalty": 1, "extra_body": {"top_k": 2}, "max_tokens": 8}
    with recorder.episode() as episode:
        first = ask(episode, "Tell a story.", **filters)
        ask(episode, "Tell a story.", first, "Go on.", **filters)
    assert trained_terms(queue.samples()) == sampled_terms(spy.chats)
    assert mean_gap(model, queue.samples()) < LIMIT


def test_a_stop_string_is_trained_though_the_agent_never_sees_it(recorder, spy, queue):
    with recorder.episode() as episode:
        first = ask(episode, "Tell a story.", stop=list("aeio"), max_tokens=64)
        ask(episode, "Tell a story.", {"role": "assistant", "content": first.get("content", "")}, "Go on.")
    assert not set("aeio") & set(first.get("content", ""))
    assert trained_terms(queue.samples()) == sampled_terms(spy.chats)
    assert episode.summary.forks == {"stop_string": 1}


def test_the_engines_own_error_reaches_the_agent_and_records_nothing(recorder, spy):
    with recorder.episode() as episode:
        with pytest.raises(openai.APIStatusError) as error:
            ask(episode, "Hi", max_tokens=10**9)
        episode.status = "failed"
    (refusal,) = (entry for entry in spy.log if entry["route"] == "/v1/chat/completions")
    assert (error.value.status_code, error.value.response.json()) == (refusal["status"], refusal["response"])
    assert episode.summary.calls == 0


def test_an_engine_as_its_own_teacher_gives_the_log_probs_that_it_sampled_with(servers, spy, queue):
    with Recorder(servers.recorder(spy.url, queue=queue.url, teacher=spy.url).url).episode() as episode:
        ask(episode, "Tell a story.", ask(episode, "Tell a story."), "Go on.")
    gaps = [abs(s.teacher_log_probs - s.rollout_log_probs)[s.loss_mask == 1].mean() for s in queue.samples()]
    assert max(gaps) < (LIMIT if URL else 1e-4)


def asked(servers, url, question):
    async def run():
        async with new_session() as session:
            return await question(await connect(session, url))

    return servers.run(run())


def test_the_engine_passes_the_check_of_its_temperature(servers, spy):
    asked(servers, spy.url, lambda engine: engine.check_log_probs_follow_temperature())
    assert [request["temperature"] for request in spy.requests()] == [1, 0.5]


def test_an_idle_engine_lets_old_adapters_be_deleted(servers, live_spy):
    assert asked(servers, live_spy.url, lambda engine: engine.is_done_with_unloaded())


@pytest.mark.parametrize("kind", ["adapter", "full"])
def test_each_update_is_sampled_from_and_labelled(servers, live_spy, queue, model, tmp_path, kind):
    spy = live_spy
    if URL and kind not in (WEIGHTS or "").split(","):
        pytest.skip(f"give WEIGHTS={kind} to let the test load weights into your engine")
    config = TrainConfig(
        loss=LossConfig(name="ppo"),
        optimizer=OptimizerConfig(lr=3e-3 if kind == "adapter" or not URL else 3e-5),
        lora=LoraConfig(rank=8) if kind == "adapter" else None,
        temperature=TEMPERATURE,
        steps=100,
    )
    trainer, folder = Trainer({Role.ACTOR: model}, config), tmp_path / "weights"
    recorder = Recorder(servers.recorder(spy.url, queue=queue.url, weights=folder, temperature=TEMPERATURE).url)
    earlier = []
    for _ in range(4):
        version = trainer.publish(folder)
        helpers.wait_until(lambda version=version: recorder.status()["engines"][spy.url] == version, 600)
        count = len(queue.samples())
        for reward in (0, 1):
            with recorder.episode(group_id=str(version), group_size=2) as episode:
                ask(episode, "Tell a story.", max_tokens=6)
                episode.reward = reward
        fresh = queue.samples()[count:]
        assert [sample.weight_versions for sample in fresh] == [[version]] * 2
        gap = mean_gap(model.eval(), fresh)
        assert gap < LIMIT
        assert not earlier or mean_gap(model, earlier) > 2 * gap  # so the engine did take the update
        # Equal answers with opposite advantages would change nothing.
        trainer.update(Role.ACTOR, [replace(s, advantages=[-1] * s.response_length) for s in fresh])
        earlier = fresh
