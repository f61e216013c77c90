"""`stream.weights`: one weight for each sample or token, and each batch's part of it."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from datastream.errors import ConfigError
from datastream.stream.batch import Entry
from datastream.stream.batch_plan import BatchPlan


class ExampleWeights:
    """Holds the parameter, which is `[samples]` or `[samples, max_length]` and is not allocated until it is used."""

    _values: Tensor | None = None

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    @property
    def values(self) -> Tensor:
        if self._values is not None:
            return self._values
        with torch.inference_mode(False):  # or a first use during an evaluation would rule out any later gradient
            ones = torch.nn.Parameter(torch.ones(self.shape, dtype=torch.float32), requires_grad=False)
        first: Tensor = vars(self).setdefault("_values", ones)  # of all threads that got here
        return first

    @values.setter
    def values(self, values: Tensor) -> None:
        if not isinstance(values, Tensor) or values.shape != self.shape or not values.is_floating_point():
            found = f"{values.dtype} {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise ConfigError(f"weights must be a floating-point tensor of shape {list(self.shape)}, not {found}.")
        if not values.isfinite().all():
            raise ConfigError(f"weights{(~values.isfinite()).nonzero()[0].tolist()} is not a finite number.")
        self._values = values

    @property
    def requires_grad(self) -> bool:
        return self._values is not None and self._values.requires_grad

    def part(self, plan: BatchPlan) -> Entry:
        """Return the batch's weights: `[n]` for padded rows of one weight each, else lined up with its loss mask."""
        placement, per_token = plan.placement, len(self.shape) == 2
        per_row = not per_token and plan.geometry.layout == "padded"
        shape = (placement.rows,) if per_row else (placement.rows, placement.width // plan.parallel.cp_size)
        if self._values is None:
            return partial(np.full, shape, not placement.is_filler, np.float32)
        if placement.is_filler:  # zeros that are still attached to the graph
            return self._values[:0].sum() + self._values.new_zeros(shape)
        if per_row:
            return self._values[torch.from_numpy(plan.indices)]
        samples = torch.from_numpy(plan.indices[plan.sliced(placement.slots())])
        if not per_token:
            return self._values[samples]
        # A position past the last column has no target, so any weight will do there.
        columns = np.minimum(plan.token_offsets() + plan.shift, self.shape[1] - 1)
        return self._values[samples, torch.from_numpy(columns)]
