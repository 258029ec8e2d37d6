"""Each method's title, colour and marker, and its part in head-to-head comparisons."""

import zlib
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

UNMERGED, SHALLOWER, LOWER_RESOLUTION = "unmerged", "shallower ViT", "lower resolution"
Marker = str | tuple[int, int, float]  # matplotlib's; (n, 1, angle) is a star of n points


class Role(IntEnum):
    """A method is compared with every method of a later role. Tables list them in this order."""

    SUBJECT = 0
    CANDIDATE = 1
    RIVAL = 2


class Method(NamedTuple):
    title: str
    colour: str
    marker: Marker
    role: Role = Role.RIVAL


# Most colours are from Okabe and Ito's and Paul Tol's palettes for colour-blind readers. In grey,
# the markers tell the methods apart.
METHODS = {
    UNMERGED: Method("Unmerged", "#000000", "o"),
    "patchmerger": Method("PatchMerger", "#0072b2", "s", Role.SUBJECT),
    "patchmerger_fitted": Method("Fitted PatchMerger", "#6a3d9a", (4, 1, 45), Role.SUBJECT),
    "adaptive": Method("Adaptive", "#d55e00", "D", Role.CANDIDATE),
    "tokenlearner": Method("TokenLearner", "#ee99aa", (6, 1, 0), Role.CANDIDATE),
    "tome": Method("ToMe", "#009e73", "^"),
    "topk": Method("Top-k", "#cc79a7", "v"),
    "mctf": Method("MCTF", "#56b4e9", (4, 1, 0)),
    "tofu": Method("ToFu", "#225522", "p"),
    "evit": Method("EViT", "#ee3377", (3, 1, 0)),
    "atc": Method("ATC", "#663333", "h"),
    "diffrate": Method("DiffRate", "#004488", (3, 1, 180)),
    "transforming": Method("Token Transforming", "#997700", (5, 0, 180)),
    "ats": Method("ATS", "#a020f0", (5, 1, 180)),
    "avgpool": Method("Average pooling", "#e69f00", "P"),
    "random": Method("Random dropping", "#999933", "X"),
    SHALLOWER: Method("Fewer blocks", "#777777", "<"),
    LOWER_RESOLUTION: Method("Lower resolution", "#777777", ">"),
}
_SPARE_STYLES: list[tuple[str, Marker]] = [
    ("#882255", "*"),
    ("#332288", (7, 1, 0)),
    ("#44aa99", (8, 1, 0)),
    ("#8c510a", "d"),
    ("#aa4499", "H"),
]


def role_of(method: str) -> Role:
    """Return a method's role. A user's own reducer is a candidate."""
    return METHODS[method].role if method in METHODS else Role.CANDIDATE


def methods_for(names: Iterable[str]) -> dict[str, Method]:
    """Return METHODS, with a row for each of a user's own reducers among `names`.

    Such a reducer's style follows from its name, unless another of them has taken that style.
    """
    own = sorted(set(names) - METHODS.keys())
    classes = [name.rpartition(":")[2] for name in own]
    methods = dict(METHODS)
    free: list[tuple[str, Marker]] = []
    for name, title in zip(own, classes, strict=True):
        free = free or list(_SPARE_STYLES)
        wanted = _SPARE_STYLES[zlib.crc32(name.encode(errors="replace")) % len(_SPARE_STYLES)]
        free.remove(style := wanted if wanted in free else free[0])
        methods[name] = Method(title if classes.count(title) == 1 else name, *style, role_of(name))
    return methods
