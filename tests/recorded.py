"""Datasets with records, made without a tokenizer: each byte of a text is a token."""

import json
from collections import deque

from datastream import Sample, Samples, write_dataset
from datastream.sample.samples import SampleBatches
from datastream.sample.source_records import SourceRecord, record_hash


def chat(question, answer="Yes.", system=None):
    turns = [("system", system), ("user", question), ("assistant", answer)]
    return {"messages": [{"role": role, "content": text} for role, text in turns if text]}


def recorded(path, records, piece_length=None, **options):
    """Write records, each of which is its content or a pair of that and the fields of its samples."""
    samples, sources = [], deque()
    for line, record in enumerate(records, 1):
        content, fields = record if isinstance(record, tuple) else (record, {})
        text = content.get("text") or " ".join(message["content"] for message in content["messages"])
        tokens, stored = list(text.encode()), json.dumps(content).encode()
        size = piece_length or len(tokens)
        for piece, start in enumerate(range(0, len(tokens), size)):
            samples.append(Sample(tokens[start : start + size], 1, **fields))
            sources.append(SourceRecord(record_hash(stored), None if piece else stored, "raw.jsonl", line, piece))
    batches = iter(Samples(samples).table.to_batches())
    return write_dataset(path, SampleBatches(batches, records=sources), **options)


def lines(samples):
    return [record.line for record in samples.records(range(len(samples)))]
