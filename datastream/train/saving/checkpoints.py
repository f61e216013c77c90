"""A checkpoint: checkpoint.json, and safetensors shards. Nothing in it is a pickle, so loading runs no code."""

import secrets
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor, nn

from datastream.errors import ConfigError, DatastreamWarning, NotFoundError
from datastream.model.vision import vision_modules
from datastream.sample.records import checked_json
from datastream.sample.versions import CHECKPOINT
from datastream.train.config import TrainConfig
from datastream.train.learner import Learner
from datastream.train.modules.lora import Adapters
from datastream.train.modules.network import Network
from datastream.train.ranks import Ranks
from datastream.train.saving.atomic import new_folder
from datastream.train.saving.changes import as_json, check_unchanged, differences
from datastream.train.saving.fingerprints import Fingerprints
from datastream.train.saving.released_names import text_only_name
from datastream.train.saving.shards import ShardReader, check_shards, write_shards

RECORD = "checkpoint.json"


class LearnerRecord(msgspec.Struct, frozen=True):
    step: int
    optimizer: str
    registration_id: str | None
    settings: dict[str, Any] = {}
    """The run's settings with this learner's own, and the fingerprints of its models. Version 1 has none."""
    first_model: str | None = None
    """The digest of the model as the run found it, if stored log-probs of it are its reference."""


class CheckpointRecord(msgspec.Struct, frozen=True):
    """The content of checkpoint.json."""

    format_version: int
    ranks: int
    weight_version: int
    learners: dict[str, LearnerRecord]
    sha256: dict[Annotated[str, msgspec.Meta(pattern=r"^[\w-]+\.safetensors$")], str]
    extra: dict[str, Any]
    weight_versions: dict[str, int] | None = None
    """The last that each learner has published. Without it, all have counted with `weight_version`."""
    run_id: str | None = None
    """The name under which the run publishes. Version 1 has none."""


