"""The per-token columns of tokenized rows: which tokens are padding, where samples start, and what is trained."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datastream.errors import SampleError
from datastream.sample.channel import LOSS_MASK, TOKENS, Channel, as_values
from datastream.sample.chunk import Column, is_valid
from datastream.sample.ragged import Ragged
from datastream.sample.sample import length_problem
from datastream.sample.values import bad_value, cast_and_find_bad, cast_values

IGNORE_INDEX = -100
MASK_COLUMNS = ("completion_mask", "assistant_masks", LOSS_MASK.name)
TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "position_ids", "seq_lengths", *MASK_COLUMNS)
_WHOLE_NUMBERS = Channel("number", "int64")


class _Part(NamedTuple):
    """Some tokens of each sample: which of all the tokens in the rows, and where each sample's begin among those."""

    kept: NDArray[np.bool_]
    offsets: NDArray[np.int32]


class TokenizedRows:
    """Reads list columns as flat arrays that line up with `input_ids`. Its errors are worded for a single row.

    Args:
        whole_response: Makes every token part of the response. Otherwise that starts at the first one with mask 1.

    Attributes:
        rows: The row of each sample. A row that was packed has several.
    """

    def __init__(self, columns: dict[str, pa.Array], *, whole_response: bool) -> None:
        self._columns = columns
        self._lengths = self._list_lengths("input_ids")
        self._row_starts = np.append(0, self._lengths.cumsum())
        self._everything = np.ones(self._row_starts[-1], bool)
        segments = self._segments()
        real = self._real = self._everything if segments is None else segments > 0
        self._real_row_starts = self._row_starts
        if not real.all():
            self._real_row_starts = np.flatnonzero(real).searchsorted(self._row_starts)
        if not np.diff(self._real_row_starts).all():
            raise SampleError(length_problem(0, 0))
        offsets = self._sample_offsets(segments)
        self.rows = self._real_row_starts.searchsorted(offsets[:-1], "right") - 1
        self._tokens = self._response = _Part(real, offsets.astype(np.int32))
        self._mask = self._read_mask()
        if not whole_response:
            self._response = self._from_first_trained()

    @property
    def response_lengths(self) -> NDArray[np.int32]:
        return np.diff(self._response.offsets)

    def column(self, channel: Channel) -> Column:
        """Return a channel of the samples. It is unset where its column is null, or is not there."""
        name = "input_ids" if channel == TOKENS else channel.name
        kept, offsets = self._tokens if channel.span == "tokens" else self._response
        if channel == LOSS_MASK:
            return Column(offsets, _kept(self._mask, kept).astype(channel.dtype), np.ones(len(self.rows), bool))
        has_values = is_valid(self._columns[name])
        is_set = has_values[self.rows]
        offsets = np.append(0, (np.diff(offsets) * is_set).cumsum()).astype(np.int32)
        if not has_values.all():
            kept = kept[np.repeat(has_values, self._lengths)]
        return Column(offsets, self._read(name, channel, kept, has_values), is_set)

    def _segments(self) -> NDArray[np.integer] | None:
        if "attention_mask" not in self._columns:
            return None
        segments = self._read("attention_mask", _WHOLE_NUMBERS, self._everything)
        if (segments < 0).any():
            place = (segments < 0).argmax()
            raise SampleError(f"attention_mask[{place}] is {segments[place]}, but it must be 0 on padding, or above.")
        return segments

    def _sample_offsets(self, segments: NDArray[np.integer] | None) -> NDArray[np.int64]:
        """Return where samples start among the tokens that are not padding, and then the count of those."""
        # attention_mask 1 1 1 2 2,  position_ids 0 1 2 0 1  or  seq_lengths 3 2   ->   0 3 5
        found = {}
        if segments is not None:
            segments = _kept(segments, self._real)
            found["attention_mask"] = np.flatnonzero(segments[1:] != segments[:-1]) + 1
        if "position_ids" in self._columns:
            found["position_ids"] = self._restarts()
        if "seq_lengths" in self._columns:
            found["seq_lengths"] = self._listed_starts()
        cuts = {name: np.setdiff1d(starts, self._real_row_starts) for name, starts in found.items()}
        offsets = np.unique(np.concatenate([self._real_row_starts, *cuts.values()]))
        for name, own in cuts.items():
            # A column that cuts a row at all must cut it wherever another does.
            row_of = self._real_row_starts.searchsorted
            if np.isin(row_of(np.setdiff1d(offsets, np.append(own, self._real_row_starts))), row_of(own)).any():
                others = " and ".join(other for other in cuts if other != name)
                raise SampleError(
                    f"{name} and {others} disagree on where the row's samples start. Remove the wrong column."
                )
        return offsets

    def _restarts(self) -> NDArray[np.int64]:
        positions = self._read("position_ids", _WHOLE_NUMBERS, self._real)
        jumps = np.setdiff1d(np.flatnonzero(np.diff(positions) != 1) + 1, self._real_row_starts)
        odd_jumps = jumps[positions[jumps] != 0]
        if len(odd_jumps):
            place = odd_jumps[0]
            given_place = np.flatnonzero(self._real)[place]
            raise SampleError(
                f"position_ids[{given_place}] is {positions[place]} after {positions[place - 1]}, but a "
                "sample's positions go up by 1, and the next sample's start at 0. Remove the column, or correct it."
            )
        return jumps

    def _listed_starts(self) -> NDArray[np.int64]:
        counts = self._list_lengths("seq_lengths")
        lengths = _cast("seq_lengths", _WHOLE_NUMBERS, _numbers("seq_lengths", self._columns["seq_lengths"].flatten()))
        starts, total = np.append(0, lengths.cumsum(dtype=np.int64)), self._real_row_starts[-1]
        is_outside = (lengths < 1) | (lengths > total)
        if is_outside.any() or (starts[np.append(0, counts.cumsum())] != self._real_row_starts).any():
            raise SampleError(
                f"seq_lengths is {lengths.tolist()!r:.80}, but it must hold lengths that add up to "
                f"{total}, the count of tokens other than padding."
            )
        return starts

    def _read_mask(self) -> NDArray[np.bool_]:
        mask = self._everything.copy()
        for name in MASK_COLUMNS:
            if name in self._columns:
                mask &= self._read(name, LOSS_MASK, self._everything) != 0
        if "labels" in self._columns:
            labels, tokens = (self._read(name, _WHOLE_NUMBERS, self._everything) for name in ("labels", "input_ids"))
            is_label = labels != IGNORE_INDEX
            is_wrong = is_label & (labels != tokens)
            if is_wrong.any():
                place = is_wrong.argmax()
                raise SampleError(
                    f"labels[{place}] is {labels[place]}, but the token there is {tokens[place]}. "
                    f"A label is its own token or {IGNORE_INDEX}: do not shift labels."
                )
            mask &= is_label
        return mask

    def _from_first_trained(self) -> _Part:
        real, offsets = self._tokens
        mask = _kept(self._mask, real)
        # A sample's first trained token is its first token, or one at which the mask turns on.
        turns_on = np.append(np.flatnonzero(mask[1:] > mask[:-1]) + 1, offsets[-1])
        later = np.minimum(turns_on[turns_on.searchsorted(offsets[:-1])], offsets[1:])
        firsts = np.where(mask[offsets[:-1]], offsets[:-1], later)
        sizes = np.stack([firsts - offsets[:-1], offsets[1:] - firsts], axis=1)
        kept = real.copy()
        kept[real] = np.repeat(np.tile([False, True], len(sizes)), sizes.ravel())
        return _Part(kept, np.append(0, sizes[:, 1].cumsum()).astype(np.int32))

    def _list_lengths(self, name: str, rows: NDArray[np.bool_] | None = None) -> NDArray[np.int64]:
        """Return the lengths of a column's lists, in all rows or in those that are known to have one."""
        column = self._columns[name]
        if rows is None and column.null_count:
            raise SampleError(f"{name} is null. Give one value for each token.")
        if not hasattr(column, "value_lengths"):
            raise SampleError(f"the column {name} has type {column.type}, but it must hold a list for each sample.")
        return np.asarray(column.value_lengths().drop_null(), np.int64)

    def _read(
        self, name: str, channel: Channel, kept: NDArray[np.bool_], rows: NDArray[np.bool_] | None = None
    ) -> NDArray[Any]:
        lengths, expected = self._list_lengths(name, rows), self._lengths if rows is None else self._lengths[rows]
        if (lengths != expected).any():
            row = (lengths != expected).argmax()
            raise SampleError(
                f"{name} has {lengths[row]} values, but input_ids has {expected[row]}. Give one value for each token."
            )
        column = self._columns[name].flatten()
        if channel.is_ragged:
            return _lists(name, channel, column, kept)
        for size in channel.shape:
            if not hasattr(column, "value_lengths") or (column.value_lengths().to_numpy(False) != size).any():
                raise SampleError(f"the column {name} must have the shape {channel.shape} for each token.")
            column = column.flatten()
        return _cast(name, channel, _numbers(name, column).reshape(-1, *channel.shape), kept)


