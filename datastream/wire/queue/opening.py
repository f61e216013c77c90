"""Opening a queue's database at a start: making or migrating it, and checking it against the other files."""

from contextlib import ExitStack, closing
from pathlib import Path

from datastream.store.durable import sync
from datastream.store.folder import LocalFolder
from datastream.store.manifest import MANIFEST
from datastream.wire.queue.database import Database
from datastream.wire.queue.files import LOG, QUEUE_FOLDER, damaged, writing_to
from datastream.wire.queue.put_files import PutFiles
from datastream.wire.queue.released_journals import JOURNAL, KEYS, migrate_journal
from datastream.wire.queue.schema import DATABASE
from datastream.wire.queue.tables import QueueTables

_BEING_BUILT, _BUILT = "state.building", "state.built"


def has_state(folder: Path) -> bool:
    """Tell whether a folder holds a queue of any version."""
    return any((folder / QUEUE_FOLDER / name).exists() for name in (DATABASE, _BUILT, JOURNAL))


def open_database(folder: Path, files: PutFiles) -> Database:
    """Return the database of a locked folder. If its files do not agree with each other, none of them is changed."""
    own = folder / QUEUE_FOLDER
    if (own / DATABASE).exists() and (own / JOURNAL).exists():
        raise damaged(own / JOURNAL, f"an older release has started it beside {DATABASE}")
    if not (own / DATABASE).exists():
        _build(folder, files)
    with ExitStack() as stack:
        database = Database(own / DATABASE, "rw")
        stack.callback(database.close)
        known = _check(folder, files, QueueTables(database), own / DATABASE)
        with writing_to(own):
            (own / KEYS).unlink(missing_ok=True)
        for path in files.others((), ".pending"):
            if path.stem in known:
                files.confirm(path.stem)
            else:
                files.remove(path.stem)
        database.execute("PRAGMA journal_mode = WAL")
        stack.pop_all()
    return database


def dataset_size(folder: Path, tables: QueueTables, state: Path) -> int:
    """Return the size of the dataset. A write onto another than the queue knows would lose or double samples."""
    manifest, copy = LocalFolder(folder).manifest(), tables.unfinished_copy()
    stored, copied = manifest.samples if manifest else 0, tables.counts.dataset_samples
    if stored != copied and not (copy and stored == copy.place + copy.samples):
        raise damaged(
            state if stored > copied else folder / MANIFEST,
            f"the dataset has {stored} samples, but the queue has copied {copied} to it",
        )
    return stored


def _check(folder: Path, files: PutFiles, tables: QueueTables, state: Path, *, any_files: bool = False) -> set[str]:
    """Return the names of the files that the database knows."""
    needed = tables.all_files()
    known = {file.name for file in needed}
    if files.others(known | set(tables.unneeded_files), ".arrows") and not any_files:
        raise damaged(state, "it lacks puts that the other files have" if state.exists() else "it is missing")
    dataset_size(folder, tables, state)
    tables.check_counts()
    for file in needed:
        files.read(file)
    return known


def _build(folder: Path, files: PutFiles) -> None:
    """Make the database, from a journal if there is one. It takes that journal's place all at once."""
    own = folder / QUEUE_FOLDER
    with writing_to(own):
        if (own / JOURNAL).exists() or not (own / _BUILT).exists():
            (own / _BEING_BUILT).unlink(missing_ok=True)
            try:
                _fill(folder, files)
                (own / _BEING_BUILT).replace(own / _BUILT)
            finally:
                for name in (_BEING_BUILT, f"{_BEING_BUILT}-journal"):
                    (own / name).unlink(missing_ok=True)
            for path in (files.folder, own, folder):
                sync(path)
        (own / JOURNAL).unlink(missing_ok=True)
        sync(own)
        (own / _BUILT).replace(own / DATABASE)
        sync(own)


def _fill(folder: Path, files: PutFiles) -> None:
    own = folder / QUEUE_FOLDER
    has_journal = (own / JOURNAL).exists()
    if not has_journal and (own / KEYS).exists():
        raise damaged(own / JOURNAL, "it is missing")
    with closing(Database(own / _BEING_BUILT, "rwc")) as database:
        database.execute("BEGIN")
        tables = QueueTables(database)
        tables.start_folder()
        version = migrate_journal(folder, files, tables) if has_journal else None
        tables.finish()
        known = _check(folder, files, tables, own / (JOURNAL if has_journal else DATABASE), any_files=version == 1)
        database.execute("COMMIT")
    for name in tables.unneeded_files:
        files.withdraw(name)
    # Version 1 had no pending name, so these may or may not have been acknowledged.
    for path in files.others(known, ".arrows"):
        LOG.warning(
            "the journal does not name the put in %s, so it is not served", path.replace(path.with_suffix(".unknown"))
        )
