"""What a single sample keeps of the sequence that it came from, so that a list of samples forgets nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from datastream.sample.channel import LOSS_MASK, LOSS_WEIGHTS, TOKENS
from datastream.sample.origin import Facts
from datastream.sample.source_records import RecordRefs, RecordStore, WithoutContent

_IMAGES = "images"
TRAINING_SIGNAL = (LOSS_MASK.name, LOSS_WEIGHTS.name)
"""The channels that conversion derives from a record's text."""


class Lineage:
    """A sample's scope, facts and record, with the values that they describe.

    Args:
        values: The sample's fields and its own channels by name, which are not copied.
    """

    __slots__ = ("_described", "facts", "number", "scope", "store")

    def __init__(
        self, scope: str, facts: Facts, store: RecordStore | None, number: int, values: Mapping[str, Any]
    ) -> None:
        self.scope, self.facts, self.store, self.number = scope, facts, store, number
        self._described = {name: values.get(name) for name in (TOKENS.name, _IMAGES, *TRAINING_SIGNAL, *facts.scorers)}

    def for_values(self, values: Mapping[str, Any]) -> "Lineage":
        """Return what still holds for a sample with other values."""
        changed = {name for name, old in self._described.items() if not _are_equal(values.get(name), old)}
        store = self.store
        if not changed.isdisjoint((TOKENS.name, _IMAGES)):
            store = None
        elif store and not changed.isdisjoint(TRAINING_SIGNAL):
            store = WithoutContent(store)
        # A score depends only on what comes before it, so cutting a sample short changes none.
        rescored = [name for name in changed if not _starts_with(self._described[name], values.get(name))]
        facts = self.facts.without_scorers(rescored) if rescored else self.facts
        return Lineage(self.scope, facts, store, self.number, values)

    def __reduce__(self) -> tuple[Any, ...]:
        refs = record_refs_of([self]).detached()
        store = refs.stores[0] if refs.stores else None
        return Lineage, (self.scope, self.facts, store, 0, self._described)


def _are_equal(one: Any, other: Any) -> bool:
    return one == other if isinstance(one, list) and isinstance(other, list) else bool(np.array_equal(one, other))


def _starts_with(whole: Any, start: Any) -> bool:
    return whole is not None and start is not None and _are_equal(whole[: len(start)], start)


def record_refs_of(lineages: Sequence[Lineage | None]) -> RecordRefs:
    stores: dict[RecordStore, int] = {}
    store, number = np.full(len(lineages), -1), np.zeros(len(lineages), np.int64)
    for place, lineage in enumerate(lineages):
        if lineage and lineage.store:
            store[place] = stores.setdefault(lineage.store, len(stores))
            number[place] = lineage.number
    return RecordRefs(tuple(stores), store, number)
