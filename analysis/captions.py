"""Sentences that say what the numbers of a report, a table or a figure rest on."""

from collections.abc import Iterable

import numpy as np

from analysis.grouping import distinct, group_by
from analysis.ranking import Ranking
from analysis.results import Result
from analysis.study import Study
from analysis.text import count, listed, printable
from analysis.variants import SEARCH_BUDGET, show

MOST_NAMED = 8
# How far above chance a constant answer must score for the classes to count as unbalanced.
UNBALANCED_POINTS, UNBALANCED_RATIO = 15, 4


def seed_note(results: Iterable[Result], intervals: bool = True) -> str:
    """Say how many seeds are behind some scores. Return nothing if there is no score."""
    counts = {len(result.evaluations) for result in results} - {0}
    if not counts:
        return ""
    if counts == {1}:
        return "Each score is from one seed"
    span = listed(map(str, sorted(counts)), "or")
    means = f"Scores are means of {span} seeds"
    if not intervals:
        return means
    return f"{means}, with 95% t intervals{' where there are several' * (1 in counts)}"


def difference_note(results: Iterable[Result], shown_as: str = "Brackets") -> str:
    """Say how the intervals of the differences between these results were made."""
    measured = [result for result in results if result.evaluations]
    has_seeds = any(len(result.evaluations) > 1 for result in measured)
    if not (has_seeds or any(result.variant.is_frozen for result in measured)):
        return ""
    shared = "seeds and images" if has_seeds else "images"
    note = f"{shown_as} give 95% intervals of differences, paired over the {shared} in common"
    if len({tuple(result.seeds) for result in measured if len(result.seeds) > 1}) > 1:
        note += ". A difference leaves out the seeds that only one side has"
    return f"{note}. A † marks an interval that excludes zero" if shown_as == "Brackets" else note


def mean_cost_note(results: Iterable[Result]) -> str:
    note = "A cost that is marked as a mean depends on the image, and was measured on those scored"
    return note * any(result.has_mean_cost for result in results)


def sentences(*parts: str) -> str:
    return " ".join(f"{part}." for part in parts if part)


def report_notes(study: Study, ranking: Ranking | None = None) -> list[str]:
    """List what a reader must know before trusting a report: damaged, missing and diverged runs."""
    records = study.records
    notes = [f"A damaged record was left out: {problem}" for problem in records.problems]
    notes += study.unknown_words
    if records.missing:
        labels = {variant.id: variant.key for variant in study.design.variants}
        missing = [
            f"{labels.get(variant_id, variant_id)} ({_seeds([run.seed for run in runs])})"
            for variant_id, runs in group_by(records.missing, lambda run: run.variant_id).items()
        ]
        more = [f"and {len(missing) - MOST_NAMED} more"] * (len(missing) > MOST_NAMED)
        notes.append(
            f"Partial report: {len(records.missing):,} of {count(len(records.planned), 'run')} "
            f"missing: {'; '.join([*missing[:MOST_NAMED], *more])}."
        )
    notes += [
        f"Seed {run.seed} of {result.label} diverged by step {run.steps:,}, and is left out."
        for result in study.results
        for run in result.variant.diverged
    ]
    notes += [
        f"Seed {run.seed} of {result.label} has no finite score at {show(size)} px."
        for result in study.results
        if isinstance(sizes := result.variant.settings.get("eval.sizes"), tuple)
        for run in result.variant.runs
        for size in sizes
        if size not in [evaluation.size for evaluation in run.evaluations]
    ]
    notes += [
        f"{result.label} has not been searched yet. The cost shown is that of its first trial."
        for result in study.results
        if result.variant.settings[SEARCH_BUDGET] and not result.variant.runs
    ]
    if records.repeated:
        notes.append(
            f"These studies have different results for {count(records.repeated, 'run')} that "
            "they share. The first study's are shown."
        )
    if study.metric != study.options.metric:
        notes.append(f"Not every run has {study.options.metric}, so {study.metric} is shown.")
    if records.outside_plan:
        notes.append(
            f"The report leaves out {count(records.outside_plan, 'run')} outside the current plan."
        )
    datasets = distinct(result.variant.dataset for result in study.results)
    notes += ranking.notes if ranking else []
    if len(datasets) > 1 and not (ranking and ranking.contenders):
        notes.append(f"The runs used different data, which are kept apart: {', '.join(datasets)}.")
    notes += [
        f"The classes of {name} are unbalanced: always answering the largest scores {share:.1f}% "
        f"top-1. Read class top-1, where chance is {chance:.1f}%."
        for name, (share, chance) in unbalanced_data(study).items()
    ]
    return [printable(note) for note in notes]


def unbalanced_data(study: Study) -> dict[str, tuple[float, float]]:
    """Return the largest class's share and the chance level, for data on which top-1 flatters."""
    found = {}
    scored = (result for result in study.results if result.evaluations and study.metric == "top1")
    for name, results in group_by(scored, lambda r: r.variant.dataset).items():
        labels = (e.true_classes() for result in results for e in result.evaluations)
        if (known := next((each for each in labels if each is not None), None)) is not None:
            counts = np.unique(known, return_counts=True)[1]
            share, chance = 100 * counts.max() / counts.sum(), 100 / len(counts)
            if share - chance >= UNBALANCED_POINTS or share >= UNBALANCED_RATIO * chance:
                found[name] = float(share), chance
    return found


def _seeds(seeds: list[int]) -> str:
    return f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, sorted(set(seeds))))}"
