"""Pairs, as TRL's own trainers read them."""

import json
from dataclasses import replace

import pytest
import torch

from datastream import Sample, open_dataset
from datastream.convert import convert_dataset
from datastream.errors import ConfigError, SampleError
from datastream.interop.trl import to_trl
from datastream.rollout import group_advantages
from tests.models import new_model
from tests.oracle import target_positions

CHOSEN, REJECTED = Sample([1, 2, 3, 4], 2, reward=1, group_id="q"), Sample([1, 2, 5], 1, reward=0, group_id="q")
QUIET = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory, smollm):
    """The second pair has an earlier answer, which is a target in both of its samples."""
    folder = tmp_path_factory.mktemp("pairs")
    turns = [("user", "Hi"), ("assistant", "Hello"), ("user", "2 + 2?")]
    history = [{"role": role, "content": text} for role, text in turns]
    whole = {key: [*history, {"role": "assistant", "content": key}] for key in ("chosen", "rejected")}
    records = [{"prompt": "The sky?", "chosen": "It is blue.", "rejected": "Green"}, whole]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    convert_dataset([folder / "pairs.jsonl"], folder / "data", tokenizer=smollm, preference="both", workers=1)
    return folder / "data"


def test_trls_dpo_trainer_has_the_loss_of_a_plain_loop_over_the_targets(pairs, smollm, tmp_path):
    import trl

    class TokenizedDPOTrainer(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    model, reference = new_model(vocabulary=len(smollm)), new_model(vocabulary=len(smollm))
    with torch.no_grad():
        reference.lm_head.weight.mul_(3)

    def log_ratio(sample):
        tokens = torch.tensor(sample.tokens).long()
        own, other = (m(tokens[None]).logits[0].log_softmax(-1).detach() for m in (model, reference))
        return sum((own - other)[t - 1, tokens[t]] for t in target_positions(sample))

    ratios = torch.stack([log_ratio(sample) for sample in open_dataset(pairs)])
    expected = -torch.nn.functional.logsigmoid(0.5 * (ratios[::2] - ratios[1::2])).mean()
    settings = trl.DPOConfig(str(tmp_path), beta=0.5, max_steps=1, save_strategy="no", **QUIET)
    rows = to_trl(pairs, trainer="dpo")
    trainer = TokenizedDPOTrainer(model, reference, args=settings, train_dataset=rows, processing_class=smollm)
    assert trainer.train().training_loss == pytest.approx(expected.item(), rel=1e-4)


def test_trls_reward_trainer_gets_whole_samples_with_the_chosen_first(pairs, smollm, tmp_path):
    import trl
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_config(new_model(vocabulary=len(smollm), num_labels=1).config)
    dataset, settings = open_dataset(pairs), trl.RewardConfig(str(tmp_path), **QUIET)
    rows = to_trl(dataset.take([1, 2, 0, 3]), trainer="reward")
    trainer = trl.RewardTrainer(model, settings, train_dataset=rows, processing_class=smollm)
    batch = trainer.data_collator(list(trainer.train_dataset))
    read = [ids[real == 1].tolist() for ids, real in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    assert read == [sample.tokens.tolist() for sample in dataset.take([0, 2, 1, 3])]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([CHOSEN], "has 1 samples in 1 rollouts"),
        ([CHOSEN, REJECTED, REJECTED], "has 3 samples in 3 rollouts"),
        ([replace(sample, rollout_id="r") for sample in (CHOSEN, REJECTED)], "has 2 samples in 1 rollouts"),
        ([CHOSEN, replace(REJECTED, reward=1)], "neither sample"),
        ([CHOSEN, replace(REJECTED, status="aborted")], "aborted or failed"),
        ([CHOSEN, replace(REJECTED, loss_mask=[0])], "with no trained token"),
        ([CHOSEN, replace(REJECTED, tokens=[1, 9, 5])], "differ before their last answer"),
        ([CHOSEN, Sample([1, 2, 5, 6, 7], 3, loss_mask=[1, 0, 1], reward=0, group_id="q")], "cannot mask a tool's"),
    ],
)
def test_a_group_that_is_no_pair_is_refused_with_the_reason(samples, message):
    with pytest.raises(SampleError, match=f"sample 0: .*{message}"):
        to_trl(samples, trainer="dpo")


def test_a_part_of_the_reward_ranks_a_pair_and_lost_weights_are_refused():
    samples = [replace(s, reward={"a": s.reward, "b": -s.reward}) for s in (CHOSEN, REJECTED)]
    assert to_trl(samples, trainer="dpo", reward_key="b")[0]["chosen_ids"] == [5]
    with pytest.raises(ConfigError, match="would lose loss_weights"):
        to_trl([CHOSEN, replace(REJECTED, loss_weights=[2])], trainer="reward")
    assert len(to_trl(group_advantages([CHOSEN, REJECTED]), trainer="dpo")) == 1
    with pytest.raises(ConfigError, match="would lose advantages"):
        to_trl(group_advantages(samples, reward_key="a"), trainer="dpo", reward_key="b")
    with pytest.raises(ConfigError, match="trainer"):
        to_trl(samples, trainer="kto")
