"""`datastream select`"""

import re
from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from datastream.cli.terminal import print_problem, printable

if TYPE_CHECKING:
    from datastream.select.selection import DataSize


class SelectCommand(TyperCommand):
    """Lets `--near-dedup` stand without its value, which Typer has no setting for."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        completed = [
            "--near-dedup=0.8" if word == "--near-dedup" and not re.fullmatch(r"[0-9.]+%?", following) else word
            for word, following in zip_longest(args, args[1:], fillvalue="")
        ]
        return super().parse_args(ctx, completed)


def select(
    folders: Annotated[list[str], Argument(metavar="DIR...", help="The datasets, which are joined in this order.")],
    out: Annotated[str, Option(metavar="DIR", help="A new folder or URL for the result.")],
    where: Annotated[
        list[str] | None,
        Option(
            metavar="SQL",
            help="Keep samples that meet this condition on text, prompt, answer, file, line, length, targets (trained "
            "tokens), reward, status or metadata.KEY. Can be repeated.",
        ),
    ] = None,
    decontaminate: Annotated[
        list[str] | None,
        Option(
            metavar="FILE|DIR",
            help="Drop samples that have a prompt of this raw file or dataset, or 13 words of it in a row. "
            "Can be repeated.",
        ),
    ] = None,
    dedup: Annotated[bool, Option("--dedup", help="Drop exact duplicates of earlier conversations or groups.")] = False,
    near_dedup: Annotated[
        float | None,
        Option(metavar="[SIMILARITY]", help="Drop near-copies of earlier conversations.  [without a value: 0.8]"),
    ] = None,
    sample: Annotated[
        str | None,
        Option(metavar="N|SHARE", help="Keep this many random conversations, pairs or RL groups: 100, 0.1 or 10%."),
    ] = None,
    weight: Annotated[str | None, Option(metavar="SQL", help="Multiply each sample's loss weights by this.")] = None,
    seed: Annotated[int, Option(help="The random seed for --sample.")] = 0,
    tokenizer: Annotated[
        str | None,
        Option(metavar="NAME", help="For --decontaminate, the tokenizer of a dataset that has no records."),
    ] = None,
    mixed_templates: Annotated[
        bool, Option("--mixed-templates", help="Join datasets that were converted with different chat templates.")
    ] = False,
    compress: Annotated[bool | None, Option(help="Compress the shards.  [default: on object storage]")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Join, filter, deduplicate and compact datasets into a new one. Pairs and RL groups stay whole."""
    import msgspec

    from datastream.select import select_dataset
    from datastream.store.locate import folder_at

    report = select_dataset(
        folders,
        out,
        where=" AND ".join(f"({part}\n)" if len(where) > 1 else part for part in where) if where else None,
        decontaminate=decontaminate or None,
        dedup=dedup,
        near_dedup=False if near_dedup is None else near_dedup,
        sample=sample,
        weight=weight,
        seed=seed,
        tokenizer=tokenizer,
        mixed_templates=mixed_templates,
        compress=compress,
    )
    lines = [
        f"Read {_described(report.read)}.",
        *(f"  --{rule} removed {_described(counts)}." for rule, counts in report.removed.items()),
        f"Wrote {_described(report.written)} to {folder_at(out).location}.",
    ]
    print(msgspec.json.encode(report).decode() if as_json else printable("\n".join(lines)), flush=True)
    for count, text in (
        (report.undecided, "samples were removed because --where is NULL for them. To keep them, use coalesce."),
        (report.short_prompts, "test prompts have no word of their own, so nothing can match them."),
        (
            report.renamed,
            "samples have a group_id or rollout_id that an earlier input or append also uses, so theirs got a suffix "
            "such as #2.",
        ),
    ):
        if count:
            print_problem("warning", f"{count:,} {text}")


def _described(counts: "DataSize") -> str:
    return f"{counts.samples:,} samples ({counts.groups:,} groups, {counts.tokens:,} tokens)"
