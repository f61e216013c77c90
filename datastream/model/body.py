"""A model as a body, which gives hidden states, and a head. A trial finds out whether the body can be packed."""

import functools
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from datastream.errors import ConfigError, DatastreamError
from datastream.model.attention.far import trying_far
from datastream.model.attention.kernels import Scoring, sdpa_by_segment, varlen_layer_problem
from datastream.model.attention.mixers import separate_mixers
from datastream.model.attention.rows import PackedRow, hidden_states
from datastream.model.attention.segments import Segments
from datastream.model.attention.transformers_hook import RowPass, using_attention
from datastream.model.head import Head
from datastream.model.looped.latents import LATENT_SEED, latent_noise
from datastream.model.looped.protocol import LoopedModel, is_looped
from datastream.model.probe import MODEL_ERRORS, agree, forked_probe, image_probe, on_trial, probe, rounding
from datastream.model.traits import decoder_of, has_long_rope, mixing_problem, text_config, without_adapters
from datastream.model.vision import ImageInputs, check_reads
from datastream.sample.images.settings import ImageSettings


class BodyAndHead(ABC):
    model: Any
    body: Any
    head: Head
    packing_problem: str | None = None
    sharing_problem: str | None = None
    """Why a packed row cannot leave out part of a sample, as a tree and a context slice do."""
    varlen_problem: str | None = None

    @abstractmethod
    def states(
        self, row: PackedRow, *, alone: bool, per_loop: bool = False, images: ImageInputs | None = None
    ) -> Tensor:
        """Return `[..., 1, t, width]`. `alone` says that the row is one whole sample."""

    def check_reads(self, settings: ImageSettings) -> None:
        """Refuse a model that would not read such images as its own forward pass does."""
        check_reads(self.model, settings)


class LoopedBodyAndHead(BodyAndHead):
    def __init__(self, model: LoopedModel) -> None:
        self.model = self.body = model
        self.head = Head(model)

    def states(
        self, row: PackedRow, *, alone: bool, per_loop: bool = False, images: ImageInputs | None = None
    ) -> Tensor:
        model: LoopedModel = self.model
        noise, first_loop = None, 0 if per_loop else model.loops - 1
        if model.latent_size:
            row.batch.require(LATENT_SEED.name)
            noise = latent_noise(row.values(LATENT_SEED.name), row.position_ids, model.latent_size)
        states = model.loop_states(row, noise, first_loop)
        if states.shape[:-1] != (expected := (model.loops - first_loop, 1, len(row.columns))):
            raise ConfigError(f"loop_states gave the shape {list(states.shape)}, but it must start with {expected}.")
        return states if per_loop else states[0]


