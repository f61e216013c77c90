"""Writing the actor as transformers reads it, a tensor at a time. The model that is being trained is left as it is."""

import copy
import json
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from datastream.convert.chat.vision import files_with_sizes_of
from datastream.errors import DatastreamWarning, StorageError
from datastream.sample.images.settings import ImageSettings
from datastream.train.modules.layers import kept_in_float32
from datastream.train.modules.lora import Adapters
from datastream.train.ranks import Ranks
from datastream.train.saving.base_files import BaseFiles
from datastream.train.saving.chat import stop_tokens
from datastream.train.saving.merging import MergedWeights
from datastream.train.saving.tensor_files import TensorWriter

FILE_BYTES = 50 * 10**9  # as in transformers, and the most that the Hub takes


class ModelWriter:
    """Writes the actor with the active adapter, if `adapter` names it, merged in."""

    def __init__(
        self,
        adapters: Adapters,
        adapter: str | None,
        base_files: BaseFiles,
        dtype: torch.dtype,
        image_settings: ImageSettings | None,
    ) -> None:
        self._image_settings = image_settings
        self._model, self._base_files, self._dtype = adapters.model, base_files, dtype
        self._weights = MergedWeights(adapters, adapter)

    def write(self, folder: Path, tokenizer: Any, ranks: Ranks) -> None:
        """Fill a folder from the first rank. All ranks must call it."""
        weights = iter(self._weights)
        with ranks.together():
            try:
                if ranks.is_first:
                    self._write_weights(folder, weights)
                    self._write_configs(folder, tokenizer)
            finally:
                if any(isinstance(weight, DTensor) for weight in self._weights.base.values()):
                    for _ in weights:  # all ranks take part in gathering each, also once the first has failed
                        pass

    def _write_weights(self, folder: Path, weights: Iterable[tuple[str, Tensor]]) -> None:
        cast = {name for name, weight in self._weights.base.items() if isinstance(weight, nn.Parameter)}
        cast -= kept_in_float32(self._model, cast)
        empty = {
            name: torch.empty(weight.shape, dtype=self._dtype if name in cast else weight.dtype, device="meta")
            for name, weight in self._weights.base.items()
        }
        layout = self._as_stored({name: empty[name] for name in self._weights.names})
        tied = self._as_stored({name: empty[name] for name in self._weights.ties})
        unloaded = self._base_files.unloaded({*layout, *tied}, optional=tied)
        files = _new_files(folder, layout | unloaded)
        waiting = {}
        for name, weight in weights:
            waiting[name] = weight
            del weight  # or it would outlive the gathering of the next
            if self._can_be_stored({each: empty[each] for each in waiting}, layout):
                self._store(waiting, files)
                waiting.clear()
        assert not waiting, f"transformers has no stored form of {list(waiting)}"
        for name in unloaded:
            files[name].write(name, self._base_files.read(name))

    def _store(self, weights: dict[str, Tensor], files: Mapping[str, TensorWriter]) -> None:
        for name, tensor in self._as_stored(weights).items():
            files[name].write(name, tensor)

    def _as_stored(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Undo what transformers did while loading, such as renaming weights and stacking experts."""
        if self._model.config.model_type == "gpt_oss":  # undoing the dequantizing of MXFP4 may lose the experts
            return weights
        return dict(revert_weight_conversion(self._model, weights))

    def _can_be_stored(self, weights: dict[str, Tensor], layout: Mapping[str, Tensor]) -> bool:
        """Some models store several weights as one tensor. Then the first must wait for the others."""
        try:
            stored = self._as_stored(weights)
        except (IndexError, KeyError, RuntimeError, ValueError):
            return False
        return all(name in layout and layout[name].shape == tensor.shape for name, tensor in stored.items())

    def _write_configs(self, folder: Path, tokenizer: Any) -> None:
        """State the dtype that was written and the tokens to stop at, and add the tokenizer and the processor."""
        model, config = self._model, copy.deepcopy(self._model.config)
        config.architectures = [type(model).__name__]
        for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
            if part is not None and part.model_type:
                part.dtype = self._dtype
        if self._weights.is_untied:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        if type(model).__module__.startswith("transformers_modules."):  # the user loaded it with its own code
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            # Not save_pretrained, which refuses settings that many published models have, such as an unused top_p.
            _generation_config(model, tokenizer).to_json_file(folder / "generation_config.json")
        if tokenizer is not None:
            try:
                tokenizer.save_pretrained(folder)
            except Exception as error:  # tokenizers raises a bare Exception for a full disk
                raise StorageError(f"cannot write the tokenizer to {folder}: {error}") from error
        if self._base_files.processor is None:
            message = f"{model.name_or_path} could not be read, so the saved model has no copy of its processor."
            warnings.warn(message, DatastreamWarning, stacklevel=2)
        for name, content in files_with_sizes_of(self._image_settings, self._base_files.processor or {}).items():
            (folder / name).write_bytes(content)


def _generation_config(model: Any, tokenizer: Any) -> Any:
    generation = copy.deepcopy(model.generation_config)
    generation.compile_config = None
    before = generation.eos_token_id
    if not isinstance(before, list | tuple):
        before = [] if before is None else [before]
    added = [] if tokenizer is None else [token for token in stop_tokens(tokenizer) if token not in before]
    if added:
        generation.eos_token_id = [*added, *before]
    return generation


def _new_files(folder: Path, layout: Mapping[str, Tensor]) -> dict[str, TensorWriter]:
    """Start model.safetensors, or numbered files and their index. Return the file of each tensor."""
    groups: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in layout.items():
        size += tensor.nbytes
        if size > FILE_BYTES and groups[-1]:
            groups.append({})
            size = tensor.nbytes
        groups[-1][name] = tensor
    if len(groups) == 1:
        return dict.fromkeys(layout, TensorWriter(folder / "model.safetensors", layout))
    files: dict[str, TensorWriter] = {}
    for number, group in enumerate(groups, 1):
        path = folder / f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        files |= dict.fromkeys(group, TensorWriter(path, group))
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in layout.values())},
        "weight_map": {name: file.path.name for name, file in files.items()},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
    return files
