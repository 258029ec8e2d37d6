"""A study's records as labelled results, and as the DataFrames that figures are drawn from."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from statistics import fmean
from typing import Any

import pandas as pd

from analysis.design import Design, differing
from analysis.errors import RecordError
from analysis.grouping import distinct, group_by
from analysis.metrics import DEFAULT_METRIC, METRICS
from analysis.names import Names, Selection
from analysis.records import Records
from analysis.results import Result
from analysis.schema import PlanRecord, ReportOptions, RunRecord
from analysis.statistics import as_columns
from analysis.variants import (
    CASCADE,
    DATASET,
    IDENTITY,
    IMAGE_SIZE,
    PLACEMENT,
    Value,
    Variant,
    as_number,
    collect_variants,
    key_order,
)

TYPICAL_TOKENS = 8
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
_MEAN_COST_FIELDS = ("macs_std", "padded_macs", "second_pass_share")
_MODEL_COLUMNS = ("patch_size", "width", "depth", "reducer", *PLACEMENT, "softmax_over")


class Study:
    def __init__(self, records: Records, style: Mapping[str, Any] | None = None) -> None:
        """`style` holds keys of `[report]`, which win over those that the study was run with."""
        self.records = records
        self.options = ReportOptions(**_recorded_options(records.plans) | dict(style or {}))
        self.metric = self.options.metric if self._is_recorded() else DEFAULT_METRIC
        self.design = Design(collect_variants(records), records.plans, self.options.tuned)
        self.names = Names(self.design)
        self.unknown_words: list[str] = []
        """A message for each word of `[report]` that stands for nothing in these records."""
        included, self._focus = self._apply_options(style or {})

        self._family_sizes = Counter(variant.family for variant in self.design.variants)
        self._speeds = group_by(records.throughputs, lambda speed: speed.variant_id)
        self._by_size = {variant: self._measure(variant) for variant in self.design.variants}
        self.results = [self.result(variant) for variant in included]
        """There is one for each included variant, at the size that it was trained at."""
        self.results_at_all_sizes = [r for v in included for r in self._by_size[v].values()]
        for result in (result for sizes in self._by_size.values() for result in sizes.values()):
            self._link(result)
        self.legend = self.names.legend(self.design.variants) | self.names.legend(included)

        self.has_accuracy = any(result.evaluations for result in self.results)
        counts = Counter(setup for result in self.results for setup in result.speeds)
        self.setups = sorted(counts, key=lambda s: (-counts[s], s.machine, -s.batch_size))
        """How throughput was measured. The first timed the most variants."""
        self.machines = distinct(setup.machine for setup in self.setups)
        largest = max((result.macs for result in self.results), default=0)
        self.flops_unit, self.flops_scale = ("GFLOPs", 1e9) if largest >= 1e9 else ("MFLOPs", 1e6)

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each finished run and size, included or not, with every metric and setting."""
        keys = sorted({key for v in self.design.variants for key in v.settings}, key=key_order)
        rows = []
        for result in (result for sizes in self._by_size.values() for result in sizes.values()):
            variant = result.variant
            runs = {run.seed: run for run in variant.runs}
            for index, (seed, scored) in enumerate(
                zip(result.seeds, result.evaluations, strict=True)
            ):
                run = runs[seed]
                row = self._model_columns(result) | {"seed": seed}
                row |= {name: metric.score(scored) for name, metric in METRICS.items()}
                row |= {"agreement": result.agreement_of(index), **self._cost_columns(result)}
                row |= {"seconds": run.seconds, "precision": run.precision or None}
                row |= {"study": run.study, "run_id": run.run_id, **self._other_columns(result)}
                if result.has_mean_cost:  # Each seed has its own.
                    row |= {"gmacs": scored.macs / 1e9, "macs": scored.macs}
                    row |= {name: getattr(scored, name) for name in _MEAN_COST_FIELDS}
                elif run.search:
                    row |= {"gmacs": run.macs / 1e9, "macs": run.macs}
                row |= {"params": run.params, **_search_columns([run])}
                rows.append(
                    row | {key: variant.settings.get(key) for key in keys if key not in row}
                )
        return pd.DataFrame(rows)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each variant and evaluation size: means, intervals and changes."""
        return pd.DataFrame(map(self._summary_row, self.results_at_all_sizes))

    def result(self, variant: Variant) -> Result:
        return self._by_size[variant][variant.image_size]

    def rows(self, results: Iterable[Result]) -> pd.DataFrame:
        """Return the summary's rows for these results."""
        return self.summary.iloc[[self.results_at_all_sizes.index(result) for result in results]]

    def grid(self, name: str, plans: Iterable[PlanRecord] | None = None) -> list[Result]:
        """Return the results of the grids that have this name, in these plans or in all."""
        found = []
        for plan in self.records.plans if plans is None else plans:
            run_ids = {run.run_id for run in plan.runs}
            for variant_id in plan.grids.get(name, []):
                for result in (r for r in self.results if r.variant.id == variant_id):
                    # Another study may have the same variant, on other data.
                    runs = [*result.variant.runs, *result.variant.diverged]
                    if not runs or any(run.run_id in run_ids for run in runs):
                        found.append(result)
        return distinct(found)

    def most_typical(self, results: Iterable[Result]) -> Result:
        """Return the result that is nearest to merging halfway to 8 tokens.

        The family with the most variants wins a tie. Accuracy plays no part in the choice.
        """

        def rank(result: Result) -> tuple[tuple[float, float], int]:
            return _distance_from_typical(result), -self._family_sizes[result.variant.family]

        return min(results, key=rank)

    def _apply_options(self, style: Mapping[str, Any]) -> tuple[list[Variant], set[Variant]]:
        """Rename what `labels` names. Return the variants to include, and those in focus."""
        if not (self.options.labels or self.options.include or self.options.focus):
            return self.design.variants, set()
        selection = Selection(self.design.variants, self.names, self.records.plans)

        def chosen(option: str, words: Iterable[str]) -> set[Variant]:
            for word in (word for word in words if not selection.variants(word)):
                # A study may name a grid that has not run yet, and still needs its report.
                if option in style:
                    raise RecordError(selection.unknown_word_message(word))
                self.unknown_words.append(selection.unknown_word_message(word))
            return {variant for word in words for variant in selection.variants(word)}

        for word, text in self.options.labels.items():
            # A study may be run on only some of the backbones that it names.
            if self.names.rename_backbone(word, text) or _HUB_NAME.fullmatch(word):
                continue
            variants = chosen("labels", [word])
            self.names.rename(variants, text, whole=selection.is_one_variant(word))
            selection.add_alias(text, variants)
        included = chosen("include", self.options.include) or self.design.variants
        focus = chosen("focus", self.options.focus)
        return [variant for variant in self.design.variants if variant in included], focus

    def _is_recorded(self) -> bool:
        metric = METRICS.get(self.options.metric)
        evaluations = [evaluation for run in self.records.runs for evaluation in run.evaluations]
        return metric is not None and None not in map(metric.score, evaluations)

    def _measure(self, variant: Variant) -> dict[int, Result]:
        # A search may choose a lower size. Its result still stands beside the study's own size.
        searches = [run for run in variant.runs if run.search or variant.settings[CASCADE]]
        scored = ((run, evaluation) for run in variant.runs for evaluation in run.evaluations)
        by_size = group_by(scored, lambda pair: variant.image_size if searches else pair[1].size)
        results = {}
        for size in sorted({variant.image_size, *by_size}):
            seeds = [run.seed for run, _ in by_size.get(size, [])]
            evaluations = [evaluation for _, evaluation in by_size.get(size, [])]
            macs = variant.cost.macs if size == variant.image_size else evaluations[0].macs
            if any(evaluation.macs_std is not None for evaluation in evaluations):
                macs = round(fmean(evaluation.macs for evaluation in evaluations))
            elif searches:
                macs = round(fmean(run.macs for run in searches))
            speeds = {
                speed.setup: speed
                for speed in self._speeds.get(variant.id, [])
                if speed.size == size or searches
                if speed.data_fingerprint == variant.data.fingerprint
            }
            results[size] = Result(
                variant,
                self.names.full(variant),
                size,
                macs,
                self.metric,
                evaluations,
                seeds,
                speeds,
                is_in_focus=variant in self._focus,
            )
        return results

    def _link(self, result: Result) -> None:
        variant = result.variant
        if baseline := variant.baseline:
            at_own_size = result.size == variant.image_size
            size = baseline.image_size if at_own_size else result.size
            result.baseline = self._by_size[baseline].get(size)
        if variant.is_frozen and variant.full_model.is_plain:
            result.original = self.result(variant.full_model)

    def _summary_row(self, result: Result) -> dict[str, Value]:
        variant, baseline = result.variant, result.baseline
        row = self._model_columns(result) | {"seeds": len(result.seeds)}
        changes: dict[str, Value] = {}
        for name in METRICS:
            mean = result.mean(name)
            row |= as_columns(name, mean) | {f"{name}_ci95": mean.half_width if mean else None}
            change = result.minus(baseline, name) if baseline else None
            changes |= as_columns(f"{name}_change", change)
        # One setup for the whole column, so that its numbers can be compared.
        speed = result.speeds.get(self.setups[0]) if self.setups else None
        paired = result.paired_seeds(baseline) if baseline else []
        return {
            **row,
            **self._cost_columns(result),
            "diverged": len(variant.diverged),
            "reference": baseline.label if baseline else None,
            "paired_seeds": len(paired) or None,
            "flops_saved": result.flops_saved,
            **changes,
            **as_columns("agreement", result.agreement),
            "images_per_s": speed.images_per_s if speed else None,
            "peak_memory_mib": speed.peak_memory_mib if speed else None,
            "hardware": speed.machine if speed else None,
            "timed_batch_size": speed.batch_size if speed else None,
            "seconds": fmean(run.seconds for run in variant.runs) if variant.runs else None,
            **self._other_columns(result),
            **_search_columns(variant.runs),
        }

    def _model_columns(self, result: Result) -> dict[str, Value]:
        variant = result.variant
        return {
            "variant": result.label,
            "image_size": variant.image_size,
            "eval_size": result.size,
            **{key: variant.settings.get(key) for key in _MODEL_COLUMNS},
        }

    def _cost_columns(self, result: Result) -> dict[str, Value]:
        params = result.variant.cost.params
        columns: dict[str, Value] = {"gmacs": result.macs / 1e9, "params": params}
        columns |= {"macs": result.macs, "macs_is_mean": result.has_mean_cost}
        if result.has_mean_cost:
            columns |= {name: result.recorded(name) for name in _MEAN_COST_FIELDS}
        return columns

    @cached_property
    def _setting_columns(self) -> list[str]:
        """The summary lists every setting that differs, even one that only follows from others."""
        keys = {key for variant in self.design.variants for key in variant.chosen_keys}
        listed = (*_MODEL_COLUMNS, DATASET, IMAGE_SIZE, IDENTITY)
        found = [*differing(self.design.variants, keys), *self.options.tuned]
        return [key for key in found if key not in listed]

    def _other_columns(self, result: Result) -> dict[str, Value]:
        variant = result.variant
        return {
            "label": result.name,
            "legend": self.legend[variant],
            "method": variant.method,
            "model": self.names.backbone(variant.anchor),
            DATASET: variant.dataset,
            "eval_split": variant.data.eval_split,
            "data_fingerprint": variant.data.fingerprint,
            "variant_id": variant.id,
            **{key: variant.settings.get(key) for key in self._setting_columns},
        }


