"""Token Fusion (Kim et al. 2024, arXiv 2312.01026).

Tokens are matched as in ToMe. In the early blocks a matched source is dropped. In the later ones a
group becomes its mean, stretched to the length of its longest member, which the paper calls MLERP.

Only the paper's abstract was at hand. The method is as Ishibashi and Meng describe and rerun it, in
github.com/ri0097fx/token-reduction-survey, and departs from that in these ways:
- It prunes in the first quarter of the blocks, which did better on ViT-Ti. The paper prunes in the
  first 6 of 12, which is `prune_until = 0.5`.
- The mean is weighted by mass, where theirs counts each member once.
- Without `r`, the matching is repeated until `merge_tokens` are left.
"""

import torch
from torch import Tensor

from vit.reducers.base import Context, Reduction, at_least_fp32, check_range
from vit.reducers.groups import group_assignment, group_means, group_sums, mean_keys, places_of
from vit.reducers.matching import Matcher, match


class ToFu(Matcher):
    """ToMe's matching, with pruning in the early blocks and a merge that keeps the norm later.

    Args:
        prune_until: the share of the encoder's depth in which it prunes.
    """

    needs_keys = True

    def __init__(self, dim: int, num_tokens: int, prune_until: float = 0.25) -> None:
        super().__init__(dim, num_tokens)
        check_range("prune_until", prune_until, 1)
        self.prune_until = prune_until

    def reduce(self, tokens: Tensor, context: Context) -> Reduction:
        keys, groups = mean_keys(tokens, context), places_of(tokens)
        weights = mass = at_least_fp32(context.mass_or_ones(tokens))
        prunes = context.place <= self.prune_until
        rounds = self.rounds(tokens)
        for removed, left in rounds:
            destinations = match(keys, removed)
            if prunes:
                survives = _survivors(destinations, removed)
                mass, weights = mass * survives, weights * survives.gather(1, groups)
            if (removed, left) == rounds[-1]:
                mass = group_sums(mass, destinations, left)
            else:
                keys, mass = group_means(keys, mass, destinations, left)
            groups = destinations.gather(1, groups)

        merged, totals = group_means(tokens, weights, groups, int(mass.shape[1]))
        if not prunes:
            stretch = _stretch(merged, tokens, groups)
            merged, totals = (merged * stretch[..., None]).to(tokens.dtype), totals / stretch
        if not context.wants_assignment:
            return Reduction(merged, mass)
        return Reduction(merged, mass, group_assignment(weights, groups, totals))


def _survivors(destinations: Tensor, removed: int) -> Tensor:
    """(B, N): false for the sources that have joined a target."""
    first_target = int(destinations.shape[1]) // 2 - removed
    return (places_of(destinations) % 2 == 0) | (destinations < first_target)


def _stretch(means: Tensor, tokens: Tensor, groups: Tensor) -> Tensor:
    """(B, M): the factor that makes each mean as long as the longest token of its group."""
    own, lengths = (at_least_fp32(each).norm(dim=2).clamp_min(1e-6) for each in (means, tokens))
    longest = torch.zeros_like(own).scatter_reduce(1, groups, lengths, "amax")
    stretch: Tensor = longest / own
    return stretch
