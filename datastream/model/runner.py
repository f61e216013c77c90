"""Running a model's body under the fastest attention backend that is exact for it."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, get_args

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from datastream.errors import ConfigError, check_choice
from datastream.model.attention.attend import KernelName
from datastream.model.attention.kernel_trial import kernel_problem, varlen_problem
from datastream.model.attention.rows import BatchRows, PackedRow, States, rows_of
from datastream.model.attention.transformers_hook import PASS_KEYWORD
from datastream.model.body import take_apart
from datastream.model.compiling import Compiler, compiles_only_callees, uncompiled
from datastream.model.head import Targets
from datastream.model.routing import check_routing
from datastream.model.traits import (
    check_adapters,
    embedding_table,
    has_long_rope,
    is_sharded,
    layers_of,
    rotary_problem,
    text_config,
)
from datastream.model.vision import ImageInputs
from datastream.model.wrapping import restore_wrappers, wrap_forward
from datastream.sample.channel import ROUTED_EXPERTS
from datastream.settings import BackendName
from datastream.stream.batch import Batch
from datastream.stream.upload import upload


class Backend(NamedTuple):
    name: str
    reason: str


class _Passes(NamedTuple):
    """The passes of the body that a batch needs."""

    rows: BatchRows
    body: Callable[[PackedRow], Tensor]
    idle: int
    """How many more this rank takes, because another has more samples."""
    repeats_prefixes: bool
    """Whether they run a tree one sample at a time, and so over more tokens than `max_tokens` counted."""


class Runner:
    """Tries the model once. The backend is chosen at each call, as a framework may move or cast the model later."""

    def __init__(self, model: Any, backend: BackendName = "auto") -> None:
        check_choice("backend", backend, get_args(BackendName))
        _check_unwrapped(model)
        self.parts = take_apart(model)
        self.asked = backend
        self._choices: dict[tuple[torch.device, torch.dtype, bool], Backend] = {}
        if backend not in ("auto", "serial"):
            self._refuse(self.parts.packing_problem)

    @property
    def can_share(self) -> bool:
        """Whether it computes a tree's shared prefixes once. If not, it runs a tree one sample at a time."""
        return self.asked != "serial" and not (self.parts.packing_problem or self.parts.sharing_problem)

    def check_sliceable(self, cp_size: int) -> None:
        """Refuse context parallelism for a model that needs each sample whole."""
        if cp_size > 1:
            self._refuse(self.parts.sharing_problem)

    def _refuse(self, problem: str | None) -> None:
        if problem:
            raise ConfigError(
                f"a {type(self.parts.model).__name__} cannot be packed or use context parallelism: {problem}. "
                "Use the backend 'auto' or 'serial', without context parallelism. Both then run one sample at a time."
            )

    def compile(self, **options: Any) -> None:
        """Compile the head, and each layer wherever it runs over a packed row. The options are `torch.compile`'s."""
        compiler = self.parts.head.compiler = Compiler(options)
        for layer in layers_of(self.parts.body):
            vars(layer)["compiler"] = compiler
            wrap_forward(layer, _compiled_layer, innermost=True)

    def backend(self) -> Backend:
        """Return the backend for where the model is now, under the autocast that is on now."""
        return self.backend_for(*self._device_and_dtype(), self.parts.model.training)

    def _device_and_dtype(self) -> tuple[torch.device, torch.dtype]:
        weight = embedding_table(self.parts.model)
        kind = weight.device.type
        return weight.device, torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype

    def backend_for(self, device: torch.device, dtype: torch.dtype, dropout: bool) -> Backend:
        """Return the backend for a model that computes there and in that dtype. On a GPU, its kernels are tried."""
        key = device, dtype, dropout
        if key not in self._choices:
            self._choices[key] = self._choose(*key)
        return self._choices[key]

    def _choose(self, device: torch.device, dtype: torch.dtype, dropout: bool) -> Backend:
        if self.parts.packing_problem:
            return Backend("serial", f"the model cannot be packed: {self.parts.packing_problem}")
        reason = "as configured"
        if self.asked == "serial":
            return Backend("serial", reason)
        if self.asked != "sdpa-reference":
            problem = self._varlen_problem(device, dtype, dropout)
            if problem is None:
                return Backend("varlen", "the fastest, and exact for this model")
            if self.asked == "varlen":
                raise ConfigError(f"the varlen backend {problem}. Use sdpa-reference.")
            reason = f"varlen {problem}"
        problem = self._sdpa_problem(device, dtype)
        if problem:
            reason += f". Attention is written out, which is slower, as SDPA's kernel {problem}"
        return Backend("sdpa-reference", reason)

    def _varlen_problem(self, device: torch.device, dtype: torch.dtype, dropout: bool) -> str | None:
        problem = varlen_problem(device, dtype) or self.parts.varlen_problem
        if problem:
            return problem
        config = text_config(self.parts.model)
        if dropout and any(getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop")):
            return "has no attention dropout, which this model uses unless dropout is off"
        return kernel_problem("varlen", device, dtype, self.parts.head_size)

    def _sdpa_problem(self, device: torch.device, dtype: torch.dtype) -> str | None:
        return kernel_problem("sdpa", device, dtype, self.parts.head_size) if device.type == "cuda" else None

    def _kernel(self) -> KernelName:
        if self.backend().name == "varlen":
            return "varlen"
        return "written-out" if self._sdpa_problem(*self._device_and_dtype()) else "sdpa"

    @compiles_only_callees
    def states(self, batch: Batch, per_loop: bool = False, *, replays: bool = False) -> States:
        """Return the hidden states that the batch's samples would have alone, with `replays` under their routing."""
        rows, body, idle, repeats_prefixes = self._passes(batch, per_loop, replays)
        if repeats_prefixes:
            recompute = torch.is_grad_enabled() and not self._is_sharded()
            return self._finished(rows.predicting_states(body, idle=idle, recompute=recompute), rows)
        states = []
        for row in rows.rows:
            states.append(body(row))
        for _ in range(idle):
            states.append(body(rows.rows[0])[..., :0, :])
        return self._finished(rows.join(states), rows)

    @uncompiled
    def _finished(self, states: States, rows: BatchRows) -> States:
        # Activation checkpointing runs layers in the backward pass, by when they may have lost their wrappers.
        if states.values.requires_grad:
            states.values.register_hook(functools.partial(restore_wrappers, self.parts.body))
        if rows.rows[0].routing is None:
            return states
        shares = [torch.stack(list(row.rerouted.values())).float().mean(0)[None, :, None] for row in rows.rows]
        targets = Targets(rows.join(shares), rows.rows[0].batch)
        by_target = targets.states[:, 0].index_select(0, upload(targets.rows, targets.states.device))
        return states._replace(rerouted=targets.spread(by_target))

    @uncompiled
    def _is_sharded(self) -> bool:
        return is_sharded(self.parts.body)

    @uncompiled
    def _passes(self, batch: Batch, per_loop: bool, replays: bool) -> _Passes:
        self._check_takes(batch)
        parts, device = self.parts, batch["input_ids"].device
        restore_wrappers(parts.body)
        is_tree = batch.layout == "tree"
        serial = self.backend().name == "serial" or (is_tree and not self.can_share)
        if device.type == "cuda" and (serial or batch.plan.images is not None):
            # The model's own SDPA would try cuDNN first, which plans for about a second for each new length. A context
            # would end before activation checkpointing runs the layers again, so this holds for the whole process.
            torch.backends.cuda.enable_cudnn_sdp(False)
        images = None
        if batch.plan.images is not None:
            parts.check_reads(batch.plan.images.settings)
            images = ImageInputs(parts.model, batch)
        rows = rows_of(batch, self._kernel(), serial=serial)
        if replays and ROUTED_EXPERTS in batch:
            experts = parts.experts()
            check_routing(batch, experts, may_wait=False)
            for row in rows.rows:
                row.routing = experts.of_blocks(row.values(ROUTED_EXPERTS)[0])
        alone = serial and batch.parallel.cp_size == 1
        body = functools.partial(parts.states, alone=alone, per_loop=per_loop, images=images)
        idle = 0
        if serial and self._is_sharded():  # each pass gathers the weights, so all ranks must take as many
            most = torch.tensor(len(rows.rows), device=device)
            dist.all_reduce(most, dist.ReduceOp.MAX)
            idle = int(most) - len(rows.rows)
        return _Passes(rows, body, idle, repeats_prefixes=serial and is_tree)

    def _check_takes(self, batch: Batch) -> None:
        model = self.parts.model
        _check_unwrapped(model, self.parts.head.projection)
        check_adapters(model)  # which may have been added since the trial
        self.check_sliceable(batch.parallel.cp_size)
        problem = None if has_long_rope(model) else rotary_problem(model, batch.lengths)
        if problem:
            raise ConfigError(f"a {type(model).__name__} cannot run this batch: {problem}. Lower max_length.")


@compiles_only_callees
def _compiled_layer(layer: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    current = options.get(PASS_KEYWORD)
    row = None if current is None else current.row
    for argument in arguments:  # a looped model hands its layers the row itself
        if isinstance(argument, PackedRow):
            row = argument
    # Generation has no row, and PyTorch would compile again for a single token.
    if row is None or len(row.columns) < 2:
        return forward(*arguments, **options)
    with current or nullcontext():  # activation checkpointing runs a layer again after the pass has ended
        return vars(layer)["compiler"](forward, *arguments, **options)


def _check_unwrapped(*modules: Any) -> None:
    """The body and the head are called apart, and the head as often as this rank's targets need."""
    if any(isinstance(module, DistributedDataParallel | FSDPModule | FullyShardedDataParallel) for module in modules):
        raise ConfigError(
            "the model or its head is wrapped for DDP or FSDP. Wrap the LogProbModel instead: "
            "DistributedDataParallel(LogProbModel(model)), or fully_shard on each layer and then on the LogProbModel."
        )
