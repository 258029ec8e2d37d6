"""Decide what is compared with what: the study's `[[compare]]` tables, and head-to-head pairs."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from analysis.grouping import group_by
from analysis.methods import Role
from analysis.metrics import METRICS
from analysis.results import Result
from analysis.schema import PlanRecord
from analysis.statistics import Estimate, as_columns
from analysis.study import Study
from analysis.text import count, file_stem
from analysis.variants import PER_BLOCK, PLACEMENT, Value, Variant

FLOPS_MARGIN = 0.15


class Matchup(NamedTuple):
    """A result, and the rival or the baseline that it is compared with."""

    ours: Result
    theirs: Result


@dataclass(frozen=True)
class Comparison:
    """A `[[compare]]` table of the study file, with the results that it names."""

    name: str
    """The stem of its files' names."""
    title: str
    contenders: dict[Result, list[Result]]
    """Each baseline, with the results that are compared with it."""
    names: dict[Result, str]

    def differences(self) -> pd.DataFrame:
        """Return a row for each contender that has a score, with its `difference`."""
        has_same_seeds = len({tuple(result.seeds) for result in self.names if result.seeds}) == 1

        def name(result: Result, baseline: Result) -> str:
            against = f" vs {self.names[baseline]}" * (len(self.contenders) > 1)
            seeds = count(len(result.paired_seeds(baseline) or result.seeds), "seed")
            return self.names[result] + against + f" ({seeds})" * (not has_same_seeds)

        rows = [
            {
                "name": name(result, baseline),
                "method": result.variant.method,
                "focus": result.is_in_focus,
                **as_columns("difference", difference),
            }
            for baseline, contenders in self.contenders.items()
            for result in contenders
            if (difference := result.minus(baseline))
        ]
        return pd.DataFrame(rows)

    @property
    def baseline_phrase(self) -> str:
        """The words with which a caption refers to the baseline."""
        first, *others = self.contenders
        if others:
            return "the baseline that each row names"
        is_obvious = self.names[first].lower() == "unmerged"
        return "the unmerged model" if is_obvious else f"“{self.names[first]}”"


def planned_comparisons(study: Study) -> list[Comparison]:
    def named(grid: str, plan: PlanRecord) -> dict[Result, str]:
        results = study.grid(grid, [plan])
        if len(results) == 1:
            return {results[0]: study.names.from_grid(results[0].variant, grid)}
        return {result: result.name for result in results}

    comparisons: list[Comparison] = []
    stems: Counter[str] = Counter()
    for plan in study.records.plans:
        for planned in plan.comparisons:
            these = {r: name for grid in planned.these for r, name in named(grid, plan).items()}
            against = named(planned.against, plan)
            own = {result: _own_baselines(study, result, list(against)) for result in these}
            contenders = {
                baseline: met
                for baseline in against
                if (met := [result for result in these if baseline in own[result]])
            }
            stem = f"comparison_{file_stem(planned.title)}"
            stems[stem] += 1
            name = stem if stems[stem] == 1 else f"{stem}_{stems[stem]}"
            is_repeat = (planned.title, contenders) in [
                (c.title, c.contenders) for c in comparisons
            ]
            if contenders and not is_repeat:
                comparisons.append(Comparison(name, planned.title, contenders, these | against))
    return comparisons


def _own_baselines(study: Study, contender: Result, against: list[Result]) -> list[Result]:
    """Choose from `against` the variants with the contender's own data, model and budget."""
    design, ours = study.design, contender.variant
    found = [r for r in against if r is not contender and _share_a_source(ours, r.variant)]
    for key in design.varying:
        if not design.is_reducer_key(key):
            alike = [r for r in found if r.variant.settings.get(key) == ours.settings.get(key)]
            found = alike or found
    if ours.is_plain and not ours.baseline:
        return found  # The full model has no budget, so it is compared with all of them.

    def method(result: Result) -> tuple[object, ...]:
        return design.backbone(result.variant, result.variant.size_keys), result.variant.reducer

    chosen = []
    for rivals in group_by(found, method).values():
        nearest = min(rivals, key=lambda rival: abs(math.log(rival.macs / contender.macs)))
        chosen += (
            [rival for rival in rivals if _share_a_budget(ours, rival.variant)]
            or [rival for rival in rivals if _share_a_budget(nearest.variant, rival.variant)]
            or [nearest]
        )
    return chosen


