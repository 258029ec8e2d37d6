"""The model's modules again, as subclasses that follow an execution path.

`install` changes a finished model's modules to these classes in place. With torch's own kernels,
they call the plain methods. vit/fast/check.py holds the other kernels to those methods.
"""

from contextlib import nullcontext, suppress
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from vit.attention import (
    Attended,
    Attention,
    Importance,
    asking,
    attention_bias,
    attention_weights,
    join_heads,
    log_mass,
    received,
)
from vit.block import ACTIVATIONS, Block, LayerScale, Mlp
from vit.embedding import (
    ConvPatchEmbedding,
    LinearPatchEmbedding,
    NormedPatchEmbedding,
    PatchEmbedding,
)
from vit.execution import PLAIN, ExecutionPath, runs_eagerly_on_cpu
from vit.fast.attention import explicit_attention, is_small_inference
from vit.fast.compiled import MAX_STATIC_REDUCERS, compilable
from vit.fast.copies import cut_patches
from vit.fast.linear import apply_linear, is_altered, is_stock, linear
from vit.fast.native.block import BlockSpec, NativeBlock, is_sound
from vit.fast.native.embedding import embed
from vit.fast.native.library import Unavailable
from vit.model import VisionTransformer
from vit.patches import patchify
from vit.sequence import Merge, TokenSequence


class FastVisionTransformer(VisionTransformer):
    def _encode_for_pooling(self, sequence: TokenSequence, start: int) -> TokenSequence:
        config = self.config
        can_skip = config.pool == "cls" and self.reducer_at(config.depth) is None
        # FLOPs are counted from a trace, and are those of the whole model.
        is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        if is_traced or not (self.execution_path.skip_unused and can_skip):
            return super()._encode_for_pooling(sequence, start)
        # Only the tokens that a head reads leave the last block.
        sequence = self.encode(sequence, start, stop=config.depth - 1)
        extra = int(config.distillation_token)
        # A length that varies by image would be compiled anew for each batch, as in `encode`.
        varies = sequence.counts and self.execution_path.compile
        is_eager = varies and not torch.compiler.is_dynamo_compiling()
        with torch.compiler.set_stance("force_eager") if is_eager else nullcontext():
            tokens = self.blocks[-1](sequence.tokens, sequence.attention_mass, queries=1 + extra)
        return replace(sequence, tokens=tokens, extra_tokens=extra, mass=None)


class FastPatchEmbedding(PatchEmbedding):
    execution_path = PLAIN

    def forward(self, images: Tensor) -> Tensor:
        if (tokens := self._natively(images)) is not None:
            return tokens
        with self.execution_path.autocast(images):
            return super().forward(images)

    def _natively(self, images: Tensor) -> Tensor | None:
        path, proj = self.execution_path, self.proj
        if torch.is_grad_enabled() or not _is_native(path, images):
            return None
        is_bare = type(self) in (FastConvPatchEmbedding, FastLinearPatchEmbedding)
        if not is_bare or "_embed" in vars(self) or not self._has_stock_proj() or proj.bias is None:
            return None
        self.grid_of(images)  # It refuses images that the patch does not divide.
        with suppress(Unavailable):  # The model was pickled on another machine.
            bf16 = path.precision == "bf16"
            return embed(images, self.patch_size, proj.weight.flatten(1), proj.bias, bf16)
        return None

    def _has_stock_proj(self) -> bool:
        """Whether `proj` is one product for each patch. Users shorten a stride for finer maps."""
        proj, patch = self.proj, (self.patch_size, self.patch_size)
        if not isinstance(proj, nn.Conv2d):
            return is_stock(proj, nn.Linear)
        geometry = proj.kernel_size, proj.stride, proj.padding, proj.dilation, proj.groups
        return is_stock(proj, nn.Conv2d) and geometry == (patch, patch, (0, 0), (1, 1), 1)

    def _patches(self, images: Tensor) -> Tensor:
        cut = cut_patches if self.execution_path.calls_onednn(images) else patchify
        return cut(images, self.patch_size)


class FastLinearPatchEmbedding(FastPatchEmbedding, LinearPatchEmbedding):
    def _embed(self, images: Tensor) -> Tensor:
        if not self.execution_path.calls_onednn(images):
            return super()._embed(images)
        return apply_linear(self.proj, self._patches(images), self.execution_path)


class FastConvPatchEmbedding(FastPatchEmbedding, ConvPatchEmbedding):
    def _embed(self, images: Tensor) -> Tensor:
        path, proj = self.execution_path, self.proj
        if not (path.calls_onednn(images) and self._has_stock_proj()):
            return super()._embed(images)
        return linear(self._patches(images), proj.weight.flatten(1), proj.bias, path)


