"""`datastream select`"""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from datastream.cli.terminal import print_problem, printable

if TYPE_CHECKING:
    from datastream.select.selection import Counts


def select(
    folders: Annotated[list[str], Argument(metavar="DIR...", help="The datasets, which are joined in this order.")],
    out: Annotated[str, Option(metavar="DIR", help="A new folder or URL for the result.")],
    where: Annotated[
        list[str] | None,
        Option(
            metavar="SQL",
            help="Keep samples that meet this condition on length, targets (trained tokens), reward, status or "
            "metadata.KEY. Can be repeated.",
        ),
    ] = None,
    decontaminate: Annotated[
        list[str] | None,
        Option(
            metavar="DIR",
            help="Drop samples that share 13 words in a row with a prompt in this test set. Can be repeated.",
        ),
    ] = None,
    dedup: Annotated[bool, Option("--dedup", help="Drop exact duplicates of earlier conversations or groups.")] = False,
    sample: Annotated[
        str | None,
        Option(metavar="N|SHARE", help="Keep this many random conversations, pairs or RL groups: 100, 0.1 or 10%."),
    ] = None,
    weight: Annotated[str | None, Option(metavar="SQL", help="Multiply each sample's loss weights by this.")] = None,
    seed: Annotated[int, Option(help="The random seed for --sample.")] = 0,
    tokenizer: Annotated[
        str | None,
        Option(metavar="NAME", help="The tokenizer for --decontaminate.  [default: the one that made each dataset]"),
    ] = None,
    mixed_templates: Annotated[
        bool, Option("--mixed-templates", help="Join datasets that were converted with different chat templates.")
    ] = False,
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
        sample=sample,
        weight=weight,
        seed=seed,
        tokenizer=tokenizer,
        mixed_templates=mixed_templates,
    )
    lines = [
        f"Read {_described(report.read)}.",
        *(f"  --{rule} removed {_described(counts)}." for rule, counts in report.removed.items()),
        f"Wrote {_described(report.written)} to {folder_at(out).location}.",
    ]
    print(msgspec.json.encode(report).decode() if as_json else printable("\n".join(lines)), flush=True)
    for count, text in (
        (report.undecided, "samples were removed because --where is NULL for them. To keep them, use coalesce."),
        (report.short_prompts, "test prompts have fewer than 13 words of their own, so nothing can match them."),
        (
            report.renamed,
            "samples have a group_id or rollout_id that an earlier input or append also uses, so theirs got a suffix "
            "such as #2.",
        ),
    ):
        if count:
            print_problem("warning", f"{count:,} {text}")


def _described(counts: "Counts") -> str:
    return f"{counts.samples:,} samples ({counts.groups:,} groups, {counts.tokens:,} tokens)"
