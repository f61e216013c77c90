"""torchtitan's own trainer step, engine, document bounds and loss, on a CPU.

Its attention kernels need a GPU, so the model is one of transformers, which is called for each of its documents.
"""

import dataclasses
from functools import partial
from itertools import islice, pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed import pipelining

from datastream import Sample, write_dataset
from datastream.convert.chat.tokenizer import vocabulary_sha256
from datastream.errors import ConfigError
from datastream.store.manifest import Origin
from tests import oracle
from tests.models import new_model
from tests.stream.helpers import documents

WIDTH, CONTEXT = 24, 10


@pytest.fixture(scope="module")
def titan():
    # Its models import two names of torch 2.15, which only its pipelines of experts use.
    names = ("analyze_pipeline_activation_liveness", "PipelineStageInfo")
    with pytest.MonkeyPatch.context() as patch:
        for name in (name for name in names if not hasattr(pipelining, name)):
            patch.setattr(pipelining, name, type(name, (), {}), raising=False)
        trainer = pytest.importorskip("torchtitan.trainer", exc_type=ImportError)
    from torchtitan.components.loss import CrossEntropyLoss
    from torchtitan.models.common.attention.attention import create_varlen_metadata_for_document

    from datastream.interop.torchtitan import TitanLoader

    return SimpleNamespace(
        trainer=trainer, loss=CrossEntropyLoss, bounds=create_varlen_metadata_for_document, Config=TitanLoader.Config
    )


def build(config, rank=0, ranks=1, tokenizer=None):
    sizes = {"max_context_length": CONTEXT, "num_tokens_per_microbatch": WIDTH}
    return config.build(dp_world_size=ranks, dp_rank=rank, tokenizer=tokenizer, **sizes)


class ByDocument(torch.nn.Module):
    def __init__(self, titan, model):
        super().__init__()
        self.titan, self.model = titan, model

    def preprocess_inputs(self, inputs, max_num_documents, max_context_length, **_):
        limits = {"max_num_documents": max_num_documents, "max_context_length": max_context_length}
        bounds = self.titan.bounds(inputs["positions"], padding_mask=inputs["padding_mask"], **limits).cu_seq_q
        return inputs["input"], inputs["labels"], {"bounds": bounds.unique(), "positions": inputs["positions"]}, {}

    def forward(self, tokens, bounds, positions):
        assert positions.max() < CONTEXT
        parts = [slice(*pair) for pair in pairwise(bounds.tolist())]
        return torch.cat([self.model(tokens[None, p], position_ids=positions[None, p]).logits[0] for p in parts])


def step_gradient(titan, model, loader, micro_batches):
    """Run `Trainer.train_step` up to the optimizer, without the set-up that needs GPUs."""
    context = mock.MagicMock(dp_enabled=False, pp_enabled=False, dp_replicate_enabled=False, cp=1)
    config = mock.MagicMock()
    config.training.preprocess_microbatch_groups_lazily = False
    config.training.num_tokens_per_microbatch_per_dp_rank, config.training.max_context_length = WIDTH, CONTEXT
    engine = object.__new__(titan.trainer.TrainingEngine)
    vars(engine).update(
        config=config,
        parallelism_context=context,
        device=torch.device("cpu"),
        model_parts=[ByDocument(titan, model)],
        loss_fn=titan.loss.Config().build(),
        max_num_documents=loader.max_num_documents,
        optim=mock.Mock(),
        optim_step=mock.Mock(),
        garbage_collector=mock.Mock(),
        sdc_replayer=None,
        preprocess_inputs_kwargs={},
        num_completed_steps=0,
        ntokens_seen=0,
        _cuda_graph_per_microbatch_group_enabled=False,
        _run_forward_backward=partial(engine._forward_backward_body, defer_fsdp_gradient_reduction=False),
    )
    metrics = mock.MagicMock(**{"should_log.return_value": False})
    trainer = object.__new__(titan.trainer.Trainer)
    vars(trainer).update(engine=engine, config=config, metrics_processor=metrics)
    trainer.gradient_accumulation_steps, trainer.num_pp_microbatches = micro_batches, 1
    trainer.train_step(trainer.microbatch_generator(loader))
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def test_a_step_of_chats_has_the_gradient_of_a_plain_loop(titan, tmp_path):
    chats = [Sample(range(n, n + 7), 5, loss_mask=[1, n % 2, 0, 1, 1]) for n in range(12)]
    write_dataset(tmp_path, chats)
    loader = build(titan.Config(data=str(tmp_path), shuffle=False, max_num_documents=2))
    for first in (0, 6):
        model = new_model()
        expected = oracle.gradient(oracle.plain_loss(model, chats, range(first, first + 6)), model.parameters())
        oracle.assert_close(step_gradient(titan, model, loader, 3), expected)


