"""What a user controls in a report, and what variants are called."""

import pytest

import analysis
from analysis.captions import report_notes
from analysis.comparisons import planned_comparisons
from analysis.errors import RecordError
from analysis.records import load_together
from analysis.study import Study
from experiments.cli import main
from tests.analysis.contest import DINO, TINY, Contest
from tests.analysis.drawn import marked_points, read_csv, words
from tests.analysis.synthetic import frozen, load, merger, plan, run, runs, write

RECORDS = [run(70), run(69, **merger()), run(60, **merger(1)), run(65, **merger(reducer="avgpool"))]
FIT = {"batch_size": 16, "images": 256, "lr": 0.02, "steps": 0}


def names(folder, records, **style):
    return [result.name for result in Study(load(folder, records), style).results]


def fitted(**model):
    record = run(**model)
    settings = record["settings"] | {"fit": FIT}
    return record | {"settings": settings, "variant_id": "fitted", "run_id": "fitted"}


def test_a_name_says_what_decides_even_if_nothing_else_differs(tmp_path):
    tome = frozen([0], reducer="tome", reducer_args={"r": 13})
    assert names(tmp_path, [frozen([0]), tome]) == ["Unmerged", "ToMe, r = 13"]
    assert names(tmp_path, [fitted(**merger(softmax_over="slots"))]) == [
        "PatchMerger, block 3, M = 8, slots, after a fit"
    ]


def test_a_backbone_stands_for_its_view_of_the_images_but_not_for_other_data(tmp_path):
    records = [frozen([0], pretrained="a"), frozen([0], pretrained="b", width=8, fingerprint="ff")]
    assert names(tmp_path, records) == ["Unmerged, a", "Unmerged, b"]
    records[1]["data"]["name"] = "pets"
    assert names(tmp_path, records) == ["Unmerged, fashion", "Unmerged, pets"]


def test_a_fitted_variant_is_not_named_by_its_batch_size(tmp_path):
    results = Study(load(tmp_path, [run(**merger()), fitted(**merger())])).results
    assert results[1].label == "P8 patchmerger@3 M=8 fit.images=256"
    assert results[1].name == "PatchMerger, block 3, M = 8, over inputs, after a fit"


def test_schedules_are_spelt_out_only_where_their_outlines_are_alike(tmp_path):
    schedules = [([1, 2], [16, 4]), ([2, 3], [16, 4]), ([2, 3], [16, 8])]
    assert names(tmp_path, [run(**merger(*each, "adaptive")) for each in schedules]) == [
        "Adaptive, blocks 1,2, to 4 tokens",
        "Adaptive, blocks 2,3, to 4 tokens",
        "Adaptive, 2 stages, to 8 tokens",
    ]


def test_labels_rename_a_variant_or_a_method_and_stay_text(report, tmp_path):
    odd = "=50% of $x_1 & |y|"
    charts = report(RECORDS, labels={"P8 avgpool@3 M=8": odd, "patchmerger": "Ours"})
    assert {odd, "Ours"} <= words(charts["accuracy_vs_flops"])
    out = tmp_path / "out"
    assert [row["label"] for row in read_csv(out / "runs.csv")] == [
        "Unmerged",
        "Ours, block 1, M = 8",
        "Ours, block 3, M = 8",
        f"'{odd}",
    ]
    assert r"=50% of \$x_1 \& \|y\|" in (out / "tables/results.md").read_text("utf-8")
    assert r"=50\% of \ensuremath{\$}x\_1 \& " in (out / "tables/results.tex").read_text()


def test_what_is_left_out_still_serves_as_the_baseline(report, tmp_path):
    charts = report(RECORDS, include=["*@3*"])
    rows = read_csv(tmp_path / "out" / "summary.csv")
    assert [row["top1_change"] for row in rows] == ["-1", "-5"]
    assert {y for _, y in marked_points(charts["accuracy_vs_flops"].figure().axes[0])} == {65, 69}
    assert "Unmerged" not in (tmp_path / "out" / "tables/results.md").read_text("utf-8")


def test_focus_is_bold_in_tables_and_makes_the_rest_faint(report, tmp_path):
    box = report(RECORDS, focus=["avgpool"])["accuracy_vs_flops"].figure().legends[0]
    pairs = zip(box.texts, box.legend_handles, strict=True)
    assert [text.get_text() for text, line in pairs if line.get_alpha() == 1] == ["Average pooling"]
    tables = tmp_path / "out" / "tables"
    assert (tables / "results.md").read_text("utf-8").count("**") == 2
    assert r"\textbf{Average pooling, block 3, M = 8}" in (tables / "results.tex").read_text()


def test_width_notes_and_figures(report, tmp_path):
    usual = report(RECORDS)["accuracy_vs_flops"].figure()
    assert (usual.get_figwidth(), usual.get_suptitle()) == (3.4, "")
    assert "one seed" in (tmp_path / "out" / "report.tex").read_text()
    wide = report(RECORDS, width=7.0, notes=True)["accuracy_vs_flops"].figure()
    assert wide.get_figwidth() == 7
    assert "one seed" in wide.get_suptitle()
    assert report(RECORDS, figures=False) == {}


def test_a_misspelt_name_is_an_error_in_a_style_and_a_note_in_a_study(report, tmp_path):
    with pytest.raises(RecordError, match="did you mean 'avgpool'"):
        report(RECORDS, include=["avgpol"])
    report([plan(RECORDS) | {"report": {"include": ["avgpol"]}}, *RECORDS])
    assert "did you mean 'avgpool'" in (tmp_path / "out" / "README.md").read_text("utf-8")


