"""Reading records from files of any supported kind, which their first bytes reveal."""

import bz2
import io
import lzma
import os
import re
import shutil
import struct
import sys
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import pyarrow as pa

from datastream.convert.read.copies import sequence_records
from datastream.convert.read.forms.claude_code import with_sessions_joined
from datastream.convert.read.forms.inspect_ai import archive_records, with_logs_split
from datastream.convert.read.inputs import STDIN, suffix_of, without_credentials
from datastream.convert.read.records import Record
from datastream.convert.read.shapes.trees import with_trees_joined
from datastream.convert.read.tables import ARROW_FILE, ARROW_STREAM, PARQUET, table_records
from datastream.convert.read.text_files import text_records
from datastream.errors import ConvertError, DatastreamError, DatastreamWarning
from datastream.sample.samples import SampleSequence
from datastream.store.dataset import open_dataset

# A damaged table can claim any length, name or date, and each fails in its own way.
_UNREADABLE = (
    OSError,
    EOFError,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    RuntimeError,
    ValueError,
    KeyError,
    OverflowError,
    MemoryError,
    pa.ArrowException,
    DatastreamError,
)
_HEAD = 512
_COMPRESSIONS: dict[bytes, Any] = {
    rb"\x1f\x8b\x08": lambda file: pa.CompressedInputStream(file, "gzip"),
    rb"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
    rb"BZh[1-9]1AY&SY": bz2.BZ2File,
}
_MEGATRON = "holds bare tokens or their index, as Megatron's files do. Convert the text, or rows with input_ids"
_FOREIGN = {
    rb"PK\x03\x04": "is a zip archive, as an Excel workbook or a torch file also is. Unpack it, or save it as CSV",
    rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07|.{257}ustar( {2})?\x00": "is an archive. Unpack it, and give the folder",
    rb"\x04\x22\x4d\x18": "is compressed with LZ4. Unpack it, or use gzip, zstd, xz or bzip2",
    rb"MMIDIDX\x00": _MEGATRON,
    rb"\x93NUMPY": "is a NumPy array. Save its rows as input_ids, in JSON Lines or Parquet",
    rb"\x80[\x02-\x05][\x95\]}(c]": "is a pickle, which is never loaded. Save it as JSON Lines or Parquet",
    rb"SQLite format 3\x00": "is an SQLite database. Save its table as CSV or Parquet",
    rb"version https://git-lfs": "is a Git LFS pointer, and not the file itself. Run git lfs pull",
}

DatasetReader = Callable[[SampleSequence, str, str], Iterator[Record]]
"""Gives the records of some samples, given their name and a name for their scope."""


