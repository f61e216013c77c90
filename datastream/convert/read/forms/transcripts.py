"""Conversations as one text, with "Human:" and "Assistant:" after blank lines, as in Anthropic's HH-RLHF data."""

import re

from datastream.convert.read.fields import Fields

_SPEAKER = re.compile(r"((?:\A\s*|\r?\n\r?\n)(?:Human|Assistant):)( ?)")
_MARKERS = "transcript_markers"
_WHOLE = ("chosen", "rejected", "transcript", "messages", "conversations", "conversation")
_PROMPTS = ("prompt", "question", "query", "problem", "instruction", "input")
_ANSWERS = ("completion", "response", "chosen", "rejected")


def rewrite_record(fields: Fields, unused: set[str]) -> None:
    """`text` stays a plain document, and a prompt is a transcript only if it ends where the assistant would speak."""
    asked = next((fields[name] for name in _PROMPTS if name in fields), "")
    for name in _WHOLE:
        turns = _turns(fields.get(name))
        if turns and turns[0]["role"] == "user":
            if name in _ANSWERS and str(asked).strip() not in fields[name]:  # the prompt has asked for a dialogue
                continue
            del fields[name]
            fields["messages" if name == "transcript" and "messages" not in fields else name] = turns
    turns = _turns(fields.get("prompt"))
    if turns and (turns[-1]["role"], turns[-1]["content"]) == ("assistant", ""):
        turns[-2][_MARKERS][1] += turns[-1][_MARKERS][0]
        fields["prompt"] = turns[:-1]
        for name in _ANSWERS:
            if isinstance(fields.get(name), str) and fields[name].startswith(" "):
                fields[name] = [{"role": "assistant", "content": fields[name][1:], _MARKERS: [" ", ""]}]


def _turns(text: object) -> list[Fields]:
    """Return the messages, each with the text around it. What prompts an answer goes with the message before it."""
    # "Human: q\n\nAssistant: a"  ->  ["Human: ", "q", "\n\nAssistant:"], [" ", "a", ""]
    if not isinstance(text, str) or "\nAssistant:" not in text:
        return []
    system, *pieces = _SPEAKER.split(text)
    labels, spaces, texts = pieces[::3], pieces[1::3], pieces[2::3]
    if len(labels) < 2 or not labels[0].endswith("Human:"):
        return []
    turns: list[Fields] = [{"role": "system", "content": system}] if system else []
    for label, space, content in zip(labels, spaces, texts, strict=True):
        if label.endswith("Human:"):
            turns.append({"role": "user", "content": content, _MARKERS: [label + space, ""]})
        else:
            turns[-1][_MARKERS][1] = label
            turns.append({"role": "assistant", "content": content, _MARKERS: [space, ""]})
    return turns if any(turn["role"] == "assistant" for turn in turns) else []
