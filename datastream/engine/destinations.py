"""Where finished episodes go: a queue, or a dataset. Each gets there once, also if the recorder is killed."""

import asyncio
from pathlib import Path
from typing import Protocol

from datastream import wire
from datastream.engine.protocol import Opening
from datastream.engine.state import Ending, RecorderState
from datastream.engine.sync import LOG
from datastream.errors import ConfigError, DatastreamError, QueueError, StorageError
from datastream.sample.channel import merge_channels
from datastream.sample.origin import Origin
from datastream.sample.samples import Samples
from datastream.store.compaction import append_compacting
from datastream.store.writer import write_dataset
from datastream.wire.protocol import check_put_options

_RETRY_AFTER = 1  # seconds
_FIRST_CONTACT = 10  # seconds, for a queue that was started just before
_EPISODES_AT_ONCE = 1024
_SHARD_BYTES = 64 << 20


class Destination(Protocol):
    is_for_rl: bool

    def check(self, opening: Opening) -> None:
        """Refuse an episode that could not be delivered."""

    async def deliver(self, ending: Ending, samples: Samples) -> None:
        """Take over an episode that the state has as undelivered, or raise an error that no retry would cure."""

    async def close(self) -> None: ...


class QueueDestination:
    is_for_rl = True

    def __init__(self, state: RecorderState, url: str, token: str | None, tls_root: Path | None) -> None:
        self._state = state
        self._queue = wire.AsyncClient(url, token, tls_root=tls_root, reconnect=_FIRST_CONTACT)
        self._is_out_of_reach = False

    async def start(self) -> None:
        await self._queue.status()

    def check(self, opening: Opening) -> None:
        check_put_options(opening.group_size, opening.source, opening.evaluation)

    async def deliver(self, ending: Ending, samples: Samples) -> None:
        opening = ending.opening
        while True:
            try:
                await self._queue.put(
                    samples,
                    key=ending.id,
                    group_size=opening.group_size,
                    source=opening.source,
                    evaluation=opening.evaluation,
                )
                break
            except wire.RunEndedError:
                raise
            except QueueError as error:
                if not self._is_out_of_reach:
                    LOG.warning("finished episodes wait on disk for the queue: %s", error)
                self._is_out_of_reach = True
                await asyncio.sleep(_RETRY_AFTER)
        self._is_out_of_reach = False
        await self._state.mark_delivered([ending.id])

    async def close(self) -> None:
        await self._queue.close()


class DatasetDestination:
    """A group's ids have meaning only within one write, so its episodes wait in the state until it is whole."""

    is_for_rl = False

    def __init__(self, state: RecorderState, folder: Path) -> None:
        self._state, self._folder = state, folder
        self._gathering: dict[str | None, list[Ending]] = {}
        self._whole: list[list[Ending]] = []
        self._writing = asyncio.Lock()
        self._length = 0

    async def start(self, origin: Origin | None) -> None:
        dataset = write_dataset(self._folder, [], mode="append", origin=origin)
        self._length = len(dataset)
        before_last_write = await self._state.note("dataset_length")
        if before_last_write is not None:  # a kill may have come between that write and its record in the state
            written = {sample.rollout_id for sample in dataset[before_last_write:]}
            await self._state.mark_delivered([name for name in written if name is not None])

    def check(self, opening: Opening) -> None:
        if opening.evaluation or opening.source is not None:
            raise ConfigError("source and evaluation are for a queue. For a dataset, put them in the metadata.")
        members = self._gathering.get(opening.group_id)
        if members and members[0].opening.group_size != opening.group_size:
            raise ConfigError(f"the group {opening.group_id!r:.80} has the size {members[0].opening.group_size}.")

    async def deliver(self, ending: Ending, samples: Samples) -> None:
        if self._gather(ending):
            await asyncio.shield(self._write_in_turn())

    async def close(self) -> None:
        """Write the groups that are not whole too, apart from those that an open episode may still complete."""
        async with self._writing:
            # A stop can come between an episode's end and its delivery, so only the state knows all members.
            self._gathering, self._whole = {}, []
            for ending in await self._state.undelivered():
                self._gather(ending)
            unfinished = await self._state.open_groups()
            self._whole += [members for group, members in self._gathering.items() if group not in unfinished]
            await self._write_whole_groups()

    def _gather(self, ending: Ending) -> bool:
        """Add an episode to its group, and return whether that is now whole."""
        group, size = ending.opening.group_id, ending.opening.group_size
        members = self._gathering.setdefault(group, [])
        members.append(ending)
        is_whole = group is None or len(members) == size
        if is_whole:
            self._whole.append(self._gathering.pop(group))
        return is_whole

    async def _write_in_turn(self) -> None:
        async with self._writing:
            await self._write_whole_groups()

    async def _write_whole_groups(self) -> None:
        while self._whole and not self._state.failure.done():
            episodes = self._take_next_write()
            await self._state.set_note("dataset_length", self._length)
            parts = await asyncio.gather(*map(self._state.samples, episodes))
            try:
                self._length += await asyncio.to_thread(self._append, parts)
            except (DatastreamError, OSError) as error:
                self._state.fail(f"cannot add to {self._folder}: {error} The episodes are kept for the next start.")
            else:
                await self._state.mark_delivered(episodes)
        if self._state.failure.done():
            raise StorageError(str(self._state.failure.exception()))

    def _take_next_write(self) -> list[str]:
        """Stop before a group whose id an earlier one has, since one write would join them."""
        episodes, groups = list[str](), set[str | None]()
        while self._whole and len(episodes) < _EPISODES_AT_ONCE:
            group = self._whole[0][0].opening.group_id
            if group is not None and group in groups:
                break
            groups.add(group)
            episodes += [ending.id for ending in self._whole.pop(0)]
        return episodes

    def _append(self, parts: list[bytes]) -> int:
        decoded = list(map(wire.decode, parts))
        batches = [chunk.batch for part in decoded for chunk in part.chunks()]
        channels = merge_channels(*(part.channels for part in decoded))
        samples = Samples.from_checked(batches, channels)  # as one scope, so that a group's members meet
        append_compacting(self._folder, samples, shard_bytes=_SHARD_BYTES)
        return len(samples)
