"""The C++ block as a differentiable function.

A small model's step is mostly passes over memory and calls from Python. This takes a few images at
a time through a whole block, so that what one layer writes is still in the cache for the next.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vit.attention import Attended, log_mass
from vit.fast.native import library

# The weight and bias of norm1, qkv, proj, norm2, fc1 and fc2.
_Parameters = ctypes.c_void_p * 12
_SIZES = ("images", "tokens", "width", "heads", "hidden", "threads")
_Extras = ctypes.c_void_p * 3  # attention's bias, keys and importance
_ATTENTION_PARAMETERS = 6
_Outputs = tuple[Tensor, Tensor | None, Tensor | None]  # tokens, keys (B, T, heads, d), importance


def is_plain(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return ordinary and tensor.is_cpu and tensor.dtype == torch.float32


def floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def address(tensor: Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in (*_SIZES, "attends", "feeds", "queries", "outputs")),
        ("eps1", ctypes.c_float),
        ("eps2", ctypes.c_float),
        ("parameters", _Parameters),
        *((name, ctypes.c_void_p) for name in ("input", "factors", "saved", "scratch")),
    )


class BlockSpec(NamedTuple):
    width: int
    heads: int
    hidden: int
    eps1: float = 0
    eps2: float = 0
    bf16: bool = False  # for the products, in inference alone

    @property
    def multiple(self) -> int:
        """What must divide the size of a head and of the MLP."""
        return 32 if self.bf16 else 8

    @property
    def fits_vectors(self) -> bool:
        return not (self.width % (self.multiple * self.heads) or self.hidden % self.multiple)

    def routines(self) -> ctypes.CDLL:
        return library.load(library.lanes_for(self.width // self.heads, self.hidden), self.bf16)


@cache
def _parameter_shapes(width: int, hidden: int) -> list[tuple[int, ...]]:
    norm, square = (width,), (width, width)
    weights = [norm, (3 * width, width), square, norm, (hidden, width), (width, hidden)]
    return [shape for weight in weights for shape in (weight, weight[:1])]


class Work(NamedTuple):
    """The halves of a block that one call runs."""

    attends: bool
    feeds: bool
    queries: int = 0  # Importance is the mean attention from so many tokens, the first.
    outputs: int | None = None  # Without gradients, a whole block can give only the first tokens.

    @property
    def parameters(self) -> slice:
        split = _ATTENTION_PARAMETERS
        return slice(0 if self.attends else split, None if self.feeds else split)


class NativeBlock(NamedTuple):
    """Tokens are (B, T, D), and `mass` is (B, T). `factors` (2, B) scale each image's branches."""

    spec: BlockSpec
    parameters: Sequence[Tensor]

    def is_sound(self) -> bool:
        """The routine trusts its pointers, so any other parameters must go to torch."""
        shapes = _parameter_shapes(self.spec.width, self.spec.hidden)
        return (
            self.spec.fits_vectors
            and [parameter.shape for parameter in self.parameters] == shapes
            and all(map(is_plain, self.parameters))
        )

    def accepts(self, tokens: Tensor, mass: Tensor | None = None) -> bool:
        return (
            tokens.ndim == 3
            and tokens.numel() > 0
            and tokens.shape[2] == self.spec.width
            and is_plain(tokens)
            and (mass is None or (is_plain(mass) and mass.shape == tokens.shape[:2]))
        )

    def whole(
        self, tokens: Tensor, mass: Tensor | None, factors: Tensor | None, outputs: int | None
    ) -> Tensor:
        return self._run(Work(True, True, 0, outputs), tokens, mass, factors)[0]

    def attend(
        self, tokens: Tensor, mass: Tensor | None, factors: Tensor | None, queries: int
    ) -> tuple[Tensor, Attended]:
        output, keys, importance = self._run(Work(True, False, queries), tokens, mass, factors)
        assert keys is not None
        # The update has been added already and no reducer reads it, so it is left empty.
        return output, Attended(output.new_empty(0), keys.transpose(1, 2), importance)

    def feed_forward(self, tokens: Tensor, factors: Tensor | None) -> Tensor:
        return self._run(Work(False, True), tokens, None, factors)[0]

    def _run(
        self, work: Work, tokens: Tensor, mass: Tensor | None, factors: Tensor | None
    ) -> _Outputs:
        bias = None if mass is None else log_mass(mass).contiguous()
        inputs = [tensor.contiguous() for tensor in (tokens, *self.parameters[work.parameters])]
        if not torch.is_grad_enabled() or not any(
            tensor is not None and tensor.requires_grad for tensor in (bias, *inputs)
        ):
            return _Call(self.spec, work, factors, inputs).forward(bias)
        outputs: _Outputs = _Block.apply(self.spec, work, factors, bias, *inputs)
        return outputs


