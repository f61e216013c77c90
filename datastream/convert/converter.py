"""Turning one record into samples."""

import dataclasses
import hashlib
import os
import secrets
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from datastream.convert.chat.escaping import Escaper
from datastream.convert.chat.layout import ChatFormat
from datastream.convert.chat.template import Template, reads_variable
from datastream.convert.chat.tokenizer import ESCAPE, Tokenizer, TrainedRange, load_tokenizer, vocabulary_sha256
from datastream.convert.chat.vision import ModelImages, RecordImages, checked_spans, image_sizes
from datastream.convert.options import ConversionOptions
from datastream.convert.read.fields import Fields, as_number, field_name, normalised, take_weight
from datastream.convert.read.images import ImageFiles, Stamps
from datastream.convert.read.messages import Message, Part, joined, status_of, with_markers
from datastream.convert.read.records import Provenance, Record, SkippedRecord, StoredRecord
from datastream.convert.read.rows import (
    RowImporter,
    as_record_id,
    is_sample,
    refuse_unread_tokens,
    take_channels,
    take_facts,
    take_provenance,
    take_sample,
    take_tokenized,
    truncated,
)
from datastream.convert.read.shapes import as_reward, left_over, lookup, renamed, take_content, take_shared
from datastream.convert.read.shapes.answers import only_last_turn
from datastream.convert.read.stored import Conversation, conversations_of, record_id_of, stored_content
from datastream.convert.read.tables import as_written
from datastream.convert.report import ConversionReport
from datastream.errors import ConfigError, ConvertError, SampleError
from datastream.sample.channel import TOKENS, Channel
from datastream.sample.chunk import Chunk
from datastream.sample.images.settings import ImageSettings
from datastream.sample.lazy import cached_property
from datastream.sample.origin import NO_TEMPLATE, Origin
from datastream.sample.sample import Sample, unchecked_sample
from datastream.sample.samples import Samples
from datastream.sample.schema import image_processor_of
from datastream.sample.source_records import SourceRecord
from datastream.store.importing.hf import RECORD_ID

_MAX_FORMATS = 64


def default_template(tokenizer: Any) -> str | None:
    template = tokenizer.chat_template
    return template.get("default") if isinstance(template, dict) else template


def origin_of(tokenizer: Any, template: str | None) -> Origin:
    template_sha256 = None if template is None else hashlib.sha256(template.encode()).hexdigest()
    texts = {"template": template, "bos_token": tokenizer.bos_token, "eos_token": tokenizer.eos_token}
    known = {name: text for name, text in texts.items() if text and template}
    name = str(tokenizer.name_or_path)
    if name and Path(name).is_dir():
        name = str(Path(name).resolve())
    return Origin(name, vocabulary_sha256(tokenizer), template_sha256, **known)


