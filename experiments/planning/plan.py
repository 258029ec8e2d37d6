"""Turn a study into its variants and runs, each with its id and its cost."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from experiments.data.prepare import known_info, prepare
from experiments.data.prepared import DataInfo, PreparedData
from experiments.errors import UserError
from experiments.planning.design import design_record
from experiments.planning.entry import with_found_schedule
from experiments.planning.grid import Point, expand, resolved
from experiments.planning.job import Job, variant_fields
from experiments.planning.pretrained import (
    Weights,
    checked_head_size,
    find_weights,
    teacher_config,
    teacher_identity,
    teacher_rows,
    weights_warnings,
)
from experiments.planning.probes import behaviour_of
from experiments.planning.user_code import installed_source, reducer_sources, search_in
from experiments.settings.study import StudyFile
from experiments.settings.tables import DataSettings, FitSettings, RunSettings
from experiments.store.records import Record, new_record
from storage.defaults import changed
from vit import cascades
from vit.config import ViTConfig
from vit.cost import Cost, estimate_cost
from vit.schedule_search import FEWEST_IMAGES
from vit.trunk import trunk_depth

Log = Callable[[str], None]
# Raise this when code that no probe sees, such as the data's pipeline, comes to compute something
# else. Then rerun the records.
RECIPE_VERSION = 1
CASCADE_PASSES = 5  # Its first passes and the unmerged model together cost about this many of one.


@dataclass(frozen=True)
class PlannedVariant:
    point: Point
    settings: RunSettings  # the point's, with a schedule in place of a budget
    config: ViTConfig
    info: DataInfo
    data: PreparedData | None  # None in a dry run whose images are not at hand
    weights: Weights | None
    teacher: Weights | None
    teacher_config: ViTConfig | None
    parent: "PlannedVariant | None"  # the unmerged variant, if this one merges afterwards

    @cached_property
    def id(self) -> str:
        """Hash the settings that differ from the released defaults, the weights and user code."""
        settings, reducer = self.settings.recorded(), self.settings.model.reducer
        for key in ("pretrained", "like", "mean", "std"):  # Weights count by their content.
            del settings["model"][key]
        if set(self.settings.eval.sizes) <= {self.settings.data.image_size}:
            del settings["model"]["hold_budget"]  # It changes no result at the model's own size.
        inputs = dict(self.user_sources)
        if ":" in reducer and not reducer_sources(reducer):
            inputs[reducer] = installed_source(reducer)
        if self.weights:
            inputs["weights"] = self.weights.digest.encode()
        if settings["train"].pop("teacher") and self.teacher and self.teacher_config:
            inputs["teacher"] = teacher_identity(self.teacher, self.teacher_config)
        digests = {
            name: hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()
            for name, content in inputs.items()
        }
        return _digest([RECIPE_VERSION, changed(settings), digests])

    @cached_property
    def user_sources(self) -> dict[str, bytes]:
        taught_by = self.teacher_config.reducer if self.teacher_config else "none"
        return reducer_sources(self.settings.model.reducer) | reducer_sources(taught_by)

    @cached_property
    def cost(self) -> Cost:
        return estimate_cost(self.config)

    @cached_property
    def work(self) -> int:
        """The multiply-adds of one run. A training step costs about three forward passes."""
        train, images = self.settings.train, self.info.train_images
        trained = 0 if self.parent else train.steps(images) * min(images, train.batch_size)
        passes = 3 * trained + images * (self.settings.eval.probe == "knn") + self.info.eval_images
        if (model := self.settings.model).search:
            trials = CASCADE_PASSES if model.cascade else model.search_trials
            passes += trials * min(images, model.search_images)
        teaching = estimate_cost(self.teacher_config).macs * trained if self.teacher_config else 0
        return self.cost.macs * passes + teaching

    @property
    def sharing_key(self) -> tuple[object, ...] | None:
        """Frozen variants with the same key compute the same activations in their first blocks."""
        settings, model = self.settings, self.settings.model
        if self.weights is None or settings.train.epochs or model.search:
            return None
        arithmetic = settings.precision, settings.train.batch_size
        return self.weights.digest, settings.data, model.patch_size, model.depth, arithmetic

    def cost_record(self) -> Record:
        fields = variant_fields(self.id, self.settings, self.info, self.config)
        if self.settings.model.search:  # Only its runs know the schedule.
            fields["token_counts"] = None
        for key in ("auto_precision", "throughput_batches"):  # `throughput` has no study file.
            if value := getattr(self.settings.runtime, key):
                fields[key] = value
        return new_record("cost", **fields)

    @cached_property
    def probed_record(self) -> Record:
        """The cost record with what today's code computes, to compare stored runs with."""
        return self.cost_record() | {"behaviour": behaviour_of(self.settings, self.teacher)}


@dataclass(frozen=True)
class Run:
    variant: PlannedVariant
    seed: int

    @cached_property
    def id(self) -> str:
        return _digest([self.variant.id, self.seed, self.variant.info.fingerprint])

    @property
    def parent(self) -> "Run | None":
        """The run whose trained weights this one scores."""
        return Run(self.variant.parent, self.seed) if self.variant.parent else None

    @property
    def label(self) -> str:
        return f"{self.variant.point.label} seed={self.seed}"


