"""Making a file system's client report each failure as a failure, and soon."""

from datetime import timedelta
from typing import Any

import fsspec
import pyarrow as pa
from pyarrow import fs

_GCS_RETRY_TIME = timedelta(seconds=2)


def dependable(filesystem: Any) -> fs.FileSystem:
    """Return a pyarrow file system for the same files as a pyarrow or an fsspec one, which is left unchanged."""
    if isinstance(filesystem, fsspec.AbstractFileSystem):
        return fs.PyFileSystem(_StrictHandler(filesystem))
    if isinstance(filesystem, fs.PyFileSystem) and type(filesystem.handler) is fs.FSSpecHandler:
        return dependable(filesystem.handler.fs)
    if isinstance(filesystem, fs.SubTreeFileSystem):
        return fs.SubTreeFileSystem(filesystem.base_path, dependable(filesystem.base_fs))
    if not isinstance(filesystem, fs.FileSystem):
        raise ValueError(f"filesystem is a {type(filesystem).__name__}, not a pyarrow or fsspec file system.")
    if filesystem.type_name == "gcs":  # by default, its client repeats each request for 15 minutes
        rebuild, (options,) = filesystem.__reduce__()
        return rebuild(options | {"retry_time_limit": options["retry_time_limit"] or _GCS_RETRY_TIME})
    return filesystem


class _StrictHandler(fs.FSSpecHandler):  # type: ignore[misc]
    """Avoids the calls of fsspec that guess.

    `exists`, `isfile`, `isdir` and `find` take any error for an absence. `rm` and `copy` take a path for a pattern.
    A listing that fsspec remembers may be from before another process wrote.
    """

    def get_file_info(self, paths: list[str]) -> Any:
        for path in paths:
            self.fs.invalidate_cache(path)
        return super().get_file_info(paths)

    def get_file_info_selector(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        self.fs.invalidate_cache(selector.base_dir)
        try:
            listing = self.fs.ls(selector.base_dir, detail=True)
        except FileNotFoundError:
            return []
        # An object store may list the folder's own marker. A link is listed with the size of its target.
        sizes = {info["name"].rstrip("/"): info.get("size") for info in listing}
        own = selector.base_dir.strip("/")
        return [fs.FileInfo(path, fs.FileType.Unknown, size=sizes[path]) for path in sizes if path.lstrip("/") != own]

    def open_input_file(self, path: str) -> pa.PythonFile:
        self.fs.invalidate_cache(path)
        return pa.PythonFile(self.fs.open(path, "rb"), mode="r")

    open_input_stream = open_input_file

    def delete_file(self, path: str) -> None:
        self.fs.rm_file(path)

    def copy_file(self, source: str, destination: str) -> None:
        self.fs.cp_file(source, destination)

    def move(self, source: str, destination: str) -> None:
        if type(self.fs).mv is fsspec.AbstractFileSystem.mv:  # which is `copy` and `rm`
            raise NotImplementedError
        self.fs.mv(source, destination)
