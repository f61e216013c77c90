"""A sample as pieces of text, each with the value of one channel."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datastream.convert.chat.tokenizer import as_tokenizer, load_tokenizer, vocabulary_sha256
from datastream.errors import ConfigError, DatastreamWarning, NotFoundError
from datastream.sample.channel import ADVANTAGES, LOSS_MASK, LOSS_WEIGHTS
from datastream.sample.images.encoded import read_header
from datastream.sample.images.spans import find_spans
from datastream.sample.ragged import Ragged
from datastream.sample.sample import Sample, set_channels
from datastream.sample.samples import SampleSequence
from datastream.sample.targets import sample_targets
from datastream.store.dataset import Dataset

ATTRIBUTION = "attribution"
_ALIASES = {"mask": LOSS_MASK.name, "weight": LOSS_WEIGHTS.name, "advantage": ADVANTAGES.name}


class PaintedText(NamedTuple):
    """One token, or those that make up one character or one image. `value` is None where the channel says nothing."""

    position: int
    ids: list[int]
    text: str
    is_target: bool
    value: float | None
    image: bytes | None = None


def tokenizer_of(dataset: Dataset, tokenizer: Any = None, without: str = "Tokens are shown as ids") -> Any:
    """Return the tokenizer that made a dataset, or None with a warning. `tokenizer` is one, or its name."""
    origin = dataset.origin
    if tokenizer is None:
        try:
            if origin is None:
                raise NotFoundError("the dataset does not name its tokenizer.")
            tokenizer = load_tokenizer(origin.tokenizer)
        except NotFoundError as error:
            warnings.warn(f"{error} {without} unless you pass --tokenizer NAME.", DatastreamWarning, stacklevel=2)
            return None
    tokenizer = as_tokenizer(tokenizer)
    if origin and vocabulary_sha256(tokenizer) != origin.tokenizer_sha256:
        raise ConfigError(
            f"the vocabulary of {tokenizer.name_or_path} is not the one that made the dataset, so its text would be "
            "wrong. Pass the right one with --tokenizer NAME."
        )
    return tokenizer


def target_mask(sample: Sample) -> NDArray[np.bool_]:
    """Tell for each token, those of the prompt too, whether it is a target."""
    return np.pad(sample_targets(sample), (len(sample.tokens) - sample.response_length, 0))


class Painter:
    """Paints a dataset's samples by one channel: `by`, or else the first of `defaults` that the dataset has."""

    def __init__(
        self, dataset: SampleSequence, tokenizer: Any, by: str | None = None, defaults: tuple[str, ...] = ()
    ) -> None:
        self._tokenizer, self._images = tokenizer, dataset.image_processor
        scalar = {c.name: c for c in (LOSS_MASK, LOSS_WEIGHTS, *dataset.channels) if not c.shape or c.is_ragged}
        stored = dataset.schema.names
        defaults = (*defaults, ADVANTAGES.name, LOSS_WEIGHTS.name)
        by = by or next((name for name in defaults if name in stored and name in scalar), LOSS_MASK.name)
        channel = scalar.get(by) or scalar.get(_ALIASES.get(by, ""))
        if channel is None:
            raise ConfigError(
                f"the dataset has no channel {by!r} with a number or a list for each token. It has {', '.join(scalar)}."
            )
        self.channel = channel

    def pieces(self, sample: Sample, *, join_images: bool = True) -> list[PaintedText]:
        targets, values = target_mask(sample), self._values(sample)
        if self.channel.span == "response":
            values[~targets] = np.nan
        pieces, ids = [], sample.tokens.tolist()
        for start, stop, text, image in self._with_images(sample, ids, join_images):
            value = max((value for value in values[start:stop].tolist() if value == value), key=abs, default=None)
            pieces.append(PaintedText(start, ids[start:stop], text, any(targets[start:stop]), value, image))
        return pieces

    def lists(self, sample: Sample) -> dict[int, list[Any]]:
        """Return a ragged channel's list at each position. Its `value` there is the length of that list."""
        given = sample.channels.get(self.channel.name) if self.channel.is_ragged else None
        return {} if given is None else dict(enumerate(given.tolist(), len(sample.tokens) - len(given)))

    def _with_images(self, sample: Sample, ids: list[int], join: bool) -> Iterator[tuple[int, int, str, bytes | None]]:
        done = 0
        if join and self._images and sample.images:
            spans = find_spans(sample.tokens, len(sample.images), self._images).tolist()
            for place, ((start, stop), data) in enumerate(zip(spans, sample.images, strict=True)):
                yield from ((*text, None) for text in self._texts(ids, done, start))
                image, done = read_header(f"image {place}", data), stop
                facts = f"{image.width}x{image.height} {image.format}, {stop - start:,} tokens"
                yield start, stop, f"[image {place}: {facts}]", data
        yield from ((*text, None) for text in self._texts(ids, done, len(ids)))

    def _values(self, sample: Sample) -> NDArray[np.float64]:
        values = np.full(len(sample.tokens), np.nan)
        given: Any = set_channels(sample).get(self.channel.name, self.channel.default)
        if given is not None:
            given = Ragged.of(given).lengths if self.channel.is_ragged else given
            values[0 if self.channel.span == "tokens" else len(values) - sample.response_length :] = given
        return values

    def _texts(self, ids: list[int], first: int, end: int) -> list[tuple[int, int, str]]:
        if self._tokenizer is None:
            return [(place, place + 1, f"{ids[place]} ") for place in range(first, end)]
        backend = self._tokenizer.backend_tokenizer
        texts, start, context = [], first, max(first - 1, 0)
        for stop in range(first + 1, end + 1):
            # A token's text can depend on the one before it, and be the first bytes of a character.
            before = backend.decode(ids[context:start], skip_special_tokens=False)
            text = backend.decode(ids[context:stop], skip_special_tokens=False)[len(before) :]
            if backend.id_to_token(ids[stop - 1]) is None:
                text += f"<id {ids[stop - 1]}>"
            if not text.endswith("\ufffd") or stop - start == 8 or stop == end:
                texts.append((start, stop, text))
                context, start = start, stop
        return texts


def describe(sample: Sample) -> str:
    """Return one line of the facts about a sample that are not per token."""
    facts = [f"{len(sample.tokens):,} tokens", f"{target_mask(sample).sum():,} trained"]
    facts += [sample.status] if sample.status != "completed" else []
    for name in ("reward", "group_id", "rollout_id", "weight_versions", "adapter", "metadata"):
        value = getattr(sample, name)
        if value not in (None, []):
            facts.append(f"{name} {value!s:.200}")
    record = sample.record
    if record and record.place:
        facts.append(f"from {record.place}")
    return ", ".join(facts)


def strength(value: float, scale: float) -> float:
    """Return how strongly to colour a value, from 0 to 1. The root keeps small values visible beside a large one."""
    return float((abs(value) / scale) ** 0.5) if value else 0.0
