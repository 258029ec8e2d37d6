"""EViT (Liang et al. 2022, arXiv 2202.07800).

The tokens that the class token attends to most are kept. The others become one more token: their
sum, weighted by that attention. The paper does so in blocks 4, 7 and 10.

It is written from descriptions of the paper, and its choice of tokens was compared with copies of
the authors' code. It departs from them in these ways:
- `merge_tokens` counts the fused token, so the paper's keep rate k is M = ⌈kN⌉ + 1.
- With no class token, the attention is the mean from all tokens.
- The paper has no masses. Here a kept token keeps its own, and the fused one counts as one patch.
- The paper's training, which lowers the keep rate gradually, is left out.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vit.reducers.base import Context, Reducer, Reduction
from vit.reducers.groups import rows
from vit.reducers.topk import keep_highest


class EViT(Reducer):
    """Top-k with M - 1 tokens, and one more for all that it would drop."""

    before_mlp = True
    needs_importance = True

    def reduce(self, tokens: Tensor, context: Context) -> Reduction:
        if (attention := context.importance) is None:
            raise ValueError("EViT needs a block's attention: call reduce with a Context")
        if int(tokens.shape[1]) <= self.num_tokens:
            return keep_highest(tokens, attention, self.num_tokens, context)

        kept = attention.topk(self.num_tokens - 1, dim=1).indices
        weights = attention.scatter(1, kept, 0.0)[:, None]
        fused = torch.bmm(weights.to(tokens.dtype), tokens)
        reduced = torch.cat([rows(tokens, kept), fused], dim=1)

        mass = assignment = None
        if context.mass is not None:
            mass = F.pad(context.mass.gather(1, kept), (0, 1), value=1.0)
        if context.wants_assignment:
            assignment = torch.cat([F.one_hot(kept, tokens.shape[1]).to(weights), weights], dim=1)
        return Reduction(reduced, mass, assignment)
