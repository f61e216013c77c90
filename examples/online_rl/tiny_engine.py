"""A stand-in for vLLM that runs a tiny model on a CPU: python tiny_engine.py MODEL_FOLDER [PORT]

It has the routes of vLLM that datastream uses, and no cache. It is only for this example and for tests.
"""

import asyncio
import json
import re
import socket
import sys
import time
import uuid

import torch
from aiohttp import web
from transformers import AutoModelForCausalLM, AutoTokenizer

TOOL_CALL = re.compile(r"<tool_call>\s*(.*?)\s*</tool_call>", re.DOTALL)
REASONING = re.compile(r"\A\s*<think>\n?(.*?)\n?</think>\s*", re.DOTALL)


class TinyEngine:
    def __init__(self, folder):
        self.name = str(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.models = {self.name: AutoModelForCausalLM.from_pretrained(folder)}
        self.version = "default"
        self.is_paused, self.running = False, 0
        self.waiting = {}  # for each model, the contexts that wait for their next token

    def app(self):
        routes = {
            "GET /v1/models": self.list_models,
            "POST /v1/chat/completions": self.chat,
            "POST /v1/completions": self.score,
            "POST /tokenize": self.tokenize,
            "POST /detokenize": self.detokenize,
            "POST /v1/load_lora_adapter": self.load_adapter,
            "POST /v1/unload_lora_adapter": self.unload_adapter,
            "POST /pause": self.pause,
            "POST /collective_rpc": self.reload_weights,
            "POST /update_weight_version": self.set_version,
            "POST /resume": self.resume,
            "GET /weight_info": self.weight_info,
        }

        async def handle(request):
            if request.path == "/metrics":
                return web.Response(text=f"vllm:num_requests_running {self.running}\n")
            if f"{request.method} {request.path}" not in routes:
                raise web.HTTPNotFound
            body = await request.json() if request.method == "POST" else {}
            return web.json_response(await routes[f"{request.method} {request.path}"](body))

        app = web.Application(client_max_size=64 << 20)
        app.router.add_route("*", "/{path:.*}", handle)
        return app

    async def list_models(self, _):
        parents = {name: None if name == self.name else self.name for name in self.models}
        return {"data": [{"id": name, "root": name, "parent": parents[name], "owned_by": "vllm"} for name in parents]}

    async def chat(self, request):
        if request["model"] not in self.models:
            raise _error(web.HTTPNotFound, f"the model {request['model']} does not exist.")
        if request.get("max_tokens", 0) > self.models[self.name].config.max_position_embeddings:
            raise _error(web.HTTPBadRequest, "max_tokens is more than the model's context.")
        while self.is_paused:
            await asyncio.sleep(0.005)
        self.running += 1
        try:
            prompt, model = self.prompt_of(request), self.models[request["model"]]
            choices = [await self.generate(model, prompt, request) for _ in range(request.get("n", 1))]
        finally:
            self.running -= 1
        sampled = sum(len(choice["token_ids"]) for choice in choices)
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": request["model"],
            "choices": choices,
            "prompt_token_ids": prompt,
            "usage": {
                "prompt_tokens": len(prompt),
                "completion_tokens": sampled,
                "total_tokens": len(prompt) + sampled,
            },
        }

    def prompt_of(self, request):
        options = {"add_generation_prompt": True, "tools": request.get("tools"), "tokenize": False}
        options |= {key: request[key] for key in ("add_generation_prompt", "continue_final_message") if key in request}
        text = self.tokenizer.apply_chat_template(request["messages"], **options)
        return self.tokenizer.encode(text, add_special_tokens=False)

    async def generate(self, model, prompt, request):
        tokens, entries, text, reason, stop = [], [], "", "length", None
        limit = request.get("max_completion_tokens") or request.get("max_tokens") or 64
        while reason == "length" and len(tokens) < limit:
            log_probs = (await self.next_logits(model, prompt + tokens) / request["temperature"]).log_softmax(-1)
            tokens.append(self.draw(log_probs, request, len(tokens)))
            top = [
                {"token": "", "logprob": value} for value in log_probs.topk(request.get("top_logprobs", 0))[0].tolist()
            ]
            entries.append({"token": "", "logprob": log_probs[tokens[-1]].item(), "top_logprobs": top})
            text = self.tokenizer.decode([token for token in tokens if token != self.tokenizer.eos_token_id])
            stop = next((string for string in request.get("stop", []) if string in text), None)
            if stop or tokens[-1] == self.tokenizer.eos_token_id:
                reason = "stop"
        message = parse_message(text.partition(stop)[0] if stop else text)
        return {
            "message": message,
            "finish_reason": "tool_calls" if "tool_calls" in message else reason,
            "stop_reason": stop,
            "token_ids": tokens,
            "logprobs": {"content": entries},
        }

    def draw(self, log_probs, request, place):
        return torch.multinomial(log_probs.exp(), 1).item()

    async def next_logits(self, model, tokens):
        loop = asyncio.get_running_loop()
        if model not in self.waiting:
            loop.call_soon(self.run_batch, model)
        logits = loop.create_future()
        self.waiting.setdefault(model, []).append((torch.tensor(tokens), logits))
        return await logits

    @torch.no_grad()
    def run_batch(self, model):
        contexts, futures = zip(*self.waiting.pop(model), strict=True)
        logits = model(torch.nn.utils.rnn.pad_sequence(contexts, batch_first=True), use_cache=False).logits
        for row, (context, future) in enumerate(zip(contexts, futures, strict=True)):
            if not future.cancelled():
                future.set_result(logits[row, len(context) - 1])

    async def score(self, request):
        tokens = request["prompt"]
        with torch.no_grad():
            log_probs = self.models[request["model"]](torch.tensor([tokens])).logits[0].log_softmax(-1)
        places = [{token: {"logprob": log_probs[place, token].item()}} for place, token in enumerate(tokens[1:])]
        return {"choices": [{"prompt_logprobs": [None, *places]}]}

    async def tokenize(self, request):
        tokens = self.prompt_of(request) if "messages" in request else self.tokenizer.encode(request["prompt"])
        return {"tokens": tokens, "count": len(tokens)}

    async def detokenize(self, request):
        return {"prompt": self.tokenizer.decode(request["tokens"])}

    async def load_adapter(self, request):
        from peft import PeftModel

        base = AutoModelForCausalLM.from_pretrained(self.name)
        self.models[request["lora_name"]] = PeftModel.from_pretrained(base, request["lora_path"]).merge_and_unload()

    async def unload_adapter(self, request):
        del self.models[request["lora_name"]]

    async def pause(self, _):
        self.is_paused = True
        while self.running:
            await asyncio.sleep(0.005)

    async def reload_weights(self, request):
        self.models[self.name] = AutoModelForCausalLM.from_pretrained(request["kwargs"]["weights_path"])

    async def set_version(self, request):
        self.version = request["new_version"]
        return {}

    async def resume(self, _):
        self.is_paused = False

    async def weight_info(self, _):
        return {"weight_version": self.version}


def _error(kind, message):
    return kind(text=json.dumps({"error": {"message": message}}), content_type="application/json")


def parse_message(text):
    """Split reasoning and tool calls from an answer, in the form that Qwen's models use."""
    message, reasoning = {"role": "assistant"}, REASONING.match(text)
    if reasoning:
        message["reasoning"], text = reasoning[1], text[reasoning.end() :]
    for call in map(json.loads, TOOL_CALL.findall(text)):
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
        message.setdefault("tool_calls", []).append({"id": uuid.uuid4().hex, "type": "function", "function": function})
    return message | {"content": TOOL_CALL.sub("", text) or None}


if __name__ == "__main__":
    torch.manual_seed(0)
    engine = TinyEngine(sys.argv[1])
    listener = socket.create_server(("127.0.0.1", int(sys.argv[2]) if sys.argv[2:] else 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(engine.app(), sock=listener, print=None, access_log=None, shutdown_timeout=1)
