"""Telling a fault of the disk from damage, among SQLite's errors."""

from pathlib import Path

from datastream.errors import StorageError

_NO_ROOM = ("SQLITE_IOERR", "SQLITE_FULL")
_STORAGE_FAULTS = (*_NO_ROOM, "SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_PERM")


def storage_error(path: Path, error: Exception) -> StorageError | None:
    """Return the error to raise, or None if the fault is not the disk's."""
    code = getattr(error, "sqlite_errorname", "")
    if not code.startswith(_STORAGE_FAULTS):
        return None
    # SQLite does not pass on why a write failed, and calls an exceeded quota an I/O error.
    advice = " Check that its disk has room." if code.startswith(_NO_ROOM) else ""
    return StorageError(f"cannot use {path}: {error}.{advice}")
