"""Multi-head self-attention."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Whether to find the attention that each token gets. "all" asks for that from all tokens.
# "unpadded" is True for a reducer that pads: where all tokens are asked, those of mass 0 are not.
Importance = bool | Literal["all", "unpadded"]


class Attended(NamedTuple):
    """Attention's output, and what a reducer may want to know of it."""

    update: Tensor  # (B, T, D)
    keys: Tensor  # (B, heads, T, D / heads)
    importance: Tensor | None  # (B, T)


class Attention(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        qkv_bias: bool,
        class_tokens: int,
        qk_norm: bool = False,
        norm_eps: float = 1e-6,
    ) -> None:
        super().__init__()
        self.heads = heads
        self.class_tokens = class_tokens
        self.qk_norm = qk_norm
        self.qkv = nn.Linear(width, 3 * width, bias=qkv_bias)
        if qk_norm:
            self.q_norm = nn.LayerNorm(width // heads, eps=norm_eps)
            self.k_norm = nn.LayerNorm(width // heads, eps=norm_eps)
        self.proj = nn.Linear(width, width)

    def forward(
        self,
        tokens: Tensor,
        mass: Tensor | None = None,
        with_importance: Importance = False,
        queries: int | None = None,
    ) -> Attended:
        """A token of mass m, from `mass` (B, T), draws the attention of m copies of itself.

        Importance is the attention that a token gets from the class token. Without one, or if
        `with_importance` is "all", it is the mean that it gets from all tokens. Either is averaged
        over the heads. With `queries`, only that many tokens, the first, get an update.
        """
        q, k, v = self._by_head(self.qkv(tokens))
        bias = attention_bias(mass, q)

        if self._weighs_every_query(with_importance):
            weights = attention_weights(q, k, bias)
            importance = received(weights, tokens.dtype, asking(with_importance, mass))
            return Attended(self.proj(join_heads(weights @ v)), k, importance)

        mixed = join_heads(F.scaled_dot_product_attention(q[:, :, :queries], k, v, bias))
        if not with_importance:
            return Attended(self.proj(mixed), k, None)
        importance = received(attention_weights(q[:, :, :1], k, bias), tokens.dtype)
        return Attended(self.proj(mixed), k, importance)

    def _by_head(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = split_heads(qkv, self.heads)
        if self.qk_norm:
            q, k = self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype)
        return q, k, v

    def _weighs_every_query(self, with_importance: Importance) -> bool:
        return with_importance == "all" or (bool(with_importance) and not self.class_tokens)


def attention_bias(mass: Tensor | None, like: Tensor) -> Tensor | None:
    """(B, 1, 1, T): with it, a token of mass m draws the attention of m copies of itself."""
    return None if mass is None else log_mass(mass)[:, None, None].to(like.dtype)


def log_mass(mass: Tensor) -> Tensor:
    """-inf for padding, whose mass is 0. The ReLU turns its gradient from 0 / 0 into 0."""
    return (mass.relu() if mass.requires_grad else mass).log()


def attention_weights(q: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
    """softmax(q kᵀ / √d + bias), which the fused kernel does not give out."""
    logits: Tensor = (q * q.shape[-1] ** -0.5) @ k.transpose(2, 3)
    return (logits if bias is None else logits + bias).softmax(dim=-1)


def asking(with_importance: Importance, mass: Tensor | None) -> Tensor | None:
    """(B, T): the tokens whose attention counts when all are asked, or None for every one."""
    return mass > 0 if with_importance == "unpadded" and mass is not None else None


def received(weights: Tensor, dtype: torch.dtype, asked: Tensor | None = None) -> Tensor:
    """(B, heads, Q, T) to (B, T): the mean attention from the queries, or from those `asked`."""
    if asked is None:
        return weights.mean(dim=(1, 2), dtype=dtype)
    counted = weights.mean(dim=1, dtype=dtype).where(asked[..., None], 0)
    return counted.sum(dim=1) / asked.sum(dim=1, keepdim=True)


def split_heads(qkv: Tensor, heads: int) -> Tensor:
    """(B, T, 3·D) to (3, B, heads, T, D / heads)."""
    batch, tokens, features = qkv.shape
    return qkv.reshape(batch, tokens, 3, heads, features // (3 * heads)).permute(2, 0, 3, 1, 4)


def join_heads(mixed: Tensor) -> Tensor:
    """(B, heads, T, D / heads) to (B, T, D)."""
    if torch.compiler.is_exporting():
        # Given a bias, the exporter's passes pick kernels whose outputs differ in layout.
        mixed = mixed.clone(memory_format=torch.contiguous_format)
    return mixed.transpose(1, 2).flatten(2)
