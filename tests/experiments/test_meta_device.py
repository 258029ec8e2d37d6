"""What would fail or stall on a GPU, found on the meta device, whose tensors hold no values."""

import numpy as np
import pytest
import torch
from torch.optim import adam
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from experiments.data import randaugment
from experiments.data.batches import eval_batches, train_batches
from experiments.store.folders import RunFolder
from experiments.training import evaluation
from experiments.training.start import loader_options, starting_model
from experiments.training.trainer import Trainer
from experiments.training.world import World
from tests.helpers import plan_of, write_study
from vit.reducers.registry import REDUCERS

META = torch.device("meta")
aten = torch.ops.aten
# A reducer whose count varies by image must wait for the device.
FIXED = [name for name, cls in REDUCERS.items() if not cls.varies_by_image]
VARIANTS = [
    "reducer=none",
    *(f"reducer={name} merge_after=1 merge_tokens=4" for name in FIXED),
    "reducer=tome reducer_args.r=2",
    "reducer=patchmerger merge_after=1 merge_tokens=4 softmax_over=slots train.optimizer=muon "
    "reducer_args.proportional_attention=true",
]


class DeviceFault(Exception):
    pass


class StaysOnDevice(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        # A scalar on the host goes to a kernel as its argument.
        devices = {t.device for t in tensors if t.ndim or t.is_meta}
        if func is aten._to_copy.default:
            devices = {tensors[0].device, kwargs.get("device") or tensors[0].device}
        if len(devices) > 1:
            raise DeviceFault(f"{func} mixes devices, or copies between them")
        reads_values = torch.Tag.data_dependent_output in func.tags
        if func is aten.index.Tensor:
            reads_values = any(index.dtype == torch.bool for index in tensors[1:])
        elif torch.Tag.dynamic_output_shape in func.tags:
            reads_values = True
        if META in devices and reads_values:
            raise DeviceFault(f"{func} makes the host wait")
        return func(*args, **kwargs)


class Scored(Exception):
    """An evaluation ends by fetching its scores, which is its one right wait."""


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    # torch has these operators for the meta device, but does not list it for them.
    monkeypatch.setattr(adam, "_device_dtype_check_for_fused", lambda *_, **__: None)
    monkeypatch.setattr(_foreach_utils, "_get_foreach_kernels_supported_devices", lambda: ["meta"])

    def step_and_score(*overrides, fault=None):
        plan = plan_of(write_study(tmp_path), "drop_path=0.1 augment.mixup=0.2", *overrides)
        job, world = plan.job(plan.runs[0]), World(META)
        model = starting_model(job, META)
        trainer = Trainer(model, job, RunFolder(tmp_path / "run"), world)
        if fault:
            model.reducers["1"].register_forward_pre_hook(lambda _, args: fault(args[0]) and None)
        # Sending a batch is the one right copy, so it comes first.
        data, options = (job.data, job.settings.data), loader_options(job, model, META)
        options |= {"batch_size": 16}
        (batch,) = train_batches(*data, job.settings.augment, seed=0, steps=range(1), **options)
        (scored,) = eval_batches(*data, size=48, indices=range(16), **options)
        monkeypatch.setattr(evaluation, "eval_batches", lambda *_, **__: iter([scored]))

        def stop():
            raise Scored

        with StaysOnDevice():
            loss = trainer.step(0, batch)
            with pytest.raises(Scored):
                evaluation.evaluate(model, job, 48, world, stop)
        return loss

    return step_and_score


@pytest.mark.parametrize("pool", ["cls", "mean"])
@pytest.mark.parametrize("settings", VARIANTS)
def test_a_step_and_an_evaluation_stay_on_the_device(rehearse, settings, pool):
    assert rehearse(settings, f"pool={pool}").is_meta


@pytest.mark.parametrize(
    "fault",
    [
        lambda tokens: tokens.sum().item(),
        lambda tokens: tokens[tokens > 0].shape,
        lambda tokens: tokens.cpu().shape,
        lambda tokens: tokens[:, torch.arange(2)].shape,
        lambda tokens: torch.ones(3).to(tokens.device).shape,
    ],
)
def test_the_check_finds_each_kind_of_fault(rehearse, fault):
    with pytest.raises(DeviceFault):
        rehearse(VARIANTS[1], fault=fault)


def test_randaugment_never_waits_for_the_device(monkeypatch):
    draws = (np.arange(28)[:, None] + 0.5) / 28  # each operation, with each sign
    images = torch.empty(28, 3, 16, 16, dtype=torch.uint8, device=META)
    randaugment.rand_augment(images, draws, 10)  # The first call sends the warps.
    monkeypatch.setattr(randaugment, "send", lambda rows, to: torch.empty_like(rows, device=to))
    with StaysOnDevice():
        assert randaugment.rand_augment(images, draws, 10).shape == images.shape
