"""The records that a dataset keeps: writing a conversation as JSON, and reading it back for another tokenizer."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_128_digest

from datastream.convert.read.fields import Fields
from datastream.convert.read.messages import IMAGE, Call, Message, Part, joined
from datastream.convert.read.records import Provenance, Record, StoredAnswer, StoredRecord
from datastream.convert.read.rows import record_values
from datastream.errors import ConvertError
from datastream.sample.channel import LOSS_MASK, LOSS_WEIGHTS
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples, SampleSequence
from datastream.sample.scopes import batches_apart
from datastream.sample.source_records import SourceRecord, record_hash

NO_RECORDS = "so it cannot be converted again. Start from the raw files."
_MADE_ID = re.compile(r"record-\d+(/[^#]*)?(#\d+)*")
_ROWS_AT_ONCE = 1024

_Lengths = list[tuple[Annotated[int, msgspec.Meta(ge=0)], float]]


class Conversation(NamedTuple):
    """One conversation of a record, or its `document`, as it is before any template or tokenizer has seen it."""

    messages: list[Message]
    fields: Fields
    """The arguments of `Sample` that all its samples have."""
    tools: list[Fields] | None = None
    variables: Fields = {}  # noqa: RUF012
    default_variables: Fields = {}  # noqa: RUF012
    """Those that an earlier conversion was given for all records."""
    name: str = ""
    """Tells it from the record's other conversations."""
    document: Part | None = None
    factor: float = 1.0
    """What selections have multiplied its loss weights by."""


class _StoredCall(msgspec.Struct, omit_defaults=True):
    name: str
    arguments: dict[str, Any] | str
    id: str | None = None


class _StoredMessage(msgspec.Struct, omit_defaults=True, gc=False):
    role: Annotated[str, msgspec.Meta(pattern="^(system|developer|user|assistant|tool)$")]
    content: str
    reasoning_content: str = ""
    weight: float | None = None
    parts: _Lengths | None = None
    reasoning_parts: _Lengths | None = None
    tool_calls: list[_StoredCall] = []
    name: str | None = None
    tool_call_id: str | None = None
    images: int = 0
    transcript_markers: tuple[str, str] | None = None


class _StoredContent(msgspec.Struct, omit_defaults=True, gc=False):
    """docs/format.md describes each key."""

    messages: list[_StoredMessage] = []
    text: str | None = None
    weight: float = 1.0
    tools: list[Fields] | None = None
    chat_template_kwargs: Fields = {}
    template_variables: Fields = {}
    name: str = ""
    conversations: int = 1
    pieces: int = 1
    was_cut: bool = False
    own_ids: bool = False


_decode_content = msgspec.json.Decoder(_StoredContent).decode


def record_id_of(conversations: Sequence[Conversation]) -> int:
    """Hash only what is said, so that copies have one id whatever their weights, rewards and ids. Images are bytes."""
    said = [
        (
            one.document and one.document.text,
            one.tools,
            [
                (m.role, joined(m.parts), joined(m.reasoning), [call[:2] for call in m.calls], *_digests(m.images))
                for m in one.messages
            ],
        )
        for one in conversations
    ]
    return record_hash(msgspec.json.encode(said))


def _digests(images: Iterable[bytes]) -> Iterator[bytes]:
    return map(xxh3_128_digest, images)


def stored_content(conversation: Conversation, samples: Sequence[Sample], conversations: int) -> bytes:
    """Return the JSON of one of a record's `conversations`, which became `samples`."""
    given = conversation.fields
    content = _StoredContent(
        messages=list(map(_stored_message, conversation.messages)),
        tools=conversation.tools,
        chat_template_kwargs=conversation.variables,
        template_variables=conversation.default_variables,
        name=conversation.name if conversations > 1 else "",
        conversations=conversations,
        pieces=len(samples),
        was_cut=any(sample.status != given.get("status", "completed") for sample in samples),
        own_ids=bool(given) and any(_MADE_ID.fullmatch(given.get(name, "")) for name in ("group_id", "rollout_id")),
    )
    if conversation.document:
        content.text, content.weight = conversation.document
    return msgspec.json.encode(content)


