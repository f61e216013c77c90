"""Losses that couple tokens: however their units are split, they equal a plain loop."""

import dataclasses
import functools
import itertools
import pickle

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from datastream import DataStream, LogProbModel, Mixture, Parallel, Sample, Samples, step_backward
from datastream.errors import ConfigError, SampleError
from datastream.losses import corrected, declare, dpo, gspo, importance_sampling, kto, simpo
from datastream.train import LossConfig, Role
from tests.losses.plain import LOSSES, PAIRS, TOP, UNUSED, expected, label, plain_loss, plain_reference_point, spread
from tests.model.plain import gradient_of
from tests.models import new_model
from tests.oracle import assert_close, gradient
from tests.ranks import run_on_ranks
from tests.train.plain import fresh, log_probs_of, measured, trainer_of

LAYOUTS = ("padded", "packed", "tree")
TOO_SMALL_FOR_A_PAIR = 16
DPO = LOSSES[0]
KTO = LossConfig(name="kto", beta=0.3)


def only(*dropped):
    """The pairs without the signal of other losses."""
    return Samples(dataclasses.replace(sample, channels={}, **dict.fromkeys(dropped)) for sample in PAIRS)


PREFERRED, REWARDED = only("advantages"), only()


def step(layout="packed", max_tokens=None, data=PAIRS, **options):
    return DataStream(data, 10, layout=layout, **{"keep_groups": "step"} | options).steps(max_tokens)[0]


def assert_plain(loss, metrics, actual):
    measures, plain_gradient = expected(loss)
    if "grad_norm" in metrics and (loss.name, loss.kl_coef) in (("gspo", 0), ("cispo", 0)):  # the trainer filters
        with_signal = {sample.rollout_id for sample in PAIRS if sample.advantages.any()}
        measures = measures | plain_loss(fresh(), [s for s in PAIRS if s.rollout_id in with_signal], loss)[1]
    assert_close(actual, plain_gradient)
    assert {name: metrics[name] for name in measures} == pytest.approx(measures, rel=1e-5, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES, ids=label)
def test_each_loss_equals_a_plain_loop_however_small_the_micro_batches(loss):
    scorer = LogProbModel(new_model())
    for layout, max_tokens in itertools.product(LAYOUTS, (None, 45, TOO_SMALL_FOR_A_PAIR)):
        assert_plain(loss, step_backward(scorer, step(layout, max_tokens), loss), gradient_of(scorer))
    for max_tokens in (None, TOO_SMALL_FOR_A_PAIR):
        assert_plain(loss, *measured(trainer_of(scorer.model, loss=loss, max_tokens=max_tokens), scorer.model, PAIRS))


@functools.cache
def expected_kto():
    """The reference is the model with the lower log-probs, so that the reference point is not 0."""
    model, reference = new_model("llama", "eager"), new_model("llama", "eager", initializer_range=0.5)
    with torch.no_grad():
        scored = PREFERRED.with_channel(
            "ref_log_probs", [log_probs_of(reference, s)[-s.response_length :] for s in PREFERRED]
        )
    value, measures = plain_loss(model, scored, KTO, reference)
    point = plain_reference_point(model, reference, scored)
    assert point > 1
    return measures | {"loss": value.item(), "kl": point}, gradient(value, model.parameters())


def kto_step(scorer, layout, max_tokens, **options):
    batches = step(layout, max_tokens, PREFERRED, keep_groups=False, shuffle=False, **options)
    metrics = step_backward(scorer, batches, KTO, reference=LogProbModel(new_model(initializer_range=0.5)))
    return metrics, gradient_of(scorer)


def assert_plain_kto(metrics, actual):
    assert_close(actual, expected_kto()[1])
    assert metrics == pytest.approx(expected_kto()[0], rel=1e-5)


def test_kto_pairs_its_mismatched_answers_over_the_whole_step_however_that_is_split():
    scorer = LogProbModel(new_model())
    for layout, max_tokens in itertools.product(LAYOUTS, (None, TOO_SMALL_FOR_A_PAIR)):
        assert_plain_kto(*kto_step(scorer, layout, max_tokens))
    with pytest.raises(ConfigError, match="needs a reference model"):
        step_backward(scorer, step(data=PREFERRED), KTO)
    with pytest.raises(ConfigError, match="from the whole step"):
        kto(scorer(batch := step()[0]), batch)


def test_kto_on_good_answers_alone_notices_that_they_have_become_likelier():
    good = [Sample([1 + n, 2, 10 + n, 20 + n], 2, reward=1) for n in range(4)]
    scorer, reference = LogProbModel(new_model()), LogProbModel(new_model())
    optimizer, losses = torch.optim.Adam(scorer.parameters(), 0.01), []
    for batch in DataStream(good, epochs=20):
        losses.append(step_backward(scorer, batch, functools.partial(kto, beta=0.5), reference=reference)["loss"])
        optimizer.step(), optimizer.zero_grad()
    assert (losses[0], losses[-1] < 0.3) == (pytest.approx(0.5), True)


