"""`datastream show`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from datastream.cli.terminal import print_problem, print_styled, printable

_COUNT = 20


def show(
    folder: Annotated[str, Argument(metavar="DIR", help="The dataset.")],
    index: Annotated[int | None, Argument(metavar="[INDEX]", help="The sample, counted from 0.")] = None,
    by: Annotated[
        str | None, Option(metavar="CHANNEL", help="Colour by mask, weight, advantage or another per-token value.")
    ] = None,
    tokens: Annotated[bool, Option("--tokens", help="List the tokens one to a line, with their ids.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained web page instead.")] = None,
    count: Annotated[
        int, Option(min=1, help="With --html or --step, and no INDEX, how many samples to show.")
    ] = _COUNT,
    step: Annotated[
        int | None, Option(min=0, help="In a queue's folder, show what this step trained on, with its advantages.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="NAME", help="The tokenizer.  [default: the one that made the dataset]")
    ] = None,
) -> None:
    """Print a sample with its trained tokens marked, or write a page of samples."""
    from datastream.convert import show_html, show_text
    from datastream.store.dataset import open_dataset

    if tokens and html:
        print_problem("warning", "--tokens has no effect on a page, which shows a token's id when you hover over it.")
    if count != _COUNT and (index is not None or (html is None and step is None)):
        print_problem("warning", "--count has an effect only with --html or --step, and without INDEX.")
    dataset = open_dataset(folder)
    if html is None:
        print_styled(show_text(dataset, index, by=by, tokenizer=tokenizer, tokens=tokens, step=step, count=count))
        return
    page = show_html(dataset, None if index is None else [index], by=by, tokenizer=tokenizer, count=count, step=step)
    html.write_text(page, encoding="utf-8")
    print(printable(f"Wrote {html}."))
