"""Expand a study's grids into points, and validate the settings of each."""

import itertools
import json
import math
from dataclasses import dataclass, replace
from typing import Any

from experiments.errors import UserError
from experiments.planning.pretrained import with_checkpoint_defaults
from experiments.settings.study import PATH_KEYS, Axes, StudyFile, dotted
from experiments.settings.tables import (
    BUDGET_KEYS,
    MERGING_KEYS,
    SEARCH_KEYS,
    WEIGHTS_KEYS,
    FitSettings,
    RunSettings,
    published_name,
)
from vit import cascades
from vit.budget import within_budget
from vit.config import ViTConfig
from vit.cost import estimate_cost
from vit.limits import check_image
from vit.patches import grid_shape
from vit.reducers.base import Reducer
from vit.reducers.registry import reducer_class
from vit.reducers.stages import REDUCER_KEYS, REDUCTION_KEYS, first_reducer, takes_softmax_axis
from vit.schedule_search import first_trial
from vit.validation import ImpossibleModel, SettingError

MAX_RUNS = 20_000
LISTED_POINTS = 10
_COSTS = ("model.gmacs", "model.flops_share", "model.merge_tokens")
# Each of these keys replaces others that say the same thing, and would win over it or clash.
_DISPLACES = {
    "model.size": ("model.width", "model.depth", "model.heads"),
    **dict.fromkeys(("model.gmacs", "model.flops_share"), (*_COSTS, "model.reducer_args.r")),
    "model.merge_tokens": _COSTS,
    "train.warmup": ("train.warmup_steps",),
}


@dataclass(frozen=True)
class Point:
    label: str  # the keys that its grid sets
    settings: RunSettings
    grid_names: tuple[str, ...]
    choice: dict[str, Any]  # the values of those keys
    seeds: tuple[int, ...]


def expand(study: StudyFile) -> tuple[list[Point], list[str]]:
    """The study's points, and a line for each impossible one that it chose to leave out."""
    chosen = [grid for grid in study.grids if not study.only or {*grid.names} & {*study.only}]
    grids = [_layered(study.sweep, grid.axes, study.overrides) for grid in chosen]
    seeds = [tuple(dict.fromkeys(grid.seeds or study.header.seeds)) for grid in chosen]
    runs = sum(len(s) * math.prod(map(len, g.values())) for s, g in zip(seeds, grids, strict=True))
    if runs > MAX_RUNS:
        raise UserError(f"{study.path} has {runs:,} runs, and the limit is {MAX_RUNS:,}. Split it.")

    points, impossible = [], []
    for own, grid, own_seeds in zip(chosen, grids, seeds, strict=True):
        shown = [key for key in grid if key in own.axes | study.sweep or len(grid[key]) > 1]
        for chosen_values in itertools.product(*grid.values()):
            choice = dict(zip(grid, chosen_values, strict=True))
            label = _label({key: choice[key] for key in shown})
            try:
                values = _applicable(_layered(study.base, dotted(choice)), own.axes, study)
                said = dotted({key: choice[key] for key in shown})
                kept = {key: value for key, value in said.items() if key in values}
                points.append(Point(_label(kept), _validated(values), own.names, kept, own_seeds))
            except ImpossibleModel as error:
                impossible.append(f"{label}: {error}")
            except ValueError as error:
                raise UserError(f"{study.path}, at {label}: {error}") from error

    impossible = list(dict.fromkeys(impossible))
    if impossible and not (study.header.skip_impossible and points):
        raise UserError(_impossible_message(study, impossible, bool(points)))
    return points, impossible


def _layered(*layers: dict[str, Any]) -> dict[str, Any]:
    """Each layer's keys win over those of the layers before it."""
    values: dict[str, Any] = {}
    for layer in layers:
        displaced = [key for chosen in layer for key in _DISPLACES.get(chosen, ())]
        values = {key: value for key, value in values.items() if key not in displaced} | layer
    return values


def _is_reducer_key(key: str) -> bool:
    table, name, *_ = key.split(".")
    return table == "model" and name in MERGING_KEYS


