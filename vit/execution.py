"""How a model computes, as opposed to what it computes. `vit.accelerate` chooses it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

Precision = Literal["fp32", "bf16"]
Products = Literal["torch", "onednn"]
AttentionKernel = Literal["fused", "explicit"]
Blocks = Literal["layers", "native"]


@dataclass(frozen=True)
class ExecutionPath:
    """The defaults are plain PyTorch, which is how a model runs until it is accelerated."""

    precision: Precision = "fp32"  # of matrix products; weights and the residual stream stay fp32
    products: Products = "torch"  # who computes the linear layers
    attention: AttentionKernel = "fused"
    skip_unused: bool = False  # leave out work that cannot change the logits or the gradients
    compile: bool = False
    tf32: bool = False
    blocks: Blocks = "layers"  # "native" runs each block in C++, where it can

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    def calls_onednn(self, tensor: Tensor) -> bool:
        return self.products == "onednn" and runs_eagerly_on_cpu(tensor)

    def autocast(self, tensor: Tensor) -> AbstractContextManager[Any]:
        """This path's precision, on the device of `tensor`. The plain path keeps the caller's."""
        if self.precision == "fp32" and self.products == "torch" and self.attention == "fused":
            return nullcontext()
        return torch.autocast(tensor.device.type, torch.bfloat16, self.precision == "bf16")


PLAIN = ExecutionPath()


def runs_eagerly_on_cpu(tensor: Tensor) -> bool:
    """The hand-written CPU routines step aside for a compiler, a transform or another device."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or get_proxy_mode() is not None:
        return False
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
        return False  # New tensors would have no memory.
    return tensor.is_cpu and tensor.dtype != torch.float64 and tensor.numel() > 0
