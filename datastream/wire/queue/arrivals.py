"""What the queue needs to know of the samples of a request: their puts, groups and rollouts."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from datastream.errors import ConfigError, SampleError, WireError
from datastream.sample.channel import ADVANTAGES
from datastream.sample.chunk import Chunk
from datastream.sample.ragged import Ragged
from datastream.sample.records import AdapterRef
from datastream.sample.samples import Samples
from datastream.sample.schema import RECORD_FIELDS
from datastream.wire.protocol import PutOptions
from datastream.wire.queue.records import Member


class ArrivedGroup(msgspec.Struct, gc=False):
    """The rollouts of one put that share a `group_id`, or one rollout without any."""

    tenant: str | None
    group_id: str | None
    members: list[Member]
    rollout_ids: list[str | None]
    address: str | None = None
    """A hash by which rollouts of other puts join it, or None if it came with all of its own."""


class Arrival(NamedTuple):
    """One put. Its members get the numbers of their file and their put when it is stored."""

    options: PutOptions
    key: str
    """A hash of its key and its tenants."""
    content: str
    """A hash of its samples and options, which is the same however they were compressed or sent with others."""
    groups: list[ArrivedGroup]


def hashed(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]


def arrivals_of(samples: Samples, puts: Sequence[PutOptions]) -> list[Arrival]:
    """Return each put of a request. Their samples follow each other, and each put is a scope of ids."""
    sizes = [len(samples) if put.samples is None else put.samples for put in puts]
    if sum(sizes) != len(samples):
        raise WireError(f"the puts are said to have {sum(sizes)} samples, but the request has {len(samples)}.")
    if not samples:
        return [Arrival(put, "", "", []) for put in puts]
    rows, arrivals, start = _ArrivedRows(samples), [], 0
    for put, size in zip(puts, sizes, strict=True):
        groups = rows.groups(start, start + size)
        if put.group_size is not None:
            for group in groups:
                group.address = _address(group, put)
        key = hashed(put.key, sorted({group.tenant for group in groups}, key=repr))
        arrivals.append(Arrival(put, key, rows.digest(start, start + size, put), groups))
        start += size
    return arrivals


def _address(group: ArrivedGroup, put: PutOptions) -> str:
    if group.group_id is None:
        raise ConfigError("a rollout that is put with group_size needs a group_id, by which the others find it.")
    return hashed(group.tenant, put.source, put.evaluation, group.group_id)


class _ArrivedRows:
    """Arrow's functions cost more for each call than Python does for a few rows, so the records become lists once."""

    def __init__(self, samples: Samples) -> None:
        batches = [chunk.batch for chunk in samples.chunks()]
        self._chunk = samples.chunk(0) if len(batches) == 1 else Chunk(pa.concat_batches(batches), samples.channels)
        self._lengths = np.stack([self._chunk.lengths, self._chunk.response_lengths], axis=1)
        self._records = {field.name: _as_list(self._chunk.batch[field.name]) for field in RECORD_FIELDS}
        records = self._records
        rewards = [
            number if parts is None else {part["name"]: part["value"] for part in parts}
            for number, parts in zip(records["reward"], records["reward_parts"], strict=True)
        ]
        self._endings = list(
            zip(records["status"], rewards, _signals(self._chunk), records["weight_versions"], strict=True)
        )
        self._tenants = list(_tenants(self._records["adapter"]))

    def groups(self, start: int, stop: int) -> list[ArrivedGroup]:
        """Return the groups of some rows, in the order of their first samples."""
        group_ids, rollout_ids = self._records["group_id"], self._records["rollout_id"]
        groups: dict[object, ArrivedGroup] = {}
        members: dict[object, Member] = {}
        for row in range(start, stop):
            tenant, group_id, rollout_id = self._tenants[row], group_ids[row], rollout_ids[row]
            member = None if rollout_id is None else members.get((tenant, rollout_id))
            if member is None:
                member = Member(0, 0, [], False)
                if rollout_id is not None:
                    members[tenant, rollout_id] = member
                place = row if group_id is None else (tenant, group_id)
                if place in groups:
                    groups[place].members.append(member)
                    groups[place].rollout_ids.append(rollout_id)
                else:
                    groups[place] = ArrivedGroup(tenant, group_id, [member], [rollout_id])
            elif group_id != group_ids[member.rows[0]]:
                raise SampleError(
                    f"sample {row}: rollout_id {rollout_id!r:.80} is in group {group_id!r:.80} here, but in group "
                    f"{group_ids[member.rows[0]]!r:.80} in sample {member.rows[0]}. Give each episode its own id."
                )
            self._add_row(member, row)
        return list(groups.values())

    def _add_row(self, member: Member, row: int) -> None:
        """A rollout has the status of its last sample, and the last reward that any of them has."""
        member.status, reward, signal, versions = self._endings[row]
        member.rows.append(row)
        if reward is not None:
            member.reward = reward
        if signal is not False and not member.has_signal:
            member.has_signal = signal
        if versions:
            versions = [*versions, *(member.versions or ())]
            member.versions = min(versions), max(versions)

    def digest(self, start: int, stop: int, put: PutOptions) -> str:
        records = [values[start:stop] for values in self._records.values()]
        digest = xxhash.xxh3_64(msgspec.json.encode([put.group_size, put.source, put.evaluation, records]))
        digest.update(self._lengths[start:stop].tobytes())
        for name, (offsets, values, is_set) in self._chunk.columns.items():
            first, last = offsets[start], offsets[stop]
            if first < last:  # another put of the request may have brought the column
                digest.update(name.encode() + is_set[start:stop].tobytes())
                own = values[first:last]
                if isinstance(own, Ragged):
                    digest.update(own.lengths.astype(np.int32).data)
                    own = own.flat
                digest.update(own.data)
        if self._chunk.images:
            for row in range(start, stop):
                digest.update(b"".join(image.digest for image in self._chunk.images.row(row)))
        return digest.hexdigest()


def _as_list(column: pa.Array) -> list[Any]:
    if column.null_count == len(column):
        return [None] * len(column)
    if column.null_count == 0 and pa.types.is_list(column.type) and len(column.values) == 0:
        return [[]] * len(column)
    return list(column.to_pylist())


def _signals(chunk: Chunk) -> list[bool | None]:
    """Tell for each row whether it has an advantage other than zero, with None if it has no advantages."""
    column = chunk.columns.get(ADVANTAGES.name)
    if column is None:
        return [None] * len(chunk)
    offsets = column.offsets
    has_values, has_signal = np.diff(offsets) > 0, np.zeros(len(chunk), bool)
    is_nonzero = column.values[offsets[0] : offsets[-1]] != 0
    has_signal[has_values] = np.logical_or.reduceat(is_nonzero, offsets[:-1][has_values] - offsets[0])
    return list(np.where(column.is_set, has_signal.astype(object), np.array(None)))


def _tenants(adapters: list[dict[str, Any] | None]) -> Iterator[str | None]:
    last, tenant = None, None
    for fields in adapters:
        if fields != last:
            last, tenant = fields, None if fields is None else AdapterRef(**fields).tenant
        yield tenant
