"""A host with a reducer gives what our ViT gives, in the host's own shapes."""

import pytest
import timm
import torch
import transformers
from einops import rearrange

import vit
from tests.hosts.helpers import (
    HOSTS,
    SIDE,
    STAGES,
    TIMM,
    VISION,
    assert_near,
    flops,
    gradients,
    host,
    loaded,
    output_of,
    pixels,
    shapes,
)
from tests.pretrained.helpers import scrambled
from vit.reducers.registry import REDUCERS
from vit.reducers.stages import first_reducer

OWN = "examples.longest:KeepLongest"
UNTRAINED = [
    name
    for name in REDUCERS
    if not first_reducer(vit.ViTConfig(reducer=name, merge_after=1, merge_tokens=4)).has_weights
]


def merged_pair(name, host_settings=None, **settings):
    model = host(name, **host_settings or {})
    ours = loaded(model, **{"reducer": "adaptive"} | settings)
    return vit.add_reducer(model, **settings), ours


@pytest.mark.parametrize("name", HOSTS)
def test_a_budget_gives_what_load_pretrained_gives(name):
    plain = output_of(host(name), pixels())
    model, ours = merged_pair(name, flops_share=0.6)
    assert_near(output_of(model, pixels()), ours(pixels()))
    assert not torch.allclose(ours(pixels()), plain, atol=1e-3)


@pytest.mark.parametrize("name", ["timm mean", "SiglipVisionModel"])
@pytest.mark.parametrize("reducer", [*UNTRAINED, OWN])
def test_every_reducer_gives_our_outputs_and_patch_features(name, reducer):
    stages = {"merge_after": 2, "merge_tokens": 9} if reducer == "avgpool" else STAGES
    (model, ours), images = merged_pair(name, reducer=reducer, **stages), pixels()

    def seeded(call, *args):
        torch.manual_seed(0)
        return call(*args)

    assert_near(seeded(output_of, model, images), seeded(ours, images))
    tokens = seeded(model.forward_features, images) if name in TIMM else seeded(model, images)[0]
    assert_near(tokens[:, -36:], seeded(ours.patch_features, images).flatten(1, 2))


@pytest.mark.parametrize("name", HOSTS)
def test_padding_does_not_reach_a_hosts_outputs(name):
    stages = {"merge_after": [1, 2], "merge_tokens": [36, 30]}
    (model, ours), images = merged_pair(name, reducer="ats", **stages), pixels(6)
    assert any(len(set(counts)) > 1 for counts in ours.encode(ours.embed(images)).counts)
    assert_near(output_of(model, images), torch.cat([ours(image) for image in images.split(1)]))


@pytest.mark.parametrize(
    "settings", [{"reducer": "tome", "reducer_args": {"r": 5}}, {"gmacs": 0.0012}]
)
def test_other_forms_of_a_schedule(settings):
    model, ours = merged_pair("timm", **settings)
    assert ours.reducers
    assert_near(model(pixels()), ours(pixels()))


def test_it_takes_what_the_search_found():
    model = host("timm")
    found = vit.search(
        loaded(model), [pixels(8)], flops_share=0.6, image_sizes=[SIDE], trials=2, progress=False
    )
    ours = loaded(model, **found)
    assert_near(vit.add_reducer(model, **found)(pixels()), ours(pixels()))
    vit.add_reducer(model, reducer="none", image_size=SIDE)
    assert torch.equal(model(pixels()), host("timm")(pixels()))


def test_dinov2_has_the_size_of_its_processor(tmp_path):
    host("Dinov2Model", image_size=96).save_pretrained(tmp_path)
    transformers.BitImageProcessor(crop_size=SIDE, size=SIDE).save_pretrained(tmp_path)
    model = transformers.Dinov2Model.from_pretrained(tmp_path)
    ours = loaded(model, gmacs=0.0012)
    vit.add_reducer(model, gmacs=0.0012, image_size=SIDE)
    assert_near(output_of(model, pixels()), ours(pixels()))


@pytest.mark.parametrize("size", [(64, 40), (32, 32)])
@pytest.mark.parametrize("name", ["timm", "Dinov2Model"])
def test_a_budget_holds_at_other_sizes(name, size):
    is_dynamic = {"dynamic_img_size": True} if name in TIMM else {}
    model, ours = merged_pair(name, is_dynamic, flops_share=0.6)
    images = pixels(1, *size)
    assert_near(output_of(model, images), ours(images))


@pytest.mark.parametrize("name", ["timm", "timm mean", "timm SigLIP"])
def test_timms_head_on_its_features_is_its_output(name):
    model, images = vit.add_reducer(host(name), **STAGES), pixels()
    features = model.forward_features(images)
    assert_near(model.forward_head(features), model(images))
    assert_near(model.forward_intermediates(images)[0], features)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"indices": 2, "return_prefix_tokens": True, "output_fmt": "NLC"},
        {"indices": [2, 0], "stop_early": True, "intermediates_only": True},
        {"indices": [-1], "output_dict": True, "return_prefix_tokens": True},
    ],
)
@pytest.mark.parametrize("name", ["timm registers", "timm SigLIP"])
def test_timms_intermediates_keep_their_shapes(name, options):
    model = host(name)
    before = shapes(model.forward_intermediates(pixels(), **options))
    vit.add_reducer(model, **STAGES)
    assert shapes(model.forward_intermediates(pixels(), **options)) == before


