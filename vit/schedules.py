"""Families of schedules. Each lists its token counts from the costliest to the cheapest."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from vit.reducers.stages import TokenCounts

Shares = Sequence[tuple[int, float]]  # blocks in order, each with a share of the patches
_FINE_STEP = 0.995  # One step of a family changes a count of 200 tokens by one.


@dataclass(frozen=True)
class Profile:
    """The shape of a schedule, for any depth, image size and budget.

    At the share t of the depth, the logarithm of the token count has fallen by
    slope · t + bend · (−log(1 − t) − t). A budget multiplies all the counts by one factor, so a
    generous one starts merging later.
    """

    slope: float
    bend: float  # makes the fall steeper towards the last block
    first: int = 2  # the first block that may merge, in twelfths of the depth
    gap: int = 2  # from one such block to the next, in twelfths of the depth
    last: int | None = None  # If the gaps skip blocks, the last one is widened to end here.

    def blocks(self, depth: int) -> list[int]:
        twelfths = [*range(self.first, 12, self.gap)]
        if self.last and self.gap > 1 and self.first < self.last:
            twelfths = [*range(self.first, self.last - self.gap + 1, self.gap), self.last]
        return sorted({block_at(twelfth, 12, depth) for twelfth in twelfths} - {0})

    def shares(self, depth: int, blocks: Iterable[int] | None = None) -> Shares:
        def share(t: float) -> float:
            return math.exp(-self.slope * t + self.bend * (math.log(1 - t) + t))

        return [(block, share(block / depth)) for block in blocks or self.blocks(depth)]


def block_at(part: int, parts: int, depth: int) -> int:
    """The block that is nearest to `part / parts` of the depth, among those that may merge."""
    return min(max(1, round(part * depth / parts)), depth - 1)


def scaled(
    shares: Shares, patches: int, least_cut: float, factors: Iterable[float] | None = None
) -> list[TokenCounts]:
    """All the shares times one factor. A stage that would remove under `least_cut` is left out."""
    if factors is None:
        most, least = (choose((s for _, s in shares), default=1) for choose in (max, min))
        steps = math.log(least / (most * patches)) / math.log(_FINE_STEP)
        factors = (_FINE_STEP**step / least for step in range(math.ceil(steps) + 1))

    exact = np.outer(list(factors), [patches * share for _, share in shares])
    rows = dict.fromkeys(map(tuple, np.rint(exact).clip(1, patches).astype(int).tolist()))

    def counts_of(row: Sequence[int]) -> TokenCounts:
        counts, count = {}, patches
        for (block, _), wanted in zip(shares, row, strict=True):
            if (left := min(count, wanted)) <= (1 - least_cut) * count:
                counts[block] = count = left
        return counts

    return _distinct(map(counts_of, rows))


def geometric(blocks: Sequence[int], patches: int) -> list[TokenCounts]:
    """Each stage keeps the same share of the tokens that reach it."""
    return _rounded(blocks, patches, np.arange(1, len(blocks) + 1), 0.998 ** np.arange(4000))


def tapering(blocks: Sequence[int], patches: int) -> list[TokenCounts]:
    """A power of the straight line that would reach no tokens one stage after the last.

    At the power 1, every stage removes as many tokens. Above it, the later stages remove fewer.
    """
    line = 1 - np.arange(1, len(blocks) + 1) / (len(blocks) + 1)
    return _rounded(blocks, patches, 0.02 * 1.01 ** np.arange(850)[:, None], line[None])


def sixths(depth: int, patches: int) -> list[TokenCounts]:
    """A stage at each sixth of the depth, with shares that were chosen for ViT-B/16."""
    blocks = (block_at(sixth, 6, depth) for sixth in range(1, 6))
    shares = list(zip(blocks, (0.7, 0.42, 0.265, 0.16, 0.06), strict=True)) if depth > 1 else []
    return scaled(shares, patches, 0.15, (14 * _FINE_STEP**step for step in range(1700)))


def single(depth: int, patches: int) -> list[TokenCounts]:
    """One stage, halfway. It moves to an earlier block rather than keep under 8 tokens."""
    options, most = [], patches
    for block in range(depth // 2, 0, -1):
        fewest = min(8, patches) if block > 1 else 1
        options += [{block: count} for count in range(most, fewest - 1, -1)]
        # The tokens that one block no longer sees are shared among all the later ones.
        most = fewest + (patches - fewest) // (depth - block + 1)
    return options


AT_ANY_BLOCKS: dict[str, tuple[Callable[[Sequence[int], int], list[TokenCounts]], int]] = {
    "geometric": (geometric, 2),  # with the first block, where `merge_after` names none
    "tapering": (tapering, 1),
}
AT_THEIR_OWN_BLOCKS = {"sixths": sixths, "single": single}


def _rounded(
    blocks: Sequence[int], patches: int, powers: np.ndarray, bases: np.ndarray
) -> list[TokenCounts]:
    shares = bases.reshape(len(bases), -1) ** powers  # a row for each schedule
    rows = np.rint(patches * shares).clip(min=1).astype(int).tolist()
    return _distinct(dict(zip(blocks, row, strict=True)) for row in rows)


def _distinct(options: Iterable[TokenCounts]) -> list[TokenCounts]:
    return list({tuple(counts.items()): counts for counts in options if counts}.values())
