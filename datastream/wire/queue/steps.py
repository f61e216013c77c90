"""The rules on the trainer's side: which run a queue serves, and forming, undoing and releasing its steps."""

import uuid
from collections.abc import Collection, Sequence

from datastream.errors import ConfigError, QueueError
from datastream.wire.protocol import ClaimRequest, ReleaseRequest, Request, RowsRequest, StepChangedError, StepRequest
from datastream.wire.queue import assembly
from datastream.wire.queue.choosing import StepChooser
from datastream.wire.queue.files import LOG, damaged
from datastream.wire.queue.reading import HeldStep
from datastream.wire.queue.records import UNNAMED_RUN, FormedStep, Group, Lane, MixCredit, Staleness
from datastream.wire.queue.state import NotYetError, Patience, QueueLimits, QueueState, queue_name
from datastream.wire.queue.tables import QueueTables

_NO_STEP = -1


class StepKeeper:
    def __init__(self, state: QueueState, limits: QueueLimits) -> None:
        self._state, self._limits = state, limits
        self._last_check: tuple[RowsRequest, int] | None = None

    def claim(self, request: ClaimRequest) -> None:
        if request.run is None:
            raise ConfigError("only a client with a run can claim a queue. Make it with Client(url, run=NAME).")
        with self._state.transaction() as tables:
            lane = tables.lane(request.tenant)
            if request.old_rollouts != "error" and lane.run not in (None, request.run):
                self._take_from_run(tables, lane, keeps_rollouts=request.old_rollouts == "train")
                lane.run = request.run
            _start_run(tables, request)

    def _take_from_run(self, tables: QueueTables, lane: Lane, *, keeps_rollouts: bool) -> None:
        for step in tables.held_steps(lane):
            tables.undo_step(lane, step)
        if not keeps_rollouts:
            for group in tables.open_groups_of(lane):
                assembly.close(tables, group, "waiting")
            groups = [group for source in lane.counts for group in tables.waiting_groups(lane, source)]
            if groups:
                tables.move(lane, groups, "waiting", "set_aside")
                lane.last_set_aside = "they were sampled for an earlier run"
        tables.log_groups(lane, _NO_STEP)  # their rewards are not the new run's
        lane.released, lane.last_step, lane.credit = -1, None, MixCredit()
        lane.first_own_group = tables.counts.groups
        lane.revision += 1
        self._state.unusable.pop(lane.tenant, None)
        self._state.free_files(tables)

    def finish(self, request: Request) -> None:
        with self._state.transaction() as tables:
            lane = _own_lane(tables, request)
            if not lane.ending:
                tables.counts.endings += 1
                lane.ending = tables.counts.endings

    def remove(self, request: Request) -> None:
        with self._state.transaction() as tables:
            lane = _own_lane(tables, request)
            self._take_from_run(tables, lane, keeps_rollouts=False)
            tables.remove_lane(lane)
            self._state.rates.forget(request.tenant)

    def step(self, request: StepRequest, patience: Patience) -> HeldStep:
        """Return a step. The first request to find enough rollouts for it decides which it has."""
        chooser: StepChooser | None = None

        def attempt(tables: QueueTables) -> HeldStep:
            nonlocal chooser
            lane = _own_lane(tables, request)
            formed = tables.held_step(lane, request.step)
            if formed is not None:
                return _asked_again(tables, formed, request)
            self._check_can_form(lane, request)
            if chooser is None or chooser.revision != lane.revision:
                chooser = StepChooser(request, lane, self._limits.max_staleness)
            if chooser.advance(tables, lane):
                return self._form(tables, lane, request, chooser)
            # Or a queue that is full of groups which the step will drop would never take another.
            if chooser.unusable != self._state.unusable.get(lane.tenant, {}):
                self._state.unusable[lane.tenant] = chooser.unusable.copy()
                self._state.wake()
            raise NotYetError(chooser.shortage(lane) + _rollouts_elsewhere(tables, lane) + ".")

        if request.run is not None:
            with self._state.transaction() as tables:
                lane = tables.lane(request.tenant)
                if lane.run is None or (lane.ending and tables.held_step(lane, request.step) is None):
                    _start_run(tables, request)
        return self._state.when_possible(attempt, patience)

    def _check_can_form(self, lane: Lane, request: StepRequest) -> None:
        if request.step <= lane.released:
            raise QueueError(
                f"step {request.step} is gone: {queue_name(lane.tenant)} was released up to step {lane.released}. "
                "Resume from a later checkpoint, or on a new folder."
            )
        if request.batch_size > self._limits.max_waiting:
            raise ConfigError(
                f"batch_size is {request.batch_size}, but the server lets only {self._limits.max_waiting} rollouts "
                "wait. Raise its --max-waiting."
            )

    def _form(self, tables: QueueTables, lane: Lane, request: StepRequest, chooser: StepChooser) -> HeldStep:
        tables.move(lane, chooser.stale, "waiting", "stale")
        if chooser.stale:
            LOG.warning(
                "%s dropped %d stale groups at weight version %d",
                queue_name(lane.tenant),
                len(chooser.stale),
                request.policy_version,
            )
        tables.move(lane, chooser.passed_over, "waiting", "passed_over")
        if chooser.bad:
            _set_aside(tables, lane, [group for group, _ in chooser.bad], chooser.bad[-1][1])
        groups = sorted(chooser.chosen, key=lambda group: group.number)
        step = FormedStep(
            serial=tables.counts.steps,
            id=uuid.uuid4().hex,
            tenant=lane.tenant,
            batch_size=request.batch_size,
            staleness=Staleness.of(request.step, request.policy_version, [group.oldest_version for group in groups]),
            groups=[group.number for group in groups],
            logged_groups=tables.log_groups(lane, tables.counts.steps),
            refill=request.refill,
            advantages=request.advantage_rule,
            shares_routing=request.share_routing,
            credit_before=lane.credit,
        )
        tables.counts.steps += 1
        tables.save_step(step)
        tables.move(lane, groups, "waiting", "held", step)
        lane.steps += 1
        lane.held_steps += 1
        lane.run, lane.ending = lane.run or UNNAMED_RUN, 0
        lane.last_step, lane.credit = step.staleness, chooser.credit()
        self._state.unusable.pop(lane.tenant, None)
        self._count_served(lane, groups, 1)
        return HeldStep(step, groups, tables.files_of(groups))

    def _count_served(self, lane: Lane, groups: Sequence[Group], sign: int) -> None:
        for source in {group.source for group in groups}:
            samples = sum([len(member.rows) for group in groups if group.source == source for member in group.members])
            self._state.rates.add(lane.tenant, source, "served", sign * samples)

    def check_is_held(self, request: RowsRequest) -> None:
        """Refuse a request unless the queue still has the very step that its client has opened."""
        check = request, self._state.changes
        if check != self._last_check:  # every rank asks the same
            with self._state.transaction() as tables:
                _check_is_held(tables, request)
            self._last_check = check

    def held(self, request: RowsRequest) -> HeldStep:
        with self._state.transaction() as tables:
            return _with_groups(tables, self._opened(tables, request))

    def _opened(self, tables: QueueTables, request: RowsRequest) -> FormedStep:
        step = tables.held_step(_check_is_held(tables, request), request.step)
        if step is None:
            raise damaged(self._state.path, "it has lost a step")
        return step

    def set_aside(self, request: RowsRequest, groups: Collection[int], reason: str) -> None:
        """Take some groups out of a step, which the next request forms again."""
        with self._state.transaction() as tables:
            held, lane = _with_groups(tables, self._opened(tables, request)), tables.lane(request.tenant)
            tables.undo_step(lane, held.formed)
            _set_aside(tables, lane, [group for group in held.groups if group.number in groups], reason)
            self._count_served(lane, held.groups, -1)

    def record_advantages(self, request: RowsRequest, content: memoryview) -> None:
        with self._state.transaction() as tables:
            step = self._opened(tables, request)
            if self._state.has_dataset:
                tables.save_advantages(step, content)

    def release(self, request: ReleaseRequest) -> None:
        with self._state.transaction() as tables:
            lane = _own_lane(tables, request)
            newest = tables.newest_held_step(lane)
            if newest is None:
                newest = lane.released
            # A run may have come here from another queue, and then it releases steps that this one never served.
            if request.run is None and request.step > newest >= 0:
                name = queue_name(request.tenant)
                raise QueueError(f"step {request.step} cannot be released, since {name} has not served it yet.")
            lane.released = max(lane.released, min(request.step, newest))
            for step in tables.held_steps(lane, up_to=lane.released):
                tables.release_step(lane, step)
            self._state.free_files(tables)


