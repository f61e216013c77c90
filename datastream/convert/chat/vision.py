"""Turning a record's images into the text that stands for them, as the model's processor does."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from datastream.convert.chat.pixels import Pixels
from datastream.convert.chat.tokenizer import TrainedRange, load_pretrained
from datastream.convert.read.fields import Fields, as_json
from datastream.convert.read.images import ImageFiles, take_listed
from datastream.convert.read.messages import IMAGE, Message
from datastream.convert.read.records import Provenance
from datastream.errors import ConfigError, ConvertError, NotFoundError
from datastream.sample.images.encoded import decode_image
from datastream.sample.images.settings import ImageSettings, as_settings, common_settings, difference, settings_of
from datastream.sample.images.spans import check_untrained, find_spans
from datastream.sample.sample import Sample

_MARKERS = ("<image>", "<|image_pad|>", "<start_of_image>")
_GEMMA_EDGES = (("boi_token", "<start_of_image>"), ("eoi_token", "<end_of_image>"))


def load_vision(source: Any, max_size: int | None = None) -> "Vision":
    """Return that of a transformers processor, or of the one that is stored beside a tokenizer.

    `AutoProcessor` would also load a video processor, which needs torchvision.
    """
    if hasattr(source, "image_processor"):
        settings = as_settings(source)
        assert settings is not None
        return Vision(_limited(settings, max_size), source.tokenizer, source.chat_template)
    name = source.name_or_path
    if not name or source.get_added_vocab().keys().isdisjoint(_MARKERS):
        raise ConfigError(f"the tokenizer {name!r} is not that of a model which reads images.")
    import transformers  # which imports a class on first use, so Qwen's models for text pay only for the first

    try:
        config, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
        options, _ = transformers.ProcessorMixin.get_processor_dict(name)
        image_processor = load_pretrained("image processor", transformers.AutoImageProcessor, name)
    except (OSError, ImportError, NotFoundError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ConfigError(f"{name!r} has no image processor that can be loaded. ({cause:.200})") from None
    kinds = (own.get("processor_class") for own in (options, config, source.init_kwargs))
    settings = settings_of(next(filter(None, kinds), "none"), options, image_processor, source)
    return Vision(_limited(settings, max_size), source, options.get("chat_template"))


def _limited(settings: ImageSettings, side: int | None) -> ImageSettings:
    """Return settings under which an image takes no more tokens than a square of this side, where the family allows."""
    pixels = dict(settings.pixels)
    if side and settings.family == "idefics3":
        tile = pixels["max_image_size"]["longest_edge"]
        pixels["size"] = {"longest_edge": min(pixels["size"]["longest_edge"], max(side // tile, 1) * tile)}
    elif side and settings.family == "qwen_vl":
        area = max(side, pixels["patch_size"] * pixels["merge_size"]) ** 2
        pixels["size"] = {edge: size and min(size, area) for edge, size in pixels["size"].items()}
        pixels |= {key: min(pixels[key], area) for key in ("min_pixels", "max_pixels") if pixels.get(key)}
    return msgspec.structs.replace(settings, pixels=pixels)


def image_sizes(settings: ImageSettings) -> dict[str, Any]:
    """Return the settings of the processor that `--max-image-size` can change. A model works with any value of them."""
    keys = ("size", "min_pixels", "max_pixels") if settings.family in ("idefics3", "qwen_vl") else ()
    return {key: settings.pixels[key] for key in keys if key in settings.pixels}


def with_sizes_of(data: ImageSettings, own: ImageSettings) -> ImageSettings:
    """Return a model's settings with the sizes that its data was converted with."""
    return msgspec.structs.replace(own, pixels=own.pixels | image_sizes(data))


def files_with_sizes_of(data: ImageSettings | None, files: dict[str, bytes]) -> dict[str, bytes]:
    """Return the files of a model's processor, by name, with the sizes that its data was converted with."""
    sizes, changed = image_sizes(data) if data else {}, dict(files)
    for name in files.keys() & {"preprocessor_config.json", "processor_config.json"} if sizes else ():
        config = msgspec.json.decode(files[name])
        pixels = config if name == "preprocessor_config.json" else config.get("image_processor", {})
        # Qwen's older spelling of the size, which would override it.
        areas = {"min_pixels": sizes["size"].get("shortest_edge"), "max_pixels": sizes["size"].get("longest_edge")}
        pixels |= sizes | {key: area for key, area in areas.items() if pixels.get(key)}
        if config != msgspec.json.decode(files[name]):
            changed[name] = msgspec.json.format(msgspec.json.encode(config)) + b"\n"
    return changed


