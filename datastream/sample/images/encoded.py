"""An image as it was encoded. Its size is checked from its header, before any pixel is decoded."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from datastream.errors import SampleError

if TYPE_CHECKING:
    from PIL import Image, ImageFile

MAX_IMAGE_BYTES = 32 << 20
MAX_IMAGE_PIXELS = 64 << 20
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")

Encoded = bytes | memoryview


def checked_images(name: str, images: Any) -> list[bytes]:
    if not isinstance(images, Sequence) or isinstance(images, str | bytes | bytearray | memoryview):
        raise SampleError(f"{name} is a {type(images).__name__}, but it must be a list with the bytes of each image.")
    for place, image in enumerate(images):
        if not isinstance(image, bytes | bytearray | memoryview):
            raise SampleError(
                f"{name}[{place}] is a {type(image).__name__}, but it must be the bytes of an image file. "
                "Read the file, or save the image into a BytesIO."
            )
    checked = list(map(bytes, images))
    for place, image in enumerate(checked):
        read_header(f"{name}[{place}]", image)
    return checked


def check_bytes(name: str, size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise SampleError(f"{name} has {size:,} bytes, but the limit is {MAX_IMAGE_BYTES:,}. Scale it down.")


def read_header(name: str, data: Encoded) -> "ImageFile.ImageFile":
    """Return an image that is within the limits, and not yet decoded."""
    from PIL import Image  # text pays nothing for it

    check_bytes(name, len(data))
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        is_too_large = image.width * image.height > MAX_IMAGE_PIXELS
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        is_too_large = True
    except Exception:  # Pillow's readers raise many kinds
        raise SampleError(
            f"{name} is not a {', '.join(FORMATS[:-1])} or {FORMATS[-1]} image, or is damaged: it starts with "
            f"{bytes(data[:16])!r}."
        ) from None
    if is_too_large:
        raise SampleError(f"{name} has more than {MAX_IMAGE_PIXELS:,} pixels, which is the limit. Scale it down.")
    return image


def decode_image(name: str, data: Encoded) -> "Image.Image":
    """Return an image as the model is given it. Of an animation, that is the first frame."""
    image = read_header(name, data)
    try:
        return as_seen(image)
    except Exception as error:
        raise SampleError(f"{name} cannot be decoded: {str(error).rstrip('.') or type(error).__name__}.") from None


def as_seen(image: "Image.Image") -> "Image.Image":
    """Return an image as a viewer shows it: upright, in 8-bit RGB, and with white behind what is transparent."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        raise ValueError(f"its mode {image.mode} does not say which value is white. Convert it to 8 or 16 bits")
    if image.mode.startswith("I;16"):  # Pillow would clip it at 255
        grey = np.asarray(image)
        is_clear = grey == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, 255, grey >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def media_type(data: Encoded) -> str:
    return (read_header("an image", data).get_format_mimetype() or "").replace("image/mpo", "image/jpeg")
