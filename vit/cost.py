"""A ViT's multiply-adds: counted from the model, estimated from its settings, or measured.

The estimate is exact, and fast enough to plan thousands of runs. The encoder's cost is a formula
there, and only the reducers are built and run, each distinct one once.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vit.attention import Importance
from vit.config import ViTConfig
from vit.limits import check_image
from vit.patches import ImageSize, as_pair
from vit.reducers.base import Context, Reducer, is_captured
from vit.reducers.registry import REDUCERS, reducer_class
from vit.reducers.stages import Stage, TokenCounts, build_reducer, plan_stages
from vit.sequence import TokenSequence
from vit.tracing import ProductCounter, trace_macs
from vit.validation import SettingError


def count_macs(model: nn.Module, image_size: ImageSize | None = None) -> int:
    """A `VisionTransformer`'s multiply-adds of matrix products and convolutions, for one image.

    Norms, activations and the softmax are left out, as in the ViT literature. `image_size`
    defaults to the size that the model was built for.
    """
    if not isinstance(config := getattr(model, "config", None), ViTConfig):
        raise TypeError(
            f"count_macs takes a VisionTransformer, not {type(model).__name__}; "
            "for any other module, use vit.tracing.trace_macs(module, example_input)"
        )
    shape = config.image_shape if image_size is None else as_pair(image_size)
    check_image(shape, config.patch_size)
    pixels = torch.randn(1, config.in_channels, *shape, generator=torch.Generator())
    return trace_macs(model, pixels.to(next(model.parameters())))


class Cost(NamedTuple):
    macs: (
        int  # equal to `count_macs` of the model; if that varies by image, the most that it can be
    )
    params: int


class _StageCost(NamedTuple):
    macs: int
    params: int
    before_mlp: bool
    needs_importance: Importance
    gives_mass: bool
    outputs: int


_traced: dict[tuple[object, ...], _StageCost] = {}


def estimate_cost(config: ViTConfig) -> Cost:
    """The cost of the model that `config` describes. It also proves that its reducers run."""
    return _cost(config, {stage.block: stage.outputs for stage in plan_stages(config)})


def _cost(config: ViTConfig, limits: TokenCounts, kept: Sequence[int] = ()) -> Cost:
    """`limits` are the reducers' `num_tokens`, and `kept` is what they kept, if that varies."""
    width, first, patches = config.width, config.prefix_tokens, config.num_patches
    mlp_weights, left, has_mass = config.mlp_weights, iter(kept), False
    macs, params = patches * _patch_values(config) * width, _encoder_params(config)
    most = patches

    for block in range(1, config.depth + 1):
        macs += _attention_macs(first + patches, width)
        mlp_patches = patches
        if block in limits:
            on_grid, stage = block == min(limits), Stage(block, most, limits[block])
            cost = _stage_cost(config, stage, on_grid, has_mass)
            most = cost.outputs
            if cost.macs:  # A reducer that is free on the most tokens is free on fewer.
                cost = _stage_cost(config, stage._replace(inputs=patches), on_grid, has_mass)
            # The class token's importance takes one more row of attention.
            has_row = config.class_tokens > 0 and cost.needs_importance not in (False, "all")
            macs += cost.macs + has_row * (first + patches) * width
            params += cost.params
            patches, has_mass = next(left, most), cost.gives_mass
            mlp_patches = patches if cost.before_mlp else mlp_patches
        macs += (first + mlp_patches) * mlp_weights
    return Cost(macs + _readout_macs(config, patches), params)


class _Pass(NamedTuple):
    images: int
    grid: tuple[int, int]
    counts: tuple[list[int], ...]  # as in `TokenSequence`


