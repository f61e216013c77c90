"""What would keep samples from being trained. A run asks before its first step, and a queue's run before each."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc

from datastream.convert.chat.vision import load_vision, with_sizes_of
from datastream.convert.converter import default_template, origin_of
from datastream.errors import ConfigError, DatastreamWarning, SampleError
from datastream.losses.objective import Objective
from datastream.losses.suitability import check_imitation, check_preferences, check_signal_is_used, check_temperatures
from datastream.model import fit
from datastream.model.vision import check_reads
from datastream.sample.channel import BUILT_IN, TOKENS, merge_channels
from datastream.sample.images.settings import ImageSettings, difference
from datastream.sample.records import AdapterRef
from datastream.sample.samples import SampleSequence
from datastream.stream.batch import unset_channel
from datastream.train.config import TrainConfig
from datastream.train.modules.lora import configured_ref

BAD_DATA = (SampleError, ConfigError)


def problems(
    samples: SampleSequence, objective: Objective | None, model: Any, config: TrainConfig
) -> Iterator[Exception]:
    """Yield the first problem of each kind with the objective, and then with the model. Either may be None.

    It reads local samples once. Remote ones are not fetched for it: the guards of each step see those.
    """
    checks: list[Callable[[], None]] = []
    if objective is not None:
        checks += [functools.partial(check, samples, objective, config) for check in (_check_signal, _check_adapters)]
    if model is not None:
        checks += [functools.partial(check, samples, model, config) for check in (_check_inputs, _check_vocabulary)]
    for check in checks:
        try:
            check()
        except BAD_DATA as error:
            yield fit.with_source(error, samples)


def refuse_problems(samples: SampleSequence, objective: Objective | None, model: Any, config: TrainConfig) -> None:
    problem = next(problems(samples, objective, model, config), None)
    if problem is not None:
        raise problem


def channels_of(samples: SampleSequence) -> list[str]:
    """Return the names that a batch of the samples has values for."""
    declared = merge_channels(samples.channels, BUILT_IN.values())
    return [*samples.schema.names, *(channel.name for channel in declared if channel.default is not None)]


def _check_signal(samples: SampleSequence, objective: Objective, config: TrainConfig) -> None:
    if objective.kind == "preference" and not samples.is_remote:
        index = samples.sample_index
        is_cut = index.length > (config.max_length if config.max_length and config.overlong != "drop" else np.inf)
        check_preferences(samples, objective, range(len(samples)), index.rollout, index.group, is_cut)
    if objective.config.name is None and not samples.is_remote:
        check_imitation(samples)
    check_signal_is_used(objective, samples.schema.names)
    check_temperatures(samples, objective, config.temperature)
    _check_are_set(samples, objective.channels(channels_of(samples)))


def warn_of_truncated_answers(samples: SampleSequence, objective: Objective) -> None:
    if objective.kind != "preference" or samples.is_remote:
        return
    count = sum(pc.equal(chunk.batch["status"], "truncated").true_count for chunk in samples.chunks())
    if count:
        message = f"{count:,} answers are truncated, so the loss compares only what is left of them."
        warnings.warn(message, DatastreamWarning, stacklevel=2)


def _check_are_set(samples: SampleSequence, names: list[str]) -> None:
    """Refuse a sample that has targets but leaves one of these channels unset."""
    required = [channel.name for channel in samples.channels if channel.name in names and channel.default is None]
    if not required or samples.is_remote:
        return
    for first, chunk in zip(samples.chunk_starts.tolist(), samples.chunks(), strict=False):
        is_trained = samples.sample_index.targets[first : first + len(chunk)] > 0
        for name in required:
            lacks = is_trained & ~chunk.columns[name].is_set if name in chunk.columns else is_trained
            if lacks.any():
                raise unset_channel(first + int(lacks.argmax()), name)


def _check_adapters(samples: SampleSequence, objective: Objective, config: TrainConfig) -> None:
    if samples.is_remote:
        return
    trained = configured_ref(config.lora) if config.lora else None
    for first, chunk in zip(samples.chunk_starts.tolist(), samples.chunks(), strict=False):
        column = chunk.batch["adapter"]
        if column.null_count == len(column):
            continue
        for number, theirs in enumerate(column.to_pylist(), first):
            if theirs is not None:
                fit.check_adapter(number, AdapterRef(**theirs), trained)


def _check_inputs(samples: SampleSequence, model: Any, config: TrainConfig) -> None:
    if samples.image_processor:
        check_reads(model, samples.image_processor)
    lengths = samples.sample_index.length
    if config.max_length is not None:
        lengths = np.where(lengths > config.max_length, 0 if config.overlong == "drop" else config.max_length, lengths)
    fit.check_lengths(lengths, range(len(samples)), model)
    _check_are_set(samples, fit.input_channels(model, samples.schema.names))


def _check_vocabulary(samples: SampleSequence, model: Any, config: TrainConfig) -> None:
    if samples.is_remote:
        return
    for first, chunk in zip(samples.chunk_starts.tolist(), samples.chunks(), strict=False):
        offsets, tokens, _ = chunk.columns[TOKENS.name]
        tokens = tokens[offsets[0] : offsets[-1]]
        if tokens.max() >= fit.vocabulary_size(model):
            row = offsets.searchsorted(offsets[0] + tokens.argmax(), "right") - 1
            raise fit.outside_vocabulary(first + int(row), int(tokens.max()), model)


def check_same_vocabulary(tokenizer: Any, other: Any) -> None:
    if tokenizer is not None and other is not None and tokenizer.get_vocab() != other.get_vocab():
        raise ConfigError(
            f"{other.name_or_path} has another vocabulary than {tokenizer.name_or_path}, so it would misread the "
            "tokens. The reference and the critic must have the trained model's vocabulary."
        )


def check_tokenizer(samples: SampleSequence, tokenizer: Any) -> None:
    """Refuse samples that are known to be from another tokenizer or image processor than the model's."""
    settings = samples.image_processor
    own_settings = _image_settings(tokenizer) if settings and tokenizer is not None else None
    cause = difference(settings, with_sizes_of(settings, own_settings)) if settings and own_settings else None
    if cause:
        raise ConfigError(
            f"the data's image processor is not that of {tokenizer.name_or_path}: {cause}. Convert the data with the "
            "model's processor, or save the model and the data's processor in one folder and train that."
        )
    made_by = samples.origin
    if made_by is None:
        return
    if tokenizer is None:
        raise ConfigError(
            f"the data was tokenized by {made_by.tokenizer}, but the model has no tokenizer to compare that with. "
            "Save its tokenizer in its folder."
        )
    own = _origin(tokenizer)
    if made_by.tokenizer_sha256 != own.tokenizer_sha256:
        raise ConfigError(
            f"the data was tokenized by {made_by.tokenizer}, whose vocabulary is not that of {own.tokenizer}. "
            f"Convert it again with --tokenizer {own.tokenizer}."
        )


@functools.lru_cache(1)  # a queue asks at each step
def _origin(tokenizer: Any) -> Any:
    return origin_of(tokenizer, default_template(tokenizer))


@functools.lru_cache(1)
def _image_settings(tokenizer: Any) -> ImageSettings | None:
    try:
        return load_vision(tokenizer).settings
    except ConfigError:  # the model comes without a processor, so the data's is the only one
        return None
