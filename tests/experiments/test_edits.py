"""An edit to what the code computes reaches the results, and no other edit retrains anything."""

import json
import shutil

import pytest
import torch

from experiments.cli import main
from experiments.errors import UserError
from experiments.launch.preparation import open_study, recorded_states
from experiments.planning import probes
from experiments.settings.tables import RunSettings, TrainSettings
from experiments.store import published
from experiments.store.folders import StudyFolder
from experiments.store.records import (
    RELEASED_FILE,
    are_close,
    read_records,
    what_changed,
    write_records,
)
from experiments.training import muon
from experiments.training.execute import execute
from experiments.training.objective import Objective
from tests.helpers import plan_of, write_study
from tests.released.helpers import FIXTURES
from tests.released.make_behaviour import every_probe
from vit.block import Mlp
from vit.reducers import registry
from vit.reducers.patchmerger import PatchMerger
from vit.reducers.registry import REDUCERS

GRIDS = '[[grid]]\n[[grid]]\nreducer = "patchmerger"\nmerge_after = 1\nmerge_tokens = 4'
SHORT = ("train.max_steps=2", "runtime.blocks=layers")


@pytest.fixture
def edit(monkeypatch):
    """Change a method's result, as an edit to its source would."""

    def apply(owner, name, change):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: change(original(*a, **k)))
        probes._measure_once.cache_clear()

    yield apply
    probes._measure_once.cache_clear()


def scaled(reduction):
    return reduction._replace(tokens=1.01 * reduction.tokens)


def detached(reduction):
    return reduction._replace(tokens=reduction.tokens.detach())


def rounded(reduction):
    return reduction._replace(tokens=reduction.tokens.float().to(reduction.tokens.dtype))


def launch(study, folder, *overrides, queued=(), reuse=False):
    """The reducers of the runs that are left to train."""
    plan = plan_of(study, *overrides)
    pending = open_study(plan, folder, queued, fresh=False, reuse_published=reuse)
    return [run.variant.settings.model.reducer for run in pending]


@pytest.fixture
def trained(tmp_path):
    study, folder = write_study(tmp_path, GRIDS), StudyFolder(tmp_path / "out")
    plan = plan_of(study, *SHORT)
    for run in open_study(plan, folder, (), fresh=False, reuse_published=False):
        assert execute(plan.job(run), folder.run(run.id)) == "trained"
    return study, folder, plan


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_todays_code_computes_what_the_release_did(dtype, edit, monkeypatch):
    """Even float32's rounding is within the tolerance, so no choice of tokens is near a tie."""
    monkeypatch.setattr(muon, "has_native_bf16", lambda device: False)
    table = json.loads(RELEASED_FILE.read_text())
    edit(torch.nn.Module, "to", lambda model: model.float() if dtype == torch.float32 else model)
    results = every_probe([name for name in REDUCERS if f"the reducer {name}" in table["probes"]])
    assert [
        name for name, was in table["probes"].items() if not are_close(was, results[name])
    ] == []


@pytest.mark.parametrize(
    ("owner", "name", "change", "retrained"),
    [
        (PatchMerger, "reduce", scaled, ["patchmerger"]),
        (PatchMerger, "reduce", detached, ["patchmerger"]),
        (PatchMerger, "reduce", rounded, []),
        (Mlp, "forward", lambda update: update + 0.01 * update**2, ["none", "patchmerger"]),
        (Objective, "forward", lambda loss: (loss[0] ** 2, loss[1]), ["none", "patchmerger"]),
        (TrainSettings, "lr_at", lambda lr: 1.01 * lr, ["none", "patchmerger"]),
        (muon, "orthogonalize", lambda update: 2 * update, []),  # These runs use AdamW.
    ],
)
def test_an_edit_retrains_the_runs_that_it_changes(trained, edit, owner, name, change, retrained):
    study, folder, _ = trained
    edit(owner, name, change)
    assert len(recorded_states(plan_of(study, *SHORT), folder, False)) == 2 - len(retrained)
    assert launch(study, folder, *SHORT) == retrained
    assert len(list(folder.replaced_folder.glob("*/record.jsonl"))) == len(retrained)