class FastNormedPatchEmbedding(FastPatchEmbedding, NormedPatchEmbedding):
    def _embed(self, images: Tensor) -> Tensor:
        path, norm, proj = self.execution_path, self.patch_norm, self.proj
        if not (path.skip_unused and is_stock(norm, nn.LayerNorm) and is_stock(proj, nn.Linear)):
            return super()._embed(images)
        # With the norm's gain and bias folded into the projection, nothing before it needs a
        # gradient. Ones and zeros select a faster kernel than no gain and bias do.
        ones, zeros = torch.ones_like(norm.weight), torch.zeros_like(norm.bias)
        standardized = F.layer_norm(self._patches(images), ones.shape, ones, zeros, norm.eps)
        assert proj.bias is not None
        bias = (proj.weight * norm.bias).sum(dim=1) + proj.bias
        projected = linear(standardized, proj.weight * norm.weight, bias, path)
        tokens: Tensor = self.token_norm(projected.to(proj.weight.dtype))
        return tokens


class FastAttention(Attention):
    execution_path = PLAIN

    def forward(
        self,
        tokens: Tensor,
        mass: Tensor | None = None,
        with_importance: Importance = False,
        queries: int | None = None,
    ) -> Attended:
        path, heads = self.execution_path, self.heads
        if path.products == "torch" and path.attention == "fused":
            return super().forward(tokens, mass, with_importance, queries)
        qkv = apply_linear(self.qkv, tokens, path)
        q, k, v = self._by_head(qkv)
        bias = attention_bias(mass, q)

        weights = asked = None
        if self._weighs_every_query(with_importance):
            weights, asked = attention_weights(q, k, bias), asking(with_importance, mass)
            mixed = join_heads(weights @ v)
        elif path.attention == "fused" or (not self.training and is_small_inference(qkv, heads)):
            mixed = join_heads(F.scaled_dot_product_attention(q[:, :, :queries], k, v, bias))
        elif queries is not None or not runs_eagerly_on_cpu(qkv):
            mixed = join_heads(attention_weights(q[:, :, :queries], k, bias) @ v)
        else:
            if self.qk_norm:
                qkv = rearrange([q, k, v], "qkv b h t d -> b t (qkv h d)")
            mixed = explicit_attention(qkv, heads, None if mass is None else log_mass(mass))

        if with_importance and weights is None:
            weights = attention_weights(q[:, :, :1], k, bias)
        importance = None if weights is None else received(weights, tokens.dtype, asked)
        return Attended(apply_linear(self.proj, mixed, path), k, importance)


class FastMlp(Mlp):
    execution_path = PLAIN

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.execution_path.calls_onednn(tokens):
            return super().forward(tokens)
        is_gelu = self.activation == "gelu"
        hidden = apply_linear(self.fc1, tokens, self.execution_path, gelu=is_gelu)
        if not is_gelu:
            hidden = ACTIVATIONS[self.activation](hidden)
        return apply_linear(self.fc2, hidden, self.execution_path)


class FastBlock(Block):
    execution_path = PLAIN
    any_length = False  # whether its compiled code is to serve sequences of every length

    def forward(
        self,
        tokens: Tensor,
        mass: Tensor | None = None,
        queries: int | None = None,
        merge: Merge | None = None,
    ) -> Tensor:
        can_be_native = queries is None or (merge is None and not torch.is_grad_enabled())
        native = self._native(tokens, mass) if can_be_native else None
        if native is None:
            return super().forward(tokens, mass, queries, merge)
        if merge is None:
            return native.whole(tokens, mass, self._factors(tokens, 2), queries)

        with_importance, with_keys = merge.reducer.needs_importance, merge.reducer.needs_keys
        from_all = self.attn._weighs_every_query(with_importance)
        if from_all and asking(with_importance, mass) is not None:
            return super().forward(tokens, mass, queries, merge)
        asked = tokens.shape[1] if from_all else int(bool(with_importance))
        halfway = native.attend(tokens, mass, self._factors(tokens), asked, with_keys)
        tokens = merge.after_attention(*halfway)
        if not native.accepts(tokens):
            return self.feed_forward(tokens)
        return native.feed_forward(tokens, self._factors(tokens))

    def _factors(self, tokens: Tensor, branches: int = 1) -> Tensor | None:
        """(2, B): stochastic depth's factors, drawn as the plain block draws them."""
        if not self.training or not self.drop_path:
            return None
        drawn = [self._drop(tokens.new_ones(len(tokens), 1, 1)) for _ in range(branches)]
        return torch.stack([drawn[0], drawn[-1]]).float()

    def _native(self, tokens: Tensor, mass: Tensor | None) -> NativeBlock | None:
        """The C++ routine, unless the block must go layer by layer."""
        path = self.execution_path
        if not _is_native(path, tokens):
            return None
        bf16 = path.precision == "bf16"
        # Reentrant checkpointing runs a block without gradients and then with them. Both passes
        # must round alike, or a reducer would choose other tokens in the second.
        if bf16 and (torch.is_grad_enabled() or tokens.requires_grad):
            return None
        if (stock := _stock_block(self, bf16)) is None or not is_sound(*stock):
            return None
        try:
            native = NativeBlock(*stock)
        except Unavailable:  # The model was pickled on another machine.
            self.execution_path = replace(path, blocks="layers")
            return None
        return native if native.accepts(tokens, mass) else None

    # Stochastic depth stays outside these two, or each block's rate would need a graph of its own.
    @compilable
    def _attention(
        self, tokens: Tensor, mass: Tensor | None, with_importance: Importance, queries: int | None
    ) -> Attended:
        with self.execution_path.autocast(tokens):
            return super()._attention(tokens, mass, with_importance, queries)

    @compilable
    def _mlp(self, tokens: Tensor) -> Tensor:
        with self.execution_path.autocast(tokens):
            return super()._mlp(tokens)


