"""Every template that trl ships, with every kind of conversation, against transformers' own renderings.

Each text in a conversation is a word that no template holds, so that it can be traced. `pytest -s` prints the counts.
"""

import datetime
import itertools
import json
import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from datastream import DatastreamError
from datastream.convert import Converter
from tests.convert.helpers import TEMPLATES, real_template
from tests.oracle import target_positions

DATE = datetime.date(2031, 5, 17)
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "ZtoolsZ", "parameters": PARAMETERS}}]
OPENING = re.compile(r"\s|</?think>|<\|channel>thought|<channel\|>")
WORD = re.compile(r"Z\w+?Z")


def user(number, text=""):
    return {"role": "user", "content": f"Zuser{number}Z{text}"}


def answer(number, text="", **more):
    return {"role": "assistant", "content": f"Zanswer{number}Z{text}", **more}


def calls(*numbers, **more):
    functions = [{"name": "forecast", "arguments": {"city": f"Zcity{number}Z"}} for number in numbers]
    made = [{"id": f"call0000{n}", "type": "function", "function": f} for n, f in zip(numbers, functions, strict=True)]
    results = [
        {"role": "tool", "name": "forecast", "tool_call_id": f"call0000{n}", "content": f"Zresult{n}Z"} for n in numbers
    ]
    return [{"role": "assistant", "tool_calls": made, **more}, *results]


KINDS = {
    "system prompt": [{"role": "system", "content": "ZsystemZ"}, user(1), answer(1)],
    "several turns": [user(1), answer(1), user(2), answer(2), user(3), answer(3)],
    "weights": [user(1), answer(1, weight=0.5), user(2), answer(2, weight=0), user(3), answer(3, weight=2)],
    "non-Latin text": [user(1, " 你好 🙂"), answer(1, " مرحبا"), user(2, " é"), answer(2, " Привет 🙂")],
    "tools": [user(1), *calls(1), *calls(2), answer(1), user(2), answer(2)],
    "parallel tools": [user(1), *calls(1, 2), answer(1)],
    "reasoning": [user(1), answer(1, reasoning_content="Zwhy1Z"), user(2), answer(2, reasoning_content="Zwhy2Z")],
    "reasoning and tools": [user(1), *calls(1, reasoning_content="Zwhy1Z"), answer(1, reasoning_content="Zwhy2Z")],
}


def words(value):
    return set(WORD.findall(json.dumps(value)))


def forms(messages):
    """The ways to hand a conversation to transformers. Each template takes only some."""
    for as_text, as_parts, empty in itertools.product((False, True), repeat=3):
        form = json.loads(json.dumps(messages))
        for message in form:
            message.pop("weight", None)
            if "reasoning_content" in message:  # the name that gpt-oss reads, which only newer transformers fill in
                message["thinking"] = message["reasoning_content"]
            for function in (call["function"] for call in message.get("tool_calls", ()) if as_text):
                function["arguments"] = json.dumps(function["arguments"])
            if empty:
                message.setdefault("content", "")
            if as_parts and "content" in message:
                message["content"] = [{"type": "text", "text": message["content"]}]
        yield form