def _search_columns(runs: list[RunRecord]) -> dict[str, Value]:
    """What the runs' searches found, if they all found the same."""
    first, *others = [run.search for run in runs] or [None]
    if first is None or any(other != first for other in others):
        return {}
    return {
        "found_image_size": first.found.image_size,
        "found_merge_after": tuple(first.found.merge_after),
        "found_merge_tokens": tuple(first.found.merge_tokens),
        "trials": first.trials,
    }


def _recorded_options(plans: list[PlanRecord]) -> dict[str, Any]:
    """Combine several studies' options. The first decides, but all labels and focuses apply."""
    each = [plan.report for plan in plans] or [ReportOptions()]
    is_one_study = len(distinct(plan.study for plan in plans)) == 1
    return each[0].model_dump() | {
        "tuned": distinct(key for options in each for key in options.tuned),
        "focus": distinct(word for options in each for word in options.focus),
        "labels": {word: text for options in each[::-1] for word, text in options.labels.items()},
        "include": each[0].include if is_one_study else [],
        "ranking": each[0].ranking if is_one_study else [],
    }


def _distance_from_typical(result: Result) -> tuple[float, float]:
    after = as_number(result.variant.settings.get("merge_after"))
    tokens = as_number(result.variant.settings.get("merge_tokens"))
    if after is None or tokens is None:
        return math.inf, abs((result.flops_saved or 0) - 50)
    return abs(after - result.variant.depth / 2), max(
        tokens / TYPICAL_TOKENS, TYPICAL_TOKENS / tokens
    )
