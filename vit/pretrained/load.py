"""Build a model around a checkpoint's weights."""

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vit.budget import with_same_share, within_budget
from vit.cascades import as_cascade
from vit.config import ViTConfig, expand_size, make_config
from vit.embedding import resize_positions
from vit.limits import LARGEST_RESIZED_PATCH, check_extent
from vit.model import VisionTransformer
from vit.outputs import OutputKind
from vit.patches import ImageSize, rechannel_kernels, resize_kernels
from vit.pretrained.architecture import some
from vit.pretrained.files import PREPROCESSOR_FILE, Source
from vit.pretrained.reading import name_of, read_checkpoint
from vit.reducers.registry import require_supplied
from vit.reducers.spelling import shortest
from vit.reducers.stages import REDUCER_KEYS, REDUCTION_KEYS, takes_r
from vit.validation import SettingError
from vit.weights import Checkpoint, CheckpointError

# The weights fix every other setting.
FREE_SETTINGS = (
    *REDUCTION_KEYS,
    *("image_size", "patch_size", "in_channels", "depth", "num_classes", "embedding", "drop_path"),
)
# These leave no trace in the tensors, so the user may know them where the file does not.
TRACELESS_SETTINGS = ("heads", "norm_eps", "activation", "pool", "final_norm")
_HEADS = ("head.", "head_dist.")


def load_pretrained(
    source: Source | nn.Module,
    *,
    gmacs: float | None = None,
    flops_share: float | None = None,
    like: Source | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    output_kind: OutputKind | None = None,
    pretrained_size: ImageSize | None = None,
    **settings: Any,
) -> VisionTransformer:
    """Open a hub name, a folder, a weight file or a module, in evaluation mode and on the CPU.

    A hub name may end in "@revision", and a file that holds several models in "#student" or the
    like. A module may be timm's, transformers' or ours, and its weights are copied. Whatever is
    chosen or left out draws a warning.

    `settings` are those of `create_model` that the weights leave free: a reducer and its keys,
    `image_size`, `patch_size`, `in_channels`, a smaller `depth`, which keeps the first blocks, and
    `num_classes`, where a new number gives a new head of zeros, and 0 none.

    `gmacs` is a budget for one image, and `flops_share` is one as a share of the unmerged model's
    cost. Either picks the schedule that fills it, for `adaptive` unless another reducer is named.
    On images of another size, the model keeps the same share of the unmerged model's FLOPs.

    Weights with no config.json must be described. `like` names a model with the same architecture
    and preprocessing: a name in timm, a hub name or a folder. Otherwise state `heads` and, where
    they are needed, `activation`, `norm_eps`, the `mean` and `std` that normalise pixels in [0, 1],
    and `pretrained_size`, the image size of their training. `output_kind` says what the head's
    outputs mean, if the files do not.
    """
    check_extent(
        settings | {"gmacs": gmacs, "flops_share": flops_share, "pretrained_size": pretrained_size}
    )
    checkpoint = read_checkpoint(
        source,
        like=like and os.fspath(like),
        mean=mean,
        std=std,
        output_kind=output_kind,
        pretrained_size=pretrained_size,
        image_size=settings.get("image_size"),
    )
    if checkpoint.usual_size:
        settings = {"image_size": checkpoint.usual_size} | settings
    for note in notes_on(checkpoint, settings):
        warnings.warn(f"{name_of(source)}: {note}.", stacklevel=2)
    try:
        if gmacs is None and flops_share is None:
            model = build_model(checkpoint, adapted_config(checkpoint, settings))
            # A cascade's threshold holds only for the settings that it was chosen with.
            # Whoever asks for no reducer means the plain model, whatever the first pass is.
            is_kept = settings.get("reducer") != "none"
            if checkpoint.cascade and is_kept and model.config == _own_config(checkpoint, {}):
                return as_cascade(model, **checkpoint.cascade)
            return model
        config = adapted_config(unmerged(checkpoint), {"reducer": "adaptive"} | settings)
        return build_model(checkpoint, within_budget(config, gmacs, flops_share))
    except CheckpointError as error:
        raise CheckpointError(f"cannot load {name_of(source)}: {error}") from None


