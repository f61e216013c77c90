"""Online RL on a CPU: python examples/online_rl/run.py OUT [--steps N]

A tiny random model learns to call a tool and to report its result. Beside the agent and its engine run three commands:
`datastream serve`, `datastream train` and `datastream record`. It needs aiohttp, openai and matplotlib.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import tokenizers
import torch
from agent import COLOURS, QUESTION
from matplotlib.figure import Figure
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

HERE = Path(__file__).parent
LOOK = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content or '' }}{% if m.tool_calls %}" + LOOK + "{% endif %}<end>"
    "{% endfor %}<assistant>"
)


def save_new_model(folder):
    """Its vocabulary has ten words, and a whole tool call is one of them."""
    words = ["<end>", "<user>", "<assistant>", "<tool>", QUESTION, LOOK, *COLOURS]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(map(reversed, enumerate(words))), "<end>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(
        tokenizers.Regex("|".join(map(re.escape, words))), "isolated"
    )
    backend.decoder = tokenizers.decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    LlamaForCausalLM(
        LlamaConfig(vocab_size=len(words), eos_token_id=0, initializer_range=0.1, **sizes)
    ).save_pretrained(folder)


class Job(ExitStack):
    """The processes of a run. Leaving its `with` block stops them."""

    def __init__(self, out, steps):
        super().__init__()
        self.out, self.steps = out, steps
        self.urls = {}

    def start(self, *arguments, **options):
        quiet_and_single_threaded = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        process = subprocess.Popen([sys.executable, *map(str, arguments)], env=quiet_and_single_threaded, **options)
        self.enter_context(process)
        self.callback(process.terminate)
        return process

    def start_server(self, name, *arguments):
        process = self.start(*arguments, stdout=subprocess.PIPE)
        self.urls[name] = process.stdout.readline().decode().strip()
        return process

    def port_of(self, name):
        """A server starts on a free port, and again on the same."""
        return self.urls.get(name, ":0").rpartition(":")[2]

    def start_queue(self, folder="queue"):
        # A short queue keeps the agent from running ahead of the weights.
        options = ["--port", self.port_of("queue"), "--max-waiting", 32, "--max-staleness", 4]
        self.queue = self.start_server("queue", "-m", "datastream", "serve", self.out / folder, *options)

    def start_recorder(self):
        options = [
            "--engine",
            self.urls["engine"],
            "--queue",
            self.urls["queue"],
            "--weights",
            self.out / "run/weights",
        ]
        options += ["--port", self.port_of("recorder"), "--state", self.out / "recorder"]
        self.recorder = self.start_server("recorder", "-m", "datastream", "record", *options)

    def start_all(self, *trainer_options):
        self.start_queue()
        self.start_trainer(*trainer_options)
        self.start_server("engine", HERE / "tiny_engine.py", self.out / "start")
        self.start_recorder()
        self.agent = self.start(HERE / "agent.py", self.urls["recorder"])

    def start_trainer(self, *options):
        settings = ["--model", self.out / "start", "--out", self.out / "run", "--config", HERE / "train.toml"]
        settings += ["--steps", self.steps]
        self.trainer = self.start("-m", "datastream", "train", self.urls["queue"], *settings, *options)

    def metrics(self):
        path = self.out / "run" / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def wait(self, step=None):
        """Return once the trainer has taken this many steps, or has finished."""
        while self.trainer.poll() is None and not self.agent.poll():
            if step is not None and len(self.metrics()) >= step:
                return
            time.sleep(0.1)
        if self.trainer.poll() != 0:
            sys.exit("Training stopped early.")


def train_online(job):
    job.start_all()
    job.wait()


def plot(rewards, path):
    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(rewards, linewidth=1)
    axes.set(title="Calling a tool and reporting its result", xlabel="step", ylabel="reward", ylim=(0, 1.02))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)


def main(train=train_online, description=__doc__):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()
    out = arguments.out
    if out.exists():
        parser.error(f"{out} already exists")
    save_new_model(out / "start")
    with Job(out, arguments.steps) as job:
        train(job)
    rewards = [line["reward"] for line in job.metrics()]
    plot(rewards, out / "reward.png")
    print(f"The reward went from {rewards[0]:.2f} to {rewards[-1]:.2f}. The plot is in {out / 'reward.png'}.")


if __name__ == "__main__":
    main()
