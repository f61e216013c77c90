"""A compact looped transformer. It loads and saves as any transformers model does."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig, PreTrainedModel

from datastream.errors import ConfigError, check_count
from datastream.model.looped.protocol import Row

_Rotation = tuple[Tensor, Tensor]


class LoopedConfig(PretrainedConfig):
    """The sizes of a `LoopedLM`.

    By default the whole stack loops, as in Ouro. A prelude, a coda and a latent give the shape of Huginn.

    Args:
        latent_std: Above 0, the core starts from noise of this size, and reads the prelude's output in every loop.
    """

    model_type = "datastream_looped"

    def __init__(
        self,
        vocab_size: int = 256,
        hidden_size: int = 64,
        intermediate_size: int | None = None,
        num_attention_heads: int = 4,
        prelude_layers: int = 0,
        core_layers: int = 2,
        coda_layers: int = 0,
        loops: int = 4,
        latent_std: float = 0.0,
        rope_base: float = 10_000.0,
        **others: Any,
    ) -> None:
        self.vocab_size, self.hidden_size, self.num_attention_heads = vocab_size, hidden_size, num_attention_heads
        self.intermediate_size = 3 * hidden_size if intermediate_size is None else intermediate_size
        self.prelude_layers, self.core_layers, self.coda_layers = prelude_layers, core_layers, coda_layers
        self.loops, self.latent_std, self.rope_base = loops, latent_std, rope_base
        for name in ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "core_layers", "loops"):
            check_count(name, getattr(self, name))
        for name in ("prelude_layers", "coda_layers"):
            check_count(name, getattr(self, name), minimum=0)
        if hidden_size % (2 * num_attention_heads):
            raise ConfigError(f"hidden_size is {hidden_size}, which is not {num_attention_heads} heads of even size.")
        super().__init__(**others)


class GatedMLP(nn.Module):
    def __init__(self, config: LoopedConfig) -> None:
        super().__init__()
        self.gate_up = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.down = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        gate, up = self.gate_up(states).chunk(2, -1)
        output: Tensor = self.down(functional.silu(gate) * up)
        return output


class LoopedLayer(nn.Module):
    """Maps `[copies, t, width]` to the same. The copies, which are a coda's loops, attend as further heads."""

    def __init__(self, config: LoopedConfig) -> None:
        super().__init__()
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.mlp = GatedMLP(config)

    def forward(self, states: Tensor, row: Row, rotation: _Rotation) -> Tensor:
        copies, length, width = states.shape
        cos, sin = rotation
        projected = self.qkv(self.attention_norm(states)).view(copies, length, 3, self.heads, -1)
        turned, value = projected.permute(2, 0, 3, 1, 4).flatten(1, 2).split([2, 1])
        query, key = (turned * cos + turned.roll(turned.shape[-1] // 2, -1) * sin).to(value.dtype).split(1)
        states = states + self.out(row.attend(query, key, value).view(length, copies, width).transpose(0, 1))
        output: Tensor = states + self.mlp(self.mlp_norm(states))
        return output


class LoopedLM(PreTrainedModel):
    """A language model whose layers loop. Train it with `Trainer`, and sample from it with `sample_responses`."""

    config: LoopedConfig
    config_class = LoopedConfig

    def __init__(self, config: LoopedConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.loops = config.loops
        self.latent_size = width if config.latent_std else 0
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.prelude, self.core, self.coda = (
            nn.ModuleList(LoopedLayer(config) for _ in range(count))
            for count in (config.prelude_layers, config.core_layers, config.coda_layers)
        )
        self.inject = nn.Linear(2 * width, width, bias=False) if self.latent_size else None
        self.loop_norm = nn.RMSNorm(width, 1e-6)
        self.coda_norm = nn.RMSNorm(width, 1e-6) if config.coda_layers else nn.Identity()
        self.lm_head = nn.Linear(width, config.vocab_size, bias=False)
        self.post_init()  # type: ignore[no-untyped-call]

    def loop_states(self, row: Row, noise: Tensor | None, first_loop: int) -> Tensor:
        inputs = self.embed_tokens(row.input_ids)
        rotation = self._rotation(row.position_ids, inputs.dtype)

        def through(layers: nn.ModuleList, states: Tensor) -> Tensor:
            for layer in layers:
                states = layer(states, row, rotation)
            return states

        inputs = through(self.prelude, inputs)
        states = inputs if noise is None else noise.to(inputs.dtype) * self.config.latent_std
        after_loops = []
        for _ in range(self.loops):
            if self.inject is not None:
                states = self.inject(torch.cat([states, inputs], -1)).to(inputs.dtype)
            states = self.loop_norm(through(self.core, states))
            after_loops.append(states)
        outputs: Tensor = self.coda_norm(through(self.coda, torch.cat(after_loops[first_loop:])))
        return outputs[:, None]

    def _rotation(self, positions: Tensor, dtype: torch.dtype) -> _Rotation:
        half = self.config.hidden_size // self.config.num_attention_heads // 2
        exact = torch.promote_types(dtype, torch.float32)
        angles = positions.T * self.config.rope_base ** (
            torch.arange(half, dtype=exact, device=positions.device) / -half
        )
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


AutoConfig.register(LoopedConfig.model_type, LoopedConfig)
AutoModelForCausalLM.register(LoopedConfig, LoopedLM)
