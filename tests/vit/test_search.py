"""`vit.search`, on models small enough to try every schedule's outputs."""

import json

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import vit
from tests.vit.helpers import images_for, tiny_model
from vit.cascades import as_cascade
from vit.clock import Clock
from vit.cost import estimate_cost
from vit.schedule_search import first_trial
from vit.trials import Trials

OWN = "examples.longest:KeepLongest"
SHAPE = {"image_size": 32, "depth": 4}


@pytest.fixture(scope="module")
def model():
    return tiny_model(**SHAPE)


@pytest.fixture(scope="module")
def images(model):
    return images_for(model, batch=24)


def search(model, images, **arguments):
    arguments = {"flops_share": 0.6, "trials": 6, "progress": False} | arguments
    return vit.search(model, images.split(8), **arguments)


@pytest.mark.parametrize("reducer", ["adaptive", "tome", "random", OWN])
def test_what_is_found_loads_fits_the_budget_and_repeats(model, images, reducer):
    state, found = torch.get_rng_state(), search(model, images, reducer=reducer)
    assert torch.equal(torch.get_rng_state(), state)
    loaded = vit.load_pretrained(model, **json.loads(json.dumps(found)))
    assert vit.count_macs(loaded) == found.macs <= 0.6 * vit.count_macs(model)
    assert (found.trials, found.agreement.images) == (6, 6)
    assert found.agreement.low < found.agreement.high
    assert search(model, images, reducer=reducer) == found
    assert not model.reducers


def test_it_returns_its_best_trial_and_measures_what_the_loaded_model_computes(model, images):
    distances = {}
    found = search(model, images, trials=12, distances=distances, image_sizes=[32])
    assert len(distances) == 12
    assert found == json.loads(min(distances, key=distances.get))
    assert {json.loads(key)["image_size"] for key in distances} == {32}
    loaded = vit.load_pretrained(model, **found)
    torch.testing.assert_close(Trials(model, images).outputs(loaded.config), loaded(images))


def test_it_lowers_the_resolution_where_that_loses_less():
    """Without positions, a plain colour gives the same features at any size."""
    model = tiny_model(**SHAPE, position_scale=0, pool="mean", num_classes=0)
    colours = torch.randn(16, 3, 1, 1).expand(-1, -1, 32, 32)

    def spoilt(module, inputs, reduction):
        return reduction._replace(tokens=reduction.tokens.flip(2))

    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, *rest: spoilt(module, *rest) if isinstance(module, vit.Reducer) else None
    ):
        found = search(model, colours, image_sizes=[32, 24])
    assert found == {"reducer": "none", "image_size": 24}
    assert found.agreement.measure == "cosine similarity"
    assert found.agreement.value == pytest.approx(1)


def test_the_reported_images_are_not_the_ones_that_it_chose_by(model, images, monkeypatch):
    seen = {}

    def noting(name, method):
        def noted(self, config):
            seen[name] = set(self.images[:, 0, 0, 0].tolist())
            return method(self, config)

        monkeypatch.setattr(Trials, name, noted)

    noting("distance", Trials.distance)
    noting("agreement", Trials.agreement)
    search(model, images, trials=1)
    assert [len(seen["distance"]), len(seen["agreement"]), len(set.union(*seen.values()))] == [
        18,
        6,
        24,
    ]


def test_trials_share_the_first_blocks_and_known_ones_are_not_run_again(images):
    model, calls, distances = tiny_model(**SHAPE).train(), [], {}
    model.patch_embed.register_forward_hook(lambda *_: calls.append(1))
    found = search(model, images, image_sizes=[32], distances=distances)
    assert len(calls) == 3  # two batches to choose by, and one to report on
    assert search(model, images, image_sizes=[32], distances=distances) == found
    assert len(calls) == 4
    assert model.training


def test_it_takes_a_loader_and_shows_its_progress(model, images, capsys):
    loader = DataLoader(TensorDataset(images, torch.zeros(24)), batch_size=5)
    assert vit.search(model, loader, flops_share=0.6, trials=6) == search(model, images)
    said = capsys.readouterr().err
    assert "6/6" in said
    assert "On 6 held-out images, its agreement with the unmerged model is" in said


