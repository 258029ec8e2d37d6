"""Entering the contest, and checking its models against their published accuracy."""

from torch import nn

from analysis.records import load_records
from experiments.cli import main
from experiments.settings.study import load_study
from tests.helpers import run_records
from tools import check_top1


def test_the_former_name_still_runs():
    assert load_study("backbones") == load_study("contest")


def test_the_check_of_top1_needs_all_images_and_can_fail(checkpoint, photos, tmp_path, monkeypatch):
    def check(published, images):
        monkeypatch.setattr(check_top1, "PUBLISHED", {str(checkpoint): published})
        monkeypatch.setattr(check_top1, "IMAGES", images)
        return check_top1.main([str(photos), f"--out={tmp_path}"])

    assert check(0.0, images=13) == 2
    top1 = load_records(tmp_path).runs[0].evaluations[0].top1
    assert check(top1 + 0.1, images=12) == 0
    assert check(top1 + 0.2, images=12) == 1


class KeepLast(nn.Module):
    def __init__(self, dim, num_tokens, step=1):
        super().__init__()
        self.num_tokens = num_tokens

    def forward(self, tokens):
        return tokens[:, -self.num_tokens :]


ENTRANT = f"{__name__}:KeepLast"


def test_an_entrant_is_searched_and_its_rivals_are_not(checkpoint, photos, tmp_path, monkeypatch):
    (tmp_path / "contest.toml").write_text(f"""
        train = {{ epochs = 0, batch_size = 6, precision = "fp32" }}
        eval.predictions = true
        runtime = {{ device = "cpu", blocks = "layers", throughput = false }}
        report = {{ ranking = ["methods"], figures = false }}
        model = {{ pretrained = '{checkpoint}', search_trials = 3, search_images = 12 }}
        [[grid]]
        name = "unmerged"
        [[grid]]
        name = "methods"
        reducer = ["adaptive", "topk"]
        flops_share = 0.6
        search = true
        search_sizes = [32]
        [[grid]]
        name = "lower resolution"
        reducer = "none"
        flops_share = 0.6
        search = true""")
    monkeypatch.setattr("experiments.settings.study.SHIPPED_STUDIES", tmp_path)
    monkeypatch.setattr("experiments.store.published.RESULTS", tmp_path / "results")
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    assert main(["run", "contest", f"--data={photos}", f"--out={ours}", "--jobs=1"]) == 0
    assert main(["publish", str(ours), f"--to={tmp_path / 'results'}"]) == 0

    entry = ["enter", ENTRANT, f"--data={photos}", f"--out={theirs}", "--jobs=1"]
    assert main([*entry, "--set=data.eval_limit=8", "--set=reducer_args.step=2"]) == 0
    committed, entered = (
        {run["settings"]["model"]["reducer"]: run for run in run_records(out)}
        for out in (ours, theirs)
    )
    assert entered[ENTRANT]["search"]["trials"] == 3
    assert entered[ENTRANT]["settings"]["model"]["reducer_args"] == {"step": 2}
    for rival in ("adaptive", "topk"):
        assert entered[rival]["search"] is None
        assert entered[rival]["token_counts"] == committed[rival]["token_counts"]
        assert entered[rival]["evaluations"][0]["images"] == 8
    table = (theirs / "report/tables/ranking.md").read_text()
    assert all(table.count(name) == 1 for name in ("KeepLast", "Adaptive", "Top-k"))


def test_a_method_of_the_contest_cannot_enter_again(capsys):
    assert main(["enter", "tome", "--data=."]) == 2
    assert "'tome' is in the contest already" in capsys.readouterr().err
