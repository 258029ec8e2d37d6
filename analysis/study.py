"""A study's records as labelled results, each linked to its unmerged model."""

import math
from collections import Counter
from collections.abc import Iterable

from analysis.design import Design
from analysis.grouping import group_by
from analysis.labels import Labels
from analysis.records import Records
from analysis.results import Result
from analysis.settings import as_number
from analysis.variants import Variant, collect_variants

USUAL_TOKENS = 8  # PatchMerger's usual M


class Study:
    def __init__(self, records: Records) -> None:
        self.records = records
        self.design = Design(collect_variants(records))
        self.labels = Labels(self.design)
        self._tried = Counter(map(self.labels.family, self.design.variants))
        self._speeds = group_by(records.throughputs, lambda speed: speed.variant_id)
        self._by_size = {variant: self._measure(variant) for variant in self.design.variants}
        self.results = [self.result(variant) for variant in self.design.variants]
        """One for each variant, at the size that it was trained at."""
        self.results_at_all_sizes = [r for sizes in self._by_size.values() for r in sizes.values()]
        for result in self.results_at_all_sizes:
            self._link(result)

        self.has_accuracy = any(result.top1 for result in self.results)
        counts = Counter(machine for result in self.results for machine in result.speeds)
        self.machines = sorted(counts, key=lambda machine: (-counts[machine], machine))
        """Where throughput was measured, the machine with the most variants first."""
        largest = max((result.macs for result in self.results), default=0)
        self.flops_unit, self.flops_scale = ("GFLOPs", 1e9) if largest >= 1e9 else ("MFLOPs", 1e6)

    def result(self, variant: Variant) -> Result:
        return self._by_size[variant][variant.image_size]

    def most_usual(self, results: Iterable[Result]) -> Result:
        """The result nearest to merging halfway to 8 tokens, of the design that was tried most.

        The choice looks at no accuracy.
        """

        def rank(result: Result) -> tuple[tuple[float, float], int]:
            return _distance_from_usual(result), -self._tried[self.labels.family(result.variant)]

        return min(results, key=rank)

    def _measure(self, variant: Variant) -> dict[int, Result]:
        evaluations = (evaluation for run in variant.runs for evaluation in run.evaluations)
        by_size = group_by(evaluations, lambda evaluation: evaluation.size)
        results = {}
        for size in sorted({variant.image_size, *by_size}):
            macs = variant.cost.macs if size == variant.image_size else by_size[size][0].macs
            speeds = {
                speed.machine: speed
                for speed in self._speeds.get(variant.id, [])
                if speed.size == size and speed.data_fingerprint == variant.data.fingerprint
            }
            label = self.labels.full(variant)
            results[size] = Result(variant, label, size, macs, by_size.get(size, []), speeds)
        return results

    def _link(self, result: Result) -> None:
        variant = result.variant
        if reference := self.design.references.get(variant):
            at_own_size = result.size == variant.image_size
            size = reference.image_size if at_own_size else result.size
            result.reference = self._by_size[reference].get(size)
        root = self.design.root(variant)
        if variant.is_frozen and root.is_plain:
            result.original = self.result(root)


def _distance_from_usual(result: Result) -> tuple[float, float]:
    after = as_number(result.variant.settings.get("merge_after"))
    tokens = as_number(result.variant.settings.get("merge_tokens"))
    if after is None or tokens is None:
        return math.inf, abs((result.flops_saved or 0) - 50)
    return abs(after - result.variant.depth / 2), max(tokens / USUAL_TOKENS, USUAL_TOKENS / tokens)


def pareto_front(points: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """The (cost, score) points that no other beats at the same or a lower cost, cheapest first."""
    front: list[tuple[float, float]] = []
    for cost, score in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or score > front[-1][1]:
            front.append((cost, score))
    return front
