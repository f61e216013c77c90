"""`datastream queue`"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from datastream.cli.terminal import printable

_SOURCE = (
    "{waiting_rollouts:,} rollouts waiting and {assembling_rollouts:,} assembling, {served_samples:,} of "
    "{received_samples:,} samples served, {received_per_second:,.1f} received a second"
)


def queue(
    url: Annotated[str, typer.Argument(metavar="URL", help="The URL that `datastream serve` printed.")],
    token: Annotated[str | None, typer.Option(help="The server's token.  [default: $DATASTREAM_TOKEN]")] = None,
    tls_root: Annotated[
        Path | None, typer.Option(help="A PEM certificate to trust, if the server's is self-signed.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list with one object for each queue.")] = False,
) -> None:
    """Show a running queue: how many rollouts wait, how fast they come and go, and how many were dropped."""
    from datastream.wire.client import Client

    with Client(url, token, tls_root=tls_root, reconnect=3) as client:
        queues = client.status()
    if as_json:
        print(json.dumps(queues, indent=2))
    else:
        print("\n\n".join(map(_describe, queues)) or "The queue has had no rollout and no trainer yet.")


def _describe(queue: dict[str, Any]) -> str:
    run = {None: "none yet", "": "one without a name"}.get(queue["run"], "{run}")
    lines = {
        "run": f"{run}, which has ended" if queue["ended"] else run,
        "assembling": "{assembling_rollouts:,} rollouts in {assembling_groups:,} groups that lack rollouts or scores",
        "waiting": "{waiting_rollouts:,} rollouts in {waiting_samples:,} samples",
        "received": "{received_samples:,} samples in {puts:,} puts, {received_per_second:,.1f} a second",
        "served": "{served_samples:,} samples in {steps:,} steps, {served_per_second:,.1f} a second",
        "held": "{held_steps:,} steps, until they are released",
        "last step": "{step}, at weight version {policy_version}",
        "staleness": "{mean_staleness:.1f} versions on average, {max_staleness} at most",
        "too stale": "{stale_groups:,} groups of {stale_samples:,} samples in all",
        "no signal": "{passed_over_groups:,} groups of {passed_over_samples:,} samples in all, passed over",
        "timed out": "{timed_out_rollouts:,} rollouts, with {timed_out_groups:,} whole groups",
        "evaluation": "{evaluation_rollouts:,} rollouts",
        "set aside": "{set_aside_groups:,} groups of {set_aside_samples:,} samples in all",
    }
    if queue["step"] is None:
        lines["last step"] = "none yet"
    if queue["max_staleness"] is None:
        lines["staleness"] = "unknown"
    if queue["last_set_aside"] is not None:
        lines["set aside"] += ". The last: {last_set_aside}"
    title = "Rollouts that name no adapter" if queue["adapter"] is None else f"Adapter {queue['adapter']}"
    rows = [title, *(f"  {name:<10} {line.format_map(queue)}" for name, line in lines.items())]
    if list(queue["sources"]) != ["default"]:
        rows += [f"  source     {name}: {_SOURCE.format_map(counts)}" for name, counts in queue["sources"].items()]
    return "\n".join(printable(row.replace("\n", r"\n")) for row in rows)
