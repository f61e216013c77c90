"""LoRA adapters on one frozen base model, through peft."""

import copy
import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from datastream.errors import ConfigError
from datastream.model.traits import decoder_of, embedding_table, layers_of
from datastream.sample.records import AdapterRef
from datastream.train.config import LoraConfig
from datastream.train.modules.layers import (
    chosen_layers,
    expert_weights,
    holding,
    placeholder,
    read_directly,
)
from datastream.train.modules.sharding import held_like, local_part
from datastream.train.saving.adapter_files import import_peft, read_adapter

# The parts of peft's settings that say where an adapter came from, or that its weights' shapes show.
_INCIDENTAL = frozenset({
    "auto_mapping", "base_model_name_or_path", "inference_mode", "init_lora_weights", "peft_version", "revision",
    "runtime_config", "target_modules", "target_parameters", "task_type",
})  # fmt: skip


def key_of(name: str) -> str:
    """Return peft's name for an adapter. It becomes a module's attribute, which "v1.2" or "train" cannot be."""
    return f"adapter_{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def configured_ref(config: LoraConfig) -> AdapterRef:
    return AdapterRef(config.name or "default", registration_id=config.registration_id)


class Adapters:
    """The adapters of a model, whose own weights are frozen.

    Only the active one's layers are inside the model, so that no walk over its modules grows with their number.
    """

    def __init__(self, model: Any) -> None:
        if hasattr(model, "peft_config"):
            raise ConfigError(
                "the actor already has peft adapters. Pass the base model, and set config.lora. "
                "To go on from a saved adapter, set its start_from."
            )
        self.model = model
        self.peft: Any = None
        self.refs: dict[str, AdapterRef] = {}
        self.base_modules: dict[str, nn.Module] = {}
        """The model's own modules, by the names that they had before peft wrapped them."""
        self.starts: dict[str, dict[str, Tensor]] = {}
        """The first weights of each adapter that went on from a saved one."""
        self.is_base_trained = False
        """Whether the model's own weights were trained before it got adapters, so that a checkpoint needs them."""
        self._base_keys: list[str] = []
        self._active: str | None = None
        self._layers: dict[str, list[tuple[nn.ModuleDict, nn.Module]]] = {}

    def add(self, ref: AdapterRef, config: LoraConfig, seed: int) -> list[str]:
        """Add an adapter and make it the active one. Return the names of those whose name or slot it takes.

        An adapter that is refused leaves the others, and a model that had none, as they were.
        """
        if self.peft is None:
            self.base_modules = dict(self.model.named_modules(remove_duplicate=False))
            self._base_keys = list(self.model.state_dict())
        if config.start_from:
            settings, weights = self._saved(config)
        else:
            settings, weights = self._settings(config), None
        replaced = [
            n for n, old in self.refs.items() if n == ref.name or (ref.slot is not None and old.slot == ref.slot)
        ]
        self._take_out()
        if replaced:  # they go only once the new one is known to fit
            trial = key_of(f"{ref.name}\0trial")
            self._insert(trial, copy.deepcopy(settings), weights, config, seed)
            self._delete(trial)
        for name in replaced:
            self.remove(name)
        key = key_of(ref.name)
        self._insert(key, settings, weights, config, seed)
        if weights is not None:
            self.starts[ref.name] = {path: w.detach().clone() for path, w in self._weights_of(ref.name).items()}
        for path in self._bypassed():
            self._insist_on_calls(path, key, is_saved=weights is not None)
        holders = (module for module in self.model.modules() if isinstance(module, nn.ModuleDict) and key in module)
        self.refs[ref.name] = ref
        self._layers[ref.name] = [(holder, holder[key]) for holder in holders]
        self.activate(ref.name)
        return replaced

    def _insert(self, key: str, settings: Any, weights: dict[str, Any] | None, config: LoraConfig, seed: int) -> None:
        is_first = self.peft is None
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._inject(key, settings, seed)
        problem = None if weights is None else self._fill(key, dict(weights))
        if problem is None:
            return
        if is_first:
            self.peft.unload()
            vars(self.model).pop("peft_config", None)
            self.peft = None
            for weight in trained:
                weight.requires_grad_(True)
        else:
            self._delete(key)
        raise ConfigError(f"the adapter in {config.start_from} was made for another model: {problem}.")

    def _inject(self, key: str, settings: Any, seed: int) -> None:
        # peft rounds a new adapter to the dtype of the weight beside it, which must not decide how a run starts.
        halved = [w for layer in layers_of(decoder_of(self.model)) for w in layer.parameters() if w.dtype.itemsize < 4]
        stand_ins = ((w, placeholder(w.shape, torch.float32, w.device)) for w in halved if not settings.use_dora)
        with torch.random.fork_rng(devices=[]), holding(stand_ins):
            # The first weights follow from the seed and the name alone, not from which other adapters there are.
            torch.default_generator.manual_seed((seed + int(key.partition("_")[2], 16)) % 2**63)
            try:
                if self.peft is None:
                    self.peft = import_peft().get_peft_model(self.model, settings, adapter_name=key)
                else:
                    self.peft.add_adapter(key, settings)
            except ValueError as error:
                raise ConfigError(f"peft cannot add this adapter. Check the lora settings. ({error})") from None

    def _settings(self, config: LoraConfig) -> Any:
        chosen = {id(m) for layer in chosen_layers(decoder_of(self.model), config.apply_to) for m in layer.modules()}
        modules = {name: module for name, module in self.base_modules.items() if id(module) in chosen}
        linear = {name: module for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D)}
        if not config.modules:
            bypassed = self._bypassed()
            linear = {name: module for name, module in linear.items() if name not in bypassed}
        kinds = sorted({name.rpartition(".")[2] for name in linear})
        if not linear:
            raise ConfigError(f"lora.apply_to is {config.apply_to!r}, which leaves no linear layer to adapt.")
        experts = [f"{name}.{own}" for name, module in modules.items() for own in expert_weights(module)]
        unknown = [kind for kind in config.modules if kind not in kinds]
        if unknown:
            message = f"lora.modules has {unknown[0]!r}, but the chosen layers have {', '.join(kinds)}."
            if experts:
                message += " To adapt their experts, set lora.experts."
            raise ConfigError(message)
        if config.experts and not experts:
            raise ConfigError("lora.experts is set, but the chosen layers have no stacked experts. Leave it out.")
        targets = {name: m for name, m in linear.items() if name.rpartition(".")[2] in (config.modules or kinds)}
        return import_peft().LoraConfig(
            task_type="CAUSAL_LM" if hasattr(self.model, "generate") else None,
            r=config.rank,
            lora_alpha=config.alpha,
            lora_dropout=config.dropout,
            target_modules=list(targets),
            target_parameters=experts if config.experts else None,
            trainable_token_indices=self._token_rows(config.tokens),
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.values()),
        )

    def _bypassed(self) -> set[str]:
        """Return the linear layers whose weight the model may read without calling them, and so without an adapter."""
        kinds: dict[str, Any] = {path: type(module) for path, module in self.base_modules.items()}
        paths = {f"{path}.{own}" for path, kind in kinds.items() for own in read_directly(kind)}
        if self.model.config.model_type == "falcon_mamba":  # peft refuses this one, as it does for the other Mambas
            paths.update(path for path in self.base_modules if path.endswith(".out_proj"))
        return {path for path in paths if isinstance(self.base_modules.get(path), nn.Linear)}

    def _insist_on_calls(self, path: str, key: str, *, is_saved: bool) -> None:
        """Stop a forward pass that goes around the adapter at `path`, if there is one."""
        parent_path, _, own = path.rpartition(".")
        parent = self.base_modules[parent_path]
        layer = getattr(parent, own)
        calls: list[str] = []
        if key not in getattr(layer, "lora_B", ()):
            return
        adapter = layer.lora_B[key]
        if is_saved and not adapter.weight.any():  # it was bypassed in its first training too
            return

        def check(*unused: Any) -> None:
            if not calls and adapter in layer.lora_B.values():
                raise ConfigError(
                    f"the model reads the weight of {path} directly, so the adapter on it would have no effect. "
                    "Leave it out of lora.modules, or merge a saved adapter and train on the result."
                )
            calls.clear()

        layer.register_forward_pre_hook(lambda *_: calls.append(path))
        parent.register_forward_hook(check)

    def _token_rows(self, tokens: tuple[int | str, ...]) -> dict[str, list[int]] | None:
        if not tokens:
            return None
        size = len(embedding_table(self.model))
        for token in tokens:
            if type(token) is not int or not 0 <= token < size:
                raise ConfigError(
                    f"lora.tokens has {token!r}, but the model's token ids are 0 to {size - 1}. Only the command looks "
                    "up a token's text. For a token that you added, call resize_token_embeddings first."
                )
        ends = [self.model.get_input_embeddings(), self.model.get_output_embeddings()]
        embedding, head = (getattr(module, "original_module", module) for module in ends)
        trained = [embedding] if head.weight is embedding.weight else [embedding, head]  # peft keeps a tie
        return {name: sorted(set(map(int, tokens))) for name, module in self.base_modules.items() if module in trained}

    def _saved(self, config: LoraConfig) -> tuple[Any, dict[str, Any]]:
        settings, weights = read_adapter(str(config.start_from), self.model, self.base_modules)
        default = LoraConfig()
        saved = {"rank": settings.r, "alpha": settings.lora_alpha}
        for key in ("rank", "alpha", "modules", "apply_to", "experts", "tokens"):
            if getattr(config, key) not in (getattr(default, key), saved.get(key)):
                raise ConfigError(
                    f"lora.{key} is set, but the adapter in {config.start_from} has its own. Leave it out."
                )
        settings.lora_dropout = config.dropout or settings.lora_dropout
        return settings, weights

    def _fill(self, key: str, weights: dict[str, Any]) -> str | None:
        """Load an adapter's weights. Return what is wrong if they do not fit."""
        try:
            result = import_peft().set_peft_model_state_dict(self.peft, weights, key)
        except (KeyError, RuntimeError) as error:
            return " ".join(str(error).split())[:300]
        unfit = [*result.unexpected_keys, *(name for name in result.missing_keys if f".lora_A.{key}." in name)]
        return f"only one of the two has {unfit[0].replace(f'.{key}', '')}" if unfit else None

    def describe(self, name: str) -> str:
        """Say what an adapter changes, and which of the layers' weight matrices it leaves alone."""
        key, layers = key_of(name), layers_of(decoder_of(self.model))
        adapted = {path: m for path, m in self.model.named_modules() if key in getattr(m, "lora_A", ())}
        kinds = {"experts" if hasattr(m, "parameter_name") else path.rpartition(".")[2] for path, m in adapted.items()}
        reached = [layer for layer in layers if not set(layer.modules()).isdisjoint(adapted.values())]
        inside = {module for layer in layers for module in layer.modules()}
        others = {
            "experts" if expert_weights(module) else path.rpartition(".")[2]
            for path, module in self.base_modules.items()
            if module in inside and (isinstance(module, nn.Linear | Conv1D) or expert_weights(module))
        } - kinds
        settings = self.peft.peft_config[key]
        text = f"rank {settings.r} on {', '.join(sorted(kinds))} in {len(reached)} of {len(layers)} layers"
        rows = settings.trainable_token_indices
        if isinstance(rows, dict):
            rows = next(iter(rows.values()))
        if rows:
            text += f", and {len(rows):,} of the rows of the embeddings and the head"
        sizes = {path: weight.numel() for path, weight in self.model.named_parameters()}
        trained = sum(size for path, size in sizes.items() if key in path)
        text += f"; trains {trained:,} of {sum(sizes.values()):,} parameters"
        if others:
            text += f"; not adapted: {', '.join(sorted(others))}"
        return text

    def settings_of(self, name: str) -> dict[str, Any]:
        """Return the settings that decide what an adapter's weights compute."""
        settings = self.peft.peft_config[key_of(name)].to_dict()
        settings["rank"] = settings.pop("r")
        return {key.removeprefix("lora_"): value for key, value in settings.items() if key not in _INCIDENTAL}

    def _weights_of(self, name: str) -> dict[str, Tensor]:
        key = key_of(name)
        return {path: weight for path, weight in self.model.named_parameters() if key in path}

    def wrappers_of(self, name: str) -> dict[str, nn.Module]:
        """Return the modules that peft has put in the place of the model's own for the active adapter, by path."""
        key, wrappers = key_of(name), {}
        for path, module in self.base_modules.items():
            parent, _, own = path.rpartition(".")
            found = getattr(self.base_modules[parent], own) if path else module
            if found is not module and any(key in weight for weight, _ in found.named_parameters()):
                wrappers[path] = found
        return wrappers

    def base_state(self) -> dict[str, Any]:
        """Return the model's own weights, by the names that they have without adapters."""
        if self.peft is None:
            return dict(self.model.state_dict(keep_vars=True))
        places = {key: key.rpartition(".") for key in self._base_keys}
        return {key: getattr(self.base_modules[module], name) for key, (module, _, name) in places.items()}

    def activate(self, name: str) -> None:
        """Make this the one adapter that acts and takes a gradient."""
        if name != self._active:
            self._take_out()
            for holder, layer in self._layers[name]:
                holder[key_of(name)] = layer.train(holder.training)
            self._active = name
        self.peft.set_adapter(key_of(name))

    def _take_out(self) -> None:
        if self._active is not None:
            for holder, _ in self._layers[self._active]:
                del holder[key_of(self._active)]
        self._active = None

    def remove(self, name: str) -> None:
        self.activate(name)
        self._delete(key_of(name))
        self._active = None
        del self.refs[name], self._layers[name]
        self.starts.pop(name, None)

    def _delete(self, key: str) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Adapter .* was active which is now deleted")
            self.peft.delete_adapter(key)

    @contextmanager
    def as_found(self) -> Iterator[None]:
        """Let the model compute as it did before the active adapter was trained here, for passes without gradients."""
        weights = {} if self._active is None else self._weights_of(self._active)
        if self._active not in self.starts:
            with self.peft.disable_adapter():
                for weight in weights.values():  # peft has frozen them, and FSDP would remember that from a first pass
                    weight.requires_grad_(True)
                yield
            return
        start = {path: held_like(weight, self.starts[self._active][path]) for path, weight in weights.items()}
        self.starts[self._active] = start
        trained = {path: local_part(weight).clone() for path, weight in weights.items()}
        try:
            for path, weight in weights.items():
                local_part(weight).copy_(local_part(start[path]))
            yield
        finally:
            for path, weight in weights.items():
                local_part(weight).copy_(trained[path])
