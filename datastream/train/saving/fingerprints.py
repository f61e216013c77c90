"""Telling models apart: by what a checkpoint does not hold of them, and by all their weights for stored scores."""

from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from datastream.model.traits import text_config
from datastream.model.vision import vision_modules
from datastream.train.modules.lora import Adapters
from datastream.train.modules.sharding import whole
from datastream.train.saving.merging import MergedWeights
from datastream.train.saving.released_names import text_only_name
from datastream.train.saving.tensor_files import blocks_of, bytes_of

# The parts of a model's configuration that do not change its log-probs.
_INCIDENTAL = frozenset({
    "architectures", "auto_map", "bos_token_id", "dtype", "eos_token_id", "id2label", "initializer_range", "label2id",
    "output_attentions", "output_hidden_states", "quantization_config", "return_dict", "torch_dtype",
    "transformers_version", "use_cache",
})  # fmt: skip


class Fingerprints:
    """Reads each frozen weight once, when it is first asked about. All ranks must ask together."""

    def __init__(self) -> None:
        self._digests: dict[Tensor, bytes] = {}

    def of(self, model: Any, frozen: Mapping[str, Tensor]) -> dict[str, Any]:
        """Return JSON that is the same however the model is sharded, and in float32 as in bfloat16."""
        config = text_config(model)
        settings = config.to_dict() if hasattr(config, "to_dict") else {}
        settings = {key: value for key, value in settings.items() if key not in _INCIDENTAL and key[0] != "_"}
        weights = {name: weight for name, weight in frozen.items() if isinstance(weight, nn.Parameter)}
        in_tower = set(nn.ModuleList(vision_modules(model)).parameters())
        text = {text_only_name(name): weight for name, weight in weights.items() if weight not in in_tower}
        vision = {name: weight for name, weight in weights.items() if weight in in_tower}
        parts = {"frozen_weights": text, "frozen_vision_weights": vision}
        return {"config": settings} | {key: self._digest_of_all(part) for key, part in parts.items() if part}

    def _digest_of_all(self, weights: Mapping[str, Tensor]) -> str:
        digest = xxhash.xxh3_64()
        for name in sorted(weights):
            digest.update(name.encode() + self._digest(weights[name]))
        return digest.hexdigest()

    def _digest(self, weight: Tensor) -> bytes:
        if weight not in self._digests:
            self._digests[weight] = _digest_of(whole(weight))
        return self._digests[weight]


def model_digest(adapters: Adapters, adapter: str | None = None) -> str:
    """Return a hash of a model's weights, with the active adapter merged in if it is named. It reads them all."""
    weights = MergedWeights(adapters, adapter)
    in_tower = set(nn.ModuleList(vision_modules(adapters.model)).parameters())
    text: set[bytes] = set()
    vision: set[bytes] = set()
    for name, weight in weights:
        if isinstance(weights.base[name], nn.Parameter):
            (vision if weights.base[name] in in_tower else text).add(_digest_of(weight))
    return "".join(xxhash.xxh3_128_hexdigest(b"".join(sorted(part))) for part in (text, vision) if part)


def is_same_model(digest: str, other: str) -> bool:
    """Compare two results of `model_digest`. A multimodal model also matches its language model alone."""
    return digest.startswith(other) or other.startswith(digest)


def _digest_of(weight: Tensor) -> bytes:
    digest = xxhash.xxh3_64()
    for block in blocks_of(weight, torch.bfloat16):
        digest.update(bytes_of(block))
    return digest.digest()
