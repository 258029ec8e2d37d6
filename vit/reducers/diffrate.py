"""DiffRate (Chen et al. 2023, arXiv 2305.17997).

The tokens are ranked by the class token's attention, and the first M are kept. The last ones are
pruned. Each of those in between joins the kept token whose features have the highest cosine to its
own. A group becomes its plain mean, and a token that joins adds its mass times that cosine.

Only the paper's abstract and summaries of its method were at hand. The details, such as the rule
for the mass, were read from github.com/OpenGVLab/DiffRate. It departs from them in these ways:
- The paper learns how many tokens each block prunes and merges, by gradient descent. Here a budget
  or a search chooses M, and `prune_share` splits the rest. The authors' schedule for DeiT-S at 2.3
  GMACs prunes 0.4 of what it removes in blocks 2 to 11. The default, 0.2, did better on ViT-Ti and
  DeiT-S, on ImageNet training images.
- Their schedules also reduce in the last block, where `merge_after` cannot. With a class token,
  that changes the cost and not the output.
- A negative cosine adds no mass, so that a mass stays positive.
- With no class token, the attention is the mean from all tokens.

To state a published schedule, let N tokens enter a block, P be left after pruning and K after
merging, all with the class token. Then `merge_tokens` is K - 1, and the share is (N - P) / (N - K).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from vit.reducers.base import Context, Reducer, Reduction, at_least_fp32, check_range
from vit.reducers.groups import group_assignment, group_means, group_sums, places_of, rows


class DiffRate(Reducer):
    """Prunes the least attended tokens, and merges the next least into the most attended.

    Args:
        prune_share: the share of the removed tokens that is pruned. The others are merged. A list
            has a share for each block of the encoder, or for each equal part of its depth.
    """

    before_mlp = True
    needs_importance = True

    def __init__(self, dim: int, num_tokens: int, prune_share: float | list[float] = 0.2) -> None:
        super().__init__(dim, num_tokens)
        shares = prune_share if isinstance(prune_share, list) and prune_share else [prune_share]
        for share in shares:
            check_range("prune_share", share, 1)
        self.prune_share = prune_share

    def reduce(self, tokens: Tensor, context: Context) -> Reduction:
        if context.importance is None:
            raise ValueError("DiffRate needs a block's attention: call reduce with a Context")
        count = int(tokens.shape[1])
        kept = min(self.num_tokens, count)
        unpruned = count - round(self._share_at(context.place) * (count - kept))
        ranking = context.importance.topk(unpruned, dim=1).indices
        ranked = rows(tokens, ranking)
        mass = at_least_fp32(context.mass_or_ones(tokens)).gather(1, ranking)

        groups = places_of(ranked[:, :kept])
        if unpruned > kept:
            directions = F.normalize(at_least_fp32(ranked.detach()), dim=-1)
            cosines = torch.bmm(directions[:, kept:], directions[:, :kept].transpose(1, 2))
            best, partners = cosines.max(dim=2)
            groups = torch.cat([groups, partners], dim=1)
            mass = mass * F.pad(best.clamp_min(0), (kept, 0), value=1.0)

        ones = torch.ones_like(mass)
        merged, members = group_means(ranked, ones, groups, kept)
        assignment = None
        if context.wants_assignment:
            weights = ones.new_zeros(tokens.shape[:2]).scatter(1, ranking, ones)
            of_inputs = torch.zeros_like(places_of(tokens)).scatter(1, ranking, groups)
            assignment = group_assignment(weights, of_inputs, members)
        return Reduction(merged, group_sums(mass, groups, kept), assignment)

    def _share_at(self, place: float) -> float:
        if not isinstance(self.prune_share, list):
            return self.prune_share
        # Rounded first, since 7 / 25 * 25 is a little over 7.
        return self.prune_share[math.ceil(round(place * len(self.prune_share), 6)) - 1]
