"""What the trainer says about settings and data that would not do what their user expects."""

import math

import pytest
import torch

from datastream import Channel, Sample, Samples
from datastream.errors import DatastreamWarning
from datastream.train import CheckpointingConfig, LossConfig, PrecisionConfig, Role
from tests.train.plain import ROLLOUTS, fresh, log_probs_of, trainer_of


@pytest.mark.parametrize(
    ("loss", "ratio", "advantage", "clipped"),
    [("ppo", 2, -1, 0), ("ppo", 2, 1, 1), ("ppo", 0.5, 1, 0), ("ppo", 0.5, -1, 1), ("cispo", 2, -1, 1)],
)
def test_clip_fraction_counts_the_tokens_that_the_loss_clips(loss, ratio, advantage, clipped):
    model = fresh()
    sampled = log_probs_of(model, Sample([1, 2], 1))[1].item() - math.log(ratio)
    step = [Sample([1, 2], 1, advantages=[advantage], rollout_log_probs=[sampled])]
    assert trainer_of(model, loss=LossConfig(name=loss)).update(Role.ACTOR, step)["clip_fraction"] == clipped


def test_weights_that_are_kept_in_half_precision_get_a_warning():
    with pytest.warns(DatastreamWarning, match="torch.bfloat16, in which most updates round to nothing"):
        trainer_of(fresh().to(torch.bfloat16), precision=PrecisionConfig(cast_weights=False))


def test_a_share_of_layers_that_rounds_to_none_gets_a_warning():
    with pytest.warns(DatastreamWarning, match="'10%', which rounds down to none of the model's 2 layers"):
        trainer_of(fresh(), activation_checkpointing=CheckpointingConfig(apply_to="10%"))
    assert trainer_of(fresh(), activation_checkpointing=CheckpointingConfig(apply_to="0%"))


def test_a_channel_that_nothing_reads_is_named_once():
    routes = Channel("routes", "int32", span="tokens", describes="input")
    step = Samples(ROLLOUTS, [routes]).with_channel(routes, [[0] * len(sample.tokens) for sample in ROLLOUTS])
    trainer = trainer_of(fresh())
    with pytest.warns(DatastreamWarning, match="routes, which neither the model nor the loss reads"):
        trainer.update(Role.ACTOR, step)
    trainer.update(Role.ACTOR, step)
