"""Check fresh results against committed ones: variant by variant, and the study as a whole.

The same seed on another CPU, or in another precision, rounds differently from the first step on.
At worst it ends as far away as another seed would, so the committed seeds' spread sets the limits.
"""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean, stdev, variance

import numpy as np
from scipy import stats
from tabulate import tabulate

from analysis.grouping import distinct, group_by
from analysis.metrics import DEFAULT_METRIC
from analysis.records import Records
from analysis.results import Result
from analysis.study import Study
from analysis.text import count, printable

FALSE_ALARMS = 0.005  # for the variants together, and as much again for the study as a whole
LEAST_TOLERANCE = 0.5  # points. Another precision may move every variant a little, and one way.
Pair = tuple[Result, Result]  # fresh, then committed


@dataclass(frozen=True)
class Reproduction:
    ok: bool
    compared: int
    lines: list[str]


@dataclass(frozen=True)
class _SeedSpread:
    """The standard deviation between the committed seeds of a variant."""

    spread: float
    degrees_of_freedom: int

    @classmethod
    def pooled(cls, results: list[Result]) -> "_SeedSpread":
        samples = [r.scores for r in results if len(r.scores) > 1 and not r.variant.is_frozen]
        freedom = sum(len(scores) - 1 for scores in samples)
        squares = math.fsum((len(scores) - 1) * variance(scores) for scores in samples)
        return cls(math.sqrt(squares / freedom) if freedom else 0.0, freedom)

    def limit(self, level: float, fresh_runs: int, committed_runs: int) -> float:
        t = float(stats.t.ppf(level, self.degrees_of_freedom))
        return t * self.spread * math.sqrt(1 / fresh_runs + 1 / committed_runs)


def compare(
    fresh: Records, committed: Records, *, same_settings: bool = False, same_data: bool = False
) -> Reproduction:
    """Compare the variants that share their id and their data with a committed one.

    `same_settings` and `same_data` say that these should be the committed ones, so that it is a
    failure if they are not.
    """
    fresh_results, committed_results = _results(fresh), _results(committed)
    known = {_identity(result): result for result in committed_results}
    pairs = [
        (new, old)
        for new in fresh_results
        if (old := known.get(_identity(new))) and _was_run(new) == _was_run(old)
        if _was_run(new) or not committed.planned
    ]
    faults = [f"A committed record is damaged: {problem}" for problem in committed.problems]
    if same_settings:
        faults += _missing_counterparts(fresh_results, committed_results, same_data)
    if not pairs:
        reason = "no finished variant shares its settings and data with a committed one"
        lines = [f"Not comparable, so there is nothing to compare: {reason}."]
        lines += _scores_on_a_copy(fresh_results, committed_results)
        return Reproduction(not faults, 0, [printable(line) for line in [*lines, *faults]])

    scored = [_same_seeds(new, old) for new, old in pairs if new.scores and old.scores]
    fingerprints = {old.variant.data.fingerprint for _, old in pairs}
    noise = _SeedSpread.pooled(
        [result for result in committed_results if result.variant.data.fingerprint in fingerprints]
    )
    level = 1 - FALSE_ALARMS / (2 * max(len(scored), 1))  # two-sided, with Bonferroni's correction

    lines = [f"Comparing {count(len(pairs), 'variant')} with the committed results, seed by seed."]
    rules = distinct(_tolerance(pair, noise, level)[1] for pair in scored)
    lines += [f"Tolerance: from {rule}, and at least {LEAST_TOLERANCE:g} points." for rule in rules]
    judged = [(new.label, *_judge(new, old, noise, level)) for new, old in pairs]
    judged += _judge_together(scored, noise)
    lines += _aligned([["ok" if ok else "MISMATCH", label, found] for label, ok, found in judged])
    if others := len(fresh_results) - len(pairs):
        lines.append(f"Not compared: {count(others, 'variant')} with no result on one side.")
    if failed := [label for label, ok, _ in judged if not ok]:
        faults.append(f"Mismatch in: {'; '.join(failed)}.")
    if len(scored) == 1 and len(scored[0][0].seeds) == 1:
        lines.append(
            "One run can show only a large change. More seeds or variants show a small one."
        )
    lines += faults or [f"Reproduced: {len(pairs)} of {count(len(pairs), 'variant')}."]
    return Reproduction(not faults, len(pairs), [printable(line) for line in lines])