class Checkpoints:
    """Saves and restores all that a trainer changes. It follows the trainer's own `networks` and `learners`."""

    def __init__(
        self,
        config: TrainConfig,
        ranks: Ranks,
        adapters: Adapters,
        networks: Mapping[Any, Network],
        learners: Mapping[str, Learner],
    ) -> None:
        self._config, self._ranks, self._adapters = config, ranks, adapters
        self._networks, self._learners = networks, learners
        self._fingerprints = Fingerprints()
        self.run_id = ranks.broadcast(secrets.token_hex(8))
        self.versions: dict[str, int] = {}
        """The last version that each learner has published."""
        self.first_models: dict[str, str] = {}
        """See `LearnerRecord.first_model`."""
        self.is_from_release = False
        """Whether the run goes on from a checkpoint of version 1, whose published weights name no run."""

    def save(self, folder: Path, extra: Any) -> None:
        extra, ranks = checked_json("extra", extra), self._ranks
        tensors = _weights(self._learners)
        if self._adapters.is_base_trained:
            tensors |= self._base_weights()
        records = {}
        for label, learner in self._learners.items():
            for name, parameter in learner.parameters.items():
                state = learner.optimizer.state.get(parameter, {})
                tensors |= {f"optimizer/{label}/{name}/{key}": part for key, part in state.items() if part is not None}
            if learner.adapter and self._is_its_own_reference:
                start = self._adapters.starts.get(learner.adapter.name, {})
                tensors |= {f"start/{label}/{name}": weight for name, weight in start.items()}
            records[label] = LearnerRecord(
                learner.step,
                learner.config.name,
                _registration(learner),
                self._settings(learner),
                self.first_models.get(label),
            )
        with new_folder(folder, ranks) as pending:
            hashes = write_shards(pending, tensors, self._random_states(), ranks)
            newest = max(self.versions.values(), default=0)
            record = CheckpointRecord(
                CHECKPOINT.newest, ranks.size, newest, records, hashes, extra, self.versions, self.run_id
            )
            with ranks.together():
                if ranks.is_first:
                    (pending / RECORD).write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")

    def load(self, folder: Path, allow_changes: bool) -> dict[str, Any]:
        """Restore the learners and the random state, and return `extra`. A load that is refused changes nothing."""
        with self._ranks.together():
            record = read_record(folder)
        check_shards(folder, record.sha256, self._ranks)
        reader = ShardReader(folder)
        learners = _in_common(folder, record, self._learners)
        # Release 0.1 loaded only the language model of a multimodal checkpoint, where the weights have other names.
        stored_name = text_only_name if all(text_only_name(key) == key for key in reader.layout) else str
        weights = self._fitting_weights(folder, reader, learners, stored_name)
        check_unchanged(folder, self._changes(record, reader, learners), allow_changes)
        added = sorted(self._learners.keys() - learners.keys())
        if added:
            warnings.warn(f"{folder} lacks {', '.join(added)}, which stays as it is.", DatastreamWarning, stacklevel=3)

        with self._ranks.together():
            for key, weight in weights.items():
                reader.read_into(key, weight)
            for label, learner in learners.items():
                self._restore_learner(reader, label, learner, record.learners[label], stored_name)
            self._restore_random_states(reader, record)
        if any(key.startswith("base/") for key in weights):
            self._adapters.is_base_trained = True
            self._fingerprints = Fingerprints()
        published = record.weight_versions
        if published is None:
            published = dict.fromkeys(self._learners, record.weight_version)
        for label, version in published.items():
            self.versions[label] = max(self.versions.get(label, 0), version)
        self.run_id, self.is_from_release = record.run_id or self.run_id, record.run_id is None
        return record.extra

    @property
    def _is_its_own_reference(self) -> bool:
        return "reference" in self._networks and self._networks["reference"] is self._networks.get("actor")

    def _base_weights(self) -> dict[str, Tensor]:
        return {f"base/{name}": weight for name, weight in self._adapters.base_state().items()}

    def _settings(self, learner: Learner) -> dict[str, Any]:
        settings = as_json(self._config)
        settings["loss"], settings["optimizer"] = learner.loss_settings, learner.config
        settings["lora"] = self._adapters.settings_of(learner.adapter.name) if learner.adapter else None
        settings["base_model"] = self._fingerprint(learner.network, learner.parameters)
        reference = self._networks.get("reference")
        settings["reference_model"] = None if reference is None else self._fingerprint(reference, {})
        result: dict[str, Any] = as_json(settings)
        return result

    def _fingerprint(self, network: Network, trained: Mapping[str, Tensor]) -> dict[str, Any]:
        if network is not self._networks.get("actor") or self._adapters.peft is None:
            frozen = {name: weight for name, weight in network.weights_by_name().items() if name not in trained}
        else:
            in_use = set(network.weights_by_name().values())
            frozen = {}
            for name, weight in self._adapters.base_state().items():
                if weight in in_use:
                    in_use.remove(weight)  # a tied weight counts once, as it does without adapters
                    frozen[name] = weight
        return self._fingerprints.of(network.parts.model, frozen)

    def _changes(self, record: CheckpointRecord, reader: ShardReader, learners: Mapping[str, Learner]) -> list[str]:
        changes = [
            f"it has {label}, which this trainer lacks and later checkpoints would lose"
            for label in sorted(record.learners.keys() - learners.keys())
        ]
        for label, learner in learners.items():
            saved = record.learners[label]
            before = {"optimizer": {"name": saved.optimizer}} | saved.settings
            now = self._settings(learner)
            if any(key.startswith("base/") for key in reader.layout):  # they are about to be replaced
                for model in ("base_model", "reference_model") if self._is_its_own_reference else ("base_model",):
                    now[model] = {"config": now[model]["config"]}
            own = differences(before, now)
            if saved.registration_id != _registration(learner):
                own.append(f"its registration was {saved.registration_id!r} and is now {_registration(learner)!r}")
            if not self._is_its_own_reference and any(key.startswith(f"start/{label}/") for key in reader.layout):
                own.append("the reference was the model with the adapter that the run started from")
            changes += [f"for {label}, {change}" if len(learners) > 1 else change for change in own]
        return changes

    def _fitting_weights(
        self, folder: Path, reader: ShardReader, learners: Mapping[str, Learner], stored_name: Callable[[str], str]
    ) -> dict[str, Tensor]:
        """Return the weights to restore by their stored names, or refuse a checkpoint that has other weights."""
        weights = {stored_name(key): weight for key, weight in _weights(learners).items()}
        vision = {stored_name(key) for key in _vision_keys(learners)}
        if vision.isdisjoint(reader.layout):  # release 0.1 did not train these
            weights = {key: weight for key, weight in weights.items() if key not in vision}
        prefixes = tuple(f"model/{label}" for label in learners)
        saved = {key for key in reader.layout if key.rpartition("/")[0] in prefixes or key.startswith("base/")}
        if any(key.startswith("base/") for key in saved):
            weights |= self._base_weights()
        saved -= _never_trained(reader, saved - weights.keys())
        for key in sorted(saved | weights.keys()):
            there = list(reader.layout[key].shape) if key in saved else "absent"
            here = list(weights[key].shape) if key in weights else "absent"
            if there != here:
                message = f"{folder} is of another model or LoRA setting: {key} is {there} there, and {here} here."
                adapted = {key.partition(".lora_")[0].rpartition(".")[2] for key in saved if ".lora_" in key}
                if adapted and here == "absent":
                    message += f" Its lora.modules were {sorted(adapted)}."
                raise ConfigError(message)
        return weights

    def _restore_learner(
        self, reader: ShardReader, label: str, learner: Learner, saved: LearnerRecord, stored_name: Callable[[str], str]
    ) -> None:
        learner.step = saved.step
        if saved.first_model:
            self.first_models[label] = saved.first_model
        learner.optimizer.state.clear()
        states = defaultdict(list)
        if saved.optimizer == learner.config.name:  # another optimizer starts anew
            for key in reader.layout:
                states[key.rpartition("/")[0]].append(key)
        start = {}
        for name, parameter in learner.parameters.items():
            for key in states[stored_name(f"optimizer/{label}/{name}")]:  # SGD has none, nor has an idle weight
                learner.optimizer.state[parameter][key.rpartition("/")[2]] = reader.read(key, parameter)
            key = stored_name(f"start/{label}/{name}")
            if key in reader.layout:
                start[name] = reader.read(key, parameter)
        if learner.adapter and start:
            self._adapters.starts[learner.adapter.name] = start
        elif learner.adapter and saved.settings.get("reference_model", "unknown") is not None:
            self._adapters.starts.pop(learner.adapter.name, None)  # its reference was the model without an adapter

    def _random_states(self) -> dict[str, Tensor]:
        states = {f"random/{self._ranks.rank}/cpu": torch.get_rng_state()}
        if self._gpu is not None:
            states[f"random/{self._ranks.rank}/cuda"] = torch.cuda.get_rng_state(self._gpu)
        return states

    def _restore_random_states(self, reader: ShardReader, record: CheckpointRecord) -> None:
        rank = self._ranks.rank
        if record.ranks != self._ranks.size or not self._random_states().keys() <= reader.layout.keys():
            # Dropout cannot be the same on other ranks, but it is still decided by the checkpoint.
            torch.manual_seed(int(min(record.sha256.values())[:12], 16) + rank)
            return
        torch.set_rng_state(reader.read(f"random/{rank}/cpu"))
        if self._gpu is not None:
            torch.cuda.set_rng_state(reader.read(f"random/{rank}/cuda"), self._gpu)

    @property
    def _gpu(self) -> torch.device | None:
        return next((each.device for each in self._networks.values() if each.device.type == "cuda"), None)


