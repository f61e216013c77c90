"""A run's steps from a rollout queue. The first rank opens each step, and every rank fetches its own samples of it."""

import dataclasses
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError, DatastreamWarning, QueueError, QueueTimeoutError, SampleError, TrainingError
from datastream.sample.samples import Samples, SampleSequence
from datastream.stream.parallel import Parallel
from datastream.stream.step import Step
from datastream.train import validate
from datastream.train.config import TrainConfig
from datastream.train.feeds import Feed
from datastream.train.modules.lora import configured_ref
from datastream.train.ranks import Ranks
from datastream.train.run.folder import RunFolder
from datastream.train.run.sampler_gap import SamplerGapWatch
from datastream.train.saving.weights import numbers_in
from datastream.train.steps import steps_of, stream_for
from datastream.train.trainer import Role, Trainer
from datastream.train.updates import Updates
from datastream.wire import Client, QueueStep
from datastream.wire.calls import checked_mix, tenant_of
from datastream.wire.joining import concatenated, without_unset
from datastream.wire.protocol import DEFAULT_SOURCE, StepChangedError

_LOGGED_BY_SOURCE = ("waiting_rollouts", "assembling_rollouts", "received_per_second", "stale_groups")
_LOGGED = (
    *_LOGGED_BY_SOURCE,
    "served_per_second",
    "mean_staleness",
    "max_staleness",
    "set_aside_groups",
    "timed_out_rollouts",
)
_MOST_TRIES = 100
_LONGEST_CONNECTING, _LONGEST_FAREWELL = 60.0, 5.0
# Between two waits, the ranks hear of each other and of a signal to stop.
_LONGEST_WAIT = 2.0


