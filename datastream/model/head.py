"""The vocabulary head, run on targets only, and a chunk at a time so that a batch's logits never exist at once."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from datastream.errors import ConfigError, check_count
from datastream.losses import Scores
from datastream.model.attention.rows import States
from datastream.model.attention.segments import upload
from datastream.model.traits import plain_layer
from datastream.stream.batch import Batch

CHUNK_LOGITS = 1 << 26
_PART_LOGITS = 1 << 22


class Targets:
    """A batch's targets, in the order of the hidden states that predict them. One state may predict several."""

    def __init__(self, states: States, batch: Batch) -> None:
        is_target, device = batch.cpu_targets(), states.values.device
        places = is_target.numpy().ravel().nonzero()[0]
        predicting = states.places[places if "shift_labels" in batch else places - 1]
        order = predicting.argsort(kind="stable")
        used, rows = np.unique(predicting[order], return_inverse=True)
        self.states = states.values.index_select(-2, upload(used, device))
        self.rows: NDArray[np.int64] = rows
        """Each target's place in `states`."""
        self._places, self._shape = upload(places[order], device), is_target.shape

    def pick(self, values: Tensor) -> Tensor:
        """Map `[n, T, ...]` to `[targets, ...]`."""
        return values.flatten(0, 1).index_select(0, self._places)

    def spread(self, values: Tensor, dim: int = -1) -> Tensor:
        """Turn the dimension of the targets into `n, T`. With no target, that is zeros that are part of the graph."""
        shape = list(values.shape)
        shape[dim] = self._shape.numel()
        spread = values.new_zeros(shape).index_copy(dim, self._places, values)
        return torch.unflatten(spread, dim, self._shape).clone()  # FSDP cannot hook a view safely


