"""The private names of torch and transformers that have no public twin. A release that changes one fails here."""

import torch
from transformers import AttentionInterface

from tests.models import new_model


def test_a_models_attention_follows_the_name_in_its_config_at_each_call():
    """`set_attn_implementation` is slow, and only logs a warning for a model that it cannot switch."""
    calls = []

    def noting(module, query, *unused, **others):
        calls.append(module)
        return query.transpose(1, 2), None

    AttentionInterface.register("noting", noting)
    model = new_model(attention="sdpa")
    assert model.config._attn_implementation == "sdpa"
    model.config._attn_implementation = "noting"
    model(torch.tensor([[1, 2]]))
    assert calls == [layer.self_attn for layer in model.model.layers]
