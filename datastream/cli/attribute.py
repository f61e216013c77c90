"""`datastream attribute`"""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from datastream.cli.terminal import printable, progress_bar
from datastream.cli.train import takes_train_flags

if TYPE_CHECKING:
    from datastream.train.config import TrainConfig

_LISTED = 5
_ONLY_FOR_TRAINING = (
    *("cp", "strategy", "eval_data", "eval_every", "eval_on_start", "save_every", "save_dtype", "publish_every"),
    *("tensorboard", "wandb", "loss.correction", "loss.distill_coef", "old_log_probs", "passes", "mini_batches"),
    *(
        "bad_rollouts",
        "old_rollouts",
        "tls_root",
        "reward_key",
        "queue_timeout",
        "compile",
        "refill",
        "share_routing",
        "fixed_shape",
        "max_sampler_gap",
    ),
)


@takes_train_flags(without=_ONLY_FOR_TRAINING)
def attribute(
    config: "TrainConfig",
    query: Annotated[str, typer.Option(metavar="DATA", help="A dataset with examples of the behaviour to explain.")],
    per_token: Annotated[bool, typer.Option("--per-token", help="Score each token, not only each sample.")] = False,
    eps_root: Annotated[
        float, typer.Option(help="Added under AdamW's square root, which has no derivative at 0.")
    ] = 1e-8,
    checkpoints: Annotated[
        int, typer.Option(help="Checkpoints to keep on disk. With fewer, more steps are computed again.")
    ] = 16,
    scratch: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="The folder for those checkpoints.  [default: the system's temporary folder]",
        ),
    ] = None,
) -> None:
    """Find which training samples raise or lower the loss on --query, and write their scores to a new dataset."""
    from datastream.store.writer import check_can_create
    from datastream.train.run.data import open_checked, open_data

    assert config.model is not None
    assert config.out is not None
    data, asked = open_data(config), open_checked(query)
    import msgspec  # after the quick checks, since torch takes seconds to import

    from datastream.attribution import magic
    from datastream.train import validate
    from datastream.train.modules import models
    from datastream.train.ranks import Ranks
    from datastream.train.run.loop import objective_of_run, process_group

    magic.check_settings(config, eps_root)
    objective_of_run(config, data)  # refuses a reference that nothing would use
    with process_group(config), progress_bar(counted=False) as bar:
        ranks = Ranks()
        with ranks.together():
            if ranks.is_first:
                check_can_create(config.out)
            else:
                warnings.simplefilter("ignore")  # the first rank speaks for all
        tokenizer = models.tokenizer_of(config.model)
        for samples in (data, asked):
            validate.check_tokenizer(samples, tokenizer)
        if config.reference:
            validate.check_same_vocabulary(tokenizer, models.tokenizer_of(config.reference))
        task = bar.add_task("attributing", total=1, visible=ranks.is_first)
        result = magic.attribute(
            models.load_model(config.model),
            data,
            asked,
            msgspec.structs.replace(
                config,
                device=str(models.checked_device(config.device)),
                lora=models.with_token_ids(config.lora, tokenizer),
            ),
            per_token=per_token,
            eps_root=eps_root,
            reference=models.load_model(config.reference) if config.reference else None,
            checkpoints=checkpoints,
            scratch=scratch,
            progress=lambda share: bar.update(task, completed=share),
        )
    if ranks.is_first:
        location, order = result.save(config.out).location, result.scores.argsort(kind="stable")
        print(f"The query's loss after training is {result.query_loss:.4f}.")
        for name, sign, numbers in (("Lower", -1, order[:_LISTED]), ("Raise", 1, order[::-1][:_LISTED])):
            listed = [f"{n} ({result.scores[n]:+.2e})" for n in numbers if sign * result.scores[n] > 0]
            print(f"{name} the query's loss most: {', '.join(listed) or 'none'}")
        print(printable(f"The scores are in {location}. See them with `datastream show --html`."))
