import itertools

import pytest
import torch

from datastream import DataStream, LogProbModel, Parallel, Sample
from datastream.errors import ConfigError
from datastream.model import head, runner
from datastream.model.attention import attend
from datastream.model.attention.kernel_trial import kernel_problem
from datastream.train import LossConfig, PrecisionConfig, Role
from tests.model.stand_ins import stand_in_for_cuda
from tests.models import new_model
from tests.oracle import assert_close, gradient, plain_loss
from tests.train.plain import ROLLOUTS, TEMPERATURE, assert_exact, expected, fresh, measured, one_step, trainer_of

PPO = LossConfig(name="ppo")
BACKENDS = ("serial", "sdpa-reference")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_streams_batches_give_the_same_gradient_in_any_layout(backend):
    model = fresh("gemma2")
    trainer = trainer_of(model, loss=PPO, backend=backend)
    for layout, shift, pad_multiple in itertools.product(("padded", "packed"), (False, True), (1, 8)):
        stream = DataStream(ROLLOUTS, layout=layout, shift=shift, pad_multiple=pad_multiple)
        for step in (stream[0], stream.steps(48)[0]):
            assert_exact("gemma2", PPO, measured(trainer, model, step, temperature=TEMPERATURE))


def test_one_attention_call_for_each_segment_and_many_head_chunks_change_nothing(monkeypatch):
    monkeypatch.setitem(attend.SMALL_TOKENS, "cpu", 0)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 200)
    for kind in ("llama", "gemma2", "mixtral"):
        assert_exact(kind, PPO, one_step(kind, PPO))


def test_the_head_sees_only_targets_and_a_chunk_at_a_time(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 200)
    model, batch, rows = fresh(), DataStream(ROLLOUTS, layout="packed")[0], []
    network = LogProbModel(model)
    model.lm_head.register_forward_hook(lambda _, inputs, logits: rows.append(len(logits)))
    network(batch)
    assert (sum(rows), max(rows)) == (batch.totals.targets, 4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_empty_response_and_a_filler_give_a_differentiable_zero(backend):
    model = fresh()
    network = LogProbModel(model, backend)
    for rank in range(2):
        batch = DataStream([Sample([1, 2, 3], 0)], layout="packed", parallel=Parallel(rank, 2))[0]
        loss = -(network(batch) * batch.token_weights()).sum()
        assert loss.item() == 0
        assert not any(part.any() for part in torch.autograd.grad(loss, list(model.parameters())))


@pytest.mark.parametrize(
    ("kind", "settings", "backend", "reason"),
    [
        ("llama", {}, "sdpa-reference", "needs CUDA"),
        ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.7}, "sdpa-reference", "needs CUDA"),
        ("lfm2", {}, "sdpa-reference", "needs CUDA"),
        ("mamba", {"initializer_range": 0.002}, "serial", "cannot be packed"),
        ("bloom", {}, "serial", "cannot be packed"),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}, "sdpa-reference", "needs CUDA"),
    ],
)
def test_auto_takes_a_backend_that_is_exact_for_the_model_and_says_why(kind, settings, backend, reason):
    model = new_model(kind, "eager", **{"num_attention_heads": 2, "num_key_value_heads": 2} | settings)
    plain = gradient(plain_loss(model, ROLLOUTS, range(len(ROLLOUTS))), model.parameters())
    trainer = trainer_of(model)
    assert trainer.backend()[0] == backend
    assert reason in trainer.backend()[1]
    assert_close(measured(trainer, model, ROLLOUTS)[1], plain)
    if backend == "serial":
        with pytest.raises(ConfigError, match="cannot be packed"):
            trainer_of(model, backend="sdpa-reference")


def test_a_row_may_be_longer_than_a_very_short_context():
    model, samples = new_model("gpt2", max_position_embeddings=4), [Sample([1, 2, 3, n], 2) for n in range(5)]
    trainer = trainer_of(model, backend="sdpa-reference")
    assert_close(
        measured(trainer, model, samples)[1], gradient(plain_loss(model, samples, range(5)), model.parameters())
    )


def test_a_trained_model_still_generates():
    model, prompt = fresh(), torch.tensor([[1, 2, 3]])
    before = model.generate(prompt, max_new_tokens=4)
    trainer_of(model).update(Role.ACTOR, ROLLOUTS)
    assert model.generate(prompt, max_new_tokens=4).equal(before)


def test_varlen_refuses_the_cpu_and_does_not_fall_back():
    with pytest.raises(ConfigError, match=r"needs CUDA with float16 or bfloat16, .* torch.bfloat16 on cpu"):
        trainer_of(fresh(), backend="varlen", precision=PrecisionConfig(autocast=True))
    with pytest.raises(ConfigError, match="needs CUDA"):
        LogProbModel(fresh(), "varlen")(DataStream([Sample([1, 2], 1)])[0])


def test_varlen_is_taken_where_it_can_run_the_model(monkeypatch):
    stand_in_for_cuda(monkeypatch)
    monkeypatch.setattr(runner, "varlen_problem", lambda *_: None)
    for kind in ("llama", "gemma3_text", "gpt_oss"):
        assert trainer_of(fresh(kind)).backend()[0] == "varlen"
        assert_exact(kind, PPO, one_step(kind, PPO, backend="varlen"))
    assert trainer_of(fresh("gemma2")).backend()[0] == "sdpa-reference"
    with pytest.raises(ConfigError, match="cannot soft-cap"):
        trainer_of(fresh("gemma2"), backend="varlen")
    with pytest.raises(ConfigError, match="no attention dropout"):
        trainer_of(new_model(attention_dropout=0.1), backend="varlen")


@needs_gpu
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_varlen_on_a_gpu_has_the_gradient_of_a_plain_loop_within_bfloat16(kind):
    assert kernel_problem("varlen", torch.device("cuda"), torch.bfloat16, 8) is None
    loss = LossConfig()
    _, actual = one_step(kind, loss, backend="varlen", device="cuda", precision=PrecisionConfig(autocast=True))
    assert_close(actual.cpu(), expected(kind, loss)[1], 0.1)
