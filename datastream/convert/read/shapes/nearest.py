"""Telling the user which known shape a record of no known shape is closest to."""

from collections.abc import Callable, Mapping
from difflib import SequenceMatcher

from datastream.convert.read.fields import Fields
from datastream.convert.read.shapes.answers import COMPLETIONS, CONVERSATIONS, PROMPTS
from datastream.convert.read.shapes.conversations import holds_messages, is_message

# The fields that each shape needs, and the other names that each of those is known by.
_SHAPES: dict[str, dict[str, tuple[str, ...]]] = {
    "a prompt and its completion": {"prompt": (*PROMPTS, "input", "user"), "completion": (*COMPLETIONS, "assistant")},
    "Alpaca": {"instruction": (), "output": ()},
    "a conversation": {"messages": (*CONVERSATIONS, "contents", "dialogue")},
    "a preference pair": {"prompt": PROMPTS, "chosen": (), "rejected": ()},
    "plain text": {"text": ("content", "document")},
    "tokens": {"input_ids": ("tokens", "token_ids")},
}
_READ = {*PROMPTS, *COMPLETIONS, "input"}
_ALIKE = 0.7
_MOST_FIELDS = 64


def advice(fields: Fields, fits: Callable[[Mapping[str, str]], bool]) -> str:
    """Return the nearest shape, and the --column flags that make the record fit it. `fits` tries some on the record."""
    if is_message(fields):
        return "It is one message. Put each conversation's messages in a list, one to a line or one to a file."
    fields = {name: fields[name] for name in list(fields)[:_MOST_FIELDS] if len(name) <= 80}
    matches = {shape: _match(needed, fields) for shape, needed in _SHAPES.items()}
    shape = max(matches, key=lambda shape: sum(score or -0.3 for score, _ in matches[shape].values()))
    found = {field: name for field, (score, name) in matches[shape].items() if score}
    for field in found.keys() & {"completion", "output", "messages"}:
        free = sorted(fields.keys() - {name for other, name in found.items() if other != field})
        rivals = [name for name in free if _score(name, fields[name], field, _SHAPES[shape][field])]
        if len(rivals) > 1:
            return (
                f"Each of {' and '.join(rivals)} could hold the answer. Name one, as in --column {field}=NAME, or name "
                "a pair with --column chosen=NAME --column rejected=NAME."
            )
    renames = {field: name for field, name in found.items() if name != field and name not in _READ}
    is_whole = len(found) == len(_SHAPES[shape])
    if not found or (is_whole and "input_ids" not in found and not fits(renames)):
        return (
            "It needs messages, prompt and completion, instruction and output, text or input_ids. "
            "Name your own columns, as in --column prompt=NAME."
        )
    flags = [
        f"--column {field}={found.get(field, 'NAME')}"
        for field in _SHAPES[shape]
        if field in renames or field not in found
    ]
    return f"The nearest is {shape}, which needs {' and '.join(_SHAPES[shape])}. Try {' '.join(flags)}."


def _match(needed: dict[str, tuple[str, ...]], fields: Fields) -> dict[str, tuple[float, str]]:
    """Give each needed field the record's field that is most like it, and a score from 0 to 2."""
    matches: dict[str, tuple[float, str]] = {}
    for field, others in needed.items():
        free = fields.keys() - {name for score, name in matches.values() if score}
        matches[field] = max(((_score(name, fields[name], field, others), name) for name in free), default=(0, ""))
    return matches


def _score(name: str, value: object, field: str, others: tuple[str, ...]) -> float:
    if field == "messages" and holds_messages(value):
        return 1.5
    if field == "input_ids" and isinstance(value, list) and value and all(type(item) is int for item in value):
        return 0.8
    if (field == "text" and not isinstance(value, str)) or (
        field in ("messages", "input_ids") and not isinstance(value, list)
    ):
        return 0
    likeness = max(SequenceMatcher(None, name, known).ratio() for known in (field, *others))
    return likeness + 0.01 * (name == field) if likeness >= _ALIKE else 0
