"""ATS, adaptive token sampling (Fayyaz et al. 2022, arXiv 2111.15667).

A token's score is the class token's attention to it, times the norm of its value. K tokens are
drawn at fixed quantiles of the scores' cumulative sum. A token that is drawn twice is kept once, so
an image whose scores are concentrated keeps fewer. `merge_tokens` is K.

It is written from descriptions of the paper, and from reading a copy of the authors' code. As in
that code, the attention is summed over the heads, the norm is that of all heads' values together,
and the scores are sorted before they are summed. It departs from them in these ways:
- It takes the exact inverse of the cumulative sum, at the midpoints (2k - 1) / 2K. The authors'
  code takes the token whose sum is nearest to each of K evenly spaced levels.
- The authors drop rows of the attention matrix. Here the block's attention runs in full, as for
  every reducer, and the tokens are dropped after it. The outputs are the same, but the block's
  product with the values and its projection are paid for the dropped tokens too.
- With no class token, the attention is the mean from all of the image's tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vit.reducers.base import Context, Reducer, Reduction, at_least_fp32
from vit.reducers.groups import rows


class ATS(Reducer):
    """Keeps the distinct tokens among K samples. It has no parameters."""

    before_mlp = True
    needs_importance = "unpadded"
    needs_value_norms = True
    proportional_attention = False
    varies_by_image = True

    def reduce(self, tokens: Tensor, context: Context) -> Reduction:
        if context.importance is None or context.value_norms is None:
            raise ValueError("ATS needs a block's attention and values: call reduce with a Context")
        mass = at_least_fp32(context.mass_or_ones(tokens))
        drawn = self._draw(context.importance.detach() * context.value_norms, mass != 0)
        is_new = F.pad(drawn[:, 1:] != drawn[:, :-1], (1, 0), value=True)
        assignment = F.one_hot(drawn, tokens.shape[1]).float() if context.wants_assignment else None
        return Reduction(rows(tokens, drawn), mass.gather(1, drawn) * is_new, assignment)

    def _draw(self, scores: Tensor, is_real: Tensor) -> Tensor:
        """(B, K): indices of tokens, in which repeats are neighbours."""
        # With a floor, an image whose scores are all zero draws evenly. Padding is never drawn.
        scores = at_least_fp32(scores).nan_to_num(0, 0).clamp_min(1e-30) * is_real
        scores, order = scores.sort(dim=1, stable=True)
        sums = scores.cumsum(dim=1)
        steps = torch.arange(self.num_tokens, device=sums.device, dtype=sums.dtype)
        levels = (steps + 0.5) / self.num_tokens * sums[:, -1:]
        return order.gather(1, torch.searchsorted(sums, levels))
