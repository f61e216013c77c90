"""Whether a model's own forward pass is exact on a batch, as `batch.model_inputs(model)` asks."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from datastream.errors import ConfigError
from datastream.model.guards import watch_own_loop
from datastream.model.probe import MODEL_ERRORS, agree, on_trial, probe, rounding
from datastream.model.traits import mixing_problem, rotary_problem, text_config, without_adapters
from datastream.model.vision import check_reads
from datastream.plan.geometry import Layout
from datastream.stream.batch import Batch

_VERDICTS: WeakKeyDictionary[nn.Module, dict[tuple[str, str], str | None]] = WeakKeyDictionary()


def check_stock_forward(model: Any, batch: Batch) -> None:
    """Refuse a model under which the batch's samples would affect each other. It is tried once for each layout."""
    model = getattr(model, "_orig_mod", model)  # of torch.compile
    model = without_adapters(model.module if isinstance(model, DistributedDataParallel) else model)
    if not hasattr(model, "get_input_embeddings") or text_config(model) is None:
        raise ConfigError(f"a {type(model).__name__} is not a transformers model. Load one with AutoModelForCausalLM.")
    if batch.plan.images is not None:
        check_reads(model, batch.plan.images.settings)
        if batch.parallel.dp_size > 1:
            raise ConfigError(
                "the data has images, and in a model's own forward pass a rank that gets none would skip the vision "
                "tower, while the others wait for it. Use datastream.LogProbModel, which keeps the ranks in step."
            )
    verdicts = _VERDICTS.setdefault(model, {})
    key = batch.layout, text_config(model)._attn_implementation
    if key not in verdicts:
        verdicts[key] = (mixing_problem(model) if batch.layout == "packed" else None) or _tried(model, batch.layout)
    problem = verdicts[key]
    instead = 'layout="padded", or ' if batch.layout == "packed" else ""
    if problem is None:
        problem, instead = rotary_problem(model, batch.lengths), "a lower max_length, or "
    if problem is not None:
        raise ConfigError(
            f"the samples of a {batch.layout} batch would affect each other in a {type(model).__name__}: {problem}. "
            f"Use {instead}datastream.LogProbModel, which is exact in every layout."
        )
    watch_own_loop(model, batch)


def _tried(model: Any, layout: Layout) -> str | None:
    def outputs(**inputs: Any) -> Tensor:
        output: Tensor = model(**inputs, return_dict=True)[0]
        return output

    batch, other = probe(model, layout), probe(model, layout, seed=1)
    is_token = batch.sample_index >= 0
    with on_trial(model):
        samples = batch["input_ids"][is_token].split(batch.lengths)
        alone = [outputs(input_ids=tokens[None], use_cache=False)[0] for tokens in samples]
        if alone[0].ndim < 2:
            raise ConfigError(
                f"a {type(model).__name__} gives one output for each row, so its packing cannot be checked token by "
                "token."
            )
        try:
            together, beside_other = (outputs(**each.unchecked_inputs())[is_token] for each in (batch, other))
        except MODEL_ERRORS as error:
            return f"it does not take such a batch ({type(error).__name__}: {error})"
    # The same shapes round in the same way, so the second comparison sees a leak that is too faint for the first.
    second = slice(batch.lengths[0], None)
    is_apart = agree(beside_other[second], together[second], rounding(model) / 100)
    if not is_apart or not agree(together, torch.cat(alone), rounding(model)):
        return "its attention does not stop at the end of a sample"
    return None
