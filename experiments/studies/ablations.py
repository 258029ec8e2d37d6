"""`adaptive` without one of the parts that no argument turns off. ablations.toml runs them."""

import torch.nn.functional as F
from torch import Tensor

from vit.reducers.adaptive import FAR, AdaptiveMerger
from vit.reducers.base import at_least_fp32


class StrongestClaims(AdaptiveMerger):
    """The queries have the M strongest claims, however near they lie to each other."""

    def _choose_queries(self, closeness: Tensor, claims: Tensor, images: Tensor) -> Tensor:
        return claims.topk(self.num_tokens, dim=1).indices


class AttentionFromAll(AdaptiveMerger):
    """Salience comes from the attention of all tokens, and not of the class token alone."""

    needs_importance = "all"


class PlainCosine(AdaptiveMerger):
    """Tokens are compared as they are, with no LayerNorm."""

    def _closeness(self, tokens: Tensor) -> Tensor:
        directions = F.normalize(tokens, dim=2)
        return self.sharpness * (FAR - 1 + at_least_fp32(directions @ directions.mT))
