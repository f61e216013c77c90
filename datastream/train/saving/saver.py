"""`Saver`: what a trainer writes for others to load, which is the trained model and published weights."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError

from datastream.errors import ConfigError, StorageError
from datastream.model.traits import embedding_table
from datastream.sample.images.settings import ImageSettings
from datastream.train.config import TrainConfig
from datastream.train.modules.lora import Adapters, key_of
from datastream.train.modules.sharding import whole
from datastream.train.ranks import Ranks
from datastream.train.saving.adapter_files import write_adapter
from datastream.train.saving.atomic import new_folder
from datastream.train.saving.base_files import BaseFiles
from datastream.train.saving.changes import SWITCH
from datastream.train.saving.checkpoints import Checkpoints
from datastream.train.saving.model_files import ModelWriter
from datastream.train.saving.tensor_files import check_range
from datastream.train.saving.weights import latest_weights, next_version, numbered, prune

_PUBLISHER_FILE = "publisher.json"


class _Publisher(msgspec.Struct, frozen=True):
    """Whose weights a published version holds."""

    run_id: str
    learner: str
    registration_id: str | None


class Saver:
    """Writes a trainer's actor. All ranks make the same calls.

    It is made before the actor is cast, so that it sees the dtype in which the model came.
    """

    def __init__(self, config: TrainConfig, ranks: Ranks, adapters: Adapters, checkpoints: Checkpoints) -> None:
        self._config, self._ranks, self._adapters = config, ranks, adapters
        self._checkpoints = checkpoints  # they carry the run's id and its versions over a resume
        self._base_files = BaseFiles(adapters.model) if hasattr(adapters.model, "get_input_embeddings") else None
        self._asked_dtype = None if config.save_dtype == "auto" else getattr(torch, config.save_dtype)
        self.image_settings: ImageSettings | None = None
        """Those of the images that the actor has trained on. Its saved processor gets their size."""
        self._last_published: dict[Path, tuple[int, _Publisher]] = {}

    def save_model(self, folder: Path, adapter: str | None, tokenizer: Any) -> None:
        """Write the actor. The active adapter, which `adapter` names, is merged in and is also in `adapter/`."""
        trained_dtype = embedding_table(self._adapters.model).dtype
        with new_folder(folder, self._ranks) as pending:
            if adapter is not None:
                self._write_adapter(pending / "adapter", adapter)
            self._write_model(pending, adapter, trained_dtype, tokenizer)

    def publish(
        self, folder: Path, adapter: str | None, tokenizer: Any, allow_changes: bool = False, keep: int | None = None
    ) -> int:
        """Write the actor, or only its adapter, as a folder's next version. Keep the newest, and return its number."""
        ranks, versions = self._ranks, self._checkpoints.versions
        label = "actor" if adapter is None else f"actor/{adapter}"
        registration_id = None if adapter is None else self._adapters.refs[adapter].registration_id
        publisher = _Publisher(self._checkpoints.run_id, label, registration_id)
        with ExitStack() as stack:
            with ranks.together():
                if ranks.is_first:
                    stack.enter_context(_locked(folder))
                    if not allow_changes:
                        self._check_is_own(folder, publisher)
            version = ranks.broadcast(next_version(folder, versions.get(label, 0)))
            with new_folder(numbered(folder, version), ranks) as pending:
                if adapter is None:
                    self._write_model(pending, None, None, tokenizer)
                else:
                    self._write_adapter(pending, adapter)
                with ranks.together():
                    if ranks.is_first:
                        sampling = {"temperature": self._config.temperature}
                        (pending / "sampling.json").write_bytes(msgspec.json.encode(sampling))
                        (pending / _PUBLISHER_FILE).write_bytes(msgspec.json.encode(publisher))
            versions[label] = version
            self._last_published[folder.resolve()] = version, publisher
            with ranks.together():
                if ranks.is_first:
                    prune(folder, keep or self._config.keep)
        return version

    def _check_is_own(self, folder: Path, publisher: _Publisher) -> None:
        """Refuse a folder whose newest weights are another's, since a new version would replace them."""
        newest = latest_weights(folder)
        if newest is None:
            return
        version, path = newest
        found = _publisher_of(path)
        last = self._last_published.get(folder.resolve())
        if last is not None:  # a copy of this run, from the same checkpoint, has the same id
            is_same_run = last == (version, found)
        elif found is None:
            is_same_run = self._checkpoints.is_from_release
        else:
            is_same_run = found.run_id == publisher.run_id
        if not is_same_run:
            owner = "another run"
        elif found is not None and found.learner != publisher.learner:
            owner = found.learner
        elif found is not None and found.registration_id != publisher.registration_id:
            owner = f"the registration {found.registration_id!r}"
        else:
            return
        raise ConfigError(
            f"{folder} has the weights of {owner}, which those of this run's {publisher.learner} would replace. "
            f"Give each its own folder, or {SWITCH}."
        )

    def _write_model(self, folder: Path, adapter: str | None, dtype: torch.dtype | None, tokenizer: Any) -> None:
        """The dtype is `save_dtype`, or else the one given, or else that of the model's own files."""
        assert self._base_files is not None
        dtype = self._asked_dtype or dtype or self._base_files.dtype
        ModelWriter(self._adapters, adapter, self._base_files, dtype, self.image_settings).write(
            folder, tokenizer, self._ranks
        )

    def _write_adapter(self, folder: Path, adapter: str) -> None:
        key, peft_model, state = key_of(adapter), self._adapters.peft, {}
        for name, weight in peft_model.state_dict(keep_vars=True).items():
            if key in name:
                gathered = whole(weight)
                if self._ranks.is_first:
                    state[name] = gathered.to("cpu", self._asked_dtype)
        with self._ranks.together():
            if self._ranks.is_first:
                check_range(state.items())
                try:
                    write_adapter(folder, peft_model, key, state)
                except SafetensorError as error:
                    raise StorageError(f"cannot write {folder}: {error}") from None


def _publisher_of(version: Path) -> _Publisher | None:
    try:
        return msgspec.json.decode((version / _PUBLISHER_FILE).read_bytes(), type=_Publisher)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Wait for another process that is publishing to the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked loader may have a copy of the descriptor
        os.close(descriptor)
