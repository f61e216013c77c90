"""The rules on the workers' side: each put is checked, stored once for its key, and given room by its source."""

import time
from itertools import groupby
from operator import attrgetter

import xxhash

from datastream.errors import ConfigError, WireError
from datastream.sample.channel import merge_channels
from datastream.sample.images.settings import common_settings
from datastream.sample.origin import NO_FACTS, common_origin
from datastream.sample.records import UNTRAINED_STATUSES
from datastream.sample.samples import Samples
from datastream.sample.schema import ChannelSpec, sample_schema
from datastream.wire.codec import MAX_CHANNELS, check_size, decode_as_one_scope
from datastream.wire.protocol import DEFAULT_SOURCE, PutsReply, PutsRequest, RunEndedError, ScoresRequest
from datastream.wire.queue import assembly
from datastream.wire.queue.arrivals import Arrival, ArrivedGroup, arrivals_of
from datastream.wire.queue.files import LOG
from datastream.wire.queue.records import NAME_LENGTH, Declarations, Group, OpenGroup, PutFile
from datastream.wire.queue.state import NotYetError, Patience, QueueLimits, QueueState, queue_name
from datastream.wire.queue.tables import QueueTables

_LABEL_LENGTH = 120


class Intake:
    def __init__(self, state: QueueState, limits: QueueLimits) -> None:
        self._state, self._limits = state, limits
        self._started = time.time()

    def put(self, request: PutsRequest, content: memoryview, patience: Patience) -> PutsReply:
        """Store the puts of a request that have room. An error in any of them stores none."""
        check_size("has", len(content), self._limits.max_put_bytes)
        # The disk is the slow part, so it works while the samples are checked, and before the transaction.
        writing = self._state.files.start_writing(content)
        try:
            samples = decode_as_one_scope(content, self._limits.max_put_bytes)
            arrivals = arrivals_of(samples, request.puts)
            for arrival in arrivals:
                self._check_versions(arrival)
        except BaseException:
            if writing.exception() is None:
                self._state.files.remove(writing.result())
            raise
        checksum, unpacked = xxhash.xxh3_64_hexdigest(content), samples.table.get_total_buffer_size()
        name = writing.result()
        has_facts, is_used = samples.facts != NO_FACTS, False

        def attempt(tables: QueueTables) -> PutsReply:
            nonlocal is_used
            file = PutFile(tables.counts.files, name, len(content), checksum, len(samples), unpacked, {}, has_facts)
            reply = self._store(tables, request, arrivals, file)
            if file.labels:
                _declare(tables, samples, self._limits.mixed_templates)
                is_used = True
            return reply

        try:
            return self._state.when_possible(attempt, patience)
        finally:
            if not is_used:
                self._state.files.remove(name)

    def _check_versions(self, arrival: Arrival) -> None:
        if self._limits.max_staleness is None or arrival.options.evaluation:
            return
        for group in arrival.groups:
            for member in group.members:
                if member.versions is None and (member.status == "pending" or member.status not in UNTRAINED_STATUSES):
                    raise ConfigError(
                        f"sample {member.rows[0]} has no weight_versions, so --max-staleness could never drop it. Set "
                        'them on each rollout. vLLM sends them only if a request has "return_weight_versions": true, '
                        "and either engine only once its weights have been given a version."
                    )

    def _store(self, tables: QueueTables, request: PutsRequest, arrivals: list[Arrival], file: PutFile) -> PutsReply:
        no_room: dict[int, str] = {}
        joined: dict[int, OpenGroup] = {}
        known, new = tables.contents_of_keys([arrival.key for arrival in arrivals]), dict[str, str]()
        addresses = [group.address for arrival in arrivals for group in arrival.groups if group.address]
        if addresses:
            tables.look_up_addresses(addresses)
        for place, arrival in enumerate(arrivals):
            if not arrival.groups or _is_repeat(known.get(arrival.key), arrival, file):
                continue
            problem = self._lack_of_room(tables, arrival, request.endings)
            if problem is not None:
                no_room[place] = problem
                continue
            if not file.labels:
                tables.add_file(file)
                tables.counts.files += 1
            joined |= {group.number: group for group in self._add(tables, arrival, file)}
            known[arrival.key] = new[arrival.key] = arrival.content
        if request.waits_for_room and len(no_room) == len(arrivals):
            raise NotYetError(no_room[0])
        if file.labels:
            tables.add_keys(new)
            tables.finish_file(file, joined)
        return PutsReply(tables.counts.endings, no_room)

    def _lack_of_room(self, tables: QueueTables, arrival: Arrival, endings: int | None) -> str | None:
        """Return why a put must wait, if it must. A worker that was putting during a run hears when that has ended."""
        source, limit = arrival.options.source, self._limits.max_waiting
        if arrival.options.evaluation:
            return None
        for tenant, groups in groupby(arrival.groups, attrgetter("tenant")):
            lane = tables.lane(tenant)
            waiting = lane.count(source, "waiting").rollouts - self._state.unusable.get(tenant, {}).get(source, 0)
            is_news = endings is not None and endings < lane.ending
            if lane.ending and (is_news or waiting >= limit):
                raise RunEndedError(f"the run of {queue_name(tenant)} has ended, so this put was not stored.")
            # A group that is half built must not time out because the rest of it was kept waiting.
            if waiting >= limit and not all(_has_been_started(tables, group) for group in groups):
                whose = "" if source == DEFAULT_SOURCE else f" of the source {source}"
                return (
                    f"{queue_name(tenant)} is full: {waiting} rollouts{whose} wait, and its limit is {limit}. "
                    "Nothing was stored. Put again when the trainer has caught up."
                )
        return None

    def _add(self, tables: QueueTables, arrival: Arrival, file: PutFile) -> list[OpenGroup]:
        """Store one put, and return the open groups that it has joined."""
        options, number = arrival.options, tables.counts.puts
        tables.counts.puts += 1
        file.labels[number] = options.key[:_LABEL_LENGTH]
        whole: list[ArrivedGroup] = []
        incomplete: list[ArrivedGroup] = []
        samples: dict[str | None, int] = {}
        for group in arrival.groups:
            is_whole, size = options.group_size is None, samples.get(group.tenant, 0)
            for member in group.members:
                member.file, member.put = file.number, number
                is_whole &= member.status != "pending"
                size += len(member.rows)
            samples[group.tenant] = size
            (whole if is_whole else incomplete).append(group)
        for tenant, size in samples.items():
            tables.lane(tenant).puts += 1
            self._state.rates.add(tenant, options.source, "received", size)
        for tenant, run in groupby(whole, attrgetter("tenant")):
            groups = [
                Group(0, options.source, group.members, group.group_id and group.group_id[:NAME_LENGTH])
                for group in run
            ]
            tables.add_groups(tables.lane(tenant), groups, "evaluation" if options.evaluation else "waiting")
        joined = [open_group for group in incomplete for open_group in assembly.add_rollouts(tables, group, options)]
        for open_group in joined:
            assembly.close_if_complete(tables, open_group)
        return joined

    def score(self, request: ScoresRequest) -> list[bool]:
        with self._state.transaction() as tables:
            return [assembly.add_score(tables, score) for score in request.scores]

    def time_out_groups(self) -> None:
        """End the wait of the groups that have been open too long. A restart gives each its full time again."""
        timeout, now = self._limits.group_timeout, time.time()
        if timeout is None or now - self._started < timeout:
            return
        with self._state.transaction() as tables:
            groups = tables.groups_opened_by(now - timeout)
            for group in groups:
                assembly.time_out(tables, group)
        if groups:
            LOG.warning("%d groups were not complete after %g seconds", len(groups), timeout)


