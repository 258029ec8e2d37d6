"""`patchmerger costs` and `throughput`: what a study's variants cost, in FLOPs and on the clock."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from tabulate import tabulate

from experiments.cli.report import report
from experiments.errors import OK, UserError
from experiments.planning.plan import make_plan
from experiments.planning.probes import behaviour_of
from experiments.planning.user_code import search_in
from experiments.settings.study import load_study
from experiments.settings.tables import RunSettings, RuntimeSettings
from experiments.store.folders import StudyFolder
from experiments.store.published import variant_key
from experiments.store.records import Record, what_changed, write_records
from experiments.training.throughput import machine_is_busy, time_variants
from vit.reducers.registry import MissingReducer, require_supplied
from vit.validation import SettingError


def costs_command(arguments: Namespace) -> int:
    study = load_study(arguments.study, arguments.set, arguments.data, arguments.only)
    folder = StudyFolder(arguments.out or Path("runs") / f"{study.name}-costs")
    plan = make_plan(study, dry=True)
    with folder.locked():
        if folder.plan_file.exists() and folder.plan()[0]["runs"]:
            raise UserError(f"{folder.path} holds a study with runs; give another --out")
        write_records(folder.plan_file, replace(plan, runs=[]).records())
        report(folder.path, folder.report_folder)
    return OK


def throughput_command(arguments: Namespace) -> int:
    folder = StudyFolder(arguments.folder)
    plan, costs = folder.plan()
    if not costs:
        raise UserError(f"{folder.plan_file} names no variant. Launch the study again.")
    if not arguments.force and machine_is_busy():
        raise UserError("this machine is busy, which would distort the timing. Wait, or --force.")
    runtime = RuntimeSettings(device=arguments.device, threads=arguments.threads)
    search_in(*(folder.snapshots() if arguments.trust_code else []), Path())
    try:
        for reducer in {cost["settings"]["model"]["reducer"] for cost in costs}:
            require_supplied(reducer)
        if plan["runs"]:
            _require_same_code(folder, costs)
        timings = time_variants(folder, costs, runtime, arguments.batch_size)
    except MissingReducer as error:
        raise UserError(
            f"{folder.plan_file} names the reducer {reducer}, whose code is not run unasked. Put "
            "its module on PYTHONPATH, or pass --trust-code to run the folder's own copy."
        ) from error
    except SettingError as error:
        raise UserError(f"{folder.plan_file}: {error}") from error
    needs = "a run that has ended and, if it was trained and varies by image, that run's weights"
    if not timings:
        raise UserError(f"there is no model to time in {folder.path} yet. Each needs {needs}.")
    if left_out := set(map(variant_key, costs)) - set(map(variant_key, timings)):
        print(f"Left out {len(left_out)} of the variants. Each needs {needs}.")
    with folder.locked():
        report(folder.path, folder.report_folder)
    print(describe_timings(timings, plan))
    return OK


def _require_same_code(folder: StudyFolder, costs: list[Record]) -> None:
    """Refuse to time edited code, whose speed would be shown beside the old code's accuracy."""
    for cost in costs:
        behaviour = behaviour_of(RunSettings.from_record(cost), teacher=None)
        if change := what_changed(cost, cost | {"behaviour": behaviour}):
            raise UserError(f"since {folder.path} was launched, {change}. Run the study again.")


def describe_timings(timings: list[Record], plan: Record) -> str:
    labels = {
        run["variant_id"]: run.get("label", "").rpartition(" seed=")[0] for run in plan["runs"]
    }
    rows = [
        [
            timing["variant_id"],
            f"{timing['images_per_s']:,.1f}",
            f"{timing['peak_memory_mib']:,.1f}",
            timing["batch_size"],
            timing["path"]["precision"],
            labels.get(timing["variant_id"], ""),
        ]
        for timing in timings
    ]
    headings = ["variant", "images/s", "peak MiB", "batch", "precision", "settings"]
    sides = ["left", "right", "right", "right", "left", "left"]
    table = tabulate(rows, headings, "plain", colalign=sides, disable_numparse=True)
    return f"Speeds on {timings[0]['hardware']}, with --threads {timings[0]['threads']}:\n{table}"