def on_ranks():
    results, mesh = [], init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "cp"))
    wrapped, sharded = DistributedDataParallel(LogProbModel(new_model())), LogProbModel(new_model())
    for module in (*sharded.model.model.layers, sharded):
        fully_shard(module)
    for parallel, loss in itertools.product((Parallel.from_mesh(mesh), Parallel.from_world(2)), LOSSES):
        ways = ("padded", 32, wrapped), ("packed", 16, sharded), ("tree", 16, wrapped), ("tree", None, sharded)
        for layout, max_tokens, scorer in ways:
            batches = step(layout, max_tokens and max_tokens // parallel.cp_size, parallel=parallel)
            metrics = step_backward(scorer, pickle.loads(pickle.dumps(batches)), loss)
            results.append((loss, metrics, gradient_of(scorer)))
        trainer = trainer_of(model := fresh(), loss=loss, cp=parallel.cp_size, max_tokens=16 // parallel.cp_size)
        results.append((loss, *measured(trainer, model, PAIRS)))
    # One rollout for two ranks leaves one of them with a filler, and one pair puts an answer on each.
    few = []
    for count, loss in ((1, LOSSES[2]), (2, DPO)):
        step_backward(wrapped, step(data=PAIRS[:count], parallel=Parallel.from_world()), loss)
        few.append((count, loss, gradient_of(wrapped)))
    ways = ("packed", 16, Parallel.from_world()), ("tree", 8, Parallel.from_world(2))
    return results, few, [kto_step(wrapped, layout, size, parallel=parallel) for layout, size, parallel in ways]


@pytest.mark.slow
def test_each_loss_equals_a_plain_loop_on_two_data_ranks_and_on_two_context_ranks():
    model = new_model("llama", "eager")
    for results, few, of_kto in run_on_ranks(on_ranks, 2):
        for result in of_kto:
            assert_plain_kto(*result)
        for result in results:
            assert_plain(*result)
        for count, loss, actual in few:
            assert_close(actual, gradient(plain_loss(model, PAIRS[:count], loss)[0], model.parameters()))


def test_only_micro_batches_that_hold_part_of_a_unit_take_a_second_pass():
    scorer, passes = LogProbModel(new_model()), []
    scorer.register_forward_hook(lambda *_: passes.append(None))
    for keep_groups, max_tokens, each in ((True, 60, 1), ("step", TOO_SMALL_FOR_A_PAIR, 2)):
        passes.clear()
        step_backward(scorer, batches := step("packed", max_tokens, PREFERRED, keep_groups=keep_groups), dpo)
        assert len(passes) == each * len(batches) > 1


def test_whole_units_need_no_step_backward_and_split_ones_refuse_without_it():
    scorer = LogProbModel(new_model())
    for batch in step("tree", 45, keep_groups=True):
        (dpo(scorer(batch), batch, beta=DPO.beta) * batch.token_weights()).sum().backward()
    assert_close(gradient_of(scorer), expected(DPO)[1])
    for loss, unit in ((dpo, "(rollout|group)"), (gspo, "rollout")):
        with pytest.raises(ConfigError, match=f'declare.couples="{unit}".*step_backward'):
            step_backward(scorer, step("packed", TOO_SMALL_FOR_A_PAIR), lambda *given, loss=loss: loss(*given))
    too_narrow = declare(couples="rollout")(lambda *given: dpo(*given))
    with pytest.raises(ConfigError, match='couples="group"'):
        step_backward(scorer, step("packed", TOO_SMALL_FOR_A_PAIR), too_narrow)


def test_the_second_pass_drops_the_units_that_the_first_did():
    scorer, outputs = LogProbModel(new_model(attention_dropout=0.5).train()), []
    scorer.register_forward_hook(lambda _, __, output: outputs.append(output.log_probs.detach().clone()))
    step_backward(scorer, batches := step("packed", TOO_SMALL_FOR_A_PAIR), spread)
    assert all(map(torch.equal, outputs[: len(batches)], outputs[len(batches) :]))
    assert not scorer(batches[0], entropy=True).log_probs.equal(outputs[0])


@pytest.mark.parametrize("layout", ["padded", "tree"])
def test_stream_weights_get_the_same_gradient_whether_or_not_pairs_are_split(layout):
    scorer, found = LogProbModel(new_model()), []
    for max_tokens in (None, TOO_SMALL_FOR_A_PAIR):
        stream = DataStream(PREFERRED, 10, layout=layout, keep_groups="step")
        stream.requires_grad = True
        step_backward(scorer, stream.steps(max_tokens)[0], dpo)
        found.append(stream.weights.grad)
    assert_close(*found)


def test_a_reference_model_a_backward_function_and_measuring_alone():
    scorer, batches = LogProbModel(new_model()), step("tree", TOO_SMALL_FOR_A_PAIR, PREFERRED)
    metrics = step_backward(scorer, batches, LossConfig(name="dpo"), reference=scorer, backward=None)
    assert metrics["margin"] == 0
    assert metrics["loss"] == pytest.approx(torch.tensor(2.0).log().item() * 6 / 5)  # one pair weighs double
    assert not gradient_of(scorer).any()
    step_backward(scorer, batches, functools.partial(dpo, beta=DPO.beta), backward=lambda loss: (loss * 8).backward())
    assert_close(gradient_of(scorer), 8 * expected(DPO)[1])


def test_pairs_of_joined_datasets_whose_ids_collide_stay_apart():
    scorer, batches = LogProbModel(new_model()), step("tree", 45, Mixture([PAIRS, Samples(list(PAIRS), TOP)]))
    assert (batches[0].totals.groups, batches[0].totals.pairs) == (10, 10)
    assert_plain(DPO, step_backward(scorer, batches, DPO), gradient_of(scorer))
    assert step(keep_groups=False)[0].totals.pairs is None


def test_without_old_log_probs_a_correction_makes_the_plain_importance_weight():
    scorer = LogProbModel(new_model())
    batches = step(data=only("old_log_probs"))
    step_backward(scorer, batches, importance_sampling)
    plain = gradient_of(scorer)
    step_backward(scorer, batches, corrected(importance_sampling, "token_truncate", (0, 1e6)))
    assert_close(gradient_of(scorer), plain)


@pytest.mark.parametrize("loss", [loss for loss in LOSSES if ":" not in loss.name], ids=label)
def test_no_ratio_overflows(loss):
    far = {"old_log_probs": -300.0, "rollout_log_probs": -900.0, "ref_log_probs": -500.0}
    samples = [dataclasses.replace(s, **{k: [v] * s.response_length for k, v in far.items()}) for s in PAIRS]
    scorer = LogProbModel(new_model())
    metrics = step_backward(scorer, step(data=Samples(samples, TOP)), loss)
    assert torch.tensor(list(metrics.values())).isfinite().all()
    assert gradient_of(scorer).norm().isfinite()


def changed(number, **fields):
    return Samples([dataclasses.replace(s, **fields) if i == number else s for i, s in enumerate(PREFERRED)])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": changed(0, reward=1.0)}, r"group 'q0' \(sample 0\) is not a preference pair"),
        ({"data": changed(0, status="aborted")}, "is not a preference pair"),
        ({"data": changed(0, reward=0.5)}, "is not a preference pair"),
        ({"data": PREFERRED[1:]}, r"group 'q0' \(sample 0\) is not a preference pair"),
        ({"max_length": 12, "overlong": "truncate"}, "has an answer that max_length cuts"),
        ({"keep_groups": False, "data": PREFERRED[:2]}, "keep_groups='step'"),
    ],
)
def test_a_users_own_loop_refuses_what_is_no_pair(options, cause):
    scorer, batches = LogProbModel(new_model()), step(**{"data": PREFERRED} | options)
    with pytest.raises((SampleError, ConfigError), match=cause):
        step_backward(scorer, batches, simpo)
    with pytest.raises((SampleError, ConfigError), match=r"not a preference pair|one reward|max_length cuts|'step'"):
        simpo(scorer(batches[0]), batches[0])


