import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments.errors import UserError
from experiments.planning.grid import expand
from experiments.settings.study import load_study
from tests.helpers import plan_of, write_study

MERGED = '[[grid]]\nreducer = "patchmerger"\nmerge_after = 1\nmerge_tokens = 4\n'


def models(plan):
    return [variant.settings.model for variant in plan.variants]


def test_a_sweep_crosses_every_grid_that_does_not_set_its_key(tmp_path):
    text = f"[sweep]\nwidth = [16, 24]\n[[grid]]\n{MERGED}[[grid]]\nwidth = 8\n"
    found = [(m.width, m.reducer) for m in models(plan_of(write_study(tmp_path, text)))]
    assert found == [*((w, r) for r in ("none", "patchmerger") for w in (16, 24)), (8, "none")]


def test_a_budget_in_the_sweep_leaves_the_baseline_unmerged_and_gives_way_to_set(tmp_path):
    study = write_study(
        tmp_path, '[sweep]\nflops_share = [0.8]\n[[grid]]\n[[grid]]\nreducer = "tome"\n'
    )
    assert [model.reducer for model in models(plan_of(study))] == ["none", "tome"]
    assert [model.reducer for model in models(plan_of(study, "gmacs=1"))] == ["none"]


def some(values):
    return st.lists(st.sampled_from(values), min_size=1, max_size=3)


