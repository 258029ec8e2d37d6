"""Measure speed beside timm and vit-pytorch, and print Markdown tables. Use an idle machine."""

import argparse
import os
import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch

import vit
from benchmarks.contenders import PEERS
from benchmarks.hosts import hosts
from benchmarks.loader import loader, overheads
from benchmarks.merging import merged_training, merging
from benchmarks.models import sizes, small_config, training
from benchmarks.timing import Options, Stopwatch
from experiments.machine import hardware_name, usable_cores
from experiments.provenance import code_commit, versions

SECTIONS = ("training", "sizes", "merging", "merged-training", "hosts", "overheads", "loader")
INSTRUCTION_CAPS = ("ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--sections", nargs="+", choices=SECTIONS, default=SECTIONS, help="default: all")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--threads", type=int, default=1, help="default: 1, as a study's workers have")
    add("--rounds", type=int, default=5, help="timings of each contender (default: 5)")
    add("--cpu-time", action="store_true", help="time by CPU seconds, on a machine that is shared")
    add("--no-compile", action="store_true", help="leave out the compiled peers")
    add("--out", type=Path, help="also write the tables to this file")
    arguments = parser.parse_args()
    if arguments.rounds < 2 or arguments.threads < 1:
        parser.error("--rounds must be at least 2, and --threads at least 1")
    if arguments.cpu_time and (arguments.threads > 1 or arguments.device != "cpu"):
        parser.error("--cpu-time needs one thread on a CPU")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU on this machine")
    return arguments


def describe(options: Options) -> str:
    libraries = {name: versions()[name] for name in ("python", "torch")}
    for name, module in PEERS.items():
        libraries[name] = metadata.version(name) if find_spec(module) else "not installed"
    model = vit.accelerate(vit.VisionTransformer(small_config(16)).to(options.device))
    caps = [f"`{name}={os.environ[name]}`" for name in INSTRUCTION_CAPS if name in os.environ]
    lines = [
        f"Hardware: {', '.join([hardware_name(options.device), f'{usable_cores()} cores', *caps])}",
        f"Threads: {options.threads}; clock: {'CPU time' if options.cpu_time else 'wall'}",
        f"Versions: {', '.join(f'{name} {version}' for name, version in libraries.items())}",
        f"Commit: {code_commit()}",
        f"Path: {', '.join(f'{k} = {v}' for k, v in model.execution_path.as_dict().items())}",
    ]
    return "\n".join(f"- {line}" for line in lines)


def main() -> None:
    arguments = parse_arguments()
    options = Options(
        torch.device(arguments.device),
        arguments.threads,
        arguments.rounds,
        arguments.cpu_time,
        compile=not arguments.no_compile,
    )
    parts = [describe(options)]
    print(parts[0], flush=True)
    with closing(Stopwatch(options)) as stopwatch:
        sections: dict[str, Callable[[], str]] = {
            "training": partial(training, stopwatch),
            "sizes": partial(sizes, stopwatch),
            "merging": partial(merging, stopwatch),
            "merged-training": partial(merged_training, stopwatch),
            "hosts": partial(hosts, stopwatch),
            "overheads": partial(overheads, stopwatch),
            "loader": partial(loader, stopwatch),
        }
        for name in arguments.sections:
            started = time.perf_counter()
            parts.append(sections[name]())
            print(f"\n{parts[-1]}", flush=True)
            print(f"({name} took {time.perf_counter() - started:.0f} s)", file=sys.stderr)
            if arguments.out:
                arguments.out.write_text("\n\n".join(parts) + "\n")


if __name__ == "__main__":
    main()
