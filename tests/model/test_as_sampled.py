"""Sampling masks and routing replay, against plain loops that renormalise and route by hand."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from datastream import Channel, DataStream, LogProbModel, Parallel, Sample, Samples, losses, step_backward
from datastream.errors import ConfigError, SampleError
from datastream.model import head
from datastream.train import CheckpointingConfig, LossConfig, Role, TrainConfig, Trainer
from tests.model.plain import gradient_of, own_loop
from tests.model.test_log_prob_model import CHECKPOINTING
from tests.models import new_model
from tests.oracle import assert_close, gradient
from tests.ranks import run_on_ranks
from tests.strategies import VOCABULARY
from tests.train.plain import MEASURING, measured
from tests.trees import distinct_prefixes, groups_behind_a_prompt

MASKS = Channel("sampling_ids", "int32", shape=(None,))
ROUTING = Channel("routed_experts", "int8", (2, 2), fill=-1, span="tokens", describes="input")
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "intermediate_size": 32}
FOUR_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "qwen3_moe": ATTENTION | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mixtral": FOUR_EXPERTS,
    "gpt_oss": FOUR_EXPERTS,
    "qwen3_next": {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": False},
}


def model_of(kind, **settings):
    model = new_model(kind, "eager", **MODELS[kind] | settings)
    for layer in model.model.layers:
        if hasattr(layer.mlp, "experts"):
            torch.nn.init.normal_(router_of(layer).weight, std=0.5)
    return model


def router_of(layer):
    return layer.mlp.router if hasattr(layer.mlp, "router") else layer.mlp.gate


def as_sampled():
    """A token's routing goes by its prefix, but in the last sample. Some masks are empty, and some routings -1."""
    samples = []
    for number, sample in enumerate(groups_behind_a_prompt()):
        tokens, routing, masks = sample.tokens.tolist(), [], []
        for end in range(1, len(tokens) + 1):
            rng = np.random.default_rng([*tokens[:end], number == 5 and end > 4])
            routing.append([rng.permutation(4)[:2] if rng.random() < 0.8 else [-1, -1] for _ in range(2)])
            others = rng.choice(VOCABULARY, rng.choice([0, 2, 6 + number]), replace=False).tolist()
            masks.append(sorted({tokens[end - 1], *others}) if rng.random() < 0.8 else [])
        channels = {ROUTING.name: routing, MASKS.name: masks[-sample.response_length :]}
        samples.append(dataclasses.replace(sample, channels=channels))
    return Samples(samples, [MASKS, ROUTING])


SAMPLES = as_sampled()
BARE = [dataclasses.replace(sample, channels={}, advantages=None, old_log_probs=None) for sample in SAMPLES]


def with_channels(rows, channels):
    names = [channel.name for channel in channels]
    pairs = zip(BARE, rows, strict=True)
    return Samples([dataclasses.replace(s, channels=dict(zip(names, row, strict=True))) for s, row in pairs], channels)


def plain_logits(model, sample, routing):
    """Return the logits before each response token, and for each layer the experts that its router would choose."""
    own = []

    def route(number, router, inputs, output):
        logits = functional.linear(inputs[0].flatten(0, -2), router.weight, getattr(router, "bias", None))
        own.append(logits.topk(2).indices)
        given = torch.tensor(np.array(routing))[:, number].long()
        chosen = torch.where(given >= 0, given, own[-1])
        weights = logits.softmax(-1).gather(1, chosen)
        if getattr(model.config, "norm_topk_prob", True):
            weights = weights / weights.sum(-1, keepdim=True)
        return logits, weights, chosen

    layers = [(number, layer) for number, layer in enumerate(model.model.layers) if hasattr(layer.mlp, "experts")]
    hooks = [router_of(layer).register_forward_hook(functools.partial(route, number)) for number, layer in layers]
    logits = model(torch.tensor(sample.tokens).long()[None], use_cache=False).logits[0]
    for hook in hooks:
        hook.remove()
    return logits[-sample.response_length - 1 : -1], torch.stack(own, 1)


