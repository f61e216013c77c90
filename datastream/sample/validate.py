"""Vectorised checks of a record batch of samples, with the rules and the words of `Sample`."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from datastream.errors import SampleError
from datastream.sample.channel import LOSS_MASK, SAMPLING_IDS, TOKENS, Channel
from datastream.sample.chunk import Chunk, is_valid
from datastream.sample.images.column import IMAGES, has_image_column
from datastream.sample.images.encoded import read_header
from datastream.sample.images.spans import check_untrained, find_spans
from datastream.sample.ragged import Ragged
from datastream.sample.records import MAX_METADATA_DEPTH, STATUSES, checked_json, decode_metadata
from datastream.sample.sample import covered_length, length_problem
from datastream.sample.schema import image_processor_of
from datastream.sample.values import bad_value, cast_and_find_bad, naming_sample, wrong_length


def checked_chunk(batch: pa.RecordBatch, channels: Iterable[Channel], first: int, *, values: bool = True) -> Chunk:
    """Return views of a batch that has the sample schema, or raise for a bad sample. Its first has number `first`.

    With `values=False` it checks only the structure and the lengths, and reads no token.
    """
    try:
        batch.validate(full=True)
    except pa.ArrowException as error:
        raise SampleError(f"samples {first} to {first + len(batch) - 1} are not valid Arrow data: {error}") from None
    for field in batch.schema:
        if not field.nullable and batch[field.name].null_count:
            row = int(is_valid(batch[field.name]).argmin())
            raise SampleError(f"sample {first + row}: {field.name} is null, but every sample needs it.")
    chunk = Chunk(batch, channels)
    problems: Iterator[tuple[int, str | None]] = _length_problems(chunk)
    if values:
        problems = chain(problems, _value_problems(chunk), _record_problems(chunk))
    row, problem = next(problems, (0, None))
    if problem:
        raise SampleError(f"sample {first + row}: {problem}")
    if has_image_column(batch.schema):
        _check_image_structure(chunk, first)
    if values:
        _check_metadata(batch["metadata"], first)
        check_images(chunk, first)
        check_sampling_ids(chunk, first)
    return chunk


def _first(bad: NDArray[Any] | pa.BooleanArray) -> int | None:
    if isinstance(bad, pa.Array):
        return None if bad.true_count == 0 else int(pc.indices_nonzero(bad)[0].as_py())
    return int(bad.argmax()) if bad.any() else None


def _length_problems(chunk: Chunk) -> Iterator[tuple[int, str | None]]:
    lengths, responses = chunk.lengths, chunk.response_lengths
    row = _first((lengths < 1) | (responses < 0) | (responses > lengths))
    if row is not None:
        yield row, length_problem(int(lengths[row]), int(responses[row]))
    for channel in chunk.channels:
        column = chunk.columns[channel.name]
        counts = np.diff(column.offsets)
        covered = covered_length(channel, lengths, responses) * column.is_set
        row = _first(counts != covered)
        if row is not None:
            yield row, wrong_length(channel, counts[row], covered[row])


def _value_problems(chunk: Chunk) -> Iterator[tuple[int, str]]:
    for channel in chunk.channels:
        offsets, values, _ = chunk.columns[channel.name]
        values = values[offsets[0] : offsets[-1]]
        if channel.is_ragged:
            yield from _list_problems(channel, chunk.batch[channel.name], offsets, Ragged.of(values))
            continue
        nested, depths = chunk.batch[channel.name], len(channel.shape) + 1
        for depth in range(depths if _may_hold_null(nested, depths) else 0):
            nested = nested.flatten()
            if nested.null_count:
                bad = np.unravel_index(is_valid(nested).argmin(), values.shape[: depth + 1])
                yield locate_bad_value(channel, offsets, tuple(map(int, bad)), "null")
        _, index = cast_and_find_bad(channel, values.view(np.uint8) if channel.dtype.kind == "b" else values)
        if index is not None:
            yield locate_bad_value(channel, offsets, index, values[index])


def _list_problems(
    channel: Channel, column: pa.ListArray, offsets: NDArray[np.int32], lists: Ragged
) -> Iterator[tuple[int, str]]:
    if _may_hold_null(column, 2):
        entries = column.flatten()
        if entries.null_count:
            yield locate_bad_value(channel, offsets, (int(is_valid(entries).argmin()),), "null")
        if entries.flatten().null_count:
            yield locate_bad_value(channel, offsets, lists.place_of(int(is_valid(entries.flatten()).argmin())), "null")
    numbers = lists.flat.view(np.uint8) if channel.dtype.kind == "b" else lists.flat
    _, index = cast_and_find_bad(channel, numbers)
    if index is not None:
        yield locate_bad_value(channel, offsets, lists.place_of(index[0]), numbers[index])


def check_sampling_ids(chunk: Chunk, first: int) -> None:
    """Check that each token is among the ids that it was drawn from, and that none of those is repeated."""
    if SAMPLING_IDS not in chunk.channels:
        return
    offsets, values, is_set = chunk.columns[SAMPLING_IDS.name]
    ends, all_tokens, _ = chunk.columns[TOKENS.name]
    for row in np.flatnonzero(is_set & (chunk.response_lengths > 0)).tolist():
        lists = Ragged.of(values[offsets[row] : offsets[row + 1]])
        tokens = all_tokens[ends[row + 1] - len(lists) : ends[row + 1]]
        places = np.repeat(np.arange(len(lists)), lists.lengths)
        hits = np.bincount(places[lists.flat == tokens[places]], minlength=len(lists))
        place = _first((hits == 0) & (lists.lengths > 0))
        if place is not None:
            raise SampleError(
                f"sample {first + row}: sampling_ids[{place}] is {lists[place].tolist()!r:.80}, which lacks the token "
                f"that was sampled there, {tokens[place]}. Do not shift it: each list describes its own token."
            )
        pairs = np.sort(places << 32 | lists.flat)
        repeat = _first(pairs[1:] == pairs[:-1])
        if repeat is not None:
            place, token = divmod(int(pairs[repeat]), 1 << 32)
            raise SampleError(f"sample {first + row}: sampling_ids[{place}] has the id {token} twice. Give each once.")


def _may_hold_null(lists: pa.Array, depth: int) -> bool:
    """It is quicker than flattening, but also sees the values that no row uses."""
    return depth > 0 and (lists.values.null_count > 0 or _may_hold_null(lists.values, depth - 1))


def locate_bad_value(channel: Channel, offsets: NDArray[Any], index: tuple[int, ...], value: Any) -> tuple[int, str]:
    """Return the row and the message for a bad value at `index` of a column's values, counted from its first row."""
    row = int(np.searchsorted(offsets, offsets[0] + index[0], "right")) - 1
    return row, bad_value(channel, (index[0] - int(offsets[row] - offsets[0]), *index[1:]), value)


