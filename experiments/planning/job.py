"""One run, with all that a worker needs to carry it out."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from pydantic import TypeAdapter

from experiments.data.prepared import DataInfo, PreparedData
from experiments.planning.pretrained import Weights
from experiments.settings.tables import RunSettings
from vit.config import ViTConfig
from vit.cost import estimate_cost
from vit.reducers.stages import first_reducer, token_counts


@dataclass(frozen=True)
class Job:
    study: str
    label: str
    run_id: str
    variant_id: str
    seed: int
    settings: RunSettings
    data: PreparedData
    weights: Weights | None = None
    shared_depths: tuple[int, ...] = ()  # where activations are kept for other variants
    parent: "Job | None" = None  # trains the weights, if this job only adds a reducer to them
    teacher: Weights | None = None

    def to_json(self) -> str:
        return json.dumps(_JOB.dump_python(self))

    @staticmethod
    def from_json(text: str) -> "Job":
        return _JOB.validate_python(json.loads(text))


_JOB = TypeAdapter(Job)


def cost_varies(settings: RunSettings, config: ViTConfig) -> bool:
    """Whether a variant's cost varies by image. `config` is its model, with a schedule."""
    reducer = first_reducer(config)
    return settings.model.cascade or (reducer is not None and reducer.varies_by_image)


def variant_fields(
    variant_id: str, settings: RunSettings, data: DataInfo, config: ViTConfig
) -> dict[str, Any]:
    """What a cost record and a run's record both say of their variant."""
    return {
        "variant_id": variant_id,
        "settings": settings.recorded(),
        "data": asdict(data),
        "tokens": config.num_patches,
        "token_counts": {str(block): count for block, count in token_counts(config).items()},
        **estimate_cost(config)._asdict(),
    }
