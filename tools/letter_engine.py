"""An engine for the soak and fuzz drivers. Its tokens are bytes, and it answers with random letters."""

import json
import random
import string

from aiohttp import web

ANSWER_LENGTH = 8


def rendered(messages):
    return b"".join(f"<{message.get('role')}>{message.get('content')}".encode() for message in messages)


def log_prob_of(token):
    return -token / 128


def completion(request):
    text = "".join(random.choices(string.ascii_letters, k=ANSWER_LENGTH))
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text},
        "finish_reason": "stop",
        "token_ids": list(text.encode()),
        "logprobs": {"content": [{"logprob": log_prob_of(token)} for token in text.encode()]},
    }
    prompt = rendered([*request["messages"], {"role": "assistant", "content": ""}])
    return {"id": "chat", "model": "letters", "choices": [choice], "prompt_token_ids": list(prompt)}


def app(answer=completion):
    async def chat(request):
        return web.Response(text=json.dumps(answer(await request.json())))

    async def models(_):
        return web.json_response({"data": [{"id": "letters"}]})

    engine = web.Application()
    engine.add_routes([web.post("/v1/chat/completions", chat), web.get("/v1/models", models)])
    return engine
