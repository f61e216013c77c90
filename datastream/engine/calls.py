"""Answering an agent's call: choosing the engine, recognising a retry, and recording what was sampled."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from datastream.engine.engines import LONGEST_CALL, Engine, EngineRefusalError, UnreachableEngineError
from datastream.engine.forks import CAUSES, Reply, RequestHashes, digest
from datastream.engine.model_files import ModelFiles
from datastream.engine.openai_api import ChatCall, Json, image_bytes
from datastream.engine.protocol import Opening, RequestError
from datastream.engine.responses import Sampled, read_completion
from datastream.engine.state import RecorderState
from datastream.engine.sync import LOG, EngineWatcher
from datastream.engine.transcript import Fork, RecordedCall, Transcript
from datastream.errors import EngineError, SampleError
from datastream.interop.routing import read_routing
from datastream.sample.images.encoded import read_header
from datastream.sample.images.spans import find_spans

MAX_CALLS = 10_000
_MOST_IGNORED_SETTINGS = 100
_RETRY_AFTER = 0.25  # seconds


@dataclass
class Sender:
    """An HTTP request that waits for an answer."""

    retries: int | None
    """How often its client has sent it before. OpenAI's and Anthropic's clients tell."""
    is_connected: Callable[[], bool]


@dataclass(eq=False)
class _Attempt:
    """A request that the engine is working on."""

    request: int
    senders: list[Sender]
    answer: asyncio.Task[Json] = field(init=False)

    @property
    def is_awaited(self) -> bool:
        return any(sender.is_connected() for sender in self.senders)


@dataclass(eq=False)
class OpenEpisode:
    id: str
    secret: str
    opening: Opening
    engine: str | None = None
    transcript: Transcript = field(default_factory=Transcript)
    images: set[int] = field(default_factory=set)
    attempts: list[_Attempt] = field(default_factory=list)
    failed_requests: set[int] = field(default_factory=set)
    last_before_restart: RecordedCall | None = None
    """The recorder may have been killed before it sent this call's answer."""
    last_active: float = field(default_factory=time.monotonic)


