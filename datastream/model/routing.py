"""Routing replay: a mixture-of-experts model uses the experts that were recorded, with weights from its own router.

One mechanism serves every model. While a block of experts runs, its `topk` gives the recorded experts and their scores.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.module_tracker import ModuleTracker

from datastream.errors import ConfigError, SampleError
from datastream.model.attention.rows import PackedRow
from datastream.model.attention.transformers_hook import PASS_KEYWORD
from datastream.model.compiling import compiles_only_callees, uncompiled
from datastream.model.probe import agree
from datastream.model.traits import decoder_of, layers_of, text_config
from datastream.model.wrapping import has_wrappers, wrap_forward
from datastream.sample.channel import ROUTED_EXPERTS
from datastream.stream.batch import Batch

_INSTEAD = f'To let the model choose its experts itself, set ignore = ["{ROUTED_EXPERTS}"] in the loss.'
_COUNT_NAMES = ("num_experts", "num_local_experts", "n_routed_experts")
_HANDED_ROW: ContextVar[PackedRow | None] = ContextVar("handed row", default=None)


class Experts(NamedTuple):
    """A model's blocks of experts. Each sends a token to `chosen` of its `total`."""

    blocks: dict[int, nn.Module]
    """By the numbers of their layers."""
    layers: Sequence[nn.Module]
    total: int
    chosen: int

    @classmethod
    def of(cls, model: Any) -> "Experts":
        """Find them, or refuse a model that has none."""
        config, layers = text_config(model), layers_of(decoder_of(model))
        found = [
            (number, block)
            for number, layer in enumerate(layers)
            for block in layer.modules()
            if "experts" in dict(block.named_children())
        ]
        counts = [getattr(config, name) for name in _COUNT_NAMES if getattr(config, name, None)]
        chosen = getattr(config, "num_experts_per_tok", None)
        if not found:
            raise cannot_replay(model, "it has no experts")
        if len(dict(found)) < len(found) or not counts or not isinstance(chosen, int):
            raise cannot_replay(model, "its layers do not each choose a stated number of experts, once")
        return cls(dict(found), layers, counts[0], chosen)

    def of_blocks(self, routing: Tensor) -> Tensor:
        """Take `[..., layers, k]`. Engines record a row for each layer, and other trainers one for each block."""
        if routing.shape[-2] == len(self.blocks):
            return routing
        return torch.stack([routing[..., number, :] for number in self.blocks], -2)


def cannot_replay(model: Any, problem: str) -> ConfigError:
    name = type(model).__name__
    return ConfigError(f"the data has {ROUTED_EXPERTS}, but a {name} cannot replay them: {problem}. {_INSTEAD}")


def check_routing(batch: Batch, experts: Experts, *, may_wait: bool) -> None:
    """Refuse a routing that the model could not have chosen. Without `may_wait`, a GPU checks it by itself."""
    declared = () if batch.builder is None else batch.builder.source.samples.channels
    if any(channel.name == ROUTED_EXPERTS and channel.describes != "input" for channel in declared):
        raise SampleError(
            f"{ROUTED_EXPERTS} is declared to describe targets, so it would be shifted with the labels. "
            'Declare it with fill=-1, span="tokens" and describes="input".'
        )
    routing = batch[ROUTED_EXPERTS]
    shapes = dict.fromkeys((rows, experts.chosen) for rows in (len(experts.layers), len(experts.blocks)))
    if routing.shape[2:] not in shapes or routing.is_floating_point():
        first = f"sample {batch.plan.indices[0]}: " if len(batch.plan.indices) else ""
        raise SampleError(
            f"{first}{ROUTED_EXPERTS} is {routing.dtype} {tuple(routing.shape[2:])} for each token, but the model's "
            f"layers and experts for a token need integers {' or '.join(map(str, shapes))}. {_INSTEAD}"
        )
    routing = experts.of_blocks(routing if routing.dtype.is_signed else routing.long())
    lowest, highest = routing.amin(-1).int(), routing.amax(-1).int()
    is_wrong = (lowest < 0) | (highest >= experts.total)
    for gap in range(1, experts.chosen):
        is_wrong |= (routing[..., gap:] == routing[..., :-gap]).any(-1)
    is_wrong &= ((lowest != -1) | (highest != -1)) & (batch.sample_index >= 0)[..., None]
    rule = f"{experts.chosen} different experts from 0 to {experts.total - 1}, or all -1"
    if not routing.is_cpu and not may_wait:
        torch._assert_async(~is_wrong.any(), f"{ROUTED_EXPERTS} must hold {rule}")
    elif is_wrong.any():
        row, column, block = is_wrong.nonzero()[0].tolist()
        raise SampleError(
            f"sample {batch.sample_index[row, column]}: {ROUTED_EXPERTS} has {routing[row, column, block].tolist()} "
            f"for token {batch['position_ids'][row, column]} in layer {list(experts.blocks)[block]}, but it must be "
            f"{rule}."
        )


