"""How numbers are written in tables and macros."""

from analysis.results import Result
from analysis.statistics import Estimate
from analysis.tables.table import Bold

MEAN = "mean "  # before a cost that depends on the image


def name(result: Result, text: str = "") -> str:
    """Return the result's name, unless the table has another `text` for it."""
    return (Bold if result.is_in_focus else str)(text or result.name)


def signed(value: float, decimals: int = 2) -> str:
    return f"{value:+z.{decimals}f}".replace("-", "−")


def magnitude(value: float) -> str:
    """Write a number with at least three significant digits and no exponent."""
    return f"{value:.3g}" if value < 0.1 else f"{value:,.{(value < 100) + (value < 10)}f}"


def flops(macs: float, scale: float) -> str:
    value = macs / scale
    return f"{value:,.2f}" if value >= 0.1 else magnitude(value)


def cost(result: Result, scale: float, mark: str = MEAN) -> str:
    return mark * result.has_mean_cost + flops(result.macs, scale)


def relative_cost(text: str | None, *results: Result, mark: str = MEAN) -> str | None:
    """Mark a share or a ratio of these results' costs, if any of them is a mean."""
    return text and mark * any(result.has_mean_cost for result in results) + text


def saved(result: Result, mark: str = MEAN) -> str | None:
    return relative_cost(percent(result.flops_saved), result, mark=mark)


def millions(number: int) -> str:
    return f"{number / 1e6:.{2 if number >= 1e6 else 3}f}"


def percent(value: float | None) -> str | None:
    return None if value is None else f"{value:z.1f}".replace("-", "−")


def ratio(value: float | None, sign: str = "") -> str | None:
    return None if value is None else f"{value:.2f}{sign}"


def mean(estimate: Estimate | None) -> str | None:
    if estimate is None:
        return None
    spread = "" if estimate.half_width is None else f" ± {estimate.half_width:.2f}"
    return f"{estimate.value:.2f}{spread}"


def compact(estimate: Estimate, is_signed: bool = False) -> str:
    """Write an estimate with the longer side of its interval, for a table with many columns."""
    text = signed(estimate.value, 1) if is_signed else f"{estimate.value:.1f}"
    if estimate.interval is None:
        return text
    return f"{text}±{max(abs(bound - estimate.value) for bound in estimate.interval):.1f}"


def share(estimate: Estimate | None) -> str | None:
    if estimate is None or estimate.interval is None:
        return None
    low, high = estimate.interval
    return f"{estimate.value:.1f} [{low:.1f}, {high:.1f}]"


def difference(estimate: Estimate | None) -> str | None:
    if estimate is None:
        return None
    if estimate.interval is None:
        return signed(estimate.value)
    low, high = estimate.interval
    mark = "†" * estimate.excludes_zero
    return f"{mark}{signed(estimate.value)} [{signed(low)}, {signed(high)}]"


def seeds(result: Result, reference: Result | None = None) -> str:
    """Count the seeds of a score, and those of its difference from `reference` if fewer."""
    diverged = len(result.variant.diverged)
    paired = len(result.paired_seeds(reference)) if reference else 0
    notes = [f"{diverged} diverged"] * (diverged > 0)
    notes += [f"{paired} paired"] * (0 < paired < len(result.seeds))
    return f"{len(result.seeds)}" + (f" ({', '.join(notes)})" if notes else "")
