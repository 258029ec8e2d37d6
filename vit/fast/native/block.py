"""The C++ block as a differentiable function.

A small model's step is mostly passes over memory and calls from Python. This takes a few images at
a time through a whole block, so that what one layer writes is still in the cache for the next.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from vit.attention import Attended, log_mass
from vit.fast.native import library

# The weight and bias of norm1, qkv, proj, norm2, fc1 and fc2.
_Parameters = ctypes.c_void_p * 12
_SIZES = ("images", "tokens", "width", "heads", "hidden", "threads")
_Extras = ctypes.c_void_p * 3  # attention's bias, keys and importance
_ATTENTION_PARAMETERS = 6


def is_plain(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return ordinary and tensor.is_cpu and tensor.dtype == torch.float32


def floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def address(tensor: Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in (*_SIZES, "attends", "feeds", "queries")),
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

    @property
    def fits_vectors(self) -> bool:
        return not (self.width % (8 * self.heads) or self.hidden % 8)

    def routines(self) -> ctypes.CDLL:
        return library.load(library.lanes_for(self.width // self.heads, self.hidden))


class Work(NamedTuple):
    """The halves of a block that one call runs."""

    attends: bool
    feeds: bool
    queries: int = 0  # Importance is the mean attention from so many tokens, the first.

    @property
    def parameters(self) -> slice:
        split = _ATTENTION_PARAMETERS
        return slice(0 if self.attends else split, None if self.feeds else split)


class NativeBlock(NamedTuple):
    """Tokens are (B, T, D), and `mass` is (B, T). A factor (B, 1, 1) scales each image's branch."""

    spec: BlockSpec
    parameters: Sequence[Tensor]

    def accepts(self, tokens: Tensor, mass: Tensor | None = None) -> bool:
        """The routine trusts its pointers, so anything else must go to torch."""
        width, hidden = self.spec.width, self.spec.hidden
        norm, square = (width,), (width, width)
        weights = [norm, (3 * width, width), square, norm, (hidden, width), (width, hidden)]
        shapes = [shape for weight in weights for shape in (weight, weight[:1])]
        return (
            self.spec.fits_vectors
            and tokens.ndim == 3
            and tokens.numel() > 0
            and tokens.shape[2] == width
            and [parameter.shape for parameter in self.parameters] == shapes
            and all(is_plain(tensor) for tensor in (tokens, *self.parameters))
            and (mass is None or (is_plain(mass) and mass.shape == tokens.shape[:2]))
        )

    def whole(self, tokens: Tensor, mass: Tensor | None, first: Tensor, second: Tensor) -> Tensor:
        return self._run(Work(True, True), tokens, mass, first, second)[0]

    def attend(
        self, tokens: Tensor, mass: Tensor | None, factor: Tensor, queries: int
    ) -> tuple[Tensor, Attended]:
        output, keys, importance = self._run(
            Work(True, False, queries), tokens, mass, factor, factor
        )
        keys = rearrange(keys, "b t (h d) -> b h t d", h=self.spec.heads)
        return output, Attended(output - tokens, keys, importance)

    def feed_forward(self, tokens: Tensor, factor: Tensor) -> Tensor:
        return self._run(Work(False, True), tokens, None, factor, factor)[0]

    def _run(
        self, work: Work, tokens: Tensor, mass: Tensor | None, *factors: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        bias = None if mass is None else log_mass(mass).contiguous()
        inputs = (tokens, torch.stack(factors).float(), *self.parameters[work.parameters])
        keeps = torch.is_grad_enabled() and any(
            tensor is not None and tensor.requires_grad for tensor in (bias, *inputs)
        )
        outputs: tuple[Tensor, Tensor, Tensor | None] = _Block.apply(
            self.spec, work, keeps, bias, *(tensor.contiguous() for tensor in inputs)
        )
        return outputs


def _addresses(parameters: Sequence[Tensor], work: Work) -> ctypes.Array[ctypes.c_void_p]:
    """Those of a half that does not run stay null."""
    addresses = _Parameters()
    addresses[work.parameters] = [parameter.data_ptr() for parameter in parameters]
    return addresses


class _Call:
    """The arguments that both directions share, and the scratch memory that they point to."""

    def __init__(self, spec: BlockSpec, work: Work, inputs: Sequence[Tensor]) -> None:
        tokens, factors, *parameters = inputs
        self.routines = spec.routines()
        self.threads = min(torch.get_num_threads(), len(tokens))
        self.problem = _Problem(
            images=tokens.shape[0],
            tokens=tokens.shape[1],
            threads=self.threads,
            parameters=_addresses(parameters, work),
            input=address(tokens),
            factors=address(factors),
            **spec._asdict(),
            **work._asdict(),
        )
        self.pointer = ctypes.byref(self.problem)
        self.scratch = floats(self.threads, self.routines.scratch_floats(self.pointer))
        self.problem.scratch = address(self.scratch)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, spec: BlockSpec, work: Work, keeps: bool, bias: Tensor | None, *inputs: Tensor
    ) -> tuple[Tensor | None, ...]:
        call, shape = _Call(spec, work, inputs), inputs[0].shape
        output = floats(*shape)
        keys = None if work.feeds else floats(*shape)
        importance = floats(*shape[:2]).zero_() if work.queries else None
        if keeps:
            saved = floats(call.routines.saved_floats(call.pointer))
            call.problem.saved = address(saved)
            ctx.spec, ctx.work = spec, work
            ctx.save_for_backward(saved, *inputs)
            ctx.set_materialize_grads(False)
        extras = _Extras(*map(address, (bias, keys, importance)))
        call.routines.forward(call.pointer, address(output), extras)
        return output, keys, importance

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, *inputs = (tensor.contiguous() for tensor in ctx.saved_tensors)
        tokens, _, *parameters = inputs
        grad, *grad_extras = (None if each is None else each.contiguous() for each in upstream)
        grad = torch.zeros_like(tokens) if grad is None else grad
        grad_tokens = floats(*tokens.shape)
        grad_bias = tokens.new_zeros(tokens.shape[:2]) if ctx.needs_input_grad[3] else None

        call = _Call(ctx.spec, ctx.work, inputs)
        call.problem.saved = address(saved)
        sums = [[torch.zeros_like(each) for each in parameters] for _ in range(call.threads)]
        by_thread = (_Parameters * call.threads)(*(_addresses(each, ctx.work) for each in sums))
        extras = _Extras(*map(address, (grad_bias, *grad_extras)))
        call.routines.backward(call.pointer, address(grad), address(grad_tokens), by_thread, extras)
        if call.threads > 1:
            sums = [[torch.stack(each).sum(dim=0) for each in zip(*sums, strict=True)]]
        return None, None, None, grad_bias, grad_tokens, None, *sums[0]
