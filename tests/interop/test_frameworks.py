"""Each export is read by a plain loop that follows the other system's convention, and compared with ours."""

import enum
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from datastream import AdapterRef, Sample, Samples
from datastream.errors import ConfigError, SampleError
from datastream.interop.miles import from_miles, to_miles
from datastream.interop.slime import from_slime, to_slime
from datastream.interop.tinker import from_tinker, to_tinker
from datastream.interop.trl import from_trl, to_trl
from datastream.interop.verl import from_verl, to_verl
from datastream.rollout import group_advantages
from datastream.sample.channel import BUILT_IN, SAMPLING_IDS
from tests.oracle import channel_values, target_positions
from tests.strategies import USER_CHANNELS, random_samples

ENTROPY, _, ROUTES, _ = USER_CHANNELS
SIGNAL = [BUILT_IN[name] for name in ("loss_weights", "advantages", "rollout_log_probs", "ref_log_probs")] + [ENTROPY]
# These samples have signal that no framework's own loss reads. test_differences.py is about the refusals.
ANY = ["loss_weights", "advantages", "rewards", "teacher_log_probs", "routed_experts"]


def _complete(sample, rng):
    channels = {"entropy": sample.channels.get("entropy"), ROUTES.name: rng.integers(0, 9, (len(sample.tokens), 2, 4))}
    channels[ROUTES.name][-1] = ROUTES.fill
    floats = {c.name: rng.normal(size=sample.response_length) for c in SIGNAL[1:4]}
    return replace(sample, channels=channels, reward=len(sample.tokens) / 4, **floats)


SAMPLES = Samples(
    (_complete(s, np.random.default_rng(n)) for n, s in enumerate(random_samples(0, 60, rollouts=True))),
    [ENTROPY, ROUTES],
)


def terms(samples, channels=SIGNAL):
    """For each sample, each target with its context and its signal."""
    return [
        [(s.tokens[: t + 1].tolist(), *(channel_values(s, c)[t] for c in channels)) for t in target_positions(s)]
        for s in samples
    ]


def assert_came_back(samples):
    assert terms(samples) == terms(SAMPLES)
    assert [s.channels[ROUTES.name].tolist() for s in samples] == [s.channels[ROUTES.name].tolist() for s in SAMPLES]


def test_miles_lists_cover_the_response_with_its_dtypes():
    data = to_miles(SAMPLES, may_lose=ANY)
    read = []
    for n, (tokens, length) in enumerate(zip(data["tokens"], data["response_lengths"], strict=True)):
        prompt = len(tokens) - length
        assert (prompt > 0, len(data["rollout_routed_experts"][n])) == (True, len(tokens) - 1)
        places = np.flatnonzero(data["loss_masks"][n])
        read.append([(tokens[: prompt + t + 1].tolist(), *(data[c.name][n][t] for c in SIGNAL)) for t in places])
    assert read == terms(SAMPLES)
    dtypes = {key: {row.dtype.name for row in data[key]} for key in ("loss_masks", "loss_weights", "advantages")}
    assert dtypes == {"loss_masks": {"int32"}, "loss_weights": {"float32"}, "advantages": {"float32"}}
    assert_came_back(from_miles(data, channels=[ENTROPY]))


def test_miles_may_give_the_weight_versions_of_each_call_as_spans():
    calls = [[{"version": "3", "abs_start": 1, "abs_end": 2}, {"version": "4", "abs_start": 2, "abs_end": 3}], []]
    calls.append([{"version": "6", "abs_start": 3, "abs_end": 4}])
    objects = [SimpleNamespace(spans=[SimpleNamespace(**span) for span in call]) for call in calls]
    data = {"tokens": [[1, 2, 3, 4]], "response_lengths": [3], "weight_versions": [calls]}
    own = [SimpleNamespace(tokens=[1, 2, 3, 4], response_length=3, weight_versions=objects)]
    prefill = [{"version": "2", "abs_start": 0, "abs_end": 1}]
    newer = data | {"weight_versions": [[{"spans": call, "prefill_spans": prefill} for call in calls]]}
    assert [from_miles(form)[0].weight_versions for form in (data, own, newer)] == [[3, 4, 6]] * 3


