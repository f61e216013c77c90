"""Loading what a run names: models, the tokenizer, and the device."""

import os
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.utils.hub import cached_file

from datastream.convert.chat.tokenizer import load_pretrained, load_tokenizer
from datastream.errors import ConfigError, NotFoundError
from datastream.model.looped import LoopedLM  # noqa: F401  (registers itself with transformers)
from datastream.train.config import LoraConfig, PrecisionConfig

_STORED_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")


def load_model(name: str) -> Any:
    """Return a causal model on the CPU."""
    # Not the checkpoint's own dtype: in bfloat16, most updates of a usual size round to nothing.
    return _from_pretrained(name, torch.float32)


def map_model(name: str, *, needs_head: bool = True) -> Any:
    """Return a model whose weights keep their stored dtype, so that they stay in the memory-mapped files.

    Cast to float32, it equals what `load_model` returns.

    Args:
        needs_head: False for a critic, which may come from a checkpoint without a language-model head.
    """
    model = _from_pretrained(name, "auto", needs_head)
    if model.dtype == torch.float32:
        return model
    state = model.state_dict(keep_vars=True)
    if not _restore_rounded(state, folder_of(name), model.dtype):
        return _from_pretrained(name, torch.float32, needs_head)
    # A buffer that is computed and not stored, such as Gemma's embedding scale, was rounded to the model's dtype too.
    for key, buffer in empty_model(name).named_buffers():
        if key not in state:
            model.get_buffer(key).data = buffer
    return model


def full_name(name: str) -> str:
    """Return a model's name as it holds in any working directory: a folder's absolute path, or its name on the Hub."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def folder_of(name: str) -> Path:
    """Return the local folder of a model that has been loaded, also from the Hub, or raise `OSError`."""
    path = cached_file(name, "config.json", local_files_only=True)
    if path is None:
        raise NotFoundError(f"{name!r} has no config.json.")
    return Path(path).parent


def _restore_rounded(state: dict[str, Tensor], folder: Path, dtype: torch.dtype) -> bool:
    """Read again the weights that are stored in another dtype than the rest. Tell whether all of them were found."""
    files = list(folder.glob("model*.safetensors"))
    for path in files:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118  (it is no dict)
                if _STORED_DTYPES.get(file.get_slice(key).get_dtype(), dtype) != dtype:
                    if key not in state or list(state[key].shape) != file.get_slice(key).get_shape():
                        return False
                    state[key].data = file.get_tensor(key)
    return bool(files)


def empty_model(name: str) -> Any:
    """Return a float32 model with its parameters on the meta device. A `Trainer` fills them from the first rank."""

    def on_meta(module: nn.Module, key: str, weight: nn.Parameter) -> Any:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    config = load_pretrained("model", AutoConfig, name)
    with register_module_parameter_registration_hook(on_meta), torch.random.fork_rng(devices=[]):
        return _auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=False).eval()


def _from_pretrained(name: str, dtype: torch.dtype | str, needs_head: bool = True) -> Any:
    config = load_pretrained("model", AutoConfig, name)
    quantization = getattr(config, "quantization_config", None) or {}
    if quantization.get("quant_method") in ("mxfp4", "fp8"):  # as gpt-oss is published. Such weights take no gradient
        quantization["dequantize"] = True
    # Kernels from the Hub would be fetched after the model's trial, and only by the rank that loads the weights.
    model, report = load_pretrained(
        "model", _auto_class(config), name, config=config, dtype=dtype, use_kernels=False, output_loading_info=True
    )
    head = model.get_output_embeddings()
    optional = set() if needs_head or head is None else set(head.parameters())
    missing = [key for key, w in model.named_parameters() if key in report["missing_keys"] and w not in optional]
    if missing:
        raise ConfigError(
            f"{name} lacks {len(missing)} of a {type(model).__name__}'s weights, such as {missing[0]}, which would be "
            "random. To start them so, load it with from_pretrained and save it again."
        )
    return model


def _auto_class(config: Any) -> Any:
    """`AutoModelForCausalLM` would drop the vision weights of a multimodal checkpoint, or refuse it."""
    is_text_only = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    is_multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not is_text_only
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


def tokenizer_of(name: str) -> Any:
    """Return the model's tokenizer, or None if it has none."""
    try:
        return load_tokenizer(name)
    except (NotFoundError, ImportError, TypeError) as error:  # without its files, a tokenizer may raise any of them
        load_pretrained("model", AutoConfig, name)
        if not any(path for pattern in _TOKENIZER_FILES for path in folder_of(name).glob(pattern)):
            return None
        raise NotFoundError(f"{name!r} has a tokenizer that cannot be loaded: {error}") from None


def with_token_ids(lora: LoraConfig | None, tokenizer: Any) -> LoraConfig | None:
    """Return the settings with each token that they give as text replaced by its id."""
    if lora is None or not lora.tokens:
        return lora
    ids = {} if tokenizer is None else tokenizer.get_vocab()
    for token in lora.tokens:
        if isinstance(token, str) and token not in ids:
            raise ConfigError(f"lora.tokens has {token!r}, which is not one token of the model's tokenizer.")
    return msgspec.structs.replace(lora, tokens=tuple(ids.get(token, token) for token in lora.tokens))


def uses_bfloat16(precision: PrecisionConfig, device: torch.device) -> bool:
    """Whether the whole model computes in bfloat16. Unless the settings say, it does on a GPU that has that type."""
    if precision.autocast is not None:
        return precision.autocast
    if device.type != "cuda" or precision.apply_to:
        return False
    with torch.cuda.device(device):
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))


def checked_device(name: str | None) -> torch.device:
    """Return the device, and make a GPU the current one. A plain "cuda", the default if there is one, is the rank's."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda":
            if device.index is None:
                device = torch.device("cuda", int(os.environ.get("LOCAL_RANK") or torch.cuda.current_device()))
            torch.cuda.set_device(device)  # first, or every rank would also take memory on GPU 0
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, AttributeError) as error:  # a build without CUDA raises the last two
        cause = "PyTorch finds no GPU" if "cuda" in str(name) and not torch.cuda.is_available() else str(error)
        raise ConfigError(f"the device {name!r} cannot be used: {cause.splitlines()[0]}") from None
    return device
