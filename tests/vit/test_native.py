"""The C++ block: its arithmetic at awkward sizes, when it steps aside, and how it is built."""

import copy
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

import vit
from tests.vit.helpers import CAN_BUILD, MERGED, STUDY_STYLE, images_for, tiny_config, tiny_model
from vit.block import Block
from vit.fast import hardware
from vit.fast.accelerate import choose_path
from vit.fast.native import library

pytestmark = pytest.mark.skipif(not CAN_BUILD, reason="needs AVX2 and g++")
needs_bf16 = pytest.mark.skipif(
    not hardware.has_native_bf16(torch.device("cpu")) or library.lanes_for(16) < 16,
    reason="needs AVX-512 bf16",
)


def native_and_exact(**settings):
    plain = tiny_model(**settings)
    return vit.accelerate(copy.deepcopy(plain), blocks="native"), plain.double()


def output_and_gradients(block, tokens):
    tokens = tokens.to(block.norm1.weight).requires_grad_()
    output = block(tokens)
    upstream = torch.randn(output.shape[::-1], generator=torch.Generator().manual_seed(2))
    # Transposed, so that the gradient arrives with strides of its own.
    upstream = upstream.permute(2, 1, 0).to(output)
    return [output, *torch.autograd.grad(output, [tokens, *block.parameters()], upstream)]


def assert_matches(fast, exact, tokens, tolerance=1e-5):
    results = (output_and_gradients(model.blocks[0], tokens) for model in (fast, exact))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


def native_calls(model):
    with torch.autograd.profiler.profile() as profile:
        model(images_for(model))
    return sum(event.name == "_Block" for event in profile.function_events)


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    """A CPU without bf16, on which nothing has been built."""
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    monkeypatch.setattr(hardware, "has_native_bf16", lambda device: False)
    monkeypatch.setenv("PATCHMERGER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize("shape", [(1, 1), (80, 1), (19, 8), (5, 17), (3, 36), (2, 145)], ids=str)
def test_it_matches_double_precision_at_either_vector_size(monkeypatch, lanes, shape):
    """The compiler splits vectors that are wider than the CPU's."""
    monkeypatch.setattr(library, "lanes_for", lambda *sizes: lanes)
    fast, exact = native_and_exact(width=48, heads=3, mlp_ratio=7 / 3)
    assert_matches(fast, exact, torch.randn(*shape, 48))


@pytest.mark.parametrize(("width", "heads"), [(8, 1), (24, 3), (80, 2), (192, 3)])
def test_it_matches_at_other_widths(width, heads):
    tokens = torch.randn(width, 11, 3).permute(2, 1, 0)
    assert_matches(*native_and_exact(width=width, heads=heads, qkv_bias=False), tokens)


def merging_by(function, importance=False):
    reducer = SimpleNamespace(needs_importance=importance, needs_keys=True)
    return SimpleNamespace(reducer=reducer, after_attention=function)


def opened_with_gradients(block, tokens, mass, importance):
    """Around a reducer that drops tokens, with a loss on all that it is shown."""
    tokens, mass = (each.to(block.norm1.weight).requires_grad_() for each in (tokens, mass))
    shown = []

    def halve(halfway, attended):
        shown.extend(each for each in attended[1:] if each is not None)
        return halfway[:, ::2]

    outputs = [block(tokens, mass, merge=merging_by(halve, importance)), block(tokens, mass)]
    outputs += shown
    random = torch.Generator().manual_seed(2)
    upstream = [torch.randn(each.shape, generator=random).to(each) for each in outputs]
    if importance:  # Alone, since its gradient is small beside the others.
        own = shown[-1], [tokens, mass], upstream[-1]
        outputs += torch.autograd.grad(*own, retain_graph=True)
    inputs = [tokens, mass, *block.parameters()]
    return [*outputs, *torch.autograd.grad(outputs[: len(upstream)], inputs, upstream)]


@pytest.mark.parametrize("importance", [False, True, "all"])
@pytest.mark.parametrize("shape", [(19, 8), (5, 17), (2, 145)], ids=str)
def test_its_halves_match_with_masses_keys_and_importance(importance, shape):
    tokens, mass = torch.randn(*shape, 48), 0.1 + 9 * torch.rand(shape)
    results = (
        opened_with_gradients(model.blocks[0], tokens, mass, importance)
        for model in native_and_exact(width=48, heads=3)
    )
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 1e-5 * expected.norm()


def inferred(block, tokens, mass):
    """The whole block, its first tokens alone, and its halves with what a reducer is shown."""
    tokens, mass = (each.to(block.norm1.weight) for each in (tokens, mass))
    results = [block(tokens) - tokens, block(tokens, mass, queries=2) - tokens[:, :2]]

    def halve(halfway, attended):
        results.extend(attended[1:])
        return halfway[:, ::2]

    for importance in (True, "all"):
        results.append(block(tokens, mass, merge=merging_by(halve, importance)) - tokens[:, ::2])
    return results


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=needs_bf16)])
@pytest.mark.parametrize("shape", [(1, 1), (1, 33), (19, 8), (5, 17), (3, 145)], ids=str)
@pytest.mark.parametrize("threads", [1, 2])
@torch.no_grad()
def test_inference_matches_double_precision(monkeypatch, precision, shape, threads):
    plain = tiny_model(width=96, heads=3, mlp_ratio=7 / 3, layer_scale=0.5)
    fast = vit.accelerate(copy.deepcopy(plain), precision, blocks="native").blocks[0]
    monkeypatch.setattr(torch, "get_num_threads", lambda: min(threads, shape[0]))
    monkeypatch.setattr(type(fast), "attend", None)  # Going layer by layer would fail.
    tokens, mass = torch.randn(*shape, 96), 0.1 + 9 * torch.rand(shape)
    mass[:, 3::4] = 0
    results = inferred(fast, tokens, mass)
    for actual, due in zip(results, inferred(plain.double().blocks[0], tokens, mass), strict=True):
        assert (actual - due).norm() <= {"fp32": 1e-5, "bf16": 1e-2}[precision] * due.norm()
    keys, importance = results[2:4]
    assert keys.dtype == fast.execution_path.dtype
    assert torch.equal(importance == 0, mass == 0)


