"""Records in each system's form, which the tests compare and the fuzzer changes.

`FORMS` has one conversation, with a system prompt, a tool, reasoning, and two calls with their results.
"""

import json

SYSTEM, ASK, THOUGHT, REMARK, ANSWER = "Use metres.", "Etna or Fuji?", "Look both up.", "One moment.", "Fuji."
ARGUMENTS, RESULTS, IDS = [{"peak": "Etna"}, {"peak": "Fuji"}], ["3403", '{"metres": 3776}'], ["call00001", "call00002"]
PEAK = {"type": "string", "description": "Its name."}
SCHEMA = {"type": "object", "properties": {"peak": PEAK}, "required": ["peak"]}
NAMED = {"name": "height", "description": "Gives a height."}
FUNCTION = NAMED | {"parameters": SCHEMA}
CALLS = [{"name": "height", "arguments": arguments} for arguments in ARGUMENTS]
USES, ANSWERED = list(zip(IDS, ARGUMENTS, strict=True)), list(zip(IDS, RESULTS, strict=True))


def say(role, content, **more):
    return {"role": role, "content": content} | more


def text(words, kind="text"):
    return {"type": kind, "text": words}


OPENAI = {
    "messages": [
        say("system", SYSTEM),
        say("user", ASK),
        say(
            "assistant",
            REMARK,
            reasoning_content=THOUGHT,
            tool_calls=[{"id": i, "type": "function", "function": call} for i, call in zip(IDS, CALLS, strict=True)],
        ),
        *(say("tool", result, tool_call_id=i, name="height") for i, result in ANSWERED),
        say("assistant", ANSWER),
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
}
ANTHROPIC = {
    "system": [text(SYSTEM)],
    "tools": [NAMED | {"input_schema": SCHEMA}],
    "messages": [
        say("user", ASK),
        say(
            "assistant",
            [
                {"type": "thinking", "thinking": THOUGHT},
                text(REMARK),
                *({"type": "tool_use", "id": i, "name": "height", "input": given} for i, given in USES),
            ],
        ),
        # The results are in another order than their calls.
        say("user", [{"type": "tool_result", "tool_use_id": i, "content": [text(r)]} for i, r in ANSWERED[::-1]]),
        say("assistant", [text(ANSWER)]),
    ],
}
BEDROCK = {
    "system": [{"text": SYSTEM}],
    "toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": SCHEMA}}}]},
    "messages": [
        say("user", [{"text": ASK}]),
        say(
            "assistant",
            [
                {"reasoningContent": {"reasoningText": {"text": THOUGHT}}},
                {"text": REMARK},
                *({"toolUse": {"toolUseId": i, "name": "height", "input": given}} for i, given in USES),
            ],
        ),
        say(
            "user",
            [
                {"toolResult": {"toolUseId": IDS[0], "content": [{"text": RESULTS[0]}], "status": "success"}},
                {"toolResult": {"toolUseId": IDS[1], "content": [{"json": {"metres": 3776}}]}},
            ],
        ),
        say("assistant", [{"text": ANSWER}]),
    ],
}
_CAPITALS = SCHEMA | {"type": "OBJECT", "properties": {"peak": PEAK | {"type": "STRING"}}}
GEMINI = {
    "systemInstruction": {"parts": [{"text": SYSTEM}]},
    "tools": [{"functionDeclarations": [NAMED | {"parameters": _CAPITALS}]}],
    "contents": [
        {"parts": [{"text": ASK}]},
        {
            "role": "model",
            "parts": [
                {"text": THOUGHT, "thought": True},
                {"text": REMARK},
                *({"functionCall": {"name": "height", "args": given}} for given in ARGUMENTS),
            ],
        },
        {
            "role": "user",
            "parts": [
                {"functionResponse": {"name": "height", "response": response}}
                for response in ({"output": RESULTS[0]}, {"metres": 3776})
            ],
        },
        {"role": "model", "parts": [{"text": ANSWER}]},
    ],
}
_SNAKE = json.dumps(GEMINI)
for _camel in ("mInstruction", "nDeclarations", "nCall", "nResponse"):
    _SNAKE = _SNAKE.replace(_camel, f"{_camel[0]}_{_camel[1:].lower()}")
