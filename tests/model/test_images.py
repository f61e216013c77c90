import dataclasses
import pickle

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from datastream import DataStream, LogProbModel, Mixture, Parallel, Sample, Samples, step_backward, write_dataset
from datastream.errors import ConfigError, SampleError
from datastream.losses import per_token_ce
from datastream.train import LossConfig
from tests.images import drawn
from tests.model.plain import gradient_of, own_loop
from tests.model.test_log_prob_model import by_transformers
from tests.models import new_model
from tests.oracle import assert_close, gradient
from tests.ranks import run_on_ranks
from tests.vision import MODELS, conversations, plain_log_probs, plain_step, vision_model

LAYOUTS = ("padded", "packed", "tree")


def step(kind, layout, max_tokens=None, **options):
    data = conversations(kind)[0]
    return DataStream(data, len(data), layout=layout, shuffle=False, **options).steps(max_tokens)[0]


def longest(kind):
    return max(len(sample.tokens) for sample in conversations(kind)[0])


@pytest.mark.parametrize("kind", MODELS)
def test_every_layout_has_the_loss_and_gradient_of_the_processors_own_inputs(kind):
    model, (loss, expected) = vision_model(kind), plain_step(kind)
    scorer = LogProbModel(model)
    assert scorer.backend == "sdpa-reference"
    assert scorer.runner.can_share
    for layout in LAYOUTS:
        batches = step(kind, layout, 2 * longest(kind), pad_multiple=2)
        assert_close(own_loop(scorer, batches), expected)
        assert_close(-sum((scorer(batch) * batch.token_weights()).sum() for batch in batches), loss)
    assert_close(own_loop(LogProbModel(model, "serial"), step(kind, "tree")), expected)


@pytest.mark.parametrize("kind", MODELS)
def test_a_padded_batch_is_exact_in_the_models_own_forward_pass(kind):
    model = vision_model(kind).train()
    for batch in step(kind, "padded", 2 * longest(kind)):
        losses = per_token_ce(model(**batch.model_inputs(model)).logits, batch["labels"])
        (losses * batch.token_weights()).sum().backward()
    assert_close(gradient_of(model), plain_step(kind)[1])
    with pytest.raises(ConfigError, match="only in whole padded rows"):
        step(kind, "packed")[0].model_inputs()
    with pytest.raises(ConfigError, match="would skip the vision tower"):
        step(kind, "padded", parallel=Parallel(dp_size=2))[0].model_inputs(model)


def on_ranks():
    results = []
    for kind in ("smolvlm", "llava", "qwen2_5_vl", "qwen3_vl", "gemma3"):
        data, model = conversations(kind)[0], vision_model(kind).train()
        by_transformers(model, reentrant=False)
        wrapped = DistributedDataParallel(LogProbModel(model))
        for layout, cut in zip(LAYOUTS, ("zigzag", "contiguous", "zigzag"), strict=True):
            results.append((kind, own_loop(wrapped, step(kind, layout, parallel=Parallel.from_world(2, cut)))))
        # The first rank gets all samples with images, and the second the rest.
        shares = DataStream(data, 5, layout="tree", shuffle=False, parallel=Parallel())
        batch, targets = shares[torch.distributed.get_rank()], sum(share.totals.targets for share in shares)
        assert bool(batch.images) == (torch.distributed.get_rank() == 0)
        scorers = [wrapped]
        for shards_tower in (False, True):
            scorers.append(scorer := LogProbModel(vision_model(kind)))
            layers = [
                m for m in scorer.modules() if type(m).__name__.endswith(("DecoderLayer", "EncoderLayer", "Block"))
            ]
            for module in (*(m for m in layers if shards_tower or "Decoder" in type(m).__name__), scorer):
                fully_shard(module)
        for scorer in scorers:
            (-2 * (scorer(batch) * batch.token_weights("sum")).sum() / targets).backward()
            results.append((kind, gradient_of(scorer)))
    return results


@pytest.mark.slow
def test_context_ranks_and_a_rank_without_an_image_have_the_plain_gradient_under_ddp_and_fsdp():
    for results in run_on_ranks(on_ranks, 2):
        for kind, actual in results:
            assert_close(actual, plain_step(kind)[1])