@needs_bf16
@pytest.mark.parametrize(
    ("gradients", "threads", "by_layers"), [(False, 3, False), (False, 4, True), (True, 1, True)]
)
def test_in_bf16_it_leaves_gradients_and_idle_threads_to_onednn(
    monkeypatch, gradients, threads, by_layers
):
    plain = tiny_model(heads=1)
    fast = vit.accelerate(copy.deepcopy(plain), "bf16", blocks="native")
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    with torch.set_grad_enabled(gradients), torch.autograd.profiler.profile() as profile:
        logits = fast(images_for(fast, batch=3))
    assert_close(logits, plain(images_for(plain)), atol=0.02, rtol=0)
    names = [event.name for event in profile.function_events]
    assert (names.count("aten::layer_norm") > 1) == by_layers


@needs_bf16
@torch.no_grad()
def test_in_bf16_weights_are_never_stale():
    model = vit.accelerate(tiny_model(heads=1), "bf16", blocks="native")
    images = images_for(model, batch=torch.get_num_threads())
    before = model(images)
    model.blocks[0].mlp.fc1.weight.data[5].neg_()
    assert not torch.equal(model(images), before)


def embedded(model, images):
    """The patch tokens, and whether torch multiplied any matrices for them."""
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        tokens = model.patch_embed(images)
    names = " ".join(event.name for event in profile.function_events)
    return tokens, "conv" in names or "linear" in names


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=needs_bf16)])
@pytest.mark.parametrize("embedding", ["conv", "linear"])
@pytest.mark.parametrize(("batch", "size"), [(1, (8, 8)), (2, (24, 56)), (5, (88, 40))])
@pytest.mark.parametrize("threads", [1, 2])
def test_the_embedding_matches_double_precision(
    monkeypatch, precision, embedding, batch, size, threads
):
    plain = tiny_model(width=96, heads=3, patch_size=8, embedding=embedding)
    fast = vit.accelerate(copy.deepcopy(plain), precision, blocks="native")
    monkeypatch.setattr(torch, "get_num_threads", lambda: min(threads, batch))
    images = images_for(plain, batch, size).contiguous(memory_format=torch.channels_last)
    tokens, by_torch = embedded(fast, images)
    due = plain.double().patch_embed(images.double())
    assert (tokens.shape, tokens.dtype, by_torch) == (due.shape, torch.float32, False)
    assert (tokens - due).norm() <= {"fp32": 1e-6, "bf16": 5e-3}[precision] * due.norm()


def subclass(embedding):
    def _embed(self, images):
        return -self.proj(images).flatten(2).mT

    embedding.__class__ = type("Negated", (type(embedding),), {"_embed": _embed})


