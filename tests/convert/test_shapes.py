import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datastream import DatastreamError, Samples
from datastream.convert import Converter
from datastream.convert.read.shapes import COLUMNS
from datastream.errors import ConvertError
from tests.convert.helpers import IGNORE_COUNTS, chat, convert, trained_text
from tests.oracle import target_positions

pytestmark = IGNORE_COUNTS

PLAIN = chat(("user", "Q"), ("assistant", "A"))
LONG = chat(("system", "S"), ("user", "Q1"), ("assistant", "A1"), ("user", "Q2"), ("assistant", "A2"))
FUNCTION = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {"b": {}}}}
CALL = {"name": "add", "arguments": {"a": "42", "b": None}}


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"Messages": [{"Role": "USER", "Content": "Q", "name": None}, {"role": " Assistant", "content": "A"}]}, PLAIN),
        ({"messages": json.dumps(PLAIN)}, PLAIN),
        ({"messages": chat(("user", [{"type": "text", "text": "Q"}]), ("assistant", ["", "A"]))}, PLAIN),
        (
            {"system": "S", "conversations": sharegpt(("human", "Q1"), ("gpt", "A1"), ("human", "Q2"), ("gpt", "A2"))},
            LONG,
        ),
        ({"instruction": "Q", "input": "", "output": "A"}, PLAIN),
        ({"instruction": "Q", "input": "R", "output": "A"}, chat(("user", "Q\nR"), ("assistant", "A"))),
        ({"instruction": "Q2", "output": "A2", "system": "S", "history": [["Q1", "A1"]]}, LONG),
        ({"prompt": PLAIN[:1], "completion": "A"}, PLAIN),
        ({"question": "2024-01-01", "answer": 42}, chat(("user", "2024-01-01"), ("assistant", "42"))),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, PLAIN),
        ({"chosen": PLAIN, "rejected": chat(("user", "Q"), ("assistant", "B"))}, PLAIN),
        ({"input": {"messages": PLAIN[:1]}, "preferred_output": PLAIN[1:], "non_preferred_output": PLAIN[1:]}, PLAIN),
        ({"messages": PLAIN, "label": "True"}, PLAIN),
    ],
)
def test_each_shape_is_recognised(qwen, record, messages):
    (sample,) = convert(qwen, record)
    assert sample.tokens.tolist() == qwen.apply_chat_template(messages)["input_ids"]
    assert trained_text(qwen, sample) == [m["content"] + "<|im_end|>" for m in messages if m["role"] == "assistant"]


def test_tool_calls_convert_alike_in_every_spelling(qwen):
    def openai(call):
        calling = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": call}]}
        messages = [PLAIN[0], calling, {"role": "tool", "content": "43"}, PLAIN[1]]
        return {"messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}

    turns = sharegpt(("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "43"), ("gpt", "A"))
    as_text = openai(CALL | {"arguments": json.dumps(CALL["arguments"])})
    first, *others = convert(qwen, openai(CALL), as_text, {"conversations": turns, "tools": json.dumps([FUNCTION])})
    assert others == [first, first]
    assert qwen.decode(first.tokens) == qwen.apply_chat_template(*openai(CALL).values(), tokenize=False)
    assert trained_text(qwen, first) == [f"<tool_call>\n{json.dumps(CALL)}\n</tool_call><|im_end|>", "A<|im_end|>"]


def test_columns_can_be_named_and_kept_as_metadata(qwen):
    record = {"Ask": "Q", "reply": {"text": "A", "ok": True}, "source": "web", "id": 7}
    columns = {"prompt": "ask", "completion": "reply.text", "reward": "reply.ok"}
    (sample,) = convert(qwen, record, columns=columns, metadata=["source"])
    assert (trained_text(qwen, sample), sample.reward, sample.metadata) == (["A<|im_end|>"], 1, {"source": "web"})
    (sample,) = convert(qwen, {"messages": PLAIN, "source": "web", "id": 7}, metadata=["*"])
    assert sample.metadata == {"source": "web", "id": 7}


def test_only_the_last_turn_is_trained_on_request(qwen):
    assert trained_text(qwen, *convert(qwen, {"messages": LONG}, turns="last")) == ["A2<|im_end|>"]


def test_rejected_answers_are_left_out_or_kept_with_rewards_and_a_mark(qwen):
    records = [{"prompt": "Q", "chosen": "A", "rejected": "B"}, {"prompt": "Q", "completion": "C", "label": False}]
    assert [(trained_text(qwen, s), s.reward) for s in convert(qwen, *records)] == [(["A<|im_end|>"], None)]
    good, bad, labelled = samples = convert(qwen, *records, preference="both")
    assert [trained_text(qwen, sample)[0][0] for sample in samples] == ["A", "B", "C"]
    assert [(s.reward, s.metadata) for s in samples] == [(1, None), (0, {"rejected": True}), (0, {"rejected": True})]
    assert good.group_id == bad.group_id != labelled.group_id
    assert good.rollout_id != bad.rollout_id


def test_rewards_and_groups_make_rollouts(qwen):
    single = {
        "prompt": "Q",
        "completion": "C",
        "reward": {"right": 1, "short": "0.5"},
        "group": 17,
        "status": "Aborted",
    }
    first, second, third = convert(qwen, {"prompt": "Q", "completions": ["A", "B"], "rewards": [0.25, 1]}, single)
    assert (first.reward, second.reward, third.reward) == (0.25, 1, {"right": 1, "short": 0.5})
    assert (first.group_id, third.group_id, third.status) == (second.group_id, "17", "aborted")
    assert first.rollout_id != second.rollout_id


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [5, 6, 7, 8], "labels": [-100, 6, -100, 8]},
        {"input_ids": "[5, 6, 7, 8]", "completion_mask": [0, 1, 0, 1]},
        {"input_ids": [0, 5, 6, 7, 8], "attention_mask": [0, 1, 1, 1, 1], "assistant_masks": [0, 0, 1, 0, 1]},
    ],
)
def test_tokenized_rows_need_no_tokenizer(row):
    (sample,) = convert(None, row)
    assert (sample.tokens.tolist(), target_positions(sample)) == ([5, 6, 7, 8], [1, 3])


