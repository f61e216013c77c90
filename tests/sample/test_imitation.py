import pytest

from datastream import Sample, Samples, write_dataset
from datastream.sample.imitation import imitation_problem


def group(*rewards, **fields):
    return [Sample([1, 2], 1, reward=reward, group_id="q", **fields) for reward in rewards]


@pytest.mark.parametrize(
    ("samples", "problem"),
    [
        ([], None),
        (group(None, None), None),
        (group(0.1 + 0.2, 0.3, None), None),
        (group(1) + group(0, status="failed"), None),
        ([Sample([1, 2], 1, reward=reward) for reward in (0, 1)], None),
        (group({"a": 1, "b": 0}, {"b": 0, "a": 1}), None),
        (group(1, metadata={"note": {"rejected": True}, "rejected": False}), None),
        (group(None, {"a": 1, "b": 0}, {"a": 0, "b": 1}), "the rewards differ within the group 'q' (sample 0)"),
        ([Sample([1], 0), *group(1, 0)], "the rewards differ within the group 'q' (sample 1)"),
        (group(1) + group(0, 0, metadata={"rejected": True}), "2 of 3 samples are rejected answers"),
    ],
)
def test_bad_answers_are_found(samples, problem):
    assert imitation_problem(Samples(samples)) == problem


def test_two_appends_that_use_one_id_are_two_groups(tmp_path):
    write_dataset(tmp_path, group(0, 0))
    assert imitation_problem(write_dataset(tmp_path, group(1, 1), mode="append")) is None
