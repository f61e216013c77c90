"""Writing local files so that a kill, or a loss of power, leaves either nothing or all of them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def sync(path: Path) -> None:
    """Put a file's content on disk, or the names that were made and changed in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_synced(path: Path, *parts: Any) -> None:
    """Write buffers one after the other, and return once they are on disk. The file's name may not be yet."""
    with path.open("wb") as file:
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def replacing(*files: Path) -> Iterator[list[Path]]:
    """Yield a hidden name for each file of one folder. What is written there replaces them if the block ends well."""
    pendings = [file.with_name(f".{file.name}.pending") for file in files]
    try:
        yield pendings
        for pending in pendings:
            sync(pending)
        for pending, file in zip(pendings, files, strict=True):
            pending.replace(file)
        sync(files[0].parent)
    finally:
        for pending in pendings:
            pending.unlink(missing_ok=True)