RESPONSES = {
    "instructions": SYSTEM,
    "tools": [{"type": "function"} | FUNCTION],
    "input": [say("user", [text(ASK, "input_text")])],
    "output": [
        {"type": "reasoning", "summary": [text(THOUGHT, "summary_text")]},
        say("assistant", [text(REMARK, "output_text") | {"annotations": []}], type="message", status="completed"),
        *({"type": "function_call", "call_id": i, "name": "height", "arguments": json.dumps(a)} for i, a in USES),
        *({"type": "function_call_output", "call_id": i, "output": result} for i, result in ANSWERED),
        say("assistant", ANSWER),
    ],
}
SWIFT = {
    "tools": json.dumps([FUNCTION]),
    "messages": [
        *OPENAI["messages"][:2],
        say("assistant", f"<think>\n{THOUGHT}\n</think>\n\n{REMARK}"),
        *(say("tool_call", json.dumps(call)) for call in CALLS),
        *(say("tool_response", result) for result in RESULTS),
        say("assistant", ANSWER),
    ],
}
_SPEAKERS = {"user": "human", "assistant": "gpt", "tool_call": "function_call", "tool_response": "observation"}
SHAREGPT = {
    "system": SYSTEM,
    "tools": SWIFT["tools"],
    "conversations": [{"from": _SPEAKERS[m["role"]], "value": m["content"]} for m in SWIFT["messages"][1:]],
}
_VALUES = [("reasoning", THOUGHT), ("text", REMARK), *(("tool_call", json.dumps(call)) for call in CALLS)]
LLAMA_FACTORY = {
    "tools": SWIFT["tools"],
    "chosen_messages": [
        *OPENAI["messages"][:2],
        say("assistant", [{"type": kind, "value": value} for kind, value in _VALUES], loss_weight=1.0),
        *(say("tool", [{"type": "text", "value": result}], loss_weight=0.0) for result in RESULTS),
        say("assistant", ANSWER),
    ],
    "rejected_messages": [*OPENAI["messages"][:2], say("assistant", "Etna.")],
}
FORMS = {
    "anthropic": ANTHROPIC,
    "bedrock": BEDROCK,
    "gemini": GEMINI,
    "gemini with underscores": json.loads(_SNAKE),
    "gemini as its SDK takes it": {
        "contents": GEMINI["contents"],
        "config": {"system_instruction": SYSTEM, "tools": GEMINI["tools"]},
    },
    "responses": RESPONSES,
    "responses as one input": RESPONSES | {"input": RESPONSES["input"] + RESPONSES["output"], "output": None},
    "swift": SWIFT,
    "sharegpt": SHAREGPT,
    "llama-factory": LLAMA_FACTORY,
}

Q, A = say("user", "Q"), say("assistant", "A")
EARLIER = [say("user", "Q0"), say("assistant", "A0")]


def gemini(role, words):
    return {"role": role, "parts": [{"text": words}]}


ASKED = {"messages": [*EARLIER, Q]}
CONTENTS = {"contents": [gemini("user", "Q0"), gemini("model", "A0"), gemini("user", "Q")]}
LOGS = {
    "openai": lambda cut: {
        "body": ASKED,
        "response": {"body": {"choices": [{"message": A, "finish_reason": "length" if cut else "stop"}]}},
    },
    "anthropic": lambda cut: {
        "params": ASKED,
        "result": {"message": say("assistant", [text("A")], stop_reason="max_tokens" if cut else "end_turn")},
    },
    "bedrock": lambda cut: {
        "input": {"inputBodyJson": ASKED},
        "output": {"outputBodyJson": {"output": {"message": A}, "stopReason": "max_tokens" if cut else "end_turn"}},
    },
    "vertex": lambda cut: {
        "request": json.dumps(CONTENTS),
        "response": json.dumps(
            {"candidates": [{"content": gemini("model", "A"), "finishReason": "MAX_TOKENS" if cut else "STOP"}]}
        ),
    },
    "responses": lambda cut: {
        "request": {"input": ASKED["messages"]},
        "response": {"output": [A | {"type": "message"}], "status": "incomplete" if cut else "completed"},
    },
}