def _addresses(parameters: Sequence[Tensor], work: Work) -> ctypes.Array[ctypes.c_void_p]:
    """Those of a half that does not run stay null."""
    addresses = _Parameters()
    addresses[work.parameters] = [parameter.data_ptr() for parameter in parameters]
    return addresses


class _Call:
    """The arguments that both directions share, and the scratch memory that they point to."""

    def __init__(
        self, spec: BlockSpec, work: Work, factors: Tensor | None, inputs: Sequence[Tensor]
    ) -> None:
        tokens, *parameters = inputs
        self.spec, self.work, self.shape = spec, work, tokens.shape
        self.routines = spec.routines()
        self.threads = min(torch.get_num_threads(), self.shape[0])
        self.outputs = len(range(self.shape[1])[: work.outputs])
        self.problem = _Problem(
            *(*self.shape, spec.heads, spec.hidden, self.threads, *work[:3], self.outputs),
            *(
                spec.eps1,
                spec.eps2,
                _addresses(parameters, work),
                address(tokens),
                address(factors),
            ),
        )
        self.pointer = ctypes.byref(self.problem)
        self.scratch = floats(self.threads, self.routines.scratch_floats(self.pointer))
        self.problem.scratch = address(self.scratch)

    def forward(self, bias: Tensor | None) -> _Outputs:
        output, keys, importance = floats(self.shape[0], self.outputs, self.spec.width), None, None
        if not self.work.feeds:
            shape = *self.shape[:2], self.spec.heads, self.spec.width // self.spec.heads
            keys = output.new_empty(shape, dtype=torch.bfloat16 if self.spec.bf16 else None)
        if self.work.queries:
            importance = output.new_zeros(self.shape[:2])
        extras = _Extras(address(bias), address(keys), address(importance))
        self.routines.forward(self.pointer, address(output), extras)
        return output, keys, importance


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        spec: BlockSpec,
        work: Work,
        factors: Tensor | None,
        bias: Tensor | None,
        *inputs: Tensor,
    ) -> _Outputs:
        call = _Call(spec, work, factors, inputs)
        saved = floats(call.routines.saved_floats(call.pointer))
        call.problem.saved = address(saved)
        ctx.spec, ctx.work, ctx.factors = spec, work, factors
        ctx.save_for_backward(saved, *inputs)
        ctx.set_materialize_grads(False)
        return call.forward(bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, *inputs = (tensor.contiguous() for tensor in ctx.saved_tensors)
        tokens, *parameters = inputs
        grad, *grad_extras = (None if each is None else each.contiguous() for each in upstream)
        grad = torch.zeros_like(tokens) if grad is None else grad
        grad_tokens = floats(*tokens.shape)
        grad_bias = tokens.new_zeros(tokens.shape[:2]) if ctx.needs_input_grad[3] else None

        call = _Call(ctx.spec, ctx.work, ctx.factors, inputs)
        call.problem.saved = address(saved)
        sums = [[torch.zeros_like(each) for each in parameters] for _ in range(call.threads)]
        by_thread = (_Parameters * call.threads)(*(_addresses(each, ctx.work) for each in sums))
        extras = _Extras(*map(address, (grad_bias, *grad_extras)))
        call.routines.backward(call.pointer, address(grad), address(grad_tokens), by_thread, extras)
        if call.threads > 1:
            sums = [[torch.stack(each).sum(dim=0) for each in zip(*sums, strict=True)]]
        return None, None, None, grad_bias, grad_tokens, *sums[0]
