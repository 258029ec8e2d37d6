"""Find the token counts and the image size that keep a model's outputs best, with no labels."""

import json
import math
import random
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from vit.budget import (
    budget_macs,
    default_profile,
    out_of_reach,
    unmerged_macs,
    with_shares,
    with_usual_schedule,
    without_reducer,
)
from vit.calibration import Calibration
from vit.clock import Clock
from vit.config import ViTConfig, make_config
from vit.cost import estimate_cost
from vit.model import VisionTransformer
from vit.reducers.stages import token_counts, varies_by_image
from vit.schedules import Profile, Shares
from vit.trials import (
    Agreement,
    Batches,
    Trials,
    check_own_model,
    gather_images,
    with_untrained_reducer,
)
from vit.validation import SettingError, check_count

DEFAULT_TRIALS = 40
FEWEST_IMAGES = 8
HELD_OUT_EVERY = 4  # Every fourth image takes no part in the choice, and measures the result.
MOST_SIZES = 8
_RANGES = {"slope": (0, 12), "bend": (-1, 4), "first": (1, 8), "gap": (1, 4)}
_STEEPEST = Profile(slope=0, bend=0, first=1)  # All of its merging is in the first stage.


class Found(dict[str, Any]):
    """Settings for `load_pretrained(source, **found)`. Its attributes say how well they did."""

    macs: int  # for one image
    flops_share: float
    is_mean: bool  # whether those two are means over the images, as the cost varies by image
    agreement: Agreement  # with the unmerged model, on the images that were held out
    trials: int
    speedup: float | None = None  # as measured, if the budget was on the clock

    def summary(self) -> str:
        speed = f" It is {self.speedup:.2f} times as fast here." if self.speedup else ""
        return (
            f"After {self.trials} trial{'s' * (self.trials > 1)}, the best model costs "
            f"{self.macs / 1e9:.3g} GMACs{' on average over these images' * self.is_mean}, or "
            f"{self.flops_share:.1%} of the unmerged model's FLOPs.{speed} {self.agreement}"
        )


@dataclass(frozen=True)
class Candidate:
    size: int  # an index into the image sizes, which go from the largest down
    profile: Profile | None  # None stands for the schedule that a budget alone gives
    factors: tuple[tuple[int, float], ...] = ()  # Each multiplies the count after one block.


# From a candidate and a signed step to its neighbour.
Move = Callable[[Candidate, float], Candidate]
# From a model and the shape of its schedule to that model within the budget.
Fill = Callable[[ViTConfig, Shares], ViTConfig]


