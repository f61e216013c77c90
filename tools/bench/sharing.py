"""A step of SmolLM2-135M, forward and backward, as a tree and packed. Then a tree's memory, and how steps are split."""

import dataclasses
import json
import os
import statistics
import time
from unittest import mock

import numpy as np
import torch

from datastream import DataStream, LogProbModel, Parallel, Sample, Samples, open_dataset
from datastream.convert import convert_dataset
from datastream.sample.channel import SAMPLING_IDS
from datastream.train.modules.models import checked_device, load_model
from tools.bench import corpus, gsm8k
from tools.bench.processes import in_new_process, peak_growth

MAX_TOKENS = 2560
SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


def converted(records, folder, **options):
    convert_dataset(records, folder, tokenizer=gsm8k.MODEL, workers=1, **options)
    return open_dataset(folder)


def solutions(folder, shots):
    """Each problem is a group of four models' solutions."""
    rows = list(map(json.loads, corpus.path_of("gsm8k/solutions.jsonl").read_bytes().splitlines()))

    def turn(row, answer):
        return [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": answer, "weight": 0}]

    examples = [message for row in rows[:shots] for message in turn(row, row["ground_truth"])]
    records = []
    for number, row in enumerate(rows[4:]):
        for solver in SOLVERS:
            question, answer = turn(row, row[solver]["solution"])
            records.append({"messages": [*examples, question, answer | {"weight": 1}], "group_id": str(number)})
    return converted(records, folder)


def agent(groups, rollouts=8, turns=12):
    """Each turn is a sample, since the history that the next turn sees has lost this turn's reasoning."""
    rng, samples = np.random.default_rng(0), []

    def text(length):
        return rng.integers(100, 49_000, length).tolist()

    tools = text(300)
    for group in range(groups):
        task = text(30)
        for rollout in range(rollouts):
            history = tools + task
            for _ in range(turns):
                reasoning, call, result = text(30), text(15), text(25)
                ids = {"group_id": str(group), "rollout_id": f"{group}/{rollout}"}
                samples.append(Sample(history + reasoning + call, len(reasoning + call), **ids))
                history = history + call + result
    return Samples(samples)


def wide(answers=500, prompt=1000):
    rng = np.random.default_rng(1)
    shared = rng.integers(100, 49_000, prompt).tolist()
    return [Sample([*shared, 100 + number, rng.integers(100, 49_000)], 2) for number in range(answers)]


def unrelated(count):
    rng = np.random.default_rng(0)
    return Samples([Sample(rng.integers(100, 49_000, length), length // 2) for length in rng.integers(100, 300, count)])


def nodes_of(batches):
    return sum(len(batch.plan.nodes.sources) for batch in batches)


def timed_step(scorer, steps, number):
    """Return the seconds, with the making of the batches, and the gradient's norm."""
    start = time.perf_counter()
    for batch in steps[number]:
        (-(scorer(batch) * batch.token_weights()).sum()).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in scorer.parameters()]).item()
    seconds = time.perf_counter() - start
    scorer.zero_grad()
    return seconds, norm


def speed(scorer, name, data, groups, rounds):
    options = {"keep_groups": "step", "device": checked_device(None)}
    tree, packed = (DataStream(data, groups, layout=layout, **options)[:rounds] for layout in ("tree", "packed"))
    limit = sum(batch.totals.tokens for batch in tree) / nodes_of(tree)
    contenders, seconds = [stream.steps(MAX_TOKENS) for stream in (tree, packed)], np.zeros(2)
    for number in range(rounds):
        order = slice(None, None, 1 if number % 2 else -1)
        times, norms = zip(*[timed_step(scorer, steps, number) for steps in contenders[order]][order], strict=True)
        assert np.isclose(*norms, rtol=1e-3), norms
        seconds += times
    gain = seconds[1] / seconds[0]
    return name, f"{gain:.2f} times as fast", f"{gain / limit:.0%} of the limit of {limit:.2f}"


def sampled_speed(scorer, name, samples, timed_batches):
    """Packed, one step is so many micro-batches that only some, evenly spread, are timed and scaled by their tokens."""
    options = {"device": checked_device(None)}
    tree, packed = (
        DataStream(samples, len(samples), layout=layout, **options).steps(MAX_TOKENS) for layout in ("tree", "packed")
    )
    batches = packed[0]
    some = [batches[int((number + 0.5) * len(batches) / timed_batches)] for number in range(timed_batches)]
    before, own, after = (timed_step(scorer, steps, 0)[0] for steps in ([some[::2]], tree, [some[1::2]]))
    gain = (before + after) / own * batches.totals.tokens / sum(sum(batch.lengths) for batch in some)
    limit = batches.totals.tokens / nodes_of(DataStream(samples, len(samples), layout="tree"))
    return name, f"{gain:.2f} times as fast", f"{gain / limit:.0%} of the limit of {limit:.2f}"


def peak_bytes():
    """Return each tree's peak, and that of a packed batch with as many computed tokens and as many rows of logits."""
    scorer, rng = LogProbModel(load_model(gsm8k.MODEL)), np.random.default_rng(0)
    scorer(DataStream([Sample(range(9), 4)])[0]).sum().backward()  # so that the gradients are not counted

    def peak(samples, layout):
        with peak_growth() as growth:
            scorer(DataStream(samples, len(samples), layout=layout)[0]).sum().backward()
        return growth.bytes

    trees = {"wide": wide(), "deep": list(agent(1, 1, 20)), "mixed": [*agent(1, 2, 6), *wide(100, 500)]}
    found = {}
    for name, samples in trees.items():
        batch = DataStream(samples, len(samples), layout="tree")[0]
        nodes, logits = nodes_of([batch]), len(batch.tree.index[:, :-1][batch.cpu_targets()[:, 1:]].unique())
        packed = [Sample(rng.integers(100, 49_000, nodes // 2), logits // 2) for _ in range(2)]
        found[name] = peak(samples, "tree"), peak(packed, "packed"), nodes, batch.totals.tokens
    return found


def memory():
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"):  # so that freed tensors leave the process
        found = in_new_process(peak_bytes)
    for name, (tree, packed, nodes, tokens) in found.items():
        detail = f"{tree / 1e9:.2f} and {packed / 1e9:.2f} GB, for {nodes:,} nodes of {tokens:,} tokens"
        yield f"peak memory of a {name} tree, over packed", f"{tree / packed:.2f}", detail


def balance(name, data, ranks=8, groups=32):
    streams = [
        DataStream(data, groups, layout="tree", keep_groups="step", drop_last=True, parallel=Parallel(rank, ranks))
        for rank in range(ranks)
    ]
    each_group = DataStream(data, 1, layout="tree", keep_groups=True, shuffle=False)
    within = {
        int(i): (batch.totals.tokens - nodes_of([batch])) / len(batch.indices)
        for batch in each_group
        for i in batch.indices
    }
    slowest, kept = [], []
    for shares in zip(*streams, strict=True):
        loads = [nodes_of([share]) for share in shares]
        slowest.append(max(loads) / statistics.mean(loads))
        # What is lost within groups is what their parts on different ranks compute twice.
        parts = [DataStream(share.samples, 1, layout="tree", keep_groups=True, shuffle=False) for share in shares]
        shared = sum(part.totals.tokens - nodes_of([part]) for stream in parts for part in stream)
        kept.append(shared / sum(within[int(i)] for share in shares for i in share.indices))
    figure = f"slowest {statistics.mean(slowest):.3f} of the mean, at worst {max(slowest):.3f}"
    return (
        f"{name}, on 8 ranks",
        figure,
        f"keeps {statistics.mean(kept):.0%} of the groups' sharing, at worst {min(kept):.0%}",
    )


def planning(data, samples=32_768, ranks=1024):
    rows = [data[i] for i in range(len(data))]
    # Each copy of the data gets its own first token, so that the copies share nothing.
    copies = Samples([Sample([i // len(rows), *rows[i % len(rows)].tokens], 1) for i in range(samples)])
    steps = DataStream(copies, samples, layout="tree", parallel=Parallel(0, ranks)).steps(MAX_TOKENS)
    start = time.perf_counter()
    tokens = steps[0][0].totals.tokens
    return (
        f"planning {samples:,} samples for {ranks:,} ranks",
        f"{time.perf_counter() - start:.2f} s",
        f"{tokens:,} tokens",
    )


def made_step(groups):
    """Return the seconds and the bytes that it takes to make the batches of one step of agents."""
    steps = DataStream(agent(groups), groups, layout="tree", keep_groups="step").steps(MAX_TOKENS)
    with peak_growth() as growth:
        start = time.perf_counter()
        tokens = steps[0][0].totals.tokens
    return tokens, time.perf_counter() - start, growth.bytes


def making(groups):
    tokens, seconds, size = in_new_process(made_step, groups)
    return f"making a step of {groups} agents' groups", f"{seconds:.2f} s and {size / 1e6:.0f} MB", f"{tokens:,} tokens"


def speed_with_masks(scorer, data, rounds):
    """Each response token was drawn from 8 ids on average, and from up to 64."""
    rng, masked = np.random.default_rng(0), []
    for sample in data[: 8 * rounds]:
        response = sample.tokens[-sample.response_length :].tolist()
        sizes = rng.geometric(1 / 8, len(response)).clip(max=64)
        masks = [
            (token + np.arange(size)) % scorer.model.config.vocab_size
            for token, size in zip(response, sizes, strict=True)
        ]
        masked.append(dataclasses.replace(sample, channels={SAMPLING_IDS.name: masks}))
    options = {"layout": "packed", "shuffle": False, "device": checked_device(None)}
    contenders = [DataStream(rows, 8, **options).steps() for rows in (Samples(masked, [SAMPLING_IDS]), data)]
    seconds = np.zeros(2)
    for number in range(rounds):
        for place in (0, 1) if number % 2 else (1, 0):
            seconds[place] += timed_step(scorer, contenders[place], number)[0]
    return "with sampling_ids, over without", f"{seconds[0] / seconds[1]:.3f} of the time", f"{rounds} steps of 8"


def run(scratch, scale, rounds):
    plain, four_shot = solutions(scratch / "plain", 0), solutions(scratch / "shots", 4)

    def figures():
        yield from (balance("GSM8K solutions", plain), balance("the same, 4-shot", four_shot), planning(four_shot))
        yield from (making(8), making(80), *memory())
        scorer = LogProbModel(load_model(gsm8k.MODEL).to(checked_device(None)))
        timed_step(scorer, DataStream(unrelated(8), 8, layout="tree", device=checked_device(None)).steps(), 0)
        yield speed(scorer, "GSM8K solutions, 4-shot, 2 groups of 4", four_shot, 2, rounds)
        yield sampled_speed(scorer, "500 answers of 2 tokens behind 1,000", wide(), 2)
        yield sampled_speed(scorer, "an agent, 8 rollouts of 12 turns", agent(1, max(round(8 * scale), 1)), 6)
        yield speed_with_masks(scorer, plain, rounds)

    return (dict(zip(("workload", "result", "detail"), row, strict=True)) for row in figures())
