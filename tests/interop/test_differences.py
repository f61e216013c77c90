"""An export is exact in the other framework's own arithmetic, or refused. An import reads each key, or names it."""

import ast
import re
import statistics
import warnings
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from datastream import AdapterRef, Channel, DatastreamWarning, Mixture, Sample, Samples, write_dataset
from datastream.errors import ConfigError, SampleError
from datastream.interop.miles import from_miles, to_miles
from datastream.interop.slime import to_slime
from datastream.interop.tinker import from_tinker, to_tinker
from datastream.interop.trl import from_trl, to_trl
from datastream.interop.verl import from_verl, to_verl
from datastream.rollout import group_advantages
from tests.oracle import target_positions


def caught(function, *arguments, **options):
    """Follow a refusal's advice. Return the result, and the refusal with all that was warned of."""
    refusal = []
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        try:
            result = function(*arguments, **options)
        except ConfigError as error:
            refusal = [str(error)]
            names = ast.literal_eval(re.search(r"may_lose=(\[.*?\])", str(error))[1])
            result = function(*arguments, **options, may_lose=names)
    found = [warning for warning in found if warning.category is DatastreamWarning]
    assert {warning.filename for warning in found} <= {__file__}
    return result, " ".join(refusal + [str(warning.message) for warning in found])


def refusal(function, *arguments, **options):
    with pytest.raises(ConfigError, match="may_lose") as error:
        function(*arguments, **options)
    return str(error.value)


def answer(reward, rollout=None, group="q", **fields):
    return Sample([1, 2, 3, 4], 2, reward=reward, rollout_id=rollout, group_id=group, **fields)


def on_targets(samples):
    """The advantage x loss weight of each target, as our losses use it."""
    return [
        float(s.advantages[t] * (1 if s.loss_weights is None else s.loss_weights[t]))
        for s in samples
        for t in np.array(target_positions(s), int) - (len(s.tokens) - s.response_length)
    ]


def miles_grpo(data):
    """In miles and slime, each token of a sample gets its entry of `rewards`."""
    return [reward for reward, mask in zip(data["rewards"], data["loss_masks"], strict=True) for bit in mask if bit]


def verl_grpo(data):
    """In verl, a row's summed scores less the mean over the rows of its uid, unless it is alone there."""
    scores, found = data["token_level_scores"].sum(1).tolist(), []
    for score, uid, mask in zip(scores, data["uid"], data["response_mask"], strict=True):
        group = [other for other, its_uid in zip(scores, data["uid"], strict=True) if its_uid == uid]
        found += [score - (statistics.mean(group) if len(group) > 1 else 0)] * int(mask.sum())
    return found


def random_groups(seed):
    rng, samples = np.random.default_rng(seed), []
    for group in range(rng.integers(1, 3)):
        for rollout in range(rng.integers(1, 5)):
            status, reward = rng.choice(["completed"] * 5 + ["aborted", "failed"]), rng.integers(0, 4)
            samples += [answer(reward, f"{group}/{rollout}", str(group), status=status)] * rng.choice([1] * 5 + [3])
    return [samples[n] for n in rng.permutation(len(samples))]


@pytest.mark.parametrize(("export", "grpo"), [(to_miles, miles_grpo), (to_slime, miles_grpo), (to_verl, verl_grpo)])
def test_an_export_refuses_exactly_when_the_frameworks_grpo_finds_other_advantages(export, grpo):
    outcomes = set()
    for seed in range(60):
        samples = random_groups(seed)
        centred = group_advantages(samples, normalize=False)
        for given in (samples, centred):
            data, warning = caught(export, given)
            is_exact = grpo(data) == pytest.approx(on_targets(centred), abs=1e-6)
            assert is_exact == ("may_lose" not in warning), (seed, warning)
            outcomes.add(is_exact)
    assert outcomes == {True, False}


def test_miles_is_said_to_learn_nothing_from_advantages_that_differ_by_token():
    data, warning = caught(to_miles, [answer(1, advantages=[1, 1]), answer(0, advantages=[-1, -2])])
    assert miles_grpo(data) == [1, 1, 0, 0]
    assert "1 of 2 samples (the first is sample 1) have advantages that differ by token" in warning


@pytest.mark.parametrize("export", [to_miles, to_slime])
def test_rewards_without_advantages_are_said_to_get_no_baseline(export):
    data, warning = caught(export, [answer(1), answer(0)])
    assert miles_grpo(data) == [1, 1, 0, 0]
    assert "with no baseline. Call group_advantages first" in warning


