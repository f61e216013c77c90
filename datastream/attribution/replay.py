"""Visiting a run's states in reverse while keeping a fixed number of them, by Griewank's binomial checkpointing."""

import shutil
from collections.abc import Iterator
from math import comb
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from datastream.attribution.optimizer import RunState
from datastream.errors import StorageError


class Visit(NamedTuple):
    """Load the kept state `start`, and train up to the state `stop`. Keep that for later, or else use it now."""

    start: int
    stop: int
    keep: bool


def visits(states: int, slots: int) -> Iterator[Visit]:
    """Yield the fewest steps that use each state from `states - 1` down to 0, keeping `slots` at most, 0 included.

    No step is taken more than r times, for the least r with `comb(slots + r, r) >= states`.
    """
    # 4 states, 2 slots:  0->1 keep, 1->3 use, 1->2 use, 1 use, 0 use
    kept = [0]
    for wanted in reversed(range(states)):
        while len(kept) < slots and (stop := kept[-1] + _stride(wanted + 1 - kept[-1], slots + 1 - len(kept))) < wanted:
            yield Visit(kept[-1], stop, keep=True)
            kept.append(stop)
        yield Visit(kept[-1], wanted, keep=False)
        if kept[-1] == wanted:
            kept.pop()


def _stride(states: int, slots: int) -> int:
    """Return how far to go before keeping a state, with `slots` for these states, the first of which is kept."""
    repeats = 1
    while comb(slots + repeats, slots) < states:
        repeats += 1
    return max(1, comb(slots + repeats - 2, slots), states - comb(slots - 1 + repeats, repeats))


class SavedStates:
    """A stack of states, all of the shape of `first`, with room for `slots` of them in `folder`."""

    def __init__(self, folder: Path, first: RunState, slots: int) -> None:
        needed = slots * sum(tensor.nbytes for slot in first.slots for tensor in slot)
        if needed > (free := shutil.disk_usage(folder).free):
            raise StorageError(
                f"{slots} checkpoints take {needed:,} bytes, but {folder.parent} has {free:,} free. "
                "Lower checkpoints, or give another folder as scratch."
            )
        self._folder, self._updates = folder, dict[int, int]()
        self._shape = len(first.slots), len(first.slots[0])
        self._device = str(first.slots[0][0].device)
        self.put(0, first)

    def put(self, number: int, state: RunState) -> None:
        tensors = {f"{i}.{j}": tensor for i, slot in enumerate(state.slots) for j, tensor in enumerate(slot)}
        try:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, self._folder / str(number))
        except SafetensorError as error:
            raise StorageError(f"cannot write a checkpoint to {self._folder}: {error}") from None
        self._updates[number] = state.updates

    def get(self, number: int) -> RunState:
        tensors, (count, width) = load_file(self._folder / str(number), self._device), self._shape
        return RunState([tuple(tensors[f"{i}.{j}"] for j in range(width)) for i in range(count)], self._updates[number])

    def discard(self, number: int) -> None:
        if self._updates.pop(number, None) is not None:
            (self._folder / str(number)).unlink()