class MacsMeter:
    """The multiply-adds of each image that went through a model, in order, as int64 on the CPU.

    A pass only notes its token counts. They become costs when `each` or `padded` is read.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.passes: list[_Pass] = []
        self.added: dict[int, Tensor] = {}  # by the index of the pass

    @property
    def each(self) -> Tensor:
        """What each image would cost alone."""
        return self._macs(is_padded=False)

    @property
    def padded(self) -> Tensor:
        """What each image cost in its batch, where it was as long as the longest."""
        return self._macs(is_padded=True)

    def _macs(self, is_padded: bool) -> Tensor:
        @cache
        def at(grid: tuple[int, int]) -> tuple[ViTConfig, TokenCounts]:
            config, reducers = self.model.config, self.model.reducers_for(grid)
            size = [side * config.patch_size for side in grid]
            limits = {block: reducer.num_tokens for block, reducer in reducers.items()}
            return config.model_copy(update={"image_size": size}), limits

        @cache
        def macs_of(grid: tuple[int, int], kept: tuple[int, ...]) -> int:
            return _cost(*at(grid), kept).macs

        parts = [torch.zeros(0, dtype=torch.int64, device="cpu")]
        for index, (images, grid, counts) in enumerate(self.passes):
            kept = [tuple(max(c) if is_padded else c[i] for c in counts) for i in range(images)]
            macs = parts[0].new_tensor([macs_of(grid, each) for each in kept])
            parts.append(macs + self.added[index].cpu() if index in self.added else macs)
        return torch.cat(parts)


_meters: list[MacsMeter] = []


@contextmanager
def measuring_macs(model: nn.Module) -> Iterator[MacsMeter]:
    """Collect the cost of the images that reach a `VisionTransformer`'s logits in this context.

    A pass that starts from a stored trunk is charged for the trunk too.
    """
    if not isinstance(getattr(model, "config", None), ViTConfig):
        raise TypeError(f"measuring_macs takes a VisionTransformer, not {type(model).__name__}")
    _meters.append(meter := MacsMeter(model))
    try:
        yield meter
    finally:
        _meters.remove(meter)


def note_pass(model: nn.Module, sequence: TokenSequence) -> None:
    """Tell the model's meters of a sequence that has been through every block."""
    for meter in _meters:
        if meter.model is model and not is_captured():
            meter.passes.append(_Pass(len(sequence.tokens), sequence.grid, sequence.counts))


def note_more_macs(model: nn.Module, macs: Tensor) -> None:
    """Add `macs` (B,) to the images of the model's last pass, as for a cascade's second pass."""
    for meter in _meters:
        if meter.model is model:
            last = len(meter.passes) - 1
            meter.added[last] = macs + meter.added.get(last, 0)


def block_macs(config: ViTConfig, counts: TokenCounts) -> int:
    """The cost of the blocks alone, as if each reducer were free and came before the MLP."""
    first, width, mlp_weights = config.prefix_tokens, config.width, config.mlp_weights
    macs, patches = 0, config.num_patches
    for block in range(1, config.depth + 1):
        macs += _attention_macs(first + patches, width)
        patches = counts.get(block, patches)
        macs += (first + patches) * mlp_weights
    return macs


def trunk_macs(config: ViTConfig, blocks: int) -> int:
    """The cost of the embedding and of the first blocks, unmerged."""
    embedding = config.num_patches * _patch_values(config) * config.width
    return embedding + block_macs(config.model_copy(update={"depth": blocks}), {})


def _attention_macs(tokens: int, width: int) -> int:
    return 4 * tokens * width**2 + 2 * tokens**2 * width


def _readout_macs(config: ViTConfig, patches: int) -> int:
    """The cost of the pooling and the heads."""
    width = config.width
    heads = (1 + config.distillation_token) * config.feature_width * config.num_classes
    if config.pool != "attention":
        return heads
    return heads + 2 * (patches + 1) * width**2 + 2 * patches * width + config.mlp_weights


def _patch_values(config: ViTConfig) -> int:
    return config.in_channels * config.patch_size**2


