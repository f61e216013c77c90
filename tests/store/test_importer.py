import pickle

import datasets
import numpy as np
import pyarrow as pa
import pytest

from datastream import DataStream, Sample, Samples, open_dataset, write_dataset
from datastream.convert import convert_dataset
from datastream.errors import DatastreamWarning
from datastream.store.importing.importer import BadRow, import_rows
from datastream.store.mixture import as_samples


def samples_of(rows):
    return list(Samples.from_checked([part.batch for part in import_rows(rows)], ()))


def random_row(rng):
    """Return a padded row, and the sample that it means."""
    length, left, right = (int(n) for n in (rng.integers(1, 7), *rng.integers(0, 3, 2)))
    tokens, mask = rng.integers(1, 50, length).tolist(), rng.integers(0, 2, length).tolist()
    floats = {name: rng.integers(-4, 4, length) / 2 for name in ("advantages", "loss_weights") if rng.random() < 0.5}
    group = int(rng.integers(3))
    choices = {"status": "aborted", "reward": 0.5, "group_id": f"g{group}"}
    records = {name: value for name, value in choices.items() if rng.random() < 0.5}
    if "group_id" in records:
        records["rollout_id"] = f"r{group}"
    weight = [None, 0.0, 1.0, 3.0][rng.integers(4)]

    labels = [token if trained else -100 for token, trained in zip(tokens, mask, strict=True)]
    lists = {"input_ids": (tokens, 0), "attention_mask": ([1] * length, 0), "labels": (labels, -100)}
    lists |= {name: (values.tolist(), 9.0) for name, values in floats.items()}
    row = dict.fromkeys(["advantages", "loss_weights", "rollout_id", *choices]) | records | {"weight": weight}
    row |= {name: [pad] * left + values + [pad] * right for name, (values, pad) in lists.items()}

    if weight not in (None, 1):
        floats["loss_weights"] = floats.get("loss_weights", np.ones(length)) * weight
    prompt = [*mask, 1].index(1)
    channels = {name: values[prompt:] for name, values in floats.items()}
    return row, Sample(tokens, length - prompt, loss_mask=mask[prompt:], **channels, **records)


