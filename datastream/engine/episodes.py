"""The life of episodes: opening them, ending them, and handing their samples on."""

import asyncio
import secrets
import time
import uuid
from collections import Counter
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from datastream import wire
from datastream.engine.calls import CallRecorder, OpenEpisode
from datastream.engine.destinations import Destination
from datastream.engine.engines import Engine, UnreachableEngineError
from datastream.engine.model_files import ModelFiles
from datastream.engine.protocol import Opening, Outcome, RequestError, Summary
from datastream.engine.state import Ending, RecorderState
from datastream.engine.sync import LOG, is_set_within
from datastream.errors import DatastreamError, EngineError, SampleError, StorageError
from datastream.sample.channel import SAMPLING_IDS
from datastream.sample.records import UNTRAINED_STATUSES, Status, checked_json
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples

_FAILED = Outcome(status="failed")


class Episodes:
    def __init__(
        self,
        state: RecorderState,
        calls: CallRecorder,
        destination: Destination,
        files: ModelFiles,
        teacher: Engine | None,
        limit: int,
    ) -> None:
        self._state, self._calls, self._destination = state, calls, destination
        self._files, self._teacher, self._limit = files, teacher, limit
        self._open: dict[str, OpenEpisode] = {}
        self._by_secret: dict[str, OpenEpisode] = {}
        self._ending: dict[str, asyncio.Task[Ending]] = {}
        self._counts = Counter(completed_episodes=0, failed_episodes=0, samples=0, trained_tokens=0)

    async def restore(self) -> None:
        """Go on with what an earlier recorder left in the state."""
        for saved in await self._state.saved_episodes():
            episode = OpenEpisode(saved.id, saved.secret, saved.opening, saved.engine, images=saved.images)
            for call in saved.calls:
                episode.transcript.restore(call)
                episode.last_before_restart = call
            self._add(episode)
        for ending in await self._state.undelivered():
            self._begin_ending(ending.id, self._deliver_again(ending))

    def _add(self, episode: OpenEpisode) -> None:
        self._open[episode.id] = self._by_secret[episode.secret] = episode
        self._calls.episodes_on[episode.engine] += 1

    async def open(self, opening: Opening) -> OpenEpisode:
        if opening.group_size is not None and opening.group_id is None:
            raise RequestError(400, "group_size needs a group_id.")
        checked_json("metadata", opening.metadata)
        self._destination.check(opening)
        if opening.id is not None and await self._state.ending(opening.id):
            raise RequestError(409, f"the episode {opening.id} has ended.")
        name = opening.id or uuid.uuid4().hex
        if name not in self._open:
            if len(self._open.keys() | self._ending.keys()) >= self._limit:
                raise RequestError(429, f"{self._limit:,} episodes are open, which is the limit. Raise --max-episodes.")
            self._add(OpenEpisode(name, secrets.token_urlsafe(24), opening))
        episode = self._open[name]
        if episode.opening != opening:
            raise RequestError(409, f"the episode {name} is open with other settings.")
        await self._state.open(name, episode.secret, opening)
        return episode

    def with_secret(self, secret: str) -> OpenEpisode:
        episode = self._by_secret.get(secret)
        if episode is None or episode.id in self._ending:
            raise RequestError(404, "no open episode has this base_url. It has ended, or was idle for too long.")
        return episode

    async def finish(self, name: str, outcome: Outcome) -> Summary:
        """Return once the destination has the episode. The same outcome may be sent again."""
        if name in self._open and name not in self._ending:
            self._check_outcome(self._open[name].opening, outcome)
            self._begin_ending(name, self._end(self._open[name], outcome, None))
        ending = await (asyncio.shield(self._ending[name]) if name in self._ending else self._state.ending(name))
        if ending is None:
            raise RequestError(404, f"there is no episode {name!r:.80}.")
        if ending.is_after_run:
            raise RequestError(410, "the run that the queue serves has ended.")
        if ending.summary.problem and outcome != _FAILED:
            raise RequestError(422, f"the episode {name} has ended as failed: {ending.summary.problem}")
        if ending.outcome != outcome:
            raise RequestError(409, f"the episode {name} has already ended, with another reward or status.")
        return ending.summary

    def _check_outcome(self, opening: Opening, outcome: Outcome) -> None:
        is_compared = self._destination.is_for_rl and self._teacher is None and (opening.group_size or 1) > 1
        if is_compared and outcome.reward is None and outcome.status in (None, "completed", "truncated"):
            raise RequestError(400, 'the episode has no reward. To score it later, give it the status "pending".')

    async def end_abandoned(self, timeout: float, stop: asyncio.Event) -> None:
        """End each episode as failed that is idle for `timeout` seconds, so that its group goes on."""
        problem = f"it made no call and was not finished for {timeout:g} seconds, which is --episode-timeout."
        while not await is_set_within(stop, min(timeout / 4, 5)):
            for episode in self._open.values():
                is_idle = not episode.attempts and time.monotonic() - episode.last_active > timeout
                if is_idle and episode.id not in self._ending:
                    self._begin_ending(episode.id, self._end(episode, _FAILED, problem))

    def _begin_ending(self, name: str, work: Coroutine[Any, Any, Ending]) -> None:
        def forget(task: asyncio.Task[Ending]) -> None:
            del self._ending[name]
            if not task.cancelled() and task.exception():
                LOG.warning("episode %s could not be ended: %s", name, task.exception())

        self._ending[name] = asyncio.create_task(work)
        self._ending[name].add_done_callback(forget)

    async def _end(self, episode: OpenEpisode, outcome: Outcome, problem: str | None) -> Ending:
        while episode.attempts:
            episode.attempts.pop().answer.cancel()
        transcript, opening = episode.transcript, episode.opening
        images = await self._state.images(episode.id) if episode.images else {}
        trains_forced = not self._destination.is_for_rl or opening.evaluation
        routing = await self._files.routing() if transcript.has_routing else None
        parts = list(transcript.samples(images, trains_forced, routing))
        used = {name for part in parts for name in part.channels}
        calls = transcript.received_calls
        forced = sum(call.is_forced for call in calls)
        status: Status = outcome.status or ("truncated" if calls and calls[-1].turns[0].is_cut else "completed")
        if not parts and status not in UNTRAINED_STATUSES:
            status, problem = "failed", _why_nothing_is_trained(forced)
        is_trained = status not in UNTRAINED_STATUSES
        if self._teacher is not None and is_trained and not opening.evaluation:
            parts = await _scored(self._teacher, parts)

        records = {"group_id": opening.group_id, "rollout_id": episode.id, "metadata": opening.metadata}
        # An episode without tokens still takes its place in its group.
        samples = Samples(
            (replace(part, reward=outcome.reward, status=status, **records) for part in parts or [Sample([0], 0)]),
            [channel for channel in (SAMPLING_IDS, routing) if channel and channel.name in used],
            image_processor=await self._files.image_settings() if images else None,
        )
        trained = sum(int(part.loss_mask.sum()) for part in parts if part.loss_mask is not None) if is_trained else 0
        summary = Summary(status, len(calls), forced, len(samples), trained, transcript.fork_counts(), problem)
        ending = Ending(episode.id, opening, outcome, summary)
        await self._state.end(ending, wire.encode(samples))
        del self._open[episode.id], self._by_secret[episode.secret]
        self._calls.episodes_on[episode.engine] -= 1
        return await self._deliver(ending, samples)

    async def _deliver_again(self, ending: Ending) -> Ending:
        return await self._deliver(ending, wire.decode(await self._state.samples(ending.id)))

    async def _deliver(self, ending: Ending, samples: Samples) -> Ending:
        summary = ending.summary
        try:
            await self._destination.deliver(ending, samples)
        except StorageError:
            raise
        except DatastreamError as error:
            ending.is_after_run = isinstance(error, wire.RunEndedError)
            is_last_try = ending.is_after_run or summary.status == "failed"
            summary.status, summary.trained_tokens = "failed", 0
            summary.problem = summary.problem or f"the queue refused it: {error}"
            # As a failed one it may be taken, which keeps its tokens and lets its group go on.
            failed = [replace(sample, status="failed") for sample in samples]
            samples = Samples(failed, samples.channels, image_processor=samples.image_processor)
            await self._state.end(ending, wire.encode(samples))
            if not is_last_try:
                return await self._deliver(ending, samples)
            await self._state.mark_delivered([ending.id])
        if summary.problem and not ending.is_after_run:
            LOG.warning("episode %s has ended as failed: %s", ending.id, summary.problem)
        self._counts.update(
            {f"{summary.status}_episodes": 1, "samples": summary.samples, "trained_tokens": summary.trained_tokens}
        )
        return ending

    def status(self) -> dict[str, Any]:
        """Return the counts since this process started."""
        return {"open_episodes": len(self._open), **self._counts, **self._calls.status()}

    async def close(self) -> None:
        """Whatever is cut short here is on disk, or was never answered."""
        attempts = [attempt.answer for episode in self._open.values() for attempt in episode.attempts]
        tasks = [*attempts, *self._ending.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _scored(teacher: Engine, samples: list[Sample]) -> list[Sample]:
    try:
        scored = await asyncio.gather(*map(teacher.scored, samples))
    except (EngineError, SampleError) as error:
        is_passing = isinstance(error, UnreachableEngineError)
        raise RequestError(503 if is_passing else 502, f"the teacher did not score the episode: {error}") from None
    return list(scored)


def _why_nothing_is_trained(forced_calls: int) -> str:
    if not forced_calls:
        return "it has no token to train, as the agent got no answer through the episode's base_url."
    return (
        f"it has no token to train, as a grammar forced each of its {forced_calls} calls, through tool_choice or "
        "response_format. RL cannot train tokens that the model did not choose freely."
    )
