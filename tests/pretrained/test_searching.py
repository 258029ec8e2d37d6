"""The search in a study, and from the shell."""

import csv
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

import vit
from analysis.records import load_records
from analysis.report import report_files
from analysis.study import Study
from experiments.cli import main
from experiments.cli.parser import build_parser
from experiments.cli.search import evenly, search_command
from experiments.errors import UserError
from experiments.planning.plan import make_plan
from experiments.settings.study import load_study
from experiments.store.folders import StudyFolder
from experiments.store.records import write_records
from experiments.training import stopping, throughput
from experiments.training.execute import execute
from tests.helpers import plan_of
from vit.trials import Trials

SEARCH = "flops_share = 0.6\nsearch = true\nsearch_trials = 4\nsearch_images = 12\n"
GRIDS = f"[[grid]]\n[[grid]]\n{SEARCH}"


@pytest.fixture
def study(checkpoint, photos, tmp_path):
    def write(rest=GRIDS, model=""):
        path = tmp_path / "study.toml"
        path.write_text(f"""
            data.source = '{photos}'
            train = {{ epochs = 0, batch_size = 6, precision = "fp32" }}
            eval.predictions = true
            runtime = {{ device = "cpu", blocks = "layers" }}
            [model]
            pretrained = '{checkpoint}'
            {model}
            {rest}""")
        return path

    return write


def carry_out(plan, out):
    folder = StudyFolder(out)
    write_records(folder.plan_file, plan.records())
    for run in plan.runs:
        assert execute(plan.job(run), folder.run(run.id)) == "trained", folder.run(run.id).failure()
    return folder, folder.run(plan.runs[-1].id)


def report_of(folder):
    files = report_files(Study(load_records(folder.path)), lambda chart: {})
    return {name: content.decode() for name, content in files.items()}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("size", [32, 24])
def test_the_runs_folder_is_the_found_model(study, photos, tmp_path, size, trains):
    overrides = ["train.epochs=1", "afterwards=true"] * trains
    grids = f"{GRIDS}search_sizes = [{size}]".replace("0.6", "0.45")
    _, run = carry_out(plan_of(study(grids), *overrides), tmp_path / "out")
    record, model = run.record(), vit.load_pretrained(run.path)
    found, (scored,) = record["search"]["found"], record["evaluations"]

    assert found["image_size"] == model.config.image_size == scored["size"] == size
    assert found["merge_tokens"] == model.config.merge_tokens == [*record["token_counts"].values()]
    assert model.config.hold_budget
    assert record["macs"] == vit.count_macs(model)
    assert 1 <= record["search"]["trials"] <= 4
    files = sorted(photos.glob("val/*/*"))
    labels = torch.tensor([{"red_fox": 1, "tabby": 2}[file.parent.name] for file in files])
    logits = model(torch.stack([model.preprocessing(Image.open(file)) for file in files]))
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert loss == pytest.approx(scored["loss"], abs=1e-4)


def test_a_report_shows_what_was_found_beside_the_full_size(study, tmp_path, monkeypatch):
    plan = plan_of(study(f"{GRIDS}search_sizes = [24]".replace("0.6", "0.45")))
    folder, run = carry_out(plan, tmp_path / "out")
    monkeypatch.setattr(throughput, "SECONDS_EACH", 0)
    costs, runtime = folder.plan()[1], plan.variants[0].settings.runtime
    assert [t["size"] for t in throughput.time_variants(folder, costs, runtime, 2)] == [32, 24]
    assert throughput.untimed_variants(folder, costs, runtime) == []

    files, record = report_of(folder), run.record()
    whole, searched = csv.DictReader(files["summary.csv"].splitlines())
    assert searched["reference"] == whole["variant"]
    assert searched["label"] == "Adaptive, searched, within 45%"
    assert int(searched["macs"]) == record["macs"] <= 0.45 * int(whole["macs"])
    assert searched["found_image_size"] == "24"
    assert searched["agreement"]
    assert searched["images_per_s"]
    tokens = ", ".join(map(str, record["token_counts"].values()))
    assert f"| {tokens} |" in files["tables/searches.md"]


def test_it_resumes_and_reads_only_training_images(study, tmp_path, monkeypatch):
    plan = plan_of(study(f"[[grid]]\n{SEARCH}"))
    _, whole = carry_out(plan, tmp_path / "whole")
    measured, distance = [], Trials.distance
    monkeypatch.setattr(Trials, "distance", lambda *a: measured.append(a) or distance(*a))
    job, run = plan.job(plan.runs[0]), StudyFolder(tmp_path / "out").run(plan.runs[0].id)
    with monkeypatch.context() as patch:
        patch.setattr(stopping.requested, "is_set", lambda: len(measured) == 2)
        patch.setattr("experiments.training.evaluation.eval_batches", None)
        assert execute(job, run) == "stopped"
    assert execute(job, run) == "trained"
    assert len(measured) == 4
    for key in ("search", "evaluations"):
        assert run.record()[key] == whole.record()[key]


