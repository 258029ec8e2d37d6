"""`vit.cascade`: its promise, its two passes, and what becomes of it when it is saved."""

import csv

import pytest
import torch
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import vit
from experiments.cli import main
from tests.vit.helpers import images_for, tiny_model
from vit.cascades import RISK, Cascade, allowed_changes, lowest_threshold
from vit.trials import resize_images


@pytest.fixture(scope="module")
def model():
    model = tiny_model(image_size=24, depth=6, pool="mean")
    with torch.no_grad():  # Centred logits, so that the images differ in their answers.
        model.head.weight *= 100
        model.head.bias -= model(images_for(model, batch=64)).mean(dim=0)
    model.preprocessing = vit.Preprocessing((0.5,) * 3, (0.25,) * 3, (24, 24))
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def images(model):
    return images_for(model, batch=200)


@pytest.fixture(scope="module", params=["adaptive", "none"])
def cascade(model, images, request):
    batches = images.split(50)
    return vit.cascade(model, batches, flops_share=0.8, reducer=request.param, progress=False)


@pytest.mark.parametrize(("count", "agreement"), [(210, 0.98), (500, 0.98), (100, 0.9)])
def test_the_promise_holds_in_simulation_though_the_luckiest_pass_is_taken(count, agreement):
    """Margins are uniform, and an answer changes with chance 0.6·(1 − margin)²."""
    random = torch.Generator().manual_seed(0)
    changes, broken, rounds = allowed_changes(count, agreement, RISK / 3), 0, 2000
    for _ in range(rounds):
        margins, lots = torch.rand(2, 3, count, generator=random)
        agrees = lots > 0.6 * (1 - margins) ** 2
        threshold = min(
            lowest_threshold(*each, changes) for each in zip(margins, agrees, strict=True)
        )
        broken += 0.2 * (1 - max(0, threshold)) ** 3 > 1 - agreement
    assert 0.01 < broken / rounds <= RISK


def test_unsure_images_get_the_unmerged_logits_whatever_their_batch(model, images, cascade):
    logits, repeated = cascade.forward_with_passes(images)
    assert 0 < repeated.sum() < len(images)
    assert_close(logits[repeated], model(images[repeated]), atol=1e-4, rtol=0)
    first = vit.load_pretrained(model, **cascade.first_pass.model_dump())
    assert bool(first.reducers) == (first.config.image_size == 24)
    sure = resize_images(images[~repeated], first.config.image_shape, model)
    assert_close(logits[~repeated], first(sure), atol=1e-4, rtol=0)
    alone = torch.cat([cascade(image[None]) for image in images[:20]])
    assert_close(alone, logits[:20], atol=1e-4, rtol=0)
    assert set(cascade.parameters()) == set(model.parameters())
    assert not model.reducers


def test_its_mean_cost_is_what_torch_counts_and_within_the_budget(model, images, cascade):
    # On a CPU, torch counts attention only in this form.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        cascade(images)
    assert counter.get_total_flops() / 2 / len(images) == pytest.approx(cascade.mean_macs, rel=1e-4)
    assert 0.78 < cascade.mean_macs / vit.count_macs(model) <= 0.8

    each = vit.measure_macs(cascade, images.split(64)).each
    assert each.double().mean() == pytest.approx(cascade.mean_macs)
    for index in (each.argmin(), each.argmax()):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            cascade(images[index, None])
        assert counter.get_total_flops() / 2 == pytest.approx(int(each[index]), rel=1e-4)


def test_a_lower_resolution_keeps_the_shape_of_an_oblong_image(tmp_path):
    model = tiny_model(image_size=[16, 32])
    images = images_for(model, batch=40)
    gmacs = 0.7 * vit.count_macs(model) / 1e9
    cascade = vit.cascade(model, [images], gmacs=gmacs, reducer="none", progress=False)
    height, width = cascade.first_size
    assert height < width < 32
    assert cascade.mean_macs <= gmacs * 1e9
    loaded = vit.load_pretrained(vit.save_pretrained(cascade, tmp_path))
    assert_close(loaded(images), cascade(images))


def test_a_promise_is_kept_on_new_images_and_said(model, images, capsys):
    promised = vit.cascade(model, iter(images.split(50)), agreement=0.8)
    new = torch.randn(400, 3, 24, 24, generator=torch.Generator().manual_seed(5))
    assert (promised(new).argmax(1) == model(new).argmax(1)).float().mean() >= 0.8
    assert promised.mean_macs < vit.count_macs(model)
    assert "take the second pass, so the mean cost is" in capsys.readouterr().err


def test_it_is_saved_accelerated_and_taken_by_predict(cascade, images, tmp_path):
    vit.save_pretrained(cascade, tmp_path)
    for source in (tmp_path, cascade):
        loaded = vit.accelerate(vit.load_pretrained(source), "fp32", blocks="layers")
        assert loaded.mean_macs == cascade.mean_macs
        assert_close(loaded(-images), cascade(-images), atol=1e-3, rtol=0)
    assert not isinstance(vit.load_pretrained(tmp_path, image_size=16), Cascade)
    assert not isinstance(vit.load_pretrained(tmp_path, reducer="none"), Cascade)

    Image.effect_noise((24, 24), 60).save(tmp_path / "noise.png")
    out = tmp_path / "out.csv"
    assert main(["predict", str(tmp_path), str(tmp_path / "noise.png"), "--out", str(out)]) == 0
    shares = cascade(cascade.preprocessing(Image.open(tmp_path / "noise.png"))[None]).softmax(1)
    (row,) = csv.DictReader(out.read_text().splitlines())
    assert float(row["probability"]) == pytest.approx(float(shares.max()), abs=1e-3)


@pytest.mark.parametrize(
    ("count", "arguments", "message"),
    [
        (148, {}, "needs at least 149 images, and there are 148"),
        (0, {}, "needs at least 149 images, and there are 0"),
        (8, {"flops_share": 0.8}, "needs at least 32 images"),
        (40, {"agreement": 98}, "agreement = 98 is not allowed"),
        (40, {"agreement": 0.9, "flops_share": 0.5}, "not both"),
        (40, {"flops_share": 0.01}, "out of reach"),
        (40, {"flops_share": 0.001, "reducer": "none"}, "out of reach"),
        (40, {"flops_share": 0.8, "reducer": "ats"}, "needs fixed token counts"),
    ],
)
def test_bad_input_is_named(model, images, count, arguments, message):
    with pytest.raises(ValueError, match=message):
        vit.cascade(model, list(images[:count].split(50))[:count], **arguments)


def test_images_of_another_size_are_refused_since_the_cost_would_be_wrong(model):
    with pytest.raises(ValueError, match="Load it with that image_size"):
        vit.cascade(model, [images_for(model, batch=40, size=(16, 16))], flops_share=0.8)


def test_no_classes_and_tracing_are_refused(cascade, images):
    with pytest.raises(ValueError, match="needs a model with classes"):
        vit.cascade(tiny_model(num_classes=0), [images])
    with pytest.raises(ValueError, match="mean_macs"):
        vit.count_macs(cascade)