def test_a_changed_default_names_another_run(trained, monkeypatch):
    study, _, plan = trained
    defaults = tuple(
        2.0 if d == 1.0 and d is not True else d for d in PatchMerger.__init__.__defaults__
    )
    monkeypatch.setattr(PatchMerger.__init__, "__defaults__", defaults)
    monkeypatch.setattr(registry, "_signature", registry.inspect.signature)
    assert plan_of(study, *SHORT).runs[1].id != plan.runs[1].id
    assert plan_of(study, *SHORT, "reducer_args.scale=1").runs[1].id == plan.runs[1].id


@pytest.mark.parametrize("state", ["finished", "interrupted"])
def test_the_releases_records_and_checkpoints_are_outdated_by_an_edit(state, tmp_path, edit):
    folder = StudyFolder(shutil.copytree(FIXTURES / state, tmp_path / "out"))
    launch(FIXTURES / "tiny.toml", folder)
    assert not folder.replaced_folder.exists()
    edit(Mlp, "forward", lambda update: 1.01 * update)
    assert len(launch(FIXTURES / "tiny.toml", folder)) == 3
    assert {file.name for file in folder.path.glob("runs/*/*")} == {"lock"}


@pytest.mark.parametrize("file", sorted(published.RESULTS.glob("*.jsonl")), ids=lambda f: f.stem)
def test_committed_runs_hold_for_todays_code(file, monkeypatch):
    monkeypatch.syspath_prepend(published.RESULTS.with_name("studies"))  # a study's own reducers
    for run in published.published_runs(file).values():
        settings = RunSettings.from_record(run)
        now = {"behaviour": probes.behaviour_of(settings, None)}
        assert what_changed(run, now) is None


def test_published_runs_stand_in_only_for_the_code_that_made_them(
    trained, edit, tmp_path, monkeypatch
):
    study, folder, _ = trained
    monkeypatch.setattr(published, "RESULTS", tmp_path / "results")
    published.publish(folder, published.RESULTS)
    edit(PatchMerger, "reduce", scaled)
    clone = StudyFolder(tmp_path / "clone")
    assert launch(study, clone, *SHORT, reuse=True) == ["patchmerger"]
    with pytest.raises(UserError, match="holds 1 run with other"):
        published.publish(clone, published.RESULTS)


def test_an_edit_stops_at_a_run_that_is_queued_with_the_old_code(tmp_path, edit):
    study, folder = write_study(tmp_path, GRIDS), StudyFolder(tmp_path / "out")
    launch(study, folder)
    edit(PatchMerger, "reduce", scaled)
    with pytest.raises(UserError, match=r"queued or training.*the reducer patchmerger"):
        launch(study, folder, queued={run.id for run in plan_of(study).runs})


def test_a_worker_never_takes_another_codes_run_for_its_own(trained, edit):
    _, folder, plan = trained
    run = plan.runs[1]
    edit(PatchMerger, "reduce", scaled)
    assert execute(plan.job(run), folder.run(run.id)) == "failed"
    assert "the reducer patchmerger has changed" in folder.run(run.id).failure()


def test_an_outdated_variant_is_timed_only_after_a_new_launch(trained, edit, capsys):
    study, folder, plan = trained
    timing = next(r for r in read_records(published.published_file("quick")) if "images_per_s" in r)
    write_records(folder.throughput_file, [timing | {"variant_id": v.id} for v in plan.variants])
    edit(PatchMerger, "reduce", scaled)
    assert main(["throughput", str(folder.path), "--force"]) == 2
    assert "the reducer patchmerger has changed" in capsys.readouterr().err
    launch(study, folder, *SHORT)
    assert [timing["variant_id"] for timing in folder.timings()] == [plan.variants[0].id]
