"""Draw docs/adaptive.png, by running `adaptive` on a toy image: python -m tools.draw_adaptive"""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from vit.reducers.adaptive import AdaptiveMerger
from vit.reducers.base import Context

PICTURE = Path(__file__).parents[1] / "docs" / "adaptive.png"
SCENE = (
    "........oo",
    "........oo",
    "..........",
    "....rrr...",
    "...rrrrb..",
    "..rrrrr...",
    "....rr....",
    "gggggggggg",
    "gggggggggg",
    "gggggggggg",
)
# Each letter's colour, and the attention that the class token pays to a patch of it.
PARTS = {
    ".": ((0.62, 0.80, 0.95), 1.0),  # sky
    "g": ((0.35, 0.65, 0.30), 1.5),  # grass
    "o": ((0.98, 0.85, 0.25), 2.0),  # sun
    "r": ((0.85, 0.25, 0.20), 8.0),  # bird
    "b": ((0.35, 0.15, 0.45), 12.0),  # beak
}
SIDE, QUERIES = len(SCENE), 5


class WatchedMerger(AdaptiveMerger):
    """Keeps the steps that a `Reduction` does not show."""

    def _choose_queries(self, closeness: Tensor, claims: Tensor, images: Tensor) -> Tensor:
        self.claims, self.queries = claims, super()._choose_queries(closeness, claims, images)
        return self.queries


def toy_image() -> tuple[Tensor, Tensor]:
    """The patches' colours (N, 3), and their attention (N)."""
    torch.manual_seed(0)
    parts = [PARTS[letter] for letter in "".join(SCENE)]
    colours, attention = (torch.tensor(each) for each in zip(*parts, strict=True))
    attention = attention * (1 + 0.3 * torch.rand_like(attention))
    return (colours + 0.015 * torch.randn_like(colours)).clamp(0, 1), attention / attention.sum()


def write(axes: Axes, patch: int, text: str) -> None:
    box = {"boxstyle": "circle,pad=0.15", "facecolor": "white", "linewidth": 0.6}
    axes.text(patch % SIDE, patch // SIDE, text, ha="center", va="center", size=8, bbox=box)


def draw() -> Figure:
    colours, attention = toy_image()
    # A token is its colour and the opposite one, so that LayerNorm leaves the colours apart.
    tokens = torch.cat([colours, 1 - colours], dim=1)
    merger = WatchedMerger(6, QUERIES, prune_until=0.25, contrast_power=1)
    context = Context(importance=attention[None], wants_assignment=True)
    merged, mass, weights = merger.reduce(tokens[None], context)
    assert mass is not None
    assert weights is not None
    queries = merger.queries[0].tolist()

    figure = Figure(figsize=(10, 2.9), layout="constrained")
    claims, chosen, shares, outputs = figure.subplots(1, 4)
    shown = claims.imshow(merger.claims.view(SIDE, SIDE), cmap="Greys", vmin=0)
    figure.colorbar(shown, ax=claims, shrink=0.7, pad=0.02)
    claims.set(title="1. Weigh the tokens", xlabel="Each patch's claim")

    chosen.imshow(colours.view(SIDE, SIDE, 3))
    chosen.set(title="2. Choose the queries", xlabel=f"The image, and its {QUERIES} queries")
    for number, patch in enumerate(queries, start=1):
        write(chosen, patch, str(number))

    shares.imshow(colours.view(SIDE, SIDE, 3), alpha=0.5)
    shares.set(title="3. Share the tokens out", xlabel="Each patch's main query")
    for patch, query in enumerate(weights[0].argmax(dim=0).tolist()):
        shares.text(patch % SIDE, patch // SIDE, str(query + 1), ha="center", va="center", size=8)

    outputs.set(xlim=(-0.5, SIDE - 0.5), ylim=(SIDE - 0.5, -0.5), aspect="equal")
    outputs.set(title="4. Merge", xlabel=f"The {QUERIES} tokens that go on")
    for index, (token, weight) in enumerate(zip(merged[0], mass[0], strict=True)):
        row = 2 * index + 0.5
        outputs.add_patch(Rectangle((1.8, row - 0.7), 1.4, 1.4, color=token[:3].tolist()))
        outputs.text(0.8, row, str(index + 1), ha="center", va="center")
        outputs.text(3.9, row, f"mass {weight:.1f}", va="center")

    for axes in (claims, chosen, shares, outputs):
        axes.set(xticks=[], yticks=[])
    return figure


if __name__ == "__main__":
    draw().savefig(PICTURE, dpi=130)
