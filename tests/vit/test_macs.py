import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import vit
from tests.vit import helpers
from tests.vit.helpers import MERGED, own, tiny_config, tiny_model
from vit import cost
from vit.config import make_config
from vit.cost import estimate_cost
from vit.reducers.registry import REDUCERS
from vit.tracing import trace_macs

# At 224 px with 1,000 classes: multiply-adds, and parameters to the digits that are published.
STANDARD = {
    "Ti/16": (1_253_683_200, pytest.approx(5.72e6, abs=5e3)),
    "S/32": (1_142_909_952, pytest.approx(22.88e6, abs=5e3)),
    "S/16": (4_598_882_304, pytest.approx(22.05e6, abs=5e3)),
    "B/32": (4_409_186_304, 88_224_232),
    "B/16": (17_563_828_224, 86_567_656),
    "B/8": (78_148_337_664, 86_576_872),
    "L/16": (61_554_712_576, pytest.approx(304.33e6, abs=5e3)),
}


def measured_cost(model):
    return vit.count_macs(model), sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("name", STANDARD)
def test_the_standard_models_cost_what_is_published(name):
    size, patch = name.split("/")
    assert estimate_cost(make_config(size=size, patch_size=int(patch))) == STANDARD[name]
    # Shapes alone, for speed. torch cannot trace a convolution without data.
    with torch.device("meta"):
        model = vit.create_model(name, embedding="linear")
    assert measured_cost(model) == STANDARD[name]


@pytest.mark.parametrize(("size", "n"), [(None, 16), (32, 64), ((8, 16), 8)])
def test_a_merged_model_costs_the_formula_at_any_size(size, n):
    def block(tokens):
        return 12 * tokens * 32**2 + 2 * tokens**2 * 32

    expected = n * 3 * 4**2 * 32 + block(n + 1) + 2 * 4 * n * 32 + 2 * block(4 + 1) + 32 * 5
    assert vit.count_macs(tiny_model(**MERGED), size) == expected


@st.composite
def configs(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    patch, rows, columns, depth = one_of(1, 3), one_of(1, 2, 3), one_of(2, 4), one_of(2, 3)
    blocks = sorted(draw(st.sets(st.integers(1, depth - 1), min_size=1)))
    counts = sorted((draw(st.integers(1, rows * columns)) for _ in blocks), reverse=True)
    slots = {"softmax_over": "slots", "reducer_args": {"proportional_attention": True}}
    reducer = one_of(
        {},
        *({"reducer": name} for name in ("patchmerger", "avgpool", "random")),
        {"reducer": "patchmerger", **slots},
        own(helpers.FirstTokens),
        own(helpers.UsesEverything),
    )
    return tiny_config(
        **(reducer and reducer | {"merge_after": blocks, "merge_tokens": counts}),
        **one_of({}, {"embedding": "linear"}, {"embedding": "linear", "embed_norm": True}),
        patch_size=patch,
        image_size=[rows * patch, columns * patch],
        depth=depth,
        width=one_of(4, 12),
        heads=one_of(1, 2),
        in_channels=one_of(1, 3),
        mlp_ratio=one_of(4.0, 1.3),
        pool=one_of("cls", "mean"),
        positions=one_of("learned", "sincos"),
        qkv_bias=one_of(True, False),
    )


@settings(max_examples=25)
@given(configs())
def test_the_formula_equals_the_trace(config):
    assert estimate_cost(config) == measured_cost(vit.VisionTransformer(config))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def einsum(equation):
    return lambda *operands: torch.einsum(equation, *operands)


@pytest.mark.parametrize(
    ("function", "shapes", "macs"),
    [
        (torch.matmul, [(2, 3, 5), (5, 7)], 2 * 3 * 5 * 7),
        (torch.matmul, [(3, 5), (2, 5, 7)], 2 * 3 * 5 * 7),
        (torch.matmul, [(5,), (2, 5, 7)], 2 * 5 * 7),
        (torch.mv, [(3, 5), (5,)], 3 * 5),
        (torch.dot, [(5,), (5,)], 5),
        (torch.addmm, [(7,), (3, 5), (5, 7)], 3 * 5 * 7),
        (torch.baddbmm, [(7,), (2, 3, 5), (2, 5, 7)], 2 * 3 * 5 * 7),
        (einsum("bnd,md->bmn"), [(2, 101, 53), (37, 53)], 2 * 101 * 53 * 37),
        (einsum("... n d, ... m d -> ... n m"), [(2, 1, 3, 5), (4, 7, 5)], 2 * 4 * 3 * 5 * 7),
        (einsum("nd->dn"), [(3, 5)], 0),
        (
            F.scaled_dot_product_attention,
            [(1, 2, 3, 4), (1, 2, 5, 4), (1, 2, 5, 8)],
            2 * 3 * 5 * (4 + 8),
        ),
        (lambda x, w: F.conv1d(x, w, groups=2), [(1, 4, 9), (6, 2, 3)], 6 * 7 * 2 * 3),
        (lambda x: F.gelu(x).softmax(-1).sort().values * 2, [(3, 5)], 0),
    ],
)
def test_each_product_is_counted_exactly(function, shapes, macs):
    assert trace_macs(Calls(function), *map(torch.randn, shapes)) == macs


N, D = 6, 8
ATTENTION = 4 * N * D * D + 2 * N * N * D


class Applies(nn.Module):
    def __init__(self, module, inputs):
        super().__init__()
        self.module, self.inputs = module, inputs

    def forward(self, tokens):
        output = self.module(*[tokens] * self.inputs)
        return output[0] if isinstance(output, tuple) else output


@pytest.mark.parametrize(
    ("module", "inputs", "macs"),
    [
        (nn.MultiheadAttention(D, 2, batch_first=True), 3, ATTENTION),
        (nn.TransformerEncoderLayer(D, 2, 5, batch_first=True), 1, ATTENTION + 2 * N * D * 5),
        (nn.TransformerDecoderLayer(D, 2, 5, batch_first=True), 2, 2 * (ATTENTION + N * D * 5)),
        (nn.GRU(D, 3, batch_first=True), 1, N * 3 * 3 * (D + 3)),
        (nn.LSTM(D, 3, 2, bidirectional=True), 1, N * 2 * 4 * 3 * ((D + 3) + (6 + 3))),
        (nn.RNN(D, 3, bias=False), 1, N * 3 * (D + 3)),
        (nn.Sequential(nn.Flatten(0, 1), nn.LSTMCell(D, 3)), 1, N * 4 * 3 * (D + 3)),
        (nn.Bilinear(D, D, 3), 2, N * 3 * (D * D + D)),
        (nn.CosineSimilarity(dim=2), 2, N * D),
        (nn.Conv1d(N, 2, 3, padding="same"), 1, 2 * D * N * 3),
        (nn.ConvTranspose1d(N, 2, 3, stride=2), 1, D * N * 2 * 3),
        (nn.utils.parametrizations.weight_norm(nn.Linear(D, 3)), 1, N * D * 3),
        (nn.Sequential(nn.Dropout1d(), nn.Mish(), nn.LPPool1d(2, 2), nn.RReLU()), 1, 0),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_stock_modules_are_counted(module, inputs, macs):
    assert trace_macs(Applies(module, inputs), torch.randn(1, N, D)) == macs
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda x: torch.cdist(x, x), "aten::cdist"),
        (lambda x: torch.linalg.solve(x, x), "aten::linalg_solve"),
        (lambda x: torch.tensordot(x, x, 1), "aten::tensordot"),
        (lambda x: torch.einsum("ab,bc,cd->ad", x, x, x), "aten::einsum"),
    ],
)
def test_an_unknown_cost_is_reported_and_not_taken_as_zero(function, operator):
    with pytest.raises(vit.UncountedOperatorError, match=operator):
        trace_macs(Calls(function), torch.randn(4, 4))


