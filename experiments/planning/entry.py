"""An entry to the contest. The entrant is searched, and its rivals keep their schedules."""

from dataclasses import replace

from experiments.errors import UserError
from experiments.settings.study import StudyFile
from experiments.settings.tables import RunSettings
from experiments.store.published import published_file, published_runs

ENTERED_GRIDS = UNMERGED, RANKED, CONTROL = "unmerged", "methods", "lower resolution"


def with_entrant(contest: StudyFile, reducer: str) -> StudyFile:
    """The study of the contest's ranked table, with one more method in it."""
    ranked = [grid for grid in contest.grids if RANKED in grid.names]
    if reducer in (*ranked[0].axes["model.reducer"], "none"):
        raise UserError(f"{reducer!r} is in the contest already. Enter your own, as module:Class.")
    if "model.reducer" in contest.overrides:
        raise UserError("--set reducer would replace every method. Leave it out.")
    # These would mean nothing to the rivals.
    arguments = {k: v for k, v in contest.overrides.items() if k.startswith("model.reducer_args.")}
    entrant = [replace(g, axes=g.axes | arguments | {"model.reducer": [reducer]}) for g in ranked]
    runs = published_runs(published_file(contest.name)).values()
    return replace(
        contest,
        name="entry",
        grids=[*contest.grids, *entrant],
        only=ENTERED_GRIDS,
        overrides={k: v for k, v in contest.overrides.items() if k not in arguments},
        report=contest.report.model_copy(update={"ranking": [RANKED, CONTROL]}),
        found={
            _question(RunSettings.from_record(run)): run["search"]["found"]
            for run in runs
            if run.get("search") and run["settings"]["model"]["reducer"] != "none"
        },
    )


def with_found_schedule(settings: RunSettings, study: StudyFile) -> RunSettings:
    """Put the schedule in place of a search, if the study knows what that search found."""
    if not (found := study.found and study.found.get(_question(settings))):
        return settings
    schedule = {key: found[key] for key in ("merge_after", "merge_tokens")}
    return settings.with_model(**schedule, search=False, gmacs=None, flops_share=None)


def _question(settings: RunSettings) -> str:
    """What a search was asked, apart from its images."""
    return repr((settings.recorded()["model"] | {"hold_budget": True}, settings.data.image_size))
