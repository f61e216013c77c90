"""A stream under accelerate. Each rank sees its share of every step, and the gradient does not depend on the ranks.

accelerate launch --num-processes 2 examples/accelerate_loop.py DATA MODEL OUT
"""

import sys

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

from datastream import DataStream, LogProbModel, Parallel, evaluate, step_backward


def train(accelerator, model, optimizer, data, max_tokens=2048, epochs=1, held_out=None):
    scorer, optimizer = accelerator.prepare(LogProbModel(model), optimizer)
    # A stream is already this rank's share, so it does not go through prepare().
    options = {"batch_size": 8, "layout": "packed", "parallel": Parallel.from_world()}
    loader = DataStream(data, **options).steps(max_tokens).loader()
    for epoch in range(epochs):
        for step in loader:
            step_backward(scorer, step, backward=accelerator.backward)
            optimizer.step()
            optimizer.zero_grad()
        if held_out is not None:
            steps = DataStream(held_out, **options).steps(max_tokens)
            accelerator.print(f"epoch {epoch}: held-out loss {evaluate(scorer, steps)['loss']:.6f}")


def main(data, name, out):
    accelerator, model = Accelerator(), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    train(accelerator, model, torch.optim.AdamW(model.parameters(), lr=1e-5), data)
    if accelerator.is_main_process:
        model.save_pretrained(out)
    accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
