"""A report that ranks methods over several backbones."""

import re

import numpy as np
import pytest

from analysis.ranking import Ranking
from analysis.statistics import pooled_difference, pooled_share
from analysis.study import Study
from analysis.tables.ranking import backbone_table, leader_table, ranking_table, variations_table
from tests.analysis.contest import (
    BASE,
    DEIT,
    DEIT_TINY,
    DINO,
    IMAGES,
    LABELS,
    SMALL,
    TINY,
    Contest,
    whole_contest,
)
from tests.analysis.drawn import marked_points, read_csv, words
from tests.analysis.synthetic import load, pack, run, throughput

MINE = "my_module:MyReducer"


def ranked(folder, contest, *more):
    return Ranking(Study(load(folder, [*contest.records(), *more])))


def last(images):
    """The easiest images, which every unmerged model classifies correctly."""
    return np.argsort(Contest([]).hardness)[IMAGES - images :]


def by_name(table):
    column = table.headings.index("Method")
    return {row[column]: row for row in reversed(table.rows)}


def test_the_report_opens_with_the_ranking_and_stays_short(report, tmp_path):
    contest = whole_contest()
    charts = report([*contest.records(), *contest.timings()])
    page = (tmp_path / "out" / "README.md").read_text("utf-8")
    assert re.findall("^## (.+)", page, re.MULTILINE) == [
        "Ranking",
        "Differences from the leader, Adaptive",
        "Agreement against FLOPs",
        "Other forms of the methods",
        *("ViT-Ti/16", "DeiT-S/16", "ViT-S/16", "DINOv2-S", "ViT-B/16"),
        "Costs that depend on the image",
        "Set-up",
    ]
    assert "- **" not in page
    assert len(read_csv(tmp_path / "out" / "summary.csv")) == len(contest.runs)
    rows = read_csv(tmp_path / "out" / "ranking.csv")
    assert [row["method"] for row in rows if row["budget"] == "40%"] == [
        *("Adaptive", "Token Transforming", "DiffRate", "ToFu", "MCTF", "ToMe", "Top-k", "EViT"),
        *("Lower resolution", "Adaptive"),
        *(f"{first}, in a cascade" for first in ("Adaptive", "DiffRate", "Lower resolution")),
        *("ATS", "Adaptive, rounds = 1", "Adaptive, no keep norm"),
    ]

    (chart,) = charts.values()
    figure = chart.figure()
    assert [len(marked_points(ax)) for ax in figure.axes] == [39, 39, 39, 30, 39]
    hollow = [line for line in figure.axes[0].lines if line.get_markerfacecolor() == "white"]
    assert [line.get_linestyle() for line in hollow] == ["--"] * 4
    assert {"ATS", "Lower resolution, in a cascade", "Hollow: mean cost"} <= words(chart)

    tex = (tmp_path / "out" / "tables" / "ranking.tex").read_text()
    assert r"\cmidrule(lr){4-6}\cmidrule(lr){7-9}\cmidrule(lr){10-12}" in tex
    assert r"\multicolumn{12}{@{}l}{\emph{By the image, at a mean cost}}" in tex


def test_numbers_are_means_over_backbones_whatever_their_fingerprints(tmp_path):
    contest, speeds = Contest([TINY, DEIT]), []
    for backbone, changed, speedup in [(TINY, 30, 1), (DEIT, 90, 4)]:
        record = contest.add("methods", backbone, 0.5, "tome", last(changed))
        for batch, factor in [(1, 1), (16, 1.5)]:
            speeds.append(throughput(contest.full[backbone][0], 10, batch_size=batch))
            speeds.append(throughput(record, 10 * speedup * factor, batch_size=batch))
    (row,) = ranking_table(ranked(tmp_path, contest, *speeds)).rows
    assert row == ["1", "ToMe", "2", "90.0±2.2", "−10.0±2.2", "2.0/3.0"]
    # The second backbone's timing at batch 16 is missing.
    table = ranking_table(ranked(tmp_path, contest, *speeds[:-1]))
    assert table.rows[0][-1] == "2.0/1.5a"
    assert "(a) only ViT-Ti/16" in table.caption


def test_backbones_that_err_on_the_same_images_add_no_certainty(tmp_path):
    def intervals(backbones):
        contest = Contest(backbones)
        for backbone in backbones:
            contest.add("methods", backbone, 0.5, "tome", last(60))
        ranking = ranked(tmp_path, contest)
        estimates = ranking.agreement(ranking.leader, "50%"), ranking.change(ranking.leader, "50%")
        return [bound for pooled in estimates for bound in pooled.estimate.interval]

    assert intervals([TINY, SMALL, BASE]) == pytest.approx(intervals([TINY]))


