"""What a server can be asked, and its answer to each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeAlias

import msgspec
import numpy as np
import pyarrow as pa

from datastream.errors import FormatError, QueueError, WireError
from datastream.sample.ids import Numbers
from datastream.wire import protocol
from datastream.wire.protocol import PutsRequest, Request, RowsRequest, StepRequest, parse
from datastream.wire.queue import reports
from datastream.wire.queue.archive import Archive
from datastream.wire.queue.intake import Intake
from datastream.wire.queue.reading import GroupRows, describe_group
from datastream.wire.queue.replies import JoinedStep, Replies
from datastream.wire.queue.state import QueueLimits, QueueState
from datastream.wire.queue.steps import StepKeeper
from datastream.wire.recorded_advantages import check_advantages

ReplyPart: TypeAlias = bytes | memoryview | pa.Buffer

ACTIONS = {
    "put": "Store whole groups or single rollouts, once for each key.",
    "put_many": "Store several puts at once.",
    "score": "Give pending rollouts their rewards.",
    "step": "Return the samples of a step, as wire bytes.",
    "index": "Return the index of a step.",
    "rows": "Return some samples of a step.",
    "describe": "Name the put and the group of some samples of a step.",
    "set_aside": "Take the groups of some samples out of a step.",
    "advantages": "Record the advantages with which a step was trained.",
    "release": "Forget a step and the earlier ones.",
    "claim": "Make a queue serve a run.",
    "finish": "Tell a queue's workers that its run has ended.",
    "remove": "Forget a queue.",
    "counters": "Return the counts of one queue.",
    "status": "Return the counts, rates and staleness of every queue.",
    "flush": "Bring the dataset up to date.",
}

_json = msgspec.json.encode


class Actions:
    def __init__(self, state: QueueState, limits: QueueLimits) -> None:
        self._state, self._limits = state, limits
        self._steps, self._replies = StepKeeper(state, limits), Replies(state.files)
        self.intake, self.archive = Intake(state, limits), Archive(state)

    def answer(self, action: str, line: bytes, content: memoryview, waited: Callable[[], float]) -> Iterator[ReplyPart]:
        """Yield the parts of the reply. `waited` gives the request's age in seconds, or raises if it is called off."""
        state, steps = self._state, self._steps
        match action:
            case "put":
                put = parse(line, protocol.PutRequest)
                options = protocol.PutOptions(put.key, None, put.group_size, put.source, put.evaluation)
                self.intake.put(PutsRequest(puts=[options]), content, lambda: put.wait - waited())
                yield _json(True)
            case "put_many":
                puts = parse(line, PutsRequest)
                yield _json(self.intake.put(puts, content, lambda: puts.wait - waited()))
            case "score":
                yield _json(self.intake.score(parse(line, protocol.ScoresRequest)))
            case "step" | "index":
                yield from self._step(action, parse(line, StepRequest), waited)
            case "rows":
                yield from self._rows(parse(line, RowsRequest), content)
            case "describe":
                yield _json(self._describe(parse(line, RowsRequest), content))
            case "set_aside":
                with suppress(protocol.StepChangedError):  # the request is a repeat, or another rank was first
                    self._set_aside(parse(line, protocol.SetAsideRequest), content)
            case "advantages":
                self._record_advantages(parse(line, RowsRequest), content)
            case "release":
                steps.release(parse(line, protocol.ReleaseRequest))
            case "claim":
                steps.claim(parse(line, protocol.ClaimRequest))
            case "finish":
                steps.finish(parse(line, Request))
            case "remove":
                steps.remove(parse(line, Request))
            case "counters":
                with state.transaction() as tables:
                    counters = reports.counters(tables.lane(parse(line, Request).tenant))
                yield _json(counters)
            case "status":
                parse(line, Request)
                with state.transaction() as tables:
                    queues = [
                        reports.status(state, self._limits, lane, lane.last_step) for lane in tables.stored_lanes()
                    ]
                yield _json(queues)
            case "flush":
                parse(line, Request)
                self.intake.time_out_groups()
                self.archive.flush()
            case _:
                raise QueueError(f"there is no action {action!r:.80}. This server has {', '.join(ACTIONS)}.")

    def _step(self, action: str, request: StepRequest, waited: Callable[[], float]) -> Iterator[ReplyPart]:
        held = self._steps.step(request, lambda: request.wait - waited())
        with self._reading(RowsRequest(tenant=request.tenant, step=request.step, step_id=held.formed.id)):
            if action == "step":
                yield from self._replies.whole(held)
            else:
                joined = self._replies.joined(held)
                with self._state.transaction() as tables:
                    report = reports.step_report(self._state, self._limits, tables, held, joined.rows)
                yield _json(report) + b"\n"
                yield joined.index()

    def _rows(self, request: RowsRequest, content: memoryview) -> Iterator[ReplyPart]:
        step = self._opened(request)
        return step.parts(_rows_in(content, step.size))

    def _record_advantages(self, request: RowsRequest, content: memoryview) -> None:
        check_advantages(content, self._opened(request).response_lengths(), self._limits.max_put_bytes)
        self._steps.record_advantages(request, content)

    def _opened(self, request: RowsRequest) -> JoinedStep:
        self._steps.check_is_held(request)
        step = self._replies.cached(request.step_id)
        if step is None:
            with self._reading(request):
                step = self._replies.joined(self._steps.held(request))
        return step

    @contextmanager
    def _reading(self, step: RowsRequest) -> Iterator[None]:
        try:
            yield
        except FormatError:
            self._steps.check_is_held(step)  # says so if the files are gone because the step was released meanwhile
            raise

    def _describe(self, request: RowsRequest, content: memoryview) -> list[str]:
        held = self._steps.held(request)
        rows = GroupRows(held.groups)
        places = _rows_in(content, len(rows)).tolist()
        return [describe_group(held.groups[rows.group[place]], held.files, rows.member_at(place)) for place in places]

    def _set_aside(self, request: protocol.SetAsideRequest, content: memoryview) -> None:
        held = self._steps.held(request)
        rows = GroupRows(held.groups)
        groups = {held.groups[place].number for place in rows.group[_rows_in(content, len(rows))].tolist()}
        if groups:
            self._steps.set_aside(request, groups, request.reason)


def _rows_in(content: memoryview, size: int) -> Numbers:
    if len(content) % 4 == 0 and len(content) <= 4 * size:
        rows = np.frombuffer(content, "<i4").astype(np.int64)
        if ((rows >= 0) & (rows < size)).all():
            return rows
    raise WireError(f"the rows must be up to {size} numbers of type int32, each from 0 to {size - 1}.")
