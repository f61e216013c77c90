"""Losses of whole rollouts and pairs, written out as loops over samples that run alone."""

import functools
from collections import defaultdict

import msgspec
import numpy as np
import torch

from datastream import Channel, Sample, Samples
from datastream.losses import declare
from datastream.train import LossConfig
from tests.models import new_model
from tests.oracle import gradient, target_positions
from tests.strategies import VOCABULARY

TOP = [Channel("teacher_top_ids", "int32", (3,)), Channel("teacher_top_log_probs", "float32", (3,))]


def _pairs():
    """Five pairs. Some rollouts have two samples, of which the last has the reward, and one pair weighs double."""
    rng, samples = np.random.default_rng(1), []
    for group in range(5):
        prompt = rng.integers(0, VOCABULARY, 5).tolist()
        for reward in (1.0, 0.0) if group % 2 else (0.0, 1.0):
            turns = 1 + (group + int(reward) == 2)
            for turn in range(turns):
                length = int(rng.integers(4, 10))
                old, mask = rng.normal(-4.3, 0.4, length), np.append(rng.random(length - 1) < 0.8, True)
                top = (
                    np.array([rng.permutation(VOCABULARY)[:3] for _ in range(length)]),
                    np.log(rng.dirichlet([1] * 4, length)[:, :3]),
                )
                samples.append(
                    Sample(
                        prompt + rng.integers(0, VOCABULARY, length).tolist(),
                        length,
                        loss_mask=mask,
                        loss_weights=[1 + (group == 3)] * length,
                        reward=reward if turn == turns - 1 else None,
                        group_id=f"q{group}",
                        rollout_id=f"q{group}/{reward}",
                        advantages=rng.normal(size=length) * (group != 2 or turn > 0),
                        old_log_probs=old,
                        rollout_log_probs=old + rng.normal(0, 0.3, length),
                        ref_log_probs=rng.normal(-4.6, 0.3, length),
                        channels={channel.name: values for channel, values in zip(TOP, top, strict=True)},
                    )
                )
    return Samples(samples, TOP)


PAIRS = _pairs()


@declare(couples="group", entropy=True, ids=2)
def spread(scores, batch):
    """A user's own loss, which needs everything: the square of a group's sum, times an entropy, and the top ids."""
    sums = batch.to_tokens(batch.sample_sums(scores.log_probs, over="group"))
    return (sums / 50).square() * scores.entropy + scores.id_log_probs[..., 1], {"sums": sums}


_BOUNDS = {"correction_bounds": (0.7, 1.3)}
LOSSES = [
    LossConfig(name="dpo", beta=0.3),
    LossConfig(name="simpo", beta=2.0, gamma=0.4),
    LossConfig(name="gspo", clip=(0.9, 1.1), reduction="rollout_mean"),
    LossConfig(name="topk_distillation"),
    LossConfig(name="ppo", clip=(0.8, 1.2), correction="token_mask", entropy_coef=0.1, **_BOUNDS),
    LossConfig(name="importance_sampling", correction="token_truncate", filter_zero_advantages=False, **_BOUNDS),
    LossConfig(name="cispo", clip=(0.8, 1.2), correction="rollout_truncate", **_BOUNDS),
    LossConfig(
        name="gspo",
        clip=(0.8, 1.2),
        reduction="token_mean",
        correction="rollout_mask",
        kl_coef=0.2,
        correction_bounds=(0.4, 1.5),
    ),
    LossConfig(name=f"{__name__}:spread"),
]
UNUSED = ("advantages", "teacher_top_ids")  # the pairs have the signal of every loss
LOSSES = [msgspec.structs.replace(loss, ignore=UNUSED) for loss in LOSSES]


def label(loss):
    return f"{loss.name.rpartition(':')[2]}-{loss.correction}"


def _rollouts(model, samples):
    """For each rollout, its targets' values by name, end to end."""
    tokens, facts = defaultdict(lambda: defaultdict(list)), defaultdict(dict)
    for sample in samples:
        rows = model(torch.tensor(sample.tokens).long()[None], use_cache=False).logits[0].log_softmax(-1)
        facts[sample.rollout_id] |= {"group": sample.group_id, "reward": sample.reward}
        for t in target_positions(sample):
            own, place = tokens[sample.rollout_id], t - len(sample.tokens)
            own["all"].append(rows[t - 1])
            own["new"].append(rows[t - 1, sample.tokens[t]])
            for name, values in (vars(sample) | sample.channels).items():
                if isinstance(values, np.ndarray) and name != "tokens":
                    own[name.removesuffix("_log_probs")].append(torch.tensor(values[place]))
    return [{name: torch.stack(values) for name, values in own.items()} | facts[key] for key, own in tokens.items()]


