"""One call of a host. Its blocks hand on plain tensors, and what else is known of them is here.

A `ForwardPass` is made for each call and goes to the blocks as an argument. Nothing is stored on
the host, so calls from several threads, and the repeats that checkpointing makes, stay apart.
"""

import copy
from collections.abc import Callable, Sized
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vit.config import ViTConfig
from vit.embedding import Grid
from vit.hosts.blocks import Layout, UnsupportedHost, run_block
from vit.model import reducers_at_grid
from vit.pooling import mean_pool
from vit.reducers.base import Reducer
from vit.sequence import TokenSequence
from vit.spreading import spread_patches

PLAN = "_reducer_plan"  # the tower's attribute
_NO_TOKENS = torch.empty(0)
_CHANGED_BLOCKS = (
    "the model's blocks do not run in the order that add_reducer found; if you have changed them, "
    "call add_reducer again"
)


class Plan:
    """A tower's reducers. They are not its submodules, so that its own layers stay all it has."""

    def __init__(self, config: ViTConfig, layout: Layout, reducers: dict[int, Reducer]) -> None:
        self.config, self.layout = config, layout
        self.has_buffers = any(True for each in reducers.values() for _ in each.buffers())
        # The host's `train` and `eval` do not reach them.
        self.for_training = {block: each.train() for block, each in reducers.items()}
        self.for_evaluation = {
            block: each.eval() for block, each in copy.deepcopy(reducers).items()
        }


class ForwardPass:
    def __init__(self, tower: nn.Module, grid: Grid, will_spread: bool) -> None:
        self.tower, self.plan = tower, getattr(tower, PLAN)
        config = self.plan.config
        reducers = self.plan.for_training if tower.training else self.plan.for_evaluation
        self.reducers = reducers_at_grid(reducers, config, grid)
        start = TokenSequence(_NO_TOKENS, config.class_tokens, grid, config.extra_tokens)
        # What is known of the tokens after 0, 1, 2... blocks. The tokens themselves are not kept.
        self.states = [
            replace(start, assignments=(), infers_assignments=True) if will_spread else start
        ]

    def through(
        self, block: nn.Module, index: int, tokens: Tensor, checkpoint: Callable[..., Any] | None
    ) -> Tensor:
        """Run `blocks[index]`. `checkpoint` is the host's own function, if that is turned on."""
        self._check_arrival(index, tokens)
        before, reducer = self.states[index], self.reducers.get(index + 1)
        place = (index + 1) / self.plan.config.depth
        layout, collected = self.plan.layout, None if before.assignments is None else ()
        if reducer is not None and self.plan.has_buffers:
            reducer = reducer.to(tokens.device, next(block.parameters()).dtype)

        # Reentrant checkpointing gives gradients only to tensors that are arguments and results.
        def run(tokens: Tensor, mass: Tensor | None) -> tuple[Any, ...]:
            sequence = replace(before, tokens=tokens, mass=mass, assignments=collected)
            after = run_block(block, layout, sequence, reducer, place)
            merged = () if reducer is None else (after.mass, *(after.assignments or ()))
            return after.tokens, *merged

        inputs = tokens, before.mass
        results = checkpoint(run, *inputs) if checkpoint else run(*inputs)
        output: Tensor = results[0]
        state = before
        if reducer is not None:
            mass, *assignment = results[1:]
            counts = before.counts
            if reducer.varies_by_image:
                counts = (*counts, mass[:, before.prefix_tokens :].count_nonzero(dim=1).tolist())
            state = replace(
                before,
                is_merged=True,
                mass=mass,
                counts=counts,
                proportional_attention=reducer.proportional_attention,
                assignments=None
                if before.assignments is None
                else (*before.assignments, *assignment),
            )
        self._keep(index + 1, state)
        return output

    def sequence(self, tokens: Tensor, after: int = -1) -> TokenSequence:
        """`tokens` came out of `after` blocks, or by default the last, and perhaps a norm."""
        return self.states[after].with_tokens(tokens)

    def spread(self, tokens: Tensor, after: int = -1) -> Tensor:
        """(B, T, D) in the host's own shape: the prefix tokens, and then one for each patch."""
        sequence = self.sequence(tokens, after)
        if not sequence.is_merged:
            return tokens
        patches = spread_patches(sequence.patches, sequence)
        return torch.cat([tokens[:, : sequence.prefix_tokens], patches], dim=1)

    def mean(self, tokens: Tensor) -> Tensor:
        """(B, D): the mean of the last patch tokens, weighted by mass."""
        sequence = self.sequence(tokens)
        return mean_pool(sequence.patches, sequence.patch_mass).to(tokens.dtype)

    def check_all_ran(self, blocks: Sized) -> None:
        """A block that was put in later, or that did not get this pass, knew nothing of masses."""
        if len(self.states) <= len(blocks):
            raise UnsupportedHost(_CHANGED_BLOCKS)

    def _check_arrival(self, index: int, tokens: Tensor) -> None:
        if index >= len(self.states):
            raise UnsupportedHost(_CHANGED_BLOCKS)
        start = self.states[0]
        if index == 0 and tokens.shape[1] != start.prefix_tokens + start.grid[0] * start.grid[1]:
            raise UnsupportedHost(
                f"a reducer does not support added or dropped tokens: the first block gets "
                f"{tokens.shape[1]}, and not {start.prefix_tokens} prefix tokens and "
                f"{start.grid[0]} x {start.grid[1]} patches"
            )

    def _keep(self, after: int, state: TokenSequence) -> None:
        """A block comes a second time if the user's own checkpointing is wrapped around it."""
        if after == len(self.states):
            self.states.append(state)
        elif _has_gradients(state) and not _has_gradients(self.states[after]):
            raise RuntimeError(
                "reentrant checkpointing around a block would lose some of the reducer's "
                "gradients; set use_reentrant=False, or use the model's own checkpointing"
            )


def _has_gradients(state: TokenSequence) -> bool:
    beside = (state.mass, *(state.assignments or ()))
    return any(each is not None and each.requires_grad for each in beside)
