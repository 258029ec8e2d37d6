"""Spend FLOPs by the image: a cheap pass for all, and an unmerged one where that is unsure.

DVT (Wang et al. 2021) and CF-ViT (Chen et al. 2023) are cascades that are trained. This one needs
no training, and its threshold comes with a statistical promise.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from operator import gt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vit.budget import (
    budget_macs,
    out_of_reach,
    unmerged_macs,
    within_budget,
    without_reducer,
)
from vit.config import ViTConfig, make_config
from vit.cost import estimate_cost, note_more_macs, trunk_macs
from vit.fast.modules import FastVisionTransformer
from vit.model import VisionTransformer
from vit.outputs import OutputKind, probabilities
from vit.patches import ImageSize, as_pair
from vit.reducers.base import is_captured
from vit.reducers.stages import varies_by_image
from vit.trials import (
    Batches,
    check_own_model,
    evaluating,
    images_at_own_size,
    resize_images,
    same_answers,
    with_untrained_reducer,
)
from vit.trunk import logits_from_trunk, trunk_depth, with_config, with_reducers
from vit.validation import ImpossibleModel, SettingError

RISK = 0.05  # The promise holds with 95% confidence.
FIRST_PASSES = (0.4, 0.5, 1 / 3)  # shares of the FLOPs; the earlier ones are more often the best
FIRST_PASSES_OF_A_BUDGET = (1.0, 0.8, 2 / 3)  # shares of the mean cost that is asked for
FEWEST_IMAGES = 32  # for a cascade with a budget
NEVER = -1.0  # a threshold below every margin


class Cascade(FastVisionTransformer):
    """A model whose `forward` makes a cheap pass, and repeats unsure images unmerged at full size.

    Its other methods, such as `features`, are those of the merged model.
    """

    threshold: float  # An image whose margin is at most this takes the second pass.
    second_pass_share: float  # of the images that the threshold was chosen on
    first_size: ImageSize | None  # The first pass resizes the images to this, if it is set.

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_with_passes(images)[0]

    def forward_with_passes(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and for each image whether it took the second pass."""
        if is_captured():
            raise ValueError(
                "a cascade's work depends on its images, so it cannot be traced or exported. "
                "Its mean cost is in `mean_macs`."
            )
        unmerged = with_reducers(self, {})
        if self.first_size:
            self.patch_embed.grid_of(images)  # Refuse now what the second pass would refuse.
            trunk, depth = None, 0
            logits = self.finish(self.embed(resize_images(images, as_pair(self.first_size), self)))
        else:  # Both passes share the blocks before the first merge.
            depth = trunk_depth(self.config)
            trunk = unmerged.encode(self.embed(images), stop=depth)
            logits = logits_from_trunk(self, trunk, depth)
        is_unsure = margins(logits, self.output_kind) <= self.threshold
        if is_unsure.any():
            # Each number of unsure images would be compiled anew.
            is_compiled = self.execution_path.compile
            with torch.compiler.set_stance("force_eager") if is_compiled else nullcontext():
                if trunk is None:
                    sequence = self.embed(images[is_unsure])
                else:
                    sequence = replace(trunk, tokens=trunk.tokens[is_unsure])
                logits = logits.index_put((is_unsure,), unmerged.finish(sequence, depth))
            whole = self.config.model_copy(update={"image_size": list(images.shape[-2:])})
            shared = 0 if trunk is None else trunk_macs(whole, depth)
            note_more_macs(self, is_unsure * (unmerged_macs(whole) - shared))
        return logits, is_unsure

    @property
    def first_pass(self) -> ViTConfig:
        """The settings of a plain model that computes the first pass."""
        size = self.first_size or self.config.image_size
        return self.config.model_copy(update={"image_size": size})

    @property
    def mean_macs(self) -> float:
        """The mean cost of both passes, on images like those that it was made for."""
        return _mean_macs(self.first_pass, self.config, self.second_pass_share)

    def summary(self) -> str:
        whole, first = unmerged_macs(self.config), self.first_pass
        if not (self.reducers or self.first_size):
            return "No first pass saves FLOPs on these images, so the model stays unmerged."
        size = ", at {} x {} pixels,".format(*first.image_shape) if self.first_size else ""
        return (
            f"The first pass{size} costs {estimate_cost(first).macs / whole:.1%} of the FLOPs. "
            f"{self.second_pass_share:.1%} of the images have a margin of at most "
            f"{self.threshold:.3g} and take the second pass, so the mean cost is "
            f"{self.mean_macs / whole:.1%}."
        )


