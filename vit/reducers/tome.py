"""Token Merging (Bolya et al. 2023, arXiv 2210.09461), written from the paper's description.

The tokens are split alternately into sources and targets. The r sources whose keys have the highest
cosine to a target's join that target. A group becomes its mean, weighted by mass.

It departs from the paper in these ways:
- Without `r`, the matching is repeated until `merge_tokens` are left.
- `r` is one number for all blocks. The paper's decreasing schedule is stated with `merge_tokens`.
"""

from torch import Tensor

from vit.reducers.base import Context, Reduction, at_least_fp32
from vit.reducers.groups import group_assignment, group_means, mean_keys, places_of
from vit.reducers.matching import Matcher, match
from vit.validation import check_choice


class ToMe(Matcher):
    """Bipartite soft matching on the block's keys, between its attention and its MLP.

    Args:
        proportional_attention: weight later attention by each token's mass. The authors turn this
            off for MAE models that are not trained with it. Means are weighted by mass either way.
    """

    needs_keys = True

    def __init__(self, dim: int, num_tokens: int, proportional_attention: bool = True) -> None:
        super().__init__(dim, num_tokens)
        check_choice("proportional_attention", proportional_attention, (True, False))
        self.proportional_attention = proportional_attention

    def reduce(self, tokens: Tensor, context: Context) -> Reduction:
        keys, steps = mean_keys(tokens, context), []
        inputs_mass = mass = at_least_fp32(context.mass_or_ones(tokens))
        rounds = self.rounds(tokens)
        for removed, left in rounds:
            destinations = match(keys, removed)
            if (removed, left) != rounds[-1]:
                keys, _ = group_means(keys, mass, destinations, left)
            tokens, mass = group_means(tokens, mass, destinations, left)
            steps.append(destinations)

        if not context.wants_assignment:
            return Reduction(tokens, mass)
        groups = places_of(inputs_mass)
        for destinations in steps:
            groups = destinations.gather(1, groups)
        return Reduction(tokens, mass, group_assignment(inputs_mass, groups, mass))
