"""What `accelerate` gives a user on each kind of machine, and what stays as it was."""

import json
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import vit
from tests.vit.helpers import MERGED, STUDY_STYLE, UsesEverything, images_for, own, tiny_model
from vit.attention import Attention
from vit.block import Block, Mlp
from vit.config import make_config
from vit.embedding import ConvPatchEmbedding
from vit.fast import hardware
from vit.fast.accelerate import choose_path
from vit.fast.linear import linear
from vit.trunk import with_reducers


def pretend(monkeypatch, **capabilities):
    for name, answer in capabilities.items():
        monkeypatch.setattr(hardware, name, lambda *_, answer=answer: answer)


def error_of(model, plain):
    actual, expected = model(images_for(plain)), plain(images_for(plain))
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("intel", [False, True])
def test_a_cpu_without_bf16_keeps_full_precision(monkeypatch, intel):
    pretend(monkeypatch, has_native_bf16=False, is_intel_cpu=intel)
    assert error_of(vit.accelerate(tiny_model(), blocks="layers"), tiny_model()) < 1e-5


def test_a_cpu_with_bf16_uses_it_unless_fp32_is_asked_for(monkeypatch):
    pretend(monkeypatch, has_native_bf16=True, has_onednn=False)
    assert 1e-4 < error_of(vit.accelerate(tiny_model()), tiny_model()) < 5e-2
    assert error_of(vit.accelerate(tiny_model(), "fp32"), tiny_model()) < 1e-5


@pytest.mark.skipif(not hardware.has_onednn(torch.device("cpu")), reason="needs oneDNN on x86")
def test_a_cpu_without_bf16_gives_the_products_of_one_with_it(monkeypatch):
    pretend(monkeypatch, has_native_bf16=False)
    x, weight = torch.randn(40, 64), torch.randn(32, 64)
    path = choose_path(torch.device("cpu"), make_config(), precision="bf16")
    exact = x.bfloat16().double() @ weight.bfloat16().double().T
    product = linear(x, weight, None, path)
    assert path.products == "onednn"
    assert (product == exact.bfloat16()).float().mean() > 0.99


def test_a_wide_model_on_avx2_alone_computes_as_the_plain_one_does(monkeypatch):
    """There torch's own kernels are the fastest, so it may only skip unused work."""
    pretend(monkeypatch, has_native_bf16=False, is_intel_cpu=False, has_avx2_alone=True)
    plain = tiny_model(width=256, depth=1)
    fast = vit.accelerate(tiny_model(width=256, depth=1), skip_unused=False)
    assert torch.equal(fast(images_for(plain)), plain(images_for(plain)))


def test_a_cpu_without_onednn_never_calls_it(monkeypatch):
    pretend(monkeypatch, has_onednn=False, is_intel_cpu=False)
    model = vit.accelerate(tiny_model(), blocks="layers")
    with torch.autograd.profiler.profile() as profile:
        model(images_for(model)).sum().backward()
    assert not [event for event in profile.function_events if event.name.startswith("mkldnn::")]


def test_training_on_a_long_sequence_stores_no_attention_matrix():
    model, sizes = vit.accelerate(tiny_model(image_size=144, depth=1, pool="mean")), []

    def note(tensor):
        sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(images_for(model, batch=1))
    assert max(sizes) < model.config.num_patches**2


def test_asking_a_gpu_for_fp32_allows_no_coarser_product(monkeypatch):
    pretend(monkeypatch, has_native_bf16=True)
    path = choose_path(torch.device("cuda"), make_config(), precision="fp32", compile=False)
    assert (path.dtype, path.tf32) == (torch.float32, False)


def test_a_path_cannot_be_assigned():
    with pytest.raises(AttributeError):
        tiny_model().execution_path = vit.ExecutionPath("bf16")


def test_on_intel_fp32_layers_keep_torchs_own_kernels(monkeypatch):
    pretend(monkeypatch, has_native_bf16=False, is_intel_cpu=True)
    path = vit.accelerate(tiny_model(), blocks="layers").execution_path
    assert (path.products, path.attention) == ("torch", "fused")


def _tanh_gelu(self, tokens):
    return self.fc2(F.gelu(self.fc1(tokens), approximate="tanh"))


def _with_dropout(self, tokens):
    return self.fc2(F.dropout(F.gelu(self.fc1(tokens)), 0.1, self.training))


def _no_gradient(self, tokens):
    return self.fc2(F.gelu(self.fc1(tokens)).detach()) + 0 * self.fc1.weight.sum()


def _around(method, change):
    return lambda *arguments, **keywords: change(method(*arguments, **keywords))


