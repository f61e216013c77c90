import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datastream import DataStream, DatastreamError, Parallel, Sample, Samples, weighted_causal_lm_ce
from tests import oracle
from tests.models import new_model, shared_model
from tests.strategies import USER_CHANNELS, VOCABULARY, sample_lists


@given(
    seed=st.integers(0, 1000),
    rows=st.integers(1, 4),
    width=st.integers(1, 4),
    per_token=st.booleans(),
    shifted=st.booleans(),
    reduction=st.sampled_from(["mean", "sum", "sum_of_means"]),
)
def test_loss_and_gradients_equal_a_loop_over_tokens(seed, rows, width, per_token, shifted, reduction):
    torch.manual_seed(seed)
    logits = torch.randn(rows, width, 5, dtype=torch.float64, requires_grad=True)
    example = torch.randn((rows, width) if per_token else rows, dtype=torch.float64, requires_grad=True)
    stored = torch.randn(rows, width, dtype=torch.float64)
    labels = torch.randint(-1, 5, (rows, width))

    terms = [[] for _ in range(rows)]
    for row in range(rows):
        for t in range(0 if shifted else 1, width):
            if labels[row, t] != -1:
                log_prob = logits[row, t if shifted else t - 1].log_softmax(-1)[labels[row, t]]
                terms[row].append(-log_prob * stored[row, t] * (example[row, t] if per_token else example[row]))
    expected = 0 * (logits.sum() + example.sum())
    for own in filter(None, terms):
        expected += sum(own) / {"mean": sum(map(len, terms)), "sum": 1, "sum_of_means": len(own)}[reduction]

    given_labels = {"shift_labels" if shifted else "labels": labels}
    loss = weighted_causal_lm_ce(
        logits, example_weight=example, loss_weights=stored, ignore_index=-1, reduction=reduction, **given_labels
    )
    oracle.assert_close(loss, expected, 1e-12)
    oracle.assert_close(*(oracle.gradient(value, [logits, example]) for value in (loss, expected)), 1e-12)


@given(sample_lists, st.sampled_from(["padded", "packed"]), st.booleans(), st.booleans())
def test_called_on_a_batch_it_equals_a_plain_loop_with_the_stored_weights(samples, layout, shift, per_token):
    model, everyone = shared_model(), range(len(samples))
    stream = DataStream(Samples(samples, USER_CHANNELS), layout=layout, shift=shift, per_token=per_token)
    stream.weights.uniform_(generator=torch.Generator().manual_seed(0))
    batch = stream[0]
    logits = model(**batch.model_inputs(model)).logits
    of_means = sum(oracle.plain_loss(model, samples, [i], weights=stream.weights) for i in everyone)
    oracle.assert_close(weighted_causal_lm_ce(logits, **batch, reduction="sum_of_means"), of_means)
    loss, expected = (
        weighted_causal_lm_ce(logits, **batch),
        oracle.plain_loss(model, samples, everyone, weights=stream.weights),
    )
    oracle.assert_close(loss, expected)
    oracle.assert_close(*(oracle.gradient(value, model.parameters()) for value in (loss, expected)))


def test_the_losses_of_a_steps_micro_batches_add_up_to_that_of_the_step():
    model, samples = shared_model(), [Sample(range(1, 3 + n), 1 + n) for n in range(6)]
    step = DataStream(samples).steps(max_tokens=9)[0]
    loss = sum(weighted_causal_lm_ce(model(**batch.model_inputs()).logits, **batch) for batch in step)
    assert len(step) > 2
    oracle.assert_close(loss, oracle.plain_loss(model, samples, range(6)))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text"])
@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": 17}])
def test_with_unit_weights_it_equals_transformers_and_it_can_be_a_models_loss_function(kind, extra):
    model = new_model(kind)
    batch = DataStream([Sample([1, 2, 3, 4, 5], 3, loss_mask=[1, 0, 1]), Sample([6, 7, 8], 3)])[0]
    inputs = batch.model_inputs() | {"labels": batch["labels"]} | extra
    stock = model(**inputs)
    oracle.assert_close(weighted_causal_lm_ce(stock.logits, **batch, **extra), stock.loss, 1e-6)
    model.loss_function = weighted_causal_lm_ce
    oracle.assert_close(model(**inputs).loss, stock.loss, 1e-6)
    oracle.assert_close(model(**inputs, example_weight=torch.full([2], 3.0)).loss, 3 * stock.loss, 1e-6)


@pytest.mark.parametrize(
    "options", [{}, {"reduction": "sum"}, {"reduction": "sum_of_means"}, {"num_items_in_batch": 0}]
)
def test_no_target_gives_a_zero_that_is_attached_to_the_graph(options):
    logits = torch.randn(1, 3, VOCABULARY, requires_grad=True)
    loss = weighted_causal_lm_ce(logits, **DataStream([Sample([1, 2, 3], 0)])[0], **options)
    loss.backward()
    assert loss.item() == 0
    assert logits.grad.equal(torch.zeros_like(logits))


def test_half_precision_logits_are_scored_in_float32():
    logits, labels = torch.randn(2, 6, 9).bfloat16(), torch.randint(0, 9, (2, 6))
    assert weighted_causal_lm_ce(logits, labels).equal(weighted_causal_lm_ce(logits.float(), labels))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": None}, "needs labels or shift_labels"),
        ({"labels": torch.zeros(2, 2)}, "logits have shape [2, 3, 5] and labels [2, 2]"),
        ({"example_weight": torch.ones(2, 2)}, "example_weight has shape [2, 2], but it must have [2] or [2, 3]"),
        ({"loss_weights": torch.ones(3)}, "loss_weights has shape [3]"),
        ({"reduction": "none"}, "reduction is 'none'"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(DatastreamError, match=re.escape(message)):
        weighted_causal_lm_ce(torch.zeros(2, 3, 5), **{"labels": torch.zeros(2, 3), **arguments})


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_the_mean_of_each_sample_is_refused_on_a_context_slice(layout):
    batch = DataStream([Sample([1, 2, 3, 4], 3)], layout=layout, parallel=Parallel(cp_size=2))[0]
    with pytest.raises(DatastreamError, match="needs whole samples"):
        weighted_causal_lm_ce(torch.zeros(1, 2, 5), **batch, reduction="sum_of_means")