class InputFiles:
    """The records of some files, and how far they have been read."""

    def __init__(self, names: list[str], read_dataset: DatasetReader = sequence_records) -> None:
        self._names, self._read_dataset = names, read_dataset
        self._sizes = [Path(name).stat().st_size if Path(name).is_file() else 0 for name in names]
        self._finished = 0
        self._file: Any = None
        self.datasets = {name: open_dataset(name) for name in names if Path(name).is_dir()}
        """The inputs that are datastream's own."""

    def share_read(self) -> float | None:
        """Return the share of all bytes that has been read, or None for a pipe or a URL."""
        if not all(self._sizes):
            return None
        return float(self._finished + (self._file.tell() if self._file else 0)) / sum(self._sizes)

    def __iter__(self) -> Iterator[Record]:
        kept = kept_names(self._names)
        for number, (name, size) in enumerate(zip(self._names, self._sizes, strict=True)):
            shown, record = _shown(name), None
            folder = None if "://" in name else str(Path(name).absolute().parent) if size else "."
            try:
                for record in self._records(name, shown, number):
                    if name in self.datasets or record.kind == "arrow":
                        yield record
                        continue
                    line = record.where.removeprefix(shown).lstrip(":, row")
                    yield record._replace(folder=folder, file=kept[number], line=int(line) if line else None)
            except ConvertError:
                raise
            except _UNREADABLE as error:
                place = f" after {record.where}" if record else ""
                cause = str(error).replace(name, shown) if "://" in name else str(error)
                raise ConvertError(f"cannot read {shown}{place}: {cause or 'it is damaged or too large.'}") from None
            finally:
                self._file = None
            self._finished += size
            if record is None and len(self._names) == 1:
                raise ConvertError(f"{shown} holds no record. Check that it is the right file.")
            if record is None:
                warnings.warn(f"{shown} holds no record.", DatastreamWarning, stacklevel=2)

    def _records(self, name: str, shown: str, number: int) -> Iterator[Record]:
        if name in self.datasets:
            yield from self._read_dataset(self.datasets[name], shown, f"input {number}")
            return
        with ExitStack() as stack:
            self._file = stack.enter_context(open_file(name))
            file = decompressed(self._file)
            magic = file.peek(4)[:4]
            is_log = magic == b"PK\x03\x04" and suffix_of(shown) == ".eval"
            if (is_log or magic in (PARQUET, ARROW_FILE)) and (file is not self._file or not file.seekable()):
                # Their table of contents is at the end.
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
            if is_log:
                yield from archive_records(file, shown)
            elif magic in (PARQUET, ARROW_FILE, ARROW_STREAM):
                yield from table_records(file, shown, magic)
            else:
                refuse_foreign(file, shown)
                # Undecodable bytes are carried along, so that their record takes the blame.
                text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape", newline="")
                stack.callback(text.detach)
                yield from text_records(text, shown, suffix_of(shown))


def with_rows_joined(records: Iterable[Record]) -> Iterator[Record]:
    """Make one record of each run of rows that are parts of one conversation, and of each sample in a log."""
    return with_sessions_joined(with_logs_split(with_trees_joined(records)))


def _shown(name: str) -> str:
    return "standard input" if name == STDIN else without_credentials(name).encode(errors="backslashreplace").decode()


def kept_names(names: list[str]) -> list[str]:
    """Return names that say nothing of the machine: absolute paths and URLs lose the folders that they share."""
    # [/home/me/a/x.csv, /home/me/b/x.csv, y.csv]  ->  [a/x.csv, b/x.csv, y.csv]
    names = list(map(_shown, names))
    rooted = {name: Path("/", name.rpartition("://")[2]) for name in names if name.startswith("/") or "://" in name}
    root = os.path.commonpath([path.parent for path in rooted.values()] or [Path("/")])
    return [str(rooted[name].relative_to(root)) if name in rooted else name for name in names]


def open_file(name: str) -> Any:
    if name == STDIN:
        return nullcontext(sys.stdin.buffer)
    if "://" not in name:
        return Path(name).open("rb")
    if name.startswith("hf://"):
        from huggingface_hub import HfFileSystem

        return io.BufferedReader(HfFileSystem().open(name))
    from pyarrow.fs import FileSystem

    filesystem, path = FileSystem.from_uri(name)
    return io.BufferedReader(filesystem.open_input_file(path), 1 << 20)


def decompressed(file: Any) -> Any:
    for start, wrap in _COMPRESSIONS.items():
        if re.match(start, file.peek(_HEAD)):
            return io.BufferedReader(wrap(file))
    return file


def refuse_foreign(file: Any, name: str) -> None:
    """Name a kind of file that would otherwise be blamed for not being UTF-8."""
    head = file.peek(_HEAD)[:_HEAD]
    cause = next((cause for start, cause in _FOREIGN.items() if re.match(start, head, re.DOTALL)), None)
    if not cause and not suffix_of(name) and not re.match(rb'\s*(\{\s*"|\[\s*\{|\xef\xbb\xbf|\xff\xfe|\xfe\xff)', head):
        if name.lower().endswith(".bin"):
            cause = _MEGATRON
        elif b"\x00" in head.partition(b"\n")[0]:
            cause = "is a binary file, and neither Parquet nor Arrow. Give JSON, CSV or text in UTF-8"
    if cause:
        raise ConvertError(f"{name} {cause}.")
