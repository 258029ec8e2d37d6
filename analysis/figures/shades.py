"""Tell apart the lines of one method, and keep its hue where that can be done."""

import colorsys
import re
from collections.abc import Mapping, Sequence

import numpy as np
import seaborn as sns
from matplotlib.colors import to_hex, to_rgb

from analysis.figures import style
from analysis.grouping import group_by

MOST_SHADES = 4
MOST_WHITE, MOST_BLACK = 0.35, 0.42  # mixed into the lightest and the darkest shade
SAME_HUE = 0.025  # of the colour wheel; the palette has a dark and a light blue, and two pinks


def distinct_colours(panels: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """A colour for each name, from the one that it wants in each panel, grouped by method.

    Names that want one colour all keep it if no panel has two of them. Otherwise a few get its
    shades, from light to dark. Where there are more, or a shade could pass for another method, the
    first keeps it and the others take colours that no name wants.
    """
    wanted = {name: colour for panel in panels for name, colour in panel.items()}
    spare = (colour for colour in [*style.COLOURS, style.BLACK] if colour not in wanted.values())
    colours: dict[str, str] = {}
    for colour, alike in group_by(wanted, wanted.__getitem__).items():
        names = sorted(alike, key=_by_numbers)
        if all(len(panel.keys() & names) <= 1 for panel in panels):
            own = [colour] * len(names)
        elif len(names) <= MOST_SHADES and _has_its_own_hue(colour, set(wanted.values())):
            own = _shades(colour, len(names))
        else:
            own = [colour, *(next(spare) for _ in names[1:])]
        colours |= zip(names, own, strict=True)
    return colours


def _has_its_own_hue(colour: str, used: set[str]) -> bool:
    hues = {c: colorsys.rgb_to_hls(*to_rgb(c))[0] for c in used - {style.BLACK}}
    return colour in hues and sum(abs(hue - hues[colour]) < SAME_HUE for hue in hues.values()) == 1


def _shades(colour: str, count: int) -> list[str]:
    """Two are the colour itself and a darker one, since light marks are the hardest to see."""
    rgb = np.array(to_rgb(colour))
    stops = [rgb + MOST_WHITE * (1 - rgb), rgb, (1 - MOST_BLACK) * rgb]
    return [to_hex(shade) for shade in sns.blend_palette(stops, max(count, 3))[-count:]]


def _by_numbers(name: str) -> str:
    """Puts M=8 before M=32."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)
