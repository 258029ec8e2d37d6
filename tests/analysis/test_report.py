import errno
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from analysis.errors import RecordError
from analysis.report import write_report
from tests.analysis.drawn import marked_points, read_csv, words
from tests.analysis.synthetic import (
    cost,
    frozen,
    load,
    merger,
    pack,
    plan,
    quick_grid,
    run,
    runs,
    throughput,
    trained,
)

MINE = "my_module:MyReducer"
HOSTILE = r"=a_b%&#$\x$|{é}中"


def read_summary(out):
    return read_csv(out / "summary.csv")


def contents(out):
    files = (path for path in out.rglob("*") if path.is_file())
    return {path.relative_to(out).as_posix(): path.read_bytes() for path in files}


def points(chart):
    return marked_points(chart.figure().axes[0])


@pytest.fixture(scope="module")
def hostile_report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    records = [frozen([0, 0, 0, 1]), frozen([0, 0, 1, 1], **merger(reducer=HOSTILE))]
    records = [plan(records, study=f"2 {HOSTILE}"), *records]
    return records, write_report(load(folder, records), folder / "out")


def test_summary_holds_the_right_numbers(report, tmp_path):
    plain = runs([70, 71, 72], macs=20_000_000, other_sizes={128: 40})
    merged = runs([69, 70, 71], macs=12_345_678, **merger())
    report([*plain, *merged, throughput(merged[0], 1234.5678), run(None, patch_size=16)])
    native, larger, row, diverged = read_summary(tmp_path / "out")
    expected = {
        "variant": "P8 patchmerger@3 M=8",
        **{"image_size": "64", "eval_size": "64", "patch_size": "8", "width": "64", "depth": "6"},
        **{"reducer": "patchmerger", "merge_after": "3", "merge_tokens": "8"},
        **{"softmax_over": "inputs", "seeds": "3", "top1": "70", "top1_ci95": "2.48414"},
        **{"gmacs": "0.0123457", "params": "294912", "flops_saved": "38.2716"},
        **{"top1_change": "-1", "top1_change_low": "-1.73103", "top1_change_high": "-0.575883"},
        **{"images_per_s": "1234.57", "peak_memory_mib": "321.5"},
    }
    assert {key: row[key] for key in expected} == expected
    assert (native["reducer"], native["merge_after"], native["images_per_s"]) == ("none", "", "")
    assert (larger["eval_size"], larger["top1"], larger["gmacs"]) == ("128", "40", "0.08")
    assert (diverged["seeds"], diverged["diverged"], diverged["top1"]) == ("0", "1", "")

    tables = tmp_path / "out" / "tables"
    line = ", M = 8, patch 8 | 12.35 | 38.3 | 70.00 ± 2.48 | †−1.00 [−1.73, −0.58] |"
    assert line in (tables / "results.md").read_text("utf-8")
    assert "| 224 | 8 | 28×28 | 784 | 614,656 | 2.34 |" in (tables / "patch_grid.md").read_text(
        "utf-8"
    )
    assert r"\newcommand{\DemoMergedSaved}{38.3}" in (tables / "macros.tex").read_text()


def test_a_users_reducer_is_shown_beside_the_others(report, tmp_path):
    records = trained([*quick_grid(), merger(reducer=MINE)], seeds=1)
    charts = report([*records, *(throughput(record, 1e10 / record["macs"]) for record in records)])
    assert "MyReducer" not in " ".join(
        words(charts.pop("depth_by_tokens"))
    )  # it has no plane to map
    assert sorted(charts) == [
        "accuracy_curves",
        *(f"accuracy_vs_{x}" for x in ("flops", "merge_depth", "merge_tokens", "patch_size")),
        "accuracy_vs_throughput",
        "training_curves",
    ]
    for chart in charts.values():
        shown = " ".join(words(chart))
        assert "MyReducer" in shown, chart.name
        assert "one seed" in chart.caption, chart.name
    assert MINE in (tmp_path / "out" / "README.md").read_text("utf-8")
    tables = (tmp_path / "out" / "tables").glob("*.md")
    assert {t.stem for t in tables if "MyReducer" not in t.read_text("utf-8")} == {
        "depth",
        "patch_grid",
    }


def test_any_setting_that_varies_gets_a_table_and_a_figure(report, tmp_path):
    charts = report([run(60 + 100 * lr, lr=lr) for lr in (0.1, 0.001, 0.01)])
    line = charts["accuracy_vs_setting_train_lr"].draw().axes[0].lines[0]
    assert line.get_xydata().tolist() == [[0.001, 60.1], [0.01, 61], [0.1, 70]]
    assert (tmp_path / "out" / "tables" / "setting_train_lr.tex").is_file()
    assert [row["train.lr"] for row in read_summary(tmp_path / "out")] == ["0.001", "0.01", "0.1"]


