"""Bipartite soft matching (Bolya et al. 2023), which ToMe, ToFu and MCTF share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vit.reducers.base import Reducer
from vit.reducers.groups import places_of


class Matcher(Reducer):
    """Joins tokens to their best partners, between a block's attention and its MLP.

    In place of `merge_after` and `merge_tokens`, it may be given `reducer_args.r`. Every block then
    removes r tokens, as in these methods' papers.
    """

    before_mlp = True
    first_block = 1  # the first that removes `r` tokens

    def rounds(self, tokens: Tensor) -> list[tuple[int, int]]:
        """For each matching, the number of tokens that it removes and that it leaves."""
        rounds, count = [], int(tokens.shape[1])
        while count > self.num_tokens:
            removed = min(count - self.num_tokens, count // 2)  # Only one side's tokens can go.
            count -= removed
            rounds.append((removed, count))
        return rounds


def sides(values: Tensor) -> tuple[Tensor, Tensor]:
    """Sources and targets alternate. The class token, which never merges, would be a source."""
    return values[:, 1::2], values[:, 0::2]


def cosines(features: Tensor) -> Tensor:
    """(B, sources, targets)."""
    sources, targets = sides(F.normalize(features.detach(), dim=-1))
    return torch.bmm(sources, targets.transpose(1, 2))


def best_edges(scores: Tensor, r: int) -> tuple[Tensor, Tensor]:
    """For each row, 0 if it is among the r with the best scores and else 1, and its best column."""
    best, partners = scores.max(dim=2)
    return torch.ones_like(partners).scatter(1, best.topk(r, dim=1).indices, 0), partners


def match(keys: Tensor, r: int) -> Tensor:
    """(B, N): the output that each token goes to. The sources that stay come first."""
    stays, partners = best_edges(cosines(keys), r)
    first_target = int(stays.shape[1]) - r
    of_sources = torch.where(stays > 0, stays.cumsum(1) - 1, first_target + partners)
    # A scatter, because tracing an assignment to a slice would fix the size of the batch.
    places = places_of(keys)
    return (first_target + places // 2).scatter(1, sides(places)[0], of_sources)