def notes_on(checkpoint: Checkpoint, settings: dict[str, Any]) -> tuple[str, ...]:
    """Return the warnings that still apply once the user has stated `settings`."""
    unconfirmed = set(checkpoint.uncertain) - checkpoint.settings.keys() - settings.keys()
    notes = [
        f"took {key} = {checkpoint.defaults[key]!r}, usual for its kind, which no tensor confirms"
        for key in sorted(unconfirmed)
    ]
    if checkpoint.usual_preprocessing:
        notes.append(
            f"it has no {PREPROCESSOR_FILE} that can be used, so its preprocessing is unknown "
            "unless you set like, or mean and std. A study that fine-tunes it takes what is usual "
            "for its family"
        )
    is_new = settings.get("reducer") != checkpoint.settings.get("reducer")
    if is_new and settings.get("reducer") == "patchmerger" and not settings.get("reducer_args"):
        notes.append(
            "it was trained without a PatchMerger, and on such weights the reducer "
            '"patchmerger_fitted" does better than the published form'
        )
    return (*checkpoint.notes, *notes)


def adapted_config(checkpoint: Checkpoint, settings: dict[str, Any]) -> ViTConfig:
    """Override the checkpoint's settings with `settings`. A new reducer starts from scratch."""
    settings, saved = expand_size(settings), checkpoint.defaults | checkpoint.settings
    _require_description(saved | settings)
    saved.setdefault("num_classes", 0)
    if "reducer" not in settings:
        require_supplied(saved.get("reducer", "none"))
    elif settings["reducer"] != saved.get("reducer"):
        saved = _without_reducer(saved)
    saved = _without_replaced_schedule(saved, settings)
    original = _own_config(checkpoint, settings)
    for key, value in settings.items():
        fixed = key in ViTConfig.model_fields and key not in FREE_SETTINGS
        if fixed and value != getattr(original, key):
            raise SettingError(
                f"{key} = {value!r} does not fit the pretrained weights, "
                f"which have {key} = {getattr(original, key)!r}"
            )
    config = make_config(**saved | settings)
    if config.depth > original.depth:
        raise SettingError(
            f"depth = {config.depth} is more than the {original.depth} pretrained blocks"
        )
    for key in ("patch_size", "in_channels"):
        if config.embed_norm and getattr(config, key) != getattr(original, key):
            raise SettingError(
                f"{key} = {getattr(config, key)} does not fit these weights: with embed_norm, "
                f"they work only at {key} = {getattr(original, key)}"
            )
    patches = {config.patch_size, original.patch_size}
    if len(patches) > 1 and max(patches) > LARGEST_RESIZED_PATCH:
        raise SettingError(
            f"patch_size = {config.patch_size} does not fit weights of {original.patch_size}: "
            f"only patches of up to {LARGEST_RESIZED_PATCH} px are resized"
        )
    if saved.get("hold_budget") and config.hold_budget:
        return _with_saved_share(config, original, "merge_after" in settings)
    return config


