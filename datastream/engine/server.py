"""The recorder's HTTP server, and the putting together of its parts."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from datastream.engine import anthropic_api, openai_api
from datastream.engine.calls import CallRecorder, Sender
from datastream.engine.destinations import DatasetDestination, Destination, QueueDestination
from datastream.engine.engines import Engine, EngineRefusalError, UnreachableEngineError, connect, new_session
from datastream.engine.episodes import Episodes
from datastream.engine.model_files import ModelFiles
from datastream.engine.openai_api import Json
from datastream.engine.protocol import Opening, Outcome, RequestError
from datastream.engine.state import RecorderState
from datastream.engine.sync import LOG, EngineWatcher, WeightSync, watch_engines
from datastream.errors import ConfigError, DatastreamError, EngineError, StorageError, check_count, check_temperature
from datastream.sample.origin import Origin
from datastream.wire.access import ServerAccess, server_access

MAX_CALL_BYTES = 64 << 20
MAX_EPISODE_REQUEST_BYTES = 1 << 20
_BACKLOG = 4096
_TIME_TO_ANSWER = 1  # seconds, once the server is told to stop


@dataclass(frozen=True)
class RecorderSettings:
    """The options of `datastream record`."""

    engines: Sequence[str]
    queue: str | None = None
    out: Path | None = None
    weights: Path | None = None
    temperature: float | None = None
    teacher: str | None = None
    tokenizer: str | None = None
    state: Path | None = None
    episode_timeout: float = 1800
    max_episodes: int = 10_000
    host: str = "127.0.0.1"
    port: int = 8816
    token: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_root: Path | None = None
    insecure: bool = False

    def __post_init__(self) -> None:
        if (self.queue is None) == (self.out is None):
            raise ConfigError("give either --queue URL, to train on the episodes now, or --out DIR, to store them.")
        if self.temperature is not None:
            check_temperature(self.temperature)
        if not self.episode_timeout > 0:
            raise ConfigError(f"--episode-timeout is {self.episode_timeout}, but it must be above 0.")
        if not 0 <= self.port < 2**16:
            raise ConfigError(f"--port is {self.port}, but it must be from 0 to 65535.")
        check_count("--max-episodes", self.max_episodes)


@asynccontextmanager
async def serve_recorder(settings: RecorderSettings, stop: asyncio.Event) -> AsyncIterator[str]:
    """Yield the URL of a recorder that listens. If it cannot go on it sets `stop`, and leaving raises the cause."""
    access = server_access(
        settings.host, settings.token, tls_cert=settings.tls_cert, tls_key=settings.tls_key, insecure=settings.insecure
    )
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(access.address.strip("[]"), settings.port))
        port = listener.getsockname()[1]
        session = await stack.enter_async_context(new_session())
        engines = [await connect(session, url) for url in settings.engines]
        teacher = None if settings.teacher is None else await connect(session, settings.teacher)
        await _check_fit(engines, teacher)
        files = ModelFiles(settings.tokenizer, await engines[0].tokenizer_name())
        origin = None if settings.out is None else await files.origin(engines[0])
        watchers = [
            EngineWatcher(engine, settings.temperature, follows_adapters=settings.out is None)
            if settings.weights is None
            else WeightSync(engine, settings.weights, settings.temperature)
            for engine in engines
        ]
        await asyncio.gather(*(watcher.start() for watcher in watchers))

        folder = settings.state or Path(f"datastream-recorder-{port}")
        state = RecorderState(folder, str(settings.out.resolve() if settings.out else settings.queue))
        stack.push_async_callback(state.close)
        state.failure.add_done_callback(lambda _: stop.set())
        destination = await _start_destination(settings, state, origin, stack)
        calls = CallRecorder(watchers, state, files, has_teacher=teacher is not None)
        episodes = Episodes(state, calls, destination, files, teacher, settings.max_episodes)
        stack.push_async_callback(episodes.close)
        await episodes.restore()

        runner = web.AppRunner(_Routes(episodes, calls, access).app, access_log=None, shutdown_timeout=_TIME_TO_ANSWER)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, ssl_context=_tls_context(settings), backlog=_BACKLOG).start()
        background = asyncio.gather(
            watch_engines(watchers, stop), episodes.end_abandoned(settings.episode_timeout, stop)
        )
        try:
            yield f"{'https' if access.has_tls else 'http'}://{access.address}:{port}"
        finally:
            stop.set()
            await background
        _log_totals(episodes.status())


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(f"cannot listen on port {port} of {host}: {error.strerror}. Choose another --port.") from None


async def _check_fit(engines: list[Engine], teacher: Engine | None) -> None:
    if len({engine.url for engine in engines}) < len(engines):
        raise ConfigError("an engine is given twice.")
    if len({engine.base.id for engine in engines}) > 1:
        served = ", ".join(f"{engine.url} has {engine.base.id!r:.80}" for engine in engines)
        raise ConfigError(f"the engines must serve one model under one name, but {served}.")
    if teacher is not None and not await engines[0].has_vocabulary_of(teacher):
        raise ConfigError(
            f"the teacher {teacher.url} has another tokenizer than the engine, so it cannot score its ids."
        )


async def _start_destination(
    settings: RecorderSettings, state: RecorderState, origin: Origin | None, stack: AsyncExitStack
) -> Destination:
    if settings.out is not None:
        dataset = DatasetDestination(state, settings.out)
        await dataset.start(origin)
        stack.push_async_callback(dataset.close)
        return dataset
    queue = QueueDestination(state, str(settings.queue), settings.token, settings.tls_root)
    stack.push_async_callback(queue.close)
    await queue.start()
    return queue


def _tls_context(settings: RecorderSettings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(settings.tls_cert, settings.tls_key)
    return context


def _log_totals(status: Json) -> None:
    counts = [f"{name.replace('_', ' ')} {count:,}" for name, count in status.items() if isinstance(count, int)]
    counts += [f"forks by {cause} {fork['count']:,}" for cause, fork in status["forks"].items()]
    LOG.info("%s", ", ".join(counts))


class _Routes:
    """An agent is known by the secret in its path. All other routes need the token."""

    def __init__(self, episodes: Episodes, calls: CallRecorder, access: ServerAccess) -> None:
        self._episodes, self._calls, self._access = episodes, calls, access
        self.app = web.Application(client_max_size=MAX_CALL_BYTES, middlewares=[_errors_as_json])
        self.app.router.add_post("/episodes", self._open)
        self.app.router.add_post("/episodes/{id}/finish", self._finish)
        self.app.router.add_get("/status", self._status)
        # Anthropic's client adds /v1 to a base URL, and OpenAI's does not.
        for base in ("/agent/{secret}", "/agent/{secret}/v1"):
            self.app.router.add_post(f"{base}/chat/completions", self._chat)
            self.app.router.add_post(f"{base}/messages", self._messages)
            self.app.router.add_post(f"{base}/messages/count_tokens", self._count_tokens)
            self.app.router.add_get(f"{base}/models", self._models)

    def _check_token(self, request: web.Request) -> None:
        if not self._access.admits(request.headers.getall("Authorization", [])):
            raise RequestError(401, "this route needs the recorder's token, as a bearer.")

    async def _episode_request(self, request: web.Request, kind: Any) -> Any:
        self._check_token(request)
        body = await request.read()
        if len(body) > MAX_EPISODE_REQUEST_BYTES:
            raise RequestError(
                413, f"the body has {len(body):,} bytes, but the limit is {MAX_EPISODE_REQUEST_BYTES:,}."
            )
        return msgspec.json.decode(body or b"{}", type=kind)

    async def _open(self, request: web.Request) -> web.Response:
        episode = await self._episodes.open(await self._episode_request(request, Opening))
        return _json({"id": episode.id, "base_url": f"{request.scheme}://{request.host}/agent/{episode.secret}"})

    async def _finish(self, request: web.Request) -> web.Response:
        outcome = await self._episode_request(request, Outcome)
        return _json(await self._episodes.finish(request.match_info["id"], outcome))

    async def _status(self, request: web.Request) -> web.Response:
        self._check_token(request)
        return _json(self._episodes.status())

    async def _agent_request(self, request: web.Request) -> Json:
        self._episodes.with_secret(request.match_info["secret"])  # before a stranger's body is read
        return msgspec.json.decode(await request.read(), type=Json)

    async def _answer(self, request: web.Request, body: Json) -> Json:
        retries = request.headers.get("X-Stainless-Retry-Count", "")
        sender = Sender(
            retries=int(retries) if retries.isdecimal() and len(retries) < 9 else None,
            is_connected=lambda: request.transport is not None and not request.transport.is_closing(),
        )
        episode = self._episodes.with_secret(request.match_info["secret"])
        return await self._calls.answer(episode, openai_api.read_call(body), sender)

    async def _chat(self, request: web.Request) -> web.Response:
        body = await self._agent_request(request)
        answer = await self._answer(request, body)
        with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        return _events(openai_api.stream_of(answer, with_usage)) if body.get("stream") else _json(answer)

    async def _messages(self, request: web.Request) -> web.Response:
        body = await self._agent_request(request)
        message = anthropic_api.message_of(await self._answer(request, anthropic_api.chat_request(body)))
        return _events(anthropic_api.stream_of(message)) if body.get("stream") else _json(message)

    def _engine(self, request: web.Request) -> Engine:
        return self._calls.watcher_of(self._episodes.with_secret(request.match_info["secret"])).engine

    async def _count_tokens(self, request: web.Request) -> web.Response:
        chat = openai_api.read_call(anthropic_api.chat_request(await self._agent_request(request)))
        for url in chat.image_urls:
            openai_api.image_bytes(url)  # or the engine would fetch an address
        return _json({"input_tokens": await self._engine(request).count_tokens(chat.request)})

    async def _models(self, request: web.Request) -> web.Response:
        model = {"id": self._engine(request).base.id, "object": "model", "created": 0, "owned_by": "datastream"}
        return _json({"object": "list", "data": [model]})


def _json(value: Any) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


def _events(events: Iterable[bytes]) -> web.Response:
    return web.Response(body=b"".join(events), content_type="text/event-stream")


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except EngineRefusalError as refusal:
        return web.Response(status=refusal.status, body=refusal.body, content_type=refusal.content_type)
    except RequestError as error:
        status, message = error.status, str(error)
    except (UnreachableEngineError, StorageError) as error:
        status, message = 503, str(error)
    except EngineError as error:
        status, message = 502, str(error)
        LOG.warning("%s", error)
    except (DatastreamError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        status, message = 400, f"the request is not valid: {error}"
    except web.HTTPRequestEntityTooLarge:
        status, message = 413, f"the body is over the limit of {MAX_CALL_BYTES:,} bytes."
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        status, message = (
            error.status,
            "there is no such route. An agent can use OpenAI's chat API or Anthropic's Messages API.",
        )
    # The clients of both APIs read this form, and this header.
    kind = "invalid_request_error" if status < 500 else "api_error"
    response = _json({"type": "error", "error": {"type": kind, "message": message, "code": status}})
    response.set_status(status)
    response.headers["X-Should-Retry"] = "true" if status == 503 else "false"
    return response