def _stored_message(message: Message) -> _StoredMessage:
    stored = _StoredMessage(message.role, joined(message.parts))
    if message.weight != (message.role == "assistant"):
        stored.weight = message.weight
    if len(message.parts) != 1 or message.parts[0].weight != message.weight:
        stored.parts = [(len(text), weight) for text, weight in message.parts]
    if message.reasoning:
        stored.reasoning_content = joined(message.reasoning)
        if not stored.reasoning_content or message.reasoning != (Part(stored.reasoning_content, message.weight),):
            stored.reasoning_parts = [(len(text), weight) for text, weight in message.reasoning]
    if message.calls:
        stored.tool_calls = [_StoredCall(*call) for call in message.calls]
    stored.name, stored.tool_call_id = message.name, message.call_id
    stored.images, stored.transcript_markers = len(message.images), message.markers
    return stored


def _message(stored: _StoredMessage, images: Sequence[bytes]) -> Message:
    weight = float(stored.role == "assistant") if stored.weight is None else stored.weight
    has_reasoning = stored.reasoning_content or stored.reasoning_parts
    return Message(
        stored.role,
        weight,
        _cut(stored.content, stored.parts, weight),
        _cut(stored.reasoning_content, stored.reasoning_parts, weight) if has_reasoning else (),
        tuple(Call(call.name, call.arguments, call.id) for call in stored.tool_calls),
        stored.name,
        stored.tool_call_id,
        tuple(images),
        markers=stored.transcript_markers,
    )


def _cut(text: str, lengths: _Lengths | None, weight: float) -> tuple[Part, ...]:
    if lengths is None:
        return (Part(text, weight),)
    stops = accumulate(length for length, _ in lengths)
    return tuple(Part(text[stop - length : stop], own) for stop, (length, own) in zip(stops, lengths, strict=True))


def lost_channels(samples: SampleSequence) -> list[str]:
    """Return the channels that belong to the tokens, and cannot be made again from the records."""
    stored = [channel for channel in samples.channels if channel.name in samples.schema.names]
    return [channel.name for channel in stored if channel not in (LOSS_MASK, LOSS_WEIGHTS)]


def stored_records(samples: SampleSequence, name: str, scope: str) -> Iterator[Record]:
    """Yield one `Record` for each that the samples were made from."""
    provenance = Provenance(scope)
    for (record_id, file, line), run in groupby(_pieces(samples), lambda pieces: pieces[0].key):
        for same in _by_record(run):
            where = f"{name}, sample {same[0][0].number}"
            if same[0][0].record and same[0][0].record.place:
                where += f" ({same[0][0].record.place})"
            try:
                stored = StoredRecord(record_id, list(map(_answer, same)))
            except ConvertError as error:
                yield Record(where, b"", problem=str(error))
            else:
                payload = msgspec.msgpack.encode(stored)
                yield Record(where, payload, "stored", provenance=provenance, file=file, line=line)


class _StoredPiece(NamedTuple):
    number: int
    sample: Sample
    record: SourceRecord | None

    @property
    def key(self) -> tuple[int | None, str | None, int | None]:
        return (self.record.record_id, self.record.file, self.record.line) if self.record else (None, None, None)


def _pieces(samples: SampleSequence) -> Iterator[list[_StoredPiece]]:
    """Yield the consecutive samples of each conversation, with ids that hold in a single scope."""
    run, first = list[_StoredPiece](), 0
    for batch in batches_apart(samples, verify=True):
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            some = Samples.from_checked([batch[start : start + _ROWS_AT_ONCE]], samples.channels)
            numbers = np.arange(first, first + len(some))
            for piece in map(_StoredPiece, numbers.tolist(), some, samples.records(numbers)):
                if run and not (piece.record and piece.record.piece == len(run) and piece.key == run[0].key):
                    yield run
                    run = []
                run.append(piece)
            first += len(some)
    if run:
        yield run


def _by_record(conversations: Iterable[list[_StoredPiece]]) -> Iterator[list[list[_StoredPiece]]]:
    """Of conversations from one line, those that share a group are one record. Others are copies of it."""
    for group, same in groupby(conversations, lambda pieces: pieces[0].sample.group_id):
        if group is None:
            yield from ([pieces] for pieces in same)
        else:
            yield list(same)


