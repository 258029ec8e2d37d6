"""What keeps a crowded figure readable."""

import colorsys
import math
from itertools import combinations

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

import analysis
from analysis.figures.lines import plot_lines
from analysis.figures.plane import plot_plane
from analysis.figures.tradeoff import plot_tradeoff
from tests.analysis.drawn import marked_points, words
from tests.analysis.synthetic import merger, run, runs, throughput, trained, write

AXES = ("inputs", "outputs", "slots")


def legend(chart):
    """The colour of each name in the legend."""
    box = chart.figure().legends[0]
    pairs = zip(box.texts, box.legend_handles, strict=True)
    return {text.get_text(): to_rgb(handle.get_color()) for text, handle in pairs}


def test_a_methods_lines_are_shades_of_its_hue(report):
    charts = report([run(**merger(a, m)) for a in (1, 2) for m in (32, 8, 2)])
    hue = colorsys.rgb_to_hls(*legend(charts["accuracy_vs_flops"])["PatchMerger"])[0]
    lines = legend(charts["accuracy_vs_merge_depth"])
    in_order = [lines[f"PatchMerger, M = {tokens}"] for tokens in (2, 8, 32)]
    hues, lightness, _ = zip(*(colorsys.rgb_to_hls(*rgb) for rgb in in_order), strict=True)
    assert hues == pytest.approx([hue] * 3, abs=0.01)
    assert lightness[0] > lightness[1] > lightness[2]


def test_lines_in_different_panels_keep_their_methods_colour(report):
    grid = [merger(a, m, patch_size=patch) for a in (1, 2) for patch, m in ((8, 8), (16, 2))]
    charts = report([run(**point) for point in grid])
    colour = legend(charts["accuracy_vs_flops"])["PatchMerger"]
    assert list(legend(charts["accuracy_vs_merge_depth"]).values()) == [colour, colour]


def test_no_shade_passes_for_another_method(report):
    rivals = [merger(1, 2, name) for name in ("a", "b", "c", "d", "e")]
    grid = [*(merger(after, tokens) for after in (1, 2) for tokens in (2, 8)), *rivals]
    lines = legend(report([run(**point) for point in grid])["accuracy_vs_merge_depth"])
    assert len(lines) == 7
    assert min(math.dist(*pair) for pair in combinations(lines.values(), 2)) > 0.15


def test_a_user_draws_runs_on_their_own_axes(tmp_path):
    grid = [(after, tokens) for after in (3, 1) for tokens in (2, 8)]
    records = [r for a, m in grid for r in runs([10 * a + m - 1, 10 * a + m + 1], **merger(a, m))]
    first, second = (
        write(tmp_path / "a.jsonl", records[:5]),
        write(tmp_path / "b.jsonl", records[3:]),
    )
    data = analysis.load(first, second)
    assert len(data) == 8
    flops, lines, plane = Figure().subplots(3)

    plot_tradeoff(data, flops)
    assert [y for _, y in marked_points(flops)] == [12, 18, 32, 38]
    assert list(plot_lines(data, lines, "merge_after", hue="merge_tokens")) == [
        "2",
        "8",
        "95% interval",
    ]
    assert lines.lines[1].get_xydata().tolist() == [[1, 18], [3, 38]]
    assert lines.collections[1].get_segments()[0][:, 1] == pytest.approx([5.294, 30.706], abs=1e-3)
    plot_plane(data, plane)
    assert plane.collections[0].get_array().tolist() == [[12, 18], [32, 38]]


@pytest.mark.parametrize(("speed", "scores"), [(99, [60]), (101, [40, 60])])
def test_the_throughput_line_has_every_variant_that_no_other_beats(tmp_path, speed, scores):
    records = write(tmp_path / "runs.jsonl", [run(60, **merger(3)), run(40, **merger(1))])
    data, ax = analysis.load(records), Figure().subplots()
    plot_tradeoff(
        data.assign(images_per_s=data["top1"].map({60: 100, 40: speed})), ax, "images_per_s"
    )
    assert list(ax.lines[-1].get_ydata()) == scores


def looks(chart):
    box = chart.figure().legends[0]
    pairs = zip(box.texts, box.legend_handles, strict=True)
    return {text.get_text(): (line.get_color(), line.get_marker()) for text, line in pairs}


def test_a_method_looks_the_same_in_every_report_and_like_no_other(report):
    shipped = ["patchmerger", "adaptive", "tome", "topk", "avgpool", "random"]

    def seen_among(names):
        return looks(
            report([run(), *(run(**merger(reducer=n)) for n in names)])["accuracy_vs_flops"]
        )

    everything = seen_among([*shipped, "mine:Mine"])
    assert seen_among(["random", "mine:Mine", "tome"]).items() <= everything.items()
    colours, markers = zip(*everything.values(), strict=True)
    assert len(set(colours)) == len(set(markers)) == 8


def test_error_bars_stay_between_0_and_100(report):
    scores = {1: [0, 1, 9], 3: [91, 99, 100]}
    records = [r for after in scores for r in runs(scores[after], **merger(after))]
    for chart in report([*runs([92, 99, 100]), *records]).values():
        if chart.name.startswith("accuracy"):
            ax = chart.figure().axes[0]
            heights = np.concatenate(
                [p.vertices[:, 1] for c in ax.collections for p in c.get_paths()]
            )
            assert heights.min() >= 0, chart.name
            assert heights.max() == 100, chart.name


