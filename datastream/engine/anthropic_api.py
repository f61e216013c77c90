"""Anthropic's Messages API, translated to and from OpenAI's chat API, which is the one that returns token ids."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from datastream.engine.openai_api import Json, reasoning_of
from datastream.engine.protocol import RequestError

# One coding agent starts each system prompt with a line that changes, so that no two calls would share a prefix.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {"length": "max_tokens", "repetition": "max_tokens"}


class _Text(msgspec.Struct, tag="text"):
    text: str


class _Base64(msgspec.Struct, tag="base64"):
    media_type: str
    data: str


class _Url(msgspec.Struct, tag="url"):
    url: str


class _Image(msgspec.Struct, tag="image"):
    source: _Base64 | _Url


class _Thinking(msgspec.Struct, tag="thinking"):
    thinking: str


class _ToolUse(msgspec.Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _ToolResult(msgspec.Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _Image] = ""


class _UserMessage(msgspec.Struct, tag_field="role", tag="user"):
    content: str | list[_Text | _Image | _ToolResult]


class _SystemMessage(msgspec.Struct, tag_field="role", tag="system"):
    content: str | list[_Text]


class _AssistantMessage(msgspec.Struct, tag_field="role", tag="assistant"):
    content: str | list[_Text | _Thinking | _ToolUse]


class _ToolDefinition(msgspec.Struct):
    name: str
    input_schema: Json | None = None
    description: str = ""
    strict: bool | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _OutputConfig(msgspec.Struct):
    format: Json | None = None


class _MessagesRequest(msgspec.Struct):
    messages: list[_UserMessage | _SystemMessage | _AssistantMessage]
    system: str | list[_Text] | None = None
    tools: list[_ToolDefinition] | None = None
    tool_choice: _ToolChoice | None = None
    stop_sequences: list[str] | None = None
    thinking: Json | None = None
    output_config: _OutputConfig | None = None
    output_format: Json | None = None


def chat_request(body: Json) -> Json:
    """Return the same request in the form of OpenAI's chat API."""
    given = msgspec.convert(body, _MessagesRequest)
    request = {key: value for key, value in body.items() if key not in given.__struct_fields__}
    system = _BILLING_LINE.sub("", _text_of(given.system or ""))
    messages = [{"role": "system", "content": system}] if system else []
    request["messages"] = messages + [part for message in given.messages for part in _chat_messages(message)]
    request["stop"] = given.stop_sequences
    if given.messages and isinstance(given.messages[-1], _AssistantMessage):  # the model is to go on with that answer
        request |= {"continue_final_message": True, "add_generation_prompt": False}
    if given.tools:
        request["tools"] = list(map(_chat_tool, given.tools))
    if given.tools and given.tool_choice:
        named = {"type": "function", "function": {"name": given.tool_choice.name}}
        request["tool_choice"] = _TOOL_CHOICES.get(given.tool_choice.type, named)
        request["parallel_tool_calls"] = not given.tool_choice.disable_parallel_tool_use
    if given.thinking:
        thinks = given.thinking.get("type") != "disabled"
        request.setdefault("chat_template_kwargs", {"enable_thinking": thinks, "thinking": thinks})
    form = (given.output_config and given.output_config.format) or given.output_format
    if form:
        request["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": form.get("schema")},
        }
    return request


def _chat_tool(tool: _ToolDefinition) -> Json:
    if tool.input_schema is None:
        raise RequestError(400, f"the tool {tool.name!r:.80} has no input_schema. An engine has no built-in tools.")
    function: Json = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    if tool.strict:
        function["strict"] = True
    return {"type": "function", "function": function}


