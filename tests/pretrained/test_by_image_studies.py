"""Studies of models whose cost varies by image, and the lower-resolution control."""

import csv
import shutil

import pytest
import torch
from PIL import Image

import vit
from experiments.cli import main
from experiments.errors import UserError
from experiments.store.folders import StudyFolder
from experiments.store.records import read_records
from experiments.training import throughput
from tests.helpers import plan_of
from tests.pretrained.helpers import LABELS, our_model, photo
from tests.pretrained.test_searching import carry_out, report_of
from vit.cascades import Cascade

CASCADE = "[[grid]]\nname = 'cascade'\ncascade = true\nflops_share = 0.8\n"
MEASURED = {"macs_std", "padded_macs", "second_pass_share"}
VAL = {"red_fox": 1, "tabby": 2}  # the classes' outputs in a run's model


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Enough training images for a cascade, and weights that are deep enough to merge."""
    root, seeds = tmp_path_factory.mktemp("inputs"), iter(range(1000))
    for split, names in (("train", ["ant", *VAL]), ("val", VAL)):
        for name in names:
            (root / split / name).mkdir(parents=True)
            for number in range(12):
                photo(next(seeds)).save(root / split / name / f"{number}.png")
    model = our_model(depth=6, patch_size=4)
    model.labels = LABELS
    model.preprocessing = vit.Preprocessing((0.5,) * 3, (0.25,) * 3, (32, 32))
    with torch.no_grad():  # Centred logits, so that the images differ in their answers.
        model.head.bias -= model(
            torch.stack([model.preprocessing(photo(n)) for n in range(60)])
        ).mean(0)
    return root, vit.save_pretrained(model, tmp_path_factory.mktemp("weights"))


@pytest.fixture
def study(inputs, tmp_path):
    def write(grids):
        path = tmp_path / "study.toml"
        path.write_text(f"""
            data.source = '{inputs[0]}'
            model.pretrained = '{inputs[1]}'
            train = {{ epochs = 0, batch_size = 7, precision = "fp32" }}
            eval.predictions = true
            report.figures = false
            runtime = {{ device = "cpu", blocks = "layers", throughput_batches = [1, 16] }}
            [[grid]]
            name = "unmerged"
            {grids}""")
        return path

    return write


def evaluation_images(inputs, model):
    files = sorted(inputs[0].glob("val/*/*"))
    images = torch.stack([model.preprocessing(Image.open(file)) for file in files])
    return images, torch.tensor([VAL[file.parent.name] for file in files])


@pytest.mark.parametrize(("reducer", "trains"), [("tome", False), ("none", False), ("none", True)])
def test_a_run_is_the_cascade_that_it_found(study, inputs, tmp_path, monkeypatch, reducer, trains):
    monkeypatch.setattr("vit.cascades.FIRST_PASSES_OF_A_BUDGET", (0.7,))  # so that both passes run
    overrides = ["train.epochs=1", "afterwards=true"] * trains
    plan = plan_of(study(f"{CASCADE}reducer = '{reducer}'"), *overrides)
    folder, run = carry_out(plan, tmp_path / "out")
    record, model = run.record(), vit.load_pretrained(run.path)
    found, (scored,) = record["search"]["found"], record["evaluations"]

    assert isinstance(model, Cascade)
    assert (found["threshold"], found["reducer"]) == (model.threshold, reducer)
    assert found["image_size"] == model.first_pass.image_size
    assert (found["image_size"] < 32) == (reducer == "none")
    whole = folder.run(plan.runs[0].id).record()
    assert 0.75 < model.mean_macs / whole["macs"] <= 0.8
    assert MEASURED.isdisjoint(whole["evaluations"][0])

    images, labels = evaluation_images(inputs, model)
    logits, repeated = model.forward_with_passes(images)
    each = vit.measure_macs(model, [images]).each.double()
    assert 0 < repeated.sum() < len(images)
    assert scored["size"] == 32
    assert scored["loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(logits, labels).item(), abs=1e-4
    )
    assert scored["second_pass_share"] == pytest.approx(repeated.double().mean().item(), abs=1e-6)
    assert record["macs"] == scored["macs"] == scored["padded_macs"] == round(each.mean().item())
    assert scored["macs_std"] == round(each.std(correction=0).item())

    baseline, row = csv.DictReader(report_of(folder)["summary.csv"].splitlines())
    assert (row["reference"], int(row["macs"])) == (baseline["variant"], record["macs"])


@pytest.mark.parametrize("probe", ["head", "knn"])
def test_the_budget_of_a_reducer_that_varies_is_calibrated(study, inputs, tmp_path, probe):
    plan = plan_of(study("[[grid]]\nreducer = 'ats'\nflops_share = 0.6"), f"eval.probe={probe}")
    _, run = carry_out(plan, tmp_path / "out")
    record, model = run.record(), vit.load_pretrained(run.path)
    (scored,) = record["evaluations"]
    assert (record["search"]["trials"], scored["size"]) == (1, 32)

    each, padded = vit.measure_macs(model, evaluation_images(inputs, model)[0].split(7))
    assert record["macs"] == scored["macs"] == round(each.double().mean().item())
    assert scored["macs"] < scored["padded_macs"] == round(padded.double().mean().item())
    assert scored["macs"] / plan.variants[0].cost.macs == pytest.approx(0.6, abs=0.04)
    assert "second_pass_share" not in scored


def test_a_classifiers_features_are_measured_with_stated_counts(study, inputs, tmp_path):
    grid = "[[grid]]\nreducer = 'ats'\nmerge_after = 2\nmerge_tokens = 64"
    plan = plan_of(study(grid), "eval.probe=knn", "train.epochs=1")
    _, run = carry_out(plan, tmp_path / "out")
    record, model = run.record(), vit.load_pretrained(run.path)
    measured = vit.measure_macs(model, [evaluation_images(inputs, model)[0]])
    assert record["macs"] == round(measured.mean) < plan.variants[1].cost.macs
    assert record["search"] is None


def test_a_search_with_no_reducer_is_a_lower_resolution(study, tmp_path):
    grid = "[[grid]]\nreducer = 'none'\nflops_share = 0.6\nsearch = [false, true]\nmerge_after = 2"
    plan = plan_of(study(grid))
    folder, run = carry_out(plan, tmp_path / "out")
    assert len(plan.variants) == 2
    assert run.record()["search"]["found"] == {"reducer": "none", "image_size": 24}
    assert run.record()["macs"] == vit.count_macs(vit.load_pretrained(run.path))
    assert folder.plan()[0]["variants"][plan.variants[1].id]["budget"] == {"flops_share": 0.6}
    baseline, row = csv.DictReader(report_of(folder)["summary.csv"].splitlines())
    assert row["reference"] == baseline["variant"]


def test_the_searchs_own_settings_do_not_name_a_cascade(study):
    grid = f"{CASCADE}search = [false, true]\nsearch_trials = [4, 5]\nsearch_images = [32, 36]"
    assert len(plan_of(study(grid)).variants) == 3


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("eval.probe='knn'", "needs a model with classes"),
        ("train.epochs=1", "cascade = true needs weights that are trained"),
        ("search_images=16", "at least 32"),
        ("data.train_limit=12", "needs 32 training images"),
        ("reducer='patchmerger_fitted'", "no training"),
        ("reducer='ats'", "fixed token counts"),
        ("eval.sizes=[48]", "takes no eval.sizes"),
    ],
)
def test_what_cannot_be_a_cascade_is_refused(study, setting, message):
    with pytest.raises(UserError, match=message):
        plan_of(study(CASCADE + setting))


def test_published_runs_are_timed_in_pieces_with_real_weights(study, inputs, tmp_path, monkeypatch):
    others = "[[grid]]\nname = 'ats'\nreducer = 'ats'\nflops_share = 0.6"
    path = study(f"{CASCADE}reducer = 'none'\n{others}")
    plan, results, out = plan_of(path), tmp_path / "results", tmp_path / "out"
    elsewhere, _ = carry_out(plan, tmp_path / "elsewhere")
    assert main(["publish", str(elsewhere.path), "--to", str(results)]) == 0
    trained = [vit.load_pretrained(elsewhere.run(run.id).path) for run in plan.runs[1:]]
    shutil.rmtree(elsewhere.path)

    calls, seconds = [], throughput._Inference.seconds
    monkeypatch.setattr("experiments.store.published.RESULTS", results)
    monkeypatch.setattr("experiments.cli.run.machine_is_busy", lambda: False)
    monkeypatch.setattr(throughput, "SECONDS_EACH", 0)
    monkeypatch.setattr(throughput._Inference, "seconds", lambda *a: calls.append(a) or seconds(*a))
    command = ["run", str(path), "--out", str(out), "--reuse-published"]
    for grid, model in zip(("cascade", "ats"), trained, strict=True):
        calls.clear()
        assert main([*command, "--only", grid]) == 0
        real = [(work, batch) for work, batch in calls if work.variant.cost and len(batch) == 1]
        seen = torch.cat([batch for _, batch in real]).unique(dim=0)
        torch.testing.assert_close(seen, evaluation_images(inputs, model)[0].unique(dim=0))
        torch.testing.assert_close(real[0][0].model(seen), model(seen), atol=1e-4, rtol=0)
        unmerged = [i for i, (work, _) in enumerate(calls) if not work.variant.cost]
        assert unmerged[-1] - unmerged[0] > 24  # Its turns are spread among the others'.

    calls.clear()
    assert main(command) == main(["publish", str(out), "--to", str(results)]) == 0
    assert {work.variant.cost["variant_id"] for work, _ in calls} == {plan.variants[0].id}
    timings = [r for r in read_records(results / "study.jsonl") if r["kind"] == "throughput"]
    assert sorted((t["variant_id"], t["batch_size"]) for t in timings) == sorted(
        (variant.id, size) for variant in plan.variants for size in (1, 16)
    )
    assert all(t["unmerged_images_per_s"] > 0 for t in timings)

    assert main(["throughput", str(out), "--force", "--device", "cpu", "--batch-size", "5"]) == 0
    assert [t["batch_size"] for t in StudyFolder(out).timings()].count(5) == 3
