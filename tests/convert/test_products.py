"""What ChatGPT, Claude Code, NeMo Gym and Inspect export gives the samples of the same chat in OpenAI's form."""

import json
import struct
import zipfile

import pyarrow as pa
import pytest

from datastream import open_dataset
from datastream.convert import convert_dataset
from datastream.errors import ConvertError
from tests.convert.helpers import IGNORE_COUNTS, chat, convert, write_lines
from tools.fuzz.forms import ADD, chatgpt, event, exported, inspect_sample

pytestmark = IGNORE_COUNTS

Q, A = chat(("user", "Q"), ("assistant", "A"))


def calling(*numbers, **more):
    calls = [{"id": f"c{n}", "name": "add", "arguments": {"n": n}} for n in numbers]
    results = [{"role": "tool", "tool_call_id": f"c{n}", "content": f"R{n}"} for n in numbers]
    return [{"role": "assistant", "tool_calls": calls, **more}, *results]


@pytest.fixture
def converted(qwen3, tmp_path):
    def converted(inputs):
        report = convert_dataset(inputs, tmp_path / "out", tokenizer=qwen3, workers=1, mode="overwrite")
        return list(open_dataset(tmp_path / "out")), report

    return converted


@pytest.mark.parametrize(
    ("content", "count"),
    [(json.dumps([Q, A], indent=2), 1), (f"{json.dumps([Q, A])}\n" * 2, 2), (json.dumps([[Q, A]] * 3), 3)],
)
def test_a_bare_array_of_messages_is_a_conversation(converted, qwen3, tmp_path, content, count):
    (tmp_path / "a.json").write_text(content)
    expected = convert(qwen3, {"messages": [Q, A]}) * count
    assert converted(tmp_path / "a.json")[0] == converted([[Q, A]] * count)[0] == expected


def test_a_chatgpt_export_gives_the_branch_that_was_last_seen(converted, qwen3, tmp_path):
    asked, answered = exported("user", "Q"), exported("assistant", "A", metadata={"finish_details": {"type": "stop"}})
    search = [exported("assistant", "I will look."), exported("assistant", "x", recipient="web"), exported("tool", "y")]
    conversations = [
        chatgpt(
            exported("system", "", weight=0.0, metadata={"is_visually_hidden_from_conversation": True}),
            exported("user", kind="user_editable_context", content={"user_profile": "", "user_instructions": "S"}),
            asked,
            exported("assistant", kind="thoughts", content={"thoughts": [{"summary": "Sum", "content": "Hm."}]}),
            exported("assistant", kind="reasoning_recap", content={"content": "Thought for 2s"}),
            exported("assistant", "It i", metadata={"finish_details": {"type": "max_tokens"}}),
            exported("assistant", "s."),
        ),
        chatgpt(asked, answered, asked, *search, answered),
        chatgpt(asked, exported("assistant", "A", metadata={"finish_details": {"type": "interrupted"}})),
        chatgpt(exported("user", {"content_type": "image_asset_pointer"}, "Q", kind="multimodal_text"), answered),
    ]
    (tmp_path / "conversations.json").write_text(json.dumps(conversations))
    samples, report = converted(tmp_path / "conversations.json")
    first = {"system": "S", "messages": [Q, A | {"content": "It is.", "reasoning": "Hm."}]}
    assert samples == convert(qwen3, first, {"messages": [Q, A]}, {"messages": [Q, A], "status": "truncated"})
    assert report.skipped == report.unused_fields["mapping[] from a tool that ChatGPT ran, or an attached file on"] == 1


def test_a_claude_code_transcript_gives_each_conversation_that_the_model_saw(converted, qwen3, tmp_path):
    def use(n):
        return [{"type": "tool_use", "id": f"c{n}", "name": "add", "input": {"n": n}}]

    def result(n):
        return [{"type": "tool_result", "tool_use_id": f"c{n}", "content": f"R{n}"}]

    text = [{"type": "text", "text": "A"}]
    events = [
        {"type": "summary", "summary": "About sums", "leafUuid": "x"},
        {"type": "file-history-snapshot", "messageId": "1", "snapshot": {}, "isSnapshotUpdate": False},
        event("1", None, "user", "Q"),
        event("rewound", "1", "assistant", [{"type": "text", "text": "Wrong."}], "m0"),
        event("2", "1", "assistant", [{"type": "thinking", "thinking": "Hm.", "signature": "x"}], "m1"),
        event("3", "2", "assistant", use(1), "m1"),
        event("4", "3", "assistant", use(2), "m1", message={"stop_reason": "tool_use"}),
        event("5", "4", "user", result(2), toolUseResult={"stdout": "R2"}),
        event("6", "3", "user", result(1)),
        event("side1", None, "user", "Q", isSidechain=True),
        event("side2", "side1", "assistant", text, "m9", isSidechain=True),
        event("7", "6", "progress"),
        event("8", "7", "assistant", [{"type": "text", "text": "API Error"}], "e", message={"model": "<synthetic>"}),
        event("9", "8", "assistant", text, "m2", message={"stop_reason": "end_turn"}),
        event("10", None, "system", subtype="compact_boundary", logicalParentUuid="9"),
        event("11", "10", "user", "Summary.", isCompactSummary=True),
        event("12", "11", "assistant", text, "m3", message={"stop_reason": "max_tokens"}),
        event("13", "elsewhere", "assistant", text, "m4"),
    ]
    samples, report = converted(
        [write_lines(tmp_path / "s.jsonl", events), write_lines(tmp_path / "t.jsonl", [[Q, A]])]
    )
    expected = [
        {"messages": [Q, *calling(1, 2, reasoning="Hm."), A]},
        {"messages": [Q, A]},
        {"prompt": "Summary.", "completion": "A", "status": "truncated"},
        {"messages": [Q, A]},
    ]
    assert samples == convert(qwen3, *expected)
    assert [sample.record.line for sample in samples] == [3, 10, 15, 1]
    assert report.skipped_for == {"a transcript whose start is missing": 1}
    assert report.unused_fields == {"events[] on a branch that was abandoned": 1}


