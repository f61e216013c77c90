"""What the engine sampled is what is trained, through the real clients of both APIs."""

import base64
import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datastream import Sample, open_dataset
from datastream.engine import Recorder
from datastream.engine.forks import Reply, RequestHashes
from datastream.engine.responses import Sampled
from datastream.engine.transcript import RecordedCall, Transcript
from datastream.errors import EngineError
from datastream.rollout import merge_turns
from tests.engine import helpers
from tests.engine.helpers import CALL, anthropic_client, ask, sampled_terms, trained_terms, user
from tests.images import drawn, processed, save_processor, tiny_processor

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": helpers.SCHEMA}}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("loop", [helpers.openai_tool_loop, helpers.anthropic_tool_loop])
def test_a_tool_loop_with_reasoning_is_one_sample(recorder, engine, spy, queue, loop, stream):
    engine.script = [f"<think>hm</think>Ok{CALL}{CALL}", "<think>so</think>It is 2 \N{SNOWMAN}"]
    with recorder.episode(group_id="q", group_size=1, metadata={"task": 7}) as episode:
        assert loop(episode, stream, max_tokens=200) == ([{"a": 1}] * 2, "It is 2 \N{SNOWMAN}")
        episode.reward = {"right": 1}
    (sample,) = queue.samples()
    assert trained_terms([sample]) == sampled_terms(spy.chats)
    records = (sample.reward, sample.group_id, sample.rollout_id, sample.status, sample.metadata)
    assert records == ({"right": 1}, "q", episode.id, "completed", {"task": 7})
    assert (episode.summary.trained_tokens, episode.summary.forks) == (len(sampled_terms(spy.chats)), {})


def test_a_limit_of_one_tool_call_is_kept_without_a_grammar(recorder, engine, spy, queue):
    engine.script = [CALL + CALL, CALL + CALL]
    tools = [{"name": "add", "input_schema": helpers.SCHEMA}]
    with recorder.episode() as episode:
        answer = ask(episode, "Hi", tools=TOOLS, parallel_tool_calls=False, max_tokens=200)
        message = anthropic_client(episode).messages.create(
            model="any",
            messages=[user("Ho")],
            max_tokens=200,
            tools=tools,
            tool_choice={"type": "auto", "disable_parallel_tool_use": True},
        )
    assert (len(answer["tool_calls"]), [block.type for block in message.content]) == (1, ["tool_use"])
    assert not any("parallel_tool_calls" in request for request in spy.requests())
    assert trained_terms(queue.samples()) == sampled_terms(spy.chats)


def test_the_engine_gets_no_setting_that_changes_the_distribution(recorder, spy):
    filters = {
        "top_k": 3,
        "min_p": 0.2,
        "bad_words": ["a"],
        "min_tokens": 3,
        "a_future_filter": 1,
        "logit_bias": {"1": 9},
    }
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    with recorder.episode() as episode:
        ask(episode, "Hi", temperature=0, seed=1, presence_penalty=2, tools=strict, extra_body=filters)
    (request,) = spy.requests()
    neutral = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
    assert {key: request[key] for key in neutral} == neutral
    assert request.keys().isdisjoint(["bad_words", "min_tokens", "a_future_filter", "logit_bias", "seed"])
    assert request["tools"] == TOOLS
    assert recorder.status()["ignored_settings"].keys() == {
        *filters,
        "temperature",
        "seed",
        "presence_penalty",
        "strict",
    }
    assert episode.summary.status == "truncated"


def answer(text, **fields):
    return {"role": "assistant", "content": text, **fields}


SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("cause", "said", "messages", "options"),
    [
        ("branch", "ab", [SYSTEM, "Hi"], {}),
        ("tools", "ab", [SYSTEM, "Hi", answer("ab"), "And?"], {"tools": TOOLS}),
        ("system_prompt", "ab", [SYSTEM | {"content": "Be long."}, "Hi", answer("ab"), "And?"], {}),
        ("history", "ab", [SYSTEM, "Ho", answer("ab"), "And?"], {}),
        ("answer", "ab", [SYSTEM, "Hi", answer("ac"), "And?"], {}),
        ("reasoning", "<think>hm</think>ab", [SYSTEM, "Hi", answer("ab"), "And?"], {}),
        ("rendering", "<think>hm</think> ab", [SYSTEM, "Hi", answer("ab", reasoning="hm"), "And?"], {}),
    ],
)
def test_a_fork_is_trained_whole_and_counted_by_its_cause(recorder, engine, spy, queue, cause, said, messages, options):
    engine.script = [said, "cd"]
    with recorder.episode() as episode:
        ask(episode, SYSTEM, "Hi", max_tokens=64)
        ask(episode, *messages, **options)
    samples = queue.samples()
    assert [sample.rollout_id for sample in samples] == [episode.id] * 2
    assert trained_terms(samples) == sampled_terms(spy.chats)
    assert episode.summary.forks == {cause: 1}
    shown = recorder.status()["forks"][cause]
    first, second = (sample.tokens.tolist() for sample in samples)
    assert first[: shown["position"]] == second[: shown["position"]]
    assert shown["before"] in engine.tokenizer.decode(first)
    assert shown["after"] in engine.tokenizer.decode(second)
    assert shown["before"] != shown["after"]


