"""Talking to a queue's server."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NotRequired, Self, TypedDict, Unpack, get_args

import msgspec

from datastream.errors import ConfigError, check_choice, check_count
from datastream.sample.records import AdapterRef, checked_text
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples
from datastream.wire import protocol
from datastream.wire.calls import WorkerConnection, checked_mix, put_call, score_call, tenant_of
from datastream.wire.codec import Compression, decode_as_one_scope
from datastream.wire.connection import Connection
from datastream.wire.joining import concatenated, without_unset
from datastream.wire.protocol import ClaimRequest, FinalStatus, OldRollouts, ReleaseRequest, Request, StepRequest
from datastream.wire.queue_step import QueueStep


class StepOptions(TypedDict):
    """What a step is asked for with. `Client.step` explains each."""

    batch_size: int
    policy_version: int
    adapter: NotRequired[AdapterRef | None]
    skip_oversized: NotRequired[bool]
    refill: NotRequired[bool]
    mix: NotRequired[Mapping[str, float] | None]
    share_routing: NotRequired[bool]
    advantages: NotRequired[bool]
    normalize: NotRequired[bool]
    reward_key: NotRequired[str | None]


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
        self.worker = WorkerConnection(self._connection)

    def put(
        self,
        samples: Iterable[Sample],
        *,
        group_size: int | None = None,
        source: str | None = None,
        evaluation: bool = False,
        key: str | None = None,
        compression: Compression | None = None,
        timeout: float | None = None,
    ) -> None:
        """Add rollouts, each to the queue of its adapter, and return once they are on the server's disk.

        Args:
            samples: `Sample` objects, or a `Samples`, which is needed if they have user channels or images. They are
                whole groups or, with `group_size`, whole rollouts.
            group_size: Makes each rollout wait until this many with its `group_id` have come, from any worker.
            source: Names the environment, for a step's mix and for the metrics.
            evaluation: The rollouts are never trained. Their rewards are reported with the next step.
            key: Names this put, so that a worker which restarts and sends it again does not add it twice.
            compression: `"zstd"` or `"lz4"`.
            timeout: How long to wait for room in a full queue.

        A `QueueError` from here has the attribute `key`. To put the samples again under that key is always safe.
        It is a `RunEndedError` once the run that this client has been putting for has finished.
        """
        self.worker.put(
            [put_call(samples, key, group_size, source, evaluation)], compression, timeout, waits_for_room=True
        )

    def score(
        self,
        rollout_id: str,
        reward: float | Mapping[str, float] | None,
        *,
        status: FinalStatus = "completed",
        adapter: AdapterRef | None = None,
    ) -> bool:
        """Give a rollout that was put with the status "pending" its reward, and return once that is on disk.

        It returns False if the score came too late, because the rollout was dropped meanwhile.

        Args:
            reward: May be None if the status is `"failed"` or `"aborted"`.
            adapter: That of the rollout.
        """
        return self.worker.score([score_call(rollout_id, reward, status, adapter)])[0]

    def step(self, i: int, *, timeout: float | None = None, **options: Unpack[StepOptions]) -> Samples:
        """Return the samples of step `i`. Everyone who asks gets the same, until the step is released.

        Args:
            i: The step's number.
            timeout: How long to wait for enough rollouts. A request that times out takes nothing.
            batch_size: Rollouts over all ranks. The step has fewer only if the next whole group would not fit.
            policy_version: The version of the weights that the step trains, from which staleness is measured.
            adapter: Chooses the queue by its name and registration.
            skip_oversized: Sets aside a group that no such step could take, which is otherwise an error. That is one
                of more than `batch_size` rollouts, one of unknown staleness, or a single rollout that needs others.
            refill: Passes over groups whose advantages are all zero, or would be.
            mix: The share of the step's rollouts that each source gets.
            share_routing: Has the server apply `share_prompt_routing`.
            advantages: Has the server give samples without advantages those of `group_advantages`.
            normalize: As in `group_advantages`.
            reward_key: The part to use of a reward that is a dictionary, for `refill` and `advantages`.
        """
        pieces = self._connection.call("step", self._step_request(i, **options), timeout)
        samples = decode_as_one_scope(pieces[0] if len(pieces) == 1 else b"".join(pieces), max_bytes=sys.maxsize)
        table = without_unset(samples.table)  # a step that is one put comes as that was stored
        return samples if table is samples.table else concatenated([table], samples.facts)

    def open_step(self, i: int, *, timeout: float | None = None, **options: Unpack[StepOptions]) -> QueueStep:
        """Like `step`, but fetch only the step's index. A `DataStream` over it fetches only its own rank's samples."""
        request = self._step_request(i, **options)
        reply = self._connection.call("index", request, timeout)
        return QueueStep(self._connection, request, [part.to_pybytes() for part in reply])

    def attach(self, step: QueueStep) -> QueueStep:
        """Return a step that another process has opened and pickled, as one that fetches through this client.

        A pickled step holds no token. So it needs this only if the token was given to `Client` as an argument.
        """
        return step.through(self._connection)

    def _step_request(
        self,
        i: int,
        *,
        batch_size: int,
        policy_version: int,
        adapter: AdapterRef | None = None,
        skip_oversized: bool = False,
        refill: bool = False,
        mix: Mapping[str, float] | None = None,
        share_routing: bool = False,
        advantages: bool = False,
        normalize: bool = True,
        reward_key: str | None = None,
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
            refill=bool(refill),
            mix=checked_mix(mix),
            share_routing=bool(share_routing),
            advantages=bool(advantages),
            normalize=bool(normalize),
            reward_key=None if reward_key is None else checked_text("reward_key", reward_key),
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

    def finish(self, *, adapter: AdapterRef | None = None) -> None:
        """Tell a queue's workers that the run has ended. A later claim or step takes that back."""
        self._connection.call("finish", Request(**self._queue_of(adapter)))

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
        """Return once the dataset in the server's folder holds every group that is complete."""
        self._connection.call("flush", Request())

    def _queue_of(self, adapter: AdapterRef | None) -> dict[str, Any]:
        return {"tenant": tenant_of(adapter), "run": self._run}

    def stop_reconnecting(self) -> None:
        """Make each call that has lost the server fail at once, also those that other threads are waiting in."""
        self._connection.stop_reconnecting()

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
