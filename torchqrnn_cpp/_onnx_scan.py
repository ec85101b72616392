"""The recurrence c = x + (1 - f) * c as an ONNX Scan."""

from typing import Any

import onnx_ir as ir
from onnxscript import evaluator


def _step(dtype: ir.DataType, has_resets: bool, reverse: bool) -> ir.Graph:
    inputs = [ir.Value(name=name, type=ir.TensorType(dtype)) for name in ("cell", "f", "x")]
    cell, f, x = inputs
    if has_resets:
        inputs.append(ir.Value(name="reset", type=ir.TensorType(ir.DataType.BOOL)))
    nodes = []

    def apply(operator: str, *operands: ir.Value, **attributes: Any) -> ir.Value:
        nodes.append(ir.node(operator, operands, attributes))
        return nodes[-1].outputs[0]

    def cleared(value: ir.Value) -> ir.Value:
        zero = apply("Cast", apply("Constant", value_float=0.0), to=int(dtype))
        return apply("Where", inputs[3], zero, value)

    # A reset lies before its step in time, so a reversed scan meets it after the step.
    cell = cleared(cell) if has_resets and not reverse else cell
    cell = apply("Add", apply("Sub", cell, apply("Mul", f, cell)), x)
    outputs = [cleared(cell) if has_resets and reverse else cell, apply("Identity", cell)]
    for output in outputs:
        output.dtype = dtype
    return ir.Graph(inputs, outputs, nodes=nodes, name="qrnn_step")


def recurrence(f: Any, x: Any, first: Any, resets: Any, reverse: bool) -> Any:
    direction = int(reverse)
    first_axis, last_axis = (ir.node("Constant", [], {"value_ints": [axis]}) for axis in (0, 2))
    cell = ir.node("Squeeze", [first, *first_axis.outputs])
    nodes, scanned = [first_axis, cell], [f, x]
    if resets is not None:
        nodes += [last_axis, ir.node("Unsqueeze", [resets, *last_axis.outputs])]
        scanned += nodes[-1].outputs
    scan = ir.node(
        "Scan",
        [*cell.outputs, *scanned],
        {
            "body": _step(x.dtype, resets is not None, reverse),
            "num_scan_inputs": len(scanned),
            "scan_input_directions": [direction] * len(scanned),
            "scan_output_directions": [direction],
        },
        num_outputs=2,
    )
    # onnxscript's own Scan cannot say that it has two outputs, so the nodes are recorded directly.
    recorder: Any = evaluator.default()
    recorder.nodes.extend([*nodes, scan])
    return scan.outputs[1]
