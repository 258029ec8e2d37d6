"""Linear layers through oneDNN.

torch sends fp32 products to MKL, which runs at half of oneDNN's speed on AMD's CPUs with AVX-512.
In bf16 it uses oneDNN, but adds the bias and the GELU in passes of their own.
"""

from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vit.execution import ExecutionPath
from vit.fast.hardware import has_avx2_alone, widened

_HOOKS = itemgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)


def apply_linear(layer: nn.Module, x: Tensor, path: ExecutionPath, gelu: bool = False) -> Tensor:
    """`layer(x)`, and then a GELU if asked."""
    if path.calls_onednn(x):
        if is_stock(layer, nn.Linear):
            assert isinstance(layer, nn.Linear)
            return linear(x, layer.weight, layer.bias, path, gelu)
        x = x.float()  # A quantised layer takes nothing else.
    y: Tensor = layer(x)
    return F.gelu(y) if gelu else y


def is_stock(layer: nn.Module, *kinds: type[nn.Module]) -> bool:
    """Whether calling `layer` can be skipped: nobody has replaced it, or hooked into it."""
    return type(layer) in kinds and not is_altered(vars(layer))


def is_altered(state: dict[str, Any]) -> bool:
    """Whether a module, given by its `vars`, has a hook or a `forward` of its own."""
    return "forward" in state or any(_HOOKS(state))


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, path: ExecutionPath, gelu: bool = False
) -> Tensor:
    inputs = (x, weight) if bias is None else (x, weight, bias)
    y: Tensor
    if not path.calls_onednn(x):
        y = F.linear(x, weight, bias)
    elif torch.is_grad_enabled() and any(t.requires_grad for t in inputs):
        y = _Linear.apply(x.to(path.dtype), weight, bias)
    else:
        return _product(x.to(path.dtype), weight.to(path.dtype), bias, gelu)
    return F.gelu(y) if gelu else y


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    """x Wᵀ + b. The weight may be a transposed view."""
    activation: tuple[str, list[float], str] = ("gelu", [], "none") if gelu else ("none", [], "")
    wide = widened(x)
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        wide, weight.to(wide.dtype), bias, *activation
    )
    return y.to(x.dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight = weight.to(x.dtype)
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        grad = grad.contiguous()
        rows = grad.view(-1, len(weight))
        return (
            _product(grad, weight.T) if wants_x else None,
            _sum_of_outer_products(rows, x.reshape(len(rows), -1)) if wants_weight else None,
            rows.sum(dim=0) if wants_bias else None,
        )


def _sum_of_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """leftᵀ right. Either route copies its first operand, so that should be the narrower."""
    if left.shape[1] > right.shape[1]:
        return _sum_of_outer_products(right, left).T
    if left.dtype == torch.bfloat16 or has_avx2_alone():
        with torch.autocast("cpu", enabled=False):
            return (widened(left).T @ widened(right)).to(left.dtype)
    return _product(left.T.contiguous(), right.T)
