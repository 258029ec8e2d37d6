"""The plane of merge depth and M, as a heat map."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import seaborn as sns
from matplotlib.figure import Figure

from analysis.captions import seed_note, sentences
from analysis.figures import style
from analysis.figures.panels import MOST_FIGURES
from analysis.figures.style import Chart
from analysis.figures.tradeoff import TOP1_LABEL
from analysis.grouping import group_by
from analysis.results import Result
from analysis.settings import PLACEMENT
from analysis.study import Study

Plane = dict[tuple[int, int], Result]


def heatmap_charts(study: Study) -> Iterator[Chart]:
    """One for each method and model that was tried at several depths, each with several M."""
    planes = []
    for results in group_by(
        study.results, lambda r: study.design.signature(r.variant, PLACEMENT)
    ).values():
        plane: Plane = {}
        for result in results:
            after, tokens = (result.variant.settings[key] for key in PLACEMENT)
            if result.top1 and isinstance(after, int) and isinstance(tokens, int):
                plane[after, tokens] = result
        rows = group_by(plane, lambda cell: cell[0]).values()
        if sum(len(row) > 1 for row in rows) > 1:
            planes.append(plane)

    for plane in sorted(planes, key=len, reverse=True)[:MOST_FIGURES]:
        name = study.labels.full(next(iter(plane.values())).variant, PLACEMENT)
        caption = sentences(
            f"Top-1 accuracy of {name}, with the FLOPs saved below it", seed_note(plane.values())
        )
        yield Chart("depth_by_tokens", "Merge depth and M", caption, partial(_draw, name, plane))


def _draw(name: str, plane: Plane) -> Figure:
    depths, counts = (sorted(set(values)) for values in zip(*plane, strict=True))
    roomy = len(counts) <= 4
    scores = np.full((len(depths), len(counts)), np.nan)
    notes = np.full(scores.shape, "", dtype=object)
    for (after, tokens), result in plane.items():
        assert result.top1
        cell = depths.index(after), counts.index(tokens)
        scores[cell] = result.top1.value
        notes[cell] = f"{result.top1.value:.1f}"
        if result.top1.half_width is not None:
            notes[cell] += (" " if roomy else "\n") + f"±{result.top1.half_width:.1f}"
        if result.flops_saved is not None:
            notes[cell] += f"\n{result.flops_saved:z.0f}%{' saved' * roomy}".replace("-", "−")

    figure = style.new_figure(height=0.65 + 0.42 * max(len(depths), 3))
    ax = figure.subplots()
    sns.heatmap(
        scores,
        annot=notes if len(counts) <= 8 else None,
        fmt="",
        annot_kws={"fontsize": 7 if roomy else 6},
        cmap="viridis",
        linewidths=0.8,
        xticklabels=counts,
        yticklabels=depths,
        cbar_kws={"label": TOP1_LABEL, "pad": 0.03},
        ax=ax,
    )
    untried = np.argwhere(np.isnan(scores))
    for row, column in untried:
        ax.text(column + 0.5, row + 0.5, "–", color=style.GREY, ha="center", va="center")
    ax.grid(False)
    ax.tick_params(length=0, labelrotation=0)
    ax.set(xlabel="Merged tokens M", ylabel="Merge after block")
    reference = next(iter(plane.values())).reference
    if reference and reference.top1:
        name += f" (unmerged: {reference.top1.value:.1f})"
    ax.set_title(style.drawable(name, 42), loc="left", pad=3)
    keys = ["Percentages are FLOPs saved"] * (not roomy) + ["– has no result"] * (len(untried) > 0)
    style.add_note(figure, seed_note(plane.values()), "; ".join(keys))
    return figure
