"""Other systems' records, and the keys by which other trainers switch text off."""

import csv
import json
import re

import pytest

from datastream import DatastreamWarning, open_dataset
from datastream.convert import Converter, convert_dataset
from datastream.errors import ConvertError
from tests.convert.helpers import IGNORE_COUNTS, convert, real_template, trained_text, write_lines
from tools.fuzz.forms import (
    ASK,
    ASKED,
    CALLS,
    CONTENTS,
    CUSTOM,
    EARLIER,
    FORMS,
    FUNCTION,
    LOGS,
    NAMED,
    NOVA_PAIR,
    OPENAI,
    PEAK,
    TREE,
    A,
    Q,
    candidates,
    gemini,
    node,
    rows,
    say,
    text,
)

pytestmark = IGNORE_COUNTS

END = "<|im_end|>"


@pytest.fixture(scope="module")
def converter(qwen3):
    return Converter(qwen3, preference="both")


def trained(tokenizer, record, **options):
    return [[t.removesuffix(END) for t in trained_text(tokenizer, s)] for s in convert(tokenizer, record, **options)]


@pytest.mark.parametrize("template", ["qwen3", "glm4moe"])
def test_one_conversation_gives_the_same_tokens_and_mask_in_every_form(template):
    tokenizer = real_template(template)
    converter = Converter(tokenizer)
    expected = converter.samples(OPENAI)
    assert (
        tokenizer.decode(expected[-1].tokens)
        .strip()
        .startswith(tokenizer.apply_chat_template(*OPENAI.values(), tokenize=False).strip())
    )
    for name, record in FORMS.items():
        samples, _, report, *_ = converter.convert(record, 0)
        assert (samples, report.unused_fields) == (expected, {}), name


def test_every_form_is_read_from_a_table_whose_cells_are_json(qwen3, tmp_path):
    rows = [{k: v if isinstance(v, str | None) else json.dumps(v) for k, v in form.items()} for form in FORMS.values()]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
    convert_dataset(tmp_path / "a.csv", tmp_path / "out", tokenizer=qwen3)
    assert open_dataset(tmp_path / "out") == convert(qwen3, OPENAI) * len(FORMS)


def test_xlam_gives_the_call_and_a_json_schema_of_its_tool(qwen3):
    spelled = {"peak": PEAK | {"type": "str"}, "units": {"type": "List[int], optional", "default": ""}}
    record = {"query": ASK, "tools": json.dumps([NAMED | {"parameters": spelled}]), "answers": json.dumps(CALLS)}
    units = {"type": "array", "items": {"type": "integer"}, "default": ""}
    tool = NAMED | {"parameters": FUNCTION["parameters"] | {"properties": {"peak": PEAK, "units": units}}}
    plain = {"messages": [say("user", ASK), say("assistant", None, tool_calls=CALLS)], "tools": [tool]}
    assert convert(qwen3, record) == convert(qwen3, plain)


def test_xlam_may_state_which_parameters_are_required(qwen3):
    spelled = {"peak": PEAK | {"required": True}, "other": PEAK | {"required": False}}
    tool = NAMED | {"parameters": FUNCTION["parameters"] | {"properties": {"peak": PEAK, "other": PEAK}}}
    stated, plain = ({"query": ASK, "tools": [t], "answers": CALLS} for t in (NAMED | {"parameters": spelled}, tool))
    assert convert(qwen3, stated) == convert(qwen3, plain)


@pytest.mark.parametrize("name", CUSTOM)
def test_a_tool_that_takes_one_text_is_a_function_of_one_argument(qwen3, name):
    schema = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    call = say("assistant", None, tool_calls=[{"name": "sh.run", "arguments": {"input": "ls"}}])
    plain = {"tools": [{"name": "sh.run", "parameters": schema}], "messages": [Q, call]}
    assert convert(qwen3, CUSTOM[name]) == convert(qwen3, plain)