def _applicable(values: dict[str, Any], own: Axes, study: StudyFile) -> dict[str, Any]:
    """Drop the reducer settings that were meant for the study's other points."""
    reducer = values.get("model.reducer", "none")
    if reducer == "none":
        grids = [study.sweep | grid.axes for grid in study.grids]
        others_merge = any("model.reducer" in axes for axes in grids)
        if not any(f"model.{key}" in values for key in BUDGET_KEYS):
            others_merge |= any(f"model.{key}" in axes for key in BUDGET_KEYS for axes in grids)
        forgotten = any(map(_is_reducer_key, own)) or not others_merge
        if "model.reducer" in values and _lowers_resolution(values):
            unused = tuple(f"model.{key}" for key in (*REDUCER_KEYS, "hold_budget"))
            return {key: value for key, value in values.items() if not key.startswith(unused)}
        if "model.reducer" in values or not forgotten:
            return {key: value for key, value in values.items() if not _is_reducer_key(key)}
    elif isinstance(reducer, str) and not takes_softmax_axis(reducer):
        return {key: value for key, value in values.items() if key != "model.softmax_over"}
    return values


def _lowers_resolution(values: dict[str, Any]) -> bool:
    """With no reducer, a search or a cascade meets its budget by the image size alone."""
    has_budget = any(f"model.{key}" in values for key in BUDGET_KEYS)
    return has_budget and bool(values.get("model.search") or values.get("model.cascade"))


def _label(choice: dict[str, Any]) -> str:
    def text(key: str, value: Any) -> str:
        if isinstance(value, str):
            return published_name(value) if key in (*PATH_KEYS, *WEIGHTS_KEYS) else value
        return json.dumps(value, default=str, separators=(",", ":"))

    parts = [
        f"{key.removeprefix('model.reducer_args.').removeprefix('model.')}={text(key, value)}"
        for key, value in choice.items()
    ]
    return " ".join(parts) or "the study's own settings"


def _impossible_message(study: StudyFile, impossible: list[str], some_possible: bool) -> str:
    lines = [f"{study.path} has impossible points:", *impossible[:LISTED_POINTS]]
    if len(impossible) > LISTED_POINTS:
        lines.append(f"and {len(impossible) - LISTED_POINTS} more")
    advice = "\nTo leave such points out, put skip_impossible = true at the top of the study."
    return "\n  ".join(lines) + (advice if some_possible else "")


def _validated(values: dict[str, Any]) -> RunSettings:
    if has_budget := any(f"model.{key}" in values for key in BUDGET_KEYS):
        values = {"model.reducer": "adaptive"} | values
    settings = RunSettings.from_tables(_nested(with_checkpoint_defaults(values, has_budget)))
    settings = _with_implied_search(settings)
    _check_combination(settings, values)
    for size in settings.eval.sizes:
        try:
            grid_shape(size, settings.model.patch_size)
            check_image((size, size), settings.model.patch_size)
        except ImpossibleModel as error:
            raise ImpossibleModel(f"in eval.sizes, {error}") from None
    # Decoding the data can take long, so faults are found first, with one channel and one class.
    estimate_cost(resolved(settings)[1])
    return settings