@pytest.mark.parametrize(
    "merged",
    [
        {"reducer": "adaptive", "flops_share": 0.8, "reducer_args": {"prune_until": 0}},
        {"reducer": "tome", "reducer_args": {"r": 3}},
    ],
)
def test_a_merged_source_passes_no_argument_on_to_what_was_found(model, images, merged):
    source = vit.load_pretrained(model, **merged)
    found = search(source, images, reducer=merged["reducer"], trials=1)
    loaded = vit.load_pretrained(source, **found)
    assert loaded.config == vit.load_pretrained(model, **found).config


def test_image_sizes_may_be_an_array_but_need_a_square_model(model, images):
    assert search(model, images, trials=1, image_sizes=np.array([24]))["image_size"] == 24
    with pytest.raises(ValueError, match="this model takes 16 x 32"):
        search(tiny_model(image_size=[16, 32]), images, image_sizes=[16])


def test_a_budget_that_needs_no_merging_gives_none(model, images):
    assert search(model, images, flops_share=1) == {"reducer": "none", "image_size": 32}


@pytest.mark.parametrize(("share", "trials"), [(0.45, 1), (0.6, 5), (0.85, 1)])
def test_a_cost_that_varies_fills_the_budget_on_average(share, trials):
    model, passes = tiny_model(image_size=48, depth=6), []
    images, whole = images_for(model, batch=24), vit.count_macs(model)
    arguments = {"reducer": "ats", "flops_share": share, "trials": trials, "distances": {}}
    found = search(model, images, **arguments)
    loaded = vit.load_pretrained(model, **found)
    mean = vit.measure_macs(loaded, [images]).mean
    assert found.macs == int(mean)
    assert 0.98 * share < found.flops_share <= share < estimate_cost(loaded.config).macs / whole
    assert "GMACs on average over these images" in found.summary()
    assert found.trials == trials

    model.head.register_forward_hook(lambda *_: passes.append(1))
    assert search(model, images, **arguments) == found
    assert len(passes) == 2  # It resumes, and runs only the held-out images, through both models.


def test_with_no_images_the_upper_bound_is_within_the_budget(model):
    first = first_trial(model.config.model_copy(update={"reducer": "ats"}), None, 0.6, None)
    for config in (first, vit.load_pretrained(model, reducer="ats", flops_share=0.6).config):
        assert config.reducer == "ats"
        assert 0.55 < estimate_cost(config).macs / vit.count_macs(model) <= 0.6


@pytest.mark.parametrize(
    ("share", "sizes", "side"), [(0.9, None, 28), (0.1, None, 8), (0.9, [16, 20, 32], 20)]
)
def test_with_no_reducer_it_gives_the_largest_size_that_fits(model, images, share, sizes, side):
    found = search(model, images, reducer="none", flops_share=share, image_sizes=sizes)
    assert (found, found.trials) == ({"reducer": "none", "image_size": side}, 1)
    assert found.macs == vit.count_macs(model, side) <= share * vit.count_macs(model)
    assert sizes or vit.count_macs(model, side + 4) > share * vit.count_macs(model)
    assert "average" not in found.summary()
    assert first_trial(model.config, None, share, sizes).image_size == side


@pytest.mark.parametrize(
    ("count", "arguments", "message"),
    [
        (0, {}, "needs at least 8 images, and was given 0"),
        (7, {}, "needs at least 8 images, and was given 7"),
        (24, {"flops_share": 0.01}, r"out of reach: .* at least [\d.e-]+ GMACs, or 0\.\d+ of its"),
        (24, {"flops_share": None}, "give one or the other"),
        (24, {"reducer": "patchmerger"}, "has weights to train"),
        (24, {"reducer": "adaptiv"}, "did you mean 'adaptive'"),
        (24, {"reducer": "tome", "reducer_args": {"r": 2}}, "chooses the schedule"),
        (24, {"reducer": "none", "image_sizes": [32]}, "out of reach.* allow a lower size"),
        (24, {"reducer": "none", "reducer_args": {"rounds": 2}}, "needs a reducer"),
        (24, {"image_sizes": []}, "image_sizes = "),
        (24, {"image_sizes": [30]}, "does not divide"),
        (24, {"trials": 0}, "trials = 0"),
    ],
)
def test_bad_input_is_named(model, images, count, arguments, message):
    with pytest.raises(ValueError, match=message):
        search(model, images[:count], **arguments)


