"""The CPU at the sizes that are served and tuned there: one sequence, or a few."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

from cases import MODES, Case, check, make_call
from timing import Row
from workloads import measure

#: T, B and H of a stack of two layers.
SHAPES = [
    (100, 1, 64), (100, 1, 128), (100, 1, 256), (100, 1, 512), (20, 1, 256), (1000, 1, 256),
    (50, 32, 64), (50, 32, 128), (100, 8, 256), (200, 64, 256), (512, 8, 320), (64, 64, 512),
]  # fmt: skip
LENGTHS = 1200


def by_threads(device: torch.device) -> Iterator[Row]:
    before = torch.get_num_threads()
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            for steps, batch, units in SHAPES:
                case = Case(str((steps, batch, units)), steps, batch, units, units, layers=2)
                yield from measure(case, device, f"CPU, {threads} thread(s)")
    finally:
        torch.set_num_threads(before)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def growth_of_memory(device: torch.device) -> Iterator[Row]:
    """What the process keeps of each new length, once it has seen the longest."""
    case = Case("one sequence of 256 units", LENGTHS, 1, 256, 256, layers=2)
    module, longest = case.module(device), torch.randn(LENGTHS, 1, case.features)
    check(module, longest)
    for mode in MODES:
        make_call(module, longest, mode)()
        before = resident_bytes()
        for steps in range(1, LENGTHS + 1):
            make_call(module, longest[:steps].detach(), mode)()
        table = f"CPU: MB of growth over {LENGTHS} lengths"
        growth = (resident_bytes() - before) / 1e6
        yield {"table": table, "case": case.name, "series": mode, "ratio": growth}
