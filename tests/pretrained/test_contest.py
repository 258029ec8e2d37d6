"""Entering the contest, and checking its models against their published accuracy."""

from analysis.records import load_records
from experiments.settings.study import load_study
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
