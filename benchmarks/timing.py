"""Time several pieces of work in turn, so that a machine's slow spells hit them all alike."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch

from vit.fast.hardware import keep_freed_memory

Work = Callable[[], object]

_prepared: dict[str, Work] = {}  # in each worker process


@dataclass(frozen=True)
class Options:
    device: torch.device
    threads: int
    rounds: int
    cpu_time: bool
    compile: bool


class Entry(NamedTuple):
    build: Callable[[], Work]  # called in the worker, so it must pickle
    stock_allocator: bool = False


@dataclass(frozen=True)
class Samples:
    seconds: list[float]  # one for each round

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def rate(self, items: float) -> str:
        """Write the items a second, with half the distance between the quartiles as the error."""
        low, _, high = statistics.quantiles(self.seconds, n=4, method="inclusive")
        rate = items / self.median
        return f"{rate:.{0 if rate >= 100 else 1}f} ±{(high - low) / 2 / self.median:.0%}"

    def speedup_over(self, other: "Samples") -> float:
        """Return the median of the ratios within each round."""
        return statistics.median(b / a for a, b in zip(self.seconds, other.seconds, strict=True))


class Stopwatch:
    """Runs work in two processes, one at a time.

    The allocator setting of `vit.accelerate` holds for a whole process, so work that must not gain
    from it needs a process of its own.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        spawn = multiprocessing.get_context("spawn")
        self._workers = {
            stock: ProcessPoolExecutor(1, spawn, _set_up, (options.threads, stock))
            for stock in (False, True)
        }

    def race(
        self, entries: Mapping[str, Entry], rounds: int, warm_up: int, calls: int = 1
    ) -> dict[str, Samples]:
        """A sample is the mean of `calls` calls in a row."""
        workers = {name: self._workers[entry.stock_allocator] for name, entry in entries.items()}
        for name, entry in entries.items():
            workers[name].submit(_prepare, name, entry.build, warm_up).result()
        samples = {name: Samples([]) for name in entries}
        for _ in range(rounds):
            for name, worker in workers.items():
                samples[name].seconds.append(
                    worker.submit(_time, name, self.options, calls).result()
                )
        for worker in set(workers.values()):
            worker.submit(_forget).result()
        return samples

    def close(self) -> None:
        for worker in self._workers.values():
            worker.shutdown(cancel_futures=True)


def _set_up(threads: int, stock_allocator: bool) -> None:
    torch.set_num_threads(threads)
    if not stock_allocator:
        keep_freed_memory()


def _prepare(name: str, build: Callable[[], Work], warm_up: int) -> None:
    torch.manual_seed(0)
    _prepared[name] = build()
    for _ in range(warm_up):
        _prepared[name]()


def _time(name: str, options: Options, calls: int) -> float:
    def now() -> float:
        if options.device.type == "cuda":
            torch.cuda.synchronize()
        return time.process_time() if options.cpu_time else time.perf_counter()

    started = now()
    for _ in range(calls):
        _prepared[name]()
    return (now() - started) / calls


def _forget() -> None:
    _prepared.clear()
    torch.compiler.reset()
