"""Blocks of records: the unit of work, and of resuming. Where one ends depends on the records alone."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from datastream.convert.chat.vision import RecordImages, checked_spans
from datastream.convert.converter import Converted, Converter
from datastream.convert.read.copies import CopiedSample, as_stream, chunk_of, one_by_one
from datastream.convert.read.images import Stamps
from datastream.convert.read.records import Provenance, Record
from datastream.convert.read.rows import RowImporter, is_sample
from datastream.convert.report import ConversionReport
from datastream.errors import ConfigError, ConvertError, SampleError
from datastream.sample.channel import Channel, merge_channels
from datastream.sample.chunk import Chunk
from datastream.sample.images.settings import common_settings
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples
from datastream.sample.source_records import SourceRecord
from datastream.sample.targets import count_targets

BLOCK_RECORDS = 256
BLOCK_BYTES = 256 << 10
# A short path may stand for megabytes, so each mention of an image counts as this many bytes of a block.
_MENTION, _MENTION_BYTES = re.compile(rb"(?i)image|\.(?:png|jpe?g|webp)"), BLOCK_BYTES // 64


class RecordBlock(NamedTuple):
    """`key` is a hash of the settings and the records. `error` says why nothing after these could be read."""

    key: bytes
    first: int
    records: list[Record]
    error: str | None


class BadRecord(msgspec.Struct):
    where: str
    reason: str
    record: str


class SampleSpan(NamedTuple):
    """Consecutive samples with one provenance. `where` is the first one's record."""

    where: str
    provenance: Provenance | None
    length: int


class BlockResult(msgspec.Struct, tag=True):
    """What a block became. `samples` is an Arrow IPC stream."""

    key: bytes
    samples: bytes
    report: ConversionReport
    bad: list[BadRecord]
    error: str | None
    runs: list[SampleSpan]
    sources: Sequence[SourceRecord | None]
    first_image: str | None
    """The first record that has an image."""
    stamps: Stamps