def test_entropy_is_a_mean_over_the_samples_that_the_filter_leaves():
    loss, kept = (
        LossConfig(name="ppo", clip=(0.8, 1.2), ignore=UNUSED),
        [sample for sample in PAIRS if sample.advantages.any()],
    )
    metrics = trainer_of(model := fresh(), loss=loss).update(Role.ACTOR, PAIRS)
    assert len(kept) < len(PAIRS)
    assert metrics["entropy"] == pytest.approx(plain_loss(model, kept, loss)[1]["entropy"])


def test_a_filter_that_cuts_a_rollout_and_a_second_mean_are_refused():
    scorer = LogProbModel(new_model())
    with pytest.raises(ConfigError, match="dropped some of its samples"):
        step_backward(scorer, step(data=REWARDED, keep_groups=False, filter_zero_advantages=True), gspo)
    with pytest.raises(ConfigError, match="already a mean"):
        step_backward(scorer, step(), dpo, reduction="rollout_mean")


def test_sums_and_their_spread_leave_out_padding_and_take_a_filler():
    samples = [Sample([1, 2, 3], 1), Sample([4], 1)]
    batch = DataStream(samples, shuffle=False)[0]
    assert batch.sample_sums(batch["input_ids"] + 1).tolist() == [9, 5]
    assert batch.to_tokens(torch.tensor([7, 8])).tolist() == [[7, 7, 7], [8, 0, 0]]
    filler = DataStream(samples, parallel=Parallel(2, 3))[0]
    assert filler.to_tokens(filler.sample_sums(filler["input_ids"])).tolist() == [[0]]