class Vision:
    """Writes images as the processor does. `marker` is what the chat template prints for one."""

    def __init__(self, settings: ImageSettings, tokenizer: Any, template: str | dict[str, str] | None) -> None:
        self.settings, self._pixels = settings, Pixels(settings)
        self.template = template.get("default") if isinstance(template, dict) else template
        self._placeholder: str = tokenizer.convert_ids_to_tokens(settings.placeholder)
        self._around = [getattr(tokenizer, *edge) for edge in _GEMMA_EDGES] if settings.family == "gemma3" else []
        self.marker = self._around[0] if self._around else self._placeholder

    def text_of(self, name: str, data: bytes) -> str:
        """Return what the processor puts in place of a marker. The image is decoded, so that damage is found now."""
        image, block = decode_image(name, data), self._placeholder * (self.settings.block or 0)
        match self.settings.family:
            case "qwen_vl":
                return self._placeholder * self._pixels.patches(name, image)
            case "gemma3":
                return f"\n\n{block.join(self._around)}\n\n"
            case "llava":
                return block
            case "idefics3":
                (rows, columns), edge = self._pixels.tiles(name, image), "<fake_token_around_image>"
                lines = [
                    "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{block}" for column in range(columns)) + "\n"
                    for row in range(rows)
                ]
                whole = f"{edge}<global-img>{block}{edge}"
                return "".join([*lines, "\n", whole]) if lines else whole

    def expanded(
        self, text: str, spans: Sequence[TrainedRange], images: Sequence[str]
    ) -> tuple[str, list[TrainedRange]]:
        """Replace each marker with its image's text, which is never trained, and move the spans to match."""
        first, *split = re.split(f"({re.escape(self.marker)}|{IMAGE})", text)
        markers, rest = split[::2], split[1::2]
        if len(rest) != len(images):
            raise ConvertError(
                f"the chat template prints {self.marker} {len(rest)} times for {len(images)} images. Perhaps it allows "
                "no image in a message of that role. Move the image, or pass another --chat-template."
            )
        pieces, untrained, growth, old, new = [first], [], [], len(first), len(first)
        for marker, bare, after in zip(markers, images, rest, strict=True):
            lacks_edges = marker == IMAGE and self.settings.family == "qwen_vl"  # its own template prints them
            image = f"<|vision_start|>{bare}<|vision_end|>" if lacks_edges else bare
            pieces += [image, after]
            untrained.append(TrainedRange(new, new + len(image), 0))
            growth.append((old, len(image) - len(marker)))
            old, new = old + len(marker) + len(after), new + len(image) + len(after)

        def moved(place: int) -> int:
            return place + sum(added for start, added in growth if start < place)

        return "".join(pieces), [*(TrainedRange(moved(a), moved(b), weight) for a, b, weight in spans), *untrained]


class ModelImages:
    """`source` is a transformers processor or tokenizer, or None. One for text alone fails when an image comes."""

    def __init__(self, source: Any, max_size: int | None = None) -> None:
        self.vision: Vision | None = None
        self._why_not = "no tokenizer is given."
        try:
            self.vision = None if source is None else load_vision(source, max_size)
        except ConfigError as error:
            self._why_not = str(error)
        self.settings = self.vision.settings if self.vision else None

    def required(self) -> Vision:
        if self.vision is None:
            raise ConvertError(
                f"the record has images, but {self._why_not} Pass --tokenizer with a vision model's folder or name."
            )
        return self.vision

    def differs_from(self, settings: ImageSettings | None) -> bool:
        return bool(settings and self.settings and difference(settings, self.settings))


class RecordImages:
    """The images of one record. Each is read and decoded once, however many of its samples have it."""

    def __init__(self, model: ModelImages, files: ImageFiles) -> None:
        self._model, self._files = model, files
        self._bytes: dict[int, bytes] = {}
        self._texts: dict[bytes, str] = {}
        self.settings = model.settings

    def loaded(self, messages: list[Message]) -> list[Message]:
        """Return the messages with the bytes of each image in place of its source."""
        sources = [source for message in messages for source in message.images]
        for place, source in enumerate(sources):
            if id(source) not in self._bytes:
                vision = self._model.required()
                name, data = self._files.read(source, f"image {place}")
                self._bytes[id(source)] = data
                if data not in self._texts:
                    self._texts[data] = vision.text_of(name, data)
        if not sources:
            return messages
        return [m._replace(images=tuple(self._bytes[id(source)] for source in m.images)) for m in messages]

    def expanded(
        self, text: str, spans: list[TrainedRange], messages: Sequence[Message]
    ) -> tuple[str, list[TrainedRange], list[bytes]]:
        """Return a rendering of loaded messages with their images' tokens in it, and those images."""
        images = [data for message in messages for data in message.images]
        if not images:
            return text, spans, []
        return *self._model.required().expanded(text, spans, [self._texts[data] for data in images]), images

    def take_listed(self, fields: Fields, provenance: Provenance | None) -> list[bytes]:
        """Remove the images of a row that has its tokens already, and return them. An export states their settings."""
        stated, sources = fields.pop("image_processor", None), take_listed(fields, "images", "image")
        if sources is None:
            return []
        try:
            settings = msgspec.convert(as_json(stated, "image_processor"), ImageSettings) if stated else None
            settings = settings or (provenance.image_processor if provenance else None)
            self.settings = common_settings([("--tokenizer", self.settings), ("the record", settings)])
        except msgspec.ValidationError as error:
            raise ConvertError(f"image_processor is not as datastream export writes it: {error}.") from None
        except ConfigError as error:
            raise ConvertError(str(error)) from None
        self.settings = self.settings or self._model.required().settings
        return [self._files.read(source, f"image {place}")[1] for place, source in enumerate(sources)]


def checked_spans(sample: Sample, settings: ImageSettings | None) -> list[list[int]]:
    """Return each image's start and stop, or refuse placeholders that are trained or stand for no image."""
    if settings is None or not (sample.images or settings.placeholder in sample.tokens):
        return []
    spans = find_spans(sample.tokens, len(sample.images), settings)
    check_untrained(spans, len(sample.tokens) - sample.response_length, sample.loss_mask)
    return list(spans.tolist())
