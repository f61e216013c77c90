"""Cutting JSON, CSV and plain text files into records, in bounded memory."""

import csv
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import TextIO

from datastream.convert.read.fields import field_name, normalised
from datastream.convert.read.records import MAX_RECORD_BYTES, TOO_DEEP, Record, not_utf8, too_large
from datastream.convert.read.shapes import KNOWN_FIELDS
from datastream.convert.read.shapes.conversations import is_message
from datastream.errors import ConvertError, DatastreamWarning

_READ_SIZE = 1 << 16
_MAX_TITLE_LINES = 8
_NOT_BLANK = re.compile(r"[^ \t\r\n\ufeff]")
_UNDECODED = re.compile("[\udc80-\udcff]")


def text_records(file: TextIO, name: str, suffix: str) -> Iterator[Record]:
    """Yield the records of JSON, of a table, or of one document. `file` carries bad bytes as surrogates."""
    number, line = 1, file.readline(_READ_SIZE)
    while line and not _NOT_BLANK.search(line):
        number, line = number + 1, file.readline(_READ_SIZE)
    start = line.lstrip("\ufeff \t")
    if suffix == ".txt" and not re.match(r'\{\s*("|$)|\[\s*(\{|$)', start):
        text = line + file.read(MAX_RECORD_BYTES)
        is_whole = not file.read(1)
        yield Record.of(name, {"text": text.replace("\r\n", "\n")}) if is_whole else _too_large(name, text)
    elif start.startswith("[") or start.strip() == "{":
        yield from _JsonValues(file, name, number, line).records()
    elif line:
        if not line.endswith(("\n", "\r")):
            line += file.readline(MAX_RECORD_BYTES + 1 - len(line))
        lines = chain([line], iter(lambda: file.readline(MAX_RECORD_BYTES + 1), ""))
        is_json = start.startswith("{") or suffix in (".json", ".jsonl", ".ndjson")
        yield from (_json_lines if is_json else _table_rows)(lines, name, number)


def _too_large(where: str, text: str) -> Record:
    return Record(where, text[:1000].encode(errors="surrogateescape"), problem=too_large())


class _RowLines:
    """The lines of a table, which stop at a row that is too large, however many lines it has."""

    def __init__(self, lines: Iterable[str], name: str, first: int) -> None:
        self._lines, self._name, self._next, self._size = lines, name, first, 0
        self.where = f"{name}:{first}"
        """The line on which the row that is being read starts."""

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self._next, self._size = self._next + 1, self._size + len(line)
            if self._size > MAX_RECORD_BYTES:
                raise ConvertError(f"{self.where}: {too_large()}")
            yield line

    def end_row(self) -> None:
        self.where, self._size = f"{self._name}:{self._next}", 0


def _json_lines(lines: Iterator[str], name: str, first: int) -> Iterator[Record]:
    for number, line in enumerate(lines, first):
        if len(line) > MAX_RECORD_BYTES:
            yield _too_large(f"{name}:{number}", line)
            while not line.endswith(("\n", "\r")):
                line = next(lines, "\n")
        elif line.strip("\ufeff").strip():
            yield Record(f"{name}:{number}", line.encode(errors="surrogateescape"))


def _table_rows(lines: Iterator[str], name: str, number: int) -> Iterator[Record]:
    """Every cell stays the text that it is: no type is inferred, and only an empty cell is missing."""
    top = list[str]()
    while len(top) <= _MAX_TITLE_LINES and sum(map(len, top)) < _READ_SIZE and (line := next(lines, "")):
        top.append(line)
    if titles := _count_titles([line[:_READ_SIZE] for line in top]):
        number += titles
        message = f"the header of {name} is taken to be line {number}. What is above it is not read."
        warnings.warn(message, DatastreamWarning, stacklevel=2)
    lines = chain(top[titles:], lines)
    first = next(lines)
    if undecoded := _UNDECODED.search(first):
        raise ConvertError(f"{name}:{number}: {not_utf8(ord(undecoded[0]) & 0xFF)}")
    delimiter = _delimiter_of(first)
    if declared := re.fullmatch(r"sep=(.)\s*", first):  # Excel's own way to say it
        delimiter, number, first = declared[1], number + 1, next(lines, "")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    is_spaced = first.count(f"{delimiter} ") == first.count(delimiter) > 0  # as people type it
    rows, header = _RowLines(chain([first], lines), name, number), list[str]()
    try:
        for row in csv.reader(rows, delimiter=delimiter, skipinitialspace=is_spaced, strict=True):
            if not any(map(str.strip, row)) or (header and row[0].lstrip("\ufeff") == "sep=" and not any(row[1:])):
                pass
            elif not header or _is_header(row, header):
                header = _column_names(row)
                if len({column.lower() for column in header}) < len(header):
                    raise ConvertError(f"{rows.where}: two of the columns {header!r:.200} have the same name.")
            elif any(row[len(header) :]):
                problem = (
                    f"the row has {len(row)} cells, but the header {header!r:.200} has {len(header)}. Put the header "
                    f"on the first line, and quotes around a cell that holds {delimiter!r}."
                )
                yield Record(rows.where, delimiter.join(row).encode(errors="surrogateescape"), problem=problem)
            else:
                cells = (cell.replace("\r\n", "\n") or None for cell in row)
                yield Record.of(rows.where, dict(zip(header, cells, strict=False)))
            rows.end_row()
    except csv.Error as error:
        raise ConvertError(f"{rows.where}: {error}. Close each quoted cell, and double the quotes inside it.") from None


