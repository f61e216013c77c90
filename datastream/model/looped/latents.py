"""The random first state of a looped model, as a function of a stored seed and a position alone."""

import torch
from torch import Tensor

from datastream.sample.channel import Channel

LATENT_SEED = Channel("latent_seed", "int32", span="tokens", describes="input")
"""The seed of a sample's random first state. As a channel, it is packed, sliced and sent with its tokens."""

_WORD = 2**32 - 1


def latent_noise(seeds: Tensor, positions: Tensor, size: int) -> Tensor:
    """Return each token's random first state. It is `[..., size]` standard normal, and stored rollouts rely on it.

    It hashes where torch would draw, so a token's noise is the same in any batch and on any device.
    """
    tokens = _mix((_mix(seeds.long() & _WORD) + positions) & _WORD)
    bits = _mix(tokens[..., None] ^ _mix(torch.arange(1, size + 1, device=seeds.device)))
    uniform = ((bits >> 9).float() + 0.5) / 2**23
    noise: Tensor = torch.special.ndtri(uniform)
    return noise


def _mix(words: Tensor) -> Tensor:
    """Scramble 32-bit words one to one. The factor is small enough that no product overflows."""
    for _ in range(2):
        words = (words ^ (words >> 16)) * 0x45D9F3B & _WORD
    return words ^ (words >> 16)
