"""What the folder that a model was loaded from has, and the loaded model lacks."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils.hub import cached_file

from datastream.model.traits import embedding_table, text_config
from datastream.train.modules.models import folder_of
from datastream.train.saving.tensor_files import TensorReader

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_FLOATS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class BaseFiles:
    """Opens the files before training, so that it does not matter if their folder is moved or removed meanwhile."""

    def __init__(self, model: Any) -> None:
        self.dtype: torch.dtype = embedding_table(model).dtype
        """The dtype in which the model is stored, and so the one in which an engine serves it."""
        self.processor: dict[str, bytes] | None = {}
        """A multimodal model's processor, as its files. None if they could not be read."""
        self._files: dict[str, TensorReader] = {}
        name = getattr(model, "name_or_path", "")
        if not name:
            return
        is_multimodal = text_config(model) is not model.config
        try:
            folder = folder_of(name)
        except (OSError, ValueError):
            self.processor = None if is_multimodal else {}
            return
        if is_multimodal:
            self.processor = _processor_files(name)
        stored = json.loads((folder / "config.json").read_bytes())
        stored_text = stored.get("text_config") or stored
        stated = [part.get(key) for part in (stored, stored_text) for key in ("dtype", "torch_dtype")]
        self.dtype = next((_FLOATS[each] for each in stated if each in _FLOATS), self.dtype)
        # What the user has taken out of the model, such as its vision tower or some layers, must not come back.
        layers = getattr(text_config(model), "num_hidden_layers", None)
        has_all_layers = stored_text.get("num_hidden_layers", layers) == layers
        if stored.get("model_type") == model.config.model_type and has_all_layers:
            for path in sorted(folder.glob("model*.safetensors")):
                file = TensorReader(path)
                self._files.update(dict.fromkeys(file.names, file))

    def unloaded(self, own: Collection[str], optional: Collection[str]) -> dict[str, Tensor]:
        """Return the stored tensors that transformers does not load, such as Qwen3.5's `mtp.*`, on the meta device.

        Args:
            own: The names under which the model's weights are stored.
            optional: Those of them that a file may leave out, since they are tied to another.
        """
        # By module, as a quantized weight is stored as several tensors.
        modules = {_module_of(name) for name in own}
        required = {_module_of(name) for name in own if name not in optional}
        others = [name for name in self._files if _module_of(name) not in modules]
        if not required <= {_module_of(name) for name in self._files}:
            # transformers has renamed some. An old copy of those would be loaded over the trained weights.
            others = [name for name in others if "mtp" in name.split(".")]
        return {name: self._files[name].empty(name) for name in others}

    def read(self, name: str) -> Tensor:
        file = self._files[name]
        return file.read_into(name, torch.empty_like(file.empty(name), device="cpu"))


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _processor_files(name: str) -> dict[str, bytes]:
    """The files are copied, since loading a processor needs packages such as torchvision."""
    files = {}
    for file_name in _PROCESSOR_FILES:
        with suppress(OSError):  # no model has all of them
            path = cached_file(name, file_name)
            if path is not None:
                files[file_name] = Path(path).read_bytes()
    return files