def follow_routing(experts: Experts) -> None:
    """Make each block use the routing of the row that its layer runs. Without one, it chooses as before."""
    for place, (number, block) in enumerate(experts.blocks.items()):
        layer = experts.layers[number]
        # Checkpointing may run a layer again from inside. Its attention or its mixer is then given the row once more.
        for module in layer.modules():
            if module not in (layer, block) and has_wrappers(module):
                wrap_forward(module, _hand_over)
        wrap_forward(layer, _hand_over_anew, innermost=True)
        vars(block)["routing_settings"] = place, experts.total
        wrap_forward(block, _replay)


@compiles_only_callees
def _hand_over(module: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    if PASS_KEYWORD in options:
        _HANDED_ROW.set(options[PASS_KEYWORD].row)
    return forward(*arguments, **options)


@compiles_only_callees
def _hand_over_anew(layer: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    _HANDED_ROW.set(None)
    return _hand_over(layer, forward, *arguments, **options)


@uncompiled
def _replay(block: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    row = _HANDED_ROW.get()
    _HANDED_ROW.set(None)
    is_replayed = row is not None and row.routing is not None
    if not ModuleTracker().is_bw:
        vars(block)["was_replayed"] = is_replayed
    elif row is None and vars(block).get("was_replayed"):
        raise ConfigError(
            f"activation checkpointing runs a {type(block).__name__} again without the recorded experts. "
            "Checkpoint whole layers with torch's checkpoint_wrapper."
        )
    if row is None or row.routing is None:
        return forward(*arguments, **options)
    place, count = vars(block)["routing_settings"]
    with _RecordedTopK(row.routing[:, place].long(), count) as top_k:
        output = forward(*arguments, **options)
    if len(top_k.rerouted) != 1:
        raise ConfigError(f"a {type(block).__name__} does not choose its experts with one call of topk. {_INSTEAD}")
    row.rerouted[place] = top_k.rerouted[0]
    return output


class _RecordedTopK(TorchFunctionMode):
    """Answers `topk` over the experts' scores. `rerouted` marks the tokens whose best experts were others."""

    def __init__(self, recorded: Tensor, count: int) -> None:
        super().__init__()
        self._recorded, self._count = recorded, count
        self.rerouted: list[Tensor] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **options or {})
        if function not in (torch.topk, Tensor.topk):
            return result
        scores, recorded = arguments[0], self._recorded
        if scores.shape != (len(recorded), self._count) or result.indices.shape != recorded.shape:
            return result  # as when a model first chooses among groups of experts
        chosen = recorded.where(recorded >= 0, result.indices)
        self.rerouted.append((chosen[:, :, None] != result.indices[:, None]).all(-1).any(-1))
        return type(result)((scores.gather(-1, chosen), chosen))


def tried_replay_problem(experts: Experts, run: Callable[[Tensor | None], Tensor], tolerance: float) -> str | None:
    """Return why the model does not follow a routing. `run` gives a row's states under a `PackedRow.routing`."""
    given: list[tuple[Tensor, Tensor]] = []

    def note(module: nn.Module, arguments: Any, options: dict[str, Any]) -> None:
        tensors = [value for value in (*arguments, *options.values()) if isinstance(value, Tensor)]
        (chosen,) = (tensor for tensor in tensors if not tensor.is_floating_point())
        *_, weights = (tensor for tensor in tensors if tensor.is_floating_point() and tensor.shape == chosen.shape)
        given.append((chosen, weights))

    def outcome(routing: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        given.clear()
        states = run(routing)
        chosen, weights = (torch.stack(parts, 1) for parts in zip(*given, strict=True))
        return states, chosen, weights

    with ExitStack() as hooks:
        for block in experts.blocks.values():
            hooks.enter_context(block.get_submodule("experts").register_forward_pre_hook(note, with_kwargs=True))
        expected, own, _ = outcome(None)
        if not agree(outcome(own.flip(-1))[0], expected, tolerance):
            return "its own routing, in another order, gives other results"
        others = (own + experts.total // 2) % experts.total
        _, chosen, weights = outcome(others)
    if not chosen.equal(others) or not weights.isfinite().all() or (weights == 0).float().mean() > 0.1:
        return "experts that its router would not choose are not used, or get no weight"
    return None
