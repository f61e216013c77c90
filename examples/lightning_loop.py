"""A stream in Lightning. Each rank sees its share of every step, and the gradient does not depend on the ranks.

torchrun --nproc-per-node 2 examples/lightning_loop.py DATA MODEL OUT
"""

import os
import sys

import lightning
import torch
from transformers import AutoModelForCausalLM

from datastream import DataStream, LogProbModel, Parallel, step_backward


class FineTuning(lightning.LightningModule):
    def __init__(self, model, optimizer, data, held_out=None, max_tokens=2048):
        super().__init__()
        self.scorer, self.optimizer = LogProbModel(model), optimizer
        self.data, self.held_out, self.max_tokens = data, held_out, max_tokens
        self.automatic_optimization = False  # a step may have several micro-batches

    def loader_of(self, data):
        # Not a DataLoader, to which Lightning would add a sampler that splits the steps a second time.
        stream = DataStream(data, batch_size=8, layout="packed", parallel=Parallel.from_world())
        return stream.steps(self.max_tokens).loader()

    def train_dataloader(self):
        return self.loader_of(self.data)

    def val_dataloader(self):
        return [] if self.held_out is None else self.loader_of(self.held_out)

    def training_step(self, step):
        optimizer = self.optimizers()
        metrics = step_backward(self.scorer, step, backward=self.manual_backward)
        optimizer.step()
        optimizer.zero_grad()
        self.log("loss", metrics["loss"], batch_size=step.totals.targets)

    def validation_step(self, step):
        metrics = step_backward(self.scorer, step, backward=None)
        self.log("val_loss", metrics["loss"], batch_size=step.totals.targets)

    def configure_optimizers(self):
        return self.optimizer


def main(data, name, out):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    trainer = lightning.Trainer(strategy="ddp", devices=int(os.environ["LOCAL_WORLD_SIZE"]), max_epochs=1)
    trainer.fit(FineTuning(model, torch.optim.AdamW(model.parameters(), lr=1e-5), data))
    if trainer.is_global_zero:
        model.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
