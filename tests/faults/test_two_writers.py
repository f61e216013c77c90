"""Every interleaving of the requests of two writers to one object store.

A writer's next request follows from the answers that it has had. So the search runs it again with those answers, and
visits each pair of histories once. A server answers each request in each state of the bucket once.
"""

import functools
import io
import itertools
import uuid
from contextlib import suppress
from types import SimpleNamespace

import pyarrow as pa
import pytest
from pyarrow import fs

from datastream import Channel, DatastreamError, Sample, write_dataset
from datastream.store.manifest import MANIFEST, Manifest, checksum
from datastream.store.objects import remote
from datastream.store.objects.cache import Cache
from tools.s3_server import BUCKET

MARK = Channel("mark", "int8")
WRITES = {
    "create": ("create", {}),
    "append": ("append", {}),
    "append a channel": ("append", {"mark": [1]}),
    "overwrite": ("overwrite", {}),
}


class Unanswered(BaseException):
    """Stops a writer at its first request that has no answer yet."""


class Scripted(fs.FSSpecHandler):
    """Gives recorded answers. As on S3, a move is a copy and a deletion."""

    def __init__(self, answers):
        super().__init__(SimpleNamespace(protocol="scripted"))
        self.answers, self.waiting = list(answers), None

    def ask(self, *request):
        if not self.answers:
            self.waiting = self.waiting or request
            raise Unanswered
        if (answer := self.answers.pop(0)) is None:
            raise FileNotFoundError(request[1])
        return answer

    def get_type_name(self):
        return "scripted"

    def create_dir(self, path, recursive):
        pass

    def get_file_info(self, paths):
        def info(path):
            size = dict(self.ask("list")).get(path.removeprefix("data/")) if path != "data" else None
            return fs.FileInfo(path, fs.FileType.NotFound if size is None else fs.FileType.File, size=size)

        return list(map(info, paths))

    def get_file_info_selector(self, selector):
        return [fs.FileInfo(f"data/{name}", fs.FileType.File, size=size) for name, size in self.ask("list")]

    def open_input_file(self, path):
        return pa.BufferReader(self.ask("read", path.removeprefix("data/")))

    open_input_stream = open_input_file

    def open_output_stream(self, path, metadata):
        return pa.PythonFile(_Upload(functools.partial(self.ask, "write", path.removeprefix("data/"))), "w")

    def delete_file(self, path):
        self.ask("delete", path.removeprefix("data/"))

    def move(self, source, destination):
        self.ask("copy", source.removeprefix("data/"), destination.removeprefix("data/"))
        self.delete_file(source)


class _Upload(io.RawIOBase):
    def __init__(self, send):
        self._send = send

    def writable(self):
        return True

    def write(self, content):
        self._send(bytes(content))
        return len(content)


def in_memory(files, request):
    """Return the answer to a request, or None if its file is missing, and the files after it."""
    match request:
        case ["list"]:
            return tuple(sorted((name, len(content)) for name, content in files.items())), files
        case ["read", name]:
            return files.get(name), files
        case ["write", name, content]:
            return True, files | {name: content}
        case ["copy", source, name]:
            return (True, files | {name: files[source]}) if source in files else (None, files)
        case ["delete", name]:
            return True, {other: content for other, content in files.items() if other != name}


class OnS3:
    """As `in_memory`, but it brings a real server into the state and asks that."""

    def __init__(self, filesystem):
        self._s3, self._files = fs.SubTreeFileSystem(f"{BUCKET}/{uuid.uuid4().hex}", filesystem), {}

    def __call__(self, files, request):
        for name in self._files.keys() - files.keys():
            self._send("delete", name)
        for name, content in files.items() - self._files.items():
            self._send("write", name, content)
        answer, self._files = self._send(*request), dict(files)
        if request[0] not in ("list", "read"):
            self._files[request[-1] if request[0] == "copy" else request[1]] = None
            self._files = {name: content or self._send("read", name) for name, content in self._files.items()}
            self._files = {name: content for name, content in self._files.items() if content}
        return answer, self._files

    def _send(self, action, name=None, other=None):
        if action == "list":
            listing = self._s3.get_file_info(fs.FileSelector("", allow_not_found=True))
            return tuple(sorted((info.base_name, info.size) for info in listing))
        if action == "read":
            with suppress(FileNotFoundError), self._s3.open_input_file(name) as file:
                return file.read()
            return None
        if action == "write":
            with self._s3.open_output_stream(name) as file:
                file.write(other)
        elif action == "delete":
            with suppress(FileNotFoundError):
                self._s3.delete_file(name)
        else:
            try:
                self._s3.copy_file(name, other)
            except OSError:
                return None
        return True