def _column_names(row: list[str]) -> list[str]:
    first = row[0].removeprefix("\ufeff").strip('"') if row[0].startswith("\ufeff") else row[0]
    return [cell.strip() or f"column {place}" for place, cell in enumerate([first, *row[1:]], 1)]


def _is_header(row: list[str], header: list[str]) -> bool:
    """Tell the header of the next file, in files that were joined: it has the same names, or only known ones."""
    if max(map(len, row)) > 200:
        return False
    names, known = set(map(field_name, _column_names(row))), set(map(field_name, header))
    return names == known or (len(names & KNOWN_FIELDS) > 1 and names <= known | KNOWN_FIELDS and bool(names & known))


def _count_titles(lines: list[str]) -> int:
    """Count the lines above a header that names two known fields, unless one of them could be a row or a header."""
    known = [len(KNOWN_FIELDS & set(map(field_name, _filled_cells(line, "[,\t;|]")))) for line in lines]
    if known[0] or lines[0].startswith("sep="):
        return 0
    place = next((place for place, count in enumerate(known) if count > 1), 0)
    delimiter = re.escape(_delimiter_of(lines[place]))
    *above, header = (len(_filled_cells(line, delimiter)) for line in lines[: place + 1])
    return place if all(cells < header for cells in above) else 0


def _filled_cells(line: str, delimiter: str) -> list[str]:
    return [text for cell in re.split(delimiter, line) if (text := cell.strip(' "\r\n'))]


def _delimiter_of(header: str) -> str:
    return max(",\t;|", key=re.sub('"[^"]*"', "", header[:_READ_SIZE]).count)


def _is_bare_message(record: Record) -> bool:
    with suppress(ConvertError):  # a bad record is reported in its turn
        fields = normalised(record.fields())
        return "messages" not in fields and (is_message(fields) or fields.keys() in ({"role"}, {"from"}))
    return False


def _conversation(where: str, messages: Iterator[Record]) -> Record:
    payloads, size = [], 0
    for message in messages:
        size += len(message.payload)
        if size > MAX_RECORD_BYTES:
            raise ConvertError(f"{where}: {too_large()}")
        payloads.append(message.payload)
    return Record(where, b'{"messages":[%s]}' % b",".join(payloads))


class _JsonValues:
    """Reads JSON whose records are not one to a line: arrays, or objects printed over several lines.

    `json` finds where each record ends. ijson and msgspec would stop the whole file at one record's NaN.
    """

    def __init__(self, file: TextIO, name: str, line: int, start: str) -> None:
        self._file, self._name, self._line, self._text, self._place = file, name, line, start, 0
        self._parse = json.JSONDecoder(parse_int=str, strict=False).raw_decode

    def records(self) -> Iterator[Record]:
        while character := self._next_character():
            if character != "[":
                yield self._value()
                continue
            where = f"{self._name}:{self._line}"
            items = self._array()
            first = list(islice(items, 1))
            if first and _is_bare_message(first[0]):
                yield _conversation(where, chain(first, items))
            else:
                yield from chain(first, items)

    def _array(self) -> Iterator[Record]:
        self._place += 1
        while self._next_character() != "]":
            yield self._value()
            character = self._next_character()
            if character not in (",", "]"):
                raise self._error("Expecting ',' or ']'" if character else "The file ends inside an array")
            if character == ",":
                self._place += 1
        self._place += 1

    def _next_character(self) -> str:
        while not (found := _NOT_BLANK.search(self._text, self._place)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _value(self) -> Record:
        while True:
            try:
                end = self._parse(self._text, self._place)[1]
                break
            except RecursionError:
                raise ConvertError(f"{self._name}:{self._line}: {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if len(self._text) - self._place > MAX_RECORD_BYTES:
                    raise ConvertError(f"{self._name}:{self._line}: {too_large()}") from None
                line = self._line + self._text.count("\n", self._place, error.pos)
                if not (may_be_cut and self._read_more()):
                    self._line = line
                    raise self._error(error.msg.removesuffix(" at").removesuffix(" starting")) from None
        payload = self._text[self._place : end].encode(errors="surrogateescape")
        if re.match(rb"\[\s*\{", payload):  # one of an array of conversations
            payload = b'{"messages":%s}' % payload
        record = Record(f"{self._name}:{self._line}", payload)
        self._advance(end)
        return record

    def _advance(self, place: int) -> None:
        self._line += self._text.count("\n", self._place, place)
        self._place = place

    def _read_more(self) -> bool:
        more = self._file.read(max(_READ_SIZE, len(self._text) - self._place))
        self._text, self._place = self._text[self._place :] + more, 0
        return bool(more)

    def _error(self, cause: str) -> ConvertError:
        return ConvertError(f"{self._name}:{self._line}: JSON is malformed: {cause}. Nothing after it can be read.")