def _nested(values: dict[str, Any]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for key, value in values.items():
        *path, last = key.split(".")
        table = tables
        for name in path:
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise SettingError(f"{key} is set, so {name} must be a table, not {table!r}")
        table[last] = value
    return tables


def _with_implied_search(settings: RunSettings) -> RunSettings:
    """A cascade is found on training images, and so is the budget of a reducer that varies."""
    model = settings.model
    if model.cascade:
        _check_search(settings, "cascade = true")
        if not settings.config().num_classes or settings.eval.probe == "knn":
            raise ImpossibleModel(
                "cascade = true needs a model with classes, to tell where it is unsure, and "
                'eval.probe = "knn" scores only features'
            )
        if model.search_images < cascades.FEWEST_IMAGES:
            raise SettingError(
                f"cascade = true needs search_images of at least {cascades.FEWEST_IMAGES}"
            )
        model = model.with_defaults("search_trials", "search_sizes")
        return replace(settings, model=model).with_model(search=True)
    if model.search:
        _check_search(settings, "search = true")
    elif model.has_budget and _varies_by_image(model.reducer):
        _check_search(settings, f"a budget for reducer {model.reducer!r}")
        sizes = [settings.data.image_size]
        return settings.with_model(search=True, search_trials=1, search_sizes=sizes)
    return settings


def _varies_by_image(reducer: str) -> bool:
    return reducer != "none" and getattr(reducer_class(reducer), "varies_by_image", False)


def _check_combination(settings: RunSettings, stated: dict[str, Any]) -> None:
    """Refuse a setting that needs another one, such as pretrained weights."""
    train, model = settings.train, settings.model
    if model.afterwards and model.reducer == "none" and not model.search:
        raise SettingError('afterwards = true needs a reducer, such as "adaptive", or gmacs')
    if train.teacher and "train.distill" not in stated:
        raise SettingError("train.teacher needs train.distill, its share of the loss")
    if train.distill and train.epochs and not (train.teacher or model.pretrained):
        raise SettingError("train.distill needs train.teacher or model.pretrained")
    if train.frozen_blocks and not model.pretrained:
        raise SettingError("train.frozen_blocks needs model.pretrained")
    if train.frozen_blocks > model.depth:
        raise SettingError(
            f"train.frozen_blocks = {train.frozen_blocks} is more than the {model.depth} blocks"
        )
    if settings.fit.model_dump(exclude_defaults=True):
        if not (model.pretrained or (model.afterwards and train.epochs)):
            raise SettingError("[fit] needs model.pretrained, or afterwards = true")
        if "fit.images" not in stated:
            raise SettingError("[fit] needs fit.images, the number of images to fit on")


def _check_search(settings: RunSettings, asked: str) -> None:
    """`asked` names the setting that calls for the search."""
    model = settings.model
    if not model.has_budget or model.merge_after or model.merge_tokens:
        raise SettingError(
            f"{asked} chooses merge_after and merge_tokens, so give it only a budget: gmacs or "
            "flops_share"
        )
    if not (model.afterwards if settings.train.epochs else model.pretrained):
        raise SettingError(
            f"{asked} needs weights that are trained already. Set afterwards = true to apply it "
            "after the training, or train.epochs = 0 with pretrained weights."
        )
    if settings.eval.sizes:
        raise SettingError(
            f"{asked} chooses its settings for one image size, and takes no eval.sizes. Set "
            "eval.sizes = [] in its grid."
        )


def resolved(
    settings: RunSettings, channels: int = 1, classes: int = 1
) -> tuple[RunSettings, ViTConfig]:
    """Put its schedule in place of a budget, and reset the settings that have nothing to act on.

    So all the ways to ask for one computation give the same settings, and the same id. The model
    that is returned with them is, for a search or a cascade, the one that it tries first.
    """
    model, train = settings.model, settings.train
    config = settings.config(channels, classes)
    if model.search:
        budget = model.gmacs, model.flops_share
        if model.cascade:
            config = cascades.first_passes(config, *budget)[0]
        else:
            config = first_trial(config, *budget, model.search_sizes or None)
        sizes = sorted({*model.search_sizes})
        settings = settings.with_model(hold_budget=model.reducer != "none", search_sizes=sizes)
    else:
        settings = replace(settings, model=model.with_defaults(*SEARCH_KEYS))
    if model.has_budget and not model.search:
        config = within_budget(config, model.gmacs, model.flops_share)
        schedule = config.model_dump(include=set(REDUCTION_KEYS))
        settings = settings.with_model(**schedule, gmacs=None, flops_share=None)
    reducer = first_reducer(config)
    if not ((reducer or model.search) and train.epochs):
        settings = settings.with_model(afterwards=False)
    if not (train.distill and train.epochs):
        settings = replace(settings, train=train.with_defaults("distill", "temperature", "teacher"))
    can_be_fitted = reducer and (reducer.has_weights or type(reducer).fit is not Reducer.fit)
    if not (can_be_fitted and settings.fit.images):
        settings = replace(settings, fit=FitSettings())

    if reducer and reducer.has_weights and settings.model.afterwards and not settings.fit.images:
        raise SettingError(
            f"reducer {model.reducer!r} has parameters, and afterwards = true would leave them "
            "random. Set fit.images to fit them."
        )
    if reducer and reducer.has_weights and settings.model.hold_budget:
        raise SettingError(
            f"hold_budget = true changes the token counts, but reducer {model.reducer!r} has "
            "weights for just one count"
        )
    if model.search and settings.fit.images:
        raise SettingError(
            f"the search does not fit reducer {model.reducer!r}. Set fit.images = 0."
        )
    return settings, config
