"""One block of a host, run from the host's own layers so that a reducer can sit inside it."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from vit.attention import (
    Attended,
    Importance,
    asking,
    attention_bias,
    attention_weights,
    join_heads,
    received,
)
from vit.reducers.base import Reducer
from vit.sequence import TokenSequence


class UnsupportedHost(ValueError):
    """A reducer cannot work in this model, or in this call of it."""


@dataclass(frozen=True)
class Layout:
    """The names of a pre-norm block's layers, in the order in which they run."""

    norm: str
    qkv: tuple[str, ...]  # one projection for all three, or one for each
    heads: str
    attention_dropout: str  # the rate
    after_attention: tuple[str, ...]  # from the joined heads to what is added to the tokens
    mlp: tuple[str, ...]  # from the tokens to what is added to them
    qk_norms: tuple[str, ...] = ()

    @property
    def layers(self) -> tuple[str, ...]:
        return (self.norm, *self.qkv, *self.qk_norms, *self.after_attention, *self.mlp)

    def fits(self, block: nn.Module) -> bool:
        try:
            for name in (*self.layers, self.heads, self.attention_dropout):
                part(block, name)
        except AttributeError:
            return False
        return True


def part(module: nn.Module, name: str) -> Any:
    """It is looked up at each use, so that a layer that was swapped later, as by LoRA, is run."""
    return reduce(getattr, name.split("."), module)


def run_block(
    block: nn.Module, layout: Layout, sequence: TokenSequence, reducer: Reducer | None, place: float
) -> TokenSequence:
    with_importance = reducer is not None and reducer.needs_importance
    attended, v = _attend(block, layout, sequence, with_importance)
    values = join_heads(v.detach()) if reducer is not None and reducer.needs_value_norms else None
    sequence = sequence.with_tokens(sequence.tokens + attended.update)
    if reducer is not None and reducer.before_mlp:
        sequence = sequence.reduced_by(reducer, place, attended, values)
    sequence = sequence.with_tokens(sequence.tokens + _through(block, layout.mlp, sequence.tokens))
    if reducer is not None and not reducer.before_mlp:
        shown = attended if reducer.looks_into_block else None
        sequence = sequence.reduced_by(reducer, place, shown, values)
    return sequence


def _attend(
    block: nn.Module, layout: Layout, sequence: TokenSequence, with_importance: Importance
) -> tuple[Attended, Tensor]:
    """What `vit.attention.Attention` computes, with the host's dropout, and its values."""
    q, k, v = _queries_keys_values(block, layout, sequence.tokens)
    mass, asked = sequence.attention_mass, None
    bias = attention_bias(mass, q)
    dropout = part(block, layout.attention_dropout) if block.training else 0.0

    weights: Tensor | None
    if with_importance == "all" or (with_importance and not sequence.class_tokens):
        weights, asked = attention_weights(q, k, bias), asking(with_importance, mass)
        mixed = (F.dropout(weights, dropout) if dropout else weights) @ v
    else:
        weights = attention_weights(q[:, :, :1], k, bias) if with_importance else None
        mixed = F.scaled_dot_product_attention(q, k, v, bias, dropout)
    importance = None if weights is None else received(weights, sequence.tokens.dtype, asked)
    return Attended(_through(block, layout.after_attention, join_heads(mixed)), k, importance), v


def _queries_keys_values(
    block: nn.Module, layout: Layout, tokens: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    normed, heads = part(block, layout.norm)(tokens), part(block, layout.heads)
    projected = [part(block, name)(normed) for name in layout.qkv]
    if len(projected) == 1:
        projected = projected[0].chunk(3, dim=2)
    q, k, v = (rearrange(each, "b t (h d) -> b h t d", h=heads) for each in projected)
    if layout.qk_norms:
        q_norm, k_norm = (part(block, name) for name in layout.qk_norms)
        q, k = q_norm(q).to(v.dtype), k_norm(k).to(v.dtype)
    return q, k, v


def _through(block: nn.Module, names: tuple[str, ...], values: Tensor) -> Tensor:
    for name in names:
        values = part(block, name)(values)
    return values
