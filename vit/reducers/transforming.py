"""Token Transforming (Zeng et al. 2025, arXiv 2506.05709).

The M tokens that get the most attention from all tokens are the targets. Every token shares itself
out among them, by a softmax of its cosines to those that pass a threshold. An output is the mean of
the tokens, weighted by their shares, and masses become continuous. The paper keeps 0.7 of the
tokens at each stage, which costs what it reports if the stages are in blocks 4, 7 and 10.

Neither the paper's equations nor its code were at hand. This is written from its abstract, and from
the summary in github.com/ri0097fx/token-reduction-survey. So it may depart from the paper in these
points, which were settled by trying other readings on ImageNet training images:
- The defaults of `sharpness` and `threshold` are ours.
- The cosines are between the tokens' features, and not their keys.
- A token that passes the threshold for no target is dropped, and not shared out evenly.
- A token's mass is shared out with it, so masses add up over the stages. Means ignore them.

It is also assumed that the class token is no target, and that the merge comes before the MLP.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vit.reducers.base import LEAST_LOGIT, Context, Reducer, Reduction, at_least_fp32, check_range
from vit.reducers.groups import rows


class TokenTransforming(Reducer):
    """Shares all tokens out among the M most attended.

    Args:
        sharpness: the factor on the cosines, in the softmax over the targets.
        threshold: the least cosine at which a token gives a target any share.
    """

    before_mlp = True
    needs_importance = "all"

    def __init__(
        self, dim: int, num_tokens: int, sharpness: float = 150.0, threshold: float = 0.65
    ) -> None:
        super().__init__(dim, num_tokens)
        check_range("sharpness", sharpness, 10_000)
        check_range("threshold", threshold, 1)
        self.sharpness = sharpness
        self.threshold = threshold

    def reduce(self, tokens: Tensor, context: Context) -> Reduction:
        if context.importance is None:
            raise ValueError(f"{self.name} needs a block's attention: call reduce with a Context")
        targets = context.importance.topk(min(self.num_tokens, int(tokens.shape[1])), dim=1).indices
        product_dtype = context.product_dtype or tokens.dtype
        directions = F.normalize(at_least_fp32(tokens.detach()), dim=-1)
        cosines = torch.bmm(rows(directions, targets), directions.transpose(1, 2))
        # A target passes its own threshold even if it is all zeros, so no output is left empty.
        cosines = at_least_fp32(cosines).scatter(2, targets[..., None], 1.0)

        fails = cosines < self.threshold
        logits = self.sharpness * (cosines - cosines.amax(dim=1, keepdim=True))
        logits = logits.clamp_min(LEAST_LOGIT).masked_fill(fails, LEAST_LOGIT)
        shares = logits.softmax(dim=1).masked_fill(fails, 0.0)

        weights = shares / shares.sum(dim=2, keepdim=True)
        merged = torch.bmm(weights.to(product_dtype), tokens.to(product_dtype))
        mass = (shares * context.mass_or_ones(tokens)[:, None]).sum(dim=2)
        return Reduction(merged.to(tokens.dtype), mass, weights)