class QueueFeed(Feed):
    """Yields a queue's steps, and the same again after a restore. Groups that cannot be trained are set aside."""

    is_online = True

    def __init__(self, url: str, config: TrainConfig, updates: Updates, folder: RunFolder, ranks: Ranks) -> None:
        if config.steps is None:
            raise ConfigError("a queue has no end, and so no epochs. Give the length of the run with --steps.")
        if config.max_length is not None:
            raise ConfigError("max_length does not apply to a queue. Limit the length where rollouts are sampled.")
        if config.refill and config.critic:
            raise ConfigError(
                "with a critic, equal rewards still give advantages, so refill would waste them. Leave it out."
            )
        self._mix = checked_mix(config.queue_shares)
        self._wants_advantages = updates.makes_advantages(Samples())  # for samples that bring none
        self._url, self._config, self._updates, self._folder, self._ranks = url, config, updates, folder, ranks
        self._adapter = configured_ref(config.lora) if config.lora and config.lora.name else None
        self._length, self._next = config.steps, 0
        self._tries, self._waited = 0, 0.0
        self._last_updated: int | None = None
        """The newest published version when this process last changed the weights."""
        self._has_first_weights = True
        with Client(url, tls_root=config.tls_root, reconnect=min(config.queue_timeout, _LONGEST_CONNECTING)) as client:
            client.counters(adapter=self._adapter)  # fails now if the queue is out of reach

    def __len__(self) -> int:
        return self._length

    def prepare(self, trainer: Trainer, models: Mapping[Role, Any], tokenizer: Any) -> None:
        self._trainer, self._models, self._tokenizer = trainer, models, tokenizer
        self._gaps = SamplerGapWatch(self._config, trainer, self._ranks)

    def describe(self) -> Iterator[str]:
        yield f"layout: {self._config.layout}, for each step"
        if self._mix:
            total = sum(self._mix.values())
            yield "mix: " + ", ".join(f"{name} {share / total:.1%}" for name, share in self._mix.items())

    def start(self, check_stop: Callable[[], None]) -> None:
        """Take the queue for this run."""
        self._check_stop = check_stop
        config, self._run = self._config, self._ranks.broadcast(self._folder.name_for_queue(self._config))
        self._client = Client(self._url, tls_root=config.tls_root, reconnect=config.queue_timeout, run=self._run)
        status: dict[str, Any] = {}
        with self._ranks.together():
            if self._ranks.is_first:
                self._client.claim(adapter=self._adapter, old_rollouts=config.old_rollouts)
                (status,) = (queue for queue in self._client.status() if queue["adapter"] == tenant_of(self._adapter))
        status = self._ranks.broadcast(status)
        self._set_aside_groups = status["set_aside_groups"]
        self._follow(status)

    def _follow(self, status: dict[str, Any]) -> None:
        """Keep the weights that the server's limit lets workers use, and tell of groups that were set aside."""
        limit = status["max_staleness_allowed"]
        self.versions_in_use = 0 if limit is None else limit + 2  # a version is published before its step is asked for
        if status["set_aside_groups"] > self._set_aside_groups:
            warnings.warn(f"{status['last_set_aside'].rstrip('.')}. Set aside.", DatastreamWarning, stacklevel=2)
        self._set_aside_groups = status["set_aside_groups"]

    def __iter__(self) -> Iterator[tuple[Step, dict[str, Any]]]:
        while self._next < self._length:
            started = time.perf_counter()
            try:
                self._step = step = self._open()
                share = self._checked(step)
                self._waited += time.perf_counter() - started
                if share is None:
                    continue
                facts = self._metrics(step) | self._sampler_gap(step)
            except StepChangedError:  # the server has started on a new folder since
                continue
            taken = self._next = self._next + 1
            yield share, facts
            if self._next == taken:
                self._tries, self._waited = 0, 0.0

    def _metrics(self, step: QueueStep) -> dict[str, Any]:
        metrics = {f"queue/{name}": step.status[name] for name in _LOGGED}
        if list(step.status["sources"]) != [DEFAULT_SOURCE]:
            for source, counts in step.status["sources"].items():
                metrics |= {f"queue/source/{source}/{name}": counts[name] for name in _LOGGED_BY_SOURCE}
        return step.reward_measures(self._config.reward_key) | metrics | {"queue/wait_seconds": round(self._waited, 3)}

    def _sampler_gap(self, step: QueueStep) -> dict[str, float]:
        objective = self._updates.objective_for(step)
        if self._version == self._last_updated or not (
            objective.kind == "policy" or objective.reads("rollout_log_probs")
        ):
            return {}
        # Until the first update, whatever has been sampled for this run comes from the weights that it has.
        versions = [None, *range(self._version + 1)] if self._has_first_weights else [self._version]
        return self._gaps.measure(self._next, step, step.sampled_by(versions))

    def trained(self, step: Step) -> None:
        if not step.skip:
            self._last_updated, self._has_first_weights = self._version, False
        if self._config.critic:
            with self._ranks.together():
                if self._ranks.is_first:
                    with suppress(StepChangedError):  # a new queue has no such step to show
                        self._step.record_advantages(step.samples.take(np.argsort(step.indices)))

    def _open(self) -> QueueStep:
        config, deadline, opening = self._config, time.monotonic() + self._config.queue_timeout, None
        self._version = self._ranks.broadcast(numbers_in(self._folder.weights)[-1:])[0]
        while opening is None:
            with self._ranks.together():
                self._check_stop()
                left = max(deadline - time.monotonic(), 0)
                try:
                    if self._ranks.is_first:
                        opening = self._client.open_step(
                            self._next,
                            batch_size=config.batch_size,
                            policy_version=self._version,
                            adapter=self._adapter,
                            timeout=min(left, _LONGEST_WAIT),
                            skip_oversized=config.bad_rollouts == "skip",
                            refill=config.refill,
                            share_routing=config.share_routing,
                            mix=self._mix,
                            advantages=self._wants_advantages,
                            normalize=config.normalize_advantages,
                            reward_key=config.reward_key,
                        )
                except QueueTimeoutError:
                    if left <= _LONGEST_WAIT:
                        raise
            opening = self._ranks.broadcast(opening)
        self._follow(opening.status)
        return self._client.attach(opening)

    def _checked(self, opened: QueueStep) -> Step | None:
        """Return None if some groups had to be set aside."""
        try:
            with self._ranks.together():
                step = self._step_of(opened, self._ranks.parallel)
                self._check_own_part(opened, step)
        except validate.BAD_DATA:
            faults = self._bad_groups(opened)
            if not faults:
                raise
            self._set_aside(opened, faults)
            return None
        return step

    def _step_of(self, samples: SampleSequence, parallel: Parallel) -> Step:
        config, objective = self._config, self._updates.objective_for(samples)
        options = {"shuffle": False, "filter_zero_advantages": self._updates.filters, "parallel": parallel}
        # The same step in every epoch, so that it has the run's number.
        stream = stream_for(samples, len(samples), config, objective, epochs=self._next + 1, **options)
        return steps_of(stream, self._trainer.config, objective, self._trainer.can_share, on_use=True)[self._next]

    def _check_own_part(self, opened: QueueStep, step: Step) -> None:
        """Check the samples that this rank has to fetch anyway. Making batches refuses an image that does not fit."""
        if self._updates.remakes_steps(opened) or self._updates.objective_for(opened).kind == "preference":
            self._check(opened[:])
            if opened.image_processor:
                list(step)
        else:
            own = np.unique(np.concatenate([batch.plan.indices for batch in step]))
            if len(own):
                self._check(opened.take(own))

    def _check(self, samples: Samples) -> None:
        if self._tokenizer is not None:
            validate.check_tokenizer(samples, self._tokenizer)
        for model in self._models.values():
            validate.refuse_problems(samples, None, model, self._config)
        validate.refuse_problems(samples, self._updates.objective_for(samples), None, self._config)
        self._updates.check_rewards(samples)

    def _bad_groups(self, opened: QueueStep) -> dict[int, str]:
        """Return the first sample and the fault of each group to set aside. Each rank looks at some of the groups."""
        groups = opened.sample_index.group
        own = np.unique(groups)[self._ranks.rank :: self._ranks.size]
        with self._ranks.together():
            rows = np.flatnonzero(np.isin(groups, own))
            samples = opened.take(rows)

            def alone(leaders: NDArray[np.int64]) -> Samples:
                return concatenated([without_unset(samples.take(np.flatnonzero(np.isin(groups[rows], leaders))).table)])

            faults = dict(self._failing(own, alone)) if len(own) else {}
        faults = self._of_all_ranks(faults)
        if faults:
            return faults
        # Each group could be trained by itself. But a loss reads a channel of all of a step's samples, or of none.
        reads = self._of_all_ranks({int(leader): self._reads(alone(np.array([leader]))) for leader in own})
        ((usual, _),) = Counter(reads.values()).most_common(1)
        fault = "it gives the loss {}, but most groups give it {}. Let every worker set the same channels."
        return {leader: fault.format(names, usual) for leader, names in reads.items() if names != usual}

    def _failing(
        self, leaders: NDArray[np.int64], alone: Callable[[NDArray[np.int64]], Samples]
    ) -> Iterator[tuple[int, str]]:
        try:
            samples = alone(leaders)
            self._check(samples)
            list(self._step_of(samples, dataclasses.replace(self._ranks.parallel, dp_rank=0, dp_size=1)))
        except validate.BAD_DATA as error:
            if len(leaders) == 1:
                yield int(leaders[0]), str(error)
            else:
                for half in np.array_split(leaders, 2):
                    yield from self._failing(half, alone)

    def _reads(self, samples: Samples) -> str:
        names = self._updates.objective_for(samples).channels(validate.channels_of(samples))
        return " and ".join(["reward", *names] if self._updates.makes_advantages(samples) else names)

    def _of_all_ranks(self, own: dict[int, str]) -> dict[int, str]:
        return dict(sorted(item for part in self._ranks.gather(own) for item in part.items()))

    def take_back(self, error: TrainingError) -> bool:
        """If a few groups made the last step's loss infinite, set them aside, and tell that the step comes again."""
        groups = self._step.sample_index.group
        culprits = np.unique(groups[list(error.samples)]).tolist()
        if not 0 < len(culprits) <= len(np.unique(groups)) / 2:  # with more, the model has diverged
            return False
        self._next -= 1
        fault = "its loss is not finite. Check its advantages, weights and log-probs."
        self._set_aside(self._step, dict.fromkeys(culprits, fault))
        return True

    def _set_aside(self, step: QueueStep, faults: dict[int, str]) -> None:
        self._tries += 1
        with self._ranks.together():
            if self._ranks.is_first:
                row, fault = next(iter(faults.items()))
                more = f", and {len(faults) - 1:,} more groups" if len(faults) > 1 else ""
                problem = f"step {self._next} cannot train on {step.describe([row])[0]}{more}: {fault}"
                if self._config.bad_rollouts == "error":
                    raise SampleError(f"{problem} To set such groups aside, resume with --bad-rollouts skip.")
                if self._tries >= _MOST_TRIES:
                    raise SampleError(f"{problem} It has had bad groups {self._tries} times. Check the workers.")
                step.set_aside(list(faults), problem)

    def position(self) -> dict[str, Any]:
        return {"queue_step": self._next}

    def seek(self, position: dict[str, Any]) -> None:
        if "queue_step" not in position:
            raise ConfigError("the checkpoint is of a run on a dataset, but the data is now a queue.")
        self._next = position["queue_step"]
        self._has_first_weights = self._next == 0

    def release(self, steps: int) -> None:
        """Let the queue forget the first `steps` steps, which no restore will ask for."""
        self._client.release(steps - 1, adapter=self._adapter)

    def finish(self) -> None:
        """Tell the workers. The model is yet to be saved, so a server that is gone must not stop the run."""
        if self._ranks.is_first:
            with Client(
                self._url, tls_root=self._config.tls_root, reconnect=_LONGEST_FAREWELL, run=self._run
            ) as client:
                try:
                    client.finish(adapter=self._adapter)
                except QueueError as error:
                    warnings.warn(
                        f"the workers were not told that the run has ended: {error}", DatastreamWarning, stacklevel=2
                    )
