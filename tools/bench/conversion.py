"""JSON Lines of chats to tokens on disk, on all cores, with SmolLM2's tokenizer and template already loaded.

No text comes twice: the prose is from the docstrings of the installed packages, and the code from their source.
`datasets.map` is batched, and gets the same masks from a template patched with generation tags. The tokenizer alone
gets rendered text in memory, returns ids and offsets, and writes nothing. It and `datasets.map` without masks are
timed in the first round only.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import datasets
from transformers import AutoTokenizer

from datastream import open_dataset
from datastream.convert import convert_dataset
from datastream.convert.job.workers import available_cores
from tools.bench import texts
from tools.bench.gsm8k import MODEL
from tools.bench.processes import private_bytes

CHATS = 10_000
INDEX_BYTES = 32
TURN = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
TAGGED = (
    "{{'<|im_start|>' + message['role'] + '\n'}}{% if message['role'] == 'assistant' %}{% generation %}"
    "{{message['content'] + '<|im_end|>'}}{% endgeneration %}{% else %}{{message['content'] + '<|im_end|>'}}{% endif %}"
    "{{'\n'}}"
)


def write_chats(path, chats):
    with path.open("w") as file:
        file.writelines(json.dumps({"messages": chat}) + "\n" for chat in chats)


def with_datasets(path, cache, tokenizer, **options):
    def tokenize(batch):
        encoded = tokenizer.apply_chat_template(batch["messages"], **options)
        return {name: values for name, values in encoded.items() if name != "attention_mask"}

    shutil.rmtree(cache, ignore_errors=True)
    with mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"):
        records = datasets.Dataset.from_json(str(path), cache_dir=str(cache))
        return records.map(tokenize, batched=True, num_proc=available_cores(), remove_columns=records.column_names)


def tokenizer_alone(rendered, tokenizer):
    with mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM="true"):
        for start in range(0, len(rendered), 1000):
            tokenizer(rendered[start : start + 1000], add_special_tokens=False, return_offsets_mapping=True)


def private_bytes_with_workers(pid):
    try:
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return private_bytes(pid) + sum(map(private_bytes_with_workers, children))
    except (OSError, IndexError):  # it has ended
        return 0


def run_command(path, out):
    """Return the seconds and the peak private memory of a whole `datastream convert`."""
    command = [sys.executable, "-m", "datastream", "convert", path, "--tokenizer", MODEL, "--out", out]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, private_bytes_with_workers(process.pid))
            time.sleep(0.1)
    assert process.returncode == 0
    return time.perf_counter() - start, peak


def row(what, ours, other, ratios):
    spread = f"{min(ratios):.2f}-{max(ratios):.2f}" if len(ratios) > 1 else ""
    return {
        "what": what,
        "datastream": ours,
        "beside": other,
        "ratio": f"{statistics.median(ratios):.2f}",
        "range": spread,
    }


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def bytes_without_records(path, out, tokenizer):
    convert_dataset(path, out, tokenizer=tokenizer, mode="overwrite", records=False)
    return folder_bytes(out)


def clocks():
    """Return the time, and the CPU time of this process and of its children that have ended."""
    return time.perf_counter(), sum(os.times()[:4])


def speeds(scratch, kind, chats, rounds):
    tokenizer, path = AutoTokenizer.from_pretrained(MODEL), scratch / "chats.jsonl"
    write_chats(path, chats)
    rendered = tokenizer.apply_chat_template(chats, tokenize=False)
    tagged = {"chat_template": tokenizer.chat_template.replace(TURN, TAGGED), "return_assistant_tokens_mask": True}
    contenders = {
        "datastream": lambda: convert_dataset(path, scratch / "ours", tokenizer=tokenizer, mode="overwrite"),
        "datasets.map": lambda: with_datasets(path, scratch / "masks", tokenizer, **tagged),
        "datasets.map without masks": lambda: with_datasets(path, scratch / "ids", tokenizer),
        "the tokenizer alone": lambda: tokenizer_alone(rendered, tokenizer),
    }
    times, results = {name: [] for name in contenders}, {}
    for name in [*contenders, *["datastream", "datasets.map"] * (rounds - 1)]:
        start = clocks()
        results[name] = contenders[name]()
        times[name].append([now - then for now, then in zip(clocks(), start, strict=True)])
    for sample, theirs in zip(open_dataset(scratch / "ours"), results["datasets.map"], strict=True):
        prompt = [0] * (len(sample.tokens) - sample.response_length)
        assert theirs == {"input_ids": sample.tokens.tolist(), "assistant_masks": prompt + sample.loss_mask.tolist()}
    kept = folder_bytes(scratch / "ours") - bytes_without_records(path, scratch / "bare", tokenizer)
    tokens = results["datastream"].tokens
    yield row(
        f"{kind}: bytes of records for each token", f"{kept / 1e6:.1f} MB", f"{tokens / 1e6:.1f} Mtok", [kept / tokens]
    )
    mine = times.pop("datastream")
    for name, others in times.items():
        for clock, what in enumerate(["speed", "speed by CPU time"] if name == "datasets.map" else ["speed"]):
            own, theirs = ([seconds[clock] for seconds in runs] for runs in (mine[: len(others)], others))
            rates = (f"{results['datastream'].tokens / 1e6 / statistics.median(t):.2f} Mtok/s" for t in (own, theirs))
            yield row(f"{kind}: {what} over {name}", *rates, [b / a for a, b in zip(own, theirs, strict=True)])


def growth(scratch, chats):
    """Here the chats do repeat, as there is not ten times as much text."""
    runs, count = [], len(chats)
    for times in (10, 1):
        write_chats(path := scratch / f"{times}.jsonl", chats * times)
        runs.append(run_command(path, scratch / str(times)))
    (long, large), (short, small) = runs
    sizes = f"{10 * count:,} chats over {count:,}"
    beyond_index = large - 9 * count * INDEX_BYTES
    yield row(f"private memory, {sizes}", f"{large / 1e6:.0f} MB", f"{small / 1e6:.0f} MB", [beyond_index / small])
    yield row(f"the command's time, {sizes}", f"{long:.1f} s", f"{short:.1f} s", [long / short])


def run(scratch, scale, rounds):
    datasets.disable_progress_bars()
    count = max(int(CHATS * scale), 100)
    chats = {kind: texts.chats(kind, count) for kind in ("prose", "code")}
    for kind, some in chats.items():
        yield from speeds(scratch, f"{len(some):,} chats of {kind}", some, rounds)
    yield from growth(scratch, chats["code"])
