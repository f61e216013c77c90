"""A run's settings: those that it was saved with, then a TOML file's, then the flags."""

import re
import secrets
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from datastream.errors import ConfigError
from datastream.sample.versions import RUN_FOLDER
from datastream.train.config import TrainConfig

# They describe one start of a run: its machine, and what it was to do to a queue.
_NOT_KEPT = ("out", "device", "cp", "old_rollouts")
_OF_ONE_LOSS = ("clip", "beta", "reduction")  # each loss has defaults of its own
# Each pair gives one thing in two ways, so a later source's choice replaces both.
_ALTERNATIVES = (
    ("steps", "epochs"),
    ("batch_size", "step_tokens"),
    ("warmup_steps", "warmup_ratio"),
    ("decay_steps", "decay_ratio"),
)


class RunRecord(msgspec.Struct):
    """The content of run.json."""

    format_version: int
    settings: dict[str, Any]
    run_id: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))
    """Lets a resumed run go on in the same charts of Weights & Biases."""
    queue_name: str = ""
    """Empty for a run of the first release, which a queue knows as the one without a name."""

    @classmethod
    def read(cls, folder: Path) -> "RunRecord | None":
        path = folder / "run.json"
        record = RUN_FOLDER.decode(path.read_bytes(), cls, str(path)) if path.is_file() else None
        if record is not None and record.format_version == 1:
            record.settings.setdefault("dropout", True)  # it was on under every loss
        return record


def read_config(file: Path | None, overrides: Mapping[str, Any], resume: bool = False) -> TrainConfig:
    """Return the settings. An override has a dotted key, such as "optimizer.lr", and is passed over if it is None."""
    flags: dict[str, Any] = {}
    for key, value in overrides.items():
        table, _, name = key.rpartition(".")
        if value is not None:
            (flags.setdefault(table, {}) if table else flags)[name] = value
    settings = _overlaid(_read_toml(file), flags)
    if "batch_size" in settings and "step_tokens" in settings:
        raise ConfigError("batch_size and step_tokens each set the size of a step. Give one of them.")
    out = settings.get("out")
    record = RunRecord.read(Path(out).expanduser()) if resume and isinstance(out, str) else None
    if record is not None:
        settings = _overlaid(_kept(record.settings, settings.get("loss")), settings)
    try:
        return msgspec.convert(settings, TrainConfig)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).replace("Object contains unknown field", "unknown key").partition(" - at `$.")
        key = key.rstrip("`")
        if problem.startswith("Invalid enum value"):
            problem = f"{problem.removeprefix('Invalid enum value ')} is not one of {', '.join(_choices(key))}"
        where = "".join(f"{part}: " for part in (file, key) if part)
        raise ConfigError(f"{where}{problem.rstrip('.')}.") from None


def _kept(saved: dict[str, Any], new_loss: Any) -> dict[str, Any]:
    kept = {key: value for key, value in saved.items() if key not in _NOT_KEPT}
    loss = kept.get("loss", {})
    name = loss.get("name") or "cross_entropy"
    if isinstance(new_loss, dict) and new_loss.get("name", name) != name:
        kept["loss"] = {key: value for key, value in loss.items() if key not in _OF_ONE_LOSS}
    return kept


def _read_toml(file: Path | None) -> dict[str, Any]:
    if file is None:
        return {}
    try:
        text = file.read_text("utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        # Its repr shows what an editor hides, such as a no-break space.
        line = "" if place is None else " in " + repr(text.split("\n")[int(place[1]) - 1])[:200]
        raise ConfigError(f"{file} is not TOML: {error}{line}.") from None


def _overlaid(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    replaced = {key for pair in _ALTERNATIVES if later.keys() & set(pair) for key in pair}
    merged = {key: value for key, value in earlier.items() if key not in replaced}
    for key, value in later.items():
        before = merged.get(key)
        if key == "mix":  # it is one value, although it may be written as a table
            merged[key] = value
        elif isinstance(value, dict) and isinstance(before, dict):
            merged[key] = _overlaid(before, value)
        elif before is None or not isinstance(value, dict):  # a table that is none stays, and is refused
            merged[key] = value
    return merged


def _choices(key: str) -> tuple[str, ...]:
    kind: Any = TrainConfig
    for name in key.split("."):
        kind = get_type_hints(kind)[name]
        if get_origin(kind) is not Literal:  # it may be optional
            kind = (get_args(kind) or [kind])[0]
    return get_args(kind)
