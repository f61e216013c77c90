"""The text of the records that samples were converted from."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from datastream.errors import ConfigError, FormatError
from datastream.sample.samples import SampleSequence
from datastream.sample.source_records import SourceRecord

SYSTEM_ROLES = ("system", "developer")
_TOKENS_AT_ONCE = 1 << 20


class _ToolCall(msgspec.Struct, gc=False):
    name: str
    arguments: Any


class RecordMessage(msgspec.Struct, gc=False):
    role: str
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    weight: float | None = None
    parts: list[tuple[int, float]] | None = None
    reasoning_parts: list[tuple[int, float]] | None = None

    @property
    def is_trained(self) -> bool:
        if self.weight is None and self.parts is None and self.reasoning_parts is None:
            return self.role == "assistant"
        own = float(self.role == "assistant") if self.weight is None else self.weight
        return own != 0 or any(weight for _, weight in (self.parts or []) + (self.reasoning_parts or []))

    @property
    def is_system(self) -> bool:
        return self.role in SYSTEM_ROLES

    @property
    def text(self) -> str:
        """The reasoning, the content, and each tool call as JSON."""
        if not self.reasoning_content and not self.tool_calls:
            return self.content or ""
        calls = [msgspec.json.encode(call).decode() for call in self.tool_calls or ()]
        return "\n".join(filter(None, [self.reasoning_content, self.content, *calls]))


class _Content(msgspec.Struct, gc=False):
    messages: list[RecordMessage] = []
    text: str | None = None


_decode = msgspec.json.Decoder(_Content).decode


def messages_of(record: SourceRecord | None) -> list[RecordMessage] | None:
    """Return a record's messages, or None if its text is not kept. A document is one trained message."""
    if record is None or record.content is None:
        return None
    try:
        content = _decode(record.content)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(f"the record of {record.place} is no conversation or document: {error}.") from None
    return content.messages if content.text is None else [RecordMessage("document", content.text, weight=1)]


def blocks_of(samples: SampleSequence) -> Iterator[range]:
    """Cut the samples into runs whose text fits in memory."""
    ends = samples.sample_index.length.cumsum(dtype=np.int64)
    starts = np.flatnonzero(np.diff(ends // _TOKENS_AT_ONCE, prepend=-1)).tolist()
    return (range(start, stop) for start, stop in pairwise([*starts, len(samples)]))


def no_records(what: str, sample: int) -> ConfigError:
    return ConfigError(
        f"{what} needs the text, but sample {sample} has no record. It was made from tokens, with --no-records or by "
        "an older release. Convert the raw files again."
    )
