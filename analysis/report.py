"""Turn a study's records into a folder of tables and figures, with a README that shows them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from analysis.captions import report_notes
from analysis.comparisons import planned_comparisons
from analysis.documents import Section, latex_document, readme
from analysis.errors import RecordError
from analysis.figures.differences import difference_charts
from analysis.figures.plane import plane_charts
from analysis.figures.ranking import ranking_chart
from analysis.figures.style import Chart
from analysis.figures.sweeps import curve_charts, size_charts, sweep_charts
from analysis.figures.tradeoff import flops_charts, throughput_charts
from analysis.folder import write_files
from analysis.ranking import Ranking
from analysis.records import Records
from analysis.schema import ReportOptions
from analysis.study import Study
from analysis.sweeps import find_sweeps
from analysis.tables import accuracy, costs
from analysis.tables.macros import macros_tex
from analysis.tables.ranking import backbone_table, leader_table, ranking_table, variations_table
from analysis.tables.table import Table, as_csv
from analysis.variants import PLACEMENT

TERMINAL_ROWS = 40
Renderer = Callable[[Chart], dict[str, bytes]]


@dataclass(frozen=True)
class Report:
    readme: Path
    notes: list[str]
    """What the reader must know, such as damaged, missing and diverged runs."""
    table: str
    """The results in plain text."""


def write_report(records: Records, out: Path, style: Mapping[str, Any] | None = None) -> Report:
    """Write the report into `out`. Raises RecordError if that folder cannot take it.

    `style` holds keys of `[report]`, which win over those that the study was run with.
    """
    study = Study(records, style)
    ranking = Ranking(study)
    notes, files = report_notes(study, ranking), report_files(study, Chart.render)
    try:
        notes += write_files(out, files)
    except OSError as error:
        raise RecordError(f"cannot write the report to {out}: {error}") from error
    table = ranking_table(ranking) if ranking.contenders else accuracy.results_table(study)
    return Report(out / "README.md", notes, table.plain(TERMINAL_ROWS) if study.results else "")


def report_files(study: Study, render: Renderer) -> dict[str, bytes]:
    """Return the contents of a report's files, by their paths inside its folder."""
    ranking = Ranking(study)
    is_ranked = bool(ranking.contenders)
    sections = _tidy(_ranked_sections(ranking) if is_ranked else _sections(study), study.options)
    items = [item for section in sections for item in section]
    texts = {"README.md": readme(study, report_notes(study, ranking), sections, is_ranked)}
    if is_ranked:
        texts["ranking.csv"] = as_csv(ranking.rows())
    if study.results:
        texts |= {"summary.csv": as_csv(study.summary), "tables/macros.tex": macros_tex(study)}
        texts["report.tex"] = latex_document(study.records.study, items)
    if study.has_accuracy:
        texts["runs.csv"] = as_csv(study.runs)
    return item_files(items, render) | {name: text.encode() for name, text in texts.items()}


def item_files(items: Iterable[Table | Chart], render: Renderer) -> dict[str, bytes]:
    files = {}
    for item in items:
        if isinstance(item, Table):
            files[f"tables/{item.name}.md"] = item.markdown().encode()
            files[f"tables/{item.name}.tex"] = item.latex().encode()
        else:
            files |= {f"figures/{item.name}.{s}": data for s, data in render(item).items()}
    return files


def _ranked_sections(ranking: Ranking) -> Iterator[Section]:
    study = ranking.study
    yield [ranking_table(ranking)]
    yield [leader_table(ranking)]
    yield [ranking_chart(ranking)]
    yield [variations_table(ranking)]
    yield from _comparisons(study)
    for backbone in ranking.backbones:
        yield [replace(backbone_table(ranking, backbone), is_folded=True)]
    by_image = costs.costs_table(study, [r for r in study.results if r.has_mean_cost])
    yield [replace(by_image, title="Costs that depend on the image", is_folded=True)]


def _comparisons(study: Study) -> Iterator[Section]:
    for comparison in planned_comparisons(study):
        yield [accuracy.comparison_table(study, comparison), *difference_charts(study, comparison)]


def _sections(study: Study) -> Iterator[Section]:
    if study.has_accuracy:
        yield [*flops_charts(study), accuracy.results_table(study)]
        yield from _comparisons(study)
    else:
        yield [costs.costs_table(study)]
    for sweep in find_sweeps(study):
        if study.has_accuracy or sweep.key in PLACEMENT:
            yield [*sweep_charts(study, sweep), accuracy.sweep_table(study, sweep)]
    yield [costs.searches_table(study)]
    yield [*plane_charts(study)]
    yield [accuracy.baselines_table(study)]
    yield [accuracy.matchups_table(study)]
    yield [*size_charts(study), accuracy.sizes_table(study)]
    yield [*throughput_charts(study), costs.throughput_table(study)]
    yield [*curve_charts(study)]
    if study.has_accuracy:
        yield [costs.costs_table(study)]
    yield [costs.patch_grid_table(study)]


def _tidy(sections: Iterator[Section], options: ReportOptions) -> list[Section]:
    """Drop what is empty or unwanted, and number the second and later items that share a name."""
    seen: Counter[tuple[type, str]] = Counter()

    def finished(item: Table | Chart) -> Table | Chart:
        seen[type(item), item.name] += 1
        if isinstance(item, Chart):
            item = replace(item, width=options.width, shows_caption=options.notes)
        number = seen[type(item), item.name]
        return item if number == 1 else replace(item, name=f"{item.name}_{number}")

    def is_wanted(item: Table | Chart) -> bool:
        return options.figures if isinstance(item, Chart) else bool(item.rows)

    kept = ([finished(item) for item in items if is_wanted(item)] for items in sections)
    return [items for items in kept if items]
