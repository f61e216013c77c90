"""A step's samples, its index, or some of its rows, as the bytes to send."""

import threading
from collections import OrderedDict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datastream.sample.ids import Numbers
from datastream.sample.lazy import cached_property
from datastream.sample.samples import Samples
from datastream.wire.codec import encode_as_one_scope, encode_batch
from datastream.wire.joining import BATCH_BYTES
from datastream.wire.queue.copying import RowCopier
from datastream.wire.queue.put_files import PutFiles
from datastream.wire.queue.reading import (
    GroupRows,
    HeldStep,
    StoredRows,
    as_trained,
    read_samples,
    stored_rows,
)
from datastream.wire.queue.records import PutFile
from datastream.wire.step_index import encode_index

_CACHE_BYTES, _CACHE_STEPS = 64 << 20, 64


class JoinedStep:
    """A step in memory, for all the ranks that ask for it."""

    def __init__(self, samples: Samples, rows: GroupRows) -> None:
        self.rows = rows
        self._samples, self.size, self.bytes = samples, len(samples), samples.table.get_total_buffer_size()
        self._one_builder = threading.Lock()

    def response_lengths(self) -> NDArray[np.int32]:
        return np.concatenate([chunk.response_lengths for chunk in self._samples.chunks()])

    def index(self) -> pa.Buffer:
        with self._one_builder:
            return self._index

    def whole(self) -> memoryview:
        with self._one_builder:
            return self._whole

    @cached_property
    def _index(self) -> pa.Buffer:
        return encode_index(self._samples)

    @cached_property
    def _whole(self) -> memoryview:
        self.bytes *= 2
        return encode_as_one_scope(self._samples)

    @cached_property
    def _copier(self) -> RowCopier:
        return RowCopier(self._samples)

    def parts(self, rows: Numbers) -> Iterator[memoryview]:
        """Yield some rows as wire bytes, in parts that each fit a gRPC message."""
        with self._one_builder:
            copier = self._copier
        return map(encode_batch, copier.batches(rows))


class Replies:
    def __init__(self, files: PutFiles) -> None:
        self._files = files
        self._one_joiner = threading.Lock()
        self._steps: OrderedDict[str, JoinedStep] = OrderedDict()
        self._last_file: tuple[str, StoredRows] | None = None

    def whole(self, held: HeldStep) -> Iterator[pa.Buffer]:
        """Yield the pieces of one stream of wire bytes. A step that is all of one put goes as that was stored."""
        file = _only_file(held)
        content = pa.py_buffer(self.joined(held).whole()) if file is None else self._files.read(file)
        for start in range(0, len(content), BATCH_BYTES):
            yield content[start : start + BATCH_BYTES]

    def cached(self, step_id: str) -> JoinedStep | None:
        return self._steps.get(step_id)

    def joined(self, held: HeldStep) -> JoinedStep:
        step = self.cached(held.formed.id)
        if step is not None:
            return step
        with self._one_joiner:
            if held.formed.id not in self._steps:
                while len(self._steps) > 1 and self._is_cache_full():
                    self._steps.popitem(last=False)
                rows = GroupRows(held.groups)
                samples = read_samples(rows, lambda number: self._read(held.files[number]))
                self._steps[held.formed.id] = JoinedStep(as_trained(samples, rows, held.formed), rows)
            return self._steps[held.formed.id]

    def _is_cache_full(self) -> bool:
        return len(self._steps) >= _CACHE_STEPS or sum(step.bytes for step in self._steps.values()) > _CACHE_BYTES

    def _read(self, file: PutFile) -> StoredRows:
        # Steps in a row often come from one large put.
        if self._last_file is None or self._last_file[0] != file.name:
            self._last_file = file.name, stored_rows(self._files, file)
        return self._last_file[1]


def _only_file(held: HeldStep) -> PutFile | None:
    """Return the file whose bytes are the step's, if there is one."""
    file, *others = held.files.values()
    is_remade = held.formed.advantages or held.formed.shares_routing
    if others or len(file.labels) > 1 or is_remade or any(group.was_assembled for group in held.groups):
        return None
    samples = sum([len(member.rows) for group in held.groups for member in group.members])
    return file if samples == file.samples else None
