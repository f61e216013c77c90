"""`datastream serve`"""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer


def serve(
    folder: Annotated[
        str, typer.Argument(metavar="DIR", help="A new folder, or the folder of an earlier queue to continue it.")
    ],
    port: Annotated[int, typer.Option(help="The port to listen on. 0 picks a free one.")] = 8815,
    host: Annotated[
        str, typer.Option(help="The IP address to listen on. Any but loopback needs a token and TLS.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None,
        typer.Option(
            help="A secret that clients must send. Set DATASTREAM_TOKEN instead to keep it out of the process list.  "
            "[default: your own, from ~/.config/datastream/token]"
        ),
    ] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="A PEM certificate chain, which turns TLS on.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="The PEM key of that certificate.")] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Let other machines connect without TLS.")] = False,
    max_staleness: Annotated[
        int | None,
        typer.Option(
            help="Drop rollouts whose weights are more than this many versions behind the trainer's.  "
            "[default: no limit]"
        ),
    ] = None,
    group_timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="How long a group waits for its rollouts and scores. It then goes on with those that are finished, "
            "or is dropped if they are fewer than two.  [default: no limit]",
        ),
    ] = None,
    max_waiting: Annotated[
        int, typer.Option(help="Make a source's workers wait while this many of its rollouts do.")
    ] = 65_536,
    max_put_bytes: Annotated[
        int, typer.Option(help="The most bytes that a worker may send at once, after decompression.")
    ] = 1 << 30,
    mixed_templates: Annotated[
        bool, typer.Option("--mixed-templates", help="Take samples that were converted with different chat templates.")
    ] = False,
    dataset: Annotated[bool, typer.Option(help="Also keep all that arrives as a dataset in DIR.")] = True,
) -> None:
    """Start a queue that carries rollouts from your workers to the trainer and keeps them on disk. Print its URL."""
    from datastream.wire.server import Server

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        Server(
            folder,
            host=host,
            port=port,
            token=token,
            tls_cert=tls_cert,
            tls_key=tls_key,
            insecure=insecure,
            max_staleness=max_staleness,
            group_timeout=group_timeout,
            max_waiting=max_waiting,
            max_put_bytes=max_put_bytes,
            mixed_templates=mixed_templates,
            dataset=dataset,
        ) as server,
        suppress(KeyboardInterrupt),
    ):
        print(server.url, flush=True)
        while True:
            time.sleep(1)  # a signal that lands on another thread is handled only when this one wakes
    if server.has_stuck_calls:  # all is on disk, and pyarrow would wait for them again when Python exits
        os._exit(0)