@pytest.mark.parametrize(("images", "missed"), [(30, 0.1), (100, 0.02), (1300, 0.01), (1300, 0.1)])
@pytest.mark.parametrize("together", [0, 0.5, 1])
def test_pooled_intervals_cover_the_truth(images, missed, together):
    random, covered = np.random.default_rng(0), []
    for _ in range(300):
        is_shared = random.random((2, 5, images)) < together
        luck = np.where(is_shared, random.random((2, 1, images)), random.random((2, 5, images)))
        ours, theirs = 100.0 * (luck[0] > missed), 100.0 * (luck[1] > 2 * missed)
        share = pooled_share(ours).interval
        lead = pooled_difference(ours, theirs, np.full(images, 1 / images)).interval
        covered.append([share[0] < 100 * (1 - missed) < share[1], lead[0] < 100 * missed < lead[1]])
    assert (np.mean(covered, axis=0) > 0.92).all()


def test_missing_a_hard_backbone_wins_no_rank_and_shows_in_the_row(tmp_path):
    contest = Contest([TINY, SMALL, BASE])
    for budget in (0.5, 0.4):
        for backbone, changed in [(TINY, 300), (SMALL, 30), (BASE, 30)]:
            contest.add("methods", backbone, budget, "tome", last(changed))
            if (backbone, budget) != (TINY, 0.4):
                contest.add("methods", backbone, budget, MINE, last(changed + 24 * (budget == 0.5)))
    ranking = ranked(tmp_path, contest)
    table = ranking_table(ranking)
    assert [row[:3] for row in table.rows] == [["1", "ToMe", "3"], ["2", "MyReducer", "3/2a"]]
    assert "the 5 of 6 pairs" in table.caption
    assert "(a) no ViT-Ti/16" in table.caption

    table = leader_table(ranking)
    _, _, half, less = by_name(table)["MyReducer"]
    assert (half[:7], less[:6]) == ("†−4.00 ", "+0.00 ")
    assert "excludes zero at 50%, but not at 40%" in table.caption


def test_methods_with_nothing_in_common_get_no_rank(tmp_path):
    contest = Contest([TINY, SMALL])
    contest.add("methods", TINY, 0.5, "tome", 0.1)
    contest.add("methods", SMALL, 0.5, "topk", 0.2)
    ranking = ranked(tmp_path, contest)
    assert "No method has a rank" in ranking_table(ranking).caption
    assert not leader_table(ranking).rows


def test_one_backbone_needs_no_count_of_backbones(tmp_path):
    contest = Contest([TINY])
    contest.add("methods", TINY, 0.5, "tome", 0.1)
    assert ranking_table(ranked(tmp_path, contest)).headings == ["#", "Method", "Agrees", "Top-1"]


def test_one_budget_does_not_magnify_the_axis_of_flops(report):
    contest = Contest([TINY])
    contest.add("methods", TINY, 0.4, "tome", 0.1, share=0.3975)
    contest.add("methods", TINY, 0.4, "adaptive", 0.05, share=0.398)
    figure = report(contest.records(["methods"]))["agreement_vs_flops"].figure()
    assert figure.axes[0].get_xlim() == pytest.approx((34.775, 44.775))


def test_fixed_schedules_land_in_the_same_rows_as_searched_ones(tmp_path):
    contest = Contest([TINY, SMALL])
    for number, backbone in enumerate((TINY, SMALL)):
        for budget in (0.5, 0.4):
            counts = {"merge_after": [2, 4], "merge_tokens": [round(200 * budget), 9 + number]}
            contest.add("methods", backbone, budget, "tome", 0.1, search=False, **counts)
            arguments = {"r": round(8 / budget) + number}
            contest.add(
                "methods", backbone, budget, "tofu", 0.2, search=False, reducer_args=arguments
            )
            contest.add("methods", backbone, budget, MINE, 0.15)
        # One size fits both budgets, and so is one variant. Its pixels are stored at that size.
        small = {"search": False, "size": 128, "fingerprint": "dd", "share": 0.32}
        record = contest.add("lower resolution", backbone, 0.5, "none", 0.3, **small)
        contest.variants[record["variant_id"]] |= {"baseline": None, "budget": {}}
    rows = ranking_table(ranked(tmp_path, contest)).rows
    assert [(row[1], row[2], row[3][:4], row[5][:4]) for row in rows] == [
        ("ToMe", "2", "90.0", "90.0"),
        ("MyReducer", "2", "85.0", "85.0"),
        ("ToFu", "2", "80.0", "80.0"),
        ("Lower resolution", "2", "70.0", "70.0"),
    ]


def test_another_form_is_compared_with_its_own_method_on_its_own_backbones(tmp_path):
    contest = Contest([TINY, SMALL])
    for backbone, changed in [(TINY, 60), (SMALL, 12)]:
        contest.add("methods", backbone, 0.5, "tome", last(6))
        contest.add("methods", backbone, 0.5, "adaptive", last(changed))
    contest.add("ablations", TINY, 0.5, "adaptive", last(90), reducer_args={"rounds": 1})
    name, backbones, difference = variations_table(ranked(tmp_path, contest)).rows[0]
    assert (name, backbones, difference[:6]) == ("Adaptive, rounds = 1", "1a", "†−5.00")


