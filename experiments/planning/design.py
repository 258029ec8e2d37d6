"""State a study's design in its plan: what each variant varies, its budget and its baseline."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from analysis.design import Design
from analysis.records import Records
from analysis.schema import BUDGET_KEYS, CostRecord
from analysis.variants import collect_variants
from experiments.planning.grid import Point
from experiments.planning.pretrained import with_checkpoint_defaults
from experiments.settings.study import KEYS, StudyFile
from experiments.store.records import Record
from vit.validation import SettingError


def design_record(
    study: StudyFile, costs: list[Record], points: Mapping[str, Point]
) -> dict[str, Record]:
    """Return the plan's `variants` field. `points` has each variant's point, by its id."""
    variants = collect_variants(Records(study.name, costs=[CostRecord(**cost) for cost in costs]))
    entries = {}
    for variant in Design(variants, tuned=study.report.tuned).variants:
        choice = points[variant.id].choice
        own = _own_values(study, choice)
        keys = {key.removeprefix("model."): key for key in choice}
        # A variant is named by these, so they must not depend on which other variants there are.
        varied = [
            name
            for name, key in keys.items()
            if (
                not variant.is_plain
                if variant.is_reducer_key(name)
                else choice[key] != own.get(key)
            )
        ]
        asked = points[variant.id].settings.model
        budget = {name: value for name in BUDGET_KEYS if (value := getattr(asked, name))}
        entries[variant.id] = {
            "varied": varied,
            "budget": {} if variant.is_plain and not asked.search else budget,
            "baseline": variant.baseline and variant.baseline.id,
        }
    return entries


def _own_values(study: StudyFile, choice: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that the point would have had if its grid had not set them."""
    own = {key: schema.get("default") for key, schema in KEYS.items()}
    weights = {key: value for key, value in choice.items() if key.startswith("model.pretrained")}
    # The study's tables need not describe a whole model without the grid.
    with suppress(SettingError):
        filled = with_checkpoint_defaults(study.base | weights, has_budget=False)
        own |= {key: value for key, value in filled.items() if key not in weights}
    return own | study.base
