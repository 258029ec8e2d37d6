"""`patchmerger run` and `enter`: list a study's runs, train them here, or send them to Slurm."""

import shlex
import shutil
import sys
from argparse import Namespace
from pathlib import Path

from tabulate import tabulate
from tqdm import tqdm

from experiments.atomic import write_atomically
from experiments.errors import INTERRUPTED, OK
from experiments.launch.local import LocalPool, Tally
from experiments.launch.preparation import open_study, recorded_states
from experiments.launch.slots import local_slots
from experiments.launch.snapshot import take_snapshot
from experiments.planning.entry import with_entrant
from experiments.planning.job import cost_varies
from experiments.planning.plan import Plan, Run, make_plan
from experiments.settings.study import StudyFile, load_study
from experiments.slurm.cluster import load_cluster
from experiments.slurm.commands import require_slurm
from experiments.slurm.queue import Queue
from experiments.slurm.submit import Submitter, check_folder
from experiments.store.folders import StudyFolder
from experiments.training.throughput import machine_is_busy, time_variants, untimed_variants


def run_command(arguments: Namespace) -> int:
    return _run(
        load_study(arguments.study, arguments.set, arguments.data, arguments.only), arguments
    )


def enter_command(arguments: Namespace) -> int:
    contest = load_study("contest", arguments.set, arguments.data)
    return _run(with_entrant(contest, arguments.reducer), arguments)


def _run(study: StudyFile, arguments: Namespace) -> int:
    folder = StudyFolder(arguments.out or Path("runs") / study.name)
    if arguments.cluster:
        return _run_on_slurm(study, folder, arguments)
    if not arguments.dry_run:
        return _run_here(study, folder, arguments)
    plan = make_plan(study, dry=True)
    _list_runs(plan, folder, arguments)
    return OK


def _run_here(study: StudyFile, folder: StudyFolder, arguments: Namespace) -> int:
    # This slow import comes before training, since the checkout may be edited meanwhile.
    from experiments.cli.report import conclude

    plan = make_plan(study)
    tally, queued = _train(plan, folder, arguments)
    if tally.interrupted:
        advice = " without --fresh (FRESH=1)" if arguments.fresh else ""
        print(f"Stopped. The same command{advice} carries on from here.")
        return INTERRUPTED
    if not queued:
        folder.remove_shared_activations()
    _note_jobs(plan, folder)
    _time(plan, folder)

    found = len(plan.runs) - tally.trained - len(tally.failed) - queued
    left = f", {queued} left to their Slurm jobs" if queued else ""
    summary = f"Runs: {tally.trained} trained, {found} found done{left}."
    return conclude(folder, plan, summary, len(tally.failed), arguments.compare)


def _train(plan: Plan, folder: StudyFolder, arguments: Namespace) -> tuple[Tally, int]:
    """Train the unfinished runs. Returns their tally, and how many were left to Slurm's jobs."""
    # A missing GPU, say, is found before the folder changes.
    slots = local_slots([run.variant.settings.runtime for run in plan.runs], arguments.jobs)
    if len(slots) < min(arguments.jobs or 0, len(plan.runs)):
        print(f"--jobs {arguments.jobs} would oversubscribe this machine; using {len(slots)}.")
    with folder.locked():
        on_slurm = Queue.if_reachable(folder).runs
        unfinished = open_study(
            plan, folder, on_slurm, fresh=arguments.fresh, reuse_published=arguments.reuse_published
        )
        pending = [run for run in unfinished if run.id not in on_slurm]
        queued = len(unfinished) - len(pending)
        if not pending:
            return Tally(), queued
        snapshot = take_snapshot(folder, plan.user_sources)
    slots = local_slots([run.variant.settings.runtime for run in pending], len(slots))
    print(f"Training {len(pending)} of {len(plan.runs)} runs, {len(slots)} at a time.", flush=True)
    return LocalPool(plan, pending, folder, snapshot).run(slots), queued


def _note_jobs(plan: Plan, folder: StudyFolder) -> None:
    """Say where the weights and images are, for the variants that are timed with real ones."""
    for run in plan.runs:
        if cost_varies(run.variant.settings, run.variant.config):
            write_atomically(folder.run(run.id).job_file, plan.job(run).to_json())


def _time(plan: Plan, folder: StudyFolder) -> None:
    runtime = plan.variants[0].settings.runtime
    costs = [variant.cost_record() for variant in plan.variants]
    if not runtime.throughput or not (untimed := untimed_variants(folder, costs, runtime)):
        return
    if machine_is_busy():
        command = ["patchmerger", "throughput", str(folder.path)]
        command += ["--trust-code"] if plan.user_sources else []
        print(f"Too busy to time the variants. Later, run: {shlex.join(command)}")
    else:
        time_variants(folder, untimed, runtime)


def _run_on_slurm(study: StudyFile, folder: StudyFolder, arguments: Namespace) -> int:
    # Preparing the data can take long, so these faults are found first.
    cluster = load_cluster(arguments.cluster)
    if arguments.jobs:
        cluster = cluster.model_copy(update={"array_parallelism": arguments.jobs})
    check_folder(folder)
    if not arguments.dry_run:
        require_slurm()

    plan = make_plan(study, dry=arguments.dry_run)
    submitter = Submitter(plan, folder, cluster)
    if arguments.dry_run:
        print(submitter.preview(_list_runs(plan, folder, arguments)))
        return OK

    sent = submitter.submit(fresh=arguments.fresh, reuse_published=arguments.reuse_published)
    _note_jobs(plan, folder)
    done = len(plan.runs) - sent.new - sent.under_way
    summary = f"Runs: {sent.new:,} submitted, {sent.under_way:,} already under way, {done:,} done."
    if sent.new or sent.under_way:
        # `make submit` uses an environment that need not be active.
        program = ["patchmerger"]
        if not shutil.which("patchmerger"):
            program = [sys.executable, "-m", "experiments.cli"]
        print(f"{summary}\nFollow them with: {shlex.join([*program, 'status', str(folder.path)])}")
        return OK

    # This is imported only now, since plotting takes seconds to import.
    from experiments.cli.report import conclude

    folder.remove_shared_activations()
    return conclude(folder, plan, summary, failed=0, compares=arguments.compare)


def _list_runs(plan: Plan, folder: StudyFolder, arguments: Namespace) -> list[Run]:
    """Print each run with its state and cost, and return those that are left to do."""
    states = {} if arguments.fresh else recorded_states(plan, folder, arguments.reuse_published)
    is_small = max(variant.cost.macs for variant in plan.variants) < 1e9
    unit, scale = ("MFLOPs", 1e6) if is_small else ("GFLOPs", 1e9)
    rows = [
        [
            run.id,
            states.get(run.id, "to do"),
            run.variant.config.num_patches,
            f"{run.variant.cost.macs / scale:.4g}",
            tqdm.format_sizeof(run.variant.cost.params),
            run.label,
        ]
        for run in plan.runs
    ]
    headings = ["run", "state", "tokens", unit, "params", "settings"]
    sides = ["left", "left", "right", "right", "right", "left"]
    print(tabulate(rows, headings, "plain", colalign=sides, disable_numparse=True))
    left = [run for run in plan.runs if run.id not in states]
    work = tqdm.format_sizeof(sum(run.variant.work for run in left), "FLOPs")
    print(
        f"{len(plan.runs):,} runs of {len(plan.variants):,} variants: "
        f"{len(plan.runs) - len(left):,} done, {len(left):,} to do.\n"
        f"Training cost to do: {work}, with a multiply-add as one FLOP and a training step as "
        "three forward passes."
    )
    return left
