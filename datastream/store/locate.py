"""From a path or a URL to the folder that it names."""

import os
import re
from typing import Any

import pyarrow as pa

from datastream.errors import ConfigError
from datastream.store.folder import Folder, LocalFolder
from datastream.store.objects.cache import Cache

# Credentials end at an @ before the first slash. Only after "user:" may they hold a slash, as AWS secrets do.
_CREDENTIALS = r"(?:[^/?:]*:(?!\d+/)[^?@]*@)?(?:[^/?]*@)?"
_URL = re.compile(rf"(?P<scheme>[a-zA-Z][\w+.-]*)://(?P<user>{_CREDENTIALS})(?P<place>[^?]*)")
_PYARROW_SCHEMES = ("s3", "gs", "gcs", "abfs", "abfss", "hdfs", "file")


def folder_at(
    path: str | os.PathLike[str],
    filesystem: Any = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int | None = None,
) -> Folder:
    text = os.fspath(path)
    url = _URL.match(text)
    if url is None and filesystem is None:
        return LocalFolder(path, cache_dir, cache_bytes)
    from pyarrow import fs  # slow to import, and most datasets are local

    from datastream.store.objects.clients import dependable
    from datastream.store.objects.remote import RemoteFolder

    location = f"{url['scheme']}://{url['place']}" if url else text
    try:
        if url and filesystem is None and url["scheme"] in _PYARROW_SCHEMES:
            if "#" in url["place"]:
                raise ValueError("a URL ends at #, so this one would name another folder. Write %23 for it.")
            filesystem, root = fs.FileSystem.from_uri(text)
            if isinstance(filesystem, fs.LocalFileSystem):
                return LocalFolder(root, cache_dir, cache_bytes)
        elif isinstance(filesystem, fs.FileSystem):
            root = _path_of(url) if url else text
        else:
            filesystem, root = _through_fsspec(text, filesystem)
        filesystem = dependable(filesystem)
    except (pa.ArrowException, OSError, ValueError, ImportError) as error:
        raise ConfigError(f"cannot reach {location}: {str(error).replace(text, location)}") from None
    return RemoteFolder(filesystem, root, location, Cache.at(cache_dir, cache_bytes))


def _path_of(url: re.Match[str]) -> str:
    """Return the part of a URL that a pyarrow file system needs, which already knows its server."""
    host, slash, path = url["place"].partition("/")
    if url["scheme"] in ("abfs", "abfss") and host.endswith(".windows.net"):  # container@account.dfs.core.windows.net
        return f"{url['user'].rstrip('@')}/{path}" if url["user"] and ":" not in url["user"] else path
    return slash + path if url["scheme"] == "hdfs" else url["place"]


def _through_fsspec(url: str, filesystem: Any) -> tuple[Any, str]:
    import fsspec

    if filesystem is None:
        return fsspec.url_to_fs(url, use_listings_cache=False)  # type: ignore[no-any-return]
    return filesystem, filesystem._strip_protocol(url) if isinstance(filesystem, fsspec.AbstractFileSystem) else url
