"""One table of misuses, through every public route. Each is exact, or is refused with the same message everywhere."""

import dataclasses
import pickle
import re

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainingArguments

from datastream import DataStream, LogProbModel, Parallel, Sample, evaluate, step_backward, write_dataset
from datastream.attribution import attribute
from datastream.errors import ConfigError, DatastreamError
from datastream.interop.transformers import StreamTrainer
from datastream.losses import declare, kl_penalty
from datastream.train import LossConfig, Role, TrainConfig, Trainer
from tests.model.plain import gradient_of
from tests.models import new_model
from tests.oracle import assert_close, gradient, plain_loss
from tests.ranks import run_on_ranks
from tests.train.plain import ROLLOUTS, SFT, TAUGHT, fresh, measured, trainer_of, weights_of, without

PPO, KL = LossConfig(name="ppo"), LossConfig(name="ppo", kl_coef=0.1)
GOOD = ROLLOUTS[0]
PLAIN = Sample([1, 2, 3], 2, reward=1, group_id="q")


def steps(data=ROLLOUTS, batch_size=None, max_tokens=20, **options):
    return DataStream(data, batch_size, layout="packed", shuffle=False, **options).steps(max_tokens)


def unmasked():
    step = steps()[0]
    step[0]["loss_mask"] = torch.zeros_like(step[0]["loss_mask"])
    return step


def in_step_backward(model, step, loss, folder):
    return step_backward(LogProbModel(model), step, loss)["loss"], gradient_of(model)


def in_evaluate(model, step, loss, folder):
    return evaluate(LogProbModel(model), [step], loss)["loss"], None


def in_update(model, step, loss, folder):
    metrics, actual = measured(trainer_of(model, loss=loss), model, step)
    return metrics["loss"], actual


def in_measure(model, step, loss, folder):
    return trainer_of(model, loss=loss).measure([step])["loss"], None


def in_stream_trainer(model, step, loss, folder):
    class Misused(StreamTrainer):
        def get_batch_samples(self, *_):
            return [type(steps()[0])([step] if hasattr(step, "keys") else step)], None

    settings = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "max_steps": 1}
    arguments = TrainingArguments(str(folder), optim="sgd", learning_rate=1.0, max_grad_norm=0, **settings)
    before = weights_of(model).clone()
    value = Misused(model, arguments, train_dataset=steps(), loss=loss).train().training_loss
    return value, before - weights_of(model)


ROUTES = [in_step_backward, in_evaluate, in_update, in_measure, in_stream_trainer]
# What is wrong with the data: the samples, the loss, and what the message says.
OF_DATA = {
    "a token that the model lacks": ([GOOD, dataclasses.replace(GOOD, tokens=[50] * 13)], SFT, "1 has the token 50"),
    "a sample over the context": ([GOOD, dataclasses.replace(GOOD, tokens=[1] * 129)], SFT, "context is 128"),
    "a channel that one sample lacks": ([GOOD, without(GOOD, "advantages")], PPO, "sample 1: advantages is unset"),
    "a channel that all lack": ([without(GOOD, "old_log_probs", "rollout_log_probs")], PPO, "no sample sets it"),
    "advantages without a loss": ([GOOD], LossConfig(), "advantages, which cross_entropy would ignore"),
    "a teacher that the loss ignores": (TAUGHT, PPO, "teacher_log_probs, which ppo would ignore.*--distill-coef"),
    "bad answers without a loss": ([PLAIN, dataclasses.replace(PLAIN, reward=0)], LossConfig(), "differ.*--loss dpo"),
    "half a pair": ([PLAIN], LossConfig(name="simpo"), "'q' .sample 0. is not a preference pair"),
}
OF_STEPS = {
    "half a step": (lambda: steps()[0][:2], SFT, "Pass all of its micro-batches"),
    "one micro-batch": (lambda: steps()[0][0], SFT, "Pass all of its micro-batches"),
    "one micro-batch for another": (lambda: [*steps()[0][1:], steps()[0][1]], SFT, "once each"),
    "two steps": (lambda: [*steps(batch_size=4)[0], *steps(batch_size=4)[1]], SFT, "different steps"),
    "no batch": (list, SFT, "the step is empty"),
    "a mask that was changed": (unmasked, SFT, "set their loss_weights to 0"),
    "a filter under a KL term": (lambda: steps(filter_zero_advantages=True)[0], KL, "filter_zero_advantages off"),
    "a share without its ranks": (lambda: steps(parallel=Parallel(0, 2))[0], SFT, "no process group"),
}
REFUSED = OF_STEPS | {
    name: (lambda data=data: steps(data, max_tokens=200, keep_groups="step")[0], loss, cause)
    for name, (data, loss, cause) in OF_DATA.items()
}
EXACT = {
    "a step": lambda: steps()[0],
    "a list, backwards": lambda: steps()[0][::-1],
    "one batch that is a whole step": lambda: DataStream(ROLLOUTS)[0],
    "a step from another process": lambda: pickle.loads(pickle.dumps(steps()[0])),
    "a tree": lambda: DataStream(ROLLOUTS, layout="tree").steps(20)[0],
}


