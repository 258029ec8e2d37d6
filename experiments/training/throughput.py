"""Time each variant's inference, and find its peak memory.

With fixed token counts, neither depends on the values of weights or pixels, so the variant is built
from its cost record. One whose work varies by image needs its real weights and evaluation images.
"""

import itertools
import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import psutil
import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from tqdm import tqdm

import vit
from experiments.data.batches import eval_batches
from experiments.machine import hardware_name
from experiments.planning.job import Job, cost_varies
from experiments.settings.tables import RunSettings, RuntimeSettings
from experiments.store.folders import RunFolder, StudyFolder
from experiments.store.published import latest_timings, timing_key, variant_key
from experiments.store.records import Record, new_record, write_records
from experiments.training.search import found_config, found_model
from experiments.training.start import loader_options, starting_model
from experiments.training.world import World, joined
from vit.budget import without_reducer
from vit.fast.accelerate import choose_path
from vit.weights import WEIGHTS_FILE

MIN_CALLS = 3
SECONDS_EACH = 0.6
UNMERGED_FACTOR = 3  # Every speed-up depends on the unmerged model, so it is called more often.
REAL_IMAGES = 256  # at most, for a variant whose work varies by image
GROUP_BYTES = 3 * 2**30  # of weights and images, past which a group takes no more
BUSY_PERCENT = 25
LARGE_MODEL_MACS = 1e9


def machine_is_busy() -> bool:
    """Whether others keep the cores that this process may use at work."""
    loads = psutil.cpu_percent(interval=0.5, percpu=True)
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(loads))
    return statistics.fmean([loads[i] for i in own if i < len(loads)] or loads) > BUSY_PERCENT


def untimed_variants(
    folder: StudyFolder, costs: list[Record], runtime: RuntimeSettings
) -> list[Record]:
    """The costs of the variants that this machine has not timed on the path it would now take.

    Their `throughput_batches` are only the sizes that are missing.
    """
    newest = {
        (t["variant_id"], t["hardware"], t["threads"], batch_size): t
        for t in folder.timings()
        for batch_size in (t["batch_size"], None)  # If no size is asked for, any will do.
    }

    def is_timed(subject: Record, batch_size: int | None) -> bool:
        last = newest.get((subject["variant_id"], subject["hardware"], runtime.threads, batch_size))
        return last is not None and timing_key(last) == timing_key(last | subject)

    untimed = []
    with _for_timing(runtime) as world:
        for variant in _variants(folder, costs):
            subject, asked = _subject(variant, world.device, runtime), variant.batch_sizes
            sizes: list[int | None] = [*asked] or [None]
            if missing := [size for size in sizes if not is_timed(subject, size)]:
                untimed.append(variant.cost | ({"throughput_batches": missing} if asked else {}))
    return untimed


def time_variants(
    folder: StudyFolder,
    costs: list[Record],
    runtime: RuntimeSettings,
    batch_size: int | None = None,
) -> list[Record]:
    """Return the variants' records. Each group's is added to the folder once it is measured."""
    measured = []
    with _for_timing(runtime) as world:
        device = world.device
        is_large = max(cost["macs"] for cost in costs + folder.plan()[1]) > LARGE_MODEL_MACS
        usual = 128 if device.type == "cuda" else 8 if is_large else 64
        # Variants of one unmerged model come together, and so mostly fall into one group.
        variants = _variants(folder, costs)
        order = [variant.unmerged for variant in variants]
        variants.sort(key=lambda variant: order.index(variant.unmerged))
        listed = tqdm(variants, desc="Timing variants", leave=False, disable=None)
        works = (
            _Inference(
                each, device, runtime, [batch_size] if batch_size else each.batch_sizes or [usual]
            )
            for each in listed
        )
        for group in _groups(works, runtime):
            timings = _measure(group, runtime)
            with folder.locked():
                write_records(folder.throughput_file, latest_timings(folder.timings() + timings))
            measured += timings
    return measured


@dataclass(frozen=True)
class _Variant:
    """A model to time. One with no `cost` is there only for the others to be compared with."""

    cost: Record
    settings: RunSettings
    config: vit.ViTConfig
    # the model with no reducer at the full size, and its precision
    unmerged: tuple[vit.ViTConfig, str]
    found: Record | None = None  # by its search
    run: RunFolder | None = None  # has the real weights and images, if the work varies by image

    @property
    def batch_sizes(self) -> list[int]:
        return list(dict.fromkeys(self.cost.get("throughput_batches", [])))


