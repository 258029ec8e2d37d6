"""Multi-criteria Token Fusion (Lee et al. 2024, arXiv 2403.10030).

With a the attention that a token gets from all tokens and s its mass, a pair scores
(1 + cosine of their features)/2 · (aᵢaⱼ)^(-1/20) · (sᵢsⱼ)^(-1/40). Half of the tokens to be removed
are sources that join their best target. The others are targets that join their best surviving
source. A group becomes its mean, weighted by a·s.

It is written from a description of the paper, and was compared with the authors' code, in
github.com/mlvlab/MCTF. It departs from them in these ways:
- The paper merges a block's input by that block's attention, and then reuses the merged attention
  map. This merges just after the same attention, before the MLP. So the features have had the
  attention's update, no map is approximated, and the same `r` costs a few per cent more.
- Their code lets a target join the class token. Here the class token never merges.
- Without `r`, the matching is repeated until `merge_tokens` are left.
- The paper's fine-tuning, with its consistency loss, is left out.
"""

import torch
from einops import rearrange
from torch import Tensor

from vit.reducers.base import Context, Reduction, at_least_fp32
from vit.reducers.groups import group_assignment, group_means, group_sums, places_of
from vit.reducers.matching import Matcher, best_edges, cosines, sides

ATTENTION_POWER, MASS_POWER = -1 / 20, -1 / 40
_LEAST_ATTENTION = 1e-12  # In half precision, a token's attention may round to zero.


class MCTF(Matcher):
    """Matches both ways, and prefers pairs that are alike, little attended to and small.

    Args:
        fewest_tokens: `r` and budgets leave at least this many tokens, the class token included.
            Counts that are stated in `merge_tokens` may be lower.
    """

    needs_importance = "all"
    first_block = 2  # as in the paper

    def __init__(self, dim: int, num_tokens: int, fewest_tokens: int = 10) -> None:
        super().__init__(dim, num_tokens)
        self.fewest_tokens = fewest_tokens

    def reduce(self, tokens: Tensor, context: Context) -> Reduction:
        mass, groups = at_least_fp32(context.mass_or_ones(tokens)), places_of(tokens)
        attention = mass if context.importance is None else context.importance.detach()
        attention = at_least_fp32(attention).clamp_min(_LEAST_ATTENTION)
        inputs_weights = weights = attention * mass
        for removed, left in self.rounds(tokens):
            sources, targets = sides(attention**ATTENTION_POWER * mass.detach() ** MASS_POWER)
            similarity = (1 + cosines(at_least_fp32(tokens))) / 2
            scores = similarity * sources[:, :, None] * targets[:, None, :]
            destinations = _match_both_ways(scores, removed, places_of(tokens))
            tokens, weights = group_means(tokens, weights, destinations, left)
            attention, mass = (group_sums(each, destinations, left) for each in (attention, mass))
            groups = destinations.gather(1, groups)

        if not context.wants_assignment:
            return Reduction(tokens, mass)
        return Reduction(tokens, mass, group_assignment(inputs_weights, groups, weights))


def _match_both_ways(scores: Tensor, r: int, places: Tensor) -> Tensor:
    """(B, N): the output that each token goes to. The sources that stay come first."""
    source_stays, its_target = best_edges(scores, r // 2)
    to_survivors = scores.masked_fill(source_stays[:, :, None] == 0, -torch.inf)
    target_stays, its_source = best_edges(rearrange(to_survivors, "b s t -> b t s"), r - r // 2)

    # Clamped, since scores that are not numbers may pick a source that has gone.
    own_of_sources = (source_stays.cumsum(1) - 1).clamp_min(0)
    own_of_targets = target_stays.cumsum(1) - 1 + int(scores.shape[1]) - r // 2
    of_targets = torch.where(target_stays > 0, own_of_targets, own_of_sources.gather(1, its_source))
    of_sources = torch.where(source_stays > 0, own_of_sources, of_targets.gather(1, its_target))
    sources, targets = sides(places)
    return torch.zeros_like(places).scatter(1, sources, of_sources).scatter(1, targets, of_targets)
