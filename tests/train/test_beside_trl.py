"""What `make test-gpu` records, on this machine."""

import pytest
import torch

from tools.bench import gpu_report

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="make test-gpu runs it at full size")


def test_thirty_steps_have_the_losses_of_trls_trainers(tmp_path):
    contest = gpu_report.Contest(tmp_path, has_trl=True)
    sft, grpo = contest.sft(), contest.grpo()
    assert len(sft.ours) == 30
    assert sft.ours[-1].loss < sft.ours[0].loss - 1
    for comparison in (sft, grpo):
        for own, other in zip(comparison.ours, comparison.theirs, strict=True):
            assert own[:2] == pytest.approx(other[:2], abs=1e-3)
    text, agrees = gpu_report.report(contest, [sft, grpo])
    assert agrees
    assert all(part in text for part in ("a CPU only", f"torch {torch.__version__.partition('+')[0]}", "Passed"))

    sft.theirs[7] = sft.theirs[7]._replace(loss=float("nan"))
    text, agrees = gpu_report.report(contest, [sft, grpo])
    assert (agrees, "FAILED" in text) == (False, True)


def test_without_trl_the_report_says_what_it_left_out(tmp_path):
    contest = gpu_report.Contest(tmp_path, has_trl=False)
    text, _ = gpu_report.report(contest, [contest.grpo()])
    assert "The comparison with TRL was left out" in text
    assert "8 of GRPO" in text
