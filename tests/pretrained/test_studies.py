import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import vit
from analysis.comparisons import find_matchups
from analysis.records import load_records
from analysis.study import Study
from experiments.errors import UserError
from experiments.planning.job import Job
from experiments.planning.plan import make_plan
from experiments.settings.study import load_study
from experiments.store.folders import StudyFolder
from experiments.store.records import write_records
from experiments.training.evaluation import knn
from experiments.training.execute import execute
from tests.helpers import plan_of
from tests.pretrained.helpers import LABELS, our_model, photo
from vit.block import Block
from vit.embedding import resize_positions
from vit.fast.native.block import NativeBlock

VARIANTS = """
[fit]
images = 12
steps = 3
batch_size = 6

[[grid]]
data.image_size = [32, 16]

[[grid]]
reducer = ["patchmerger", "adaptive"]
merge_after = [2, 3]
merge_tokens = 4
"""


@pytest.fixture
def study(checkpoint, photos, tmp_path):
    def write(rest=""):
        path = tmp_path / "study.toml"
        path.write_text(f"""
            data.source = '{photos}'
            model.pretrained = '{checkpoint}'
            train = {{ epochs = 0, batch_size = 6, precision = "fp32" }}
            eval.predictions = true
            runtime.device = "cpu"
            {rest}""")
        return path

    return write


def carry_out(plan, out, **changes):
    """Each run's folder."""
    folders = [StudyFolder(out).run(run.id) for run in plan.runs]
    for run, folder in zip(plan.runs, folders, strict=True):
        job = Job.from_json(replace(plan.job(run), **changes).to_json())
        assert execute(job, folder) == "trained", folder.failure()
    return folders


