"""Ranks and accumulated parts learn what one process learns from the whole batch."""

import signal

import pytest

from experiments.store.folders import RunFolder
from tests.helpers import plan_of, write_study
from tests.resume.helpers import assert_nearly_same, result
from tests.resume.processes import exit_status, outcome

# Two ranks get 7 and 8 images of a batch, and 25 and 26 of the evaluation.
UNEVEN = ["train.batch_size=15", "data.eval_limit=51", "train.precision=fp32"]


@pytest.mark.parametrize(("ranks", "part"), [(1, 4), (2, 8), (2, 7)])
def test_the_global_batch_stays(tmp_path, uninterrupted, processes, start_ranks, run, ranks, part):
    # No dropout, whose masks are drawn for each part. And no bias on the keys: its gradient is
    # rounding error alone, which Adam scales up.
    study = write_study(tmp_path, '[[grid]]\nreducer="patchmerger"\nmerge_after=1\nmerge_tokens=4')
    settings = [*UNEVEN, "qkv_bias=false", "augment.mixup=0.2", "eval.predictions=true"]
    whole, shared = (
        plan.job(plan.runs[0])
        for plan in (plan_of(study, *settings, f"runtime.micro_batch_size={n}") for n in (15, part))
    )
    started = start_ranks(shared, run) if ranks == 2 else [processes.attempt(shared, run)]
    assert [outcome(process) for process in started] == ["trained"] * ranks

    assert run.record()["provenance"]["world_size"] == ranks
    assert_nearly_same(run, uninterrupted(whole))
    assert run.record()["evaluations"][0]["images"] == 51


def test_ranks_resume_exactly_after_one_is_stopped_killed_or_fails(
    job_with, start_ranks, gate, run, tmp_path
):
    job = job_with(*UNEVEN, "train.epochs=6", "runtime.checkpoint_seconds=0")
    reference = RunFolder(tmp_path / "reference")
    gate.slow(False)
    assert list(map(outcome, start_ranks(job, reference))) == ["trained"] * 2

    gate.slow()
    ranks = start_ranks(job, run)
    gate.wait_for_calls(3, rank=1)
    ranks[1].terminate()
    assert list(map(outcome, ranks)) == ["stopped"] * 2

    for victim in (1, 0):
        ranks = start_ranks(job, run)
        gate.wait_for_calls(3, rank=victim)
        ranks[victim].kill()
        assert exit_status(ranks[victim]) == -signal.SIGKILL
        assert outcome(ranks[1 - victim]) == "failed"

    gate.breaks(rank=1)
    assert list(map(outcome, start_ranks(job, run))) == ["failed"] * 2
    assert run.failure() == "RuntimeError: the reducer broke"

    gate.breaks(False, rank=1)
    gate.slow(False)
    assert list(map(outcome, start_ranks(job, run))) == ["trained"] * 2
    assert result(run) == result(reference)
    assert len(run.record()["resumed_from_steps"]) == 3
    assert run.failure() is None


def test_ranks_measure_a_cascade_as_one_process_does(tmp_path, start_ranks, processes, run):
    grid = "[[grid]]\nflops_share = 0.8\nafterwards = true\ncascade = true\nreducer = 'none'"
    plan = plan_of(write_study(tmp_path, grid), "search_images=32", "train.max_steps=3")
    job = plan.job(plan.runs[0])
    assert list(map(outcome, start_ranks(job, run))) == ["trained"] * 2
    alone = run.sibling("alone")  # It takes the weights that the ranks trained.
    assert outcome(processes.attempt(job, alone)) == "trained"
    (ours,), (theirs,) = (each.record()["evaluations"] for each in (run, alone))
    assert 0 < ours["second_pass_share"] < 1
    for key in ("macs", "macs_std", "padded_macs", "second_pass_share", "correct"):
        assert ours[key] == theirs[key]


def test_ranks_search_together(tmp_path, start_ranks, run):
    grid = "[[grid]]\nflops_share = 0.6\nafterwards = true\nsearch = true\nsearch_trials = 3"
    plan = plan_of(write_study(tmp_path, grid), "search_images=8", "train.max_steps=3")
    assert list(map(outcome, start_ranks(plan.job(plan.runs[0]), run))) == ["trained"] * 2
    assert run.record()["search"]["trials"] == 3
    assert run.record()["macs"] <= 0.6 * plan.variants[1].cost.macs