def _own_lane(tables: QueueTables, request: Request) -> Lane:
    """Return the request's queue, unless that serves another run. A request without a run is let through."""
    lane = tables.lane(request.tenant)
    if request.run is not None and lane.run not in (None, request.run):
        other = "an earlier run" if lane.run == UNNAMED_RUN else f"the run {lane.run}"
        raise QueueError(
            f"{queue_name(request.tenant)} serves {other}, and its rollouts were sampled for that one. Resume "
            "that run, or serve a new folder. Or take the queue over: --old-rollouts drop discards them, and "
            "--old-rollouts train uses them."
        )
    return lane


def _start_run(tables: QueueTables, request: Request) -> None:
    lane = _own_lane(tables, request)
    lane.run, lane.ending = request.run, 0


def _check_is_held(tables: QueueTables, request: RowsRequest) -> Lane:
    lane = _own_lane(tables, request)
    if not tables.holds(lane, request.step, request.step_id):
        raise StepChangedError(
            f"step {request.step} is no longer as it was when it was opened: it was released, a group of it "
            "was set aside, or the queue is a new one. Open it again."
        )
    return lane


def _asked_again(tables: QueueTables, step: FormedStep, request: StepRequest) -> HeldStep:
    version = step.staleness.policy_version
    # A run that has resumed has newer weights by now, and is known to be the same one by its name.
    is_alike = request.run is not None or version == request.policy_version
    if step.batch_size != request.batch_size or not is_alike:
        raise QueueError(
            f"step {request.step} was made with batch_size={step.batch_size} and policy_version={version}, but this "
            f"request has {request.batch_size} and {request.policy_version}. "
            "Every rank, and a resumed run, must ask with the same values. To change them, serve a new folder."
        )
    # A request can add to what is made of the samples. One that asks for nothing gets the step as it was trained.
    wanted = request.advantage_rule or step.advantages, request.share_routing or step.shares_routing
    if wanted != (step.advantages, step.shares_routing):
        (step.advantages, step.shares_routing), step.id = wanted, uuid.uuid4().hex
        tables.save_step(step)
    return _with_groups(tables, step)


def _with_groups(tables: QueueTables, step: FormedStep) -> HeldStep:
    groups = tables.groups(step.groups)
    return HeldStep(step, groups, tables.files_of(groups))


def _set_aside(tables: QueueTables, lane: Lane, groups: list[Group], reason: str) -> None:
    tables.move(lane, groups, "waiting", "set_aside")
    lane.last_set_aside = reason
    LOG.warning("%s set aside %d groups: %r", queue_name(lane.tenant), len(groups), reason)


def _rollouts_elsewhere(tables: QueueTables, lane: Lane) -> str:
    """A queue that has never had a put may be the wrong one."""
    if lane.puts:
        return ""
    for other in tables.stored_lanes():
        if any(other.count(source, "waiting").groups for source in other.counts):
            whose = "that name no adapter" if other.tenant is None else f"of adapter {other.tenant:.200}"
            return f". Rollouts {whose} are waiting in a queue of their own"
    return ""
