"""Try cheaper settings of a model on unlabelled images, beside the unmerged model."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vit.budget import without_reducer
from vit.config import ViTConfig, make_config
from vit.cost import MacsMeter, measuring_macs
from vit.model import VisionTransformer
from vit.outputs import output_distance
from vit.reducers.stages import first_reducer
from vit.sequence import TokenSequence
from vit.trunk import logits_from_trunk, trunk_depth, with_config
from vit.validation import SettingError

Batches = Iterable[Tensor | Sequence[Tensor]]

MOST_IMAGES = 1024
BATCH_SIZE = 16
GPU_BATCH_SIZE = 64  # There, a smaller batch takes as long, since the GPU waits for Python.
KEPT_BYTES = 2**30  # of the activations that trials share


class Agreement(NamedTuple):
    """How near a model is to the unmerged one, with a 95% interval."""

    measure: str
    value: float
    low: float
    high: float
    images: int

    def __str__(self) -> str:
        form = ".1%" if self.measure == "agreement" else ".3g"
        return (
            f"On {self.images} held-out images, its {self.measure} with the unmerged model is "
            f"{self.value:{form}} (95% interval {self.low:{form}} to {self.high:{form}})."
        )


class Trials:
    """The blocks before a trial's first merge run once, for all the trials that share them."""

    def __init__(self, model: VisionTransformer, images: Tensor, seed: int = 0) -> None:
        self.model, self.images, self.seed = model, images, seed
        self.unmerged = with_config(model, without_reducer(model.config))
        one_trunk = len(images) * model.pos_embed.nbytes
        self.batch_size = GPU_BATCH_SIZE if model.pos_embed.is_cuda else BATCH_SIZE
        self._last: tuple[ViTConfig, Tensor, MacsMeter] | None = None
        self._trunk = lru_cache(max(1, KEPT_BYTES // one_trunk))(self._compute_trunk)

    @cached_property
    def expected(self) -> Tensor:
        outputs = self.outputs(self.unmerged.config)
        if not outputs.isfinite().all():
            raise ValueError("the model's outputs are not finite; check its weights and the images")
        if not outputs.any():
            raise ValueError("the model gives only zeros, as a new head does; train that first")
        return outputs

    def outputs(self, config: ViTConfig) -> Tensor:
        return self._on_all(config)[0]

    def macs(self, config: ViTConfig, first_batch: bool = False) -> Tensor:
        """The cost of each image, or of each in the first batch."""
        return (self._run(config, 1) if first_batch else self._on_all(config))[1].each

    def _on_all(self, config: ViTConfig) -> tuple[Tensor, MacsMeter]:
        """A schedule's cost and its distance come from one pass."""
        if self._last is None or self._last[0] != config:
            self._last = config, *self._run(config)
        return self._last[1:]

    def _run(self, config: ViTConfig, batches: int | None = None) -> tuple[Tensor, MacsMeter]:
        depth = trunk_depth(config) if config.reducer != "none" else 0
        with evaluating(self.model, self.seed):
            view = with_config(self.model, config)
            trunks = self._trunk(config.image_shape, depth)[:batches]
            with measuring_macs(view) as meter:
                outputs = [logits_from_trunk(view, trunk, depth).float() for trunk in trunks]
        return torch.cat(outputs), meter

    def distance(self, config: ViTConfig) -> float:
        """Average the square roots of the images' distances, so that outliers do not decide."""
        distances = output_distance(self.outputs(config), self.expected, self.model.output_kind)
        return float(distances.clamp_min(0).sqrt().mean().nan_to_num(math.inf))

    def agreement(self, config: ViTConfig) -> Agreement:
        from scipy import stats  # Slow to import.

        outputs, expected, kind = self.outputs(config), self.expected, self.model.output_kind
        count = len(outputs)
        if kind in ("single_label", "multi_label"):
            same = int(same_answers(outputs, expected, kind).sum())
            low, high = stats.binomtest(same, count).proportion_ci()
            return Agreement("agreement", same / count, float(low), float(high), count)
        values, measure = output_distance(outputs, expected, kind), "mean squared difference"
        if kind == "embedding":
            values, measure = 1 - values, "cosine similarity"
        mean = float(values.mean())
        reach = float(stats.t.ppf(0.975, count - 1)) * float(values.std()) / math.sqrt(count)
        return Agreement(measure, mean, mean - reach, mean + reach, count)

    def _compute_trunk(self, shape: tuple[int, int], depth: int) -> list[TokenSequence]:
        if depth:
            return [
                self.unmerged.encode(each, depth - 1, depth)
                for each in self._trunk(shape, depth - 1)
            ]
        batches = (batch.to(self.model.pos_embed) for batch in self.images.split(self.batch_size))
        return [self.unmerged.embed(resize_images(batch, shape, self.model)) for batch in batches]


@contextmanager
def evaluating(model: VisionTransformer, seed: int) -> Iterator[None]:
    """Seeded inference. The caller's random state and modes are put back afterwards."""
    device = model.pos_embed.device
    modes = {module: module.training for module in model.modules()}
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.no_grad())
        if model.execution_path.compile:  # Each trial has shapes of its own.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        torch.manual_seed(seed)
        try:
            model.eval()
            yield
        finally:
            for module, training in modes.items():
                module.training = training


class MeasuredMacs(NamedTuple):
    """Multiply-adds, with one entry for each image."""

    each: Tensor  # alone
    padded: Tensor  # in its batch, where it is as long as the longest

    @property
    def mean(self) -> float:
        return float(self.each.double().mean())


def measure_macs(model: VisionTransformer, batches: Batches) -> MeasuredMacs:
    """Run normalised images, of any size, through the model in evaluation mode for their cost.

    It is counted as in `count_macs`, which cannot serve a model whose work depends on the image.
    """
    check_own_model(model, "measure_macs")
    with evaluating(model, seed=0), measuring_macs(model) as meter:
        for images in map(images_of, batches):
            model(images.to(model.pos_embed))
    if not len(each := meter.each):
        raise ValueError("measure_macs was given no images")
    return MeasuredMacs(each, meter.padded)


def with_untrained_reducer(
    config: ViTConfig, name: str, args: Mapping[str, Any] | None = None
) -> ViTConfig:
    """`config` with a reducer that needs no training, and with no schedule yet."""
    if {"r", "budget_schedule"} & set(args or ()):
        raise SettingError(
            "a search or a cascade chooses the schedule itself, and takes no r or budget_schedule"
        )
    if name == "none":
        if args:
            raise SettingError(f'reducer_args = {args!r} needs a reducer, such as "adaptive"')
        return without_reducer(config)
    settings = without_reducer(config).model_dump() | {
        "reducer": name,
        "reducer_args": dict(args or {}),
    }
    reducer = first_reducer(make_config(**settings | {"merge_after": 1, "merge_tokens": 1}))
    if reducer and reducer.has_weights:
        raise SettingError(
            f"reducer {name!r} has weights to train. A search or a cascade takes only a reducer "
            'that needs no training, such as "adaptive".'
        )
    return make_config(**settings)


def same_answers(outputs: Tensor, expected: Tensor, kind: str) -> Tensor:
    """(B,): whether the best class is the same or, where labels are independent, all of them."""
    if kind == "multi_label":
        return ((outputs > 0) == (expected > 0)).all(dim=1)
    return outputs.argmax(dim=1) == expected.argmax(dim=1)


def resize_images(images: Tensor, shape: tuple[int, int], model: VisionTransformer) -> Tensor:
    """The same view at another size, by the model's own filter."""
    if images.shape[-2:] == shape:
        return images
    is_bilinear = model.preprocessing and model.preprocessing.interpolation == "bilinear"
    mode = "bilinear" if is_bilinear else "bicubic"
    return F.interpolate(images.float(), shape, mode=mode, antialias=True).to(images.dtype)


def check_own_model(model: object, function: str) -> None:
    if not isinstance(model, VisionTransformer):
        raise TypeError(
            f"{function} takes a VisionTransformer, not {type(model).__name__}; "
            "pass vit.load_pretrained(model)"
        )


def gather_images(batches: Batches, model: VisionTransformer, fewest: int) -> Tensor:
    """The first `MOST_IMAGES` of `batches`, on the CPU."""
    gathered, count = [], 0
    for images in images_at_own_size(batches, model):
        gathered.append(images.detach().cpu())
        if (count := count + len(images)) >= MOST_IMAGES:
            break
    if count < fewest:
        raise ValueError(f"the search needs at least {fewest} images, and was given {count}")
    return torch.cat(gathered)[:MOST_IMAGES]


def images_at_own_size(batches: Batches, model: VisionTransformer) -> Iterator[Tensor]:
    """Each batch's pixels. Costs are counted at the model's own size, so another is refused."""
    shape = (model.config.in_channels, *model.config.image_shape)
    for images in map(images_of, batches):
        if images.shape[1:] != shape:
            raise ValueError(
                f"a batch has images of shape {tuple(images.shape[1:])}, and the model is made for "
                f"{shape}. Load it with that image_size, or use model.preprocessing."
            )
        yield images


def images_of(batch: Tensor | Sequence[Tensor]) -> Tensor:
    """A batch's pixels, without any labels that come with them."""
    images = batch[0] if isinstance(batch, tuple | list) else batch
    if not isinstance(images, Tensor) or images.ndim != 4:
        raise ValueError("each batch must be a tensor (B, C, H, W); try images.split(16)")
    if not images.is_floating_point():
        raise ValueError(f"a batch is {images.dtype}; normalise it by model.preprocessing")
    return images
