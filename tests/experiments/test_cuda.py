"""Whole runs on a GPU."""

from dataclasses import replace

import pytest
import torch

from experiments.data.batches import train_batches
from experiments.store.folders import RunFolder
from experiments.training import stopping
from experiments.training.execute import execute
from experiments.training.frozen import SharedTrunk
from experiments.training.start import loader_options, starting_model
from experiments.training.trainer import Trainer
from experiments.training.world import joined
from tests.data.helpers import make_tree
from tests.helpers import plan_of, write_study
from vit.reducers.registry import REDUCERS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

MERGED = "merge_after=1 merge_tokens=4"
EAGER = "runtime.compile=false"


@pytest.fixture(autouse=True)
def _leave_the_process_as_it_was():
    yield
    torch.use_deterministic_algorithms(False)


def job_of(folder, *overrides):
    plan = plan_of(write_study(folder), "runtime.device=cuda", *overrides)
    return plan.job(plan.runs[0])


def weights(job, path):
    folder = RunFolder(path)
    assert execute(job, folder) == "trained", folder.failure()
    assert folder.record()["provenance"]["hardware"] == torch.cuda.get_device_name()
    return (path / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "settings",
    [
        f"reducer=patchmerger {MERGED} drop_path=0.2 train.optimizer=muon",
        f"reducer=random {MERGED} {EAGER} pool=mean eval.sizes=48",
        f"reducer=avgpool {MERGED} {EAGER} train.precision=fp32",
        f"reducer=topk {MERGED} {EAGER}",
        f"reducer=adaptive {MERGED} {EAGER}",
        f"reducer=tome reducer_args.r=2 {EAGER}",
    ],
)
def test_a_resumed_run_ends_with_the_same_weights(tmp_path, monkeypatch, settings):
    job = job_of(tmp_path, settings)
    whole = weights(job, tmp_path / "whole")

    answers = iter([False] * 4 + [True])
    with monkeypatch.context() as patch:
        patch.setattr(stopping.requested, "is_set", lambda: next(answers))
        assert execute(job, RunFolder(tmp_path / "resumed")) == "stopped"
    assert weights(job, tmp_path / "resumed") == whole
    assert RunFolder(tmp_path / "resumed").record()["resumed_from_steps"] == [5]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_no_step_waits_for_the_device(tmp_path, optimizer):
    photos = make_tree(tmp_path / "photos", {"ant": 20, "bee": 20})
    augment = "augment.randaugment_ops=2 augment.mixup=0.2 augment.crop=resized"
    model_settings = f"reducer=patchmerger {MERGED} drop_path=0.1 {EAGER}"
    job = job_of(
        tmp_path, f"data.source={photos}", augment, model_settings, f"train.optimizer={optimizer}"
    )
    settings = job.settings
    with joined(settings.runtime) as world:
        model = starting_model(job, world.device)
        trainer = Trainer(model, job, RunFolder(tmp_path / "run"), world)
        options = loader_options(job, model, world.device)
        batches = train_batches(
            job.data,
            settings.data,
            settings.augment,
            batch_size=16,
            seed=0,
            steps=range(9),
            **options,
        )
        trainer.step(0, next(batches))  # It moves the data to the device, once.
        torch.cuda.set_sync_debug_mode("error")
        try:
            losses = [trainer.step(step, batch) for step, batch in enumerate(batches, start=1)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


@pytest.mark.parametrize("reducer", REDUCERS)
def test_no_forward_pass_with_fixed_counts_waits_for_the_device(tmp_path, reducer):
    if getattr(REDUCERS[reducer], "varies_by_image", False):
        pytest.skip("its counts depend on the images")
    job = job_of(tmp_path, f"reducer={reducer} merge_after=[[1,2]] merge_tokens=[[9,4]] {EAGER}")
    with joined(job.settings.runtime) as world, torch.no_grad():
        model = starting_model(job, world.device).eval()
        frozen = SharedTrunk(model, replace(job, shared_depths=(1,)), tmp_path / "shared")
        images = torch.randn(4, 1, 32, 32, device=world.device)
        torch.cuda.set_sync_debug_mode("error")
        try:
            logits = frozen.logits(images)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()
