"""The settings of a model's image processor. As JSON they travel with the samples, and need no transformers to read."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import msgspec

from datastream.errors import ConfigError

Family = Literal["idefics3", "llava", "qwen_vl", "gemma3"]
FAMILIES: dict[str, Family] = {
    "Idefics3Processor": "idefics3",
    "SmolVLMProcessor": "idefics3",
    "LlavaProcessor": "llava",
    "Qwen2VLProcessor": "qwen_vl",
    "Qwen2_5_VLProcessor": "qwen_vl",
    "Qwen3VLProcessor": "qwen_vl",
    "Gemma3Processor": "gemma3",
}
_TokenId = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
_PLACEHOLDERS = {"idefics3": "<image>", "llava": "<image>", "qwen_vl": "<|image_pad|>", "gemma3": "<image_soft_token>"}
# These say how a result is handed back, and nothing about its pixels.
_IGNORED = ("processor_class", "_processor_class", "data_format", "device", "return_tensors", "disable_grouping")


class ImageSettings(msgspec.Struct, frozen=True):
    """How a model turns an image into pixels, and which tokens stand for it."""

    family: Family
    pixels: dict[str, Any]
    """The image processor's configuration, as in preprocessor_config.json."""
    placeholder: _TokenId
    """The token in whose place the model puts a piece of an image."""
    block: Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)] | None = None
    """The count of placeholders for an image or a tile, if it is always the same."""
    before_last_block: Annotated[tuple[_TokenId, ...], msgspec.Meta(max_length=64)] = ()
    """For a model that cuts an image into tiles, the tokens that announce the last one."""


def as_settings(processor: Any) -> ImageSettings | None:
    """Return the settings of a transformers processor. Settings, or their JSON as a dict, are returned as they are."""
    if processor is None or isinstance(processor, ImageSettings):
        return processor
    if isinstance(processor, Mapping):
        try:
            return msgspec.convert(dict(processor), ImageSettings)
        except msgspec.ValidationError as error:
            raise ConfigError(f"image_processor does not hold the settings that datastream writes: {error}.") from None
    if not all(hasattr(processor, part) for part in ("image_processor", "tokenizer")):
        raise ConfigError(
            f"image_processor is a {type(processor).__name__}, which does not say which tokens stand for an image. "
            "Pass the model's whole processor, as AutoProcessor loads it, or the image_processor of a dataset."
        )
    known = (kind.__name__ for kind in type(processor).__mro__ if kind.__name__ in FAMILIES)
    name = next(known, type(processor).__name__)
    return settings_of(name, vars(processor), processor.image_processor, processor.tokenizer)


def settings_of(name: str, options: Mapping[str, Any], image_processor: Any, tokenizer: Any) -> ImageSettings:
    """Return the settings of the processor class `name`, from its own options and its two parts."""
    family = FAMILIES.get(name)
    if family is None:
        raise ConfigError(f"images work with the processors {', '.join(FAMILIES)}, but this model has {name}.")
    pixels = msgspec.json.decode(image_processor.to_json_string())
    pixels = {key: value for key, value in sorted(pixels.items()) if key not in _IGNORED}
    pixels["image_processor_type"] = re.sub("(Fast|Pil)$", "", type(image_processor).__name__)
    token = str(getattr(tokenizer, "image_token", None) or options.get("image_token") or _PLACEHOLDERS[family])
    ids = tokenizer.encode(token, add_special_tokens=False)
    if len(ids) != 1:
        raise ConfigError(f"the tokenizer has no single token for {token}, which stands for an image in {name}.")
    if family == "idefics3":
        tag = tokenizer.encode("<fake_token_around_image><global-img>", add_special_tokens=False)
        return ImageSettings(family, pixels, ids[0], options.get("image_seq_len", 169), tuple(tag))
    if family == "gemma3":
        return ImageSettings(family, pixels, ids[0], options.get("image_seq_length", 256))
    return ImageSettings(family, pixels, ids[0], _llava_block(options, pixels) if family == "llava" else None)


def _llava_block(options: Mapping[str, Any], pixels: dict[str, Any]) -> int:
    size, patch = pixels.get("crop_size" if pixels.get("do_center_crop") else "size") or {}, options.get("patch_size")
    if not (patch and size.get("height") and size.get("width")):
        raise ConfigError(
            "the LLaVA processor has no patch_size, or no fixed size of image, so the count of an image's tokens is "
            "not known. Set patch_size and crop_size in its configuration."
        )
    extra = options.get("num_additional_image_tokens", 0) - (options.get("vision_feature_select_strategy") == "default")
    return int(size["height"] // patch * (size["width"] // patch) + extra)


def difference(one: ImageSettings, other: ImageSettings) -> str | None:
    """Name a setting that differs. One that only some release of transformers writes is no difference."""
    ours, theirs = (msgspec.structs.asdict(settings) for settings in (one, other))
    ours, theirs = ours.pop("pixels") | ours, theirs.pop("pixels") | theirs
    for key in ours:
        if key in theirs and ours[key] != theirs[key]:
            return f"{key:.60} is {ours[key]!r:.80} in one and {theirs[key]!r:.80} in the other"
    return None


def common_settings(parts: Iterable[tuple[str, ImageSettings | None]]) -> ImageSettings | None:
    """Return the first settings among some named parts, or refuse them if they differ."""
    first_name, first = "", None
    for name, settings in parts:
        if first is None:
            first_name, first = name, settings
        cause = first and settings and settings is not first and difference(first, settings)
        if cause:
            raise ConfigError(
                f"the image processor of {name} is not that of {first_name}: {cause}. "
                "Convert them all with the same processor."
            )
    return first
