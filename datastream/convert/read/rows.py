"""Records that hold tokens already: rows of a tokenized dataset, and samples as `datastream export` writes them."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from datastream.convert.read.fields import as_json, as_list, as_object, take_weight
from datastream.convert.read.records import Provenance
from datastream.errors import ConvertError, FormatError
from datastream.sample.channel import BUILT_IN, Channel
from datastream.sample.chunk import Chunk
from datastream.sample.images.settings import ImageSettings
from datastream.sample.records import AdapterRef
from datastream.sample.sample import Sample, set_channels
from datastream.sample.schema import ChannelSpec
from datastream.sample.versions import EXPORTED_ROW, rows_version
from datastream.store.importing.importer import BadRow, holds_images, import_rows
from datastream.store.importing.tokenized import TOKEN_COLUMNS

_RECORDS = ("reward", "group_id", "rollout_id", "status", "weight_versions", "adapter", "metadata")


def is_sample(fields: dict[str, Any]) -> bool:
    return "tokens" in fields and "response_length" in fields


def sample_fields(sample: Sample, channels: Iterable[Channel], settings: ImageSettings | None) -> dict[str, Any]:
    """Return what `take_sample` reads, with arrays for the channels."""
    row: dict[str, Any] = {
        "format_version": rows_version(bool(sample.images)),
        "response_length": sample.response_length,
    }
    values = set_channels(sample)
    own = {name: values.pop(name) for name in sample.channels}
    records = msgspec.to_builtins({name: value for name in _RECORDS if (value := getattr(sample, name)) is not None})
    specs = msgspec.to_builtins([ChannelSpec.of(channel) for channel in channels if channel.name in own])
    if sample.images:
        row |= {
            "images": [{"bytes": image} for image in sample.images],
            "image_processor": msgspec.to_builtins(settings),
        }
    return {**row, **values, **records, **({"channels": own, "declared": specs} if own else {})}


def sample_as_row(sample: Sample, channels: Iterable[Channel], settings: ImageSettings | None) -> dict[str, Any]:
    """Return a sample as JSON values. Each row declares its own channels, so rows can be cut, sorted and joined."""
    row: dict[str, Any] = msgspec.to_builtins(sample_fields(sample, channels, settings), enc_hook=np.ndarray.tolist)
    return row


def as_provenance(value: Any) -> Provenance:
    try:
        return msgspec.convert(as_json(value, "provenance"), Provenance)
    except msgspec.ValidationError as error:
        raise ConvertError(f"provenance is not as datastream export writes it: {error}.") from None


def take_provenance(fields: dict[str, Any], where: str) -> Provenance | None:
    """Return where an exported row comes from. The rows of an export that does not say are taken to be one file."""
    stated = fields.get("provenance")
    if isinstance(stated, dict) and "scope" in stated:
        return as_provenance(fields.pop("provenance"))
    return Provenance(where.rstrip("0123456789")) if "format_version" in fields else None


def take_sample(fields: dict[str, Any]) -> tuple[dict[str, Any], list[Channel]]:
    """Remove the fields of an exported sample, and return them as arguments of `Sample`, with the channels they use."""
    try:
        EXPORTED_ROW.check(fields.pop("format_version", 1), "a sample")
    except FormatError as error:
        raise ConvertError(str(error)) from None
    names = ("tokens", "response_length", *BUILT_IN, "weight_versions", "channels", "metadata")
    arguments = {name: as_json(fields.pop(name), name) for name in names if name in fields}
    try:
        channels = [spec.channel() for spec in msgspec.convert(fields.pop("declared", []), list[ChannelSpec])]
        if "adapter" in fields:
            arguments["adapter"] = msgspec.convert(fields.pop("adapter"), AdapterRef)
        if "reward_parts" in fields:  # a Parquet export that has been through pandas
            parts = msgspec.convert(fields.pop("reward_parts"), list[_RewardPart])
            arguments["reward"] = {part.name: part.value for part in parts}
    except msgspec.ValidationError as error:
        raise ConvertError(f"the sample's adapter, reward or declared channels are invalid: {error}.") from None
    for name in as_object(arguments.get("channels", {}), "channels").keys() - {channel.name for channel in channels}:
        raise ConvertError(f"the sample has the channel {name!r:.80}, but does not list it under declared.")
    return arguments, channels


class _RewardPart(msgspec.Struct):
    name: str
    value: float


def take_tokenized(fields: dict[str, Any]) -> dict[str, Any]:
    """Remove the fields of a row with `input_ids`, and return them with the types that a table's text stands for."""
    if holds_images(fields.get("pixel_values")):
        raise ConvertError("the row has pixel_values, but images are stored as files. List those under images instead.")
    row = {name: as_list(fields.pop(name), name) for name in (*TOKEN_COLUMNS, *BUILT_IN) if name in fields}
    return row | {"weight": take_weight(fields, "", 1)}


class RowImporter:
    """Collects rows with `input_ids` and imports them together, which is many times faster than one by one."""

    def __init__(self) -> None:
        self._waiting: list[dict[str, Any]] = []
        self._done: list[list[Sample] | str] = []

    def add(self, row: dict[str, Any]) -> int:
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
        for part in import_rows(self._waiting):
            if isinstance(part, BadRow):
                reasons[part.row] = part.reason
                continue
            chunk = Chunk(part.batch, BUILT_IN.values())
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