def _share_a_budget(first: Variant, second: Variant) -> bool:
    """Say whether both were given the same FLOPs or the same token counts."""
    if first.is_plain or second.is_plain or first.size != second.size:
        return False
    if first.budget and second.budget:
        return first.budget == second.budget
    keys = PLACEMENT if first.settings["merge_tokens"] else (*PLACEMENT, PER_BLOCK)
    ours, theirs = ([each.settings.get(key) for key in keys] for each in (first, second))
    return ours == theirs and any(ours)


def _share_a_source(first: Variant, second: Variant) -> bool:
    """Say whether both have the same data, or one source that `[data]` prepares in two ways."""
    keys = [key for key in first.settings if key.startswith("data.")]
    is_asked_for = any(first.settings[key] != second.settings.get(key) for key in keys)
    has_same_name = first.data.name == second.data.name
    return first.data.fingerprint == second.data.fingerprint or (has_same_name and is_asked_for)


def verdict(study: Study, difference: Estimate | None) -> str | None:
    """Say what the interval supports. It supports "no loss" if it rules out losing the margin."""
    if difference is None or difference.interval is None:
        return None
    sign = -1 if METRICS[study.metric].lower_is_better else 1
    low, high = sorted(sign * bound for bound in difference.interval)
    if low > 0 or high < 0:
        return "better" if low > 0 else "worse"
    return "no loss" if study.options.margin and low > -study.options.margin else "undecided"


def find_matchups(study: Study) -> list[Matchup]:
    """Pair the methods head to head, by their settings and FLOPs and never by accuracy."""
    pairs = []
    for rival in study.results:
        theirs = rival.variant
        eligible = [r for r in study.results if _can_meet(study, r.variant, theirs)]
        for family in group_by(eligible, lambda result: result.variant.family).values():
            # Prefer a variant that merges once if the rival does, and in stages if it does not.
            alike = [
                r for r in family if theirs.is_plain or r.variant.merges_once == theirs.merges_once
            ]
            if contender := _counterpart(study, alike, rival) or _counterpart(study, family, rival):
                pairs.append(Matchup(contender, rival))
    return pairs


def _can_meet(study: Study, ours: Variant, theirs: Variant) -> bool:
    """A reducer meets other reducers on its model, smaller forms of it, and larger patches."""
    backbone = study.design.backbone
    if ours.role >= theirs.role:
        return False
    if not theirs.is_plain:
        return backbone(ours) == backbone(theirs)
    if theirs.baseline:
        return ours.baseline is theirs.baseline
    same_but_patch = backbone(ours, ["patch_size"]) == backbone(theirs, ["patch_size"])
    return same_but_patch and ours.patch_size < theirs.patch_size


def _counterpart(study: Study, family: list[Result], rival: Result) -> Result | None:
    """Return the member that merges where the rival does, or else one that is near it in FLOPs."""
    theirs = rival.variant
    if theirs.is_plain:
        # A ViT cut off after k blocks is the rival of merging after k.
        place: dict[str, Value] = {"merge_after": theirs.depth}
    else:
        place = {key: theirs.settings[key] for key in PLACEMENT}
    twins = [result for result in family if place.items() <= result.variant.settings.items()]
    if twins and None not in place.values():
        return study.most_typical(twins)
    if theirs.role != Role.RIVAL:
        return None
    near = [result for result in family if abs(result.macs / rival.macs - 1) <= FLOPS_MARGIN]
    # Prefer a variant that costs no more than the rival, so that a win is not bought with FLOPs.
    return min(near, key=lambda r: (r.macs > rival.macs, abs(r.macs - rival.macs)), default=None)
