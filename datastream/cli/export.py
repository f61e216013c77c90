"""`datastream export`"""

from typing import Annotated

from typer import Argument, Option

from datastream.cli.template_options import MayLose, names
from datastream.cli.terminal import printable
from datastream.errors import ConfigError


def export(
    folder: Annotated[str, Argument(metavar="DIR", help="The dataset.")],
    target: Annotated[
        str | None, Argument(metavar="OUT", help="A .jsonl file, a .parquet file, or a folder for Parquet files.")
    ] = None,
    out: Annotated[str | None, Option("--out", metavar="OUT", help="Another way to give OUT.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace OUT if it exists.")] = False,
    labels: Annotated[
        bool,
        Option("--labels", help="Write input_ids and labels for other trainers. A folder also gets a dataset card."),
    ] = False,
    records: Annotated[bool, Option("--records", help="Write the conversations as text, to a .jsonl file.")] = False,
    may_lose: MayLose = None,
) -> None:
    """Write a dataset as Parquet for the Hub, or as JSON Lines. `datastream convert` reads both back."""
    from datastream.convert import export_dataset
    from datastream.store.dataset import open_dataset

    if bool(target) == bool(out):
        raise ConfigError("name one place to export to, as in: datastream export DIR samples.jsonl")
    dataset = open_dataset(folder)
    files = export_dataset(
        dataset, str(target or out), overwrite=overwrite, labels=labels, records=records, may_lose=names(may_lose)
    )
    what = "the records of " if records else ""
    print(printable(f"Wrote {what}{len(dataset):,} samples to {files[0] if len(files) == 1 else files[0].parent}."))
