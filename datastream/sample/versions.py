"""The version of each stored format. Each changes on its own, and a release reads every version up to its newest."""

from dataclasses import dataclass
from typing import TypeVar

import msgspec

from datastream.errors import FormatError

_Struct = TypeVar("_Struct", bound=msgspec.Struct)


class _Versioned(msgspec.Struct):
    format_version: int


@dataclass(frozen=True)
class StoredFormat:
    newest: int

    def check(self, version: object, where: str) -> None:
        if type(version) is int and 1 <= version <= self.newest:
            return
        is_newer = type(version) is int and version > self.newest
        raise FormatError(
            f"{where} has format version {version!r:.20}, but this release reads "
            f"{'version 1' if self.newest == 1 else f'versions 1 to {self.newest}'}. "
            f"{'Upgrade datastream-llm.' if is_newer else 'No release wrote that version.'}"
        )

    def decode(self, data: bytes, kind: type[_Struct], where: str) -> _Struct:
        """Decode JSON that carries a format version. The version is read first, as a newer one may differ in any way.

        `kind` takes every version, so a field that a later one adds needs a default.
        """
        try:
            self.check(msgspec.json.decode(data, type=_Versioned).format_version, where)
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise FormatError(f"{where} is damaged, or datastream did not write it: {error}.") from None


def rows_version(has_images: bool, has_ragged: bool = False) -> int:
    """Return the lowest version that can hold some rows, so that as many releases as possible read them."""
    if has_ragged:
        return 3
    return 2 if has_images else 1


ARROW_ROWS = StoredFormat(newest=3)
"""Samples as Arrow columns, in a shard and on the wire."""
EXPORTED_ROW = StoredFormat(newest=3)
DATASET = StoredFormat(newest=3)
LOADER_STATE = StoredFormat(newest=2)
QUEUE_REQUEST = StoredFormat(newest=1)
QUEUE_JOURNAL = StoredFormat(newest=2)
CHECKPOINT = StoredFormat(newest=2)
RUN_FOLDER = StoredFormat(newest=2)