@pytest.mark.parametrize("products", ["torch", "onednn"])
@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({"patch_size": 14, "image_size": 28}, lambda e: None),
        (STUDY_STYLE, lambda e: None),
        ({}, lambda e: e.proj.register_forward_hook(lambda _, inputs, output: -output)),
        ({}, lambda e: setattr(e.proj, "bias", None)),
        ({}, lambda e: setattr(e.proj, "stride", (2, 2))),
        ({}, lambda e: setattr(e.proj, "padding", (1, 1))),
        ({}, lambda e: setattr(e, "_embed", lambda images: e.proj(images).flatten(2))),
        ({}, subclass),
    ],
    ids=["odd length", "norms", "hook", "no bias", "stride", "padding", "method", "subclass"],
)
def test_an_embedding_that_it_cannot_take_goes_to_torch(settings, change, products):
    plain = tiny_model(**settings)
    fast = vit.accelerate(copy.deepcopy(plain), "fp32", blocks="native", products=products)
    change(plain.patch_embed)
    change(fast.patch_embed)
    tokens, by_torch = embedded(fast, images_for(plain))
    assert by_torch
    assert_close(tokens, plain.patch_embed(images_for(plain)))


@torch.no_grad()
def test_it_steps_aside_for_fake_tensors():
    fast, _ = native_and_exact(embedding="linear")
    images = images_for(fast)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert fast(images).shape == (3, 5)


@torch.no_grad()
def test_the_embedding_takes_an_empty_batch_and_refuses_a_ragged_edge():
    fast, _ = native_and_exact()
    assert fast.patch_embed(images_for(fast, batch=0)).shape == (0, 16, 32)
    with pytest.raises(ValueError, match="18"):
        fast.patch_embed(images_for(fast, size=(16, 18)))


def test_a_reducer_may_leave_no_tokens():
    fast, _ = native_and_exact()
    output = fast.blocks[0](
        torch.randn(2, 9, 32), merge=merging_by(lambda tokens, _: tokens[:, :0])
    )
    assert output.shape == (2, 0, 32)


def test_a_token_of_no_mass_draws_no_attention():
    fast, _ = native_and_exact()
    tokens, mass = torch.randn(2, 9, 32), torch.ones(2, 9).index_fill(1, torch.tensor(0), 0)
    assert_close(fast.blocks[0](tokens, mass)[:, 1:], fast.blocks[0](tokens[:, 1:]))


def test_it_matches_with_saturated_attention_and_gelus():
    fast, exact = native_and_exact()
    for block in (fast.blocks[0], exact.blocks[0]):
        block.attn.qkv.weight.data *= 8
        block.mlp.fc1.weight.data *= 30
    assert_matches(fast, exact, 50 + torch.randn(4, 16, 32), tolerance=1e-3)


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_share_the_work_and_repeat_every_bit(threads):
    fast, exact = native_and_exact()
    tokens, before = torch.randn(13, 20, 32), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_matches(fast, exact, tokens)
        first, again = (output_and_gradients(fast.blocks[0], tokens) for _ in range(2))
    finally:
        torch.set_num_threads(before)
    assert_close(first, again, rtol=0, atol=0)


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_number_that_is_not_finite_spoils_its_own_image_alone(poison):
    fast, _ = native_and_exact()
    tokens = torch.randn(4, 9, 32)
    tokens[2, 5, 7] = poison
    spoilt = fast.blocks[0](tokens).isnan().flatten(1)
    assert spoilt.all(dim=1).tolist() == spoilt.any(dim=1).tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    ("settings", "calls"),
    [
        (STUDY_STYLE | MERGED, 3),
        ({}, 2),  # The last block serves the class token alone.
        (STUDY_STYLE | MERGED | {"reducer": "topk"}, 4),  # Its block runs in two halves.
        (STUDY_STYLE | MERGED | {"reducer": "adaptive"}, 4),  # So does this, and masses follow.
    ],
)
def test_every_block_is_native(settings, calls):
    assert native_calls(vit.accelerate(tiny_model(**settings), blocks="native")) == calls


class Mute(Block):
    def feed_forward(self, tokens):
        return tokens


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block, "__class__", Mute),
        lambda block: setattr(block, "norm2", nn.Identity()),
        lambda block: setattr(block, "norm1", nn.LayerNorm(32, elementwise_affine=False)),
        lambda block: setattr(block, "feed_forward", torch.tanh),
        lambda block: setattr(block.mlp, "forward", torch.tanh),
        lambda block: block.attn.proj.register_forward_pre_hook(lambda _, x: -x[0]),
    ],
)
def test_a_block_that_a_user_changed_goes_layer_by_layer(change):
    plain = tiny_model(pool="mean")
    change(plain.blocks[1])
    expected = plain(images_for(plain))
    fast = vit.accelerate(plain, blocks="native")
    assert native_calls(fast) == 2
    assert_close(fast(images_for(fast)), expected)


