"""From tokenized rows to samples, a block at a time. Every route by which such rows enter goes through here."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from datastream.errors import SampleError
from datastream.sample.channel import BUILT_IN, LOSS_MASK, LOSS_WEIGHTS, TOKENS, Channel, merge_channels
from datastream.sample.chunk import Column, is_valid
from datastream.sample.encode import default_records
from datastream.sample.records import STATUSES
from datastream.sample.schema import REWARD_PART, sample_schema
from datastream.sample.validate import checked_chunk
from datastream.store.importing.tokenized import TOKEN_COLUMNS, TokenizedRows

WEIGHT_COLUMNS = ("weight", "loss_weight", "trainable")
_RECORD_COLUMNS = ("group_id", "group", "rollout_id", "reward", "status", *WEIGHT_COLUMNS)
IMAGE_COLUMNS = ("images", "image", "pixel_values")
TOKENS_WITH_IMAGES = (
    "but a tokenized row cannot have images. Convert the conversations instead, or pass Sample(images=...) to "
    "write_dataset. If the tokens need no image, remove the column."
)

Rows: TypeAlias = pa.Table | Sequence[Mapping[str, Any]]


class Imported(NamedTuple):
    """The samples of some consecutive rows, as a validated record batch."""

    batch: pa.RecordBatch
    rows: NDArray[np.int64]
    """The row of each sample. A row that was packed has several."""
    unused: dict[str, int]
    """Each column that nothing was taken from, with the count of rows that have a value in it."""


class BadRow(NamedTuple):
    row: int
    reason: str


def import_rows(
    rows: Rows, channels: Iterable[Channel] = (), *, whole_response: bool = False
) -> Iterator[Imported | BadRow]:
    """Yield the samples of rows that have `input_ids`, in order, and each bad row in its place.

    Args:
        rows: A table, or dictionaries, in which None counts as absent. A table's mask must not be null.
        channels: The user channels to take from columns of their names.
        whole_response: Makes every token part of the response. Otherwise that starts at the first one with mask 1.
    """
    convert = partial(_imported, channels=merge_channels(channels), whole_response=whole_response)
    if isinstance(rows, pa.Table):
        yield from _halving(convert, rows, 0)
        return
    first = 0
    present = ({name: value for name, value in row.items() if value is not None} for row in rows)
    for _, alike in groupby(present, lambda row: {_normal(name) for name in row}.intersection(TOKEN_COLUMNS)):
        run = list(alike)
        yield from _halving(convert, run, first)
        first += len(run)


def _halving(convert: Callable[[Rows], Imported], rows: Rows, first: int) -> Iterator[Imported | BadRow]:
    """Rows that fail together are tried in halves, so a bad row costs its neighbours neither speed nor samples."""
    if len(rows) == 0:
        return
    try:
        imported = convert(rows)
    except SampleError as error:
        reason = str(error)
    else:
        yield imported._replace(rows=imported.rows + first)
        return
    if len(rows) == 1:
        yield BadRow(first, reason)
    else:
        half = len(rows) // 2
        yield from _halving(convert, rows[:half], first)
        yield from _halving(convert, rows[half:], first + half)


def _imported(rows: Rows, channels: tuple[Channel, ...], whole_response: bool) -> Imported:
    own = {channel.name for channel in channels} - BUILT_IN.keys()
    columns, unused = _columns(rows, {*TOKEN_COLUMNS, *BUILT_IN, *own, *_RECORD_COLUMNS})
    if "input_ids" not in columns:
        raise SampleError("it has no input_ids.")
    _refuse_images(rows, own)
    unused = {name: count for name, count in unused.items() if _normal(name) not in IMAGE_COLUMNS}  # those are empty
    tokenized = TokenizedRows(columns, whole_response=whole_response)
    given = {name for name, column in columns.items() if column.null_count < len(column)} | {LOSS_MASK.name}
    taken = merge_channels(c for c in (*BUILT_IN.values(), *channels) if c.name in given)
    values = {channel: tokenized.column(channel) for channel in (TOKENS, *taken)}

    fields = {name: columns[name] for name in _RECORD_COLUMNS if name in given - own}
    weights = _weights(fields, len(rows))[tokenized.rows]
    if (weights != 1).any():
        values[LOSS_WEIGHTS] = scaled_weights(values.get(LOSS_WEIGHTS), weights, tokenized.response_lengths)
    arrays = default_records(len(tokenized.rows)) | {"response_length": pa.array(tokenized.response_lengths)}
    arrays |= {name: column.take(tokenized.rows) for name, column in _records(fields, unused).items()}
    arrays |= {channel.name: column.to_arrow(channel) for channel, column in values.items()}
    channels = merge_channels(channels, values.keys() - {TOKENS})
    batch = pa.RecordBatch.from_pydict(arrays, schema=sample_schema(channels, arrays))
    try:
        checked_chunk(batch, channels, 0)
    except SampleError as error:
        raise SampleError(str(error).partition(": ")[2]) from None
    return Imported(batch, tokenized.rows, {name: count for name, count in unused.items() if count})


def _refuse_images(rows: Rows, channels: Collection[str]) -> None:
    for name in rows.column_names if isinstance(rows, pa.Table) else {name for row in rows for name in row}:
        if _normal(name) in IMAGE_COLUMNS and name not in channels:
            if not isinstance(rows, pa.Table):
                has_images = any(holds_images(row.get(name)) for row in rows)
            else:
                has_images = any(map(holds_images, rows[name].drop_null()))
            if has_images:
                raise SampleError(f"it has {name}, {TOKENS_WITH_IMAGES}")


def holds_images(cell: Any) -> bool:
    return cell is not None and (not hasattr(cell, "__len__") or len(cell) > 0)


def _normal(name: object) -> str:
    return str(name).strip().lower()


def _columns(rows: Rows, known: Collection[str]) -> tuple[dict[str, pa.Array], dict[str, int]]:
    """Return the known columns, whose names may differ in case and spaces, and the count of values in each other."""
    if isinstance(rows, pa.Table):
        by_name = list(zip(rows.column_names, rows.columns, strict=True))
    else:
        names = dict.fromkeys(name for row in rows for name in row)
        by_name = [(name, [row.get(name) for row in rows]) for name in names]
    columns, unused = {}, {}
    for given, cells in by_name:
        name = given if given in known else _normal(given)
        if name not in known:
            nulls = sum(cell is None for cell in cells) if isinstance(cells, list) else cells.null_count
            unused[given] = len(cells) - nulls
        elif name in columns:
            raise SampleError(f"two columns are named {name}, if letter case and spaces are ignored. Remove one.")
        else:
            columns[name] = _array(name, cells)
    return columns, unused


def _array(name: str, cells: pa.ChunkedArray | list[Any]) -> pa.Array:
    if isinstance(cells, list) and len({type(cell) for cell in cells if cell is not None} - {int}) > 1:
        raise SampleError(f"{name} has values of several types.")  # Arrow would read text beside lists as a list
    try:
        array = pa.array(cells) if isinstance(cells, list) else _whole(cells)
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError) as error:
        raise SampleError(f"{name} is {cells[0]!r:.80}, which does not hold values of one type: {error}.") from None
    if isinstance(array, pa.ExtensionArray):
        return array.storage
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()  # which always copies


def _floats(name: str, column: pa.Array) -> pa.Array:
    try:
        numbers = column.cast(pa.float64(), safe=False)
        if pc.is_finite(numbers).false_count == 0:
            return numbers
    except pa.ArrowException:
        pass
    raise SampleError(
        f"{name} is {column[0].as_py()!r:.80}, but it must be true, false or a finite number such as 0.5."
    )


def _weights(fields: dict[str, pa.Array], count: int) -> NDArray[np.float64]:
    """Return the product of the weight columns: `trainable: false` beside a weight switches it off."""
    product = np.ones(count)
    for name in WEIGHT_COLUMNS:
        if name in fields:
            weights = _floats(name, fields[name]).fill_null(1).to_numpy()
            if (weights < 0).any():
                raise SampleError(f"{name} is {fields[name][0].as_py()!r:.80}, but it must be at least 0.")
            product *= weights
    return product


def scaled_weights(given: Column | None, weights: NDArray[np.float64], responses: NDArray[np.int32]) -> Column:
    """Return loss weights multiplied by a weight for each sample. They stay unset where that is 1."""
    is_set = (weights != 1) if given is None else (weights != 1) | given.is_set
    sizes = responses * is_set
    values = np.repeat(weights, sizes)
    with np.errstate(over="ignore"):  # the check of the whole batch names an infinite weight
        if given is not None:
            values[np.repeat(given.is_set, sizes)] *= given.values[given.offsets[0] : given.offsets[-1]]
        return Column(np.append(0, sizes.cumsum()).astype(np.int32), values.astype(LOSS_WEIGHTS.dtype), is_set)


def _records(fields: dict[str, pa.Array], unused: dict[str, int]) -> dict[str, pa.Array]:
    """Return the record columns that the rows set. Values that turn out to mean nothing are added to `unused`."""
    records: dict[str, pa.Array] = {
        name: _ids(name, fields[name]) for name in ("group_id", "rollout_id") if name in fields
    }
    if "group" in fields:
        named = records.get("group_id", pa.nulls(len(fields["group"]), pa.string()))
        unused["group"] = int((is_valid(named) & is_valid(fields["group"])).sum())
        records["group_id"] = pc.coalesce(named, _ids("group", fields["group"]))
    if "status" in fields:
        # Many datasets have a column of this name that says something else.
        given = fields["status"].to_pylist()
        statuses = list(map(_normal, given))
        unused["status"] = sum(v is not None and s not in STATUSES for v, s in zip(given, statuses, strict=True))
        records["status"] = pa.array([status if status in STATUSES else "completed" for status in statuses])
    if "reward" in fields and pa.types.is_struct(fields["reward"].type):
        records["reward_parts"] = _reward_parts(fields["reward"])
    elif "reward" in fields:
        records["reward"] = _floats("reward", fields["reward"])
    return records


def _reward_parts(rewards: pa.StructArray) -> pa.Array:
    names = [field.name for field in rewards.type]
    parts = {n: _floats(f"reward.{n}", part).to_pylist() for n, part in zip(names, rewards.flatten(), strict=True)}
    rows = [
        [(name, part[row]) for name, part in parts.items() if part[row] is not None] if is_set else None
        for row, is_set in enumerate(is_valid(rewards))
    ]
    return pa.array(rows, pa.list_(REWARD_PART))


def _ids(name: str, column: pa.Array) -> pa.Array:
    # A whole number has one spelling, which 1.50 and true have not.
    if not (pa.types.is_integer(column.type) or column.type in (pa.string(), pa.large_string(), pa.string_view())):
        raise SampleError(f"{name} is {column[0].as_py()!r:.80}, but it must be a string.")
    return column.cast(pa.string())
