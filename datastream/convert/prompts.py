"""Reading the prompts of a raw file, such as a benchmark's, with no tokenizer."""

import os
from collections.abc import Iterator
from contextlib import suppress

from datastream.convert.read.fields import Fields, as_json, normalised
from datastream.convert.read.forms import rewrite_record
from datastream.convert.read.inputs import find_files
from datastream.convert.read.messages import IMAGE, Message, joined, said
from datastream.convert.read.records import SkippedRecord
from datastream.convert.read.shapes import take_content
from datastream.convert.read.shapes.answers import RecordReader
from datastream.convert.read.sources import InputFiles, with_rows_joined
from datastream.errors import ConvertError


def read_prompts(path: str | os.PathLike[str]) -> Iterator[list[tuple[str, str]]]:
    """Yield the role and the text of each record's messages, apart from its answers. A record need have no answer.

    Each line of a `.txt` file is a prompt, and so is a JSON string or a record's plain `text`.
    Every split of a folder is read.
    """
    name = os.path.expanduser(path)  # noqa: PTH111
    split = "all" if os.path.isdir(name) else None  # noqa: PTH112
    for record in with_rows_joined(InputFiles(find_files([name], None, split).files)):
        try:
            if record.kind == "arrow":
                raise ConvertError("it holds tokens, and no text. Convert it to a dataset, and give that.")
            if record.is_json and record.payload.lstrip().startswith(b'"'):
                yield [("user", as_json(record.text(), "the prompt"))]
                continue
            fields = normalised(record.fields())
            if record.line is None:
                yield from ([("user", line)] for line in fields["text"].splitlines() if line.strip())
            elif messages := _prompt(fields):
                yield [(message.role, joined(message.parts).replace(IMAGE, "\n")) for message in messages]
        except SkippedRecord:
            continue
        except ConvertError as error:
            raise ConvertError(f"{record.where}: {error}") from None


def _prompt(fields: Fields) -> list[Message]:
    with suppress(ConvertError):  # it has no answer, or none that could be trained
        content = take_content(dict(fields), set(), kept=list(fields))
        if isinstance(content, str):
            if not RecordReader(fields, set()).prompt_field():
                return [said("user", content)]
        else:
            asked = (m for answer in content.answers for m in answer.messages if m.role != "assistant")
            return list({(message.role, joined(message.parts)): message for message in asked}.values())
    fields.pop("target", None)  # which may list several answers
    rewrite_record(fields, set())
    if "turns" in fields and isinstance(fields["turns"], list):  # MT-Bench's
        return [said("user", turn) for turn in fields["turns"] if isinstance(turn, str)]
    messages = RecordReader(fields, set()).take_prompt()
    if not messages and isinstance(fields.get("text"), str):
        return [said("user", fields["text"])]
    if not messages:
        raise ConvertError(
            f"the record has the fields {sorted(fields)!r:.200}, but no prompt. "
            "It needs messages, prompt, question, problem, instruction, input or text."
        )
    return [message for message in messages if message.role != "assistant"]