def candidates(*labels):
    return [{"content": [{"text": "A" if label == "preferred" else "B"}], "preferenceLabel": label} for label in labels]


NOVA_PAIR = {"messages": [*EARLIER, Q, {"role": "assistant", "candidates": candidates("non-preferred", "preferred")}]}
# A tool that takes one text, and a call to it.
CUSTOM = {
    "chat": {
        "tools": [{"type": "custom", "custom": {"name": "sh.run"}}],
        "messages": [Q, say("assistant", None, tool_calls=[{"custom": {"name": "sh.run", "input": "ls"}}])],
    },
    "responses": {
        "tools": [{"type": "namespace", "name": "sh", "tools": [{"type": "custom", "name": "run"}]}],
        "input": "Q",
        "output": [{"type": "custom_tool_call", "call_id": "c", "namespace": "sh", "name": "run", "input": "ls"}],
    },
}


def node(name, *replies, **more):
    role = "prompter" if name.startswith("Q") else "assistant"
    return {"message_id": name, "role": role, "text": name, "replies": list(replies)} | more


def rows(tree, parent=None):
    yield {name: value for name, value in tree.items() if name != "replies"} | {"parent_id": parent}
    for reply in tree["replies"]:
        yield from rows(reply, tree["message_id"])


TREE = node(
    "Q", node("A1", node("Q1", node("A2"), node("A3", node("Q2")))), node("A4"), node("A5", node("Q3"), deleted=True)
)


ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}


def exported(role, *parts, kind="text", content=None, **more):
    content = {"content_type": kind} | (content or {"parts": list(parts)})
    usual = {"status": "finished_successfully", "weight": 1.0, "metadata": {}, "recipient": "all"}
    return {"author": {"role": role, "name": None, "metadata": {}}, "content": content} | usual | more


def chatgpt(*messages):
    mapping = {"0": {"id": "0", "message": None, "parent": None, "children": ["1"]}}
    mapping |= {str(n): {"id": str(n), "message": one, "parent": str(n - 1)} for n, one in enumerate(messages, 1)}
    mapping["old"] = {"id": "old", "message": exported("assistant", "Regenerated."), "parent": "1"}
    return {"title": "T", "create_time": 1.5, "mapping": mapping, "current_node": str(len(messages))}


def event(uuid, parent, kind, content=None, answer=None, **more):
    message = {"role": kind, "content": content, "id": answer, "stop_reason": None} | more.pop("message", {})
    line = {"parentUuid": parent, "isSidechain": False, "sessionId": "s", "type": kind, "uuid": uuid, "cwd": "/home"}
    return line | ({} if content is None else {"message": message}) | more


def inspect_sample(epoch, grade):
    call = {"id": "c1", "function": "add", "arguments": {"n": 1}, "type": "function"}
    thought = {"type": "reasoning", "reasoning": "encrypted", "summary": "Hm.", "redacted": True}
    messages = [
        *(message | {"source": "input"} for message in (Q, A, Q)),
        {"id": "a", "role": "assistant", "content": [thought], "tool_calls": [call], "source": "generate"},
        {"role": "tool", "content": "attachment://h", "tool_call_id": "c1", "function": "add"},
        A | {"id": "b", "source": "generate", "model": "m"},
    ]
    events = [
        {"event": "model", "tools": tools, "output": {"choices": [{"message": {"id": answer}}]}}
        for answer, tools in (("b", [ADD]), ("the scorer's", []))
    ]
    return {
        "id": 7,
        "epoch": epoch,
        "input": "Q",
        "target": "A",
        "messages": messages,
        "events": events,
        "output": {"choices": [{"message": A, "stop_reason": "stop"}]},
        "scores": {"match": {"value": grade, "answer": "A"}},
        "attachments": {"h": "R1"},
    }
