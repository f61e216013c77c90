"""A recorder and engines that run in the test's own process, and agents on the real clients of both APIs."""

import asyncio
import functools
import json
import socket
import threading
import time
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import aiohttp
import anthropic
import openai
import torch
from aiohttp import web

from datastream.engine.server import RecorderSettings, serve_recorder
from examples.online_rl.tiny_engine import TinyEngine
from tests.convert.helpers import byte_tokenizer
from tests.models import new_model
from tests.oracle import target_positions

TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | map(attribute='function.name') | join(' ') }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning or m.reasoning_content %}<think>{{ m.reasoning or m.reasoning_content }}</think>{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content or [] %}{{ part.text }}{% endfor %}"
    "{% endif %}{% for call in m.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments }}}</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


def user(text):
    return {"role": "user", "content": text}


def save_chat_model(folder, **options):
    tokenizer = byte_tokenizer(TEMPLATE)
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.save_pretrained(folder)
    new_model(vocabulary=len(tokenizer), max_position_embeddings=1024, **options).save_pretrained(folder)
    return folder


class ScriptedEngine(TinyEngine):
    """Says the texts in `script` one after another, with the model's true log-probs. After them it samples letters."""

    def __init__(self, folder):
        super().__init__(folder)
        self.script = []
        self.letters = torch.tensor(self.tokenizer.encode("abcdefghijklmnopqrstuvwxyz"))

    async def generate(self, model, prompt, request):
        is_forced = request.get("tool_choice") == "required"
        text = self.script.pop(0) if self.script else CALL if is_forced else None
        said = None if text is None else self.tokenizer.encode(text + self.tokenizer.eos_token)
        return await super().generate(model, prompt, request | {"said": said})

    def draw(self, log_probs, request, place):
        if request["said"]:
            return request["said"][place]
        return self.letters[torch.multinomial(log_probs[self.letters].exp(), 1)].item()


class Servers:
    """An event loop in a thread. Closing it stops its servers, the last one first."""

    def __init__(self):
        self.loop, self._stack = asyncio.new_event_loop(), AsyncExitStack()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result(120)

    def start(self, context):
        """Enter a context that yields a URL. Return an object with that `url`, and `stop` to leave it early."""
        own = AsyncExitStack()
        url = self.run(own.enter_async_context(context))
        self._stack.push_async_exit(own)
        return SimpleNamespace(url=url, port=int(url.rpartition(":")[2]), stop=lambda: self.run(own.aclose()))

    def recorder(self, *engines, **options):
        stop = asyncio.Event()
        server = self.start(serve_recorder(RecorderSettings(engines, **{"port": 0} | options), stop))
        server.is_stopping = stop.is_set
        return server

    def spy(self, target, port=0):
        spy = Spy(target)
        server = self.start(listening(spy.app(), port))
        spy.url, spy.port, spy.stop = server.url, server.port, server.stop
        return spy

    def close(self):
        try:
            self.run(self._stack.aclose())
        finally:
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join()
            self.loop.close()


@asynccontextmanager
async def listening(app, port=0):
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", port))
    await web.SockSite(runner, listener).start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        await runner.cleanup()


class Spy:
    """Stands before an engine, and keeps what passes. `answers` replaces its answer on a route."""

    def __init__(self, target):
        self.target, self.log, self.answers = target, [], {}
        self.is_held, self.held = False, 0

    def app(self):
        app = web.Application(client_max_size=64 << 20)
        app.router.add_route("*", "/{path:.*}", self._handle)
        return app

    async def _handle(self, request):
        body = await request.json() if request.method == "POST" else None
        forward = functools.partial(self._forward, request, body)
        status, answer = await (
            self.answers[request.path](body, forward) if request.path in self.answers else forward()
        )
        self.log.append({"route": request.path, "request": body, "status": status, "response": answer})
        if request.path == "/v1/chat/completions":
            self.held += self.is_held
            while self.is_held:
                await asyncio.sleep(0.01)
        return (
            web.Response(text=answer, status=status)
            if isinstance(answer, str)
            else web.json_response(answer, status=status)
        )

    async def _forward(self, request, body):
        headers = {key: request.headers[key] for key in ["Authorization"] if key in request.headers}
        async with aiohttp.request(
            request.method, self.target + request.path_qs, json=body, headers=headers
        ) as response:
            is_json = response.content_type == "application/json"
            return response.status, await (response.json() if is_json else response.text())

    def change(self, route, edit):
        """Let `edit` change each of a route's answers in place."""

        async def changed(_, forward):
            status, answer = await forward()
            edit(answer)
            return status, answer

        self.answers[route] = changed

    def refuse(self, route, status, answer="no"):
        async def refusal(*_):
            return status, answer

        self.answers[route] = refusal

    def captured(self):
        """Return each route's answers in order. Of a route that is only looked at, the first is enough."""
        answers = {}
        for entry in self.log:
            answer = [entry["status"], entry["response"]]
            if entry["route"] == "/metrics":
                answer[1] = "".join(line for line in answer[1].splitlines(True) if "vllm:num_requests" in line)
            if entry["request"] is not None or entry["route"] not in answers:
                answers.setdefault(entry["route"], []).append(answer)
        return answers

    def replay(self, captured):
        async def next_answer(answers, body, _):
            return answers[0] if body is None else answers.pop(0)

        self.answers = {route: functools.partial(next_answer, answers) for route, answers in captured.items()}

    def requests(self, route="/v1/chat/completions"):
        return [entry["request"] for entry in self.log if entry["route"] == route]

    @property
    def chats(self):
        """Each request of an agent that the engine answered, with its response."""
        chats = [entry for entry in self.log if entry["route"] == "/v1/chat/completions" and entry["status"] == 200]
        return [(entry["request"], entry["response"]) for entry in chats if "top_logprobs" not in entry["request"]]


