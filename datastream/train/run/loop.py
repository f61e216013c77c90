"""`datastream train`: a trainer, a feed of steps and a folder, in one loop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from datastream.errors import ConfigError, DatastreamError, TrainingError
from datastream.losses.objective import Objective
from datastream.losses.tokens import REFERENCE
from datastream.model.traits import decoder_of, layers_of
from datastream.sample.samples import SampleSequence
from datastream.stream.parallel import world
from datastream.stream.step import Step
from datastream.train import validate
from datastream.train.config import TrainConfig
from datastream.train.feeds import DatasetFeed, Feed
from datastream.train.modules.models import checked_device, empty_model, map_model, tokenizer_of, with_token_ids
from datastream.train.modules.selector import select_layers
from datastream.train.ranks import Ranks
from datastream.train.run.data import open_held_out, queue_url
from datastream.train.run.evaluation import Evaluation
from datastream.train.run.folder import RunFolder
from datastream.train.run.logs import MetricsLog, check_loggers
from datastream.train.run.queue_feed import QueueFeed
from datastream.train.saving import checkpoints, weights
from datastream.train.saving.chat import with_template_of
from datastream.train.trainer import Role, Trainer
from datastream.train.updates import Updates

# A checkpoint that fell behind would let a later --resume undo the run, and would make a queue hold every later step.
_SAVE_EVERY_ONCE_STOPPED = 100


@contextmanager
def process_group(config: TrainConfig) -> Iterator[None]:
    """Join the ranks that torchrun has started, if it has."""
    device = checked_device(config.device)
    joins = world()[1] > 1 and not dist.is_initialized()
    try:
        if joins:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        yield
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            f"rank {world()[0]} is out of memory. Try --bf16, --activation-checkpointing, a lower --max-tokens, "
            f"--strategy fsdp or --lora-rank. ({str(error).splitlines()[0]})"
        ) from None
    except RuntimeError as error:
        if isinstance(error, DatastreamError) or not (isinstance(error, dist.DistError) or "gloo" in str(error)):
            raise
        raise TrainingError(
            f"rank {world()[0]} has lost another rank, whose own output has the cause. Once that is fixed, "
            f"go on with --resume. ({str(error).splitlines()[0]})"
        ) from None
    # Not after an error: it would wait for ranks that are themselves waiting for this one, and the job would hang.
    if joins:
        dist.destroy_process_group()


class TrainingRun:
    """Checks everything that can be known before the first step. `data` is None if the config names a queue."""

    def __init__(self, config: TrainConfig, data: SampleSequence | None, resume: bool, allow_changes: bool) -> None:
        assert config.out is not None
        self._allow_changes = allow_changes
        self._ranks = Ranks(config.cp)
        self.folder = RunFolder(Path(config.out).expanduser(), self._ranks, resume)
        self._objective = objective = objective_of_run(config, data)
        self._updates = Updates(config, objective)
        self._feed = self._open_feed(config, data, objective)
        self._saved = self._newest_checkpoint()
        if self._saved is not None:
            self._feed.seek(checkpoints.read_record(self._saved).extra["position"])
        check_loggers(config)
        held_out = open_held_out(config, data)
        self._evaluation = Evaluation(held_out, config, objective)

        torch.manual_seed(config.seed)
        tokenizer = tokenizer_of(str(config.model))
        with self._ranks.together():
            models = _load_models(config, REFERENCE in objective.supplied, self._ranks)
        _check_models(config, models, tokenizer, data, list(held_out.values()))
        self._data, self._own_tokenizer = data, tokenizer
        self._tokenizer = with_template_of(data, tokenizer, allow_changes)
        self.step, self.steps = 0, len(self._feed)
        self.config = self._settled(config, objective, tokenizer)
        if self._saved is not None:
            self.folder.check_same_run(self.config, allow_changes)
        self._body = decoder_of(models[Role.ACTOR])
        self.trainer = Trainer(models, msgspec.structs.replace(self.config, steps=self.steps * self._updates.most))
        for samples in filter(None, [data, *held_out.values()]):
            self.trainer.check_stored_reference(samples)
        self._feed.prepare(self.trainer, models, tokenizer)
        self._evaluation.plan(self.trainer)
        torch.manual_seed(config.seed + self._ranks.rank)  # or all ranks would drop the same units
        self._published: int | None = None
        """The version that has the weights as they are now, if there is one."""
        self._position = self._feed.position()
        self.saved_at_stop: Path | None = None

    def _open_feed(self, config: TrainConfig, data: SampleSequence | None, objective: Objective) -> Feed:
        if data is None:
            return QueueFeed(queue_url(config) or "", config, self._updates, self.folder, self._ranks)
        if (config.bad_rollouts, config.old_rollouts, config.tls_root) != ("error", "error", None):
            raise ConfigError("bad_rollouts, old_rollouts and tls_root apply only to a queue. Leave them out.")
        self._updates.check_rewards(data)
        validate.refuse_problems(data, self._updates.objective_for(data), None, config)
        validate.warn_of_truncated_answers(data, objective)
        return DatasetFeed(data, config, objective, self._updates, self._ranks)

    def _newest_checkpoint(self) -> Path | None:
        steps = self._ranks.broadcast(weights.numbers_in(self.folder.checkpoints))
        return weights.numbered(self.folder.checkpoints, steps[-1]) if steps else None

    def _settled(self, config: TrainConfig, objective: Objective, tokenizer: Any) -> TrainConfig:
        """Return the settings with their defaults filled in, which a resumed run so keeps."""
        casts = config.precision.cast_weights is not False
        return msgspec.structs.replace(
            config,
            loss=objective.config,
            steps=self.steps,
            epochs=None,
            device=str(checked_device(config.device)),
            lora=with_token_ids(config.lora, tokenizer),
            precision=msgspec.structs.replace(config.precision, cast_weights=casts),
            publish_every=config.publish_every or (1 if self._feed.is_online else None),
        )

    def describe(self) -> Iterator[str]:
        """Yield what was decided at start-up, a line for each thing."""
        config = self.config
        yield "backend: {} ({})".format(*self.trainer.backend())
        yield from self._feed.describe()
        recomputed = config.activation_checkpointing.apply_to
        for name, apply_to in (("bfloat16 MLPs", config.precision.apply_to), ("activation checkpointing", recomputed)):
            if apply_to:
                count = len(layers_of(self._body))
                yield f"{name}: {len(select_layers(apply_to, count))} of {count} layers"
        if config.lora:
            yield f"LoRA: {self.trainer.describe_adapter()}"
        if self._objective.reads(REFERENCE):
            yield f"reference: {self._describe_reference()}"

    def _describe_reference(self) -> str:
        config = self.config
        if REFERENCE not in self._objective.supplied:
            return f"the data's {REFERENCE}"
        if config.reference is None and config.lora and config.lora.start_from:
            return f"{config.model} with the adapter {config.lora.start_from}"
        return str(config.reference or config.model)

    @contextmanager
    def started(self) -> Iterator[None]:
        """Take the folder, and go on from its newest checkpoint if it has one. A refusal comes before any change."""
        with self.folder.held(), _stop_signals() as self._check_stop:
            if self._newest_checkpoint() != self._saved:
                raise TrainingError(f"another run has gone on in {self.folder.path} meanwhile. Start this one again.")
            if self._saved is None:
                self.folder.check_can_start_anew(self._feed.is_online)
            else:
                extra = self.trainer.load_checkpoint(self._saved, allow_changes=self._allow_changes)
                self.step = extra["step"]
                newest = self._ranks.broadcast(weights.numbers_in(self.folder.weights)[-1:])
                self._published = extra["published"] if [extra.get("published")] == newest else None
            self._feed.start(self._check_stop)
            self.folder.record_settings(self.config)
            self._prune()  # a kill may have come before it
            yield

    def train(self) -> Iterator[dict[str, Any]]:
        """Yield each step's metrics, and then save the model. A run that has to stop saves a checkpoint."""
        with ExitStack() as stack:
            self._log = None
            with self._ranks.together():
                if self._ranks.is_first:
                    log = MetricsLog(self.folder.path, self.step, self.config, self.folder.run_id)
                    self._log = stack.enter_context(log)
            try:
                yield from self._steps()
            except (DatastreamError, OSError) as error:
                if self._ranks.size == 1 or getattr(error, "is_on_all_ranks", False):
                    self._save_at_stop()
                raise
        self._feed.finish()
        self._save_model()

    def _save_model(self) -> None:
        """A finished run may have been taken further. Its model stays until the new one is whole."""
        model = self.folder.model
        new = model.with_name(f"{model.name}.new")
        with self._ranks.together():
            if self._ranks.is_first:
                weights.discard(new)
        self.trainer.save_model(new, tokenizer=self._own_tokenizer, data=self._data, allow_changes=self._allow_changes)
        with self._ranks.together():
            if self._ranks.is_first:
                weights.discard(model)
                new.rename(model)

    def _steps(self) -> Iterator[dict[str, Any]]:
        config, steps = self.config, iter(self._feed)
        save_every = config.save_every or (_SAVE_EVERY_ONCE_STOPPED if self._saved else None)
        initial = self._evaluation.measure(self.trainer, "initial_") if config.eval_on_start and not self.step else {}
        if config.publish_every:
            self._publish()
        while self.step < self.steps:
            with self._ranks.together():
                self._check_stop()
            with self._ranks.together():
                try:
                    step, facts = next(steps)
                except (RuntimeError, OSError):
                    self._check_stop()  # the signal may have ended the loader's workers too
                    raise
            metrics = self._update(step)
            if metrics is None:
                continue
            metrics, initial = metrics | facts | initial, {}
            self._count_step()
            try:
                if self._is_due(config.eval_every or self.steps):
                    metrics |= self._evaluation.measure(self.trainer)
                if self._is_due(config.publish_every):
                    metrics["weight_version"] = self._publish()
            finally:
                self._write(metrics)
            if self._is_due(save_every):
                self._save()
            if self._is_due(save_every or 1):
                self._prune()
            yield metrics

    def _update(self, step: Step) -> dict[str, Any] | None:
        """Return the step's metrics, or None if it has failed and comes again."""
        started = time.perf_counter()
        try:
            step, metrics = self._updates.apply(self.trainer, step)
        except TrainingError as error:
            if self._updates.is_under_way or not self._feed.take_back(error):
                raise
            return None
        if not metrics["skipped"]:
            self._published = None
        self._feed.trained(step)
        names = {f"loss/{number}": f"loss/{name}" for number, name in enumerate(self.config.sources)}
        metrics = {names.get(key, key): value for key, value in metrics.items()}
        return metrics | {"step": self.step, "seconds": round(time.perf_counter() - started, 3)}

    def _count_step(self) -> None:
        self.step, self._position = self.step + 1, self._feed.position()

    def _write(self, metrics: dict[str, Any]) -> None:
        if self._log is not None:
            self._log.write(metrics)

    def _is_due(self, every: int | None) -> bool:
        return every is not None and (self.step % every == 0 or self.step == self.steps)

    def _publish(self) -> int:
        """Return the version that has the weights. A new one of the same weights would make rollouts look stale."""
        if self._published is None:
            tokenizer = None if self._feed.is_online else self._tokenizer
            keep = max(self.config.keep, self._feed.versions_in_use)
            self._published = self.trainer.publish(
                self.folder.weights, tokenizer=tokenizer, keep=keep, allow_changes=True
            )
        return self._published

    def _save(self) -> Path:
        with self._ranks.together():
            if self._log is not None:
                self._log.sync()
        path = weights.numbered(self.folder.checkpoints, self.step)
        extra = {"step": self.step, "position": self._position, "published": self._published}
        self.trainer.save_checkpoint(path, extra)
        return path

    def _save_at_stop(self) -> None:
        if self._updates.is_under_way:  # its earlier updates cannot be taken back, so the run goes on after it
            self._published = None
            self._write({"step": self.step, "loss": None, "stopped_part_way": True})
            self._count_step()
        if self.step and self._newest_checkpoint() != weights.numbered(self.folder.checkpoints, self.step):
            self.saved_at_stop = self._save()

    def _prune(self) -> None:
        """Remove old checkpoints, and release the steps that no checkpoint which is left would ask for again."""
        with self._ranks.together():
            if self._ranks.is_first and self.step:
                weights.prune(self.folder.checkpoints, self.config.keep)
                self._feed.release(min([self.step, *weights.numbers_in(self.folder.checkpoints)]))


