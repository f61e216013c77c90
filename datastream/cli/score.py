"""`datastream score`"""

import json
import math
from typing import Annotated

from typer import Argument, Option

from datastream.cli.terminal import printable, progress_bar
from datastream.errors import ConfigError, check_count


def score(
    folder: Annotated[str, Argument(metavar="DIR", help="The dataset.")],
    model: Annotated[str, Option(metavar="NAME", help="The model's folder, or its name on the Hub.")],
    out: Annotated[
        str | None, Option(metavar="DIR", help="A new folder for a copy of the dataset that has the scores.")
    ] = None,
    channel: Annotated[
        str | None, Option(metavar="NAME", help="Store each token's log-prob under this name, such as ref_log_probs.")
    ] = None,
    top_k: Annotated[
        int | None, Option(metavar="K", help="Store the K likeliest tokens, for topk_distillation.")
    ] = None,
    temperature: Annotated[float, Option(help="Divides the logits.")] = 1.0,
    max_tokens: Annotated[int | None, Option(help="The most tokens in one forward pass.")] = None,
    bf16: Annotated[
        bool | None, Option("--bf16/--no-bf16", help="Compute in bfloat16.  [default: if the GPU can]")
    ] = None,
    device: Annotated[str | None, Option(help="A torch device.  [default: cuda if there is one, else cpu]")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Print a model's loss on a dataset, and store its log-probs so that a reference or a teacher runs only once."""
    from datastream.store.writer import check_can_create, write_dataset
    from datastream.train.config import PrecisionConfig, TrainConfig
    from datastream.train.run.data import open_checked

    if top_k is not None:
        check_count("--top-k", top_k)
    if (out is None) != (channel is None and top_k is None):
        raise ConfigError("to store scores, give --out together with --channel NAME or --top-k K.")
    config = TrainConfig(temperature=temperature, max_tokens=max_tokens, precision=PrecisionConfig(autocast=bf16))
    data = open_checked(folder)
    if out is not None:
        check_can_create(out)
    from datastream.train.scoring import Scored, frozen_network, score_channels  # torch takes seconds to import

    added, network = score_channels(channel, top_k), frozen_network(model, data, config, device)
    with progress_bar() as progress:
        task = progress.add_task("samples", total=len(data))
        scored = Scored(data, added, network, config, lambda count: progress.advance(task, count))
        if out is None:
            for number in range(len(data.chunk_starts) - 1):
                scored.verified_chunk(number)
        else:
            write_dataset(out, scored)
    loss = scored.loss_sum / scored.targets
    result = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "targets": scored.targets}
    lines = ["Loss {loss:.4f} and perplexity {perplexity:.2f}, over {targets:,} trained tokens.".format_map(result)]
    if out is not None:
        lines.append(f"Wrote {out}, with {' and '.join(each.name for each in added)}.")
    print(json.dumps(result) if as_json else printable("\n".join(lines)))