def _variants(folder: StudyFolder, costs: list[Record]) -> list[_Variant]:
    """One that searches or varies by image needs a finished run, and is left out without one."""
    runs = defaultdict(list)
    for planned in folder.plan()[0]["runs"]:
        runs[planned["variant_id"]].append(folder.run(planned["run_id"]))

    def finished(cost: Record) -> Iterator[tuple[RunFolder, Record]]:
        for run in runs[cost["variant_id"]]:
            record = run.record()
            if record and record["status"] == "done" and variant_key(record) == variant_key(cost):
                yield run, record

    variants = []
    for cost in costs:
        settings, data = RunSettings.from_record(cost), cost["data"]
        config = settings.config(data["channels"], data["num_classes"])
        plain = _Variant(cost, settings, config, (without_reducer(config), settings.precision))
        if not (settings.model.search or cost_varies(settings, config)):
            variants.append(plain)
            continue
        for run, record in finished(cost):
            variant = plain
            if found := (record.get("search") or {}).get("found"):
                variant = replace(plain, config=found_config(config, found), found=found)
            if cost_varies(settings, variant.config):
                has_weights = _is_frozen(settings) or (run.path / WEIGHTS_FILE).exists()
                if not (has_weights and run.job_file.exists()):
                    continue
                variant = replace(variant, run=run)
            variants.append(variant)
            break
    return variants


def _is_frozen(settings: RunSettings) -> bool:
    return bool(settings.model.pretrained) and not (settings.train.epochs or settings.fit.images)


def _for_timing(runtime: RuntimeSettings) -> AbstractContextManager[World]:
    # On CUDA, deterministic mode slows a scatter, and so the methods that merge with one.
    return joined(runtime.model_copy(update={"deterministic": False}))


def _groups(
    works: Iterable["_Inference"], runtime: RuntimeSettings
) -> Iterator[list["_Inference"]]:
    """Split the variants into groups that fit in memory, and whose members are timed in turns.

    Each group has its members' unmerged models. Members share their blocks' weights where these
    are equal or do not matter, so that more of them fit.
    """
    group: list[_Inference] = []
    weights: dict[tuple[object, ...], Tensor] = {}

    def add(work: _Inference) -> None:
        for name, parameter in work.model.blocks.named_parameters():
            key = work.weights_name, name, parameter.shape
            parameter.data = weights.setdefault(key, parameter.data)
        group.append(work)

    def with_unmerged() -> list[_Inference]:
        for work in list(group):
            if not any(each.is_unmerged_of(work) for each in group):
                variant = work.variant
                plain = _Variant({}, variant.settings, variant.unmerged[0], variant.unmerged)
                add(_Inference(plain, work.device, runtime, list(work.batches)))
        return group

    for work in works:
        add(work)
        held = {t.data_ptr(): t.nbytes for member in group for t in member.tensors()}
        if sum(held.values()) > GROUP_BYTES:
            yield with_unmerged()
            group.clear()
            weights.clear()
    if group:
        yield with_unmerged()


def _subject(variant: _Variant, device: torch.device, runtime: RuntimeSettings) -> Record:
    """The fields of a throughput record that say what was timed, and how."""
    precision = variant.settings.precision
    path = choose_path(device, variant.config, precision, runtime.compile, blocks=runtime.blocks)
    return {
        "variant_id": variant.cost["variant_id"],
        "data_fingerprint": variant.cost["data"]["fingerprint"],
        "hardware": hardware_name(device),
        "threads": runtime.threads,
        "path": path.as_dict(),
    }