@dataclass(frozen=True)
class Plan:
    study: StudyFile
    variants: list[PlannedVariant]
    runs: list[Run]
    grids: dict[str, list[str]]  # the ids of each named grid's variants

    @property
    def user_sources(self) -> dict[str, bytes]:
        return {path: text for each in self.variants for path, text in each.user_sources.items()}

    def job(self, run: Run) -> Job:
        variant = run.variant
        assert variant.data is not None, "a dry run's plan has no jobs"
        names = self.study.name, run.label, run.id, variant.id
        shared = self._shared_depths.get(variant.sharing_key, ())
        inputs = variant.settings, variant.data, variant.weights
        parent = self.job(run.parent) if run.parent else None
        return Job(*names, run.seed, *inputs, shared, parent, variant.teacher)

    @cached_property
    def _shared_depths(self) -> dict[object, tuple[int, ...]]:
        """The depths at which variants keep their activations, because another one needs them."""
        depths = defaultdict(list)
        for variant in self.variants:
            if key := variant.sharing_key:
                depths[key].append(trunk_depth(variant.config))
        # Whichever runs first, no other goes further than the second deepest.
        return {key: tuple(sorted(set(sorted(each)[:-1]) - {0})) for key, each in depths.items()}

    def records(self) -> list[Record]:
        runs: list[dict[str, Any]] = [
            {"run_id": run.id, "variant_id": run.variant.id, "seed": run.seed, "label": run.label}
            for run in self.runs
        ]
        costs = [v.probed_record if self.runs else v.cost_record() for v in self.variants]
        plan = new_record(
            "plan",
            study=self.study.name,
            description=self.study.header.description,
            runs=runs,
            report=self.study.report.model_dump(exclude_defaults=True),
            grids=self.grids,
            comparisons=[comparison.model_dump() for comparison in self.study.comparisons],
            variants=design_record(self.study, costs, {v.id: v.point for v in self.variants}),
        )
        return [plan, *costs]


def make_plan(study: StudyFile, *, dry: bool = False, log: Log = print) -> Plan:
    """Prepare the data and name every run. A dry plan neither downloads nor caches pixels."""
    search_in(study.path.parent, Path())
    points, left_out = expand(study)
    if left_out:
        log(f"Left out {len(left_out)} impossible points, such as {left_out[0]}")
    log_once = cache(log)  # Variants at several image sizes have the same to say of their data.

    @cache
    def data_for(settings: DataSettings) -> tuple[DataInfo, PreparedData | None]:
        if dry and (info := known_info(settings)):
            return info, None
        data = prepare(settings, decode=not dry, log=log_once)
        return data.info, data

    def variant_at(point: Point) -> PlannedVariant:
        settings, weights = with_found_schedule(point.settings, study), None
        info, data = data_for(settings.data)
        classes = info.num_classes
        if settings.model.pretrained:
            weights = find_weights(settings.model.pretrained, settings.model)
            # Images are made grey or RGB for weights that take either. Other weights adapt to them.
            if (channels := weights.checkpoint.settings["in_channels"]) in (1, 3):
                info = replace(info, channels=channels)
                data = data and replace(data, info=info)
            for warning in weights_warnings(weights.checkpoint, settings, info):
                log_once(warning)
            classes = checked_head_size(weights.checkpoint, settings, info, data)
        try:
            settings, config = resolved(settings, info.channels, classes)
            fewest = cascades.FEWEST_IMAGES if settings.model.cascade else FEWEST_IMAGES
            if settings.model.search and info.train_images < fewest:
                raise ValueError(
                    f"the search needs {fewest} training images, and the data has "
                    f"{info.train_images}"
                )
        except ValueError as error:
            raise UserError(f"{study.path}, at {point.label}: {error}") from error

        teacher = taught_by = parent = None
        if settings.train.distill:
            named = settings.train.teacher
            teacher = find_weights(named, key="train.teacher") if named else weights
        if teacher and data:
            teacher_rows(teacher.checkpoint, settings, data.classes)  # It must know the classes.
        if teacher:
            taught_by = teacher_config(teacher.checkpoint, settings, info.channels)
        if settings.model.afterwards:
            unmerged = replace(settings, model=settings.model.unmerged(), fit=FitSettings())
            label = f"unmerged, for {point.label}"
            parent = variant_at(replace(point, label=label, settings=unmerged))
        return PlannedVariant(
            point, settings, config, info, data, weights, teacher, taught_by, parent
        )

    asked = [variant_at(point) for point in points]
    variants: dict[tuple[str, str | None], PlannedVariant] = {}
    by_seed: dict[int, dict[str, Run]] = defaultdict(dict)
    for variant in asked + [variant.parent for variant in asked if variant.parent]:
        first = variants.setdefault((variant.id, variant.info.fingerprint), variant)
        for run in (Run(first, seed) for seed in variant.point.seeds):
            by_seed[run.seed].setdefault(run.id, run)
    runs = [run for of_seed in by_seed.values() for run in of_seed.values()]
    grids = {
        name: list(dict.fromkeys(each.id for each in asked if name in each.point.grid_names))
        for name in dict.fromkeys(name for point in points for name in point.grid_names)
    }
    return Plan(study, list(variants.values()), runs, grids)


def _digest(value: Any) -> str:
    text = json.dumps(_whole_floats_as_ints(value), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _whole_floats_as_ints(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole_floats_as_ints(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_floats_as_ints(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
