"""`datastream train`"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from datastream.cli.terminal import printable, progress_bar
from datastream.errors import ConfigError

if TYPE_CHECKING:
    from datastream.train.config import TrainConfig
    from datastream.train.run.loop import TrainingRun

# The key in the config file, its flag, its type and its help. The defaults are those of TrainConfig.
_FLAGS: list[tuple[str, str, Any, str]] = [
    ("model", "--model", str, "The model's folder, or its name on the Hub."),
    ("out", "--out", str, "A new folder for the results."),
    ("steps", "--steps", int, "Optimizer steps, instead of --epochs."),
    ("epochs", "--epochs", int, "Passes over the data.  [default: 1]"),
    (
        "batch_size",
        "--batch-size",
        int,
        "Conversations, episodes or pairs in one optimizer step, over all GPUs.  [default: 8]",
    ),
    ("step_tokens", "--step-tokens", int, "Instead of --batch-size: the most tokens in one step, over all GPUs."),
    ("fill", "--fill/--no-fill", bool, "Cut documents where a step ends, so that it has exactly --step-tokens."),
    ("lanes", "--lanes", int, "Deal the shards to this many lanes, so that each GPU reads only those of its own."),
    (
        "keep_groups",
        "--keep-groups/--no-keep-groups",
        bool,
        "Put all answers to a prompt in the same step. --batch-size then counts prompts.",
    ),
    (
        "layout",
        "--layout",
        Literal["auto", "packed", "tree"],
        "With tree, a prefix that samples share is computed once. auto uses it if it saves work.  [default: auto]",
    ),
    (
        "max_tokens",
        "--max-tokens",
        int,
        "The most tokens in one forward pass on one GPU. Lower it to save memory: the gradient stays the same.  "
        "[default: what fits on the GPU, or 2048 on a CPU, and at least the longest sample]",
    ),
    ("fixed_shape", "--fixed-shape/--no-fixed-shape", bool, "Pad every forward pass to --max-tokens, for --compile."),
    ("max_length", "--max-length", int, "The most tokens in a sample."),
    (
        "overlong",
        "--overlong",
        Literal["error", "truncate", "drop", "split"],
        "What to do with a sample over --max-length. split cuts a document into pieces.  [default: error]",
    ),
    (
        "mix",
        "--mix",
        list[str],
        "With several datasets, each one's share, once for each in their order. For shares that change at a step: "
        "--mix 0=9,1 --mix 500=1,1. With a queue, NAME=SHARE for each source.  [default: by size, or by arrival]",
    ),
    ("mix_by", "--mix-by", Literal["samples", "tokens"], "What the shares of --mix count.  [default: samples]"),
    (
        "mixed_templates",
        "--mixed-templates/--no-mixed-templates",
        bool,
        "Mix datasets although their chat templates differ. The model is saved with the first one's.",
    ),
    (
        "loss.name",
        "--loss",
        str,
        "SFT: cross_entropy. Preferences: dpo, simpo, kto. RL: ppo (also for GRPO), gspo, cispo, importance_sampling, "
        "rltt. Distillation: distillation, topk_distillation. Your own: module:function.  [default: cross_entropy]",
    ),
    ("loss.beta", "--beta", float, "The beta of dpo, simpo and kto.  [default: 0.1, and 2 for simpo]"),
    (
        "loss.distill_coef",
        "--distill-coef",
        float,
        "In RL, add this times the teacher's lead in log-prob to each token's advantage.  [default: 0]",
    ),
    (
        "loss.ignore",
        "--ignore-channel",
        list[str],
        "Train although the loss does not read this channel, such as advantages. Can be repeated.",
    ),
    ("loss.entropy_coef", "--entropy-coef", float, "The weight of an entropy bonus.  [default: 0]"),
    (
        "loss.correction",
        "--correction",
        Literal["none", "token_truncate", "token_mask", "rollout_truncate", "rollout_mask"],
        "Importance sampling for the difference between the inference engine's probabilities and the trainer's.  "
        "[default: none]",
    ),
    (
        "old_log_probs",
        "--old-log-probs/--no-old-log-probs",
        bool,
        "Compute the log-probs for PPO's ratio at the start of each step.",
    ),
    ("passes", "--passes", int, "How many times each step's samples are trained on, as PPO's epochs.  [default: 1]"),
    ("mini_batches", "--mini-batches", int, "Split each of those passes into this many optimizer steps.  [default: 1]"),
    ("loss.kl_coef", "--kl-coef", float, "The weight of the KL penalty to the reference.  [default: 0]"),
    (
        "loss.loop_weights",
        "--loop-weights",
        Literal["uniform", "progressive"],
        "How rltt weights the loops of a looped model.  [default: uniform]",
    ),
    ("reference", "--reference", str, "The reference model.  [default: the data's ref_log_probs, or else --model]"),
    (
        "temperature",
        "--temperature",
        float,
        "In RL, the temperature that the answers were generated with.  [default: 1]",
    ),
    ("optimizer.name", "--optimizer", Literal["adamw", "sgd"], "[default: adamw]"),
    ("optimizer.lr", "--lr", float, "The peak learning rate.  [default: 2e-5]"),
    (
        "optimizer.schedule",
        "--schedule",
        Literal["cosine", "linear", "constant", "wsd"],
        "How the learning rate decays. wsd holds it, and lowers it only in the last steps.  [default: cosine]",
    ),
    ("optimizer.min_lr", "--min-lr", float, "The learning rate that the schedule falls to.  [default: 0]"),
    ("optimizer.decay_steps", "--decay-steps", int, "With wsd, the last steps, in which the rate falls."),
    ("optimizer.decay_ratio", "--decay-ratio", float, "Those steps as a share of the run.  [default: 0.1]"),
    ("optimizer.warmup_steps", "--warmup-steps", int, "Steps of learning-rate warm-up.  [default: 0]"),
    ("optimizer.warmup_ratio", "--warmup-ratio", float, "The warm-up as a share of the run, such as 0.03."),
    (
        "optimizer.weight_decay",
        "--weight-decay",
        float,
        "Applies to all weights except biases and norms.  [default: 0]",
    ),
    ("optimizer.max_grad_norm", "--max-grad-norm", float, "Clips the gradient. 0 turns it off.  [default: 1]"),
    ("lora.rank", "--lora-rank", int, "Train a LoRA adapter of this rank instead of the whole model."),
    ("lora.experts", "--lora-experts/--no-lora-experts", bool, "Also adapt the experts of a mixture-of-experts model."),
    (
        "lora.tokens",
        "--lora-token",
        list[str],
        "With LoRA, also train this token's input and output embeddings. Can be repeated.",
    ),
    ("lora.start_from", "--lora-from", str, "A saved LoRA adapter to go on training."),
    ("freeze_vision", "--freeze-vision/--no-freeze-vision", bool, "Do not train a vision model's image encoder."),
    (
        "precision.autocast",
        "--bf16/--no-bf16",
        bool,
        "Compute in bfloat16, on float32 weights.  [default: if the GPU can]",
    ),
    (
        "activation_checkpointing.apply_to",
        "--activation-checkpointing/--no-activation-checkpointing",
        bool,
        "Save memory by computing each layer again in the backward pass.",
    ),
    ("compile", "--compile/--no-compile", bool, "Compile each decoder layer and the head, with torch.compile."),
    (
        "backend",
        "--backend",
        Literal["auto", "serial", "sdpa-reference", "varlen"],
        "The attention implementation. auto picks the fastest that is exact for the model.  [default: auto]",
    ),
    (
        "strategy",
        "--strategy",
        Literal["ddp", "fsdp"],
        "On several GPUs, copy the model to each (ddp) or shard it (fsdp).  [default: ddp]",
    ),
    ("cp", "--cp", int, "Context parallelism: split each sample's tokens over this many GPUs.  [default: 1]"),
    (
        "eval_data",
        "--eval-data",
        list[str],
        "A held-out dataset to evaluate on. Can be repeated.",
    ),
    ("eval_share", "--eval-share", float, "Hold out this share of DATA for evaluation, such as 0.05."),
    ("eval_every", "--eval-every", int, "Steps between evaluations.  [default: only after the last]"),
    ("eval_on_start", "--eval-on-start/--no-eval-on-start", bool, "Also evaluate before the first step."),
    (
        "save_dtype",
        "--save-dtype",
        Literal["float32", "bfloat16", "float16"],
        "The dtype of the saved model, and of the weights in DIR/weights.  [default: float32]",
    ),
    ("save_every", "--save-every", int, "Steps between checkpoints.  [default: only when the run has to stop]"),
    (
        "publish_every",
        "--publish-every",
        int,
        "Save the weights for rollout workers, in DIR/weights, after this many steps.  [default: 1 for a queue]",
    ),
    ("tensorboard", "--tensorboard/--no-tensorboard", bool, "Also log to DIR/tensorboard."),
    ("wandb", "--wandb", str, "Also log to this project of Weights & Biases."),
    (
        "bad_rollouts",
        "--bad-rollouts",
        Literal["error", "skip"],
        "What to do if a rollout from the queue cannot be trained. skip leaves out its group.  [default: error]",
    ),
    ("reward_key", "--reward-key", str, "If rewards are dictionaries, the entry to train on."),
    (
        "refill",
        "--refill/--no-refill",
        bool,
        "With a queue, pass over groups whose advantages are all zero, and fill each step with others.",
    ),
    (
        "share_routing",
        "--share-routing/--no-share-routing",
        bool,
        "With a queue, give the prompt that a group shares one routing, so that a tree computes it once.",
    ),
    (
        "max_sampler_gap",
        "--max-sampler-gap",
        float,
        "With a queue, stop if the inference engine's log-probs differ from the trainer's by more than this on "
        "average.  [default: 0.08]",
    ),
    ("queue_timeout", "--queue-timeout", float, "Seconds to wait for a queue's step or server.  [default: 600]"),
    (
        "old_rollouts",
        "--old-rollouts",
        Literal["error", "drop", "train"],
        "What to do if the queue holds rollouts that were generated for another run.  [default: error]",
    ),
    (
        "tls_root",
        "--tls-root",
        str,
        "A PEM certificate to trust, if the queue's is self-signed or from a private authority.",
    ),
    ("seed", "--seed", int, "Seeds the shuffling, dropout and LoRA's initial weights.  [default: 0]"),
    ("device", "--device", str, "A torch device.  [default: cuda if there is one, else cpu]"),
]
_SHOWN = (
    "queue/wait_seconds",
    "reward",
    "passed_over_fraction",
    "eval/reward",
    "margin",
    "accuracy",
    "entropy",
    "kl",
    "value_loss",
    "initial_eval_loss",
    "eval_loss",
    "eval_accuracy",
)
_METAVARS = {"model": "NAME", "out": "DIR", "loss.name": "NAME", "reference": "NAME", "eval_data": "DATA"}
_METAVARS |= {
    "lora.tokens": "TOKEN",
    "lora.start_from": "ADAPTER",
    "loss.ignore": "NAME",
    "mix": "[NAME=]SHARE",
    "reward_key": "KEY",
    "wandb": "PROJECT",
}
_LAYERS: dict[Any, Any] = {True: "all", False: (), None: None}


def _parsed_mix(entries: list[str]) -> list[Any] | dict[str, Any]:
    names: list[str] = []
    shares: list[Any] = []
    for entry in entries:
        name, _, share = entry.rpartition("=")
        names.append(name.strip())
        try:
            shares.append([float(part) for part in share.split(",")] if name and "," in share else float(share))
        except ValueError:
            raise ConfigError(
                f"--mix is {entry!r}, but it must be a number, STEP=SHARE,SHARE, or for a queue NAME=SHARE."
            ) from None
    if not any(names):
        return shares
    if not all(names) or len(set(names)) < len(names):
        raise ConfigError("--mix must name each source of a queue once, as in --mix code=0.3 --mix math=0.7.")
    return dict(zip(names, shares, strict=True))


def takes_train_flags(*, without: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command DATA, --config and the flags of `train`, other than those whose keys are in `without`.

    The command gets them as its first argument, a `TrainConfig` that has a model and an out.
    """
    about_data = "Files of chats or a dataset, several to mix, or the URL of `datastream serve`."
    options = {"data": Annotated[list[str] | None, typer.Argument(metavar="DATA...", help=about_data)]}
    for key, flag, kind, about in _FLAGS:
        if key not in without:
            options[key] = Annotated[kind | None, typer.Option(flag, metavar=_METAVARS.get(key), help=about)]
    options["config"] = Annotated[
        Path | None, typer.Option(metavar="FILE.toml", help="A file of settings. Flags override it.")
    ]
    names = {key: key.replace(".", "_") for key in options}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_config(**arguments: Any) -> None:
            from datastream.train.run.config_file import read_config

            given = {key: arguments.pop(name) for key, name in names.items()}
            given["activation_checkpointing.apply_to"] = _LAYERS[given.get("activation_checkpointing.apply_to")]
            given["mix"] = _parsed_mix(given.get("mix") or [])
            file, resume = given.pop("config"), arguments.get("resume", False)
            config = read_config(file, {key: value for key, value in given.items() if value != []}, resume)
            for key in ("model", "out"):
                if not getattr(config, key):
                    raise ConfigError(f"--{key} is missing. Give it, or set {key} in the config file.")
            command(config, **arguments)

        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [inspect.Parameter(names[key], keyword, default=None, annotation=options[key]) for key in options]
        parameters += [own.replace(kind=keyword) for own in list(inspect.signature(command).parameters.values())[1:]]
        vars(with_config)["__signature__"] = inspect.Signature(parameters)
        with_config.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_config

    return decorate


