"""Accuracy against FLOPs and against throughput."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.captions import seed_note, sentences
from analysis.figures import style
from analysis.figures.lines import MOST_FIGURES
from analysis.figures.style import Chart, Look, axis_label, looks_in
from analysis.grouping import group_by
from analysis.methods import UNMERGED
from analysis.metrics import DEFAULT_METRIC, METRICS, lower_is_better
from analysis.results import Result
from analysis.statistics import seed_means
from analysis.study import Study
from analysis.variants import DATASET

DETAIL_POINTS = 15  # how far below the best score a close-up reaches
MOST_NAMED_MODELS = 6
MOST_POINTS = 10  # that one panel against throughput can tell apart
_BACKGROUND = "0.72"
# A letter's size and the room that a marker needs, as shares of the axes' width and height.
LETTER, CLEARANCE = np.array([0.02, 0.05]), np.array([0.018, 0.026])
_GREY = Look(style.GREY, "o", dashes="")


def plot_tradeoff(
    data: pd.DataFrame,
    ax: Axes,
    x: str = "gmacs",
    y: str = DEFAULT_METRIC,
    looks: Mapping[Any, Look] | None = None,
    at_least: float = -math.inf,
) -> dict[str, Artist]:
    """Draw `y` against a cost, and return the legend's entries.

    A line joins each method's best variants to the unmerged model, and a dot marks each of the
    others. `data` is as from `analysis.load`, or a study's summary. Scores under `at_least`
    stay out of view, though lines go on towards them.
    """
    everything = seed_means(data[data["eval_size"] == data["image_size"]], y).reset_index(drop=True)
    shown = everything[everything[y] >= at_least]
    looks = looks or looks_in(everything, "legend")
    unmerged = everything[everything["method"] == UNMERGED]
    legend: dict[str, Artist] = {}
    marks: dict[str, Artist] = {}
    lines: list[tuple[pd.DataFrame, dict[str, Any]]] = []
    for name, members in everything.groupby("legend", sort=False):
        look, is_unmerged = looks[name], members.index.isin(unmerged.index).all()
        stroke = {"linestyle": ":", "zorder": 5} if is_unmerged else {}
        is_seen = bool((members[y] >= at_least).any())
        for _, curve in members.groupby(DATASET if is_unmerged else "model"):
            best = pareto_front(curve, x, y)
            full_model = unmerged[unmerged["model"].isin(curve["model"])].drop(
                curve.index, errors="ignore"
            )
            ending = full_model[_cost(full_model, x) > _cost(best, x).max()]
            thin = look.line(**stroke | {"marker": "", "linewidth": 0.9, "zorder": 2})
            lines.append((pd.concat([best, ending]), thin))
            is_seen |= bool((ending[y] >= at_least).any())

            curve = curve[curve[y] >= at_least]
            is_marked = curve.index.isin(best.index) | is_unmerged | curve.get("focus", False)
            is_marked |= _is_mean(curve, x)
            marked = curve[is_marked]
            marks |= _add_markers(ax, marked, x, y, look, zorder=stroke.get("zorder"))
            marks |= _add_dots(ax, curve[~is_marked], x, y, look)
            marks |= style.add_intervals(ax, marked, x, y, look.colour)
            if "focus" in curve and 0 < len(in_focus := curve[curve["focus"]]) < len(members):
                marks |= _add_rings(ax, in_focus, x, y, look)
        if is_seen:
            is_hollow = _is_mean(members, x).all()
            legend[str(name)] = look.symbol(**stroke, **look.hollow if is_hollow else {})

    if shown[x].max() > 6 * shown[x].min():
        ax.set_xscale("log")
        style.use_plain_log_ticks(ax.xaxis, list(shown[x]))
    ax.margins(0.07, 0.08)
    ax.set(xlabel=axis_label(x), ylabel=axis_label(y), xlim=ax.get_xlim(), ylim=ax.get_ylim())
    # The lines come after the limits are fixed, since they may lead to scores out of view.
    for points, options in lines:
        ax.plot(points[x], points[y], **options)
    _name_models(ax, unmerged[unmerged[y] >= at_least], shown, x, y)
    return legend | dict(sorted(marks.items(), reverse=True))


def flops_charts(study: Study) -> Iterator[Chart]:
    x = "gmacs" if study.flops_unit == "GFLOPs" else "mmacs"
    for notes, results in _by_dataset(study):
        data = tradeoff_rows(study, results)
        metric = METRICS[study.metric]
        subject = "Accuracy" if metric.unit == "%" else metric.title
        names = "accuracy_vs_flops", f"{subject} against FLOPs"
        yield from _charts(*names, data, x, study.metric, [seed_note(results), *notes])
        if data["agreement"].count() > 1:
            notes = ["Bars give 95% Wilson intervals over the images", *notes]
            yield from _charts("agreement_vs_flops", "Agreement", data, x, "agreement", notes)


def throughput_charts(study: Study) -> Iterator[Chart]:
    """Speeds bunch up, so many variants get a chart for each model and a panel for each method."""
    names = "accuracy_vs_throughput", "Throughput"
    for setup, (of_data, results) in product(study.setups, _by_dataset(study)):
        timed = [result for result in results if setup in result.speeds]
        speeds = [result.speeds[setup].images_per_s for result in timed]
        data = tradeoff_rows(study, timed).assign(images_per_s=speeds)
        timing = f"Inference was timed at batch size {setup.batch_size} on {setup.machine}"
        notes = [seed_note(timed), timing, *of_data]
        if len(timed) <= MOST_POINTS:
            yield from _charts(*names, data, "images_per_s", study.metric, notes) if timed else ()
            continue
        models = [rows for _, rows in data.groupby("model", sort=False)]
        for rank, rows in enumerate(sorted(models, key=len, reverse=True)[:MOST_FIGURES]):
            near = rows[rows[study.metric] >= _detail_limit(rows, study.metric)]
            caption = sentences(
                "Each panel shows one method, and a line joins its best variants",
                f"Variants over {DETAIL_POINTS} points below the best are only in the table"
                * (len(near) < len(rows)),
                *notes,
            )
            # A few points of a larger study read better in the table.
            if (near["method"] != UNMERGED).sum() > 2 * (rank > 0):
                yield Chart(*names, caption, partial(_draw_by_method, near, study.metric))


def tradeoff_rows(study: Study, results: list[Result]) -> pd.DataFrame:
    rows = study.rows(results)
    return rows.assign(mmacs=rows["macs"] / 1e6, focus=[result.is_in_focus for result in results])


def _by_dataset(study: Study) -> Iterator[tuple[list[str], list[Result]]]:
    """Yield each dataset's results, with a note that names it if the study has several."""
    by_data = group_by((r for r in study.results if r.score), lambda r: r.variant.dataset)
    for name, results in sorted(by_data.items(), key=lambda item: -len(item[1])):
        yield [f"The data is {name}"] * (len(by_data) > 1), results


