"""Adds a graph of ATen operators to the TorchScript exporter's ONNX graph."""

import itertools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.onnx._internal.torchscript_exporter._type_utils import JitScalarType
from torch.onnx._internal.torchscript_exporter.registration import registry

__all__ = ["JitScalarType", "translate"]

aten = torch.ops.aten

_ON_SIZES = {
    operator.add: "Add",
    operator.sub: "Sub",
    operator.mul: "Mul",
    operator.floordiv: "Div",
}

#: All that the body of a Scan holds.
_IN_A_SCAN = {
    aten.add.Tensor: "Add",
    aten.mul.Tensor: "Mul",
    aten.where.self: "Where",
    aten.clone.default: "Identity",
    aten.flip.default: "Gather",
}

#: No two values of a file may have one name, even in different bodies. The exporter names a free
#: size after its value, and tract takes a name with slashes as unknown, not as another size.
_NAMES_IN_SCANS = map("/qrnn/scan_{}".format, itertools.count())

#: The exporter knows these by older names.
_NAMES = {"aten::sym_size": "aten::size"}


def translate(g: Any, module: fx.GraphModule, inputs: Sequence[Any]) -> list[torch.Value]:
    """`inputs` are the exporter's values, or constant tensors."""
    graph = module.graph
    values: dict[fx.Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        # The others are assertions.
        if node.op == "call_function" and node.users:
            values[node] = _call(g, node, *fx.map_arg((node.args, node.kwargs), values.get))
            if isinstance(example := node.meta["val"], torch.Tensor):
                _typed(values[node], example)
        elif node.op == "get_attr":
            values[node] = getattr(module, node.target)
    # After one step, the state may be the output itself, and a file's outputs must differ in name.
    results: Any = graph.output_node().args[0]
    return [_typed(g.op("Identity", values[result]), result.meta["val"]) for result in results]


def _call(g: Any, node: fx.Node, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    if target is operator.getitem:
        return args[0][args[1]]
    if target is torch.ops.higher_order.scan:
        return _scan(g, *args[:3])
    if target in (aten.alias.default, aten.detach.default):
        return args[0]
    if target is aten.cat.default:
        return g.op("Concat", *args[0], axis_i=args[1] if len(args) > 1 else 0)
    if target in _ON_SIZES:
        return g.op(_ON_SIZES[target], *[_value(g, size) for size in args])
    if target in (aten._to_copy.default, aten.scalar_tensor.default, aten.full.default):
        kind = JitScalarType.from_dtype(node.meta["val"].dtype).onnx_type()
        cast = g.op("Cast", _value(g, args[-1]), to_i=kind)
        if target is not aten.full.default or not args[0]:
            return cast
        target, args, kwargs = aten.expand.default, (cast, args[0]), {}
    parameters = target._schema.arguments[len(args) :]
    args = [*args, *[kwargs.get(own.name, own.default_value) for own in parameters]]
    if target is aten.slice.Tensor:
        args[2:4] = args[2] or 0, sys.maxsize if args[3] is None else args[3]
    count = {"_outputs": len(node.meta["val"])} if isinstance(node.meta["val"], list) else {}
    functions: Any = registry.get_function_group(
        _NAMES.get(target._schema.name, target._schema.name)
    )
    if functions is None:
        raise RuntimeError(f"This layer needs {target}, which only dynamo=True can export")
    return functions.get(g.opset)(g, *[_value(g, argument) for argument in args], **count)


def _value(g: Any, argument: Any) -> Any:
    if isinstance(argument, (torch.Value, str)):
        return argument
    if argument is None or isinstance(argument, (torch.device, torch.layout, torch.memory_format)):
        return g.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())
    if isinstance(argument, list) and not all(isinstance(entry, int) for entry in argument):
        sizes = [g.op("Reshape", _value(g, size), _value(g, [1])) for size in argument]
        return g.op("Concat", *sizes, axis_i=0)
    if isinstance(argument, torch.dtype):
        argument = int(JitScalarType.from_dtype(argument))
    dtype = torch.double if isinstance(argument, float) else None
    return g.op("Constant", value_t=torch.as_tensor(argument, dtype=dtype))


def _typed(value: torch.Value, example: torch.Tensor) -> torch.Value:
    """The exporter's own functions need each value's dtype and rank."""
    sizes = [size if isinstance(size, int) else None for size in example.shape]
    kind: Any = torch._C.TensorType.get()
    return value.setType(kind.with_dtype(example.dtype).with_sizes(sizes))


def _scan(g: Any, step: fx.GraphModule, carried: Any, scanned: Any) -> Any:
    """The exporter has blocks only for If and Loop, so this writes the body as a graph apart."""
    body: Any = torch._C.Graph()
    values: dict[fx.Node, torch.Value] = {}
    for inner in list(step.graph.nodes)[:-1]:
        if inner.op == "placeholder":
            value = body.addInput()
        else:
            inputs = [values[own] for own in inner.args if isinstance(own, fx.Node)]
            if inner.target is aten.flip.default:
                swap = body.insertNode(body.create("onnx::Constant")).t_(
                    "value", torch.tensor([1, 0])
                )
                inputs.append(swap.output().setDebugName(next(_NAMES_IN_SCANS)))
            made = body.insertNode(body.create(f"onnx::{_IN_A_SCAN[inner.target]}", inputs))
            value = (made.i_("axis", -2) if inner.target is aten.flip.default else made).output()
        value.setDebugName(next(_NAMES_IN_SCANS))
        values[inner] = _typed(value, inner.meta["val"])
    for result in step.graph.output_node().all_input_nodes:
        body.registerOutput(values[result])
    scan = g.block.addNode("onnx::Scan", [*carried, *scanned])
    scan.g_("body", body).i_("num_scan_inputs", len(scanned))
    for _ in list(body.outputs())[1:]:
        scan.addOutput()
    return list(scan.outputs())
