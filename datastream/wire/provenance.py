"""What travels beside the rows of wire bytes: their scopes, their origin and the models behind their scores."""

import functools
from typing import Annotated

import msgspec
import numpy as np

from datastream.errors import WireError
from datastream.sample.ids import ID_COLUMNS
from datastream.sample.origin import NO_FACTS, Facts
from datastream.sample.samples import Samples, with_records
from datastream.sample.scopes import own_chunks
from datastream.sample.versions import StoredFormat

WIRE_PROVENANCE = StoredFormat(newest=1)
_Natural = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class WireProvenance(msgspec.Struct, frozen=True, omit_defaults=True):
    format_version: int
    facts: Facts = NO_FACTS
    scopes: list[str] = []
    """Without any, the rows are one new scope."""
    runs: list[tuple[_Natural, _Natural]] = []
    """The place in `scopes` and the length of each run of rows that have the same."""
    own_ids: dict[str, dict[str, str]] = {}
    """The columns keep scopes apart by suffixes, for other readers. These are the ids from before."""


def encode_provenance(samples: Samples, *, with_scopes: bool) -> bytes | None:
    """Return None if there is nothing to say."""
    if not with_scopes or not samples:
        return None if samples.facts == NO_FACTS else msgspec.json.encode(WireProvenance(1, samples.facts))
    scopes = samples.scopes(np.arange(len(samples)))
    starts = np.flatnonzero(np.diff(scopes, prepend=-1))
    runs = list(zip(scopes[starts].tolist(), np.diff(starts, append=len(samples)).tolist(), strict=True))
    provenance = WireProvenance(1, samples.facts, list(samples.scope_names), runs)
    for sent, own in zip(samples.chunks(), own_chunks(samples), strict=True):
        if sent.batch is not own.batch:
            for name in ID_COLUMNS:
                pairs = zip(sent.batch[name].to_pylist(), own.batch[name].to_pylist(), strict=True)
                provenance.own_ids.setdefault(name, {}).update((new, old) for new, old in pairs if new != old)
    return msgspec.json.encode(provenance)


@functools.lru_cache(maxsize=4)  # a queue sees the same with every put
def decode_provenance(text: bytes | None) -> WireProvenance:
    if text is None:
        return WireProvenance(1)
    return WIRE_PROVENANCE.decode(text, WireProvenance, "the provenance of the wire bytes")


def with_own_scopes(samples: Samples, provenance: WireProvenance) -> Samples:
    """Return decoded samples with the scopes and the ids that they had before they were sent."""
    if not provenance.scopes:
        return samples
    places, lengths = np.array(provenance.runs, np.int64).reshape(-1, 2).T
    if lengths.sum() != len(samples) or (places >= len(provenance.scopes)).any():
        raise WireError("the scopes of the wire bytes are not those of their samples.")
    if any(provenance.own_ids.values()):
        columns = {}
        for name in ID_COLUMNS:
            own = provenance.own_ids.get(name, {})
            columns[name] = [own.get(sent, sent) for sent in samples.table[name].to_pylist()]
        samples = with_records(samples, **columns)
    batches = [chunk.batch for chunk in samples.chunks()]
    return Samples.from_checked(batches, samples.channels, np.repeat(places, lengths), samples.facts, provenance.scopes)
