"""The C++ block as a differentiable function.

A small model's step is mostly passes over memory and calls from Python. This takes a few images at
a time through a whole block, so that what one layer writes is still in the cache for the next. A
block also pushes Python out of the cache, so each line here counts when images come one at a time.
"""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vit.attention import Attended
from vit.fast.native import library
from vit.fast.native.tensors import addresses, are_plain, check_memory, empty, threads_for

# As in block.cpp. The parameters are the weight and bias of norm1, qkv, proj, norm2, fc1 and fc2.
_PARAMETERS = struct.Struct("12P")
_PROBLEM = struct.Struct("10l 2f 12P 7P")
_Outputs = tuple[Tensor, Tensor | None, Tensor | None]  # tokens, keys (B, T, heads, d), importance


class BlockSpec(NamedTuple):
    width: int
    heads: int
    hidden: int
    eps1: float = 0
    eps2: float = 0
    bf16: bool = False  # for the products, in inference alone

    @property
    def fits_vectors(self) -> bool:
        multiple = library.multiple_for(self.bf16)
        return not (self.width % (multiple * self.heads) or self.hidden % multiple)

    @property
    def product_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float32

    def routines(self) -> ctypes.CDLL:
        return library.load(library.lanes_for(self.width // self.heads, self.hidden), self.bf16)


@cache
def _parameter_shapes(spec: BlockSpec) -> list[tuple[int, ...]]:
    """The list is empty if the routine cannot take these sizes."""
    width, hidden = spec.width, spec.hidden
    norm, square = (width,), (width, width)
    weights = [norm, (3 * width, width), square, norm, (hidden, width), (width, hidden)]
    return [shape for each in weights for shape in (each, each[:1]) if spec.fits_vectors]


def is_sound(spec: BlockSpec, parameters: Sequence[Tensor]) -> bool:
    return are_plain(parameters, _parameter_shapes(spec))


class Work(NamedTuple):
    """The halves of a block that one call runs, and what it gives."""

    attends: bool
    feeds: bool
    queries: int = 0  # Importance is the mean attention from so many tokens, the first.
    outputs: int | None = None  # Without gradients, a whole block can give only the first tokens.
    keys: bool = False


class NativeBlock:
    """Tokens are (B, T, D), and `mass` is (B, T). `factors` (2, B) scale each image's branches."""

    def __init__(self, spec: BlockSpec, parameters: Sequence[Tensor]) -> None:
        self.spec, self.routines = spec, spec.routines()
        if not all(map(Tensor.is_contiguous, parameters)):
            parameters = [each.contiguous() for each in parameters]
        self.parameters = parameters

    def accepts(self, tokens: Tensor, mass: Tensor | None = None) -> bool:
        counts = tokens.shape[:2]
        if len(counts) < 2 or 0 in counts:
            return False
        shape = *counts, self.spec.width
        if mass is None:
            return are_plain((tokens,), [shape])
        return are_plain((tokens, mass), [shape, counts])

    def whole(
        self, tokens: Tensor, mass: Tensor | None, factors: Tensor | None, outputs: int | None
    ) -> Tensor:
        return self._run(Work(True, True, 0, outputs), tokens, mass, factors)[0]

    def attend(
        self, tokens: Tensor, mass: Tensor | None, factors: Tensor | None, queries: int, keys: bool
    ) -> tuple[Tensor, Attended]:
        """The update has been added already, so it is left empty. So are keys that nobody wants."""
        work = Work(True, False, queries, None, keys)
        output, found, importance = self._run(work, tokens, mass, factors)
        nothing = empty(0, dtype=self.spec.product_dtype)
        by_head = nothing if found is None else found.transpose(1, 2)
        return output, Attended(nothing, by_head, importance)

    def feed_forward(self, tokens: Tensor, factors: Tensor | None) -> Tensor:
        return self._run(Work(False, True), tokens, None, factors)[0]

    def _run(
        self, work: Work, tokens: Tensor, mass: Tensor | None, factors: Tensor | None
    ) -> _Outputs:
        inputs = tokens.contiguous(), None if mass is None else mass.contiguous()
        if torch.is_grad_enabled() and any(
            each is not None and each.requires_grad for each in (*inputs, *self.parameters)
        ):
            outputs: _Outputs = _Block.apply(self.spec, work, factors, *inputs, *self.parameters)
            return outputs
        return self.forward(work, *inputs, factors)

    def forward(
        self,
        work: Work,
        tokens: Tensor,
        mass: Tensor | None,
        factors: Tensor | None,
        saved: Tensor | None = None,
    ) -> _Outputs:
        spec, (images, count, width) = self.spec, tokens.shape
        output, keys, importance = empty(images, _going_on(work, count), width), None, None
        if work.keys:
            keys = empty(images, count, spec.heads, width // spec.heads, dtype=spec.product_dtype)
        if work.queries:
            importance = empty(images, count)
        problem = self.problem(work, tokens, factors, saved, output, mass, keys, importance)
        check_memory(self.routines.forward(problem))
        return output, keys, importance

    def problem(self, work: Work, tokens: Tensor, *others: Tensor | None) -> bytes:
        """`others` follow the input in block.cpp's `Problem`. Any that are left out are null."""
        spec, (images, count, width) = self.spec, tokens.shape
        return _PROBLEM.pack(
            *(images, count, width, spec.heads, spec.hidden, threads_for(images)),
            *(work.attends, work.feeds, work.queries, _going_on(work, count), spec.eps1, spec.eps2),
            *map(Tensor.data_ptr, self.parameters),
            *addresses((tokens, *others)),
            *[0] * (6 - len(others)),
        )


def _going_on(work: Work, tokens: int) -> int:
    return tokens if work.outputs is None else len(range(tokens)[: work.outputs])


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        spec: BlockSpec,
        work: Work,
        factors: Tensor | None,
        tokens: Tensor,
        mass: Tensor | None,
        *parameters: Tensor,
    ) -> _Outputs:
        block = NativeBlock(spec, parameters)
        saved = empty(block.routines.saved_floats(block.problem(work, tokens)))
        ctx.spec, ctx.work, ctx.factors = spec, work, factors
        ctx.save_for_backward(saved, tokens, mass, *parameters)
        ctx.set_materialize_grads(False)
        return block.forward(work, tokens, mass, factors, saved)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        (saved, tokens, mass, *parameters), work = _contiguous(ctx.saved_tensors), ctx.work
        grad, *grad_extras = _contiguous(upstream)
        grad = torch.zeros_like(tokens) if grad is None else grad
        grad_tokens = empty(*tokens.shape)
        grad_mass = torch.zeros_like(mass) if ctx.needs_input_grad[4] else None

        block = NativeBlock(ctx.spec, parameters)
        problem = block.problem(work, tokens, ctx.factors, saved, grad, grad_mass, *grad_extras)
        runs = [work.attends] * 6 + [work.feeds] * 6  # The other half's gradients stay null.
        sums = [
            [
                torch.zeros_like(each) if ran else None
                for each, ran in zip(parameters, runs, strict=True)
            ]
            for _ in range(threads_for(len(tokens)))
        ]
        by_thread = b"".join(_PARAMETERS.pack(*addresses(each)) for each in sums)
        into = ctypes.c_void_p(grad_tokens.data_ptr())
        check_memory(block.routines.backward(problem, into, by_thread))
        if grad_mass is not None:  # So far it is that of the logarithm. Padding gets none.
            grad_mass = (grad_mass / mass).where(mass > 0, 0)
        return None, None, None, grad_tokens, grad_mass, *map(_total, zip(*sums, strict=True))


def _contiguous(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if each is None else each.contiguous() for each in tensors]


def _total(by_thread: Sequence[Any]) -> Tensor | None:
    first: Tensor | None = by_thread[0]
    return first if first is None or len(by_thread) == 1 else torch.stack([*by_thread]).sum(dim=0)
