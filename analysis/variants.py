"""A variant is one choice of settings, with its runs. Its settings are keyed as in a grid."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from analysis.methods import LOWER_RESOLUTION, SHALLOWER, UNMERGED, Role, role_of
from analysis.records import Records
from analysis.schema import BUDGET_KEYS, CostRecord, Data, RunRecord, Settings
from storage.defaults import (
    FITTED,
    FITTED_ARGUMENTS,
    FITTED_AXIS,
    RELEASED_ARGUMENTS,
    completed,
    differences,
)

Value = bool | int | float | str | tuple["Value", ...] | None

NO_REDUCER = "none"
IMAGE_SIZE = "data.image_size"
PLACEMENT = ("merge_after", "merge_tokens")
PER_BLOCK = "reducer_args.r"  # the tokens that ToMe and its like remove in each block
SEARCH_BUDGET = "search_budget"  # its gmacs or flops_share, as text
CASCADE = "cascade"
SIZE_KEYS = ("depth", IMAGE_SIZE)
ALWAYS_NAMED = ("patch_size", "reducer", *PLACEMENT)
# Two keys that no record holds. They set apart variants whose settings are alike.
DATASET = "dataset"
IDENTITY = "id"

_FIRST = (DATASET, "pretrained", "width", "patch_size", "depth", IMAGE_SIZE, "reducer")
# These name content that the ids already cover, so a renamed folder or file changes nothing.
_NAMES = ("data.source", "pretrained")
_SEARCH = ("search", "search_trials", "search_images", "search_sizes")
_REDUCER_KEYS = (
    "reducer",
    *PLACEMENT,
    "softmax_over",
    "keep_class_token",
    "afterwards",
    "hold_budget",
    CASCADE,
    SEARCH_BUDGET,
    *_SEARCH,
    IDENTITY,
)
_DISTILLATION = ("train.distill", "train.temperature", "train.teacher")
_SWITCHES = {
    "search": _SEARCH,
    "train.distill": _DISTILLATION,
    "fit.images": ("fit.steps", "fit.batch_size", "fit.lr"),
    **dict.fromkeys((CASCADE, "afterwards", "hold_budget", "keep_class_token"), ()),
}
# The name of the fitted PatchMerger stands for these settings, which the CSV files still show.
_FITTED_SETTINGS: dict[str, Value] = {
    "softmax_over": FITTED_AXIS,
    **{f"reducer_args.{key}": value for key, value in FITTED_ARGUMENTS.items()},
}
_KEY_PATTERNS = {
    "patch_size": " P{}",
    "reducer": " {}",
    "merge_after": "@{}",
    "merge_tokens": " M={}",
    "softmax_over": " {}",
    SEARCH_BUDGET: " within {}",
    IMAGE_SIZE: " {}px",
}
_MOST_STAGES = 8  # A key gives a longer schedule's first and last stage alone.


@dataclass(eq=False)
class Variant:
    id: str
    cost: CostRecord
    settings: dict[str, Value]
    runs: list[RunRecord] = field(default_factory=list)
    diverged: list[RunRecord] = field(default_factory=list)
    distils_as_method: bool = False
    """True if no unmerged model of the study is distilled, so that it is part of a method."""
    # The study's Design sets these three.
    varied: set[str] = field(default_factory=set)
    """The settings that the study sets for this variant in particular."""
    budget: dict[str, float] = field(default_factory=dict)
    baseline: "Variant | None" = None
    """The unmerged model that its saving and its change in accuracy are relative to."""

    @property
    def key(self) -> str:
        """A short name for CSV files and macros, such as `P8 patchmerger@3 M=8`."""
        extras = self.varied - {*ALWAYS_NAMED, *self.implied}
        in_order = sorted(extras, key=lambda key: (not self.is_reducer_key(key), key_order(key)))
        return self._describe([*ALWAYS_NAMED, *in_order])

    @property
    def method(self) -> str:
        """Its reducer, or else what makes a model with none cheaper than its baseline."""
        if not self.is_plain:
            return LOWER_RESOLUTION if self.reducer == NO_REDUCER else self.reducer
        if self.baseline is None:
            return UNMERGED
        return SHALLOWER if self.depth < self.baseline.depth else LOWER_RESOLUTION

    @property
    def role(self) -> Role:
        return role_of(self.method)

    @property
    def family(self) -> str:
        """Its method without the numbers that set the cost. A family is a curve against FLOPs."""
        if self.is_plain:
            return self.method
        keys = self.family_keys({"reducer", *self.varied} - self.implied)
        return self._describe(sorted(keys, key=key_order))

    def family_keys(self, keys: Iterable[str]) -> set[str]:
        """Return those of `keys` that describe the reducer and do not set its cost."""

        def sets_cost(key: str) -> bool:
            value = self.settings.get(key)
            is_numeric = isinstance(value, tuple) or as_number(value) is not None
            # Without token counts, the reducer's arguments set the cost, as ToMe's r does.
            has_counts = self.settings["merge_tokens"] or self.settings[SEARCH_BUDGET]
            by_arguments = not has_counts and key.startswith("reducer_args.")
            return key in (*PLACEMENT, SEARCH_BUDGET) or (by_arguments and is_numeric)

        return {key for key in keys if self.is_reducer_key(key) and not sets_cost(key)}

    def is_reducer_key(self, key: str) -> bool:
        """Say whether a setting belongs to the method, and not to the model that it is added to."""
        if key in _DISTILLATION:
            return self.distils_as_method
        return key in _REDUCER_KEYS or key.startswith(("reducer_args.", "fit."))

    @property
    def implied(self) -> set[str]:
        """The settings that its reducer's name states already."""
        return set(_FITTED_SETTINGS) if self.reducer == FITTED else set()

    @property
    def chosen_keys(self) -> set[str]:
        """Its settings, without the reducer's arguments that have their released defaults."""
        released = dict(_leaves(RELEASED_ARGUMENTS.get(self.reducer, {}), "reducer_args."))
        return set(differences(self.settings, released))

    @property
    def anchor(self) -> "Variant":
        """The variant that heads this one's group in a table, and names its panel in a figure."""
        return self.baseline or self

    @property
    def full_model(self) -> "Variant":
        """The unmerged model at its full depth and resolution, if the study has it."""
        return self.anchor.anchor

    @property
    def dataset(self) -> str:
        return str(self.settings[DATASET])

    @property
    def size(self) -> tuple[int, int]:
        return self.depth, self.image_size

    @property
    def merges_once(self) -> bool:
        return isinstance(self.settings["merge_after"], int)

    @property
    def data(self) -> Data:
        return self.cost.data

    @property
    def reducer(self) -> str:
        return str(self.settings["reducer"])

    @property
    def depth(self) -> int:
        return self.cost.settings.model.depth

    @property
    def patch_size(self) -> int:
        return self.cost.settings.model.patch_size

    @property
    def image_size(self) -> int:
        return self.cost.settings.data.image_size

    @property
    def is_plain(self) -> bool:
        """Whether it is an ordinary ViT, with no reducer and no budget to meet."""
        is_cheapened = self.settings[SEARCH_BUDGET] or self.settings[CASCADE]
        return self.reducer == NO_REDUCER and not is_cheapened

    @property
    def is_frozen(self) -> bool:
        """A frozen model is not trained, so its uncertainty lies in the images alone."""
        return self.settings.get("train.epochs") == 0

    @property
    def size_keys(self) -> tuple[str, ...]:
        """The settings that can be lowered to make a cheaper version of the same model."""
        return SIZE_KEYS if self.settings.get("pretrained") else ("depth",)

    def agrees_with(self, settings: dict[str, Value]) -> bool:
        """Say whether no setting differs. A newer record may have settings that we lack."""
        shared = (settings.keys() & self.settings.keys()) - {*_NAMES, DATASET, "hold_budget"}
        return all(settings[key] == self.settings[key] for key in shared)

    def _describe(self, keys: Iterable[str]) -> str:
        return "".join(map(self._key_word, keys)).strip()

    def _key_word(self, key: str) -> str:
        if (value := self.settings.get(key)) is None:
            return ""
        if key == "reducer":
            value = UNMERGED if self.is_plain else self.method
        if key in PLACEMENT and isinstance(value, tuple) and len(value) > _MOST_STAGES:
            value = f"{show(value[0])}..{show(value[-1])}"
        if key in _KEY_PATTERNS:
            return _KEY_PATTERNS[key].format(show(value))
        name = key.removeprefix("reducer_args.").removeprefix("train.")
        return f" {name.replace('_', ' ')}" if value is True else f" {name}={show(value)}"