def test_nemo_gyms_rollouts_of_one_task_are_a_group(converted, qwen3):
    def rollout(question, number, reward):
        tools = [ADD | {"type": "function"}]
        output = [
            {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "c1", "name": "add", "arguments": '{"n": 1}', "status": "completed"},
            {"type": "function_call_output", "call_id": "c1", "output": "R1"},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A"}]},
        ]
        response = {"object": "response", "output": output, "tools": tools, "prompt": None, "error": None}
        asked = {"input": [{"role": "user", "content": question, "type": "message"}], "tools": tools}
        numbers = {"_ng_task_index": 0, "_ng_rollout_index": number}
        return {"responses_create_params": asked, "response": response, "reward": reward} | numbers

    samples, _ = converted([rollout("Q", 0, 1.0), rollout("Other", 0, 0.5), rollout("Q", 1, 0.0)])
    plain = {"messages": [Q, *calling(1, reasoning="Hm."), A], "tools": [ADD], "group_id": samples[0].group_id}
    assert samples[::2] == convert(qwen3, plain | {"reward": 1}, plain | {"reward": 0})
    assert samples[1].group_id != samples[0].group_id
    with pytest.raises(ConvertError, match="without its response"):
        converted([{"responses_create_params": {"input": [Q]}}])


def write_archive(path, members, method):
    """zipfile writes Zstandard only from Python 3.14 on, so such members are stored and then marked."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_STORED if method == 93 else method) as archive:
        for name, value in members.items():
            data = json.dumps(value).encode()
            archive.writestr(name, pa.compress(data, "zstd", asbytes=True) if method == 93 else data)
            archive.getinfo(name).compress_type, archive.getinfo(name).file_size = method, len(data)
    content = bytearray(path.read_bytes())
    for info in archive.infolist():
        struct.pack_into("<H", content, info.header_offset + 8, method)
    path.write_bytes(content)


@pytest.mark.parametrize("method", [None, zipfile.ZIP_DEFLATED, 93])
def test_an_inspect_log_gives_a_group_for_each_sample(converted, qwen3, tmp_path, method):
    header = {"version": 2, "status": "success", "eval": {"task_id": "t"}, "results": {"stderr": float("nan")}}
    failed = {"id": 8, "epoch": 1, "input": "Q", "target": "A", "messages": [Q], "error": {"message": "Timeout"}}
    logged = [inspect_sample(1, "C"), inspect_sample(2, "I"), failed]
    (tmp_path / "logs").mkdir()
    if method is None:
        (tmp_path / "logs" / "a.json").write_text(json.dumps({"samples": logged} | header, indent=2))
    else:
        members = {f"samples/{one['id']}_epoch_{one['epoch']}.json": one for one in logged}
        write_archive(tmp_path / "logs" / "a.eval", members | {"header.json": header, "summaries.json": []}, method)
    samples, report = converted(tmp_path / "logs")
    plain = {"prompt": [Q, A, Q], "completion": [*calling(1, reasoning="Hm."), A], "tools": [ADD], "group": "t/7"}
    assert samples == convert(qwen3, plain | {"reward": 1}, plain | {"reward": 0})
    assert report.skipped_for == {"a sample of a log without an answer": 1}


@pytest.mark.parametrize(("asked", "target"), [("Q", "A"), ([Q], ["A"])])
def test_an_input_and_its_target_are_a_prompt_and_its_answer(qwen3, asked, target):
    assert convert(qwen3, {"id": 1, "input": asked, "target": target}) == convert(qwen3, {"messages": [Q, A]})
