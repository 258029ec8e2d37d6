"""A GPU's speed on what studies run: beside timm, merged and not, deterministic and not."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contenders import Case, ours, peers
from benchmarks.markdown import by_columns
from benchmarks.soundness import Finding
from benchmarks.timing import Entry, Options, Stopwatch, Work
from vit.attention import attention_bias
from vit.budget import within_budget
from vit.config import ViTConfig, make_config
from vit.cost import estimate_cost

GOAL_OVER_TIMM = 1.0
GOAL_OF_FLOP_RATIO = 0.8
MODES = {False: "", True: ", deterministic"}
HEADS, TOKENS, HEAD_WIDTH, BLOCKS = 12, 117, 64, 12  # ViT-B, after a typical first merge


def throughput(options: Options, models: dict[str, dict[str, Any]], batch: int) -> Finding:
    """Missing a goal is no failure: the goals are set for an H100."""
    with closing(Stopwatch(options)) as stopwatch:
        columns = {
            f"{name}, {work}": _column(stopwatch, shape, batch, work == "training")
            for name, shape in models.items()
            for work in ("training", "inference")
        }
    caption = (
        "PatchMerger merges halfway to 8 tokens, and the others have half the FLOPs. Studies train "
        "and score in deterministic mode, unless they set `runtime.deterministic = false`."
    )
    return Finding(f"{caption}\n\n{by_columns(f'Images/s at batch {batch}', columns)}", passed=True)


def _variants(shape: dict[str, Any]) -> dict[str, ViTConfig]:
    unmerged = make_config(**shape)
    halfway = {"merge_after": unmerged.depth // 2, "merge_tokens": 8}
    return {
        "Unmerged": unmerged,
        "PatchMerger": make_config(**shape, reducer="patchmerger", **halfway),
        "Adaptive": within_budget(make_config(**shape, reducer="adaptive"), flops_share=0.5),
        "ToMe": within_budget(make_config(**shape, reducer="tome"), flops_share=0.5),
    }


def _column(
    stopwatch: Stopwatch, shape: dict[str, Any], batch: int, training: bool
) -> dict[str, str]:
    options, variants = stopwatch.options, _variants(shape)
    rivals = peers(Case(variants["Unmerged"], batch, training), options, ["timm"])
    if len(rivals) > 1:
        del rivals["timm, as shipped"]  # In fp32 and eager, it is never the best.
    entries = {
        name + suffix: Entry(
            partial(_in_mode, ours(Case(config, batch, training), options).build, mode)
        )
        for mode, suffix in MODES.items()
        for name, config in variants.items()
    }
    samples = stopwatch.race(entries | rivals, options.rounds, warm_up=3)

    column = {entry: times.rate(batch) for entry, times in samples.items()}
    lead = min(samples["Unmerged"].speedup_over(samples[rival]) for rival in rivals)
    column["**Unmerged over timm's best**"] = _judged(lead, GOAL_OVER_TIMM)
    whole = estimate_cost(variants.pop("Unmerged")).macs
    for name, config in variants.items():
        kept = samples[name].speedup_over(samples["Unmerged"]) * estimate_cost(config).macs / whole
        column[f"**{name}'s speed-up over its FLOP ratio**"] = _judged(kept, GOAL_OF_FLOP_RATIO)
    return column


def _in_mode(build: Callable[[], Work], deterministic: bool) -> Work:
    """The mode belongs to the process, in which other work takes turns with this."""
    work = build()
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def step() -> None:
        torch.use_deterministic_algorithms(deterministic)
        work()
        torch.use_deterministic_algorithms(False)

    return step


def _judged(ratio: float, goal: float) -> str:
    return f"{ratio:.2f}, {'meets' if ratio >= goal else 'misses'} the goal of {goal:g}"


def _without_mass(q: Tensor, k: Tensor, v: Tensor, mass: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v)


def _as_a_mask(q: Tensor, k: Tensor, v: Tensor, mass: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, attention_bias(mass, q))


def _as_a_channel(q: Tensor, k: Tensor, v: Tensor, mass: Tensor) -> Tensor:
    """The form that Flash attention takes: a key holds its log-mass, and a query reads it."""
    width = q.shape[-1]
    extra = F.pad(mass.log()[:, None, :, None].to(k), (0, 7)).expand(*k.shape[:3], 8)
    q, k, v = F.pad(q, (0, 8), value=width**0.5), torch.cat([k, extra], dim=-1), F.pad(v, (0, 8))
    return F.scaled_dot_product_attention(q, k, v, scale=width**-0.5)[..., :width]


MASS_FORMS = {
    "No mass": _without_mass,
    "As a mask, which the model uses": _as_a_mask,
    "As a channel of the keys": _as_a_channel,
}


def mass_in_attention(options: Options, batch: int) -> Finding:
    """Time attention alone, with each way to weight a key by its token's mass."""
    columns = {}
    with closing(Stopwatch(options)) as stopwatch:
        for work in ("inference", "training"):
            builds = {
                name: partial(_attending, form, options.device, batch, work == "training")
                for name, form in MASS_FORMS.items()
            }
            for mode, suffix in MODES.items():
                entries = {name: Entry(partial(_in_mode, b, mode)) for name, b in builds.items()}
                samples = stopwatch.race(entries, options.rounds, warm_up=3)
                columns[work.capitalize() + suffix] = {
                    name: f"{times.median / BLOCKS * 1e6:.0f}" for name, times in samples.items()
                }
    title = f"Microseconds for {batch} images, {HEADS} heads and {TOKENS} tokens, in bf16"
    return Finding(by_columns(title, columns), passed=True)


def _attending(
    form: Callable[..., Tensor], device: torch.device, batch: int, training: bool
) -> Work:
    shape = batch, TOKENS, HEADS, HEAD_WIDTH
    q, k, v = (
        torch.randn(shape, device=device).bfloat16().transpose(1, 2).requires_grad_(training)
        for _ in "qkv"
    )
    mass = (1 + 4 * torch.rand(batch, TOKENS, device=device)).requires_grad_(training)

    def step() -> None:
        for _ in range(BLOCKS):
            mixed = form(q, k, v, mass)
            if training:
                torch.autograd.grad(mixed, (q, k, v, mass), mixed.detach(), allow_unused=True)

    return step
