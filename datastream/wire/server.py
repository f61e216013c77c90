"""Starting and stopping a queue's server."""

import os
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

import pyarrow as pa

from datastream.errors import AlreadyExistsError, ConfigError, DatastreamError, QueueError, check_count
from datastream.store.folder import LocalFolder
from datastream.store.manifest import MANIFEST
from datastream.store.writer import write_dataset
from datastream.wire.access import server_access
from datastream.wire.actions import Actions
from datastream.wire.codec import DEFAULT_MAX_BYTES
from datastream.wire.connection import checked_seconds, start_using_grpc
from datastream.wire.protocol import MAX_PUT_BYTES
from datastream.wire.queue.files import LOG, QUEUE_FOLDER, damaged
from datastream.wire.queue.opening import has_state
from datastream.wire.queue.state import QueueLimits, QueueState
from datastream.wire.service import QueueService, TokenCheck

_SECONDS_TO_FINISH = 2
_LOOK_FOR_TIMEOUTS_EVERY = 0.2


class Server:
    """A rollout queue, served by threads of this process until `close`. `datastream serve` runs one.

    Args:
        path: A new or empty folder, or that of an earlier server, whose queue it carries on.
        host: The address to listen on. Any but loopback needs a token of your choice, and TLS.
        port: 0 takes a free one, which `url` then names.
        token: What every client must present. By default `$DATASTREAM_TOKEN`, or else this user's own.
        tls_cert: A PEM file with the certificate chain. With `tls_key`, it turns TLS on.
        insecure: Lets other machines connect without TLS.
        max_staleness: A group is dropped if its oldest weight version lies further behind a step's policy version.
        group_timeout: For how many seconds a group waits for its rollouts and scores, from its first put.
        max_waiting: A put waits while its source has this many rollouts in complete groups that no step has taken.
        max_put_bytes: The limit on one put, also once decompressed.
        mixed_templates: Takes puts that were converted with different chat templates.
        dataset: Whether all that arrives is also kept as a dataset in `path`.
    """

    url: str
    has_stuck_calls = False
    """Whether `close` left a call to a client that has stopped reading. Python then waits for that when it exits."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        token: str | None = None,
        tls_cert: str | os.PathLike[str] | None = None,
        tls_key: str | os.PathLike[str] | None = None,
        insecure: bool = False,
        max_staleness: int | None = None,
        group_timeout: float | None = None,
        max_waiting: int = 65_536,
        max_put_bytes: int = DEFAULT_MAX_BYTES,
        mixed_templates: bool = False,
        dataset: bool = True,
    ) -> None:
        _check_limits(port, max_staleness, max_waiting, max_put_bytes)
        if group_timeout is not None and checked_seconds("group_timeout", group_timeout) == 0:
            raise ConfigError("group_timeout is 0, so no group could wait at all. For no limit, leave it out.")
        access = server_access(host, token, tls_cert=tls_cert, tls_key=tls_key, insecure=insecure)
        certificates = [(Path(tls_cert).read_bytes(), Path(tls_key).read_bytes())] if tls_cert and tls_key else []
        base = f"{'grpc+tls' if access.has_tls else 'grpc'}://{access.address}"
        start_using_grpc()
        folder = _prepared_folder(path)
        stopping = threading.Event()
        with ExitStack() as stack:
            state = QueueState(folder, has_dataset=dataset)
            stack.callback(state.close)
            actions = Actions(
                state, QueueLimits(max_staleness, max_waiting, max_put_bytes, group_timeout, mixed_templates)
            )
            archive = actions.archive
            archive.flush()
            middleware = {"token": TokenCheck(access)}
            try:
                service = QueueService(
                    f"{base}:{port}", actions, stopping, tls_certificates=certificates, middleware=middleware
                )
            except pa.ArrowException:
                raise QueueError(
                    f"cannot listen on {access.address}:{port}: the port is taken, or the address is another machine's."
                ) from None
            stack.callback(archive.flush)
            for work in (archive.run, partial(_time_out_groups, actions)):
                thread = threading.Thread(target=work, args=(stopping,), daemon=True)
                thread.start()
                stack.callback(thread.join)
            stack.callback(self._shut_down, service)
            stack.callback(stopping.set)
            self._closing = stack.pop_all()
        self.url = f"{base}:{service.port}"
        """What to give to `Client`."""

    def _shut_down(self, service: QueueService) -> None:
        """gRPC would wait for a client that has stopped reading. A call is safe to cut off, as clients repeat it."""
        finishing = threading.Thread(target=service.shutdown, daemon=True)
        finishing.start()
        finishing.join(_SECONDS_TO_FINISH)
        self.has_stuck_calls = finishing.is_alive()

    def close(self) -> None:
        """Give the calls in progress two seconds, bring the dataset up to date, and give up the folder."""
        self._closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _time_out_groups(actions: Actions, stopping: threading.Event) -> None:
    last_problem = None
    while not stopping.wait(_LOOK_FOR_TIMEOUTS_EVERY):
        try:
            actions.intake.time_out_groups()
        except DatastreamError as error:
            if str(error) != last_problem:
                LOG.warning("groups wait past their timeout: %s", error)
            last_problem = str(error)


def _check_limits(port: int, max_staleness: int | None, max_waiting: int, max_put_bytes: int) -> None:
    check_count("max_waiting", max_waiting)
    if max_staleness is not None:
        check_count("max_staleness", max_staleness, 0)
    for name, value, least, most in (("port", port, 0, 65_535), ("max_put_bytes", max_put_bytes, 1, MAX_PUT_BYTES)):
        check_count(name, value, least)
        if value > most:
            raise ConfigError(f"{name} is {value}, but the limit is {most}.")


def _prepared_folder(path: str | os.PathLike[str]) -> Path:
    """Start a new folder as an empty dataset: a writer accepts the queue's files only beside a manifest."""
    if "://" in os.fspath(path):
        raise ConfigError(f"{path} is a URL, but a queue needs a folder on this machine.")
    folder = LocalFolder(path)
    manifest = folder.manifest()
    if manifest is None and has_state(folder.path):
        raise damaged(folder.path / MANIFEST, "it is missing")
    if manifest is None or not (folder.path / QUEUE_FOLDER).is_dir():
        if manifest and manifest.samples:
            raise AlreadyExistsError(f"{folder.location} holds a dataset that no queue made. Serve a new folder.")
        write_dataset(folder.path, [], mode="append")
    return folder.path
