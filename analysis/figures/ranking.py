"""A ranking's agreement against FLOPs, with a panel for each backbone."""

from dataclasses import replace
from functools import partial

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from analysis.captions import sentences
from analysis.figures import style
from analysis.figures.style import Chart, Look
from analysis.ranking import Entry, Ranking

_TICKS = (0, 25, 50, 70, 80, 90, 95, 98, 99, 100)
_LEAST_SPAN = 10  # of the x axis, in points of FLOPs
_POLE = 100.5  # The y axis is logarithmic in the distance from here, so that 100 has a place.


def ranking_chart(ranking: Ranking) -> Chart:
    entries = [entry for entry in ranking.entries if not entry.parent]
    caption = sentences(
        "The vertical axis is stretched towards 100%",
        "Dashed lines with hollow markers spend FLOPs by the image, and their cost is the measured "
        "mean" * any(entry.has_mean_cost for entry in entries),
        "The tables give the intervals"
        + ", and the other forms of the methods" * (entries != ranking.entries),
    )
    draw = partial(_draw, ranking, entries)
    return Chart("agreement_vs_flops", "Agreement against FLOPs", caption, draw)


def _draw(ranking: Ranking, entries: list[Entry]) -> Figure:
    panels = len(ranking.backbones)
    has_means = any(entry.has_mean_cost for entry in entries)
    x_label = f"{'Mean ' * has_means}FLOPs per image (% of unmerged)"
    figure, axes = style.new_panels(
        panels,
        columns=min(panels, 2),
        height=1.55 if panels > 2 else 2.1,
        labels=(x_label, style.axis_label("agreement")),
        sharex=True,
    )
    looks = _looks({ranking.label(entry): entry for entry in entries})
    for ax, backbone in zip(axes, ranking.backbones, strict=True):
        for entry, look in reversed(looks.items()):  # The best are drawn on top.
            points = sorted(
                (100 * result.macs / backbone.macs, result.agreement.value)
                for trial, result in entry.results.items()
                if trial.backbone is backbone and result.agreement
            )
            if points:
                fill = look.hollow if entry.has_mean_cost else {}
                ax.plot(*np.transpose(points), **look.small(**fill))
        ax.set_title(style.drawable(ranking.title(backbone), 26), loc="left", pad=3)
        _stretch(ax)
    low, high = axes[0].get_xlim()
    if high - low < _LEAST_SPAN:  # With one budget, the axis would magnify differences of no note.
        axes[0].set_xlim((low + high - _LEAST_SPAN) / 2, (low + high + _LEAST_SPAN) / 2)

    legend: dict[str, Artist] = {
        ranking.label(entry): look.symbol(**look.hollow if entry.has_mean_cost else {})
        for entry, look in looks.items()
    }
    if has_means:
        grey = Look(style.GREY, "o")
        legend["Filled: fixed cost"] = grey.symbol()
        legend[style.MEAN_COST] = grey.symbol(linestyle="--", **grey.hollow)
    style.add_legend(figure, legend)
    return figure


def _looks(entries: dict[str, Entry]) -> dict[Entry, Look]:
    """A cascade keeps the colour and the marker of its first pass."""
    kinds = [
        {name: entry.method for name, entry in entries.items() if entry.has_mean_cost == is_mean}
        for is_mean in (False, True)
    ]
    looks = style.looks_for(kinds, {name for name in entries if entries[name].is_in_focus})
    return {
        entry: replace(looks[name], dashes="--") if entry.has_mean_cost else looks[name]
        for name, entry in entries.items()
    }


def _stretch(ax: Axes) -> None:
    values = [y for line in ax.lines for y in np.ravel(line.get_ydata())] or [0, 100]
    ax.set_yscale("function", functions=(_stretched, lambda height: _POLE - np.exp(-height)))
    low, high = _POLE - 1.12 * (_POLE - min(values)), _POLE - (_POLE - max(values)) / 1.12
    if len(ticks := [tick for tick in _TICKS if low <= tick <= high]) > 1:
        ax.set_yticks(ticks)
    ax.set_ylim(low, high)
    ax.margins(x=0.08)


def _stretched(agreement: NDArray[np.float64]) -> NDArray[np.float64]:
    return -np.log(np.maximum(_POLE - agreement, 1e-3))
