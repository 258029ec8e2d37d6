"""What a study takes from pretrained weights: their identity, its defaults, a head, a teacher.

Weights are found and hashed at planning, and each job reads them from disk.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from pydantic_core import to_json

from experiments.data.prepared import DataInfo, PreparedData
from experiments.data.walk import some
from experiments.errors import UserError
from experiments.settings.tables import WEIGHTS_FACTS, ModelSection, RunSettings
from storage.defaults import changed_model
from vit.config import ModelSettings, ViTConfig
from vit.outputs import usual_output_kind
from vit.patches import as_pair
from vit.preprocessing import Preprocessing, centre_offset
from vit.pretrained import read_checkpoint
from vit.pretrained.files import locate, split_copy
from vit.pretrained.hub import revision_of
from vit.pretrained.labels import match_labels, unmatched
from vit.pretrained.like import locate_like
from vit.pretrained.load import TRACELESS_SETTINGS, adapted_config, notes_on, unmerged
from vit.reducers.spelling import in_full
from vit.teacher import matching_rows
from vit.validation import SettingError, validate
from vit.weights import Checkpoint, CheckpointError

PRETRAINED = "model.pretrained"
UNKNOWN_NORMALISATION = (
    "does not say how its pixels are normalised, and a guess could give wrong answers. Name a "
    'model that is normalised in the same way, such as like = "vit_small_patch16_224", or set '
    "mean and std"
)


@dataclass(frozen=True)
class Weights:
    file: str  # local, so that a compute node needs no network
    digest: str
    copy: str | None = None  # the model that the user chose, of several in the file
    size: list[int] | None = None  # of the images that it was trained on, if the user stated it
    like: str | None = None  # a local folder, or a name in timm
    mean: list[float] | None = None
    std: list[float] | None = None

    @property
    def revision(self) -> str | None:
        """The commit of a hub model, which "owner/name@commit" pins."""
        return revision_of(Path(self.file))

    @property
    def checkpoint(self) -> Checkpoint:
        checkpoint, digest = _read(self)
        if digest != self.digest:
            raise UserError(f"{self.file} has changed since the launch. Launch the study again.")
        return checkpoint


def find_weights(source: str, stated: ModelSection | None = None, key: str = PRETRAINED) -> Weights:
    """Find and hash the weights that the setting `key` names. A hub model is downloaded here."""
    stated = stated or ModelSection.model_validate({})
    place, copy = split_copy(source)
    try:
        file = str(_locate(str(place)).absolute())
        like = stated.like and _locate_like(stated.like)
        found = Weights(
            file, "", copy, stated.pretrained_size or None, like, stated.mean, stated.std
        )
        return replace(found, digest=_read(found)[1])
    except (CheckpointError, SettingError) as error:
        raise UserError(f"{key}: {error}") from error


_locate, _locate_like = lru_cache(locate), lru_cache(locate_like)


def _read(weights: Weights) -> tuple[Checkpoint, str]:
    if not (file := Path(weights.file)).exists():
        raise UserError(
            f"{file} is missing. On a cluster, the pretrained weights (HF_HOME, for a hub model) "
            "must be on a file system that every node sees."
        )
    return _read_version(
        weights.file if weights.copy is None else f"{file}#{weights.copy}",
        file.stat().st_mtime_ns,
        like=weights.like,
        mean=tuple(weights.mean) if weights.mean else None,
        std=tuple(weights.std) if weights.std else None,
        pretrained_size=(weights.size[0], weights.size[-1]) if weights.size else None,
    )


@lru_cache(maxsize=2)
def _read_version(source: str, modified: int, **facts: Any) -> tuple[Checkpoint, str]:
    checkpoint = read_checkpoint(source, **facts)
    if checkpoint.cascade:
        raise CheckpointError(
            f"{source} is a cascade. Name the model that it was made from, and set cascade = true."
        )
    return checkpoint, _digest(checkpoint)


def starting_pixels(checkpoint: Checkpoint) -> Preprocessing | None:
    """The weights' own preprocessing, or else their family's, which only fine-tuning may use."""
    return checkpoint.preprocessing or checkpoint.usual_preprocessing


def _digest(checkpoint: Checkpoint) -> str:
    """Hash what decides a result beyond the settings, whatever the file's name and format."""
    pixels = starting_pixels(checkpoint)
    described: list[object] = [pixels and pixels.mean, pixels and pixels.std, checkpoint.labels]
    if checkpoint.labels and checkpoint.output_kind != usual_output_kind(len(checkpoint.labels)):
        described.append(checkpoint.output_kind)
    digest = hashlib.sha256(json.dumps(described).encode())
    for name, tensor in sorted(checkpoint.state.items()):
        digest.update(name.encode())
        digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def with_checkpoint_defaults(values: dict[str, Any], has_budget: bool) -> dict[str, Any]:
    """Add the architecture and the preprocessing to a point's dotted settings, which win."""
    source = values.get(PRETRAINED)
    facts = {key: values[f"model.{key}"] for key in WEIGHTS_FACTS if f"model.{key}" in values}
    stated = validate(ModelSection, facts, "model.")
    if not source and (given_keys := [key for key in facts if getattr(stated, key)]):
        raise SettingError(f"model.{given_keys[0]} needs {PRETRAINED}")
    if not source or not isinstance(source, str):
        return values
    checkpoint = find_weights(source, stated).checkpoint
    given = {
        key: values[f"model.{key}"]
        for key in (*ModelSettings.model_fields, "size")
        if f"model.{key}" in values
    }
    if has_budget:
        checkpoint = unmerged(checkpoint)
    own_side = checkpoint.usual_size or max(as_pair(checkpoint.settings.get("image_size", 224)))
    # The patch must divide the study's images, and need not divide the checkpoint's.
    side = values.get("data.image_size")
    side = side if isinstance(side, int) and side > 0 else own_side
    try:
        config = adapted_config(checkpoint, given | {"num_classes": 1, "image_size": side})
    except CheckpointError as error:
        raise SettingError(f"{PRETRAINED} = {source!r}: {error}") from error

    model = config.model_dump(include=set(ModelSettings.model_fields))
    defaults = {f"model.reducer_args.{k}": v for k, v in model.pop("reducer_args").items()}
    defaults |= {f"model.{key}": value for key, value in model.items()}
    defaults["data.image_size"] = own_side
    if values.get("train.epochs") == 0 and not checkpoint.settings.get("num_classes"):
        defaults["eval.probe"] = "knn"  # There is no head to score.
    pixels = starting_pixels(checkpoint)
    if pixels and values.get("data.source", "fashion") != "fashion":
        defaults |= _view(max(own_side, side), pixels, values)
    return defaults | values


