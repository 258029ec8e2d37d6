"""Merge tokens that each belong to exactly one group. `groups` (B, N) holds their outputs."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from vit.reducers.base import Context, at_least_fp32, is_captured


def mean_keys(tokens: Tensor, context: Context) -> Tensor:
    """(B, N, D / heads): the keys, averaged over the heads. Outside a block, the tokens."""
    keys = tokens if context.keys is None else context.keys.mean(dim=1)
    return at_least_fp32(keys)


def places_of(tokens: Tensor) -> Tensor:
    """(B, N): 0 to N - 1, so that each token is a group of its own."""
    return torch.arange(int(tokens.shape[1]), device=tokens.device).expand(tokens.shape[0], -1)


def group_sums(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """(B, N) to (B, count)."""
    return values.new_zeros(values.shape[0], count).scatter_add(1, groups, values)


def group_means(
    tokens: Tensor, weights: Tensor, groups: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """The weighted mean of each group, and the sum of its weights."""
    batch, _, width = tokens.shape
    total = group_sums(weights, groups, count)
    weighted = tokens * (weights / total.gather(1, groups))[..., None]
    if is_captured():
        # As ONNX, `index_add` loses some of the rows that share a destination.
        places = groups[..., None].expand(-1, -1, width)
        merged = weighted.new_zeros(batch, count, width).scatter_add(1, places, weighted)
    else:
        # Adding whole rows is several times faster than a scatter of single numbers.
        rows = groups.add(image_indices(tokens), alpha=count)
        merged = weighted.new_zeros(batch * count, width)
        merged.index_add_(0, rows.flatten(), weighted.flatten(0, 1))
    return merged.view(batch, count, width).to(tokens.dtype), total


def group_assignment(weights: Tensor, groups: Tensor, totals: Tensor) -> Tensor:
    """(B, M, N): each token's weight, over its group's entry in `totals` (B, M)."""
    members = rearrange(F.one_hot(groups, int(totals.shape[1])), "b n m -> b m n")
    return members * weights[:, None] / totals[..., None]


def image_indices(batch: Tensor) -> Tensor:
    """(B, 1): 0 to B - 1. Beside (B, M) indices, they pick M rows of each image."""
    return torch.arange(batch.shape[0], device=batch.device).unsqueeze(1)


def rows(matrices: Tensor, indices: Tensor) -> Tensor:
    """(B, N, K) and (B, M) to (B, M, K). Whole rows copy much faster than `gather`'s numbers."""
    return matrices[image_indices(matrices), indices]


def packed_rows(matrices: Tensor, images: Tensor, indices: Tensor) -> Tensor:
    """`rows`, with a faster copy for contiguous matrices. `images` are their `image_indices`."""
    return F.embedding(indices.add(images, alpha=int(matrices.shape[1])), matrices.flatten(0, 1))