@settings(max_examples=25)
@given(st.lists(st.tuples(some([8, 16, 32]), some([1, 2, 3]), some([1, 4, 5, 17])), max_size=3))
def test_a_study_is_the_union_of_its_possible_points(tmp_path_factory, grids):
    text = "[[grid]]\n" + "".join(
        f'[[grid]]\nreducer = "random"\npatch_size = {p}\nmerge_after = {a}\nmerge_tokens = {m}\n'
        for p, a, m in grids
    )
    header = "skip_impossible = true\nseeds = [4, 5]"
    plan = plan_of(write_study(tmp_path_factory.mktemp("grid"), text, header))

    expected = {(8, None, None)} | {
        (patch, after, tokens)
        for grid in grids
        for patch, after, tokens in itertools.product(*grid)
        if after < 3 and tokens <= (32 // patch) ** 2
    }
    assert {(m.patch_size, m.merge_after, m.merge_tokens) for m in models(plan)} == expected
    assert len({run.id for run in plan.runs}) == len(plan.runs) == 2 * len(expected)


def test_every_impossible_point_is_named(tmp_path):
    grid = '[[grid]]\nreducer = "avgpool"\nmerge_after = [1, 3]\nmerge_tokens = [4, 17]\n'
    with pytest.raises(UserError) as error:
        plan_of(write_study(tmp_path, grid + "[[grid]]\npatch_size = 5\n[[grid]]\neval.sizes = 36"))
    for part in [
        "merge_after=1 merge_tokens=17: merge_tokens = 17 is outside 1..16",
        "merge_after=3 merge_tokens=4: merge_after = 3 is outside 1..2",
        "patch_size=5: patch size 5 does not divide image height 32",
        "in eval.sizes, patch size 8 does not divide image height 36",
        "skip_impossible = true",
    ]:
        assert part in str(error.value)


def test_skipping_never_leaves_an_empty_study(tmp_path):
    study = write_study(tmp_path, "[[grid]]\npatch_size = 5", "skip_impossible = true")
    with pytest.raises(UserError, match="impossible points"):
        plan_of(study)


def test_a_huge_grid_is_refused_before_it_is_expanded(tmp_path):
    values = list(range(1, 1001))
    grid = f"[[grid]]\ndepth = {values}\ntrain.epochs = {values}\ntrain.batch_size = {values}"
    with pytest.raises(UserError, match="1,000,000,000 runs, and the limit is 20,000"):
        expand(load_study(str(write_study(tmp_path, grid))))


def test_spelling_out_defaults_makes_no_new_variant(tmp_path):
    spelled = (
        '[[grid]]\nreducer = "patchmerger"\nmerge_after = [[1]]\nmerge_tokens = 4\n'
        'softmax_over = "inputs"\nreducer_args = {norm = true, scale = 1}\ntrain.lr = 1e-3'
    )
    assert len(plan_of(write_study(tmp_path, MERGED + spelled)).variants) == 1


def test_reducer_settings_pass_over_points_that_they_do_not_fit(tmp_path):
    grid = (
        '[[grid]]\nreducer = ["none", "avgpool", "patchmerger"]\nmerge_after = 1\n'
        'merge_tokens = 4\nsoftmax_over = ["inputs", "slots"]'
    )
    found = [(m.reducer, m.softmax_over) for m in models(plan_of(write_study(tmp_path, grid)))]
    assert found == [
        ("none", None),
        ("avgpool", None),
        ("patchmerger", None),
        ("patchmerger", "slots"),
    ]


def test_an_override_wins_over_the_grid_and_a_list_sweeps(tmp_path):
    study = write_study(tmp_path, "[[grid]]\npatch_size = [8, 16]\n" + MERGED)
    plan = plan_of(study, "patch_size=16", "merge_tokens=[1,2]")
    assert [(m.patch_size, m.merge_tokens) for m in models(plan)] == [(16, None), (16, 1), (16, 2)]


def test_a_size_in_a_grid_wins_over_the_base_width(tmp_path):
    plan = plan_of(write_study(tmp_path, '[[grid]]\nsize = ["Ti", "S"]\ndepth = 2'))
    assert [(m.width, m.heads, m.depth) for m in models(plan)] == [(192, 3, 2), (384, 6, 2)]


def test_nested_lists_are_stages(tmp_path):
    grid = '[[grid]]\nreducer = "avgpool"\nmerge_after = [[1, 2]]\nmerge_tokens = [[8, 2], [4, 1]]'
    plan = plan_of(write_study(tmp_path, grid))
    assert [m.merge_tokens for m in models(plan)] == [[8, 2], [4, 1]]


@pytest.mark.parametrize("table", ["[[grid]]", "[sweep]"])
def test_an_override_wins_over_a_stronger_key_in_the_file(tmp_path, table):
    study = write_study(tmp_path, f"{table}\ntrain.warmup_steps = [2, 3]\nwidth = 32")
    (variant,) = plan_of(study, "train.warmup=0.5", "size=Ti", "depth=1").variants
    train, model = variant.settings.train, variant.settings.model
    assert (train.warmup, train.warmup_steps, model.width, model.depth) == (0.5, None, 192, 1)


@pytest.mark.parametrize("cost", ["merge_tokens = [4, 8]\nmerge_after = 1", "reducer_args.r = 2"])
def test_a_budget_that_is_set_wins_over_the_files_token_counts(tmp_path, cost):
    study = write_study(tmp_path, f'[[grid]]\n[[grid]]\nreducer = "tome"\n{cost}')
    plan = plan_of(study, "flops_share=0.8")
    whole, merged = plan.variants
    assert 0.7 < merged.cost.macs / whole.cost.macs <= 0.8
    assert plan.records()[0]["variants"][merged.id]["budget"] == {"flops_share": 0.8}


def test_token_counts_that_are_set_win_over_the_files_budget(tmp_path):
    study = write_study(tmp_path, '[[grid]]\nreducer = "tome"\nflops_share = [0.8, 0.9]')
    (model,) = models(plan_of(study, "merge_after=1", "merge_tokens=4"))
    assert (model.merge_tokens, model.hold_budget) == (4, False)


def test_a_grid_may_have_its_own_seeds(tmp_path):
    afterwards = "[[grid]]\nflops_share = 0.8\nafterwards = true\nseeds = [1, 5]\n"
    study = write_study(tmp_path, f"[[grid]]\n{MERGED}{afterwards}", "seeds = [0, 1]")

    def runs(*overrides):
        planned = plan_of(study, *overrides).runs
        return sorted((run.variant.settings.model.reducer, run.seed) for run in planned)

    assert runs() == [
        *[("adaptive", 1), ("adaptive", 5), ("none", 0), ("none", 1), ("none", 5)],
        *[("patchmerger", 0), ("patchmerger", 1)],
    ]
    assert runs("seeds=[7]") == [("adaptive", 7), ("none", 7), ("patchmerger", 7)]
    with pytest.raises(UserError, match="seeds"):
        plan_of(write_study(tmp_path, "[[grid]]\nseeds = [-1]"))