@pytest.mark.parametrize(("export", "load"), [(to_miles, from_miles), (to_slime, from_slime)])
def test_train_data_counts_a_split_rollout_once_and_has_advantages_as_its_rewards(export, load):
    shared = {"group_id": "g", "weight_versions": [3]}
    samples = [
        Sample([1, 2, 3], 2, rollout_id="a", **shared),
        Sample([1, 4], 1, rollout_id="b", reward=0.0, status="truncated", **shared),
        Sample([1, 5, 6], 2, loss_mask=[0, 1], rollout_id="a", reward=4.0, **shared),
    ]
    data = export(group_advantages(samples, normalize=False))
    keys = ("raw_reward", "rewards", "rollout_ids", "rollout_mask_sums", "truncated", "weight_versions")
    assert [data[key] for key in keys] == [[4, 0, 4], [2, -2, 2], [0, 1, 0], [3, 1, 3], [0, 1, 0], [["3"]] * 3]
    back = load(data, group_size=2)
    assert [(s.group_id, s.rollout_id, s.status, s.weight_versions) for s in back[1:]] == [
        ("0", "1", "truncated", [3]),
        ("0", "0", "completed", [3]),
    ]
    with pytest.raises(SampleError, match="2 rollouts, which do not form groups of 3"):
        load(data, group_size=3)
    with pytest.raises(SampleError, match="raw_reward has 6 entries for 3 samples"):
        load(data | {"raw_reward": [0] * 6})


def test_the_frameworks_own_samples_are_read_with_their_records():
    status = enum.Enum("Status", {"ABORTED": "aborted"}).ABORTED
    first = SimpleNamespace(tokens=[1, 2], response_length=1, group_index=0, index=0, reward={"a": 1}, status=status)
    second = {"tokens": [3, 4], "response_length": 1, "remove_sample": True, "adapter": {"name": "m", "slot": 2}}
    assert from_miles([[first], [second]]) == [
        Sample([1, 2], 1, group_id="0", rollout_id="0", reward={"a": 1}, status="aborted"),
        Sample([3, 4], 1, loss_mask=[0], adapter=AdapterRef("m", 2)),
    ]
    assert to_miles(from_miles([second]))["adapter_slots"] == [2]
    with pytest.raises(SampleError, match="sample 0: it has no adapter slot"):
        to_miles([Sample([1], 0), *from_miles([second])])
    with pytest.raises(SampleError, match="sample 1: it has images"):
        from_miles([first, second | {"multimodal_train_inputs": {"pixel_values": 1}}])


@pytest.mark.usefixtures("tinker")
@pytest.mark.parametrize(("export", "key"), [(to_miles, "rollout_sampling_mask"), (to_slime, "rollout_top_p_token")])
def test_masks_go_to_and_from_the_keys_that_each_framework_reads(export, key):
    signal = {"loss_mask": [1, 0, 1], "advantages": [1, 1, 1], "rollout_log_probs": [-1, 0, -1]}
    sample = Sample([1, 2, 3, 4], 3, **signal, channels={"sampling_ids": [[2, 7], [], [8, 4, 9]]})
    masked = Samples([sample], [SAMPLING_IDS])
    data = export(masked)
    assert (data[f"{key}_ids"][0].tolist(), data[f"{key}_offsets"][0].tolist()) == ([2, 7, 3, 8, 4, 9], [0, 2, 3, 6])
    assert from_miles(data)[0].channels["sampling_ids"].tolist() == [[2, 7], [3], [8, 4, 9]]
    with pytest.raises(SampleError, match="must rise from 0"):
        from_miles(data | {f"{key}_offsets": [[0, 2, 3, 7]]})
    mixed = Samples([sample, replace(sample, channels={})], [SAMPLING_IDS])
    for other, samples in ((export, mixed), (to_verl, masked), (to_tinker, masked)):
        with pytest.raises(ConfigError, match="would lose sampling_ids"):
            other(samples, may_lose=["advantages"])
    assert f"{key}_ids" not in export(mixed, may_lose=["sampling_ids"])
    assert to_trl(masked, may_lose=["advantages"])[0]["sampling_ids"] == [[], [2, 7], [], [8, 4, 9]]