def _record_problems(chunk: Chunk) -> Iterator[tuple[int, str]]:
    batch = chunk.batch
    for name, bad, rule in _record_rules(batch):
        row = _first(bad)
        if row is not None:
            if pa.types.is_list(batch[name].type):
                row = pc.list_parent_indices(batch[name])[row].as_py()
            yield row, f"{name} is {batch[name][row].as_py()!r:.80}, but it must {rule}."


def _record_rules(batch: pa.RecordBatch) -> Iterator[tuple[str, pa.BooleanArray, str]]:
    """Yield a column's name, where it breaks a rule, and the rule. A column without values can break none."""
    reward, parts, versions, adapter = (
        batch[name] for name in ("reward", "reward_parts", "weight_versions", "adapter")
    )
    is_known = pc.is_in(batch["status"], pa.array(STATUSES, pa.string()))
    yield "status", pc.invert(is_known), f"be one of {', '.join(STATUSES)}"
    if reward.null_count < len(batch):
        yield "reward", pc.invert(pc.is_finite(reward)), "be a finite number"
    if parts.null_count < len(batch):
        yield "reward", pc.and_(reward.is_valid(), parts.is_valid()), "be null if reward_parts is set"
        names, values = parts.flatten().flatten()
        bad = pc.or_(names.is_null(), pc.invert(pc.is_finite(values).fill_null(False)))
        yield "reward_parts", bad, "hold names and finite numbers"
    if len(versions.values):
        yield "weight_versions", pc.less(versions.flatten(), 0).fill_null(True), "hold whole numbers from 0"
    if adapter.null_count < len(batch):
        name, slot, _, serving_version = adapter.flatten()
        yield "adapter", pc.and_(adapter.is_valid(), name.is_null()), "have a name"
        yield "adapter", pc.less(pc.min_element_wise(slot, serving_version), 0), "have no negative number"


def _check_image_structure(chunk: Chunk, first: int) -> None:
    entries = chunk.batch[IMAGES].flatten()
    if any(part.null_count for part in (entries, *entries.flatten(), entries.field("data").dictionary)):
        raise SampleError(f"samples {first} to {first + len(chunk) - 1}: {IMAGES} holds a null, which is no image.")
    assert chunk.images is not None
    rows, starts, stops = chunk.images.spans()
    earliest = np.where(np.diff(rows, prepend=-1) == 0, np.roll(stops, 1), 0)
    entry = _first((starts < earliest) | (stops <= starts) | (stops > chunk.lengths[rows]))
    if entry is not None:
        raise SampleError(
            f"sample {first + rows[entry]}: an image has the span {starts[entry]} to {stops[entry]}, but spans must "
            "lie within the tokens, in order."
        )


def check_images(chunk: Chunk, first: int) -> None:
    """Check each image's header, that its span is that of its placeholders, and that those are not trained."""
    images = chunk.images
    if images is None:
        return
    settings, masks, seen = image_processor_of(chunk.batch.schema), chunk.columns.get(LOSS_MASK.name), set[int]()
    assert settings is not None
    offsets, all_tokens, _ = chunk.columns[TOKENS.name]
    for row in np.flatnonzero(np.diff(images.offsets)).tolist():
        with naming_sample(first + row):
            tokens, own = all_tokens[offsets[row] : offsets[row + 1]], images.entries(row)
            spans = np.stack([images.starts[own], images.stops[own]], axis=1)
            if not np.array_equal(spans, find_spans(tokens, len(spans), settings)):
                raise SampleError(
                    f"its images have the spans {spans.tolist()!r:.80}, but their placeholder tokens are elsewhere."
                )
            check_untrained(spans, len(tokens) - int(chunk.response_lengths[row]), masks.row(row) if masks else None)
            for place, number in enumerate(images.numbers[own].tolist()):
                if number not in seen:
                    read_header(f"{IMAGES}[{place}]", images.data(number))
                    seen.add(number)


def _check_metadata(metadata: pa.StringArray, first: int) -> None:
    # Distinct texts come in the order of their first rows, so the first bad sample is still the one that is named.
    for text in pc.unique(metadata).to_pylist() if metadata.null_count < len(metadata) else ():
        try:
            value = None if text is None else decode_metadata(text)
            if value and len(text) > MAX_METADATA_DEPTH < text.count("[") + text.count("{"):
                checked_json("metadata", value)  # the decoder checks all but the depth
        except SampleError:
            with naming_sample(first + pc.index(metadata, text).as_py()):
                raise