def test_a_reducer_can_state_the_cost_of_an_operator():
    with pytest.raises(vit.UncountedOperatorError, match=r'operator_macs = \{"aten::fft_rfft"'):
        vit.count_macs(tiny_model(**own(helpers.Fourier)))
    free = vit.count_macs(tiny_model(**own(helpers.Spy)))
    assert vit.count_macs(tiny_model(**own(helpers.CostedFourier))) == free + 1000


def test_counting_leaves_the_model_and_the_random_state_alone():
    model = tiny_model(**(MERGED | {"reducer": "random"})).train()
    model.head.eval()
    state = torch.get_rng_state()
    vit.count_macs(model)
    estimate_cost(tiny_config(**MERGED, width=20))
    assert torch.equal(torch.get_rng_state(), state)
    assert (model.blocks[0].training, model.head.training) == (True, False)


@pytest.mark.parametrize(
    ("reducer", "message"),
    [
        (helpers.Fails, r"Fails fails on tokens of shape \(1, 16, 32\) .*out of ideas"),
        (helpers.DropsWidth, r"returns shape \(1, 4, 31\), not \(1, 4, 32\)"),
    ],
)
def test_estimating_finds_a_broken_reducer(reducer, message):
    with pytest.raises(ValueError, match=message):
        estimate_cost(tiny_config(**own(reducer)))


def test_another_module_is_pointed_to_the_tracer():
    with pytest.raises(TypeError, match="trace_macs"):
        vit.count_macs(vit.PatchMerger(8, 2))


@pytest.mark.parametrize("name", REDUCERS)
def test_a_shipped_reducer_costs_what_it_does_when_traced_as_a_users(name):
    traced = f"{REDUCERS[name].__module__}:{REDUCERS[name].__name__}"
    for counts in ([16, 9, 4], [9, 1, 1]):
        counts = [9, 4, 1] if name == "avgpool" else counts
        stages = {"depth": 4, "merge_after": [1, 2, 3], "merge_tokens": counts}
        cost._traced.clear()
        watched = estimate_cost(tiny_config(reducer=name, **stages))
        cost._traced.clear()
        assert watched == estimate_cost(tiny_config(reducer=traced, **stages))
