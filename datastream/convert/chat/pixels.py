"""Running a model's own image processor, which is made again from its settings."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError, SampleError
from datastream.sample.images.encoded import MAX_IMAGE_PIXELS, Encoded, decode_image
from datastream.sample.images.settings import ImageSettings
from datastream.sample.lazy import cached_property

_MAX_SIDE = 8192
_SIZES = ("size", "crop_size", "pad_size", "max_image_size", "patch_size", "merge_size", "temporal_patch_size")


class Pixels:
    """It imports transformers only when the first image comes, and can be sent to a worker."""

    def __init__(self, settings: ImageSettings) -> None:
        self.settings = settings
        self._shape: tuple[int, ...] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Pixels, (self.settings,)

    @cached_property
    def _processor(self) -> Any:
        import transformers

        config = dict(self.settings.pixels)
        name = str(config.pop("image_processor_type", ""))
        # The one that AutoProcessor picks.
        backend = "" if transformers.utils.import_utils.is_torchvision_available() else "Pil"
        if not re.fullmatch(r"\w+ImageProcessor", name) or not hasattr(transformers, name + backend):
            raise ConfigError(f"the images are for {name!r:.80}, which this release of transformers lacks.")
        _check_sizes(self.settings)
        return getattr(transformers, name + backend).from_dict(config)

    def of(self, name: str, data: Encoded, placeholders: int) -> dict[str, NDArray[Any]]:
        """Return what the processor makes of one image, which has this many placeholders among its sample's tokens."""
        image = decode_image(name, data)
        with _processing(name):
            arrays = self._run(image)
            count = self._placeholders(arrays)
        if count != placeholders:
            raise SampleError(
                f"{name} has {placeholders} placeholders, but the image processor needs {count} for it. Make the "
                "tokens with the same processor, from the same image."
            )
        shape = arrays["pixel_values"].shape[2 if self.settings.before_last_block else 1 :]
        self._shape = self._shape or shape
        if shape != self._shape:
            raise ConfigError(
                f"the image processor gives {name} the shape {shape}, and another {self._shape}, so a batch cannot "
                "hold both. Let it resize images."
            )
        return {key: array for key, array in arrays.items() if key not in ("rows", "cols", "num_crops")}

    def _run(self, image: Any) -> dict[str, NDArray[Any]]:
        # Gemma 3's processor overrides the setting with this.
        options = {"idefics3": {"return_row_col_info": True}, "gemma3": {"do_pan_and_scan": False}}
        return dict(self._processor([image], return_tensors="np", **options.get(self.settings.family, {})))

    def _placeholders(self, arrays: dict[str, NDArray[Any]]) -> int:
        block = self.settings.block
        if block is None:
            return int(arrays["image_grid_thw"].prod() // self._processor.merge_size**2)
        return block * (arrays["pixel_values"].shape[1] if self.settings.before_last_block else 1)

    def patches(self, name: str, image: Any) -> int:
        """Return the count of Qwen's placeholders for a decoded image. Its size decides, so no pixels are made."""
        with _processing(name):
            if not self._processor.do_resize:
                return self._placeholders(self._run(image))
            patches = self._processor.get_number_of_image_patches(image.height, image.width, {})
            return int(patches // self._processor.merge_size**2)

    def tiles(self, name: str, image: Any) -> tuple[int, int]:
        """Return the rows and the columns into which Idefics 3 cuts a decoded image, or zeros if it leaves it whole."""
        config = self.settings.pixels
        with _processing(name):
            # The processor's own arithmetic is right only for such settings, which released models have.
            tile = config["max_image_size"]["longest_edge"]
            if config["do_resize"] and config["size"].get("longest_edge", 1) % tile == 0:
                _, rows, columns = self._processor.get_number_of_image_patches(image.height, image.width, {})
                return (rows, columns) if rows * columns > 1 else (0, 0)
            arrays = self._run(image)
            return np.ravel(arrays["rows"]).item(), np.ravel(arrays["cols"]).item()


def _check_sizes(settings: ImageSettings) -> None:
    """Settings come with the data, so they must not make the processor ask for any amount of memory."""
    for key in settings.pixels.keys() & {*_SIZES, "min_pixels"}:
        value, is_area = settings.pixels[key], settings.family == "qwen_vl" and key in ("size", "min_pixels")
        limit = MAX_IMAGE_PIXELS if is_area else _MAX_SIDE
        sizes = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        if not all(size is None or (isinstance(size, int) and 0 < size <= limit) for size in sizes):
            raise ConfigError(f"the image processor's {key} is {value!r:.80}, but a size must be from 1 to {limit:,}.")


@contextmanager
def _processing(name: str) -> Iterator[None]:
    try:
        yield
    except (ConfigError, MemoryError):
        raise
    except ValueError as error:
        raise SampleError(f"the image processor refuses {name}: {error}.") from None
    except Exception as error:  # transformers checks few settings, so a bad one fails wherever it is used
        raise ConfigError(f"the image processor's settings are not valid: {type(error).__name__}: {error}.") from None