def test_the_heat_map_puts_depths_in_rows(report):
    grid = [run(10 * a + m, **merger(a, m)) for a in (5, 1) for m in (8, 2, 4)]
    cells = report(grid)["depth_by_tokens"].draw().axes[0].collections[0].get_array()
    assert cells.tolist() == [[12, 14, 18], [52, 54, 58]]


def test_hardware_is_never_mixed(report, tmp_path):
    plain, merged, other = run(70), run(69, **merger()), run(60, depth=1)
    speeds = [throughput(other, 9000, "A GPU"), throughput(plain, 100), throughput(merged, 180)]
    charts = report([plain, merged, other, *speeds])
    assert points(charts["accuracy_vs_throughput"]) == [(100, 70), (180, 69)]
    assert points(charts["accuracy_vs_throughput_2"]) == [(9000, 60)]
    assert [row["images_per_s"] for row in read_summary(tmp_path / "out")] == ["100", "", "180"]


@pytest.mark.parametrize(
    ("precisions", "said"),
    [
        (["fp32", "fp32", None], "Precision: fp32."),
        (["fp32", "bf16", "fp32"], "also include rounding: 1 run in bf16, 2 runs in fp32."),
    ],
)
def test_a_report_names_the_precision_that_the_hardware_chose(report, tmp_path, precisions, said):
    records = runs([70, 71, 72])
    for record, precision in zip(records, precisions, strict=True):
        record["provenance"]["path"] = precision and {"precision": precision}
    report(records)
    assert said in (tmp_path / "out" / "README.md").read_text("utf-8")


def test_different_data_share_no_pareto_front(report):
    charts = report([run(70, macs=10**6), run(90, macs=10**6, fingerprint="beef")])
    assert points(charts["accuracy_vs_flops"]) == [(1, 90)]
    assert points(charts["accuracy_vs_flops_2"]) == [(1, 70)]


def test_a_study_of_costs_claims_no_accuracy(report, tmp_path):
    grid = [{"macs": 4 * 10**9}, *(merger(after, macs=after * 10**9) for after in (1, 2, 3))]
    charts = report([plan([]), *(cost(fingerprint=None, **point) for point in grid)])
    assert list(charts) == ["flops_saved_vs_merge_depth"]
    page = (tmp_path / "out" / "README.md").read_text("utf-8")
    assert "| PatchMerger, block 1, M = 8 | 64 | 1.00 | 75.0 | 0.295 |" in page
    assert not re.search("Top-1|Partial|not run", page)
    assert {row["top1"] for row in read_summary(tmp_path / "out")} == {""}


@pytest.mark.parametrize("finished", [[], [cost()], [run(None)], [run()]])
def test_a_partial_report_says_so(report, tmp_path, finished):
    report([plan(runs([70, 70])), *finished])
    assert "Partial report" in (tmp_path / "out" / "README.md").read_text("utf-8")


def test_the_order_and_place_of_records_change_no_byte(report, tmp_path):
    records = trained(quick_grid())
    report(records, tmp_path / "a")
    report(records[::-1], tmp_path / "b")
    written = contents(tmp_path / "a")
    assert written == contents(tmp_path / "b")
    links = re.findall(r'\]\((.+?)\)|src="(.+?)"', written["README.md"].decode())
    shown = {(link or image).replace(".pdf", ".png") for link, image in links}
    assert shown == written.keys() - {"README.md", ".report-files"}


def test_only_an_earlier_reports_files_are_removed(report, tmp_path):
    out = tmp_path / "out"
    report([run(), run(patch_size=16)])
    ours = [out / "tables" / "patch_size.tex", out / "figures" / "accuracy_vs_patch_size.png"]
    theirs = [out / "notes.txt", out / "figures" / "accuracy_vs_mine.png", tmp_path / "outside.md"]
    for path in theirs:
        path.write_text("keep")
    with (out / ".report-files").open("a") as manifest:
        manifest.write("../outside.md\n")
    assert all(path.exists() for path in ours)
    report([run()])
    assert not any(path.exists() for path in ours)
    assert all(path.read_text() == "keep" for path in theirs)


def test_a_bad_destination_is_a_clear_error(report, tmp_path):
    (tmp_path / "README.md").write_text("Mine")
    with pytest.raises(RecordError, match="is not a report"):
        report([run()], tmp_path)
    with pytest.raises(RecordError, match="cannot write the report"):
        report([run()], tmp_path / "README.md")
    assert (tmp_path / "README.md").read_text() == "Mine"