@pytest.mark.parametrize("contents", ["Q", ["Q"]])
def test_a_call_to_geminis_sdk_gives_json_schema_and_its_question(qwen3, contents):
    dumped = {"type": "ARRAY", "max_items": 2, "items": {"any_of": [{"type": "STRING", "enum": None}]}}
    schema = {"type": "array", "maxItems": 2, "items": {"anyOf": [{"type": "string"}]}}
    theirs, ours = (NAMED | {"parameters": {"properties": {"my_list": one}}} for one in (dumped, schema))
    config, response = {"tools": [{"function_declarations": [theirs]}]}, [{"content": gemini("model", "A")}]
    record = {"contents": contents, "config": config, "candidates": response}
    assert convert(qwen3, record) == convert(qwen3, {"messages": [Q, A], "tools": [ours]})


@pytest.mark.parametrize("reason", ["content_filter", "refusal", "RECITATION", "abort"])
def test_an_answer_that_a_filter_stopped_gets_no_stop_token(qwen, reason):
    (sample,) = convert(qwen, {"messages": [Q], "choices": [{"message": A, "finish_reason": reason}]})
    assert (trained_text(qwen, sample), sample.status) == (["A"], "truncated")


@pytest.mark.parametrize("name", LOGS)
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_log_trains_only_its_response_and_no_stop_token_that_was_not_sampled(qwen, name, is_cut):
    plain = {"prompt": ASKED["messages"], "completion": "A", "status": "truncated" if is_cut else "completed"}
    assert convert(qwen, LOGS[name](is_cut)) == convert(qwen, plain)


def test_the_start_of_an_answer_that_a_request_gave_is_not_trained(qwen):
    (sample,) = convert(qwen, {"messages": [Q, say("assistant", "It is")], "role": "assistant", "content": " so."})
    assert qwen.decode(sample.tokens).endswith(f"assistant\nIt is so.{END}\n")
    assert trained_text(qwen, sample) == [f" so.{END}"]


B, GREETING = say("assistant", "B"), say("assistant", "Hi.")
SPOKEN = "\n\nHuman: Q0\n\nAssistant: A0\n\nHuman: Q\n\nAssistant:"


@pytest.mark.parametrize(
    ("record", "before"),
    [
        ({"chosen": f"{SPOKEN} A", "rejected": f"{SPOKEN} B"}, EARLIER),
        ({"prompt": f"S{SPOKEN}", "chosen": " A", "rejected": " B"}, [say("system", "S"), *EARLIER]),
        ({"messages": [*EARLIER, Q, A], "rejected_response": "B"}, EARLIER),
        ({"query": "Q", "response": "A", "history": [["Q0", "A0"]], "rejected_response": [B]}, EARLIER),
        ({"messages": [*EARLIER, Q, A], "rejected_messages": [*EARLIER, Q, B]}, EARLIER),
        ({"chosen_messages": [*EARLIER, Q, A], "rejected_messages": [*EARLIER, Q, B]}, EARLIER),
        (CONTENTS | {"completions": [{"score": n, "completion": gemini("model", "BA"[n])} for n in (0, 1)]}, EARLIER),
        (NOVA_PAIR, EARLIER),
        ({"system": [{"text": "S"}], "messages": json.dumps(NOVA_PAIR["messages"])}, [say("system", "S"), *EARLIER]),
        ({"chosen": [GREETING, Q, A], "rejected": [GREETING, Q, B]}, [GREETING]),
        ({"prompt": [say("system", "S"), Q], "chosen": [Q, A], "rejected": [Q, B]}, [say("system", "S")]),
        ({"prompt": "Q", "messages": [Q, A], "chosen": [A], "rejected": [B]}, []),
    ],
)
def test_each_form_of_a_pair_gives_the_same_two_samples(converter, record, before):
    plain = {"prompt": [*before, Q], "chosen": "A", "rejected": "B"}
    assert converter.samples(record, 0) == converter.samples(plain, 0)


def test_a_rejected_response_replaces_the_calls_and_results_of_the_chosen_one(converter):
    chosen = [say("function-call", CALLS[0]), say("observations", "3403"), A]
    plain = {"prompt": [Q], "chosen": [say("tool_call", CALLS[0]), say("tool", "3403"), A], "rejected": "B"}
    assert converter.samples({"messages": [Q, *chosen], "rejected_response": "B"}, 0) == converter.samples(plain, 0)


