"""This project's weight files: safetensors that carry the model's settings."""

import json
import os
from collections.abc import Mapping, Set
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from storage.atomic import atomic_path
from storage.defaults import RELEASED, RELEASED_SHAPE
from vit.cascades import Cascade
from vit.config import Side, Sides, ViTConfig, make_config
from vit.descriptions import CheckpointError as CheckpointError
from vit.descriptions import Description, Deviations, Filter, Means, parse_table
from vit.images import BitDepth
from vit.model import VisionTransformer
from vit.outputs import OutputKind
from vit.preprocessing import Preprocessing, Resize, Rounding
from vit.reducers.spelling import from_file, in_full

WEIGHTS_FORMAT = 2  # Only a cascade, and a file that shares tensors, need it. Others say 1.
WEIGHTS_FILE = "model.safetensors"
SHARED_FOLDER = "shared-weights"
METADATA_KEY = "vit-patchmerger"


@dataclass(frozen=True)
class Checkpoint:
    """A model's tensors, and all that its files say about them."""

    # The keys of `ViTConfig` that the file decides. With no head, `num_classes` may be missing.
    settings: dict[str, Any]
    state: dict[str, Tensor]  # under our names
    preprocessing: Preprocessing | None
    labels: list[str] | None
    defaults: dict[str, Any] = field(default_factory=dict)  # for other keys, unless they are stated
    notes: tuple[str, ...] = ()  # what was chosen or left out, which the user must be told
    uncertain: tuple[str, ...] = ()  # the keys of the defaults that the user must be told of
    usual_size: int | None = None  # of its publisher's images, if its positions are for another
    output_kind: OutputKind | None = None  # None means the usual kind for a head of its size
    # What its family mostly uses, if its own is unknown. It will do only to start fine-tuning.
    usual_preprocessing: Preprocessing | None = None
    untrained_reducers: bool = False
    cascade: dict[str, Any] | None = None  # the arguments of `as_cascade`


class _Versioned(Description):
    format: int


class _SavedPreprocessing(Description):
    mean: Means
    std: Deviations
    size: tuple[Side, Side] | None = None
    resize: Resize = "squash"
    crop_fraction: float = Field(1.0, ge=1e-4)
    interpolation: Filter = "bilinear"
    window: int | None = Field(None, gt=0)
    crop_rounding: Rounding = "even"
    trim: int = Field(0, ge=0)
    width_fraction: float | None = Field(None, ge=1e-4)
    bit_depth: BitDepth | None = None


class _SavedCascade(Description):
    threshold: float
    second_pass_share: float = Field(ge=0, le=1)
    first_size: Sides | None = None


class _Saved(Description):
    settings: dict[str, Any]
    preprocessing: _SavedPreprocessing | None
    labels: list[str] | None
    output_kind: OutputKind | None = None
    untrained_reducers: bool = False
    cascade: _SavedCascade | None = None


def cascade_of(model: VisionTransformer) -> dict[str, Any] | None:
    if not isinstance(model, Cascade):
        return None
    return {key: getattr(model, key) for key in _SavedCascade.model_fields}


def has_untrained_reducers(model: VisionTransformer) -> bool:
    """Whether reducers that were added to a trained model still have their random weights."""
    initial, now = model.initial_reducer_weights, dict(model.reducers.named_parameters())
    if not initial or initial.keys() != now.keys():
        return False
    return all(initial[name].to(now[name]).equal(now[name]) for name in now)


class _Sharing(Description):
    shared: list[Annotated[str, Field(pattern=r"^\w{1,100}\.safetensors$")]] = Field([])


def tensors_of(model: VisionTransformer) -> dict[str, Tensor]:
    """Return the tensors on the CPU, without the level that torch.compile adds to their names."""
    state = model.state_dict()
    return {name.replace("_orig_mod.", ""): t.cpu().contiguous() for name, t in state.items()}


def serialize(model: VisionTransformer, shared: Mapping[str, Set[str]] | None = None) -> bytes:
    """`shared` names files in SHARED_FOLDER and the tensors that they hold, which are left out."""
    cascade = cascade_of(model)
    description = {
        "format": WEIGHTS_FORMAT if shared or cascade else 1,
        "cascade": cascade,
        "settings": in_full(model.config.model_dump(mode="json")),
        "preprocessing": asdict(model.preprocessing) if model.preprocessing else None,
        "labels": model.labels,
        "output_kind": model.output_kind,
        "untrained_reducers": has_untrained_reducers(model),
    }
    state = tensors_of(model)
    if shared:
        description["shared"] = list(shared)
        state = {name: state[name] for name in set(state).difference(*shared.values())}
    return save(state, metadata={METADATA_KEY: json.dumps(description)})


def save_pretrained(model: VisionTransformer, folder: str | os.PathLike[str]) -> Path:
    """Write a file that `load_pretrained(folder)` opens, and return its path."""
    path = Path(folder) / WEIGHTS_FILE
    # A model loaded from `path` may still map that file, so it is replaced and not written over.
    with atomic_path(path) as temporary:
        temporary.write_bytes(serialize(model))
    return path


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors and metadata."""
    try:
        with safe_open(path, framework="pt") as file:
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return state, file.metadata() or {}
    except SafetensorError as error:
        raise CheckpointError(f"{path} is not a whole safetensors file: {error}") from error


def read_weights(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """As `read_safetensors`, with the tensors that a frozen run shares with others."""
    own, metadata = read_safetensors(path)
    state: dict[str, Tensor] = {}
    for file in shared_files(path):
        if not file.is_file():
            raise CheckpointError(
                f"{file} holds part of these weights, and is missing. Copy the run's whole folder."
            )
        state |= read_safetensors(file)[0]
    return state | own, metadata


def shared_files(path: Path) -> list[Path]:
    with safe_open(path, framework="pt") as file:
        description = (file.metadata() or {}).get(METADATA_KEY, "{}")
    where = f"the description of {path}"
    names = _Sharing.of(parse_table(description, where), where).shared
    return [path.parent / SHARED_FOLDER / name for name in names]


def deserialize(state: dict[str, Tensor], metadata: dict[str, str]) -> Checkpoint:
    """The inverse of `serialize`."""
    where = "its description"
    table = parse_table(metadata[METADATA_KEY], where)
    if (version := _Versioned.of(table, where).format) > WEIGHTS_FORMAT:
        raise CheckpointError(
            f"the weights have format {version}, and this version reads up to "
            f"{WEIGHTS_FORMAT}; upgrade vit-patchmerger"
        )
    saved = _Saved.of(table, where)
    try:
        released = RELEASED["model"] | RELEASED_SHAPE
        unstated = {key: released[key] for key in ViTConfig.model_fields}
        settings = from_file(make_config(**unstated | saved.settings).model_dump(mode="json"))
    except ValueError as error:
        raise CheckpointError(f"in {where}, {error}") from error
    preprocessing = Preprocessing(**dict(saved.preprocessing)) if saved.preprocessing else None
    return Checkpoint(
        settings,
        state,
        preprocessing,
        saved.labels,
        output_kind=saved.output_kind,
        untrained_reducers=saved.untrained_reducers,
        cascade=dict(saved.cascade) if saved.cascade else None,
    )
