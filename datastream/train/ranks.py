"""The processes that train together, and how they agree on small things without waiting for a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor

from datastream.errors import ConfigError, DatastreamError, on_all_ranks
from datastream.stream.parallel import Parallel, world

_Value = TypeVar("_Value")
# A group keeps its threads and sockets as long as the default group lives, so trainers share them.
_CPU_GROUPS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _cpu_group() -> Any:
    """Return the group for CPU tensors. None stands for the default group."""
    if world()[1] == 1 or dist.get_backend() == "gloo":
        return None
    if dist.group.WORLD not in _CPU_GROUPS:
        _CPU_GROUPS[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _CPU_GROUPS[dist.group.WORLD]


class Ranks:
    """All processes of the default group. Each run of `cp` neighbouring ranks shares its samples' positions."""

    def __init__(self, cp: int = 1) -> None:
        self.rank, self.size = world()
        if self.size % cp:
            raise ConfigError(f"cp is {cp}, which does not divide the {self.size} ranks. Start more with torchrun.")
        if self.size > 1 and not dist.is_initialized():
            raise ConfigError("this process is one of several ranks. Call torch.distributed.init_process_group first.")
        self.parallel = Parallel.from_world(cp)
        self.cpu_group = _cpu_group()

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, value: _Value) -> list[_Value]:
        """Return every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.cpu_group)
        return values

    def broadcast(self, value: _Value) -> _Value:
        """Return the first rank's value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0, self.cpu_group)
        return values[0]

    def sum(self, values: Tensor) -> Tensor:
        """Add up a CPU tensor over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(values, group=self.cpu_group)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all ranks after the block. If one fails in it they all do, instead of waiting for it forever."""
        failure = None
        try:
            yield
        except (DatastreamError, OSError) as error:
            failure = error
        for first_failure in filter(None, self.gather(failure)):
            raise on_all_ranks(first_failure)
