"""One step of training as a function of the state and the example weights, forwards and backwards."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from datastream.attribution.optimizer import Optimizer, RunState, Slot, inner
from datastream.errors import ConfigError, TrainingError
from datastream.losses.objective import Objective
from datastream.model import fit
from datastream.model.probe import in_mode
from datastream.model.step import StepRunner, frozen
from datastream.settings import LossConfig
from datastream.stream.batch import Batch
from datastream.stream.step import Step
from datastream.train.config import TrainConfig
from datastream.train.modules.network import Network
from datastream.train.ranks import Ranks

_QUERY_LOSS = Objective.of(LossConfig(name="cross_entropy", reduction="sum"))
_NUDGE = 1e-4  # of the scores: enough for a loss that rounds to float32


class ReversibleRun:
    """Holds no state of its own: each call puts the parameters that it is given into the network."""

    def __init__(
        self, network: Network, reference: Network | None, config: TrainConfig, ranks: Ranks, eps_root: float
    ) -> None:
        self._network, self._config, self._ranks = network, config, ranks
        self._optimizer = Optimizer(config.optimizer, eps_root)
        model, objective = network.parts.model, Objective.of(config.loss)
        fit.check_objective_fits(objective, model)
        self._runner = StepRunner(network, model, objective, config.temperature, frozen(reference), config.dropout)
        self._query_runner = StepRunner(network, model, _QUERY_LOSS)
        self._parameters: list[Tensor] = [
            weight for weight in network.weights_by_name().values() if weight.requires_grad
        ]
        if not self._parameters:
            raise ConfigError("the model is frozen, so no sample changes it. Let some parameters require a gradient.")

    def start(self) -> RunState:
        return RunState(self._optimizer.start(self._parameters), updates=0)

    def step(self, state: RunState, step: Step) -> RunState:
        batches = self._runner.prepare(step)
        if step.skip:
            return state
        self._load(state)
        gradients = self._total((self._gradient(*part) for part in enumerate(batches)), f"step {step.number}")
        return self._optimizer.step(state, gradients, self._lr(state))

    def query(self, state: RunState, steps: Iterable[Step]) -> tuple[float, list[Slot]]:
        """Return the weighted cross-entropy for each target of the steps, and its derivative by the state."""
        self._load(state)
        sums = torch.zeros(2, dtype=torch.float64)

        def gradient(batch: Batch) -> list[Tensor]:
            with self._computing(training=False):
                loss = self._query_runner.terms(batch)["loss"].sum()
                sums.add_(torch.stack([loss.detach().cpu(), batch.cpu_targets().sum()]))
                return _derivatives([loss], self._parameters)

        batches = (batch for step in steps for batch in self._query_runner.prepare(step))
        gradients = self._total(map(gradient, batches), "the query")
        loss, targets = self._ranks.sum(sums).tolist()
        return loss / targets, self._optimizer.start([gradient / targets for gradient in gradients])

    def step_back(self, state: RunState, step: Step, adjoints: list[Slot]) -> list[Tensor]:
        """Carry `adjoints`, in place, back to `state`. Return the derivative by each batch's `example_weight`."""
        batches = self._runner.prepare(step)
        self._load(state)
        # The update needs the whole gradient first. One graph is alive at a time, and the last is used twice.
        graph: list[Tensor] = []

        def parts() -> Iterator[list[Tensor]]:
            yield from (self._gradient(*part) for part in enumerate(batches[:-1]))
            graph.extend(self._gradient(len(batches) - 1, batches[-1], twice=True))
            yield [part.detach() for part in graph]

        where = f"step {step.number}"
        direction = self._optimizer.step_back(state, self._total(parts(), where), self._lr(state), adjoints)
        scores: list[Tensor] = []

        def curvatures() -> Iterator[list[Tensor]]:
            for number, batch in reversed(list(enumerate(batches))):
                graph[:] = graph or self._gradient(number, batch, twice=True)
                with sdpa_kernel(SDPBackend.MATH):
                    score, *curvature = _derivatives(graph, [batch["example_weight"], *self._parameters], direction)
                graph.clear()
                scores.insert(0, score)
                yield curvature

        for number, curvature in enumerate(self._total(curvatures(), f"the way back through {where}")):
            adjoints[number] = (adjoints[number][0] + curvature, *adjoints[number][1:])
        return scores

    def check_twice_differentiable(self, batch: Batch) -> None:
        """A kernel without a second derivative may say so, or may silently give none. Try it, and compare."""
        weights = batch["example_weight"] = batch["example_weight"].detach().requires_grad_()
        try:
            with self._computing(training=False):
                loss = (self._network(batch) * batch.token_weights()).sum()
                gradients = _derivatives([loss], self._parameters, create_graph=True)
                squares = [gradient.detach().square().sum() for gradient in gradients]
                floor = sum(squares) * 1e-6 + 1e-30  # all parameters count alike, unless their gradient is only noise
                direction = [g.detach() / (square + floor) for g, square in zip(gradients, squares, strict=True)]
                (slopes,) = _derivatives(gradients, [weights], direction)
        except RuntimeError as error:
            if not re.search("derivative|differentiat", str(error)):
                raise
            cause = str(error).splitlines()[0]
        else:
            # The gradient is linear in the weights, which are all 1, so its slopes add up to the gradient itself.
            precision = self._config.precision
            is_coarse = precision.autocast or precision.apply_to
            if math.isclose(slopes.sum().item(), inner(gradients, direction), rel_tol=5e-2 if is_coarse else 1e-3):
                return
            cause = "part of its gradient has no graph"
        raise ConfigError(
            f"the model cannot be differentiated twice: {cause}. Load it with attn_implementation='sdpa' or 'eager', "
            "and without fused kernels."
        )

    def check_loss_has_its_derivative(self, step: Step) -> None:
        """A loss that detaches something has a gradient which is not the slope of its value. Try it, and compare."""
        batch, scores = next(self._runner.score(step))
        generator = torch.Generator().manual_seed(0)

        def noise(like: Tensor) -> Tensor:
            return torch.rand(like.shape, generator=generator, dtype=torch.float64).to(like.device)

        # Away from the model's own scores, where a loss may have a corner.
        starts = {
            name: values.double() * (1 + noise(values) / 100)
            for name, values in scores._asdict().items()
            if values is not None and values.is_floating_point()
        }
        directions = {name: start * noise(start) for name, start in starts.items()}

        def losses(distance: Tensor) -> Tensor:
            moved = {name: start + distance * directions[name] for name, start in starts.items()}
            return self._runner.objective.terms(scores._replace(**moved), batch)["loss"]

        zero = torch.zeros((), dtype=torch.float64, device=batch.device)
        with torch.no_grad():
            measured = (losses(zero + _NUDGE) - losses(zero - _NUDGE)) / (2 * _NUDGE)
        (claimed,) = _derivatives([losses(zero.requires_grad_()).sum()], [zero])
        if abs(claimed - measured.sum()) > 0.02 * measured.abs().sum():
            raise ConfigError(
                f"the gradient of {self._runner.objective.name} is not the slope of its value, so the scores would not "
                "be true derivatives. Let it detach nothing."
            )

    def _lr(self, state: RunState) -> float:
        return self._config.optimizer.lr_at(state.updates, self._config.steps)

    def _load(self, state: RunState) -> None:
        for parameter, slot in zip(self._parameters, state.slots, strict=True):
            parameter.data = slot[0]

    @contextmanager
    def _computing(self, *, training: bool) -> Iterator[None]:
        # Only this kernel of SDPA has a second derivative. All passes use it, so all give the same gradient.
        network = self._network
        with in_mode(network.parts.model, training=training), sdpa_kernel(SDPBackend.MATH):
            yield

    def _gradient(self, number: int, batch: Batch, *, twice: bool = False) -> list[Tensor]:
        config, device = self._config, self._network.device
        batch["example_weight"] = batch["example_weight"].detach().to(self._parameters[0].dtype).requires_grad_(twice)
        is_on_gpu = device.type == "cuda"
        generator = torch.cuda.default_generators[device.index] if is_on_gpu else torch.default_generator
        with (
            self._computing(training=True),
            self._runner.dropout_rule(trains=True),
            torch.random.fork_rng([device] if is_on_gpu else []),
        ):
            # Every replay of a batch drops the same units.
            generator.manual_seed(hash((config.seed, batch.step, number, self._ranks.rank)) % 2**63)
            loss = self._runner.terms(batch)["loss"].sum()
            return _derivatives([loss], self._parameters, create_graph=twice)

    def _total(self, parts: Iterator[list[Tensor]], where: str) -> list[Tensor]:
        """Add up the micro-batches' parts, over all ranks."""
        totals = next(parts)
        for part in parts:
            totals = [total + tensor for total, tensor in zip(totals, part, strict=True)]
        if self._ranks.size > 1:
            totals = [total.clone(memory_format=torch.contiguous_format) for total in totals]
            for total in totals:
                dist.all_reduce(total)
        if not torch.nn.utils.get_total_norm(totals).isfinite():
            raise TrainingError(
                f"{where} has a gradient that is not finite. Lower the learning rate, or raise eps_root."
            )
        return totals


def _derivatives(
    outputs: list[Tensor], inputs: list[Tensor], direction: list[Tensor] | None = None, *, create_graph: bool = False
) -> list[Tensor]:
    """Return the derivatives of `outputs`, along `direction`, with zeros for the inputs that they do not depend on."""
    live = [number for number, output in enumerate(outputs) if output.requires_grad]
    along = direction and [direction[number] for number in live]
    outputs = [outputs[number] for number in live]
    return list(torch.autograd.grad(outputs, inputs, along, create_graph=create_graph, materialize_grads=True))
