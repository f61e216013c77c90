"""safetensors files, written and read a block at a time.

The library's writer wants all tensors in host memory at once, and its reader loads a whole tensor to give a few rows.
"""

import json
import os
import struct
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from datastream.errors import ConfigError, FormatError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_BLOCK_ELEMENTS = 1 << 20


class TensorWriter:
    """A new file, whose header is written first. Its tensors then come one at a time, in any order.

    Args:
        layout: Tensors with the names, shapes and dtypes to store. They may be on the meta device.
    """

    def __init__(self, path: Path, layout: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
        self.path, self._layout = path, layout
        header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
        self._starts, start = {}, 0
        for name in sorted(layout, key=lambda name: -layout[name].itemsize):  # so that each is aligned
            tensor = layout[name]
            stop = start + tensor.nbytes
            header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, stop]}
            self._starts[name], start = start, stop
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header_bytes = path.write_bytes(struct.pack("<Q", len(text)) + text)

    def write(self, name: str, tensor: Tensor) -> None:
        """Store a tensor from any device, in the dtype that the layout gives it."""
        planned = self._layout[name]
        assert tensor.shape == planned.shape, name
        with self.path.open("r+b") as file:
            file.seek(self._header_bytes + self._starts[name])
            for block in blocks_of(tensor, planned.dtype):
                check_range([(name, block)])
                file.write(bytes_of(block))


class TensorReader:
    """An open file, which stays readable if it is removed."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        try:
            with safe_open(path, "pt", backend="pread"):  # which checks the header against the file
                (size,) = struct.unpack("<Q", os.pread(self._descriptor, 8, 0))
        except SafetensorError as error:
            raise FormatError(f"{path} is damaged: {error}") from None
        header = json.loads(os.pread(self._descriptor, size, 8))
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self._entries, self._header_bytes = header, 8 + size
        self.names: list[str] = list(header)

    def empty(self, name: str) -> Tensor:
        """Return a tensor's shape and dtype, on the meta device."""
        entry = self._entries[name]
        if entry["dtype"] not in _DTYPES:
            raise FormatError(f"{name} in {self._path} has the dtype {entry['dtype']}, which datastream cannot copy.")
        return torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta")

    def read_into(self, name: str, tensor: Tensor, first_row: int = 0) -> Tensor:
        """Fill a tensor on any device with stored rows, from `first_row` on. Return the tensor."""
        stored = torch.atleast_1d(self.empty(name))
        place = self._header_bytes + self._entries[name]["data_offsets"][0] + stored[:first_row].nbytes
        for rows in _row_blocks(tensor):
            block = torch.empty(rows.shape, dtype=stored.dtype)
            if os.preadv(self._descriptor, [bytes_of(block)], place) != block.nbytes:
                raise FormatError(f"{self._path} has become shorter since it was opened.")
            rows.copy_(block)
            place += block.nbytes
        return tensor


def blocks_of(tensor: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield a tensor's rows, a few MB at a time, on the CPU."""
    for rows in _row_blocks(tensor):
        yield rows.to(dtype).cpu()


def _row_blocks(tensor: Tensor) -> tuple[Tensor, ...]:
    rows: Tensor = torch.atleast_1d(tensor.detach())
    if not rows.numel():
        return ()
    return torch.split(rows, max(_BLOCK_ELEMENTS // rows.shape[1:].numel(), 1))


def bytes_of(block: Tensor) -> memoryview:
    return block.contiguous().view(-1).view(torch.uint8).numpy().data


def check_range(tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Refuse weights that have become infinite in float16."""
    for name, tensor in tensors:
        if tensor.dtype == torch.float16 and tensor.isinf().any():
            raise ConfigError(f"{name} has values beyond the range of float16. Set save_dtype to bfloat16 or float32.")
