"""`Trainer`: the models of a run by role, and the two things that are asked of them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from enum import StrEnum
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from datastream.errors import ConfigError, check_choice
from datastream.losses import value
from datastream.losses.objective import LossFunction, Objective
from datastream.losses.tokens import REFERENCE
from datastream.model.fit import is_same_registration
from datastream.model.guards import Trainee
from datastream.model.probe import in_mode
from datastream.model.step import StepRunner
from datastream.sample.records import AdapterRef
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples, SampleSequence
from datastream.stream.batch import Batch
from datastream.stream.parallel import Parallel
from datastream.stream.step import Step
from datastream.train.config import CriticConfig, LoraConfig, LossConfig, OptimizerConfig, TrainConfig
from datastream.train.learner import Learner
from datastream.train.modules.lora import Adapters, configured_ref
from datastream.train.modules.models import checked_device, full_name
from datastream.train.modules.network import Critic, Network
from datastream.train.modules.placement import ModelPlacer
from datastream.train.modules.sizing import default_max_tokens
from datastream.train.ranks import Ranks
from datastream.train.saving.chat import with_template_of
from datastream.train.saving.checkpoints import Checkpoints
from datastream.train.saving.fingerprints import is_same_model, model_digest
from datastream.train.saving.saver import Saver
from datastream.train.steps import CROSS_ENTROPY, BatchesOrSamples, per_response_token, step_of


class Role(StrEnum):
    """Names one of a trainer's models: the actor, the critic or the reference."""

    ACTOR = "actor"
    CRITIC = "critic"
    REFERENCE = "reference"


