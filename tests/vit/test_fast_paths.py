"""Every path, forced, against plain fp32."""

import copy
import itertools
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import vit
from tests.vit import helpers
from tests.vit.helpers import MERGED, STUDY_STYLE, images_for, own, tiny_model
from vit.fast import attention, compiled, hardware

CPU = torch.device("cpu")
# The norm of the error over the norm of the plain result, for the logits and for each gradient.
TOLERANCE = {"fp32": 1e-4, "bf16": 5e-2}
PATHS = [
    *itertools.product(["fp32", "bf16"], ["torch", "onednn"], ["fused", "explicit"], ["layers"]),
    ("fp32", "torch", "explicit", "native"),
]
WITH_MASS = {"softmax_over": "slots", "reducer_args": {"proportional_attention": True}}
MODELS = {
    "standard": {},
    "study": STUDY_STYLE | MERGED | {"drop_path": 0.3},
    "mass": MERGED | WITH_MASS | {"qkv_bias": False, "embedding": "linear"},
    "own reducer": own(helpers.UsesEverything),
    "own reducer, mean": own(helpers.UsesEverything) | {"pool": "mean"},
}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=PATHS, ids="-".join)
def forced(request):
    precision, products, kernel, blocks = request.param
    if blocks == "native" and not helpers.CAN_BUILD:
        pytest.skip("needs AVX2 and g++")
    if products == "onednn" and not hardware.has_onednn(CPU):
        pytest.skip("needs oneDNN on x86")
    return {"precision": precision, "products": products, "attention": kernel, "blocks": blocks}


def results(model, images):
    """The logits in inference and in training, and every gradient."""
    with torch.inference_mode():
        inferred = model.eval()(images)
    torch.manual_seed(0)
    model.zero_grad()
    logits = model.train()(images)
    F.cross_entropy(logits, torch.arange(len(images), device=images.device) % 5).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {"inferred": inferred, "logits": logits.detach(), **gradients}


def assert_same_results(fast, plain, images):
    expected = results(plain, images)
    for name, actual in results(fast, images).items():
        assert actual.dtype == torch.float32, name
        error = (actual - expected[name]).norm() / expected[name].norm()
        assert error <= TOLERANCE[fast.execution_path.precision], name


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_match_plain_fp32(forced, name):
    plain = tiny_model(**MODELS[name])
    fast = vit.accelerate(copy.deepcopy(plain), **forced)
    assert_same_results(fast, plain, images_for(plain, batch=8))


class Pads(vit.Reducer):
    """Keeps the first tokens, with masses that have gradients, and adds `padding` of mass 0."""

    before_mlp = True

    def __init__(self, dim, num_tokens, padding, importance):
        super().__init__(dim, num_tokens)
        self.padding, self.needs_importance = padding, importance

    def reduce(self, tokens, context):
        self.importance, real = context.importance, self.num_tokens - self.padding
        tokens = tokens[:, : self.num_tokens]
        is_real = torch.arange(self.num_tokens) < real
        mass = (1 + 9 * context.importance[:, : self.num_tokens]) * is_real
        return vit.Reduction(tokens + 1e3 * ~is_real[:, None] * tokens.detach(), mass)


@pytest.mark.parametrize(("pool", "importance"), [("cls", True), ("attention", "unpadded")])
def test_tokens_of_mass_zero_get_no_attention_and_change_nothing(forced, pool, importance):
    def model(padding):
        counts = [9 + padding, 5 + padding]
        settings = own(Pads, [1, 2], counts, padding=padding, importance=importance)
        return tiny_model(**settings, pool=pool, depth=4)

    plain, padded = model(0), model(3)
    for each in (padded, vit.accelerate(copy.deepcopy(padded), **forced)):
        assert_same_results(each, plain, images_for(plain, batch=8))
        assert each.reducers["2"].importance[:, :9].all()
        assert not each.reducers["2"].importance[:, 9:].any()


def test_odd_sizes_match_too_or_are_refused_with_the_reason(forced):
    plain = tiny_model(width=15, heads=3, patch_size=3, image_size=[6, 9], depth=1)
    if forced["blocks"] == "native":
        with pytest.raises(ValueError, match="whose sizes 8 divides"):
            vit.accelerate(plain, **forced)
    else:
        fast = vit.accelerate(copy.deepcopy(plain), **forced)
        assert_same_results(fast, plain, images_for(plain, batch=8))


