"""Joining a conversion's inputs: which datasets are converted again, and what all the samples must agree on."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from datastream.convert.converter import Converter
from datastream.convert.job.blocks import BlockResult
from datastream.convert.read.copies import sequence_records
from datastream.convert.read.inputs import FoundFiles
from datastream.convert.read.records import Record
from datastream.convert.read.sources import InputFiles
from datastream.convert.read.stored import NO_RECORDS, lost_channels, stored_records
from datastream.convert.read.tables import memory_records
from datastream.convert.report import ConversionReport
from datastream.errors import ConfigError
from datastream.sample.ids import keep_apart
from datastream.sample.images.settings import ImageSettings, common_settings
from datastream.sample.may_lose import check_may_lose
from datastream.sample.origin import NO_FACTS, Facts, common_facts
from datastream.sample.samples import SampleSequence
from datastream.sample.schema import image_processor_of
from datastream.sample.source_records import SourceRecord
from datastream.store.dataset import Dataset


class Joiner:
    """Keeps the inputs' ids apart, and refuses tokenizers, templates and image processors that differ."""

    def __init__(self, converter: Converter, mixed_templates: bool, may_lose: str | Iterable[str]) -> None:
        self._converter, self._mixed_templates = converter, mixed_templates
        self._may_lose = [may_lose] if isinstance(may_lose, str) else list(may_lose)
        self._names: dict[Facts, str] = {}
        self._target: tuple[str, Facts] = ("", NO_FACTS)
        self._images: tuple[str, ImageSettings | None] = ("", None)
        self._converted_again: set[str] = set()
        self.report = ConversionReport()
        self.sources: deque[SourceRecord | None] = deque()

    def records_of(self, inputs: Any) -> Iterable[Record]:
        """Return the records of `FoundFiles`, or of data in memory. A dataset that does not fit is refused at once."""
        if isinstance(inputs, FoundFiles):
            files = InputFiles(inputs.files, self._dataset_records)
            for name, dataset in files.datasets.items():
                self._plan(dataset, name)
            return files
        if isinstance(inputs, SampleSequence):
            self._plan(inputs, "the input")
            return self._dataset_records(inputs, "the input", "")
        return memory_records(inputs)

    def _dataset_records(self, samples: SampleSequence, name: str, scope: str) -> Iterator[Record]:
        read = stored_records if name in self._converted_again else sequence_records
        return read(samples, name, scope)

    def _plan(self, samples: SampleSequence, name: str) -> None:
        """Decide whether some samples are copied, or made again from their records."""
        own, origin = self._converter.origin, samples.origin
        if own and origin and len(samples):
            (first,) = samples.records([0])
            keeps_text = first is not None and first.content is not None
            difference = None
            if origin.tokenizer_sha256 != own.tokenizer_sha256:
                difference = f"holds tokens of {origin.tokenizer}, whose vocabulary differs"
            elif origin.template_sha256 and own.template_sha256 not in (None, origin.template_sha256):
                difference = None if self._mixed_templates else "was converted with another chat template"
            if difference and not keeps_text:
                raise ConfigError(f"{name} {difference}, and has no records, {NO_RECORDS}")
            if difference or (keeps_text and self._converter.would_change(origin, samples.image_processor)):
                problem = f"{name} has values for its old tokens, so converting it again would lose"
                check_may_lose(problem, lost_channels(samples), self._may_lose)
                self._converted_again.add(name)
                return
        self._names.setdefault(samples.facts, name)
        self.facts()

    def append_to(self, dataset: Dataset) -> None:
        self._target = (str(dataset.location), dataset.facts)
        self._images = (str(dataset.location), dataset.image_processor)

    def facts(self) -> Facts:
        """Return what is known of the samples so far, or refuse them."""
        own = Facts(self._converter.origin_after(self.report))
        parts = [(name, facts) for facts, name in self._names.items()]
        parts.insert(0 if self.report.conversations else len(parts), ("the data from --tokenizer", own))
        common_facts([self._target, *parts], self._mixed_templates)
        return common_facts(parts, self._mixed_templates)

    def batches(self, results: Iterable[BlockResult]) -> Iterator[pa.RecordBatch]:
        """Yield the samples as one scope, and add their records to `sources`."""
        return keep_apart(self._scoped(results))

    def _scoped(self, results: Iterable[BlockResult]) -> Iterator[tuple[pa.RecordBatch, str | None]]:
        """All raw records share the scope None."""
        for result in results:
            table, start = pa.ipc.open_stream(result.samples).read_all(), 0
            if result.first_image:
                own = result.first_image, image_processor_of(table.schema)
                common_settings([self._images, own])
                self._images = self._images if self._images[1] else own
            for where, provenance, _ in result.runs:
                if provenance:
                    self._names.setdefault(provenance.facts, where)
            self.facts()
            self.sources.extend(result.sources if self._converter.options.records else map(_bare, result.sources))
            for _, provenance, count in result.runs:
                for batch in table[start : start + count].to_batches():
                    yield batch, provenance.scope if provenance else None
                start += count


def _bare(source: SourceRecord | None) -> SourceRecord | None:
    """Without its text, a record still has the id by which splits keep copies together."""
    return source and SourceRecord(source.record_id, None, None, None, source.piece)
