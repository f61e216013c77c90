"""Message trees, as in OpenAssistant's data: nested by `replies`, or one message to a row."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from datastream.convert.read.fields import Fields, as_list, as_number, as_object, normalised, take
from datastream.convert.read.messages import Message
from datastream.convert.read.records import MAX_DEPTH, Record, SkippedRecord
from datastream.convert.read.shapes.answers import Answer, RecordReader, untrained
from datastream.convert.read.shapes.conversations import read_messages
from datastream.errors import ConvertError

_LINKS = ("message_id", "parent_id", "message_tree_id")
_ID = re.compile(rb"message[_ -]id")
MAX_PATH = MAX_DEPTH // 2  # a reply is an object in a list


def read_tree(record: RecordReader) -> list[Answer] | None:
    """Each path from the root to a last answer is a conversation. A message on several is trained in the first."""
    fields = record.fields
    prompt = fields.get("prompt")
    if isinstance(prompt, dict) and prompt.get("text") is not None and "role" in prompt:
        fields.pop("message_tree_id", None)
        root = normalised(fields.pop("prompt"))
    elif "role" not in fields or "text" not in fields or not record.first("replies", *_LINKS):
        return None
    elif "replies" in fields:
        root = {
            name: fields.pop(name)
            for name in ("role", "text", "replies", "deleted", "review_result", *_LINKS)
            if name in fields
        }
    else:
        raise ConvertError(
            f"the record has role and {record.first(*_LINKS)}, so it is one message of a tree. To be joined into "
            "conversations, a tree's rows must be together in a file, each with a message_id and after its parent."
        )
    paths = list(_paths(root, "prompt", record.unused))
    if not paths:
        raise SkippedRecord("a message tree without an answer")
    return [Answer(path, str(number)) for number, path in enumerate(paths)]


def _paths(node: Fields, name: str, unused: set[str]) -> Iterator[list[Message]]:
    is_deleted = as_number(node.pop("deleted", False), f"{name}.deleted")
    if not as_number(node.pop("review_result", True), f"{name}.review_result") or is_deleted:
        unused.add("replies[] that were deleted or failed their review")
        return
    replies, text = as_list(node.pop("replies", []), f"{name}.replies"), take(node, "text")
    own = read_messages([{k: v for k, v in node.items() if k not in _LINKS} | {"content": text}], "replies", unused)
    below = (
        path for reply in replies for path in _paths(normalised(as_object(reply, "replies[]")), "replies[]", unused)
    )
    count = 0
    for count, path in enumerate(below, 1):
        yield (own if count == 1 else untrained(own)) + path
    if not count and own and own[-1].role == "assistant":
        yield own


def with_trees_joined(records: Iterable[Record]) -> Iterator[Record]:
    """Make one record of the rows of each tree: its first row, with the others nested in `replies`."""
    root, nodes, depths = Record("", b""), dict[str, Fields](), dict[str, int]()

    def finished() -> list[Record]:
        tree = [root.holding(next(iter(nodes.values())))] if nodes else []
        if max(depths.values(), default=0) > MAX_PATH:
            problem = f"the tree has a path of more than {MAX_PATH} messages. Give it as a list of messages instead."
            tree = [tree[0]._replace(problem=problem)]
        nodes.clear()
        depths.clear()
        return tree

    try:
        for record in records:
            row = _tree_row(record) if record.is_row and _ID.search(record.payload.lower()) else None
            parent = row and row.get("parent_id")
            if nodes and not parent:
                yield from finished()
            if row is None or (parent and str(parent) not in nodes) or str(row["message_id"]) in nodes:
                yield record
                continue
            if parent:
                nodes[str(parent)]["replies"].append(row)
            else:
                root = record
            nodes[str(row["message_id"])] = row
            depths[str(row["message_id"])] = depths[str(parent)] + 1 if parent else 1
    except ConvertError:
        yield from finished()
        raise
    yield from finished()


def _tree_row(record: Record) -> Fields | None:
    with suppress(ConvertError):  # a bad record is reported in its turn
        row = normalised(record.fields())
        if row.keys() >= {"message_id", "role", "text"} and not row.get("replies"):
            return row | {"replies": []}
    return None
