"""Measure what the model and its training compute, so that an edit shows and a comment does not.

A probe runs a tiny model with fixed weights on fixed images, and sums its outputs and gradients
into a few numbers. A run is given the probes of the features and the reducer that it uses.
A probe's settings never change, since stored results are compared by its name.
"""

import copy
import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import vit
from experiments.errors import UserError
from experiments.planning.pretrained import Weights
from experiments.settings.tables import RunSettings, TrainSettings
from experiments.training.objective import Objective
from experiments.training.optimizer import optimizer_for, update
from storage.defaults import without_fitted_name
from vit.cascades import NEVER, as_cascade, margins
from vit.reducers.registry import REDUCERS, init_parameters, reducer_class
from vit.teacher import Teacher

Settings = dict[str, Any]
Probes = dict[str, list[float]]

MODEL: Settings = {
    **{"image_size": 12, "patch_size": 2, "in_channels": 3, "num_classes": 5},
    **{"width": 16, "depth": 4, "heads": 2, "mlp_ratio": 2.0, "activation": "gelu", "pool": "cls"},
    **{"keep_class_token": False, "distillation_token": False, "registers": 0, "init": "xavier"},
    **{"positions": "learned", "position_scale": 0.8, "antialias_positions": True},
    **{"embedding": "conv", "embed_norm": False, "qkv_bias": True, "qk_norm": False},
    **{"layer_scale": 0.0, "pre_norm": False, "final_norm": "before_pooling"},
    **{"norm_eps": 1e-2, "drop_path": 0.0},
}
# Each variation opens another branch of the code. Its first key says which runs take that branch.
TOKEN_VARIATIONS: list[Settings] = [  # Reducers are probed with these too.
    *({"pool": pool} for pool in ("mean", "attention", "cls_and_mean")),
    {"keep_class_token": True, "pool": "mean"},
    {"distillation_token": True},
    {"registers": 2},
]
MODEL_VARIATIONS: list[Settings] = [
    *TOKEN_VARIATIONS,
    *({"activation": name} for name in ("gelu_tanh", "quick_gelu", "swiglu")),
    *({"final_norm": place} for place in ("after_pooling", "none")),
    {"positions": "sincos"},
    {"antialias_positions": False},
    {"embedding": "linear"},
    {"embed_norm": True, "embedding": "linear"},
    {"qkv_bias": False},
    {"qk_norm": True},
    {"layer_scale": 0.1},
    {"pre_norm": True},
    {"drop_path": 0.4, "depth": 2},
    {"init": "mimetic"},
]
# Arguments are stated, so that a new default changes no probe.
ARGUMENTS: dict[str, Settings] = {
    "patchmerger": {
        **{"softmax_over": "inputs", "norm": True, "scale": 0.7, "values": "normalized"},
        "proportional_attention": False,
    },
    "adaptive": {
        **{"sharpness": 20.0, "query_power": 0.6, "value_power": 0.7, "mass_power": 0.9},
        **{"rounds": 3, "keep_norm": True, "prune_until": 0.0, "contrast_power": 0.0},
        "support": 0.0,
    },
    "diffrate": {"prune_share": 0.4},
    "transforming": {"sharpness": 20.0, "threshold": 0.5},
    "tome": {"r": None},
    "mctf": {"r": None, "fewest_tokens": 1},
    "tofu": {"r": None, "prune_until": 0.25},
    "tokenlearner": {"hidden": 8},
}
ARGUMENT_VARIATIONS: dict[str, list[Settings]] = {
    "patchmerger": [
        *({"softmax_over": axis} for axis in ("outputs", "slots")),
        {"norm": False},
        {"scale": "rsqrt"},
        {"values": "raw"},
        {"proportional_attention": True, "softmax_over": "slots"},
    ],
    "adaptive": [
        *({"keep_norm": False}, {"prune_until": 0.25}, {"contrast_power": 1.0}),
        {"support": 1.0, "rounds": 1},
    ],
    "diffrate": [{"prune_share": [0.7, 0.2, 0.0, 0.0]}],
    **{name: [{"r": 5}] for name in ("tome", "mctf", "tofu")},
}
STAGES = {"merge_after": [1, 2], "merge_tokens": [16, 7]}
TRAINING: Settings = {
    **{"lr": 0.01, "new_lr_scale": 2.0, "layer_decay": 0.8, "weight_decay": 0.5, "clip_norm": 1.0},
    **{"beta1": 0.8, "beta2": 0.9, "warmup": 0.4, "warmup_steps": None},
    **{"label_smoothing": 0.2, "temperature": 2.0},
}
_STEPS = 5
_COPIES = 128  # of one image, enough for stochastic depth to drop every set of branches


class FirstTokens(nn.Module):
    """Stands in for a user's reducer, to probe the code that calls it."""

    def __init__(self, dim: int, num_tokens: int) -> None:
        super().__init__()
        self.num_tokens = num_tokens

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, : self.num_tokens]


