"""Talking to a queue's server from asyncio. Puts and scores that wait together are sent together."""

import asyncio
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NamedTuple, Self, TypeVar, Unpack

from datastream.errors import QueueError, QueueTimeoutError
from datastream.sample.records import AdapterRef
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples
from datastream.wire.calls import PutCall, put_call, score_call, unanswered
from datastream.wire.client import Client, StepOptions
from datastream.wire.codec import Compression, check_compression
from datastream.wire.connection import TIME_TO_ANSWER, checked_seconds
from datastream.wire.protocol import MAX_CALLS_A_REQUEST, FinalStatus, OldRollouts, Score
from datastream.wire.queue_step import QueueStep

_Call = TypeVar("_Call")
_Answer = TypeVar("_Answer")

_REQUESTS_AT_ONCE = 2  # so that one is made ready while the server stores the other
_TOKENS_A_REQUEST = 1 << 21
_THREADS = 32
# Seconds.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_LONGEST_WAIT_IN_A_THREAD = 1.0


class AsyncClient:
    """`Client` for asyncio: the same arguments and the same calls, as coroutines. Use it within one event loop.

    Samples are encoded and sent by threads, so no call holds up the loop. An opened step fetches without asyncio.
    """

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        tls_root: str | os.PathLike[str] | None = None,
        reconnect: float = 60,
        run: str | None = None,
    ) -> None:
        self._client = Client(url, token, tls_root=tls_root, reconnect=reconnect, run=run)
        self._threads = ThreadPoolExecutor(_THREADS, "datastream-queue")
        self._puts: dict[Compression | None, _Batcher[PutCall, str | None]] = {}
        self._scores: _Batcher[Score, bool] = _Batcher(self._client.worker.score, self._threads)
        self._is_closed = False

    async def put(
        self,
        samples: Iterable[Sample],
        *,
        group_size: int | None = None,
        source: str | None = None,
        evaluation: bool = False,
        key: str | None = None,
        compression: Compression | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `Client.put`.

        A put that is cancelled may or may not be stored. Its `CancelledError` has the attribute `key`, and to put the
        samples again under that key stores them once.
        """
        call = put_call(samples, key, group_size, source, evaluation)
        check_compression(compression)
        seconds = math.inf if timeout is None else checked_seconds("timeout", timeout)
        try:
            await self._put(call, compression, seconds)
        except (QueueError, asyncio.CancelledError) as error:
            vars(error)["key"] = call.options.key
            raise

    async def _put(self, call: PutCall, compression: Compression | None, seconds: float) -> None:
        if compression not in self._puts:
            self._puts[compression] = _Batcher(partial(self._send_puts, compression), self._threads)
        deadline, pause, tokens = time.monotonic() + seconds, _FIRST_PAUSE, _count_tokens(call.samples)
        while True:
            self._check_is_open()
            answer = self._puts[compression].add(call, tokens)
            try:
                async with asyncio.timeout(
                    None if math.isinf(seconds) else deadline - time.monotonic() + TIME_TO_ANSWER
                ):
                    no_room = await answer
            except TimeoutError:
                raise QueueTimeoutError(unanswered(call.options.key)) from None
            if no_room is None:
                return
            left = deadline - time.monotonic()
            if left <= 0:
                raise QueueTimeoutError(no_room)
            # The server does not hold this put, or the others of its request would wait with it.
            await asyncio.sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _send_puts(self, compression: Compression | None, puts: Sequence[PutCall]) -> list[str | None]:
        no_room = self._client.worker.put(puts, compression, None, waits_for_room=False)
        return [no_room.get(place) for place in range(len(puts))]

    async def score(
        self,
        rollout_id: str,
        reward: float | Mapping[str, float] | None,
        *,
        status: FinalStatus = "completed",
        adapter: AdapterRef | None = None,
    ) -> bool:
        """As `Client.score`."""
        self._check_is_open()
        return await self._scores.add(score_call(rollout_id, reward, status, adapter), 0)

    async def step(self, i: int, *, timeout: float | None = None, **options: Unpack[StepOptions]) -> Samples:
        """As `Client.step`."""
        return await self._waiting(partial(self._client.step, i, **options), timeout)

    async def open_step(self, i: int, *, timeout: float | None = None, **options: Unpack[StepOptions]) -> QueueStep:
        """As `Client.open_step`."""
        return await self._waiting(partial(self._client.open_step, i, **options), timeout)

    async def _waiting(self, ask: Callable[..., _Answer], timeout: float | None) -> _Answer:
        """A thread cannot be cancelled, so it waits only briefly each time."""
        deadline = time.monotonic() + (math.inf if timeout is None else checked_seconds("timeout", timeout))
        while deadline - time.monotonic() > _LONGEST_WAIT_IN_A_THREAD:
            with suppress(QueueTimeoutError):
                return await self._in_thread(ask, timeout=_LONGEST_WAIT_IN_A_THREAD)
            if timeout is None:
                await self.counters()  # gives up on a server that stays out of reach
        return await self._in_thread(ask, timeout=max(deadline - time.monotonic(), 0))

    def attach(self, step: QueueStep) -> QueueStep:
        """As `Client.attach`."""
        return self._client.attach(step)

    async def release(self, i: int, *, adapter: AdapterRef | None = None) -> None:
        """As `Client.release`."""
        await self._in_thread(self._client.release, i, adapter=adapter)

    async def claim(self, *, adapter: AdapterRef | None = None, old_rollouts: OldRollouts = "error") -> None:
        """As `Client.claim`."""
        await self._in_thread(self._client.claim, adapter=adapter, old_rollouts=old_rollouts)

    async def finish(self, *, adapter: AdapterRef | None = None) -> None:
        """As `Client.finish`."""
        await self._in_thread(self._client.finish, adapter=adapter)

    async def remove(self, adapter: AdapterRef | None) -> None:
        """As `Client.remove`."""
        await self._in_thread(self._client.remove, adapter)

    async def counters(self, *, adapter: AdapterRef | None = None) -> dict[str, int]:
        """As `Client.counters`."""
        return await self._in_thread(self._client.counters, adapter=adapter)

    async def status(self) -> list[dict[str, Any]]:
        """As `Client.status`."""
        return await self._in_thread(self._client.status)

    async def flush(self) -> None:
        """As `Client.flush`."""
        await self._in_thread(self._client.flush)

    async def _in_thread(self, call: Callable[..., _Answer], *arguments: Any, **options: Any) -> _Answer:
        self._check_is_open()
        return await asyncio.wrap_future(self._threads.submit(call, *arguments, **options))

    def _check_is_open(self) -> None:
        if self._is_closed:
            raise QueueError("the client is closed.")

    async def close(self) -> None:
        """Send the puts and scores that are waiting, and disconnect. It does not wait for a server that is lost."""
        self._is_closed = True
        self._client.stop_reconnecting()
        await asyncio.gather(self._scores.finish(), *(batcher.finish() for batcher in self._puts.values()))
        await asyncio.to_thread(self._threads.shutdown)
        self._client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _count_tokens(samples: Samples | list[Sample]) -> int:
    if isinstance(samples, Samples):
        return int(samples.table.get_total_buffer_size()) // 4  # with images and wide channels
    return sum(len(sample.tokens) for sample in samples if isinstance(sample, Sample))


class _WaitingCall(NamedTuple, Generic[_Call, _Answer]):
    call: _Call
    tokens: int
    answer: asyncio.Future[_Answer]


class _Batcher(Generic[_Call, _Answer]):
    """Sends the calls that gather while earlier requests are on their way. No call waits for a timer."""

    def __init__(self, send: Callable[[Sequence[_Call]], Sequence[_Answer]], threads: ThreadPoolExecutor) -> None:
        self._send, self._threads = send, threads
        self._waiting: deque[_WaitingCall[_Call, _Answer]] = deque()
        self._senders: set[asyncio.Task[None]] = set()

    def add(self, call: _Call, tokens: int) -> asyncio.Future[_Answer]:
        answer: asyncio.Future[_Answer] = asyncio.get_running_loop().create_future()
        self._waiting.append(_WaitingCall(call, tokens, answer))
        if len(self._senders) < _REQUESTS_AT_ONCE:
            self._senders.add(asyncio.create_task(self._send_all()))
        return answer

    async def _send_all(self) -> None:
        try:
            while self._waiting:
                await self._answer(self._next_batch())
        finally:
            self._senders.discard(asyncio.current_task())

    def _next_batch(self) -> list[_WaitingCall[_Call, _Answer]]:
        batch: list[_WaitingCall[_Call, _Answer]] = []
        room = _TOKENS_A_REQUEST
        while (
            self._waiting and len(batch) < MAX_CALLS_A_REQUEST // 4 and (not batch or self._waiting[0].tokens <= room)
        ):
            batch.append(self._waiting.popleft())
            room -= batch[-1].tokens
        return batch

    async def _answer(self, batch: list[_WaitingCall[_Call, _Answer]]) -> None:
        batch = [entry for entry in batch if not entry.answer.done()]  # or it was cancelled
        if not batch:
            return
        try:
            answers = await asyncio.wrap_future(self._threads.submit(self._send, [entry.call for entry in batch]))
        except Exception as error:
            if len(batch) == 1 or type(error) is QueueError:  # which is about the server, and not about a call
                _fail(batch, error)
            else:
                await self._answer(batch[: len(batch) // 2])
                await self._answer(batch[len(batch) // 2 :])
            return
        for entry, answer in zip(batch, answers, strict=True):
            if not entry.answer.done():
                entry.answer.set_result(answer)

    async def finish(self) -> None:
        while self._senders:
            await asyncio.wait(self._senders)


def _fail(batch: Sequence[_WaitingCall[Any, Any]], error: Exception) -> None:
    for entry in batch:
        if not entry.answer.done():
            entry.answer.set_exception(error if len(batch) == 1 else QueueError(*error.args))  # each gets its own key
