"""`datastream score`: a model's loss on a dataset, and its log-probs as channels."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from datastream.errors import ConfigError
from datastream.losses.tokens import TEACHER_IDS, TEACHER_LOG_PROBS
from datastream.model.probe import in_mode
from datastream.model.step import StepRunner
from datastream.sample.channel import BUILT_IN, LOSS_MASK, LOSS_WEIGHTS, Channel
from datastream.sample.chunk import Chunk, Column
from datastream.sample.origin import Scorer
from datastream.sample.samples import SameRows, Samples, SampleSequence, with_column
from datastream.sample.targets import chunk_targets
from datastream.stream.parallel import world
from datastream.train import validate
from datastream.train.config import TrainConfig
from datastream.train.modules.lora import Adapters
from datastream.train.modules.models import checked_device, full_name, load_model, tokenizer_of
from datastream.train.modules.network import Network
from datastream.train.ranks import Ranks
from datastream.train.saving.fingerprints import model_digest
from datastream.train.steps import CROSS_ENTROPY, per_response_token

_SAMPLES_AT_A_TIME = 256


def frozen_network(name: str, data: SampleSequence, config: TrainConfig, device: str | None) -> Network:
    if world()[1] > 1:
        raise ConfigError("score runs in one process. Start it without torchrun.")
    place, model = checked_device(device), load_model(name)
    validate.check_tokenizer(data, tokenizer_of(name))
    validate.refuse_problems(data, None, model, config)
    return Network(model.to(place), config, place)


def score_channels(name: str | None, top_k: int | None) -> list[Channel]:
    """Return the channels for the log-probs of the tokens themselves, and for a teacher's top k."""
    if name in (LOSS_MASK.name, LOSS_WEIGHTS.name, "advantages", TEACHER_IDS, TEACHER_LOG_PROBS):
        raise ConfigError(f"the channel {name} cannot be used to store log-probs. Try ref_log_probs.")
    channels = [BUILT_IN.get(name) or Channel(name, "float32")] if name else []
    if top_k:
        channels += [Channel(TEACHER_IDS, "int32", (top_k,)), Channel(TEACHER_LOG_PROBS, "float32", (top_k,))]
    return channels


class Scored(SameRows):
    """A dataset with more channels, which a model fills in as each chunk is read for a copy.

    Args:
        added: What `score_channels` returns.
        on_progress: Is told each count of samples that are done.
    """

    def __init__(
        self,
        data: SampleSequence,
        added: list[Channel],
        network: Network,
        config: TrainConfig,
        on_progress: Callable[[int], Any],
    ) -> None:
        for channel in added:
            if channel.name in data.schema.names:
                raise ConfigError(
                    f"the data already has the channel {channel.name}. "
                    "Choose another name, or score the data without it."
                )
        super().__init__(data, added)
        if added:
            model = network.parts.model
            scorer = Scorer(full_name(model.name_or_path), model_digest(Adapters(model)), config.temperature)
            self.scorers = self.scorers | {channel.name: (scorer,) for channel in added}
        self._added, self._network, self._config, self._on_progress = added, network, config, on_progress
        self.loss_sum, self.targets = 0.0, 0

    def chunk(self, number: int) -> Chunk:
        """Only ids are read this way, so the model does not run."""
        return self.base.chunk(number)

    def verified_chunk(self, number: int) -> Chunk:
        chunk = self.base.verified_chunk(number)
        values, batch = self._values(chunk), chunk.batch
        is_target, weights = chunk_targets(chunk), np.ones(len(values), np.float32)
        if LOSS_WEIGHTS.name in chunk.columns:
            starts, stored, is_set = chunk.columns[LOSS_WEIGHTS.name]
            weights[np.repeat(is_set, chunk.response_lengths)] = stored[starts[0] : starts[-1]]
        self.loss_sum -= float((values[:, 0] * weights)[is_target].sum())
        self.targets += int(is_target.sum())
        offsets = np.append(0, chunk.response_lengths.cumsum()).astype(np.int32)
        ids, log_probs = np.split(values[:, 1:], 2, axis=1)
        for channel in self._added:
            own = {TEACHER_IDS: ids, TEACHER_LOG_PROBS: log_probs}.get(channel.name, values[:, 0])
            column = Column(offsets, np.ascontiguousarray(own, channel.dtype), np.ones(len(chunk), bool))
            batch = with_column(batch, self.channels, channel, column)
        return Chunk(batch, self.channels)

    def _values(self, chunk: Chunk) -> NDArray[np.float64]:
        """Return, for each response token, its log-prob, and then the top ids and their log-probs."""
        top_k = next((channel.shape[0] for channel in self._added if channel.name == TEACHER_IDS), None)
        network, config, parts = self._network, self._config, []
        objective = dataclasses.replace(CROSS_ENTROPY, ids=top_k)
        is_the_policy = any(channel.name == "old_log_probs" for channel in self._added)  # and no reference or teacher
        runner = StepRunner(network, network.parts.model, objective, config.temperature, as_sampled=is_the_policy)
        for first in range(0, len(chunk), _SAMPLES_AT_A_TIME):
            samples = Samples.from_checked([chunk.batch[first : first + _SAMPLES_AT_A_TIME]], self.base.channels)
            with torch.no_grad(), in_mode(network.parts.model, training=False):
                parts += per_response_token(runner, samples, config, network.scorer.runner.can_share, Ranks())
            self._on_progress(len(samples))
        values = torch.cat(parts).double()
        return (values if top_k else values[:, None]).numpy()
