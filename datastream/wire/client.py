"""Talking to a queue's server."""

import os
import uuid
import warnings
from collections.abc import Iterable
from typing import Any, Self, get_args

import msgspec

from datastream.errors import ConfigError, DatastreamWarning, QueueError, WireError, check_choice, check_count
from datastream.sample.records import AdapterRef, checked_text
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples
from datastream.wire import protocol
from datastream.wire.codec import Compression, encode
from datastream.wire.connection import Connection
from datastream.wire.joining import join, without_unset
from datastream.wire.protocol import ClaimRequest, OldRollouts, PutRequest, ReleaseRequest, Request, StepRequest
from datastream.wire.queue_step import QueueStep, decode_part


class Client:
    """A worker's or a trainer rank's end of a queue. Threads may share one, and it can be pickled for a process.

    Each call is safe to repeat, and is repeated if the server is lost. A `timeout` is in seconds, and None has no end.

    Args:
        url: What `datastream serve` printed, as in `grpc://127.0.0.1:8815`.
        token: The server's token. By default `$DATASTREAM_TOKEN` or, for a server on loopback, this user's own.
        tls_root: A PEM file with the certificate to trust, for a `grpc+tls://` server that no public authority signed.
        reconnect: For how many seconds a call keeps trying to reach the server before it raises a `QueueError`.
        run: Names the training run that this client reads for. A queue serves the first run that uses it, and
            refuses any other. Workers need none.
    """

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        tls_root: str | os.PathLike[str] | None = None,
        reconnect: float = 60,
        run: str | None = None,
    ) -> None:
        if run is not None and not (isinstance(run, str) and len(run) <= protocol.MAX_RUN_LENGTH):
            raise ConfigError(f"run is {run!r:.80}, but it must be text of up to {protocol.MAX_RUN_LENGTH} characters.")
        self._run = run and checked_text("run", run)
        self._connection = Connection(url, token, tls_root, reconnect)

    def put(
        self,
        samples: Iterable[Sample],
        *,
        key: str | None = None,
        compression: Compression | None = None,
        timeout: float | None = None,
    ) -> None:
        """Add whole groups, each to the queue of its adapter, and return once they are on the server's disk.

        Args:
            samples: `Sample` objects, or a `Samples`, which is needed if they have user channels or images.
            key: Names this put, so that a worker which restarts and sends it again does not add it twice.
            compression: `"zstd"` or `"lz4"`.
            timeout: How long to wait for room in a full queue.

        A `QueueError` from here has the attribute `key`. To put the samples again under that key is always safe.
        """
        if key is not None and not (isinstance(key, str) and 0 < len(key) <= protocol.MAX_KEY_LENGTH):
            raise ConfigError(f"key is {key!r:.80}, but it must be 1 to {protocol.MAX_KEY_LENGTH} characters of text.")
        content = encode(samples, compression=compression)
        if len(content) > protocol.MAX_PUT_BYTES:
            raise WireError(f"the put has {len(content)} bytes, but the limit is {protocol.MAX_PUT_BYTES}. Split it.")
        request = PutRequest(key=checked_text("key", key or uuid.uuid4().hex))
        losses: list[None] = []
        try:
            reply = self._connection.call("put", request, timeout, content, lambda: losses.append(None))
        except QueueError as error:
            if losses:
                error.args = (
                    f"the put got no answer, so it may or may not be stored. Send it again with key={request.key!r}, "
                    f"and it is stored once. The last try ended with: {error}",
                )
            error.key = request.key
            raise
        if reply != [b"true"]:
            message = (
                f"the key {key!r:.80} was already used for different samples, so this put was not stored. "
                "Use a new key."
            )
            warnings.warn(message, DatastreamWarning, stacklevel=2)

    def step(
        self,
        i: int,
        *,
        batch_size: int,
        policy_version: int,
        adapter: AdapterRef | None = None,
        timeout: float | None = None,
        skip_oversized: bool = False,
    ) -> Samples:
        """Return the samples of step `i`. Everyone who asks gets the same, until the step is released.

        Args:
            i: The step's number.
            batch_size: Rollouts over all ranks. The step has fewer only if the next whole group would not fit.
            policy_version: The version of the weights that the step trains, from which staleness is measured.
            adapter: Chooses the queue by its name and registration.
            timeout: How long to wait for enough rollouts.
            skip_oversized: Sets aside a group of more than `batch_size` rollouts, which is otherwise an error.
        """
        request = self._step_request(i, batch_size, policy_version, adapter, skip_oversized)
        header, *reply = self._connection.call("puts", request, timeout)
        sizes, parts = msgspec.json.decode(header, type=list[int]), list(map(decode_part, reply))
        tables = [without_unset(part.table) for part in parts]  # a large put comes as it was stored
        return parts[0] if len(sizes) == len(parts) == 1 and tables[0] is parts[0].table else join(tables, sizes)

    def open_step(
        self,
        i: int,
        *,
        batch_size: int,
        policy_version: int,
        adapter: AdapterRef | None = None,
        timeout: float | None = None,
        skip_oversized: bool = False,
    ) -> QueueStep:
        """Like `step`, but fetch only the step's index. A `DataStream` over it fetches only its own rank's samples."""
        request = self._step_request(i, batch_size, policy_version, adapter, skip_oversized)
        reply = self._connection.call("index", request, timeout)
        return QueueStep(self._connection, request, [part.to_pybytes() for part in reply])

    def attach(self, step: QueueStep) -> QueueStep:
        """Return a step that another process has opened and pickled, as one that fetches through this client.

        A pickled step holds no token. So it needs this only if the token was given to `Client` as an argument.
        """
        return step.through(self._connection)

    def _step_request(
        self, i: int, batch_size: int, policy_version: int, adapter: AdapterRef | None, skip_oversized: bool
    ) -> StepRequest:
        check_count("i", i, 0)
        check_count("batch_size", batch_size)
        check_count("policy_version", policy_version, 0)
        return StepRequest(
            **self._queue_of(adapter),
            step=int(i),
            batch_size=int(batch_size),
            policy_version=int(policy_version),
            skip_oversized=bool(skip_oversized),
        )

    def release(self, i: int, *, adapter: AdapterRef | None = None) -> None:
        """Let the server forget step `i` and all before it. Call it once a checkpoint has them behind it."""
        check_count("i", i, 0)
        self._connection.call("release", ReleaseRequest(**self._queue_of(adapter), step=int(i)))

    def claim(self, *, adapter: AdapterRef | None = None, old_rollouts: OldRollouts = "error") -> None:
        """Make a queue serve this client's run from now on, and not only from its first step.

        Args:
            old_rollouts: What happens if it serves another run. `"drop"` and `"train"` take it over, start its steps
                anew, and discard or keep the rollouts that were not released.
        """
        check_choice("old_rollouts", old_rollouts, get_args(OldRollouts))
        self._connection.call("claim", ClaimRequest(**self._queue_of(adapter), old_rollouts=old_rollouts))

    def remove(self, adapter: AdapterRef | None) -> None:
        """Forget an adapter's queue, with its steps, its waiting rollouts and its counters. The dataset keeps all."""
        self._connection.call("remove", Request(**self._queue_of(adapter)))

    def counters(self, *, adapter: AdapterRef | None = None) -> dict[str, int]:
        """Return the counts of one queue, from when its folder was made."""
        (reply,) = self._connection.call("counters", Request(**self._queue_of(adapter)))
        return msgspec.json.decode(reply, type=dict[str, int])

    def status(self) -> list[dict[str, Any]]:
        """Return each queue's adapter, run, counters, rates and staleness, as `datastream queue --json` prints them."""
        (reply,) = self._connection.call("status", Request())
        return msgspec.json.decode(reply, type=list[dict[str, Any]])

    def flush(self) -> None:
        """Return once the dataset in the server's folder holds every put that has been acknowledged."""
        self._connection.call("flush", Request())

    def _queue_of(self, adapter: AdapterRef | None) -> dict[str, Any]:
        if adapter is not None and not isinstance(adapter, AdapterRef):
            raise ConfigError(
                f"adapter is {adapter!r:.80}, but it must be an AdapterRef with the same registration_id as the "
                "samples."
            )
        return {"tenant": None if adapter is None else adapter.tenant, "run": self._run}

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