@pytest.mark.parametrize(
    "record",
    [
        {"transcript": f"{SPOKEN} A"},
        {"conversation": [{"human": "Q0", "assistant": "A0"}, {"human": "Q", "assistant": "A"}]},
        {"conversation": [{"user": "Q0", "bot": "A0"}, {"human": "Q", "gpt": "A"}]},
        {"messages": [*EARLIER, Q, say("bot", "A")]},
    ],
)
def test_whole_conversations_train_every_answer(qwen, record):
    assert convert(qwen, record) == convert(qwen, {"messages": [*EARLIER, Q, A]})


@pytest.mark.parametrize(
    "answer", ['[{"type": "message", "role": "admin"}]', '{"output": 1}', "Human: hi", '{"choices": [1]}']
)
@pytest.mark.parametrize("names", [("input", "output"), ("prompt", "response")])
def test_text_that_looks_like_another_form_stays_text(qwen, answer, names):
    assert trained(qwen, dict(zip(names, ("Q", answer), strict=True))) == [[answer]]


def test_an_answer_that_writes_a_dialogue_stays_one_answer(qwen):
    dialogue = "Human: Hello.\n\nAssistant: Hi."
    assert trained(qwen, {"prompt": "Write a scene.", "chosen": dialogue, "rejected": "No."}) == [[dialogue]]


def test_reasoning_and_tags_around_a_sharegpt_call_are_read(qwen3):
    value = "<think>\nHm.\n</think>\n\n" + "\n".join(f"<tool_call>\n{json.dumps(c)}\n</tool_call>" for c in CALLS)
    record = {"conversations": [{"from": "human", "value": "Q"}, {"from": "function_call", "value": value}]}
    assert trained(qwen3, record) == [[value]]


@pytest.mark.parametrize("key", ["train", "training", "loss", "loss_scale", "step_loss_mask", "loss_mask", "weight"])
def test_another_trainers_key_switches_off_a_message_or_a_part(qwen, key):
    assert trained(qwen, {"messages": [Q, B | {key: 0}, Q, A | {key: 1}]}) == [["A"]]
    assert trained(qwen, {"messages": [Q, say("assistant", [text("B") | {key: False}, text("A")])]}) == [["A"]]
    assert trained(qwen, {"contents": [gemini("user", "Q"), gemini("model", "B") | {key: 0}] * 2}) == [[]]


def test_only_the_keys_that_can_do_so_elsewhere_switch_on_a_users_message(qwen):
    assert trained(qwen, {"messages": [Q | {"step_loss_mask": 1, "loss": True}, A]}) == [["A"]]
    assert trained(qwen, {"messages": [Q | {"loss_mask": 1}, A]}) == [["Q", "A"]]
    assert trained(qwen, {"messages": [Q, B | {"train": True, "weight": 0}, Q, A]}) == [["A"]]


def test_no_part_of_a_message_that_is_switched_off_is_trained(qwen):
    parts = [text("B") | {"train": True}]
    assert trained(qwen, {"messages": [Q, say("assistant", parts, training=False), Q, A]}) == [["A"]]
    assert trained(qwen, {"messages": [Q, say("assistant", parts, weight=0), Q, A]}) == [["B", "A"]]


def test_the_switch_on_the_first_call_of_a_turn_holds_for_all(qwen):
    calls = [say("tool_call", CALLS[0], loss=False), *[say("tool_call", CALLS[1])] * 2]
    assert trained(qwen, {"messages": [Q, *calls, *[say("tool_response", "1")] * 3, A]}) == [["A"]]


def test_ranges_leave_the_reasoning_out(qwen3):
    ranges = [{"begin_offset": 0, "end_offset": 0, "train": True}]
    assert trained(qwen3, {"messages": [Q, A | {"reasoning_content": "Hm.", "train_detail": ranges}]}) == [["A"]]


def test_pieces_and_ranges_of_one_answer_have_their_own_weights(qwen):
    pieces = [say("assistant", "ab", loss=False), say("assistant", "cd", loss_scale=2)]
    (sample,) = convert(qwen, {"messages": [Q, *pieces]})
    assert (trained_text(qwen, sample), sample.loss_weights[:3].tolist()) == ([f"cd{END}"], [2, 2, 2])
    ranges = [{"begin_offset": 0, "end_offset": 1, "train": False}, {"begin_offset": 2, "end_offset": 3, "train": True}]
    assert trained(qwen, {"messages": [Q, say("assistant", "abcd", train_detail=ranges)]}) == [["cd"]]