def plain_reference_point(model, reference, samples):
    """KTO's: the mean log-ratio of each rollout's prompt with the answer of the rollout before it, or 0."""
    rollouts, total = defaultdict(list), 0
    for number, sample in enumerate(samples):
        rollouts[sample.rollout_id or number].append(sample)
    rollouts = list(rollouts.values())
    for number, (asker, *_) in enumerate(rollouts):
        prompt = asker.tokens[: target_positions(asker)[0]].tolist()
        for other in rollouts[number - 1]:
            first, *_ = places = target_positions(other)
            tokens = torch.tensor([*prompt, *other.tokens[first:].tolist()])
            gaps = model(tokens[None]).logits[0].log_softmax(-1) - reference(tokens[None]).logits[0].log_softmax(-1)
            total += sum(gaps[t - first + len(prompt) - 1, other.tokens[t]].item() for t in places)
    return max(total / len(rollouts), 0)


def plain_preference_loss(rollouts, loss, point):
    """Return the loss, and each pair's or rollout's margin."""
    if loss.name == "kto":
        margins = [loss.beta * (1 if r["reward"] else -1) * ((r["new"] - r["ref"]).sum() - point) for r in rollouts]
        terms = [r["loss_weights"][0] * (1 - margin.sigmoid()) for r, margin in zip(rollouts, margins, strict=True)]
        return sum(terms) / len(terms), margins
    score = {
        (r["group"], r["reward"]): r["new"].mean() if loss.name == "simpo" else (r["new"] - r["ref"]).sum()
        for r in rollouts
    }
    weights = {r["group"]: r["loss_weights"][0] for r in rollouts}
    margins = [loss.beta * (score[group, 1] - score[group, 0]) for group in weights]
    gamma = loss.gamma if loss.name == "simpo" else 0
    terms = [
        -weight * (margin - gamma).sigmoid().log() for weight, margin in zip(weights.values(), margins, strict=True)
    ]
    return sum(terms) / len(terms), margins


def _token_losses(r, rollouts, loss):
    entropy = -(r["all"].exp() * r["all"]).sum(-1)
    if loss.name == "topk_distillation":
        q, p = r["teacher_top"].exp(), r["all"].gather(1, r["teacher_top_ids"].long()).exp()
        return (q * (q / p).log()).sum(1) + (1 - q.sum(1)) * ((1 - q.sum(1)) / (1 - p.sum(1))).log()
    if ":" in loss.name:
        total = sum(other["new"].sum() for other in rollouts if other["group"] == r["group"])
        return (total / 50) ** 2 * entropy + r["all"].topk(2).values[:, 1]
    gaps = r["new"] - r["old"]
    ratio, advantages = (gaps.mean() if loss.name == "gspo" else gaps).exp(), r["advantages"]
    if loss.name == "cispo":
        losses = -ratio.detach().clamp(*loss.clip) * advantages * r["new"]
    elif loss.name == "importance_sampling":
        losses = -ratio * advantages
    else:
        losses = torch.maximum(-ratio * advantages, -ratio.clamp(*loss.clip) * advantages)
    if loss.correction != "none":
        (low, high), each = loss.correction_bounds, (r["old"] - r["rollout"]).exp()
        weight = each.prod() if "rollout" in loss.correction else each
        losses = losses * (
            weight * (low <= weight) * (weight <= high) if "mask" in loss.correction else weight.clamp(low, high)
        )
    gap = r["ref"] - r["new"]
    return losses - loss.entropy_coef * entropy + loss.kl_coef * (gap.exp() - gap - 1)


def plain_loss(model, samples, loss, reference=None):
    rollouts = _rollouts(model, samples)
    if loss.name in ("dpo", "simpo", "kto"):
        point = plain_reference_point(model, reference, samples) if loss.name == "kto" else None
        value, margins = plain_preference_loss(rollouts, loss, point)
        margins = torch.stack(margins).detach()
        return value, {"margin": margins.mean().item(), "accuracy": (margins > 0).float().mean().item()}
    terms = [r["loss_weights"] * _token_losses(r, rollouts, loss) for r in rollouts]
    value = (
        sum(part.mean() for part in terms) / len(terms) if loss.reduction == "rollout_mean" else torch.cat(terms).mean()
    )
    if ":" in loss.name or loss.name == "topk_distillation":
        return value, {}
    rows, gaps = (
        torch.cat(parts).detach()
        for parts in zip(*((r["all"], r["old"] - r["rollout"]) for r in rollouts), strict=True)
    )
    return value, {"entropy": -(rows.exp() * rows).sum(-1).mean().item(), "sampler_gap": gaps.abs().mean().item()}


@functools.cache
def expected(loss):
    """The measures and the gradient of `PAIRS` under a tiny Llama."""
    model = new_model("llama", "eager")
    value, measures = plain_loss(model, PAIRS, loss)
    return measures | {"loss": value.item()}, gradient(value, model.parameters())
