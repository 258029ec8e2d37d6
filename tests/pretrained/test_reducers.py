import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import vit
from tests.pretrained.helpers import our_model, pixels
from vit.config import make_config
from vit.cost import estimate_cost
from vit.reducers.adaptive import AdaptiveMerger
from vit.reducers.tome import ToMe
from vit.reducers.topk import TopK
from vit.validation import SettingError

SCHEDULES = [
    {"reducer": "tome", "reducer_args": {"r": 5}},
    {"reducer": "tome", "merge_after": [1, 3], "merge_tokens": [5, 1]},
    {"reducer": "topk", "merge_after": [1, 3], "merge_tokens": [9, 2]},
    {"reducer": "adaptive", "merge_after": [1, 2, 3], "merge_tokens": [16, 7, 1]},
]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def merge_by_the_paper(tokens, keys, mass, r):
    """ToMe's five steps in plain loops, on a sequence whose first token is the class token."""
    side_a, side_b = range(2, len(tokens), 2), range(1, len(tokens), 2)
    edges = [
        max((float(F.cosine_similarity(keys[a], keys[b], dim=0)), a, b) for b in side_b)
        for a in side_a
    ]
    groups = {index: [index] for index in [*side_a, *side_b]}
    for _, a, b in sorted(edges, reverse=True)[:r]:
        groups[b] += groups.pop(a)
    means = [mass[group] @ tokens[group] / mass[group].sum() for group in groups.values()]
    return torch.stack(means), torch.stack([mass[group].sum() for group in groups.values()])


