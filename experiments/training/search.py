"""The study keys `search` and `cascade`: choose a run's settings on its training images."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import vit
from experiments.planning.job import Job
from experiments.store.folders import RunFolder
from experiments.training import stopping
from experiments.training.start import accelerated, plain_batches, preprocessing_for
from experiments.training.world import World
from vit.budget import without_reducer
from vit.cascades import as_cascade, first_passes
from vit.config import make_config
from vit.pretrained.load import build_model
from vit.trials import BATCH_SIZE
from vit.weights import Checkpoint

_SECOND_PASS = ("threshold", "second_pass_share")  # what a cascade adds to `found`


class SavedDistances(dict[str, float]):
    """The result of each trial so far, kept in the run's folder so that a search can resume.

    Every rank searches, and takes the main rank's results, so that all make the same choices.
    """

    def __init__(self, folder: RunFolder, world: World, trials: int) -> None:
        super().__init__(world.from_main(lambda: folder.read_note("search") or {}))
        self.folder, self.world, self.trials = folder, world, trials

    def __setitem__(self, trial: str, distance: float) -> None:
        super().__setitem__(trial, self.world.from_main(lambda: distance))
        if self.world.is_main:
            self.folder.write_note("search", self)
            done = sum("cost_on_few" not in key for key in self)  # The others are mean costs.
            self.folder.report_progress(min(done, self.trials), self.trials)
        _stop_if_asked(self.world)


def search(
    unmerged: vit.VisionTransformer, job: Job, folder: RunFolder, world: World
) -> tuple[vit.VisionTransformer, dict[str, Any]]:
    """Return the model that the search finds, and the `search` field of the run's record."""
    asked = job.settings.model
    (images,) = plain_batches(job, unmerged, world.device, asked.search_images, asked.search_images)
    if asked.cascade:
        result, summary = _find_cascade(unmerged, images, job, world)
    else:
        result, summary = _find_schedule(unmerged, images, job, folder, world)
    if world.is_main:
        print(summary, flush=True)
    return found_model(unmerged, result["found"], job, world.device), result | {
        "images": len(images)
    }


def _find_schedule(
    unmerged: vit.VisionTransformer, images: Tensor, job: Job, folder: RunFolder, world: World
) -> tuple[dict[str, Any], str]:
    asked = job.settings.model
    found = vit.search(
        unmerged,
        [images],
        asked.reducer,
        asked.flops_share,
        asked.search_sizes or None,
        asked.search_trials,
        gmacs=asked.gmacs,
        reducer_args=asked.reducer_args,
        seed=job.seed,
        progress=False,
        distances=SavedDistances(folder, world, asked.search_trials),
    )
    result = {"found": dict(found), "trials": found.trials, "agreement": found.agreement._asdict()}
    return world.from_main(lambda: result), found.summary()


def _find_cascade(
    unmerged: vit.VisionTransformer, images: Tensor, job: Job, world: World
) -> tuple[dict[str, Any], str]:
    def batches() -> Iterator[Tensor]:
        for batch in images.split(BATCH_SIZE):
            _stop_if_asked(world)
            yield batch

    asked = job.settings.model
    cascade = vit.cascade(
        unmerged,
        batches(),
        flops_share=asked.flops_share,
        gmacs=asked.gmacs,
        reducer=asked.reducer,
        reducer_args=asked.reducer_args,
        progress=False,
    )
    schedule = {"merge_after", "merge_tokens", "reducer_args"} if cascade.reducers else set()
    found = cascade.first_pass.model_dump(include={"reducer", "image_size", *schedule})
    found |= {key: getattr(cascade, key) for key in _SECOND_PASS}
    config = job.settings.config(unmerged.config.in_channels, unmerged.config.num_classes)
    trials = len(first_passes(config, asked.gmacs, asked.flops_share))
    return world.from_main(lambda: {"found": found, "trials": trials}), cascade.summary()


def _stop_if_asked(world: World) -> None:
    if any(world.any(stopping.requested.is_set())):
        raise stopping.Stopped


def found_config(config: vit.ViTConfig, found: Mapping[str, Any]) -> vit.ViTConfig:
    """`config` with a record's `search.found`. A cascade keeps the size of its second pass."""
    settings = {key: value for key, value in found.items() if key not in _SECOND_PASS}
    holds_budget = found["reducer"] != "none"
    if "threshold" in found:
        holds_budget &= settings.pop("image_size") == config.image_size
    own = without_reducer(config).model_dump()
    return make_config(**own | settings | {"hold_budget": holds_budget})


def found_model(
    unmerged: vit.VisionTransformer, found: Mapping[str, Any], job: Job, device: torch.device
) -> vit.VisionTransformer:
    """The model that a record's `search.found` describes, with `unmerged`'s weights."""
    weights = Checkpoint(unmerged.config.model_dump(), unmerged.state_dict(), None, unmerged.labels)
    config = found_config(unmerged.config, found)
    model = build_model(replace(weights, output_kind=unmerged.output_kind), config)
    model.preprocessing = preprocessing_for(job, config.image_shape[0])
    if "threshold" in found:
        model = as_cascade(
            model, found["threshold"], found["second_pass_share"], found["image_size"]
        )
    return accelerated(model, job.settings, device)
