"""Writing safetensors files a block at a time. The library's own writer wants all tensors in host memory at once."""

import json
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from datastream.errors import ConfigError

DTYPES = {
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
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_BLOCK_ELEMENTS = 1 << 20


class TensorFile:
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


def blocks_of(tensor: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield a tensor's rows, a few MB at a time, on the CPU."""
    rows: Tensor = torch.atleast_1d(tensor.detach())
    if rows.numel():
        count = max(_BLOCK_ELEMENTS // rows.shape[1:].numel(), 1)
        for start in range(0, len(rows), count):
            yield rows[start : start + count].to(dtype).cpu()


def bytes_of(block: Tensor) -> memoryview:
    return block.contiguous().view(-1).view(torch.uint8).numpy().data


def check_range(tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Refuse weights that have become infinite in float16."""
    for name, tensor in tensors:
        if tensor.dtype == torch.float16 and tensor.isinf().any():
            raise ConfigError(f"{name} has values beyond the range of float16. Set save_dtype to bfloat16 or float32.")
