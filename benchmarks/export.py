"""Latency at batch 1 on one thread, and agreement, in torch and in exported files."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import onnxruntime
import torch
from tqdm import tqdm

import vit
from benchmarks.distillation import TINY, files_under, pixels
from benchmarks.markdown import by_rows
from benchmarks.timing import Samples
from experiments.cli.search import evenly
from vit.export import Forward, agreement, export_onnx, runtime

PLAIN = "torch, fp32"
WARM_UP = 5


def runtimes(model: vit.VisionTransformer, files: list[Path]) -> dict[str, Forward]:
    fast = vit.accelerate(vit.load_pretrained(model))
    found: dict[str, Forward] = {
        PLAIN: model,
        f"torch, accelerated, {fast.execution_path.precision}": fast,
    }
    with tempfile.TemporaryDirectory() as folder:
        for precision in ("fp32", "int8"):
            file, started = Path(folder) / "model.onnx", time.perf_counter()
            export_onnx(model, file, pixels(files, model), int8=precision == "int8")
            seconds, size = time.perf_counter() - started, file.stat().st_size / 1e6
            print(f"Exported {size:.1f} MB in {precision} in {seconds:.0f} s.", file=sys.stderr)
            found[f"ONNX Runtime, {precision}"] = runtime(file, threads=1)
    return found


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of images to export with")
    parser.add_argument("score", type=Path, help="a folder of other images")
    parser.add_argument("--model", default=TINY)
    parser.add_argument("--flops-share", type=float, default=0.5)
    parser.add_argument("--count", type=int, default=1000, help="the most images to score")
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    unmerged = vit.load_pretrained(arguments.model)
    merged = vit.load_pretrained(arguments.model, flops_share=arguments.flops_share)
    given = evenly(files_under(arguments.images), 32)
    contenders = {
        (name, where): forward
        for name, model in (("Unmerged", unmerged), ("Merged", merged))
        for where, forward in runtimes(model, given).items()
    }
    files = evenly(files_under(arguments.score), arguments.count)
    for forward in contenders.values():
        for image in pixels(given[:WARM_UP], unmerged):
            forward(image[None])

    results: dict[tuple[str, str], list[torch.Tensor]] = {key: [] for key in contenders}
    times = {key: Samples([]) for key in contenders}
    starts = tqdm(range(0, len(files), 10), disable=None, leave=False)
    for images in (pixels(files[at : at + 10], unmerged) for at in starts):
        # In turns, to meet the same machine. A turn has several images, as caches start cold.
        for key, forward in contenders.items():
            for image in images.split(1):
                started = time.process_time()
                results[key].append(forward(image))
                times[key].seconds.append(time.process_time() - started)

    def agrees(key: tuple[str, str], name: str) -> str:
        outputs, expected = torch.cat(results[key]), torch.cat(results[name, PLAIN])
        return f"{100 * agreement(outputs, expected, 'single_label'):.1f}"

    rows = [
        {
            "Model": name,
            "Runtime": where,
            "Latency (ms)": f"{1000 * samples.median:.1f}",
            "Speed-up": f"{samples.speedup_over(times['Unmerged', PLAIN]):.2f}×",
            "Speed-up from merging": f"{samples.speedup_over(times['Unmerged', where]):.2f}×",
            "Agreement with its own model (%)": agrees((name, where), name),
            "Agreement with unmerged (%)": agrees((name, where), "Unmerged"),
        }
        for (name, where), samples in times.items()
    ]
    print(
        f"{arguments.model}, merged to {arguments.flops_share:.0%} of its FLOPs, on {len(files):,} "
        f"images. torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}.\n"
    )
    print(by_rows(rows))


if __name__ == "__main__":
    main()
