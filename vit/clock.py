"""A budget on this machine's clock: time schedules, in turns with the unmerged model."""

import itertools
import math
import statistics
import time

import torch
from torch import Tensor

from vit.budget import LEAST_CUT, unmerged_macs, with_counts, without_reducer
from vit.calibration import filling
from vit.config import ViTConfig
from vit.cost import block_macs
from vit.embedding import resize_positions
from vit.model import VisionTransformer
from vit.reducers.stages import TokenCounts
from vit.schedules import Shares, scaled
from vit.trials import evaluating, resize_images
from vit.trunk import with_config
from vit.validation import ImpossibleModel, SettingError, check_count

SECONDS, FEWEST_TURNS = 0.2, 3  # for one timing
CARE = 6  # The timing that confirms a result is this many times as long.
MARGIN = 1.02  # Trials aim a little higher, since the best of many is often one that was lucky.
FULL = 0.96  # Timings are too noisy to fill a budget more closely.


class Clock:
    def __init__(
        self, model: VisionTransformer, images: Tensor, speedup: float, batch_size: int
    ) -> None:
        if isinstance(speedup, bool) or not (
            isinstance(speedup, int | float) and 1 < speedup < math.inf
        ):
            raise SettingError(f"speedup = {speedup!r} is not allowed: expected a number above 1")
        check_count("batch_size", batch_size)
        self.model, self.images, self.speedup, self.batch_size = model, images, speedup, batch_size
        self.unmerged = without_reducer(model.config)
        self.timed: dict[str, float] = {}  # each schedule's speed-up, by its settings
        self._filled_at = unmerged_macs(model.config) / speedup  # the FLOPs of the last schedule

    def speedup_of(self, config: ViTConfig) -> float:
        if (key := config.model_dump_json()) not in self.timed:
            self.timed[key] = self.measure(config)
        return self.timed[key]

    def is_fast_enough(self, config: ViTConfig) -> bool:
        return self.speedup_of(config) >= MARGIN * self.speedup

    def with_shares(self, config: ViTConfig, shares: Shares) -> ViTConfig:
        """`config` with `shares` scaled to be just fast enough, or at their fastest."""
        if config.reducer == "none" or self.is_fast_enough(without_reducer(config)):
            return without_reducer(config)
        options = scaled(shares, config.num_patches, LEAST_CUT)
        if not options:
            return without_reducer(config)
        bounds = [block_macs(config, counts) for counts in options]

        def relative_time(counts: TokenCounts) -> float:
            return 1 / self.speedup_of(with_counts(config, counts))

        start = min(range(len(bounds)), key=lambda index: abs(bounds[index] - self._filled_at))
        index = filling(options, bounds, relative_time, 1 / (MARGIN * self.speedup), start, FULL)
        self._filled_at = bounds[index]
        return with_counts(config, options[index])

    def first_confirmed(self, configs: list[ViTConfig]) -> tuple[ViTConfig, float]:
        """The first of `configs` that is fast enough in a longer timing, with its speed-up."""
        for config in configs:
            if (speedup := self.measure(config, CARE)) >= self.speedup:
                return config, speedup
        raise ValueError(
            "no schedule was fast enough when it was timed again. Search on an idle machine."
        )

    def out_of_reach(self) -> ImpossibleModel:
        return ImpossibleModel(
            f"speedup = {self.speedup} is out of reach at batch size {self.batch_size}: the "
            f"fastest model that was tried is {max(self.timed.values()):.2f} times as fast as the "
            "unmerged one. Near that speed few answers stay the same, so ask for clearly less, or "
            "take larger batches."
        )

    def measure(self, config: ViTConfig, care: int = 1) -> float:
        """The median, over turns on the same images, of the unmerged model's time over its own."""
        ratios: list[float] = []
        with evaluating(self.model, seed=0):
            pair = [(self._as_loaded(each), each.image_shape) for each in (self.unmerged, config)]
            deadline = time.perf_counter() + care * SECONDS
            for turn in itertools.count():
                rows = (turn * self.batch_size + torch.arange(self.batch_size)) % len(self.images)
                images = self.images[rows].to(self.model.pos_embed)
                whole, own = (_seconds(m, resize_images(images, shape, m)) for m, shape in pair)
                ratios += [whole / own] * bool(turn)  # The first turn fills caches.
                if len(ratios) >= care * FEWEST_TURNS and time.perf_counter() > deadline:
                    break
        return statistics.median(ratios)

    def _as_loaded(self, config: ViTConfig) -> VisionTransformer:
        """A model that is loaded at another size has stretched its positions once and for all."""
        view, own = with_config(self.model, config), self.model.config
        positions = resize_positions(view.pos_embed, own.grid, config.grid, own.antialias_positions)
        vars(view).update(pos_embed=positions, config=config)
        return view


def _seconds(model: VisionTransformer, images: Tensor) -> float:
    def now() -> float:
        if images.is_cuda:
            torch.cuda.synchronize(images.device)
        return time.perf_counter()

    started = now()
    model.finish(model.embed(images))  # A cascade's `forward` would add its second pass.
    return now() - started
