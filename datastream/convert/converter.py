"""Turning one record into samples."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from datastream.convert.chat.escaping import Escaper
from datastream.convert.chat.layout import ChatFormat
from datastream.convert.chat.template import NO_TEMPLATE, Template, reads_variable
from datastream.convert.chat.tokenizer import ESCAPE, Tokenizer, TrainedRange, load_tokenizer, vocabulary_sha256
from datastream.convert.chat.vision import ModelImages, RecordImages, checked_spans
from datastream.convert.options import ConversionOptions
from datastream.convert.read.fields import normalised, take_weight
from datastream.convert.read.images import ImageFiles, Stamps
from datastream.convert.read.messages import Message, joined
from datastream.convert.read.records import Provenance, Record
from datastream.convert.read.rows import RowImporter, is_sample, take_provenance, take_sample, take_tokenized, truncated
from datastream.convert.read.shapes import Chat, as_reward, left_over, lookup, renamed, take_content, take_shared
from datastream.convert.read.shapes.answers import SkippedRecord, only_last_turn
from datastream.convert.read.tables import as_written
from datastream.convert.report import ConversionReport
from datastream.errors import ConfigError, ConvertError, SampleError
from datastream.sample.channel import TOKENS, Channel
from datastream.sample.chunk import Chunk
from datastream.sample.images.settings import ImageSettings
from datastream.sample.lazy import cached_property
from datastream.sample.origin import Origin
from datastream.sample.sample import Sample, unchecked_sample
from datastream.sample.samples import Samples
from datastream.sample.schema import image_processor_of

_MAX_FORMATS = 64


def default_template(tokenizer: Any) -> str | None:
    template = tokenizer.chat_template
    return template.get("default") if isinstance(template, dict) else template


def origin_of(tokenizer: Any, template: str | None) -> Origin:
    template_sha256 = None if template is None else hashlib.sha256(template.encode()).hexdigest()
    texts = {"template": template, "bos_token": tokenizer.bos_token, "eos_token": tokenizer.eos_token}
    known = {name: text for name, text in texts.items() if text and template}
    return Origin(str(tokenizer.name_or_path), vocabulary_sha256(tokenizer), template_sha256, **known)


class Converted(NamedTuple):
    samples: list[Sample]
    channels: list[Channel]
    report: ConversionReport
    provenance: Provenance | None = None


class Converter:
    """Turns records into samples.

    Args:
        tokenizer: A transformers tokenizer or processor, or its folder or name. Records that hold tokens need none.
        options: The fields of `ConversionOptions`.
    """

    def __init__(self, tokenizer: Any = None, **options: Any) -> None:
        self.options = ConversionOptions(**options)
        self.origin: Origin | None = None
        self.template = NO_TEMPLATE if self.options.chat_template == "none" else self.options.chat_template
        self._tokenizer: Tokenizer | None = None
        self._tool_template: str | None = None
        self._formats: dict[tuple[bool, bytes], ChatFormat] = {}
        is_tokenizer, is_processor = hasattr(tokenizer, "get_vocab"), hasattr(tokenizer, "image_processor")
        if not (tokenizer is None or is_tokenizer or is_processor):
            tokenizer = load_tokenizer(str(tokenizer))
        self._images = ModelImages(tokenizer)
        self.image_processor = self._images.settings
        """What `Samples` and `write_dataset` need beside samples with images, or None for a model of text alone."""
        if tokenizer is not None:
            tokenizer = tokenizer.tokenizer if is_processor else tokenizer
            if self.template is None:
                self.template = default_template(tokenizer)
                if isinstance(tokenizer.chat_template, dict):
                    self._tool_template = tokenizer.chat_template.get("tool_use")
                vision = self._images.vision
                if vision and vision.template and not (is_tokenizer and self.template):
                    if "tools" in (self.template or "") and "tools" not in vision.template:
                        self._tool_template = self._tool_template or self.template
                    self.template = vision.template
            self._tokenizer, self.origin = Tokenizer(tokenizer), origin_of(tokenizer, self.template)
            if "strftime_now" in f"{self.template}{self._tool_template}":
                self.origin = msgspec.structs.replace(self.origin, template_date=self.options.date.isoformat())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_formats": {}}  # compiled templates cannot be pickled

    def fingerprint(self) -> bytes:
        """Return a hash of everything but the record that decides what the record becomes."""
        tokenizer = self._tokenizer and self._tokenizer.sha256
        described = [vars(self.options), self.origin, self._tool_template, tokenizer, self.image_processor]
        return hashlib.sha256(msgspec.json.encode(described, enc_hook=repr)).digest()

    def unused_options(self, report: ConversionReport) -> list[str]:
        """Return the options that were given, and had nothing to act on in the conversion that is reported."""
        options, defaults = self.options, ConversionOptions()
        idle = [] if report.conversations else ["chat_template", "turns", "preference", "on_dropped"]
        idle += [] if report.images else ["image_folder", "allow_outside_images"]
        idle += [] if options.max_length else ["overlong"]
        idle += [] if report.conversations and self._reads("strftime_now") else ["date"]
        variables = [name for name in options.template_variables if not (report.conversations and self._reads(name))]
        given = [name for name in idle if getattr(options, name) != getattr(defaults, name)]
        return given + [f"template_variables.{name}" for name in variables]

    def _reads(self, variable: str) -> bool:
        return any(reads_variable(source or "", variable) for source in (self.template, self._tool_template))

    def samples(self, record: Mapping[str, Any], number: int = 0) -> list[Sample]:
        """Return the samples of one record: none if it is skipped. Ids that the record lacks are made from `number`."""
        return self.convert(Record.of("", as_written(dict(record))).fields(), number).samples

    def convert(self, record: dict[str, Any], number: int) -> Converted:
        return next(filter(None, self.stages(record, number, "", RowImporter(), self.record_images(".", {}))))

    def record_images(self, folder: str | None, stamps: Stamps) -> RecordImages:
        """Return the reader of images for a record whose file is in `folder`."""
        folder = folder if self.options.image_folder is None else os.fspath(self.options.image_folder)
        return RecordImages(self._images, ImageFiles(folder, self.options.allow_outside_images, stamps))

    def leaves_unchanged(self, chunk: Chunk) -> bool:
        """Tell whether some samples can be copied as they are, with no look at any one of them."""
        options = self.options
        if options.columns or options.metadata or (options.max_length and chunk.lengths.max() > options.max_length):
            return False
        if self._images.differs_from(image_processor_of(chunk.batch.schema)):
            return False
        return self._tokenizer is None or chunk.columns[TOKENS.name].values.max() < self._tokenizer.size

    def stages(
        self, record: dict[str, Any], number: int, where: str, importer: RowImporter, images: RecordImages
    ) -> Iterator[Converted | None]:
        """Yield None after each stage of the work, and last the result. The records of a block share `importer`."""
        report, unused = ConversionReport(read=1, written=1), set[str]()
        fields = renamed(record, self.options.columns, unused)
        channels: list[Channel] = []
        provenance = None
        try:
            if "input_ids" in fields:
                provenance = take_provenance(fields, where)
                row, listed = take_tokenized(fields), images.take_listed(fields)
                shared = take_shared(record, fields, self.options.metadata)
                metadata = shared.pop("metadata", None)
                place = importer.add(row | shared)
                yield None
                samples = [self._in_vocabulary(sample) for sample in importer.samples(place)]
                if listed and len(samples) > 1:
                    raise ConvertError("the row has images, and is packed. Give each sample a row of its own.")
                if metadata or listed:
                    samples = [dataclasses.replace(s, metadata=metadata or s.metadata, images=listed) for s in samples]
            elif is_sample(fields):
                provenance = take_provenance(fields, where)
                arguments, channels = take_sample(fields)
                arguments["images"] = images.take_listed(fields)
                shared = take_shared(record, fields, self.options.metadata)
                if "metadata" in shared and isinstance(arguments.get("metadata"), dict):
                    arguments["metadata"] |= shared["metadata"]
                samples = [self._in_vocabulary(Sample(**shared | arguments))]
                if channels:  # their values are checked only against a declaration
                    samples = list(Samples(samples, channels, image_processor=images.settings))
            elif isinstance(content := take_content(fields, unused), str):
                weight = take_weight(fields, "", 1)
                samples = self._document(content, weight, take_shared(record, fields, self.options.metadata), report)
            else:
                yield None
                shared = take_shared(record, fields, self.options.metadata)
                texts = list(self._chat(content, shared, f"record-{number}", images, report, unused))
                yield None
                encoded = [(self._encode(text, spans), own) for text, spans, own in texts]
                yield None
                samples = [_sample(tokens, weights, own) for (tokens, weights), own in encoded]
            samples = [self._fitted(sample, channels, images.settings, report) for sample in samples]
        except SkippedRecord as skip:
            skipped = ConversionReport(read=1, skipped=1, skipped_for={str(skip): 1})
            skipped.rejected_answers = 0 if self.options.preference == "both" else report.rejected_answers
            yield Converted([], [], skipped)
            return
        except SampleError as error:
            raise ConvertError(str(error)) from None
        named = (*self.options.columns.values(), *self.options.metadata)
        report.unused_fields = dict.fromkeys(sorted(unused.union(left_over(fields, named))), 1)
        for name in named:
            if name != "*" and lookup(normalised(record), name) is None:
                report.missing_columns[name] = 1
        yield Converted(samples, channels, report, provenance)

    def _encode(self, text: str, spans: list[TrainedRange]) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
        """Unlike a tokenizer's `apply_chat_template`, a processor's adds the start token if the template does not."""
        tokens, weights = self.tokenizer.encode(text, spans)
        if self._images.vision and (start := self.tokenizer.document_prefix) != tokens[: len(start)].tolist():
            return np.insert(tokens, 0, start), np.pad(weights, (len(start), 0))
        return tokens, weights

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ConfigError("the records hold text, which needs a tokenizer. Pass --tokenizer NAME.")
        return self._tokenizer

    def chat_format(self, variables: dict[str, Any], has_tools: bool = False) -> ChatFormat:
        tool_template = self._tool_template if has_tools else None
        key = (tool_template is not None, msgspec.json.encode(variables))
        if key not in self._formats:
            tokenizer, options = self.tokenizer, self.options
            source = tool_template or self.template
            if source is None:
                raise ConfigError(
                    "the tokenizer has no chat template, which a conversation needs. Use that of a chat model, or pass "
                    "--chat-template FILE, or --chat-template none to join the texts as they are."
                )
            if len(self._formats) >= _MAX_FORMATS:
                self._formats.clear()
            given = {**tokenizer.variables, **options.template_variables, **self._escaper.value(variables)}
            template = Template(source, given, options.date)
            try:
                self._formats[key] = ChatFormat(template, tokenizer, allow_special=options.allow_special)
            except ConfigError as error:
                if not variables:
                    raise
                raise ConvertError(f"with the record's chat_template_kwargs, {error}") from None
        return self._formats[key]

    @cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self.tokenizer, allow_special=self.options.allow_special)

    def _chat(
        self,
        chat: Chat,
        shared: dict[str, Any],
        name: str,
        images: RecordImages,
        report: ConversionReport,
        unused: set[str],
    ) -> Iterator[tuple[str, list[TrainedRange], dict[str, Any]]]:
        """Yield each sample's text, the spans of it that are trained, and its other fields."""
        options, chat_format = self.options, self.chat_format(chat.variables, bool(chat.tools))
        report.rejected_answers = sum(answer.is_preferred is False for answer in chat.answers)
        answers = [a for a in chat.answers if a.is_preferred is not False or options.preference == "both"]
        if not answers:
            raise SkippedRecord("a rejected answer")
        report.conversations = 1
        unused.update(f"chat_template_kwargs.{key}" for key in chat.variables if not self._reads(key))
        for answer in answers:
            messages = only_last_turn(answer.messages) if options.turns == "last" else answer.messages
            own: dict[str, Any] = ({"status": "truncated"} if answer.is_cut else {}) | shared
            texts, dropped, counts = chat_format.lay_out(messages, chat.tools, is_unfinished=_is_unfinished(own))
            _note_oddities(messages, report)
            if dropped and options.on_dropped == "error":
                raise ConvertError(
                    f"the chat template{self._template_name} drops {', '.join(map(str, dropped[:4]))}. Use a template "
                    "that keeps it, or pass --on-dropped keep or --on-dropped skip."
                )
            if dropped and options.on_dropped == "skip":
                raise SkippedRecord(f"{dropped[0].what} that the template drops")
            report.dropped_content |= {lost.what: 1 for lost in dropped}
            report.split += len(texts) > 1
            if answer.reward is not None and (answer.is_preferred is None or options.preference == "both"):
                unused.update(own.keys() & {"reward"})
                own["reward"] = as_reward(answer.reward)
            if answer.is_preferred is False:
                own["metadata"] = own.get("metadata", {}) | {"rejected": True}
            if len(answers) > 1:
                own.setdefault("group_id", name)
                own["rollout_id"] = f"{own.get('rollout_id', name)}/{answer.name}"
            elif len(texts) > 1:
                own.setdefault("rollout_id", name)
            for rendering, count in zip(texts, counts, strict=True):
                text, spans, shown = images.expanded(*rendering, messages[:count])
                report.special_text |= ESCAPE in text
                yield text, spans, own | {"images": shown} if shown else own

    @property
    def _template_name(self) -> str:
        is_own = self.origin and self.origin.tokenizer and self.options.chat_template is None
        return f" of {self.origin.tokenizer}" if self.origin and is_own else ""

    def _document(self, text: str, weight: float, shared: dict[str, Any], report: ConversionReport) -> list[Sample]:
        """Return plain text, all of it trained, between the tokenizer's own start and end tokens."""
        if not text.strip():
            raise SkippedRecord("empty text")
        text = self._escaper.text(text)
        report.special_text |= ESCAPE in text
        ids = self.tokenizer.encode(text)[0].tolist()
        start, end = self.tokenizer.document_prefix, self.tokenizer.eos_id
        if ids[: len(start)] != start:
            ids = start + ids
        if end is not None and ids[-1:] != [end] and not _is_unfinished(shared):
            ids.append(end)
        size = self.options.max_length or len(ids)
        pieces = [np.array(ids[first : first + size], np.int32) for first in range(0, len(ids), size)]
        return [_sample(piece, np.full(len(piece), weight), shared) for piece in pieces]

    def _in_vocabulary(self, sample: Sample) -> Sample:
        if self._tokenizer and (largest := int(sample.tokens.max())) >= self._tokenizer.size:
            raise ConvertError(
                f"the row has the token {largest}, which the tokenizer lacks. Pass the one that made it."
            )
        return sample

    def _fitted(
        self, sample: Sample, channels: list[Channel], images: ImageSettings | None, report: ConversionReport
    ) -> Sample:
        length, spans = self.options.max_length, checked_spans(sample, images)
        if length is None or len(sample.tokens) <= length:
            return sample
        if self.options.overlong == "error":
            raise ConvertError(
                f"the sample has {len(sample.tokens)} tokens, but --max-length is {length}. "
                "Raise it, or pass --overlong truncate or --overlong drop."
            )
        if self.options.overlong == "drop":
            raise SkippedRecord("more tokens than --max-length")
        length = next((start for start, stop in spans if start < length < stop), length)
        if not length:
            raise SkippedRecord("an image that is longer than --max-length")
        report.truncated += 1
        return truncated(sample, channels, length, sum(stop <= length for _, stop in spans))


def _is_unfinished(shared: dict[str, Any]) -> bool:
    return shared.get("status") == "truncated"


def _note_oddities(messages: list[Message], report: ConversionReport) -> None:
    """Count what is converted as it stands, but is seldom meant."""
    for message in messages:
        if message.calls:
            report.null_arguments |= any(
                isinstance(c.arguments, dict) and None in c.arguments.values() for c in message.calls
            )
        elif message.weight and message.role == "assistant" and not joined(message.parts or message.reasoning).strip():
            report.empty_answers = 1


def _sample(tokens: NDArray[np.int32], weights: NDArray[np.float64], records: dict[str, Any]) -> Sample:
    """Return a sample whose response starts at the first trained token. Weight 0 becomes mask 0."""
    trained = weights.nonzero()[0]
    response = weights[trained[0] if len(trained) else len(weights) :]
    mask = (response != 0).astype(np.int32)
    is_plain = np.count_nonzero(response == 1) == len(trained)
    if is_plain and len(tokens) and not records:
        return unchecked_sample(tokens, mask)
    return Sample(tokens, len(mask), loss_mask=mask, loss_weights=None if is_plain else response, **records)
