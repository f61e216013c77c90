"""A record as it travels from the reader to the worker that parses and converts it."""

import io
import os
import re
import sys
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec

from datastream.errors import ConvertError
from datastream.sample.images.encoded import as_seen
from datastream.sample.origin import Origin

MAX_RECORD_BYTES = 64 << 20
MAX_DEPTH = 100

TOO_DEEP = f"the record is nested too deeply: the limit is {MAX_DEPTH} levels. Flatten it."
_decode_json = msgspec.json.Decoder(dict[str, Any]).decode
_decode_msgpack = msgspec.msgpack.Decoder(dict[str, Any]).decode


class Provenance(msgspec.Struct, frozen=True):
    """What samples bring along from a dataset or an export: a name for the scope of their ids, and their tokenizer."""

    scope: str
    origin: Origin | None = None


class Record(NamedTuple):
    """A record's file and line, and its fields. With a `problem`, the fields cannot be had.

    One of the kind "arrow" holds many samples instead, and is read by `copies.py`.
    """

    where: str
    payload: bytes
    kind: Literal["json", "msgpack", "arrow"] = "json"
    problem: str | None = None
    provenance: Provenance | None = None
    folder: str | None = "."
    """Where the paths of its images start, or None if its file is not local."""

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

    def text(self) -> str:
        """Return the record for people to read."""
        with suppress(TypeError, RecursionError, msgspec.DecodeError):  # what JSON cannot hold is shown as its bytes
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