def downloaded(cache, entry, download):
    """Stands in for the cache, from which a writer that is run again would take what it has once asked for."""
    download(file := io.BytesIO(bytes(entry.cached_bytes)))
    return pa.py_buffer(file.getvalue())


@pytest.fixture
def writer(monkeypatch):
    monkeypatch.setattr(remote, "time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setattr(remote, "PATIENT", (0,))
    monkeypatch.setattr(remote, "BRIEF", ())
    monkeypatch.setattr(Cache, "map", downloaded)

    def writer(token, name):
        mode, channels = WRITES[name]

        @functools.cache
        def next_request(answers):
            """Return a request, or at the end the write's outcome."""
            names = (SimpleNamespace(hex=f"{token:016x}{number:016x}") for number in itertools.count())
            monkeypatch.setattr(remote, "uuid", SimpleNamespace(uuid4=names.__next__))
            script, samples = Scripted(answers), [Sample([token, token], 1, channels=channels)]
            try:
                write_dataset("data", samples, channels=[MARK], mode=mode, filesystem=fs.PyFileSystem(script))
            except Unanswered:
                return script.waiting
            except DatastreamError as error:
                return "in doubt" if "may or may not" in str(error) else "refused"
            return "acknowledged"

        return next_request

    return writer


def tokens_in(files):
    """Return the first token of each sample, after checking by hand that the dataset is whole."""
    if MANIFEST not in files:
        return []
    manifest = Manifest.decode(files[MANIFEST], "data")
    assert all(checksum(files.get(entry.name, b"")) == entry.sha256 for entry in manifest.files)
    return [pa.ipc.open_file(files[entry.name]).get_batch(0)["tokens"][0][0].as_py() for entry in manifest.shards]


def endings(writers, files, server):
    """Return the outcomes, and the tokens that are stored, at the end of every interleaving."""

    @functools.cache
    def answered(state, request):
        answer, after = server(dict(state), request)
        tokens_in(after)
        return answer, frozenset(after.items())

    alike = {}

    def representative(number, history, last_request):
        """Once a writer uploads its shard, all that it still uses of its earlier answers is the manifest."""
        if last_request[0] == "write" and last_request[1].startswith("shard"):
            contents = tuple(answer for answer in history if not isinstance(answer, tuple))
            return alike.setdefault((number, contents), history)
        return history

    waiting, found = [(frozenset(files.items()), ((),) * len(writers))], {}
    seen = set(waiting)
    while waiting:
        state, histories = waiting.pop()
        requests = [writer(history) for writer, history in zip(writers, histories, strict=True)]
        if all(isinstance(request, str) for request in requests):
            found[tuple(requests), tuple(tokens_in(dict(state)))] = dict(state)
        for number, request in enumerate(requests):
            if not isinstance(request, str):
                answer, after = answered(state, request)
                history = representative(number, (*histories[number], answer), request)
                following = after, (*histories[:number], history, *histories[number + 1 :])
                if following not in seen:
                    seen.add(following)
                    waiting.append(following)
    return found


def check_every_interleaving(writer, names, server):
    files, old = {}, []
    if "create" not in names:
        (files,), old = endings([writer(7, "create")], {}, in_memory).values(), [7]
    found = endings([writer(1, names[0]), writer(2, names[1])], files, server)
    for outcomes, stored in found:
        # What is stored must be the result of the acknowledged writes, and perhaps those in doubt, one after another.
        possible = set()
        for order in itertools.chain.from_iterable(itertools.permutations((1, 2), count) for count in range(3)):
            done = [token in order for token in (1, 2)]
            if all(
                how == "in doubt" or did == (how == "acknowledged") for how, did in zip(outcomes, done, strict=True)
            ):
                tokens = old
                for token in order:
                    tokens = [token] if names[token - 1] == "overwrite" else [*tokens, token]
                possible.add(tuple(tokens))
        assert stored in possible, outcomes
    outcomes = {outcome for outcome, _ in found}
    assert outcomes >= {("acknowledged", "refused"), ("refused", "acknowledged")}
    assert (("acknowledged", "acknowledged") in outcomes) == (names != ("create", "create"))


@pytest.mark.parametrize(
    "names", [("append", "append"), ("create", "create"), ("append a channel", "overwrite")], ids=" and ".join
)
@pytest.mark.slow
def test_no_interleaving_loses_an_acknowledged_write(writer, names):
    check_every_interleaving(writer, names, in_memory)


@pytest.mark.slow
def test_no_interleaving_loses_an_acknowledged_append_on_a_real_server(writer, s3):
    check_every_interleaving(writer, ("append", "append"), OnS3(s3.filesystem()))