def plain_scores(model, temperature=1.0, replays=True):
    """Return each target's log-prob and entropy within its mask, its whole log-prob, and its share of other routers."""
    found = []
    for sample in SAMPLES:
        routing = sample.channels[ROUTING.name]
        logits, own = plain_logits(model, sample, routing if replays else np.full_like(routing, -1))
        first = len(sample.tokens) - sample.response_length
        for t, (row, mask) in enumerate(zip(logits / temperature, sample.channels[MASKS.name], strict=True), first):
            ids = mask.tolist() or list(range(VOCABULARY))
            within = row[ids].log_softmax(-1)
            pairs = zip(routing[t - 1].tolist(), own[t - 1].tolist(), strict=False)
            rerouted = torch.tensor(np.mean([-1 not in given and set(given) != set(best) for given, best in pairs]))
            entropy, whole = -(within.exp() * within).sum(), row.log_softmax(-1)[sample.tokens[t]]
            found.append(torch.stack([within[ids.index(sample.tokens[t])], entropy, whole, rerouted.float()]))
    return torch.stack(found).unbind(1)


@functools.cache
def expected(kind):
    model = model_of(kind)
    return gradient(-plain_scores(model)[0].mean(), model.parameters())


def step(layout="tree", max_tokens=None, samples=SAMPLES, **options):
    return DataStream(samples, len(samples), layout=layout, shuffle=False, **options).steps(max_tokens)[0]


@pytest.mark.parametrize("kind", MODELS)
def test_every_layout_has_the_gradient_of_a_plain_loop(kind):
    scorer = LogProbModel(model_of(kind))
    for layout, shift in (("padded", False), ("packed", True), ("tree", False)):
        assert_close(own_loop(scorer, step(layout, 48, shift=shift, pad_multiple=4)), expected(kind))
    assert_close(own_loop(LogProbModel(scorer.model, "serial"), step()), expected(kind))


def test_entropy_whole_log_probs_and_the_share_of_other_routers_equal_a_plain_loop(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 200)
    model, (batch,) = model_of("mixtral"), step()
    scores = LogProbModel(model)(batch, 0.7, entropy=True, ids=batch["input_ids"][..., None])
    fields = scores.log_probs, scores.entropy, scores.whole_log_probs, scores.rerouted
    actual = torch.cat([values[batch.cpu_targets()] for values in fields])
    plain, mix = torch.cat(plain_scores(model, 0.7)), torch.randn(len(actual))
    assert_close(actual, plain)
    assert scores.rerouted.any()
    assert scores.id_log_probs[..., 0].equal(scores.whole_log_probs)
    assert_close(gradient(actual @ mix, model.parameters()), gradient(plain @ mix, model.parameters()))


def test_samples_share_a_node_only_while_their_routing_is_the_same():
    (batch,) = step()
    alike = distinct_prefixes(list(SAMPLES)[:5])
    assert len(batch.plan.nodes.sources) == alike + len(SAMPLES[5].tokens) - 4


@pytest.mark.parametrize("switch_on", CHECKPOINTING)
@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_next"])
def test_a_layer_that_is_run_again_uses_its_own_rows_routing(kind, switch_on):
    scorer = LogProbModel(model_of(kind).train())
    switch_on(scorer.model)
    sum(-(scorer(batch) * batch.token_weights()).sum() for batch in step("tree", 24)).backward()
    assert_close(gradient_of(scorer), expected(kind))


