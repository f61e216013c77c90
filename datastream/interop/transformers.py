"""transformers' `Trainer` on a stream. The stock one would batch and shard the stream's steps again."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer_utils import EvalLoopOutput, get_last_checkpoint

from datastream.errors import ConfigError
from datastream.losses.causal_lm import per_token_ce
from datastream.losses.objective import LossFunction
from datastream.model.log_probs import LogProbModel
from datastream.model.step import StepRunner, frozen, objective_for
from datastream.model.traits import without_adapters
from datastream.settings import LossConfig, Reduction
from datastream.stream.batch import Batch
from datastream.stream.sequence import StepSequence
from datastream.stream.step import Step, as_step

__all__ = ["StreamTrainer"]
_STATE_KEY = "datastream"


class StreamTrainer(Trainer):
    """A `Trainer` whose `train_dataset` is a `DataStream`, or its `steps(max_tokens)`. `eval_dataset` may be one too.

    The stream is the whole run: it sets the size of a step, its micro-batches, the order and the epochs. `loss`,
    `reduction`, `temperature` and `reference` are those of `step_backward`. The other arguments are `Trainer`'s.
    """

    def __init__(
        self,
        *arguments: Any,
        loss: LossFunction | LossConfig | None = None,
        reduction: Reduction | None = None,
        temperature: float = 1.0,
        reference: Any = None,
        **keywords: Any,
    ) -> None:
        has_own_loss = type(self).per_token_loss is not StreamTrainer.per_token_loss
        if has_own_loss and loss is not None:
            raise ConfigError("per_token_loss and loss each set the loss. Give one of them.")
        if has_own_loss:
            loss = functools.wraps(self.per_token_loss)(lambda values, batch: -values)  # with what it declares
        self._objective = objective_for(loss, reduction)
        self._temperature, self._reference = temperature, frozen(reference)
        super().__init__(*arguments, **keywords)
        # transformers shards the model itself, whose body and head can then not be called apart.
        self._needs_logits = has_own_loss or self.is_fsdp_enabled
        self._scorer: LogProbModel | None = None
        self.add_callback(_KeepsStream)
        args = self.args
        for is_set, setting, instead in (
            (args.gradient_accumulation_steps != 1, "gradient_accumulation_steps", "pass stream.steps(max_tokens)"),
            (
                args.label_smoothing_factor or self.compute_loss_func,
                "another loss",
                "override per_token_loss",
            ),
            (type(self).compute_loss is not Trainer.compute_loss, "an override of compute_loss", "pass loss="),
            (args.auto_find_batch_size, "auto_find_batch_size", "pass stream.steps(max_tokens)"),
            (args.ignore_data_skip, "ignore_data_skip", "leave it off, as a stream resumes at no cost"),
            (args.n_gpu > 1, "several GPUs in one process", "start it with torchrun"),
            (self.is_deepspeed_enabled, "DeepSpeed", "use DDP or FSDP"),
        ):
            if is_set:
                raise ConfigError(f"StreamTrainer does not take {setting}. Instead, {instead}.")

    def per_token_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return each token's loss, lined up with the labels and not yet weighted.

        Override it for a loss that needs all logits. The model then runs its own forward pass, which takes no trees.
        """
        return per_token_ce(logits, batch.get("labels"), shift_labels=batch.get("shift_labels"))

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        folder, stream = resume_from_checkpoint, self.train_dataset
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder and isinstance(stream, StepSequence):
            saved = TrainerState.load_from_json(str(Path(folder, "trainer_state.json"))).stateful_callbacks
            if _STATE_KEY in saved:
                self.train_dataset = stream.planned_as(saved[_STATE_KEY])
        return super().train(resume_from_checkpoint, *arguments, **keywords)

    def get_train_dataloader(self) -> DataLoader[Any]:
        stream, args = self.train_dataset, self.args
        if not isinstance(stream, StepSequence):
            raise ConfigError(f"train_dataset is a {type(stream).__name__}. Pass DataStream(data, batch_size=...).")
        if args.max_steps > len(stream) if args.max_steps > 0 else args.num_train_epochs > 1:
            raise ConfigError(
                f"the run is longer than the stream's {len(stream)} steps, so it would repeat them in the same order. "
                "Set num_train_epochs=1, and give DataStream the epochs or num_steps."
            )
        return self._load(stream)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        data: Any = self.eval_dataset
        data = data[eval_dataset] if isinstance(eval_dataset, str) else data if eval_dataset is None else eval_dataset
        return self._load(data) if isinstance(data, StepSequence) else super().get_eval_dataloader(eval_dataset)

    def _load(self, stream: StepSequence[Any]) -> DataLoader[Any]:
        if self._needs_logits and len(stream):
            as_step(stream[0])[0].model_inputs(self.model)  # refused now, and tried before it is sharded
        elif self._scorer is None or self._scorer.model is not self.model:
            self._scorer = LogProbModel(self.model)
        # Batches of one step each, since the Trainer resumes by skipping ahead in a batch sampler.
        return DataLoader(
            _StepDataset(stream),
            collate_fn=itemgetter(0),
            num_workers=self.args.dataloader_num_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            pin_memory=self.args.dataloader_pin_memory and self.args.device.type == "cuda",
            generator=torch.Generator(),  # or each start would draw from the generator that dropout uses
        )

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> tuple[list[Any], None]:
        return [next(epoch_iterator)], None  # the batches know the step's denominator, so nothing is counted

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        model.train()
        if hasattr(self.optimizer, "train"):  # a schedule-free optimizer has modes
            self.optimizer.train()  # type: ignore[union-attr]
        with self._runner(model) as runner:
            loss = runner.run(inputs, self.accelerator.backward).metrics["loss"]
        if inputs.skip and self.accelerator.scaler is not None:  # the float16 scaler insists on a gradient
            trained = (weight for weight in model.parameters() if weight.requires_grad)
            self.accelerator.backward(sum(weight.sum() * 0 for weight in trained))
        return torch.tensor(loss, device=self.args.device)

    @contextmanager
    def _runner(self, wrapped: Any) -> Iterator[StepRunner]:
        """Let the model score batches meanwhile. transformers has wrapped it for DDP, so calls go through it."""
        model: Any = self.model
        own_forward, forward = vars(model).get("forward"), model.forward

        @functools.wraps(forward)
        def scoring_forward(*arguments: Any, **options: Any) -> Any:
            if not arguments or not isinstance(arguments[0], Batch):
                return forward(*arguments, **options)
            with self.accelerator.autocast():
                if self._needs_logits:
                    return self._through_logits(forward, *arguments, **options)
                assert self._scorer is not None
                return self._scorer(*arguments, **options)

        model.forward = scoring_forward
        try:
            yield StepRunner(wrapped, without_adapters(model), self._objective, self._temperature, self._reference)
        finally:
            del model.forward
            if own_forward is not None:
                model.forward = own_forward

    def _through_logits(self, forward: Any, batch: Batch, temperature: float, **options: Any) -> Any:
        if options.get("ids") is not None or self._objective.entropy or self._objective.config.entropy_coef:
            raise ConfigError("under FSDP, StreamTrainer gives a loss only the log-probs. Use DDP, or step_backward.")
        logits = forward(**batch.model_inputs(self.model)).logits
        return -self.per_token_loss(logits if temperature == 1 else logits / temperature, batch)

    def evaluation_loop(self, dataloader: DataLoader[Any], *arguments: Any, **keywords: Any) -> EvalLoopOutput:
        """Give the loss of a whole stream, and its measures, as if it were one step."""
        if not isinstance(dataloader.dataset, _StepDataset):
            return super().evaluation_loop(dataloader, *arguments, **keywords)
        if self.compute_metrics is not None:
            raise ConfigError("a stream is evaluated by its loss alone. For compute_metrics, pass a plain dataset.")
        sizes = []

        def counted() -> Iterator[Step]:
            for step in dataloader:
                sizes.append(step.totals.samples)
                yield step

        with self._runner(self.model.eval()) as runner:  # type: ignore[union-attr]
            measures = runner.measure(counted())
        metrics = {f"{keywords['metric_key_prefix']}_{name}": value for name, value in measures.items()}
        return EvalLoopOutput(None, None, metrics, sum(sizes))  # type: ignore[arg-type]

    def floating_point_ops(self, inputs: Any) -> int:
        return sum(map(super().floating_point_ops, inputs))

    def _track_num_input_tokens(self, inputs: Any) -> None:
        self.state.num_input_tokens_seen += inputs.totals.tokens

    def get_total_train_batch_size(self, args: Any) -> int:
        """Return the size of the first step, which the Trainer's log and its samples a second take for all."""
        return _StepDataset(self.train_dataset)[0].totals.samples  # type: ignore[arg-type]

    def num_examples(self, dataloader: DataLoader[Any]) -> int:
        if isinstance(dataloader.dataset, _StepDataset):
            return len(dataloader) * self.get_total_train_batch_size(self.args)
        return super().num_examples(dataloader)


class _StepDataset(Dataset[Step]):
    def __init__(self, stream: StepSequence[Any]) -> None:
        self.stream = stream

    def __len__(self) -> int:
        return len(self.stream)

    def __getitem__(self, index: int) -> Step:
        return as_step(self.stream[index])


class _KeepsStream(TrainerCallback):
    """Keeps what decides the stream's steps in each checkpoint."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **keywords: Any) -> None:
        stream = keywords["train_dataloader"].dataset.stream
        state.stateful_callbacks.setdefault(_STATE_KEY, stream.loader().state_dict())