def test_timms_intermediates_are_our_feature_maps():
    model, ours = merged_pair("timm registers", **STAGES)
    maps = model.get_intermediate_layers(pixels(), [0, 2], reshape=True, norm=True)
    expected = ours.feature_maps(pixels(), [1, 3])
    assert_near([rearrange(each, "b d h w -> b h w d") for each in maps], expected)


def test_hidden_states_are_our_feature_maps():
    model, ours = merged_pair("Dinov2Model", **STAGES)
    *_, states = model(pixels(), output_hidden_states=True, return_dict=False)
    expected = ours.feature_maps(pixels(), [1, 2, 3, 4], norm=False)
    assert_near([each[:, 1:] for each in states[1:]], [each.flatten(1, 2) for each in expected])


@pytest.mark.parametrize("name", ["SiglipVisionModel", "CLIPForImageClassification"])
@pytest.mark.parametrize("return_dict", [True, False])
def test_transformers_outputs_keep_their_shapes_and_order(name, return_dict):
    model, options = host(name), {"output_hidden_states": True, "return_dict": return_dict}
    before = shapes(model(pixels(), **options))
    assert shapes(vit.add_reducer(model, **STAGES)(pixels(), **options)) == before


def test_our_feature_maps_come_in_the_order_asked_for():
    ours = loaded(host("timm"), reducer="adaptive", **STAGES)
    last, first = ours.feature_maps(pixels(), [4, 1])
    assert torch.equal(last, ours.patch_features(pixels()))
    assert torch.equal(first, ours.feature_maps(pixels(), [1])[0])
    with pytest.raises(ValueError, match=r"expected numbers in 1\.\.4"):
        ours.feature_maps(pixels(), [0])


def test_without_an_assignment_a_patch_takes_the_most_similar_token():
    plain = host("timm")
    model = vit.add_reducer(host("timm"), reducer=OWN, merge_after=2, merge_tokens=9)
    before, after = (each.get_intermediate_layers(pixels(1), [1])[0][0] for each in (plain, model))
    kept = before[before.norm(dim=1).topk(9).indices]
    assert_near(after, kept[torch.cosine_similarity(before[:, None], kept, dim=2).argmax(dim=1)])


@pytest.mark.parametrize("name", ["timm", "timm SigLIP", "CLIPForImageClassification"])
def test_nothing_is_spread_for_a_classifier(name):
    model, ours = merged_pair(name, **STAGES)
    assert flops(model, pixels(1)) == flops(ours, pixels(1))


def test_gradients_are_those_of_our_vit():
    model, ours = merged_pair("timm mean", **STAGES)
    found, expected = (gradients(each, each(pixels()).square().sum()) for each in (model, ours))
    assert found.keys() == dict(model.named_parameters()).keys()
    assert_near(found, {key: expected[key] for key in found})


@pytest.mark.parametrize("name", ["CLIPModel", "SiglipModel"])
def test_a_text_tower_is_not_touched(name):
    model, text = host(name), torch.tensor([[1, 5, 7, 2]])
    before, ours = model(text, pixels()), loaded(model, flops_share=0.6)
    after = vit.add_reducer(model, flops_share=0.6)(text, pixels())
    assert torch.equal(after.text_embeds, before.text_embeds)
    assert not any("forward" in vars(each) for each in model.text_model.modules())
    assert_near(after.image_embeds, torch.nn.functional.normalize(ours(pixels())))


def depth_model(kind):
    torch.manual_seed(0)
    neck = {"neck_hidden_sizes": [8, 8], "fusion_hidden_size": 8, "reassemble_factors": [2, 1]}
    if kind == "own":
        config = transformers.DPTConfig(**VISION, **neck, backbone_out_indices=[1, 3])
    else:
        backbone = transformers.Dinov2Config(
            **VISION, out_indices=[2, 4], reshape_hidden_states=False
        )
        config = transformers.DPTConfig(backbone_config=backbone, **neck)
    return scrambled(transformers.DPTForDepthEstimation(config))


@pytest.mark.parametrize("kind", ["own", "DINOv2"])
def test_dpt_spreads_only_the_hidden_states_that_it_reads(kind):
    model, images = depth_model(kind), pixels()
    before, whole = model(images, output_hidden_states=True), flops(model, images)
    after = vit.add_reducer(model, **STAGES)(images, output_hidden_states=True)
    assert shapes(after) == shapes(before)
    assert torch.equal(model(images).predicted_depth, after.predicted_depth)
    assert flops(model, images) < flops(model, images, output_hidden_states=True) < whole


def test_timms_feature_extractor_and_its_wrapper_in_transformers():
    tiny = {"img_size": SIDE, "patch_size": 8, "embed_dim": 32, "depth": 4, "num_heads": 2}
    extractor = timm.create_model("vit_tiny_patch16_224", features_only=True, **tiny)
    config = transformers.TimmWrapperConfig(architecture="vit_tiny_patch16_224", model_args=tiny)
    for model in (extractor, transformers.TimmWrapperModel(config)):
        before, whole = shapes(model(pixels())), flops(model, pixels())
        vit.add_reducer(model, flops_share=0.5)
        assert shapes(model(pixels())) == before
        assert flops(model, pixels()) < 0.6 * whole


def test_stated_counts_can_hold_their_share_at_other_sizes():
    is_dynamic, images = {"dynamic_img_size": True}, pixels(1, 64)
    model, ours = merged_pair("timm", is_dynamic, hold_budget=True, **STAGES)
    assert_near(model(images), ours(images))
    assert flops(model, images) > flops(vit.add_reducer(model, **STAGES), images)
