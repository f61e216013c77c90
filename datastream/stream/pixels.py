"""A batch's images: their pixels, made by the model's own image processor, and where their placeholders are."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datastream.plan.geometry import Placement
from datastream.sample.images.column import PlacedImage
from datastream.sample.images.settings import ImageSettings

if TYPE_CHECKING:
    from datastream.convert.chat.pixels import Pixels

IMAGE_KEY = "images."
"""Starts the key of each of the processor's tensors in a batch."""


class BatchImages(NamedTuple):
    """Where a batch's images are, in its whole rows laid end to end."""

    settings: ImageSettings
    features: NDArray[np.int32]
    """For each placeholder, its row among the features of the batch's images. Other positions have -1."""
    spans: NDArray[np.int64]
    """`[uses, 3]`: where each use of an image starts and stops, and which of the batch's images it is."""
    grids: NDArray[np.int64] | None
    """Each image's size in patches, for models that take images of any size."""

    def block_stops(self) -> NDArray[np.int64] | None:
        """Return where each position's image stops, or 0, if the tokens of an image all attend to each other."""
        if self.settings.family != "gemma3" or not len(self.spans):
            return None
        stops = np.zeros(len(self.features), np.int64)
        for start, stop, _ in self.spans.tolist():
            stops[start:stop] = stop
        return stops

    @property
    def token_types_key(self) -> str | None:
        """The argument through which the model's own forward pass is told which tokens are placeholders."""
        return {"gemma3": "token_type_ids", "qwen_vl": "mm_token_type_ids"}.get(self.settings.family)


def pixels_for(settings: ImageSettings | None) -> "Pixels | None":
    if settings is None:
        return None
    from datastream.convert.chat.pixels import Pixels  # text pays nothing for it

    return Pixels(settings)


def place_images(
    pixels: "Pixels",
    images: Sequence[Sequence[PlacedImage]],
    samples: NDArray[np.int64],
    placement: Placement,
    tokens: NDArray[np.int64],
    *,
    repeats: bool,
) -> tuple[BatchImages, dict[str, NDArray[Any]]]:
    """Return where the images of some samples are, and their pixels under their keys.

    Args:
        repeats: Gives an image once for each use, as a model's own forward pass takes them, and not just once.
    """
    settings = pixels.settings
    features = np.full(tokens.size, -1, np.int32)
    known: dict[Hashable, tuple[int, int]] = {}  # each image's number, and its first row of features
    made: list[dict[str, NDArray[Any]]] = []
    spans, total = [], 0
    for sample, own, origin, length in zip(samples, images, placement.bounds, placement.lengths, strict=False):
        for number, image in enumerate(image for image in own if image.stop <= length):
            start, stop = origin + image.start, origin + image.stop
            places = start + np.flatnonzero(tokens.ravel()[start:stop] == settings.placeholder)
            key = start if repeats else (image.digest, len(places))
            if key not in known:
                known[key] = len(made), total
                total += len(places)
                made.append(pixels.of(f"sample {sample}: image {number}", image.data, len(places)))
            number_in_batch, first_row = known[key]
            features[places] = first_row + np.arange(len(places))
            spans.append((start, stop, number_in_batch))
    axis = 1 if settings.family == "idefics3" else 0  # it takes the tiles of all images as those of one sample
    arrays = {name: np.concatenate([own[name] for own in made], axis) for name in (made[0] if made else ())}
    placed = BatchImages(settings, features, np.array(spans, np.int64).reshape(-1, 3), arrays.get("image_grid_thw"))
    return placed, {IMAGE_KEY + name: values for name, values in arrays.items()}
