"""A checkpoint: checkpoint.json, and safetensors shards from torch.distributed.checkpoint.

The library's default storage keeps its index in .metadata, a pickle, which would run the code of whoever wrote it.
Its safetensors storage has that index in the shards' JSON headers, so nothing here is ever unpickled.
"""

import hashlib
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor
from torch.distributed.checkpoint import hf_storage, state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException

from datastream.errors import ConfigError, DatastreamWarning, FormatError, NotFoundError, StorageError
from datastream.model.vision import vision_modules
from datastream.sample.records import checked_json
from datastream.sample.versions import CHECKPOINT
from datastream.train.learner import Learner
from datastream.train.ranks import Ranks
from datastream.train.saving.atomic import new_folder
from datastream.train.saving.released_names import text_only_name

RECORD = "checkpoint.json"


class LearnerRecord(msgspec.Struct, frozen=True):
    step: int
    optimizer: str
    registration_id: str | None


class CheckpointInfo(msgspec.Struct, frozen=True):
    """The content of checkpoint.json."""

    format_version: int
    ranks: int
    weight_version: int
    learners: dict[str, LearnerRecord]
    sha256: dict[Annotated[str, msgspec.Meta(pattern=r"^[\w-]+\.safetensors$")], str]
    extra: dict[str, Any]
    weight_versions: dict[str, int] | None = None
    """The last that each learner has published. Without it, all have counted with `weight_version`."""

    def last_version(self, label: str) -> int:
        return self.weight_version if self.weight_versions is None else self.weight_versions.get(label, 0)


def save(folder: Path, learners: Mapping[str, Learner], ranks: Ranks, versions: dict[str, int], extra: Any) -> None:
    extra, tensors = checked_json("extra", extra), _weights(learners) | _random_states(learners, ranks)
    for label, learner in learners.items():
        for name, parameter in learner.parameters.items():
            state = learner.optimizer.state.get(parameter, {})
            tensors |= {f"optimizer/{label}/{name}/{key}": value for key, value in state.items() if value is not None}
    with new_folder(folder, ranks) as pending:
        writer = hf_storage.HuggingFaceStorageWriter(str(pending), save_distributed=True)
        _transfer(state_dict_saver.save, tensors, ranks, pending, storage_writer=writer)
        with ranks.together():
            own = {path.name: _sha256(path) for path in sorted(pending.iterdir())[ranks.rank :: ranks.size]}
        hashes = {name: digest for part in ranks.gather(own) for name, digest in part.items()}
        records = {label: _record_of(learner) for label, learner in learners.items()}
        with ranks.together():
            if ranks.is_first:
                newest = max(versions.values(), default=0)
                record = CheckpointInfo(1, ranks.size, newest, records, hashes, extra, versions)
                (pending / RECORD).write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")


def load(folder: Path, learners: Mapping[str, Learner], ranks: Ranks) -> CheckpointInfo:
    """Restore the learners and the random state. Nothing is changed unless the checkpoint is whole and fits."""
    reader = hf_storage.HuggingFaceStorageReader(str(folder))
    with ranks.together():
        record = read_record(folder)
        names = {path.name for path in folder.glob("*.safetensors")} | record.sha256.keys()
        for name in sorted(names)[ranks.rank :: ranks.size]:
            if not (folder / name).is_file() or _sha256(folder / name) != record.sha256.get(name):
                raise FormatError(
                    f"{folder / name} is missing, damaged or not part of the checkpoint. "
                    f"Restore it, or remove {folder} to go on from the checkpoint before."
                )
    everyone, learners = learners, _in_common(folder, record, learners)
    stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
    tensors = _weights(learners)
    # Release 0.1 loaded only the language model of a multimodal checkpoint, where the weights have other names.
    stored_name = text_only_name if all(text_only_name(key) == key for key in stored) else str
    tensors = {stored_name(key): weight for key, weight in tensors.items()}
    if (vision := {stored_name(key) for key in _vision_keys(learners)}).isdisjoint(stored):  # nor did it train these
        tensors = {key: weight for key, weight in tensors.items() if key not in vision}
    others = record.learners.keys() - learners.keys()
    shapes = {
        key: value.size for key, value in stored.items() if key.partition("/")[2].rpartition("/")[0] not in others
    }
    _check_shapes(folder, tensors, shapes)
    for labels, fate in (
        (others, "has {}, which this trainer lacks and leaves out"),
        (everyone.keys() - learners.keys(), "lacks {}, which stays as it is"),
    ):
        if labels:
            warnings.warn(f"{folder} {fate.format(', '.join(sorted(labels)))}.", DatastreamWarning, stacklevel=3)
    states = defaultdict(list)
    for key in stored:
        states[key.rpartition("/")[0]].append(key)
    for label, learner in learners.items():
        learner.step = record.learners[label].step
        learner.optimizer.state.clear()
        for name, parameter in learner.parameters.items():
            for key in states[stored_name(f"optimizer/{label}/{name}")]:  # SGD has none, nor has an idle weight
                tensors[key] = _room_for(stored[key], parameter)
                learner.optimizer.state[parameter][key.rpartition("/")[2]] = tensors[key]
    random = _random_states(learners, ranks)
    is_same_topology = record.ranks == ranks.size and random.keys() <= stored.keys()
    _transfer(
        state_dict_loader.load, tensors | (random if is_same_topology else {}), ranks, folder, storage_reader=reader
    )
    if is_same_topology:
        for key, state_bytes in random.items():
            if key.endswith("/cpu"):
                torch.set_rng_state(state_bytes)
            else:
                torch.cuda.set_rng_state(state_bytes, _gpu_of(learners))
    else:  # dropout cannot be the same on other ranks, but it is still decided by the checkpoint
        torch.manual_seed(int(min(record.sha256.values())[:12], 16) + ranks.rank)
    return record


