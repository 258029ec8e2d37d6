"""The committed records of a study."""

import json
import os
from pathlib import Path

from experiments.errors import UserError
from experiments.store.folders import StudyFolder
from experiments.store.records import Record, read_records, what_changed, write_records

RESULTS = Path(__file__).parents[1] / "results"
_RESULTS = {"run": "run", "cost": "variant", "throughput": "timing"}  # each kind, and its noun


def published_file(study: str) -> Path:
    return RESULTS / f"{study}.jsonl"


def published_runs(path: Path) -> dict[str, Record]:
    return {record["run_id"]: record for record in read_records(path) if record["kind"] == "run"}


def publish(folder: StudyFolder, destination: Path, replace: bool = False) -> tuple[Path, int, int]:
    """Write the study's file in `destination`. Returns it, with its finished and planned runs.

    Whatever was published stays, so that publishing one seed never drops the others. A result that
    the folder's would displace is an error, unless `replace` is set.
    """
    plan, costs = folder.plan()
    path = _destination(plan["study"], folder, destination)
    earlier = read_records(path)
    planned = {entry["run_id"]: entry for entry in plan["runs"]}
    variants = {variant_key(cost): cost for cost in costs}
    own_runs = {run.path.name: run for run in folder.runs()}
    own_timings = latest_timings(read_records(folder.throughput_file))

    def still_holds(record: Record) -> bool:
        cost = variants.get(variant_key(record))
        return cost is not None and not what_changed(record, cost)

    runs = {run["run_id"]: run for run in _of_kind("run", earlier) if still_holds(run)}
    for run_id, run in runs.items():
        planned.setdefault(run_id, {key: run[key] for key in ("run_id", "variant_id", "seed")})
    for run_id in planned.keys() & own_runs.keys():
        record = own_runs[run_id].record()
        is_repeat = record and run_id in runs and _result(record) == _result(runs[run_id])
        if record and (replace or not is_repeat):
            runs[run_id] = record
    outdated = {variant_key(run) for run in _of_kind("run", earlier) if not still_holds(run)}
    timings = [t for t in _of_kind("throughput", earlier) if variant_key(t) not in outdated]
    records = [
        plan | {"runs": list(planned.values())},
        *costs,
        *(runs[run_id] for run_id in planned if run_id in runs),
        *(t for t in latest_timings(timings + own_timings) if variant_key(t) in variants),
        *(record for record in earlier if record["kind"] not in ("plan", *_RESULTS)),
    ]
    if not replace:
        _refuse_losses(earlier, records, path)
    write_records(path, records)
    return path, len(runs), len(planned)


def _destination(study: str, folder: StudyFolder, destination: Path) -> Path:
    """Choose the study's file, which must be new or hold an earlier version of that study."""
    if not study or "\0" in study or Path(study).name != study:
        raise UserError(f"{folder.plan_file} calls its study {study!r}, which is no file's name.")
    path = destination / f"{study}.jsonl"
    if not os.path.lexists(path):
        return path
    plans = [] if path.is_symlink() else _of_kind("plan", read_records(path, skip_damaged=True))
    if [plan["study"] for plan in plans] != [study] or path == StudyFolder(destination).plan_file:
        raise UserError(
            f"{path} is not the published file of the study {study!r}, and would be lost. "
            "Move it, or choose another folder with --to."
        )
    return path


def _refuse_losses(earlier: list[Record], records: list[Record], path: Path) -> None:
    losses = []
    for kind, noun in _RESULTS.items():
        kept = set(map(_result, _of_kind(kind, records)))
        if count := sum(_result(record) not in kept for record in _of_kind(kind, earlier)):
            losses.append(f"{count:,} {noun}{'s' * (count != 1)}")
    if losses:
        raise UserError(
            f"{path} holds {', '.join(losses)} with other settings, data, code or results than "
            "this folder's. To drop them, pass --replace (REPLACE=1 with make)."
        )


def _result(record: Record) -> str:
    """What a record found, without where or how long it ran."""
    keys = ("run_id", "status", "evaluations", "macs", "params", "images_per_s", "hardware")
    return json.dumps([variant_key(record), *map(record.get, keys)], sort_keys=True)


def _of_kind(kind: str, records: list[Record]) -> list[Record]:
    return [record for record in records if record["kind"] == kind]


def timing_key(timing: Record) -> tuple[object, ...]:
    """Two throughput records with the same key measure the same thing, in the same way."""
    keys = ("variant_id", "data_fingerprint", "hardware", "threads", "batch_size")
    subject = (timing[key] for key in keys)
    path = {"blocks": "layers"} | timing.get("path", {})  # The first records had no other kind.
    return (*subject, *sorted(path.items()))


def latest_timings(timings: list[Record]) -> list[Record]:
    """The newest timing for each key, in their order. A report shows a variant's last one."""
    latest = {timing_key(timing): position for position, timing in enumerate(timings)}
    return [timings[position] for position in sorted(latest.values())]


def variant_key(record: Record) -> tuple[str, str | None]:
    """One variant may be run on several datasets, so its id alone does not identify a record."""
    is_timing = record["kind"] == "throughput"
    fingerprint = record["data_fingerprint"] if is_timing else record["data"]["fingerprint"]
    return record["variant_id"], fingerprint