EDITS = [
    (Mlp, "forward", _tanh_gelu),
    (Mlp, "forward", _with_dropout),
    (Mlp, "forward", _no_gradient),
    (Attention, "forward", _around(Attention.forward, lambda a: a._replace(update=-a.update))),
    (Attention, "forward", _around(Attention.forward, lambda a: a._replace(keys=2 * a.keys))),
    (Block, "feed_forward", _around(Block.feed_forward, torch.tanh)),
    (ConvPatchEmbedding, "_embed", _around(ConvPatchEmbedding._embed, torch.relu)),
]


@pytest.mark.filterwarnings("ignore:the model's modules no longer compute")
@pytest.mark.parametrize("blocks", ["auto", "layers"])
@pytest.mark.parametrize("edit", EDITS, ids=lambda edit: edit[2].__name__)
def test_an_edit_to_a_plain_module_reaches_the_accelerated_model(monkeypatch, edit, blocks):
    monkeypatch.setattr(*edit)
    plain = tiny_model(**own(UsesEverything))
    fast = vit.accelerate(tiny_model(**own(UsesEverything)), "fp32", blocks=blocks)
    results = []
    for model in (plain, fast):
        torch.manual_seed(0)
        logits = model.train()(images_for(model))
        results.append((logits, torch.autograd.grad(logits.square().sum(), model.pos_embed)))
    torch.testing.assert_close(*results, rtol=0, atol=2e-6)


def test_stepping_aside_is_said_and_keeps_the_precision_and_the_random_state(monkeypatch):
    model, state = tiny_model(), torch.get_rng_state()
    with warnings.catch_warnings(action="error"), torch.inference_mode():
        assert vit.accelerate(model, "bf16").execution_path.attention == "explicit"
    monkeypatch.setattr(Mlp, "forward", _tanh_gelu)
    monkeypatch.setattr(Attention, "forward", EDITS[3][2])
    with pytest.warns(UserWarning, match="keeps torch's own kernels"):
        assert vit.accelerate(model, "bf16").execution_path == vit.ExecutionPath("bf16")
    assert torch.equal(torch.get_rng_state(), state)


def test_a_view_without_reducers_is_the_unmerged_model_on_the_same_path():
    model = vit.accelerate(tiny_model(**MERGED), "bf16")
    unmerged, images = vit.accelerate(tiny_model(), "bf16"), images_for(model)
    unmerged.load_state_dict(model.state_dict(), strict=False)
    assert torch.equal(with_reducers(model, {})(images), unmerged(images))


def test_capping_onednn_turns_bf16_off(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "avx2")
    assert vit.accelerate(tiny_model()).execution_path.precision == "fp32"


def test_it_is_the_same_model_with_the_same_state_and_cost():
    plain, model = tiny_model(**MERGED), tiny_model(**MERGED)
    assert vit.accelerate(model, "bf16") is model
    path = model.execution_path
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert vit.count_macs(model) == vit.count_macs(plain)
    assert model.execution_path == path == pickle.loads(pickle.dumps(model)).execution_path
    assert json.loads(json.dumps(path.as_dict()))["precision"] == "bf16"
    assert plain.execution_path == vit.ExecutionPath("fp32", "torch", "fused")


@pytest.mark.parametrize("settings", [MERGED, STUDY_STYLE])
def test_distributed_training_gets_every_gradient(tmp_path, settings):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = vit.accelerate(tiny_model(**settings))
        wrapped = DistributedDataParallel(model)
        for _ in range(2):  # A missing gradient fails the second step.
            wrapped(images_for(model)).square().sum().backward()
    finally:
        dist.destroy_process_group()
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("capabilities", "arguments", "message"),
    [
        ({}, {"precision": "fp16"}, "precision = 'fp16' is not allowed: expected 'auto' or"),
        ({}, {"products": "mkl"}, "products = 'mkl'"),
        ({}, {"attention": "flash"}, "attention = 'flash'"),
        ({}, {"compile": "yes"}, "compile = 'yes'"),
        ({}, {"blocks": "cuda"}, "blocks = 'cuda'"),
        ({}, {"blocks": "native", "precision": "bf16"}, "in bf16 needs heads .* 32 divides"),
        ({}, {"blocks": "native", "compile": True}, "cannot be compiled"),
        ({"has_onednn": False}, {"products": "onednn"}, "needs a model on an x86 CPU"),
        (
            {"has_onednn": True},
            {"products": "onednn", "precision": "fp32", "compile": True},
            "cannot be compiled",
        ),
    ],
)
def test_an_impossible_path_is_refused(monkeypatch, capabilities, arguments, message):
    pretend(monkeypatch, **capabilities)
    with pytest.raises(ValueError, match=message):
        vit.accelerate(tiny_model(), **arguments)


def test_only_fp32_vision_transformers_are_taken():
    with pytest.raises(ValueError, match=r"fp32 weights, not torch\.bfloat16"):
        vit.accelerate(tiny_model().bfloat16())
    with pytest.raises(TypeError, match="takes a VisionTransformer, not Linear"):
        vit.accelerate(torch.nn.Linear(2, 2))
