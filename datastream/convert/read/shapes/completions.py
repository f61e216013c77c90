"""A conversation, or a prompt with its answers: one, a group, those of a log, or a preference pair."""

from datastream.convert.read.fields import as_list, as_number, as_object, normalised, note_unused, take
from datastream.convert.read.messages import Message, ending_of
from datastream.convert.read.shapes.answers import (
    COMPLETIONS,
    CONVERSATIONS,
    Answer,
    RecordReader,
    continued,
    only_last_turn,
    overlap,
    untrained,
    wording,
)
from datastream.convert.read.shapes.conversations import merged, read_messages
from datastream.errors import ConvertError


def read_logged(record: RecordReader) -> list[Answer] | None:
    """Read a request with the `choices` of its response. Only those are trained: earlier turns have their own logs."""
    choices = record.fields.get("choices")
    if not (isinstance(choices, list) and choices and all(isinstance(c, dict) and "message" in c for c in choices)):
        return None
    prompt = untrained(record.take_prompt())
    if not prompt:
        raise ConvertError("the record is a response without its request. Add the request's messages.")
    answers = []
    for place, value in enumerate(record.fields.pop("choices")):
        choice = normalised(as_object(value, name := f"choices[{place}]"))
        reply = record.turns(take(choice, "message"), f"{name}.message", "assistant")
        if not reply:
            raise ConvertError("the response holds no message.")
        messages = prompt + reply
        if prompt[-1].role == reply[0].role == "assistant" and not prompt[-1].calls:  # the request began the answer
            messages = [*prompt[:-1], merged(prompt[-1], reply[0], name), *reply[1:]]
        choice.pop("index", None)
        if ending := ending_of(take(choice, "finish_reason")):
            messages[-1] = messages[-1]._replace(ending=ending)
        note_unused(choice, name, record.unused)
        answers.append(Answer(messages, str(place)))
    return answers


def read_group(record: RecordReader) -> list[Answer] | None:
    name = record.first("completions", "responses")
    if not name or not record.prompt_field():
        return None
    prompt, completions = untrained(record.take_prompt()), as_list(record.fields.pop(name), name)
    if not prompt:
        raise ConvertError(f"the record has {name}, but its prompt is empty.")
    rewards = as_list(take(record.fields, "rewards") or [None] * len(completions), "rewards")
    if len(rewards) != len(completions) or not completions:
        raise ConvertError(f"the record has {len(completions)} {name} and {len(rewards)} rewards. Give one each.")
    return [
        Answer(continued(prompt, record.turns(completion, f"{name}[{place}]", "assistant")), str(place), reward)
        for place, (completion, reward) in enumerate(zip(completions, rewards, strict=True))
    ]


def take_conversation(record: RecordReader) -> list[Message] | None:
    fields = record.fields
    if name := record.first(*CONVERSATIONS):
        messages = read_messages(fields.pop(name), name, record.unused)
        if messages and messages[-1].role != "assistant" and (name := record.first("completion", "response")):
            messages = continued(untrained(messages), record.take_turns(name, "assistant"))
    elif (name := record.first(*COMPLETIONS)) and (prompt := record.take_prompt()):
        messages = continued(prompt, record.take_turns(name, "assistant"))
    else:
        return None
    return messages


def read_single(record: RecordReader) -> list[Answer] | None:
    messages = take_conversation(record)
    if messages is None:
        return None
    if name := record.first("label", "kto_tag"):
        label = as_number(record.fields.pop(name), name)
        if label not in (0, 1):
            raise ConvertError(f"{name} is {label:g}, but it must say whether the answer is good: true or false.")
        return [Answer(only_last_turn(messages), reward=label, is_preferred=bool(label))]
    return [Answer(messages)]


def read_pair(record: RecordReader) -> list[Answer] | None:
    fields = record.fields
    if "preferred_output" in fields:  # OpenAI's form
        given = normalised(as_object(fields.pop("input", {}), "input"))
        given |= normalised(
            {"chosen": fields.pop("preferred_output"), "rejected": fields.pop("non_preferred_output", None)}
        )
        record.unused.update(given.keys() & fields)
        fields |= given
    if "chosen" not in fields:
        return None
    source = record.prompt_field() or "prompt"
    prompt = untrained(record.take_prompt())
    sides = {name: record.take_turns(name, "assistant") for name in ("chosen", "rejected") if name in fields}
    prompt = _without_answer(prompt, list(sides.values()))
    shared = _shared_start(list(sides.values()))
    answers = []
    for name, messages in sides.items():
        if _is_whole(messages, prompt):
            messages = _lacking(prompt, messages, source, record) + untrained(messages[:shared]) + messages[shared:]
        elif not prompt:
            raise ConvertError(f"the record has {name} but no prompt. Name it, as in --column prompt=NAME.")
        elif source in CONVERSATIONS and prompt[-1].role == "assistant":
            raise ConvertError(
                f"{source} ends with an answer that is neither chosen nor rejected, so it cannot be their prompt. "
                "Remove that answer, or name the prompt, as in --column messages=prompt."
            )
        else:
            messages = prompt + messages
        answers.append(Answer(messages, name, float(name == "chosen"), name == "chosen"))
    return answers


def read_rejected_response(record: RecordReader) -> list[Answer] | None:
    """In ms-swift's pairs, the chosen answer is all that follows the last question, with any calls and results."""
    if "rejected_response" not in record.fields or (messages := take_conversation(record)) is None:
        return None
    start = max((n + 1 for n, message in enumerate(messages) if message.role not in ("assistant", "tool")), default=0)
    if start == len(messages):
        raise ConvertError("the record has rejected_response, but its conversation does not end with the chosen one.")
    prompt = untrained(messages[:start])
    return [
        Answer(prompt + messages[start:], "chosen", 1.0, True),
        Answer(prompt + record.take_turns("rejected_response", "assistant"), "rejected", 0.0, False),
    ]


def _without_answer(prompt: list[Message], sides: list[list[Message]]) -> list[Message]:
    """Data that also serves for fine-tuning has `messages` that end with one of the answers."""
    if prompt and prompt[-1].role == "assistant":
        for side in filter(None, sides):
            if wording(prompt[-len(side) :]) == wording(side):
                return prompt[: -len(side)]
    return prompt


def _shared_start(sides: list[list[Message]]) -> int:
    count = 0
    while all(count < len(side) - 1 and side[count] == sides[0][count] for side in sides):
        count += 1
    return count


def _is_whole(messages: list[Message], prompt: list[Message]) -> bool:
    """Tell a side that holds its own question from one that only answers the prompt."""
    if not messages or messages[0].role != "assistant":
        return bool(messages)
    if not prompt:
        return any(message.role == "user" for message in messages)
    return overlap(prompt, messages) > 0 or (
        prompt[-1].role == "user" and wording(prompt[-1:]) == wording(messages[1:2])
    )


def _lacking(prompt: list[Message], messages: list[Message], source: str, record: RecordReader) -> list[Message]:
    """Return the messages of the prompt that go before a whole side."""
    if count := overlap(prompt, messages):
        return prompt[:-count]
    asked, given = wording(prompt), wording(messages)
    if all(message in given for message in asked):
        return []
    if prompt[-1].role != "user" and given[0] not in asked and messages[0].role != "system":
        return prompt
    if prompt[0].role == "system" != messages[0].role and all(message in given for message in asked[1:]):
        return prompt[:1]
    record.unused.add(source)
    return []
