"""Rewriting other systems' records, messages and tool definitions in the OpenAI chat form, which `shapes` reads.

Each system has a module here, with a function in each list below that it needs. These work on JSON values, whose field
names are in lower case. They pass on the fields that they do not know, so that those are used or reported later.
"""

from collections.abc import Callable
from typing import Any

from datastream.convert.read.fields import Fields, as_list, as_object
from datastream.convert.read.forms import (
    anthropic,
    bedrock,
    chatgpt,
    claude_code,
    gemini,
    inspect_ai,
    logs,
    responses,
    sharegpt,
    swift,
    transcripts,
    xlam,
)

_RECORDS: tuple[Callable[[Fields, set[str]], None], ...] = (
    chatgpt.rewrite_record,
    claude_code.rewrite_record,
    inspect_ai.rewrite_record,
    logs.group_nemo_gym,
    logs.unwrap,
    anthropic.rewrite_record,
    bedrock.rewrite_record,
    bedrock.rewrite_pair,
    gemini.rewrite_record,
    responses.rewrite_record,
    swift.rewrite_record,
    xlam.rewrite_record,
    transcripts.rewrite_record,
)
# A function in these two returns None for what is not its system's, and otherwise what that stands for.
_MESSAGES: tuple[Callable[[Fields, str, set[str]], list[Fields] | None], ...] = (
    sharegpt.messages,
    swift.messages,
    gemini.messages,
    bedrock.messages,
    anthropic.messages,
    responses.messages,
)
_FUNCTIONS: tuple[Callable[[Fields, str, set[str]], list[Fields] | None], ...] = (
    anthropic.functions,
    bedrock.functions,
    gemini.functions,
    responses.functions,
)


def rewrite_record(fields: Fields, unused: set[str]) -> None:
    for rewrite in _RECORDS:
        rewrite(fields, unused)


def rewritten_message(fields: Fields, name: str, unused: set[str]) -> list[Fields] | None:
    """Return the messages that one stands for, or None if it has the OpenAI form already."""
    return next((found for read in _MESSAGES if (found := read(fields, name, unused)) is not None), None)


def read_tools(value: Any, unused: set[str]) -> list[Fields] | None:
    """Return tool definitions in the OpenAI form, which templates expect."""
    tools = []
    for place, item in enumerate(as_list(value or [], "tools")):
        if "function" in (tool := as_object(item, name := f"tools[{place}]")):
            tools.append(tool)
            continue
        for function in next((found for read in _FUNCTIONS if (found := read(tool, name, unused)) is not None), [tool]):
            if "name" in function and ("type" not in function or "parameters" in function):
                tools.append({"type": "function", "function": function})
            else:  # one that the provider defines, such as a web search
                unused.update(f"tools[].{key}" for key in ([function["type"]] if "type" in function else function))
    return tools or None
