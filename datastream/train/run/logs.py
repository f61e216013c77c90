"""Where a run's metrics go: metrics.jsonl, and on request TensorBoard and Weights & Biases."""

import os
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from datastream.errors import ConfigError
from datastream.train.config import TrainConfig


class MetricsLog:
    """Writes one line for each step from `start` on. What a killed run logged of those steps is taken back."""

    def __init__(self, folder: Path, start: int, config: TrainConfig, run_id: str) -> None:
        with ExitStack() as stack:
            self._file = stack.enter_context((folder / "metrics.jsonl").open("a+b"))
            self._file.seek(0)
            self._kept_bytes: int | None = sum(len(line) for line in islice(self._file, start))
            self._board = self._wandb = None
            if config.tensorboard:
                self._board = stack.enter_context(_summary_writer()(folder / "tensorboard", purge_step=start))
            if config.wandb:
                self._wandb = stack.enter_context(_wandb_run(folder, config, run_id))
            self._stack = stack.pop_all()

    def __enter__(self) -> "MetricsLog":
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)  # so that Weights & Biases marks a run that failed

    def write(self, metrics: dict[str, Any]) -> None:
        if self._kept_bytes is not None:  # only now, so that a run which cannot take its first step changes nothing
            self._file.truncate(self._kept_bytes)
            self._kept_bytes = None
        self._file.write(msgspec.json.encode(metrics) + b"\n")
        self._file.flush()
        known = {name: value for name, value in metrics.items() if value is not None}
        if self._board is not None:
            for name in known.keys() - {"step"}:
                self._board.add_scalar(name, known[name], metrics["step"])
        if self._wandb is not None:
            self._wandb.log(known)

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        if self._board is not None:
            self._board.flush()


def check_loggers(config: TrainConfig) -> None:
    if config.tensorboard:
        _summary_writer()
    if config.wandb:
        _import_wandb()


def _summary_writer() -> Any:
    try:
        from torch.utils.tensorboard.writer import SummaryWriter
    except ImportError:
        raise ConfigError("TensorBoard is not installed. Run: pip install 'datastream-llm[tensorboard]'") from None
    return SummaryWriter


def _import_wandb() -> Any:
    try:
        from wandb import errors, init  # not the bare module, which a folder of logs named wandb would pass for
    except ImportError:
        raise ConfigError("Weights & Biases is not installed. Run: pip install 'datastream-llm[wandb]'") from None
    return init, errors.Error


def _wandb_run(folder: Path, config: TrainConfig, run_id: str) -> Any:
    init, wandb_error = _import_wandb()
    name, settings = os.environ.get("WANDB_NAME", folder.resolve().name), msgspec.to_builtins(config)
    try:
        run = init(project=config.wandb, id=run_id, name=name, resume="allow", dir=folder, config=settings)
    except wandb_error as error:
        raise ConfigError(
            f"Weights & Biases cannot start: {str(error).rstrip('.')}. To log without it, set WANDB_MODE=offline."
        ) from None
    # Its own counter cannot go back, but a resumed run repeats the steps since its checkpoint.
    run.define_metric("*", step_metric="step")
    return run