class TransformersBodyAndHead(BodyAndHead):
    """The parts of a transformers causal model. Its own forward pass, on two short samples, is the judge."""

    def __init__(self, model: Any, as_passed: Any) -> None:
        self.model, self.body = model, decoder_of(model)
        self._config = config = text_config(model)
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.head = Head(model, scale, getattr(config, "final_logit_softcapping", None))
        self.packing_problem = "it has not been tried"
        self._image_problems: dict[str, str | None] = {}
        # FlashAttention takes only half precision, in which a trial sees less.
        is_replaced = "flash" in str(config._attn_implementation) and model.is_backend_compatible()
        with using_attention(config, "eager" if is_replaced else None), on_trial(model):
            if not self._head_is_known(as_passed):
                self.body, self.head = model, Head(None)
            if has_long_rope(model):
                self.packing_problem = "its rotary embedding, LongRoPE, depends on the longest sample in the row"
            else:
                has_mixers = separate_mixers(decoder_of(model))
                self.packing_problem = mixing_problem(model, has_mixers) or self._tried_packing_problem()
            self.sharing_problem = self.packing_problem or self._tried_sharing_problem()

    def states(
        self, row: PackedRow, *, alone: bool, per_loop: bool = False, images: ImageInputs | None = None
    ) -> Tensor:
        if per_loop:
            raise ConfigError(f"a {type(self.model).__name__} is not a looped model, so it has no log-probs per loop.")
        seen = images.inputs(row) if images else {}
        # One whole sample needs nothing of a model, which then keeps its own attention if that is right.
        if alone and (self.packing_problem or not (self._ignores_its_cap or images)):
            output = self._with_own_attention(self.body, **{"input_ids": row.input_ids} | seen)
        else:
            with (current := RowPass(row, self._config)).active():
                output = self.body(**current.model_inputs() | seen, return_dict=True)
        states: Tensor = output.logits if self.body is self.model else output.last_hidden_state
        return states

    @property
    def _ignores_its_cap(self) -> bool:
        """Whether the model soft-caps attention scores, which transformers' SDPA leaves out."""
        return bool(getattr(self._config, "attn_logit_softcapping", 0)) and self._config._attn_implementation == "sdpa"

    def _with_own_attention(self, module: nn.Module, **inputs: Any) -> Any:
        with using_attention(self._config, "eager" if self._ignores_its_cap else None):
            return module(**inputs | {"use_cache": False}, return_dict=True)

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
        def noting_kernel(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring) -> Tensor:
            self.varlen_problem = self.varlen_problem or varlen_layer_problem(query, value, scoring)
            return sdpa_by_segment(query, key, value, segments, scoring)

        def run(seed: int, alone: bool) -> Tensor:
            batch = probe(self.model, seed=seed)
            return hidden_states(lambda row: self.states(row, alone=alone), batch, noting_kernel, serial=alone).values

        expected = run(0, alone=True)
        try:
            packed = run(0, alone=False)
            with trying_far(self.body, rounding(self.model) / 10) as is_same_far:
                after_other = run(1, alone=False)
        except ConfigError as error:
            return str(error)
        except MODEL_ERRORS as error:
            return f"its attention cannot be told where each sample ends ({type(error).__name__}: {error})"
        # The same shapes round in the same way, so the second comparison sees a leak that is too faint for the first.
        second, tolerance = slice(probe(self.model).lengths[0], None), rounding(self.model)
        if not agree(packed, expected, tolerance) or not agree(after_other[second], packed[second], tolerance / 100):
            return mixing_problem(self.model) or "a sample's hidden states change when another is packed before it"
        if not all(is_same_far):
            return "its attention changes when a sample lies far into a row"
        return None

    def _tried_sharing_problem(self) -> str | None:
        def run(alone: bool) -> Tensor:
            body = functools.partial(self.states, alone=alone)
            values, places = hidden_states(body, forked_probe(self.model), sdpa_by_segment, serial=alone)
            return values[places.tolist()]

        if not agree(run(alone=False), run(alone=True), rounding(self.model)):
            return "it takes a token's position from its place in the row, and not from position_ids"
        return None

    def check_reads(self, settings: ImageSettings) -> None:
        super().check_reads(settings)
        if (key := repr(settings)) not in self._image_problems:
            try:
                self._image_problems[key] = self._tried_image_problem(settings)
            except MODEL_ERRORS as error:
                if isinstance(error, DatastreamError | torch.OutOfMemoryError):
                    raise
                self._image_problems[key] = f"it does not take the data's pixels ({type(error).__name__}: {error})"
        if problem := self._image_problems[key]:
            raise ConfigError(
                f"a {type(self.model).__name__} cannot train on these images: {problem}. Convert the data with the "
                "model's own processor. The model must be SmolVLM, Idefics 3, LLaVA, a Qwen VL or Gemma 3."
            )

    def _tried_image_problem(self, settings: ImageSettings) -> str | None:
        """The first images come when the model is already placed, so its weights may need the autocast that is on."""
        model, batch, alone = self.model, image_probe(self.model, settings), bool(self.packing_problem)
        kind, is_token = batch["input_ids"].device.type, batch.sample_index >= 0
        is_cast = torch.is_autocast_enabled(kind)
        # A cast that is cached here would have no gradient afterwards.
        with on_trial(model), torch.autocast(kind, enabled=is_cast, cache_enabled=False):
            kept = dict(vars(model.base_model))
            expected = self._with_own_attention(
                model if self.body is model else model.base_model, **batch.model_inputs()
            )
            vars(model.base_model).update(kept)  # Qwen remembers an offset of positions for the next call
            body = functools.partial(self.states, alone=alone, images=ImageInputs(model, batch))
            actual = hidden_states(body, batch, sdpa_by_segment, serial=alone).values
        if not agree(actual, expected[0][is_token], 5e-2 if is_cast else rounding(model)):
            return "its own forward pass gives other results for them than datastream's"
        return None


def take_apart(model: Any) -> BodyAndHead:
    """Return the model's body and head, with the verdicts of its trials. They take a few passes over 12 tokens."""
    as_passed, model = model, without_adapters(model)
    if is_looped(model):
        return LoopedBodyAndHead(model)
    if not hasattr(model, "get_decoder"):
        raise ConfigError(f"a {type(model).__name__} is not a transformers model. Load one with AutoModelForCausalLM.")
    return TransformersBodyAndHead(model, as_passed)