def _lists(name: str, channel: Channel, entries: pa.Array, kept: NDArray[np.bool_]) -> NDArray[Any]:
    if not hasattr(entries, "value_lengths") or entries.null_count:
        raise SampleError(f"the column {name} must have a list for each token.")
    lists = Ragged.from_lengths(entries.value_lengths().to_numpy(), _numbers(name, entries.flatten()))[kept]
    return cast_values(channel, as_values(lists), len(lists))


def _kept(values: NDArray[Any], kept: NDArray[np.bool_]) -> NDArray[Any]:
    return values if kept.all() else values[kept]


def _numbers(name: str, column: pa.Array) -> NDArray[Any]:
    if column.null_count:
        raise SampleError(f"{name} holds a null, which is not a number.")
    values: NDArray[Any] = column.to_numpy(zero_copy_only=False)
    if values.size and values.dtype.kind not in "biuf":
        raise SampleError(f"{name} holds {column[0].as_py()!r:.80}, which is not a number.")
    return values


def _cast(name: str, channel: Channel, values: NDArray[Any], kept: NDArray[np.bool_] | None = None) -> NDArray[Any]:
    """Values that are not kept, such as those on padding, can be anything."""
    chosen = values if kept is None else _kept(values, kept)
    if channel is _WHOLE_NUMBERS and chosen.dtype.kind == "i":
        return chosen
    cast, bad = cast_and_find_bad(channel, chosen)
    if bad is None:
        return cast
    index = bad if kept is None else (int(np.flatnonzero(kept)[bad[0]]), *bad[1:])
    if channel is _WHOLE_NUMBERS:
        raise SampleError(f"{name}{list(index)} is {chosen[bad]}, but it must be a whole number.")
    raise SampleError(name + bad_value(channel, index, chosen[bad]).removeprefix(channel.name))
