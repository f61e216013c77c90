"""URLs, and the clients that are made for them."""

import pickle
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from fsspec.implementations.local import LocalFileSystem
from pyarrow import fs

from datastream import open_dataset, write_dataset
from datastream.errors import ConfigError, StorageError
from datastream.store.objects import remote
from datastream.store.objects.clients import dependable
from tests.faults.stores import Store
from tests.stream.helpers import numbered


@pytest.mark.parametrize(
    ("url", "path", "shown"),
    [
        ("s3://bucket/runs/exp@v2/chats", "bucket/runs/exp@v2/chats", None),
        ("bucket/runs/exp@v2/chats", "bucket/runs/exp@v2/chats", None),
        ("s3://bucket/12:30@v2", "bucket/12:30@v2", None),
        ("s3://key:secret@bucket/exp@v2?region=x", "bucket/exp@v2", "s3://bucket/exp@v2"),
        ("s3://key:se/cr+et@bucket/exp@v2", "bucket/exp@v2", "s3://bucket/exp@v2"),
        ("s3://key:se@cret@bucket/exp", "bucket/exp", "s3://bucket/exp"),
        ("hdfs://server:8020/runs/exp@v2", "runs/exp@v2", None),
        ("abfs://box/exp@v2", "box/exp@v2", None),
        ("abfss://box@account.dfs.core.windows.net/exp", "box/exp", "abfss://account.dfs.core.windows.net/exp"),
    ],
)
def test_with_a_file_system_a_url_names_the_path_as_given(tmp_path, url, path, shown):
    filesystem = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    if url.startswith("hdfs"):  # its paths are absolute
        url, filesystem = url.replace("/runs", f"{tmp_path}/runs"), fs.LocalFileSystem()
    assert write_dataset(url, numbered(2), filesystem=filesystem).location == (shown or url)
    assert list(open_dataset(tmp_path / path)) == numbered(2)


def test_a_url_whose_path_would_be_cut_short_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="Write %23"):
        write_dataset(f"file://{tmp_path}/run#2", numbered(2))
    write_dataset(f"file://{tmp_path}/run%232", numbered(2))
    assert [path.name for path in tmp_path.iterdir()] == ["run#2"]


@pytest.mark.parametrize("kind", [LocalFileSystem, Store])
def test_a_path_is_no_pattern_for_fsspec(tmp_path, kind):
    filesystem, paths = kind(), [f"{tmp_path}/run2", f"{tmp_path}/run[2]"]
    for path in paths:
        write_dataset(path, numbered(2), filesystem=filesystem)
    write_dataset(paths[1], numbered(3), mode="overwrite", filesystem=filesystem)
    assert [list(open_dataset(path, filesystem=filesystem)) for path in paths] == [numbered(2), numbered(3)]
    assert len(filesystem.ls(paths[1])) == 4


def test_a_listing_that_fsspec_remembers_is_not_believed():
    class Remembering(Store):
        def ls(self, path, **_):
            if path not in self.dircache:
                self.dircache[path] = super().ls(path)
            return self.dircache[path]

        def invalidate_cache(self, path=None):
            self.dircache.pop(path, None)

    store = Remembering()
    for first in range(3):
        write_dataset("bucket/data", numbered(1, first), mode="append", filesystem=store)
    assert list(open_dataset("bucket/data", filesystem=store)) == numbered(3)


@pytest.fixture
def unavailable():
    """The address of a server that answers 503 to its first 20 requests, and then 404 so that no test can hang."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(503 if len(requests) <= 20 else 404)

        def log_message(self, *_):
            pass

    requests = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}", requests
        server.shutdown()


def test_a_gcs_server_that_answers_503_is_given_up_after_a_few_requests(unavailable, monkeypatch):
    endpoint, requests = unavailable
    monkeypatch.setattr(remote, "BRIEF", ())
    with pytest.raises(StorageError, match=r"cannot read gs://bucket/data/manifest\.json"):
        open_dataset(f"gs://anonymous@bucket/data?scheme=http&endpoint_override={endpoint}")
    assert 1 <= len(requests) <= 4


@pytest.mark.parametrize(("given", "used"), [(None, 2), (timedelta(seconds=30), 30)])
def test_a_gcs_client_gets_a_time_limit_unless_it_has_one_and_workers_keep_it(unavailable, given, used):
    options = {"anonymous": True, "scheme": "http", "endpoint_override": unavailable[0]}
    client = pickle.loads(pickle.dumps(dependable(fs.GcsFileSystem(**options, retry_time_limit=given))))
    assert client == fs.GcsFileSystem(**options, retry_time_limit=timedelta(seconds=used))
