"""Means and differences with their 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import optimize, stats

from analysis.metrics import METRICS

LEVEL = 0.95
Z = float(stats.norm.interval(LEVEL)[1])
Scores = NDArray[np.float64]  # (seeds, images)


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None = None

    @classmethod
    def around(cls, value: float, half_width: float | None) -> "Estimate":
        value = round(float(value), 10)  # Equal accuracies differ by 0, and not by 1e-14.
        # A few seeds may agree exactly by chance, and an interval of width 0 would mislead.
        if half_width is None or not round(half_width, 10):
            return cls(value)
        return cls(value, (value - half_width, value + half_width))

    def within(self, limits: tuple[float, float]) -> "Estimate":
        if self.interval is None:
            return self
        low, high = self.interval
        return Estimate(self.value, (max(low, limits[0]), min(high, limits[1])))

    @property
    def half_width(self) -> float | None:
        return (self.interval[1] - self.interval[0]) / 2 if self.interval else None

    @property
    def excludes_zero(self) -> bool:
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]


def as_columns(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    """Return an estimate's columns in a DataFrame. A metric's interval stays in its range."""
    if estimate and name in METRICS:
        estimate = estimate.within(METRICS[name].limits)
    low, high = estimate.interval if estimate and estimate.interval else (None, None)
    return {name: estimate.value if estimate else None, f"{name}_low": low, f"{name}_high": high}


def mean_over_seeds(values: Sequence[float]) -> Estimate:
    """Return the mean with Student's interval. One seed has no interval."""
    return Estimate.around(fmean(values), _student_half_width(values))