@takes_train_flags()
def train(
    config: "TrainConfig",
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the newest checkpoint in DIR, if any.")] = False,
    allow_changes: Annotated[
        bool, typer.Option("--allow-changes", help="Resume although a model or a setting is not as it was.")
    ] = False,
) -> None:
    """Train a transformers model, with SFT, preferences or RL. For several GPUs: torchrun -m datastream train ..."""
    from datastream.train.run.data import open_data, queue_url

    data = None if queue_url(config) else open_data(config, resume)
    from datastream.stream.parallel import world  # after the quick checks, since torch takes seconds to import
    from datastream.train.run.loop import StoppedError, TrainingRun, process_group

    with process_group(config):
        is_first = world()[0] == 0
        if not is_first:
            warnings.simplefilter("ignore")  # the first rank speaks for all
        run = TrainingRun(config, data, resume, allow_changes)
        try:
            with run.started():
                if is_first:
                    _show(run, resume)
                else:
                    for _ in run.train():
                        pass
        except StoppedError as error:
            if is_first:
                print(error, file=sys.stderr)
            raise SystemExit(128 + error.signal_number) from None
        finally:
            if is_first and run.saved_at_stop:
                print(printable(f"saved a checkpoint in {run.saved_at_stop}"), file=sys.stderr)
    if is_first:
        print(printable(f"Trained for {run.steps:,} steps. The model is in {run.folder.model}."))


def _show(run: "TrainingRun", resume: bool) -> None:
    print(printable("\n".join(run.describe())), file=sys.stderr)
    if resume:
        print(f"resuming at step {run.step}" if run.step else "no checkpoint: starting anew", file=sys.stderr)
    with progress_bar() as progress:
        for metrics in progress.track(run.train(), run.steps, run.step, description="steps"):
            print(_describe(metrics), file=sys.stderr)


def _describe(metrics: dict[str, Any]) -> str:
    line = "skipped: it has no trained token, or only zero advantages"
    if not metrics["skipped"]:
        line = "loss {loss:<8.4f} grad_norm {grad_norm:<8.3g} lr {lr:<9.2e} {seconds:.1f} s".format_map(metrics)
        if metrics["tokens_computed"] < metrics["tokens"]:
            line += "  computed {tokens_computed:,} of {tokens:,} tokens".format_map(metrics)
    for name, value in metrics.items():
        if value is not None and (name in _SHOWN or name.partition("/")[0] in _SHOWN):
            line += f"  {name} {value:.4f}"
    return printable(f"step {metrics['step']:<5} {line}")