def _view(side: int, pixels: Preprocessing, values: dict[str, Any]) -> dict[str, Any]:
    """The data settings that give the pixels of the checkpoint's own preprocessing.

    At a lower resolution, the model sees the same part of the same stored image.
    """
    view: dict[str, Any] = {
        "data.resize": pixels.resize,
        "data.interpolation": pixels.interpolation,
    }
    rounding_matters = True
    if "data.stored_size" not in values:
        pixels = pixels.for_size((side, side)) if not pixels.window else pixels
        window = max(side, pixels.window or 0)
        centre = window + pixels.trim
        stored = max(centre, pixels.resized_side(window))
        view |= {"data.window_size": window, "data.stored_size": stored, "data.trim": pixels.trim}
        is_squashed = values.get("data.resize", pixels.resize) == "squash"
        if is_squashed and values.get("data.window_size", window) == window:
            offsets = {centre_offset(stored, centre, rounding) for rounding in ("even", "down")}
            rounding_matters = len(offsets) > 1
    if rounding_matters:  # A setting that changes no pixel would only change the runs' ids.
        view["data.crop_rounding"] = pixels.crop_rounding
    return view


def weights_warnings(checkpoint: Checkpoint, settings: RunSettings, info: DataInfo) -> list[str]:
    """Say what was chosen, left out or adapted."""
    model = settings.model.model_dump(include=set(checkpoint.uncertain))
    stated = {key: value for key, value in model.items() if value != checkpoint.defaults[key]}
    notes = list(notes_on(checkpoint, stated | {"reducer": settings.model.reducer}))
    if (channels := checkpoint.settings["in_channels"]) != info.channels:
        notes.append(f"its projection of {channels} channels is adapted to {info.channels}")
    return [f"Warning: {settings.model.pretrained}: {note}." for note in notes]