def behaviour_of(settings: RunSettings, teacher: Weights | None) -> dict[str, Any]:
    """Run the probes that bear on a variant, and return the `behaviour` field of its records."""
    model = settings.model
    values, probes = model.model_dump(mode="json"), {}
    if teacher and settings.train.teacher:
        probes = probes_of(teacher.checkpoint.settings)
    # Older records of the fitted PatchMerger have the probes of its other spelling.
    for spelling in (without_fitted_name(values), values):
        probes |= probes_of(spelling, not model.pretrained, is_fitted=bool(settings.fit.images))
    if model.cascade:
        probes["the cascade"] = _measure(_both_passes, "the cascade", {})
    if (train := settings.train).epochs:
        probes |= training_probe(train.optimizer, train.schedule, 0.4 if train.distill else 0.0)
    return {"probes": probes}


def training_probe(optimizer: str, schedule: str, distill: float) -> Probes:
    """Take a few steps with the loss, the optimiser and the schedule that a run uses."""
    name = _name("the training", {"optimizer": optimizer, "schedule": schedule, "distill": distill})
    return {name: _measure(_training(optimizer, schedule, distill), name, {})}


def probes_of(
    model: Mapping[str, Any], is_from_scratch: bool = False, is_fitted: bool = False
) -> Probes:
    """The results of the probes that bear on a model with these settings."""
    probes = {}
    for variation in [{}, *_taken(MODEL_VARIATIONS, model)]:
        name = _name("the model", variation)
        probes[name] = _measure(_passes, name, variation)
        if is_from_scratch:
            probes[f"the first weights of {name}"] = _measure(_first_weights, name, variation)
    for name, settings in _reducer_models(model):
        probes[name] = _measure(_passes, name, settings)
        if is_fitted:
            probes[f"the fit of {name}"] = _measure(_passes_after_fit, name, settings)
    return probes


def _reducer_models(model: Mapping[str, Any]) -> Iterator[tuple[str, Settings]]:
    reducer = model.get("reducer", "none")
    if ":" in reducer:  # Its own source is part of the run's id.
        yield "a user's reducer", {"reducer": f"{__name__}:FirstTokens", **STAGES}
    used = _default_arguments(reducer) | model.get("reducer_args", {})
    if model.get("softmax_over"):
        used["softmax_over"] = model["softmax_over"]
    for shipped in _shipped_reducers(reducer):
        name, stated = f"the reducer {shipped}", ARGUMENTS.get(shipped, {})
        yield name, _with_reducer(shipped, stated)
        if shipped != reducer:  # A subclass may rely on defaults that its settings do not state.
            yield f"{name} with its default arguments", _with_reducer(shipped, {})
        for variation in _taken(TOKEN_VARIATIONS, model):
            yield _name(name, variation), _with_reducer(shipped, stated) | variation
        for variation in _taken(ARGUMENT_VARIATIONS.get(shipped, []), used):
            yield _name(name, variation), _with_reducer(shipped, stated | variation)
    if reducer in REDUCERS:  # An argument that the tables above lack is probed with its own value.
        stated = ARGUMENTS.get(reducer, {})
        if added := {k: v for k, v in model.get("reducer_args", {}).items() if k not in stated}:
            yield _name(f"the reducer {reducer}", added), _with_reducer(reducer, stated | added)


def _shipped_reducers(reducer: str) -> list[str]:
    """Name the reducer itself if it is shipped, or else the shipped ones that it derives from."""
    if ":" not in reducer:
        return [reducer] if reducer in REDUCERS else []
    return [name for name, cls in REDUCERS.items() if issubclass(reducer_class(reducer), cls)]


def _default_arguments(reducer: str) -> Settings:
    names = [] if reducer == "none" else [*_shipped_reducers(reducer), reducer]
    return {key: each.default for name in names for key, each in init_parameters(name).items()}


def _with_reducer(reducer: str, arguments: Settings) -> Settings:
    arguments = dict(arguments)
    axis = arguments.pop("softmax_over", None)
    stages = {} if arguments.get("r") else STAGES
    return {"reducer": reducer, "softmax_over": axis, "reducer_args": arguments, **stages}


def _taken(variations: Sequence[Settings], settings: Mapping[str, Any]) -> Iterator[Settings]:
    """Yield the variations that the settings use: the same choice, or any number but zero."""
    for variation in variations:
        key, value = next(iter(variation.items()))
        if settings.get(key) == value if isinstance(value, str | bool) else settings.get(key):
            yield variation


def _name(subject: str, variation: Settings) -> str:
    changes = ", ".join(f"{key} = {json.dumps(value)}" for key, value in variation.items())
    return f"{subject} with {changes}" if changes else subject


Measure = Callable[[vit.VisionTransformer], list[Tensor]]


def _measure(measure: Measure, name: str, settings: Settings) -> list[float]:
    try:
        return _measure_once(measure, json.dumps(MODEL | settings))
    except Exception as error:  # Edited code may raise anything.
        raise UserError(
            f"{name} fails on the tiny model that shows whether the code has changed "
            f"({type(error).__name__}: {error}). Mend it, or give it arguments that suit that "
            "model in experiments/planning/probes.py."
        ) from error


