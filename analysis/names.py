"""Name variants as a paper would ("PatchMerger, block 3, M = 8"), and find them by name."""

import difflib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from analysis.design import USUAL_SHARE, Design, differing, distinguishing
from analysis.grouping import group_by
from analysis.methods import UNMERGED, methods_for
from analysis.schema import PlanRecord
from analysis.text import printable
from analysis.variants import (
    ALWAYS_NAMED,
    CASCADE,
    DATASET,
    IMAGE_SIZE,
    PER_BLOCK,
    PLACEMENT,
    SEARCH_BUDGET,
    Value,
    Variant,
    key_order,
    show,
    show_budget,
)

_PATTERNS = {
    "patch_size": "patch {}",
    "merge_after": "block {}",
    "merge_tokens": "M = {}",
    "softmax_over": "over {}",
    SEARCH_BUDGET: "within {}",
    "search_sizes": "at {} px",
    "width": "width {}",
    "fit.steps": "{} steps of fitting",
    "train.epochs": "{} epochs",
    "train.distill": "distilled at {}",
    IMAGE_SIZE: "{} px",
    DATASET: "{}",
}
_PHRASES: dict[tuple[str, Value], str] = {
    (CASCADE, True): "in a cascade",
    ("search", True): "searched",
    ("search_sizes", ()): "at any size",
    ("afterwards", True): "added afterwards",
    ("eval.probe", "knn"): "k-NN",
    ("softmax_over", "slots"): "slots",
}
# These are named even if all variants share them, or a reader would assume the usual value.
_NAMED_IF_SET = (CASCADE, "afterwards", "fit.images", "train.distill", PER_BLOCK, "search")
# These have no usual value, so if they vary, every variant names its own.
_NAMED_FOR_ALL = (DATASET, "pretrained", "softmax_over")
MOST_SERIES = 6  # Past this many, a legend no longer tells a method's forms apart.


