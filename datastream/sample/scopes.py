"""Reading a sequence of samples together with the scopes of its ids."""

from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from datastream.sample.chunk import Chunk
from datastream.sample.ids import Ids, Numbers, keep_apart

if TYPE_CHECKING:
    from datastream.sample.samples import SampleSequence


def own_chunks(samples: "SampleSequence") -> Iterator[Chunk]:
    """Yield the chunks with the ids that their samples were given, which need `all_scopes` beside them."""
    return map(samples.chunk, range(len(samples.chunk_starts) - 1))


def all_scopes(samples: "SampleSequence") -> Numbers | None:
    """Return each sample's scope, or None if all have the same."""
    scopes = samples.scopes(np.arange(len(samples)))
    return None if is_constant(scopes) else scopes


def is_constant(numbers: Numbers) -> bool:
    return not (numbers != numbers[:1]).any()


def batches_apart(samples: "SampleSequence", *, verify: bool = False) -> Iterator[pa.RecordBatch]:
    """Yield each chunk's record batch, with ids that keep the rollouts and groups as they are in a single scope."""
    read = samples.verified_chunk if verify else samples.chunk
    batches = (read(number).batch for number in range(len(samples.chunk_starts) - 1))
    scopes = all_scopes(samples)
    if scopes is None:
        return batches
    ahead = Ids(chunk.batch for chunk in own_chunks(samples))
    return keep_apart(zip(batches, np.split(scopes, samples.chunk_starts[1:-1]), strict=True), ahead)


def batches_by_scope(samples: "SampleSequence") -> Iterable[Iterable[pa.RecordBatch]]:
    """Return the batches of one scope after another, or those of a single scope if the scopes are interleaved.

    They are verified, or a copy would put damage under a fresh checksum.
    """
    scopes = all_scopes(samples)
    if scopes is not None:
        starts = np.flatnonzero(np.diff(scopes, prepend=-1))
        if len(np.unique(scopes[starts])) == len(starts):
            return (map(itemgetter(1), run) for _, run in groupby(_cut_at(samples, starts), itemgetter(0)))
    return [batches_apart(samples, verify=True)]


def _cut_at(samples: "SampleSequence", starts: Numbers) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield pieces of the chunks, each with the count of `starts` up to its first sample."""
    for number, (first, stop) in enumerate(pairwise(samples.chunk_starts.tolist())):
        batch = samples.verified_chunk(number).batch
        low, high = starts.searchsorted([first + 1, stop]).tolist()
        for run, (start, end) in enumerate(pairwise([first, *starts[low:high].tolist(), stop]), low):
            yield run, batch[start - first : end - first]