@dataclass(frozen=True)
class Head:
    """Maps hidden states to logits: a projection, a scale, and then a soft cap. Without a model, they are logits."""

    model: Any
    scale: float = 1.0
    softcap: float | None = None

    @property
    def projection(self) -> Any:
        # Looked up on each use, since adding tokens or an adapter replaces it.
        return None if self.model is None else self.model.get_output_embeddings()

    def reads(self, states: Tensor) -> bool:
        """Tell whether the projection takes states of this width."""
        if self.projection is None:
            return False
        return bool(states.shape[-1] == getattr(plain_layer(self.projection), "in_features", None))

    def logits(self, states: Tensor) -> Tensor:
        logits = states
        if self.model is not None:
            if not torch.is_autocast_enabled(states.device.type):  # Mamba's states are float32 in any precision
                states = states.to(plain_layer(self.projection).weight.dtype)
            logits = self.projection(states)
        logits = logits if self.scale == 1 else logits * self.scale
        logits = logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def scores(
        self, states: States, batch: Batch, temperature: float, entropy: bool, ids: Tensor | int | None
    ) -> Scores:
        """States may have leading dimensions, as a looped model's do. The scores then have them too."""
        targets = Targets(states, batch)
        *leading, count, width = targets.states.shape
        vocabulary, copies = (
            width if self.model is None else plain_layer(self.projection).out_features,
            int(np.prod(leading)),
        )
        wanted = targets.pick(batch["shift_labels" if "shift_labels" in batch else "labels"])[:, None]
        top_k = _checked_top_k(ids, batch, vocabulary)
        if isinstance(ids, Tensor):
            wanted = torch.cat([wanted, targets.pick(ids).long()], 1)
            for outside in wanted[(wanted < 0) | (wanted >= vocabulary)][:1].tolist():
                raise ConfigError(f"the token {outside} is asked for, but the vocabulary has {vocabulary} tokens.")
        wanted, rows = wanted.repeat(copies, 1), (np.arange(copies)[:, None] * count + targets.rows).ravel()

        def of_chunk(states: Tensor, rows: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            logits = self.logits(states)
            logits = logits if temperature == 1 else logits / temperature
            if top_k:
                wanted = torch.cat([wanted, logits.detach().topk(top_k).indices[rows]], 1)
            log_probs, entropies = _LogSoftmaxAt.apply(logits, rows, wanted, entropy)  # type: ignore[no-untyped-call]
            return log_probs, entropies[rows], wanted

        size = max(CHUNK_LOGITS // vocabulary, 1)
        sizes = np.bincount(rows // size, minlength=1).tolist()
        within = upload(rows % size, wanted.device)
        *earlier, last = zip(
            targets.states.flatten(0, -2).split(size), within.split(sizes), wanted.split(sizes), strict=True
        )
        # The backward pass starts with the last chunk, so only the others' logits are made twice.
        parts = [*(checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in earlier), of_chunk(*last)]
        log_probs, entropies, chosen = (
            torch.cat(part).view(*leading, len(targets.rows), *part[0].shape[1:]) for part in zip(*parts, strict=True)
        )
        of_ids = () if ids is None else (targets.spread(part[..., 1:], -2) for part in (chosen, log_probs))
        return Scores(targets.spread(log_probs[..., 0]), targets.spread(entropies) if entropy else None, *of_ids)


def _checked_top_k(ids: Tensor | int | None, batch: Batch, vocabulary: int) -> int:
    if isinstance(ids, Tensor):
        shape = list(batch["input_ids"].shape)
        if ids.ndim != 3 or list(ids.shape[:2]) != shape or ids.is_floating_point():
            raise ConfigError(f"ids is {ids.dtype} {list(ids.shape)}, but it must be integers {[*shape, 'k']}.")
    elif ids is not None:
        check_count("ids", ids)
        if ids > vocabulary:
            raise ConfigError(f"the {ids} likeliest tokens are asked for, but the vocabulary has {vocabulary}.")
        return ids
    return 0


class _LogSoftmaxAt(torch.autograd.Function):
    """`log_softmax` at some places, and each row's entropy. Autograd would keep three more copies of the logits."""

    @staticmethod
    def forward(context: Any, logits: Tensor, rows: Tensor, ids: Tensor, with_entropy: bool) -> tuple[Tensor, Tensor]:
        context.save_for_backward(logits, rows, ids)
        context.set_materialize_grads(False)  # an entropy that is only logged then costs nothing on the way back
        peaks, log_sums, entropy = (logits.new_zeros(len(logits)) for _ in range(3))
        size = max(_PART_LOGITS // logits.shape[-1], 1)
        for part in (slice(start, start + size) for start in range(0, len(logits), size)):
            # Two steps away from the logits, as one large normaliser would round a log-prob near 0 coarsely.
            peaks[part] = logits[part].amax(-1)
            shifted = logits[part] - peaks[part, None]
            weights = shifted.exp() if with_entropy else shifted.exp_()
            log_sums[part] = (sums := weights.sum(-1)).log()
            if with_entropy:
                entropy[part] = log_sums[part] - (weights * shifted.clamp_(min=-1e4)).sum(-1) / sums
        return logits[rows[:, None], ids] - peaks[rows, None] - log_sums[rows, None], entropy

    @staticmethod
    def backward(context: Any, gradient: Tensor | None, of_entropy: Tensor | None) -> tuple[Tensor, None, None, None]:
        logits, rows, ids = context.saved_tensors
        probabilities, gradient = logits.softmax(-1), logits.new_zeros(ids.shape) if gradient is None else gradient
        factors = -gradient.new_zeros(len(logits)).index_add(0, rows, gradient.sum(-1))[:, None]
        if of_entropy is not None:
            log_probs = logits.log_softmax(-1).clamp(min=-1e4)
            factors = factors - of_entropy[:, None] * (log_probs - (probabilities * log_probs).sum(-1, keepdim=True))
        # A second derivative needs the probabilities as they are.
        scaled = probabilities * factors if torch.is_grad_enabled() else probabilities.mul_(factors)
        return scaled.index_put_((rows[:, None], ids), gradient, accumulate=True), None, None, None