class Converted(NamedTuple):
    samples: list[Sample]
    channels: list[Channel]
    report: ConversionReport
    provenance: Provenance | None = None
    sources: Sequence[SourceRecord] = ()
    """What each sample was made from, without the file and the line."""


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
        self._kept_fields = {field_name(name) for name in self.options.metadata}
        self._formats: dict[tuple[bool, bytes], ChatFormat] = {}
        is_tokenizer, is_processor = hasattr(tokenizer, "get_vocab"), hasattr(tokenizer, "image_processor")
        if not (tokenizer is None or is_tokenizer or is_processor):
            tokenizer = load_tokenizer(str(tokenizer))
        self._images = ModelImages(tokenizer, self.options.max_image_size)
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
        self._variables = _as_json({k: v for k, v in self.options.template_variables.items() if self._reads(k)})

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
        idle += [] if report.images and self._can_limit_images else ["max_image_size"]
        idle += (
            ["preference"] if report.conversations and report.converted_again and not report.rejected_answers else []
        )
        idle += [] if options.max_length else ["overlong"]
        idle += [] if report.conversations and self._reads("strftime_now") else ["date"]
        variables = [name for name in options.template_variables if not (report.conversations and self._reads(name))]
        given = [name for name in idle if getattr(options, name) != getattr(defaults, name)]
        return given + [f"template_variables.{name}" for name in variables]

    @property
    def _can_limit_images(self) -> bool:
        return self.image_processor is not None and bool(image_sizes(self.image_processor))

    def origin_after(self, report: ConversionReport) -> Origin | None:
        """Return the origin of what has been converted. It has the template only if a conversation went through it."""
        if self.origin is None:
            return None
        if not report.conversations:
            return msgspec.structs.replace(
                self.origin, template_sha256=None, template_date=None, template=msgspec.UNSET
            )
        everywhere = (pair for pair, count in report.template_variables.items() if count == report.conversations)
        variables = {name: msgspec.json.decode(text) for name, _, text in (pair.partition("=") for pair in everywhere)}
        return msgspec.structs.replace(self.origin, template_variables=variables)

    def would_change(self, origin: Origin, images: ImageSettings | None) -> bool:
        """Tell whether the records of a dataset with this origin would give other tokens here, under its template."""
        own, options = self.origin, self.options
        assert own is not None
        is_other_date = options.date != ConversionOptions().date and own.template_date != origin.template_date
        return (
            (origin.eos_token or own.eos_token) != own.eos_token
            or any(origin.template_variables.get(name) != value for name, value in self._variables.items())
            or is_other_date
            or options.turns == "last"
            or self._images.differs_from(images)
        )

    def _reads(self, variable: str) -> bool:
        return any(reads_variable(source or "", variable) for source in (self.template, self._tool_template))

    def samples(self, record: Mapping[str, Any], number: int | None = None) -> list[Sample]:
        """Return the samples of one record: none if it is skipped.

        Ids that the record needs and lacks, as a pair's group does, are made from `number`, or are unique without it.
        """
        number = secrets.randbits(64) if number is None else number
        converted = self.convert(Record.of("", as_written(dict(record))).fields(), number)
        converted.report.warn_of_records()
        return converted.samples

    def convert(self, record: dict[str, Any], number: int) -> Converted:
        return next(filter(None, self.stages(record, number, RowImporter(), self.record_images(".", {}))))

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
        self,
        record: Fields | StoredRecord,
        number: int,
        importer: RowImporter,
        images: RecordImages,
        provenance: Provenance | None = None,
    ) -> Iterator[Converted | None]:
        """Yield None after each stage of the work, and last the result. The records of a block share `importer`.

        `provenance` is that of the record's file, which the record's own replaces.
        """
        report = ConversionReport(read=1, written=1)
        try:
            if isinstance(record, StoredRecord):
                conversations = self._stored_conversations(record, report)
                samples, sources = yield from self._from_text(conversations, f"record-{number}", images, report)
                sources = [msgspec.structs.replace(source, record_id=record.record_id) for source in sources]
                yield Converted(samples, [], report, provenance, sources)
            else:
                yield from self._from_fields(record, number, importer, images, provenance, report)
        except SkippedRecord as skip:
            skipped = ConversionReport(read=1, skipped=1, skipped_for={str(skip): 1})
            skipped.rejected_answers = 0 if self.options.preference == "both" else report.rejected_answers
            yield Converted([], [], skipped)
        except SampleError as error:
            raise ConvertError(str(error)) from None

    def _from_fields(
        self,
        record: Fields,
        number: int,
        importer: RowImporter,
        images: RecordImages,
        provenance: Provenance | None,
        report: ConversionReport,
    ) -> Iterator[Converted | None]:
        unused, channels = set[str](), list[Channel]()
        fields = renamed(record, self.options.columns, unused)
        if stated := take_provenance(fields):
            provenance = stated.within(provenance)
        if "input_ids" in fields or is_sample(fields):
            record_id = as_record_id(fields.pop(RECORD_ID, None)) if provenance else None
            if "input_ids" in fields:
                samples, channels = yield from self._from_tokenized(record, fields, importer, images, provenance)
            else:
                samples, channels = self._from_sample(record, fields, images, provenance)
            samples = [self._fitted(self._in_vocabulary(s), channels, images.settings, report) for s in samples]
            sources = [SourceRecord(record_id, None, None, None)] * len(samples)
        else:
            conversations = self._conversations(record, fields, provenance is not None, unused, report)
            # An export has the ids that an earlier conversion made, which new ones must not meet.
            name = f"record-{number}" if provenance is None else f"line-{number}-{provenance.scope}"
            samples, sources = yield from self._from_text(conversations, name, images, report)
        named = (*self.options.columns.values(), *self.options.metadata)
        report.unused_fields = dict.fromkeys(sorted(unused.union(left_over(fields, named))), 1)
        for name in named:
            if name != "*" and lookup(normalised(record), name) is None:
                report.missing_columns[name] = 1
        yield Converted(samples, channels, report, provenance, sources)

    def _shared(self, record: Fields, fields: Fields, exported: Fields) -> Fields:
        """Remove the fields of a whole sample, and return them with those that an export had."""
        shared = take_shared(record, fields, self.options.metadata)
        if "metadata" in shared and isinstance(exported.get("metadata"), dict):
            exported["metadata"] |= shared["metadata"]
        return shared | exported

    def _from_tokenized(
        self, record: Fields, fields: Fields, importer: RowImporter, images: RecordImages, provenance: Provenance | None
    ) -> Generator[None, None, tuple[list[Sample], list[Channel]]]:
        row, listed = take_tokenized(fields), images.take_listed(fields, provenance)
        channels, values = take_channels(fields, provenance)
        if provenance is None:
            refuse_unread_tokens(fields, self._kept_fields)
        shared = self._shared(record, fields, take_facts(fields, is_table=True) if provenance else {})
        later = {name: shared.pop(name) for name in ("metadata", "adapter", "weight_versions") if name in shared}
        place = importer.add(row | values | shared, channels)
        yield None
        samples = importer.samples(place)
        if listed and len(samples) > 1:
            raise ConvertError("the row has images, and is packed. Give each sample a row of its own.")
        if later or listed:
            samples = [dataclasses.replace(sample, **later, images=listed) for sample in samples]
        return samples, channels

    def _from_sample(
        self, record: Fields, fields: Fields, images: RecordImages, provenance: Provenance | None
    ) -> tuple[list[Sample], list[Channel]]:
        arguments, channels = take_sample(fields, provenance)
        arguments["images"] = images.take_listed(fields, provenance)
        sample = Sample(**self._shared(record, fields, arguments))
        if channels:  # their values are checked only against a declaration
            sample = dataclasses.replace(Samples([sample], channels, image_processor=images.settings)[0], lineage=None)
        return [sample], channels

    def _conversations(
        self, record: Fields, fields: Fields, is_export: bool, unused: set[str], report: ConversionReport
    ) -> list[Conversation]:
        """Remove the fields of a record's text, and return what the options keep of it."""
        exported = take_facts(fields, is_table=False) if is_export else {}
        factor = as_number(fields.pop("sample_weight", 1), "sample_weight") if is_export else 1.0
        content = take_content(fields, unused, self._kept_fields)
        if isinstance(content, str):
            document = Part(content, take_weight(fields, "", 1))
            return [Conversation([], self._shared(record, fields, exported), document=document, factor=factor)]
        shared, keeps_both = self._shared(record, fields, exported), self.options.preference == "both"
        report.rejected_answers = sum(answer.is_preferred is False for answer in content.answers)
        answers = [answer for answer in content.answers if keeps_both or answer.is_preferred is not False]
        if not answers:
            raise SkippedRecord("a rejected answer")
        unused.update(f"chat_template_kwargs.{key}" for key in content.variables if not self._reads(key))
        conversations = []
        for answer in answers:
            own, ending = dict(shared), answer.messages[-1].ending
            if ending and own.get("status", "completed") == "completed":
                own["status"] = status_of(ending)
                if own["status"] == "failed":
                    report.failed_for[ending] = 1
            if answer.reward is not None and (keeps_both or answer.is_preferred is None):
                unused.update(own.keys() & {"reward"})
                own["reward"] = as_reward(answer.reward)
            if answer.is_preferred is False:
                own["metadata"] = own.get("metadata", {}) | {"rejected": True}
            if len(answers) > 1 and "rollout_id" in own:
                own["rollout_id"] += f"/{answer.name}"
            conversations.append(
                Conversation(answer.messages, own, content.tools, content.variables, name=answer.name, factor=factor)
            )
        return conversations

    def _stored_conversations(self, record: StoredRecord, report: ConversionReport) -> list[Conversation]:
        conversations = conversations_of(record)
        report.converted_again = 1
        if self.options.preference == "both":
            marks = [one.fields.get("metadata") for one in conversations]
            report.rejected_answers = sum(isinstance(mark, dict) and mark.get("rejected") is True for mark in marks)
        return conversations

    def _from_text(
        self, conversations: list[Conversation], name: str, images: RecordImages, report: ConversionReport
    ) -> Generator[None, None, tuple[list[Sample], list[SourceRecord]]]:
        """Return the samples of a record's conversations, and what each was made from. `name` is for missing ids."""
        yield None
        conversations = [self._prepared(conversation, images) for conversation in conversations]
        if conversations[0].document:
            made = [self._document(one.document, one.fields, report) for one in conversations if one.document]
        else:
            report.conversations = 1
            rendered = [list(self._chat(one, name, len(conversations) > 1, images, report)) for one in conversations]
            yield None
            encoded = [[(self._encode(text, spans), own) for text, spans, own in texts] for texts in rendered]
            yield None
            made = [[_sample(tokens, weights, own) for (tokens, weights), own in some] for some in encoded]
        record_id, samples, sources = record_id_of(conversations), list[Sample](), list[SourceRecord]()
        for conversation, whole in zip(conversations, made, strict=True):
            own = [self._fitted(sample, [], images.settings, report) for sample in whole]
            content = stored_content(conversation, own, len(conversations)) if self.options.records else None
            for piece, sample in enumerate(own):
                samples.append(_scaled(sample, conversation.factor))
                sources.append(
                    SourceRecord(record_id, None if piece else content, None, None, piece, conversation.factor)
                )
        return samples, sources

    def _prepared(self, conversation: Conversation, images: RecordImages) -> Conversation:
        """Apply the options that a dataset's records keep."""
        if conversation.document:
            return conversation
        messages = images.loaded(conversation.messages)
        if self.options.turns == "last":
            messages = only_last_turn(messages)
        return conversation._replace(
            messages=messages, default_variables=conversation.default_variables | self._variables
        )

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
        self, conversation: Conversation, name: str, is_in_group: bool, images: RecordImages, report: ConversionReport
    ) -> Iterator[tuple[str, list[TrainedRange], dict[str, Any]]]:
        """Yield each sample's text, the spans of it that are trained, and its other fields."""
        options, messages, tools, own = (
            self.options,
            conversation.messages,
            conversation.tools,
            dict(conversation.fields),
        )
        variables = conversation.default_variables | conversation.variables
        for key in filter(self._reads, variables):
            report.template_variables[f"{key}={msgspec.json.encode(variables[key]).decode()}"] = 1
        if self.template == NO_TEMPLATE:
            messages = with_markers(messages)
        # Those of the options are the user's own, and reach the template as they are.
        given = self._variables
        variables = {key: value for key, value in variables.items() if key not in given or given[key] != value}
        chat_format = self.chat_format(variables, bool(tools))
        texts, dropped, counts = chat_format.lay_out(messages, tools, is_unfinished=_is_unfinished(own))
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
        if is_in_group:
            own.setdefault("group_id", name)
            own.setdefault("rollout_id", f"{name}/{conversation.name}")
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

    def _document(self, document: Part, shared: dict[str, Any], report: ConversionReport) -> list[Sample]:
        """Return plain text, all of it trained, between the tokenizer's own start and end tokens."""
        text, weight = document
        if not text.strip():
            raise SkippedRecord("empty text")
        text = self._escaper.text(text)
        report.special_text |= ESCAPE in text
        ids = self.tokenizer.encode(text)[0]
        start, end = self.tokenizer.document_prefix, self.tokenizer.eos_id
        if ids[: len(start)].tolist() != start:
            ids = np.insert(ids, 0, start)
        if end is not None and ids[-1:].tolist() != [end] and not _is_unfinished(shared):
            ids = np.append(ids, np.int32(end))
        size = self.options.max_length or len(ids)
        pieces = [ids[first : first + size] for first in range(0, len(ids), size)]
        return [_sample(piece, np.broadcast_to(np.float64(weight), len(piece)), shared) for piece in pieces]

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


def _as_json(variables: Fields) -> Fields:
    """Return the variables that a dataset can record. From Python, one may also be a function."""
    plain = {}
    for name, value in variables.items():
        with suppress(TypeError):
            plain[name] = msgspec.json.decode(msgspec.json.encode(value))
    return plain


def _scaled(sample: Sample, factor: float) -> Sample:
    """Multiply the loss weights, as `select --weight` does."""
    if factor == 1:
        return sample
    weights = np.ones(sample.response_length) if sample.loss_weights is None else sample.loss_weights.astype(np.float64)
    return dataclasses.replace(sample, loss_weights=(weights * factor).astype(np.float32))


def _is_unfinished(shared: dict[str, Any]) -> bool:
    return shared.get("status") in ("truncated", "failed")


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
    is_trained = weights != 0
    count = np.count_nonzero(is_trained)
    first = is_trained.argmax() if count else len(weights)
    response, mask = weights[first:], is_trained[first:].astype(np.int32)
    is_plain = np.count_nonzero(response == 1) == count
    if is_plain and len(tokens) and not records:
        return unchecked_sample(tokens, mask)
    return Sample(tokens, len(mask), loss_mask=mask, loss_weights=None if is_plain else response, **records)
