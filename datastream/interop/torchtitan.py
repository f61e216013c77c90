"""A data loader for torchtitan 0.4: its trainer on our datasets, mixtures and pieces of documents."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.models.deepseek_v3.mtp import get_mtp_token_counts

from datastream.convert.chat.tokenizer import vocabulary_sha256
from datastream.convert.inspect.export import check_labels_suffice
from datastream.errors import ConfigError
from datastream.plan.options import Overlong
from datastream.sample.channel import ADVANTAGES, LOSS_WEIGHTS
from datastream.sample.may_lose import check_may_lose
from datastream.sample.samples import MixBy
from datastream.store.dataset import Dataset, open_dataset
from datastream.store.importing.hf import IGNORE_INDEX
from datastream.store.mixture import Mixture
from datastream.stream.batch import Batch
from datastream.stream.parallel import Parallel
from datastream.stream.stream import DataStream

__all__ = ["TitanLoader"]

_ENDLESS = 2**62


class TitanLoader(BaseDataLoader):  # type: ignore[misc]
    """A data loader for torchtitan's trainer.

    It packs the data into one row of micro-batches, which the ranks take in turn. So a step has the same samples on
    any number of ranks, and a checkpoint resumes on any, as long as `num_tokens_per_microbatch_per_dp_rank` and
    `num_tokens_per_train_step` stay the same.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        """What is not described here is an option of `DataStream`."""

        data: str | list[str]
        """The folder or the URL of a dataset, or several to mix."""
        weights: list[float] | dict[int, list[float]] | None = None
        by: MixBy = "samples"
        mixed_templates: bool = False
        num_tokens_per_train_step: int | None = None
        """The trainer's own, which it does not tell a loader. A schedule of `weights` needs it to count steps."""
        overlong: Overlong = "error"
        fill: bool = False
        shuffle: bool = True
        seed: int = 0
        shuffle_window: int = 64
        repeat: bool = True
        """Without it the data ends after one epoch, and ranks that have nothing left get padding."""
        num_workers: int = 0
        may_lose: tuple[str, ...] = ()
        """What torchtitan's loss may ignore: `"loss_weights"`, `"advantages"` or `"rewards"`."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **unused: Any,
    ) -> None:
        self.max_num_documents = config.max_num_documents
        self._config, self._rank, self._ranks = config, dp_rank, dp_world_size
        self._context, self._width = max_context_length, num_tokens_per_microbatch
        datasets = list(map(open_dataset, [config.data] if isinstance(config.data, str) else config.data))
        for dataset in datasets:
            _check_can_train(dataset, tokenizer, config.may_lose)
        weights = _in_micro_batches(config, num_tokens_per_microbatch)
        self._stream = DataStream(
            Mixture(datasets, weights, by=config.by, mixed_templates=config.mixed_templates),
            step_tokens=num_tokens_per_microbatch,
            max_rollouts=config.max_num_documents,
            max_length=min(max_context_length, num_tokens_per_microbatch),
            overlong=config.overlong,
            fill=config.fill,
            shuffle=config.shuffle,
            seed=config.seed,
            shuffle_window=config.shuffle_window,
            num_steps=_ENDLESS if config.repeat else None,
            layout="packed",
            shift=True,
            parallel=Parallel(),
        )
        self._taken = 0
        """The micro-batches that all ranks have taken together."""
        self._batches: Iterator[Batch] | None = None

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        while self._taken < len(self._stream):
            if self._batches is None:
                own = self._stream[self._taken + self._rank :: self._ranks]
                self._batches = iter(own.loader(self._config.num_workers))
            micro_batch = self._micro_batch(next(self._batches, None))
            self._taken += self._ranks
            yield micro_batch

    def _micro_batch(self, batch: Batch | None) -> TokenizedTrainingMicrobatch:
        pins = torch.accelerator.is_available()  # the trainer's copy then waits for nothing
        tokens = torch.zeros(self._width, dtype=torch.int64, pin_memory=pins)
        labels = torch.full((self._width,), IGNORE_INDEX, pin_memory=pins)
        positions = torch.empty(self._width, dtype=torch.int64, pin_memory=pins)
        is_padding = torch.ones(self._width, dtype=torch.bool, pin_memory=pins)
        used = 0
        if batch is not None:
            if len(batch.lengths) > (self.max_num_documents or self._width):
                raise ConfigError(
                    f"a micro-batch has {len(batch.lengths)} samples, as its rollouts have several each, but "
                    f"max_num_documents is {self.max_num_documents}. Raise it."
                )
            used = sum(batch.lengths)
            for tensor, key in ((tokens, "input_ids"), (labels, "shift_labels"), (positions, "position_ids")):
                tensor[:used] = batch[key][0]
            is_padding[:used] = False
        # torchtitan starts a document at each position 0, and takes none that is longer than the context.
        positions[used:] = torch.arange(self._width - used) % self._context
        depth = self._config.num_mtp_layers
        targets, routed = get_mtp_token_counts(
            target_mask=labels != IGNORE_INDEX, positions=positions, padding_mask=is_padding, num_mtp_layers=depth
        )
        return TokenizedTrainingMicrobatch(
            input=tokens,
            labels=labels,
            positions=positions,
            padding_mask=is_padding,
            loss_token_counts=targets if depth else targets[0],
            routing_token_counts=routed,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the place in the data, which is the same on every rank."""
        return self._stream[self._taken :].loader().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a state, on any number of ranks."""
        self._stream = self._stream.planned_as(state_dict)
        self._taken, self._batches = state_dict["step"], None

    def close(self) -> None:
        self._batches = None  # which ends the workers


def _in_micro_batches(config: TitanLoader.Config, width: int) -> Any:
    """Return the weights, with a schedule's steps counted in micro-batches."""
    if not isinstance(config.weights, Mapping):
        return config.weights
    step_tokens = config.num_tokens_per_train_step
    if step_tokens is None or step_tokens < width or step_tokens % width:
        raise ConfigError(
            "the weights change at certain steps, but torchtitan does not tell a loader how large a step is. Give the "
            f"loader's config the trainer's num_tokens_per_train_step, which is a multiple of {width}."
        )
    return {int(step) * (step_tokens // width): shares for step, shares in config.weights.items()}


def _check_can_train(dataset: Dataset, tokenizer: Any, may_lose: tuple[str, ...]) -> None:
    if dataset.image_processor:
        raise ConfigError(f"{dataset.location} has images, which this loader does not pass to torchtitan.")
    origin = dataset.origin
    if origin and hasattr(tokenizer, "get_vocab") and vocabulary_sha256(tokenizer) != origin.tokenizer_sha256:
        raise ConfigError(
            f"{dataset.location} was tokenized by {origin.tokenizer}, whose vocabulary is not that of torchtitan's "
            "hf_assets_path. Convert it again with that tokenizer."
        )
    if not dataset.is_remote:
        check_labels_suffice(dataset, may_lose)
        return
    # To see the values, every rank would have to download every shard.
    stored = [channel.name for channel in (LOSS_WEIGHTS, ADVANTAGES) if channel.name in dataset.schema.names]
    check_may_lose("torchtitan's loss would ignore the", stored, may_lose)
