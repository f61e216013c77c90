"""What a chat template keeps, drops and trains, found by converting one conversation of each kind."""

from itertools import groupby
from typing import Any, Literal

import msgspec

from datastream.convert.chat.dialect import probe_tools
from datastream.convert.chat.tokenizer import as_tokenizer
from datastream.convert.converter import Converter
from datastream.convert.inspect.painting import target_mask
from datastream.convert.report import ConversionReport
from datastream.errors import ConvertError


def _user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def _assistant(text: str, **more: Any) -> dict[str, Any]:
    return {"role": "assistant", "content": text, **more}


def _calls(*cities: str) -> list[dict[str, Any]]:
    calls = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
        for n, city in enumerate(cities)
    ]
    results = [{"role": "tool", "name": "weather", "tool_call_id": call["id"], "content": "sunny"} for call in calls]
    return [_user("How is the weather?"), {"role": "assistant", "tool_calls": calls}, *results, _assistant("Fine.")]


_ONE, _TWO = _user("What is 1 + 1?"), _user("And 2 + 2?")
_RECORDS: dict[str, dict[str, Any]] = {
    "one turn": {"messages": [_ONE, _assistant("Two.")]},
    "system prompt": {"messages": [{"role": "system", "content": "Be brief."}, _ONE, _assistant("Two.")]},
    "several turns": {"messages": [_ONE, _assistant("Two."), _TWO, _assistant("Four.")]},
    "weights": {"messages": [_ONE, _assistant("Three.", weight=0), _user("Try again."), _assistant("Two.")]},
    "non-Latin text": {"messages": [_user("一加一等于几"), _assistant("等于二。")]},
    "tool call": {"messages": _calls("Oslo"), "tools": probe_tools("weather")},
    "parallel tool calls": {"messages": _calls("Oslo", "Lima"), "tools": probe_tools("weather")},
    "reasoning": {
        "messages": [_ONE, _assistant("Two.", reasoning="Add."), _TWO, _assistant("Four.", reasoning="Double.")]
    },
    "reasoning in <think>": {
        "messages": [_ONE, _assistant("<think>Add.</think>Two."), _TWO, _assistant("<think>Double.</think>Four.")]
    },
}


class TemplateFinding(msgspec.Struct):
    """What becomes of one kind of conversation. `samples` holds each sample as runs of text, trained or not."""

    kind: str
    verdict: Literal["exact", "split", "drops", "refused"]
    cause: str | None
    samples: list[list[tuple[str, bool]]]


class TemplateReport(msgspec.Struct):
    findings: list[TemplateFinding]
    notes: list[str]


def check_template(tokenizer: Any, **options: Any) -> TemplateReport:
    """Report on the template of a transformers tokenizer, or of a name of one. `options` are those of `Converter`."""
    # From what was given, since a vision model's template may be its processor's.
    converter, tokenizer = Converter(tokenizer, **options | {"on_dropped": "keep"}), as_tokenizer(tokenizer)
    findings = [_try(converter, tokenizer, kind, record) for kind, record in _RECORDS.items()]
    unused = converter.unused_options(ConversionReport(conversations=1))
    notes = [f"The template does not read {name.removeprefix('template_variables.')}." for name in unused]
    if converter.origin and (date := converter.origin.template_date):
        notes.append(f"The template asks for today's date, and is given {date}. Pass --date for another.")
    for sample in converter.convert(_RECORDS["one turn"], 0).samples if findings[0].samples else ():
        last = int(sample.tokens[target_mask(sample)][-1])
        if last not in tokenizer.added_tokens_decoder:
            notes.append(
                "A turn ends with ordinary text, not a special token. Is the template meant for this tokenizer?"
            )
        elif last != tokenizer.eos_token_id:
            notes.append(
                f"A turn ends with {tokenizer.decode([last])}, but eos_token is {tokenizer.eos_token}. "
                "Make sure that generation stops at it."
            )
    return TemplateReport(findings, notes)


def _try(converter: Converter, tokenizer: Any, kind: str, record: dict[str, Any]) -> TemplateFinding:
    try:
        samples, _, report, *_ = converter.convert(record, 0)
    except ConvertError as error:
        return TemplateFinding(kind, "refused", str(error), [])
    runs = [
        [
            (tokenizer.decode([token for token, _ in run]), is_target)
            for is_target, run in groupby(zip(s.tokens.tolist(), target_mask(s).tolist(), strict=True), lambda p: p[1])
        ]
        for s in samples
    ]
    if report.dropped_content:
        return TemplateFinding(kind, "drops", ", ".join(report.dropped_content), runs)
    if report.split:
        return TemplateFinding(
            kind, "split", f"earlier turns are rewritten, so it becomes {len(samples)} samples", runs
        )
    return TemplateFinding(kind, "exact", None, runs)
