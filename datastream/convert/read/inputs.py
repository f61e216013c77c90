"""Finding the files that an input stands for: a path, a folder, a glob, a URL or a name on the Hub."""

import glob
import os
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from datastream.errors import AlreadyExistsError, ConfigError, DatastreamWarning, FormatError, NotFoundError
from datastream.store.manifest import MANIFEST, is_own_name

STDIN = "-"
_ALL_SPLITS = "all"
_SUFFIX = re.compile(r"(\.(?:jsonl?|ndjson|csv|tsv|txt|parquet|arrow|feather|eval))(?:\.(?:gz|zstd?|xz|bz2))?$", re.I)
_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing|set)?|dev|val(id(ation)?)?|eval(uation)?|(held|hold).?out)(?![a-z])", re.I)
_NEVER_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(md|rst|txt))?|dataset_infos?\.json|_success|\._.*|.*\.converting", re.I
)
_IMAGE = re.compile(r".*\.(png|jpe?g|webp|gif|bmp)", re.I)
_SET_ASIDE = b'{"where":'
_MOST_NAMED = 20


class _SavedFile(msgspec.Struct):
    filename: str


class _SavedState(msgspec.Struct):
    """The file state.json of `save_to_disk`."""

    files: list[_SavedFile] = msgspec.field(name="_data_files")
    split: str | None = msgspec.field(name="_split", default=None)


class FoundFiles(NamedTuple):
    files: list[str]
    """In the order in which they are read. A datastream dataset is one entry."""
    unread: dict[str, str]
    """What else the folders hold, and why it is not read."""


def suffix_of(name: str) -> str:
    """Return `.csv` for `a.CSV.gz`, and "" for a name that does not end as a data file's does."""
    found = _SUFFIX.search(name)
    return found[1].lower() if found else ""


def is_hub_name(name: str) -> bool:
    found = _HUB_NAME.fullmatch(name)
    return found is not None and not suffix_of(name) and not Path(found[1]).exists()


def has_splits(name: str) -> bool:
    """Tell whether an input stands for its split `train` unless another is chosen."""
    return is_hub_name(name) or (Path(name).expanduser() / "dataset_dict.json").is_file()


def without_credentials(name: str) -> str:
    return name if name.startswith("hf://") else re.sub(r"://(?:[^?]*@)?([^?]*).*", r"://\1", name)


def find_files(
    inputs: Iterable[str],
    config: str | None,
    split: str | None,
    out: str | None = None,
    bad_records: Path | None = None,
) -> FoundFiles:
    """Find the files, and warn of those that are not read. What an earlier run wrote among them is left out."""
    finder = _FileFinder(None if out is None else Path(out).expanduser().resolve())
    inputs = list(inputs)
    for name, count in Counter(inputs).items():
        if count > 1:
            message = f"{without_credentials(name)} is among the inputs {count} times, and is read once."
            warnings.warn(message, DatastreamWarning, stacklevel=2)
    distinct: dict[str, str] = {}
    for given in inputs:
        for name in finder.expand(given, config, split):
            distinct.setdefault(name if "://" in name else os.path.realpath(name), name)
    files = list(distinct.values())
    known = {*files, *(name for name in finder.unread if bad_records and Path(name).resolve() == bad_records.resolve())}
    unread = {name: reason for name, reason in finder.unread.items() if name not in known}
    for reason in dict.fromkeys(unread.values()):
        names = [name for name, own in unread.items() if own == reason]
        more = f", and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
        warnings.warn(f"not read, {reason}: {', '.join(names[:_MOST_NAMED])}{more}.", DatastreamWarning, stacklevel=2)
    return FoundFiles(_without_set_aside(files, bad_records) if bad_records else files, unread)


def _without_set_aside(names: list[str], bad_records: Path) -> list[str]:
    others = [name for name in names if Path(name).resolve() != bad_records.resolve()]
    if not others:
        raise ConfigError(f"{bad_records} is one of the inputs, and --bad-records would replace it. Name another file.")
    return others


