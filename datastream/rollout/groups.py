"""Which samples form a rollout, and which rollouts a group."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Protocol

import msgspec
import numpy as np
import pyarrow as pa

from datastream.sample.ids import ID_COLUMNS, Grouping, Ids
from datastream.sample.records import UNTRAINED_STATUSES, AdapterRef
from datastream.sample.sample import Sample
from datastream.sample.samples import SampleSequence
from datastream.sample.schema import RECORD_FIELDS
from datastream.sample.scopes import all_scopes, own_chunks


class EndedRollout(Protocol):
    @property
    def reward(self) -> float | dict[str, float] | None: ...
    @property
    def status(self) -> str: ...


@dataclass
class Rollout:
    """The rows of one episode, with the status of the last, and the last reward that any of them has."""

    tenant: str | None
    group_id: str | None
    rows: list[int] = field(default_factory=list)
    reward: float | dict[str, float] | None = None
    status: str = "completed"


def grouping_of(samples: Iterable[Sample]) -> Grouping:
    """Return each sample's rollout and group. Code that groups rows compares these numbers, and never ids."""
    if isinstance(samples, SampleSequence):
        return Ids(chunk.batch for chunk in own_chunks(samples)).grouping(all_scopes(samples))
    rows, scopes, numbers = [], [], dict[str | None, int]()
    for sample in samples:
        rows.append(vars(sample) | {"adapter": sample.adapter and vars(sample.adapter)})
        scopes.append(numbers.setdefault(sample.scope, len(numbers)))
    schema = pa.schema(field for field in RECORD_FIELDS if field.name in (*ID_COLUMNS, "adapter"))
    return Ids([pa.RecordBatch.from_pylist(rows, schema)]).grouping(np.array(scopes, np.int64))


def find_groups(samples: SampleSequence) -> list[list[Rollout]]:
    """Return the groups in the order of their first samples."""
    names = ["group_id", "adapter", "reward", "reward_parts", "status"]
    records = [record for chunk in own_chunks(samples) for record in chunk.batch.select(names).to_pylist()]
    rollout_of, group_of = (numbers.tolist() for numbers in grouping_of(samples))
    rollouts: dict[int, Rollout] = {}
    groups: dict[int, list[Rollout]] = {}
    for row, record in enumerate(records):
        if rollout_of[row] == row:
            rollouts[row] = Rollout(record["adapter"] and AdapterRef(**record["adapter"]).tenant, record["group_id"])
            groups.setdefault(group_of[row], []).append(rollouts[row])
        rollout = rollouts[rollout_of[row]]
        rollout.rows.append(row)
        rollout.status = record["status"]
        if record["reward_parts"] is not None:
            rollout.reward = {part["name"]: part["value"] for part in record["reward_parts"]}
        elif record["reward"] is not None:
            rollout.reward = record["reward"]
    return list(groups.values())


class Outcomes(msgspec.Struct):
    """How some rollouts ended. Each counts once, and one that has not finished well has no part in the rewards."""

    truncated_fraction: float
    failed_fraction: float
    """The share that was aborted, has failed or is pending."""
    rewards: list[tuple[str | None, float, Annotated[int, msgspec.Meta(ge=1)]]]
    """The name, the mean and the count of each part of the rewards. Rewards that are one number have no name."""

    @classmethod
    def of(cls, samples: SampleSequence) -> "Outcomes":
        return cls.of_rollouts([rollout for group in find_groups(samples) for rollout in group])

    @classmethod
    def of_rollouts(cls, rollouts: Sequence[EndedRollout]) -> "Outcomes":
        by_name: defaultdict[str | None, list[float]] = defaultdict(list)
        finished = [rollout for rollout in rollouts if rollout.status not in UNTRAINED_STATUSES]
        for rollout in finished:
            if isinstance(rollout.reward, dict):
                for name, value in rollout.reward.items():
                    by_name[name].append(value)
            elif rollout.reward is not None:
                by_name[None].append(rollout.reward)
        count = max(len(rollouts), 1)
        return cls(
            sum(rollout.status == "truncated" for rollout in finished) / count,
            (len(rollouts) - len(finished)) / count,
            # Each is divided first, so that no sum overflows.
            [(name, math.fsum(value / len(own) for value in own), len(own)) for name, own in by_name.items()],
        )

    def measures(self, reward_key: str | None = None) -> dict[str, float]:
        """Return the mean `reward`, `reward/NAME` for each part, `truncated_fraction` and `failed_fraction`."""
        measures = {f"reward/{name}": mean for name, mean, _ in self.rewards if name is not None}
        chosen = [(mean, count) for name, mean, count in self.rewards if name in (None, reward_key)]
        if chosen:
            total = sum(count for _, count in chosen)
            measures["reward"] = sum(mean * (count / total) for mean, count in chosen)
        return measures | {"truncated_fraction": self.truncated_fraction, "failed_fraction": self.failed_fraction}
