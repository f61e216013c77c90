"""`datastream record` and `datastream sync`, which run beside an inference engine until they are stopped."""

import logging
import resource
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from datastream.cli.terminal import printable
from datastream.errors import ConfigError

if TYPE_CHECKING:
    import asyncio

_Engines = Annotated[
    list[str], typer.Option("--engine", metavar="URL", help="A server of vLLM or SGLang. Repeat it for several.")
]


def record(
    engines: _Engines,
    queue: Annotated[str | None, typer.Option(metavar="URL", help="The queue that gets each finished episode.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A dataset that gets the episodes, in place of a queue.")
    ] = None,
    weights: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Load each version that the trainer publishes here, as sync does."),
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option(help="The temperature of every call.  [default: the run's with --weights, or else 1]"),
    ] = None,
    teacher: Annotated[
        str | None, typer.Option(metavar="URL", help="An engine whose log-probs are added as teacher_log_probs.")
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            help="The served model's folder or name, for images, routing and --out.  [default: what the engine says]"
        ),
    ] = None,
    state: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keeps the open episodes.  [default: datastream-recorder-PORT]")
    ] = None,
    episode_timeout: Annotated[
        float, typer.Option(help="Seconds without a call, after which an episode fails.")
    ] = 1800,
    max_episodes: Annotated[int, typer.Option(help="The most episodes that may be open at once.")] = 10_000,
    port: Annotated[int, typer.Option(help="The port to listen on. 0 picks a free one.")] = 8816,
    host: Annotated[
        str, typer.Option(help="The IP address to listen on. If other machines can reach it, it needs a token and TLS.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None,
        typer.Option(
            help="The queue's token, which Recorder must send too. DATASTREAM_TOKEN keeps it out of the process list."
        ),
    ] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="A PEM certificate chain, which turns TLS on.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="The PEM key of that certificate.")] = None,
    tls_root: Annotated[Path | None, typer.Option(help="A PEM certificate by which to trust the queue.")] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Serve other machines without TLS.")] = False,
) -> None:
    """Stand between agents and an inference engine, and record each episode's exact tokens. Print its URL."""
    options = dict(locals())

    async def run(stop: "asyncio.Event") -> None:
        from datastream.engine.server import RecorderSettings, serve_recorder

        async with serve_recorder(RecorderSettings(**options), stop) as url:
            print(url, flush=True)
            await stop.wait()

    # Each call takes two sockets, and the usual limit of 1,024 files would allow only 500 at once.
    with suppress(ValueError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    _run_until_stopped(run)


def sync(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="Where the trainer publishes, such as runs/rl/weights.")
    ],
    engines: _Engines,
) -> None:
    """Load each version of the weights that a trainer publishes into vLLM or SGLang."""

    async def run(stop: "asyncio.Event") -> None:
        from datastream.engine.sync import sync_engines

        await sync_engines(folder, engines, stop)

    _run_until_stopped(run)


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = printable(record.getMessage())
        return line if record.levelno < logging.WARNING else f"warning: {line}"


def _run_until_stopped(run: Callable[["asyncio.Event"], Coroutine[Any, Any, None]]) -> None:
    import asyncio

    if find_spec("aiohttp") is None:
        raise ConfigError(
            "this command needs aiohttp. Install datastream with its extra `engine`, or: pip install aiohttp"
        )

    async def main() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()

        def on_signal(number: int) -> None:
            stop.set()
            signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once

        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, on_signal, number)
        await run(stop)

    log, handler = logging.getLogger("datastream.engine"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Lines())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        asyncio.run(main())
    finally:
        log.removeHandler(handler)