def test_experts_that_are_run_again_without_their_layer_are_refused():
    class Recomputed(torch.nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = block

        def forward(self, states):
            return checkpoint(self.block, states, use_reentrant=True)

    model = model_of("mixtral")
    model.model.layers[0].mlp = Recomputed(model.model.layers[0].mlp)
    with (
        pytest.raises(ConfigError, match="again without the recorded experts"),
        pytest.warns(UserWarning, match="grad"),
    ):
        own_loop(LogProbModel(model), step())


def on_ranks():
    scorer = LogProbModel(model_of("qwen3_moe").train())
    CHECKPOINTING[0](scorer.model)
    for module in (*scorer.model.model.layers, scorer):
        fully_shard(module)
    results = []
    for layout, cp in (("packed", 2), ("tree", 2), ("padded", 1)):
        metrics = step_backward(scorer, step(layout, 48, parallel=Parallel.from_world(cp)), LossConfig(**IMITATE))
        results.append((gradient_of(scorer), metrics["rerouted_fraction"]))
    return results


IMITATE = {"name": "cross_entropy", "ignore": ("advantages",)}


def test_context_ranks_and_fsdp_have_the_plain_gradient_and_log_how_often_routers_differ():
    share = plain_scores(model_of("qwen3_moe"))[3].mean().item()
    for results in run_on_ranks(on_ranks, 2):
        for actual, rerouted in results:
            assert_close(actual, expected("qwen3_moe"))
            assert rerouted == pytest.approx(share)


def test_the_models_own_routing_changes_nothing_and_another_changes_the_routers_gradient():
    """The first layer has no experts, so its row of the routing is not read, and may be left out."""
    scorer = LogProbModel(model := model_of("qwen3_moe", mlp_only_layers=[0]))
    own = [plain_logits(model, sample, np.full((len(sample.tokens), 2, 2), -1))[1].numpy() for sample in BARE]

    def gradients(routings):
        samples = BARE
        if routings:
            channel = dataclasses.replace(ROUTING, shape=routings[0].shape[1:])
            samples = with_channels([[routing] for routing in routings], [channel])
        metrics = step_backward(scorer, step(samples=samples))
        return router_of(model.model.layers[1]).weight.grad.clone(), gradient_of(scorer), metrics

    of_router, of_all, _ = gradients(None)
    for routings in (own, [np.concatenate([np.zeros_like(routing), routing], 1) for routing in own]):
        _, actual, metrics = gradients(routings)
        assert_close(actual, of_all)
        assert metrics["rerouted_fraction"] == 0
    other, _, metrics = gradients([(routing + 1) % 4 for routing in own])
    assert (other - of_router).norm() > 0.3 * of_router.norm()
    assert metrics["rerouted_fraction"] == pytest.approx(1)


def test_tokens_that_transformers_samples_with_top_p_have_a_ratio_of_1():
    model, prompts = new_model(), torch.tensor([[1, 2, 3]] * 8)
    drawn = model.generate(
        prompts,
        do_sample=True,
        top_p=0.9,
        top_k=0,
        temperature=0.7,
        max_new_tokens=10,
        output_scores=True,
        return_dict_in_generate=True,
    )
    samples = []
    for tokens, scores in zip(drawn.sequences, torch.stack(drawn.scores, 1), strict=True):
        log_probs = scores.log_softmax(-1).gather(1, tokens[3:, None])[:, 0]
        masks = [row.isfinite().nonzero()[:, 0].tolist() for row in scores]
        samples.append(Sample(tokens, 10, rollout_log_probs=log_probs, channels={MASKS.name: masks}))
    (batch,), scorer = step(samples=Samples(samples, [MASKS])), LogProbModel(model)
    assert (scorer(batch, 0.7) - batch["rollout_log_probs"]).abs().max() < 1e-5
    assert (scorer(batch, 0.7, as_sampled=False) - batch["rollout_log_probs"])[batch.cpu_targets()].max() < -0.03


@pytest.mark.parametrize("name", ["ppo", "gspo"])
def test_the_kl_term_compares_whole_distributions_with_a_reference_that_routes_itself(name):
    model, reference = model_of("mixtral"), model_of("mixtral", initializer_range=0.15)
    within, _, whole, _ = plain_scores(model, 0.7)
    gap = plain_scores(reference, 0.7, replays=False)[2].detach() - whole
    # On-policy, both losses have the gradient of -advantage x log-prob.
    old = within.detach().split([sample.response_length for sample in SAMPLES])
    rows = [
        dataclasses.replace(
            sample, old_log_probs=own, advantages=np.full(len(own), n - 2.0), rollout_id=str(n // 2), group_id=None
        )
        for n, (sample, own) in enumerate(zip(SAMPLES, old, strict=True))
    ]
    advantages = torch.cat([torch.tensor(sample.advantages) for sample in rows])
    if name == "gspo":  # a token has its rollout's mean advantage
        sizes = [len(first) + len(second) for first, second in zip(old[::2], old[1::2], strict=True)]
        advantages = torch.cat([part.mean().expand_as(part) for part in advantages.split(sizes)])
    plain = gradient((-advantages * within + 0.5 * (gap.exp() - gap - 1)).mean(), model.parameters())

    loss = LossConfig(name=name, kl_coef=0.5, reduction="token_mean")
    options = {"loss": loss, "temperature": 0.7, "activation_checkpointing": CheckpointingConfig(apply_to="all")}
    trainer = Trainer({Role.ACTOR: model, Role.REFERENCE: reference}, TrainConfig(optimizer=MEASURING, **options))
    batches = DataStream(Samples(rows, SAMPLES.channels), 3, layout="packed").steps(20)[0]
    assert_close(measured(trainer, model, batches)[1], plain)


def test_a_trainer_scores_the_actor_as_it_sampled_and_neither_a_reference_nor_a_critic():
    model = model_of("mixtral")
    roles = {Role.ACTOR: model, Role.REFERENCE: model_of("mixtral"), Role.CRITIC: new_model()}
    trainer = Trainer(roles, TrainConfig(loss=LossConfig(name="ppo", kl_coef=0.1)))
    assert_close(torch.cat(trainer.per_token_logps(Role.ACTOR, SAMPLES)), plain_scores(model)[0])
    assert_close(torch.cat(trainer.per_token_logps(Role.REFERENCE, SAMPLES)), plain_scores(model, replays=False)[2])
    assert list(map(len, trainer.per_token_values(SAMPLES))) == [sample.response_length for sample in SAMPLES]


def test_a_kl_term_in_a_users_own_loop_asks_for_the_whole_log_probs():
    (batch,) = step()
    scores = LogProbModel(model_of("mixtral"))(batch, as_scores=True)
    with pytest.raises(ConfigError, match="compared over the whole vocabulary"):
        losses.kl_penalty(scores.log_probs, batch, scores.whole_log_probs)
    told = batch.with_channels(whole_log_probs=scores.whole_log_probs)
    assert not losses.kl_penalty(scores.log_probs, told, scores.whole_log_probs).any()


@pytest.mark.parametrize(
    ("experts", "message"),
    [([0, 4], r"has \[0, 4\]"), ([2, 2], r"has \[2, 2\]"), ([-1, 2], r"has \[-1, 2\]"), ([-2, -2], r"has \[-2, -2\]")],
)
def test_experts_that_the_model_could_not_have_chosen_are_refused_with_their_sample(experts, message):
    routings = [np.full((len(sample.tokens), 2, 2), -1) for sample in BARE]
    routings[4][7, 1] = experts
    samples = with_channels([[routing] for routing in routings], [ROUTING])
    with pytest.raises(SampleError, match=f"sample 4: routed_experts {message} for token 7 in layer 1"):
        step_backward(LogProbModel(model_of("mixtral")), step(samples=samples))


def test_a_routing_of_another_shape_and_a_model_that_cannot_replay_are_refused_unless_it_is_ignored():
    samples = with_channels([[sample.channels[ROUTING.name]] for sample in SAMPLES], [ROUTING])
    with pytest.raises(SampleError, match=r"sample 0: routed_experts is .* \(2, 2\) .* need integers \(3, 2\)"):
        step_backward(LogProbModel(model_of("mixtral", num_hidden_layers=3)), step(samples=samples))
    shifted = with_channels(
        [[s.channels[ROUTING.name]] for s in SAMPLES], [dataclasses.replace(ROUTING, describes="target")]
    )
    with pytest.raises(SampleError, match="declared to describe targets"):
        LogProbModel(model_of("mixtral"))(*step(samples=shifted))
    dense = LogProbModel(new_model())
    with pytest.raises(ConfigError, match=r"cannot replay them: it has no experts.*ignore"):
        step_backward(dense, step(samples=samples))
    step_backward(dense, step(samples=samples), LossConfig(ignore=("routed_experts",)))
    assert_close(gradient_of(dense), own_loop(dense, step(samples=BARE)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda logits, weights, chosen: (logits, weights, logits.argsort(dim=-1, descending=True)[:, :2]),
            "gives other results",
        ),
        (lambda logits, weights, chosen: (logits, weights * (weights > 0.4), chosen), "get no weight"),
    ],
)
def test_a_router_that_would_not_follow_the_routing_fails_its_trial(spoil, message):
    model = model_of("mixtral")
    router_of(model.model.layers[1]).register_forward_hook(lambda _, __, output: spoil(*output))
    with pytest.raises(ConfigError, match=f"cannot replay them: .*{message}"):
        own_loop(LogProbModel(model), step())
