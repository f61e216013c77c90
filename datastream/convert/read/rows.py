"""Records that hold tokens already: rows of a tokenized dataset, and samples as `datastream export` writes them."""

import dataclasses
import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

import msgspec

from datastream.convert.read.fields import as_json, as_list, as_object, field_name, take_weight, without_nulls
from datastream.convert.read.records import Provenance
from datastream.errors import ConvertError, FormatError
from datastream.sample.channel import BUILT_IN, Channel, merge_channels
from datastream.sample.chunk import Chunk
from datastream.sample.images.settings import ImageSettings
from datastream.sample.records import AdapterRef
from datastream.sample.sample import Sample, set_channels
from datastream.sample.schema import ChannelSpec, declared_channels
from datastream.sample.versions import EXPORTED_ROW, rows_version
from datastream.store.importing.hf import HARMLESS_LISTS, PROVENANCE
from datastream.store.importing.importer import BadRow, holds_images, import_rows
from datastream.store.importing.tokenized import TOKEN_COLUMNS

_RECORDS = ("reward", "group_id", "rollout_id", "status", "weight_versions", "adapter", "metadata")


def record_values(sample: Sample) -> dict[str, Any]:
    """Return the reward, the ids and the other values of the whole sample, without those that are None."""
    values = {name: getattr(sample, name) for name in _RECORDS}
    return {name: value for name, value in values.items() if value is not None}


def is_sample(fields: dict[str, Any]) -> bool:
    return "tokens" in fields and "response_length" in fields


def sample_fields(sample: Sample, channels: Iterable[Channel], settings: ImageSettings | None) -> dict[str, Any]:
    """Return what `take_sample` reads, with arrays for the channels."""
    channels = [channel for channel in channels if channel.name in sample.channels]
    has_ragged = any(channel.is_ragged for channel in channels)
    row: dict[str, Any] = {
        "format_version": rows_version(bool(sample.images), has_ragged),
        "response_length": sample.response_length,
    }
    values = set_channels(sample)
    own = {name: values.pop(name) for name in sample.channels}
    records = msgspec.to_builtins(record_values(sample))
    specs = msgspec.to_builtins([ChannelSpec.of(channel) for channel in channels])
    if sample.images:
        row |= {
            "images": [{"bytes": image} for image in sample.images],
            "image_processor": msgspec.to_builtins(settings),
        }
    return {**row, **values, **records, **({"channels": own, "declared": specs} if own else {})}


def sample_as_row(sample: Sample, channels: Iterable[Channel], settings: ImageSettings | None) -> dict[str, Any]:
    """Return a sample as JSON values. Each row declares its own channels, so rows can be cut, sorted and joined."""
    row: dict[str, Any] = msgspec.to_builtins(
        sample_fields(sample, channels, settings), enc_hook=lambda values: values.tolist()
    )
    return row


def as_provenance(value: Any) -> Provenance:
    try:
        if isinstance(value, str):
            return _parsed_provenance(value)
        return msgspec.convert(without_nulls(value), Provenance)  # earlier exports have an object
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConvertError(f"provenance is not as datastream export writes it: {error}.") from None


@lru_cache(16)  # every row of an export has the same
def _parsed_provenance(text: str) -> Provenance:
    return msgspec.json.decode(text, type=Provenance)


def take_provenance(fields: dict[str, Any]) -> Provenance | None:
    """Remove and return what an exported row says of itself. Other data may have a column of that name."""
    stated = fields.get(PROVENANCE)
    is_ours = (
        stated.startswith('{"scope":') if isinstance(stated, str) else isinstance(stated, dict) and "scope" in stated
    )
    return as_provenance(fields.pop(PROVENANCE)) if is_ours else None


def as_record_id(value: Any) -> int | None:
    """Return the number that an export's column spells, or None if another tool has changed it."""
    return int(value, 16) or None if isinstance(value, str) and re.fullmatch("[0-9a-f]{16}", value) else None


def take_sample(fields: dict[str, Any], provenance: Provenance | None) -> tuple[dict[str, Any], list[Channel]]:
    """Remove the fields of an exported sample, and return them as arguments of `Sample`, with the channels they use."""
    is_table = "format_version" not in fields
    try:
        EXPORTED_ROW.check(fields.pop("format_version", 1), "a sample")
    except FormatError as error:
        raise ConvertError(str(error)) from None
    names = ("tokens", "response_length", *BUILT_IN, "channels")
    arguments = {name: as_json(fields.pop(name), name) for name in names if name in fields}
    try:
        channels = [spec.channel() for spec in msgspec.convert(fields.pop("declared", []), list[ChannelSpec])]
    except msgspec.ValidationError as error:
        raise ConvertError(f"the sample's declared channels are invalid: {error}.") from None
    undeclared = as_object(arguments.get("channels", {}), "channels").keys() - {channel.name for channel in channels}
    if undeclared:
        raise ConvertError(f"the sample has the channel {min(undeclared)!r:.80}, but does not list it under declared.")
    if is_table and provenance and provenance.channels:
        channels, arguments["channels"] = take_channels(fields, provenance)
    return arguments | take_facts(fields, is_table=is_table), channels


