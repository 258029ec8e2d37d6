"""Figures along one axis: a swept setting, the evaluation size, or the course of training."""

from collections.abc import Iterable, Iterator

from analysis.captions import seed_note
from analysis.figures.lines import Layout, Line, panel_charts
from analysis.figures.style import Chart
from analysis.grouping import group_by
from analysis.methods import SHALLOWER
from analysis.metrics import METRICS
from analysis.results import Result
from analysis.statistics import Estimate, mean_over_seeds
from analysis.study import Study
from analysis.sweeps import Sweep
from analysis.variants import Value, as_number, show, value_order

_AXIS_LABELS = {"merge_after": "Merge after block", "patch_size": "Patch size (px)"}
# Each figure's name, title and metric, and the field of a record's curves that it draws.
_CURVES = [
    ("training_curves", "Training loss", METRICS["loss"], "train_loss"),
    ("accuracy_curves", "Accuracy during training", METRICS["top1"], "top1"),
]


def sweep_charts(study: Study, sweep: Sweep) -> Iterator[Chart]:
    """Chart the accuracy along a sweep, or the FLOPs saved if the study has only costs."""

    def score(result: Result) -> Estimate | None:
        if study.has_accuracy:
            return result.score
        return None if result.flops_saved is None else Estimate(result.flops_saved)

    def value(result: Result) -> Value:
        return result.variant.settings.get(sweep.key)

    def panel(result: Result) -> str:
        return study.names.backbone(result.variant.anchor, sweep.keys)

    singles = sweep.singles if study.has_accuracy else []
    candidates = [*sweep.series, *([single] for single in singles)]
    scored = [kept for series in candidates if (kept := [r for r in series if score(r)])]
    panels = {panel(series[0]) for series in scored if len(series) > 1}
    drawn = [series for series in scored if panel(series[0]) in panels]
    results = [result for series in drawn for result in series]
    if not results or len(results) == 2 < len(study.results):
        return  # Two points of a larger study read better in the table.

    positions, log_x = _positions({value(result) for result in results}, sweep.key)
    lines = [
        Line(
            panel(series[0]),
            study.names.line([result.variant for result in series], sweep.keys),
            [(positions[value(r)], y) for r in series if (y := score(r))],
            series[-1].variant.method,  # A sweep of sizes ends at the full model.
            any(result.is_in_focus for result in series),
            series[0].variant.family,
        )
        for series in drawn
    ]
    levels = {panel(r): r.baseline.score for r in results if r.baseline and r.baseline.score}
    layout = Layout(
        x_label=_AXIS_LABELS.get(sweep.key, sweep.title),
        y_label=METRICS[study.metric].label if study.has_accuracy else "FLOPs saved (%)",
        note=seed_note(results),
        ticks={x: _tick(setting, positions) for setting, x in positions.items()},
        log_x=log_x,
        joined=all(as_number(setting) is not None for setting in positions),
        levels=levels if study.design.is_reducer_key(sweep.key) else {},
        limits=METRICS[study.metric].limits,
    )
    measure = "accuracy" if study.has_accuracy else "flops_saved"
    yield from panel_charts(f"{measure}_vs_{sweep.name}", sweep.title, lines, layout)


def size_charts(study: Study) -> Iterator[Chart]:
    by_variant = group_by(study.results_at_all_sizes, lambda result: result.variant)
    resized = [result for result in study.results if by_variant[result.variant][1:]]
    # The softmax's axis decides whether a merger's outputs grow with N, so each axis is shown.
    results = _representatives(study, resized, apart="softmax_over")
    points: dict[Result, list[tuple[float, Estimate]]] = {
        result: [(r.size, r.score) for r in by_variant[result.variant] if r.score]
        for result in results
    }
    lines = _lines(study, points)
    ticks = {x: show(x) for line in lines for x, _ in line.points}
    metric = METRICS[study.metric]
    layout = Layout(
        "Evaluation size (px)", metric.label, seed_note(results), ticks, limits=metric.limits
    )
    yield from panel_charts("accuracy_vs_eval_size", "Evaluation at other sizes", lines, layout)


def curve_charts(study: Study) -> Iterator[Chart]:
    results = _representatives(study, [r for r in study.results if r.variant.runs])
    for name, title, metric, field in _CURVES:
        lines = _lines(study, {result: _mean_curve(result, field) for result in results})
        lines = [line for line in lines if len(line.points) > 1]
        layout = Layout("Epoch", metric.label, seed_note(results), limits=metric.limits)
        yield from panel_charts(name, title, lines, layout)


def _representatives(study: Study, results: list[Result], apart: str = "") -> list[Result]:
    """Choose each full ViT, one shallower version, and the most typical variant of each reducer.

    Variants that differ in the setting `apart` count as different reducers.
    """

    def kind(result: Result) -> tuple[object, ...]:
        variant = result.variant
        is_shallower = variant.family == SHALLOWER
        model = study.design.backbone(variant.anchor if is_shallower else variant)
        return model, is_shallower, variant.reducer, variant.settings.get(apart)

    typical = {study.most_typical(group) for group in group_by(results, kind).values()}
    return [result for result in results if result in typical or result.is_in_focus]


def _lines(study: Study, points: dict[Result, list[tuple[float, Estimate]]]) -> list[Line]:
    return [
        Line(
            study.names.backbone(result.variant.anchor),
            study.names.line([result.variant]),
            own,
            result.variant.method,
            result.is_in_focus,
        )
        for result, own in points.items()
    ]


def _mean_curve(result: Result, field: str) -> list[tuple[float, Estimate]]:
    """Return the mean over seeds at each epoch that all of them recorded."""
    recorded = (run.curves for run in result.variant.runs)
    curves = [dict(zip(each.epoch, getattr(each, field), strict=True)) for each in recorded]
    points = []
    for epoch in sorted(curves[0]):
        values = [value for curve in curves if (value := curve.get(epoch)) is not None]
        if len(values) == len(curves):
            points.append((epoch, mean_over_seeds(values)))
    return points


def _tick(value: Value, values: Iterable[Value]) -> str:
    """A switch that is off has no value, and shows as false beside one that is on."""
    if value is None:
        return show(False) if any(other is True for other in values) else "unset"
    return show(value)


def _positions(values: set[Value], key: str) -> tuple[dict[Value, float], bool]:
    """Return where each value lies on the x axis, and whether that axis is logarithmic."""
    ordered = sorted(values, key=value_order)
    numbers = [number for value in ordered if (number := as_number(value)) is not None]
    if len(numbers) < len(ordered):
        return {value: rank for rank, value in enumerate(ordered)}, False
    is_geometric = key != "merge_after" and 0 < 4 * numbers[0] <= numbers[-1]
    return dict(zip(ordered, numbers, strict=True)), is_geometric
