"""The tokens on their way through an encoder, and the step at which a reducer merges them."""

import functools
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vit.attention import Attended
from vit.reducers.base import Context, Reducer, Reduction, at_least_fp32
from vit.reducers.groups import rows


@dataclass(slots=True)  # Nothing changes one in place, but freezing it would make it slow to build.
class TokenSequence:
    tokens: Tensor  # (B, T, D): the class token, the extra tokens, and then the patch tokens
    class_tokens: int
    grid: tuple[int, int]  # the rows and columns of patches in the images
    extra_tokens: int = 0  # a distillation token and registers
    is_merged: bool = False
    mass: Tensor | None = None  # (B, T): the number of patches that each token stands for
    proportional_attention: bool = True
    # To have these two collected, start them as () and {} in place of None.
    assignments: tuple[Tensor, ...] | None = None  # one (B, M, N) for each merge so far
    losses: dict[str, Tensor] | None = None  # what reducers give to `Context.add_loss`
    infers_assignments: bool = False  # If a reducer returns none, guess it by similarity.
    # For each merge so far whose count varies by image, the patch tokens that each image kept.
    counts: tuple[list[int], ...] = ()

    def with_tokens(self, tokens: Tensor) -> "TokenSequence":
        """As `replace`, in a fraction of the time, which matters at batch 1."""
        return TokenSequence(
            *(tokens, self.class_tokens, self.grid, self.extra_tokens, self.is_merged, self.mass),
            *(self.proportional_attention, self.assignments, self.losses, self.infers_assignments),
            self.counts,
        )

    @property
    def is_padded(self) -> bool:
        return bool(self.counts) and len(set(self.counts[-1])) > 1

    @property
    def prefix_tokens(self) -> int:
        return self.class_tokens + self.extra_tokens

    @property
    def patches(self) -> Tensor:
        return self.tokens[:, self.prefix_tokens :]

    @property
    def patch_mass(self) -> Tensor | None:
        return None if self.mass is None else self.mass[:, self.prefix_tokens :]

    @property
    def attention_mass(self) -> Tensor | None:
        """The mass that weights attention in the next block."""
        if self.mass is None or self.proportional_attention:
            return self.mass
        return (self.mass != 0).to(self.mass.dtype) if self.is_padded else None

    @property
    def assignment(self) -> Tensor:
        """(B, M, N): the weight of each of the image's patches in each token that is left."""
        # From the last stage back, so that every product has only M rows.
        stages = [stage.float() for stage in reversed(self.assignments or ())]
        return functools.reduce(torch.matmul, stages)

    def reduced_by(
        self,
        reducer: Reducer,
        place: float,
        attended: Attended | None = None,
        values: Tensor | None = None,
    ) -> "TokenSequence":
        """Merge the patch tokens. The class token and the extra tokens bypass the reducer.

        `place` is the block's number over the encoder's depth, and `attended` is what that block's
        attention found, from `values` (B, T, D). Nothing here depends on whose block it is.
        """
        first, patches = self.prefix_tokens, self.patches
        keys = attended.keys if attended and reducer.needs_keys else None
        importance = attended.importance if attended else None
        value_norms = None
        if values is not None and reducer.needs_value_norms:
            value_norms = at_least_fp32(values[:, first:]).norm(dim=2)
        context = Context(
            grid=None if self.is_merged else self.grid,
            class_token=self.tokens[:, :1] if self.class_tokens else None,
            mass=self.patch_mass,
            keys=None if keys is None else keys[:, :, first:].to(self.tokens),
            importance=None if importance is None else importance[:, first:],
            value_norms=value_norms,
            wants_assignment=self.assignments is not None,
            product_dtype=attended.keys.dtype if attended else None,
            losses=self.losses,
            place=place,
        )
        merged, mass, assignment = _checked(reducer(patches, context), reducer, patches)
        if context.wants_assignment and assignment is None:
            if not self.infers_assignments:
                raise ValueError(f"{reducer.name} does not return its assignment")
            masses = (context.mass, mass) if reducer.varies_by_image else ()
            assignment = _by_similarity(patches, merged, *masses)
        counts = self.counts
        if reducer.varies_by_image:
            wanted = assignment if context.wants_assignment else None
            (merged, mass, assignment), kept = _trimmed(Reduction(merged, mass, wanted), reducer)
            counts = (*counts, kept)
        assignments = self.assignments
        if assignments is not None and assignment is not None:
            assignments = (*assignments, assignment)
        return TokenSequence(
            torch.cat([self.tokens[:, :first], merged.to(self.tokens.dtype)], dim=1),
            self.class_tokens,
            self.grid,
            self.extra_tokens,
            is_merged=True,
            mass=None if mass is None else torch.constant_pad_nd(mass, (first, 0), 1.0),
            proportional_attention=reducer.proportional_attention,
            assignments=assignments,
            losses=self.losses,
            infers_assignments=self.infers_assignments,
            counts=counts,
        )