@pytest.mark.filterwarnings("ignore:samples in which no token")
@pytest.mark.parametrize("seed", range(3))
def test_every_route_gives_the_samples_that_the_rows_mean(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows, expected = map(list, zip(*(random_row(rng) for _ in range(50)), strict=True))
    dataset = datasets.Dataset.from_list(rows)
    convert_dataset(rows, tmp_path / "converted", workers=1)
    assert samples_of(rows) == expected
    assert open_dataset(tmp_path / "converted") == expected
    assert write_dataset(tmp_path / "written", dataset) == expected
    pairs = list(zip(DataStream(dataset, batch_size=2), DataStream(expected, batch_size=2), strict=True))
    assert len(pairs) > 5
    for batch, other in pairs:
        assert batch.totals == other.totals
        assert batch["labels"].equal(other["labels"])
        assert batch.token_weights("rollout_mean").equal(other.token_weights("rollout_mean"))
        assert (batch["advantages"] * batch["loss_mask"]).equal(other["advantages"] * other["loss_mask"])


@pytest.mark.parametrize(
    "packing",
    [
        {"position_ids": [0, 1, 2, 0, 1]},
        {"attention_mask": [1, 1, 1, 2, 2]},
        {"seq_lengths": [3, 2]},
        {"seq_lengths": [3, 2], "position_ids": [0, 1, 2, 0, 1], "attention_mask": [1] * 5},
    ],
)
@pytest.mark.parametrize("padding", [0, 2])
def test_a_row_that_was_packed_is_split_into_its_samples(packing, padding):
    row = {"input_ids": [5, 6, 7, 8, 9], "completion_mask": [0, 1, 1, 0, 1], "advantages": [0, 1, 2, 0, 3]} | packing
    if padding:
        row.setdefault("attention_mask", [1] * 5)
        row |= {name: values + [0] * padding for name, values in row.items() if name != "seq_lengths"}
    (part,) = import_rows([row | {"weight": 2}, row])
    assert part.rows.tolist() == [0, 0, 1, 1]
    assert Samples.from_checked([part.batch], ()) == [
        Sample([5, 6, 7], 2, loss_mask=[1, 1], advantages=[1, 2], loss_weights=[2, 2]),
        Sample([8, 9], 1, loss_mask=[1], advantages=[3], loss_weights=[2]),
        Sample([5, 6, 7], 2, loss_mask=[1, 1], advantages=[1, 2]),
        Sample([8, 9], 1, loss_mask=[1], advantages=[3]),
    ]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ({"input_ids": [1, "x"]}, "input_ids is [1, 'x']"),
        ({"input_ids": [1, None]}, "input_ids holds a null"),
        ({"input_ids": [1, 2**70]}, "input_ids is [1, 1180591620717411303424]"),
        ({"input_ids": [1, 2.5]}, "input_ids[1] is 2.5"),
        ({"input_ids": [[1], [2]]}, "input_ids holds [1], which is not a number"),
        ({"input_ids": "12"}, "the column input_ids has type string"),
        ({"input_ids": None}, "it has no input_ids"),
        ({"input_ids": [1, 2], "Input_IDs": [1, 2]}, "two columns are named input_ids"),
        ({"input_ids": [1, 2], "advantages": [1, float("nan")]}, "advantages[1] is nan"),
        ({"input_ids": [1, 2], "group_id": True}, "group_id is True"),
        ({"input_ids": [1, 2], "group_id": "\ud800"}, "group_id is '\\ud800'"),
        ({"input_ids": [1, 2], "reward": {"a": "high"}}, "reward.a is 'high'"),
        ({"input_ids": [1, 2], "reward": [1]}, "reward is [1]"),
    ],
)
def test_a_bad_row_is_reported_in_its_place_and_its_neighbours_are_kept(bad, reason):
    good = [{"input_ids": [n, n], "group_id": n, "reward": 1} for n in range(9)]
    parts = list(import_rows([*good[:5], bad, *good[5:]]))
    (found,) = (part for part in parts if isinstance(part, BadRow))
    assert (found.row, found.reason[: len(reason)]) == (5, reason)
    assert [row for part in parts for row in ([part.row] if part is found else part.rows)] == list(range(10))
    assert Samples.from_checked([part.batch for part in parts if part is not found], ()) == samples_of(good)


def test_names_and_values_are_read_as_people_write_them():
    rows = [
        {" Input_IDs": [1, 2], "Group": 7, "Status": " Failed", "reward": {"a": 1}, "trainable": False, "weight": 2},
        {" Input_IDs": [3, 4], "Group": 8, "Status": "reviewed", "reward": {"b": 0.5}, "trainable": True},
    ]
    for given in (rows, pa.Table.from_pylist(rows)):
        assert samples_of(given) == [
            Sample([1, 2], 2, loss_mask=[1, 1], loss_weights=[0, 0], group_id="7", status="failed", reward={"a": 1}),
            Sample([3, 4], 2, loss_mask=[1, 1], group_id="8", reward={"b": 0.5}),
        ]
        assert [part.unused for part in import_rows(given)] == [{"status": 1}]


def test_columns_that_nothing_is_taken_from_are_named_once():
    rows = datasets.Dataset.from_dict({"input_ids": [[1, 2]], "text": ["a"], "token_type_ids": [[0, 0]]})
    with pytest.warns(DatastreamWarning, match=r"\['text', 'token_type_ids'\]") as caught:
        as_samples(rows)
    assert len(caught) == 1


def test_stored_loader_states_still_know_a_tokenized_dataset():
    rows = {"input_ids": [[5, 6, 7], [8, 9]], "labels": [[-100, -100, 7], [8, 9]], "loss_weights": [[1, 1, 2], [3, 4]]}
    samples = as_samples(datasets.Dataset.from_dict(rows))
    assert samples.fingerprint == pickle.loads(pickle.dumps(samples)).fingerprint == "1b15ba9af051de750c58ea9a25bed6f9"