def seed_means(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return a row for each variant and size, with `metric`'s mean, `_low` and `_high`.

    `runs` is as from `analysis.load`. Data that has these columns already is returned as it is.
    """
    if metric not in runs or (runs := runs.dropna(subset=metric)).empty:
        raise ValueError(f"none of these runs has recorded {metric}")
    if f"{metric}_low" in runs:
        return runs
    keys = ["variant", "eval_size"]
    groups = runs.groupby(keys, sort=False)[metric]
    means = pd.DataFrame([as_columns(metric, mean_over_seeds(list(g))) for _, g in groups])
    firsts = runs.drop_duplicates(keys).drop(columns=["seed", metric]).reset_index(drop=True)
    return firsts.join(means.astype(float))


def difference_over_seeds(
    ours: Sequence[float], theirs: Sequence[float], paired: bool = False
) -> Estimate:
    """Use Student's interval for `paired` seeds, or else Welch's. Each side needs two seeds."""
    half_width = None
    if paired:
        half_width = _student_half_width(np.subtract(ours, theirs))
    elif min(len(ours), len(theirs)) > 1 and np.ptp(ours) + np.ptp(theirs):
        parts = [(stats.sem(side) ** 2, len(side) - 1) for side in (ours, theirs)]
        total = sum(square for square, _ in parts)
        freedom = total**2 / sum(square**2 / count for square, count in parts)
        half_width = float(stats.t.interval(LEVEL, freedom)[1]) * math.sqrt(total)
    return Estimate.around(fmean(ours) - fmean(theirs), half_width)


def difference_over_seeds_and_images(
    ours: Scores, theirs: Scores, weights: ArrayLike, paired: bool = True
) -> Estimate:
    """Estimate the difference of two weighted accuracies on the same images, in points.

    Each score is 0 or 100. The interval over seeds is blind to the luck of the images, which all
    seeds share. That part's variance is estimated as in a two-way analysis of variance, and the
    two half-widths are added in squares. A few seeds may agree by chance, so the result always
    includes the interval over the images alone. With one seed a side, that is all there is.
    """
    weights = np.asarray(weights)
    if min(len(ours), len(theirs)) == 1:  # A frozen model is the same under every seed.
        (ours, theirs), paired = np.broadcast_arrays(ours, theirs), True
    over_seeds = difference_over_seeds(ours @ weights, theirs @ weights, paired)
    value, by_image = over_seeds.value, ours.mean(axis=0) - theirs.mean(axis=0)
    low, high = (100 * bound for bound in _paired_proportions(by_image / 100, weights))
    if over_seeds.half_width:
        shared = float(np.sum((weights * (by_image - value)) ** 2))
        for scores in [ours - theirs] if paired else [ours, theirs]:
            # What varies from seed to seed is in `over_seeds` already.
            residuals = scores - (scores @ weights)[:, None]
            shared -= float(weights**2 @ residuals.var(axis=0, ddof=1)) / len(scores)
        both = math.hypot(over_seeds.half_width, Z * math.sqrt(max(shared, 0)))
        low, high = min(low, value - both), max(high, value + both)
    return Estimate(value, (low, high)).within((-100, 100))


def _paired_proportions(
    changes: NDArray[np.float64], weights: NDArray[np.float64]
) -> tuple[float, float]:
    """Return Tango's score interval for the weighted mean of `changes`, which lie in [-1, 1].

    It holds each true difference that a score test would not reject. The test takes its variance
    from that difference, so the interval has a width even where no answer changed.
    """
    gained, lost = float(weights @ changes.clip(min=0)), float(weights @ -changes.clip(max=0))
    observed = gained - lost
    # Unequal weights count as the number of equal images that would give the same variance.
    # Few changes say little about that number, so one change of a heavy image is added to them.
    # It has the usual size of a change, which is under 1 where only some of the seeds changed.
    size = np.abs(changes[changes != 0]).mean() if changes.any() else 1
    heavy = size * np.sum(weights**3) / np.sum(weights**2)
    variance = np.sum((weights * (changes - observed)) ** 2)
    images = (gained + lost - observed**2 + heavy) / (variance + heavy**2)

    def excess(difference: float) -> float:
        """Return a positive number if the test rejects this true difference."""
        # The likeliest share of lost answers, given the difference, is a root of a quadratic.
        b = (2 - observed) * difference - gained - lost
        c = -lost * difference * (1 - difference)
        likely_lost = (math.sqrt(max(b**2 - 8 * c, 0)) - b) / 4
        spread = max(2 * likely_lost + difference * (1 - difference), 0) / images
        return abs(observed - difference) - Z * math.sqrt(spread)

    def bound(end: float) -> float:
        start = observed + 1e-9 * (end - observed)  # The variance can be 0 at `observed` itself.
        return end if abs(end - observed) < 1e-6 else float(optimize.brentq(excess, start, end))

    return bound(-1), bound(1)


def share_of_images(marks: Scores) -> Estimate:
    """Return the mean of marks that are 0 or 100, with Wilson's interval over the images."""
    images = marks.shape[1]
    test = stats.binomtest(round(float(marks.mean()) / 100 * images), images)
    low, high = test.proportion_ci(LEVEL, method="wilson")
    return Estimate(float(marks.mean()), (100 * float(low), 100 * float(high)))


def pooled_share(marks: Scores) -> Estimate:
    """Return the mean of several models' marks on the same images, each between 0 and 100.

    The interval is Wilson's, for the number of independent images that would give the variance
    that is seen. That is no fewer than the images, and no more than the marks.
    """
    by_image = marks.mean(axis=0) / 100
    share, images = float(by_image.mean()), len(by_image)
    # A few misses say little about how often the models miss together, so one image that all of
    # them miss is added.
    gain = (images * share * (1 - share) + 1) / (images * float(by_image.var()) + 1)
    shrink = Z**2 / (images * min(gain, len(marks)))
    centre = (share + shrink / 2) / (1 + shrink)
    half_width = math.sqrt(shrink * share * (1 - share) + shrink**2 / 4) / (1 + shrink)
    interval = 100 * (centre - half_width), 100 * (centre + half_width)
    return Estimate(100 * share, interval).within((0, 100))


def pooled_difference(ours: Scores, theirs: Scores, weights: ArrayLike) -> Estimate:
    """Estimate a mean difference over several pairs of models, which share their images."""
    ours, theirs = (side.mean(axis=0, keepdims=True) for side in (ours, theirs))
    return difference_over_seeds_and_images(ours, theirs, weights)


def _student_half_width(values: ArrayLike) -> float | None:
    if (count := np.size(values)) < 2:
        return None
    error = np.std(np.asarray(values), ddof=1) / math.sqrt(count)
    return float(stats.t.interval(LEVEL, count - 1)[1] * error)
