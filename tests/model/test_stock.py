"""`batch.model_inputs(model)`: a model's own forward pass is exact on the batch, or is refused."""

import gc
import pickle

import pytest
import torch

from datastream import DataStream, Sample, Samples, per_token_ce
from datastream.errors import ConfigError, SampleError
from datastream.losses import ppo
from datastream.train import LossConfig, Role
from tests.model.plain import plain_gradient
from tests.models import FAMILIES, new_model
from tests.oracle import assert_close, gradient
from tests.train.plain import ROLLOUTS, fresh, trainer_of, without

REFUSED = {
    ("phi3", "padded"): "LongRoPE",
    ("phi3", "packed"): "LongRoPE",
    ("bloom", "packed"): "ALiBi",
    ("mpt", "packed"): "ALiBi",
    ("falcon", "packed"): "ALiBi",
    ("lfm2", "packed"): "convolutional",
    ("mamba", "packed"): "recurrent",
    ("falcon_h1", "packed"): "(recurrent|state-space)",
    ("granitemoehybrid", "packed"): "layers, which do not stop",
    ("qwen3_5_text", "packed"): "recurrent",
    ("qwen3_next", "packed"): "recurrent",
}
LEAKING_IN_OLDER_RELEASES = {("opt", "packed"), ("gpt_oss", "packed")}


def leaks(model, batch):
    last = slice(sum(batch.lengths[:-1]), sum(batch.lengths))
    alone = model(batch["input_ids"][:, last]).logits
    return not model(**batch.unchecked_inputs()).logits[:, last].allclose(alone, atol=1e-4)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_models_own_forward_pass_is_exact_or_refused_with_the_layout_to_use(kind):
    model = new_model(kind, "eager")
    for layout in ("padded", "packed"):
        batch = DataStream(ROLLOUTS, layout=layout)[0]
        if cause := REFUSED.get((kind, layout)):
            instead = "a lower max_length" if kind == "phi3" else 'layout="padded"'
            with pytest.raises(ConfigError, match=f"{cause}.*Use {instead}, or datastream.LogProbModel"):
                batch.model_inputs(model)
        elif (kind, layout) in LEAKING_IN_OLDER_RELEASES and leaks(model, batch):
            with pytest.raises(ConfigError, match="its attention does not stop at the end of a sample"):
                batch.model_inputs(model)
        else:
            losses = per_token_ce(model(**batch.model_inputs(model)).logits, **batch)
            assert_close(gradient((losses * batch.token_weights()).sum(), model.parameters()), plain_gradient(kind))


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_packed_batch_or_a_tree_does_not_get_into_a_model_untried(kind):
    model = new_model(kind)
    for layout in ("packed", "tree"):
        batch = DataStream(ROLLOUTS, layout=layout)[0]
        for arguments in (batch, {key: tensor.to("cpu", copy=True) for key, tensor in batch.items()}):
            with pytest.raises(ConfigError, match=r"model\(\*\*batch\) would let.*LogProbModel"):
                model(**arguments)
        with pytest.raises(ConfigError, match=r"model_inputs\(model\)|is a tree"):
            batch.model_inputs()


def test_a_model_whose_config_hides_that_it_mixes_samples_is_found_out_by_trial():
    model = new_model()
    model.model.norm.register_forward_hook(lambda _, __, states: states + 1e-4 * states.cumsum(1))
    assert DataStream(ROLLOUTS)[0].model_inputs(model)
    with pytest.raises(ConfigError, match="does not stop at the end of a sample"):
        DataStream(ROLLOUTS, layout="packed")[0].model_inputs(model)


def test_long_rope_is_taken_while_all_samples_are_on_one_side_of_its_limit():
    model = new_model("phi3")
    for lengths in ((4, 10), (11, 20)):
        batch = DataStream([Sample(range(length), 2) for length in lengths], shuffle=False)[0]
        alone = model(batch["input_ids"][:1, : lengths[0]]).logits
        assert_close(model(**batch.model_inputs(model)).logits[:1, : lengths[0]], alone)


def test_a_model_is_tried_once_and_is_left_in_its_mode_with_the_random_state_as_it_was():
    model, calls, batch = new_model(attention_dropout=0.5).train(), [], DataStream(ROLLOUTS, layout="packed")[0]
    model.model.layers[1].eval()
    model.register_forward_hook(lambda *_: calls.append(None))
    state = torch.get_rng_state()
    batch.model_inputs(model)
    tried = len(calls)
    batch.model_inputs(model)
    assert 0 < tried == len(calls)
    assert (model.training, model.model.layers[1].training) == (True, False)
    assert torch.get_rng_state().equal(state)


def outlived(samples):
    pickled = pickle.dumps(DataStream(Samples(samples), shuffle=False)[0])
    gc.collect()
    batch = pickle.loads(pickled)
    with pytest.raises(ConfigError, match="sent to another process"):
        batch.samples  # noqa: B018
    return batch


def test_a_batch_knows_which_channels_its_samples_set_after_its_stream_is_gone():
    batch, live = outlived(ROLLOUTS), DataStream(ROLLOUTS, shuffle=False)[0]
    log_probs = torch.full(batch["labels"].shape, -4.0)
    assert ppo(log_probs, batch).equal(ppo(log_probs, live))
    assert trainer_of(fresh(), loss=LossConfig(name="ppo")).update(Role.ACTOR, batch)["grad_norm"] > 0
    lacking = outlived([*ROLLOUTS[:4], without(ROLLOUTS[4], "advantages")])
    with pytest.raises(SampleError, match="sample 4: advantages is unset"):
        ppo(torch.zeros(lacking["labels"].shape), lacking)