def test_signal_that_a_framework_would_not_use_is_not_lost_in_silence():
    for export in (to_miles, to_slime, to_verl, to_trl):
        export([Sample([1, 2, 3], 2, loss_mask=[0, 1], loss_weights=[0, 1])])
        with pytest.raises(ConfigError, match="would lose loss_weights"):
            export([Sample([1, 2], 1, loss_weights=[0.5])])
    with pytest.raises(ConfigError, match="advantages that differ by token"):
        to_slime([Sample([1, 2, 3], 2, advantages=[1, 2])])
    with pytest.raises(SampleError, match="sample 1: advantages is unset, but other samples set it"):
        to_miles([Sample([1, 2], 1, advantages=[1]), Sample([1, 2], 1)])


@pytest.mark.usefixtures("tinker")
@pytest.mark.parametrize(("loss_fn", "key"), [("cross_entropy", "weights"), (None, "advantages")])
def test_a_datum_is_shifted_and_has_mask_and_weights_folded_in(loss_fn, key):
    samples = SAMPLES.take([n for n, sample in enumerate(SAMPLES) if len(sample.tokens) > 1])

    def factors(samples):
        return [
            [(context, w * a if loss_fn is None else w) for context, w, a in found if w and (a or loss_fn)]
            for found in terms(samples, SIGNAL[:2])
        ]

    data, read = to_tinker(samples, loss_fn, may_lose=ANY), []
    for datum, sample in zip(data, samples, strict=True):
        inputs, given = list(datum.model_input.chunks[0].tokens), datum.loss_fn_inputs
        assert {name: tensor.dtype for name, tensor in given.items()} == {
            "target_tokens": "int64",
            **dict.fromkeys([key] if loss_fn else [key, "logprobs"], "float32"),
        }
        assert loss_fn or given["logprobs"].data == channel_values(sample, SIGNAL[2])[1:].tolist()
        pairs = enumerate(zip(given["target_tokens"].data, given[key].data, strict=True))
        read.append([([*inputs[: t + 1], target], factor) for t, (target, factor) in pairs if factor])
    assert read == factors(samples) == factors(from_tinker(data))


def datum(inputs, **tensors):
    chunks = [{"type": "encoded_text", "tokens": part} for part in (inputs[:1], inputs[1:])]
    return {"model_input": {"chunks": chunks}, "loss_fn_inputs": {key: {"data": v} for key, v in tensors.items()}}


def test_a_datums_own_mask_keeps_targets_of_advantage_zero():
    given = datum([1, 2, 3, 4], target_tokens=[2, 3, 4, 5], mask=[0.0, 1, 0, 1], advantages=[0.0] * 4)
    assert from_tinker([given]) == [Sample([1, 2, 3, 4, 5], 3, loss_mask=[1, 0, 1], advantages=[0, 0, 0])]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (datum([1, 2], target_tokens=[1, 2]), r"target_tokens\[0\] is 1, but the next input is 2"),
        (datum([1, 2], target_tokens=[2, 3], weights=[0, 1, 1]), r"weights has the shape \(3,\)"),
        (datum([1, 2], target_tokens=[2, 3], clip_low_threshold=[1, 1]), "has no channel"),
        (datum([1, 2], weights=[1, 1]), "has no target_tokens"),
        ({"model_input": {"chunks": [{"type": "image"}]}}, "holds only text"),
    ],
)
def test_a_datum_that_is_no_sample_is_refused(given, message):
    with pytest.raises(SampleError, match=f"sample 0: .*{message}"):
        from_tinker([given])


