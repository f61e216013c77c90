"""ms-swift's roles for tools and its turns that hold a question and its answer, and other names for a pair's sides."""

from datastream.convert.read.fields import Fields, take
from datastream.convert.read.forms.sharegpt import calling

_RESULTS = ("tool_response", "function_response", "observations")


def rewrite_record(fields: Fields, unused: set[str]) -> None:
    """LLaMA-Factory names both sides of a pair. In ms-swift, the chosen side is `messages`."""
    if "chosen" in fields or "rejected" in fields:
        return
    if "chosen_messages" in fields:
        fields["chosen"] = fields.pop("chosen_messages")
    elif "rejected_messages" in fields and "messages" in fields:
        fields["chosen"] = fields.pop("messages")
    if "chosen" in fields and "rejected_messages" in fields:
        fields["rejected"] = fields.pop("rejected_messages")


def messages(fields: Fields, name: str, unused: set[str]) -> list[Fields] | None:
    if "role" not in fields and "content" not in fields and ("human" in fields or "user" in fields):
        asked = {"role": "user", "content": take(fields, "human", "user")}
        answer = {"role": "assistant", "content": take(fields, "assistant", "gpt", "bot")}
        return [asked | fields] if answer["content"] is None else [asked, fields | answer]
    role = str(fields.get("role")).strip().lower().replace("-", "_")
    if role in ("tool_call", "function_call"):
        return [calling(fields, name)]
    return [fields | {"role": "tool"}] if role in _RESULTS else None