def read_record(folder: Path) -> CheckpointRecord:
    if not (folder / RECORD).is_file():
        raise NotFoundError(f"there is no checkpoint at {folder}: it has no {RECORD}.")
    return CHECKPOINT.decode((folder / RECORD).read_bytes(), CheckpointRecord, str(folder / RECORD))


def _registration(learner: Learner) -> str | None:
    return learner.adapter.registration_id if learner.adapter else None


def _weights(learners: Mapping[str, Learner]) -> dict[str, Tensor]:
    """Return what training changes. A frozen weight is in the model that the run started from."""
    weights = {}
    for label, learner in learners.items():
        own = learner.parameters if learner.adapter else learner.network.weights_by_name()
        for name, weight in own.items():
            if name in learner.parameters or not isinstance(weight, nn.Parameter):
                weights[f"model/{label}/{name}"] = weight
    return weights


def _vision_keys(learners: Mapping[str, Learner]) -> set[str]:
    keys = set()
    for label, learner in learners.items():
        modules = nn.ModuleList(vision_modules(learner.network.parts.model))
        own = {*modules.parameters(), *modules.buffers()}
        keys |= {f"model/{label}/{name}" for name, weight in learner.network.weights_by_name().items() if weight in own}
    return keys


def _never_trained(reader: ShardReader, keys: set[str]) -> set[str]:
    """Return the pairs of LoRA matrices whose product is 0. Release 0.1 put some on layers that are never called."""
    idle = {key for key in keys if ".lora_B." in key and not reader.read(key).any()}
    return idle | {key.replace(".lora_B.", ".lora_A.") for key in idle}


def _in_common(folder: Path, record: CheckpointRecord, learners: Mapping[str, Learner]) -> dict[str, Learner]:
    """Return the learners to restore. The two sides may differ in their adapters, as long as they share one."""
    common = record.learners.keys() & learners.keys()
    unmatched = record.learners.keys() ^ learners.keys()
    shares_an_adapter = any("/" in label for label in common)
    if unmatched and not (shares_an_adapter and all("/" in label for label in unmatched)):
        raise ConfigError(
            f"{folder} trains {', '.join(sorted(record.learners))}, but this trainer has "
            f"{', '.join(sorted(learners))}. Use the settings that it was saved with."
        )
    return {label: learner for label, learner in learners.items() if label in common}