def checked_head_size(
    checkpoint: Checkpoint, settings: RunSettings, info: DataInfo, data: PreparedData | None
) -> int:
    """The model's number of outputs. It is an error if the weights do not suit the data."""
    if not settings.train.epochs and checkpoint.preprocessing is None:
        raise UserError(
            f"train.epochs = 0 scores the weights as they are, but {settings.model.pretrained} "
            f"{UNKNOWN_NORMALISATION} under [model]."
        )
    if checkpoint.settings["in_channels"] != info.channels and settings.model.embed_norm:
        raise UserError(
            f"{settings.model.pretrained} takes images of {checkpoint.settings['in_channels']} "
            f"channels, and with embed_norm cannot adapt to the {info.channels} of {info.name}"
        )
    rows = head_rows(checkpoint, settings, data.classes) if data else None
    return len(rows) if rows else info.num_classes


def head_rows(
    checkpoint: Checkpoint, settings: RunSettings, classes: Sequence[str]
) -> list[int] | None:
    """The rows of the old head to keep, starting with those of the data's classes.

    A head that is not trained keeps its other rows too, and so chooses among all its classes.
    """
    if not settings.config().num_classes:
        return None
    is_classifier = checkpoint.output_kind in ("single_label", "multi_label")
    if not settings.train.epochs and checkpoint.settings.get("num_classes") and not is_classifier:
        raise UserError(
            f"train.epochs = 0 scores the pretrained head, but its outputs are of the kind "
            f"{checkpoint.output_kind!r}, and not classes. Train a new head, or set "
            'eval.probe = "knn".'
        )
    labels = (checkpoint.labels or []) if is_classifier else []
    matches = match_labels(classes, labels)
    unknown = unmatched(classes, matches)
    rows = [row for row in matches if row is not None]
    if settings.train.epochs:
        return None if unknown else rows
    if unknown:
        theirs = f"Its labels are {some(labels)}" if labels else "It has no labels"
        raise UserError(
            "train.epochs = 0 scores the pretrained head, but these classes do not each name one "
            f"of its labels: {some(unknown)}. {theirs}. Rename the folders, train a new head, "
            'or set eval.probe = "knn".'
        )
    return rows + sorted(set(range(len(labels))) - set(rows))


def teacher_config(checkpoint: Checkpoint, settings: RunSettings, channels: int) -> ViTConfig:
    """Build `train.teacher` as it was saved, or else the starting model, whole and unmerged."""
    name = settings.train.teacher or settings.model.pretrained
    stated: dict[str, Any] = {}
    if checkpoint.settings["in_channels"] not in (1, 3) or not checkpoint.preprocessing:
        stated["in_channels"] = channels
    if not (settings.train.teacher and checkpoint.preprocessing):
        stated["image_size"] = settings.data.image_size
    elif checkpoint.usual_size:
        stated["image_size"] = checkpoint.usual_size
    if not settings.train.teacher:
        checkpoint = unmerged(checkpoint)
        stated |= settings.model.model_dump(include=set(TRACELESS_SETTINGS))
    elif checkpoint.usual_preprocessing:
        raise UserError(
            f"the teacher {name} does not say how its pixels are normalised. Save its "
            "image processor in the same folder."
        )
    try:
        return adapted_config(checkpoint, stated)
    except ValueError as error:
        raise UserError(f"the teacher {name}: {error}") from error


def teacher_identity(teacher: Weights, config: ViTConfig) -> bytes:
    """Identify a teacher by its settings too, since a reducer may leave no trace in its tensors."""
    settings = in_full(config.model_dump(mode="json", exclude={"hold_budget"}))
    return teacher.digest.encode() + to_json(changed_model(settings))


def teacher_rows(
    checkpoint: Checkpoint, settings: RunSettings, classes: Sequence[str]
) -> list[int]:
    """The teacher's output for each of the data's classes."""
    try:
        return matching_rows(classes, checkpoint.labels or [])
    except ValueError as error:
        raise UserError(
            f"with {settings.train.teacher or settings.model.pretrained}, {error}. "
            "Fine-tune it on this data, and give that run's folder as train.teacher."
        ) from error
