"""What the way of calling a large stack costs, over a plain eager call."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrizations

from cases import MODES, check, make_call, precisions
from timing import Row, compare, compare_peaks, require_close, time_eagerly
from torchqrnn_cpp import QRNN
from workloads import DEEP, LARGE, SAMPLE_SECONDS, WIDE


def over_eager(
    title: str, case: str, modules: tuple[nn.Module, nn.Module], batch: Any, precision: str
) -> Iterator[Row]:
    """The first module is the plain one."""
    device = batch.device
    autocast = precisions(device)[precision]
    for mode in MODES:
        torch.manual_seed(0)
        plain = make_call(modules[0], batch, mode, autocast)
        torch.manual_seed(0)
        other = make_call(modules[1], batch, mode, autocast)
        results: Any = [call() for call in (other, plain)]
        # The first step's output, or the input's gradient.
        require_close(results[0][0], results[1][0], 2**-7 if autocast else 2**-10, title)
        del results
        series = f"{precision} {mode}"
        times = time_eagerly({"plain": plain, "other": other}, device, 5, SAMPLE_SECONDS)
        yield compare(f"{title}: time over eager", case, *times.values(), series=series)
        yield compare_peaks(f"{title}: peak memory over eager", case, plain, other, device, series)


def compiled_and_exported(device: torch.device) -> Iterator[Row]:
    """A graph cannot hold a PackedSequence, so those workloads are padded and whole."""
    for case in LARGE:
        module, batch = case.module(device), replace(case, packed="").input(device)
        torch.compiler.reset()
        compiled: Any = torch.compile(module, fullgraph=True)
        exported = torch.export.export(module, (batch,)).module()
        for precision, autocast in precisions(device).items():
            check(module, batch, autocast)
            for title, other in (("compiled", compiled), ("exported", exported)):
                yield from over_eager(title, case.name, (module, other), batch, precision)


def weight_norm(device: torch.device) -> Iterator[Row]:
    for case in (WIDE, DEEP):
        plain = QRNN(case.features, case.units, case.layers, window=case.window, device=device)
        normed: Any = copy.deepcopy(plain)
        for layer in normed.layers:
            parametrizations.weight_norm(layer.linear)
        for precision in precisions(device):
            yield from over_eager(
                "weight norm", case.name, (plain, normed), case.input(device), precision
            )
