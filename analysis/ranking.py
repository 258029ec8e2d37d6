"""Rank methods on frozen backbones, with each one's results at a budget pooled over the backbones.

The backbones see the same images, so their errors are not independent. Scores are therefore
averaged over the backbones for each image first, and an interval is over those images.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from statistics import fmean, geometric_mean
from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis import statistics
from analysis.design import differing, distinguishing
from analysis.grouping import distinct, group_by
from analysis.metrics import DEFAULT_METRIC, METRICS
from analysis.results import Result
from analysis.schema import Setup
from analysis.statistics import Estimate, Scores, as_columns
from analysis.study import Study
from analysis.text import count, listed
from analysis.variants import CASCADE, Variant, key_order, show_budget

Marks = Callable[[Result], Scores | None]


class Trial(NamedTuple):
    """One backbone at one budget."""

    backbone: Result
    budget: str


@dataclass(eq=False)
class Entry:
    """A row of the ranking: one method of one grid, on every backbone and at every budget."""

    grid: str
    name: str
    results: dict[Trial, Result]
    rank: int | None = None
    """Only the first grid's entries have one."""
    parent: "Entry | None" = field(default=None, repr=False)
    """The entry of the first grid that this one varies, by its arguments or its resolution."""

    @property
    def method(self) -> str:
        return next(iter(self.results.values())).variant.method

    @property
    def has_mean_cost(self) -> bool:
        return any(result.has_mean_cost for result in self.results.values())

    @property
    def is_in_focus(self) -> bool:
        return any(result.is_in_focus for result in self.results.values())


class Pooled(NamedTuple):
    """An estimate, and the backbones that it is a mean over."""

    estimate: Estimate
    backbones: tuple[Result, ...]


