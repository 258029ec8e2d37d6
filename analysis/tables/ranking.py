"""The tables of a ranking: pooled over the backbones, as differences, and for each backbone."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

from analysis.captions import mean_cost_note, sentences
from analysis.grouping import distinct, group_by
from analysis.methods import METHODS, UNMERGED
from analysis.metrics import METRICS
from analysis.ranking import Entry, Pooled, Ranking, Trial
from analysis.results import Result
from analysis.schema import Setup
from analysis.tables import cells
from analysis.tables.table import BLANK, Bold, Column, Table
from analysis.text import count, file_stem, listed

Minus = Callable[[Entry, Entry, str], Pooled | None]


class _Footnotes:
    """Gives a letter to each set of backbones in a table that is not the full set."""

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking
        self._letters: dict[tuple[Result, ...], str] = {}

    def letter(self, backbones: tuple[Result, ...]) -> str:
        if len(backbones) == len(self._ranking.pooled):
            return ""
        rounds, place = divmod(len(self._letters), 26)
        return self._letters.setdefault(backbones, chr(ord("a") + place) * (rounds + 1))

    def counts(self, *entries: Entry) -> str:
        """Count the backbones that these entries share: once, or for each budget if they differ."""
        if len(self._ranking.pooled) == 1:
            return ""
        each = [self._ranking.backbones_of(budget, *entries) for budget in self._ranking.budgets]
        if len(different := set(each) - {()}) == 1:
            each = list(different)
        return "/".join(f"{len(some)}{self.letter(some)}" if some else BLANK for some in each)

    def caption(self) -> str:
        notes = []
        for backbones, letter in self._letters.items():
            others = [full for full in self._ranking.pooled if full not in backbones]
            words, named = ("only", backbones) if len(backbones) <= len(others) else ("no", others)
            names = listed(map(self._ranking.title, named), "and" if words == "only" else "or")
            notes.append(f"({letter}) {words} {names}")
        legend = f". A letter marks a mean over fewer than all: {'; '.join(notes)}" * bool(notes)
        note = f"n counts a row's backbones, for each budget if they differ{legend}"
        return note * (len(self._ranking.pooled) > 1)


def ranking_table(ranking: Ranking) -> Table:
    """Rank the first grid's methods over all backbones, with each other grid's below them."""
    footnotes = _Footnotes(ranking)
    sections = group_by(ranking.entries, lambda entry: entry.grid)
    by_image = [grid for grid in sections if all(e.has_mean_cost for e in sections[grid])]

    def name(entry: Entry) -> str:
        mark = " (mean cost)" * (entry.has_mean_cost and entry.grid not in by_image)
        return _stressed(entry, entry.name + mark)

    def agreement(budget: str, entry: Entry) -> str | None:
        pooled = ranking.agreement(entry, budget)
        return pooled and cells.compact(pooled.estimate)

    def change(budget: str, entry: Entry) -> str | None:
        pooled = ranking.change(entry, budget)
        return pooled and cells.compact(pooled.estimate, is_signed=True)

    def speed(budget: str, entry: Entry) -> str | None:
        each = [ranking.speedup(entry, budget, setup) for setup in ranking.setups]

        def number(pooled: Pooled) -> str:
            is_as_its_row = pooled.backbones == ranking.backbones_of(budget, entry)
            letter = "" if is_as_its_row else footnotes.letter(pooled.backbones)
            return f"{pooled.estimate.value:.1f}{letter}"

        return "/".join(number(p) if p else BLANK for p in each) if any(each) else None

    metric = METRICS[ranking.metric].title
    columns: list[Column[Entry]] = [
        Column("#", lambda entry: str(entry.rank or "")),
        Column("Method", name, is_text=True),
        Column("n", footnotes.counts),
        *(
            Column(heading, partial(cell, budget), span=_budget_title(budget))
            for budget in ranking.budgets
            for heading, cell in [("Agrees", agreement), (metric, change), ("Speed", speed)]
        ),
    ]
    titles = [_capitalised(grid) + ", at a mean cost" * (grid in by_image) for grid in sections]
    table = Table.build("ranking", "Ranking", "", columns, sections.values(), titles)
    caption = sentences(
        _rule(ranking),
        "“Agrees” is the per cent of images that keep the unmerged model's answer, and "
        f"“{metric}” is the change from that model, in points",
        f"{_pooling(ranking)}, and ± is the longer side of a 95% interval",
        _timing(ranking, "“Speed” is the geometric mean of the speed-ups"),
        _budget_use(ranking),
        footnotes.caption(),
    )
    return replace(table, caption=caption)


def leader_table(ranking: Ranking) -> Table:
    """Give each method's paired difference from the leader."""
    leader = ranking.leader
    entries = [e for e in ranking.entries if leader and not e.parent and e is not leader]
    title = f"Differences from the leader, {leader.name}" if leader else ""
    lead = "Each number is a method's score minus the leader's, in points"
    verdicts = [_verdict(ranking, *measure) for measure in _measures(ranking).items()]
    caveat = "The leader was chosen on these same images" * (len(ranking.contenders) > 1)
    return _differences(ranking, "ranking_leader", title, entries, [*verdicts, lead, caveat])


