"""Choose the token counts that fill a budget of multiply-adds, and hold it at other image sizes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import ROUND_UP, Context
from functools import lru_cache, partial
from typing import TypeVar

from vit.config import ViTConfig
from vit.cost import block_macs, estimate_cost
from vit.reducers.stages import (
    REDUCTION_KEYS,
    SCHEDULE_ARGUMENT,
    TokenCounts,
    as_list,
    fewest_patches,
    first_reducer,
    merges_by_r,
    takes_r,
    token_counts,
)
from vit.schedules import AT_ANY_BLOCKS, AT_THEIR_OWN_BLOCKS, Profile, Shares, block_at, scaled
from vit.validation import ImpossibleModel, SettingError, check_choice

Option = TypeVar("Option")

# The best schedule that we know for each reducer: see docs/budgets.md. A profile is
# given for half the FLOPs. A reducer that is not here, such as a user's own, gets `adaptive`'s.
_USUAL = Profile(slope=2.0, bend=0.5, last=9)
DEFAULT_SCHEDULES: dict[str, Profile | str] = {
    "adaptive": _USUAL,
    "diffrate": Profile(slope=2.2, bend=0.4),
    "transforming": Profile(slope=2.5, bend=0.0),
    "mctf": Profile(slope=2.0, bend=0.55, gap=1),
    "topk": Profile(slope=2.0, bend=-0.2, gap=1),
    "evit": Profile(slope=2.0, bend=-0.2, gap=1),
    "ats": Profile(slope=1.0, bend=0.0),
    "tofu": "geometric",
    "tome": "tapering",
    "atc": "tapering",
    "patchmerger": "sixths",
    "patchmerger_fitted": "sixths",
    "tokenlearner": "single",
}
# The search always starts from a profile. These two resemble the kinds that they are named after.
_LIKE_KIND = {"geometric": Profile(1.4, 0.1, gap=1), "tapering": Profile(1.1, 1.2, first=1, gap=1)}
LEAST_CUT = 0.05  # A stage that removes a smaller share of its tokens is not worth its own cost.
_KINDS = ("profile", *AT_ANY_BLOCKS, *AT_THEIR_OWN_BLOCKS, "r")
_GUESSES = 3  # Rounds of bisection. Each allows for the reducers' cost as the last one found it.


def budget_macs(config: ViTConfig, gmacs: float | None, flops_share: float | None) -> float:
    """The multiply-adds that one of the two forms of a budget allows."""
    if (gmacs is None) == (flops_share is None):
        both = "are both budgets" if gmacs is not None else "are both missing"
        raise SettingError(f"gmacs and flops_share {both}; give one or the other")
    if gmacs is not None:
        return _positive("gmacs", gmacs, 1e9) * 1e9
    return _positive("flops_share", flops_share, 1) * unmerged_macs(config)


def _positive(name: str, value: object, most: float) -> float:
    if not isinstance(value, bool) and isinstance(value, int | float) and 0 < value <= most:
        return value
    raise SettingError(f"{name} = {value!r} is not allowed: expected a number > 0 and <= {most:g}")


def within_budget(
    config: ViTConfig, gmacs: float | None = None, flops_share: float | None = None
) -> ViTConfig:
    """`config` with the gentlest schedule that fits the budget, which may be no merging at all."""
    macs = budget_macs(config, gmacs, flops_share)
    if config.merge_tokens is not None or merges_by_r(config):
        raise SettingError("a budget chooses merge_tokens, or r; give one or the other")
    chosen = without_reducer(config)
    if unmerged_macs(config) > macs and config.reducer != "none":
        chosen = with_usual_schedule(config, macs)
    if estimate_cost(chosen).macs > macs:
        advice = "Raise the budget, or give gmacs together with a lower image_size."
        raise out_of_reach(chosen, unmerged_macs(config), gmacs, flops_share, advice)
    reducer = first_reducer(chosen)
    return chosen.model_copy(update={"hold_budget": bool(reducer and not reducer.has_weights)})


def out_of_reach(
    cheapest: ViTConfig, whole: int, gmacs: float | None, flops_share: float | None, advice: str
) -> ImpossibleModel:
    """The error for a budget that was asked for. `whole` is the unmerged model's cost."""
    asked = f"gmacs = {gmacs}" if flops_share is None else f"flops_share = {flops_share}"
    least = estimate_cost(cheapest).macs
    up = Context(prec=3, rounding=ROUND_UP)  # So the budget that is named is within reach.
    return ImpossibleModel(
        f"{asked} is out of reach: with reducer {cheapest.reducer!r} this model costs at least "
        f"{up.divide(least, 10**9):f} GMACs, or {up.divide(least, whole):f} of its FLOPs. {advice}"
    )


def default_profile(config: ViTConfig, macs: float) -> Profile:
    """The reducer's profile for this budget. A tighter budget does better with a steeper one."""
    profile = DEFAULT_SCHEDULES.get(config.reducer, _USUAL)
    if isinstance(profile, str):
        profile = _LIKE_KIND.get(profile, _USUAL)
    return replace(profile, slope=profile.slope * 0.5 / max(0.25, macs / unmerged_macs(config)))


def with_shares(
    config: ViTConfig, shares: Shares, macs: float, least_cut: float = LEAST_CUT
) -> ViTConfig:
    """`config` with `shares` scaled to fill `macs`, or at their cheapest if they cannot fit."""
    options = scaled(shares, config.num_patches, least_cut)
    return _gentlest(options, partial(with_counts, config), macs)