class Names:
    """Names each variant by only what a reader needs to tell it from the study's others."""

    def __init__(self, design: Design) -> None:
        self._design = design
        self.methods = methods_for(variant.method for variant in design.variants)
        self._own_names: dict[Variant, str] = {}
        self._renamed: set[Variant] = set()
        self._words: dict[Variant, dict[str, str]] = {}
        self._backbones = _short_names({v.settings["pretrained"] for v in design.variants})
        # A backbone's name stands for its patch size, unless the study changes that.
        self._names_patch = "patch_size" in distinguishing(
            design.variants, ["pretrained", "patch_size"]
        )

        extras = [key for key in design.varying if key not in ALWAYS_NAMED]
        of_reducer = list(filter(design.is_reducer_key, extras))
        of_model = distinguishing(design.variants, set(extras) - set(of_reducer))
        for users in group_by(design.variants, lambda variant: variant.reducer).values():
            useful = {*of_model, *distinguishing(users, of_reducer)}
            # Without its own argument, a variant would pass for the reducer's usual form.
            # It may differ although no grid sets it, if its default has changed.
            arguments = {k for k in differing(users, of_reducer) if k.startswith("reducer_args.")}
            usual = _usual_arguments(users)
            for variant in users:
                keys = useful & {*variant.varied, *_NAMED_FOR_ALL} | arguments
                keys -= {key for key, _ in usual & variant.settings.items()}
                keys.add(SEARCH_BUDGET)
                keys |= {key for key in _NAMED_IF_SET if variant.settings.get(key)}
                if variant.settings.get("softmax_over") == "slots" or "fit.images" in keys:
                    keys.add("softmax_over")
                in_order = [*ALWAYS_NAMED, *sorted(keys - variant.implied, key=key_order)]
                self._words[variant] = {key: self._word(key, variant) for key in in_order}
        self._shorten_schedules()

    def full(self, variant: Variant, without: Collection[str] = ()) -> str:
        if variant in self._own_names and not without:
            return self._own_names[variant]
        words = self._words[variant]
        keys = sorted(words, key=lambda key: not variant.is_reducer_key(key))
        return ", ".join(words[key] for key in keys if words[key] and key not in without)

    def backbone(self, variant: Variant, without: Collection[str] = ()) -> str:
        """Return the part of the name that describes the model, the data and the recipe."""
        return self.full(variant, {*filter(variant.is_reducer_key, self._words[variant]), *without})

    def family(self, variant: Variant) -> str:
        """Return the name of the variant's method, without the numbers that set its cost."""
        of_family = variant.family_keys(self._words[variant])
        return self.full(variant, self._words[variant].keys() - of_family)

    def method(self, variant: Variant, keys: Iterable[str] = ()) -> str:
        """Name the method alone, with these of its settings, however its schedule came about."""
        is_titled = variant in self._renamed or not variant.is_plain
        title = self._words[variant]["reducer"] if is_titled else self.methods[variant.method].title
        words = (self._word(key, variant) for key in (CASCADE, *keys))
        return ", ".join([title, *filter(None, words)])

    def pretrained(self, variant: Variant) -> str:
        """Name the pretrained model that the variant starts from."""
        return self._word("pretrained", variant) or self.full(variant)

    def line(self, variants: Sequence[Variant], without: Collection[str] = ()) -> str:
        """Name variants that differ only in `without`, in a panel that names their model."""
        first = variants[0]
        if len(variants) == 1 and first in self._own_names:
            return self._own_names[first]
        shared = self._words[first].items() & self._words[first.anchor].items()
        of_panel = {key for key, _ in shared if not first.is_reducer_key(key)}
        return self.full(first, {*of_panel, *without})

    def legend(self, variants: Collection[Variant]) -> dict[Variant, str]:
        """Name the curve against FLOPs that each variant belongs to."""
        is_crowded = len({variant.family for variant in variants}) > MOST_SERIES

        def entry(variant: Variant) -> str:
            if variant in self._own_names:
                return self._own_names[variant]
            if not (variant.is_plain or is_crowded):
                return self.family(variant)
            return self.method(variant)

        return {variant: entry(variant) for variant in variants}

    def rename(self, variants: Collection[Variant], text: str, whole: bool) -> None:
        """Put a user's text in place of the `whole` name, or else of the method's title.

        Where the variants are of several methods, the text goes before their titles.
        """
        is_mixed = len({variant.reducer for variant in variants}) > 1
        self._renamed.update(variants)
        for variant in variants:
            words = self._words[variant]
            if whole:
                self._own_names[variant] = text
            else:
                words["reducer"] = f"{text}: {words['reducer']}" if is_mixed else text

    def rename_backbone(self, source: str, text: str) -> bool:
        """Call a pretrained model by a user's text, and say whether the study has that model."""
        if source not in self._backbones:
            return False
        self._backbones[source] = text
        for variant, words in self._words.items():
            if "pretrained" in words:
                words["pretrained"] = self._word("pretrained", variant)
        return True

    def from_grid(self, variant: Variant, grid: str) -> str:
        """Name a grid's only variant by that grid, unless the user has renamed the variant."""
        if variant in self._renamed:
            return self.full(variant)
        title = self.methods[variant.method].title
        if variant.implied and "fitted" not in grid.lower():
            # A grid may call the fitted form by the published form's title.
            return grid.replace(title.removeprefix("Fitted "), title)
        return grid

    def _word(self, key: str, variant: Variant) -> str:
        value = variant.settings.get(key)
        if value is None or (key == "patch_size" and not self._names_patch):
            return ""
        if key == "search" and variant.settings.get(CASCADE):  # Every cascade is searched.
            return ""
        if (key, value) in _PHRASES:
            return _PHRASES[key, value]
        if key == "reducer":
            return self.methods[UNMERGED if variant.is_plain else variant.method].title
        if key == "merge_after" and isinstance(value, tuple):
            return f"{len(value)} stages"
        if key == "merge_tokens" and isinstance(value, tuple):
            return f"to {show(value[-1])} tokens"
        if key == "depth":
            return f"{value} block{'s' * (value != 1)}"
        if key == "fit.images" and value:
            if len({each for each in self._values(key) if each}) > 1:
                return f"fitted on {value} images"
            return "" if "fitted" in variant.reducer else "after a fit"
        if key == "pretrained":
            return self._backbones[value]
        if key in _PATTERNS:
            return _PATTERNS[key].format(show(value))
        name = key.removeprefix("reducer_args.").removeprefix("train.").replace("_", " ")
        if isinstance(value, bool):
            return name if value else f"no {name}"
        return f"{name} = {show(value)}"

    def _values(self, key: str) -> Iterable[Value]:
        return (variant.settings.get(key) for variant in self._design.variants)

    def _shorten_schedules(self) -> None:
        """Give a budget in place of its schedule, and say more only where two names are alike."""
        outlined = {variant: dict(words) for variant, words in self._words.items()}
        for variant, words in self._words.items():
            if variant.budget and not (variant.is_plain or variant.merges_once):
                words |= dict.fromkeys(words.keys() & {*PLACEMENT, PER_BLOCK}, "")
                words[SEARCH_BUDGET] = _PATTERNS[SEARCH_BUDGET].format(show_budget(variant.budget))
        for alike in group_by(self._words, self.full).values():
            for key in differing(alike, [*PLACEMENT, PER_BLOCK]):
                for variant in alike:
                    self._words[variant][key] = outlined[variant].get(key, "")
        patterns = {"merge_after": "blocks {}", "merge_tokens": "M = {}"}
        for alike in group_by(self._words, self.full).values():
            for key in distinguishing(alike, PLACEMENT):
                for variant in alike:
                    self._words[variant][key] = patterns[key].format(show(variant.settings[key]))


