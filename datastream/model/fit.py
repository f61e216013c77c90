"""Whether samples and a loss fit a model. A step's guards and the checks of a whole dataset both ask here."""

import re
from collections.abc import Container
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError, SampleError
from datastream.losses.objective import Objective
from datastream.losses.policy import resolve_loop_weights
from datastream.losses.tokens import TEACHER_IDS, TEACHER_LOG_PROBS
from datastream.model.looped.latents import LATENT_SEED
from datastream.model.looped.protocol import is_looped
from datastream.model.routing import Experts, check_routing
from datastream.model.traits import context_of, embedding_table
from datastream.sample.channel import BUILT_IN, RESERVED_NAMES, ROUTED_EXPERTS, SAMPLING_IDS
from datastream.sample.records import AdapterRef
from datastream.sample.samples import SampleSequence
from datastream.stream.batch import Batch

AS_SAMPLED = (SAMPLING_IDS.name, ROUTED_EXPERTS)
"""The channels that make a model run as it did when it sampled."""
NEEDS_NO_READER = {*RESERVED_NAMES, *BUILT_IN, "returns", "old_values", "attribution", TEACHER_IDS, TEACHER_LOG_PROBS}
"""What shapes a batch or weights every loss, and what only records how the data came about."""


def with_source(error: Exception, samples: SampleSequence) -> Exception:
    """Add the file and the line of the sample that an error names, if the samples know them."""
    named = re.search(r"\bsample (\d+)\b", str(error))
    if isinstance(error, SampleError | ConfigError) and named and int(named[1]) < len(samples):
        place = samples.place_of(int(named[1]))
        if place:
            return type(error)(f"{error} The sample is from {place}.")
    return error


def vocabulary_size(model: Any) -> int:
    return len(embedding_table(model))


def outside_vocabulary(sample: int, token: int, model: Any) -> ConfigError:
    return ConfigError(
        f"sample {sample} has the token {token}, but the model's vocabulary has {vocabulary_size(model)} tokens. "
        "Convert the data with the model's own tokenizer."
    )


def check_lengths(lengths: NDArray[np.integer], numbers: NDArray[np.int64] | range, model: Any) -> None:
    context = context_of(model)
    if context is not None and context < lengths.max(initial=0):
        raise ConfigError(
            f"sample {numbers[int(lengths.argmax())]} has {lengths.max()} tokens, but the model's context is "
            f"{context}. Set max_length to {context}, with overlong 'truncate' or 'drop'."
        )


def read_by(model: Any) -> list[str]:
    """Return the channels that the model reads, if a batch has them."""
    return [*AS_SAMPLED, LATENT_SEED.name] if is_looped(model) else [*AS_SAMPLED]


def check_as_sampled(batch: Batch, model: Any) -> None:
    """Refuse `sampling_ids` and `routed_experts` that cannot be from this model. On a GPU, it waits for the answer."""
    if ROUTED_EXPERTS in batch:
        check_routing(batch, Experts.of(model), may_wait=True)
    if SAMPLING_IDS.name in batch:
        highest = batch[SAMPLING_IDS.name].amax(-1).flatten()
        if int(highest.max()) >= vocabulary_size(model):
            raise outside_vocabulary(int(batch.sample_index.flatten()[highest.argmax()]), int(highest.max()), model)


def input_channels(model: Any, present: Container[str]) -> list[str]:
    """Return the channels that every sample has to set for the model."""
    if not is_looped(model) or not model.latent_size:
        return []
    if LATENT_SEED.name not in present:
        raise SampleError(
            f"the model starts from a random latent, but no sample sets the channel {LATENT_SEED.name}. "
            "Store each rollout's seed in it, as sample_responses does."
        )
    return [LATENT_SEED.name]


def check_objective_fits(objective: Objective, model: Any) -> None:
    if objective.per_loop:
        if not is_looped(model):
            raise ConfigError(f"{objective.name} needs a looped model, but a {type(model).__name__} is not one.")
        resolve_loop_weights(objective.config.loop_weights, model.loops)


def check_adapter(sample: int, theirs: AdapterRef, trained: AdapterRef | None) -> None:
    if trained is None or not is_same_registration(theirs, trained):
        raise SampleError(
            f"sample {sample} is from {theirs}, but this trains {trained or 'the whole model'}. "
            "Give each adapter its own samples."
        )


def is_same_registration(one: AdapterRef, other: AdapterRef) -> bool:
    """A slot or a registration id counts only where both state one."""
    pairs = [(getattr(one, field), getattr(other, field)) for field in ("name", "slot", "registration_id")]
    return all(None in pair or pair[0] == pair[1] for pair in pairs)
