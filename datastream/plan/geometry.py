"""Where samples lie in a batch's tensors, and which positions a context-parallel rank holds."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError, check_choice, check_count

Layout = Literal["padded", "packed", "tree"]
CpLayout = Literal["zigzag", "head_tail", "contiguous"]


class Placement(NamedTuple):
    """Samples in `[rows, width]` tensors, before context slicing.

    In the flattened tensor, sample i starts at `bounds[i]` and has `lengths[i]` tokens. Its slot, which includes its
    padding, ends at `bounds[i + 1]`. A filler has one slot, of length 0.
    """

    rows: int
    width: int
    bounds: NDArray[np.int64]
    lengths: NDArray[np.int64]

    @property
    def is_filler(self) -> bool:
        return not self.lengths[0]

    def slots(self) -> NDArray[np.int64]:
        """Return, for each position, the number of the slot that it is in."""
        return np.repeat(np.arange(len(self.lengths)), np.diff(self.bounds)).reshape(self.rows, self.width)

    def offsets(self) -> NDArray[np.int64]:
        """Return each position's offset in its slot."""
        starts = np.repeat(self.bounds[:-1], np.diff(self.bounds))
        return (np.arange(len(starts)) - starts).reshape(self.rows, self.width)


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The shape rules of a stream's batches."""

    layout: Layout = "padded"
    pad_multiple: int = 1
    fixed_width: int | None = None
    """That of every padded row, if they have one."""
    packed_width: int | None = None
    """That of every packed row, if they have one."""
    cp_size: int = 1
    cp_layout: CpLayout = "zigzag"

    def __post_init__(self) -> None:
        check_choice("layout", self.layout, get_args(Layout))
        check_count("pad_multiple", self.pad_multiple)
        if self.fixed_width and self.fixed_width % self.width_multiple:
            raise ConfigError(
                f"per_token=True makes each row max_length={self.fixed_width} wide, but pad_multiple and cp_size need "
                f"a multiple of {self.width_multiple}. Use max_length={self.round_width(self.fixed_width)}."
            )

    @property
    def _chunks(self) -> int:
        """The count of equal parts that context slicing cuts."""
        return self.cp_size * (1 if self.cp_size == 1 or self.cp_layout == "contiguous" else 2)

    @property
    def width_multiple(self) -> int:
        # Each rank's slice is a multiple of pad_multiple, since that is the shape that its model sees.
        return math.lcm(self.pad_multiple * self.cp_size, self._chunks)

    @property
    def _slices_each_sample(self) -> bool:
        return self.layout != "padded" and self.cp_layout == "zigzag" and self.cp_size > 1

    def round_width(self, width: Any) -> Any:
        return -(-width // self.width_multiple) * self.width_multiple

    def footprints(self, lengths: NDArray[Any]) -> NDArray[Any]:
        """Return the least room that each sample takes, with the padding that it has in any batch."""
        if self.fixed_width:
            return np.full_like(lengths, self.fixed_width)
        if self.layout == "padded":
            return np.asarray(self.round_width(lengths))
        return -(-lengths // self._chunks) * self._chunks if self._slices_each_sample else lengths

    def widest_slot(self, longest: int) -> int:
        """Return a bound on the positions that a sample takes in any batch, if none is longer than `longest`."""
        return self.fixed_width or self.packed_width or int(self.round_width(longest)) + self.width_multiple

    def capacity(self, max_tokens: int) -> int:
        """Return the size of the largest batch, before slicing, that gives a rank at most `max_tokens`."""
        return max_tokens * self.cp_size // self.width_multiple * self.width_multiple

    def place(self, lengths: NDArray[np.int64]) -> Placement:
        if len(lengths) == 0:
            width = self.fixed_width or self.packed_width or self.width_multiple
            return Placement(1, width, np.array([0, width]), np.zeros(1, np.int64))
        if self.layout == "padded":
            width = self.fixed_width or self.round_width(max(lengths.tolist()))
            return Placement(len(lengths), width, np.arange(0, len(lengths) * width + 1, width), lengths)
        bounds = np.zeros(len(lengths) + 1, np.int64)
        self.footprints(lengths).cumsum(out=bounds[1:])
        width = self.packed_width or self.round_width(int(bounds[-1]))
        bounds[-1] = width  # the last sample's slot takes the row's padding
        return Placement(1, width, bounds, lengths)

    def cp_columns(self, placement: Placement, cp_rank: int) -> NDArray[np.int64]:
        """Return the columns that one context-parallel rank holds, in its order.

        Pairing an early chunk with a late one makes causal attention cost every rank the same.
        """
        # slots of 4 and 8, 2 ranks, zigzag:  [0|1|2|3] [4 5|6 7|8 9|10 11]  ->  rank 0: 0 3 4 5 10 11
        sizes = np.diff(placement.bounds) if self._slices_each_sample else np.array([placement.width])
        return self._held_of(sizes, cp_rank)

    def node_columns(self, width: int, cp_rank: int) -> NDArray[np.int64]:
        """Return the nodes of a tree that one context-parallel rank holds. They are sliced as one row."""
        return self._held_of(np.array([width]), cp_rank)

    def _held_of(self, sizes: NDArray[np.int64], cp_rank: int) -> NDArray[np.int64]:
        chunk = np.repeat(np.tile(np.arange(self._chunks), len(sizes)), np.repeat(sizes // self._chunks, self._chunks))
        mirror = cp_rank if self.cp_layout == "contiguous" else self._chunks - 1 - cp_rank
        return np.flatnonzero((chunk == cp_rank) | (chunk == mirror))
