"""A whole conversion, from inputs to a dataset."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, get_args

import msgspec

from datastream.convert.converter import Converter
from datastream.convert.job.blocks import BlockResult, RecordBlock, cut_blocks
from datastream.convert.job.joining import Joiner
from datastream.convert.job.journal import ConversionJournal, PlannedCommit, journal_path
from datastream.convert.job.workers import Mapper, available_cores, local_workers, ray_workers
from datastream.convert.read.images import Stamps
from datastream.convert.read.inputs import FoundFiles, check_bad_records, find_files, refuse_choice
from datastream.convert.read.sources import InputFiles, with_rows_joined
from datastream.convert.read.tables import is_table
from datastream.convert.report import ConversionReport
from datastream.errors import ConfigError, ConvertError, FormatError, NotFoundError, check_choice, check_count
from datastream.sample.samples import SampleBatches, SampleSequence
from datastream.store.dataset import Dataset, open_dataset
from datastream.store.writer import Mode, write_dataset

Location = str | os.PathLike[str]


def convert_dataset(
    inputs: Location | Iterable[Location] | Iterable[Mapping[str, Any]],
    out: Location,
    *,
    tokenizer: Any = None,
    config: str | None = None,
    split: str | None = None,
    mode: Mode = "create",
    bad_records: Location | None = None,
    workers: int | None = None,
    ray: str | None = None,
    journal: Location | None = None,
    shard_bytes: int = 64 << 20,
    compress: bool | None = None,
    mixed_templates: bool = False,
    may_lose: str | Iterable[str] = (),
    on_progress: Callable[[ConversionReport, float | None], None] | None = None,
    image_stamps: Stamps | None = None,
    **options: Any,
) -> ConversionReport:
    """Convert records into a dataset. If it is interrupted, the same call continues where it stopped.

    Args:
        inputs: Files, folders, globs, names on the Hub or `"-"`; or the records themselves, as dicts or a table.
        out: The dataset's folder or URL.
        tokenizer: A transformers tokenizer or processor, or its folder or name.
        config: The configuration of a dataset on the Hub.
        split: The split of a dataset on the Hub or in a folder. By default `"train"`, and `"all"` for all.
        mode: What happens if `out` holds a dataset, as in `write_dataset`.
        bad_records: A file for the records that cannot be converted. Without it, the first one is an error.
        workers: The count of processes. By default, one for each core.
        ray: The address of a Ray cluster to convert on, or `"local"` to start one.
        journal: Where progress is kept until the dataset is whole. By default, beside `out`.
        shard_bytes: The size at which a new shard starts.
        compress: Whether the shards are compressed, as in `write_dataset`.
        mixed_templates: Allows joining samples that were converted with different chat templates.
        may_lose: The channels that may be left out where a dataset is converted to other tokens.
        on_progress: Called with the report so far, and the share of the input that is read if that is known.
        image_stamps: Is given the size and the time of change of each image file that is read.
        options: The fields of `ConversionOptions`.
    """
    check_choice("mode", mode, get_args(Mode))
    idle = ["workers"] if ray and workers is not None else []
    check_count("workers", workers := available_cores() if workers is None else workers)
    out = os.fspath(out)
    inputs, unread = _found(inputs, config, split, out, bad_records)
    converter = Converter(tokenizer, **options)
    joiner = Joiner(converter, mixed_templates, may_lose)
    records = joiner.records_of(inputs)
    settings = converter.fingerprint() + version("datastream-llm").encode()
    blocks = cut_blocks(with_rows_joined(records), settings, converter.image_processor is not None)
    first = list(islice(blocks, workers))
    # The workers start before the journal is locked, and end before it is deleted.
    with ExitStack() as last, ray_workers(converter, ray) if ray else local_workers(converter, len(first)) as mapper:
        opened = last.enter_context(ConversionJournal(Path(journal) if journal else journal_path(out)))
        job = _Conversion(opened, out, mode, joiner.report, image_stamps)
        if job.appends_to is not None:
            joiner.append_to(job.appends_to)
        if on_progress:
            job.on_result = lambda: on_progress(
                job.report, records.share_read() if isinstance(records, InputFiles) else None
            )
        results = job.results(chain(first, blocks), mapper, Path(bad_records) if bad_records else None)
        with suppress(_AlreadyCommitted):
            if job.only_compares:
                deque(results, maxlen=0)
            samples = SampleBatches(joiner.batches(results), joiner.facts, joiner.sources)
            write_dataset(
                out, samples, mode=mode, shard_bytes=shard_bytes, compress=compress, mixed_templates=mixed_templates
            )
    report = job.report
    report.date = converter.origin.template_date if converter.origin and report.conversations else None
    report.unread_files, report.unused_options = unread, idle + converter.unused_options(report)
    report.warn_of_options(converter.options.preference, bad_records)
    report.warn_of_records()
    return report


def _found(
    inputs: Any, config: str | None, split: str | None, out: str, bad_records: Location | None
) -> tuple[Any, list[str]]:
    """Return the `FoundFiles`, or else the data that is in memory, and the files among the inputs that are not read."""
    if isinstance(inputs, Mapping):
        raise ConfigError(
            f"inputs is a mapping with the keys {list(inputs)!r:.200}. Pass one split, or a list of records."
        )
    if isinstance(inputs, SampleSequence) and inputs.weights is not None:
        raise ConfigError("a dataset cannot store a mixture's weights. To join the sources, leave the weights out.")
    if not is_table(inputs):
        items = iter([inputs] if isinstance(inputs, str | os.PathLike) else inputs)
        first = list(islice(items, 1))
        inputs = chain(first, items)
        if first and isinstance(first[0], str | os.PathLike):
            inputs = find_files(map(str, inputs), config, split, out, Path(bad_records) if bad_records else None)
    if bad_records:
        check_bad_records(Path(bad_records))
    if isinstance(inputs, FoundFiles):
        return inputs, list(inputs.unread)
    refuse_choice("records that are in memory", config, split)
    return inputs, []


class _AlreadyCommitted(Exception):  # noqa: N818
    """The interrupted run had written these very samples, and died before it could delete its journal."""


class _Conversion:
    def __init__(
        self, journal: ConversionJournal, out: str, mode: Mode, report: ConversionReport, stamps: Stamps | None
    ) -> None:
        self._journal, self.report, self._stamps = journal, report, stamps
        self.on_result: Callable[[], None] = lambda: None
        self.appends_to: Dataset | None = None
        found = PlannedCommit(0, 0)
        with suppress(NotFoundError, FormatError):  # `write_dataset` says what is wrong, if the mode minds
            dataset = open_dataset(out)
            found = PlannedCommit(dataset.manifest.samples, dataset.manifest.tokens)
            self.appends_to = dataset if mode == "append" else None
        self._base = found if mode == "append" else PlannedCommit(0, 0)
        self._may_be_committed = mode != "overwrite" and found.samples > 0 and journal.ending() == found
        self.only_compares = self._may_be_committed and mode == "create"
        """The dataset is either the very one that is asked for, or one that `write_dataset` will refuse to replace."""

    def results(self, blocks: Iterator[RecordBlock], mapper: Mapper, bad_records: Path | None) -> Iterator[BlockResult]:
        report = self.report
        with ExitStack() as stack:
            set_aside = stack.enter_context(bad_records.open("wb")) if bad_records else None
            for block in blocks:
                result = self._journal.replay(block.key)
                if result is None:
                    if self.only_compares:
                        return
                    blocks = chain([block], blocks)
                    break
                report.resumed += result.report.read
                self._accept(result, set_aside)
                yield result
            for result in mapper(blocks):
                self._accept(result, set_aside)
                self._journal.write(result)
                yield result
        if self._may_be_committed and self._journal.is_at_ending():
            raise _AlreadyCommitted
        if self.only_compares:
            return
        if not report.samples:
            reasons = [f"{count:,} skipped for {reason}" for reason, count in report.skipped_for.items()]
            reasons += [f"{report.bad:,} bad, see {bad_records}"] if report.bad else []
            raise ConvertError(
                f"none of the {report.read:,} records gives a sample: {'; '.join(reasons) or 'no input'}."
            )
        self._journal.write(PlannedCommit(self._base.samples + report.samples, self._base.tokens + report.tokens))

    def _accept(self, result: BlockResult, set_aside: BinaryIO | None) -> None:
        for bad in result.bad:
            if set_aside is None:
                raise ConvertError(f"{bad.where}: {bad.reason} To set bad records aside, pass --bad-records FILE.")
            set_aside.write(msgspec.json.encode(bad) + b"\n")
        if result.error:
            raise ConvertError(result.error)
        self.report.add(result.report)
        if self._stamps is not None:
            self._stamps.update(result.stamps)
        self.on_result()
