"""A model as a body, which gives hidden states, and a head. A trial finds out whether the body can be packed."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from datastream.errors import ConfigError, DatastreamError
from datastream.model.attention.attend import Scoring, varlen_layer_problem
from datastream.model.attention.far import trying_far
from datastream.model.attention.mixers import separate_mixers
from datastream.model.attention.rows import PackedRow, rows_of
from datastream.model.attention.transformers_hook import AttentionSwitch, RowPass
from datastream.model.compiling import compiles_only_callees, uncompiled
from datastream.model.head import Head
from datastream.model.looped.latents import LATENT_SEED, latent_noise
from datastream.model.looped.protocol import LoopedModel, is_looped
from datastream.model.probe import MODEL_ERRORS, agree, forked_probe, image_probe, on_trial, probe, rounding
from datastream.model.routing import Experts, cannot_replay, follow_routing, tried_replay_problem
from datastream.model.traits import (
    decoder_of,
    embedding_table,
    has_long_rope,
    mixing_problem,
    text_config,
    without_adapters,
)
from datastream.model.vision import ImageInputs, check_reads
from datastream.model.wrapping import restore_wrappers
from datastream.sample.images.settings import ImageSettings
from datastream.stream.batch import Batch


class BodyAndHead(ABC):
    """The two parts of a model that are run apart, and what stands in the way of each way to run the body."""

    model: Any
    body: Any
    head: Head
    packing_problem: str | None = None
    sharing_problem: str | None = None
    """Why a packed row cannot leave out part of a sample, as a tree and a context slice do."""
    varlen_problem: str | None = None
    head_size = 64
    """Of its attention, if a trial has seen that."""

    @abstractmethod
    def states(
        self, row: PackedRow, *, alone: bool, per_loop: bool = False, images: ImageInputs | None = None
    ) -> Tensor:
        """Return `[..., 1, t, width]`. `alone` says that the row is one whole sample."""

    def check_reads(self, settings: ImageSettings) -> None:
        """Refuse a model that would not read such images as its own forward pass does."""
        check_reads(self.model, settings)

    def experts(self) -> Experts:
        """Return the blocks of experts, which from now on follow a row's routing. Refuse a model that would not."""
        raise cannot_replay(self.model, "it has no experts")


class LoopedBodyAndHead(BodyAndHead):
    def __init__(self, model: LoopedModel) -> None:
        self.model = self.body = model
        self.head = Head(model)

    @compiles_only_callees
    def states(
        self, row: PackedRow, *, alone: bool, per_loop: bool = False, images: ImageInputs | None = None
    ) -> Tensor:
        model: LoopedModel = self.model
        first_loop = 0 if per_loop else model.loops - 1
        states = model.loop_states(row, self._noise(row), first_loop)
        expected = (model.loops - first_loop, 1, len(row.columns))
        if states.shape[:-1] != expected:
            raise ConfigError(f"loop_states gave the shape {list(states.shape)}, but it must start with {expected}.")
        return states if per_loop else states[0]

    @uncompiled
    def _noise(self, row: PackedRow) -> Tensor | None:
        if not self.model.latent_size:
            return None
        row.batch.require(LATENT_SEED.name)
        return latent_noise(row.values(LATENT_SEED.name), row.position_ids, self.model.latent_size)


