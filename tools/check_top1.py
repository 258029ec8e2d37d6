"""Check the contest's unmerged models against their published top-1, on all of ImageNet."""

import argparse
import json
import sys
from pathlib import Path

from experiments import cli
from experiments.errors import BAD_INPUT, OK, UNSOUND
from experiments.settings.tables import published_name
from experiments.store.folders import StudyFolder

# From the rerun by Ishibashi and Meng, github.com/ri0097fx/token-reduction-survey (c96291a).
# ViT-Ti's is timm's own figure.
PUBLISHED = {
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k": 75.5,
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k": 81.38,
    "timm/vit_base_patch16_224.augreg_in21k_ft_in1k": 84.54,
    "timm/deit_tiny_patch16_224.fb_in1k": 72.17,
    "timm/deit_small_patch16_224.fb_in1k": 79.86,
}
IMAGES = 50_000
TOLERANCE = 0.15  # in points. Decoders and hardware move a few dozen answers.


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.check_top1", description=__doc__)
    parser.add_argument("folder", help="ImageNet, with train/ and val/")
    parser.add_argument("--out", type=Path, default="runs/published-top1", metavar="DIR")
    arguments = parser.parse_args(argv)
    settings = f"pretrained={json.dumps(list(PUBLISHED))}", f"data.eval_limit={IMAGES}"
    command = ["run", "contest", "--only=unmerged", f"--data={arguments.folder}"]
    command += [f"--out={arguments.out}", *(f"--set={setting}" for setting in settings)]
    if status := cli.main([*command, "--set=runtime.throughput=false"]):
        return status

    folder = StudyFolder(arguments.out)
    records = filter(None, (folder.run(run["run_id"]).record() for run in folder.plan()[0]["runs"]))
    scored = {run["settings"]["model"]["pretrained"]: run["evaluations"][0] for run in records}
    if (images := min(evaluation["images"] for evaluation in scored.values())) < IMAGES:
        print(f"Nothing is checked: the folder has {images:,} of the {IMAGES:,} validation images.")
        return BAD_INPUT
    status = OK
    for name, published in PUBLISHED.items():
        top1 = scored[published_name(name)]["top1"]
        is_near = abs(top1 - published) <= TOLERANCE
        print(f"{name}: {top1:.2f}, published {published}{'' if is_near else ': DIFFERS'}")
        status = status if is_near else UNSOUND
    return status


if __name__ == "__main__":
    sys.exit(main())
