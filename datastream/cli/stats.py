"""`datastream stats`"""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from datastream.cli.terminal import print_json, print_problem, printable

if TYPE_CHECKING:
    from datastream.convert.inspect.stats import HistogramBin


def stats(
    folder: Annotated[str, Argument(metavar="DIR", help="The dataset.")],
    tokenizer: Annotated[
        str | None, Option(metavar="NAME", help="The tokenizer.  [default: the one that made the dataset]")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print everything as JSON.")] = False,
) -> None:
    """Print a dataset's lengths, weights and trained share, and warn of what would spoil a run."""
    from datastream.convert import dataset_stats
    from datastream.convert.inspect.painting import tokenizer_of
    from datastream.store.dataset import open_dataset

    dataset = open_dataset(folder)
    found = dataset_stats(dataset, tokenizer_of(dataset, tokenizer, without="End-of-turn tokens are not checked"))
    if as_json:
        print_json(found)
        return
    lines = [
        f"{found.samples:,} samples, in {found.rollouts:,} rollouts and {found.groups:,} groups",
        f"{found.tokens:,} tokens, of which {found.targets:,} are trained ({found.trained_share:.1%})",
    ]
    if found.images:
        lines.append(
            f"{found.images:,} images ({found.distinct_images:,} distinct) in {found.samples_with_images:,} samples, "
            f"which take {found.image_tokens:,} of the tokens"
        )
    sharing = f"Sharing prefixes computes {found.sharing['rollouts']:.2f} times fewer tokens in a step of 8 rollouts"
    if found.groups < found.rollouts:
        sharing += f", and {found.sharing['groups']:.2f} times fewer in one of 8 groups"
    lines += [
        f"Channels: {', '.join(found.channels) or 'none'}",
        sharing,
        f"\nSamples by length ({', '.join(f'{name} {value:,}' for name, value in found.length.items())})",
        *_bars(found.length_histogram),
        "\nTrained tokens by weight",
        *_bars(found.weight_histogram),
    ]
    print(printable("\n".join(lines)), flush=True)
    for problem in found.warnings:
        places = [(number, dataset.place_of(number)) for number in problem.examples]
        examples = ", ".join(f"{number} ({place})" if place else str(number) for number, place in places)
        print_problem("warning", f"{problem.count:,} {problem.message}. See sample {examples}.")


def _bars(bins: "list[HistogramBin]") -> list[str]:
    most = max((one.count for one in bins), default=0)
    labels = [f"{one.low:,g}" if one.low == one.high else f"{one.low:,g} to {one.high:,g}" for one in bins]
    width, digits = max(map(len, labels), default=0), len(f"{most:,}")
    return [
        f"  {label:>{width}}  {one.count:>{digits},}  {'#' * -(-40 * one.count // most)}".rstrip()
        for label, one in zip(labels, bins, strict=True)
    ]
