"""Running a model's body under the fastest attention backend that is exact for it."""

import functools
from typing import Any, Literal, NamedTuple, get_args

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from datastream.errors import ConfigError, check_choice
from datastream.model.attention.kernels import sdpa_by_segment, varlen, varlen_problem, varlen_trial
from datastream.model.attention.rows import States, hidden_states
from datastream.model.body import take_apart
from datastream.model.traits import (
    check_adapters,
    embedding_table,
    has_long_rope,
    is_sharded,
    rotary_problem,
    text_config,
)
from datastream.model.vision import ImageInputs
from datastream.stream.batch import Batch

BackendName = Literal["auto", "serial", "sdpa-reference", "varlen"]
_SHARDED = FSDPModule, FullyShardedDataParallel


class Backend(NamedTuple):
    name: str
    reason: str


class Runner:
    """Tries the model once. The backend is chosen at each call, as a framework may move or cast the model later."""

    def __init__(self, model: Any, backend: BackendName = "auto") -> None:
        check_choice("backend", backend, get_args(BackendName))
        _check_unwrapped(model)
        self.parts, self.asked = take_apart(model), backend
        self._choices: dict[tuple[torch.device, torch.dtype, bool], Backend] = {}
        self._refuse(self.parts.packing_problem if backend not in ("auto", "serial") else None)

    @property
    def can_share(self) -> bool:
        """Whether it computes a tree's shared prefixes once. If not, it runs a tree one sample at a time."""
        return self.asked != "serial" and not (self.parts.packing_problem or self.parts.sharing_problem)

    def check_sliceable(self, cp_size: int) -> None:
        self._refuse(self.parts.sharing_problem if cp_size > 1 else None)

    def _refuse(self, problem: str | None) -> None:
        if problem:
            raise ConfigError(
                f"a {type(self.parts.model).__name__} cannot be packed or use context parallelism: {problem}. "
                "Use the backend 'auto' or 'serial', without context parallelism. Both then run one sample at a time."
            )

    def backend(self) -> Backend:
        """Return the backend for where the model is now, under the autocast that is on now."""
        weight = embedding_table(self.parts.model)
        kind = weight.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        return self.backend_for(weight.device, dtype, self.parts.model.training)

    def backend_for(self, device: torch.device, dtype: torch.dtype, dropout: bool) -> Backend:
        if (key := (device, dtype, dropout)) not in self._choices:
            self._choices[key] = self._choose(*key)
        return self._choices[key]

    def _choose(self, device: torch.device, dtype: torch.dtype, dropout: bool) -> Backend:
        if problem := self.parts.packing_problem:
            return Backend("serial", f"the model cannot be packed: {problem}")
        if self.asked in ("serial", "sdpa-reference"):
            return Backend(self.asked, "as configured")
        problem, config = varlen_problem(device, dtype) or self.parts.varlen_problem, text_config(self.parts.model)
        if dropout and any(getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop")):
            problem = problem or "has no attention dropout, which this model uses unless dropout is off"
        problem = problem or varlen_trial(device, dtype)
        if problem and self.asked == "varlen":
            raise ConfigError(f"the varlen backend {problem}. Use sdpa-reference.")
        if problem:
            return Backend("sdpa-reference", f"varlen {problem}")
        return Backend("varlen", "the fastest, and exact for this model")

    def states(self, batch: Batch, per_loop: bool = False) -> States:
        parts, is_slice = self.parts, batch.parallel.cp_size > 1
        _check_unwrapped(parts.model, parts.head.projection)
        check_adapters(parts.model)  # which may have been added since the trial
        self.check_sliceable(batch.parallel.cp_size)
        if not has_long_rope(parts.model) and (problem := rotary_problem(parts.model, batch.lengths)):
            raise ConfigError(f"a {type(parts.model).__name__} cannot run this batch: {problem}. Lower max_length.")
        name = self.backend().name
        serial = name == "serial" or (batch.layout == "tree" and not self.can_share)
        seen = None
        if (images := batch.plan.images) is not None:
            parts.check_reads(images.settings)
            seen = ImageInputs(parts.model, batch)
            if name == "varlen" and images.block_stops() is not None:
                if self.asked == "varlen":
                    raise ConfigError("the varlen backend cannot attend both ways within an image. Use 'auto'.")
                name = "sdpa-reference"
        body = functools.partial(parts.states, alone=serial and not is_slice, per_loop=per_loop, images=seen)
        kernel = varlen if name == "varlen" else sdpa_by_segment
        return hidden_states(body, batch, kernel, serial=serial, passes=self._passes(batch) if serial else 1)

    def _passes(self, batch: Batch) -> int:
        """A sharded model gathers its weights in each pass, so all ranks must take as many."""
        if not is_sharded(self.parts.body):
            return len(batch.lengths)
        passes = torch.tensor(len(batch.lengths), device=batch["input_ids"].device)
        dist.all_reduce(passes, dist.ReduceOp.MAX)
        return int(passes)


def _check_unwrapped(*modules: Any) -> None:
    """The body and the head are called apart, and the head as often as this rank's targets need."""
    if any(isinstance(module, (DistributedDataParallel, *_SHARDED)) for module in modules):
        raise ConfigError(
            "the model or its head is wrapped for DDP or FSDP. Wrap the LogProbModel instead: "
            "DistributedDataParallel(LogProbModel(model)), or fully_shard on each layer and then on the LogProbModel."
        )
