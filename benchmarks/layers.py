"""Whole layers, called eagerly with torch's default flags, against nn.LSTM and each other."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from cases import MODES, check, make_call
from timing import Row, compare, time_eagerly
from torchqrnn_cpp import QuasiLSTM

GRID_BATCHES = [8, 16, 32, 64, 128, 256]
GRID_STEPS = [32, 64, 128, 256, 512]
GRID_UNITS = 320


def checked(module: QuasiLSTM, x: Tensor) -> QuasiLSTM:
    check(module.to(x.device), x.detach())
    return module


def race(table: str, x: Tensor, ours: nn.Module, other: nn.Module) -> Iterator[Row]:
    for mode in MODES:
        calls = {"ours": make_call(ours, x, mode), "other": make_call(other, x, mode)}
        timings = time_eagerly(calls, x.device)
        yield compare(
            table,
            str(tuple(x.shape)),
            timings["ours"],
            timings["other"],
            series=mode,
            shape=list(x.shape),
        )


def against_lstm(device: torch.device) -> Iterator[Row]:
    grid = [(steps, batch, GRID_UNITS) for batch in GRID_BATCHES for steps in GRID_STEPS]
    for shape in grid:
        x, units = torch.randn(shape, device=device), shape[2]
        yield from race(
            "speed-up over nn.LSTM",
            x,
            checked(QuasiLSTM(units, units), x),
            nn.LSTM(units, units).to(device),
        )


def wider_window(device: torch.device) -> Iterator[Row]:
    for shape in [(512, 256, 320), (500, 128, 1024)]:
        x, units = torch.randn(shape, device=device), shape[2]
        narrow, wide = (checked(QuasiLSTM(units, units, window=window), x) for window in (1, 2))
        yield from race("time of window 2 over window 1", x, narrow, wide)


def kept_for_backward(module: nn.Module, x: Tensor) -> int:
    """Bytes, beyond the input and the weights."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        module(x)
    given = {tensor.data_ptr() for tensor in (x, *module.parameters())}
    return sum(size for address, size in sizes.items() if address not in given)


def scaling(device: torch.device) -> Iterator[Row]:
    # Large enough that neither length fits a cache.
    steps, batch, units = (512, 64, 320) if device.type == "cuda" else (1024, 64, 128)
    short, long = (
        torch.randn(length, batch, units, device=device) for length in (steps, 10 * steps)
    )
    module, case = checked(QuasiLSTM(units, units), short), str(tuple(short.shape))
    table = f"{device.type}: ten times the length"
    for mode in MODES:
        calls = {"short": make_call(module, short, mode), "long": make_call(module, long, mode)}
        timings = time_eagerly(calls, device, 5)
        yield compare(table, case, timings["short"], timings["long"], series=f"{mode} time")
    kept = [kept_for_backward(module, x) for x in (short, long)]
    yield {"table": table, "case": case, "series": "memory", "ratio": kept[1] / kept[0]}
    yield {
        "table": f"{device.type}: kept for backward, over T*B*H",
        "case": case,
        "series": "memory",
        "ratio": kept[0] / short.nbytes,
    }
