import json
import multiprocessing
import sys
from itertools import islice

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchdata.stateful_dataloader import StatefulDataLoader

from datastream import DataStream, Mixture, Parallel, Sample, open_dataset, write_dataset
from datastream.errors import ConfigError, FormatError
from tests.conftest import ROOT
from tests.ranks import run_on_ranks
from tests.strategies import USER_CHANNELS, random_samples
from tests.stream.helpers import assert_same, numbered, order
from tools.bench import memory
from tools.bench.processes import in_new_process
from tools.bench.workloads import WORKLOADS

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("data")
    write_dataset(path, random_samples(0, 50, rollouts=True), channels=USER_CHANNELS, shard_bytes=4000)
    return path


def state_after(loader, steps):
    assert len(list(islice(loader, steps))) == steps
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize(("workers", "context"), [(0, None), (2, "fork"), (1, "spawn")])
def test_a_loader_gives_the_steps_of_its_stream(path, workers, context):
    steps = DataStream(path, batch_size=8, layout="packed", parallel=Parallel(7, 8, 1, 2)).steps(max_tokens=8)
    loader = steps.loader(workers, multiprocessing_context=context)
    assert len(loader) == len(steps)
    for actual, expected in zip(loader, steps, strict=True):
        assert_same(actual, expected)
        assert [batch.samples for batch in actual] == [batch.samples for batch in expected]


def test_weights_are_differentiable_and_current_with_workers(path):
    stream = DataStream(path, batch_size=8, per_token=True)
    stream.requires_grad = True
    for batch in stream.loader(num_workers=2):
        assert (batch["example_weight"] == 1 + batch.step).all()
        batch.token_weights("sum").sum().backward()
        stream.weights.data += 1
    expected = sum(batch.token_weights("sum").sum() for batch in stream)
    assert stream.weights.grad.any()
    assert stream.weights.grad.equal(torch.autograd.grad(expected, stream.weights)[0])


@pytest.mark.parametrize("size", [{"batch_size": 8}, {"step_tokens": 90}])
def test_saving_and_resuming_after_every_step_repeats_and_skips_nothing(path, size):
    stream = DataStream(path, epochs=2, **size)
    seen, state = [], stream.loader().state_dict()
    for _ in range(len(stream) + 1):
        loader = DataStream(path, epochs=2, **size).loader()
        loader.load_state_dict(state)
        seen += order(islice(loader, 1))
        state = loader.state_dict()
    assert seen == order(stream)


def test_resume_on_fewer_ranks_without_workers_repeats_no_sample(path):
    before = [DataStream(path, 8, parallel=Parallel(rank, 4)).loader(num_workers=2) for rank in range(4)]
    states = [state_after(loader, 2) for loader in before]
    assert all(state == states[0] for state in states)
    assert len(json.dumps(states[0])) < 1000
    after = [
        DataStream(path, 8, epochs=2, layout="packed", max_length=99, parallel=Parallel(rank, 3)).steps(16).loader()
        for rank in range(3)
    ]
    for loader in after:
        loader.load_state_dict(states[0])
    steps = [sorted(i for share in step for part in order(share) for i in part) for step in zip(*after, strict=True)]
    assert steps == list(map(sorted, order(DataStream(path, 8, epochs=2)[2:])))


def test_each_pass_is_whole_whether_the_last_one_was_left_early_or_never_saw_its_end():
    loader, whole = DataStream(numbered(3), 1, shuffle=False).loader(), [[0], [1], [2]]
    assert [order(islice(loader, 1)), order(loader), order(islice(loader, 3)), order(loader)] == [[[0]], *[whole] * 3]
    assert loader.state_dict()["step"] == 3


@pytest.mark.parametrize("size", [{"batch_size": 8}, {"step_tokens": 90}])
def test_each_pass_has_its_own_order_which_a_peek_leaves_alone_and_a_state_keeps(path, size):
    stream = DataStream(path, shuffle_window=2, **size)
    loader, passes = stream.loader(), []
    for _ in range(3):
        peeked = order(islice(loader, 1))
        passes.append(order(loader))
        assert (peeked, len(passes[-1])) == (passes[-1][:1], len(loader))
        assert sorted(i for step in passes[-1] for i in step) == list(range(50))
    assert passes[0] == order(stream) != passes[1] != passes[2] != passes[0]

    loader.sampler.set_epoch(1)
    resumed = stream.loader(num_workers=1)
    resumed.load_state_dict(state_after(loader, 2))
    assert order(islice(resumed, 1)) == passes[1][2:3]
    assert [order(resumed), order(resumed)] == [passes[1][2:], passes[2]]