@pytest.mark.parametrize("size", [32, 16])
def test_without_training_classes_are_matched_by_name(study, checkpoint, photos, tmp_path, size):
    (folder,) = carry_out(plan_of(study(), f"data.image_size={size}"), tmp_path)
    files = sorted(photos.glob("val/*/*"))
    labels = torch.tensor([{"red_fox": 1, "tabby": 0}[file.parent.name] for file in files])
    model = vit.load_pretrained(checkpoint, image_size=size)
    stored = [Image.open(file).resize((32, 32), Image.Resampling.BILINEAR) for file in files]
    logits = model(torch.stack([model.preprocessing(image) for image in stored]))

    record = folder.record()
    (evaluation,) = record["evaluations"]
    assert evaluation["loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), abs=2e-3)
    assert evaluation["top1"] == pytest.approx(100 * np.mean((logits.argmax(1) == labels).numpy()))
    assert record["macs"] == vit.count_macs(model)
    assert record["settings"]["model"]["pretrained"] == "tiny-vit"
    assert str(checkpoint.parent) not in json.dumps(record)
    assert vit.load_pretrained(folder.path).labels == ["ant", "red_fox", "tabby", *LABELS[3:]]


def test_first_blocks_run_once_and_change_no_result(study, tmp_path, monkeypatch):
    plan, full_passes = plan_of(study(VARIANTS)), []
    plan.records()  # This runs the probes, whose tiny models are not to be counted.

    def counting(run_block):
        def counted(block, tokens, *rest, **options):
            full_passes.append(tokens.shape[1] == 17)
            return run_block(block, tokens, *rest, **options)

        return counted

    for owner, name in (Block, "attend"), (NativeBlock, "attend"), (NativeBlock, "whole"):
        monkeypatch.setattr(owner, name, counting(getattr(owner, name)))
    shared = carry_out(plan, tmp_path / "shared")
    # For each of 2 batches: the 4 blocks, and again the one that each adaptive run sits in.
    # For each of the 2 that PatchMerger is fitted on: the 4 blocks.
    assert sum(full_passes) == 2 * (4 + 2) + 2 * 4
    alone = carry_out(plan, tmp_path / "alone", shared_depths=())
    for ours, theirs in zip(shared, alone, strict=True):
        assert ours.record()["evaluations"] == theirs.record()["evaluations"]
    fitted = [folder.record()["settings"]["fit"]["images"] > 0 for folder in shared]
    assert fitted == [False, False, True, True, False, False]


def test_the_fit_reaches_the_saved_model(study, tmp_path):
    merged = "reducer=patchmerger", "merge_after=2", "merge_tokens=4"
    weights = []
    for fit in (
        ["fit.images=0"],
        ["fit.images=12", "fit.steps=0"],
        ["fit.images=12", "fit.steps=2"],
    ):
        (folder,) = carry_out(plan_of(study(), *merged, *fit), tmp_path)
        weights.append(vit.load_pretrained(folder.path).reducer_at(2).weight)
    assert not torch.equal(weights[0], weights[1])
    assert 0 < (weights[2] - weights[1]).abs().max() < 0.05


def test_fine_tuning_leaves_frozen_blocks_alone(study, checkpoint, photos, tmp_path):
    renamed = shutil.copytree(photos, tmp_path / "own")
    (renamed / "train/ant").rename(renamed / "train/gnu")
    overrides = f"data.source={renamed}", "train.epochs=1", "train.frozen_blocks=3"
    (folder,) = carry_out(plan_of(study(), *overrides), tmp_path)
    tuned, original = vit.load_pretrained(folder.path), vit.load_pretrained(checkpoint)
    assert tuned.labels == ["gnu", "red_fox", "tabby"]
    assert tuned.preprocessing == original.preprocessing
    before = original.state_dict()
    for name, tensor in tuned.state_dict().items():
        assert torch.equal(tensor, before[name]) != name.startswith(("blocks.3", "norm", "head"))
    with pytest.raises(UserError, match=r"do not each name one of its labels: gnu"):
        plan_of(study(), f"data.source={renamed}")


@pytest.mark.parametrize("channels", [1, 3])
def test_a_study_shows_the_weights_the_channels_that_they_take(study, photos, tmp_path, channels):
    model = our_model(in_channels=channels)
    model.labels = LABELS
    model.preprocessing = vit.Preprocessing((0.4,) * channels, (0.2,) * channels, (32, 32))
    vit.save_pretrained(model, tmp_path / "weights")
    (folder,) = carry_out(plan_of(study(), f"pretrained={tmp_path / 'weights'}"), tmp_path)

    files = sorted(photos.glob("val/*/*"))
    labels = torch.tensor([{"red_fox": 1, "tabby": 0}[file.parent.name] for file in files])
    logits = model(torch.stack([model.preprocessing(Image.open(file)) for file in files]))
    record = folder.record()
    loss = F.cross_entropy(logits, labels).item()
    assert record["evaluations"][0]["loss"] == pytest.approx(loss, abs=1e-4)
    assert record["macs"] == vit.count_macs(model)


@pytest.mark.parametrize(
    ("channels", "source", "tuned_channels"), [(1, None, 1), (3, "fashion", 3), (4, None, 3)]
)
def test_bare_oblong_weights_of_any_channels_are_fine_tuned(
    study, photos, tmp_path, channels, source, tuned_channels
):
    model, file = our_model(image_size=[16, 64], in_channels=channels), tmp_path / "last.pth"
    torch.save({"model": model.state_dict(), "ema": our_model().state_dict()}, file)
    stated = f"pretrained={file}#model", "heads=2", "pretrained_size=[16,64]", "data.image_size=32"
    data = f"data.source={source or photos}", "data.train_limit=12", "data.eval_limit=10"
    plan = plan_of(study(), *stated, *data, "train.epochs=1", "train.frozen_blocks=3")
    (folder,) = carry_out(plan, tmp_path)

    tuned = vit.load_pretrained(folder.path)
    assert torch.equal(tuned.pos_embed, resize_positions(model.pos_embed, (2, 8), (4, 4)))
    assert tuned.config.in_channels == tuned_channels
    assert tuned(tuned.preprocessing(photo())[None]).abs().max() > 0
    assert folder.record()["macs"] == plan.variants[0].cost.macs == vit.count_macs(tuned)


def test_planning_says_what_it_chose(study, tmp_path):
    state, file = our_model(in_channels=4).state_dict(), tmp_path / "last.pth"
    torch.save({"model": state, "model_ema": {n: 2 * t for n, t in state.items()}}, file)
    lines = []
    overrides = f"pretrained={file}", "heads=2", "train.epochs=1"
    make_plan(load_study(str(study()), overrides), log=lines.append)
    assert 'took "#model_ema", the EMA weights' in "".join(lines)
    assert "projection of 4 channels is adapted to 3" in "".join(lines)


def test_ids_follow_the_weights_and_not_their_name(study, checkpoint, tmp_path):
    def plan_from(source):
        return plan_of(study(), f"pretrained={source}")

    model = vit.load_pretrained(checkpoint)
    vit.save_pretrained(model, tmp_path / "copy")
    plan = plan_from(tmp_path / "copy")
    assert plan.runs[0].id == plan_from(checkpoint).runs[0].id
    model.norm.bias.data[0] += 1
    vit.save_pretrained(model, tmp_path / "copy")
    assert plan.runs[0].id != plan_from(tmp_path / "copy").runs[0].id
    folder = StudyFolder(tmp_path).run("stale")
    assert execute(plan.job(plan.runs[0]), folder) == "failed"
    assert "has changed since the launch" in folder.failure()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("width=64", "width = 64 does not fit the pretrained weights"),
        ("train.frozen_blocks=5", "more than the 4 blocks"),
        ("fit.steps=5", "needs fit.images"),
        ("pretrained=./absent", "absent does not exist"),
        ("pretrained_size=[16,64]", r"is not its own size, 32"),
    ],
)
def test_planning_names_the_fault(study, override, message):
    with pytest.raises(UserError, match=message):
        plan_of(study(), override)