@given(st.data())
def test_a_transcript_has_the_samples_of_merge_turns_and_each_prefix_once(data):
    few, transcript, turns = st.lists(st.integers(0, 2), min_size=1, max_size=3), Transcript(), []
    for number in range(data.draw(st.integers(1, 8))):
        earlier = data.draw(st.sampled_from([[], *(turn.tokens.tolist() for turn in turns)]))
        prompt = earlier[: data.draw(st.sampled_from([None, None, -1, 2]))] + data.draw(few)
        response = data.draw(few)
        turns.append(Sample(prompt + response, len(response), rollout_log_probs=-number - np.arange(len(response))))
        request = {"messages": [user(str(number))]}
        call = RecordedCall(number, RequestHashes.of(request), [], is_forced=False, is_received=True)
        sampled = Sampled(np.int32(prompt), np.int32(response), turns[-1].rollout_log_probs, [], is_cut=False)
        transcript.add(call, request, [(sampled, Reply(0, False, False))])
    samples, merged = list(transcript.samples({}, trains_forced=False)), merge_turns(turns)
    assert trained_terms(samples) == trained_terms(turns)
    assert [sample.tokens.tolist() for sample in samples] == [sample.tokens.tolist() for sample in merged]
    assert sum(transcript.fork_counts().values()) == len(samples) - 1
    prefixes = {tuple(turn.tokens[:end]) for turn in turns for end in range(1, len(turn.tokens) + 1)}
    held = sum(len(call.turns[0].own_tokens) // 4 for call in transcript.calls)
    assert held <= len(prefixes) + sum(turn.response_length for turn in turns)


def test_several_choices_and_calls_at_once_are_all_trained(recorder, spy, queue):
    with recorder.episode() as episode, ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: ask(episode, "Hi", n=n), [1, 1, 2]))
    assert len(queue.samples()) == 4
    assert trained_terms(queue.samples()) == sampled_terms(spy.chats)


FORCING = [
    {"tools": TOOLS, "tool_choice": "required"},
    {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "add"}}},
    {"response_format": {"type": "json_object"}},
    {"extra_body": {"structured_outputs": {"choice": ["a"]}}},
]


@pytest.mark.parametrize("options", FORCING)
def test_an_episode_of_forced_calls_is_an_error_and_its_group_goes_on(recorder, queue, options):
    with pytest.raises(EngineError, match="a grammar forced each of its 1 calls"), recorder.episode() as episode:
        ask(episode, "Hi", **options)
    assert [sample.status for sample in queue.samples()] == ["failed"]
    assert recorder.status()["forced_calls"] == 1


def test_a_dataset_has_forced_calls_as_targets_but_not_their_log_probs(servers, spy, tmp_path):
    with Recorder(servers.recorder(spy.url, out=tmp_path / "data").url).episode() as episode:
        ask(episode, "Hi", **FORCING[2])
    (sample,) = open_dataset(tmp_path / "data")
    assert (sample.loss_mask.tolist(), sample.rollout_log_probs) == ([1] * 4, None)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda response: response.pop("prompt_token_ids"), "return_token_ids"),
        (lambda response: response["choices"][0].update(token_ids=None), "return_token_ids"),
        (lambda response: response["choices"][0]["logprobs"]["content"].pop(), '3 log-probs for 4 tokens.*"logprobs"'),
        (lambda response: response["choices"][0].update(logprobs=None), "0 log-probs for 4 tokens"),
        (lambda response: response["choices"][0]["logprobs"]["content"][1].update(logprob=9), "may be logits"),
        (lambda response: response["choices"][0].update(finish_reason="bored"), "not a known one"),
        (lambda response: response["choices"][0].update(finish_reason="abort"), "gave up"),
        (lambda response: response["choices"][0]["message"].update(tool_calls=[{"id": "1"}]), "field `function`"),
        (lambda response: response["choices"][0].update(weight_versions=[2**64]), "the weight version is"),
        (lambda response: response.clear(), "missing required field `choices`"),
    ],
)
def test_an_answer_that_cannot_be_trained_is_an_error_at_once(recorder, spy, queue, edit, message):
    with recorder.episode() as episode:
        spy.change(CHAT, edit)
        with pytest.raises(openai.InternalServerError, match=message):
            ask(episode, "Hi")
        spy.answers.clear()
        ask(episode, "Ho")
    assert trained_terms(queue.samples()) == sampled_terms(spy.chats[1:])