def _room_for(stored: Any, parameter: Tensor) -> Tensor:
    """Return zeros to read a part of an optimizer's state into. One with the parameter's shape is sharded like it."""
    if stored.size == parameter.shape:
        return torch.zeros_like(parameter)
    return torch.zeros(stored.size, dtype=stored.properties.dtype, device=parameter.device)


def read_record(folder: Path) -> CheckpointInfo:
    if not (folder / RECORD).is_file():
        raise NotFoundError(f"there is no checkpoint at {folder}: it has no {RECORD}.")
    return CHECKPOINT.decode((folder / RECORD).read_bytes(), CheckpointInfo, str(folder / RECORD))


def _record_of(learner: Learner) -> LearnerRecord:
    registration_id = learner.adapter.registration_id if learner.adapter else None
    return LearnerRecord(learner.step, learner.config.name, registration_id)


def _weights(learners: Mapping[str, Learner]) -> dict[str, Tensor]:
    """Return what training changes. A frozen weight is in the model that the run started from."""
    return {
        f"model/{label}/{name}": weight.detach()
        for label, learner in learners.items()
        for name, weight in (learner.parameters if learner.adapter else learner.network.weights_by_name()).items()
        if name in learner.parameters or not isinstance(weight, torch.nn.Parameter)
    }


def _vision_keys(learners: Mapping[str, Learner]) -> Iterator[str]:
    for label, learner in learners.items():
        modules = torch.nn.ModuleList(vision_modules(learner.network.parts.model))
        own = {*modules.parameters(), *modules.buffers()}
        yield from (
            f"model/{label}/{name}" for name, weight in learner.network.weights_by_name().items() if weight in own
        )


def _random_states(learners: Mapping[str, Learner], ranks: Ranks) -> dict[str, Tensor]:
    states = {f"random/{ranks.rank}/cpu": torch.get_rng_state()}
    if (gpu := _gpu_of(learners)) is not None:
        states[f"random/{ranks.rank}/cuda"] = torch.cuda.get_rng_state(gpu)
    return states


def _gpu_of(learners: Mapping[str, Learner]) -> Any:
    return next((each.network.device for each in learners.values() if each.network.device.type == "cuda"), None)


def _in_common(folder: Path, record: CheckpointInfo, learners: Mapping[str, Learner]) -> dict[str, Learner]:
    """Return the learners to restore. Either side may have more adapters, as long as they share one."""

    def described(records: Mapping[str, LearnerRecord]) -> str:
        return ", ".join(
            f"{label}{f' (registration {each.registration_id})' if each.registration_id else ''} with {each.optimizer}"
            for label, each in sorted(records.items())
        )

    then, now = record.learners, {label: _record_of(each) for label, each in learners.items()}
    common = then.keys() & now.keys()
    optional = {label for label in then.keys() ^ now.keys() if "/" in label and any("/" in each for each in common)}
    if len({described({label: side[label] for label in side.keys() - optional}) for side in (then, now)}) > 1:
        raise ConfigError(
            f"{folder} trains {described(then)}, but this trainer has {described(now)}. "
            "Use the settings that it was saved with."
        )
    return {label: learner for label, learner in learners.items() if label in common}


def _check_shapes(folder: Path, weights: Mapping[str, Tensor], shapes: Mapping[str, Any]) -> None:
    saved = {key: list(shape) for key, shape in shapes.items() if key.startswith("model/")}
    own = {key: list(weight.shape) for key, weight in weights.items()}
    for key in sorted(key for key in saved.keys() | own.keys() if saved.get(key) != own.get(key)):
        raise ConfigError(
            f"{folder} is of another model or LoRA setting: {key} is {saved.get(key, 'absent')} there, "
            f"and {own.get(key, 'absent')} here."
        )


def _transfer(
    function: Callable[..., Any], tensors: dict[str, Tensor], ranks: Ranks, folder: Path, **storage: Any
) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            function(tensors, process_group=ranks.cpu_group, no_dist=ranks.size == 1, **storage)
        except CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            if not isinstance(cause, Exception):  # Ctrl-C
                raise cause from None
            raise StorageError(f"cannot {function.__name__} the checkpoint {folder}: {cause}") from error


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
