"""Faults during the last requests of a write to object storage."""

import pytest
from fsspec.implementations.local import LocalFileSystem

from datastream import open_dataset, write_dataset
from datastream.store.objects import remote
from tests.stream.helpers import numbered


@pytest.fixture
def append(tmp_path, monkeypatch):
    """Append to a dataset through a file system with some methods replaced, and check that it is stored once."""
    monkeypatch.setattr(remote, "BRIEF", ())
    monkeypatch.setattr(remote, "_COPY_SECONDS", 0)

    def append(**methods):
        write_dataset(tmp_path, numbered(2))
        filesystem = type("Faulty", (LocalFileSystem,), {"cachable": False, **methods})()
        write_dataset(str(tmp_path), numbered(2, first=2), mode="append", filesystem=filesystem)
        open_dataset(tmp_path).verify()
        return [sample.tokens[0] for sample in open_dataset(tmp_path)]

    return append


def test_a_move_whose_answer_is_lost_counts_as_done(append):
    def mv(self, *paths, **_):
        LocalFileSystem.mv(self, *paths)
        raise ConnectionResetError

    assert append(mv=mv) == [0, 1, 2, 3]


def test_a_write_that_is_committed_does_not_fail_for_want_of_tidying_up(append):
    def rm(self, *paths, **_):
        raise ConnectionResetError

    assert append(rm=rm, rm_file=rm) == [0, 1, 2, 3]
