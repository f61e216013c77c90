"""Losses: functions of tensors and batches, for use in any training loop."""

from datastream.losses.causal_lm import per_token_ce, weighted_causal_lm_ce
from datastream.losses.objective import corrected, declare
from datastream.losses.policy import (
    cispo,
    cross_entropy,
    distillation,
    gspo,
    importance_sampling,
    ppo,
    rltt,
    topk_distillation,
)
from datastream.losses.preference import dpo, kto, simpo
from datastream.losses.tokens import Scores, kl_penalty
from datastream.losses.value import gae, value_loss

__all__ = [
    "Scores",
    "cispo",
    "corrected",
    "cross_entropy",
    "declare",
    "distillation",
    "dpo",
    "gae",
    "gspo",
    "importance_sampling",
    "kl_penalty",
    "kto",
    "per_token_ce",
    "ppo",
    "rltt",
    "simpo",
    "topk_distillation",
    "value_loss",
    "weighted_causal_lm_ce",
]