class Case:
    def __init__(self, tokenizer, messages, outcomes):
        self.tokenizer, self.messages, self.outcomes = tokenizer, messages, outcomes
        self.tools = TOOLS if any("tool_calls" in message for message in messages) else None
        self.forms = list({json.dumps(form): form for form in forms(messages)}.values())
        self.turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]

    def apply(self, messages, **options):
        try:
            return self.tokenizer.apply_chat_template(messages, self.tools, **options)
        except Exception:
            return ""

    def is_rendered_in_full(self, form):
        """Each turn is whole when it is the last message, and only reasoning is missing from what comes before it."""
        for turn in self.turns:
            text = self.apply(form[: turn + 1], tokenize=False)
            needed = words(form[turn]) | {word for word in words([form[:turn], self.tools]) if "why" not in word}
            is_garbled = re.search(r"""\\"city\\": \\"Z|'city': 'Z|'text': '""", text)
            if is_garbled or not needed <= set(WORD.findall(text)):
                return False
        return True

    def check(self, samples):
        trained, stops = Counter(), set(self.tokenizer.added_tokens_decoder)
        for sample in samples:
            tokens, targets = sample.tokens.tolist(), np.array(target_positions(sample))
            weights = np.ones(len(tokens))
            weights[-sample.response_length :] = 1 if sample.loss_weights is None else sample.loss_weights
            for run in np.split(targets, np.flatnonzero(np.diff(targets) > 1) + 1):
                context, text = (self.tokenizer.decode(ids) for ids in (tokens[: run[0]], tokens[run[0] : run[-1] + 1]))
                (turn,) = [turn for turn in self.turns if words(self.messages[turn]) & set(WORD.findall(text))]
                trained[turn] += 1
                assert set(WORD.findall(text)) == words(self.messages[turn]), f"trains {text!r}"
                assert set(weights[run]) == {self.messages[turn].get("weight", 1)}, "weights"
                assert tokens[run[-1]] in stops, f"no stop token in {text!r}"
                self.check_context(turn, context)
            # Tags know nothing of weights, nor of turns that another sample trains.
            is_comparable = len(samples) == 1 and "weight" not in self.messages[-1]
            self.check_tokens(turn, tokens, targets[-1], targets if is_comparable else [])
        assert trained == Counter(turn for turn in self.turns if self.messages[turn].get("weight", 1))
        assert len({sample.rollout_id for sample in samples}) == 1
        assert len(samples) == 1 or samples[0].rollout_id

    def check_context(self, turn, context):
        prompts = (self.apply(form[:turn], tokenize=False, add_generation_prompt=True) for form in self.forms)
        assert context in prompts, context

    def check_reasoning_is_closed(self):
        prompt = self.apply(self.forms[0][:1], tokenize=False, add_generation_prompt=True)
        assert prompt.rstrip().endswith(("</think>", "<channel|>")), prompt

    def check_tokens(self, turn, tokens, stop, targets):
        """The tokens are transformers' own, with a stop token after them where the template prints none."""
        for form in self.forms:
            if (expected := self.apply(form[: turn + 1])) and expected["input_ids"] in (tokens, tokens[:stop]):
                self.check_generation_tags(form[: turn + 1], targets)
                return
        # Some print no reasoning block around an answer that has none, though their prompt opens one.
        bare = OPENING.sub("", self.tokenizer.decode(tokens[:stop]))
        if any(OPENING.sub("", self.apply(form[: turn + 1], tokenize=False)).startswith(bare) for form in self.forms):
            assert re.findall("</?think>", self.tokenizer.decode(tokens))[-1:] != ["<think>"], "an open block"
            self.outcomes["after a prompt that the template leaves out"] += 1
            return
        # Some templates strip the reasoning of the previous turn only once the answer to it is there.
        context, _, rest = self.tokenizer.decode(tokens).partition("Zwhy2Z")
        rendered = (self.apply(form[: turn + 1], tokenize=False) for form in self.forms)
        assert "Zwhy1Z" in context
        assert any("Zwhy1Z" not in text and text.endswith(f"Zwhy2Z{rest}") for text in rendered)
        self.outcomes["the generation prompt and the turn"] += 1

    def check_generation_tags(self, form, targets):
        """The masks differ only in white space and markup at a turn's edges, or by reasoning that the tags omit."""
        if "endgeneration" not in self.tokenizer.chat_template or len(targets) == 0:
            return
        theirs = self.apply(form, return_assistant_tokens_mask=True, tokenizer_kwargs={"return_offsets_mapping": True})
        # Older transformers marks only the first token of a span's last character, which may have several.
        marked = set(itertools.compress(theirs["offset_mapping"], theirs["assistant_masks"]))
        tagged = {place for place, characters in enumerate(theirs["offset_mapping"]) if characters in marked}
        differing = tagged.symmetric_difference(targets)
        text = self.tokenizer.decode([token for place, token in enumerate(theirs["input_ids"]) if place in differing])
        assert re.fullmatch(r"(\s|<[^<>]+>|(?<=>)(model|assistant|thought)|Zwhy.Z)*", text), text
        self.outcomes["with generation tags"] += 1
        self.outcomes["equal to the tags but for white space"] += not text.strip()


@pytest.mark.slow
def test_every_template_is_exact_or_refuses_what_it_cannot_render(monkeypatch):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: DATE))
    outcomes, faults = Counter(), []
    for path in sorted(TEMPLATES.glob("*.jinja")):
        tokenizer = real_template(path.stem)
        converter = Converter(tokenizer, date=DATE)
        for kind, messages in KINDS.items():
            case = Case(tokenizer, messages, outcomes)
            is_whole = any(map(case.is_rendered_in_full, case.forms))
            try:
                case.check(converter.samples({"messages": messages, "tools": case.tools}))
                assert is_whole, "the template loses something, and nothing said so"
                outcomes["exact"] += 1
            except DatastreamError as error:
                outcomes["refused"] += 1
                if "is never asked for any" in str(error):
                    case.check_reasoning_is_closed()
                elif is_whole or not re.search("template (drops|refuses)|cannot be masked exactly", str(error)):
                    faults.append((path.stem, kind, str(error)))
            except (AssertionError, ValueError) as error:
                faults.append((path.stem, kind, str(error).splitlines()[0]))
    print(outcomes)
    assert faults == []
    assert min(outcomes["exact"], outcomes["refused"], outcomes["with generation tags"]) > 100