def test_a_step_of_documents_has_the_gradient_of_a_plain_loop_over_its_pieces(titan, tmp_path):
    write_dataset(tmp_path, [Sample(range(40), 40), Sample(range(9, 29), 20)])
    loader, model = build(titan.Config(data=str(tmp_path), shuffle=False, overlong="split", fill=True)), new_model()
    spans = [(0, 10), (9, 19), (18, 22), (21, 28), (27, 37), (36, 40), (9, 12)]
    pieces = [Sample(range(start, stop), stop - start) for start, stop in spans]
    expected = oracle.gradient(oracle.plain_loss(model, pieces, range(7)), model.parameters())
    oracle.assert_close(step_gradient(titan, model, loader, 2), expected)


@pytest.fixture
def mixed(titan, tmp_path):
    names = [str(tmp_path / name) for name in "ab"]
    for first, name in zip((0, 1000), names, strict=True):
        write_dataset(name, documents(30, first))
    weights = {0: [1, 0], 2: [0, 1]}
    return titan.Config(data=names, weights=weights, num_tokens_per_train_step=6 * WIDTH, overlong="split", fill=True)


def rows_of(loaders, count):
    return [batch.input.tolist() for batches in islice(zip(*loaders, strict=True), count) for batch in batches]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_resumes_on_other_ranks_under_a_schedule(mixed, tmp_path):
    expected = rows_of([build(mixed)], 18)
    assert [row[-1] >= 1000 for row in expected] == [False] * 12 + [True] * 6
    before = [build(mixed, rank, 3) for rank in range(3)]
    assert rows_of(before, 2) == expected[:6]
    assert before[0].state_dict() == before[2].state_dict()
    dcp.save({"dataloader": before[0]}, checkpoint_id=tmp_path / "saved")
    after = [build(mixed, rank, 2) for rank in range(2)]
    for loader in after:
        dcp.load({"dataloader": loader}, checkpoint_id=tmp_path / "saved")
    assert rows_of(after, 6) == expected[6:]
    with pytest.raises(ConfigError, match="seed was 0"):
        build(dataclasses.replace(mixed, seed=1)).load_state_dict(before[0].state_dict())


def test_one_epoch_gives_every_rank_as_many_micro_batches_and_each_target_once(mixed):
    once = dataclasses.replace(mixed, weights=None, repeat=False, num_mtp_layers=1)
    batches = [batch for turn in zip(*(build(once, rank, 7) for rank in range(7)), strict=True) for batch in turn]
    labels = torch.cat([batch.labels for batch in batches])
    expected = [token for first in (0, 1000) for sample in documents(30, first) for token in sample.tokens[1:]]
    assert sorted(labels[labels >= 0].tolist()) == expected
    assert sum(batch.loss_token_counts[0] for batch in batches) == len(expected)
    assert batches[-1].padding_mask.all()


def test_what_torchtitan_would_train_wrongly_is_refused(titan, mixed, tmp_path):
    ours, other = (SimpleNamespace(get_vocab=partial(dict, a=number)) for number in range(2))
    weighted = [Sample([1, 2, 3], 2, loss_weights=[1, 2])]
    write_dataset(tmp_path / "weighted", weighted, origin=Origin("ours", vocabulary_sha256(ours)))
    config = titan.Config(data=str(tmp_path / "weighted"))
    with pytest.raises(ConfigError, match="would ignore the loss_weights"):
        build(config, tokenizer=ours)
    config.may_lose = ("loss_weights",)
    assert next(iter(build(config, tokenizer=ours))).labels[:3].tolist() == [2, 3, -100]
    with pytest.raises(ConfigError, match="tokenized by ours"):
        build(config, tokenizer=other)
    with pytest.raises(ConfigError, match="num_tokens_per_train_step"):
        build(dataclasses.replace(mixed, num_tokens_per_train_step=None))