def check_bad_records(path: Path) -> None:
    """Refuse to replace any file but the bad records of an earlier run."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_SET_ASIDE)) not in (b"", _SET_ASIDE):
                raise AlreadyExistsError(f"{path} holds other data, which --bad-records would replace. Name another.")


class _FileFinder:
    def __init__(self, out: Path | None) -> None:
        self._out = out
        self.unread: dict[str, str] = {}

    def expand(self, name: str, config: str | None, split: str | None) -> list[str]:
        path = Path(name).expanduser()
        if path.is_dir():
            return self._folder(path, config, split)
        if is_hub_name(name):
            splits = _splits(name, name, config)
            return [file for chosen in _chosen_splits(name, splits, split) for file in splits[chosen]]
        refuse_choice(without_credentials(name), config, split)
        if name == STDIN or "://" in name:
            return [name]
        if path.exists():
            return [str(path)]
        if path.is_symlink():
            raise NotFoundError(f"{name} is a link to {path.readlink()}, which does not exist.")
        matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
        matches = [match for match in matches if not self._is_output(match)]
        if not matches:
            raise NotFoundError(
                f"{name} does not exist. Give a file, a folder, a glob, or owner/name of a dataset on the Hub."
            )
        # `data/**` matches both the folders and the files in them.
        whole = {match for match in matches if _is_dataset(match) or _is_saved(match)}
        matches = [match for match in matches if whole.isdisjoint(match.parents)]
        files = [file for match in matches for file in self.expand(str(match), None, None)]
        _refuse_held_out(
            name,
            [os.path.relpath(file, os.path.commonpath(files)) for file in files],
            "Name the files, or give the folder and --split.",
        )
        return files

    def _is_output(self, path: Path) -> bool:
        """`convert . --out data` must not read what it wrote the last time."""
        path = path.resolve()
        return (path == self._out and _is_dataset(path)) or (path.parent == self._out and is_own_name(path.name))

    def _folder(self, path: Path, config: str | None, split: str | None) -> list[str]:
        if (path / "dataset_dict.json").is_file():
            refuse_choice(f"{path}, which has only splits", config, None)
            splits = sorted(state.parent.name for state in path.glob("*/state.json"))
            chosen = _chosen_splits(str(path), splits, split)
            return [file for name in chosen for file in self._folder(path / name, None, None)]
        if _is_dataset(path):
            refuse_choice(f"{path}, which is one dataset", config, split)
            return [str(path)]
        if _is_saved(path):
            return _saved_files(path, config, split)
        found = list(self._walk(path, path, {path.resolve()}))
        if split and not config and path / split in found:  # as `datastream split` writes them
            return self._folder(path / split, None, None)
        if config or split not in (None, _ALL_SPLITS):
            return self._split(path, found, config, split)
        data = [file for file in found if suffix_of(file.name) or file.is_dir()]
        # Beside other data files, a .txt is a note.
        data = [file for file in data if suffix_of(file.name) != ".txt"] or data
        others = sorted(set(found).difference(data))
        if not data:
            other = f" To read a file such as {others[0]}, name it, or give a glob." if others else ""
            raise NotFoundError(f"{path} holds no JSON, CSV, TSV, text, Parquet or Arrow file.{other}")
        self._note_unread(others, "as the name is not that of a data file (give it as an input)")
        if split is None:
            advice = f"Pass --split train, or --split {_ALL_SPLITS} to convert every file."
            _refuse_held_out(str(path), [str(file.relative_to(path)) for file in data], advice)
        return [name for file in data for name in (self._folder(file, None, None) if file.is_dir() else [str(file)])]

    def _note_unread(self, files: Iterable[Path | str], reason: str) -> None:
        """An image is no input of its own. It is read when a record names it."""
        self.unread |= {name: reason for name in map(str, files) if not _IMAGE.fullmatch(name)}

    def _walk(self, folder: Path, root: Path, seen: set[Path]) -> Iterator[Path]:
        """Yield the files, and the folders that are datasets, in order of name. Links are followed."""
        for path in sorted(folder.iterdir()):
            if _NEVER_DATA.fullmatch(path.name) or self._is_output(path):
                continue
            if path.name.startswith((".", "__")):
                inside = path.rglob("*") if path.is_dir() else [path]
                if any(suffix_of(file.name) and not _NEVER_DATA.fullmatch(file.name) for file in inside):
                    self.unread[str(path)] = "as it is hidden (give it as an input)"
            elif path.is_file():
                yield path
            elif not path.is_dir():
                self.unread[str(path)] = "as it is a broken link, or no regular file"
            elif (real := path.resolve()) in seen or (path.is_symlink() and _are_nested(real, root.resolve())):
                self.unread[str(path)] = "as it links to files that are already read"
            else:
                seen.add(real)
                yield from [path] if _is_dataset(path) or _is_saved(path) else self._walk(path, root, seen)

    def _split(self, path: Path, found: list[Path], config: str | None, split: str | None) -> list[str]:
        with tempfile.TemporaryDirectory() as links:
            base = path.resolve()
            if re.search(r"[*?\[]|::", str(base)):  # `datasets` would take the folder's name for a pattern
                base = Path(links).resolve()
                for file in (*found, *path.glob("README.md")):
                    link = base / file.relative_to(path)
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(file.resolve())
            splits = {
                name: [str(path / file.removeprefix(f"{base}/")) if "://" not in file else file for file in files]
                for name, files in _splits(str(base), str(path), config).items()
            }
        if config is None:
            others = set(map(str, found)).difference(*splits.values())
            self._note_unread(sorted(others), "as it is in no split")
        return [file for chosen in _chosen_splits(str(path), splits, split) for file in splits[chosen]]


def refuse_choice(shown: str, config: str | None, split: str | None) -> None:
    if config or split:
        raise ConfigError(f"--config and --split choose among the files of a folder or on the Hub, not in {shown}.")


def _are_nested(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


def _is_dataset(path: Path) -> bool:
    return (path / MANIFEST).is_file() and any(path.glob("shard-*.arrow"))


def _is_saved(path: Path) -> bool:
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def _saved_files(path: Path, config: str | None, split: str | None) -> list[str]:
    try:
        state = msgspec.json.decode((path / "state.json").read_bytes(), type=_SavedState)
    except msgspec.DecodeError as error:
        raise FormatError(f"{path}/state.json is not as save_to_disk writes it: {error}.") from None
    if config or split not in (None, "train", _ALL_SPLITS, state.split, path.name):
        refuse_choice(f"{path}, which is one split", config, split)
    return [str(path / Path(file.filename).name) for file in state.files]


def _splits(name: str, shown: str, config: str | None) -> dict[str, list[str]]:
    """Let `datasets` say which files make up each split. Its own reader would turn "2024-01-01" into a timestamp."""
    import datasets

    try:
        files = datasets.load_dataset_builder(name, config).config.data_files
    except Exception as error:  # of the Hub's client, of the network, or of a dataset card
        cause = " ".join(str(error).split())[:400]
        raise NotFoundError(f"cannot find the files of {shown}, here or on the Hub. ({cause})") from None
    return {str(split): [name for name in names if not _IMAGE.fullmatch(name)] for split, names in files.items()}


def _chosen_splits(name: str, splits: Collection[str], split: str | None) -> list[str]:
    if (split or "train") in splits:
        return [split or "train"]
    if split != _ALL_SPLITS:
        raise ConfigError(f"{name} has the splits {', '.join(splits)}. Choose one with --split.")
    return list(splits)


def _refuse_held_out(source: str, names: list[str], advice: str) -> None:
    held_out = [name for name in names if _HELD_OUT.search(_SUFFIX.sub("", name))]
    if 0 < len(held_out) < len(names):
        raise ConfigError(f"{source} has {held_out[0]} among its files, so a test set would be trained. {advice}")