def test_a_path_runs_the_operators_that_it_names(forced):
    model = vit.accelerate(tiny_model(pool="mean"), **forced)
    dtypes = []
    model.blocks[0].mlp.register_forward_hook(lambda _, x, update: dtypes.append(update.dtype))
    with torch.autograd.profiler.profile() as profile:
        model(images_for(model))
    operators = {event.name for event in profile.function_events}
    assert ("mkldnn::_linear_pointwise" in operators) == (forced["products"] == "onednn")
    assert ("aten::scaled_dot_product_attention" in operators) == (forced["attention"] == "fused")
    assert ("_Block" in operators) == (forced["blocks"] == "native")
    assert dtypes == [{"fp32": torch.float32, "bf16": torch.bfloat16}[forced["precision"]]]


def test_a_copy_repeats_every_bit_and_reads_no_unset_memory(forced):
    model = vit.accelerate(tiny_model(**MODELS["mass"]), **forced)
    twin, images = copy.deepcopy(model), images_for(model)
    first = results(model, images)
    torch.use_deterministic_algorithms(True)  # This fills new tensors with NaN.
    try:
        assert_close(results(twin, images), first, rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_weights_are_never_stale(forced):
    model, images = vit.accelerate(tiny_model(), **forced), images_for(tiny_model())
    results(model, images)
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()
    model.blocks[0].mlp.fc1.weight.data.neg_()
    fresh = vit.accelerate(tiny_model(), **forced)
    results(fresh, images)
    fresh.load_state_dict(model.state_dict())
    assert_close(results(model, images), results(fresh, images), rtol=0, atol=0)


def test_the_gradient_reaches_the_pixels_of_a_frozen_model(forced):
    plain = tiny_model(**STUDY_STYLE).requires_grad_(False)
    images = images_for(plain, size=(8, 24)).requires_grad_()
    fast = vit.accelerate(copy.deepcopy(plain), **forced)
    actual, expected = (
        torch.autograd.grad(m(images)[:, 0].sum(), images)[0] for m in (fast, plain)
    )
    assert (actual - expected).norm() <= TOLERANCE[forced["precision"]] * expected.norm()


def through_vmap(model, images):
    return torch.vmap(model)(images[:, None])


def through_func_grad(model, images):
    return torch.func.grad(lambda images: model(images).square().sum())(images)


def through_a_recorded_graph(model, images):
    return make_fx(lambda images: model(images))(torch.zeros_like(images))(images)


def through_dual_numbers(model, images):
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        return forward_ad.unpack_dual(model(forward_ad.make_dual(images, images))).tangent


# Under a CPU's bf16 autocast, torch.func.grad fails on the plain model too.
@pytest.mark.parametrize("forced", [p for p in PATHS if "fp32" in p], indirect=True, ids="-".join)
@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:`torch.jit.script`")
@pytest.mark.parametrize(
    "through", [through_vmap, through_func_grad, through_a_recorded_graph, through_dual_numbers]
)
@torch.no_grad()
def test_the_cpu_routines_step_aside_for_torchs_transforms(forced, through):
    plain = tiny_model(reducer="adaptive", merge_after=1, merge_tokens=5).eval()
    fast, images = vit.accelerate(copy.deepcopy(plain), **forced), images_for(plain)
    expected = through(plain, images)
    error = (through(fast, images) - expected).norm() / expected.norm()
    assert error <= TOLERANCE["fp32"]


def test_hooked_layers_are_still_called(forced):
    plain = tiny_model(**STUDY_STYLE)
    for layer in (plain.patch_embed.patch_norm, plain.blocks[0].mlp.fc1):
        layer.register_forward_hook(lambda _, x, output: -output)
    fast = vit.accelerate(copy.deepcopy(plain), **forced)
    assert_same_results(fast, plain, images_for(plain, batch=8))


def test_a_callers_autocast_and_an_empty_batch_do_no_harm(forced):
    model = vit.accelerate(tiny_model(), **forced)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(images_for(model))
    logits.sum().backward()
    assert_close(logits.float(), tiny_model()(images_for(model)), atol=0.02, rtol=0)
    assert model(images_for(model, batch=0)).shape == (0, 5)


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (30, 0), (1, -500), (1, 500)])
def test_explicit_attention_is_exact_in_tiles_and_for_extreme_logits(monkeypatch, gain, offset):
    monkeypatch.setattr(attention, "TILE_LOGITS", 150)
    torch.manual_seed(0)
    qkv = (gain * torch.randn(7, 5, 24)).requires_grad_()
    bias = (offset + torch.randn(7, 5)).requires_grad_()
    q, k, v = qkv.view(7, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
    weights = (q @ k.mT / 2 + bias[:, None, None]).softmax(dim=-1)
    expected = (weights @ v).transpose(1, 2).flatten(2)
    actual = attention.explicit_attention(qkv, 2, bias)
    upstream = torch.randn_like(actual)
    gradients = [torch.autograd.grad(y, (qkv, bias), upstream) for y in (actual, expected)]
    assert_close((actual, gradients[0]), (expected, gradients[1]), atol=1e-3 * gain, rtol=1e-3)


@pytest.mark.parametrize(("skip_unused", "tokens"), [(True, 1), (False, 17)])
def test_only_the_class_token_goes_through_the_last_mlp(skip_unused, tokens):
    model, seen = vit.accelerate(tiny_model(), skip_unused=skip_unused), []
    model.blocks[-1].mlp.register_forward_pre_hook(lambda _, x: seen.append(x[0].shape[1]))
    model(images_for(model))
    model.encode(model.embed(images_for(model)))
    assert seen == [tokens, 17]


@pytest.fixture
def graphs(monkeypatch):
    """Through torch's tracer but not its code generator, which needs a compiler and a minute."""
    traced, real_compile = [], torch.compile

    def backend(graph, inputs):
        traced.append(graph)
        return graph

    def compile_whole(function, **options):
        return real_compile(function, backend=backend, fullgraph=True, **options)

    monkeypatch.setattr(torch, "compile", compile_whole)
    monkeypatch.setattr(compiled, "can_compile", lambda device: True)
    compiled.compiled.cache_clear()
    yield traced
    torch.compiler.reset()
    compiled.compiled.cache_clear()


def assert_compiles_to_the_same(precision, **settings):
    plain = tiny_model(pool="mean", embedding="linear", **settings)
    fast = vit.accelerate(copy.deepcopy(plain), precision, compile=True)
    assert_same_results(copy.deepcopy(fast), plain, images_for(plain, batch=8))


def test_blocks_compile_to_whole_graphs_that_they_share(graphs):
    assert_compiles_to_the_same("bf16", drop_path=0.3)
    assert len(graphs) == 4  # attention and the MLP, in inference and in training


def test_merging_in_every_block_needs_no_graph_for_each_length(graphs):
    assert_compiles_to_the_same("fp32", depth=12, reducer="tome", reducer_args={"r": 1})
    assert len(graphs) == 6  # Attention has masses in every block but the first.
    assert_compiles_to_the_same("fp32")
    assert len(graphs) == 6 + 4  # A model of one length still gets graphs made for it.


def test_without_a_compiler_a_model_runs_eagerly_after_one_warning(tmp_path):
    script = """
import torch, vit
for _ in range(2):
    model = vit.accelerate(vit.create_model("Ti/16", depth=1), compile=True, blocks="layers")
    model(torch.zeros(1, 3, 32, 32)).sum().backward()
    print(model.execution_path.compile)
"""
    absent = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-W", "always::UserWarning", "-c", script]
    done = subprocess.run(command, env=os.environ | absent, capture_output=True, text=True)
    assert done.stdout.split() == ["False", "False"], done.stderr
    assert done.stderr.count("torch.compile does not work here") == 1
    assert "No working C++ compiler" in done.stderr


@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("reducer", ["patchmerger", "topk"])
def test_a_user_can_compile_the_whole_model_as_one_graph(reducer, accelerated):
    plain = tiny_model(**MERGED | {"reducer": reducer}, depth=2)
    model = vit.accelerate(copy.deepcopy(plain), "fp32") if accelerated else plain
    try:
        logits = torch.compile(model, backend="eager", fullgraph=True)(images_for(plain))
    finally:
        torch.compiler.reset()
    assert_close(logits, plain(images_for(plain)))


@needs_cuda
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["standard", "study", "mass", "own reducer"])
def test_cuda_matches_plain_fp32(name, precision, compile):
    plain = tiny_model(**MODELS[name]).cuda()
    fast = vit.accelerate(copy.deepcopy(plain), precision, compile)
    assert fast.execution_path.attention == "fused"
    assert_same_results(fast, plain, images_for(plain, batch=8).cuda())
