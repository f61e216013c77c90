"""OpenAI's chat API: what of an agent's request reaches the engine, and an answer as a stream."""

import base64
import binascii
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import msgspec

from datastream.engine.protocol import RequestError

Json = dict[str, Any]

# Only these reach the engine, since any other setting might change the distribution that tokens are drawn from.
_HARMLESS = """messages tools tool_choice parallel_tool_calls n max_tokens max_completion_tokens stop stop_token_ids
    ignore_eos include_stop_str_in_output skip_special_tokens top_logprobs response_format reasoning_effort documents
    chat_template_kwargs add_generation_prompt continue_final_message"""
_GRAMMARS = "structured_outputs guided_json guided_regex guided_choice guided_grammar regex ebnf"
_FORWARDED = frozenset(f"{_HARMLESS} {_GRAMMARS}".split())
_NOT_SAMPLING = frozenset(["model", "stream", "stream_options", "logprobs", "user", "metadata", "store"])
_TEXT_PARTS = ("text", "refusal", "thinking")


class _ContentPart(msgspec.Struct):
    type: str
    image_url: dict[str, Any] | str | None = None


class _ToolCall(msgspec.Struct):
    function: Json | None = None


class _Message(msgspec.Struct):
    role: str
    content: str | list[_ContentPart] | None = None
    tool_calls: list[_ToolCall] | None = None


class _Tool(msgspec.Struct):
    type: Literal["function"]
    function: Json


class _Request(msgspec.Struct):
    """The parts that the recorder reads. The engine checks the others."""

    messages: list[_Message]
    model: str | None = None
    tools: list[_Tool] | None = None
    response_format: Json | None = None
    stream_options: Json | None = None
    top_p: float | None = None
    top_k: int | None = None


class ChatCall(NamedTuple):
    """An agent's request, whichever API it came through."""

    request: Json
    """What the engine gets, apart from the model and the sampling."""
    model: str | None
    image_urls: list[str]
    is_forced: bool
    """Whether a grammar decides which tokens may come."""
    wants_log_probs: bool
    takes_one_tool_call: bool
    filters: Json
    """The agent's top-p and top-k, which only an engine that returns masks is given."""
    ignored: list[str]
    """The settings that the agent gave, and the engine does not get."""


def read_call(body: Json) -> ChatCall:
    checked = msgspec.convert(body, _Request)
    if body.get("functions"):
        raise RequestError(400, "engines do not read `functions`. Send them as `tools`.")
    given = {key: value for key, value in body.items() if value is not None}
    request = {key: value for key, value in given.items() if key in _FORWARDED}
    filters = _filters(checked)
    ignored = list(given.keys() - _FORWARDED - _NOT_SAMPLING - filters.keys())
    is_forced = (
        request.get("tool_choice", "auto") not in ("auto", "none")
        or request.get("response_format", {}).get("type", "text") != "text"
        or any(request.get(key) for key in _GRAMMARS.split())
    )
    for tool in () if is_forced else request.get("tools", ()):
        # Some frameworks set it on every tool, and the engine would then force every call.
        if tool["function"].pop("strict", False):
            ignored.append("strict")
    takes_one = request.get("parallel_tool_calls") is False
    if takes_one and not is_forced:
        del request["parallel_tool_calls"]  # engines keep that limit with a grammar
    urls = list(_image_urls(checked.messages))
    return ChatCall(request, checked.model, urls, is_forced, bool(body.get("logprobs")), takes_one, filters, ignored)


def _filters(request: _Request) -> Json:
    """A top-k of 1 is left out, since a token that had no alternative has no gradient."""
    filters: Json = {}
    if request.top_p is not None and 0 < request.top_p < 1:
        filters["top_p"] = request.top_p
    if request.top_k is not None and request.top_k > 1:
        filters["top_k"] = request.top_k
    return filters


def _image_urls(messages: list[_Message]) -> Iterator[str]:
    for message in messages:
        for part in message.content if isinstance(message.content, list) else ():
            if part.type == "image_url":
                yield str(part.image_url.get("url") if isinstance(part.image_url, dict) else part.image_url)
            elif part.type not in _TEXT_PARTS:
                raise RequestError(
                    400, f"a message has a part of type {part.type!r:.80}. Only text and images are trained."
                )


def image_bytes(url: str) -> bytes:
    """An agent cannot make the recorder fetch anything, and an address may not give the same image twice."""
    header, _, content = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise RequestError(
            400, f"the image {url!r:.80} is an address. Send its bytes in base64, so they can be stored."
        )
    try:
        return base64.b64decode(content)
    except (binascii.Error, ValueError) as error:
        raise RequestError(400, f"an image is not valid base64: {error}.") from None


def reasoning_of(message: Json) -> Any:
    return message.get("reasoning") or message.get("reasoning_content")


def stream_of(answer: Json, with_usage: bool) -> Iterator[bytes]:
    """Yield a whole answer as the events of a stream."""
    head = {key: answer.get(key) for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}

    def event(**fields: Any) -> bytes:
        return b"data: " + msgspec.json.encode(head | fields) + b"\n\n"

    for choice in answer["choices"]:
        index, delta = choice["index"], {key: value for key, value in choice["message"].items() if value is not None}
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": place} for place, call in enumerate(delta["tool_calls"])]
        yield event(
            choices=[{"index": index, "delta": {"role": delta.pop("role", "assistant")}, "finish_reason": None}]
        )
        yield event(choices=[{"index": index, "delta": delta, "logprobs": choice["logprobs"], "finish_reason": None}])
        yield event(choices=[{"index": index, "delta": {}, "finish_reason": choice["finish_reason"]}])
    if with_usage:
        yield event(choices=[], usage=answer.get("usage"))
    yield b"data: [DONE]\n\n"
