"""The style that all figures share: how a series looks, legends, and PDF and PNG files."""

import functools
import io
import logging
import math
import re
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib import font_manager, patheffects
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.textpath import text_to_path
from matplotlib.ticker import LogLocator, NullLocator

from analysis import text
from analysis.grouping import group_by
from analysis.methods import METHODS, UNMERGED, Marker, methods_for
from analysis.metrics import METRICS

WIDTH = 3.4  # inches
LINE_HEIGHT = 0.14  # inches for a row of a legend or a title
FONT = "DejaVu Sans"  # ships with matplotlib, so every machine has it
BLACK, GREY = "#000000", "0.45"
HALO = [patheffects.withStroke(linewidth=2, foreground="white")]  # keeps text clear of lines
BASELINE: dict[str, Any] = {"color": BLACK, "linestyle": "--", "linewidth": 0.8}
INTERVAL = "95% interval"
MEAN_COST = "Hollow: mean cost"
MOST_WHITE, MOST_BLACK = 0.45, 0.45  # mixed into the lightest and the darkest shade
FAINT = 0.4  # the opacity of what is out of focus
_AXIS_LABELS = {
    "gmacs": "GFLOPs per image",
    "mmacs": "MFLOPs per image",
    "images_per_s": "Inference throughput (images/s)",
    "agreement": "Agreement with unmerged (%)",
}
_DASHES = ("-", "--", ":", "-.")
_LEGEND_FONT = font_manager.FontProperties(family=[FONT], size=7)
_SYMBOL_POINTS = 23  # a legend's symbol and the gaps around it
_RC: dict[str, Any] = {
    "font.family": FONT,
    "font.size": 7,
    "axes.labelsize": 8,
    "axes.titlesize": 7.5,
    "figure.labelsize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.grid": True,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "0.92",
    "grid.linewidth": 0.5,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "lines.linewidth": 1.1,
    "lines.markersize": 4.5,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "legend.handlelength": 1.6,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.2,
    "legend.labelspacing": 0.35,
    "legend.borderaxespad": 0.1,
    "axes.formatter.useoffset": False,
    "text.parse_math": False,  # a $ in a user's name is a dollar sign
    "pdf.fonttype": 42,  # TrueType: venues refuse Type 3
}


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    draw: Callable[[], Figure]
    width: float = WIDTH
    shows_caption: bool = False
    """Whether the caption is printed in the image, for a slide that has no other place for it."""

    def figure(self) -> Figure:
        with theme(self.width):
            figure = self.draw()
            if self.shows_caption and self.caption:
                _add_note(figure, self.caption)
        return figure

    def render(self) -> dict[str, bytes]:
        """Return the contents of its files, by suffix."""
        options: dict[str, dict[str, Any]] = {
            "pdf": {"metadata": {"CreationDate": None, "Creator": None, "Producer": None}},
            "png": {"metadata": {"Software": None}, "dpi": 250},
        }
        figure = self.figure()
        with theme():
            figure.draw_without_rendering()
            figure.set_layout_engine(None)  # laid out once for both formats
            files = {suffix: io.BytesIO() for suffix in options}
            for suffix, file in files.items():
                figure.savefig(file, format=suffix, **options[suffix])
        return {suffix: file.getvalue() for suffix, file in files.items()}


@dataclass(frozen=True)
class Look:
    colour: str
    marker: Marker
    dashes: str = "-"
    opacity: float = 1.0

    def line(self, **changes: Any) -> dict[str, Any]:
        """Return the keywords for `Axes.plot`."""
        is_star = self.marker == "*" or (isinstance(self.marker, tuple) and self.marker[1] == 1)
        return {
            "color": self.colour,
            "marker": self.marker,
            "linestyle": self.dashes,
            "alpha": self.opacity,
            "markersize": 7 if is_star else 4 if self.marker in ("s", "D") else 5,
            "markeredgecolor": "white",
            "markeredgewidth": 0.35,
            "zorder": 3 + self.opacity,
        } | changes

    @property
    def hollow(self) -> dict[str, Any]:
        """The changes to `line` that mark a cost as a mean."""
        return {"markerfacecolor": "white", "markeredgecolor": self.colour, "markeredgewidth": 0.8}

    def small(self, **changes: Any) -> dict[str, Any]:
        """Return the keywords for `Axes.plot` in a small panel."""
        return self.line(markersize=0.8 * self.line()["markersize"], linewidth=0.8) | changes

    def symbol(self, **changes: Any) -> Line2D:
        """Return the series' entry in a legend."""
        return Line2D([], [], **self.line(**changes))


def looks_for(panels: Sequence[Mapping[Any, str]], focus: Collection[Any] = ()) -> dict[Any, Look]:
    """Give each series its method's colour and marker, in shades if a panel has several of them.

    Each panel maps its series to their methods. Any series in `focus` make the others faint.
    """
    wanted = {name: method for panel in panels for name, method in panel.items()}
    methods = methods_for(wanted.values())
    looks: dict[Any, Look] = {}
    for method, alike in group_by(wanted, wanted.__getitem__).items():
        names = sorted(alike, key=_by_numbers)
        colour, marker = methods[method].colour, methods[method].marker
        if all(len(panel.keys() & names) <= 1 for panel in panels):
            looks |= dict.fromkeys(names, Look(colour, marker))
        else:
            # Three shades can be told apart, even in grey. More need dashes too.
            dashes = cycle(_DASHES if len(names) > 3 else "-")
            for name, shade in zip(names, shades(colour, len(names)), strict=True):
                looks[name] = Look(shade, marker, next(dashes))
    faint = looks.keys() - focus if looks.keys() & focus else ()
    return looks | {name: replace(looks[name], opacity=FAINT) for name in faint}


