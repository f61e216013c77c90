"""Sampling from a looped model, with all that a replay needs stored in the samples."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from datastream.errors import ConfigError, check_count, check_temperature
from datastream.model.looped.latents import LATENT_SEED, latent_noise
from datastream.model.looped.protocol import LoopedModel
from datastream.model.traits import embedding_table
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples
from datastream.sample.values import naming_sample


@torch.no_grad()
def sample_responses(
    model: LoopedModel,
    prompts: Iterable[ArrayLike],
    max_new_tokens: int,
    *,
    stop_tokens: Collection[int] = (),
    temperature: float = 1.0,
    generator: torch.Generator | None = None,
) -> Samples:
    """Return a sample for each prompt, drawn from the last loop. It has `rollout_log_probs` and a new latent seed.

    A response ends with a stop token. Without one it has the status `"truncated"`.
    """
    check_count("max_new_tokens", max_new_tokens, minimum=0)
    check_temperature(temperature)
    table = embedding_table(model)
    rows = [_checked_prompt(number, prompt, len(table)) for number, prompt in enumerate(prompts)]
    if not rows:
        return Samples()
    starts = [len(prompt) for prompt in rows]
    log_probs: list[list[float]] = [[] for _ in rows]
    seeds = torch.randint(2**31, (len(rows),), generator=generator, dtype=torch.int32)

    def has_stopped(number: int) -> bool:
        return bool(log_probs[number]) and rows[number][-1] in stop_tokens

    def goes_on(number: int) -> bool:
        return len(log_probs[number]) < max_new_tokens and not has_stopped(number)

    # All rows are at one position, so none needs padding. One that is still in its prompt discards what is drawn.
    row = _CachedRow(len(rows), table.device)
    end = min(starts)
    while any(map(goes_on, range(len(rows)))):
        row.advance([tokens[row.end : end] or [0] for tokens in rows])
        noise = None
        if model.latent_size:
            own_seeds = seeds.repeat_interleave(row.input_ids.shape[1] // len(rows)).to(row.input_ids.device)
            noise = latent_noise(own_seeds[None], row.position_ids, model.latent_size)
        states = model.loop_states(row, noise, model.loops - 1)[0, 0].unflatten(0, (len(rows), -1))[:, -1]
        choices = (model.get_output_embeddings()(states).float() / temperature).log_softmax(-1).cpu()
        drawn = torch.multinomial(choices.exp(), 1, generator=generator)[:, 0].tolist()
        for number, token in enumerate(drawn):
            if starts[number] <= end and goes_on(number):
                rows[number].append(token)
                log_probs[number].append(choices[number, token].item())
        end += 1

    channels = [LATENT_SEED] if model.latent_size else []
    samples = (
        Sample(
            tokens,
            len(log_probs[number]),
            rollout_log_probs=log_probs[number],
            status="completed" if has_stopped(number) else "truncated",
            channels={channel.name: np.full(len(tokens), int(seeds[number])) for channel in channels},
        )
        for number, tokens in enumerate(rows)
    )
    return Samples(samples, channels)


def _checked_prompt(number: int, prompt: ArrayLike, vocabulary: int) -> list[int]:
    with naming_sample(number):
        tokens: list[int] = Sample(prompt, 0).tokens.tolist()
    if max(tokens) >= vocabulary:
        raise ConfigError(f"prompt {number} has the token {max(tokens)}, but the model's vocabulary has {vocabulary}.")
    return tokens


class _CachedRow:
    """The newest tokens of each sequence, end to end. Each call of `attend` in a pass has its own keys and values."""

    input_ids: Tensor
    position_ids: Tensor

    def __init__(self, sequences: int, device: torch.device) -> None:
        self.end, self._sequences, self._device = 0, sequences, device
        self._earlier: list[Any] = []
        self._current: list[tuple[Tensor, Tensor]] = []

    def advance(self, tokens: Sequence[list[int]]) -> None:
        start, self.end = self.end, self.end + len(tokens[0])
        self.input_ids = torch.tensor(tokens, device=self._device).view(1, -1)
        self.position_ids = torch.arange(start, self.end, device=self._device).repeat(1, self._sequences)
        self._earlier, self._current = self._current[::-1], []

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (
            part[0].unflatten(1, (self._sequences, -1)).transpose(0, 1) for part in (query, key, value)
        )
        is_first_pass = not self._earlier
        if not is_first_pass:
            key, value = (torch.cat(pair, 2) for pair in zip(self._earlier.pop(), (key, value), strict=True))
        self._current.append((key, value))
        output = functional.scaled_dot_product_attention(query, key, value, is_causal=is_first_pass, enable_gqa=True)
        return output.transpose(1, 2).flatten(0, 1)[None].contiguous()
