"""The vocabulary head, run on targets only, and a chunk at a time so that a batch's logits never exist at once."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from datastream.errors import ConfigError, check_count
from datastream.losses import Scores
from datastream.model.attention.rows import States, predicting_positions
from datastream.model.compiling import Compiler, uncompiled
from datastream.model.traits import plain_layer
from datastream.sample.channel import SAMPLING_IDS
from datastream.stream.batch import Batch
from datastream.stream.upload import upload

# The most logits in a chunk. A GPU needs few and large kernels, and 2**27 logits take about 1.3 GB at their peak.
CHUNK_LOGITS = {"cpu": 1 << 26, "cuda": 1 << 27}
_LOWEST_LOG_PROB = -1e4  # in an entropy, where 0 times -inf must be 0


class Targets:
    """A batch's targets, in the order of the hidden states that predict them. One state may predict several."""

    def __init__(self, states: States, batch: Batch) -> None:
        device = states.values.device
        places, predicting = predicting_positions(batch)
        predicting = states.places[predicting]
        order = predicting.argsort(kind="stable")
        used, rows = np.unique(predicting[order], return_inverse=True)
        self.states = states.values.index_select(-2, upload(used, device))
        self.rows: NDArray[np.int64] = rows
        """Each target's place in `states`."""
        self._places = upload(places[order], device)
        self._shape = batch["input_ids"].shape

    def pick(self, values: Tensor) -> Tensor:
        """Map `[n, T, ...]` to `[targets, ...]`."""
        return values.flatten(0, 1).index_select(0, self._places)

    def spread(self, values: Tensor, dim: int = -1) -> Tensor:
        """Turn the dimension of the targets into `n, T`. With no target, that is zeros that are part of the graph."""
        shape = list(values.shape)
        shape[dim] = self._shape.numel()
        spread = values.new_zeros(shape).index_copy(dim, self._places, values)
        return torch.unflatten(spread, dim, self._shape).clone()  # FSDP cannot hook a view safely


