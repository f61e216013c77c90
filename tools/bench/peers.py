"""Other loaders, each in its fastest set-up and with one careful NumPy collator. `make bench` installs them."""

import itertools

import datasets
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from datastream.sample.lazy import cached_property
from tools.bench.processes import use_peers
from tools.bench.workloads import CHANNELS

use_peers()


class Peer:
    """`reader` opens the data, and returns a function from a step's indices to its arrays."""

    def batches(self, steps, read):
        return map(as_tensors, map(read, steps))

    def epochs(self, steps, layout):
        """Open the data once, and yield one epoch after another."""
        read = self.reader(layout)
        while True:
            yield self.batches(steps, read)

    def through_workers(self, steps, layout, handover, **options):
        return DataLoader(_Steps(self, steps, layout), batch_size=None, collate_fn=handover, **options)


class Datasets(Peer):
    """Only the needed columns, in Arrow format, with one indexed read for each batch. Its order is given for free."""

    def __init__(self, folder, dataset):
        self.folder = folder
        datasets.disable_progress_bars()
        dataset.to_hf().select_columns(["tokens", *CHANNELS]).save_to_disk(folder)

    def reader(self, layout):
        dataset = datasets.load_from_disk(self.folder).with_format("arrow")

        def read(indices):
            table, pieces = dataset[indices], {}
            columns = {name: table[name].combine_chunks() for name in table.column_names}
            lengths = np.diff(columns["tokens"].offsets.to_numpy())
            for name, column in columns.items():
                values = column.values.to_numpy()
                if name == "tokens" and layout == "packed":
                    pieces[name] = [values]
                else:
                    pieces[name] = [
                        values[start:stop] for start, stop in itertools.pairwise(column.offsets.to_numpy().tolist())
                    ]
            return collate(pieces, lengths, layout)

        return read


class Grain(Peer):
    """One uncompressed ArrayRecord of raw bytes for each sample, read a batch at a time in the order given."""

    def __init__(self, folder, dataset):
        from array_record.python.array_record_module import ArrayRecordWriter

        self.path = f"{folder}.array_record"
        writer = ArrayRecordWriter(self.path, "group_size:1,uncompressed")
        for sample in dataset:
            writer.write(to_record(sample))
        writer.close()

    def reader(self, layout):
        import grain

        source = grain.sources.ArrayRecordDataSource(self.path, reader_options={"index_storage_option": "in_memory"})
        return lambda step: collate_records([source[index] for index in step], layout)

    def batches(self, steps, read):
        import grain

        batches = grain.MapDataset.source(steps).map(read).map(as_tensors)
        return batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


class Litdata(Peer):
    """The same records in chunks of 64 MB. It is timed in its own order, which reads one chunk at a time."""

    def __init__(self, folder, dataset):
        from litdata.streaming.cache import Cache

        self.folder = str(folder)
        folder.mkdir()
        cache = Cache(self.folder, chunk_bytes="64MB")
        for number, sample in enumerate(dataset):
            cache[number] = to_record(sample)
        cache.done()
        cache.merge()

    def _open(self, **options):
        from litdata import StreamingDataset

        return StreamingDataset(self.folder, **options)

    def reader(self, layout):
        dataset = self._open()
        return lambda step: collate_records([dataset[index] for index in step], layout)

    def epochs(self, steps, layout):
        def epoch():
            records = (record for record in dataset)
            while step := list(itertools.islice(records, len(steps[0]))):
                yield as_tensors(collate_records(step, layout))

        dataset = self._open(shuffle=True)
        while True:
            yield epoch()

    def through_workers(self, steps, layout, handover, **options):
        def collate_fn(records):
            return handover(collate_records(records, layout))

        return DataLoader(self._open(shuffle=True), len(steps[0]), collate_fn=collate_fn, **options)


PEERS = {"datasets": Datasets, "grain": Grain, "litdata": Litdata}


def to_record(sample):
    return b"".join([np.int32(len(sample.tokens)), sample.tokens, *(getattr(sample, name) for name in CHANNELS)])


def collate_records(records, layout):
    pieces, lengths = {name: [] for name in ("tokens", *CHANNELS)}, []
    for record in records:
        words = np.frombuffer(record, np.int32)
        lengths.append(length := int(words[0]))
        pieces["tokens"].append(words[1 : 1 + length])
        for name, values in zip(CHANNELS, words[1 + length :].reshape(len(CHANNELS), -1), strict=True):
            pieces[name].append(values)
    return collate(pieces, np.array(lengths), layout, stored=np.int32)


def collate(pieces, lengths, layout, stored=None):
    """Copy each channel's pieces into tensors by slice, with no Python object for a token."""
    if layout == "packed":
        shape, starts = (1, lengths.sum()), lengths.cumsum() - lengths
    else:
        shape, starts = (len(lengths), lengths.max()), np.arange(len(lengths)) * lengths.max()
    ends = (starts + lengths).tolist()

    def spread(name, dtype):
        output = np.zeros(shape[0] * shape[1], dtype)
        for end, piece in zip(ends, pieces[name], strict=True):
            output[end - len(piece) : end] = piece
        return output

    arrays = {name: spread(name, stored or dtype).view(dtype) for name, dtype in CHANNELS.items()}
    if layout == "packed":
        arrays["input_ids"] = np.concatenate(pieces["tokens"], dtype=np.int64)
        arrays["position_ids"] = np.arange(shape[1]) - np.repeat(starts, lengths)
    else:
        arrays["input_ids"] = spread("tokens", np.int64)
        arrays["position_ids"] = np.zeros(shape, np.int64)
        counting = np.arange(shape[1])
        for row, length in enumerate(lengths.tolist()):
            arrays["position_ids"][row, :length] = counting[:length]
    arrays["labels"] = np.where(arrays["loss_mask"], arrays["input_ids"], -100)
    return {name: array.reshape(shape) for name, array in arrays.items()}


def as_tensors(arrays):
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def as_arrays(arrays):
    return arrays


# How a worker hands over a batch: torch puts each tensor in shared memory, and sends arrays through a pipe.
HANDOVERS = {"tensors": as_tensors, "arrays": as_arrays}


class _Steps(Dataset):
    """Opens the data in each worker."""

    def __init__(self, peer, steps, layout):
        self.peer, self.steps, self.layout = peer, steps, layout

    def __len__(self):
        return len(self.steps)

    @cached_property
    def read(self):
        return self.peer.reader(self.layout)

    def __getitem__(self, number):
        return self.read(self.steps[number])
