"""Tables that need no accuracy: patch grids, FLOPs and parameters, and throughput."""

from collections.abc import Callable
from typing import NamedTuple

from analysis.captions import mean_cost_note, sentences
from analysis.grouping import group_by
from analysis.results import Result
from analysis.schema import Throughput
from analysis.study import Study
from analysis.tables import cells
from analysis.tables.table import BLANK, Column, Table

USUAL_PATCH_SIZES = (8, 16, 32)
USUAL_IMAGE_SIZE = 224
FP32_BYTES = 4


def patch_grid_table(study: Study) -> Table:
    """List the patch grids of the study's image and patch sizes, and of the usual ones."""

    def row(size: int, patch: int) -> list[str]:
        side = size // patch
        entries = side**4
        mebibytes = entries * FP32_BYTES / 2**20
        memory = f"{mebibytes:.{2 if mebibytes >= 1 else 5}f}"
        return [str(size), str(patch), f"{side}×{side}", f"{side**2:,}", f"{entries:,}", memory]

    image_sizes = {USUAL_IMAGE_SIZE, *(r.variant.anchor.image_size for r in study.results)}
    patch_sizes = {*USUAL_PATCH_SIZES, *(r.variant.patch_size for r in study.results)}
    groups = [
        [row(size, patch) for patch in sorted(patch_sizes) if size % patch == 0]
        for size in sorted(image_sizes)
    ]
    return Table(
        name="patch_grid",
        title="Patch grids",
        caption="N patches give each head an N × N attention matrix. Its memory is given for fp32.",
        headings=["Image (px)", "Patch", "Grid", "N", "Attention entries", "Memory (MiB)"],
        alignment="rrrrrr",
        groups=[group for group in groups if group],
    )


def searches_table(study: Study) -> Table:
    rows = [
        [
            result.name,
            str(run.seed),
            str(search.found.image_size),
            ", ".join(map(str, search.found.merge_after)) or BLANK,
            ", ".join(map(str, search.found.merge_tokens)) or BLANK,
            cells.MEAN * result.has_mean_cost + cells.flops(run.macs, study.flops_scale),
            str(search.trials),
        ]
        for result in study.results
        for run in result.variant.runs
        if (search := run.search)
    ]
    return Table(
        name="searches",
        title="What the searches found",
        caption="Each run searched on training images. Other tables give a variant's mean cost "
        "over its seeds, and compare it with the unmerged model at the study's own image size.",
        headings=[
            "Variant",
            "Seed",
            "Image (px)",
            "After blocks",
            "Tokens left",
            study.flops_unit,
            "Trials",
        ],
        alignment="lrrllrr",
        groups=[rows],
    )


def costs_table(study: Study, results: list[Result] | None = None) -> Table:
    results = study.results if results is None else results

    def flops(name: str) -> Callable[[Result], str | None]:
        return lambda r: (
            None if (macs := r.recorded(name)) is None else cells.flops(macs, study.flops_scale)
        )

    def second_pass(result: Result) -> str | None:
        share = result.recorded("second_pass_share")
        return None if share is None else cells.percent(100 * share)

    columns: list[Column[Result]] = [
        Column("Variant", cells.name, is_text=True),
        Column("N", lambda r: f"{r.variant.cost.tokens:,}"),
        Column(study.flops_unit, lambda r: cells.cost(r, study.flops_scale)),
        Column("SD", flops("macs_std")),
        Column("Padded", flops("padded_macs")),
        Column("Second pass (%)", second_pass),
        Column("Saved (%)", cells.saved),
        Column("Parameters (M)", lambda r: cells.millions(r.variant.cost.params)),
    ]
    means = mean_cost_note(results)
    caption = sentences(
        "FLOPs are multiply-adds for one image. Savings are relative to the unmerged model",
        means
        and f"{means}. SD is its standard deviation over the images, and “Padded” is the mean "
        "with the padding that makes a batch's sequences equally long",
    )
    groups = group_by(results, lambda result: result.variant.anchor).values()
    return Table.build("costs", "FLOPs and parameters", caption, columns, groups)


class _Timing(NamedTuple):
    result: Result
    speed: Throughput


def throughput_table(study: Study) -> Table:
    """List each result's speed on each machine. Speeds are compared only within a setup."""

    def speed_up(row: _Timing) -> str | None:
        return cells.ratio(row.result.speedup_over(row.result.baseline, row.speed.setup))

    def flops_ratio(row: _Timing) -> str | None:
        baseline = row.result.baseline
        ratio = cells.ratio(baseline.macs / row.result.macs) if baseline else None
        return cells.relative_cost(ratio, row.result)

    def memory(row: _Timing) -> str | None:
        return None if (peak := row.speed.peak_memory_mib) is None else f"{peak:,.0f}"

    numbers = {machine: str(number) for number, machine in enumerate(study.machines, start=1)}
    has_several = len(numbers) > 1
    columns: list[Column[_Timing]] = [
        Column("Variant", lambda row: cells.name(row.result), is_text=True),
        Column("Machine", lambda row: numbers[row.speed.machine] if has_several else None),
        Column("Batch", lambda row: str(row.speed.batch_size)),
        Column("Images/s", lambda row: cells.magnitude(row.speed.images_per_s)),
        Column("Speed-up", speed_up),
        Column("By FLOPs", flops_ratio),
        Column("Peak (MiB)", memory),
    ]
    where = [f"({n}) {machine}" if has_several else machine for machine, n in numbers.items()]
    caption = (
        f"Inference was timed on {' and '.join(where)}. The speed-up is relative to the unmerged "
        "model, and “By FLOPs” is the speed-up that the ratio of their FLOPs predicts."
    )
    rows = (_Timing(r, r.speeds[s]) for s in study.setups for r in study.results if s in r.speeds)
    groups = group_by(rows, lambda row: (row.speed.setup, row.result.variant.anchor)).values()
    return Table.build("throughput", "Throughput", caption, columns, groups)
