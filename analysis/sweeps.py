"""Find the series of variants that differ in one setting alone."""

from dataclasses import dataclass

from analysis.grouping import group_by
from analysis.results import Result
from analysis.study import Study
from analysis.text import file_stem
from analysis.variants import (
    DATASET,
    IDENTITY,
    IMAGE_SIZE,
    PLACEMENT,
    SIZE_KEYS,
    as_number,
    value_order,
)

_TITLES = {
    "patch_size": ("patch_size", "Patch size"),
    "merge_after": ("merge_depth", "Merge depth"),
    "merge_tokens": ("merge_tokens", "Merged tokens M"),
    "softmax_over": ("softmax_over", "Softmax axis"),
    "depth": ("depth", "Model depth"),
    "width": ("width", "Model width"),
    IMAGE_SIZE: ("image_size", "Image size"),
}
_PLAIN_WORDS = {
    "afterwards": "Added after training",
    "train.lr": "Learning rate",
    "train.epochs": "Epochs",
    "pretrained": "Backbone",
}


@dataclass(frozen=True)
class Sweep:
    keys: tuple[str, ...]
    """The setting that is swept, then any that always change with it."""
    series: list[list[Result]]
    """Variants that differ in this setting alone, sorted by it."""
    singles: list[Result]
    """A typical variant of each method that has no series, so that every method is shown."""

    @property
    def key(self) -> str:
        return self.keys[0]

    @property
    def name(self) -> str:
        """The stem of its files' names."""
        return _TITLES[self.key][0] if self.key in _TITLES else f"setting_{file_stem(self.key)}"

    @property
    def title(self) -> str:
        if self.key in _TITLES:
            return _TITLES[self.key][1]
        if self.key.startswith("reducer_args."):
            return f"The reducer's {self.key.partition('.')[2]}"
        return _PLAIN_WORDS.get(self.key, self.key)


def find_sweeps(study: Study) -> list[Sweep]:
    keys = [key for key in study.design.varying if key not in ("reducer", DATASET, IDENTITY)]
    keys.sort(key=lambda key: [*_TITLES, key].index(key))

    def partition(key: str) -> object:
        """Return the same value for settings that change together, such as width and heads."""
        if key in PLACEMENT:
            return key
        groups = group_by(study.design.variants, lambda variant: variant.settings.get(key))
        return tuple(map(tuple, groups.values()))

    sweeps = [_sweep(study, tuple(tied)) for tied in group_by(keys, partition).values()]
    if any(result.variant.budget for result in study.results):
        # A budget gives each backbone its own schedules, and a few coincide only by chance.
        sweeps = [sweep for sweep in sweeps if "pretrained" not in sweep.keys]
    return [sweep for sweep in sweeps if sweep.series]


def _sweep(study: Study, keys: tuple[str, ...]) -> Sweep:
    design, key = study.design, keys[0]
    results = study.results
    if key in PLACEMENT:
        # A schedule over several depths has no place on an axis of single ones.
        results = [result for result in results if as_number(result.variant.settings[key])]
    groups = group_by(results, lambda result: design.signature(result.variant, keys)).values()
    series = [
        sorted(group, key=lambda result: value_order(result.variant.settings.get(key)))
        for group in groups
        if len(group) > 1
    ]
    swept = {result for group in series for result in group}
    methods = group_by(results, lambda r: (design.backbone(r.variant), r.variant.reducer)).values()
    unswept = [method for method in methods if swept.isdisjoint(method)]
    if key in PLACEMENT:
        unswept = [part for method in unswept for part in _beside_series(study, key, method, swept)]
    singles = [study.most_typical(method) for method in unswept]
    shows_all_methods = key in PLACEMENT or not design.is_reducer_key(key)
    return Sweep(keys, series, singles if shows_all_methods and key not in SIZE_KEYS else [])


def _beside_series(
    study: Study, key: str, method: list[Result], swept: set[Result]
) -> list[list[Result]]:
    """Group a method's variants by the depth or M that each series holds fixed."""
    (fixed,) = set(PLACEMENT) - {key}

    def place(result: Result) -> tuple[object, ...]:
        return study.design.backbone(result.variant), result.variant.settings[fixed]

    places = set(map(place, swept))
    return [part for at, part in group_by(method, place).items() if at in places] or [method]