def with_counts(config: ViTConfig, counts: TokenCounts) -> ViTConfig:
    """`config` on this schedule, which ends where it reaches the reducer's floor."""
    if (fewest := fewest_patches(config)) > 1:
        last = min((block for block in counts if counts[block] <= fewest), default=config.depth)
        counts = {block: max(fewest, count) for block, count in counts.items() if block <= last}
    stages = {"merge_after": list(counts), "merge_tokens": list(counts.values())}
    return config.model_copy(update=stages)


def without_reducer(config: ViTConfig) -> ViTConfig:
    defaults = {key: ViTConfig.model_fields[key].default for key in REDUCTION_KEYS}
    return config.model_copy(update=defaults)


def unmerged_macs(config: ViTConfig) -> int:
    return estimate_cost(without_reducer(config)).macs


def with_same_share(config: ViTConfig, other: ViTConfig) -> ViTConfig:
    """Give `other`, which has another grid or depth, the share of the FLOPs that `config` has."""
    macs = estimate_cost(config).macs / unmerged_macs(config) * unmerged_macs(other)
    if merges_by_r(config):
        return _with_r(other, macs)
    shares = [
        (block_at(block, config.depth, other.depth), count / config.num_patches)
        for block, count in token_counts(config).items()
        if other.depth > 1
    ]
    return with_shares(other, shares, macs, least_cut=0)


def counts_for_grid(config: ViTConfig, grid: tuple[int, int]) -> TokenCounts:
    """The token counts for images with this grid of patches. It is empty if they stay the same."""
    if not (config.hold_budget or merges_by_r(config)):
        return {}
    return _counts_for_object(_ByIdentity(config), grid)


class _ByIdentity:
    """A cache key that spares each forward pass the serialising of its settings."""

    def __init__(self, config: ViTConfig) -> None:
        self.config = config

    def __hash__(self) -> int:
        return id(self.config)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.config is self.config


@lru_cache(maxsize=64)
def _counts_for_object(key: _ByIdentity, grid: tuple[int, int]) -> TokenCounts:
    return _counts_for_grid(key.config.model_dump_json(), grid)


@lru_cache(maxsize=1024)
def _counts_for_grid(settings: str, grid: tuple[int, int]) -> TokenCounts:
    config = ViTConfig.model_validate_json(settings)
    other = config.model_copy(update={"image_size": [side * config.patch_size for side in grid]})
    if config.hold_budget:
        # Counting the cost traces the reducers. The forward pass that asks may itself be traced or
        # under autocast, and neither reaches into another thread.
        with ThreadPoolExecutor(1) as thread:
            other = thread.submit(with_same_share, config, other).result()
    return token_counts(other)


def with_usual_schedule(config: ViTConfig, macs: float) -> ViTConfig:
    """Fill `macs` with the reducer's default kind of schedule, or the one that its arguments name.

    If no schedule of that kind fits, the cheapest is returned.
    """
    args, depth, patches = dict(config.reducer_args), config.depth, config.num_patches
    blocks = None if config.merge_after is None else as_list(config.merge_after)
    default = DEFAULT_SCHEDULES.get(config.reducer)
    if not isinstance(default, str):
        default = "profile"
    elif blocks and default not in AT_ANY_BLOCKS:
        default = "geometric"
    kind = args.pop(SCHEDULE_ARGUMENT, default)
    check_choice(SCHEDULE_ARGUMENT, kind, _KINDS)
    config = config.model_copy(update={"reducer_args": args})

    if blocks:
        if kind not in ("profile", *AT_ANY_BLOCKS):
            raise SettingError(
                f"the schedule {kind!r} chooses its blocks, and takes no merge_after"
            )
        token_counts(config.model_copy(update={"merge_tokens": [1] * len(blocks)}))  # Checks them.
    if kind == "r":
        return _with_r(config, macs)
    if blocks and len(blocks) == 1:
        options = [{blocks[0]: count} for count in range(patches, 0, -1)]
    elif kind == "profile":
        shares = default_profile(config, macs).shares(depth, blocks)
        options = scaled(shares, patches, 0 if blocks else LEAST_CUT)
    elif kind in AT_ANY_BLOCKS:
        family, first = AT_ANY_BLOCKS[kind]
        options = family(blocks or range(max(1, min(first, depth - 1)), depth), patches)
    else:
        options = AT_THEIR_OWN_BLOCKS[kind](depth, patches)
    return _gentlest(options, partial(with_counts, config), macs)


def _with_r(config: ViTConfig, macs: float) -> ViTConfig:
    if not takes_r(config.reducer):
        raise SettingError(f"the schedule 'r' needs a reducer that takes r, not {config.reducer!r}")

    def build(r: int) -> ViTConfig:
        return config.model_copy(update={"reducer_args": config.reducer_args | {"r": r}})

    return _gentlest(range(1, max(1, config.num_patches // 2) + 1), build, macs)


def _gentlest(
    options: Sequence[Option], build: Callable[[Option], ViTConfig], macs: float
) -> ViTConfig:
    """The first option that costs at most `macs`. If none does, it is the last and cheapest.

    Tracing a reducer is slow, so the bisection uses the formula for the blocks alone.
    """
    if not options:
        raise ImpossibleModel("the budget is out of reach: this model has too few blocks to merge")

    def blocks_alone(option: Option) -> int:
        return block_macs(config := build(option), token_counts(config))

    def cost(index: int) -> int:
        return estimate_cost(build(options[index])).macs

    index, last, overhead = 0, len(options) - 1, 0
    for _ in range(_GUESSES):
        index = bisect_left(options, overhead - macs, hi=last, key=lambda o: -blocks_alone(o))
        overhead = cost(index) - blocks_alone(options[index])
    while index < last and cost(index) > macs:
        index += 1
    while index > 0 and cost(index - 1) <= macs:
        index -= 1
    return build(options[index])
