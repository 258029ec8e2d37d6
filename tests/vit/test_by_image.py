"""Reducers whose count varies by image, and cost as a measurement."""

import copy
import re
from dataclasses import astuple, fields
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import vit
from tests.vit.helpers import images_for, own, tiny_config, tiny_model
from vit.cost import estimate_cost, measuring_macs, note_more_macs
from vit.execution import ExecutionPath
from vit.fast.modules import install
from vit.reducers.ats import ATS
from vit.sequence import TokenSequence
from vit.trunk import logits_from_trunk, with_reducers


class Gate(vit.Reducer):
    """Keeps the tokens whose first channel is high, with holes between them that hold NaN."""

    varies_by_image = True

    def __init__(self, dim, num_tokens, fault=None):
        super().__init__(dim, num_tokens)
        self.fault, self.needs_importance = fault, fault == "all" and "all"
        self.mix = torch.nn.Linear(dim, dim)

    def reduce(self, tokens, context):
        mixed, mass = self.mix(tokens), context.mass_or_ones(tokens)
        if self.fault != "too many":
            mixed, mass = mixed[:, : self.num_tokens], mass[:, : self.num_tokens]
        is_kept = (mixed[..., 0] > mixed[..., 1]) | (torch.arange(mass.shape[1]) == 0)
        is_kept = {"none": False, "too many": True}.get(self.fault, is_kept)
        mass = mass * mixed[..., 2].sigmoid() * is_kept
        mixed = mixed.masked_fill(mass[..., None] == 0, torch.nan)
        return vit.Reduction(mixed, None if self.fault == "no mass" else mass)


STAGES = {"merge_after": [1, 2, 3], "merge_tokens": [30, 20, 12]}
REDUCERS = {"ats": {"reducer": "ats", **STAGES}, "gate": own(Gate, **STAGES)}
POOLS = [{"registers": 2}, {"pool": "mean"}, {"pool": "attention"}, {"distillation_token": True}]


def varying(name="ats", **settings):
    model = tiny_model(image_size=24, depth=4, **REDUCERS[name] | settings)
    with torch.no_grad():
        for block in model.blocks:  # Peaked attention, so that samples repeat.
            block.attn.qkv.weight.mul_(2)
    return model


def counted_by_torch(model, images):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(images)
    return counter.get_total_flops() // 2


@pytest.mark.parametrize("settings", POOLS, ids=str)
@pytest.mark.parametrize("name", REDUCERS)
def test_nothing_of_an_image_depends_on_its_batch(name, settings):
    model = varying(name, **settings).double()
    images = images_for(model, batch=6).double()
    sequence = model.encode(model.embed(images))
    assert all(len(set(counts)) > 1 for counts in sequence.counts[:2])
    assert sequence.patches.shape[1] == max(sequence.counts[-1]) <= 12
    for call in (model, model.features, model.patch_features):
        alone = torch.cat([call(image) for image in images.split(1)])
        assert_close(call(images), alone, atol=1e-5, rtol=0)

    def gradients(batches):
        loss = sum(model(batch).square().sum() for batch in batches)
        return torch.autograd.grad(loss, list(model.parameters()))

    assert_close(gradients([images]), gradients(images.split(1)))


def test_padding_has_no_patches_in_the_assignment():
    model = varying()
    images = images_for(model, batch=6)
    for together, image in zip(model.assignment(images), images.split(1), strict=True):
        (alone,) = model.assignment(image)
        assert torch.equal(together[: len(alone)], alone)
        assert not together[len(alone) :].any()


@pytest.mark.parametrize("settings", POOLS, ids=str)
@pytest.mark.parametrize("name", REDUCERS)
def test_the_measured_cost_is_what_torch_counts(name, settings):
    model = varying(name, **settings)
    images = images_for(model, batch=5)
    measured = vit.measure_macs(model, images.split(3))
    assert measured.each.tolist() == [counted_by_torch(model, each) for each in images.split(1)]
    # The pooling's one query is projected once for a whole batch.
    shared = 2 * 32**2 * (settings == {"pool": "attention"})
    assert measured.padded[:3].sum() == counted_by_torch(model, images[:3]) + shared
    assert measured.each.sum() < measured.padded.sum()
    assert measured.padded.max() <= estimate_cost(model.config).macs


@pytest.mark.parametrize("size", [(16, 16), (8, 8), (24, 32)])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"reducer": "topk", "merge_after": [1, 2], "merge_tokens": [9, 6]},
        {"reducer": "patchmerger", "merge_after": 1, "merge_tokens": 9},
        {"reducer": "adaptive", "merge_after": 1, "merge_tokens": 9, "hold_budget": True},
    ],
    ids=str,
)
def test_a_fixed_count_measures_what_is_traced(settings, size):
    model = tiny_model(**settings)
    measured = vit.measure_macs(model, [images_for(model, 2, size)])
    assert measured.each.tolist() == measured.padded.tolist() == [vit.count_macs(model, size)] * 2