def take_channels(fields: dict[str, Any], provenance: Provenance | None) -> tuple[list[Channel], dict[str, Any]]:
    """Remove the columns of an export that are the user's channels, and return those with their values."""
    channels = [spec.channel() for spec in provenance.channels] if provenance else []
    present = (channel.name for channel in channels if field_name(channel.name) in fields)
    return channels, {name: as_json(fields.pop(field_name(name)), name) for name in present}


def take_facts(fields: dict[str, Any], *, is_table: bool) -> dict[str, Any]:
    """Remove the fields of a whole sample that only an export has. A table holds the metadata as JSON text."""
    facts = {}
    if "metadata" in fields:
        facts["metadata"] = as_json(fields.pop("metadata"), "metadata") if is_table else fields.pop("metadata")
    if "weight_versions" in fields:
        facts["weight_versions"] = as_json(fields.pop("weight_versions"), "weight_versions")
    try:
        if "adapter" in fields:  # pandas turns its whole numbers into floats
            facts["adapter"] = msgspec.convert(fields.pop("adapter"), AdapterRef, strict=False)
        if "reward_parts" in fields:
            parts = msgspec.convert(fields.pop("reward_parts"), list[_RewardPart])
            facts["reward"] = {part.name: part.value for part in parts}
    except msgspec.ValidationError as error:
        raise ConvertError(f"the sample's adapter or reward is invalid: {error}.") from None
    return facts


class _RewardPart(msgspec.Struct):
    name: str
    value: float


def take_tokenized(fields: dict[str, Any]) -> dict[str, Any]:
    """Remove the fields of a row with `input_ids`, and return them with the types that a table's text stands for."""
    if holds_images(fields.get("pixel_values")):
        raise ConvertError("the row has pixel_values, but images are stored as files. List those under images instead.")
    row = {name: as_list(fields.pop(name), name) for name in (*TOKEN_COLUMNS, *BUILT_IN) if name in fields}
    return row | {"weight": take_weight(fields, "", 1)}


def refuse_unread_tokens(fields: dict[str, Any], kept: Collection[str]) -> None:
    """A list of numbers beside `input_ids`, such as `label`, may say what is trained."""
    for name in sorted(fields.keys() - {*kept, *HARMLESS_LISTS}):
        value = fields[name]
        is_list = isinstance(value, list) and value and isinstance(value[0], int | float)
        if is_list or (isinstance(value, str) and re.match(r"\[\s*-?\d+\s*[, ]", value)):
            raise ConvertError(
                f"the row has the list {name!r:.80}, which is not read, so the wrong tokens may be trained. Say what "
                f"it is, as in --column labels={name:.80}, or pass --metadata {name:.80} if it plays no part."
            )


class RowImporter:
    """Collects rows with `input_ids` and imports them together, which is many times faster than one by one."""

    def __init__(self) -> None:
        self.channels: tuple[Channel, ...] = ()
        self._waiting: list[dict[str, Any]] = []
        self._done: list[list[Sample] | str] = []

    def add(self, row: dict[str, Any], channels: Iterable[Channel]) -> int:
        self.channels = merge_channels(self.channels, channels) if channels else self.channels
        self._waiting.append(row)
        return len(self._done) + len(self._waiting) - 1

    def samples(self, number: int) -> list[Sample]:
        """Return the samples of the row for which `add` returned this number."""
        if number >= len(self._done):
            self._import()
        result = self._done[number]
        if isinstance(result, str):
            raise ConvertError(result)
        return result

    def _import(self) -> None:
        samples: list[list[Sample]] = [[] for _ in self._waiting]
        reasons = {}
        for part in import_rows(self._waiting, self.channels):
            if isinstance(part, BadRow):
                reasons[part.row] = part.reason
                continue
            chunk = Chunk(part.batch, declared_channels(part.batch.schema))
            for row, sample in zip(part.rows.tolist(), chunk.samples(0, len(chunk)), strict=True):
                samples[row].append(sample)
        self._done += [reasons.get(row, some) for row, some in enumerate(samples)]
        self._waiting = []


def truncated(sample: Sample, channels: Iterable[Channel], length: int, images: int) -> Sample:
    """Return the sample's first `length` tokens and first `images` images, with the status that says so."""
    response = max(sample.response_length - (len(sample.tokens) - length), 0)
    spanning = {"tokens", *(channel.name for channel in channels if channel.span == "tokens")}
    cut = {name: values[: length if name in spanning else response] for name, values in set_channels(sample).items()}
    own = {name: cut.pop(name) for name in sample.channels}
    status = "truncated" if sample.status == "completed" else sample.status
    changes: dict[str, Any] = cut | {"response_length": response, "channels": own, "status": status}
    return dataclasses.replace(sample, **changes, images=sample.images[:images])
