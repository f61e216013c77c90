"""Writing a folder from all ranks, so that a kill, or a loss of power, leaves either nothing or all of it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from datastream.errors import AlreadyExistsError, DatastreamError
from datastream.store.durable import sync
from datastream.train.ranks import Ranks


@contextmanager
def new_folder(folder: Path, ranks: Ranks) -> Iterator[Path]:
    """Yield a folder for all ranks to fill. It gets its name after the block."""
    pending = folder.with_name(f"{folder.name}.pending")
    with ranks.together():
        if ranks.is_first:
            if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
                raise AlreadyExistsError(f"{folder} already exists and is not empty. Remove it, or choose another.")
            shutil.rmtree(pending, ignore_errors=True)
            pending.mkdir(parents=True)
    try:
        yield pending
    except (DatastreamError, OSError):  # on a full disk, what was written would keep it full
        if ranks.is_first:
            shutil.rmtree(pending, ignore_errors=True)
        raise
    with ranks.together():
        if ranks.is_first:
            for path in (*pending.rglob("*"), pending):
                sync(path)
            pending.rename(folder)
            sync(folder.parent)
