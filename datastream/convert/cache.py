"""Converting files into the cache, once for each content, tokenizer and set of options."""

import hashlib
import os
import re
import shutil
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
import msgspec
import xxhash

from datastream.convert.converter import Converter
from datastream.convert.job.conversion import convert_dataset
from datastream.convert.read.images import Stamps, stamp_of
from datastream.convert.read.inputs import find_files
from datastream.convert.read.sources import kept_names, open_file
from datastream.errors import ConfigError, DatastreamWarning, FormatError, NotFoundError, StorageError
from datastream.store.dataset import Dataset, open_dataset
from datastream.store.objects.cache import Cache

_KEPT_SECONDS = 30 * 24 * 3600
_AT_A_COMMIT = re.compile(r"hf://[^@]+@[0-9a-f]{40}/.*")


class _Receipt(msgspec.Struct):
    """Written beside a dataset once it is whole. Its time of change is that of the dataset's last use."""

    warnings: list[str]
    images: Stamps


def cached_dataset(source: str, tokenizer: str, on_convert: Callable[[Path], None], **options: Any) -> Dataset:
    """Return the dataset that `convert_dataset` makes of one input, and give that conversion's warnings.

    It reads the input once to hash it. Of several processes that ask at once, one converts and the others wait.

    Args:
        source: A file, a folder, a glob, a URL or a name on the Hub.
        tokenizer: A tokenizer's folder or name.
        on_convert: Called with the dataset's folder before a conversion starts.
        options: The fields of `ConversionOptions`.
    """
    files = _files_of(source)
    before = [stamp_of(os.fsencode(name)) for name in files]
    folder = _own_folder() / _key(files, Converter(tokenizer, **options))
    receipt_path = folder.with_suffix(".receipt")
    with filelock.FileLock(folder.with_suffix(".lock")):
        receipt = _valid_receipt(folder)
        if receipt is None:
            receipt_path.unlink(missing_ok=True)
            _remove_unused(folder.parent)
            on_convert(folder)
            images: Stamps = {}
            with warnings.catch_warnings(record=True, action="always", category=DatastreamWarning) as caught:
                convert_dataset(source, folder, tokenizer=tokenizer, mode="overwrite", image_stamps=images, **options)
            if (_files_of(source), [stamp_of(os.fsencode(name)) for name in files]) != (files, before):
                shutil.rmtree(folder)
                raise StorageError(f"{source} changed while it was being converted. Run again once it is whole.")
            receipt = _Receipt([str(one.message) for one in caught if one.category is DatastreamWarning], images)
            receipt_path.write_bytes(msgspec.msgpack.encode(receipt))
        receipt_path.touch()
        dataset = open_dataset(folder)
    for message in receipt.warnings:
        warnings.warn(message, DatastreamWarning, stacklevel=2)
    return dataset


def _files_of(source: str) -> list[str]:
    with warnings.catch_warnings(action="ignore", category=DatastreamWarning):  # the conversion gives them
        files = find_files([source], None, None).files
    for name in files:
        if Path(name).is_dir():
            raise ConfigError(f"{source} holds the dataset {name}. Give each dataset by its own name.")
        if "://" not in name and not Path(name).is_file():
            raise ConfigError(f"{name} can be read only once, so it cannot be cached. Save it as a file.")
    return files


def _own_folder() -> Path:
    """The datasets hold the user's text, so nobody else may read them."""
    folder = Cache.at(None, None).path / f"converted-{os.getuid()}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _key(files: list[str], converter: Converter) -> str:
    described = []
    for name, kept in zip(files, kept_names(files), strict=True):
        if _AT_A_COMMIT.fullmatch(name):  # whose content never changes, and need not be downloaded
            content = xxhash.xxh3_128(name.encode())
        else:
            with open_file(name) as file:
                content = hashlib.file_digest(file, xxhash.xxh3_128)
        images_folder = ascii(Path(name).absolute().parent) if converter.image_processor else None
        described.append((kept, content.digest(), images_folder))
    return xxhash.xxh3_128_hexdigest(
        msgspec.msgpack.encode((version("datastream-llm"), converter.fingerprint(), described))
    )


def _valid_receipt(folder: Path) -> _Receipt | None:
    """Return the receipt of a dataset that is whole, and whose image files are as they were."""
    with suppress(FileNotFoundError, NotFoundError, FormatError, msgspec.DecodeError):
        receipt = msgspec.msgpack.decode(folder.with_suffix(".receipt").read_bytes(), type=_Receipt)
        open_dataset(folder)
        if all(stamp_of(path) == stamp for path, stamp in receipt.images.items()):
            return receipt
    return None


def _remove_unused(cache: Path) -> None:
    """Delete the datasets, and the work of interrupted conversions, that have not been asked for in a month."""
    for mark in (*cache.glob("*.receipt"), *cache.glob("*.converting")):
        with suppress(OSError):  # another process has it, or has removed it
            if time.time() - mark.stat().st_mtime < _KEPT_SECONDS:
                continue
            with filelock.FileLock(mark.with_suffix(".lock"), blocking=False):
                mark.unlink()
                shutil.rmtree(mark.with_suffix(""))
