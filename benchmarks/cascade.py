"""What a cascade with a promise costs and keeps on new images, beside one merged pass.

A cascade with a budget is measured by a study, with `cascade = true`.
"""

import argparse
import random
import time
from pathlib import Path

import torch

import vit
from benchmarks.distillation import BATCH_SIZE, TINY, closeness, files_under, pixels
from benchmarks.markdown import by_rows


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of images to choose the threshold on")
    parser.add_argument("score", type=Path, help="a folder of other images")
    parser.add_argument("--model", default=TINY)
    parser.add_argument("--count", type=int, default=500, help="of the images to choose on")
    parser.add_argument("--agreement", type=float, default=0.98)
    arguments = parser.parse_args()

    unmerged = vit.accelerate(vit.load_pretrained(arguments.model))
    files = random.Random(0).sample(files_under(arguments.images), arguments.count)
    batches = pixels(files, unmerged).split(BATCH_SIZE)
    cascade = vit.cascade(unmerged, batches, arguments.agreement)
    whole = vit.count_macs(unmerged)
    fixed = vit.accelerate(vit.load_pretrained(unmerged, flops_share=cascade.mean_macs / whole))

    models = {"Unmerged": unmerged, "One merged pass": fixed, "Cascade": cascade}
    logits: dict[str, list[torch.Tensor]] = {name: [] for name in models}
    seconds, repeated = dict.fromkeys(models, 0.0), []
    for batch in pixels(files_under(arguments.score), unmerged).split(BATCH_SIZE):
        for name, model in models.items():  # in turns, so that they meet the same machine
            started = time.process_time()
            if model is cascade:
                outputs, is_repeated = cascade.forward_with_passes(batch)
                repeated.append(is_repeated)
            else:
                outputs = model(batch)
            seconds[name] += time.process_time() - started
            logits[name].append(outputs)

    cascade.second_pass_share = float(torch.cat(repeated).double().mean())  # on the new images
    macs = dict(zip(models, (whole, vit.count_macs(fixed), cascade.mean_macs), strict=True))
    rows = [
        {
            "Model": name,
            "Mean FLOPs (%)": f"{100 * macs[name] / whole:.1f}",
            **closeness(torch.cat(logits[name]), torch.cat(logits["Unmerged"])),
            f"Speed-up at batch {BATCH_SIZE}": f"{seconds['Unmerged'] / seconds[name]:.2f}×",
        }
        for name in models
    ]
    print(f"{arguments.model} in {unmerged.execution_path.precision}.\n\n{by_rows(rows)}")


if __name__ == "__main__":
    main()
