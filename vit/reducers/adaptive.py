"""PatchMerger's soft merge, with queries drawn from the image.

1. A token's salience is the class token's attention to it, for each patch that it stands for, times
   its distance from the mean token. Its claim is its mass times a power of its salience.
2. The M queries are the tokens that have strong claims and lie far from any stronger one. A token
   also adds to the claim of the nearest stronger one, which would have to stand in for it.
3. Each token shares itself out among the queries, by a softmax of their cosine similarity.
4. An output is the mean of the raw tokens, weighted by share, mass and salience. In the first
   quarter of the encoder, the queries go on as they are instead.

A stage costs N²·D + M·N·D, and one more row of attention. The defaults were chosen on ImageNet
training images: the three powers on ViT-B/16, and the others on ViT-Ti and models of ViT-S's size.

docs/adaptive.md gives the equations, and credits the methods that this one builds on.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm

from vit.attention import Importance
from vit.limits import MOST_PATCHES
from vit.reducers.base import (
    LEAST_LOGIT,
    Context,
    Reducer,
    Reduction,
    at_least_fp32,
    check_range,
    is_captured,
)
from vit.reducers.groups import image_indices, packed_rows, places_of
from vit.validation import check_choice

FAR = 4.0  # beyond any cosine distance
_SUPPORT_POWER = 16  # on 1 - distance / FAR, which makes it about exp(-4 · distance)
_MILD_SHARPNESS = 50  # Up to this, real tokens' shares are not denormal, and so they need no floor.
_PRUNED_MASS_POWER = 0.5  # A token that is kept as it is stands for its neighbours only in part.


class AdaptiveMerger(Reducer):
    """Picks the M tokens that would cost most to lose, and shares all tokens out among them.

    It has no parameters, so it needs no training.

    Args:
        sharpness: the factor on cosine similarity, in the softmax over the M queries.
        query_power: a token's claim to be a query is its mass, times the attention that each of
            its patches gets to this power.
        value_power: the same, for its weight in a merged token.
        mass_power: a merged token goes on with its mass to this power.
        rounds: the steps in which the N candidates are thinned to M. More take longer.
        keep_norm: give a merged token the mean length of its parts, which averaging shortens.
        prune_until: the share of the encoder's depth in which the queries go on as they are.
            There `mass_power` is at most 0.5.
        contrast_power: salience is multiplied by a token's distance from the plain mean of the N
            tokens, to this power.
        support: the share of its claim that a token adds to an identical, stronger one's, in the
            first round. It adds less to one that lies further away.
    """

    before_mlp = True
    needs_importance: Importance = True

    def __init__(
        self,
        dim: int,
        num_tokens: int,
        sharpness: float = 50.0,
        query_power: float = 0.6,
        value_power: float = 0.7,
        mass_power: float = 0.9,
        rounds: int = 1,
        keep_norm: bool = True,
        prune_until: float = 0.25,
        contrast_power: float = 1.0,
        support: float = 1.0,
    ) -> None:
        super().__init__(dim, num_tokens)
        check_range("sharpness", sharpness, 10_000)
        check_range("query_power", query_power, 2)
        check_range("value_power", value_power, 2)
        check_range("mass_power", mass_power, 1)
        check_range("prune_until", prune_until, 1)
        check_range("contrast_power", contrast_power, 2)
        check_range("support", support, 1)
        if type(rounds) is not int or not 1 <= rounds <= MOST_PATCHES:
            raise ValueError(
                f"rounds = {rounds!r} is not allowed: expected a whole number in 1..{MOST_PATCHES}"
            )
        check_choice("keep_norm", keep_norm, (True, False))
        self.sharpness = sharpness
        self.query_power = query_power
        self.value_power = value_power
        self.mass_power = mass_power
        self.rounds = rounds
        self.keep_norm = keep_norm
        self.prune_until = prune_until
        self.contrast_power = contrast_power
        self.support = support

    def reduce(self, tokens: Tensor, context: Context) -> Reduction:
        dtype, values = tokens.dtype, tokens.to(context.product_dtype or tokens.dtype)
        tokens, mass = at_least_fp32(tokens), at_least_fp32(context.mass_or_ones(tokens))
        closeness, images = self._closeness(values), image_indices(tokens)
        with torch.no_grad():
            salience = self._salience(tokens, mass, context.importance).detach()
            claims = mass * salience.pow(self.query_power)
            queries = self._choose_queries(closeness, claims, images)
        shares = self._shared_out(mass, packed_rows(closeness, images, queries))
        received = shares.sum(dim=2)
        if context.place <= self.prune_until:
            chosen = None
            if context.wants_assignment:
                chosen = (queries[..., None] == places_of(tokens)[:, None]).to(mass)
            power = min(self.mass_power, _PRUNED_MASS_POWER)
            return Reduction(tokens[images, queries].to(dtype), received.pow(power), chosen)

        weights = shares * salience.pow(self.value_power).unsqueeze(1)
        weights = weights / weights.sum(dim=2, keepdim=True)
        merged = torch.bmm(weights.to(values.dtype), values).to(tokens.dtype)
        if self.keep_norm:
            length = (weights * vector_norm(tokens, dim=2).unsqueeze(1)).sum(dim=2, keepdim=True)
            merged = merged * (length / vector_norm(merged, dim=2, keepdim=True).clamp_min(1e-6))
        return Reduction(merged.to(dtype), received.pow(self.mass_power), weights)

    def _salience(self, tokens: Tensor, mass: Tensor, importance: Tensor | None) -> Tensor:
        """(B, N): the attention to each of a token's patches times its contrast."""
        each = torch.ones_like(mass) if importance is None else importance / mass
        if self.contrast_power:
            contrast = vector_norm(tokens - tokens.mean(dim=1, keepdim=True), dim=2)
            each = each * (contrast if self.contrast_power == 1 else contrast**self.contrast_power)
        return each.clamp_min(1e-12)

    @property
    def _farthest(self) -> float:
        """`FAR` in the units of `_closeness`. At sharpness 0, nothing could be chosen."""
        return FAR * max(self.sharpness, 1e-20)

    def _closeness(self, tokens: Tensor) -> Tensor:
        """(B, N, N): sharpness · (FAR - cosine distance). It is positive, and serves as logits."""
        directions, unit = F.layer_norm(tokens, [self.dim]), self._farthest / FAR
        products = at_least_fp32(torch.bmm(directions, directions.transpose(1, 2)))
        return torch.rsub(products, unit * (FAR - 1), alpha=-unit / self.dim)

    def _choose_queries(self, closeness: Tensor, claims: Tensor, images: Tensor) -> Tensor:
        """(B, M): indices of tokens.

        A candidate is worth its claim times its distance to the nearest one with a stronger claim.
        Each round drops the least worthy, whose claims pass to the survivors near them.
        """
        count, farthest = int(claims.shape[1]), self._farthest
        surplus = max(0, count - self.num_tokens)
        # Ranks, because identical patches have equal claims and one of them must prevail. They
        # lie further apart than any closeness.
        top = 2 * farthest * count
        ladder = torch.linspace(0, top, count, dtype=claims.dtype, device=claims.device)
        ladder = ladder.expand_as(claims)

        def worthiest(pooled: Tensor, nearness: Tensor, done: int) -> Tensor:
            worth = torch.addcmul(pooled, pooled, nearness, value=-1)
            return worth.topk(count - surplus * done // self.rounds, dim=1).indices

        ranks = _ranks(claims, ladder)
        nearest, stronger = _from_stronger(closeness, ranks, ranks).max(dim=1)
        nearness = nearest / farthest
        given = claims * nearness.pow(_SUPPORT_POWER)
        given = given if self.support == 1 else self.support * given
        kept = worthiest(claims.scatter_add(1, stronger, given), nearness, 1)
        for done in range(2, self.rounds + 1):
            from_kept = packed_rows(closeness, images, kept)
            pooled = self._shared_out(claims, from_kept).sum(dim=2)
            ranks = _ranks(pooled, ladder[:, : kept.shape[1]])
            nearest = _from_stronger(from_kept, ranks, claims.scatter(1, kept, ranks)).amax(dim=1)
            kept = kept.gather(1, worthiest(pooled, nearest.gather(1, kept) / farthest, done))
        return kept

    def _shared_out(self, amounts: Tensor, logits: Tensor) -> Tensor:
        """(B, M, N): each token's amount (B, N), divided by a softmax over the M queries."""
        if self.sharpness > _MILD_SHARPNESS:
            logits = logits.maximum(logits.amax(dim=1, keepdim=True) + LEAST_LOGIT)
        return logits.softmax(dim=1) * amounts.unsqueeze(1)


def _from_stronger(closeness: Tensor, row_ranks: Tensor, column_ranks: Tensor) -> Tensor:
    """`closeness` where the row ranks higher than the column. Elsewhere it is 0 or less."""
    # On a CPU this is faster than a mask.
    ceiling = row_ranks.unsqueeze(2) - column_ranks.unsqueeze(1)
    return ceiling.clamp_max_(closeness)


def _ranks(claims: Tensor, ladder: Tensor) -> Tensor:
    """(B, N): `ladder`'s first step for the weakest. Of equal claims, the later ranks higher."""
    if not is_captured():
        return claims.scatter(1, claims.argsort(dim=1, stable=True), ladder)
    # A stable sort does not export to ONNX, so count the claims that each one beats.
    places = torch.arange(int(claims.shape[1]), device=claims.device)
    own, other = claims[:, :, None], claims[:, None, :]
    beaten = ((own > other) | ((own == other) & (places[:, None] > places))).sum(dim=2)
    return ladder.gather(1, beaten)