def looks_in(data: pd.DataFrame, series: str) -> dict[Any, Look]:
    """Give each value of the column `series` the look of its rows' `method`."""
    methods = data.get("method", data[series].astype(str))
    focus = set(data[series][data["focus"]]) if "focus" in data else ()
    return looks_for([dict(zip(data[series], methods, strict=True))], focus)


def shades(colour: str, count: int) -> list[str]:
    """Return shades of a colour, from light to dark."""
    rgb = np.array(to_rgb(colour))
    lightest = MOST_WHITE * (count > 2)  # Light marks are the hardest to see.
    first, last = (0.65, 0.0) if colour == METHODS[UNMERGED].colour else (lightest, -MOST_BLACK)
    mixes = np.linspace(first, last, count)
    return [to_hex(rgb + mix * (1 - rgb if mix > 0 else rgb)) for mix in mixes]


def _by_numbers(name: object) -> str:
    """Sort M = 8 before M = 32."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), str(name))


def axis_label(column: str) -> str:
    return METRICS[column].label if column in METRICS else _AXIS_LABELS.get(column, column)


def new_figure(height: float, grows: bool = True) -> Figure:
    """Make a figure of the theme's width. If it `grows`, a wider figure is also higher."""
    width = matplotlib.rcParams["figure.figsize"][0]
    scale = math.sqrt(width / WIDTH) if grows else 1
    return Figure(figsize=(width, height * scale), layout="constrained")


def new_panels(
    count: int, columns: int, height: float, labels: tuple[str, str], title: str = "", **share: Any
) -> tuple[Figure, list[Axes]]:
    """Make a figure of panels that are about `height` inches high, with one x and one y label."""
    rows = math.ceil(count / columns)
    figure = new_figure(0.4 + height * rows + LINE_HEIGHT * bool(title))
    # A figure's own x label would lie where the legend does.
    inner = figure.add_subfigure(figure.add_gridspec()[0])
    inner.supxlabel(labels[0])
    inner.supylabel(labels[1])
    if title:
        inner.suptitle(drawable(title, 54), fontsize=8)
    axes = list(inner.subplots(rows, columns, squeeze=False, **share).flat)
    for unused in axes[count:]:
        unused.remove()
    for ax in axes[:count][-columns:]:
        ax.tick_params(labelbottom=True)
    return figure, axes[:count]


def drawable(label: str, width: int) -> str:
    """Wrap a label to `width` characters, with stand-ins for any that the font lacks."""
    known = (c if ord(c) in _glyphs() else text.code_point(c) for c in text.printable(label))
    return textwrap.fill("".join(known), width)


def add_legend(figure: Figure, entries: Mapping[str, Artist]) -> None:
    """Add a legend under the plot. The figure grows to hold it, so the plot keeps its size."""
    width = figure.get_figwidth()
    labels = [drawable(label, round(15 * width)) for label in entries]
    columns = next((n for n in (6, 4, 3, 2) if _legend_points(labels, n) <= 72 * width), 1)
    legend = figure.legend(
        list(entries.values()), ["-"] * len(labels), loc="outside lower center", ncols=columns
    )
    # Set afterwards, since older matplotlib drops labels that start with an underscore.
    for entry, label in zip(legend.get_texts(), labels, strict=True):
        entry.set_text(label)
    lines = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + LINE_HEIGHT * math.ceil(lines / columns))


def _add_note(figure: Figure, note: str) -> None:
    note = drawable(note, round(19 * figure.get_figwidth()))
    figure.suptitle(note, x=0.01, ha="left", fontsize=6.5, color="0.3")
    figure.set_figheight(figure.get_figheight() + LINE_HEIGHT * (note.count("\n") + 1))


def add_intervals(
    ax: Axes, points: pd.DataFrame, x: str, y: str, colour: str, as_band: bool = False
) -> dict[str, Artist]:
    """Draw the intervals of `y`, and return their entry in the legend if there are any."""
    spans = points[[x, f"{y}_low", f"{y}_high"]].dropna().to_numpy(float)
    if not len(spans):
        return {}
    if as_band:
        ax.fill_between(*spans.T, color=colour, alpha=0.15, linewidth=0)
        return {INTERVAL: Patch(color=GREY, alpha=0.25, linewidth=0)}
    ax.vlines(*spans.T, color=colour, linewidth=0.7, alpha=0.45, zorder=2)
    return {INTERVAL: Line2D([], [], color=GREY, marker="|", markersize=8, linestyle="")}


def use_plain_log_ticks(axis: Axis, values: Sequence[float]) -> None:
    decades = math.log10(max(values) / min(values))
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 2.5 else (1,)))
    axis.set_major_formatter(lambda value, _: f"{value:,g}")
    axis.set_minor_locator(NullLocator())


def _legend_points(labels: list[str], columns: int) -> float:
    """Return the width of a legend, whose columns matplotlib fills one after another."""
    widths = [
        text_to_path.get_text_width_height_descent(label.replace("\n", " "), _LEGEND_FONT, False)[0]
        for label in labels
    ]
    parts = np.array_split(widths, min(columns, len(widths)))
    return sum(_SYMBOL_POINTS + float(part.max()) for part in parts)


@functools.cache
def _glyphs() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont(FONT)).get_charmap())


@contextmanager
def theme(width: float = WIDTH) -> Iterator[None]:
    """Use our settings in place of the user's matplotlibrc, for this block alone."""
    logging.getLogger("fontTools").setLevel(logging.ERROR)  # it logs each font that it embeds
    size = {"figure.figsize": (width, 0.72 * width)}
    with matplotlib.style.context(["default", sns.axes_style("ticks"), _RC | size]):
        yield
