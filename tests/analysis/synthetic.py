"""Made-up records in the shape of the shipped studies."""

import base64
import hashlib
import json
import zlib
from pathlib import Path

import numpy as np

from analysis.records import Records, load_records
from analysis.study import Study

MODEL = {
    "patch_size": 8,
    "width": 64,
    "depth": 6,
    "heads": 2,
    "pretrained": None,
    "reducer": "none",
    "merge_after": None,
    "merge_tokens": None,
    "softmax_over": None,
    "reducer_args": {},
}
IMAGES = 400


def merger(after=3, tokens=8, reducer="patchmerger", **more):
    axis = "inputs" if reducer == "patchmerger" else None
    placement = {"merge_after": after, "merge_tokens": tokens}
    return {"reducer": reducer, "softmax_over": axis} | placement | more


def cost(*, size=64, epochs=3, lr=0.005, fingerprint="f00d", macs=None, **model):
    model = MODEL | model
    settings = {"data": {"image_size": size}, "model": model, "train": {"epochs": epochs, "lr": lr}}
    return {
        "format": 1,
        "kind": "cost",
        "variant_id": hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest(),
        "settings": settings,
        "data": {
            "name": "fashion",
            "fingerprint": fingerprint,
            "num_classes": 10,
            "train_images": 1200,
            "eval_images": IMAGES,
            "eval_split": "val",
            "skipped_images": 0,
        },
        "macs": macs or _macs(model, size),
        "params": 12 * model["depth"] * model["width"] ** 2,
        "tokens": (size // model["patch_size"]) ** 2,
    }


def run(top1=70.0, seed=0, *, predictions=None, other_sizes=None, **settings):
    """A run that scored `top1`, or diverged if that is None. Every image's true class is 0."""
    record = cost(**settings)
    size, epochs = record["settings"]["data"]["image_size"], record["settings"]["train"]["epochs"]
    evaluations = []
    if top1 is not None:
        for eval_size, score in {size: top1, **(other_sizes or {})}.items():
            macs = record["macs"] * eval_size**2 // size**2
            evaluations.append(_evaluation(eval_size, macs, score, predictions))
    times = [step / 2 for step in range(1, 2 * epochs + 1)] if evaluations else []
    return record | {
        "kind": "run",
        "study": "demo",
        "run_id": f"{record['variant_id'][:12]}-{record['data']['fingerprint']}-{seed}",
        "seed": seed,
        "status": "done" if evaluations else "diverged",
        "steps": 57,
        "seconds": 10.0 + seed,
        "curves": {
            "epoch": times,
            "train_loss": [(100 - top1) / 30 + 0.6 / time for time in times],
            "top1": [None if time % 1 else top1 * (time / epochs) ** 0.2 for time in times],
        },
        "evaluations": evaluations,
        "provenance": {"hardware": "Test CPU"},
    }


def runs(scores, **settings):
    return [run(score, seed, **settings) for seed, score in enumerate(scores)]


def frozen(predictions, **settings):
    """A pretrained ViT-B/16, evaluated with no training."""
    base = {"pretrained": "b16", "patch_size": 16, "width": 768, "depth": 12, "size": 224}
    top1 = 100 * float(np.mean(np.equal(predictions, 0)))
    return run(top1, predictions=predictions, epochs=0, **base | settings)


def plan(records, study="demo"):
    planned = [{key: r[key] for key in ("run_id", "variant_id", "seed")} for r in records]
    return {"format": 1, "kind": "plan", "study": study, "description": "Made up.", "runs": planned}


def throughput(record, images_per_s, hardware="Test CPU", batch_size=64):
    return {
        "format": 1,
        "kind": "throughput",
        "variant_id": record["variant_id"],
        "data_fingerprint": record["data"]["fingerprint"],
        "size": record["settings"]["data"]["image_size"],
        "hardware": hardware,
        "threads": 1,
        "batch_size": batch_size,
        "path": {"precision": "fp32"},
        "images_per_s": images_per_s,
        "peak_memory_mib": 321.5,
    }


def write(path: Path, records) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def load(folder: Path, records) -> Records:
    return load_records(write(folder / "demo.jsonl", records))


def results_by_label(folder: Path, records):
    return {result.label: result for result in Study(load(folder, records)).results}


def quick_grid():
    return [
        *({"patch_size": patch} for patch in (8, 16, 32)),
        *(merger(after, tokens) for after in (1, 3, 5) for tokens in (2, 8, 32)),
        merger(patch_size=16),
        merger(tokens=2, patch_size=32),
        merger(reducer="avgpool"),
        merger(reducer="random"),
        {"depth": 3},
    ]


def trained(grid, seeds=3):
    """Runs whose accuracy grows with their FLOPs, give or take some noise."""
    noise = np.random.RandomState(0)
    return [
        run(
            round(30 + 2.6 * np.log(cost(**point)["macs"]) + noise.normal(0, 0.4), 2), seed, **point
        )
        for point in grid
        for seed in range(seeds)
    ]


def pack(array):
    return base64.b64encode(zlib.compress(array.tobytes())).decode()


def _macs(model, size):
    width, patches = model["width"], (size // model["patch_size"]) ** 2
    after, tokens = model["merge_after"], model["merge_tokens"]
    merged = isinstance(after, int)
    lengths = [tokens if merged and block >= after else patches for block in range(model["depth"])]
    return size**2 * width + sum(12 * t * width**2 + 2 * t**2 * width for t in lengths)


def _evaluation(size, macs, top1, predictions):
    known = predictions is not None
    correct = np.equal(predictions, 0) if known else np.arange(IMAGES) < top1 * IMAGES / 100
    return {
        "size": size,
        "macs": macs,
        "images": len(correct),
        "top1": top1,
        "loss": 1.0,
        "correct": pack(np.packbits(correct)),
        "predictions": pack(np.asarray(predictions, "<u2")) if known else None,
    }
