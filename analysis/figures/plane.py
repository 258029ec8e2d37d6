"""The plane of merge depth and M, as a heat map."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.captions import seed_note, sentences
from analysis.figures import style
from analysis.figures.lines import MOST_FIGURES
from analysis.figures.style import Chart
from analysis.grouping import group_by
from analysis.metrics import DEFAULT_METRIC, METRICS, lower_is_better
from analysis.results import Result
from analysis.statistics import seed_means
from analysis.study import Study
from analysis.variants import PLACEMENT

ROOMY_COLUMNS, MOST_LABELLED_COLUMNS = 3, 7


def plot_plane(data: pd.DataFrame, ax: Axes, y: str = DEFAULT_METRIC) -> None:
    """Draw a heat map. `data` is as from `analysis.load`, and holds one method on one model."""
    places = data[list(PLACEMENT)].apply(pd.to_numeric, errors="coerce").notna().all(axis=1)
    at_own_size = data["eval_size"] == data["image_size"]
    cells = seed_means(data[places & at_own_size], y).astype(dict.fromkeys(PLACEMENT, int))
    if cells.duplicated(list(PLACEMENT)).any():
        raise ValueError("several variants share a cell; keep the rows of one method on one model")
    digits = 1 if y not in METRICS or METRICS[y].unit == "%" else 2
    roomy = cells["merge_tokens"].nunique() <= ROOMY_COLUMNS

    def note(cell: "pd.Series[Any]") -> str:
        text = f"{cell[y]:.{digits}f}"
        if pd.notna(high := cell[f"{y}_high"]):
            half_width = max(high - cell[y], cell[y] - cell[f"{y}_low"])  # An end may be clipped.
            text += (" " if roomy else "\n") + f"±{half_width:.{digits}f}"
        if pd.notna(saved := cell.get("flops_saved")):
            text += f"\n{'mean ' * bool(cell.get('macs_is_mean'))}{saved:z.0f}%{' saved' * roomy}"
        return text.replace("-", "−")

    plane = cells.assign(note=cells.apply(note, axis=1)).set_index(list(PLACEMENT))
    scores = plane[y].unstack()
    is_labelled = len(scores.columns) <= MOST_LABELLED_COLUMNS
    sns.heatmap(
        scores,
        annot=plane["note"].unstack() if is_labelled else None,
        fmt="",
        annot_kws={"fontsize": 7 if roomy else 6},
        cmap="Blues_r" if lower_is_better(y) else "Blues",
        linewidths=0.8,
        xticklabels=True,
        yticklabels=True,
        cbar_kws={"label": style.axis_label(y), "pad": 0.03},
        ax=ax,
    )
    for row, column in np.argwhere(scores.isna().to_numpy()):
        ax.text(column + 0.5, row + 0.5, "–", color=style.GREY, ha="center", va="center")
    ax.grid(False)
    ax.tick_params(length=0, labelrotation=0)
    ax.set(xlabel="Merged tokens M", ylabel="Merge after block")


def plane_charts(study: Study) -> Iterator[Chart]:
    """Yield a chart for each method and model that was tried at several depths and M."""
    single = [result for result in study.results if result.score and result.variant.merges_once]
    methods = group_by(single, lambda r: study.design.signature(r.variant, PLACEMENT)).values()
    planes = [(plane, tried) for tried in methods if (plane := _without_holes(tried))]
    for plane, tried in sorted(planes, key=lambda pair: -len(pair[0]))[:MOST_FIGURES]:
        level = plane[0].baseline.score if plane[0].baseline else None
        caption = sentences(
            f"Each cell gives the score of {study.names.full(plane[0].variant, PLACEMENT)}, "
            "and below it the share of FLOPs saved",
            f"The unmerged model scores {level.value:.1f}" if level else "",
            seed_note(plane),
            "Depths and M that were tried only in part are in the tables" * (plane != tried),
        )
        draw = partial(draw_plane, study, plane)
        yield Chart("depth_by_tokens", "Merge depth and M", caption, draw)


def draw_plane(study: Study, plane: list[Result]) -> Figure:
    cells = study.rows(plane)
    figure = style.new_figure(height=0.5 + 0.42 * cells["merge_after"].nunique())
    plot_plane(cells, figure.subplots(), study.metric)
    return figure


def _without_holes(results: list[Result]) -> list[Result]:
    """Drop the emptiest depth or M until every cell has a result. A plane needs 2×2 cells."""
    while True:
        rows, columns = (_by_setting(results, key) for key in PLACEMENT)
        if min(len(rows), len(columns)) < 2:
            return []
        if len(results) == len(rows) * len(columns):
            return results
        filled = [(len(row) / len(columns), row) for row in rows]
        filled += [(len(column) / len(rows), column) for column in columns]
        emptiest = min(filled, key=lambda pair: pair[0])[1]
        results = [result for result in results if result not in emptiest]


def _by_setting(results: list[Result], key: str) -> list[list[Result]]:
    return list(group_by(results, lambda result: result.variant.settings[key]).values())
