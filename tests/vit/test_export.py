"""Every shipped reducer in other people's tools: export, ONNX, tracing and half precision."""

import copy
from functools import partial

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import vit
from examples.longest import KeepLongest
from tests.vit.helpers import STUDY_STYLE, images_for, tiny_model
from vit.reducers.adaptive import AdaptiveMerger
from vit.reducers.base import PlainReducer
from vit.reducers.registry import REDUCERS
from vit.reducers.tome import ToMe

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)

ANY_BATCH = ({0: torch.export.Dim("batch")},)
PROPORTIONAL = {"softmax_over": "slots", "reducer_args": {"proportional_attention": True}}
FIXED = {name: cls for name, cls in REDUCERS.items() if not cls.varies_by_image}
MODELS = {name: {"reducer": name} for name in FIXED}
MODELS["proportional"] = {"reducer": "patchmerger", **PROPORTIONAL}


def merged_model(name, **settings):
    return tiny_model(**MODELS[name] | {"merge_after": [1, 2], "merge_tokens": [9, 5]} | settings)


def seeded(function, *inputs):
    torch.manual_seed(0)
    return function(*inputs)


def in_onnxruntime(file, inputs):
    outputs = onnxruntime.InferenceSession(file).run(None, {"x": inputs.numpy()})
    return [torch.from_numpy(output) for output in outputs]


class AllReducers(nn.Module):
    """One export for all of them, since each export takes seconds."""

    def __init__(self):
        super().__init__()
        # At random, only keeping every token has a value to compare: their sum.
        self.reducers = nn.ModuleDict(
            {name: cls(8, 12 if name == "random" else 4) for name, cls in FIXED.items()}
        )
        self.reducers["slots"] = vit.PatchMerger(8, 4, "slots", proportional_attention=True)
        self.reducers["example"] = PlainReducer(8, 4, partial(KeepLongest, 8))

    def forward(self, tokens):
        importance, mass = tokens[..., 0].softmax(dim=1), 1 + tokens[..., 1].abs()
        context = vit.Context(grid=(3, 4), mass=mass, importance=importance)
        outputs = []
        for name, reducer in self.reducers.items():
            for output in reducer(tokens, context)[:2]:
                if output is not None:
                    outputs.append(output.sum(dim=1) if name == "random" else output)
        return outputs


@pytest.mark.parametrize("by_tracing", [False, True])
def test_every_reducer_runs_in_onnxruntime_with_any_batch(tmp_path, by_tracing):
    torch.manual_seed(0)
    reducers, example, tokens = AllReducers().eval(), torch.randn(2, 12, 8), torch.randn(5, 12, 8)
    file, expected = str(tmp_path / "model.onnx"), reducers(tokens)
    if by_tracing:
        options = {"dynamo": False, "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(reducers, (example,), file, input_names=["x"], **options)
    else:
        program = torch.export.export(reducers, (example,), dynamic_shapes=ANY_BATCH)
        assert_close(program.module()(tokens), expected)
        torch.onnx.export(program, f=file, input_names=["x"], verbose=False)
    assert_close(in_onnxruntime(file, tokens), expected, atol=1e-4, rtol=1e-4)
    first = [output[:1] for output in expected]
    assert_close(in_onnxruntime(file, tokens[:1]), first, atol=1e-4, rtol=1e-4)


def test_attention_weighted_by_mass_runs_in_onnxruntime(tmp_path):
    model = merged_model("proportional", depth=2, merge_after=1, merge_tokens=5)
    file, images = str(tmp_path / "model.onnx"), images_for(model, batch=5)
    options = {"input_names": ["x"], "dynamic_shapes": ANY_BATCH, "verbose": False}
    torch.onnx.export(model, (-images[:2],), file, **options)
    assert_close(in_onnxruntime(file, images), [model(images)], atol=1e-5, rtol=0)


@pytest.mark.parametrize("strict", [False, True])
def test_a_free_height_and_width_are_refused(strict):
    model, free = tiny_model(depth=1), torch.export.Dim.DYNAMIC
    options = {"dynamic_shapes": ({2: free, 3: free},), "strict": strict}
    with pytest.raises(Exception, match="with a fixed height and width"):
        torch.export.export(model, (images_for(model),), **options)


def test_a_traced_file_refuses_another_shape_with_as_many_patches(tmp_path):
    model, file = tiny_model(depth=1), str(tmp_path / "model.onnx")
    options = {"input_names": ["x"], "dynamo": False, "dynamic_axes": {"x": [0, 2, 3]}}
    torch.onnx.export(model, (images_for(model),), file, **options)
    images = images_for(model, batch=2)
    assert_close(in_onnxruntime(file, images), [model(images)])
    with pytest.raises(Exception, match="broadcast"):
        in_onnxruntime(file, images_for(model, size=(8, 32)))


@pytest.mark.parametrize("precision", [None, "fp32", "bf16"])
@pytest.mark.parametrize(
    "settings",
    [{"embedding": "linear"}, STUDY_STYLE, {"pool": "attention"}, {"reducer": "tokenlearner"}],
    ids=str,
)
def test_a_model_runs_after_dynamic_quantisation(settings, precision):
    model = merged_model("patchmerger", **settings)
    expected = model(images_for(model))
    if precision:
        vit.accelerate(model, precision)
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    assert_close(quantised(images_for(model)), expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_a_traced_model_takes_any_batch(name):
    model = merged_model(name)
    images = images_for(model, batch=5)
    traced = torch.jit.trace(model, -images[:2], check_trace=False)
    assert_close(seeded(traced, images), seeded(model, images))


def test_tracing_breaks_ties_between_identical_tokens_alike():
    torch.manual_seed(0)
    merger, tokens = AdaptiveMerger(8, 4), torch.randn(2, 4, 8).repeat(1, 3, 1)
    traced = torch.jit.trace(merger, torch.randn(3, 12, 8), check_trace=False)
    assert_close(traced(tokens), merger(tokens))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("pool", ["cls", "mean"])
@pytest.mark.parametrize("name", MODELS)
def test_half_precision_stays_near_the_logits(name, pool, dtype):
    model = merged_model(name, pool=pool)
    images = images_for(model, batch=9)
    logits = seeded(copy.deepcopy(model).to(dtype), images.to(dtype))
    assert logits.dtype == dtype
    assert logits.isfinite().all()
    # Rounding may tip a near tie between two tokens in some images.
    errors = (logits - seeded(model, images)).abs().amax(dim=1)
    assert errors.median() < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("reducer", [ToMe(8, 3), AdaptiveMerger(8, 3, mass_power=1)])
def test_bf16_loses_no_patch_of_a_large_image(reducer):
    torch.manual_seed(0)
    tokens, mass, _ = reducer(torch.randn(1, 577, 8).bfloat16(), vit.Context())
    assert tokens.dtype == torch.bfloat16
    assert mass.double().sum() == pytest.approx(577, abs=1e-2)


def test_a_convolutional_embedding_is_contiguous_on_an_accelerator():
    model = tiny_model(pool="mean").to("meta")
    assert model.embed(images_for(model).to("meta")).tokens.is_contiguous()
