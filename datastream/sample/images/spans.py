"""Where images are among the tokens. An image's span runs from its first placeholder to just after its last."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from datastream.errors import SampleError
from datastream.sample.images.settings import ImageSettings


def find_spans(tokens: NDArray[np.int32], images: int, settings: ImageSettings) -> NDArray[np.int32]:
    """Return `[images, 2]` starts and stops, or refuse tokens that do not stand for that many images."""
    # a i i i i b i i  in blocks of 2  ->  1-3 3-5 6-8.   With b before the last tile  ->  1-8
    places, block = np.flatnonzero(tokens == settings.placeholder), settings.block
    firsts = np.flatnonzero(np.diff(places, prepend=-2) > 1)
    if block is not None:
        if (firsts % block).any() or len(places) % block:
            sizes = np.diff(firsts, append=len(places))
            raise SampleError(
                f"it has {sizes[sizes % block > 0][0]} image placeholders (token {settings.placeholder}) in a row, but "
                f"the processor writes {block} at a time. Pass the tokens as the processor gives them, and do not "
                "truncate inside an image."
            )
        firsts = np.arange(0, len(places), block)
    starts, stops = places[firsts], places[np.append(firsts, len(places))[1:] - 1] + 1
    tag = settings.before_last_block
    if tag:
        before = starts[:, None] + np.arange(-len(tag), 0)
        is_last = (before[:, 0] >= 0) & (tokens.take(before, mode="clip") == tag).all(axis=1)
        if not is_last[-1:].all():
            raise SampleError("its tokens end in the middle of an image. Truncate before the image, or after it.")
        starts, stops = starts[np.roll(is_last, 1)], stops[is_last]
    if len(starts) != images:
        raise SampleError(
            f"it has {images} images, but its placeholders (token {settings.placeholder}) stand for {len(starts)}. "
            "Pass the tokens as the processor gives them, and each image in their order."
        )
    return np.stack([starts, stops], axis=1).astype(np.int32)


def check_untrained(spans: NDArray[np.int32], prompt_length: int, mask: NDArray[np.int32] | None) -> None:
    for start, stop in spans[spans[:, 1] > prompt_length].tolist():
        if mask is None or mask[max(start - prompt_length, 0) : stop - prompt_length].any():
            raise SampleError(
                f"the image at the tokens {start} to {stop - 1} is marked for training, but a model cannot predict an "
                "image's tokens. Set loss_mask to 0 there."
            )


class ImageSpans(NamedTuple):
    """The spans of all images of some samples, in order: the number of each one's sample, its start and its stop."""

    sample: NDArray[np.int64]
    start: NDArray[np.int32]
    stop: NDArray[np.int32]

    @classmethod
    def concat(cls, parts: Iterable[tuple[int, "ImageSpans"]]) -> "ImageSpans":
        """Join parts, each of which comes with the number of its first sample."""
        moved = [part._replace(sample=part.sample + first) for first, part in parts if len(part.sample)]
        return cls._make(map(np.concatenate, zip(NO_SPANS, *moved, strict=True)))

    def of_samples(self, numbers: NDArray[np.int64]) -> "ImageSpans":
        """Return the spans of some samples, which ascend, with each sample numbered by its place among them."""
        kept = np.isin(self.sample, numbers)
        return ImageSpans(numbers.searchsorted(self.sample[kept]), self.start[kept], self.stop[kept])

    def cut(self, lengths: NDArray[np.int32], limit: int) -> NDArray[np.int32]:
        """Return each sample's length, cut at `limit` or before the image that this would split. It can be 0."""
        cut, is_split = np.minimum(lengths, limit), (self.start < limit) & (limit < self.stop)
        cut[self.sample[is_split]] = self.start[is_split]
        return cut


NO_SPANS = ImageSpans(np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0, np.int32))
