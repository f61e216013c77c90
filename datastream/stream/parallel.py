"""A process's place among the data-parallel and context-parallel ranks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, get_args
from weakref import WeakKeyDictionary

import torch.distributed as dist

from datastream.errors import ConfigError, check_choice, check_count
from datastream.plan.geometry import CpLayout

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_DATA_DIMENSIONS = ("dp", "dp_replicate", "dp_shard", "replicate", "shard", "ddp", "fsdp", "data")
_SAME_DATA_DIMENSIONS = ("tp", "pp")
_MESH_GROUPS: dict[str, Any] = {}
# A group keeps its threads and sockets as long as the default group lives, so each is made once.
_CONTEXT_GROUPS: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Parallel:
    """Which share of each step this process takes. `Parallel()` takes all of it.

    Data-parallel ranks take different samples. The context-parallel ranks of one data-parallel rank take different
    positions of the same samples. Tensor-parallel and pipeline ranks pass the same `Parallel`, and get the same data.
    """

    dp_rank: int = 0
    dp_size: int = 1
    cp_rank: int = 0
    cp_size: int = 1
    cp_layout: CpLayout = "zigzag"
    # Process groups cannot be pickled, and a batch can, so it holds their names.
    _group_names: tuple[str | None, ...] | None = field(default=None, init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_choice("cp_layout", self.cp_layout, get_args(CpLayout))
        for kind, rank, size in (("dp", self.dp_rank, self.dp_size), ("cp", self.cp_rank, self.cp_size)):
            check_count(f"{kind}_size", size)
            check_count(f"{kind}_rank", rank, minimum=0)
            if rank >= size:
                raise ConfigError(f"{kind}_rank is {rank}, but {kind}_size={size} has the ranks 0 to {size - 1}.")

    @property
    def size(self) -> int:
        """The count of ranks that share each step."""
        return self.dp_size * self.cp_size

    @property
    def reaches_others(self) -> bool:
        """Whether this process has process groups with the ranks that it shares each step with."""
        if self._group_names is not None:
            return True
        return dist.is_initialized() and world() == (self.dp_rank * self.cp_size + self.cp_rank, self.size)

    @classmethod
    def from_world(cls, cp_size: int = 1, cp_layout: CpLayout = "zigzag") -> "Parallel":
        """Share each step among all processes. Each run of `cp_size` neighbouring ranks is a context group."""
        rank, size = world()
        check_count("cp_size", cp_size)
        if size % cp_size:
            raise ConfigError(f"cp_size is {cp_size}, which does not divide the {size} ranks.")
        return cls(rank // cp_size, size // cp_size, rank % cp_size, cp_size, cp_layout)

    @classmethod
    def from_mesh(
        cls,
        mesh: "DeviceMesh",
        *,
        dp: str | Sequence[str] | None = None,
        cp: str | None = None,
        cp_layout: CpLayout = "zigzag",
    ) -> "Parallel":
        """Read this process's place from a device mesh.

        Without `dp` and `cp`, each dimension must have a usual name: `dp`, `dp_replicate`, `dp_shard`, `cp`, `tp`, `pp`
        and the like. With `dp`, the ranks of a dimension that is not named get the same data.
        """
        names, coordinate = mesh.mesh_dim_names, mesh.get_coordinate()
        if names is None or coordinate is None:
            raise ConfigError("from_mesh needs a mesh that has mesh_dim_names and includes this rank.")
        cp = cp or ("cp" if "cp" in names else None)
        if dp is None:
            dp = [name for name in names if name in _DATA_DIMENSIONS]
            unknown = [name for name in names if name not in (*dp, cp, *_SAME_DATA_DIMENSIONS)]
            if unknown:
                raise ConfigError(
                    f"it is unclear whether the mesh dimension {unknown[0]!r} splits the data. "
                    "List the data-parallel ones in dp=."
                )
        places = dict(zip(names, zip(coordinate, mesh.shape, strict=True), strict=True))
        dp_rank, dp_size = 0, 1
        dp = [dp] if isinstance(dp, str) else dp
        for name in dp:
            check_choice("dp", name, set(names) - {cp})
            dp_rank, dp_size = dp_rank * places[name][1] + places[name][0], dp_size * places[name][1]
        if cp is not None:
            check_choice("cp", cp, names)
        parallel = cls(dp_rank, dp_size, *(places[cp] if cp else (0, 1)), cp_layout)
        groups = [mesh.get_group(name) if name else None for name in (cp, *dp)]
        _MESH_GROUPS.update({group.group_name: group for group in groups if group is not None})
        vars(parallel)["_group_names"] = tuple(group and group.group_name for group in groups)
        return parallel


def context_group(parallel: Parallel) -> Any:
    """Return the process group of the ranks that hold the other positions of this rank's samples."""
    if parallel._group_names is not None:
        return _MESH_GROUPS[str(parallel._group_names[0])]
    _check_is_of_world(parallel)
    if parallel.dp_size == 1:
        return dist.group.WORLD
    made = _CONTEXT_GROUPS.setdefault(dist.group.WORLD, {})
    if parallel.cp_size not in made:
        made[parallel.cp_size] = dist.new_subgroups(parallel.cp_size)[0]
    return made[parallel.cp_size]


def step_groups(parallel: Parallel) -> list[Any]:
    """Return process groups such that a sum over each in turn is a sum over all ranks that share the step."""
    if parallel.size == 1:
        return []
    if parallel._group_names is not None:
        return [_MESH_GROUPS[name] for name in parallel._group_names if name is not None]
    _check_is_of_world(parallel)
    return [dist.group.WORLD]


def _check_is_of_world(parallel: Parallel) -> None:
    if not parallel.reaches_others:
        raise ConfigError(
            f"the batch was made for {parallel}, but this process has no process group to reach the other ranks. Call "
            "torch.distributed.init_process_group, and make the stream with Parallel.from_world(), "
            "Parallel.from_mesh(mesh) or parallel=trainer.parallel."
        )


def world() -> tuple[int, int]:
    """Return this process's rank and the count of ranks, also before a launcher's process group is initialised."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def resolve_parallel(parallel: Parallel | None) -> Parallel:
    if parallel is None and (size := world()[1]) > 1:
        raise ConfigError(
            f"this process is one of {size} ranks, so the stream must be told its share. Pass "
            "parallel=Parallel.from_world(), Parallel.from_mesh(mesh), or Parallel() for all the data on every rank."
        )
    return parallel or Parallel()
