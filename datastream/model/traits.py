"""Where a model keeps its parts, and what its config says that a trial on short samples may not show."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from datastream.errors import ConfigError

_LAYER_KINDS = {
    "conv": "convolutional",
    "mamba": "state-space",
    "hybrid": "state-space",
    "linear_attention": "recurrent",
    "chunked_attention": "chunked-attention",
}
_WITH_MIXERS = ("conv", "mamba", "hybrid", "linear_attention", "attention", "mlp", "moe")


def without_adapters(model: Any) -> Any:
    """Return the model that peft wraps. The adapters are inside it, so they still act."""
    check_adapters(model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def check_adapters(model: Any) -> None:
    """Refuse adapters that act only through peft's own forward pass. A new one changes nothing, so it passes trials."""
    for name, config in getattr(model, "peft_config", {}).items():
        if config.is_prompt_learning:
            raise ConfigError("prompt tuning adds positions that the batch does not have. Use LoRA.")
        if getattr(config, "alora_invocation_tokens", None):
            raise ConfigError(
                f"the adapter {name!r} is an activated LoRA, which peft turns on for each sample in its own forward "
                "pass. Use a LoRA without alora_invocation_tokens."
            )
        if config.peft_type in ("XLORA", "POLY"):
            raise ConfigError(
                f"the adapter {name!r} is of the type {config.peft_type.value}, whose experts peft chooses in its own "
                "forward pass. Use LoRA."
            )


def decoder_of(model: Any) -> Any:
    """Return the part that gives the hidden states, or the model itself if it does not say."""
    if not hasattr(model, "get_decoder"):
        return model
    decoder = model.get_decoder()
    # ModernBERT calls its output layer the decoder.
    return model.base_model if decoder is model.get_output_embeddings() else decoder


def layers_of(body: nn.Module) -> list[nn.Module]:
    """Return the modules of the outermost lists, in order: every layer, whatever its kind."""
    children = list(body.children())
    own = [layer for child in children if isinstance(child, nn.ModuleList) for layer in child]
    return own or [layer for child in children for layer in layers_of(child)]


def plain_layer(layer: nn.Module) -> Any:
    """Return the embedding or linear layer inside an adapter, whose sizes and weight the adapter may not show."""
    return next((inner for inner in layer.modules() if isinstance(inner, nn.Embedding | nn.Linear)), layer)


def embedding_table(model: Any) -> Tensor:
    """Return the `[vocabulary, width]` weight of the input embeddings. Its device and dtype count as the model's."""
    table: Tensor = plain_layer(model.get_input_embeddings()).weight
    return table


def is_sharded(module: nn.Module) -> bool:
    """Tell whether FSDP holds any part of the module."""
    return any(isinstance(part, FSDPModule | FullyShardedDataParallel) for part in module.modules())


def text_config(model: Any) -> Any:
    """Return the config of the model's language part, or None if it has no config."""
    config = getattr(model, "config", None)
    if config is not None and hasattr(config, "get_text_config"):
        return config.get_text_config()
    return config


def context_of(model: Any) -> int | None:
    """Return the most tokens that the model takes in a sample, if it states a limit."""
    limit: int | None = getattr(text_config(model), "max_position_embeddings", None)
    return limit if limit is not None and limit > 0 else None


def mixing_problem(model: Any, mixers_are_apart: bool = False) -> str | None:
    """Return what, other than causal attention, would let one sample of a row affect the next."""
    config = text_config(model)
    known = {"full_attention", "sliding_attention", *(_WITH_MIXERS if mixers_are_apart else ())}
    others = set(getattr(config, "layer_types", None) or ()) - known
    if others:
        kinds = sorted({_LAYER_KINDS.get(kind, kind.replace("_", "-")) for kind in others})
        return f"it has {' and '.join(kinds)} layers, which do not stop at the end of a sample"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention has a temperature that goes by a token's place in the row"
    if getattr(config, "alibi", False) or getattr(config, "model_type", None) in ("bloom", "mpt"):
        return "its attention uses ALiBi, which takes a whole row for one sample"
    return None


def has_long_rope(model: Any) -> bool:
    return any(rope.get("rope_type") == "longrope" for rope in _ropes(model))


def rotary_problem(model: Any, lengths: Sequence[int]) -> str | None:
    """Return why samples of these lengths cannot share a pass, if the longest would set the others' rotary angles."""
    for rope in _ropes(model):
        if rope.get("rope_type") == "longrope":
            limit = rope.get("original_max_position_embeddings") or text_config(model).original_max_position_embeddings
            if min(lengths) <= limit < max(lengths):
                return f"LongRoPE changes the angles of all samples when one has over {limit} tokens"
        elif rope.get("rope_type") == "dynamic":
            limit = context_of(model)
            if limit is not None and max(lengths) > limit:
                return (
                    f"dynamic RoPE changes the angles of all samples, later ones too, when one has over {limit} tokens"
                )
    return None


def _ropes(model: Any) -> list[dict[str, Any]]:
    rope = getattr(text_config(model), "rope_parameters", None) or {}
    return [part for part in (rope, *rope.values()) if isinstance(part, dict)]
