"""The Arrow column of images. It is a dictionary, so an image's bytes are there once however many rows use them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from datastream.sample.images.spans import ImageSpans

IMAGES = "images"
SPAN_FIELDS = [pa.field(name, pa.int32(), nullable=False) for name in ("start", "stop")]
_DATA = pa.field("data", pa.dictionary(pa.int32(), pa.large_binary()), nullable=False)
IMAGES_FIELD = pa.field(IMAGES, pa.list_(pa.struct([*SPAN_FIELDS, _DATA])), nullable=False)


def has_image_column(schema: pa.Schema) -> bool:
    """Data without images may have a channel of the same name."""
    place = schema.get_field_index(IMAGES)
    return place >= 0 and bool(schema.field(place).type == IMAGES_FIELD.type)


class PlacedImage(NamedTuple):
    """One image of a sample. Its placeholders are among `tokens[start:stop]`."""

    start: int
    stop: int
    data: memoryview
    digest: bytes
    """Equal for equal bytes, in any chunk."""


class ImageColumn:
    """Views of a column. Row i has the entries from `offsets[i]` to `offsets[i + 1]`. It trusts the array.

    Attributes:
        numbers: Each entry's image, as a place in `dictionary`.
    """

    def __init__(self, array: pa.ListArray) -> None:
        offsets: NDArray[np.int32] = array.offsets.to_numpy() if len(array) else np.zeros(1, np.int32)
        entries = array.values[offsets[0] : offsets[-1]]
        self.offsets, self.dictionary = offsets - offsets[0], entries.field("data").dictionary
        self.starts: NDArray[np.int32] = entries.field("start").to_numpy()
        self.stops: NDArray[np.int32] = entries.field("stop").to_numpy()
        self.numbers: NDArray[np.int32] = entries.field("data").indices.to_numpy()
        self._digests: dict[int, bytes] = {}

    def data(self, number: int) -> memoryview:
        return memoryview(self.dictionary[number].as_buffer()).cast("B")

    def digest(self, number: int) -> bytes:
        digest = self._digests.get(number)
        if digest is None:
            digest = self._digests[number] = xxh3_128_digest(self.data(number))
        return digest

    def entries(self, row: int) -> slice:
        return slice(self.offsets[row], self.offsets[row + 1])

    def row(self, row: int) -> list[PlacedImage]:
        own = zip(*(part[self.entries(row)].tolist() for part in (self.starts, self.stops, self.numbers)), strict=True)
        return [PlacedImage(start, stop, self.data(number), self.digest(number)) for start, stop, number in own]

    def copies(self, start: int, stop: int) -> list[list[bytes]]:
        """Return the images of some rows. Rows that use one image get the same object."""
        rows = [self.numbers[self.entries(row)].tolist() for row in range(start, min(stop, len(self.offsets) - 1))]
        copies = {number: bytes(self.data(number)) for number in set().union(*rows)}
        return [[copies[number] for number in numbers] for numbers in rows]

    def spans(self) -> ImageSpans:
        return ImageSpans(np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets)), self.starts, self.stops)

    def trimmed(self) -> pa.ListArray:
        """Return the column with only the images that its rows use, in the order of their first use.

        Taking or slicing rows keeps the whole dictionary.
        """
        used, firsts, numbers = np.unique(self.numbers, return_index=True, return_inverse=True)
        order = np.argsort(firsts)
        is_whole = np.array_equal(used[order], np.arange(len(self.dictionary)))
        dictionary = self.dictionary if is_whole else self.dictionary.take(used[order])
        return _array(self.offsets, self.starts, self.stops, np.argsort(order)[numbers], dictionary)


def image_array(images: Sequence[Sequence[bytes]], spans: Sequence[NDArray[np.int32]]) -> pa.ListArray:
    """Return the column of rows that have these images, each with its `[images, 2]` spans."""
    known: dict[bytes, int] = {}
    numbers = np.array([known.setdefault(image, len(known)) for row in images for image in row], np.int32)
    starts, stops = np.concatenate([np.empty((0, 2), np.int32), *spans]).T
    offsets = np.cumsum([0, *map(len, images)])
    return _array(offsets, starts, stops, numbers, pa.array(list(known), pa.large_binary()))


def _array(
    offsets: NDArray[np.integer],
    starts: NDArray[np.int32],
    stops: NDArray[np.int32],
    numbers: NDArray[np.integer],
    dictionary: pa.Array,
) -> pa.ListArray:
    data = pa.DictionaryArray.from_arrays(numbers.astype(np.int32), dictionary)
    entries = pa.StructArray.from_arrays([pa.array(starts), pa.array(stops), data], fields=[*SPAN_FIELDS, _DATA])
    return pa.ListArray.from_arrays(offsets.astype(np.int32), entries, IMAGES_FIELD.type)