def variations_table(ranking: Ranking) -> Table:
    """Give the paired difference of each other form of a ranked method from that method."""
    entries = [entry for entry in ranking.entries if entry.parent]
    lead = "Each number is a form's score minus that of the same method as it was ranked, in points"
    return _differences(ranking, "ranking_forms", "Other forms of the methods", entries, [lead])


class _Row(NamedTuple):
    name: str
    result: Result


def backbone_table(ranking: Ranking, backbone: Result) -> Table:
    """List every result on one of `ranking.backbones`, and the smaller models as controls."""
    study = ranking.study
    sections = {"": [_Row(METHODS[UNMERGED].title, backbone)]}
    for budget in ranking.budgets:
        sections[_budget_title(budget)] = [
            _Row(_stressed(entry, ranking.label(entry)), result)
            for entry in ranking.entries
            if (result := entry.results.get(Trial(backbone, budget)))
        ]
    sections["Smaller models, unmerged, that fit every budget"] = [
        _Row(ranking.title(smaller), smaller) for smaller in ranking.smaller_models(backbone)
    ]
    results = [row.result for rows in sections.values() for row in rows]

    def sizes(result: Result) -> str:
        found = (run.search.found.image_size for run in result.variant.runs if run.search)
        return ", ".join(map(str, sorted(set(found)) or [result.size]))

    def speedup(setup: Setup, row: _Row) -> str | None:
        return cells.ratio(row.result.speedup_over(backbone, setup))

    def if_changed(cell: Callable[[_Row], str | None]) -> Callable[[_Row], str | None]:
        return lambda row: None if row.result is backbone else cell(row)

    def score(row: _Row) -> str | None:
        mean = row.result.mean(ranking.metric)
        return f"{mean.value:.2f}" if mean else None

    has_one_size = len(set(map(sizes, results))) == 1
    has_one_seed = all(len(result.seeds) == 1 for result in results)
    columns: list[Column[_Row]] = [
        Column("Method", lambda row: row.name, is_text=True),
        Column("px", lambda row: None if has_one_size else sizes(row.result)),
        Column(study.flops_unit, lambda row: cells.cost(row.result, study.flops_scale)),
        Column("Agreement (%)", if_changed(lambda row: cells.share(row.result.agreement))),
        Column(METRICS[ranking.metric].label, score),
        Column(
            "Change", if_changed(lambda r: cells.difference(ranking.change_of(r.result, backbone)))
        ),
        *(
            Column(
                f"Batch {setup.batch_size}", if_changed(partial(speedup, setup)), span="Speed-up"
            )
            for setup in ranking.setups
        ),
        Column("Seeds", lambda row: None if has_one_seed else cells.seeds(row.result)),
    ]
    title = ranking.title(backbone)
    caption = sentences(
        f"Agreement and changes (in points) are relative to the unmerged {title}, on "
        + count(backbone.evaluations[0].images, "image"),
        "Brackets give 95% intervals over the images, which are paired for a change. A † marks an "
        "interval that excludes zero",
        mean_cost_note(results),
        _timing(ranking, "Speed-ups are"),
    )
    name = f"backbone_{file_stem(title)}"
    return Table.build(name, title, caption, columns, sections.values(), list(sections))


