"""DPO, SimPO and KTO against TRL's own trainers, on the same pairs and the same model."""

import numpy as np
import pytest
import torch
from transformers import TrainingArguments

from datastream import DataStream, LogProbModel, Sample, step_backward
from datastream.interop.trl import to_trl
from datastream.train import LossConfig
from tests.model.plain import gradient_of
from tests.models import new_model
from tests.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*experimental")
IS_RENAMED = "activation_checkpointing" in TrainingArguments.__dataclass_fields__  # in newer releases of transformers
CHECKPOINTING = "activation_checkpointing" if IS_RENAMED else "gradient_checkpointing"
QUIET = {"use_cpu": True, "bf16": False, "report_to": [], CHECKPOINTING: False}


def _pairs():
    rng, samples = np.random.default_rng(0), []
    for group in range(3):
        prompt = rng.integers(1, 50, 4 + group).tolist()
        for reward, length in zip((1, 0), rng.integers(2, 9, 2).tolist(), strict=True):
            samples.append(
                Sample(prompt + rng.integers(1, 50, length).tolist(), length, reward=reward, group_id=str(group))
            )
    return samples


PAIRS = _pairs()


def assert_same(theirs, model, loss, reference=None):
    theirs.backward()
    expected = gradient_of(model)
    batches = DataStream(PAIRS, layout="tree", keep_groups="step", shuffle=False).steps(14)[0]
    assert step_backward(LogProbModel(model), batches, loss, reference=reference)["loss"] == pytest.approx(
        theirs.item(), rel=1e-5
    )
    assert_close(gradient_of(model), expected)


def test_dpo_equals_trls(smollm, tmp_path):
    import trl

    class Tokenized(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    model, reference, rows = new_model(), new_model(initializer_range=0.25), to_trl(PAIRS, trainer="dpo")
    settings = trl.DPOConfig(str(tmp_path), beta=0.2, **QUIET)
    trainer = Tokenized(model, reference, args=settings, train_dataset=rows, processing_class=smollm)
    theirs = trainer.compute_loss(model, trainer.data_collator(list(rows)))
    assert_same(theirs, model, LossConfig(name="dpo", beta=0.2), LogProbModel(reference))


def test_simpo_equals_trls(smollm, tmp_path):
    import datasets
    from trl.experimental import cpo

    def padded(rows, fill):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row).long() for row in rows], True, fill)

    model, inputs = new_model(), {}
    for side, samples in (("chosen", PAIRS[::2]), ("rejected", PAIRS[1::2])):
        labels = [
            [-100] * (len(s.tokens) - s.response_length) + s.tokens[-s.response_length :].tolist() for s in samples
        ]
        inputs[f"{side}_input_ids"], inputs[f"{side}_labels"] = (
            padded([s.tokens for s in samples], 0),
            padded(labels, -100),
        )
        inputs[f"{side}_attention_mask"] = (inputs[f"{side}_input_ids"] != 0).long()
    options = {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2.0, "simpo_gamma": 0.7, "remove_unused_columns": False}
    unused = datasets.Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}])
    trainer = cpo.CPOTrainer(
        model, cpo.CPOConfig(str(tmp_path), **options, **QUIET), train_dataset=unused, processing_class=smollm
    )
    assert_same(trainer.compute_loss(model, inputs), model, LossConfig(name="simpo", gamma=0.7))


def test_kto_equals_trls(smollm, tmp_path):
    import datasets
    import trl

    model, reference = new_model(vocabulary=len(smollm)), new_model(vocabulary=len(smollm), initializer_range=0.5)
    answers = [("Two and two", " are four.", True), ("The sky", " is made of wood", False), ("Hello", " there", True)]
    rows = [dict(zip(("prompt", "completion", "label"), answer, strict=True)) for answer in answers]
    settings = trl.KTOConfig(str(tmp_path), beta=0.2, per_device_train_batch_size=3, **QUIET)
    data = datasets.Dataset.from_list(rows)
    trainer = trl.KTOTrainer(model, reference, args=settings, train_dataset=data, processing_class=smollm)
    prepared = list(trainer.train_dataset)  # TRL has shuffled them, and paired each with the one before
    theirs = trainer.compute_loss(model, trainer.data_collator(prepared))
    theirs.backward()
    expected = gradient_of(model)

    samples = [
        Sample(row["prompt_ids"] + row["completion_ids"], len(row["completion_ids"]), reward=float(row["label"]))
        for row in prepared
    ]
    step = DataStream(samples, layout="packed", shuffle=False).steps(9)[0]
    ours = step_backward(LogProbModel(model), step, LossConfig(name="kto", beta=0.2), reference=LogProbModel(reference))
    assert (len(step), ours["kl"] > 0) == (3, True)
    assert ours["loss"] == pytest.approx(theirs.item(), rel=1e-5)
    assert_close(gradient_of(model), expected)
