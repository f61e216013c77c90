"""A step that stays on the server, and from which each rank fetches only its own samples."""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from datastream.errors import SampleError, WireError
from datastream.sample.samples import Samples
from datastream.sample.schema import declared_channels
from datastream.store.fetched import FetchedSamples
from datastream.wire.codec import decode_as_one_scope
from datastream.wire.connection import Connection
from datastream.wire.joining import concatenated
from datastream.wire.protocol import (
    MAX_PUT_BYTES,
    MAX_REASON_LENGTH,
    RowsRequest,
    SetAsideRequest,
    StepReport,
    StepRequest,
)
from datastream.wire.recorded_advantages import encode_advantages
from datastream.wire.step_index import decode_index


class QueueStep(FetchedSamples):
    """What `Client.open_step` returns. It is a sequence of `Sample` that holds only its index, and fetches the rest.

    Give it to `DataStream` as you would a dataset. It can be pickled, so one rank can open it for all. The pickle
    holds no token.
    """

    status: dict[str, Any]
    """The queue's entry of `Client.status` when the step was opened, with the staleness of this step."""

    def __init__(self, connection: Connection, request: StepRequest, reply: list[bytes]) -> None:
        self._connection, self._opening = connection, (request, reply)
        header, index = msgspec.json.decode(reply[0], type=StepReport), decode_index(pa.py_buffer(reply[1]))
        self.status, self._report = header.status, header
        self.schema, self.channels = index.schema, tuple(declared_channels(index.schema))
        self.chunk_starts, self.origin, self.scorers = index.chunk_starts, index.facts.origin, index.facts.scorers
        self._rows = RowsRequest(tenant=request.tenant, run=request.run, step=request.step, step_id=header.step_id)
        super().__init__(index.samples, index.order, index.common, header.step_id, index.spans)

    def _fetch(self, indices: NDArray[np.int64]) -> Samples:
        parts = self._connection.call("rows", self._rows, None, _as_bytes(indices))
        samples = concatenated([decode_as_one_scope(part, MAX_PUT_BYTES).table for part in parts])
        if len(samples) != len(indices):
            raise WireError(f"the server sent {len(samples)} samples, but was asked for {len(indices)}.")
        lengths = np.concatenate([chunk.lengths for chunk in samples.chunks()])
        if not np.array_equal(lengths, self.sample_index.length[indices]):
            raise WireError("the server sent samples that do not have the lengths in the step's index.")
        return samples

    def reward_measures(self, reward_key: str | None = None) -> dict[str, float]:
        """Return the mean `reward`, `reward/NAME` for each part, `truncated_fraction` and `failed_fraction`.

        They include the groups that `refill` passed over. Each named source has the same under `source/NAME/`, and
        the evaluation rollouts that have come since the last step under `eval/`.
        """
        measures = dict(self._report.numbers)
        for prefix, outcomes in self._report.outcomes.items():
            measures |= {prefix + name: value for name, value in outcomes.measures(reward_key).items()}
        return measures

    def sampled_by(self, versions: Iterable[int | None]) -> list[int]:
        """Return up to 64 indices for each weight version, of rollouts that it alone has sampled. None: no version."""
        found = self._report.rows_by_version
        return sorted(row for version in versions for row in found.get(-1 if version is None else version, ()))

    def record_advantages(self, samples: Samples) -> None:
        """Have the queue keep the advantages that you gave all of the step's samples, for `datastream show --step`."""
        lengths = [length for chunk in samples.chunks() for length in chunk.lengths.tolist()]
        if lengths != self.sample_index.length.tolist():
            raise SampleError("these are not the samples of the step, in its order.")
        self._connection.call("advantages", self._rows, None, encode_advantages(samples))

    def describe(self, indices: ArrayLike) -> list[str]:
        """Name the group and the put of some samples, as their workers know them."""
        wanted, places = np.unique(self._checked_indices(indices), return_inverse=True)
        (reply,) = self._connection.call("describe", self._rows, None, _as_bytes(wanted))
        names = msgspec.json.decode(reply, type=list[str])
        return [names[place] for place in places.tolist()]

    def set_aside(self, indices: ArrayLike, reason: str) -> None:
        """Take the groups of some samples out of training for good. The queue counts them, and shows the reason.

        Every rank must then open the step again, and finds it filled up with the next groups.
        """
        reason = str(reason).encode(errors="replace").decode()[:MAX_REASON_LENGTH]
        rows = _as_bytes(np.unique(self._checked_indices(indices)))
        self._connection.call(
            "set_aside", SetAsideRequest(**msgspec.structs.asdict(self._rows), reason=reason), None, rows
        )

    def through(self, connection: Connection) -> "QueueStep":
        """Return the same step, fetched through another connection to its server."""
        other = object.__new__(QueueStep)
        vars(other).update(vars(self), _connection=connection)
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        return QueueStep, (self._connection.without_token(), *self._opening)


def _as_bytes(indices: NDArray[np.int64]) -> bytes:
    return indices.astype("<i4").tobytes()