def _charts(
    name: str, title: str, data: pd.DataFrame, x: str, y: str, notes: list[str]
) -> Iterator[Chart]:
    """Yield the chart, and a close-up if a few poor scores squeeze the rest together."""
    caption = sentences(
        "A line joins a method's best variants on one model, and dots mark the others", *notes
    )
    draw = partial(draw_tradeoff, data, x, y)
    yield Chart(name, title, caption, draw)
    if math.isfinite(at_least := _detail_limit(data, y)):
        caption = f"This shows the variants within {DETAIL_POINTS} points of the best. {caption}"
        yield Chart(f"{name}_detail", f"{title}, in detail", caption, partial(draw, at_least))


def _detail_limit(data: pd.DataFrame, y: str) -> float:
    """Return the lowest score that a close-up shows, or minus infinity if none is needed."""
    at_least = float(data[y].max()) - DETAIL_POINTS
    is_squeezed = data[y].min() < at_least - DETAIL_POINTS / 2 and (data[y] >= at_least).sum() > 3
    return at_least if is_squeezed and not lower_is_better(y) else -math.inf


def _draw_by_method(data: pd.DataFrame, y: str) -> Figure:
    """Draw one model's scores against throughput, with each method in front of all the others."""
    x = "images_per_s"
    unmerged = data[data["method"] == UNMERGED]
    methods = list(data.drop(unmerged.index).groupby("legend", sort=False))
    columns = min(len(methods), 2 if len(methods) <= 4 else 3)
    height = 1.0 if len(methods) > columns else 1.6
    labels, model = (axis_label(x), axis_label(y)), data["model"].iloc[0]
    figure, axes = style.new_panels(
        len(methods), columns, height, labels, model, sharex=True, sharey=True
    )
    plain = Look(style.BLACK, "o", dashes="")
    legend: dict[str, Artist] = {name: plain.symbol() for name in unmerged["legend"]}
    for ax, (name, rows) in zip(axes, methods, strict=True):
        others = data.drop([*rows.index, *unmerged.index])
        ax.scatter(others[x], others[y], 4, _BACKGROUND, linewidths=0, zorder=1.5)
        if len(others):
            legend["Other methods"] = _GREY.symbol(color=_BACKGROUND, markersize=3)
        look, best = looks_in(rows, "legend")[name], pareto_front(rows, x, y)
        ax.plot(unmerged[x], unmerged[y], **plain.small(zorder=5))
        ax.plot(best[x], best[y], **look.line(linewidth=0.9))
        beaten = rows.drop(best.index)
        ax.plot(beaten[x], beaten[y], **look.small(linestyle="", alpha=style.FAINT, zorder=2))
        if len(beaten):
            legend["Faint: not its best"] = _GREY.symbol(marker="s", alpha=style.FAINT)
        legend |= style.add_intervals(ax, best, x, y, look.colour)
        ax.set_title(style.drawable(str(name), 56 // columns), loc="left", pad=3, fontsize=7)
        ax.margins(0.1)
        ax.locator_params(nbins=4)
    if legend:
        style.add_legend(figure, legend)
    return figure


def draw_tradeoff(
    data: pd.DataFrame, x: str, y: str, at_least: float = -math.inf, height: float = 2.45
) -> Figure:
    figure = style.new_figure(height)
    style.add_legend(figure, plot_tradeoff(data, figure.subplots(), x, y, at_least=at_least))
    return figure


def _is_mean(rows: pd.DataFrame, x: str) -> "pd.Series[bool]":
    is_known = "macs_is_mean" in rows and x != "images_per_s"
    return rows["macs_is_mean"].astype(bool) if is_known else pd.Series(False, rows.index)


def _add_markers(
    ax: Axes, rows: pd.DataFrame, x: str, y: str, look: Look, zorder: Any = None
) -> dict[str, Artist]:
    """Draw a marker for each row, which is hollow if its cost is a mean."""
    options: dict[str, Any] = look.line(linestyle="") | ({"zorder": zorder} if zorder else {})
    is_mean = _is_mean(rows, x)
    ax.plot(rows[x][~is_mean], rows[y][~is_mean], **options)
    if not is_mean.any():
        return {}
    ax.plot(rows[x][is_mean], rows[y][is_mean], **options | look.hollow)
    return {style.MEAN_COST: _GREY.symbol(**_GREY.hollow)}


def _add_dots(ax: Axes, rows: pd.DataFrame, x: str, y: str, look: Look) -> dict[str, Artist]:
    """Draw the variants that are not among their method's best as faint dots."""
    dots = {"marker": ".", "markeredgewidth": 0, "alpha": look.opacity / 2, "zorder": 2}
    ax.plot(rows[x], rows[y], **look.line(**dots, linestyle="", markersize=4.5))
    return {"Other variants": _GREY.symbol(**dots | {"alpha": 0.6})} if len(rows) else {}


def _add_rings(ax: Axes, rows: pd.DataFrame, x: str, y: str, look: Look) -> dict[str, Artist]:
    """Ring the variants in focus, to tell them from the others of their method."""
    ax.scatter(rows[x], rows[y], 70, "none", edgecolors=look.colour, zorder=3)
    ring = {"markerfacecolor": "none", "markeredgecolor": style.GREY, "markersize": 8}
    return {"In focus": _GREY.symbol(**ring, markeredgewidth=1)}


def _name_models(ax: Axes, unmerged: pd.DataFrame, shown: pd.DataFrame, x: str, y: str) -> None:
    """Name each unmerged model beside its point, if there is a place where that hides nothing."""
    if not 1 < len(unmerged) <= MOST_NAMED_MODELS:
        return
    to_axes = (ax.transScale + ax.transLimits).transform
    taken = [(point, CLEARANCE) for point in to_axes(shown[[x, y]].to_numpy(float))]
    # Lines fall to the right against throughput, and to the left against FLOPs.
    away = 1 if x == "images_per_s" else -1
    sides = [(away, 1), (0, 1), (-away, -1), (-away, 1), (1, 0), (-1, 0), (0, -1), (away, -1)]
    points = to_axes(unmerged[[x, y]].to_numpy(float))
    for point, model in zip(points, unmerged["model"], strict=True):
        name = style.drawable(model, 30)
        half = LETTER * (max(map(len, name.split("\n"))), name.count("\n") + 1) / 2
        for side in sides:
            centre = point + side * (half + 1.01 * CLEARANCE)
            is_inside = (abs(centre - 0.5) + half <= 0.52).all()
            if is_inside and all((abs(centre - at) >= half + room).any() for at, room in taken):
                taken.append((centre, half))
                ax.text(
                    point[0] + side[0] * CLEARANCE[0],
                    centre[1],
                    name,
                    ha=("right", "center", "left")[side[0] + 1],
                    va="center",
                    transform=ax.transAxes,
                    path_effects=style.HALO,
                    zorder=6,
                )
                break


def _cost(points: pd.DataFrame, x: str) -> "pd.Series[float]":
    return -points[x] if x == "images_per_s" else points[x]


def pareto_front(points: pd.DataFrame, x: str, y: str) -> pd.DataFrame:
    """Return the rows that no other beats at the same or a lower cost, cheapest first."""
    losses = points[y] if lower_is_better(y) else -points[y]
    ranked = pd.DataFrame({"cost": _cost(points, x), "loss": losses})
    best_so_far = ranked.iloc[::-1].sort_values(["cost", "loss"])["loss"].cummin()
    return points.loc[best_so_far.drop_duplicates().index]
