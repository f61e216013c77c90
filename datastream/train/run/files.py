"""Training straight from files, which are converted with the model's tokenizer into the cache."""

import datetime
import glob
import itertools
import os
import re
import sys
from pathlib import Path

from datastream.errors import ConfigError, ConvertError, DatastreamError
from datastream.store.dataset import Dataset
from datastream.store.manifest import is_own_name
from datastream.train.config import TrainConfig

_WAITS = itertools.count()


def is_raw(source: str) -> bool:
    """Tell files to convert from a dataset, and from a name that is neither."""
    path = Path(source).expanduser()
    if "://" not in source and path.is_dir():
        return any(path.iterdir()) and not any(is_own_name(file.name) for file in path.iterdir())
    if "://" not in source and (path.exists() or glob.has_magic(source)):
        return not is_own_name(path.name)
    from datastream.convert.read.inputs import is_hub_name, suffix_of, without_credentials

    return is_hub_name(source) or ("://" in source and bool(suffix_of(without_credentials(source))))


def converted(source: str, config: TrainConfig, *, is_held_out: bool) -> Dataset:
    """Return the dataset of some files. Under torchrun, it returns once every rank has it."""
    from datastream.convert.cache import cached_dataset
    from datastream.convert.read.inputs import has_splits, without_credentials
    from datastream.losses.objective import Objective

    shown = without_credentials(source)
    if is_held_out and has_splits(source):
        raise ConfigError(f"{shown} has splits. Choose the one to evaluate on with `datastream convert --split`.")
    objective = Objective.of(config.loss)
    compares_answers = objective.kind in ("preference", "policy") or objective.couples in ("group", "step")

    def announce(folder: Path) -> None:
        print(f"converting {shown!r} into {folder}", file=sys.stderr, flush=True)

    try:
        dataset = cached_dataset(
            source, str(config.model), announce, preference="both" if compares_answers else "chosen"
        )
    except (ConfigError, ConvertError) as error:
        raise _with_advice(error) from None
    _wait_for_all_ranks()
    return dataset


def _with_advice(error: DatastreamError) -> DatastreamError:
    if not re.search(r"\s--\w", str(error)):
        return error
    return type(error)(
        f"{error} For such flags, run `datastream convert` first, and train on the folder that it writes."
    )


def _wait_for_all_ranks() -> None:
    """Nodes that share no cache each convert for themselves, and may end further apart than a collective waits."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    forever = datetime.timedelta(days=24)  # the most that fits its count of milliseconds
    store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False, timeout=forever)
    key = f"datastream/converted/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_WAITS)}"
    if store.add(key, 1) == int(os.environ["WORLD_SIZE"]):
        store.set(f"{key}/all", "")
    store.wait([f"{key}/all"])