@pytest.mark.parametrize("status", ["aborted", "failed"])
@pytest.mark.parametrize("reward", [None, 5])
def test_an_untrained_sample_stays_out_of_verls_baseline(status, reward):
    assert verl_grpo(to_verl([answer(1), answer(reward, status=status), answer(0)])) == [0.5, 0.5, -0.5, -0.5]


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        ([answer(None, "a"), answer(None, "a"), answer(1, "a"), answer(0, "b")], "once for each of its samples"),
        ([answer(1), answer(0, status="aborted")], "alone in its group its whole reward"),
        ([answer(1, advantages=[1, 2]), answer(0, advantages=[-1, -1])], "overwrites the advantages"),
        ([answer(None, advantages=[1, 1]), answer(None, advantages=[-1, -1])], "overwrites the advantages"),
    ],
)
def test_verls_other_advantages_are_named_with_their_cause(samples, cause):
    assert cause in refusal(to_verl, samples)


def test_either_scale_of_the_same_baseline_is_no_difference_in_verl():
    assert caught(to_verl, group_advantages([answer(0), answer(1), answer(5)]))[1] == ""


def test_names_that_verl_would_take_for_one_group_stay_apart():
    groups = [{"group": "m/q"}, {"adapter": AdapterRef("m")}, {"group": "aborted-6"}]
    samples = [answer(10 * n + k, f"{n // 2}{k}", **fields) for n, fields in enumerate(groups) for k in (1, 0)]
    data = to_verl([*samples, answer(9, status="aborted")])
    assert verl_grpo(data) == [0.5, 0.5, -0.5, -0.5] * 3
    assert on_targets(group_advantages(from_verl(data), normalize=False)) == verl_grpo(data)


TAUGHT = [Sample([5, 6, 7, 8], 1, teacher_log_probs=[-1]), Sample([5, 9, 4], 2, teacher_log_probs=[-2, -3])]


def verl_teacher(data):
    """verl removes the padding, and takes as many values as the response has, ending one before the last."""
    rows = zip(data["teacher_logprobs"], data["attention_mask"].bool(), strict=True)
    width = data["responses"].shape[1]
    return [values[real].squeeze(-1)[-int(real[-width:].sum()) - 1 : -1].tolist() for values, real in rows]


def verl_batch(**changes):
    """As its agent loop makes it: the teacher scores the prompt too, and the last token has a dummy."""
    ids = torch.tensor([[5, 6, 7, 8, 0], [0, 0, 5, 9, 4]])
    teacher = {
        "teacher_logprobs": torch.tensor([[-7.0, -8, -1, 0, 0], [0, 0, -2, -3, 0]])[..., None],
        "teacher_ids": torch.tensor([[6, 7, 8, 0, 0], [0, 0, 9, 4, 0]])[..., None],
    }
    return {"input_ids": ids, "responses": ids[:, 3:], "attention_mask": (ids != 0).long()} | teacher | changes


def test_verl_itself_agrees_with_the_arithmetic_here():
    algorithms = pytest.importorskip("verl.trainer.ppo.core_algos", reason="verl is not installed")
    from verl import DataProto
    from verl.workers.utils.padding import left_right_2_no_padding, no_padding_2_padding

    for data in (caught(to_verl, random_groups(seed))[0] for seed in range(60)):
        theirs, _ = algorithms.compute_grpo_outcome_advantage(
            data["token_level_scores"], data["response_mask"], data["uid"], norm_adv_by_std_in_grpo=False
        )
        assert theirs[data["response_mask"] == 1].tolist() == pytest.approx(verl_grpo(data), abs=1e-6)
    batch = left_right_2_no_padding(DataProto.from_single_dict(to_verl(TAUGHT)).to_tensordict())
    assert no_padding_2_padding(batch["teacher_logprobs"], batch).squeeze(-1).tolist() == [[-1, 0], [-2, -3]]


def test_a_teachers_log_probs_go_to_and_from_where_verl_reads_them():
    assert verl_teacher(verl_batch()) == verl_teacher(to_verl(TAUGHT)) == [[-1], [-2, -3]]
    assert from_verl(verl_batch()) == TAUGHT
    assert [s.teacher_log_probs.tolist() for s in from_verl(to_verl(TAUGHT, pad_token_id=3))] == [[-1], [-2, -3]]


@pytest.mark.parametrize("k", [1, 4])
def test_a_teachers_top_tokens_are_not_taken_for_the_sampled_ones(k):
    top = {"teacher_logprobs": -torch.ones(2, 5, k), "teacher_ids": torch.full((2, 5, k), 8)}
    samples, warning = caught(from_verl, verl_batch(**top))
    assert samples == [replace(sample, teacher_log_probs=None) for sample in TAUGHT]
    assert "may_lose=['teacher_ids', 'teacher_logprobs']" in warning


