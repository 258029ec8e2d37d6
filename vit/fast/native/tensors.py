"""What the C++ routines take and give. They trust their pointers, so all else must go to torch."""

from collections.abc import Iterable, Sequence
from operator import attrgetter

import torch
from torch import Tensor

_ORDINARY = {Tensor, torch.nn.Parameter}
_shape_of, _kind_of = attrgetter("shape"), attrgetter("dtype", "is_cpu", "layout")
_PLAIN = {(torch.float32, True, torch.strided)}


def are_plain(tensors: Sequence[Tensor], shapes: list[tuple[int, ...]]) -> bool:
    """Whether they are ordinary fp32 tensors on the CPU, of these shapes."""
    return (
        _ORDINARY.issuperset(map(type, tensors))
        and _PLAIN.issuperset(map(_kind_of, tensors))
        and list(map(_shape_of, tensors)) == shapes
    )


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def addresses(tensors: Iterable[Tensor | None]) -> list[int]:
    return [0 if each is None else each.data_ptr() for each in tensors]


def threads_for(images: int) -> int:
    """A routine gives each thread whole images."""
    return min(torch.get_num_threads(), images)


def check_memory(succeeded: int) -> None:
    if not succeeded:
        raise MemoryError("a C++ routine of vit.accelerate could not allocate its working memory")
