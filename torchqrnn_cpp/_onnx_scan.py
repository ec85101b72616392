"""The recurrence c = x + (1 - f) * c as an ONNX Scan."""

from typing import Any

import onnx_ir as ir
from onnxscript import evaluator


def _step(dtype: ir.DataType) -> ir.Graph:
    cell, f, x = (ir.Value(name=name, type=ir.TensorType(dtype)) for name in ("cell", "f", "x"))
    lost = ir.node("Mul", [f, cell])
    kept = ir.node("Sub", [cell, *lost.outputs])
    carried = ir.node("Add", [*kept.outputs, x])
    emitted = ir.node("Identity", carried.outputs)
    outputs = [*carried.outputs, *emitted.outputs]
    for output in outputs:
        output.dtype = dtype
    return ir.Graph([cell, f, x], outputs, nodes=[lost, kept, carried, emitted], name="qrnn_step")


def recurrence(f: Any, x: Any, first: Any, reverse: bool) -> Any:
    direction = int(reverse)
    axes = ir.node("Constant", [], {"value_ints": [0]})
    cell = ir.node("Squeeze", [first, *axes.outputs])
    scan = ir.node(
        "Scan",
        [*cell.outputs, f, x],
        {
            "body": _step(x.dtype),
            "num_scan_inputs": 2,
            "scan_input_directions": [direction, direction],
            "scan_output_directions": [direction],
        },
        num_outputs=2,
    )
    # onnxscript's own Scan cannot say that it has two outputs, so the nodes are recorded directly.
    recorder: Any = evaluator.default()
    recorder.nodes.extend([axes, cell, scan])
    return scan.outputs[1]