def _results(records: Records) -> list[Result]:
    """Score by the default metric, which every record holds and the tolerances are made for."""
    results = Study(records, {"include": []}).results
    return [replace(result, metric=DEFAULT_METRIC) for result in results]


def _identity(result: Result) -> tuple[str, str | None]:
    return result.variant.id, result.variant.data.fingerprint


def _was_run(result: Result) -> bool:
    return bool(result.variant.runs or result.variant.diverged)


def _missing_counterparts(
    fresh: list[Result], committed: list[Result], same_data: bool
) -> list[str]:
    """Say why variants that should have committed counterparts have none."""
    fresh_ids, committed_ids = ({r.variant.id for r in each} for each in (fresh, committed))
    unmatched = [new.label for new in fresh if new.variant.id not in committed_ids]
    faults = []
    # A study that has only gained variants still has all of the committed ones.
    if unmatched and committed_ids - fresh_ids:
        faults.append(
            f"Mismatch: this shipped study has {count(len(unmatched), 'variant')} with no "
            f"committed id, such as {unmatched[0]}. If you have edited it, give it another name."
        )
    ours, theirs = ({r.variant.data.fingerprint for r in each} for each in (fresh, committed))
    if same_data and None not in theirs and (changed := ours - theirs):
        faults.append(
            f"Mismatch: the data's fingerprint is {', '.join(sorted(map(str, changed)))}, and "
            f"the committed one is {', '.join(sorted(map(str, theirs)))}."
        )
    return faults


def _scores_on_a_copy(fresh: list[Result], committed: list[Result]) -> list[str]:
    """List the scores on what seems another copy of the data, without judging them."""

    def outline(result: Result) -> tuple[object, ...]:
        data = result.variant.data
        return result.variant.id, data.num_classes, data.train_images, data.eval_images

    known = {outline(result): result for result in committed if result.scores}
    rows = [
        [new.label, _side_by_side(_same_seeds(new, old))]
        for new in fresh
        if new.scores and (old := known.get(outline(new)))
    ]
    heading = "The committed data has as many images, and other bytes. Side by side, not judged:"
    return [heading, *_aligned(rows)] if rows else []


def _same_seeds(new: Result, old: Result) -> Pair:
    """Keep only the seeds that both results have, if they share any."""
    shared = sorted({*new.seeds} & {*old.seeds})
    return new.on_seeds(shared), old.on_seeds(shared)


def _tolerance(pair: Pair, noise: _SeedSpread, level: float) -> tuple[float, str]:
    """Return how far apart two top-1 scores may lie, and what that follows from."""
    new, old = pair
    z, images = NormalDist().inv_cdf(level), old.evaluations[0].images
    if (error := _changed_answers_error([pair])) is not None:
        limit = z * error
        rule = "the number of images that a frozen model answers differently"
    elif noise.spread and not old.variant.is_frozen:
        limit = noise.limit(level, len(new.seeds), len(old.seeds))
        rule = f"the committed seeds' spread of {noise.spread:.2f} points"
    else:
        # Half an image each way keeps the error above zero at 0% and 100%.
        share = (fmean(old.scores) / 100 * images + 0.5) / (images + 1)
        limit = z * 100 * math.sqrt(2 * share * (1 - share) / images)
        rule = f"the error of top-1 on {images:,} images, as the committed seeds have no spread"
    return max(limit, LEAST_TOLERANCE), rule