def _checked(reduction: Reduction, reducer: Reducer, patches: Tensor) -> Reduction:
    merged, mass, _ = reduction
    if merged.ndim != 3 or merged.shape[::2] != patches.shape[::2]:
        raise ValueError(
            f"{reducer.name} turned tokens of shape {tuple(patches.shape)} into "
            f"{tuple(merged.shape)}; a reducer maps (B, N, D) to (B, M, D)"
        )
    if mass is not None and mass.shape != merged.shape[:2]:
        raise ValueError(
            f"{reducer.name} returned a mass of shape {tuple(mass.shape)}, "
            f"not {tuple(merged.shape[:2])}"
        )
    return reduction


def _trimmed(reduction: Reduction, reducer: Reducer) -> tuple[Reduction, list[int]]:
    """Move the padding to the end, and cut it to the batch's longest. Also give each count.

    What is left of it becomes zeros, so that nothing in it can reach an output or a gradient.
    """
    tokens, mass, assignment = reduction
    if mass is None:
        raise ValueError(f"{reducer.name} varies by image, so it must return a mass")
    counts: list[int] = (mass != 0).sum(dim=1).tolist()
    if wrong := [count for count in counts if not 1 <= count <= reducer.num_tokens]:
        raise ValueError(
            f"{reducer.name} kept {wrong[0]} tokens of an image, and not 1..{reducer.num_tokens}"
        )
    order = (mass == 0).byte().argsort(dim=1, stable=True)[:, : max(counts, default=1)]
    mass = mass.gather(1, order)
    is_real = mass != 0

    def real_rows(matrices: Tensor) -> Tensor:
        return rows(matrices, order).where(is_real[..., None], 0)

    assignment = None if assignment is None else real_rows(assignment)
    return Reduction(real_rows(tokens), mass.where(is_real, 0), assignment), counts


def _by_similarity(
    inputs: Tensor, outputs: Tensor, mass_in: Tensor | None = None, mass_out: Tensor | None = None
) -> Tensor:
    """(B, M, N): each input goes wholly to the output that is nearest to it by cosine.

    Tokens whose mass is zero take no part.
    """
    directions = F.normalize(outputs.detach().float(), dim=2)
    likeness = directions @ inputs.detach().float().mT
    if mass_out is not None:
        likeness = likeness.masked_fill(mass_out[..., None] == 0, -torch.inf)
    nearest = likeness.argmax(dim=1, keepdim=True)
    members = (nearest == torch.arange(outputs.shape[1], device=nearest.device)[:, None]).float()
    if mass_in is not None:
        members = members * (mass_in[:, None] != 0)
    return members / members.sum(dim=2, keepdim=True).clamp_min(1)


class Merge:
    """Runs a reducer that sits inside a block, or that reads the block's keys or attention.

    The block calls `after_attention`, and the encoder then calls `after_block`. A block returns
    only its tokens, as hooks and wrappers expect, so this object carries the new masses out of it.
    """

    def __init__(self, reducer: Reducer, sequence: TokenSequence, place: float) -> None:
        self.reducer, self.sequence, self.place = reducer, sequence, place
        self.ran_without_gradients = False
        self.values: Tensor | None = None

    def reading_values(self, block: nn.Module) -> AbstractContextManager[object]:
        """A context that takes the values from the block as it runs, if the reducer needs them."""
        if not self.reducer.needs_value_norms:
            return nullcontext()
        thread = threading.get_ident()

        def keep(module: nn.Module, inputs: Any, projected: Tensor) -> None:
            if threading.get_ident() == thread:  # Other threads may be running the same block.
                self.values = projected.detach().chunk(3, dim=2)[2]

        return block.get_submodule("attn.qkv").register_forward_hook(keep)

    def after_attention(self, tokens: Tensor, attended: Attended) -> Tensor:
        """The tokens that enter the MLP. Activation checkpointing calls this a second time."""
        halfway = self.sequence.with_tokens(tokens)
        if halfway.losses is not None:
            halfway = replace(halfway, losses=dict(halfway.losses))
        if self.reducer.before_mlp:
            halfway = halfway.reduced_by(self.reducer, self.place, attended, self.values)
        self.halfway, self.attended = halfway, attended
        if self.ran_without_gradients:
            self._refuse_lost_gradients()
        self.ran_without_gradients = not torch.is_grad_enabled()
        return halfway.tokens

    def after_block(self, tokens: Tensor) -> TokenSequence:
        """The sequence that goes on to the next block, given this block's output."""
        sequence = self.halfway.with_tokens(tokens)
        if self.sequence.losses is not None:
            self.sequence.losses.update(sequence.losses or {})
            sequence = replace(sequence, losses=self.sequence.losses)
        if self.reducer.before_mlp:
            return sequence
        return sequence.reduced_by(self.reducer, self.place, self.attended, self.values)

    def _refuse_lost_gradients(self) -> None:
        """Reentrant checkpointing gives gradients only to what the block returns."""
        beside = [self.halfway.mass, *(self.halfway.losses or {}).values()]
        beside += [] if self.reducer.before_mlp else [self.attended.keys]
        if any(each is not None and each.requires_grad for each in beside):
            raise RuntimeError(
                f"reentrant checkpointing would lose some of {self.reducer.name}'s gradients; "
                "checkpoint its block with use_reentrant=False"
            )
