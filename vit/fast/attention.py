"""Attention as explicit matrix products, for CPUs.

torch's fused CPU kernel is slow on short sequences, and its backward is several times slower in
bf16 than in fp32.
"""

import math
from typing import Any

import torch
from torch import Tensor

from vit.execution import runs_eagerly_on_cpu
from vit.fast.copies import copy_rows, packed
from vit.fast.hardware import widened

# Images are taken in tiles of about this many logits, which then stay in the cache.
TILE_LOGITS = 2**19
# Up to this many logits in a batch, inference is faster in one fused operator than in twenty.
FEW_LOGITS = 2**15
# A row of exponentials whose sum is in this range has neither overflowed nor lost precision.
SAFE_SUMS = (2.0**-90, 2.0**90)


def explicit_attention(qkv: Tensor, heads: int, bias: Tensor | None) -> Tensor:
    """(B, T, 3·D) to (B, T, D). `bias` (B, T) is added to every logit of its key."""
    with torch.autocast("cpu", enabled=False):
        mixed: Tensor = _Attention.apply(widened(qkv).contiguous(), heads, bias)
    return mixed.to(qkv.dtype)


def is_small_inference(qkv: Tensor, heads: int) -> bool:
    if torch.is_grad_enabled() or not runs_eagerly_on_cpu(qkv):
        return False
    return qkv.shape[0] * heads * qkv.shape[1] ** 2 <= FEW_LOGITS


def _by_head(tokens: Tensor, parts: int, heads: int) -> Tensor:
    """The view "b t (parts h d) -> parts b h t d"."""
    return torch.unflatten(tokens, 2, (parts, heads, -1)).permute(2, 0, 3, 1, 4)


def _tiles(qkv: Tensor, heads: int) -> list[slice]:
    batch, tokens, _ = qkv.shape
    count = min(batch, max(1, round(batch * heads * tokens**2 / TILE_LOGITS)))
    return [slice(i * batch // count, (i + 1) * batch // count) for i in range(count)]


def _weights(q: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
    """softmax(q kᵀ / √d + bias), for (B·heads, T, d) inputs."""
    scale = q.shape[-1] ** -0.5

    def logits(factor: float) -> Tensor:
        if bias is None:
            return torch.baddbmm(q.new_empty(()), q, k.mT, beta=0, alpha=scale * factor)
        return torch.baddbmm(bias, q, k.mT, beta=factor, alpha=scale * factor)

    # Most of a softmax's time goes to subtracting each row's maximum, which is seldom needed.
    powers = logits(math.log2(math.e)).exp2_()
    sums = powers.sum(dim=-1, keepdim=True)
    least, most = sums.aminmax()
    if SAFE_SUMS[0] < float(least) and float(most) < SAFE_SUMS[1]:
        return powers.mul_(sums.reciprocal_())
    return logits(1.0).softmax(dim=-1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: int, bias: Tensor | None) -> Tensor:
        batch, tokens, features = qkv.shape
        mixed = qkv.new_empty(batch, tokens, features // 3)
        saved = []
        ctx.heads, ctx.tiles = heads, _tiles(qkv, heads)
        for tile in ctx.tiles:
            split = packed(_by_head(qkv[tile], 3, heads)).flatten(1, 2)
            q, k, v = split
            offsets = None
            if bias is not None:
                offsets = bias[tile, None].to(q.dtype).repeat_interleave(heads, dim=0)
            weights = _weights(q, k, offsets)
            target = _by_head(mixed[tile], 1, heads)
            copy_rows(target, torch.bmm(weights, v).view(target.shape))
            if any(ctx.needs_input_grad):
                saved += [split, weights]
        ctx.save_for_backward(*saved)
        return mixed

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        batch, tokens, width = grad.shape
        heads, saved = ctx.heads, ctx.saved_tensors
        scale = (width // heads) ** -0.5
        grad_qkv = grad.new_empty(batch, tokens, 3 * width)
        grad_bias = torch.empty(batch, tokens) if ctx.needs_input_grad[2] else None
        for tile, split, weights in zip(ctx.tiles, saved[::2], saved[1::2], strict=True):
            q, k, v = split
            grad_mixed = packed(_by_head(grad[tile], 1, heads)).view(v.shape)
            grad_weights = torch.bmm(grad_mixed, v.mT)
            grad_logits = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            grads = torch.empty_like(split)
            grads[0].baddbmm_(grad_logits, k, beta=0, alpha=scale)
            grads[1].baddbmm_(grad_logits.mT, q, beta=0, alpha=scale)
            torch.bmm(weights.mT, grad_mixed, out=grads[2])
            target = _by_head(grad_qkv[tile], 3, heads)
            copy_rows(target, grads.view(target.shape))
            if grad_bias is not None:
                grad_bias[tile] = grad_logits.view(-1, heads * tokens, tokens).float().sum(dim=1)
        return grad_qkv, None, grad_bias
