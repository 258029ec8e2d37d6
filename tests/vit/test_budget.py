"""A budget is nearly filled, and holds on images of any size."""

import re

import pytest
import torch

import vit
from examples.longest import KeepLongest
from tests.vit.helpers import images_for, tiny_model
from vit.budget import unmerged_macs, within_budget
from vit.config import make_config
from vit.cost import estimate_cost
from vit.reducers.registry import REDUCERS
from vit.reducers.stages import token_counts
from vit.schedules import Profile

OWN = f"{KeepLongest.__module__}:KeepLongest"


@pytest.fixture(scope="module")
def whole():
    return tiny_model(image_size=56, depth=6, width=64)


def share_at(model, whole, size):
    return vit.count_macs(model, size) / vit.count_macs(whole, size)


@pytest.mark.parametrize("reducer", [*REDUCERS, OWN])
def test_every_reducer_uses_nearly_all_of_its_budget(reducer):
    config = within_budget(make_config(size="Ti", reducer=reducer), flops_share=0.5)
    assert 0.48 < estimate_cost(config).macs / unmerged_macs(config) <= 0.5


@pytest.mark.parametrize("share", [0.95, 0.8, 0.65, 1 / 3, 0.25])
def test_generous_and_tight_budgets_are_filled_too(share):
    config = within_budget(make_config(size="S", reducer="adaptive"), flops_share=share)
    assert 0.96 * share < estimate_cost(config).macs / unmerged_macs(config) <= share


@pytest.mark.parametrize(("size", "blocks"), [("Ti", [2, 4, 6, 9]), ("L", [4, 8, 12, 18])])
def test_adaptive_has_four_stages_by_default(size, blocks):
    config = within_budget(make_config(size=size, reducer="adaptive"), flops_share=0.5)
    assert config.merge_after == blocks


@pytest.mark.parametrize(
    ("first", "gap", "blocks"),
    [(1, 2, [1, 3, 5, 7, 9]), (2, 3, [2, 5, 9]), (8, 2, [9]), (9, 1, [9, 10, 11]), (10, 2, [10])],
)
def test_a_profile_with_gaps_ends_at_its_last_block(first, gap, blocks):
    assert Profile(2, 0, first, gap, last=9).blocks(12) == blocks


@pytest.mark.parametrize(
    ("kind", "blocks", "counts"),
    [
        ("sixths", None, {4: 108, 6: 68, 8: 41, 10: 15}),
        ("tapering", [2, 4, 6, 8, 10], {2: 156, 4: 118, 6: 83, 8: 50, 10: 21}),
    ],
)
def test_a_named_kind_gives_the_counts_of_the_committed_records(kind, blocks, counts):
    arguments = {"budget_schedule": kind, "prune_until": 0.25}
    config = make_config(size="Ti", reducer="adaptive", merge_after=blocks, reducer_args=arguments)
    assert token_counts(within_budget(config, flops_share=0.5)) == counts


@pytest.mark.parametrize(
    "settings",
    [{}, {"reducer": OWN}, {"reducer": "tome", "reducer_args": {"budget_schedule": "r"}}],
    ids=["adaptive", "own", "r"],
)
def test_a_budget_holds_at_other_sizes(whole, settings):
    model = vit.load_pretrained(whole, flops_share=0.6, **settings)
    for size in (40, (32, 64), 80):
        assert 0.55 < share_at(model, whole, size) <= 0.6


def test_it_holds_when_saved_or_loaded_for_another_size(whole, tmp_path):
    model = vit.load_pretrained(whole, gmacs=0.6 * vit.count_macs(whole) / 1e9)
    vit.save_pretrained(model, tmp_path)
    smaller, images = vit.load_pretrained(tmp_path, image_size=40), images_for(model, size=(40, 40))
    assert 0.55 < vit.count_macs(smaller) / vit.count_macs(whole, 40) <= 0.6
    for other in (vit.load_pretrained(tmp_path), smaller):
        torch.testing.assert_close(other(images), model(images))


@pytest.mark.parametrize("settings", [{"depth": 5}, {"depth": 3, "image_size": 40}])
def test_it_holds_when_loaded_with_fewer_blocks(whole, settings):
    budgeted = vit.load_pretrained(whole, flops_share=0.7, reducer="topk")
    config = vit.load_pretrained(budgeted, **settings).config
    assert 0.66 < estimate_cost(config).macs / unmerged_macs(config) <= 0.7


def test_stated_blocks_are_kept_when_a_budget_is_loaded_for_another_size(whole):
    budgeted = vit.load_pretrained(whole, flops_share=0.7, reducer="topk", merge_after=[2, 4])
    moved = vit.load_pretrained(budgeted, merge_after=[1, 3], image_size=40)
    assert moved.config.merge_after == [1, 3]


def test_a_new_model_takes_a_budget():
    model = vit.create_model("Ti/4", 10, 32, width=24, depth=4, flops_share=0.6)
    assert model.config.reducer == "adaptive"
    assert 0.57 < vit.count_macs(model) / unmerged_macs(model.config) <= 0.6


@pytest.mark.parametrize("depth", [3, 4, 5])
def test_the_least_budget_that_an_error_names_is_within_reach(depth):
    config = make_config(size="Ti", depth=depth, reducer="topk")
    with pytest.raises(ValueError, match="out of reach") as error:
        within_budget(config, flops_share=0.01)
    gmacs, share = map(float, re.search(r"least (\S+) GMACs, or (\S+)", str(error.value)).groups())
    assert estimate_cost(within_budget(config, gmacs=gmacs)).macs <= gmacs * 1e9
    assert 0 < within_budget(config, flops_share=share).merge_tokens[0] < 5


def test_stated_counts_stay_at_any_size(whole):
    budgeted = vit.load_pretrained(whole, flops_share=0.6)
    model = vit.load_pretrained(budgeted, merge_after=2, merge_tokens=30)
    assert model.assignment(images_for(model, size=(32, 32))).shape == (3, 30, 64)


def test_a_stated_schedule_replaces_a_saved_one_of_the_other_form(whole):
    budgeted = vit.load_pretrained(whole, flops_share=0.6, reducer="tome")
    by_r = vit.load_pretrained(budgeted, reducer_args={"r": 4})
    assert token_counts(by_r.config) == {block: 196 - 4 * block for block in range(1, 7)}
    assert not by_r.config.hold_budget
    assert token_counts(vit.load_pretrained(by_r, merge_after=2, merge_tokens=9).config) == {2: 9}


def test_hooks_and_compilation_work_at_another_size(whole):
    model, calls = vit.load_pretrained(whole, flops_share=0.6, reducer="topk"), []
    images = images_for(model, size=(24, 24))
    try:
        compiled = torch.compile(model, backend="eager")(images)
    finally:
        torch.compiler.reset()
    for reducer in model.reducers.values():
        reducer.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(model(images), compiled)
    assert len(calls) == len(model.reducers)


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ({"flops_share": 50}, "flops_share = 50 is not allowed"),
        ({"flops_share": True}, "flops_share = True is not allowed"),
        ({"flops_share": 0.5, "gmacs": 1}, "both budgets"),
        ({"flops_share": 0.01}, r"out of reach: .* at least [\d.]+ GMACs, or 0\.\d+ of its FLOPs"),
    ],
)
def test_a_bad_budget_is_named(whole, budget, message):
    with pytest.raises(ValueError, match=message):
        vit.load_pretrained(whole, **budget)
