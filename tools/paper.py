"""The figures and tables of this project's own results. Each makes one point, in one column."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from matplotlib.figure import Figure

from analysis.captions import difference_note, seed_note, sentences
from analysis.comparisons import Comparison, planned_comparisons
from analysis.documents import latex_document
from analysis.figures.differences import draw_differences
from analysis.figures.pictures import Picture, patch_rows, picture_chart, summary_row
from analysis.figures.plane import draw_plane
from analysis.figures.ranking import ranking_chart
from analysis.figures.style import Chart
from analysis.figures.tradeoff import draw_tradeoff, tradeoff_rows
from analysis.methods import METHODS
from analysis.ranking import Ranking, Trial
from analysis.report import Renderer, item_files
from analysis.results import Result
from analysis.study import Study
from analysis.tables import cells
from analysis.tables.accuracy import comparison_table
from analysis.tables.ranking import ranking_table
from analysis.tables.table import Column, Table

STUDIES = ("transfer", "imagenette", "contest")
# The grids of transfer.toml that show what merging does to each patch size.
BY_PATCH_SIZE = (
    *("patch 8", "patch 8 halfway", "patch 8 with PatchMerger", "patch 8 with adaptive"),
    *("unmerged", "PatchMerger", "patch 16 with PatchMerger", "adaptive", "patch 16 with adaptive"),
    *("patch 32", "patch 32 halfway"),
)
IMAGENETTE_ROWS = {
    "P8 unmerged": "Patch 8",
    "P8 unmerged depth=3": "Patch 8, half the blocks",
    "P8 patchmerger@3 M=8 outputs": "Patch 8, PatchMerger halfway",
    "P8 avgpool@3 M=8": "Patch 8, pooling halfway",
    "P16 unmerged": "Patch 16",
    "P32 unmerged": "Patch 32",
}
# The change in DeiT-S's top-1 on all of ImageNet at half its FLOPs, from the rerun by Ishibashi and
# Meng, github.com/ri0097fx/token-reduction-survey (c96291a).
PUBLISHED_CHANGES = {"diffrate": -1.06, "mctf": -1.16, "tome": -1.76, "tofu": -2.26, "topk": -5.45}


def paper_files(
    studies: Mapping[str, Study], pictures: Sequence[Picture], render: Renderer
) -> dict[str, bytes]:
    """Return each file's contents. `studies` has STUDIES, and `pictures` are of a ViT-B/16."""
    transfer, imagenette, contest = (studies[name] for name in STUDIES)
    rivals = _at_equal_cost(transfer)
    seeds, (unmerged,) = seed_note(transfer.results), transfer.grid("unmerged")
    assert unmerged.score is not None
    ranked = rivals.differences().sort_values("difference", ascending=False)
    patches = replace(pictures[0], caption="")
    items: list[Chart | Table] = [
        Chart(
            "patch_sizes",
            "Accuracy for FLOPs, by patch size",
            sentences(
                "A ViT-Ti is fine-tuned on Caltech-101 at 128 px. From each unmerged model, a line "
                "leads to the same model with fewer tokens",
                seeds,
            ),
            partial(_draw_patch_sizes, transfer),
        ),
        Chart(
            "plane",
            "Where to merge, and to how many",
            sentences(
                "Each cell gives the class top-1 (%) of the fitted PatchMerger at patch 16, and "
                f"the FLOPs that it saves. The unmerged model scores {unmerged.score.value:.1f}",
                seeds,
            ),
            partial(draw_plane, transfer, transfer.grid("plane")),
        ),
        Chart(
            "equal_cost",
            "The methods at equal cost",
            "Each method is trained at no more than 58% of the FLOPs of the unmerged model, "
            "which is the baseline. Bars give 95% intervals, paired over seeds and images.",
            partial(draw_differences, transfer, ranked, rivals.baseline_phrase),
        ),
        ranking_chart(Ranking(contest)),
        replace(
            picture_chart([patches], patch_rows, summary_row),
            name="merging",
            title="What merging looks like",
            caption="The top row shows three patch grids at 224 px. Below are the groups that the "
            "adaptive reducer leaves in a ViT-B/16, each in its mean colour, and each patch's "
            "weight in its group. The photograph is by Stefan van der Walt (CC0).",
        ),
        replace(comparison_table(transfer, rivals), name="equal_cost"),
        ranking_table(Ranking(contest, ["methods", "lower resolution"])),
        _published_table(contest),
        comparison_table(imagenette, _imagenette(imagenette)),
    ]
    document = latex_document("Accuracy for FLOPs in Vision Transformers", items, two_columns=True)
    return item_files(items, render) | {"paper.tex": document.encode()}


