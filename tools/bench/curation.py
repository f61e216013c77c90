"""Filtering by text beside datasets, finding near-copies, and the size of records and of compressed shards."""

import random
import shutil
import statistics
import time

import datasets
import pyarrow.parquet as pq

from datastream import open_dataset, write_dataset
from datastream.convert import convert_dataset
from datastream.select import select_dataset
from tools.bench import corpus, texts

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORPUS_CHATS = ("dummy_conversation.json", "glaive_toolcall_en_demo.json", "dpo_en_demo.json", "dpo_zh_demo.json")


def converted(records, path, **options):
    convert_dataset(records, path, tokenizer=TOKENIZER, **options)
    return open_dataset(path)


def timed(job, out):
    shutil.rmtree(out, ignore_errors=True)
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def text_filter(scratch, chats, copies, rounds):
    """The chats are there `copies` times, too far apart for a compressor to see it."""
    out, once = scratch / "out", converted([{"messages": chat} for chat in chats], scratch / "once")
    select_dataset([once] * copies, scratch / "data")
    datasets.Dataset.from_dict({"messages": chats * copies}).save_to_disk(scratch / "peer")

    def holds(rows):
        answers = ([m["content"] for m in chat if m["role"] == "assistant"] for chat in rows["messages"])
        return [not any("deprecated" in answer for answer in own) for own in answers]

    def peer():
        data = datasets.load_from_disk(scratch / "peer")
        data.filter(holds, batched=True, keep_in_memory=True).save_to_disk(out)

    ratios = []
    for _ in range(rounds):
        ours = timed(lambda: select_dataset(scratch / "data", out, where="answer NOT LIKE '%deprecated%'"), out)
        kept = len(open_dataset(out))
        ratios.append(timed(peer, out) / ours)
        assert len(datasets.load_from_disk(out)) == kept
    yield f"--where on {len(chats) * copies:,} chats, times as fast as datasets", f"{statistics.median(ratios):.2f}"
    stored = sum(entry.bytes for entry in once.manifest.record_files)
    yield "bytes of records for a token", f"{stored / once.manifest.tokens:.2f}"


def near_copy(chat, rng):
    """Change one word in a hundred, and at least one."""
    words = chat[1]["content"].split()
    for place in rng.sample(range(len(words)), max(sum(len(m["content"].split()) for m in chat) // 100, 1)):
        words[place] = "changed"
    return [chat[0], {"role": "assistant", "content": " ".join(words)}]


def near_copies(scratch, chats):
    rng, out = random.Random(0), scratch / "out"
    for count in (len(chats) // 4, len(chats)):
        planted = [near_copy(chat, rng) for chat in rng.sample(chats[:count], count // 10)]
        records = [{"messages": chat, "planted": n >= count} for n, chat in enumerate(chats[:count] + planted)]
        data = converted(records, scratch / f"near{count}", metadata=["planted"])
        seconds = timed(lambda data=data: select_dataset(data, out, near_dedup=True), out)
        missed = sum(sample.metadata["planted"] for sample in open_dataset(out))
        lost = count - (len(open_dataset(out)) - missed)
        result = f"{1 - missed / len(planted):.1%}; {lost / count:.2%}; {data.manifest.tokens / 1e6 / seconds:.1f}"
        yield f"--near-dedup on {count:,} chats: planted copies found; distinct dropped; Mtok/s", result


def compression(scratch):
    files = [corpus.path_of(f"chat/{name}") for name in CORPUS_CHATS]
    data = converted(files, scratch / "corpus", on_dropped="keep")
    packed = write_dataset(scratch / "packed", data, compress=True).manifest
    for codec in ("snappy", "zstd"):
        pq.write_table(data[:].table, scratch / "corpus.parquet", compression=codec)
        parquet = (scratch / "corpus.parquet").stat().st_size
        parts = (data.manifest.sample_files, packed.sample_files, packed.files)
        sizes = "; ".join(f"{sum(entry.bytes for entry in part) / parquet:.2f}" for part in parts)
        yield f"size over Parquet with {codec}: plain; compressed; with the records too", sizes


def run(scratch, scale, rounds):
    datasets.disable_progress_bars()
    chats = texts.chats("prose", int(8_000 * scale))
    for results in (text_filter(scratch, chats, 10, rounds), near_copies(scratch, chats), compression(scratch)):
        yield from ({"what": what, "result": result} for what, result in results)
