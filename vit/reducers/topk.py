"""Top-k: the pruning baseline of Haurum et al. 2023, "Which Tokens to Use?".

It is EViT without the fused token, and is written from descriptions of the paper. The paper prunes
in blocks 4, 7 and 10, and fine-tunes the model afterwards. With no class token, the attention here
is the mean from all tokens.
"""

import torch.nn.functional as F
from torch import Tensor

from vit.reducers.base import Context, Reducer, Reduction
from vit.reducers.groups import rows


class TopK(Reducer):
    """Keeps the M tokens that the class token attends to most, and drops the rest."""

    before_mlp = True
    needs_importance = True

    def reduce(self, tokens: Tensor, context: Context) -> Reduction:
        if context.importance is None:
            raise ValueError("TopK needs a block's attention: call reduce with a Context")
        return keep_highest(tokens, context.importance, self.num_tokens, context)


def keep_highest(tokens: Tensor, scores: Tensor, count: int, context: Context) -> Reduction:
    """Keep the `count` tokens with the highest `scores` (B, N), or all if there are fewer."""
    available = tokens.shape[1]
    kept = scores.topk(min(count, int(available)), dim=1).indices
    return Reduction(
        tokens=rows(tokens, kept),
        mass=None if context.mass is None else context.mass.gather(1, kept),
        assignment=F.one_hot(kept, available).float() if context.wants_assignment else None,
    )
