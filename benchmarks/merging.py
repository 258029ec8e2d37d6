"""How much of the FLOPs that merging saves shows on the clock."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import vit
from benchmarks.contenders import Case, ours, peers
from benchmarks.markdown import by_columns
from benchmarks.timing import Samples, Stopwatch
from vit.budget import within_budget
from vit.config import make_config
from vit.cost import estimate_cost
from vit.fast.hardware import has_native_bf16

UNMERGED, FP32 = "Unmerged", "Unmerged, fp32 forced"
REDUCERS = {"adaptive": "adaptive", "ToMe": "tome"}
# The model, the batch, the calls in one timing, and the rounds as a share of those asked for.
# Several calls in a row find the weights in the cache, as a server's do.
CASES = [
    ("Ti", 1, 5, 2.0),
    ("S", 1, 3, 1.5),
    ("B", 1, 1, 1.5),
    ("Ti", 16, 1, 1.5),
    ("S", 16, 1, 0.8),
    ("B", 16, 1, 0.6),
]


def merging(stopwatch: Stopwatch) -> str:
    """Time inference at half the FLOPs, and unmerged beside timm and our own fp32."""
    options, columns = stopwatch.options, {}
    for size, batch, calls, share in CASES:
        configs = _at_half_the_flops(size)
        entries = {name: ours(Case(c, batch, False), options) for name, c in configs.items()}
        unmerged = Case(configs[UNMERGED], batch, False)
        timms = peers(unmerged, options, ["timm"])
        if has_native_bf16(options.device):
            entries[FP32] = ours(unmerged, options, "fp32")
        rounds = max(2, round(share * options.rounds))
        samples = stopwatch.race(entries | timms, rounds, warm_up=1, calls=calls)

        cells = _speedups(samples, configs, batch)
        for title, rivals in {
            "timm at its best": timms,
            "our fp32": entries.keys() & {FP32},
        }.items():
            if leads := [samples[UNMERGED].speedup_over(samples[name]) for name in rivals]:
                cells[f"**Unmerged over {title}**"] = f"{min(leads):.2f}×"
        columns[f"{size}, batch {batch}"] = cells
    return f"{by_columns('Inference at half the FLOPs', columns)}\n\n{_operators(options.device)}"


def merged_training(stopwatch: Stopwatch) -> str:
    options, batch = stopwatch.options, 16
    halfway = make_config(size="Ti", reducer="patchmerger", merge_after=6, merge_tokens=8)
    configs = _at_half_the_flops("Ti") | {"PatchMerger halfway": halfway}
    entries = {name: ours(Case(c, batch, True), options) for name, c in configs.items()}
    # The costs are so close that only many paired rounds can tell them apart.
    samples = stopwatch.race(entries, 2 * options.rounds, warm_up=1)
    return by_columns("Training", {f"Ti, batch {batch}": _speedups(samples, configs, batch)})


def _at_half_the_flops(size: str) -> dict[str, vit.ViTConfig]:
    return {UNMERGED: make_config(size=size)} | {
        title: within_budget(make_config(size=size, reducer=name), None, 0.5)
        for title, name in REDUCERS.items()
    }


def _speedups(
    samples: dict[str, Samples], configs: dict[str, vit.ViTConfig], batch: int
) -> dict[str, str]:
    cells = {f"{name}, images/s": times.rate(batch) for name, times in samples.items()}
    whole = estimate_cost(configs[UNMERGED]).macs
    for name, config in configs.items():
        if name != UNMERGED:
            gain = samples[name].speedup_over(samples[UNMERGED])
            ratio = whole / estimate_cost(config).macs
            cells[f"**{name} over unmerged** (FLOP ratio)"] = f"{gain:.2f}× ({ratio:.2f})"
    return cells


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operators: list[Any] = []

    def __torch_dispatch__(
        self, operator: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.operators.append(operator)
        return operator(*args, **(kwargs or {}))


@torch.no_grad()
def reducer_operators(model: vit.VisionTransformer) -> list[Any]:
    """The operators that a model's reducers dispatch in one forward pass, on one image."""
    recorder, config = _Recorder(), model.config
    marks: list[int] = []  # where each reducer starts and ends

    def mark(*_: object) -> None:
        marks.append(len(recorder.operators))

    hooks = [each.register_forward_pre_hook(mark) for each in model.reducers.values()]
    hooks += [each.register_forward_hook(mark) for each in model.reducers.values()]
    image = torch.randn(1, config.in_channels, *config.image_shape).to(model.pos_embed)
    with recorder:
        model(image)
    for hook in hooks:
        hook.remove()
    spans = zip(marks[::2], marks[1::2], strict=True)
    return [operator for start, end in spans for operator in recorder.operators[start:end]]


def _operators(device: torch.device) -> str:
    columns, configs = {}, _at_half_the_flops("Ti")
    for name in REDUCERS:
        model = vit.accelerate(vit.VisionTransformer(configs[name]).to(device), compile=False)
        operators = reducer_operators(model.eval())
        columns[name] = {
            "Stages": str(len(model.reducers)),
            "Operators": str(len(operators)),
            "Operators that are not views": str(sum(not each.is_view for each in operators)),
        }
    return by_columns("Reducers in one pass of ViT-Ti", columns)