def test_only_smaller_models_that_answer_the_same_question_are_controls(tmp_path):
    contest = Contest([TINY, SMALL, DEIT, DEIT_TINY, DINO])
    for backbone in (TINY, DEIT, DINO):
        contest.add("methods", backbone, 0.4, "tome", 0.1)
    ranking = ranked(tmp_path, contest)
    tiny, deit, dino = (by_name(backbone_table(ranking, full)) for full in ranking.backbones)
    assert set(tiny) == set(dino) == {"Unmerged", "ToMe"}
    assert set(deit) == {"Unmerged", "ToMe", "ViT-Ti/16", "DeiT-Ti/16"}
    ours, theirs = (contest.full[backbone][1] for backbone in (TINY, DEIT))
    _, _, agreement, _, change = deit["ViT-Ti/16"]
    assert agreement.startswith(f"{100 * np.mean(ours == theirs):.1f} [")
    gain = 100 * (np.mean(ours == LABELS) - np.mean(theirs == LABELS))
    assert change.lstrip("†").replace("−", "-").startswith(f"{gain:+.2f} [")


@pytest.mark.parametrize(("labels", "pooled"), [(LABELS + 7, 3), (np.roll(LABELS, 1), 2)])
def test_a_backbone_on_other_images_is_not_pooled(tmp_path, labels, pooled):
    contest = Contest([TINY, SMALL, DINO])
    for backbone in (TINY, SMALL, DINO):
        contest.add("methods", backbone, 0.5, "tome", 0.1)
    for record in (r for r in contest.runs if r["settings"]["model"]["pretrained"] == DINO):
        record["evaluations"][0] |= {"labels": pack(labels.astype("<u2")), "correct": None}
    ranking = ranked(tmp_path, contest)
    assert len(ranking.agreement(ranking.leader, "50%").backbones) == pooled
    assert any("DINOv2-S was scored on other images" in n for n in ranking.notes) is (pooled == 2)


def test_a_study_with_nothing_to_rank_says_so_and_gets_the_usual_report(report, tmp_path):
    report([*Contest([TINY]).records(), run()])
    page = (tmp_path / "out" / "README.md").read_text("utf-8")
    assert "Nothing is ranked, since the grid 'methods'" in page
    assert (tmp_path / "out" / "tables" / "results.md").exists()


def test_a_mean_cost_is_marked_everywhere(report, tmp_path):
    contest = Contest([SMALL])
    contest.add("methods", SMALL, 0.5, "tome", 0.1, share=0.5)
    contest.add("methods", SMALL, 0.5, "none", 0.1, share=0.4, found=128)
    contest.add("methods", SMALL, 0.5, "adaptive", 0.01, share=0.5, cascade=True)
    charts = report([*contest.records(ranking=[]), *contest.timings()])
    out = tmp_path / "out"
    name = "Adaptive, in a cascade, within 50%"
    for table in ("results", "costs", "head_to_head", "throughput", "searches"):
        rows = (out / "tables" / f"{table}.md").read_text("utf-8").splitlines()[4:]
        assert {(name in row, "| mean " in row) for row in rows} <= {(True, True), (False, False)}
        assert any(name in row for row in rows), table
    costs = (out / "tables" / "costs.md").read_text("utf-8")
    assert "| mean 2.30 | 0.57 | 2.53 | 20.0 | mean 50.0 |" in costs
    assert "| Lower resolution, searched, within 50% | 196 | 1.84 |" in costs
    assert (out / "tables" / "macros.tex").read_text().count("{a mean of 50.0}") >= 1
    assert "Hollow: mean cost" in words(charts["accuracy_vs_flops"])
    for file in ("summary.csv", "runs.csv"):
        rows = read_csv(out / file)
        columns = ("macs_is_mean", "macs_std", "padded_macs", "second_pass_share")
        found = {row["method"]: [row[column] for column in columns] for row in rows}
        assert found["adaptive"] == ["true", "575000000", "2530000000", "0.2"]
        assert found["tome"] == found["lower resolution"] == ["false", "", "", ""]


@pytest.mark.parametrize(
    "damage",
    [{"macs_std": -1}, {"macs_std": None}, {"second_pass_share": 20}, {"padded_macs": "1"}],
)
def test_a_damaged_mean_cost_is_set_aside(tmp_path, damage):
    contest = Contest([TINY])
    contest.add("methods", TINY, 0.5, "tome", 0.1, cascade=True)["evaluations"][0] |= damage
    (problem,) = load(tmp_path, contest.records()).problems
    assert next(iter(damage)) in problem
