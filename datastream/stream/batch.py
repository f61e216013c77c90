"""A batch: tensors by name, and the arithmetic that makes a split step's gradient equal a plain loop's."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from datastream.errors import ConfigError, SampleError, check_choice
from datastream.plan.geometry import Layout
from datastream.sample.channel import LOSS_MASK, LOSS_WEIGHTS
from datastream.sample.samples import Samples
from datastream.settings import Reduction
from datastream.stream.batch_plan import BatchPlan, Unit
from datastream.stream.counts import Totals
from datastream.stream.coupling import join_plans, unit_sums
from datastream.stream.parallel import Parallel
from datastream.stream.pixels import IMAGE_KEY
from datastream.stream.tree import Tree
from datastream.stream.upload import upload

if TYPE_CHECKING:
    from datastream.stream.building.builder import Builder

# A tensor that is cheap to derive, and that many loops never read, is held as the function that makes it.
Entry = Tensor | Callable[[], NDArray[Any]]
CALL_KEYS = ("step_targets", "use_cache")
"""The keys that are there for a function which is called with `**batch`."""
# A batch from a worker finds its builder here, so it need not carry the data through the pipe.
LIVE_BUILDERS: "weakref.WeakValueDictionary[str, Builder]" = weakref.WeakValueDictionary()


class _Tripwire(Tensor):
    """The `use_cache` of a batch that a model would misread. A transformers model asks for its truth at once."""

    def __bool__(self) -> NoReturn:
        raise ConfigError(
            "model(**batch) would let the samples of a packed batch or a tree attend to each other, and would see only "
            "part of a sample under context parallelism. Call datastream.LogProbModel(model)(batch), or "
            "model(**batch.model_inputs(model))."
        )


_TRIPWIRE = torch.zeros((), dtype=torch.bool).as_subclass(_Tripwire)


# Mutable, because a DataLoader turns any other mapping into a plain dict.
class Batch(MutableMapping[str, Tensor]):
    """One rank's part of a step, as a mapping from names to tensors. docs/streaming.md lists the keys."""

    def __init__(
        self, entries: dict[str, Entry], plan: BatchPlan, builder: "Builder | None", cpu_mask: Tensor | None = None
    ) -> None:
        self._entries, self.plan, self._last_cpu_mask = entries, plan, cpu_mask
        self.builder = builder
        """What made it, and can read its samples. None in a process that the stream is not in."""
        entries.setdefault("step_targets", partial(_step_targets, plan))
        if plan.geometry.layout != "padded" or plan.parallel.cp_size > 1:
            entries.setdefault("use_cache", _TRIPWIRE)

    def __getitem__(self, key: str) -> Tensor:
        entry = self._entries[key]
        if callable(entry):
            entry = self._entries[key] = torch.from_numpy(entry())
        return entry

    def __setitem__(self, key: str, value: Entry) -> None:
        self._entries[key] = value

    def __delitem__(self, key: str) -> None:
        del self._entries[key]

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<Batch of step {self.step}: {', '.join(f'{k} {list(v.shape)}' for k, v in self.items())}>"

    def __copy__(self) -> "Batch":
        return Batch(dict(self._entries), self.plan, self.builder, self._last_cpu_mask)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.own_tensors(), self.plan)

    def own_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that its plan does not give."""
        return {key: self[key] for key in self._entries if key not in CALL_KEYS}

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        entries: dict[str, Entry] = {key: function(value) for key, value in self.items()}
        return Batch(entries, self.plan, self.builder, self._cpu_mask())

    def without_tree(self) -> "Batch":
        """Return a tree as the packed batch that it also is, and any other batch as it is."""
        if self.plan.nodes is None:
            return self
        plan = self.plan._replace(nodes=None, geometry=dataclasses.replace(self.plan.geometry, layout="packed"))
        entries = {key: entry for key, entry in self._entries.items() if not key.startswith("tree.")}
        return Batch(entries, plan, self.builder, self._last_cpu_mask)

    def with_channels(self, **channels: Tensor) -> "Batch":
        """Return a copy in which every sample sets these `[n, T]` channels."""
        unset = {name: lacks for name, lacks in self.plan.records.unset.items() if name not in channels}
        plan = self.plan._replace(records=self.plan.records._replace(unset=unset))
        return Batch({**self._entries, **channels}, plan, self.builder, self._last_cpu_mask)

    def _cpu_mask(self) -> Tensor | None:
        mask = self.get(LOSS_MASK.name)
        return mask if mask is not None and mask.is_cpu else self._last_cpu_mask

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """Return the batch on a device. Dtypes stay as they are."""
        return self._map(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def uploaded(self, device: torch.device) -> "Batch":
        """Return the batch on a device, without waiting for the device's earlier work."""
        return self._map(lambda tensor: upload(tensor, device) if tensor.is_cpu else tensor.to(device))

    def pin_memory(self) -> "Batch":
        return self._map(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)

    @property
    def device(self) -> torch.device:
        return next(iter(self.values())).device

    @property
    def step(self) -> int:
        return self.plan.step

    @property
    def epoch(self) -> int:
        return self.plan.epoch

    @property
    def skip(self) -> bool:
        """True on every rank if the step has no target left, so that there is no optimizer step to take."""
        return self.kept_targets == 0

    @property
    def kept_targets(self) -> int:
        """The targets in the step's batches on all ranks, which leaves out those that the filter took."""
        return self.plan.counts.kept_targets

    @property
    def totals(self) -> Totals:
        return self.plan.counts.totals

    @property
    def loss_scale(self) -> int:
        """What to multiply the loss by under DDP or FSDP, which average gradients that should be summed."""
        return self.plan.parallel.size

    @property
    def layout(self) -> Layout:
        return self.plan.geometry.layout

    @property
    def tree(self) -> Tree | None:
        """The nodes that the model computes, in the tree layout."""
        return None if self.plan.nodes is None else Tree.of(self)

    @property
    def images(self) -> dict[str, Tensor]:
        """What the image processor makes of the batch's images, by its own names. Empty if there is no image.

        A padded batch has them in the order of their placeholders. Other layouts have each distinct image once.
        """
        return {key.removeprefix(IMAGE_KEY): self[key] for key in self if key.startswith(IMAGE_KEY)}

    @property
    def parallel(self) -> Parallel:
        return self.plan.parallel

    @property
    def lengths(self) -> list[int]:
        """Each sample's count of tokens, over all context ranks. A filler has one length, of 0."""
        return list(self.plan.placement.lengths.tolist())

    @property
    def starts(self) -> list[int]:
        """The token of its sample at which each of `indices` starts. That is 0 but in a later piece of a document."""
        return [0] * len(self.plan.indices) if self.plan.starts is None else list(self.plan.starts.tolist())

    @property
    def bounds(self) -> list[int]:
        """Where each sample starts in the whole rows laid end to end, and then where the last one's padding ends."""
        return list(self.plan.placement.bounds.tolist())

    def cp_columns(self, cp_rank: int) -> Tensor:
        """Return the columns of the whole rows that a context rank holds, on the CPU."""
        return torch.from_numpy(self.plan.cp_columns(cp_rank))

    def cpu_position_ids(self) -> Tensor:
        """Return `position_ids` on the CPU, without waiting for the device."""
        return torch.from_numpy(self.plan.position_ids())

    def cpu_targets(self) -> Tensor:
        """Return where `loss_mask` is 1, on the CPU, without waiting for the device."""
        mask = self._cpu_mask()
        return (self[LOSS_MASK.name].cpu() if mask is None else mask) != 0

    @property
    def indices(self) -> Tensor:
        """The number in `data` of each sample in the batch, on the CPU. A filler has none."""
        return torch.tensor(self.plan.indices)

    @property
    def samples(self) -> Samples:
        """The batch's samples, whole and with their records, in the order of `indices`. They are read on each use."""
        return self.live_builder().source.samples.take(self.plan.places)

    @property
    def sample_index(self) -> Tensor:
        """For each position, the number in `data` of the sample that its token is from, or -1 on padding."""
        return self._spread(self.plan.indices, -1)

    def _spread(self, per_sample: NDArray[Any], on_padding: float) -> Tensor:
        return upload(np.append(per_sample, on_padding)[self.plan.sample_places()], self.device)

    def live_builder(self) -> "Builder":
        if self.builder is None:
            raise ConfigError(
                "this batch was sent to another process, which cannot reach its dataset. "
                "Read data.take(batch.indices) instead."
            )
        return self.builder

    def require(self, channel: str) -> Tensor:
        """Return a channel for a loss. A sample that has targets but no value for the channel is refused."""
        if channel not in self:
            raise SampleError(f"the loss needs the channel {channel}, but no sample sets it.")
        if channel in self.plan.records.unset:
            raise unset_channel(int(self.plan.indices[self.plan.records.unset[channel].argmax()]), channel)
        return self[channel]

    def token_weights(self, reduction: Reduction = "token_mean") -> Tensor:
        """Return mask x loss weight x example weight / the step's denominator, lined up with the labels.

        The step's loss is `(per_token_loss * token_weights).sum()`, summed over its micro-batches and ranks.

        Args:
            reduction: `"token_mean"` divides by the step's count of targets. `"rollout_mean"` divides by each
                rollout's count of targets and by the count of rollouts that have one. `"sum"` divides by nothing.
        """
        check_choice("reduction", reduction, get_args(Reduction))
        example_weight = self["example_weight"]
        weights = self[LOSS_MASK.name] * self[LOSS_WEIGHTS.name] * example_weight.reshape(len(example_weight), -1)
        if reduction == "token_mean":
            return weights / max(self.totals.targets, 1)
        if reduction == "rollout_mean":
            targets = self.plan.counts.rollout_targets[self.plan.rollouts]
            return weights / self._spread(np.maximum(targets * self.totals.rollouts, 1), 1)
        return weights

    def sample_sums(self, values: Tensor, over: Unit = "sample") -> Tensor:
        """Sum `[n, T, ...]` values for each sample, over all context ranks and differentiably. Padding is left out.

        Args:
            over: With `"rollout"`, `"group"` or `"step"`, each sample gets the sum of that whole unit. If part of
                the unit is in another batch, the loss must declare it, and run under `step_backward`.
        """
        check_choice("over", over, get_args(Unit))
        return unit_sums(self.partial_sums(values), self.plan, over)

    def to_tokens(self, per_sample: Tensor) -> Tensor:
        """Give each position its sample's value, and padding 0: `[samples, ...]` to `[n, T, ...]`, differentiably."""
        count = len(self.plan.indices)
        if per_sample.shape[:1] != (count,):
            raise ConfigError(f"values have shape {list(per_sample.shape)}, but the batch has {count} samples.")
        places = upload(self.plan.sample_places(), per_sample.device)
        return torch.cat([per_sample, per_sample.new_zeros(1, *per_sample.shape[1:])])[places]

    def partial_sums(self, values: Tensor) -> Tensor:
        """Return this context rank's terms of `sample_sums`."""
        places = upload(self.plan.sample_places(), values.device)
        if values.shape[:2] != places.shape:
            raise ConfigError(f"values have shape {list(values.shape)}, but the batch has {list(places.shape)}.")
        sums = values.new_zeros(len(self.plan.indices) + 1, *values.shape[2:])
        return sums.index_add(0, places.flatten(), values.flatten(0, 1))[:-1]

    def unslice(self, parts: Sequence[Tensor]) -> Tensor:
        """Put the context ranks' `[n, T, ...]` outputs, given in rank order, back into whole rows, differentiably."""
        plan = self.plan
        columns = [self.cp_columns(rank) for rank in range(plan.parallel.cp_size)]
        expected = [(plan.placement.rows, len(held)) for held in columns]
        if [part.shape[:2] for part in parts] != expected:
            raise ConfigError(f"unslice needs parts of shapes {expected}, but got {[tuple(p.shape) for p in parts]}.")
        order = upload(torch.cat(columns).argsort(), parts[0].device)
        return torch.cat(list(parts), dim=1).index_select(1, order)

    def model_inputs(self, model: Any = None, *, cp_attention: bool = False) -> dict[str, Any]:
        """Return the arguments for a transformers causal model's own forward pass.

        Args:
            model: Is tried once, and refused if the batch's samples would affect each other in it. A packed batch
                needs it.
            cp_attention: Confirms that the model's attention exchanges keys and values between context ranks.
        """
        if self.layout == "tree":
            raise ConfigError(
                "this batch is a tree, and a model's own forward pass would take each branch for a new sample. "
                'Run it with datastream.LogProbModel(model)(batch), or use layout="packed".'
            )
        if self.plan.parallel.cp_size > 1 and not cp_attention:
            raise ConfigError(
                "under context parallelism this batch holds only a slice of each sample, and the model's own attention "
                "would see only that slice. Use datastream.LogProbModel. "
                "If your model exchanges keys and values between ranks itself, pass cp_attention=True."
            )
        if self.plan.images is not None and (self.layout == "packed" or cp_attention):
            raise ConfigError(
                "the data has images, which a model's own forward pass takes only in whole padded rows. "
                'Run the batch with datastream.LogProbModel(model)(batch), or use layout="padded".'
            )
        if model is not None:
            if cp_attention:
                raise ConfigError(
                    "with cp_attention=True, the model cannot be checked on one rank. "
                    "Call model_inputs without the model."
                )
            from datastream.model.stock import check_stock_forward

            check_stock_forward(model, self)
        elif self.layout == "packed" and not cp_attention:
            raise ConfigError(
                "in some models the samples of a packed batch affect each other, so the model has to be tried. "
                "Call batch.model_inputs(model)."
            )
        elif self.parallel.size > 1:
            from datastream.model.guards import watch_own_loop

            watch_own_loop(None, self)
        return self.unchecked_inputs()

    def unchecked_inputs(self) -> dict[str, Any]:
        """Return what `model_inputs` does, for the trial of a model."""
        # A live cache turns off transformers' detection of packed samples. So does any attention mask.
        inputs: dict[str, Any] = {
            "input_ids": self["input_ids"],
            "position_ids": self["position_ids"],
            "use_cache": False,
        }
        if self.plan.geometry.layout == "packed":
            bounds, longest = self["cu_seqlens_padded"], int(np.diff(self.plan.placement.bounds).max())
            return inputs | {
                "cu_seq_lens_q": bounds,
                "cu_seq_lens_k": bounds,
                "max_length_q": longest,
                "max_length_k": longest,
            }
        mask = self["attention_mask"]
        images = self.plan.images
        if images is not None:
            inputs |= self.images
            if images.token_types_key:
                inputs[images.token_types_key] = torch.from_numpy(images.features >= 0).to(mask).view_as(mask)
            if images.grids is not None:  # the model counts an image's rows and columns only if it gets no positions
                del inputs["position_ids"]
        # Some kernels fail, or give NaN, on a filler's row in which there is nothing to attend to.
        return inputs | {"attention_mask": torch.ones_like(mask) if self.plan.placement.is_filler else mask}