def test_verls_keys_are_read_or_named():
    scores, extras = torch.tensor([[1.0, 0], [0, 2]]), np.array([None, {}], object)
    data = verl_batch(token_level_scores=scores, rm_scores=scores, token_level_rewards=scores, extras=extras)
    assert [sample.reward for sample in from_verl(data)] == [1, 2]
    data |= {"token_level_rewards": scores - 0.1, "values": scores, "data_source": np.array(["a", "b"], object)}
    assert "may_lose=['token_level_rewards', 'values']" in refusal(from_verl, data)
    assert "without 'data_source'." in caught(from_verl, data)[1]
    assert "'values'" not in caught(from_verl, data, channels=[Channel("values", "float32")])[1]
    samples, warning = caught(from_verl, verl_batch(rm_scores=torch.tensor([[1.0, 0], [3, 2]])))
    assert (samples[1].reward, "(the first is sample 1) have scores on several tokens" in warning) == (5, True)


TRAIN_DATA = {"tokens": [[1, 2], [1, 3]], "response_lengths": [1, 1], "raw_reward": [1, 0], "total_lengths": [2, 2]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TRAIN_DATA | {"opd_reverse_kl": [[0.1], [0.2]], "adapter_slots": [0, 0]}, "=['opd_reverse_kl', 'adapter_sl"),
        ([{"tokens": [1, 2], "response_length": 1, "entropy": np.ones(1)}], "may_lose=['entropy']"),
        (
            [SimpleNamespace(tokens=[1, 2], response_length=1, label=None, train_metadata={"a": 1})],
            "t 'train_metadata'.",
        ),
    ],
)
def test_the_keys_of_miles_that_are_not_read_are_named(data, message):
    assert message in caught(from_miles, data)[1]


def test_the_number_that_miles_trains_with_comes_back_as_the_advantage():
    data = TRAIN_DATA | {"rewards": [0.5, -0.5], "loss_masks": [[1], [1]]}
    assert on_targets(from_miles(data)) == miles_grpo(data)
    assert from_miles(TRAIN_DATA | {"rewards": [1, 0]})[0].advantages is None


def test_only_a_finish_reason_that_is_known_to_be_good_makes_a_row_of_verl_complete():
    samples = from_verl(verl_batch(stop_reason=np.array(["aborted", "stop"], object)))
    assert [sample.status for sample in samples] == ["aborted", "completed"]
    with pytest.raises(SampleError, match="sample 1: the finish reason 'cancelled'"):
        from_verl(verl_batch(finish_reason=np.array(["length", "cancelled"], object)))


def test_a_column_of_train_data_is_read_as_a_tensor_too_and_refused_at_another_length():
    samples = from_miles(TRAIN_DATA | {"rollout_log_probs": -torch.ones(2, 1), "truncated": torch.tensor([0, 1])})
    assert [(s.rollout_log_probs.tolist(), s.status) for s in samples] == [([-1], "completed"), ([-1], "truncated")]
    for count in (1, 3):
        with pytest.raises(SampleError, match=f"rollout_log_probs has {count} entries for 2 samples"):
            from_miles(TRAIN_DATA | {"rollout_log_probs": [[-1]] * count})


def test_a_group_size_that_is_not_needed_is_named():
    assert "group_size is not used" in caught(from_miles, [{"tokens": [1], "response_length": 0}], group_size=2)[1]


def token_loss(loss_fn, log_prob, sampled, advantage):
    ratio = (log_prob - sampled).exp()
    if loss_fn == "dro":
        return 0.025 * (log_prob - sampled) ** 2 - log_prob * advantage
    if loss_fn == "cispo":
        return -ratio.detach().clamp(0.8, 1.2) * log_prob * advantage
    return -torch.minimum(ratio * advantage, (ratio.clamp(0.8, 1.2) if loss_fn == "ppo" else ratio) * advantage)


@pytest.mark.usefixtures("tinker")
@pytest.mark.parametrize("loss_fn", ["importance_sampling", "ppo", "cispo", "dro"])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tokens": [9, 1, 2, 3]},
        {"loss_mask": [0, 1]},
        {"loss_weights": [0.5, 2]},
        {"loss_weights": [-1, 1]},
        {"old_log_probs": [-1, -1]},
        {"old_log_probs": [-2, -0.5]},
    ],
)
def test_to_tinker_refuses_exactly_when_its_loss_has_another_gradient(loss_fn, fields):
    sample = replace(Sample([1, 2, 3], 2, advantages=[1, 1], rollout_log_probs=[-2, -0.5]), **fields)
    (datum,), warning = caught(to_tinker, [sample], loss_fn)
    log_probs = torch.full([len(sample.tokens) - 1], -1.0, requires_grad=True)
    given = {key: torch.tensor(tensor.data) for key, tensor in datum.loss_fn_inputs.items()}
    theirs = token_loss(loss_fn, log_probs, given["logprobs"], given["advantages"]).sum()
    against = fields.get("old_log_probs", [-2, -0.5]) if loss_fn == "ppo" else [-2, -0.5]
    weights = torch.tensor(fields.get("loss_mask", fields.get("loss_weights", [1, 1])))
    ours = (weights * token_loss(loss_fn, log_probs[-2:], torch.tensor(against), 1)).sum()
    assert torch.allclose(*(torch.autograd.grad(loss, log_probs)[0] for loss in (theirs, ours))) == (
        "may_lose" not in warning
    )


