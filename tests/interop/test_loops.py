"""The examples for Lightning and accelerate, on two real ranks."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from datastream import DataStream, LogProbModel, Parallel, Sample, write_dataset
from datastream.errors import ConfigError
from tests import oracle
from tests.interop.test_transformers import RATE, SAMPLES, change, plain_run
from tests.models import new_model
from tests.ranks import run_on_ranks
from tests.stream.helpers import order

EPOCHS = 3
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def in_lightning(model, optimizer, path):
    import lightning

    from examples.lightning_loop import FineTuning

    class WithDataLoader(FineTuning):
        def train_dataloader(self):
            return DataLoader(DataStream(path, parallel=Parallel.from_world()), batch_size=None)

    def fit(module):
        options = {"max_epochs": EPOCHS, "enable_checkpointing": False, "num_sanity_val_steps": 0}
        lightning.Trainer(strategy="ddp", devices=2, **options, **QUIET).fit(module)

    with pytest.raises(ConfigError, match=r"Use stream.loader\(\)"):
        fit(WithDataLoader(model, optimizer, path))
    fit(FineTuning(model, optimizer, path, held_out=path, max_tokens=16))


def in_accelerate(model, optimizer, path):
    from accelerate import Accelerator

    from examples import accelerate_loop

    accelerator = Accelerator(cpu=True)
    prepared = accelerator.prepare(DataLoader(DataStream(path, parallel=Parallel.from_world()), batch_size=None))
    with pytest.raises(ConfigError, match=r"stream.loader\(\).*leave it out of accelerator.prepare"):
        next(iter(prepared))
    accelerate_loop.train(accelerator, model, optimizer, path, max_tokens=16, epochs=EPOCHS, held_out=path)


def run_example(framework, path):
    """Return the change of the weights, and the samples of each run of passes with or without gradients."""
    model, runs = new_model().train(), []

    def note(module, arguments):
        if isinstance(module, LogProbModel):
            if not runs or runs[-1][0] != torch.is_grad_enabled():
                runs.append((torch.is_grad_enabled(), []))
            runs[-1][1].extend(arguments[0].indices.tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        framework(model, torch.optim.SGD(model.parameters(), RATE), path)
    return change(model), runs


@pytest.fixture
def path(tmp_path):
    return write_dataset(tmp_path / "data", SAMPLES).location


def plain_epochs(path):
    loader = DataStream(path, batch_size=8).loader()
    return change(plain_run([step for _ in range(EPOCHS) for step in order(loader)])[0])


@pytest.mark.parametrize("framework", [in_lightning, in_accelerate])
def test_each_epoch_and_each_validation_sees_each_sample_once_and_the_weights_are_a_plain_loops(framework, path):
    (first, runs), (second, other_runs) = run_on_ranks(run_example, 2, framework, path)
    assert [trains for trains, _ in runs] == [True, False] * EPOCHS
    for (_, own), (_, others) in zip(runs, other_runs, strict=True):
        assert sorted(own + others) == list(range(len(SAMPLES)))
    for actual in (first, second):
        oracle.assert_close(actual, plain_epochs(path))


@pytest.mark.filterwarnings("ignore:.*(Checkpoint directory|treespec|eval mode)")
def test_lightning_resumes_from_any_checkpoint_and_loses_no_step(path, tmp_path):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from examples.lightning_loop import FineTuning

    def fit(checkpoint, *callbacks):
        model = new_model().train()
        options = {"max_epochs": EPOCHS, "callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
        module = FineTuning(model, torch.optim.SGD(model.parameters(), RATE), path, held_out=SAMPLES[:3])
        lightning.Trainer(**options, **QUIET).fit(module, ckpt_path=checkpoint)
        return change(model)

    kinds = {
        "epoch": {"save_on_train_epoch_end": True},
        "validation": {"save_on_train_epoch_end": False, "monitor": "val_loss"},
        "step": {"every_n_train_steps": 2},
    }
    fit(None, *(ModelCheckpoint(tmp_path / kind, save_top_k=-1, **own) for kind, own in kinds.items()))
    checkpoints = sorted(tmp_path.glob("*/epoch=[01]-*.ckpt"))
    assert len(checkpoints) > 5
    for checkpoint in checkpoints:
        oracle.assert_close(fit(checkpoint), plain_epochs(path))


def test_a_sampler_may_still_share_out_the_steps_of_a_stream_that_is_not_split():
    stream = DataStream([Sample([1, 2], 1)] * 4, 1, parallel=Parallel())
    assert list(DistributedSampler(stream, 2, 1, shuffle=False)) == [1, 3]
