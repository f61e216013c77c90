"""From `Sample` objects to Arrow record batches of bounded size."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datastream.errors import SampleError
from datastream.sample.channel import BUILT_IN, TOKENS, Channel, merge_channels
from datastream.sample.chunk import Column
from datastream.sample.images.column import IMAGES, image_array
from datastream.sample.images.encoded import checked_images
from datastream.sample.images.settings import ImageSettings
from datastream.sample.images.spans import find_spans
from datastream.sample.records import checked_json
from datastream.sample.sample import Sample, covered_length, set_channels
from datastream.sample.schema import RECORD_FIELDS, sample_schema
from datastream.sample.values import cast_values, naming_sample

# A shard is one record batch with 32-bit offsets, and holds at least one sample.
MAX_SAMPLE_BYTES = 1 << 30
_ROW_OBJECT_BYTES = 1024
_IMAGES = "images and spans"  # which no channel can be named


def encode_samples(
    samples: Iterable[Sample], channels: Iterable[Channel], image_processor: ImageSettings | None, batch_bytes: int
) -> Iterator[pa.RecordBatch]:
    """Yield the samples as record batches of about `batch_bytes`. Each has columns for the channels it sets."""
    declared = merge_channels(channels)
    known = {channel.name: channel for channel in (TOKENS, *BUILT_IN.values(), *declared)}
    remaining = iter(samples)
    rows: list[dict[str, Any]] = []
    images: set[bytes] = set()
    number = size = image_bytes = 0
    while True:
        with naming_sample(number):  # also names the sample that a generator fails to make
            try:
                sample = next(remaining)
            except StopIteration:
                break
            row = _row(sample, known)
            row_bytes = sum(getattr(value, "nbytes", 0) for value in row.values()) + len(row["metadata"] or "")
            own = checked_images(IMAGES, sample.images) if sample.images else []
            if own or image_processor:
                row[_IMAGES] = own, spans_of(sample, image_processor)
            total = row_bytes + sum(map(len, set(own)))
            if total > MAX_SAMPLE_BYTES:
                raise SampleError(f"it takes {total} bytes, but the limit is {MAX_SAMPLE_BYTES}. Split it.")
        if not images.issuperset(own):
            if rows and image_bytes >= batch_bytes:  # not sooner, so that samples about one image stay together
                yield _record_batch(rows, declared, image_processor)
                rows, images, size, image_bytes = [], set(), 0, 0
            image_bytes += sum(map(len, set(own) - images))
            images.update(own)
        rows.append(row)
        number += 1
        size += row_bytes + _ROW_OBJECT_BYTES
        if size >= batch_bytes:
            yield _record_batch(rows, declared, image_processor)
            rows, images, size, image_bytes = [], set(), 0, 0
    if rows:
        yield _record_batch(rows, declared, image_processor)


def spans_of(sample: Sample, image_processor: ImageSettings | None) -> NDArray[np.int32]:
    if image_processor is None:
        raise SampleError(
            "it has images, which need the model's processor. Pass image_processor=processor to Samples or "
            "write_dataset."
        )
    return find_spans(sample.tokens, len(sample.images), image_processor)


def _row(sample: Sample, known: dict[str, Channel]) -> dict[str, Any]:
    if not isinstance(sample, Sample):
        raise SampleError(f"it is a {type(sample).__name__}, not a Sample.")
    row: dict[str, Any] = set_channels(sample)
    for name, values in sample.channels.items():
        if name not in known:
            raise SampleError(
                f"channel {name} is not declared. Pass channels=[Channel({name!r}, dtype)] to Samples or write_dataset."
            )
        covered = covered_length(known[name], len(sample.tokens), sample.response_length)
        row[name] = cast_values(known[name], values, covered)
    reward, metadata = sample.reward, checked_json("metadata", sample.metadata)
    return row | {
        "response_length": sample.response_length,
        "reward": None if isinstance(reward, dict) else reward,
        "reward_parts": list(reward.items()) if isinstance(reward, dict) else None,
        "group_id": sample.group_id,
        "rollout_id": sample.rollout_id,
        "status": sample.status,
        "weight_versions": sample.weight_versions,
        "adapter": sample.adapter and vars(sample.adapter),
        "metadata": None if metadata is None else msgspec.json.encode(metadata),
    }


def _record_batch(
    rows: list[dict[str, Any]], declared: tuple[Channel, ...], image_processor: ImageSettings | None
) -> pa.RecordBatch:
    stored = set().union(*rows)
    channels = merge_channels(declared, (channel for name, channel in BUILT_IN.items() if name in stored))
    images, spans = zip(*(row.get(_IMAGES, ((), None)) for row in rows), strict=True)
    schema = sample_schema(channels, stored, image_processor if any(images) else None)
    columns = {
        channel.name: Column.from_rows([row.get(channel.name) for row in rows], channel).to_arrow(channel)
        for channel in (TOKENS, *channels)
        if channel.name in stored
    }
    for field in (schema.field("response_length"), *RECORD_FIELDS):
        columns[field.name] = pa.array([row[field.name] for row in rows], field.type)
    if any(images):
        columns[IMAGES] = image_array(images, spans)
    return pa.RecordBatch.from_pydict(columns, schema=schema)


def default_records(count: int) -> dict[str, pa.Array]:
    """Return the record columns of samples that set none of them."""
    columns = {field.name: pa.nulls(count, field.type) for field in RECORD_FIELDS}
    no_versions = pa.ListArray.from_arrays(np.zeros(count + 1, np.int32), pa.array([], pa.int64()))
    return columns | {"status": pa.repeat("completed", count), "weight_versions": no_versions}