def objective_of_run(config: TrainConfig, data: SampleSequence | None) -> Objective:
    """Return the loss. It is supplied with the reference's log-probs if the run has to load a reference model."""
    objective = Objective.of(config.loss)
    if not objective.reads(REFERENCE):
        if config.reference:
            raise ConfigError(
                "a reference model is given, but kl_coef is 0, so nothing would use it. Set kl_coef, or leave it out."
            )
        return objective
    is_stored = data is not None and REFERENCE in data.schema.names
    if config.reference or objective.needs_mismatched or not is_stored:
        return objective.supplying(REFERENCE)
    return objective


def _load_models(config: TrainConfig, has_reference: bool, ranks: Ranks) -> dict[Role, Any]:
    load, name = map_model if ranks.is_first else empty_model, str(config.model)
    models = {Role.ACTOR: load(name)}
    if has_reference:
        lora, reference = config.lora, config.reference
        is_shared = lora is not None and (reference is None or (reference == name and not lora.start_from))
        models[Role.REFERENCE] = models[Role.ACTOR] if is_shared else load(reference or name)
    if config.critic is not None:
        critic = config.critic.model or name
        models[Role.CRITIC] = map_model(critic, needs_head=False) if ranks.is_first else empty_model(critic)
    return models


def _check_models(
    config: TrainConfig,
    models: dict[Role, Any],
    tokenizer: Any,
    data: SampleSequence | None,
    held_out: list[SampleSequence],
) -> None:
    trained = [] if data is None else [data]
    for samples in (*trained, *held_out):
        validate.check_tokenizer(samples, tokenizer)
    for role, model in models.items():
        for samples in (*trained, *held_out) if role is Role.ACTOR else trained:
            validate.refuse_problems(samples, None, model, config)
    for other in {config.reference, config.critic and config.critic.model} - {None, config.model}:
        validate.check_same_vocabulary(tokenizer, tokenizer_of(str(other)))


class StoppedError(TrainingError):
    """A signal has asked the run to stop."""

    signal_number = 0


@contextmanager
def _stop_signals() -> Iterator[Callable[[], None]]:
    """Put Ctrl-C and SIGTERM off until the function that this gives is called. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and received and world()[1] == 1:  # torchrun itself passes a Ctrl-C on again
            raise KeyboardInterrupt
        received.append(number)

    def check() -> None:
        if received:
            error = StoppedError(f"the run was stopped by {signal.Signals(received[0]).name}. Go on with --resume.")
            error.signal_number = received[0]
            raise error

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, note))
        yield check
