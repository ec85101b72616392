"""Layers under `quantize_dynamic`, against their float selves and the quantized nn.LSTM."""

import io
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from timing import Row, compare, require_close, time_eagerly
from torchqrnn_cpp import QRNN, DropInLSTM, QuasiLSTM

STEPS, BATCH, UNITS = 128, 8, 512


def in_int8(layer: nn.Module) -> nn.Module:
    small: nn.Module = torch.ao.quantization.quantize_dynamic(nn.Sequential(layer), {"0"})[0]
    return small


def saved_bytes(layer: nn.Module) -> int:
    torch.save(layer.state_dict(), file := io.BytesIO())
    return file.tell()


@torch.no_grad()
def against_float_and_lstm(device: torch.device) -> Iterator[Row]:
    table, x = f"int8 at {(STEPS, BATCH, UNITS)}", torch.randn(STEPS, BATCH, UNITS)
    lstm = in_int8(nn.LSTM(UNITS, UNITS))
    for case, layer in {
        "QuasiLSTM": QuasiLSTM(UNITS, UNITS),
        "DropInLSTM": DropInLSTM(UNITS, UNITS),
        "QRNN": QRNN(UNITS, UNITS),
    }.items():
        layers = {"int8": in_int8(layer), "float32": layer.eval(), "int8 nn.LSTM": lstm}
        require_close(layers["int8"](x)[0], layer(x)[0], 0.05, case)
        timings = time_eagerly({name: partial(own, x) for name, own in layers.items()}, device, 25)
        for other in ("float32", "int8 nn.LSTM"):
            series = f"speed-up over {other}"
            yield compare(table, case, timings["int8"], timings[other], series=series)
        ratio = saved_bytes(layers["int8"]) / saved_bytes(layer)
        yield {"table": table, "case": case, "series": "share of the size", "ratio": ratio}