def _differences(
    ranking: Ranking, name: str, title: str, entries: list[Entry], lead: Iterable[str]
) -> Table:
    footnotes, measures = _Footnotes(ranking), _measures(ranking)
    pairs = [(entry, other) for entry in entries if (other := ranking.reference(entry))]

    def label(entry: Entry) -> str:
        return _stressed(entry, ranking.label(entry) + " (mean cost)" * entry.has_mean_cost)

    def difference(budget: str, row: tuple[Minus, Entry, Entry]) -> str | None:
        minus, ours, theirs = row
        pooled = minus(ours, theirs, budget)
        return pooled and cells.difference(pooled.estimate)

    columns: list[Column[tuple[Minus, Entry, Entry]]] = [
        Column("Method", lambda row: label(row[1]), is_text=True),
        Column("n", lambda row: footnotes.counts(*row[1:])),
        *(Column(_budget_title(b), partial(difference, b)) for b in ranking.budgets),
    ]
    groups = [[(minus, *pair) for pair in pairs] for minus in measures.values()]
    table = Table.build(name, title, "", columns, groups, list(measures))
    caption = sentences(
        *lead,
        "Brackets give 95% intervals, paired over the images and the backbones that both have. "
        "A † marks an interval that excludes zero",
        footnotes.caption(),
    )
    return replace(table, caption=caption)


def _measures(ranking: Ranking) -> dict[str, Minus]:
    return {
        "Agreement": ranking.agreement_minus,
        METRICS[ranking.metric].title: ranking.accuracy_minus,
    }


def _verdict(ranking: Ranking, measure: str, minus: Minus) -> str:
    """Say at which budgets the leader beats every rival, with intervals that exclude zero."""
    leader, *rivals = ranking.contenders
    is_ahead: dict[str, bool] = {}
    for budget, rival in product(ranking.budgets, rivals):
        if pooled := minus(leader, rival, budget):
            beats = pooled.estimate.excludes_zero and pooled.estimate.value > 0
            is_ahead[budget] = is_ahead.get(budget, True) and beats
    if not is_ahead:
        return ""
    won = [budget for budget in is_ahead if is_ahead[budget]]
    rest = [budget for budget in is_ahead if not is_ahead[budget]]
    claim = f"{leader.name} leads every other ranked method with an interval that excludes zero"
    if not won:
        return f"In {measure.lower()}, there is no budget at which {claim}"
    but = f", but not at {listed(rest, 'or')}" if rest else ""
    return f"In {measure.lower()}, {claim} at {listed(won)}{but}"


def _rule(ranking: Ranking) -> str:
    trials = distinct(
        trial
        for entry in ranking.contenders
        for trial in entry.results
        if trial.backbone in ranking.pooled
    )
    if not (shared := len(ranking.common_trials)):
        return "No method has a rank, since they have no backbone and budget in common"
    if shared == len(trials):
        return "The rank is by mean agreement over all backbones and budgets"
    return (
        f"The rank is by mean agreement over the {shared} of {len(trials)} pairs of a backbone and "
        "a budget that every ranked method has"
    )


def _pooling(ranking: Ranking) -> str:
    images = count(ranking.pooled[0].evaluations[0].images, "image")
    names = listed(map(ranking.title, ranking.pooled))
    has_seeds = any(len(r.seeds) > 1 for entry in ranking.entries for r in entry.results.values())
    if len(ranking.pooled) == 1:
        return f"Both are of {names} on {images}{', as means over the seeds' * has_seeds}"
    return (
        f"Both are means over {'the seeds and over ' * has_seeds}{names}. These share their "
        f"{images}, so intervals take each image's mean over them as one observation"
    )


def _timing(ranking: Ranking, subject: str) -> str:
    if not ranking.setups:
        return ""
    batches = " / ".join(str(setup.batch_size) for setup in ranking.setups)
    return f"{subject} measured at batch size {batches} on {ranking.setups[0].machine}"


def _budget_use(ranking: Ranking) -> str:
    uses = [
        ranking.budget_use(trial, result)
        for entry in ranking.entries
        for trial, result in entry.results.items()
        if result.has_mean_cost
    ]
    if not uses:
        return ""
    span = " to ".join(distinct([f"{min(uses):.0%}", f"{max(uses):.0%}"]))
    return f"A mean cost depends on the images, and on these it came to {span} of the budget"


def _budget_title(budget: str) -> str:
    return f"{budget} of the FLOPs" if budget.endswith("%") else budget


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def _stressed(entry: Entry, text: str) -> str:
    return Bold(text) if entry.is_in_focus else text