class CallRecorder:
    def __init__(
        self, watchers: list[EngineWatcher], state: RecorderState, files: ModelFiles, has_teacher: bool
    ) -> None:
        self._watchers = {watcher.engine.url: watcher for watcher in watchers}
        self._state, self._files, self._has_teacher = state, files, has_teacher
        self.episodes_on: Counter[str | None] = Counter()
        self._counts = Counter(calls=0, forced_calls=0, retried_calls=0)
        self._ignored: Counter[str] = Counter()
        self._forks: dict[str, Json] = {}

    async def answer(self, episode: OpenEpisode, chat: ChatCall, sender: Sender) -> Json:
        """Return a chat completion, once its tokens are on disk."""
        request, calls = digest(chat.request), episode.transcript.calls
        # The retry of a request that failed needs an answer of its own, though an equal one may have got one.
        is_retry = bool(sender.retries) and request not in episode.failed_requests
        episode.failed_requests.discard(request)
        episode.last_active = time.monotonic()

        running = [attempt for attempt in episode.attempts if attempt.request == request]
        joined = next((attempt for attempt in running if not attempt.is_awaited), None)
        answered = [number for number, call in enumerate(calls) if call.request == request]
        lost = [n for n in answered if not calls[n].is_received or calls[n] is episode.last_before_restart]
        if joined is None and running and is_retry and not lost:
            joined = running[-1]
        if joined is not None:
            self._counts["retried_calls"] += 1
            joined.senders.append(sender)
            return await _answer_of(joined)
        if lost or (answered and is_retry):
            return await self._answer_again(episode, (lost or answered)[-1])

        if len(calls) >= MAX_CALLS:
            raise RequestError(400, f"the episode has {MAX_CALLS:,} calls, which is the limit.")
        # Another client may be retrying, or asking again. It gets a new answer, and only that one is trained.
        replaced = len(calls) - 1 if sender.retries is None and answered[-1:] == [len(calls) - 1] else None
        attempt = _Attempt(request, [sender])
        attempt.answer = asyncio.create_task(self._sample_and_record(episode, chat, attempt, replaced))
        episode.attempts.append(attempt)
        return await _answer_of(attempt)

    async def _answer_again(self, episode: OpenEpisode, number: int) -> Json:
        call = episode.transcript.calls[number]
        call.is_received, episode.last_before_restart = True, None
        self._counts["retried_calls"] += 1
        return msgspec.json.decode(await self._state.answer_again(episode.id, number, call), type=Json)

    async def _sample_and_record(
        self, episode: OpenEpisode, chat: ChatCall, attempt: _Attempt, replaced: int | None
    ) -> Json:
        try:
            image_keys = list(map(digest, chat.image_urls))
            new_images = await self._new_images(episode, dict(zip(image_keys, chat.image_urls, strict=True)))
            engine, answer, choices = await self._sample(episode, chat)
            if image_keys:
                await self._check_image_tokens(choices[0], len(image_keys))
        except Exception:
            episode.failed_requests.add(attempt.request)
            raise
        finally:
            episode.attempts = [other for other in episode.attempts if other is not attempt]
            episode.last_active = time.monotonic()

        transcript, stored = episode.transcript, {}
        if replaced is not None:
            stored[replaced] = transcript.calls[replaced]
            stored[replaced].is_received, stored[replaced].request = False, 0
            self._counts["retried_calls"] += 1
        call = RecordedCall(
            attempt.request, RequestHashes.of(chat.request), image_keys, chat.is_forced, attempt.is_awaited
        )
        stored[len(transcript.calls)] = call
        forks = transcript.add(call, chat.request, list(zip(choices, map(Reply.of, answer["choices"]), strict=True)))
        episode.images.update(new_images)
        episode.last_before_restart = None
        await self._state.add_call(episode.id, engine.url, stored, msgspec.json.encode(answer), new_images)
        self._counts.update(calls=1, forced_calls=int(chat.is_forced))
        for fork in forks:
            await self._count_fork(fork, episode, engine)
        return answer

    async def _new_images(self, episode: OpenEpisode, urls: dict[int, str]) -> dict[int, bytes]:
        if urls and self._has_teacher:
            raise RequestError(400, "the teacher is sent token ids, so it cannot score a call that has images.")
        images = {key: image_bytes(url) for key, url in urls.items() if key not in episode.images}
        for content in images.values():
            read_header("an image", content)
        if images:
            await self._files.image_settings()  # fails before the engine is asked
        return images

    async def _check_image_tokens(self, choice: Sampled, count: int) -> None:
        try:
            find_spans(choice.prompt, count, await self._files.image_settings())
        except SampleError as error:
            raise EngineError(f"the engine's prompt does not fit the model's image processor: {error}") from None

    def status(self) -> Json:
        versions = {url: watcher.weights.version for url, watcher in self._watchers.items()}
        return {**self._counts, "engines": versions, "forks": self._forks, "ignored_settings": self._ignored}

    def watcher_of(self, episode: OpenEpisode) -> EngineWatcher:
        """An episode stays on its engine, which has its prefix cached, unless that is down and another is up."""
        own = self._watchers.get(episode.engine or "")
        working = [watcher for watcher in self._watchers.values() if watcher.outage is None]
        if own is None or (working and own not in working):
            own = min(working or self._watchers.values(), key=lambda watcher: self.episodes_on[watcher.engine.url])
            self.episodes_on[episode.engine] -= 1
            self.episodes_on[own.engine.url] += 1
            episode.engine = own.engine.url
        return own

    async def _sample(self, episode: OpenEpisode, chat: ChatCall) -> tuple[Engine, Json, list[Sampled]]:
        watcher = self.watcher_of(episode)
        engine, deadline = watcher.engine, time.monotonic() + LONGEST_CALL
        while True:
            await watcher.ready()
            weights = watcher.weights
            # An agent may ask for a model of any name. It gets the one in training, if there is one.
            asked = chat.model if weights.version is None and chat.model in engine.names else None
            try:
                filters = chat.filters if chat.filters and await engine.returns_masks(chat.filters) else {}
                response = await engine.chat(chat.request, weights.adapter or asked, watcher.temperature, **filters)
                break
            except UnreachableEngineError as error:
                watcher.note_outage(error)
                raise
            except EngineRefusalError as refusal:
                if refusal.is_for_pause and time.monotonic() < deadline:
                    await asyncio.sleep(_RETRY_AFTER)
                    continue
                if refusal.status not in (400, 404) or weights.adapter is None:
                    raise
                await watcher.look_again()
                if weights.adapter in engine.names:  # or else it was unloaded while the call was on its way
                    raise
                await watcher.ready()
                if watcher.weights == weights:
                    raise
        answer, choices = read_completion(response, chat, engine.url)
        if filters and any(choice.masks is None for choice in choices):
            raise EngineError(f"the engine {engine.url} applied top-p or top-k, but returned no sampling masks.")
        self._count_ignored([*chat.ignored, *(chat.filters.keys() - filters.keys())])
        choices = [await self._with_routing(choice) for choice in choices]
        if weights.adapter is not None:
            return engine, answer, [choice._replace(weight_versions=[weights.version or 0]) for choice in choices]
        # Whole weights may have been replaced meanwhile, and not every engine says which ones it used.
        known = sorted({version for version in (weights.version, watcher.weights.version) if version is not None})
        return engine, answer, [choice._replace(weight_versions=choice.weight_versions or known) for choice in choices]

    async def _with_routing(self, choice: Sampled) -> Sampled:
        if choice.routes is None:
            return choice
        length = len(choice.prompt) + len(choice.tokens)
        try:
            return choice._replace(routes=read_routing(choice.routes, length, await self._files.routing()))
        except SampleError as error:
            raise EngineError(f"the engine's routing does not fit the model: {error}") from None

    def _count_ignored(self, names: list[str]) -> None:
        for name in names:
            if name in self._ignored:
                self._ignored[name] += 1
            elif len(self._ignored) < _MOST_IGNORED_SETTINGS and len(name) <= 80:
                self._ignored[name] = 1
                LOG.info("an agent's setting %r is not passed on, so that the trainer can repeat the sampling", name)

    async def _count_fork(self, fork: Fork, episode: OpenEpisode, engine: Engine) -> None:
        if fork.cause in self._forks:
            self._forks[fork.cause]["count"] += 1
            return
        first: Json = {"count": 1, "episode": episode.id, "position": fork.position}
        self._forks[fork.cause] = first
        for side, tokens in (("before", fork.before), ("after", fork.after)):
            try:
                first[side] = await engine.text_of(tokens) or str(tokens)
            except EngineError:
                first[side] = str(tokens)
        LOG.info(
            "episode %s forked at token %d, as %s. Later ones of this kind are counted.\n  before: %r\n  after:  %r",
            *(episode.id, fork.position, CAUSES[fork.cause], first["before"], first["after"]),
        )


async def _answer_of(attempt: _Attempt) -> Json:
    await asyncio.wait([attempt.answer])
    if attempt.answer.cancelled():
        raise RequestError(409, "the episode ended while the engine was answering.")
    return attempt.answer.result()
