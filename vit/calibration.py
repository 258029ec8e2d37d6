"""Fill a budget with the mean cost on images, for a reducer whose count varies by image."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from vit.budget import with_counts, with_shares
from vit.config import ViTConfig
from vit.cost import block_macs, estimate_cost
from vit.reducers.stages import TokenCounts
from vit.schedules import Shares, scaled

FULL = 0.99  # A mean cost of this share of the budget fills it.

MeanMacs = Callable[[ViTConfig], float]


class Calibration:
    """Most passes are over a few images. Those over all of them confirm or correct the result."""

    def __init__(self, macs: float, on_few: MeanMacs, on_all: MeanMacs) -> None:
        self.macs, self.on_few, self.on_all = macs, on_few, on_all
        self.all_over_few = 1.0  # as the last schedule found it
        self.filled: dict[object, ViTConfig] = {}

    def with_shares(self, config: ViTConfig, shares: Shares) -> ViTConfig:
        """`config` with `shares` scaled to fill the budget, or at their cheapest."""
        if (key := (config.image_shape, *shares)) not in self.filled:
            self.filled[key] = self._fill(config, shares)
        return self.filled[key]

    def _fill(self, config: ViTConfig, shares: Shares) -> ViTConfig:
        def forecast(counts: TokenCounts) -> float:
            return self.on_few(with_counts(config, counts)) * self.all_over_few

        def measure(counts: TokenCounts) -> float:
            return self.on_all(with_counts(config, counts))

        # A stage drops tokens even at its highest count, so a generous budget starts later.
        options = scaled(shares, config.num_patches, least_cut=0)
        for first in range(1, len(shares)):
            if forecast(options[0]) >= FULL * self.macs:
                break
            later = scaled(shares[first:], config.num_patches, least_cut=0)
            if estimate_cost(with_counts(config, later[-1])).macs > self.macs:
                break
            options = later
        bounds = [block_macs(config, counts) for counts in options]
        index = filling(options, bounds, forecast, self.macs, 0)
        index = filling(options, bounds, measure, self.macs, index)
        self.all_over_few *= measure(options[index]) / forecast(options[index])
        if measure(options[index]) > self.macs:  # Without its idle stages, it may still fit.
            return with_shares(config, shares, self.macs)
        return with_counts(config, options[index])


def filling(
    options: Sequence[TokenCounts],
    bounds: Sequence[int],
    cost: Callable[[TokenCounts], float],
    budget: float,
    index: int,
    full: float = FULL,
) -> int:
    """The index of an option that fills `budget`, or else of the nearest below it, or the last.

    It is the secant method, from `index`, on the cost as a function of its falling upper bound.
    """
    too_costly, fits, before = -1, len(options), (0, 0.0)
    while True:
        bound, found = bounds[index], cost(options[index])
        too_costly, fits = (index, fits) if found > budget else (too_costly, index)
        if full * budget <= found <= budget or fits - too_costly == 1:
            return min(fits, len(options) - 1)
        index = (too_costly + fits) // 2
        if (found - before[1]) * (bound - before[0]) > 0:
            step = ((1 + full) / 2 * budget - found) * (bound - before[0]) / (found - before[1])
            index = bisect_left(bounds, -(bound + step), too_costly + 1, fits - 1, key=int.__neg__)
        before = bound, found
