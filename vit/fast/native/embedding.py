"""The patch embedding in C++, for inference. In torch, its copies cost more than its product."""

import struct

from torch import Tensor

from vit.fast.native import library
from vit.fast.native.tensors import addresses, are_plain, check_memory, empty, threads_for

_EMBEDDING = struct.Struct("7l 4P")  # as in embedding.cpp


def embed(images: Tensor, patch: int, weight: Tensor, bias: Tensor, bf16: bool) -> Tensor | None:
    """(B, C, H, W) to (B, N, D), or None if the routine cannot take these tensors."""
    (count, channels, height, width), features = images.shape, weight.shape[0]
    length, multiple = channels * patch**2, library.multiple_for(bf16)
    shapes = [images.shape, (features, length), (features,)]
    if length % multiple or features % multiple or not are_plain((images, weight, bias), shapes):
        return None
    routines = library.load(library.lanes_for(features), bf16)
    inputs = weight.contiguous(), bias.contiguous(), images.contiguous()
    rows, columns = height // patch, width // patch
    output = empty(count, rows * columns, features)
    sizes = count, channels, rows, columns, patch, features, threads_for(count)
    check_memory(routines.embed(_EMBEDDING.pack(*sizes, *addresses((*inputs, output)))))
    return output
