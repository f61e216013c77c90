"""What a target is: a response token with mask 1 that is not its sample's first, in a sample that is trained."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from datastream.sample.channel import LOSS_MASK
from datastream.sample.chunk import Chunk
from datastream.sample.images.settings import ImageSettings
from datastream.sample.images.spans import find_spans
from datastream.sample.records import UNTRAINED_STATUSES
from datastream.sample.sample import Sample


def first_possible_target(prompt_length: Any) -> Any:
    """Return the position at which targets can start, for one sample or for an array. Nothing predicts position 0."""
    return np.maximum(prompt_length, 1)


def response_targets(prompt_length: int, response_length: int, mask: NDArray[Any] | None) -> NDArray[np.bool_]:
    """Tell for each response token of a sample that is trained whether it is a target."""
    is_target = np.ones(response_length, bool) if mask is None else mask != 0
    is_target[: first_possible_target(prompt_length) - prompt_length] = False
    return is_target


def sample_targets(sample: Sample) -> NDArray[np.bool_]:
    """Tell for each response token whether it is a target."""
    if sample.status in UNTRAINED_STATUSES:
        return np.zeros(sample.response_length, bool)
    return response_targets(len(sample.tokens) - sample.response_length, sample.response_length, sample.loss_mask)


def outside_images(sample: Sample, settings: ImageSettings) -> NDArray[np.bool_]:
    """Tell for each response token whether it is in no image's span, and so could be a target."""
    is_outside = np.ones(len(sample.tokens), bool)
    for start, stop in find_spans(sample.tokens, len(sample.images), settings).tolist():
        is_outside[start:stop] = False
    return is_outside[len(is_outside) - sample.response_length :]


def chunk_targets(chunk: Chunk) -> NDArray[np.bool_]:
    """Tell for each response token of a chunk, end to end, whether it is a target."""
    responses = chunk.response_lengths
    is_target = np.repeat(_is_trained(chunk), responses)
    mask = chunk.columns.get(LOSS_MASK.name)
    if mask is not None:
        is_target[np.repeat(mask.is_set, responses)] &= mask.values[mask.offsets[0] : mask.offsets[-1]] != 0
    prompts = chunk.lengths - responses
    is_target[(responses.cumsum() - responses)[first_possible_target(prompts) > prompts]] = False
    return is_target


def response_positions(chunk: Chunk) -> NDArray[np.bool_]:
    """Tell for each token of a chunk, end to end, whether it is in a response."""
    sizes = np.stack([chunk.lengths - chunk.response_lengths, chunk.response_lengths], axis=1)
    return np.repeat(np.tile([False, True], len(chunk)), sizes.ravel())


def target_positions(chunk: Chunk) -> NDArray[np.bool_]:
    """Tell for each token of a chunk, end to end, whether it is a target."""
    is_response = response_positions(chunk)
    is_target = np.zeros(len(is_response), bool)
    is_target[is_response] = chunk_targets(chunk)
    return is_target


def count_targets(chunk: Chunk) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return each sample's count of targets, and the position of the first, or its length if it has none."""
    lengths = chunk.lengths
    prompts = lengths - chunk.response_lengths
    first = first_possible_target(prompts)
    counts = lengths - first
    mask = chunk.columns.get(LOSS_MASK.name)
    if mask is not None:
        is_target = mask.values[mask.offsets[0] : mask.offsets[-1]] != 0
        rows = np.flatnonzero(np.diff(mask.offsets))
        starts = mask.offsets[rows] - mask.offsets[0]
        is_target[starts[first[rows] > prompts[rows]]] = False
        counts = np.where(mask.is_set, 0, counts)
        counts[rows] = np.add.reduceat(is_target, starts, dtype=np.int32)
        # A first target is at the start of its row, or where the mask changes. Those places are few.
        changes = np.append(np.flatnonzero(is_target[1:] != is_target[:-1]) + 1, len(is_target))
        places = np.where(is_target[starts], starts, changes[changes.searchsorted(starts, "right")])
        first[rows] = places - starts + prompts[rows]
    counts = np.where(_is_trained(chunk), counts, 0)
    return counts.astype(np.int32), np.where(counts > 0, first, lengths).astype(np.int32)


def _is_trained(chunk: Chunk) -> NDArray[np.bool_]:
    return ~np.asarray(pc.is_in(chunk.batch["status"], pa.array(UNTRAINED_STATUSES)), bool)