def message_of(call, *arguments):
    with pytest.raises(DatastreamError) as refused:
        call(*arguments)
    return str(refused.value)


@pytest.mark.parametrize("misuse", REFUSED)
def test_a_misuse_is_refused_alike_on_every_route_and_changes_nothing(misuse, tmp_path, run):
    make, loss, cause = REFUSED[misuse]
    model = fresh()
    messages = {message_of(route, model, make(), loss, tmp_path) for route in ROUTES}
    if misuse in OF_DATA:
        data = write_dataset(tmp_path / "data", OF_DATA[misuse][0]).location
        messages.add(message_of(attribute, model, data, [PLAIN], TrainConfig(loss=loss)))
        model.save_pretrained(tmp_path / "model")
        commands = [("train", "--out", tmp_path / "run", *(("--loss", loss.name) if loss.name else ()))]
        for command, *options in [*commands, ("score",)] if loss is SFT else commands:
            printed = run(command, data, "--model", tmp_path / "model", *options)[2]
            messages.add(printed.rpartition("error: ")[2].strip())
        assert not (tmp_path / "run").exists()
    (message,) = messages
    assert re.search(cause, message)
    assert weights_of(model).equal(weights_of(fresh()))
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("use", EXACT)
@pytest.mark.parametrize("route", ROUTES)
def test_any_form_of_a_whole_step_is_exact_on_every_route(use, route, tmp_path):
    model = fresh()
    expected = plain_loss(model, ROLLOUTS, range(len(ROLLOUTS)))
    plain = gradient(expected, model.parameters())
    value, actual = route(model, EXACT[use](), SFT, tmp_path)
    assert value == pytest.approx(expected.item(), rel=1e-5)
    if actual is not None:
        assert_close(actual, plain)


def test_a_step_without_targets_needs_no_care():
    model = fresh()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
    assert step_backward(LogProbModel(model), DataStream([Sample([1, 2], 0)])[0]) == {"loss": 0}
    optimizer.step()
    assert weights_of(model).equal(weights_of(fresh()))


def test_a_kl_term_that_is_added_by_hand_refuses_a_filtered_stream_too():
    batch = DataStream(ROLLOUTS, filter_zero_advantages=True)[0]
    with pytest.raises(ConfigError, match="filter_zero_advantages off"):
        kl_penalty(LogProbModel(fresh())(batch), batch)


def test_a_loss_of_ones_own_takes_a_filtered_stream_once_it_is_declared_to():
    def policy_gradient(log_probs, batch):
        return -log_probs * batch["advantages"]

    filtered, model, plain = steps(filter_zero_advantages=True)[0], fresh(), fresh()
    assert filtered.counts.kept_targets < filtered.totals.targets
    with pytest.raises(ConfigError, match="scales_with_advantages"):
        step_backward(LogProbModel(model), filtered, policy_gradient)
    step_backward(LogProbModel(plain), steps()[0], policy_gradient)
    step_backward(LogProbModel(model), filtered, declare(scales_with_advantages=True)(policy_gradient))
    assert_close(gradient_of(model), gradient_of(plain))


def test_a_loss_of_ones_own_finds_the_reference_model_and_has_no_dropout():
    def gap(log_probs, batch):
        return (log_probs - batch["ref_log_probs"]).abs()

    model, reference = new_model("gpt2", resid_pdrop=0.5).train(), new_model("gpt2")
    reference.load_state_dict(model.state_dict())
    data = [Sample([1, 2, 3, 4], 2, ref_log_probs=[-9, -9])]
    assert step_backward(LogProbModel(model), steps(data)[0], gap, reference=LogProbModel(reference))["loss"] < 1e-6
    trainer = Trainer({Role.ACTOR: model, Role.REFERENCE: reference}, TrainConfig(), loss=gap)
    assert trainer.update(Role.ACTOR, data)["loss"] < 1e-6