def _changed_answers_error(pairs: list[Pair]) -> float | None:
    """Return the standard error of frozen models' mean shift, if rounding alone moved them.

    Rounding makes as many answers right as it makes wrong, so this is the error of McNemar's test.
    """
    changes = []
    for new, old in pairs:
        for fresh, committed in zip(new.evaluations, old.evaluations, strict=False):
            ours, theirs = fresh.hits(), committed.hits()
            if ours is None or theirs is None or len(ours) != len(theirs):
                return None
            changes.append(ours.astype(float) - theirs)
    if len(set(map(len, changes))) != 1 or not all(old.variant.is_frozen for _, old in pairs):
        return None
    return 100 * float(np.linalg.norm(np.mean(changes, axis=0))) / len(changes[0])


def _judge(new: Result, old: Result, noise: _SeedSpread, level: float) -> tuple[bool, str]:
    if new.macs != old.macs:
        return False, f"{new.macs:,} MACs, committed {old.macs:,}"
    for cost in (new.variant.cost, *new.variant.runs):
        if cost.params != old.variant.cost.params:
            return False, f"{cost.params:,} parameters, committed {old.variant.cost.params:,}"
    finished_then = {run.seed for run in old.variant.runs}
    for run in new.variant.diverged:
        if run.seed in finished_then or not old.variant.diverged:
            return False, f"seed {run.seed} diverged, and did not in the committed runs"
    if not _was_run(new):
        return True, f"{new.macs:,} MACs"
    if not (new.scores and old.scores):
        return True, "no accuracy to compare: the committed runs diverged"
    pair = _same_seeds(new, old)
    allowed, _ = _tolerance(pair, noise, level)
    return abs(_shift(pair)) <= allowed, _side_by_side(pair, f", tolerance {allowed:.2f}")


def _judge_together(pairs: list[Pair], noise: _SeedSpread) -> list[tuple[str, bool, str]]:
    """Judge the mean change, which reveals a shared shift that each variant's noise hides."""
    # A reducer that is added afterwards repeats the luck of another variant's training.
    pairs = [pair for pair in pairs if not pair[0].variant.settings.get("afterwards")]
    shifts = [
        shift
        for new, old in pairs
        for shift in (
            np.subtract(new.scores, old.scores) if new.seeds == old.seeds else [_shift((new, old))]
        )
    ]
    level, limits = 1 - FALSE_ALARMS / 2, []
    if len(shifts) > 1:
        error = stdev(shifts) / math.sqrt(len(shifts))
        limits.append(float(stats.t.ppf(level, len(shifts) - 1)) * error)
    if len(pairs) > 1 and noise.spread:
        each = [noise.limit(level, len(new.seeds), len(old.seeds)) for new, old in pairs]
        limits.append(math.hypot(*each) / len(each))
    if not limits:
        return []
    # On few images, one answer that rounding changes in every frozen variant is a large shift.
    by_data = group_by(pairs, lambda pair: pair[1].variant.data.fingerprint).values()
    error = sum(len(alike) * (_changed_answers_error(alike) or 0) for alike in by_data) / len(pairs)
    allowed = max(min(limits), NormalDist().inv_cdf(level) * error, LEAST_TOLERANCE)
    if any(new.seeds != old.seeds for new, old in pairs):
        allowed *= 2  # A seed's luck, such as its order of batches, is shared by its variants.
    found = f"mean change {fmean(shifts):+.2f} (tolerance {allowed:.2f})"
    return [("the study as a whole", abs(fmean(shifts)) <= allowed, found)]


def _shift(pair: Pair) -> float:
    return fmean(pair[0].scores) - fmean(pair[1].scores)


def _side_by_side(pair: Pair, remark: str = "") -> str:
    now, then = (fmean(result.scores) for result in pair)
    return f"top-1 {now:.2f}, committed {then:.2f} ({now - then:+.2f}{remark})"


def _aligned(rows: list[list[str]]) -> list[str]:
    table = tabulate(rows, tablefmt="plain", disable_numparse=True)
    return [f"  {line}" for line in table.splitlines()]
