"""The default size of a micro-batch on a GPU, estimated from the models' shapes and the memory that is left."""

from collections.abc import Iterable

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from datastream.model.looped.protocol import is_looped
from datastream.model.traits import embedding_table, is_sharded, layers_of, text_config
from datastream.model.vision import vision_modules
from datastream.train.config import DEFAULT_MAX_TOKENS, TrainConfig
from datastream.train.modules.layers import expert_weights
from datastream.train.modules.network import Network
from datastream.train.modules.selector import select_layers
from datastream.train.modules.sharding import available_bytes, local_part

_MOST_TOKENS = 16_384  # more gains no speed
_STEP = 1024
_HEAD_BYTES = 3 << 30  # a chunk of logits, and what their gradient takes
# A layer keeps about 1.4 numbers for each input and output of its matrices. Both constants leave a margin.
_NUMBERS_KEPT = 2
_SHARE_OF_ROOM = 0.6


def default_max_tokens(networks: Iterable[Network], config: TrainConfig) -> int | None:
    """Return how many tokens the placed networks, each of which may be trained, can take at once. None off a GPU."""
    networks = list(dict.fromkeys(networks))
    if not networks or any(network.device.type != "cuda" for network in networks):
        return None
    room = min(available_bytes(each.device) - torch.cuda.memory_allocated(each.device) for each in networks)
    return tokens_that_fit(networks, config, room)


def tokens_that_fit(networks: list[Network], config: TrainConfig, room: int) -> int:
    """Return a size for `room` bytes beside the weights. It is never below a CPU's, which the smallest GPUs need."""
    if not all(map(_is_predictable, networks)):
        return DEFAULT_MAX_TOKENS
    room -= _HEAD_BYTES + sum(map(_training_bytes, networks))
    tokens = int(_SHARE_OF_ROOM * room) // max(_bytes_for_a_token(network, config) for network in networks)
    return min(max(tokens // _STEP * _STEP, DEFAULT_MAX_TOKENS), _MOST_TOKENS)


def _is_predictable(network: Network) -> bool:
    """Images, loops, recurrent layers and attention that keeps its scores take memory that no matrix shows."""
    model = network.parts.model
    is_recurrent = any(isinstance(module, nn.Conv1d) for module in model.modules())
    return network.backend.name == "varlen" and not (is_recurrent or is_looped(model) or vision_modules(model))


def _training_bytes(network: Network) -> int:
    """Return the gradients, AdamW's moments and the bfloat16 copies, and what FSDP gathers."""
    total = sum(14 * local_part(weight).numel() for weight in network.parameters() if weight.requires_grad)
    if is_sharded(network):
        layers = [sum(weight.numel() for weight in layer.parameters()) for layer in layers_of(network.parts.body)]
        outside = sum(weight.numel() for weight in network.parameters()) - sum(layers)
        total += 12 * (outside + 2 * max(layers))
    return total


def _bytes_for_a_token(network: Network, config: TrainConfig) -> int:
    model = network.parts.model
    experts = getattr(text_config(model), "num_experts_per_tok", None)
    layers = [2 * _NUMBERS_KEPT * _widths(layer, experts) for layer in layers_of(network.parts.body)]
    recomputed = select_layers(config.activation_checkpointing.apply_to, len(layers))
    kept = sum(size for number, size in enumerate(layers) if number not in recomputed)
    inputs = 4 * embedding_table(model).shape[1] * len(recomputed)
    return kept + inputs + 2 * max(layers)  # the backward pass works on one more layer, and has its gradients


def _widths(layer: nn.Module, active_experts: int | None) -> int:
    """Return the sum of the inputs and outputs of the matrices that a token goes through."""
    total = 0
    for name, module in layer.named_modules():
        # An adapter keeps its input in the place of the frozen layer beside it.
        if isinstance(module, nn.Linear | Conv1D) and "lora_" not in name:
            total += sum(module.weight.shape)
        for stack in expert_weights(module):
            count, rows, columns = getattr(module, stack).shape
            total += (active_experts or count) * (rows + columns)
    return total