@dataclass
class Head:
    """Maps hidden states to logits: a projection, a scale, and then a soft cap. Without a model, they are logits."""

    model: Any
    scale: float = 1.0
    softcap: float | None = None
    compiler: Compiler | None = None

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
        """Return the logits in float32, or in float64 if the model computes in that."""
        logits = states
        if self.model is not None:
            if not torch.is_autocast_enabled(states.device.type):  # Mamba's states are float32 in any precision
                states = states.to(plain_layer(self.projection).weight.dtype)
            logits = self.projection(states)
        if self.scale != 1:
            logits = logits * self.scale
        if self.softcap is not None:
            logits = (logits / self.softcap).tanh() * self.softcap
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    @uncompiled
    def scores(
        self,
        states: States,
        batch: Batch,
        temperature: float,
        entropy: bool,
        ids: Tensor | int | None,
        as_sampled: bool,
    ) -> Scores:
        """States may have leading dimensions, as a looped model's do. The scores then have them too."""
        targets = Targets(states, batch)
        *leading, count, width = targets.states.shape
        vocabulary = width if self.model is None else plain_layer(self.projection).out_features
        wanted = targets.pick(batch["shift_labels" if "shift_labels" in batch else "labels"])[:, None]
        top_k = _checked_top_k(ids, batch, vocabulary)
        masks = None
        if as_sampled and SAMPLING_IDS.name in batch:
            masks = targets.pick(batch[SAMPLING_IDS.name]).long()
            wanted = torch.cat([wanted, _checked_ids(masks.clamp(min=0), vocabulary)], 1)
        first_id = wanted.shape[1]
        if isinstance(ids, Tensor):
            wanted = torch.cat([wanted, _checked_ids(targets.pick(ids).long(), vocabulary)], 1)
        copies = math.prod(leading)
        rows = (np.arange(copies)[:, None] * count + targets.rows).ravel()
        score = functools.partial(self._run_chunk, temperature=temperature, entropy=entropy, top_k=top_k)
        *earlier, last = _chunks(targets.states.flatten(0, -2), rows, wanted.repeat(copies, 1), vocabulary)
        # The backward pass starts with the last chunk, so only the others' logits are made twice.
        parts = [checkpoint(score, *chunk, use_reentrant=False) for chunk in earlier]
        parts.append(score(*last))
        log_probs, entropies, chosen = (
            torch.cat(part).view(*leading, len(targets.rows), *part[0].shape[1:]) for part in zip(*parts, strict=True)
        )
        own, whole = log_probs[..., 0], None
        if masks is not None:
            whole = targets.spread(own)
            own, entropies = _within_masks(own, entropies, log_probs[..., 1:first_id], masks >= 0)
        scores = Scores(targets.spread(own), whole_log_probs=whole, rerouted=states.rerouted)
        if entropy:
            scores = scores._replace(entropy=targets.spread(entropies))
        if ids is not None:
            chosen, log_probs = (targets.spread(part[..., first_id:], -2) for part in (chosen, log_probs))
            scores = scores._replace(ids=chosen, id_log_probs=log_probs)
        return scores

    def _run_chunk(self, states: Tensor, rows: Tensor, wanted: Tensor, **options: Any) -> Any:
        if self.compiler is None or len(states) < 2:  # PyTorch would compile again for a single row or none
            return self._score_chunk(states, rows, wanted, **options)
        return self.compiler(self._score_chunk, states, rows, wanted, **options)

    def _score_chunk(
        self, states: Tensor, rows: Tensor, wanted: Tensor, *, temperature: float, entropy: bool, top_k: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return, for each target, the log-probs of some tokens, the entropy, and those tokens."""
        logits = self.logits(states)
        if temperature != 1:
            logits = logits / temperature
        if top_k:
            wanted = torch.cat([wanted, logits.detach().topk(top_k).indices[rows]], 1)
        # The compiler saves the same memory by itself.
        function: Any = _log_softmax_at if torch.compiler.is_compiling() else _LogSoftmaxAt.apply
        log_probs, entropies = function(logits, rows, wanted, entropy)
        return log_probs, entropies[rows], wanted


def _within_masks(log_probs: Tensor, entropies: Tensor, of_masks: Tensor, is_in_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the targets' log-probs and entropies among the ids of their masks. An empty mask changes neither."""
    has_mask = is_in_mask.any(-1)
    of_masks = of_masks.masked_fill(~is_in_mask & has_mask[:, None], -math.inf)
    log_sums = of_masks.logsumexp(-1)
    within = of_masks - log_sums[..., None]
    entropies_within = -(within.exp() * within.clamp(min=_LOWEST_LOG_PROB)).sum(-1)
    return (log_probs - log_sums).where(has_mask, log_probs), entropies_within.where(has_mask, entropies)


def _chunks(
    states: Tensor, rows: NDArray[np.int64], wanted: Tensor, vocabulary: int
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Return each chunk's states, each of its targets' rows among them, and the targets' tokens."""
    size = max(CHUNK_LOGITS.get(states.device.type, CHUNK_LOGITS["cuda"]) // vocabulary, 1)
    # The first chunk takes the remainder, as the last one is not made twice.
    count = max(math.ceil(len(states) / size), 1)
    sizes = [len(states) - (count - 1) * size, *[size] * (count - 1)]
    starts = np.cumsum([0, *sizes[:-1]])
    chunk_of = starts.searchsorted(rows, "right") - 1
    targets = np.bincount(chunk_of, minlength=count).tolist()
    within = upload(rows - starts[chunk_of], states.device)
    return list(zip(states.split(sizes), within.split(targets), wanted.split(targets), strict=True))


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


def _checked_ids(ids: Tensor, vocabulary: int) -> Tensor:
    is_outside = (ids < 0) | (ids >= vocabulary)
    if not ids.is_cpu:  # the device checks, since reading its answer would make the host wait
        torch._assert_async(~is_outside.any(), f"ids has a token outside the vocabulary of {vocabulary} tokens")
    elif is_outside.any():
        raise ConfigError(f"the token {ids[is_outside][0]} is asked for, but the vocabulary has {vocabulary} tokens.")
    return ids


def _log_softmax_at(logits: Tensor, rows: Tensor, ids: Tensor, with_entropy: bool) -> tuple[Tensor, Tensor]:
    """Return `log_softmax` at some places, and each row's entropy or zeros."""
    log_probs = logits.log_softmax(-1)
    picked = log_probs[rows[:, None], ids]
    if not with_entropy:
        return picked, logits.new_zeros(len(logits))
    if torch.is_grad_enabled():
        return picked, -(log_probs.exp() * log_probs.clamp(min=_LOWEST_LOG_PROB)).sum(-1)
    return picked, -log_probs.exp().mul_(log_probs.clamp_(min=_LOWEST_LOG_PROB)).sum(-1)


class _LogSoftmaxAt(torch.autograd.Function):
    """`_log_softmax_at`, for which autograd would keep three more copies of the logits."""

    @staticmethod
    def forward(context: Any, logits: Tensor, rows: Tensor, ids: Tensor, with_entropy: bool) -> tuple[Tensor, Tensor]:
        context.save_for_backward(logits, rows, ids)
        context.set_materialize_grads(False)  # an entropy that is only logged then costs nothing on the way back
        return _log_softmax_at(logits, rows, ids, with_entropy)

    @staticmethod
    def backward(context: Any, gradient: Tensor | None, of_entropy: Tensor | None) -> tuple[Tensor, None, None, None]:
        logits, rows, ids = context.saved_tensors
        if gradient is None:
            gradient = logits.new_zeros(ids.shape)
        probabilities = logits.softmax(-1)
        factors = gradient.new_zeros(len(logits)).index_add_(0, rows, gradient.sum(-1), alpha=-1)[:, None]
        if of_entropy is not None:
            log_probs = logits.log_softmax(-1).clamp(min=_LOWEST_LOG_PROB)
            factors = factors - of_entropy[:, None] * (log_probs - (probabilities * log_probs).sum(-1, keepdim=True))
        # A second derivative needs the probabilities as they are.
        scaled = probabilities * factors if torch.is_grad_enabled() else probabilities.mul_(factors)
        places = ids.add(rows[:, None], alpha=logits.shape[-1])
        scaled.view(-1).index_add_(0, places.flatten(), gradient.flatten())
        return scaled, None, None, None