def test_weights_of_the_wrong_shape_get_torchs_error():
    fast, _ = native_and_exact()
    fast.blocks[0].mlp.fc2 = nn.Linear(64, 32)
    with pytest.raises(RuntimeError):
        fast(images_for(fast))


@pytest.mark.parametrize(
    ("bf16", "settings", "arguments", "blocks"),
    [
        (False, {}, {}, "native"),
        (True, {}, {}, "layers"),
        (True, {}, {"precision": "fp32"}, "native"),
        (False, {}, {"attention": "explicit"}, "layers"),
        (False, {}, {"blocks": "layers"}, "layers"),
        (False, {"width": 256}, {}, "layers"),
        (False, {"width": 24}, {}, "layers"),
        (False, {"image_size": 256}, {}, "layers"),
    ],
)
def test_it_is_chosen_for_small_models_in_fp32(monkeypatch, bf16, settings, arguments, blocks):
    monkeypatch.setattr(hardware, "has_native_bf16", lambda device: bf16)
    assert vit.accelerate(tiny_model(**settings), **arguments).execution_path.blocks == blocks


@needs_bf16
@pytest.mark.parametrize(
    ("intel", "width", "blocks"),
    [(False, 768, "native"), (False, 1024, "layers"), (True, 64, "layers")],
)
def test_in_bf16_it_is_chosen_up_to_vit_b_but_not_on_intel(monkeypatch, intel, width, blocks):
    monkeypatch.setattr(hardware, "is_intel_cpu", lambda: intel)
    path = choose_path(torch.device("cpu"), tiny_config(width=width))
    assert (path.precision, path.blocks) == ("bf16", blocks)


def test_without_a_compiler_the_layers_run_in_silence(unbuilt, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with warnings.catch_warnings(action="error"):
        assert vit.accelerate(tiny_model()).execution_path.blocks == "layers"
    with pytest.raises(ValueError, match=r"needs g\+\+"):
        vit.accelerate(tiny_model(), blocks="native")


def test_a_failed_build_is_reported_and_survived(unbuilt, monkeypatch):
    monkeypatch.setenv("CXX", "sh -c 'echo out of luck >&2; exit 1'")
    with pytest.warns(UserWarning, match="could not be built by sh: out of luck"):
        model = vit.accelerate(tiny_model())
    assert native_calls(model) == 0


def test_a_model_from_a_machine_with_a_compiler_runs_on_one_without(unbuilt, monkeypatch):
    fast, exact = native_and_exact(pool="mean")
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("PATCHMERGER_CACHE", str(unbuilt / "other"))
    assert_close(fast(images_for(fast)), exact(images_for(fast).double()).float())
    assert native_calls(fast) == 0


def test_hooks_on_blocks_fire_as_they_do_on_other_paths():
    plain = tiny_model(pool="mean", **MERGED)
    for block in plain.blocks:
        block.register_forward_hook(lambda _, inputs, output: -output)
    expected = plain(images_for(plain))
    assert_close(vit.accelerate(plain, blocks="native")(images_for(plain)), expected)
    assert native_calls(plain) == 3


def test_a_truncated_build_is_replaced_and_then_needs_no_compiler(unbuilt, monkeypatch):
    monkeypatch.setattr(library, "_digest", lambda flags: "0")
    (unbuilt / "native").mkdir(parents=True)
    start_of_a_library = Path(torch._C.__file__).read_bytes()[:4096]
    (unbuilt / "native" / "block-0.so").write_bytes(start_of_a_library)
    library.load(8)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert native_calls(vit.accelerate(tiny_model(pool="mean"))) == 3
    assert [file.name for file in (unbuilt / "native").iterdir()] == ["block-0.so"]


def test_a_cache_that_cannot_be_written_does_not_stop_it(unbuilt):
    unbuilt.write_text("a file, where the folder should be")
    assert vit.accelerate(tiny_model()).execution_path.blocks == "native"


@pytest.mark.parametrize(("xdg", "folder"), [("", ".cache"), ("{home}/xdg", "xdg")])
def test_a_build_is_kept_in_the_users_cache(unbuilt, monkeypatch, tmp_path, xdg, folder):
    monkeypatch.delenv("PATCHMERGER_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", xdg.format(home=tmp_path))
    vit.accelerate(tiny_model(), blocks="native")
    assert list((tmp_path / folder / "patchmerger/native").glob("block-*.so"))
