"""Timers, a gauge of memory, and the record of a comparison."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], object]
Row = dict[str, Any]


@dataclass(frozen=True)
class Timing:
    """Microseconds per call. The spread is the interquartile range over the median."""

    median: float
    spread: float

    @staticmethod
    def of(samples: Sequence[float]) -> "Timing":
        low, median, high = statistics.quantiles(samples, n=4)
        return Timing(median, (high - low) / median)


def wall_seconds(call: Call, repeats: int, device: torch.device) -> float:
    """Of all the repeats together."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return time.perf_counter() - started


def time_eagerly(
    calls: dict[str, Call], device: torch.device, samples: int = 9, least_seconds: float = 0.005
) -> dict[str, Timing]:
    """Wall time, the host's work included. The calls take turns, so that drift hits all alike."""
    repeats = {}
    for name, call in calls.items():
        wall_seconds(call, 2, device)
        repeats[name] = max(math.ceil(least_seconds / wall_seconds(call, 1, device)), 1)
    rounds = [
        {
            name: 1e6 * wall_seconds(call, repeats[name], device) / repeats[name]
            for name, call in calls.items()
        }
        for _ in range(samples)
    ]
    return {name: Timing.of([sample[name] for sample in rounds]) for name in calls}


def time_on_device(calls: Sequence[Call], rounds: int = 2, samples: int = 9) -> Timing:
    """GPU time alone, from a CUDA graph. The calls do the same work on different memory.

    The current stream must be a side stream, and the one on which any forward pass ran.
    """
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(rounds):
        # Holding the results gives each call an output of its own, too.
        results = [call() for call in calls]
        del results
    graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
    graph.replay()
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    count = rounds * len(calls)
    timing = Timing.of([1e3 * marks[i].elapsed_time(marks[i + 1]) / count for i in range(samples)])
    del graph
    torch.cuda.empty_cache()
    return timing


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most that tensors hold during the call, beyond what they held before it."""
    call()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events: Any = profile.kineto_results
    changes = sorted((e.start_ns(), e.nbytes()) for e in events.events() if e.name() == "[memory]")
    return int(max(itertools.accumulate(change for _, change in changes)))


def compare(table: str, case: str, under: Timing, over: Timing, **details: Any) -> Row:
    """One cell of a table: the ratio of two times, with both."""
    ratio = over.median / under.median
    return {
        "table": table,
        "case": case,
        "ratio": ratio,
        "numerator": vars(over),
        "denominator": vars(under),
        **details,
    }


def compare_peaks(
    table: str, case: str, under: Call, over: Call, device: torch.device, series: str
) -> Row:
    """The same for two calls' peak memory."""
    peaks = {"denominator": peak_bytes(under, device), "numerator": peak_bytes(over, device)}
    ratio = peaks["numerator"] / peaks["denominator"]
    return {"table": table, "case": case, "series": series, "ratio": ratio, "bytes": peaks}


def geometric_mean(rows: Iterable[Row]) -> float:
    return statistics.geometric_mean(row["ratio"] for row in rows)


def require_close(actual: Tensor, expected: Tensor, tolerance: float, what: str) -> None:
    error = (
        (actual.detach().double() - expected.detach()).norm() / expected.detach().norm()
    ).item()
    if not error <= tolerance:
        raise AssertionError(f"{what} is wrong, so it was not timed: relative error {error:.2e}")