@pytest.mark.parametrize(
    "override", ["train.frozen_blocks=1", "fit.images=8", "pretrained_size=32"]
)
def test_freezing_and_fitting_need_pretrained_weights(override):
    with pytest.raises(UserError, match=r"needs model\.pretrained"):
        plan_of("quick", override)


def test_a_knn_probe_scores_a_backbone_with_no_head(study, theirs, photos, tmp_path):
    theirs.vit.save_pretrained(tmp_path / "backbone")
    source = f"pretrained={tmp_path / 'backbone'} mean=0.5 std=0.5"
    with pytest.raises(UserError, match=r'eval\.probe = "knn"'):
        plan_of(study(), source, "eval.probe=head")
    plan = plan_of(study(), source)
    (folder,) = carry_out(plan, tmp_path / "out")

    model = vit.load_pretrained(tmp_path / "backbone", mean=0.5, std=0.5)
    known, asked = (sorted(photos.glob(f"{split}/*/*")) for split in ("train", "val"))
    stored = [Image.open(f).resize((32, 32), Image.Resampling.BILINEAR) for f in known + asked]
    features = F.normalize(model(torch.stack([model.preprocessing(image) for image in stored])))
    keys, queries = features.split([len(known), len(asked)])
    votes = (queries @ keys.T / 0.07).exp().view(12, 3, 6).sum(dim=2)
    loss = F.cross_entropy(votes.log(), torch.tensor([1] * 6 + [2] * 6))
    assert folder.record()["evaluations"][0]["loss"] == pytest.approx(loss.item(), abs=1e-3)
    assert plan.variants[0].cost.macs == vit.count_macs(model)


def test_only_the_twenty_nearest_images_vote():
    features = torch.tensor([[1.0, 0.0]] * 20 + [[1.0, 0.01]] * 500)
    classify = knn(features, torch.tensor([0] * 20 + [1] * 500), num_classes=2)
    assert classify(torch.tensor([[3.0, -1.0], [3.0, 1.0]])).argmax(dim=1).tolist() == [0, 1]


def test_a_report_tells_apart_what_records_leave_out_at_its_default(study, tmp_path):
    merged = "merge_after = 2\nmerge_tokens = 4\ntrain.epochs = 1"
    grids = f"""
        [[grid]]
        train.epochs = 1
        [[grid]]
        reducer = "adaptive"\n{merged}\ntrain.distill = 0.8
        [[grid]]
        reducer = "mctf"\n{merged}
        [[grid]]
        reducer = "tome"\n{merged}\neval.probe = "knn"
    """
    write_records(tmp_path / "plan.jsonl", plan_of(study(grids)).records())
    report = Study(load_records(tmp_path / "plan.jsonl"))
    results = {result.variant.reducer: result for result in report.results}
    assert "distilled at 0.8" in results["adaptive"].name
    assert results["adaptive"].baseline is results["mctf"].baseline is results["none"]
    assert "k-NN" in results["tome"].name
    assert results["tome"].baseline is None
    assert (results["adaptive"], results["mctf"]) in find_matchups(report)
