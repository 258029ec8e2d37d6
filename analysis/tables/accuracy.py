"""Tables of accuracy and FLOPs: of every variant, along each sweep, and against baselines."""

from collections.abc import Iterable, Sequence

from analysis.captions import (
    difference_note,
    mean_cost_note,
    seed_note,
    sentences,
    unbalanced_data,
)
from analysis.comparisons import FLOPS_MARGIN, Comparison, Matchup, find_matchups, verdict
from analysis.grouping import distinct, group_by
from analysis.methods import Role
from analysis.metrics import METRICS
from analysis.results import Result
from analysis.study import Study
from analysis.sweeps import Sweep
from analysis.tables import cells
from analysis.tables.table import Column, Table


def results_table(study: Study) -> Table:
    return _table(study, "results", "All variants", _by_model(study, study.results))


def sweep_table(study: Study, sweep: Sweep) -> Table:
    if study.design.is_reducer_key(sweep.key):
        members = {*sweep.singles, *(result for series in sweep.series for result in series)}
        groups = _by_model(study, (result for result in study.results if result in members))
    else:
        groups = [*sweep.series, sweep.singles]
    return _table(study, sweep.name, sweep.title, groups)


def baselines_table(study: Study) -> Table:
    """List the other methods, each beside the PatchMerger variants that it is compared with."""
    subjects = [result for result in study.results if result.variant.role == Role.SUBJECT]
    by_baseline = group_by(subjects, lambda result: result.baseline)
    others = [result for result in study.results if result.baseline and result not in subjects]
    chosen = {*others, *(contender for contender, rival in find_matchups(study) if rival in others)}
    chosen |= {
        study.most_typical(by_baseline[r.baseline]) for r in others if r.baseline in by_baseline
    }
    members = [result for result in study.results if result in chosen]
    return _table(study, "baselines", "Baselines", _by_model(study, members))


def sizes_table(study: Study) -> Table:
    by_variant = group_by(study.results_at_all_sizes, lambda result: result.variant)
    groups = [results for results in by_variant.values() if len(results) > 1]
    size = Column[Result]("Size (px)", lambda result: str(result.size))
    return _table(study, "eval_sizes", "Evaluation at other sizes", groups, [size])


def matchups_table(study: Study) -> Table:
    pairs = [pair for pair in find_matchups(study) if pair.ours.score and pair.theirs.score]

    def rival(pair: Matchup) -> str:
        same_model = pair.ours.baseline is pair.theirs.baseline is not None
        return cells.name(pair.theirs, study.names.line([pair.theirs.variant]) * same_model)

    def flops_ratio(pair: Matchup) -> str | None:
        return cells.relative_cost(cells.ratio(pair.ours.macs / pair.theirs.macs), *pair)

    def seeds(pair: Matchup) -> str:
        paired = pair.ours.paired_seeds(pair.theirs)
        return str(len(paired) or " and ".join(distinct(str(len(r.seeds)) for r in pair)))

    members = [result for pair in pairs for result in pair]
    has_same_seeds = len({tuple(result.seeds) for result in members}) == 1
    metric = METRICS[study.metric].title
    columns: list[Column[Matchup]] = [
        Column("Variant", lambda p: cells.name(p.ours), is_text=True),
        Column("Rival", rival, is_text=True),
        Column("FLOPs ratio", flops_ratio),
        Column(f"{metric} difference", lambda p: cells.difference(p.ours.minus(p.theirs))),
        Column(
            "Agreement difference", lambda p: cells.difference(p.ours.agreement_minus(p.theirs))
        ),
        Column("Seeds", lambda p: None if has_same_seeds else seeds(p)),
    ]
    caption = sentences(
        "Each rival meets the variant that merges at the same place, or else the one that is "
        f"nearest in FLOPs, within {FLOPS_MARGIN:.0%}",
        f"A difference{_in_points(study)} is the variant's score minus the rival's",
        mean_cost_note(members),
        seed_note(members) if has_same_seeds else "",
        difference_note(members),
    )
    groups = group_by(pairs, lambda pair: pair.ours.variant.family).values()
    return Table.build("head_to_head", "Head to head", caption, columns, groups)


