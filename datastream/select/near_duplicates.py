"""Finding groups whose text is nearly that of an earlier one, with MinHash. Its time is linear in the text."""

from collections.abc import Iterator
from numbers import Real

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray
from rensa import RMinHash
from xxhash import xxh3_64_intdigest

from datastream.errors import ConfigError
from datastream.sample.ids import Numbers
from datastream.sample.scopes import own_chunks
from datastream.select.duplicates import context_hashes
from datastream.select.groups import mixed
from datastream.select.texts import blocks_of, messages_of, no_records
from datastream.select.words import TextWords
from datastream.store.subset import Subset

DEFAULT_SIMILARITY = 0.8
_SHINGLE_WORDS = 3
_SLOTS = 256
_CHANCE = 1 / 256  # that a slot's one byte agrees for unrelated texts
_PAIRS_AT_ONCE = 1 << 15


def checked_similarity(similarity: float | bool) -> float:
    if similarity is True:
        return DEFAULT_SIMILARITY
    if not isinstance(similarity, Real) or not 0.5 <= float(similarity) <= 1:
        raise ConfigError(f"near_dedup is {similarity!r:.80}, but it must be a similarity from 0.5 to 1, such as 0.8.")
    return float(similarity)


def near_repeats(samples: Subset, group: Numbers, similarity: float) -> NDArray[np.bool_]:
    """Tell for each sample whether its group is similar to an earlier one. It keeps 256 bytes for each group.

    The similarity is the share of all runs of three words in the two that both have. System prompts do not count.
    """
    _, group = np.unique(group, return_inverse=True)
    signatures = _signatures(samples, group)
    is_repeat = np.zeros(len(signatures), bool)
    # Two groups are compared if all slots of some band agree. Narrower bands find lower similarities.
    bands = signatures.view(np.uint64 if similarity >= 0.75 else np.uint32)
    needed = _SLOTS * (similarity + (1 - similarity) * _CHANCE)
    for band in bands.T:
        for later, earlier in _candidates(band):
            is_open = ~is_repeat[later]
            later, earlier = later[is_open], earlier[is_open]
            is_repeat[later] = (signatures[later] == signatures[earlier]).sum(axis=1) >= needed
    return is_repeat[group]


def _candidates(band: NDArray[np.unsignedinteger]) -> Iterator[tuple[Numbers, Numbers]]:
    """Pair each group with the first and the previous one of equal band, and not with all, which is quadratic."""
    order = np.argsort(band, kind="stable")
    is_new = np.append(True, band[order[1:]] != band[order[:-1]])
    first = np.maximum.accumulate(np.where(is_new, np.arange(len(order)), 0))
    places = np.flatnonzero(~is_new)
    for start in range(0, len(places), _PAIRS_AT_ONCE):
        own = places[start : start + _PAIRS_AT_ONCE]
        yield order[own], order[first[own]]
        yield order[own], order[own - 1]


def _signatures(samples: Subset, group: Numbers) -> NDArray[np.uint8]:
    """Return a byte of each slot of each group's MinHash. That of a group is the minimum over its samples."""
    contexts = np.concatenate([context_hashes(chunk) for chunk in own_chunks(samples)])
    signatures = np.empty((group.max() + 1, _SLOTS), np.uint8)
    waiting = np.bincount(group)
    open_groups: dict[int, NDArray[np.uint32]] = {}
    for block in blocks_of(samples):
        sketches = _sketches(_texts(samples, block), contexts[block.start : block.stop])
        own = group[block.start : block.stop]
        is_alone = (waiting[own] == 1) & ~np.isin(own, list(open_groups))
        signatures[own[is_alone]] = _one_byte(sketches[is_alone])
        for number, sketch in zip(own[~is_alone].tolist(), sketches[~is_alone], strict=True):
            open_groups[number] = np.minimum(sketch, open_groups.get(number, sketch))
            waiting[number] -= 1
            if waiting[number] == 0:
                signatures[number] = _one_byte(open_groups.pop(number))
    return signatures


def _texts(samples: Subset, block: range) -> list[str | None]:
    """Return each sample's text, or None if it is that of the piece before it."""
    texts: list[str | None] = []
    before = None
    for number, record in zip(block, samples.records(np.arange(block.start, block.stop)), strict=True):
        if record is None or record.content is None:
            raise no_records("near_dedup", samples.numbers[number])
        if record.piece and record.content == before:
            texts.append(None)
        else:
            messages = messages_of(record) or []
            texts.append("\n".join([message.text for message in messages if not message.is_system]))
        before = record.content
    return texts


def _sketches(texts: list[str | None], contexts: NDArray[np.uint64]) -> NDArray[np.uint32]:
    """Return each text's MinHash. Texts with different contexts have nothing in common."""
    present = np.flatnonzero([text is not None for text in texts])
    # A text without words stands for itself.
    words = TextWords.of([f"{text} {_as_word(text)}" for text in texts if text is not None])
    encoded = pc.dictionary_encode(words.words)
    vocabulary = np.array([xxh3_64_intdigest(word.encode()) for word in encoded.dictionary.to_pylist()], np.uint64)
    hashes, shingles = vocabulary[encoded.indices.to_numpy()], contexts[present][words.texts]
    for shift in range(_SHINGLE_WORDS):  # the last runs of a text are shorter, so that a short text has some
        is_inside = words.texts[shift:] == words.texts[: max(len(hashes) - shift, 0)]
        shingles[: len(is_inside)] += hashes[shift:] * is_inside
        shingles = mixed(shingles)
    offsets = words.texts.searchsorted(np.arange(len(present) + 1)).astype(np.uint64)
    sketches = np.full((len(texts), _SLOTS), np.iinfo(np.uint32).max, np.uint32)
    sketches[present] = RMinHash.digest_matrix_from_flat_token_hashes(shingles, offsets, _SLOTS, 0).to_rows()
    return sketches


def _as_word(text: str) -> str:
    return "" if any(map(str.isalnum, text)) else "x" + text.encode().hex()


def _one_byte(sketches: NDArray[np.uint32]) -> NDArray[np.uint8]:
    return ((sketches * np.uint32(0x9E3779B1)) >> np.uint32(24)).astype(np.uint8)