def as_cascade(
    model: VisionTransformer,
    threshold: float,
    second_pass_share: float,
    first_size: ImageSize | None = None,
) -> Cascade:
    """Turn a model into a cascade, in place. Its reducers are those of the first pass."""
    own = model.config.image_shape
    if first_size and any(map(gt, as_pair(first_size), own)):
        raise SettingError(f"a first pass at {first_size} px is larger than the model's {own}")
    model.__class__ = Cascade
    assert isinstance(model, Cascade)
    model.threshold, model.second_pass_share = threshold, second_pass_share
    model.first_size = first_size if first_size and as_pair(first_size) != own else None
    return model


class _FirstPass(NamedTuple):
    """One cheap model, with its margin on each image and whether its answer is the same."""

    config: ViTConfig
    margins: Tensor
    agrees: Tensor

    def second_pass_share(self, threshold: float) -> float:
        return float((self.margins <= threshold).double().mean())

    def changed_answers(self, threshold: float) -> int:
        return int((~self.agrees & (self.margins > threshold)).sum())


def cascade(
    model: VisionTransformer,
    batches: Batches,
    agreement: float | None = None,
    *,
    flops_share: float | None = None,
    gmacs: float | None = None,
    reducer: str = "adaptive",
    reducer_args: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Cascade:
    """A cascade that shares `model`'s weights, with its two passes chosen on unlabelled images.

    On new images of the same kind as `batches`, it gives the unmerged model's answer at least
    `agreement` of the time (0.98 by default), with 95% confidence and at the least mean cost.
    With `flops_share` or `gmacs` instead, it has that mean cost on `batches`, and promises no
    agreement. With `reducer="none"`, its first pass is a lower resolution.
    """
    check_own_model(model, "cascade")
    if model.output_kind not in ("single_label", "multi_label"):
        raise ValueError("a cascade needs a model with classes, to tell where it is unsure")
    config = _with_reducer(model.config, reducer, reducer_args)
    if flops_share is None and gmacs is None:
        first, threshold = _for_agreement(
            model, batches, config, 0.98 if agreement is None else agreement
        )
    elif agreement is None:
        first, threshold = _for_mean_cost(model, batches, config, gmacs, flops_share)
    else:
        raise SettingError("give agreement or a budget, and not both")

    chosen, share = first.config, first.second_pass_share(threshold)
    if _mean_macs(chosen, config, share) >= unmerged_macs(config):
        chosen, threshold, share = without_reducer(config), NEVER, 0.0
    result = as_cascade(with_config(model, chosen), threshold, share, chosen.image_size)
    if progress:
        print(result.summary(), file=sys.stderr)
    return result


def first_passes(
    config: ViTConfig, gmacs: float | None, flops_share: float | None
) -> list[ViTConfig]:
    """The first passes that are tried for a mean cost, with `config`'s reducer."""
    config = _with_reducer(config, config.reducer, config.reducer_args)
    share = min(1.0, budget_macs(config, gmacs, flops_share) / unmerged_macs(config))
    return _within_shares(config, [share * part for part in FIRST_PASSES_OF_A_BUDGET])


def _with_reducer(config: ViTConfig, name: str, args: Mapping[str, Any] | None) -> ViTConfig:
    config = with_untrained_reducer(config, name, args)
    if varies_by_image(config):
        raise SettingError(f"a cascade needs fixed token counts, and {name!r} varies them by image")
    return config


def _within_shares(config: ViTConfig, shares: Sequence[float]) -> list[ViTConfig]:
    """A first pass for each of these shares of the FLOPs that is within reach."""
    configs: list[ViTConfig] = []
    for share in shares:
        with suppress(ImpossibleModel):
            if (first := _within_share(config, share)) not in configs:
                configs.append(first)
    # If none is within reach, the error of the gentlest says what is.
    return configs or [_within_share(config, max(shares))]


def _within_share(config: ViTConfig, share: float) -> ViTConfig:
    if config.reducer != "none":
        return within_budget(config, flops_share=share)
    longer, whole = max(config.grid), unmerged_macs(config)
    for patches in range(longer, 0, -1):
        sides = [max(1, round(n * patches / longer)) * config.patch_size for n in config.grid]
        size = sides[0] if sides[0] == sides[1] else sides
        smaller = make_config(**config.model_dump() | {"image_size": size})
        if unmerged_macs(smaller) <= share * whole:
            return smaller
    raise out_of_reach(smaller, whole, None, share, "Raise the budget.")


def _for_agreement(
    model: VisionTransformer, batches: Batches, config: ViTConfig, agreement: float
) -> tuple[_FirstPass, float]:
    if not (isinstance(agreement, float) and 0 < agreement < 1):
        raise SettingError(
            f"agreement = {agreement!r} is not allowed: expected a share between 0 and 1, "
            "such as 0.98"
        )
    passes = _measure(model, batches, _within_shares(config, FIRST_PASSES))
    images = len(passes[0].margins)
    # The risk is split among the passes (Bonferroni), so the promise holds for whichever is chosen.
    # If the images are too few for that, the last passes are dropped. This looks only at the number
    # of images, and not at their results, so it costs no risk.
    while passes and (changes := allowed_changes(images, agreement, RISK / len(passes))) < 0:
        passes.pop()
    if not passes:
        needed = math.ceil(math.log(RISK) / math.log(agreement))
        raise ValueError(
            f"a promise of agreement = {agreement} needs at least {needed} images, and there are "
            f"{images}. Three times as many give a cheaper cascade."
        )
    options = [(each, lowest_threshold(each.margins, each.agrees, changes)) for each in passes]
    return min(options, key=lambda o: _mean_macs(o[0].config, config, o[0].second_pass_share(o[1])))


def _for_mean_cost(
    model: VisionTransformer,
    batches: Batches,
    config: ViTConfig,
    gmacs: float | None,
    flops_share: float | None,
) -> tuple[_FirstPass, float]:
    macs = budget_macs(config, gmacs, flops_share)
    passes = _measure(model, batches, first_passes(config, gmacs, flops_share))
    if (images := len(passes[0].margins)) < FEWEST_IMAGES:
        raise ValueError(
            f"a mean cost needs at least {FEWEST_IMAGES} images, and there are {images}"
        )
    options = []
    for each in passes:
        first_pass, second_pass = _pass_macs(each.config, config)
        repeats = int(images * (macs - first_pass) / second_pass)
        # Equal margins go together, so stop below the first image that cannot be afforded.
        too_costly = each.margins.sort().values[min(repeats, images - 1)]
        affordable = each.margins[each.margins < too_costly]
        # Halfway between two margins, rounding moves neither image across.
        options.append(
            (each, float(affordable.max() + too_costly) / 2 if len(affordable) else NEVER)
        )
    return min(options, key=lambda option: option[0].changed_answers(option[1]))


def allowed_changes(images: int, agreement: float, risk: float) -> int:
    """The most changed answers that still prove `agreement`, by the exact binomial test, or -1."""
    from scipy.stats import binom  # Slow to import.

    return int((binom.cdf(range(images + 1), images, 1 - agreement) <= risk).sum()) - 1


def lowest_threshold(margins: Tensor, agrees: Tensor, changes: int) -> float:
    """The threshold that leaves at most `changes` changed answers above it.

    A higher threshold never changes more answers. So the thresholds can be tested from the highest
    down until one fails, which needs no correction for their number (fixed-sequence testing).
    """
    changed = margins[~agrees].sort(descending=True).values
    return float(changed[changes]) if len(changed) > changes else NEVER


def margins(logits: Tensor, kind: OutputKind) -> Tensor:
    """(B,): the gap between the two highest probabilities.

    With independent labels, it is the gap between yes and no for the least sure label.
    """
    shares = probabilities(logits.detach().float(), kind)
    if kind == "multi_label":
        return (2 * shares - 1).abs().amin(dim=1)
    best, second = shares.topk(2, dim=1).values.unbind(dim=1)
    return best - second


def _pass_macs(first: ViTConfig, whole: ViTConfig) -> tuple[int, int]:
    """The cost of the first pass, and what the second adds. They share blocks only at one size."""
    is_same_size = first.image_shape == whole.image_shape
    shared = trunk_macs(first, trunk_depth(first)) if is_same_size else 0
    return estimate_cost(first).macs, unmerged_macs(whole) - shared


def _mean_macs(first: ViTConfig, whole: ViTConfig, second_pass_share: float) -> float:
    first_pass, second_pass = _pass_macs(first, whole)
    return first_pass + second_pass_share * second_pass


def _measure(
    model: VisionTransformer, batches: Batches, configs: list[ViTConfig]
) -> list[_FirstPass]:
    """Run every image through the unmerged model, and through each first pass."""
    kind = model.output_kind
    found: list[tuple[list[Tensor], list[Tensor]]] = [([], []) for _ in configs]
    with evaluating(model, seed=0):
        unmerged, views = with_reducers(model, {}), [with_config(model, each) for each in configs]
        for batch in images_at_own_size(batches, model):
            images = batch.to(model.pos_embed)
            expected = unmerged.finish(model.embed(images))
            if not expected.isfinite().all():
                raise ValueError("the model's outputs are not finite; check it and the images")
            for config, view, (gaps, agrees) in zip(configs, views, found, strict=True):
                logits = view.finish(model.embed(resize_images(images, config.image_shape, model)))
                gaps.append(margins(logits, kind).cpu())
                agrees.append(same_answers(logits, expected, kind).cpu())
    empty = torch.zeros(0), torch.zeros(0, dtype=torch.bool)
    return [
        _FirstPass(each, *(map(torch.cat, lists) if lists[0] else empty))
        for each, lists in zip(configs, found, strict=True)
    ]
