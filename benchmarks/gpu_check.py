"""Check that a GPU computes, resumes and runs as it should, and write the findings to a file."""

import argparse
import re
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_speed import mass_in_attention, throughput
from benchmarks.soundness import Finding, agreement, kill_and_resume
from benchmarks.timing import Options
from experiments.errors import BAD_INPUT, OK, UNSOUND, UserError
from experiments.machine import hardware_name
from experiments.provenance import code_commit, versions
from experiments.settings.tables import RuntimeSettings
from experiments.training.world import joined

RESULTS = Path(__file__).parent / "results"
MODELS: dict[str, dict[str, Any]] = {"ViT-S/16": {"size": "S"}, "ViT-B/16": {"size": "B"}}
SMALL_MODELS = {
    "A tiny ViT": {
        "width": 12,
        "depth": 4,
        "heads": 2,
        "patch_size": 4,
        "image_size": 24,
        "num_classes": 8,
    }
}
ROUNDS = 20


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--batch", type=int, default=256, help="of the timed models (default: %(default)s)")
    add("--out", type=Path, help="default: benchmarks/results/<GPU>.md")
    add("--small", action="store_true", help="try this command on a CPU; it says nothing of a GPU")
    arguments = parser.parse_args(argv)
    if arguments.batch < 1:
        parser.error("--batch must be at least 1")
    return arguments


def _heading(device: torch.device) -> str:
    return (
        f"# {hardware_name(device)}\n\n"
        f"Written by `make gpu-check` at commit {code_commit()}, with Python {versions()['python']}"
        f", torch {torch.__version__} and timm {metadata.version('timm')}."
    )


def _attempt(check: Callable[[], Finding]) -> Finding:
    """One check's crash must not cost the user the others' findings."""
    try:
        return check()
    except Exception as error:
        traceback.print_exc()
        return Finding(f"```\n{type(error).__name__}: {error}\n```", passed=False)


def main(argv: list[str] | None = None) -> int:
    arguments, started = parse_arguments(argv), time.monotonic()
    small = arguments.small
    try:
        with joined(RuntimeSettings(device="cpu" if small else "cuda")) as world:
            device = world.device
    except UserError as error:
        print(f"gpu-check: {error}\nWith ARGS=--small, this command needs no GPU.", file=sys.stderr)
        return BAD_INPUT
    name = re.sub(r"\W+", "-", hardware_name(device)).strip("-").lower()
    out = arguments.out or (Path("runs/gpu-check.md") if small else RESULTS / f"{name}.md")
    out.parent.mkdir(parents=True, exist_ok=True)

    options = Options(device, 1, 2 if small else ROUNDS, cpu_time=False, compile=not small)
    timed = (SMALL_MODELS, 2) if small else (MODELS, arguments.batch)
    checks = {
        "Agreement with the CPU": partial(agreement, device),
        "A kill and a resume": partial(kill_and_resume, device),
        "Mass in attention": partial(mass_in_attention, options, timed[1]),
        "Throughput": partial(throughput, options, *timed),
    }
    parts, failed = [_heading(device)], []
    # Generating code for a CPU would take many minutes, so the small mode only traces.
    with torch.compiler.set_stance(force_backend="eager") if small else nullcontext():
        for title, check in checks.items():
            print(f"## {title}\n", flush=True)
            finding = _attempt(check)
            print(f"{finding.text}\n", flush=True)
            parts += [f"## {title}", finding.text]
            failed += [] if finding.passed else [title]
            out.write_text("\n\n".join(parts) + "\n", encoding="utf-8")

    verdict = f"FAILED: {'; '.join(failed)}." if failed else "Every check passed."
    verdict += f" It took {(time.monotonic() - started) / 60:.1f} minutes."
    out.write_text("\n\n".join([parts[0], verdict, *parts[1:]]) + "\n", encoding="utf-8")
    print(f"{verdict} Wrote {out}.")
    return UNSOUND if failed else OK


if __name__ == "__main__":
    sys.exit(main())
