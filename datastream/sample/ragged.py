"""The values of a ragged channel: a list of any length for each token."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray


class Ragged:
    """Lists of numbers that lie end to end in one array. List i is `values[offsets[i] : offsets[i + 1]]`.

    It is read as a list of arrays is. Slices share its memory, and `np.concatenate` and `np.array_equal` take it.
    """

    def __init__(self, offsets: NDArray[np.integer], values: NDArray[Any]) -> None:
        self.offsets, self.values = offsets, values

    @classmethod
    def of(cls, lists: "Ragged | NDArray[Any] | Sequence[Sequence[Any]]") -> "Ragged":
        """Return lists of numbers, or the rows of a 2D array, as a `Ragged`."""
        if isinstance(lists, Ragged):
            return lists
        if isinstance(lists, np.ndarray) and lists.ndim == 2:
            return cls(np.arange(len(lists) + 1) * lists.shape[1], lists.reshape(-1))
        return cls.from_lengths([len(entry) for entry in lists], np.array(list(chain.from_iterable(lists))))

    @classmethod
    def from_lengths(cls, lengths: Any, values: NDArray[Any]) -> "Ragged":
        return cls(np.append(0, np.cumsum(lengths, dtype=np.int64)), values)

    @classmethod
    def concatenated(cls, parts: Iterable[Any]) -> "Ragged":
        lists = list(map(cls.of, parts))
        filled = [part.flat for part in lists if len(part.flat)] or [lists[0].flat]  # an empty list has no true dtype
        return cls.from_lengths(np.concatenate([part.lengths for part in lists]), np.concatenate(filled))

    @property
    def lengths(self) -> NDArray[np.integer]:
        return np.diff(self.offsets)

    @property
    def flat(self) -> NDArray[Any]:
        """The numbers of all lists, end to end."""
        return self.values[self.offsets[0] : self.offsets[-1]]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        """The bytes that it takes in a shard."""
        return 4 * len(self) + self.flat.nbytes

    def copy(self) -> "Ragged":
        return Ragged(self.offsets - self.offsets[0], self.flat.copy())

    def astype(self, dtype: DTypeLike) -> "Ragged":
        return Ragged(self.offsets - self.offsets[0], self.flat.astype(dtype))

    def tolist(self) -> list[list[Any]]:
        numbers = self.flat.tolist()
        return [numbers[start:stop] for start, stop in pairwise((self.offsets - self.offsets[0]).tolist())]

    def padded(self, fill: float, width: int | None = None) -> NDArray[Any]:
        """Return `[lists, width]`, by default as wide as the longest list."""
        lengths = self.lengths
        width = int(lengths.max(initial=0)) if width is None else width
        array = np.full((len(self), width), fill, self.dtype)
        array[np.arange(width) < lengths[:, None]] = self.flat
        return array

    def place_of(self, number: int) -> tuple[int, int]:
        """Return the list that has a number of `flat`, and its place in that list."""
        entry = int(self.offsets.searchsorted(self.offsets[0] + number, "right")) - 1
        return entry, int(self.offsets[0] + number - self.offsets[entry])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int | np.integer) -> NDArray[Any]: ...
    @overload
    def __getitem__(self, index: slice | NDArray[Any]) -> "Ragged": ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) and index.step in (None, 1):
            start, stop, _ = index.indices(len(self))
            return Ragged(self.offsets[start : max(start, stop) + 1], self.values)
        starts, stops = self.offsets[:-1][index], self.offsets[1:][index]
        if np.ndim(starts) == 0:
            return self.values[starts:stops]
        lengths = stops - starts
        places = np.repeat(stops - lengths.cumsum(), lengths) + np.arange(lengths.sum())
        return Ragged.from_lengths(lengths, self.values[places])

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return (self.values[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    def __eq__(self, other: object) -> bool:
        try:
            lists = Ragged.of(other)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            return False
        return bool(np.array_equal(self.lengths, lists.lengths) and np.array_equal(self.flat, lists.flat))

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.concatenate:
            return self.concatenated(arguments[0])
        if function is np.array_equal:
            return self == (arguments[1] if arguments[0] is self else arguments[0])
        return NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self.offsets - self.offsets[0], self.flat)

    def __repr__(self) -> str:
        shown = repr(self[:8].tolist())
        return f"Ragged({shown[:-1]}, ...])" if len(self) > 8 else f"Ragged({shown})"