def test_truncation_that_removes_every_target_is_counted(qwen):
    record = {"prompt": "Q" * 300, "completion": "A"}
    with pytest.raises(DatastreamError, match=r"has 4\d\d tokens, but --max-length is 200"):
        convert(qwen, record, max_length=200)
    assert convert(qwen, record, max_length=200, overlong="drop") == []
    (whole,), (cut,) = convert(qwen, record), convert(qwen, record, max_length=200, overlong="truncate")
    assert (cut.tokens.tolist(), cut.status, target_positions(cut)) == (whole.tokens[:200].tolist(), "truncated", [])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": chat(("user", "Q"), ("Bob", "A"))}, "messages[1] has the unknown role 'bob'. Use one of"),
        ({"messages": chat(("user", "Q"))}, "the conversation has no assistant message"),
        ({"messages": chat(("assistant", "A", -1))}, "messages[0].weight is -1"),
        ({"messages": chat(("assistant", "A", "heavy"))}, "messages[0].weight is 'heavy'"),
        ({"messages": chat(("assistant", "A", float("nan")))}, "messages[0].weight is nan"),
        ({"messages": chat(("assistant", None))}, "messages[0].content is missing"),
        ({"messages": chat(("user", [{"type": "file"}]))}, "messages[0].content[0] is a part of type 'file'"),
        ({"messages": chat(("user", [{"type": "input_audio"}]))}, "a part of type 'input_audio'"),
        ({"messages": LONG, "images": ["a.png"] * 2}, "the record lists 2 images, but its messages have 0 places"),
        ({"messages": "Hi"}, "messages is the text 'Hi'"),
        ({"messages": PLAIN * 1025}, "the limit is 2048"),
        ({"messages": PLAIN, "other": nested(100)}, "the limit is 100 levels"),
        ({"messages": PLAIN, "tools": json.dumps(nested(101))}, "the limit is 100 levels"),
        ({"messages": LONG, "system": "T"}, "a system field and a different system message"),
        ({"messages": PLAIN, "label": 3}, "label is 3"),
        ({"question": "Q", "answer": 1.5}, "answer is 1.5, but it must be a string"),
        ({"question": "Q"}, "the record has the fields ['question'], which match no known format"),
        ({"text": "a", "Text": "b"}, "two of the fields"),
        ({"text": "a\ufdd0"}, "the text has the noncharacter U+FDD0"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "do not shift labels"),
        ({"input_ids": [5, 6000]}, "the token 6000, which the tokenizer lacks"),
        ({"tokens": [5], "response_length": 1, "format_version": 4}, "format version 4"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_record_is_refused_with_its_cause(qwen, record, message):
    with pytest.raises(ConvertError, match=re.escape(message)):
        convert(qwen, record)


NAMES = [*COLUMNS, "role", "content", "type", "tool_calls", "function", "name", "arguments", "reasoning", "id", "from"]
NAMES += ["chat_template_kwargs", "declared", "channels", "adapter", "attention_mask", "advantages", "weight_versions"]
TEXTS = ["", " ", "a", "user", "assistant", "tool", "function_call", "tool_call", "[]", "{}", "<|im_end|>", "</think>"]
VALUES = st.recursive(
    st.sampled_from([*TEXTS, None, True, 0, 1, -1, 0.5, 1e300, 1e-300, 2**63, [1, 2]]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=3),
    max_leaves=5,
)
SEEDS = [
    {"messages": [PLAIN[0], {"role": "assistant", "content": [{"type": "text", "text": "A"}], "tool_calls": [CALL]}]},
    {"conversations": sharegpt(("human", "Q"), ("function_call", json.dumps(CALL))), "tools": [FUNCTION]},
    {"prompt": "Q", "chosen": PLAIN[1:], "rejected": "B"},
    {"prompt": "Q", "completions": ["A"], "rewards": [1]},
    {"instruction": "Q", "output": "A", "history": [["Q", "A"]]},
    {"input_ids": [1, 2], "labels": [1, 2], "attention_mask": [1, 1]},
    {"tokens": [1, 2], "response_length": 1},
    {"text": "a"},
]


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


@pytest.fixture(scope="module")
def converter(qwen3):
    return Converter(qwen3, preference="both", metadata=["*"])


@settings(max_examples=400)
@given(st.sampled_from(SEEDS), st.data())
def test_a_mangled_record_gives_valid_samples_or_a_reason(converter, seed, data):
    record = json.loads(json.dumps(seed))
    for _ in range(data.draw(st.integers(1, 2))):
        place = data.draw(st.sampled_from([inner for inner in containers(record) if inner]))
        keys = [*place, data.draw(st.sampled_from(NAMES))] if isinstance(place, dict) else range(len(place))
        place[data.draw(st.sampled_from(keys))] = json.loads(json.dumps(data.draw(VALUES)))
    try:
        samples = converter.samples(record)
    except ConvertError:
        return
    assert list(Samples(samples)) == samples