def search(
    model: VisionTransformer,
    batches: Batches,
    reducer: str = "adaptive",
    flops_share: float | None = None,
    image_sizes: Sequence[int] | None = None,
    trials: int = DEFAULT_TRIALS,
    *,
    gmacs: float | None = None,
    speedup: float | None = None,
    batch_size: int = 1,
    reducer_args: Mapping[str, Any] | None = None,
    seed: int = 0,
    progress: bool = True,
    distances: MutableMapping[str, float] | None = None,
) -> Found:
    """The settings within a budget whose outputs are nearest to the unmerged model's.

    `batches` are normalised images at the model's size, or a DataLoader's pairs, whose labels are
    not read. The first 1,024 are used, and a quarter of them only for the reported agreement.
    `image_sizes` are the sides to try, by default the model's own and up to seven lower ones. The
    model is left as it is, and runs on its own device and path, so accelerate it first.

    With `speedup`, the budget is on this machine's clock: the result is at least that many times as
    fast as the unmerged model, on batches of `batch_size`.

    If the reducer's count varies by image, a budget of FLOPs is for these images' mean cost.
    With `reducer="none"`, the result is the largest image size that fits the budget.

    Each trial's distance, and any mean cost, is put into `distances`, and one that is already there
    is not measured again. With a mapping that is stored on disk, an interrupted search resumes.
    """
    check_own_model(model, "search")
    check_count("trials", trials)
    merging = with_untrained_reducer(model.config, reducer, reducer_args)
    if speedup is None:
        if batch_size != 1:
            raise SettingError("batch_size is that of the timings, and needs speedup")
        start, configs, macs = _starting_point(merging, gmacs, flops_share, image_sizes)
    elif (gmacs, flops_share) != (None, None):
        raise SettingError("speedup is a budget, and so are gmacs and flops_share; give only one")

    images = gather_images(batches, model, FEWEST_IMAGES)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed))
    held_out, chosen_by = order.tensor_split([len(images) // HELD_OUT_EVERY])
    measured, reported = (Trials(model, images[part], seed) for part in (chosen_by, held_out))
    known = {} if distances is None else distances
    tried: dict[str, tuple[float, ViTConfig]] = {}

    def cost(config: ViTConfig, on_few: bool = False) -> float:
        if not varies_by_image(config):
            return estimate_cost(config).macs
        if (key := json.dumps(_as_keywords(config) | {"cost_on_few": on_few})) not in known:
            parts = [measured] if on_few else [measured, reported]
            known[key] = float(torch.cat([p.macs(config, on_few) for p in parts]).double().mean())
        return known[key]

    clock = None if speedup is None else Clock(model, images, speedup, batch_size)
    if clock:
        configs = _at_each_size(merging, image_sizes, 0)
        profile = default_profile(merging, unmerged_macs(merging) / clock.speedup)
        settings_of = cache(lambda c: clock.with_shares(*_shape_of(c, configs, profile)))
        first = _first_within(configs, profile, lambda c: clock.is_fast_enough(settings_of(c)))
        if first is None:
            raise clock.out_of_reach()
        start = first
    else:
        calibration = Calibration(macs, partial(cost, on_few=True), cost)
        fill = calibration.with_shares if varies_by_image(merging) else None
        settings_of = cache(lambda candidate: _settings_of(candidate, configs, macs, fill))
    trials = 1 if reducer == "none" else trials

    with tqdm(total=trials, desc="Searching", unit="trial", disable=not progress) as bar:

        def distance_of(candidate: Candidate) -> float | None:
            """Infinity for a candidate that is ruled out, and None once the trials are used up."""
            if len(tried) == trials:
                return None
            if not _is_allowed(candidate, len(configs)):
                return math.inf
            config = settings_of(candidate)
            if (key := json.dumps(_as_keywords(config))) not in tried:
                if not (clock.is_fast_enough(config) if clock else cost(config) <= macs):
                    return math.inf
                if key not in known:
                    known[key] = measured.distance(config)
                tried[key] = known[key], config
                bar.update()
            # An unmerged model has no shape to improve. It may win, but the descent goes on.
            return math.inf if clock and config.reducer == "none" else tried[key][0]

        if clock:
            # Where stages are dear, large sizes keep so few tokens that all are equally useless,
            # and a descent would not leave them. So try every size, those with most FLOPs first.
            sizes = [replace(start, size=size) for size in range(start.size, len(configs))]
            sizes.sort(key=lambda each: -estimate_cost(settings_of(each)).macs)
            start = min(
                sizes, key=lambda each: d if (d := distance_of(each)) is not None else math.inf
            )
        distance_of(replace(start, profile=None))  # So the result is never worse than the default.
        _descend(start, distance_of, _moves(model.config.depth, random.Random(seed)))

    ranked = [config for _, config in sorted(tried.values(), key=lambda trial: trial[0])]
    best, speedup = clock.first_confirmed(ranked) if clock else (ranked[0], None)
    found = Found(_as_keywords(best))
    found.speedup = speedup
    found.macs, found.is_mean, found.trials = int(cost(best)), varies_by_image(best), len(tried)
    found.flops_share = found.macs / unmerged_macs(model.config)
    found.agreement = reported.agreement(best)
    if progress:
        print(found.summary(), file=sys.stderr)
    return found


def first_trial(
    config: ViTConfig,
    gmacs: float | None,
    flops_share: float | None,
    image_sizes: Sequence[int] | None,
) -> ViTConfig:
    """The model that a search with the reducer of `config` starts from. It needs no images.

    If the cost varies by image, its upper bound is within the budget, and the search keeps more.
    """
    merging = with_untrained_reducer(config, config.reducer, config.reducer_args)
    return _settings_of(*_starting_point(merging, gmacs, flops_share, image_sizes))


def _starting_point(
    config: ViTConfig,
    gmacs: float | None,
    flops_share: float | None,
    image_sizes: Sequence[int] | None,
) -> tuple[Candidate, list[ViTConfig], float]:
    """The first candidate, the model at each size to try, and the budget in multiply-adds."""
    macs = budget_macs(config, gmacs, flops_share)
    configs = _at_each_size(config, image_sizes, macs)

    def fits(candidate: Candidate) -> bool:
        return estimate_cost(_settings_of(candidate, configs, macs)).macs <= macs

    start = _first_within(configs, default_profile(configs[0], macs), fits)
    if start is None:
        cheapest = _settings_of(Candidate(len(configs) - 1, _STEEPEST), configs, 0)
        is_square = len(set(config.image_shape)) == 1
        can_shrink = is_square and configs[-1].num_patches > 1
        advice = f"Raise the budget{', or allow a lower size in image_sizes' * can_shrink}."
        raise out_of_reach(cheapest, unmerged_macs(config), gmacs, flops_share, advice)
    return start, configs, macs


def _descend(
    best: Candidate,
    distance_of: Callable[[Candidate], float | None],
    moves: Iterator[tuple[Move, float]],
) -> None:
    """Coordinate descent: repeat each move while it helps, and else try it the other way."""
    least = distance_of(best)
    if least is None:
        return
    for move, step in moves:
        before = best
        for signed in (step, -step):
            while (distance := distance_of(move(best, signed))) is not None and distance < least:
                best, least = move(best, signed), distance
            if distance is None:
                return
            if best is not before:
                break


def _moves(depth: int, generator: random.Random) -> Iterator[tuple[Move, float]]:
    """Moves of the whole shape, and later of single blocks too, in ever smaller steps."""

    def resize(candidate: Candidate, step: float) -> Candidate:
        return replace(candidate, size=candidate.size + int(step))

    def reshape(key: str) -> Move:
        def move(candidate: Candidate, step: float) -> Candidate:
            assert candidate.profile is not None
            value = getattr(candidate.profile, key) + step
            return replace(candidate, profile=replace(candidate.profile, **{key: value}))

        return move

    def nudge(block: int) -> Move:
        return lambda old, step: replace(old, factors=(*old.factors, (block, math.exp(step))))

    for sweep in range(20):
        shrunk = 0.6**sweep
        yield from [(resize, 1), (reshape("slope"), -0.8 * shrunk), (reshape("gap"), -1)]
        yield from [(reshape("bend"), 0.5 * shrunk), (reshape("first"), 1)]
        if sweep:
            blocks = generator.sample(range(1, depth), depth - 1)
            yield from ((nudge(block), 0.25 * 0.9**sweep) for block in blocks)


def _is_allowed(candidate: Candidate, sizes: int) -> bool:
    profile = candidate.profile or _STEEPEST
    inside = (low <= getattr(profile, key) <= high for key, (low, high) in _RANGES.items())
    return 0 <= candidate.size < sizes and all(inside)


def _settings_of(
    candidate: Candidate, configs: list[ViTConfig], macs: float, fill: Fill | None = None
) -> ViTConfig:
    """The candidate's shape, scaled to fill the budget: by `fill`, or else by its estimate."""
    config = configs[candidate.size]
    if config.reducer == "none" or unmerged_macs(config) <= macs:
        return without_reducer(config)
    if candidate.profile is None and fill is None:
        return with_usual_schedule(config, macs)
    shape = _shape_of(candidate, configs, default_profile(config, macs))
    return (fill or partial(with_shares, macs=macs))(*shape)


def _shape_of(
    candidate: Candidate, configs: list[ViTConfig], default: Profile
) -> tuple[ViTConfig, Shares]:
    config = configs[candidate.size]
    shares = dict((candidate.profile or default).shares(config.depth))
    for block, factor in candidate.factors:
        if block in shares:
            shares[block] *= factor
    return config, list(shares.items())


def _first_within(
    configs: list[ViTConfig], profile: Profile, fits: Callable[[Candidate], bool]
) -> Candidate | None:
    """The default schedule at the largest size where it fits, or else one that merges sooner."""
    candidates = (
        Candidate(size, shape) for shape in (profile, _STEEPEST) for size in range(len(configs))
    )
    return next(filter(fits, candidates), None)


def _at_each_size(config: ViTConfig, sides: Sequence[int] | None, macs: float) -> list[ViTConfig]:
    """The model at each size to try, from the largest down."""

    def at(side: int) -> ViTConfig:
        return make_config(**config.model_dump() | {"image_size": side})

    height, width = config.image_shape
    if height != width:
        if sides is not None:
            raise SettingError(
                f"image_sizes are the sides of squares, and this model takes {height} x {width} "
                "pixels. Leave them out, and it is searched at its own size."
            )
        return [config]
    if sides is not None:
        sides = np.atleast_1d(sides).tolist()
        if not sides or not all(isinstance(side, int) for side in sides):
            raise SettingError(
                f"image_sizes = {sides!r} is not allowed: expected one or more whole numbers"
            )
        return [at(side) for side in sorted(set(sides), reverse=True)]
    if config.reducer == "none":
        return [at(side) for side in range(height, 0, -config.patch_size)]
    configs = []
    for side in range(height, 0, -config.patch_size):
        configs.append(at(side))
        # Below the size at which no merging is needed, the budget would go unused.
        if unmerged_macs(configs[-1]) <= macs or 2 * (side - config.patch_size) < height:
            break
    places = torch.linspace(0, len(configs) - 1, min(len(configs), MOST_SIZES)).round().long()
    return [configs[place] for place in places.tolist()]


def _as_keywords(config: ViTConfig) -> dict[str, Any]:
    keywords: dict[str, Any] = {"reducer": config.reducer}
    if counts := token_counts(config):
        keywords |= {"merge_after": list(counts), "merge_tokens": list(counts.values())}
        # Even empty ones replace those of a source that already has this reducer.
        keywords["reducer_args"] = config.reducer_args
    height, width = config.image_shape
    return keywords | ({"image_size": height} if height == width else {})
