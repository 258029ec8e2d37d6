"""What was measured for one variant at one evaluation size, and how two such results differ."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from analysis import statistics
from analysis.metrics import METRICS
from analysis.schema import Evaluation, Setup, Throughput
from analysis.statistics import Estimate, Scores
from analysis.variants import Variant


@dataclass(eq=False)
class Result:
    variant: Variant
    name: str
    """What tables and figures call it."""
    size: int
    macs: int
    metric: str
    """The metric of `score` and `change`, which the study chooses."""
    evaluations: list[Evaluation]
    """Each of `seeds` has one evaluation."""
    seeds: list[int]
    speeds: dict[Setup, Throughput] = field(default_factory=dict)
    """Its throughput on each machine, at each batch size."""
    is_in_focus: bool = False
    baseline: "Result | None" = None
    """The unmerged model that FLOPs saved and the change in accuracy refer to."""
    original: "Result | None" = None
    """For a frozen model, this is the unmerged model whose answers it is compared with."""

    @property
    def label(self) -> str:
        return self.variant.key

    @property
    def has_mean_cost(self) -> bool:
        """Whether the cost depends on the image, so that `macs` is a measured mean."""
        return any(evaluation.macs_std is not None for evaluation in self.evaluations)

    def recorded(self, name: str) -> float | None:
        """Return the mean over the seeds of a field that not every evaluation has."""
        values = [getattr(evaluation, name) for evaluation in self.evaluations]
        return fmean(values) if values and None not in values else None

    def paired_seeds(self, other: "Result") -> list[int]:
        """Return the seeds that a difference rests on, or none if it cannot be paired by seed."""
        shared = [seed for seed in self.seeds if seed in other.seeds]
        return shared if len(shared) > 1 else []

    def on_seeds(self, seeds: Sequence[int]) -> "Result":
        """Return the result of these seeds alone, or of all if none is given."""
        if not seeds or seeds == self.seeds:
            return self
        by_seed = dict(zip(self.seeds, self.evaluations, strict=True))
        return replace(self, seeds=list(seeds), evaluations=[by_seed[seed] for seed in seeds])

    def values(self, metric: str) -> list[float]:
        """Return each seed's value, or nothing unless every seed has one."""
        values = [METRICS[metric].score(evaluation) for evaluation in self.evaluations]
        return [] if None in values else [value for value in values if value is not None]

    def mean(self, metric: str) -> Estimate | None:
        return statistics.mean_over_seeds(values) if (values := self.values(metric)) else None

    def minus(self, other: "Result", metric: str | None = None) -> Estimate | None:
        """Estimate the difference, paired over the seeds and the images that both share."""
        metric = metric or self.metric
        first, second = self._paired(other)
        ours, theirs = first.values(metric), second.values(metric)
        if not (ours and theirs):
            return None
        # One trained seed says nothing of the next, however many images it was scored on.
        if all(len(r.seeds) > 1 or r.variant.is_frozen for r in (first, second)):
            weights = METRICS[metric].weights(first.evaluations[0])
            if paired := first._over_images(second, first.hits, second.hits, weights):
                return paired
        return statistics.difference_over_seeds(ours, theirs, first.seeds == second.seeds)

    @property
    def scores(self) -> list[float]:
        return self.values(self.metric)

    @cached_property
    def score(self) -> Estimate | None:
        return self.mean(self.metric)

    @cached_property
    def change(self) -> Estimate | None:
        return self.minus(self.baseline) if self.baseline else None

    @property
    def flops_saved(self) -> float | None:
        return 100 * (1 - self.macs / self.baseline.macs) if self.baseline else None

    def speedup_over(self, other: "Result | None", setup: Setup | None) -> float | None:
        """Return the ratio of their throughputs, if both were timed with this setup."""
        if other is None or setup not in self.speeds or setup not in other.speeds:
            return None
        own, theirs = self.speeds[setup], other.speeds[setup].images_per_s
        same_size = self.variant.image_size == other.variant.image_size
        if other is self.baseline and same_size and not self.variant.is_plain:
            theirs = own.unmerged_images_per_s or theirs  # It was timed in the same turns.
        return own.images_per_s / theirs

    @cached_property
    def agreement(self) -> Estimate | None:
        """The per cent of images on which a frozen model gives the unmerged model's answer."""
        marks = self.agreements
        return None if marks is None else statistics.share_of_images(marks)

    def agreement_of(self, index: int) -> float | None:
        """Return the agreement of the seed with this index."""
        return None if self.agreements is None else float(self.agreements[index].mean())

    def agreement_minus(self, other: "Result") -> Estimate | None:
        first, second = self._paired(other)
        if (ours := first.agreements) is None:
            return None
        weights = np.full(ours.shape[1], 1 / ours.shape[1])
        return first._over_images(second, ours, second.agreements, weights)

    def _paired(self, other: "Result") -> tuple["Result", "Result"]:
        seeds = self.paired_seeds(other)
        return self.on_seeds(seeds), other.on_seeds(seeds)

    def _over_images(
        self, other: "Result", ours: Scores | None, theirs: Scores | None, weights: Scores | None
    ) -> Estimate | None:
        if ours is None or theirs is None or weights is None or ours.shape[1] != theirs.shape[1]:
            return None
        if self.variant.data.fingerprint != other.variant.data.fingerprint:
            return None
        paired = self.seeds == other.seeds
        return statistics.difference_over_seeds_and_images(ours, theirs, weights, paired)

    @cached_property
    def hits(self) -> Scores | None:
        """100 for each seed and image that is classified correctly, and 0 for the others."""
        hits = _stack([evaluation.hits() for evaluation in self.evaluations])
        return None if hits is None else 100 * hits

    @cached_property
    def _classes(self) -> Scores | None:
        return _stack([evaluation.classes() for evaluation in self.evaluations])

    @cached_property
    def agreements(self) -> Scores | None:
        """100 for each seed and image that gets the answer of `original`, and 0 for the others."""
        ours, theirs = self._classes, self.original._classes if self.original else None
        if ours is None or theirs is None or ours.shape[1] != theirs.shape[1]:
            return None
        return np.where(ours == theirs[0], 100.0, 0.0)


def _stack(rows: list[NDArray[np.integer] | None]) -> Scores | None:
    """Return a (seeds, images) array, or None unless every seed recorded the same images."""
    present = [row for row in rows if row is not None]
    if len(present) < len(rows) or len({len(row) for row in present}) != 1:
        return None
    return np.stack(present).astype(np.float64)