@pytest.mark.parametrize(
    ("record", "names"),
    [
        ({"messages": [Q, say("assistant", [text("A") | {"wieght": 2}])]}, ["messages[].content[].wieght"]),
        ({"messages": [Q, A | {"value": "B"}], "conversations": [Q, B]}, ["conversations", "messages[].value"]),
        ({"messages": [Q, A], "response": "B"}, ["response"]),
        ({"prompt": "Other", "chosen": [Q, A], "rejected": [Q, B]}, ["prompt"]),
        (
            {"messages": [Q, say("assistant", [{"type": "redacted_thinking", "data": "x"}, text("A")])]},
            ["messages[].content[].redacted_thinking"],
        ),
        (
            {"input": [Q, {"type": "reasoning", "summary": [], "encrypted_content": "x"}, A]},
            ["messages[].encrypted_content"],
        ),
        (
            {"messages": [Q, A], "tools": [{"googleSearch": {}}, {"type": "web_search"}]},
            ["tools[].googleSearch", "tools[].web_search"],
        ),
        ({"messages": [Q, A], "tools": [{"type": "bash_20250124", "name": "bash"}]}, ["tools[].bash_20250124"]),
        ({"contents": [gemini("user", "Q"), gemini("model", "A")], "config": {"seed": 1}}, ["config.seed"]),
    ],
)
def test_what_plays_no_part_is_named(converter, record, names):
    samples, _, report, *_ = converter.convert(record, 0)
    assert list(report.unused_fields) == names
    assert samples[0].tokens.tolist() == converter.samples({"messages": [Q, A]})[0].tokens.tolist()


def test_each_answer_of_a_tree_is_trained_once_after_its_own_history(qwen, tmp_path):
    samples = convert(qwen, {"message_tree_id": "t", "prompt": TREE})
    assert [trained_text(qwen, s) for s in samples] == [[f"A1{END}", f"A2{END}"], [f"A3{END}"], [f"A4{END}"]]
    assert re.findall(r"[QA]\d", qwen.decode(samples[1].tokens)) == ["A1", "Q1", "A3"]
    assert (len({s.group_id for s in samples}), len({s.rollout_id for s in samples})) == (1, 3)

    stray = {"message_id": "x", "parent_id": "unseen", "role": "assistant", "text": "A"}
    path = write_lines(tmp_path / "a.jsonl", [*rows(TREE), *rows(node("Q9")), stray])
    report = convert_dataset(path, tmp_path / "out", tokenizer=qwen, bad_records=tmp_path / "bad")
    assert open_dataset(tmp_path / "out") == samples
    assert (report.written, report.skipped_for, report.bad) == (1, {"a message tree without an answer": 1}, 1)
    assert "one message of a tree" in (tmp_path / "bad").read_text()


def test_a_column_that_is_headed_in_words_is_read_and_can_still_be_named(qwen):
    record = {"prompt": "Q", "completion": "A", "Group Id": "g", "Rollout-ID": "r"}
    (sample,) = convert(qwen, record, metadata=["Group Id"])
    assert (sample.group_id, sample.rollout_id, sample.metadata) == ("g", "r", {"Group Id": "g"})


def test_rows_of_a_tree_that_is_too_deep_are_told_the_limit(qwen, tmp_path):
    path = [node(f"{'QA'[n % 2]}{n}") | {"message_id": n + 1, "parent_id": n} for n in range(51)]
    assert convert_dataset(path[:50], tmp_path / "a", tokenizer=qwen).samples == 1
    with pytest.raises(ConvertError, match="a path of more than 50 messages"):
        convert_dataset(path, tmp_path / "b", tokenizer=qwen)


