"""Appending to a dataset again and again, without a growing pile of small files."""

import os

import msgspec
import numpy as np

from datastream.sample.samples import Samples
from datastream.sample.scopes import batches_apart
from datastream.store.dataset import Dataset
from datastream.store.folder import LocalFolder
from datastream.store.manifest import Manifest, starts_of
from datastream.store.mixture import Mixture
from datastream.store.writer import DatasetWrite

_LARGE_BYTES = 32 << 20
_TINY_BYTES = 64 << 10


def append_compacting(path: str | os.PathLike[str], samples: Samples, *, shard_bytes: int) -> None:
    """Append to a local dataset, and write its last few small writes again as one with the new samples.

    The samples keep their order and their groups. Where two of those writes use one id, the later gets a suffix.
    """
    folder = LocalFolder(path)
    with folder.writing():
        manifest = folder.manifest()
        assert manifest is not None
        base, tail = _split_off_small_writes(manifest, samples.table.nbytes)
        if tail.samples:
            old = Dataset(folder, tail)
            tokens, targets = int(old.sample_index.length.sum()), int(old.sample_index.targets.sum())
            base = msgspec.structs.replace(base, tokens=base.tokens - tokens, targets=base.targets - targets)
            joined = Mixture([old, samples], mixed_templates=True)
            batches, records = batches_apart(joined, verify=True), joined.record_refs(np.arange(len(joined)))
            samples = Samples.from_checked(batches, joined.channels, facts=samples.facts, records=records)
        # Its caller has decided which samples belong together.
        DatasetWrite(folder, base, samples.channels, shard_bytes, mixed_templates=True).commit(samples)


def _split_off_small_writes(manifest: Manifest, new_bytes: int) -> tuple[Manifest, Manifest]:
    """Return the manifest of the writes that stay, and that of those to write again. Both keep the old totals."""
    write_starts = starts_of(manifest.index)
    first_shards = starts_of(manifest.shards).searchsorted(write_starts)
    sizes = np.diff(np.cumsum([0, *(entry.bytes for entry in manifest.shards)])[first_shards]).tolist()
    # A write is taken in only by one of at least half its size. So sizes fall by halves towards the end, few small
    # writes are left, and a sample is written again only a logarithmic number of times.
    kept = len(sizes)
    while kept and sizes[kept - 1] < min(_LARGE_BYTES, max(2 * new_bytes, _TINY_BYTES)):
        kept -= 1
        new_bytes += sizes[kept]
    first, cut = int(write_starts[kept]), int(first_shards[kept])
    return (
        msgspec.structs.replace(manifest, samples=first, shards=manifest.shards[:cut], index=manifest.index[:kept]),
        msgspec.structs.replace(
            manifest, samples=manifest.samples - first, shards=manifest.shards[cut:], index=manifest.index[kept:]
        ),
    )
