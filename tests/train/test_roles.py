import dataclasses

import pytest
import torch

from datastream import DataStream, Parallel, Sample
from datastream.errors import ConfigError, SampleError, TrainingError
from datastream.losses import gae
from datastream.train import CriticConfig, LossConfig, OptimizerConfig, Role, TrainConfig, Trainer
from tests.oracle import assert_close, gradient, plain_loss, token_weights
from tests.train.plain import (
    MEASURING,
    ROLLOUTS,
    SFT,
    fresh,
    log_probs_of,
    measured,
    other_model,
    plain_step_loss,
    squared,
    trainer_of,
    weights_of,
    without,
)

PPO = LossConfig(name="ppo")
EVERY = range(len(ROLLOUTS))


@pytest.mark.parametrize("backend", ["serial", "sdpa-reference"])
def test_log_probs_are_response_aligned_and_in_input_order(backend):
    models = {Role.ACTOR: fresh(), Role.REFERENCE: other_model()}
    trainer = Trainer(models, TrainConfig(backend=backend, max_tokens=20))
    for role, model in models.items():
        for sample, actual in zip(ROLLOUTS, trainer.per_token_logps(role, ROLLOUTS, temperature=0.5), strict=True):
            plain = log_probs_of(model, sample, 0.5)[len(sample.tokens) - sample.response_length :]
            torch.testing.assert_close(actual, plain.detach())
    assert trainer.per_token_logps(Role.ACTOR, []) == []


def test_the_kl_penalty_reads_the_reference_model_if_there_is_one():
    model, reference, loss = fresh(), other_model(), LossConfig(name="ppo", kl_coef=0.5)
    trainer = Trainer({Role.ACTOR: model, Role.REFERENCE: reference}, TrainConfig(loss=loss, optimizer=MEASURING))
    scored = [
        dataclasses.replace(s, ref_log_probs=log_probs_of(reference, s).detach()[len(s.tokens) - s.response_length :])
        for s in ROLLOUTS
    ]
    metrics, actual = measured(trainer, model, [without(sample, "ref_log_probs") for sample in ROLLOUTS])
    assert_close(actual, gradient(plain_step_loss(model, scored, loss), model.parameters()))
    assert metrics["kl"] > 0
    assert 0 < metrics["clip_fraction"] < 1


def test_the_critic_has_the_gradient_of_a_plain_loop_and_learns_the_returns():
    model, rewarded = fresh(), [dataclasses.replace(sample, reward=1.0) for sample in ROLLOUTS]
    critic = CriticConfig(optimizer=OptimizerConfig(lr=0.01), clip=0.05)
    trainer = Trainer({Role.CRITIC: model}, TrainConfig(critic=critic, max_tokens=30))
    samples = gae(rewarded, trainer.per_token_values(rewarded))
    first = trainer.update(Role.CRITIC, samples)

    head, loss = trainer._networks[Role.CRITIC].scorer.value_head, 0
    values = [head(model.model(torch.tensor(s.tokens[None]).long()).last_hidden_state)[0, :, 0] for s in samples]
    reported = trainer.per_token_values(samples)
    for (i, t), weight in token_weights(samples, EVERY, "token_mean").items():
        place, value = t - len(samples[i].tokens), values[i][t - 1]
        target = float(samples[i].channels["returns"][place])
        loss = loss + weight * max((value - target) ** 2, (value.clamp(-0.05, 0.05) - target) ** 2) / 2
        assert reported[i][place] == pytest.approx(value.item(), abs=1e-6)
    plain = gradient(loss, model.parameters())
    metrics, actual = measured(trainer, model, samples, Role.CRITIC)
    assert_close(actual, plain / max(metrics["grad_norm"], 1))
    for _ in range(10):
        last = trainer.update(Role.CRITIC, gae(rewarded, trainer.per_token_values(rewarded)))
    assert last["loss"] < first["loss"] / 4


def test_a_role_that_is_absent_or_cannot_do_it_is_named():
    trainer = Trainer({Role.REFERENCE: fresh(), Role.CRITIC: fresh()})
    with pytest.raises(ValueError, match="the reference is frozen"):
        trainer.update(Role.REFERENCE, ROLLOUTS)
    with pytest.raises(ValueError, match="no actor"):
        trainer.update(Role.ACTOR, ROLLOUTS)
    with pytest.raises(ValueError, match="no actor"):
        trainer.per_token_logps(Role.ACTOR, ROLLOUTS)
    with pytest.raises(ValueError, match="the critic has a value head"):
        trainer.per_token_logps(Role.CRITIC, ROLLOUTS)
    with pytest.raises(ValueError, match="'judge'"):
        trainer.update("judge", ROLLOUTS)
    with pytest.raises(ValueError, match="the actor and the critic are the same model"):
        Trainer(dict.fromkeys([Role.ACTOR, Role.CRITIC], fresh()))