def collect_variants(records: Records) -> list[Variant]:
    """Pool the records into variants. Two share one only if id, data and settings agree."""
    by_id: dict[str, list[Variant]] = {}
    runs = sorted(records.runs, key=lambda run: (run.seed, run.run_id))
    for record in [*runs, *records.costs]:
        settings = flatten(record.settings)
        same_id = by_id.setdefault(record.variant_id, [])
        variant = next((v for v in same_id if _belongs(record, settings, v)), None)
        if variant is None:
            same_id.append(variant := Variant(record.variant_id, record, settings))
        variant.settings = settings | variant.settings
        if isinstance(record, RunRecord):
            (variant.runs if record.status == "done" else variant.diverged).append(record)

    variants = [variant for same_id in by_id.values() for variant in same_id]
    _name_datasets(variants)
    plain = [variant for variant in variants if variant.is_plain]
    distils_as_method = bool(plain) and not any(v.settings.get("train.distill") for v in plain)
    for variant in variants:
        variant.distils_as_method = distils_as_method
    return variants


def _belongs(record: CostRecord, settings: dict[str, Value], variant: Variant) -> bool:
    without_images = record.data.fingerprint is None and not isinstance(record, RunRecord)
    same_data = without_images or record.data.fingerprint == variant.data.fingerprint
    return same_data and variant.agrees_with(settings)


