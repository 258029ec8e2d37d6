"""`patchmerger search`."""

import json
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import vit
from experiments.cli.inputs import image_files, model_settings, open_model, readable_images
from experiments.errors import OK, UserError
from experiments.settings.tables import BUDGET_KEYS, RuntimeSettings
from experiments.training.world import joined
from vit.reducers.spelling import in_full
from vit.schedule_search import Found
from vit.trials import MOST_IMAGES


def search_command(arguments: Namespace) -> int:
    if arguments.count > MOST_IMAGES:
        raise UserError(f"--images {arguments.count} is more than the limit of {MOST_IMAGES}")
    files = evenly(image_files(arguments.images), arguments.count)
    settings = model_settings(arguments.set)
    # `show` and `predict` take these from --set, so this command does too.
    asked = {
        key: settings.pop(key)
        for key in (*BUDGET_KEYS, "reducer", "reducer_args")
        if key in settings
    }
    keys = (*BUDGET_KEYS, "speedup", "batch_size", "reducer", "trials")
    options = {key: getattr(arguments, key) for key in keys}
    asked |= {key: value for key, value in options.items() if value is not None}
    if asked.keys().isdisjoint((*BUDGET_KEYS, "speedup")):
        raise UserError("give a budget, such as --flops-share 0.5, --gmacs 9 or --speedup 1.5")
    model, preprocessing, _ = open_model(arguments, settings)

    def batches() -> Iterator[Tensor]:
        listed = tqdm(files, desc="Reading images", disable=None, leave=False)
        return (pixels[None] for _, pixels in readable_images(listed, preprocessing))

    # On CUDA, deterministic mode slows a scatter, which would mislead a budget on the clock.
    runtime = RuntimeSettings(
        device=arguments.device,
        threads=torch.get_num_threads(),
        deterministic="speedup" not in asked,
    )
    with joined(runtime) as world:
        model = vit.accelerate(model.to(world.device), compile=False)
        try:
            found = vit.search(
                model, batches(), image_sizes=arguments.image_sizes, seed=arguments.seed, **asked
            )
        except ValueError as error:
            raise UserError(str(error)) from error
    if found["reducer"] == model.config.reducer != "none":
        # A study would take any argument that is left unsaid from the weights' own reducer.
        found["reducer_args"] = in_full({"softmax_over": None} | found)["reducer_args"]
    print(as_grid(found))
    return OK


def evenly(files: list[Path], count: int) -> list[Path]:
    """Take files from all over a list, since a folder's first ones may all be of one class."""
    places = np.linspace(0, len(files), min(count, len(files)), endpoint=False)
    return [files[int(place)] for place in places]


def as_grid(found: Found) -> str:
    """Write the settings as a study's [[grid]]. A list is nested, or the grid would sweep it."""
    settings = dict(found)
    arguments = settings.pop("reducer_args", {})
    settings |= {f"reducer_args.{key}": value for key, value in arguments.items()}
    if "merge_tokens" in settings:
        settings["hold_budget"] = True
    if "image_size" in settings:
        settings["data.image_size"] = settings.pop("image_size")
    lines = [f"# {found.summary()}", "[[grid]]"]
    for key, value in settings.items():
        lines.append(f"{key} = {json.dumps([value] if isinstance(value, list) else value)}")
    return "\n".join(lines)