def _chat_messages(message: _UserMessage | _SystemMessage | _AssistantMessage) -> list[Json]:
    if isinstance(message, _SystemMessage):
        return [{"role": "system", "content": _text_of(message.content)}]
    blocks: list[Any] = [_Text(message.content)] if isinstance(message.content, str) else message.content
    if isinstance(message, _AssistantMessage):
        return [_assistant_message(blocks)]
    messages, own = [], []
    for block in blocks:
        if isinstance(block, _ToolResult):
            messages.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": _text_of(block.content)})
            # Chat templates take images only from the user.
            own += [part for part in block.content if isinstance(part, _Image)]
        else:
            own.append(block)
    if own or not messages:
        has_images = any(isinstance(block, _Image) for block in own)
        content: Any = list(map(_chat_part, own)) if has_images else _text_of(own)
        messages.append({"role": "user", "content": content})
    return messages


def _assistant_message(blocks: list[Any]) -> Json:
    message: Json = {"role": "assistant", "content": _text_of(blocks)}
    reasoning = "".join(block.thinking for block in blocks if isinstance(block, _Thinking))
    if reasoning:
        message["reasoning_content"] = reasoning
    for block in blocks:
        if isinstance(block, _ToolUse):
            function = {"name": block.name, "arguments": json.dumps(block.input, ensure_ascii=False)}
            message.setdefault("tool_calls", []).append({"id": block.id, "type": "function", "function": function})
    return message


def _chat_part(block: _Text | _Image) -> Json:
    if isinstance(block, _Text):
        return {"type": "text", "text": block.text}
    source = block.source
    url = source.url if isinstance(source, _Url) else f"data:{source.media_type};base64,{source.data}"
    return {"type": "image_url", "image_url": {"url": url}}


def _text_of(content: str | list[Any]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content if isinstance(part, _Text))


def message_of(answer: Json) -> Json:
    """Return a chat completion as a message."""
    choice, usage = answer["choices"][0], answer.get("usage") or {}
    message = choice["message"]
    blocks: list[Json] = []
    if reasoning_of(message):
        blocks.append({"type": "thinking", "thinking": reasoning_of(message), "signature": "unsigned"})
    if message.get("content"):
        blocks.append({"type": "text", "text": message["content"]})
    blocks += map(_tool_block, message.get("tool_calls") or ())
    if choice["finish_reason"] in _STOP_REASONS:
        stop_reason = _STOP_REASONS[choice["finish_reason"]]
    elif any(block["type"] == "tool_use" for block in blocks):
        stop_reason = "tool_use"
    else:
        stop_reason = "stop_sequence" if choice["stop_reason"] else "end_turn"
    return {
        "id": answer.get("id"),
        "type": "message",
        "role": "assistant",
        "model": answer["model"],
        "content": blocks,
        "stop_reason": stop_reason,
        "stop_sequence": choice["stop_reason"],
        "usage": {"input_tokens": usage.get("prompt_tokens", 0), "output_tokens": usage.get("completion_tokens", 0)},
    }


def _tool_block(call: Json) -> Json:
    function = call["function"]
    try:
        arguments = msgspec.json.decode(function["arguments"] or "{}", type=Json)
    except msgspec.DecodeError:  # this API has no place for arguments that are not an object
        return {"type": "text", "text": f"{function['name']}({function['arguments']})"}
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": arguments}


def stream_of(message: Json) -> Iterator[bytes]:
    """Yield a whole message as the events of a stream."""

    def event(kind: str, **fields: Any) -> bytes:
        return f"event: {kind}\ndata: ".encode() + msgspec.json.encode({"type": kind, **fields}) + b"\n\n"

    ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
    usage = message["usage"] | {"output_tokens": 0}
    yield event("message_start", message=message | dict.fromkeys(ending) | {"content": [], "usage": usage})
    for index, block in enumerate(message["content"]):
        if block["type"] == "tool_use":
            empty: Json = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            empty = dict.fromkeys(sorted(block.keys() - {"type"}, reverse=True), "")  # the signature comes last
            deltas = [{"type": f"{key}_delta", key: block[key]} for key in empty]
        yield event("content_block_start", index=index, content_block=block | empty)
        for delta in deltas:
            yield event("content_block_delta", index=index, delta=delta)
        yield event("content_block_stop", index=index)
    yield event("message_delta", delta=ending, usage=message["usage"])
    yield event("message_stop")