def _name_datasets(variants: list[Variant]) -> None:
    """Give each fingerprint one name, numbered where different data share a name."""
    names: dict[str, str] = {}
    for variant in sorted(variants, key=lambda variant: variant.data.name):
        if variant.data.fingerprint:
            names.setdefault(variant.data.fingerprint, variant.data.name)
    for variant in variants:
        fingerprint = variant.data.fingerprint or ""
        name = names.get(fingerprint, variant.data.name)
        same_name = sorted(other for other in names if names[other] == name)
        if fingerprint and len(same_name) > 1:
            name = f"{name}({same_name.index(fingerprint) + 1})"
        variant.settings[DATASET] = name


def flatten(settings: Settings) -> dict[str, Value]:
    """Key a record's settings as a grid does. Those of a feature that is off have no value."""
    sections = completed(settings.model_dump())
    flat = dict(_leaves(sections.pop("model"))) | dict(_leaves(sections))
    # A budget that only a run can meet is still here. Any other has become a schedule.
    budget = {key: amount for key in BUDGET_KEYS if (amount := as_number(flat.pop(key)))}
    flat[SEARCH_BUDGET] = show_budget(budget) or None
    if not flat.get("eval.sizes"):
        flat["hold_budget"] = False  # It acts at other sizes only.
    for switch, keys in _SWITCHES.items():
        if not flat.get(switch):
            flat |= dict.fromkeys((switch, *keys))
    return flat | _FITTED_SETTINGS if flat["reducer"] == FITTED else flat


def key_order(key: str) -> tuple[int, str]:
    """Sort the settings that say most about a variant first."""
    known = (*_FIRST, "softmax_over", *PLACEMENT, "fit.images")
    return (known.index(key) if key in known else len(known) + ("." in key), key)


def value_order(value: Value) -> tuple[Any, ...]:
    """Sort values of mixed types, and numbers by their size."""
    if value is None:
        return (0,)
    if isinstance(value, tuple):
        return (3, *map(value_order, value))
    return (2, value) if isinstance(value, str) else (1, value)


def as_number(value: Value) -> float | None:
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def show(value: Value) -> str:
    if isinstance(value, tuple):
        return ",".join(map(show, value)) or "none"
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else str(value).lower()


def show_budget(budget: Mapping[str, float]) -> str:
    if share := budget.get("flops_share"):
        return f"{100 * share:.3g}%"
    return f"{show(budget['gmacs'])} GMACs" if "gmacs" in budget else ""


def _leaves(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Value]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _hashable(value)


def _hashable(value: Any) -> Value:
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    leaf: Value = json.dumps(value, sort_keys=True) if isinstance(value, dict) else value
    return leaf
