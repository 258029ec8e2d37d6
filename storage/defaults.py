"""What a setting means if a record or a saved model leaves it out.

These values never change, whatever the defaults in the code become. Older files are completed from
them, and a run's id hashes only the settings that differ from them. When you add a setting, or an
argument to a reducer that is listed here, add it with the value that describes the earlier runs.
"""

from collections.abc import Mapping
from typing import Any

Table = dict[str, Any]

RELEASED: dict[str, Table] = {
    "data": {
        "image_size": 64,
        "stored_size": None,
        "window_size": None,
        "resize": "squash",
        "interpolation": "bilinear",
        "crop_rounding": "even",
        "trim": 0,
        "bit_depth": None,
        "holdout": None,
        "holdout_seed": 0,
        "train_per_class": None,
        "eval_per_class": None,
        "train_limit": None,
        "eval_limit": None,
        "skip_bad_images": False,
    },
    "augment": {
        "crop": "shift",
        "min_area": 0.35,
        "flip": True,
        "randaugment_ops": 0,
        "randaugment_magnitude": 10,
        "mixup": 0.0,
    },
    "model": {
        "patch_size": 16,
        "width": 768,
        "depth": 12,
        "heads": 12,
        "mlp_ratio": 4.0,
        "activation": "gelu",
        "pool": "cls",
        "keep_class_token": False,
        "distillation_token": False,
        "registers": 0,
        "positions": "learned",
        "position_scale": 1.0,
        "antialias_positions": True,
        "embedding": "conv",
        "embed_norm": False,
        "qkv_bias": True,
        "qk_norm": False,
        "layer_scale": 0.0,
        "pre_norm": False,
        "final_norm": "before_pooling",
        "norm_eps": 1e-6,
        "drop_path": 0.0,
        "init": "xavier",
        "reducer": "none",
        "merge_after": None,
        "merge_tokens": None,
        "softmax_over": None,
        "reducer_args": {},
        "hold_budget": False,
        "pretrained": None,
        "pretrained_size": [],
        "like": None,
        "mean": None,
        "std": None,
        "gmacs": None,
        "flops_share": None,
        "afterwards": False,
        "search": False,
        "search_trials": 40,
        "search_images": 256,
        "search_sizes": [],
        "cascade": False,
    },
    "fit": {"images": 0, "steps": 100, "batch_size": 16, "lr": 0.02},
    "train": {
        "epochs": 10,
        "max_steps": None,
        "batch_size": 128,
        "optimizer": "adamw",
        "lr": 1e-3,
        "new_lr_scale": 1.0,
        "layer_decay": 1.0,
        "weight_decay": 0.05,
        "beta1": 0.9,
        "beta2": 0.999,
        "warmup": 0.1,
        "warmup_steps": None,
        "schedule": "cosine",
        "label_smoothing": 0.1,
        "clip_norm": 1.0,
        "frozen_blocks": 0,
        "precision": "auto",
        "distill": 0.0,
        "temperature": 2.0,
        "teacher": None,
    },
    "eval": {"sizes": [], "predictions": False, "probe": "head"},
}
# A saved model has these too. In a study, the data decides them.
RELEASED_SHAPE: Table = {"image_size": 224, "in_channels": 3, "num_classes": 1000}
RELEASED_AXIS = "inputs"  # of PatchMerger's softmax
RELEASED_ARGUMENTS: dict[str, Table] = {
    "patchmerger": {
        "norm": True,
        "scale": 1.0,
        "values": "normalized",
        "proportional_attention": False,
    },
    "patchmerger_fitted": {"norm": True, "scale": 1.0},
    "adaptive": {
        "sharpness": 100.0,
        "query_power": 0.6,
        "value_power": 0.7,
        "mass_power": 0.9,
        "rounds": 3,
        "keep_norm": True,
        "prune_until": 0.0,
        "contrast_power": 0.0,
        "support": 0.0,
    },
    "tome": {"proportional_attention": True},
    "mctf": {"fewest_tokens": 1},
    "tofu": {"prune_until": 0.25},
    "tokenlearner": {"hidden": 64},
}

# The fitted PatchMerger is "patchmerger" with this axis and these arguments.
FITTED = "patchmerger_fitted"
FITTED_AXIS = "slots"
FITTED_ARGUMENTS: Table = {"values": "raw", "proportional_attention": True}


def completed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a record's settings with all that they leave out, and with today's reducer names."""
    tables = dict(settings)
    for name, defaults in RELEASED.items():
        if isinstance(stated := tables.get(name, {}), dict):
            tables[name] = defaults | stated
    model = tables["model"]
    if isinstance(model["reducer_args"], dict):
        model["reducer_args"] = completed_arguments(model["reducer"], model["reducer_args"])
        tables["model"] = with_fitted_name(model)
    return tables


def completed_arguments(reducer: str, arguments: Table) -> Table:
    defaults = RELEASED_ARGUMENTS.get(reducer, {})
    return arguments | {key: value for key, value in defaults.items() if key not in arguments}


def changed(settings: Mapping[str, Table]) -> dict[str, Table]:
    """Return the settings that differ from the released defaults, spelled as they were released."""
    tables = {name: differences(table, RELEASED.get(name, {})) for name, table in settings.items()}
    tables["model"] = changed_model(settings["model"])
    return {name: table for name, table in tables.items() if table}


def changed_model(model: Table) -> Table:
    model = without_fitted_name(model)
    arguments = differences(model["reducer_args"], RELEASED_ARGUMENTS.get(model["reducer"], {}))
    axis = None if model["softmax_over"] == RELEASED_AXIS else model["softmax_over"]
    model = model | {"reducer_args": arguments, "softmax_over": axis}
    return differences(model, RELEASED["model"] | RELEASED_SHAPE)


def differences(table: Mapping[str, Any], defaults: Mapping[str, Any]) -> Table:
    return {key: v for key, v in table.items() if key not in defaults or v != defaults[key]}


def with_fitted_name(model: Table) -> Table:
    """Call the fitted PatchMerger by its name, if the settings spell it out."""
    arguments = model["reducer_args"]
    is_over_slots = (model["reducer"], model["softmax_over"]) == ("patchmerger", FITTED_AXIS)
    if not is_over_slots or differences(FITTED_ARGUMENTS, arguments):
        return model
    others = differences(arguments, FITTED_ARGUMENTS)
    return model | {"reducer": FITTED, "softmax_over": None, "reducer_args": others}


def without_fitted_name(model: Table) -> Table:
    """The inverse of `with_fitted_name`."""
    if model["reducer"] != FITTED:
        return model
    arguments = dict(sorted((model["reducer_args"] | FITTED_ARGUMENTS).items()))
    return model | {
        "reducer": "patchmerger",
        "softmax_over": FITTED_AXIS,
        "reducer_args": arguments,
    }
