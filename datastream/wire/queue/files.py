"""What all of a queue's files have in common: where they lie, and how their faults are reported."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from datastream.errors import DatastreamError, FormatError, StorageError

QUEUE_FOLDER = "queue"
"""Where the queue's own files lie, inside its dataset's folder."""
LOG = logging.getLogger("datastream.wire")


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except DatastreamError:
        raise
    except OSError as error:
        raise StorageError(f"cannot write to {folder}: {error.strerror}.") from error


def damaged(path: Path, cause: str) -> FormatError:
    return FormatError(
        f"{path} is damaged: {cause}. Nothing was deleted. Restore the whole folder from one copy, or serve a new "
        "folder, on which a run can resume from its checkpoint."
    )