def _at_equal_cost(transfer: Study) -> Comparison:
    """The study's first comparison, with PatchMerger as published beside our fitted form."""
    comparison = planned_comparisons(transfer)[0]
    ((unmerged, rivals),) = comparison.contenders.items()
    names = {result: name[0].upper() + name[1:] for result, name in comparison.names.items()}
    published = {
        transfer.grid(f"published over {axis}")[0]: f"PatchMerger as published, over {axis}"
        for axis in ("inputs", "outputs")
    }
    names |= published | {transfer.grid("PatchMerger")[0]: "PatchMerger, our fitted form"}
    return replace(comparison, contenders={unmerged: [*published, *rivals]}, names=names)


def _imagenette(study: Study) -> Comparison:
    results = {result.label: result for result in study.results}
    names = {results[key]: name for key, name in IMAGENETTE_ROWS.items()}
    baseline, *others = names
    title = "Small ViTs, trained from scratch on Imagenette"
    return Comparison("imagenette", title, {baseline: others}, names)


def _draw_patch_sizes(study: Study) -> Figure:
    results = [result for grid in BY_PATCH_SIZE for result in study.grid(grid) if result.score]
    rows = tradeoff_rows(study, results)
    # All the forms of a method share one entry in the legend.
    rows = rows.assign(legend=[study.names.methods[method].title for method in rows["method"]])
    return draw_tradeoff(rows, "mmacs", study.metric, height=2.5)


def _published_table(contest: Study) -> Table:
    """Set DeiT-S's results beside the published ones, with and without the search."""
    ranking = Ranking(contest)
    as_published = {r.variant.reducer: r for r in contest.grid("published schedules")}
    (deit,) = {result.original for result in as_published.values()}
    assert deit is not None
    half = Trial(deit, ranking.budgets[0])
    searched = {entry.method: entry.results[half] for entry in ranking.contenders}

    def change(results: Mapping[str, Result], method: str) -> str | None:
        return cells.difference(results[method].minus(deit)) if method in results else None

    def agreement(results: Mapping[str, Result], method: str) -> str | None:
        estimate = results[method].agreement if method in results else None
        return cells.percent(estimate.value) if estimate else None

    def published(method: str) -> str | None:
        return cells.signed(PUBLISHED_CHANGES[method]) if method in PUBLISHED_CHANGES else None

    columns: list[Column[str]] = [
        Column("Method", lambda method: METHODS[method].title, is_text=True),
        Column("Published", published),
        *(
            Column(heading, partial(cell, results), span=span)
            for span, results in [("Published schedule", as_published), ("Searched", searched)]
            for heading, cell in [("Top-1", change), ("Agrees", agreement)]
        ),
    ]
    caption = sentences(
        "“Published” is the change in top-1 on all of ImageNet, in the rerun by Ishibashi and Meng",
        "The other columns are ours, on 1,300 images. “Agrees” is agreement with the unmerged "
        "model, in per cent",
        difference_note(searched.values()),
    )
    methods = list(dict.fromkeys([*PUBLISHED_CHANGES, *searched]))
    return Table.build("deit", "DeiT-S at half its FLOPs", caption, columns, [methods])
