"""The steps that suit a loss and its data: packed rows or trees, what stays together, and what is filtered."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datastream.errors import ConfigError, DatastreamWarning
from datastream.losses.objective import Objective
from datastream.model.step import StepRunner
from datastream.sample.channel import SAMPLING_IDS
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples, SampleSequence
from datastream.sample.targets import outside_images
from datastream.settings import LossConfig
from datastream.stream.batch import Batch
from datastream.stream.sequence import Steps
from datastream.stream.step import Step, as_step
from datastream.stream.stream import DataStream
from datastream.train.config import TrainConfig
from datastream.train.ranks import Ranks

BatchesOrSamples = Batch | Iterable[Batch] | Iterable[Sample]
CROSS_ENTROPY = Objective.of(LossConfig(name="cross_entropy"))
# Below this gain, a tree does not repay reading the whole step on every rank.
_WORTH_SHARING = 1.05


def stream_for(
    data: SampleSequence, batch_size: int | None, config: TrainConfig, objective: Objective, **options: Any
) -> DataStream:
    """Return a stream whose steps hold whole what the objective sums over. `options` are those of `DataStream`."""
    if objective.couples == "group":
        options["keep_groups"] = options.get("keep_groups") or "step"
    return DataStream(data, batch_size, layout="tree" if config.layout == "tree" else "packed", **options)


def steps_of(
    stream: DataStream, config: TrainConfig, objective: Objective, can_share: bool, *, on_use: bool = False
) -> Steps:
    """Return a stream's steps in the layout that `config` asks for. All ranks choose alike, from whole steps."""
    unit = objective.couples
    may_share = config.layout == "auto" and can_share and not config.fixed_shape
    return stream.steps(
        config.micro_batch_tokens(stream.planner.longest if stream.planner.options.fill else stream.max_length),
        fixed_shape=config.fixed_shape and stream.layout == "packed",
        as_trees=may_share and stream.sharing_gain() >= _WORTH_SHARING,
        prefer_whole=unit if unit == "rollout" or unit == "group" else None,
        on_use=on_use,
    )


def step_of(
    given: BatchesOrSamples, config: TrainConfig, objective: Objective, can_share: bool, ranks: Ranks, *, filters: bool
) -> Step:
    """Take a stream's step as it is. Samples, of which every rank passes all, become one step."""
    items: Any = given if isinstance(given, Step | Batch | SampleSequence) else list(given)
    if isinstance(items, list) and items and isinstance(items[0], Sample):
        items = Samples(items)
    if not isinstance(items, SampleSequence):
        return as_step(items)
    if not items:
        return Step([])
    options = {"shuffle": False, "filter_zero_advantages": filters, "parallel": ranks.parallel}
    stream = stream_for(items, len(items), config, objective, **options)
    return steps_of(stream, config, objective, can_share, on_use=True)[0]


def run_stream(
    data: SampleSequence, config: TrainConfig, objective: Objective, name: str = "data", **options: Any
) -> DataStream:
    """Return the stream of the run that `config` describes, and refuse one that would train nothing.

    Data of another `name` is only measured, so its steps are neither filled nor dealt to lanes.
    """
    length: dict[str, Any] = {"num_steps": config.steps, "epochs": config.epochs}
    limits: dict[str, Any] = {"max_length": config.max_length, "overlong": config.overlong}
    options = {"seed": config.seed, "keep_groups": config.keep_groups and "step", **length, **limits, **options}
    index = data.sample_index
    if name == "data":
        options |= {"step_tokens": config.step_tokens, "fill": config.fill, "lanes": config.lanes}
    elif config.step_tokens:
        options["step_tokens"] = max(config.step_tokens, config.max_length or int(index.length.max(initial=0)))
    is_trained = index.targets > 0
    if config.max_length and config.overlong == "truncate":
        is_trained &= index.first_target < config.max_length
    elif config.max_length and config.overlong == "drop":
        is_trained &= ~np.isin(index.rollout, index.rollout[index.length > config.max_length])
    if not is_trained.any():
        raise ConfigError(
            f"the {name} has no trained token, and so no loss. Check its masks and statuses, and max_length."
        )
    if options.get("filter_zero_advantages") and index.zero_advantages[is_trained].all():
        raise ConfigError(f"all advantages in the {name} are zero, so the loss {objective.name} would train nothing.")
    stream = stream_for(data, None if config.step_tokens else config.batch_size, config, objective, **options)
    dropped, truncated, _ = stream.overlong_counts
    if dropped or truncated:
        fate = f"{dropped:,} samples are dropped" if dropped else f"{truncated:,} samples are truncated"
        warnings.warn(f"{fate} because they, or their rollouts, are over max_length.", DatastreamWarning, stacklevel=2)
    return stream


def per_response_token(
    runner: StepRunner, samples: Samples, config: TrainConfig, can_share: bool, ranks: Ranks
) -> list[Tensor]:
    """Return, on every rank, each sample's scores at all of its response tokens, whatever its mask and status.

    They are `[tokens]` log-probs. If the runner asks for k ids, each row has the log-prob, the ids and their log-probs.
    """
    if not samples:
        return []
    inputs = [
        channel for channel in samples.channels if channel.describes == "input" or channel.name == SAMPLING_IDS.name
    ]
    settings = samples.image_processor
    bare = [
        Sample(
            sample.tokens,
            sample.response_length,
            loss_mask=outside_images(sample, settings) if settings and sample.images else None,
            channels={channel.name: sample.channels.get(channel.name) for channel in inputs},
            images=sample.images,
        )
        for sample in samples
    ]
    data = Samples(bare, inputs, image_processor=settings)
    sizes = [sample.response_length for sample in bare]
    # In the responses laid end to end, the token at position p of sample i is at origins[i] + p.
    origins = torch.from_numpy(np.cumsum(sizes) - data.sample_index.length)
    flat = None
    for batch, scores in runner.score(step_of(data, config, runner.objective, can_share, ranks, filters=False)):
        values = scores.log_probs.float()
        if scores.ids is not None and scores.id_log_probs is not None:  # float32 holds any id below 2**24
            values = torch.cat([values[..., None], scores.ids.float(), scores.id_log_probs.float()], -1)
        is_target = batch.cpu_targets()
        places = origins[batch.sample_index.cpu()] + batch.cpu_position_ids() + batch.plan.shift
        flat = torch.zeros(sum(sizes), *values.shape[2:]) if flat is None else flat
        flat[places[is_target]] = values.cpu()[is_target]
    assert flat is not None
    return list(ranks.sum(flat).split(sizes))
