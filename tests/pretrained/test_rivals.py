"""The published reducers, against plain loops and published costs."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import cut_tree, linkage
from torch.testing import assert_close

import vit
from analysis.methods import METHODS, methods_for
from tests.pretrained.helpers import our_model, pixels
from vit.budget import within_budget
from vit.config import make_config
from vit.cost import estimate_cost
from vit.reducers.atc import ATC
from vit.reducers.diffrate import DiffRate
from vit.reducers.evit import EViT
from vit.reducers.mctf import MCTF
from vit.reducers.registry import REDUCERS
from vit.reducers.stages import token_counts
from vit.reducers.tofu import ToFu
from vit.reducers.tokenlearner import TokenLearner
from vit.reducers.transforming import TokenTransforming
from vit.validation import SettingError

RIVALS = ["diffrate", "transforming", "mctf", "tofu", "evit", "atc", "tokenlearner"]
STAGES = {"merge_after": [1, 2, 3], "merge_tokens": [15, 5, 1]}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def inputs(count):
    context = vit.Context(
        mass=torch.randint(1, 9, (3, count)).float(),
        keys=torch.randn(3, 2, count, 4),
        importance=(3 * torch.randn(3, count)).softmax(dim=1),
        wants_assignment=True,
    )
    return torch.randn(3, count, 8), context


def cosine(a, b):
    return float(F.cosine_similarity(a, b, dim=0))


def strongest(sources, targets, score, count):
    edges = [max((score(a, b), a, b) for b in targets) for a in sources]
    return [(a, b) for _, a, b in sorted(edges, reverse=True)[:count]]


def means(tokens, weights, groups):
    return torch.stack([weights[group] @ tokens[group] / weights[group].sum() for group in groups])


def sums(values, groups):
    return torch.stack([values[group].sum() for group in groups])


def mctf_in_loops(tokens, attention, mass, r):
    u, v = attention.min() / attention, mass.min() / mass

    def score(i, j):
        similarity = (1 + cosine(tokens[i], tokens[j])) / 2
        return similarity * float((u[i] * u[j]) ** (1 / 20) * (v[i] * v[j]) ** (1 / 40))

    even, odd = range(1, len(tokens), 2), range(0, len(tokens), 2)  # after a class token
    groups = {index: [index] for index in [*even, *odd]}
    for a, b in strongest(even, odd, score, r // 2):
        groups[b] += groups.pop(a)
    for a, b in strongest(odd, [a for a in even if a in groups], score, r - r // 2):
        groups[b] += groups.pop(a)
    return means(tokens, attention * mass, groups.values()), sums(mass, groups.values())


@pytest.mark.parametrize(("count", "r"), [(30, 12), (21, 7), (9, 4), (2, 1)])
def test_mctf_follows_its_description(count, r):
    tokens, context = inputs(count)
    ours = MCTF(8, count - r).reduce(tokens, context)
    for image in range(3):
        expected = mctf_in_loops(tokens[image], context.importance[image], context.mass[image], r)
        assert_close((ours.tokens[image], ours.mass[image]), expected)


@pytest.mark.parametrize("block", [6, 7])
@pytest.mark.parametrize(("count", "r"), [(20, 8), (11, 5)])
def test_tofu_prunes_in_the_first_half_and_then_keeps_the_longest_norm(count, r, block):
    tokens, context = inputs(count)
    ours = ToFu(8, count - r, prune_until=0.5).reduce(tokens, replace(context, place=block / 12))
    for image, (x, mass) in enumerate(zip(tokens, context.mass, strict=True)):
        keys = context.keys[image].mean(dim=0)
        even, odd = range(1, count, 2), range(0, count, 2)
        groups = {index: [index] for index in [*even, *odd]}
        for a, b in strongest(even, odd, lambda i, j, k=keys: cosine(k[i], k[j]), r):
            joining = groups.pop(a)
            groups[b] += joining if block == 7 else []
        longest = torch.stack([x[group].norm(dim=1).max() for group in groups.values()])
        expected = F.normalize(means(x, mass, groups.values()), dim=1) * longest[:, None]
        assert_close(
            (ours.tokens[image], ours.mass[image]), (expected, sums(mass, groups.values()))
        )


def diffrate_in_loops(tokens, attention, mass, unpruned, kept):
    ranking = sorted(range(len(tokens)), key=lambda i: -attention[i])
    groups = {i: [i] for i in ranking[:kept]}
    masses = {i: float(mass[i]) for i in groups}
    for i in ranking[kept:unpruned]:
        similarity, partner = max((cosine(tokens[i], tokens[j]), j) for j in groups)
        groups[partner].append(i)
        masses[partner] += max(0, similarity) * float(mass[i])
    return means(tokens, torch.ones_like(mass), groups.values()), torch.tensor([*masses.values()])


@pytest.mark.parametrize(
    ("share", "unpruned", "kept"), [(0.4, 22, 10), (0, 30, 1), (1, 10, 10), (0.5, 30, 30)]
)
def test_diffrate_follows_its_description(share, unpruned, kept):
    tokens, context = inputs(30)
    ours = DiffRate(8, kept, share).reduce(tokens, context)
    for image, (attention, mass) in enumerate(zip(context.importance, context.mass, strict=True)):
        expected = diffrate_in_loops(tokens[image], attention, mass, unpruned, kept)
        assert_close((ours.tokens[image], ours.mass[image]), expected)


def test_diffrate_takes_its_published_schedule_at_its_published_cost():
    """DeiT-S at 2.3 GMACs, from compression_rate.json of github.com/OpenGVLab/DiffRate."""
    after_pruning = [197, 192, 168, 143, 121, 105, 92, 74, 62, 45, 33, 3]
    after_merging = [197, 180, 156, 127, 109, 98, 80, 66, 52, 37, 31, 3]
    schedule = list(zip([197, *after_merging], after_pruning, after_merging, strict=False))
    settings = {
        "reducer": "diffrate",
        "reducer_args": {"prune_share": [(n - p) / max(1, n - k) for n, p, k in schedule]},
        "merge_after": list(range(2, 12)),
        "merge_tokens": [k - 1 for k in after_merging[1:11]],
    }
    saved_in_their_last_mlp = (31 - 3) * 8 * 384**2 / 1e9
    assert round(gmacs("S", **settings) - saved_in_their_last_mlp, 1) == 2.3

    for block, (n, p, k) in enumerate(schedule, start=1):
        tokens, context = inputs(n - 1)
        reducer = DiffRate(8, k - 1, **settings["reducer_args"])
        assignment = reducer.reduce(tokens, replace(context, place=block / 12)).assignment
        assert assignment.any(dim=1).sum(dim=1).tolist() == [p - 1] * 3


def transforming_in_loops(tokens, attention, mass, count, sharpness, threshold):
    targets = sorted(range(len(tokens)), key=lambda i: -attention[i])[:count]
    shares = torch.zeros(count, len(tokens))
    for i, token in enumerate(tokens):
        cosines = [cosine(token, tokens[target]) for target in targets]
        odds = {j: math.exp(sharpness * c) for j, c in enumerate(cosines) if c >= threshold}
        for j, each in odds.items():
            shares[j, i] = each / sum(odds.values())
    return torch.stack([row @ tokens / row.sum() for row in shares]), shares @ mass


@pytest.mark.parametrize(
    ("count", "sharpness", "threshold"), [(9, 150, 0.65), (9, 3, 0.3), (1, 20, 0), (30, 0, 0.5)]
)
def test_token_transforming_follows_its_description(count, sharpness, threshold):
    tokens, context = inputs(30)
    ours = TokenTransforming(8, count, sharpness, threshold).reduce(tokens, context)
    for image, (attention, mass) in enumerate(zip(context.importance, context.mass, strict=True)):
        expected = transforming_in_loops(
            tokens[image], attention, mass, count, sharpness, threshold
        )
        assert_close((ours.tokens[image], ours.mass[image]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("reducer", [DiffRate(8, 3), TokenTransforming(8, 3, threshold=1)])
@pytest.mark.parametrize("scale", [0, 1])
def test_every_output_has_a_mass_even_if_no_tokens_are_alike(reducer, scale):
    tokens, context = inputs(20)
    merged, mass, _ = reducer.reduce(scale * tokens, context)
    assert merged.isfinite().all()
    assert (mass >= 1).all()


def test_evit_fuses_what_topk_would_drop():
    tokens, mass = torch.randn(1, 4, 3), torch.tensor([[2.0, 3, 4, 5]])
    context = vit.Context(importance=torch.tensor([[0.1, 0.4, 0.15, 0.3]]), mass=mass)
    ours, x = EViT(3, 3).reduce(tokens, context), tokens[0]
    assert_close(ours.tokens[0], torch.stack([x[1], x[3], 0.1 * x[0] + 0.15 * x[2]]))
    assert ours.mass.tolist() == [[3, 5, 1]]


@pytest.mark.parametrize(("count", "left"), [(40, 7), (25, 24), (9, 1)])
def test_atc_finds_the_clusters_that_scipy_finds(count, left):
    tokens, context = inputs(count)
    ours = ATC(8, left).reduce(tokens, context)
    for image, mass in enumerate(context.mass):
        tree = linkage(context.keys[image].mean(dim=0), "average", metric="cosine")
        labels = cut_tree(tree, left)[:, 0]
        groups = [row.nonzero()[:, 0].tolist() for row in ours.assignment[image]]
        assert sorted(groups) == sorted((labels == n).nonzero()[0].tolist() for n in range(left))
        assert_close(ours.tokens[image], means(tokens[image], mass, groups))
        assert_close(ours.mass[image], sums(mass, groups))


def test_tokenlearner_takes_a_mass_as_so_many_copies():
    learner, tokens, copies = TokenLearner(8, 3), torch.randn(1, 4, 8), torch.tensor([1, 3, 2, 1])
    norm, first, _, second = learner.maps
    repeated = tokens[0].repeat_interleave(copies, dim=0)
    maps = (F.gelu(first(norm(repeated))) @ second.weight.T).exp()
    expected = torch.stack([each @ repeated / each.sum() for each in maps.T])
    assert_close(learner.reduce(tokens, vit.Context(mass=copies[None].float())).tokens[0], expected)


@pytest.mark.parametrize("left", [1, 4, 16, 30])
@pytest.mark.parametrize("block", [1, 2])
@pytest.mark.parametrize("name", RIVALS)
def test_the_assignment_gives_the_tokens(name, block, left):
    tokens, context = inputs(23)
    ours = REDUCERS[name](8, left).reduce(tokens, replace(context, place=block / 4))
    assert ours.tokens.shape[1] == (left if name == "tokenlearner" else min(left, 23))
    assert_close(ours.assignment @ tokens, ours.tokens)


@pytest.mark.parametrize("reducer", [MCTF(8, 3), ToFu(8, 3), ATC(8, 3)], ids=lambda r: r.name)
def test_no_patch_is_lost_in_bf16_or_to_a_diverged_model(reducer):
    tokens = torch.randn(1, 301, 8).bfloat16()
    for each in (tokens, tokens * torch.nan):
        merged, mass, _ = reducer.reduce(each, vit.Context())
        assert (merged.dtype, merged.shape[1], mass.sum()) == (torch.bfloat16, 3, 301)


@pytest.mark.parametrize("pool", ["cls", "mean"])
@pytest.mark.parametrize("name", RIVALS)
def test_a_rival_is_costed_and_trained_through_at_any_size(name, pool):
    model = our_model(pool=pool, reducer=name, **STAGES)
    assert estimate_cost(model.config).macs == vit.count_macs(model)
    assert_close(model(pixels())[1:2], model(pixels()[1:2]), atol=1e-4, rtol=1e-4)
    vit.accelerate(model, "bf16")
    for images in (pixels(2, 48), pixels(2, 8), torch.zeros(2, 3, 32, 32)):
        model.zero_grad()
        model(images).sum().backward()
        gradient = model.patch_embed.proj.bias.grad
        assert gradient.isfinite().all()
        assert gradient.any()


def gmacs(size, **settings):
    return estimate_cost(make_config(size=size, **settings)).macs / 1e9


def kept(rate, extra=0):
    """The tokens left in blocks 4, 7 and 10."""
    counts = [196]
    for _ in range(3):
        counts.append(math.ceil(rate * counts[-1]) + extra)
    return {"merge_after": [4, 7, 10], "merge_tokens": counts[1:]}


# DeiT-S, from repro/results_imagenet*.csv of github.com/ri0097fx/token-reduction-survey (c96291a).
@pytest.mark.parametrize(
    ("settings", "published", "tolerance"),
    [
        ({"reducer": "evit", **kept(0.7, extra=1)}, 3.029, 0.002),
        ({"reducer": "evit", **kept(0.5, extra=1)}, 2.309, 0.002),
        ({"reducer": "atc", **kept(0.7)}, 2.98, 0.01),
        ({"reducer": "atc", **kept(0.5)}, 2.278, 0.01),
        ({"reducer": "tofu", "reducer_args": {"r": 16}}, 2.294, 0.002),
        # The paper's own figure, which has two digits, from docs/methods/g3_merging_filled.csv.
        ({"reducer": "transforming", **kept(0.7)}, 3.0, 0.016),
        # It merges a little later in each block than its paper does.
        ({"reducer": "mctf", "reducer_args": {"r": 19}}, 2.262, 0.04),
    ],
)
def test_a_rival_costs_what_was_published(settings, published, tolerance):
    assert gmacs("S", **settings) == pytest.approx(published, rel=tolerance)


def test_mctf_keeps_ten_tokens_unless_its_counts_are_stated():
    def counts(budget=None, **settings):
        config = make_config(size="S", reducer="mctf", **settings)
        return list(
            token_counts(within_budget(config, None, budget) if budget else config).values()
        )

    assert counts(reducer_args={"r": 25})[-4:] == [12, 9, 9, 9]
    assert counts(reducer_args={"r": 25, "fewest_tokens": 1})[-1] == 2
    assert counts(0.25)[-1] == 9 < counts(0.25)[-2]
    assert counts(merge_after=6, merge_tokens=2) == [2]


def test_tokenlearner_costs_what_its_authors_published():
    """28.7 GFLOPs, of the 55.6 that ViT-B/16 takes at 384 px."""
    settings = {"reducer": "tokenlearner", "merge_after": 6, "merge_tokens": 8}
    assert gmacs("B", image_size=384, **settings) == pytest.approx(28.7, rel=0.02)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("diffrate", {"prune_share": 40}),
        ("transforming", {"threshold": 2}),
        ("mctf", {"r": 0}),
        ("tofu", {"prune_until": 6}),
        ("tokenlearner", {"hidden": 0.5}),
    ],
)
def test_bad_arguments_are_named(name, args):
    ((key, value),) = args.items()
    with pytest.raises(SettingError, match=f"reducer '{name}': {key} = {value}"):
        our_model(reducer=name, reducer_args=args, **({} if key == "r" else STAGES))


def test_no_two_reducers_look_alike():
    own = [f"mine:Mine{number}" for number in range(5)]
    methods = methods_for(own)
    assert REDUCERS.keys() <= METHODS.keys()
    for feature in zip(*(methods[name][:3] for name in [*REDUCERS, *own, "unmerged"]), strict=True):
        assert len(set(feature)) == len(feature)
