"""A plain DDP loop whose gradient does not depend on the number of ranks.

torchrun --nproc-per-node 2 examples/ddp_loop.py DATA MODEL OUT
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from datastream import DataStream, LogProbModel, Parallel, step_backward


def train(scorer: DistributedDataParallel, optimizer: torch.optim.Optimizer, data: str, max_tokens: int = 2048) -> None:
    stream = DataStream(data, batch_size=8, layout="packed", parallel=Parallel.from_world())
    for step in stream.steps(max_tokens):
        metrics = step_backward(scorer, step)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step.number}: loss {metrics['loss']:.6f}")


def main(data: str, name: str, out: str) -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).train()
    train(DistributedDataParallel(LogProbModel(model)), torch.optim.AdamW(model.parameters(), lr=1e-5), data)
    if dist.get_rank() == 0:
        model.save_pretrained(out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
