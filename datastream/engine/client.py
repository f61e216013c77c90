"""Opening and finishing a recorder's episodes, from threads or from asyncio."""

import asyncio
import http.client
import os
import ssl
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, Self
from urllib.parse import urlsplit

import msgspec

from datastream import wire
from datastream.engine.protocol import Opening, Outcome, Summary
from datastream.errors import ConfigError, DatastreamError, EngineError
from datastream.sample.records import Status, checked_int, checked_json, checked_reward, checked_status, checked_text
from datastream.store.beside import run_into
from datastream.wire import access

_RETRY_AFTER = 0.1  # seconds
_CONNECT_WITHIN = 10


class Recorder:
    """The client of `datastream record`. Threads and tasks may share one, and it can be pickled for a process.

    Args:
        url: What `datastream record` printed, as in `http://127.0.0.1:8816`.
        token: The recorder's token. By default `$DATASTREAM_TOKEN` or, on loopback, the user's own.
        tls_root: A PEM file with the certificate to trust, for a recorder that no public authority signed.
        reconnect: For how many seconds a request keeps trying to reach the recorder before it raises an `EngineError`.
    """

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        tls_root: str | os.PathLike[str] | None = None,
        reconnect: float = 60,
    ) -> None:
        self.url, self._address = url.rstrip("/"), urlsplit(url.rstrip("/"))
        if self._address.scheme not in ("http", "https") or not self._address.hostname:
            raise ConfigError(
                f"the recorder's address is {url!r:.80}, but it must be a URL such as http://127.0.0.1:8816."
            )
        self._token, self._tls_root, self._reconnect = token, tls_root, reconnect

    def episode(
        self,
        *,
        group_id: str | None = None,
        group_size: int | None = None,
        source: str | None = None,
        evaluation: bool = False,
        metadata: Any = None,
    ) -> "Episode":
        """Return an episode for `with` or `async with`, which opens it and finishes it.

        Args:
            group_id: Names the task. Its episodes are compared with one another.
            group_size: How many episodes the group has, over all workers.
            source: The environment, for `train --mix`.
            evaluation: The reward is logged, and nothing is trained.
            metadata: Any JSON, which is stored with the samples.
        """
        opening = Opening(
            id=uuid.uuid4().hex,
            group_id=None if group_id is None else checked_text("group_id", group_id),
            group_size=None if group_size is None else checked_int("group_size", group_size),
            source=source,
            evaluation=bool(evaluation),
            metadata=checked_json("metadata", metadata),
        )
        return Episode(self, opening)

    def status(self) -> dict[str, Any]:
        """Return the recorder's counts since it started, with an example of each cause of forks."""
        return dict(self._request("/status", None))

    def _request(self, route: str, body: Any) -> Any:
        """Each request is safe to repeat, and is repeated while the recorder is out of reach."""
        deadline = None
        while True:
            try:
                status, answer = self._send(route, body)
                problem = _message_in(answer) if status != 200 else ""
            except ssl.SSLCertVerificationError as error:
                raise EngineError(f"the certificate of {self.url} is not trusted. Pass tls_root. ({error})") from None
            except (OSError, http.client.HTTPException) as error:
                status, problem = 503, f"the recorder {self.url} gave no answer: {error}."
            if status == 200:
                return msgspec.json.decode(answer)
            if status == 410:
                raise wire.RunEndedError(problem)
            if status == 401:
                raise EngineError(access.refusal(self.url))
            deadline = deadline or time.monotonic() + self._reconnect
            if status != 503 or time.monotonic() >= deadline:
                raise EngineError(problem)
            time.sleep(_RETRY_AFTER)

    def _send(self, route: str, body: Any) -> tuple[int, bytes]:
        address, headers = self._address, {"Content-Type": "application/json"}
        token = access.client_token(address.hostname or "", self._token)
        if token is not None:
            headers["Authorization"] = access.bearer(token)
        connection = http.client.HTTPConnection(address.netloc, timeout=_CONNECT_WITHIN)
        if address.scheme == "https":
            context = ssl.create_default_context(cafile=self._tls_root)
            connection = http.client.HTTPSConnection(address.netloc, timeout=_CONNECT_WITHIN, context=context)
        with closing(connection):
            connection.connect()
            connection.sock.settimeout(None)  # finishing waits for room in the queue
            if body is None:
                connection.request("GET", address.path + route, headers=headers)
            else:
                connection.request("POST", address.path + route, msgspec.json.encode(body), headers)
            response = connection.getresponse()
            return response.status, response.read()


class Episode:
    """One run of an agent. Give the agent `base_url`, and set `reward` before the block ends.

    Leaving the block returns once the queue has the rollout. An exception in the block ends the episode as failed.
    """

    id: str
    """The `rollout_id` of its samples."""
    base_url: str
    """For an OpenAI or Anthropic client. Whoever has it can make calls in this episode, and nothing else."""
    reward: float | dict[str, float] | None = None
    status: Status | None = None
    """By default `"completed"`, or `"truncated"` if the last answer hit its limit of tokens."""
    summary: Summary | None = None
    """Once it has ended: its status, and its counts of calls, samples, trained tokens and forks."""

    def __init__(self, recorder: Recorder, opening: Opening) -> None:
        self._recorder, self._opening = recorder, opening
        self.id = str(opening.id)

    def __enter__(self) -> Self:
        self.base_url = self._recorder._request("/episodes", self._opening)["base_url"]
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self._fail()
            return
        try:
            reward = None if self.reward is None else checked_reward("reward", self.reward)
            if self.status is not None:
                checked_status("status", self.status)
            self._finish(Outcome(reward, self.status))
        except DatastreamError:
            self._fail()
            raise

    async def __aenter__(self) -> Self:
        opened = _in_thread(self.__enter__)
        try:
            await asyncio.shield(asyncio.wrap_future(opened))
        except asyncio.CancelledError:
            opened.add_done_callback(lambda _: _in_thread(self._fail))
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await asyncio.shield(asyncio.wrap_future(_in_thread(lambda: self.__exit__(kind))))

    def _finish(self, outcome: Outcome) -> None:
        self.summary = msgspec.convert(self._recorder._request(f"/episodes/{self.id}/finish", outcome), Summary)

    def _fail(self) -> None:
        with suppress(DatastreamError):  # the first error is the one to report, and the recorder's timeout ends it too
            self._finish(Outcome(status="failed"))


def _in_thread(work: Callable[[], Any]) -> Future[Any]:
    """Not in asyncio's few shared threads, which episodes that wait for a full queue would use up."""
    result: Future[Any] = Future()
    threading.Thread(target=run_into, args=(result, work), daemon=True).start()
    return result


def _message_in(answer: bytes) -> str:
    try:
        return str(msgspec.json.decode(answer)["error"]["message"])
    except (msgspec.DecodeError, LookupError, TypeError):
        return f"the answer is not a recorder's: {answer[:200]!r}"