def test_one_weight_version_as_text_is_one_number(recorder, spy, queue):
    spy.change(CHAT, lambda response: response["choices"][0].update(weight_versions="12"))
    with recorder.episode() as episode:
        ask(episode, "Hi")
    assert queue.samples()[0].weight_versions == [12]


def test_a_malformed_tool_call_of_an_agent_is_refused_before_the_engine_sees_it(recorder, spy):
    with recorder.episode() as episode:
        ask(episode, "Hi")
        with pytest.raises(openai.BadRequestError, match=r"tool_calls\[0\].function"):
            ask(episode, "Hi", {"role": "assistant", "tool_calls": [{"function": "add"}]}, "Go on.")
    assert episode.summary.calls == len(spy.chats) == 1


def test_an_engines_error_is_passed_on_as_it_is(recorder, spy):
    error = {"error": {"message": "the context is full", "param": "messages"}}
    with recorder.episode() as episode:
        ask(episode, "Hi")
        spy.refuse(CHAT, 400, error)
        with pytest.raises(openai.BadRequestError) as raised:
            ask(episode, "Ho")
    assert (raised.value.response.json(), episode.summary.calls) == (error, 1)


def test_anthropics_other_forms_reach_the_engine_as_chat(recorder, engine, spy):
    engine.script = ["abXc", "abcdef"]
    with recorder.episode() as episode:
        messages = anthropic_client(episode).messages
        request = {"model": "claude", "messages": [user("Hi"), answer("So")], "max_tokens": 4}
        stopped = messages.create(**request, stop_sequences=["X"], thinking={"type": "disabled"})
        cut = messages.create(**request)
        count = messages.count_tokens(model="claude", messages=request["messages"]).input_tokens
        assert [model.id for model in helpers.openai_client(episode).models.list()] == [engine.name]
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("ab", "stop_sequence", "X")
    assert (cut.content[0].text, cut.stop_reason, cut.model) == ("abcd", "max_tokens", "claude")
    request, response = spy.chats[0]
    assert request["chat_template_kwargs"]["enable_thinking"] is False
    assert engine.tokenizer.decode(response["prompt_token_ids"]).endswith("assistant\nSo")
    assert count == cut.usage.input_tokens == len(response["prompt_token_ids"])


def test_images_are_stored_with_the_tokens_that_stand_for_them(servers, engine, spy, queue, tmp_path):
    processor = tiny_processor("qwen3_vl")

    def prompt_of(request):
        messages = copy.deepcopy(request["messages"])
        for part in (
            part for message in messages if isinstance(message["content"], list) for part in message["content"]
        ):
            if part["type"] == "image_url":
                part.update(type="image", image=base64.b64decode(part.pop("image_url")["url"].partition(",")[2]))
        return processed(processor, messages, add_generation_prompt=True)["input_ids"][0].tolist()

    def looking_at(image):
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(image).decode()}
        return user([{"type": "image", "source": source}, {"type": "text", "text": "What?"}])

    engine.prompt_of = prompt_of
    engine.models[engine.name].resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    folder = save_processor("qwen3_vl", tmp_path / "processor")
    recorder = Recorder(servers.recorder(spy.url, queue=queue.url, tokenizer=str(folder)).url)
    first, second, other = map(drawn, range(3))
    with recorder.episode() as episode:

        def say(*messages):
            return anthropic_client(episode).messages.create(model="m", messages=messages, max_tokens=2).content[0].text

        said = answer(say(looking_at(first)))
        say(looking_at(other), said, user("Same tokens, but another image."))
        say(looking_at(first), said, looking_at(second))
        with pytest.raises(openai.BadRequestError, match="Send its bytes"):
            ask(episode, user([{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}]))
        with pytest.raises(openai.BadRequestError, match="is not a PNG"):
            ask(episode, user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]))
        with pytest.raises(openai.BadRequestError, match="Only text and images"):
            ask(episode, user([{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}]))
    assert [sample.images for sample in queue.samples()] == [[other], [first, second]]
    assert trained_terms(queue.samples()) == sampled_terms(spy.chats)
    assert episode.summary.forks == {"history": 1}
