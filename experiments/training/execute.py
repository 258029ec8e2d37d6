"""Carry out one job: claim its folder, train, and leave its weights and record."""

import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Literal

import vit
from experiments.errors import MEMORY_SETTINGS, UserError, is_out_of_memory
from experiments.machine import hardware_name
from experiments.planning.job import Job, variant_fields
from experiments.planning.probes import behaviour_of
from experiments.provenance import code_commit, versions
from experiments.store.folders import RunBusy, RunFolder
from experiments.store.records import Record, new_record, write_records
from experiments.store.weights import save_beside_parent, save_sharing, save_whole
from experiments.training.evaluation import Scores
from experiments.training.search import search
from experiments.training.start import starting_model
from experiments.training.stopping import Stopped
from experiments.training.trainer import Diverged, Trainer
from experiments.training.world import World, joined
from vit.weights import WEIGHTS_FILE, read_weights

# A run is "found" if it had a record already, and "busy" if another process holds it.
Outcome = Literal["trained", "found", "busy", "stopped", "failed"]


def execute(job: Job, folder: RunFolder, wait: float = 1.0) -> Outcome:
    """Train and evaluate one run. Every rank calls this.

    A failure's cause is left in the folder, and its traceback is printed.
    `wait` is how many seconds another holder of the run has to let go.
    """
    with ExitStack() as held:
        try:
            with joined(job.settings.runtime) as world:
                return _claim_and_train(job, folder, world, partial(_claim, held, wait))
        except Exception as error:
            _report(error, job, folder)
            return "failed"


def _claim(
    held: ExitStack, wait: float, job: Job, folder: RunFolder, is_done: Callable[[], object]
) -> Outcome | None:
    """Hold the run until `held` closes. Returns None if it is ours to train."""
    try:
        held.enter_context(folder.claimed(wait))
    except RunBusy:
        return "busy"
    folder.clear_leftovers()
    now = {"behaviour": behaviour_of(job.settings, job.teacher)}
    if change := folder.outdated_by(now):
        raise UserError(
            f"{folder.path} holds the work of a launch with other code: {change}. "
            "Launch the study again."
        )
    if is_done():
        return "found"
    folder.write_note("behaviour", now)  # Whoever resumes the run compares their code with this.
    return None


def _claim_and_train(
    job: Job, folder: RunFolder, world: World, claim: Callable[..., Outcome | None]
) -> Outcome:
    if outcome := world.from_main(lambda: claim(job, folder, folder.record)):
        return outcome
    try:
        if job.parent:
            # Usually it has trained by now. A published record, though, comes without weights.
            home = folder.sibling(job.parent.run_id)
            has_ended = partial(_left_weights_or_diverged, home)
            if not world.from_main(has_ended):
                if (outcome := world.from_main(lambda: claim(job.parent, home, has_ended))) is None:
                    _train(job.parent, home, world)
                elif outcome == "busy":
                    return outcome
        return _train(job, folder, world)
    except Stopped:  # All ranks stop at the same step, so they can part in the usual way.
        return "stopped"


def _left_weights_or_diverged(folder: RunFolder) -> bool:
    record = folder.record()
    return (folder.path / WEIGHTS_FILE).exists() or bool(record and record["status"] == "diverged")


def _report(error: Exception, job: Job, folder: RunFolder) -> None:
    if folder.failure() is None:
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        folder.report_failure(_memory_advice(job) if is_out_of_memory(error) else cause)
    with suppress(OSError):  # The log may be on the disk that is full.
        traceback.print_exception(error)


def _memory_advice(job: Job) -> str:
    settings = job.settings
    others = ["data.image_size", *["eval.sizes"] * bool(settings.eval.sizes)]
    others += ["fit.images"] * bool(settings.fit.images)
    at_once = settings.runtime.micro_batch_size or settings.train.batch_size
    return (
        f"memory ran out at {at_once} images a pass. Lower {MEMORY_SETTINGS}, or else "
        f"{', '.join(others)} or the number of runs at once"
    )


def _train(job: Job, folder: RunFolder, world: World) -> Outcome:
    model, searched = starting_model(job, world.device), None
    has_weights = not job.parent or _take_weights(model, folder.sibling(job.parent.run_id), world)
    search_started = time.monotonic()
    if has_weights and job.settings.model.search:
        model, searched = search(model, job, folder, world)
    search_seconds = time.monotonic() - search_started
    trainer = Trainer(model, job, folder, world)
    try:
        if not has_weights:
            raise Diverged
        trainer.train()
        if world.is_main:  # The weights are saved before evaluation, which may fail.
            _save_weights(trainer)
            if ":" in job.settings.model.reducer:
                folder.write_note("code", {"snapshot": Path(vit.__file__).parents[1].name})
        scores = trainer.score()
    except Diverged:
        scores = []
    finally:
        trainer.board.close()
    if world.is_main:
        # The record comes last: whoever sees it may rely on the weights.
        if not folder.record():
            record = _record(job, trainer, scores, search_seconds) | {"search": searched}
            write_records(folder.record_file, [record])
        trainer.checkpoints.remove()
    return "trained"


def _save_weights(trainer: Trainer) -> None:
    """Save the model. If no block has learned, the blocks are shared with other runs."""
    model, job, folder = trainer.model, trainer.job, trainer.folder
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    learned = trainable if trainer.steps else set()
    if job.parent:
        save_beside_parent(model, folder, folder.sibling(job.parent.run_id))
    elif job.weights and not any(name.startswith("blocks.") for name in learned):
        save_sharing(model, folder, learned)
    else:
        save_whole(model, folder)


def _take_weights(model: vit.VisionTransformer, parent: RunFolder, world: World) -> bool:
    """Load the weights that `parent` trained. Returns False if it diverged, and so left none."""
    file = parent.path / WEIGHTS_FILE
    state = world.from_main(lambda: read_weights(file)[0] if file.exists() else None)
    if state is not None:
        model.load_state_dict(state | model.reducers.state_dict(prefix="reducers."))
    return state is not None


def _record(job: Job, trainer: Trainer, scores: list[Scores], search_seconds: float) -> Record:
    model, history, world, settings = trainer.model, trainer.history, trainer.world, job.settings
    revision = job.weights and job.weights.revision
    variant = variant_fields(job.variant_id, settings, job.data.info, model.config)
    evaluations = [s.fields(model, settings.eval.predictions) for s in scores]
    if scores and scores[0].costs:
        variant["macs"] = evaluations[0]["macs"]
    return new_record(
        "run",
        study=job.study,
        run_id=job.run_id,
        seed=job.seed,
        status="done" if scores else "diverged",
        **variant,
        behaviour=behaviour_of(settings, job.teacher),
        steps=history.step,
        seconds=round(search_seconds + trainer.seconds, 2),
        resumed_from_steps=history.resumed_from_steps,
        curves=history.curves,
        evaluations=evaluations,
        provenance={
            "commit": code_commit(),
            "versions": versions(),
            "hardware": hardware_name(world.device),
            "threads": settings.runtime.threads,
            "world_size": world.size,
            "path": model.execution_path.as_dict(),
            **({"hub_revision": revision} if revision else {}),
            **({"earlier_paths": history.earlier_paths} if history.earlier_paths else {}),
        },
    )