def test_evaluation_without_a_loss_measures_any_data():
    model = fresh()
    expected = plain_loss(model, ROLLOUTS, range(len(ROLLOUTS))).item()
    assert evaluate(LogProbModel(model), steps())["loss"] == pytest.approx(expected, rel=1e-5)


def test_an_override_that_would_never_be_called_is_refused(tmp_path):
    class Own(StreamTrainer):
        def compute_loss(self, *_):
            return 0

    with pytest.raises(ConfigError, match=r"compute_loss.*loss="):
        Own(fresh(), TrainingArguments(str(tmp_path), use_cpu=True, report_to=[]), train_dataset=steps())


def test_a_bare_model_is_told_to_be_wrapped():
    with pytest.raises(ConfigError, match=r"LogProbModel\(model\)"):
        step_backward(fresh(), steps()[0], SFT)


def by_hand(scorer, step):
    for batch in step:
        (-(scorer(batch) * batch.token_weights()).sum() * batch.loss_scale).backward()


def by_own_forward(wrapped, step):
    for batch in step:
        (wrapped(**batch.model_inputs(wrapped)).logits.sum() * batch.token_weights().sum()).backward()


def misuses_on_ranks():
    """Return, for each misuse, the messages of all routes."""
    rank, share = torch.distributed.get_rank(), {"parallel": Parallel.from_world()}

    def in_loop(run_step, wrap, step):
        model = fresh()
        scorer, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.1)
        message = message_of(lambda: (run_step(scorer, step), optimizer.step()))
        assert weights_of(model).equal(weights_of(fresh()))
        return message

    def by_runner(scorer, step):
        step_backward(scorer, step, SFT)

    def wrapped(model):
        return DistributedDataParallel(LogProbModel(model))

    def wrapped_beside(model):
        scorer = LogProbModel(model)
        scorer.beside = [DistributedDataParallel(model)]  # as accelerator.prepare(model) leaves it
        return scorer

    def on_all_routes(step):
        routes = [(by_runner, wrapped), (by_hand, wrapped), (by_own_forward, DistributedDataParallel)]
        trained = message_of(trainer_of(fresh()).update, Role.ACTOR, step)
        return {trained, *(in_loop(*route, step) for route in routes)}

    def without_the_model(wrapped, step):
        wrapped(**step[0].model_inputs()).logits.sum().backward()

    def after_a_zero_gradient(run_step):
        def both(scorer, step):
            run_step(
                scorer, steps([dataclasses.replace(GOOD, loss_weights=[0] * GOOD.response_length)] * 2, **share)[0]
            )
            torch.optim.SGD(scorer.parameters(), 0.1).step()
            run_step(scorer, step)

        return both

    loader = DataStream(ROLLOUTS, 4, **share).steps().loader()
    if rank == 0:
        list(loader)
    own_data = [Sample([1, 2 + rank, 3], 2)] * 4
    bad = [GOOD, dataclasses.replace(GOOD, tokens=[50] * 13)]
    return {
        "seed is 0 on one and 1 on another": on_all_routes(DataStream(ROLLOUTS, 4, seed=rank, **share).steps()[0]),
        "seed is 5 on one": {
            in_loop(without_the_model, DistributedDataParallel, DataStream(ROLLOUTS, seed=5 + rank, **share).steps()[0])
        },
        "count of passes over the loader is 1 on one and 0": on_all_routes(next(iter(loader))),
        "the data is": on_all_routes(DataStream(own_data, **share).steps()[0]),
        "have not added up their gradients": {
            in_loop(run_step, wrap, steps(**share)[0])
            for run_step in (by_runner, by_hand, *map(after_a_zero_gradient, (by_runner, by_hand)))
            for wrap in (wrapped_beside, LogProbModel)
        },
        "sample 1 has the token 50": {in_loop(by_runner, wrapped, steps(bad, **share)[0])},
    }


@pytest.mark.slow
def test_ranks_that_disagree_or_do_not_share_their_gradients_are_refused_alike_before_the_first_update():
    first, second = run_on_ranks(misuses_on_ranks, 2)
    assert first == second
    for cause, (message,) in first.items():
        assert cause in message