def _usual_arguments(users: list[Variant]) -> set[tuple[str, Value]]:
    """Return the arguments that most variants of a reducer share, which need no naming."""
    held = Counter(item for variant in users for item in variant.settings.items())
    return {
        (key, value)
        for (key, value), count in held.items()
        if key.startswith("reducer_args.") and count > USUAL_SHARE * len(users)
    }


def _short_names(sources: set[Value]) -> dict[Value, str]:
    """Drop the owner from the Hub's names, and the tag from timm's, if they then still differ."""
    short = {}
    for source in sources:
        owner, _, name = show(source).rpartition("/")
        short[source] = name.partition(".")[0] if owner == "timm" else name
    return short if len({*short.values()} - {""}) == len(short) else {s: show(s) for s in sources}


class Selection:
    """Finds the variants that a word stands for in `labels`, `include` and `focus` of `[report]`.

    A word is a variant's key, id or name, a grid's name, a method, or a pattern for keys.
    """

    def __init__(self, variants: list[Variant], names: Names, plans: list[PlanRecord]) -> None:
        self._keys = {variant: printable(variant.key) for variant in variants}
        recorded = group_by(variants, lambda variant: variant.cost.settings.model.reducer)
        methods: dict[str, list[Variant]] = {}
        grids: dict[str, list[Variant]] = {}
        singles: dict[str, list[Variant]] = {}
        for variant in variants:
            title = names.methods[variant.method].title
            for word in {variant.method, title, variant.family, variant.reducer}:
                methods.setdefault(printable(word), []).append(variant)
            for word in {grid for plan in plans for grid in plan.grids_of(variant.id)}:
                grids.setdefault(printable(word), []).append(variant)
            for word in {variant.id, self._keys[variant], printable(names.full(variant))}:
                singles.setdefault(word, []).append(variant)
        # Where a word has two meanings, the more specific one wins.
        self._meanings = recorded | methods | grids | singles
        self._one_variant = {word for word, found in (grids | singles).items() if len(found) == 1}

    def variants(self, word: str) -> list[Variant]:
        if found := self._meanings.get(_tidy(word)):
            return found
        return [variant for variant, key in self._keys.items() if fnmatchcase(key, _tidy(word))]

    def add_alias(self, word: str, variants: Collection[Variant]) -> None:
        self._meanings.setdefault(_tidy(word), list(variants))

    def is_one_variant(self, word: str) -> bool:
        return _tidy(word) in self._one_variant

    def unknown_word_message(self, word: str) -> str:
        nearest = difflib.get_close_matches(word, self._meanings, n=1, cutoff=0)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else "."
        return f"[report] names {word!r}, which is not a variant, grid or method here{hint}"


def _tidy(word: str) -> str:
    return printable(word).strip()
