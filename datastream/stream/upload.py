"""Copying small arrays to a device without making the host wait for it."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Return the values on the device. On the CPU, the result shares their memory."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        # From memory that is not pinned, CUDA may first wait for all the kernels that are queued.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