def test_figures_repeat_and_have_no_date_or_type_3_font(hostile_report, tmp_path):
    records, first = hostile_report
    written = contents(first.readme.parent)
    pdf = written["figures/accuracy_vs_flops.pdf"]
    assert b"/FontFile2" in pdf
    assert not re.search(b"/Type3|Date", pdf)
    assert written["figures/accuracy_vs_flops.png"].startswith(b"\x89PNG")
    write_report(load(tmp_path, records), tmp_path / "out")
    assert contents(tmp_path / "out") == written


def test_hostile_names_stay_text(hostile_report):
    _, report = hostile_report
    assert read_summary(report.readme.parent)[1]["reducer"] == f"'{HOSTILE}"
    assert f"{HOSTILE}, block 3, M = 8" in report.table
    table = (report.readme.parent / "tables" / "results.md").read_text("utf-8").splitlines()[2:]
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in table}) == 1


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_tables_macros_and_figures_compile(hostile_report, tmp_path):
    out = shutil.copytree(hostile_report[1].readme.parent, tmp_path / "paper")
    inputs = "".join(rf"\input{{tables/{path.name}}}\par " for path in out.glob("tables/*.tex"))
    (out / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        rf"{inputs}\includegraphics{{figures/accuracy_vs_flops.pdf}}\TwoABXEMergedName"
        r"\typeout{top-1 is \TwoABXEResult{P16 unmerged}{Top}}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    compiled = subprocess.run(command, cwd=out, capture_output=True, text=True, errors="replace")
    assert compiled.returncode == 0, compiled.stdout
    assert "top-1 is 75.00" in compiled.stdout
    assert (
        subprocess.run([*command[:-1], "report.tex"], cwd=out, capture_output=True).returncode == 0
    )


def test_reading_records_needs_neither_pandas_nor_plotting():
    code = "import sys, analysis.schema; sys.exit(bool({'pandas', 'matplotlib'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_crowded_sweep_is_split_between_figures_by_method(report):
    grid = [merger(a, m, r) for r in ("patchmerger", "topk") for a in (1, 2) for m in range(1, 6)]
    charts = report([run(**point) for point in grid])
    for name, title in {"": "PatchMerger", "_2": "Top-k"}.items():
        shown = {word for word in words(charts[f"accuracy_vs_merge_depth{name}"]) if "M =" in word}
        assert shown == {f"{title}, M = {tokens}" for tokens in range(1, 6)}


def test_a_lone_point_gets_no_figure_of_its_own(report, tmp_path):
    swept = [merger(tokens=tokens, patch_size=p) for tokens in range(1, 8) for p in (8, 16)]
    charts = report(trained([{}, {"patch_size": 16}, *swept, merger(reducer="random")], seeds=1))
    assert [name for name in charts if "patch_size" in name] == ["accuracy_vs_patch_size"]
    assert "only in the tables" in charts["accuracy_vs_patch_size"].caption
    assert "Random dropping" in (tmp_path / "out" / "tables" / "patch_size.md").read_text("utf-8")


def planned(grids, **options):
    """A plan that compares every other grid with the first."""
    first, *others = grids
    return plan([record for records in grids.values() for record in records]) | {
        "report": options,
        "grids": {name: [records[0]["variant_id"]] for name, records in grids.items()},
        "comparisons": [{"title": "Any loss?", "these": others, "against": first}],
    }


@pytest.mark.parametrize(
    ("margin", "close"), [(None, "undecided"), (0.1, "undecided"), (2, "no loss")]
)
def test_no_loss_takes_an_interval_that_rules_out_the_margin(report, tmp_path, margin, close):
    grids = {
        "whole": runs([70, 71, 72]),
        "close": runs([70.25, 70.75, 72], **merger()),
        "far": runs([60, 61, 62.5], depth=3),
        "once": runs([80], **merger(reducer="topk")),
    }
    report([planned(grids, margin=margin), *(r for records in grids.values() for r in records)])
    lines = (
        (tmp_path / "out" / "tables" / "comparison_any_loss.md").read_text("utf-8").splitlines()[4:]
    )
    verdicts = {cells[1]: cells[6] for cells in (re.split(r" ?\| ?", line) for line in lines)}
    assert verdicts == {"whole": "–", "close": close, "far": "worse", "once": "–"}


def test_a_tuned_rate_does_not_part_a_variant_from_its_baseline(report, tmp_path):
    grids = {"whole": [run(70)], "merged": [run(69, lr=0.1, **merger())]}
    report([planned(grids, tuned=["train.lr"]), *grids["whole"], *grids["merged"]])
    row = read_summary(tmp_path / "out")[1]
    assert (row["variant"], row["top1_change"], row["train.lr"]) == (
        "P8 patchmerger@3 M=8",
        "-1",
        "0.1",
    )


def test_the_studys_metric_is_the_one_shown(report, tmp_path):
    grids = {"whole": [run(70)], "merged": [run(69, **merger())]}
    records = [*grids["whole"], *grids["merged"]]
    report([planned(grids, metric="class_top1"), *records])
    assert "Not every run has class_top1" in (tmp_path / "out" / "README.md").read_text("utf-8")

    for record, score in zip(records, (50, 55), strict=True):
        record["evaluations"][0]["class_top1"] = score
    charts = report([planned(grids, metric="class_top1"), *records])
    assert [y for _, y in points(charts["accuracy_vs_flops"])] == [55, 50]
    row = read_summary(tmp_path / "out")[1]
    assert (row["class_top1"], row["class_top1_change"], row["loss"]) == ("55", "5", "1")


def test_a_full_disk_leaves_the_earlier_report_whole(report, tmp_path, monkeypatch):
    report([run(), run(patch_size=16)])
    before, write, written = contents(tmp_path / "out"), Path.write_bytes, []

    def fill_up(path, content):
        written.append(write(path, content if len(written) < 4 else b""))
        if len(written) > 4:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(RecordError, match="No space"):
        report([run(50)])
    assert contents(tmp_path / "out") == before


def test_two_variants_never_share_a_macro(report, tmp_path):
    report([run(score, **merger(reducer=name)) for score, name in ((10, "m:A_b"), (20, "m:A__b"))])
    macros = (tmp_path / "out" / "tables" / "macros.tex").read_text()
    found = dict(re.findall(r"csname (.+):Top\\endcsname\{(.+)\}", macros))
    assert sorted(found.values()) == ["10.00", "20.00"]


@pytest.mark.parametrize(("rare", "is_warned"), [(4, True), (180, False)])
def test_a_constant_answer_does_not_pass_for_accuracy(report, tmp_path, rare, is_warned):
    record = run(100 * (400 - rare) / 400)
    labels = (np.arange(400) >= 400 - rare).astype("<u2")
    record["evaluations"][0] |= {"labels": pack(labels), "class_top1": 50.0}
    report([record])
    page = (tmp_path / "out" / "README.md").read_text("utf-8")
    assert (
        "largest scores 99.0% top-1. Read class top-1, where chance is 50.0%" in page
    ) is is_warned
    assert ("| 99.00 | 50.00 |" in page) is is_warned


def test_a_difference_rests_on_the_seeds_in_common_and_says_so(report, tmp_path):
    grids = {
        "whole": runs([70, 71, 72, 90, 90]),
        "many": runs([69, 70, 71.5, 89, 89], **merger()),
        "few": runs([68, 69, 70], **merger(reducer="topk")),
    }
    charts = report([planned(grids), *(record for each in grids.values() for record in each)])
    rows = {row["reducer"]: row for row in read_summary(tmp_path / "out")}
    assert [rows["topk"][key] for key in ("seeds", "paired_seeds", "top1_change")] == [
        "3",
        "3",
        "-2",
    ]
    assert (rows["patchmerger"]["paired_seeds"], rows["patchmerger"]["top1_change"]) == (
        "5",
        "-0.9",
    )
    tables = tmp_path / "out" / "tables"
    caption, *lines = (tables / "comparison_any_loss.md").read_text("utf-8").splitlines()
    assert "3 or 5 seeds" in caption
    assert "leaves out the seeds that only one side has" in caption
    assert [line[-4:] for line in lines[3:]] == [" 5 |", " 5 |", " 3 |"]
    assert re.search(r"\+1\.17 \[.*\| 3 \|", (tables / "head_to_head.md").read_text("utf-8"))
    drawn = words(charts["comparison_any_loss"])
    assert {"many (5 seeds)", "few (3 seeds)", "Zero: “whole”"} <= drawn


def test_batch_sizes_are_never_mixed(report, tmp_path):
    plain, merged = run(70), run(69, **merger())
    speeds = [(plain, 10, 1), (merged, 12, 1), (plain, 100, 16), (merged, 180, 16)]
    charts = report([plain, merged, *(throughput(r, s, batch_size=b) for r, s, b in speeds)])
    assert points(charts["accuracy_vs_throughput"]) == [(100, 70), (180, 69)]
    assert points(charts["accuracy_vs_throughput_2"]) == [(10, 70), (12, 69)]
    table = (tmp_path / "out" / "tables" / "throughput.md").read_text("utf-8")
    assert "| 16 | 180 | 1.80 |" in table
    assert "| 1 | 12.0 | 1.20 |" in table