def test_a_runs_seconds_include_its_search(study, tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=iter([0, 1000]).__next__)
    monkeypatch.setattr("experiments.training.execute.time", clock)
    _, run = carry_out(plan_of(study(f"[[grid]]\n{SEARCH}"), "search_trials=1"), tmp_path / "out")
    assert run.record()["seconds"] >= 1000


def test_planning_and_costs_do_not_search(study, tmp_path, monkeypatch):
    monkeypatch.setattr(Trials, "distance", None)
    path = study("[[grid]]\n[[grid]]\nflops_share = [0.6, 0.7]", model="search = true")
    plan = make_plan(load_study(str(path)), dry=True, log=lambda line: None)
    assert [variant.settings.model.search for variant in plan.variants] == [False, True, True]
    assert plan.variants[1].cost.macs <= 0.6 * plan.variants[0].cost.macs
    write_records(tmp_path / "plan.jsonl", plan.records())
    assert "has not been searched yet" in report_of(StudyFolder(tmp_path))["README.md"]


def test_the_searchs_settings_name_a_run_only_if_it_searches(study):
    grid = "[[grid]]\nflops_share = 0.6\nsearch = [false, true]\nsearch_trials = [4, 5]"
    assert len(plan_of(study(grid)).variants) == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epochs=1", "Set afterwards = true"),
        ("eval.sizes=48", "takes no eval.sizes"),
        ("merge_after=2", "give it only a budget"),
        ("reducer=patchmerger_fitted", "no training"),
        ("flops_share=0.001", "out of reach.*at least"),
        ("search_sizes=30", "does not divide"),
        ("data.train_limit=6", "needs 8 training images"),
    ],
)
def test_what_cannot_be_searched_is_refused(study, override, message):
    with pytest.raises(UserError, match=message):
        plan_of(study(f"[[grid]]\n{SEARCH}"), override)


def test_the_commands_output_pastes_into_a_study(study, checkpoint, photos, capsys):
    options = ["--flops-share", "0.45", "--trials", "3", "--image-sizes", "24", "--device", "cpu"]
    options += ["--set", "reducer_args.rounds=2"]
    assert main(["search", str(checkpoint), str(photos / "train"), *options]) == 0
    printed = capsys.readouterr().out
    assert "95% interval" in printed
    whole, found = plan_of(study(f"[[grid]]\n{printed}")).variants
    assert found.config.image_size == 24
    assert found.config.reducer_args == {"rounds": 2}
    (counts,) = tomllib.loads(printed)["grid"][0]["merge_tokens"]
    assert [*found.cost_record()["token_counts"].values()] == counts
    assert 0.35 < found.cost.macs / whole.cost.macs <= 0.45


def test_pasted_output_takes_no_argument_from_a_merged_source(
    study, checkpoint, photos, tmp_path, capsys
):
    merged = vit.load_pretrained(checkpoint, flops_share=0.8, reducer_args={"rounds": 1})
    source = vit.save_pretrained(merged, tmp_path / "merged").parent
    options = ["--flops-share", "0.7", "--trials", "1", "--device", "cpu"]
    assert main(["search", str(source), str(photos / "train"), *options]) == 0
    (found,) = plan_of(study(capsys.readouterr().out), f"pretrained={source}").variants
    assert (found.config.reducer, found.config.reducer_args) == ("adaptive", {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "give a budget"),
        ("--gmacs 1 --images 5", "at least 8 images"),
        ("--flops-share 0.001", "out of reach"),
        ("--flops-share 0.5 --reducer tomee", "did you mean 'tome'"),
    ],
)
def test_the_command_names_a_fault(checkpoint, photos, capsys, options, message):
    assert main(["search", str(checkpoint), str(photos), *options.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("budget", "expected"), [("--speedup=2", False), ("--gmacs=1", True)])
def test_timings_are_not_in_deterministic_mode(checkpoint, photos, monkeypatch, budget, expected):
    def joined(runtime):
        raise UserError(f"deterministic = {runtime.deterministic}")

    monkeypatch.setattr("experiments.cli.search.joined", joined)
    arguments = build_parser().parse_args(["search", str(checkpoint), str(photos), budget])
    with pytest.raises(UserError, match=f"deterministic = {expected}"):
        search_command(arguments)


def test_images_are_taken_from_all_over_a_folder():
    files = [Path(f"{label}/{number}") for label in "abcd" for number in range(100)]
    assert [file.parent.name for file in evenly(files, 8)] == list("aabbccdd")
    assert evenly(files[:3], 8) == files[:3]