def unset_channel(sample: int, channel: str) -> SampleError:
    return SampleError(f"sample {sample}: {channel} is unset, but the loss needs it. Set it in every sample.")


def join_batches(batches: Sequence[Batch], over: Unit) -> Batch:
    """Return micro-batches as one packed row for a loss, without what only a model reads."""
    plan = join_plans([batch.plan for batch in batches], over)
    entries: dict[str, Entry] = {}
    for key in batches[0].without_tree():
        if key in ("attention_mask", "cu_seqlens", "cu_seqlens_padded", *CALL_KEYS) or key.startswith(IMAGE_KEY):
            continue
        parts = [batch[key] for batch in batches]
        if key == "example_weight" and parts[0].ndim == 1:
            parts = [part[:, None].expand_as(batch["loss_mask"]) for part, batch in zip(parts, batches, strict=True)]
        if parts[0].ndim == 3:  # a ragged channel is as wide as its batch's longest list
            widest = max(part.shape[2] for part in parts)
            parts = [torch.nn.functional.pad(part, (0, widest - part.shape[2]), value=-1) for part in parts]
        entries[key] = torch.cat([part.flatten(0, 1) for part in parts])[None]
    entries["cu_seqlens"] = upload(plan.cu_seqlens(), batches[0].device)
    entries["cu_seqlens_padded"] = upload(plan.cu_seqlens_padded(), batches[0].device)
    return Batch(entries, plan, batches[0].builder)


def _step_targets(plan: BatchPlan) -> NDArray[np.int64]:
    return np.array(plan.counts.totals.targets)


def _unpickle(tensors: dict[str, Entry], plan: BatchPlan) -> Batch:
    return Batch(tensors, plan, LIVE_BUILDERS.get(plan.builder_key))