class _Inference:
    """One variant with its batches of each size, ready to be timed."""

    def __init__(
        self, variant: _Variant, device: torch.device, runtime: RuntimeSettings, sizes: list[int]
    ) -> None:
        self.variant, self.device, config = variant, device, variant.config
        self.weights_name: object = None  # Models of one name may share their blocks' weights.
        if variant.run:
            model, images = self._real(variant.run)
        else:
            model = vit.VisionTransformer(config)
            images = torch.randn(max(sizes), config.in_channels, *config.image_shape, device=device)
        self.model = vit.accelerate(
            model.to(device).eval(),
            variant.settings.precision,
            runtime.compile,
            blocks=runtime.blocks,
        )
        # A last batch that would be short is filled up with the first images.
        counts = {size: math.ceil(len(images) / size) if variant.run else 1 for size in sizes}
        needed = max(size * count for size, count in counts.items())
        self.images = images[torch.arange(needed, device=device) % len(images)]
        self.batches = {size: self.images.split(size)[:count] for size, count in counts.items()}

    def _real(self, run: RunFolder) -> tuple[vit.VisionTransformer, Tensor]:
        """The run's model, and images from all over the evaluation split, in a shuffled order."""
        variant, cpu = self.variant, torch.device("cpu")
        job = Job.from_json(run.job_file.read_text())
        # The model is the record's, whose reducer the caller has checked.
        job = replace(job, settings=replace(job.settings, model=variant.settings.model))
        if job.weights and _is_frozen(job.settings):  # A published record has no weights file.
            model, self.weights_name = starting_model(job, self.device), job.weights.digest
            if variant.found:
                model = found_model(model, variant.found, job, self.device)
        else:
            model, self.weights_name = vit.load_pretrained(run.path), run
        count = job.data.info.eval_images
        batches = eval_batches(
            job.data,
            job.settings.data,
            size=variant.config.image_shape[0],
            batch_size=REAL_IMAGES,
            indices=range(0, count, math.ceil(count / REAL_IMAGES)),
            **loader_options(job, model, cpu) | {"workers": 0},
        )
        (images,) = (batch.images for batch in batches)
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
        return model, images[order].to(self.device)

    def is_unmerged_of(self, other: "_Inference") -> bool:
        own = self.variant
        is_same = (own.config, own.settings.precision) == other.variant.unmerged
        return is_same and not own.run and self.batches.keys() >= other.batches.keys()

    @torch.no_grad()
    def seconds(self, images: Tensor) -> float:
        started = time.perf_counter()
        self.model(images)
        if images.is_cuda:
            torch.cuda.synchronize(images.device)
        return time.perf_counter() - started

    def tensors(self) -> list[Tensor]:
        return [self.images, *self.model.state_dict().values()]

    def peak_bytes(self, batch_size: int) -> int:
        images = self.batches[batch_size][0]
        held = sum(tensor.nbytes for tensor in (images, *self.model.state_dict().values()))
        return held + _peak_bytes(lambda: self.seconds(images), self.device)


def _measure(group: list[_Inference], runtime: RuntimeSettings) -> list[Record]:
    records = []
    for size in dict.fromkeys(size for work in group for size in work.batches):
        works = [work for work in group if size in work.batches]
        speeds = dict(zip(works, _images_per_second(works, size), strict=True))
        records += [
            new_record(
                "throughput",
                **_subject(work.variant, work.device, runtime),
                size=work.images.shape[-1],
                batch_size=size,
                images_per_s=speeds[work],
                unmerged_images_per_s=next(
                    speeds[w] for w in [work, *works] if w.is_unmerged_of(work)
                ),
                peak_memory_mib=round(work.peak_bytes(size) / 2**20, 2),
            )
            for work in works
            if work.variant.cost
        ]
    return records


def _images_per_second(works: list[_Inference], size: int) -> list[float]:
    """The variants take turns, so that a machine's slow spell does not pass for a slow model.

    Each makes as many calls as it needs, and these are spread evenly over the whole time. A batch
    counts with the median of its times.
    """
    times, turns = [], []
    for index, work in enumerate(works):
        batches = work.batches[size]
        for batch in batches if work.model.execution_path.compile else batches[:1]:
            work.seconds(batch)  # The first call compiles, and fills caches.
        times.append([work.seconds(batches[0])])
        calls = max(MIN_CALLS, math.ceil(SECONDS_EACH / times[index][0]))
        if work.is_unmerged_of(work) and len(works) > 1:
            calls *= UNMERGED_FACTOR
        calls = len(batches) * math.ceil(calls / len(batches))
        turns += [(call / calls, index, batches[call % len(batches)]) for call in range(1, calls)]
    for _, index, batch in sorted(turns, key=lambda turn: turn[:2]):
        times[index].append(works[index].seconds(batch))

    def speed(own: list[float], batches: int) -> float:
        seconds = sum(statistics.median(own[first::batches]) for first in range(batches))
        return round(size * batches / seconds, 3)

    return [speed(own, len(work.batches[size])) for own, work in zip(times, works, strict=True)]


def _peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that `work` holds in tensors at once, beyond what was there before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would announce each start and stop.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    assert profiler.profiler is not None
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(max(itertools.accumulate(changes, initial=0)))