def test_verl_pads_prompts_left_and_responses_right():
    samples = [Sample([1, 2, 3], 1, reward=2, group_id="g"), Sample([4, 9, 6], 2, loss_mask=[1, 0], reward=3)]
    data = to_verl(samples, pad_token_id=9, response_length=3, may_lose=ANY)
    assert {key: value.tolist() for key, value in data.items()} == {
        "prompts": [[1, 2], [9, 4]],
        "responses": [[3, 9, 9], [9, 6, 9]],
        "input_ids": [[1, 2, 3, 9, 9], [9, 4, 9, 6, 9]],
        "attention_mask": [[1, 1, 1, 0, 0], [0, 1, 1, 1, 0]],
        "position_ids": [[0, 1, 2, 2, 2], [0, 0, 1, 2, 2]],
        "response_mask": [[1, 0, 0], [1, 0, 0]],
        **{key: [[2, 0, 0], [0, 3, 0]] for key in ("rm_scores", "token_level_scores")},
        "uid": ["g", "ungrouped-1"],
        "rollout_id": [None, None],
    }
    assert from_verl(data) == [replace(samples[0], loss_mask=[1]), replace(samples[1], group_id="ungrouped-1")]
    with pytest.raises(ConfigError, match="prompt_length is 1, but sample 0 needs 2"):
        to_verl(samples, prompt_length=1)
    with pytest.raises(SampleError, match=r"advantages has the shape \(2, 5\), but it must have \(2, 3\)"):
        from_verl(data | {"advantages": torch.zeros(2, 5)})
    with pytest.raises(SampleError, match="end with responses"):
        from_verl(data | {"responses": data["responses"].flip(1)})


def test_samples_come_back_from_verl():
    back = from_verl(to_verl(SAMPLES, may_lose=ANY), channels=[ENTROPY])
    assert_came_back(back)
    assert [(s.reward, s.rollout_id) for s in back] == [(s.reward, s.rollout_id) for s in SAMPLES]


def test_verl_itself_takes_the_batch_and_finds_the_same_advantages():
    algorithms = pytest.importorskip("verl.trainer.ppo.core_algos", reason="verl is not installed")
    from verl import DataProto
    from verl.utils.model import compute_position_id_with_mask

    assert_came_back(from_verl(DataProto.from_single_dict(to_verl(SAMPLES, may_lose=ANY)), channels=[ENTROPY]))
    samples = [Sample(range(n + 2), n // 2 + 1, reward=n * n, group_id=str(n % 3)) for n in range(9)]
    data = to_verl(group_advantages(samples, normalize=False))
    theirs, _ = algorithms.compute_grpo_outcome_advantage(
        data["token_level_scores"], data["response_mask"], data["uid"], norm_adv_by_std_in_grpo=False
    )
    torch.testing.assert_close(data["advantages"], theirs)
    assert data["position_ids"].equal(compute_position_id_with_mask(data["attention_mask"]))


def test_trls_own_collator_trains_exactly_the_targets():
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    rows = to_trl(SAMPLES, may_lose=ANY)
    batch = DataCollatorForLanguageModeling(pad_token_id=0)(list(rows))
    read = [
        [([*ids[:t], label],) for t, label in enumerate(labels) if label != -100]
        for ids, labels in zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True)
    ]
    assert read == terms(SAMPLES, [])
    for given in (rows, list(rows)):
        assert_came_back(from_trl(given, channels=[ENTROPY, ROUTES]))


def test_a_mask_that_only_some_rows_have_is_not_dropped():
    masked = {"input_ids": [1, 2, 3], "completion_mask": [0, 1, 1], "assistant_masks": [0, 0, 1]}
    assert from_trl([masked]) == [Sample([1, 2, 3], 3, loss_mask=[0, 0, 1])]
    with pytest.raises(SampleError, match=r"sample 0: \w+ is null"):
        from_trl([{"input_ids": [1, 2]}, masked])


@pytest.mark.parametrize(("export", "load"), [(to_miles, from_miles), (to_verl, from_verl), (to_trl, from_trl)])
def test_no_samples_go_both_ways(export, load):
    assert load(export([])) == []