def comparison_table(study: Study, comparison: Comparison) -> Table:
    """Give each baseline a group of rows: first its own, and then those of its contenders."""
    names, has_several = comparison.names, len(comparison.contenders) > 1
    groups = [
        [Matchup(result, baseline) for result in [baseline, *contenders]]
        for baseline, contenders in comparison.contenders.items()
    ]
    differences = {row: row.ours.minus(row.theirs) for group in groups for row in group[1:]}
    score = _score_column(study)

    def flops_share(row: Matchup) -> str | None:
        return cells.relative_cost(cells.percent(100 * row.ours.macs / row.theirs.macs), *row)

    def mflops(row: Matchup) -> str:
        return cells.MEAN * row.ours.has_mean_cost + cells.magnitude(row.ours.macs / 1e6)

    def baseline_name(row: Matchup) -> str | None:
        return names[row.theirs] if has_several and row in differences else None

    columns: list[Column[Matchup]] = [
        Column("Variant", lambda row: cells.name(row.ours, names[row.ours]), is_text=True),
        Column("Baseline", baseline_name, is_text=True),
        Column("MFLOPs", mflops),
        Column("FLOPs (%)", flops_share),
        Column(score.heading, lambda row: score.cell(row.ours)),
        Column("Difference", lambda row: cells.difference(differences.get(row))),
        Column("Verdict", lambda row: verdict(study, differences.get(row)), is_text=True),
        Column("Seeds", lambda row: _seeds(row.ours, row.theirs, names)),
    ]
    margin = study.options.margin
    caption = sentences(
        f"Differences and FLOPs are relative to {comparison.baseline_phrase}",
        mean_cost_note(names),
        seed_note(names),
        difference_note(names),
        f"The verdict is “no loss” if the interval rules out a loss of {margin:g}"
        if margin
        else "",
    )
    return Table.build(comparison.name, comparison.title, caption, columns, groups)


def _score_column(study: Study) -> Column[Result]:
    def score(result: Result) -> str | None:
        if result.score:
            return cells.mean(result.score)
        if result.variant.diverged:
            return "diverged"
        return "not run" if study.records.planned or study.records.runs else None

    return Column(METRICS[study.metric].label, score)


def _in_points(study: Study) -> str:
    return " (in points)" if METRICS[study.metric].unit == "%" else ""


def _seeds(result: Result, reference: Result | None, table: Iterable[Result]) -> str | None:
    """The cell is empty if the whole table has the same seeds, since the caption gives them."""
    differ = len({(*r.seeds, bool(r.variant.diverged)) for r in table if r.evaluations}) > 1
    return cells.seeds(result, reference) if differ or result.variant.diverged else None


def _by_model(study: Study, results: Iterable[Result]) -> list[list[Result]]:
    """Group the results under their unmerged models, each of which heads its group."""
    groups = group_by(results, lambda result: result.variant.anchor)
    return [
        [r for r in distinct([study.result(anchor), *groups[anchor]]) if r in study.results]
        for anchor in study.design.variants
        if anchor in groups
    ]


def _table(
    study: Study,
    name: str,
    title: str,
    groups: list[list[Result]],
    extra: Sequence[Column[Result]] = (),
) -> Table:
    def agreement(result: Result) -> str | None:
        return None if result.original is result else cells.share(result.agreement)

    results = [result for group in groups for result in group]
    class_top1 = Column[Result](
        METRICS["class_top1"].label, lambda r: cells.mean(r.mean("class_top1"))
    )
    columns: list[Column[Result]] = [
        Column("Variant", cells.name, is_text=True),
        *extra,
        Column(study.flops_unit, lambda r: cells.cost(r, study.flops_scale)),
        Column("Saved (%)", cells.saved),
        _score_column(study),
        *([class_top1] if unbalanced_data(study) else []),
        Column("Change", lambda r: cells.difference(r.change)),
        Column("Agreement (%)", agreement),
        Column("Seeds", lambda r: _seeds(r, r.baseline, results)),
    ]
    changed = [result for result in results if result.change]
    relative = f"Savings and changes{_in_points(study)} are" if changed else "Savings are"
    caption = sentences(
        "FLOPs are multiply-adds for one image",
        f"{relative} relative to the unmerged model" if any(r.baseline for r in results) else "",
        mean_cost_note(results),
        seed_note(results),
        difference_note([*changed, *(r.baseline for r in changed if r.baseline)]),
    )
    return Table.build(name, title, caption, columns, groups)
