"""The `datastream` command. Each command imports the library only when it runs, so that `--help` is quick."""

import os
import warnings

import typer

from datastream.cli import (
    attribute,
    check_template,
    convert,
    export,
    queue,
    record,
    score,
    select,
    serve,
    show,
    split,
    stats,
    train,
    verify,
)
from datastream.cli.terminal import print_problem, tolerate_any_locale
from datastream.errors import DatastreamError

app = typer.Typer(
    help="Prepare data for SFT, preference tuning and RL, and train on it. Start with convert, show and train.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(cls=convert.Command)(convert.convert)
app.command(cls=select.SelectCommand)(select.select)
for command in (
    check_template.check_template,
    show.show,
    stats.stats,
    verify.verify,
    split.split,
    export.export,
    train.train,
    score.score,
    serve.serve,
    queue.queue,
    record.record,
    record.sync,
    attribute.attribute,
):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if os.isatty(2) else "1")
    tolerate_any_locale()
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print_problem("warning", message)
        try:
            app(arguments, prog_name="datastream")
        except (DatastreamError, OSError) as error:
            print_problem("error", error)
            raise SystemExit(1) from None
