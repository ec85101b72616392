"""One stream on one CPU thread, in chunks, beside each other way to serve an LSTM."""

import io
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import exact
import torchqrnn_cpp
from quantized import in_int8
from timing import Row, compare, require_close, time_eagerly
from torchqrnn_cpp import QuasiLSTM

UNITS = (64, 128, 256, 512)
CHUNKS = (1, 16, 100)
LAYERS = 2
NAMES = ["x", "h0", "c0"]

State = tuple[Tensor, Tensor]


def loop_of_cells(cells: nn.Module, x: Tensor, state: State) -> None:
    states = list(zip(*state, strict=True))
    for step in x:
        for index, cell in enumerate(cells.children()):
            states[index] = cell(step, states[index])
            step = states[index][0]


def exported(layer: nn.Module, x: Tensor, state: State) -> bytes:
    """Return an ONNX file for chunks of this size."""
    if isinstance(layer, QuasiLSTM):
        program = torchqrnn_cpp.onnx.export(
            layer, (x, state), input_names=NAMES, dynamic_shapes=(None, (None, None))
        )
        return bytes(program.model_proto.SerializeToString())
    file: Any = io.BytesIO()
    torch.onnx.export(layer, (x, state), file, input_names=NAMES, dynamo=False)
    return bytes(file.getvalue())


def in_onnx_runtime(model: bytes, x: Tensor, state: State, int8: bool = False) -> Callable[[], Any]:
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    if int8:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            path.write_bytes(model)
            quantize_dynamic(path, path, reduce_range=True)
            model = path.read_bytes()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    inputs = {name: value.numpy() for name, value in zip(NAMES, (x, *state), strict=True)}
    return partial(onnxruntime.InferenceSession(model, options).run, None, inputs)


def measure_chunk(units: int, steps: int, device: torch.device) -> Iterator[Row]:
    ours, lstm = QuasiLSTM(units, units, LAYERS).eval(), nn.LSTM(units, units, LAYERS).eval()
    cells = nn.Sequential(*[nn.LSTMCell(units, units) for _ in range(LAYERS)])
    whole = torch.randn(1 + steps, 1, units)
    x, state = whole[1:], ours(whole[:1])[1]
    lstm_file = exported(lstm, x, state)
    our_calls: dict[str, Callable[[], Any]] = {
        "float32": partial(ours, x, state),
        "int8": partial(in_int8(ours), x, state),
        "our ONNX file": in_onnx_runtime(exported(ours, x, state), x, state),
    }
    expected = exact.stack(ours, whole[:, 0])[1:]
    for name, call in our_calls.items():
        tolerance = 0.05 if name == "int8" else 1e-4
        require_close(torch.as_tensor(call()[0][:, 0]), expected, tolerance, name)
    small_cells = torch.ao.quantization.quantize_dynamic(cells)
    rivals: dict[str, Callable[[], Any]] = {
        "nn.LSTM": partial(lstm, x, state),
        "LSTMCells": partial(loop_of_cells, cells, x, state),
        "ONNX Runtime": in_onnx_runtime(lstm_file, x, state),
        "int8 nn.LSTM": partial(in_int8(lstm), x, state),
        "int8 LSTMCells": partial(loop_of_cells, small_cells, x, state),
        "int8 ONNX Runtime": in_onnx_runtime(lstm_file, x, state, int8=True),
    }
    times = time_eagerly(our_calls | rivals, device, 15)
    tables = {
        "float32": ["nn.LSTM", "LSTMCells", "ONNX Runtime"],
        "int8": ["float32", "ONNX Runtime", "int8 nn.LSTM", "int8 LSTMCells", "int8 ONNX Runtime"],
        "our ONNX file": ["ONNX Runtime"],
    }
    for name, others in tables.items():
        table, case = f"One stream, {name}: speed-up over", f"H = {units}, T = {steps}"
        for other in others:
            row = compare(table, case, times[name], times[other], series=other)
            yield row | {"units": units, "steps": steps}


def one_stream(device: torch.device) -> Iterator[Row]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.no_grad():
            for units in UNITS:
                for steps in CHUNKS:
                    yield from measure_chunk(units, steps, device)
    finally:
        torch.set_num_threads(before)
