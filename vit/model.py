"""The Vision Transformer, in plain PyTorch. Parameters have timm's names.

A forward pass is `embed`, `encode` and `classify`, and `encode` shows where tokens merge.
"""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from vit.block import Block
from vit.budget import counts_for_grid, within_budget
from vit.config import SIZES, ViTConfig, make_config
from vit.cost import note_pass
from vit.embedding import (
    ConvPatchEmbedding,
    LinearPatchEmbedding,
    NormedPatchEmbedding,
    PatchEmbedding,
    resize_positions,
    sincos_positions,
)
from vit.execution import PLAIN, ExecutionPath
from vit.initialisation import init_mimetic, init_xavier
from vit.outputs import OutputKind, usual_output_kind
from vit.patches import ImageSize
from vit.pooling import AttentionPool, mean_pool
from vit.preprocessing import Preprocessing
from vit.reducers.base import Reducer
from vit.reducers.stages import build_reducer, plan_stages
from vit.sequence import Merge, TokenSequence
from vit.spreading import spread_patches

_UNCOMPILED = "a reducer that varies by image or reads the values cannot be compiled or exported"


class VisionTransformer(nn.Module):
    """Normalised pixels (B, C, H, W), of any size that the patch divides, to logits.

    With `num_classes = 0` it has no head, and gives its features.
    """

    pos_embed: Tensor

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        stages = plan_stages(config)
        self.config = config
        # Known once the model has been trained or loaded, and saved with its weights.
        self.preprocessing: Preprocessing | None = None
        self.labels: list[str] | None = None
        self.output_kind: OutputKind = usual_output_kind(config.num_classes)
        # The random first weights of reducers that were added to a trained model.
        self.initial_reducer_weights: dict[str, Tensor] = {}

        width, first = config.width, config.prefix_tokens
        self.patch_embed = _patch_embedding(config)
        self.cls_token = _learned_tokens(config.class_tokens, width)
        self.dist_token = _learned_tokens(int(config.distillation_token), width)
        self.reg_token = _learned_tokens(config.registers, width)
        if config.positions == "learned":
            self.pos_embed = nn.Parameter(0.02 * torch.randn(1, first + config.num_patches, width))
        else:
            fixed = [torch.zeros(1, first, width), sincos_positions(config.grid, width)]
            self.register_buffer("pos_embed", torch.cat(fixed, dim=1))
        if config.pre_norm:
            self.norm_pre = _norm(config)
        self.blocks = nn.ModuleList(
            Block(config, drop_path=config.drop_path * index / max(1, config.depth - 1))
            for index in range(config.depth)
        )
        self.norm = _norm(config) if config.final_norm == "before_pooling" else nn.Identity()
        if config.pool == "attention":
            self.attn_pool = AttentionPool(config)
        if config.final_norm == "after_pooling":
            self.fc_norm = nn.LayerNorm(config.feature_width, eps=config.norm_eps)
        self.head = _head(config)
        if config.distillation_token:
            self.head_dist = _head(config)
        self._initialise()
        # Built last, so that one seed gives merged and unmerged models the same other weights.
        self.reducers = nn.ModuleDict({str(s.block): build_reducer(config, s) for s in stages})

    def _initialise(self) -> None:
        init_xavier(self)
        for name, parameter in self.named_parameters():
            if name in ("head.weight", "head_dist.weight"):
                nn.init.normal_(parameter, std=0.02)
        if self.config.init == "mimetic":
            init_mimetic(self)

    @property
    def execution_path(self) -> ExecutionPath:
        """What `vit.accelerate` chose. It is stored on the fast modules that it put in."""
        return getattr(self.patch_embed, "execution_path", PLAIN)

    def forward(self, images: Tensor) -> Tensor:
        return self.finish(self.embed(images))

    def forward_with_losses(self, images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The logits, and what the reducers gave to `Context.add_loss`."""
        losses: dict[str, Tensor] = {}
        return self.finish(replace(self.embed(images), losses=losses)), losses

    def features(self, images: Tensor) -> Tensor:
        """(B, D): what the head reads. With a distillation token, the mean of what both read."""
        return self.pool(self._encode_for_pooling(self.embed(images), 0))

    def patch_features(self, images: Tensor) -> Tensor:
        """(B, rows, columns, D): the last tokens, each at the patches that it stands for.

        A patch that was dropped has the features of the nearest one that was not.
        """
        return self.feature_maps(images, [self.config.depth])[0]

    def feature_maps(
        self, images: Tensor, blocks: Sequence[int], norm: bool = True
    ) -> list[Tensor]:
        """`patch_features` after each of `blocks`, which count from 1. Later blocks are not run.

        With `norm`, the tokens go through the encoder's final LayerNorm first.
        """
        depth = self.config.depth
        if not all(type(block) is int and 1 <= block <= depth for block in blocks):
            raise ValueError(f"blocks = {blocks} is not allowed: expected numbers in 1..{depth}")
        sequence = replace(self.embed(images), assignments=(), infers_assignments=True)
        maps = {}
        for start, stop in pairwise([0, *sorted(set(blocks))]):
            sequence = self.encode(sequence, start, stop)
            patches = self.norm(sequence.patches) if norm else sequence.patches
            tokens = spread_patches(patches, sequence)
            maps[stop] = rearrange(tokens, "b (h w) d -> b h w d", h=sequence.grid[0])
        return [maps[block] for block in blocks]

    def finish(self, sequence: TokenSequence, start: int = 0) -> Tensor:
        """The logits of a sequence that has been through the first `start` blocks already."""
        sequence = self._encode_for_pooling(sequence, start)
        note_pass(self, sequence)
        return self.classify(sequence)

    def embed(self, images: Tensor) -> TokenSequence:
        config, grid = self.config, self.patch_embed.grid_of(images)
        tokens = self.patch_embed(images)
        if config.prefix_tokens:
            learned = [self.cls_token]
            learned += [self.dist_token, self.reg_token] if config.extra_tokens else []
            batch = tokens.shape[0]
            prefix = [t.expand(batch, -1, -1) for t in learned if t is not None]
            tokens = torch.cat([*prefix, tokens], dim=1)
        positions = resize_positions(self.pos_embed, config.grid, grid, config.antialias_positions)
        tokens = tokens + config.position_scale * positions
        if config.pre_norm:
            tokens = self.norm_pre(tokens)
        return TokenSequence(tokens, config.class_tokens, grid, config.extra_tokens)

    def encode(
        self, sequence: TokenSequence, start: int = 0, stop: int | None = None
    ) -> TokenSequence:
        """Run `blocks[start:stop]`, each with its reducer, if it has one."""
        reducers = self.reducers_for(sequence.grid)
        if not any(each.varies_by_image or each.needs_value_norms for each in reducers.values()):
            return self._encode(sequence, reducers, start, stop)
        # Compiled code would be made anew for each batch's lengths, and would hide the values.
        if torch.compiler.is_dynamo_compiling():
            uncompiled = torch.compiler.disable(self.encode, reason=_UNCOMPILED)
            return uncompiled(sequence, start, stop)  # type: ignore[no-any-return]
        is_compiled = self.execution_path.compile
        with torch.compiler.set_stance("force_eager") if is_compiled else nullcontext():
            return self._encode(sequence, reducers, start, stop)

    def _encode(
        self, sequence: TokenSequence, reducers: dict[int, Reducer], start: int, stop: int | None
    ) -> TokenSequence:
        depth, blocks = self.config.depth, list(self.blocks)
        for index in range(depth)[start:stop]:
            block, reducer, place = blocks[index], reducers.get(index + 1), (index + 1) / depth
            tokens, mass = sequence.tokens, sequence.attention_mass
            if reducer is None:
                sequence = sequence.with_tokens(block(tokens, mass))
            elif reducer.looks_into_block:  # as ToMe does, between attention and the MLP
                merge = Merge(reducer, sequence, place)
                with merge.reading_values(block):
                    sequence = merge.after_block(block(tokens, mass, merge=merge))
            else:  # It follows the block, as PatchMerger does.
                sequence = sequence.with_tokens(block(tokens, mass)).reduced_by(reducer, place)
        return sequence

    def _encode_for_pooling(self, sequence: TokenSequence, start: int) -> TokenSequence:
        """A fast path overrides this, to skip the tokens that `pool` does not read."""
        return self.encode(sequence, start)

    def classify(self, sequence: TokenSequence) -> Tensor:
        if self.config.distillation_token:
            first, second = self._class_features(sequence)
            mean: Tensor = (self.head(first) + self.head_dist(second)) / 2
            return mean
        logits: Tensor = self.head(self.pool(sequence))
        return logits

    def pool(self, sequence: TokenSequence) -> Tensor:
        """The features of a sequence that has been through every block."""
        kind = self.config.pool
        if self.config.distillation_token:
            return self._class_features(sequence).mean(dim=0)
        if kind == "cls":
            pooled = self.norm(sequence.tokens[:, 0])
        elif kind == "attention":
            pooled = self.attn_pool(self.norm(sequence.patches), sequence.patch_mass)
        else:
            pooled = mean_pool(self.norm(sequence.patches), sequence.patch_mass)
            if kind == "cls_and_mean":
                pooled = torch.cat([self.norm(sequence.tokens[:, 0]), pooled], dim=1)
        return self._after_pooling(pooled.to(sequence.tokens.dtype))

    def _class_features(self, sequence: TokenSequence) -> Tensor:
        """(2, B, D): those of the class token and of the distillation token."""
        return self._after_pooling(self.norm(rearrange(sequence.tokens[:, :2], "b t d -> t b d")))

    def _after_pooling(self, pooled: Tensor) -> Tensor:
        if self.config.final_norm == "after_pooling":
            pooled = self.fc_norm(pooled)
        return pooled

    def reducer_at(self, block: int) -> Reducer | None:
        """The reducer in or after this block, counted from 1."""
        reducer: Reducer | None = getattr(self.reducers, str(block), None)
        return reducer

    def reducers_for(self, grid: tuple[int, int]) -> dict[int, Reducer]:
        """Each block's reducer, with its token count for images of this grid of patches."""
        reducers: dict[int, Any] = {int(block): each for block, each in self.reducers.items()}
        return reducers_at_grid(reducers, self.config, grid)

    def assignment(self, images: Tensor) -> Tensor:
        """(B, M, N): the weight of each patch in each token that is left after the last reducer."""
        if not self.reducers:
            raise ValueError("this model has no reducer, so it merges nothing")
        return self.encode(replace(self.embed(images), assignments=())).assignment


def reducers_at_grid(
    reducers: dict[int, Reducer], config: ViTConfig, grid: tuple[int, int]
) -> dict[int, Reducer]:
    """The reducers that were built for `config`, with their token counts for this grid."""
    if not reducers or grid == config.grid:
        return reducers
    find = (
        torch.compiler.disable(counts_for_grid)
        if torch.compiler.is_dynamo_compiling()
        else counts_for_grid
    )
    counts = find(config, grid)
    return reducers | {block: reducers[block].with_count(count) for block, count in counts.items()}


def _patch_embedding(config: ViTConfig) -> PatchEmbedding:
    form: type[PatchEmbedding] = ConvPatchEmbedding
    if config.embedding == "linear":
        form = NormedPatchEmbedding if config.embed_norm else LinearPatchEmbedding
    return form(config.image_shape, config.patch_size, config.in_channels, config.width)


def _learned_tokens(count: int, width: int) -> nn.Parameter | None:
    return nn.Parameter(0.02 * torch.randn(1, count, width)) if count else None


def _norm(config: ViTConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.width, eps=config.norm_eps)


def _head(config: ViTConfig) -> nn.Linear | nn.Identity:
    classes = config.num_classes
    return nn.Linear(config.feature_width, classes) if classes else nn.Identity()


def create_model(
    name: str = "B/16",
    num_classes: int = 1000,
    image_size: ImageSize = 224,
    *,
    gmacs: float | None = None,
    flops_share: float | None = None,
    **settings: Any,
) -> VisionTransformer:
    """Build "Ti/16", "B/8" and so on. `settings` are keys of a study's [model].

    They win over what the name says. A budget chooses the schedule, as in `load_pretrained`.
    """
    match = re.fullmatch(r"(\w+)/(\d+)", name)
    if not match or match[1] not in SIZES:
        raise ValueError(
            f"unknown model {name!r}: expected one of {', '.join(SIZES)}, a slash and a patch "
            'size, such as "B/16"'
        )
    settings = {"size": match[1], "patch_size": int(match[2])} | settings
    settings |= {"num_classes": num_classes, "image_size": image_size}
    if gmacs is None and flops_share is None:
        return VisionTransformer(make_config(**settings))
    config = make_config(**{"reducer": "adaptive"} | settings)
    return VisionTransformer(within_budget(config, gmacs, flops_share))