def test_a_meter_sees_only_its_own_model_and_only_inside():
    model = varying()
    images, unmerged = images_for(model), with_reducers(model, {})
    expected = vit.measure_macs(model, [images]).each
    with measuring_macs(model) as meter:
        unmerged(images)
        logits_from_trunk(model, model.embed(images), 0)
        note_more_macs(model, torch.tensor([0, 7, 0]))
    model(images)
    assert meter.each.dtype == torch.int64
    assert (meter.each - expected).tolist() == [0, 7, 0]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")
def test_export_and_tracing_are_refused():
    model = varying()
    for capture in (torch.jit.trace, torch.export.export, lambda m, _: vit.count_macs(m)):
        with pytest.raises(ValueError, match="ATS's token count varies by image"):
            capture(model, (images_for(model),))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("none", "Gate kept 0 tokens of an image"),
        ("too many", r"Gate kept 16 tokens of an image, and not 1\.\.4"),
        ("no mass", "must return a mass"),
        ("all", 'Set needs_importance = "unpadded"'),
    ],
)
def test_a_reducer_that_breaks_the_rules_is_named(fault, message):
    with pytest.raises(ValueError, match=message):
        vit.VisionTransformer(tiny_config(**own(Gate, fault=fault)))(torch.randn(2, 3, 16, 16))


def test_ats_keeps_the_distinct_tokens_at_the_quantiles():
    # Sorted, the first image's scores add up to 0, 1, 3, 6 and 16, and its levels are 2, 6, 10, 14.
    importance = torch.tensor([[5.0, 1, 0, 3, 1], [1, 1, 1, 1, 9], [0, 0, 0, 0, 0]])
    norms = torch.tensor([[2.0, 1, 7, 1, 2], [1, 1, 1, 1, 1], [1, 1, 1, 1, 1]])
    mass = torch.tensor([[1.0, 1, 1, 1, 1], [1, 1, 1, 1, 0], [1, 1, 0, 0, 0]])
    context = vit.Context(mass=mass, importance=importance, value_norms=norms)
    tokens, mass, _ = ATS(1, 4)(torch.arange(5.0).expand(3, 5)[..., None], context)
    kept = [image[:, 0][real > 0].tolist() for image, real in zip(tokens, mass, strict=True)]
    assert kept == [[4, 3, 0], [0, 1, 2, 3], [0, 1]]


def test_ats_is_given_the_norms_of_its_blocks_values():
    model, seen = varying(), []
    images, block = images_for(model), model.blocks[0]
    model.reducer_at(1).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    model(images)
    assert not block.attn.qkv._forward_hooks
    values = block.attn.qkv(block.norm1(model.embed(images).tokens))[:, 1:, 64:]
    assert_close(seen[0].value_norms, values.norm(dim=2))


@pytest.mark.parametrize("pool", ["cls", "mean"])
def test_an_accelerated_model_gives_the_same(pool):
    model = varying(pool=pool)
    images, fast = images_for(model, batch=6), vit.accelerate(copy.deepcopy(model), "fp32")
    with torch.no_grad():
        assert_close(fast(images), model(images), atol=1e-4, rtol=0)
        assert fast(images[:0]).shape == (0, 5)
    assert torch.equal(*(vit.measure_macs(each, [images]).each for each in (fast, model)))


def test_a_compiled_model_runs_its_blocks_eagerly():
    model = varying()
    images = images_for(model)
    assert_close(torch.compile(model, backend="eager")(images), model(images))


def test_a_compiled_path_compiles_no_block_not_even_the_last(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr("vit.fast.compiled.compiled", partial(torch.compile, backend=backend))
    model = varying()
    install(model, ExecutionPath(skip_unused=True, compile=True))
    with torch.no_grad():
        assert_close(model(images_for(model)), varying()(images_for(model)))
    assert not graphs


def test_the_manuals_reducer_is_calibrated(monkeypatch):
    manual, scope = (Path(__file__).parents[2] / "docs" / "reducers.md").read_text(), {"vit": vit}
    exec(re.search(r"class AboveAverage[^`]*", manual)[0], scope)
    monkeypatch.setitem(globals(), "AboveAverage", scope["AboveAverage"])
    model = tiny_model(image_size=32, depth=4, pool="mean")
    images, name = images_for(model, batch=8), f"{__name__}:AboveAverage"
    found = vit.search(model, [images], name, 0.6, [32], trials=1, progress=False)
    measured = vit.measure_macs(vit.load_pretrained(model, **found), images.split(1))
    assert found.macs == int(measured.mean) <= 0.6 * vit.count_macs(model)


def test_new_tokens_leave_every_other_field_of_a_sequence():
    names = [field.name for field in fields(TokenSequence)]
    assert astuple(TokenSequence(*names).with_tokens("new")) == ("new", *names[1:])