@cache
def _measure_once(measure: Measure, settings: str) -> list[float]:
    def results(dtype: torch.dtype) -> list[float]:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            model = vit.VisionTransformer(vit.ViTConfig(**json.loads(settings))).to(dtype)
            values = [float(value.detach()) for value in measure(model)]
        if not all(map(math.isfinite, values)):
            raise FloatingPointError("its outputs or gradients are not finite")
        return [round(value, 7) for value in values]

    # In float64, rounding is too small to change which tokens a reducer picks.
    try:
        return results(torch.float64)
    except RuntimeError:  # An edit may work in float32 alone.
        return results(torch.float32)


def _first_weights(model: nn.Module) -> list[Tensor]:
    """Sum the weights' magnitudes only, since their signs may depend on the library's SVD."""
    sizes = (t.square().mean().sqrt() * _drawn(n, t.new_empty(())) for n, t in _tensors(model))
    return [sum(sizes, torch.zeros(()))]


def _passes(model: vit.VisionTransformer) -> list[Tensor]:
    """Outputs in evaluation, at two image sizes, then outputs and gradients in training."""
    results = _first_weights(model.reducers)
    _set_weights(model)
    images = _images(model)
    results += [_summary(model.eval()(each)) for each in (images, _images(model, side=10))]
    if model.config.drop_path:
        # CPUs draw different masks, but the extremes over many copies are the same.
        logits = model.train()(images[:1].repeat(_COPIES, 1, 1, 1))
        return [*results, _summary(logits.amin(dim=0)), _summary(logits.amax(dim=0))]
    logits, losses = model.train().forward_with_losses(images)
    loss = sum(losses.values(), _summary(logits))
    loss.backward()
    gradients = [
        _summary(p.grad, name) for name, p in model.named_parameters() if p.grad is not None
    ]
    return [*results, loss, torch.stack(gradients).sum()]


def _both_passes(model: vit.VisionTransformer) -> list[Tensor]:
    """A cascade's margins, and its outputs with the second pass for no image and for all."""
    _set_weights(model)
    images = _images(model.eval())
    first, second = (as_cascade(model, threshold, 0.0, 8)(images) for threshold in (NEVER, 1.0))
    return [_summary(each) for each in (margins(first, "single_label"), first, second)]


@cache  # `_measure_once` must be given the same function each time.
def _training(optimizer: str, schedule: str, distill: float) -> Measure:
    chosen = {"optimizer": optimizer, "schedule": schedule, "distill": distill}
    return partial(_steps, TrainSettings.model_validate(TRAINING | chosen))


def _steps(train: TrainSettings, model: vit.VisionTransformer) -> list[Tensor]:
    """Return the mean loss, and the trained model's outputs."""
    _set_weights(model)
    teacher = Teacher(copy.deepcopy(model), "single_label", None, None) if train.distill else None
    objective, optimizer = Objective(model, train, teacher), optimizer_for(model, train, ["head"])
    images, losses = _images(model), []
    for step in range(_STEPS):
        losses.append(
            objective(images, (torch.arange(len(images)) + step) % MODEL["num_classes"])[0]
        )
        losses[-1].backward()
        update(model, optimizer, train, step, _STEPS)
    return [torch.stack(losses).mean(), _summary(model(images))]


def _passes_after_fit(model: vit.VisionTransformer) -> list[Tensor]:
    _set_weights(model)
    with _LikeliestDraws():
        vit.fit_reducers(model.eval(), [_images(model)], steps=0)
    return [_summary(model(_images(model)))]


class _LikeliestDraws(TorchFunctionMode):
    """Replaces torch.multinomial, whose draws for one seed differ between builds of torch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.multinomial:
            odds, count = args[:2]
            return (odds * _drawn("odds", odds).exp()).topk(count).indices
        return func(*args, **kwargs or {})


@torch.no_grad()
def _set_weights(model: nn.Module) -> None:
    """Set fixed weights. A new model's zeros and ones would hide an edit to a bias or a gain."""
    for name, parameter in model.named_parameters():
        values = _drawn(name, parameter)
        if parameter.ndim > 1:
            parameter.copy_(values / math.sqrt(parameter[0].numel()))
        else:
            parameter.copy_(0.3 * values + (not name.endswith("bias")))


def _tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, t) for name, t in model.state_dict().items() if t.is_floating_point()]


def _images(model: vit.VisionTransformer, side: int = MODEL["image_size"]) -> Tensor:
    return _drawn("images", model.pos_embed.new_empty(3, MODEL["in_channels"], side, side))


def _summary(values: Tensor, name: str = "outputs") -> Tensor:
    """One number, which almost any change to `values` changes."""
    return (values * _drawn(f"summary of {name}", values)).sum() / math.sqrt(values.numel())


def _drawn(name: str, like: Tensor) -> Tensor:
    """Normal numbers from NumPy's frozen generator, which are the same in every version."""
    generator = np.random.RandomState(zlib.crc32(name.encode()))
    return torch.as_tensor(generator.standard_normal(tuple(like.shape))).to(like)
