"""What a GPU is asked to do for a micro-batch of Qwen3-1.7B on 2,048 tokens in bfloat16. It is counted, not timed."""

import collections
import copy
from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch
from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch._inductor.virtualized import V
from transformers import Qwen3ForCausalLM

from datastream import DataStream, LogProbModel, Sample
from datastream.model.attention import attend
from datastream.model.head import Head
from tools.bench.fake_gpu import DEVICE, fake_gpu, move_to_gpu
from tools.bench.footprint import config_of

TOKENS = 2048


def workloads():
    """Each computes 2,048 tokens."""
    rng = np.random.default_rng(0)

    def behind(prompt, answers):
        shared, length = rng.integers(1000, size=prompt).tolist(), (TOKENS - prompt) // answers
        return [Sample([*shared, number, *rng.integers(1000, size=length - 1)], length) for number in range(answers)]

    yield "packed, 8 samples", "packed", behind(0, 8)
    yield "a tree, 8 answers behind 1,024 tokens", "tree", behind(1024, 8)
    yield "a tree, 512 answers behind 1,024 tokens", "tree", behind(1024, 512)


def micro_batch(scorer, batch):
    with torch.autocast(batch["input_ids"].device.type, torch.bfloat16):
        log_probs = scorer(batch)
    (-log_probs * batch.token_weights()).sum().backward()


def counted(config):
    """Yield each workload's kernels and waits, and how often the head scored a chunk. Gradients are accumulated."""
    with torch.device("meta"):
        model = Qwen3ForCausalLM(config).float()
    with fake_gpu() as gpu, ExitStack() as stack:
        scorer = LogProbModel(move_to_gpu(model))
        chunks = mock.Mock(side_effect=Head._score_chunk)
        for owner, name, region, function in (
            (Head, "scores", "head", Head.scores),
            (Head, "_score_chunk", "chunk", chunks),
            (attend._Attention, "apply", "attention", attend._Attention.apply),
            *((layer, "forward", "layer", layer.forward) for layer in model.model.layers),
        ):
            stack.enter_context(mock.patch.object(owner, name, gpu.in_region(region, function)))
        for number, (name, layout, samples) in enumerate(workloads()):
            batch = DataStream(samples, len(samples), layout=layout)[0].to(DEVICE)
            if number == 0:  # which makes the gradients
                micro_batch(scorer, batch)
            gpu.clear()
            chunks.reset_mock()
            micro_batch(scorer, batch)
            yield name, list(gpu.kernels), list(gpu.waits), chunks.call_count


def compiled_kernels(config):
    """Compile a layer with the real attention heads, and the head, on the CPU, and take six steps of 120 to 720 tokens.

    The tokens times the heads cross 4,096 on the way, where Inductor would choose other sums.

    Return the kernels of the layer's and the head's graphs, forward and backward, and the last step that compiled.
    """
    config = copy.deepcopy(config)
    config.num_hidden_layers, config.layer_types, config.vocab_size = 1, config.layer_types[:1], 4000
    config.hidden_size, config.intermediate_size = 64, 192  # many CPUs multiply in bfloat16 very slowly
    scorer, kernels, last = LogProbModel(Qwen3ForCausalLM(config).float()), [], 0

    def count(nodes):
        launches = [node for node in nodes if not isinstance(node, NopKernelSchedulerNode)]
        launches = [node for node in launches if not isinstance(node.node, ir.MultiOutput)]
        # Attention is counted by itself, as the kernels that its operator launches.
        own = [node for node in launches if "datastream" in str(getattr(node.node, "op_overload", ""))]
        kernels.append((("layer" if own else "chunk", V.graph.is_backward), len(launches) - len(own)))
        return nodes

    scorer.compile()
    rng = np.random.default_rng(0)
    with inductor_config.patch(_post_fusion_custom_pass=count, force_disable_caches=True):
        for step in range(1, 7):
            before, is_tree = len(kernels), step % 2 == 1
            prompt = rng.integers(1000, size=(60 if is_tree else 20) * step).tolist()
            samples = [Sample([*prompt, *rng.integers(1000, size=20 * step)], 20 * step) for _ in range(3)]
            micro_batch(scorer, DataStream(samples, layout="tree" if is_tree else "packed")[0])
            last = step if len(kernels) > before else last
    return dict(kernels), last


def run(scratch, scale, rounds):
    config = config_of("Qwen3-1.7B")
    results = list(counted(config))
    graphs, last_compiled = compiled_kernels(config)
    for name, kernels, waits, chunk_calls in results:
        counts = collections.Counter(kernel.region for kernel in kernels)
        backward_calls = (chunk_calls + 1) // 2  # all chunks but the last run twice
        in_graphs = config.num_hidden_layers * (graphs["layer", False] + graphs["layer", True])
        in_graphs += chunk_calls * graphs["chunk", False] + backward_calls * graphs["chunk", True]
        yield {
            "micro-batch": name,
            "kernels": len(kernels),
            "of the head": counts["head"] + counts["chunk"],
            "of attention": counts["attention"],
            "blocking copies and reads": ", ".join([str(len(waits)), *dict.fromkeys(waits)]),
            "GB moved": f"{sum(kernel.bytes for kernel in kernels) / 1e9:.0f}",
            "kernels when compiled": len(kernels) - counts["layer"] - counts["chunk"] + in_graphs,
            "last step that compiles": last_compiled,
        }
