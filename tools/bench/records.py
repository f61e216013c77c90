"""Jobs that write or read records, each in one new process: time and private memory at one size and ten times that."""

import random
import tempfile
import time
from pathlib import Path

import msgspec

from datastream import open_dataset
from datastream.convert import convert_dataset, export_dataset
from datastream.select import select_dataset
from tools.bench import texts
from tools.bench.curation import TOKENIZER
from tools.bench.processes import in_new_process, private_growth

JOBS = {
    "convert": lambda folder, out: convert_dataset(folder / "chats.jsonl", out, tokenizer=TOKENIZER, workers=1),
    "--where on text": lambda folder, out: select_dataset(folder / "data", out, where="answer NOT LIKE '%deprecated%'"),
    "--near-dedup": lambda folder, out: select_dataset(folder / "data", out, near_dedup=True),
    "export --records": lambda folder, out: export_dataset(open_dataset(folder / "data"), f"{out}.jsonl", records=True),
}


def prepared(folder, chats):
    folder.mkdir()
    (folder / "chats.jsonl").write_bytes(msgspec.json.Encoder().encode_lines([{"messages": chat} for chat in chats]))
    convert_dataset(folder / "chats.jsonl", folder / "data", tokenizer=TOKENIZER)
    return folder


def measured(name, small, folder):
    with tempfile.TemporaryDirectory(dir=folder) as out:
        JOBS[name](small, Path(out, "warm"))  # loads what the job needs
        with private_growth() as growth:
            start = time.process_time()
            JOBS[name](folder, Path(out, "timed"))
            seconds = time.process_time() - start
    return seconds, growth.bytes


def run(scratch, scale, rounds):
    chats = [chat for kind in ("prose", "code") for chat in texts.chats(kind, int(35_000 * scale))]
    random.Random(0).shuffle(chats)
    counts = len(chats) // 10, len(chats)
    small, *folders = (prepared(scratch / str(count), chats[:count]) for count in (20, *counts))
    for name in JOBS:
        seconds, sizes = zip(*(in_new_process(measured, name, small, folder) for folder in folders), strict=True)
        yield {
            "job": name,
            "chats": " and ".join(f"{count:,}" for count in counts),
            "CPU seconds": " and ".join(f"{own:.1f}" for own in seconds),
            "MB": " and ".join(f"{size / 1e6:.0f}" for size in sizes),
        }
