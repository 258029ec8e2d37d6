"""The folder of a study, and the folder of each run in it."""

import errno
import fcntl
import json
import shutil
import tempfile
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from experiments.atomic import write_atomically
from experiments.errors import UserError
from experiments.store.records import (
    DamagedRecord,
    Record,
    read_records,
    what_changed,
    write_records,
)
from storage.atomic import remove_abandoned

# Mount options of NFS and Lustre under which a lock is seen on its own machine alone.
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock"}


class RunBusy(UserError):
    """Another process holds the run."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "record.jsonl"

    @property
    def log_file(self) -> Path:
        return self.path / "log.txt"

    @property
    def job_file(self) -> Path:
        return self.path / "job.json"

    @property
    def study(self) -> "StudyFolder":
        return StudyFolder(self.path.parent.parent)

    def sibling(self, run_id: str) -> "RunFolder":
        return RunFolder(self.path.with_name(run_id))

    def record(self) -> Record | None:
        """The run's record, once it is done or has diverged. Raises DamagedRecord."""
        if not self.record_file.exists():
            return None
        records = read_records(self.record_file)
        if [record["kind"] for record in records] != ["run"]:
            raise DamagedRecord(f"{self.record_file} is damaged")
        return records[0]

    def outdated_by(self, now: Record) -> str | None:
        """What has changed since the run's record or checkpoints were made, if anything has.

        `now` has the `behaviour` of the run's variant. Raises DamagedRecord.
        """
        earlier = self.record() or self.read_note("behaviour")
        if earlier is None and any(self.path.glob("checkpoint-*.pt")):
            earlier = {"behaviour": None}  # The first release left no note.
        return what_changed(earlier, now) if earlier else None

    @contextmanager
    def claimed(self, wait: float = 1.0) -> Iterator[None]:
        """Lock the run. The system drops the lock when its holder dies, however that happens.

        The default wait is longer than `is_claimed` holds the lock while it checks.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / "lock")
        try:
            lock.acquire(timeout=wait)
        except Timeout:
            raise RunBusy(f"another process is training {self.path}") from None
        try:
            yield
        finally:
            lock.release()

    def is_claimed(self) -> bool:
        # A shared lock needs no right to write, and two checks never block each other.
        try:
            with (self.path / "lock").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def progress(self) -> tuple[int, int] | None:
        """Return the steps taken and the steps planned, as the run last reported them."""
        note = self.read_note("progress")
        return (note["step"], note["steps"]) if note else None

    def report_progress(self, step: int, steps: int) -> None:
        self.write_note("progress", {"step": step, "steps": steps})

    def snapshots(self) -> list[Path]:
        """The copy of the code that trained it, if that is known, or else all of its study's."""
        note, kept = self.read_note("code"), self.study.snapshots()
        return [path for path in kept if note and path.name == note["snapshot"]] or kept

    def failure(self) -> str | None:
        """Why the latest attempt failed."""
        note = self.read_note("failure")
        return note["cause"] if note else None

    def report_failure(self, cause: str) -> None:
        # The cause may be the very disk that this is written to.
        with suppress(UserError, OSError):
            self.write_note("failure", {"cause": cause})

    def forget_failure(self) -> None:
        (self.path / "failure.json").unlink(missing_ok=True)

    def clear_leftovers(self) -> None:
        """Forget the last attempt's failure, and the half-written files of a killed process."""
        self.forget_failure()
        for path in self.path.glob(".*.tmp"):
            path.unlink(missing_ok=True)

    def count_stop(self, job_id: str) -> int:
        """Note that a job stopped. Returns how often in a row it has done so at this step."""
        place = [job_id, *(self.progress() or ())]
        last = self.read_note("stops")
        count: int = last["count"] + 1 if last and last["place"] == place else 1
        self.write_note("stops", {"place": place, "count": count})
        return count

    def write_note(self, name: str, note: dict[str, Any]) -> None:
        write_atomically(self.path / f"{name}.json", json.dumps(note))

    def read_note(self, name: str) -> dict[str, Any] | None:
        try:
            note: dict[str, Any] = json.loads((self.path / f"{name}.json").read_bytes())
        except (OSError, ValueError):
            return None
        return note


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @property
    def plan_file(self) -> Path:
        return self.path / "plan.jsonl"

    @property
    def throughput_file(self) -> Path:
        return self.path / "throughput.jsonl"

    @property
    def report_folder(self) -> Path:
        return self.path / "report"

    @property
    def code_folder(self) -> Path:
        return self.path / "code"

    @property
    def slurm_folder(self) -> Path:
        return self.path / "slurm"

    @property
    def shared_folder(self) -> Path:
        """Activations that runs leave for each other. They can always be computed again."""
        return self.path / "shared-activations"

    @property
    def weights_folder(self) -> Path:
        """The weights that frozen runs have in common. Each run's folder links to them."""
        return self.path / "shared-weights"

    @property
    def replaced_folder(self) -> Path:
        return self.path / "replaced"

    def runs(self) -> list[RunFolder]:
        """Every run that has a folder here, whether or not the latest plan names it."""
        return [RunFolder(path) for path in self.path.glob("runs/*/")]

    def snapshots(self) -> list[Path]:
        """The copies of the code that were launched here, the latest first."""
        return sorted(self.code_folder.glob("[!.]*"), key=lambda path: -path.stat().st_mtime)

    def run(self, run_id: str) -> RunFolder:
        return RunFolder(self.path / "runs" / run_id)

    def plan(self) -> tuple[Record, list[Record]]:
        """The latest plan, and the cost of each of its variants."""
        records = read_records(self.plan_file)
        if not records:
            raise UserError(f"{self.path} is not a study's folder: it has no {self.plan_file.name}")
        if records[0]["kind"] != "plan":
            raise DamagedRecord(f"{self.plan_file} is damaged. Launch the study again to renew it.")
        return records[0], records[1:]

    def timings(self) -> list[Record]:
        """The undamaged throughput records. A variant whose line is damaged is timed again."""
        return read_records(self.throughput_file, skip_damaged=True)

    def locked(self) -> FileLock:
        """The lock that a process holds while it changes the plan, the timings or the report."""
        self.path.mkdir(parents=True, exist_ok=True)
        require_locks(self.path)
        return FileLock(self.path / "launch.lock")

    def set_aside(self, run_id: str) -> None:
        """Move a run's files under replaced/, so that it trains again and nothing is lost."""
        run = self.run(run_id)
        if not run.path.exists():
            return
        with run.claimed():
            keep = self.replaced_folder / f"{run_id}-{time.time_ns()}"
            for path in list(run.path.iterdir()):
                if path.name != "lock":
                    keep.mkdir(parents=True, exist_ok=True)
                    path.rename(keep / path.name)

    def set_aside_timings(self, variant_ids: Container[str]) -> None:
        """Move these variants' timings under replaced/, so that they are timed again."""
        timings = self.timings()
        if outdated := [timing for timing in timings if timing["variant_id"] in variant_ids]:
            write_records(self.replaced_folder / f"throughput-{time.time_ns()}.jsonl", outdated)
            write_records(self.throughput_file, [t for t in timings if t not in outdated])

    def keep_superseded(self, plan: list[Record]) -> Path:
        """Write a file with a plan that is no longer the latest, and with its results."""
        costs = {(cost["variant_id"], cost["data"]["fingerprint"]): cost for cost in plan[1:]}
        records = (self.run(run["run_id"]).record() for run in plan[0]["runs"])
        # The later launch may have trained a run of the same id with edited code.
        runs = [
            run
            for run in records
            if run and not what_changed(run, costs[run["variant_id"], run["data"]["fingerprint"]])
        ]
        timings = [t for t in self.timings() if (t["variant_id"], t["data_fingerprint"]) in costs]
        file = self.path / "superseded" / str(time.time_ns()) / "records.jsonl"
        write_records(file, [*plan, *runs, *timings])
        return file

    def remove_leftovers(self) -> None:
        """Remove the temporary files of killed processes, even where nothing is written again."""
        runs = [run.path for run in self.runs()]
        for folder in (self.path, self.code_folder, self.weights_folder, self.shared_folder, *runs):
            remove_abandoned(folder)

    def remove_shared_activations(self) -> None:
        """They stay while another launch's runs may be reading them."""
        if not any(run.is_claimed() for run in self.runs()):
            shutil.rmtree(self.shared_folder, ignore_errors=True)


def require_locks(folder: Path) -> None:
    """Refuse a file system without locks. Marker files would outlive a killed worker."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            raise UserError(
                f"the file system of {folder} has no file locks ({error.strerror}). Set --out to "
                "another, or ask for Lustre to be mounted with `flock`, or NFS with locking."
            ) from error


def local_lock_option(folder: Path) -> str | None:
    """Return the mount option, if any, that hides this machine's locks from other machines."""
    path = folder.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    # Of two mounts at one place, such as an automounter's and its NFS, the later counts.
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return min(_LOCAL_LOCKS.intersection(nearest.opts.split(",") if nearest else ()), default=None)
