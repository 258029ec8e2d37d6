"""From a model's settings to its reducers: the token count after each block, and the modules."""

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from vit.config import ModelSettings, ViTConfig
from vit.reducers.base import PlainReducer, Reducer
from vit.reducers.matching import Matcher
from vit.reducers.patchmerger import FittedPatchMerger, PatchMerger
from vit.reducers.registry import init_parameters, reducer_class
from vit.validation import ImpossibleModel, SettingError, unknown

REDUCER_KEYS = ("merge_after", "merge_tokens", "softmax_over", "reducer_args")
REDUCTION_KEYS = ("reducer", *REDUCER_KEYS, "hold_budget")  # all that an unmerged model lacks
SCHEDULE_ARGUMENT = "budget_schedule"  # in `reducer_args`. A budget reads it, and takes it out.

# The patch tokens that are left after each block that has a reducer. Blocks count from 1.
TokenCounts = dict[int, int]


class Stage(NamedTuple):
    block: int  # counted from 1
    inputs: int  # patch tokens, at the model's own image size
    outputs: int


def token_counts(config: ViTConfig) -> TokenCounts:
    """The one form of a schedule, whether it was given as `r` or as `merge_tokens`."""
    if config.reducer == "none":
        for key in REDUCER_KEYS:
            if (value := getattr(config, key)) not in (None, {}):
                raise SettingError(f'{key} = {value!r} needs a reducer, such as "patchmerger"')
        return {}
    _arguments(config)  # A misspelt `r` is to be named, and not a missing `merge_after`.
    return _counts_from_r(config) if merges_by_r(config) else _stated_counts(config)


def plan_stages(config: ViTConfig) -> list[Stage]:
    """The model's merges, in order."""
    stages, inputs = [], config.num_patches
    for block, outputs in token_counts(config).items():
        if not 1 <= outputs <= inputs:
            raise ImpossibleModel(
                f"merge_tokens = {outputs} is outside 1..{inputs}, the number of tokens at block "
                f"{block} with patch size {config.patch_size} and image size {config.image_size}"
            )
        stages.append(Stage(block, inputs, outputs))
        inputs = outputs
    return stages


def build_reducer(settings: ModelSettings, stage: Stage) -> Reducer:
    cls = reducer_class(settings.reducer)
    build = partial(cls, settings.width, **_arguments(settings))
    try:
        is_plain = not issubclass(cls, Reducer)
        built = (
            PlainReducer(settings.width, stage.outputs, build) if is_plain else build(stage.outputs)
        )
    except (TypeError, ValueError) as error:
        raise SettingError(f"reducer {settings.reducer!r}: {error}") from error
    assert isinstance(built, Reducer)
    needs = built.needs_importance
    if built.varies_by_image and (needs == "all" or (needs is True and not settings.class_tokens)):
        raise SettingError(
            f"reducer {settings.reducer!r} varies by image, so the attention from all tokens would "
            'count that of its padding. Set needs_importance = "unpadded".'
        )
    return built


def first_reducer(config: ViTConfig) -> Reducer | None:
    """Build the first reducer, only to ask about its needs. The random state is left as it was."""
    with torch.random.fork_rng(devices=[]):
        return next((build_reducer(config, stage) for stage in plan_stages(config)), None)


def varies_by_image(settings: ModelSettings) -> bool:
    """Whether the reducer's count varies by image. The settings need no schedule."""
    if settings.reducer == "none":
        return False
    with torch.random.fork_rng(devices=[]):
        return build_reducer(settings, Stage(1, 1, 1)).varies_by_image


def takes_softmax_axis(reducer: str) -> bool:
    cls = object if reducer == "none" else reducer_class(reducer)
    return issubclass(cls, PatchMerger) and not issubclass(cls, FittedPatchMerger)


def takes_r(reducer: str) -> bool:
    return reducer != "none" and issubclass(reducer_class(reducer), Matcher)


def merges_by_r(settings: ModelSettings) -> bool:
    return settings.reducer_args.get("r") is not None and takes_r(settings.reducer)


def fewest_patches(config: ViTConfig) -> int:
    """The floor of `r` and of budgets, for a reducer that takes `fewest_tokens`."""
    if (parameter := init_parameters(config.reducer).get("fewest_tokens")) is None:
        return 1
    fewest = config.reducer_args.get(parameter.name, parameter.default)
    if type(fewest) is not int or fewest < 1:
        raise SettingError(
            f"reducer {config.reducer!r}: fewest_tokens = {fewest!r} is not a whole number >= 1"
        )
    return min(max(1, fewest - config.class_tokens), config.num_patches)


def _counts_from_r(config: ViTConfig) -> TokenCounts:
    """Every block removes r tokens, or half of them if that is fewer."""
    r, cls = config.reducer_args["r"], reducer_class(config.reducer)
    assert issubclass(cls, Matcher)
    if type(r) is not int or r < 1:
        raise SettingError(f"reducer {config.reducer!r}: r = {r!r} is not a whole number >= 1")
    if (config.merge_after, config.merge_tokens) != (None, None):
        raise SettingError(
            f"with r, reducer {config.reducer!r} places itself in every block, and takes no "
            "merge_after or merge_tokens"
        )
    counts, count, fewest = {}, config.num_patches, fewest_patches(config)
    for block in range(min(cls.first_block, config.depth), config.depth + 1):
        count = counts[block] = max(fewest, count - min(r, count // 2))
    return counts


def _stated_counts(config: ViTConfig) -> TokenCounts:
    if config.merge_after is None or config.merge_tokens is None:
        raise SettingError(
            f"reducer {config.reducer!r} needs both merge_after and merge_tokens, or a budget "
            "such as flops_share = 0.5"
        )
    blocks, counts = as_list(config.merge_after), as_list(config.merge_tokens)
    if len(blocks) != len(counts):
        raise ImpossibleModel(
            f"merge_after = {blocks} and merge_tokens = {counts} differ in length"
        )
    if any(a >= b for a, b in pairwise(blocks)):
        raise SettingError(f"merge_after = {blocks} must increase")
    for block in blocks:
        if not 1 <= block < config.depth:
            raise ImpossibleModel(
                f"merge_after = {block} is outside 1..{config.depth - 1}, "
                f"for a model of depth {config.depth}"
            )
    return dict(zip(blocks, counts, strict=True))


def _arguments(settings: ModelSettings) -> dict[str, Any]:
    """The keywords that the reducer is built with."""
    args = dict(settings.reducer_args)
    if SCHEDULE_ARGUMENT in args:
        raise SettingError(f"reducer_args.{SCHEDULE_ARGUMENT} needs gmacs or flops_share")
    if "softmax_over" in args and takes_softmax_axis(settings.reducer):
        raise SettingError("softmax_over is a setting of its own; move it out of reducer_args")
    if settings.softmax_over is not None:
        if not takes_softmax_axis(settings.reducer):
            raise SettingError(f"softmax_over does not apply to reducer {settings.reducer!r}")
        args["softmax_over"] = settings.softmax_over

    parameters = list(init_parameters(settings.reducer).values())
    known = [parameter.name for parameter in parameters[2:]]
    if takes_r(settings.reducer):
        args.pop("r", None)  # It has become the token counts.
        known.append("r")
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        for key in args:
            if key not in known:
                raise SettingError(unknown(f"argument of reducer {settings.reducer!r}", key, known))
    return args


def as_list(value: int | list[int]) -> list[int]:
    return value if isinstance(value, list) else [value]
