"""`LogProbModel`: a causal model as a function from a batch to its targets' log-probs."""

from typing import Any

from torch import Tensor, nn

from datastream.errors import check_temperature
from datastream.losses import Scores
from datastream.model.compiling import compiles_only_callees, uncompiled
from datastream.model.guards import watch_own_loop
from datastream.model.runner import Runner
from datastream.settings import BackendName
from datastream.stream.batch import Batch


class LogProbModel(nn.Module):
    """Gives each sample of a batch the log-probs that it would get alone, in any layout and with context parallelism.

    It has the model's own parameters, so DDP, FSDP, Lightning and accelerate wrap it as they would the model.

    Args:
        model: A transformers causal model, with or without peft, or a looped model. It is tried on two short samples.
        backend: `"serial"`, `"sdpa-reference"` or `"varlen"`. By default, the fastest that is exact for the model.
    """

    model: Any

    def __init__(self, model: Any, backend: BackendName = "auto") -> None:
        super().__init__()
        self.runner = Runner(model, backend)
        self.model, self.training = model, model.training

    @property
    def backend(self) -> str:
        """The attention backend for the model's present device and precision."""
        return self.runner.backend().name

    @property
    def reason(self) -> str:
        """Why it is that backend."""
        return self.runner.backend().reason

    def compile(self, **options: Any) -> None:
        """Compile each decoder layer and the head in place, with `torch.compile`'s options.

        Layers of one kind share a graph, which takes any count of tokens. So it is far quicker than the whole model.
        """
        self.runner.compile(**options)

    @compiles_only_callees
    def forward(
        self,
        batch: Batch,
        temperature: float = 1.0,
        *,
        entropy: bool = False,
        ids: Tensor | int | None = None,
        per_loop: bool = False,
        as_sampled: bool = True,
        as_scores: bool = False,
    ) -> Any:
        """Return `[n, T]` log-probs, lined up with the labels and 0 off the targets. With `entropy` or `ids`, `Scores`.

        Args:
            temperature: Divides the logits.
            ids: `[n, T, k]` tokens whose log-probs are wanted at each target, or a count k for the k likeliest.
            per_loop: Gives a looped model's results after each loop, as `[loops, n, T]`.
            as_sampled: Uses the batch's `sampling_ids` and `routed_experts`. A reference or a teacher uses neither.
            as_scores: Returns `Scores` in any case.
        """
        self._check(batch, temperature)
        states = self.runner.states(batch, per_loop, replays=as_sampled)
        scores: Scores = self.runner.parts.head.scores(states, batch, temperature, entropy, ids, as_sampled)
        return scores if as_scores or entropy or ids is not None else scores.log_probs

    @uncompiled
    def _check(self, batch: Batch, temperature: float) -> None:
        check_temperature(temperature)
        watch_own_loop(self.runner.parts.model, batch)
