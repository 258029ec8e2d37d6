"""A study's design: which settings vary, and which variant is each one's baseline.

The plan states both. `_complete` supplies them where it does not: for older plans, for records
with no plan, and for several studies in one report.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from analysis.grouping import group_by
from analysis.methods import role_of
from analysis.schema import BUDGET_KEYS, PlannedVariant, PlanRecord
from analysis.variants import (
    ALWAYS_NAMED,
    CASCADE,
    DATASET,
    IDENTITY,
    PER_BLOCK,
    PLACEMENT,
    SEARCH_BUDGET,
    SIZE_KEYS,
    Value,
    Variant,
    key_order,
    value_order,
)

# These choose what is recorded, or rename the data, and change no accuracy.
_BOOKKEEPING = ("eval.sizes", "eval.predictions", "data.source")
# A grid may set these, and variants hold them under another name.
_HELD_AS = {"size": "width", "pretrained_size": "width", "data.source": DATASET}
# Another resolution may change these too, though the images and their splits stay the same.
_FRAMING = (DATASET, "data.stored_size", "data.window_size", "data.trim", "data.crop_rounding")
USUAL_SHARE = 0.6  # A value that more of the variants share may go without saying.


class Design:
    def __init__(
        self, variants: list[Variant], plans: Sequence[PlanRecord] = (), tuned: Collection[str] = ()
    ) -> None:
        """Give each variant its `varied` settings, its `budget` and its `baseline`.

        The `tuned` settings were chosen for each method, so they do not set variants apart.
        """
        self.variants = variants
        self._ignored = {*_BOOKKEEPING, *tuned}
        self._is_one_study = len(plans) <= 1
        self._ranked = {
            name
            for plan in plans
            for grid in plan.report.ranking
            for name in plan.grids.get(grid, [])
        }
        stated = {name: entry for plan in plans for name, entry in plan.variants.items()}
        is_stated = len(plans) == 1 and all(variant.id in stated for variant in variants)
        if is_stated and set(tuned) == set(plans[0].report.tuned):
            by_id = {(v.id, data): v for v in variants for data in (v.data.name, v.dataset)}
            for variant in variants:
                self._apply(variant, stated[variant.id])
                name = stated[variant.id].baseline or ""
                other = by_id.get((name, variant.data.name))
                larger = other if other and other.image_size > variant.image_size else None
                variant.baseline = by_id.get((name, variant.dataset), larger)
            self._find_baselines([v for v in variants if v.id in self._ranked and not v.baseline])
        else:
            self._complete(plans, stated)
        for variant in variants:
            # These stand in for the token counts.
            keys = (PER_BLOCK, CASCADE, "search", SEARCH_BUDGET)
            variant.varied |= {key for key in keys if variant.settings.get(key) is not None}
        self._make_keys_unique()

        named = {*ALWAYS_NAMED, *(key for variant in variants for key in variant.varied)}
        self.varying = differing(variants, named)
        """The settings that the study varies."""
        self.variants = sorted(variants, key=self._order)

    def signature(self, variant: Variant, without: Collection[str] = ()) -> tuple[Value, ...]:
        """Two variants have the same signature if they differ in nothing but `without`."""
        return tuple(variant.settings.get(key) for key in self.varying if key not in without)

    def backbone(self, variant: Variant, without: Collection[str] = ()) -> tuple[Value, ...]:
        """Two variants have the same backbone if only their reducers and `without` differ."""
        of_reducer = filter(self.is_reducer_key, self.varying)
        return self.signature(variant, {*of_reducer, *self._ignored, *without})

    def is_reducer_key(self, key: str) -> bool:
        return any(variant.is_reducer_key(key) for variant in self.variants[:1])

    def _apply(self, variant: Variant, entry: PlannedVariant) -> None:
        keys = {_HELD_AS.get(key, key) for key in entry.varied} - self._ignored
        variant.varied = {key for key in keys if key in variant.settings}
        variant.budget = entry.budget

    def _complete(self, plans: Sequence[PlanRecord], stated: dict[str, PlannedVariant]) -> None:
        """Work out from the records what no single plan states."""
        labels = {run.variant_id: run.label for plan in plans for run in plan.runs if run.label}
        labelled = [v for v in self.variants if v.id in labels and v.id not in stated]
        for variant in self.variants:
            if variant.id in stated:
                self._apply(variant, stated[variant.id])
            elif variant.id in labels:
                self._apply(variant, _read_label(variant, labels[variant.id]))
        # A label also lists a value that the study would have had anyway.
        anyway = {item for v in labelled for item in v.settings.items() if item[0] not in v.varied}
        for variant in labelled:
            variant.varied -= {
                key
                for key, _ in anyway & variant.settings.items()
                if not variant.is_reducer_key(key)
            }
        if len(plans) != 1 or any(v.id not in stated and v.id not in labels for v in self.variants):
            self._name_differences()
        self._find_baselines(self.variants)

    def _model_keys(self) -> set[str]:
        """Return the settings of the model, the data and the recipe that can set variants apart.

        A setting that only some records hold was added later, and is no difference.
        """
        held = Counter(key for variant in self.variants for key in variant.settings)
        shared = {key for key, count in held.items() if count == len(self.variants)}
        return {key for key in shared - self._ignored if not self.is_reducer_key(key)}

    def _name_differences(self) -> None:
        """Name the settings whose values tell the variants apart."""
        keys = {key for variant in self.variants for key in variant.settings}
        keys -= {*ALWAYS_NAMED, *self._ignored}
        of_reducer = set(filter(self.is_reducer_key, keys))
        for users in group_by(self.variants, lambda variant: variant.reducer).values():
            for key in distinguishing(users, of_reducer):
                for variant in users:
                    variant.varied.add(key)
        for key in distinguishing(self.variants, self._model_keys() - {*ALWAYS_NAMED}):
            ((usual, count),) = Counter(v.settings[key] for v in self.variants).most_common(1)
            for variant in self.variants:
                if variant.settings[key] != usual or count <= USUAL_SHARE * len(self.variants):
                    variant.varied.add(key)

    def _find_baselines(self, wanting: list[Variant]) -> None:
        keys = differing(self.variants, self._model_keys())

        def model(variant: Variant) -> tuple[Value, ...]:
            return tuple(variant.settings[key] for key in keys if key not in variant.size_keys)

        def at_any_resolution(variant: Variant) -> tuple[Value, ...]:
            rest = (variant.settings[key] for key in keys if key not in (*SIZE_KEYS, *_FRAMING))
            return variant.data.name, variant.data.train_images, variant.data.eval_images, *rest

        plain = [variant for variant in self.variants if variant.is_plain]
        unmerged, resized = group_by(plain, model), group_by(plain, at_any_resolution)
        for variant in wanting:
            found = unmerged.get(model(variant), [])
            # An unmerged model in a ranking stands for a lower resolution of a larger one.
            is_cheapened = variant.id in self._ranked or not variant.is_plain
            if is_cheapened and found in ([], [variant]) and self._is_one_study:
                others = resized.get(at_any_resolution(variant), [])
                found = [other for other in others if other.image_size > variant.image_size]
            variant.baseline = _choose_baseline(variant, found)

    def _make_keys_unique(self) -> None:
        """Where two variants would share a key, add a setting that differs, or else their ids."""
        for alike in group_by(self.variants, lambda variant: variant.key).values():
            keys = distinguishing(alike, {key for variant in alike for key in variant.settings})
            for variant in alike:
                variant.varied.update(keys)
        for alike in group_by(self.variants, lambda variant: variant.key).values():
            is_short_enough = len({variant.id[:6] for variant in alike}) == len(alike)
            for variant in alike if len(alike) > 1 else ():
                variant.settings[IDENTITY] = variant.id[:6] if is_short_enough else variant.id
                variant.varied.add(IDENTITY)

    def _order(self, variant: Variant) -> tuple[Any, ...]:
        """Each full model comes first, then its smaller versions, and then its reducers."""
        full, anchor = variant.full_model, variant.anchor
        chosen = {key: variant.settings[key] for key in variant.chosen_keys}
        return (
            value_order(self.backbone(full)),
            (anchor is not full, value_order(self.backbone(anchor))),
            (anchor is not variant, not variant.is_plain, role_of(variant.method)),
            variant.reducer,
            value_order(tuple(chosen.get(key) for key in self.varying if key not in PLACEMENT)),
            value_order(self.signature(variant)),
        )


def differing(variants: Collection[Variant], keys: Iterable[str]) -> list[str]:
    """Return those of `keys` that have more than one value among the variants."""
    found = (key for key in keys if len({variant.settings.get(key) for variant in variants}) > 1)
    return sorted(found, key=key_order)


def distinguishing(variants: Collection[Variant], keys: Iterable[str]) -> list[str]:
    """Return the differing keys, without those that follow from earlier ones."""

    def kinds(keys: list[str]) -> int:
        return len({tuple(map(variant.settings.get, keys)) for variant in variants})

    in_order = differing(variants, keys)
    if len({variant.data.name for variant in variants}) == 1:
        # One source may be prepared in several ways, and the setting that does so says more.
        in_order.sort(key=lambda key: (key == DATASET, key != "pretrained"))
    chosen: list[str] = []
    for key in in_order:
        if kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    return chosen


def _choose_baseline(variant: Variant, unmerged: list[Variant]) -> Variant | None:
    """Choose among the unmerged models that have the variant's other settings and its data.

    A merged variant takes the one with its own depth and resolution, if there is one. Any other
    variant takes the largest.
    """
    by_size = group_by(unmerged, lambda other: other.size)
    size = max(by_size, default=variant.size)
    if not variant.is_plain and variant.size in by_size:
        size = variant.size
    if not unmerged or (variant.is_plain and size == variant.size):
        return None

    def is_exact(other: Variant) -> bool:
        keys = differing([variant, other], {*variant.settings, *other.settings})
        return all(variant.is_reducer_key(key) or key in variant.size_keys for key in keys)

    # Several differ only in what is otherwise ignored, such as a tuned learning rate.
    matches = by_size[size] if len(by_size[size]) == 1 else list(filter(is_exact, by_size[size]))
    return matches[0] if len(matches) == 1 else None


def _read_label(variant: Variant, label: str) -> PlannedVariant:
    """Older plans say what a grid set only in a run's label, such as "reducer=tome r=13 seed=0"."""
    words = dict(re.findall(r"(?:^| )([\w.]+)=(\S*)", label))
    keys = [key if key in variant.settings | _HELD_AS else f"reducer_args.{key}" for key in words]
    if variant.is_plain:  # A model that is trained to be merged afterwards has that one's label.
        keys = [key for key in keys if not variant.is_reducer_key(key)]
        return PlannedVariant(varied=keys)
    budget = {key: float(words[key]) for key in BUDGET_KEYS if _is_number(words.get(key, ""))}
    return PlannedVariant(varied=keys, budget=budget)


def _is_number(text: str) -> bool:
    return re.fullmatch(r"\d{1,20}(\.\d+)?(e-\d+)?", text) is not None