class Ranking:
    def __init__(self, study: Study, grids: Sequence[str] | None = None) -> None:
        """Rank the first of `grids`, which are those of `[report] ranking` unless given."""
        self.study = study
        self.grids = distinct(study.options.ranking if grids is None else grids)
        self.metric = study.metric if METRICS[study.metric].unit == "%" else DEFAULT_METRIC

        planned = {grid: study.grid(grid) for grid in self.grids}
        members = [r for results in planned.values() for r in results if _has_a_trial(r)]
        self._limits = {show_budget(r.variant.budget): r.variant.budget for r in members}
        self._limits.pop("", None)
        self.entries: list[Entry] = []
        """In the order of the table: by grid, and then from the best to the worst."""
        for grid, results in planned.items():
            self.entries += self._entries_of(grid, [r for r in results if r in members])

        trials = distinct(trial for entry in self.entries for trial in entry.results)
        self.budgets = sorted(
            {trial.budget for trial in trials},
            key=lambda budget: [(key, -amount) for key, amount in self._limits[budget].items()],
        )
        """Such as "50%", from the loosest to the tightest."""
        self.backbones = sorted(
            distinct(trial.backbone for trial in trials), key=lambda full: (full.macs, full.label)
        )
        """The unmerged models, from the cheapest."""
        self.pooled = max(group_by(self.backbones, _images).values(), key=len, default=[])
        """The backbones that were scored on the same images. No others are in a mean."""

        sections = group_by(self.entries, lambda entry: entry.grid)
        self.contenders = sections.get(self.grids[0], []) if self.grids else []
        self.common_trials = self._common_trials(self.contenders)
        """The trials that decide the rank."""
        self.entries = [entry for entries in sections.values() for entry in self._sorted(entries)]
        self.contenders = [entry for entry in self.entries if entry in self.contenders]
        if self.common_trials:
            means = [_mean_agreement(entry, self.common_trials) for entry in self.contenders]
            for entry, mean in zip(self.contenders, means, strict=True):
                entry.rank = 1 + sum(other > mean for other in means)
        self.leader = self.contenders[0] if self.common_trials else None

        self.notes = self._notes([r for rs in planned.values() for r in rs if r not in members])
        """What the ranking had to leave out."""

    def agreement(self, entry: Entry, budget: str) -> Pooled | None:
        if not (backbones := self.backbones_of(budget, entry)):
            return None
        marks = [entry.results[Trial(full, budget)].agreements for full in backbones]
        return Pooled(statistics.pooled_share(_by_image(marks)), backbones)

    def change(self, entry: Entry, budget: str) -> Pooled | None:
        """Return the change in accuracy from the unmerged models."""
        unmerged = replace(entry, results={trial: trial.backbone for trial in entry.results})
        return self.accuracy_minus(entry, unmerged, budget)

    def agreement_minus(self, ours: Entry, theirs: Entry, budget: str) -> Pooled | None:
        return self._difference(ours, theirs, budget, lambda r: r.agreements, DEFAULT_METRIC)

    def accuracy_minus(self, ours: Entry, theirs: Entry, budget: str) -> Pooled | None:
        return self._difference(ours, theirs, budget, lambda r: r.hits, self.metric)

    def speedup(self, entry: Entry, budget: str, setup: Setup) -> Pooled | None:
        """Return the geometric mean of the speed-ups, over the backbones that were timed."""
        ratios = {
            full: ratio
            for full in self.backbones_of(budget, entry)
            if (ratio := entry.results[Trial(full, budget)].speedup_over(full, setup))
        }
        return Pooled(Estimate(geometric_mean(ratios.values())), (*ratios,)) if ratios else None

    def backbones_of(self, budget: str, *entries: Entry) -> tuple[Result, ...]:
        """Return the pooled backbones on which all of these entries were scored at the budget."""
        trials = self._common_trials(entries)
        return tuple(full for full in self.pooled if Trial(full, budget) in trials)

    def reference(self, entry: Entry) -> Entry | None:
        """Return the entry that this one is compared with: the one it varies, or the leader."""
        return entry.parent or (None if entry is self.leader else self.leader)

    def budget_use(self, trial: Trial, result: Result) -> float:
        """Return the result's cost as a share of the trial's budget."""
        limit = self._limits[trial.budget]
        allowed = limit.get("flops_share", 0) * trial.backbone.macs or 1e9 * limit["gmacs"]
        return result.macs / allowed

    def smaller_models(self, backbone: Result) -> list[Result]:
        """Return the other unmerged models that fit the tightest budget, against this backbone.

        They must answer the same question: the same images and labels, with the same probe.
        """

        def question(result: Result) -> tuple[object, ...]:
            labels = result.evaluations[0].true_classes()
            probe = result.variant.settings["eval.probe"]
            return _images(result), labels is not None and labels.tobytes(), probe

        return [
            replace(result, baseline=backbone, original=backbone)
            for result in sorted(self.study.results, key=lambda result: -result.macs)
            if result.original is result and result.evaluations
            if result.variant.settings["pretrained"] != backbone.variant.settings["pretrained"]
            if question(result) == question(backbone)
            if all(self.budget_use(Trial(backbone, b), result) <= 1 for b in self.budgets)
        ]

    def change_of(self, result: Result, backbone: Result) -> Estimate | None:
        """Return one result's change in accuracy, even if its pixels were prepared otherwise."""
        return _paired([result.hits], [backbone.hits], backbone, self.metric)

    def title(self, backbone: Result) -> str:
        names = self.study.names
        titles = Counter(names.pretrained(full.variant) for full in self.backbones)
        title = names.pretrained(backbone.variant)
        return title if titles[title] <= 1 else names.backbone(backbone.variant)

    def label(self, entry: Entry) -> str:
        """Name an entry outside its grid's section."""
        is_clear = entry in self.contenders or sum(e.name == entry.name for e in self.entries) == 1
        return entry.name if is_clear else f"{entry.name} ({entry.grid})"

    @cached_property
    def setups(self) -> list[Setup]:
        """Each batch size of the machine that timed the most variants, from the smallest."""
        return sorted(s for s in self.study.setups if s.machine == self.study.machines[0])

    def rows(self) -> pd.DataFrame:
        """Return a row for each entry and budget, with every estimate's exact bounds."""
        rows = []
        for entry in self.entries:
            other = self.reference(entry)
            for budget in (budget for budget in self.budgets if self.backbones_of(budget, entry)):
                row: dict[str, object] = {"grid": entry.grid, "rank": entry.rank}
                row |= {"method": entry.name, "budget": budget}
                row |= {"macs_is_mean": entry.has_mean_cost}
                row |= self._columns("agreement", self.agreement(entry, budget))
                row |= self._columns(f"{self.metric}_change", self.change(entry, budget))
                row["reference"] = other and other.name
                for name, minus in [
                    ("agreement", self.agreement_minus),
                    (self.metric, self.accuracy_minus),
                ]:
                    difference = minus(entry, other, budget) if other else None
                    row |= self._columns(f"{name}_difference", difference)
                for setup in self.setups:
                    speedup = self.speedup(entry, budget, setup)
                    row |= self._columns(f"speedup_batch_{setup.batch_size}", speedup)
                rows.append(row)
        return pd.DataFrame(rows).dropna(axis="columns", how="all")

    def _columns(self, name: str, pooled: Pooled | None) -> dict[str, object]:
        backbones = pooled and tuple(map(self.title, pooled.backbones))
        return {**as_columns(name, pooled.estimate if pooled else None), f"{name}_on": backbones}

    def _difference(
        self, ours: Entry, theirs: Entry, budget: str, marks: Marks, metric: str
    ) -> Pooled | None:
        if not (backbones := self.backbones_of(budget, ours, theirs)):
            return None
        first, second = (
            [marks(entry.results[Trial(full, budget)]) for full in backbones]
            for entry in (ours, theirs)
        )
        estimate = _paired(first, second, backbones[0], metric)
        return Pooled(estimate, backbones) if estimate else None

    def _entries_of(self, grid: str, results: list[Result]) -> Iterable[Entry]:
        """Make an entry of each method, or several if a trial has it in several forms."""

        def method(result: Result) -> tuple[object, ...]:
            return result.variant.method, result.variant.settings[CASCADE]

        first = [entry for entry in self.entries if entry.grid == self.grids[0]]
        for alike in group_by(results, method).values():
            trials = self._trials_of(alike)
            keys = _telling_keys(trials.values())
            parent = next((e for e in first if e.method == alike[0].variant.method), None)
            forms: dict[object, dict[Trial, Result]] = {}
            for trial, each in trials.items():
                for result in (result for result in each if result.agreements is not None):
                    forms.setdefault(_values(keys, result.variant), {})[trial] = result
            for form in forms.values():
                entry = Entry(grid, self._name(list(form.values()), keys, parent), form)
                entry.parent = None if entry.has_mean_cost else parent
                yield entry

    def _trials_of(self, results: list[Result]) -> dict[Trial, list[Result]]:
        """Assign results to trials. One lower resolution may be the best within two budgets."""
        trials: dict[Trial, list[Result]] = {}
        for result in sorted(results, key=lambda result: result.variant.is_plain * result.macs):
            assert result.original is not None
            if not result.variant.is_plain:
                budget = show_budget(result.variant.budget)
                trials.setdefault(Trial(result.original, budget), []).append(result)
                continue
            for trial in (Trial(result.original, budget) for budget in self._limits):
                if self.budget_use(trial, result) <= 1:
                    trials[trial] = [result]
        return trials

    def _name(self, results: list[Result], keys: list[str], parent: Entry | None) -> str:
        """Name a form by what tells it from its siblings, or else from the first grid's form."""
        variants = [result.variant for result in results]
        if parent is not None:
            theirs = [result.variant.settings for result in parent.results.values()]
            shared = _arguments(variants) - set(differing(variants, _arguments(variants)))
            keys = [
                key
                for key in sorted({*keys, *shared}, key=key_order)
                if all(other.get(key) != variants[0].settings.get(key) for other in theirs)
            ]
        return self.study.names.method(variants[0], keys)

    def _common_trials(self, entries: Sequence[Entry]) -> list[Trial]:
        trials = entries[0].results if entries else {}
        pooled = (trial for trial in trials if trial.backbone in self.pooled)
        return [trial for trial in pooled if all(trial in entry.results for entry in entries)]

    def _sorted(self, entries: list[Entry]) -> list[Entry]:
        trials = self._common_trials(entries)
        return sorted(entries, key=lambda e: -_mean_agreement(e, trials)) if trials else entries

    def _notes(self, left_out: list[Result]) -> list[str]:
        if self.grids and not self.contenders:
            return [
                f"Nothing is ranked, since the grid {self.grids[0]!r} has no finished run of a "
                "frozen model with a budget, eval.predictions and its unmerged model."
            ]
        notes = [
            f"{self.title(full)} was scored on other images, and is in no mean over backbones."
            for full in self.backbones
            if full not in self.pooled
        ]
        if left_out:
            notes.append(
                f"The ranking leaves out {count(len(left_out), 'variant')} with no budget or no "
                f"frozen, unmerged model: {listed(result.label for result in left_out[:3])}"
                f"{', among others' * (len(left_out) > 3)}."
            )
        return notes


