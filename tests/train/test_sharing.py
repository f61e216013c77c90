import pytest

from datastream import DataStream, Samples
from datastream.attribution import attribute
from datastream.train import LossConfig, OptimizerConfig, Role, TrainConfig, Trainer
from tests.models import new_model
from tests.oracle import assert_close, gradient
from tests.ranks import run_on_ranks
from tests.train.plain import MEASURING, ROLLOUTS, SFT, fresh, log_probs_of, measured, plain_step_loss, trainer_of
from tests.trees import FOREST, distinct_prefixes

LOSSES = SFT, LossConfig(name="ppo")
TOKENS = sum(len(sample.tokens) for sample in FOREST)


def each_loss(cp=1):
    model = fresh("gemma2")  # its window of 4 is shorter than the shared prompts
    return [measured(trainer_of(model, loss=loss, cp=cp, max_tokens=40 // cp), model, FOREST) for loss in LOSSES]


def on_ranks():
    return each_loss(1) + each_loss(2)


def test_samples_that_share_are_trained_as_trees_on_data_and_context_ranks():
    model = new_model("gemma2", "eager")
    expected = [gradient(plain_step_loss(model, FOREST, loss), model.parameters()) for loss in LOSSES]
    for results in (each_loss(), *run_on_ranks(on_ranks, 2)):
        for number, (metrics, actual) in enumerate(results):
            assert_close(actual, expected[number % 2])
            assert metrics["tokens_computed"] < 0.7 * metrics["tokens"]


@pytest.mark.parametrize(
    ("kind", "settings", "computed"),
    [
        ("llama", {}, distinct_prefixes(FOREST)),
        ("llama", {"layout": "packed"}, TOKENS),
        ("llama", {"backend": "serial"}, TOKENS),
        ("bloom", {"layout": "tree"}, TOKENS),
    ],
)
def test_the_tokens_computed_are_those_that_the_model_saw(kind, settings, computed):
    trainer, seen = trainer_of(model := fresh(kind), **settings), []
    model.get_input_embeddings().register_forward_hook(lambda _, given, __: seen.append(given[0].numel()))
    assert trainer.update(Role.ACTOR, FOREST)["tokens_computed"] == computed
    # A model that cannot share computes a tree's paths again in the backward pass, to bound its memory.
    assert sum(seen) == computed * (2 if kind == "bloom" else 1)


def test_log_probs_and_values_come_back_in_order_from_a_tree():
    model, critic = fresh(), fresh()
    trainer = Trainer({Role.ACTOR: model, Role.CRITIC: critic}, TrainConfig(optimizer=MEASURING, layout="tree"))
    for sample, actual in zip(FOREST, trainer.per_token_logps(Role.ACTOR, FOREST), strict=True):
        assert_close(actual, log_probs_of(model, sample)[len(sample.tokens) - sample.response_length :])
    assert [len(values) for values in trainer.per_token_values(FOREST)] == [s.response_length for s in FOREST]


def test_a_users_loss_that_runs_another_model_works_on_a_tree():
    model, teacher = fresh(), fresh()

    def loss(log_probs, batch):
        return log_probs * teacher(**batch.model_inputs(teacher)).logits[..., 0].detach()

    trainer = Trainer({Role.ACTOR: model}, TrainConfig(optimizer=MEASURING), loss=loss)
    tree, packed = (measured(trainer, model, DataStream(FOREST, layout=way)[0])[1] for way in ("tree", "packed"))
    assert_close(tree, packed)


def test_attribution_gives_the_same_scores_on_trees():
    optimizer = OptimizerConfig(name="sgd", lr=0.05)
    tree, packed = (
        attribute(
            fresh(), Samples(FOREST), ROLLOUTS, TrainConfig(loss=SFT, optimizer=optimizer, layout=layout, batch_size=9)
        )
        for layout in ("tree", "packed")
    )
    assert tree.scores == pytest.approx(packed.scores, rel=1e-3, abs=1e-7)