def _encoder_params(config: ViTConfig) -> int:
    width, hidden, first = config.width, config.mlp_width, config.prefix_tokens
    embedding = (_patch_values(config) + 1 + first) * width
    embedding += config.embed_norm * 2 * (_patch_values(config) + width)
    positions = (config.positions == "learned") * (first + config.num_patches) * width
    attention = 4 * width**2 + (1 + 3 * config.qkv_bias) * width
    attention += config.qk_norm * 4 * (width // config.heads)
    mlp = config.mlp_weights + (1 + (config.activation == "swiglu")) * hidden + width
    block = attention + mlp + 4 * width + (config.layer_scale > 0) * 2 * width
    final = {"before_pooling": width, "after_pooling": config.feature_width, "none": 0}
    norms = 2 * (config.pre_norm * width + final[config.final_norm])
    pooling = (config.pool == "attention") * (4 * width**2 + 7 * width + mlp)
    heads = (1 + config.distillation_token) * (config.feature_width + 1) * config.num_classes
    return embedding + positions + config.depth * block + norms + pooling + heads


def _stage_cost(config: ViTConfig, stage: Stage, on_grid: bool, has_mass: bool) -> _StageCost:
    grid = config.grid if on_grid else None
    arguments = (reducer_class(config.reducer), repr(config.reducer_args), config.softmax_over)
    shapes = (config.width, config.heads, config.class_tokens, stage.inputs, stage.outputs, grid)
    place = stage.block / config.depth
    key = (*arguments, *shapes, has_mass, place)
    if key not in _traced:
        with torch.random.fork_rng(devices=[]):
            probe = _Probe(build_reducer(config, stage), config, grid, has_mass, place)
            tokens = torch.randn(1, stage.inputs, config.width)
            if config.reducer in REDUCERS:  # A test holds these to what a trace counts.
                with torch.no_grad(), ProductCounter() as counter:
                    probe.eval()(tokens)
                macs = counter.macs
            else:
                macs = trace_macs(probe, tokens)
        reducer = probe.reducer
        params = sum(parameter.numel() for parameter in reducer.parameters())
        needs = reducer.before_mlp, reducer.needs_importance
        _traced[key] = _StageCost(macs, params, *needs, probe.gives_mass, probe.outputs)
    return _traced[key]


class _Probe(nn.Module):
    """Calls a reducer as the encoder would."""

    def __init__(
        self,
        reducer: Reducer,
        config: ViTConfig,
        grid: tuple[int, int] | None,
        has_mass: bool,
        place: float,
    ) -> None:
        super().__init__()
        self.reducer = reducer
        self.config = config
        self.grid = grid
        self.has_mass = has_mass
        self.place = place
        self.gives_mass = False
        self.outputs = reducer.num_tokens

    def forward(self, tokens: Tensor) -> tuple[Tensor, ...]:
        reducer, heads = self.reducer, self.config.heads
        count, width = int(tokens.shape[1]), self.config.width
        context = Context(
            grid=self.grid,
            class_token=torch.randn(1, 1, width) if self.config.class_tokens else None,
            mass=torch.ones(1, count) if self.has_mass else None,
            keys=torch.randn(1, heads, count, width // heads) if reducer.needs_keys else None,
            importance=torch.rand(1, count) / count if reducer.needs_importance else None,
            value_norms=torch.rand(1, count) if reducer.needs_value_norms else None,
            shapes_only=True,
            place=self.place,
        )
        try:
            reduced, mass, _ = reducer.reduce(tokens, context)
            shape = tuple(map(int, reduced.shape))
        except Exception as error:
            raise SettingError(
                f"{reducer.name} fails on tokens of shape (1, {count}, {width}) "
                f"({type(error).__name__}: {error})"
            ) from error
        if reducer.varies_by_image:
            if mass is None:
                raise SettingError(f"{reducer.name} varies by image, so it must return a mass")
            lengths = range(1, reducer.num_tokens + 1)
        else:  # On an image that is smaller than it was built for, it may keep all that it gets.
            lengths = range(min(count, reducer.num_tokens), reducer.num_tokens + 1)
            self.outputs = shape[1] if len(shape) == 3 else 0
        if shape not in [(1, length, width) for length in lengths]:
            raise SettingError(
                f"{reducer.name} returns shape {shape}, not (1, {reducer.num_tokens}, {width})"
            )
        self.gives_mass = mass is not None
        return (reduced,) if mass is None else (reduced, mass)
