"""Results on stdout; progress, warnings and errors on stderr."""

import io
import json
import sys
from typing import TYPE_CHECKING

from datastream.errors import printable as printable

if TYPE_CHECKING:
    from rich.progress import Progress
    from rich.text import Text


def print_json(result: object) -> None:
    """Print a result in ASCII, so that it can neither steer the terminal nor be garbled by its encoding."""
    import msgspec

    print(json.dumps(msgspec.to_builtins(result), separators=(",", ":")), flush=True)


def tolerate_any_locale() -> None:
    """Spell out what stdout's encoding lacks, as stderr does."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def print_problem(kind: str, message: object) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr)


def progress_bar(counted: bool = True) -> "Progress":
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn() if counted else progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not console.is_terminal,
    )


def print_styled(text: "Text") -> None:
    """Print a result to stdout, in colour if that is a terminal, and with no line broken."""
    from rich.console import Console

    Console(soft_wrap=True).print(text)
