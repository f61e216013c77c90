"""`datastream convert`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Option
from typer.core import TyperCommand

from datastream.cli.template_options import ChatTemplate, Date, MayLose, Variables, names, pairs, read_options
from datastream.cli.terminal import print_json, printable, progress_bar

if TYPE_CHECKING:
    from datastream.convert import ConversionReport


class Command(TyperCommand):
    """Lets --ray stand without its address, which typer cannot declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        following = [*args[1:], "--"]
        bare = [given == "--ray" and after.startswith("--") for given, after in zip(args, following, strict=False)]
        return super().parse_args(ctx, ["--ray=local" if is_bare else a for a, is_bare in zip(args, bare, strict=True)])


def convert(
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", help="Files, folders, globs, datasets, names on the Hub, or - for stdin."),
    ],
    out: Annotated[str, Option(metavar="DIR", help="The dataset to write.")],
    tokenizer: Annotated[str | None, Option(metavar="NAME", help="The model's folder, or its name on the Hub.")] = None,
    chat_template: ChatTemplate = None,
    variables: Variables = None,
    date: Date = None,
    config: Annotated[str | None, Option(metavar="NAME", help="The configuration of a dataset on the Hub.")] = None,
    split: Annotated[str | None, Option(metavar="NAME", help="The split to read, or all.  [default: train]")] = None,
    column: Annotated[
        list[str] | None,
        Option(metavar="FIELD=COLUMN", help="Read a field from a column with another name, as in prompt=ask."),
    ] = None,
    metadata: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A column to keep as metadata, or '*' for all unused ones.")
    ] = None,
    turns: Annotated[Literal["all", "last"], Option(help="Which of the assistant's messages are trained.")] = "all",
    preference: Annotated[
        Literal["chosen", "both"],
        Option(help="For preference data: keep the chosen answers for SFT, or both answers for DPO."),
    ] = "chosen",
    max_length: Annotated[int | None, Option(min=2, help="The most tokens in a sample. Plain text is split.")] = None,
    overlong: Annotated[
        Literal["error", "truncate", "drop"], Option(help="What to do with a conversation over --max-length.")
    ] = "error",
    on_dropped: Annotated[
        Literal["error", "keep", "skip"],
        Option(help="What to do if the chat template leaves out part of a record, such as its tool calls."),
    ] = "error",
    allow_special: Annotated[
        bool, Option("--allow-special", help="Let text such as <|im_end|> in a message become that token.")
    ] = False,
    image_folder: Annotated[
        Path | None,
        Option(metavar="DIR", help="The folder that image paths are relative to.  [default: the data file's folder]"),
    ] = None,
    allow_outside_images: Annotated[
        bool, Option("--allow-outside-images", help="Allow image paths that lead outside that folder.")
    ] = False,
    max_image_size: Annotated[
        int | None, Option(min=1, metavar="PIXELS", help="Scale images to fit a square of this side, for fewer tokens.")
    ] = None,
    records: Annotated[bool, Option(help="Keep each record's text, file and line beside its tokens.")] = True,
    mixed_templates: Annotated[
        bool, Option("--mixed-templates", help="Allow joining data that was converted with different chat templates.")
    ] = False,
    may_lose: MayLose = None,
    bad_records: Annotated[
        Path | None, Option(metavar="FILE", help="Write invalid records to this file and go on, instead of stopping.")
    ] = None,
    mode: Annotated[
        Literal["create", "append", "overwrite"],
        Option(help="What to do if DIR already holds a dataset. create refuses."),
    ] = "create",
    compress: Annotated[bool | None, Option(help="Compress the shards.  [default: on object storage]")] = None,
    workers: Annotated[int | None, Option(min=1, help="Worker processes.  [default: one for each core]")] = None,
    ray: Annotated[
        str | None, Option(metavar="[ADDRESS]", help="Convert on a Ray cluster. Without an address, start one here.")
    ] = None,
    journal: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="The file that records progress, so that an interrupted run can resume.  [default: DIR.converting]",
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Tokenize chats or text into a dataset, and mark the assistant's turns for training. Run it again to resume."""
    from datastream.convert import convert_dataset

    with progress_bar(counted=False) as progress:
        task = progress.add_task("starting", total=None)

        def show_progress(report: "ConversionReport", share: float | None) -> None:
            progress.update(task, description=f"{report.read:,} records", completed=share, total=share and 1)

        report = convert_dataset(
            inputs,
            out,
            tokenizer=tokenizer,
            config=config,
            split=split,
            mode=mode,
            bad_records=bad_records,
            compress=compress,
            workers=workers,
            ray=ray,
            journal=journal,
            on_progress=show_progress,
            columns=pairs("--column", column),
            metadata=names(metadata),
            turns=turns,
            preference=preference,
            max_length=max_length,
            overlong=overlong,
            on_dropped=on_dropped,
            allow_special=allow_special,
            image_folder=image_folder,
            allow_outside_images=allow_outside_images,
            max_image_size=max_image_size,
            records=records,
            mixed_templates=mixed_templates,
            may_lose=names(may_lose),
            **read_options(chat_template, variables, date),
        )
    if as_json:
        print_json(report)
    else:
        print(printable(_summary(report, out, preference)), flush=True)


def _summary(report: "ConversionReport", out: str, preference: str) -> str:
    from datastream.convert.read.inputs import without_credentials

    lines = [
        f"Wrote {report.samples:,} samples to {without_credentials(out)}: {report.tokens:,} tokens, "
        f"{report.targets:,} of them trained.",
        f"Records: {report.read:,} read = {report.written:,} written + {report.skipped:,} skipped + "
        f"{report.bad:,} bad.",
    ]
    rejected = report.rejected_answers if preference == "both" else 0
    notes = {
        f"Images in the samples: {report.images:,}.": report.images,
        f"Rejected answers, with the reward 0: {rejected:,}.": rejected,
        f"Continued an interrupted run after {report.resumed:,} records.": report.resumed,
        f"Conversations split into samples, as the template rewrites earlier turns: {report.split:,}.": report.split,
        f"The template's date is {report.date}.": report.date,
    }
    return "\n".join(lines + [note for note, applies in notes.items() if applies])
