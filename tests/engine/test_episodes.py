"""Episodes through retries, kills, failures and refusals. Each reaches its destination once."""

import asyncio
import json
import pickle
import signal
import ssl
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
from transformers import AutoTokenizer

from datastream import open_dataset, wire
from datastream.convert.chat.tokenizer import vocabulary_sha256
from datastream.engine import Recorder, destinations, server
from datastream.engine.state import RecorderState
from datastream.errors import ConfigError, EngineError, SampleError, StorageError
from datastream.rollout import group_advantages
from datastream.wire import access
from tests.engine.helpers import ask, openai_client, sampled_terms, trained_terms, user, wait_until


def post(url, body, token=None, **headers):
    """Return the status and the JSON of a plain request, which says nothing about retries."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(url, content, headers | ({"Authorization": f"Bearer {token}"} if token else {}))
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            return error.status, json.load(error)


def play(recorder, reward=None, **options):
    with recorder.episode(**options) as episode:
        ask(episode, "Hi")
        episode.reward = reward
    return episode


def test_a_request_that_timed_out_and_is_sent_again_is_sampled_and_recorded_once(recorder, spy, queue):
    spy.is_held = True
    with recorder.episode() as episode, ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask, episode, "Hi", client=openai_client(episode, timeout=0.3, max_retries=20))
        wait_until(lambda: recorder.status()["retried_calls"])
        spy.is_held = False
        text = answer.result()["content"]
    ((_, response),) = spy.chats
    assert text == response["choices"][0]["message"]["content"]
    assert trained_terms(queue.samples()) == sampled_terms(spy.chats)


def test_an_answer_that_nobody_waited_for_is_not_trained(recorder, spy, queue):
    with recorder.episode() as episode:
        spy.is_held = True
        with pytest.raises(openai.APITimeoutError):
            ask(episode, "Hi", client=openai_client(episode, timeout=0.2))
        wait_until(lambda: spy.held and recorder.status())
        spy.is_held = False
        wait_until(lambda: recorder.status()["calls"])
        ask(episode, "Ho")
    assert trained_terms(queue.samples()) == sampled_terms(spy.chats[1:])


@pytest.mark.parametrize(("retries", "sampled", "trained"), [("1", 1, [0]), ("0", 2, [0, 1]), (None, 2, [1])])
def test_the_same_request_again_is_a_retry_unless_its_client_says_otherwise(
    recorder, spy, queue, retries, sampled, trained
):
    body = {"messages": [user("Hi")], "max_tokens": 8}
    with recorder.episode() as episode:
        post(f"{episode.base_url}/chat/completions", body)
        headers = {} if retries is None else {"X-Stainless-Retry-Count": retries}
        _, last = post(f"{episode.base_url}/chat/completions", body, **headers)
    assert len(spy.chats) == sampled
    assert last["choices"][0]["message"] == spy.chats[-1][1]["choices"][0]["message"]
    assert trained_terms(queue.samples()) == sampled_terms(spy.chats[number] for number in trained)


def test_the_command_is_killed_in_mid_episode_and_loses_nothing(spy, queue, tmp_path):
    def start(port):
        command = [
            sys.executable,
            "-m",
            "datastream",
            "record",
            "--engine",
            spy.url,
            "--queue",
            queue.url,
            "--port",
            port,
        ]
        process = stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        stack.callback(process.kill)
        return process, process.stdout.readline().strip()

    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        process, url = start("0")
        with Recorder(url).episode() as episode:
            first = ask(episode, "Hi")
            spy.is_held = True
            second = pool.submit(ask, episode, "Hi", first, "And?", client=openai_client(episode, max_retries=20))
            wait_until(lambda: spy.held)
            process.kill(), process.wait()
            spy.is_held = False
            process, _ = start(url.rpartition(":")[2])
            ask(episode, "Hi", first, "And?", second.result(), "So?")
        process.send_signal(signal.SIGTERM)
        assert (process.wait(), "calls 2," in process.stderr.read()) == (0, True)
    assert len(queue.samples()) == 1
    assert trained_terms(queue.samples()) == sampled_terms(spy.chats[:1] + spy.chats[2:])


def test_an_answer_that_a_restart_may_have_cut_off_is_given_again(servers, spy, queue):
    first = servers.recorder(spy.url, queue=queue.url)
    with Recorder(first.url).episode() as episode:
        answer = ask(episode, "Hi")
        first.stop()
        servers.recorder(spy.url, queue=queue.url, port=first.port)
        assert ask(episode, "Hi") == answer
    assert trained_terms(queue.samples()) == sampled_terms(spy.chats)
    assert len(spy.chats) == 1


def test_a_finished_episode_outlasts_the_queue_and_the_recorder(servers, spy, tmp_path):
    with wire.Server(tmp_path / "queue") as queue:
        first = servers.recorder(spy.url, queue=queue.url)
    recorder = Recorder(first.url)
    with ThreadPoolExecutor(1) as pool:
        played = pool.submit(play, recorder, 1)
        wait_until(lambda: spy.chats and not recorder.status()["open_episodes"])
        first.stop()
        with wire.Server(tmp_path / "queue", port=int(queue.url.rpartition(":")[2])):
            servers.recorder(spy.url, queue=queue.url, port=first.port)
            episode = played.result()
            finish = f"{first.url}/episodes/{episode.id}/finish"
            assert post(finish, {"reward": 1}, access.user_token())[0] == 200
            assert post(finish, {"reward": 2}, access.user_token())[0] == 409
    assert trained_terms(open_dataset(tmp_path / "queue")) == sampled_terms(spy.chats)


def test_an_episode_that_reached_the_queue_just_before_a_kill_is_not_put_twice(servers, spy, queue, monkeypatch):
    async def never_recorded(*_):
        pass

    first = servers.recorder(spy.url, queue=queue.url)
    with monkeypatch.context() as patch:
        patch.setattr(RecorderState, "mark_delivered", never_recorded)
        episode = play(Recorder(first.url), 1, group_id="q", group_size=1)
        first.stop()
    again = servers.recorder(spy.url, queue=queue.url, port=first.port)
    assert post(f"{again.url}/episodes/{episode.id}/finish", {"reward": 1}, access.user_token())[0] == 200
    assert Recorder(again.url).status()["samples"] == len(queue.samples()) == 1


def test_failed_and_abandoned_episodes_let_their_group_go_on(servers, spy, queue):
    recorder = Recorder(servers.recorder(spy.url, queue=queue.url, episode_timeout=2).url)
    group = {"group_id": "q", "group_size": 6}
    abandoned = recorder.episode(**group).__enter__()
    with pytest.raises(ZeroDivisionError), recorder.episode(**group) as episode:
        episode.reward = len(ask(episode, "Hi")) / 0
    with pytest.raises(EngineError, match="has no reward"):
        play(recorder, **group)
    with pytest.raises(SampleError, match="finite"):
        play(recorder, float("nan"), **group)
    play(recorder, 1, **group), play(recorder, 0, **group)
    step = queue.step(0, batch_size=6, policy_version=0, timeout=60)
    assert sorted(sample.status for sample in step) == ["failed"] * 4 + ["truncated"] * 2
    assert len(trained_terms(step)) == 8
    with pytest.raises(openai.NotFoundError, match="has ended"):
        ask(abandoned, "Hi")
    abandoned.reward = 1
    with pytest.raises(EngineError, match="--episode-timeout"):
        abandoned.__exit__(None)


def test_a_pending_episode_is_scored_at_the_queue(recorder, queue):
    with recorder.episode(group_id="q", group_size=2) as pending:
        ask(pending, "Hi")
        pending.status = "pending"
    play(recorder, 0, group_id="q", group_size=2)
    queue.score(pending.id, 3)
    assert sorted(sample.reward for sample in queue.step(0, batch_size=2, policy_version=0, timeout=60)) == [0, 3]


def test_what_the_queue_refuses_is_an_error_and_is_kept_as_failed(servers, spy, tmp_path):
    with wire.Server(tmp_path / "queue", max_staleness=1) as queue:
        recorder = servers.recorder(spy.url, queue=queue.url)
        with pytest.raises(EngineError, match=r"the queue refused it.*version"):
            play(Recorder(recorder.url), 1)
        recorder.stop()
    (sample,) = open_dataset(tmp_path / "queue")
    assert (sample.status, sample.response_length) == ("failed", 4)


def test_tasks_share_a_client_and_a_cancelled_one_fails_its_episode(recorder, queue):
    async def one(client, number, waiting):
        async with recorder.episode(metadata=number) as episode:
            own = client.with_options(base_url=episode.base_url)
            await own.chat.completions.create(model="m", messages=[user(str(number))], max_tokens=1)
            episode.reward = number
            if waiting:
                waiting.set()
                await asyncio.sleep(60)

    async def main():
        async with openai.AsyncOpenAI(base_url=recorder.url, api_key="unused") as client:
            waiting = asyncio.Event()
            cancelled = asyncio.create_task(one(client, 40, waiting))
            await asyncio.gather(waiting.wait(), *(one(client, number, None) for number in range(40)))
            cancelled.cancel()
            await asyncio.wait([cancelled])

    recorder = pickle.loads(pickle.dumps(recorder))
    asyncio.run(main())
    expected = {number: (number, "truncated") for number in range(40)} | {40: (None, "failed")}
    assert {sample.metadata: (sample.reward, sample.status) for sample in queue.samples()} == expected


def test_an_episode_stays_on_its_engine_until_that_is_lost(servers, spy, queue):
    other = servers.spy(spy.target)
    recorder = Recorder(servers.recorder(spy.url, other.url, queue=queue.url).url)
    with recorder.episode() as first, recorder.episode() as second:
        for text in "ab":
            ask(first, f"first {text}"), ask(second, f"second {text}")
        other.stop()
        ask(second, "second c", client=openai_client(second, max_retries=1))
    asked = [[request["messages"][0]["content"] for request in own.requests()] for own in (spy, other)]
    assert asked == [["first a", "first b", "second c"], ["second a", "second b"]]


def test_a_datasets_groups_stay_whole_and_apart_over_restarts(servers, spy, chat_model, tmp_path):
    options = {"out": tmp_path / "data", "state": tmp_path / "state"}
    first = servers.recorder(spy.url, **options)
    recorder = Recorder(first.url)
    play(recorder, 1, group_id="a", group_size=2), play(recorder, 5, group_id="b", group_size=2)
    play(recorder, 0, group_id="a", group_size=2), play(recorder, 10, group_id="a", group_size=2)
    play(recorder, 14, group_id="a", group_size=2), play(recorder, 20, group_id="c"), play(recorder, 26, group_id="c")
    assert len(open_dataset(tmp_path / "data")) == 4
    with recorder.episode(group_id="b", group_size=2) as episode:
        first.stop()
        servers.recorder(spy.url, port=first.port, **options)
        ask(episode, "Hi")
        episode.reward = 7
    dataset = open_dataset(tmp_path / "data")
    advantages = {sample.reward: sample.advantages[0] for sample in group_advantages(dataset, normalize=False)}
    assert advantages == {1: 0.5, 0: -0.5, 10: -2, 14: 2, 20: -3, 26: 3, 5: -1, 7: 1}
    assert (len(dataset), dataset.origin.tokenizer) == (8, str(chat_model))


def test_a_stop_between_an_episodes_end_and_its_delivery_does_not_split_its_group(servers, spy, tmp_path, monkeypatch):
    async def never_delivered(*_):
        await asyncio.Event().wait()

    server = servers.recorder(spy.url, out=tmp_path / "data")
    recorder = Recorder(server.url, reconnect=0)
    play(recorder, 1, group_id="a", group_size=2)
    monkeypatch.setattr(destinations.DatasetDestination, "deliver", never_delivered)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(play, recorder, 0, group_id="a", group_size=2)
        wait_until(lambda: len(spy.chats) == 2 and not recorder.status()["open_episodes"])
        server.stop()
    samples = group_advantages(open_dataset(tmp_path / "data"), normalize=False)
    assert {sample.reward: sample.advantages[0] for sample in samples} == {1: 0.5, 0: -0.5}


@pytest.mark.parametrize("is_written", [False, True])
def test_an_episode_is_in_the_dataset_once_whenever_its_write_is_cut_short(
    servers, spy, tmp_path, monkeypatch, is_written
):
    def cut_short(*arguments, **options):
        if is_written:
            append(*arguments, **options)
        raise OSError("the disk is full.")

    append, first = destinations.append_compacting, servers.recorder(spy.url, out=tmp_path / "data")
    with monkeypatch.context() as patch:
        patch.setattr(destinations, "append_compacting", cut_short)
        with pytest.raises(EngineError):
            play(Recorder(first.url, reconnect=0), 1)
    assert first.is_stopping()
    with pytest.raises(StorageError, match="the disk is full"):
        first.stop()
    servers.recorder(spy.url, out=tmp_path / "data", port=first.port).stop()
    assert trained_terms(open_dataset(tmp_path / "data")) == sampled_terms(spy.chats)


def test_a_call_that_cannot_be_stored_is_not_answered(servers, spy, queue, monkeypatch):
    running = servers.recorder(spy.url, queue=queue.url)
    episode = Recorder(running.url).episode().__enter__()
    monkeypatch.setattr(RecorderState, "_commit", lambda *_: 1 / 0)
    with pytest.raises(openai.InternalServerError, match="cannot write"):
        ask(episode, "Hi")
    with pytest.raises(StorageError, match="cannot write"):
        running.stop()


def test_an_agents_credentials_open_only_its_own_episode(recorder, spy):
    with recorder.episode() as episode:
        ask(episode, "Hi")
        secret = episode.base_url.rpartition("/")[2]
        for token in (None, secret):
            assert post(f"{recorder.url}/episodes", {}, token)[0] == 401
            assert post(f"{recorder.url}/episodes/{episode.id}/finish", {"reward": 9}, token)[0] == 401
        assert post(f"{episode.base_url}/finish", {"reward": 9})[0] == 404
        assert post(f"{recorder.url}/agent/{episode.id}/chat/completions", {"messages": []})[0] == 404
        assert post(f"{episode.base_url}/v1/load_lora_adapter", {})[0] == 404
    with pytest.raises(EngineError, match="DATASTREAM_TOKEN"):
        Recorder(recorder.url, "wrong").status()
    assert len(spy.requests()) == 1


def test_bad_requests_and_those_past_a_limit_are_named_and_change_nothing(servers, spy, queue, monkeypatch):
    monkeypatch.setattr(server, "MAX_CALL_BYTES", 2 << 20)
    url, token = servers.recorder(spy.url, queue=queue.url, max_episodes=1).url, access.user_token()
    for body, status, message in [
        (b"{", 400, "not valid"),
        ({"group": "q"}, 400, "unknown field `group`"),
        ({"group_size": 2}, 400, "needs a group_id"),
        ({"group_id": "q", "group_size": 0}, 400, "group_size"),
        ({"source": "a=b"}, 400, "source"),
        ({"metadata": "x" * 2**20}, 413, "limit is 1,048,576"),
    ]:
        found, answer = post(f"{url}/episodes", body, token)
        assert (found, message in answer["error"]["message"]) == (status, True), answer
    with Recorder(url).episode() as episode:
        with pytest.raises(EngineError, match="--max-episodes"):
            Recorder(url).episode().__enter__()
        for route in ("chat/completions", "v1/messages"):
            for body in (
                b"\xff",
                b"[" * 100_000,
                [],
                {},
                {"messages": [3]},
                {"messages": [user(3)]},
                {"messages": [], "tools": [{}]},
            ):
                assert post(f"{episode.base_url}/{route}", body)[0] == 400
            assert post(f"{episode.base_url}/{route}", {"messages": [user("x" * (2 << 20))]})[0] == 413
        assert post(f"{url}/episodes/unknown/finish", {}, token)[0] == 404
        ask(episode, "Hi")
    assert (len(spy.requests()), len(queue.samples())) == (1, 1)


def test_other_machines_need_a_token_and_tls(run, spy, queue):
    command = ["record", "--engine", spy.url, "--queue", queue.url, "--host", "0.0.0.0"]
    assert "needs a token" in run(*command)[2]
    assert "--tls-cert" in run(*command, "--token", "secret")[2]


def test_with_tls_the_client_and_the_agent_use_it(servers, spy, queue, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=recorder"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key], check=True)
    url = servers.recorder(spy.url, queue=queue.url, tls_cert=cert, tls_key=key).url
    with pytest.raises(EngineError, match="is not trusted"):
        Recorder(url).status()
    with Recorder(url, tls_root=cert).episode() as episode:
        trusting = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=cert))
        ask(episode, "Hi", client=openai_client(episode, http_client=trusting))
    assert (episode.base_url[:8], len(queue.samples())) == ("https://", 1)


def test_a_state_serves_one_recorder_and_one_destination(servers, spy, queue, tmp_path):
    first = servers.recorder(spy.url, queue=queue.url, state=tmp_path / "state")
    Recorder(first.url).episode().__enter__()
    with pytest.raises(StorageError, match="another recorder"):
        servers.recorder(spy.url, queue=queue.url, state=tmp_path / "state")
    first.stop()
    with pytest.raises(ConfigError, match="has episodes for grpc"):
        servers.recorder(spy.url, out=tmp_path / "data", state=tmp_path / "state")


def test_log_probs_from_before_the_temperature_are_refused_at_the_start(run, spy, queue):
    async def at_temperature_one(body, forward):
        body["temperature"] = 1
        return await forward()

    spy.answers["/v1/chat/completions"] = at_temperature_one
    status, printed, message = run(
        "record", "--engine", spy.url, "--queue", queue.url, "--port", 0, "--temperature", 0.99
    )
    assert (status, printed, "--logprobs-mode processed_logprobs" in message) == (1, "", True)


def test_two_routes_of_an_unknown_engine_are_enough(servers, engine, spy, queue):
    for route in ("/weight_info", "/detokenize", "/tokenize", "/metrics"):
        spy.refuse(route, 404)
    spy.refuse("/v1/models", 200, {"data": [{"id": engine.name}]})
    with Recorder(servers.recorder(f"{spy.url}/v1/", queue=queue.url).url).episode() as episode:
        ask(episode, "Hi"), ask(episode, "Ho")
    assert trained_terms(queue.samples()) == sampled_terms(spy.chats)


def test_a_teacher_with_another_tokenizer_is_refused_and_one_that_fails_loses_nothing(servers, spy, queue):
    teacher = servers.spy(spy.target)
    teacher.change("/tokenize", lambda answer: answer["tokens"].reverse())
    with pytest.raises(ConfigError, match="another tokenizer"):
        servers.recorder(spy.url, queue=queue.url, teacher=teacher.url)
    teacher.answers.clear()
    recorder = Recorder(servers.recorder(spy.url, queue=queue.url, teacher=teacher.url).url)
    with recorder.episode(group_id="q", group_size=2) as episode:
        ask(episode, "Hi")
        teacher.refuse("/v1/completions", 500)
        status, answer = post(f"{recorder.url}/episodes/{episode.id}/finish", {}, access.user_token())
        assert (status, "the teacher did not score" in answer["error"]["message"]) == (502, True)
        teacher.answers.clear()
    play(recorder, group_id="q", group_size=2)
    sample, _ = queue.samples()
    assert sample.teacher_log_probs == pytest.approx(sample.rollout_log_probs, abs=1e-5)


@pytest.mark.parametrize("is_another", [False, True])
def test_no_dataset_is_started_without_the_engines_tokenizer(servers, spy, chat_model, tmp_path, is_another):
    if is_another:  # the engine's path leads to another tokenizer on this machine
        spy.change("/tokenize", lambda answer: answer["tokens"].reverse())
    else:
        spy.change("/v1/models", lambda models: models["data"][0].update(root=str(tmp_path / "on" / "its" / "disk")))
    before = set(tmp_path.iterdir())
    with pytest.raises(ConfigError, match="--tokenizer"):
        servers.recorder(spy.url, out=tmp_path / "data")
    assert set(tmp_path.iterdir()) == before
    servers.recorder(spy.url, out=tmp_path / "data", tokenizer=str(chat_model))
    assert open_dataset(tmp_path / "data").origin.tokenizer == str(chat_model)


def test_a_tokenizer_that_is_not_yet_on_this_machine_is_fetched(servers, engine, spy, tmp_path, monkeypatch):
    hub = {"someone/model": engine.tokenizer}
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda name, **_: hub[name])
    spy.change("/v1/models", lambda models: models["data"][0].update(root="someone/model"))
    servers.recorder(spy.url, out=tmp_path / "data")
    assert open_dataset(tmp_path / "data").origin.tokenizer_sha256 == vocabulary_sha256(engine.tokenizer)


def test_sglang_is_asked_for_the_tokenizer_behind_its_served_name(servers, spy, chat_model, tmp_path):
    alias = str(tmp_path / "an" / "alias")
    spy.refuse("/v1/models", 200, {"data": [{"id": alias, "root": alias, "owned_by": "sglang"}]})
    spy.refuse("/model_info", 200, {"tokenizer_path": str(chat_model)})
    servers.recorder(spy.url, out=tmp_path / "data")
    assert open_dataset(tmp_path / "data").origin.tokenizer == str(chat_model)
