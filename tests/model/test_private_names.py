"""The private names of torch and transformers that have no public twin. A release that changes one fails here."""

import pytest
import torch
import torch.nn.attention.varlen
from torch._inductor import config as inductor_config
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


@pytest.mark.parametrize(
    ("operator", "arguments", "results"),
    [
        ("aten._scaled_dot_product_flash_attention_for_cpu", "query key value dropout_p is_causal attn_mask scale", 2),
        (
            "aten._scaled_dot_product_flash_attention_for_cpu_backward",
            "grad_out query key value out logsumexp dropout_p is_causal attn_mask scale",
            3,
        ),
        (
            "aten._scaled_dot_product_efficient_attention",
            "query key value attn_bias compute_log_sumexp dropout_p is_causal scale",
            4,
        ),
        (
            "aten._scaled_dot_product_efficient_attention_backward",
            "grad_out_ query key value attn_bias out logsumexp philox_seed philox_offset dropout_p grad_input_mask "
            "is_causal scale",
            4,
        ),
        (
            "torch_attn._varlen_attn_backward",
            "grad_out query key value out lse cu_seq_q cu_seq_k max_q max_k is_causal rng_state scale window_size",
            3,
        ),
    ],
)
def test_an_attention_operator_takes_the_arguments_that_it_is_given(operator, arguments, results):
    """The public calls neither give a softmax's sum with its gradient, nor take one that was joined from blocks."""
    library, name = operator.split(".")
    schema = getattr(getattr(torch.ops, library), name).default._schema
    assert [argument.name for argument in schema.arguments][: len(arguments.split())] == arguments.split()
    assert len(schema.returns) == results


def test_a_device_can_check_a_value_by_itself():
    torch._assert_async(torch.tensor(True), "a message")
    with pytest.raises(RuntimeError, match="a message"):
        torch._assert_async(torch.tensor(False), "a message")


def test_inductor_has_the_settings_that_keep_a_graph_for_any_count_of_tokens():
    """Only a GPU shows what the first does. tests/model/test_compile.py tries the second."""
    assert inductor_config.triton.mix_order_reduction is True
    assert inductor_config.post_grad_custom_post_pass is None