def cut_blocks(records: Iterable[Record], settings: bytes, reads_images: bool) -> Iterator[RecordBlock]:
    first, size, held = 0, 0, list[Record]()

    def block(error: str | None = None) -> RecordBlock:
        described = [record._replace(folder=ascii(record.folder)) for record in held]  # a path may not be UTF-8
        key = hashlib.sha256(msgspec.msgpack.encode((settings, first, described, error))).digest()
        return RecordBlock(key, first, held, error)

    try:
        for record in records:
            if held and "arrow" in (record.kind, held[0].kind):  # a record of columns is a block of its own
                yield block()
                first, size, held = first + len(held), 0, []
            held.append(record)
            size += len(record.payload)
            if reads_images:  # a longer record fills its share of a block anyway, and is slow to search
                size += _MENTION_BYTES * len(_MENTION.findall(record.payload, 0, BLOCK_BYTES // 16))
            if len(held) == BLOCK_RECORDS or size >= BLOCK_BYTES:
                yield block()
                first, size, held = first + len(held), 0, []
    except ConvertError as error:  # it waits its turn, so that an earlier bad record is reported first
        yield block(str(error))
    else:
        if held:
            yield block()


def _outcomes(
    converter: Converter, records: Sequence[Record | CopiedSample], first: int, images: Sequence[RecordImages]
) -> list[Converted | Exception]:
    """Take all the records through one stage before the next, whose code then stays in the processor's caches."""
    importer = RowImporter()

    def stages(record: Record | CopiedSample, number: int) -> Iterator[Converted | Exception | None]:
        try:
            content = record.content()
            yield from converter.stages(content, number, importer, images[number - first], _provenance(record, content))
        except (ConvertError, SampleError) as error:
            yield error

    jobs = [stages(record, number) for number, record in enumerate(records, first)]
    outcomes = [next(job) for job in jobs]
    while None in outcomes:
        outcomes = [outcome or next(job) for outcome, job in zip(outcomes, jobs, strict=True)]
    return list(filter(None, outcomes))


def _provenance(record: Record | CopiedSample, content: object) -> Provenance | None:
    """The rows of an early export, which do not say where they come from, are taken to be one file."""
    if record.provenance is None and isinstance(content, dict) and "format_version" in content and is_sample(content):
        return Provenance(record.where.rstrip("0123456789"))
    return record.provenance


def _sources(record: Record | CopiedSample, outcome: Converted) -> list[SourceRecord | None]:
    if isinstance(record, Record):
        return [msgspec.structs.replace(source, file=record.file, line=record.line) for source in outcome.sources]
    if record.source is None or all(_trains_alike(sample, record.sample) for sample in outcome.samples):
        return [record.source] * len(outcome.samples)
    # Converting the text again would undo what the options did.
    return [msgspec.structs.replace(record.source, content=None, piece=0)] * len(outcome.samples)


def _trains_alike(one: Sample, other: Sample) -> bool:
    names = ("tokens", "loss_mask", "loss_weights")
    return all(np.array_equal(getattr(one, name), getattr(other, name)) for name in names)


def convert_block(converter: Converter, block: RecordBlock) -> BlockResult:
    report, bad, runs = ConversionReport(), list[BadRecord](), list[SampleSpan]()
    records: Sequence[Record | CopiedSample] = block.records
    if block.records and (columns := block.records[0]).kind == "arrow":
        chunk = chunk_of(columns)
        if converter.leaves_unchanged(chunk):
            report = _counted(ConversionReport(read=len(chunk), written=len(chunk)), [chunk])
            runs = [SampleSpan(columns.where, columns.provenance, len(chunk))]
            first = columns.where if report.images else None
            return BlockResult(block.key, columns.payload, report, bad, block.error, runs, columns.sources, first, {})
        records = one_by_one(columns)
    samples, sources = list[Sample](), list[SourceRecord | None]()
    channels: tuple[Channel, ...] = ()
    stamps: Stamps = {}
    images = [converter.record_images(record.folder, stamps) for record in records]
    outcomes = list(zip(records, images, _outcomes(converter, records, block.first, images), strict=True))
    with_images = ((r.where, own.settings) for r, own, outcome in outcomes if own.settings and _has_images(outcome))
    first_image, settings = next(with_images, (None, None))
    for record, own, outcome in outcomes:
        try:
            if isinstance(outcome, Exception):
                raise outcome
            if settings and settings is not converter.image_processor:  # they come from an export
                common_settings([(str(first_image), settings), ("the record", own.settings)])
                for sample in outcome.samples:
                    checked_spans(sample, settings)
            if outcome.channels:
                channels = merge_channels(channels, outcome.channels)
        except (ConfigError, ConvertError, SampleError) as error:
            bad.append(BadRecord(record.where, str(error).encode(errors="backslashreplace").decode(), record.text()))
            report.add(ConversionReport(read=1, bad=1))
        else:
            samples += outcome.samples
            report.add(outcome.report)
            sources += _sources(record, outcome)
            provenance = outcome.provenance
            if runs and runs[-1].provenance == provenance:
                runs[-1] = SampleSpan(runs[-1].where, provenance, runs[-1].length + len(outcome.samples))
            else:
                runs.append(SampleSpan(record.where, provenance, len(outcome.samples)))
    checked = Samples(samples, channels, image_processor=settings)
    stream = as_stream((chunk.batch for chunk in checked.chunks()), checked.schema)
    return BlockResult(
        block.key, stream, _counted(report, checked.chunks()), bad, block.error, runs, sources, first_image, stamps
    )


def _has_images(outcome: Converted | Exception) -> bool:
    return isinstance(outcome, Converted) and any(sample.images for sample in outcome.samples)


def _counted(report: ConversionReport, chunks: Iterable[Chunk]) -> ConversionReport:
    for chunk in chunks:
        targets, _ = count_targets(chunk)
        report.samples += len(chunk)
        report.tokens += int(chunk.lengths.sum())
        report.targets += int(targets.sum())
        report.images += len(chunk.images.numbers) if chunk.images else 0
        report.without_targets += int((targets == 0).sum())
    return report