def test_each_run_has_every_setting(tmp_path):
    data = analysis.load(write(tmp_path / "a.jsonl", runs([70, 71])))
    assert data[["seed", "top1", "train.lr", "heads"]].to_numpy().tolist() == [
        [0, 70, 0.005, 2],
        [1, 71, 0.005, 2],
    ]


def test_studies_on_other_data_share_a_report_and_no_comparison(tmp_path, capsys):
    def study(name, whole, merged):
        records = [run(whole, fingerprint=name), run(merged, fingerprint=name, **merger())]
        grids = {"whole": [records[0]["variant_id"]], "merged": [records[1]["variant_id"]]}
        question = {"title": name, "these": ["merged"], "against": "whole"}
        own_plan = plan(records, name) | {"grids": grids, "comparisons": [question]}
        return str(write(tmp_path / f"{name}.jsonl", [own_plan, *records]))

    style, out = tmp_path / "style.toml", tmp_path / "out"
    style.write_text('[report]\nfigures = false\nlabels.patchmerger = "Ours"\n', "utf-8-sig")
    command = ["report", study("a", 70, 69), study("b", 40, 45), "--out", str(out)]
    assert main([*command, "--style", str(style)]) == 0
    assert "different data" in capsys.readouterr().out
    assert [row["top1_change"] for row in read_csv(out / "summary.csv")] == ["", "-1", "", "5"]
    tables = [path.read_text("utf-8") for path in sorted(out.glob("tables/comparison*.md"))]
    assert [table.count("Ours") for table in tables] == [1, 1]

    style.write_text("width = 7")
    assert main([*command, "--style", str(style)]) == 2
    assert "has no [report] table" in capsys.readouterr().err


def test_a_run_that_two_studies_trained_counts_once_and_is_no_damage(tmp_path):
    paths = [write(tmp_path / f"{top1}.jsonl", [run(top1)]) for top1 in (70, 71)]
    assert list(analysis.load(*paths)["top1"]) == [70]
    assert "The first study's are shown" in report_notes(Study(load_together(paths)))[0]


def test_a_label_can_be_stressed_and_never_hides_which_method_is_which(tmp_path):
    study = Study(load(tmp_path, RECORDS), {"labels": {"*@3*": "Late"}, "focus": ["Late"]})
    assert [result.name for result in study.results if result.is_in_focus] == [
        "Late: PatchMerger, block 3, M = 8",
        "Late: Average pooling, block 3, M = 8",
    ]


def test_a_comparison_keeps_to_one_of_two_folders_of_one_name(tmp_path):
    records = [run(fingerprint=data, **model) for data in "ab" for model in ({}, merger())]
    grids = {"whole": [records[0]["variant_id"]], "merged": [records[1]["variant_id"]]}
    question = {"title": "?", "these": ["merged"], "against": "whole"}
    own_plan = plan(records) | {"grids": grids, "comparisons": [question]}
    (found,) = planned_comparisons(Study(load(tmp_path, [own_plan, *records])))
    groups = ([baseline, *met] for baseline, met in found.contenders.items())
    assert [[r.variant.data.fingerprint for r in g] for g in groups] == [["a", "a"], ["b", "b"]]


def test_each_variant_meets_the_baseline_with_its_own_model_and_budget(tmp_path):
    def grid(reducer, tokens):
        return [run(**merger(3, m, reducer, patch_size=p)) for p in (4, 8) for m in tokens]

    grids = {"mine": grid("m:Mine", (8, 32)), "rival": grid("topk", (7, 30)), "whole": [run()]}
    records = [record for each in grids.values() for record in each]
    own_plan = plan(records) | {
        "grids": {name: [r["variant_id"] for r in each] for name, each in grids.items()},
        "comparisons": [{"title": "?", "these": ["rival", "whole"], "against": "mine"}],
    }
    (found,) = planned_comparisons(Study(load(tmp_path, [own_plan, *records])))
    assert {b.label: [r.label for r in met] for b, met in found.contenders.items()} == {
        "P4 m:Mine@3 M=8": ["P4 topk@3 M=7"],
        "P4 m:Mine@3 M=32": ["P4 topk@3 M=30"],
        "P8 m:Mine@3 M=8": ["P8 topk@3 M=7", "P8 unmerged"],
        "P8 m:Mine@3 M=32": ["P8 topk@3 M=30", "P8 unmerged"],
    }


def test_each_ablation_is_named_by_its_own_argument(tmp_path):
    contest, usual = Contest([TINY]), dict.fromkeys("abcde", 1)
    for key in usual:
        ablation = merger(reducer="mine:Mine", reducer_args=usual | {key: 0})
        contest.add("all", TINY, 0.5, changed=0.1, search=False, **ablation)
    _, *ablations = names(tmp_path, contest.records([]))
    assert sorted(name.rpartition(", ")[2] for name in ablations) == [f"{key} = 0" for key in usual]


def test_a_name_gives_the_budget_and_only_what_tells_it_from_the_others(tmp_path):
    contest = Contest([TINY, DINO])
    for budget, tokens, arguments in [(0.5, 9, {}), (0.4, 8, {}), (0.4, 7, {}), (0.4, 8, {"x": 1})]:
        schedule = merger([2, 4], [99, tokens], "mine:Mine", reducer_args=arguments)
        contest.add("all", TINY, budget, changed=0.1, search=False, **schedule)
    assert {result.name for result in Study(load(tmp_path, contest.records([]))).results} == {
        "Unmerged, DINOv2-S",
        "Unmerged, ViT-Ti/16",
        "Mine, within 50%, ViT-Ti/16",
        "Mine, to 8 tokens, within 40%, ViT-Ti/16",
        "Mine, to 7 tokens, within 40%, ViT-Ti/16",
        "Mine, within 40%, x = 1, ViT-Ti/16",
    }