class TransformersBodyAndHead(BodyAndHead):
    """The parts of a transformers causal model. Its own forward pass, on two short samples, is the judge.

    Args:
        as_passed: The model with whatever the user had wrapped around it.
    """

    def __init__(self, model: Any, as_passed: Any) -> None:
        self.model, self.body = model, decoder_of(model)
        self._config = config = text_config(model)
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.head = Head(model, scale, getattr(config, "final_logit_softcapping", None))
        self.packing_problem = "it has not been tried"
        self._has_mixers = False
        self._experts: Experts | None = None
        self._image_problems: dict[str, str | None] = {}
        # FlashAttention takes only half precision, in which a trial sees less.
        is_replaced = "flash" in str(config._attn_implementation) and model.is_backend_compatible()
        with AttentionSwitch(config, "eager" if is_replaced else None), on_trial(model):
            restore_wrappers(model)  # of an earlier scorer
            if not self._head_is_known(as_passed):
                self.body, self.head = model, Head(None)
            if has_long_rope(model):
                self.packing_problem = "its rotary embedding, LongRoPE, depends on the longest sample in the row"
            else:
                self._has_mixers = separate_mixers(decoder_of(model))
                self.packing_problem = mixing_problem(model, self._has_mixers) or self._tried_packing_problem()
            self.sharing_problem = self.packing_problem or self._tried_sharing_problem()

    @compiles_only_callees
    def states(
        self, row: PackedRow, *, alone: bool, per_loop: bool = False, images: ImageInputs | None = None
    ) -> Tensor:
        if per_loop:
            raise ConfigError(f"a {type(self.model).__name__} is not a looped model, so it has no log-probs per loop.")
        attention, inputs = self._inputs(row, alone, images)
        with attention:
            output = self.body(**inputs, use_cache=False, return_dict=True)
        states: Tensor = output.logits if self.body is self.model else output.last_hidden_state
        return states

    @uncompiled
    def _inputs(
        self, row: PackedRow, alone: bool, images: ImageInputs | None
    ) -> tuple[AttentionSwitch, dict[str, Any]]:
        """Return the switch to the attention that the row needs, and the body's arguments."""
        seen = images.inputs(row) if images else {}
        # One whole sample needs nothing of a model, which then keeps its own attention if that is right.
        if alone and (self.packing_problem or not (self._ignores_its_cap or images or row.routing is not None)):
            return self._own_attention(), {"input_ids": row.input_ids} | seen
        current = RowPass(row, self._config)
        return current, current.model_inputs(self._has_mixers) | seen

    @property
    def _ignores_its_cap(self) -> bool:
        """Whether the model soft-caps attention scores, which transformers' SDPA leaves out."""
        return bool(getattr(self._config, "attn_logit_softcapping", 0)) and self._config._attn_implementation == "sdpa"

    def _own_attention(self) -> AttentionSwitch:
        return AttentionSwitch(self._config, "eager" if self._ignores_its_cap else None)

    def _with_own_attention(self, module: nn.Module, **inputs: Any) -> Any:
        with self._own_attention():
            return module(**inputs | {"use_cache": False}, return_dict=True)

    def _tried_states(
        self, batch: Batch, *, alone: bool, images: ImageInputs | None = None, routing: Tensor | None = None
    ) -> Tensor:
        """Return the `[tokens, width]` states of the batch's samples, one after another."""
        rows = rows_of(batch, "written-out", serial=alone)
        for row in rows.rows:
            row.observer, row.routing = self._note_attention, routing
        values, places, _ = rows.join([self.states(row, alone=alone, images=images) for row in rows.rows])
        return values[places[batch.plan.sample_places().ravel() < len(batch.indices)].tolist()]

    def _note_attention(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> None:
        self.varlen_problem = self.varlen_problem or varlen_layer_problem(query, value, scoring)
        self.head_size = query.shape[-1]

    def _head_is_known(self, as_passed: Any) -> bool:
        """Tell whether the body and the head give the logits of the model as the user passed it."""
        input_ids = probe(self.model)["input_ids"]
        expected = getattr(self._with_own_attention(as_passed, input_ids=input_ids), "logits", None)
        if expected is None or expected.ndim != 3:
            raise ConfigError(f"a {type(self.model).__name__} gives no logits. Load it with AutoModelForCausalLM.")
        tolerance = 1e-6 if rounding(self.model) <= 1e-3 else 1e-2
        states = getattr(self._with_own_attention(self.body, input_ids=input_ids), "last_hidden_state", None)
        if states is not None and self.head.reads(states) and agree(self.head.logits(states), expected, tolerance):
            return True
        if as_passed is not self.model:
            unwrapped = self._with_own_attention(self.model, input_ids=input_ids).logits
            if not agree(unwrapped, expected, tolerance):
                raise ConfigError(
                    f"the {type(as_passed).__name__} gives other logits than the {type(self.model).__name__} inside "
                    "it, which is what datastream runs. Use an adapter that lives in the model's layers, such as LoRA."
                )
        return False

    def _tried_packing_problem(self) -> str | None:
        batch, tolerance = probe(self.model), rounding(self.model)
        expected = self._tried_states(batch, alone=True)
        try:
            packed = self._tried_states(batch, alone=False)
            with trying_far(self.body, tolerance / 10) as is_same_far:
                after_other = self._tried_states(probe(self.model, seed=1), alone=False)
        except ConfigError as error:
            return str(error)
        except torch.OutOfMemoryError:
            raise
        except MODEL_ERRORS as error:
            cause = f"its attention cannot be told where each sample ends ({type(error).__name__}: {error})"
            return mixing_problem(self.model) or cause
        # The same shapes round in the same way, so the second comparison sees a leak that is too faint for the first.
        second = slice(batch.lengths[0], None)
        if not agree(packed, expected, tolerance) or not agree(after_other[second], packed[second], tolerance / 100):
            return mixing_problem(self.model) or "a sample's hidden states change when another is packed before it"
        if not all(is_same_far):
            return "its attention changes when a sample lies far into a row"
        return None

    def _tried_sharing_problem(self) -> str | None:
        tree = forked_probe(self.model)
        if not agree(self._tried_states(tree, alone=False), self._tried_states(tree, alone=True), rounding(self.model)):
            return "it takes a token's position from its place in the row, and not from position_ids"
        return None

    def check_reads(self, settings: ImageSettings) -> None:
        super().check_reads(settings)
        key = repr(settings)
        if key not in self._image_problems:
            try:
                self._image_problems[key] = self._tried_image_problem(settings)
            except (DatastreamError, torch.OutOfMemoryError):
                raise
            except MODEL_ERRORS as error:
                self._image_problems[key] = f"it does not take the data's pixels ({type(error).__name__}: {error})"
        if self._image_problems[key]:
            raise ConfigError(
                f"a {type(self.model).__name__} cannot train on these images: {self._image_problems[key]}. Convert the "
                "data with the model's own processor. The model must be SmolVLM, Idefics 3, LLaVA, a Qwen VL or "
                "Gemma 3."
            )

    def _tried_image_problem(self, settings: ImageSettings) -> str | None:
        model, batch = self.model, image_probe(self.model, settings)
        judge = model if self.body is model else model.base_model
        with self._on_late_trial() as tolerance:
            kept = dict(vars(model.base_model))
            expected = self._with_own_attention(judge, **batch.model_inputs())[0][batch.sample_index >= 0]
            vars(model.base_model).update(kept)  # Qwen remembers an offset of positions for the next call
            actual = self._tried_states(batch, alone=bool(self.packing_problem), images=ImageInputs(model, batch))
        if not agree(actual, expected, tolerance):
            return "its own forward pass gives other results for them than datastream's"
        return None

    def experts(self) -> Experts:
        if self._experts is None:
            experts = Experts.of(self.model)
            problem = self.packing_problem or self._tried_replay_problem(experts)
            if problem:
                raise cannot_replay(self.model, problem)
            self._experts = experts
        return self._experts

    def _tried_replay_problem(self, experts: Experts) -> str | None:
        def run(routing: Tensor | None) -> Tensor:
            return self._tried_states(probe(self.model), alone=False, routing=routing)

        follow_routing(experts)
        try:
            with self._on_late_trial() as tolerance:
                return tried_replay_problem(experts, run, tolerance)
        except (DatastreamError, torch.OutOfMemoryError):
            raise
        except MODEL_ERRORS as error:
            return f"it does not hand its experts their tokens in the usual way ({type(error).__name__}: {error})"

    @contextmanager
    def _on_late_trial(self) -> Iterator[float]:
        """Yield the tolerance. Images and routings come to a placed model, which may need the autocast that is on."""
        kind = embedding_table(self.model).device.type
        is_cast = torch.is_autocast_enabled(kind)
        # A cast that is cached here would have no gradient afterwards.
        with on_trial(self.model), torch.autocast(kind, enabled=is_cast, cache_enabled=False):
            yield 5e-2 if is_cast else rounding(self.model)


def take_apart(model: Any) -> BodyAndHead:
    """Return the model's body and head, with the verdicts of its trials. They take a few passes over 12 tokens."""
    as_passed, model = model, without_adapters(model)
    if is_looped(model):
        return LoopedBodyAndHead(model)
    if not hasattr(model, "get_decoder"):
        raise ConfigError(f"a {type(model).__name__} is not a transformers model. Load one with AutoModelForCausalLM.")
    return TransformersBodyAndHead(model, as_passed)
