"""An adapter's folder in peft's format: reading it and writing it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from datastream.errors import ConfigError, NotFoundError
from datastream.train.saving.released_names import text_only_name

_PREFIX = "base_model.model."


def import_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise ConfigError("LoRA needs peft. Install it with: pip install 'datastream-llm[lora]'") from None
    return peft


def read_adapter(name: str, model: Any, module_names: Iterable[str]) -> tuple[Any, dict[str, Tensor]]:
    """Return the settings and the weights of a saved adapter, for a model whose modules have these names."""
    peft, folder = import_peft(), Path(name).expanduser()
    if folder.is_dir():  # a run's folder, and its model, will do too
        found = [path for path in (folder, folder / "adapter", folder / "model/adapter") if _is_adapter(path)]
        if not found:
            raise NotFoundError(
                f"{name} has no adapter_config.json. Give an adapter's folder, such as run/model/adapter."
            )
        source = getattr(model, "name_or_path", "")
        if source and found[0].resolve() == (Path(source) / "adapter").resolve():
            raise ConfigError(
                f"{source} already has the adapter in {name} merged in. Give the model that it was made for."
            )
        name = str(found[0])
    try:
        settings, weights = peft.PeftConfig.from_pretrained(name), peft.load_peft_weights(name, device="cpu")
    except (OSError, ValueError, TypeError, KeyError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise NotFoundError(
            f"cannot load the adapter {name!r}. Give a folder or a name on the Hub. ({cause})"
        ) from None
    if not isinstance(settings, peft.LoraConfig) or _changes_the_base(settings):
        raise ConfigError(
            f"{name} is not a LoRA adapter, or it changes the base model itself. Merge it, and train on the result."
        )
    if settings.alora_invocation_tokens:
        raise ConfigError(
            f"{name} is an activated LoRA adapter, which acts only after certain tokens. Use a plain one."
        )
    settings.inference_mode = False
    settings.base_model_name_or_path = None  # or peft warns if the model has moved
    return settings, _under_own_names(settings, weights, list(module_names))


def _changes_the_base(settings: Any) -> bool:
    has_plain_start = settings.init_lora_weights in (True, False, "gaussian")
    return not has_plain_start or settings.bias != "none" or bool(settings.layer_replication)


def _is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()


def _under_own_names(settings: Any, weights: dict[str, Tensor], module_names: list[str]) -> dict[str, Tensor]:
    """Move an adapter that was made for a multimodal model's language model alone to its place in the whole."""
    own = {text_only_name(name): name for name in module_names if text_only_name(name) != name}
    parts = [key.removeprefix(_PREFIX).partition(".lora_") for key in weights]
    if not all(module in own for module, _, _ in parts):
        return weights
    settings.target_modules = {own[module] for module, _, _ in parts}
    return dict(
        zip((f"{_PREFIX}{own[module]}{lora}{rest}" for module, lora, rest in parts), weights.values(), strict=True)
    )


def write_adapter(folder: Path, model: Any, key: str, state: dict[str, Tensor]) -> None:
    """Write the adapter `key` of a peft model, whose weights are in `state`."""
    model.save_pretrained(folder, selected_adapters=[key], save_embedding_layers=False, state_dict=state)
    for path in list((folder / key).iterdir()):  # peft gives a named adapter a folder of its own
        path.rename(folder / path.name)
    (folder / key).rmdir()