@pytest.mark.parametrize(("count", "r"), [(12, 4), (11, 2), (9, 100)])
def test_tome_follows_its_paper(count, r):
    tokens, keys = torch.randn(2, count + 1, 6), torch.randn(2, 3, count + 1, 2)
    mass = torch.randint(1, 5, (2, count + 1)).float()
    context = vit.Context(mass=mass[:, 1:], keys=keys[:, :, 1:], wants_assignment=True)
    ours = ToMe(6, count - min(r, count // 2)).reduce(tokens[:, 1:], context)
    for image in range(2):
        expected = merge_by_the_paper(tokens[image], keys[image].mean(0), mass[image], r)
        assert_close((ours.tokens[image], ours.mass[image]), expected)
    assert_close(ours.assignment @ tokens[:, 1:], ours.tokens)


@pytest.mark.parametrize(("r", "published"), [(8, 13.12), (12, 10.93), (16, 8.78), (20, 7.14)])
def test_tome_costs_what_its_authors_published(r, published):
    cost = estimate_cost(make_config(reducer="tome", reducer_args={"r": r}))
    assert cost.macs / 1e9 == pytest.approx(published, rel=0.01)


def test_topk_keeps_the_most_attended():
    tokens = torch.randn(1, 4, 3)
    context = vit.Context(importance=torch.tensor([[0.1, 0.4, 0.2, 0.3]]))
    assert torch.equal(TopK(3, 2).reduce(tokens, context).tokens, tokens[:, [1, 3]])


@pytest.mark.parametrize("pool", ["cls", "mean"])
@pytest.mark.parametrize("settings", SCHEDULES, ids=lambda settings: settings["reducer"])
def test_a_reducer_is_costed_drawn_and_trained_through(settings, pool):
    model = our_model(pool=pool, **settings)
    assert estimate_cost(model.config).macs == vit.count_macs(model)
    assignment = model.assignment(pixels())
    assert_close(assignment.sum(dim=2), torch.ones(assignment.shape[:2]))
    assert_close(model(pixels())[1:2], model(pixels()[1:2]), atol=1e-4, rtol=1e-4)
    for images in (pixels(2, 48), pixels(2, 8), torch.zeros(2, 3, 32, 32)):
        vit.accelerate(model, "bf16")(images).sum().backward()
        gradient = model.patch_embed.proj.bias.grad
        assert gradient.isfinite().all()
        assert gradient.any()


@pytest.mark.parametrize("pool", ["cls", "mean"])
@pytest.mark.parametrize("reducer", ["tome", "adaptive"])
def test_merging_copies_loses_nothing(reducer, pool):
    """With no positions, an image of two kinds of patch is two tokens with their masses."""
    kinds = torch.randn(2, 3 * 8 * 8)
    image = vit.unpatchify(kinds[[0] * 12 + [1] * 4][None], 8)
    plain = {"position_scale": 0, "pool": pool}
    left, args = (2, {"mass_power": 1, "prune_until": 0}) if reducer == "adaptive" else (8, {})
    merged = our_model(
        reducer=reducer, merge_after=1, merge_tokens=left, reducer_args=args, **plain
    )
    assert_close(merged(image), our_model(**plain)(image), atol=1e-4, rtol=1e-4)


def test_adaptive_finds_clusters_of_any_size():
    centres, sizes = torch.randn(4, 64), torch.tensor([1, 2, 9, 30])
    tokens = centres.repeat_interleave(sizes, dim=0) + 0.01 * torch.randn(42, 64)
    merged, mass, _ = AdaptiveMerger(64, 4).reduce(tokens[None, torch.randperm(42)], vit.Context())
    order = mass[0].argsort()
    assert_close(mass[0, order], sizes**0.9)
    assert_close(merged[0, order], centres, atol=0.05, rtol=0)


def queries_by_the_manual(tokens, claims, count, support):
    """Step 2 of docs/adaptive.md, in plain loops."""
    normed = F.layer_norm(tokens, tokens.shape[1:])
    distances = 1 - F.cosine_similarity(normed[:, None], normed[None], dim=2)
    pooled, apart = claims.clone(), torch.full_like(claims, 4)
    for i, claim in enumerate(claims):
        if stronger := [j for j, other in enumerate(claims) if other > claim]:
            apart[i], nearest = min((distances[i, j], j) for j in stronger)
            pooled[nearest] += support * claim * (1 - apart[i] / 4) ** 16
    return set((pooled * apart).topk(count).indices.tolist())


def test_adaptive_chooses_the_queries_that_its_manual_describes():
    tokens, mass = torch.randn(1, 60, 6).double(), 1 + torch.rand(1, 60).double()
    context = vit.Context(mass=mass, wants_assignment=True, place=0.1)
    chosen = []
    for support in (0, 0.3, 1):
        reducer = AdaptiveMerger(6, 20, contrast_power=0, support=support)
        chosen.append(set(reducer.reduce(tokens, context).assignment[0].argmax(dim=1).tolist()))
        assert chosen[-1] == queries_by_the_manual(tokens[0], mass[0], 20, support)
    assert chosen[0] != chosen[1] != chosen[2]


def test_adaptives_derivatives_agree_in_both_directions():
    reducer, tokens = AdaptiveMerger(8, 3), torch.randn(2, 12, 8).double()
    tangent = torch.randn_like(tokens)
    merged, forward = torch.func.jvp(reducer, (tokens,), (tangent,))
    (backward,) = torch.func.vjp(reducer, tokens)[1](merged)
    assert_close((forward * merged).sum(), (backward * tangent).sum())


def test_adaptive_spares_the_tokens_that_are_attended_to():
    tokens = torch.randn(1, 20, 64)
    importance = torch.full((1, 20), 1e-4).index_fill(1, torch.tensor([3, 11]), 0.4)
    weights = AdaptiveMerger(64, 2).reduce(tokens, vit.Context(importance=importance)).assignment
    assert sorted(weights[0].argmax(dim=1).tolist()) == [3, 11]
    assert weights.amax(dim=2).min() > 0.9


def test_adaptive_keeps_its_queries_as_they_are_in_the_blocks_where_it_prunes():
    centres, sizes = torch.randn(3, 64), torch.tensor([1, 4, 16])
    tokens = (centres.repeat_interleave(sizes, dim=0) + 0.01 * torch.randn(21, 64))[None]
    reducer = AdaptiveMerger(64, 3, prune_until=0.25)
    early, late = (vit.Context(wants_assignment=True, place=block / 12) for block in (3, 4))

    kept, mass, assignment = reducer.reduce(tokens, early)
    assert torch.equal(kept[0], tokens[0, assignment[0].argmax(dim=1)])
    assert torch.equal(kept, assignment @ tokens)
    assert_close(mass[0].sort().values, torch.tensor([1.0, 2.0, 4.0]))
    reducer.mass_power = 0
    assert reducer.reduce(tokens, early).mass.tolist() == [[1, 1, 1]]
    never_prunes = AdaptiveMerger(64, 3, prune_until=0)
    assert torch.equal(reducer.reduce(tokens, late).tokens, never_prunes(tokens))


def test_adaptive_can_weigh_a_token_by_its_distance_from_the_mean():
    tokens = torch.tensor([[[3.0, 0.0], [0.0, 0.0], [0.0, 0.0]]])  # 2, 1 and 1 from their mean
    reducer = AdaptiveMerger(2, 1, value_power=1, contrast_power=1)
    weights = reducer.reduce(tokens, vit.Context()).assignment
    assert_close(weights, torch.tensor([[[0.5, 0.25, 0.25]]]))
    assert_close(reducer(torch.ones(1, 3, 2)), torch.ones(1, 1, 2))


def test_adaptive_keeps_the_length_that_averaging_would_lose():
    tokens = 3 * torch.eye(4)[None]
    assert_close(AdaptiveMerger(4, 1)(tokens), torch.full((1, 1, 4), 1.5))
    assert_close(AdaptiveMerger(4, 1, keep_norm=False)(tokens), torch.full((1, 1, 4), 0.75))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reducer": "tome", "reducer_args": {"r": 0}}, "r = 0"),
        (SCHEDULES[1] | SCHEDULES[0], "places itself"),
        (SCHEDULES[3] | {"reducer_args": {"rounds": 0}}, "rounds = 0"),
        (SCHEDULES[3] | {"reducer_args": {"support": 2}}, "support = 2"),
        (SCHEDULES[3] | {"reducer_args": {"sharpness": "high"}}, "sharpness = 'high'"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises(SettingError, match=message):
        our_model(**settings)