class Trainer:
    """Trains transformers causal models, in place. Among several ranks, all make the same calls in the same order.

    Args:
        models: A model for each role. The critic's gets a value head. Under LoRA the actor's model may also be the
            reference, which is then that model as the run found it. Ranks other than the first may pass a model
            that is on the meta device, and then get the first rank's weights.
        loss: Your own loss, from log-probs and a batch to a loss for each token, in place of `config.loss.name`.
    """

    config: TrainConfig
    parallel: Parallel
    """This rank's share of each step, for the stream."""

    def __init__(
        self, models: Mapping[Role, Any], config: TrainConfig | None = None, *, loss: LossFunction | None = None
    ) -> None:
        self.config = config = config or TrainConfig()
        if config.device:
            checked_device(config.device)  # selects this rank's GPU, before the first collective can touch another
        self._ranks, self._models = Ranks(config.cp), {_as_role(role): model for role, model in models.items()}
        self.parallel = self._ranks.parallel
        self._objective = Objective.of(loss, config.loss)
        self._adapters = Adapters(self._models.get(Role.ACTOR))
        self._networks: dict[Role, Network] = {}
        self._learners: dict[str, Learner] = {}
        self._checkpoints = Checkpoints(config, self._ranks, self._adapters, self._networks, self._learners)
        self._saver = Saver(config, self._ranks, self._adapters, self._checkpoints)
        for role in sorted(self._models):
            self._add(role, self._models[role])
        if not (config.max_tokens or config.default_max_tokens):
            sizes = self._ranks.gather(default_max_tokens(self._networks.values(), config))
            self.config = msgspec.structs.replace(config, default_max_tokens=min(filter(None, sizes), default=None))

    def _add(self, role: Role, model: Any) -> None:
        config, critic = self.config, self.config.critic or CriticConfig()
        for other in self._networks:
            if self._models[other] is model:
                if (other, role) != (Role.ACTOR, Role.REFERENCE):
                    raise ConfigError(f"the {other} and the {role} are the same model. Give the {role} its own copy.")
                self._networks[role] = self._networks[other]
                return
        kind = Critic if role is Role.CRITIC else Network
        placer = ModelPlacer(model, config, self._ranks)
        with placer.on_loan():
            network = self._networks[role] = kind(model, config, placer.device)
        ref = None
        if config.lora and role is Role.ACTOR:
            ref = configured_ref(config.lora)
            self._adapters.add(ref, config.lora, config.seed)
        placer.place(network, trains=role is not Role.REFERENCE)
        if role is Role.CRITIC:
            objective = value.critic_objective(critic.clip, self._objective.reduction)
            self._learners[role] = Learner(network, objective, critic.optimizer or config.optimizer, self._ranks, None)
        elif role is Role.ACTOR and any(parameter.requires_grad for parameter in network.parameters()):
            self._add_actor_learner(self._objective, config.optimizer, ref)

    def _add_actor_learner(self, objective: Objective, optimizer: OptimizerConfig, ref: AdapterRef | None) -> None:
        name = ref.name if ref else None
        label = _label(Role.ACTOR, name)
        self._learners[label] = Learner(self._networks[Role.ACTOR], objective, optimizer, self._ranks, ref)
        if self._reads_stored_reference(objective):
            saved_adapter = name if name in self._adapters.starts else None  # a new one changes nothing yet
            self._checkpoints.first_models[label] = model_digest(self._adapters, saved_adapter)

    def _reads_stored_reference(self, objective: Objective) -> bool:
        return objective.reads(REFERENCE) and Role.REFERENCE not in self._models

    def check_stored_reference(self, samples: SampleSequence, adapter: AdapterRef | str | None = None) -> None:
        """Refuse `ref_log_probs` that the loss would read, if they are known to be of another model than the reference.

        That is the one that `config.reference` names, or else the actor as the run found it. `update` checks this too.
        """
        label = _label(Role.ACTOR, self._activate(Role.ACTOR, adapter))
        if label not in self._learners or not self._reads_stored_reference(self._learners[label].objective):
            return
        named = self.config.reference
        for scorer in samples.scorers.get(REFERENCE, ()):
            if named is None:
                fits = is_same_model(scorer.model_sha256, self._checkpoints.first_models[label])
            else:
                fits = full_name(named) == scorer.model
            if not fits:
                raise ConfigError(
                    f"the data's {REFERENCE} are those of {scorer.model}, which is not "
                    f"{named or 'the model that this run starts from'}. Score the data again, or name that model with "
                    "--reference (TrainConfig.reference in Python)."
                )

    def backend(self, role: Role = Role.ACTOR) -> tuple[str, str]:
        """Return the name of a role's attention backend, and why it is that one."""
        return self._network(role).backend

    def describe_adapter(self, adapter: AdapterRef | str | None = None) -> str:
        """Return a line that says which weights an adapter changes, and which it leaves alone."""
        name = self._activate(Role.ACTOR, adapter)
        return "none" if name is None else self._adapters.describe(name)

    def register_adapter(
        self,
        adapter: AdapterRef | str,
        lora: LoraConfig | None = None,
        *,
        loss: LossConfig | LossFunction | None = None,
        optimizer: OptimizerConfig | None = None,
    ) -> None:
        """Give the actor a new LoRA adapter, and freeze the rest. It replaces one that has its name or its slot."""
        self._network(Role.ACTOR)
        ref = AdapterRef(adapter) if isinstance(adapter, str) else adapter
        if self.config.strategy == "fsdp":
            raise ConfigError("an adapter cannot be added to a sharded model. Set config.lora, or use strategy 'ddp'.")
        objective = self._objective if loss is None else Objective.of(loss, self.config.loss)
        for name in self._adapters.add(ref, lora or self.config.lora or LoraConfig(), self.config.seed):
            del self._learners[_label(Role.ACTOR, name)]
        of_all_weights = self._learners.pop(Role.ACTOR, None)
        if of_all_weights is not None and of_all_weights.step:
            self._adapters.is_base_trained = True
        self._add_actor_learner(objective, optimizer or self.config.optimizer, ref)

    def remove_adapter(self, adapter: AdapterRef | str) -> None:
        """Take an adapter off the actor, and free its weights and its optimizer's state."""
        name = self._activate(Role.ACTOR, adapter)
        if name is None or self.config.strategy == "fsdp":
            raise ConfigError("only an adapter of a model that is not sharded can be removed.")
        self._adapters.remove(name)
        del self._learners[_label(Role.ACTOR, name)]

    def update(
        self,
        role: Role,
        batches: BatchesOrSamples,
        adapter: AdapterRef | str | None = None,
        *,
        temperature: float | None = None,
    ) -> dict[str, Any]:
        """Take one optimizer step, and return its metrics, which are the same on every rank.

        Args:
            batches: A stream's `Step` or `Batch`. Or samples, which are split and packed here.
        """
        network, role = self._network(role), _as_role(role)
        learner = self._learner(role, self._activate(role, adapter))
        step = self._step(batches, learner.objective, adapter, filters=learner.objective.filters)
        runner = self._runner(role, learner.objective, temperature, learner)
        with in_mode(network.parts.model, training=True):
            metrics = learner.update(runner, step, self.config.steps)
        if step.builder is not None:
            self._note_images(step.builder.source.samples)
        return metrics | {"tokens_computed": self._tokens_computed(step, network)}

    def measure(self, steps: Iterable[BatchesOrSamples], adapter: AdapterRef | str | None = None) -> dict[str, float]:
        """Return the actor's own loss and that loss's measures over some steps, without an update or dropout."""
        learner = self._learner(Role.ACTOR, self._activate(Role.ACTOR, adapter))
        return self._measure(steps, self._runner(Role.ACTOR, learner.objective, None, learner), adapter)

    def evaluate(self, steps: Iterable[BatchesOrSamples], adapter: AdapterRef | str | None = None) -> float:
        """Return the actor's weighted cross-entropy for each target of a stream's steps."""
        self._activate(Role.ACTOR, adapter)
        return self._measure(steps, self._runner(Role.ACTOR, CROSS_ENTROPY, 1.0), adapter)["loss"]

    def per_token_logps(
        self,
        role: Role,
        samples: Iterable[Sample],
        adapter: AdapterRef | str | None = None,
        *,
        temperature: float | None = None,
    ) -> list[Tensor]:
        """Return each sample's float32 log-probs at its response tokens, masked or not, on the CPU and in order."""
        if self._network(role) is self._networks.get(Role.CRITIC):
            raise ConfigError("the critic has a value head, and so no log-probs. Use per_token_values.")
        if self._network(role) is not self._networks.get(Role.ACTOR):
            self._activate(_as_role(role), adapter)
        elif role == Role.ACTOR or adapter is not None or self._adapters.starts:  # else all have the same reference
            self._activate(Role.ACTOR, adapter)
        return self._per_token(_as_role(role), samples, temperature)

    def per_token_values(self, samples: Iterable[Sample]) -> list[Tensor]:
        """Return the critic's value of the state before each response token, in the form of `per_token_logps`."""
        self._network(Role.CRITIC)
        return self._per_token(Role.CRITIC, samples, 1.0)

    def save_checkpoint(self, folder: str | os.PathLike[str], extra: Mapping[str, Any] | None = None) -> None:
        """Atomically write a new folder with all that training has changed, and `extra`, which is any JSON object."""
        self._checkpoints.save(Path(folder), dict(extra or {}))

    def load_checkpoint(self, folder: str | os.PathLike[str], *, allow_changes: bool = False) -> dict[str, Any]:
        """Go on from a checkpoint, on any ranks, and return its `extra`. A load that is refused changes nothing.

        Args:
            allow_changes: Goes on although a model, an adapter or a setting that affects learning is not as it was.
        """
        return self._checkpoints.load(Path(folder), allow_changes)

    def save_model(
        self,
        folder: str | os.PathLike[str],
        adapter: AdapterRef | str | None = None,
        *,
        tokenizer: Any = None,
        data: SampleSequence | None = None,
        allow_changes: bool = False,
    ) -> None:
        """Atomically write the actor for `from_pretrained`. An adapter is merged in, and is also in `adapter/`.

        Args:
            tokenizer: Is saved too, and the model is set to stop where its chat template ends an answer.
            data: The training data. The saved tokenizer gets the chat template that this was converted with, and the
                saved processor its size of images.
            allow_changes: Saves the model although that template is not known.
        """
        name = self._activate(Role.ACTOR, adapter)
        if data is not None:
            self._note_images(data)
        self._saver.save_model(Path(folder), name, with_template_of(data, tokenizer, allow_changes))

    def publish(
        self,
        folder: str | os.PathLike[str],
        adapter: AdapterRef | str | None = None,
        *,
        tokenizer: Any = None,
        keep: int | None = None,
        allow_changes: bool = False,
    ) -> int:
        """Write the actor, or only its adapter, for `latest_weights` to find. Return its version, which is new.

        Args:
            keep: How many of the newest versions stay. By default that of the config.
            allow_changes: Publishes although the folder has the weights of another run or adapter.
        """
        return self._saver.publish(Path(folder), self._activate(Role.ACTOR, adapter), tokenizer, allow_changes, keep)

    @property
    def can_share(self) -> bool:
        """Whether all of its models compute a tree's shared prefixes once."""
        return all(network.scorer.runner.can_share for network in self._networks.values())

    def _note_images(self, samples: SampleSequence) -> None:
        self._saver.image_settings = samples.image_processor or self._saver.image_settings

    def _learner(self, role: Role, adapter: str | None) -> Learner:
        learner = self._learners.get(_label(role, adapter))
        if learner is None:
            raise ConfigError(f"the {role} is frozen, so it cannot be updated.")
        return learner

    def _network(self, role: Role) -> Network:
        if _as_role(role) not in self._networks:
            raise ConfigError(f"the trainer has no {role}. Give it a model for Role.{_as_role(role).name}.")
        return self._networks[role]

    def _activate(self, role: Role, adapter: AdapterRef | str | None) -> str | None:
        """Switch to the adapter, which may be left out if it is the only one, and return its name."""
        self._network(role)
        refs = self._adapters.refs if role is Role.ACTOR else {}
        if adapter is None and not refs:
            return None
        ref = AdapterRef(adapter) if isinstance(adapter, str) else adapter
        ref = next(iter(refs.values())) if ref is None and len(refs) == 1 else ref
        if ref is None or ref.name not in refs or not is_same_registration(ref, refs[ref.name]):
            raise ConfigError(f"adapter is {adapter!r}, but the {role}'s adapters are {list(refs.values())}.")
        self._adapters.activate(ref.name)
        return ref.name

    def _step(
        self, given: BatchesOrSamples, objective: Objective, adapter: AdapterRef | str | None, *, filters: bool
    ) -> Step:
        with self._ranks.together():
            step = step_of(given, self.config, objective, self.can_share, self._ranks, filters=filters)
            if self._reads_stored_reference(objective) and step.builder is not None:
                self.check_stored_reference(step.builder.source.samples, adapter)
        return step

    def _runner(
        self, role: Role, objective: Objective, temperature: float | None, learner: Learner | None = None
    ) -> StepRunner:
        network = self._networks[role]
        may_read = objective.reads(REFERENCE) or (objective.kind == "own" and role is Role.ACTOR)
        has_reference = may_read and Role.REFERENCE in self._networks
        is_actor = learner is not None and role is Role.ACTOR
        return StepRunner(
            network,
            network.parts.model,
            objective,
            self.config.temperature if temperature is None else temperature,
            self._reference_log_probs if has_reference else None,
            self.config.dropout,
            Trainee(self.parallel, checks_adapters=is_actor, adapter=learner.adapter if learner else None),
            as_sampled=role is Role.ACTOR,
        )

    @contextmanager
    def _frozen(self, role: Role) -> Iterator[Network]:
        """Give a role's network for passes without gradients. The actor's is the reference as the run found it."""
        network = self._networks[role]
        is_base = role is Role.REFERENCE and network is self._networks.get(Role.ACTOR)
        if is_base and not self._adapters.refs:
            raise ConfigError("the reference is the actor's own model, which changes. Give it a copy, or use LoRA.")
        adapters = self._adapters.as_found() if is_base else nullcontext()
        with torch.no_grad(), in_mode(network.parts.model, training=False), adapters:
            yield network

    def _reference_log_probs(self, batch: Batch, temperature: float) -> Tensor:
        with self._frozen(Role.REFERENCE) as network:
            log_probs: Tensor = network(batch.to(network.device), temperature)
        return log_probs

    def _measure(
        self, steps: Iterable[BatchesOrSamples], runner: StepRunner, adapter: AdapterRef | str | None
    ) -> dict[str, float]:
        with self._frozen(Role.ACTOR):
            return runner.measure(self._step(step, runner.objective, adapter, filters=False) for step in steps)

    def _per_token(self, role: Role, samples: Iterable[Sample], temperature: float | None) -> list[Tensor]:
        runner = self._runner(role, CROSS_ENTROPY, temperature)
        with self._frozen(role):
            return per_response_token(runner, Samples(samples), self.config, self.can_share, self._ranks)

    def _tokens_computed(self, step: Step, network: Network) -> int:
        """Return how many tokens of a step go through the model on all ranks, without padding."""
        own = 0
        for batch in step:
            nodes = batch.plan.nodes
            own += len(nodes.sources) if nodes and network.scorer.runner.can_share else sum(batch.lengths)
        return int(self._ranks.sum(torch.tensor(own))) // self.parallel.cp_size


def _label(role: Role, adapter: str | None) -> str:
    return role.value if adapter is None else f"{role}/{adapter}"


def _as_role(role: object) -> Role:
    check_choice("the role", role, [known.value for known in Role])
    return Role(str(role))