def sampled_terms(chats):
    """Each token that an engine sampled, with all the tokens before it and its log-prob."""
    terms = []
    for _, response in chats:
        for choice in response["choices"]:
            context = list(response.get("prompt_token_ids") or choice["prompt_token_ids"])
            tokens = choice.get("token_ids") or choice["response_token_ids"]
            for token, entry in zip(tokens, choice["logprobs"]["content"], strict=True):
                context.append(token)
                terms.append((tuple(context), torch.tensor(entry["logprob"], dtype=torch.float32).item()))
    return sorted(terms)


def trained_terms(samples):
    return sorted(
        (tuple(s.tokens[: place + 1].tolist()), float(s.rollout_log_probs[place - len(s.tokens)]))
        for s in samples
        for place in target_positions(s)
    )


@functools.cache
def _client(kind):
    """Making one takes longer than a call."""
    return kind(base_url="http://127.0.0.1:9", api_key="unused", max_retries=0)


def openai_client(episode, **options):
    return _client(openai.OpenAI).with_options(base_url=episode.base_url, **options)


def anthropic_client(episode, **options):
    return _client(anthropic.Anthropic).with_options(base_url=episode.base_url, **options)


def ask(episode, *messages, client=None, **options):
    """Return the answer as a message that can be sent back."""
    messages = [user(message) if isinstance(message, str) else message for message in messages]
    create = (client or openai_client(episode)).chat.completions.create
    response = create(**{"model": "gpt", "messages": messages, "max_tokens": 4} | options)
    return response.choices[0].message.model_dump(exclude_none=True)


def openai_tool_loop(episode, stream, must_call=False, max_tokens=64):
    """Return the arguments of the tool calls, and the last text."""
    completions, messages, calls = openai_client(episode).chat.completions, [user("Add 1.")], []
    tools = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA, "strict": True}}]
    for turn in range(4):
        choice = "required" if must_call and turn == 0 else "auto"
        request = {"model": "gpt", "messages": messages, "tools": tools, "tool_choice": choice}
        request["parallel_tool_calls"] = not must_call
        request |= {"max_tokens": 64 if choice == "required" else max_tokens, "temperature": 0, "top_p": 0.5}
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in completions.create(**request, stream=True, stream_options={"include_usage": True}):
                state.handle_chunk(chunk)
            response = state.current_completion_snapshot
        else:
            response = completions.create(**request)
        assert response.usage.completion_tokens > 0
        message = response.choices[0].message
        if not message.tool_calls:
            break
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            calls.append(json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "2"})
    return calls, message.content


def anthropic_tool_loop(episode, stream, must_call=False, max_tokens=64):
    client, messages, calls = anthropic_client(episode), [user("Add 1.")], []
    for turn in range(4):
        choice = "any" if must_call and turn == 0 else "auto"
        request = {
            "model": "claude",
            "messages": messages,
            "tools": [{"name": "add", "input_schema": SCHEMA, "strict": True}],
        }
        request |= {
            "tool_choice": {"type": choice, "disable_parallel_tool_use": must_call},
            "max_tokens": 64 if choice == "any" else max_tokens,
        }
        request["system"] = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={turn};"},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ]
        if stream:
            with client.messages.stream(**request) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(**request)
        assert message.usage.output_tokens > 0
        uses = [block for block in message.content if block.type == "tool_use"]
        if not uses:
            break
        calls += [use.input for use in uses]
        results = [{"type": "tool_result", "tool_use_id": use.id, "content": "2"} for use in uses]
        messages += [{"role": "assistant", "content": message.content}, user(results)]
    return calls, "".join(block.text for block in message.content if block.type == "text")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