def _is_repeat(stored: str | None, arrival: Arrival, file: PutFile) -> bool:
    # Of a key from a journal, only the checksum of its wire bytes is known.
    if stored is not None and stored not in (arrival.content, file.xxh3):
        raise ConfigError(
            f"the key {arrival.options.key!r:.80} was already used for different samples or options, so this put was "
            "not stored. Use a new key."
        )
    return stored is not None


def _has_been_started(tables: QueueTables, group: ArrivedGroup) -> bool:
    return group.address is not None and tables.open_group_at(group.address) is not None


def _declare(tables: QueueTables, samples: Samples, mixed_templates: bool) -> None:
    """Note what is new about the samples, or refuse them if they could not be joined with the others."""
    known = tables.declarations()
    specs = list(map(ChannelSpec.of, samples.channels))
    images = common_settings([("the queue", known.image_processor), ("this put", samples.image_processor)])
    origin = common_origin([("the queue", known.origin), ("this put", samples.origin)], mixed_templates)
    if (images, origin) == (known.image_processor, known.origin) and all(spec in known.channels for spec in specs):
        return
    channels = merge_channels((spec.channel() for spec in known.channels), samples.channels)
    if len(channels) > MAX_CHANNELS:
        raise WireError(f"with these samples the queue would have over {MAX_CHANNELS} channels. Serve a new folder.")
    sample_schema(channels, (), images)
    tables.declare(Declarations(list(map(ChannelSpec.of, channels)), images, origin))