def test_a_finished_state_has_nothing_left_unless_the_next_epoch_is_asked_for():
    stream = DataStream(numbered(6), 2)
    unbroken = stream.loader()
    state, second = state_after(unbroken, 3), order(unbroken)
    for epoch, expected in ((0, []), (1, second)):
        loader = stream.loader()
        loader.load_state_dict(state)
        loader.set_epoch(epoch)
        assert order(loader) == expected


def test_a_slice_keeps_its_steps_in_each_pass():
    loader = DataStream(numbered(20), 2)[:3].loader()
    assert order(loader) == order(loader)


def test_an_overlong_sample_takes_its_rollout_with_it_unless_a_released_state_has_planned_otherwise():
    data = [Sample([n + 1] * (9 if n == 4 else 3), 1, rollout_id=str(n // 2)) for n in range(12)]
    golden = json.loads((ROOT / "schemas/golden/v2/loader-states.json").read_text())
    stream = DataStream(data, **golden["a rollout dropped in part"]["options"])
    assert {i for step in order(stream) for i in step} == set(range(12)) - {4, 5}
    resumed = stream.loader()
    resumed.load_state_dict(state_after(stream.loader(), 1))
    assert order(resumed) == order(stream[1:])
    for saved in golden.values():
        first, second = (DataStream(data, **saved["options"]).loader() for _ in range(2))
        first.load_state_dict(saved["state"])
        second.load_state_dict(state_after(first, 1))
        assert order(second) == saved["remaining_steps"][1:]


def test_a_reversed_slice_resumes():
    stream = DataStream(numbered(9), 1, shuffle=False)
    loader, state = stream[7::-2].loader(), state_after(stream[7::-2].loader(), 1)
    loader.load_state_dict(state)
    assert order(loader) == [[5], [3], [1]]
    with pytest.raises(ConfigError, match="stride -2, and this one has 1"):
        stream.loader().load_state_dict(state)


def test_a_loop_from_before_a_state_was_loaded_is_refused():
    loader = DataStream(numbered(4), 1).loader()
    state, loop = loader.state_dict(), iter(loader)
    next(loop)
    loader.load_state_dict(state)
    with pytest.raises(ConfigError, match="out of date"):
        next(loop)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": numbered(8, first=1)}, "the data is not the same"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"batch_size": 1}, "batch_size was 2 and is now 1"),
        ({"max_length": 1, "overlong": "truncate"}, "max_length was None and is now 1"),
        ({"keep_groups": True}, "keep_groups was False"),
        ({"num_steps": 2}, "at step 3, but the stream has the steps range.0, 2."),
    ],
)
@pytest.mark.filterwarnings("ignore:max_length=.* cuts every trained token")
def test_a_state_of_another_stream_is_refused_with_what_changed(change, message):
    options = {"data": numbered(8), "batch_size": 2}
    state = state_after(DataStream(**options).loader(), 3)
    with pytest.raises(ConfigError, match=message):
        DataStream(**options | change).loader().load_state_dict(state)


def test_a_state_notices_other_mixture_weights_and_other_channel_values():
    def loader(weights, loss_weight):
        return DataStream(Mixture([numbered(4), [Sample([1, 2], 1, loss_weights=[loss_weight])]], weights)).loader()

    state = loader([1, 1], 1).state_dict()
    with pytest.raises(ConfigError, match="the mixture's weights"):
        loader([1, 2], 1).load_state_dict(state)
    with pytest.raises(ConfigError, match="the data is not the same"):
        loader([1, 1], 2).load_state_dict(state)


@pytest.mark.parametrize(
    ("edit", "message"),
    [({"format_version": 3}, "format version 3"), ({"step": "1"}, "damaged"), ({"step": object()}, "state_dict")],
)
def test_a_damaged_or_newer_state_is_refused(edit, message):
    loader = DataStream(numbered(4)).loader()
    with pytest.raises(FormatError, match=message):
        loader.load_state_dict(loader.state_dict() | edit)


def test_a_released_state_whose_ids_met_keeps_its_steps_but_counts_each_rollout_by_itself():
    samples = open_dataset(ROOT / "schemas/golden/v1/dataset")[:]
    saved = json.loads((ROOT / "schemas/golden/v1/loader-states.json").read_text())["samples"]
    first, second = (DataStream(samples, batch_size=2, epochs=2, seed=7).loader(workers) for workers in (0, 1))
    first.load_state_dict(saved["state"])
    next(iter(first))
    second.load_state_dict(first.state_dict())
    batches = list(second)
    assert [batch.indices.tolist() for batch in batches] == saved["remaining_steps"][1:]
    apart = DataStream(samples.take(batches[0].indices), 4, shuffle=False)[0]
    assert batches[0].totals == apart.totals
    assert batches[0].token_weights("rollout_mean").equal(apart.token_weights("rollout_mean"))


def test_the_golden_states_resume_at_their_steps():
    golden = open_dataset(ROOT / "schemas/golden/v1/dataset")
    kinds = {"dataset": golden, "samples": golden[:], "mixture": Mixture([golden, numbered(3)], [1, 2], by="tokens")}
    for kind, saved in json.loads((ROOT / "schemas/golden/v1/loader-states.json").read_text()).items():
        loader = DataStream(kinds.pop(kind), batch_size=2, epochs=2, seed=7).loader()
        loader.load_state_dict(saved["state"])
        assert order(loader) == saved["remaining_steps"]
    assert not kinds


def save_with_dcp(path, checkpoint):
    loader = DataStream(path, 8, parallel=Parallel.from_world()).loader()
    state_after(loader, 2)
    dcp.save({"loader": loader}, checkpoint_id=checkpoint)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_two_ranks_resumes_in_one_process(path, tmp_path):
    run_on_ranks(save_with_dcp, 2, path, tmp_path)
    stream = DataStream(path, 8)
    dcp.load({"loader": (loader := stream.loader())}, checkpoint_id=tmp_path)
    assert_same(loader, stream[2:])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
def test_a_stream_resumes_under_torchdata(path, workers):
    stream = DataStream(path, 8)
    first, second = (StatefulDataLoader(stream, batch_size=None, num_workers=workers) for _ in range(2))
    assert_same(islice(first, 2), stream[:2])
    second.load_state_dict(first.state_dict())
    assert_same(second, stream[2:])


def test_a_workers_error_arrives_as_it_was_raised_and_consumes_nothing(tmp_path):
    write_dataset(tmp_path, numbered(4))
    (shard,) = tmp_path.glob("*.arrow")
    shard.write_bytes(bytes(shard.stat().st_size))
    loader = DataStream(tmp_path).loader(num_workers=1)
    with pytest.raises(FormatError, match=f"^{shard} is damaged"):
        next(iter(loader))
    assert loader.state_dict()["step"] == 0


def test_workers_leave_the_random_state_alone_and_end_with_their_loop(path):
    random_state, others = torch.get_rng_state(), set(multiprocessing.active_children())
    state_after(DataStream(path, 8).loader(num_workers=2), 1)
    assert torch.get_rng_state().equal(random_state)
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="private memory is read from /proc")
def test_private_memory_stays_flat_with_four_workers_over_three_epochs(tmp_path):
    dataset = write_dataset(tmp_path, WORKLOADS["chat"].scaled(0.1).generate())
    (first, _, third), _ = in_new_process(memory.load, tmp_path, 32, 4)
    # To keep the batches of one epoch would add three times the dataset's size.
    assert third - first < sum(entry.bytes for entry in dataset.manifest.files)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_batches_reach_the_gpu_and_their_gradient_comes_back(path):
    stream = DataStream(path, 8, device="cuda")
    stream.requires_grad = True
    batches = list(stream.loader(num_workers=2))
    assert all(tensor.is_cuda for batch in batches for tensor in batch.values())
    assert_same([batch.to("cpu") for batch in batches], DataStream(path, 8))
    batches[0].token_weights().sum().backward()
    assert stream.weights.grad.any()
