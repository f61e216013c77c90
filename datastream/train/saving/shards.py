"""A checkpoint's tensors, in one safetensors file for each rank. Any number of ranks can read them again.

A file has a rank's rows of each sharded tensor, and its header says at which row they start. That is the layout of
torch.distributed.checkpoint's safetensors storage, whose own writer copies all tensors to host memory twice.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from datastream.errors import FormatError
from datastream.train.modules.sharding import local_part
from datastream.train.ranks import Ranks
from datastream.train.saving.tensor_files import TensorReader, TensorWriter

_OFFSETS_KEY = "DCP_SHARDING_INFO"


def write_shards(folder: Path, common: Mapping[str, Tensor], own: Mapping[str, Tensor], ranks: Ranks) -> dict[str, str]:
    """Write the tensors that all ranks have or share, and this rank's own. Return the hash of each rank's file."""
    replicated = sorted(key for key, tensor in common.items() if not isinstance(tensor, DTensor))
    of_others = set(replicated) - set(replicated[ranks.rank :: ranks.size])
    tensors = {key: tensor for key, tensor in {**common, **own}.items() if key not in of_others}
    parts = {key: local_part(tensor) for key, tensor in tensors.items()}
    offsets = {}
    for key, tensor in tensors.items():
        offsets[key] = {"saved_offsets": [_first_row(tensor) if dim == 0 else 0 for dim in range(tensor.ndim)]}
    path = folder / f"shard-{ranks.rank + 1:05d}-model-00001-of-00001.safetensors"
    with ranks.together():
        file = TensorWriter(path, parts, {_OFFSETS_KEY: json.dumps(offsets)})
        for key, part in parts.items():
            file.write(key, part)
        digest = _sha256(path)
    return dict(ranks.gather((path.name, digest)))


def check_shards(folder: Path, hashes: Mapping[str, str], ranks: Ranks) -> None:
    """Refuse files that are not those that were written. Each rank reads its share of them."""
    with ranks.together():
        names = {path.name for path in folder.glob("*.safetensors")} | hashes.keys()
        for name in sorted(names)[ranks.rank :: ranks.size]:
            if not (folder / name).is_file() or _sha256(folder / name) != hashes.get(name):
                raise FormatError(
                    f"{folder / name} is missing, damaged or not part of the checkpoint. "
                    f"Restore it, or remove {folder} to go on from the checkpoint before."
                )


class _StoredRows(NamedTuple):
    file: TensorReader
    start: int
    stop: int


class ShardReader:
    """Reads a checkpoint's tensors. A rank reads only its own rows, a block at a time."""

    def __init__(self, folder: Path) -> None:
        self.layout: dict[str, Tensor] = {}
        """Each whole tensor's shape and dtype, on the meta device."""
        self._rows: dict[str, list[_StoredRows]] = defaultdict(list)
        for path in sorted(folder.glob("*.safetensors")):
            file = TensorReader(path)
            for key, offsets in json.loads(file.metadata[_OFFSETS_KEY]).items():
                self._note(file, key, offsets["saved_offsets"])

    def _note(self, file: TensorReader, key: str, offsets: list[int]) -> None:
        stored = file.empty(key)
        if stored.ndim:
            self._rows[key].append(_StoredRows(file, offsets[0], offsets[0] + len(stored)))
            stored = stored.new_empty(max(rows.stop for rows in self._rows[key]), *stored.shape[1:])
        else:
            self._rows[key].append(_StoredRows(file, 0, 1))
        self.layout[key] = stored

    def read_into(self, key: str, tensor: Tensor) -> Tensor:
        """Fill this rank's part of a tensor, and return the tensor."""
        part, first = torch.atleast_1d(local_part(tensor)), _first_row(tensor)
        for rows in self._rows[key]:
            start, stop = max(rows.start, first), min(rows.stop, first + len(part))
            if start < stop:
                rows.file.read_into(key, part[start - first : stop - first], start - rows.start)
        return tensor

    def read(self, key: str, parameter: Tensor | None = None) -> Tensor:
        """Return a tensor on a parameter's device, or on the CPU. With the parameter's shape it is sharded like it."""
        stored = self.layout[key]
        if parameter is not None and stored.shape == parameter.shape:
            return self.read_into(key, torch.zeros_like(parameter))
        return self.read_into(key, torch.zeros_like(stored, device="cpu" if parameter is None else parameter.device))


def _first_row(tensor: Tensor) -> int:
    """FSDP deals a tensor's rows out as `torch.chunk` does, so the last ranks may have fewer, or none."""
    if not isinstance(tensor, DTensor) or not tensor.ndim:
        return 0
    mesh = tensor.device_mesh
    rows_each = -(-len(tensor) // mesh.size())
    return min(rows_each * mesh.get_local_rank(), len(tensor))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
