"""The files of wire bytes that are still needed.

A file is NAME.arrows only while the database names it, and NAME.pending before and after. So a pending file that
the database does not name can go, and any other that it does not name shows that the database is out of date.
"""

import re
import threading
import uuid
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import xxhash

from datastream.store.durable import sync, write_synced
from datastream.wire.queue.files import damaged, writing_to
from datastream.wire.queue.records import PutFile

_MAP_BYTES = 1 << 20  # a process can map only so many files, and a step may have very many small ones
_OWN_THREAD_BYTES = 128 << 10
_NAME = re.compile(r"[0-9a-f]{32}\.(arrows|pending)")


class PutFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder / "puts"
        with writing_to(folder):
            self.folder.mkdir(parents=True, exist_ok=True)

    def start_writing(self, content: memoryview) -> Future[str]:
        """Store wire bytes under a new name, and give that once both are on disk."""
        name: Future[str] = Future()

        def write() -> None:
            try:
                name.set_result(self._write(content))
            except Exception as error:
                name.set_exception(error)

        if len(content) < _OWN_THREAD_BYTES:
            write()
        else:
            threading.Thread(target=write).start()
        return name

    def _write(self, content: memoryview) -> str:
        name = uuid.uuid4().hex
        with writing_to(self.folder):
            try:
                write_synced(self._pending(name), content)
                sync(self.folder)
            except OSError:
                self.remove(name)
                raise
        return name

    def sync_names(self) -> None:
        with writing_to(self.folder):
            sync(self.folder)

    def confirm(self, name: str) -> None:
        with suppress(OSError):  # either name can be read, and the next start tries again
            self._pending(name).replace(self._confirmed(name))

    def withdraw(self, name: str) -> None:
        """Make a file pending again, before the database forgets it."""
        with writing_to(self.folder), suppress(FileNotFoundError):
            self._confirmed(name).replace(self._pending(name))

    def remove(self, name: str) -> None:
        """Delete a pending file."""
        with suppress(OSError):  # the next start tries again
            self._pending(name).unlink()

    def read(self, file: PutFile) -> pa.Buffer:
        path = self._confirmed(file.name)
        opener = pa.memory_map if file.bytes >= _MAP_BYTES else pa.OSFile
        for candidate in (path, self._pending(file.name), path):  # it may be renamed between two tries
            with suppress(FileNotFoundError), opener(str(candidate)) as opened:
                if opened.size() != file.bytes:
                    break
                content = opened.read_buffer()
                if xxhash.xxh3_64_hexdigest(content) != file.xxh3:
                    raise damaged(path, "its checksum is not the one that the queue recorded")
                return content
        raise damaged(path, f"it is missing, or does not have the {file.bytes} bytes that the queue recorded")

    def others(self, known: Collection[str], suffix: str) -> list[Path]:
        found = (path for path in self.folder.iterdir() if _NAME.fullmatch(path.name))
        return sorted(path for path in found if path.suffix == suffix and path.stem not in known)

    def _pending(self, name: str) -> Path:
        return self.folder / f"{name}.pending"

    def _confirmed(self, name: str) -> Path:
        return self.folder / f"{name}.arrows"