def test_a_tree_encodes_a_shared_image_once_and_never_shares_past_another_image():
    (batch,), data = step("llava", "tree"), conversations("llava")[0]
    assert len(batch.images["pixel_values"]) == 3
    assert len(step("llava", "padded")[0].images["pixel_values"]) == 6
    nodes = batch.tree.index[0].split(batch.lengths)
    start = data.image_spans().start[0]
    assert (data[0].tokens == data[3].tokens).all()
    assert nodes[0][:start].equal(nodes[3][:start])
    assert not set(nodes[0][start:].tolist()) & set(nodes[3].tolist())
    assert nodes[0][: start + 16].equal(nodes[1][: start + 16])


def test_a_loss_of_rollouts_in_several_micro_batches_is_exact():
    model, data = vision_model("qwen3_vl"), conversations("qwen3_vl")[0]
    whole = Samples(
        [dataclasses.replace(s, rollout_id="r", group_id="g", reward=1.0) for s in data],
        image_processor=data.image_processor,
    )
    batches = DataStream(whole, 1, layout="tree").steps(longest("qwen3_vl"))[0]
    assert len(batches) > 1
    step_backward(LogProbModel(model), batches, LossConfig(name="gspo", clip=(0.0, 100.0)))
    actual, parts = gradient_of(model), list(plain_log_probs(model, "qwen3_vl"))
    log_probs, advantages = torch.cat(parts), torch.cat([torch.tensor(sample.advantages) for sample in data])
    ratio = (log_probs + 5.6).mean().exp()
    assert_close(actual, gradient(-(ratio * advantages).mean(), model.parameters()))


def test_workers_make_the_pixels_of_a_stored_mixture_with_text(tmp_path):
    data = conversations("idefics3")[0]
    parts = write_dataset(tmp_path / "seen", data.take(range(5))), write_dataset(tmp_path / "read", list(data[5:]))
    stream, scorer = DataStream(Mixture(parts), 7, layout="packed", epochs=2), LogProbModel(vision_model("idefics3"))
    for batches in (stream.loader(2), DataLoader(stream, batch_size=None, num_workers=1)):
        for batch in batches:
            assert_close(own_loop(scorer, [pickle.loads(pickle.dumps(batch))]), plain_step("idefics3")[1])


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl"])
def test_truncation_ends_a_sample_before_an_image_that_it_would_split(kind):
    data = conversations(kind)[0].take([4])
    (_, starts, stops), model = data.image_spans(), vision_model(kind)
    with pytest.warns(UserWarning, match="cuts every trained token"):
        cut, whole = (DataStream(data, max_length=int(at), overlong="truncate")[0] for at in (stops[1] - 1, stops[1]))
    assert (cut.lengths, whole.lengths) == ([starts[1]], [stops[1]])
    first, both = (model(**batch.model_inputs(model)).logits for batch in (cut, whole))
    assert_close(first, both[:, : starts[1]])


def test_an_image_that_fills_max_length_from_the_first_token_is_refused():
    settings = conversations("llava")[0].image_processor
    data = Samples([Sample([*[settings.placeholder] * 16, 1], 1, images=[drawn(0)])], image_processor=settings)
    with pytest.raises(ConfigError, match="sample 0 starts with an image"):
        DataStream(data, max_length=8, overlong="truncate")


def test_an_image_whose_size_does_not_fit_its_placeholders_is_named():
    data = conversations("qwen3_vl")[0]
    other = dataclasses.replace(data[0], images=[drawn(0, (32, 32))])
    with pytest.raises(SampleError, match=r"sample 1: image 0 has \d+ placeholders"):
        DataStream(Samples([data[0], other], image_processor=data.image_processor))[0]


def test_a_model_that_would_misread_the_images_is_refused():
    (batch,) = step("llava", "packed")
    with pytest.raises(ConfigError, match="reads only text"):
        LogProbModel(new_model())(batch)
    with pytest.raises(ConfigError, match="placeholder is the token"):
        LogProbModel(vision_model("gemma3"))(batch)
    model = vision_model("llava")
    own = model.model.get_placeholder_mask
    model.model.get_placeholder_mask = lambda *given, **named: own(*given, **named).roll(1, 1)
    with pytest.raises(ConfigError, match="its own forward pass gives other results"):
        LogProbModel(model)(batch)


def test_the_first_images_under_autocast_leave_every_weight_its_gradient():
    scorer = LogProbModel(model := vision_model("qwen3_vl"))
    with torch.autocast("cpu", torch.bfloat16):
        loss = -sum((scorer(batch) * batch.token_weights()).sum() for batch in step("qwen3_vl", "tree"))
    assert_close(gradient(loss, model.parameters()), plain_step("qwen3_vl")[1], 0.1)
    assert model.model.rope_deltas is None