def _has_a_trial(result: Result) -> bool:
    has_budget = bool(result.variant.budget) or result.variant.is_plain
    return has_budget and result.original not in (None, result)


def _arguments(variants: Iterable[Variant]) -> set[str]:
    return {key for v in variants for key in v.settings if key.startswith("reducer_args.")}


def _telling_keys(trials: Iterable[list[Result]]) -> list[str]:
    """Return the settings that tell a method's forms apart where they share a trial.

    Those that differ only between trials, as a schedule does, are part of one form.
    """
    groups = [[result.variant for result in results] for results in trials]
    keys = distinct(key for group in groups for key in differing(group, _arguments(group)))
    for group in groups:
        for alike in group_by(group, partial(_values, keys)).values():
            keys += distinguishing(alike, {key for variant in alike for key in variant.settings})
    return distinct(keys)


def _values(keys: list[str], variant: Variant) -> tuple[object, ...]:
    return tuple(map(variant.settings.get, keys))


def _images(result: Result) -> tuple[object, ...]:
    """Return the same value for results on the same images, in the same order.

    A fingerprint also covers how the pixels were prepared, and a probe may number the classes
    anew. So this compares the data's name and which of its images share a class.
    """
    data, labels = result.variant.data, result.evaluations[0].true_classes()
    if labels is None:
        return (data.fingerprint,)
    return data.name, data.eval_split, pd.factorize(labels)[0].tobytes()


def _mean_agreement(entry: Entry, trials: Iterable[Trial]) -> float:
    marks = (entry.results[trial].agreements for trial in trials)
    return round(fmean(float(each.mean()) for each in marks if each is not None), 10)


def _by_image(marks: Sequence[Scores | None]) -> Scores:
    """Return a row for each backbone, with each image's mean over the seeds."""
    return np.stack([each.mean(axis=0) for each in marks if each is not None])


def _paired(
    ours: Sequence[Scores | None], theirs: Sequence[Scores | None], backbone: Result, metric: str
) -> Estimate | None:
    weights = METRICS[metric].weights(backbone.evaluations[0])
    if weights is None or any(marks is None for marks in (*ours, *theirs)):
        return None
    return statistics.pooled_difference(_by_image(ours), _by_image(theirs), weights)