def _without_replaced_schedule(saved: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Token counts or an `r` that the user states replace the saved schedule, and its budget."""
    if "merge_tokens" in settings:
        saved = saved | {"hold_budget": False}
        arguments = saved.get("reducer_args", {})
        if "r" in arguments and takes_r(saved["reducer"]):
            saved["reducer_args"] = {key: value for key, value in arguments.items() if key != "r"}
    elif "r" in settings.get("reducer_args", {}) and takes_r(saved.get("reducer", "none")):
        saved = saved | {"hold_budget": False, "merge_after": None, "merge_tokens": None}
    return saved


def _with_saved_share(config: ViTConfig, original: ViTConfig, has_own_blocks: bool) -> ViTConfig:
    """Carry a saved budget over to another image size, patch size or depth."""
    # Blocks that the user has stated are those of the new depth already.
    keys = {"image_size", "patch_size"} | (set() if has_own_blocks else {"depth"})
    before = config.model_copy(update=original.model_dump(include=keys))
    if (before.num_patches, before.depth) == (config.num_patches, config.depth):
        return config
    return with_same_share(before, config)


def _require_description(known: dict[str, Any]) -> None:
    """Refuse to guess a setting that leaves no trace in the tensors and has no safe default."""
    missing = {}
    if "heads" not in known:
        missing["heads"] = "the number of attention heads"
    if known.get("pre_norm") and "activation" not in known:
        missing["activation"] = 'the activation, which in CLIP is "quick_gelu" or "gelu"'
    if missing:
        raise CheckpointError(
            f"it has no config.json, and its tensors do not tell {' or '.join(missing.values())}. "
            f"Set {' and '.join(missing)}, or name a model with the same architecture, such as "
            'like = "vit_small_patch16_224".'
        )


def unmerged(checkpoint: Checkpoint) -> Checkpoint:
    """Drop the checkpoint's own reducer from its settings, so that another can replace it."""
    return replace(checkpoint, settings=_without_reducer(checkpoint.settings))


def keeps_reducers(checkpoint: Checkpoint, config: ViTConfig) -> bool:
    """Whether `build_model` takes the reducers' weights from the checkpoint."""
    original = _own_config(checkpoint, dict(config))
    if ":" in original.reducer and original.reducer != config.reducer:
        return False  # Its code need not be at hand.
    saved, asked = (shortest(each.model_dump()) for each in (original, config))
    return all(saved[key] == asked[key] for key in ("reducer", *REDUCER_KEYS))


def build_model(checkpoint: Checkpoint, config: ViTConfig) -> VisionTransformer:
    """Load the weights into a model of `config`, which `adapted_config` has checked."""
    original = _own_config(checkpoint, dict(config))
    _check_sizes(checkpoint, original)
    model = VisionTransformer(config)
    fresh, state = model.state_dict(), dict(checkpoint.state)

    same_classes = checkpoint.settings.get("num_classes") == config.num_classes
    if not same_classes:
        state = {name: t for name, t in state.items() if not name.startswith(_HEADS)}
        state |= {name: torch.zeros_like(t) for name, t in fresh.items() if name.startswith(_HEADS)}
    cut_off = tuple(f"blocks.{index}." for index in range(config.depth, original.depth))
    state = {name: t for name, t in state.items() if not name.startswith(cut_off)}
    same_reducers = keeps_reducers(checkpoint, config)
    if not same_reducers:
        state = {name: t for name, t in state.items() if not name.startswith("reducers.")}
        state |= {name: t for name, t in fresh.items() if name.startswith("reducers.")}
    state["pos_embed"] = resize_positions(
        state["pos_embed"], original.grid, config.grid, config.antialias_positions
    )
    projection = "patch_embed.proj.weight"
    kernels = state[projection].reshape(config.width, -1, original.patch_size, original.patch_size)
    kernels = rechannel_kernels(resize_kernels(kernels, config.patch_size), config.in_channels)
    state[projection] = kernels.reshape(fresh[projection].shape)

    _check_fit(state, {name: tuple(tensor.shape) for name, tensor in fresh.items()})
    model.load_state_dict(state)
    model.labels = checkpoint.labels if same_classes else None
    if same_classes and checkpoint.output_kind:
        model.output_kind = checkpoint.output_kind
    if checkpoint.untrained_reducers or not same_reducers:
        parameters = model.reducers.named_parameters()
        model.initial_reducer_weights = {name: p.detach().clone() for name, p in parameters}
    if pixels := checkpoint.preprocessing:
        model.preprocessing = pixels.for_size(config.image_shape).for_channels(config.in_channels)
    return model.eval()


def _without_reducer(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in REDUCTION_KEYS}


def _own_config(checkpoint: Checkpoint, settings: dict[str, Any]) -> ViTConfig:
    """Describe the model as it was saved. `settings` may supply what the files leave open."""
    stated = {key: settings[key] for key in TRACELESS_SETTINGS if key in settings}
    return make_config(**{"num_classes": 0} | checkpoint.defaults | stated | checkpoint.settings)


def _check_sizes(checkpoint: Checkpoint, original: ViTConfig) -> None:
    """Check shapes before any memory is taken, since a description may claim a huge model."""
    width, side = original.width, original.patch_size
    kernel = (original.in_channels, side, side)
    shapes: dict[str, tuple[int, ...]] = {
        "pos_embed": (1, original.prefix_tokens + original.num_patches, width),
        "patch_embed.proj.weight": (
            (width, *kernel) if original.embedding == "conv" else (width, math.prod(kernel))
        ),
    }
    for block in range(original.depth):
        shapes[f"blocks.{block}.attn.qkv.weight"] = (3 * width, width)
        shapes[f"blocks.{block}.mlp.fc2.weight"] = (width, original.mlp_width)
    if checkpoint.settings.get("num_classes"):
        shapes["head.weight"] = (original.num_classes, original.feature_width)
    _check_fit({name: t for name, t in checkpoint.state.items() if name in shapes}, shapes)


def _check_fit(state: dict[str, Tensor], expected: dict[str, tuple[int, ...]]) -> None:
    if missing := expected.keys() - state.keys():
        raise CheckpointError(f"it lacks {some(missing)}")
    if extra := state.keys() - expected.keys():
        raise CheckpointError(f"its settings leave no place for {some(extra)}")
    for name, tensor in state.items():
        if tensor.shape != expected[name]:
            raise CheckpointError(f"{name} has shape {tuple(tensor.shape)}, not {expected[name]}")
