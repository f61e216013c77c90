"""What a queue tells of itself: counters, rates, and how the rollouts of a step ended."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from datastream.rollout.groups import Outcomes
from datastream.wire.protocol import DEFAULT_SOURCE, StepReport
from datastream.wire.queue.reading import GroupRows, HeldStep
from datastream.wire.queue.records import Fate, FateCount, Group, Lane, Staleness
from datastream.wire.queue.state import QueueLimits, QueueState
from datastream.wire.queue.tables import QueueTables

_ROWS_OF_A_VERSION = 64
_FATES: dict[str, tuple[Fate, ...]] = {
    "assembling": ("assembling",),
    "waiting": ("waiting",),
    "served": ("held", "trained"),
    "stale": ("stale",),
    "set_aside": ("set_aside",),
    "passed_over": ("passed_over",),
    "timed_out": ("timed_out",),
    "evaluation": ("evaluation",),
}


def counters(lane: Lane) -> dict[str, int]:
    return {"puts": lane.puts, "steps": lane.steps, "held_steps": lane.held_steps} | _counts(lane, lane.counts)


def _counts(lane: Lane, sources: Iterable[str]) -> dict[str, int]:
    counts = {}
    for name, fates in _FATES.items():
        parts = [lane.count(source, fate) for source in sources for fate in fates]
        for unit in FateCount.__struct_fields__:
            counts[f"{name}_{unit}"] = sum(getattr(part, unit) for part in parts)
    return {"received_samples": sum(counts[f"{name}_samples"] for name in _FATES)} | counts


def status(state: QueueState, limits: QueueLimits, lane: Lane, staleness: Staleness | None) -> dict[str, Any]:
    def rates(sources: Iterable[str]) -> dict[str, float]:
        return {
            f"{flow}_per_second": round(sum(state.rates.per_second(lane.tenant, source, flow) for source in sources), 2)
            for flow in ("received", "served")
        }

    return {
        "adapter": lane.tenant,
        "run": lane.run,
        "ended": lane.ending > 0,
        **counters(lane),
        **rates(lane.counts),
        **(msgspec.structs.asdict(staleness) if staleness else dict.fromkeys(Staleness.__struct_fields__)),
        "max_staleness_allowed": limits.max_staleness,
        "last_set_aside": lane.last_set_aside,
        "sources": {source: _counts(lane, [source]) | rates([source]) for source in sorted(lane.counts)},
    }


def step_report(
    state: QueueState, limits: QueueLimits, tables: QueueTables, held: HeldStep, rows: GroupRows
) -> StepReport:
    """Return the rewards of a step from before any group was passed over, and those of the evaluations since."""
    step, lane = held.formed, tables.lane(held.formed.tenant)
    report = StepReport(step.id, status(state, limits, lane, step.staleness), {}, {}, _rows_by_version(rows, lane))
    passed_over = tables.logged_groups(step, "passed_over")
    left_out = {group.number for group in passed_over}
    for prefix, groups in _by_source("", [*held.groups, *passed_over]).items():
        report.outcomes[prefix] = _outcomes(groups)
        trained = [group for group in groups if group.number not in left_out]
        if prefix:
            report.numbers[f"{prefix}share"] = _rollouts(trained) / _rollouts(held.groups)
        if step.refill:
            report.numbers[f"{prefix}passed_over_fraction"] = 1 - len(trained) / len(groups)
    _add_evaluations(report, tables.logged_groups(step, "evaluation"))
    return report


def _rows_by_version(rows: GroupRows, lane: Lane) -> dict[int, list[int]]:
    """Return the first rows of each version. Those of an earlier run, or of several versions, are left out."""
    ranges = np.array([member.versions or (-1, -1) for member in rows.members], np.int64)[rows.member]
    is_own = np.array([group.number >= lane.first_own_group for group in rows.groups])[rows.group]
    places = np.flatnonzero(is_own & (ranges[:, 0] == ranges[:, 1]))
    versions = ranges[places, 0]
    return {
        version: places[versions == version][:_ROWS_OF_A_VERSION].tolist() for version in np.unique(versions).tolist()
    }


def _add_evaluations(report: StepReport, groups: list[Group]) -> None:
    """Those of the newest weights are `eval/`. Any others that came since the last step have their version's name."""
    by_version: defaultdict[int | None, list[Group]] = defaultdict(list)
    for group in groups:
        by_version[group.oldest_version].append(group)
    newest = max((version for version in by_version if version is not None), default=None)
    if newest is not None:
        report.numbers["eval/weight_version"] = newest
    for version, own in by_version.items():
        name = "unknown" if version is None else version
        for prefix, part in _by_source("eval/" if version == newest else f"eval/version/{name}/", own).items():
            report.outcomes[prefix] = _outcomes(part)
            report.numbers[f"{prefix}rollouts"] = _rollouts(part)


def _by_source(prefix: str, groups: list[Group]) -> dict[str, list[Group]]:
    """Return the groups under `prefix` and, if any source has a name, those of each source under their own."""
    parts = {prefix: groups}
    if any(group.source != DEFAULT_SOURCE for group in groups):
        for group in groups:
            parts.setdefault(f"{prefix}source/{group.source}/", []).append(group)
    return parts


def _outcomes(groups: Sequence[Group]) -> Outcomes:
    return Outcomes.of_rollouts([member for group in groups for member in group.members])


def _rollouts(groups: Sequence[Group]) -> int:
    return sum(len(group.members) for group in groups)
