"""Stored files state their settings, and older ones keep their meaning when a default changes."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import vit
from analysis.records import load_records
from analysis.variants import collect_variants
from experiments.data.prepared import DataInfo
from experiments.planning.plan import make_plan
from experiments.planning.pretrained import find_weights, teacher_identity
from experiments.settings.study import load_study
from experiments.settings.tables import RunSettings
from experiments.store.published import RESULTS
from experiments.store.records import read_records
from storage.defaults import RELEASED, RELEASED_ARGUMENTS
from tests.helpers import plan_of, write_study
from tests.released.helpers import FIXTURES
from vit.reducers.adaptive import AdaptiveMerger
from vit.weights import METADATA_KEY, read_safetensors

# The release 89c30ee saved this model with the defaults of `adaptive`, and computed its outputs.
ADAPTIVE = FIXTURES / "adaptive"
STAGE = "merge_after = 1\nmerge_tokens = 4"
SPELLED_OUT = {
    "softmax_over": "slots",
    "reducer_args": {"values": "raw", "proportional_attention": True},
}
RELEASED_CHOICES = {
    "prune_until": 0,
    "contrast_power": 0,
    "support": 0,
    "rounds": 3,
    "sharpness": 100,
}
NEED_A_DOWNLOAD = ("ablations", "contest", "dinov2", "pretrained", "transfer", "transfer_recipe")


class Inheriting(AdaptiveMerger):
    pass


def saved_settings(folder):
    return json.loads(read_safetensors(folder / "model.safetensors")[1][METADATA_KEY])["settings"]


def test_a_released_model_gives_its_old_outputs_even_when_saved_again(tmp_path):
    old, model = torch.load(ADAPTIVE / "outputs.pt"), vit.load_pretrained(ADAPTIVE)
    vit.save_pretrained(model, tmp_path)
    assert saved_settings(ADAPTIVE)["reducer_args"] == {}
    assert saved_settings(tmp_path)["reducer_args"] == RELEASED_ARGUMENTS["adaptive"]
    assert saved_settings(tmp_path).keys() == vit.ViTConfig.model_fields.keys()
    for each in (model, vit.load_pretrained(tmp_path)):
        assert_close(each(old["images"]), old["logits"])
    today = vit.load_pretrained(ADAPTIVE, reducer_args={})
    assert not torch.allclose(today(old["images"]), old["logits"], atol=1e-3)


def test_a_released_model_with_a_users_subclass_gives_its_old_outputs(tmp_path):
    state, metadata = read_safetensors(ADAPTIVE / "model.safetensors")
    text = metadata[METADATA_KEY].replace('"adaptive"', f'"{__name__}:Inheriting"')
    save_file(state, tmp_path / "model.safetensors", {METADATA_KEY: text})
    old = torch.load(ADAPTIVE / "outputs.pt")
    assert_close(vit.load_pretrained(tmp_path)(old["images"]), old["logits"])


def test_a_released_teacher_keeps_its_identity():
    teacher = find_weights(str(ADAPTIVE))
    identity = teacher_identity(teacher, vit.load_pretrained(ADAPTIVE).config)
    assert identity.decode().removeprefix(teacher.digest) == (
        '{"patch_size":2,"width":8,"depth":4,"heads":2,"mlp_ratio":1.0,"reducer":"adaptive",'
        '"merge_after":[1,2],"merge_tokens":[24,8],"image_size":16,"num_classes":5}'
    )


@pytest.mark.parametrize("reducer", RELEASED_ARGUMENTS)
def test_every_recorded_setting_has_a_released_default(reducer):
    recorded = RunSettings.from_tables({"model": {"reducer": reducer}}).recorded()
    assert {name: table.keys() for name, table in recorded.items()} == {
        name: table.keys() for name, table in RELEASED.items()
    }
    assert recorded["model"]["reducer_args"].keys() == RELEASED_ARGUMENTS[reducer].keys()


def test_old_records_keep_their_meaning():
    variants = collect_variants(load_records(RESULTS / "pretrained.jsonl"))
    adaptive = next(variant for variant in variants if variant.reducer == "adaptive")
    assert adaptive.settings["reducer_args.prune_until"] == 0
    assert sum(variant.reducer == "patchmerger_fitted" for variant in variants) == 4
    model = RunSettings.from_record(adaptive.cost.model_dump()).model
    assert model.reducer_args == RELEASED_CHOICES


def test_both_spellings_of_the_fitted_patchmerger_name_one_run(tmp_path):
    grids = (
        f'[[grid]]\nreducer = "patchmerger_fitted"\n{STAGE}\n'
        f'[[grid]]\nreducer = "patchmerger"\n{STAGE}\nsoftmax_over = "slots"\n'
        'reducer_args = { values = "raw", proportional_attention = true }'
    )
    (variant,) = plan_of(write_study(tmp_path, grids)).variants
    assert variant.cost_record()["settings"]["model"]["reducer"] == "patchmerger_fitted"
    assert variant.id == "fa4e17f8a21b"


def test_adaptive_keeps_the_ids_of_what_it_computes(tmp_path):
    grid = f'[[grid]]\nreducer = "adaptive"\n{STAGE}\n'
    stated = "".join(f"reducer_args.{name} = {value}\n" for name, value in RELEASED_CHOICES.items())
    released, default = plan_of(write_study(tmp_path, grid + stated + grid)).variants
    assert released.id == "c0227466d1af" != default.id


@pytest.mark.parametrize("name", ["dinov2", "pretrained", "transfer"])
def test_a_shipped_study_rests_on_no_default_schedule(name):
    for grid in load_study(name).grids:
        has_budget = bool(grid.axes.keys() & {"model.gmacs", "model.flops_share"})
        assert ("model.reducer_args.budget_schedule" in grid.axes) == has_budget


def test_the_other_spelling_keeps_a_saved_reducers_weights(tmp_path):
    tiny = {"image_size": 16, "patch_size": 4, "width": 8, "depth": 2, "heads": 2}
    stage = {"merge_after": 1, "merge_tokens": 4}
    saved = vit.create_model(**tiny, reducer="patchmerger", **stage, **SPELLED_OUT)
    vit.save_pretrained(saved, tmp_path)
    loaded = vit.load_pretrained(tmp_path, reducer="patchmerger_fitted", **stage)
    assert_close(loaded.reducers.state_dict(), saved.reducers.state_dict())


@pytest.mark.parametrize(("sizes", "runs"), [("[]", 1), ("[32]", 1), ("[64]", 2)])
def test_a_budget_differs_from_its_schedule_only_at_other_sizes(tmp_path, sizes, runs):
    budget = "[[grid]]\nflops_share = 0.7\n"
    model = plan_of(write_study(tmp_path, budget)).variants[0].settings.model
    assert model.hold_budget
    stated = f'[[grid]]\nreducer = "adaptive"\nmerge_after = [{model.merge_after}]\n'
    stated += f"merge_tokens = [{model.merge_tokens}]"
    assert len(plan_of(write_study(tmp_path, budget + stated), f"eval.sizes={sizes}").runs) == runs


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(file.stem, marks=[pytest.mark.hub] * (file.stem in NEED_A_DOWNLOAD))
        for file in sorted(RESULTS.glob("*.jsonl"))
    ],
)
def test_a_shipped_study_plans_its_committed_variants(name, monkeypatch):
    costs = [r for r in read_records(RESULTS / f"{name}.jsonl") if r["kind"] == "cost"]
    # An id does not depend on the images, so what the records say of them stands in for them.
    monkeypatch.setattr(
        "experiments.planning.plan.known_info", lambda _: DataInfo(**costs[0]["data"])
    )
    if name in ("ablations", "contest", "pretrained"):  # They keep the pretrained head whole.
        costs[0]["data"]["num_classes"] = 1000
    plan = make_plan(load_study(name), dry=True, log=lambda line: None)
    assert {variant.id for variant in plan.variants} == {cost["variant_id"] for cost in costs}
