"""Accuracy against FLOPs and against throughput, with the Pareto front."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure

from analysis.captions import seed_note, sentences
from analysis.figures import style
from analysis.figures.families import family_colours, family_names
from analysis.figures.style import Chart
from analysis.grouping import distinct, group_by
from analysis.intervals import Estimate
from analysis.labels import UNMERGED
from analysis.results import Result
from analysis.settings import DATASET
from analysis.study import Study, pareto_front

TOP1_LABEL = "Top-1 accuracy (%)"
DETAIL_POINTS = 15  # how far below the best score a close-up reaches
MARKER_AREA = 22  # in square points
COVERED = 0.015  # A marker this near another, as a share of each axis, is behind it.


@dataclass(frozen=True)
class Point:
    result: Result
    x: float
    y: Estimate


@dataclass(frozen=True)
class Plane:
    x_label: str
    y_label: str
    notes: list[str]
    cost_sign: int = 1
    """-1 where more of x is better."""


def flops_charts(study: Study) -> Iterator[Chart]:
    """The headline figure first."""
    label = f"{study.flops_unit} per image (multiply-adds)"
    for notes, results in _by_dataset(study):
        points = [Point(r, r.macs / study.flops_scale, r.top1) for r in results if r.top1]
        plane = Plane(label, TOP1_LABEL, [seed_note(results), *notes])
        yield from _charts(study, "accuracy_vs_flops", "Accuracy against FLOPs", points, plane)

        points = [Point(r, r.macs / study.flops_scale, r.agreement) for r in results if r.agreement]
        if len(points) > 1:
            notes = ["95% bootstrap intervals over images", *notes]
            plane = Plane(label, "Agreement with unmerged (%)", notes)
            yield from _charts(study, "agreement_vs_flops", "Agreement", points, plane)


def throughput_charts(study: Study, machine: str) -> Iterator[Chart]:
    for notes, results in _by_dataset(study):
        timed = [result for result in results if machine in result.speeds]
        points = [Point(r, r.speeds[machine].images_per_s, r.top1) for r in timed if r.top1]
        notes = [seed_note(timed), machine, *notes]
        plane = Plane("Inference throughput (images/s)", TOP1_LABEL, notes, cost_sign=-1)
        yield from _charts(study, "accuracy_vs_throughput", "Throughput", points, plane)


def _by_dataset(study: Study) -> Iterator[tuple[list[str], list[Result]]]:
    """Scores on different data share no Pareto front. A note names the data if they differ."""
    by_data = group_by((r for r in study.results if r.top1), lambda r: r.variant.settings[DATASET])
    for name, results in sorted(by_data.items(), key=lambda item: -len(item[1])):
        yield [f"Data: {name}"] * (len(by_data) > 1), results


def _charts(
    study: Study, name: str, title: str, points: list[Point], plane: Plane
) -> Iterator[Chart]:
    """The chart, and a close-up if a few poor scores squeeze the rest together."""
    if not points:
        return
    caption = sentences(
        "A line joins the best variants of one method on one model, and the grey band is the "
        "Pareto front of them all",
        *plane.notes,
    )
    yield Chart(name, title, caption, partial(_draw, study, points, points, plane))
    scores = [point.y.value for point in points]
    best = [point for point in points if point.y.value >= max(scores) - DETAIL_POINTS]
    if max(scores) - min(scores) > 1.5 * DETAIL_POINTS and len(best) > 3:
        caption = f"The variants within {DETAIL_POINTS} points of the best. {caption}"
        draw = partial(_draw, study, best, points, plane)
        yield Chart(f"{name}_detail", f"{title}, in detail", caption, draw)


def _draw(study: Study, points: list[Point], everything: list[Point], plane: Plane) -> Figure:
    """Lines go on towards those of `everything` that lie outside the view of `points`."""
    names = family_names(study)
    family, colours = names.__getitem__, family_colours(names)

    def model(point: Point) -> str:
        return study.labels.backbone(study.design.anchor(point.result.variant))

    # Shapes stand for models where there are a few, and otherwise repeat what the colours say.
    models = distinct(map(model, everything))
    colours_suffice = len(set(colours.values())) == len(colours)
    by_model = colours_suffice and 1 < len(models) <= len(style.MARKERS)
    shapes = dict(zip(models if by_model else colours, itertools.cycle(style.MARKERS)))

    points = sorted(points, key=lambda point: point.result.variant.is_plain)  # plain ViTs on top
    figure = style.new_figure(height=2.45)
    ax = figure.subplots()
    sns.scatterplot(
        x=[point.x for point in points],
        y=[point.y.value for point in points],
        hue=[family(point.result) for point in points],
        style=[model(point) if by_model else family(point.result) for point in points],
        palette=colours,
        markers=shapes,
        linewidth=0.4,
        legend=False,
        zorder=3,
        ax=ax,
    )
    markers = ax.collections[0]
    legend: dict[str, Artist] = {}
    families = group_by(points, lambda point: family(point.result))
    for name in (name for name in colours if name in families):
        members = families[name]
        style.add_intervals(ax, [(point.x, point.y) for point in members], colours[name])
        legend[name] = (
            style.symbol(colours[name], stroke=2.5)
            if by_model
            else style.symbol(colours[name], shapes[name], stroke=0.9)
        )
    steps = ax.step(*_front(points, plane), where="post", color="0.85", linewidth=3.5, zorder=1)
    legend["Pareto front"] = steps[0]
    if by_model:
        legend |= {name: style.symbol(style.GREY, shapes[name]) for name in models}

    _scale_x(ax, [point.x for point in points])
    ax.set(xlabel=plane.x_label, ylabel=plane.y_label, xlim=ax.get_xlim(), ylim=ax.get_ylim())
    assert isinstance(markers, PathCollection)
    areas = _areas(ax, points, [family(point.result) for point in points])
    markers.set_sizes(areas)
    for name in families:
        members = [point for point in everything if family(point.result) == name]
        for curve in [members] if name == UNMERGED else group_by(members, model).values():
            ax.plot(*_front(curve, plane), color=colours[name], linewidth=0.9, zorder=2)
    enlarged = "Markers grow only to show from behind others" * (max(areas) > MARKER_AREA)
    style.add_note(figure, *plane.notes, enlarged)
    style.add_legend(figure, legend)
    return figure


def _areas(ax: Axes, points: list[Point], families: list[str]) -> list[float]:
    """A marker grows for each other method that is drawn over it, and so shows as a rim."""
    places = (ax.transScale + ax.transLimits).transform([(p.x, p.y.value) for p in points])
    areas = []
    for index, place in enumerate(places):
        later = zip(places[index + 1 :], families[index + 1 :], strict=True)
        over = {name for other, name in later if math.dist(place, other) < COVERED}
        areas.append(MARKER_AREA * (1 + 0.45 * len(over - {families[index]})) ** 2)
    return areas


def _front(points: list[Point], plane: Plane) -> tuple[list[float], list[float]]:
    front = pareto_front((plane.cost_sign * point.x, point.y.value) for point in points)
    return [plane.cost_sign * cost for cost, _ in front], [score for _, score in front]


def _scale_x(ax: Axes, values: list[float]) -> None:
    if max(values) > 6 * min(values):
        ax.set_xscale("log")
        style.use_plain_log_ticks(ax.xaxis, values)