def test_a_trees_rows_are_joined_from_a_table_as_people_save_it(qwen, tmp_path):
    (tmp_path / "a.csv").write_text("My tree\nMessage Id;Parent_ID;Role;Text\n1;;Prompter;Q\n2;1;Assistant;A\n")
    with pytest.warns(DatastreamWarning, match="taken to be line 2"):
        convert_dataset(tmp_path / "a.csv", tmp_path / "out", tokenizer=qwen)
    assert open_dataset(tmp_path / "out") == convert(qwen, {"messages": [Q, A]})


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"promt": "Q", "anwser": "A"},
            "its completion, which needs prompt and completion. Try --column prompt=promt ",
        ),
        ({"question": "Q", "reply": "A"}, "Try --column completion=NAME."),
        (
            {"instruction": "Q", "outptu": "A"},
            "is Alpaca, which needs instruction and output. Try --column output=outptu",
        ),
        ({"id": 1, "turns": [Q, A]}, "is a conversation, which needs messages. Try --column messages=turns."),
        ({"prompt": "Q", "choosen": "A", "rejected": "B"}, "a preference pair, which needs prompt and chosen and rej"),
        ({"content": "words"}, "Try --column text=content."),
        ({"ids": [1, 2]}, "Try --column input_ids=ids."),
        ({"x": 1}, "It needs messages, prompt and completion"),
        ({"input": [Q], "output": [{"type": "web_search_call"}, A | {"type": "message"}]}, "of type 'web_search_call'"),
        ({"input": [Q, A], "previous_response_id": "r"}, "earlier turns are on OpenAI's server"),
        ({"input": [Q, A], "conversation": {"id": "c"}}, "has conversation, so its earlier turns"),
        (CONTENTS | {"config": {"cached_content": "c"}}, "the start of its prompt is on Google's server"),
        ({"messages": [Q, {"candidates": candidates("preferred")}]}, "it needs preferred and non-preferred"),
        ({"choices": [{"message": A}]}, "a response without its request"),
        ({"contents": [{"parts": [{"inlineData": {"mimeType": "audio/wav"}}]}]}, "a part of type 'audio/wav'"),
        (CONTENTS | {"candidates": [{"finishReason": "SAFETY"}]}, "Its finish reason is 'SAFETY'"),
        ({"messages": [Q, A | {"train": 0.5}]}, "it must be true or false"),
        ({"prompt": "Q", "messages": [Q, GREETING], "chosen": "A"}, "neither chosen nor rejected"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_refusal_names_the_cause_or_the_nearest_shape(converter, record, message):
    with pytest.raises(ConvertError, match=re.escape(message)):
        converter.samples(record)


def test_the_collected_cases_are_right(corpus, qwen3, converter):
    if not (path := corpus.parent / "cases" / "records.jsonl").exists():
        pytest.skip("there are no collected cases")
    cases = {case["case"]: case["record"] for case in map(json.loads, path.read_text().splitlines())}
    with pytest.raises(ConvertError, match="one message of a tree"):
        converter.samples(cases.pop("A row of a message tree"))
    assert converter.convert(cases["An unknown key on a part"], 0).report.unused_fields

    def called(*cities):
        calls = (json.dumps({"name": "weather", "arguments": {"city": city}}) for city in cities)
        return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)

    with_call = [called("Oslo"), "Sunny."]
    # For each case, the trained turns and what else the text must hold.
    right = {
        "Anthropic blocks": (with_call, '(?s)Be brief.*"parameters".*Where.*<tool_response>\nsun'),
        "Gemini contents": (["Hello."], "system\nBe brief"),
        "Responses API items": (with_call, "system\nBe brief"),
        "ms-swift's agent roles": (with_call, "<tool_response>\nsun"),
        "xLAM": (with_call[:1], "Where"),
        "Whole transcripts as a pair": (["Green."], "(?s)user\nName a colour.*assistant\nBlue.*user\nAnother"),
        "A pair that opens with a greeting": (["Four."], "assistant\nHello"),
        "A system message only in the prompt": (["Four."], "system\nBe brief"),
        "Messages beside a pair": (["Four."], "(?s)^(?!.*Four.*Four)"),
        "Two calls as two turns": ([called("Oslo", "Lima"), "Sun, then rain."], "(?s)\nsun\n.*\nrain\n"),
        "Reasoning before a call": ([f"<think>\nLook it up.\n</think>\n\n{called('Oslo')}", "Sunny."], ""),
        "A turn that another tool's key switches off": (["Four."], "Five"),
        "An unknown key on a part": (["Four."], ""),
    }
    assert cases.keys() == right.keys()
    for name, (turns, pattern) in right.items():
        samples = convert(qwen3, cases[name])
        found = [turn for sample in samples for turn in trained_text(qwen3, sample)]
        assert [turn.removeprefix("<think>\n\n</think>\n\n") for turn in found] == [t + END for t in turns], name
        assert re.search(pattern, qwen3.decode(samples[-1].tokens)), name
