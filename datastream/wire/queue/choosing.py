"""Which waiting groups form a step: fresh ones, by arrival or by the shares of their sources."""

from collections import Counter, defaultdict, deque

from datastream.errors import ConfigError, SampleError
from datastream.rollout.advantages import rollout_advantages
from datastream.sample.records import UNTRAINED_STATUSES
from datastream.wire.protocol import StepRequest
from datastream.wire.queue.reading import describe_group
from datastream.wire.queue.records import Group, Lane, MixCredit
from datastream.wire.queue.state import queue_name
from datastream.wire.queue.tables import QueueTables

_MOST_GROUPS_A_READ = 4096


class StepChooser:
    """Goes through the waiting groups once, however long the request waits, and changes nothing.

    It is of no use once the lane has another revision.
    """

    def __init__(self, request: StepRequest, lane: Lane, max_staleness: int | None) -> None:
        self._request, self._max_staleness, self.revision = request, max_staleness, lane.revision
        total = sum(request.mix.values())
        self._shares = {source: share / total for source, share in sorted(request.mix.items()) if share > 0}
        self._owed = lane.credit.owed if lane.credit.shares == self._shares else {}
        self._ahead: defaultdict[str, deque[Group]] = defaultdict(deque)
        self._last_read: dict[str, int] = {}
        self._taken: Counter[str] = Counter()
        self._room = request.batch_size
        self.chosen: list[Group] = []
        self.stale: list[Group] = []
        self.passed_over: list[Group] = []
        self.bad: list[tuple[Group, str]] = []
        self.unusable: Counter[str] = Counter()
        """The rollouts of the last three, by source."""

    def advance(self, tables: QueueTables, lane: Lane) -> bool:
        """Go on with the groups that have come since. Tell whether the step is full, or the next would not fit."""
        sources = [source for source in lane.counts if lane.count(source, "waiting").groups]
        self._check_sources(lane, sources)
        while self._room > 0:
            sources = [source for source in sources if self._ahead[source] or self._read_ahead(tables, lane, source)]
            source = self._next_source(sources)
            if source is None or source not in sources:
                return False
            ahead, is_alone = self._ahead[source], len(sources) == 1 and not self._shares
            self._place(tables, lane, ahead.popleft())
            while is_alone and ahead and self._room > 0:
                self._place(tables, lane, ahead.popleft())
        return True

    def _check_sources(self, lane: Lane, sources: list[str]) -> None:
        for source in sources:
            if self._request.mix and source not in self._request.mix:
                raise ConfigError(
                    f"{queue_name(lane.tenant)} has rollouts of the source {source}, but the mix has only "
                    f"{', '.join(self._request.mix)}. Give it a share. With --mix {source}=0 they go on waiting."
                )

    def _read_ahead(self, tables: QueueTables, lane: Lane, source: str) -> bool:
        size = len(self.chosen[-1].members) if self.chosen else 1
        limit = min(self._room // size + 1, _MOST_GROUPS_A_READ)
        groups = tables.waiting_groups(lane, source, self._last_read.get(source, -1), limit)
        if groups:
            self._last_read[source] = groups[-1].number
            self._ahead[source].extend(groups)
        return bool(groups)

    def _next_source(self, sources: list[str]) -> str | None:
        if self._shares:
            return max(self._shares, key=lambda source: self._lacking(source, self._request.batch_size))
        return min(sources, key=lambda source: self._ahead[source][0].number, default=None)

    def _lacking(self, source: str, size: int) -> float:
        """Return how many rollouts a source lacks of its share of a step of `size`."""
        return round(self._owed.get(source, 0) + self._shares[source] * size - self._taken[source], 9)

    def credit(self) -> MixCredit:
        size = self._taken.total()
        return MixCredit(self._shares, {source: self._lacking(source, size) for source in self._shares})

    def _place(self, tables: QueueTables, lane: Lane, group: Group) -> None:
        request, rollouts = self._request, len(group.members)
        fault = self._fault(lane, group)
        if self._max_staleness is not None and self._is_stale(group, self._max_staleness):
            self.stale.append(group)
        elif rollouts > request.batch_size and self.chosen and not request.skip_oversized:
            self._room = 0
            return
        elif fault is not None:
            problem, cure = fault
            problem = f"{problem}: {describe_group(group, tables.files_of([group]))}"
            if not request.skip_oversized:
                raise ConfigError(
                    f"{problem}. {cure}, or set such groups aside with --bad-rollouts skip or skip_oversized=True."
                )
            self.bad.append((group, f"{problem}. {cure}"))
        elif request.refill and not _has_signal(group, request.reward_key):
            self.passed_over.append(group)
        else:
            self._room -= rollouts
            if self._room >= 0:
                self.chosen.append(group)
                self._taken[group.source] += rollouts
            return
        self.unusable[group.source] += rollouts

    def _is_stale(self, group: Group, max_staleness: int) -> bool:
        version = group.oldest_version
        return version is not None and version < self._request.policy_version - max_staleness

    def _fault(self, lane: Lane, group: Group) -> tuple[str, str] | None:
        """Return why a group cannot be in any step like this one, and what would help."""
        request, members = self._request, group.members
        if len(members) > request.batch_size:
            return (
                f"batch_size is {request.batch_size}, but the next group has {len(members)} rollouts",
                "Raise batch_size",
            )
        if (request.advantages or request.refill) and _is_alone(group):
            return (
                "the next group has one rollout, which leaves nothing to compare its reward with",
                "Put whole groups, or single rollouts with group_size",
            )
        for member in members:
            if member.status == "pending":
                return "the next group has a pending rollout from before queues took scores", "Serve a new folder"
            if self._max_staleness is None or member.status in UNTRAINED_STATUSES:
                continue
            if member.versions is None:
                return "the next group has a rollout without weight_versions", "Serve it without --max-staleness"
            if member.versions[1] > request.policy_version and group.number >= lane.first_own_group:
                return (
                    f"the trainer is at weight version {request.policy_version}, but the next group has version "
                    f"{member.versions[1]}, so its staleness is unknown",
                    "Give rollouts the version that latest_weights returns",
                )
        return None

    def shortage(self, lane: Lane) -> str:
        """Say what the step is waiting for."""
        request = self._request
        text = f"step {request.step} needs {request.batch_size} rollouts, but "
        text += f"{queue_name(lane.tenant)} has {self._taken.total()}"
        if self._shares:
            text += f" that fit the mix, and needs more of the source {self._next_source([])}"
        if self.stale:
            text += f". {len(self.stale)} more groups are too stale"
        if self.passed_over:
            text += f". {len(self.passed_over)} more groups have only advantages of zero"
        if self.bad:
            text += f". {len(self.bad)} more groups cannot be trained. For the first, {self.bad[0][1]}"
        assembling = sum(lane.count(source, "assembling").groups for source in lane.counts)
        if assembling:
            text += f". {assembling} groups wait for rollouts or scores, which serve --group-timeout limits"
        return text


def _is_alone(group: Group) -> bool:
    """Tell whether a group is one scored rollout with no advantages, or with the zeros of comparing it with itself."""
    member = group.members[0]
    if len(group.members) > 1 or member.reward is None or member.status in UNTRAINED_STATUSES:
        return False
    return member.has_signal is None or (member.has_signal is False and group.name is not None)


def _has_signal(group: Group, reward_key: str | None) -> bool:
    """Tell whether a group may have an advantage other than zero."""
    trained = [member for member in group.members if member.status not in UNTRAINED_STATUSES]
    if any(member.has_signal for member in trained):
        return True
    if all(member.has_signal is False for member in trained):
        return False
    try:
        advantages = rollout_advantages(trained, False, reward_key)
    except SampleError:  # the trainer will say what it lacks
        return True
    return any(value for member, value in zip(trained, advantages, strict=True) if member.has_signal is None)
