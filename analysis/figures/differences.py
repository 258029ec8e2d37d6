"""Draw each variant's difference from its baseline, one in each row."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.captions import difference_note, seed_note, sentences
from analysis.comparisons import Comparison
from analysis.figures import style
from analysis.figures.style import Chart, Look
from analysis.metrics import METRICS
from analysis.study import Study

MOST_ROWS = 40
NAME_CHARACTERS = 30
_COLUMNS = ["difference", "difference_low", "difference_high"]


def plot_differences(rows: pd.DataFrame, ax: Axes) -> None:
    """Draw rows from `Comparison.differences`, with the first at the top."""
    rows = rows.reset_index(drop=True)
    panels = [{row: method} for row, method in rows["method"].items()]
    looks = style.looks_for(panels, set(rows.index[rows["focus"]]))
    ax.axvline(0, **style.BASELINE)
    for row, (value, low, high) in enumerate(rows[_COLUMNS].to_numpy(float)):
        ax.plot([low, high], [row, row], **looks[row].line(marker="", solid_capstyle="butt"))
        ax.plot(value, row, **looks[row].line())
    ax.set_yticks(rows.index, [style.drawable(name, NAME_CHARACTERS) for name in rows["name"]])
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)


def difference_charts(study: Study, comparison: Comparison) -> Iterator[Chart]:
    if 1 < len(rows := comparison.differences()) <= MOST_ROWS:
        caption = sentences(
            f"Differences are relative to {comparison.baseline_phrase}",
            seed_note(comparison.names, intervals=False),
            difference_note(comparison.names, "Bars"),
        )
        draw = partial(draw_differences, study, rows, comparison.baseline_phrase)
        yield Chart(comparison.name, comparison.title, caption, draw)


def draw_differences(study: Study, rows: pd.DataFrame, baseline: str) -> Figure:
    lines = sum(style.drawable(name, NAME_CHARACTERS).count("\n") + 1.4 for name in rows["name"])
    figure = style.new_figure(height=0.55 + style.LINE_HEIGHT * lines, grows=False)
    ax = figure.subplots()
    plot_differences(rows, ax)
    metric = METRICS[study.metric]
    label = f"Difference in {metric.title.lower()}{' (points)' * (metric.unit == '%')}"
    ax.set_xlabel(label, loc="right")  # Long names leave the axes narrower than their label.
    key = {f"Zero: {baseline}": Look(style.BLACK, "").symbol(**style.BASELINE)}
    if rows["difference_low"].notna().any():
        key[style.INTERVAL] = Look(style.GREY, "").symbol()
    style.add_legend(figure, key)
    return figure
