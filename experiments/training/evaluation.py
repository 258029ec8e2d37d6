"""Score a model on the evaluation split."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

import vit
from experiments.data.batches import eval_batches
from experiments.data.prepared import Split
from experiments.planning.job import Job
from experiments.store.records import pack, pack_classes
from experiments.training.start import loader_options
from experiments.training.world import World, reseed
from vit.cascades import Cascade
from vit.cost import estimate_cost, measuring_macs

NEIGHBOURS = 20
TEMPERATURE = 0.07
_LEAST_SHARE = 1e-6  # for a class with no neighbour, so that the loss stays finite

# From a batch's images and labels to what is kept of each image, by name.
Columns = Callable[[Tensor, Tensor], dict[str, Tensor]]


@dataclass(frozen=True)
class Scores:
    """One entry for each image, in the data's order."""

    size: int
    predictions: NDArray[np.int64]
    labels: NDArray[np.int64]
    losses: NDArray[np.float32]
    costs: dict[str, NDArray[Any]] = field(default_factory=dict)  # if they vary by image

    @property
    def top1(self) -> float:
        return round(100 * float(np.mean(self.predictions == self.labels)), 6)

    @property
    def class_top1(self) -> float:
        """The mean accuracy of the classes that have images."""
        counts = np.bincount(self.labels)
        right = np.bincount(self.labels, weights=self.predictions == self.labels)
        return round(100 * float(np.mean(right[counts > 0] / counts[counts > 0])), 6)

    @property
    def metrics(self) -> dict[str, float]:
        loss = round(float(self.losses.mean(dtype=np.float64)), 6)
        return {"top1": self.top1, "class_top1": self.class_top1, "loss": loss}

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.losses).all())

    def fields(self, model: vit.VisionTransformer, with_predictions: bool) -> dict[str, Any]:
        """An entry of a record's `evaluations`."""
        return {
            "size": self.size,
            **self._cost_fields(model),
            "images": len(self.labels),
            **self.metrics,
            "correct": pack(np.packbits(self.predictions == self.labels).tobytes()),
            "labels": pack_classes(self.labels),
            "predictions": pack_classes(self.predictions) if with_predictions else None,
        }

    def _cost_fields(self, model: vit.VisionTransformer) -> dict[str, float]:
        if not self.costs:
            is_own = (self.size, self.size) == model.config.image_shape
            macs = estimate_cost(model.config).macs if is_own else vit.count_macs(model, self.size)
            return {"macs": macs}
        fields: dict[str, float] = {
            "macs": round(self.costs["each"].mean()),
            "macs_std": round(self.costs["each"].std()),
            "padded_macs": round(self.costs["padded"].mean()),
        }
        if "second_pass" in self.costs:
            fields["second_pass_share"] = round(float(self.costs["second_pass"].mean()), 6)
        return fields


@torch.no_grad()
def evaluate(
    model: vit.VisionTransformer,
    job: Job,
    size: int,
    world: World,
    tick: Callable[[], None],
    infer: Callable[[Tensor], Tensor] | None = None,
) -> Scores:
    """Each rank scores its share. `tick` is called between batches, equally often on every rank.

    `infer` is a cheaper way to the model's logits or, for a probe, to its features.
    """
    settings, info, outputs = job.settings, job.data.info, infer or model
    batch_size = settings.runtime.micro_batch_size or -(-settings.train.batch_size // world.size)
    options = loader_options(job, model, world.device)

    def over(split: Split, images: int, columns: Columns) -> dict[str, NDArray[Any]]:
        """Each column, for all of a split's images in their order."""
        share, parts = world.share(images), []
        batches = eval_batches(
            job.data,
            settings.data,
            size=size,
            batch_size=batch_size,
            indices=share,
            split=split,
            **options,
        )
        for number in range(math.ceil(images / world.size / batch_size)):
            if batch := next(batches, None):
                reseed(job.seed, world.device, "evaluation", share[number * batch_size])
                parts.append(columns(batch.images, batch.targets))
            tick()
        own = [{name: column.cpu().numpy() for name, column in part.items()} for part in parts]
        rows = [part for rank in world.gather(own) for part in rank]
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    model.eval()
    classify: Callable[[Tensor], Tensor] = nn.Identity()
    if settings.eval.probe == "knn":
        known = over("train", info.train_images, lambda x, y: {"features": outputs(x), "labels": y})
        features, labels = (torch.from_numpy(column).to(world.device) for column in known.values())
        classify = knn(features, labels, info.num_classes)

    def scored(images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        output, costs = _with_costs(model, outputs, images)
        logits = classify(output)
        losses = F.cross_entropy(logits, labels, reduction="none")
        return {"predictions": logits.argmax(dim=1), "labels": labels, "losses": losses, **costs}

    columns = over("eval", info.eval_images, scored)
    results = columns.pop("predictions"), columns.pop("labels"), columns.pop("losses")
    return Scores(size, *results, costs=columns)


def _with_costs(
    model: vit.VisionTransformer, outputs: Callable[[Tensor], Tensor], images: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """The outputs and, if the model's work varies by image, what each image cost."""
    is_cascade = isinstance(model, Cascade)
    if not (is_cascade or any(each.varies_by_image for each in model.reducers.values())):
        return outputs(images), {}
    costs = {}
    with measuring_macs(model) as meter:
        if isinstance(model, Cascade):
            output, costs["second_pass"] = model.forward_with_passes(images)
        else:
            output = outputs(images)
            if not meter.passes:  # The meter counts logits, and these were a classifier's features.
                model(images)
    return output, costs | {"each": meter.each, "padded": meter.padded}


def knn(features: Tensor, labels: Tensor, num_classes: int) -> Callable[[Tensor], Tensor]:
    """Classify features by their nearest training images, as DINO does (Caron et al. 2021).

    A class's logit is the log of its share of the neighbours' votes.
    """
    known = F.normalize(features.float(), dim=1)

    def classify(queries: Tensor) -> Tensor:
        similarity = F.normalize(queries.float(), dim=1) @ known.T
        nearest, rows = similarity.topk(min(NEIGHBOURS, len(known)), dim=1)
        votes = (nearest / TEMPERATURE).softmax(dim=1)
        shares = (votes[..., None] * F.one_hot(labels[rows], num_classes)).sum(dim=1)
        return shares.log().clamp_min(math.log(_LEAST_SHARE))

    return classify
