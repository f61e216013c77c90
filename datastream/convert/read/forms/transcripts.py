"""Conversations as one text, with "Human:" and "Assistant:" after blank lines, as in Anthropic's HH-RLHF data."""

import re

from datastream.convert.read.fields import Fields

_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant): ?")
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
    if turns and turns.pop() == {"role": "assistant", "content": ""}:
        fields["prompt"] = turns
        for name in _ANSWERS:
            if isinstance(fields.get(name), str):
                fields[name] = fields[name].removeprefix(" ")


def _turns(text: object) -> list[Fields]:
    if not isinstance(text, str) or "\nAssistant:" not in text:
        return []
    system, *pieces = _SPEAKER.split(text)
    if pieces[:1] != ["Human"] or "Assistant" not in pieces[::2]:
        return []
    roles = ["system", *("user" if speaker == "Human" else "assistant" for speaker in pieces[::2])]
    turns = [{"role": role, "content": said} for role, said in zip(roles, [system, *pieces[1::2]], strict=True)]
    return turns if system else turns[1:]