def _answer(pieces: list[_StoredPiece]) -> StoredAnswer:
    _, sample, record = pieces[0]
    if record is None or record.content is None:
        raise ConvertError(f"the sample has no record, {NO_RECORDS}")
    if any(piece.record and piece.record.weight != record.weight for piece in pieces):
        raise ConvertError("select gave the samples of one record different weights, which other tokens cannot have.")
    images = max((piece.sample.images for piece in pieces), key=len)
    count = 0 if record.piece else len(pieces)
    return StoredAnswer(record.content, msgspec.json.encode(record_values(sample)), images, record.weight, count)


def conversations_of(record: StoredRecord, *, keep_ids: bool = False) -> list[Conversation]:
    """Return a stored record's conversations. Ids that conversion made are left out, so that it makes them anew."""
    conversations = []
    for answer in record.answers:
        try:
            content = _decode_content(answer.content)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ConvertError(f"the stored record is not as datastream writes it: {error}.") from None
        if answer.pieces != content.pieces:
            raise ConvertError(f"the samples of the record are not all there, or not in their order, {NO_RECORDS}")
        counts = [message.images for message in content.messages]
        if sum(counts) != len(answer.images):
            raise ConvertError(f"the record has an image that was cut off from its samples, {NO_RECORDS}")
        fields = answer.sample_fields()
        if content.was_cut and fields.get("status") == "truncated":
            del fields["status"]
        for name in () if keep_ids else ("group_id", "rollout_id"):
            if _MADE_ID.fullmatch(fields.get(name, "")):
                if content.own_ids or content.conversations != len(record.answers):
                    fields[name] = f"kept-{fields[name]}"  # or it could meet one that is made anew
                else:
                    del fields[name]
        images = (answer.images[stop - count : stop] for stop, count in zip(accumulate(counts), counts, strict=True))
        conversations.append(
            Conversation(
                list(map(_message, content.messages, images)),
                fields,
                content.tools,
                content.chat_template_kwargs,
                content.template_variables,
                content.name,
                None if content.text is None else Part(content.text, content.weight),
                answer.factor,
            )
        )
    return conversations


def as_plain_record(conversation: Conversation) -> Fields:
    """Return a conversation in OpenAI's form, from which `convert` makes the same samples."""
    if conversation.document:
        text, weight = conversation.document
        record: Fields = {"text": text} if weight == 1 else {"text": text, "weight": weight}
    else:
        record = {"messages": list(map(_plain_message, conversation.messages))}
    if conversation.tools:
        record["tools"] = conversation.tools
    if variables := conversation.default_variables | conversation.variables:
        record["chat_template_kwargs"] = variables
    if conversation.factor != 1:
        record["sample_weight"] = conversation.factor
    return record | conversation.fields


def _plain_message(message: Message) -> Fields:
    plain: Fields = {"role": message.role}
    if message.parts or not message.calls:
        plain["content"] = _plain_parts(message.parts, message.weight, message.images)
    if message.reasoning:
        plain["reasoning_content"] = _plain_parts(message.reasoning, message.weight, ())
    if message.calls:
        plain["tool_calls"] = [call.as_written(call.arguments) for call in message.calls]
    if message.weight != (message.role == "assistant"):
        plain["weight"] = message.weight
    optional = {"name": message.name, "tool_call_id": message.call_id, "transcript_markers": message.markers}
    return plain | {name: value for name, value in optional.items() if value is not None}


def _plain_parts(parts: tuple[Part, ...], weight: float, images: Sequence[bytes]) -> str | list[Fields]:
    if not images and len(parts) == 1 and parts[0].weight == weight:
        return parts[0].text
    plain, remaining = [], iter(images)
    for part in parts:
        own = {} if part.weight == weight else {"weight": part.weight}
        for text in filter(None, re.split(f"({IMAGE})", part.text)) if images else [part.text]:
            is_image = bool(images) and text == IMAGE
            said: Fields = {"type": "image", "base64": next(remaining)} if is_image else {"type": "text", "text": text}
            plain.append(said | own)
    return plain
