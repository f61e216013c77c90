"""Groups that wait for more rollouts or for scores, and what becomes of them."""

import time

from datastream.errors import ConfigError, FormatError
from datastream.wire.protocol import PutOptions, Score
from datastream.wire.queue.arrivals import ArrivedGroup, hashed
from datastream.wire.queue.records import NAME_LENGTH, Fate, Group, LateScore, Member, OpenGroup
from datastream.wire.queue.state import queue_name
from datastream.wire.queue.tables import QueueTables


def add_rollouts(tables: QueueTables, arrived: ArrivedGroup, options: PutOptions) -> list[OpenGroup]:
    """Add each rollout to the open group of its id, or to a new one, and return those groups."""
    address, size = arrived.address, options.group_size or len(arrived.members)
    group = None if address is None else tables.open_group_at(address)
    if group is not None and group.size != size:
        raise ConfigError(
            f"group_size is {size}, but the group {arrived.group_id!r:.80} was started with {group.size}. "
            "All rollouts of a group must give the same."
        )
    groups = [] if group is None else [group]
    for member, rollout_id in zip(arrived.members, arrived.rollout_ids, strict=True):
        if not groups or len(groups[-1].members) == size:
            groups.append(_new_group(tables, arrived, options, size, address))
        _join(tables, groups[-1], member, rollout_id)
    for group in groups:
        if len(group.members) == size:
            group.address = None  # the next rollout with its id starts a new group
        tables.save_open_group(group)
    return groups


def _new_group(
    tables: QueueTables, arrived: ArrivedGroup, options: PutOptions, size: int, address: str | None
) -> OpenGroup:
    number, name = tables.counts.open_groups, arrived.group_id and arrived.group_id[:NAME_LENGTH]
    tables.counts.open_groups += 1
    tables.lane(arrived.tenant).add(options.source, "assembling", 1, 0, 0)
    return OpenGroup(number, arrived.tenant, options.source, options.evaluation, name, size, time.time(), address)


def _join(tables: QueueTables, group: OpenGroup, member: Member, rollout_id: str | None) -> None:
    rollout = None if rollout_id is None else hashed(group.tenant, rollout_id)
    if rollout is not None and rollout in group.rollout_ids:
        raise ConfigError(
            f"the group {group.name!r} already has the rollout_id {rollout_id!r:.80}. Put all samples of a rollout "
            "together, and give each rollout its own id."
        )
    if member.status == "pending":
        if rollout is None:
            raise ConfigError("a rollout with the status pending needs a rollout_id, by which its score finds it.")
        if member.has_signal is not None:
            raise ConfigError(
                f"the rollout {rollout_id!r:.80} is pending but has advantages, which its score could not change. "
                "Leave them out, and they are computed from the scores."
            )
        if tables.score_of(rollout) is not None:
            raise ConfigError(
                f"{queue_name(group.tenant)} has already had a pending rollout with the id {rollout_id!r:.80}, whose "
                "score could reach this one. Use a new id, such as uuid.uuid4().hex."
            )
        tables.save_score(rollout, LateScore(group.number))
    group.members.append(member)
    group.rollout_ids.append(rollout)
    tables.lane(group.tenant).add(group.source, "assembling", 0, 1, len(member.rows))


def close_if_complete(tables: QueueTables, group: OpenGroup) -> None:
    if len(group.members) == group.size and all(member.status != "pending" for member in group.members):
        close(tables, group, "evaluation" if group.is_evaluation else "waiting")


def close(tables: QueueTables, group: OpenGroup, fate: Fate) -> None:
    tables.remove_open_group(group)
    _add_group(tables, group, group.members, fate)


def _add_group(tables: QueueTables, group: OpenGroup, members: list[Member], fate: Fate) -> None:
    closed = Group(0, group.source, members, group.name, was_assembled=True)
    tables.add_groups(tables.lane(group.tenant), [closed], fate)


def add_score(tables: QueueTables, score: Score) -> bool:
    """Give a pending rollout its reward, and tell whether its group was still waiting for it."""
    rollout = hashed(score.tenant, score.rollout_id)
    known = tables.score_of(rollout)
    if known is None:
        raise ConfigError(
            f"{queue_name(score.tenant)} has had no pending rollout with the id {score.rollout_id!r:.80}. Put it with "
            'the status "pending" first, and score it with the same adapter.'
        )
    if known.status != "pending":
        if (known.status, known.reward) != (score.status, score.reward):
            raise ConfigError(
                f"the rollout {score.rollout_id!r:.80} already has the reward {known.reward!r:.200} and the status "
                f"{known.status}. A rollout is scored once."
            )
        return known.was_in_time
    group = tables.open_group(known.open_group)
    if group is not None and rollout not in group.rollout_ids:
        raise FormatError("the queue's database is damaged: a pending rollout is not in its group.")
    tables.save_score(rollout, LateScore(known.open_group, score.status, score.reward, group is not None))
    if group is None:
        return False
    member = group.members[group.rollout_ids.index(rollout)]
    member.status, member.reward, member.is_scored_late = score.status, score.reward, True
    tables.save_open_group(group)
    close_if_complete(tables, group)
    return True


def time_out(tables: QueueTables, group: OpenGroup) -> None:
    """Let a group go on with its finished rollouts, if they are enough to compare, and drop the others."""
    finished = [member for member in group.members if member.status != "pending"]
    pending = [member for member in group.members if member.status == "pending"]
    if len(finished) < (1 if group.is_evaluation else 2):
        close(tables, group, "timed_out")
        return
    tables.remove_open_group(group)
    _add_group(tables, group, finished, "evaluation" if group.is_evaluation else "waiting")
    if pending:
        _add_group(tables, group, pending, "timed_out")
        tables.lane(group.tenant).add(group.source, "timed_out", -1, 0, 0)  # rollouts were dropped, but no group