def test_images_of_another_size_are_refused(model):
    with pytest.raises(ValueError, match="Load it with that image_size"):
        search(model, images_for(model, batch=16, size=(16, 16)))


@pytest.fixture
def fake_clock(monkeypatch):
    """A pass takes as long as its FLOPs, plus a share of the unmerged model's for each stage."""

    def install(model, stage):
        whole = vit.count_macs(model)

        def seconds(timed, images):
            timed(images)
            assert images.shape == (3, 3, *timed.config.image_shape)
            return estimate_cost(timed.config).macs / whole + stage * len(timed.reducers)

        monkeypatch.setattr("vit.clock._seconds", seconds)
        monkeypatch.setattr("vit.clock.SECONDS", 0)
        monkeypatch.setattr("vit.clock.FEWEST_TURNS", 1)

    return install


def test_a_budget_on_the_clock_takes_fewer_stages_where_they_are_dear(images, fake_clock):
    model, stages = tiny_model(image_size=32, depth=12), {}
    for stage in (0.0, 0.1):
        fake_clock(model, stage)
        asked = {"flops_share": None, "speedup": 1.5, "batch_size": 3, "image_sizes": [32]}
        found = search(model, images, trials=12, **asked)
        loaded = vit.load_pretrained(model, **found)
        stages[stage] = len(loaded.reducers)
        seconds = vit.count_macs(loaded) / vit.count_macs(model) + stage * stages[stage]
        assert found.speedup == pytest.approx(1 / seconds)
        assert 1.5 <= found.speedup < 1.7
    assert stages[0.1] < stages[0.0]


@pytest.mark.parametrize("trials", [1, 12])
def test_a_budget_on_the_clock_looks_past_sizes_at_which_every_schedule_is_useless(
    images, fake_clock, monkeypatch, trials
):
    def distance(self, config):
        return 9.0 if config.reducer != "none" else 1 / config.num_patches

    monkeypatch.setattr(Trials, "distance", distance)
    model = tiny_model(image_size=32, depth=12)
    fake_clock(model, 0.1)
    asked = {"flops_share": None, "speedup": 1.5, "batch_size": 3, "image_sizes": [32, 28, 24, 20]}
    assert search(model, images, trials=trials, **asked) == {"reducer": "none", "image_size": 24}


def test_the_clock_leaves_out_a_cascades_second_pass(images, monkeypatch):
    monkeypatch.setattr("vit.clock.SECONDS", 0)
    cascade = as_cascade(tiny_model(**SHAPE), threshold=1.0, second_pass_share=1.0, first_size=16)
    lengths = set()
    cascade.blocks[0].register_forward_pre_hook(lambda _, given: lengths.add(given[0].shape[1]))
    Clock(cascade, images, speedup=2, batch_size=1).measure(cascade.config)
    assert lengths == {1 + cascade.config.num_patches}


def test_a_speed_out_of_reach_names_what_is_within_it(model, images, fake_clock):
    fake_clock(model, 0.0)
    asked = {"flops_share": None, "batch_size": 3, "reducer": "none", "image_sizes": [32, 16]}
    found = search(model, images, speedup=2, **asked)
    assert found["image_size"] == 16
    with pytest.raises(ValueError, match=f"out of reach.* {found.speedup:.2f} times as fast"):
        search(model, images, speedup=50, **asked)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"speedup": 1.5}, "give only one"),
        ({"batch_size": 4}, "needs speedup"),
        ({"flops_share": None, "speedup": 0.5}, "a number above 1"),
        ({"flops_share": None, "speedup": 2, "batch_size": 0}, "batch_size = 0"),
    ],
)
def test_a_bad_budget_on_the_clock_is_named(model, images, arguments, message):
    with pytest.raises(ValueError, match=message):
        search(model, images, **arguments)
