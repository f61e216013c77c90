"""Folders of numbered folders, as checkpoints and published weights are kept. One with a number is always whole."""

import os
import shutil
import time
from pathlib import Path
from typing import Literal, overload

_POLL_SECONDS = 0.1


def numbered(folder: Path, number: int) -> Path:
    return folder / f"{number:06d}"


def numbers_in(folder: Path) -> list[int]:
    names = (path.name for path in folder.iterdir()) if folder.is_dir() else ()
    return sorted(int(name) for name in names if name.isdecimal() and name == f"{int(name):06d}")


@overload
def latest_weights(folder: str | os.PathLike[str], *, wait: Literal[True]) -> tuple[int, Path]: ...
@overload
def latest_weights(folder: str | os.PathLike[str], *, wait: bool = False) -> tuple[int, Path] | None: ...
def latest_weights(folder: str | os.PathLike[str], *, wait: bool = False) -> tuple[int, Path] | None:
    """Return the newest version that a trainer has published in a folder, and its path.

    Args:
        wait: Waits for the first version. Otherwise the result is None until there is one.
    """
    versions = numbers_in(Path(folder))
    while wait and not versions:
        time.sleep(_POLL_SECONDS)
        versions = numbers_in(Path(folder))
    return (versions[-1], numbered(Path(folder), versions[-1])) if versions else None


def next_version(folder: Path, last_known: int) -> int:
    """The newest version is never pruned, so this is also past all that a killed run published after its checkpoint."""
    return max([last_known, *numbers_in(folder)]) + 1


def prune(folder: Path, keep: int) -> None:
    for number in numbers_in(folder)[:-keep]:
        discard(numbered(folder, number))
    for left_by_a_kill in (*folder.glob("[0-9]*.discarded"), *folder.glob("[0-9]*.pending")):
        shutil.rmtree(left_by_a_kill)


def discard(path: Path) -> None:
    """Take a folder's name away before its files, so that nobody finds it half removed."""
    doomed = path.with_name(f"{path.name}.discarded")
    shutil.rmtree(doomed, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(doomed))