def test_each_line_along_m_has_its_rival(report):
    grid = [merger(after, tokens) for after in (1, 3) for tokens in (2, 8)]
    grid += [merger(after, reducer="avgpool") for after in (1, 2, 3)]
    names = legend(report([run(**point) for point in grid])["accuracy_vs_merge_tokens"])
    assert [name for name in names if "pooling" in name] == [
        f"Average pooling, block {after}" for after in (1, 3)
    ]


def test_each_line_along_depth_has_its_rival(report):
    grid = [merger(after, tokens) for after in (1, 3) for tokens in (2, 8)]
    grid += [merger(tokens=tokens, reducer="avgpool") for tokens in (2, 4, 8)]
    names = legend(report([run(**point) for point in grid])["accuracy_vs_merge_depth"])
    assert [name for name in names if "pooling" in name] == [
        f"Average pooling, M = {tokens}" for tokens in (2, 8)
    ]


def test_nudged_points_stay_near_their_value(report):
    grid = [merger(tokens=m, patch_size=patch) for m in range(1, 7) for patch in (8, 16)]
    chart = report(trained(grid))["accuracy_vs_patch_size"]
    starts = [line.get_xdata()[0] for line in chart.draw().axes[0].lines]
    assert len(set(starts)) == 6
    assert starts == pytest.approx([8] * 6, abs=0.17)
    assert "nudged" in chart.caption


def test_all_panels_turn_their_labels_or_none(report):
    tried = {8: AXES[:2], 16: AXES, 32: AXES[:2]}
    grid = [merger(tokens=2, patch_size=p, softmax_over=a) for p in tried for a in tried[p]]
    panels = report(trained(grid))["accuracy_vs_softmax_over"].draw().axes
    assert {label.get_rotation() for ax in panels for label in ax.get_xticklabels()} == {90}


def test_the_heat_map_has_no_holes(report):
    cells = [(a, m) for a in (1, 3, 5) for m in (2, 8)] + [(2, 8), (4, 8), (3, 1), (3, 32)]
    chart = report([run(10 * a + m, **merger(a, m)) for a, m in cells])["depth_by_tokens"]
    assert chart.figure().axes[0].collections[0].get_array().tolist() == [
        [12, 18],
        [32, 38],
        [52, 58],
    ]
    assert "only in part" in chart.caption


def test_other_sizes_show_each_axis_and_half_the_depth(report):
    grid = [{"depth": depth} for depth in (6, 3, 2, 1)]
    grid += [merger(after, softmax_over=axis) for after in (1, 3) for axis in AXES[:2]]
    records = [r for point in grid for r in runs([70, 71], other_sizes={96: 60}, **point)]
    assert set(legend(report(records)["accuracy_vs_eval_size"])) == {
        "Unmerged",
        "Unmerged, 3 blocks",
        "95% interval",
        "PatchMerger, block 3, M = 8, over inputs",
        "PatchMerger, block 3, M = 8, over outputs",
    }


def test_every_kind_of_mark_is_in_a_key(report):
    scores = {(1, 2): [60, 61], (1, 8): [65, 66], (3, 2): [50, 51], (3, 8): [68, 70]}
    records = [r for place, each in scores.items() for r in runs(each, **merger(*place))]
    charts = report([*runs([70, 71]), *records], focus=["*@1 M=8"])
    assert {"Other variants", "In focus", "95% interval"} <= set(
        legend(charts["accuracy_vs_flops"])
    )
    assert {"Unmerged, 95% interval", "95% interval"} <= words(charts["accuracy_vs_merge_depth"])
    assert "95% interval" in words(charts["training_curves"])
    assert charts["depth_by_tokens"].figure().axes[0].collections[0].colorbar


def test_no_models_name_hides_a_point(report):
    records = [run(70, macs=10**7), run(60, macs=3 * 10**6, patch_size=16)]
    crowd = [(60 + step, 2_500_000 + 300_000 * step) for step in range(1, 9)]
    records += [run(score, macs=macs, **merger(1, score)) for score, macs in crowd]
    figure = report(records)["accuracy_vs_flops"].figure()
    figure.draw_without_rendering()
    (ax,) = figure.axes
    assert len(ax.texts) == 2
    for text in ax.texts:
        box = text.get_window_extent()
        assert not box.count_contains(ax.transData.transform(marked_points(ax)))


def test_many_speeds_get_a_panel_for_each_method(report):
    grid = [merger(a, m, name) for name in ("tome", "topk") for a in (1, 2) for m in (2, 4, 8)]
    records = trained([{}, *grid])
    chart = report([*records, *(throughput(r, 1e10 / r["macs"]) for r in records)])[
        "accuracy_vs_throughput"
    ]
    panels = chart.figure().axes
    assert [ax.get_title("left") for ax in panels] == ["ToMe", "Top-k"]
    assert [len(marked_points(ax)) for ax in panels] == [7, 7]
    assert {"Unmerged", "Other methods", "Faint: not its best", "95% interval"} <= words(chart)


def test_a_switch_that_is_off_is_labelled_false(report):
    records = [run(**merger(tokens=m, afterwards=on)) for m in (2, 8) for on in (False, True)]
    ax = report(records)["accuracy_vs_setting_afterwards"].figure().axes[0]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["false", "true"]


def test_a_line_that_leaves_a_close_up_is_still_in_its_key(report):
    near = [run(70 - after, **merger(after, reducer="tome")) for after in (1, 2, 3)]
    charts = report([run(70), *near, run(20, **merger())])
    assert "PatchMerger" in legend(charts["accuracy_vs_flops_detail"])
