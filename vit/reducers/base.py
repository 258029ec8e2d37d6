"""The interface between the encoder and a token reducer."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from vit.attention import Importance

LEAST_LOGIT = -30.0  # In a soft merge, smaller shares would become denormal, which is slow.


@dataclass(eq=False)
class Context:
    """What a reducer may know besides its N tokens. No tensor here counts the class token in N."""

    grid: tuple[int, int] | None = None  # rows and columns, while the tokens are still patches
    class_token: Tensor | None = None  # (B, 1, D)
    mass: Tensor | None = None  # (B, N), from an earlier reducer; None means one patch each
    keys: Tensor | None = None  # (B, heads, N, D / heads), if `needs_keys`
    importance: Tensor | None = None  # (B, N), if `needs_importance`: see `Attention.forward`
    value_norms: Tensor | None = None  # (B, N), if `needs_value_norms`; they have no gradient
    wants_assignment: bool = False
    product_dtype: torch.dtype | None = None  # of the block's matrix products, such as bf16
    losses: dict[str, Tensor] | None = None  # the sums of `add_loss`, or None outside training
    shapes_only: bool = False  # Only FLOPs are being counted, so other work may be skipped.
    place: float = 1.0  # the number of the reducer's block, over the encoder's depth

    def add_loss(self, name: str, value: Tensor) -> None:
        """Add to the training loss a scalar that is a mean over the batch, already weighted.

        Losses of one name, such as those of several stages, are summed.
        """
        if not isinstance(name, str) or not name:
            raise ValueError(f"a loss needs a name, not {name!r}")
        if not isinstance(value, Tensor) or value.ndim:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise ValueError(f"the loss {name!r} must be a scalar tensor, not {found}")
        if self.losses is not None:
            self.losses[name] = at_least_fp32(value) + self.losses.get(name, 0.0)

    def mass_or_ones(self, tokens: Tensor) -> Tensor:
        return tokens.new_ones(tokens.shape[:2]) if self.mass is None else self.mass


class Reduction(NamedTuple):
    tokens: Tensor  # (B, M, D)
    # (B, M): the patches that each token stands for. Later attention is weighted by it.
    mass: Tensor | None = None
    # (B, M, N): the weight of each input in each output. Needed only if `wants_assignment`.
    assignment: Tensor | None = None


class Reducer(nn.Module):
    """Subclass this and write `reduce`, if a plain (B, N, D) to (B, M, D) module is not enough."""

    before_mlp: bool = False  # sit between the block's attention and its MLP, not after both
    needs_keys: bool = False
    needs_value_norms: bool = False
    # If it is false, a mass still weights later merges and the pooling, but not attention.
    proportional_attention: bool = True
    needs_importance: Importance = False  # True for the class token's attention: see `Importance`
    # If it is true, M is at most `num_tokens`, and a mass of zero marks padding, in the inputs too.
    varies_by_image: bool = False

    def __init__(self, dim: int, num_tokens: int) -> None:
        super().__init__()
        if dim < 1 or num_tokens < 1:
            raise ValueError(f"dim and num_tokens must be at least 1, not {dim} and {num_tokens}")
        self.dim = dim
        self.num_tokens = num_tokens

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def looks_into_block(self) -> bool:
        """Whether it needs more of its block than the output."""
        needs = self.needs_keys or self.needs_value_norms or bool(self.needs_importance)
        return self.before_mlp or needs

    @property
    def has_weights(self) -> bool:
        """Whether it must be trained or fitted before it is of use."""
        return any(True for _ in self.parameters())

    def reduce(self, tokens: Tensor, context: Context) -> Reduction:
        raise NotImplementedError(f"{self.name} must define reduce(tokens, context)")

    def forward(self, tokens: Tensor, context: Context | None = None) -> Tensor | Reduction:
        """With a context, as a model passes it, return the `Reduction`. Else return its tokens."""
        if self.varies_by_image and is_captured():
            raise ValueError(
                f"{self.name}'s token count varies by image, so it cannot be traced or exported. "
                "To find its cost, use vit.measure_macs(model, batches)."
            )
        if context is None:
            return self.reduce(tokens, Context()).tokens
        return self.reduce(tokens, context)

    def fit(self, samples: Iterable[tuple[Tensor, Context]]) -> None:
        """Learn from the inputs that unlabelled images give this reducer, before it is used."""

    def with_count(self, num_tokens: int) -> Self:
        """This reducer for another M, with the same hooks. It must have no weights."""
        twin = copy.copy(self)
        twin.num_tokens = num_tokens
        return twin


def at_least_fp32(tensor: Tensor) -> Tensor:
    """For masses, ranks and logits in a half-precision model: bf16 cannot count past 256."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def check_range(name: str, value: object, most: float) -> None:
    if not (isinstance(value, int | float) and 0 <= value <= most):
        raise ValueError(f"{name} = {value!r} is not allowed: expected a number in 0..{most}")


def is_captured() -> bool:
    """Whether this call is being exported or traced, for another runtime to repeat."""
    is_traced: bool = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return torch.compiler.is_exporting() or is_traced


class PlainReducer(Reducer):
    """Adapts any module that maps (B, N, D) to (B, M, D)."""

    def __init__(self, dim: int, num_tokens: int, build: Callable[[int], nn.Module]) -> None:
        """`build` makes the module for a given M."""
        super().__init__(dim, num_tokens)
        self.build, self.module = build, build(num_tokens)

    def with_count(self, num_tokens: int) -> Self:
        twin = super().with_count(num_tokens)
        twin._modules = {"module": self.build(num_tokens).train(self.training)}
        return twin

    @property
    def name(self) -> str:
        return type(self.module).__name__

    def reduce(self, tokens: Tensor, context: Context) -> Reduction:
        return Reduction(self.module(tokens))