def _is_native(path: ExecutionPath, batch: Tensor) -> bool:
    if path.blocks != "native" or not runs_eagerly_on_cpu(batch):
        return False
    # The routines give each thread whole images, where oneDNN can keep them all busy.
    return path.precision == "fp32" or batch.shape[0] >= torch.get_num_threads()


_BLOCK_PARTS = itemgetter("norm1", "attn", "norm2", "mlp")
_ATTENTION_PARTS, _MLP_PARTS = itemgetter("qkv", "proj"), itemgetter("fc1", "fc2")
_WEIGHT_AND_BIAS = itemgetter("weight", "bias")
_LAYER_CLASSES = (nn.LayerNorm, nn.Linear, nn.Linear) * 2
_STOCK_CLASSES = {
    (attention, mlp, *_LAYER_CLASSES, *scales)
    for attention in (Attention, FastAttention)
    for mlp in (Mlp, FastMlp)
    for scales in ((), (LayerScale, LayerScale))
}


def _stock_block(block: Block, bf16: bool) -> tuple[BlockSpec, list[Tensor]] | None:
    """The block's sizes and parameters, or None if a user has changed what it computes.

    This runs at every call, so it reads dictionaries: a module's attributes are much slower.
    """
    own: dict[str, Any] = vars(block)
    if "attend" in own or "feed_forward" in own:
        return None
    try:
        norm1, attn, norm2, mlp = _BLOCK_PARTS(own["_modules"])
        qkv, proj = _ATTENTION_PARTS(attn._modules)
        fc1, fc2 = _MLP_PARTS(mlp._modules)
        scales = (block.ls1, block.ls2) if own["has_layer_scale"] else ()
        modules = attn, mlp, norm1, qkv, proj, norm2, fc1, fc2, *scales
        if tuple(map(type, modules)) not in _STOCK_CLASSES:
            return None
        states: list[Any] = list(map(vars, modules))
        if any(map(is_altered, states)) or attn.qk_norm or mlp.activation != "gelu":
            return None
        layers = [_WEIGHT_AND_BIAS(state["_parameters"]) for state in states[2:8]]
    except (AttributeError, KeyError):  # A part has been taken out, as by pruning.
        return None
    parameters: list[Tensor] = []
    for weight, bias in layers:
        if weight is None:
            return None
        parameters += weight, weight.new_zeros(len(weight)) if bias is None else bias
    for first, scale in zip((4, 10), scales, strict=False):  # The gains fold into proj and fc2.
        parameters[first] = parameters[first] * scale.gamma[:, None]
        parameters[first + 1] = parameters[first + 1] * scale.gamma
    spec = BlockSpec(qkv.in_features, attn.heads, fc1.out_features, norm1.eps, norm2.eps, bf16)
    return spec, parameters


FAST_CLASSES: dict[type[nn.Module], type[nn.Module]] = {
    VisionTransformer: FastVisionTransformer,
    LinearPatchEmbedding: FastLinearPatchEmbedding,
    ConvPatchEmbedding: FastConvPatchEmbedding,
    NormedPatchEmbedding: FastNormedPatchEmbedding,
    Attention: FastAttention,
    Mlp: FastMlp,
    Block: FastBlock,
}


def install(model: VisionTransformer, path: ExecutionPath) -> None:
    """A module of the user's own subclass stays as it is, and so keeps its methods."""
    for module in model.modules():
        module.__class__ = FAST_CLASSES.get(type(module), type(module))
        if module is model.patch_embed or isinstance(module, FastAttention | FastMlp | FastBlock):
            vars(module)["execution_path"] = path
        if isinstance(module, FastBlock):
            module.any_length = len(model.reducers) > MAX_STATIC_REDUCERS
