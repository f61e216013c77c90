"""`datastream split`"""

from typing import Annotated

from typer import Argument, Option

from datastream.cli.terminal import printable


def split(
    folder: Annotated[str, Argument(metavar="DIR", help="The dataset.")],
    out: Annotated[str, Option(metavar="DIR", help="The folder or URL in which train and test are made.")],
    test: Annotated[
        str,
        Option(metavar="N|SHARE", help="How many distinct conversations, pairs or RL groups to hold out: 100 or 10%."),
    ],
    seed: Annotated[int, Option(help="The random seed that chooses them.")] = 0,
    compress: Annotated[bool | None, Option(help="Compress the shards.  [default: on object storage]")] = None,
) -> None:
    """Split a dataset into DIR/train and DIR/test. Pairs, RL groups, documents and copies stay on one side."""
    import numpy as np

    from datastream.select import split_dataset
    from datastream.select.groups import whole_groups

    for part in split_dataset(folder, out, test=test, seed=seed, compress=compress):
        groups = len(np.unique(whole_groups(part)))
        print(printable(f"Wrote {len(part):,} samples ({groups:,} groups) to {part.location}."))