def test_signal_that_tinker_trains_outside_a_datums_mask_is_trained_here_too():
    inputs = {"target_tokens": [2, 3], "mask": [0, 1], "advantages": [1, 1]}
    datum = {
        "model_input": {"chunks": [{"tokens": [1, 2]}]},
        "loss_fn_inputs": {k: {"data": inputs[k]} for k in inputs},
    }
    assert on_targets(from_tinker([datum])) == [1, 1]


@pytest.mark.usefixtures("tinker")
@pytest.mark.parametrize(
    ("export", "samples", "message"),
    [
        (to_trl, [answer(1), answer(0)], "imitates the worse as much as the better"),
        (to_trl, [answer(0, metadata={"rejected": True})], "imitates the worse"),
        (to_trl, [answer(1, advantages=[-1, -1])], "may_lose=['advantages']"),
        (to_trl, TAUGHT, "may_lose=['teacher_log_probs']"),
        (to_tinker, [answer(1), answer(0)], "may_lose=['rewards']"),
        (partial(to_tinker, loss_fn="cross_entropy"), [answer(1, advantages=[-1, -1])], "may_lose=['advantages']"),
        (to_tinker, [answer(0), answer(0, metadata={"rejected": True})], "(the first is sample 1) are ranked"),
    ],
)
def test_what_imitation_would_get_wrong_is_refused(export, samples, message):
    assert message in refusal(export, samples)


def test_naming_one_loss_does_not_allow_another():
    samples = [answer(1, loss_weights=[2, 2]), answer(0)]
    assert "lose rewards." in refusal(to_trl, samples, may_lose=["loss_weights"])
    assert len(to_trl(samples, may_lose=["rewards", "loss_weights"])) == 2


def test_rows_that_trl_would_cut_are_whole_and_get_a_warning():
    rows, warning = caught(to_trl, [Sample([1] * 1024, 1), Sample([1] * 1025, 1)])
    assert len(rows[1]["input_ids"]) == 1025
    assert "(the first is sample 1) have over 1,024 tokens" in warning


def plain(exported):
    if isinstance(exported, dict):
        return {key: [np.asarray(row).tolist() for row in column] for key, column in exported.items()}
    return [row if isinstance(row, dict) else from_tinker([row])[0] for row in exported]


@pytest.mark.usefixtures("tinker")
@pytest.mark.parametrize("export", [to_miles, to_slime, to_verl, to_tinker, to_trl])
def test_every_export_takes_what_a_stream_takes(export, tmp_path):
    samples = [Sample([1, 2, 3], 2, loss_mask=[0, 1]), Sample([4, 5], 1)]
    dataset, expected = write_dataset(tmp_path, samples), plain(export(samples))
    for given in (
        tmp_path,
        str(tmp_path),
        dataset,
        Samples(samples),
        iter(samples),
        dataset.to_hf(),
        Mixture([dataset]),
    ):
        assert plain(export(given)) == expected
    assert len(from_trl(to_trl(to_trl(samples)))) == 2
    assert "may_lose=['shares']" in refusal(export, Mixture([samples, samples], [3, 1]))


def test_writes_that_use_the_same_ids_stay_apart_in_every_export(tmp_path):
    for rewards in ([1, 0], [10, 12]):
        rows = [replace(answer(reward, f"q/{n}"), tokens=[1, 2, 3, 20 + reward]) for n, reward in enumerate(rewards)]
        dataset = write_dataset(tmp_path, rows, mode="append")
    centred = [0.5, 0.5, -0.5, -0.5, -1, -1, 1, 1]
    assert verl_grpo(to_verl(dataset)) == centred
    assert on_targets(group_advantages(from_verl(to_verl(dataset)), normalize=False)) == centred
    data = to_miles(group_advantages(dataset, normalize=False))
    assert (miles_grpo(data), data["rollout_ids"], data["rollout_mask_sums"]) == (centred, [0, 1, 2, 3], [2] * 4)
    pairs = to_trl(dataset, trainer="dpo")
    assert [(row["chosen_ids"][-1], row["rejected_ids"][-1]) for row in pairs] == [(21, 20), (32, 30)]
