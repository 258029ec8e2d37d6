"""The model and the images that `show`, `predict`, `search` and `export` are given."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

import vit
from experiments.data.images import read_image
from experiments.data.walk import Walker, printable
from experiments.errors import UserError
from experiments.planning.pretrained import UNKNOWN_NORMALISATION
from experiments.planning.user_code import reducer_sources, search_in
from experiments.settings.toml_file import assignments, parse_value, resolve_path
from experiments.store.folders import RunFolder, StudyFolder
from vit.pretrained.labels import readable_labels
from vit.reducers.registry import MissingReducer
from vit.weights import has_untrained_reducers


def open_model(
    arguments: Namespace, settings: dict[str, Any]
) -> tuple[vit.VisionTransformer, vit.Preprocessing, list[str]]:
    """Return the model, its preprocessing, and a name for each of its outputs."""
    source = Path(resolve_path(arguments.model, Path()))
    folder = source.parent if source.is_file() else source
    if StudyFolder(source).plan_file.exists():
        raise UserError(f"{source} is a study's folder. Name one of the folders in its runs/.")
    # Code that came with the weights may be a stranger's. That in the user's own folder is theirs.
    snapshots = RunFolder(folder).snapshots()
    is_among_weights = Path.cwd().is_relative_to(folder.resolve())
    search_in(*([*snapshots, folder] if arguments.trust_code else []))
    search_in(*([] if is_among_weights else [Path()]))
    try:
        model = vit.load_pretrained(arguments.model, **settings)
    except MissingReducer as error:
        offer = f" Or pass --trust-code, to run the copy in {[*snapshots, folder][0]}."
        raise UserError(f"{error}{offer * (not arguments.trust_code)}") from error
    except ValueError as error:
        raise UserError(str(error)) from error
    if (channels := model.config.in_channels) not in (1, 3):
        raise UserError(f"this model takes {channels} channels, and images are read as 1 or 3")
    if model.preprocessing is None:
        raise UserError(f'{arguments.model} {UNKNOWN_NORMALISATION}: --set "mean=0.5 std=0.5".')
    for name, code in reducer_sources(model.config.reducer).items():
        if (kept := [path / name for path in snapshots if (path / name).is_file()]) and all(
            path.read_bytes() != code for path in kept
        ):
            print(f"Warning: {name} has changed since this run. --trust-code runs {kept[0]}.")
    word = "value" if model.output_kind == "regression" else "class"
    numbered = [f"{word} {index}" for index in range(model.config.num_classes)]
    return model, model.preprocessing, readable_labels(model.labels or numbered)


def why_no_predictions(model: vit.VisionTransformer) -> str | None:
    """The reason, if there is one, why the model's outputs must not be shown as predictions."""
    if model.output_kind == "embedding":
        cause = "gives embeddings" if model.config.num_classes else "has no head"
        return (
            f"{cause}, and so no classes to predict. Fine-tune it in a study, or call it from "
            "Python for its features."
        )
    if has_untrained_reducers(model):
        return (
            f"has a {model.config.reducer} reducer that was never trained, so its predictions "
            "would be wrong. Fit the reducer with vit.fit_reducers or a study's [fit], or use "
            "one that needs no training, such as adaptive."
        )
    return None


def model_settings(overrides: list[str]) -> dict[str, Any]:
    """Turn the texts of --set into arguments of `vit.load_pretrained`."""
    settings: dict[str, Any] = {}
    for name, text in assignments(*overrides):
        key = name.removeprefix("model.")
        if key in ("source", "num_classes"):
            raise UserError(f"--set {name}={text}: the weights and their head are the model's own")
        if key.startswith("reducer_args."):
            settings.setdefault("reducer_args", {})[key.partition(".")[2]] = parse_value(text)
        else:
            settings[key] = parse_value(text)
    return settings


def image_files(paths: Iterable[Path]) -> list[Path]:
    """List each file that is named, and each image in a folder that is named, once."""
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist")
        if not path.is_dir():
            files.append(path)
        elif names := Walker(path).images_under(""):
            files += (path / name for name in names)
        else:
            raise UserError(f"{path} holds no images")
    return list(dict.fromkeys(files))


def readable_images(
    files: Iterable[Path], preprocessing: vit.Preprocessing
) -> Iterator[tuple[Path, Tensor]]:
    """Yield each file with the model's input for it, and name those that cannot be read."""
    for file in files:
        try:
            yield file, preprocessing(read_image(file, bit_depth=preprocessing.bit_depth))
        except UserError as error:
            tqdm.write(printable(f"Left out {error}"), sys.stderr)
