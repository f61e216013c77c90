"""A run's folder: run.json, metrics.jsonl, checkpoints/, weights/, tensorboard/ and model/. Rank 0 writes it."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock
import msgspec

from datastream.errors import AlreadyExistsError, StorageError
from datastream.sample.versions import RUN_FOLDER
from datastream.store.durable import replacing
from datastream.train.config import TrainConfig
from datastream.train.ranks import Ranks
from datastream.train.run.config_file import RunRecord
from datastream.train.saving.changes import as_json, check_unchanged, differences
from datastream.train.saving.weights import numbered, numbers_in

_LEFT_BY_A_KILL = {".lock", ".run.json.pending", "run.json.pending"}  # the last is release 0.1's name


class RunFolder:
    def __init__(self, path: Path, ranks: Ranks, resume: bool) -> None:
        self.path, self._ranks, self._resume = path, ranks, resume
        self.checkpoints, self.weights, self.model = path / "checkpoints", path / "weights", path / "model"
        self._record = RunRecord(RUN_FOLDER.newest, {})
        with ranks.together():
            self._read()

    def _read(self) -> None:
        path, record = self.path, self.path / "run.json"
        saved = RunRecord.read(path) if self._resume else None
        if saved is not None:
            self._record = saved
            if self.model.exists() and not numbers_in(self.checkpoints):
                raise AlreadyExistsError(f"{path} holds a finished run without a checkpoint. Choose another --out.")
        elif path.exists() and (not path.is_dir() or {p.name for p in path.iterdir()} - _LEFT_BY_A_KILL):
            fix = "Pass --resume to go on with its run" if record.is_file() else "Remove it"
            raise AlreadyExistsError(f"{path} already exists and is not empty. {fix}, or choose another --out.")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Be the folder's one run. The system frees the lock of a process that is killed."""
        with ExitStack() as stack:
            with self._ranks.together():
                if self._ranks.is_first:
                    self.path.mkdir(parents=True, exist_ok=True)
                    try:
                        stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
                    except filelock.Timeout:
                        raise StorageError(f"another run is writing {self.path}. Stop it, or wait for it.") from None
                    self._read()  # again, as a run may have used it while the model was loading
            yield

    @property
    def run_id(self) -> str:
        return self._record.run_id

    def check_can_start_anew(self, is_online: bool) -> None:
        """Refuse to replace trained weights whose rollouts a queue has let go, and which so cannot be made again."""
        with self._ranks.together():
            log, versions = self.path / "metrics.jsonl", numbers_in(self.weights)
            has_trained = log.is_file() and log.stat().st_size > 0 and len(versions) > 0
            if self._ranks.is_first and is_online and has_trained and not self._record.settings.get("save_every"):
                raise AlreadyExistsError(
                    f"{self.path} has no checkpoint to go on from, and starting anew would replace trained weights. "
                    f"They are in {numbered(self.weights, versions[-1])}. Start a run with another --out from those, "
                    "with --model, or --lora-from for an adapter, and give it --save-every."
                )

    def check_same_run(self, config: TrainConfig, allow_changes: bool) -> None:
        """Refuse to go on from a checkpoint under settings that would change what is learnt."""
        saved = as_json(msgspec.convert(self._record.settings, TrainConfig))  # with the keys of later releases
        now = as_json(config)
        changes = differences(saved, now)
        # A checkpoint knows its frozen weights. It has no trace of a model that was trained whole, nor of any before.
        unknown = ["model"] if config.lora is None else []
        for key in ["model", "reference"] if self._record.format_version == 1 else unknown:
            if Path(saved[key] or saved["model"] or "").resolve() != Path(now[key] or now["model"]).resolve():
                changes.append(f"{key} was {saved[key]!r} and is now {now[key]!r}")
        check_unchanged(self.path, changes, allow_changes)

    def record_settings(self, config: TrainConfig) -> None:
        self._record.settings = as_json(config)
        with self._ranks.together():
            if self._ranks.is_first:
                with replacing(self.path / "run.json") as (pending,):
                    pending.write_bytes(msgspec.json.format(msgspec.json.encode(self._record)) + b"\n")

    def name_for_queue(self, config: TrainConfig) -> str:
        """Return the name by which a queue knows this run. `record_settings` saves it."""
        before = self._record.settings
        is_another = before and (before.get("model") != config.model or config.old_rollouts != "error")
        if not before or (is_another and not numbers_in(self.checkpoints)):
            self._record.queue_name = f"{self.path.absolute().name!a:.100}".strip("'") + f"-{secrets.token_hex(4)}"
        return self._record.queue_name