def test_adamw_with_its_schedule_and_clipping_follows_pytorch():
    model, plain = fresh(), fresh()
    settings = OptimizerConfig(lr=0.01, schedule="linear", warmup_steps=1, weight_decay=0.1, max_grad_norm=0.5)
    trainer = trainer_of(model, optimizer=settings, steps=3)
    matrices, gains = ([p for p in plain.parameters() if p.ndim == ndim] for ndim in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": gains, "weight_decay": 0}], weight_decay=0.1)
    for lr in (0.005, 0.01, 0.005):
        assert trainer.update(Role.ACTOR, ROLLOUTS)["lr"] == lr
        optimizer.zero_grad()
        plain_loss(plain, ROLLOUTS, EVERY).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
    assert_close(weights_of(model), weights_of(plain))
    with pytest.raises(ConfigError, match="no rate for step 3"):
        trainer.update(Role.ACTOR, ROLLOUTS)


def test_the_filter_saves_work_only_where_no_signal_is_lost():
    def tokens_run(**loss):
        model, counts = fresh(), []
        trainer = trainer_of(model, loss=LossConfig(**loss))
        model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
        trainer.update(Role.ACTOR, ROLLOUTS)
        return sum(counts)

    everything = tokens_run(name="ppo", filter_zero_advantages=False)
    assert tokens_run(name="ppo") <= everything - len(ROLLOUTS[2].tokens) - len(ROLLOUTS[5].tokens)
    assert tokens_run(name="ppo", kl_coef=0.1) == tokens_run(name="cross_entropy") == everything
    with pytest.raises(ConfigError, match="Leave filter_zero_advantages off in the stream"):
        trainer_of(fresh()).update(Role.ACTOR, DataStream(ROLLOUTS, filter_zero_advantages=True)[0])


def test_a_step_with_nothing_left_is_skipped_and_moves_nothing():
    model = fresh()
    trainer = trainer_of(model, loss=PPO, optimizer=OptimizerConfig(lr=0.1, weight_decay=0.1))
    metrics = trainer.update(Role.ACTOR, [ROLLOUTS[2]])
    assert (metrics["step"], metrics["skipped"], metrics["loss"]) == (0, True, None)
    assert weights_of(model).equal(weights_of(fresh()))
    assert trainer.update(Role.ACTOR, ROLLOUTS)["step"] == 0  # the schedule has not moved either


def test_a_function_can_be_passed_as_the_loss():
    model, config = fresh(), TrainConfig(optimizer=MEASURING)
    _, actual = measured(Trainer({Role.ACTOR: model}, config, loss=squared), model, ROLLOUTS)
    plain = plain_step_loss(model, ROLLOUTS, LossConfig(name="tests.train.plain:squared"))
    assert_close(actual, gradient(plain, model.parameters()))
    with pytest.raises(ConfigError, match=r"the loss returned shape \[\]"):
        Trainer({Role.ACTOR: model}, loss=lambda log_probs, _: log_probs.sum()).update(Role.ACTOR, ROLLOUTS)


def test_evaluation_is_the_weighted_cross_entropy_of_all_targets():
    model = fresh()
    actual = trainer_of(model, loss=PPO, temperature=0.5).evaluate(DataStream(ROLLOUTS, 3).steps(20))
    assert actual == pytest.approx(plain_loss(model, ROLLOUTS, EVERY).item(), rel=1e-5)


def test_a_bad_step_is_refused_by_name_and_changes_nothing():
    model, steps = fresh(), DataStream(ROLLOUTS, 4, shuffle=False).steps(20)
    trainer = trainer_of(model, loss=LossConfig(name="importance_sampling"), optimizer=OptimizerConfig(lr=0.1))
    good, overflows = ROLLOUTS[0], dataclasses.replace(ROLLOUTS[0], advantages=[3e38] * 9, rollout_log_probs=[-9] * 9)
    for step, error, message in [
        ([good, without(good, "advantages")], SampleError, "sample 1: advantages is unset"),
        ([without(good, "old_log_probs", "rollout_log_probs")], SampleError, "rollout_log_probs or old_log_probs"),
        ([good, dataclasses.replace(good, tokens=[50] * 13)], ConfigError, "sample 1 has the token 50"),
        ([good, dataclasses.replace(good, tokens=[1] * 129)], ConfigError, "sample 1 has 129 tokens"),
        ([good, good, overflows], TrainingError, r"on the samples \[2\]"),
        ([], ConfigError, "the step is empty"),
        ([steps[0][0], steps[1][0]], ConfigError, "different steps"),
        (DataStream(ROLLOUTS, parallel=Parallel(0, 2))[0], ConfigError, "parallel=trainer.parallel"),
    ]:
        with pytest.raises(error, match=message):
            trainer.update(Role.ACTOR, step)
    with pytest.raises(ConfigError, match="sample 1 has the token 77"):
        trainer.per_token_logps(Role.ACTOR, [good, Sample([1, 77], 1)])
    assert weights_of(model).equal(weights_of(fresh()))
    assert trainer.update(Role.ACTOR, [good])["step"] == 0


@pytest.mark.parametrize("loss", [PPO, SFT], ids=["ppo", "cross_entropy"])
def test_a_part_of_a_step_is_refused(loss):
    with pytest.raises(ConfigError, match="Pass all of its micro-batches"):
        trainer_of(fresh(), loss=loss).update(Role.ACTOR, DataStream(ROLLOUTS).steps(20)[0][0])
