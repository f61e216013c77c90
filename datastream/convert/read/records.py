"""A record as it travels from the reader to the worker that parses and converts it."""

import io
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec

from datastream.errors import ConvertError
from datastream.sample.images.encoded import as_seen
from datastream.sample.images.settings import ImageSettings
from datastream.sample.origin import Facts, Origin, Scorers
from datastream.sample.records import AdapterRef
from datastream.sample.schema import ChannelSpec
from datastream.sample.source_records import SourceRecord

MAX_RECORD_BYTES = 64 << 20
MAX_DEPTH = 100

TOO_DEEP = f"the record is nested too deeply: the limit is {MAX_DEPTH} levels. Flatten it."
_decode_json = msgspec.json.Decoder(dict[str, Any]).decode
_decode_msgpack = msgspec.msgpack.Decoder(dict[str, Any]).decode


class SkippedRecord(Exception):  # noqa: N818
    """The record is left out, for a reason that is no error."""


class Provenance(msgspec.Struct, frozen=True, omit_defaults=True):
    """What samples bring along from a dataset or an export, and that other tools would not keep beside the rows."""

    scope: str
    """A name for the scope of their ids."""
    origin: Origin | None = None
    scorers: Scorers = {}
    channels: list[ChannelSpec] = []
    """The user's own, which are columns of the row."""
    image_processor: ImageSettings | None = None

    @property
    def facts(self) -> Facts:
        return Facts(self.origin, self.scorers)

    def within(self, table: "Provenance | None") -> "Provenance":
        """Return a row's provenance. `to_hf` puts only the scope there, and the rest beside the table."""
        if table is None or self.origin or self.scorers:
            return self
        return msgspec.structs.replace(self, origin=table.origin, scorers=table.scorers)


class StoredAnswer(msgspec.Struct):
    """One conversation that a dataset keeps, with what its samples add."""

    content: bytes
    fields: bytes
    images: list[bytes]
    factor: float
    pieces: int
    """How many of its samples are there, from the first on."""

    def sample_fields(self) -> dict[str, Any]:
        """Return the arguments of `Sample` that do not have their defaults."""
        fields: dict[str, Any] = msgspec.json.decode(self.fields)
        if "adapter" in fields:
            fields["adapter"] = AdapterRef(**fields["adapter"])
        defaults: tuple[Any, ...] = (("status", "completed"), ("weight_versions", []))
        return {name: value for name, value in fields.items() if (name, value) not in defaults}


class StoredRecord(msgspec.Struct):
    record_id: int | None
    answers: list[StoredAnswer]


class Record(NamedTuple):
    """A record's place, as a message names it, and its fields. With a `problem`, the fields cannot be had.

    One of the kind "arrow" holds many samples instead, and one of the kind "stored" a `StoredRecord`.
    """

    where: str
    payload: bytes
    kind: Literal["json", "msgpack", "arrow", "stored"] = "json"
    problem: str | None = None
    provenance: Provenance | None = None
    folder: str | None = "."
    """Where the paths of its images start, or None if its file is not local."""
    file: str | None = None
    line: int | None = None
    """The file and the line as a dataset keeps them."""
    sources: Sequence[SourceRecord | None] = ()
    """What each of the samples was made from, in one of the kind "arrow"."""

    @property
    def is_row(self) -> bool:
        return self.kind in ("json", "msgpack")

    @property
    def is_json(self) -> bool:
        return self.kind == "json"

    @classmethod
    def of(cls, where: str, fields: Any) -> "Record":
        """MessagePack keeps a NaN, which JSON would turn into null."""
        try:
            return cls(where, msgspec.msgpack.encode(fields, enc_hook=_as_plain), "msgpack")
        except UnicodeEncodeError as error:
            problem = not_utf8(ord(error.object[error.start]) & 0xFF)
        except RecursionError:
            return cls(where, b"", problem=TOO_DEEP)
        except (TypeError, OverflowError) as error:
            problem = f"the record is not JSON data: {error}."
        return cls(where, ascii(fields).encode(), problem=problem)

    def holding(self, fields: Any) -> "Record":
        """Return a record with other fields in the same place."""
        _, payload, kind, problem, *_ = Record.of(self.where, fields)
        return self._replace(payload=payload, kind=kind, problem=problem)

    def fields(self) -> dict[str, Any]:
        if self.problem:
            raise ConvertError(self.problem)
        if len(self.payload) > MAX_RECORD_BYTES:
            raise ConvertError(too_large())
        try:
            fields = _decode_json(self.payload.decode("utf-8-sig")) if self.is_json else _decode_msgpack(self.payload)
        except UnicodeDecodeError as error:
            raise ConvertError(not_utf8(error.object[error.start])) from None
        except RecursionError:
            raise ConvertError(TOO_DEEP) from None
        except msgspec.DecodeError as error:
            place = re.search(r"\(byte (\d+)\)", str(error)) if self.is_json else None
            near = f", at {self.payload[int(place[1]) :][:20].decode(errors='replace').strip()!r}" if place else ""
            raise ConvertError(f"{error}{near}. A record is one JSON object, on its own line or in an array.") from None
        if not self.is_json or self.payload.count(b"[") + self.payload.count(b"{") > MAX_DEPTH:
            check_depth(fields)
        return fields

    def content(self) -> dict[str, Any] | StoredRecord:
        return msgspec.msgpack.decode(self.payload, type=StoredRecord) if self.kind == "stored" else self.fields()

    def text(self) -> str:
        """Return the record for people to read."""
        with suppress(TypeError, RecursionError, msgspec.DecodeError):  # what JSON cannot hold is shown as its bytes
            if self.kind == "stored":
                answers = msgspec.msgpack.decode(self.payload, type=StoredRecord).answers
                return "\n".join(answer.content.decode(errors="backslashreplace") for answer in answers)
            if not self.is_json:
                return msgspec.json.encode(msgspec.msgpack.decode(self.payload)).decode()
        return self.payload.decode(errors="backslashreplace").strip()


def check_depth(value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inner if type(item) in (dict, list)]
        if not level:
            return
    raise ConvertError(TOO_DEEP)


def _as_plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    pillow = sys.modules.get("PIL.Image")
    if pillow and isinstance(value, pillow.Image):
        file = io.BytesIO()
        try:
            as_seen(value).save(file, "PNG")
        except (OSError, ValueError) as error:
            raise TypeError(f"it holds an image that cannot be decoded ({error})") from None
        return file.getvalue()
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def not_utf8(byte: int) -> str:
    return f"byte 0x{byte:02x} is not UTF-8. Save the file as UTF-8."


def too_large() -> str:
    return f"the record is over the limit of {MAX_RECORD_BYTES} bytes. Split it."
